"""Lowers depthwise convolutions: chooses the kernel, its tile and its stripes."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from workbench.backends.cpu.codegen.targets import DotProduct
from workbench.backends.cpu.kernels.depthwise import (
    MAX_UNROLLED_TAPS,
    DepthwiseKernel,
    UnpackedDepthwiseKernel,
)
from workbench.backends.cpu.kernels.tile import (
    RegisterTile,
)
from workbench.backends.cpu.low_level_ir import LoweringRule, LowLevelBuilder
from workbench.backends.cpu.lowering import weight_packing
from workbench.backends.cpu.lowering.conv_geometry import (
    L1_BUDGET_BYTES,
    L2_BUDGET_BYTES,
    count_stripes,
    lower_column_conv,
    make_packed_input,
    make_product,
    repeat_bias,
)
from workbench.backends.cpu.lowering.narrowing import with_narrowing
from workbench.backends.cpu.lowering.padding import with_pad_folding
from workbench.backends.cpu.lowering.sliding_depthwise import try_lower_sliding_depthwise
from workbench.backends.cpu.lowering.weight_packing import ProductOperands
from workbench.core import ops
from workbench.core.graph import Node, Operand
from workbench.graph import Shape
from workbench.utils.int_math import ceil_div


def lower_depthwise_conv2d(
    builder: LowLevelBuilder, node: Node, x: Any, weight: Any, bias: Operand | None
) -> Operand:
    attributes, shape = node.attributes, node.output.shape
    *kernel, groups, multiplier = weight.shape
    channel_filters = ops.transpose(ops.reshape(weight, shape=(*kernel, shape[3])), perms=(2, 0, 1))
    if 1 < multiplier < 8 and groups > 1:  # too few for a tile's columns
        x = ops.tile(ops.reshape(x, shape=(*x.shape, 1)), multiples=(1, 1, 1, 1, multiplier))
        filters = ops.reshape(weight, shape=(*kernel, shape[3], 1))
        return node.op(ops.reshape(x, shape=(*x.shape[:3], shape[3])), filters, bias, **attributes)
    if multiplier > 1:
        filters = ops.reshape(channel_filters, shape=(shape[3], *kernel, 1))
        return ops.conv2d(x, filters, bias, **attributes, groups=groups)
    is_column = x.shape[2] == kernel[1] == shape[2] == 1 < shape[1] and not attributes["pad"][2]
    if is_column and node.op.name == "depthwise_conv2d":
        return lower_column_conv(node, x, weight, bias, (1, kernel[0], groups, 1))

    product = make_product(node, x, channel_filters, bias, (1, groups, *kernel))
    dot, _ = weight_packing.choose_dot(builder, product)
    if (sums := try_lower_sliding_depthwise(builder, node, product, dot)) is not None:
        return sums
    packed_input = make_packed_input(node, x, tuple(kernel), dot)
    # Packing also merges positions of few channels, and separates those that alias in the cache.
    has_good_pitch = packed_input.pitch >= builder.target.vector_bytes and packed_input.pitch % 1024
    if dot.depth == 1 and x.dtype == dot.data and kernel[1] <= MAX_UNROLLED_TAPS and has_good_pitch:
        geometry = shape, tuple(kernel), attributes["stride"], attributes["dilation"]
        tile = _choose_depthwise_tile(builder, dot, shape)
        # Short stripes suit band scheduling, but each reads all the weights.
        l1_rows = L1_BUDGET_BYTES // (packed_input.plane_bytes * attributes["stride"][0])
        max_rows = min(l1_rows, 8) if weight.nbytes <= L1_BUDGET_BYTES // 4 else 8
        stripe_count = count_stripes(shape[1], max_rows, builder.thread_count)
        return _add_depthwise_kernel(
            builder,
            product,
            UnpackedDepthwiseKernel(tile, packed_input, *geometry, stripe_count, 1),
        )
    pitch = packed_input.pitch * dot.depth
    # Positions a large power of two apart would conflict in the same few cache sets.
    pitch += 64 * (pitch % 256 == 0)
    packed_input = replace(packed_input, pitch=pitch, depth=dot.depth, step=min(dot.depth, 2))
    stride = attributes["stride"]
    if (fold := _choose_depthwise_fold(builder, dot, node)) > 1:
        shape, stride = (*shape[:2], shape[2] // fold, shape[3] * fold), (stride[0], fold)
        channel_filters, bias = (
            ops.tile(channel_filters, multiples=(fold, 1, 1)),
            repeat_bias(bias, fold),
        )
        product = make_product(node, x, channel_filters, bias, (1, shape[3], *kernel))
    tile = _choose_depthwise_tile(builder, dot, shape)
    # With many channels, packing one cache line of them at a time keeps the planes in L1.
    slab_channels = max(64 // x.dtype.itemsize, tile.columns)
    if fold == 1 and groups >= max(4 * x.shape[2], 1.7 * slab_channels):
        packed_input = replace(
            packed_input,
            slab_channels=slab_channels,
            pitch=slab_channels * dot.depth * dot.data.itemsize,
        )
    loop_nest = DepthwiseKernel(
        tile, packed_input, shape, tuple(kernel), stride, attributes["dilation"], 1, 1
    )
    max_rows = L1_BUDGET_BYTES // packed_input.plane_bytes * packed_input.step // stride[0]
    if len(loop_nest.chunks) > 1:  # adjacent stripes pack some of the same planes
        max_rows = max(
            L2_BUDGET_BYTES // 4 // packed_input.plane_bytes * packed_input.step // stride[0], 4
        )
    aligned_rows = ceil_div(shape[1], loop_nest.phases)
    stripe_count = count_stripes(aligned_rows, max_rows // loop_nest.phases, builder.thread_count)
    if stripe_count % builder.thread_count:
        loop_nest = replace(
            loop_nest, stripe_count=count_stripes(shape[1], loop_nest.phases, builder.thread_count)
        )
    else:
        loop_nest = replace(loop_nest, stripe_count=stripe_count, row_alignment=loop_nest.phases)
    return builder.reshape(_add_depthwise_kernel(builder, product, loop_nest), node.output.shape)


def _add_depthwise_kernel(
    builder: LowLevelBuilder, product: ProductOperands, loop_nest: DepthwiseKernel
) -> Operand:
    packed, padding = (
        [_pack_depthwise_weights(product, loop_nest)],
        loop_nest.packed_input.padding_elements,
    )
    return weight_packing.add_product_kernel(
        builder, product, loop_nest, packed, padding, loop_nest.output_shape
    )


def _choose_depthwise_fold(builder: LowLevelBuilder, dot: DotProduct, node: Node) -> int:
    """Return how many adjacent positions to fold into channels, so that these fill whole tiles."""
    _, _, width, channels = node.output.shape
    columns = 2 * builder.target.count_lanes(dot.accumulator)
    if node.attributes["stride"][1] > 1 or channels > 5 * columns:
        return 1
    folds = (fold for fold in (1, 2, 3, 4, 8, 16) if width % fold == 0)
    # A row with few positions left gives short tiles.
    return min(folds, key=lambda n: ceil_div(n * channels, columns) * (1 / n + 2 / width))


def _choose_depthwise_tile(builder: LowLevelBuilder, dot: DotProduct, shape: Shape) -> RegisterTile:
    lanes = builder.target.count_lanes(dot.accumulator)
    vectors = 2 if shape[3] >= 2 * lanes and (shape[3] % (2 * lanes) == 0 or shape[3] > 64) else 1
    max_rows = (builder.target.register_count - 6) // vectors
    rows = min(
        range(1, min(max_rows, shape[2], 8) + 1), key=lambda n: ceil_div(shape[2], n) * (n + 0.7)
    )
    return RegisterTile(dot, dot.weight, rows, vectors, lanes)


@lru_cache(256)
def _list_filter_rows(
    height: int, dilation: int, depth: int, chunks: Shape, phases: int
) -> np.ndarray:
    """Return the filter row of each [phase, chunk, depth], or `height` outside the window."""
    rows = np.add.outer(np.array(chunks) * depth, np.arange(depth))
    rows = np.subtract.outer(rows, np.arange(phases)).transpose(2, 0, 1).reshape(1, -1)
    is_inside = (rows >= 0) & (rows % dilation == 0) & (rows < height * dilation)
    return np.where(is_inside, rows // dilation, height).astype(np.int32)


def _pack_depthwise_weights(product: ProductOperands, loop_nest: DepthwiseKernel) -> Any:
    """Pack depthwise weights as [blocks, phases, chunks, taps, columns, depth]."""
    _, channels, height, width = product.weight.shape
    depth, chunks = loop_nest.packed_input.depth, tuple(loop_nest.chunks)
    indices = _list_filter_rows(height, loop_nest.dilation[0], depth, chunks, loop_nest.phases)
    # Row `height` is a row of zeros.
    filters = weight_packing.pad_axis(
        weight_packing.subtract_weight_zero_point(product, loop_nest.tile.weight_dtype),
        2,
        height + 1,
    )
    gathered = ops.gather(
        ops.reshape(filters, shape=(channels, height + 1, width)),
        indices.repeat(channels, axis=0),
    )
    gathered = ops.reshape(gathered, shape=(1, channels, indices.size // depth, depth, width))
    return ops.transpose(
        weight_packing.split_into_blocks(gathered, loop_nest.tile.columns), perms=(0, 2, 4, 1, 3)
    )


RULES: dict[str, LoweringRule] = {
    "depthwise_conv2d": with_pad_folding(with_narrowing(lower_depthwise_conv2d)),
}
