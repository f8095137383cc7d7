"""Lowers 8-bit depthwise convolutions to float32 sums, where those are exact and faster."""

import math
from functools import lru_cache

import numpy as np

from workbench.backends.cpu.codegen.opcodes import Opcode
from workbench.backends.cpu.codegen.targets import CodegenTarget, DotProduct
from workbench.backends.cpu.kernels.sliding_depthwise import SlidingDepthwiseKernel
from workbench.backends.cpu.kernels.tile import RegisterTile
from workbench.backends.cpu.low_level_ir import LowLevelBuilder
from workbench.backends.cpu.lowering import weight_packing
from workbench.backends.cpu.lowering.weight_packing import ProductOperands
from workbench.core import ops
from workbench.core.dtypes import FLOAT32, INT32
from workbench.core.graph import Node, Operand, Value
from workbench.graph import Shape
from workbench.utils.int_math import ceil_div

_FLOAT_DOT = DotProduct(FLOAT32, FLOAT32, FLOAT32)
_MAX_EXACT_FLOAT = 2**24  # float32 holds every integer up to this
_MAX_BYTE_PRODUCT = 255 * 255
# For one position of a tile. This bounds the size of the code, and keeps the sums exact.
_MAX_TILE_PRODUCTS = 128
_TILE_SIZES = [(4, 1), (3, 1), (2, 1), (1, 1), (2, 2), (1, 2), (1, 4)]  # rows and vectors
_MAX_WHOLE_IMAGE_ROWS = 7  # an image of up to this many rows may be one tile
_PACKED_STEP_CYCLES = 0.63  # measured on Skylake, on the scale of the sliding kernel's estimate


def try_lower_sliding_depthwise(
    builder: LowLevelBuilder, node: Node, product: ProductOperands, dot: DotProduct
) -> Operand | None:
    """Return the sums of `product`, or None if a kernel that applies `dot` is the better one."""
    is_constant = not any(isinstance(x, Value) for x in (product.weight, product.bias))
    has_bytes = product.input.dtype.itemsize == product.weight.dtype.itemsize == 1
    # A 512-bit FMA is as fast as a pmaddwd and its add, and needs no interleaved rows.
    if not (builder.target.is_avx512 and not dot.accumulates and is_constant and has_bytes):
        return None
    x, kernel = product.input, product.weight.shape[2:]
    stride, dilation, pad = (node.attributes[name] for name in ("stride", "dilation", "pad"))
    loop_nest = _choose_kernel(
        builder.target, dot, x.dtype, x.shape, node.output.shape, kernel, stride, dilation, pad[::2]
    )
    return _add_kernel(builder, product, loop_nest) if loop_nest else None


@lru_cache(1024)
def _choose_kernel(
    target: CodegenTarget, dot: DotProduct, dtype: np.dtype, *geometry: Shape
) -> SlidingDepthwiseKernel | None:
    """Return the kernel with the fastest tile, or None if `dot` on packed input is faster."""
    _, shape, kernel, stride, _, _ = geometry
    lanes = target.count_lanes(FLOAT32)
    sizes = _TILE_SIZES + [(shape[1], 1)] * (shape[1] <= _MAX_WHOLE_IMAGE_ROWS)
    candidates = [
        SlidingDepthwiseKernel(RegisterTile(_FLOAT_DOT, FLOAT32, *size, lanes), dtype, *geometry)
        for size in sizes
        if size[1] * lanes <= shape[3] and math.prod((*size, *kernel)) <= _MAX_TILE_PRODUCTS
    ]
    # For one vector of results: the dot products, the packing and the epilogue.
    packed_steps = (
        ceil_div(kernel[0], dot.depth) * dot.depth * kernel[1] + 4 * math.prod(stride) + 5.5
    )
    packed_cycles = _PACKED_STEP_CYCLES * packed_steps * math.prod(shape) / lanes
    faster = (
        candidate
        for candidate in candidates
        if candidate.item_rows <= shape[1]
        and candidate.register_count < target.register_count
        and candidate.cycles <= packed_cycles
    )
    return min(faster, key=lambda candidate: candidate.cycles, default=None)


def _add_kernel(
    builder: LowLevelBuilder, product: ProductOperands, loop_nest: SlidingDepthwiseKernel
) -> Operand:
    x, columns = product.input, loop_nest.tile.columns
    weights = weight_packing.subtract_weight_zero_point(product, FLOAT32)
    weights = ops.transpose(weight_packing.split_into_blocks(weights, columns), perms=(0, 3, 2, 1))
    bias = np.zeros(1, INT32) if product.bias is None else np.asarray(product.bias)
    max_abs = product.terms * _MAX_BYTE_PRODUCT + int(np.abs(bias, dtype=np.int64).max())
    # A pruned channel has a huge bias, which is added to the integer sum instead.
    starts_with_bias = max_abs <= _MAX_EXACT_FLOAT
    start = weight_packing.fold_zero_point_into_bias(
        product if starts_with_bias else product._replace(bias=None), _FLOAT_DOT
    )
    start = weight_packing.split_into_blocks(start.astype(FLOAT32), columns)
    operands = [x, np.full(x.shape[2] * x.shape[3], product.input_zp, x.dtype), start, weights]
    float_sums = builder.add_loop_nest(loop_nest, operands, loop_nest.output_shape, FLOAT32)
    sums = builder.apply(Opcode.FLOAT_TO_INT, float_sums, dtype=INT32)
    if not starts_with_bias:
        sums = builder.apply(Opcode.ADD, sums, bias)
    builder.max_abs[sums] = min(max_abs, 2**31 - 1)
    builder.sum_bounds[sums] = product.compute_sum_bounds
    return sums
