"""Runs full tensor allocation on the best tiling plans, to measure their exact arena totals."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from workbench.graph import Network, Op, Tensor
from workbench.memory.liveness import LivenessAnalysis
from workbench.memory.overlap_allocation import allocate_with_overlap
from workbench.memory.plan import Plan, plan_memory
from workbench.memory.tensor_allocation import allocate_buffers
from workbench.memory.tflm.offline_plan import embed_offline_plan
from workbench.targets.target import Target
from workbench.transforms.shrink.apply_tiling import apply_tilings
from workbench.transforms.shrink.costs import CostModel, InstructionEstimator, get_persistent_bytes
from workbench.transforms.shrink.search import TilingPlan, TilingSearch

# How many tiling plans are allocated in each round, and with what allocator effort.
_SHORTLIST_SIZE, _SHORTLIST_EFFORT = 10, 0.04
_FINALIST_COUNT, _FINALIST_EFFORT = 2, 0.5


class ShrinkCandidate(NamedTuple):
    source: Network  # the network to which `tiling_plan` refers
    tiling_plan: TilingPlan
    plan: Plan  # of the rewritten network
    tensor_map: dict[int, Tensor]  # the rewritten network's tensors, by index in `source`
    overhead: float  # see `InstructionEstimator.estimate_overhead`


class CandidateSelector:
    """Finds rewrites of `source`, which may be a pruned or reordered copy of the original.

    Attributes:
        untiled: `source` with only an offline plan.
    """

    def __init__(
        self,
        source: Network,
        target: Target | None,
        instructions: InstructionEstimator,
        allow_overlap: bool,
    ) -> None:
        self._source, self._target = source, target
        unplanned = plan_memory(apply_tilings(source, ())[0], target=target, effort=0)
        self._cost_model = CostModel(unplanned, instructions, allow_overlap)
        self._search = TilingSearch(source, self._cost_model)
        self.untiled = self._allocate_candidate(TilingPlan(), _FINALIST_EFFORT / 2)

    def search_tiled_candidates(
        self, max_overhead: float, best_total: int, budget: int | None
    ) -> list[ShrinkCandidate]:
        """Return the smallest candidates near `best_total`, and the fastest within `budget`."""
        persistent_bytes = _count_persistent_bytes(self.untiled)
        cost_budget = None if budget is None else budget - persistent_bytes
        max_cost = max(best_total - persistent_bytes, cost_budget or 0)
        # Tiling may spend the instructions that pruning saved.
        max_tiling_overhead = max_overhead - self.untiled.overhead
        tiling_plans = self._search.find_plans(max_tiling_overhead, max_cost, cost_budget)
        tiling_plans.sort(key=lambda tiling_plan: tiling_plan.cost)
        candidates: list[ShrinkCandidate] = []

        def add_candidate(tiling_plan: TilingPlan, effort: float) -> None:
            candidate = self._allocate_candidate(tiling_plan, effort)
            if candidate.overhead <= max_overhead:  # the search only approximates it
                candidates.append(candidate)

        for tiling_plan in tiling_plans[:_SHORTLIST_SIZE]:
            if all(persistent_bytes + tiling_plan.cost < other.plan.total for other in candidates):
                add_candidate(tiling_plan, _SHORTLIST_EFFORT)
        # Retry with more effort where fragmentation, not the tiling, keeps a plan from winning.
        for candidate in candidates[:_FINALIST_COUNT]:
            min_total = min(other.plan.total for other in candidates)
            if _count_persistent_bytes(candidate) + candidate.tiling_plan.peak < min_total:
                add_candidate(candidate.tiling_plan, _FINALIST_EFFORT)
        feasible = [p for p in tiling_plans if cost_budget is not None and p.cost <= cost_budget]
        for tiling_plan in sorted(feasible, key=lambda plan: plan.overhead)[:_SHORTLIST_SIZE]:
            add_candidate(tiling_plan, _SHORTLIST_EFFORT)
            if budget is not None and candidates and candidates[-1].plan.total <= budget:
                break
        return candidates

    def _allocate_candidate(self, tiling_plan: TilingPlan, effort: float) -> ShrinkCandidate:
        cost_model = self._cost_model
        network, tensor_map = apply_tilings(
            self._source, tiling_plan.tilings, cost_model.allow_overlap
        )
        variants = [*self._embed_plans(network, effort), network]
        plans = (plan_memory(variant, target=self._target, effort=0) for variant in variants)
        best = min(plans, key=lambda plan: plan.total)
        overhead = cost_model.instructions.estimate_overhead(network)
        return ShrinkCandidate(self._source, tiling_plan, best, tensor_map, overhead)

    def _embed_plans(self, network: Network, effort: float) -> Iterator[Network]:
        """Yield `network` with offline plans, in whose gaps tflite-micro places scratch buffers."""
        # Releases of tflite-micro differ in how a plan numbers the tensors of further subgraphs.
        if len(network.graphs) > 1:
            return
        scratch = {op: self._cost_model.get_scratch_buffers(op)[0] for op in network.main.ops}
        reservations: list[Mapping[Op, Sequence[int]]] = [scratch]
        # Every CPU pays for a reserved gap, so with several, scratch may cost less above the plan.
        if self._target is None and any(scratch.values()):
            reservations.append({})
        for reservation in reservations:
            live_ranges = LivenessAnalysis(network, reservation).live_ranges
            allocation = (
                allocate_with_overlap(live_ranges, effort)
                if self._cost_model.allow_overlap
                else allocate_buffers([item.buffer for item in live_ranges], effort=effort)
            )
            if allocation.size < 2**31:
                pairs = zip(live_ranges, allocation.offsets, strict=True)
                yield embed_offline_plan(network, {r.tensor: o for r, o in pairs if r.tensor})


def _count_persistent_bytes(candidate: ShrinkCandidate) -> int:
    return max(get_persistent_bytes(candidate.plan).values())
