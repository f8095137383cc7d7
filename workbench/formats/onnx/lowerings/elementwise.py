"""Arithmetic, logic, casts and activations. Each runs in the stored layout of its operands."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import ml_dtypes
import numpy as np

from workbench.core import compose, ops
from workbench.core.dtypes import BOOL, FLOAT64, FLOATS, INTEGERS, get_dtype_range
from workbench.core.graph import Operand
from workbench.core.op_definition import composite, require
from workbench.errors import InvalidModelError, UnsupportedError
from workbench.formats.onnx.lowerings.layout import apply_elementwise
from workbench.formats.onnx.lowerings.operands import (
    get_enum_attribute,
    get_lazy_operands,
    get_supported_type,
    widen_float,
    with_wide_floats,
)
from workbench.formats.onnx.lowerings.registry import LOWERINGS, lowers
from workbench.lowering.context import LoweringContext
from workbench.lowering.lowerer import LazyOperand

# Unary elementwise op type → function(x, **attributes).
UNARY_FUNCTIONS: dict[str, Callable[..., Operand]] = {}


def lowers_unary(*types: str) -> Callable[[Callable[..., Operand]], Callable[..., Operand]]:
    """Register a unary elementwise function. Its keyword parameters are the op's attributes."""

    def register(function: Callable[..., Operand]) -> Callable[..., Operand]:
        def lower_unary(ctx: LoweringContext) -> LazyOperand:
            defaults = getattr(function, "__kwdefaults__", None) or {}
            attributes = {name: ctx.get_attribute(name, value) for name, value in defaults.items()}
            return apply_elementwise(
                with_wide_floats(partial(function, **attributes)), ctx.get_lazy_operand(0)
            )

        UNARY_FUNCTIONS.update(dict.fromkeys(types, function))
        lowers(*types)(lower_unary)
        return function

    return register


def _lower_elementwise(function: Callable[..., Operand], ctx: LoweringContext) -> LazyOperand:
    return apply_elementwise(function, *get_lazy_operands(ctx))


def _make_variadic(function: Callable[..., Operand]) -> Callable[..., Operand]:
    return lambda *operands: reduce(function, operands)


def divide(a: Operand, b: Operand) -> Operand:
    return ops.div(a, b) if a.dtype in FLOATS else ops.intdiv(a, b)


def _raise_to_power(base: Operand, exponent: Operand) -> Operand:
    is_constant_scalar = (
        isinstance(exponent, np.ndarray) and exponent.size == 1 and exponent.ndim <= base.ndim
    )
    if is_constant_scalar and exponent == 2:
        return ops.mul(base, base)
    if is_constant_scalar and exponent == 3:
        return with_wide_floats(lambda x: ops.mul(ops.mul(x, x), x))(base)
    if base.dtype in INTEGERS and exponent.dtype in FLOATS:
        wide = ops.pow(*(compose.cast(x, FLOAT64) for x in (base, exponent)))
        return compose.cast_toward_zero(wide, base.dtype)
    return with_wide_floats(lambda x: ops.pow(x, compose.cast(exponent, x.dtype)))(base)


def _is_nan(x: Operand) -> Operand:
    return compose.not_equal(x, x)


_ELEMENTWISE_FUNCTIONS: dict[str, Callable[..., Operand]] = {
    "Add": ops.add,
    "And": ops.logical_and,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseNot": ops.bitwise_not,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
    "Div": divide,
    "Equal": ops.equal,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
    "IsNaN": _is_nan,
    "Less": lambda a, b: ops.greater(b, a),
    "LessOrEqual": lambda a, b: ops.greater_equal(b, a),
    "Max": _make_variadic(ops.maximum),
    "Mean": lambda *operands: ops.div(reduce(ops.add, operands), len(operands)),
    "Min": _make_variadic(ops.minimum),
    "Mul": ops.mul,
    "Not": ops.logical_not,
    "Or": ops.logical_or,
    "PRelu": compose.leaky_relu,
    "Pow": _raise_to_power,
    "Sub": ops.sub,
    "Sum": _make_variadic(ops.add),
    "Where": ops.select,
    "Xor": ops.logical_xor,
}
LOWERINGS.update(
    {
        name: partial(_lower_elementwise, function)
        for name, function in _ELEMENTWISE_FUNCTIONS.items()
    }
)


@lowers("Mod")
def lower_mod(ctx: LoweringContext) -> LazyOperand:
    return _lower_elementwise(
        ops.fmod if get_enum_attribute(ctx, "fmod", 0, 1) else compose.floor_mod, ctx
    )


@lowers("BitShift")
def lower_bit_shift(ctx: LoweringContext) -> LazyOperand:
    is_left = get_enum_attribute(ctx, "direction", "LEFT", "RIGHT") == "LEFT"
    return _lower_elementwise(
        ops.logical_left_shift if is_left else ops.arithmetic_right_shift, ctx
    )


@lowers("IsInf")
def lower_is_inf(ctx: LoweringContext) -> LazyOperand:
    infinities = {
        -math.inf: ctx.get_attribute("detect_negative", 1),
        math.inf: ctx.get_attribute("detect_positive", 1),
    }

    def detect_infinity(x: Operand) -> Operand:
        masks = [
            ops.equal(widen_float(x), infinity)
            for infinity, is_detected in infinities.items()
            if is_detected
        ]
        return reduce(ops.logical_or, masks) if masks else np.zeros(x.shape, BOOL)

    return _lower_elementwise(detect_infinity, ctx)


def get_clip_bounds(ctx: LoweringContext) -> list[Operand]:
    """Return the lower and upper bound of a Clip or a Relu."""
    dtype = ctx.get_tensor(0).dtype
    low, high = get_dtype_range(dtype)
    defaults = {"min": 0 if ctx.op.type == "Relu" else low, "max": high}
    return [
        compose.reshape(ctx.input(position), ())
        if ctx.has_input(position)
        else np.asarray(ctx.get_attribute(name, default), dtype)
        for position, (name, default) in enumerate(defaults.items(), 1)
    ]


def _clip(x: Operand, low: Any, high: Any) -> Operand:
    if isinstance(low, np.ndarray) and isinstance(high, np.ndarray) and low <= high:
        return ops.clamp(x, min_val=low, max_val=high)
    return ops.minimum(ops.maximum(x, low), high)


@lowers("Clip", "Relu")
def lower_clip(ctx: LoweringContext) -> LazyOperand:
    low, high = get_clip_bounds(ctx)
    return apply_elementwise(lambda x: _clip(x, low, high), ctx.get_lazy_operand(0))


def cast_to_float(x: Operand, dtype: np.dtype, saturate: bool) -> Operand:
    """Cast to a float `dtype`. With `saturate`, 8-bit floats clamp to their finite range."""
    if saturate and dtype.itemsize == 1 and x.dtype != dtype:
        limit = float(ml_dtypes.finfo(dtype).max)
        x = ops.clamp(
            widen_float(x) if x.dtype in FLOATS else ops.cast(x, dtype="f4"),
            min_val=-limit,
            max_val=limit,
        )
    return compose.cast(x, dtype)


@lowers("Cast", "CastLike")
def lower_cast(ctx: LoweringContext) -> LazyOperand:
    is_like = ctx.op.type == "CastLike"
    like = (ctx.get_lazy_operand(1).dtype, ctx.get_tensor(1).bits) if is_like else None
    dtype, bits = like or get_supported_type(ctx.get_attribute("to"))
    saturate = ctx.get_attribute("saturate", 1)
    ctx.get_attribute("round_mode", "up")  # applies only to float8e8m0, which is unsupported
    if bits and ctx.get_lazy_operand(0).dtype in FLOATS:
        raise UnsupportedError(f"ONNX leaves the cast of most floats to {bits} bits undefined.")

    def convert(x: Operand) -> Operand:
        if dtype in FLOATS:
            return cast_to_float(x, dtype, saturate)
        if not bits:
            return compose.cast_toward_zero(x, dtype)
        low_bits = ops.logical_left_shift(compose.cast(x, dtype), 8 - bits)
        return ops.arithmetic_right_shift(low_bits, 8 - bits)

    return apply_elementwise(convert, ctx.get_lazy_operand(0))


@lowers("BitCast")
def lower_bit_cast(ctx: LoweringContext) -> LazyOperand:
    dtype, bits = get_supported_type(ctx.get_attribute("to"))
    require(bits == ctx.get_tensor(0).bits, "the input and output types differ in bit width.")
    is_bool_cast = (
        BOOL in (dtype, ctx.get_lazy_operand(0).dtype)
        and dtype.itemsize == ctx.get_lazy_operand(0).dtype.itemsize
    )
    return _lower_elementwise(partial(ops.cast if is_bool_cast else ops.bitcast, dtype=dtype), ctx)


@lowers_unary("Log1p")
def log1p(x: Operand) -> Operand:
    # The logarithm of the rounded sum, corrected for the rounding error of that sum.
    total = ops.add(x, 1)
    corrected = ops.mul(ops.log(total), ops.div(x, ops.sub(total, 1)))
    return ops.select(ops.logical_or(ops.equal(total, 1), ops.equal(x, math.inf)), x, corrected)


@lowers_unary("Expm1")
def expm1(x: Operand) -> Operand:
    half, magnitude = ops.tanh(ops.mul(x, 0.5)), ops.abs(x)
    small = ops.select(
        ops.greater(1e-17, magnitude), x, ops.div(ops.add(half, half), ops.sub(1, half))
    )
    return ops.select(ops.greater(0.5, magnitude), small, ops.sub(ops.exp(x), 1))


@lowers_unary("Softplus")
@composite
def softplus(x: Operand) -> Operand:
    return ops.add(ops.maximum(x, 0), log1p(ops.exp(ops.negate(ops.abs(x)))))


@lowers_unary("Elu")
def elu(x: Operand, *, alpha: float = 1.0) -> Operand:
    return compose.elu(x, alpha)


@lowers_unary("Celu")
def celu(x: Operand, *, alpha: float = 1.0) -> Operand:
    below = ops.mul(ops.sub(ops.exp(ops.div(x, alpha)), 1), alpha)
    return ops.add(ops.maximum(x, 0), ops.minimum(below, 0))


@lowers_unary("Selu")
def selu(
    x: Operand, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Operand:
    return ops.mul(compose.elu(x, alpha), gamma)


@lowers_unary("LeakyRelu")
def leaky_relu(x: Operand, *, alpha: float = 0.01) -> Operand:
    return compose.leaky_relu(x, alpha)


@lowers_unary("ThresholdedRelu")
def thresholded_relu(x: Operand, *, alpha: float = 1.0) -> Operand:
    return ops.select(ops.greater(x, alpha), x, 0)


@lowers_unary("HardSigmoid")
def hard_sigmoid(x: Operand, *, alpha: float = 0.2, beta: float = 0.5) -> Operand:
    return ops.clamp(ops.add(ops.mul(x, alpha), beta), min_val=0, max_val=1)


@lowers_unary("Swish")
def swish(x: Operand, *, alpha: float = 1.0) -> Operand:
    return ops.mul(x, ops.sigmoid(x if alpha == 1 else ops.mul(x, alpha)))


@lowers_unary("Gelu", "com.microsoft.Gelu")
def gelu(x: Operand, *, approximate: str = "none") -> Operand:
    if approximate not in ("none", "tanh"):
        raise InvalidModelError(f"approximate must be 'none' or 'tanh', got {approximate!r}.")
    return compose.gelu(x, approximate == "tanh")


@lowers_unary("Shrink")
def shrink(x: Operand, *, bias: float = 0.0, lambd: float = 0.5) -> Operand:
    real = x if x.dtype in FLOATS else ops.cast(x, dtype=FLOAT64)
    above = ops.select(ops.greater(real, lambd), ops.sub(real, bias), 0)
    return compose.cast_toward_zero(
        ops.select(ops.greater(-lambd, real), ops.add(real, bias), above), x.dtype
    )


def _compute_cos_of_asin(x: Operand) -> Operand:
    return ops.sqrt(ops.mul(ops.sub(1, x), ops.add(1, x)))


def _asinh(x: Operand) -> Operand:
    magnitude = ops.abs(x)
    inverse = ops.reciprocal(magnitude)  # so that no square overflows
    rest = ops.div(magnitude, ops.add(inverse, ops.sqrt(ops.add(ops.mul(inverse, inverse), 1))))
    return ops.mul(compose.sign(x), log1p(ops.add(magnitude, rest)))


def _acosh(x: Operand) -> Operand:
    above = ops.sub(x, 1)
    return log1p(ops.add(above, ops.mul(ops.sqrt(above), ops.sqrt(ops.add(x, 1)))))


_ATTRIBUTE_FREE_FUNCTIONS: dict[str, Callable[..., Operand]] = {
    "Abs": ops.abs,
    "Acos": lambda x: ops.atan2(_compute_cos_of_asin(x), x),
    "Acosh": _acosh,
    "Asin": lambda x: ops.atan2(x, _compute_cos_of_asin(x)),
    "Asinh": _asinh,
    "Atan": lambda x: ops.atan2(x, 1),
    "Atanh": lambda x: ops.mul(ops.sub(log1p(x), log1p(ops.negate(x))), 0.5),
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Cosh": lambda x: ops.mul(ops.add(ops.exp(x), ops.exp(ops.negate(x))), 0.5),
    "Erf": ops.erf,
    "Exp": ops.exp,
    "Floor": ops.floor,
    "HardSwish": compose.hard_swish,
    "Log": ops.log,
    "Mish": lambda x: ops.mul(x, ops.tanh(softplus(x))),
    "Neg": ops.negate,
    "Reciprocal": ops.reciprocal,
    "Round": ops.round,
    "Sigmoid": ops.sigmoid,
    "Sign": compose.sign,
    "Sin": ops.sin,
    "Sinh": lambda x: ops.mul(ops.sub(expm1(x), expm1(ops.negate(x))), 0.5),
    "Softsign": lambda x: ops.div(x, ops.add(ops.abs(x), 1)),
    "Sqrt": ops.sqrt,
    "Tan": lambda x: ops.div(ops.sin(x), ops.cos(x)),
    "Tanh": ops.tanh,
}
for _name, _function in _ATTRIBUTE_FREE_FUNCTIONS.items():
    lowers_unary(_name)(_function)
