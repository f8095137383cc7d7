"""`quantize` turns a uint8 model into int8."""

import numpy as np
import pytest

import workbench as wb
from tests.support import external_runtimes
from tests.support.shared import get_shared_model_path, get_shared_path
from workbench.cli import main

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(0, 256, (1, 6, 6, 4), np.uint8)


def convert_and_run(model, arrays):
    """Return the int8 model, and the real outputs of the source on LiteRT and of it on TFLM."""
    int8 = wb.load(model.quantize().to_bytes())
    assert not any(tensor.dtype == np.uint8 for tensor in int8.network.main.tensors)
    assert not int8.check_fit("cortex-m4").problems
    signed = [(array ^ 0x80).view(np.int8) for array in arrays]
    expected = external_runtimes.make_litert_runner(model)(arrays)
    actual = external_runtimes.make_tflm_runner(int8, 64 << 20)(signed)
    for own, other in zip(int8.run(signed).arrays, actual, strict=True):
        assert np.array_equal(own.ravel(), other.ravel())
    sides = (model, expected), (int8, actual)
    return int8, *([t.dequantize(a) for t, a in zip(m.outputs, o, strict=True)] for m, o in sides)


def make_conv_model(low, high, zero_point):
    b = wb.Builder()
    x = b.input(PIXELS.shape, "uint8", scale=0.02, zero_point=120)
    values = np.random.default_rng(1).integers(low, high, (5, 3, 3, 4), np.uint8, endpoint=True)
    weights = b.constant(values, scale=0.01, zero_point=zero_point)
    return b.build(
        b.conv_2d(x, weights, np.int32([900, -900, 0, 5, 77]), scale=0.5, zero_point=128)
    )


def test_weights_that_fit_symmetric_int8_convert_exactly():
    int8, (expected,), (actual,) = convert_and_run(make_conv_model(0, 227, 100), [PIXELS])
    assert np.array_equal(actual, expected) and len(np.unique(expected)) > 20
    assert int8.inputs[0].quantization.zero_point == -8


def test_lopsided_weights_are_rounded_again():
    model = make_conv_model(0, 255, 40)
    _, (expected,), (actual,) = convert_and_run(model, [PIXELS])
    assert np.abs(actual - expected).max() <= 0.5
    summary = model.quantize([PIXELS]).summary()
    assert "5 of 5 weight channels" in summary and "the first 1 sample" in summary


def test_ops_that_requantize_only_in_uint8_get_a_quantize_op():
    b = wb.Builder()
    x = b.input(PIXELS.shape, "uint8", scale=0.05, zero_point=120)
    clamped = b.relu6(x, scale=6 / 255, zero_point=0)
    joined = b.concatenation(x, clamped, axis=3, scale=0.06, zero_point=110)
    int8, (expected,), (actual,) = convert_and_run(b.build(joined), [PIXELS])
    assert list(int8.ops["type"]).count("QUANTIZE") == 3
    assert np.abs(actual - expected).max() <= 0.061


def test_options_for_float_models_are_refused():
    with pytest.raises(wb.InputError, match="keep_float applies only to a float model"):
        make_conv_model(0, 227, 100).quantize(keep_float=[0])


def test_command_needs_no_samples(tmp_path, capsys):
    make_conv_model(0, 227, 100).save(tmp_path / "uint8.tflite")
    assert main(["quantize", str(tmp_path / "uint8.tflite"), "-o", str(tmp_path / "a.tflite")]) == 0
    assert "random noise" in capsys.readouterr().out
    assert wb.load(tmp_path / "a.tflite").inputs[0].dtype == np.int8


def test_opaque_custom_op_is_refused():
    with pytest.raises(wb.UnsupportedError, match="edgetpu-custom-op"):
        wb.load(get_shared_model_path("split_concat_edgetpu")).quantize()


def convert_public_model(name, image):
    model = wb.load(get_shared_model_path(name))
    arrays = model.prepare(get_shared_path(f"images/{image}"), fill="zeros").arrays
    int8, expected, actual = convert_and_run(model, arrays)
    assert int8.labels == model.labels and int8.network.attachments == model.network.attachments
    assert int8.network.metadata.get("TFLITE_METADATA") == model.network.metadata.get(
        "TFLITE_METADATA"
    )
    return int8, expected, actual


@pytest.mark.whole
@pytest.mark.parametrize("name", ["mobilenet_v1_0.25_128_quant", "tf2_mobilenet_v2_1.0_224_ptq"])
def test_public_classifier_keeps_its_scores(name):
    int8, (expected,), (actual,) = convert_public_model(name, "grace_hopper.bmp")
    assert actual.argmax() == expected.argmax() and np.abs(actual - expected).max() < 0.05
    assert "QUANTIZE" not in list(int8.ops["type"])


@pytest.mark.whole
def test_public_detector_keeps_its_detections():
    _, expected, actual = convert_public_model("traffic_model", "traffic_0001.bmp")
    assert np.count_nonzero(actual[2] > 0.3) == np.count_nonzero(expected[2] > 0.3) == 3
    actual_rows, expected_rows = (
        np.column_stack([array[0, :3] for array in side[:3]])[np.argsort(side[0][0, :3, 1])]
        for side in (actual, expected)
    )
    assert np.abs(actual_rows - expected_rows).max() < 0.05  # box, class and score


def test_card_says_that_stored_inputs_move_and_a_fill_stays_stored():
    model = make_conv_model(0, 227, 100).quantize()
    assert "subtract 128 from each stored value" in model.summary()
    assert not model.prepare(fill="zeros").arrays[0].any()
