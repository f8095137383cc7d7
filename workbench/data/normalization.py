"""Map pixels from 0 to 255 to a model's input values. The mapping is never guessed."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from workbench.data.exporter_metadata import read_exporter_metadata
from workbench.data.options import Normalize
from workbench.errors import InputError, ModelFileError
from workbench.graph import Graph, Network, Tensor
from workbench.graph.op_traits import OpKind
from workbench.lowering.registry import FORMATS
from workbench.utils.messages import format_option

# A name from CHOICES, a range (low, high), or {"mean": ..., "std": ...} in pixel units.


class ScalingError(InputError):
    """An input cannot take images until `normalize=` says how to scale their pixels."""


@dataclass(frozen=True)
class Normalization:
    """`value = (pixel - mean) / std`, with one `mean` and `std`, or one of each per channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def from_mean_std(cls, mean: Any, std: Any) -> Normalization:
        parameters = np.broadcast_arrays(np.ravel(mean).astype(float), np.ravel(std).astype(float))
        if not (parameters[0].size and np.isfinite(parameters).all() and (parameters[1] > 0).all()):
            raise ValueError("mean must be finite, and std finite and > 0")
        is_uniform = all((part == part[0]).all() for part in parameters)
        return cls(*(tuple(part[: 1 if is_uniform else None].tolist()) for part in parameters))

    @classmethod
    def from_range(cls, low: float, high: float) -> Normalization:
        """Return the normalization that maps pixel 0 to `low` and pixel 255 to `high`."""
        return cls.from_mean_std(-low * 255 / (high - low), 255 / (high - low))

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        """Normalize pixels whose last axis is the channel."""
        return (pixels - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)

    @property
    def bounds(self) -> tuple[float, float]:
        extremes = self.apply(np.array([[0], [255]], np.float32))
        return float(extremes.min()) + 0.0, float(extremes.max())

    def __str__(self) -> str:
        if len(self.mean) == 1:
            return f"scaled to {format_range(self.bounds)}"
        mean, std = (", ".join(f"{x:.5g}" for x in part) for part in (self.mean, self.std))
        return f"normalized with mean ({mean}) and deviation ({std})"


IMAGENET = Normalization.from_mean_std((123.675, 116.28, 103.53), (58.395, 57.12, 57.375))
RAW = Normalization.from_range(0, 255)
CHOICES = {
    "[0,1]": Normalization.from_range(0, 1),
    "[-1,1]": Normalization.from_range(-1, 1),
    "[0,255]": RAW,
    "imagenet": IMAGENET,
}
_CHOICES_TEXT = (
    ", ".join(f'"{name}"' for name in CHOICES)
    + ', another range, or {"mean": ..., "std": ...} in pixel units'
)


def _format_remedy() -> str:
    first, *_ = CHOICES
    others = _CHOICES_TEXT.removeprefix(f'"{first}"')
    return f"Pass {format_option('normalize', first)}{others}."


_RANGE_PATTERN = re.compile(r"[\[(]?\s*(-?\d+(?:\.\d+)?)\s*(?:,|\.\.)\s*(-?\d+(?:\.\d+)?)\s*[\])]?")
# Calibration seldom sees both pure black and pure white, so a range may be short by this fraction.
_RANGE_RTOL = 0.02
_ONNX_METADATA_KEY = "workbench.normalization"  # in metadata_props; the value is JSON
# Decoding the metadata for each image would take longer than running a small model.
_METADATA_CACHE: WeakKeyDictionary[Tensor, Normalization | None] = WeakKeyDictionary()


def parse_normalization(normalize: Normalize) -> Normalization:
    try:
        if isinstance(normalize, str) and normalize.startswith("{"):  # from a command line
            normalization = Normalization.from_mean_std(**json.loads(normalize))
        elif isinstance(normalize, Mapping):
            normalization = Normalization.from_mean_std(**normalize)
        elif not isinstance(normalize, str):
            return Normalization.from_range(*map(float, normalize))
        elif match := _RANGE_PATTERN.fullmatch(normalize.strip()):
            return Normalization.from_range(*map(float, match.groups()))
        else:
            return CHOICES[normalize.lower()]
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise ScalingError(
            f"{format_option('normalize', normalize)} is not known. Choose {_CHOICES_TEXT}."
        ) from error
    if max(normalization.std) < 1:
        raise ScalingError(
            f"{format_option('normalize', normalize)} looks meant for pixels from 0 to 1. "
            "Multiply the mean and the deviation by 255."
        )
    return normalization


def read_normalization_metadata(
    network: Network, graph: Graph, tensor: Tensor
) -> Normalization | None:
    """Return the normalization of the input `tensor` in the model's metadata, if any."""
    if _ONNX_METADATA_KEY in network.metadata and tensor in network.main.inputs[:1]:
        with suppress(TypeError, ValueError):
            return Normalization.from_mean_std(**json.loads(network.metadata[_ONNX_METADATA_KEY]))
    if "TFLITE_METADATA" not in network.metadata or graph is not network.main:
        return None
    from workbench.formats.tflite.metadata import read_image_normalization

    if tensor in _METADATA_CACHE:
        return _METADATA_CACHE[tensor]
    try:
        parameters = read_image_normalization(network, graph.inputs.index(tensor))
        return _METADATA_CACHE.setdefault(
            tensor, parameters and Normalization.from_mean_std(*parameters)
        )
    except (ModelFileError, ValueError) as error:
        raise ScalingError(
            f"the normalization in the model's metadata is broken. {_format_remedy()}"
        ) from error


def find_first_normalization(network: Network) -> Normalization | None:
    """Return the normalization that the metadata validly states for the first input, or None."""
    graph = network.main
    with suppress(ScalingError):
        return (
            read_normalization_metadata(network, graph, graph.inputs[0]) if graph.inputs else None
        )
    return None


def append_onnx_normalization(data: bytes, normalization: Normalization) -> bytes:
    """Add the first input's `normalization` to a serialized ONNX model."""
    from onnx import ModelProto

    addition = ModelProto()
    addition.metadata_props.add(key=_ONNX_METADATA_KEY, value=json.dumps(asdict(normalization)))
    return data + bytes(addition.SerializeToString())  # protobuf merges concatenated messages


def choose_normalization(
    network: Network, graph: Graph, tensor: Tensor, normalize: Normalize | None
) -> tuple[Normalization, str]:
    """Return the normalization of images for the input `tensor`, and a note on its source."""
    if normalize is not None:
        normalization, source = parse_normalization(normalize), "as asked"
    elif tensor.dtype == np.uint8 and tensor.quantization is None:
        return RAW, "raw pixels for a uint8 input"
    elif embedded := read_normalization_metadata(network, graph, tensor):
        normalization, source = embedded, "from the model's metadata"
    elif graph is network.main and read_exporter_metadata(network):
        normalization, source = CHOICES["[0,1]"], "as the model's exporter does"
    else:
        return _infer_from_quantization(
            get_quantized_tensor(network, tensor, graph)
        ), "from the quantization range"
    if tensor.dtype.kind in "iu":
        (low, high), (minimum, maximum) = normalization.bounds, get_representable_range(tensor)
        overlap = min(high, maximum) - max(low, minimum)
        scale = tensor.quantization.scale if tensor.quantization else 1
        if overlap < 0.4 * (high - low) or overlap < 8 * scale:
            raise ScalingError(
                f"the input's range is {format_range((minimum, maximum))} with scale {scale:.3g}, "
                f"so little would be left of an image {normalization} ({source}). "
                f"{_format_remedy()}"
            )
    return normalization, source


def get_representable_range(tensor: Tensor) -> tuple[float, float]:
    """Return the minimum and maximum real value that an integer tensor can represent."""
    limits = np.iinfo(tensor.dtype)
    if tensor.quantization is None:
        return limits.min, limits.max
    scale, zero_point = tensor.quantization.scale, tensor.quantization.zero_point
    return scale * (limits.min - zero_point), scale * (limits.max - zero_point)


def count_clipped(tensor: Tensor, values: np.ndarray) -> int:
    """Return how many of `values` are more than 1 LSB outside the range of `tensor`."""
    quantization = tensor.quantization
    if not quantization or quantization.per_channel or tensor.dtype.kind not in "iu":
        return 0
    (low, high), scale = get_representable_range(tensor), quantization.scale
    return int(np.count_nonzero((values < low - scale) | (values > high + scale)))


def has_range(tensor: Tensor, normalization: Normalization, rtol: float) -> bool:
    """Return whether an 8-bit `tensor` spans `normalization.bounds`, to `rtol` of their width."""
    if tensor.dtype.kind not in "iu" or tensor.dtype.itemsize != 1:
        return False  # int16 is symmetric: [-1, 1] there may as well hold pixels in [0, 1]
    low, high = normalization.bounds
    return np.allclose(
        get_representable_range(tensor), (low, high), rtol=0, atol=rtol * (high - low)
    )


def format_range(bounds: tuple[float, float]) -> str:
    return f"[{bounds[0]:.4g}, {bounds[1]:.4g}]"


def get_quantized_tensor(network: Network, tensor: Tensor, graph: Graph | None = None) -> Tensor:
    """Return the quantized form of a float input whose only consumer quantizes it, else `tensor`.

    `tensor` is an input of `graph`, by default the main graph.
    """
    ops = (graph or network.main).ops if tensor.dtype.kind == "f" else []
    consumers = [op for op in ops if tensor in op.inputs]
    get_traits = FORMATS[network.format].get_op_traits
    if len(consumers) == 1 and get_traits(consumers[0]).kind is OpKind.QUANTIZE:
        return consumers[0].outputs[0]
    return tensor


def _infer_from_quantization(tensor: Tensor) -> Normalization:
    for choice in CHOICES.values():
        if tensor.quantization and has_range(tensor, choice, _RANGE_RTOL):
            return choice
    raise ScalingError(f"the model does not say how it scales pixels. {_format_remedy()}")
