"""Interleaves four input rows at a time with `vst4`, so that a word holds one channel's column."""

from functools import cached_property

import numpy as np

from workbench.backends.cortex_m.assembler.mve import (
    MAX_OFFSET,
    Q0,
    S8,
    VECTOR_BYTES,
    VectorRegister,
)
from workbench.backends.cortex_m.assembler.thumb_operands import (
    LR,
    R0,
    R1,
    R2,
    R3,
    R4,
    R6,
    R7,
    R8,
    R10,
    R11,
    R12,
    SP,
    Condition,
)
from workbench.backends.cortex_m.helium.frame import Cursor, KernelAssembler, Slot
from workbench.backends.cortex_m.helium.packing import (
    Packing,
    compute_padding,
    emit_fill,
    estimate_fill,
)
from workbench.utils.int_math import ceil_div, round_up

WORD_BYTES = 4
_STORE_BYTES = WORD_BYTES * VECTOR_BYTES  # what one `vst4` writes
_SOURCES, _SOURCE_STEPS = (R0, R2, R4, R6), (R8, R10, R11, R12)


class TransposedPacking(Packing):
    """Stores (plane, column, channel, row), where each plane has four rows of the window.

    A group has all channels, or at most 16. Rows past the end of the window hold arbitrary bytes.
    """

    @property
    def plane_count(self) -> int:
        return ceil_div(self.layer.rows.size, WORD_BYTES)

    @property
    def column_bytes(self) -> int:
        return WORD_BYTES * self.channel_count if self.group_count == 1 else _STORE_BYTES

    @property
    def pixel_bytes(self) -> int:
        return self.layer.columns.stride * self.column_bytes

    @cached_property
    def _extents(self) -> tuple[int, int, int, int]:
        """In a plane: the image's start and end, the end of its stores, and of the padding."""
        columns = compute_padding(self.layer)[1]
        start, size = columns.before * self.column_bytes, columns.stop * self.column_bytes
        end = start + size
        return (
            start,
            end,
            start + round_up(size, _STORE_BYTES),
            end + columns.after * self.column_bytes,
        )

    @property
    def plane_bytes(self) -> int:
        restored_end = (
            self._overwritten_padding.start + len(self._overwritten_padding) * VECTOR_BYTES
        )
        return round_up(max(*self._extents, restored_end), VECTOR_BYTES)

    @property
    def scratch_bytes(self) -> int:
        return self.plane_count * self.plane_bytes

    @property
    def term_count(self) -> int:
        return self.layer.weights[0, 0].size * self.plane_count * WORD_BYTES

    def arrange_weights(self) -> np.ndarray:
        """The terms are ordered by column, channel and row."""
        weights = self.layer.weights.transpose(0, 2, 3, 1)
        weights = np.pad(weights, [(0, 0)] * 3 + [(0, -weights.shape[3] % WORD_BYTES)])
        return weights.reshape(-1, self.term_count)

    @property
    def _fill_ranges(self) -> list[range]:
        start, end, _, padding_end = self._extents
        return [
            range(plane + low, plane + high)
            for plane in range(0, self.scratch_bytes, self.plane_bytes)
            for low, high in ((0, start), (end, padding_end))
            if low < high
        ]

    @property
    def _store_count(self) -> int:
        start, _, store_end, _ = self._extents
        return (store_end - start) // _STORE_BYTES

    @property
    def _source_step(self) -> int:
        return VECTOR_BYTES if self.group_count == 1 else self.layer.input_shape.channels

    @property
    def _overwritten_padding(self) -> range:
        """The vectors of a plane that restore the padding that its last store overwrites."""
        _, end, store_end, padding_end = self._extents
        return range(end, min(store_end, padding_end), VECTOR_BYTES)

    def _can_be_padding(self, window_row: int) -> bool:
        rows = self.layer.rows
        first = window_row * rows.dilation - rows.pad_before
        last = first + (self.layer.output_shape.height - 1) * rows.stride
        return first < 0 or last >= self.layer.input_shape.height

    def estimate_setup(self) -> float:
        return estimate_fill(self._fill_ranges)

    def estimate_row(self) -> float:
        row_count = self.layer.rows.size
        checked_count = sum(map(self._can_be_padding, range(row_count)))
        step_count = row_count if self._source_step > MAX_OFFSET else checked_count
        per_store = row_count + step_count + 5 * self.plane_count
        setup = (
            row_count + 6 * checked_count + self.plane_count * (4 + len(self._overwritten_padding))
        )
        return setup + self._store_count * per_store

    def emit_setup(self, assembler: KernelAssembler) -> None:
        emit_fill(assembler, self._fill_ranges)

    def emit_row(self, assembler: KernelAssembler) -> None:
        if not self._store_count:
            return
        window_rows = range(self.layer.rows.size)
        if any(map(self._can_be_padding, window_rows)):
            assembler.ldrd(R3, R7, SP, Slot.TOP_ROW)
        for plane in range(self.plane_count):
            self._emit_plane(assembler, plane, window_rows[plane * WORD_BYTES :][:WORD_BYTES])

    def _emit_plane(self, assembler: KernelAssembler, plane: int, window_rows: range) -> None:
        """A row in the padding is read from the constants' vector of padding, with a step of 0."""
        rows = list(zip(window_rows, _SOURCES, _SOURCE_STEPS, VectorRegister, strict=False))
        assembler.load_slot(LR, Slot.INPUT)
        for window_row, source, step, _ in rows:
            row_offset = window_row * self.layer.rows.dilation
            assembler.add(source, LR, row_offset * self.layer.inputs[0].row_bytes)
            if self._can_be_padding(window_row):
                assembler.mov(step, self._source_step)
                assembler.add(R1, R3, row_offset)
                assembler.cmp(R1, R7)
                assembler.it(Condition.HS, 2)  # unsigned, so also for a negative row
                assembler.load_slot(source, Slot.CONSTANTS)
                assembler.mov(step, 0)
        start, _, store_end, _ = self._extents
        assembler.load_slot(R1, Slot.SCRATCH, plane * self.plane_bytes + start)
        with assembler.hardware_loop(self._store_count):
            for window_row, source, step, vector in rows:
                cursor = Cursor(assembler, source)
                cursor.load(vector, 0)
                if self._can_be_padding(window_row):
                    assembler.add(source, source, step)
                else:
                    cursor.seek(self._source_step)
            assembler.vst4(S8, Q0, R1)
        if self._overwritten_padding:
            assembler.load_slot(R0, Slot.CONSTANTS)
            assembler.vldrb(S8, Q0, R0)
        for offset in self._overwritten_padding:
            assembler.vstrb(S8, Q0, R1, offset - store_end)
