"""Rules for the ops that run on the MAC array: convolutions and matrix products."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from workbench.backends.npu.layers import MAX_PADDING, MAX_STRIDE, Filter, TensorOperation
from workbench.backends.npu.lowering.builder import (
    MAX_AXIS_SIZE,
    NARROW_DTYPES,
    QUANTIZE_REMEDY,
    FallbackError,
    LayerBuilder,
    Lowered,
    OutputStage,
    get_operands,
    require_operation_count,
)
from workbench.backends.npu.stream.operation import Kernel, Operator, Padding
from workbench.backends.npu.stream.weights import ScaleRecords, choose_traversal
from workbench.backends.npu.tensor_view import TensorView
from workbench.core import compose, ops, window
from workbench.core.dtypes import INT32, get_dtype_range
from workbench.core.graph import Node, Operand, Value
from workbench.core.window import compute_phase_window
from workbench.graph.tensor import format_shape
from workbench.utils.int_math import ceil_div

MAX_KERNEL_HEIGHT, MAX_KERNEL_AREA = 64, 4096  # after dilation
MAX_WEIGHT = 255  # in magnitude, after its zero point is subtracted
_MAX_WEIGHT_SUM = 127 << 16
_MAX_BIAS = 1 << 39
_PART_PRODUCT_COUNT, _MAX_PART_COUNT = 2048, 256  # for the product of two run-time matrices


def lower_convolution(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    """Lower conv2d or depthwise_conv2d, with an operation for each group of channels."""
    (x, weight, bias), attributes = node.inputs, node.attributes
    assert x is not None and weight is not None
    is_depthwise = node.op.name == "depthwise_conv2d"
    if not is_depthwise and isinstance(weight, Value) and _is_fully_connected(node):
        rows, columns = (compose.reshape(item, (item.shape[0], -1)) for item in (x, weight))
        sums = _expand_product(rows, attributes["input_zp"], columns, attributes["weight_zp"])
        sums = sums if bias is None else ops.add(*compose.align_ranks(sums, bias))
        return compose.reshape(sums, node.output.shape)
    source, weights, records = _get_linear_operands(builder, node, stage)
    group_count = source.shape[3] if is_depthwise else attributes["groups"]
    if is_depthwise:
        weights = weights.reshape(*weights.shape[:2], -1, 1).transpose(2, 0, 1, 3)
    output = stage.create_view(*node.output.shape)
    geometry = attributes["stride"], attributes["dilation"], attributes["pad"][::2]
    if group_count == len(weights) == source.shape[3] > 1:
        return [build_convolution(stage, output, source, Filter(weights, records), *geometry)]
    require_operation_count(group_count)
    count, depth = len(weights) // group_count, weights.shape[3]
    return [
        build_convolution(
            stage,
            output.slice(3, index * count, count),
            source.slice(3, index * depth, depth),
            Filter(weights[part], ScaleRecords(*(field[part] for field in records))),
            *geometry,
        )
        for index in range(group_count)
        for part in [slice(index * count, (index + 1) * count)]
    ]


def _is_fully_connected(node: Node) -> bool:
    is_pointwise = all(item.shape[1:3] == (1, 1) for item in (*get_operands(node)[:2], node.output))
    return is_pointwise and node.attributes["groups"] == 1 and not any(node.attributes["pad"])


def lower_transpose_convolution(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    """Lower to one convolution for each phase of the stride, which writes every nth output."""
    source, weights, records = _get_linear_operands(builder, node, stage)
    strides, offsets = node.attributes["stride"], node.attributes["out_pad"][::2]
    phases = [range(min(strides[axis], node.output.shape[axis + 1])) for axis in (0, 1)]
    require_operation_count(math.prod(map(len, phases)))
    operations = []
    for starts in product(*phases):
        output, taps, padding = stage.create_view(*node.output.shape), weights, []
        for axis, start, stride, offset in zip((1, 2), starts, strides, offsets, strict=True):
            output = output.slice(axis, start, ceil_div(output.shape[axis] - start, stride), stride)
            indices, before = compute_phase_window(start, taps.shape[axis], stride, offset)
            taps = taps.take(indices, axis) if indices else 0 * taps.take([0], axis)
            padding.append(before + (not indices))
        operations.append(
            build_convolution(stage, output, source, Filter(taps, records), padding=padding)
        )
    return operations


def lower_matmul(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    (a, b), attributes = get_operands(node), node.attributes
    if isinstance(b, Value):
        columns = compose.move_axis(b, -1, -2)
        return _expand_product(a, attributes["a_zp"], columns, attributes["b_zp"])
    source, weights, records = _get_linear_operands(builder, node, stage)
    *batch_shape, row_count, column_count = node.output.shape
    if math.prod(weights.shape[:-2]) == 1:  # all rows meet the same matrix
        batch_shape, row_count = [], node.output.size // column_count
        source, weights = source.reshape(row_count, -1), weights.reshape(-1, column_count)
    require_operation_count(math.prod(batch_shape))
    depth = weights.shape[-2]
    source = source.reshape(*source.shape[:-1], depth).broadcast((*batch_shape, row_count, depth))
    weights = np.broadcast_to(weights, (*batch_shape, depth, column_count))
    output = stage.create_view(*batch_shape, row_count, column_count)

    def select_matrix(view: TensorView, index: tuple[int, ...]) -> TensorView:
        offset = sum(i * stride for i, stride in zip(index, view.strides, strict=False))
        return view._replace(offset=offset).reshape(1, 1, *view.shape[-2:])

    return [
        build_convolution(
            stage,
            select_matrix(output, index),
            select_matrix(source, index),
            Filter(weights[index].T[:, None, None], records),
        )
        for index in np.ndindex(*batch_shape)
    ]


def _expand_product(rows: Operand, row_zp: int, columns: Operand, column_zp: int) -> Operand:
    """Multiply [..., M, K] by [..., N, K] elementwise, as the MAC array needs constant weights."""
    if max(rows.dtype.itemsize, columns.dtype.itemsize) > 1:
        raise FallbackError(
            "it multiplies run-time matrices wider than 8 bits", "use int8 activations"
        )
    batch_shape = np.broadcast_shapes(rows.shape[:-2], columns.shape[:-2])
    (row_count, depth), column_count = rows.shape[-2:], columns.shape[-2]
    batch_size = math.prod(batch_shape)
    require_operation_count(3 * batch_size)
    # Each product passes through memory as int32, so a few rows are multiplied at a time.
    step = max(
        _PART_PRODUCT_COUNT // (column_count * depth),
        ceil_div(row_count, max(_MAX_PART_COUNT // batch_size, 1)),
    )
    # A single row with too many products is multiplied by a few columns at a time.
    column_step = max(
        _PART_PRODUCT_COUNT // depth,
        ceil_div(column_count, max(_MAX_PART_COUNT // (batch_size * row_count), 1)),
    )
    row_indices, column_indices = (
        np.broadcast_to(np.arange(math.prod(shape)).reshape(shape), batch_shape).ravel().tolist()
        for shape in (rows.shape[:-2], columns.shape[:-2])
    )
    rows = compose.reshape(rows, (-1, 1, depth))
    columns = compose.reshape(columns, (-1, column_count, depth))
    sums = []
    for row_index, column_index in zip(row_indices, column_indices, strict=True):
        matrix = compose.slice_axes(columns, {0: slice(column_index, column_index + 1)})
        stop = (row_index + 1) * row_count
        starts = product(range(stop - row_count, stop, step), range(0, column_count, column_step))
        for start, first_column in starts:
            part = compose.slice_axes(rows, {0: slice(start, min(start + step, stop))})
            block = compose.slice_axes(matrix, {1: slice(first_column, first_column + column_step)})
            factors = (
                ops.sub(ops.cast(item, dtype=INT32), zero_point)
                for item, zero_point in ((part, row_zp), (block, column_zp))
            )
            sums.append(compose.reshape(ops.reduce_sum(ops.mul(*factors), axis=2), (-1,)))
    return compose.reshape(compose.concatenate(sums, 0), (*batch_shape, row_count, column_count))


def _get_linear_operands(
    builder: LayerBuilder, node: Node, stage: OutputStage
) -> tuple[TensorView, np.ndarray, ScaleRecords]:
    """Return the input with its zero point, the weights less theirs, and the scale records."""
    x, weight, *biases = get_operands(node)
    names = ("a_zp", "b_zp") if node.op.name == "matmul" else ("input_zp", "weight_zp")
    input_zp, weight_zp = (node.attributes[name] for name in names)
    if x.dtype not in NARROW_DTYPES:
        raise FallbackError(
            f"it computes on {x.dtype}; the MAC array takes 8 or 16 bits", QUANTIZE_REMEDY
        )
    bias = biases[0] if biases else np.zeros(1, np.int64)
    if isinstance(weight, Value) or isinstance(bias, Value):
        raise FallbackError("its weights or biases are computed at run time", "make them constants")
    if max(weight_zp - int(weight.min()), int(weight.max()) - weight_zp) > MAX_WEIGHT:
        raise FallbackError(f"its weights are {weight.dtype}, past 8 bits", "quantize them to int8")
    if not -_MAX_BIAS <= int(bias.min()) <= int(bias.max()) < _MAX_BIAS:
        raise FallbackError("a bias needs more than 40 bits")
    weights = weight.astype(np.int16) - np.int16(weight_zp)
    if node.output.dtype == INT32 and builder.may_overflow(node) and not node.check:
        _require_int32_sums(node, weights, bias, input_zp)
    return (
        builder.create_view(x)._replace(zero_point=input_zp),
        weights,
        create_scale_records(stage, node.output.shape[-1], bias),
    )


def _require_int32_sums(node: Node, weights: np.ndarray, bias: np.ndarray, input_zp: int) -> None:
    """The reference adds the bias in 32 bits and wraps around; the hardware adds it in 40."""
    channel_count = node.output.shape[-1]
    is_channel_last = node.op.name in ("depthwise_conv2d", "matmul")
    filters = weights.reshape(-1, channel_count).T if is_channel_last else weights
    bounds = np.array(get_dtype_range(get_operands(node)[0].dtype), np.int32) - input_zp
    products = filters.reshape(channel_count, -1, 1) * bounds
    low, high = (bias + item.sum(1, np.int64) for item in (products.min(2), products.max(2)))
    if low.min() < -(1 << 31) or high.max() >= 1 << 31:
        raise FallbackError(
            "a sum of its products and bias may exceed int32", "quantize it with a larger scale"
        )


def create_scale_records(
    stage: OutputStage, channel_count: int, bias: np.ndarray | int = 0
) -> ScaleRecords:
    fields = bias, stage.multiplier, stage.shift
    return ScaleRecords(*(np.broadcast_to(np.int64(field), channel_count) for field in fields))


def build_convolution(
    stage: OutputStage,
    output: TensorView,
    source: TensorView,
    constants: Filter,
    strides: Sequence[int] = (1, 1),
    dilations: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
) -> TensorOperation:
    """Return a convolution, which is depthwise if `constants` has fewer inputs than `source`.

    `padding` is the top and the left one, and crops if negative. The other two sides follow from
    the shapes.
    """
    weights, strides, dilations, padding = constants.weights, [*strides], [*dilations], [*padding]
    is_depthwise = weights.shape[3] < source.shape[3]
    if not is_depthwise and dilations[1] == 1 and strides[1] > MAX_STRIDE:
        source, weights, strides[1], padding[1] = _fold_columns(
            source, weights, strides[1], padding[1], output.shape[2]
        )
    extents = [*map(window.compute_kernel_extent, weights.shape[1:3], dilations, strict=True)]
    _require_kernel_size(extents)
    for index, axis in enumerate((1, 2)):
        size, dilation = source.shape[axis], dilations[index]
        # The hardware dilates by 1 or 2; the remaining factor is zeros between the weights.
        dilations[index] = math.gcd(dilation, 2) if weights.shape[axis] > 1 else 1
        weights = _insert_zeros(weights, axis, dilation // dilations[index])
        # Zero taps are added until each window reaches the input.
        end = window.compute_input_extent(output.shape[axis], strides[index], extents[index])
        before_count, after_count = (
            max(ceil_div(side - extents[index] + 1, dilations[index]), 0)
            for side in (end - padding[index] - size, padding[index])
        )
        extents[index] += (before_count + after_count) * dilations[index]
        _require_kernel_size(extents)
        if before_count or after_count:
            sides = [(0, 0)] * 4
            sides[axis] = before_count, after_count
            weights = window.pad_array(weights, sides)
            padding[index] += before_count * dilations[index]
        if extents[index] == 1 and strides[index] > MAX_STRIDE:
            source = source.slice(axis, -padding[index], output.shape[axis], strides[index])
            strides[index], padding[index] = 1, 0
    _require_accumulator_range(weights)
    traversal = choose_traversal(weights.shape, 8 * source.dtype.itemsize)
    is_part_kernel_first = not is_depthwise and traversal == "part-kernel"
    operation = TensorOperation(
        Operator.DEPTHWISE if is_depthwise else Operator.CONVOLUTION,
        output,
        (source,),
        Kernel._make((*weights.shape[1:3], *strides, *dilations, is_part_kernel_first)),
        Padding(*padding),
        Filter(weights, constants.records),
        rounding=stage.rounding,
    )
    operation = operation.crop(1, 0, output.shape[1]).crop(2, 0, output.shape[2])
    if max(operation.padding) > MAX_PADDING:
        raise FallbackError(
            f"it pads by {max(operation.padding)}, past {MAX_PADDING}", "pad with a PAD op"
        )
    return operation


def _fold_columns(
    source: TensorView, weights: np.ndarray, stride: int, left: int, output_width: int
) -> tuple[TensorView, np.ndarray, int, int]:
    """Read each `stride` columns as the channels of one, if they are adjacent and stay in a row.

    Returns the input, the weights, the stride and the left padding.
    """
    (*outer, width, depth), (*outer_strides, column_stride, itemsize) = source.shape, source.strides
    before = -left % stride
    tap_count, folded_left = ceil_div(before + weights.shape[2], stride), ceil_div(left, stride)
    stays_in_row = (
        width % stride == 0 or output_width + tap_count - 1 - folded_left <= width // stride
    )
    if output_width == 1 or column_stride != depth * itemsize or not stays_in_row:
        return source, weights, stride, left
    after = tap_count * stride - before - weights.shape[2]
    weights = window.pad_array(weights, [(0, 0), (0, 0), (before, after), (0, 0)])
    source = source._replace(
        shape=(*outer, width // stride, depth * stride),
        strides=(*outer_strides, column_stride * stride, itemsize),
    )
    return source, weights.reshape(*weights.shape[:2], tap_count, -1), 1, folded_left


def _insert_zeros(weights: np.ndarray, axis: int, factor: int) -> np.ndarray:
    if factor == 1 or weights.shape[axis] == 1:
        return weights
    return np.asarray(compose.dilate_axis(weights, axis, factor, (0, 1 - factor)))


def _require_kernel_size(extents: Sequence[int]) -> None:
    if extents[0] > MAX_KERNEL_HEIGHT or math.prod(extents) > MAX_KERNEL_AREA:
        raise FallbackError(
            f"its kernel spans {format_shape(tuple(extents))}, past {MAX_KERNEL_HEIGHT} rows or "
            f"{MAX_KERNEL_AREA:,} elements",
            "use a smaller kernel or dilation",
        )


def _require_accumulator_range(weights: np.ndarray) -> None:
    if weights[0].size * MAX_WEIGHT > _MAX_WEIGHT_SUM:  # else no weights could be too large
        total = int(np.abs(weights).sum(axis=(1, 2, 3), dtype=np.int64).max())
        if total > _MAX_WEIGHT_SUM:
            raise FallbackError(
                f"a channel's weights sum to {total:,}, past {_MAX_WEIGHT_SUM:,}",
                "split its input channels over two ops",
            )
    if (depth := max(weights.shape[::3])) > MAX_AXIS_SIZE:
        raise FallbackError(
            f"it has {depth:,} channels, past {MAX_AXIS_SIZE:,}", "split them over two ops"
        )
