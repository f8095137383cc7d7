"""Shared by the lowerings: operand access, quantization, requantization and fused activations."""

from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.core import compose, ops
from workbench.core.dtypes import FLOAT32, FLOATS, INT32, INT64, INTEGERS, get_dtype_range
from workbench.core.fixed_point import MIN_SHIFT, Rounding, quantize_multiplier
from workbench.core.graph import Operand
from workbench.core.op_definition import require
from workbench.core.shape_checks import check_rank
from workbench.errors import InvalidModelError, UnsupportedError
from workbench.graph import Quantization, Tensor
from workbench.graph.tensor import round_half_away
from workbench.lowering.context import LoweringContext

ACTIVATION_RANGES = {
    "NONE": (-np.inf, np.inf),
    "RELU": (0.0, np.inf),
    "RELU6": (0.0, 6.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
    "RELU_0_TO_1": (0.0, 1.0),
}


def get_output_tensor(ctx: LoweringContext) -> Tensor:
    require(ctx.op.outputs, "the op has no output.")
    return ctx.op.outputs[0]


def get_int_list(ctx: LoweringContext, index: int) -> list[int]:
    """Return the flattened values of an integer input, such as sizes or axes."""
    tensor = ctx.get_tensor(index)
    if tensor.dtype not in INTEGERS:
        raise InvalidModelError(f"input {index} must hold integers, got {tensor.type_name}.")
    return list(ctx.constant(index).reshape(-1).tolist())


def get_int(ctx: LoweringContext, index: int) -> int:
    values = get_int_list(ctx, index)
    require(len(values) == 1, f"input {index} must hold one integer, got {len(values)}.")
    return values[0]


def is_quantized(tensor: Tensor) -> bool:
    """Return whether `tensor` is quantized. Kernels ignore the scale of integers over 16 bits."""
    return tensor.quantization is not None and tensor.dtype.itemsize <= 2


def is_exact(ctx: LoweringContext, index: int = 0) -> bool:
    """Return whether to lower to the integer kernel, judged by the input at `index`."""
    return ctx.exact and is_quantized(ctx.get_tensor(index))


def get_quantization(tensor: Tensor) -> Quantization:
    if tensor.quantization is None:
        raise InvalidModelError(f"{tensor.name} is {tensor.type_name}, and has no scale.")
    return tensor.quantization


def get_qparams(tensor: Tensor) -> tuple[float, int]:
    """Return the per-tensor scale and zero point of `tensor`."""
    quantization = get_quantization(tensor)
    if quantization.per_channel:
        raise UnsupportedError(
            f"{tensor.name} has a scale for each channel; the op needs just one."
        )
    return quantization.scale, quantization.zero_point


def get_zero_value(tensor: Tensor) -> int:
    """Return the element value that represents real zero."""
    return get_qparams(tensor)[1] if is_quantized(tensor) else 0


def get_fill_value(ctx: LoweringContext) -> int:
    """Return the output's zero. The integer kernels write 0 and ignore the zero point."""
    return 0 if ctx.exact else get_zero_value(get_output_tensor(ctx))


def _get_quantize_attributes(tensor: Tensor) -> dict[str, Any]:
    q = get_quantization(tensor)
    return {"scale": q.scales, "zero_point": q.zero_points, "axis": q.axis * q.per_channel}


def dequantize(x: Operand, tensor: Tensor) -> Operand:
    return ops.dequantize(x, **_get_quantize_attributes(tensor))


def quantize(x: Operand, tensor: Tensor) -> Operand:
    return ops.quantize(
        x, dtype=tensor.dtype, rounding="half_away", **_get_quantize_attributes(tensor)
    )


def get_dequantized_input(ctx: LoweringContext, index: int) -> Operand:
    """Return the input at `index`, dequantized if it is quantized."""
    tensor, x = ctx.get_tensor(index), ctx.input(index)
    return dequantize(x, tensor) if is_quantized(tensor) else x


def get_nhwc_input(ctx: LoweringContext) -> Operand:
    """Return input 0. Integer kernels do not requantize, even if the output has another scale."""
    x = ctx.input(0) if ctx.exact else get_dequantized_input(ctx, 0)
    check_rank(x, 4)
    return x


def quantize_output(ctx: LoweringContext, x: Operand) -> Operand:
    """Quantize a float `x` if the output tensor is quantized."""
    tensor = get_output_tensor(ctx)
    return quantize(x, tensor) if is_quantized(tensor) and x.dtype in FLOATS else x


def subtract_zero_point(ctx: LoweringContext, index: int, x: Operand | None = None) -> Operand:
    """Return the input at `index`, or `x` if given, minus that input's zero point, as int32."""
    zero_point = get_qparams(ctx.get_tensor(index))[1]
    x_int32 = compose.cast(ctx.input(index) if x is None else x, INT32)
    return ops.sub(x_int32, zero_point) if zero_point else x_int32


def rescale(
    x: Operand, factor: Any, dtype: Any = INT32, *, rounding: Rounding, **zero_points: int
) -> Operand:
    """Return `x × factor`, as tflite-micro's MultiplyByQuantizedMultiplier computes it.

    `rounding` has no effect on a `factor` of 0.5 or more, or on an int64 `x`, which uses a 16-bit
    multiplier and always rounds once.
    """
    multiplier, shift = quantize_multiplier(factor)
    if x.dtype == INT64:
        require(
            np.min(shift) - 16 >= MIN_SHIFT,
            "the output's scale is too fine for the inputs' scales.",
        )
        multiplier, shift, rounding = narrow_multiplier(multiplier), shift - 16, "single"
    return ops.rescale(
        x, multiplier=multiplier, shift=shift, dtype=dtype, rounding=rounding, **zero_points
    )


def narrow_multiplier(multiplier: Any) -> Any:
    return np.minimum((multiplier + 0x8000) >> 16, 0x7FFF)


def requantize(
    ctx: LoweringContext,
    x: Operand,
    factor: Any,
    *,
    input_zp: int = 0,
    rounding: Rounding | None = None,
) -> Operand:
    """Requantize `(x - input_zp) × factor` to the output's dtype and zero point.

    Pass `rounding` only for a kernel that does not follow `ctx.rounding`.
    """
    tensor = get_output_tensor(ctx)
    output_zp = get_qparams(tensor)[1]
    return rescale(
        x,
        factor,
        tensor.dtype,
        rounding=rounding or ctx.rounding,
        input_zp=input_zp,
        output_zp=output_zp,
    )


def saturate(x: Operand, dtype: np.dtype, zero_point: int = 0) -> Operand:
    return ops.rescale(x, multiplier=1 << 30, shift=30, dtype=dtype, output_zp=zero_point)


def clamp_activation(x: Operand, activation: str, tensor: Tensor | None = None) -> Operand:
    """Apply a clamping `activation` to real values or, given `tensor`, to its quantized values."""
    if activation not in ACTIVATION_RANGES:
        raise UnsupportedError(f"the fused activation {activation} is not supported.")
    (low, high), (dtype_min, dtype_max) = ACTIVATION_RANGES[activation], get_dtype_range(x.dtype)
    if tensor and activation != "NONE":
        low, high = get_quantization(tensor).quantize(np.array([low, high]), x.dtype).tolist()
    low, high = max(low, dtype_min), min(high, dtype_max)
    return x if (low, high) == (dtype_min, dtype_max) else ops.clamp(x, min_val=low, max_val=high)


def activate_and_quantize(ctx: LoweringContext, x: Operand) -> Operand:
    """Apply the fused activation to a float or quantized `x`, and quantize it for the output."""
    activation, tensor = (
        ctx.get_attribute("fused_activation_function", "NONE"),
        get_output_tensor(ctx),
    )
    is_quantized_value = is_quantized(tensor) and x.dtype == tensor.dtype
    return quantize_output(
        ctx, clamp_activation(x, activation, tensor if is_quantized_value else None)
    )


def enumerate_values(dtype: np.dtype) -> np.ndarray:
    low, high = get_dtype_range(dtype)
    return np.arange(low, high + 1, dtype=dtype)


def apply_lookup_table(x: Operand, table: Operand) -> Operand:
    """Index a `table` that was computed from `enumerate_values(x.dtype)`."""
    if x.dtype.itemsize == 1:
        return ops.table(x, table)
    return compose.take(table, ops.sub(ops.cast(x, dtype=INT32), get_dtype_range(x.dtype)[0]), 0)


def lower_as_lookup_table(ctx: LoweringContext, function: Callable[[Operand], Operand]) -> Operand:
    """Apply `function` to input 0 through a lookup table over every value of its dtype."""
    x = ctx.input(0)
    return apply_lookup_table(x, function(enumerate_values(x.dtype)))


def round_as_float32(values: Any) -> Any:
    return round_half_away(values).astype(FLOAT32)
