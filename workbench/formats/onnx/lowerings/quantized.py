"""QuantizeLinear, DequantizeLinear, and the ops whose operands are quantized integers."""

from collections.abc import Callable
from functools import partial

import numpy as np

from workbench.core import compose, ops
from workbench.core.dtypes import FLOAT32, FLOAT64, FLOATS, INT32, UINT8
from workbench.core.graph import Operand, Value
from workbench.core.op_definition import require
from workbench.errors import InvalidModelError, UnsupportedError
from workbench.formats.onnx.lowerings import integer_kernels, layout
from workbench.formats.onnx.lowerings.elementwise import cast_to_float
from workbench.formats.onnx.lowerings.integer_kernels import OutputQuantization, QuantizedOperand
from workbench.formats.onnx.lowerings.linear import LinearOp, LinearOperands, get_linear_op
from workbench.formats.onnx.lowerings.operands import (
    get_operand,
    get_optional_operand,
    get_supported_type,
    widen_float,
)
from workbench.formats.onnx.lowerings.registry import lowers
from workbench.lowering.context import LoweringContext
from workbench.lowering.lowerer import LazyOperand

QUANTIZERS = ("QuantizeLinear", "com.microsoft.QuantizeLinear")
DEQUANTIZERS = ("DequantizeLinear", "com.microsoft.DequantizeLinear")

# Op type → {position of a quantized input, or "output": input position of its scale}. The zero
# point is the input after the scale.
OPERAND_SCALES: dict[str, dict[int | str, int]] = {
    **{name: {"output": 1} for name in QUANTIZERS},
    **{name: {0: 1} for name in DEQUANTIZERS},
    **{name: {0: 1, 3: 4, "output": 6} for name in ("QLinearConv", "QLinearMatMul")},
}


def _get_qdq_parameters(ctx: LoweringContext, dtype: np.dtype) -> tuple[Operand, Operand, int, int]:
    """Return the scale, zero point, quantization axis and block size of a Q or DQ op."""
    scale, zero_point = get_operand(ctx, 1), get_optional_operand(ctx, 2)
    zero_point = np.zeros((), dtype) if zero_point is None else zero_point
    axis, block_size = ctx.get_attribute("axis", 1), ctx.get_attribute("block_size", 0)
    if block_size < 0 or (not block_size and scale.ndim > 1):
        raise InvalidModelError(
            "block_size must be positive, or 0 with a scalar or vector scale, "
            f"got block_size={block_size} and scale shape {scale.shape}."
        )
    is_per_tensor = scale.size == zero_point.size == 1
    return (
        scale,
        zero_point,
        0 if is_per_tensor else compose.normalize_axis(axis, len(ctx.get_lazy_operand(0).shape)),
        block_size,
    )


def _broadcast_parameter(parameter: Operand, x: LazyOperand, axis: int, block_size: int) -> Operand:
    """Shape a scale or a zero point to broadcast against `x`."""
    if parameter.size == 1:
        return compose.reshape(parameter, ())
    if block_size:
        return compose.take(parameter, np.arange(x.shape[axis]) // block_size, axis)
    return compose.reshape(parameter, (x.shape[axis],) + (1,) * (len(x.shape) - axis - 1))


def _apply_core_op(
    function: Callable[..., Operand], x: LazyOperand, scale: Operand, zero_point: Operand, axis: int
) -> LazyOperand:
    source, stored_axes = layout.get_storage(x)
    stored_axis = stored_axes[axis] if stored_axes else 0
    return layout.permute(
        function(source, scale=scale, zero_point=zero_point, axis=stored_axis), stored_axes
    )


def _is_constant(*operands: Operand) -> bool:
    return not any(isinstance(x, Value) for x in operands)


def _get_quantized_type(ctx: LoweringContext) -> tuple[np.dtype, int | None]:
    element = ctx.get_attribute("output_dtype", 0)
    if ctx.has_input(2):
        return ctx.get_lazy_operand(2).dtype, ctx.get_tensor(2).bits
    return get_supported_type(element) if element else (UINT8, None)


@lowers(*QUANTIZERS)
def lower_quantize_linear(ctx: LoweringContext) -> LazyOperand:
    x, (dtype, bits) = ctx.get_lazy_operand(0), _get_quantized_type(ctx)
    scale, zero_point, axis, block_size = _get_qdq_parameters(ctx, dtype)
    saturate, precision = ctx.get_attribute("saturate", 1), ctx.get_attribute("precision", 0)
    compute_dtype = get_supported_type(precision)[0] if precision else scale.dtype
    compute_dtype = compute_dtype if compute_dtype in FLOATS else FLOAT32
    is_core_compatible = (
        x.dtype == compute_dtype == FLOAT32 and dtype not in FLOATS and not (bits or block_size)
    )
    if is_core_compatible and _is_constant(scale, zero_point):
        return _apply_core_op(partial(ops.quantize, dtype=dtype), x, scale, zero_point, axis)

    def compute(x: Operand, scale: Operand, zero_point: Operand) -> Operand:
        scaled = widen_float(
            ops.div(*(compose.cast(operand, compute_dtype) for operand in (x, scale)))
        )
        offset = compose.cast(zero_point, scaled.dtype)
        if dtype in FLOATS:
            return cast_to_float(ops.add(scaled, offset), dtype, saturate)
        rounded = ops.add(ops.round(scaled), offset)
        if bits:
            low = -(1 << bits - 1) if dtype.kind == "i" else 0
            rounded = ops.clamp(rounded, min_val=low, max_val=low + (1 << bits) - 1)
        return ops.cast(rounded, dtype=dtype)

    return layout.apply_elementwise(
        compute, x, *(_broadcast_parameter(p, x, axis, block_size) for p in (scale, zero_point))
    )


@lowers(*DEQUANTIZERS)
def lower_dequantize_linear(ctx: LoweringContext) -> LazyOperand:
    x, element = ctx.get_lazy_operand(0), ctx.get_attribute("output_dtype", 0)
    scale, zero_point, axis, block_size = _get_qdq_parameters(ctx, x.dtype)
    dtype = get_supported_type(element)[0] if element else scale.dtype
    if x.dtype not in FLOATS and not block_size and _is_constant(scale, zero_point):
        return _apply_core_op(
            partial(ops.dequantize, dtype=dtype), x, widen_float(scale), zero_point, axis
        )

    def compute(*operands: Operand) -> Operand:
        x, scale, zero_point = (compose.cast(operand, FLOAT32) for operand in operands)
        return compose.cast(ops.mul(ops.sub(x, zero_point), scale), dtype)

    return layout.apply_elementwise(
        compute, x, *(_broadcast_parameter(p, x, axis, block_size) for p in (scale, zero_point))
    )


def get_constant_parameters(ctx: LoweringContext) -> tuple[np.ndarray, np.ndarray, int] | None:
    """Return the scale, zero point and axis of a Q or DQ op, if integer kernels can use them."""
    dtype, bits = (
        _get_quantized_type(ctx)
        if ctx.op.type in QUANTIZERS
        else (ctx.get_lazy_operand(0).dtype, None)
    )
    ctx.unread_attributes -= {"saturate"}  # applies only to 8-bit floats
    scale, zero_point, axis, block_size = _get_qdq_parameters(ctx, dtype)
    if not (isinstance(scale, np.ndarray) and isinstance(zero_point, np.ndarray)):
        return None
    if block_size or bits or ctx.unread_attributes or dtype in FLOATS or scale.dtype != FLOAT32:
        return None
    is_valid = scale.size and np.isfinite(scale).all() and scale.min() > 0
    return (
        (_to_scalar_or_vector(scale).astype(FLOAT64), _to_scalar_or_vector(zero_point), axis)
        if is_valid
        else None
    )


def _to_scalar_or_vector(values: np.ndarray) -> np.ndarray:
    return values.reshape(() if values.size == 1 else -1)


@lowers("DynamicQuantizeLinear")
def lower_dynamic_quantize_linear(ctx: LoweringContext) -> list[LazyOperand]:
    x, stored_axes = layout.get_storage(ctx.get_lazy_operand(0))
    quantized, scale, zero_point = quantize_dynamically(x)
    return [layout.permute(quantized, stored_axes), scale, zero_point]


def quantize_dynamically(x: Operand) -> list[Operand]:
    """Quantize `x` to uint8 over its range and zero. Return the values, scale and zero point."""
    low, high = (
        compose.reduce_axes(r, x, range(x.ndim), False) for r in (ops.reduce_min, ops.reduce_max)
    )
    low = ops.minimum(low, 0)
    span = ops.sub(ops.maximum(high, 0), low)
    scale = ops.select(ops.equal(span, 0), 1, ops.div(span, 255))
    zero_point = ops.cast(ops.div(ops.negate(low), scale), dtype=UINT8)
    scaled = ops.add(ops.round(ops.div(x, scale)), ops.cast(zero_point, dtype=x.dtype))
    return [ops.cast(scaled, dtype=UINT8), scale, zero_point]


@lowers("ConvInteger", "MatMulInteger")
def lower_integer_linear_op(ctx: LoweringContext) -> LazyOperand:
    x, w = ctx.get_lazy_operand(0), ctx.get_lazy_operand(1)
    linear_op = get_linear_op(ctx, ctx.op.type.removesuffix("Integer"), w)
    x_zp, w_zp = (
        get_operand(ctx, position) if ctx.has_input(position) else np.zeros((), np.uint8)
        for position in (2, 3)
    )
    if x_zp.size > 1 or w_zp.ndim > 1 or isinstance(w_zp, Value):
        return _lower_in_int32(ctx, linear_op, x_zp, w_zp)
    w, weight_zp = integer_kernels.unify_zero_points(w, w_zp, linear_op.weight_axis)

    def accumulate(x: LazyOperand, input_zp: int = 0) -> LazyOperand:
        epilogue = partial(compose.cast, dtype=INT32)
        return linear_op.compute(ctx, LinearOperands(x, w, None, input_zp, weight_zp, epilogue))

    if isinstance(x_zp, np.ndarray):
        return accumulate(x, x_zp.item())
    # For a run-time zero point, subtract its product with the weights from the accumulators.
    is_matrix = ctx.op.type == "MatMulInteger"
    shape = (1, x.shape[-1])[-len(x.shape) :] if is_matrix else (1, *x.shape[1:])
    zero_point = compose.reshape(ops.cast(x_zp, dtype=INT32), ())
    totals = accumulate(np.broadcast_to(np.ones((), x.dtype), shape))
    return layout.apply_elementwise(
        lambda s, t: ops.sub(s, ops.mul(t, zero_point)), accumulate(x), totals
    )


def _lower_in_int32(
    ctx: LoweringContext, linear_op: LinearOp, x_zp: Operand, w_zp: Operand
) -> LazyOperand:
    """Subtract the zero points in int32 first: for per-row ones, or a weight's run-time one."""
    if ctx.op.type == "ConvInteger":
        if x_zp.size != 1:
            raise InvalidModelError(f"x_zero_point must be a scalar, got shape {x_zp.shape}.")
        w_zp = compose.reshape(w_zp, (-1,) + (1,) * (len(ctx.get_lazy_operand(1).shape) - 1))
    elif x_zp.ndim == 1 < len(ctx.get_lazy_operand(0).shape):
        x_zp = compose.reshape(x_zp, (-1, 1))

    def subtract_zero_point(x: Operand, zero_point: Operand) -> Operand:
        return ops.sub(ops.cast(x, dtype=INT32), ops.cast(zero_point, dtype=INT32))

    x, w = (
        layout.apply_elementwise(subtract_zero_point, ctx.get_lazy_operand(position), zp)
        for position, zp in enumerate((x_zp, w_zp))
    )
    return linear_op.compute(ctx, LinearOperands(x, w))


def get_quantized_operand(ctx: LoweringContext, position: int) -> QuantizedOperand:
    """Return the input at `position`, with the scale and zero point inputs that follow it."""
    scale, zero_point = _get_scale_and_zero_point(ctx, position + 1)
    return QuantizedOperand(ctx.get_lazy_operand(position), scale, zero_point)


def _get_scale_and_zero_point(ctx: LoweringContext, position: int) -> tuple[np.ndarray, np.ndarray]:
    scale = ctx.constant(position).astype(FLOAT64)
    zero_point = ctx.constant(position + 1) if ctx.has_input(position + 1) else np.zeros((), UINT8)
    if max(scale.ndim, zero_point.ndim) > 1 and max(scale.size, zero_point.size) > 1:
        raise UnsupportedError("the scale or zero point varies along more than one axis.")
    require(np.isfinite(scale).all() and (scale > 0).all(), "every scale must be finite and > 0.")
    return _to_scalar_or_vector(scale), _to_scalar_or_vector(zero_point)


def get_output_quantization(ctx: LoweringContext, position: int) -> OutputQuantization:
    """Read the output scale at `position` and the zero point. The default dtype is input 0's."""
    scale, zero_point = _get_scale_and_zero_point(ctx, position)
    dtype = ctx.get_lazy_operand(position + 1 if ctx.has_input(position + 1) else 0).dtype
    return OutputQuantization(scale.item(), zero_point.item(), dtype)


def lower_qlinear_product(
    ctx: LoweringContext, op_type: str, bias_position: int, target_position: int
) -> LazyOperand:
    x, w = get_quantized_operand(ctx, 0), get_quantized_operand(ctx, 3)
    if x.values.dtype in FLOATS or max(x.scale.size, x.zero_point.size) > 1:
        raise UnsupportedError("input 0 must be integers that are quantized per tensor.")
    bias = (
        compose.reshape(get_operand(ctx, bias_position), [-1])
        if ctx.has_input(bias_position)
        else None
    )
    linear_op, target = (
        get_linear_op(ctx, op_type, w.values),
        get_output_quantization(ctx, target_position),
    )
    return integer_kernels.lower_quantized_linear_op(ctx, linear_op, x, w, bias, target)


@lowers("QLinearConv", "QLinearMatMul")
def lower_qlinear_conv_or_matmul(ctx: LoweringContext) -> LazyOperand:
    return lower_qlinear_product(ctx, ctx.op.type.removeprefix("QLinear"), 8, 6)
