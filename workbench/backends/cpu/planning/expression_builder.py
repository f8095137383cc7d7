"""Builds an elementwise expression, and the operands that a kernel call passes to it."""

import math

import numpy as np

from workbench.backends.cpu.codegen.expression import (
    CONSTANTS_SLOT,
    ElementwiseExpr,
    ExprNode,
    MemoryAccess,
)
from workbench.backends.cpu.codegen.opcodes import ClipAttributes, OpAttributes, Opcode
from workbench.backends.cpu.strided_view import ArenaBlock, Dims, StridedView, get_innermost_dim
from workbench.core.dtypes import INT32

_MAX_POOLED_CONSTANT_BYTES = 16 << 10  # constants up to this size share one pointer


class ExpressionBuilder:
    """An expression under construction. Constants stay data, so similar layers share code."""

    def __init__(self) -> None:
        self.nodes: list[ExprNode] = []
        self.views: dict[int, StridedView] = {}  # by the index of a LOAD or an ADDRESS node

    def add_node(
        self,
        opcode: Opcode,
        dtype: np.dtype,
        *operands: int,
        attributes: OpAttributes | None = None,
    ) -> int:
        """Append a node, and return its index."""
        source = self.nodes[operands[0]] if opcode == Opcode.CAST else None
        if source and source.opcode == Opcode.NARROW and dtype == INT32:  # skip the 8-bit value
            opcode, operands = Opcode.CLIP, source.operands
            attributes = ClipAttributes(source.dtype)
        if opcode == Opcode.SCALE_FLOATS and self.nodes[operands[0]].opcode == Opcode.FLOAT_TO_INT:
            operands = *self.nodes[operands[0]].operands, *operands[1:]  # skip the int32 value
        self.nodes.append(ExprNode(opcode, dtype, operands, attributes))
        return len(self.nodes) - 1

    def add_access(self, view: StridedView, opcode: Opcode = Opcode.LOAD) -> int:
        for index, other in self.views.items() if isinstance(view.base, ArenaBlock) else ():
            if other.base is view.base and other == view and self.nodes[index].opcode == opcode:
                return index  # so that equal subexpressions are emitted once
        self.views[len(self.nodes)] = view
        return self.add_node(opcode, view.dtype)

    def compute_row_width(self, element_count: int, *other_dims: Dims) -> int:
        """Return the longest row in which all views and `other_dims` have one stride each."""
        all_dims = [*(view.dims for view in self.views.values()), *other_dims]
        return math.gcd(element_count, *(get_innermost_dim(dims)[0] for dims in all_dims if dims))

    def finish(self, destination: StridedView) -> tuple[ElementwiseExpr, list[StridedView]]:
        """Return the expression, and the view that each of its pointer slots addresses."""
        constants, nodes = bytearray(), list(self.nodes)
        views: list[StridedView] = []
        for index, view in self.views.items():
            if isinstance(view.base, np.ndarray) and view.base.nbytes <= _MAX_POOLED_CONSTANT_BYTES:
                constants += bytes(-len(constants) % view.dtype.itemsize)
                offset = len(constants) + view.start * view.dtype.itemsize
                access = MemoryAccess(CONSTANTS_SLOT, offset, view.dims)
                constants += view.base.tobytes()
            else:
                access = MemoryAccess(CONSTANTS_SLOT + 1 + len(views), 0, view.dims)
                views.append(view)
            nodes[index] = ExprNode(nodes[index].opcode, view.dtype, (), access)
        pool = np.frombuffer(constants, np.uint8)
        slots = [destination, StridedView(pool, pool.dtype, ()), *views]
        return ElementwiseExpr(tuple(nodes), destination.dims, len(slots)), slots
