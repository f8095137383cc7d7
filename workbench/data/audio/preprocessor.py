"""A model as a front end: it takes one frame of samples, and gives that frame's features."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from workbench.data.audio.clips import to_pcm16
from workbench.data.audio.frontend import Framing, Frontend, define_setting, takes_pcm16
from workbench.errors import InputError, prefix_errors
from workbench.graph import Tensor
from workbench.graph.tensor import format_spec


@dataclass(frozen=True, kw_only=True)
class Preprocessor(Frontend):
    name = "a preprocessor model"
    model: Any  # a `workbench.Model`
    step_ms: float | None = define_setting(None, 0.01, 3_600_000)

    def __post_init__(self) -> None:
        inputs, outputs = self.model.inputs, self.model.outputs
        if not (len(inputs) == len(outputs) == 1 and _is_frame(inputs[0]) and outputs[0].size):
            takes, gives = (", ".join(map(format_spec, side)) for side in (inputs, outputs))
            raise InputError(
                "A preprocessor model must take one frame of int16, float32 or quantized samples "
                f"and give one tensor. {self.model.name} takes {takes} and gives {gives}."
            )

    def get_framing(self, is_streaming: bool) -> Framing:
        length = self.model.inputs[0].size
        has_framer = any(op.type == "SignalFramer" for op in self.model.network.iterate_ops())
        if has_framer and self.step_ms is None:  # it takes only the new samples
            return Framing(length, length, self.model.outputs[0].size)
        step = self.count_step_samples(self.step_ms, is_streaming)
        step = step if self.step_ms else min(step, length)
        return Framing(length, step, self.model.outputs[0].size)

    def describe(self, framing: Framing) -> str:
        return self.model.name + super().describe(framing).removeprefix(self.name)

    def compute_features(self, samples: np.ndarray, framing: Framing, tensor: Tensor) -> np.ndarray:
        (source,), (result,) = self.model.inputs, self.model.outputs
        samples = to_pcm16(samples) if takes_pcm16(source) else samples
        frames = sliding_window_view(samples, framing.length)[:: framing.step]
        with prefix_errors(self.model.name), self.model.compile("reference") as program:
            rows = [program.run(frame.reshape(source.shape)).arrays[0] for frame in frames]
        features = result.dequantize(np.stack(rows)) if result.quantization else np.stack(rows)
        return features.reshape(len(rows), -1)


def _is_frame(tensor: Tensor) -> bool:
    is_vector = tensor.size > 1 and tensor.size in tensor.shape
    return is_vector and bool(takes_pcm16(tensor) or tensor.quantization or tensor.dtype == "f4")
