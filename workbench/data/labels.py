"""Class labels: read from the user's source, or embedded in a model."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from workbench.data.exporter_metadata import parse_settings
from workbench.data.label_files import (
    LEADING_INDEX,
    LITERAL_ERRORS,
    OneBasedLabel,
    convert_labels,
    is_one_based,
    parse_labels,
)
from workbench.errors import InputError, UnsupportedError, prefix_errors
from workbench.formats.tflite.mltk_parameters import read_mltk_parameters
from workbench.graph import Graph, Network, Shape
from workbench.lowering.registry import FORMATS
from workbench.utils import filesystem
from workbench.utils.formatting import format_count
from workbench.utils.messages import format_option

LabelSource = filesystem.PathLike | Iterable[str] | Mapping[Any, Any]

BACKGROUND = re.compile(r"(?i)_*(background|dummy)_*|\?+|")
_UNLABELLED = re.compile(r"(?i)unlabell?ed|n/a")  # names of id 0 in label files for COCO
_PLACEHOLDER = re.compile(r"(?i)n/a|\?+|-?")
_LABELS_METADATA_KEY = "workbench.labels"  # in metadata_props; the value is JSON


def read_labels(source: LabelSource) -> list[str]:
    """Return the labels of `source`, in class order.

    Args:
        source: A list, a dict between names and indices, or the path of a UTF-8 file with one
            label per line, numbered or not.

    Raises:
        InputError: `source` is unreadable or empty, or its class order is ambiguous.
        LimitError: The file exceeds `limits.attachment_bytes`.
    """
    if not isinstance(source, str | os.PathLike):
        return convert_labels(source)
    data = filesystem.read_bytes(source, limit="attachment_bytes")
    with prefix_errors(f"Cannot read labels from {source}"):
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise InputError(f"line {line} is not UTF-8 text. Save the file as UTF-8.") from error
        if "\0" in text:
            raise InputError("the file is not UTF-8 text. Save it as UTF-8.")
        if not text.strip():
            raise InputError("the file is empty. Write one label on each line.")
        return parse_labels(text)


def get_embedded_labels(
    network: Network, output_index: int = 0, graph: Graph | None = None
) -> list[str] | None:
    """Return the labels that the model file holds for one output, or None. Never raises.

    `graph` defaults to the main graph. Labels that the file ties to no output belong to the main
    graph's first output, and to any output that has an axis of their length.
    """
    graph = graph or network.main
    if output_index >= len(graph.outputs):
        return None
    shape = graph.outputs[output_index].shape
    if network.attachments:
        from workbench.formats.tflite.metadata import find_label_files

        label_files = find_label_files(network)
        if label_files:
            file = label_files.get((network.graphs.index(graph), output_index))
            content = file and network.attachments.get(file.name)
            if not (file and content):
                return None
            lines = _parse_exporter_names(content) or _split_lines(content, shape, file.is_verbatim)
            return list(map(OneBasedLabel, lines)) if file.is_one_based else lines
    labels = _find_model_labels(network)
    is_first_output = graph is network.main and output_index == 0
    return labels if labels and (is_first_output or len(labels) in shape) else None


def embed_labels(network: Network, labels: Sequence[str]) -> Network:
    """Return a copy of `network` for which `get_embedded_labels` gives `labels`, also once saved.

    This covers a file of the network's own format. For a .tflite or .tosa network that is saved
    as .onnx, pass the exported bytes to `append_onnx_labels` instead.

    Raises:
        UnsupportedError: The format has no field for labels, as with TOSA.
    """
    labels, embedded = list(labels), get_embedded_labels(network) or []
    if labels == embedded and is_one_based(labels) == is_one_based(embedded):
        return network.copy()
    label_storage = FORMATS[network.format].label_storage
    if label_storage == "attachments":
        from workbench.formats.tflite.metadata import attach_metadata

        return attach_metadata(network, labels, is_one_based=is_one_based(labels))
    if label_storage is None:
        raise UnsupportedError(
            f"A .{network.format} file cannot hold labels. "
            f"Save {network.name} as .onnx, or load it without {format_option('labels')}."
        )
    result = network.copy()
    result.metadata[_LABELS_METADATA_KEY] = _encode_labels(labels).encode()
    return result


def remove_labels(network: Network) -> None:
    """Remove, in place, everything that `get_embedded_labels` could find."""
    network.attachments.clear()
    for key in (_LABELS_METADATA_KEY, "names"):
        network.metadata.pop(key, None)


def append_onnx_labels(data: bytes, labels: Sequence[str]) -> bytes:
    """Add `labels` to a serialized ONNX model that was exported from another format."""
    from onnx import ModelProto

    addition = ModelProto()
    addition.metadata_props.add(key=_LABELS_METADATA_KEY, value=_encode_labels(labels))
    return data + bytes(addition.SerializeToString())  # protobuf merges concatenated messages


def _encode_labels(labels: Sequence[str]) -> str:
    """Return a JSON list or, for labels that count from 1, an object with the indices as keys."""
    return json.dumps(dict(enumerate(labels, 1)) if is_one_based(labels) else list(labels))


def _split_lines(content: bytes, shape: Shape, is_verbatim: bool) -> list[str]:
    """Split a label file of TFLite metadata: line `i` names class `i`, even if it is blank."""
    text = content.decode("utf-8-sig", "replace").replace("\r\n", "\n")
    lines = text.removesuffix("\n").split("\n")
    if is_verbatim:
        return lines
    if len(lines) not in shape:
        lines = text.rstrip().split("\n")
    lines = [line.strip() for line in lines]
    matches = [LEADING_INDEX.fullmatch(line) for line in lines]
    names = [match[2] for index, match in enumerate(matches) if match and int(match[1]) == index]
    return names if len(set(names)) == len(lines) else lines


def _find_model_labels(network: Network) -> list[str] | None:
    """Return the labels of a model whose metadata ties none to an output."""
    if FORMATS[network.format].label_storage == "metadata":
        with suppress(KeyError, InputError, *LITERAL_ERRORS):
            return convert_labels(json.loads(network.metadata[_LABELS_METADATA_KEY]))
        return _parse_exporter_names(b"{'names': %b}" % network.metadata.get("names", b""))
    for content in reversed(network.attachments.values()):
        if labels := _parse_exporter_names(content):
            return labels
    class_counts = {tensor.shape[-1] for tensor in network.main.outputs if tensor.shape}
    classes = read_mltk_parameters(network).get("classes")
    if isinstance(classes, list) and len(classes) in class_counts - {1}:
        return classes
    for name, content in network.attachments.items():
        if name.lower().endswith(".txt") and not re.search("(?i)vocab|licen|read|calib", name):
            with suppress(InputError):
                labels = parse_labels(content.decode("utf-8-sig", "replace"))
                if len(labels) in class_counts - {1}:
                    return labels
                if re.search("(?i)label|class", name):
                    lines = _split_lines(content, tuple(class_counts), is_verbatim=False)
                    return lines if len(lines) in class_counts - {1} else labels
    return None


def _parse_exporter_names(content: bytes) -> list[str] | None:
    """Return `names` from the dict that YOLOv5 and Ultralytics write with `str` or as JSON."""
    with suppress(KeyError, InputError, *LITERAL_ERRORS):
        return convert_labels(parse_settings(content)["names"])
    return None


def align_labels(labels: Sequence[str], class_count: int) -> list[str]:
    """Return one label for each of `class_count` scores, adding or dropping a background class."""
    if len(labels) == class_count:
        return list(labels)
    if (len(labels), class_count) == (1000, 1001) and not BACKGROUND.fullmatch(labels[0]):
        return ["background", *labels]
    if (len(labels), class_count) == (1001, 1000):
        if BACKGROUND.fullmatch(labels[0]) or "tench" in labels[1].lower():  # ImageNet's first
            return list(labels[1:])
        if BACKGROUND.fullmatch(labels[-1]):
            return list(labels[:-1])
    raise InputError(
        f"There are {len(labels):,} labels for {class_count:,} scores. "
        f"Give {format_option('labels')} one label for each class, with no heading."
    )


def align_object_labels(
    labels: Sequence[str], class_count: int | None, is_exact: bool
) -> list[str]:
    """Return the labels of a detector's or a segmenter's `class_count` classes.

    A label file may start with the background, and may have placeholders for unused ids, as COCO's
    90 ids have for its 80 classes. Unless `is_exact`, lines after the last class are ignored.
    """
    if class_count is None:
        return list(labels)
    has_background = bool(BACKGROUND.fullmatch(labels[0]) or _UNLABELLED.fullmatch(labels[0]))
    candidates = [labels]
    if is_exact:
        without_background = labels[1:] if has_background else labels
        named = [label for label in without_background if not _PLACEHOLDER.fullmatch(label)]
        candidates += [without_background, named]
    else:
        candidates.append(labels[:class_count] if has_background else ["background", *labels])
    if aligned := next((c for c in candidates if len(c) == class_count), None):
        return list(aligned)
    raise InputError(
        f"Got {format_count(len(labels), 'label')}, and the class count is {class_count:,}. "
        f"Give {format_option('labels')} one label for each class, with no heading."
    )
