import numpy as np
import pytest

import workbench as wb
from tests.support.drawn import generate_training_set
from tests.support.tflm_cases import UncheckedGraphBuilder
from workbench.analysis.diff.metrics import compute_metrics
from workbench.errors import InputError

SAMPLES = np.random.default_rng(0).normal(size=(40, 16)).astype(np.float32)
PLAIN = {"equalize": False, "correct_bias": False}


def make_rotation_model(sensitive_layer, layer_count=5):
    """Build rotations, of which `sensitive_layer` has an outlier weight in each row."""
    rng = np.random.default_rng(sensitive_layer)
    builder = UncheckedGraphBuilder("float32", (1, 16))
    x = builder.input()
    for layer in range(layer_count):
        weights = np.linalg.qr(rng.normal(size=(16, 16)))[0]
        if layer == sensitive_layer:
            # It multiplies a zero, so it only increases the scale of the other weights.
            x = builder.op(
                "PAD", [x, builder.constant([[0, 0], [0, 1]])], [builder.tensor((1, 17))]
            )
            weights = np.hstack([weights, np.full((16, 1), 40)])
        x = builder.op("FULLY_CONNECTED", [x, builder.constant(weights, "float32"), None])
    return wb.Model(builder.network())


@pytest.mark.whole
@pytest.mark.parametrize("sensitive_layer", [0, 2, 4])
def test_sensitive_op_ranks_first_and_keeping_it_in_float_raises_snr(sensitive_layer):
    model = make_rotation_model(sensitive_layer)
    ranking = model.sensitivity(SAMPLES, trials=8, **PLAIN)
    assert ranking.worst() == [sensitive_layer + 1]
    assert ranking.table["noise_share"][0] > 0.9
    assert ranking.table["snr_db"].is_monotonic_increasing
    assert f"op {sensitive_layer + 1} FULLY_CONNECTED" in ranking.summary()
    assert measure_snr_db(model, keep_float=ranking.worst()) > measure_snr_db(model) + 10


def measure_snr_db(model, **options):
    mixed = model.quantize(SAMPLES, float_io=True, **PLAIN | options)
    programs = (side.compile("reference") for side in (mixed, model))
    outputs = (np.stack([p.run(x).arrays[0] for x in SAMPLES]) for p in programs)
    return compute_metrics(model.outputs[0], *outputs).snr_db


@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_sensitivity_row_matches_quantizing_that_op_alone(activations):
    model = make_rotation_model(1, layer_count=2)
    ranking = model.sensitivity(
        iter(SAMPLES), activations=activations, trials=len(SAMPLES), **PLAIN
    )
    for op, measured in zip(ranking.table["op"], ranking.table["snr_db"], strict=True):
        alone = measure_snr_db(model, activations=activations, keep_float={0, 1, 2} - {op})
        assert measured == pytest.approx(alone, abs=0.1)


@pytest.mark.whole
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_sensitivity_ranks_the_model_that_quantize_makes_by_default(weights):
    model = make_rotation_model(1, layer_count=2)
    together = model.sensitivity(SAMPLES, weights=weights, trials=len(SAMPLES)).together.snr_db
    expected = measure_snr_db(model, weights=weights, equalize=True, correct_bias=True)
    assert together == pytest.approx(expected, abs=1)
    assert together > model.sensitivity(SAMPLES, weights=weights, **PLAIN).together.snr_db + 5


@pytest.mark.whole
def test_sensitivity_ranks_every_op_of_sample_model():
    model = wb.load("mobilenet_float.tflite")
    ranking = model.sensitivity(generate_training_set(24), trials=12)
    assert sorted(ranking.table["op"]) == list(model.ops["op"][:-1])
    assert "before the final SOFTMAX" in ranking.summary()
    assert np.isfinite(ranking.table["snr_db"]).all()
    assert ranking.together.snr_db < ranking.table["snr_db"].median()


def test_sensitivity_is_measured_before_saturated_softmax():
    b = wb.Builder()
    weights = np.eye(16, dtype=np.float32)
    logits = b.fully_connected(b.input((1, 16)), weights, 200 * weights[0])
    ranking = b.build(b.softmax(logits)).sensitivity(SAMPLES, trials=4)
    assert ranking.worst(2) == [0]
    assert 20 < ranking.table["snr_db"][0] < 60


def test_sensitivity_rejects_quantized_model():
    with pytest.raises(InputError, match="float model"):
        wb.load("mobilenet.tflite").sensitivity(generate_training_set(1))
