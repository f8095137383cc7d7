"""Converts the labels that a program passes with its samples to annotations."""

from typing import Any

import numpy as np

from workbench.data.annotations.base import (
    AnnotatedObjects,
    mask_unlabelled_keypoints,
    require_fractions,
)
from workbench.errors import InputError, translate_exceptions

_BOX_COLUMNS = ["x_min", "y_min", "x_max", "y_max"]


def convert_boxes(label: Any) -> AnnotatedObjects:
    """Convert a table of boxes: a DataFrame, a dict of columns, or a list of dicts."""
    import pandas as pd

    message = f"expected a table with the columns label, {', '.join(_BOX_COLUMNS)}"
    with translate_exceptions(InputError, lambda _: f"{message}, got {label!r:.60}."):
        table = pd.DataFrame(label)
        if not len(table):
            return AnnotatedObjects([], np.zeros((0, 4)))
        corners = table[_BOX_COLUMNS].to_numpy(np.float64)
        classes = [name if isinstance(name, str) else int(name) for name in table["label"]]
    require_fractions(corners)
    sizes = corners[:, 2:] - corners[:, :2]
    if (sizes < 0).any():
        raise InputError("a box has x_max < x_min or y_max < y_min. Give corners, not sizes.")
    return AnnotatedObjects(classes, np.hstack([corners[:, :2], sizes]))


def convert_keypoints(label: Any) -> AnnotatedObjects:
    """Convert an array [keypoint, (x, y) or (x, y, visibility)], or a stack of one per object."""
    message = f"expected keypoints as rows of (x, y) or (x, y, visibility), got {label!r:.60}."
    with translate_exceptions(InputError, lambda _: message):
        points = np.asarray(label[["x", "y"]] if hasattr(label, "columns") else label, np.float64)
    if not points.size:
        return AnnotatedObjects([], np.zeros((0, 4)))
    if points.ndim not in (2, 3) or points.shape[-1] not in (2, 3):
        raise InputError(message)
    points = mask_unlabelled_keypoints(points.reshape(-1, *points.shape[-2:]))
    require_fractions(points[~np.isnan(points)])
    return enclose_keypoints(points)


def enclose_keypoints(points: np.ndarray) -> AnnotatedObjects:
    """Return objects whose boxes just hold `points`, which are [object, keypoint, 2] fractions."""
    start, end = np.fmin.reduce(points, axis=1), np.fmax.reduce(points, axis=1)
    boxes = np.nan_to_num(np.hstack([start, end - start]))
    return AnnotatedObjects([0] * len(points), boxes, keypoints=points)
