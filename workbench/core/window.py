"""Sliding-window geometry along one axis, and windows as strided array views."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from workbench.core.dtypes import FLOAT32
from workbench.core.op_definition import check_size, require
from workbench.core.shape_checks import check_at_least
from workbench.errors import InvalidModelError
from workbench.graph import Shape
from workbench.utils.int_math import ceil_div


def compute_kernel_extent(kernel: int, dilation: int = 1) -> int:
    """Return the number of input positions that one dilated window spans."""
    return (kernel - 1) * dilation + 1


def compute_input_extent(output_size: int, stride: int, kernel_extent: int) -> int:
    """Return the number of input positions, padding included, that `output_size` windows span."""
    return (output_size - 1) * stride + kernel_extent


def compute_output_size(
    size: int, kernel: int, stride: int, dilation: int = 1, pad: Sequence[int] = (0, 0)
) -> int:
    """Return the number of complete windows in `size` positions. `pad` is (before, after)."""
    return (size + sum(pad) - compute_kernel_extent(kernel, dilation)) // stride + 1


@lru_cache(1024)
def compute_same_padding(size: int, kernel: int, stride: int, dilation: int = 1) -> tuple[int, int]:
    """Return (before, after) for ceil(size / stride) windows. Of an odd total, more goes after."""
    check_at_least(1, kernel=(kernel,), stride=(stride,), dilation=(dilation,))
    kernel_extent = compute_kernel_extent(kernel, dilation)
    total = max(compute_input_extent(ceil_div(size, stride), stride, kernel_extent) - size, 0)
    return total // 2, total - total // 2


def compute_padding(
    scheme: str,
    sizes: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int] | None = None,
) -> tuple[int, ...]:
    """Return the `pad` attribute (top, bottom, left, right, ...) for "SAME" or "VALID"."""
    require(scheme in ("SAME", "VALID"), f"padding is {scheme}, not SAME or VALID.")
    if scheme == "VALID":
        return (0, 0) * len(sizes)
    axes = zip(sizes, kernel, stride, dilation or [1] * len(sizes), strict=True)
    return tuple(side for axis in axes for side in compute_same_padding(*axis))


class Stripe(NamedTuple):
    """Input rows `start` to `stop`, and the padding that they need on each side."""

    start: int
    stop: int
    before: int
    after: int


def compute_input_rows(
    start: int, stop: int, size: int, kernel: int, stride: int, dilation: int = 1, before: int = 0
) -> Stripe:
    """Return the rows of a padded input of `size` rows that output rows `start` to `stop` read."""
    first = start * stride - before
    end = (stop - 1) * stride - before + compute_kernel_extent(kernel, dilation)
    low, high = (min(max(row, 0), size) for row in (first, end))
    padded_before = min(max(-first, 0), end - first)
    return Stripe(low, high, padded_before, end - first - padded_before - (high - low))


def compute_phase_window(
    position: int, kernel: int, stride: int, out_pad_before: int
) -> tuple[range, int]:
    """Return the taps and the padding before the input, for one phase of a transposed convolution.

    The outputs at `position`, `position + stride` and so on are a convolution with a stride of 1
    and those taps of the kernel, in that order. There may be no taps, and negative padding crops.
    """
    last_input, first_tap = divmod(position - out_pad_before, stride)
    taps = range(first_tap, kernel, stride)[::-1]
    return taps, len(taps) - 1 - last_input


@lru_cache(1024)
def compute_output_sizes(
    shape: Shape, kernel: Shape, stride: Shape, dilation: Shape, pad: Shape
) -> Shape:
    """Validate a window over a channels-last `shape`, and return the spatial output sizes."""
    check_at_least(1, kernel=kernel, stride=stride, dilation=dilation)
    check_at_least(0, pad=pad)
    padded = [size + a + b for size, a, b in zip(shape[1:-1], pad[::2], pad[1::2], strict=True)]
    check_size((shape[0], *padded, shape[-1]), FLOAT32, "the padded input")
    if max(*stride, *dilation) >= 2**31:
        raise InvalidModelError(f"stride={stride} and dilation={dilation} must be below 2**31.")
    sizes = tuple(map(compute_output_size, padded, kernel, stride, dilation, strict=True))
    if min(sizes) < 0:
        raise InvalidModelError(f"kernel={kernel} is larger than the padded input {padded}.")
    return sizes


def make_window_view(
    array: np.ndarray, kernel: Shape, stride: Shape, dilation: Shape, pad: Shape, fill: Any = 0
) -> np.ndarray:
    """Return a view [N, *output positions, *kernel positions, C] of a channels-last array."""
    if any(pad):
        array = pad_array(array, [(0, 0), *zip(pad[::2], pad[1::2], strict=True), (0, 0)], fill)
    sizes = map(compute_output_size, array.shape[1:-1], kernel, stride, dilation, strict=True)
    batch, *spatial, channel = array.strides
    output_strides = [
        byte_stride * factor for byte_stride, factor in zip(spatial, stride, strict=True)
    ]
    kernel_strides = [
        byte_stride * factor for byte_stride, factor in zip(spatial, dilation, strict=True)
    ]
    shape = (array.shape[0], *sizes, *kernel, array.shape[-1])
    return as_strided(
        array, shape, (batch, *output_strides, *kernel_strides, channel), writeable=False
    )


def pad_array(array: np.ndarray, sides: Sequence[Sequence[int]], fill: Any = 0) -> np.ndarray:
    """Pad with a constant, as `np.pad` does, but with less overhead and for every dtype."""
    axes = list(zip(array.shape, sides, strict=True))
    result = np.full([before + size + after for size, (before, after) in axes], fill, array.dtype)
    result[tuple(slice(before, before + size) for size, (before, _) in axes)] = array
    return result
