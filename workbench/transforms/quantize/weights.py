"""The layout of weighted ops' operands, symmetric weight scales, and bias correction."""

from dataclasses import replace

import numpy as np

from workbench.formats.tflite.format_data import copy_without_encoding
from workbench.graph import Op, Quantization, Tensor
from workbench.transforms.quantize.op_constraints import WEIGHTED_OPS

# The fractions of a channel's largest weight at which int4 may clip it.
_INT4_CLIPPING_FRACTIONS = np.linspace(1, 0.4, 13)


def get_weighted_operands(op: Op) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the data, the weights and the bias of one of `WEIGHTED_OPS`."""
    layout = WEIGHTED_OPS[op.type]
    data, weights, bias = ([*op.inputs, None][index] for index in (layout.data, 1, layout.bias))
    assert data and weights
    return data, weights, bias


def to_channel_rows(op: Op, values: np.ndarray) -> np.ndarray:
    """Reshape `values`, which have the shape of the weights, to one row per output channel."""
    axis = WEIGHTED_OPS[op.type].axis
    return np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)


def get_input_channels(op: Op, channel_count: int) -> np.ndarray | None:
    """Return the input channel that each weight multiplies, for broadcasting against the weights.

    Returns:
        None if the weights do not line up with an input of `channel_count` channels.
    """
    shape = get_weighted_operands(op)[1].shape
    depth = shape[-1]
    if op.type == "CONV_2D" and channel_count % depth == 0:
        group_indices = np.arange(shape[0]) * (channel_count // depth) // shape[0]
        offsets = group_indices.reshape(-1, 1, 1, 1) * depth if channel_count > depth else 0
        return np.arange(depth) + offsets
    if depth % channel_count or (op.type == "CONV_2D"):
        return None
    if op.type == "DEPTHWISE_CONV_2D":
        return np.arange(depth) // (depth // channel_count)
    return np.arange(depth) % channel_count


def compute_weight_scales(rows: np.ndarray, bits: int) -> np.ndarray:
    """Return a scale for each row. For int4 it clips weights if that lowers the squared error."""
    limit = get_weight_limit(bits)
    scales = np.abs(rows).max(axis=1, initial=0) / np.float64(limit)
    if bits == 8:
        return scales
    candidates = np.outer(_INT4_CLIPPING_FRACTIONS, scales)
    errors = [compute_rounding_errors(rows, candidate, limit) for candidate in candidates]
    return candidates[np.argmin(errors, axis=0), np.arange(len(rows))]


def compute_rounding_errors(rows: np.ndarray, scales: np.ndarray, limit: int) -> np.ndarray:
    """Return the sum of squared errors of each row, if quantized to -`limit`..`limit`."""
    steps = rows / np.maximum(scales, 1e-30)[:, None].astype(np.float32)
    errors = steps - np.rint(steps).clip(-limit, limit)
    return np.einsum("ij,ij->i", errors, errors) * scales**2


def get_weight_limit(bits: int) -> int:
    return (1 << bits - 1) - 1


def quantize_constant(tensor: Tensor, quantization: Quantization, dtype: np.dtype) -> Tensor:
    with np.errstate(over="ignore"):  # a sentinel such as -FLT_MAX saturates
        data = quantization.quantize(np.asarray(tensor.data), dtype)
    return replace(copy_without_encoding(tensor), dtype=dtype, quantization=quantization, data=data)


def quantize_weights(weights: Tensor, quantization: Quantization, bits: int) -> Tensor:
    """Return float `weights` as symmetric integers of 8 or 4 `bits`."""
    result, limit = (
        quantize_constant(weights, quantization, np.dtype(np.int8)),
        get_weight_limit(bits),
    )
    data = np.asarray(result.data).clip(-limit, limit)
    return replace(result, data=data, bits=None if bits == 8 else bits)


def correct_bias(op: Op, quantized_weights: Tensor, input_means: np.ndarray) -> Tensor | None:
    """Return the float bias of `op`, less the mean output error that its rounded weights cause."""
    _, weights, bias = get_weighted_operands(op)
    channels = get_input_channels(op, input_means.size)
    if channels is None or not np.isfinite(input_means).all():
        return bias
    errors = quantized_weights.dequantize(np.asarray(quantized_weights.data)) - weights.data
    mean_errors = to_channel_rows(op, errors * input_means[channels]).sum(axis=1)
    if op.type == "TRANSPOSE_CONV":  # each output element meets one in every `stride` taps
        mean_errors /= op.attributes["stride_h"] * op.attributes["stride_w"]
    values = -mean_errors.astype(np.float32)
    if bias is None or not bias.size:
        return Tensor(
            weights.index, f"{weights.name}/bias", values.shape, values.dtype, data=values
        )
    return replace(bias, data=np.asarray(bias.data) + values.reshape(bias.shape))
