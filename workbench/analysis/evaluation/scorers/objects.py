"""Scorers for detection and pose, whose truth is a list of objects."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from workbench.analysis.evaluation.class_mapping import (
    find_class_ids,
    match_class_name,
    normalize_name,
)
from workbench.analysis.evaluation.metrics.boxes import (
    PredictedBoxes,
    TrueBoxes,
    count_center_matches,
    score_boxes,
)
from workbench.analysis.evaluation.metrics.keypoints import score_keypoints
from workbench.analysis.evaluation.scorers.base import (
    Score,
    Scorer,
    get_class_count,
    get_image_size,
)
from workbench.analysis.result import Result
from workbench.analysis.tasks.map_heads import FomoHead
from workbench.analysis.tasks.predictions import Detections, Keypoints
from workbench.data.annotations.base import AnnotatedObjects
from workbench.data.annotations.in_memory import convert_boxes, convert_keypoints, enclose_keypoints
from workbench.data.labels import BACKGROUND
from workbench.errors import InputError

_MIN_SCORE = 0.001  # of the detections that mAP ranks, as in YOLOv5's and Ultralytics' validation
_MIN_KEYPOINT_SCORE = 0.3  # of a baseline's keypoints that serve as the truth


class DetectionScorer(Scorer[Detections]):
    def predict(self, result: Result) -> Detections:
        # FOMO joins the cells above its threshold, so at a low one a box would fill the image.
        threshold = self.options.threshold
        return result.get_detections(threshold if _is_fomo(result) else min(threshold, _MIN_SCORE))

    def accepts_label(self, label: Any) -> bool:
        is_rows = isinstance(label, list) and all(isinstance(row, Mapping) for row in label)
        is_table = isinstance(label, Mapping) or hasattr(label, "columns")
        return is_rows or is_table or isinstance(label, AnnotatedObjects | Detections)

    def get_class_names(self, prediction: Detections) -> Sequence[str]:
        return prediction.labels or ()

    def score_label(self, result: Result, prediction: Detections, label: Any) -> Score:
        # A data set says nothing about the classes that it does not annotate.
        is_from_files = isinstance(label, AnnotatedObjects)
        names = self.options.classes or (self.options.annotation_classes if is_from_files else ())
        if names:
            prediction = _select_classes(prediction, names)
        if isinstance(label, Detections):
            label = _convert_detections(label, prediction)
        objects = label if isinstance(label, AnnotatedObjects) else convert_boxes(label)
        size, scale = _get_pixel_frame(result, objects)
        class_ids = self._match_classes(result, prediction.labels, objects.classes)
        boxes, is_kept = objects.boxes * np.tile(scale, 2), class_ids >= 0
        areas = boxes[:, 2] * boxes[:, 3] if objects.areas is None else objects.areas
        is_crowd = np.zeros(len(boxes), bool) if objects.is_crowd is None else objects.is_crowd
        truth = TrueBoxes(*(array[is_kept] for array in (class_ids, boxes, areas, is_crowd)))

        corners = prediction.boxes * np.tile(size, 2)
        found_boxes = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
        found = PredictedBoxes(prediction.class_ids, found_boxes, prediction.scores)
        accumulator = score_boxes(found, truth, self.options.threshold)
        if _is_fomo(result):
            accumulator.counts = count_center_matches(found, truth)
            accumulator.is_matched_by_center = True

        true_ids, (starts, sizes) = (
            truth.class_ids[~truth.is_crowd],
            np.hsplit(truth.boxes[~truth.is_crowd] / np.tile(size, 2), 2),
        )
        true_corners = np.hstack([starts, starts + sizes])
        expected = Detections(true_corners, np.ones(len(true_ids)), true_ids, prediction.labels)
        actual = prediction.apply_threshold(self.options.threshold)
        actual.image_size = get_image_size(result)
        return Score(accumulator, expected, actual)

    def score_baseline(self, result: Result, prediction: Detections, baseline: Detections) -> Score:
        score = self.score_label(
            result, prediction, baseline.apply_threshold(self.options.threshold)
        )
        return score._replace(expected=baseline.apply_threshold(self.options.threshold))

    def _match_classes(
        self, result: Result, labels: Sequence[str] | None, classes: Sequence[str | int]
    ) -> np.ndarray:
        """Return the model's class id for each of `classes`, or -1 for one that is not selected."""
        selected = set(map(normalize_name, self.options.classes or ()))
        class_ids = {}
        for value in dict.fromkeys(classes):
            name = value if isinstance(value, str) else _name_class_id(result, labels, value)
            if selected and normalize_name(name) not in selected:
                class_ids[value] = -1
            else:
                class_ids[value] = match_class_name(name, labels) if name is value else int(value)
        return np.array([class_ids[value] for value in classes], np.int64)


class PoseScorer(Scorer[Keypoints]):
    def predict(self, result: Result) -> Keypoints:
        return result.get_keypoints(self.options.threshold)

    def accepts_label(self, label: Any) -> bool:
        is_rows = isinstance(label, list) and bool(label) and not np.isscalar(label[0])
        is_array = len(getattr(label, "shape", ())) > 1
        return is_rows or is_array or isinstance(label, AnnotatedObjects | Keypoints)

    def get_class_names(self, prediction: Keypoints) -> Sequence[str]:
        return [prediction.get_label(index) for index in range(prediction.points.shape[1])]

    def score_label(self, result: Result, prediction: Keypoints, label: Any) -> Score:
        if isinstance(label, Keypoints):
            is_confident = label.scores[..., np.newaxis] >= _MIN_KEYPOINT_SCORE
            label = enclose_keypoints(np.where(is_confident, label.points, np.nan))
        objects = label if isinstance(label, AnnotatedObjects) else convert_keypoints(label)
        size, scale = _get_pixel_frame(result, objects)
        points, point_count = objects.keypoints, prediction.points.shape[1]
        if points is None:
            points = np.full((len(objects.boxes), point_count, 2), np.nan)
        if len(prediction) and len(points) and points.shape[1] != point_count:
            raise InputError(
                f"the truth has {points.shape[1]} keypoints for each object, and the model has "
                f"{point_count}. Use annotations with the model's keypoints, in its order."
            )
        object_sizes = (objects.boxes[:, 2:] * scale).max(axis=1)
        object_sizes[object_sizes == 0] = size.max()
        accumulator = score_keypoints(prediction.points * size, points * scale, object_sizes)
        is_labelled = ~np.isnan(points).any(axis=2)
        skeleton = prediction.skeleton if points.shape[1] == point_count else []
        fractions = np.nan_to_num(points * scale / size)
        expected = Keypoints(fractions, is_labelled, None, prediction.labels, skeleton)
        return Score(accumulator, expected, prediction)

    def score_baseline(self, result: Result, prediction: Keypoints, baseline: Keypoints) -> Score:
        return self.score_label(result, prediction, baseline)


def _is_fomo(result: Result) -> bool:
    decoder = result.run.decoder
    if decoder.function or decoder.layout.is_dynamic:
        return decoder.head_name == "fomo"
    return isinstance(decoder.select_head(decoder.layout), FomoHead)


def _select_classes(detections: Detections, names: Sequence[str]) -> Detections:
    class_ids = [i for name in names for i in find_class_ids(name, detections.labels or ())]
    is_selected = np.isin(detections.class_ids, class_ids)
    columns = (detections.boxes, detections.scores, detections.class_ids)
    boxes, scores, selected_ids = (column[is_selected] for column in columns)
    return Detections(boxes, scores, selected_ids, detections.labels)


def _convert_detections(truth: Detections, prediction: Detections) -> AnnotatedObjects:
    """Return the boxes that have an area, by class name if the two sides' labels differ."""
    sizes = truth.boxes[:, 2:] - truth.boxes[:, :2]
    has_area = (sizes > 0).all(axis=1)
    class_ids = truth.class_ids[has_area].tolist()
    is_by_name = truth.labels and prediction.labels and truth.labels != prediction.labels
    return AnnotatedObjects(
        list(map(truth.get_label, class_ids))
        if is_by_name
        else list(map(_ModelClassId, class_ids)),
        np.hstack([truth.boxes[:, :2], sizes])[has_area],
    )


class _ModelClassId(int):
    """A class id that a model gave, which therefore needs no check of its numbering."""


def _name_class_id(result: Result, labels: Sequence[str] | None, class_id: int) -> str:
    """Check a class id of the data set against the model's classes, and return its name."""
    if not isinstance(class_id, _ModelClassId):
        class_count = get_class_count(result, labels)
        remedy = "Name the classes, as a data.yaml or a classes.txt beside the labels does."
        if not 0 <= class_id < (class_count or np.inf):
            ids = f"from 0 to {class_count - 1}" if class_count else "from 0"
            raise InputError(f"the class id is {class_id}, but the model's ids run {ids}. {remedy}")
        if any(BACKGROUND.fullmatch(label) or label.lower() == "n/a" for label in labels or ()):
            raise InputError(
                f"the class id {class_id} is ambiguous, since the model's labels include a "
                f"background or unused ids. {remedy}"
            )
    return labels[class_id] if labels and 0 <= class_id < len(labels) else str(class_id)


def _get_pixel_frame(result: Result, objects: AnnotatedObjects) -> tuple[np.ndarray, np.ndarray]:
    """Return the image's size in pixels, and the factors from `objects`' units to those pixels."""
    size = get_image_size(result)
    if objects.frame == (1, 1):
        return np.array(size, np.float64), np.array(size, np.float64)
    if objects.frame and objects.frame != size and objects.frame == size[::-1]:
        raise InputError(
            f"the image is {size[0]}×{size[1]} when upright, but its annotations are for "
            f"{size[1]}×{size[0]}. Apply or remove its EXIF rotation, so that the two agree."
        )
    return np.array(objects.frame or size, np.float64), np.ones(2)
