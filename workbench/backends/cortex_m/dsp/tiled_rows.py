"""Rows of a depthwise convolution with any window."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, product

import numpy as np

from workbench.backends.cortex_m.assembler.thumb_operands import Register
from workbench.backends.cortex_m.dsp.depthwise_rows import (
    CONSTANTS,
    OUTPUT,
    SOURCE,
    TEMPORARY,
    RowGenerator,
    join_columns,
    multiply_half,
    pack_weight_bytes,
    widen_weights,
)
from workbench.backends.cortex_m.dsp.macros import (
    REGISTERS,
    Cursor,
    MacroAssembler,
)
from workbench.backends.cortex_m.dsp.requantization import (
    Operands,
    Requantizer,
)
from workbench.utils.int_math import ceil_div


@dataclass(frozen=True, eq=False)
class TiledRowGenerator(RowGenerator):
    """For any window. Keeps a tile of sums in registers, and loads eight weights at a time."""

    requantizer: Requantizer

    _WEIGHTS = REGISTERS[4:8]
    _SUMS = REGISTERS[8:]
    TILE_WIDTH = len(_SUMS)

    @property
    def _rows_per_iteration(self) -> int:
        return max(1, 2 * len(self._WEIGHTS) // self.layer.columns.size)

    def pack_constants(self) -> np.ndarray:
        weights, step = self.layer.weights, self._rows_per_iteration
        parts = [self._bias.astype("<i4")[:, None]]
        for row in range(0, self.layer.rows.size, step):
            taps = weights[:, row : row + step].reshape(len(weights), -1)
            parts.append(pack_weight_bytes(taps))
        return join_columns(*parts, self.requantizer.constants.astype("<i4"))

    def estimate_instructions(self) -> float:
        window, height = self.layer.columns, self.layer.rows.size
        column_count, tap_count = self._count_reads()
        tile_count = ceil_div(self.width, self.TILE_WIDTH)
        group_count = ceil_div(window.size, 8)
        overlap = max(window.extent - window.stride, 0) * (tile_count - 1)
        loads = column_count + overlap + self.width * window.stride * (group_count - 1)
        iterations = height / self._rows_per_iteration * (3 + group_count)
        per_tile = iterations + height * window.size / 2 + 10
        outputs = self.width * (self.requantizer.instruction_count + 2)
        return height * (min(loads, tap_count) + tap_count) + tile_count * per_tile + outputs

    def emit_channel_start(self, a: MacroAssembler) -> None:
        a.store(CONSTANTS, "weights")
        a.add(CONSTANTS, CONSTANTS, self.pack_constants().shape[1])

    def emit_row(self, a: MacroAssembler, source: Cursor, output: Cursor) -> None:
        trip_count, remainder = divmod(self.width, self.TILE_WIDTH)
        if trip_count > 1:
            tile_bytes = self.TILE_WIDTH * self.layer.columns.stride * self.pixel_bytes
            a.add(TEMPORARY, SOURCE, trip_count * tile_bytes)
            a.store(TEMPORARY, "row_end")
        next_tile = a.bind()
        if trip_count:
            self._emit_tile(a, source, output, self._SUMS)
        if trip_count > 1:
            a.branch_if_below(source.flush(), "row_end", next_tile, TEMPORARY)
        if remainder:
            self._emit_tile(a, source, output, self._SUMS[:remainder])

    def _emit_tile(
        self, a: MacroAssembler, source: Cursor, output: Cursor, sums: Sequence[Register]
    ) -> None:
        rows, columns = self.layer.rows, self.layer.columns
        a.store(OUTPUT, "row_output")  # its register counts the rows
        a.load(CONSTANTS, "weights")
        a.ldm(CONSTANTS, sums[:1], True)
        for total in sums[1:]:
            a.mov(total, sums[0])
        for row_count in a.repeat(rows.size, self._rows_per_iteration, OUTPUT, [source]):
            for row_batch in batched(range(row_count), self._rows_per_iteration, strict=False):
                taps = product(row_batch, range(columns.size))
                for tap_batch in batched(taps, 2 * len(self._WEIGHTS), strict=False):
                    self._emit_taps(a, source, tap_batch, sums)
            source.offset += row_count * rows.dilation * self.row_bytes
        source.offset -= rows.size * rows.dilation * self.row_bytes
        source.offset += len(sums) * columns.stride * self.pixel_bytes
        first, second, offset = self._WEIGHTS[:3]
        a.ldm(CONSTANTS, [first, second])
        a.load(OUTPUT, "row_output")
        a.mov(offset, self.requantizer.clamp.offset)
        for total in sums:
            self.requantizer.emit(a, total, Operands(first, second, offset))
            self._store_output(output, total)
        output.flush()

    def _emit_taps(
        self,
        a: MacroAssembler,
        source: Cursor,
        taps: Sequence[tuple[int, int]],
        sums: Sequence[Register],
    ) -> None:
        """Widen the next weights, which are those of `taps`, and add their products to `sums`."""
        window, weights = self.layer.columns, self._WEIGHTS
        a.ldm(CONSTANTS, weights[::2][: ceil_div(len(taps), 4)], True)
        widen_weights(a, weights[: ceil_div(len(taps), 2)])
        products = defaultdict(list)
        for (halfword, (row, tap)), (index, total) in product(enumerate(taps), enumerate(sums)):
            column = index * window.stride + tap * window.dilation
            if not self._is_skipped(column):
                products[row, column].append((total, halfword))
        for (row, column), terms in sorted(products.items()):
            self._load_input(source, TEMPORARY, row, column)
            for total, halfword in terms:
                multiply_half(a, total, TEMPORARY, weights, halfword, total)
