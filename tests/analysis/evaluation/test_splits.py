"""Which files of a data set `evaluate`, `quantize` and `sensitivity` take as inputs."""

import numpy as np
import pytest

import workbench as wb
from tests.support.task_models import (
    make_argmax_segmenter,
    make_lookup_model,
    save_keyed_image,
    write_text,
)
from workbench.data.calibration_inputs import iterate_inputs
from workbench.data.options import InputOptions
from workbench.errors import InputError

INPUT, OTHER = 1, 2  # the pixel value of the validation input, and that of every other image
ROW = "0 .5 .5 .5 .5"
COCO = {
    "images": [{"id": 1, "file_name": "a.png"}],
    "annotations": [{"image_id": 1, "category_id": 1, "bbox": [0, 0, 2, 2]}],
    "categories": [{"id": 1, "name": "dog"}],
}
VOC = {"JPEGImages/a.png": INPUT, "JPEGImages/b.png": OTHER, "JPEGImages/c.png": OTHER}
YOLO = {"images/val/a.png": INPUT, "labels/val/a.txt": ROW, "images/train/b.png": OTHER}
MASK_LAYOUTS = {
    "parallel": {"images/a.png": INPUT, "masks/a.png": OTHER},
    "training only": {"train/imgs/a.png": INPUT, "train/masks/a.png": OTHER},
    "roboflow": {"valid/a.png": INPUT, "valid/a_mask.png": OTHER, "train/b.png": OTHER},
    "voc": {
        **VOC,
        **dict.fromkeys(["SegmentationClass/a.png", "SegmentationClass/b.png"], OTHER),
        "SegmentationObject/a.png": OTHER,
        "Annotations/a.xml": "<annotation/>",
        "ImageSets/Segmentation/val.txt": "a\r\n",
    },
}
BOX_LAYOUTS = {
    "ultralytics": YOLO,
    "ultralytics list": {
        **dict.fromkeys(["labels/all/a.txt", "labels/all/b.txt"], ROW),
        "images/all/a.png": INPUT,
        "images/all/b.png": OTHER,
        "lists/val.txt": "../images/all/a.png\n",
        "data.yaml": "val: lists/val.txt\nnames: [dog]",
    },
    "coco": {
        "val2017/a.png": INPUT,
        "train2017/b.png": OTHER,
        "annotations/instances_val2017.json": COCO,
    },
}
INPUT_ONLY_LAYOUTS = {
    "true outputs": {"inputs/a.png": INPUT, "targets/a.png": OTHER},
    "xml": {"JPEGImages/a.png": INPUT, "Annotations/a.xml": "<annotation/>", "logo.png": OTHER},
    "invalid rows": {**YOLO, "labels/val/a.txt": "a transcript"},
}
LAYOUTS = MASK_LAYOUTS | BOX_LAYOUTS | INPUT_ONLY_LAYOUTS
DETECTOR = make_lookup_model([wb.Detections([[0, 0, 1, 1]], [1])], ["dog"])


def save_files(root, files):
    for name, content in files.items():
        if isinstance(content, int):
            save_keyed_image(root / name, content, (4, 4))
        else:
            write_text(root / name, content)
    return root


def list_pixel_values(data):
    inputs = iterate_inputs(DETECTOR.network, data, InputOptions(), "")
    return [arrays[0].max() for arrays in inputs]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_calibration_takes_only_the_validation_inputs(layout, tmp_path):
    assert list_pixel_values(save_files(tmp_path, LAYOUTS[layout])) == [INPUT]


@pytest.mark.parametrize("layout", MASK_LAYOUTS | BOX_LAYOUTS)
def test_evaluate_takes_only_the_validation_inputs(layout, tmp_path):
    model = DETECTOR if layout in BOX_LAYOUTS else make_argmax_segmenter()
    result = model.evaluate(
        save_files(tmp_path, LAYOUTS[layout]),
        metric=lambda result, _: result.inputs.arrays[0].max(),
        backend="reference",
    )
    assert (result.samples, result.labelled, result.metrics["metric"]) == (1, 1, INPUT)


@pytest.mark.parametrize(
    ("layout", "name"),
    [("ultralytics list", "data.yaml"), ("coco", "annotations/instances_val2017.json")],
)
def test_calibration_takes_an_annotation_file(layout, name, tmp_path):
    assert list_pixel_values(save_files(tmp_path, LAYOUTS[layout]) / name) == [INPUT]


def test_calibration_takes_every_class_directory(tmp_path):
    files = {"test/a.png": INPUT, "train/b.png": OTHER, "with_mask.png": 3}
    assert list_pixel_values(save_files(tmp_path, files)) == [1, 2, 3]


def test_quantize_does_not_calibrate_on_masks(tmp_path):
    b = wb.Builder()
    model = b.build(b.relu(b.input((1, 4, 4, 3))))
    data = save_files(tmp_path, {"images/a.png": 51, "masks/a.png": 255})
    output = model.quantize(data, normalize="[0,1]").network.main.outputs[0]
    assert output.quantization.scale == pytest.approx(0.2 / 255)


def test_list_of_missing_images_is_rejected(tmp_path):
    files = {**LAYOUTS["ultralytics list"], "lists/val.txt": "/elsewhere/a.png"}
    with pytest.raises(InputError, match=r"lists/val\.txt.*not a directory or a list"):
        DETECTOR.evaluate(save_files(tmp_path, files) / "data.yaml")


def test_classifier_uses_the_validation_split(tmp_path):
    b = wb.Builder()
    pixels = b.reshape(b.input((1, 4, 4, 3)), (1, 48))
    scores = b.softmax(b.fully_connected(pixels, np.float32([[0] * 48, [1] * 48])))
    model = b.build(scores, labels=["cat", "dog"], mean=0, std=255)
    data = save_files(tmp_path, {"val/dog/a.png": INPUT, "train/cat/b.png": OTHER})
    result = model.evaluate(data, backend="reference")
    assert (result.samples, result.top_1) == (1, 1)
    assert f"Only the split {data / 'val'}" in result.summary()
