"""Recovers the layers of a command stream, which holds only their stripes and depth slices.

Operations belong to one layer if they compute the same function of the same layers' results.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from workbench import limits
from workbench.backends.npu.precompiled.call import EthosUCall
from workbench.backends.npu.stream.footprint import (
    Footprint,
    compute_footprint,
    compute_range_footprint,
    compute_transfer_footprints,
)
from workbench.backends.npu.stream.operation import (
    BRICK_DEPTH,
    AddressRange,
    DmaTransfer,
    FeatureMap,
    KernelOperation,
    Layout,
    Region,
    Scalar,
    Shape,
)
from workbench.graph import Op, Tensor


@dataclass(eq=False)
class Buffer:
    """Bytes that hold one thing from command `first_command` to command `last_command`.

    Attributes:
        content: The layer that writes them, an input tensor, or a transfer of constants.
        later_reads: The `ethos-u` op and the command index of each read by another op's stream.
    """

    content: Layer | Tensor | DmaTransfer
    region: int
    start: int
    end: int
    first_command: int
    last_command: int
    later_reads: list[tuple[Op, int]] = field(default_factory=list)


@dataclass(eq=False)
class Layer:
    """The kernel operations, or the DMA copies, that produce one result.

    Attributes:
        first: The first of them.
        sources: The layers, also of earlier ops, and the input tensors that it reads.
        commands: The index in the stream of each of them.
        stripes: The output of each stripe, with the depths of its slices added up.
        parameters: The weights and scale records, by their address in the constants.
    """

    first: KernelOperation | DmaTransfer
    sources: list[Layer | Tensor]
    commands: list[int] = field(default_factory=list)
    stripes: list[Shape] = field(default_factory=list)
    parameters: dict[int, int] = field(default_factory=dict)
    is_striped_by_column: bool = False

    @property
    def type(self) -> str:
        return self.first.operator.name if isinstance(self.first, KernelOperation) else "COPY"

    @property
    def dtype(self) -> np.dtype:
        return self.first.ofm.dtype if isinstance(self.first, KernelOperation) else np.dtype("u1")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the result: height, width and depth, or flat if its stripes do not stack."""
        axis = int(self.is_striped_by_column)
        others = {stripe[:axis] + stripe[axis + 1 :] for stripe in self.stripes}
        if len(others) > 1 or isinstance(self.first, DmaTransfer):
            return (sum(stripe.size for stripe in self.stripes),)
        sizes = list(self.stripes[0])
        sizes[axis] = sum(stripe[axis] for stripe in self.stripes)
        return tuple(sizes)


class _Memory(NamedTuple):
    """For each byte of each region, its buffer's index in `buffers` plus one, or 0."""

    owners: dict[int, np.ndarray]
    buffers: list[Buffer]


def analyze_layers(calls: Sequence[EthosUCall]) -> dict[Op, LayerAnalysis]:
    """Return the layers of each of `calls`, which run in this order on one scratch."""
    owners: dict[int, np.ndarray] = {}
    for region in (Region.SCRATCH, Region.FAST_SCRATCH):
        size = max((call.region_sizes[region] for call in calls), default=0)
        limits.check("tensor_bytes", 4 * size, "The memory for finding layers")
        owners[region] = np.zeros(size, np.int32)
    memory = _Memory(owners, [])
    analyses = {call.op: LayerAnalysis(call, memory) for call in calls}
    owners.clear()  # the analyses outlive it
    return analyses


class LayerAnalysis:
    """Follows the data flow of `call` through its memory.

    Attributes:
        layers: In the order in which they start.
        buffers: Those of the inputs, the layers' results and the constants that are transferred.
        output_sources: For each output tensor, the layers or the inputs whose bytes it holds.
    """

    def __init__(self, call: EthosUCall, memory: _Memory) -> None:
        self.layers: list[Layer] = []
        self._op, self._first_buffer_index = call.op, len(memory.buffers)
        self._owners, self._all_buffers = memory
        self._buffer_indices: dict[Hashable, int] = {}
        self._layers_by_key: dict[Hashable, Layer] = {}
        self._previous: tuple[KernelOperation, Layer] | None = None
        for tensor in call.inputs:
            self._record_write(tensor, compute_range_footprint(call.addresses[tensor]), 0)
        for index, operation in enumerate(call.operations):
            if isinstance(operation, KernelOperation):
                self._add_kernel(operation, index)
            elif isinstance(operation, DmaTransfer):
                self._add_transfer(operation, index)
        last_index = len(call.operations) - 1
        self.output_sources = {
            tensor: self._record_read(compute_range_footprint(call.addresses[tensor]), last_index)
            for tensor in call.op.outputs
        }
        self.buffers = memory.buffers[self._first_buffer_index :]

    def _add_kernel(self, operation: KernelOperation, index: int) -> None:
        reads = (
            self._record_read(compute_footprint(f), index) for f in operation.input_feature_maps
        )
        sources = list(dict.fromkeys(source for items in reads for source in items))
        parameters = {
            self._trace_constant(item, index): item.length
            for item in (*operation.scales, *operation.weights)
            if item.length
        }
        shape, signature = operation.ofm.shape, _get_signature(operation)
        previous, layer = self._previous or (None, None)
        if previous and layer and _is_next_depth_slice(previous, operation):
            layer.stripes[-1] = shape._replace(depth=layer.stripes[-1].depth + shape.depth)
        else:
            key = signature, frozenset(sources), next(iter(parameters), None)
            layer = self._get_layer(key, operation, sources)
            if len(layer.stripes) == 1 and isinstance(layer.first, KernelOperation):
                distance = operation.ofm.tiles.addresses[0] - layer.first.ofm.tiles.addresses[0]
                is_within_row = 0 < abs(distance) < abs(operation.ofm.strides.y)
                layer.is_striped_by_column = is_within_row and shape.height > 1
            layer.stripes.append(shape)
        layer.commands.append(index)
        layer.parameters |= parameters
        self._previous = operation, layer
        self._record_write(layer, compute_footprint(operation.ofm), index)

    def _add_transfer(self, transfer: DmaTransfer, index: int) -> None:
        source, destination = compute_transfer_footprints(transfer)
        if source.region == Region.CONSTANTS:
            self._record_write(transfer, destination, index, key=index)
        elif sources := self._record_read(source, index):
            layer = self._get_layer(frozenset(sources), transfer, sources)
            layer.commands.append(index)
            layer.stripes.append(Shape(1, 1, transfer.source.length))
            self._record_write(layer, destination, index)

    def _get_layer(
        self, key: Hashable, first: KernelOperation | DmaTransfer, sources: list[Layer | Tensor]
    ) -> Layer:
        if key not in self._layers_by_key:
            self.layers.append(Layer(first, sources))
            self._layers_by_key[key] = self.layers[-1]
        return self._layers_by_key[key]

    def _record_write(
        self,
        content: Layer | Tensor | DmaTransfer,
        footprint: Footprint,
        index: int,
        key: Hashable = None,
    ) -> None:
        region, start, end, segments = footprint
        if region not in self._owners or start == end:
            return
        key = (content if key is None else key), region
        if key not in self._buffer_indices:
            self._buffer_indices[key] = len(self._all_buffers)
            self._all_buffers.append(Buffer(content, region, start, end, index, index))
        buffer = self._all_buffers[self._buffer_indices[key]]
        buffer.start, buffer.end = min(buffer.start, start), max(buffer.end, end)
        buffer.last_command = index
        for segment in segments:
            segment.create_shadow_view(self._owners[region])[...] = self._buffer_indices[key] + 1

    def _record_read(self, footprint: Footprint, index: int) -> list[Layer | Tensor]:
        """Extend the live ranges of the buffers that are read, and return their contents."""
        if footprint.region not in self._owners or footprint.start == footprint.end:
            return []
        numbers: set[int] = set()
        for segment in footprint.segments:
            view = segment.create_shadow_view(self._owners[footprint.region])
            lowest, highest = int(view.min()), int(view.max())
            numbers.update([lowest] if lowest == highest else np.unique(view).tolist())
        buffers = [self._use_buffer(number - 1, index) for number in sorted(numbers - {0})]
        return [item.content for item in buffers if not isinstance(item.content, DmaTransfer)]

    def _use_buffer(self, buffer_index: int, command_index: int) -> Buffer:
        buffer = self._all_buffers[buffer_index]
        if buffer_index >= self._first_buffer_index:
            buffer.last_command = command_index
        else:
            buffer.later_reads.append((self._op, command_index))
        return buffer

    def _trace_constant(self, address_range: AddressRange, index: int) -> int:
        """Return the address in the constants of bytes that a DMA may have copied from there."""
        region, address, _ = address_range
        if region in self._owners and (number := self._owners[region][address]):
            buffer = self._use_buffer(number - 1, index)
            if isinstance(buffer.content, DmaTransfer):
                return buffer.content.source.address + address - buffer.start
        return address


def _get_signature(operation: KernelOperation) -> Hashable:
    """Return what all the operations of one layer have in common."""

    def describe(item: FeatureMap | Scalar | None) -> Hashable:
        if not isinstance(item, FeatureMap):
            return item
        return item.region, item.dtype, item.zero_point, item.layout, item.strides

    return (
        operation.operator,
        tuple(map(describe, (operation.ifm, operation.ifm2, operation.ofm))),
        operation.kernel,
        operation.upscale,
        operation.activation._replace(lut_index=0),
        operation.operand_scaling,
        # An average pool has a scale only in the stripes that have no padding.
        None if operation.kernel.height > 1 else operation.output_scale,
    )


def _is_next_depth_slice(previous: KernelOperation, operation: KernelOperation) -> bool:
    ofm, depth = previous.ofm, previous.ofm.shape.depth
    is_bricked = ofm.layout is Layout.NHCWB16
    distance = depth // BRICK_DEPTH * ofm.strides.c if is_bricked else depth * ofm.dtype.itemsize
    is_whole_pixel = distance == (ofm.strides.y if is_bricked else ofm.strides.x)
    return (
        operation.ofm.tiles.addresses[0] == ofm.tiles.addresses[0] + distance
        and not is_whole_pixel
        and operation.ofm.shape[:2] == ofm.shape[:2]
        and _get_signature(operation) == _get_signature(previous)
    )
