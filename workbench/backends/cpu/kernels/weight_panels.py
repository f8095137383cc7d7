"""Reading packed weights. A panel holds the k-steps of one block of channels.

A kernel's operands are the input, a row of padding, the packed bias and the packed weights.
Channels come in blocks of one tile's columns; the last block overlaps the one before it, as does
the last tile of a row, so that no remainder loop is emitted.
"""

from collections.abc import Sequence
from typing import NamedTuple

from workbench.backends.cpu.codegen.expression import ExprEmitter
from workbench.backends.cpu.kernels.tile import RegisterTile
from workbench.backends.llvm.builder import FunctionBuilder, Index, LLVMType, Register
from workbench.utils.int_math import ceil_div

BIAS_OPERAND, WEIGHTS_OPERAND = 2, 3
_STARTS_OPERAND, _OFFSETS_OPERAND = 4, 5  # as in `weight_splitting.SplitWeights`
# Smaller weights are likely to be in the cache already.
_MIN_LARGE_WEIGHT_BYTES = 128 << 10


def compute_block_column(
    emitter: ExprEmitter, tile: RegisterTile, block: Index, channels: int
) -> Index:
    return emitter.code.emit_min(block * tile.columns, max(channels - tile.columns, 0))


class WeightPanels(NamedTuple):
    """Consecutive panels of packed weights. `tile_count` tiles read each before the next."""

    panel_count: int
    k_steps: int
    tile: RegisterTile
    tile_count: int

    @property
    def is_large(self) -> bool:
        return self.panel_count * self.k_steps * self.tile.step_bytes > _MIN_LARGE_WEIGHT_BYTES

    def prefetch(
        self, code: FunctionBuilder, panel: Register, tile_index: Index, step: Index, count: int
    ) -> None:
        """Prefetch the weights that the tile at `tile_index`, or a later one, will read."""
        size = self.tile.step_bytes
        if self.panel_count == 1 or self.k_steps < 16:
            return
        # Prefetching gains nothing if every load slot is in use.
        is_load_bound = self.tile.rows == 1 and self.tile.dot.accumulates
        if self.tile_count > 1:  # each tile prefetches its chunk of the next panel
            chunk_bytes = ceil_div(size, self.tile_count)
            chunk = panel + self.k_steps * (size + tile_index * chunk_bytes)
            for line in range(0, count * chunk_bytes, 64):
                code.prefetch(chunk + step * chunk_bytes + line, 2)
        elif self.is_large and not is_load_bound:
            for line in range(0, count * size, 64):
                code.prefetch(panel + step * size + (2048 + line), 1)

    def prefetch_if_large(
        self, code: FunctionBuilder, panel: Register, tile_index: Index, step: Index, count: int
    ) -> None:
        if self.is_large:
            self.prefetch(code, panel, tile_index, step, count)

    def accumulate_split_weights(
        self,
        emitter: ExprEmitter,
        accumulators: list[Register],
        data: Register,
        row_offsets: Sequence[Index],
        segments: tuple[Index, Index],
        tile_index: Index,
    ) -> None:
        """Accumulate the k-steps that `SplitWeights` lists for the range `segments`."""
        code, tile, chain_length = emitter.code, self.tile, max(self.tile.dot.chain, 1)
        starts, offsets, weights = (
            emitter.load_operand_address(operand)
            for operand in (_STARTS_OPERAND, _OFFSETS_OPERAND, WEIGHTS_OPERAND)
        )

        def load_entry(table: Register, index: Index) -> Register:
            return code.resize(code.load(LLVMType("i32"), table + index * 4), "i64")

        start, stop = (load_entry(starts, segment) for segment in segments)
        chain_bytes = chain_length * tile.step_bytes
        for chain in code.loop_or_skip(start, stop, accumulators):
            step = (chain - start) * chain_length
            self.prefetch(code, weights + start * chain_bytes, tile_index, step, chain_length)
            sources = [
                data + load_entry(offsets, chain * chain_length + i) for i in range(chain_length)
            ]
            tile.add_chain(code, accumulators, sources, row_offsets, weights + chain * chain_bytes)
