"""Data movement ops, which copy elements unchanged. They accept any dtype."""

import math

import numpy as np

from workbench.core import window
from workbench.core.attributes import Ints, Number, OptionalInts, Pairs
from workbench.core.dtypes import ELEMENTS, INT32, INT64, is_representable
from workbench.core.graph import Operand, Spec
from workbench.core.op_definition import core_op, require
from workbench.core.shape_checks import (
    check_at_least,
    check_axis,
    check_dtype,
    check_rank,
    check_same_dtype,
    replace_dim,
)
from workbench.errors import InvalidModelError, UnpredictableError
from workbench.graph import Shape
from workbench.graph.tensor import format_shape


def _check_one_per_axis(input: Operand, **attributes: tuple) -> None:
    for name, values in attributes.items():
        if len(values) != input.ndim:
            raise InvalidModelError(
                f"{name} has {len(values)} entries, for an input of rank {input.ndim}."
            )


def _infer_concat_spec(*inputs: Operand, axis: int) -> Spec:
    require(inputs, "at least one input is required.")
    first = inputs[0]
    check_axis(first, axis)
    check_same_dtype(*inputs)
    common_shape = replace_dim(first.shape, axis, 0)
    for other in inputs:
        if other.ndim != first.ndim or replace_dim(other.shape, axis, 0) != common_shape:
            raise InvalidModelError(
                f"{format_shape(first.shape)} and {format_shape(other.shape)} "
                f"cannot be concatenated along axis {axis}."
            )
    return Spec(replace_dim(common_shape, axis, sum(x.shape[axis] for x in inputs)), first.dtype)


@core_op(_infer_concat_spec)
def concat(*inputs: np.ndarray, axis: int) -> np.ndarray:
    """Concatenate `inputs` along `axis`."""
    return np.concatenate(inputs, axis)


def _infer_pad_spec(input: Operand, *, padding: tuple[Shape, ...], value: float) -> Spec:
    _check_one_per_axis(input, padding=padding)
    check_at_least(0, padding=sum(padding, ()))
    check_dtype(input.dtype, ELEMENTS)
    if not is_representable(input.dtype, value):
        raise InvalidModelError(f"value={value} is not a value of {input.dtype}.")
    axes = zip(input.shape, padding, strict=True)
    return Spec(tuple(size + sum(sides) for size, sides in axes), input.dtype)


@core_op(_infer_pad_spec)
def pad(input: np.ndarray, *, padding: Pairs, value: Number = 0) -> np.ndarray:
    """Pad with the constant `value`. `padding` has (before, after) for each axis."""
    return window.pad_array(input, padding, value)


def _infer_reshape_spec(input: Operand, *, shape: Shape) -> Spec:
    check_at_least(0, shape=shape)
    if math.prod(shape) != input.size:
        raise InvalidModelError(
            f"{format_shape(input.shape)} and {format_shape(shape)} "
            "differ in their number of elements."
        )
    return Spec(shape, input.dtype)


@core_op(_infer_reshape_spec)
def reshape(input: np.ndarray, *, shape: Ints) -> np.ndarray:
    """Return the same elements, in row-major order, in `shape`."""
    return input.reshape(shape)


def _infer_reverse_spec(input: Operand, *, axis: int) -> Spec:
    check_axis(input, axis)
    return Spec(input.shape, input.dtype)


@core_op(_infer_reverse_spec)
def reverse(input: np.ndarray, *, axis: int) -> np.ndarray:
    """Reverse the order of the elements along `axis`."""
    return np.flip(input, axis)


def _infer_slice_spec(input: Operand, *, start: Shape, size: Shape, step: Shape | None) -> Spec:
    step = (1,) * input.ndim if step is None else step
    _check_one_per_axis(input, start=start, size=size, step=step)
    check_at_least(0, start=start, size=size)
    if not all(0 < abs(axis_step) < 2**31 for axis_step in step):
        raise InvalidModelError(f"step must be nonzero and below 2**31, got {step}.")
    for axis, length in enumerate(input.shape):
        first, last = start[axis], start[axis] + (size[axis] - 1) * step[axis]
        if not (first < length and 0 <= last < length if size[axis] else first <= length):
            raise InvalidModelError(
                f"start={start} and size={size} reach outside {format_shape(input.shape)}."
            )
    return Spec(size, input.dtype)


@core_op(_infer_slice_spec)
def slice_(input: np.ndarray, *, start: Ints, size: Ints, step: OptionalInts = None) -> np.ndarray:
    """Take `size` elements from `start` along each axis, `step` apart. A step may be negative."""
    open_slices = tuple(
        map(slice, start, [None] * input.ndim, step or [1] * input.ndim, strict=True)
    )
    return np.asarray(input[open_slices][tuple(map(slice, size))])


def _infer_tile_spec(input: Operand, *, multiples: Shape) -> Spec:
    _check_one_per_axis(input, multiples=multiples)
    check_at_least(0, multiples=multiples)
    return Spec(tuple(a * b for a, b in zip(input.shape, multiples, strict=True)), input.dtype)


@core_op(_infer_tile_spec)
def tile(input: np.ndarray, *, multiples: Ints) -> np.ndarray:
    """Repeat the input `multiples[axis]` times along each axis."""
    return np.tile(input, multiples)


def _infer_transpose_spec(input: Operand, *, perms: Shape) -> Spec:
    if sorted(perms) != list(range(input.ndim)):
        raise InvalidModelError(f"perms={perms} is not a permutation of {input.ndim} axes.")
    return Spec(tuple(input.shape[axis] for axis in perms), input.dtype)


@core_op(_infer_transpose_spec)
def transpose(input: np.ndarray, *, perms: Ints) -> np.ndarray:
    """Permute the axes: axis i of the result is axis `perms[i]` of the input."""
    return input.transpose(perms)


def _infer_gather_spec(values: Operand, indices: Operand) -> Spec:
    check_rank(values, 3, "values")
    check_rank(indices, 2, "indices")
    check_dtype(indices.dtype, (INT32, INT64), "indices")
    if values.shape[0] != indices.shape[0]:
        raise InvalidModelError(
            f"values and indices differ in batch size: {values.shape[0]} and {indices.shape[0]}."
        )
    return Spec((*indices.shape, values.shape[2]), values.dtype)


def _make_row_index(values: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bounds-check `indices`, and return the NumPy index that selects those rows of `values`."""
    is_out_of_range = (indices < 0) | (indices >= values.shape[1])
    if is_out_of_range.any():
        raise UnpredictableError(
            f"index {indices[is_out_of_range][0]} is out of range "
            f"for an axis of size {values.shape[1]}."
        )
    return np.arange(len(values))[:, None], indices


@core_op(_infer_gather_spec)
def gather(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the rows of values [N,K,C] at indices [N,W], as [N,W,C]."""
    return np.asarray(values[_make_row_index(values, indices)])


def _infer_scatter_spec(values: Operand, indices: Operand, input: Operand) -> Spec:
    expected_shape = _infer_gather_spec(values, indices).shape
    check_same_dtype(values, input)
    if input.shape != expected_shape:
        raise InvalidModelError(
            f"input has shape {format_shape(input.shape)}, not {format_shape(expected_shape)}."
        )
    return Spec(values.shape, values.dtype)


@core_op(_infer_scatter_spec)
def scatter(values: np.ndarray, indices: np.ndarray, input: np.ndarray) -> np.ndarray:
    """Return values [N,K,C] with the rows at indices [N,W] replaced by input [N,W,C].

    If an index is repeated, the last write wins.
    """
    result = values.copy()
    result[_make_row_index(values, indices)] = input
    return result
