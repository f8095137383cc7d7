"""Tensor allocation: offsets in one arena for buffers with known live ranges."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Sequence

from workbench.memory.buffers import (
    Buffer,
    BufferAllocation,
    align_size,
    build_interference_graph,
    compute_peak_bytes,
    find_lowest_offset,
)
from workbench.memory.skyline import search_allocations

__all__ = ["Buffer", "BufferAllocation", "allocate_buffers", "allocate_first_fit"]

# First fit is tried only if the interference graph has at most a base number of edges plus a
# number per buffer, which keeps it linear.
_MAX_PAIRS_PER_BUFFER = 24
_MAX_BASE_PAIRS = 20_000


def allocate_buffers(
    buffers: Sequence[Buffer], alignment: int = 16, effort: float = 1
) -> BufferAllocation:
    """Return offsets at which no two live buffers overlap. The result is deterministic.

    `effort=0` takes near-linear time. A higher `effort` adds a search of proportional length, a
    few seconds at most for 1, which ends as soon as it reaches the lower bound.
    """
    nonempty = [i for i, buffer in enumerate(buffers) if buffer.size and buffer.start < buffer.end]
    problem = [buffers[i]._replace(size=align_size(buffers[i].size, alignment)) for i in nonempty]
    lower_bound = compute_peak_bytes(problem)
    best = None
    for offsets in _generate_candidates(problem, lower_bound, effort):
        allocation = BufferAllocation.from_offsets(problem, offsets)
        if best is None or allocation.size < best.size:
            best = allocation
        if best.size == lower_bound:
            break
    assert best is not None
    offsets_by_index = dict(zip(nonempty, best.offsets, strict=True))
    return BufferAllocation([offsets_by_index.get(i, 0) for i in range(len(buffers))], best.size)


def _generate_candidates(
    buffers: list[Buffer], lower_bound: int, effort: float
) -> Iterator[list[int]]:
    yield _allocate_in_time_order(buffers, lower_bound)
    yield _allocate_in_time_order([Buffer(-b.end, -b.start, b.size) for b in buffers], lower_bound)
    neighbors = build_interference_graph(
        buffers, max_pairs=_MAX_BASE_PAIRS + _MAX_PAIRS_PER_BUFFER * len(buffers)
    )
    if neighbors is not None:
        neighbor_bytes = [sum(buffers[other].size for other in others) for others in neighbors]
        for weights in (
            [b.size for b in buffers],
            [b.size * (b.end - b.start) for b in buffers],
            [b.size + others for b, others in zip(buffers, neighbor_bytes, strict=True)],
        ):
            order = sorted(range(len(buffers)), key=weights.__getitem__, reverse=True)
            yield allocate_first_fit(buffers, neighbors, order, [-1] * len(buffers))
    yield from search_allocations(buffers, lower_bound, effort)


def allocate_first_fit(
    buffers: Sequence[Buffer], neighbors: list[list[int]], order: Iterable[int], offsets: list[int]
) -> list[int]:
    """Give each buffer in `order` the lowest free offset. -1 in `offsets` is unallocated."""
    sizes = [buffer.size for buffer in buffers]
    for index in order:
        size = sizes[index]
        offsets[index] = find_lowest_offset(
            [
                (offsets[o] - size, offsets[o] + sizes[o])
                for o in neighbors[index]
                if offsets[o] >= 0
            ]
        )
    return offsets


def _allocate_in_time_order(buffers: list[Buffer], capacity: int) -> list[int]:
    """Allocate in time order from a heap of `capacity` bytes, which grows if nothing fits."""
    heap = _BestFitHeap(capacity)
    offsets = [0] * len(buffers)
    frees = [(b.end, 0, 0, 0, i) for i, b in enumerate(buffers)]
    allocations = [(b.start, 1, -b.end, -b.size, i) for i, b in enumerate(buffers)]
    for _, is_allocation, _, _, index in sorted(frees + allocations):
        if is_allocation:
            offsets[index] = heap.allocate(buffers[index])
        else:
            heap.free(offsets[index], offsets[index] + buffers[index].size)
    return offsets


class _BestFitHeap:
    """Best fit. A buffer abuts the neighbour that is freed later, which limits fragmentation."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._gaps: list[tuple[int, int]] = []  # (size, start), sorted
        self._gap_ends: dict[int, int] = {}
        self._gap_starts: dict[int, int] = {}
        self._free_step_below: dict[int, int] = {}  # by the address at which a buffer ends
        self._free_step_above: dict[int, int] = {}  # by the address at which a buffer starts
        self._add_gap(0, capacity)

    def allocate(self, buffer: Buffer) -> int:
        index = bisect_left(self._gaps, (buffer.size, 0))
        if index == len(self._gaps):
            start = self._gap_starts.get(self._capacity, self._capacity)
            self._remove_gap(start)
            end = self._capacity = start + buffer.size
        else:
            start = self._gaps[index][1]
            end = self._remove_gap(start)
        is_top_aligned = self._free_step_above.get(end, math.inf) > self._free_step_below.get(
            start, math.inf
        )
        offset = end - buffer.size if is_top_aligned else start
        self._add_gap(start, offset)
        self._add_gap(offset + buffer.size, end)
        self._free_step_above[offset] = self._free_step_below[offset + buffer.size] = buffer.end
        return offset

    def free(self, start: int, end: int) -> None:
        del self._free_step_above[start], self._free_step_below[end]
        start = self._gap_starts.get(start, start)
        self._remove_gap(start)
        self._add_gap(start, self._remove_gap(end))

    def _add_gap(self, start: int, end: int) -> None:
        if start < end:
            insort(self._gaps, (end - start, start))
            self._gap_ends[start], self._gap_starts[end] = end, start

    def _remove_gap(self, start: int) -> int:
        """Remove the gap at `start`, if there is one, and return its end."""
        end = self._gap_ends.pop(start, start)
        if end > start:
            del self._gap_starts[end], self._gaps[bisect_left(self._gaps, (end - start, start))]
        return end
