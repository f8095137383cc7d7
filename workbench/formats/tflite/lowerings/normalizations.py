"""Softmax and normalization along the last axis."""

from functools import cache, lru_cache

import numpy as np

from workbench.core import compose, ops
from workbench.core.dtypes import INT8, INT16, INT32, UINT8, get_dtype_range
from workbench.core.fixed_point import Rounding, quantize_multiplier
from workbench.core.graph import Operand
from workbench.core.op_definition import require
from workbench.formats.tflite.lowerings import gemmlowp
from workbench.formats.tflite.lowerings.activations import (
    has_output_qparams,
    make_interpolation_table,
)
from workbench.formats.tflite.lowerings.operands import (
    activate_and_quantize,
    get_dequantized_input,
    get_output_tensor,
    get_qparams,
    is_exact,
    quantize_output,
    rescale,
    saturate,
    subtract_zero_point,
)
from workbench.formats.tflite.lowerings.registry import lowers
from workbench.lowering.context import LoweringContext

_SUM_INTEGER_BITS = 12  # integer bits of a sum of exponentials


def _subtract_from_max(x: Operand) -> Operand:
    """Return `max(x) - x` along the last axis, as int32."""
    return ops.sub(ops.cast(ops.reduce_max(x, axis=-1), dtype=INT32), ops.cast(x, dtype=INT32))


@lru_cache(64)
def _make_exp_tables(scale: float) -> tuple[Operand, Operand]:
    """Return tables of `x - max(x)` in Q5 and of its exponential in Q0, for 0 to 255 LSBs.

    They hold for both roundings. The kernels require `factor` > 1, and the lower cap on it that
    single rounding has, 2**30, applies only where the outputs have already saturated.
    """
    factor = min(scale * 2**26, 2**31 - 1)
    lsb_counts = np.arange(256, dtype=INT32)
    distances = rescale(-lsb_counts, factor, rounding="double")
    is_in_range = lsb_counts <= np.floor(31 * 2.0 ** (quantize_multiplier(factor)[1] - 5))
    exp_values = gemmlowp.compute_exp_of_negative(distances, 5)
    return ops.select(is_in_range, distances, -gemmlowp.Q0_ONE), ops.select(
        is_in_range, exp_values, 0
    )


def _sum_exponentials(exp_values: Operand) -> Operand:
    terms = ops.arithmetic_right_shift(exp_values, _SUM_INTEGER_BITS, round=True)
    if exp_values.shape[-1] < 1 << _SUM_INTEGER_BITS:
        return ops.reduce_sum(terms, axis=-1)
    return saturate(ops.reduce_sum(ops.cast(terms, dtype=np.int64), axis=-1), INT32)


@lowers("SOFTMAX")
def lower_softmax(ctx: LoweringContext) -> Operand:
    beta, dtype = float(np.float32(ctx.get_attribute("beta"))), get_output_tensor(ctx).dtype
    if is_exact(ctx) and beta > 0:
        x, scale = ctx.input(0), get_qparams(ctx.get_tensor(0))[0]
        if x.dtype == dtype == INT16 and has_output_qparams(ctx, 2**-15, 0):
            return _compute_softmax_16_bit(x, scale * beta, ctx.rounding)
        if x.dtype.itemsize == 1 and has_output_qparams(
            ctx, 256.0**-dtype.itemsize, get_dtype_range(dtype)[0]
        ):
            return _compute_softmax_8_bit(x, scale * beta, dtype)
    x = get_dequantized_input(ctx, 0)
    return quantize_output(ctx, compose.softmax(x if beta == 1 else ops.mul(x, beta)))


def _compute_softmax_8_bit(x: Operand, scale: float, dtype: np.dtype) -> Operand:
    exp_values = ops.table(ops.cast(_subtract_from_max(x), dtype=UINT8), _make_exp_tables(scale)[1])
    inverse, right_shift = gemmlowp.compute_reciprocal(
        _sum_exponentials(exp_values), _SUM_INTEGER_BITS
    )
    probabilities = ops.arithmetic_right_shift(gemmlowp.multiply(exp_values, inverse), right_shift)
    shift = 31 - 8 * dtype.itemsize
    return ops.rescale(
        probabilities, multiplier=1, shift=shift, dtype=dtype, output_zp=get_dtype_range(dtype)[0]
    )


@cache
def _make_int16_tables() -> tuple[np.ndarray, np.ndarray]:
    """Return interpolation tables of exp(x) on [-10, 0] and of 1 / (1 + x) on [0, 1]."""
    output_qparams = (2 / 65535, 0)
    return (
        make_interpolation_table(ops.exp, (10 / 65535, 32767), output_qparams),
        make_interpolation_table(
            lambda x: ops.reciprocal(ops.add(x, 1)), (1 / 65535, -32768), output_qparams
        ),
    )


def _compute_softmax_16_bit(x: Operand, scale: float, rounding: Rounding) -> Operand:
    def interpolate(x: Operand, table: np.ndarray) -> Operand:
        return ops.arithmetic_right_shift(ops.table(x, table), 7, round=True)

    exp_table, reciprocal_table = _make_int16_tables()
    distances = rescale(
        ops.negate(_subtract_from_max(x)),
        scale / (10 / 65535),
        INT16,
        rounding=rounding,
        output_zp=32767,
    )
    exp_values = interpolate(distances, exp_table)
    total = ops.reduce_sum(exp_values, axis=-1)
    leading_zeros = ops.clz(total)
    normalized = ops.logical_left_shift(total, ops.sub(leading_zeros, 1))
    mantissa_fraction = ops.sub(ops.arithmetic_right_shift(normalized, 14, round=True), 3 << 15)
    probabilities = ops.mul(
        exp_values, interpolate(saturate(mantissa_fraction, INT16), reciprocal_table)
    )
    return saturate(
        ops.arithmetic_right_shift(probabilities, ops.sub(31, leading_zeros), round=True), INT16
    )


@lowers("LOG_SOFTMAX")
def lower_log_softmax(ctx: LoweringContext) -> Operand:
    dtype = get_output_tensor(ctx).dtype
    if not (
        is_exact(ctx)
        and dtype in (INT8, UINT8)
        and has_output_qparams(ctx, 1 / 16, get_dtype_range(dtype)[1])
    ):
        return quantize_output(ctx, compose.log_softmax(get_dequantized_input(ctx, 0)))
    distances, exp_values = _make_exp_tables(get_qparams(ctx.get_tensor(0))[0])
    table_indices = ops.cast(_subtract_from_max(ctx.input(0)), dtype=UINT8)
    log_sum = gemmlowp.compute_log(_sum_exponentials(ops.table(table_indices, exp_values)))
    # The output saturates at -16, so clamping there only keeps the difference within Q5.
    distance = ops.table(table_indices, ops.maximum(distances, gemmlowp.to_fixed_point(-16, 5)))
    return saturate(
        gemmlowp.shift_right_rounding(ops.sub(distance, log_sum), 22),
        dtype,
        get_dtype_range(dtype)[1],
    )


@lowers("L2_NORMALIZATION")
def lower_l2_normalization(ctx: LoweringContext) -> Operand:
    dtype = get_output_tensor(ctx).dtype
    zero_point = 128 * (dtype == UINT8)
    if not (
        is_exact(ctx) and dtype in (INT8, UINT8) and has_output_qparams(ctx, 1 / 128, zero_point)
    ):
        x = get_dequantized_input(ctx, 0)
        norm = ops.sqrt(ops.reduce_sum(ops.mul(x, x), axis=-1))
        return activate_and_quantize(ctx, ops.div(x, ops.maximum(norm, 1e-6)))
    x = subtract_zero_point(ctx, 0)
    multiplier, exponent = gemmlowp.compute_inverse_sqrt(ops.reduce_sum(ops.mul(x, x), axis=-1))
    x, exponent = (ops.mul(x, 128), exponent) if zero_point else (x, ops.add(exponent, 7))
    normalized = gemmlowp.apply_multiplier(x, multiplier, exponent, ctx.rounding)
    return activate_and_quantize(ctx, saturate(normalized, dtype, zero_point))


@lowers("LOCAL_RESPONSE_NORMALIZATION")
def lower_local_response_normalization(ctx: LoweringContext) -> Operand:
    x, radius = get_dequantized_input(ctx, 0), ctx.get_attribute("radius")
    require(radius >= 0, f"radius must be at least 0, got {radius}.")
    sums = compose.window_sum(ops.mul(x, x), -1, radius, radius)
    base = ops.add(
        ops.mul(sums, float(ctx.get_attribute("alpha"))), float(ctx.get_attribute("bias"))
    )
    return quantize_output(ctx, ops.mul(x, ops.pow(base, -float(ctx.get_attribute("beta")))))
