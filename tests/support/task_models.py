"""Tiny models whose predictions a test controls through the pixels of its images."""

import json

import numpy as np
from PIL import Image

import workbench as wb
from tests.support.coco_cases import IMAGE_SIZE


def make_lookup_model(predictions, labels=None):
    """A model that predicts `predictions[i]` for `make_keyed_image(i)`."""
    b = wb.Builder()
    corner = b.slice(b.input((1, 4, 4, 3), "uint8"), [0, 0, 0, 0], [1, 1, 1, 1])

    def look_up(outputs):
        return predictions[outputs[0].item() % len(predictions)]

    return wb.load(b.build(corner).to_bytes(), labels=labels, task=look_up)


def make_keyed_image(key, size=IMAGE_SIZE):
    return Image.new("L", size, key)


def save_keyed_image(path, key, size=IMAGE_SIZE):
    path.parent.mkdir(parents=True, exist_ok=True)
    make_keyed_image(key, size).save(path)


def write_text(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((text if isinstance(text, str) else json.dumps(text)).encode(encoding))
    return path


def make_coco_detector(document, results, labels):
    """A lookup model that gives COCO `results`, with the key of each image its position."""
    class_ids = {c["id"]: labels.index(c["name"]) for c in document["categories"]}
    predictions = []
    for image in document["images"]:
        rows = [row for row in results if row["image_id"] == image["id"]]
        boxes = np.reshape([row["bbox"] for row in rows], (-1, 2, 2)).cumsum(axis=1) / IMAGE_SIZE
        ids = [class_ids[row["category_id"]] for row in rows]
        predictions.append(wb.Detections(boxes.reshape(-1, 4), [r["score"] for r in rows], ids))
    return make_lookup_model(predictions, labels)


def make_argmax_segmenter(class_count=3, labels=None):
    """A segmenter that gives each pixel of a 4×4 image the class of its brightest channel."""
    b = wb.Builder()
    scores = b.slice(b.input((1, 4, 4, 3), "uint8"), [0, 0, 0, 0], [1, 4, 4, class_count])
    return wb.load(b.build(scores).to_bytes(), labels=labels, task="segmentation")


def paint_classes(mask):
    """Return the image for which `make_argmax_segmenter` predicts `mask`."""
    return Image.fromarray(255 * np.eye(3, dtype=np.uint8)[np.asarray(mask)])
