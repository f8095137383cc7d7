"""The bytes that an operation reads and writes, as strided blocks of its regions."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.backends.npu.hardware import Accelerator
from workbench.backends.npu.stream.operation import (
    BRICK_DEPTH,
    LUT_SLOT_BYTES,
    ActivationFunction,
    AddressRange,
    DmaTransfer,
    FeatureMap,
    KernelOperation,
    Layout,
    Region,
    Shape,
)

type Box = tuple[slice, slice, slice]  # rows, columns and channels, each with a start and a stop


class Segment(NamedTuple):
    """A box of a feature map whose addresses are affine.

    `shape` and `strides` (in bytes) run over rows, columns, bricks and channels within a brick.
    """

    box: Box
    address: int
    shape: tuple[int, int, int, int]
    strides: tuple[int, int, int, int]

    def compute_extent(self) -> tuple[int, int]:
        """Return the address of the lowest byte, and one past that of the highest."""
        start, end = self.address, self.address + self.strides[-1]
        for size, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                start += (size - 1) * stride
            else:
                end += (size - 1) * stride
        return start, end

    def get_byte_address(self, position: Sequence[Any]) -> int:
        """Return the address of the byte at `position` in a shadow view."""
        return self.address + int(np.dot(position, (*self.strides[:3], 1)))

    def create_view(self, region: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Return the elements, as a view of the uint8 array `region`."""
        return np.ndarray(self.shape, dtype, region, self.address, self.strides)

    def create_shadow_view(self, shadow: np.ndarray) -> np.ndarray:
        """Return a view of `shadow`, which has one entry per byte. The last axis is over bytes."""
        scale = shadow.itemsize
        shape = (*self.shape[:3], self.shape[3] * self.strides[3])
        strides = (*(stride * scale for stride in self.strides[:3]), scale)
        return np.ndarray(shape, shadow.dtype, shadow, self.address * scale, strides)


class Footprint(NamedTuple):
    """A set of bytes in `region`, all from `start` to `end`."""

    region: int
    start: int
    end: int
    segments: tuple[Segment, ...]


def get_full_box(shape: Shape) -> Box:
    return slice(0, shape.height), slice(0, shape.width), slice(0, shape.depth)


def compute_footprint(feature_map: FeatureMap, box: Box | None = None) -> Footprint:
    """Return the bytes of `feature_map`, or of its elements in `box`."""
    segments = tuple(_iterate_segments(feature_map, box or get_full_box(feature_map.shape)))
    extents = [segment.compute_extent() for segment in segments] or [(0, 0)]
    start, end = min(start for start, _ in extents), max(end for _, end in extents)
    return Footprint(feature_map.region, start, end, segments)


def compute_range_footprint(
    address_range: AddressRange, row_count: int = 1, row_length: int | None = None
) -> Footprint:
    """Return the bytes of `address_range`, or of evenly spaced rows that span it."""
    region, address, length = address_range
    row_length = length if row_length is None else row_length
    row_stride = (length - row_length) // max(row_count - 1, 1)
    box = get_full_box(Shape(row_count, 1, row_length))
    segment = Segment(box, address, (row_count, 1, 1, row_length), (row_stride, 0, 0, 1))
    return Footprint(region, address, address + length, (segment,))


def compute_transfer_footprints(transfer: DmaTransfer) -> tuple[Footprint, Footprint]:
    """Return the source and the destination of `transfer`, in segments of the same shape."""
    rows = transfer.row_count, transfer.source.length // transfer.row_count
    return (
        compute_range_footprint(transfer.source, *rows),
        compute_range_footprint(transfer.destination, *rows),
    )


def get_lut_range(operation: KernelOperation, accelerator: Accelerator) -> AddressRange | None:
    """Return the table that `operation` reads from SHRAM, if it has one."""
    if operation.activation.function is not ActivationFunction.LUT:
        return None
    itemsize = operation.ofm.dtype.itemsize
    length = 512 * 4 if itemsize == 2 else 256 * itemsize  # for 16 bits, pairs of base and slope
    address = accelerator.lut_address + operation.activation.lut_index * LUT_SLOT_BYTES
    return AddressRange(Region.SHRAM, address, length)


def list_parameter_ranges(
    operation: KernelOperation, accelerator: Accelerator
) -> list[tuple[str, AddressRange]]:
    """Return the name and the range of the weights, scale records and table of `operation`."""
    ranges = [("weights", item) for item in operation.weights if item.length]
    ranges += [("scales", item) for item in operation.scales if item.length]
    lut_range = get_lut_range(operation, accelerator)
    return [*ranges, ("table", lut_range)] if lut_range else ranges


def read_elements(feature_map: FeatureMap, footprint: Footprint, region: np.ndarray) -> np.ndarray:
    """Return a copy of `feature_map` as an array [H, W, C]. `footprint` is all of it."""
    array = np.empty(feature_map.shape, feature_map.dtype)
    for segment in footprint.segments:
        # Splitting the channel axis never copies, so this writes into `array`.
        array[segment.box].reshape(segment.shape)[...] = segment.create_view(region, array.dtype)
    return array


def write_elements(array: np.ndarray, footprint: Footprint, region: np.ndarray) -> None:
    """Store `array`, of shape [H, W, C], in the feature map whose bytes are `footprint`."""
    for segment in footprint.segments:
        segment.create_view(region, array.dtype)[...] = array[segment.box].reshape(segment.shape)


def _iterate_segments(feature_map: FeatureMap, box: Box) -> Iterator[Segment]:
    rows, columns, channels = box
    itemsize = feature_map.dtype.itemsize
    stride_y, stride_x, stride_c = feature_map.strides
    if feature_map.layout is Layout.NHCWB16:
        stride_x = BRICK_DEPTH * itemsize
        channel_runs = list(_split_into_bricks(channels.start, channels.stop))
    else:
        stride_c = BRICK_DEPTH * itemsize
        channel_runs = [(channels.start, 1, channels.stop - channels.start)]
    strides = stride_y, stride_x, stride_c, itemsize
    for tile in feature_map.iterate_tiles():
        top, bottom = max(rows.start, tile.top), min(rows.stop, tile.top + tile.height)
        left, right = max(columns.start, tile.left), min(columns.stop, tile.left + tile.width)
        if top >= bottom or left >= right:
            continue
        address = tile.address + (top - tile.top) * stride_y + (left - tile.left) * stride_x
        for first, brick_count, depth in channel_runs:
            brick, lane = divmod(first, BRICK_DEPTH)
            yield Segment(
                (slice(top, bottom), slice(left, right), slice(first, first + brick_count * depth)),
                address + brick * stride_c + lane * itemsize,
                (bottom - top, right - left, brick_count, depth),
                strides,
            )


def _split_into_bricks(start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Yield the first channel, the brick count and the depth of runs that cover the channels."""
    while start < stop:
        depth = min(BRICK_DEPTH - start % BRICK_DEPTH, stop - start)
        brick_count = (stop - start) // BRICK_DEPTH if depth == BRICK_DEPTH else 1
        yield start, brick_count, depth
        start += brick_count * depth
