import io
import json
import zipfile

import onnx
import pytest

import workbench as wb
from workbench.data.labels import append_onnx_labels, embed_labels, get_embedded_labels
from workbench.errors import UnsupportedError
from workbench.formats.flatbuffer import encode
from workbench.formats.tflite import metadata
from workbench.graph import Network

AXIS_LABELS, VALUE_LABELS, VOCABULARY = 2, 3, 5  # AssociatedFileType in metadata_schema.fbs
NAMES = {0: "cat", 1: "dog's café"}


def make_tflite(attachments, *output_files, metadata_bytes=None):
    """Return a model with outputs of 2 and 3 scores. `output_files` hold (name, type) pairs."""
    builder = wb.Builder()
    outputs = [builder.relu(builder.input((1, size))) for size in (2, 3)]
    network = builder.build(*outputs).network.copy()
    if output_files:
        entries = [{"files": [{"name": n, "type": t} for n, t in files]} for files in output_files]
        metadata_bytes = encode(
            metadata._MODEL_METADATA, {"graphs": [{"outputs": entries}]}, b"M001"
        )
    if metadata_bytes:
        network.metadata[metadata.METADATA_KEY] = metadata_bytes
    file = io.BytesIO(wb.Model(network).to_bytes())
    if attachments:
        with zipfile.ZipFile(file, "a") as archive:
            for name, content in attachments.items():
                archive.writestr(name, content)
    return file.getvalue()


def make_onnx(**properties):
    model = onnx.load_from_string(wb.load(make_tflite({})).to_bytes("onnx"))
    onnx.helper.set_model_props(model, properties)
    return model.SerializeToString()


def get_all_labels(data):
    network = wb.load(data).network
    return [get_embedded_labels(network, index) for index in range(2)]


def save_with_labels(data, labels):
    return wb.Model(embed_labels(wb.load(data).network, labels)).to_bytes()


def test_each_output_gets_its_first_label_file():
    data = make_tflite(
        {"labels_fr.txt": "non\noui\n", "sizes": "S\r\n\r\nL\r\n", "en.txt": "no\nyes\n\n"},
        [("labels_fr.txt", VOCABULARY), ("en.txt", AXIS_LABELS), ("labels_fr.txt", AXIS_LABELS)],
        [("sizes", AXIS_LABELS)],
    )
    assert get_all_labels(data) == [["no", "yes"], ["S", "", "L"]]


def test_axis_labels_do_not_apply_to_another_output():
    data = make_tflite({"labels.txt": "0 a\n1 b\n2 c"}, [], [("labels.txt", AXIS_LABELS)])
    assert get_all_labels(data) == [None, ["a", "b", "c"]]


def test_value_labels_are_the_labels_of_a_detector():
    data = make_tflite({"map.txt": "a\n\nc\nd\n"}, [], [("map.txt", VALUE_LABELS)])
    assert wb.load(data).labels == ["a", "", "c", "d"]
    assert get_all_labels(save_with_labels(data, ["x"])) == [["x"], ["x"]]


@pytest.mark.parametrize(
    ("attachments", "expected"),
    [
        ({"vocab.txt": "the\nof"}, None),
        ({"notes.txt": "trained on Monday"}, None),
        ({"labels.txt": "0 a\n1 b\n1 c"}, None),
        ({"meta.txt": "{'names': 7}"}, None),
        ({"meta.txt": "{" * 100_000}, None),
        ({"vocab.txt": "the\nof", "labelmap.txt": "no\r\nyes\r\n"}, ["no", "yes"]),
        ({"birds.txt": "tit\nwren"}, ["tit", "wren"]),
    ],
)
def test_labels_are_detected_in_attachments_without_metadata(attachments, expected):
    assert wb.load(make_tflite(attachments)).labels == expected


@pytest.mark.parametrize(
    "make_file",
    [
        lambda: make_tflite({"meta.txt": str({"stride": 32, "names": NAMES})}, [], []),
        lambda: make_tflite({"meta.txt": f"{{'data': PosixPath('a'), 'names': {NAMES}}}"}),
        lambda: make_tflite({"t.txt": str({"names": NAMES})}, [("t.txt", AXIS_LABELS)]),
        lambda: make_tflite({"metadata.json": json.dumps({"nms": False, "names": NAMES})}),
        lambda: make_onnx(stride="32", names=str(NAMES)),
        lambda: make_onnx(names=str(list(NAMES.values()))),
    ],
)
def test_yolo_exports_give_their_names(make_file):
    assert wb.load(make_file()).labels == list(NAMES.values())


def test_damaged_metadata_does_not_stop_a_load():
    model = wb.load(make_tflite({"labels.txt": "a\nb"}, metadata_bytes=b"\xff" * 9))
    assert model.labels == ["a", "b"]
    assert wb.load(model.to_bytes()).network.metadata[metadata.METADATA_KEY] == b"\xff" * 9
    assert wb.load(make_onnx(names="{0: ", **{"workbench.labels": "7"})).labels is None


@pytest.mark.filterwarnings("ignore:The zip archive")
@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda data: data.replace(b"payload", b"PAYLOAD"), ["a", "b"]),  # CRC mismatch
        (lambda data: data.replace(b"PK\x01\x02", b"XXXX"), None),  # central directory
        (lambda data: data[:-10], None),
        (lambda data: data[:-200], None),
    ],
)
def test_damaged_archive_loads_and_is_saved(damage, expected):
    data = damage(make_tflite({"blob": "payload" * 50, "labels.txt": "a\nb"}))
    archive = data[data.index(b"PK\x03\x04") :]
    model = wb.load(data)
    assert model.labels == expected
    assert wb.Model(model.network).to_bytes().endswith(archive)
    relabelled = wb.load(save_with_labels(data, ["x", "y"]))
    assert relabelled.labels == ["x", "y"]
    assert archive in wb.Model(relabelled.network).to_bytes()


def test_oversized_attachment_is_saved_without_unpacking(monkeypatch):
    monkeypatch.setattr(wb.limits, "attachment_bytes", 100)
    with pytest.warns(UserWarning, match="attachment_bytes=100"):
        model = wb.load(make_tflite({"blob": "x" * 101, "labels.txt": "a\nb"}))
    assert model.labels == ["a", "b"] and "blob" not in model.network.attachments
    assert zipfile.ZipFile(io.BytesIO(model.to_bytes())).read("blob") == b"x" * 101


@pytest.mark.parametrize("labels", [["0 fingers", "1 finger"], [" é, b", ""], ["[1]", '"q"']])
def test_embed_labels_round_trips(labels):
    tflite = make_tflite({})
    for data in (tflite, make_onnx(names=str(NAMES))):
        assert wb.load(save_with_labels(data, labels)).labels == labels
    exported = append_onnx_labels(wb.load(tflite).to_bytes("onnx"), labels)
    onnx.checker.check_model(exported)
    assert wb.load(exported).labels == labels


@pytest.mark.parametrize("content", ["a\nb\nc", str({"stride": 32, "names": list("abc")})])
def test_embed_labels_keeps_other_outputs_and_attachments(content):
    files = [("labels.txt", AXIS_LABELS)]
    data = save_with_labels(make_tflite({"labels.txt": content}, files, files), ["x", "y"])
    assert get_all_labels(data) == [["x", "y"], ["a", "b", "c"]]
    archive = zipfile.ZipFile(io.BytesIO(save_with_labels(data, ["p", "q"])))
    assert [archive.read(name).decode() for name in archive.namelist()] == [content, "p\nq\n"]


def test_embed_labels_rejects_tosa():
    network = Network("tosa", wb.load(make_tflite({})).network.graphs)
    with pytest.raises(UnsupportedError, match="cannot hold labels"):
        embed_labels(network, ["a", "b"])


def test_blank_line_is_a_class_in_an_attachment_without_metadata():
    b = wb.Builder()
    network = b.network(b.relu(b.input((1, 3))))
    network.attachments["labels.txt"] = b"cat\n\ndog\n"
    assert get_embedded_labels(network) == ["cat", "", "dog"]
