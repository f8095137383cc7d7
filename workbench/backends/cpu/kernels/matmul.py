"""The loop nest of matrix multiplication (GEMM). Its operands are as in `weight_panels`."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from workbench.backends.cpu.codegen.expression import ExprEmitter
from workbench.backends.cpu.codegen.kernel import Footprint
from workbench.backends.cpu.kernels.input_packing import OVERREAD_BYTES, is_stripe_start, pack_run
from workbench.backends.cpu.kernels.tile import RegisterTile
from workbench.backends.cpu.kernels.weight_panels import (
    BIAS_OPERAND,
    WEIGHTS_OPERAND,
    WeightPanels,
    compute_block_column,
)
from workbench.backends.llvm.builder import (
    FunctionBuilder,
    Index,
    Register,
)
from workbench.utils.int_math import ceil_div


@dataclass(frozen=True)
class MatMulKernel:
    """[batch, rows, terms] by [batch, terms, width]. A work item is one block of one stripe."""

    tile: RegisterTile
    input_dtype: np.dtype
    batch: int
    rows: int
    terms: int
    width: int
    stripe_rows: int
    has_split_weights: bool = False

    @property
    def _block_count(self) -> int:
        return ceil_div(self.width, self.tile.columns)

    @property
    def _k_steps(self) -> int:
        return ceil_div(self.terms, self.tile.dot.depth)

    @property
    def _panels(self) -> WeightPanels:
        tile_count = ceil_div(self.stripe_rows, self.tile.rows)
        return WeightPanels(self._block_count, self._k_steps, self.tile, tile_count)

    @property
    def _packs_input(self) -> bool:
        dot = self.tile.dot
        return self.input_dtype != dot.data or self.terms % dot.read_term_count != 0

    @property
    def work_item_count(self) -> int:
        return self.batch * ceil_div(self.rows, self.stripe_rows) * self._block_count

    @property
    def scratch_bytes(self) -> int:
        return self._packs_input * (
            self.stripe_rows * self.terms * self.tile.dot.data.itemsize + OVERREAD_BYTES
        )

    @property
    def cycles(self) -> float:
        return (
            self.work_item_count
            * max(self.stripe_rows, 3)
            * self._k_steps
            * self.tile.row_step_cycles
        )

    def get_footprint(self, item: int) -> Footprint:
        matrix, stripe = divmod(item // self._block_count, ceil_div(self.rows, self.stripe_rows))
        first = matrix * self.rows + min(stripe * self.stripe_rows, self.rows - self.stripe_rows)
        stop = first + self.stripe_rows
        return Footprint(*(range(first * size, stop * size) for size in (self.terms, self.width)))

    def emit(self, emitter: ExprEmitter) -> None:
        code, tile, stripes = emitter.code, self.tile, ceil_div(self.rows, self.stripe_rows)
        pitch = self.terms * tile.dot.data.itemsize
        for item in code.loop(emitter.begin, emitter.end):
            # The code omits `rows` where it can, so that more layers share it.
            block, stripe = item % self._block_count, item // self._block_count
            matrix: Index = 0
            if self.batch > 1:
                matrix, stripe = stripe // stripes, stripe % stripes
            stripe_start = stripe * self.stripe_rows  # the first row that `data` holds
            skipped_rows: Index = 0
            if self.rows % self.stripe_rows:  # the last stripe overlaps the one before it
                start = stripe_start
                stripe_start = code.emit_min(start, self.rows - self.stripe_rows)
                skipped_rows = start - stripe_start
            first_row = matrix * self.rows + stripe_start
            data = emitter.load_operand_address(0) + first_row * (
                self.terms * self.input_dtype.itemsize
            )
            if self._packs_input:
                with code.emit_if(is_stripe_start(emitter, item, block)):
                    count, dtypes = self.stripe_rows * self.terms, (self.input_dtype, tile.dot.data)
                    pack_run(emitter, [data], emitter.scratch, count, dtypes)
                data = emitter.scratch
            panel = matrix * self._block_count + block
            weights = emitter.load_operand_address(WEIGHTS_OPERAND) + panel * (
                self._k_steps * tile.step_bytes
            )
            bias = emitter.load_operand_address(BIAS_OPERAND) + panel * tile.bias_bytes
            column = compute_block_column(emitter, tile, block, self.width)
            epilogue = tile.prepare_epilogue(emitter, column, self.width)
            for unclamped_row in code.loop(skipped_rows, self.stripe_rows, tile.rows):
                row = code.emit_min(unclamped_row, self.stripe_rows - tile.rows)
                accumulators = tile.init_accumulators(code, bias)
                origin, row_offsets = data + row * pitch, tile.compute_row_offsets(pitch)
                tile_index = unclamped_row // tile.rows
                if self.has_split_weights:
                    self._panels.accumulate_split_weights(
                        emitter, accumulators, origin, row_offsets, (panel, panel + 1), tile_index
                    )
                else:
                    prefetch = partial(self._prefetch, code, weights, tile_index, origin)
                    tile.multiply(
                        code, accumulators, origin, row_offsets, weights, self.terms, prefetch
                    )
                tile.emit_epilogue(emitter, accumulators, first_row + row, column, epilogue)

    def _prefetch(
        self,
        code: FunctionBuilder,
        panel: Register,
        tile_index: Index,
        origin: Register,
        step: Index,
        count: int,
    ) -> None:
        tile, tile_count = self.tile, self._panels.tile_count
        self._panels.prefetch(code, panel, tile_index, step, count)
        if not self._packs_input and tile_count > 1 and self._block_count <= 2:
            # Most tiles are the first to read their rows, so prefetch those of the next tile.
            next_rows = origin + tile.rows * self.terms * tile.dot.data.itemsize
            tile.prefetch_rows(code, next_rows, step, count)
