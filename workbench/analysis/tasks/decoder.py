"""Decode a run's outputs for a task."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from workbench.analysis.tasks.coordinate_heads import MoveNetHead, PostProcessHead
from workbench.analysis.tasks.heads import Head, HeadType, Thresholds
from workbench.analysis.tasks.map_heads import FomoHead, HeatMapHead, MaskHead
from workbench.analysis.tasks.output_layout import OutputLayout
from workbench.analysis.tasks.predictions import Detections, Keypoints, Prediction, Segmentation
from workbench.analysis.tasks.yolo_heads import YoloPoseHead, YoloV5Head, YoloV8Head, YoloXHead
from workbench.data.image_geometry import ImageGeometry
from workbench.data.labels import align_object_labels
from workbench.errors import InputError
from workbench.graph.tensor import Quantization
from workbench.utils.messages import format_option, format_option_name

# It takes the dequantized outputs, and returns a Prediction in fractions of the model's input.
type DecodeFunction = Callable[[list[np.ndarray]], Any]
# A name in TASKS or HEADS, or a function.
type TaskOption = str | DecodeFunction

TASKS = ("classification", "detection", "segmentation", "pose", "regression")
HEADS: dict[str, tuple[str, HeadType]] = {
    "postprocess": ("detection", PostProcessHead),
    "yolov5": ("detection", YoloV5Head),
    "yolov8": ("detection", YoloV8Head),
    "yolox": ("detection", YoloXHead),
    "fomo": ("detection", FomoHead),
    "mask": ("segmentation", MaskHead),
    "movenet": ("pose", MoveNetHead),
    "yolo-pose": ("pose", YoloPoseHead),
    "heatmap": ("pose", HeatMapHead),
}
# A message suggests these heads by the name of their task, which selects them.
_GENERIC_HEADS = ("mask", "heatmap")
GETTERS = {
    "classification": "top_k()",
    "detection": "get_detections()",
    "segmentation": "get_segmentation()",
    "pose": "get_keypoints()",
}


@dataclass(frozen=True)
class Decoder:
    """Turns the output arrays of one graph into a prediction. It can be pickled if `function` can.

    Attributes:
        task: One of `TASKS`, or None if it is unknown or `function` decides it.
        head_name: The key in `HEADS`, or None for the only head of `task` that matches.
        quantizations: The quantization of each output, or None for one that has none.
        labels: The class names or keypoint names, before they are aligned with the classes.
    """

    model_name: str
    layout: OutputLayout
    quantizations: tuple[Quantization | None, ...]
    labels: Sequence[str] | None
    task: str | None = None
    head_name: str | None = None
    function: DecodeFunction | None = None

    @property
    def has_prediction(self) -> bool:
        """Whether `decode` gives detections, a segmentation or keypoints."""
        return self.function is not None or self.task in ("detection", "segmentation", "pose")

    @property
    def name(self) -> str | None:
        """The name of the function, else of the head, else of the task."""
        if self.function:
            return getattr(self.function, "__name__", type(self.function).__name__)
        return self.head_name or self.task

    def validate(self) -> None:
        """Raise InputError if the static shapes of the outputs match no head of the task."""
        if self.has_prediction and not (self.function or self.layout.is_dynamic):
            self.select_head(self.layout)

    def decode(
        self,
        arrays: Sequence[np.ndarray],
        geometry: ImageGeometry | None = None,
        threshold: float = 0.5,
        iou_threshold: float | None = None,
        batch_index: int = 0,
    ) -> Prediction:
        """Decode one batch item of a run.

        Args:
            arrays: All outputs of the run, in the model's dtypes or dequantized.
            geometry: How the image was resized. With None, coordinates refer to the model's input.
            threshold: The minimum score of a box, or of an instance that has keypoints.
            iou_threshold: The overlap above which a box of the same class is suppressed. The
                default is that of the head's own project.
            batch_index: The item of the batch.

        Returns:
            `Detections`, a `Segmentation` or `Keypoints`, for the original image.

        Raises:
            InputError: The task has no prediction, no head matches the outputs, the labels do not
                match the classes, or an argument is out of range.
        """
        for name, value in (("threshold", threshold), ("iou_threshold", iou_threshold or 0)):
            if not (isinstance(value, Real) and 0 <= float(value) <= 1):
                raise InputError(
                    f"{format_option_name(name)} must be a number from 0 to 1, got {value!r:.60}."
                )
        outputs, head = self._select_batch_item(arrays, batch_index), None
        if self.function:
            prediction, class_count = self._call_function(self.function, outputs), None
        else:
            head = self.select_head(
                self.layout.bind_shapes(arrays, geometry and geometry.input_size)
            )
            items = {
                position: item[0]
                for position, item in enumerate(outputs)
                if item.ndim and len(item)
            }
            with np.errstate(all="ignore"):
                prediction = head.decode(items, Thresholds(threshold, iou_threshold))
            class_count = head.class_count
        if prediction.labels is None and self.labels:
            is_exact = isinstance(prediction, Detections)
            prediction.labels = align_object_labels(self.labels, class_count, is_exact)
        if isinstance(prediction, Detections | Keypoints):
            prediction = prediction.apply_threshold(threshold)
        size = self.layout.input_size
        geometry = geometry or (size and ImageGeometry(size, size, size))
        if geometry:
            prediction = prediction.map_to_image(geometry)
            prediction.image_size = geometry.image_size
        if isinstance(prediction, Detections):
            decode = partial(
                self.decode, arrays, geometry, iou_threshold=iou_threshold, batch_index=batch_index
            )
            prediction.decode_sweep = partial(_decode_sweep, decode, isinstance(head, FomoHead))
        return prediction

    def _select_batch_item(
        self, arrays: Sequence[np.ndarray], batch_index: int
    ) -> list[np.ndarray]:
        """Return the dequantized outputs, each with a batch axis of size 1."""
        first = arrays[self.layout.outputs[0].position] if self.layout.outputs else np.empty(0)
        batch_size = self.layout.batch_size or (len(first) if first.ndim else 1)
        if not (isinstance(batch_index, int | np.integer) and 0 <= batch_index < batch_size):
            raise InputError(f"batch_index must be in [0, {batch_size}), got {batch_index!r:.60}.")
        items = []
        for array, quantization in zip(arrays, self.quantizations, strict=True):
            is_quantized = quantization is not None and array.dtype.kind in "iu"
            values = quantization.dequantize(array) if quantization and is_quantized else array
            is_batched = values.shape[:1] == (batch_size,)
            items.append(values[batch_index : batch_index + 1] if is_batched else values)
        return items

    def _call_function(self, function: DecodeFunction, outputs: list[np.ndarray]) -> Prediction:
        prediction = function([output.copy() for output in outputs])  # it may work in place
        if not isinstance(prediction, Detections | Segmentation | Keypoints):
            raise InputError(
                "A function that is the task must return a workbench.Detections, Segmentation or "
                f"Keypoints, got {type(prediction).__name__}."
            )
        return copy(prediction)

    def select_head(self, layout: OutputLayout) -> Head:
        """Return the head that decodes `layout`.

        Raises:
            InputError: The task has no head, or not exactly one of its heads matches.
        """
        if not self.has_prediction:
            raise InputError(self.describe_usage())
        names = (
            [self.head_name] if self.head_name else [n for n in HEADS if HEADS[n][0] == self.task]
        )
        heads = {name: head for name in names if (head := HEADS[name][1].match(layout))}
        if len(heads) == 1:
            return next(iter(heads.values()))
        subject = f"The outputs of {self.model_name} ({layout.format_shapes()})"
        if heads:
            raise InputError(f"{subject} match several heads. Pass {_format_tasks(heads)}.")
        raise InputError(
            f"{subject} are not those of {' or '.join(names)}. Pass {_suggest_tasks(layout)}."
        )

    def describe_usage(self, requested_task: str | None = None) -> str:
        """Return the task, and the call that reads the outputs, if possible as `requested_task`."""
        if self.function:
            return (
                f"{self.model_name} has a function as its task. "
                "Use get_detections(), get_segmentation() or get_keypoints()."
            )
        if self.task:
            getter = GETTERS.get(self.task, "outputs")
            return f"The task of {self.model_name} is {self.task}. Use result.{getter}."
        subject = f"{self.model_name} does not state its task."
        if requested_task and (heads := format_matching_heads(self.layout, requested_task)):
            return f"{subject} Pass {heads} when you load or run it."
        return (
            f"{subject} Read result.outputs, or pass {_suggest_tasks(self.layout)}, and use "
            "get_detections(), get_segmentation() or get_keypoints()."
        )


def _decode_sweep(
    decode: Callable[[float], Any], merges_cells: bool, thresholds: Sequence[float]
) -> list[Detections]:
    """Suppression never lets a box affect one with a higher score, but merging cells does."""
    if merges_cells:
        return list(map(decode, thresholds))
    return list(map(decode(min(thresholds)).apply_threshold, thresholds))


def format_matching_heads(layout: OutputLayout, task: str | None = None) -> str:
    """Return the option that selects each head, of `task` or any, that matches `layout`, or ""."""
    return _format_tasks(
        head_task if name in _GENERIC_HEADS else name
        for name, (head_task, head_type) in HEADS.items()
        if task in (None, head_task) and head_type.match(layout)
    )


def _suggest_tasks(layout: OutputLayout) -> str:
    heads = format_matching_heads(layout)
    return (
        f"{heads and heads + ', or '}a function that decodes the outputs as {format_option('task')}"
    )


def _format_tasks(names: Iterable[str]) -> str:
    return " or ".join(format_option("task", name) for name in names)
