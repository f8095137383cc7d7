"""The segments that the search chooses from, each with a kernel for every layer."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from workbench.backends.cascades.candidates import CascadeBuilder, CascadeLimits, SegmentCandidate
from workbench.backends.cascades.graph import FeatureMap
from workbench.backends.cascades.search import Segment, SegmentSearch
from workbench.backends.cascades.stripes import StripePattern, StripeSchedule
from workbench.backends.cortex_m.kernel import ALIGNMENT, Kernel
from workbench.backends.cortex_m.layers import Layer, LayerInput
from workbench.backends.cortex_m.ops.builder import InstructionSet
from workbench.backends.cortex_m.ops.copy import estimate_copy_instructions
from workbench.backends.cortex_m.scheduling.graph import ScheduleGraph
from workbench.backends.cortex_m.scheduling.sliding_window import iterate_slides
from workbench.utils.int_math import round_up

_CALL_COST = 24  # the bytes of code that a call takes, each of which counts as an instruction
_STRIPE_HEIGHTS = (1, 2, 3, *(1 << exponent for exponent in range(2, 20)))
# `invoke` is straight-line code, so these bound its size: the stripes of all layers, and of each.
_MAX_TOTAL_STRIPES = 8192
_MAX_STRIPE_COUNTS = (256, 128, 64, 32, 16, 8)


class _KernelOption(NamedTuple):
    scratch_bytes: int
    cost: float
    kernel_index: int


class KernelModel:
    """The `SegmentModel` of the Cortex-M backend.

    A segment's `variant` holds each step's index into `kernels`. Its `cost` is the estimated
    instructions plus `_CALL_COST` for each call. Its layers share one scratch buffer.
    """

    def __init__(
        self,
        graph: ScheduleGraph,
        list_kernels: Callable[[Layer], list[Kernel]],
        instruction_set: InstructionSet,
    ) -> None:
        self.graph, self.instruction_set = graph, instruction_set
        self.kernels = [list_kernels(s) if isinstance(s, Layer) else [] for s in graph.steps]
        stripe_count = _compute_max_stripe_count(graph)
        limits = CascadeLimits(_STRIPE_HEIGHTS, (), stripe_count, includes_single_layers=True)
        self._builder = CascadeBuilder(graph, limits)
        self._get_options = cache(self._list_options)
        self.get_kernel_estimate = cache(self._estimate_kernel)

    def create_search(self, uses_cascades: bool) -> SegmentSearch:
        def iterate_segments(last: int) -> Iterator[Segment]:
            yield from self._iterate_unstriped(last)
            for candidate in self._builder.find_cascades(last) if uses_cascades else ():
                yield from self._iterate_cascades(last, candidate)

        return SegmentSearch(map(iterate_segments, range(len(self.graph.steps))))

    def list_buffers(self, segment: Segment, stripes: StripeSchedule | None) -> dict[int, int]:
        size = 0
        for step, index in enumerate(segment.variant, segment.first):
            height = self.kernels[step][index].layer.output_shape.height
            row_count = max(stripes.get_stripe_heights(step)) if stripes else height
            size = max(size, self.get_kernel_estimate(step, index, row_count)[0])
        return {segment.first: size} if size else {}

    def find_in_place_source(self, segment: Segment) -> FeatureMap | None:
        if not segment.variant:
            return None
        kernel = self.kernels[segment.first][segment.variant[0]]
        layer: Layer = kernel.layer
        if self.graph.feature_maps[layer.output].is_spilled:
            return None
        excluded = {
            operand.value
            for index, operand in enumerate(layer.inputs)
            if index not in kernel.in_place_inputs
            or (layer.batch_size > 1 and not _has_output_layout(operand, layer))
        }
        sources = self.graph.maps_by_last_step[segment.first]
        values = {operand.value for operand in layer.inputs} - excluded
        return next((source for source in sources if source.value in values), None)

    def _iterate_unstriped(self, step: int) -> Iterator[Segment]:
        footprint = self._builder.live_after_bytes[step] + self._builder.get_unstriped(step)[0]
        layer, output = self.graph.steps[step], self.graph.get_output_map(step)
        if not isinstance(layer, Layer):
            yield Segment(footprint, self._estimate_copy(output.whole_bytes, 1), step, step)
            return
        for index in range(len(self.kernels[step])):
            scratch_bytes, count = self.get_kernel_estimate(step, index, layer.output_shape.height)
            cost = layer.batch_size * (count + _CALL_COST)
            segment = Segment(footprint + scratch_bytes, cost, step, step, variant=(index,))
            if source := self.find_in_place_source(segment):
                shared_bytes = min(source.allocated_bytes, output.allocated_bytes)
                segment = segment._replace(footprint=segment.footprint - shared_bytes)
            yield segment

    def _iterate_cascades(self, last: int, candidate: SegmentCandidate) -> Iterator[Segment]:
        """Yield the cascade with the fastest kernels for each size of its scratch buffer."""
        extra_bytes, patterns, axis, stripe = candidate
        first = last + 1 - len(patterns)
        footprint = self._builder.live_after_bytes[last] + extra_bytes
        all_options = [self._get_options(*item) for item in enumerate(patterns, first)]
        sizes, costs, variant = map(
            list, zip(*(options[0] for options in all_options), strict=True)
        )
        scratch_bytes = max(sizes)
        upgrades = [(option, i) for i, options in enumerate(all_options) for option in options[1:]]
        for (size, cost, kernel_index), position in sorted(upgrades):
            if size > scratch_bytes:
                yield Segment(
                    footprint + scratch_bytes, sum(costs), first, last, axis, stripe, tuple(variant)
                )
                scratch_bytes = size
            costs[position], variant[position] = cost, kernel_index
        yield Segment(
            footprint + scratch_bytes, sum(costs), first, last, axis, stripe, tuple(variant)
        )

    def _list_options(self, step: int, pattern: StripePattern) -> list[_KernelOption]:
        """Return the kernels for a striped layer, with rising scratch bytes and falling cost."""
        call_cost: float = _CALL_COST * len(pattern.heights)
        if pattern.retained_rows:
            row_bytes = self.graph.get_output_map(step).get_storage_bytes(1, 1)
            slides = Counter(slide.row_count for slide in iterate_slides(pattern))
            call_cost += sum(n * self._estimate_copy(row_bytes, rows) for rows, n in slides.items())
        counts, options = Counter(pattern.heights), []
        for index in range(len(self.kernels[step])):
            cost = sum(n * self.get_kernel_estimate(step, index, h)[1] for h, n in counts.items())
            # Striping is never faster, even where a kernel's estimates suggest so.
            cost = max(cost, self.get_kernel_estimate(step, index, sum(pattern.heights))[1])
            scratch_bytes, _ = self.get_kernel_estimate(step, index, max(counts))
            options.append(_KernelOption(scratch_bytes, cost + call_cost, index))
        frontier: list[_KernelOption] = []
        for option in sorted(options):
            if not frontier or option.cost < frontier[-1].cost:
                frontier.append(option)
        return frontier

    def _estimate_kernel(self, step: int, index: int, row_count: int) -> tuple[int, float]:
        """Return the scratch bytes and the instructions of a stripe."""
        kernel = self.kernels[step][index]
        scratch_bytes = round_up(kernel.get_scratch_bytes(row_count), ALIGNMENT)
        return scratch_bytes, kernel.estimate_instructions(row_count)

    def _estimate_copy(self, row_bytes: int, row_count: int) -> float:
        byte_count, alignment = row_count * row_bytes, math.gcd(row_bytes, ALIGNMENT)
        count = estimate_copy_instructions(byte_count, self.instruction_set, alignment)
        return count + _CALL_COST if byte_count else 0


def _compute_max_stripe_count(graph: ScheduleGraph) -> int:
    """Return how many stripes each layer may have, so that all have `_MAX_TOTAL_STRIPES`."""
    heights = [step.output_shape.height for step in graph.steps if isinstance(step, Layer)]
    for count in _MAX_STRIPE_COUNTS:
        if sum(min(height, count) for height in heights) <= _MAX_TOTAL_STRIPES:
            break
    return count


def _has_output_layout(operand: LayerInput, layer: Layer) -> bool:
    """Return whether each image of `operand` would be at the address of the output's image."""
    return operand.value.nbytes == layer.output.nbytes and (
        operand.value.size == operand.shape.size * layer.batch_size
    )
