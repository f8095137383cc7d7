"""Block configuration: the output blocks that fit in SHRAM, and the choice of the fastest."""

from functools import lru_cache

import numpy as np

from workbench.backends.npu.hardware import (
    LUT_BANK_COUNT,
    MAX_SUBKERNEL_SIZE,
    MEMORY_MODES,
    OUTPUT_BANK_COUNT,
    SHRAM_BANK_BYTES,
    Accelerator,
)
from workbench.backends.npu.stream.cost import (
    Count,
    Machine,
    Workload,
    compute_timing,
    describe_workload,
    get_micro_block,
)
from workbench.backends.npu.stream.operation import (
    BRICK_DEPTH,
    AccumulatorFormat,
    KernelOperation,
    Operator,
    Shape,
    ShramLayout,
    Upscale,
)
from workbench.errors import UnsupportedError
from workbench.utils.int_math import ceil_div, round_up

MAX_BLOCK = Shape(32, 64, 128)


def compute_shram_layout(
    operation: KernelOperation, accelerator: Accelerator
) -> ShramLayout | None:
    """Return the division of SHRAM for `operation.block`, or None if that block is invalid."""
    machine = Machine(accelerator, MEMORY_MODES["shared-sram"], accelerator.default_system)
    return _compute_layout(describe_workload(operation, machine), operation.block, accelerator)


def choose_block(
    operation: KernelOperation, machine: Machine, block_depth: int | None = None
) -> Shape:
    """Return the valid block with the fewest estimated cycles. `operation.block` is ignored.

    Args:
        operation: Its addresses do not matter, and the length of its weights may be approximate.
        machine: The hardware.
        block_depth: The depth that the weights are encoded for, or None to choose that too.

    Raises:
        UnsupportedError: No block of `block_depth` fits in SHRAM.
    """
    return _search_blocks(describe_workload(operation, machine), machine, block_depth)


@lru_cache(maxsize=1 << 14)
def _compute_layout(
    workload: Workload, block: Shape, accelerator: Accelerator
) -> ShramLayout | None:
    micro_width, micro_height, micro_depth = accelerator.micro_block
    depth_granule = BRICK_DEPTH if block.depth < workload.output.shape.depth else micro_depth
    granules = micro_height, micro_width, depth_granule
    for size, granule, maximum in zip(block, granules, MAX_BLOCK, strict=True):
        if size % granule or not 0 < size <= maximum:
            return None
    input_banks, other_banks = map(int, _count_banks(workload, block, accelerator))
    input_end, end = OUTPUT_BANK_COUNT + input_banks, _get_bank_end(workload, accelerator)
    if input_end + other_banks > end:
        return None
    format = AccumulatorFormat.INT40 if _has_wide_sums(workload) else AccumulatorFormat.INT32
    if workload.operator.is_elementwise:
        return ShramLayout(end, input_end if len(workload.inputs) > 1 else 0, end, format)
    return ShramLayout(input_end, 0, end - other_banks, format)


@lru_cache(maxsize=1 << 14)
def _search_blocks(workload: Workload, machine: Machine, block_depth: int | None) -> Shape:
    accelerator, (height, width, depth) = machine.accelerator, workload.output.shape
    micro_block = get_micro_block(workload, accelerator)
    depths = [
        min(size, round_up(depth, micro_block.depth)) for size in _list_sizes(2, depth, BRICK_DEPTH)
    ]
    blocks = np.ix_(
        _list_sizes(0, height, accelerator.micro_block[1]),
        _list_sizes(1, width, micro_block.width),
        [block_depth] if block_depth else depths,
    )
    input_banks, other_banks = _count_banks(workload, blocks, accelerator)
    fits = input_banks + other_banks <= _get_bank_end(workload, accelerator) - OUTPUT_BANK_COUNT
    if not fits.any():
        raise UnsupportedError(
            f"No block of depth {blocks[2].min()} fits in the SHRAM of {accelerator.name} for a "
            f"{workload.operator.value} with {workload.kernel}."
        )
    timing = compute_timing(workload, blocks, machine)
    # Among blocks of about equal cycles, prefer those that leave bandwidth to the DMA, and large
    # ones: a job probably has some overhead that no published figure gives.
    penalties = (timing.sram + timing.flash) / 16 + 4 * timing.job_count
    scores = np.where(fits, timing.steady_cycles + timing.latency + penalties, np.inf)
    best = np.unravel_index(scores.argmin(), scores.shape)
    return Shape(*(int(sizes.flat[index]) for sizes, index in zip(blocks, best, strict=True)))


@lru_cache(maxsize=4096)
def _list_sizes(axis: int, size: int, granule: int) -> list[int]:
    """Return the smallest multiples of `granule` that split `size` into 1, 2, ... blocks."""
    sizes = range(granule, min(round_up(size, granule), MAX_BLOCK[axis]) + 1, granule)
    return list({ceil_div(size, block): block for block in reversed(sizes)}.values())


def _get_bank_end(workload: Workload, accelerator: Accelerator) -> int:
    """Return the index after the last bank that can hold inputs or accumulators."""
    keeps_tables = accelerator.has_lut_banks or workload.has_lut
    return accelerator.bank_count - LUT_BANK_COUNT * keeps_tables


def _has_wide_sums(workload: Workload) -> bool:
    is_window_pool = workload.operator in (Operator.MAX_POOL, Operator.AVERAGE_POOL)
    return workload.inputs[0].itemsize == 2 and not is_window_pool


def _count_banks(
    workload: Workload, block: tuple[Count, Count, Count], accelerator: Accelerator
) -> tuple[Count, Count]:
    """Return the banks of the input block, and those of the accumulators or the second input."""
    height, width, depth = block
    micro_width, micro_height, _ = accelerator.micro_block
    kernel, itemsize, granules = workload.kernel, workload.inputs[0].itemsize, accelerator.granules

    def compute_input_size(size: Count, stride: int, extent: int, granule: int) -> Count:
        size = (size - 1) * stride + min(extent, MAX_SUBKERNEL_SIZE)
        if workload.upscale is not Upscale.NONE:
            size = ceil_div(size + (workload.upscale is Upscale.NEAREST), 2)
        return round_up(size, granule)

    def count_double_buffer_banks(byte_count: Count, granule: int) -> Count:
        return round_up(2 * ceil_div(byte_count, SHRAM_BANK_BYTES), granule)

    input_depth = depth
    if workload.mixes_channels:
        input_depth = round_up(workload.input_block_depth, 4 if itemsize == 2 else 8)
    input_banks = count_double_buffer_banks(
        compute_input_size(height, kernel.stride_y, kernel.dilated_height, micro_height)
        * compute_input_size(width, kernel.stride_x, kernel.dilated_width, micro_width)
        * round_up(input_depth * itemsize, 8),
        granules.input_32 if itemsize == 4 else granules.input,
    )
    if workload.operator.is_elementwise:
        return input_banks, 0 if workload.has_scalar else input_banks
    if workload.is_single_row and micro_height == 2:
        height = 1
    element_bytes, granule = (
        (5, granules.accumulator_40) if _has_wide_sums(workload) else (4, granules.accumulator_32)
    )
    accumulator_bytes = height * width * round_up(depth, 8) * element_bytes
    return input_banks, count_double_buffer_banks(accumulator_bytes, granule)
