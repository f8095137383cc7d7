"""The interface of a head's decoder, and the arithmetic that several of them share."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from workbench.analysis.tasks.output_layout import OutputLayout
from workbench.analysis.tasks.predictions import Prediction
from workbench.core.boxes import compute_area, compute_intersection

MAX_DETECTIONS = 300  # per image, as in YOLOv5 and Ultralytics

# One batch item of each output, dequantized, by position.
type Outputs = Mapping[int, np.ndarray]


class Thresholds(NamedTuple):
    """The minimum score, and the overlap above which a box is suppressed (None: the head's own)."""

    score: float
    iou: float | None = None


class Head(Protocol):
    """A decoder for the outputs of one model."""

    @property
    def class_count(self) -> int | None:
        """The number of classes that the labels must name, or None if any number will do."""

    def decode(self, outputs: Outputs, thresholds: Thresholds) -> Prediction:
        """Return the prediction, in fractions of the model's input."""


class HeadType(Protocol):
    def match(self, layout: OutputLayout) -> Head | None:
        """Return the decoder for `layout`, or None if its outputs are not those of this head."""


def to_probabilities(values: np.ndarray) -> np.ndarray:
    """Apply a sigmoid to a whole map of logits. A map that lies in [0, 1] has had one already."""
    if (values < 0).any() or (values > 1).any():
        return np.asarray(0.5 + 0.5 * np.tanh(values / 2))
    return values


def compute_iou(box: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return the intersection over union of `box` with each of `boxes`. Equal boxes have 1."""
    intersections = compute_intersection(box, boxes)
    unions = compute_area(boxes) + compute_area(box) - intersections
    is_equal = (boxes == box).all(axis=1)
    return np.divide(intersections, unions, out=is_equal.astype(float), where=unions > 0)


def suppress_overlaps(
    boxes: np.ndarray, scores: np.ndarray, class_ids: np.ndarray, iou_threshold: float
) -> list[int]:
    """Return the indices that greedy non-maximum suppression keeps, within each class."""
    remaining, kept = np.argsort(-scores, kind="stable"), list[int]()
    while remaining.size and len(kept) < MAX_DETECTIONS:
        best, remaining = remaining[0], remaining[1:]
        kept.append(int(best))
        is_rival = class_ids[remaining] == class_ids[best]
        is_rival[is_rival] = compute_iou(boxes[best], boxes[remaining[is_rival]]) > iou_threshold
        remaining = remaining[~is_rival]
    return kept
