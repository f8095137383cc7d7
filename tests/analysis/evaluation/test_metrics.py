"""The accumulators, against pycocotools and hand-worked cases."""

import numpy as np
import pytest

from tests.support.coco_cases import (
    assert_coco_metrics_equal,
    generate_coco_case,
    score_with_pycocotools,
)
from workbench.analysis.evaluation.metrics.boxes import (
    BoxAccumulator,
    PredictedBoxes,
    TrueBoxes,
    score_boxes,
)
from workbench.analysis.evaluation.metrics.keypoints import score_keypoints
from workbench.analysis.evaluation.metrics.masks import score_mask
from workbench.analysis.evaluation.metrics.signals import score_signals


def score_images(document, results):
    """Return one accumulator for each image, in order of id."""

    def get_columns(rows, image_id, last_key):
        rows = [row for row in rows if row["image_id"] == image_id]
        return (
            np.array([row["category_id"] for row in rows], int),
            np.array([row["bbox"] for row in rows], float).reshape(-1, 4),
            np.array([row[last_key] for row in rows], float),
        )

    return [
        score_boxes(
            PredictedBoxes(*get_columns(results, image_id, "score")),
            TrueBoxes(
                *get_columns(document["annotations"], image_id, "area"),
                get_columns(document["annotations"], image_id, "iscrowd")[2] > 0,
            ),
            threshold=0.5,
        )
        for image_id in sorted(image["id"] for image in document["images"])
    ]


def merge_boxes(accumulators):
    total = BoxAccumulator()
    for accumulator in accumulators:
        total.merge(accumulator)
    return total


@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.whole) for seed in range(3, 15))]
)
def test_map_equals_pycocotools(seed):
    case = generate_coco_case(seed)
    metrics = merge_boxes(score_images(*case)).compute_metrics()
    assert_coco_metrics_equal(metrics, score_with_pycocotools(*case))
    assert 0 < metrics["map"] < metrics["map_50"] < 1


def test_map_is_independent_of_partitioning():
    images = score_images(*generate_coco_case(0))
    nested = merge_boxes([merge_boxes(images[:5]), BoxAccumulator(), merge_boxes(images[5:])])
    np.testing.assert_equal(nested.compute_metrics(), merge_boxes(images).compute_metrics())


def test_equal_overlaps_match_the_last_object():
    # The first detection overlaps both objects by 0.6; the second overlaps only the left one.
    boxes = np.array([[0, 0, 8, 8], [4, 0, 8, 8]], float)
    truth = TrueBoxes(np.zeros(2, int), boxes, np.full(2, 64), np.zeros(2, bool))
    found = np.array([[2, 0, 8, 8], [0, 0, 8, 8], [50, 0, 8, 8], [90, 0, 8, 8]], float)
    predicted = PredictedBoxes(np.zeros(4, int), found, np.array([0.9, 0.8, 0.7, 0.1]))
    accumulator = score_boxes(predicted, truth, threshold=0.5)
    metrics = accumulator.compute_metrics()
    assert [metrics[key] for key in ("map_50", "precision", "recall", "f1")] == [1, 2 / 3, 1, 0.8]
    assert accumulator.get_sample_error() == (1, "0 of 2 missed, 1 false")


def test_map_is_nan_with_no_objects():
    assert np.isnan(list(BoxAccumulator().compute_metrics().values())).all()


def test_miou_pools_pixels_over_images():
    total = score_mask(np.array([[0, 0, 1], [1, 1, 2]]), np.array([[0, 1, 1], [1, -1, -1]]))
    total.merge(score_mask(np.array([[0, 4], [-1, 0]]), np.array([[0, 0], [1, 0]])))
    # Class 0: 3 correct of 4 true and 4 predicted. Class 1: 2 of 4 and 2. Class 4: 0 of 0 and 1.
    # Class 2 is predicted only on an ignored pixel, and class 3 never occurs.
    ious = {class_id: row["iou"] for class_id, row in total.compute_class_metrics().items()}
    assert ious == {0: 3 / 5, 1: 2 / 4, 4: 0}
    assert total.compute_metrics() == pytest.approx({"miou": 1.1 / 3, "pixel_accuracy": 5 / 8})


def test_keypoints_match_nearest_objects_and_count_misses():
    truth = np.array([[[0, 0], [0, 10]], [[100, 0], [np.nan] * 2], [[500, 0], [500, 10]]])
    predicted = np.array([[[106, 8], [0, 0]], [[3, 4], [0, 10]]])
    metrics = score_keypoints(predicted, truth, np.array([100, 50, 100])).compute_metrics()
    # Distances of 5 and 0 pixels on a size of 100, and of 10 on a size of 50.
    expected = {"keypoint_error": 0.25 / 3, "keypoint_error_pixels": 5, "pck": 0.4, "matched": 0.6}
    assert metrics == pytest.approx(expected)


def test_snr_is_that_of_the_worst_output():
    truth = [np.array([300, 400]), np.array([0.6, 0.8])]
    total = score_signals([np.array([303, 404]), np.array([0.6, 0.6])], truth)
    total.merge(score_signals(truth, truth))
    expected = {"snr_db": 10 * np.log10(2 / 0.04), "mae": 7.2 / 8, "rmse": (25.04 / 8) ** 0.5}
    assert total.compute_metrics() == pytest.approx({**expected, "max_error": 4})


def test_nan_output_makes_every_signal_metric_nan():
    total = score_signals([np.ones(2)], [np.ones(2)])
    assert total.compute_metrics()["snr_db"] == np.inf
    total.merge(score_signals([np.array([1, np.nan])], [np.ones(2)]))
    assert np.isnan(list(total.compute_metrics().values())).all()
