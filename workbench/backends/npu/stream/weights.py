"""The weights of one operation as the hardware reads them: their order, and the scale records.

Weights are int16 arrays of shape (output channels, height, width, input channels) with the zero
point removed. Depthwise weights have one input channel.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, Self

import numpy as np

from workbench import limits
from workbench.backends.npu.hardware import (
    INPUT_GROUP_DEPTH,
    MAX_SUBKERNEL_SIZE,
    SRAM_ALIGNMENT,
    Accelerator,
)
from workbench.backends.npu.stream.operation import SCALE_RECORD_BYTES, KernelOperation, Operator
from workbench.backends.npu.stream.weight_codec import compress_weights, decompress_weights
from workbench.errors import InvalidModelError
from workbench.utils.int_math import ceil_div, round_up

type Traversal = Literal["depth-first", "part-kernel", "depthwise"]

_RECORD = np.dtype([("bias", "<u4"), ("bias_high", "i1"), ("multiplier", "<u4"), ("shift", "u1")])


class WeightLayout(NamedTuple):
    """Everything that determines the order of an operation's weights."""

    accelerator: Accelerator
    shape: tuple[int, int, int, int]
    block_depth: int
    traversal: Traversal
    input_bits: int = 8
    dilation: tuple[int, int] = (1, 1)  # y, x

    @classmethod
    def from_operation(cls, operation: KernelOperation, accelerator: Accelerator) -> Self:
        kernel = operation.kernel
        traversal: Traversal = "part-kernel" if kernel.is_part_kernel_first else "depth-first"
        input_depth = operation.ifm.shape.depth
        if operation.operator is Operator.DEPTHWISE:
            traversal, input_depth = "depthwise", 1
        return cls(
            accelerator,
            (operation.ofm.shape.depth, kernel.height, kernel.width, input_depth),
            operation.block.depth,
            traversal,
            8 * operation.ifm.dtype.itemsize,
            (kernel.dilation_y, kernel.dilation_x),
        )

    @property
    def input_block_depth(self) -> int:
        return 32 if self.traversal == "depth-first" and self.input_bits == 8 else 16

    @property
    def padded_input_depth(self) -> int:
        granules = {"depth-first": self.input_block_depth, "part-kernel": INPUT_GROUP_DEPTH}
        return round_up(self.shape[3], granules.get(self.traversal, 1))

    @property
    def tap_granule(self) -> int:
        """The taps that the hardware takes at once. Each subkernel is padded to a multiple."""
        granules = {"part-kernel": 32 // self.input_bits, "depthwise": 4}
        return granules.get(self.traversal, 1)

    @property
    def padded_tap_count(self) -> int:
        rows, columns = (
            list(_split_evenly(size, MAX_SUBKERNEL_SIZE // dilation))
            for size, dilation in zip(self.shape[1:3], self.dilation, strict=True)
        )
        return sum(
            row_count * column_count * round_up(height * width, self.tap_granule)
            for _, row_count, height in rows
            for _, column_count, width in columns
        )

    def count_padded_weights(self, channel_count: int) -> int:
        """Return the length of the stream of a core that has `channel_count` output channels."""
        padded_channel_count = round_up(channel_count, self.accelerator.micro_block[2])
        return padded_channel_count * self.padded_tap_count * self.padded_input_depth


class ScaleRecords(NamedTuple):
    """For each output channel: `(accumulator + bias) * multiplier / 2**shift`. All are int64."""

    bias: np.ndarray
    multiplier: np.ndarray
    shift: np.ndarray


def choose_traversal(shape: tuple[int, int, int, int], input_bits: int) -> Traversal:
    """Return the order of a convolution's weights that takes the fewer passes of the MAC array."""
    _, height, width, depth = shape
    depth_first = height * width * ceil_div(depth * input_bits, 256)
    part_kernel = ceil_div(height * width * input_bits, 32) * ceil_div(depth, INPUT_GROUP_DEPTH)
    return "part-kernel" if part_kernel <= depth_first else "depth-first"


def encode_weights(weights: np.ndarray, layout: WeightLayout) -> list[bytes]:
    """Return the compressed stream of each core. It is empty for a core with no channel."""
    core_count = layout.accelerator.core_count
    weights = weights.reshape(layout.shape)
    return [
        compress_weights(reorder_weights(weights[core::core_count], layout))
        if core < len(weights)
        else b""
        for core in range(core_count)
    ]


def decode_weights(streams: Sequence[bytes], layout: WeightLayout) -> np.ndarray:
    """Return the weights that the stream of each core holds.

    Raises:
        InvalidModelError: A stream is malformed, or has another length than `layout` implies.
        LimitError: The weights would exceed `limits.tensor_bytes`.
    """
    channel_count, core_count = layout.shape[0], layout.accelerator.core_count
    limits.check("tensor_bytes", 2 * layout.count_padded_weights(channel_count), "A weight tensor")
    core_weights = []
    for core, stream in enumerate(_get_active_streams(streams, channel_count, core_count)):
        shape = (len(range(core, channel_count, core_count)), *layout.shape[1:])
        values = decompress_weights(stream, layout.count_padded_weights(shape[0]))
        # Index 0 collects the padding.
        indices = np.arange(1, math.prod(shape) + 1, dtype=np.int32).reshape(shape)
        weights = np.empty(indices.size + 1, np.int16)
        weights[reorder_weights(indices, layout)] = values
        core_weights.append(weights[1:].reshape(shape))
    return _interleave_cores(core_weights)


def reorder_weights(weights: np.ndarray, layout: WeightLayout) -> np.ndarray:
    """Return the `weights` of one core in the hardware's order, padded with zeros."""
    channel_count, height, width, input_depth = weights.shape
    micro_depth = layout.accelerator.micro_block[2]
    padded_channel_count = round_up(channel_count, micro_depth)
    block_depth = padded_channel_count
    if layout.block_depth < layout.shape[0]:
        block_depth, remainder = divmod(layout.block_depth, layout.accelerator.core_count)
        if remainder or block_depth % micro_depth:
            raise InvalidModelError(
                f"The block depth {layout.block_depth} does not divide into whole micro-blocks "
                f"of {layout.accelerator.name}."
            )
    padded = np.zeros(
        (padded_channel_count, height, width, layout.padded_input_depth), weights.dtype
    )
    padded[:channel_count, :, :, :input_depth] = weights
    pieces = []
    for channels, block_count, _ in _split_evenly(padded_channel_count, block_depth):
        blocks = padded[channels].reshape(block_count, -1, micro_depth, *padded.shape[1:])
        input_runs = _split_evenly(layout.padded_input_depth, layout.input_block_depth)
        parts = [_reorder_blocks(blocks[..., span], count, layout) for span, count, _ in input_runs]
        pieces.append(np.concatenate(parts, axis=1).ravel())
    return np.concatenate(pieces)


def _reorder_blocks(blocks: np.ndarray, input_block_count: int, layout: WeightLayout) -> np.ndarray:
    """Return one row for each output block.

    The axes of `blocks` are block, micro-block, output channel, height, width and input channel.
    """
    step_y, step_x = (MAX_SUBKERNEL_SIZE // dilation for dilation in layout.dilation)
    group_depth = min(INPUT_GROUP_DEPTH, blocks.shape[5])
    group_count = blocks.shape[5] // input_block_count // group_depth
    # Of: 0 block, 1 micro-block, 2 output channel, 3 tap, 4 input block, 5 group, 6 input channel.
    axes = (0, 4, 1, 3, 5, 2, 6) if layout.traversal == "depth-first" else (0, 4, 5, 1, 3, 2, 6)
    subkernels = []
    for top in range(0, blocks.shape[3], step_y):
        for left in range(0, blocks.shape[4], step_x):
            taps = blocks[:, :, :, top : top + step_y, left : left + step_x]
            taps = taps.reshape(*blocks.shape[:3], -1, input_block_count, group_count, group_depth)
            if padding := -taps.shape[3] % layout.tap_granule:
                taps = np.pad(taps, [(0, padding * (axis == 3)) for axis in range(taps.ndim)])
            subkernels.append(taps.transpose(axes).reshape(len(blocks), input_block_count, -1))
    return np.concatenate(subkernels, axis=2).reshape(len(blocks), -1)


def _split_evenly(size: int, step: int) -> Iterator[tuple[slice, int, int]]:
    """Yield the span, count and length of the whole pieces of `size`, then of the remainder."""
    count, remainder = divmod(size, step)
    if count:
        yield slice(0, size - remainder), count, step
    if remainder:
        yield slice(size - remainder, size), 1, remainder


def encode_scales(records: ScaleRecords, accelerator: Accelerator) -> list[bytes]:
    """Return the scale records of each core, padded to a multiple of 16 bytes."""
    bias, multiplier, shift = (np.asarray(field, np.int64) for field in records)
    for name, values, minimum, maximum in (
        ("bias", bias, -(1 << 39), (1 << 39) - 1),
        ("multiplier", multiplier, 0, (1 << 32) - 1),
        ("shift", shift, 0, 63),
    ):
        if (invalid := values[(values < minimum) | (values > maximum)]).size:
            raise InvalidModelError(
                f"A channel's {name} must be from {minimum} to {maximum}, got {invalid[0]}."
            )
    table = np.empty(len(bias), _RECORD)
    table["bias"], table["bias_high"] = bias & 0xFFFFFFFF, bias >> 32
    table["multiplier"], table["shift"] = multiplier, shift
    core_count = accelerator.core_count
    streams = [table[core::core_count].tobytes() for core in range(core_count)]
    return [stream.ljust(round_up(len(stream), SRAM_ALIGNMENT), b"\0") for stream in streams]


def decode_scales(
    streams: Sequence[bytes], channel_count: int, accelerator: Accelerator
) -> ScaleRecords:
    """Return the records of `channel_count` channels from the stream of each core."""
    core_count, tables = accelerator.core_count, []
    for core, stream in enumerate(_get_active_streams(streams, channel_count, core_count)):
        record_count = len(range(core, channel_count, core_count))
        if len(stream) < record_count * SCALE_RECORD_BYTES:
            raise InvalidModelError(
                f"The scale records of {record_count} channels need "
                f"{record_count * SCALE_RECORD_BYTES} bytes, but their range has {len(stream)}."
            )
        tables.append(np.frombuffer(stream, _RECORD, record_count))
    table = _interleave_cores(tables)
    low, high, multiplier, shift = (table[name].astype(np.int64) for name in _RECORD.names or ())
    return ScaleRecords(high << 32 | low, multiplier, shift & 63)


def _get_active_streams(
    streams: Sequence[bytes], channel_count: int, core_count: int
) -> Sequence[bytes]:
    active_count = min(channel_count, core_count)
    if not active_count <= len(streams) <= core_count:
        raise InvalidModelError(
            f"The operation has weights for {len(streams)} cores, but the NPU has {core_count}."
        )
    return streams[:active_count]


def _interleave_cores(arrays: Sequence[np.ndarray]) -> np.ndarray:
    result = np.empty((sum(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)
    for core, array in enumerate(arrays):
        result[core :: len(arrays)] = array
    return result
