"""Sliding-window geometry and pooling ops."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from workbench import limits
from workbench.core import compose, ops, window
from workbench.core.dtypes import INT64, get_dtype_range
from workbench.core.graph import Operand
from workbench.core.op_definition import check_size
from workbench.core.shape_checks import check_at_least
from workbench.errors import InvalidModelError, UnsupportedError
from workbench.formats.onnx.lowerings.layout import to_channels_first, to_channels_last
from workbench.formats.onnx.lowerings.operands import get_enum_attribute, with_wide_floats
from workbench.formats.onnx.lowerings.reductions import compute_norm
from workbench.formats.onnx.lowerings.registry import lowers
from workbench.graph import Shape
from workbench.lowering.context import LoweringContext
from workbench.lowering.lowerer import LazyOperand
from workbench.utils.int_math import ceil_div


class AxisWindow(NamedTuple):
    """A window along one spatial axis. `before` and `after` are its padding."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def extent(self) -> int:
        return window.compute_kernel_extent(self.kernel, self.dilation)


def get_per_axis_attribute(ctx: LoweringContext, name: str, count: int, default: int) -> list[int]:
    values = ctx.get_attribute(name, None) or [default] * count
    if len(values) != count:
        raise InvalidModelError(f"{name} must have {count} entries, got {len(values)}.")
    check_at_least(default, **{name: tuple(values)})
    return list(values)


def read_window(ctx: LoweringContext, kernel: Shape) -> tuple[list[AxisWindow], str]:
    """Return the window that the attributes specify, without automatic padding, and auto_pad."""
    count = len(kernel)
    check_at_least(1, kernel=kernel)
    if (kernel_shape := tuple(ctx.get_attribute("kernel_shape", kernel))) != kernel:
        raise InvalidModelError(f"kernel_shape must be the weight's {kernel}, got {kernel_shape}.")
    strides, dilations = (
        get_per_axis_attribute(ctx, name, count, 1) for name in ("strides", "dilations")
    )
    auto_pad = get_enum_attribute(ctx, "auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    pads = get_per_axis_attribute(ctx, "pads", 2 * count, 0)
    if auto_pad != "NOTSET" and any(pads):
        raise InvalidModelError(f"pads={pads} cannot be combined with auto_pad={auto_pad}.")
    axes = map(AxisWindow, kernel, strides, dilations, pads[:count], pads[count:], strict=True)
    return list(axes), auto_pad


def compute_window(ctx: LoweringContext, sizes: Shape, kernel: Shape) -> list[AxisWindow]:
    if not len(sizes) == len(kernel) > 0:
        raise InvalidModelError(
            "the input and kernel must have the same nonzero number of spatial axes, "
            f"got {len(sizes)} and {len(kernel)}."
        )
    axes, auto_pad = read_window(ctx, kernel)
    if not auto_pad.startswith("SAME"):
        return axes
    paddings = (
        window.compute_same_padding(size, *axis[:3]) for size, axis in zip(sizes, axes, strict=True)
    )
    order = 1 if auto_pad == "SAME_UPPER" else -1
    return [
        AxisWindow(*axis[:3], *pair[::order]) for axis, pair in zip(axes, paddings, strict=True)
    ]


def get_window_attributes(axes: Sequence[AxisWindow]) -> dict[str, list[int]]:
    """Return the `pad` and `stride` attributes of a core op."""
    return {
        "pad": [side for axis in axes for side in axis[3:]],
        "stride": [axis.stride for axis in axes],
    }


def to_2d(x: Operand) -> Operand:
    """Reshape channels-last data with one spatial axis to an image of height 1."""
    return compose.reshape(x, (x.shape[0], 1, *x.shape[1:])) if x.ndim == 3 else x


def restore_rank(x: Operand, rank: int) -> Operand:
    return compose.reshape(x, (x.shape[0], *x.shape[2:])) if x.ndim > rank else x


def to_2d_window(axes: Sequence[AxisWindow]) -> list[AxisWindow]:
    return [AxisWindow(), *axes] if len(axes) == 1 else list(axes)


def compute_pool_window(
    ctx: LoweringContext, sizes: Shape
) -> tuple[list[AxisWindow], list[AxisWindow]]:
    """Return the window with its declared padding, and with the padding that ceil_mode needs."""
    declared = compute_window(ctx, sizes, tuple(ctx.get_attribute("kernel_shape")))
    if not ctx.get_attribute("ceil_mode", 0):
        return declared, declared
    extended = []
    for size, axis in zip(sizes, declared, strict=True):
        last = ceil_div(size + axis.before + axis.after - axis.extent, axis.stride)
        last -= last * axis.stride >= size + axis.before  # no window starts in the end padding
        end_padding = (
            window.compute_input_extent(last + 1, axis.stride, axis.extent) - size - axis.before
        )
        extended.append(axis._replace(after=max(end_padding, 0)))
    return declared, extended


def _is_core_pool(axes: Sequence[AxisWindow]) -> bool:
    return len(axes) <= 2 and all(a.dilation == 1 and max(a[3:]) < a.kernel for a in axes)


def _apply_core_pool(
    pool: Callable[..., Operand], x: Operand, axes: Sequence[AxisWindow]
) -> Operand:
    pair = to_2d_window(axes)
    return restore_rank(
        pool(to_2d(x), kernel=[a.kernel for a in pair], **get_window_attributes(pair)), x.ndim
    )


def iterate_taps(x: Operand, axis_index: int, axis: AxisWindow, fill: float) -> Iterator[Operand]:
    """Yield, for each kernel tap, the slice of `x` that it reads along `axis_index`."""
    limits.check("ops", axis.kernel, "the kernel size")
    count = window.compute_output_size(x.shape[axis_index], *axis[:3], axis[3:])
    if count < 0:
        raise InvalidModelError(
            f"the kernel extent {axis.extent} exceeds the padded input size "
            f"{x.shape[axis_index] + axis.before + axis.after}."
        )
    x = ops.pad(
        x, padding=[axis[3:] if i == axis_index else (0, 0) for i in range(x.ndim)], value=fill
    )
    for start in range(0, axis.extent, axis.dilation):
        yield compose.slice_axes(
            x, {axis_index: slice(start, start + count * axis.stride, axis.stride)}
        )


def _pool_by_taps(
    combine: Callable[..., Operand], x: Operand, axes: Sequence[AxisWindow], fill: float = 0
) -> Operand:
    for axis_index, axis in enumerate(axes, 1):
        x = reduce(combine, iterate_taps(x, axis_index, axis, fill))
    return x


@lowers("MaxPool")
def lower_max_pool(ctx: LoweringContext) -> list[LazyOperand]:
    x = to_channels_last(ctx.get_lazy_operand(0))
    _, axes = compute_pool_window(ctx, x.shape[1:-1])
    is_column_major = get_enum_attribute(ctx, "storage_order", 0, 1)
    if len(ctx.op.outputs) > 1:
        return list(map(to_channels_first, _compute_max_with_indices(x, axes, is_column_major)))
    if _is_core_pool(axes):
        return [to_channels_first(_apply_core_pool(ops.max_pool2d, x, axes))]
    return [to_channels_first(_pool_by_taps(ops.maximum, x, axes, get_dtype_range(x.dtype)[0]))]


def _compute_max_with_indices(
    x: Operand, axes: Sequence[AxisWindow], is_column_major: bool
) -> list[Operand]:
    check_size(x.shape, INT64, "the index tensor")
    sizes = x.shape[1:-1]
    spatial_indices = np.arange(math.prod(sizes)).reshape(
        (*sizes, 1), order="F" if is_column_major else "C"
    )
    planes = np.arange(x.shape[0] * x.shape[-1]).reshape(-1, *[1] * len(sizes), x.shape[-1])
    indices: Operand = planes * spatial_indices.size + spatial_indices
    for axis_index, axis in reversed(list(enumerate(axes, 1))):
        tap_pairs = zip(
            iterate_taps(x, axis_index, axis, get_dtype_range(x.dtype)[0]),
            iterate_taps(indices, axis_index, axis, -1),
            strict=True,
        )
        x, indices = next(tap_pairs)
        for values, tap_indices in tap_pairs:
            is_new_maximum = ops.logical_or(ops.greater(values, x), ops.greater(0, indices))
            x, indices = ops.maximum(values, x), ops.select(is_new_maximum, tap_indices, indices)
    return [x, indices]


@lowers("AveragePool")
def lower_average_pool(ctx: LoweringContext) -> LazyOperand:
    return apply_average_pool(ctx, ctx.get_lazy_operand(0))


def apply_average_pool(ctx: LoweringContext, operand: LazyOperand) -> LazyOperand:
    x = to_channels_last(operand)
    declared, axes = compute_pool_window(ctx, x.shape[1:-1])
    counts_padding = ctx.get_attribute("count_include_pad", 0)
    overhangs = (a.after < b.after and a.dilation > 1 for a, b in zip(declared, axes, strict=True))
    if counts_padding and any(overhangs):
        raise UnsupportedError(
            "onnx and onnxruntime disagree on the count of a dilated window that ceil_mode lets "
            "overhang. Set count_include_pad to 0."
        )
    if counts_padding and any(a.before or a.after for a in declared):
        counted = [(a.before, min(a.after, b.after)) for a, b in zip(declared, axes, strict=True)]
        x = ops.pad(x, padding=[(0, 0), *counted, (0, 0)])
        axes = [
            AxisWindow(*a[:3], 0, a.after - after)
            for a, (_, after) in zip(axes, counted, strict=True)
        ]
    if _is_core_pool(axes):
        return to_channels_first(_apply_core_pool(ops.avg_pool2d, x, axes))

    def compute_mean(x: Operand) -> Operand:
        counts = _pool_by_taps(ops.add, np.ones((1, *x.shape[1:-1], 1), x.dtype), axes)
        return ops.div(_pool_by_taps(ops.add, x, axes), counts)

    return to_channels_first(with_wide_floats(compute_mean)(x))


@lowers("LpPool")
def lower_lp_pool(ctx: LoweringContext) -> LazyOperand:
    x = to_channels_last(ctx.get_lazy_operand(0))
    _, axes = compute_pool_window(ctx, x.shape[1:-1])
    pooled = with_wide_floats(compute_norm)(
        x, (), ctx.get_attribute("p", 2), lambda x, _: _pool_by_taps(ops.add, x, axes)
    )
    return to_channels_first(pooled)
