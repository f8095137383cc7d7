"""The heads that give final coordinates: TFLite_Detection_PostProcess and MoveNet."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from workbench.analysis.tasks.heads import Outputs, Thresholds
from workbench.analysis.tasks.output_layout import OutputLayout
from workbench.analysis.tasks.predictions import COCO_KEYPOINTS, Detections, Keypoints

_POINT_COUNT = len(COCO_KEYPOINTS)


@dataclass(frozen=True)
class PostProcessHead:
    """Boxes as (y_min, x_min, y_max, x_max), their classes and scores, and their count."""

    positions: tuple[int, ...]
    class_count: int | None

    @classmethod
    def match(cls, layout: OutputLayout) -> Self | None:
        positions = layout.post_process_positions
        return cls(positions, layout.post_process_class_count) if positions else None

    def decode(self, outputs: Outputs, thresholds: Thresholds) -> Detections:
        boxes, class_ids, scores, count = (outputs[position] for position in self.positions)
        # With several classes for each box, the count is of boxes, not rows. Unused rows are zero.
        is_valid = (scores > 0) & (count > 0)
        return Detections(boxes[is_valid][:, [1, 0, 3, 2]], scores[is_valid], class_ids[is_valid])


@dataclass(frozen=True)
class MoveNetHead:
    """(y, x, score) for 17 keypoints. MultiPose appends each instance's box and score."""

    position: int
    is_multi_pose: bool
    class_count = None

    @classmethod
    def match(cls, layout: OutputLayout) -> Self | None:
        if len(layout.outputs) != 1:
            return None
        (spec,) = layout.outputs
        is_multi_pose = spec.shape[1:] == (6, 3 * _POINT_COUNT + 5)
        is_match = is_multi_pose or spec.shape[1:] == (1, _POINT_COUNT, 3)
        return cls(spec.position, is_multi_pose) if is_match else None

    def decode(self, outputs: Outputs, thresholds: Thresholds) -> Keypoints:
        rows = outputs[self.position].reshape(len(outputs[self.position]), -1)
        if self.is_multi_pose:
            rows = rows[np.argsort(-rows[:, -1], kind="stable")]
        values = rows[:, : 3 * _POINT_COUNT].reshape(-1, _POINT_COUNT, 3)
        return Keypoints(
            values[..., 1::-1], values[..., 2], rows[:, -1] if self.is_multi_pose else None
        )
