"""The heads whose output is one feature map: FOMO's grid, a segmentation mask and heat maps."""

from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np

from workbench.analysis.tasks.heads import Outputs, Thresholds, to_probabilities
from workbench.analysis.tasks.output_layout import MapShape, OutputLayout, OutputSpec
from workbench.analysis.tasks.predictions import NO_CLASS, Detections, Keypoints, Segmentation
from workbench.data.image_geometry import Size


def find_only_map(layout: OutputLayout) -> tuple[OutputSpec, MapShape] | None:
    """Return the output that is a feature map, unless there are several."""
    maps = [(spec, shape) for spec in layout.outputs if (shape := layout.get_map_shape(spec))]
    return maps[0] if len(maps) == 1 else None


@dataclass(frozen=True)
class FomoHead:
    """A softmax for each cell of a coarse grid, with the background as channel 0.

    As in Edge Impulse's SDK, cells of a class that touch, also diagonally, form one box, whose
    score is their highest.
    """

    position: int
    shape: MapShape

    @property
    def class_count(self) -> int:
        return self.shape.channels - 1

    @classmethod
    def match(cls, layout: OutputLayout) -> Self | None:
        if not (
            layout.input_size and len(layout.outputs) == 1 and (found := find_only_map(layout))
        ):
            return None
        spec, shape = found
        is_coarse = shape.channels > 1 and 2 * shape.width <= layout.input_size[0] + 1
        # An Ethos-U op hides the softmax, but leaves its quantization.
        is_softmax = spec.activation == "softmax" or spec.has_probability_range
        return cls(spec.position, shape) if is_coarse and is_softmax else None

    def decode(self, outputs: Outputs, thresholds: Thresholds) -> Detections:
        grid = self.shape.to_channels_last(outputs[self.position])[..., 1:].astype(np.float64)
        unvisited = set(map(tuple, np.argwhere((grid >= thresholds.score) & (grid > 0)).tolist()))
        boxes, scores, class_ids = [], [], []
        for start in sorted(unvisited):
            if start not in unvisited:
                continue
            unvisited.remove(start)
            component = [start]
            for row, column, class_id in component:
                neighbours = product(
                    range(row - 1, row + 2), range(column - 1, column + 2), [class_id]
                )
                component += (found := unvisited.intersection(neighbours))
                unvisited -= found
            rows, columns, channels = zip(*component, strict=True)
            boxes.append([min(columns), min(rows), max(columns) + 1, max(rows) + 1])
            scores.append(grid[rows, columns, channels].max())
            class_ids.append(channels[0])
        cell_counts = [self.shape.width, self.shape.height] * 2
        return Detections(np.reshape(boxes, (-1, 4)) / cell_counts, scores, class_ids)


@dataclass(frozen=True)
class MaskHead:
    """A class index for each pixel, a score for each class, or one score for the foreground."""

    position: int
    shape: MapShape
    input_size: Size
    has_indices: bool

    @property
    def class_count(self) -> int | None:
        return None if self.has_indices else max(self.shape.channels, 2)

    @classmethod
    def match(cls, layout: OutputLayout) -> Self | None:
        if not (layout.input_size and (found := find_only_map(layout))):
            return None
        spec, shape = found
        has_indices = shape.channels == 1 and (spec.is_integer or spec.activation == "argmax")
        return cls(spec.position, shape, layout.input_size, has_indices)

    def decode(self, outputs: Outputs, thresholds: Thresholds) -> Segmentation:
        values = self.shape.to_channels_last(outputs[self.position])
        if self.has_indices:
            mask, best_scores = np.rint(values[..., 0]).astype(np.int32), values[..., 0]
        else:
            mask, best_scores = self._select_classes(values)
        return Segmentation(np.where(np.isnan(best_scores), NO_CLASS, mask))

    def _select_classes(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each pixel's best class, and its score, which is NaN if any of its scores is."""
        from PIL import Image

        if self.shape.channels == 1:
            foreground = to_probabilities(values)
            values = np.concatenate([1 - foreground, foreground], axis=2)
        if self.shape.width >= self.input_size[0]:
            class_ids = values.argmax(axis=2, keepdims=True)
            return class_ids[..., 0], np.take_along_axis(values, class_ids, axis=2)[..., 0]
        # Interpolating the scores, as training does, gives finer edges than enlarging the indices.
        mask = np.zeros(self.input_size[::-1], np.int32)
        best_scores = np.full(mask.shape, -np.inf, np.float32)
        for class_id, plane in enumerate(values.transpose(2, 0, 1).astype(np.float32, order="C")):
            resized = Image.fromarray(plane).resize(self.input_size, Image.Resampling.BILINEAR)
            scores = np.asarray(resized)
            mask[scores > best_scores] = class_id
            np.maximum(best_scores, scores, out=best_scores)
        return mask, best_scores


@dataclass(frozen=True)
class HeatMapHead:
    """A map for each keypoint of one instance. The keypoint is the center of its highest cell."""

    position: int
    shape: MapShape
    class_count = None

    @classmethod
    def match(cls, layout: OutputLayout) -> Self | None:
        found = find_only_map(layout)
        return (
            cls(found[0].position, found[1]) if found and found[0].activation != "argmax" else None
        )

    def decode(self, outputs: Outputs, thresholds: Thresholds) -> Keypoints:
        maps = self.shape.to_channels_last(outputs[self.position]).reshape(-1, self.shape.channels)
        rows, columns = np.divmod(maps.argmax(axis=0), self.shape.width)
        points = (np.column_stack([columns, rows]) + 0.5) / (self.shape.width, self.shape.height)
        return Keypoints(points, maps.max(axis=0))
