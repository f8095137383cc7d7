"""From a RAM budget to a plan."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Literal

from workbench.backends.cascades.allocator import SegmentAllocation, SegmentAllocator
from workbench.backends.cascades.budget import allocate_for_budget, check_budget, list_capacities
from workbench.backends.cascades.search import Segment, SegmentSearch
from workbench.backends.cortex_m.kernel import ALIGNMENT, Kernel
from workbench.backends.cortex_m.layers import Layer
from workbench.backends.cortex_m.ops.builder import InstructionSet
from workbench.backends.cortex_m.plan import LayerGraph, Plan
from workbench.backends.cortex_m.scheduling.emission import count_fixed_bytes, emit_plan
from workbench.backends.cortex_m.scheduling.graph import ScheduleGraph
from workbench.backends.cortex_m.scheduling.segments import KernelModel

_MAX_SLOWDOWN = 1.18  # of ram="min", over the fastest plan's estimate
_MAX_REPAIRS = 6  # for one capacity
_LIMIT_STEP = 1.01  # between the footprints that ram="min" compares


def create_plan(
    graph: LayerGraph,
    list_kernels: Callable[[Layer], list[Kernel]],
    instruction_set: InstructionSet,
    ram: int | Literal["min"],
) -> Plan:
    """Schedule `graph`, allocate its arena, and generate its calls.

    Args:
        list_kernels: Returns the kernels that can compute a layer, at least one.
        ram: The most bytes of arena, within which the estimated instructions are minimized.
            "min" minimizes their product with the arena's size, for at most 18% more instructions.

    Raises:
        BudgetError: No plan fits in `ram` bytes.
    """
    model = KernelModel(ScheduleGraph(graph), list_kernels, instruction_set)
    planner = _Planner(model)
    allocation = planner.compact if ram == "min" else planner.allocate_within(ram)
    return emit_plan(model, allocation, graph.state)


class _Planner:
    def __init__(self, model: KernelModel) -> None:
        self._model = model
        self._allocator = SegmentAllocator(model.graph, model)
        self._fixed_bytes = count_fixed_bytes(model.graph)
        # A cascade saves memory, never time, so no cascades are searched for.
        self._fastest_segments = model.create_search(uses_cascades=False).find_segments()

    def allocate_within(self, ram: int) -> SegmentAllocation:
        budget = ram - self._fixed_bytes
        if _compute_footprint(self._fastest_segments) <= budget and self._fastest.size <= budget:
            return self._fastest
        check_budget(ram, self._smallest.size + self._fixed_bytes, "RAM", "ram")
        found = self._try_capacity(budget - budget % ALIGNMENT)
        fitting = [x for x in (found, self.compact, self._smallest) if x and x.size <= budget]
        return min(fitting, key=lambda allocation: (allocation.cost, allocation.size))

    @cached_property
    def compact(self) -> SegmentAllocation:
        """The allocation for `ram="min"`."""
        search, max_cost = self._search, _sum_costs(self._fastest_segments) * _MAX_SLOWDOWN
        max_bytes = _compute_footprint(self._fastest_segments)
        limits = range(search.min_footprint, max_bytes, ALIGNMENT)
        index = bisect_left(
            limits, True, key=lambda x: _sum_costs(search.find_segments(x)) <= max_cost
        )
        min_bytes = search.min_footprint + index * ALIGNMENT
        candidates, limit = [self._fastest_segments], float(min_bytes)
        while limit < min(max_bytes, min_bytes * _MAX_SLOWDOWN):
            candidates.append(search.find_segments(limit))
            limit *= _LIMIT_STEP
        best = min(candidates, key=lambda x: _compute_footprint(x) * _sum_costs(x))
        unrepaired = self._allocate_tightly(best)
        for capacity in _list_repair_capacities(_compute_footprint(best), unrepaired.size):
            allocation = self._allocate_repaired(capacity)
            if allocation and allocation.cost <= max_cost:
                return allocation
        return min(self._fastest, unrepaired, key=lambda allocation: allocation.size)

    @cached_property
    def _search(self) -> SegmentSearch:
        return self._model.create_search(uses_cascades=True)

    @cached_property
    def _fastest(self) -> SegmentAllocation:
        return self._allocate_tightly(self._fastest_segments)

    @cached_property
    def _smallest(self) -> SegmentAllocation:
        for capacity in _list_repair_capacities(self._search.min_footprint, self.compact.size):
            if allocation := self._try_capacity(capacity):
                return allocation
        return self.compact

    def _try_capacity(self, capacity: int) -> SegmentAllocation | None:
        allocation = self._allocate_repaired(capacity)
        return allocation or allocate_for_budget(self._search, self._allocator, capacity)

    def _allocate_tightly(self, segments: list[Segment]) -> SegmentAllocation:
        disjoint = self._allocator.allocate_disjoint(segments)
        for capacity in list_capacities(_compute_footprint(segments)):
            if capacity >= disjoint.size:
                break
            if allocation := self._allocator.allocate_within(segments, capacity):
                return allocation
        return disjoint

    def _allocate_repaired(self, capacity: int) -> SegmentAllocation | None:
        """Allocate the fastest segments within `capacity`, replacing those that fragment it."""
        excluded: set[Segment] = set()
        segments = self._search.find_segments(capacity)
        for _ in range(_MAX_REPAIRS if segments else 0):
            result = self._allocator.search_offsets(segments, capacity)
            if isinstance(result, SegmentAllocation):
                return result
            # The segment that failed, or the one that left its input at an unsuitable offset.
            suspects = segments[max(result - 1, 0) : result + 1]
            for replaced in (suspects, suspects[1:], suspects[:1]):
                if replaced and (
                    segments := self._search.find_segments(
                        capacity, excluded=excluded.union(replaced)
                    )
                ):
                    excluded.update(replaced)
                    break
            else:
                break
        return None


def _list_repair_capacities(footprint: int, known_size: int) -> list[int]:
    """Return capacities below `known_size`, sparsely, since each takes several searches."""
    return [capacity for capacity in list_capacities(footprint)[::2] if capacity < known_size]


def _compute_footprint(segments: Sequence[Segment]) -> int:
    return max((segment.footprint for segment in segments), default=0)


def _sum_costs(segments: Sequence[Segment]) -> float:
    return sum(segment.cost for segment in segments)
