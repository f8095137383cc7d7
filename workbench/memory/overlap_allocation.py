"""Tensor allocation in which an output may overlap, in place, an input at its last use."""

import heapq
import random
from collections.abc import Iterable, Sequence
from itertools import pairwise

from workbench.memory.buffers import (
    BufferAllocation,
    align_size,
    build_interference_graph,
    find_lowest_offset,
)
from workbench.memory.liveness import LiveRange
from workbench.memory.overlap_analysis import find_overlap_constraints
from workbench.memory.tensor_allocation import allocate_buffers

_MAX_PAIRS = 200_000
_MAX_PLACEMENTS = 400_000  # per unit of `effort`
_MAX_STALLED_MOVES = 60  # per buffer


def allocate_with_overlap(live_ranges: Sequence[LiveRange], effort: float) -> BufferAllocation:
    """Allocate for the reference kernels only. The result is no larger than without overlap."""
    buffers = [live_range.buffer for live_range in live_ranges]
    disjoint = allocate_buffers(buffers, effort=0)
    neighbors = build_interference_graph(buffers, _MAX_PAIRS)
    if not neighbors:
        return disjoint
    intervals = _compute_forbidden_intervals(live_ranges, neighbors)
    sizes = [buffer.size for buffer in buffers]
    # Outputs lie below inputs, so later buffers go first; concatenated ones go with their result.
    concat_steps = {
        tensor: live_range.start - 0.5
        for live_range in live_ranges
        if live_range.producer and live_range.producer.type == "CONCATENATION"
        for tensor in live_range.producer.operands
    }
    initial_orders: list[list[float]] = [
        [
            -concat_steps.get(live_range.tensor, live_range.start) if live_range.tensor else 1
            for live_range in live_ranges
        ],
        [-size for size in sizes],
        [*disjoint.offsets],
    ]
    searches = [_FirstFitSearch(sizes, neighbors, intervals, keys) for keys in initial_orders]
    for search in searches:
        search.optimize(int(effort * _MAX_PLACEMENTS / len(searches)))
    return min(
        [disjoint, *(search.best for search in searches)], key=lambda allocation: allocation.size
    )


_ForbiddenIntervals = list[list[tuple[int, int, int]]]


def _compute_forbidden_intervals(
    live_ranges: Sequence[LiveRange], neighbors: list[list[int]]
) -> _ForbiddenIntervals:
    """List, per live range, (other, low, high): `offset - other_offset` is not in (low, high)."""
    constraints = find_overlap_constraints(live_ranges)
    sizes = [live_range.buffer.size for live_range in live_ranges]
    intervals: _ForbiddenIntervals = [[] for _ in live_ranges]
    for first, others in enumerate(neighbors):
        for second in others:
            constraint = constraints.get((first, second))
            if constraint is None and (second < first or (second, first) in constraints):
                continue
            bounds = [
                -sizes[first],
                min(align_size(constraint.min_delta), sizes[second])
                if constraint
                else sizes[second],
            ]
            identity_delta = constraint.identity_delta if constraint else None
            if (
                identity_delta is not None
                and identity_delta % 16 == 0
                and bounds[0] < identity_delta < bounds[1]
            ):
                bounds.insert(1, identity_delta)
            for low, high in pairwise(bounds):
                intervals[first].append((second, low, high))
                intervals[second].append((first, -high, -low))
    return intervals


class _FirstFitSearch:
    """Local search over the order of first fit. A move reallocates only the buffers it affects."""

    def __init__(
        self,
        sizes: list[int],
        neighbors: list[list[int]],
        intervals: _ForbiddenIntervals,
        keys: list[float],
    ) -> None:
        self._sizes, self._neighbors, self._intervals = sizes, neighbors, intervals
        self._priorities = [0.0] * len(sizes)
        for priority, index in enumerate(sorted(range(len(sizes)), key=keys.__getitem__)):
            self._priorities[index] = priority
        self._offsets = [0] * len(sizes)
        self._placement_count = 0
        self._reallocate(range(len(sizes)))
        self.best = self._get_allocation()

    def _get_allocation(self) -> BufferAllocation:
        ends = (offset + size for offset, size in zip(self._offsets, self._sizes, strict=True))
        return BufferAllocation(list(self._offsets), max(ends))

    def _reallocate(self, dirty: Iterable[int]) -> dict[int, int]:
        """Reallocate `dirty` and all that depends on a moved buffer. Return the old offsets."""
        priorities, offsets = self._priorities, self._offsets
        queued = set(dirty)
        queue = sorted((priorities[index], index) for index in queued)
        old_offsets = {}
        while queue:
            priority, index = heapq.heappop(queue)
            offset = find_lowest_offset(
                [
                    (offsets[other] + low, offsets[other] + high)
                    for other, low, high in self._intervals[index]
                    if priorities[other] < priority
                ]
            )
            if offset != offsets[index]:
                old_offsets[index], offsets[index] = offsets[index], offset
                for other in self._neighbors[index]:
                    if priorities[other] > priority and other not in queued:
                        queued.add(other)
                        heapq.heappush(queue, (priorities[other], other))
        self._placement_count += len(queued)
        return old_offsets

    def optimize(self, max_placements: int) -> None:
        rng = random.Random(0)
        sizes, offsets, priorities = self._sizes, self._offsets, self._priorities
        min_size = max(sizes)
        stalled_moves, highest = 0, []
        while self._placement_count < max_placements and stalled_moves < _MAX_STALLED_MOVES * len(
            sizes
        ):
            if stalled_moves % 16 == 0:
                arena_size = self._get_allocation().size
                if arena_size < self.best.size:
                    self.best, stalled_moves = self._get_allocation(), 0
                highest = [
                    index
                    for index, size in enumerate(sizes)
                    if offsets[index] + size > 0.98 * arena_size
                ]
            stalled_moves += 1
            moved = rng.choice(highest)
            for _ in range(rng.randrange(4)):
                moved = rng.choice(self._neighbors[moved] or [moved])
            old_priority = priorities[moved]
            neighbor = rng.choice(self._neighbors[moved] or [moved])
            priorities[moved] = priorities[neighbor] + rng.uniform(-1, 1)
            old_offsets = self._reallocate([moved, *self._neighbors[moved]])
            penalty_delta = sum(
                _compute_penalty(offsets[index] + sizes[index], arena_size, min_size)
                - _compute_penalty(old_offset + sizes[index], arena_size, min_size)
                for index, old_offset in old_offsets.items()
            )
            if penalty_delta > 0:
                priorities[moved] = old_priority
                for index, old_offset in old_offsets.items():
                    offsets[index] = old_offset
        self.best = min(self.best, self._get_allocation(), key=lambda allocation: allocation.size)


def _compute_penalty(end: int, arena_size: int, min_size: int) -> float:
    """Return a penalty that rises steeply as `end` nears `arena_size`."""
    return (max(end, min_size) / arena_size) ** 16
