"""Convolution and matmul ops: float, quantized, and hybrid (float input, integer weights)."""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from workbench.core import compose, ops, window
from workbench.core.dtypes import FLOAT32, FLOATS, INT16, INT32, INT64, UINT8
from workbench.core.fixed_point import Rounding
from workbench.core.graph import Operand
from workbench.core.op_definition import require
from workbench.core.shape_checks import check_rank
from workbench.errors import InvalidModelError, UnsupportedError
from workbench.formats.tflite.lowerings.blockwise import dequantize_blocks, has_block_quantization
from workbench.formats.tflite.lowerings.hybrid import apply_hybrid_op, get_weights_as_float
from workbench.formats.tflite.lowerings.operands import (
    activate_and_quantize,
    get_dequantized_input,
    get_int_list,
    get_output_tensor,
    get_qparams,
    get_quantization,
    is_exact,
    is_quantized,
    requantize,
)
from workbench.formats.tflite.lowerings.registry import CUSTOMS, lowers
from workbench.formats.tflite.quantization_details import get_block_shape
from workbench.graph import Tensor
from workbench.lowering.context import LoweringContext

# Takes an input, weights, a bias or None, and for integers input_zp and weight_zp.
LinearOp = Callable[..., Operand]

# LiteRT's uint8 kernels that TFLITE_SINGLE_ROUNDING does not change.
_UINT8_ROUNDINGS: dict[str, Rounding] = {"FULLY_CONNECTED": "single", "DEPTHWISE_CONV_2D": "double"}
_PADDINGS = {1: "SAME", 2: "VALID"}  # the C enumeration TfLitePadding


def _lower_weighted_op(
    ctx: LoweringContext,
    linear_op: LinearOp,
    x: Operand,
    channel_axis: int,
    *,
    input_indices: tuple[int, int, int] = (0, 1, 2),
    asymmetric: bool = False,
) -> Operand:
    """Apply `linear_op` to `x` and the op's weights and bias, then requantize and activate.

    `input_indices` locates the data, weights and bias among the op's inputs. `channel_axis` is the
    weights' output-channel axis. `asymmetric` selects how a hybrid op quantizes `x`.
    """
    ctx.get_attribute("quantized_bias_type", None)  # redundant with the bias's dtype
    input_tensor, weights = ctx.get_tensor(input_indices[0]), ctx.get_tensor(input_indices[1])
    bias = ctx.get_optional_input(input_indices[2])
    bias = None if bias is None or not bias.size else compose.reshape(bias, [-1])
    if not is_quantized(weights):
        if x.dtype not in FLOATS:
            raise InvalidModelError(
                f"{weights.name} has no scale, so the input must be float, got {x.dtype}."
            )
        return activate_and_quantize(ctx, linear_op(x, ctx.input(input_indices[1]), bias))

    quantization = get_quantization(weights)
    is_blockwise = has_block_quantization(ctx, input_indices[1])
    if is_blockwise:
        if x.dtype != FLOAT32:
            raise UnsupportedError(f"block-wise weights need a float32 input, not {x.dtype}.")
        # Without a block_shape, LiteRT's kernel ignores asymmetric_quantize_inputs.
        asymmetric = asymmetric or not get_block_shape(weights)
    elif quantization.per_channel and quantization.axis != channel_axis % len(weights.shape):
        raise UnsupportedError(
            f"the scales of {weights.name} must run along the output channels, axis "
            f"{channel_axis % len(weights.shape)}, got axis {quantization.axis}."
        )
    if x.dtype in FLOATS:
        # The input has one scale per matrix row or, for the other ops, per batch element.
        axes = [-1] if ctx.op.type == "BATCH_MATMUL" else list(range(1, x.ndim))
        float_weights = (dequantize_blocks if is_blockwise else get_weights_as_float)(
            ctx, input_indices[1]
        )
        weight_scales = np.ones(1, FLOAT32) if is_blockwise else quantization.scales
        y = apply_hybrid_op(
            lambda x: linear_op(x, float_weights, None), x, axes, weight_scales, asymmetric
        )
        return activate_and_quantize(
            ctx, y if bias is None else ops.add(*compose.align_ranks(y, bias))
        )

    scale, zero_point = get_qparams(input_tensor)
    scales = scale * quantization.scales.astype(np.float64)
    require(bias is None or bias.dtype not in FLOATS, "a quantized op needs an integer bias.")
    if not is_exact(ctx, input_indices[0]):
        x = ops.dequantize(x, scale=scale, zero_point=zero_point)
        if bias is not None:  # the kernels assume this scale and ignore the bias's own
            bias = ops.dequantize(bias, scale=scales.astype(FLOAT32))
        return activate_and_quantize(
            ctx, linear_op(x, get_dequantized_input(ctx, input_indices[1]), bias)
        )

    is_16_bit = x.dtype.itemsize == 2
    accumulators = linear_op(
        x,
        ctx.input(input_indices[1]),
        compose.cast(bias, INT64) if is_16_bit and bias is not None else bias,
        input_zp=zero_point,
        weight_zp=_get_weight_zero_point(weights),
    )
    if (
        is_16_bit and bias is not None and bias.dtype == INT32
    ):  # the bias selects the accumulator type
        accumulators = ops.cast(accumulators, dtype=INT32)
    rounding = _UINT8_ROUNDINGS.get(ctx.op.type) if x.dtype == UINT8 else None
    factors = scales / get_qparams(get_output_tensor(ctx))[0]
    return activate_and_quantize(ctx, requantize(ctx, accumulators, factors, rounding=rounding))


def _get_weight_zero_point(weights: Tensor) -> int:
    quantization = get_quantization(weights)
    if quantization.per_channel and np.ptp(quantization.zero_points):
        raise UnsupportedError(f"{weights.name} must have the same zero point in every channel.")
    return quantization.zero_point


def _get_window_attributes(
    ctx: LoweringContext, x: Operand, kernel: tuple[int, ...], axes: str = "hw"
) -> dict[str, Any]:
    check_rank(x, len(axes) + 2)
    stride = [ctx.get_attribute(f"stride_{axis}") for axis in axes]
    dilation = [ctx.get_attribute(f"dilation_{axis}_factor", 1) for axis in axes]
    pad = window.compute_padding(
        ctx.get_attribute("padding"), x.shape[1:-1], kernel, stride, dilation
    )
    return {"pad": pad, "stride": stride, "dilation": dilation}


@lowers("CONV_2D")
def lower_conv_2d(ctx: LoweringContext) -> Operand:
    x, weights = ctx.input(0), ctx.input(1)
    check_rank(weights, 4, "the weights")
    geometry = _get_window_attributes(ctx, x, weights.shape[1:3])
    linear_op = partial(ops.conv2d, groups=max(x.shape[3] // weights.shape[3], 1), **geometry)
    quantization = ctx.get_tensor(1).quantization
    is_per_channel = bool(quantization and x.dtype in FLOATS and np.ptp(quantization.scales))
    return _lower_weighted_op(ctx, linear_op, x, 0, asymmetric=is_per_channel)


@lowers("DEPTHWISE_CONV_2D")
def lower_depthwise_conv_2d(ctx: LoweringContext) -> Operand:
    x, shape = ctx.input(0), ctx.input(1).shape
    ctx.get_attribute("depth_multiplier", None)  # implied by the shapes, and wrong in some files
    require(
        len(shape) == 4 and shape[0] == 1,
        f"the weights must be 1×height×width×channels, got shape {shape}.",
    )
    geometry = _get_window_attributes(ctx, x, shape[1:3])

    def convolve(x: Operand, weights: Operand, bias: Operand | None, **zero_points: int) -> Operand:
        weights = compose.reshape(weights, (*shape[1:3], x.shape[3], -1))
        return ops.depthwise_conv2d(x, weights, bias, **geometry, **zero_points)

    return _lower_weighted_op(ctx, convolve, x, 3, asymmetric=True)


@lowers("CONV_3D")
def lower_conv_3d(ctx: LoweringContext) -> Operand:
    x, weights = ctx.input(0), ctx.input(1)
    check_rank(weights, 5, "the weights")
    geometry = _get_window_attributes(ctx, x, weights.shape[:3], "dhw")

    def convolve(x: Operand, weights: Operand, bias: Operand | None, **zero_points: int) -> Operand:
        return ops.conv3d(x, compose.move_axis(weights, 4, 0), bias, **geometry, **zero_points)

    return _lower_weighted_op(ctx, convolve, x, 4)


@lowers("CONV_3D_TRANSPOSE")
def lower_conv_3d_transpose(ctx: LoweringContext) -> Operand:
    """Lower as a convolution of the zero-dilated input by the flipped weights."""
    shape, weights, x = get_int_list(ctx, 0), ctx.input(1), ctx.input(2)
    check_rank(x, 5)
    check_rank(weights, 5, "the weights")
    require(
        len(shape) == 5 and x.dtype in FLOATS,
        f"expected a float input and an output of rank 5, got {x.dtype} and rank {len(shape)}.",
    )
    stride = [ctx.get_attribute(f"stride_{axis}") for axis in "dhw"]
    dilation = [ctx.get_attribute(f"dilation_{axis}_factor", 1) for axis in "dhw"]
    pad = window.compute_padding(
        ctx.get_attribute("padding"), shape[1:4], weights.shape[:3], stride, dilation
    )
    for axis, size in enumerate(x.shape[1:4]):
        before = (
            window.compute_kernel_extent(weights.shape[axis], dilation[axis]) - 1 - pad[2 * axis]
        )
        after = shape[axis + 1] + pad[2 * axis] - size * stride[axis]
        x = compose.dilate_axis(x, axis + 1, stride[axis], (before, after))
        weights = ops.reverse(weights, axis=axis)
    y = ops.conv3d(
        x, compose.move_axis(weights, 3, 0), ctx.get_optional_input(3), dilation=dilation
    )
    require(list(y.shape) == shape, f"the output shape is {shape}, but the input gives {y.shape}.")
    return activate_and_quantize(ctx, y)


@lowers("TRANSPOSE_CONV")
def lower_transpose_conv(ctx: LoweringContext) -> Operand:
    shape, weights, x = get_int_list(ctx, 0), ctx.input(1), ctx.input(2)
    check_rank(x, 4)
    check_rank(weights, 4, "the weights")
    require(len(shape) == 4, f"the output shape must have 4 sizes, got {len(shape)}.")
    stride = [ctx.get_attribute("stride_h"), ctx.get_attribute("stride_w")]
    linear_op = _bind_transpose_conv(x, weights, shape[1:3], stride, ctx.get_attribute("padding"))
    return _lower_weighted_op(ctx, linear_op, x, 0, input_indices=(2, 1, 3), asymmetric=True)


@lowers("Convolution2DTransposeBias", table=CUSTOMS)
def lower_transpose_conv_bias(ctx: LoweringContext) -> Operand:
    """Lower MediaPipe's op, whose options are a C struct: padding, stride_w and stride_h."""
    x, weights, options = ctx.input(0), ctx.input(1), ctx.op.custom_options or b""
    check_rank(x, 4)
    check_rank(weights, 4, "the weights")
    require(x.dtype == weights.dtype == FLOAT32, "the input and the weights must be float32.")
    require(len(options) >= 12, f"the options need 12 bytes, got {len(options)}.")
    padding_code, *stride = struct.unpack_from("<3i", options)
    require(
        padding_code in _PADDINGS and min(stride) > 0,
        f"the options are invalid: padding={padding_code}, strides={stride}.",
    )
    padding, stride = _PADDINGS[padding_code], stride[::-1]
    sizes = []
    for axis, step in enumerate(stride, 1):
        size = window.compute_input_extent(x.shape[axis], step, weights.shape[axis])
        if padding == "SAME":
            # SAME allows `step` sizes. XNNPACK takes the file's, and MediaPipe's kernel this one.
            size -= max(0, weights.shape[axis] - 1 - (x.shape[axis] - 1) % step)
            declared = get_output_tensor(ctx).shape[axis : axis + 1]
            size = next((n for n in declared if -(-n // step) == x.shape[axis]), size)
        sizes.append(size)
    return _bind_transpose_conv(x, weights, sizes, stride, padding)(x, weights, ctx.input(2))


def _bind_transpose_conv(
    x: Operand, weights: Operand, sizes: Sequence[int], stride: Sequence[int], padding: str
) -> LinearOp:
    """Return the transposed convolution of `x` whose output has the height and width `sizes`."""
    kernel = weights.shape[1:3]
    pad = window.compute_padding(padding, sizes, kernel, stride)
    out_pad = []
    for axis in (0, 1):
        extent = window.compute_input_extent(x.shape[axis + 1], stride[axis], kernel[axis])
        out_pad += [-pad[2 * axis], sizes[axis] - extent + pad[2 * axis]]
    return partial(ops.transpose_conv2d, out_pad=out_pad, stride=stride)


@lowers("FULLY_CONNECTED")
def lower_fully_connected(ctx: LoweringContext) -> Operand:
    if (weights_format := ctx.get_attribute("weights_format", "DEFAULT")) != "DEFAULT":
        raise UnsupportedError(f"weights in the format {weights_format} are not supported.")
    if ctx.get_attribute("quant_spec", ()):
        raise UnsupportedError("quant_spec selects arithmetic that is not supported.")
    x, weights = ctx.input(0), ctx.input(1)
    check_rank(weights, 2, "the weights")
    channels, depth = weights.shape
    require(
        depth and x.size % depth == 0,
        f"the input's {x.size} elements do not divide into rows of {depth}.",
    )
    rows = x.size // depth
    leading_shape = x.shape[:-1] if ctx.get_attribute("keep_num_dims", False) else (rows,)
    result = _lower_weighted_op(
        ctx,
        compose.linear,
        compose.reshape(x, (rows, 1, 1, depth)),
        0,
        asymmetric=ctx.get_attribute("asymmetric_quantize_inputs", False),
    )
    return compose.reshape(result, (*leading_shape, channels))


@lowers("BATCH_MATMUL")
def lower_batch_matmul(ctx: LoweringContext) -> Operand:
    x, is_adjoint = ctx.input(0), ctx.get_attribute("adj_y", False)
    rank = min(x.ndim, ctx.input(1).ndim)
    require(rank >= 2, f"the operands need at least 2 dimensions, got {rank}.")
    if ctx.get_attribute("adj_x", False):
        x = compose.move_axis(x, -1, -2)

    def multiply_matrices(
        a: Operand, b: Operand, _: None, input_zp: int = 0, weight_zp: int = 0
    ) -> Operand:
        b = compose.move_axis(b, -1, -2) if is_adjoint else b
        return ops.matmul(*compose.align_ranks(a, b), a_zp=input_zp, b_zp=weight_zp)

    require(not ctx.has_input(2), f"expected 2 inputs, got {len(ctx.op.inputs)}.")
    asymmetric = ctx.get_attribute("asymmetric_quantize_inputs", False)
    if is_quantized(ctx.get_tensor(0)) and get_output_tensor(ctx).dtype == INT32:
        zero_points = [get_qparams(ctx.get_tensor(index))[1] for index in (0, 1)]
        require(x.dtype != INT16, "only 8-bit operands give an int32 result.")
        return multiply_matrices(x, ctx.input(1), None, *zero_points)
    return _lower_weighted_op(ctx, multiply_matrices, x, -1 - is_adjoint, asymmetric=asymmetric)
