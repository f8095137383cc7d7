"""Convolution ops, on channels-last inputs."""

import math
from typing import Any

import numpy as np

from workbench.core import window
from workbench.core.accumulation import (
    finalize_sums,
    infer_accumulator_dtype,
    make_mac_counter,
    prepare_factors,
)
from workbench.core.attributes import Pair, Quad, Sextet, Triple
from workbench.core.dtypes import FLOAT32
from workbench.core.graph import Node, Operand, Spec
from workbench.core.op_definition import check_size, core_op
from workbench.core.shape_checks import check_at_least, check_rank
from workbench.errors import InvalidModelError
from workbench.graph import Shape
from workbench.graph.tensor import format_shape
from workbench.utils.int_math import ceil_div

_MAX_PATCH_ELEMENTS = 1 << 20  # size limit of the im2col buffer


def _infer_output_spec(
    input: Operand,
    weight: Operand,
    bias: Operand | None,
    sizes: Shape,
    channels: int,
    input_zp: int,
    weight_zp: int,
) -> Spec:
    dtype = infer_accumulator_dtype(input, weight, input_zp=input_zp, weight_zp=weight_zp)
    if bias is not None:
        if bias.shape not in ((channels,), (1,)):
            raise InvalidModelError(
                f"bias has shape {format_shape(bias.shape)}, for {channels} output channels."
            )
        if bias.dtype != dtype:
            raise InvalidModelError(f"bias must be {dtype}, not {bias.dtype}.")
    return Spec((input.shape[0], *sizes, channels), dtype)


def _check_operands(input: Operand, weight: Operand, rank: int, axis: int, groups: int = 1) -> None:
    check_rank(input, rank)
    check_rank(weight, rank, "weight")
    if input.shape[-1] != weight.shape[axis] * groups:
        raise InvalidModelError(
            f"input has {input.shape[-1]} channels, but weight takes {weight.shape[axis] * groups}."
        )


def _infer_conv_spec(
    input: Operand,
    weight: Operand,
    bias: Operand | None,
    *,
    pad: Shape,
    stride: Shape,
    dilation: Shape,
    groups: int = 1,
    **zero_points: int,
) -> Spec:
    if groups < 1:
        raise InvalidModelError(f"groups must be at least 1, got {groups}.")
    _check_operands(input, weight, len(stride) + 2, -1, groups)
    if weight.shape[0] % groups:
        raise InvalidModelError(
            f"{weight.shape[0]} output channels are not divisible by groups={groups}."
        )
    sizes = window.compute_output_sizes(input.shape, weight.shape[1:-1], stride, dilation, pad)
    return _infer_output_spec(input, weight, bias, sizes, weight.shape[0], **zero_points)


def _infer_depthwise_spec(
    input: Operand,
    weight: Operand,
    bias: Operand | None,
    *,
    pad: Shape,
    stride: Shape,
    dilation: Shape,
    **zero_points: int,
) -> Spec:
    _check_operands(input, weight, 4, 2)
    sizes = window.compute_output_sizes(input.shape, weight.shape[:2], stride, dilation, pad)
    channels = weight.shape[2] * weight.shape[3]
    return _infer_output_spec(input, weight, bias, sizes, channels, **zero_points)


def _compute_uncropped_sizes(input: Operand, weight: Operand, stride: Shape) -> Shape:
    """Return the height and width of a transposed convolution's result before `out_pad`."""
    return tuple(
        window.compute_input_extent(input.shape[axis], stride[axis - 1], weight.shape[axis])
        for axis in (1, 2)
    )


def _infer_transpose_conv_spec(
    input: Operand,
    weight: Operand,
    bias: Operand | None,
    *,
    out_pad: Shape,
    stride: Shape,
    **zero_points: int,
) -> Spec:
    _check_operands(input, weight, 4, 3)
    check_at_least(1, stride=stride, kernel=weight.shape[1:3], input=input.shape[1:3])
    if max(stride) >= 2**31:
        raise InvalidModelError(f"stride must be below 2**31, got {stride}.")
    height, width = _compute_uncropped_sizes(input, weight, stride)
    top, bottom, left, right = out_pad
    sizes = (height + top + bottom, width + left + right)
    if min(sizes) < 0:
        raise InvalidModelError(f"out_pad={out_pad} crops more than the {height}×{width} result.")
    uncropped = (height + abs(top) + abs(bottom), width + abs(left) + abs(right))
    check_size((input.shape[0], *uncropped, weight.shape[0]), FLOAT32, "the uncropped result")
    return _infer_output_spec(input, weight, bias, sizes, weight.shape[0], **zero_points)


def _convolve(
    input: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    geometry: tuple[Shape, Shape, Shape],
    input_zp: int,
    weight_zp: int,
    groups: int = 1,
) -> np.ndarray:
    """Convolve by im2col and matmul. `geometry` is (stride, dilation, pad)."""
    channels, term_count = weight.shape[0], math.prod(weight.shape[1:])
    x, w = prepare_factors(input, input_zp, weight, weight_zp, term_count)
    columns = w.reshape(groups, channels // groups, term_count).transpose(0, 2, 1)
    channel_axis = input.ndim - 1

    def multiply_patches(patches: np.ndarray) -> np.ndarray:
        positions = patches.shape[:channel_axis]
        if patches.size > _MAX_PATCH_ELEMENTS and max(positions) > 1:
            axis = next(axis for axis, size in enumerate(positions) if size > 1)
            chunk_count = min(positions[axis], ceil_div(patches.size, _MAX_PATCH_ELEMENTS))
            chunks = np.array_split(patches, chunk_count, axis)
            return np.concatenate([multiply_patches(chunk) for chunk in chunks], axis)
        grouped = patches.reshape(*patches.shape[:-1], groups, weight.shape[-1])
        rows = np.moveaxis(grouped, -2, 0).reshape(groups, math.prod(positions), term_count)
        return (rows @ columns).transpose(1, 0, 2).reshape(*positions, channels)

    sums = multiply_patches(window.make_window_view(x, weight.shape[1:-1], *geometry))
    return finalize_sums(sums, input, weight, bias)


def _count_transpose_conv_macs(node: Node) -> int:
    inputs: Any = node.inputs
    return int(inputs[0].size * math.prod(inputs[1].shape[:3]))


@core_op(_infer_conv_spec, make_mac_counter(1, slice(1, None)))
def conv2d(
    input: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    pad: Quad = (0, 0, 0, 0),
    stride: Pair = (1, 1),
    dilation: Pair = (1, 1),
    input_zp: int = 0,
    weight_zp: int = 0,
    groups: int = 1,
) -> np.ndarray:
    """Convolve a channels-last input in two dimensions.

    Args:
        input: [N,H,W,C].
        weight: [OC,KH,KW,C/groups].
        bias: [OC] or [1], in the accumulator dtype.
        pad: (top, bottom, left, right).
        stride: (height, width).
        dilation: (height, width).
        input_zp: Zero point to subtract from an integer `input`.
        weight_zp: Zero point to subtract from an integer `weight`.
        groups: Number of channel groups that are convolved separately.

    Returns:
        [N,OH,OW,OC]: int32 for 8-bit operands, int64 for int16, otherwise the dtype of `input`.
    """
    return _convolve(input, weight, bias, (stride, dilation, pad), input_zp, weight_zp, groups)


@core_op(_infer_conv_spec, make_mac_counter(1, slice(1, None)))
def conv3d(
    input: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    pad: Sextet = (0, 0, 0, 0, 0, 0),
    stride: Triple = (1, 1, 1),
    dilation: Triple = (1, 1, 1),
    input_zp: int = 0,
    weight_zp: int = 0,
) -> np.ndarray:
    """Convolve input [N,D,H,W,C] with weight [OC,KD,KH,KW,C]. Otherwise as `conv2d`."""
    return _convolve(input, weight, bias, (stride, dilation, pad), input_zp, weight_zp)


@core_op(_infer_depthwise_spec, make_mac_counter(1, slice(2)))
def depthwise_conv2d(
    input: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    pad: Quad = (0, 0, 0, 0),
    stride: Pair = (1, 1),
    dilation: Pair = (1, 1),
    input_zp: int = 0,
    weight_zp: int = 0,
) -> np.ndarray:
    """Convolve each channel of input [N,H,W,C] with its M filters in weight [KH,KW,C,M]."""
    height, width, channels, multiplier = weight.shape
    x, w = prepare_factors(input, input_zp, weight, weight_zp, height * width)
    if multiplier != 1:
        x = np.repeat(x, multiplier, axis=3)
    patches = window.make_window_view(x, (height, width), stride, dilation, pad)
    filters = w.reshape(height, width, channels * multiplier)
    return finalize_sums(np.einsum("nyxijc,ijc->nyxc", patches, filters), input, weight, bias)


@core_op(_infer_transpose_conv_spec, _count_transpose_conv_macs)
def transpose_conv2d(
    input: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    out_pad: Quad = (0, 0, 0, 0),
    stride: Pair = (1, 1),
    input_zp: int = 0,
    weight_zp: int = 0,
) -> np.ndarray:
    """Apply a transposed convolution to input [N,H,W,C], with weight [OC,KH,KW,C].

    input[y, x] × weight[:, ky, kx] is added at row `y × stride[0] + ky + out_pad[0]`, and likewise
    for columns. `out_pad` is (top, bottom, left, right); a negative entry crops.
    """
    x, w = prepare_factors(input, input_zp, weight, weight_zp, math.prod(weight.shape[1:]))
    batch, height, width, depth = input.shape
    channels = weight.shape[0]
    rows = x.reshape(batch * height * width, depth)
    sums = np.zeros((batch, *_compute_uncropped_sizes(input, weight, stride), channels), x.dtype)
    for ky, kx in np.ndindex(weight.shape[1:3]):
        target = sums[:, ky :: stride[0], kx :: stride[1]][:, :height, :width]
        target += (rows @ w[:, ky, kx].T).reshape(target.shape)
    padding, crop = ([max(sign * side, 0) for side in out_pad] for sign in (1, -1))
    sums = window.pad_array(sums, [(0, 0), padding[:2], padding[2:], (0, 0)])
    sums = sums[:, crop[0] : sums.shape[1] - crop[1], crop[2] : sums.shape[2] - crop[3]]
    return finalize_sums(sums, input, weight, bias)
