"""Register tiles: the accumulators of a few output positions by a few vectors of channels.

A k-step is one iteration along the reduction axis: one dot product for each accumulator.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from operator import itemgetter

import numpy as np

from workbench.backends.cpu.codegen.expression import (
    ExprEmitter,
    NodeValues,
    PieceOffsets,
    VectorFragment,
)
from workbench.backends.cpu.codegen.float16 import widen_float16_natively
from workbench.backends.cpu.codegen.kernel import fit_lanes
from workbench.backends.cpu.codegen.targets import DotProduct
from workbench.backends.llvm.builder import (
    FunctionBuilder,
    Index,
    LLVMType,
    Register,
    add_adjacent_lanes,
    get_element_type,
)
from workbench.core.dtypes import FLOAT16
from workbench.utils.int_math import ceil_div

# The lanes of a piece, and the piece offsets and hoisted values of each epilogue vector.
EpiloguePlan = tuple[int, list[tuple[PieceOffsets, NodeValues]]]


def _find_repeated_group(
    vectors: Sequence[tuple[PieceOffsets, NodeValues]],
) -> tuple[int, int] | None:
    """Return the row and vector counts of the smallest group that `vectors` repeat, if any."""
    offsets = [piece_offsets for piece_offsets, _ in vectors]
    for count in range(1, len(offsets) // 2 + 1):
        row_count = 1 + max(row for pieces in offsets[:count] for row, _ in pieces)
        shifted = [tuple((row + row_count, x) for row, x in pieces) for pieces in offsets[:-count]]
        if len(offsets) % count == 0 and shifted == offsets[count:]:
            return row_count, count
    return None


@dataclass(frozen=True)
class RegisterTile:
    dot: DotProduct
    weight_dtype: np.dtype  # may be narrower than `dot.weight`
    rows: int
    vectors: int
    lanes: int  # the columns of one vector

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def weight_vector_bytes(self) -> int:
        return self.lanes * self.dot.depth * self.weight_dtype.itemsize

    @property
    def step_bytes(self) -> int:
        """The bytes of packed weights for one k-step, which end with the indices of its shuffle."""
        return (self.vectors + bool(self.dot.shuffle)) * self.weight_vector_bytes

    @property
    def row_step_cycles(self) -> float:
        """The estimated cycles of the arithmetic for one row and one k-step."""
        return (self.vectors + bool(self.dot.shuffle) / 3) * self.dot.cycles

    @property
    def register_count(self) -> int:
        """The registers of `multiply`, which holds the data or the weights, whichever is less."""
        held_count = min(self.rows, self.vectors) + 1  # and one of the other operand
        holds_indices = bool(self.dot.shuffle) and self.rows > self.vectors
        operand_count = max(self.dot.chain, 1) * held_count + holds_indices
        temporary_count = 1 + self.dot.chain  # a product, a chain's ones, and its partial sum
        return self.rows * self.vectors + operand_count + temporary_count

    @property
    def bias_bytes(self) -> int:
        return self.columns * self.dot.accumulator.itemsize

    def compute_row_offsets(self, pitch: int) -> Sequence[Index]:
        """Return the byte offset of each row, for rows that are `pitch` bytes apart."""
        return [row * pitch for row in range(self.rows)]

    def init_accumulators(self, code: FunctionBuilder, bias: Register) -> list[Register]:
        """Return the accumulators, in row-major order, initialized from `bias`."""
        type, size = (
            LLVMType(get_element_type(self.dot.accumulator), self.lanes),
            self.bias_bytes // self.vectors,
        )
        parts, zeros = self.dot.parts, code.to_register(type, 0)
        shuffle_mask = [self.lanes if i % parts else i // parts for i in range(self.lanes * parts)]
        loaded = (code.load(type, bias + v * size) for v in range(self.vectors))
        return [
            code.shuffle(shuffle_mask, x, zeros) if parts > 1 else x for x in loaded
        ] * self.rows

    def load_weights(self, code: FunctionBuilder, address: Register, vector: int) -> Register:
        type = LLVMType(get_element_type(self.weight_dtype), self.lanes * self.dot.depth)
        loaded = code.load(type, address + vector * self.weight_vector_bytes, True)
        if self.weight_dtype == FLOAT16:
            return widen_float16_natively(code, loaded)
        return code.resize(loaded, get_element_type(self.dot.weight))

    def multiply(
        self,
        code: FunctionBuilder,
        accumulators: list[Register],
        data: Register,
        row_offsets: Sequence[Index],
        weights: Register,
        term_count: int,
        prefetch: Callable[[Index, int], None] | None = None,
    ) -> None:
        """Accumulate `term_count` products. Each row's data is at its entry of `row_offsets`.

        `prefetch` emits prefetches, given the first k-step of an unrolled iteration and the count.
        """
        is_float, k_steps = self.dot.accumulator.kind == "f", ceil_div(term_count, self.dot.depth)
        # The last k-step may be padded with zero weights, which would turn an infinity into NaN.
        last_term_count = term_count % self.dot.depth if is_float else 0

        def add_step(first: Index, step: int, term_count: int = 0) -> None:
            source = data + first * self._data_step_bytes
            if is_float and self.vectors == 1 and self.rows > 4:
                # Keep LLVM from indexing the broadcast operands, which doubles their micro-ops.
                source = code.emit_pure(source.type, f"freeze {source}")
            sources = [source + step * self._data_step_bytes]
            step_weights = weights + first * self.step_bytes + step * self.step_bytes
            self.add_chain(code, accumulators, sources, row_offsets, step_weights, term_count)

        # Unrolling a tile that fills the registers causes spills.
        is_full = self.rows > 8 or (self.rows * self.vectors >= 12 and not self.dot.accumulates)
        # With one float vector, each sum moves to its broadcast's register, and so needs two.
        is_full |= self.rows == 8 and self.vectors == 1 and is_float
        unroll = 1 if is_full else 2
        looped_count = (k_steps - bool(last_term_count)) // unroll * unroll
        for first in code.loop(0, looped_count, unroll, accumulators):
            if prefetch:
                prefetch(first, unroll)
            for step in range(unroll):
                add_step(first, step)
        for step in range(looped_count, k_steps):
            add_step(0, step, last_term_count if step == k_steps - 1 else 0)

    @property
    def _data_step_bytes(self) -> int:
        return self.dot.depth * self.dot.data.itemsize

    def prefetch_rows(self, code: FunctionBuilder, rows: Register, step: Index, count: int) -> None:
        """Prefetch the share of a tile's contiguous `rows` for `count` k-steps from `step`."""
        size = self.rows * self._data_step_bytes
        for line in range(0, count * size, 64):
            code.prefetch(rows + step * size + line, 1)

    def add_chain(
        self,
        code: FunctionBuilder,
        accumulators: list[Register],
        sources: Sequence[Register],
        row_offsets: Sequence[Index],
        weights: Register,
        term_count: int = 0,
    ) -> None:
        """Add the k-steps that one dot product sums, one for the data at each of `sources`.

        If `term_count` is not 0, the data after so many terms is replaced by zero.
        """
        indices = self.load_weights(code, weights, self.vectors) if self.dot.shuffle else None

        @cache
        def load_row(row: int) -> list[Register]:
            addresses = (source + row_offsets[row] for source in sources)
            return [self._broadcast(code, address, indices, term_count) for address in addresses]

        @cache
        def load_vector(vector: int) -> list[Register]:
            addresses = (weights + step * self.step_bytes for step in range(len(sources)))
            return [self.load_weights(code, address, vector) for address in addresses]

        positions = list(np.ndindex(self.rows, self.vectors))
        if self.rows < self.vectors:  # the inner loop's operands stay in registers
            positions.sort(key=itemgetter(1))
        for row, vector in positions:
            pairs = zip(load_row(row), load_vector(vector), strict=True)
            index = row * self.vectors + vector
            accumulators[index] = self.dot.accumulate(code, accumulators[index], *pairs)

    def _broadcast(
        self, code: FunctionBuilder, address: Register, indices: Register | None, term_count: int
    ) -> Register:
        element, size = get_element_type(self.dot.data), self._data_step_bytes
        if term_count == 1:  # of a float sum that is split across lanes
            scalar = code.load(LLVMType(element), address, True)
            vector = code.splat(scalar, self.lanes * self.dot.depth)
        elif indices is None and size <= 8:
            lane = LLVMType(f"i{8 * size}" if self.dot.depth > 1 else element)
            vector = code.bitcast(code.splat(code.load(lane, address, True), self.lanes), element)
        else:  # LLVM does not fold a volatile vector load into its broadcast
            words = code.load(LLVMType("i32", 4), address)
            vector = code.bitcast(
                code.shuffle([0, 1, 2, 3] * (self.lanes * size // 16), words), element
            )
        if term_count:
            lanes = range(vector.type.lanes)
            order = [i if i % self.dot.depth < term_count else len(lanes) + i for i in lanes]
            return code.shuffle(order, vector, code.to_register(vector.type, 0))
        return code.call(self.dot.shuffle, vector.type, vector, indices) if indices else vector

    def add_partial_sums(self, code: FunctionBuilder, accumulators: list[Register]) -> Register:
        """Add the partial sums in adjacent lanes of `accumulators`, and return one vector."""
        sums = code.join(accumulators)
        for _ in range(self.dot.parts.bit_length() - 1):
            sums = add_adjacent_lanes(code, sums)
        return sums

    def choose_piece_lanes(self, count: int) -> int:
        """Return the lanes of the pieces in which the epilogue takes a row of `count` sums."""
        # Pieces that divide the row fill the epilogue's vectors, but small ones are slow to move.
        lanes = math.gcd(self.lanes, count)
        return lanes if lanes >= 4 else fit_lanes(self.lanes, count)

    def prepare_epilogue(self, emitter: ExprEmitter, column: Index, channels: int) -> EpiloguePlan:
        """Hoist the epilogue's invariants for the tiles at `column`, of at most `channels`."""
        count = min(self.columns, channels)
        lanes = self.choose_piece_lanes(count)
        return lanes, emitter.plan_vectors(self.rows, count, lanes, column)

    def emit_epilogue(
        self,
        emitter: ExprEmitter,
        accumulators: Sequence[Register],
        row: Index,
        column: Index,
        epilogue: EpiloguePlan,
    ) -> None:
        """Apply the fused expression to `accumulators`, and store the results.

        A long expression is emitted once, in a loop over groups of rows, which saves a fifth of
        the kernel's compile time. Its accumulators pass through the stack.
        """
        code, (lanes, vectors) = emitter.code, epilogue
        group = _find_repeated_group(vectors) if emitter.expression.is_long else None
        if group is None:
            self._emit_unrolled_epilogue(emitter, accumulators, row, column, epilogue)
            return
        row_count, vector_count = group
        type = accumulators[0].type
        size = type.lanes * type.bits // 8
        buffer = code.allocate_buffer(len(accumulators) * size)
        for index, accumulator in enumerate(accumulators):
            code.store(accumulator, buffer + index * size)
        for first in code.loop(0, len(vectors) // vector_count * row_count, row_count):
            start = buffer + first * (self.vectors * size)
            sums = [code.load(type, start + i * size) for i in range(row_count * self.vectors)]
            plan = lanes, vectors[:vector_count]
            self._emit_unrolled_epilogue(emitter, sums, row + first, column, plan)

    def _emit_unrolled_epilogue(
        self,
        emitter: ExprEmitter,
        accumulators: Sequence[Register],
        row: Index,
        column: Index,
        epilogue: EpiloguePlan,
    ) -> None:
        code, (lanes, vectors), part_count = emitter.code, epilogue, self.dot.parts

        def extract_piece(row_offset: int, column_offset: int) -> Register:
            vector, first = divmod(row_offset * self.columns + column_offset, self.lanes)
            sources = accumulators[vector : vector + ceil_div(first + lanes, self.lanes)]
            return code.shuffle(range(first * part_count, (first + lanes) * part_count), *sources)

        for piece_offsets, hoisted in vectors:
            sums_vector = self.add_partial_sums(
                code, [extract_piece(*offset) for offset in piece_offsets]
            )
            emitter.store(VectorFragment(row, column, lanes, piece_offsets), hoisted, sums_vector)
