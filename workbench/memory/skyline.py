"""Skyline search for a tight allocation: fill the arena bottom-up, and tune buffer weights."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

import numpy as np

from workbench.memory.buffers import Buffer

_MAX_PLACEMENTS = 150_000  # per unit of `effort`
_MAX_BUFFERS = 3_000  # a trial takes quadratic time
_ALLOCATED = 1 << 62


def search_allocations(
    buffers: Sequence[Buffer], lower_bound: int, effort: float
) -> Iterator[list[int]]:
    """Yield ever smaller allocations. The trial count depends only on `buffers` and `effort`."""
    count = len(buffers)
    trials = int(effort * min(10 * count, _MAX_PLACEMENTS // count))
    if not trials or count > _MAX_BUFFERS or sum(b.size for b in buffers) >= _ALLOCATED:
        return
    skyline = _Skyline(buffers)
    rng = np.random.default_rng(0)
    # The exponent makes one long buffer outweigh two of half its length.
    log_weights = 1.05 * np.log(skyline.compute_weighted_lengths())
    accepted_weights, accepted_excess = log_weights, np.ones(count)
    accepted_cost = min_excess = np.inf
    for trial in range(trials):
        offsets = skyline.fill(np.exp(np.maximum(log_weights - log_weights.max(), -25)).tolist())
        excess = np.maximum(offsets + skyline.size - lower_bound, 0) / lower_bound
        if excess.max() < min_excess:
            min_excess = excess.max()
            yield offsets[skyline.sorted_indices].tolist()
        cost = (excess**3).sum()
        if cost <= accepted_cost * (1 + 0.1 * rng.random()):
            accepted_weights, accepted_excess, accepted_cost = log_weights, excess, cost
        if trial < trials // 2:
            # Coarse phase: raise the weight of every buffer that ends far above `lower_bound`.
            log_weights = log_weights + 0.05 * rng.random(count) * (excess > 0.3 * excess.max())
        else:
            # Fine phase: perturb a few buffers that interfere with one above `lower_bound`.
            outlier = rng.choice(count, p=accepted_excess**2 / (accepted_excess**2).sum())
            moved = rng.choice(np.flatnonzero(skyline.interferes[outlier]), rng.integers(1, 6))
            log_weights = accepted_weights.copy()
            log_weights[moved] += rng.normal(0, rng.choice([0.3, 1.5]), moved.size)


class _Skyline:
    """The buffers sorted by the end of their live range, with time steps renumbered densely."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        table = np.array(buffers, np.int64)
        order = np.argsort(table[:, 1], kind="stable")
        self.sorted_indices = np.argsort(order)
        steps = np.unique(table[order, :2], return_inverse=True)[1].reshape(-1, 2)
        self.start, self.end, self.size = steps[:, 0], steps[:, 1], table[order, 2]
        self.interferes = (self.start[:, None] < self.end) & (self.start < self.end[:, None])

    def compute_weighted_lengths(self) -> np.ndarray:
        """Return each live range's length, with time steps weighted by their live bytes."""
        changes = np.zeros(self.end.max() + 1)
        np.add.at(changes, self.start, self.size)
        np.add.at(changes, self.end, -self.size)
        live = changes.cumsum()
        cumulative = np.concatenate([[0], ((live / live.max()) ** 4 + 1e-6).cumsum()])
        return np.asarray(cumulative[self.end] - cumulative[self.start])

    def fill(self, weights: list[float]) -> np.ndarray:
        """Repeatedly allocate, at the lowest free offset, the disjoint set of maximum weight."""
        starts, ends, sizes = self.start.tolist(), self.end.tolist(), self.size.tolist()
        min_offsets, offsets = np.zeros_like(self.size), np.empty_like(self.size)
        while (level := min_offsets.min()) < _ALLOCATED:
            candidates = np.flatnonzero(min_offsets == level).tolist()
            for chosen in _select_disjoint_intervals(candidates, starts, ends, weights):
                offsets[chosen], min_offsets[chosen] = level, _ALLOCATED
                top = level + sizes[chosen]
                np.maximum(min_offsets, top, out=min_offsets, where=self.interferes[chosen])
        return offsets


def _select_disjoint_intervals(
    candidates: list[int], starts: list[int], ends: list[int], weights: list[float]
) -> Iterator[int]:
    """Solve weighted interval scheduling. `candidates` must be sorted by `ends`."""
    candidate_ends = [ends[candidate] for candidate in candidates]
    best, compatible = [0.0], []
    for index, candidate in enumerate(candidates):
        compatible.append(bisect_right(candidate_ends, starts[candidate], 0, index))
        best.append(max(best[-1], best[compatible[-1]] + weights[candidate]))
    count = len(candidates)
    while count:
        is_taken = best[count] > best[count - 1]
        if is_taken:
            yield candidates[count - 1]
        count = compatible[count - 1] if is_taken else count - 1
