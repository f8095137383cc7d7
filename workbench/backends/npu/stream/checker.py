"""Static checks that a command stream gives one defined result on the hardware.

The checks need no data: `_ContentTracker` follows what each byte holds, and `hazards` models what
the hardware runs at the same time.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from workbench import limits
from workbench.backends.npu.hardware import Accelerator
from workbench.backends.npu.stream.footprint import (
    Footprint,
    Segment,
    compute_footprint,
    compute_range_footprint,
    compute_transfer_footprints,
    get_lut_range,
    list_parameter_ranges,
)
from workbench.backends.npu.stream.hazards import HazardError, Pipeline
from workbench.backends.npu.stream.operation import (
    AddressRange,
    DmaTransfer,
    FeatureMap,
    KernelOperation,
    Operation,
    Region,
    Upscale,
)
from workbench.backends.npu.stream.validation import (
    describe_operation,
    describe_region,
    validate_stream,
)
from workbench.errors import prefix_errors

# What a byte holds. A tagged byte holds `tensor number << _TENSOR_SHIFT | byte index` instead.
_UNWRITTEN, _CONSTANT, _UNTAGGED = 0, 1, 2
_TENSOR_SHIFT = 40


class Tag(NamedTuple):
    """The bytes of a dense tensor that a feature map holds. A stride may be 0.

    Byte `b` of pixel (y, x) is byte `offset + y * stride_y + x * stride_x + b` of the tensor.
    """

    tensor: Hashable
    offset: int = 0
    stride_y: int = 0
    stride_x: int = 0


class OperationTags(NamedTuple):
    ifm: Tag | None = None
    ifm2: Tag | None = None
    ofm: Tag | None = None


# Bytes in row-major order, and their tensor: a `Tag`, a `Tag.tensor`, or None.
type TaggedRange = tuple[AddressRange, Hashable]


def check_stream(
    operations: Sequence[Operation],
    accelerator: Accelerator,
    region_sizes: Mapping[int, int],
    inputs: Sequence[TaggedRange] = (),
    outputs: Sequence[TaggedRange] = (),
    tags: Sequence[OperationTags | None] | None = None,
) -> None:
    """Check that `operations` read only what they should, whatever the hardware's timing.

    Args:
        operations: The stream, with its waits.
        accelerator: The hardware.
        region_sizes: The bytes of each region. Each is taken to be a separate memory.
        inputs: The bytes that are written before the stream starts, besides the constants.
        outputs: The bytes that are read after it stops.
        tags: For each operation, what its feature maps should hold. Without tags, any written
            byte may be read.

    Raises:
        HazardError: A read finds unwritten or stale bytes, an operation overwrites its own input,
            a wait is missing, or BLOCKDEP is too large. The message has the command and address.
        WorkbenchError: As `validation.validate_stream`.
    """
    validate_stream(operations, accelerator, region_sizes)
    sizes = {**region_sizes, Region.SHRAM: accelerator.shram_bytes}
    pipeline, contents = Pipeline(accelerator, sizes), _ContentTracker(accelerator, sizes)
    for address_range, tensor in inputs:
        contents.write(compute_range_footprint(address_range), _tag_bytes(tensor))
    for index, operation in enumerate(operations):
        name = describe_operation(operation, index)
        with prefix_errors(name):
            if isinstance(operation, KernelOperation):
                contents.apply_kernel(operation, (tags and tags[index]) or OperationTags())
            elif isinstance(operation, DmaTransfer):
                contents.apply_transfer(operation)
            pipeline.issue(operation, name)
    for address_range, tensor in outputs:
        footprint = compute_range_footprint(address_range)
        contents.check_read("an output", footprint, _tag_bytes(tensor))


def _tag_bytes(tensor: Hashable) -> Tag | None:
    return tensor if isinstance(tensor, Tag | None) else Tag(tensor)


class _ContentTracker:
    """Shadow memory, with one entry for each byte of the writable regions."""

    def __init__(self, accelerator: Accelerator, sizes: Mapping[int, int]) -> None:
        writable_sizes = {key: size for key, size in sizes.items() if key != Region.CONSTANTS}
        limits.check("tensor_bytes", 8 * sum(writable_sizes.values()), "The checker's memory")
        self._accelerator = accelerator
        self._shadows = {key: np.zeros(size, np.int64) for key, size in writable_sizes.items()}
        self._tensor_numbers: dict[Hashable, int] = {}

    def apply_transfer(self, transfer: DmaTransfer) -> None:
        """Copy the source's entries. Unwritten ones too: a transfer may include padding."""
        if transfer.source.length:
            source, destination = compute_transfer_footprints(transfer)
            is_constant = source.region == Region.CONSTANTS
            entries = _CONSTANT if is_constant else next(self._iterate_views(source))[1]
            next(self._iterate_views(destination))[1][...] = entries

    def apply_kernel(self, operation: KernelOperation, tags: OperationTags) -> None:
        self.check_read("the input", compute_footprint(operation.ifm), tags.ifm, operation)
        if isinstance(operation.ifm2, FeatureMap):
            self.check_read("the second input", compute_footprint(operation.ifm2), tags.ifm2)
        for name, address_range in list_parameter_ranges(operation, self._accelerator):
            for segment, view in self._iterate_views(compute_range_footprint(address_range)):
                self._check_entries(f"the {name}", address_range.region, segment, view, _CONSTANT)
        self.write(compute_footprint(operation.ofm), tags.ofm)
        if not (self._accelerator.has_lut_banks or get_lut_range(operation, self._accelerator)):
            self._shadows[Region.SHRAM][self._accelerator.lut_address :] = _UNTAGGED

    def write(self, footprint: Footprint, tag: Tag | None) -> None:
        for segment, view in self._iterate_views(footprint):
            view[...] = _UNTAGGED if tag is None else self._compute_entries(segment, tag)

    def check_read(
        self,
        name: str,
        footprint: Footprint,
        tag: Tag | None,
        window: KernelOperation | None = None,
    ) -> None:
        """Check the bytes of `footprint`, except rows and columns that `window` steps over."""
        for segment, view in self._iterate_views(footprint):
            expected = None if tag is None else self._compute_entries(segment, tag)
            self._check_entries(name, footprint.region, segment, view, expected, window)

    def _iterate_views(self, footprint: Footprint) -> Iterator[tuple[Segment, np.ndarray]]:
        if footprint.region != Region.CONSTANTS:
            shadow = self._shadows[footprint.region]
            yield from ((item, item.create_shadow_view(shadow)) for item in footprint.segments)

    def _compute_entries(self, segment: Segment, tag: Tag) -> np.ndarray:
        rows, columns, channels = segment.box
        number = self._tensor_numbers.setdefault(tag.tensor, len(self._tensor_numbers) + 1)
        row_starts = np.arange(rows.start, rows.stop)[:, None] * tag.stride_y
        pixels = row_starts + np.arange(columns.start, columns.stop) * tag.stride_x
        itemsize = segment.strides[-1]
        offsets = np.arange(channels.start * itemsize, channels.stop * itemsize)
        offsets += (number << _TENSOR_SHIFT) + tag.offset
        return np.asarray(pixels[:, :, None, None] + offsets.reshape(segment.shape[2], -1))

    def _check_entries(
        self,
        name: str,
        region: int,
        segment: Segment,
        actual: np.ndarray,
        expected: np.ndarray | int | None,
        window: KernelOperation | None = None,
    ) -> None:
        is_wrong = actual == _UNWRITTEN if expected is None else actual != expected
        if window is not None and is_wrong.any():
            is_wrong &= _compute_tap_mask(window)[segment.box[:2]][:, :, None, None]
        if is_wrong.any():
            position = np.unravel_index(is_wrong.argmax(), is_wrong.shape)
            message = (
                f"{name} at {segment.get_byte_address(position):#x} of {describe_region(region)} "
                f"holds {self._describe_entry(int(actual[position]))}"
            )
            if expected is not None:
                entry = int(np.broadcast_to(expected, actual.shape)[position])
                message += f", not {self._describe_entry(entry)}"
            raise HazardError(f"{message}.")

    def _describe_entry(self, entry: int) -> str:
        number, byte_index = divmod(entry, 1 << _TENSOR_SHIFT)
        if number:
            return f"byte {byte_index} of {list(self._tensor_numbers)[number - 1]}"
        return ("an unwritten byte", "a constant", "another operation's data")[entry]


def _compute_tap_mask(operation: KernelOperation) -> np.ndarray:
    """Return, for each row and column of the input, whether some window has a tap on it."""
    kernel, padding = operation.kernel, operation.padding
    factor = 1 if operation.upscale is Upscale.NONE else 2
    axes = (
        (kernel.height, kernel.stride_y, kernel.dilation_y, padding.top),
        (kernel.width, kernel.stride_x, kernel.dilation_x, padding.left),
    )
    masks = []
    for axis, (tap_count, stride, dilation, before) in enumerate(axes):
        mask = np.zeros(before + (operation.ofm.shape[axis] * stride + tap_count * dilation), bool)
        for tap in range(tap_count):
            mask[tap * dilation :: stride][: operation.ofm.shape[axis]] = True
        positions = np.flatnonzero(mask[before:]) // factor
        masks.append(np.isin(np.arange(operation.ifm.shape[axis]), positions))
    return np.asarray(np.logical_and.outer(*masks))
