"""Lowers a convolution or a matrix product, with its requantization, to weighted layers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, product
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from workbench.backends.cortex_m.layers import (
    Convolution,
    DepthwiseConvolution,
    ImageShape,
    Layer,
    LayerInput,
    Requantization,
    WeightedLayer,
    Window,
)
from workbench.backends.cortex_m.ops.layer import compute_byte_strides
from workbench.backends.cortex_m.ops.movement import RegionCollector
from workbench.backends.cortex_m.refusals import make_dtype_error, make_missing_kernel_error
from workbench.core.dtypes import INT8, INT32, INT64, UINT8, get_dtype_range
from workbench.core.graph import Group, Node, Value
from workbench.core.window import compute_phase_window
from workbench.errors import UnsupportedError
from workbench.graph import Shape
from workbench.utils.int_math import ceil_div

WEIGHTED_OPS = ("conv2d", "depthwise_conv2d", "matmul", "transpose_conv2d")


class _Parameters(NamedTuple):
    """The constants of a `WeightedLayer`."""

    weights: np.ndarray
    bias: np.ndarray
    input_zero_point: int
    requantization: Requantization


def lower_weighted_op(
    group: Group, node: Node, consumers: Sequence[Node], producer: Node | None
) -> tuple[list[Layer], Sequence[Node]]:
    """Return the layers for `node`, and those of `consumers` that they also compute.

    A layer's input and output may still be uint8, for `convert_to_signed`.

    Args:
        group: The group of `node`.
        node: One of `WEIGHTED_OPS`.
        consumers: The chain of nodes after `node`, each the only reader of the one before.
        producer: The node that defines the input. If it is a pad, the layer may read its input.

    Raises:
        UnsupportedError: The op is not an 8-bit one with constant weights.
    """
    source, name, attributes = node.inputs[0], node.op.name, node.attributes
    assert source is not None
    if source.dtype not in (INT8, UINT8):
        raise make_dtype_error(group, "weighted sum", source.dtype)
    if not isinstance(source, Value) or any(isinstance(x, Value) for x in node.inputs[1:]):
        raise make_missing_kernel_error("weights or a bias that are computed at run time")
    weights, zero_point = _get_weights(node), attributes["a_zp" if name == "matmul" else "input_zp"]
    bias, requantization, fused = _match_output_stage(node, consumers)
    parameters = _Parameters(weights, bias.astype(INT32), int(zero_point), requantization)
    output = fused[-1].output
    if name == "transpose_conv2d":
        return list(_lower_transposed_convolution(group, node, source, output, parameters)), fused
    if name == "matmul":
        windows = [Window(), Window()]
    else:
        source, pad = _fold_pad(source, attributes["pad"][::2], producer, zero_point)
        steps = attributes["stride"], attributes["dilation"]
        windows = list(map(Window, weights.shape[1:3], *steps, pad, strict=True))
    return [_create_layer(group, source, output, node.output.shape, windows, parameters)], fused


def _create_layer(
    group: Group,
    source: Value,
    output: Value,
    sums_shape: Shape,
    windows: Sequence[Window],
    parameters: _Parameters,
) -> WeightedLayer:
    """Return the layer. `output` may be a reshape of the requantized sums."""
    (rows, columns), weights = windows, parameters.weights
    shapes = source.shape, sums_shape
    if rows == columns == Window() and source.shape[:-1] == sums_shape[:-1]:
        input_shape, output_shape = map(_merge_batch, shapes)
    else:
        input_shape, output_shape = (ImageShape(*shape[1:]) for shape in shapes)
    if input_shape.height == output_shape.height == 1 == rows.size and not rows.pad_before:
        # One row is the same bytes as one column, which can run in stripes.
        input_shape, output_shape = (ImageShape(w, h, c) for h, w, c in (input_shape, output_shape))
        rows, columns, weights = columns, Window(), weights.swapaxes(1, 2)
    is_depthwise = weights.shape[3] == 1 < input_shape.channels
    return (DepthwiseConvolution if is_depthwise else Convolution)(
        group=group,
        inputs=(LayerInput(source, input_shape, rows),),
        output=output,
        output_shape=output_shape,
        columns=columns,
        **parameters._replace(weights=weights)._asdict(),
    )


class _PhaseRun(NamedTuple):
    """Adjacent phases of a transposed convolution along one axis, which have the same window.

    Attributes:
        start: The position of the first in the output.
        taps: Of shape (phases, window size): indices into the kernel, or -1 for a weight of 0.
        output_count: Of each phase.
        skipped_count: The results before those outputs, which are cropped.
    """

    start: int
    taps: np.ndarray
    window: Window
    output_count: int
    skipped_count: int


def _list_phase_runs(size: int, kernel: int, stride: int, out_pad_before: int) -> list[_PhaseRun]:
    phases = []
    for position in range(min(stride, size)):
        taps, pad = compute_phase_window(position, kernel, stride, out_pad_before)
        key = len(taps), pad if taps else 0, ceil_div(size - position, stride)
        phases.append((key, position, list(taps) or [-1]))
    runs = []
    for (_, pad, count), members in groupby(phases, key=itemgetter(0)):
        _, positions, indices = zip(*members, strict=True)
        window = Window(len(indices[0]), pad_before=max(pad, 0))
        runs.append(_PhaseRun(positions[0], np.array(indices), window, count, max(-pad, 0)))
    return runs


def _lower_transposed_convolution(
    group: Group, node: Node, source: Value, output: Value, parameters: _Parameters
) -> Iterator[Layer]:
    """Yield a convolution for each block of phases, and the layer that interleaves their outputs.

    The phases of a block are output channels of its convolution, so no weight is stored twice.
    """
    (batch_size, *sizes, channel_count), strides = node.output.shape, node.attributes["stride"]
    kernel, out_pad = parameters.weights.shape[1:3], node.attributes["out_pad"][::2]
    weights = np.pad(parameters.weights, [(0, 0), (0, 1), (0, 1), (0, 0)])  # for the tap -1
    image_bytes, row_bytes, pixel_bytes, _ = compute_byte_strides(node.output.shape, 1)
    collector, requantization = RegionCollector(output, has_rows=False), parameters.requantization
    for runs in product(*map(_list_phase_runs, sizes, kernel, strides, out_pad, strict=True)):
        rows, columns = runs
        taps = weights[:, rows.taps[:, None, :, None], columns.taps[None, :, None, :]]
        filters = np.moveaxis(taps, 0, 2).reshape(-1, *taps.shape[3:])
        channels = np.arange(len(filters)) % channel_count
        block_parameters = parameters._replace(
            weights=filters,
            bias=parameters.bias[channels],
            requantization=replace(
                requantization,
                multiplier=requantization.multiplier[channels],
                shift=requantization.shift[channels],
            ),
        )
        shape = (batch_size, *(run.skipped_count + run.output_count for run in runs), len(filters))
        block, windows = Value(shape, output.dtype, []), [run.window for run in runs]
        yield _create_layer(group, source, block, shape, windows, block_parameters)
        block_strides, run_bytes = compute_byte_strides(shape, 1), len(columns.taps) * pixel_bytes
        axes = [
            (batch_size, image_bytes, block_strides[0]),
            (rows.output_count, strides[0] * row_bytes, block_strides[1]),
            (len(rows.taps), row_bytes, run_bytes),
            (columns.output_count, strides[1] * pixel_bytes, block_strides[2]),
            (run_bytes, 1, 1),
        ]
        start = np.unravel_index(rows.start * row_bytes + columns.start * pixel_bytes, output.shape)
        offset = rows.skipped_count * block_strides[1] + columns.skipped_count * block_strides[2]
        collector.add_region(
            collector.add_source(block, None), tuple(map(int, start)), axes, offset
        )
    yield collector.create_layer(group)


def _get_weights(node: Node) -> np.ndarray:
    """Return OHWI weights, less their zero point."""
    weights = np.asarray(node.inputs[1])
    if node.op.name == "matmul":
        if weights.size != weights.shape[-2] * weights.shape[-1]:
            raise make_missing_kernel_error("a batch of weight matrices")
        weights = weights.reshape(1, 1, *weights.shape[-2:]).transpose(3, 0, 1, 2)
    elif node.op.name == "depthwise_conv2d":
        weights = weights.reshape(*weights.shape[:2], -1, 1).transpose(2, 0, 1, 3)
    zero_point = node.attributes["b_zp" if node.op.name == "matmul" else "weight_zp"]
    if weights.dtype != INT8 or zero_point:
        weights = weights.astype(INT64) - zero_point
        if node.output.dtype != INT32 or not np.array_equal(weights, weights.astype(INT8)):
            raise UnsupportedError(
                "its weights are not symmetric int8; model.quantize() converts a uint8 .tflite "
                "model, and for another format, quantize its float model"
            )
    return np.ascontiguousarray(weights, INT8)


def _match_output_stage(
    node: Node, consumers: Sequence[Node]
) -> tuple[np.ndarray, Requantization, Sequence[Node]]:
    """Match bias additions, one rescale and clamps, with any reshapes between them."""
    channel_count = node.output.shape[-1]

    def get_channel_values(values: object, consumer: Node) -> np.ndarray:
        array = np.asarray(values, INT64)
        if array.size > 1 and not array.size == array.shape[-1] == channel_count:
            raise UnsupportedError("its scales or its bias are not one for each output channel")
        if array.size > 1 and consumer.output.shape[-1] != channel_count:
            raise UnsupportedError("its sums are reshaped before they are requantized")
        return np.broadcast_to(array.ravel(), channel_count).copy()

    has_bias = len(node.inputs) > 2 and node.inputs[2] is not None
    bias = get_channel_values(node.inputs[2] if has_bias else 0, node)
    for index, consumer in enumerate(consumers):
        constants = [x for x in consumer.inputs if isinstance(x, np.ndarray)]
        if consumer.op.name == "add" and constants and consumer.output.size == node.output.size:
            bias += get_channel_values(constants[0], consumer)
        elif consumer.op.name == "rescale" and consumer.output.dtype in (INT8, UINT8):
            attributes, (low, high) = consumer.attributes, get_dtype_range(consumer.output.dtype)
            if attributes["input_zp"]:
                break
            if attributes["rounding"] == "half_even":
                raise UnsupportedError(
                    "its scales give exact ties, which it rounds to even and no kernel does; "
                    "model.convert_to_tflite() rounds them as tflite-micro does"
                )
            end = index + 1
            while end < len(consumers) and consumers[end].op.name in ("reshape", "clamp"):
                if clamp := consumers[end].op.name == "clamp" and consumers[end].attributes:
                    low, high = np.clip((low, high), clamp["min_val"], clamp["max_val"]).tolist()
                end += 1
            requantization = Requantization(
                get_channel_values(attributes["multiplier"], consumer),
                get_channel_values(attributes["shift"], consumer),
                attributes["rounding"],
                int(attributes["output_zp"]),
                int(low),
                int(high),
            )
            return bias, requantization, consumers[:end]
        elif consumer.op.name != "reshape":
            break
    raise make_missing_kernel_error("sums that are not requantized to 8 bits")


def _fold_pad(
    source: Value, pad_before: Sequence[int], producer: Node | None, zero_point: int
) -> tuple[Value, Sequence[int]]:
    if producer and producer.op.name == "pad" and producer.attributes["value"] == zero_point:
        images, rows, columns, channels = producer.attributes["padding"]
        unpadded = producer.inputs[0]
        if isinstance(unpadded, Value) and unpadded.size and not any((*images, *channels)):
            return unpadded, (pad_before[0] + rows[0], pad_before[1] + columns[0])
    return source, pad_before


def _merge_batch(shape: Shape) -> ImageShape:
    """Return one image of all the pixels of `shape`, for a layer that reads each separately."""
    if len(shape) == 4:
        return ImageShape(shape[0] * shape[1], *shape[2:])
    return ImageShape(math.prod(shape[:-1]), 1, shape[-1])
