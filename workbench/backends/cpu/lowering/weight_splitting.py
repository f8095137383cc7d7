"""Splits weights so that an 8-bit dot product can take those that would overflow it.

A weight minus its zero point may not fit int8, and without VNNI, x86 sums products of bytes in 16
bits, which saturate. The weights are constant, so each is split into a part that is safe for every
input and a residual. The kernel runs a list of k-steps, in which one that has a residual is
repeated, and one whose weights are all zero is left out.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from workbench.backends.cpu.arrays import intern_constant
from workbench.backends.cpu.codegen.targets import SHUFFLE_BYTES, CodegenTarget, DotProduct
from workbench.backends.cpu.kernels.tile import RegisterTile
from workbench.backends.cpu.low_level_ir import LowLevelBuilder
from workbench.backends.cpu.lowering.tile_selection import MAX_TILE_VECTORS, DotOption, TileChoice
from workbench.backends.cpu.lowering.weight_packing import (
    ProductOperands,
    get_or_pack,
    split_into_blocks,
)
from workbench.backends.cpu.lowering.weight_pairing import MAX_WEIGHT_SUM, add_pairs, pair_weights
from workbench.core.dtypes import INT8, INT16, INT32
from workbench.utils.int_math import ceil_div

_SAMPLE_WEIGHT_COUNT = 1 << 14  # enough weights to estimate a layer's k-steps
_CHUNK_WEIGHT_COUNT = 1 << 16  # with their temporaries, this many weights stay in the L2 cache
_MAX_STEP_RATIO = 1.7  # beyond it, a 16-bit dot product is certain to be faster
_MIN_SAFE_PAIR_FRACTION = 0.72  # in all vectors of a tile; with fewer, pairing often fails
_TOLERATED_SLOWDOWN = 1.12  # of one layer, to save a compilation or another split of its weights


class SplitWeights(NamedTuple):
    """The kernel's operands. A segment is a block's panel, or its part for one window row."""

    weights: np.ndarray  # [k-steps, lanes, 4]; the indices of a shuffle are further lanes
    starts: np.ndarray  # the index of each segment's first chain, then the count of all chains
    offsets: np.ndarray  # of each k-step's data, in bytes from the start of its row or window


def _find_overflows(chains: np.ndarray, saturates: bool) -> np.ndarray:
    """Return [n, lanes], whether each lane of [n, k-steps, lanes, 4] weights could overflow."""
    overflows = np.zeros((len(chains), chains.shape[2]), bool)
    chunk_size = ceil_div(_CHUNK_WEIGHT_COUNT, math.prod(chains.shape[1:]))
    for start in range(0, len(chains), chunk_size):
        chunk, flags = chains[start : start + chunk_size], overflows[start : start + chunk_size]
        steps = chunk.swapaxes(0, 1)
        if chunk.dtype != INT8 and (chunk.min() < -128 or chunk.max() > 127):
            high_bytes = reduce(np.bitwise_or, (steps + 128) & -256)
            flags |= high_bytes.view(np.uint64)[..., 0] != 0
        if saturates:
            sums = np.abs(reduce(np.add, add_pairs(steps)))
            if len(steps) > 1:  # the weights of one sign sum to at most (|sum| + sum of |w|) / 2
                sums = (sums + add_pairs(reduce(np.add, np.abs(steps, dtype=INT16)))) >> 1
            flags |= (sums > MAX_WEIGHT_SUM).view(np.uint16)[..., 0] != 0
    return overflows


def _extract_residuals(steps: np.ndarray, chain: int) -> tuple[np.ndarray, np.ndarray]:
    """Make [k-steps, lanes, 4] weights safe in place. Return the changed k-steps and residuals."""
    chains = steps.reshape(-1, max(chain, 1), *steps.shape[1:])
    indices, lanes = np.divmod(np.flatnonzero(_find_overflows(chains, chain > 0)), steps.shape[1])
    if not len(indices):
        return indices, steps[:0]
    original = chains[indices, :, lanes].astype(INT16)
    safe = original.clip(-128, 127)
    terms = safe.reshape(*safe.shape[:2], 2, 2)
    headroom: list[Any] = [-MAX_WEIGHT_SUM, MAX_WEIGHT_SUM]
    for step, i in np.ndindex(chain, 2):  # earlier terms use up the headroom first
        clipped = terms[:, step, :, i] = terms[:, step, :, i].clip(*headroom)
        headroom = [headroom[0] - np.minimum(clipped, 0), headroom[1] - np.maximum(clipped, 0)]
    chains[indices, :, lanes] = safe
    differences = original - safe
    rows, chain_steps = np.nonzero(differences.view(np.uint64)[..., 0])
    changed, positions = np.unique(
        indices[rows] * chains.shape[1] + chain_steps, return_inverse=True
    )
    residuals = np.zeros((len(changed), *steps.shape[1:]), INT16)
    residuals[positions, lanes[rows]] = differences[rows, chain_steps]
    return changed, residuals


def _arrange_by_step(terms: np.ndarray, depth: int, step_count: int) -> np.ndarray:
    """Rearrange [blocks, columns, runs, terms] as [k-steps, lanes, 4], with `step_count` a run."""
    words = np.ascontiguousarray(terms).view(f"V{depth * terms.itemsize}")[..., :step_count]
    by_step = np.array(words.transpose(0, 2, 3, 1), order="C")
    return by_step.view(terms.dtype).reshape(-1, terms.shape[1] * depth // 4, 4)


def _pad_terms(weights: np.ndarray, zero_point: int, multiple: int) -> np.ndarray:
    """Return `weights` minus `zero_point`, with the last axis padded to a `multiple`."""
    if weights.dtype != INT8 or zero_point:
        weights = np.subtract(weights, zero_point, dtype=INT16)
    *outer, length = weights.shape
    if not length % multiple:
        return np.ascontiguousarray(weights)
    padded = np.zeros((*outer, length + -length % multiple), weights.dtype)
    padded[..., :length] = weights
    return padded


def _arrange_steps(product: ProductOperands, tile: RegisterTile) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights of each block's k-steps, and their shuffles, as [k-steps, lanes, 4]."""
    dot, (_, _, runs, length) = tile.dot, product.weight.shape
    step_count = ceil_div(length, dot.depth)
    terms = _pad_terms(np.asarray(product.weight), product.weight_zp, SHUFFLE_BYTES)
    blocks = split_into_blocks(terms, tile.columns)
    if not dot.shuffle:
        steps = _arrange_by_step(blocks, dot.depth, step_count)
        return steps, np.zeros((len(steps), 0, 4), INT8)
    by_vector = blocks.reshape(len(blocks), tile.vectors, tile.lanes, runs, -1)
    paired, indices = pair_weights(by_vector, step_count * dot.depth)
    return (
        _arrange_by_step(paired.reshape(blocks.shape), dot.depth, step_count),
        _arrange_by_step(indices[:, 0], dot.depth, step_count),
    )


def _split_steps(
    product: ProductOperands, tile: RegisterTile, segment_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the safe k-steps, and for each the index of the original k-step that it is part of."""
    steps, shuffles = _arrange_steps(product, tile)
    segment_size = _count_panel_steps(product, tile) // segment_count
    sources = np.arange(len(steps))
    safe_parts: list[np.ndarray] = []
    source_parts: list[np.ndarray] = []
    if not (is_nonzero := steps.view(np.uint32).max(axis=(1, 2)) != 0).all():
        steps, sources = steps[is_nonzero], sources[is_nonzero]
    while len(steps) or not safe_parts:
        if tile.dot.chain == 2:  # complete each segment's last chain with a k-step of zeros
            counts = np.bincount(sources // segment_size)
            ends = np.cumsum(counts)[counts % 2 == 1]
            steps, sources = (
                np.insert(steps, ends, 0, 0),
                np.insert(sources, ends, sources[ends - 1]),
            )
        changed, residuals = _extract_residuals(steps, tile.dot.chain)
        safe_parts.append(steps.astype(INT8, copy=False))
        source_parts.append(sources)
        steps, sources = residuals, sources[changed]
    sources = np.concatenate(source_parts)
    # The two k-steps of a chain stay together. Other k-steps are sorted to suit any segments.
    order = np.argsort(sources // segment_size if tile.dot.chain == 2 else sources, kind="stable")
    weights = np.concatenate([np.concatenate(safe_parts)[order], shuffles[sources[order]]], axis=1)
    return weights, sources[order]


def _count_panel_steps(product: ProductOperands, tile: RegisterTile) -> int:
    _, _, runs, length = product.weight.shape
    return runs * ceil_div(length, tile.dot.depth)


def _count_blocks(product: ProductOperands, tile: RegisterTile) -> int:
    groups, channels = product.weight.shape[:2]
    return groups * ceil_div(channels, tile.columns)


def _get_split_steps(
    builder: LowLevelBuilder, product: ProductOperands, tile: RegisterTile, segment_count: int
) -> tuple[np.ndarray, np.ndarray]:
    def split() -> tuple[np.ndarray, np.ndarray]:
        weights, sources = _split_steps(product, tile, segment_count)
        return intern_constant(weights, builder.group.members), sources

    layout = tile.dot, tile.vectors, segment_count if tile.dot.chain == 2 else 1
    steps: tuple[np.ndarray, np.ndarray] = get_or_pack(builder, product, layout, split)
    return steps


def pack_split_weights(
    builder: LowLevelBuilder,
    product: ProductOperands,
    tile: RegisterTile,
    run_offsets: Sequence[int],
    segment_count: int,
) -> SplitWeights:
    """Split the weights into `segment_count` for each block. `run_offsets` locates the data."""
    weights, sources = _get_split_steps(builder, product, tile, segment_count)
    dot, panel_size = tile.dot, _count_panel_steps(product, tile)
    step_offsets = dot.depth * np.arange(panel_size // len(run_offsets))
    if dot.shuffle:
        step_offsets -= step_offsets % SHUFFLE_BYTES
    offsets = np.add.outer(run_offsets, step_offsets).ravel()[sources % panel_size]
    segments = np.arange(_count_blocks(product, tile) * segment_count + 1)
    starts = np.searchsorted(sources // (panel_size // segment_count), segments)
    return SplitWeights(weights, (starts // max(dot.chain, 1)).astype(INT32), offsets.astype(INT32))


def list_byte_options(
    builder: LowLevelBuilder, product: ProductOperands, exact: DotProduct
) -> list[DotOption]:
    """Return the 8-bit dot products that split weights allow, if `exact` has wider operands."""
    weight = product.weight
    if exact.weight != INT16 or product.input.dtype.itemsize > 1 or not builder.searches_constants:
        return []
    if not isinstance(weight, np.ndarray) or weight.dtype.itemsize > 1:
        return []
    options: list[DotOption] = get_or_pack(
        builder, product, "options", partial(_sample_byte_options, builder.target, product)
    )
    return options


def _sample_byte_options(target: CodegenTarget, product: ProductOperands) -> list[DotOption]:
    """Estimate the k-steps of each 8-bit dot product from the weights of the first channels."""
    _, channels, runs, length = product.weight.shape
    columns = min(3 * target.count_lanes(INT32), channels)
    block_count = min(max(_SAMPLE_WEIGHT_COUNT // product.terms // columns, 1), channels // columns)
    weights = np.asarray(product.weight)[0, : block_count * columns]
    sample = _pad_terms(weights, product.weight_zp, SHUFFLE_BYTES if length > 8 else 8)
    sample = sample.astype(INT16).reshape(block_count, columns, -1)
    nonzero_count = np.count_nonzero(sample.view(np.uint64).max(axis=1))
    options = []
    for dot in (dot for dot in target.dots if dot.weight == INT8):
        terms, max_vectors, chain_length = sample, MAX_TILE_VECTORS, max(dot.chain, 1)
        if dot.shuffle:
            # The best order for one column pairs its smallest weight with its largest, and so on.
            ascending = np.sort(sample.reshape(-1, SHUFFLE_BYTES if length > 8 else 8), axis=1)
            half = ascending.shape[1] // 2
            terms = np.stack([ascending[:, :half], ascending[:, : half - 1 : -1]], axis=2)
            pair_sums = sample[..., 1:] + sample[..., :-1]
            unsafe_count = np.count_nonzero(np.abs(pair_sums) > MAX_WEIGHT_SUM)
            safe_fractions = (1 - unsafe_count / weights.size) ** np.arange(1, max_vectors + 1)
            max_vectors = int(np.count_nonzero(safe_fractions >= _MIN_SAFE_PAIR_FRACTION))
        unsafe = _find_overflows(terms.reshape(-1, chain_length, 1, 4), dot.chain > 0)
        unsafe_count = np.count_nonzero(unsafe.reshape(block_count, columns, -1).any(axis=1))
        step_count = nonzero_count + unsafe_count * chain_length**0.5
        ratio = float(step_count / (block_count * runs * ceil_div(length, 4)))
        if max_vectors and ratio < _MAX_STEP_RATIO:
            options.append(DotOption(dot, INT8, True, ratio, max_vectors))
    return options


def choose_tile_for_weights(
    builder: LowLevelBuilder,
    product: ProductOperands,
    options: Sequence[DotOption],
    choose: Callable[[Sequence[DotOption]], TileChoice],
) -> TileChoice:
    """Return `choose(options)`, corrected for the k-steps that the split weights really take.

    If it is nearly as fast, the choice for an earlier layer of this shape is preferred, so that
    both share one kernel.
    """
    choice = choose(options)
    if len(options) == 1:
        return choice
    earlier = builder.tile_options.setdefault((product.input.shape, product.weight.shape), [])
    for dot, max_vectors in earlier:
        shared = [
            option._replace(max_vectors=max_vectors) for option in options if option.dot == dot
        ]
        if shared and (other := choose(shared)).cycles < _TOLERATED_SLOWDOWN * choice.cycles:
            choice = other
            break
    for _ in range(2):
        _, tile, option, _ = choice
        if not option.splits_weights:
            break
        step_count = len(_get_split_steps(builder, product, tile, 1)[1])
        ratio = step_count / (_count_blocks(product, tile) * _count_panel_steps(product, tile))
        if ratio <= _TOLERATED_SLOWDOWN * option.step_ratio:
            break
        options = [other for other in options if other.dot != option.dot]
        options.append(option._replace(step_ratio=ratio))
        if option.dot.shuffle and tile.vectors > 1:  # fewer columns are easier to pair
            options.append(option._replace(max_vectors=ceil_div(tile.vectors, 2)))
        choice = choose(options)
    if (entry := (choice.option.dot, choice.option.max_vectors)) not in earlier:
        earlier.append(entry)
    return choice
