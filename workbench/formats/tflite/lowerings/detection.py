"""Non-maximum suppression. Its control flow is data-dependent, so it is a NumPy custom call."""

import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from workbench.core import ops
from workbench.core.boxes import compute_area, compute_intersection
from workbench.core.dtypes import FLOAT32, INT32
from workbench.core.graph import Operand, Spec
from workbench.core.op_definition import require
from workbench.errors import InvalidModelError
from workbench.formats.tflite.lowerings.operands import (
    dequantize,
    get_dequantized_input,
    get_int,
    is_quantized,
)
from workbench.formats.tflite.lowerings.registry import CUSTOMS, lowers
from workbench.graph import Op
from workbench.lowering.context import LoweringContext

# Boxes compared at once; most runs need only the few with the highest scores.
_BOXES_PER_BATCH = 128
_MIN_SORTED_BOXES = 1024
Conversion = Callable[[np.ndarray], Any]


def _compute_iou(box: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return intersection over union of (top, left, bottom, right) boxes; 0 for an empty box."""
    area, areas = compute_area(box), compute_area(boxes)
    intersection = compute_intersection(box, boxes)
    return np.where((area > 0) & (areas > 0), intersection / (area + areas - intersection), 0)


def _argsort_descending(scores: np.ndarray) -> np.ndarray:
    return np.argsort(-scores, axis=-1, kind="stable")


@dataclass(frozen=True)
class _DetectionOptions:
    max_detections: int
    max_classes_per_detection: int
    num_classes: int
    nms_score_threshold: float
    nms_iou_threshold: float
    y_scale: float
    x_scale: float
    h_scale: float
    w_scale: float
    detections_per_class: int = 100
    use_regular_nms: int = 0

    @classmethod
    def from_flexbuffer(cls, custom_options: bytes) -> _DetectionOptions:
        try:
            entries, values = flexbuffers.GetRoot(custom_options).AsMap, {}
            for field in fields(cls):
                with suppress(KeyError):
                    entry = entries[field.name]
                    values[field.name] = entry.AsInt if field.type is int else entry.AsFloat
            return cls(**values)
        except (struct.error, AssertionError, LookupError, TypeError, ValueError) as error:
            raise InvalidModelError("custom_options is damaged or incomplete.") from error

    @property
    def output_row_count(self) -> int:
        return self.max_detections * self.max_classes_per_detection

    def select_boxes(
        self, decode: Callable[[np.ndarray], np.ndarray], scores: np.ndarray, max_count: int
    ) -> list[int]:
        """Return the indices of at most `max_count` boxes that greedy suppression selects.

        `decode` gives the boxes at some indices. Most are never sorted, decoded or compared.
        """
        remaining, selected = np.flatnonzero(scores >= self.nms_score_threshold), list[int]()
        order = remaining[:0]
        while len(selected) < max_count and (order.size or remaining.size):
            if not order.size:
                count = min(remaining.size, max(_MIN_SORTED_BOXES, scores.size - remaining.size))
                candidates = scores[remaining]
                is_next = candidates >= np.partition(candidates, -count)[-count]
                order = remaining[is_next][_argsort_descending(candidates[is_next])]
                remaining = remaining[~is_next]
            batch, order = np.split(order, [_BOXES_PER_BATCH])
            boxes = decode(np.concatenate([selected, batch]).astype(np.intp))
            previous_count = len(selected)
            exceeds_iou = (
                _compute_iou(boxes[:, None], boxes[previous_count:]) > self.nms_iou_threshold
            )
            is_suppressed = np.logical_or.reduce(exceeds_iou[:previous_count])
            for index, box in enumerate(batch.tolist()):
                if not is_suppressed[index] and len(selected) < max_count:
                    selected.append(box)
                    is_suppressed |= exceeds_iou[previous_count + index]
        return selected

    def decode_boxes(self, encodings: np.ndarray, anchors: np.ndarray) -> np.ndarray:
        # NumPy is slow along a short last axis, so these arrays are column-major.
        scales = [self.y_scale, self.x_scale, self.h_scale, self.w_scale]
        deltas, anchors = (
            encodings[:, :4].astype(np.float64, "F") / scales,
            np.asfortranarray(anchors),
        )
        centers = (deltas[:, :2] * anchors[:, 2:] + anchors[:, :2]).astype(FLOAT32)
        half_sizes = (0.5 * np.exp(deltas[:, 2:]) * anchors[:, 2:]).astype(FLOAT32)
        return np.hstack([centers - half_sizes, centers + half_sizes])

    def detect(self, to_floats: Sequence[Conversion], *inputs: np.ndarray) -> list[np.ndarray]:
        """`inputs` are the encodings, scores and anchors. `to_floats` dequantize parts of each."""
        encodings, scores, anchors = inputs

        def decode(indices: np.ndarray) -> np.ndarray:
            return self.decode_boxes(
                to_floats[0](encodings[0, indices]), to_floats[2](anchors[indices])
            )

        scores, to_scores = np.asfortranarray(scores[0, :, -self.num_classes :]), to_floats[1]
        if self.use_regular_nms:
            scores, to_scores = to_scores(scores), np.asarray
            detections = [
                (box, label)
                for label in range(self.num_classes)
                for box in self.select_boxes(decode, scores[:, label], self.detections_per_class)
            ]
            detections = sorted(detections, key=lambda pair: -scores[pair])[: self.max_detections]
            row_indices, count = list(range(len(detections))), len(detections)
        else:
            selected = self.select_boxes(decode, to_scores(scores.max(axis=1)), self.max_detections)
            classes_per_box = self.max_classes_per_detection
            labels = _argsort_descending(to_scores(scores[selected]))[:, :classes_per_box].tolist()
            detections = [
                (box, label) for box, row in zip(selected, labels, strict=True) for label in row
            ]
            row_indices = [
                n * classes_per_box + i
                for n in range(len(selected))
                for i in range(min(classes_per_box, self.num_classes))
            ]
            count = len(selected)
        rows = np.zeros((1, self.output_row_count, 6), FLOAT32)
        boxes, classes = np.array(detections, np.intp).reshape(-1, 2).T
        rows[0, row_indices] = np.c_[decode(boxes), classes, to_scores(scores[boxes, classes])]
        return [rows[..., :4], rows[..., 4], rows[..., 5], np.array([count], FLOAT32)]


def read_class_count(op: Op) -> int | None:
    """Return `num_classes` of a TFLite_Detection_PostProcess, or None if it is unreadable."""
    with suppress(InvalidModelError):
        return _DetectionOptions.from_flexbuffer(op.custom_options or b"").num_classes
    return None


def _get_input_and_conversion(ctx: LoweringContext, index: int) -> tuple[Operand, Conversion]:
    """Return an input, and a function from any of its elements to their real values."""
    tensor = ctx.get_tensor(index)
    if tensor.quantization and is_quantized(tensor) and tensor.quantization.scales.size == 1:
        return ctx.input(index), partial(dequantize, tensor=tensor)
    x = get_dequantized_input(ctx, index)
    require(x.dtype == FLOAT32, "the inputs must be float32 or quantized.")
    return x, np.asarray


@lowers("TFLite_Detection_PostProcess", table=CUSTOMS)
def lower_detection_post_process(ctx: LoweringContext) -> list[Operand]:
    options = _DetectionOptions.from_flexbuffer(ctx.op.custom_options or b"")
    operands, to_floats = zip(*(_get_input_and_conversion(ctx, i) for i in range(3)), strict=True)
    encodings, scores, anchors = operands
    require(
        (encodings.ndim, scores.ndim, anchors.shape[1:]) == (3, 3, (4,))
        and encodings.shape[:2] == scores.shape[:2] == (1, anchors.shape[0])
        and encodings.shape[2] >= 4
        and scores.shape[2] - options.num_classes in (0, 1),
        "expected boxes 1×N×4, scores 1×N×classes and anchors N×4, got shapes "
        f"{encodings.shape}, {scores.shape} and {anchors.shape}.",
    )
    counts = (options.max_detections, options.max_classes_per_detection, options.num_classes)
    require(
        min(counts) >= 1,
        "max_detections, max_classes_per_detection and num_classes must be at least 1, "
        f"got {counts}.",
    )
    shapes = [
        (1, options.output_row_count, 4),
        (1, options.output_row_count),
        (1, options.output_row_count),
        (1,),
    ]
    results = [Spec(shape, FLOAT32) for shape in shapes]
    return ops.custom_call(*operands, function=partial(options.detect, to_floats), results=results)


def _suppress_boxes(
    max_count: int,
    boxes: np.ndarray,
    scores: np.ndarray,
    iou_threshold: np.ndarray,
    score_threshold: np.ndarray,
    sigma: np.ndarray,
) -> list[np.ndarray]:
    boxes = np.sort(boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    selected_indices, selected_scores, count = (
        np.zeros(max_count, INT32),
        np.zeros(max_count, FLOAT32),
        0,
    )
    candidates = np.flatnonzero(scores > score_threshold.item())
    while candidates.size and count < max_count:
        best = selected_indices[count] = candidates[np.argmax(scores[candidates])]
        selected_scores[count], count = scores[best], count + 1
        overlaps = _compute_iou(boxes[best], boxes[candidates])
        if sigma.item() > 0:
            scores[candidates] *= np.exp(-0.5 / sigma.item() * overlaps**2)
        candidates = candidates[
            (candidates != best)
            & (overlaps < iou_threshold.item())
            & (scores[candidates] > score_threshold.item())
        ]
    return [selected_indices, selected_scores, np.array(count, INT32)]


@lowers("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def lower_non_max_suppression(ctx: LoweringContext) -> list[Operand]:
    is_soft, max_count = ctx.op.type.endswith("V5"), get_int(ctx, 2)
    boxes, scores = ctx.input(0), ctx.input(1)
    thresholds = [ctx.input(3), ctx.input(4), ctx.input(5) if is_soft else np.zeros((), FLOAT32)]
    require(
        all(x.dtype == FLOAT32 for x in (boxes, scores, *thresholds)),
        "the boxes, scores and thresholds must be float32.",
    )
    require(
        scores.ndim == 1
        and boxes.shape == (scores.size, 4)
        and max_count >= 0
        and all(x.size == 1 for x in thresholds),
        "expected boxes N×4, N scores, max_output_size >= 0 and scalar thresholds, got shapes "
        f"{boxes.shape} and {scores.shape}, max_output_size={max_count}.",
    )
    results = [Spec((max_count,), INT32), Spec((max_count,), FLOAT32), Spec((), INT32)]
    outputs = ops.custom_call(
        boxes, scores, *thresholds, function=partial(_suppress_boxes, max_count), results=results
    )
    return outputs if is_soft else outputs[::2]
