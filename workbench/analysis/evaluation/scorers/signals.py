"""The scorer for regression, image-to-image models and autoencoders."""

import os
from typing import Any

import numpy as np

from workbench.analysis.evaluation.metrics.signals import score_signals
from workbench.analysis.evaluation.scorers.base import Score, Scorer, decode_label
from workbench.analysis.result import Result
from workbench.data import images
from workbench.data.exporter_metadata import get_default_resize
from workbench.data.normalization import choose_normalization
from workbench.errors import InputError, translate_exceptions
from workbench.graph import Shape, Tensor
from workbench.graph.tensor import format_shape
from workbench.lowering.registry import FORMATS
from workbench.utils.messages import format_option_name

type Outputs = list[np.ndarray]


class SignalScorer(Scorer[Outputs]):
    """A label is compared with one output. A baseline is compared on all, unless one is chosen."""

    reads_files = True

    def predict(self, result: Result) -> Outputs:
        pairs = list(zip(result.run.graph.outputs, result.arrays, strict=True))
        pairs = pairs if self.options.output is None else [pairs[self.options.output]]
        return [tensor.dequantize(array) for tensor, array in pairs]

    def accepts_label(self, label: Any) -> bool:
        if isinstance(label, str | os.PathLike):
            return os.path.isfile(label)  # noqa: PTH113 - it takes any text
        return images.is_image(label) or np.asarray(label, object).ndim > 0 or _is_real(label)

    def score_label(self, result: Result, prediction: Outputs, label: Any) -> Score:
        actual, label = prediction[0], decode_label(label)
        tensor = result.run.graph.outputs[self.options.output or 0]
        layout = _get_image_layout(result, actual)
        if layout and (image := _convert_pixels(label)):
            expected, peak = self._scale_image(result, image, layout)
        else:
            expected, peak = _convert_values(label, tensor), 0.0
        expected = _align_shape(expected, actual.shape, "the label")
        return _create_score(result, [actual], [expected], peak)

    def score_baseline(self, result: Result, prediction: Outputs, baseline: Outputs) -> Score:
        if len(prediction) != len(baseline):
            raise InputError(
                f"the models have {len(prediction)} and {len(baseline)} outputs. "
                f"Choose the one to compare with {format_option_name('output')}."
            )
        pairs = zip(baseline, prediction, strict=True)
        expected = [_align_shape(b, p.shape, "the baseline's output") for b, p in pairs]
        return _create_score(result, prediction, expected)

    def score_reconstruction(self, result: Result, prediction: Outputs) -> Score | None:
        inputs, tensors = result.inputs, result.run.graph.inputs
        if not inputs or len(tensors) != 1 or inputs.arrays[0].shape != prediction[0].shape:
            return None
        raw_array = inputs.raw_arrays[0] if inputs.raw_arrays else None
        if prediction[0].size == 1:  # y = f(x), which says nothing about x
            return None
        is_real = raw_array is not None and raw_array.dtype.kind == "f"
        expected = np.asarray(raw_array) if is_real else tensors[0].dequantize(inputs.arrays[0])
        return _create_score(result, prediction[:1], [expected.reshape(prediction[0].shape)])

    def _scale_image(
        self, result: Result, image: Any, layout: images.ImageLayout
    ) -> tuple[np.ndarray, float]:
        """Resize and scale a true image as the input was. Also return its range."""
        network, graph, options = result.run.network, result.run.graph, self.options.input_options
        scaling, _ = choose_normalization(network, graph, graph.inputs[0], options.normalize)
        converted = images.convert_image(
            image, layout, options.resize or get_default_resize(network)
        )
        is_bgr = options.channel_order == "bgr" and layout.channels > 1
        tensor = Tensor(0, "", (), np.dtype(np.float32))
        values = images.convert_to_array(converted.image, tensor, layout, scaling, is_bgr)
        low, high = scaling.bounds
        return values, high - low


def _is_real(label: Any) -> bool:
    return isinstance(label, int | float | np.number)


def _get_image_layout(result: Result, values: np.ndarray) -> images.ImageLayout | None:
    """Return the layout of an output that is an image."""
    is_channels_first = FORMATS[result.run.network.format].is_channels_first
    tensor = Tensor(0, "", values.shape, values.dtype)
    return images.infer_image_layout(tensor, is_channels_first) if values.ndim > 2 else None


def _convert_pixels(label: Any) -> Any:
    """Return `label` if it is an image, an image if it is uint8 pixels, and else None."""
    if not (isinstance(label, np.ndarray) and label.dtype == np.uint8):
        return label if images.is_image(label) else None
    from PIL import Image

    pixels = label.squeeze()
    is_image = pixels.ndim >= 2 and pixels.shape[2:] in ((), (3,), (4,))
    return Image.fromarray(pixels) if is_image else None


def _convert_values(label: Any, tensor: Tensor) -> np.ndarray:
    message = f"the label {label!r:.60} is not numbers, so it is no true value of {tensor}."
    with translate_exceptions(InputError, lambda _: message):
        values = np.asarray(list(label.values()) if isinstance(label, dict) else label)
    if values.dtype.kind not in "biufc" or images.is_image(label):
        raise InputError(f"{message} If the model has a task, pass {format_option_name('task')}.")
    if tensor.quantization and values.dtype == tensor.dtype:
        raise InputError(
            f"the label is {values.dtype} like the quantized output, so its scale is unknown. "
            "Give real values as floats."
        )
    if not np.isfinite(values).all():
        raise InputError("the label holds NaN or infinity. Leave the sample out.")
    return values


def _align_shape(values: np.ndarray, shape: Shape, subject: str) -> np.ndarray:
    """Return `values` in `shape`, which may differ by axes of size 1 or in the channel's axis."""
    candidates = [values]
    if values.ndim == len(shape) == 4:
        candidates += [values.transpose(0, 2, 3, 1), values.transpose(0, 3, 1, 2)]
    for candidate in candidates:
        if candidate.squeeze().shape == tuple(size for size in shape if size != 1):
            return candidate.reshape(shape)
    raise InputError(
        f"{subject} is {format_shape(values.shape)}, but the output is {format_shape(shape)}. "
        f"Choose another with {format_option_name('output')} or, if the model detects, segments or "
        f"classifies, pass {format_option_name('task')}."
    )


def _create_score(result: Result, actual: Outputs, expected: Outputs, peak: float = 0) -> Score:
    """Score all outputs. The first is the one to draw, as [height, width, channel] if an image."""
    sides = [expected[0], actual[0]]
    if (layout := _get_image_layout(result, actual[0])) and result.image is not None:
        axes = layout.axes if "C" in layout.axes else f"{layout.axes}C"
        sides = [side if "C" in layout.axes else side[..., np.newaxis] for side in sides]
        sides = [np.einsum(f"{axes}->HWC", side[:1] if axes[0] == "N" else side) for side in sides]
    else:
        sides = [side.reshape(-1) for side in sides]
    return Score(score_signals(actual, expected, peak), *sides)
