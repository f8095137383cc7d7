"""Strided views of buffers. Data movement ops change only a view, until a kernel reads it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from workbench.graph import Shape

# The (size, stride) of nested loops that visit a value's elements in row-major order.
Dims = tuple[tuple[int, int], ...]


@dataclass(eq=False)
class ArenaBlock:
    """An arena buffer of `size` bytes."""

    size: int
    offset: int = 0


class StridedView(NamedTuple):
    base: ArenaBlock | np.ndarray  # an array is a contiguous constant
    dtype: np.dtype
    dims: Dims
    start: int = 0  # in elements

    @property
    def is_dense(self) -> bool:
        return len(self.dims) <= 1 and all(stride == 1 for _, stride in self.dims)


def merge_dims(dims: Iterable[tuple[int, int]]) -> Dims:
    """Return the fewest dimensions that visit the same elements in the same order as `dims`."""
    result: list[tuple[int, int]] = []
    for size, stride in dims:
        if result and result[-1][1] == size * stride:
            result[-1] = (result[-1][0] * size, stride)
        elif size > 1:
            result.append((size, stride))
    return tuple(dim for dim in result if dim[0] > 1)


def make_dense_dims(size: int) -> Dims:
    return ((size, 1),) if size > 1 else ()


def make_dense_view(element_count: int, dtype: np.dtype) -> StridedView:
    """Return a view of a new arena block."""
    block = ArenaBlock(element_count * dtype.itemsize)
    return StridedView(block, dtype, make_dense_dims(element_count))


def compute_span(dims: Dims, indices: range) -> range | None:
    """Return offsets that include those of the elements `indices`, or None if a stride is < 0."""
    if any(stride < 0 for _, stride in dims):
        return None
    (_, stride), *inner = dims or [(1, 0)]
    count, extent = math.prod(n for n, _ in inner), sum((n - 1) * step for n, step in inner)
    return range(indices.start // count * stride, (indices.stop - 1) // count * stride + extent + 1)


def get_innermost_dim(dims: Dims) -> tuple[int, int]:
    return dims[-1] if dims else (1, 0)


def split_dims_by_axis(dims: Dims, shape: Shape) -> list[Dims] | None:
    """Return the dimensions of each axis of `shape`, or None if an axis would split a stride."""
    remaining_dims = list(dims)
    axes: list[Dims] = []
    for remaining_size in reversed(shape):
        axis_dims: Dims = ()
        while remaining_size > 1:
            size, stride = remaining_dims.pop()
            if remaining_size % size:
                if size % remaining_size:
                    return None
                remaining_dims.append((size // remaining_size, stride * remaining_size))
                size = remaining_size
            axis_dims = ((size, stride), *axis_dims)
            remaining_size //= size
        axes.append(axis_dims)
    return axes[::-1]


def join_axes(axes: Iterable[Dims]) -> Dims:
    return merge_dims(dim for axis in axes for dim in axis)


def slice_axes(
    axes: Sequence[Dims], start: Shape, size: Shape, step: Shape
) -> tuple[Dims, int] | None:
    """Return a slice's dimensions and offset, or None if it cuts an axis of several dimensions."""
    result, offset = [], 0
    for axis, first, count, axis_step in zip(axes, start, size, step, strict=True):
        if len(axis) <= 1:
            stride = get_innermost_dim(axis)[1]
            axis, offset = ((count, stride * axis_step),), offset + first * stride
        elif (first, count, axis_step) != (0, math.prod(length for length, _ in axis), 1):
            return None
        result.append(axis)
    return join_axes(result), offset
