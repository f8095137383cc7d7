"""Rules for rescale and cast, which join the operation that produces their input if they can."""

import math
from functools import partial

import numpy as np

from workbench.backends.npu.lowering.builder import (
    NARROW_DTYPES,
    FallbackError,
    LayerBuilder,
    Lowered,
    OutputStage,
    Rule,
    build_copy,
    build_pointwise,
    get_operands,
    get_scalar,
)
from workbench.backends.npu.lowering.convolution import (
    lower_convolution,
    lower_matmul,
    lower_transpose_convolution,
)
from workbench.backends.npu.lowering.elementwise import (
    cast_wrapping,
    lower_arithmetic,
    lower_right_shift,
)
from workbench.backends.npu.lowering.movement import lower_resize
from workbench.backends.npu.lowering.pooling import lower_reduce_sum
from workbench.backends.npu.lowering.scaled_add import match_scaled_add
from workbench.backends.npu.lowering.tables import lower_table
from workbench.backends.npu.stream.operation import Operator, Rounding, Scale
from workbench.backends.npu.tensor_view import TensorView, get_nhwc_shape
from workbench.core import compose, ops
from workbench.core.dtypes import INT32, INT64
from workbench.core.graph import Node, Operand

_MAC_RULES: dict[str, Rule] = {
    **dict.fromkeys(("conv2d", "depthwise_conv2d"), lower_convolution),
    **{"transpose_conv2d": lower_transpose_convolution, "matmul": lower_matmul},
}
# The rules that take any output stage, and return None if they cannot apply it.
STAGED_RULES: dict[str, Rule] = {
    **_MAC_RULES,
    **dict.fromkeys(("add", "sub", "mul", "abs"), lower_arithmetic),
    **{"reduce_sum": lower_reduce_sum, "table": lower_table},
    "arithmetic_right_shift": lower_right_shift,
}


def lower_rescale(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    (x,), attributes = get_operands(node), node.attributes
    input_zp, output_zp = attributes["input_zp"], attributes["output_zp"]
    rounding = Rounding.DOUBLE if attributes["rounding"] == "double" else Rounding.HALF_UP
    stage = OutputStage(
        stage.output, attributes["multiplier"], attributes["shift"], rounding, output_zp
    )
    if operations := match_scaled_add(builder, node, stage):
        return operations
    if output_zp and node.output.dtype == INT32:  # the hardware adds no zero point to int32
        return ops.add(node.op(x, **attributes | {"output_zp": 0}), output_zp)
    if input_zp and x.dtype == INT32:
        return node.op(ops.sub(x, input_zp), **attributes | {"input_zp": 0})
    if attributes["rounding"] == "half_even":
        return _expand_half_even(node, stage)
    if shifted := _merge_right_shifts(builder, node, stage):
        return shifted
    if x.dtype not in NARROW_DTYPES and (fused := _fuse_into_producer(builder, x, stage)):
        return fused
    output, source = stage.create_view(*x.shape), builder.create_narrow_view(x)
    if source is None:
        return _multiply_int32(builder, x, stage)
    source = source._replace(zero_point=source.zero_point + input_zp)
    if stage.scale is None:  # only a convolution has a scale for each channel
        narrow, zero_point = builder.find_narrow_source(x) or (x, 0)
        pixels = compose.reshape(narrow, get_nhwc_shape(x.shape))
        ones = np.ones((1, 1, x.shape[-1], 1), np.int8)
        sums = ops.depthwise_conv2d(pixels, ones, input_zp=zero_point + input_zp)
        return node.op(sums, **attributes | {"input_zp": 0})
    if output.dtype in NARROW_DTYPES:
        return build_copy(output, source, scale=stage.scale, rounding=rounding)
    one = builder.create_view(np.ones((), source.dtype))
    return build_pointwise(
        Operator.MUL, output, [source, one], scale=stage.scale, rounding=rounding
    )


def _fuse_into_producer(builder: LayerBuilder, x: Operand, stage: OutputStage) -> Lowered:
    """Return the operations that compute `x` and apply `stage` to it, or None."""
    depth = x.shape[-1:]
    while (node := builder.get_producer(x)) and not builder.is_stored(x):
        name, source = node.op.name, get_operands(node)[0]
        producer = builder.get_producer(source)
        # TFLite's 16-bit kernels may accumulate in 32 bits, and leave overflow undefined.
        is_accumulator = producer and producer.op.name in _MAC_RULES and x.dtype == INT32
        if name == "reshape" or (name == "cast" and is_accumulator):
            x = source
            continue
        if name == "concat" and stage.scale and not builder.is_from_model(node):
            return _rescale_parts(node, stage)
        if name not in STAGED_RULES or (stage.scale is None and x.shape[-1:] != depth):
            break
        lowered = STAGED_RULES[name](builder, node, stage)
        if lowered is None or isinstance(lowered, list):
            return lowered
        x = lowered
    return None


def _rescale_parts(concat: Node, stage: OutputStage) -> Operand:
    """Apply `stage` to each part of a matrix product, so that no int32 sum reaches memory."""
    rescale = partial(
        ops.rescale,
        multiplier=stage.multiplier,
        shift=stage.shift,
        dtype=stage.output.dtype,
        output_zp=stage.zero_point,
        rounding="double" if stage.rounding is Rounding.DOUBLE else "single",
    )
    return compose.concatenate([*map(rescale, get_operands(concat))], concat.attributes["axis"])


def _multiply_int32(builder: LayerBuilder, x: Operand, stage: OutputStage) -> Lowered:
    source = builder.create_view(x)
    if stage.scale is None:
        raise FallbackError(
            "it rescales int32 by channel, which the NPU does only after a convolution"
        )
    multiplier = builder.create_view(np.asarray(stage.scale.multiplier, INT32))
    return build_pointwise(
        Operator.MUL,
        stage.create_view(*x.shape),
        [source, multiplier],
        scale=Scale(1, stage.scale.shift),
        rounding=stage.rounding,
    )


def _merge_right_shifts(builder: LayerBuilder, node: Node, stage: OutputStage) -> Operand | None:
    """Rewrite a softmax's last step: rounding down and then half up is one shift, half up."""
    shifts = builder.match_chain(node.inputs[0], "arithmetic_right_shift")
    scale, attributes = stage.scale, node.attributes
    if not (shifts and scale) or builder.is_from_model(node) or shifts[0].attributes["round"]:
        return None
    if scale.multiplier != 1 or not 0 < scale.shift < 32:
        return None
    x, count = get_operands(shifts[0])
    shifted = ops.arithmetic_right_shift(x, ops.add(count, scale.shift), round=True)
    return node.op(shifted, **attributes | {"multiplier": 2, "shift": 1})


def _expand_half_even(node: Node, stage: OutputStage) -> Operand:
    """Round half up and half down, which differ only at a tie, and take the even one."""
    (x,), attributes = get_operands(node), node.attributes
    if stage.scale is None or x.dtype == INT64 or node.output.dtype not in NARROW_DTYPES:
        raise FallbackError(
            "it rounds ties to even, which the NPU does not",
            "use scales whose ratio is not a short binary fraction",
        )
    scale_half_up = partial(
        ops.rescale, multiplier=stage.multiplier, shift=stage.shift, dtype=INT32
    )
    centered = compose.cast(x, INT32)
    centered = ops.sub(centered, attributes["input_zp"]) if attributes["input_zp"] else centered
    up, down = scale_half_up(centered), ops.negate(scale_half_up(ops.negate(centered)))
    even = ops.mul(ops.rescale(ops.add(up, down), multiplier=1, shift=2, dtype=INT32), 2)
    rounded = ops.minimum(ops.maximum(even, down), up)
    return ops.rescale(
        rounded, multiplier=2, shift=1, dtype=node.output.dtype, output_zp=stage.zero_point
    )


def lower_cast(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    (x,) = get_operands(node)
    if node.output.dtype == INT64 and builder.match_chain(x, "argmax"):
        words = TensorView.create_dense(node.output, INT32, (x.size, 2))
        halves = builder.create_view(x).reshape(x.size, 1), builder.create_view(np.zeros(1, INT32))
        return [item for i in (0, 1) for item in build_copy(words.slice(1, i, 1), halves[i])]
    if resize := _match_rounded_resize(builder, x):
        return lower_resize(builder, resize, stage, is_rounded_mean=True)
    if x.dtype.kind not in "iu":
        builder.create_view(x)  # raises, and names the dtype
    if builder.may_overflow(node) and node.output.dtype in NARROW_DTYPES:
        return cast_wrapping(x, node.output.dtype)
    if builder.may_overflow(node):
        raise FallbackError(f"its cast to {node.output.dtype} may wrap, where the NPU saturates")
    return ops.rescale(x, multiplier=2, shift=1, dtype=node.output.dtype)


def _match_rounded_resize(builder: LayerBuilder, x: Operand) -> Node | None:
    """Return the bilinear resize whose sums `x` divides by its weights, ties away from zero."""
    if not (nodes := builder.match_chain(x, "arithmetic_right_shift", "add", "resize")):
        return None
    shift, add, resize = nodes
    signs = builder.match_chain(add.inputs[1], "arithmetic_right_shift")
    is_rounded_mean = (
        signs
        and signs[0].inputs[0] is resize.output
        and (get_scalar(signs[0].inputs[1]), signs[0].attributes["round"])
        == (8 * x.dtype.itemsize - 1, False)
        and shift.attributes["round"]
        and 1 << (get_scalar(shift.inputs[1]) or 0) == math.prod(resize.attributes["scale"][::2])
    )
    return resize if is_rounded_mean and resize.attributes["mode"] == "bilinear" else None
