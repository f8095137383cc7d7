"""The loops over output channels and pixels, around a tile of four channels by one or two pixels.

`vmladav` sums 16 byte products into one of the eight even core registers, so a tile has at most
eight outputs. Channels are the outer loop: a block's rescaling operands, and as many of its weights
as fit, stay in vector registers for a whole row of pixels, and flash is read in sequence.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, zip_longest

import numpy as np

from workbench.backends.cortex_m.assembler.mve import (
    Q0,
    Q1,
    Q2,
    S8,
    S16,
    S32,
    VECTOR_BYTES,
    VectorRegister,
)
from workbench.backends.cortex_m.assembler.thumb import Label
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
    R12,
    SP,
    Condition,
)
from workbench.backends.cortex_m.helium.constants import BLOCK_CHANNELS, ConstantLayout
from workbench.backends.cortex_m.helium.frame import (
    WEIGHTS,
    ZERO_POINT,
    Cursor,
    KernelAssembler,
    Slot,
)
from workbench.backends.cortex_m.helium.rescaling import Stage, compute_stage_operands, emit_stage
from workbench.backends.cortex_m.layers import WeightedLayer
from workbench.utils.int_math import ceil_div

ACCUMULATORS = ((R0, R2, R4, R6), (R8, R10, R12, LR))  # by pixel and channel
OUTPUT, INPUT, COUNTER = R1, R3, R7


@dataclass(eq=False, kw_only=True)
class Tile(ABC):
    """Computes a group of output channels for a row of pixels, from `INPUT` to `OUTPUT`.

    Attributes:
        group_count: How often it runs for each row. `WEIGHTS` moves on to the next group.
        chunk_count: The vectors of weights for each channel.
        pixel_count: The pixels of an output row.
        spans_rows: Whether it computes several rows as one, with their pixels in `Slot.COUNT`.
    """

    layer: WeightedLayer
    group_count: int
    chunk_count: int
    pixel_count: int
    spans_rows: bool = False

    @property
    def is_single_pixel(self) -> bool:
        return self.pixel_count == 1 and not self.spans_rows

    @property
    def channel_count(self) -> int:
        return self.layer.output_shape.channels // self.group_count

    @property
    def block_count(self) -> int:
        return ceil_div(self.channel_count, BLOCK_CHANNELS)

    @property
    def block_channels(self) -> range:
        """The channels of a block whose products are computed."""
        return range(min(self.channel_count, BLOCK_CHANNELS))

    @property
    def is_predicated(self) -> bool:
        return self.channel_count % BLOCK_CHANNELS != 0

    @cached_property
    def operands(self) -> dict[Stage, np.ndarray]:
        return compute_stage_operands(self.layer.requantization)

    @property
    def has_short_rescaling(self) -> bool:
        """Whether rescaling has only two operands, and needs no temporary register."""
        return self.operands.keys() == {Stage.MULTIPLIER, Stage.RIGHT_SHIFT}

    @cached_property
    def layout(self) -> ConstantLayout:
        pixel_count = 1 if self.is_single_pixel else 2
        return ConstantLayout(
            self.operands,
            self.chunk_count,
            len(self.block_channels),
            pixel_count,
            self.reserved_register_count,
        )

    @abstractmethod
    def arrange_weights(self, weights: np.ndarray) -> np.ndarray:
        """Reorder the terms of `weights`, which fill whole vectors, by chunk and lane."""

    def pack_constants(self, weights: np.ndarray) -> bytes:
        """Return the constants, for `weights` of shape (channels, terms in the input's order)."""
        weights = np.pad(weights, [(0, 0), (0, -weights.shape[1] % VECTOR_BYTES)])
        weights = self.arrange_weights(weights)
        return self.layout.pack(self.layer, self.group_count, weights, self.address_table)

    @property
    def address_table(self) -> np.ndarray:
        """Constants that locate the inputs."""
        return np.zeros(0, "<i4")

    @property
    def first_block_offset(self) -> int:
        return self.layout.address_table_offset + self.address_table.nbytes

    @property
    @abstractmethod
    def reserved_register_count(self) -> int:
        """The vector registers, from `Q0` on, that hold no constant."""

    @property
    def block_input_bytes(self) -> int:
        """How far the input moves from one block of channels to the next."""
        return 0

    @property
    def overread_bytes(self) -> int:
        """How far it reads past the last window, besides a part of a vector."""
        return 0

    @abstractmethod
    def emit_input_setup(self, assembler: KernelAssembler) -> None:
        """Prepare to read the first pixel, at `INPUT`."""

    @abstractmethod
    def emit_products(self, assembler: KernelAssembler, weights: Cursor, pixel_count: int) -> None:
        """Add to the `ACCUMULATORS`, and move on to the next pair, or single pixel's block."""

    @abstractmethod
    def estimate_products(self, pixel_count: int) -> float:
        """Return the instructions of `emit_products`, besides multiplications and weight loads."""

    def estimate_instructions(self, pixel_count: int) -> float:
        """Return the instructions for one group and `pixel_count` pixels."""
        layout, channel_count = self.layout, self.layer.output_shape.channels
        per_pixel = self.chunk_count * len(self.block_channels) + 5 + len(self.operands)
        per_pixel += (Stage.TIE_CORRECTION in self.operands) + self.is_predicated
        per_tile = 1 + layout.streamed_count + 2 * len(self._list_clamps())
        single = per_tile + per_pixel + self.estimate_products(1)
        if self.is_single_pixel:
            return 8 + self.block_count * (single + 1 + 2 * self.is_predicated)
        pair = per_tile + 2 * per_pixel + self.estimate_products(2) + 2 + 2 * (channel_count > 127)
        pair += 2 - layout.bias_count
        per_block = pixel_count // 2 * pair + pixel_count % 2 * single
        return 4 + self.block_count * (per_block + len(layout.resident) + 9)

    def emit(self, assembler: KernelAssembler) -> None:
        self.layout.load_shared_vectors(assembler)
        weights, output = Cursor(assembler, WEIGHTS, is_aligned=True), Cursor(assembler, OUTPUT)
        if self.is_single_pixel:
            self._emit_single_pixel(assembler, weights, output)
        else:
            self._emit_row(assembler, weights, output)

    def _emit_single_pixel(
        self, assembler: KernelAssembler, weights: Cursor, output: Cursor
    ) -> None:
        self.emit_input_setup(assembler)
        if self.is_predicated:
            assembler.mov(COUNTER, self.channel_count)
        with assembler.hardware_loop(self.block_count):
            if self.is_predicated:
                assembler.vctp(S32, COUNTER)
                assembler.sub(COUNTER, COUNTER, BLOCK_CHANNELS)
            self._emit_tile(assembler, weights, output, 1)
            output.rebase(BLOCK_CHANNELS)
            weights.rebase(self.layout.block_bytes)

    def _emit_row(self, assembler: KernelAssembler, weights: Cursor, output: Cursor) -> None:
        layout, loop_state = self.layout, [R0, OUTPUT, INPUT, COUNTER]
        assembler.mov(R0, self.channel_count)
        if self.spans_rows:
            assembler.load_slot(COUNTER, Slot.COUNT, -1)
        else:
            assembler.mov(COUNTER, self.pixel_count - 1)
        block_start = assembler.bind()
        assembler.stm(SP, loop_state)
        if self.is_predicated:
            assembler.vctp(S32, R0)
        layout.load_resident_vectors(weights)
        weights.seek(layout.bias_offset)
        self.emit_input_setup(assembler)

        # COUNTER is the count of remaining pixels, minus 1.
        last_pixel, block_end = Label(), Label()
        if self.pixel_count == 1:
            assembler.cmp(COUNTER, 0)
            assembler.b(last_pixel, Condition.EQ)
        pair_start = assembler.bind()
        self._emit_tile(assembler, weights, output, 2)
        output.rebase(2 * self.layer.output_shape.channels)
        weights.seek(layout.bias_offset)
        assembler.subs(COUNTER, COUNTER, 2)
        assembler.b(pair_start, Condition.GT)
        if self.pixel_count % 2:
            if self.spans_rows:
                assembler.b(block_end, Condition.LT)
            assembler.bind(last_pixel)
            self._emit_tile(assembler, weights, output, 1)
            if self.spans_rows:
                weights.seek(layout.bias_offset)
        assembler.bind(block_end)

        weights.rebase(layout.block_bytes)
        assembler.ldm(SP, loop_state)
        assembler.adds(OUTPUT, OUTPUT, BLOCK_CHANNELS)
        assembler.add(INPUT, INPUT, self.block_input_bytes)
        assembler.subs(R0, R0, BLOCK_CHANNELS)
        assembler.b(block_start, Condition.GT)

    def _list_clamps(self) -> list[tuple[str, int]]:
        low, high = self.layer.requantization.low, self.layer.requantization.high
        return [("vmax", low)] * (low > -128) + [("vmin", high)] * (high < 127)

    def _emit_tile(
        self, assembler: KernelAssembler, weights: Cursor, output: Cursor, pixel_count: int
    ) -> None:
        layout = self.layout
        if pixel_count > layout.bias_count:
            weights.load_registers(ACCUMULATORS[1], layout.bias_offset, advances=False)
        accumulators = list(chain(*ACCUMULATORS[: layout.bias_count]))
        weights.load_registers(accumulators, layout.bias_offset, layout.streamed_count > 0)
        self.emit_products(assembler, weights, pixel_count)
        self._emit_rescaling(assembler, weights, pixel_count)
        self._emit_stores(assembler, output, pixel_count)

    def _emit_rescaling(
        self, assembler: KernelAssembler, weights: Cursor, pixel_count: int
    ) -> None:
        """Leave the pixels in the even and in the odd 16-bit lanes of `Q0`."""
        temporary = (Q1, Q2)[pixel_count - 1]
        rounds_twice = self.layer.requantization.rounding == "double"

        def apply_stage(values: VectorRegister, stage: Stage) -> None:
            operand = self.layout.load_vector(weights, stage, temporary)
            emit_stage(
                assembler,
                stage,
                values,
                operand,
                temporary=temporary,
                zero_point=ZERO_POINT,
                rounds_twice=rounds_twice,
            )

        first_steps, second_steps = (
            [
                *(partial(assembler.vmov_lanes, values, i, sums[i], sums[i + 2]) for i in (0, 1)),
                *(partial(apply_stage, values, s) for s in self.operands),
                partial(narrow, S32, Q0, values),
            ]
            for values, sums, narrow in zip(
                (Q0, Q1), ACCUMULATORS, (assembler.vqmovnb, assembler.vqmovnt), strict=True
            )
        )
        # The second pixel lags, so that the multiply pipe and the integer pipe overlap.
        lagging_steps = [None] * 2 + second_steps if pixel_count == 2 else []
        for steps in zip_longest(first_steps, lagging_steps):
            for step in filter(None, steps):
                step()

    def _emit_stores(self, assembler: KernelAssembler, output: Cursor, pixel_count: int) -> None:
        assembler.vqmovnb(S16, Q0, Q0)  # each word has one pixel in byte 0 and the other in byte 2
        for mnemonic, bound in self._list_clamps():
            assembler.vmov_byte(Q1, bound)
            getattr(assembler, mnemonic)(S8, Q0, Q0, Q1)
        for pixel in range(pixel_count):
            if pixel:
                assembler.vrev32(S16, Q0, Q0)
            offset = pixel * self.layer.output_shape.channels
            output.seek(offset)
            if self.is_predicated:
                assembler.vpst()
            output.store(Q0, offset, S32)
