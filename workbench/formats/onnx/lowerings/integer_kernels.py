"""Integer kernels and requantization, shared by QDQ groups and the QLinear ops."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.core import compose, ops
from workbench.core.dtypes import FLOAT64, INT16, INT32, get_dtype_range
from workbench.core.fixed_point import quantize_multiplier
from workbench.core.graph import Operand
from workbench.core.op_definition import require
from workbench.errors import InvalidModelError
from workbench.formats.onnx.lowerings import layout
from workbench.formats.onnx.lowerings.linear import LinearOp, LinearOperands, convolve
from workbench.formats.onnx.lowerings.windows import AxisWindow
from workbench.lowering.context import LoweringContext
from workbench.lowering.lowerer import LazyOperand

_ACCUMULATOR_BITS = 30


class QuantizedOperand(NamedTuple):
    """Integers that represent `scale × (values - zero_point)`, per tensor or along `axis`."""

    values: LazyOperand
    scale: np.ndarray  # float64
    zero_point: np.ndarray
    axis: int = 0


class OutputQuantization(NamedTuple):
    """The quantization of an op's output, and the real range `[low, high]` it is clamped to."""

    scale: float
    zero_point: int
    dtype: np.dtype
    low: float = -math.inf
    high: float = math.inf

    def quantize(self, real: Any) -> Any:
        clamped = np.clip(np.asarray(real, np.float32), self.low, self.high)
        return ops.quantize(clamped, scale=self.scale, zero_point=self.zero_point, dtype=self.dtype)

    def clamp(self, x: Operand) -> Operand:
        low, high = self.quantize([self.low, self.high]).tolist()
        return (
            x
            if (low, high) == get_dtype_range(self.dtype)
            else ops.clamp(x, min_val=low, max_val=high)
        )


def _can_tie(ratio: Any, dtype: np.dtype) -> bool:
    """Return whether an integer times `ratio` can be an exact tie without saturating `dtype`.

    The smallest tie is half the odd part of the multiplier. If no tie is possible, rounding half
    up, which every integer accelerator supports, equals rounding half to even.
    """
    multiplier = np.asarray(quantize_multiplier(ratio)[0])
    multiplier = multiplier[multiplier > 0]  # a ratio that is flushed to 0 gives no tie
    return bool((multiplier // (multiplier & -multiplier) < 2 << 8 * dtype.itemsize).any())


def requantize(
    x: Operand,
    scale: Any,
    target: OutputQuantization,
    zero_point: int = 0,
    can_tie: bool | None = None,
) -> Operand:
    """Requantize `x` to `target`. `scale` is a scalar, or a vector along the last axis."""
    ratio = np.asarray(scale, FLOAT64) / target.scale
    if (ratio == 1).all() and (x.dtype, zero_point) == (target.dtype, target.zero_point):
        return target.clamp(x)
    multiplier, shift = quantize_multiplier(ratio)
    can_tie = _can_tie(ratio, target.dtype) if can_tie is None else can_tie
    scaled = ops.rescale(
        x,
        multiplier=multiplier,
        shift=shift,
        dtype=target.dtype,
        input_zp=zero_point,
        output_zp=target.zero_point,
        rounding="half_even" if can_tie else "single",
    )
    return target.clamp(scaled)


def requantize_operand(x: QuantizedOperand, target: OutputQuantization) -> LazyOperand:
    return layout.apply_elementwise(
        lambda q: requantize(q, x.scale, target, x.zero_point.item()), x.values
    )


def unify_zero_points(
    weight: LazyOperand, zero_point: np.ndarray, axis: int | None
) -> tuple[LazyOperand, int]:
    """Return `weight` and one zero point. Differing zero points are subtracted in int16."""
    if (zero_point == zero_point.flat[0]).all():
        return weight, int(zero_point.flat[0])
    require(axis is not None, "the weight has per-channel zero points but no output channel axis.")
    offsets = zero_point.astype(INT16).reshape(-1, *[1] * (len(weight.shape) - 1 - (axis or 0)))
    return layout.apply_elementwise(
        lambda w, z: ops.sub(ops.cast(w, dtype=INT16), z), weight, offsets
    ), 0


def lower_quantized_linear_op(
    ctx: LoweringContext,
    linear_op: LinearOp,
    x: QuantizedOperand,
    w: QuantizedOperand,
    bias: Operand | None,
    target: OutputQuantization,
) -> LazyOperand:
    """Lower a quantized convolution or matmul. `bias` has the scale `x.scale * w.scale`."""
    weight, weight_zp = unify_zero_points(w.values, w.zero_point, linear_op.weight_axis)
    if bias is not None and weight.dtype == INT16:
        bias = ops.cast(bias, dtype=np.int64)

    def requantize_sums(sums: Operand) -> Operand:
        return requantize(sums, x.scale * w.scale, target)

    return linear_op.compute(
        ctx, LinearOperands(x.values, weight, bias, x.zero_point.item(), weight_zp, requantize_sums)
    )


def _rescale_to_int32(x: Operand, zero_point: np.ndarray, ratio: float = 1) -> Operand:
    multiplier, shift = quantize_multiplier(ratio)
    return ops.rescale(
        x, multiplier=multiplier, shift=shift, dtype=INT32, input_zp=zero_point.item()
    )


def lower_quantized_add(
    combine: Any, a: QuantizedOperand, b: QuantizedOperand, target: OutputQuantization
) -> LazyOperand:
    """Add or subtract in int32, at the output scale divided by the largest safe power of two."""
    ratios = [operand.scale.item() / target.scale for operand in (a, b)]
    precision_factor = 2.0 ** (_ACCUMULATOR_BITS - 8 - math.frexp(sum(ratios))[1])
    can_tie = any(_can_tie(ratio, target.dtype) for ratio in ratios)

    def compute(*operands: Operand) -> Operand:
        rescaled = map(
            _rescale_to_int32,
            operands,
            (a.zero_point, b.zero_point),
            (r * precision_factor for r in ratios),
            strict=True,
        )
        return requantize(
            combine(*rescaled), target.scale / precision_factor, target, can_tie=can_tie
        )

    return layout.apply_elementwise(compute, a.values, b.values)


def lower_quantized_mul(
    a: QuantizedOperand, b: QuantizedOperand, target: OutputQuantization
) -> LazyOperand:
    def compute(*operands: Operand) -> Operand:
        product = ops.mul(
            *map(_rescale_to_int32, operands, (a.zero_point, b.zero_point), strict=True)
        )
        return requantize(product, a.scale * b.scale, target)

    return layout.apply_elementwise(compute, a.values, b.values)


def lower_quantized_average(
    x: QuantizedOperand, axes: Sequence[AxisWindow], target: OutputQuantization
) -> LazyOperand:
    """Average, counting padding, as a depthwise convolution with ones so that it rounds once."""
    pixels, kernel = layout.to_channels_last(x.values), [axis.kernel for axis in axes]
    channels = pixels.shape[-1]
    ones = compose.broadcast_to(np.ones((), np.int8), (channels, *kernel, 1))

    def requantize_sums(sums: Operand) -> Operand:
        return requantize(sums, x.scale / math.prod(kernel), target)

    operands = LinearOperands(pixels, ones, input_zp=x.zero_point.item(), epilogue=requantize_sums)
    return layout.to_channels_first(convolve(pixels, ones, axes, channels, operands))


def lower_to_lookup_table(
    x: LazyOperand, function: Callable[[LazyOperand], LazyOperand]
) -> LazyOperand:
    """Lower an elementwise `function` of 8-bit integers to a 256-entry lookup table."""
    low, high = get_dtype_range(x.dtype)
    if x.dtype.itemsize != 1:
        raise InvalidModelError(f"the input must have an 8-bit dtype, got {x.dtype}.")
    table = function(np.arange(low, high + 1).astype(x.dtype))
    return layout.apply_elementwise(lambda q: ops.table(q, table), x)
