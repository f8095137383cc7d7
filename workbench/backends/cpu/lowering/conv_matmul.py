"""Lowers convolutions and matrix multiplications: chooses the kernel, its tile and its stripes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from workbench.backends.cpu.codegen.opcodes import Opcode
from workbench.backends.cpu.kernels.conv import ConvKernel
from workbench.backends.cpu.kernels.matmul import MatMulKernel
from workbench.backends.cpu.low_level_ir import LoweringRule, LowLevelBuilder, TransposeAttributes
from workbench.backends.cpu.lowering import weight_packing, weight_splitting, winograd
from workbench.backends.cpu.lowering.conv_geometry import (
    L1_BUDGET_BYTES,
    L2_BUDGET_BYTES,
    count_stripes,
    lower_column_conv,
    make_packed_input,
    make_product,
    repeat_bias,
)
from workbench.backends.cpu.lowering.depthwise import lower_depthwise_conv2d
from workbench.backends.cpu.lowering.narrowing import with_narrowing
from workbench.backends.cpu.lowering.padding import with_pad_folding
from workbench.backends.cpu.lowering.tile_selection import (
    MAX_TILE_ROWS,
    DotOption,
    TileChoice,
    choose_conv_tile,
    choose_dot_and_tile,
    choose_tile,
)
from workbench.backends.cpu.lowering.weight_packing import ProductOperands
from workbench.core import ops
from workbench.core.dtypes import FLOAT16
from workbench.core.graph import Node, Operand
from workbench.graph import Shape
from workbench.utils.int_math import ceil_div


def _list_dot_options(
    builder: LowLevelBuilder, product: ProductOperands, rows: int
) -> list[DotOption]:
    dot, narrow_dtype = weight_packing.choose_dot(builder, product)
    exact = DotOption(dot, dot.weight)
    if rows <= 4:  # the kernel is bound by weight loads, so weights are widened as they are read
        is_float16 = weight_packing.can_store_as_float16(builder, product)
        exact = DotOption(dot, FLOAT16 if is_float16 else narrow_dtype)
    return [exact, *weight_splitting.list_byte_options(builder, product, dot)]


def _get_stripe_budget(weight_bytes: int) -> int:
    """Return a stripe's input bytes. Each stripe reads all weights, so large ones allow more."""
    return min(max(weight_bytes // 2, L2_BUDGET_BYTES // 2), 5 * L2_BUDGET_BYTES // 2)


def _add_matmul_kernel(
    builder: LowLevelBuilder, product: ProductOperands, rows: int, shape: Shape
) -> Operand:
    batch, columns, _, terms = product.weight.shape
    options = _list_dot_options(builder, product, rows)
    splits_lanes = isinstance(product.weight, np.ndarray)  # these are slow to pack at run time
    choose = partial(
        choose_dot_and_tile,
        builder.target,
        rows=rows,
        columns=columns,
        runs=(1, terms),
        splits_lanes=splits_lanes,
    )
    _, tile, option, _ = weight_splitting.choose_tile_for_weights(builder, product, options, choose)
    dot, is_split = tile.dot, option.splits_weights
    # With few rows, threads take blocks of columns instead, and so read only some of the weights.
    thread_count = builder.thread_count if batch == 1 and rows >= 8 * builder.thread_count else 1
    rows_per_thread = ceil_div(rows, thread_count)
    if thread_count > 1:  # the dot product stays, since it sets the summation order
        limits = ceil_div(terms, dot.depth), MAX_TILE_ROWS, option.max_vectors
        tile = choose_tile(
            builder.target, dot, tile.weight_dtype, rows_per_thread, columns, *limits
        )
    row_bytes = terms * dot.data.itemsize
    fits_l1 = row_bytes * columns <= L2_BUDGET_BYTES and 48 * row_bytes <= L1_BUDGET_BYTES
    max_rows = (
        L1_BUDGET_BYTES // (row_bytes + 64)
        if fits_l1
        else max(L2_BUDGET_BYTES, _get_stripe_budget(row_bytes * columns)) // row_bytes
    )
    stripe_count = count_stripes(rows, min(max(max_rows, 4 * tile.rows), 512), thread_count)
    stripe_rows = min(ceil_div(rows, stripe_count * tile.rows) * tile.rows, rows_per_thread)
    source = product.input.dtype
    loop_nest = MatMulKernel(tile, source, batch, rows, terms, columns, stripe_rows, is_split)
    packed = _pack_weight_operands(builder, product, loop_nest)
    return builder.reshape(
        weight_packing.add_product_kernel(
            builder, product, loop_nest, packed, 1, (batch, rows, columns)
        ),
        shape,
    )


def _pack_weight_operands(
    builder: LowLevelBuilder,
    product: ProductOperands,
    loop_nest: ConvKernel | MatMulKernel,
    run_offsets: Sequence[int] = (0,),
    segment_count: int = 1,
) -> list[Any]:
    tile = loop_nest.tile
    if loop_nest.has_split_weights:
        return [
            *weight_splitting.pack_split_weights(builder, product, tile, run_offsets, segment_count)
        ]
    return [weight_packing.pack_weights(builder, product, tile)]


def _lower_matmul(builder: LowLevelBuilder, node: Node, a: Any, b: Any) -> Operand:
    *outer, rows, columns = node.output.shape
    batch = math.prod(outer)
    transpose_op, is_used_once = builder.get_producer(b, Opcode.TRANSPOSE), b.size == node.macs
    is_column_major = (
        transpose_op and TransposeAttributes.from_op(transpose_op).perms[-2] == b.ndim - 1
    )
    if is_used_once and b.dtype.kind == "f" and is_column_major:
        # As in attention to a key cache: packing would cost more than the multiplications.
        keys = ops.transpose(b, perms=(*range(len(outer)), b.ndim - 1, b.ndim - 2))
        return ops.reshape(ops.reduce_sum(ops.mul(a, keys), axis=-1), shape=node.output.shape)
    if math.prod(b.shape[:-2]) == 1:
        batch, rows = 1, batch * rows
    else:
        a, b = (
            ops.tile(x, multiples=(*(n // m for n, m in zip(outer, x.shape, strict=False)), 1, 1))
            for x in (a, b)
        )
    transposed = ops.transpose(ops.reshape(b, shape=(batch, 1, *b.shape[-2:])), perms=(0, 3, 1, 2))
    product = ProductOperands(a, transposed, None, node.attributes["a_zp"], node.attributes["b_zp"])
    return _add_matmul_kernel(builder, product, rows, (*outer, node.output.shape[-2], columns))


def _lower_conv2d(
    builder: LowLevelBuilder, node: Node, x: Any, weight: Any, bias: Operand | None
) -> Operand:
    attributes, shape = node.attributes, node.output.shape
    stride, dilation, pad, groups = (attributes[k] for k in ("stride", "dilation", "pad", "groups"))
    channels, *kernel, depth = weight.shape
    if depth == 1 and groups == channels > 1:
        filters = ops.reshape(ops.transpose(weight, perms=(1, 2, 0, 3)), shape=(*kernel, groups, 1))
        return lower_depthwise_conv2d(builder, node, x, filters, bias)
    if (fold := _choose_conv_fold(builder, node, x, weight, bias)) > 1:
        return _lower_folded_conv(builder, node, x, weight, bias, fold)
    if kernel == [1, 1] and groups == 1 and not any(pad):
        x = ops.slice(x, start=(0, 0, 0, 0), size=(*shape[:3], depth), step=(1, *stride, 1))
        product = make_product(node, x, weight, bias, (1, channels, 1, depth))
        return _add_matmul_kernel(builder, product, math.prod(shape[:3]), shape)
    if x.shape[2] == kernel[1] == shape[2] == 1 < shape[1] and not pad[2]:
        return lower_column_conv(node, x, weight, bias, (channels, 1, kernel[0], depth))

    runs = 1 if groups == 1 and dilation[1] == 1 else kernel[1]
    layout = (groups, channels // groups, kernel[0] * runs, kernel[1] * depth // runs)
    return _add_conv_kernel(
        builder, node, make_product(node, x, weight, bias, layout), tuple(kernel)
    )


def _add_conv_kernel(
    builder: LowLevelBuilder, node: Node, product: ProductOperands, kernel: Shape
) -> Operand:
    x, weight, shape = product.input, product.weight, node.output.shape
    (_, height, width, _), (groups, channels, *runs) = shape, weight.shape
    stride, dilation = node.attributes["stride"], node.attributes["dilation"]
    options = _list_dot_options(builder, product, math.prod(shape[:3]))
    narrowest = options[-1].dot
    budget_bytes = _get_stripe_budget(weight.size * narrowest.weight.itemsize)
    row_bytes = make_packed_input(node, x, kernel, narrowest).plane_bytes * stride[0]
    max_rows = min(max(round(budget_bytes / row_bytes), 2), ceil_div(512, width))
    # The tile sets the summation order, so it must not depend on the thread count.
    stripe_height = height // count_stripes(height, max_rows, 1)

    def choose(options: Sequence[DotOption]) -> TileChoice:
        sizes = (stripe_height, width, channels), tuple(runs)
        return choose_conv_tile(builder.target, options, *sizes, isinstance(weight, np.ndarray))

    def make_kernel(choice: TileChoice) -> ConvKernel:
        tile = choice.tile
        stripe_count = count_stripes(height, max_rows, builder.thread_count)
        stripe_count = min(stripe_count, height // ceil_div(tile.rows, width))
        geometry = make_packed_input(node, x, kernel, tile.dot), shape, kernel, stride, dilation
        direct = ConvKernel(
            tile, *geometry, stripe_count, 1, groups, choice.option.splits_weights, choice.wraps
        )
        skips = direct.padding_fraction > 0.03 and product.has_zero_padding_products(tile.dot)
        return replace(direct, skips_padding=skips)

    choice = choose(options)
    loop_nest, cycles = make_kernel(choice), choice.cycles * groups * height / stripe_height
    winograd_sums = winograd.try_lower_winograd(builder, product, loop_nest, cycles)
    if winograd_sums is not None and (builder.expects_finite or product.dtype.kind != "f"):
        return winograd_sums
    if len(options) > 1:
        loop_nest = make_kernel(
            weight_splitting.choose_tile_for_weights(builder, product, options, choose)
        )
    packed = _pack_weight_operands(
        builder, product, loop_nest, loop_nest.run_offsets, loop_nest.segment_count
    )
    padding = loop_nest.packed_input.padding_elements
    sums = weight_packing.add_product_kernel(builder, product, loop_nest, packed, padding, shape)
    if winograd_sums is None:
        return sums
    # Finite results keep the bits that they have in a run with no infinity or NaN elsewhere.
    return ops.select(ops.greater(np.inf, ops.abs(winograd_sums)), winograd_sums, sums)


def _choose_conv_fold(
    builder: LowLevelBuilder, node: Node, x: Any, weight: Any, bias: Operand | None
) -> int:
    """Return how many adjacent positions to fold into channels, which would leave lanes idle."""
    attributes, (channels, height, taps, depth) = node.attributes, weight.shape
    width = node.output.shape[2]
    if (
        attributes["groups"] > 1
        or attributes["dilation"][1] > 1
        or not isinstance(weight, np.ndarray)
    ):
        return 1
    product = make_product(node, x, weight, bias, (1, *weight.shape[:2], taps * depth))
    dot, _ = weight_packing.choose_dot(builder, product)
    # A zero weight would turn an adjacent infinity into NaN.
    lanes = builder.target.count_lanes(dot.accumulator)
    if dot.accumulator.kind == "f" or (channels > lanes and (depth > 4 or channels > 4 * lanes)):
        return 1

    options = _list_dot_options(builder, product, width)

    def estimate_cycles(fold: int) -> float:
        runs = height, (taps + (fold - 1) * attributes["stride"][1]) * depth
        sizes = width // fold, channels * fold, runs
        return choose_dot_and_tile(builder.target, options, *sizes).cycles

    return min((fold for fold in (1, 2, 3, 4, 8) if width % fold == 0), key=estimate_cycles)


def _lower_folded_conv(
    builder: LowLevelBuilder, node: Node, x: Any, weight: Any, bias: Any, fold: int
) -> Operand:
    """Lower as a convolution with `fold` times the channels and stride, on shifted filters."""
    attributes, (row_stride, column_stride) = node.attributes, node.attributes["stride"]
    copies = [
        np.pad(
            weight,
            [(0, 0), (0, 0), (column_stride * before, column_stride * (fold - 1 - before)), (0, 0)],
            constant_values=attributes["weight_zp"],
        )
        for before in range(fold)
    ]
    filters, stride = np.concatenate(copies), (row_stride, column_stride * fold)
    if weight.shape[1:3] == (1, 1) and column_stride == 1 and not any(attributes["pad"]):
        x = ops.reshape(x, shape=(*x.shape[:2], x.shape[2] // fold, fold * x.shape[3]))
        filters, stride = filters.reshape(len(filters), 1, 1, -1), (row_stride, 1)
    sums = ops.conv2d(x, filters, repeat_bias(bias, fold), **attributes | {"stride": stride})
    return builder.reshape(sums, node.output.shape)


RULES: dict[str, LoweringRule] = {
    "conv2d": with_pad_folding(with_narrowing(_lower_conv2d)),
    "matmul": with_narrowing(_lower_matmul),
}
