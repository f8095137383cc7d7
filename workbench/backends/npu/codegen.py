"""Code generation: from an allocation to the command streams and constants of a device."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from workbench.backends.cascades.allocator import SegmentConfig
from workbench.backends.cascades.search import Segment
from workbench.backends.npu.addressing import Buffer, create_kernel_operation, split_operation
from workbench.backends.npu.hardware import SRAM_ALIGNMENT
from workbench.backends.npu.layers import Layer, TensorOperation
from workbench.backends.npu.scheduler_graph import CpuFallback, FeatureMap
from workbench.backends.npu.sram_allocator import SramAllocation
from workbench.backends.npu.stream.block_config import choose_block
from workbench.backends.npu.stream.cost import CycleCost
from workbench.backends.npu.stream.decoder import decode_commands
from workbench.backends.npu.stream.encoder import encode_payload
from workbench.backends.npu.stream.operation import (
    LUT_AREA_BYTES,
    LUT_SLOT_BYTES,
    AddressRange,
    DmaTransfer,
    KernelOperation,
    Operation,
    Region,
)
from workbench.backends.npu.stream.synchronization import insert_waits
from workbench.backends.npu.stream.timeline import estimate_stream
from workbench.backends.npu.tensor_view import TensorView
from workbench.backends.npu.weight_slices import WeightSlice, attach_weights
from workbench.core.graph import Group, Value
from workbench.formats.tflite.ethos_u import parse_payload
from workbench.memory import tensor_allocation
from workbench.utils.int_math import round_up


class Command(NamedTuple):
    """An operation of a stream, the group that it serves, and for a kernel what it computes."""

    operation: Operation
    group: Group
    source: TensorOperation | None = None


@dataclass(eq=False)
class Stream:
    """The work of one `ethos-u` op. `commands` are decoded from `payload`."""

    steps: range
    payload: bytes
    commands: list[Command]
    costs: list[CycleCost]  # one for each command
    inputs: list[Value]
    outputs: list[Value]


def generate_code(allocation: SramAllocation) -> DeviceCode:
    """Return the code of `allocation`, which is generated only once."""
    code: DeviceCode = allocation.code or DeviceCode(allocation)
    allocation.code = code
    return code


def count_sram_bytes(allocation: SramAllocation) -> int:
    """Return all that `allocation` needs in SRAM: in "sram-only", the CPU's constants too."""
    if allocation.estimator.machine.memory_mode.constants != "sram":
        return allocation.sram
    ops = (op for group in allocation.estimator.graph.unsupported_groups for op in group.members)
    constants = {tensor for op in ops for tensor in op.operands if tensor.is_constant}
    return allocation.sram + generate_code(allocation).flash + sum(t.nbytes for t in constants)


class DeviceCode:
    """All that a device needs to run an allocation.

    Attributes:
        calls: The streams, and the calls to the CPU between them, in execution order.
        constants: Region 0: weights, scale records, tables and constant tensors.
        buffers: The storage of each feature map.
        region_sizes: The bytes of the arena and, if it is a separate memory, of the fast scratch.
    """

    def __init__(self, allocation: SramAllocation) -> None:
        self._allocation, self._estimator = allocation, allocation.estimator
        self.graph, self.machine = self._estimator.graph, self._estimator.machine
        self.region_sizes: dict[int, int] = {self._estimator.sram_region: allocation.sram}
        self.buffers = self._create_buffers()
        self._constants = bytearray()
        self._constant_addresses: dict[bytes, int] = {}
        self._lut_slots: dict[bytes, int] = {}  # the tables that are loaded
        self.calls: list[Stream | CpuFallback] = []
        stages = zip(allocation.segments, allocation.configs, strict=True)
        for kind, run in groupby(stages, lambda stage: type(self.graph.steps[stage[0].first])):
            if kind is Layer:
                self.calls.append(self._generate_stream(list(run)))
            else:
                self.calls += filter(None, (self.graph.cpu_calls.get(s.first) for s, _ in run))
        self.constants = bytes(self._constants)

    @property
    def streams(self) -> list[Stream]:
        return [call for call in self.calls if isinstance(call, Stream)]

    @property
    def flash(self) -> int:
        return len(self.constants) + sum(len(stream.payload) for stream in self.streams)

    @property
    def cycles(self) -> int:
        return round(sum(cost.cycles for stream in self.streams for cost in stream.costs))

    def get_buffer(self, value: Value) -> Buffer | None:
        """Return the storage of `value`; None if it has no elements, or is fused away."""
        feature_map = self.graph.feature_maps.get(self.graph.resolve_alias(value))
        return self.buffers[feature_map] if feature_map else None

    def _create_buffers(self) -> dict[FeatureMap, Buffer]:
        allocation, region = self._allocation, self._estimator.sram_region
        rolling = {
            feature_map: (config.stripes.axis, rows)
            for config in allocation.configs
            if config.stripes
            for feature_map, rows in config.stripes.rolling_rows.items()
        }
        buffers = {
            item: Buffer(region, allocation.offsets[item], item.uses_bricks, *rolling.get(item, ()))
            for item in self.graph.feature_maps.values()
            if item in rolling or not item.is_spilled
        }
        if region != Region.SCRATCH:
            spilled = [item for item in self.graph.feature_maps.values() if item not in buffers]
            times = {
                step: index
                for index, segment in enumerate(allocation.segments)
                for step in range(segment.first, segment.last + 1)
            }
            live_ranges = [
                tensor_allocation.Buffer(
                    times.get(item.first_step, 0),
                    times.get(item.last_step, len(allocation.segments)) + 1,
                    item.get_allocated_bytes(),
                )
                for item in spilled
            ]
            packed = tensor_allocation.allocate_buffers(live_ranges, SRAM_ALIGNMENT, effort=0)
            self.region_sizes[Region.SCRATCH] = packed.size
            for item, offset in zip(spilled, packed.offsets, strict=True):
                buffers[item] = Buffer(Region.SCRATCH, offset, item.uses_bricks)
        return buffers

    def _generate_stream(self, segments: list[tuple[Segment, SegmentConfig]]) -> Stream:
        self._lut_slots.clear()
        emitted = [command for stage in segments for command in self._emit_segment(*stage)]
        first, last = segments[0][0].first, segments[-1][0].last
        emitted += self._emit_variable_updates(range(first, last + 1))
        accelerator = self.machine.accelerator
        if accelerator.has_lut_banks:
            emitted = _hoist_table_loads(emitted)
        operations = insert_waits((command.operation for command in emitted), accelerator)
        payload = encode_payload(operations, accelerator)
        decoded = decode_commands(parse_payload(payload).commands)
        commands, index = [], 0
        for operation in decoded:
            if isinstance(operation, KernelOperation | DmaTransfer):
                commands.append(emitted[index]._replace(operation=operation))
                index += 1
            else:  # a wait belongs to the operation that it delays
                commands.append(Command(operation, emitted[min(index, len(emitted) - 1)].group))
        layers = [self.graph.get_layer(step) for step in range(first, last + 1)]
        maps = self.graph.feature_maps
        inputs = {v: None for layer in layers for v in layer.inputs if maps[v].first_step < first}
        outputs = [layer.output for layer in layers if maps[layer.output].last_step > last]
        costs = [c._replace(cycles=round(c.cycles)) for c in estimate_stream(decoded, self.machine)]
        return Stream(range(first, last + 1), payload, commands, costs, list(inputs), outputs)

    def _emit_variable_updates(self, steps: range) -> Iterator[Command]:
        for _, *values in self.graph.variable_updates:
            old, new = (self.graph.feature_maps[value] for value in values)
            if new.first_step in steps:
                source, destination = (
                    AddressRange(*self.buffers[item][:2], new.get_allocated_bytes())
                    for item in (new, old)
                )
                group = self.graph.steps[new.first_step].groups[0]
                yield Command(DmaTransfer(source, destination), group)

    def _emit_segment(self, segment: Segment, config: SegmentConfig) -> Iterator[Command]:
        stripes, loaded = config.stripes, set[tuple[int, int, int]]()
        for step, start, stop in stripes.iterate_stripes() if stripes else [(segment.first, 0, 0)]:
            layer, is_buffered = self.graph.get_layer(step), step in segment.variant
            rows = max(stripes.get_stripe_heights(step)) if stripes else 0
            plan = self._estimator.plan_weights(step, segment.axis, rows, is_buffered)
            offsets = plan.list_buffer_offsets()
            for index, whole in enumerate(layer.operations):
                stripe = whole.crop_to_stripe(segment.axis, start, stop) if stripes else whole
                for part in split_operation(stripe, bool(stripes)) if stripe else ():
                    if not part.filter:
                        yield from self._emit_kernel(layer, part)
                    for weights, offset in zip(plan.slices[index], offsets[index], strict=True):
                        location = self._add_constant(weights.data)
                        if is_buffered:
                            address = self._allocation.offsets[step] + offset
                            buffer = location._replace(
                                region=self._estimator.sram_region, address=address
                            )
                            if (step, index, weights.start) not in loaded:
                                loaded.add((step, index, weights.start))
                                yield Command(DmaTransfer(location, buffer), layer.groups[0])
                            location = buffer
                        channels = part.crop(3, weights.start, weights.stop)
                        yield from self._emit_kernel(layer, channels, weights, location)

    def _emit_kernel(
        self,
        layer: Layer,
        part: TensorOperation,
        weights: WeightSlice | None = None,
        location: AddressRange | None = None,
    ) -> Iterator[Command]:
        accelerator, slots = self.machine.accelerator, self._lut_slots
        if part.table and part.table not in slots:
            used_bytes = max((slots[t] * LUT_SLOT_BYTES + len(t) for t in slots), default=0)
            offset = round_up(used_bytes, len(part.table)) % LUT_AREA_BYTES
            if not offset:
                slots.clear()
            slots[part.table] = offset // LUT_SLOT_BYTES
            target = AddressRange(Region.SHRAM, accelerator.lut_address + offset, len(part.table))
            yield Command(DmaTransfer(self._add_constant(part.table), target), layer.groups[0])
        elif not (part.table or accelerator.has_lut_banks):
            slots.clear()
        operation = create_kernel_operation(part, self._locate_view, slots.get(part.table, 0))
        if weights and location:
            operation = attach_weights(operation, *location[:2], weights.lengths)
        block = choose_block(operation, self.machine, weights.block_depth if weights else None)
        yield Command(replace(operation, block=block), layer.groups[0], part)

    def _locate_view(self, view: TensorView) -> Buffer:
        if isinstance(view.source, np.ndarray):
            return Buffer(*self._add_constant(view.source.tobytes())[:2])
        return self.buffers[self.graph.feature_maps[view.source]]

    def _add_constant(self, data: bytes) -> AddressRange:
        if data not in self._constant_addresses:
            self._constant_addresses[data] = len(self._constants)
            self._constants += data.ljust(round_up(len(data), SRAM_ALIGNMENT), b"\0")
        return AddressRange(Region.CONSTANTS, self._constant_addresses[data], len(data))


def _hoist_table_loads(commands: list[Command]) -> list[Command]:
    """Load the tables that replace no other during the first kernel operation."""
    start = 1 + next(index for index, command in enumerate(commands) if command.source)
    end_address, hoisted = 0, {}
    for index, (operation, *_) in enumerate(commands):
        if isinstance(operation, DmaTransfer) and operation.destination.region == Region.SHRAM:
            if operation.destination.address < end_address:
                break
            end_address = operation.destination.end
            if index >= start:
                hoisted[index] = commands[index]
    rest = (
        command for index, command in enumerate(commands[start:], start) if index not in hoisted
    )
    return [*commands[:start], *hoisted.values(), *rest]
