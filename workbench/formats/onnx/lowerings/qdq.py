"""Lowers a QDQ group, DequantizeLinear → op → QuantizeLinear, to one integer kernel."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from workbench.core import ops
from workbench.core.dtypes import INT32
from workbench.formats.onnx.lowerings import integer_kernels, layout
from workbench.formats.onnx.lowerings.elementwise import UNARY_FUNCTIONS, get_clip_bounds
from workbench.formats.onnx.lowerings.integer_kernels import OutputQuantization, QuantizedOperand
from workbench.formats.onnx.lowerings.linear import get_linear_op, is_product_with_bias
from workbench.formats.onnx.lowerings.quantized import get_constant_parameters
from workbench.formats.onnx.lowerings.reductions import get_reduction_axes
from workbench.formats.onnx.lowerings.registry import MemberContext, lower_sequentially
from workbench.formats.onnx.lowerings.resampling import ResizeConfig
from workbench.formats.onnx.lowerings.shapes import lower_pad
from workbench.formats.onnx.lowerings.windows import AxisWindow, compute_pool_window
from workbench.graph import Op, Tensor
from workbench.lowering.context import LoweringContext
from workbench.lowering.lowerer import LazyOperand


class _NoIntegerKernelError(Exception):
    """No integer kernel supports the group's dtypes or scales, so it is lowered op by op."""


@dataclass
class QdqLowering:
    """The lowering of a QDQ group. `op` is None if the group only requantizes or clamps."""

    dequantizers: dict[Tensor, Op]  # by output tensor
    op: Op | None
    clip: Op | None
    quantizer: Op

    @property
    def ops(self) -> list[Op]:
        return [*self.dequantizers.values(), *filter(None, (self.op, self.clip)), self.quantizer]

    def __call__(self, ctx: LoweringContext) -> LazyOperand:
        operands = _QdqOperands(self, ctx)
        try:
            if self.op is None:
                return integer_kernels.requantize_operand(
                    operands.get_per_tensor(next(iter(self.dequantizers))),
                    operands.get_output_quantization(),
                )
            result: LazyOperand = MemberContext(ctx, self.op, operands.values).apply(
                INTEGER_LOWERINGS[self.op.type], operands
            )
            return result
        except _NoIntegerKernelError:
            return lower_sequentially(ctx, self.ops, {})


class _QdqOperands:
    """Reads the quantized operands and the output quantization of a QDQ group."""

    def __init__(self, group: QdqLowering, ctx: LoweringContext) -> None:
        self.group, self.ctx = group, ctx
        self.values: dict[Tensor, LazyOperand] = {}

    def get_quantized(self, tensor: Tensor) -> QuantizedOperand:
        _require_supported(tensor in self.group.dequantizers)
        member = MemberContext(self.ctx, self.group.dequantizers[tensor], {})
        parameters = get_constant_parameters(member)
        if parameters is None or member.get_lazy_operand(0).dtype.itemsize != 1:
            raise _NoIntegerKernelError
        return QuantizedOperand(member.get_lazy_operand(0), *parameters)

    def get_per_tensor(self, tensor: Tensor) -> QuantizedOperand:
        """Return the quantized operand behind `tensor`, which must be quantized per tensor."""
        x = self.get_quantized(tensor)
        _require_supported(x.scale.size == x.zero_point.size == 1)
        return x

    def get_dequantized(self, member: LoweringContext, position: int) -> LazyOperand:
        source = self.group.dequantizers.get(member.get_tensor(position))
        return (
            MemberContext(self.ctx, source, {}).lower()
            if source
            else member.get_lazy_operand(position)
        )

    def get_output_quantization(self) -> OutputQuantization:
        parameters = get_constant_parameters(MemberContext(self.ctx, self.group.quantizer, {}))
        dtype = self.group.quantizer.outputs[0].dtype
        if (
            parameters is None
            or parameters[0].size > 1
            or parameters[1].size > 1
            or dtype.itemsize != 1
        ):
            raise _NoIntegerKernelError
        bounds = (
            MemberContext(self.ctx, self.group.clip, {}).apply(get_clip_bounds)
            if self.group.clip
            else []
        )
        _require_supported(
            all(isinstance(bound, np.ndarray) for bound in bounds)
            and (not bounds or bounds[0] <= bounds[1])
        )
        return OutputQuantization(
            parameters[0].item(), parameters[1].item(), dtype, *map(float, bounds)
        )


def _require_supported(condition: object) -> None:
    if not condition:
        raise _NoIntegerKernelError


def _lower_linear_op(ctx: MemberContext, operands: _QdqOperands) -> LazyOperand:
    x, w, target = (
        operands.get_per_tensor(ctx.get_tensor(0)),
        operands.get_quantized(ctx.get_tensor(1)),
        operands.get_output_quantization(),
    )
    linear_op = get_linear_op(ctx, ctx.op.type, w.values)
    _require_supported(w.scale.size == w.zero_point.size == 1 or w.axis == linear_op.weight_axis)
    bias = operands.get_dequantized(ctx, 2) if ctx.has_input(2) else None
    _require_supported(is_product_with_bias(ctx, bias))
    if bias is None:
        return integer_kernels.lower_quantized_linear_op(ctx, linear_op, x, w, None, target)
    if not isinstance(bias, np.ndarray):
        raise _NoIntegerKernelError
    bias_scale = x.scale * w.scale
    scaled_bias = bias.ravel() / bias_scale
    rounded_bias = np.rint(scaled_bias)
    # Quantizing a float bias may change the result by at most 1/20 of the output scale.
    _require_supported(
        (np.abs(rounded_bias) < 2**30).all()
        and (np.abs(scaled_bias - rounded_bias) * bias_scale < target.scale / 20).all()
    )
    return integer_kernels.lower_quantized_linear_op(
        ctx, linear_op, x, w, rounded_bias.astype(INT32), target
    )


def _lower_arithmetic(ctx: MemberContext, operands: _QdqOperands) -> LazyOperand:
    a, b = (operands.get_per_tensor(ctx.get_tensor(position)) for position in (0, 1))
    if ctx.op.type == "Mul":
        return integer_kernels.lower_quantized_mul(a, b, operands.get_output_quantization())
    return integer_kernels.lower_quantized_add(
        ops.add if ctx.op.type == "Add" else ops.sub, a, b, operands.get_output_quantization()
    )


def _lower_average_pool(ctx: MemberContext, operands: _QdqOperands) -> LazyOperand:
    x = operands.get_per_tensor(ctx.get_tensor(0))
    declared, axes = compute_pool_window(ctx, x.values.shape[2:])
    counted = declared if ctx.get_attribute("count_include_pad", 0) else [AxisWindow()] * len(axes)
    _require_supported(
        all(a.before <= b.before and a.after <= b.after for a, b in zip(axes, counted, strict=True))
    )
    return integer_kernels.lower_quantized_average(x, axes, operands.get_output_quantization())


def _lower_mean(ctx: MemberContext, operands: _QdqOperands) -> LazyOperand:
    x = operands.get_per_tensor(ctx.get_tensor(0))
    shape = x.values.shape
    axes, keepdims = [*range(2, len(shape))], True
    if ctx.op.type == "ReduceMean":
        operands.values[ctx.get_tensor(0)] = x.values
        axes, keepdims = get_reduction_axes(ctx)
    outer_axes = [axis for axis in range(len(shape)) if axis not in axes]
    _require_supported(len(outer_axes) == 2 and len(axes) in (1, 2) and 0 not in shape)
    planes = x._replace(values=layout.permute(x.values, outer_axes + sorted(axes)))
    mean = integer_kernels.lower_quantized_average(
        planes, list(map(AxisWindow, planes.values.shape[2:])), operands.get_output_quantization()
    )
    sizes = (
        1 if axis in axes else n for axis, n in enumerate(shape) if keepdims or axis in outer_axes
    )
    return layout.reshape(mean, tuple(sizes))


def _lower_data_movement(ctx: MemberContext, operands: _QdqOperands) -> LazyOperand:
    """Apply an op that only moves or selects elements directly to the integers."""
    target = operands.get_output_quantization()
    moved = ctx.op.operands if ctx.op.type == "Concat" else ctx.op.operands[:1]
    _require_supported(operands.group.dequantizers.keys() == set(moved))
    operands.values.update(
        {
            tensor: integer_kernels.requantize_operand(operands.get_per_tensor(tensor), target)
            for tensor in moved
        }
    )
    return lower_pad(ctx, target.quantize) if ctx.op.type == "Pad" else ctx.lower()


def _lower_resize(ctx: MemberContext, operands: _QdqOperands) -> LazyOperand:
    x, target = operands.get_per_tensor(ctx.get_tensor(0)), operands.get_output_quantization()
    _require_supported(len(operands.group.dequantizers) == 1)
    config = ResizeConfig(ctx, x.values.shape)
    if config.mode == "nearest" and not config.is_crop:
        return _lower_data_movement(ctx, operands)
    attributes = config.to_core_attributes()
    if attributes is None or (weight := math.prod(attributes["scale"][::2])) >= 2**22:
        raise _NoIntegerKernelError
    sums = ops.resize(layout.to_channels_last(x.values), **attributes)
    offset = x.zero_point.item() * weight
    return layout.to_channels_first(
        integer_kernels.requantize(sums, x.scale / weight, target, offset)
    )


def _lower_unary(ctx: MemberContext, operands: _QdqOperands) -> LazyOperand:
    x, group = operands.get_per_tensor(ctx.get_tensor(0)), operands.group
    operands.get_output_quantization()
    ctx.unread_attributes.clear()  # the op's own lowering reads them
    source = group.dequantizers[ctx.get_tensor(0)].operands[0]
    return integer_kernels.lower_to_lookup_table(
        x.values, lambda values: lower_sequentially(operands.ctx, group.ops, {source: values})
    )


def _fall_back_to_float(ctx: MemberContext, operands: _QdqOperands) -> LazyOperand:
    raise _NoIntegerKernelError


DATA_MOVEMENT_OPS = (
    *("Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape"),
    *("Slice", "SpaceToDepth", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
    *("GlobalMaxPool", "MaxPool", "ReduceMax"),
)
INTEGER_LOWERINGS: dict[str, Callable[[MemberContext, _QdqOperands], LazyOperand]] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul"), _lower_linear_op),
    **dict.fromkeys(("Add", "Sub", "Mul"), _lower_arithmetic),
    **dict.fromkeys(("GlobalAveragePool", "ReduceMean"), _lower_mean),
    **dict.fromkeys(DATA_MOVEMENT_OPS, _lower_data_movement),
    **dict.fromkeys(UNARY_FUNCTIONS, _lower_unary),
    "AveragePool": _lower_average_pool,
    "Resize": _lower_resize,
    "Softmax": _fall_back_to_float,
}
