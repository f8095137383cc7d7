"""The distance between predicted and true keypoints."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from workbench.analysis.evaluation.metrics.base import Accumulator, divide_or_nan

PCK_TOLERANCE = 0.1  # as a fraction of the object's size


@dataclass
class KeypointAccumulator(Accumulator):
    """Sums over labelled keypoints.

    Attributes:
        sums: [5, keypoint]: the labelled count, the count in matched objects, the count within
            `PCK_TOLERANCE`, the relative distance, and the distance in pixels.
    """

    headline = "keypoint_error"
    agreement_key = "pck"

    sums: np.ndarray

    def merge(self, other: Self) -> None:
        if self.sums.size and other.sums.size:
            self.sums = self.sums + other.sums
        elif other.sums.size:
            self.sums = other.sums

    def compute_metrics(self) -> dict[str, float]:
        return _compute_ratios(self.sums.sum(axis=1))

    def compute_class_metrics(self) -> dict[int, dict[str, Any]]:
        return {
            index: {"keypoints": int(sums[0]), **_compute_ratios(sums)}
            for index, sums in enumerate(self.sums.T)
            if sums[0]
        }

    def get_notes(self) -> list[str]:
        labelled, matched = self.sums.sum(axis=1)[:2]
        note = (
            f"{labelled - matched:,.0f} of {labelled:,.0f} keypoints are of objects that the model "
            "missed. They count against PCK, but not in the keypoint error."
        )
        return [note] if matched < labelled else []

    def get_sample_error(self) -> tuple[float, str]:
        labelled, matched, correct, distance, _ = self.sums.sum(axis=1)
        # A keypoint of a missed object is ranked as if it were off by the object's size.
        error = (distance + labelled - matched) / max(labelled, 1)
        return float(error), f"{labelled - correct:.0f} of {labelled:.0f} keypoints off"


def _compute_ratios(sums: np.ndarray) -> dict[str, float]:
    labelled, matched, correct, distance, pixel_distance = sums
    return {
        "keypoint_error": divide_or_nan(distance, matched),
        "keypoint_error_pixels": divide_or_nan(pixel_distance, matched),
        "pck": divide_or_nan(correct, labelled),
        "matched": divide_or_nan(matched, labelled),
    }


def score_keypoints(
    predicted: np.ndarray, truth: np.ndarray, object_sizes: np.ndarray
) -> KeypointAccumulator:
    """Match predicted to true objects one to one, nearest pair first, and sum the distances.

    Args:
        predicted: [object, keypoint, 2] in pixels.
        truth: Likewise, with NaN where a keypoint is not labelled.
        object_sizes: For each true object, the length in pixels that distances are relative to.
    """
    is_labelled = ~np.isnan(truth).any(axis=2)
    sums = np.zeros((5, truth.shape[1]))
    sums[0] = is_labelled.sum(axis=0)
    if not (len(predicted) and len(truth)):
        return KeypointAccumulator(sums)
    distances = np.linalg.norm(truth[:, np.newaxis] - predicted, axis=3)
    distances = np.where(is_labelled[:, np.newaxis], distances, 0)
    with np.errstate(invalid="ignore"):  # NaN, and so never matched, if nothing is labelled
        costs = distances.sum(axis=2) / (is_labelled.sum(axis=1) * object_sizes)[:, np.newaxis]
    while np.isfinite(costs).any():
        true_index, index = np.unravel_index(np.nanargmin(costs), costs.shape)
        pixels, labelled = distances[true_index, index], is_labelled[true_index]
        relative = pixels / object_sizes[true_index]
        sums[1:] += [labelled, labelled & (relative <= PCK_TOLERANCE), relative, pixels]
        costs[true_index] = costs[:, index] = np.nan
    return KeypointAccumulator(sums)
