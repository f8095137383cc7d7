"""Instruction selection for convolutions, matrix products, pools and resizes.

A layer with constant weights reads its input channels in any order, and writes its output
channels in any order, by permuting the weights. That absorbs flattens and channel shuffles.
"""

import math
from typing import Any

import numpy as np

from workbench.core.dtypes import FLOAT32, INT8, INT16, UINT8
from workbench.errors import UnsupportedError
from workbench.graph import Quantization, Tensor
from workbench.transforms.convert import terms, windows
from workbench.transforms.convert.builtins import check_dtype, emits, get_consumed_shape
from workbench.transforms.convert.emitter import Emitter, View
from workbench.transforms.convert.layout import MAX_PORTABLE_RANK, Layout
from workbench.transforms.convert.simplification import get_channel_axis
from workbench.transforms.convert.terms import Term

_SPATIAL_BUILTINS = {
    "avg_pool2d": "AVERAGE_POOL_2D",
    "max_pool2d": "MAX_POOL_2D",
    "resize_bilinear": "RESIZE_BILINEAR",
    "resize_nearest": "RESIZE_NEAREST_NEIGHBOR",
    "depth_to_space": "DEPTH_TO_SPACE",
    "space_to_depth": "SPACE_TO_DEPTH",
}


def _check_accumulator(term: Term) -> None:
    if term.dtype != FLOAT32 and not term.quantization:
        raise UnsupportedError(
            f"its result is an {term.dtype} accumulator, which no TFLite op gives. "
            "Convert the float model and quantize that."
        )


def _read_parameter(emitter: Emitter, term: Term, orders: dict[int, np.ndarray | None]) -> Tensor:
    """Return weights or a bias, with the indices along each listed axis in the given order."""
    if term.data is None:
        return emitter.get_tensor(term)
    data, quantization = term.data, term.quantization
    for axis, order in orders.items():
        if order is not None:
            data = data.take(order, axis)
            if quantization and quantization.per_channel and quantization.axis == axis:
                quantization = Quantization.create(quantization.scales[order], 0, axis)
    return emitter.add_constant(data, quantization)


def _get_channel_layouts(emitter: Emitter, term: Term) -> tuple[Layout, Layout]:
    """Return the layouts of the input and the result, whose channel order the weights absorb."""
    x, weight, bias = term.inputs
    own, preferred = emitter.get_layout(x), emitter.preferred_layouts[term]
    has_constants = weight.data is not None and bias.data is not None
    if has_constants and term.op == "depthwise_conv2d" and x.shape[3] == term.shape[3]:
        return own.keep_channel_order(), _keep_channel_order(own, term)
    if not has_constants or term.op == "depthwise_conv2d" or weight.shape[-1] != x.shape[-1]:
        return Layout.create(x.shape), Layout.create(term.shape)
    result = preferred.keep_channel_order()
    if not _is_fully_connected(term):
        is_reached = result.runs == preferred.runs
        return own.keep_channel_order(), result if is_reached else Layout.create(term.shape)
    layout = own.move_innermost(3)  # the rows may be in any order too
    row_digits = tuple(digit for digit in layout.digits if digit.axis != 3)
    if preferred.move_innermost(3).runs != preferred.runs:
        result = Layout.create(term.shape)
    return layout, Layout(term.shape, row_digits + result.digits[3:])


def _keep_channel_order(layout: Layout, term: Term) -> Layout:
    """Return the channels-last layout of `term` with the channel order of its input's `layout`."""
    return layout.keep_channel_order().resize(term.shape)


def _is_fully_connected(term: Term) -> bool:
    x, weight, _ = term.inputs
    sizes = (*x.shape[1:3], *weight.shape[1:3], *term.shape[1:3])
    return term.op == "conv2d" and set(sizes) == {1} and weight.shape[3] == x.shape[3]


@emits("conv2d", "depthwise_conv2d", "transpose_conv2d")
def _emit_convolution(emitter: Emitter, term: Term) -> View:
    _check_accumulator(term)
    (x, weight, bias), attributes = term.inputs, term.attributes
    input_layout, layout = _get_channel_layouts(emitter, term)
    output_order = layout.get_index_order(3)
    orders = {3: input_layout.get_index_order(3), get_channel_axis(term): output_order}
    if _is_fully_connected(term):
        weight = terms.reshape(weight, (weight.shape[0], weight.shape[3]))
        orders = {0: output_order, 1: orders[3]}
    parameters = [
        _read_parameter(emitter, weight, orders),
        _read_parameter(emitter, bias, {0: output_order}),
    ]
    if _is_fully_connected(term):
        return _emit_fully_connected(emitter, term, input_layout, layout, parameters)
    inputs: list[Any] = [emitter.get_tensor(x, input_layout, x.shape), *parameters]
    options = {"stride": attributes["stride"]}
    if term.op == "transpose_conv2d":
        inputs = [term.shape, parameters[0], inputs[0], parameters[1]]
        options["padding"] = windows.find_transpose_conv_scheme(term)
        return emitter.add_result("TRANSPOSE_CONV", inputs, layout, term.shape, **options)
    options |= {"padding": windows.find_padding_scheme(term), "dilation": attributes["dilation"]}
    builtin = "CONV_2D" if term.op == "conv2d" else "DEPTHWISE_CONV_2D"
    return emitter.add_result(builtin, inputs, layout, term.shape, **options)


def _emit_fully_connected(
    emitter: Emitter, term: Term, input_layout: Layout, layout: Layout, parameters: list[Tensor]
) -> View:
    """The builtin flattens its input to rows, so that needs no RESHAPE."""
    x, (row_count, *_, channel_count) = term.inputs[0], term.shape
    tensor = emitter.find_tensor(x, input_layout)
    if tensor is None or len(tensor.shape) > MAX_PORTABLE_RANK:
        tensor = emitter.get_tensor(x, input_layout, (row_count, x.shape[3]))
    keep_num_dims = (
        tensor.shape[-1:] == x.shape[3:]
        and len(tensor.shape) > 2
        and len(get_consumed_shape(emitter, term)) > 2
    )
    shape = (*(tensor.shape[:-1] if keep_num_dims else [row_count]), channel_count)
    inputs = [tensor, *parameters]
    return emitter.add_result("FULLY_CONNECTED", inputs, layout, shape, keep_num_dims=keep_num_dims)


@emits("conv3d")
def _emit_3d_convolution(emitter: Emitter, term: Term) -> View:
    _check_accumulator(term)
    (x, weight, bias), attributes = term.inputs, term.attributes
    filters = emitter.get_tensor(weight, Layout.create(weight.shape, (1, 2, 3, 4, 0)))
    options: dict[str, Any] = {"padding": windows.find_padding_scheme(term)}
    for index, axis in enumerate("dhw"):
        options[f"stride_{axis}"] = attributes["stride"][index]
        options[f"dilation_{axis}_factor"] = attributes["dilation"][index]
    inputs = [emitter.get_tensor(x), filters, emitter.get_tensor(bias)]
    return emitter.add_result("CONV_3D", inputs, Layout.create(term.shape), term.shape, **options)


@emits("matmul")
def _emit_matmul(emitter: Emitter, term: Term) -> View:
    """Read an operand that is stored with its last two axes swapped as an adjoint."""
    _check_accumulator(term)
    rank, inputs, options = len(term.shape), [], {}
    merges_batch = rank > MAX_PORTABLE_RANK and len({x.shape[:-2] for x in term.inputs}) == 1
    if rank > MAX_PORTABLE_RANK + 1 and not merges_batch:
        raise UnsupportedError(f"TFLite's BATCH_MATMUL cannot broadcast in {rank} dimensions.")

    def merge_batch(shape: tuple[int, ...]) -> tuple[int, ...]:
        return (math.prod(shape[:-2]), *shape[-2:]) if merges_batch else shape

    for x, option in zip(term.inputs, ("adj_x", "adj_y"), strict=True):
        layout = Layout.create(x.shape)
        swapped = Layout.create(x.shape, (*range(rank - 2), rank - 1, rank - 2))
        options[option] = bool(
            not emitter.find_tensor(x, layout) and emitter.find_tensor(x, swapped)
        )
        layout = swapped if options[option] else layout
        inputs.append(emitter.get_tensor(x, layout, merge_batch(layout.stored_shape)))
    layout = Layout.create(term.shape)
    return emitter.add_result("BATCH_MATMUL", inputs, layout, merge_batch(term.shape), **options)


@emits(*_SPATIAL_BUILTINS)
def _emit_spatial_op(emitter: Emitter, term: Term) -> View:
    (x,), builtin, attributes = term.inputs, _SPATIAL_BUILTINS[term.op], term.attributes
    is_copy = term.op in ("resize_nearest", "depth_to_space", "space_to_depth")
    dtypes = (FLOAT32, INT8, UINT8, *[INT16] * (term.op == "resize_nearest"))
    check_dtype(term, builtin, dtypes if is_copy else (FLOAT32,))
    input_layout, layout = Layout.create(x.shape), Layout.create(term.shape)
    if "block_size" in attributes:
        options = {"block_size": attributes["block_size"]}
    else:
        input_layout = emitter.get_layout(x).keep_channel_order()
        layout = _keep_channel_order(input_layout, term)
    inputs: list[Any] = [emitter.get_tensor(x, input_layout, x.shape)]
    if "kernel" in attributes:
        options = {"filter": attributes["kernel"], "stride": attributes["stride"]}
        options["padding"] = windows.find_padding_scheme(term)
    elif "scale" in attributes:
        options = windows.find_resize_options(term) or {}
        inputs.append(term.shape[1:3])
    return emitter.add_result(builtin, inputs, layout, term.shape, **options)
