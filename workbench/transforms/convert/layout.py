"""Layouts: the order in which a tensor stores the elements of a term.

A reshape or a transpose only changes the layout, so it costs no op until a consumer needs another
order.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from workbench.graph import Shape

MAX_PORTABLE_RANK = 4  # of Vela, and of several CMSIS-NN kernels
_CACHE_SIZE = 4096


class Digit(NamedTuple):
    """One digit of a mixed-radix index along `axis`: `index // step % size`."""

    axis: int
    size: int
    step: int = 1


def compute_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True, eq=False)
class Layout:
    """The `digits` of a logical `shape` in storage order, from the outermost.

    An axis has several digits after a channel shuffle, or a flatten of a transposed tensor. An axis
    of size 1 has one digit, which says where the axis would grow. Compare layouts by `runs`. They
    hash by identity, and the frequent methods are memoized, because unrolled loops repeat them.
    """

    shape: Shape
    digits: tuple[Digit, ...]

    @staticmethod
    @lru_cache(_CACHE_SIZE)
    def create(shape: Shape, order: Shape | None = None) -> Layout:
        """Return the layout that stores the axes in `order`, by default row-major."""
        axes = range(len(shape)) if order is None else order
        return Layout(shape, tuple(Digit(axis, shape[axis]) for axis in axes))

    @cached_property
    def runs(self) -> tuple[tuple[int, int], ...]:
        """The size and row-major stride of each maximal run of digits. Equal runs, equal bytes."""
        strides, runs = compute_strides(self.shape), list[tuple[int, int]]()
        for axis, size, step in self.digits:
            stride = step * strides[axis]
            if size > 1:
                is_continued = runs and runs[-1][1] == size * stride
                runs.append((size * runs.pop()[0] if is_continued else size, stride))
        return tuple(runs)

    @property
    def stored_shape(self) -> Shape:
        """The shape with one dimension for adjacent digits of an axis."""
        groups = groupby(self.digits, lambda digit: digit.axis)
        return tuple(math.prod(digit.size for digit in group) for _, group in groups)

    def transpose(self, perms: Sequence[int]) -> Layout:
        digits = tuple(Digit(perms.index(axis), size, step) for axis, size, step in self.digits)
        return Layout(tuple(self.shape[axis] for axis in perms), digits)

    def untranspose(self, perms: Sequence[int]) -> Layout:
        return self.transpose([perms.index(axis) for axis in range(len(perms))])

    def reshape(self, shape: Shape) -> Layout | None:
        """Return the same storage for another `shape`, or None if a digit would be cut unevenly."""
        return _reshape_runs(self.runs, shape)

    def merge_digits(self, axes: Collection[int]) -> Layout:
        """Store each of `axes` in order, at the position of its innermost digit."""
        if len(self.digits) == len(self.shape):
            return self
        last_positions = {digit.axis: position for position, digit in enumerate(self.digits)}
        digits = tuple(
            Digit(digit.axis, self.shape[digit.axis]) if digit.axis in axes else digit
            for position, digit in enumerate(self.digits)
            if digit.axis not in axes or position == last_positions[digit.axis]
        )
        return Layout(self.shape, digits)

    @lru_cache(_CACHE_SIZE)  # noqa: B019 - layouts are small
    def resize(self, shape: Shape) -> Layout:
        """Return the same order of axes for a `shape` of the same rank."""
        if shape == self.shape:
            return self
        changed = [axis for axis, size in enumerate(shape) if size != self.shape[axis]]
        digits = self.merge_digits(changed).digits
        return Layout(
            shape, tuple(Digit(d.axis, shape[d.axis]) if d.axis in changed else d for d in digits)
        )

    def move_innermost(self, axis: int) -> Layout:
        return Layout(self.shape, tuple(sorted(self.digits, key=lambda digit: digit.axis == axis)))

    def keep_channel_order(self) -> Layout:
        """Return the row-major layout, except for the order of the last axis's digits."""
        last = len(self.shape) - 1
        channel_digits = tuple(digit for digit in self.digits if digit.axis == last)
        return Layout(self.shape, Layout.create(self.shape[:-1]).digits + channel_digits)

    def get_index_order(self, axis: int) -> np.ndarray | None:
        """Return the indices along `axis` in storage order, or None if they are ascending."""
        digits = tuple(digit._replace(axis=0) for digit in self.digits if digit.axis == axis)
        vector = Layout((self.shape[axis],), digits)
        return vector.store(np.arange(self.shape[axis])) if len(vector.runs) > 1 else None

    def store(self, array: np.ndarray) -> np.ndarray:
        """Return the elements of `array`, which has the logical shape, as a stored vector."""
        logical = sorted(self.runs, key=lambda run: -run[1])
        perms = [logical.index(run) for run in self.runs]
        return array.reshape([size for size, _ in logical]).transpose(perms).reshape(-1)

    def load(self, array: np.ndarray) -> np.ndarray:
        """Invert `store`. `array` may have any shape."""
        perms = sorted(range(len(self.runs)), key=lambda index: -self.runs[index][1])
        return array.reshape([size for size, _ in self.runs]).transpose(perms).reshape(self.shape)


@lru_cache(_CACHE_SIZE)
def _reshape_runs(runs: tuple[tuple[int, int], ...], shape: Shape) -> Layout | None:
    digits, strides = [], compute_strides(shape)
    for run_size, run_stride in runs:
        for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
            ends = run_size * run_stride, size * stride
            low, high = max(run_stride, stride), min(ends)
            if low < high:
                if high % low or low % min(run_stride, stride) or max(ends) % high:
                    return None
                digits.append(Digit(axis, high // low, low // stride))
    for axis in reversed(range(len(shape))):
        if shape[axis] == 1:  # leading axes go first, and any other outside its successor
            successors = (i for i, digit in enumerate(digits) if digit.axis == axis + 1)
            position = 0 if math.prod(shape[:axis]) == 1 else next(successors, len(digits))
            digits.insert(position, Digit(axis, 1))
    return Layout(shape, tuple(digits))


def find_permutation(source: Layout, target: Layout) -> tuple[Shape, Shape] | None:
    """Return the shape and `perms` of least rank that transpose `source` to `target`, if any."""
    bounds = sorted({stride for _, stride in source.runs + target.runs} | {math.prod(source.shape)})
    if any(high % low for low, high in pairwise(bounds)):
        return None
    factors = tuple(high // low for low, high in pairwise(bounds))[::-1]
    source_order, target_order = (
        [digit.axis for digit in refined.digits]
        for layout in (source, target)
        if (refined := layout.reshape(factors))
    )
    groups: list[list[int]] = []
    for axis in source_order:
        if groups and target_order.index(axis) == target_order.index(groups[-1][-1]) + 1:
            groups[-1].append(axis)
        else:
            groups.append([axis])
    perms = sorted(range(len(groups)), key=lambda index: target_order.index(groups[index][0]))
    return tuple(math.prod(factors[axis] for axis in group) for group in groups), tuple(perms)


def partition_dims(shape: Shape, sizes: Sequence[int]) -> list[list[int]] | None:
    """Return the consecutive dimensions of `shape`, except 1s, whose product is each of `sizes`."""
    dims = [dim for dim, size in enumerate(shape) if size > 1]
    groups: list[list[int]] = []
    for size in sizes:
        groups.append([])
        while dims and math.prod(shape[dim] for dim in groups[-1]) < size:
            groups[-1].append(dims.pop(0))
        if math.prod(shape[dim] for dim in groups[-1]) != size:
            return None
    return groups


class _Column(NamedTuple):
    """One stored dimension: its size in each of an op's tensors, and its axis if the op has it."""

    sizes: Shape
    axis: int | None


@lru_cache(_CACHE_SIZE)
def choose_stored_shapes(
    layout: Layout,
    shapes: tuple[Shape, ...],
    axes: tuple[int, ...],
    current_shapes: tuple[Shape | None, ...],
) -> tuple[tuple[Shape, ...], dict[int, int]]:
    """Choose the shapes of an op's tensors, so that as few as possible need a RESHAPE.

    Args:
        layout: The layout of all the tensors, each resized to its own shape.
        shapes: The logical shape of each tensor. Outside `axes`, a size is that of `layout` or 1.
        axes: The axes along which the op works. Each has one digit, and gets one dimension.
        current_shapes: The stored shape of each tensor that exists already in this layout.

    Returns:
        The stored shape of each tensor, and the dimension of each of `axes`.
    """
    natural = []
    for axis, digits in groupby(layout.digits, lambda digit: digit.axis):
        size = math.prod(digit.size for digit in digits)
        sizes = tuple(size if s[axis] == layout.shape[axis] else s[axis] for s in shapes)
        natural.append(_Column(sizes, axis if axis in axes else None))
    merged = _merge_columns(natural)
    candidates = [natural] * (len(natural) <= MAX_PORTABLE_RANK)
    for index, shape in enumerate(current_shapes):
        if shape is not None and len(shape) <= MAX_PORTABLE_RANK:
            candidates += filter(None, [_split_columns(merged, index, shape)])

    def count_reshapes(columns: list[_Column]) -> int:
        return sum(
            shape not in (None, tuple(column.sizes[index] for column in columns))
            for index, shape in enumerate(current_shapes)
        )

    best = min([*candidates, merged or [_Column((1,) * len(shapes), None)]], key=count_reshapes)
    stored_shapes = tuple(tuple(c.sizes[index] for c in best) for index in range(len(shapes)))
    return stored_shapes, {c.axis: dim for dim, c in enumerate(best) if c.axis is not None}


def _merge_columns(columns: list[_Column]) -> list[_Column]:
    """Merge adjacent dimensions along which the same tensors broadcast, and drop those of 1."""
    merged: list[_Column] = []
    for sizes, axis in columns:
        is_free = axis is None and merged and merged[-1].axis is None
        if is_free and [size == 1 for size in sizes] == [size == 1 for size in merged[-1].sizes]:
            sizes = tuple(a * b for a, b in zip(sizes, merged.pop().sizes, strict=True))
        if axis is not None or max(sizes) > 1:
            merged.append(_Column(sizes, axis))
    return merged


def _split_columns(merged: list[_Column], index: int, shape: Shape) -> list[_Column] | None:
    """Split `merged` so that tensor `index` has `shape`, or return None if that is impossible."""
    dims, columns = list(shape), []
    unit_column = _Column((1,) * len(merged[0].sizes), None) if merged else None
    for column in merged:
        remaining = column.sizes[index]
        if column.axis is not None or remaining == 1:
            while dims and dims[0] == 1 != remaining:
                columns.append(unit_column)
                dims.pop(0)
            if not dims or dims.pop(0) != remaining:
                return None
            columns.append(column)
            continue
        while remaining > 1:
            if not dims or remaining % (size := dims.pop(0)):
                return None
            remaining //= size
            columns.append(_Column(tuple(min(size, other) for other in column.sizes), None))
    return list(filter(None, columns + [unit_column] * len(dims)))
