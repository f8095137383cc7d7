"""Gathers and scatters. An out-of-range index is an error, and never aliases another row."""

import math

import numpy as np

from workbench.core import ops
from workbench.core.compose.shapes import (
    cast,
    gather_along_axis,
    move_axis,
    normalize_axis,
    reshape,
    slice_axes,
)
from workbench.core.dtypes import BOOL, FLOATS, INT32, INT64, INTEGERS
from workbench.core.graph import Operand
from workbench.core.op_definition import composite, require
from workbench.core.shape_checks import check_dtype
from workbench.errors import InvalidModelError


def _as_indices(indices: Operand) -> Operand:
    check_dtype(indices.dtype, INTEGERS, "indices")
    return indices if indices.dtype == INT32 else cast(indices, INT64)


def normalize_indices(indices: Operand, size: int | np.ndarray) -> Operand:
    """Add `size` to the negative `indices`, which count from the end of their axis."""
    indices = _as_indices(indices)
    sizes = np.asarray(size, indices.dtype)
    sizes = sizes.reshape((1,) * (indices.ndim - sizes.ndim) + sizes.shape)
    return ops.select(ops.greater(0, indices), ops.add(indices, sizes), indices)


def take(x: Operand, indices: Operand, axis: int, batch_dims: int = 0) -> Operand:
    """Apply `np.take` separately for each index of the first `batch_dims` axes of both operands."""
    axis = normalize_axis(axis, x.ndim)
    shares_batch = 0 <= batch_dims <= axis and x.shape[:batch_dims] == indices.shape[:batch_dims]
    require(shares_batch, f"the input and indices do not share {batch_dims} batch dimensions.")
    return gather_along_axis(x, _as_indices(indices), axis, batch_dims)


def take_along_axis(x: Operand, indices: Operand, axis: int) -> Operand:
    """Apply `np.take_along_axis`. Along the other axes, `indices` may be shorter than `x`."""
    axis = normalize_axis(axis, x.ndim)
    if x.ndim != indices.ndim:
        raise InvalidModelError(f"input and indices differ in rank: {x.ndim} and {indices.ndim}.")
    x = slice_axes(x, {i: slice(size) for i, size in enumerate(indices.shape) if i != axis})
    last = x.ndim - 1
    gathered = take(move_axis(x, axis, last), move_axis(indices, axis, last), last, last)
    return move_axis(gathered, last, axis)


def flatten_indices(indices: Operand, sizes: tuple[int, ...]) -> Operand:
    """Convert coordinates on the last axis to row-major indices, or to -1 if out of range."""
    last = indices.ndim - 1
    indices = cast(_as_indices(indices), INT64)
    strides = [math.prod(sizes[i + 1 :]) for i in range(len(sizes))]
    stride_array, size_array = (
        np.array(v, INT64).reshape(*[1] * last, len(sizes)) for v in (strides, sizes)
    )
    in_range = ops.logical_and(ops.greater_equal(indices, 0), ops.greater(size_array, indices))
    flat = ops.reduce_sum(ops.mul(indices, stride_array), axis=last)
    return reshape(ops.select(ops.reduce_all(in_range, axis=last), flat, -1), indices.shape[:-1])


def _get_first_unindexed_axis(x: Operand, indices: Operand, batch_dims: int) -> int:
    """Return the first axis of `x` that the coordinates in `indices` do not index."""
    if not 0 <= batch_dims < indices.ndim:
        raise InvalidModelError(
            f"indices of rank {indices.ndim} have no coordinate axis after batch_dims={batch_dims}."
        )
    end = batch_dims + indices.shape[-1]
    require(end <= x.ndim, f"indices have more coordinates than the input's {x.ndim} axes.")
    return end


def gather_nd(x: Operand, indices: Operand, batch_dims: int = 0) -> Operand:
    """Return the elements or blocks of `x` at the coordinates on the last axis of `indices`."""
    end = _get_first_unindexed_axis(x, indices, batch_dims)
    sizes = x.shape[batch_dims:end]
    rows = reshape(x, (*x.shape[:batch_dims], math.prod(sizes), *x.shape[end:]))
    return take(rows, flatten_indices(indices, sizes), batch_dims, batch_dims)


@composite
def scatter_nd(x: Operand, indices: Operand, updates: Operand) -> Operand:
    """Replace the blocks that `gather_nd` would read with `updates`. The last write wins."""
    end = _get_first_unindexed_axis(x, indices, 0)
    expected = (*indices.shape[:-1], *x.shape[end:])
    require(updates.shape == expected, f"updates must have the shape {expected}.")
    k, w, c = map(math.prod, (x.shape[:end], indices.shape[:-1], x.shape[end:]))
    rows = reshape(flatten_indices(indices, x.shape[:end]), (1, w))
    written = ops.scatter(reshape(x, (1, k, c)), rows, reshape(updates, (1, w, c)))
    return reshape(written, x.shape)


def _reverse_sort_order(x: Operand) -> Operand:
    """Map `x` to values that sort in reverse. Negation would overflow for the minimum integer."""
    if x.dtype == BOOL:
        return ops.logical_not(x)
    return ops.negate(x) if x.dtype in FLOATS else ops.bitwise_not(x)


@composite
def argmin(x: Operand, axis: int) -> Operand:
    return ops.argmax(_reverse_sort_order(x), axis=axis)


def top_k(x: Operand, k: int, axis: int = -1, largest: bool = True) -> list[Operand]:
    """Return the top `k` elements along `axis` and their int32 indices. Ties keep their order."""
    axis = normalize_axis(axis, x.ndim)
    indices = ops.argsort(x, axis=axis, descending=largest, count=k)
    return [take_along_axis(x, indices, axis), indices]
