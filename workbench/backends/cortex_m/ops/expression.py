"""Emits integer core nodes on i32 lanes, whatever their dtypes. A bool is 0 or 1."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from workbench.backends.cortex_m.ops.builder import OpBuilder
from workbench.backends.cortex_m.ops.rescale import Rescale, emit_rescale
from workbench.backends.llvm.builder import LLVMType, Register
from workbench.core.dtypes import BOOL, INT8, INT16, INT32, UINT8
from workbench.core.graph import Node, Operand, Value
from workbench.core.range_analysis import get_range

LANE_DTYPES = (BOOL, INT8, UINT8, INT16, INT32)
_INSTRUCTIONS = {
    **{"add": "add", "sub": "sub", "bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"},
    **{"logical_and": "and", "logical_or": "or", "logical_xor": "xor"},
}
_PREDICATES = {"equal": "eq", "greater": "sgt", "greater_equal": "sge"}
_EXTREMA = {"maximum": "smax", "minimum": "smin"}
_NEVER_WRAPPING_OPS = {*_PREDICATES, *_EXTREMA, "clamp", "rescale", "select", "table"}
_SUPPORTED_OPS = {
    *_INSTRUCTIONS,
    *_NEVER_WRAPPING_OPS,
    *("abs", "bitcast", "bitwise_not", "cast", "clz", "logical_not", "mul", "negate"),
    *("arithmetic_right_shift", "logical_left_shift"),
}


def is_per_channel(node: Node) -> bool:
    return any(isinstance(x, np.ndarray) and x.size > 1 for x in node.attributes.values())


def is_supported(node: Node) -> bool:
    """Return whether an `Expression` can hold the pointwise `node`."""
    operands = [x for x in (*node.inputs, node.output) if x is not None]
    if node.op.name == "table":
        is_valid = operands[0].dtype.itemsize == 1 and isinstance(operands[1], np.ndarray)
    else:
        is_valid = node.op.name != "cast" or node.output.dtype != BOOL
    return (
        is_valid
        and node.op.name in _SUPPORTED_OPS
        and all(x.dtype in LANE_DTYPES for x in operands)
        and not is_per_channel(node)
    )


@dataclass(eq=False, frozen=True)
class Expression:
    """The `nodes` that compute `output` from `inputs`. Other operands are scalars and tables."""

    nodes: Sequence[Node]
    inputs: Sequence[Value]
    output: Value

    @cached_property
    def tables(self) -> dict[Node, bytes]:
        """The entries of each `table` node. Every one takes a whole number of words."""
        table_nodes = (node for node in self.nodes if node.op.name == "table")
        return {node: np.asarray(node.inputs[1]).tobytes() for node in table_nodes}

    @property
    def data(self) -> bytes:
        return b"".join(self.tables.values())

    def estimate_instructions(self) -> int:
        costs = {"cast": 0, "rescale": 4}
        return sum(costs.get(node.op.name, 1) for node in self.nodes)

    def list_nodes(self, output: Value, known: Mapping[Value, Register]) -> list[Node]:
        """Return, in order, the nodes that compute `output` from the `known` values."""
        required, nodes = {output}, []
        for node in reversed(self.nodes):
            if node.output in required and node.output not in known:
                nodes.append(node)
                required.update(x for x in node.inputs if isinstance(x, Value))
        return nodes[::-1]

    def emit(
        self,
        code: OpBuilder,
        known: Mapping[Value, Register],
        data: Register | None,
        output: Value | None = None,
    ) -> Register:
        """Return `output`, by default the expression's. `data` points to the bytes of that name."""
        registers, output = dict(known), output or self.output
        type = next(iter(registers.values())).type
        for node in self.list_nodes(output, known):
            if node.op.name == "table":
                source = node.inputs[0]
                assert data and isinstance(source, Value)
                previous = list(self.tables.values())[: list(self.tables).index(node)]
                indices = registers[source] + (128 if source.dtype == INT8 else 0)
                table = data + sum(map(len, previous))
                registers[node.output] = code.look_up(table, node.output.dtype, indices)
            else:
                registers[node.output] = _emit_node(code, node, type, registers.__getitem__)
        return registers[output]


def wrap_to_dtype(code: OpBuilder, x: Register, dtype: np.dtype) -> Register:
    narrow = code.resize(x, f"i{8 * dtype.itemsize}")
    return code.resize(narrow, "i32", signed=dtype.kind == "i")


def _emit_node(
    code: OpBuilder, node: Node, type: LLVMType, get_register: Callable[[Value], Register]
) -> Register:
    operands = [x for x in node.inputs if x is not None]
    registers = [
        get_register(x) if isinstance(x, Value) else code.to_register(type, x.item())
        for x in operands
    ]
    result = _emit_operation(code, node, operands, registers)
    may_wrap = node.output.range is None and node.op.name not in _NEVER_WRAPPING_OPS
    return wrap_to_dtype(code, result, node.output.dtype) if may_wrap else result


def _emit_operation(
    code: OpBuilder, node: Node, operands: Sequence[Operand], registers: Sequence[Register]
) -> Register:
    name, attributes, x, y = node.op.name, node.attributes, registers[0], registers[-1]
    if name in _INSTRUCTIONS:
        return code.emit_binary(_INSTRUCTIONS[name], x, y)
    if name in _PREDICATES:
        return code.resize(code.compare(_PREDICATES[name], x, y), "i32", signed=False)
    if name in _EXTREMA:
        return code.call_intrinsic(_EXTREMA[name], x, y)
    match name:
        case "cast" | "bitcast":
            return x
        case "negate":
            return 0 - x
        case "bitwise_not" | "logical_not":
            return x ^ (1 if name == "logical_not" else -1)
        case "abs" | "clz":
            intrinsic = f"llvm.{'abs' if name == 'abs' else 'ctlz'}.{x.type.suffix}"
            return code.call(intrinsic, x.type, x, code.to_register(LLVMType("i1"), 0))
        case "clamp":
            return code.clip(x, attributes["min_val"], attributes["max_val"])
        case "select":
            return code.select(code.compare("ne", x, 0), registers[1], y)
        case "mul":
            if not (shift := attributes["shift"]):
                return x * y
            product = code.resize(x, "i64") * code.resize(y, "i64")
            return code.resize(product + (1 << shift - 1) >> shift, "i32")
        case "logical_left_shift":
            return code.select(code.compare("ult", y, 32), x << y, 0)
        case "arithmetic_right_shift":
            return _shift_right(code, x, y, get_range(operands[1]), attributes["round"])
    scale = {key: np.asarray(attributes[key]).item() for key in ("multiplier", "shift")}
    return emit_rescale(code, x, get_range(operands[0]), Rescale(**attributes | scale))


def _shift_right(
    code: OpBuilder, x: Register, count: Register, count_range: tuple[int, int], rounds: bool
) -> Register:
    """Shift by `count`. A count outside 0 to 31 shifts every bit out."""
    shifted = x >> code.call_intrinsic("umin", count, 31)
    if not rounds:
        return shifted
    if x.type.lanes and 0 < count_range[0] == count_range[1] < 32:
        options = map(code.to_int32, (count_range[0], 0))
        return code.call("llvm.arm.mve.vrshr.imm.v4i32", x.type, x, *options)
    last_bit = x >> code.call_intrinsic("umin", count - 1, 31) & 1
    return code.select(code.compare("sgt", count, 0), shifted + last_bit, shifted)
