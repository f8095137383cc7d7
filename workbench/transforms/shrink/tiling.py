"""Splits one region into the fewest stripes that stay under a cap on live bytes."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

from workbench.graph import Tensor
from workbench.memory.buffers import align_size
from workbench.targets.support.kernels import MAX_CONCATENATION_INPUTS
from workbench.transforms.shrink.costs import CostModel
from workbench.transforms.shrink.layers import TilingRegion
from workbench.transforms.shrink.stripes import (
    HaloMode,
    OpCost,
    RegionStripe,
    RowRange,
    StripeOp,
    build_stripe,
    make_tensor_slice,
)
from workbench.utils.int_math import ceil_div

_MAX_STRIPE_COUNT = 96
_MAX_STRIPE_GROWTH = 3  # the assumed limit on the height ratio of later stripes to earlier ones


class TileIteration(NamedTuple):
    stripe: RegionStripe
    # After the stripe's inputs are sliced, last-use inputs are trimmed to start at these rows.
    trimmed_starts: dict[Tensor, int]
    stop: int
    peak: int


class RegionTiling(NamedTuple):
    region: TilingRegion
    iterations: list[TileIteration]
    peak: int
    persistent_bytes: int  # added by tiling
    overhead: float  # the added instructions, as a fraction of the original network's


class Tiler:
    """Tiles one region with one halo mode, and caches the stripes that it builds.

    Args:
        region: The layers to tile.
        halo_mode: How their stripes handle SAME padding.
        cost_model: The cost of each new op.
        layer_costs: The cost of each layer before tiling.
    """

    def __init__(
        self,
        region: TilingRegion,
        halo_mode: HaloMode,
        cost_model: CostModel,
        layer_costs: Sequence[OpCost],
    ) -> None:
        self.work_count = 0
        self._region, self._halo_mode = region, halo_mode
        self._allow_overlap = cost_model.allow_overlap
        self._get_cost = partial(cost_model.get_stripe_op_cost, region.axis)
        self._row_count = region.row_count
        self._first_height = region.row_count // 2
        self._stripes: dict[RowRange, RegionStripe | None] = {}
        self._iteration_costs: dict[RowRange, tuple[int, float]] = {}
        self._row_bytes = {t: t.nbytes // t.shape[region.axis] for t in region.last_use_inputs}
        self._untiled_persistent_bytes, self._untiled_instructions = _sum_costs(layer_costs)
        self._failed_caps: dict[float, int] = {}  # the highest cap that failed, by `max_overhead`

    def tile_under_cap(
        self, cap: int, max_persistent_bytes: int, max_overhead: float
    ) -> RegionTiling | None:
        """Make each stripe as tall as `cap` allows, given the outputs that have accumulated."""
        region = self._region
        if cap <= self._failed_caps.get(max_overhead, 0) or cap < self._concatenation_peak:
            return None
        peak, persistent_bytes, overhead = self._concatenation_peak, 0, 0.0
        starts = dict.fromkeys(region.last_use_inputs, 0)
        iterations: list[TileIteration] = []
        row, height, reserved_bytes = 0, self._first_height, region.live_through_bytes
        while iteration := self._find_tallest_iteration(row, height, starts, cap - reserved_bytes):
            iterations.append(iteration)
            self._first_height = iterations[0].stop
            peak = max(peak, reserved_bytes + iteration.peak)
            reserved_bytes += sum(output.nbytes for output in iteration.stripe.outputs)
            iteration_bytes, iteration_overhead = self._get_iteration_cost(row, iteration)
            persistent_bytes += iteration_bytes
            overhead += iteration_overhead
            for tensor, start in iteration.trimmed_starts.items():
                cost = self._get_copy_cost("SLICE", tensor, start, tensor.shape[region.axis])
                persistent_bytes += cost.persistent_bytes
                overhead += max(cost.instructions)
            starts |= iteration.trimmed_starts
            row, height = iteration.stop, iteration.stop - row
            if row == self._row_count:
                concat_bytes, concat_overhead = self._compute_concatenation_cost(iterations)
                persistent_bytes += concat_bytes
                overhead += concat_overhead
            # Stop early by extrapolation, optimistically assuming cheaper remaining rows.
            done_fraction = row / self._row_count
            extrapolation = 1 + (1 - done_fraction) / done_fraction / _MAX_STRIPE_GROWTH
            if overhead * extrapolation > max_overhead:
                break
            added_bytes = persistent_bytes - self._untiled_persistent_bytes
            if added_bytes + persistent_bytes * (extrapolation - 1) > max_persistent_bytes:
                return None
            if row == self._row_count:
                return RegionTiling(region, iterations, peak, added_bytes, overhead)
        self._failed_caps[max_overhead] = cap
        return None

    def _get_iteration_cost(self, row: int, iteration: TileIteration) -> tuple[int, float]:
        """Return a stripe's persistent bytes and its overhead on the worst CPU, with its inputs."""
        stripe, rows = iteration.stripe, (row, iteration.stop)
        if rows not in self._iteration_costs:
            copies = [
                self._get_copy_cost("SLICE", p.tensor, p.start, p.stop) for p in stripe.inputs
            ]
            persistent_bytes, instructions = _sum_costs([*stripe.costs, *copies])
            share = (iteration.stop - row) / self._row_count
            pairs = zip(instructions, self._untiled_instructions, strict=True)
            overhead = max(tiled - share * untiled for tiled, untiled in pairs)
            self._iteration_costs[rows] = persistent_bytes, overhead
        return self._iteration_costs[rows]

    def _compute_concatenation_cost(self, iterations: Sequence[TileIteration]) -> tuple[int, float]:
        """Return the persistent bytes and the overhead of joining the stripes, in stages."""
        stage_ends = range(len(iterations) - 1, 0, 1 - MAX_CONCATENATION_INPUTS)
        outputs = (output for end in stage_ends for output in iterations[end].stripe.outputs)
        persistent_bytes, instructions = _sum_costs(
            [self._get_copy_cost("CONCATENATION", p.tensor, 0, p.stop) for p in outputs]
        )
        return persistent_bytes, max(instructions)

    def _get_copy_cost(self, op_type: str, tensor: Tensor, start: int, stop: int) -> OpCost:
        """Return the cost of an op that copies rows. It depends only on those that are written."""
        rows = make_tensor_slice(tensor, self._region.axis, start, stop)
        return self._get_cost(StripeOp(op_type, (rows,), rows))

    @cached_property
    def _concatenation_peak(self) -> int:
        """Bytes live while the stripes are concatenated. With overlap, they may be in place."""
        axis, outputs = self._region.axis, self._region.outputs
        copied_sizes = [
            align_size(t.nbytes)
            for t in outputs
            if not self._allow_overlap or max(t.shape[:axis]) > 1 or t.nbytes // t.shape[axis] % 16
        ]
        output_bytes = sum(align_size(tensor.nbytes) for tensor in outputs)
        return self._region.live_through_bytes + output_bytes + max(copied_sizes, default=0)

    def _find_tallest_iteration(
        self, row: int, initial_height: int, starts: dict[Tensor, int], available_bytes: int
    ) -> TileIteration | None:
        # The last stripe has more memory available than any other, since its inputs are freed.
        if row and (last := self._try_iteration(row, self._row_count, starts, available_bytes)):
            return last
        # Exponential search from `initial_height`, then bisection, over boundaries on a grid.
        grid = ceil_div(self._row_count, _MAX_STRIPE_COUNT)
        best, low, high = None, row // grid, ceil_div(self._row_count, grid)
        boundary, increment = min((row + initial_height) // grid, high - 1), 1
        while low < boundary < high:
            iteration = self._try_iteration(row, boundary * grid, starts, available_bytes)
            best, low, high = (iteration, boundary, high) if iteration else (best, low, boundary)
            boundary += increment if iteration else -increment
            increment *= 2
            boundary = boundary if low < boundary < high else (low + high) // 2
        return best

    def _try_iteration(
        self, row: int, stop: int, starts: dict[Tensor, int], available_bytes: int
    ) -> TileIteration | None:
        stripe = self._get_stripe((row, stop))
        if stripe is None or stripe.peak > available_bytes:
            return None
        source_bytes = self._sum_remaining_bytes(starts)
        input_bytes = sum(output.nbytes for output in stripe.inputs)
        if stop == self._row_count:
            required_starts = {p.tensor: p.start for p in stripe.inputs if p.tensor in starts}
            is_in_place = self._allow_overlap or required_starts == starts
            peak = max(
                source_bytes
                + input_bytes
                - (self._sum_remaining_bytes(required_starts) if is_in_place else 0),
                stripe.peak,
            )
            return TileIteration(stripe, {}, stop, peak) if peak <= available_bytes else None
        if source_bytes + stripe.peak <= available_bytes:
            return TileIteration(stripe, {}, stop, source_bytes + stripe.peak)
        remaining_stripe = self._get_stripe((stop, self._row_count))
        if remaining_stripe is None:
            return None
        trimmed_starts = {
            p.tensor: p.start
            for p in remaining_stripe.inputs
            if p.start > starts.get(p.tensor, p.start)
        }
        trim_peak = (
            source_bytes
            + input_bytes
            + (0 if self._allow_overlap else self._sum_remaining_bytes(trimmed_starts))
        )
        peak = max(trim_peak, self._sum_remaining_bytes(starts | trimmed_starts) + stripe.peak)
        return (
            TileIteration(stripe, trimmed_starts, stop, peak) if peak <= available_bytes else None
        )

    def _sum_remaining_bytes(self, starts: dict[Tensor, int]) -> int:
        return sum(align_size(t.nbytes - self._row_bytes[t] * start) for t, start in starts.items())

    def _get_stripe(self, rows: RowRange) -> RegionStripe | None:
        self.work_count += 1
        if rows not in self._stripes:
            self.work_count += 4 * len(self._region.layers)
            self._stripes[rows] = build_stripe(
                self._region, self._halo_mode, rows, self._allow_overlap, self._get_cost
            )
        return self._stripes[rows]


def _sum_costs(costs: Sequence[OpCost]) -> tuple[int, list[float]]:
    """Return the total persistent bytes, and the total instructions on each CPU."""
    _, persistent_bytes, instructions = zip(*costs, strict=True)
    return sum(persistent_bytes), list(map(sum, zip(*instructions, strict=True)))
