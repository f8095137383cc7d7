"""Segmentation by dynamic programming: the lowest cost within a memory limit."""

import math
from bisect import bisect_right
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import NamedTuple


class Segment(NamedTuple):
    """One unstriped time step (`axis` 0), or a cascade of the steps `first` to `last`."""

    footprint: int  # live bytes while it runs, without fragmentation
    cost: float  # estimated time, in the backend's unit
    first: int
    last: int
    axis: int = 0
    stripe: int = 0
    variant: tuple[int, ...] = ()  # the backend's own choices, such as kernels or buffered weights


class SegmentSearch:
    """Partitions the time steps into segments.

    Args:
        segments_by_last_step: For each time step, the segments that can end at it.
    """

    def __init__(self, segments_by_last_step: Iterable[Iterable[Segment]]) -> None:
        # By last step and then by first step: segments with rising footprint and falling cost.
        self._choices = [_compute_pareto_frontiers(items) for items in segments_by_last_step]

    @cached_property
    def min_footprint(self) -> int:
        """The smallest peak footprint of any segmentation, in bytes."""
        peaks = [0.0]
        for choices in self._choices:
            options = (
                max(peaks[first], frontier[0].footprint) for first, frontier in choices.items()
            )
            peaks.append(min(options, default=math.inf))
        return int(peaks[-1])

    def find_segments(
        self,
        limit: float = math.inf,
        minimize_memory: bool = False,
        excluded: Collection[Segment] = (),
    ) -> list[Segment]:
        """Return the fastest segmentation with footprints up to `limit` bytes.

        It is empty if there is none without the `excluded` segments. With `minimize_memory`, the
        objective is the sum of the footprints over all steps instead of the cost.
        """
        totals, last_segments = [0.0], []
        for choices in self._choices:
            best, chosen = math.inf, None
            for first, frontier in choices.items():
                fitting_count = bisect_right(frontier, (limit, math.inf))
                while excluded and fitting_count and frontier[fitting_count - 1] in excluded:
                    fitting_count -= 1
                if fitting_count:
                    segment = frontier[0 if minimize_memory else fitting_count - 1]
                    step_count = segment.last + 1 - first
                    total = totals[first] + (
                        segment.footprint * step_count if minimize_memory else segment.cost
                    )
                    if total < best:
                        best, chosen = total, segment
            totals.append(best)
            last_segments.append(chosen)
        segments: list[Segment] = []
        end = len(last_segments) if totals[-1] < math.inf else 0
        while end:
            last_segment = last_segments[end - 1]
            assert last_segment is not None
            segments.append(last_segment)
            end = last_segment.first
        return segments[::-1]


def _compute_pareto_frontiers(segments: Iterable[Segment]) -> dict[int, list[Segment]]:
    frontiers: dict[int, list[Segment]] = {}
    for segment in sorted(segments):
        frontier = frontiers.setdefault(segment.first, [])
        if not frontier or segment.cost < frontier[-1].cost:
            frontier.append(segment)
    return frontiers
