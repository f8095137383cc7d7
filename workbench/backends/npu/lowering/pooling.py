"""Rules for pools and reductions."""

import math
from itertools import groupby, product

import numpy as np

from workbench.backends.npu.layers import MAX_PADDING, Filter, TensorOperation
from workbench.backends.npu.lowering.builder import (
    MAX_AXIS_SIZE,
    NARROW_DTYPES,
    FallbackError,
    LayerBuilder,
    Lowered,
    OutputStage,
    get_operands,
    require_operation_count,
)
from workbench.backends.npu.lowering.convolution import (
    MAX_KERNEL_AREA,
    MAX_KERNEL_HEIGHT,
    build_convolution,
    create_scale_records,
)
from workbench.backends.npu.lowering.wrapping_sum import expand_wrapping_sum
from workbench.backends.npu.stream.operation import Kernel, Operator, Padding, Rounding, Scale
from workbench.backends.npu.tensor_view import TensorView, get_nhwc_shape
from workbench.backends.strides import get_reduction_sizes
from workbench.core import compose, ops, window
from workbench.core.dtypes import INT16, INT32, get_dtype_range
from workbench.core.fixed_point import compute_reciprocal_scale
from workbench.core.graph import Node, Operand
from workbench.core.op_definition import CoreOp
from workbench.graph.tensor import format_shape
from workbench.utils.int_math import ceil_div

_MAX_POOL_HEIGHT, _MAX_POOL_AREA = 256, 1 << 16
_MAX_EXACT_SUM = 1 << 29  # below it, `compute_division_scale` rounds as a division does
_ARGMAX_INDEX_BITS = 7  # beside an 8-bit value in a 16-bit key
_MAX_KEY_PARTS, _MIN_KEY_COUNT = 8, 4096  # many keys are computed in parts, to take less memory


def _create_pool_input(builder: LayerBuilder, node: Node) -> TensorView:
    source, kernel = builder.create_view(get_operands(node)[0]), node.attributes["kernel"]
    if source.dtype not in NARROW_DTYPES:
        raise FallbackError(f"it pools {source.dtype}; the NPU pools 8 or 16 bits")
    if kernel[0] > _MAX_POOL_HEIGHT or math.prod(kernel) > _MAX_POOL_AREA:
        raise FallbackError(
            f"its window is {format_shape(kernel)}, past 256 rows or 65,536 elements",
            "pool in two steps",
        )
    return source


def lower_max_pool(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    source, attributes = _create_pool_input(builder, node), node.attributes
    if max(attributes["pad"]) > MAX_PADDING:
        raise FallbackError(
            f"it pads by {max(attributes['pad'])}, past {MAX_PADDING}", "pool in two steps"
        )
    _, height, width, _ = node.output.shape
    operation = TensorOperation(
        Operator.MAX_POOL,
        stage.create_view(*node.output.shape),
        (source,),
        Kernel(*attributes["kernel"], *attributes["stride"]),
        Padding(*attributes["pad"][::2]),
    )
    return [operation.crop(1, 0, height).crop(2, 0, width)]


def compute_division_scale(count: int) -> Scale:
    """Return a scale just above `1 / count`, so that rounding half up takes ties away from zero."""
    shift = 30 + (count - 1).bit_length()
    return Scale((1 << shift) // count + 1, shift)


def lower_average_pool(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    """Lower to an unpadded pool for each size of window: a padded one's rounding is unknown."""
    attributes = node.attributes
    source = _create_pool_input(builder, node)._replace(zero_point=attributes["input_zp"])
    output = stage.create_view(*node.output.shape)._replace(zero_point=attributes["output_zp"])
    is_division = attributes["rounding"] == "half_away"
    max_element = max(abs(bound - source.zero_point) for bound in get_dtype_range(source.dtype))
    if is_division and max_element * math.prod(attributes["kernel"]) >= _MAX_EXACT_SUM:
        raise FallbackError(
            f"its window is {format_shape(attributes['kernel'])}, too large to divide exactly",
            "pool in two steps",
        )
    axes = []  # for each: the first output, the output count, the first input and the window size
    for index in (0, 1):
        geometry = (attributes["kernel"][index], attributes["stride"][index], 1)
        windows = (
            (row, window.compute_input_rows(row, row + 1, source.shape[index + 1], *geometry, pad))
            for pad in [attributes["pad"][2 * index]]
            for row in range(output.shape[index + 1])
        )
        runs = ([*run] for _, run in groupby(windows, key=lambda item: item[1][2:]))
        axes.append([(row, 1 + len(rest), r.start, r.stop - r.start) for (row, r), *rest in runs])
    require_operation_count(math.prod(map(len, axes)))
    operations = []
    for runs_by_axis in product(*axes):
        part, pixels = output, source
        for axis, (first_output, count, first_input, size) in enumerate(runs_by_axis, 1):
            extent = window.compute_input_extent(count, attributes["stride"][axis - 1], size)
            part = part.slice(axis, first_output, count)
            pixels = pixels.slice(axis, first_input, extent)
        kernel = Kernel(runs_by_axis[0][3], runs_by_axis[1][3], *attributes["stride"])
        area = kernel.height * kernel.width
        scale = compute_division_scale(area) if is_division else compute_reciprocal_scale(area)
        operations.append(
            TensorOperation(
                Operator.AVERAGE_POOL,
                part,
                (pixels,),
                kernel,
                scale=Scale(*map(int, scale)),
                rounding=Rounding.HALF_UP,
            )
        )
    return operations


def _shape_as_windows(
    node: Node, stage: OutputStage, source: TensorView
) -> tuple[TensorView, TensorView, tuple[int, int]]:
    """Return the output, the input and the kernel of a window that spans the reduced axis."""
    outer, count, inner = get_reduction_sizes(node)
    _, height, width, depth = get_nhwc_shape(source.source.shape)
    if (height * width, depth) == (count, inner) and height <= MAX_KERNEL_HEIGHT:
        source = source.reshape(outer, height, width, depth)  # so it can stay in bricks
        return stage.create_view(outer, 1, 1, inner), source, (height, width)
    return stage.create_view(1, outer, 1, inner), source.reshape(1, outer, count, inner), (1, count)


def _reduce_in_two_steps(node: Node, x: Operand, first_count: int) -> Operand:
    outer, count, inner = get_reduction_sizes(node)
    parts = node.op(compose.reshape(x, (outer, count // first_count, first_count, inner)), axis=2)
    return compose.reshape(node.op(parts, axis=1), node.output.shape)


def _find_largest_divisor(number: int, maximum: int) -> int:
    return next(divisor for divisor in range(maximum, 0, -1) if number % divisor == 0)


def lower_reduce_sum(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    (x,), (outer, count, inner) = get_operands(node), get_reduction_sizes(node)
    if wrapped := expand_wrapping_sum(builder, node):
        return wrapped
    builder.require_no_overflow(node)
    is_narrow = builder.find_narrow_source(x) is not None
    max_count = MAX_AXIS_SIZE if inner == 1 else MAX_KERNEL_AREA
    if count > max_count and (divisor := _find_largest_divisor(count, max_count)) > 1:
        return _reduce_in_two_steps(node, x, divisor)
    if count > MAX_AXIS_SIZE:
        raise FallbackError(
            f"it sums {count:,} elements, a prime number past {MAX_AXIS_SIZE:,}",
            "reduce in two steps",
        )
    if inner > 1 and (count > max_count or not is_narrow):
        rows = ops.transpose(compose.reshape(x, (outer, count, inner)), perms=(0, 2, 1))
        return compose.reshape(ops.reduce_sum(rows, axis=2), node.output.shape)
    if stage.scale is None:
        return None
    source = builder.create_narrow_view(x) or builder.create_view(x)
    if inner > 1:  # a depthwise convolution with ones
        output, source, kernel = _shape_as_windows(node, stage, source)
        ones = Filter(np.ones((inner, *kernel, 1), np.int16), create_scale_records(stage, inner))
        return [build_convolution(stage, output, source, ones)]
    *plane, depth = get_nhwc_shape(source.source.shape)
    plane = plane if (math.prod(plane), depth) == (outer, count) else [1, 1, outer]
    output, source = stage.create_view(*plane, 1), source.reshape(*plane, count)
    if is_narrow:  # Vela never gives REDUCE_SUM an input zero point; it convolves with ones
        ones = Filter(np.ones((1, 1, 1, count), np.int16), create_scale_records(stage, 1))
        return [build_convolution(stage, output, source, ones)]
    return [
        TensorOperation(
            Operator.REDUCE_SUM, output, (source,), scale=stage.scale, rounding=stage.rounding
        )
    ]


def lower_reduce_max(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    (x,), count = get_operands(node), get_reduction_sizes(node)[1]
    if x.dtype not in NARROW_DTYPES or count > _MAX_POOL_AREA:
        return _reduce_by_halves(node, ops.maximum)
    output, source, kernel = _shape_as_windows(node, stage, builder.create_view(x))
    return [TensorOperation(Operator.MAX_POOL, output, (source,), Kernel(*kernel))]


def lower_reduce_min(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    (x,) = get_operands(node)
    if x.dtype not in NARROW_DTYPES:
        return _reduce_by_halves(node, ops.minimum)
    return ops.bitwise_not(ops.reduce_max(ops.bitwise_not(x), axis=node.attributes["axis"]))


def _reduce_by_halves(node: Node, combine: CoreOp) -> Operand:
    """Combine the two halves of the axis, which overlap if its size is odd, and reduce those."""
    (x,), axis = get_operands(node), node.attributes["axis"]
    if x.shape[axis] == 1:
        return x
    half = (x.shape[axis] + 1) // 2
    halves = (compose.slice_axes(x, {axis: part}) for part in (slice(half), slice(-half, None)))
    return node.op(combine(*halves), axis=axis)


def lower_argmax(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    """Take the maximum of 16-bit keys: each value, followed by the complement of its index."""
    (x,), count, radix = get_operands(node), get_reduction_sizes(node)[1], 1 << _ARGMAX_INDEX_BITS
    if x.dtype.itemsize > 1 or count > radix:
        raise FallbackError(f"the NPU finds the greatest of at most {radix} values of 8 bits")
    x = compose.move_axis(x, node.attributes["axis"], -1)
    batch_size, height, width, _ = get_nhwc_shape(x.shape)
    pixels = compose.reshape(x, (1, batch_size * height, width, count))
    row_count = max(ceil_div(pixels.shape[1], _MAX_KEY_PARTS), _MIN_KEY_COUNT // (width * count))
    maxima = []
    for start in range(0, pixels.shape[1], row_count):
        keys = ops.depthwise_conv2d(
            compose.slice_axes(pixels, {1: slice(start, start + row_count)}),
            np.full((1, 1, count, 1), radix, np.uint8),
            np.arange(radix - 1, radix - 1 - count, -1, dtype=INT32),
        )
        maxima.append(ops.reduce_max(ops.rescale(keys, multiplier=2, shift=1, dtype=INT16), axis=3))
    key = ops.cast(compose.concatenate(maxima, 1), dtype=INT32)
    value = ops.mul(ops.arithmetic_right_shift(key, _ARGMAX_INDEX_BITS), radix)
    return compose.reshape(ops.add(ops.sub(value, key), radix - 1), node.output.shape)
