"""Fused elementwise expressions, which every kernel can apply as an epilogue, in registers.

A kernel treats its elements as rows of a fixed width, and builds vectors from pieces of rows.
Every vector length is a power of two: LLVM scalarizes other vectors.
"""

import math
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from workbench.backends.cpu.codegen.arithmetic import ELEMENTWISE_EMITTERS, EmitContext
from workbench.backends.cpu.codegen.opcodes import (
    ImmediateAttributes,
    LookupAttributes,
    OpAttributes,
    Opcode,
)
from workbench.backends.cpu.codegen.targets import CodegenTarget
from workbench.backends.cpu.codegen.transcendental import TRANSCENDENTAL_OPCODES
from workbench.backends.cpu.strided_view import Dims, get_innermost_dim, merge_dims
from workbench.backends.llvm.builder import (
    POINTER,
    FunctionBuilder,
    Index,
    LLVMType,
    Register,
    get_element_type,
)

RESULT_SLOT, CONSTANTS_SLOT = 0, 1


@dataclass(frozen=True)
class MemoryAccess(OpAttributes):
    """Elements in memory, `offset` bytes after the pointer that a call passes in `slot`."""

    slot: int
    offset: int
    dims: Dims


class ExprNode(NamedTuple):
    """A node of an expression. `operands` are the indices of earlier nodes."""

    opcode: Opcode
    dtype: np.dtype
    operands: tuple[int, ...] = ()
    attributes: OpAttributes | None = None


@dataclass(frozen=True)
class ElementwiseExpr:
    nodes: tuple[ExprNode, ...]  # in topological order; the last is the result
    destination: Dims
    slot_count: int  # of pointers; the loop nest's own operands follow these

    @property
    def dtype(self) -> np.dtype:
        return self.nodes[-1].dtype

    @property
    def cost(self) -> float:
        """Estimated cycles per element."""
        return sum(_CYCLES_PER_ELEMENT.get(node.opcode, 0.05) for node in self.nodes)

    @property
    def is_long(self) -> bool:
        """Whether a vector takes dozens of instructions, so that unrolling gains little."""
        opcodes = {node.opcode for node in self.nodes}
        return Opcode.BYTE_LOOKUP in opcodes or not opcodes.isdisjoint(TRANSCENDENTAL_OPCODES)

    def choose_lanes(self, target: CodegenTarget) -> int:
        """Return the lanes of 2 or 4 vectors of the widest dtype, which x86 narrows cheaply."""
        computed = [node for node in self.nodes if node.opcode != Opcode.LOAD] + [self.nodes[-1]]
        opcodes = {node.opcode for node in computed}
        packs_bytes = target.is_avx512 and Opcode.NARROW in opcodes
        vectors = 4 if Opcode.BYTE_LOOKUP in opcodes or packs_bytes else 2
        if Opcode.ACCUMULATOR not in opcodes and not opcodes.isdisjoint(TRANSCENDENTAL_OPCODES):
            vectors = 4  # independent dependency chains hide each other's latency
        return vectors * target.vector_bytes // max(node.dtype.itemsize for node in computed)


_CYCLES_PER_ELEMENT = {
    Opcode.SCALE: 0.3,
    Opcode.LOOKUP: 0.5,
    **dict.fromkeys((Opcode.ERF, Opcode.EXP, Opcode.LOG), 0.8),
    **dict.fromkeys((Opcode.COS, Opcode.SIGMOID, Opcode.SIN, Opcode.TANH), 1.2),
    Opcode.POW: 3,
}
# Up to this stride, in elements, a load reads whole vectors and shuffles them.
_MAX_SHUFFLED_STRIDE = 4
NodeValues = dict[int, Any]  # emitted values, by node index
PieceOffsets = tuple[tuple[int, int], ...]  # the (row, column) offset of each piece of a vector


class VectorFragment(NamedTuple):
    """One vector's elements: pieces of `lanes` elements, at offsets from (`row`, `column`)."""

    row: Index
    column: Index
    lanes: int
    pieces: PieceOffsets = ((0, 0),)
    # Whether each piece's byte offset is the same for every `row`.
    has_uniform_offsets: bool = False


class ExprEmitter:
    """Emits an expression's instructions into a kernel whose rows have `width` elements."""

    def __init__(
        self, code: FunctionBuilder, target: CodegenTarget, expression: ElementwiseExpr, width: int
    ) -> None:
        self.code, self.target, self.expression, self.width = code, target, expression, width
        _, self.begin, self.end, self.scratch = code.parameters
        self.status_address = code.allocate_local(LLVMType("i32"), 0)
        self._addresses = [self._load_pointer(slot) for slot in range(expression.slot_count)]

    def load_operand_address(self, index: int) -> Register:
        """Load the address of the loop nest's operand `index`."""
        return self._load_pointer(self.expression.slot_count + index)

    def hoist(
        self, lanes: int, column: Index | None = None, pieces: PieceOffsets = ((0, 0),)
    ) -> NodeValues:
        """Emit the nodes that are invariant across rows (and columns, if `column` is None)."""
        node_values: NodeValues = {}
        for node_index, node in enumerate(self.expression.nodes):
            if node.opcode in (Opcode.LOAD, Opcode.ADDRESS):
                rows, stride = self._split_row_dims(MemoryAccess.from_op(node).dims)
                is_invariant = not any(step for _, step in rows) and (
                    column is not None or not stride
                )
            else:
                is_invariant = node.opcode != Opcode.ACCUMULATOR and all(
                    i in node_values for i in node.operands
                )
            if is_invariant:
                node_values[node_index] = self._emit_node(
                    node_index, VectorFragment(0, column or 0, lanes, pieces), node_values
                )
        return node_values

    def plan_vectors(
        self, rows: int, count: int, lanes: int, column: Index | None
    ) -> list[tuple[PieceOffsets, NodeValues]]:
        """Cover `rows` × `count` elements with full vectors, and hoist the invariants of each.

        The last piece of a row overlaps the one before it.
        """
        starts = [min(first, count - lanes) for first in range(0, count, lanes)]
        remaining = list(product(range(rows), starts))
        hoist = cache(lambda *starts: self.hoist(lanes, column, tuple((0, x) for x in starts)))
        # A table in memory is read lane by lane, which longer vectors only slow down.
        is_scalar = any(
            node.opcode == Opcode.LOOKUP and LookupAttributes.from_op(node).stride == 1
            for node in self.expression.nodes
        )
        max_pieces = 1 if is_scalar else max(self.expression.choose_lanes(self.target) // lanes, 1)
        vectors = []
        while remaining:
            size = min(max_pieces, len(remaining))
            # Pad three pieces to four: the repeated piece costs nothing.
            size = 4 if size == 3 else 1 << (size.bit_length() - 1)
            pieces, remaining = tuple((remaining + remaining[-1:])[:size]), remaining[size:]
            vectors.append((pieces, hoist(*(start for _, start in pieces))))
        return vectors

    def emit_value(
        self, fragment: VectorFragment, node_values: NodeValues, accumulator: Register | None = None
    ) -> Register:
        node_values = dict(node_values)
        for node_index, node in enumerate(self.expression.nodes):
            if node_index not in node_values:
                is_accumulator = node.opcode == Opcode.ACCUMULATOR
                node_values[node_index] = (
                    accumulator
                    if is_accumulator
                    else self._emit_node(node_index, fragment, node_values)
                )
        result: Register = node_values[len(self.expression.nodes) - 1]
        return result

    def store(
        self, fragment: VectorFragment, node_values: NodeValues, accumulator: Register | None = None
    ) -> None:
        value = self.emit_value(fragment, node_values, accumulator)
        destination = MemoryAccess(RESULT_SLOT, 0, self.expression.destination)
        fragment = self._merge_pieces(destination, fragment)
        locations = self._emit_piece_addresses(destination, self.expression.dtype, fragment)
        for (address, stride), part in zip(
            locations, self.code.split(value, fragment.lanes), strict=True
        ):
            if stride == self.expression.dtype.itemsize:
                self.code.store(part, address)
            else:
                for lane in range(fragment.lanes):
                    self.code.store(self.code.extract_lane(part, lane), address + lane * stride)

    @property
    def result_address(self) -> Register:
        return self._addresses[RESULT_SLOT]

    def report_error(self, error_mask: Register, node_index: int) -> None:
        """Make the kernel return `node_index + 1` if any lane of `error_mask` is set."""
        code = self.code
        if error_mask.type.lanes:
            error_mask = code.reduce_any(error_mask)
        code.store(
            code.select(
                error_mask, node_index + 1, code.load(LLVMType("i32"), self.status_address)
            ),
            self.status_address,
        )

    def _load_pointer(self, slot: int) -> Register:
        return self.code.load(POINTER, self.code.parameters[0] + 8 * slot)

    def _split_row_dims(self, dims: Dims) -> tuple[Dims, int]:
        """Return the dimensions across rows, and the stride within a row."""
        size, stride = get_innermost_dim(dims)
        rows = merge_dims([*dims[:-1], (size // self.width, stride * self.width)])
        return rows, stride if self.width > 1 else 0

    def _merge_pieces(self, access: MemoryAccess, fragment: VectorFragment) -> VectorFragment:
        """Merge the pieces of `fragment` pairwise, while they are contiguous in `access`."""
        rows, stride = self._split_row_dims(access.dims)
        step = get_innermost_dim(rows)[1]

        def is_contiguous(first: tuple[int, int], second: tuple[int, int]) -> bool:
            row_delta, column_delta = second[0] - first[0], second[1] - first[1]
            return (len(rows) < 2 or not row_delta) and row_delta * step == (
                fragment.lanes - column_delta
            ) * stride

        while fragment.pieces[1:] and all(
            map(is_contiguous, fragment.pieces[::2], fragment.pieces[1::2], strict=False)
        ):
            fragment = fragment._replace(lanes=2 * fragment.lanes, pieces=fragment.pieces[::2])
        return fragment

    def _emit_piece_addresses(
        self, access: MemoryAccess, dtype: np.dtype, fragment: VectorFragment
    ) -> list[tuple[Register, int]]:
        """Return each piece's address and the stride between its lanes, in bytes."""
        return [
            self._emit_piece_address(access, dtype, fragment, *piece) for piece in fragment.pieces
        ]

    def _emit_piece_address(
        self,
        access: MemoryAccess,
        dtype: np.dtype,
        fragment: VectorFragment,
        row_offset: int,
        column_offset: int,
    ) -> tuple[Register, int]:
        rows, stride = self._split_row_dims(access.dims)
        address, item_bytes = self._addresses[access.slot], dtype.itemsize
        offset = access.offset + column_offset * stride * item_bytes
        if stride:
            address += fragment.column * (stride * item_bytes)
        if len(rows) == 1:
            if rows[0][1]:
                address += fragment.row * (rows[0][1] * item_bytes)
            offset += row_offset * rows[0][1] * item_bytes
        else:
            row, row_offset = (
                (fragment.row, row_offset)
                if fragment.has_uniform_offsets
                else (fragment.row + row_offset, 0)
            )
            for depth, (size, step) in enumerate(rows):
                if step:
                    inner = math.prod(n for n, _ in rows[depth + 1 :])
                    address += (row // inner % size if depth else row // inner) * (
                        step * item_bytes
                    )
                    offset += row_offset // inner % size * step * item_bytes
        return address + offset, stride * item_bytes

    def _load_strided(
        self, dtype: np.dtype, address: Register, stride: int, lanes: int
    ) -> Register:
        code, element = self.code, get_element_type(dtype)
        if stride == dtype.itemsize:
            return code.load(LLVMType(element, lanes), address)
        if stride == 0:
            return code.splat(code.load(LLVMType(element), address), lanes)
        if 0 < stride <= _MAX_SHUFFLED_STRIDE * dtype.itemsize and lanes >= 4:
            return self._load_and_shuffle(
                LLVMType(element, lanes), address, stride // dtype.itemsize
            )
        return code.build_vector(
            [code.load(LLVMType(element), address + i * stride) for i in range(lanes)]
        )

    def _load_and_shuffle(self, type: LLVMType, address: Register, stride: int) -> Register:
        """Load every `stride`th element from whole vectors, without reading past the last one."""
        code, lanes = self.code, type.lanes
        starts = [*range(0, (stride - 1) * lanes, lanes), (lanes - 1) * (stride - 1)]
        loaded = code.join([code.load(type, address + first * type.bits // 8) for first in starts])
        element_indices, overlap_start = range(0, lanes * stride, stride), (stride - 1) * lanes
        return code.shuffle(
            [i if i < overlap_start else i + stride - 1 for i in element_indices], loaded
        )

    def _emit_node(self, node_index: int, fragment: VectorFragment, node_values: NodeValues) -> Any:
        node = self.expression.nodes[node_index]
        if node.opcode == Opcode.IMMEDIATE:
            type = LLVMType(get_element_type(node.dtype), fragment.lanes * len(fragment.pieces))
            return self.code.to_register(type, ImmediateAttributes.from_op(node).value)
        if node.opcode == Opcode.ADDRESS:
            return self._emit_piece_addresses(MemoryAccess.from_op(node), node.dtype, fragment)
        if node.opcode == Opcode.LOAD:
            access = MemoryAccess.from_op(node)
            fragment = self._merge_pieces(access, fragment)
            starts = self._emit_piece_addresses(access, node.dtype, fragment)
            return self.code.join(
                [self._load_strided(node.dtype, *location, fragment.lanes) for location in starts]
            )
        operands = [node_values[i] for i in node.operands]
        if node.opcode == Opcode.LOOKUP:
            pairs = zip(operands[0], self.code.split(operands[1], fragment.lanes), strict=True)
            return self.code.join([self._emit_lookup(node_index, *pair) for pair in pairs])
        input_dtype = self.expression.nodes[node.operands[0]].dtype
        ctx = EmitContext(
            self.code, self.target, input_dtype, node.dtype, node.attributes,
            lambda error_mask: self.report_error(error_mask, node_index),
        )  # fmt: skip
        return ELEMENTWISE_EMITTERS[node.opcode](ctx, *operands)

    def _emit_lookup(
        self, node_index: int, start: tuple[Register, int], indices: Register
    ) -> Register:
        code, node = self.code, self.expression.nodes[node_index]
        (address, stride), attributes = start, LookupAttributes.from_op(node)
        index_node, lanes = self.expression.nodes[node.operands[1]], indices.type.lanes
        # If all lanes of a row have one index, they are read by one load.
        is_uniform = (
            index_node.opcode == Opcode.LOAD
            and not self._split_row_dims(MemoryAccess.from_op(index_node).dims)[1]
        )
        if is_uniform:
            indices = code.shuffle([0], indices)
        if attributes.index_limit is not None:
            is_out_of_range = code.compare("uge", indices, attributes.index_limit)
            self.report_error(is_out_of_range, node_index)
            indices = code.select(is_out_of_range, 0, indices)
        signed, index_stride_bytes = (
            index_node.dtype.kind == "i",
            attributes.stride * node.dtype.itemsize,
        )
        addresses = [
            address
            + code.resize(code.extract_lane(indices, lane), "i64", signed) * index_stride_bytes
            + lane * stride
            for lane in range(indices.type.lanes)
        ]
        if is_uniform:
            return self._load_strided(node.dtype, addresses[0], stride, lanes)
        return code.build_vector(
            [code.load(LLVMType(get_element_type(node.dtype)), location) for location in addresses]
        )
