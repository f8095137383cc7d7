"""Type conversion and quantization ops."""

import numpy as np

from workbench.core import compose, ops
from workbench.core.dtypes import BOOL, FLOAT32, FLOATS, INT32
from workbench.core.graph import Operand
from workbench.core.op_definition import require
from workbench.formats.tflite.lowerings.blockwise import dequantize_blocks, has_block_quantization
from workbench.formats.tflite.lowerings.operands import (
    dequantize,
    get_output_tensor,
    get_qparams,
    quantize,
    requantize,
    round_as_float32,
)
from workbench.formats.tflite.lowerings.registry import lowers
from workbench.graph import Tensor
from workbench.lowering.context import LoweringContext


@lowers("QUANTIZE")
def lower_quantize(ctx: LoweringContext) -> Operand:
    x, input_tensor, output_tensor = ctx.input(0), ctx.get_tensor(0), get_output_tensor(ctx)
    if x.dtype in FLOATS:
        result = quantize(x, output_tensor)
    elif not ctx.exact:
        result = quantize(dequantize(x, input_tensor), output_tensor)
    else:
        scale, zero_point = get_qparams(input_tensor)
        result = requantize(ctx, x, scale / get_qparams(output_tensor)[0], input_zp=zero_point)
    return _clamp_to_bits(result, output_tensor)


def _clamp_to_bits(x: Operand, tensor: Tensor) -> Operand:
    """Saturate `x` if `tensor` is narrower than its dtype, as int4 and int2 are."""
    if not tensor.bits:
        return x
    minimum = -(1 << tensor.bits - 1) if tensor.dtype.kind == "i" else 0
    return ops.clamp(x, min_val=minimum, max_val=minimum + (1 << tensor.bits) - 1)


@lowers("DEQUANTIZE")
def lower_dequantize(ctx: LoweringContext) -> Operand:
    x, dtype = ctx.input(0), get_output_tensor(ctx).dtype
    require(dtype in FLOATS, f"the output must be float, got {dtype.name}.")
    if has_block_quantization(ctx, 0):
        x = dequantize_blocks(ctx, 0)
    x = compose.cast(x if x.dtype in FLOATS else dequantize(x, ctx.get_tensor(0)), dtype)
    # LiteRT dequantizes a constant once, so in a float16 model this is an LSTM's initial state.
    is_state = get_output_tensor(ctx).is_variable and isinstance(x, np.ndarray)
    return ctx.read_state(get_output_tensor(ctx), np.asarray(x)) if is_state else x


@lowers("CAST")
def lower_cast(ctx: LoweringContext) -> Operand:
    ctx.get_attribute("in_data_type", None)  # redundant with the tensors' dtypes
    ctx.get_attribute("out_data_type", None)
    x, dtype = ctx.input(0), get_output_tensor(ctx).dtype
    if dtype == BOOL != x.dtype:
        return compose.not_equal(x, 0)
    return _clamp_to_bits(compose.cast_toward_zero(x, dtype), get_output_tensor(ctx))


@lowers("BITCAST")
def lower_bitcast(ctx: LoweringContext) -> Operand:
    """Reinterpret bits. Between widths, the narrower type's last axis spans one wider element."""
    x, dtype = ctx.input(0), get_output_tensor(ctx).dtype
    if x.dtype.itemsize == dtype.itemsize:
        return ops.bitcast(x, dtype=dtype)
    narrow_dtype, wide_dtype = (
        np.dtype(f"u{n}") for n in sorted((x.dtype.itemsize, dtype.itemsize))
    )
    shifts = np.arange(0, 8 * wide_dtype.itemsize, 8 * narrow_dtype.itemsize, dtype=wide_dtype)
    if x.dtype.itemsize == wide_dtype.itemsize:
        wide_values = compose.reshape(ops.bitcast(x, dtype=wide_dtype), (*x.shape, 1))
        parts = ops.logical_right_shift(*compose.align_ranks(wide_values, shifts))
        return ops.bitcast(ops.cast(parts, dtype=narrow_dtype), dtype=dtype)
    require(
        x.shape[-1:] == shifts.shape,
        f"the last dimension must be {shifts.size}, got shape {x.shape}.",
    )
    parts = ops.cast(ops.bitcast(x, dtype=narrow_dtype), dtype=wide_dtype)
    parts = ops.logical_left_shift(*compose.align_ranks(parts, shifts))
    return ops.bitcast(
        compose.reduce_axes(ops.reduce_sum, parts, [-1], keepdims=False), dtype=dtype
    )


@lowers("DENSIFY")
def lower_densify(ctx: LoweringContext) -> Operand:
    return ctx.input(0)  # the reader densifies sparse constants


@lowers("FAKE_QUANT")
def lower_fake_quant(ctx: LoweringContext) -> Operand:
    low, high = np.float32(ctx.get_attribute("min")), np.float32(ctx.get_attribute("max"))
    bits, qmin = ctx.get_attribute("num_bits"), int(ctx.get_attribute("narrow_range", False))
    require(
        low < high and 2 <= bits <= 16,
        f"expected min < max and 2 <= num_bits <= 16, got min={low}, max={high}, num_bits={bits}.",
    )
    qmax = 2**bits - 1
    scale = (high - low) / np.float32(qmax - qmin)
    zero_point = np.clip(round_as_float32(qmin - low / scale), qmin, qmax)
    nudged_min, nudged_max = (float((bound - zero_point) * scale) for bound in (qmin, qmax))
    shifted = ops.sub(ops.clamp(ctx.input(0), min_val=nudged_min, max_val=nudged_max), nudged_min)
    levels = ops.quantize(ops.mul(shifted, 1 / scale), scale=1, dtype=INT32, rounding="half_away")
    return ops.add(ops.mul(ops.cast(levels, dtype=FLOAT32), scale), nudged_min)
