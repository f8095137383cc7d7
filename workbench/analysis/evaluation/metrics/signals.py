"""Signal-to-noise ratio and absolute error of real values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from workbench.analysis.evaluation.metrics.base import Accumulator, divide_or_nan


@dataclass
class SignalAccumulator(Accumulator):
    """Sums over the values of one or more outputs.

    Attributes:
        sums: [4, output]: the value count, the truth's energy, the error's energy, and the
            absolute error.
        max_error: The largest absolute error.
        peak: The range from black to white if the truth is an image, else 0.
    """

    headline = "snr_db"

    sums: np.ndarray
    max_error: float
    peak: float = 0

    def merge(self, other: Self) -> None:
        self.sums = self.sums + other.sums
        self.max_error = float(np.maximum(self.max_error, other.max_error))  # keeps NaN
        self.peak = self.peak if self.peak == other.peak else 0

    def compute_metrics(self) -> dict[str, float]:
        count, _, noise, absolute_error = self.sums.sum(axis=1)
        # The worst output, since pooling would let boxes in pixels hide the noise in scores.
        ratios = [_compute_decibels(signal, noise) for signal, noise in self.sums[1:3].T]
        return {
            "snr_db": float(np.min(ratios)) if count else np.nan,
            **({"psnr_db": _compute_decibels(count * self.peak**2, noise)} if self.peak else {}),
            "mae": divide_or_nan(absolute_error, count),
            "rmse": divide_or_nan(noise, count) ** 0.5,
            "max_error": self.max_error,
        }

    def get_sample_error(self) -> tuple[float, str]:
        error = self.compute_metrics()["rmse"]
        return (np.inf, "not a number") if np.isnan(error) else (error, f"RMS error {error:.3g}")


def _compute_decibels(signal: float, noise: float) -> float:
    with np.errstate(all="ignore"):
        return float(10 * np.log10(signal / noise)) if noise else np.inf


def score_signals(
    predicted: Sequence[np.ndarray], truth: Sequence[np.ndarray], peak: float = 0
) -> SignalAccumulator:
    """Compare arrays of equal shapes, one pair for each output."""
    sums, max_errors = [], []
    with np.errstate(all="ignore"):
        for actual, expected in zip(predicted, truth, strict=True):
            expected = expected.astype(np.result_type(expected, np.float64))
            error = np.abs(actual - expected)
            energy = np.square(np.abs(expected)).sum()
            sums.append((error.size, energy, np.square(error).sum(), error.sum()))
            max_errors.append(error.max(initial=0))
    return SignalAccumulator(np.array(sums, np.float64).T, float(np.max(max_errors)), peak)
