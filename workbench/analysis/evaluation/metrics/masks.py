"""Intersection over union of class masks."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from workbench.analysis.evaluation.metrics.base import Accumulator, divide_or_nan
from workbench.utils.messages import format_option

IGNORED = -1  # in a true mask, a pixel that is not scored; in a predicted one, no class


@dataclass
class MaskAccumulator(Accumulator):
    """Pixel counts over the whole data set, as Pascal VOC and Cityscapes pool them.

    Attributes:
        counts: [3, class]: the pixels that are correct, true and predicted.
        binary_counts: The same with 255 read as class 1, for as long as every mask holds only 0
            and 255 and the model may have two classes; else None.
    """

    headline = "miou"
    agreement_key = "pixel_accuracy"

    counts: np.ndarray
    binary_counts: np.ndarray | None = None

    def merge(self, other: Self) -> None:
        self.counts = _add_counts(self.counts, other.counts)
        if self.binary_counts is None or other.binary_counts is None:
            self.binary_counts = None
        else:
            self.binary_counts = _add_counts(self.binary_counts, other.binary_counts)

    def _get_counts(self) -> np.ndarray:
        return self.counts if self.binary_counts is None else self.binary_counts

    def get_notes(self) -> list[str]:
        if self.binary_counts is None or not self.binary_counts[1, 1:].any():
            return []
        return [
            "The masks hold only 0 and 255, so 255 is read as class 1. "
            f"To ignore those pixels, pass {format_option('ignore_index', 255)}."
        ]

    def compute_metrics(self) -> dict[str, float]:
        ious = [row["iou"] for row in self.compute_class_metrics().values()]
        correct_count, pixel_count, _ = self._get_counts().sum(axis=1)
        return {
            "miou": divide_or_nan(sum(ious), len(ious)),
            "pixel_accuracy": divide_or_nan(correct_count, pixel_count),
        }

    def compute_class_metrics(self) -> dict[int, dict[str, Any]]:
        return {
            class_id: {"pixels": true, "iou": correct / (true + predicted - correct)}
            for class_id, (correct, true, predicted) in enumerate(self._get_counts().T.tolist())
            if true or predicted
        }

    def get_sample_error(self) -> tuple[float, str]:
        # One image's mIoU would rank a stray pixel of an absent class as a large error.
        error = np.nan_to_num(1 - self.compute_metrics()["pixel_accuracy"])
        return float(error), f"{error:.1%} of pixels differ"


def score_mask(predicted: np.ndarray, truth: np.ndarray) -> MaskAccumulator:
    """Count the pixels of two integer masks of equal shape."""
    is_scored = truth != IGNORED
    predicted, truth = predicted[is_scored], truth[is_scored]
    class_count = int(max(predicted.max(initial=0), truth.max(initial=0))) + 1
    pixels = (truth[predicted == truth], truth, predicted[predicted != IGNORED])
    return MaskAccumulator(np.array([np.bincount(ids, minlength=class_count) for ids in pixels]))


def _add_counts(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    total = np.zeros((3, max(first.shape[1], second.shape[1])), np.int64)
    for counts in (first, second):
        total[:, : counts.shape[1]] += counts
    return total
