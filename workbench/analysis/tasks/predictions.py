"""Decoded outputs: detections, a segmentation and keypoints."""

from collections import Counter
from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from workbench.analysis.tables import make_dataframe
from workbench.data.image_geometry import ImageGeometry, Size
from workbench.errors import InputError
from workbench.graph.tensor import format_spec
from workbench.utils.display import Displayable
from workbench.utils.formatting import format_count

if TYPE_CHECKING:
    import pandas as pd
    from PIL.Image import Image

NO_CLASS = -1  # in a mask, a pixel that a crop kept from the model, or whose scores are NaN
DISPLAY_THRESHOLD = 0.3  # the lowest score that a view of a run draws at first
COCO_KEYPOINTS = [
    "nose",
    *(
        f"{side} {part}"
        for part in ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
        for side in ("left", "right")
    ),
]
_COCO_LIMBS = [(0, 1), (0, 2), (1, 3), (2, 4), (3, 5), (4, 6), (5, 6), (11, 12)]
_COCO_LIMBS += [
    (a + s, b + s) for a, b in ((5, 7), (7, 9), (5, 11), (11, 13), (13, 15)) for s in (0, 1)
]
_MAX_LISTED_CLASSES = 6


class Prediction(Displayable):
    """What a model found in one image.

    Attributes:
        labels: The names of the classes or of the keypoints, or None.
        image: The original image, reduced for display, or None.
        image_size: The width and height of that image or, without one, of the model's input.
        notes: Lines to append to the summary.
    """

    task: ClassVar[str]
    labels: Sequence[str] | None = None
    image: "Image | None" = None
    image_size: Size = (4, 3)
    notes: Sequence[str] = ()

    def get_label(self, class_id: int | np.integer) -> str:
        """Return the name of `class_id`, or "class N" if it has none."""
        labels = self.labels or ()
        return (labels[int(class_id)] if 0 <= class_id < len(labels) else "") or f"class {class_id}"

    def map_to_image(self, geometry: ImageGeometry) -> Self:
        """Return this prediction for the original image instead of the model's input."""
        raise NotImplementedError

    def describe(self) -> str:
        """Return the prediction in one sentence."""
        raise NotImplementedError

    def summary(self) -> str:
        return "\n".join([self.describe(), *self.notes])


class Detections(Prediction):
    """Labelled boxes, from the highest score down.

    Args:
        boxes: [N, (x_min, y_min, x_max, y_max)], as fractions of the width and height.
        scores: [N].
        class_ids: [N]. The default is class 0 for every box.
        labels: The class names, in id order.

    Attributes:
        threshold: The minimum score that was selected, or None.
        decode_sweep: Decodes the same outputs at each of several thresholds; or None.

    Raises:
        InputError: The shapes do not match.
    """

    task = "detection"
    threshold: float | None = None
    decode_sweep: Callable[[Sequence[float]], list[Detections]] | None = None

    def __init__(
        self,
        boxes: ArrayLike,
        scores: ArrayLike,
        class_ids: ArrayLike | None = None,
        labels: Sequence[str] | None = None,
    ) -> None:
        scores = _convert_array("scores", scores, (None,))
        boxes = _convert_array("boxes", boxes, (len(scores), 4))
        class_ids = np.zeros(len(scores)) if class_ids is None else class_ids
        class_ids = _convert_array("class_ids", class_ids, (len(scores),))
        order = np.argsort(-scores, kind="stable")
        order = order[np.isfinite(np.column_stack([boxes, scores, class_ids])).all(axis=1)[order]]
        self.boxes, self.scores = boxes[order], scores[order]
        self.class_ids, self.labels = np.rint(class_ids[order]).astype(np.int64), labels

    def __len__(self) -> int:
        return len(self.scores)

    def _select(self, is_kept: np.ndarray, boxes: np.ndarray) -> Self:
        result = type(self)(
            boxes[is_kept], self.scores[is_kept], self.class_ids[is_kept], self.labels
        )
        result.threshold = self.threshold
        return result

    def apply_threshold(self, threshold: float) -> Self:
        """Return the detections whose score is at least `threshold`."""
        result = self._select(self.scores >= threshold, self.boxes)
        result.threshold = threshold
        return result

    def sweep_thresholds(self, thresholds: Sequence[float]) -> list[Detections]:
        """Return the detections at each of `thresholds`, which may be below `threshold`."""
        if self.decode_sweep:
            return self.decode_sweep(thresholds)
        return [self.apply_threshold(threshold) for threshold in thresholds]

    def map_to_image(self, geometry: ImageGeometry) -> Self:
        """Also clip each box to the image, and drop those that lie outside it."""
        corners = geometry.map_to_image(self.boxes.reshape(-1, 2, 2).clip(0, 1))
        is_inside = (corners[:, 0] < 1).all(axis=1) & (corners[:, 1] > 0).all(axis=1)
        return self._select(is_inside, corners.reshape(-1, 4).clip(0, 1))

    @cached_property
    def table(self) -> "pd.DataFrame":
        """The columns label, score, x_min, y_min, x_max and y_max."""
        columns = ["label", "score", "x_min", "y_min", "x_max", "y_max"]
        rows = (
            dict(zip(columns, (self.get_label(class_id), score, *box), strict=True))
            for class_id, score, box in zip(self.class_ids, self.scores, self.boxes, strict=True)
        )
        return make_dataframe(rows, columns).astype(dict.fromkeys(columns[1:], float))

    def describe(self) -> str:
        counts = Counter(map(self.get_label, self.class_ids)).most_common()
        condition = "" if self.threshold is None else f" with a score of {self.threshold:g} or more"
        classes = _format_list([f"{label} × {count}" for label, count in counts])
        return f"{format_count(len(self), 'detection')}{condition}{classes}."


class Segmentation(Prediction):
    """A class for each pixel.

    Args:
        mask: [height, width] class indices. -1 marks a pixel with no class.
        labels: The class names, in id order.

    Raises:
        InputError: `mask` is not a two-dimensional array of integers.
    """

    task = "segmentation"

    def __init__(self, mask: ArrayLike, labels: Sequence[str] | None = None) -> None:
        mask = np.asarray(mask)
        if mask.ndim != 2 or mask.dtype.kind not in "biu" or not mask.size:
            raise InputError(f"mask must be [height, width] integers, got {format_spec(mask)}.")
        self.mask, self.labels = mask.astype(np.int32, copy=False), labels
        self.image_size = mask.shape[1], mask.shape[0]

    def map_to_image(self, geometry: ImageGeometry) -> Self:
        return type(self)(geometry.resample_mask(self.mask, NO_CLASS), self.labels)

    @cached_property
    def fractions(self) -> dict[int, float]:
        """Each class's fraction of the pixels that have a class, from the largest down."""
        class_ids, counts = np.unique(self.mask[self.mask != NO_CLASS], return_counts=True)
        order = np.argsort(-counts, kind="stable")
        return dict(
            zip(class_ids[order].tolist(), (counts / counts.sum())[order].tolist(), strict=True)
        )

    @cached_property
    def table(self) -> "pd.DataFrame":
        """The columns label and fraction, for each class that is present."""
        rows = ({"label": self.get_label(i), "fraction": f} for i, f in self.fractions.items())
        return make_dataframe(rows, ["label", "fraction"])

    def describe(self) -> str:
        areas = [f"{self.get_label(i)} {fraction:.1%}" for i, fraction in self.fractions.items()]
        return f"{len(areas)} {'class' if len(areas) == 1 else 'classes'}{_format_list(areas)}."


class Keypoints(Prediction):
    """The keypoints of each instance, such as a person.

    Args:
        points: [instances, keypoints, (x, y)], as fractions of the width and height. For one
            instance, the first axis may be omitted.
        scores: [instances, keypoints]. The default is 1.
        instance_scores: [instances], for a model that also detects the instances.
        labels: The keypoint names. The default for 17 keypoints is COCO's.
        skeleton: The pairs of keypoint indices to join. The default for 17 keypoints is COCO's.

    Raises:
        InputError: The shapes do not match, or `skeleton` has an index that is out of range.
    """

    task = "pose"

    def __init__(
        self,
        points: ArrayLike,
        scores: ArrayLike | None = None,
        instance_scores: ArrayLike | None = None,
        labels: Sequence[str] | None = None,
        skeleton: Sequence[tuple[int, int]] | None = None,
    ) -> None:
        if np.ndim(points) == 2:
            points, scores = (
                np.asarray(points)[None],
                None if scores is None else np.atleast_2d(scores),
            )
        self.points = _convert_array("points", points, (None, None, 2))
        instance_count, point_count = shape = self.points.shape[:2]
        self.scores = np.ones(shape) if scores is None else _convert_array("scores", scores, shape)
        self.instance_scores = (
            None
            if instance_scores is None
            else _convert_array("instance_scores", instance_scores, (instance_count,))
        )
        self.labels = labels
        default_skeleton = _COCO_LIMBS if point_count == len(COCO_KEYPOINTS) else []
        self.skeleton = default_skeleton if skeleton is None else [(a, b) for a, b in skeleton]
        if not all(0 <= index < point_count for pair in self.skeleton for index in pair):
            raise InputError(
                f"skeleton indices must be in [0, {point_count}), got {skeleton!r:.60}."
            )

    def __len__(self) -> int:
        return len(self.points)

    def get_label(self, class_id: int | np.integer) -> str:
        """Return the name of keypoint `class_id`."""
        count = self.points.shape[1]
        names = next((n for n in (self.labels, COCO_KEYPOINTS) if n and len(n) == count), None)
        return names[int(class_id)] if names else f"keypoint {class_id}"

    def _select(self, indices: Any, points: np.ndarray) -> Self:
        scores = None if self.instance_scores is None else self.instance_scores[indices]
        return type(self)(points[indices], self.scores[indices], scores, self.labels, self.skeleton)

    def apply_threshold(self, threshold: float) -> Self:
        """Return the instances whose score is at least `threshold`, or all if they have none."""
        if self.instance_scores is None:
            return copy(self)
        return self._select(self.instance_scores >= threshold, self.points)

    def map_to_image(self, geometry: ImageGeometry) -> Self:
        return self._select(slice(None), geometry.map_to_image(self.points).clip(0, 1))

    @cached_property
    def table(self) -> "pd.DataFrame":
        """The columns label, score, x and y; for several instances, also instance."""
        rows = (
            {"instance": instance, "label": self.get_label(index), "score": score, "x": x, "y": y}
            for instance, (points, scores) in enumerate(zip(self.points, self.scores, strict=True))
            for index, ((x, y), score) in enumerate(zip(points, scores, strict=True))
        )
        return make_dataframe(rows, ["instance"] * (len(self) > 1) + ["label", "score", "x", "y"])

    def describe(self) -> str:
        if not len(self):
            return "0 poses."
        return (
            f"{format_count(len(self), 'pose')}: {np.sum(self.scores >= DISPLAY_THRESHOLD)} of "
            f"{self.scores.size} keypoints have a score of {DISPLAY_THRESHOLD} or more."
        )


def _convert_array(name: str, values: ArrayLike, shape: tuple[int | None, ...]) -> np.ndarray:
    """Return `values` as float64. None in `shape` matches any size."""
    sizes = ", ".join("N" if size is None else str(size) for size in shape)
    expected = f"{name} must be numbers of shape ({sizes})"
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{expected}, got {values!r:.60}.") from error
    if array.shape == (0,) and not shape[0]:
        return array.reshape([size or 0 for size in shape])
    if array.ndim != len(shape) or any(
        n not in (None, m) for n, m in zip(shape, array.shape, strict=True)
    ):
        raise InputError(f"{expected}, got shape {array.shape}.")
    return array


def _format_list(items: Sequence[str]) -> str:
    omitted_count = len(items) - _MAX_LISTED_CLASSES
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return f": {', '.join(items[:_MAX_LISTED_CLASSES])}{suffix}" if items else ""
