"""Pooling ops, on channels-last inputs."""

from typing import Literal

import numpy as np

from workbench.core import window
from workbench.core.attributes import NanMode, Pair, Quad
from workbench.core.dtypes import (
    FLOATS,
    INT64,
    INTEGERS,
    NUMBERS,
    get_dtype_range,
    to_compute_dtype,
)
from workbench.core.fixed_point import apply_scale, compute_reciprocal_scale
from workbench.core.graph import Operand, Spec
from workbench.core.op_definition import core_op
from workbench.core.shape_checks import check_at_least, check_dtype, check_rank, check_zero_point
from workbench.errors import InvalidModelError
from workbench.graph import Shape

AVERAGEABLE_DTYPES = FLOATS | {dtype for dtype in INTEGERS if dtype.itemsize <= 2}


def _infer_pool_spec(
    input: Operand, *, kernel: Shape, stride: Shape, pad: Shape, **_: object
) -> Spec:
    check_rank(input, 4)
    check_dtype(input.dtype, NUMBERS)
    sizes = window.compute_output_sizes(input.shape, kernel, stride, (1, 1), pad)
    # These two checks ensure that every window contains an input element.
    check_at_least(1, input=input.shape[1:3])
    if max(pad[:2]) >= kernel[0] or max(pad[2:]) >= kernel[1]:
        raise InvalidModelError(f"pad={pad} must be smaller than kernel={kernel}.")
    return Spec((input.shape[0], *sizes, input.shape[3]), input.dtype)


def _infer_avg_pool_spec(
    input: Operand, *, input_zp: int, output_zp: int, rounding: str, **geometry: Shape
) -> Spec:
    check_dtype(input.dtype, AVERAGEABLE_DTYPES)
    check_zero_point(input_zp, input.dtype, "input_zp")
    check_zero_point(output_zp, input.dtype, "output_zp")
    return _infer_pool_spec(input, **geometry)


def _reduce_windows(
    combine: np.ufunc, array: np.ndarray, kernel: Shape, stride: Shape, pad: Shape, fill: float
) -> np.ndarray:
    """Reduce each window with `combine`, separably: along the height, then along the width."""
    rows = window.make_window_view(array, (kernel[0], 1), (stride[0], 1), (1, 1), pad, fill)
    array = combine.reduce(rows[:, :, :, :, 0], axis=3)
    columns = window.make_window_view(array, (1, kernel[1]), (1, stride[1]), (1, 1), ())
    return np.asarray(combine.reduce(columns[:, :, :, 0], axis=3))


@core_op(_infer_avg_pool_spec)
def avg_pool2d(
    input: np.ndarray,
    *,
    kernel: Pair,
    stride: Pair = (1, 1),
    pad: Quad = (0, 0, 0, 0),
    input_zp: int = 0,
    output_zp: int = 0,
    rounding: Literal["reciprocal", "half_away"] = "reciprocal",
) -> np.ndarray:
    """Return the mean of each window. Padding is not counted.

    Args:
        input: [N,H,W,C].
        kernel: (height, width).
        stride: (height, width).
        pad: (top, bottom, left, right).
        input_zp: Zero point to subtract from an integer `input`.
        output_zp: Zero point to add to an integer result.
        rounding: For integers, "reciprocal" multiplies by a fixed-point reciprocal, as in TOSA,
            and "half_away" divides, as in TFLite.

    Returns:
        [N,OH,OW,C], in the dtype of `input`.
    """
    count = _reduce_windows(
        np.add, np.ones((1, *input.shape[1:3], 1), INT64), kernel, stride, pad, 0
    )
    if input.dtype in FLOATS:
        sums = _reduce_windows(np.add, to_compute_dtype(input), kernel, stride, pad, 0)
        return (sums / count.astype(sums.dtype)).astype(input.dtype, copy=False)
    sums = _reduce_windows(np.add, input.astype(INT64) - input_zp, kernel, stride, pad, 0)
    if rounding == "reciprocal":
        means = apply_scale(sums, *compute_reciprocal_scale(count))
    else:
        means = np.sign(sums) * ((np.abs(sums) + count // 2) // count)
    return np.clip(means + output_zp, *get_dtype_range(input.dtype)).astype(input.dtype)


@core_op(_infer_pool_spec)
def max_pool2d(
    input: np.ndarray,
    *,
    kernel: Pair,
    stride: Pair = (1, 1),
    pad: Quad = (0, 0, 0, 0),
    nan_mode: NanMode = "propagate",
) -> np.ndarray:
    """Return the maximum of each window of [N,H,W,C]. `pad` is (top, bottom, left, right)."""
    ignores_nan = nan_mode == "ignore" and input.dtype in FLOATS
    combine: np.ufunc = np.fmax if ignores_nan else np.maximum
    fill = np.nan if ignores_nan else get_dtype_range(input.dtype)[0]
    maxima = _reduce_windows(combine, to_compute_dtype(input), kernel, stride, pad, fill)
    return maxima.astype(input.dtype, copy=False)
