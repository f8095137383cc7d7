"""The cycle model of one kernel operation. Every figure is an estimate.

The MAC array, the output unit and the two memory ports work in parallel, so an operation takes as
long as the slowest of them, plus the latency of filling and draining the pipeline. The rates of
the units are those of Vela's performance model.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from workbench.backends.npu.hardware import (
    INPUT_GROUP_DEPTH,
    MAX_SUBKERNEL_SIZE,
    Accelerator,
    MemoryMode,
    MemoryName,
    SystemConfig,
)
from workbench.backends.npu.stream.accesses import get_job_depth
from workbench.backends.npu.stream.operation import (
    BRICK_DEPTH,
    SCALE_RECORD_BYTES,
    ActivationFunction,
    FeatureMap,
    Kernel,
    KernelOperation,
    Layout,
    OperandScaleMode,
    Operator,
    Region,
    Shape,
    Upscale,
)
from workbench.utils.int_math import ceil_div, round_up

FUNCTIONAL_UNITS = ("mac", "output", "sram", "flash")
TYPICAL_COMMAND_BYTES = 96  # the register writes of an operation that is not yet encoded

_PASS_CYCLES = 4  # in which each element of a micro-block accumulates up to 32 products
_PIPELINE_JOB_COUNT = 4  # the jobs in flight, over which a memory's latency is shared
_RECORD_FETCH_BYTES = 256  # the scale records in flight

type Count = Any  # an integer, or an array with one for each of several blocks


class Machine(NamedTuple):
    """An accelerator in its system."""

    accelerator: Accelerator
    memory_mode: MemoryMode
    system: SystemConfig

    def get_memory(self, region: int) -> MemoryName:
        if region == Region.CONSTANTS:
            return self.memory_mode.constants
        return self.memory_mode.scratch if region == Region.SCRATCH else "sram"

    def get_latency(self, memory: MemoryName) -> float:
        return self.system.sram_latency if memory == "sram" else self.system.flash_latency

    def get_min_burst_bytes(self, memory: MemoryName) -> int:
        """Return the length that a shorter access takes as long as. A U65's "flash" is DRAM."""
        return 128 if memory == "flash" and self.accelerator.is_u65 else 32

    def get_bytes_per_cycle(self, memory: MemoryName) -> float:
        system = self.system
        return system.sram_bytes_per_cycle if memory == "sram" else system.flash_bytes_per_cycle


class CycleCost(NamedTuple):
    cycles: float = 0
    mac: float = 0  # busy cycles of each functional unit
    output: float = 0
    sram: float = 0
    flash: float = 0

    @property
    def bound(self) -> str:
        """The busiest functional unit."""
        return max(FUNCTIONAL_UNITS, key=self.__getattribute__) if any(self[1:]) else ""

    def add(self, other: CycleCost, times: int = 1) -> CycleCost:
        return CycleCost(*[a + times * b for a, b in zip(self, other, strict=True)])


class _Operand(NamedTuple):
    """A feature map, without its addresses."""

    memory: MemoryName
    shape: Shape
    itemsize: int
    uses_bricks: bool
    has_adjacent_pixels: bool


class Workload(NamedTuple):
    """All that the cycles and the valid blocks of an operation depend on. It is a cache key."""

    operator: Operator
    inputs: tuple[_Operand, ...]
    output: _Operand
    kernel: Kernel
    upscale: Upscale
    has_scalar: bool
    has_lut: bool
    output_rate: float  # cycles per element in the output units of one core
    parameters: tuple[tuple[MemoryName, int], ...]  # bytes of scale records, then of weights

    @property
    def mixes_channels(self) -> bool:
        return self.operator in (Operator.CONVOLUTION, Operator.REDUCE_SUM)

    @property
    def is_single_row(self) -> bool:
        return self.output.shape.height == self.kernel.height == 1

    @property
    def input_block_depth(self) -> int:
        """The input channels of one job, where `mixes_channels`."""
        source = self.inputs[0]
        return min(source.shape.depth, get_job_depth(self.kernel, source.itemsize))


class KernelTiming(NamedTuple):
    """The busy cycles of each unit, and how the operation can overlap with its predecessor."""

    mac: Count
    output: Count
    sram: Count
    flash: Count
    issue: Count  # the least cycles in which the jobs pass through the pipeline
    latency: Count  # of filling and draining the pipeline
    job_count: Count

    @property
    def steady_cycles(self) -> Count:
        """The cycles without `latency`."""
        result = self.issue
        for cycles in self[:4]:
            result = np.maximum(result, cycles)
        return result

    def add_commands(self, byte_count: int, machine: Machine) -> KernelTiming:
        """Return the timing with the fetch of `byte_count` bytes of the command stream."""
        memory = machine.memory_mode.constants
        cycles = getattr(self, memory) + byte_count / machine.get_bytes_per_cycle(memory)
        return self._replace(**{memory: cycles})


def describe_workload(operation: KernelOperation, machine: Machine) -> Workload:
    def describe_operand(feature_map: FeatureMap) -> _Operand:
        itemsize, shape = feature_map.dtype.itemsize, feature_map.shape
        return _Operand(
            machine.get_memory(feature_map.region),
            shape,
            itemsize,
            feature_map.layout is Layout.NHCWB16,
            feature_map.strides.x == shape.depth * itemsize,
        )

    inputs = tuple(map(describe_operand, operation.input_feature_maps))
    return Workload(
        operation.operator,
        inputs,
        describe_operand(operation.ofm),
        operation.kernel,
        operation.upscale,
        operation.operator.is_binary and len(inputs) == 1,
        operation.activation.function is ActivationFunction.LUT,
        _get_output_rate(operation, machine.accelerator.output_units),
        tuple(
            (machine.get_memory(ranges[0].region), sum(item.length for item in ranges))
            for ranges in (operation.scales, operation.weights)
            if ranges
        ),
    )


def estimate_operation(operation: KernelOperation, machine: Machine) -> CycleCost:
    """Estimate `operation` on its own: nothing overlaps with it, and its addresses are ignored."""
    return _estimate_workload(describe_workload(operation, machine), operation.block, machine)


@lru_cache(maxsize=1 << 14)
def _estimate_workload(workload: Workload, block: Shape, machine: Machine) -> CycleCost:
    timing = get_timing(workload, block, machine).add_commands(TYPICAL_COMMAND_BYTES, machine)
    return CycleCost(float(timing.steady_cycles + timing.latency), *timing[:4])


@lru_cache(maxsize=1 << 14)
def get_timing(workload: Workload, block: Shape, machine: Machine) -> KernelTiming:
    return KernelTiming(*map(float, compute_timing(workload, block, machine)))


def compute_timing(
    workload: Workload, block: tuple[Count, Count, Count], machine: Machine
) -> KernelTiming:
    """Return the timing with `block`, whose height, width and depth may be broadcast arrays."""
    output, kernel = workload.output, workload.kernel
    block_rows, block_columns, block_layers = map(ceil_div, output.shape, block, strict=True)
    plane_count = block_rows * block_columns
    block_count = job_count = plane_count * block_layers
    busy: dict[str, Count] = {"sram": 0.0, "flash": 0.0}

    def add_traffic(memory: MemoryName, byte_count: Count) -> Count:
        cycles = byte_count / machine.get_bytes_per_cycle(memory)
        busy[memory] = busy[memory] + cycles
        return cycles

    input_cycles = 0.0
    for operand in workload.inputs:
        if workload.operator.is_elementwise:  # each block reads a broadcast input again
            rows = operand.shape.height + (block_rows - 1) * (operand.shape.height == 1)
            columns = operand.shape.width + (block_columns - 1) * (operand.shape.width == 1)
        else:
            factor = 1 if workload.upscale is Upscale.NONE else 2
            rows, columns = (
                _count_input_reads(size, block_total, stride, extent, factor)
                for size, block_total, stride, extent in (
                    (operand.shape.height, block_rows, kernel.stride_y, kernel.dilated_height),
                    (operand.shape.width, block_columns, kernel.stride_x, kernel.dilated_width),
                )
            )
        if workload.mixes_channels:  # each block reads all input channels
            depth, rows = workload.input_block_depth, rows * block_layers
            job_count = block_count * ceil_div(operand.shape.depth, depth)
        else:
            depth = block[2]
        row_bytes = _count_row_bytes(operand, columns, block_columns, depth, machine)
        input_cycles = input_cycles + add_traffic(operand.memory, rows * row_bytes)
    row_bytes = _count_row_bytes(output, output.shape.width, block_columns, block[2], machine)
    write_cycles = add_traffic(output.memory, output.shape.height * row_bytes)
    for memory, byte_count in workload.parameters:  # read again for each block of the plane
        add_traffic(memory, byte_count * plane_count)

    mac_cycles = _compute_mac_cycles(workload, plane_count, machine.accelerator)
    output_cycles = _compute_output_cycles(workload, plane_count, machine)
    read_latency = max(machine.get_latency(item[0]) for item in workload.inputs)
    write_latency = machine.get_latency(output.memory)
    stage_cycles = input_cycles + mac_cycles + output_cycles + write_cycles
    issue_cycles = (
        block_count * (read_latency + write_latency) + stage_cycles
    ) / _PIPELINE_JOB_COUNT
    first_latency = max([read_latency, *(machine.get_latency(m) for m, _ in workload.parameters)])
    latency = (
        first_latency
        + input_cycles / job_count
        + np.minimum(mac_cycles, output_cycles) / block_count
        + write_latency
    )
    return KernelTiming(
        mac_cycles, output_cycles, busy["sram"], busy["flash"], issue_cycles, latency, job_count
    )


def get_micro_block(workload: Workload, accelerator: Accelerator) -> Shape:
    """Return the outputs that one core computes at once."""
    width, height, depth = accelerator.micro_block
    is_spread = workload.operator is Operator.CONVOLUTION and workload.is_single_row
    if is_spread and workload.output.shape.width % 2 == 0:  # the row takes the whole array
        return Shape(1, width * height, depth)
    return Shape(height, width, depth)


def _count_input_reads(
    size: int, block_count: Count, stride: int, extent: int, upscale_factor: int
) -> Count:
    """Return the rows (or columns) that `block_count` blocks read from an input of `size`."""
    subkernel_count = ceil_div(extent, MAX_SUBKERNEL_SIZE)
    overlap = max(extent - stride * subkernel_count, 0)
    if subkernel_count > 1:  # each subkernel reads its own window, which the input's size bounds
        size += max(size - (extent - stride) // upscale_factor, 0) * (subkernel_count - 1)
    return size + (block_count - 1) * (overlap / upscale_factor)


def _count_row_bytes(
    operand: _Operand, columns: Count, piece_count: Count, depth: Count, machine: Machine
) -> Count:
    """Return the traffic of a row of `columns`, accessed in `piece_count` pieces of `depth`."""
    pixel_bytes = operand.shape.depth * operand.itemsize
    if operand.uses_bricks:
        pixel_bytes = round_up(operand.shape.depth, BRICK_DEPTH) * operand.itemsize
        burst_count = piece_count * ceil_div(operand.shape.depth, BRICK_DEPTH)
    else:
        layer_count = ceil_div(operand.shape.depth, depth)
        is_one_run = (layer_count == 1) & operand.has_adjacent_pixels
        burst_count = np.where(is_one_run, piece_count, columns * layer_count)
    return np.maximum(
        columns * pixel_bytes, burst_count * machine.get_min_burst_bytes(operand.memory)
    )


def _compute_mac_cycles(workload: Workload, plane_count: Count, accelerator: Accelerator) -> Count:
    operator, kernel, source = workload.operator, workload.kernel, workload.inputs[0]
    if operator.is_elementwise:
        return 0.0
    micro_block, (height, width, depth) = (
        get_micro_block(workload, accelerator),
        workload.output.shape,
    )
    micro_block_count = ceil_div(height, micro_block.height) * ceil_div(width, micro_block.width)
    layer_count = ceil_div(depth, micro_block.depth * accelerator.core_count)
    tap_count = kernel.height * kernel.width
    if operator in (Operator.MAX_POOL, Operator.AVERAGE_POOL):
        tap_cycles = 1 if accelerator.macs == 32 else _PASS_CYCLES * source.itemsize
        return micro_block_count * layer_count * max(tap_count, 4) * tap_cycles
    # A pass takes four taps of one channel, a few taps of eight channels, or one tap of a job.
    if operator is Operator.DEPTHWISE:
        pass_count, micro_block_count = ceil_div(tap_count, 4), micro_block_count * source.itemsize
    elif kernel.is_part_kernel_first:
        group_count = ceil_div(source.shape.depth, INPUT_GROUP_DEPTH)
        pass_count = ceil_div(tap_count * source.itemsize, 4) * group_count
    else:
        pass_count = tap_count * ceil_div(source.shape.depth, workload.input_block_depth)
    # The decoder yields 8 weights a cycle, so a block of few micro-blocks stalls on it.
    slot_count = np.maximum(micro_block_count, plane_count * micro_block.depth)
    return slot_count * (layer_count * pass_count * _PASS_CYCLES)


def _compute_output_cycles(workload: Workload, plane_count: Count, machine: Machine) -> Count:
    height, width, depth = workload.output.shape
    if workload.operator.is_elementwise and workload.output.uses_bricks:
        depth = round_up(depth, BRICK_DEPTH)
    cycles = height * width * depth * workload.output_rate / machine.accelerator.core_count
    if not workload.parameters:
        return cycles
    record_latency = machine.get_latency(workload.parameters[0][0])
    record_cycles = depth * SCALE_RECORD_BYTES / _RECORD_FETCH_BYTES * record_latency
    return np.maximum(cycles, plane_count * record_cycles)


def _get_output_rate(operation: KernelOperation, unit_count: int) -> float:
    """Return the cycles that `unit_count` output units take for one element."""
    operator, input_bytes = operation.operator, operation.ifm.dtype.itemsize
    unit_cycles, serial_cycles = 2, 0.0
    if operator.is_elementwise and input_bytes == 4:  # bound by the bandwidth of SHRAM
        unit_cycles = 3 if operator.is_binary else 2
        serial_cycles = (1 if operator.is_binary else 0.5) + 1 / unit_count
    elif operator is Operator.MUL:
        unit_cycles, serial_cycles = 3, operation.ofm.dtype.itemsize / 8
    elif operator in (Operator.ADD, Operator.SUB):
        unit_cycles = 4 if operation.operand_scaling.mode is OperandScaleMode.BOTH_16_BIT else 6
    elif operator is Operator.MAX_POOL:
        unit_cycles = 1
    elif input_bytes == 2 and (operator.has_weights or operator is Operator.REDUCE_SUM):
        unit_cycles = 3  # 40-bit accumulators
    has_function = operation.activation.function is not ActivationFunction.NONE
    return max(unit_cycles / unit_count, serial_cycles, has_function)
