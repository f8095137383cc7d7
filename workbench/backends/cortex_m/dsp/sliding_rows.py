"""Rows of a depthwise convolution with a small window, such as 3×3."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from workbench.backends.cortex_m.assembler.thumb_operands import Register
from workbench.backends.cortex_m.dsp.depthwise_rows import (
    CONSTANTS,
    TEMPORARY,
    RowGenerator,
    join_columns,
    multiply_half,
    pack_weight_bytes,
    widen_weights,
)
from workbench.backends.cortex_m.dsp.macros import (
    MAX_OFFSET,
    REGISTERS,
    Cursor,
    MacroAssembler,
    Unrolling,
    choose_unrolling,
)
from workbench.backends.cortex_m.dsp.requantization import (
    Operands,
    ScaledSumRequantizer,
)
from workbench.backends.cortex_m.layers import WeightedLayer
from workbench.utils.int_math import ceil_div


@dataclass(frozen=True, eq=False)
class SlidingRowGenerator(RowGenerator):
    """For a window of up to nine taps, whose constants all stay in registers.

    Each input column is loaded once, and added to the up to three sums whose windows contain it.
    """

    requantizer: ScaledSumRequantizer

    _SUMS = (CONSTANTS, *REGISTERS[4:6])
    _WEIGHTS = REGISTERS[6:11]
    _BIAS, _MULTIPLIER, _ADDEND = REGISTERS[11:]
    _SHIFT_INDEX = 8  # of the halfword among the weights that holds the right shift

    @classmethod
    def supports(cls, layer: WeightedLayer) -> bool:
        sum_count = min(
            ceil_div(layer.columns.extent, layer.columns.stride), layer.output_shape.width
        )
        return layer.weights[0].size < 2 * len(cls._WEIGHTS) and sum_count <= len(cls._SUMS)

    def _locate_weights(self) -> dict[tuple[int, int], int]:
        """Return the halfword of each row and column. The first two rows share their registers."""
        taps = product(range(self.layer.rows.size), range(self.layer.columns.size))
        ordered = sorted(taps, key=lambda tap: (tap[0] > 1, tap[1]))
        return {tap: index + (index == self._SHIFT_INDEX) for index, tap in enumerate(ordered)}

    @cached_property
    def _is_compact(self) -> bool:
        """Whether weights are stored as bytes, as a file with one scale has no room for more."""
        return self.layer.requantization.is_per_tensor

    @property
    def shared_constants(self) -> list[int]:
        return list(self.requantizer.constants[0]) if self._is_compact else []

    @property
    def channel_start_instructions(self) -> int:
        widening = len(self._WEIGHTS) * (1 + int(self.requantizer.weight_shift[0]))
        return 2 + widening if self._is_compact else 1

    def pack_constants(self) -> np.ndarray:
        requantizer, weights = self.requantizer, self.layer.weights
        halfwords = np.zeros((len(weights), 2 * len(self._WEIGHTS)), "<i2")
        for (row, column), index in self._locate_weights().items():
            halfwords[:, index] = weights[:, row, column, 0]
        words = np.column_stack([self._bias << requantizer.weight_shift, requantizer.constants])
        if self._is_compact:
            return join_columns(pack_weight_bytes(halfwords), words[:, :1].astype("<i4"))
        halfwords <<= requantizer.weight_shift[:, None]
        halfwords[:, self._SHIFT_INDEX] = requantizer.right_shift
        return join_columns(halfwords, words.astype("<i4"))

    def _plan_loop(self) -> tuple[int, Unrolling]:
        """Return the first output that a loop may compute, and the unrolling from there on."""
        window = self.layer.columns
        first, stop = 1, self.width + 1 - ceil_div(window.extent, window.stride)
        if self.is_unsigned:
            first = max(first, ceil_div(window.pad_before, window.stride))
            last_start = window.pad_before + self.layer.input_shape.width - window.extent
            stop = min(stop, last_start // window.stride + 1)
        return first, choose_unrolling(max(stop - first, 0), len(self._SUMS), 13)

    def estimate_instructions(self) -> float:
        window, height = self.layer.columns, self.layer.rows.size
        column_count, tap_count = self._count_reads()
        savings = (tap_count - column_count) * (height > 1 and window.stride < window.size)
        trip_count = self._plan_loop()[1].trip_count
        outputs = self.width * (self.requantizer.instruction_count + 1)
        is_out_of_reach = (self.layer.rows.extent - 1) * self.row_bytes > MAX_OFFSET
        loads = column_count * (height + 4 * is_out_of_reach)
        return loads + tap_count * height - savings + outputs + 4 * trip_count + 1

    def emit_channel_start(self, a: MacroAssembler) -> None:
        if not self._is_compact:
            a.ldm(CONSTANTS, [*self._WEIGHTS, self._BIAS, self._MULTIPLIER, self._ADDEND], True)
            return
        a.ldm(CONSTANTS, [*self._WEIGHTS[::2], self._BIAS], True)
        a.ldrd(self._MULTIPLIER, self._ADDEND, *a.get_slot("first"))
        widen_weights(a, self._WEIGHTS)
        for _, register in product(range(self.requantizer.weight_shift[0]), self._WEIGHTS):
            a.sadd16(register, register, register)

    def emit_row(self, a: MacroAssembler, source: Cursor, output: Cursor) -> None:
        first, (_, body, trip_count) = self._plan_loop()
        started: set[int] = set()
        for index in range(self.width):
            if trip_count and index == first:
                loop_bytes = body * trip_count * self.layer.columns.stride * self.pixel_bytes
                output.flush()
                a.add(TEMPORARY, source.flush(), loop_bytes)
                a.store(TEMPORARY, "row_end")
                next_outputs = a.bind()
            if first + body <= index < first + body * trip_count:
                started = {other + 1 for other in started}  # the loop computes this output
                continue
            self._emit_output(source, output, index, started)
            if trip_count and index + 1 == first + body:
                output.flush()
                a.branch_if_below(source.flush(), "row_end", next_outputs, TEMPORARY)

    def _emit_output(self, source: Cursor, output: Cursor, index: int, started: set[int]) -> None:
        """Add the columns that output `index` still lacks. `started` has the sums in progress."""
        a, window = source.assembler, self.layer.columns
        for column in range(max(window.extent - window.stride, 0) if index else 0, window.extent):
            taps = {}
            for distance in range(min(column // window.stride + 1, self.width - index)):
                tap, remainder = divmod(column - distance * window.stride, window.dilation)
                if not remainder:
                    taps[index + distance] = tap
            if taps and not self._is_skipped(index * window.stride + column):
                self._emit_column(source, column, taps, started)
        value = self._get_sum(index)
        if index not in started:
            a.mov(value, self._BIAS)
        started.discard(index)
        right_shift = self._WEIGHTS[self._SHIFT_INDEX // 2]
        self.requantizer.emit(a, value, Operands(self._MULTIPLIER, self._ADDEND, right_shift))
        self._store_output(output, value)
        source.offset += window.stride * self.pixel_bytes

    def _get_sum(self, index: int) -> Register:
        return self._SUMS[index % len(self._SUMS)]

    def _emit_column(
        self, source: Cursor, column: int, taps: dict[int, int], started: set[int]
    ) -> None:
        """Add a column to each sum in `taps`, which maps its index to its window's column."""
        a, halfwords = source.assembler, self._locate_weights()
        free = [x for x in self._SUMS if x not in map(self._get_sum, started)]
        pairs_rows = self.layer.rows.size > 1 and bool(free)
        for row in range(self.layer.rows.size):
            if pairs_rows and row == 1:
                continue
            self._load_input(source, TEMPORARY, row, column)
            if pairs_rows and row == 0:
                self._load_input(source, free[0], 1, column)
                a.pkhbt(TEMPORARY, TEMPORARY, free[0], 16)
            for index, tap in taps.items():
                total, halfword = self._get_sum(index), halfwords[row, tap]
                addend = total if index in started else self._BIAS
                if pairs_rows and row == 0:
                    a.smlad(total, TEMPORARY, self._WEIGHTS[halfword // 2], addend)
                else:
                    multiply_half(a, total, TEMPORARY, self._WEIGHTS, halfword, addend)
                started.add(index)
