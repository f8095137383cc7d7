"""Ops with data-dependent output shapes. The vm executor evaluates them during lowering."""

import numpy as np

from workbench.core import compose
from workbench.core.boxes import compute_area, compute_intersection
from workbench.core.dtypes import INT64
from workbench.errors import InvalidModelError
from workbench.formats.onnx.lowerings.operands import get_enum_attribute, get_operand, get_scalar
from workbench.formats.onnx.lowerings.registry import lowers
from workbench.lowering.context import LoweringContext
from workbench.lowering.lowerer import LazyOperand


@lowers("NonZero")
def lower_non_zero(ctx: LoweringContext) -> LazyOperand:
    return np.ascontiguousarray(np.argwhere(ctx.constant(0)).T, INT64)


@lowers("Compress")
def lower_compress(ctx: LoweringContext) -> LazyOperand:
    x, axis = get_operand(ctx), ctx.get_attribute("axis", None)
    selected = np.flatnonzero(ctx.constant(1))
    return compose.take(compose.reshape(x, [x.size]) if axis is None else x, selected, axis or 0)


@lowers("Unique")
def lower_unique(ctx: LoweringContext) -> list[LazyOperand]:
    x, axis = ctx.constant(0), ctx.get_attribute("axis", None)
    x, axis = (x.ravel(), 0) if axis is None else (x, compose.normalize_axis(axis, x.ndim))
    _, first, inverse, counts = np.unique(x, True, True, True, axis if x.ndim > 1 else None)
    order = np.arange(len(first)) if ctx.get_attribute("sorted", 1) else np.argsort(first)
    index_outputs = first[order], np.argsort(order)[inverse.ravel()], counts[order]
    return [x.take(first[order], axis), *(array.astype(INT64) for array in index_outputs)]


@lowers("NonMaxSuppression")
def lower_non_max_suppression(ctx: LoweringContext) -> LazyOperand:
    is_centred = get_enum_attribute(ctx, "center_point_box", 0, 1)
    boxes, scores = ctx.constant(0), ctx.constant(1)
    if boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise InvalidModelError(
            f"boxes of shape {boxes.shape} do not match scores of shape {scores.shape}."
        )
    max_boxes, iou_threshold, score_threshold = (
        get_scalar(ctx, 2, 0),
        get_scalar(ctx, 3, 0.0),
        get_scalar(ctx, 4, -np.inf),
    )
    first, second = boxes[..., :2], boxes[..., 2:]
    if is_centred:
        first, second = first - second / 2, first + second / 2
    low, high = np.minimum(first, second), np.maximum(first, second)
    selected = [
        (batch, class_index, box)
        for batch, class_index in np.ndindex(scores.shape[:2])
        for box in _select_boxes(
            low[batch],
            high[batch],
            scores[batch, class_index],
            max_boxes,
            iou_threshold,
            score_threshold,
        )
    ]
    return np.array(selected, INT64).reshape(-1, 3)


def _select_boxes(
    low: np.ndarray,
    high: np.ndarray,
    scores: np.ndarray,
    max_boxes: int,
    iou_threshold: float,
    score_threshold: float,
) -> list[int]:
    boxes = np.hstack([low, high])
    areas = compute_area(boxes)
    candidates = np.flatnonzero(scores > score_threshold)
    candidates = candidates[np.argsort(-scores[candidates], kind="stable")]
    selected: list[int] = []
    while candidates.size and len(selected) < max_boxes:
        best, candidates = candidates[0], candidates[1:]
        selected.append(int(best))
        intersections = compute_intersection(boxes[best], boxes[candidates])
        with np.errstate(all="ignore"):
            candidates = candidates[
                ~(intersections / (areas[best] + areas[candidates] - intersections) > iou_threshold)
            ]
    return selected
