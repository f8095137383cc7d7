"""What each side of a diff predicts, and how much the predictions differ."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from workbench.analysis.diff.result import Diff
from workbench.analysis.tasks.decoder import Decoder
from workbench.analysis.tasks.heads import compute_iou
from workbench.analysis.tasks.predictions import (
    DISPLAY_THRESHOLD,
    Detections,
    Keypoints,
    Prediction,
    Segmentation,
)
from workbench.analysis.top_k import TopK
from workbench.data.images import make_preview
from workbench.data.inputs import Inputs
from workbench.errors import InputError
from workbench.utils.formatting import format_count

_MIN_MATCH_IOU = 0.5


def attach_predictions(diff: Diff, decoder: Decoder, inputs: Inputs) -> None:
    """Give `diff` each side's prediction, and a finding on how each differs from the baseline's."""
    graph, sides = diff.graph, diff.get_end_to_end_tensors()
    required = [graph.outputs[spec.position] for spec in decoder.layout.outputs]
    required = graph.outputs if decoder.function else required
    captured = diff.captured[diff.backends[0]]
    if not required or not all(
        tensor in side and tensor in captured and side[tensor].shape == captured[tensor].shape
        for side in sides.values()
        for tensor in required
    ):
        return
    if decoder.task == "classification":
        with suppress(InputError):  # `top_k` reports labels that do not match
            diff.top_classes = {
                n: TopK(side[required[0]], 1, decoder.labels) for n, side in sides.items()
            }
    if not decoder.has_prediction:
        return
    # A device's log may hold another input than the caller's.
    pairs = zip(graph.inputs, inputs.arrays, strict=True)
    has_image = inputs.originals and all(np.array_equal(captured.get(t, ()), a) for t, a in pairs)
    geometry, image = (
        (inputs.geometries[0], make_preview(inputs.originals[0])) if has_image else (None, None)
    )
    try:
        diff.predictions = {
            name: decoder.decode(
                [side.get(t, np.empty(0)) for t in graph.outputs], geometry, DISPLAY_THRESHOLD
            )
            for name, side in sides.items()
        }
    except InputError as error:
        diff.findings.append(f"The outputs were not decoded. {error}")
        return
    *backends, baseline = sides
    for prediction in diff.predictions.values():
        prediction.image = image
    diff.findings += [
        describe_difference(diff.predictions[name], diff.predictions[baseline], (name, baseline))
        for name in backends
    ]


def describe_difference(actual: Prediction, expected: Prediction, names: Sequence[str]) -> str:
    """Return one sentence on how two predictions for an image differ. `names` has their names."""
    subject = f"of {names[0]} and {names[1]}"
    if isinstance(actual, Detections) and isinstance(expected, Detections):
        return f"Detections {subject} with a score of {DISPLAY_THRESHOLD} or more: " + (
            _compare_detections(actual, expected, names)
        )
    if isinstance(actual, Segmentation) and isinstance(expected, Segmentation):
        if actual.mask.shape != expected.mask.shape:
            return f"The masks {subject} differ in size."
        count = np.count_nonzero(actual.mask != expected.mask)
        fraction = f" ({count / actual.mask.size:.2%})" if count else ""
        return f"The masks {subject} differ in {format_count(int(count), 'pixel')}{fraction}."
    if isinstance(actual, Keypoints) and isinstance(expected, Keypoints):
        return f"Poses {subject}: {_compare_keypoints(actual, expected)}"
    return f"The predictions {subject} are of different tasks."


def _compare_detections(actual: Detections, expected: Detections, names: Sequence[str]) -> str:
    if not (len(actual) or len(expected)):
        return "none on either side."
    overlaps, score_errors, is_free = [], [], np.ones(len(expected), bool)
    for box, score, class_id in zip(actual.boxes, actual.scores, actual.class_ids, strict=True):
        ious = np.where(
            is_free & (expected.class_ids == class_id), compute_iou(box, expected.boxes), 0
        )
        if ious.size and ious[best := ious.argmax()] >= _MIN_MATCH_IOU:
            is_free[best] = False
            overlaps.append(ious[best])
            score_errors.append(abs(score - expected.scores[best]))
    parts = [f"{len(overlaps)} in common"]
    if overlaps:
        parts[0] += f" (lowest IoU {min(overlaps):.2f}, scores within {max(score_errors):.2f})"
    for name, side in zip(names, (actual, expected), strict=True):
        if count := len(side) - len(overlaps):
            parts.append(f"{count} only from {name}")
    return f"{', '.join(parts)}."


def _compare_keypoints(actual: Keypoints, expected: Keypoints) -> str:
    if actual.points.shape != expected.points.shape or not len(actual):
        return f"{len(actual)} against {len(expected)}."
    # Each instance is compared with the nearest, since close scores may swap their order.
    distances = np.linalg.norm(actual.points[:, None] - expected.points, axis=3)
    nearest = distances.mean(axis=2).argmin(axis=1)
    is_shown = np.stack([actual.scores, expected.scores[nearest]]) >= DISPLAY_THRESHOLD
    shared = distances[np.arange(len(actual)), nearest][is_shown.all(axis=0)]
    count = format_count(shared.size, "keypoint")
    text = f"{count} with a score of {DISPLAY_THRESHOLD} or more on both sides"
    if shared.size:
        text += f", at most {shared.max():.1%} of the image apart"
    one_sided_count = np.count_nonzero(is_shown[0] != is_shown[1])
    return text + f"; {one_sided_count} on one side only" * bool(one_sided_count) + "."
