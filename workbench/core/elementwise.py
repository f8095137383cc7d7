"""Elementwise ops. Integer overflow wraps."""

import math
from collections.abc import Callable, Container

import numpy as np

from workbench.core.attributes import NanMode, Number
from workbench.core.dtypes import (
    BOOL,
    BOOLS,
    ELEMENTS,
    FLOAT64,
    FLOATS,
    INT8,
    INT16,
    INT32,
    INTEGERS,
    NUMBERS,
    UINT8,
    UINT32,
    is_representable,
    to_compute_dtype,
)
from workbench.core.fixed_point import apply_scale
from workbench.core.graph import Operand, Spec
from workbench.core.op_definition import CoreOp, core_op, require
from workbench.core.shape_checks import broadcast_shape, check_dtype, check_same_dtype
from workbench.errors import InvalidModelError, UnpredictableError

SpecInference = Callable[..., Spec]


def _make_unary_inference(allowed_dtypes: Container[np.dtype]) -> SpecInference:
    def infer_spec(input: Operand) -> Spec:
        check_dtype(input.dtype, allowed_dtypes)
        return Spec(input.shape, input.dtype)

    return infer_spec


def _make_binary_inference(
    allowed_dtypes: Container[np.dtype], is_comparison: bool = False
) -> SpecInference:
    def infer_spec(a: Operand, b: Operand, **_: object) -> Spec:
        check_same_dtype(a, b)
        check_dtype(a.dtype, allowed_dtypes, "the operands")
        return Spec(broadcast_shape(a.shape, b.shape), BOOL if is_comparison else a.dtype)

    return infer_spec


def _apply_widened(function: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    return np.asarray(function(*map(to_compute_dtype, arrays))).astype(arrays[0].dtype, copy=False)


def _define_op(
    name: str, doc: str, kernel: Callable[..., np.ndarray], infer_spec: SpecInference
) -> CoreOp:
    kernel.__name__ = kernel.__qualname__ = name
    kernel.__doc__ = doc
    return core_op(infer_spec)(kernel)


def _define_unary_op(
    name: str, function: Callable[..., np.ndarray], allowed_dtypes: Container[np.dtype], doc: str
) -> CoreOp:
    def kernel(input: np.ndarray) -> np.ndarray:
        return _apply_widened(function, input)

    return _define_op(name, doc, kernel, _make_unary_inference(allowed_dtypes))


def _define_binary_op(
    name: str, function: Callable[..., np.ndarray], allowed_dtypes: Container[np.dtype], doc: str
) -> CoreOp:
    def kernel(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return _apply_widened(function, a, b)

    return _define_op(name, doc, kernel, _make_binary_inference(allowed_dtypes))


def _define_comparison_op(
    name: str, function: np.ufunc, allowed_dtypes: Container[np.dtype], doc: str
) -> CoreOp:
    def kernel(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.asarray(function(to_compute_dtype(a), to_compute_dtype(b)))

    return _define_op(name, doc, kernel, _make_binary_inference(allowed_dtypes, is_comparison=True))


def _compute_erf(x: np.ndarray) -> np.ndarray:
    return np.fromiter(map(math.erf, x.ravel().tolist()), FLOAT64, x.size).reshape(x.shape)


def _compute_sigmoid(x: np.ndarray) -> np.ndarray:
    exponential = np.exp(-np.abs(x))  # cannot overflow, so tiny results keep their precision
    return np.asarray(np.where(x < 0, exponential, 1) / (1 + exponential))


def _count_leading_zeros(x: np.ndarray) -> np.ndarray:
    return np.asarray(32 - np.frexp(x.astype(UINT32).astype(FLOAT64))[1])


def _compute_remainder(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    remainder = np.asarray(np.fmod(a, b))
    if b.dtype in INTEGERS and remainder.size and not b.all():
        raise UnpredictableError("an integer is divided by zero.")
    return remainder


def _divide_truncating(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray((a - _compute_remainder(a, b)) // b)


def _compute_power(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if b.dtype in INTEGERS and (b < 0).any():
        raise UnpredictableError("an integer is raised to a negative power.")
    return np.asarray(np.power(a, b))


def _shift_right_logical(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    unsigned = f"u{a.dtype.itemsize}"
    return np.asarray(a.view(unsigned) >> b.view(unsigned))


abs_ = _define_unary_op("abs", np.abs, NUMBERS, "Return the absolute value.")
negate = _define_unary_op("negate", np.negative, NUMBERS, "Return -input.")
ceil = _define_unary_op("ceil", np.ceil, FLOATS, "Round up.")
floor = _define_unary_op("floor", np.floor, FLOATS, "Round down.")
round_ = _define_unary_op("round", np.rint, FLOATS, "Round to the nearest integer, half to even.")
cos = _define_unary_op("cos", np.cos, FLOATS, "Return the cosine of an angle in radians.")
sin = _define_unary_op("sin", np.sin, FLOATS, "Return the sine of an angle in radians.")
exp = _define_unary_op("exp", np.exp, FLOATS, "Return e to the power of input.")
log = _define_unary_op("log", np.log, FLOATS, "Return the natural logarithm.")
sqrt = _define_unary_op("sqrt", np.sqrt, FLOATS, "Return the square root.")
rsqrt = _define_unary_op("rsqrt", lambda x: 1 / np.sqrt(x), FLOATS, "Return 1 / sqrt(input).")
reciprocal = _define_unary_op("reciprocal", np.reciprocal, FLOATS, "Return 1 / input.")
sigmoid = _define_unary_op("sigmoid", _compute_sigmoid, FLOATS, "Return 1 / (1 + exp(-input)).")
tanh = _define_unary_op("tanh", np.tanh, FLOATS, "Return the hyperbolic tangent.")
erf = _define_unary_op("erf", _compute_erf, FLOATS, "Return the error function.")
clz = _define_unary_op("clz", _count_leading_zeros, (INT32, UINT32), "Count the leading zero bits.")
bitwise_not = _define_unary_op("bitwise_not", np.invert, INTEGERS, "Return ~input.")
logical_not = _define_unary_op("logical_not", np.logical_not, BOOLS, "Return not input.")

add = _define_binary_op("add", np.add, NUMBERS, "Return a + b.")
sub = _define_binary_op("sub", np.subtract, NUMBERS, "Return a - b.")
div = _define_binary_op("div", np.divide, FLOATS, "Return a / b.")
intdiv = _define_binary_op(
    "intdiv", _divide_truncating, INTEGERS, "Return a / b, truncated. b must not be zero."
)
fmod = _define_binary_op(
    "fmod", _compute_remainder, NUMBERS, "Return the remainder of a / b, with the sign of a."
)
pow_ = _define_binary_op("pow", _compute_power, NUMBERS, "Return a to the power of b.")
atan2 = _define_binary_op("atan2", np.arctan2, FLOATS, "Return the angle of the point (x=b, y=a).")
bitwise_and = _define_binary_op("bitwise_and", np.bitwise_and, INTEGERS, "Return a & b.")
bitwise_or = _define_binary_op("bitwise_or", np.bitwise_or, INTEGERS, "Return a | b.")
bitwise_xor = _define_binary_op("bitwise_xor", np.bitwise_xor, INTEGERS, "Return a ^ b.")
logical_and = _define_binary_op("logical_and", np.logical_and, BOOLS, "Return a and b.")
logical_or = _define_binary_op("logical_or", np.logical_or, BOOLS, "Return a or b.")
logical_xor = _define_binary_op("logical_xor", np.logical_xor, BOOLS, "Return a != b.")
# A shift that is negative, or at least the dtype's width, shifts every bit out.
logical_left_shift = _define_binary_op(
    "logical_left_shift", np.left_shift, INTEGERS, "Return a << b."
)
logical_right_shift = _define_binary_op(
    "logical_right_shift", _shift_right_logical, INTEGERS, "Return a >> b, filling with zero bits."
)

equal = _define_comparison_op("equal", np.equal, ELEMENTS, "Return a == b.")
greater = _define_comparison_op("greater", np.greater, NUMBERS, "Return a > b.")
greater_equal = _define_comparison_op("greater_equal", np.greater_equal, NUMBERS, "Return a >= b.")

_infer_numeric_spec = _make_binary_inference(NUMBERS)


@core_op(_make_binary_inference(INTEGERS))
def arithmetic_right_shift(a: np.ndarray, b: np.ndarray, *, round: bool = False) -> np.ndarray:
    """Return a >> b, extending the sign. `round` adds the last bit that was shifted out."""
    shifted = np.asarray(a >> b)
    return np.where(b > 0, shifted + ((a >> (b - 1)) & 1), shifted) if round else shifted


def _infer_mul_spec(a: Operand, b: Operand, *, shift: int) -> Spec:
    if shift:
        if a.dtype != INT32:
            raise InvalidModelError(f"shift={shift} requires int32 operands, got {a.dtype}.")
        require(0 < shift <= 63, f"shift is {shift}, not within 0 to 63.")
    return _infer_numeric_spec(a, b)


@core_op(_infer_mul_spec)
def mul(a: np.ndarray, b: np.ndarray, *, shift: int = 0) -> np.ndarray:
    """Return a × b. With `shift`, divide the 64-bit product by 2**shift, rounding half up."""
    return apply_scale(a, b, shift).astype(INT32) if shift else _apply_widened(np.multiply, a, b)


@core_op(_infer_numeric_spec)
def maximum(a: np.ndarray, b: np.ndarray, *, nan_mode: NanMode = "propagate") -> np.ndarray:
    """Return the elementwise maximum of a and b."""
    return _apply_widened(np.fmax if nan_mode == "ignore" else np.maximum, a, b)


@core_op(_infer_numeric_spec)
def minimum(a: np.ndarray, b: np.ndarray, *, nan_mode: NanMode = "propagate") -> np.ndarray:
    """Return the elementwise minimum of a and b."""
    return _apply_widened(np.fmin if nan_mode == "ignore" else np.minimum, a, b)


def _infer_clamp_spec(input: Operand, *, min_val: float, max_val: float, nan_mode: str) -> Spec:
    check_dtype(input.dtype, NUMBERS)
    if not (
        min_val <= max_val
        and is_representable(input.dtype, min_val)
        and is_representable(input.dtype, max_val)
    ):
        raise InvalidModelError(
            f"min_val {min_val} to max_val {max_val} is not a range of {input.dtype}."
        )
    return Spec(input.shape, input.dtype)


@core_op(_infer_clamp_spec)
def clamp(
    input: np.ndarray, *, min_val: Number, max_val: Number, nan_mode: NanMode = "propagate"
) -> np.ndarray:
    """Clamp to [min_val, max_val]. With nan_mode="ignore", NaN becomes `min_val`."""
    x = to_compute_dtype(input)
    low, high = x.dtype.type(min_val), x.dtype.type(max_val)
    clamped = np.clip(np.fmax(x, low) if nan_mode == "ignore" else x, low, high)
    return np.asarray(clamped).astype(input.dtype, copy=False)


def _infer_select_spec(condition: Operand, a: Operand, b: Operand) -> Spec:
    check_dtype(condition.dtype, BOOLS, "condition")
    check_same_dtype(a, b)
    return Spec(broadcast_shape(condition.shape, broadcast_shape(a.shape, b.shape)), a.dtype)


@core_op(_infer_select_spec)
def select(condition: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return a where `condition` is true, and b elsewhere."""
    return np.where(condition, a, b)


def _infer_table_spec(input: Operand, table: Operand) -> Spec:
    check_dtype(input.dtype, (INT8, UINT8, INT16))
    is_int16 = input.dtype == INT16
    check_dtype(table.dtype, (INT16,) if is_int16 else ELEMENTS, "table")
    entry_count = 513 if is_int16 else 256
    require(
        table.shape == (entry_count,), f"a table for {input.dtype} must have {entry_count} entries."
    )
    return Spec(input.shape, INT32 if is_int16 else table.dtype)


@core_op(_infer_table_spec)
def table(input: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Look up each element in `table`, whose first entry is for the minimum of the input's dtype.

    An int16 input interpolates in 513 entries, and gives int32 with 7 fraction bits.
    """
    index = input.astype(INT32) - np.iinfo(input.dtype).min
    if input.dtype != INT16:
        return np.asarray(table.take(index))
    entries = table.astype(INT32)
    base, slope = entries.take(index >> 7), np.diff(entries).take(index >> 7)
    return np.asarray((base << 7) + slope * (index & 127))
