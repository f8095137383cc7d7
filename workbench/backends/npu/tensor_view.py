"""Strided views of tensors: the operands of hardware operations, before they have addresses."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from workbench.backends.strides import merge_axes
from workbench.core.graph import Operand
from workbench.graph import Shape


class Box(NamedTuple):
    """The coordinates, in its tensor's NHWC shape, of a view's first element and of its steps."""

    origin: Shape
    steps: Shape  # 0 along an axis that is broadcast


class TensorView(NamedTuple):
    """Elements of `source`. `offset` and `strides` count bytes of the tensor in row-major order."""

    source: Operand
    dtype: np.dtype
    shape: Shape
    strides: Shape
    offset: int = 0
    zero_point: int = 0

    @classmethod
    def create_dense(cls, source: Operand, dtype: np.dtype, shape: Shape) -> Self:
        return cls(source, dtype, shape, compute_dense_strides(shape, dtype.itemsize))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        """Whether its elements are adjacent, in row-major order."""
        axes = zip(self.shape, self.strides, self.reshape(*self.shape).strides, strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in axes)

    def reshape(self, *shape: int) -> Self:
        """Return a dense view in another shape."""
        return self._replace(shape=shape, strides=compute_dense_strides(shape, self.dtype.itemsize))

    def slice(self, axis: int, start: int, count: int, step: int = 1) -> Self:
        source, dtype, shape, strides, offset, zero_point = self
        offset += start * strides[axis]
        if step != 1:
            strides = (*strides[:axis], strides[axis] * step, *strides[axis + 1 :])
        shape = (*shape[:axis], count, *shape[axis + 1 :])
        return type(self)(source, dtype, shape, strides, offset, zero_point)

    def transpose(self, axes: Sequence[int]) -> Self:
        return self._replace(
            shape=tuple(self.shape[axis] for axis in axes),
            strides=tuple(self.strides[axis] for axis in axes),
        )

    def broadcast(self, shape: Shape) -> Self:
        new_axis_count = len(shape) - len(self.shape)
        strides = (0 if size == 1 else s for size, s in zip(self.shape, self.strides, strict=True))
        return self._replace(shape=shape, strides=(*[0] * new_axis_count, *strides))

    def infer_source_shape(self) -> Shape:
        """Return the NHWC shape of `source`, or the reshape that this view's strides imply."""
        _, row_bytes, pixel_bytes, _ = self.strides
        sizes = self.source.nbytes, row_bytes, pixel_bytes, self.dtype.itemsize
        if self.find_box() or min(sizes) < 1 or any(a % b for a, b in pairwise(sizes)):
            return get_nhwc_shape(self.source.shape)
        return 1, *(a // b for a, b in pairwise(sizes))

    def find_box(self, source_shape: Shape | None = None) -> Box | None:
        """Return None unless each axis of this NHWC view runs along the same axis of `source`."""
        if self.dtype.itemsize != self.source.dtype.itemsize:
            return None
        return _find_box(source_shape or self.source.shape, self.dtype.itemsize, *self[2:5])


@lru_cache(maxsize=1 << 12)
def _find_box(
    source_shape: Shape, itemsize: int, shape: Shape, strides: Shape, offset: int
) -> Box | None:
    sizes = get_nhwc_shape(source_shape)
    dense_strides = compute_dense_strides(sizes, itemsize)
    origin, steps = [], []
    for size, dense_stride, count, stride in zip(sizes, dense_strides, shape, strides, strict=True):
        start, offset = divmod(offset, dense_stride)
        step, remainder = divmod(stride, dense_stride) if count > 1 else (1, 0)
        if remainder or step < 0 or start + (count - 1) * step >= size:
            return None
        origin.append(start)
        steps.append(step)
    return Box(tuple(origin), tuple(steps))


def compute_dense_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def get_nhwc_shape(shape: Shape) -> Shape:
    """Return `shape` with four axes: leading ones are added, or merged into the batch."""
    *outer, height, width, depth = (1, 1, 1, *shape)
    return math.prod(outer), height, width, depth


def split_into_nhwc(views: Sequence[TensorView], max_count: int) -> list[list[TensorView]] | None:
    """Split `views` of one shape, an output and its inputs, into views that the NPU addresses.

    Those have four axes, adjacent channels, and no negative stride except along the batch. Only a
    second input may be broadcast along the channels. Returns None past `max_count` batch items.
    """
    shape = views[0].shape
    axes = [(size, *(view.strides[axis] for view in views)) for axis, size in enumerate(shape)]
    itemsizes = tuple(view.dtype.itemsize for view in views)
    unit_axis = (1, *itemsizes)

    def is_adjacent(axis: Shape) -> bool:
        return axis[0] == 1 or axis[1:] in (itemsizes, (*itemsizes[:2], 0))

    is_forward = all(min(axis) >= 0 for axis in axes)
    if len(axes) <= 4 and is_forward and all(map(is_adjacent, axes[-1:])):
        loops, kept = [], [*[unit_axis] * (4 - len(axes)), *axes]
    else:
        loops = sorted(merge_axes(axes), reverse=True)
        depth = next(filter(is_adjacent, loops), unit_axis)
        plane = [axis for axis in loops if axis is not depth and min(axis) >= 0][:2]
        loops = [axis for axis in loops if axis is not depth and axis not in plane]
        plane.sort(key=lambda axis: -axis[1])
        kept = [
            loops.pop(0) if loops else unit_axis,
            *[unit_axis] * (2 - len(plane)),
            *plane,
            depth,
        ]
    counts = [axis[0] for axis in loops]
    is_one_column = kept[1][0] == kept[2][0] == 1  # its batch becomes the width of one operation
    if math.prod(counts) * (1 if is_one_column else kept[0][0]) > max_count:
        return None
    kept_shape, *kept_strides = zip(*kept, strict=True)
    return [
        [
            view._replace(
                shape=kept_shape,
                strides=kept_strides[position],
                offset=view.offset
                + sum(i * axis[position + 1] for i, axis in zip(index, loops, strict=True)),
            )
            for position, view in enumerate(views)
        ]
        for index in np.ndindex(*counts)
    ]
