"""Average precision and recall of boxes, by the COCO protocol."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from workbench.analysis.evaluation.metrics.base import Accumulator, divide_or_nan
from workbench.core.boxes import compute_intersection

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_LEVELS = np.linspace(0, 1, 101)
# Inclusive bounds in square pixels: all, small, medium and large.
_AREA_RANGES = np.array([(0, 1e10), (0, 32**2), (32**2, 96**2), (96**2, 1e10)])
_AREA_NAMES = ("small", "medium", "large")
_MAX_DETECTIONS = 100  # for each image and class
_FLAG_SHAPE = (len(_AREA_RANGES), len(IOU_THRESHOLDS))
# One detection. `rank` is its position within its image and class; the flags are packed bits.
RECORD_DTYPE = np.dtype([("score", "f8"), ("rank", "u1"), ("true", "u1", 5), ("false", "u1", 5)])


class TrueBoxes(NamedTuple):
    """The objects of one image. `boxes` is [n, 4]: left, top, width and height in pixels."""

    class_ids: np.ndarray
    boxes: np.ndarray
    areas: np.ndarray
    is_crowd: np.ndarray


class PredictedBoxes(NamedTuple):
    """The detections of one image, with `boxes` as in `TrueBoxes`."""

    class_ids: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray


@dataclass
class BoxAccumulator(Accumulator):
    """Holds one record per detection, as ranking them by score needs them all.

    Attributes:
        records: Packed `RECORD_DTYPE` values, by class id.
        object_counts: The number of objects in each area range, by class id. Crowds are excluded.
        counts: True positives, false positives and false negatives at the score threshold and
            an IoU of 0.5.
        is_matched_by_center: Whether `counts` are those of `count_center_matches` instead.
    """

    headline = "map"
    agreement_key = "f1"

    records: dict[int, bytearray] = field(default_factory=lambda: defaultdict(bytearray))
    object_counts: dict[int, np.ndarray] = field(default_factory=dict)
    counts: np.ndarray = field(default_factory=lambda: np.zeros(3, np.int64))
    is_matched_by_center: bool = False

    def merge(self, other: Self) -> None:
        for class_id, records in other.records.items():
            self.records[class_id] += records
        for class_id, counts in other.object_counts.items():
            self.object_counts[class_id] = self.object_counts.get(class_id, 0) + counts
        self.counts = self.counts + other.counts

    def get_notes(self) -> list[str]:
        note = (
            "FOMO finds centers, not extents, so precision, recall and F1 count a detection whose "
            "center is in the object's box. mAP uses IoU, and understates the model."
        )
        return [note] * self.is_matched_by_center

    def get_sample_error(self) -> tuple[float, str]:
        found, spurious, missed = self.counts.tolist()
        return missed + spurious, f"{missed:,} of {found + missed:,} missed, {spurious:,} false"

    def compute_metrics(self) -> dict[str, float]:
        class_ids = sorted(self.object_counts)
        # [class, area range, IoU threshold]; NaN where a class has no object in the range.
        precision, recall, recall_1, recall_10 = (
            np.array([self._score_class(class_id) for class_id in class_ids])
            .reshape(-1, 4, *_FLAG_SHAPE)
            .swapaxes(0, 1)
        )
        found, spurious, missed = self.counts
        return {
            "map": _average(precision[:, 0]),
            "map_50": _average(precision[:, 0, 0]),
            "map_75": _average(precision[:, 0, 5]),
            **{f"map_{n}": _average(precision[:, i]) for i, n in enumerate(_AREA_NAMES, 1)},
            "mar_1": _average(recall_1[:, 0]),
            "mar_10": _average(recall_10[:, 0]),
            "mar_100": _average(recall[:, 0]),
            **{f"mar_{n}": _average(recall[:, i]) for i, n in enumerate(_AREA_NAMES, 1)},
            "precision": divide_or_nan(found, found + spurious),
            "recall": divide_or_nan(found, found + missed),
            "f1": divide_or_nan(2 * found, 2 * found + spurious + missed),
        }

    def compute_class_metrics(self) -> dict[int, dict[str, Any]]:
        rows = {}
        for class_id, counts in sorted(self.object_counts.items()):
            precision = self._score_class(class_id)[0, 0]
            rows[class_id] = {"objects": counts[0], "ap": precision.mean(), "ap_50": precision[0]}
        return rows

    def _score_class(self, class_id: int) -> np.ndarray:
        """Return average precision, then recall at 100, 1 and 10 detections, each [area, IoU]."""
        records = np.frombuffer(self.records.get(class_id, b""), RECORD_DTYPE)
        records = records[np.argsort(-records["score"], kind="stable")]
        scores = np.full((4, *_FLAG_SHAPE), np.nan)
        for bit, (area, threshold) in enumerate(np.ndindex(_FLAG_SHAPE)):
            if object_count := self.object_counts[class_id][area]:
                is_true, is_false = (
                    records[name][:, bit // 8] & (0x80 >> bit % 8) > 0 for name in ("true", "false")
                )
                ranks = records["rank"][is_true]
                scores[:, area, threshold] = [
                    _compute_average_precision(is_true[is_true | is_false], object_count),
                    *(np.sum(ranks < limit) / object_count for limit in (_MAX_DETECTIONS, 1, 10)),
                ]
        return scores


def score_boxes(predicted: PredictedBoxes, truth: TrueBoxes, threshold: float) -> BoxAccumulator:
    """Match one image's detections to its objects. `threshold` affects only `counts`."""
    order = np.lexsort((-predicted.scores, predicted.class_ids))
    sorted_ids = predicted.class_ids[order]
    ranks = np.arange(len(order)) - np.searchsorted(sorted_ids, sorted_ids)
    order, ranks = order[ranks < _MAX_DETECTIONS], ranks[ranks < _MAX_DETECTIONS]
    class_ids, boxes, scores = (array[order] for array in predicted)

    is_counted = _is_in_area_range(truth.areas) & ~truth.is_crowd
    is_true, is_matched = _match_boxes(class_ids, boxes, truth, is_counted)
    is_false = ~is_matched & _is_in_area_range(boxes[:, 2] * boxes[:, 3]).T[..., np.newaxis]

    records = np.zeros(len(order), RECORD_DTYPE)
    records["score"], records["rank"] = scores, ranks
    for name, flags in (("true", is_true), ("false", is_false)):
        records[name] = np.packbits(flags.reshape(-1, np.prod(_FLAG_SHAPE)), axis=1)
    accumulator = BoxAccumulator()
    for class_id in np.unique(class_ids).tolist():
        accumulator.records[class_id] += records[class_ids == class_id].tobytes()
    for class_id in np.unique(truth.class_ids[is_counted[0]]).tolist():
        accumulator.object_counts[class_id] = is_counted[:, truth.class_ids == class_id].sum(axis=1)
    found, spurious = (flags[scores >= threshold, 0, 0].sum() for flags in (is_true, is_false))
    accumulator.counts[:] = found, spurious, is_counted[0].sum() - found
    return accumulator


def count_center_matches(predicted: PredictedBoxes, truth: TrueBoxes) -> np.ndarray:
    """Return `BoxAccumulator.counts` where a detection matches a box that holds its center."""
    centers = [boxes[:, :2] + boxes[:, 2:] / 2 for boxes in (predicted.boxes, truth.boxes)]
    offsets = abs(centers[0][:, np.newaxis] - centers[1])
    is_match = (offsets <= truth.boxes[:, 2:] / 2).all(axis=2)
    is_match &= predicted.class_ids[:, np.newaxis] == truth.class_ids
    distances = np.where(is_match & ~truth.is_crowd, np.linalg.norm(offsets, axis=2), np.inf)
    is_spurious, found_count = ~(is_match & truth.is_crowd).any(axis=1), 0
    while np.isfinite(distances).any():
        index, true_index = np.unravel_index(distances.argmin(), distances.shape)
        distances[index] = distances[:, true_index] = np.inf
        is_spurious[index], found_count = False, found_count + 1
    return np.array([found_count, is_spurious.sum(), np.sum(~truth.is_crowd) - found_count])


def _match_boxes(
    class_ids: np.ndarray, boxes: np.ndarray, truth: TrueBoxes, is_counted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Match greedily, in the order given, for all area ranges and IoU thresholds at once.

    Returns:
        Whether each detection matched a counted object, and whether it matched any object; both
        are [detection, area range, IoU threshold].
    """
    is_true, is_matched = np.zeros((2, len(boxes), *_FLAG_SHAPE), bool)
    is_taken = np.zeros((*_FLAG_SHAPE, len(truth.boxes)), bool)
    overlaps = _compute_iou(boxes, truth) * (class_ids[:, np.newaxis] == truth.class_ids)
    for index in np.flatnonzero((overlaps >= IOU_THRESHOLDS[0]).any(axis=1)):
        # Reversed, since among equal overlaps COCO takes the last object and argmax the first.
        objects = np.flatnonzero(overlaps[index] >= IOU_THRESHOLDS[0])[::-1]
        overlap = overlaps[index, objects]
        is_available = (overlap >= IOU_THRESHOLDS[:, np.newaxis]) & ~is_taken[..., objects]
        is_preferred = is_available & is_counted[:, np.newaxis, objects]
        is_true[index], is_matched[index] = is_preferred.any(axis=2), is_available.any(axis=2)
        is_candidate = np.where(is_true[index, ..., np.newaxis], is_preferred, is_available)
        best = objects[(overlap * is_candidate).argmax(axis=2)]
        areas, thresholds = np.nonzero(is_matched[index] & ~truth.is_crowd[best])
        is_taken[areas, thresholds, best[areas, thresholds]] = True
    return is_true, is_matched


def _compute_iou(boxes: np.ndarray, truth: TrueBoxes) -> np.ndarray:
    """Return IoU as [detection, object]. For a crowd, the union is the detection's own area."""
    first, second = boxes[:, np.newaxis], truth.boxes[np.newaxis]
    intersection = compute_intersection(_to_corners(first), _to_corners(second))
    own_area, object_area = first[..., 2:].prod(axis=2), second[..., 2:].prod(axis=2)
    union = np.where(truth.is_crowd, own_area, own_area + object_area - intersection)
    return np.divide(intersection, union, np.zeros_like(intersection), where=intersection > 0)


def _to_corners(boxes: np.ndarray) -> np.ndarray:
    corners = boxes.copy()
    corners[..., 2:] += boxes[..., :2]
    return corners


def _is_in_area_range(areas: np.ndarray) -> np.ndarray:
    return (_AREA_RANGES[:, :1] <= areas) & (areas <= _AREA_RANGES[:, 1:])


def _compute_average_precision(is_true: np.ndarray, object_count: int) -> float:
    """Return the mean interpolated precision over `RECALL_LEVELS`, for detections by score."""
    positions = np.flatnonzero(is_true) + 1
    found_counts = np.arange(1, len(positions) + 1)
    envelope = np.maximum.accumulate((found_counts / positions)[::-1])[::-1]
    indices = np.searchsorted(found_counts / object_count, RECALL_LEVELS)
    return float(np.append(envelope, 0)[indices].mean())


def _average(values: np.ndarray) -> float:
    return divide_or_nan(np.nansum(values), np.isfinite(values).sum())
