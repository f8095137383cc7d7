"""Selects Winograd convolution where it is faster and accurate, and transforms its weights."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np

from workbench.backends.cpu.codegen.targets import CodegenTarget, DotProduct
from workbench.backends.cpu.kernels.conv import ConvKernel
from workbench.backends.cpu.kernels.winograd import WinogradKernel
from workbench.backends.cpu.kernels.winograd_column import ColumnWinogradKernel
from workbench.backends.cpu.kernels.winograd_scheme import WinogradScheme, make_scheme
from workbench.backends.cpu.kernels.winograd_square import SquareWinogradKernel
from workbench.backends.cpu.low_level_ir import LowLevelBuilder
from workbench.backends.cpu.lowering import weight_packing
from workbench.backends.cpu.lowering.tile_selection import (
    DotOption,
    add_weight_load_cycles,
    choose_conv_tile,
    choose_dot_and_tile,
    estimate_product_cycles,
)
from workbench.backends.cpu.lowering.weight_packing import ProductOperands
from workbench.core.dtypes import FLOAT32, INT16, INT32, get_dtype_range
from workbench.core.graph import Operand
from workbench.utils.int_math import ceil_div

_MIN_DIRECT_CYCLES = 20e3  # a direct convolution below this has little to gain
_MIN_SPEEDUP = 1.1  # as estimated; a direct convolution compiles faster and rounds less
_MAX_TAPS = 16  # along the transformed axis; the input transform is unrolled over them
_MAX_L1_WEIGHT_BYTES, _MAX_SCRATCH_BYTES = 14 << 10, 1200 << 10
# (maximum scratch bytes, cycles of a transform for each vector), in each level of the cache.
_VECTOR_CYCLES = ((28 << 10, 2.7), (500 << 10, 3.9), (math.inf, 9))
# The outputs of a patch, and the maximum taps of a segment. Larger float schemes are not local.
_FLOAT_SIZES, _INTEGER_SIZES = ((2, 3),), ((4, 3), (4, 5), (2, 3))


def _transform_weights(product: ProductOperands, loop_nest: WinogradKernel) -> np.ndarray:
    """Return the transformed weights, as [groups, channels, runs, length]."""
    groups, channels, _, length = product.weight.shape
    matrix = np.array(loop_nest.scheme.weights, FLOAT32)
    if isinstance(loop_nest, SquareWinogradKernel):
        matrix, length = np.kron(matrix, matrix), loop_nest.packed_input.channels
    elif isinstance(loop_nest, ColumnWinogradKernel) and loop_nest.kernel_width == 1:
        length = loop_nest.packed_input.channels // groups
    # Integers are far below 2**24 here, so float32 holds them exactly.
    filters = weight_packing.subtract_weight_zero_point(product, FLOAT32)
    filters = filters.reshape(groups * channels, matrix.shape[1], -1)
    return np.asarray(matrix @ filters).reshape(groups, channels, -1, length)


def _has_32_bit_sums(product: ProductOperands, loop_nest: WinogradKernel) -> bool:
    """Return whether the sums fit 32 bits, times the factors of two of the scheme's multiple."""
    multiple = loop_nest.scheme.multiple ** (1 + isinstance(loop_nest, SquareWinogradKernel))
    magnitudes = np.abs(weight_packing.subtract_weight_zero_point(product, INT16))
    max_input = max(map(abs, get_dtype_range(product.input.dtype)))
    return int(magnitudes.sum(axis=(2, 3)).max()) * max_input * (multiple & -multiple) < 2**31


def _is_safe_in_float(product: ProductOperands, direct: ConvKernel) -> bool:
    """Return False for weights on which direct convolution has an exactness that would be lost.

    The transforms multiply each input of a window by sums of several taps, so its rounding error
    is relative to the largest tap, and not to its own.
    """
    assert isinstance(product.weight, np.ndarray)
    filters = product.weight.reshape(direct.width, direct.kernel[0] * direct.kernel[1], -1)
    magnitudes = np.abs(filters)
    smallest, largest = magnitudes.min(axis=1), magnitudes.max(axis=1)
    # A zero or negligible tap must hide its input, however large that is.
    has_negligible_tap = (smallest <= largest * 2.0**-24) & (largest > 0)
    channels = filters.reshape(len(filters), -1)
    # With one sign, as in a blur or a dilation, the sums over a mask have no cancellation.
    has_one_sign = (channels.min(axis=1) >= 0) | (channels.max(axis=1) <= 0)
    # With at most 8 significant bits, as in an edge detector, the sums of integers are exact.
    has_short_mantissas = ~(channels.view(np.uint32) & 0xFFFF).any(axis=1)
    is_exact_channel = (has_one_sign | has_short_mantissas) & largest.any(axis=1)
    return bool(np.isfinite(largest).all()) and not (
        has_negligible_tap.any() or is_exact_channel.any()
    )


def _turn_row_into_column(direct: ConvKernel) -> ConvKernel:
    """Return a convolution of one-row images as one of one-column images, and any other as is."""
    packed, (batch, height, width, channels) = direct.packed_input, direct.output_shape
    if (height, direct.kernel[0], packed.height, packed.top) != (1, 1, 1, 0):
        return direct
    return replace(
        direct,
        packed_input=replace(
            packed, height=packed.width, width=1, top=packed.left, left=0, positions=1
        ),
        output_shape=(batch, width, 1, channels),
        kernel=direct.kernel[::-1],
        stride=(direct.stride[1], 1),
        dilation=(direct.dilation[1], 1),
    )


def _estimate_transform_cycles(target: CodegenTarget, loop_nest: WinogradKernel) -> float:
    """Estimate the cycles of one stripe's transforms, which are bound by loads and stores."""
    tile, scheme, packed = loop_nest.tile, loop_nest.scheme, loop_nest.packed_input
    input_bytes = loop_nest.stripe_rows * scheme.term_count * packed.plane_bytes
    input_vectors = input_bytes / target.vector_bytes
    sum_vectors = loop_nest.patch_count * loop_nest.block_count * tile.vectors / tile.dot.parts
    if isinstance(loop_nest, SquareWinogradKernel):
        position_vectors = ceil_div(packed.pitch, target.vector_bytes)
        input_vectors += loop_nest.point_count * loop_nest.patch_count * position_vectors
    is_aligned = packed.pitch % target.vector_bytes == 0
    vector_count = input_vectors * (1 if is_aligned else 1.5) + loop_nest.point_count * sum_vectors
    scratch_bytes = loop_nest.scratch_bytes
    return vector_count * next(cycles for size, cycles in _VECTOR_CYCLES if scratch_bytes <= size)


def _estimate_cycles(target: CodegenTarget, loop_nest: WinogradKernel) -> float:
    """Estimate the cycles for one image."""
    tile, point_count, tiled_length = loop_nest.tile, loop_nest.point_count, loop_nest.patch_count
    if isinstance(loop_nest, ColumnWinogradKernel) and not loop_nest.wraps:
        tiled_length = loop_nest.output_shape[2]
    cycles = estimate_product_cycles(
        tile, tiled_length, tile.columns, loop_nest.k_steps / point_count
    )
    cycles *= point_count * loop_nest.block_count * loop_nest.patch_count / tiled_length
    cycles = add_weight_load_cycles(cycles, loop_nest.weight_bytes)
    if loop_nest.weight_bytes > _MAX_L1_WEIGHT_BYTES:  # each stripe reloads them from the L2 cache
        cycles += loop_nest.weight_bytes / 100
    return loop_nest.stripe_count * (cycles + _estimate_transform_cycles(target, loop_nest))


def _generate_kernels(
    target: CodegenTarget,
    direct: ConvKernel,
    dot: DotProduct,
    scheme: WinogradScheme,
    reports_non_finite: bool,
) -> Iterator[WinogradKernel]:
    """Generate the kernels of `scheme` that can replace `direct`, for several stripe sizes."""
    (_, height, width, channels), groups = direct.output_shape, direct.groups
    packed, options = direct.packed_input.with_packed_dtype(dot.data), [DotOption(dot, dot.weight)]
    geometry = direct.kernel, direct.stride, direct.dilation, groups
    is_square = geometry == ((3, 3), (1, 1), (1, 1), 1) and width >= scheme.output_count
    patch_rows = ceil_div(height, scheme.output_count)
    # Equal stripes of up to each of these numbers of rows.
    limits = (1, 2, 3, 4, 6, 8, 16, 32, 64)
    for stripe_rows in sorted({ceil_div(patch_rows, ceil_div(patch_rows, n)) for n in limits}):
        common = packed, direct.output_shape, groups, scheme, stripe_rows, reports_non_finite
        runs = ceil_div(scheme.term_count, scheme.point_count) * direct.runs[0], direct.runs[1]
        stripe_shape = stripe_rows, width, channels // groups
        choice = choose_conv_tile(target, options, stripe_shape, runs)
        columns = direct.kernel[1], direct.stride[1], direct.dilation[1]
        kernels: list[WinogradKernel] = [
            ColumnWinogradKernel(choice.tile, *common, *columns, choice.wraps)
        ]
        if is_square:
            patch_count = stripe_rows * ceil_div(width, scheme.output_count)
            choice = choose_dot_and_tile(
                target, options, patch_count, channels, (1, packed.channels)
            )
            kernels.append(SquareWinogradKernel(choice.tile, *common))
        kernels = [k for k in kernels if stripe_rows == 1 or k.scratch_bytes <= _MAX_SCRATCH_BYTES]
        if not kernels:
            return
        yield from kernels


@lru_cache(1024)
def _rank_kernels(
    target: CodegenTarget, direct: ConvKernel, max_cycles: float, reports_non_finite: bool
) -> list[WinogradKernel]:
    """Return the best kernel of each type and scheme that is below `max_cycles`, fastest first."""
    is_float = direct.tile.dot.accumulator == FLOAT32
    int16_dots = (dot for dot in target.dots if dot.data == INT16)
    dot = direct.tile.dot.with_parts(1) if is_float else next(int16_dots)
    if not is_float:  # LLVM keeps the transforms' constants in registers, and would spill sums
        target = replace(target, register_count=min(target.register_count, 24))
    taps, stride = direct.kernel[0], direct.stride[0]
    ranked = []
    for scheme in dict.fromkeys(
        make_scheme(*sizes, taps, stride, not is_float)
        for sizes in (_FLOAT_SIZES if is_float else _INTEGER_SIZES)
    ):
        kernels = _generate_kernels(target, direct, dot, scheme, reports_non_finite)
        ranked += [(_estimate_cycles(target, kernel), kernel) for kernel in kernels]
    ranked.sort(key=lambda pair: pair[0])
    best: dict[tuple, WinogradKernel] = {}
    for cycles, kernel in ranked:
        if cycles < max_cycles:
            best.setdefault((type(kernel), kernel.scheme), kernel)
    return list(best.values())


def try_lower_winograd(
    builder: LowLevelBuilder, product: ProductOperands, direct: ConvKernel, direct_cycles: float
) -> Operand | None:
    """Add a Winograd kernel if one is possible and faster than `direct`, else return None.

    `direct_cycles` is the estimate of `tile_selection` for one image.
    """
    shape, is_float = direct.output_shape, product.dtype == FLOAT32
    is_quantized = product.dtype == INT32 and product.input.dtype.itemsize == 1
    if not (is_float or is_quantized) or not isinstance(product.weight, np.ndarray):
        return None
    direct_cycles *= 1 - direct.padding_fraction * direct.skips_padding
    direct = _turn_row_into_column(replace(direct, stripe_count=1))
    has_overlap = direct.stride[0] < direct.kernel[0] <= _MAX_TAPS and direct.dilation[0] == 1
    if not has_overlap or shape[0] * direct_cycles < _MIN_DIRECT_CYCLES:
        return None
    reports_non_finite = is_float and builder.expects_finite
    kernels = _rank_kernels(
        builder.target, direct, direct_cycles / _MIN_SPEEDUP, reports_non_finite
    )
    if not kernels or (is_float and not _is_safe_in_float(product, direct)):
        return None
    for loop_nest in kernels:
        if not is_float and not _has_32_bit_sums(product, loop_nest):
            continue
        weight = _transform_weights(product, loop_nest)
        if is_float or np.abs(weight).max() < 2**15:
            tile, padding = loop_nest.tile, loop_nest.packed_input.padding_elements
            weight = weight.astype(tile.weight_dtype, copy=False)
            packed = weight_packing.pack_weights(
                builder, product._replace(weight=weight, weight_zp=0), tile
            )
            sums = weight_packing.add_product_kernel(
                builder, product, loop_nest, [packed], padding, loop_nest.output_shape
            )
            return sums if sums.shape == shape else builder.reshape(sums, shape)
    return None
