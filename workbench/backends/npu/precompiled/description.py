"""What a compiled file needs of its device: the accelerator, memories, cycles and layers."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench.backends.npu.hardware import (
    MEMORY_MODES,
    MemoryMode,
    get_memory_mode,
    parse_system_config,
)
from workbench.backends.npu.precompiled.call import EthosUCall, count_macs
from workbench.backends.npu.precompiled.decoded_file import decode_file
from workbench.backends.npu.precompiled.layers import Layer, LayerAnalysis
from workbench.backends.npu.stream.cost import CycleCost, Machine
from workbench.backends.npu.stream.operation import DmaTransfer, KernelOperation, Region
from workbench.backends.npu.stream.timeline import estimate_stream
from workbench.backends.npu.stream.validation import describe_region
from workbench.errors import WorkbenchError
from workbench.formats.tflite.ethos_u import (
    UNVERIFIED_METADATA,
    get_accelerator_name,
    list_ethos_u_ops,
)
from workbench.graph import Network, Op
from workbench.graph.tensor import format_shape
from workbench.utils.display import Displayable
from workbench.utils.formatting import format_count, format_seconds

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = "op layer type shape dtype kernel stripes memory address bytes weight_bytes macs"


class Step(NamedTuple):
    """One layer of the `ethos-u` op `op`, or the CPU op `op` if `layer` is None."""

    op: Op
    layer: Layer | None = None
    index_in_op: int | None = None


def describe_precompiled(
    network: Network, memory_mode: str | None = None, system: object = None
) -> PrecompiledModel | None:
    """Describe `network` if it has an `ethos-u` op. The options are those of the npu backend."""
    return PrecompiledModel(network, memory_mode, system) if list_ethos_u_ops(network) else None


class PrecompiledModel(Displayable):
    """A model that Vela or `Program.export_tflite` compiled, as `Model.precompiled` gives it.

    Attributes:
        network: The compiled file's graphs.
        accelerator: The NPU that it is compiled for, such as "ethos-u55-256", or "unknown".
        problems: Why it cannot run.
        layer_analyses: The layers of each `ethos-u` op; empty if they cannot be found.
    """

    def __init__(self, network: Network, memory_mode: str | None, system: object) -> None:
        self.network, self._requested_mode, self._system = network, memory_mode, system
        self._ops = list_ethos_u_ops(network)
        self.problems: list[str] = []
        file, names = decode_file(network), []
        for op in self._ops:
            try:
                names.append(get_accelerator_name(op))
                file.get_call(op)
            except WorkbenchError as error:
                self.problems.append(f"{op}: {error}")
        self.accelerator = " and ".join(dict.fromkeys(names)) or "unknown"
        self._calls = {} if self.problems else {op: file.get_call(op) for op in self._ops}
        self.layer_analyses: dict[Op, LayerAnalysis] = {}
        try:
            if not self.problems:
                self.layer_analyses = file.layers
                file.check_plan()
        except WorkbenchError as error:
            self.problems.append(f"{network.name}: {error}")

    @property
    def is_exported(self) -> bool:
        """Whether Workbench compiled it. No such file has been verified on silicon."""
        return UNVERIFIED_METADATA in self.network.metadata

    @cached_property
    def _evident_mode(self) -> MemoryMode | None:
        """The memory mode, where the file shows it. Vela does not record it."""
        calls = self._calls.values()
        has_own_size = self._get_max_input_bytes(3) not in (0, self.arena_bytes)
        is_u85 = self.accelerator.startswith("ethos-u85")
        if any(call.has_separate_fast_scratch for call in calls) or (is_u85 and has_own_size):
            return MEMORY_MODES["dedicated-sram"]
        recorded = self.network.metadata.get(UNVERIFIED_METADATA, b"").decode(errors="replace")
        if recorded in ("shared-sram", "sram-only"):
            return MEMORY_MODES[recorded]
        # Weights are worth copying to the scratch only from a slower memory.
        weight_ranges = (
            item
            for call in calls
            for operation in call.operations
            if isinstance(operation, KernelOperation)
            for item in operation.weights
        )
        has_buffers = any(item.region != Region.CONSTANTS for item in weight_ranges)
        return MEMORY_MODES["shared-sram"] if has_buffers else None

    @cached_property
    def _mode(self) -> MemoryMode:
        if self._requested_mode is None or not self._calls:
            return self._evident_mode or MEMORY_MODES["shared-sram"]
        accelerator = self._calls[self._ops[0]].accelerator
        return get_memory_mode(self._requested_mode, accelerator)

    @property
    def memory_mode(self) -> str:
        """The memory mode that `sram`, `flash` and `cycles` hold for."""
        return self._mode.name

    @property
    def is_memory_mode_assumed(self) -> bool:
        """Whether the file would look the same in another mode than `memory_mode`."""
        return self._requested_mode is None and self._evident_mode is None

    @property
    def arena_bytes(self) -> int:
        """The size of the scratch, which is the part of the arena that the offline plan covers."""
        return self._get_max_input_bytes(2)

    @property
    def sram(self) -> int:
        """The bytes of SRAM for tensors and buffers, and in "sram-only" also for the constants."""
        if self._mode.has_separate_fast_scratch:
            return self._get_max_input_bytes(3)
        return self.arena_bytes + self._constant_bytes * (self._mode.constants == "sram")

    @property
    def flash(self) -> int:
        """The bytes of the command streams and of all constants, those of CPU ops included."""
        return self._constant_bytes

    @property
    def _constant_bytes(self) -> int:
        tensors = (tensor for graph in self.network.graphs for tensor in graph.tensors)
        return sum(tensor.nbytes for tensor in tensors if tensor.is_constant)

    def _get_max_input_bytes(self, index: int) -> int:
        return max((t.nbytes for op in self._ops for t in op.operands[index:][:1]), default=0)

    def _get_machine(self, call: EthosUCall) -> Machine:
        system = parse_system_config(self._system, call.accelerator)
        return Machine(call.accelerator, self._mode, system)

    @cached_property
    def _costs(self) -> dict[Op, list[CycleCost]]:
        calls = self._calls.items()
        return {op: estimate_stream(call.operations, self._get_machine(call)) for op, call in calls}

    @property
    def op_cycles(self) -> dict[Op, int]:
        """The estimated cycles of each `ethos-u` op; empty if a stream was not decoded."""
        return {op: round(sum(cost.cycles for cost in costs)) for op, costs in self._costs.items()}

    @property
    def cycles(self) -> int | None:
        """The estimated cycles of the NPU, without CPU ops. None if a stream was not decoded."""
        return sum(self.op_cycles.values()) if self._calls else None

    @property
    def seconds(self) -> float | None:
        """`cycles` at the system's clock."""
        if self.cycles is None:
            return None
        return self.cycles / self._get_machine(self._calls[self._ops[0]]).system.clock

    @cached_property
    def steps(self) -> list[Step]:
        """The layers and the CPU ops of all graphs, in order. They are the rows of `table`."""
        return [
            step
            for op in self.network.iterate_ops()
            for step in (
                [Step(op, layer, i) for i, layer in enumerate(self.layer_analyses[op].layers)]
                if op in self.layer_analyses
                else [Step(op)]
            )
        ]

    @cached_property
    def table(self) -> "pd.DataFrame":
        """One row for each layer and each CPU op. `address` and `bytes` are those of its result."""
        import pandas as pd

        rows = {op: self._iterate_layer_rows(op) for op in self.layer_analyses}
        table = pd.DataFrame(
            [next(rows[op]) if layer else _make_cpu_row(op) for op, layer, _ in self.steps],
            columns=[*_COLUMNS.split(), "cycles (estimated)"],
        )
        counts = ("layer", "stripes", "address", "bytes", "weight_bytes", "macs")
        return table.astype(dict.fromkeys((*counts, "cycles (estimated)"), "Int64"))

    def _iterate_layer_rows(self, op: Op) -> Iterator[dict[str, Any]]:
        call, analysis = self._calls[op], self.layer_analyses[op]
        buffers = {item.content: item for item in analysis.buffers}
        layers_by_command = {index: layer for layer in analysis.layers for index in layer.commands}
        cycles, pending_cycles = dict.fromkeys(analysis.layers, 0.0), 0.0
        for index, cost in enumerate(self._costs[op]):
            pending_cycles += cost.cycles  # a transfer's count towards the layer that waits for it
            if index in layers_by_command:
                cycles[layers_by_command[index]] += pending_cycles
                pending_cycles = 0
        for index, layer in enumerate(analysis.layers):
            buffer = buffers.get(layer)
            yield {
                "op": op.index,
                "layer": index,
                "type": layer.type,
                "shape": format_shape(layer.shape),
                "dtype": layer.dtype.name,
                "kernel": _format_kernel(layer.first),
                "stripes": len(layer.stripes),
                "memory": buffer and describe_region(buffer.region),
                "address": buffer and buffer.start,
                "bytes": buffer and buffer.end - buffer.start,
                "weight_bytes": sum(layer.parameters.values()),
                "macs": sum(count_macs(call.operations[command]) for command in layer.commands),
                "cycles (estimated)": round(cycles[layer]),
            }

    @property
    def notes(self) -> list[str]:
        notes = []
        if self.is_memory_mode_assumed:
            notes.append(
                "The file does not show its memory mode. These figures assume shared-sram; in "
                "sram-only, the constants are in SRAM too."
            )
        if self._mode.has_separate_fast_scratch:
            notes.append(f"Its arena of {self.arena_bytes:,} bytes is in DRAM.")
        if self.is_exported:
            notes.append("Workbench compiled this file. It has not been verified on silicon.")
        return notes

    def describe_timing(self, has_time: bool = True) -> tuple[str, int] | None:
        """Return the NPU's estimate with its slowest layer, and the index of that layer's op.

        None if there is no layer. `has_time` adds the time at the system's clock.
        """
        layers = self.table.dropna(subset="layer")
        if layers.empty or not (self.cycles and self.seconds):
            return None
        slowest = layers.nlargest(1, "cycles (estimated)").iloc[0]
        text = f"On {self.accelerator}: an estimated {self.cycles:,} cycles"
        if has_time:
            clock_mhz = self.cycles / self.seconds / 1e6
            text += f" ({format_seconds(self.seconds)} at {clock_mhz:g} MHz)"
        if cpu_op_count := len(self.table) - len(layers):
            text += f", not counting {format_count(cpu_op_count, 'CPU op')}"
        share = slowest["cycles (estimated)"] / self.cycles
        layer = f"layer {slowest['layer']} of op {slowest['op']}, {slowest['type']}"
        return f"{text}. Slowest: {layer}, {share:.0%}.", int(slowest["op"])

    def summary(self) -> str:
        lines = [
            f"Compiled for {self.accelerator}, {self.memory_mode}: "
            f"{self.sram:,} bytes of SRAM, {self.flash:,} bytes of flash."
        ]
        if self.layer_analyses and self.seconds is not None:
            layer_count = sum(step.layer is not None for step in self.steps)
            lines[0] += (
                f" Its {format_count(layer_count, 'NPU layer')}: an estimated {self.cycles:,} "
                f"cycles, {format_seconds(self.seconds)}"
            )
            cpu_op_count = len(self.steps) - layer_count
            lines[0] += (
                f", not counting {format_count(cpu_op_count, 'CPU op')}." if cpu_op_count else "."
            )
        return "\n".join([*lines, *self.notes])


def _make_cpu_row(op: Op) -> dict[str, Any]:
    return {
        "op": op.index,
        "type": op.type,
        "shape": ", ".join(format_shape(tensor.shape) for tensor in op.outputs),
        "dtype": ", ".join(dict.fromkeys(tensor.type_name for tensor in op.outputs)),
    }


def _format_kernel(operation: KernelOperation | DmaTransfer) -> str | None:
    if isinstance(operation, DmaTransfer) or operation.operator.is_elementwise:
        return None
    height, width, stride_y, stride_x, *_ = operation.kernel
    return f"{height}×{width}" + f" / {stride_y}×{stride_x}" * (stride_y * stride_x > 1)
