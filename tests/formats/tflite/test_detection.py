"""Detection post-processing of more boxes than it sorts at once, with many equal scores."""

import numpy as np
import pytest

import workbench as wb
from tests.support.external_runtimes import make_litert_runner

BOX_COUNT, MAX_DETECTIONS = 3000, 200


@pytest.mark.parametrize("use_regular_nms", [False, True])
@pytest.mark.parametrize("score_threshold", [0.0, 255 / 256, 2.0])
def test_tied_scores_match_litert(use_regular_nms, score_threshold):
    rng, b = np.random.default_rng(0), wb.Builder()
    encodings = b.input((1, BOX_COUNT, 4), "uint8", scale=0.02, zero_point=128)
    scores = b.input((1, BOX_COUNT, 3), "uint8", scale=1 / 256, zero_point=0)
    anchors = b.constant(rng.uniform(0.1, 0.9, (BOX_COUNT, 4)), "uint8", scale=1 / 255)
    options = {
        "max_detections": MAX_DETECTIONS,
        "max_classes_per_detection": 1,
        "num_classes": 2,
        "nms_score_threshold": score_threshold,
        "nms_iou_threshold": 0.05,  # so few boxes survive that every candidate is visited
        "use_regular_nms": use_regular_nms,
    } | {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}
    shapes = (1, MAX_DETECTIONS, 4), (1, MAX_DETECTIONS), (1, MAX_DETECTIONS), (1,)
    outputs = [b.tensor(shape) for shape in shapes]
    operands = encodings, scores, anchors
    model = b.build(
        *b.custom("TFLite_Detection_PostProcess", *operands, outputs=outputs, options=options)
    )
    arrays = [rng.integers(0, 256, x.shape, np.uint8) for x in model.inputs]

    *actual_arrays, actual_count = model.compile("reference").run(arrays).outputs.values()
    *expected_arrays, expected_count = make_litert_runner(model)(arrays)
    assert actual_count == expected_count
    assert (expected_count > 0) == (score_threshold < 1)
    count = int(expected_count[0])  # LiteRT leaves the later rows uninitialized
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        np.testing.assert_allclose(actual[0, :count], expected[0, :count], atol=1e-5)
