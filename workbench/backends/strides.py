"""Strides of dense arrays, and of the loops that visit several arrays together."""

import math
from typing import NamedTuple

from workbench.core.graph import Node
from workbench.graph import Shape


class ReductionSizes(NamedTuple):
    """The element counts before, along and after the reduced axis."""

    outer: int
    length: int
    inner: int


def get_reduction_sizes(node: Node) -> ReductionSizes:
    source, axis = node.inputs[0], node.attributes["axis"]
    assert source is not None
    shape = source.shape
    return ReductionSizes(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))


def compute_row_major_strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def merge_axes(axes: list[Shape]) -> list[Shape]:
    """Drop axes of size 1 and merge contiguous ones. An axis is its size, then each stride."""
    merged: list[Shape] = []
    for size, *strides in (axis for axis in axes if axis[0] > 1):
        is_contiguous = merged and merged[-1][1:] == tuple(size * stride for stride in strides)
        merged.append((size * merged.pop()[0] if is_contiguous else size, *strides))
    return merged
