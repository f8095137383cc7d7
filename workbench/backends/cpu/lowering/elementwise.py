"""Lowers elementwise ops, conversions and table lookups."""

import operator

import numpy as np

from workbench.backends.cpu.codegen.arithmetic import ELEMENTWISE_EMITTERS
from workbench.backends.cpu.codegen.opcodes import (
    MinMaxAttributes,
    MulAttributes,
    OpAttributes,
    Opcode,
    QuantizeAttributes,
    RightShiftAttributes,
)
from workbench.backends.cpu.low_level_ir import LoweringRule, LowLevelBuilder
from workbench.core import ops
from workbench.core.dtypes import (
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    get_dtype_range,
)
from workbench.core.graph import Group, Node, Operand, Value


def _convert_attributes(opcode: Opcode, node: Node) -> OpAttributes | None:
    if opcode in (Opcode.MAXIMUM, Opcode.MINIMUM):
        return MinMaxAttributes(node.attributes["nan_mode"])
    if opcode == Opcode.MUL:
        return MulAttributes(node.attributes["shift"])
    if opcode == Opcode.ARITHMETIC_RIGHT_SHIFT:
        return RightShiftAttributes(node.attributes["round"])
    return None


def _lower_elementwise(builder: LowLevelBuilder, node: Node, *operands: Operand) -> Operand:
    """Lower a core op that has an opcode of the same name."""
    opcode = Opcode(node.op.name)
    attributes = _convert_attributes(opcode, node)
    return builder.apply(opcode, *operands, dtype=node.output.dtype, attributes=attributes)


def _lower_cast(builder: LowLevelBuilder, node: Node, x: Operand) -> Operand:
    result = _lower_elementwise(builder, node, x)
    if isinstance(result, Value) and x.dtype in (INT8, INT16) and result.dtype == FLOAT32:
        builder.integer_sources[result] = x
    return result


def _lower_pow(builder: LowLevelBuilder, node: Node, base: Operand, exponent: Operand) -> Operand:
    is_square_or_cube = (
        isinstance(exponent, np.ndarray) and exponent.size == 1 and exponent.item() in (2, 3)
    )
    if not is_square_or_cube or base.shape != node.output.shape:
        return _lower_elementwise(builder, node, base, exponent)
    square = builder.apply(Opcode.MUL, base, base)
    return square if np.all(exponent == 2) else builder.apply(Opcode.MUL, square, base)


def _lower_div(builder: LowLevelBuilder, node: Node, x: Operand, divisor: Operand) -> Operand:
    """Multiply a softmax by the reciprocal of its sum, which is at least 1, and so is safe."""
    if divisor.size < x.size and _is_softmax_division(builder.group, node):
        return builder.apply(Opcode.MUL, x, builder.apply(Opcode.RECIPROCAL, divisor))
    return _lower_elementwise(builder, node, x, divisor)


def _is_softmax_division(group: Group, node: Node) -> bool:
    match group.nodes[-5:]:
        case [maximum, shift, exponential, total, last] if last is node:
            steps = (
                (maximum, "reduce_max", maximum.inputs),
                (shift, "sub", (maximum.inputs[0], maximum.output)),
                (exponential, "exp", (shift.output,)),
                (total, "reduce_sum", (exponential.output,)),
                (node, "div", (exponential.output, total.output)),
            )
            return maximum.output.shape == total.output.shape and all(
                step.op.name == name and all(map(operator.is_, step.inputs, inputs, strict=True))
                for step, name, inputs in steps
            )
    return False


def _lower_clamp(builder: LowLevelBuilder, node: Node, x: Operand) -> Operand:
    low, high, nan_mode = (node.attributes[key] for key in ("min_val", "max_val", "nan_mode"))
    dtype_min, dtype_max = get_dtype_range(x.dtype)
    with np.errstate(over="ignore"):
        if low > dtype_min or nan_mode == "ignore":
            attributes = MinMaxAttributes("ignore" if nan_mode == "ignore" else "first")
            x = builder.apply(Opcode.MAXIMUM, x, low, attributes=attributes)
        if high < dtype_max:
            x = builder.apply(Opcode.MINIMUM, x, high, attributes=MinMaxAttributes("first"))
    return x


def add_table_lookup(builder: LowLevelBuilder, x: Operand, table: Operand) -> Operand:
    def look_up(table: Operand, index: Operand) -> Value:
        result, target = builder.make_value(x.shape, table.dtype), builder.target
        if (
            target.is_avx512
            and isinstance(table, np.ndarray)
            and table.nbytes == 4 * table.size == 1024
        ):
            byte_planes = np.ascontiguousarray(table).view(UINT8).reshape(256, 4).T.copy()
            return builder.add_op(Opcode.BYTE_LOOKUP, [byte_planes, index], result)
        is_shuffled = target.shuffles_tables and table.nbytes == table.size == 256
        if is_shuffled and not target.is_avx512:
            table = ops.tile(ops.reshape(table, shape=(16, 16)), multiples=(1, 2))
        return builder.add_op(
            Opcode.BYTE_LOOKUP if is_shuffled else Opcode.TABLE, [table, index], result
        )

    if x.dtype == UINT8:
        return look_up(table, x)
    if x.dtype == INT8 and isinstance(table, np.ndarray):
        return look_up(np.roll(table, 128), builder.cast(x, UINT8))
    if x.dtype == INT8:
        return look_up(table, builder.apply(Opcode.BITWISE_XOR, builder.cast(x, UINT8), 128))
    index = builder.apply(Opcode.ADD, builder.cast(x, INT32), 32768)
    segment = builder.apply(Opcode.LOGICAL_RIGHT_SHIFT, index, 7)
    base, next_entry = (
        builder.cast(look_up(table, i), INT32)
        for i in (segment, builder.apply(Opcode.ADD, segment, 1))
    )
    slope = builder.apply(Opcode.SUB, next_entry, base)
    delta = builder.apply(Opcode.MUL, slope, builder.apply(Opcode.BITWISE_AND, index, 127))
    return builder.apply(Opcode.ADD, builder.apply(Opcode.LOGICAL_LEFT_SHIFT, base, 7), delta)


def _get_per_axis_parameter(node: Node, name: str, dtype: np.dtype) -> np.ndarray:
    values = np.asarray(node.attributes[name], dtype)
    trailing_axes = node.output.ndim - node.attributes["axis"] - 1
    return values.reshape(-1, *[1] * trailing_axes) if values.ndim else values


def _lower_quantize(builder: LowLevelBuilder, node: Node, x: Operand) -> Operand:
    dtype, attributes = node.output.dtype, QuantizeAttributes(node.attributes["rounding"])
    scaled, scale = builder.cast(x, FLOAT32), _get_per_axis_parameter(node, "scale", FLOAT32)
    scaled = builder.apply(Opcode.DIV, scaled, scale) if np.any(scale != 1) else scaled
    zero_point = _get_per_axis_parameter(
        node, "zero_point", INT32 if dtype.itemsize <= 2 else FLOAT64
    )
    return builder.apply(Opcode.QUANTIZE, scaled, zero_point, dtype=dtype, attributes=attributes)


def _lower_dequantize(builder: LowLevelBuilder, node: Node, x: Operand) -> Operand:
    wide = INT32 if x.dtype.itemsize <= 2 else INT64
    if np.any(zero_point := _get_per_axis_parameter(node, "zero_point", wide)):
        x = builder.apply(Opcode.SUB, builder.cast(x, wide), zero_point)
    dequantized = builder.apply(
        Opcode.MUL, builder.cast(x, FLOAT32), _get_per_axis_parameter(node, "scale", FLOAT32)
    )
    return builder.cast(dequantized, node.output.dtype)


RULES: dict[str, LoweringRule] = {
    opcode.value: _lower_elementwise for opcode in ELEMENTWISE_EMITTERS if opcode in ops.__all__
} | {
    "cast": _lower_cast,
    "clamp": _lower_clamp,
    "dequantize": _lower_dequantize,
    "div": _lower_div,
    "pow": _lower_pow,
    "quantize": _lower_quantize,
    "table": lambda builder, node, x, table: add_table_lookup(builder, x, table),
}
