"""The interface of a front end, and the one that passes samples through."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from workbench.data.audio.clips import to_pcm16
from workbench.data.audio.feedback import FEEDBACK_PATTERN
from workbench.errors import InputError
from workbench.graph import Tensor

_BLOCK_SAMPLES = 1 << 17


def define_setting(default: Any, low: float, high: float, kind: type = float) -> Any:
    """Return a dataclass field for a number of type `kind` in [`low`, `high`]."""
    return field(default=default, metadata={"kind": kind, "range": (low, high)})


def define_choice(*choices: Any) -> Any:
    """Return a dataclass field for one of `choices`. The first is the default."""
    return field(default=choices[0], metadata={"choices": choices})


class Framing(NamedTuple):
    """Frame i has `feature_count` values, and needs the samples before i × `step` + `length`."""

    length: int
    step: int
    feature_count: int


@dataclass(frozen=True, kw_only=True)
class Frontend:
    """Turns samples into frames of features. The fields are the user's settings.

    Attributes:
        sample_rate: The rate to which a clip is resampled.
        hop_ms: The time between the model's windows on a clip that is longer than one.
        tail_ms: Silence to append, since a streaming model answers some time after a word.
        context_ms: The start of each window that repeats the end of the one before it. Before the
            first window, that is silence.
        feedback: The outputs that are inputs of the next run, as `resolve_feedback` takes them.
    """

    name: ClassVar[str]
    sample_rate: int = define_setting(16000, 100, 384_000, int)
    hop_ms: float | None = define_setting(None, 0.01, 3_600_000)
    tail_ms: float = define_setting(0.0, 0, 10_000)
    context_ms: float = define_setting(0.0, 0, 10_000)
    feedback: str | None = field(
        default=None, metadata={"pattern": FEEDBACK_PATTERN, "example": '"none" or "1to2+2to1"'}
    )

    def get_framing(self, is_streaming: bool) -> Framing:
        """Return the framing for a model that keeps state, or for one that does not."""
        raise NotImplementedError

    def compute_features(self, samples: np.ndarray, framing: Framing, tensor: Tensor) -> np.ndarray:
        """Return [frames, features] for the input `tensor`: real values, or its own integers."""
        raise NotImplementedError

    @property
    def scales_each_window(self) -> bool:
        """Whether `scale_window` is what gives the features the input's dtype."""
        return False

    def scale_window(self, window: np.ndarray) -> np.ndarray:
        return window

    def describe(self, framing: Framing) -> str:
        length, step = (1000 * count / self.sample_rate for count in framing[:2])
        return f"{self.name} ({framing.feature_count} features of {length:g} ms every {step:g} ms)"

    @property
    def puts_features_first(self) -> bool:
        """Whether a square input is [features, frames]."""
        return False

    def count_samples(self, name: str, milliseconds: float, minimum: int = 1) -> int:
        """Return the samples in the setting `name`, which must be at least `minimum`."""
        count = int(milliseconds * self.sample_rate / 1000 + 1e-6)
        if count < minimum:
            raise InputError(
                f"{name} must be at least {1000 * minimum / self.sample_rate:g} at "
                f"{self.sample_rate:,} Hz, got {milliseconds:g}."
            )
        return count

    def count_step_samples(self, step_ms: float | None, is_streaming: bool) -> int:
        """The default is microWakeWord's for a streaming model, and otherwise micro_speech's."""
        return self.count_samples("step_ms", step_ms or (10 if is_streaming else 20))

    def check_band(self, min_hz: float, max_hz: float) -> None:
        if not min_hz < max_hz <= self.sample_rate / 2:
            raise InputError(
                f"max_hz must be above min_hz ({min_hz:g}) and at most half of sample_rate "
                f"({self.sample_rate}), got {max_hz:g}."
            )


@dataclass(frozen=True, kw_only=True)
class Waveform(Frontend):
    """The samples themselves."""

    name = "waveform"

    def get_framing(self, is_streaming: bool) -> Framing:
        return Framing(1, 1, 1)

    def compute_features(self, samples: np.ndarray, framing: Framing, tensor: Tensor) -> np.ndarray:
        return (to_pcm16(samples) if takes_pcm16(tensor) else samples)[:, np.newaxis]

    def describe(self, framing: Framing) -> str:
        return self.name


def takes_pcm16(tensor: Tensor) -> bool:
    return tensor.dtype == np.int16 and not tensor.quantization


def iterate_frame_blocks(samples: np.ndarray, length: int, step: int) -> Iterator[np.ndarray]:
    """Yield views [frames, `length`], each small enough that its temporaries stay in the cache."""
    frames, block_size = sliding_window_view(samples, length)[::step], _BLOCK_SAMPLES // length + 1
    for start in range(0, len(frames), block_size):
        yield frames[start : start + block_size]
