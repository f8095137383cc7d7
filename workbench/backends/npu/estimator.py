"""What the search knows of a layer: its cycles in isolation, and how its weights are buffered."""

import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, Self

from workbench.backends.npu.addressing import Buffer, create_kernel_operation, split_operation
from workbench.backends.npu.layers import Layer, TensorOperation
from workbench.backends.npu.scheduler_graph import FeatureMap, SchedulerGraph
from workbench.backends.npu.stream.block_config import choose_block
from workbench.backends.npu.stream.cost import CycleCost, Machine, estimate_operation
from workbench.backends.npu.stream.operation import BRICK_DEPTH, KernelOperation, Region
from workbench.backends.npu.tensor_view import TensorView, get_nhwc_shape
from workbench.backends.npu.weight_slices import WeightEncoder, WeightPlan, attach_weights
from workbench.core.graph import Value
from workbench.utils.int_math import ceil_div, round_up

_MIN_SLICE_BYTES = 2048
_MAX_SLICE_COUNT = 8
_TRANSFER_COMMAND_BYTES = 36  # a DMA transfer and its wait


class LayerEstimate(NamedTuple):
    cycles: float  # with the weights read where they are stored
    saved_cycles: float  # by copying them to a buffer in SRAM
    buffer_bytes: int
    prefetch_cycles: float = 0  # of those saved, by transfers that overlap an earlier layer


class CycleEstimator:
    def __init__(self, graph: SchedulerGraph, machine: Machine) -> None:
        self.machine = machine
        self.sram_region = (
            Region.FAST_SCRATCH if machine.memory_mode.has_separate_fast_scratch else Region.SCRATCH
        )
        self._encoder = WeightEncoder(machine.accelerator)
        self._set_graph(graph)

    def replace_graph(self, graph: SchedulerGraph) -> Self:
        """Return an estimator for other feature maps of the same layers."""
        estimator = copy.copy(self)
        estimator._set_graph(graph)
        return estimator

    def _set_graph(self, graph: SchedulerGraph) -> None:
        self.graph = graph
        self._estimates: dict[tuple[int, int, tuple[int, ...]], LayerEstimate] = {}
        self._costs: dict[tuple[int, int, int, bool], CycleCost] = {}
        self._sizes: dict[tuple[int, bool], list[int]] = {}
        self._plans: dict[tuple[int, int, int, bool], WeightPlan] = {}

    def get_region(self, feature_map: FeatureMap) -> Region:
        return Region.SCRATCH if feature_map.is_spilled else self.sram_region

    def estimate(self, step: int, axis: int = 0, heights: tuple[int, ...] = ()) -> LayerEstimate:
        """Estimate the layer at `step`, unstriped or in stripes of `heights` along `axis`."""
        if (key := (step, axis, heights)) not in self._estimates:
            self._estimates[key] = self._estimate_layer(step, axis, heights)
        return self._estimates[key]

    def plan_weights(self, step: int, axis: int, rows: int, is_buffered: bool) -> WeightPlan:
        """Encode the weights of a layer whose largest stripe has `rows` rows along `axis`."""
        if (key := (step, axis, rows, is_buffered)) not in self._plans:
            layer, slices = self.graph.get_layer(step), []
            for operation in layer.operations:
                slices.append(
                    [
                        self._encoder.encode(operation.filter, start, kernel_operation)
                        for start, kernel_operation in self._slice_weights(operation, *key)
                    ]
                    if operation.filter
                    else []
                )
            self._plans[key] = WeightPlan(slices, len(slices[0]) > 1 and is_buffered)
        return self._plans[key]

    def _estimate_layer(self, step: int, axis: int, heights: tuple[int, ...]) -> LayerEstimate:
        def sum_cycles(is_buffered: bool) -> float:
            counts = Counter(heights or [0]).items()
            return sum(
                n * self._get_cost(step, axis, rows, is_buffered).cycles for rows, n in counts
            )

        cycles, min_cycles = sum_cycles(False), 0.0
        if axis:  # striping is never faster, even where block rounding suggests so
            unstriped = self.estimate(step)
            min_cycles = unstriped.cycles - max(unstriped.saved_cycles, 0)
        sizes = self._estimate_slice_sizes(step, axis)
        if not sizes:
            return LayerEstimate(max(cycles, min_cycles), 0, 0)
        system, buffered_cycles = self.machine.system, sum_cycles(True)
        transfers = [
            (size + _TRANSFER_COMMAND_BYTES) / system.flash_bytes_per_cycle + system.flash_latency
            for size in sizes
        ]
        # A slice is transferred while the one before it is used, or the previous layer runs.
        is_sliced = len(sizes) > 1 and len(self.graph.get_layer(step).operations) == 1
        first_cycles = transfers[0] if is_sliced else sum(transfers)
        hidden_cycles = 0 if axis else min(self._estimate_idle_flash_cycles(step - 1), first_cycles)
        buffered_cycles = -hidden_cycles + max(
            first_cycles + buffered_cycles, sum(transfers) + buffered_cycles / len(sizes)
        )
        # Weights that are read again keep the port from the next layer's transfer.
        reread_cycles = 0 if axis else self._get_cost(step, 0, 0, False).flash - sum(transfers)
        port_cycles = max(reread_cycles, 0) / 2
        cycles = max(cycles + port_cycles, min_cycles)
        buffer_bytes = sum(sizes[:2] if is_sliced else sizes)
        saved_cycles = cycles - max(buffered_cycles, min_cycles)
        return LayerEstimate(cycles, saved_cycles, buffer_bytes, hidden_cycles + port_cycles)

    def _estimate_idle_flash_cycles(self, step: int) -> float:
        if step < 0 or not isinstance(self.graph.steps[step], Layer):
            return 0
        cost, sizes = self._get_cost(step, 0, 0, True), self._estimate_slice_sizes(step, 0)
        # About half of its own weights arrive before it starts.
        transfer_cycles = sum(sizes) / 2 / self.machine.system.flash_bytes_per_cycle
        return max(cost.cycles - cost.flash - transfer_cycles, 0)

    def _estimate_slice_sizes(self, step: int, axis: int) -> list[int]:
        """Return the bytes of each transfer that would buffer the weights; none if none can."""
        if self.machine.memory_mode.constants == "sram":
            return []
        key = step, bool(axis)
        if key not in self._sizes:
            self._sizes[key] = [
                sum(item.length for item in (*kernel_operation.scales, *kernel_operation.weights))
                for operation in self.graph.get_layer(step).operations
                if operation.filter
                for _, kernel_operation in self._slice_weights(operation, step, 0, 0, not axis)
            ]
        return self._sizes[key]

    def _get_cost(self, step: int, axis: int, rows: int, is_buffered: bool) -> CycleCost:
        """Return the cost of the whole layer or, with `axis`, of a stripe in its middle."""
        if (key := (step, axis, rows, is_buffered)) not in self._costs:
            total = CycleCost()
            for operation in self.graph.get_layer(step).operations:
                parts = self._list_parts(operation, axis, rows)
                for _, kernel_operation in self._slice_weights(operation, *key) if parts else ():
                    total = total.add(
                        estimate_operation(kernel_operation, self.machine), len(parts)
                    )
            self._costs[key] = total
        return self._costs[key]

    def _list_parts(
        self, operation: TensorOperation, axis: int, rows: int
    ) -> list[TensorOperation]:
        if not axis:
            return list(split_operation(operation, is_striped=False))
        start = (get_nhwc_shape(operation.output.source.shape)[axis] - rows) // 2
        stripe = operation.crop_to_stripe(axis, start, start + rows)
        return list(split_operation(stripe, is_striped=True)) if stripe else []

    def _slice_weights(
        self, operation: TensorOperation, step: int, axis: int, rows: int, is_buffered: bool
    ) -> Iterator[tuple[int, KernelOperation]]:
        """Yield the first channel of each weight slice, and a typical operation that uses it."""
        parts = self._list_parts(operation, axis, rows)
        depth = operation.output.shape[3]
        whole = self._create_operation(parts[0], is_buffered)
        slice_depth = whole.ofm.shape.depth
        is_only_part = len(parts) == len(self.graph.get_layer(step).operations) == 1
        if is_buffered and not axis and is_only_part:
            count = min(
                sum(item.length for item in whole.weights) // _MIN_SLICE_BYTES, _MAX_SLICE_COUNT
            )
            granule = round_up(whole.block.depth, BRICK_DEPTH)
            slice_depth = round_up(ceil_div(depth, max(count, 1)), granule)
        if slice_depth >= whole.ofm.shape.depth:
            yield 0, whole
            return
        for start in range(0, depth, slice_depth):
            part = parts[0].crop(3, start, min(start + slice_depth, depth))
            yield start, self._create_operation(part, is_buffered)

    def _create_operation(self, part: TensorOperation, is_buffered: bool) -> KernelOperation:
        """Return `part` with its best block, at addresses that only name the memories."""
        operation = create_kernel_operation(part, self._get_buffer)
        if part.filter:
            lengths = self._encoder.estimate_lengths(part.filter, operation)
            region = self.sram_region if is_buffered else Region.CONSTANTS
            operation = attach_weights(operation, region, 0, tuple(map(_round_length, lengths)))
        return replace(operation, block=choose_block(operation, self.machine))

    def _get_buffer(self, view: TensorView) -> Buffer:
        if not isinstance(view.source, Value):
            return Buffer(Region.CONSTANTS, 0)
        feature_map = self.graph.feature_maps[view.source]
        return Buffer(self.get_region(feature_map), 0, feature_map.uses_bricks)


def _round_length(length: int) -> int:
    """Round up to 5 significant bits, so that similar layers share their cached costs."""
    return round_up(length, 1 << max(length.bit_length() - 5, 0))
