"""The heads of YOLOv5, of Ultralytics (YOLOv8 and later) and of YOLOX."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from workbench.analysis.tasks.heads import Outputs, Thresholds, suppress_overlaps, to_probabilities
from workbench.analysis.tasks.output_layout import MapShape, OutputLayout, OutputSpec
from workbench.analysis.tasks.predictions import Detections, Keypoints
from workbench.data.image_geometry import Size

_STRIDE_SETS = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_ANCHORS_PER_CELL = 3  # in YOLOv5
# The defaults of each project's own inference script.
_YOLOV5_IOU, _YOLOX_IOU, _ULTRALYTICS_IOU = 0.45, 0.45, 0.7
_COCO_KEYPOINT_SHAPE = (17, 3)
# Exports to .tflite give fractions of the input, and others pixels. A head has rows for all parts
# of the input, so in pixels some coordinate exceeds this, and in fractions none does.
_MAX_FRACTION = 4


def _find_strides(input_size: Size, cell_count: float) -> tuple[int, ...] | None:
    """Return the strides of the grids that have `cell_count` cells in all."""
    for strides in _STRIDE_SETS:
        if sum(math.prod(math.ceil(n / s) for n in input_size) for s in strides) == cell_count:
            return strides
    return None


def _get_matrix_output(layout: OutputLayout) -> OutputSpec | None:
    """Return the only batch of matrices, if every other output has more axes."""
    specs = [spec for spec in layout.outputs if len(spec.shape) <= 3]
    return specs[0] if len(specs) == 1 and len(specs[0].shape) == 3 else None


def _count_names(layout: OutputLayout) -> int | None:
    names = layout.exporter.get("names")
    return len(names) if isinstance(names, dict | list) and names else None


def _to_fractions(points: np.ndarray, input_size: Size) -> np.ndarray:
    """Return all of a head's points [..., (x, y)] as fractions of the input."""
    return np.asarray(points / input_size) if (points > _MAX_FRACTION).any() else points


def _to_corners(centers_and_sizes: np.ndarray) -> np.ndarray:
    """Convert [N, (center, size), (x, y)] to [N, (x_min, y_min, x_max, y_max)]."""
    centers, half_sizes = centers_and_sizes[:, 0], centers_and_sizes[:, 1] / 2
    return np.hstack([centers - half_sizes, centers + half_sizes])


def _select_rows(
    boxes: np.ndarray, class_scores: np.ndarray, thresholds: Thresholds, default_iou: float
) -> tuple[np.ndarray, Detections]:
    """Return the indices of the rows that pass both thresholds, and their detections."""
    scores = class_scores.max(axis=1).astype(np.float64)
    rows = np.flatnonzero((scores >= thresholds.score) & np.isfinite(boxes).all(axis=1))
    class_ids = class_scores[rows].argmax(axis=1)
    iou = default_iou if thresholds.iou is None else thresholds.iou
    kept = suppress_overlaps(boxes[rows], scores[rows], class_ids, iou)
    return rows[kept], Detections(boxes[rows[kept]], scores[rows[kept]], class_ids[kept])


@dataclass(frozen=True)
class YoloV5Head:
    """Rows of (center x, center y, width, height, objectness, class scores), 3 for each cell."""

    position: int
    input_size: Size
    class_count: int

    @classmethod
    def match(cls, layout: OutputLayout) -> Self | None:
        spec, size = _get_matrix_output(layout), layout.input_size
        if not (spec and size and _find_strides(size, spec.shape[1] / _ANCHORS_PER_CELL)):
            return None
        class_count = _count_names(layout) or spec.shape[2] - 5
        return (
            cls(spec.position, size, class_count) if 0 < class_count <= spec.shape[2] - 5 else None
        )

    def decode(self, outputs: Outputs, thresholds: Thresholds) -> Detections:
        rows = outputs[self.position]
        boxes = _to_corners(_to_fractions(rows[:, :4].reshape(-1, 2, 2), self.input_size))
        scores = rows[:, 4:5] * rows[:, 5 : 5 + self.class_count]
        return _select_rows(boxes, scores, thresholds, _YOLOV5_IOU)[1]


@dataclass(frozen=True)
class YoloV8Head:
    """A column of (center x, center y, width, height, class scores, extras) for each cell.

    An export that needs no suppression has rows of (x_min, y_min, x_max, y_max, score, class,
    extras) instead. The extras are keypoints or mask coefficients.
    """

    position: int
    input_size: Size
    detection_class_count: int
    is_end_to_end: bool
    keypoint_shape: tuple[int, int] = (0, 3)

    @property
    def class_count(self) -> int | None:
        return self.detection_class_count

    @classmethod
    def match(cls, layout: OutputLayout) -> Self | None:
        return cls._match_columns(layout, (0, 3))

    @classmethod
    def _match_columns(cls, layout: OutputLayout, keypoint_shape: tuple[int, int]) -> Self | None:
        spec, size, name_count = _get_matrix_output(layout), layout.input_size, _count_names(layout)
        if not (spec and size) or layout.exporter.get("task") == "obb":
            return None
        extra_count = math.prod(keypoint_shape)
        arguments = layout.exporter.get("args")
        has_suppression = isinstance(arguments, dict) and arguments.get("nms") is True
        if name_count and (has_suppression or layout.exporter.get("end2end") is True):
            is_match = spec.shape[2] >= 6 + extra_count and spec.shape[2] != 4 + name_count
            if is_match and not _find_strides(size, spec.shape[2]):
                return cls(spec.position, size, name_count, True, keypoint_shape)
        max_class_count = spec.shape[1] - 4 - extra_count
        class_count = name_count or max_class_count
        # Without names, a segmenter's mask coefficients cannot be told from class scores.
        if not (name_count or len(layout.outputs) == 1) or not 0 < class_count <= max_class_count:
            return None
        strides = _find_strides(size, spec.shape[2])
        return cls(spec.position, size, class_count, False, keypoint_shape) if strides else None

    def _decode_rows(
        self, outputs: Outputs, thresholds: Thresholds
    ) -> tuple[np.ndarray, Detections, np.ndarray]:
        """Return the indices of the selected rows, their detections, and every row's extras."""
        rows = outputs[self.position] if self.is_end_to_end else outputs[self.position].T
        points = _to_fractions(rows[:, :4].reshape(-1, 2, 2), self.input_size)
        if self.is_end_to_end:
            is_valid = np.isfinite(rows[:, :6]).all(axis=1) & (
                rows[:, 4] > 0
            )  # the rest is padding
            order = np.argsort(-rows[:, 4], kind="stable")
            order = order[is_valid[order]]
            return order, Detections(points[order].reshape(-1, 4), *rows[order, 4:6].T), rows[:, 6:]
        scores, extras = np.split(rows[:, 4:], [self.detection_class_count], axis=1)
        return *_select_rows(_to_corners(points), scores, thresholds, _ULTRALYTICS_IOU), extras

    def decode(self, outputs: Outputs, thresholds: Thresholds) -> Detections | Keypoints:
        return self._decode_rows(outputs, thresholds)[1]


class YoloPoseHead(YoloV8Head):
    """An Ultralytics head whose extras are (x, y) or (x, y, visibility) for each keypoint."""

    @property
    def class_count(self) -> None:
        return None

    @classmethod
    def match(cls, layout: OutputLayout) -> Self | None:
        match layout.exporter.get("kpt_shape"):
            case [int(count), 2 | 3 as width] if count > 0:
                return cls._match_columns(layout, (count, width))
        head = cls._match_columns(layout, _COCO_KEYPOINT_SHAPE)
        return head if head and head.detection_class_count == 1 else None

    def decode(self, outputs: Outputs, thresholds: Thresholds) -> Keypoints:
        rows, detections, extras = self._decode_rows(outputs, thresholds)
        values = extras[:, : math.prod(self.keypoint_shape)].reshape(-1, *self.keypoint_shape)
        points = _to_fractions(values[..., :2], self.input_size)[rows]
        scores = values[rows, :, 2] if self.keypoint_shape[1] == 3 else None
        return Keypoints(points, scores, detections.scores)


@dataclass(frozen=True)
class YoloXHead:
    """(x offset, y offset, log width, log height, objectness, class scores), in cells.

    They are one matrix with a row for each cell, or three maps for each stride.

    Attributes:
        maps: For each stride, its maps' positions and shapes in column order; () for a matrix.
    """

    position: int
    input_size: Size
    class_count: int
    strides: tuple[int, ...]
    maps: tuple[tuple[tuple[int, MapShape], ...], ...] = ()

    @classmethod
    def match(cls, layout: OutputLayout) -> Self | None:
        spec, size = _get_matrix_output(layout), layout.input_size
        if size is None:
            return None
        if spec and len(layout.outputs) == 1:
            strides = _find_strides(size, spec.shape[1]) if spec.shape[2] > 5 else None
            return cls(spec.position, size, spec.shape[2] - 5, strides) if strides else None
        levels: dict[int, list[tuple[OutputSpec, MapShape]]] = {}
        for spec in layout.outputs:
            if (shape := layout.get_map_shape(spec)) is None:
                return None
            levels.setdefault(shape.width, []).append((spec, shape))
        maps = [_order_maps(levels[width]) for width in sorted(levels, reverse=True)]
        channels = {tuple(shape.channels for _, shape in level) for level in maps}
        strides = _find_strides(size, sum(level[0][1].width * level[0][1].height for level in maps))
        match list(channels):
            case [(4, 1, int(class_count))] if strides:
                return cls(0, size, class_count, strides, tuple(maps))
        return None

    def decode(self, outputs: Outputs, thresholds: Thresholds) -> Detections:
        if self.maps:
            offsets, objectness, scores = (
                np.vstack([s.to_channels_last(outputs[p]).reshape(-1, s.channels) for p, s in part])
                for part in zip(*self.maps, strict=True)
            )
        else:
            offsets, objectness, scores = np.split(outputs[self.position], [4, 5], axis=1)
        pixels = offsets.reshape(-1, 2, 2).astype(np.float64)
        # An export with --decode_in_inference gives pixels, whose centers span the input.
        if self.maps or not (pixels[:, 0] > min(self.input_size) / 2).any():
            cells, strides = self._list_cells()
            pixels = np.stack([pixels[:, 0] + cells, np.exp(pixels[:, 1])], axis=1) * strides
        probabilities = to_probabilities(np.hstack([objectness, scores]))
        scores = probabilities[:, :1] * probabilities[:, 1:]
        return _select_rows(_to_corners(pixels / self.input_size), scores, thresholds, _YOLOX_IOU)[
            1
        ]

    def _list_cells(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the (column, row) and the stride of each cell, grid by grid and row by row."""
        grids = [
            np.indices([math.ceil(n / stride) for n in self.input_size[::-1]]).reshape(2, -1).T
            for stride in self.strides
        ]
        strides = np.repeat(self.strides, [len(grid) for grid in grids])
        return np.vstack(grids)[:, ::-1], strides[:, None, None]


def _order_maps(maps: list[tuple[OutputSpec, MapShape]]) -> tuple[tuple[int, MapShape], ...]:
    """Return one stride's offsets, objectness and class scores, each with its position.

    Maps with equally many channels are taken in the order of the outputs.
    """
    if len(maps) == 4:
        # OpenMV's export adds each cell's highest class score, in the quantization of the scores.
        scores = max(reversed(maps), key=lambda item: item[1].channels)[0]
        maxima = [
            m for m in maps if m[1].channels == 1 and m[0].quantization == scores.quantization
        ]
        maps = [m for m in maps if m not in maxima[-1:]]
    leading = [next((m for m in maps if m[1].channels == count), None) for count in (4, 1)]
    ordered = [*filter(None, leading), *(m for m in maps if m not in leading)]
    return tuple((spec.position, shape) for spec, shape in ordered)
