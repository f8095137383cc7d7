"""Requantization: multiplying integers by a fixed-point scale, with the core's exact rounding."""

from typing import Any, NamedTuple

import numpy as np

from workbench.backends.cpu.codegen.opcodes import Opcode, ScaleFloatsAttributes
from workbench.backends.cpu.low_level_ir import LoweringRule, LowLevelBuilder
from workbench.core.dtypes import BOOL, FLOAT32, INT32, INT64, get_dtype_range
from workbench.core.fixed_point import apply_scale
from workbench.core.graph import Node, Operand, Value

_FRACTION_BITS = 23  # of a float32 below 2


class _FixedPointScale(NamedTuple):
    multiplier: np.ndarray
    shift: np.ndarray
    rounds_twice: np.ndarray  # 1 where the product is rounded at bit 31 first

    @property
    def half(self) -> np.ndarray:
        return np.asarray((1 << (self.shift - 1)) + (self.rounds_twice << 30))


def _find_clamp_floor(builder: LowLevelBuilder, node: Node) -> int:
    """Return the bound below which a later clamp maps all results of `node` to one value."""
    nodes, low = builder.group.nodes, get_dtype_range(node.output.dtype)[0]
    if len(nodes) > 16 or node.output in builder.group.outputs:
        return int(low)
    users = [other for other in nodes if any(x is node.output for x in other.inputs)]
    return int(min((user.attributes.get("min_val", low) for user in users), default=low))


def _lower_rescale(builder: LowLevelBuilder, node: Node, x: Operand) -> Operand:
    attributes = {name: value for name, value in node.attributes.items() if name != "dtype"}
    return add_requantization(
        builder, x, node.output.dtype, floor=_find_clamp_floor(builder, node), **attributes
    )


def add_requantization(
    builder: LowLevelBuilder,
    x: Any,
    dtype: np.dtype,
    *,
    multiplier: Any,
    shift: Any,
    rounding: str = "single",
    input_zp: int = 0,
    output_zp: int = 0,
    floor: float = -np.inf,
) -> Operand:
    """Add the core's rescale, for constants of any shape. Results below `floor` may be wrong."""
    multiplier, shift = np.asarray(multiplier, INT64), np.asarray(shift, INT64)
    shift = shift if multiplier.all() else np.where(multiplier, shift, 32)  # zero either way
    rounds_twice = ((shift > 31) & (rounding == "double")).astype(INT64)
    narrows = x.dtype == INT32 and dtype.itemsize == 1 and rounding != "half_even" and not input_zp
    is_shift = shift.size == 1 and 1 < shift.item() < 32 and (multiplier == 1).all()
    if narrows and is_shift and abs(output_zp) < 256:
        halves = builder.apply(Opcode.ARITHMETIC_RIGHT_SHIFT, x, shift.item() - 1)
        rounded = builder.apply(
            Opcode.ARITHMETIC_RIGHT_SHIFT, builder.apply(Opcode.ADD, halves, 1), 1
        )
        return builder.apply(Opcode.NARROW, rounded, np.int16(output_zp), dtype=dtype)
    if narrows and builder.target.is_avx512 and builder.searches_constants:
        scale = _FixedPointScale(*np.broadcast_arrays(multiplier, shift, rounds_twice))
        if (
            scaled := _try_requantize_in_float(builder, x, scale, dtype, output_zp, floor)
        ) is not None:
            return builder.apply(Opcode.NARROW, scaled, np.int16(output_zp), dtype=dtype)
    addend = _FixedPointScale(multiplier, shift, rounds_twice).half
    # Double rounding corrects negative products, which is needless if a ReLU removes them.
    sign_correction = [rounds_twice << 31] if rounds_twice.any() and output_zp > floor else []
    low, high = get_dtype_range(x.dtype)
    max_abs = builder.max_abs.get(x, max(high, -low - 1)) + abs(input_zp)
    if not (multiplier % (1 << shift)).any() and not rounds_twice.any() and dtype == INT32:
        factor = multiplier >> shift
        if (
            max_abs * int(factor.max()) + abs(output_zp) < 2**31
        ):  # an integer factor needs no rounding
            x = _subtract_constant(builder, builder.cast(x, INT32), input_zp)
            result = builder.apply(Opcode.MUL, x, factor.astype(INT32))
            return _subtract_constant(builder, result, -output_zp)
        if x.dtype == INT32 and not (input_zp or output_zp) and factor.min() > 1:
            return _multiply_saturating(builder, x, factor)
    # After this left shift, the result is the high word of a 32 × 32-bit product.
    left_shift = np.maximum(32 - shift, 0)
    is_small = get_dtype_range(dtype)[1] < 2**31 and abs(output_zp) < 2**16
    if max_abs << int(left_shift.max()) >= 2**31 or not is_small or rounding == "half_even":
        wide = _subtract_constant(builder, builder.cast(x, INT64), input_zp)
        product = builder.apply(Opcode.MUL, wide, multiplier)
        total = builder.apply(Opcode.ADD, product, addend - (rounding == "half_even"))
        if sign_correction:
            sign = builder.apply(Opcode.ARITHMETIC_RIGHT_SHIFT, product, 63)
            total = builder.apply(
                Opcode.SUB, total, builder.apply(Opcode.BITWISE_AND, sign, *sign_correction)
            )
        if rounding == "half_even":
            quotient = builder.apply(Opcode.ARITHMETIC_RIGHT_SHIFT, product, shift)
            total = builder.apply(Opcode.ADD, total, builder.apply(Opcode.BITWISE_AND, quotient, 1))
        total = builder.apply(Opcode.ARITHMETIC_RIGHT_SHIFT, total, shift)
        return builder.apply(
            Opcode.SATURATE, _subtract_constant(builder, total, -output_zp), dtype=dtype
        )

    x = _subtract_constant(builder, builder.cast(x, INT32), input_zp)
    if left_shift.any():
        x = builder.apply(Opcode.MUL, x, (1 << left_shift).astype(INT32))
    shift, addend = shift + left_shift, addend << left_shift
    folds_zero_point = abs(output_zp) << int(shift.max()) < 2**61
    constants = [multiplier.astype(INT32), (shift - 32).astype(INT32)]
    constants += [addend + (output_zp * folds_zero_point << shift), *sign_correction]
    if folds_zero_point:
        return builder.apply(Opcode.SCALE, x, *constants, dtype=dtype)
    total = builder.apply(Opcode.ADD, builder.apply(Opcode.SCALE, x, *constants), output_zp)
    return total if dtype == INT32 else builder.apply(Opcode.SATURATE, total, dtype=dtype)


def _multiply_saturating(builder: LowLevelBuilder, x: Operand, factor: np.ndarray) -> Operand:
    """Multiply int32 with saturation, in 32 bits: AVX2 has no 64-bit arithmetic shift or clamp."""
    low, high = get_dtype_range(INT32)
    product = builder.apply(Opcode.MUL, x, factor.astype(INT32))
    for pair, limit in (((x, high // factor), high), ((-(-low // factor), x), low)):
        sides = (side if side is x else np.asarray(side, INT32) for side in pair)
        overflows = builder.apply(Opcode.GREATER, *sides, dtype=BOOL)
        product = builder.apply(
            Opcode.SELECT, overflows, np.asarray(limit, INT32), product, dtype=INT32
        )
    return product


def _subtract_constant(builder: LowLevelBuilder, x: Operand, amount: int) -> Operand:
    return builder.apply(Opcode.SUB, x, amount) if amount else x


def _try_requantize_in_float(
    builder: LowLevelBuilder,
    x: Value,
    scale: _FixedPointScale,
    dtype: np.dtype,
    zero_point: int,
    floor: float,
) -> Value | None:
    """Requantize `x` by SCALE_FLOATS if that is exact for unsaturated results, else return None.

    The factor is split into `high`, a multiple of 2**-23, and `low`. For |x| < 2**23 the sum
    `x × low + half` is below 2, so truncating it to float32 keeps every bit that `x × high` has,
    and the integer part of their sum is right. Larger sums must saturate, or never occur.
    """
    multiplier, shift, rounds_twice = scale
    qmin, qmax = get_dtype_range(dtype)
    if not qmin <= zero_point <= qmax or (np.ldexp(multiplier, -shift) > 0.999).any():
        return None
    low_bits = multiplier & ((1 << np.maximum(shift - _FRACTION_BITS, 0)) - 1)
    parts = np.ldexp([multiplier - low_bits, low_bits, scale.half], -shift)
    fits = (parts.astype(FLOAT32) == parts).all(axis=0)
    exact = (multiplier == 0) | fits & (np.ldexp(multiplier, _FRACTION_BITS - shift) >= 256)
    if not exact.all():  # pruned channels have huge biases and tiny factors
        if x not in builder.sum_bounds or shift.shape != x.shape[-1:]:
            return None
        sums = builder.sum_bounds[x]()
        if sums.shape[1] % len(shift):
            return None
        sums = sums.reshape(-1, len(shift))
        bounds = np.stack([sums.min(axis=0), sums.max(axis=0)])
        first, last = apply_scale(bounds, multiplier, shift, bool(rounds_twice.any())).clip(
            min(max(floor, qmin) - zero_point, 0), qmax - zero_point
        )
        exact |= fits & (np.abs(bounds).max(axis=0) < 1 << _FRACTION_BITS)
        if not (exact | (first == last)).all() or np.abs(bounds).max() >= 2**31:
            return None
        parts = np.where(exact, parts, [0 * first, 0 * first, np.abs(first)])
    is_signed = zero_point > max(floor, qmin)
    if is_signed and _has_ties(_FixedPointScale(*(field[exact] for field in scale))):
        return None
    return builder.apply(
        Opcode.SCALE_FLOATS, x, *parts.astype(FLOAT32), attributes=ScaleFloatsAttributes(is_signed)
    )


def _has_ties(scale: _FixedPointScale) -> bool:
    """Return whether a product can be an exact tie, where the core's rounding is not symmetric."""
    half, lowest_bits = scale.half, scale.multiplier & -scale.multiplier
    # A tie's product has as many factors of two as `half`.
    may_tie = (lowest_bits > 0) & (lowest_bits >= (half & -half) >> _FRACTION_BITS)
    columns = (
        field[may_tie].tolist() for field in (scale.multiplier, scale.shift, half, lowest_bits)
    )
    for multiplier, shift, addend, power in zip(*columns, strict=True):
        period = (1 << shift) // power
        first = -addend // power * pow(multiplier // power, -1, period) % period
        if addend % power == 0 and first * multiplier >> shift < 256:
            return True
    return False


RULES: dict[str, LoweringRule] = {"rescale": _lower_rescale}
