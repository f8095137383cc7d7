"""Unary elementwise ops and activation functions."""

import math
from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from workbench.core import compose, ops
from workbench.core.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, get_dtype_range
from workbench.core.fixed_point import Rounding, quantize_multiplier
from workbench.core.graph import Operand
from workbench.formats.tflite.lowerings import gemmlowp, sigmoid16
from workbench.formats.tflite.lowerings.operands import (
    ACTIVATION_RANGES,
    apply_lookup_table,
    clamp_activation,
    dequantize,
    enumerate_values,
    get_dequantized_input,
    get_output_tensor,
    get_qparams,
    is_exact,
    lower_as_lookup_table,
    narrow_multiplier,
    quantize_output,
    requantize,
    rescale,
    round_as_float32,
    saturate,
    subtract_zero_point,
)
from workbench.formats.tflite.lowerings.registry import lowers
from workbench.graph import Network
from workbench.lowering.context import LoweringContext

UnaryFunction = Callable[[Operand], Operand]

# By network, then by op type and rounding, then by the input's scale and zero point.
_int8_tables: WeakKeyDictionary[Network, dict[tuple, dict[tuple, np.ndarray]]] = WeakKeyDictionary()

_UNARY_FUNCTIONS: dict[str, UnaryFunction] = {
    "CEIL": ops.ceil,
    "COS": ops.cos,
    "ELU": compose.elu,
    "EXP": ops.exp,
    "FLOOR": ops.floor,
    "LOGICAL_NOT": ops.logical_not,
    "ROUND": ops.round,
    "SIGN": compose.sign,
    "SIN": ops.sin,
    "SQUARE": lambda x: ops.mul(x, x),
}
# LiteRT's int16 kernels for these interpolate in a short table.
_INTERPOLATED_OPS = ("EXP", "LOG", "GELU")


def _lower_as_qdq(ctx: LoweringContext, function: UnaryFunction) -> Operand:
    """Lower as dequantize, `lower_unary`, quantize. The integer kernel is a lookup table."""
    if not is_exact(ctx):
        return quantize_output(ctx, function(get_dequantized_input(ctx, 0)))
    (scale, zero_point), dtype = get_qparams(get_output_tensor(ctx)), get_output_tensor(ctx).dtype
    if ctx.get_tensor(0).dtype == dtype == INT16 and ctx.op.type in _INTERPOLATED_OPS:
        table = make_interpolation_table(
            function, get_qparams(ctx.get_tensor(0)), (scale, zero_point)
        )
        return ops.rescale(ops.table(ctx.input(0), table), multiplier=1, shift=7, dtype=INT16)

    def compute_quantized(x: Operand) -> Operand:
        scaled_values = ops.mul(function(dequantize(x, ctx.get_tensor(0))), 1 / scale)
        return ops.quantize(
            scaled_values, scale=1, zero_point=zero_point, dtype=dtype, rounding="half_away"
        )

    return lower_as_lookup_table(ctx, compute_quantized)


def make_interpolation_table(
    function: UnaryFunction, input_qparams: tuple[float, int], output_qparams: tuple[float, int]
) -> np.ndarray:
    """Return 513 `ops.table` entries for int16, each biased by half of its interval's error.

    `input_qparams` and `output_qparams` are (scale, zero point).
    """
    (input_min, input_max), (output_min, output_max) = (
        np.float32(scale) * (np.array(get_dtype_range(INT16), FLOAT32) - np.float32(zero_point))
        for scale, zero_point in (input_qparams, output_qparams)
    )
    interval, inverse_output_scale = (
        (input_max - input_min) / np.float32(512),
        np.float32(65536) / (output_max - output_min),
    )
    knots = input_min + np.arange(513, dtype=FLOAT32) * interval
    with np.errstate(over="ignore"):
        knot_values, midpoint_values, last_value = (
            np.asarray(function(points.astype(np.float64)), FLOAT32) * inverse_output_scale
            for points in (knots, knots[:-1] + interval / 2, input_max)
        )
    knot_values, midpoint_values, last_value = (
        np.nan_to_num(y).clip(-1e9, 1e9) for y in (knot_values, midpoint_values, last_value)
    )
    error = round_as_float32(
        (knot_values[1:] + round_as_float32(knot_values[:-1])) / 2
    ) - round_as_float32(midpoint_values)
    entries = np.append(
        round_as_float32(knot_values[:-1]) - round_as_float32(error / 2),
        round_as_float32(last_value),
    )
    return np.clip(entries, *get_dtype_range(INT16)).astype(INT16)


@lowers(*_UNARY_FUNCTIONS)
def lower_unary(ctx: LoweringContext) -> Operand:
    return _lower_as_qdq(ctx, _UNARY_FUNCTIONS[ctx.op.type])


@lowers("NEG")
def lower_neg(ctx: LoweringContext) -> Operand:
    # LiteRT negates the quantized values and ignores their scales.
    if ctx.exact and ctx.get_tensor(0).dtype != UINT8:
        return ops.negate(ctx.input(0))
    return _lower_as_qdq(ctx, ops.negate)


@lowers("LOG")
def lower_log(ctx: LoweringContext) -> Operand:
    if not is_exact(ctx):
        return _lower_as_qdq(ctx, ops.log)
    scale, zero_point = get_qparams(get_output_tensor(ctx))
    min_output = scale * (get_dtype_range(get_output_tensor(ctx).dtype)[0] - zero_point)
    return _lower_as_qdq(ctx, lambda x: ops.select(ops.greater(x, 0), ops.log(x), min_output))


@lowers("GELU")
def lower_gelu(ctx: LoweringContext) -> Operand:
    return _lower_as_qdq(
        ctx, partial(compose.gelu, approximate=ctx.get_attribute("approximate", False))
    )


def _compute_scale_ratio(ctx: LoweringContext) -> float:
    """Return the input scale divided by the output scale."""
    return get_qparams(ctx.get_tensor(0))[0] / get_qparams(get_output_tensor(ctx))[0]


@lowers(*ACTIVATION_RANGES.keys() - {"NONE"})
def lower_relu(ctx: LoweringContext) -> Operand:
    if not is_exact(ctx):
        return quantize_output(ctx, clamp_activation(get_dequantized_input(ctx, 0), ctx.op.type))
    x, input_tensor, output_tensor = ctx.input(0), ctx.get_tensor(0), get_output_tensor(ctx)
    if ctx.op.type == "RELU6" and x.dtype != UINT8:  # tflite-micro does not requantize
        return clamp_activation(x, "RELU6", input_tensor)
    if (input_tensor.quantization, input_tensor.dtype) != (
        output_tensor.quantization,
        output_tensor.dtype,
    ):
        x = requantize(ctx, x, _compute_scale_ratio(ctx), input_zp=get_qparams(input_tensor)[1])
    return clamp_activation(x, ctx.op.type, output_tensor)


@lowers("ABS")
def lower_abs(ctx: LoweringContext) -> Operand:
    if not is_exact(ctx):
        return quantize_output(ctx, ops.abs(get_dequantized_input(ctx, 0)))
    return requantize(ctx, ops.abs(subtract_zero_point(ctx, 0)), _compute_scale_ratio(ctx))


@lowers("LEAKY_RELU")
def lower_leaky_relu(ctx: LoweringContext) -> Operand:
    alpha = float(np.float32(ctx.get_attribute("alpha")))
    if not is_exact(ctx):
        return quantize_output(ctx, compose.leaky_relu(get_dequantized_input(ctx, 0), alpha))
    slope = _compute_scale_ratio(ctx) * alpha

    def compute_quantized(x: Operand) -> Operand:
        x = subtract_zero_point(ctx, 0, x)
        if slope < 0:  # the kernels negate after rounding, which decides the ties
            product = rescale(x, -slope, rounding=ctx.rounding)
            negative = requantize(ctx, ops.negate(ops.maximum(product, -(2**30))), 1)
        else:
            negative = requantize(ctx, x, slope)
        return ops.select(
            ops.greater(0, x), negative, requantize(ctx, x, _compute_scale_ratio(ctx))
        )

    return (
        lower_as_lookup_table(ctx, compute_quantized)
        if ctx.get_tensor(0).dtype.itemsize == 1
        else compute_quantized(ctx.input(0))
    )


@lowers("SQRT")
def lower_sqrt(ctx: LoweringContext) -> Operand:
    if not is_exact(ctx):
        return quantize_output(ctx, ops.sqrt(get_dequantized_input(ctx, 0)))
    (scale, zero_point), dtype = get_qparams(get_output_tensor(ctx)), get_output_tensor(ctx).dtype

    def compute_quantized(x: Operand) -> Operand:
        scaled_values = ops.floor(ops.div(ops.sqrt(dequantize(x, ctx.get_tensor(0))), scale))
        return ops.quantize(scaled_values, scale=1, zero_point=zero_point, dtype=dtype)

    return lower_as_lookup_table(ctx, compute_quantized)


@lowers("RSQRT")
def lower_rsqrt(ctx: LoweringContext) -> Operand:
    if not is_exact(ctx):
        return quantize_output(ctx, ops.rsqrt(get_dequantized_input(ctx, 0)))
    root, output_tensor = math.sqrt(get_qparams(ctx.get_tensor(0))[0]), get_output_tensor(ctx)
    factor = 1 / (root * get_qparams(output_tensor)[0])

    def compute_quantized(x: Operand) -> Operand:
        x = subtract_zero_point(ctx, 0, x)
        multiplier, exponent = gemmlowp.compute_inverse_sqrt(ops.maximum(x, 1))
        inverse = gemmlowp.apply_multiplier(
            np.ones((), INT32), multiplier, ops.add(exponent, 20), ctx.rounding
        )
        scaled_values = requantize(ctx, inverse, factor / 2**20)
        return ops.select(ops.greater(x, 0), scaled_values, get_dtype_range(output_tensor.dtype)[1])

    return lower_as_lookup_table(ctx, compute_quantized)


@lowers("HARD_SWISH")
def lower_hard_swish(ctx: LoweringContext) -> Operand:
    if (
        not is_exact(ctx)
        or ctx.get_tensor(0).dtype.itemsize > 1
        or _compute_scale_ratio(ctx) >= 128
    ):
        return _lower_as_qdq(ctx, compose.hard_swish)
    hires_scale, output_tensor = get_qparams(ctx.get_tensor(0))[0] / 128, get_output_tensor(ctx)
    gate_multiplier, gate_shift = quantize_multiplier(hires_scale / (3 / 32768))
    multiplier, shift = quantize_multiplier(hires_scale / get_qparams(output_tensor)[0])

    def multiply_int16(x: Operand, multiplier: int) -> Operand:
        return ops.rescale(x, multiplier=narrow_multiplier(multiplier), shift=15, dtype=INT32)

    def compute_quantized(x: Operand) -> Operand:
        """Compute in 16 bits. The gate is x / 3, saturated to ±1 and mapped to 0..1."""
        x = ops.mul(subtract_zero_point(ctx, 0, x), 128)
        if gate_shift < 31:
            gate = rescale(x, 2.0 ** (30 - gate_shift), INT16, rounding=ctx.rounding)
            gate = rescale(multiply_int16(gate, gate_multiplier), 2, INT16, rounding=ctx.rounding)
            gate = ops.cast(gate, dtype=INT32)
        else:
            gate = gemmlowp.shift_right_rounding(
                multiply_int16(x, gate_multiplier), gate_shift - 31
            )
        gate = ops.arithmetic_right_shift(ops.add(gate, 32768), 1)
        product = ops.intdiv(ops.mul(gate, multiply_int16(x, multiplier)), 32768)
        return saturate(
            gemmlowp.shift_right_rounding(product, shift - 31),
            output_tensor.dtype,
            get_qparams(output_tensor)[1],
        )

    return lower_as_lookup_table(ctx, compute_quantized)


@lowers("LOGISTIC", "TANH")
def lower_logistic_or_tanh(ctx: LoweringContext) -> Operand:
    is_tanh = ctx.op.type == "TANH"
    if is_exact(ctx):
        x, (scale, zero_point) = ctx.input(0), get_qparams(ctx.get_tensor(0))
        if x.dtype == INT8 and has_output_qparams(
            ctx, *((1 / 128, 0) if is_tanh else (1 / 256, -128))
        ):
            return apply_lookup_table(x, _get_int8_table(ctx, scale, zero_point))
        if x.dtype == INT16 and not zero_point and has_output_qparams(ctx, 2**-15, 0):
            return apply_lookup_table(x, sigmoid16.make_table_for_scale(is_tanh, scale))
    return _lower_as_qdq(ctx, ops.tanh if is_tanh else ops.sigmoid)


def has_output_qparams(ctx: LoweringContext, scale: float, zero_point: int) -> bool:
    """Return whether the output has `scale` and `zero_point`, which a fixed-point kernel fixes."""
    output_scale, output_zero_point = get_qparams(get_output_tensor(ctx))
    return output_zero_point == zero_point and abs(output_scale / scale - 1) < 0.005


def _get_int8_table(ctx: LoweringContext, scale: float, zero_point: int) -> np.ndarray:
    """Return the op's table. Those of all ops of its type take hardly longer to make than one."""
    tables = _int8_tables.setdefault(ctx.network, {}).setdefault((ctx.op.type, ctx.rounding), {})
    if (scale, zero_point) not in tables:
        all_ops = () if tables else ctx.network.iterate_ops()
        inputs = (tensor for op in all_ops if op.type == ctx.op.type for tensor in op.operands[:1])
        others = (tensor.quantization for tensor in inputs if tensor.dtype == INT8)
        keys = [*{(scale, zero_point), *((q.scale, q.zero_point) for q in others if q)}]
        scales, zero_points = map(np.array, zip(*keys, strict=True))
        columns = _make_int8_tables(ctx.op.type == "TANH", scales, zero_points, ctx.rounding)
        tables.update(zip(keys, np.ascontiguousarray(columns.T), strict=True))
    return tables[scale, zero_point]


def _make_int8_tables(
    is_tanh: bool, scales: np.ndarray, zero_points: np.ndarray, rounding: Rounding
) -> np.ndarray:
    """Return one column of 256 results for each of `scales` and `zero_points`."""
    centered_values = (enumerate_values(INT8)[:, None] - zero_points).astype(INT32)
    x = rescale(centered_values, scales * 2**27, rounding=rounding)
    if is_tanh:
        table = saturate(gemmlowp.shift_right_rounding(gemmlowp.compute_tanh(x, 4), 24), INT8)
    else:
        table = saturate(
            gemmlowp.shift_right_rounding(gemmlowp.compute_logistic(x, 4), 23), INT8, -128
        )
    radius = np.floor(15 * 2.0 ** (quantize_multiplier(scales * 2**27)[1] - 4))
    saturated = np.where(centered_values >= radius, np.int8(127), np.asarray(table))
    return np.where(centered_values <= -radius, np.int8(-128), saturated)
