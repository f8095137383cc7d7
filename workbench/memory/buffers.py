"""Buffers with live ranges, and the interference graph and lower bound that follow from them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from workbench.utils.int_math import round_up


class Buffer(NamedTuple):
    """`size` bytes that are live during the time steps `start <= step < end`."""

    start: int
    end: int
    size: int


class BufferAllocation(NamedTuple):
    offsets: list[int]  # one per buffer
    size: int

    @classmethod
    def from_offsets(cls, buffers: Sequence[Buffer], offsets: list[int]) -> BufferAllocation:
        ends = (offset + buffer.size for buffer, offset in zip(buffers, offsets, strict=True))
        return cls(offsets, max(ends, default=0))


def align_size(size: int, alignment: int = 16) -> int:
    return round_up(size, alignment)


def compute_peak_bytes(buffers: Sequence[Buffer]) -> int:
    """Return the maximum number of live bytes, which is a lower bound for any allocation."""
    changes = [(b.start, b.size) for b in buffers] + [(b.end, -b.size) for b in buffers]
    return max(accumulate(change for _, change in sorted(changes)), default=0)


def build_interference_graph(
    buffers: Sequence[Buffer], max_pairs: float = float("inf")
) -> list[list[int]] | None:
    """List, for each buffer, the others that are live with it; None above `max_pairs` pairs."""
    neighbors: list[list[int]] = [[] for _ in buffers]
    live: list[int] = []
    pair_count = 0
    for index in sorted(range(len(buffers)), key=lambda i: buffers[i].start):
        step = buffers[index].start
        live = [other for other in live if buffers[other].end > step]
        pair_count += len(live)
        if pair_count > max_pairs:
            return None
        neighbors[index] += live
        for other in live:
            neighbors[other].append(index)
        live.append(index)
    return neighbors


def find_lowest_offset(forbidden: list[tuple[int, int]]) -> int:
    """Return the smallest offset >= 0 that is in none of the open intervals in `forbidden`."""
    offset = 0
    for low, high in sorted(forbidden):
        if low >= offset:
            break
        if high > offset:
            offset = high
    return offset
