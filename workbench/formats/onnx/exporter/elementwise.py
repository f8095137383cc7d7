"""Exports elementwise core ops. Each computes in a wide dtype, and the caller casts it back."""

from functools import partial
from typing import Any

import numpy as np

from workbench.core.graph import Spec
from workbench.formats.onnx.exporter.emitter import (
    EMIT_FUNCTIONS,
    OnnxEmitter,
    OnnxOperand,
    as_int64,
    emits,
    to_element_type,
)

_ARITHMETIC = {
    "abs": "Abs",
    "add": "Add",
    "bitwise_and": "BitwiseAnd",
    "bitwise_not": "BitwiseNot",
    "bitwise_or": "BitwiseOr",
    "bitwise_xor": "BitwiseXor",
    "ceil": "Ceil",
    "cos": "Cos",
    "div": "Div",
    "exp": "Exp",
    "floor": "Floor",
    "log": "Log",
    "reciprocal": "Reciprocal",
    "round": "Round",
    "sigmoid": "Sigmoid",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "sub": "Sub",
    "tanh": "Tanh",
}
_COMPARISONS = {"equal": "Equal", "greater": "Greater", "greater_equal": "GreaterOrEqual"}
_LOGIC = {"logical_and": "And", "logical_not": "Not", "logical_or": "Or", "logical_xor": "Xor"}


def _emit_arithmetic(op_type: str, e: OnnxEmitter, out: Spec, *inputs: OnnxOperand) -> OnnxOperand:
    return e.map(op_type, *map(e.widen, inputs))


def _emit_comparison(op_type: str, e: OnnxEmitter, out: Spec, *inputs: OnnxOperand) -> OnnxOperand:
    return e.map_to_bool(op_type, *map(e.widen, inputs))


def _emit_logic(op_type: str, e: OnnxEmitter, out: Spec, *inputs: OnnxOperand) -> OnnxOperand:
    return e.map_to_bool(op_type, *inputs)


for _emit, _table in (
    (_emit_arithmetic, _ARITHMETIC),
    (_emit_comparison, _COMPARISONS),
    (_emit_logic, _LOGIC),
):
    EMIT_FUNCTIONS.update({name: partial(_emit, op_type) for name, op_type in _table.items()})


def is_float(operand: OnnxOperand | Spec) -> bool:
    return operand.dtype.kind not in "iub"


def emit_floor_divide(e: OnnxEmitter, value: OnnxOperand, divisor: Any) -> OnnxOperand:
    return e.map("Div", e.map("Sub", value, e.map("Mod", value, divisor)), divisor)


def replace_nan(e: OnnxEmitter, value: OnnxOperand, replacement: float) -> OnnxOperand:
    return e.map("Where", e.map_to_bool("IsNaN", value), replacement, value)


def _zero_extend(e: OnnxEmitter, value: OnnxOperand) -> OnnxOperand:
    """Zero-extend the bits of `value` to uint64."""
    return e.cast(e.cast(value, f"u{value.dtype.itemsize}"), np.uint64)


@emits("erf")
def emit_erf(e: OnnxEmitter, out: Spec, value: OnnxOperand) -> OnnxOperand:
    return e.map("Erf", e.cast(value, np.float32))  # onnxruntime supports only float32


@emits("rsqrt")
def emit_rsqrt(e: OnnxEmitter, out: Spec, value: OnnxOperand) -> OnnxOperand:
    return e.map("Reciprocal", e.map("Sqrt", e.widen(value)))


@emits("negate")
def emit_negate(e: OnnxEmitter, out: Spec, value: OnnxOperand) -> OnnxOperand:
    return e.map("Neg", e.widen(value)) if is_float(value) else e.map("Sub", 0, e.widen(value))


@emits("atan2")
def emit_atan2(e: OnnxEmitter, out: Spec, y: OnnxOperand, x: OnnxOperand) -> OnnxOperand:
    y, x = e.cast(y, np.float32), e.cast(x, np.float32)  # onnxruntime supports only float32

    def emit_sign(value: OnnxOperand) -> OnnxOperand:  # also of signed zeros
        is_negative = e.map_to_bool("Less", e.map("Add", value, e.map("Reciprocal", value)), 0)
        return e.map("Sub", 1, e.map("Mul", e.cast(is_negative, np.float32), 2))

    abs_y, abs_x = e.map("Abs", y), e.map("Abs", x)
    is_indeterminate = e.map_to_bool("Equal", abs_y, abs_x)  # 0 / 0 and ∞ / ∞
    slope = e.map("Where", is_indeterminate, e.map("Sign", abs_y), e.map("Div", abs_y, abs_x))
    angle = e.map("Atan", slope)
    angle = e.map(
        "Where", e.map_to_bool("Less", emit_sign(x), 0), e.map("Sub", np.pi, angle), angle
    )
    return e.map("Mul", angle, emit_sign(y))


@emits("pow")
def emit_pow(e: OnnxEmitter, out: Spec, base: OnnxOperand, exponent: OnnxOperand) -> OnnxOperand:
    if is_float(base):
        return e.map("Pow", e.widen(base), e.widen(exponent))
    # Exponentiation by squaring, because onnxruntime's Pow computes in floating point.
    base, exponent = e.widen(base), e.widen(exponent)
    exponent = _emit_guard(
        e, e.map_to_bool("Less", exponent, 0), exponent, "a negative integer power"
    )
    max_value = int(exponent.max()) if isinstance(exponent, np.ndarray) else np.iinfo(out.dtype).max
    result: OnnxOperand = np.ones(out.shape, base.dtype)
    for bit in range(max_value.bit_length()):
        mask = np.asarray(1 << bit, np.uint64).astype(base.dtype)
        is_clear = e.map_to_bool("Equal", e.map("BitwiseAnd", exponent, mask), 0)
        result = e.cast(
            emit_select(e, out, is_clear, result, e.map("Mul", result, base)), base.dtype
        )
        base = e.map("Mul", base, base)
    return result


def _emit_guard(
    e: OnnxEmitter, is_invalid: OnnxOperand, value: OnnxOperand, error_label: str
) -> OnnxOperand:
    """Return `value`, but fail the run where `is_invalid`: ONNX's only assertion is a bad index."""
    if not e.guards:
        return value
    index = e.cast(is_invalid, np.int32)
    zeros = e.emit("Gather", np.zeros(1, value.dtype), index, shape=index.shape, label=error_label)
    return e.map("Add", value, zeros)


def saturate(e: OnnxEmitter, value: OnnxOperand, dtype: np.dtype) -> OnnxOperand:
    bounds = np.iinfo(dtype)
    return e.cast(e.map("Clip", value, bounds.min, bounds.max), dtype)


@emits("mul")
def emit_mul(
    e: OnnxEmitter, out: Spec, a: OnnxOperand, b: OnnxOperand, *, shift: int
) -> OnnxOperand:
    if not shift:
        return e.map("Mul", e.widen(a), e.widen(b))
    product = e.map("Mul", e.cast(a, np.int64), e.cast(b, np.int64))
    return emit_floor_divide(e, e.map("Add", product, 1 << (shift - 1)), 1 << shift)


@emits("intdiv")
def emit_intdiv(e: OnnxEmitter, out: Spec, a: OnnxOperand, b: OnnxOperand) -> OnnxOperand:
    a, b = e.widen(a), e.widen(b)
    b = _emit_guard(e, e.map_to_bool("Equal", b, 0), b, "an integer division by zero")
    if a.dtype.kind == "u" or not e.guards:
        return e.map("Div", a, b)
    # The minimum integer divided by -1 raises a hardware trap, which would kill the process.
    is_minus_one = e.map_to_bool("Equal", b, -1)
    quotient = e.map("Div", a, e.map("Where", is_minus_one, 1, b))
    return e.map("Where", is_minus_one, e.map("Neg", a), quotient)


@emits("fmod")
def emit_fmod(e: OnnxEmitter, out: Spec, a: OnnxOperand, b: OnnxOperand) -> OnnxOperand:
    a, b = e.widen(a), e.widen(b)
    if is_float(a):
        return e.map("Mod", a, b, fmod=1)
    return e.map("Sub", a, e.map("Mul", emit_intdiv(e, out, a, b), b))


def _emit_min_max(
    op_type: str, e: OnnxEmitter, out: Spec, a: OnnxOperand, b: OnnxOperand, *, nan_mode: str
) -> OnnxOperand:
    a, b = e.widen(a), e.widen(b)
    if nan_mode == "ignore" and is_float(a):
        a, b = (e.map("Where", e.map_to_bool("IsNaN", x), y, x) for x, y in ((a, b), (b, a)))
    return e.map(op_type, a, b)


EMIT_FUNCTIONS.update(maximum=partial(_emit_min_max, "Max"), minimum=partial(_emit_min_max, "Min"))


@emits("clamp")
def emit_clamp(
    e: OnnxEmitter, out: Spec, value: OnnxOperand, *, min_val: Any, max_val: Any, nan_mode: str
) -> OnnxOperand:
    value = e.widen(value)
    low, high = (np.asarray(bound, out.dtype).astype(value.dtype) for bound in (min_val, max_val))
    if nan_mode == "ignore" and is_float(value):
        value = replace_nan(e, value, float(low))
    op_type, *bounds = ("Relu",) if (low, high) == (0, np.inf) else ("Clip", low, high)
    return e.hoist_elementwise(lambda x: e.map(op_type, x, *bounds), e.to_value(value))


@emits("select")
def emit_select(
    e: OnnxEmitter, out: Spec, condition: OnnxOperand, a: OnnxOperand, b: OnnxOperand
) -> OnnxOperand:
    if out.dtype == np.uint64:
        a, b = e.cast(a, np.int64), e.cast(b, np.int64)
    return e.map("Where", condition, e.widen(a), e.widen(b))


@emits("arithmetic_right_shift")
def emit_arithmetic_right_shift(
    e: OnnxEmitter, out: Spec, a: OnnxOperand, b: OnnxOperand, *, round: bool
) -> OnnxOperand:
    value, amount = e.cast(a, np.int64), _zero_extend(e, b)
    signs: OnnxOperand = np.zeros((), np.uint64)
    if a.dtype.kind == "i":
        signs = e.cast(e.map("Neg", e.cast(e.map_to_bool("Less", value, 0), np.int64)), np.uint64)

    def shift_right(bit_count: OnnxOperand) -> OnnxOperand:
        inverted = e.map("BitwiseXor", e.cast(value, np.uint64), signs)
        return e.map("BitwiseXor", _emit_shift(e, inverted, bit_count, "RIGHT"), signs)

    if not round:
        return shift_right(amount)
    round_bit = e.map("BitwiseAnd", shift_right(e.map("Sub", amount, 1)), 1)
    return e.map(
        "Add",
        shift_right(amount),
        e.map("Mul", round_bit, e.cast(e.map_to_bool("Greater", e.widen(b), 0), np.uint64)),
    )


def _emit_shift(
    e: OnnxEmitter, bits: OnnxOperand, amount: OnnxOperand, direction: str
) -> OnnxOperand:
    in_range = e.cast(e.map_to_bool("Less", amount, 64), np.uint64)
    return e.map(
        "Mul",
        e.map("BitShift", bits, e.map("Mul", amount, in_range), direction=direction),
        in_range,
    )


@emits("logical_left_shift")
def emit_logical_left_shift(
    e: OnnxEmitter, out: Spec, a: OnnxOperand, b: OnnxOperand
) -> OnnxOperand:
    return _emit_shift(e, _zero_extend(e, a), _zero_extend(e, b), "LEFT")


@emits("logical_right_shift")
def emit_logical_right_shift(
    e: OnnxEmitter, out: Spec, a: OnnxOperand, b: OnnxOperand
) -> OnnxOperand:
    return _emit_shift(e, _zero_extend(e, a), _zero_extend(e, b), "RIGHT")


@emits("clz")
def emit_clz(e: OnnxEmitter, out: Spec, value: OnnxOperand) -> OnnxOperand:
    """Count leading zeros as the number of powers of two that exceed `value`."""
    bits = 8 * value.dtype.itemsize
    column = e.reshape(_zero_extend(e, value), (*out.shape, 1))
    above = e.map_to_bool("Greater", np.uint64(1) << np.arange(bits, dtype=np.uint64), column)
    return e.emit("ReduceSum", e.cast(above, np.int32), as_int64([-1]), keepdims=0, shape=out.shape)


@emits("table")
def emit_table(e: OnnxEmitter, out: Spec, value: OnnxOperand, entries: OnnxOperand) -> OnnxOperand:
    index = e.map("Sub", e.widen(value), np.iinfo(value.dtype).min)
    if value.dtype.itemsize == 1:
        return e.emit("Gather", entries, index, shape=out.shape)
    entries, segment = e.widen(entries), e.map("Div", index, 128)
    base, next_entry = (
        e.emit("Gather", entries, position, shape=out.shape)
        for position in (segment, e.map("Add", segment, 1))
    )
    delta = e.map("Mul", e.map("Sub", next_entry, base), e.map("Mod", index, 128))
    return e.map("Add", e.map("Mul", base, 128), delta)


@emits("bitcast")
def emit_bitcast(e: OnnxEmitter, out: Spec, value: OnnxOperand, *, dtype: Any) -> OnnxOperand:
    if is_float(value) or is_float(out):
        e.opset = max(e.opset, 26)
        return e.map("BitCast", value, dtype=dtype, to=to_element_type(dtype))
    return value


@emits("cast")
def emit_cast(e: OnnxEmitter, out: Spec, value: OnnxOperand, *, dtype: Any) -> OnnxOperand:
    if not (is_float(value) and out.dtype.kind in "iu"):
        return e.cast(value, out.dtype)
    nearest = e.map("Round", replace_nan(e, e.cast(value, np.float64), 0))
    bounds = np.iinfo(out.dtype)
    if bounds.bits < 64:
        return saturate(e, nearest, out.dtype)
    # float64 cannot represent the maximum 64-bit integer, so Clip cannot use it as a bound.
    in_range = e.cast(e.cast(e.map("Max", nearest, float(bounds.min)), out.dtype), np.int64)
    max_value = np.asarray(bounds.max, out.dtype).astype(np.int64)
    return e.map(
        "Where", e.map_to_bool("GreaterOrEqual", nearest, float(bounds.max)), max_value, in_range
    )
