"""From allocated segments to the calls of a plan."""

import math
from collections.abc import Iterator

from workbench.backends.cascades.allocator import SegmentAllocation
from workbench.backends.cascades.search import Segment
from workbench.backends.cascades.stripes import StripeSchedule
from workbench.backends.cortex_m.kernel import (
    ALIGNMENT,
    MAX_OVERREAD_BYTES,
    Call,
    Constant,
    Pointer,
)
from workbench.backends.cortex_m.layers import Layer, Stripe
from workbench.backends.cortex_m.ops.copy import create_copy_calls, estimate_copy_instructions
from workbench.backends.cortex_m.plan import Plan, Step, WrittenRange
from workbench.backends.cortex_m.scheduling.graph import ScheduleGraph
from workbench.backends.cortex_m.scheduling.segments import KernelModel
from workbench.backends.cortex_m.scheduling.sliding_window import iterate_slides
from workbench.backends.cortex_m.scheduling.variables import Copy
from workbench.core.graph import Group, State, Value


def count_fixed_bytes(graph: ScheduleGraph) -> int:
    """Return the bytes of the arena that follow the allocated buffers."""
    return graph.variable_bytes + MAX_OVERREAD_BYTES


def emit_plan(model: KernelModel, allocation: SegmentAllocation, state: list[State]) -> Plan:
    graph, emitter = model.graph, _StepEmitter(model, allocation)
    steps: list[Step] = []
    offsets = dict(emitter.origins)
    for segment, config in zip(allocation.segments, allocation.configs, strict=True):
        if config.stripes:
            steps += emitter.emit_cascade(segment, config.stripes)
            for feature_map in config.stripes.rolling_rows:
                del offsets[feature_map.value]
        else:
            steps += emitter.emit_unstriped(segment)
    return Plan(
        steps,
        allocation.size + count_fixed_bytes(graph),
        [offsets[value] for value in graph.inputs],
        [offsets[value] for value in graph.outputs],
        [(offsets[old], item.initial) for old, item in zip(graph.variables, state, strict=True)],
        offsets,
        emitter.instruction_count,
    )


class _StepEmitter:
    """Tracks `origins`: the offset that each value's first byte has, or would have if stored."""

    def __init__(self, model: KernelModel, allocation: SegmentAllocation) -> None:
        self._model, self._graph, self._offsets = model, model.graph, allocation.offsets
        self.origins = {v: self._offsets.get(m, 0) for v, m in self._graph.feature_maps.items()}
        for value, offset in self._graph.variable_offsets.items():
            self.origins[value] = allocation.size + offset
        self.instruction_count = 0.0

    def emit_unstriped(self, segment: Segment) -> Iterator[Step]:
        step = self._graph.steps[segment.first]
        if not isinstance(step, Copy):
            stripe = Stripe(0, step.output_shape.height)
            for image in range(step.batch_size):
                yield self._emit_stripe(segment, segment.first, stripe, image)
        elif step.output.size:
            source = (
                Pointer("arena", self.origins[step.source])
                if isinstance(step.source, Value)
                else Pointer(Constant(step.source.tobytes()))
            )
            yield self._emit_copy(None, self.origins[step.output], source, step.output.nbytes)

    def emit_cascade(self, segment: Segment, stripes: StripeSchedule) -> Iterator[Step]:
        slides = {
            step: iterate_slides(pattern)
            for step, pattern in enumerate(stripes.patterns, segment.first)
            if pattern.retained_rows
        }
        # Bottom-up, a window fills from its end, and its live rows slide towards its end.
        direction = 1 if stripes.is_bottom_up else -1
        for feature_map, rows in stripes.rolling_rows.items() if stripes.is_bottom_up else ():
            stored_bytes = feature_map.get_storage_bytes(segment.axis, rows)
            self.origins[feature_map.value] -= feature_map.whole_bytes - stored_bytes
        for step, start, stop in stripes.iterate_stripes():
            if step in slides:
                layer = self._graph.steps[step]
                assert isinstance(layer, Layer)
                (distance, row_count), row_bytes = next(slides[step]), layer.output_row_bytes
                first_row = stop if stripes.is_bottom_up else start - row_count
                source = Pointer("arena", self.origins[layer.output] + first_row * row_bytes)
                self.origins[layer.output] += direction * distance * row_bytes
                if row_count:
                    destination = self.origins[layer.output] + first_row * row_bytes
                    yield self._emit_copy(layer.group, destination, source, row_count * row_bytes)
            yield self._emit_stripe(segment, step, Stripe(start, stop), 0)

    def _emit_copy(
        self, group: Group | None, destination: int, source: Pointer, byte_count: int
    ) -> Step:
        instruction_set = self._model.instruction_set
        alignment = math.gcd(destination, source.offset, ALIGNMENT)
        self.instruction_count += estimate_copy_instructions(byte_count, instruction_set, alignment)
        pointer = Pointer("arena", destination)
        return Step(
            group, create_copy_calls(pointer, source, byte_count, instruction_set, alignment)
        )

    def _emit_stripe(self, segment: Segment, step: int, stripe: Stripe, image: int) -> Step:
        index = segment.variant[step - segment.first]
        kernel = self._model.kernels[step][index]
        layer: Layer = kernel.layer
        self.instruction_count += self._model.get_kernel_estimate(step, index, stripe.row_count)[1]
        value_offset = (image * layer.output_shape.height + stripe.start) * layer.output_row_bytes
        output_offset = self.origins[layer.output] + value_offset
        bases: dict[object, int] = {
            "output": output_offset,
            "scratch": self._offsets.get(segment.first, 0),
        }
        for position, operand in enumerate(layer.inputs):
            is_batched = operand.value.size > operand.shape.size
            row = is_batched * image * operand.shape.height + operand.compute_rows(stripe).start
            bases[position] = self.origins[operand.value] + row * operand.row_bytes

        def resolve_pointer(argument: Pointer | int) -> Pointer | int:
            if isinstance(argument, Pointer) and not isinstance(argument.base, Constant):
                return Pointer("arena", bases[argument.base] + argument.offset)
            return argument

        calls = [
            Call(function, tuple(map(resolve_pointer, arguments)))
            for function, arguments in kernel.create_calls(stripe)
        ]
        byte_count = stripe.row_count * layer.output_row_bytes
        written = WrittenRange(layer.output, value_offset, output_offset, byte_count)
        return Step(layer.group, calls, written)
