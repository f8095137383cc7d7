"""The front end and the classes that MLTK's metadata states."""

import hashlib
import zlib
from pathlib import Path

import numpy as np
import pytest
from workbench_jupyter.widgets.input_choices import list_input_choices

import workbench as wb
from tests.support.audio_models import make_identity_model
from tests.support.shared import get_shared_path
from workbench.data.options import InputOptions
from workbench.formats.flatbuffer import encode
from workbench.formats.tflite.mltk_parameters import DICTIONARY, MLTK_KEY

with np.load(Path(__file__).with_name("features.npz")) as archive:
    CLIP = wb.Audio(archive["pcm"], 16000)
PARAMETERS = {
    "sample_rate_hz": 16000,
    "window_step_ms": 10,
    "filterbank_n_channels": 104,
    "pcan_enable": False,
    "noise_reduction_enable": True,
    "noise_reduction_min_signal_remaining": 0.4,
    "dc_notch_filter_enable": True,
    "dc_notch_filter_coefficient": 0.95,
    "quantize_dynamic_scale_enable": True,
    "quantize_dynamic_scale_range_db": 40.0,
}
UNION_TYPES = {bool: 1, int: 6, float: 10}


def make_mltk_model(dtype="int8", **overrides):
    network = make_identity_model((1, 8, 1, 104), dtype).network.copy()
    entries = [
        {"key": f"fe.{name}", "value_type": UNION_TYPES[type(value)], "value": {"value": value}}
        for name, value in (PARAMETERS | overrides).items()
    ]
    network.metadata[MLTK_KEY] = encode(DICTIONARY, {"entries": entries}, b"NONE")
    return wb.Model(network)


def test_features_equal_those_of_the_c_library_and_each_window_is_scaled():
    audio = make_mltk_model().prepare(CLIP).audio
    assert zlib.crc32(audio.features) == 2685955012  # of MLTK's FrontendProcessSamples, on a host
    assert {audio.get_window(index).max() for index in (0, audio.loudest_index)} == {127}


def test_explorer_offers_clips_to_a_model_that_states_its_front_end(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "yes.wav").touch()
    assert "yes.wav" in list_input_choices(make_mltk_model(), None, InputOptions())
    plain_model = make_identity_model((1, 8, 1, 104), "int8")
    assert "yes.wav" not in list_input_choices(plain_model, None, InputOptions())


def test_unsupported_front_end_is_refused():
    with pytest.raises(wb.InputError, match="log_scale_shift=5, and only 6 is supported"):
        make_mltk_model(log_scale_shift=5).prepare(CLIP)
    with pytest.raises(wb.InputError, match="gives int8, and the input is float32"):
        make_mltk_model("float32").prepare(CLIP)


def test_public_model_states_its_front_end_and_its_classes():
    model = wb.load(get_shared_path("field/mltk_keyword_spotting_on_off_v3.tflite"))
    assert model.labels == ["on", "off", "_unknown_"]
    (window,) = model.prepare(get_shared_path("audio/yes_1000ms.wav")).arrays
    assert hashlib.sha256(window).hexdigest().startswith("049193332de91fa6")
