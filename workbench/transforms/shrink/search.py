"""Search for the regions to tile.

For a cap on live bytes, scratch included, every op above it must lie in a tiled region. Dynamic
programming over the op order finds the cheapest such plans. The cap is lowered until op copies cost
more than they save.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from workbench.formats.tflite.op_geometry import CONVOLUTIONS, POOLS
from workbench.graph import Network, Tensor
from workbench.memory.buffers import align_size
from workbench.memory.liveness import LivenessAnalysis
from workbench.memory.overlap_analysis import find_overlap_constraints
from workbench.transforms.shrink.costs import CostModel
from workbench.transforms.shrink.layers import TileableLayer, TilingRegion, match_tileable_layer
from workbench.transforms.shrink.stripes import HaloMode
from workbench.transforms.shrink.tiling import RegionTiling, Tiler
from workbench.utils.gc_utils import disable_gc

_MAX_REGION_OPS = 20
_MAX_WORK_COUNT = 1_200_000  # counted by the tilers, not timed, so the result is deterministic
_COARSE_CAP_RATIO, _FINE_CAP_RATIO = 0.85, 0.985  # of each cap to the previous one
_COST_TOLERANCE = 1.03  # costs are estimates, so plans within this ratio of the best also qualify
_BUDGET_CAP_COUNT = 7
_MAX_PARETO_FRONT_SIZE = 6


class TilingPlan(NamedTuple):
    """Tilings of disjoint regions, and their estimated cost in bytes."""

    persistent_bytes: int = 0
    overhead: float = 0.0  # the added instructions, as a fraction of the original network's
    peak: int = 0
    tilings: tuple[RegionTiling, ...] = ()

    @property
    def cost(self) -> int:
        return self.persistent_bytes + self.peak


class TilingSearch:
    def __init__(self, network: Network, cost_model: CostModel) -> None:
        self._ops, self._cost_model = network.main.ops, cost_model
        self._op_costs = list(map(cost_model.compute_op_cost, self._ops))
        # The instruction bound cannot be kept for an op that has no estimate.
        self._layers = {
            axis: [
                match_tileable_layer(op, axis) if all(cost.instructions) else None
                for op, cost in zip(self._ops, self._op_costs, strict=True)
            ]
            for axis in (1, 2)
        }
        self._tilers: dict[tuple[int, int], list[Tiler]] = {}
        self._work_count = 0
        liveness = LivenessAnalysis(network, {})
        live_ranges = liveness.live_ranges
        op_indices = [ops[0].index if ops else -1 for ops in liveness.steps]
        self._last_uses = {
            b.tensor: len(self._ops) if b.kind == "output" else op_indices[b.end - 1]
            for b in live_ranges
        }
        deltas_during, deltas_before = ([0] * (len(self._ops) + 2) for _ in range(2))
        for live_range in live_ranges:
            first, last = op_indices[max(live_range.start, 0)], self._last_uses[live_range.tensor]
            for deltas, start in ((deltas_during, max(first, 0)), (deltas_before, first + 1)):
                deltas[start] += live_range.buffer.size
                deltas[last + 1] -= live_range.buffer.size
        self._live_bytes = [
            tensor_bytes + cost.scratch_bytes
            for tensor_bytes, cost in zip(accumulate(deltas_during), self._op_costs, strict=False)
        ]
        self._live_bytes_before = list(accumulate(deltas_before))  # bytes live just before each op
        saved_bytes: dict[int, int] = {}
        constraints = find_overlap_constraints(live_ranges) if cost_model.allow_overlap else {}
        for (source, result), constraint in constraints.items():
            op_index = op_indices[live_ranges[result].start]
            offset_delta = (
                constraint.min_delta
                if constraint.identity_delta is None
                else constraint.identity_delta
            )
            overlap_bytes = min(
                live_ranges[source].nbytes, live_ranges[result].nbytes - max(offset_delta, 0)
            )
            if live_ranges[result].graph == 0:
                saved_bytes[op_index] = min(
                    saved_bytes.get(op_index, 0) + max(overlap_bytes, 0), live_ranges[result].nbytes
                )
        for op_index, byte_count in saved_bytes.items():
            self._live_bytes[op_index] -= byte_count

    @disable_gc()
    def find_plans(
        self, max_overhead: float, cost_limit: int, cost_budget: int | None
    ) -> list[TilingPlan]:
        """Return plans within `max_overhead`: the cheapest, and those near `cost_budget`."""
        self._work_count = 0
        untiled_peak = max(self._live_bytes, default=0)
        best = TilingPlan(peak=min(untiled_peak, cost_limit))
        results: list[TilingPlan] = []
        cap, miss_count = best.peak, 0
        while miss_count < 2 and (cap := int(cap * _COARSE_CAP_RATIO)):
            results += self._find_plans_under_cap(
                cap, int(best.cost * _COST_TOLERANCE), max_overhead
            )
            previous_best, best = best, min([best, *results], key=lambda plan: plan.cost)
            miss_count = miss_count + 1 if best is previous_best else 0
        coarse_peak = best.peak
        cap = min(int(coarse_peak / _COARSE_CAP_RATIO), untiled_peak - 1, best.cost)
        while cap > coarse_peak * _COARSE_CAP_RATIO:
            plans = self._find_plans_under_cap(cap, int(best.cost * _COST_TOLERANCE), max_overhead)
            results += plans
            best = min([best, *plans], key=lambda plan: plan.cost)
            cap = min([int(cap * _FINE_CAP_RATIO), *(plan.peak - 1 for plan in plans[:1])])
        # Under a budget, the higher the cap that still fits, the fewer the extra instructions.
        for attempt in range(_BUDGET_CAP_COUNT if cost_budget else 0):
            cap = int((cost_budget or 0) * _FINE_CAP_RATIO ** (attempt * (attempt + 1) / 2))
            if coarse_peak < cap < untiled_peak:
                results += self._find_plans_under_cap(cap, cost_budget or 0, max_overhead)
        return list({plan[:3]: plan for plan in results}.values())

    def _find_plans_under_cap(
        self, cap: int, max_cost: int, max_overhead: float
    ) -> list[TilingPlan]:
        """Return the plans under `cap` that are Pareto-optimal in persistent bytes and overhead."""
        max_persistent_bytes = max_cost - int(cap / _COST_TOLERANCE)
        fronts: list[list[TilingPlan]] = [[TilingPlan()], *([] for _ in self._ops)]
        for start, live_bytes in enumerate(self._live_bytes):
            front = _compute_pareto_front(fronts[start])
            if not front:
                continue
            if live_bytes <= cap:
                fronts[start + 1] += [
                    partial_plan._replace(peak=max(partial_plan.peak, live_bytes))
                    for partial_plan in front
                ]
            for stop in self._iterate_region_stops(start, cap):
                for tiler in self._get_tilers(start, stop):
                    if self._work_count > _MAX_WORK_COUNT:
                        return []
                    self._work_count -= tiler.work_count
                    tiling = tiler.tile_under_cap(
                        cap, max_persistent_bytes - front[0].persistent_bytes, max_overhead
                    )
                    self._work_count += tiler.work_count + 4
                    extended = [_extend_plan(plan, tiling) for plan in front] if tiling else []
                    fronts[stop] += [plan for plan in extended if plan.overhead <= max_overhead]
        return _compute_pareto_front(fronts[-1])

    def _iterate_region_stops(self, start: int, cap: int) -> Iterator[int]:
        """Yield region ends. Past the ops above `cap`, a region grows only to cut fewer bytes."""
        min_boundary_bytes = None  # since the last op above the cap
        for op_index in range(start, min(start + _MAX_REGION_OPS, len(self._ops))):
            boundary_bytes = self._live_bytes_before[op_index + 1]
            if not (self._layers[1][op_index] or self._layers[2][op_index]):
                return
            if self._live_bytes[op_index] > cap or (
                min_boundary_bytes is not None and boundary_bytes < min_boundary_bytes
            ):
                min_boundary_bytes = boundary_bytes
                if boundary_bytes <= cap:
                    yield op_index + 1
            elif (
                min_boundary_bytes is None and boundary_bytes < self._live_bytes_before[start] // 2
            ):
                return

    def _get_tilers(self, start: int, stop: int) -> list[Tiler]:
        if (start, stop) not in self._tilers:
            regions = filter(None, (self._build_region(axis, start, stop) for axis in (1, 2)))
            region = max(regions, key=lambda region: region.row_count, default=None)
            self._tilers[start, stop] = [
                Tiler(region, halo_mode, self._cost_model, self._op_costs[start:stop])
                for halo_mode in _list_halo_modes(region)
                if region
            ]
            self._work_count += 4 * (stop - start)
        return self._tilers[start, stop]

    def _build_region(self, axis: int, start: int, stop: int) -> TilingRegion | None:
        layers: list[TileableLayer] = list(filter(None, self._layers[axis][start:stop]))
        if len(layers) < stop - start:
            return None
        produced = dict.fromkeys(layer.output for layer in layers)
        tiled_inputs = dict.fromkeys(tensor for layer in layers for tensor in layer.tiled_inputs)
        untiled_inputs = {
            t for layer in layers for t in layer.op.operands if t not in layer.tiled_inputs
        }
        inputs = tuple(tensor for tensor in tiled_inputs if tensor not in produced)
        outputs: tuple[Tensor, ...] = tuple(t for t in produced if self._last_uses[t] >= stop)
        if not untiled_inputs.isdisjoint(produced) or any(
            t not in tiled_inputs and t not in outputs for t in produced
        ):
            return None
        # The host may reorder float sums, so their quantized results could not be verified exactly.
        float_op_types = {
            layer.op.type for layer in layers if layer.tiled_inputs[0].dtype.kind == "f"
        }
        if "QUANTIZE" in float_op_types and not float_op_types.isdisjoint((*CONVOLUTIONS, *POOLS)):
            return None
        last_use_inputs = frozenset(
            t for t in inputs if self._last_uses[t] < stop and t not in untiled_inputs
        )
        live_through_bytes = self._live_bytes_before[start] - sum(
            align_size(tensor.nbytes) for tensor in last_use_inputs
        )
        return TilingRegion(
            axis, tuple(layers), inputs, outputs, last_use_inputs, live_through_bytes
        )


def _list_halo_modes(region: TilingRegion | None) -> list[HaloMode]:
    padded_layers = (
        [layer for layer in region.layers if layer.has_implicit_padding] if region else []
    )
    is_strided = any(layer.window.stride > 1 for layer in padded_layers)
    return [
        HaloMode.EXPLICIT_PAD,
        *[HaloMode.SAME_IF_STRIDED] * is_strided,
        *[HaloMode.SAME] * bool(padded_layers),
    ]


def _extend_plan(plan: TilingPlan, tiling: RegionTiling) -> TilingPlan:
    peak = max(plan.peak, tiling.peak)
    return TilingPlan(
        plan.persistent_bytes + tiling.persistent_bytes,
        plan.overhead + tiling.overhead,
        peak,
        (*plan.tilings, tiling),
    )


def _compute_pareto_front(plans: list[TilingPlan]) -> list[TilingPlan]:
    """Return part of the Pareto front, from the fewest persistent bytes to the least overhead."""
    front: list[TilingPlan] = []
    for plan in sorted(plans, key=lambda plan: plan[:3]):
        if not front or plan.overhead < front[-1].overhead:
            front.append(plan)
    if len(front) <= _MAX_PARETO_FRONT_SIZE:
        return front
    last = _MAX_PARETO_FRONT_SIZE - 1
    return [front[index * (len(front) - 1) // last] for index in range(last + 1)]
