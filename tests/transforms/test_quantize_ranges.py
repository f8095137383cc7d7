"""Signals that share a scale with sentinels, masks or far larger values."""

import warnings

import numpy as np
import pytest

import workbench as wb
from tests.support import external_runtimes
from tests.support.shared import get_shared_path

FLT_MAX = float(np.finfo(np.float32).max)
SHAPE = (1, 4, 4, 2)
PADDINGS = [[0, 0], [1, 1], [1, 1], [0, 0]]
CHECKERBOARD = (np.indices(SHAPE)[1:3].sum(axis=0) % 2).astype(bool)


def make_samples(shape=SHAPE, count=8):
    return list(np.random.default_rng(0).normal(size=(count, *shape)).astype(np.float32))


def quantize_recording_warnings(model, samples, **options):
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always", UserWarning)
        return model.quantize(samples, **options), [str(record.message) for record in records]


def run_on_litert(model, sample):
    """Return the first output, dequantized."""
    outputs = external_runtimes.make_litert_runner(model)(model.prepare(sample).arrays)
    return model.outputs[0].dequantize(outputs[0])


def measure_error(model, quantized, sample, channels=slice(None)):
    """Return the largest error in `channels`, as a fraction of their largest magnitude."""
    expected, actual = (run_on_litert(side, sample)[..., channels] for side in (model, quantized))
    return np.abs(actual - expected).max() / np.abs(expected).max()


def make_sentinel_mask(sentinel, elsewhere):
    return np.where(CHECKERBOARD, sentinel, elsewhere).astype(np.float32)


SENTINEL_INSERTIONS = {
    "pad": lambda b, x, value: b.padv2(x, PADDINGS, value),
    "pad_transpose": lambda b, x, value: b.transpose(b.padv2(x, PADDINGS, value), [0, 2, 1, 3]),
    "concat": lambda b, x, value: b.concatenation(
        x, np.full((1, 1, 4, 2), value, np.float32), axis=1
    ),
    "minimum": lambda b, x, value: b.minimum(x, make_sentinel_mask(value, -value)),
    "fill": lambda b, x, value: b.concatenation(x, b.fill([1, 1, 4, 2], value), axis=1),
    "select": lambda b, x, value: b.select_v2(CHECKERBOARD, x, np.float32(value)),
    "add": lambda b, x, value: b.add(x, make_sentinel_mask(value, 0)),
}
SATURATING_INSERTIONS = ("pad", "pad_transpose", "concat", "minimum")


@pytest.mark.parametrize(
    ("sentinel", "activations"), [(-FLT_MAX, "int8"), (-np.inf, "int16"), (-1e4, "int8")]
)
@pytest.mark.parametrize("insertion", SENTINEL_INSERTIONS)
def test_sentinel_before_max_pool_does_not_set_scale(insertion, sentinel, activations):
    b = wb.Builder()
    x = SENTINEL_INSERTIONS[insertion](b, b.mul(b.input(SHAPE), 2.0), sentinel)
    model, samples = b.build(b.max_pool_2d(x, filter=3, stride=1, padding="valid")), make_samples()
    quantized, _ = quantize_recording_warnings(model, samples, activations=activations)
    assert measure_error(model, quantized, samples[0]) < 0.03
    if insertion in SATURATING_INSERTIONS:
        assert set(quantized.ops["dtype"]) == {activations}
        arrays = quantized.prepare(samples[0]).arrays
        np.testing.assert_array_equal(
            external_runtimes.make_tflm_runner(quantized)(arrays), quantized.run(arrays).arrays
        )


@pytest.mark.parametrize("sentinel", [-FLT_MAX, -np.inf])
def test_sensitivity_ignores_discarded_sentinel(sentinel):
    b = wb.Builder()
    padded = b.padv2(b.input(SHAPE), PADDINGS, sentinel)
    model = b.build(b.max_pool_2d(padded, filter=3, stride=1, padding="valid"))
    assert model.sensitivity(make_samples()).table["snr_db"].min() > 35


def test_sentinel_in_output_is_rejected():
    b = wb.Builder()
    model = b.build(b.padv2(b.input(SHAPE), PADDINGS, -FLT_MAX))
    with pytest.raises(wb.InputError, match=r"op 0 PADV2.*float_io=True"):
        model.quantize(make_samples())


def test_clamping_sentinel_keeps_model_integer():
    b = wb.Builder()
    model = b.build(b.softmax(b.minimum(b.maximum(b.input(SHAPE), -FLT_MAX), np.inf)))
    quantized, messages = quantize_recording_warnings(model, make_samples())
    assert not messages
    assert measure_error(model, quantized, make_samples()[0]) < 0.03


def add_boxes_and_scores(b):
    x = b.input(SHAPE)
    return b.concatenation(b.mul(x, 100.0), b.logistic(x), axis=3)


def add_packed_boxes_and_scores(b):
    x = b.input(SHAPE)
    return b.reshape(b.pack(b.mul(x, 100.0), b.logistic(x), axis=3), [1, 16, 4])


def add_shared_head(b):
    weights = np.float32([[300, 0], [0, 300], [0.2, 0], [0, 0.2]]).reshape(4, 1, 1, 2)
    return b.conv_2d(b.input(SHAPE), weights, None)


@pytest.mark.parametrize(
    ("add_ops", "cause", "float_ops"),
    [
        (add_boxes_and_scores, "op 2 CONCATENATION", []),
        (add_packed_boxes_and_scores, "op 2 PACK", []),
        (lambda b: b.add(b.input((1, 4, 4, 4)), np.float32([900, 900, 0, 0])), "op 0 ADD", []),
        (lambda b: b.mul(add_boxes_and_scores(b), 0.5), r"op 3 MUL.*keep_float=\[3\]", [3]),
        (add_shared_head, r"op 0 CONV_2D.*keep_float=\[0\]", [0]),
    ],
)
def test_output_that_loses_channels_is_rejected_and_remedies_work(add_ops, cause, float_ops):
    b = wb.Builder()
    model = b.build(add_ops(b))
    samples = make_samples(model.inputs[0].shape)
    with pytest.raises(wb.InputError, match=f"{cause}.*float_io=True"):
        quantize_recording_warnings(model, samples)
    for options in ({"float_io": True, "keep_float": float_ops}, {"activations": "int16"}):
        quantized, _ = quantize_recording_warnings(model, samples, **options)
        assert measure_error(model, quantized, samples[0], slice(2, None)) < 0.05


@pytest.mark.parametrize(
    "read_scores",
    [
        lambda b, x: b.slice(x, [0, 0, 0, 2], [1, 4, 4, 2]),
        lambda b, x: b.split(3, b.reshape(x, [1, 2, 8, 4]), num_splits=2)[1],
        lambda b, x: b.conv_2d(x, np.float32([0.01, 0, 9, 9]).reshape(1, 1, 1, 4), None),
    ],
)
def test_small_signal_survives_inner_concatenation(read_scores):
    b = wb.Builder()
    model, samples = b.build(read_scores(b, add_boxes_and_scores(b))), make_samples()
    quantized, messages = quantize_recording_warnings(model, samples)
    assert "no int8 scale holds both large and small values: CONCATENATION" in messages[0]
    assert quantized.outputs[0].dtype == np.int8
    assert measure_error(model, quantized, samples[0]) < 0.03


def test_amplified_channel_is_traced_to_first_op():
    b = wb.Builder()
    weights = np.float32([0, 0, 1, 1]).reshape(1, 1, 1, 4)
    model = b.build(b.conv_2d(add_shared_head(b), weights, None))
    with pytest.raises(wb.InputError, match=r"100.0% of.*op 0 CONV_2D.*keep_float=\[0, 1\]"):
        model.quantize(make_samples(), equalize=False)


@pytest.mark.parametrize(
    "add_ops",
    [
        lambda b, x: b.maximum(x, b.mul(x, 0.01)),
        lambda b, x: b.add(x, b.mul(x, 0.001)),
        lambda b, x: b.softmax(b.add(x, np.float32([0, -12]))),
        lambda b, x: b.conv_2d(
            b.concatenation(x, b.mul(x, 0.001), axis=3), np.ones((2, 1, 1, 4), np.float32), None
        ),
    ],
    ids=["leaky_relu", "small_residual", "unlikely_class", "dead_branch"],
)
def test_negligible_signal_keeps_model_integer(add_ops):
    b = wb.Builder()
    quantized, messages = quantize_recording_warnings(
        b.build(add_ops(b, b.input(SHAPE))), make_samples()
    )
    assert not messages
    assert set(quantized.ops["dtype"]) == {"int8"}


@pytest.mark.parametrize("is_additive", [False, True])
def test_attention_mask_works_when_samples_mask_nothing(is_additive):
    b = wb.Builder()
    scores, mask = b.input((2, 4)), b.input((4,))
    addend = mask if is_additive else b.mul(b.sub(1.0, mask), -1e9)
    model = b.build(b.softmax(b.add(scores, b.reshape(addend, [1, 4]))))
    visible, hidden = (0, -1e9) if is_additive else (1, 0)
    samples = [[x, np.full(4, visible, np.float32)] for x in make_samples((2, 4))]
    quantized, _ = quantize_recording_warnings(model, samples)
    sample = [samples[0][0], np.float32([visible, visible, hidden, hidden])]
    assert measure_error(model, quantized, sample) < 0.03


def test_shared_padded_max_pool_matches_float():
    model, samples = (
        wb.load(get_shared_path("failing/padded_max_pool.tflite")),
        make_samples((1, 8, 8, 3)),
    )
    quantized = model.quantize(samples)
    assert measure_error(model, quantized, samples[0]) < 0.03
    assert quantized.diff(samples[0], "reference", against=model).agrees


def test_shared_boxes_and_scores_is_rejected():
    model = wb.load(get_shared_path("failing/boxes_and_scores.tflite"))
    with pytest.raises(wb.InputError, match="op 3 CONCATENATION"):
        model.quantize(make_samples((1, 8, 8, 4)))
