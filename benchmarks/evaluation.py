"""Peak memory of `evaluate` by the size of the data set.

python -m benchmarks.evaluation [SMALL_COUNT LARGE_COUNT]
"""

import gc
import sys
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
from PIL import Image

import workbench as wb
from tests.support.task_models import (
    make_argmax_segmenter,
    make_lookup_model,
    paint_classes,
    save_keyed_image,
    write_text,
)

BOX_COUNT, OBJECT_COUNT = 100, 7  # for each image, as in COCO's results and annotations
LABELS = list("abcdefghij")
RNG = np.random.default_rng(0)


def make_detector():
    corners = np.sort(RNG.random((BOX_COUNT, 2, 2)), axis=1).reshape(-1, 4)
    boxes = wb.Detections(corners, 0.1 + 0.9 * RNG.random(BOX_COUNT), np.arange(BOX_COUNT) % 10)
    return make_lookup_model([boxes], LABELS)


def save_yolo(root, count, extra_values=""):
    for index in range(count):
        save_keyed_image(root / f"images/{index}.png", 0, (32, 32))
        rows = (f"{n} .5 .5 .4 {0.3 + n / 20} {extra_values}\n" for n in range(OBJECT_COUNT))
        write_text(root / f"labels/{index}.txt", "".join(rows))
    return root


def save_coco(root, count):
    images = [{"id": i, "file_name": f"{i}.png", "width": 32, "height": 32} for i in range(count)]
    annotations = [
        {"id": 1 + i, "image_id": i % count, "category_id": 1, "bbox": [4.5, 4.5, 16.5, 16.5]}
        for i in range(count * OBJECT_COUNT)
    ]
    for image in images:
        save_keyed_image(root / image["file_name"], 0, (32, 32))
    categories = [{"id": 1 + index, "name": name} for index, name in enumerate(LABELS)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    return write_text(root / "annotations.json", document)


def save_masks(root, count):
    for index in range(count):
        mask = RNG.integers(0, 3, (32, 32), np.uint8)
        paint_classes(mask).save(root / f"{index}.png")
        Image.fromarray(mask).save(root / f"{index}_mask.png")
    return root


def make_regressor():
    b = wb.Builder()
    return b.build(b.relu(b.input((1, 1024))))


def generate_pairs(_, count):
    return (tuple(RNG.standard_normal((2, 1024), np.float32)) for _ in range(count))


def measure_peak_bytes(model, make_data, count):
    with tempfile.TemporaryDirectory() as directory:
        data = make_data(Path(directory), count)
        gc.collect()
        tracemalloc.start()
        try:
            assert model.evaluate(data, backend="reference", keep=10).metrics
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


def main(small_count=100, large_count=1000):
    pose_model = make_lookup_model([wb.Keypoints(RNG.random((17, 2)))])
    cases = {
        "regression, generator": (make_regressor(), generate_pairs),
        "segmentation, mask files": (make_argmax_segmenter(), save_masks),
        "pose, YOLO text": (pose_model, lambda *args: save_yolo(*args, ".5 .5 2 " * 17)),
        "detection, YOLO text": (make_detector(), save_yolo),
        "detection, COCO JSON": (make_detector(), save_coco),
    }
    print(f"Peak bytes at {small_count:,} and {large_count:,} samples, and growth per sample")
    for name, (model, make_data) in cases.items():
        _, small, large = (
            measure_peak_bytes(model, make_data, count) for count in (1, small_count, large_count)
        )
        growth = (large - small) / (large_count - small_count)
        print(f"{name:26} {small:12,} {large:12,} {growth:8,.0f}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
