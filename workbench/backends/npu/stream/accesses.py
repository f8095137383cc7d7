"""What an operation accesses: as a whole, in each output block, and in each job."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from workbench.backends.npu.hardware import Accelerator
from workbench.backends.npu.stream.footprint import (
    Box,
    Footprint,
    compute_footprint,
    compute_range_footprint,
    compute_transfer_footprints,
    get_lut_range,
    list_parameter_ranges,
)
from workbench.backends.npu.stream.operation import (
    LUT_AREA_BYTES,
    AddressRange,
    DmaTransfer,
    FeatureMap,
    Kernel,
    KernelOperation,
    Operator,
    Region,
    Upscale,
)
from workbench.backends.npu.stream.validation import describe_region
from workbench.utils.int_math import ceil_div

_REDUCTIONS = Operator.CONVOLUTION, Operator.REDUCE_SUM


class Accesses(NamedTuple):
    """Feature maps come first in each list, then parameters and overwritten tables."""

    reads: Sequence[Footprint]
    writes: Sequence[Footprint]


class OverlapFinder:
    """Exact intersection of footprints that lie within regions of `region_sizes` bytes."""

    def __init__(self, region_sizes: Mapping[int, int]) -> None:
        self._marks = {region: np.zeros(size, bool) for region, size in region_sizes.items()}

    def find_overlap(self, firsts: Iterable[Footprint], seconds: Sequence[Footprint]) -> str | None:
        """Return the address of a byte that is in one of `firsts` and in one of `seconds`."""
        for first, second in ((first, second) for first in firsts for second in seconds):
            if first.region != second.region or max(first.start, second.start) >= min(
                first.end, second.end
            ):
                continue
            marks = self._marks[first.region]
            for segment in first.segments:
                segment.create_shadow_view(marks)[...] = True
            for segment in second.segments:
                if (view := segment.create_shadow_view(marks)).any():
                    address = segment.get_byte_address(np.unravel_index(view.argmax(), view.shape))
                    marks[first.start : first.end] = False
                    return f"{address:#x} of {describe_region(first.region)}"
            for segment in first.segments:
                segment.create_shadow_view(marks)[...] = False
        return None


def list_accesses(operation: KernelOperation | DmaTransfer, accelerator: Accelerator) -> Accesses:
    if isinstance(operation, DmaTransfer):
        source, destination = compute_transfer_footprints(operation)
        return Accesses([source], [destination])
    parameters = list_parameter_ranges(operation, accelerator)
    reads = list(map(compute_footprint, operation.input_feature_maps))
    reads += [compute_range_footprint(address_range) for _, address_range in parameters]
    writes = [compute_footprint(operation.ofm)]
    if not (accelerator.has_lut_banks or get_lut_range(operation, accelerator)):
        tables = AddressRange(Region.SHRAM, accelerator.lut_address, LUT_AREA_BYTES)
        writes.append(compute_range_footprint(tables))
    return Accesses(reads, writes)


def count_blocks(operation: KernelOperation) -> int:
    return math.prod(map(ceil_div, operation.ofm.shape, operation.block, strict=True))


def get_block(operation: KernelOperation, index: int) -> Box:
    """Return the output block at `index`. Blocks run along channels, then across, then down."""
    spans = []
    for size, limit in zip(operation.block[::-1], operation.ofm.shape[::-1], strict=True):
        index, step = divmod(index, ceil_div(limit, size))
        spans.append(slice(step * size, min((step + 1) * size, limit)))
    return spans[2], spans[1], spans[0]


def get_job_depth(kernel: Kernel, input_itemsize: int) -> int:
    """Return the most input channels in a job of a convolution or a sum over channels."""
    return 16 if kernel.is_part_kernel_first or input_itemsize == 2 else 32


def list_job_reads(operation: KernelOperation, job_index: int) -> list[Footprint]:
    """Return the input of a job: one output block's, or one depth slice of that in a reduction."""
    depth = job_depth = operation.ifm.shape.depth
    if operation.operator in _REDUCTIONS:
        job_depth = get_job_depth(operation.kernel, operation.ifm.dtype.itemsize)
    block_index, slice_index = divmod(job_index, ceil_div(depth, job_depth))
    if block_index >= count_blocks(operation):
        return []
    channels = slice(slice_index * job_depth, min((slice_index + 1) * job_depth, depth))
    return list_block_reads(operation, block_index, channels)


def list_block_reads(
    operation: KernelOperation, index: int, reduced_channels: slice | None = None
) -> list[Footprint]:
    """Return the inputs of the block at `index`. A reduction reads `reduced_channels`, or all."""
    kernel, ifm = operation.kernel, operation.ifm
    rows, columns, channels = block = get_block(operation, index)
    if operation.operator.is_elementwise:
        return [_compute_broadcast_footprint(item, block) for item in operation.input_feature_maps]
    if operation.operator in _REDUCTIONS:
        channels = reduced_channels or slice(0, ifm.shape.depth)
    factor = 1 if operation.upscale is Upscale.NONE else 2

    def map_to_input(outputs: slice, stride: int, extent: int, before: int) -> slice:
        start, stop = outputs.start * stride - before, (outputs.stop - 1) * stride + extent - before
        return slice(start // factor, ceil_div(stop, factor))

    rows = map_to_input(rows, kernel.stride_y, kernel.dilated_height, operation.padding.top)
    columns = map_to_input(columns, kernel.stride_x, kernel.dilated_width, operation.padding.left)
    return [compute_footprint(ifm, (rows, columns, channels))]


def _compute_broadcast_footprint(feature_map: FeatureMap, block: Box) -> Footprint:
    rows, columns, channels = (
        slice(0, 1) if size == 1 else axis
        for size, axis in zip(feature_map.shape, block, strict=True)
    )
    return compute_footprint(feature_map, (rows, columns, channels))
