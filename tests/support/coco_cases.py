"""Seeded COCO annotations and detections, and pycocotools' scores for them."""

import contextlib
import copy
import io

import numpy as np
import pytest

# In the order of `COCOeval.stats`.
COCO_KEYS = [
    *("map", "map_50", "map_75", "map_small", "map_medium", "map_large"),
    *("mar_1", "mar_10", "mar_100", "mar_small", "mar_medium", "mar_large"),
]
CATEGORIES = {3: "cat", 17: "dog", 18: "traffic light", 90: "never annotated"}
IMAGE_SIZE = (512, 256)  # powers of two, so that fractions of them are exact


def generate_coco_case(seed, image_count=12, max_detection_count=130):
    """Return a COCO document and a list of COCO results for it.

    Boxes lie on a coarse grid and scores take few values, so that overlaps tie with each other and
    with the thresholds, areas fall on the bounds of their ranges, and scores tie across images.
    """
    rng = np.random.default_rng(seed)
    step = int(rng.choice([1, 8, 16]))

    def generate_box():
        size = rng.choice([8, 16, 32, 32, 48, 64, 96, 96, 128], 2)
        return [*(step * rng.integers(0, 96 // step, 2)).tolist(), *size.tolist()]

    images, annotations, results = [], [], []
    for image_id in rng.permutation(5 * image_count)[:image_count].tolist():
        size = dict(zip(("width", "height"), IMAGE_SIZE, strict=True))
        images.append({"id": image_id, "file_name": f"{len(images)}.png", **size})
        detections = []
        for _ in range(rng.choice([0, 1, 4, 14])):
            box, category_id = generate_box(), int(rng.choice(list(CATEGORIES)[:3]))
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": category_id,
                    "bbox": box,
                    "area": box[2] * box[3] * float(rng.choice([1, 1, 0.6])),
                    "iscrowd": int(rng.random() < 0.15),
                    "segmentation": [[0, 0, 1, 1, 2, 0]],
                }
            )
            for _ in range(rng.integers(0, 4)):
                shifts = rng.choice([0, 0, 1, 2, 4, 8], 4)
                detections.append((category_id, (box + shifts).tolist()))
        for _ in range(rng.choice([0, 0, 5, 5, max_detection_count])):
            category_id = int(rng.choice(list(CATEGORIES), p=[0.91, 0.03, 0.03, 0.03]))
            detections.append((category_id, generate_box()))
        results += [
            {"image_id": image_id, "category_id": category_id, "bbox": box, "score": float(score)}
            for (category_id, box), score in zip(
                detections, rng.integers(1, 17, len(detections)) / 16, strict=True
            )
        ]
    categories = [{"id": category_id, "name": name} for category_id, name in CATEGORIES.items()]
    return {"images": images, "annotations": annotations, "categories": categories}, results


def score_with_pycocotools(document, results):
    """Return COCO's twelve figures by Workbench's keys, with NaN where pycocotools has -1."""
    coco = pytest.importorskip("pycocotools.coco")
    cocoeval = pytest.importorskip("pycocotools.cocoeval")
    with contextlib.redirect_stdout(io.StringIO()):
        truth = coco.COCO()
        truth.dataset = {"info": {}, **copy.deepcopy(document)}
        truth.createIndex()
        evaluation = cocoeval.COCOeval(truth, truth.loadRes(copy.deepcopy(results)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    stats = np.where(evaluation.stats < 0, np.nan, evaluation.stats)
    return dict(zip(COCO_KEYS, stats.tolist(), strict=True))


def assert_coco_metrics_equal(metrics, expected):
    actual = {key: metrics[key] for key in COCO_KEYS}
    assert actual == pytest.approx(expected, abs=1e-12, rel=0, nan_ok=True)
