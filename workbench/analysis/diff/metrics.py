"""Error metrics between the actual and the expected values of a tensor."""

import math
from typing import Any, NamedTuple

import numpy as np

from workbench.core.dtypes import get_dtype_range
from workbench.graph import Tensor
from workbench.graph.tensor import format_shape

# Below this SNR, an error within 1 LSB shows only that the scale is too large.
LOST_SIGNAL_DB = 10.0


class ErrorMetrics(NamedTuple):
    """NaN means "does not apply", or "cannot be measured" if there is a `diagnostic`.

    The names of the numeric fields are part of the diff's column names.
    """

    steps: float = math.nan  # maximum absolute error, in LSBs of an integer tensor
    error: float = math.nan  # maximum absolute error divided by the largest expected magnitude
    snr_db: float = math.nan
    cosine: float = math.nan
    differing: float = math.nan  # fraction of elements that differ
    diagnostic: str = ""


@np.errstate(all="ignore")
def compute_metrics(tensor: Tensor, actual: np.ndarray, expected: np.ndarray) -> ErrorMetrics:
    """Compare two arrays of dequantized values. `tensor` provides the scale of one LSB."""
    if actual.shape != expected.shape:
        return ErrorMetrics(
            diagnostic=f"shape {format_shape(actual.shape)}, not {format_shape(expected.shape)}"
        )
    actual, expected = _split_complex(actual), _split_complex(expected)
    is_integer = tensor.dtype.kind in "iub"
    is_different = actual != expected
    differing_count = int(np.count_nonzero(is_different))
    if not differing_count and np.isfinite(actual).all():
        return ErrorMetrics(0.0 if is_integer else math.nan, 0.0, math.inf, 1.0, 0.0)
    wide_actual, wide_expected = actual.astype(np.float64), expected.astype(np.float64)
    signal, power = np.vdot(wide_expected, wide_expected), np.vdot(wide_actual, wide_actual)
    diagnostic = "" if math.isfinite(signal + power) else _describe_non_finite(actual, expected)
    if diagnostic:
        is_finite = np.isfinite(actual) & np.isfinite(expected)
        wide_actual, wide_expected = (
            np.where(is_finite, a, 0) for a in (wide_actual, wide_expected)
        )
        signal, power = np.vdot(wide_expected, wide_expected), np.vdot(wide_actual, wide_actual)
    abs_error = np.abs(wide_actual - wide_expected)
    if actual.dtype.kind in "iu" and expected.dtype.kind in "iu":
        abs_error = np.maximum(abs_error, is_different)  # float64 drops an int64's low bits
    max_error, steps = _find_max(abs_error), math.nan
    if is_integer and tensor.quantization and tensor.quantization.per_channel:
        steps = _find_max(abs_error / tensor.quantization.broadcast_parameters(actual.ndim)[0])
    elif is_integer:
        steps = max_error / (tensor.quantization.scale if tensor.quantization else 1)
    return ErrorMetrics(
        steps=round(float(steps), 2),
        error=float(max_error / _find_max(np.abs(wide_expected))) if max_error else 0.0,
        snr_db=float(10 * np.log10(signal / np.vdot(abs_error, abs_error))),
        cosine=float(np.vdot(wide_actual, wide_expected) / np.sqrt(signal * power)),
        differing=differing_count / actual.size,
        diagnostic=diagnostic,
    )


def _find_max(values: np.ndarray) -> Any:
    return np.maximum.reduce(values, None)  # without the Python wrappers of `max`


def compute_abs_error(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return np.abs(actual.astype(complex if actual.dtype.kind == "c" else float) - expected)


def find_first_mismatch(
    actual: np.ndarray, expected: np.ndarray, atol: float = 0
) -> tuple[int, ...]:
    """Return the index of the first element whose error exceeds `atol`, or that is not finite."""
    with np.errstate(all="ignore"):
        abs_error = compute_abs_error(actual, expected)
    is_mismatch = ~(abs_error <= atol) & (actual != expected)
    if not is_mismatch.any():
        is_mismatch = (actual != expected) | ~np.isfinite(actual)
    return tuple(map(int, np.unravel_index(np.argmax(is_mismatch), actual.shape)))


def compute_saturated_fraction(tensor: Tensor, values: np.ndarray) -> float:
    """Return the fraction of quantized `values` at a limit of their dtype, except real zeros."""
    if tensor.quantization is None or values.dtype.kind not in "iu" or not values.size:
        return math.nan
    low, high = get_dtype_range(values.dtype)
    is_saturated = (values == low) | (values == high)
    if tensor.quantization.per_channel or tensor.quantization.zero_point in (low, high):
        is_saturated &= values != tensor.quantization.broadcast_parameters(values.ndim)[1]
    return int(np.count_nonzero(is_saturated)) / values.size


def _split_complex(values: np.ndarray) -> np.ndarray:
    return np.stack([values.real, values.imag], -1) if values.dtype.kind == "c" else values


def _describe_non_finite(actual: np.ndarray, expected: np.ndarray) -> str:
    for name, predicate in (("NaN", np.isnan), ("infinity", np.isinf)):
        in_actual, in_expected = bool(predicate(actual).any()), bool(predicate(expected).any())
        if in_actual or in_expected:
            side = (
                "on both sides"
                if in_actual and in_expected
                else "here"
                if in_actual
                else "on the other side"
            )
            return f"{name} {side}"
    return ""
