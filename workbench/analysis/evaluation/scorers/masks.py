"""The scorer for segmentation."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.analysis.evaluation.class_mapping import match_class_name
from workbench.analysis.evaluation.metrics.masks import IGNORED, score_mask
from workbench.analysis.evaluation.scorers.base import Score, Scorer, decode_label, get_class_count
from workbench.analysis.result import Result
from workbench.analysis.tasks.predictions import Segmentation
from workbench.data import images
from workbench.data.annotations.target_files import convert_mask
from workbench.data.image_geometry import ImageGeometry
from workbench.data.labels import BACKGROUND
from workbench.errors import InputError
from workbench.utils.messages import format_option_name

_DEFAULT_IGNORE_INDEX = 255
_MAX_CLASS_COUNT = 1 << 16


class SegmentationScorer(Scorer[Segmentation]):
    reads_files = True

    def predict(self, result: Result) -> Segmentation:
        prediction = result.get_segmentation()
        if not IGNORED <= prediction.mask.min() <= prediction.mask.max() < _MAX_CLASS_COUNT:
            raise InputError(
                f"{result.run.network.name} gives values from {prediction.mask.min():,} to "
                f"{prediction.mask.max():,}, which are not class indices. Check its task."
            )
        return prediction

    def accepts_label(self, label: Any) -> bool:
        is_file = isinstance(label, str | os.PathLike) and os.path.isfile(label)  # noqa: PTH113
        is_mask = isinstance(label, Segmentation) or len(getattr(label, "shape", ())) > 1
        return is_file or is_mask or images.is_image(label)

    def get_class_names(self, prediction: Segmentation) -> Sequence[str]:
        return prediction.labels or ()

    def score_label(self, result: Result, prediction: Segmentation, label: Any) -> Score:
        if isinstance(label, Segmentation):
            return self.score_baseline(result, prediction, label)
        values = convert_mask(decode_label(label))
        predicted = _resize_to_truth(prediction.mask, values.shape)
        class_count = get_class_count(result, prediction.labels)
        ignore_index = self.options.ignore_index
        is_ignored = values == (_DEFAULT_IGNORE_INDEX if ignore_index is None else ignore_index)
        truth = np.where(is_ignored, IGNORED, values)
        if self.options.annotation_classes:
            truth = _renumber_classes(truth, self.options.annotation_classes, prediction.labels)
        if not IGNORED <= truth.min() <= truth.max() < (class_count or _MAX_CLASS_COUNT):
            value = truth.min() if truth.min() < IGNORED else truth.max()
            ids = f"from 0 to {class_count - 1}" if class_count else "from 0"
            raise InputError(
                f"the mask holds {value}, but the model's classes run {ids}. Save class indices, "
                f"resize masks by nearest neighbour, or pass {format_option_name('ignore_index')}."
            )
        accumulator = score_mask(predicted, truth)
        if ignore_index is None and class_count in (2, None) and truth.max() <= 0:
            truth = np.where(is_ignored, 1, truth)
            accumulator.binary_counts = score_mask(predicted, truth).counts
        return Score(accumulator, Segmentation(truth, prediction.labels), prediction)

    def score_baseline(
        self, result: Result, prediction: Segmentation, baseline: Segmentation
    ) -> Score:
        truth = baseline.mask
        if baseline.labels and prediction.labels and baseline.labels != prediction.labels:
            truth = _renumber_classes(truth, baseline.labels, prediction.labels)
        accumulator = score_mask(_resize_to_truth(prediction.mask, truth.shape), truth)
        return Score(accumulator, Segmentation(truth, prediction.labels), prediction)


def _resize_to_truth(predicted: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if predicted.shape == shape:
        return predicted
    if predicted.shape == shape[::-1]:
        raise InputError(
            f"the image is {shape[0]}×{shape[1]} when upright, but its mask is "
            f"{shape[1]}×{shape[0]}. Apply or remove its EXIF rotation, so that the two agree."
        )
    size = (shape[1], shape[0])
    return ImageGeometry(size, size, size).resample_mask(predicted, IGNORED)


def _renumber_classes(
    mask: np.ndarray, names: Sequence[str], labels: Sequence[str] | None
) -> np.ndarray:
    """Convert the values of `mask` from indices of `names` to indices of `labels`."""
    values, positions = np.unique(mask, return_inverse=True)
    class_ids = []
    for value in values.tolist():
        if value >= len(names):
            raise InputError(f"the mask holds {value}, but only {len(names)} classes are named.")
        is_background = value == 0 and BACKGROUND.fullmatch(names[0])
        is_kept = value < 0 or (is_background and names[0] not in (labels or ()))
        class_ids.append(value if is_kept else match_class_name(names[value], labels))
    return np.array(class_ids)[positions]
