"""Quantizes the float arrays that are given for integer inputs, which happens on every run."""

import math
from functools import lru_cache

import numpy as np

from workbench.errors import InputError
from workbench.graph import Quantization

# With 0.5 itself, the float32 sum for the largest value below 0.5 would round up to 1.
_ALMOST_HALF = np.array(np.nextafter(np.float32(0.5), np.float32(0)))
_NAN_MESSAGE = "NaN cannot be quantized. Replace it, as numpy.nan_to_num does."


def quantize_input(quantization: Quantization, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return what `quantization.quantize` does, in a few float32 passes where that is exact.

    Raises:
        InputError: `values` has a NaN.
    """
    constants = None
    if values.dtype == np.float32 and values.ndim and not quantization.per_channel:
        constants = _make_constants(quantization.scale, quantization.zero_point, dtype)
    if constants is None:
        if np.isnan(values).any():
            raise InputError(_NAN_MESSAGE)
        with np.errstate(over="ignore"):
            return quantization.quantize(values, dtype)
    low, high, scale, zero_point = constants
    scaled = np.maximum(values, low)
    np.minimum(scaled, high, out=scaled)
    scaled /= scale
    if math.isnan(np.vdot(scaled, scaled)):
        raise InputError(_NAN_MESSAGE)
    scaled += np.copysign(_ALMOST_HALF, scaled)
    steps = scaled.astype(np.int32)
    steps += zero_point
    return steps.astype(dtype)


@lru_cache(256)
def _make_constants(scale: float, zero_point: int, dtype: np.dtype) -> list[np.ndarray] | None:
    """Return the real bounds, `scale` and `zero_point` as arrays, which NumPy need not convert."""
    if dtype.itemsize > 2 or not 1e-30 < scale < 1e30 or abs(zero_point) > 1 << 16:
        return None
    limits = np.iinfo(dtype)
    reals = (scale * (limits.min - zero_point), scale * (limits.max - zero_point), scale)
    return [*(np.array(real, np.float32) for real in reals), np.array(zero_point, np.int32)]
