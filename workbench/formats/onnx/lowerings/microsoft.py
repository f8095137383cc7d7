"""The com.microsoft contrib ops that onnxruntime's quantizer writes."""

from collections.abc import Callable
from functools import partial

from workbench.core import compose, ops
from workbench.core.graph import Operand
from workbench.errors import UnsupportedError
from workbench.formats.onnx.lowerings import integer_kernels, layout
from workbench.formats.onnx.lowerings.operands import get_enum_attribute
from workbench.formats.onnx.lowerings.quantized import (
    OPERAND_SCALES,
    get_output_quantization,
    get_quantized_operand,
    lower_qlinear_product,
)
from workbench.formats.onnx.lowerings.reductions import apply_softmax
from workbench.formats.onnx.lowerings.registry import lowers
from workbench.formats.onnx.lowerings.shapes import concatenate
from workbench.formats.onnx.lowerings.windows import AxisWindow, apply_average_pool
from workbench.lowering.context import LoweringContext
from workbench.lowering.lowerer import LazyOperand


def _lowers_contrib(name: str, scales: dict[int | str, int]) -> Callable:
    OPERAND_SCALES[f"com.microsoft.{name}"] = scales
    return lowers(f"com.microsoft.{name}")


_UNARY_SCALES: dict[int | str, int] = {0: 1, "output": 3}
_BINARY_SCALES: dict[int | str, int] = {0: 1, 3: 4, "output": 6}


@_lowers_contrib("QLinearAdd", _BINARY_SCALES)
def lower_qlinear_add(ctx: LoweringContext) -> LazyOperand:
    return integer_kernels.lower_quantized_add(
        ops.add,
        get_quantized_operand(ctx, 0),
        get_quantized_operand(ctx, 3),
        get_output_quantization(ctx, 6),
    )


@_lowers_contrib("QLinearMul", _BINARY_SCALES)
def lower_qlinear_mul(ctx: LoweringContext) -> LazyOperand:
    return integer_kernels.lower_quantized_mul(
        get_quantized_operand(ctx, 0),
        get_quantized_operand(ctx, 3),
        get_output_quantization(ctx, 6),
    )


@_lowers_contrib("QGemm", {0: 1, 3: 4, "output": 7})
def lower_qgemm(ctx: LoweringContext) -> LazyOperand:
    get_enum_attribute(ctx, "alpha", 1)
    if not ctx.has_input(7) or (ctx.has_input(6) and len(ctx.get_lazy_operand(6).shape) > 1):
        raise UnsupportedError("the output must be quantized (y_scale), and the bias C a vector.")
    return lower_qlinear_product(ctx, "Gemm", 6, 7)


@_lowers_contrib("QLinearConcat", {"output": 0})
def lower_qlinear_concat(ctx: LoweringContext) -> LazyOperand:
    inputs = (get_quantized_operand(ctx, position) for position in range(2, len(ctx.op.inputs), 3))
    return concatenate(
        [integer_kernels.requantize_operand(x, get_output_quantization(ctx, 0)) for x in inputs],
        ctx.get_attribute("axis"),
    )


@_lowers_contrib("QLinearWhere", {1: 2, 4: 5, "output": 7})
def lower_qlinear_where(ctx: LoweringContext) -> LazyOperand:
    a, b = (
        integer_kernels.requantize_operand(
            get_quantized_operand(ctx, position), get_output_quantization(ctx, 7)
        )
        for position in (1, 4)
    )
    return layout.apply_elementwise(ops.select, ctx.get_lazy_operand(0), a, b)


@_lowers_contrib("QLinearGlobalAveragePool", _UNARY_SCALES)
def lower_qlinear_global_average_pool(ctx: LoweringContext) -> LazyOperand:
    get_enum_attribute(ctx, "channels_last", 0)
    x = get_quantized_operand(ctx, 0)
    return integer_kernels.lower_quantized_average(
        x, list(map(AxisWindow, x.values.shape[2:])), get_output_quantization(ctx, 3)
    )


def _lower_as_qdq(
    ctx: LoweringContext, function: Callable[[LazyOperand], LazyOperand], operand: LazyOperand
) -> LazyOperand:
    x, target = get_quantized_operand(ctx, 0), get_output_quantization(ctx, 3)
    dequantize = partial(ops.dequantize, scale=x.scale, zero_point=x.zero_point)
    quantize = partial(
        ops.quantize, scale=target.scale, zero_point=target.zero_point, dtype=target.dtype
    )
    return layout.apply_elementwise(
        quantize, function(layout.apply_elementwise(dequantize, operand))
    )


def _lower_as_lookup_table(ctx: LoweringContext, function: Callable[..., Operand]) -> LazyOperand:
    return integer_kernels.lower_to_lookup_table(
        ctx.get_lazy_operand(0), partial(_lower_as_qdq, ctx, function)
    )


@_lowers_contrib("QLinearSigmoid", _UNARY_SCALES)
def lower_qlinear_sigmoid(ctx: LoweringContext) -> LazyOperand:
    return _lower_as_lookup_table(ctx, ops.sigmoid)


@_lowers_contrib("QLinearLeakyRelu", _UNARY_SCALES)
def lower_qlinear_leaky_relu(ctx: LoweringContext) -> LazyOperand:
    return _lower_as_lookup_table(
        ctx, partial(compose.leaky_relu, slope=ctx.get_attribute("alpha", 0.01))
    )


@_lowers_contrib("QLinearAveragePool", _UNARY_SCALES)
def lower_qlinear_average_pool(ctx: LoweringContext) -> LazyOperand:
    get_enum_attribute(ctx, "channels_last", 0)
    return _lower_as_qdq(ctx, partial(apply_average_pool, ctx), ctx.get_lazy_operand(0))


@_lowers_contrib("QLinearSoftmax", _UNARY_SCALES)
def lower_qlinear_softmax(ctx: LoweringContext) -> LazyOperand:
    axis, version = ctx.get_attribute("axis", -1), ctx.get_attribute("opset")
    return _lower_as_qdq(
        ctx, lambda x: apply_softmax(compose.softmax, x, axis, version), ctx.get_lazy_operand(0)
    )
