"""The logistic function and tanh from int16 to Q0.15, as tflite-micro interpolates them."""

import math
from functools import lru_cache

import numpy as np

from workbench.core.dtypes import INT16
from workbench.formats.tflite.lowerings.operands import enumerate_values


@lru_cache(1)
def _compute_knots() -> np.ndarray:
    """Return logistic(i / 24) in Q0.16, each biased by half of its interval's midpoint error."""
    start, midpoint, end = (
        65536 / (1 + np.exp(-(np.arange(255) + offset) / 24)) for offset in (0, 0.5, 1)
    )
    return np.append(np.rint(start + (midpoint - (start + end) / 2) / 2), 65535).astype(np.int64)


def make_table_for_scale(is_tanh: bool, scale: float) -> np.ndarray:
    """Return the lookup table over all int16 inputs, for an input scale of `scale`."""
    return make_table(is_tanh, *compute_input_scale(is_tanh, scale))


def compute_input_scale(is_tanh: bool, scale: float) -> tuple[int, int]:
    """Return the multiplier and shift that take inputs of `scale` to units of 1 / (3 × 4096)."""
    exponent = math.log2(scale)
    if abs(exponent - round(exponent)) < 1e-3 and round(exponent) in (
        (-12, -11) if is_tanh else (-12,)
    ):
        return 3 << (round(exponent) + 12), 0
    multiplier, shift = scale * 4096 * 3, 0
    while multiplier <= 32767 / 2 and shift <= 30:
        multiplier, shift = multiplier * 2, shift + 1
    return int(min(multiplier, 2**31)), shift


@lru_cache(32)
def make_table(is_tanh: bool, multiplier: int, shift: int) -> np.ndarray:
    """Return the int16 lookup table. `multiplier / 2**shift` rescales inputs to 1 / (3 × 4096)."""
    x = (enumerate_values(INT16).astype(np.int64) * multiplier + (1 << shift >> 1)) >> shift
    return interpolate_activation(is_tanh, x)


def interpolate_activation(is_tanh: bool, x: np.ndarray) -> np.ndarray:
    """Return tanh or the logistic function in Q0.15, of int64 `x` in units of 1 / (3 × 4096)."""
    bits = 8 if is_tanh else 9  # tanh(x) is 2 logistic(2x) - 1
    knot, fraction = np.abs(x) >> bits, np.abs(x) & ((1 << bits) - 1)
    low, high = (_compute_knots()[np.minimum(knot, 254) + offset] for offset in (0, 1))
    max_level = 0xFFFF << 8 if is_tanh else 0x7FFF << 10
    level = np.where(knot >= 255, max_level, (low << bits) + fraction * (high - low))
    if is_tanh:
        result = np.where(x >= 0, level - (1 << 23) + 128, (1 << 23) - level + 127) >> 8
    else:
        result = np.where(x >= 0, level + 512, (1 << 25) - level + 511) >> 10
    return result.astype(INT16)
