"""`evaluate` on detectors and pose models, with annotations as labelling tools save them."""

import copy
import gc
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import workbench as wb
from tests.support.coco_cases import (
    CATEGORIES,
    IMAGE_SIZE,
    assert_coco_metrics_equal,
    generate_coco_case,
    score_with_pycocotools,
)
from tests.support.shared import get_shared_path
from tests.support.task_models import (
    make_coco_detector,
    make_keyed_image,
    make_lookup_model,
    save_keyed_image,
    write_text,
)
from workbench.analysis.evaluation.metrics.boxes import RECORD_DTYPE
from workbench.errors import InputError

LABELS = ["dog", "unused", "never annotated", "traffic light", "cat"]  # not the data set's order
YOLO_NAMES = ["cat", "dog", "Traffic_Light"]
DOCUMENT, RESULTS = generate_coco_case(4, image_count=5, max_detection_count=8)
DETECTOR = make_coco_detector(DOCUMENT, RESULTS, LABELS)


def evaluate(model, data, **options):
    return model.evaluate(data, backend="reference", **options)


def save_images(directory):
    for key, image in enumerate(DOCUMENT["images"]):
        save_keyed_image(directory / image["file_name"], key)
    return directory


def save_official_coco(root):
    write_text(root / "annotations/instances_val2017.json", DOCUMENT)
    for name in ("instances_train2017", "captions_val2017", "person_keypoints_val2017"):
        write_text(root / f"annotations/{name}.json", {**DOCUMENT, "annotations": []})
    return save_images(root / "val2017")


def save_roboflow_coco(root):
    document = copy.deepcopy(DOCUMENT)
    document["categories"].insert(0, {"id": 0, "name": "my-project", "supercategory": "none"})
    for annotation_id, annotation in enumerate(document["annotations"]):
        annotation["id"] = annotation_id  # from 0
    write_text(root / "train/_annotations.coco.json", {**DOCUMENT, "annotations": []})
    write_text(save_images(root / "valid") / "_annotations.coco.json", document, "utf-8-sig")
    return root


def save_coco_with_foreign_paths(root):
    document = copy.deepcopy(DOCUMENT)
    for image in document["images"]:
        image["file_name"] = f"C:\\Users\\me\\{image['file_name']}"
    save_images(root / "images")
    return write_text(root / "result.json", document, "utf-16")


@pytest.mark.parametrize(
    "save",
    [
        save_official_coco,
        lambda root: save_official_coco(root).parent,
        lambda root: save_official_coco(root).parent / "annotations/instances_val2017.json",
        save_roboflow_coco,
        lambda root: save_roboflow_coco(root) / "valid",
        save_coco_with_foreign_paths,
        lambda root: save_coco_with_foreign_paths(root).parent,
    ],
)
def test_coco_layouts_give_the_map_of_pycocotools(save, tmp_path):
    result = evaluate(DETECTOR, save(tmp_path))
    assert (result.task, result.labelled, result.unreadable_count) == ("detection", 5, 0)
    assert_coco_metrics_equal(result.metrics, score_with_pycocotools(DOCUMENT, RESULTS))
    assert result.metrics["map"] > 0


def save_yolo_labels(directory, encoding="utf-8", newline="\n", as_polygons=False):
    for image in DOCUMENT["images"]:
        lines = []
        for annotation in DOCUMENT["annotations"]:
            if annotation["image_id"] == image["id"]:
                start, size = np.reshape(annotation["bbox"], (2, 2)) / IMAGE_SIZE
                corners = [*start, *(start + size * (1, 0)), *(start + size)]
                values = corners if as_polygons else [*(start + size / 2), *size]
                class_id = list(CATEGORIES).index(annotation["category_id"])
                lines.append(" ".join(map(str, [class_id, *values])) + newline)
        if lines:
            write_text(
                directory / image["file_name"].replace("png", "txt"), "".join(lines), encoding
            )


def save_ultralytics(root):
    save_keyed_image(root / "images/train/other.png", 0)
    save_images(root / "images/val")
    save_yolo_labels(root / "labels/val")
    names = "".join(f"  {class_id}: {name}\n" for class_id, name in enumerate(YOLO_NAMES))
    return write_text(root / "pets.yaml", f"path: ../gone\nval: images/val  # 5\nnames:\n{names}")


def save_roboflow_yolo(root):
    save_images(root / "valid/images")
    save_yolo_labels(root / "valid/labels", as_polygons=True)
    text = f"train: ../train/images\r\nval: ../valid/images\r\nnc: 3\r\nnames: {YOLO_NAMES}\r\n"
    return write_text(root / "data.yaml", text, "utf-8-sig")


def save_labelimg(root):
    save_yolo_labels(save_images(root), "utf-8-sig", " \r\n\r\n")
    return write_text(root / "classes.txt", "\r\n".join(YOLO_NAMES), "utf-8-sig").parent


@pytest.mark.parametrize(
    "save",
    [
        save_ultralytics,
        lambda root: save_ultralytics(root).parent,
        lambda root: save_ultralytics(root).parent / "images/val",
        save_roboflow_yolo,
        lambda root: save_roboflow_yolo(root).parent,
        lambda root: save_roboflow_yolo(root).parent / "valid",
        save_labelimg,
    ],
)
def test_yolo_layouts_give_the_map_of_pycocotools(save, tmp_path):
    # YOLO text has no crowds or areas, and its images are ordered by name.
    document, results = copy.deepcopy((DOCUMENT, RESULTS))
    positions = {image["id"]: position for position, image in enumerate(document["images"])}
    for row in (*document["annotations"], *results):
        row |= {"image_id": positions[row["image_id"]], "iscrowd": 0}
        row["area"] = row["bbox"][2] * row["bbox"][3]
    for image in document["images"]:
        image["id"] = positions[image["id"]]
    result = evaluate(DETECTOR, save(tmp_path))
    assert (result.labelled, result.unreadable_count) == (5, 0)
    assert_coco_metrics_equal(result.metrics, score_with_pycocotools(document, results))


def test_annotations_option_and_executor_match_discovery(tmp_path):
    expected = evaluate(DETECTOR, save_official_coco(tmp_path / "coco"))
    path = write_text(tmp_path / "elsewhere/truth.json", DOCUMENT)
    with ThreadPoolExecutor(2) as executor:
        result = evaluate(
            DETECTOR, save_images(tmp_path / "a"), annotations=path, executor=executor
        )
    for name in ("table", "per_class", "worst"):
        assert getattr(result, name).equals(getattr(expected, name))
    assert list(result.worst["error"]) == sorted(result.worst["error"], reverse=True)
    assert set(result.per_class["label"]) <= {"cat", "dog", "traffic light"}


def test_missing_image_is_reported(tmp_path):
    directory = save_official_coco(tmp_path)
    (directory / "1.png").unlink()
    result = evaluate(DETECTOR, directory)
    assert (result.labelled, list(result.unreadable["sample"])) == (4, ["1.png"])


BOX = wb.Detections([[0.25, 0.25, 0.75, 0.75]], [0.9], [1])
ROW = {"label": "dog", "x_min": 0.25, "y_min": 0.25, "x_max": 0.75, "y_max": 0.75}


@pytest.mark.parametrize(
    "label", [[ROW], pd.DataFrame([ROW]), {k: [v] for k, v in {**ROW, "label": 1}.items()}, BOX]
)
def test_boxes_in_memory(label):
    model, image = make_lookup_model([BOX], ["cat", "dog"]), make_keyed_image(0)
    for data in (([image] * 3, [label, label, []]), [(image, label), (image, label), (image, [])]):
        result = evaluate(model, data)
        assert (result.metrics["map"], result.metrics["precision"]) == (1, 2 / 3)
        assert result.worst.to_numpy().tolist() == [["sample 2", 1, "0 of 0 missed, 1 false"]]


def test_classes_option_scores_a_subset(tmp_path):
    results = [row for row in RESULTS if row["category_id"] == 3]
    document = {**DOCUMENT, "categories": [{"id": 3, "name": "cat"}]}
    model, data = make_coco_detector(document, results, ["cat"]), save_official_coco(tmp_path)
    with pytest.raises(InputError, match=r"'(dog|traffic light)' is not among.*classes="):
        evaluate(model, data)
    metrics = evaluate(model, data, classes=["cat"]).metrics
    assert_coco_metrics_equal(metrics, score_with_pycocotools(document, results))
    np.testing.assert_equal(evaluate(DETECTOR, data, classes=["cat"]).metrics, metrics)


def make_coco(**changes):
    annotation = {"image_id": 1, "category_id": 7, "bbox": [0, 0, 8, 8]}
    image = {"id": 1, "file_name": "a.png", "width": 512, "height": 256}
    for entry in (annotation, image):
        entry |= {key: value for key, value in changes.items() if key in entry}
    categories = [{"id": 7, "name": changes.get("name", "dog")}]
    return {"images": [image], "annotations": [annotation], "categories": categories}


@pytest.mark.parametrize(
    ("name", "content", "labels", "message"),
    [
        ("a.json", make_coco(), None, "no labels.*'dog'.*labels="),
        ("a.json", make_coco(name="dogs"), LABELS, "a.png: the class 'dogs'.*mean 'dog'"),
        ("a.json", make_coco(category_id=8), LABELS, "category_id 8"),
        ("a.json", make_coco(image_id=2), LABELS, "image_id 2"),
        ("a.json", make_coco(bbox=[1, 2, 3]), LABELS, "not valid COCO JSON"),
        ("a.json", make_coco(bbox=[1, 2, -3, 4]), LABELS, "left, top, width, height"),
        ("a.json", make_coco(bbox=[0.1, 0.1, 0.5, 0.5]), LABELS, "fractions. COCO has pixels"),
        ("a.json", make_coco(file_name="b.png"), LABELS, "such as b.png, and none is in"),
        ("a.json", make_coco(width=256, height=512), LABELS, "EXIF"),
        ("a.json", '{"images": [], "annotations": [', LABELS, "not valid COCO JSON"),
        ("a.txt", "0 100 80 20 20", LABELS, "Line 1 of .*a.txt.*fractions"),
        ("a.txt", "\n0 0,5 0,5 0,1 0,1", LABELS, "Line 2 .*numbers"),
        ("a.txt", "0 .5 .5 .1 .1 .93", LABELS, "6 values.*confidence"),
        ("a.txt", "5 .5 .5 .1 .1", LABELS, "class id is 5.*0 to 4"),
        ("a.txt", "1 .5 .5 .1 .1", ["cat", "n/a", "dog"], "ambiguous"),
        ("a.xml", "<annotation/>", LABELS, "XML.*not supported"),
    ],
)
def test_invalid_annotations_are_rejected(name, content, labels, message, tmp_path):
    save_keyed_image(tmp_path / "a.png", 0)
    write_text(tmp_path / name, content)
    with pytest.raises(InputError, match=message):
        evaluate(make_lookup_model([BOX], labels), tmp_path)


def test_annotations_that_match_no_image_are_rejected(tmp_path):
    write_text(tmp_path / "labels/b.txt", "0 .5 .5 .1 .1")
    save_keyed_image(tmp_path / "photos/a.png", 0)
    with pytest.raises(InputError, match="No input in"):
        evaluate(DETECTOR, tmp_path / "photos", annotations=tmp_path / "labels")
    result = evaluate(DETECTOR, tmp_path / "photos")
    assert result.metrics == {} and "Nothing was measured" in result.summary()


def test_root_uses_the_split_and_the_names_of_its_own_yaml(tmp_path):
    root = tmp_path / "pets"
    write_text(tmp_path / "data.yaml", "names: [other, data, set]")
    for split in ("fit", "holdout"):
        save_keyed_image(root / f"images/{split}/a.png", 0)
        write_text(root / f"labels/{split}/a.txt", "0 .5 .5 .5 .5")
    write_text(root / "pets.yaml", "train: images/fit\nval: images/holdout\nnames: [dog]")
    result = evaluate(make_lookup_model([BOX], ["cat", "dog"]), root)
    assert (result.labelled, result.metrics["map"]) == (1, 1)


def test_coco_file_whose_image_list_was_shortened(tmp_path):
    document = {**DOCUMENT, "images": DOCUMENT["images"][:3]}
    image_ids = [image["id"] for image in document["images"]]
    expected = score_with_pycocotools(document, [r for r in RESULTS if r["image_id"] in image_ids])
    path = write_text(save_images(tmp_path) / "a.json", document)
    assert_coco_metrics_equal(evaluate(DETECTOR, path).metrics, expected)


def test_yaml_names_stay_text_and_label_an_unlabelled_model(tmp_path):
    save_keyed_image(tmp_path / "images/a.png", 0)
    write_text(tmp_path / "labels/a.txt", "1 .5 .5 .5 .5\n" * 2)
    write_text(tmp_path / "data.yaml", "names: [007, no]")
    result = evaluate(make_lookup_model([BOX]), tmp_path)
    assert result.per_class.to_numpy().tolist() == [["no", 1, 1, 1]]


def test_classes_that_the_data_set_does_not_name_are_not_false_positives(tmp_path):
    save_keyed_image(tmp_path / "a.png", 0)
    write_text(tmp_path / "a.json", make_coco(bbox=[128, 64, 256, 128]))
    found = wb.Detections(np.repeat(BOX.boxes, 2, axis=0), [0.9, 0.9], [0, 1])
    result = evaluate(make_lookup_model([found], ["cat", "dog"]), tmp_path, against="reference")
    assert (result.metrics["precision"], result.agreement) == (1, 1)


def test_unlabelled_detections_are_scored_against_the_baseline():
    boxes = [[0, 0, 0.5, 0.5], [0.5, 0.5, 1, 1]]
    model = make_lookup_model([wb.Detections(boxes, [0.9, 0.8], [0, 0])], ["cat", "dog"])
    baseline = make_lookup_model([wb.Detections(boxes, [0.9, 0.6], [1, 0])], ["dog", "cat"])
    result = evaluate(model, [make_keyed_image(0)], against=["reference", baseline])
    assert (
        list(result.table["agreement"][1:]) == list(result.table["agreement_map"][1:]) == [1, 0.5]
    )
    assert (result.labelled, result.metrics["map"], result.agreement) == (0, 1, 0.5)


def test_fomo_counts_centers_inside_boxes():
    b = wb.Builder()
    grid = b.softmax(b.average_pool_2d(b.input((1, 8, 8, 3)), filter=2, stride=2))
    model = wb.load(b.build(grid).to_bytes(), task="fomo")
    logits = np.tile(np.float32([9, 0, 0]), (8, 8, 1))
    logits[2:4, 2:4, 1] = logits[6:, 6:, 2] = 20
    label = [{"label": 0, "x_min": 0, "y_min": 0, "x_max": 0.7, "y_max": 0.7}]
    metrics = evaluate(model, [(logits, label)]).metrics
    assert (metrics["precision"], metrics["recall"], metrics["map"]) == (0.5, 1, 0)


POSE = wb.Keypoints([[64 / 512, 64 / 256], [128 / 512, 128 / 256], [0.9, 0.9]])


def save_coco_pose(root):
    document = make_coco(bbox=[50, 50, 100, 80], name="person")
    document["annotations"][0]["keypoints"] = [67, 68, 2, 128, 148, 1, 0, 0, 0]
    write_text(root / "person_keypoints.json", document)


@pytest.mark.parametrize(
    "text",
    [None, "{0} {1} 2 {2} {3} 1 0 0 0", "{0} {1} {2} {3} 0 0"],
    ids=["coco", "yolo", "yolo without visibility"],
)
def test_keypoint_error_from_annotation_files(text, tmp_path):
    save_keyed_image(tmp_path / "a.png", 0)
    if text:
        points = text.format(67 / 512, 68 / 256, 128 / 512, 148 / 256)
        write_text(tmp_path / "a.txt", f"0 .2 .35 {100 / 512} {80 / 256} {points}")
    else:
        save_coco_pose(tmp_path)
    metrics = evaluate(make_lookup_model([POSE]), tmp_path).metrics
    # Distances of 5 and 20 pixels, in a box whose longer side is 100.
    expected = {"keypoint_error": 0.125, "keypoint_error_pixels": 12.5, "pck": 0.5, "matched": 1}
    assert metrics == pytest.approx(expected)


def test_keypoints_in_memory_and_against_a_baseline():
    model, image = make_lookup_model([POSE]), make_keyed_image(0)
    shifted = POSE.points[0] + (3 / 512, 4 / 256)
    assert evaluate(model, [(image, shifted)]).metrics["keypoint_error_pixels"] == pytest.approx(5)
    result = evaluate(model, [image], against=make_lookup_model([wb.Keypoints(shifted)]))
    assert (result.metrics["keypoint_error_pixels"], result.agreement) == pytest.approx((5, 1))
    with pytest.raises(InputError, match="2 keypoints for each object, and the model has 3"):
        evaluate(model, [(image, shifted[:2])])
    with pytest.raises(InputError, match="fractions"):
        evaluate(model, [(image, 256 * shifted)])


@pytest.mark.whole
def test_map_of_a_real_detector_equals_pycocotools(tmp_path):
    model = wb.load(
        get_shared_path("field/openmv_yolox_nano_coco_256.tflite"),
        labels=get_shared_path("images/coco_labels.txt"),
    )
    program, rng = model.compile(), np.random.default_rng(0)
    images, annotations, results, category_ids = [], [], [], {}
    for image_id, name in enumerate(["pets.jpg", "cat.bmp", "grace_hopper.bmp"]):
        path = shutil.copy(get_shared_path(f"images/{name}"), tmp_path)
        found = program.run(path, resize="letterbox").get_detections(0.001)
        width, height = found.image_size
        images.append({"id": image_id, "file_name": name, "width": width, "height": height})
        for label, score, x_min, y_min, x_max, y_max in found.table.to_numpy():
            box = np.array([x_min, y_min, x_max - x_min, y_max - y_min]) * (2 * [width, height])
            category_id = category_ids.setdefault(label, 5 * len(category_ids) + 1)
            row = {"image_id": image_id, "category_id": category_id}
            results.append({**row, "bbox": box.tolist(), "score": score})
            if score > 0.01 and rng.random() < 0.6:  # the model's own boxes, perturbed
                box *= rng.uniform(0.9, 1.1, 4)
                row |= {"id": len(annotations) + 1, "iscrowd": 0, "area": box[2] * box[3]}
                annotations.append({**row, "bbox": box.tolist()})
    categories = [{"id": value, "name": name} for name, value in category_ids.items()]
    document = {"images": images, "annotations": annotations, "categories": categories}
    metrics = model.evaluate(write_text(tmp_path / "a.json", document), resize="letterbox").metrics
    assert_coco_metrics_equal(metrics, score_with_pycocotools(document, results))
    assert 0.1 < metrics["map"] < 0.9


@pytest.mark.whole
def test_memory_grows_only_by_the_records_of_map():
    rng, box_count = np.random.default_rng(0), 50
    corners = np.sort(rng.random((box_count, 2, 2)), axis=1).reshape(-1, 4)
    model = make_lookup_model([wb.Detections(corners, 0.1 + 0.9 * rng.random(box_count))])
    label = wb.Detections(corners[:3], [1, 1, 1])

    def measure_peak_bytes(count):
        data = ((Image.new("L", (64, 64)), label) for _ in range(count))
        gc.collect()
        tracemalloc.start()
        try:
            assert evaluate(model, data, keep=5).labelled == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak_bytes(1)  # imports and caches
    growth_bytes = measure_peak_bytes(600) - measure_peak_bytes(100)
    # Sorting one class's records takes a copy of them and an index.
    assert growth_bytes < 500 * box_count * (2.2 * RECORD_DTYPE.itemsize + 16)
