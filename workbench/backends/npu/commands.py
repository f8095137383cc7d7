"""A schedule's commands, in terms of the model's tensors: as text, and for the checker."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench.backends.npu.addressing import get_second_input
from workbench.backends.npu.codegen import Command, DeviceCode, Stream
from workbench.backends.npu.scheduler_graph import CpuFallback, FeatureMap, SchedulerGraph
from workbench.backends.npu.stream.checker import OperationTags, Tag, TaggedRange, check_stream
from workbench.backends.npu.stream.operation import (
    AddressRange,
    DmaTransfer,
    DmaWait,
    KernelOperation,
    Region,
    Scalar,
)
from workbench.backends.npu.stream.validation import describe_region
from workbench.backends.npu.tensor_view import TensorView, get_nhwc_shape
from workbench.core.graph import LazyTranspose, Value
from workbench.graph import Tensor
from workbench.utils.display import Displayable
from workbench.utils.formatting import format_count

if TYPE_CHECKING:
    import pandas as pd


class CommandRow(NamedTuple):
    op: int
    operation: str
    reads: str = ""
    writes: str = ""

    def __str__(self) -> str:
        operands = f": {self.reads} → {self.writes}" if self.reads or self.writes else ""
        return f"op {self.op} {self.operation}{operands}"


class CommandStream(Displayable, Sequence[CommandRow]):
    """Kernel operations, DMA transfers, waits and CPU calls, in execution order."""

    def __init__(self, code: DeviceCode) -> None:
        self._code = code
        self.tensors = _map_values_to_tensors(code.graph)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index]

    def __str__(self) -> str:
        return "\n".join(f"{index:5} {row}" for index, row in enumerate(self._rows))

    def summary(self) -> str:
        streams = self._code.streams
        byte_count = sum(len(stream.payload) for stream in streams)
        return (
            f"{format_count(len(self), 'command')}; {format_count(len(streams), 'stream')} of "
            f"{byte_count:,} bytes."
        )

    @cached_property
    def table(self) -> "pd.DataFrame":
        import pandas as pd

        rows = [(index, *row) for index, row in enumerate(self._rows)]
        return pd.DataFrame(rows, columns=["command", *CommandRow._fields])

    def get_name(self, feature_map: FeatureMap) -> str:
        """Return a short name that no other feature map has."""
        if feature_map.first_step < 0:
            return f"input{self._code.graph.core_graph.inputs.index(feature_map.value)}"
        tensor = self.tensors.get(feature_map.value)
        return f"t{tensor.index}" if tensor else f"step{feature_map.first_step}"

    def check(self) -> None:
        """Raise `HazardError` if a command reads a stale or unwritten byte, or lacks a wait."""
        code = self._code
        sizes = {Region.CONSTANTS: len(code.constants), **code.region_sizes}
        for stream in code.streams:
            first_step, last_step = stream.steps[0], stream.steps[-1]
            maps = [item for item in code.buffers if item.is_external]
            results = [
                m for m in maps if m.value not in {u.old for u in code.graph.variable_updates}
            ]
            check_stream(
                [command.operation for command in stream.commands],
                code.machine.accelerator,
                sizes,
                [self._tag_range(m) for m in maps if m.first_step < first_step <= m.last_step],
                [self._tag_range(m) for m in results if m.first_step <= last_step < m.last_step],
                [self._create_tags(command) for command in stream.commands],
            )

    def _tag_range(self, feature_map: FeatureMap) -> TaggedRange:
        region, address, *_ = self._code.buffers[feature_map]
        return AddressRange(region, address, feature_map.value.nbytes), self.get_name(feature_map)

    def _create_tags(self, command: Command) -> OperationTags | None:
        def create_tag(view: TensorView | Scalar | None) -> Tag | None:
            if not (isinstance(view, TensorView) and isinstance(view.source, Value)):
                return None
            name = self.get_name(self._code.graph.feature_maps[view.source])
            return Tag(name, view.offset, *view.strides[1:3])

        if (source := command.source) is None:
            return None
        views = source.inputs[0], get_second_input(source), source.output
        return OperationTags(*map(create_tag, views))

    @cached_property
    def _rows(self) -> list[CommandRow]:
        return [
            row
            for call in self._code.calls
            for row in (
                map(self._describe_command, call.commands)
                if isinstance(call, Stream)
                else [self._describe_cpu_call(call)]
            )
        ]

    def _describe_cpu_call(self, call: CpuFallback) -> CommandRow:
        name = "CPU" if len(call.groups) == 1 else f"CPU ({len(call.groups)} ops)"
        reads, writes = (
            ", ".join(self._describe_value(value) for value in values if value.size)
            for values in (call.inputs, call.outputs)
        )
        return CommandRow(call.groups[0].op.index, name, reads, writes)

    def _describe_command(self, command: Command) -> CommandRow:
        operation, group, source = command
        if isinstance(operation, DmaTransfer):
            ranges = map(_describe_range, (operation.source, operation.destination))
            return CommandRow(group.op.index, "DMA", *ranges)
        if not isinstance(operation, KernelOperation):
            name = "DMA_WAIT" if isinstance(operation, DmaWait) else "KERNEL_WAIT"
            return CommandRow(group.op.index, f"{name} {operation.outstanding_count}")
        assert source
        reads = list(map(self._describe_view, source.inputs))
        if operation.weights:
            length = sum(item.length for item in (*operation.scales, *operation.weights))
            reads.append(
                f"weights of {_describe_range(operation.scales[0]._replace(length=length))}"
            )
        writes = self._describe_view(source.output)
        return CommandRow(group.op.index, operation.operator.name, ", ".join(reads), writes)

    def _describe_view(self, view: TensorView) -> str:
        if not isinstance(view.source, Value):
            return str(view.source.item()) if view.source.size == 1 else "a constant"
        if (box := view.find_box()) is None:
            return self._describe_value(view.source, "[reshaped]")
        axes = zip(get_nhwc_shape(view.source.shape), view.shape, *box, strict=True)
        slices = [
            ":"
            if (count, step) == (size, 1) or size == 1
            else f"{start}:{start + (count - 1) * step + 1}" + f":{step}" * (step > 1)
            for size, count, start, step in axes
        ]
        while slices and slices[-1] == ":":
            slices.pop()
        return self._describe_value(view.source, f"[{', '.join(slices)}]" if slices else "")

    def _describe_value(self, value: Value, index: str = "") -> str:
        feature_map = self._code.graph.get_feature_map(value)
        buffer = self._code.buffers[feature_map]
        text = f"{self.get_name(feature_map)}{index} @{buffer.address:#x}"
        text += " in fast scratch" if buffer.region == Region.FAST_SCRATCH else ""
        return f"{text} mod {buffer.rows}" if buffer.axis else text


def _describe_range(item: AddressRange) -> str:
    return f"{item.length:,} B in {describe_region(item.region)} @{item.address:#x}"


def _map_values_to_tensors(graph: SchedulerGraph) -> dict[Value, Tensor]:
    """Map each value to the model tensor that it stores, ignoring reshapes."""
    tensors: dict[Value, Tensor] = {}
    for group in graph.core_graph.groups:
        for tensor, result in group.results.items():
            value = result.source if isinstance(result, LazyTranspose) else result
            if isinstance(value, Value) and value in group.outputs:
                tensors.setdefault(graph.resolve_alias(value), tensor)
    for group in graph.core_graph.groups:
        # A core graph does not name its inputs; an op with a single input identifies that one.
        operands = [tensor for tensor in group.op.operands if not tensor.is_constant]
        if len(operands) == len(group.inputs) == 1:
            tensors.setdefault(graph.resolve_alias(group.inputs[0]), operands[0])
    return tensors
