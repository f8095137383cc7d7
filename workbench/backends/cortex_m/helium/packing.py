"""Copies the input of one output row to scratch memory, so that each window is contiguous there."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, groupby
from typing import NamedTuple

import numpy as np

from workbench.backends.cortex_m.assembler.mve import (
    MAX_OFFSET,
    Q0,
    S8,
    S32,
    VECTOR_BYTES,
    VectorRegister,
)
from workbench.backends.cortex_m.assembler.thumb import Label
from workbench.backends.cortex_m.assembler.thumb_operands import (
    R0,
    R1,
    R2,
    R3,
    R4,
    R6,
    R7,
    R8,
    SP,
    Condition,
)
from workbench.backends.cortex_m.helium.frame import Cursor, KernelAssembler, Slot
from workbench.backends.cortex_m.layers import WeightedLayer
from workbench.core import window
from workbench.utils.int_math import ceil_div, round_up

_BATCH_SIZE = 4  # the instructions that one `vpst` predicates
_MAX_UNROLLED_VECTORS = 8


def compute_padding(layer: WeightedLayer) -> tuple[window.Stripe, window.Stripe]:
    """Return the rows and the columns that `layer` reads, with their padding."""
    return (
        layer.rows.compute_input_range(0, layer.output_shape.height, layer.input_shape.height),
        layer.columns.compute_input_range(0, layer.output_shape.width, layer.input_shape.width),
    )


@dataclass(eq=False)
class Packing(ABC):
    """A layout of scratch memory, for the input channels of one of `group_count` groups."""

    layer: WeightedLayer
    group_count: int

    @property
    def channel_count(self) -> int:
        return self.layer.input_shape.channels // self.group_count

    @property
    @abstractmethod
    def scratch_bytes(self) -> int: ...

    @property
    @abstractmethod
    def pixel_bytes(self) -> int:
        """The distance between the windows of adjacent pixels."""

    @property
    def term_count(self) -> int:
        """The bytes of one output's window."""
        return self.layer.weights[0].size

    @abstractmethod
    def arrange_weights(self) -> np.ndarray:
        """Return the weights, of shape (output channels, `term_count`)."""

    @abstractmethod
    def emit_setup(self, assembler: KernelAssembler) -> None:
        """Emit what runs once for each stripe."""

    @abstractmethod
    def emit_row(self, assembler: KernelAssembler) -> None:
        """Pack the rows from `Slot.TOP_ROW` on, which is or would be at `Slot.INPUT`."""

    @abstractmethod
    def estimate_setup(self) -> float: ...

    @abstractmethod
    def estimate_row(self) -> float: ...


def emit_fill(assembler: KernelAssembler, ranges: list[range]) -> None:
    """Fill byte ranges of scratch memory with padding. Each grows to whole vectors."""
    if not ranges:
        return
    assembler.load_slot(R0, Slot.CONSTANTS)
    assembler.vldrw(S32, Q0, R0)
    assembler.load_slot(R0, Slot.SCRATCH)
    destination = Cursor(assembler, R0, is_aligned=True)
    for byte_range in ranges:
        offsets = range(byte_range.start & -VECTOR_BYTES, byte_range.stop, VECTOR_BYTES)
        if iteration_count := len(offsets) // _BATCH_SIZE:
            destination.seek(offsets[0])
            with assembler.hardware_loop(iteration_count):
                for offset in offsets[:_BATCH_SIZE]:
                    destination.store(Q0, offset)
                destination.seek(offsets[0] + _BATCH_SIZE * VECTOR_BYTES)
            destination.position = offsets[0] + iteration_count * _BATCH_SIZE * VECTOR_BYTES
        for offset in offsets[iteration_count * _BATCH_SIZE :]:
            destination.store(Q0, offset)


def estimate_fill(ranges: list[range]) -> float:
    return sum(4 + 1.25 * len(byte_range) / VECTOR_BYTES for byte_range in ranges)


class Copy(NamedTuple):
    """Copies `piece_count` pieces of `byte_count` bytes, and writes nothing else."""

    source: int
    destination: int
    byte_count: int
    piece_count: int
    source_step: int
    destination_step: int

    def estimate_instructions(self) -> float:
        vector_count = ceil_div(self.byte_count, VECTOR_BYTES)
        far_count = (self.source_step > MAX_OFFSET) + (self.destination_step > MAX_OFFSET)
        per_vector = 2.5 if self.byte_count < VECTOR_BYTES else 2.25
        return 3 + self.piece_count * (vector_count * per_vector + far_count)

    def emit(self, assembler: KernelAssembler, source: Cursor, destination: Cursor) -> None:
        is_long = self.byte_count > _MAX_UNROLLED_VECTORS * VECTOR_BYTES
        if self.byte_count < VECTOR_BYTES:
            assembler.mov(R7, self.byte_count)
            assembler.vctp(S8, R7)
        unroll = max(1, _BATCH_SIZE // ceil_div(self.byte_count, VECTOR_BYTES))
        iteration_count = self.piece_count // unroll
        if iteration_count > 1:
            source.seek(self.source)
            destination.seek(self.destination)
            count = iteration_count
            with assembler.loop(R7, count) if is_long else assembler.hardware_loop(count):
                self._emit_pieces(assembler, source, destination, range(unroll))
                source.seek(self.source + unroll * self.source_step)
                destination.seek(self.destination + unroll * self.destination_step)
            copied_count = iteration_count * unroll
            source.position = self.source + copied_count * self.source_step
            destination.position = self.destination + copied_count * self.destination_step
        else:
            copied_count = 0
        self._emit_pieces(assembler, source, destination, range(copied_count, self.piece_count))

    def _emit_pieces(
        self, assembler: KernelAssembler, source: Cursor, destination: Cursor, pieces: range
    ) -> None:
        vector_count, remainder = divmod(self.byte_count, VECTOR_BYTES)
        starts = [
            (
                self.source + piece * self.source_step,
                self.destination + piece * self.destination_step,
            )
            for piece in pieces
        ]
        offsets = list(range(0, vector_count * VECTOR_BYTES, VECTOR_BYTES))
        if self.byte_count > _MAX_UNROLLED_VECTORS * VECTOR_BYTES:
            for start in starts:
                vectors = Copy(*start, VECTOR_BYTES, vector_count, VECTOR_BYTES, VECTOR_BYTES)
                vectors.emit(assembler, source, destination)
            offsets = []
        if remainder:  # the last vector overlaps the one before, or is predicated
            offsets.append(max(self.byte_count - VECTOR_BYTES, 0))
        moves = [
            (first + offset, second + offset) for first, second in starts for offset in offsets
        ]
        # No scalar instruction, such as the `add` of a long step, may be in a predicated block.
        batch_size = _BATCH_SIZE if self.destination_step <= MAX_OFFSET else 1
        for batch in batched(moves, batch_size, strict=False):
            for register, (offset, _) in zip(VectorRegister, batch, strict=False):
                source.load(register, offset)
            destination.seek(batch[0][1])
            if not vector_count:
                assembler.vpst(len(batch))
            for register, (_, offset) in zip(VectorRegister, batch, strict=False):
                destination.store(register, offset)


class CopyPacking(Packing):
    """Fills scratch memory with padding, and overwrites that with the same copies of each row.

    A window row that is above the image has been so since the stripe began, so its padding is
    intact. The fill is repeated only for a window that extends below the image.
    """

    @property
    @abstractmethod
    def window_row_bytes(self) -> int:
        """The distance between the copies of consecutive window rows."""

    @abstractmethod
    def list_copies(self) -> list[Copy]: ...

    @cached_property
    def _fill_ranges(self) -> list[range]:
        is_padded = any(axis.before or axis.after for axis in compute_padding(self.layer))
        return [range(self.scratch_bytes)] * is_padded

    def estimate_setup(self) -> float:
        return estimate_fill(self._fill_ranges)

    def estimate_row(self) -> float:
        copies = sum(copy.estimate_instructions() for copy in self.list_copies())
        return 8 + self.layer.rows.size * (8 + copies)

    def emit_setup(self, assembler: KernelAssembler) -> None:
        emit_fill(assembler, self._fill_ranges)

    def emit_row(self, assembler: KernelAssembler) -> None:
        rows, padding = self.layer.rows, compute_padding(self.layer)[0]
        row, row_count, source, destination = R8, R6, R4, R2
        is_padded = padding.before or padding.after
        if is_padded:
            assembler.ldrd(row, row_count, SP, Slot.TOP_ROW)
        if padding.after:
            assembler.add(R0, row, rows.extent)
            assembler.cmp(R0, row_count)
            assembler.b(filled := Label(), Condition.LE)
            emit_fill(assembler, self._fill_ranges)
            assembler.bind(filled)
        assembler.load_slot(source, Slot.INPUT)
        assembler.load_slot(destination, Slot.SCRATCH)
        with assembler.loop(R0, rows.size):
            row_end = Label()
            if is_padded:
                assembler.cmp(row, row_count)
                assembler.add(row, row, rows.dilation)
                assembler.b(row_end, Condition.HS)  # unsigned, so also for a negative row
            assembler.mov(R1, source)
            assembler.mov(R3, destination)
            cursors = Cursor(assembler, R1), Cursor(assembler, R3)
            for copy in self.list_copies():
                copy.emit(assembler, *cursors)
            assembler.bind(row_end)
            assembler.add(source, source, rows.dilation * self.layer.inputs[0].row_bytes)
            assembler.add(destination, destination, self.window_row_bytes)


class ColumnPacking(CopyPacking):
    """Stores (column, window row, channel), so that windows overlap. Columns have no dilation."""

    @property
    def window_row_bytes(self) -> int:
        return self.channel_count

    @property
    def _column_bytes(self) -> int:
        return self.layer.rows.size * self.channel_count

    @property
    def pixel_bytes(self) -> int:
        return self.layer.columns.stride * self._column_bytes

    @property
    def scratch_bytes(self) -> int:
        last_window = (self.layer.output_shape.width - 1) * self.pixel_bytes
        return round_up(last_window + self.term_count, VECTOR_BYTES)

    def arrange_weights(self) -> np.ndarray:
        return self.layer.weights.transpose(0, 2, 1, 3).reshape(-1, self.term_count)

    def list_copies(self) -> list[Copy]:
        columns, step = compute_padding(self.layer)[1], self._column_bytes
        channels = self.layer.input_shape.channels
        return [Copy(0, columns.before * step, self.channel_count, columns.stop, channels, step)]


class WindowPacking(CopyPacking):
    """Stores (pixel, window row, window column, channel), as im2col does."""

    @property
    def window_row_bytes(self) -> int:
        return self.layer.columns.size * self.channel_count

    @property
    def pixel_bytes(self) -> int:
        return round_up(self.term_count, 4)

    @property
    def scratch_bytes(self) -> int:
        return round_up(self.layer.output_shape.width * self.pixel_bytes, VECTOR_BYTES)

    def arrange_weights(self) -> np.ndarray:
        return self.layer.weights.reshape(-1, self.term_count)

    def list_copies(self) -> list[Copy]:
        """Return a copy for each run of pixels that have the same adjacent taps in the image."""
        columns, (_, width, channels) = self.layer.columns, self.layer.input_shape
        run_size = columns.size if columns.dilation == self.group_count == 1 else 1
        copies = []
        for first_tap in range(0, columns.size, run_size):
            starts = np.arange(self.layer.output_shape.width) * columns.stride
            starts += first_tap * columns.dilation - columns.pad_before
            tap_ranges = np.stack([-starts, width - starts], axis=1).clip(0, run_size).tolist()
            pixel = 0
            for (low, high), pixels in groupby(tap_ranges):
                count = len(list(pixels))
                if low < high:
                    copy = Copy(
                        source=(int(starts[pixel]) + low) * channels,
                        destination=pixel * self.pixel_bytes
                        + (first_tap + low) * self.channel_count,
                        byte_count=(high - low) * self.channel_count,
                        piece_count=count,
                        source_step=columns.stride * channels,
                        destination_step=self.pixel_bytes,
                    )
                    copies.append(copy)
                pixel += count
        return copies
