"""From a memory budget to allocated segments. Allocations fragment, so several are tried."""

from collections.abc import Iterator

from workbench.backends.cascades.allocator import SegmentAllocation, SegmentAllocator
from workbench.backends.cascades.graph import ALIGNMENT
from workbench.backends.cascades.search import Segment, SegmentSearch
from workbench.errors import BudgetError
from workbench.utils.int_math import round_up
from workbench.utils.messages import format_option

# The fractions of a budget that are tried in turn as headroom for fragmentation.
_HEADROOM_FRACTIONS = (0, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32)


def list_capacities(footprint: int) -> list[int]:
    """Return the capacities to try for segments of a peak `footprint`, in ascending order."""
    capacities = (round(footprint * (1 + headroom)) for headroom in _HEADROOM_FRACTIONS)
    return sorted({round_up(capacity, ALIGNMENT) for capacity in capacities})


def allocate_for_budget(
    search: SegmentSearch, allocator: SegmentAllocator, budget: int
) -> SegmentAllocation | None:
    """Return the fastest segments that could be allocated in `budget` bytes, or None."""
    budget -= budget % ALIGNMENT
    previous = None
    for segments in _iterate_segmentations(search, budget):
        if segments == previous:
            continue
        previous = segments
        for capacity in sorted({max((s.footprint for s in segments), default=budget), budget}):
            if allocation := allocator.allocate_within(segments, capacity):
                return allocation
        if (allocation := allocator.allocate_disjoint(segments)).size <= budget:
            return allocation
    return None


def check_budget(budget: int, min_bytes: int, memory_name: str, keyword: str) -> None:
    """Raise `BudgetError` if `budget`, the value of the option `keyword`, is below `min_bytes`."""
    if budget < min_bytes:
        raise BudgetError(
            f"This model needs at least {min_bytes:,} bytes of {memory_name}, "
            f"not {budget:,}. Pass {format_option(keyword, min_bytes)} or "
            f"{format_option(keyword, 'min')}.",
            needed=min_bytes,
        )


def _iterate_segmentations(search: SegmentSearch, budget: int) -> Iterator[list[Segment]]:
    if budget >= search.min_footprint:
        limits = (max(budget * (1 - item), search.min_footprint) for item in _HEADROOM_FRACTIONS)
        yield from map(search.find_segments, dict.fromkeys(limits))
        yield search.find_segments(search.min_footprint, minimize_memory=True)
