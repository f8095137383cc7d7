"""gemmlowp's fixed-point functions, with the intermediate rounding of TFLite's kernels.

"Qn" is an int32, or where stated an int16, with n integer bits. The functions consist of core
ops, so each either fills a lookup table from an array or is traced on a `Value`.
"""

import math
from functools import partial

import numpy as np

from workbench.core import ops
from workbench.core.dtypes import INT32, INT64, get_dtype_range
from workbench.core.fixed_point import Rounding
from workbench.core.graph import Operand
from workbench.formats.tflite.lowerings.operands import saturate

Q0_ONE = 2**31 - 1  # the closest Q0 value to 1


def to_fixed_point(value: float, integer_bits: int = 0, dtype: np.dtype = INT32) -> int:
    return min(
        round(value * 2 ** (8 * dtype.itemsize - 1 - integer_bits)), int(get_dtype_range(dtype)[1])
    )


def multiply(a: Operand, b: Operand | int) -> Operand:
    """Multiply Qm by Qn, giving Q(m+n): gemmlowp's SaturatingRoundingDoublingHighMul."""
    if a.dtype == INT32:
        return ops.mul(a, b, shift=31)
    product = ops.mul(
        ops.cast(a, dtype=INT32), b if isinstance(b, int) else ops.cast(b, dtype=INT32)
    )
    return ops.rescale(product, multiplier=1, shift=15, dtype=a.dtype)


def shift_left_saturating(x: Operand, shift: Operand | int) -> Operand:
    """Return `x × 2**shift`, saturated: gemmlowp's SaturatingRoundingMultiplyByPOT."""
    if isinstance(shift, int):
        return ops.rescale(x, multiplier=1 << 30, shift=30 - shift, dtype=x.dtype)
    wide = ops.logical_left_shift(ops.cast(x, dtype=INT64), ops.cast(shift, dtype=INT64))
    return ops.cast(ops.clamp(wide, min_val=-Q0_ONE - 1, max_val=Q0_ONE), dtype=INT32)


def shift_right_rounding(x: Operand, shift: Operand | int) -> Operand:
    """Return `x / 2**shift`, rounding ties away from zero: gemmlowp's RoundingDivideByPOT."""
    nudged = ops.add(x, ops.arithmetic_right_shift(x, 8 * x.dtype.itemsize - 1))
    if isinstance(shift, int):
        return ops.arithmetic_right_shift(nudged, shift, round=True) if shift else x
    return ops.select(
        ops.greater(shift, 0), ops.arithmetic_right_shift(nudged, shift, round=True), x
    )


def apply_multiplier(
    x: Operand, multiplier: Operand | int, exponent: Operand, rounding: Rounding
) -> Operand:
    """Return `x × multiplier × 2**exponent`, for a Q0 `multiplier` and a run-time `exponent`."""
    if rounding == "single":
        wide_multiplier = (
            multiplier if isinstance(multiplier, int) else ops.cast(multiplier, dtype=INT64)
        )
        wide_product = ops.mul(ops.cast(x, dtype=INT64), wide_multiplier)
        shift = ops.cast(ops.minimum(ops.sub(31, exponent), 63), dtype=INT64)
        return ops.cast(ops.arithmetic_right_shift(wide_product, shift, round=True), dtype=INT32)
    product = multiply(ops.logical_left_shift(x, ops.maximum(exponent, 0)), multiplier)
    return shift_right_rounding(product, ops.maximum(ops.negate(exponent), 0))


def compute_exp_of_negative(x: Operand, integer_bits: int) -> Operand:
    """Return exp(x) in Q0, for `x` <= 0.

    A Taylor series covers the remainder in [-1/4, 0); each higher bit adds a constant factor.
    """
    q0, qn = (partial(to_fixed_point, integer_bits=n, dtype=x.dtype) for n in (0, integer_bits))
    remainder = ops.sub(ops.bitwise_and(x, qn(1 / 4) - 1), qn(1 / 4))
    t = ops.add(shift_left_saturating(remainder, integer_bits), q0(1 / 8))
    t2 = multiply(t, t)
    higher_terms = multiply(
        ops.add(shift_right_rounding(multiply(t2, t2), 2), multiply(t2, t)), q0(1 / 3)
    )
    center = q0(math.exp(-1 / 8))
    offset = multiply(ops.add(t, shift_right_rounding(ops.add(higher_terms, t2), 1)), center)
    result = ops.add(ops.minimum(offset, q0(1) - center), center)
    high_bits = ops.sub(remainder, x)
    for power in (2.0**exponent for exponent in range(-2, integer_bits)):
        is_set = ops.greater(ops.bitwise_and(high_bits, qn(power)), 0)
        result = ops.select(is_set, multiply(result, q0(math.exp(-power))), result)
    return ops.select(ops.equal(x, 0), q0(1), result)


def _compute_two_over_one_plus(x: Operand) -> Operand:
    """Return `2 / (1 + x)` in Q2, for a Q0 `x` in [0, 1], by three Newton-Raphson iterations."""
    q2 = partial(to_fixed_point, integer_bits=2, dtype=x.dtype)
    half = ops.add(ops.arithmetic_right_shift(x, 1), to_fixed_point(1 / 2, 0, x.dtype))
    estimate = ops.add(multiply(half, q2(-32 / 17)), q2(48 / 17))
    for _ in range(3):
        error = ops.sub(q2(1), multiply(half, estimate))
        estimate = ops.add(estimate, shift_left_saturating(multiply(estimate, error), 2))
    return estimate


def compute_one_over_one_plus(x: Operand) -> Operand:
    return shift_left_saturating(_compute_two_over_one_plus(x), 1)


def compute_reciprocal(x: Operand, integer_bits: int) -> tuple[Operand, Operand]:
    """Return `1 / x`, for a positive `x`, as a Q0 multiplier and a right shift."""
    leading_zeros = ops.clz(x)
    mantissa_fraction = ops.bitwise_and(ops.logical_left_shift(x, leading_zeros), Q0_ONE)
    return compute_one_over_one_plus(mantissa_fraction), ops.sub(integer_bits, leading_zeros)


def compute_logistic(x: Operand, integer_bits: int) -> Operand:
    """Return the logistic function in Q0, for an int32 or int16 `x`."""
    positive = compute_one_over_one_plus(
        compute_exp_of_negative(ops.negate(ops.abs(x)), integer_bits)
    )
    result = ops.select(
        ops.greater(x, 0), positive, ops.sub(to_fixed_point(1, 0, x.dtype), positive)
    )
    return ops.select(ops.equal(x, 0), to_fixed_point(1 / 2, 0, x.dtype), result)


def compute_tanh(x: Operand, integer_bits: int) -> Operand:
    """Return tanh in Q0, for an int32 or int16 `x`."""
    ratio = _compute_two_over_one_plus(
        compute_exp_of_negative(ops.negate(ops.abs(x)), integer_bits + 1)
    )
    positive = shift_left_saturating(ops.sub(ratio, to_fixed_point(1, 2, x.dtype)), 2)
    result = ops.select(ops.greater(x, 0), positive, ops.negate(positive))
    return ops.select(ops.equal(x, 0), 0, result)


def compute_inverse_sqrt(x: Operand) -> tuple[Operand, Operand]:
    """Return `1 / sqrt(x)`, for an integer `x`, as a Q0 multiplier and its exponent."""
    shift_pairs = ops.sub(ops.arithmetic_right_shift(ops.sub(ops.clz(x), 1), 1), 1)
    shifted = ops.logical_left_shift(x, ops.mul(ops.maximum(shift_pairs, 0), 2))
    normalized = ops.select(ops.greater(0, shift_pairs), ops.arithmetic_right_shift(x, 2), shifted)
    half = shift_right_rounding(ops.arithmetic_right_shift(normalized, 1), 1)
    estimate: Operand = np.asarray(to_fixed_point(1, 3), INT32)
    for _ in range(5):
        cube = shift_left_saturating(multiply(multiply(estimate, estimate), estimate), 6)
        estimate = shift_left_saturating(
            ops.sub(multiply(estimate, to_fixed_point(1.5, 3)), multiply(half, cube)), 3
        )
    exponent = ops.sub(shift_pairs, 11)
    root = ops.logical_left_shift(
        multiply(estimate, to_fixed_point(0.5**0.5)), ops.maximum(exponent, 0)
    )
    is_one = ops.greater(2, x)
    return ops.select(is_one, Q0_ONE, root), ops.select(is_one, 0, ops.minimum(exponent, 0))


def compute_log(x: Operand) -> Operand:
    """Return log(x) in Q5, for a Q12 `x` >= 1.

    `x` is factored into a power of two and a mantissa near 2**-0.25, whose logarithm a rational
    function approximates.
    """
    root_half, center, quarter = (
        to_fixed_point(2**-0.5),
        to_fixed_point(2**-0.25),
        to_fixed_point(1 / 4, 6),
    )
    leading_zeros, scaled_leading_zeros = ops.clz(x), ops.clz(multiply(x, root_half))
    mantissa = ops.minimum(
        shift_left_saturating(
            multiply(ops.logical_left_shift(x, ops.sub(leading_zeros, 1)), root_half), 1
        ),
        shift_left_saturating(x, ops.sub(scaled_leading_zeros, 1)),
    )
    power = ops.maximum(
        ops.add(shift_left_saturating(ops.sub(12, leading_zeros), 25), quarter),
        ops.sub(shift_left_saturating(ops.sub(13, scaled_leading_zeros), 25), quarter),
    )
    mean = saturate(
        shift_right_rounding(ops.add(ops.cast(mantissa, dtype=INT64), center), 1), INT32
    )
    q = ops.mul(ops.sub(mantissa, center), 2)
    q2 = multiply(q, q)
    fourth_root = 2**0.25
    numerator = ops.add(
        multiply(q, mantissa), multiply(multiply(q, q2), to_fixed_point(11 / 240 * fourth_root))
    )
    series = ops.add(q, multiply(q2, to_fixed_point(fourth_root / 20)))
    denominator = ops.add(
        multiply(mean, ops.add(series, to_fixed_point(2 / fourth_root - fourth_root))),
        multiply(q, to_fixed_point(fourth_root / 4)),
    )
    fraction = multiply(shift_right_rounding(numerator, 6), compute_one_over_one_plus(denominator))
    return shift_left_saturating(ops.add(multiply(power, to_fixed_point(math.log(2))), fraction), 1)
