"""Convolutions and matrix products, for both float and integer operands."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from workbench.core import compose, ops
from workbench.core.dtypes import FLOAT64, FLOATS
from workbench.core.graph import Operand, Value
from workbench.core.op_definition import require
from workbench.core.window import compute_input_extent
from workbench.errors import InvalidModelError, UnsupportedError
from workbench.formats.onnx.lowerings import layout
from workbench.formats.onnx.lowerings.operands import get_optional_operand, widen_float
from workbench.formats.onnx.lowerings.registry import lowers
from workbench.formats.onnx.lowerings.windows import (
    AxisWindow,
    compute_window,
    get_per_axis_attribute,
    get_window_attributes,
    iterate_taps,
    read_window,
    restore_rank,
    to_2d,
    to_2d_window,
)
from workbench.lowering.context import LoweringContext
from workbench.lowering.lowerer import LazyOperand


class LinearOperands(NamedTuple):
    """The operands of a convolution or matrix product, in ONNX's logical layout."""

    x: LazyOperand
    weight: LazyOperand
    bias: Operand | None = None  # one value for each output channel
    input_zp: int = 0
    weight_zp: int = 0
    # Applied to the channels-last accumulators, where backends fuse it into the op.
    epilogue: Callable[[Operand], Operand] = lambda sums: sums

    @property
    def zero_points(self) -> dict[str, int]:
        return {"input_zp": self.input_zp, "weight_zp": self.weight_zp}


def convolve(
    x: Operand, w: Operand, axes: Sequence[AxisWindow], groups: int, operands: LinearOperands
) -> Operand:
    """Convolve `x` with `w`. Both are channels-last."""
    if len(axes) > 3:
        raise UnsupportedError(f"at most 3 spatial axes are supported, got {len(axes)}.")
    if len(axes) == 3 and groups > 1:
        return _convolve_grouped_3d(x, w, axes, groups, operands)
    rank, axes, x, w = x.ndim, to_2d_window(axes), to_2d(x), to_2d(w)
    window: dict[str, Any] = {
        "dilation": [a.dilation for a in axes],
        **get_window_attributes(axes),
        **operands.zero_points,
    }
    if len(axes) == 3:
        sums = ops.conv3d(x, w, operands.bias, **window)
    elif 1 < groups == x.shape[3] and w.shape[3] == 1:
        filters = layout.materialize(layout.permute(w, (1, 2, 0, 3)))
        filters = compose.reshape(filters, (*w.shape[1:3], groups, -1))
        sums = ops.depthwise_conv2d(x, filters, operands.bias, **window)
    else:
        sums = ops.conv2d(x, w, operands.bias, groups=groups, **window)
    return restore_rank(operands.epilogue(sums), rank)


def _convolve_grouped_3d(
    x: Operand, w: Operand, axes: Sequence[AxisWindow], groups: int, operands: LinearOperands
) -> Operand:
    """Fold the kernel depth into each group's channels, because the core conv3d has no groups."""
    stacked_taps = compose.stack(list(iterate_taps(x, 1, axes[0], operands.input_zp)), -1)
    batch, depth, height, width, channels, kernel = stacked_taps.shape
    planes = compose.reshape(stacked_taps, (batch * depth, height, width, channels * kernel))
    w = compose.reshape(compose.move_axis(w, 1, -1), (w.shape[0], *w.shape[2:4], -1))
    sums = convolve(planes, w, axes[1:], groups, operands)
    return compose.reshape(sums, (batch, depth, *sums.shape[1:]))


def _lower_convolution(ctx: LoweringContext, operands: LinearOperands) -> LazyOperand:
    x, w = layout.to_channels_last(operands.x), layout.to_channels_last(operands.weight)
    axes = compute_window(ctx, x.shape[1:-1], w.shape[1:-1])
    return layout.to_channels_first(convolve(x, w, axes, ctx.get_attribute("group", 1), operands))


def _lower_transposed_convolution(ctx: LoweringContext, operands: LinearOperands) -> LazyOperand:
    x, w = layout.to_channels_last(operands.x), layout.materialize(operands.weight)
    if not x.ndim == w.ndim > 2:
        raise InvalidModelError(
            f"X and W must have the same rank above 2, got {x.ndim} and {w.ndim}."
        )
    axes, groups = (
        _compute_transpose_conv_window(ctx, x.shape[1:-1], w.shape[2:]),
        ctx.get_attribute("group", 1),
    )
    if groups <= 0 or w.shape[0] % groups:
        raise InvalidModelError(f"group must divide the {w.shape[0]} channels, got {groups}.")
    w = compose.move_axis(compose.reshape(w, (groups, w.shape[0] // groups, *w.shape[1:])), 1, -1)
    w = compose.reshape(w, (groups * w.shape[1], *w.shape[2:]))
    if groups == 1 and len(axes) <= 2 and all(axis.dilation == 1 for axis in axes):
        window = get_window_attributes(to_2d_window(axes))
        window["out_pad"] = [-side for side in window.pop("pad")]
        sums = ops.transpose_conv2d(
            to_2d(x), to_2d(w), operands.bias, **window, **operands.zero_points
        )
        return layout.to_channels_first(restore_rank(operands.epilogue(sums), x.ndim))
    # Equivalent to convolving the zero-inserted input with the flipped kernel.
    for index, axis in enumerate(axes, 1):
        padding = axis.extent - 1 - axis.before, axis.extent - axis.stride - axis.after
        x, w = (
            compose.dilate_axis(x, index, axis.stride, padding, operands.input_zp),
            ops.reverse(w, axis=index),
        )
    unstrided = [AxisWindow(axis.kernel, 1, axis.dilation) for axis in axes]
    return layout.to_channels_first(convolve(x, w, unstrided, groups, operands))


def _compute_transpose_conv_window(
    ctx: LoweringContext, sizes: Sequence[int], kernel: tuple[int, ...]
) -> list[AxisWindow]:
    """Return the window of a transposed convolution. Its padding is cropped from the output."""
    axes, auto_pad = read_window(ctx, kernel)
    output_paddings = get_per_axis_attribute(ctx, "output_padding", len(axes), 0)
    output_shape = (ctx.get_attribute("output_shape", None) or [])[-len(axes) :]
    if auto_pad.startswith("SAME") and not output_shape:
        # As in onnxruntime and onnx's inference, SAME only crops: a stride above the kernel's
        # extent gives fewer than size × stride positions.
        output_shape = [
            compute_input_extent(size, axis.stride, min(axis.stride, axis.extent + output_padding))
            for size, axis, output_padding in zip(sizes, axes, output_paddings, strict=True)
        ]
    for index, (axis, size, output_padding) in enumerate(
        zip(axes, sizes, output_paddings, strict=True)
    ):
        before, after = axis[3:]
        if output_shape:
            crop = (
                compute_input_extent(size, axis.stride, axis.extent)
                + output_padding
                - output_shape[index]
            )
            before = max(crop // 2 if auto_pad == "SAME_UPPER" else crop - crop // 2, 0)
            after = crop - before
        axes[index] = axis._replace(before=before, after=after - output_padding)
    return axes


def multiply_matrices(operands: LinearOperands) -> Operand:
    """Multiply as `np.matmul`. A constant matrix gives a 1×1 convolution, with packed weights."""
    a = layout.materialize(operands.x)
    rank = len(operands.weight.shape)
    require(a.ndim and rank, "the operands of a matrix product cannot be scalars.")
    is_constant = rank == 2 and not isinstance(layout.get_storage(operands.weight)[0], Value)
    if is_constant and a.size and a.shape[-1] == operands.weight.shape[0]:
        weight = layout.materialize(layout.permute(operands.weight, (1, 0)))
        sums = compose.linear(a, weight, operands.bias, **operands.zero_points)
        return compose.reshape(operands.epilogue(sums), (*a.shape[:-1], weight.shape[0]))
    b = layout.materialize(operands.weight)
    matrices = compose.align_ranks(
        compose.expand_to_rank(a, 2), b if rank > 1 else compose.reshape(b, (*b.shape, 1))
    )
    sums = ops.matmul(*matrices, a_zp=operands.input_zp, b_zp=operands.weight_zp)
    if operands.bias is not None:
        sums = ops.add(*compose.align_ranks(sums, operands.bias))
    shape = (*sums.shape[:-2], *a.shape[-2:-1], *b.shape[-1:][: rank - 1])
    return compose.reshape(operands.epilogue(sums), shape)


def _lower_gemm_product(ctx: LoweringContext, operands: LinearOperands) -> LazyOperand:
    a, b = operands.x, operands.weight
    if len(b.shape) != 2:
        raise InvalidModelError(f"B must be a matrix, got shape {b.shape}.")
    if ctx.get_attribute("transA", 0) and (rank := len(a.shape)) > 1:
        a = layout.permute(a, (*range(rank - 2), rank - 1, rank - 2))
    b = layout.permute(b, (1, 0)) if ctx.get_attribute("transB", 0) else b
    ctx.unread_attributes -= {"alpha", "beta"}  # the callers apply these
    return multiply_matrices(operands._replace(x=a, weight=b))


class LinearOp(NamedTuple):
    """The lowering of one kind of convolution or matrix product, and its channel axes."""

    compute: Callable[[LoweringContext, LinearOperands], LazyOperand]
    weight_axis: int | None  # the output channel axis of the weight, if it has one
    result_axis: int  # the channel axis of the result


def get_linear_op(ctx: LoweringContext, op_type: str, weight: LazyOperand) -> LinearOp:
    rank = len(weight.shape)
    if op_type == "Conv":
        return LinearOp(_lower_convolution, 0, 1)
    if op_type == "ConvTranspose":
        return LinearOp(
            _lower_transposed_convolution, 1 if ctx.get_attribute("group", 1) == 1 else None, 1
        )
    if op_type == "Gemm":
        return LinearOp(_lower_gemm_product, 0 if ctx.get_attribute("transB", 0) else 1, -1)
    return LinearOp(
        lambda _, operands: multiply_matrices(operands), rank - 1 if rank > 1 else None, -1
    )


def is_product_with_bias(ctx: LoweringContext, bias: LazyOperand | None) -> bool:
    """Return whether the op is only a product plus a per-channel bias, as a Gemm need not be."""
    if ctx.op.attributes.get("alpha", 1) != 1 or ctx.op.attributes.get("beta", 1) != 1:
        return False
    return bias is None or ctx.op.type != "Gemm" or math.prod(bias.shape[:-1]) == 1


def get_channel_bias(ctx: LoweringContext) -> Operand | None:
    bias = get_optional_operand(ctx, 2)
    return None if bias is None else compose.reshape(bias, [bias.size])


@lowers("Conv", "ConvTranspose", "MatMul")
def lower_linear_op(ctx: LoweringContext) -> LazyOperand:
    operands = LinearOperands(
        ctx.get_lazy_operand(0), ctx.get_lazy_operand(1), get_channel_bias(ctx)
    )
    return get_linear_op(ctx, ctx.op.type, operands.weight).compute(ctx, operands)


@lowers("Gemm")
def lower_gemm(ctx: LoweringContext) -> LazyOperand:
    if is_product_with_bias(ctx, get_optional_operand(ctx, 2)):
        return lower_linear_op(ctx)
    alpha, beta = ctx.get_attribute("alpha", 1.0), ctx.get_attribute("beta", 1.0)
    dtype = ctx.get_lazy_operand(0).dtype

    def to_float(x: Operand) -> Operand:
        return widen_float(x) if dtype in FLOATS else ops.cast(x, dtype=FLOAT64)

    a, b = (
        layout.apply_elementwise(widen_float, ctx.get_lazy_operand(position)) for position in (0, 1)
    )
    result = ops.mul(
        to_float(layout.materialize(_lower_gemm_product(ctx, LinearOperands(a, b)))), alpha
    )
    if beta and (bias := get_optional_operand(ctx, 2)) is not None:
        result = ops.add(result, compose.broadcast_to(ops.mul(to_float(bias), beta), result.shape))
    return compose.cast_toward_zero(result, dtype)
