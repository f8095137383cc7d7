"""The scheduler: from an SRAM budget to segments and their SRAM allocation.

`Scheduler` uses only the cascades that it is given. `AutoScheduler` chooses cascades and then
delegates to a `Scheduler`, so a schedule's options and cascades always reproduce that schedule.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from workbench.backends.cascades.allocator import SegmentAllocator
from workbench.backends.cascades.budget import allocate_for_budget, check_budget, list_capacities
from workbench.backends.cascades.graph import ALIGNMENT
from workbench.backends.cascades.search import SegmentSearch
from workbench.backends.npu.cascade import AXES, Cascade
from workbench.backends.npu.codegen import count_sram_bytes, generate_code
from workbench.backends.npu.estimator import CycleEstimator
from workbench.backends.npu.scheduler_graph import get_anchor_op
from workbench.backends.npu.segments import create_search
from workbench.backends.npu.sram_allocator import (
    SramAllocation,
    WeightBufferModel,
    relocate_weights,
)

_ESTIMATE_ERROR = 1.15  # the factor within which the search may misjudge which schedule is faster
_ARENA_FRACTIONS = (0.75, 0.5, 0.25, 0.1, 0.03)  # of the way from the smallest to the fastest
_FRONTIER_BUDGET_COUNT = 10  # at most, in geometric steps; each one takes a code generation


class BaseScheduler(ABC):
    @abstractmethod
    def schedule_fastest(self) -> SramAllocation: ...

    @abstractmethod
    def schedule_smallest(self) -> SramAllocation: ...

    @abstractmethod
    def schedule_within(self, budget: int) -> SramAllocation:
        """Return the fastest allocation found in `budget` bytes, or raise `BudgetError`."""

    def iterate_frontier(self) -> Iterator[SramAllocation]:
        """Yield allocations from fastest to smallest; `schedule_within` reproduces each."""
        budget = count_sram_bytes(self.schedule_fastest())
        min_bytes = count_sram_bytes(self.schedule_smallest())
        ratio = min(
            (max(min_bytes, budget / 32) / max(budget, 1)) ** (1 / _FRONTIER_BUDGET_COUNT), 0.95
        )
        while budget > min_bytes:
            allocation = self.schedule_within(budget)
            if (sram := count_sram_bytes(allocation)) == budget:
                yield allocation
            budget = int(budget * ratio) if sram == budget else sram
        yield self.schedule_within(min_bytes)


class Scheduler(BaseScheduler):
    _cascade_note = " with these cascades"

    def __init__(
        self,
        estimator: CycleEstimator,
        allocator: SegmentAllocator,
        cascades: Sequence[Cascade] | None,
    ) -> None:
        self.estimator, self._allocator, self._cascades = estimator, allocator, cascades

    @cached_property
    def _search(self) -> SegmentSearch:
        return create_search(self.estimator, self._cascades)

    def schedule_fastest(self) -> SramAllocation:
        return self._fastest

    def schedule_smallest(self) -> SramAllocation:
        return self._smallest

    @cached_property
    def _fastest(self) -> SramAllocation:
        # A cascade saves memory, never time, so no cascades are searched for.
        search = create_search(self.estimator, []) if self._cascades is None else self._search
        allocation = self._allocator.allocate_disjoint(search.find_segments(), prefetch=True)
        return SramAllocation(self.estimator, *allocation)

    @cached_property
    def _smallest(self) -> SramAllocation:
        min_bytes = self._search.min_footprint
        for capacity in list_capacities(min_bytes):
            if allocation := self._try_budget(capacity):
                return allocation
        segments = self._search.find_segments(min_bytes, minimize_memory=True)
        fallback = SramAllocation(self.estimator, *self._allocator.allocate_disjoint(segments))
        return min(self._fastest, fallback, key=lambda allocation: allocation.sram)

    def schedule_within(self, budget: int) -> SramAllocation:
        return self._try_budget(budget) or self._require_budget(budget)

    def _require_budget(self, budget: int) -> SramAllocation:
        check_budget(budget, self.schedule_smallest().sram, f"SRAM{self._cascade_note}", "sram")
        return self.schedule_smallest()

    def _try_budget(self, budget: int) -> SramAllocation | None:
        if budget >= self._fastest.sram:
            return self._fastest
        if allocation := allocate_for_budget(self._search, self._allocator, budget):
            return relocate_weights(self.estimator, allocation, budget - budget % ALIGNMENT)
        return None


class AutoScheduler(Scheduler):
    _cascade_note = ""

    def __init__(self, estimator: CycleEstimator, allocator: SegmentAllocator) -> None:
        super().__init__(estimator, allocator, None)

    def schedule_smallest(self) -> SramAllocation:
        return self._min_sram_scheduler.schedule_smallest()

    def schedule_within(self, budget: int) -> SramAllocation:
        if budget >= self._fastest.sram:
            return self._fastest
        smallest = self._require_budget(budget)
        initial = self._try_budget(budget)
        pinned = self._fix_cascades(initial)._try_budget(budget) if initial else None
        extended = self._min_sram_scheduler.schedule_within(budget)
        if pinned is None or _estimate_cycles(extended) <= _estimate_cycles(pinned):
            return extended
        return pinned if _select_fastest([pinned, smallest]) is pinned else extended

    @cached_property
    def _min_sram_scheduler(self) -> Scheduler:
        return self._fix_cascades(self._smallest)

    def _fix_cascades(self, allocation: SramAllocation) -> Scheduler:
        return Scheduler(self.estimator, self._allocator, list_cascades(allocation))


class SpillingScheduler(BaseScheduler):
    """For an SRAM that only caches an arena in DRAM: the largest feature maps stay in the arena."""

    def __init__(self, estimator: CycleEstimator, cascades: Sequence[Cascade] | None) -> None:
        self._estimator, self._cascades = estimator, cascades
        self._schedulers: dict[float, Scheduler] = {}

    def schedule_fastest(self) -> SramAllocation:
        return self._get_scheduler(math.inf).schedule_fastest()

    def schedule_smallest(self) -> SramAllocation:
        return self._get_scheduler(0).schedule_smallest()

    def schedule_within(self, budget: int) -> SramAllocation:
        sizes = (item.allocated_bytes for item in self._estimator.graph.feature_maps.values())
        thresholds = {1 << (size - 1).bit_length() for size in sizes if size <= budget}
        # The candidates spill the least that fits with cascades, and the least that fits without.
        cascaded = None
        for scheduler in map(self._get_scheduler, [math.inf, *sorted(thresholds)[::-1], 0]):
            if budget >= scheduler.schedule_fastest().sram:
                return _select_fastest([cascaded, scheduler.schedule_fastest()])
            if not cascaded and budget >= scheduler.schedule_smallest().sram:
                cascaded = scheduler.schedule_within(budget)
        return cascaded or self._get_scheduler(0).schedule_within(budget)

    def _get_scheduler(self, max_bytes: float) -> Scheduler:
        """Return the scheduler that spills every feature map of more than `max_bytes`."""
        if max_bytes not in self._schedulers:
            estimator = self._estimator.replace_graph(self._estimator.graph.spill(max_bytes))
            self._schedulers[max_bytes] = _create_sram_scheduler(estimator, self._cascades)
        return self._schedulers[max_bytes]


class SramOnlyScheduler(BaseScheduler):
    """For an SRAM that holds the constants too. A smaller arena takes a longer command stream."""

    def __init__(self, arena_scheduler: Scheduler) -> None:
        self._arena_scheduler = arena_scheduler

    def schedule_fastest(self) -> SramAllocation:
        return self._arena_scheduler.schedule_fastest()

    def schedule_smallest(self) -> SramAllocation:
        return min(self._candidates, key=self._candidates.__getitem__)

    def schedule_within(self, budget: int) -> SramAllocation:
        if budget >= count_sram_bytes(self.schedule_fastest()):
            return self.schedule_fastest()
        check_budget(budget, min(self._candidates.values()), "SRAM with its constants", "sram")
        fitting = (item for item, total in self._candidates.items() if total <= budget)
        return min(fitting, key=lambda item: generate_code(item).cycles)

    @cached_property
    def _candidates(self) -> dict[SramAllocation, int]:
        """Allocations and their total bytes. The total can be least at any arena size."""
        scheduler = self._arena_scheduler
        fastest, smallest = scheduler.schedule_fastest(), scheduler.schedule_smallest()
        # Denser near the smallest arena, where the command stream grows fastest.
        budgets = (smallest.sram + (fastest.sram - smallest.sram) * f for f in _ARENA_FRACTIONS)
        between = (scheduler.schedule_within(int(budget)) for budget in budgets)
        return {item: count_sram_bytes(item) for item in (fastest, *between, smallest)}


def _estimate_cycles(allocation: SramAllocation) -> float:
    return sum(segment.cost for segment in allocation.segments)


def _select_fastest(allocations: Iterable[SramAllocation | None]) -> SramAllocation:
    """Generate code only for those that the search's estimates cannot tell apart."""
    estimates = {item: _estimate_cycles(item) for item in allocations if item}
    limit = min(estimates.values()) * _ESTIMATE_ERROR
    first, *others = (item for item, cycles in estimates.items() if cycles <= limit)
    return min(first, *others, key=lambda item: generate_code(item).cycles) if others else first


def create_scheduler(
    estimator: CycleEstimator, cascades: Sequence[Cascade] | None
) -> BaseScheduler:
    if estimator.machine.memory_mode.has_separate_fast_scratch:
        return SpillingScheduler(estimator, cascades)
    scheduler = _create_sram_scheduler(estimator, cascades)
    has_constants = estimator.machine.memory_mode.constants == "sram"
    return SramOnlyScheduler(scheduler) if has_constants else scheduler


def _create_sram_scheduler(
    estimator: CycleEstimator, cascades: Sequence[Cascade] | None
) -> Scheduler:
    allocator = SegmentAllocator(estimator.graph, WeightBufferModel(estimator))
    if cascades is None:
        return AutoScheduler(estimator, allocator)
    return Scheduler(estimator, allocator, cascades)


def list_cascades(allocation: SramAllocation) -> list[Cascade]:
    steps, names = allocation.estimator.graph.steps, {axis: name for name, axis in AXES.items()}
    cascades = []
    for segment in (segment for segment in allocation.segments if segment.axis):
        groups = {g for step in steps[segment.first : segment.last + 1] for g in step.groups}
        ops = (get_anchor_op(group).index for group in groups)
        cascades.append(Cascade(ops, names[segment.axis], segment.stripe))
    return cascades
