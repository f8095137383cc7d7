"""Reductions, argmax, top-k and cumulative sums."""

import math
from collections.abc import Callable

import numpy as np

from workbench.core import compose, ops
from workbench.core.dtypes import FLOATS, INT32, INT64
from workbench.core.fixed_point import MAX_SHIFT, quantize_multiplier
from workbench.core.graph import Operand
from workbench.core.op_definition import require
from workbench.formats.tflite.lowerings.operands import (
    get_dequantized_input,
    get_int,
    get_int_list,
    get_output_tensor,
    get_qparams,
    is_exact,
    quantize_output,
    requantize,
    rescale,
    subtract_zero_point,
)
from workbench.formats.tflite.lowerings.registry import lowers
from workbench.lowering.context import LoweringContext

_REDUCERS: dict[str, Callable[..., Operand]] = {
    "REDUCE_MAX": ops.reduce_max,
    "REDUCE_MIN": ops.reduce_min,
    "REDUCE_PROD": ops.reduce_product,
    "REDUCE_ANY": ops.reduce_any,
    "REDUCE_ALL": ops.reduce_all,
}


def _get_reduction_axes(ctx: LoweringContext) -> set[int]:
    rank = ctx.input(0).ndim
    return {compose.normalize_axis(axis, rank) for axis in get_int_list(ctx, 1)} if rank else set()


@lowers("MEAN", "SUM")
def lower_mean_or_sum(ctx: LoweringContext) -> Operand:
    axes, keep_dims = _get_reduction_axes(ctx), ctx.get_attribute("keep_dims", False)
    count = math.prod(ctx.input(0).shape[axis] for axis in axes) if ctx.op.type == "MEAN" else 1
    if not is_exact(ctx):
        x = get_dequantized_input(ctx, 0)
        if count == 1:
            return quantize_output(ctx, compose.reduce_axes(ops.reduce_sum, x, axes, keep_dims))
        if x.dtype in FLOATS:
            return quantize_output(ctx, compose.mean(x, axes, keep_dims))
        total = compose.reduce_axes(ops.reduce_sum, compose.cast(x, INT64), axes, keep_dims)
        return compose.cast(ops.intdiv(total, max(count, 1)), x.dtype)

    (scale, zero_point), output_tensor = get_qparams(get_output_tensor(ctx)), get_output_tensor(ctx)
    multiplier, shift = quantize_multiplier(get_qparams(ctx.get_tensor(0))[0] / scale)
    count = max(count, 1)
    extra_shift = min(count.bit_length() - 1, MAX_SHIFT - shift)
    return ops.rescale(
        compose.reduce_axes(ops.reduce_sum, subtract_zero_point(ctx, 0), axes, keep_dims),
        multiplier=(multiplier << extra_shift) // count,
        shift=shift + extra_shift,
        dtype=output_tensor.dtype,
        output_zp=zero_point,
        rounding=ctx.rounding,
    )


@lowers(*_REDUCERS)
def lower_reduction(ctx: LoweringContext) -> Operand:
    is_min_or_max = ctx.op.type in ("REDUCE_MAX", "REDUCE_MIN")
    keeps_quantization = (
        is_min_or_max and ctx.get_tensor(0).quantization == get_output_tensor(ctx).quantization
    )
    x = ctx.input(0) if keeps_quantization else get_dequantized_input(ctx, 0)
    keep_dims = ctx.get_attribute("keep_dims", False)
    return quantize_output(
        ctx, compose.reduce_axes(_REDUCERS[ctx.op.type], x, _get_reduction_axes(ctx), keep_dims)
    )


@lowers("ARG_MAX", "ARG_MIN")
def lower_arg_max_or_min(ctx: LoweringContext) -> Operand:
    ctx.get_attribute("output_type", None)  # redundant with the output's dtype
    x, dtype = ctx.input(0), get_output_tensor(ctx).dtype
    require(dtype in (INT32, INT64), f"the output must be int32 or int64, got {dtype.name}.")
    axis = compose.normalize_axis(get_int(ctx, 1), x.ndim)
    x = ops.cast(x, dtype=np.uint8) if x.dtype == bool else x
    indices = ops.argmax(x, axis=axis) if ctx.op.type == "ARG_MAX" else compose.argmin(x, axis)
    return compose.cast(indices, dtype)


@lowers("TOPK_V2")
def lower_topk_v2(ctx: LoweringContext) -> list[Operand]:
    values, indices = compose.top_k(ctx.input(0), get_int(ctx, 1))
    return [values, compose.cast(indices, ctx.op.outputs[-1].dtype)]


@lowers("CUMSUM")
def lower_cumsum(ctx: LoweringContext) -> Operand:
    scan_arguments = (
        get_int(ctx, 1),
        ctx.get_attribute("exclusive", False),
        ctx.get_attribute("reverse", False),
    )
    if not is_exact(ctx):
        return quantize_output(ctx, compose.cumsum(get_dequantized_input(ctx, 0), *scan_arguments))
    scale, zero_point = get_qparams(ctx.get_tensor(0))
    terms = rescale(ctx.input(0), 2**19, rounding=ctx.rounding, input_zp=zero_point)
    sums = compose.cumsum(terms, *scan_arguments)
    # tflite-micro initializes the sum to -zero_point, so its result is off by that many LSBs.
    factor = scale / get_qparams(get_output_tensor(ctx))[0] / 2**19
    return requantize(ctx, sums, factor, input_zp=zero_point << 19)
