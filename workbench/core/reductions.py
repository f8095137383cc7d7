"""Reductions, scans and sorting along one axis. Reductions but argmax keep it, with size 1."""

from collections.abc import Callable, Container

import numpy as np

from workbench.core.attributes import NanMode, OptionalInt
from workbench.core.dtypes import (
    BOOLS,
    ELEMENTS,
    FLOAT32,
    FLOATS,
    INT32,
    INT64,
    NUMBERS,
    get_dtype_range,
    to_compute_dtype,
)
from workbench.core.graph import Operand, Spec
from workbench.core.op_definition import core_op, require
from workbench.core.shape_checks import check_axis, check_dtype, replace_dim
from workbench.errors import InvalidModelError


def _make_reduction_inference(allowed_dtypes: Container[np.dtype]) -> Callable[..., Spec]:
    def infer_spec(input: Operand, *, axis: int, **_: object) -> Spec:
        check_dtype(input.dtype, allowed_dtypes)
        check_axis(input, axis)
        return Spec(replace_dim(input.shape, axis, 1), input.dtype)

    return infer_spec


def _reduce_axis(combine: np.ufunc, input: np.ndarray, axis: int, initial: float) -> np.ndarray:
    x = to_compute_dtype(input)
    result = combine.reduce(x, axis, x.dtype, keepdims=True, initial=initial)
    return np.asarray(result).astype(input.dtype, copy=False)


def _should_ignore_nan(input: np.ndarray, nan_mode: str) -> bool:
    return nan_mode == "ignore" and input.dtype in FLOATS


@core_op(_make_reduction_inference(NUMBERS))
def reduce_sum(input: np.ndarray, *, axis: int) -> np.ndarray:
    """Return the sum along `axis`."""
    return _reduce_axis(np.add, input, axis, 0)


@core_op(_make_reduction_inference(NUMBERS))
def reduce_product(input: np.ndarray, *, axis: int) -> np.ndarray:
    """Return the product along `axis`."""
    return _reduce_axis(np.multiply, input, axis, 1)


@core_op(_make_reduction_inference(NUMBERS))
def reduce_max(input: np.ndarray, *, axis: int, nan_mode: NanMode = "propagate") -> np.ndarray:
    """Return the maximum along `axis`."""
    if _should_ignore_nan(input, nan_mode):
        return _reduce_axis(np.fmax, input, axis, np.nan)
    return _reduce_axis(np.maximum, input, axis, get_dtype_range(input.dtype)[0])


@core_op(_make_reduction_inference(NUMBERS))
def reduce_min(input: np.ndarray, *, axis: int, nan_mode: NanMode = "propagate") -> np.ndarray:
    """Return the minimum along `axis`."""
    if _should_ignore_nan(input, nan_mode):
        return _reduce_axis(np.fmin, input, axis, np.nan)
    return _reduce_axis(np.minimum, input, axis, get_dtype_range(input.dtype)[1])


@core_op(_make_reduction_inference(BOOLS))
def reduce_all(input: np.ndarray, *, axis: int) -> np.ndarray:
    """Return whether all elements along `axis` are true."""
    return _reduce_axis(np.logical_and, input, axis, True)


@core_op(_make_reduction_inference(BOOLS))
def reduce_any(input: np.ndarray, *, axis: int) -> np.ndarray:
    """Return whether any element along `axis` is true."""
    return _reduce_axis(np.logical_or, input, axis, False)


def _infer_argmax_spec(input: Operand, *, axis: int, nan_mode: str) -> Spec:
    check_dtype(input.dtype, ELEMENTS)
    check_axis(input, axis)
    if not input.shape[axis]:
        raise InvalidModelError(f"axis {axis} is empty.")
    return Spec((*input.shape[:axis], *input.shape[axis + 1 :]), INT32)


@core_op(_infer_argmax_spec)
def argmax(input: np.ndarray, *, axis: int, nan_mode: NanMode = "propagate") -> np.ndarray:
    """Return the index of the first maximum along `axis`. A propagated NaN is the maximum."""
    x = to_compute_dtype(input)
    if _should_ignore_nan(input, nan_mode):
        x = x == _reduce_axis(np.fmax, x, axis, np.nan)
    return np.asarray(x.argmax(axis), INT32)


def _infer_cumsum_spec(input: Operand, *, axis: int) -> Spec:
    check_dtype(input.dtype, NUMBERS)
    check_axis(input, axis)
    return Spec(input.shape, input.dtype)


@core_op(_infer_cumsum_spec)
def cumsum(input: np.ndarray, *, axis: int) -> np.ndarray:
    """Return the inclusive prefix sum along `axis`."""
    x = to_compute_dtype(input)
    return x.cumsum(axis, x.dtype).astype(input.dtype, copy=False)


def _infer_argsort_spec(input: Operand, *, axis: int, descending: bool, count: int | None) -> Spec:
    check_dtype(input.dtype, ELEMENTS)
    check_axis(input, axis)
    size = input.shape[axis]
    require(count is None or 0 <= count <= size, f"count={count} is not within 0 to {size}.")
    return Spec(replace_dim(input.shape, axis, size if count is None else count), INT32)


def _to_sort_ranks(x: np.ndarray) -> np.ndarray:
    """Map `x` to integers in the int32 range, preserving order."""
    if x.dtype == FLOAT32:
        bits = x.view(INT32)
        magnitudes, signs = bits & 0x7FFFFFFF, bits >> 31
        return np.where(np.isnan(x), 0x7FFFFFFF, (magnitudes ^ signs) - signs)
    return x if np.can_cast(x.dtype, INT32) else np.unique(x, return_inverse=True)[1]


@core_op(_infer_argsort_spec)
def argsort(
    input: np.ndarray, *, axis: int, descending: bool = False, count: OptionalInt = None
) -> np.ndarray:
    """Return the first `count` indices of a stable sort along `axis`. NaN is the maximum."""
    # The index in its low 32 bits makes each key unique, so the faster unstable sorts suffice.
    ranks = _to_sort_ranks(to_compute_dtype(input)).reshape(input.shape).swapaxes(axis, -1)
    keys: np.ndarray = ranks.astype(INT64, order="C")
    if descending:
        np.invert(keys, out=keys)
    keys <<= 32
    keys |= np.arange(keys.shape[-1])
    if count is not None and count < keys.shape[-1]:
        keys.partition(count)
    return np.sort(keys[..., :count]).astype(INT32).swapaxes(axis, -1)
