"""The low-level IR: the few ops that core ops are lowered to, before fusion into kernels."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from workbench.backends.cpu.codegen.kernel import LoopNest
from workbench.backends.cpu.codegen.opcodes import OpAttributes, Opcode
from workbench.backends.cpu.codegen.targets import CodegenTarget, DotProduct
from workbench.backends.cpu.kernels.elements import ReduceOp
from workbench.core.graph import Group, Node, Operand, Value
from workbench.graph import Shape

# These move no data.
VIEW_OPCODES = frozenset({Opcode.EXTEND_ROWS, Opcode.SLICE, Opcode.TILE, Opcode.TRANSPOSE})
_broadcast_shapes = lru_cache(1024)(np.broadcast_shapes)


@dataclass(frozen=True)
class AssertAttributes(OpAttributes):
    message: str


@dataclass(frozen=True)
class FallbackAttributes(OpAttributes):
    results: tuple[Value, ...]  # one per output of the group; the op's own result is unused


@dataclass(frozen=True)
class InsertAttributes(OpAttributes):
    start: Shape
    shape: Shape  # of the region, to which the operand is broadcast


@dataclass(frozen=True)
class LoopNestAttributes(OpAttributes):
    loop_nest: LoopNest


@dataclass(frozen=True)
class ReduceAttributes(OpAttributes):
    axis: int
    reduce_op: ReduceOp
    is_cumulative: bool


@dataclass(frozen=True)
class SliceAttributes(OpAttributes):
    start: Shape
    step: Shape


@dataclass(frozen=True)
class TileAttributes(OpAttributes):
    multiples: Shape


@dataclass(frozen=True)
class TransposeAttributes(OpAttributes):
    perms: Shape


@dataclass(eq=False, slots=True)
class LowLevelOp:
    """One op, lowered from `group`. Several INSERT and SCATTER ops may write one `result`."""

    opcode: Opcode
    operands: tuple[Operand, ...]
    result: Value
    attributes: OpAttributes | None
    group: Group


# Takes the builder, a core node and its lowered operands, and returns the lowered result.
LoweringRule = Callable[..., Operand]


class LowLevelBuilder:
    """Builds a list of low-level ops. Core ops applied to its values are lowered in turn."""

    def __init__(
        self,
        target: CodegenTarget,
        rules: Mapping[str, LoweringRule],
        expects_finite: bool,
        thread_count: int,
    ) -> None:
        self.target, self.thread_count = target, thread_count
        self.expects_finite = expects_finite  # if so, float Winograd has no direct fallback
        self.ops: list[LowLevelOp] = []
        self.group: Group  # the one being lowered
        # Whether to search that group's constants for a faster exact algorithm.
        self.searches_constants = True
        # For some integer values, a bound on the magnitude that is tighter than the dtype's.
        self.max_abs: dict[Value, int] = {}
        # For sums of products, computes each channel's minimum and maximum. Channels vary fastest.
        self.sum_bounds: dict[Value, Callable[[], np.ndarray]] = {}
        self.integer_sources: dict[Value, Operand] = {}  # of floats cast from int8 or int16
        self.packed_weights: dict[Hashable, Any] = {}  # so that shared weights are packed once
        # For the shapes of a layer's input and weights, the (dot, maximum vectors) chosen so far.
        self.tile_options: dict[Hashable, list[tuple[DotProduct, int]]] = {}
        # For the result of a pad op: its input, its attributes and its group.
        self.pad_sources: dict[Value, tuple[Operand, Mapping[str, Any], Group]] = {}
        # For a group, the earlier groups whose work its kernel does too.
        self.absorbed_groups: dict[Group, list[Group]] = {}
        self._rules = rules
        self._producers: dict[Value, LowLevelOp] = {}
        self._pending_nodes: list[Node] = []
        self._value_map: dict[Value, Any] = {}

    def make_value(self, shape: Shape, dtype: np.dtype) -> Value:
        return Value(shape, dtype, self._pending_nodes)

    def map_value(self, value: Value, lowered: Any = None) -> Any:
        """Map a core `value` that `lower_node` does not produce to `lowered`, or to a new value."""
        if lowered is None:
            lowered = self.make_value(value.shape, value.dtype)
        self._value_map[value] = lowered
        return lowered

    def lookup_value(self, operand: Any) -> Any:
        """Lower all pending core nodes, and return the lowered form of `operand`."""
        if self._pending_nodes:
            nodes, self._pending_nodes[:] = self._pending_nodes[:], []
            for node in nodes:
                self.lower_node(node)
        return self._value_map.get(operand, operand) if isinstance(operand, Value) else operand

    def lower_node(self, node: Node) -> None:
        if node.output in self._value_map:  # an earlier node's rule lowered this one too
            return
        operands = list(map(self.lookup_value, node.inputs))
        for condition, message in node.get_conditions(operands, node.attributes):
            self.apply(Opcode.ASSERT, condition, attributes=AssertAttributes(message))
        result = self._rules[node.op.name](self, node, *operands)
        self._value_map[node.output] = self.lookup_value(result)

    def add_op(
        self, opcode: Opcode, operands: Any, result: Value, attributes: OpAttributes | None = None
    ) -> Value:
        operands = tuple(map(self.lookup_value, operands))
        op = self._producers[result] = LowLevelOp(opcode, operands, result, attributes, self.group)
        self.ops.append(op)
        if opcode == Opcode.RESHAPE and isinstance(source := operands[0], Value):
            fact_tables: tuple[dict, ...] = self.max_abs, self.sum_bounds, self.integer_sources
            for facts in fact_tables:
                if source in facts:
                    facts[result] = facts[source]
        return result

    def get_producer(self, operand: Operand, opcode: Opcode) -> LowLevelOp | None:
        """Return the op that produced `operand` if it has `opcode`, else None."""
        op = self._producers.get(operand) if isinstance(operand, Value) else None
        return op if op and op.opcode == opcode else None

    def apply(
        self,
        opcode: Opcode,
        *arguments: Any,
        dtype: np.dtype | None = None,
        attributes: OpAttributes | None = None,
    ) -> Value:
        """Add an elementwise op. A Python number takes the dtype of the first argument."""
        first_dtype = arguments[0].dtype
        operands = [x if hasattr(x, "dtype") else np.asarray(x, first_dtype) for x in arguments]
        shape = _broadcast_shapes(*[operand.shape for operand in operands])
        return self.add_op(
            opcode, operands, self.make_value(shape, dtype or first_dtype), attributes
        )

    def cast(self, operand: Operand, dtype: np.dtype) -> Operand:
        return operand if operand.dtype == dtype else self.apply(Opcode.CAST, operand, dtype=dtype)

    def reshape(self, operand: Operand, shape: Shape) -> Value:
        return self.add_op(Opcode.RESHAPE, [operand], self.make_value(shape, operand.dtype))

    def add_loop_nest(
        self, loop_nest: LoopNest, operands: Any, shape: Shape, dtype: np.dtype
    ) -> Value:
        result = self.make_value(shape, dtype)
        return self.add_op(Opcode.LOOP_NEST, operands, result, LoopNestAttributes(loop_nest))
