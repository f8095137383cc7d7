"""TFLITE_METADATA: a nested flatbuffer with a model's input normalization and output labels."""

from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from flatbuffers import number_types

from workbench.errors import InputError, ModelFileError, UnsupportedError, prefix_errors
from workbench.formats.flatbuffer import Decoder, Field, Record, Table, encode
from workbench.graph import Network

METADATA_KEY = "TFLITE_METADATA"
_IDENTIFIER = b"M001"
_LABELS_DESCRIPTION = "Class names, one on each line, without indices."
_ONE_BASED_DESCRIPTION = f"{_LABELS_DESCRIPTION} The data set's ids count from 1."
# Members of the schema's unions and enumerations.
_NORMALIZATION = 1
_IMAGE, _BOUNDING_BOX = 2, 3
_COLOR_SPACES = {3: 1, 1: 2}  # by channel count: RGB, GRAYSCALE
_AXIS_LABELS, _VALUE_LABELS = 2, 3


class LabelFile(NamedTuple):
    """The attachment that holds an output's labels."""

    name: str
    # True if `attach_metadata` wrote it, so that a number that starts a line is part of the name.
    is_verbatim: bool
    is_one_based: bool


def define_table(name: str, /, **members: Any) -> Table:
    """Define a table from `members`, in slot order.

    Each is str, a number type or a Table; a list of one of those, for a vector; or a tuple of
    Tables, for a union.
    """
    fields: list[Field] = []
    for member, kind in members.items():
        slot = len(fields)
        if isinstance(kind, tuple):
            fields.append(Field(f"{member}_type", slot, "scalar", number_types.Uint8Flags, 0))
            fields.append(Field(member, slot + 1, "union", member=dict(enumerate(kind, 1)).get))
            continue
        is_list = isinstance(kind, list)
        item = kind[0] if is_list else kind
        if item is str:
            fields.append(Field(member, slot, "strings" if is_list else "string"))
        elif isinstance(item, Table):
            fields.append(Field(member, slot, "tables" if is_list else "table", table=item))
        else:
            fields.append(
                Field(member, slot, "vector", item)
                if is_list
                else Field(member, slot, "scalar", item, 0)
            )
    return Table(name, fields)


def _define_schema() -> Table:
    """Define version 1.5 of the metadata schema, whose classes no small package provides."""
    int8, float32 = number_types.Int8Flags, number_types.Float32Flags
    int32, uint32 = number_types.Int32Flags, number_types.Uint32Flags
    files = [
        define_table(
            "AssociatedFile", name=str, description=str, type=int8, locale=str, version=str
        )
    ]
    properties = (
        define_table("FeatureProperties"),
        define_table(
            "ImageProperties",
            color_space=int8,
            size=define_table("Size", width=uint32, height=uint32),
        ),
        define_table("BoundingBoxProperties", index=[uint32], type=int8, coordinate_type=int8),
        define_table("AudioProperties", sample_rate=uint32, channels=uint32),
    )
    options = (
        define_table("NormalizationOptions", mean=[float32], std=[float32]),
        define_table("ScoreCalibrationOptions", score_transformation=int8, default_score=float32),
        define_table("ScoreThresholdingOptions", global_score_threshold=float32),
        define_table("BertTokenizerOptions", vocab_file=files),
        define_table("SentencePieceTokenizerOptions", model=files, vocab_file=files),
        define_table("RegexTokenizerOptions", delimiter=str, vocab_file=files),
    )
    process_units = [define_table("ProcessUnit", options=options)]
    groups = [define_table("TensorGroup", name=str, tensor_names=[str])]
    tensor = define_table(
        "TensorMetadata",
        name=str,
        description=str,
        dimension_names=[str],
        content=define_table(
            "Content", properties=properties, range=define_table("Range", min=int32, max=int32)
        ),
        process_units=process_units,
        stats=define_table("Stats", max=[float32], min=[float32]),
        files=files,
    )
    graph = define_table(
        "SubGraphMetadata",
        name=str,
        description=str,
        inputs=[tensor],
        outputs=[tensor],
        files=files,
        input_process_units=process_units,
        output_process_units=process_units,
        input_groups=groups,
        output_groups=groups,
        custom=[define_table("CustomMetadata", name=str, data=[number_types.Uint8Flags])],
    )
    return define_table(
        "ModelMetadata",
        name=str,
        description=str,
        version=str,
        graphs=[graph],
        author=str,
        license=str,
        files=files,
        min_parser_version=str,
    )


_MODEL_METADATA = _define_schema()


def _decode_metadata(network: Network) -> tuple[Record, set[str]]:
    """Return the metadata, with an entry per input and output, and its unknown fields."""
    model: Record = {"name": network.name, "min_parser_version": "1.0.0"}
    decoder = Decoder(network.metadata.get(METADATA_KEY, b""))
    if METADATA_KEY in network.metadata:
        with prefix_errors(f"The {METADATA_KEY} of {network.name}"):
            model = decoder.read_root(_MODEL_METADATA)
    model["graphs"] = model.get("graphs") or [{}]
    main = model["graphs"][0]
    for side, tensors in (("inputs", network.main.inputs), ("outputs", network.main.outputs)):
        entries = main.get(side) or []
        main[side] = entries + [{"name": tensor.name} for tensor in tensors[len(entries) :]]
    return model, decoder.unknown


def read_image_normalization(network: Network, input_index: int) -> tuple[Any, Any] | None:
    """Return the mean and standard deviation, in pixel values, of an input, if it has them."""
    entry = _decode_metadata(network)[0]["graphs"][0]["inputs"][input_index]
    for process_unit in entry.get("process_units") or []:
        if process_unit["options_type"] == _NORMALIZATION and process_unit["options"]:
            mean, std = process_unit["options"]["mean"], process_unit["options"]["std"]
            return None if mean is None or std is None else (mean.tolist(), std.tolist())
    return None


def read_task(network: Network) -> str | None:
    """Return "detection" if an output holds boxes, or "segmentation" if one is a labelled image."""
    try:
        outputs = _decode_metadata(network)[0]["graphs"][0]["outputs"]
    except ModelFileError:
        return None
    contents = [(output.get("content") or {}).get("properties_type") for output in outputs]
    if _BOUNDING_BOX in contents:
        return "detection"
    pairs = zip(contents, _select_label_files(outputs), strict=True)
    return "segmentation" if any(content == _IMAGE and file for content, file in pairs) else None


def find_label_files(network: Network) -> dict[tuple[int, int], LabelFile]:
    """Return the label files by graph index and output index. Damaged metadata has none."""
    try:
        graphs = _decode_metadata(network)[0]["graphs"]
    except ModelFileError:
        return {}
    return {
        (graph_index, output_index): LabelFile(
            file["name"],
            is_verbatim=file["description"] in (_LABELS_DESCRIPTION, _ONE_BASED_DESCRIPTION),
            is_one_based=file["description"] == _ONE_BASED_DESCRIPTION,
        )
        for graph_index, graph in enumerate(graphs)
        for output_index, file in enumerate(_select_label_files(graph.get("outputs") or []))
        if file
    }


def _select_label_files(outputs: Sequence[Record]) -> list[Record | None]:
    """Return each output's first label file, which the schema makes the default locale.

    A detector ties its labels to the values of its class output. They name the classes of the
    whole model, so they also serve a first output that has no labels.
    """
    label_types = (_AXIS_LABELS, _VALUE_LABELS)
    selected = [
        next((f for f in output.get("files") or [] if f["type"] in label_types and f["name"]), None)
        for output in outputs
    ]
    if selected and not selected[0]:
        selected[0] = next((f for f in selected if f and f["type"] == _VALUE_LABELS), None)
    return selected


def attach_metadata(
    network: Network,
    labels: Sequence[str] | None = None,
    mean: Any = None,
    std: Any = None,
    is_one_based: bool = False,
) -> Network:
    """Return a copy of `network` with its first output's labels and first input's normalization.

    The input is `(pixel - mean) / std`, with pixels from 0 to 255. Other metadata is kept.
    `is_one_based` records that the source of `labels` numbered them from 1.
    """
    model, unknown_fields = _decode_metadata(network)
    if unknown_fields:
        raise UnsupportedError(
            f"Changing the metadata of {network.name} would lose {min(unknown_fields)}."
        )
    main, result = model["graphs"][0], network.copy()
    if mean is not None or std is not None:
        if not network.main.inputs:
            raise InputError("mean and std require a model with an input.")
        _set_image_normalization(main["inputs"][0], network.main.inputs[0].shape, mean, std)
    if labels is not None:
        if not main["outputs"] or any(len(f"{label}.".splitlines()) > 1 for label in labels):
            raise InputError("labels require a model with an output, and one line each.")
        text = "".join(f"{label}\n" for label in labels)
        file = _attach_labels(main["outputs"], result.attachments, text)
        file["description"] = _ONE_BASED_DESCRIPTION if is_one_based else _LABELS_DESCRIPTION
    result.metadata[METADATA_KEY] = encode(_MODEL_METADATA, model, _IDENTIFIER)
    return result


def remap_metadata(
    source: Network,
    subgraph: Network,
    input_origins: Sequence[int | None],
    output_origins: Sequence[int | None],
) -> None:
    """Give each input and output of `subgraph` the metadata of its origin in `source`, or none."""
    if METADATA_KEY not in source.metadata:
        return
    model, _ = _decode_metadata(source)
    main = model["graphs"][0]
    for side, origins in (("inputs", input_origins), ("outputs", output_origins)):
        entries = zip(getattr(subgraph.main, side), origins, strict=True)
        main[side] = [{"name": t.name} if i is None else main[side][i] for t, i in entries]
    if output_origins != list(range(len(source.main.outputs))):
        main["output_groups"] = None
    for entry, tensor in zip(main["outputs"], subgraph.main.outputs, strict=True):
        if tensor.name not in (output.name for output in source.main.outputs):
            entry["stats"] = entry["process_units"] = None  # they describe the final scores
    model["graphs"] = [main]
    subgraph.metadata[METADATA_KEY] = encode(_MODEL_METADATA, model, _IDENTIFIER)


def _attach_labels(outputs: list[Record], attachments: dict[str, bytes], text: str) -> Record:
    """Make `text` the default label file of the first output, and return that file's record."""
    file = _select_label_files(outputs)[0]
    referenced_names = [f["name"] for output in outputs for f in output.get("files") or []]
    # A file that another output shares, or an exporter's dict of settings, must stay as it is.
    if (
        file is None
        or referenced_names.count(file["name"]) > 1
        or attachments.get(file["name"], b"").startswith(b"{")
    ):
        names = (f"labels_{number}.txt" if number else "labels.txt" for number in count())
        name = next(n for n in names if n not in attachments and n not in referenced_names)
        file = {"name": name, "type": _AXIS_LABELS}
        outputs[0]["files"] = [file, *(outputs[0].get("files") or [])]
    attachments[file["name"]] = text.encode()
    return file


def _set_image_normalization(entry: Record, shape: tuple[int, ...], mean: Any, std: Any) -> None:
    options = {
        "mean": np.asarray(0 if mean is None else mean, np.float32),
        "std": np.asarray(1 if std is None else std, np.float32),
    }
    if not (all(np.isfinite(values).all() for values in options.values()) and options["std"].all()):
        raise InputError(
            "mean and std must be finite, and std not zero, "
            f"got mean={mean!s:.60}, std={std!s:.60}."
        )
    other_units = [
        u for u in entry.get("process_units") or [] if u["options_type"] != _NORMALIZATION
    ]
    entry["process_units"] = [{"options_type": _NORMALIZATION, "options": options}, *other_units]
    if not entry.get("content") and len(shape) == 4 and shape[3] in _COLOR_SPACES:
        properties = {"color_space": _COLOR_SPACES[shape[3]]}
        entry["content"] = {"properties_type": _IMAGE, "properties": properties}
