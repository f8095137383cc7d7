"""A layer's weights as they are stored: encoded in slices of output channels."""

from dataclasses import replace
from typing import NamedTuple

from workbench.backends.npu.hardware import SRAM_ALIGNMENT, Accelerator
from workbench.backends.npu.layers import Filter
from workbench.backends.npu.stream.operation import (
    SCALE_RECORD_BYTES,
    AddressRange,
    KernelOperation,
)
from workbench.backends.npu.stream.weights import (
    ScaleRecords,
    WeightLayout,
    encode_scales,
    encode_weights,
)
from workbench.utils.int_math import ceil_div, round_up

_SAMPLE_WEIGHT_COUNT = 1 << 14  # from which the size of a larger filter is extrapolated


class WeightSlice(NamedTuple):
    """The scale records of each core, then the weights of each, for channels `start` to `stop`."""

    start: int
    stop: int
    block_depth: int
    data: bytes
    lengths: tuple[int, ...]  # of the parts of `data`


class WeightPlan(NamedTuple):
    """The slices of each operation of a layer, and their offsets in its weight buffer.

    With `is_double_buffered`, the slices take turns in two halves of the buffer.
    """

    slices: list[list[WeightSlice]]
    is_double_buffered: bool

    @property
    def buffer_bytes(self) -> int:
        sizes = [len(item.data) for slices in self.slices for item in slices]
        return max(sizes[::2]) + max(sizes[1::2]) if self.is_double_buffered else sum(sizes)

    def list_buffer_offsets(self) -> list[list[int]]:
        if self.is_double_buffered:
            (slices,) = self.slices
            half = max(len(item.data) for item in slices[::2])
            return [[index % 2 * half for index in range(len(slices))]]
        offsets, offset = [], 0
        for slices in self.slices:
            offsets.append([offset] * len(slices))
            offset += sum(len(item.data) for item in slices)
        return offsets


def attach_weights(
    operation: KernelOperation, region: int, address: int, lengths: tuple[int, ...]
) -> KernelOperation:
    """Return `operation` with the parts of a `WeightSlice` that starts at `address`."""
    ranges = []
    for length in lengths:
        ranges.append(AddressRange(region, address, length))
        address += length
    core_count = len(ranges) // 2
    return replace(operation, scales=tuple(ranges[:core_count]), weights=tuple(ranges[core_count:]))


class WeightEncoder:
    """Encodes each slice once."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._slices: dict[tuple[Filter, int, int, int], WeightSlice] = {}
        self._bytes_per_channel: dict[Filter, float] = {}

    def encode(self, constants: Filter, start: int, operation: KernelOperation) -> WeightSlice:
        """Return the slice for the block of `operation`, which computes channels from `start`."""
        stop = start + operation.ofm.shape.depth
        key = constants, start, stop, operation.block.depth
        if key not in self._slices:
            records = ScaleRecords(*(field[start:stop] for field in constants.records))
            layout = WeightLayout.from_operation(operation, self._accelerator)
            parts = encode_scales(records, self._accelerator)
            parts += encode_weights(constants.weights[start:stop], layout)
            self._slices[key] = WeightSlice(*key[1:], b"".join(parts), tuple(map(len, parts)))
        return self._slices[key]

    def estimate_lengths(self, constants: Filter, operation: KernelOperation) -> tuple[int, ...]:
        """Estimate `WeightSlice.lengths` before a block is chosen, by encoding some channels."""
        if constants not in self._bytes_per_channel:
            weights = constants.weights
            count = min(round_up(ceil_div(_SAMPLE_WEIGHT_COUNT, weights[0].size), 16), len(weights))
            layout = WeightLayout.from_operation(operation, self._accelerator)
            layout = layout._replace(shape=(count, *layout.shape[1:]), block_depth=16)
            sample = weights[:: len(weights) // count][:count]
            self._bytes_per_channel[constants] = (
                sum(map(len, encode_weights(sample, layout))) / count
            )
        core_count = self._accelerator.core_count
        depth = ceil_div(operation.ofm.shape.depth, core_count)
        lengths = (SCALE_RECORD_BYTES * depth, round(self._bytes_per_channel[constants] * depth))
        return tuple(round_up(n, SRAM_ALIGNMENT) for n in lengths for _ in range(core_count))
