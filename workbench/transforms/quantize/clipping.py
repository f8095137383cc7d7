"""Percentile and MSE calibration, which narrow ranges by a histogram of each tensor."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from workbench.graph import Network, Tensor
from workbench.transforms.quantize.calibration import Arrays, Range, Ranges, create_capture_function
from workbench.transforms.quantize.op_constraints import compute_scale
from workbench.utils.progress import track_progress

# The fractions of each end of a range that MSE calibration tries, from 1 down to 1/64.
_CLIPPING_FRACTIONS = 2 ** -np.linspace(0, 6, 73)


class Histogram:
    """Bins values by the upper 16 bits of their float32, so bins are under 1% wide at any scale."""

    def __init__(self) -> None:
        self._bins = np.empty(0, np.uint16)
        self._counts = np.empty(0, np.int64)

    def add(self, values: np.ndarray) -> None:
        counts = np.bincount(values.ravel().view(np.uint32) >> 16, minlength=1 << 16)
        counts[self._bins] += self._counts
        self._bins = np.flatnonzero(counts).astype(np.uint16)
        self._counts = counts[self._bins]

    def _get_bin_values(self, low_bits: int) -> np.ndarray:
        return (self._bins.astype(np.uint32) << 16 | low_bits).view(np.float32)

    def compute_percentile_range(self, percentile: float) -> Range:
        """Return a range that excludes at most 100 - `percentile` percent of values at each end."""
        edges = self._get_bin_values(0xFFFF)  # the edge of each bin that is farther from zero
        order = np.argsort(edges)
        cumulative_counts = np.cumsum(self._counts[order])
        total = int(cumulative_counts[-1])
        excluded_count = int(total * (100 - percentile) / 100)
        low, high = edges[
            order[np.searchsorted(cumulative_counts, [excluded_count + 1, total - excluded_count])]
        ]
        return float(low), float(high)

    def compute_mse_range(self, bounds: Range, dtype: np.dtype) -> Range:
        """Return the part of `bounds` with the least squared error from rounding and clipping."""
        values = self._get_bin_values(0x8000).astype(np.float64).clip(*bounds)
        lows, highs = (end * _CLIPPING_FRACTIONS for end in bounds)
        low_errors = np.maximum(lows[:, None] - values, 0) ** 2 @ self._counts
        high_errors = np.maximum(values - highs[:, None], 0) ** 2 @ self._counts
        scales = compute_scale((lows[:, None], highs), dtype)
        rounded_count = self._counts[np.abs(values) > 1e-30].sum()  # zero is always exact
        errors = low_errors[:, None] + high_errors + rounded_count * scales**2 / 12
        low_index, high_index = np.unravel_index(errors.argmin(), errors.shape)
        return float(lows[low_index]), float(highs[high_index])


def clip_ranges(
    network: Network,
    ranges: Ranges,
    samples: Sequence[Arrays],
    select_range: Callable[[Histogram, Range], Range],
) -> Ranges:
    """Return `ranges`, each narrowed to what `select_range` returns for its tensor on `samples`."""
    graph, capture = network.main, create_capture_function(network)
    # Extreme inputs are intended, and extreme outputs are the prediction, so neither is clipped.
    logits = (t for op in graph.ops if op.type in ("SOFTMAX", "ARG_MAX") for t in op.operands)
    unclipped = {*graph.inputs, *graph.outputs, *logits}
    clipped = {t for t, bounds in ranges.items() if np.isfinite(bounds).all()} - unclipped
    histograms: dict[Tensor, Histogram] = defaultdict(Histogram)
    for arrays in track_progress(samples, "Clipping ranges"):
        for tensor, values in capture(arrays).items():
            if tensor in clipped:
                histograms[tensor].add(values)
    result = dict(ranges)
    for tensor, histogram in histograms.items():
        low, high = np.clip(select_range(histogram, ranges[tensor]), *ranges[tensor])
        if high - low > 1e-30:  # otherwise nearly all values are 0, and the outliers are the signal
            result[tensor] = min(float(low), 0.0), max(float(high), 0.0)
    return result
