"""The matrix product of a convolution: the patches of a few pixels times all output channels.

A step is two taps, which one `smlad` multiplies and adds. Patches and weights are both stored in
the order in which they are used, so that one `ldm` fills all the registers that either may take.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from workbench.backends.cortex_m.assembler.thumb import Label
from workbench.backends.cortex_m.assembler.thumb_operands import SP, Condition, Indexing, Register
from workbench.backends.cortex_m.dsp.macros import (
    REGISTERS,
    MacroAssembler,
    Unrolling,
    choose_unrolling,
)
from workbench.backends.cortex_m.dsp.requantization import Operands, Requantizer
from workbench.utils.int_math import ceil_div, round_up

WEIGHTS, _PATCH = REGISTERS[:2]
_OFFSET, OUTPUT, _OUTPUT_END = REGISTERS[1:4]  # in the epilogue
_CONSTANTS = REGISTERS[4:8]


class WeightFormat(Enum):
    """How a step of two output channels, with weights `a` and `b`, is stored.

    Each value is the words that it takes, and the instructions that unpack them.
    """

    HALFWORDS = 2, 0  # a word of two int16 for each channel
    # One word, of two `256 × b + a`. It multiplies as it is, and gives `a` by sign extension. The
    # sum of the first channel is later subtracted from that of the second.
    FUSED = 1, 1
    BYTES = 1, 2  # one word, of `a` in the even bytes and `b` in the odd ones

    def __init__(self, word_count: int, unpack_count: int) -> None:
        self.word_count, self.unpack_count = word_count, unpack_count


def count_steps(tap_count: int) -> int:
    """Return the steps of a patch. A word gives two: its even bytes, and its odd ones."""
    return 2 * ceil_div(tap_count, 4) - (tap_count % 4 == 1)


def pack_blocks(
    weights: np.ndarray,
    bias: np.ndarray,
    constants: np.ndarray,
    block_size: int,
    weight_format: WeightFormat,
) -> bytes:
    """Return for each block of output channels its bias, its steps, and its `constants`."""
    channel_count, tap_count = weights.shape
    block_count = ceil_div(channel_count, block_size)

    def pad(array: np.ndarray, width: int, dtype: str) -> np.ndarray:
        padded = np.zeros((block_count * block_size, width), dtype)
        padded[:channel_count, : array.shape[1]] = array
        return padded

    words = pad(weights, round_up(tap_count, 4), "<i2").reshape(block_count, block_size, -1, 2, 2)
    steps = words.transpose(0, 2, 4, 1, 3).reshape(block_count, -1, block_size, 2)
    steps, starts = steps[:, : count_steps(tap_count)], pad(bias[:, None], 1, "<i4")
    if weight_format is WeightFormat.FUSED:
        steps = (steps[:, :, 1::2] << 8) + steps[:, :, ::2]
        starts[1::2] = (starts[1::2] << 8) + starts[::2]
    elif weight_format is WeightFormat.BYTES:
        steps = steps[:, :, 1::2] << 8 | steps[:, :, ::2] & 0xFF
    parts = (starts, np.ascontiguousarray(steps), pad(constants, constants.shape[1], "<i4"))
    return np.hstack([part.reshape(block_count, -1).view(np.uint8) for part in parts]).tobytes()


def _stream_words(
    a: MacroAssembler, pointer: Register, registers: Sequence[Register], word_count: int
) -> Iterator[Register]:
    """Yield a register for each of the next words, and refill them all when the last is used."""
    for start in range(0, word_count, len(registers)):
        a.ldm(pointer, registers[: word_count - start], True)
        yield from registers[: word_count - start]


@dataclass(frozen=True, eq=False)
class Tile:
    """Keeps the sums of `pixel_count` pixels and `block_size` channels in registers.

    It uses the slots `VARIABLES`, which must be the first, and reads the blocks from `WEIGHTS`.

    Attributes:
        is_widened: Whether the patches are int16, and interleaved by step. If not, there is one.
        channel_count: The output channels to compute.
        pixel_bytes: The distance between output pixels.
        shares_constants: Whether all channels have the requantizer's constants that are in the
            slots "first" and "second". If not, each block holds its own.
    """

    VARIABLES = ("output_offset", "output", "output_end", "first", "second", "patch", "patch_end")

    pixel_count: int
    block_size: int
    is_widened: bool
    step_count: int
    max_unrolled_steps: int
    channel_count: int
    pixel_bytes: int
    weight_format: WeightFormat
    requantizer: Requantizer
    shares_constants: bool

    def _allocate_registers(self) -> tuple[Sequence[Register], ...]:
        """Return the registers of the patches, of the weights, and of the sums."""
        sum_count = self.pixel_count * self.block_size
        free = REGISTERS[2:-sum_count]
        half = len(free) // 2 // self.pixel_count * self.pixel_count  # a step is never split
        patch_count = 2 if not self.is_widened else half - (self.block_size > 2)
        return free[:patch_count], free[patch_count:], REGISTERS[-sum_count:]

    @property
    def _unrolling(self) -> Unrolling:
        """The unrolling of all steps but the first, which adds the bias."""
        multiple = max(self.pixel_count, 2)
        return choose_unrolling(self.step_count - 1, multiple, self.max_unrolled_steps)

    def estimate_instructions(self) -> float:
        patches, weights, _ = map(len, self._allocate_registers())
        weights -= self.weight_format is WeightFormat.BYTES
        pair_count = self.block_size // 2

        def count_loads(step_count: int) -> float:
            word_count = step_count * pair_count * self.weight_format.word_count
            if not self.is_widened:
                return ceil_div(word_count, weights) + 1.5 * step_count
            return ceil_div(word_count, weights) + ceil_div(step_count * self.pixel_count, patches)

        peeled, body, trip_count = self._unrolling
        loads = count_loads(peeled + 1) + trip_count * (count_loads(body) + 3)
        products = self.pixel_count * min(self.block_size, self.channel_count)
        arithmetic = self.step_count * (products + pair_count * self.weight_format.unpack_count)
        block_count = ceil_div(self.channel_count, self.block_size)
        is_fused = self.weight_format is WeightFormat.FUSED
        epilogues = self.pixel_count * (self.requantizer.instruction_count + 1 + is_fused)
        overhead = 6 + pair_count * (not self.shares_constants)
        return block_count * (loads + arithmetic + overhead) + self.channel_count * epilogues

    def emit(self, a: MacroAssembler) -> None:
        """Compute all channels, and leave the address after the first pixel's last in `OUTPUT`."""
        _, weights, sums = self._allocate_registers()
        peeled, body, trip_count = self._unrolling
        if trip_count:
            word_count = self.step_count * self.pixel_count
            patch_bytes = 4 * (word_count if self.is_widened else ceil_div(word_count, 2))
            a.assign("patch_end", "patch", patch_bytes, _PATCH)
        next_block = a.bind()
        a.load(_PATCH, "patch")
        a.ldm(WEIGHTS, sums[-self.block_size :], True)
        self._emit_steps(a, range(peeled + 1))
        if trip_count:
            next_steps = a.bind()
            self._emit_steps(a, range(peeled + 1, peeled + 1 + body))
            a.branch_if_below(_PATCH, "patch_end", next_steps, weights[0])
        self._emit_epilogue(a, next_block)

    def _emit_steps(self, a: MacroAssembler, steps: range) -> None:
        patches, weights, sums = self._allocate_registers()
        pair_count = self.block_size // 2
        if self.weight_format is WeightFormat.BYTES:
            *weights, temporary = weights
        word_count = len(steps) * pair_count * self.weight_format.word_count
        weight_words = _stream_words(a, WEIGHTS, weights, word_count)
        patch_words = _stream_words(a, _PATCH, patches, len(steps) * self.pixel_count)

        def accumulate(channel: int, word: Register) -> None:
            if channel >= self.channel_count:
                return
            totals = sums[channel :: self.block_size]
            for total, taps in zip(totals, pixels, strict=True):
                a.smlad(total, taps, word, total if step else totals[-1])  # that holds the bias

        for step in steps:
            if self.is_widened:
                pixels = [next(patch_words) for _ in range(self.pixel_count)]
            else:
                if step % 2 == 0:
                    a.ldr(patches[1], _PATCH, 4, Indexing.POST)
                a.sxtb16(patches[0], patches[1], step % 2 * 8)
                pixels = [patches[0]]
            for channel in range(0, self.block_size, 2):
                word = next(weight_words)
                match self.weight_format:
                    case WeightFormat.HALFWORDS:
                        accumulate(channel, word)
                        accumulate(channel + 1, next(weight_words))
                    case WeightFormat.FUSED:
                        accumulate(channel + 1, word)
                        a.sxtb16(word, word)
                        accumulate(channel, word)
                    case WeightFormat.BYTES:
                        a.sxtb16(temporary, word)
                        accumulate(channel, temporary)
                        a.sxtb16(word, word, 8)
                        accumulate(channel + 1, word)

    def _emit_epilogue(self, a: MacroAssembler, next_block: Label) -> None:
        sums, size = self._allocate_registers()[2], self.block_size
        is_done = Label()
        a.ldm(SP, [_OFFSET, OUTPUT, _OUTPUT_END, *_CONSTANTS[: 2 * self.shares_constants]])
        for channel in range(min(size, self.channel_count)):
            if channel % 2 == 0 and not self.shares_constants:
                a.ldm(WEIGHTS, _CONSTANTS, True)
            if channel % 2 == 0 and self.weight_format is WeightFormat.FUSED:
                for low, high in zip(sums[channel::size], sums[channel + 1 :: size], strict=True):
                    a.sub(high, high, low)
                    a.mov(high, high.asr(8))
            index = 0 if self.shares_constants else channel % 2 * 2
            operands = Operands(_CONSTANTS[index], _CONSTANTS[index + 1], _OFFSET)
            for pixel, value in reversed(list(enumerate(sums[channel::size]))):
                self.requantizer.emit(a, value, operands)
                if pixel:
                    a.strb(value, OUTPUT, pixel * self.pixel_bytes)
                else:
                    a.strb(value, OUTPUT, 1, Indexing.POST)
            if channel + 1 == self.channel_count % size < self.channel_count:
                a.cmp(OUTPUT, _OUTPUT_END)
                a.b(is_done, Condition.EQ)
        if self.channel_count > size:
            a.store(OUTPUT, "output")
            a.cmp(OUTPUT, _OUTPUT_END)
            a.b(next_block, Condition.NE)
        a.bind(is_done)
