"""Binary elementwise ops with broadcasting: arithmetic, comparisons and logic."""

from collections.abc import Callable
from functools import reduce

from workbench.core import compose, ops
from workbench.core.dtypes import BOOL, FLOATS
from workbench.core.fixed_point import quantize_multiplier
from workbench.core.graph import Operand
from workbench.core.op_definition import require
from workbench.errors import InvalidModelError
from workbench.formats.tflite.lowerings import gemmlowp
from workbench.formats.tflite.lowerings.operands import (
    activate_and_quantize,
    get_dequantized_input,
    get_output_tensor,
    get_qparams,
    is_exact,
    is_quantized,
    quantize_output,
    requantize,
    rescale,
    saturate,
    subtract_zero_point,
)
from workbench.formats.tflite.lowerings.registry import lowers
from workbench.lowering.context import LoweringContext

BinaryFunction = Callable[[Operand, Operand], Operand]

_UNQUANTIZED_FUNCTIONS: dict[str, BinaryFunction] = {
    "POW": ops.pow,
    "ATAN2": ops.atan2,
    "FLOOR_DIV": compose.floor_div,
    "FLOOR_MOD": compose.floor_mod,
    "LOGICAL_AND": ops.logical_and,
    "LOGICAL_OR": ops.logical_or,
    "BITWISE_XOR": ops.bitwise_xor,
    "RIGHT_SHIFT": lambda a, b: ops.arithmetic_right_shift(
        a, ops.clamp(b, min_val=0, max_val=8 * b.dtype.itemsize - 1)
    ),
}
_COMPARISONS: dict[str, BinaryFunction] = {
    "EQUAL": ops.equal,
    "NOT_EQUAL": compose.not_equal,
    "GREATER": ops.greater,
    "GREATER_EQUAL": ops.greater_equal,
    "LESS": lambda a, b: ops.greater(b, a),
    "LESS_EQUAL": lambda a, b: ops.greater_equal(b, a),
}


def _check_input_types(ctx: LoweringContext) -> None:
    a, b = (ctx.get_tensor(index) for index in (0, 1))
    is_quantized_prelu = ctx.op.type == "PRELU" and is_quantized(a) and is_quantized(b)
    if a.dtype != b.dtype and not is_quantized_prelu:
        raise InvalidModelError(
            f"the inputs must have one type, not {a.type_name} and {b.type_name}."
        )


def _get_dequantized_inputs(ctx: LoweringContext) -> list[Operand]:
    _check_input_types(ctx)
    return compose.align_ranks(get_dequantized_input(ctx, 0), get_dequantized_input(ctx, 1))


def _get_centered_inputs(ctx: LoweringContext) -> list[Operand]:
    _check_input_types(ctx)
    return compose.align_ranks(subtract_zero_point(ctx, 0), subtract_zero_point(ctx, 1))


def _get_scales(ctx: LoweringContext) -> list[float]:
    """Return the scales of both inputs and of the output."""
    return [
        get_qparams(tensor)[0]
        for tensor in (ctx.get_tensor(0), ctx.get_tensor(1), get_output_tensor(ctx))
    ]


def _shift_and_rescale(ctx: LoweringContext, index: int, left_shift: int, factor: float) -> Operand:
    """Return `(input - zero point) × 2**left_shift × factor` as int32."""
    x, zero_point = ctx.input(index), get_qparams(ctx.get_tensor(index))[1]
    if factor == 0.5 and left_shift:  # no rounding occurs, so one rescale is enough
        return rescale(x, 2.0 ** (left_shift - 1), rounding=ctx.rounding, input_zp=zero_point)
    shifted = rescale(x, 2.0**left_shift, rounding=ctx.rounding, input_zp=zero_point)
    return rescale(shifted, factor, rounding=ctx.rounding)


def _rescale_to_common_scale(ctx: LoweringContext, left_shift: int) -> tuple[list[Operand], float]:
    """Rescale both inputs to a common scale, and return them with that scale."""
    _check_input_types(ctx)
    scales = _get_scales(ctx)[:2]
    common_scale = 2 * max(scales)
    operands = [
        _shift_and_rescale(ctx, index, left_shift, scales[index] / common_scale) for index in (0, 1)
    ]
    return compose.align_ranks(*operands), common_scale / 2**left_shift


@lowers("ADD", "SUB")
def lower_add_or_sub(ctx: LoweringContext) -> Operand:
    ctx.get_attribute("pot_scale_int16", None)  # tflite-micro has one kernel for all scales
    combine = ops.add if ctx.op.type == "ADD" else ops.sub
    if not is_exact(ctx):
        a, b = _get_dequantized_inputs(ctx)
        return activate_and_quantize(ctx, combine(a, b))
    operands, scale = _rescale_to_common_scale(
        ctx, 20 if ctx.get_tensor(0).dtype.itemsize == 1 else 15
    )
    return activate_and_quantize(
        ctx, requantize(ctx, combine(*operands), scale / _get_scales(ctx)[2])
    )


@lowers("ADD_N")
def lower_add_n(ctx: LoweringContext) -> Operand:
    indices = range(len(ctx.op.inputs))
    shapes = {x.shape for x in ctx.inputs()}
    require(len(shapes) == 1, f"the inputs must have one shape, got {len(shapes)} shapes.")
    if not is_exact(ctx):
        return quantize_output(
            ctx, reduce(ops.add, [get_dequantized_input(ctx, index) for index in indices])
        )
    require(
        len({get_qparams(ctx.get_tensor(index)) for index in indices}) == 1,
        "the inputs must share one scale and zero point.",
    )
    scale, zero_point = get_qparams(ctx.get_tensor(0))
    total = reduce(ops.add, [_shift_and_rescale(ctx, index, 20, 0.5) for index in indices])
    # tflite-micro initializes the sum to -zero_point, so its result is off by that many LSBs.
    factor = scale / get_qparams(get_output_tensor(ctx))[0] / 2**19
    return requantize(ctx, total, factor, input_zp=zero_point << 19)


@lowers("MUL")
def lower_mul(ctx: LoweringContext) -> Operand:
    if not is_exact(ctx):
        a, b = _get_dequantized_inputs(ctx)
        return activate_and_quantize(
            ctx, ops.logical_and(a, b) if a.dtype == BOOL else ops.mul(a, b)
        )
    scale_a, scale_b, output_scale = _get_scales(ctx)
    return activate_and_quantize(
        ctx, requantize(ctx, ops.mul(*_get_centered_inputs(ctx)), scale_a * scale_b / output_scale)
    )


@lowers("DIV")
def lower_div(ctx: LoweringContext) -> Operand:
    if not is_exact(ctx):
        a, b = _get_dequantized_inputs(ctx)
        return activate_and_quantize(ctx, ops.div(a, b) if a.dtype in FLOATS else ops.intdiv(a, b))
    a, b = _get_centered_inputs(ctx)
    a = ops.select(ops.greater(0, b), ops.negate(a), a)
    inverse, right_shift = gemmlowp.compute_reciprocal(ops.abs(b), 31)
    headroom = ops.sub(ops.clz(ops.bitwise_xor(a, ops.arithmetic_right_shift(a, 31))), 1)
    quotient = gemmlowp.multiply(ops.logical_left_shift(a, headroom), inverse)
    scale_a, scale_b, output_scale = _get_scales(ctx)
    multiplier, shift = quantize_multiplier(scale_a / (scale_b * output_scale))
    exponent = ops.sub(31 - shift, ops.add(right_shift, headroom))
    result = gemmlowp.apply_multiplier(quotient, multiplier, ops.minimum(exponent, 0), ctx.rounding)
    # Division by zero saturates, as in the float reference.
    result = ops.select(ops.equal(b, 0), ops.mul(compose.sign(a), 1 << 30), result)
    return activate_and_quantize(
        ctx, saturate(result, get_output_tensor(ctx).dtype, get_qparams(get_output_tensor(ctx))[1])
    )


@lowers("SQUARED_DIFFERENCE")
def lower_squared_difference(ctx: LoweringContext) -> Operand:
    if not is_exact(ctx):
        difference = ops.sub(*_get_dequantized_inputs(ctx))
        return quantize_output(ctx, ops.mul(difference, difference))
    operands, scale = _rescale_to_common_scale(
        ctx, 7 if ctx.get_tensor(0).dtype.itemsize == 1 else 0
    )
    difference = ops.sub(*operands)
    return requantize(ctx, ops.mul(difference, difference), scale**2 / _get_scales(ctx)[2])


@lowers("MAXIMUM", "MINIMUM")
def lower_maximum_or_minimum(ctx: LoweringContext) -> Operand:
    extremum = ops.maximum if ctx.op.type == "MAXIMUM" else ops.minimum
    if ctx.exact:  # the kernels compare quantized values and ignore their scales
        return extremum(*compose.align_ranks(ctx.input(0), ctx.input(1)))
    return quantize_output(ctx, extremum(*_get_dequantized_inputs(ctx)))


@lowers("PRELU")
def lower_prelu(ctx: LoweringContext) -> Operand:
    if not is_exact(ctx):
        return quantize_output(ctx, compose.leaky_relu(*_get_dequantized_inputs(ctx)))
    (x, slope), (scale_a, scale_b, output_scale) = _get_centered_inputs(ctx), _get_scales(ctx)
    negative = requantize(ctx, ops.mul(x, slope), scale_a * scale_b / output_scale)
    return ops.select(ops.greater(0, x), negative, requantize(ctx, x, scale_a / output_scale))


@lowers(*_COMPARISONS)
def lower_comparison(ctx: LoweringContext) -> Operand:
    compare = _COMPARISONS[ctx.op.type]
    if not is_exact(ctx) or ctx.get_tensor(0).dtype.itemsize > 1:
        return compare(*_get_dequantized_inputs(ctx))
    operands = [_shift_and_rescale(ctx, i, 8, get_qparams(ctx.get_tensor(i))[0]) for i in (0, 1)]
    return compare(*compose.align_ranks(*operands))


@lowers(*_UNQUANTIZED_FUNCTIONS)
def lower_unquantized_binary(ctx: LoweringContext) -> Operand:
    """Lower an op whose kernel ignores quantization parameters."""
    return _UNQUANTIZED_FUNCTIONS[ctx.op.type](*compose.align_ranks(ctx.input(0), ctx.input(1)))


@lowers("SELECT", "SELECT_V2")
def lower_select(ctx: LoweringContext) -> Operand:
    condition, a, b = (ctx.input(index) for index in range(3))
    if ctx.op.type == "SELECT" and condition.ndim == 1:  # selects along the first axis
        condition = compose.reshape(condition, (*condition.shape, *[1] * (a.ndim - 1)))
    return ops.select(*compose.align_ranks(condition, a, b))
