"""Activations, normalizations and other arithmetic, decomposed into core ops."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from workbench.core import ops
from workbench.core.compose.shapes import cast, normalize_axis, reduce_axes, reshape, slice_axes
from workbench.core.dtypes import FLOATS
from workbench.core.graph import Operand
from workbench.core.op_definition import composite, require
from workbench.core.shape_checks import check_rank


def linear(x: Operand, weight: Operand, bias: Operand | None = None, **zero_points: int) -> Operand:
    """Multiply the rows of `x` by weight [OC,C] as a 1×1 convolution, giving [rows,1,1,OC]."""
    check_rank(weight, 2, "weight")
    channels, depth = weight.shape
    require(depth and x.size % depth == 0, f"the input does not divide into rows of {depth}.")
    rows = reshape(x, (x.size // depth, 1, 1, depth))
    return ops.conv2d(rows, reshape(weight, (channels, 1, 1, depth)), bias, **zero_points)


def mean(x: Operand, axes: Iterable[int], keepdims: bool = True) -> Operand:
    reduced_axes = {normalize_axis(axis, x.ndim) for axis in axes}
    count = math.prod(x.shape[axis] for axis in reduced_axes)
    return ops.div(reduce_axes(ops.reduce_sum, x, reduced_axes, keepdims), count)


def standardize(x: Operand, axes: Iterable[int], epsilon: float) -> list[Operand]:
    """Return `(x - mean) / sqrt(variance + epsilon)`, the mean, and the reciprocal of that root."""
    axes = list(axes)
    average = mean(x, axes)
    deviations = ops.sub(x, average)
    scale = ops.rsqrt(ops.add(mean(ops.mul(deviations, deviations), axes), float(epsilon)))
    return [ops.mul(deviations, scale), average, scale]


def softmax(x: Operand, axis: int = -1) -> Operand:
    exponentials = ops.exp(ops.sub(x, ops.reduce_max(x, axis=axis)))
    return ops.div(exponentials, ops.reduce_sum(exponentials, axis=axis))


def log_softmax(x: Operand, axis: int = -1) -> Operand:
    shifted = ops.sub(x, ops.reduce_max(x, axis=axis))
    return ops.sub(shifted, ops.log(ops.reduce_sum(ops.exp(shifted), axis=axis)))


def gelu(x: Operand, approximate: bool = False) -> Operand:
    if approximate:
        cubic = ops.mul(x, ops.add(ops.mul(ops.mul(x, x), 0.044715), 1))
        gate = ops.tanh(ops.mul(cubic, math.sqrt(2 / math.pi)))
    else:
        gate = ops.erf(ops.mul(x, math.sqrt(0.5)))
    return ops.mul(ops.mul(x, 0.5), ops.add(gate, 1))


@composite
def leaky_relu(x: Operand, slope: Operand | float) -> Operand:
    return ops.select(ops.greater(0, x), ops.mul(x, slope), x)


def elu(x: Operand, alpha: float = 1.0) -> Operand:
    return ops.select(ops.greater(0, x), ops.mul(ops.sub(ops.exp(x), 1), float(alpha)), x)


def hard_swish(x: Operand) -> Operand:
    return ops.mul(x, ops.clamp(ops.add(ops.mul(x, 1 / 6), 0.5), min_val=0, max_val=1))


def sign(x: Operand) -> Operand:
    """Return -1, 0 or 1 for each element. NaN stays NaN."""
    positive = ops.select(ops.greater(x, 0), 1, x)
    return positive if x.dtype.kind == "u" else ops.select(ops.greater(0, x), -1, positive)


def not_equal(a: Operand, b: Operand | float) -> Operand:
    return ops.logical_not(ops.equal(a, b))


def _is_rounded_up(remainder: Operand, divisor: Operand) -> Operand:
    """Return where truncating division rounded up: `remainder` and `divisor` differ in sign."""
    signs_differ = ops.logical_xor(ops.greater(0, remainder), ops.greater(0, divisor))
    return ops.logical_and(signs_differ, not_equal(remainder, 0))


@composite
def floor_mod(a: Operand, b: Operand) -> Operand:
    """Return the remainder of `a / b` with the sign of `b`."""
    remainder = ops.fmod(a, b)
    return ops.select(_is_rounded_up(remainder, b), ops.add(remainder, b), remainder)


def floor_div(a: Operand, b: Operand) -> Operand:
    if a.dtype in FLOATS:
        return ops.floor(ops.div(a, b))
    return ops.sub(ops.intdiv(a, b), cast(_is_rounded_up(ops.fmod(a, b), b), a.dtype))


@composite
def cast_toward_zero(x: Operand, dtype: Any) -> Operand:
    """Cast as in C: float to integer truncates."""
    if x.dtype in FLOATS and np.dtype(dtype).kind in "iu":
        x = ops.select(ops.greater(0, x), ops.ceil(x), ops.floor(x))
    return cast(x, dtype)


def cumsum(x: Operand, axis: int, exclusive: bool = False, reverse: bool = False) -> Operand:
    axis = normalize_axis(axis, x.ndim)
    if reverse:
        forward = cumsum(ops.reverse(x, axis=axis), axis, exclusive)
        return ops.reverse(forward, axis=axis)
    if exclusive:
        padding = [(int(i == axis), 0) for i in range(x.ndim)]
        x = slice_axes(ops.pad(x, padding=padding), {axis: slice(-1)})
    return ops.cumsum(x, axis=axis)


def window_sum(x: Operand, axis: int, before: int, after: int) -> Operand:
    """Sum each element with its neighbours along `axis`, for local response normalization."""
    axis = normalize_axis(axis, x.ndim)
    size = x.shape[axis]
    before, after = min(before, size), min(after, size)
    padded = ops.pad(x, padding=[(before, after) if i == axis else (0, 0) for i in range(x.ndim)])
    total = slice_axes(padded, {axis: slice(size)})
    for start in range(1, before + after + 1):
        total = ops.add(total, slice_axes(padded, {axis: slice(start, start + size)}))
    return total
