"""How a task is determined and given, and what `top_k` and a diff make of it."""

import json

import numpy as np
import pytest
from PIL import Image

import workbench as wb
from tests.support import planted_heads as t
from tests.support.planted_heads import load_constant_model
from tests.support.shared import get_shared_path
from workbench.analysis.tasks.decoder import HEADS, TASKS
from workbench.cli import main, options
from workbench.data.labels import align_object_labels
from workbench.formats.flatbuffer import encode
from workbench.formats.tflite import metadata

IMAGE = t.draw_boxes((64, 64), red=(0.25, 0.25, 0.5, 0.5))
# What each public model is, by the start of its name. The rest are none of the four tasks.
PUBLIC_TASKS = {
    "classification": "himax_1 himax_kwt kws micro_speech mltk mobilenet mww oww person_detect "
    "pretrained silero tf2 tinyengine trained_lstm vww keyword",
    "detection": "emza himax_0 lfd mediapipe_face openmv_blazeface openmv_yolox traffic ulfd",
    "segmentation": "deeplab",
    "pose": "openmv_movenet mediapipe_iris",
}
# Those whose file has no evidence: logits, one sigmoid, an Ethos-U op, anchors or heat maps.
UNSTATED = (
    "himax mww oww person_detect_vela silero tinyengine_vww emza lfd mediapipe openmv_blazeface "
    "ulfd openmv_movenet"
)


def run(model, image=IMAGE, **keywords):
    return model.run(image, backend="reference", **keywords)


@pytest.mark.whole
def test_task_of_each_public_model_is_right_or_unstated():
    paths = [*get_shared_path("models").glob("*.tflite"), *get_shared_path("field").iterdir()]
    for path in (path for path in paths if path.suffix != ".csv"):
        tasks = [k for k, names in PUBLIC_TASKS.items() if path.name.startswith((*names.split(),))]
        is_stated = tasks and not path.name.startswith((*UNSTATED.split(),))
        assert wb.load(path).task == (tasks[0] if is_stated else None), path.name


def build_dense_model(*sizes, activation=None, batch_size=1):
    b = wb.Builder()
    x = b.input((batch_size, sizes[0]))
    for size in sizes[1:]:
        x = b.fully_connected(x, np.eye(size, x.shape[1], dtype=np.float32))
    return b.build(getattr(b, activation)(x) if activation else x)


def test_softmax_or_labels_make_a_classifier_and_logits_alone_do_not():
    assert build_dense_model(4, 3, activation="softmax").task == "classification"
    assert build_dense_model(4, 3).task is None
    assert build_dense_model(4, 3).reconfigure(labels=t.NAMES).task == "classification"
    assert build_dense_model(4, 2).reconfigure(labels=t.NAMES).task is None
    assert t.make_color_model("mask").task == "segmentation"
    assert t.make_color_model("heatmap").task is None


@pytest.mark.parametrize(("content_type", "task"), [(3, "detection"), (2, "segmentation")])
def test_tflite_metadata_states_the_task(content_type, task):
    model = load_constant_model([np.zeros((1, 8, 12, 3))], format="tflite")
    network = metadata.attach_metadata(model.network, t.NAMES)
    assert wb.Model(network).task is None
    record = metadata._decode_metadata(network)[0]
    record["graphs"][0]["outputs"][0]["content"] = {
        "properties_type": content_type,
        "properties": {},
    }
    network.metadata[metadata.METADATA_KEY] = encode(metadata._MODEL_METADATA, record, b"M001")
    assert wb.Model(network).task == task


@pytest.mark.parametrize("settings", [{"task": "obb"}, {"task": ["detect"]}])
def test_exporter_task_without_a_decoder_is_unknown(settings):
    outputs = [t.make_yolov8_output(extras=[0])]
    assert load_constant_model(outputs, t.make_ultralytics_metadata() | settings).task is None


@pytest.mark.parametrize("shape", [(1, 5), (1, 5, 1, 1), (2, 5), (1, 1, 1, 5)])
def test_top_k_ranks_logits(shape):
    logits = np.broadcast_to(np.float32([0, -1, 7, 2, 1]), (shape[0], 5)).reshape(shape)
    top = run(load_constant_model([logits]), None).top_k(2)
    assert top.ids.tolist() == [[2, 3]] * shape[0]


@pytest.mark.parametrize(
    ("make_model", "message"),
    [
        (lambda: t.make_color_model("mask"), r"is segmentation\. Use result\.get_segmentation\(\)"),
        (lambda: t.make_color_model("fomo", task="fomo"), r"Use result\.get_detections\(\)"),
        (lambda: t.make_color_model("heatmap", task="pose"), r"Use result\.get_keypoints\(\)"),
        (lambda: load_constant_model([t.make_yolov8_output()]), r'task="yolov8".*get_detections'),
        (lambda: load_constant_model([np.zeros((1, 9, 1)), np.zeros((1, 9, 4))]), "each anchor"),
        (lambda: build_dense_model(8, 2, 8), "autoencoder.*result.outputs"),
        (lambda: build_dense_model(8, 1), "a single value"),
        (lambda: build_dense_model(8, 3).reconfigure(task="regression"), "Use result.outputs"),
    ],
)
def test_top_k_names_the_right_call(make_model, message):
    with pytest.raises(wb.InputError, match=message):
        run(make_model(), None).top_k()


def test_task_classification_ranks_anything():
    result = run(
        build_dense_model(8, 2, 8), np.float32([[1, 2, 0, 0, 0, 0, 0, 0]]), task="classification"
    )
    assert result.top_k(1).ids.tolist() == [[1]]


def test_getter_of_another_task_names_the_right_call():
    with pytest.raises(wb.InputError, match=r"Use result\.get_segmentation"):
        run(t.make_color_model("mask")).get_detections()
    with pytest.raises(wb.InputError, match=r"Use result\.top_k"):
        run(build_dense_model(4, 3, activation="softmax"), None).get_keypoints()
    with pytest.raises(wb.InputError, match=r'does not state its task.*task="fomo"'):
        run(t.make_color_model("fomo")).get_detections()


def test_heat_maps_without_a_task_name_the_option():
    result = run(t.make_color_model("heatmap"))
    assert 'pass task="segmentation" or task="pose".' in result.summary()
    with pytest.raises(wb.InputError, match='Pass task="pose" when'):
        result.get_keypoints()
    assert "does not state" not in run(t.make_color_model("heatmap", task="pose")).summary()


def test_command_names_the_task_flag(tmp_path, capsys):
    t.make_color_model("heatmap").save(tmp_path / "pose.tflite")
    IMAGE.save(tmp_path / "a.png")
    paths = [str(tmp_path / name) for name in ("pose.tflite", "a.png")]
    assert main(["run", *paths, "--backend", "reference"]) == 0
    assert "or --task pose." in capsys.readouterr().out


def test_top_k_does_not_rank_landmarks_by_default():
    model = load_constant_model([np.float32([[1, 9, 3]]), np.float32([[7, 5]])])
    with pytest.raises(wb.InputError, match=r'may be coordinates.*task="classification"'):
        run(model, None).top_k()
    assert run(model, None).top_k(1, output=1).ids.tolist() == [[0]]
    assert run(model, None, task="classification").top_k(1).ids.tolist() == [[1]]


@pytest.mark.parametrize("shape", [(1, 8, 12, 3), (1, 64, 96, 3), (1, 8, 12, 1)])
def test_pixels_with_nan_scores_have_no_class(shape):
    scores = np.ones(shape, np.float32)
    scores[:, : shape[1] // 2, :, -1] = np.nan
    model = load_constant_model([scores], format="tflite")
    mask = run(model, None, task="segmentation").get_segmentation().mask
    assert (mask[0] == -1).all() and (mask[-1] >= 0).all()


@pytest.mark.parametrize("first_label", ["unlabeled", "N/A", "???", "__background__"])
def test_detector_labels_may_start_with_an_unused_id(first_label):
    labels = [first_label, "cat", "n/a", "dog"]
    assert align_object_labels(labels, 2, is_exact=True) == ["cat", "dog"]
    assert align_object_labels(labels, 3, is_exact=True) == labels[1:]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("boxes", "task must be one of classification, .*yolox"),
        (3, "Got 3"),
        ("yolox", r'\(1×8×8×4\) are not those of yolox\. Pass task="fomo"'),
    ],
)
def test_wrong_task_is_refused_when_given(task, message):
    model = t.make_color_model("fomo")
    with pytest.raises(wb.InputError, match=message):
        model.reconfigure(task=task)
    with pytest.raises(wb.InputError, match=message):
        model.compile("reference").run(task=task)
    assert model.task is None


def test_task_outlasts_transforms_and_packages(tmp_path):
    model = t.make_color_model("fomo", task="fomo")
    assert model.reconfigure(labels=t.NAMES).task == model.quantize([IMAGE]).task == "detection"
    program = wb.load_program(model.compile("reference").save(tmp_path / "fomo.wbp"))
    assert program.run(IMAGE).get_detections().table["label"].tolist() == ["red"]


def test_function_decodes_dequantized_outputs_in_input_coordinates():
    def decode(outputs):
        outputs[0][..., 0] = 0  # in place
        return wb.Detections([[0, 0.25, 0.5, 0.5], [0, 0, 1, 1]], [outputs[0].max(), 0.1], [1, 0])

    model = t.make_color_model("fomo").quantize([IMAGE]).reconfigure(task=decode)
    result = run(model, t.draw_boxes((128, 64), red=(0, 0, 0.5, 1)), resize="letterbox")
    assert result.get_detections().table.values.tolist() == [["red", 255 / 256, 0, 0, 0.5, 0.5]]
    with pytest.raises(wb.InputError, match=r"returned Detections\. Use result\.get_detections"):
        result.get_keypoints()
    with pytest.raises(wb.InputError, match=r"must return a workbench\.Detections.*got list"):
        run(model, task=list).get_detections()


@pytest.mark.parametrize(
    ("make_prediction", "message"),
    [
        (lambda: wb.Detections([[0, 0, 1]], [1]), r"boxes must be numbers of shape \(1, 4\)"),
        (lambda: wb.Detections([[0, 0, 1, 1]], [1], ["cat"]), "class_ids must be numbers"),
        (lambda: wb.Segmentation(np.zeros((2, 2))), "mask must be .* integers, got float64"),
        (lambda: wb.Keypoints([[0, 0]], skeleton=[(0, 1)]), r"indices must be in \[0, 1\)"),
    ],
)
def test_prediction_checks_its_arguments(make_prediction, message):
    with pytest.raises(wb.InputError, match=message):
        make_prediction()


def test_result_does_not_keep_a_large_photograph():
    image = Image.new("RGB", (2600, 20))
    assert run(t.make_color_model("mask"), image).inputs.originals[0].width == 650
    assert run(t.make_color_model("heatmap"), image).inputs.originals == []


@pytest.mark.parametrize(
    ("head", "finding"),
    [
        ("fomo", "0 in common, 1 only from reference, 1 only from the dump."),
        ("mask", "The masks of reference and the dump differ in 256 pixels (6.25%)."),
        ("heatmap", "0 keypoints with a score of 0.3 or more on both sides; 2 on one side only."),
    ],
)
def test_diff_compares_the_predictions_of_both_sides(head, finding):
    model = t.make_color_model(head, task=head)
    diff = model.diff(IMAGE, "reference", against=run(model, channel_order="bgr"))
    assert list(diff.predictions) == ["reference", "the dump"]
    assert finding in diff.summary()


@pytest.mark.parametrize("float_io", [False, True])
def test_diff_decodes_a_reference_model(float_io):
    model = t.make_color_model("fomo", task="fomo")
    diff = model.quantize([IMAGE], float_io=float_io).diff(IMAGE, "reference", against=model)
    assert "1 in common (lowest IoU 1.00, scores within 0.00)." in diff.summary()


def test_diff_shows_no_prediction_for_a_dump_without_the_outputs():
    model = t.make_color_model("mask")
    tensor = model.network.main.ops[0].outputs[0]
    dump = {tensor.name: run(model, capture=True).tensors[tensor]}
    assert model.diff(IMAGE, "reference", against=dump).predictions == {}


def test_run_command_prints_the_prediction(tmp_path, capsys):
    IMAGE.save(image_path := tmp_path / "image.png")
    path = t.make_color_model("fomo").save(tmp_path / "fomo.tflite")
    arguments = ["run", str(path), str(image_path), "-b", "reference", "--threshold", "0.9"]
    assert main([*arguments, "--task", "fomo", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["detections"]["table"]
    assert (row["label"], row["x_min"], row["y_max"]) == ("red", 0.25, 0.5)
    assert main(arguments) == 2
    assert "--task fomo" in capsys.readouterr().err
    assert list(options.TASK.suggestions) == [*TASKS, *HEADS]
