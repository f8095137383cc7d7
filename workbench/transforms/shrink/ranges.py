"""Interval analysis: per-channel bounds of int8 tensors that hold for every model input."""

import operator
from typing import NamedTuple

import numpy as np

from workbench.formats.tflite.lowerings.operands import ACTIVATION_RANGES
from workbench.formats.tflite.op_geometry import CONVOLUTIONS, get_op_windows
from workbench.graph import Graph, Op, Tensor

_INT8, _INT32 = np.iinfo(np.int8), np.iinfo(np.int32)
_REQUANTIZATION_ERROR_LSB = 1e-3  # for a kernel library that requantizes in float32


class ChannelBounds(NamedTuple):
    """The minimum and maximum of each channel, with the zero point subtracted."""

    low: np.ndarray
    high: np.ndarray

    def with_padding(self) -> ChannelBounds:
        return ChannelBounds(np.minimum(self.low, 0), np.maximum(self.high, 0))


class Int8Convolution(NamedTuple):
    """An int8 convolution with constant weights: dense, or depthwise with a multiplier of 1."""

    op: Op
    weights: np.ndarray
    bias: np.ndarray
    multipliers: np.ndarray
    has_padding: bool

    @property
    def is_depthwise(self) -> bool:
        return self.op.type == "DEPTHWISE_CONV_2D"


def match_int8_convolution(op: Op) -> Int8Convolution | None:
    windows = get_op_windows(op) if op.type in CONVOLUTIONS and len(op.operands) == 3 else None
    if windows is None:
        return None
    (source, weights, bias), result = op.operands, op.outputs[0]
    if not (source.quantization and weights.quantization and result.quantization):
        return None
    channel_count, scales = result.shape[3], weights.quantization.scales
    is_supported = (
        {source.type_name, weights.type_name, result.type_name} == {"int8"}
        and (bias.type_name, bias.shape) == ("int32", (channel_count,))
        and weights.is_constant
        and bias.is_constant
        and weights.shape[3] == source.shape[3]
        and scales.size in (1, channel_count)
        and not weights.quantization.zero_points.any()
        and not (source.quantization.per_channel or result.quantization.per_channel)
        and op.attributes.get("fused_activation_function", "NONE") in ACTIVATION_RANGES
    )
    if not is_supported or weights.data is None or bias.data is None:
        return None
    multipliers = scales.astype(np.float64) * source.quantization.scale / result.quantization.scale
    has_padding = any(window.before or window.after for window in windows)
    return Int8Convolution(op, weights.data, bias.data, multipliers, has_padding)


def is_spatial_pad(op: Op) -> bool:
    if op.type != "PAD" or op.is_custom or len(op.operands) != 2:
        return False
    source, paddings = op.operands[0], op.operands[1].data
    is_exact = source.quantization == op.outputs[0].quantization
    return is_exact and paddings is not None and paddings.shape == (4, 2) and not paddings[3].any()


class ChannelRangeAnalysis:
    """Propagates bounds from each convolution to the next, for any requantization rounding mode."""

    def __init__(self, graph: Graph) -> None:
        self._bounds: dict[Tensor, ChannelBounds] = {}
        for op in graph.ops:
            if convolution := match_int8_convolution(op):
                self._bounds[op.outputs[0]] = self._compute_output_bounds(convolution)
            elif is_spatial_pad(op) and op.operands[0] in self._bounds:
                self._bounds[op.outputs[0]] = self._bounds[op.operands[0]].with_padding()

    def get_input_bounds(self, convolution: Int8Convolution) -> ChannelBounds:
        """Return the bounds of the values under the window of `convolution`, padding included."""
        source = convolution.op.operands[0]
        bounds = self._bounds.get(source) or _get_activation_bounds(source, "NONE")
        return bounds.with_padding() if convolution.has_padding else bounds

    def _compute_output_bounds(self, convolution: Int8Convolution) -> ChannelBounds:
        op, weights, bias, multipliers, _ = convolution
        low, high = self.get_input_bounds(convolution)
        reduction_axes = (0, 1, 2) if convolution.is_depthwise else (1, 2)
        positive, negative = (
            clamp(weights, 0).sum(reduction_axes, np.int64) for clamp in (np.maximum, np.minimum)
        )
        apply_weights = operator.mul if convolution.is_depthwise else operator.matmul
        min_accumulator = apply_weights(positive, low) + apply_weights(negative, high) + bias
        max_accumulator = apply_weights(positive, high) + apply_weights(negative, low) + bias
        # Single rounding errs by at most half an LSB; double rounding, by one multiplier more.
        error = 0.5 + multipliers + _REQUANTIZATION_ERROR_LSB
        cannot_overflow = (
            (min_accumulator >= _INT32.min) & (max_accumulator <= _INT32.max) & (multipliers < 1)
        )
        limits = _get_activation_bounds(
            op.outputs[0], op.attributes.get("fused_activation_function", "NONE")
        )
        bounds = (
            np.ceil(min_accumulator * multipliers - error),
            np.floor(max_accumulator * multipliers + error),
        )
        return ChannelBounds._make(
            np.where(cannot_overflow, np.clip(bound, *limits), limit).astype(np.int64)
            for bound, limit in zip(bounds, limits, strict=True)
        )


def _get_activation_bounds(tensor: Tensor, activation: str) -> ChannelBounds:
    qparams = tensor.quantization
    assert qparams
    limits = np.array([_INT8.min, _INT8.max])
    if activation != "NONE":
        limits = qparams.quantize(np.array(ACTIVATION_RANGES[activation]), np.int8)
    return ChannelBounds._make(
        np.full(tensor.shape[3], int(limit) - qparams.zero_point) for limit in limits
    )
