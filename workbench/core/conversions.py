"""Ops that change the type or the scale of each element."""

import math
from typing import Any, Literal

import numpy as np

from workbench.core.attributes import ChannelFloats, ChannelInts
from workbench.core.dtypes import (
    ELEMENTS,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT64,
    INTEGERS,
    UINT64,
    cast_saturating,
    get_dtype_range,
    to_compute_dtype,
)
from workbench.core.fixed_point import MAX_SHIFT, MIN_SHIFT, apply_scale, apply_scale_half_even
from workbench.core.graph import Operand, Spec
from workbench.core.op_definition import core_op, require
from workbench.core.shape_checks import check_axis, check_dtype, check_zero_point
from workbench.errors import InvalidModelError
from workbench.graph.tensor import round_half_away

_QUANTIZED_DTYPES = INTEGERS - {UINT64}
_BLOCK_ELEMENTS = 1 << 14  # so that a block's 64-bit products stay in the cache


def _check_channels(input: Operand, axis: int, **attributes: Any) -> None:
    for name, values in attributes.items():
        if isinstance(values, np.ndarray):
            check_axis(input, axis)
            if values.size != input.shape[axis]:
                raise InvalidModelError(
                    f"{name} has {values.size} values, for {input.shape[axis]} channels."
                )


def _check_range(name: str, values: Any, low: float, high: float) -> None:
    in_range = (low <= values) & (values <= high)
    if not (in_range.all() if isinstance(in_range, np.ndarray) else in_range):
        invalid_value = np.extract(np.logical_not(in_range), values)[0]
        raise InvalidModelError(f"{name} is {invalid_value}, not within {low} to {high}.")


def _reshape_per_channel(values: Any, dtype: np.dtype, axis: int, rank: int) -> np.ndarray:
    """Reshape per-channel `values` to broadcast along `axis` of an array of `rank` dimensions."""
    array = np.asarray(values, dtype)
    return array.reshape(len(array), *[1] * (rank - axis - 1)) if array.ndim else array


def _infer_cast_spec(input: Operand, *, dtype: np.dtype) -> Spec:
    check_dtype(input.dtype, ELEMENTS)
    check_dtype(dtype, ELEMENTS, "the result")
    return Spec(input.shape, dtype)


@core_op(_infer_cast_spec)
def cast(input: np.ndarray, *, dtype: np.dtype) -> np.ndarray:
    """Convert to `dtype`.

    Float to integer rounds half to even, saturates, and maps NaN to 0. Integer to integer wraps.
    """
    if input.dtype in FLOATS and dtype in INTEGERS:
        return cast_saturating(np.rint(to_compute_dtype(input)), dtype)
    return to_compute_dtype(input).astype(dtype)


def _infer_bitcast_spec(input: Operand, *, dtype: np.dtype) -> Spec:
    require(dtype.itemsize == input.dtype.itemsize, f"{input.dtype} is not as wide as {dtype}.")
    check_dtype(dtype, FLOATS | INTEGERS, "the result")
    return _infer_cast_spec(input, dtype=dtype)


@core_op(_infer_bitcast_spec)
def bitcast(input: np.ndarray, *, dtype: np.dtype) -> np.ndarray:
    """Reinterpret the bits as another `dtype` of the same width."""
    return input.view(dtype)


def _infer_rescale_spec(
    input: Operand,
    *,
    multiplier: Any,
    shift: Any,
    dtype: np.dtype,
    input_zp: int,
    output_zp: int,
    rounding: str,
) -> Spec:
    check_dtype(input.dtype, _QUANTIZED_DTYPES)
    check_dtype(dtype, _QUANTIZED_DTYPES, "the result")
    check_zero_point(input_zp, input.dtype, "input_zp")
    check_zero_point(output_zp, dtype, "output_zp")
    _check_channels(input, input.ndim - 1, multiplier=multiplier, shift=shift)
    _check_range("multiplier", multiplier, 0, 2**31 - 1)
    _check_range("shift", shift, MIN_SHIFT, MAX_SHIFT)
    return Spec(input.shape, dtype)


@core_op(_infer_rescale_spec)
def rescale(
    input: np.ndarray,
    *,
    multiplier: ChannelInts,
    shift: ChannelInts,
    dtype: np.dtype,
    input_zp: int = 0,
    output_zp: int = 0,
    rounding: Literal["single", "double", "half_even"] = "single",
) -> np.ndarray:
    """Requantize: `(input - input_zp) × multiplier / 2**shift + output_zp`, rounded and saturated.

    `multiplier` and `shift` are scalars, or have one entry per index of the last axis.
    """
    result = np.empty(input.shape, dtype)
    if not input.size:
        return result
    channels = max(np.size(multiplier), np.size(shift))
    rows, result_rows = input.reshape(-1, channels), result.reshape(-1, channels)
    low, high = (np.int64(bound) for bound in get_dtype_range(dtype))
    block_rows = max(_BLOCK_ELEMENTS // channels, 1)
    for start in range(0, len(rows), block_rows):
        block = rows[start : start + block_rows].astype(INT64)
        if input_zp:
            block -= input_zp
        if rounding == "half_even":
            block = apply_scale_half_even(block, multiplier, shift)
        else:
            block = apply_scale(block, multiplier, shift, rounding == "double")
        block += output_zp
        result_rows[start : start + block_rows] = block.clip(low, high, out=block)
    return result


def _check_quantization(
    input: Operand, quantized_dtype: np.dtype, scale: Any, zero_point: Any, axis: int
) -> None:
    check_dtype(quantized_dtype, _QUANTIZED_DTYPES, "the quantized dtype")
    _check_channels(input, axis, scale=scale, zero_point=zero_point)
    _check_range("zero_point", zero_point, *get_dtype_range(quantized_dtype))
    if not (math.isfinite(scale) if isinstance(scale, float) else np.isfinite(scale).all()):
        raise InvalidModelError(
            f"scale is not finite: {np.extract(~np.isfinite(scale), scale)[0]}."
        )


def _infer_quantize_spec(
    input: Operand, *, scale: Any, zero_point: Any, dtype: np.dtype, axis: int, rounding: str
) -> Spec:
    check_dtype(input.dtype, FLOATS)
    _check_quantization(input, dtype, scale, zero_point, axis)
    require(scale if isinstance(scale, float) else scale.all(), "scale is zero.")
    return Spec(input.shape, dtype)


@core_op(_infer_quantize_spec)
def quantize(
    input: np.ndarray,
    *,
    scale: ChannelFloats,
    zero_point: ChannelInts = 0,
    dtype: np.dtype,
    axis: int = 0,
    rounding: Literal["half_even", "half_away"] = "half_even",
) -> np.ndarray:
    """Return `round(input / scale) + zero_point`, saturated to `dtype`.

    The division is in float32. NaN becomes `zero_point`.
    """
    scaled = (
        input.astype(FLOAT32) / _reshape_per_channel(scale, FLOAT32, axis, input.ndim)
    ).astype(FLOAT64)
    scaled = np.where(np.isnan(scaled), 0, scaled)
    rounded = np.rint(scaled) if rounding == "half_even" else round_half_away(scaled)
    return cast_saturating(
        rounded + _reshape_per_channel(zero_point, FLOAT64, axis, input.ndim), dtype
    )


def _infer_dequantize_spec(
    input: Operand, *, scale: Any, zero_point: Any, axis: int, dtype: np.dtype
) -> Spec:
    check_dtype(dtype, FLOATS, "the result")
    _check_quantization(input, input.dtype, scale, zero_point, axis)
    return Spec(input.shape, dtype)


@core_op(_infer_dequantize_spec)
def dequantize(
    input: np.ndarray,
    *,
    scale: ChannelFloats,
    zero_point: ChannelInts = 0,
    axis: int = 0,
    dtype: np.dtype = FLOAT32,
) -> np.ndarray:
    """Return `(input - zero_point) × scale`, multiplied in float32."""
    difference_dtype = FLOAT32 if input.itemsize <= 2 else INT64
    differences = (
        input - _reshape_per_channel(zero_point, difference_dtype, axis, input.ndim)
    ).astype(FLOAT32, copy=False)
    return np.asarray(differences * _reshape_per_channel(scale, FLOAT32, axis, input.ndim)).astype(
        dtype, copy=False
    )
