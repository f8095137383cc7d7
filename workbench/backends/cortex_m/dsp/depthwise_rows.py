"""Computes a row of one output channel of a depthwise convolution, from padded input rows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from workbench.backends.cortex_m.assembler.thumb import ThumbAssembler
from workbench.backends.cortex_m.assembler.thumb_operands import Indexing, Register
from workbench.backends.cortex_m.dsp.macros import (
    REGISTERS,
    Cursor,
    MacroAssembler,
)
from workbench.backends.cortex_m.dsp.requantization import (
    TIE_TEMPORARY,
)
from workbench.backends.cortex_m.layers import WeightedLayer
from workbench.backends.cortex_m.weights import fold_zero_point

CONSTANTS, SOURCE, OUTPUT = REGISTERS[:3]
TEMPORARY = TIE_TEMPORARY


@dataclass(frozen=True, eq=False)
class RowGenerator(ABC):
    """Reads one channel of padded pixels at `SOURCE`, and writes a row at `OUTPUT`.

    It may use the slots `VARIABLES`, of which the last hold `shared_constants`.

    Attributes:
        pixel_bytes: The distance between the padded pixels.
        is_unsigned: Whether they are stored plus 128, so that padding is 0 and can be left out.
    """

    VARIABLES = ("weights", "row_output", "row_end", "first", "second")

    layer: WeightedLayer
    pixel_bytes: int
    is_unsigned: bool

    @property
    def width(self) -> int:
        return self.layer.output_shape.width

    @property
    def padded_width(self) -> int:
        return (self.width - 1) * self.layer.columns.stride + self.layer.columns.extent

    @property
    def row_bytes(self) -> int:
        return self.padded_width * self.pixel_bytes

    @property
    def shared_constants(self) -> list[int]:
        """The words that all channels share: none or two."""
        return []

    @property
    def channel_start_instructions(self) -> int:
        return 1

    @property
    def _bias(self) -> np.ndarray:
        return fold_zero_point(self.layer, 128 * self.is_unsigned)

    def _is_skipped(self, column: int) -> bool:
        input_column = column - self.layer.columns.pad_before
        return self.is_unsigned and not 0 <= input_column < self.layer.input_shape.width

    def _count_reads(self) -> tuple[int, float]:
        """Return estimates of the columns that a row reads, and of its products per window row."""
        window = self.layer.columns
        if not self.is_unsigned:
            return min(self.padded_width, self.width * window.size), self.width * window.size
        taps = product(range(self.width), range(window.size))
        columns = [index * window.stride + tap * window.dilation for index, tap in taps]
        columns = [column for column in columns if not self._is_skipped(column)]
        return len(set(columns)), len(columns)

    def _load_input(self, source: Cursor, register: Register, row: int, column: int) -> None:
        offset = row * self.layer.rows.dilation * self.row_bytes + column * self.pixel_bytes
        a = source.assembler
        (a.ldrb if self.is_unsigned else a.ldrsb)(register, *source.resolve(offset))

    def _store_output(self, output: Cursor, value: Register) -> None:
        stride = self.layer.output_shape.channels
        if stride < 256:
            output.assembler.strb(value, output.register, stride, Indexing.POST)
        else:
            output.assembler.strb(value, *output.resolve())
            output.offset += stride

    @abstractmethod
    def pack_constants(self) -> np.ndarray:
        """Return a row of bytes for each output channel."""

    @abstractmethod
    def estimate_instructions(self) -> float:
        """Return an estimate for one row."""

    @abstractmethod
    def emit_channel_start(self, a: MacroAssembler) -> None:
        """Take the channel's constants, and advance `CONSTANTS` past them."""

    @abstractmethod
    def emit_row(self, a: MacroAssembler, source: Cursor, output: Cursor) -> None:
        """Advance `source` by the column stride, and `output` by a pixel, for each output."""


def join_columns(*arrays: np.ndarray) -> np.ndarray:
    return np.hstack([np.ascontiguousarray(array).view(np.uint8) for array in arrays])


def pack_weight_bytes(weights: np.ndarray) -> np.ndarray:
    """Return rows of words, each with a pair of weights in its even bytes and one in its odd."""
    words = np.pad(weights.astype(np.int8), ((0, 0), (0, -weights.shape[1] % 4)))
    return words.reshape(-1, 2, 2).transpose(0, 2, 1).reshape(words.shape)


def widen_weights(a: MacroAssembler, registers: Sequence[Register]) -> None:
    """Fill `registers` with halfwords, from the packed words in every other one."""
    for index in reversed(range(len(registers))):
        a.sxtb16(registers[index], registers[index & ~1], index % 2 * 8)


def multiply_half(
    a: ThumbAssembler,
    total: Register,
    value: Register,
    weights: Sequence[Register],
    index: int,
    addend: Register,
) -> None:
    """Set `total` to `addend` plus `value` times the halfword `index` of `weights`."""
    (a.smlabt if index % 2 else a.smlabb)(total, value, weights[index // 2], addend)
