"""Each head's decoder, on planted objects and on public models."""

import pickle

import numpy as np
import pytest
from PIL import ExifTags, Image

import workbench as wb
from tests.support import planted_heads as t
from tests.support.planted_heads import HEIGHT, WIDTH, load_constant_model
from tests.support.shared import get_shared_model_path, get_shared_path
from workbench.analysis.tasks.heads import suppress_overlaps
from workbench.data.labels import align_object_labels

IMAGE = Image.new("RGB", (WIDTH, HEIGHT))
BOX_COLUMNS = ["x_min", "y_min", "x_max", "y_max"]


def run(model, image=IMAGE, **keywords):
    return model.run(image, backend="reference", **{"normalize": "[0,1]", **keywords})


def assert_finds_planted(result):
    table = result.get_detections().table
    assert list(table.columns) == ["label", "score", *BOX_COLUMNS]
    assert table["label"].tolist() == [t.NAMES[row[0]] for row in t.EXPECTED]
    expected = np.array(t.EXPECTED)[:, 1:] / [1, WIDTH, HEIGHT, WIDTH, HEIGHT]
    np.testing.assert_allclose(table[["score", *BOX_COLUMNS]], expected, atol=1e-5)


@pytest.mark.parametrize("format", ["onnx", "tflite"])
def test_yolov5_export_states_its_head(format):
    settings = {"stride": 32, "names": dict(enumerate(t.NAMES))}
    metadata = settings if format == "onnx" else str(settings)
    model = load_constant_model([t.make_yolov5_output(format == "tflite")], metadata, format)
    assert model.task == "detection"
    assert_finds_planted(run(model))


@pytest.mark.parametrize("format", ["onnx", "tflite"])
def test_ultralytics_export_states_its_head_and_preprocessing(format):
    output = t.make_yolov8_output(format == "tflite")
    model = load_constant_model([output], t.make_ultralytics_metadata(), format)
    assert model.task == "detection"
    assert_finds_planted(run(model, normalize=None))
    (note,) = model.prepare(Image.new("RGB", (50, 50))).notes
    assert "letterboxed" in note
    assert "scaled to [0, 1] (as the model's exporter does)" in note


def test_dynamic_export_is_decoded_at_the_size_of_the_run():
    model = load_constant_model(
        [t.make_yolov8_output()], t.make_ultralytics_metadata(), is_dynamic=True
    )
    assert_finds_planted(run(model))
    assert_finds_planted(run(model, np.zeros((1, 3, HEIGHT, WIDTH), np.float32)))


def test_mask_coefficients_are_not_class_scores():
    outputs = [t.make_yolov8_output(extras=[5.0] * 32), np.zeros((1, 32, 16, 24))]
    assert_finds_planted(run(load_constant_model(outputs, t.make_ultralytics_metadata("segment"))))


@pytest.mark.parametrize("setting", [{"end2end": True}, {"args": {"nms": True}}])
def test_end_to_end_export_has_corners_and_padding(setting):
    rows = np.zeros((1, 300, 6))
    rows[0, :3] = [[*box, score, class_id] for class_id, score, *box in t.EXPECTED[::-1]]
    result = run(load_constant_model([rows], t.make_ultralytics_metadata(**setting)))
    assert_finds_planted(result)
    assert len(result.get_detections(0)) == 3


def make_yolox_outputs(form):
    maps = t.make_yolox_maps()
    if form == "maps":
        for level in maps:
            probabilities = level[..., 4:].clip(1e-9)
            level[..., 4:] = np.log(probabilities / (1 - probabilities))
        return [
            part.transpose(0, 3, 1, 2) for m in maps[::-1] for part in np.split(m, [4, 5], 3)[::-1]
        ]
    if form == "pixels":
        for level, stride in zip(maps, t.STRIDES, strict=True):
            level[..., 0] += np.arange(level.shape[2])
            level[..., 1] += np.arange(level.shape[1])[:, None]
            level[..., :4] = np.concatenate([level[..., :2], np.exp(level[..., 2:4])], 3) * stride
    return [np.concatenate([level.reshape(1, -1, 8) for level in maps], 1)]


@pytest.mark.parametrize("task", ["detection", "head"])
@pytest.mark.parametrize(
    ("head", "outputs"),
    [
        ("yolov5", [t.make_yolov5_output()]),
        ("yolo11", [t.make_yolov8_output()]),
        *(("yolox", make_yolox_outputs(form)) for form in ("offsets", "pixels", "maps")),
    ],
)
def test_head_without_metadata_is_selected_by_name_or_by_shape(head, outputs, task):
    model = load_constant_model(outputs, labels=t.NAMES)
    assert model.task == ("detection" if len(outputs) > 1 else None)
    assert_finds_planted(run(model, task=head if task == "head" else task))


def test_thresholds_select_and_suppress():
    result = run(load_constant_model([t.make_yolov8_output()], task="yolov8"))
    assert [len(result.get_detections(x)) for x in (0.1, 0.5, 0.8, 1)] == [4, 3, 1, 0]
    assert len(result.get_detections(iou_threshold=0.99)) == 4
    assert result.get_detections(1).table.empty
    for threshold in (50, -1, "0.5", float("nan")):
        with pytest.raises(wb.InputError, match="threshold must be a number from 0 to 1"):
            result.get_detections(threshold)


def test_suppression_equals_onnxruntime():
    from tests.support.onnx_models import make_proto

    onnxruntime = pytest.importorskip("onnxruntime")
    rng = np.random.default_rng(0)
    corners = rng.random((200, 2), np.float32)
    boxes = np.hstack([corners, corners + rng.random((200, 2), np.float32) / 2])
    scores, class_ids = rng.random(200, np.float32), rng.integers(0, 3, 200)
    proto = make_proto(
        "g (float[1, 200, 4] b, float[1, 3, 200] s) => (int64[N, 3] y) "
        "{ y = NonMaxSuppression(b, s, count, iou, floor) }",
        count=[200],
        iou=np.float32([0.45]),
        floor=np.float32([0]),
    )
    feeds = {"b": boxes[None], "s": ((class_ids == np.c_[:3]) * scores)[None]}
    (selected,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feeds)
    assert sorted(suppress_overlaps(boxes, scores, class_ids, 0.45)) == sorted(selected[:, 2])


def test_rows_that_are_not_finite_are_left_out():
    output = t.make_yolov8_output()
    output[0, :, 0], output[0, :, 1] = np.nan, [np.nan, 1, 1, 1, 1, 0, 0]
    assert_finds_planted(run(load_constant_model([output], t.make_ultralytics_metadata())))


def test_batch_index_selects_the_image():
    output = np.concatenate([np.zeros((1, 7, t.CELL_COUNT)), t.make_yolov8_output()])
    model = load_constant_model([output], t.make_ultralytics_metadata())
    result = run(model, [IMAGE, Image.new("RGB", (WIDTH, WIDTH))])
    assert len(result.get_detections()) == 0
    # The square image is letterboxed to 64×64 at x = 16.
    np.testing.assert_allclose(
        result.get_detections(batch_index=1).boxes[0], np.divide([0, 8, 24, 30], 64)
    )
    with pytest.raises(wb.InputError, match=r"batch_index must be in \[0, 2\)"):
        result.get_detections(batch_index=2)


def test_post_process_outputs_are_found_in_any_order():
    b = wb.Builder()
    zero = b.mul(b.mean(b.input((1, HEIGHT, WIDTH, 3)), [0, 1, 2, 3]), 0.0)
    rows = [t.PLANTED[0], t.PLANTED[1], t.PLANTED[4]]
    anchors = np.float32([t.get_center_and_size(row[2:], True)[[1, 0, 3, 2]] for row in rows])
    scores = np.float32([[np.eye(4)[row[0] + 1] * row[1] for row in rows]])
    options = {"max_detections": 5, "num_classes": 3, "max_classes_per_detection": 1}
    options |= {"nms_score_threshold": 0.1, "nms_iou_threshold": 0.5}
    boxes, classes, scores, count = b.custom(
        "TFLite_Detection_PostProcess",
        b.add(zero, np.zeros((1, 3, 4), np.float32)),
        b.add(zero, scores),
        anchors,
        outputs=[b.tensor(shape, "float32") for shape in ((1, 5, 4), (1, 5), (1, 5), (1,))],
        options=options | {f"{name}_scale": 5.0 for name in "xyhw"},
    )
    model = b.build(scores, boxes, count, classes, labels=["???", *t.NAMES])  # as TensorFlow 2
    assert model.task == "detection"
    detections = run(model).get_detections(0)
    assert detections.table["label"].tolist() == ["dog", "fox", "cat"]
    np.testing.assert_allclose(
        detections.boxes * ([WIDTH, HEIGHT] * 2), np.array(rows)[:, 2:], atol=1e-4
    )


def test_fomo_merges_touching_cells_of_a_class():
    grid = np.zeros((1, 8, 12, 3), np.float32)
    grid[0, [1, 2, 2, 6], [1, 2, 3, 9], [1, 1, 2, 1]] = [0.6, 0.9, 0.8, 0.7]
    grid[..., 0] = 1 - grid.sum(axis=3)
    b = wb.Builder()
    zero = b.mul(b.mean(b.input((1, HEIGHT, WIDTH, 3)), [0, 1, 2, 3]), 0.0)
    model = b.build(
        b.softmax(b.add(zero, np.log(grid.clip(1e-9)))), labels=["background", "a", "b"]
    )
    assert model.task is None  # a coarse segmenter has the same output
    detections = run(model, task="detection").get_detections()
    assert detections.table["label"].tolist() == ["a", "b", "a"]
    np.testing.assert_allclose(detections.scores, [0.9, 0.8, 0.7], rtol=1e-5)
    np.testing.assert_allclose(
        detections.boxes * [12, 8, 12, 8], [[1, 1, 3, 3], [3, 2, 4, 3], [9, 6, 10, 7]]
    )
    np.testing.assert_allclose(
        detections.sweep_thresholds([0.5, 0.85])[1].boxes * [12, 8, 12, 8], [[2, 2, 3, 3]]
    )


POINTS = np.random.default_rng(0).uniform(0.1, 0.9, (17, 3))  # x, y and score


def assert_finds_points(keypoints, instance_count):
    assert len(keypoints) == instance_count
    table = keypoints.table
    assert list(table.columns) == ["instance"] * (instance_count > 1) + ["label", "score", "x", "y"]
    assert table["label"][[0, 5, 16]].tolist() == ["nose", "left shoulder", "right ankle"]
    np.testing.assert_allclose(table[["x", "y", "score"]][:17], POINTS, atol=1e-6)


def test_movenet_gives_y_before_x():
    single = load_constant_model([POINTS[None, None, :, [1, 0, 2]]], format="tflite")
    rows = np.zeros((1, 6, 56))
    rows[0, 3] = [*POINTS[:, [1, 0, 2]].ravel(), 0, 0, 1, 1, 0.8]
    rows[0, 1, -1] = 0.6
    multiple = load_constant_model([rows], format="tflite")
    assert single.task == multiple.task == "pose"
    assert_finds_points(run(single).get_keypoints(), 1)
    assert_finds_points(run(multiple).get_keypoints(), 2)


@pytest.mark.parametrize("format", ["onnx", "tflite"])
def test_yolo_pose_gives_keypoints_of_each_person(format):
    extras = (POINTS * ([WIDTH, HEIGHT, 1] if format == "onnx" else 1)).ravel()
    outputs = [t.make_yolov8_output(format == "tflite", 1, extras)]
    metadata = t.make_ultralytics_metadata("pose", ["person"], kpt_shape=[17, 3])
    model = load_constant_model(outputs, metadata, format)
    assert model.task == "pose"
    assert_finds_points(run(model).get_keypoints(), 2)
    assert_finds_points(
        run(load_constant_model(outputs, None, format, task="pose")).get_keypoints(0.8), 1
    )


def test_yolo_pose_takes_the_keypoint_shape_and_names_of_the_export():
    metadata = t.make_ultralytics_metadata(
        "pose", kpt_shape=[2, 2], kpt_names={0: ["head", "tail"]}
    )
    model = load_constant_model([t.make_yolov8_output(extras=[48, 16, 24, 32])], metadata)
    table = run(model).get_keypoints(0.8).table
    assert table.values.tolist() == [["head", 1, 0.5, 0.25], ["tail", 1, 0.25, 0.5]]


@pytest.mark.parametrize("format", ["onnx", "tflite"])
def test_mask_is_the_best_class_of_interpolated_scores(format):
    scores = np.zeros((1, 8, 12, 3))
    scores[..., 0], scores[0, :, 9:, 2] = 1, 4  # the scores cross 2 pixels before the cell's edge
    output = scores.transpose(0, 3, 1, 2) if format == "onnx" else scores
    model = load_constant_model([output], None, format, labels=["a", "b"], task="segmentation")
    segmentation = run(model).get_segmentation()
    assert segmentation.mask.tolist() == [[0] * 70 + [2] * 26] * HEIGHT
    assert segmentation.table.values.tolist() == [["background", 70 / 96], ["b", 26 / 96]]


@pytest.mark.parametrize(("low", "high"), [(0.4, 0.6), (-0.4, 0.4)])
def test_mask_of_one_channel_is_a_probability_or_a_logit(low, high):
    foreground = np.arange(WIDTH * HEIGHT).reshape(HEIGHT, WIDTH) % 5 == 0
    model = load_constant_model([np.where(foreground, high, low)[None, None]], task="segmentation")
    np.testing.assert_array_equal(run(model).get_segmentation().mask, foreground)


BOX = (0.375, 0.375, 0.5625, 0.625)


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("size", [(320, 160), (160, 320)])
@pytest.mark.parametrize("resize", ["stretch", "letterbox", "crop"])
def test_predictions_map_back_to_the_upright_image(resize, size, orientation, tmp_path):
    upright, exif = t.draw_boxes(size, red=BOX), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = upright.transpose(Image.Transpose.ROTATE_90) if orientation == 6 else upright
    stored.save(path := tmp_path / "image.png", exif=exif)
    segmentation = run(t.make_color_model("mask"), path, resize=resize).get_segmentation()
    assert segmentation.mask.shape == size[::-1]
    rows, columns = np.nonzero(segmentation.mask == 1)
    box = np.divide([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], size * 2)
    np.testing.assert_allclose(box, BOX, atol=1 / 32)  # at most one pixel of the input
    assert np.mean(segmentation.mask == -1) == (0.5 if resize == "crop" else 0)
    assert segmentation.table["fraction"].sum() == pytest.approx(1)


@pytest.mark.parametrize("resize", ["stretch", "letterbox", "crop"])
def test_boxes_and_keypoints_map_back_to_the_image(resize):
    box = (0.375, 0.5, 0.625, 0.75)  # on the grid with each resize
    fomo = t.make_color_model("fomo", task="fomo")
    detections = run(fomo, t.draw_boxes((320, 160), blue=box), resize=resize).get_detections()
    assert detections.table["label"].tolist() == ["blue"]
    np.testing.assert_allclose(detections.boxes, [box])
    image = t.draw_boxes((320, 160), green=(0.335, 0.77, 0.365, 0.83))
    table = (
        run(t.make_color_model("heatmap", task="pose"), image, resize=resize).get_keypoints().table
    )
    np.testing.assert_allclose(
        table.set_index("label").loc["green", ["x", "y"]], [0.35, 0.8], atol=1 / 32
    )


def test_box_in_the_letterbox_padding_is_dropped():
    model = load_constant_model([t.make_yolov8_output()], t.make_ultralytics_metadata())
    detections = run(model, Image.new("RGB", (16, 64))).get_detections()  # x from 40 to 56
    np.testing.assert_allclose(detections.boxes, [[10 / 16, 20 / 64, 1, 60 / 64]])


def test_decoder_is_picklable_and_takes_plain_arrays():
    model = load_constant_model([t.make_yolov8_output()], t.make_ultralytics_metadata())
    detections = pickle.loads(pickle.dumps(model.decoder)).decode([t.make_yolov8_output()])
    assert detections.class_ids.tolist() == [1, 2, 0]


def test_labels_are_aligned_with_the_classes():
    assert align_object_labels(["a", "n/a", "b"], 3, True) == ["a", "n/a", "b"]
    assert align_object_labels(["???", "a", "???", "b"], 2, True) == ["a", "b"]
    assert align_object_labels(["background", "a", "255 is ignored"], 2, False) == [
        "background",
        "a",
    ]
    with pytest.raises(wb.InputError, match="3 labels, and the class count is 2"):
        align_object_labels(["a", "b", "c"], 2, True)


@pytest.mark.whole
def test_traffic_model_finds_three_vehicles():
    model = wb.load(get_shared_model_path("traffic_model"))
    result = model.run(get_shared_path("images/traffic_0001.bmp"), fill="zeros")
    detections = result.get_detections(0.3)
    assert len(detections) == 3
    np.testing.assert_allclose(
        detections.boxes, result.arrays[0][0, :3][:, [1, 0, 3, 2]].clip(0, 1)
    )


@pytest.mark.whole
def test_yolox_finds_both_dogs_with_each_resize():
    path = get_shared_path("field/openmv_yolox_nano_coco_256.tflite")
    program = wb.load(path, labels=get_shared_path("images/coco_labels.txt")).compile()
    for resize in ("stretch", "letterbox", "crop"):
        table = (
            program.run(get_shared_path("images/pets.jpg"), resize=resize).get_detections().table
        )
        assert table["label"].tolist() == ["dog", "dog"]
        # Model-labelled from the photograph. The crop ends at x = 0.92.
        expected = [[0.21, 0.09, 0.5, 0.7], [0.67, 0.38, 0.92 if resize == "crop" else 0.97, 0.86]]
        np.testing.assert_allclose(table.sort_values("x_min")[BOX_COLUMNS], expected, atol=0.03)


@pytest.mark.whole
def test_deeplab_matches_the_published_mask_of_the_bird():
    labels = get_shared_path("images/pascal_voc_segmentation_labels.txt")
    model = wb.load(get_shared_model_path("deeplabv3_mnv2_dm05_pascal_quant"), labels=labels)
    segmentation = model.run(get_shared_path("images/bird_segmentation.bmp")).get_segmentation()
    assert segmentation.table["label"][:2].tolist() == ["background", "bird"]
    expected = np.asarray(Image.open(get_shared_path("images/bird_segmentation_mask.bmp"))) > 0
    assert np.mean((segmentation.mask == 3) == expected) > 0.95


@pytest.mark.whole
def test_movenet_finds_the_face_and_the_shoulders():
    model = wb.load(get_shared_path("field/openmv_movenet_singlepose_192.tflite"), task="pose")
    table = model.run(get_shared_path("images/grace_hopper.bmp")).get_keypoints().table
    found = table.query("score > 0.3").set_index("label")
    assert list(found.index) == list(table["label"][:7])
    assert found.x["right shoulder"] < found.x["right eye"] < found.x["nose"] < found.x["left eye"]
    assert found.y["left eye"] < found.y["nose"] < found.y["left shoulder"]
