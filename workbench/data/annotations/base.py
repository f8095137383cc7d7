"""What the readers of annotations return."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.data.datasets import Sample
from workbench.errors import InputError

_MAX_OVERSHOOT = 0.25  # how far outside the image a coordinate may be before it is not a fraction


@dataclass(frozen=True, slots=True)
class AnnotatedObjects:
    """The true objects of one image.

    Attributes:
        classes: Each object's class: a name, or one of the model's class ids.
        boxes: [object, 4]: left, top, width and height.
        frame: The image's width and height in the coordinates' unit: (1, 1) for fractions. None
            stands for the image's own size in pixels.
        areas: Each object's area in square pixels, or None for the areas of `boxes`.
        is_crowd: Whether each box is a crowd region, or None if none is.
        keypoints: [object, keypoint, 2] with NaN where one is not labelled, or None.
    """

    classes: Sequence[str | int]
    boxes: np.ndarray
    frame: tuple[float, float] | None = (1, 1)
    areas: np.ndarray | None = None
    is_crowd: np.ndarray | None = None
    keypoints: np.ndarray | None = None


@dataclass(frozen=True)
class AnnotatedDataset:
    """Samples whose labels come from annotation files. Iterating it reads the labels too.

    Attributes:
        samples: The samples, which can be iterated once.
        size: The number of samples.
        description: The annotations' format and source, for the summary.
        class_names: The names that the annotations' class ids index, if they are a dense list.
        category_names: The names of the annotated classes, where they have no such order.
        read_label: Converts the label of one of `samples`, such as a path, to the truth; or None.
    """

    samples: Iterable[Sample]
    size: int
    description: str
    class_names: Sequence[str] = ()
    category_names: Sequence[str] = ()
    read_label: Callable[[Any], AnnotatedObjects] | None = None

    def __iter__(self) -> Iterator[Sample]:
        for sample in self.samples:
            yield (
                sample._replace(label=self.read_label(sample.label)) if self.read_label else sample
            )


def mask_unlabelled_keypoints(keypoints: np.ndarray) -> np.ndarray:
    """Convert (x, y, visibility) or (x, y) to (x, y), with NaN for a visibility of 0."""
    is_labelled = keypoints[..., 2:] > 0 if keypoints.shape[-1] == 3 else True
    return np.where(is_labelled, keypoints[..., :2], np.nan)


def require_fractions(coordinates: np.ndarray) -> None:
    """Raise InputError if `coordinates` cannot be fractions of an image's size."""
    if not (abs(coordinates - 0.5) <= 0.5 + _MAX_OVERSHOOT).all():
        raise InputError(
            "coordinates must be fractions of the image's size, but they run from "
            f"{coordinates.min():g} to {coordinates.max():g}. Divide by its width and height."
        )
