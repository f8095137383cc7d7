"""Emits the core op `rescale`, in the cheapest form that is exact for its input's range."""

import math
from typing import NamedTuple

import numpy as np

from workbench.backends.cortex_m.ops.builder import OpBuilder
from workbench.backends.llvm.builder import Register
from workbench.core.dtypes import INT32, get_dtype_range
from workbench.core.fixed_point import apply_scale
from workbench.core.graph import Range

_MAX_ZERO_POINT = 1 << 16  # the headroom that the 32-bit forms leave


class Rescale(NamedTuple):
    """The attributes of a `rescale` that has one scale for all channels."""

    multiplier: int
    shift: int
    dtype: np.dtype
    input_zp: int = 0
    output_zp: int = 0
    rounding: str = "single"

    @property
    def rounds_twice(self) -> bool:
        return self.rounding == "double" and self.shift > 31


def emit_rescale(code: OpBuilder, x: Register, input_range: Range, rescale: Rescale) -> Register:
    """Rescale the i32 lanes of `x`, which lie within `input_range`."""
    low, high = (int(bound) for bound in get_dtype_range(rescale.dtype))
    bounds = [bound - rescale.input_zp for bound in input_range]
    divisor = math.gcd(rescale.multiplier, 1 << rescale.shift)
    factor, shift = rescale.multiplier // divisor, rescale.shift + 1 - divisor.bit_length()
    magnitude = max(map(abs, bounds))
    is_int32 = (rescale.dtype, rescale.input_zp, rescale.output_zp) == (INT32, 0, 0)
    result = None
    if magnitude <= 2**31 - bool(rescale.input_zp) and abs(rescale.output_zp) <= _MAX_ZERO_POINT:
        centered = x - rescale.input_zp
        fits_word = magnitude * factor + (1 << shift) + _MAX_ZERO_POINT < 2**31
        if fits_word and not rescale.rounds_twice:
            product = centered * factor
            result = _shift_rounding(product, shift, rescale.rounding) + rescale.output_zp
        elif is_int32 and not shift and factor in (2, 4):
            for _ in range(factor // 2):
                x = code.call_intrinsic("sadd.sat", x, x)
            return x
        elif rescale.rounding != "half_even":
            result = _multiply_high(code, centered, magnitude, rescale)
    if result is None:
        product = (code.resize(x, "i64") - rescale.input_zp) * rescale.multiplier
        if rescale.rounds_twice:
            product = product + (1 << 30) - (product >> 63 & 1 << 31)
        wide = _shift_rounding(product, rescale.shift, rescale.rounding) + rescale.output_zp
        return code.resize(code.clip(wide, low, high), "i32")
    extremes = apply_scale(bounds, rescale.multiplier, rescale.shift, rescale.rounds_twice)
    margin = int(rescale.rounding == "half_even")
    is_in_range = (
        low + margin <= extremes[0] + rescale.output_zp <= extremes[1] + rescale.output_zp <= high
    )
    return result if is_in_range or rescale.dtype == INT32 else code.clip(result, low, high)


def _shift_rounding(product: Register, shift: int, rounding: str) -> Register:
    if not shift:
        return product
    half = 1 << shift - 1
    if rounding == "half_even":
        return product + (half - 1) + (product >> shift & 1) >> shift
    return product + half >> shift


def _multiply_high(
    code: OpBuilder, x: Register, magnitude: int, rescale: Rescale
) -> Register | None:
    """Return the unsaturated result by the high word of a product, or None if that overflows."""
    if rescale.rounds_twice:
        if magnitude >= 2**30:
            return None
        high_word = code.multiply_high(x << 1, rescale.multiplier, rounds=True)
        high_word, shift = high_word + (high_word >> 31), rescale.shift - 31
    else:
        headroom = 31 - rescale.multiplier.bit_length()
        multiplier, shift = rescale.multiplier << headroom, rescale.shift + headroom - 32
        if shift <= 0:
            if magnitude << -shift >= 2**31:
                return None
            return code.multiply_high(x << -shift, multiplier, rounds=True) + rescale.output_zp
        high_word = code.multiply_high(x, multiplier)
    if shift > 30:
        return None
    half = 1 << shift - 1
    if abs(addend := half + (rescale.output_zp << shift)) < 2**29:
        return high_word + addend >> shift
    return (high_word + half >> shift) + rescale.output_zp
