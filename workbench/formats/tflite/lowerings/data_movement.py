"""Data movement ops: reshape, concatenate, split, pad, slice and the like."""

import math

import numpy as np

from workbench.core import compose, ops
from workbench.core.dtypes import FLOAT32, INT8, UINT8
from workbench.core.graph import Operand
from workbench.core.op_definition import require
from workbench.core.shape_checks import check_at_least
from workbench.formats.tflite.lowerings.operands import (
    activate_and_quantize,
    get_dequantized_input,
    get_int,
    get_int_list,
    get_output_tensor,
    get_qparams,
    get_zero_value,
    is_quantized,
    quantize,
)
from workbench.formats.tflite.lowerings.registry import lowers
from workbench.lowering.context import LoweringContext


@lowers("RESHAPE")
def lower_reshape(ctx: LoweringContext) -> Operand:
    x, shape = ctx.input(0), ctx.get_attribute("new_shape", None)
    if ctx.has_input(1) and ctx.input(1).ndim == 1:
        shape = get_int_list(ctx, 1)
    elif shape is None or (tuple(shape) == (0,) and x.size):  # old files write a scalar as [0]
        shape = get_output_tensor(ctx).shape
    return compose.reshape(x, shape)


@lowers("SQUEEZE")
def lower_squeeze(ctx: LoweringContext) -> Operand:
    x = ctx.input(0)
    axes = {compose.normalize_axis(axis, x.ndim) for axis in ctx.get_attribute("squeeze_dims", ())}
    require(
        all(x.shape[axis] == 1 for axis in axes),
        f"only an axis of size 1 can be squeezed, got axes {sorted(axes)} of shape {x.shape}.",
    )
    axes = axes or {axis for axis, size in enumerate(x.shape) if size == 1}
    return compose.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


@lowers("EXPAND_DIMS")
def lower_expand_dims(ctx: LoweringContext) -> Operand:
    return compose.stack([ctx.input(0)], get_int(ctx, 1))


@lowers("TRANSPOSE")
def lower_transpose(ctx: LoweringContext) -> Operand:
    return compose.transpose(ctx.input(0), get_int_list(ctx, 1))


@lowers("CONCATENATION")
def lower_concatenation(ctx: LoweringContext) -> Operand:
    parts = [_requantize_concat_input(ctx, index) for index in range(len(ctx.op.inputs))]
    axis = ctx.get_attribute("axis", 0)
    if not parts[0].ndim:
        return activate_and_quantize(ctx, compose.stack(parts, 0))
    return activate_and_quantize(
        ctx, compose.concatenate(parts, axis) if len(parts) > 1 else parts[0]
    )


def _requantize_concat_input(ctx: LoweringContext, index: int) -> Operand:
    x, input_tensor, output_tensor = ctx.input(index), ctx.get_tensor(index), get_output_tensor(ctx)
    if (
        not (is_quantized(input_tensor) and is_quantized(output_tensor))
        or input_tensor.quantization == output_tensor.quantization
    ):
        return x
    if not ctx.exact or x.dtype == INT8:  # no runtime accepts int8 inputs with different scales
        return quantize(get_dequantized_input(ctx, index), output_tensor)
    if x.dtype != UINT8:  # the int16 kernels copy quantized values and ignore their scales
        return x
    (scale, zero_point), (output_scale, output_zero_point) = (
        get_qparams(input_tensor),
        get_qparams(output_tensor),
    )
    scale_ratio = np.float32(scale) * np.float32(1 / output_scale)
    scaled_values = (
        np.arange(256, dtype=FLOAT32) * scale_ratio - np.float32(zero_point) * scale_ratio
    )
    table = ops.quantize(
        scaled_values, scale=1, zero_point=output_zero_point, dtype=UINT8, rounding="half_away"
    )
    return ops.table(x, table)


@lowers("PACK")
def lower_pack(ctx: LoweringContext) -> Operand:
    parts, count = ctx.inputs(), ctx.get_attribute("values_count")
    require(count == len(parts), f"values_count={count}, but there are {len(parts)} inputs.")
    return compose.stack(parts, ctx.get_attribute("axis", 0))


@lowers("UNPACK")
def lower_unpack(ctx: LoweringContext) -> list[Operand]:
    x = ctx.input(0)
    axis = compose.normalize_axis(ctx.get_attribute("axis", 0), x.ndim)
    count, output_count = ctx.get_attribute("num"), len(ctx.op.outputs)
    require(
        count == x.shape[axis] == output_count,
        f"num={count}, but shape[{axis}]={x.shape[axis]} and there are {output_count} outputs.",
    )
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    return [compose.reshape(part, shape) for part in compose.split(x, [1] * count, axis)]


@lowers("SPLIT")
def lower_split(ctx: LoweringContext) -> list[Operand]:
    x, count = ctx.input(1), ctx.get_attribute("num_splits")
    require(
        count == len(ctx.op.outputs) > 0,
        f"num_splits={count} must be positive and equal the output count, {len(ctx.op.outputs)}.",
    )
    axis = compose.normalize_axis(get_int(ctx, 0), x.ndim)
    return compose.split(x, [x.shape[axis] // count] * count, axis)


@lowers("SPLIT_V")
def lower_split_v(ctx: LoweringContext) -> list[Operand]:
    x, sizes = ctx.input(0), get_int_list(ctx, 1)
    count = ctx.get_attribute("num_splits")
    require(count == len(sizes), f"num_splits={count}, but there are {len(sizes)} sizes.")
    axis = compose.normalize_axis(get_int(ctx, 2), x.ndim)
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.shape[axis] - sum(sizes) - 1
    return compose.split(x, sizes, axis)


def _get_padding_pairs(ctx: LoweringContext, index: int, count: int) -> list[tuple[int, int]]:
    amounts = get_int_list(ctx, index)
    require(
        len(amounts) == 2 * count,
        f"input {index} must hold {count} pairs, got {len(amounts)} values.",
    )
    check_at_least(0, padding=tuple(amounts))
    return list(zip(amounts[::2], amounts[1::2], strict=True))


@lowers("PAD", "PADV2")
def lower_pad(ctx: LoweringContext) -> Operand:
    x = ctx.input(0)
    padding = _get_padding_pairs(ctx, 1, x.ndim)
    if not ctx.has_input(2):
        return ops.pad(x, padding=padding, value=get_zero_value(get_output_tensor(ctx)))
    value = compose.reshape(ctx.input(2), ())
    if isinstance(value, np.ndarray):
        return ops.pad(x, padding=padding, value=value.item())
    is_interior = ops.pad(np.ones(x.shape, bool), padding=padding, value=False)
    return ops.select(is_interior, ops.pad(x, padding=padding), value)


@lowers("MIRROR_PAD")
def lower_mirror_pad(ctx: LoweringContext) -> Operand:
    x, mode = ctx.input(0), ctx.get_attribute("mode", "REFLECT")
    require(mode in ("REFLECT", "SYMMETRIC"), f"mode must be REFLECT or SYMMETRIC, got {mode}.")
    return compose.mirror_pad(x, _get_padding_pairs(ctx, 1, x.ndim), mode.lower())


@lowers("SLICE")
def lower_slice(ctx: LoweringContext) -> Operand:
    x, starts, sizes = ctx.input(0), get_int_list(ctx, 1), get_int_list(ctx, 2)
    require(
        len(starts) == len(sizes) == x.ndim,
        f"expected {x.ndim} starts and sizes, got {len(starts)} and {len(sizes)}.",
    )
    slices = {}
    for axis, (start, size, axis_size) in enumerate(zip(starts, sizes, x.shape, strict=True)):
        stop = axis_size if size == -1 else start + size
        require(
            0 <= start <= stop <= axis_size,
            f"the slice {start}:{stop} is outside axis {axis}, of size {axis_size}.",
        )
        slices[axis] = slice(start, stop)
    return compose.slice_axes(x, slices)


@lowers("STRIDED_SLICE")
def lower_strided_slice(ctx: LoweringContext) -> Operand:
    x = ctx.input(0)
    entries = list(zip(*(get_int_list(ctx, index) for index in (1, 2, 3)), strict=True))
    begin_mask, end_mask, ellipsis, new_axis, shrink_axis = (
        [bool(mask >> bit & 1) for bit in range(len(entries))]
        for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
        for mask in [ctx.get_attribute(f"{name}_mask", 0)]
    )
    stops_are_sizes = ctx.get_attribute("offset", False)
    ellipsis_rank = x.ndim - sum(not (a or b) for a, b in zip(ellipsis, new_axis, strict=True))
    require(
        ellipsis_rank >= 0 and sum(ellipsis) <= 1,
        f"the slice has more axes than the input's rank, {x.ndim}, or several ellipses.",
    )
    slices, shape, axis = {}, list[int](), 0
    for entry, (start, stop, step) in enumerate(entries):
        if ellipsis[entry]:
            shape += x.shape[axis : axis + ellipsis_rank]
            axis += ellipsis_rank
        elif new_axis[entry]:
            shape.append(1)
        else:
            require(step, f"strides[{entry}] is zero.")
            indices = range(x.shape[axis])
            begin = None if begin_mask[entry] else start
            if shrink_axis[entry]:
                index = indices[(0 if step > 0 else -1) if begin is None else begin]
                slices[axis] = slice(index, index + 1)
            else:
                stop += indices[begin::step].start if stops_are_sizes else 0
                slices[axis] = slice(begin, None if end_mask[entry] else stop, step)
                shape.append(len(indices[slices[axis]]))
            axis += 1
    return compose.reshape(compose.slice_axes(x, slices), [*shape, *x.shape[axis:]])


@lowers("REVERSE_V2")
def lower_reverse_v2(ctx: LoweringContext) -> Operand:
    x = ctx.input(0)
    for axis in get_int_list(ctx, 1):
        x = ops.reverse(x, axis=axis)
    return x


@lowers("TILE")
def lower_tile(ctx: LoweringContext) -> Operand:
    return ops.tile(ctx.input(0), multiples=get_int_list(ctx, 1))


@lowers("BROADCAST_TO")
def lower_broadcast_to(ctx: LoweringContext) -> Operand:
    return compose.broadcast_to(ctx.input(0), get_int_list(ctx, 1))


@lowers("SPACE_TO_DEPTH")
def lower_space_to_depth(ctx: LoweringContext) -> Operand:
    return compose.space_to_depth(ctx.input(0), ctx.get_attribute("block_size"))


@lowers("DEPTH_TO_SPACE")
def lower_depth_to_space(ctx: LoweringContext) -> Operand:
    return compose.depth_to_space(ctx.input(0), ctx.get_attribute("block_size"))


def _get_block_shape(ctx: LoweringContext) -> list[int]:
    block_shape = get_int_list(ctx, 1)
    check_at_least(1, block_shape=tuple(block_shape))
    require(
        ctx.input(0).ndim == len(block_shape) + 2,
        f"the input must have rank {len(block_shape) + 2}, got {ctx.input(0).ndim}.",
    )
    return block_shape


@lowers("SPACE_TO_BATCH_ND")
def lower_space_to_batch_nd(ctx: LoweringContext) -> Operand:
    block_shape = _get_block_shape(ctx)
    padding = [(0, 0), *_get_padding_pairs(ctx, 2, len(block_shape)), (0, 0)]
    x = ops.pad(ctx.input(0), padding=padding, value=get_zero_value(get_output_tensor(ctx)))
    batch, *spatial_sizes, channels = x.shape
    sizes = [size // block for size, block in zip(spatial_sizes, block_shape, strict=True)]
    x = compose.reshape(x, [batch, *np.column_stack([sizes, block_shape]).flat, channels])
    last_axis = x.ndim - 1
    x = compose.transpose(x, [*range(2, last_axis, 2), 0, *range(1, last_axis, 2), last_axis])
    return compose.reshape(x, [batch * math.prod(block_shape), *sizes, channels])


@lowers("BATCH_TO_SPACE_ND")
def lower_batch_to_space_nd(ctx: LoweringContext) -> Operand:
    block_shape, x = _get_block_shape(ctx), ctx.input(0)
    count, (batches, *spatial_sizes, channels) = len(block_shape), x.shape
    batch = batches // math.prod(block_shape)
    x = compose.reshape(x, [*block_shape, batch, *spatial_sizes, channels])
    pairs = [axis for block in range(count) for axis in (count + 1 + block, block)]
    x = compose.transpose(x, [count, *pairs, x.ndim - 1])
    x = compose.reshape(x, [batch, *np.multiply(spatial_sizes, block_shape), channels])
    crops = enumerate(_get_padding_pairs(ctx, 2, count), 1)
    return compose.slice_axes(
        x, {axis: slice(before, -after or None) for axis, (before, after) in crops}
    )
