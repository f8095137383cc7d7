"""Permutes the terms of each sum, so that no adjacent pair of weights saturates a byte product.

x86 adds the products of two adjacent bytes in 16 bits, with saturation. With 8-bit weights that use
their whole range, a few pairs in a hundred could saturate. A byte shuffle can give each lane its
own order of 16 terms, which only the lane's column in each vector of the tile has to share. Among
so few columns, an order without an unsafe pair nearly always exists.
"""

import numpy as np

from workbench.backends.cpu.codegen.targets import SHUFFLE_BYTES
from workbench.core.dtypes import INT8, INT16

MAX_WEIGHT_SUM = 128  # for the weights of one sign: times 255, it fits 16 bits
_GROUP_PAIR_COUNT = SHUFFLE_BYTES // 2
# For each round in turn, a term's index XOR these gives itself, its partner and its candidates.
_SWAP_MASKS = np.array(
    [[0, 1, *np.roll(range(2, SHUFFLE_BYTES), -2 * i)] for i in range(_GROUP_PAIR_COUNT - 1)]
)
_MAX_ROUNDS, _MAX_STALLED_ROUNDS = 20, 5
# With many unsafe groups, a round is quickest if it has the candidates of few pairs.
_CANDIDATES_PER_ROUND = 8000
_TOLERATED_UNSAFE_FRACTION = 1 / 2000  # of all groups; each one costs the kernel a k-step


def _find_unsafe_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return whether the pairs of [..., vectors] int16 weights are unsafe in any vector."""
    sums = first + second
    flags = np.abs(sums, out=sums) > MAX_WEIGHT_SUM
    return np.asarray(flags.view(f"u{flags.shape[-1]}")[..., 0] != 0)


def _choose_swaps(
    terms: np.ndarray, is_unsafe: np.ndarray, indices: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the terms to swap, and update the flags of pairs in `is_unsafe`.

    Each column of `indices` has an unsafe pair's two terms, then the candidates to replace the
    first. A candidate must be below the column's entry of `ends`.
    """
    values, candidates = terms.take(indices, axis=0).astype(INT16, copy=False), indices[2:]
    with_second = _find_unsafe_pairs(values[2:], values[1]).view(INT8)
    # The first term would join the candidate's partner.
    with_first = _find_unsafe_pairs(values[2:], values[0]).view(INT8)
    with_first = with_first[np.arange(len(candidates)) ^ 1]
    scores = with_first + with_second - is_unsafe.take(candidates >> 1)
    scores[candidates >= ends] = 2
    keys = (scores * SHUFFLE_BYTES + np.arange(len(scores), dtype=INT8)[:, None]).min(axis=0)
    # A swap that scores 1 only moves the unsafe pair, which gives the next round other candidates.
    (columns,) = np.nonzero(keys < 2 * SHUFFLE_BYTES)
    best = (keys[columns] % SHUFFLE_BYTES).astype(np.intp) * len(keys) + columns
    first, other = indices[0].take(columns), candidates.take(best)
    is_unsafe[first >> 1], is_unsafe[other >> 1] = with_second.take(best), with_first.take(best)
    return first, other


def _search_orders(
    terms: np.ndarray, is_unsafe: np.ndarray, run_size: int, length: int
) -> np.ndarray:
    """Permute [terms, vectors] `terms` in place, and return the index that each had in its group.

    Only the first `length` of each `run_size` terms move. A round treats one pair of each group.
    """
    orders = np.tile(np.arange(SHUFFLE_BYTES, dtype=INT8), len(terms) // SHUFFLE_BYTES)
    words, group_flags = terms.view(f"V{terms.strides[0]}")[:, 0], is_unsafe.view(np.uint64)
    groups, stalled_count = np.flatnonzero(group_flags), 0
    for index in range(_MAX_ROUNDS):
        is_solved = len(groups) <= _TOLERATED_UNSAFE_FRACTION * len(group_flags)
        if is_solved or stalled_count == _MAX_STALLED_ROUNDS:
            break
        flags = group_flags[groups].view(bool).reshape(-1, _GROUP_PAIR_COUNT)
        starts = groups * SHUFFLE_BYTES + 2 * flags.argmax(axis=1)
        mask_count = 2 + 2 * max(_CANDIDATES_PER_ROUND // (2 * len(groups)), 1)
        indices = starts ^ _SWAP_MASKS[index % len(_SWAP_MASKS), :mask_count, None]
        ends = starts // run_size * run_size + length
        first, other = _choose_swaps(terms, is_unsafe, indices, ends)
        for array in (words, orders):
            array[first], array[other] = array.take(other), array.take(first)
        groups = groups[group_flags[groups] != 0]
        stalled_count = stalled_count + 1 if len(groups) == len(starts) else 0
    return orders


def add_pairs(weights: np.ndarray) -> np.ndarray:
    """Return the sum of each two adjacent `weights` along the last axis, at twice their width."""
    words, bits = weights.view(f"i{2 * weights.itemsize}"), 8 * weights.itemsize
    return np.asarray((words >> bits) + words.astype(weights.dtype))  # a strided add is slower


def pair_weights(weights: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Permute each 16 of the first `length` terms of [blocks, vectors, lanes, runs, terms] weights.

    Return the permuted weights, and as [blocks, 1, lanes, runs, terms] the index that each term had
    among its 16.
    """
    by_vector = weights.swapaxes(0, 1)
    # A term's weights in all vectors are adjacent, so that NumPy moves and tests them as one word.
    width = 1 << (len(by_vector) - 1).bit_length()
    terms = np.zeros((*by_vector.shape[1:], width), weights.dtype)
    is_unsafe = np.zeros(by_vector[0].size // 2, bool)
    for index, vector in enumerate(by_vector):
        terms[..., index] = vector
        is_unsafe |= np.abs(add_pairs(vector)).ravel() > MAX_WEIGHT_SUM
    orders = _search_orders(terms.reshape(-1, width), is_unsafe, weights.shape[4], length)
    paired = np.moveaxis(terms[..., : len(by_vector)], -1, 1)
    return paired, orders.reshape(by_vector.shape[1:])[:, None]
