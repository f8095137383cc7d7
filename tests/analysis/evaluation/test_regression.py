"""`evaluate` on regression, image-to-image models and autoencoders, and with `metric`."""

import numpy as np
import pytest
from PIL import Image

import workbench as wb
from tests.support.task_models import make_argmax_segmenter
from workbench.errors import InputError

RNG = np.random.default_rng(0)
X = RNG.standard_normal((20, 8), np.float32)
ENCODER, DECODER = RNG.standard_normal((2, 8), np.float32), RNG.standard_normal((8, 2), np.float32)


def make_dense_model(*weights):
    b = wb.Builder()
    x = b.input((1, 8))
    for matrix in weights:
        x = b.fully_connected(x, matrix)
    return b.build(x)


def evaluate(model, data, **options):
    return model.evaluate(data, backend="reference", **options)


def assert_signal_metrics(metrics, actual, expected):
    error = np.float64(actual) - expected
    snr_db = 10 * np.log10(np.square(expected).sum() / np.square(error).sum())
    values = [snr_db, abs(error).mean(), abs(error).max()]
    assert [metrics[key] for key in ("snr_db", "mae", "max_error")] == pytest.approx(values, 1e-4)


@pytest.mark.parametrize(
    "make_data",
    [
        lambda x, y: (x, y),
        lambda x, y: (x.tolist(), y.tolist()),
        lambda x, y: zip(x.tolist(), y.tolist(), strict=True),
        lambda x, y: {"x": x, "y": y},
    ],
)
def test_model_of_one_number_takes_flat_samples(make_data):
    b, x = wb.Builder(), np.linspace(0, 1, 5)
    model = b.build(b.mul(b.input((1, 1)), 2.0))
    result = evaluate(model, make_data(x, 3 * x))
    assert (result.labelled, result.metrics["mae"]) == (5, pytest.approx(0.5))


@pytest.mark.parametrize("output_count", [1, 2])
def test_real_labels_select_regression(output_count):
    weights = ENCODER[:output_count]
    y = (X @ weights.T + RNG.normal(0, 0.1, (20, output_count))).squeeze()
    result = evaluate(make_dense_model(weights), (X, y))
    assert (result.task, result.labelled, result.headline) == ("regression", 20, "snr_db")
    assert_signal_metrics(result.metrics, (X @ weights.T).squeeze(), y)
    errors = np.square(X @ weights.T - y.reshape(20, -1)).sum(axis=1)
    assert list(result.worst["sample"]) == [f"sample {i}" for i in np.argsort(-errors)]
    assert [sample.preview is not None for sample in result.worst_samples].count(True) == 6


def test_autoencoder_is_scored_against_its_input(tmp_path):
    model = make_dense_model(ENCODER, DECODER)
    for index, row in enumerate(X):
        (tmp_path / ("normal", "anomaly")[index % 2]).mkdir(exist_ok=True)
        np.save(tmp_path / ("normal", "anomaly")[index % 2] / f"{index}.npy", row)
    for data in (X, (X, X), tmp_path):
        result = evaluate(model, data)
        assert_signal_metrics(result.metrics, X @ ENCODER.T @ DECODER.T, X)
        assert "top_1" not in result.metrics and "top-1" not in repr(result)
    with pytest.raises(InputError, match=r"labels are classes.*autoencoder"):
        evaluate(model, (X, np.arange(20) % 2))


def test_unlabelled_outputs_are_scored_against_the_baseline():
    other = DECODER + 0.01
    result = evaluate(
        make_dense_model(ENCODER, DECODER), X, against=make_dense_model(ENCODER, other)
    )
    assert_signal_metrics(result.metrics, X @ ENCODER.T @ DECODER.T, X @ ENCODER.T @ other.T)
    assert result.metrics["agreement_snr_db"] == result.metrics["snr_db"]
    assert np.isnan(result.agreement)


def test_row_of_unknown_task_gets_both_kinds_of_agreement():
    result = evaluate(make_dense_model(ENCODER), X, against=make_dense_model(ENCODER * 2))
    assert (result.task, result.agreement) == (None, 1)
    assert result.metrics["snr_db"] == pytest.approx(20 * np.log10(2))
    assert "changed class" not in result.summary()


def test_true_images_are_scaled_as_the_inputs_are(tmp_path):
    b = wb.Builder()
    model = b.build(b.add(b.input((1, 4, 4, 3)), np.full((1, 4, 4, 3), 0.2, np.float32)))
    for name in ("inputs", "targets"):
        (tmp_path / name).mkdir()
        Image.new("RGB", (9, 9), (255, 0, 255)).save(tmp_path / name / "a.png")
    metrics = evaluate(model, tmp_path, normalize="[-1,1]").metrics
    expected = pytest.approx([20 * np.log10(1 / 0.2), 20 * np.log10(2 / 0.2), 0.2])
    assert [metrics[key] for key in ("snr_db", "psnr_db", "mae")] == expected


def test_metric_function_is_averaged_for_each_target():
    def distance(result, label):
        return abs(result.outputs[0][0, 0] - label["x"])

    data = [(row, {"x": 1.0}) for row in X]
    model, other = make_dense_model(ENCODER), make_dense_model(-ENCODER)
    result = evaluate(model, data, metric=distance, against=other)
    expected = [abs(sign * X @ ENCODER[0] - 1).mean() for sign in (1, -1)]
    assert list(result.table["distance"]) == pytest.approx(expected)
    assert (result.headline, result.metrics["distance"]) == ("distance", pytest.approx(expected[0]))


def test_metric_function_adds_to_the_metrics_of_the_task():
    y = (X @ ENCODER.T).argmax(axis=1) * (np.arange(20) > 9)
    result = evaluate(
        make_dense_model(ENCODER),
        (X, y),
        task="classification",
        metric=lambda r, label: {"hit": r.top_k(1).ids[0, 0] == label, "ones": label or None},
    )
    assert result.metrics["hit"] == result.top_1 < 1 == result.metrics["ones"]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (X, {"metric": "mse"}, "metric must be a function"),
        (X, {"metric": lambda result, _: result.arrays[0]}, "must return a number"),
        (X, {"threshold": 50}, r"threshold must be in \[0, 1\]"),
        (X, {"classes": ["cat"]}, "for the task detection"),
        (X, {"task": "detection"}, "are not those of"),
        (X, {"annotations": "."}, "must be a directory"),
        (X, {"scheduler": "cluster"}, "tcp://HOST:PORT"),
        ((X, X[:, :3]), {}, "sample 0: the label is 3, but the output is 1×2"),
        ((X, np.full((20, 2), np.nan)), {}, "NaN"),
        (X, {"task": "regression", "against": make_argmax_segmenter()}, "no sample"),
    ],
)
def test_invalid_arguments_are_rejected(data, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(make_dense_model(ENCODER), data, **options)
