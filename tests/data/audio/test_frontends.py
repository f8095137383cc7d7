"""Front ends against outside implementations, which record_features.py ran."""

import zlib
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests.support.audio_models import make_identity_model, make_melody

with np.load(Path(__file__).with_name("features.npz")) as archive:
    RECORDED = dict(archive)
CLIP = wb.Audio(RECORDED["pcm"], 16000)
FRONTENDS = [key for key, array in RECORDED.items() if array.ndim == 2]


def compute_features(clip, frontend, shape=(1, None, 40), dtype="float32", **quantization):
    model = make_identity_model(shape, dtype, **quantization)
    return model.prepare(clip, frontend=frontend).arrays[0][0]


@pytest.mark.parametrize("frontend", FRONTENDS)
def test_features_equal_outside_implementation(frontend):
    expected = RECORDED[frontend]
    actual = compute_features(CLIP, frontend, (1, None, expected.shape[1]))
    np.testing.assert_allclose(actual, expected, 0, 0 if "micro" in frontend else 1e-4, strict=True)


@pytest.mark.whole
def test_micro_features_of_a_minute_equal_pymicro_features():
    clip = wb.Audio(np.resize(RECORDED["pcm"][1:], 60 * 16000), 16000)
    assert zlib.crc32(compute_features(clip, "micro:step_ms=10")) == RECORDED["minute_crc32"]


def test_micro_features_are_scaled_to_int8_as_esphome_does():
    real = RECORDED["micro:step_ms=10"]
    integers = np.rint(real * 25.6).astype(int)
    standard, other = (
        compute_features(CLIP, "micro:step_ms=10", dtype="int8", scale=scale, zero_point=-128)
        for scale in (0.102175, 0.125)
    )
    assert np.array_equal(standard, np.minimum((integers * 256 + 333) // 666 - 128, 127))
    assert np.array_equal(other, np.minimum(np.floor(real / 0.125 + 0.5) - 128, 127))


def test_settings_are_the_same_as_text_and_as_a_dict():
    text = "logmel: convention=librosa, power=1.5, normalize_peak=True"
    settings = {"type": "logmel", "convention": "librosa", "power": 1.5, "normalize_peak": True}
    assert np.array_equal(compute_features(CLIP, text), compute_features(CLIP, settings))


def test_preprocessor_is_a_model_or_a_path_with_settings(tmp_path):
    preprocessor = make_identity_model((1, 480), "int16")
    path = preprocessor.save(tmp_path / "frames.tflite")
    frames = np.lib.stride_tricks.sliding_window_view(RECORDED["pcm"], 480)
    for frontend, step in [
        (preprocessor, 320),
        (path, 320),
        (f"{path}:step_ms=10", 160),
        ({"type": preprocessor, "step_ms": 5}, 80),
    ]:
        actual = compute_features(CLIP, frontend, (1, None, 480), "int16")
        assert np.array_equal(actual, frames[::step])
    with pytest.raises(wb.InputError, match="gives int16 and the input is float32"):
        compute_features(CLIP, preprocessor, (1, None, 480))


def test_preprocessor_with_a_framer_takes_each_sample_once():
    b, options = wb.Builder(), {"frame_size": 800, "frame_step": 400, "prefill": True}
    outputs = [b.tensor((1, 800), "int16"), b.tensor((), "bool")]
    frame, _ = b.custom("SignalFramer", b.input((400,), "int16"), outputs=outputs, options=options)
    actual = compute_features(CLIP, b.build(frame), (1, None, 800), "int16")
    assert np.array_equal(actual[:, 400:].ravel(), RECORDED["pcm"])
    assert np.array_equal(actual[1:, :400], actual[:-1, 400:])


@pytest.mark.parametrize(
    ("frontend", "message"),
    [
        (None, 'needs a front end.*frontend="micro".*logmel, mfcc, waveform.*preprocessor'),
        ("mel", "names no front end: got 'mel'.*logmel"),
        (3, "names no front end: got 3"),
        ({"channels": 3}, 'need the key "type"'),
        ("mfcc:n_mels=3", "has no setting 'n_mels'.*channels"),
        ("mfcc:13", "has no setting '13'"),
        ("mfcc:channels=2.5", "channels must be an integer in"),
        ("mfcc:step_ms=nan", "step_ms must be a number in"),
        ("mfcc:step_ms=0.01", "step_ms must be at least 0.0625"),
        ("mfcc:convention=kaldi", "tensorflow or librosa, got 'kaldi'"),
        ("mfcc:coefficients=41", "at most channels"),
        ("logmel:fft_length=256", "at least the window's 480 samples"),
        ("micro:sample_rate=8000", "max_hz must be.*half of sample_rate"),
        ("micro:hop_ms=30", "hop_ms must be a multiple of the frames' step of 20 ms"),
        ("micro:hop_ms=1000", "at most the window's 980 ms"),
        ("logmel:channels=64", "1×49×40 does not hold frames of .*64 features"),
        ("waveform", "does not hold frames of waveform"),
        (make_identity_model((1, 8, 8)), "must take one frame"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_invalid_frontend_names_the_cause(frontend, message):
    with pytest.raises(wb.InputError, match=message):
        compute_features(make_melody(), frontend, (1, 49, 40))
