"""Ops that create, reshape, concatenate, slice and pad tensors."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.core import compose, ops
from workbench.core.dtypes import BOOL, FLOAT64, FLOATS, INT64
from workbench.core.graph import Operand
from workbench.core.op_definition import check_size, require
from workbench.core.shape_checks import check_at_least
from workbench.errors import InvalidModelError, UnsupportedError
from workbench.formats.onnx.format_data import get_op_data
from workbench.formats.onnx.lowerings import layout
from workbench.formats.onnx.lowerings.operands import (
    get_constant_list,
    get_enum_attribute,
    get_lazy_operands,
    get_operand,
    get_opset,
    get_scalar,
    get_supported_type,
    normalize_axes,
)
from workbench.formats.onnx.lowerings.registry import lowers
from workbench.graph import Shape
from workbench.lowering.context import LoweringContext
from workbench.lowering.lowerer import LazyOperand
from workbench.utils.int_math import ceil_div


@lowers("Identity")
def lower_identity(ctx: LoweringContext) -> LazyOperand:
    return ctx.get_lazy_operand(0)


@lowers("Dropout")
def lower_dropout(ctx: LoweringContext) -> list[LazyOperand]:
    ctx.unread_attributes -= {"seed", "ratio"}  # they matter only in training
    if get_scalar(ctx, 2, False) and get_scalar(ctx, 1, 0.5):
        raise UnsupportedError("training mode is not supported. Export the model for inference.")
    x = ctx.get_lazy_operand(0)
    # Before opset 12 the mask is unspecified outside training; onnxruntime leaves it empty.
    return [
        x,
        _make_splat(
            x.shape, np.array(get_opset(ctx) >= 12, BOOL if get_opset(ctx) >= 10 else x.dtype)
        ),
    ]


def _make_splat(shape: Shape, value: np.ndarray) -> np.ndarray:
    """Return `value` broadcast to `lower_shape`, without allocating the elements."""
    check_at_least(0, shape=shape)
    check_size(shape, value.dtype, "the result")
    return np.broadcast_to(value.reshape(()), shape)


@lowers("ConstantOfShape")
def lower_constant_of_shape(ctx: LoweringContext) -> LazyOperand:
    value = ctx.get_attribute("value", np.zeros((), np.float32))
    return _make_splat(tuple(get_constant_list(ctx, 0)), value.astype(ctx.op.outputs[0].dtype))


@lowers("Shape")
def lower_shape(ctx: LoweringContext) -> LazyOperand:
    return np.array(
        ctx.get_lazy_operand(0).shape[
            ctx.get_attribute("start", 0) : ctx.get_attribute("end", None)
        ],
        INT64,
    )


@lowers("Size")
def lower_size(ctx: LoweringContext) -> LazyOperand:
    return np.array(math.prod(ctx.get_lazy_operand(0).shape), INT64)


@lowers("Range")
def lower_range(ctx: LoweringContext) -> LazyOperand:
    get_enum_attribute(ctx, "stash_type", 1)
    dtype = ctx.get_lazy_operand(0).dtype
    start, limit, delta = (get_scalar(ctx, position) for position in range(3))
    require(delta, "delta must not be 0.")
    span = limit - start
    count = math.ceil(span / delta) if dtype in FLOATS else ceil_div(span, delta)
    check_size((max(count, 0),), INT64, "the result")
    return (start + np.arange(count, dtype=FLOAT64 if dtype in FLOATS else INT64) * delta).astype(
        dtype
    )


@lowers("EyeLike")
def lower_eye_like(ctx: LoweringContext) -> LazyOperand:
    x, element = ctx.get_lazy_operand(0), ctx.get_attribute("dtype", 0)
    rows, columns = x.shape
    return np.eye(
        rows,
        columns,
        ctx.get_attribute("k", 0),
        get_supported_type(element)[0] if element else x.dtype,
    )


@lowers("Reshape")
def lower_reshape(ctx: LoweringContext) -> LazyOperand:
    x, sizes = ctx.get_lazy_operand(0), get_constant_list(ctx, 1, "shape")
    if not ctx.get_attribute("allowzero", 0):
        if 0 in sizes[len(x.shape) :]:
            raise InvalidModelError(
                f"shape {sizes} has a 0 beyond the input's {len(x.shape)} axes."
            )
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    if sizes.count(-1) == 1 and (known_size := -math.prod(sizes)) > 0:
        sizes[sizes.index(-1)] = math.prod(x.shape) // known_size
    check_at_least(0, shape=tuple(sizes))
    return layout.reshape(x, tuple(sizes))


def flatten_to_matrix(x: LazyOperand, axis: int) -> LazyOperand:
    if abs(axis) > len(x.shape):
        raise InvalidModelError(f"axis {axis} is out of range for an input of rank {len(x.shape)}.")
    return layout.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@lowers("Flatten")
def lower_flatten(ctx: LoweringContext) -> LazyOperand:
    return flatten_to_matrix(ctx.get_lazy_operand(0), ctx.get_attribute("axis", 1))


@lowers("Squeeze")
def lower_squeeze(ctx: LoweringContext) -> LazyOperand:
    x = ctx.get_lazy_operand(0)
    axes = normalize_axes(get_constant_list(ctx, 1, "axes"), len(x.shape))
    if any(x.shape[axis] != 1 for axis in axes):
        raise InvalidModelError(f"axes {axes} must all have size 1, got input shape {x.shape}.")
    if not (ctx.has_input(1) or axes):
        axes = [axis for axis, size in enumerate(x.shape) if size == 1]
    return layout.reshape(x, tuple(n for axis, n in enumerate(x.shape) if axis not in axes))


@lowers("Unsqueeze")
def lower_unsqueeze(ctx: LoweringContext) -> LazyOperand:
    x, axes = ctx.get_lazy_operand(0), get_constant_list(ctx, 1, "axes")
    sizes = list(x.shape)
    for axis in sorted(normalize_axes(axes, len(sizes) + len(axes))):
        sizes.insert(axis, 1)
    return layout.reshape(x, tuple(sizes))


@lowers("Transpose")
def lower_transpose(ctx: LoweringContext) -> LazyOperand:
    x = ctx.get_lazy_operand(0)
    return layout.permute(x, ctx.get_attribute("perm", range(len(x.shape))[::-1]))


def concatenate(operands: list[LazyOperand], axis: int) -> LazyOperand:
    if len(ranks := {len(operand.shape) for operand in operands}) != 1:
        raise InvalidModelError(f"the inputs must have the same rank, got ranks {sorted(ranks)}.")
    perms = layout.choose_layout(operands)
    stored_operands = [layout.to_layout(operand, perms) for operand in operands]
    axis = perms[compose.normalize_axis(axis, len(perms))]
    return layout.permute(compose.concatenate(stored_operands, axis), perms)


@lowers("Concat")
def lower_concat(ctx: LoweringContext) -> LazyOperand:
    return concatenate(get_lazy_operands(ctx), ctx.get_attribute("axis"))


@lowers("Split")
def lower_split(ctx: LoweringContext) -> list[LazyOperand]:
    source, stored_axes = layout.get_storage(ctx.get_lazy_operand(0))
    axis = stored_axes[compose.normalize_axis(ctx.get_attribute("axis", 0), source.ndim)]
    count, total = get_op_data(ctx.op).output_count, source.shape[axis]
    if (num_outputs := ctx.get_attribute("num_outputs", count)) != count:
        raise InvalidModelError(f"num_outputs must equal the {count} outputs, got {num_outputs}.")
    chunk_size = ceil_div(total, count)
    sizes = get_constant_list(ctx, 1, "split") or [
        max(min(chunk_size, total - chunk_size * i), 0) for i in range(count)
    ]
    if len(sizes) != count:
        raise InvalidModelError(f"split has {len(sizes)} sizes for {count} outputs.")
    return [layout.permute(part, stored_axes) for part in compose.split(source, sizes, axis)]


@lowers("Slice")
def lower_slice(ctx: LoweringContext) -> LazyOperand:
    source, stored_axes = layout.get_storage(ctx.get_lazy_operand(0))
    starts, ends = get_constant_list(ctx, 1, "starts"), get_constant_list(ctx, 2, "ends")
    axes = normalize_axes(get_constant_list(ctx, 3, "axes") or range(len(starts)), source.ndim)
    steps = get_constant_list(ctx, 4) or [1] * len(starts)
    slices = {
        # With a negative step and a start before index 0, ONNX takes one element and Python none.
        stored_axes[axis]: slice(max(start, -source.shape[stored_axes[axis]]), end, step)
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True)
    }
    return layout.permute(compose.slice_axes(source, slices), stored_axes)


@lowers("Expand")
def lower_expand(ctx: LoweringContext) -> LazyOperand:
    x = get_operand(ctx)
    sizes = np.broadcast_shapes(x.shape, tuple(get_constant_list(ctx, 1)))
    if isinstance(x, np.ndarray) and x.size == 1:
        return _make_splat(sizes, x)
    return compose.broadcast_to(x, sizes)


@lowers("Tile")
def lower_tile(ctx: LoweringContext) -> LazyOperand:
    return ops.tile(get_operand(ctx), multiples=get_constant_list(ctx, 1))


@lowers("Pad")
def lower_pad(
    ctx: LoweringContext, quantize: Callable[[Any], Any] = lambda value: value
) -> LazyOperand:
    x, stored_axes = layout.get_storage(ctx.get_lazy_operand(0))
    amounts = get_constant_list(ctx, 1, "pads")
    axes = normalize_axes(get_constant_list(ctx, 3) if ctx.has_input(3) else range(x.ndim), x.ndim)
    if len(amounts) != 2 * len(axes):
        raise InvalidModelError(f"pads has {len(amounts)} entries for {len(axes)} axes.")
    mode = get_enum_attribute(ctx, "mode", "constant", "reflect", "edge", "wrap")
    value = (
        get_scalar(ctx, 2)
        if ctx.has_input(2) and ctx.get_lazy_operand(2).shape != (0,)
        else ctx.get_attribute("value", 0)
    )
    padding, crops = [(0, 0)] * x.ndim, {}
    for axis, before, after in zip(axes, amounts, amounts[len(axes) :], strict=False):
        padding[stored_axes[axis]] = (max(before, 0), max(after, 0))
        crops[stored_axes[axis]] = slice(max(-before, 0), after if after < 0 else None)
    if mode != "constant":
        x = compose.mirror_pad(compose.slice_axes(x, crops), padding, mode)
    else:
        x = compose.slice_axes(
            ops.pad(x, padding=padding, value=quantize(value)) if np.any(padding) else x, crops
        )
    return layout.permute(x, stored_axes)


@lowers("DepthToSpace")
def lower_depth_to_space(ctx: LoweringContext) -> LazyOperand:
    x, block = layout.to_channels_last(ctx.get_lazy_operand(0)), ctx.get_attribute("blocksize")
    if get_enum_attribute(ctx, "mode", "DCR", "CRD") == "CRD":
        x = _transpose_channels(x, (-1, block * block))
    return layout.to_channels_first(compose.depth_to_space(x, block))


@lowers("SpaceToDepth")
def lower_space_to_depth(ctx: LoweringContext) -> LazyOperand:
    block = ctx.get_attribute("blocksize")
    x = compose.space_to_depth(layout.to_channels_last(ctx.get_lazy_operand(0)), block)
    is_by_channel = get_enum_attribute(ctx, "mode", "DCR", "CRD") == "CRD"
    return layout.to_channels_first(
        _transpose_channels(x, (block * block, -1)) if is_by_channel else x
    )


def _transpose_channels(x: Operand, channels: tuple[int, int]) -> Operand:
    """Transpose the channel axis, viewed as a matrix of shape `channels`."""
    matrices = compose.reshape(x, (math.prod(x.shape[:-1]), *channels))
    return compose.reshape(compose.transpose(matrices, (0, 2, 1)), x.shape)


@lowers("Trilu")
def lower_trilu(ctx: LoweringContext) -> LazyOperand:
    x = get_operand(ctx)
    rows, columns = x.shape[-2:]
    check_size((rows, columns), INT64, "the mask")
    above = compose.expand_to_rank(np.arange(columns) - np.arange(rows)[:, None], x.ndim)
    k = compose.reshape(get_operand(ctx, 1), ()) if ctx.has_input(1) else 0
    mask = (
        ops.greater_equal(above, k)
        if ctx.get_attribute("upper", 1)
        else ops.greater_equal(k, above)
    )
    return ops.select(mask, x, np.zeros((), x.dtype))
