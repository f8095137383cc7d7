"""Fixed-point requantization: integer multiplication by `real ≈ multiplier / 2**shift`."""

from typing import Any, Literal

import numpy as np

from workbench.errors import InvalidModelError

MIN_SHIFT, MAX_SHIFT = 1, 62
# How often a requantization rounds. tflite-micro's TFLITE_SINGLE_ROUNDING selects "single".
Rounding = Literal["double", "single"]


def quantize_multiplier(real: Any) -> tuple[Any, Any]:
    """Return a 31-bit multiplier and a right shift: two ints, or two arrays if `real` is one.

    The multiplier is TFLite's, and the shift is 31 minus TFLite's exponent.
    """
    reals = np.asarray(real, np.float64)
    is_valid = np.isfinite(reals) & (reals >= 0)
    if not is_valid.all():
        raise InvalidModelError(
            "the scales give a multiplier that is negative or not finite: "
            f"{np.extract(~is_valid, reals)[0]}."
        )
    fraction, exponent = np.frexp(reals)
    multiplier = np.floor(fraction * 2.0**31 + 0.5).astype(np.int64)
    carry = multiplier >> 31
    multiplier, shift = multiplier >> carry, 31 - exponent - carry
    too_small, too_large = shift > MAX_SHIFT, shift < MIN_SHIFT
    if (too_small | too_large).any():
        multiplier = np.where(too_small, 0, np.where(too_large, 2**31 - 1, multiplier))
        shift = np.where(too_small, 31, np.maximum(shift, MIN_SHIFT))
    return (multiplier, shift) if reals.ndim else (int(multiplier), int(shift))


def apply_scale(values: Any, multiplier: Any, shift: Any, double: bool = False) -> np.ndarray:
    """Return `values × multiplier / 2**shift` in int64, rounding half up.

    `double` rounds first at bit 31 and then half away from zero, as gemmlowp does.
    """
    shift = np.asarray(shift, np.int64)
    product = np.asarray(np.multiply(values, multiplier, dtype=np.int64))
    half = np.int64(1) << (shift - 1)
    if double and (rounds_twice := (shift > 31).astype(np.int64)).any():
        half = half + (rounds_twice << 30)
        negative_correction = product >> 63
        negative_correction &= rounds_twice << 31
        product -= negative_correction
    product += half
    product >>= shift
    return product


def apply_scale_half_even(values: Any, multiplier: Any, shift: Any) -> np.ndarray:
    """Return `values × multiplier / 2**shift` in int64, rounding half to even."""
    shift = np.asarray(shift, np.int64)
    product = np.multiply(values, multiplier, dtype=np.int64)
    below_half = (np.int64(1) << (shift - 1)) - 1
    return np.asarray((product + below_half + ((product >> shift) & 1)) >> shift)


def compute_reciprocal_scale(count: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return TOSA's multiplier and shift for dividing by a positive `count`."""
    count = np.asarray(count, np.int64)
    bits = np.frexp(count - 1)[1].astype(np.int64)
    return (((1 << 30) + 1) << bits) // count, 30 + bits
