"""Verifies an allocation by comparing all live pairs. It shares no code with the allocators."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from workbench.memory.buffers import Buffer
from workbench.memory.liveness import UNWRITTEN, LiveRange
from workbench.memory.overlap_analysis import find_overlap_constraints

_MAX_BASE_PAIRS = 1_000


class Overlap(NamedTuple):
    """Two live ranges that intersect in both time and address."""

    first: LiveRange
    second: LiveRange
    is_in_place: bool  # an output over an input at its last use, safe for the reference kernels

    def __str__(self) -> str:
        return f"{self.first} and {self.second}"


def find_overlapping_pairs(
    buffers: Sequence[Buffer], offsets: Sequence[int]
) -> list[tuple[int, int]]:
    """Return the index pairs of the buffers that are live together and share bytes."""
    order = sorted(
        (i for i, b in enumerate(buffers) if b.size and b.start < b.end),
        key=lambda i: buffers[i].start,
    )
    first_steps = np.array([buffers[i].start for i in order])
    starts = np.array([offsets[i] for i in order])
    ends = starts + np.array([buffers[i].size for i in order])
    pairs = []
    for index, stop in enumerate(
        np.searchsorted(first_steps, [buffers[i].end for i in order]).tolist()
    ):
        later = slice(index + 1, stop)
        shared = (starts[later] < ends[index]) & (starts[index] < ends[later])
        pairs += [(order[index], order[index + 1 + k]) for k in shared.nonzero()[0].tolist()]
        if len(pairs) > _MAX_BASE_PAIRS + 10 * len(order):  # far more than a valid plan has
            break
    return pairs


def find_overlaps(live_ranges: Sequence[LiveRange], offsets: Sequence[int]) -> list[Overlap]:
    """Return the overlaps, unsafe ones first, except a custom op's own scratch and operands."""
    pairs = find_overlapping_pairs([Buffer(b.start, b.end, b.nbytes) for b in live_ranges], offsets)
    constraints = find_overlap_constraints(live_ranges) if pairs else {}
    results = []
    for first, second in pairs:
        if not _is_custom_op_overlap(live_ranges[first], live_ranges[second]):
            constraint = constraints.get((first, second))
            is_in_place = constraint is not None and constraint.is_satisfied(
                offsets[first] - offsets[second]
            )
            results.append(Overlap(live_ranges[first], live_ranges[second], is_in_place))
    return sorted(results, key=lambda overlap: overlap.is_in_place)


def _is_custom_op_overlap(first: LiveRange, second: LiveRange) -> bool:
    """Detect Vela's layout: its tensors lie inside a scratch tensor, which no op writes.

    Vela also gives each update of a variable a tensor of its own, at the variable's address.
    """
    op = second.producer
    if op and op.is_custom and all(t and t.is_variable for t in (first.tensor, second.tensor)):
        return True
    is_in_place = (
        op and op.is_custom and first.tensor in op.inputs and first.end <= second.start + 1
    )
    return first.start == UNWRITTEN or bool(is_in_place and second.tensor)
