"""Accumulation of products, which convolutions and matmul share.

Integer sums go through floating-point BLAS wherever no partial sum can outgrow the significand,
so they are exact in any order of summation.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.core.dtypes import (
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    INT64,
    INTEGERS,
    NUMBERS,
    get_dtype_range,
)
from workbench.core.graph import Node, Operand
from workbench.core.shape_checks import check_dtype, check_same_dtype, check_zero_point


def get_accumulator_dtype(first: np.dtype, second: np.dtype) -> np.dtype:
    """Return int32 for 8-bit factors, int64 for 16-bit integer factors, and otherwise `first`."""
    max_itemsize = max(first.itemsize, second.itemsize)
    if first in INTEGERS and max_itemsize <= 2:
        return INT32 if max_itemsize == 1 else INT64
    return first


def infer_accumulator_dtype(a: Operand, b: Operand, **zero_points: int) -> np.dtype:
    """Validate the factors' dtypes and `zero_points`, and return the accumulator dtype."""
    check_dtype(a.dtype, NUMBERS)
    if not all(x.dtype in INTEGERS and x.dtype.itemsize <= 2 for x in (a, b)):
        check_same_dtype(a, b)
    for operand, (name, zero_point) in zip((a, b), zero_points.items(), strict=True):
        check_zero_point(zero_point, operand.dtype, name)
    return get_accumulator_dtype(a.dtype, b.dtype)


def prepare_factors(
    a: np.ndarray, a_zp: int, b: np.ndarray, b_zp: int, term_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Subtract the zero points, in the fastest dtype that sums `term_count` products exactly."""
    if a.dtype in FLOATS:
        dtype = FLOAT64 if a.dtype == FLOAT64 else FLOAT32
    else:
        max_sum = term_count * _get_max_magnitude(a.dtype, a_zp) * _get_max_magnitude(b.dtype, b_zp)
        dtype = FLOAT32 if max_sum <= 2**24 else FLOAT64 if max_sum <= 2**53 else INT64
    return _subtract_zero_point(a, a_zp, dtype), _subtract_zero_point(b, b_zp, dtype)


def _get_max_magnitude(dtype: np.dtype, zero_point: int) -> int:
    return int(max(abs(bound - zero_point) for bound in get_dtype_range(dtype)))


def _subtract_zero_point(array: np.ndarray, zero_point: int, dtype: np.dtype) -> np.ndarray:
    converted = array.astype(dtype, copy=bool(zero_point))
    if zero_point:
        converted -= np.asarray(zero_point).astype(dtype)
    return converted


def finalize_sums(
    sums: np.ndarray, a: np.ndarray, b: np.ndarray, bias: np.ndarray | None
) -> np.ndarray:
    """Add `bias` to `sums`, and convert to the accumulator dtype of the factors `a` and `b`."""
    dtype = get_accumulator_dtype(a.dtype, b.dtype)
    if dtype in INTEGERS:
        # Convert through int64: integer casts wrap, but an out-of-range float cast is undefined.
        sums = (sums.astype(INT64) if sums.dtype == FLOAT64 else sums).astype(dtype, copy=False)
    if bias is not None:
        sums += bias.astype(sums.dtype, copy=False)
    return sums.astype(dtype, copy=False)


def make_mac_counter(operand_index: int, axes: slice) -> Callable[[Node], int]:
    """Return a MAC counter for an op that reduces over `axes` of one operand per output element."""

    def count_macs(node: Node) -> int:
        inputs: Any = node.inputs
        return int(node.output.size * math.prod(inputs[operand_index].shape[axes]))

    return count_macs
