"""Chooses the dot product and the register tile of a layer, by their estimated cycles."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from workbench.backends.cpu.codegen.targets import CodegenTarget, DotProduct
from workbench.backends.cpu.kernels.conv import MAX_WRAPPING_ROWS
from workbench.backends.cpu.kernels.tile import RegisterTile
from workbench.graph import Shape
from workbench.utils.int_math import ceil_div

MAX_TILE_ROWS, MAX_TILE_VECTORS = 16, 8
_MAX_L1_PANEL_BYTES = 24 << 10  # a panel holds the weights of one block of columns
_MAX_L2_PANEL_BYTES = 320 << 10  # the cache also holds the prefetched next panel, and the input
_MAX_CACHED_WEIGHT_BYTES = 512 << 10  # larger weights load at `_MEMORY_BYTES_PER_CYCLE`
_L2_BYTES_PER_CYCLE, _MEMORY_BYTES_PER_CYCLE = 32, 12
_MAX_SMALL_TILE_DOTS = 16


class DotOption(NamedTuple):
    """One way to multiply a layer's operands exactly."""

    dot: DotProduct
    weight_dtype: np.dtype  # as stored; the weights are widened to `dot.weight` as they are read
    splits_weights: bool = False  # whether the weights must come from `weight_splitting`
    step_ratio: float = 1  # the k-steps that split weights take, for each k-step of the sum
    max_vectors: int = MAX_TILE_VECTORS


class TileChoice(NamedTuple):
    cycles: float
    tile: RegisterTile
    option: DotOption
    wraps: bool = False  # whether the tile continues from the end of one image row into the next


def add_weight_load_cycles(cycles: float, weight_bytes: float) -> float:
    """Return the estimated cycles of arithmetic that takes `cycles`, and reads `weight_bytes`."""
    if weight_bytes <= _MAX_CACHED_WEIGHT_BYTES:
        return cycles
    load_cycles = weight_bytes / _MEMORY_BYTES_PER_CYCLE
    return max(cycles, load_cycles) + 0.15 * min(cycles, load_cycles)


def estimate_product_cycles(tile: RegisterTile, rows: int, columns: int, k_steps: float) -> float:
    """Estimate the cycles in which `tile` computes `rows` × `columns` sums of `k_steps` each."""
    dot = tile.dot
    arithmetic = tile.rows * tile.row_step_cycles
    arithmetic += 0.5 * tile.vectors * (tile.weight_dtype != dot.weight)
    latency = 4.5 if dot.accumulates else 1.0  # otherwise the products are independent
    load_cycles = 0.56 * (tile.rows + tile.vectors)
    is_panel_in_l1 = tile.rows > 1 and k_steps * tile.step_bytes <= _MAX_L1_PANEL_BYTES
    if not is_panel_in_l1:
        load_cycles = max(load_cycles, tile.step_bytes / _L2_BYTES_PER_CYCLE)
    step_cycles = max(arithmetic, load_cycles, latency) + 0.1 * tile.rows + 0.3
    step_cycles += (0.1 if is_panel_in_l1 else 0.3) * tile.vectors
    # Each sum starts from its bias, ends in a store, and may have parts to add up.
    sum_cycles = 0.5 / dot.parts + 1.6 * (1 - 1 / dot.parts)
    tile_cycles = k_steps * step_cycles + tile.rows * tile.vectors * sum_cycles
    return ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns) * tile_cycles


def estimate_cycles(
    target: CodegenTarget,
    tile: RegisterTile,
    rows: int,
    columns: int,
    k_steps: float,
    repeat_count: int = 1,
) -> float:
    """Add to `estimate_product_cycles` the cycles of requantization and of loading the weights."""
    cycles = estimate_product_cycles(tile, rows, columns, k_steps)
    block_count, dot_count = ceil_div(columns, tile.columns), tile.rows * tile.vectors
    if tile.dot.accumulator.kind != "f":
        # Vectors narrow best in fours, and a small tile's epilogue overlaps the next tile.
        vector_cycles = (1.6, 2.4, 1.9, 2.4)[tile.vectors % 4] * (1 if target.is_avx512 else 2)
        vector_cycles += 0.5 * (target.is_avx512 and dot_count > _MAX_SMALL_TILE_DOTS) - 0.5
        cycles += (
            ceil_div(rows, tile.rows) * block_count * dot_count * vector_cycles / tile.dot.parts
        )
    # A larger tile takes longer to compile, so it must be clearly faster.
    cycles *= 1 + 0.004 * max(dot_count - _MAX_SMALL_TILE_DOTS, 0)
    if k_steps * tile.step_bytes > _MAX_L2_PANEL_BYTES and rows * repeat_count > tile.rows:
        cycles *= 1.4
    return add_weight_load_cycles(repeat_count * cycles, block_count * k_steps * tile.step_bytes)


@lru_cache(4096)
def choose_tile(
    target: CodegenTarget,
    dot: DotProduct,
    weight_dtype: np.dtype,
    rows: int,
    columns: int,
    k_steps: int,
    max_rows: int = MAX_TILE_ROWS,
    max_vectors: int = MAX_TILE_VECTORS,
    repeat_count: int = 1,
) -> RegisterTile:
    """Return the tile with the fewest estimated cycles for `rows` × `columns` sums of `k_steps`."""
    lanes = target.count_lanes(dot.accumulator) // dot.parts
    max_accumulators = int(0.8 * target.register_count)  # the rest is for hoisted values
    best_tile, min_cycles = None, math.inf
    for vectors in range(min(ceil_div(columns, lanes), max_vectors), 0, -1):
        for height in range(min(rows, max_rows, max_accumulators // vectors), 0, -1):
            tile = RegisterTile(dot, weight_dtype, height, vectors, lanes)
            if tile.register_count > target.register_count:
                continue
            cycles = estimate_cycles(target, tile, rows, columns, k_steps, repeat_count)
            if cycles <= min_cycles:
                best_tile, min_cycles = tile, cycles
            # Lower tiles take longer for each row, so they gain at most the rows computed twice.
            useful_fraction = rows / (height * ceil_div(rows, height))
            if height * vectors <= _MAX_SMALL_TILE_DOTS and cycles * useful_fraction > min_cycles:
                break
    assert best_tile
    return best_tile


def _list_lane_splits(target: CodegenTarget, dot: DotProduct, columns: int, runs: Shape) -> Shape:
    """Return the numbers of adjacent lanes across which a sum over `runs` can split."""
    lanes = target.count_lanes(dot.accumulator)
    # With more vectors for the same columns, fewer products share each shuffle's cost.
    is_useful = columns % lanes or columns <= lanes * (3 if dot.shuffle else 1)
    panel_bytes = 2 * lanes * runs[0] * runs[1] * dot.weight.itemsize  # of a tile of two vectors
    is_useful = is_useful or panel_bytes > _MAX_L2_PANEL_BYTES
    if not is_useful or dot.accumulator.itemsize != 4:
        return (1,)
    return tuple(n for n in (1, 2, 4) if n * dot.depth // 2 < runs[1]) or (1,)


def choose_dot_and_tile(
    target: CodegenTarget,
    options: Sequence[DotOption],
    rows: int,
    columns: int,
    runs: Shape,
    splits_lanes: bool = True,
    max_rows: int = MAX_TILE_ROWS,
    repeat_count: int = 1,
) -> TileChoice:
    """Return the fastest of `options` for `rows` × `columns` sums over `runs` = (count, length).

    With `splits_lanes`, a sum may be split across adjacent lanes that `columns` would leave idle.
    The same weights are applied to `repeat_count` sets of `rows`, as in the rows of an image.
    """
    sizes = rows, columns, runs, splits_lanes, max_rows, repeat_count
    lanes = target.count_lanes(options[0].dot.accumulator)
    product_count = repeat_count * rows * columns * math.prod(runs) / lanes

    def compute_lower_bound(option: DotOption) -> float:
        return product_count * option.step_ratio * option.dot.cycles / option.dot.depth

    first, *others = sorted(options, key=compute_lower_bound)
    best = _choose_lane_split(target, first, *sizes)
    for option in others:
        if compute_lower_bound(option) < best.cycles:
            choice = _choose_lane_split(target, option, *sizes)
            best = choice if choice.cycles < best.cycles else best
    return best


@lru_cache(4096)
def _choose_lane_split(
    target: CodegenTarget,
    option: DotOption,
    rows: int,
    columns: int,
    runs: Shape,
    splits_lanes: bool,
    max_rows: int,
    repeat_count: int,
) -> TileChoice:
    choices = []
    lane_splits = _list_lane_splits(target, option.dot, columns, runs)
    for parts in lane_splits if splits_lanes else (1,):
        dot = option.dot.with_parts(parts)
        k_steps = runs[0] * ceil_div(runs[1], dot.depth)
        sizes = rows, columns, k_steps, max_rows, option.max_vectors, repeat_count
        tile = choose_tile(target, dot, option.weight_dtype, *sizes)
        total_steps = k_steps * option.step_ratio
        # A residual k-step serves all parts of a sum, and a chain may end with an empty one.
        total_steps += k_steps * max(option.step_ratio - 1, 0) * (parts**0.5 - 1)
        total_steps += 0.5 * (dot.chain > 1 and (option.step_ratio > 1 or k_steps % 2))
        if dot.accumulator.kind == "f" and runs[1] % parts:  # masks, and a copy of the input
            total_steps = 1.05 * total_steps + runs[0] / tile.vectors
        cycles = estimate_cycles(target, tile, rows, columns, total_steps, repeat_count)
        choices.append(TileChoice(cycles * (1 + 0.015 * (parts - 1)), tile, option))
    return min(choices, key=lambda choice: choice.cycles)


def choose_conv_tile(
    target: CodegenTarget,
    options: Sequence[DotOption],
    output_shape: Shape,
    runs: Shape,
    splits_lanes: bool = True,
) -> TileChoice:
    """Return the fastest of `options` for a stripe of `output_shape`, which is HWC."""
    height, width, channels = output_shape
    sizes = channels, runs, splits_lanes
    in_row = choose_dot_and_tile(target, options, width, *sizes, repeat_count=height)
    max_rows = MAX_WRAPPING_ROWS if width > 1 else MAX_TILE_ROWS
    wrapping = choose_dot_and_tile(target, options, height * width, *sizes, max_rows)
    addressing_cycles = 2 * height * width * ceil_div(channels, wrapping.tile.columns)
    wrapping = wrapping._replace(cycles=wrapping.cycles + addressing_cycles, wraps=True)
    return wrapping if wrapping.cycles < 0.96 * in_row.cycles else in_row
