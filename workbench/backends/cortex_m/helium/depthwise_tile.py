"""The tile of a depthwise convolution, which reads a `TransposedPacking`.

Each word there holds four window rows of one channel. A gather of four words thus fills a vector
with up to 16 terms of one output, and one `vmladav` computes a whole 3×3 window.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from workbench.backends.cortex_m.assembler.mve import (
    MAX_OFFSET,
    Q0,
    Q1,
    S8,
    S32,
    VECTOR_BYTES,
    VectorRegister,
)
from workbench.backends.cortex_m.assembler.thumb_operands import R0, R11, Indexing, Register
from workbench.backends.cortex_m.helium.constants import BLOCK_CHANNELS
from workbench.backends.cortex_m.helium.frame import Cursor, KernelAssembler, Slot
from workbench.backends.cortex_m.helium.tile import ACCUMULATORS, INPUT, Tile
from workbench.backends.cortex_m.helium.transposition import WORD_BYTES, TransposedPacking

_LANE_COUNT = VECTOR_BYTES // WORD_BYTES
_MAX_GATHER_OFFSET = MAX_OFFSET * WORD_BYTES
# For one chunk, the distance between tiles; for several, a pointer to the address table.
_STEP = _TABLE = R11
MAX_WINDOW_WORDS = 256  # so that a single pixel's tile is within the range of a hardware loop


@dataclass(eq=False, kw_only=True)
class DepthwiseTile(Tile):
    """The depth multiplier must divide `BLOCK_CHANNELS`."""

    packing: TransposedPacking

    @property
    def block_input_bytes(self) -> int:
        layer = self.layer
        return VECTOR_BYTES * layer.input_shape.channels // layer.output_shape.channels

    @property
    def _shifts_window(self) -> bool:
        """Whether one gather serves two pixels, with a shift by one lane between them."""
        columns = self.layer.columns
        is_narrow = columns.size < _LANE_COUNT and columns.stride == columns.dilation
        return is_narrow and self.packing.plane_count == 1 and not self.is_single_pixel

    @property
    def overread_bytes(self) -> int:
        return self.packing.pixel_bytes if self._shifts_window and self.pixel_count % 2 else 0

    @cached_property
    def _address_registers(self) -> list[VectorRegister]:
        """One register, or one for each pixel if a gather's offset does not reach the second."""
        is_near = self.packing.pixel_bytes + VECTOR_BYTES <= _MAX_GATHER_OFFSET
        count = 1 if is_near or self._shifts_window or self.is_single_pixel else 2
        first = 2 if self.has_short_rescaling else 3
        return list(VectorRegister)[first : first + count]

    @property
    def reserved_register_count(self) -> int:
        return self._address_registers[-1] + 1

    @property
    def _step_bytes(self) -> int:
        """How far the input moves from one tile to the next."""
        return self.block_input_bytes if self.is_single_pixel else 2 * self.packing.pixel_bytes

    @property
    def _steps_by_writeback(self) -> bool:
        is_near = self._step_bytes <= _MAX_GATHER_OFFSET and len(self._address_registers) == 1
        return self.chunk_count == 1 and is_near

    @cached_property
    def address_table(self) -> np.ndarray:
        """The offset of each word of a window, by chunk and pixel. Unused lanes have 0."""
        columns, packing = self.layer.columns, self.packing
        column_bytes = columns.dilation * packing.column_bytes
        if self._shifts_window:  # the columns descend, so a left shift moves the window right
            offsets = np.arange(_LANE_COUNT)[::-1].clip(max=columns.size) * column_bytes
        else:
            planes = np.arange(packing.plane_count) * packing.plane_bytes
            offsets = np.add.outer(np.arange(columns.size) * column_bytes, planes).ravel()
            offsets = np.pad(offsets, (0, -offsets.size % _LANE_COUNT))
        pixels = np.arange(len(self._address_registers))[:, None] * packing.pixel_bytes
        offsets = offsets.reshape(-1, 1, _LANE_COUNT) + pixels
        return (offsets - self._steps_by_writeback * self._step_bytes).astype("<i4")

    def arrange_weights(self, weights: np.ndarray) -> np.ndarray:
        if not self._shifts_window:
            return weights
        words = weights.reshape(len(weights), _LANE_COUNT, WORD_BYTES)
        return words[:, ::-1].reshape(len(weights), -1)

    def estimate_products(self, pixel_count: int) -> float:
        address_count = min(pixel_count, len(self._address_registers))
        gather_count = len(self.block_channels) * pixel_count
        if self.chunk_count > 1:
            return self.chunk_count * (gather_count + 2 * address_count) + 1
        return gather_count + (0 if self._steps_by_writeback else address_count)

    def emit(self, assembler: KernelAssembler) -> None:
        if self.chunk_count > 1:
            assembler.load_slot(_TABLE, Slot.CONSTANTS, self.layout.address_table_offset)
        elif not self._steps_by_writeback:
            assembler.mov(_STEP, self._step_bytes)
        super().emit(assembler)

    def _emit_addresses(
        self, assembler: KernelAssembler, table: Register, offset: int, pixel_count: int
    ) -> None:
        for pixel, address in enumerate(self._address_registers[:pixel_count]):
            assembler.vldrw(S32, address, table, offset + pixel * VECTOR_BYTES)
            assembler.vadd(S32, address, address, INPUT)

    def emit_input_setup(self, assembler: KernelAssembler) -> None:
        if self.chunk_count == 1:
            assembler.load_slot(R0, Slot.CONSTANTS)
            self._emit_addresses(assembler, R0, self.layout.address_table_offset, 2)

    def emit_products(self, assembler: KernelAssembler, weights: Cursor, pixel_count: int) -> None:
        addresses = self._address_registers
        second_offset = self.packing.pixel_bytes if len(addresses) == 1 else 0
        table_position = 0
        for chunk in range(self.chunk_count):
            if self.chunk_count > 1:
                table_offset = chunk * len(addresses) * VECTOR_BYTES - table_position
                if table_offset + VECTOR_BYTES > _MAX_GATHER_OFFSET:
                    assembler.add(_TABLE, _TABLE, table_offset)
                    table_position, table_offset = table_position + table_offset, 0
                self._emit_addresses(assembler, _TABLE, table_offset, pixel_count)
            for channel in self.block_channels:
                offset = channel * self.block_input_bytes // VECTOR_BYTES * WORD_BYTES
                vector = self.layout.load_vector(weights, chunk * BLOCK_CHANNELS + channel, Q1)
                if channel == 0 and self._steps_by_writeback:
                    assembler.vldrw(S32, Q0, addresses[0], self._step_bytes, Indexing.PRE)
                else:
                    assembler.vldrw(S32, Q0, addresses[0], offset)
                assembler.vmladava(S8, ACCUMULATORS[0][channel], Q0, vector)
                if pixel_count == 1:
                    continue
                if self._shifts_window:  # one chunk needs INPUT only for its setup
                    assembler.vshlc(Q0, INPUT, 32)
                else:
                    assembler.vldrw(S32, Q0, addresses[-1], second_offset + offset)
                assembler.vmladava(S8, ACCUMULATORS[1][channel], Q0, vector)
        assembler.sub(_TABLE, _TABLE, table_position)
        if self._steps_by_writeback or not (pixel_count == 2 or self.is_single_pixel):
            return
        if self.chunk_count > 1:
            assembler.add(INPUT, INPUT, self._step_bytes)
        else:
            for address in addresses:
                assembler.vadd(S32, address, address, _STEP)
