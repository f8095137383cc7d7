"""Rules for elementwise arithmetic. 8-bit and 16-bit operands stay narrow where they can."""

import numpy as np

from workbench.backends.npu.lowering.builder import (
    NARROW_DTYPES,
    FallbackError,
    LayerBuilder,
    Lowered,
    OutputStage,
    build_copy,
    build_pointwise,
    get_operands,
    get_scalar,
)
from workbench.backends.npu.lowering.wrapping_sum import expand_wrapping_sum
from workbench.backends.npu.stream.operation import Operator, Rounding, Scale
from workbench.backends.npu.tensor_view import TensorView
from workbench.core import compose, ops
from workbench.core.dtypes import INT32, get_dtype_range
from workbench.core.graph import Node, Operand, Value
from workbench.core.range_analysis import get_range

_OPERATORS = {
    **{"add": Operator.ADD, "sub": Operator.SUB, "mul": Operator.MUL, "abs": Operator.ABS},
    **{"minimum": Operator.MIN, "maximum": Operator.MAX, "clz": Operator.CLZ},
}


def create_constant_view(constant: np.ndarray, dtype: np.dtype) -> TensorView | None:
    """Return `constant` as elements of `dtype` and a zero point, if its range allows."""
    (low, high), (minimum, maximum) = get_range(constant), map(int, get_dtype_range(dtype))
    zero_point = 0 if minimum <= low and high <= maximum else minimum - min(low, 0)
    if max(high, 0) + zero_point > maximum:
        return None
    array = np.array(constant.astype(np.int64) + zero_point, order="C").astype(dtype)
    return TensorView.create_dense(array, dtype, array.shape)._replace(zero_point=zero_point)


def _create_narrow_views(builder: LayerBuilder, operands: list[Operand]) -> list[TensorView]:
    """Return views of `operands` with one narrow dtype, or none if there is no such dtype."""
    sources = [builder.find_narrow_source(x) for x in operands if isinstance(x, Value)]
    dtypes = {source[0].dtype for source in sources if source}
    if len(dtypes) != 1 or None in sources:
        return []
    views = [
        builder.create_narrow_view(x) if isinstance(x, Value) else create_constant_view(x, *dtypes)
        for x in operands
    ]
    return [view for view in views if view] if all(views) else []


def lower_arithmetic(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    """Lower add, sub, mul or abs, and apply `stage` in the same operation if the hardware can."""
    if normalized := _match_normalized_sum(builder, node):
        return normalized
    operands, scale, rounding = get_operands(node), stage.scale, stage.rounding
    if node.op.name == "mul" and node.output.dtype == INT32 and not node.attributes["shift"]:
        factor = get_scalar(operands[1]) or 0
        is_shift = factor > 0 and factor.bit_count() == 1 and operands[0].size == node.output.size
        if is_shift and builder.may_overflow(node):
            return _shift_left_wrapping(operands[0], np.asarray(factor.bit_length() - 1, INT32))
    if wrapped := _expand_narrow_overflow(builder, node) or expand_wrapping_sum(builder, node):
        return wrapped
    builder.require_no_overflow(node)
    if shift := node.attributes.get("shift"):
        if stage.output is not node.output:
            return None
        scale = Scale(1, shift)
    if scale is None:
        return None
    if not (views := _create_narrow_views(builder, operands)):
        if scale.multiplier != 1:  # on 32-bit operands, the hardware uses only the shift
            return None
        views = [builder.create_int32_view(operand) for operand in operands]
    output = stage.create_view(*node.output.shape)
    return build_pointwise(_OPERATORS[node.op.name], output, views, scale=scale, rounding=rounding)


def _expand_narrow_overflow(builder: LayerBuilder, node: Node) -> Operand | None:
    """Compute an 8-bit or 16-bit result that may wrap around in int32, and then wrap it."""
    if node.output.dtype not in NARROW_DTYPES or not builder.may_overflow(node):
        return None
    result = node.op(*(ops.cast(x, dtype=INT32) for x in get_operands(node)), **node.attributes)
    return cast_wrapping(result, node.output.dtype)


def cast_wrapping(x: Operand, dtype: np.dtype) -> Operand:
    """Return the low bits of `x`. The hardware saturates, so the high ones are subtracted."""
    x, bits = compose.cast(x, INT32), 8 * dtype.itemsize
    half = ops.mul(ops.arithmetic_right_shift(x, bits, round=dtype.kind == "i"), 1 << bits - 1)
    return ops.cast(ops.sub(ops.sub(x, half), half), dtype=dtype)


def lower_unscaled(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    """Lower minimum, maximum or clz."""
    views = [builder.create_view(operand) for operand in get_operands(node)]
    return build_pointwise(_OPERATORS[node.op.name], stage.create_view(*node.output.shape), views)


def lower_negate(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    if wrapped := _expand_narrow_overflow(builder, node):
        return wrapped
    builder.require_no_overflow(node)
    return ops.sub(0, get_operands(node)[0])


def lower_bitwise_not(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    return ops.sub(int(sum(get_dtype_range(node.output.dtype))), get_operands(node)[0])


def lower_clamp(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    (x,), low, high = get_operands(node), node.attributes["min_val"], node.attributes["max_val"]
    if x.dtype == INT32:
        return ops.minimum(ops.maximum(x, int(low)), int(high))
    source = builder.create_view(x)
    return build_copy(stage.create_view(*x.shape), source, clamp=(int(low), int(high)))


def _require_shift_range(builder: LayerBuilder, node: Node) -> None:
    low, high = get_range(get_operands(node)[1])
    if builder.is_from_model(node) and not node.check and not 0 <= low <= high < 32:
        raise FallbackError("its shift may be outside 0 to 31", "shift by a constant")


def lower_right_shift(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    x, shift = get_operands(node)
    _require_shift_range(builder, node)
    if stage.scale != Scale():
        return None
    output, count = stage.create_view(*node.output.shape), get_scalar(shift)
    if builder.match_chain(x, "table") and node.attributes["round"] and count == 7:
        interpolated = ops.rescale(x, multiplier=1, shift=count, dtype=np.int16)
        return compose.cast(interpolated, x.dtype)
    if node.attributes["round"]:
        views = [builder.create_int32_view(operand) for operand in (x, shift)]
        return build_pointwise(Operator.SHR, output, views, rounding=Rounding.HALF_UP)
    if count is None:
        raise FallbackError("the NPU has no shift by a tensor that rounds down")
    # Subtracting a half turns rounding half up into rounding down.
    views = [builder.create_int32_view(item) for item in (x, np.asarray(1 << count >> 1, INT32))]
    return build_pointwise(
        Operator.SUB, output, views, scale=Scale(1, count), rounding=Rounding.HALF_UP
    )


def lower_left_shift(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    x, shift = get_operands(node)
    _require_shift_range(builder, node)
    if x.dtype != INT32:
        raise FallbackError(f"it shifts {x.dtype} left; the NPU shifts int32")
    if builder.may_overflow(node):
        return _shift_left_wrapping(x, shift)
    views = [builder.create_view(operand) for operand in (x, shift)]
    return build_pointwise(Operator.SHL, stage.create_view(*node.output.shape), views)


def _shift_left_wrapping(x: Operand, shift: Operand) -> Operand:
    """The hardware saturates, so first subtract the bits that leave, in two halves that fit."""
    high_bits = ops.arithmetic_right_shift(x, ops.sub(32, shift), round=True)
    half = ops.logical_left_shift(high_bits, ops.sub(31, shift))
    return ops.logical_left_shift(ops.sub(ops.sub(x, half), half), shift)


def _match_normalized_sum(builder: LayerBuilder, node: Node) -> Operand | None:
    """Rewrite a softmax's `(1 + fraction) / 2`: its sum, with the leading one shifted to bit 30."""
    names = "add", "arithmetic_right_shift", "bitwise_and", "logical_left_shift"
    if builder.is_from_model(node) or not (nodes := builder.match_chain(node.output, *names)):
        return None
    total, leading_zeros = get_operands(nodes[-1])
    return ops.logical_left_shift(total, ops.sub(leading_zeros, 1))


def lower_select(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    """Lower a PReLU, `x < 0 ? f(x) : g(x)`, as `f(min(x, 0)) + g(max(x, 0)) - f(0)`."""
    condition, *branches = get_operands(node)
    comparisons = builder.match_chain(condition, "greater")
    is_sign_test = comparisons and get_scalar(comparisons[0].inputs[0]) == 0
    narrow = builder.find_narrow_source(get_operands(comparisons[0])[1]) if is_sign_test else None
    error = FallbackError("the NPU has no select operation")
    if not narrow or node.output.dtype not in NARROW_DTYPES:
        raise error
    x, zero_point = narrow
    if any(builder.collect_expression(branch)[1] != {x} for branch in branches):
        raise error
    at_zero = [builder.evaluate(item, {x: np.asarray(zero_point, x.dtype)}) for item in branches]
    if (offset := get_scalar(np.concatenate(at_zero, axis=None))) is None:
        raise error
    low, high = map(int, get_dtype_range(x.dtype))
    terms = []
    for branch, bounds in zip(branches, ((low, zero_point), (zero_point, high)), strict=True):
        half = ops.clamp(x, min_val=bounds[0], max_val=bounds[1])
        terms.append(ops.sub(ops.cast(builder.substitute(branch, x, half), dtype=INT32), offset))
    total = ops.add(*terms)
    return ops.rescale(total, multiplier=2, shift=1, dtype=node.output.dtype, output_zp=offset)
