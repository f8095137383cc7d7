"""Determine a model's task: from the caller, else from evidence in the file."""

from collections.abc import Sequence
from dataclasses import replace

from workbench.analysis.tasks.coordinate_heads import MoveNetHead
from workbench.analysis.tasks.decoder import HEADS, TASKS, Decoder, TaskOption
from workbench.analysis.tasks.map_heads import find_only_map
from workbench.analysis.tasks.output_layout import OutputLayout, read_output_layout
from workbench.analysis.tasks.yolo_heads import YoloV5Head, YoloV8Head, YoloXHead
from workbench.data.labels import align_labels, get_embedded_labels
from workbench.errors import InputError
from workbench.graph import Graph, Network
from workbench.utils.messages import format_option_name

_ALIASES = {"yolo11": "yolov8", "yolov11": "yolov8"}
# An instance segmenter's boxes are decoded, and its masks are not.
_ULTRALYTICS_TASKS = {
    "classify": "classification",
    "detect": "yolov8",
    "segment": "yolov8",
    "pose": "yolo-pose",
    "semantic": "mask",
}


def resolve_decoder(
    network: Network,
    task: TaskOption | None = None,
    labels: Sequence[str] | None = None,
    graph: Graph | None = None,
) -> Decoder:
    """Return the decoder for the outputs of `graph`, by default the main graph.

    Args:
        network: The network of `graph`.
        task: A name in `TASKS` or `HEADS`, or a function. With None, the task is inferred.
        labels: The caller's labels. The default is those in the file.
        graph: The entry graph.

    Raises:
        InputError: `task` is unknown. `Decoder.validate` checks it against the outputs.
    """
    graph = graph or network.main
    layout = read_output_layout(network, graph)
    quantizations = tuple(t.quantization if t.dtype.kind in "iu" else None for t in graph.outputs)
    labels = labels or _get_keypoint_names(layout) or get_embedded_labels(network, 0, graph)
    decoder = Decoder(network.name, layout, quantizations, labels)
    if callable(task):
        return replace(decoder, function=task)
    name = _infer_task(network, graph, layout, labels) if task is None else _parse_task(task)
    if task is not None and name in ("detection", "pose"):
        # The file may state the head, which the shapes alone would leave open.
        inferred = _infer_task(network, graph, layout, labels)
        name = inferred if inferred in HEADS and HEADS[inferred][0] == name else name
    if name in HEADS:
        return replace(decoder, task=HEADS[name][0], head_name=name)
    return replace(decoder, task=name)


def _get_keypoint_names(layout: OutputLayout) -> list[str] | None:
    """Return the keypoint names of the first class of an Ultralytics export."""
    by_class = layout.exporter.get("kpt_names")
    names = next(iter(by_class.values()), None) if isinstance(by_class, dict) else None
    return list(map(str, names)) if isinstance(names, list) else None


def _parse_task(task: object) -> str:
    name = _ALIASES.get(task.lower(), task.lower()) if isinstance(task, str) else ""
    if name not in (*TASKS, *HEADS):
        raise InputError(
            f"{format_option_name('task')} must be one of {', '.join(TASKS)}; "
            f"a head, one of {', '.join(HEADS)}; "
            f"or a function that decodes the outputs. Got {task!r:.60}."
        )
    return name


def _infer_task(
    network: Network, graph: Graph, layout: OutputLayout, labels: Sequence[str] | None
) -> str | None:
    """Return the name of a task or of a head for which the file has evidence, else None."""
    if layout.post_process_positions:
        return "postprocess"
    if "task" in layout.exporter:
        name = _ULTRALYTICS_TASKS.get(str(layout.exporter["task"]))
        # RT-DETR has the same metadata, and another head.
        is_other_head = name == "yolov8" and not (layout.is_dynamic or YoloV8Head.match(layout))
        return "detection" if is_other_head else name
    has_matrix = any(len(spec.shape) == 3 for spec in layout.outputs)
    if layout.exporter and has_matrix and (layout.is_dynamic or YoloV5Head.match(layout)):
        return "yolov5"
    if "TFLITE_METADATA" in network.metadata and graph is network.main:
        from workbench.formats.tflite.metadata import read_task

        if task := read_task(network):
            return task
    return _infer_from_outputs(layout, labels)


def _infer_from_outputs(layout: OutputLayout, labels: Sequence[str] | None) -> str | None:
    specs = layout.outputs
    if specs and all(
        (spec.vector_length or 0) > 1 and spec.activation == "softmax" for spec in specs
    ):
        return "classification"
    if len(specs) == 1 and labels and _names_classes(labels, specs[0].vector_length):
        return "classification"
    if layout.input_size is None:
        return None
    if len(specs) == 1 and (found := find_only_map(layout)):
        spec, shape = found
        # A softmax over a coarse grid may as well be FOMO's, which detects objects.
        is_per_pixel = (shape.width, shape.height) == layout.input_size and shape.channels > 1
        if spec.activation == "argmax" or (spec.activation == "softmax" and is_per_pixel):
            return "mask"
    if MoveNetHead.match(layout):
        return "movenet"
    if (yolox := YoloXHead.match(layout)) and yolox.maps and yolox.class_count != 4:
        return "yolox"
    return None


def _names_classes(labels: Sequence[str], class_count: int | None) -> bool:
    try:
        return class_count is not None and bool(align_labels(labels, class_count))
    except InputError:
        return False
