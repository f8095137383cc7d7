"""The resize op, on channels-last inputs."""

from typing import Literal

import numpy as np

from workbench.core.accumulation import get_accumulator_dtype
from workbench.core.attributes import Pair, Quad
from workbench.core.dtypes import FLOATS, INT64, NUMBERS, to_compute_dtype
from workbench.core.graph import Operand, Spec
from workbench.core.op_definition import core_op
from workbench.core.pooling import AVERAGEABLE_DTYPES
from workbench.core.shape_checks import check_at_least, check_dtype, check_rank
from workbench.errors import InvalidModelError
from workbench.graph import Shape


def _compute_resized_size(
    size: int, numerator: int, denominator: int, offset: int, border: int
) -> int:
    return ((size - 1) * numerator - offset + border) // denominator + 1


def _infer_resize_spec(
    input: Operand, *, scale: Shape, offset: Shape, border: Shape, mode: str
) -> Spec:
    check_rank(input, 4)
    check_dtype(input.dtype, AVERAGEABLE_DTYPES if mode == "bilinear" else NUMBERS)
    check_at_least(1, scale=scale, input=input.shape[1:3])
    if max(map(abs, (*scale, *offset, *border))) >= 2**31:
        raise InvalidModelError(
            f"scale={scale}, offset={offset} and border={border} must be below 2**31."
        )
    sizes = tuple(
        map(
            _compute_resized_size,
            input.shape[1:3],
            scale[::2],
            scale[1::2],
            offset,
            border,
            strict=True,
        )
    )
    if min(sizes) < 0:
        raise InvalidModelError(f"offset={offset} and border={border} give a negative output size.")
    dtype = get_accumulator_dtype(input.dtype, input.dtype) if mode == "bilinear" else input.dtype
    return Spec((input.shape[0], *sizes, input.shape[3]), dtype)


def compute_resize_samples(
    size: int, numerator: int, denominator: int, offset: int, border: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the sample positions along one axis of `size` input elements.

    The three arrays have one entry per output position: the lower input index, the upper input
    index, and the weight of the upper one, in units of 1 / `numerator`.
    """
    count = _compute_resized_size(size, numerator, denominator, offset, border)
    lower, fraction = np.divmod(np.arange(count, dtype=INT64) * denominator + offset, numerator)
    return np.clip(lower, 0, size - 1), np.clip(lower + 1, 0, size - 1), fraction


@core_op(_infer_resize_spec)
def resize(
    input: np.ndarray,
    *,
    scale: Quad,
    offset: Pair = (0, 0),
    border: Pair = (0, 0),
    mode: Literal["nearest", "bilinear"],
) -> np.ndarray:
    """Resample the height and width of an input.

    Args:
        input: [N,H,W,C].
        scale: (y_n, y_d, x_n, x_d). Output row y samples input row `(y × y_d + offset[0]) / y_n`.
        offset: (y, x) position of the first sample, in units of 1 / y_n and 1 / x_n.
        border: (y, x) extent past the last input element, in the same units.
        mode: The interpolation method.

    Returns:
        [N,OH,OW,C]. Bilinear integers are scaled by `y_n × x_n`, in the accumulator dtype.
    """
    dtype = get_accumulator_dtype(input.dtype, input.dtype) if mode == "bilinear" else input.dtype
    result = to_compute_dtype(input.astype(dtype, copy=False))
    for axis in (2, 1):
        numerator, denominator = scale[2 * axis - 2 : 2 * axis]
        lower, upper, fraction = compute_resize_samples(
            input.shape[axis], numerator, denominator, offset[axis - 1], border[axis - 1]
        )
        if mode == "nearest":
            result = result.take(np.where(2 * fraction >= numerator, upper, lower), axis)
            continue
        weights = np.stack([numerator - fraction, fraction]) / (numerator if dtype in FLOATS else 1)
        lower_weight, upper_weight = weights.astype(result.dtype).reshape(
            2, len(fraction), *[1] * (3 - axis)
        )
        result = result.take(lower, axis) * lower_weight + result.take(upper, axis) * upper_weight
    return result.astype(dtype, copy=False)
