"""Clips that are shorter or longer than a model's window, through each interface."""

import numpy as np
import pytest
import soundfile
import soxr

import workbench as wb
from tests.support.audio_models import (
    LABELS,
    make_identity_model,
    make_melody,
    make_pitch_model,
    make_streaming_model,
    make_tone,
)
from tests.support.external_runtimes import make_tflm_runner
from tests.support.shared import get_shared_model_path, get_shared_path
from workbench.cli import main
from workbench.data.input_kinds import accepts_images


def test_short_clip_is_padded_with_silence():
    model = make_identity_model((1, 160))
    result = model.run(wb.Audio(np.ones(80), 16000), "reference", frontend="waveform")
    assert result.arrays[0].tolist() == [1] * 80 + [0] * 80
    assert "padded with 5 ms of silence" in result.notes[0] and result.timeline is None


@pytest.mark.parametrize("length", [101, 110, 157, 300])
def test_windows_of_a_long_clip_cover_every_sample(length):
    ramp = np.arange(length, dtype=np.float32) / 512
    result = make_identity_model((100,)).run(
        wb.Audio(ramp, 16000), "reference", frontend="waveform"
    )
    assert np.array_equal(np.unique(result.timeline.scores), ramp)
    assert np.array_equal(result.arrays[0], ramp[-100:])  # the loudest
    assert result.timeline.table.end_seconds.iloc[-1] == length / 16000


@pytest.mark.parametrize(
    ("shape", "is_transposed"),
    [((1, 1960), False), ((1, 49, 40, 1), False), ((1, 1, 40, 49), True), ((1, 40, None), True)],
)
def test_features_follow_the_layout_of_the_input(shape, is_transposed):
    clip = wb.Audio(make_tone(700, 1), 16000)
    expected, actual = (
        make_identity_model(each).prepare(clip, frontend="logmel").arrays[0]
        for each in ((49, 40), shape)
    )
    assert np.array_equal(actual.ravel(), (expected.T if is_transposed else expected).ravel())


def test_long_clip_has_a_timeline_and_the_outputs_of_its_loudest_window():
    model, clip = make_pitch_model(), make_melody()
    result = model.run(clip, "reference", frontend="micro", capture=True)
    table = result.timeline.table.set_index("start_seconds")
    assert list(table) == ["end_seconds", *LABELS]
    assert table[LABELS].loc[[0, 0.8, 2.4]].idxmax(axis=1).tolist() == LABELS
    assert result.top_k(1).table.label[0] == "high" and "the loudest, at 2." in result.notes[0]
    assert np.array_equal(result.tensors[model.outputs[0].index], result.arrays[0])
    assert np.array_equal(result.tensors[0], model.prepare(clip, frontend="micro").arrays[0])


def test_streaming_model_carries_state_and_reports_its_peak():
    model = make_streaming_model()
    result = model.run(make_melody(), "reference", frontend="micro", capture=True)
    program = model.compile("reference")
    chunks = result.audio.features.reshape(-1, 1, 3, 40)
    expected = [program.run(chunk).arrays[0].item() for chunk in chunks]
    table = result.timeline.table
    assert table.score.tolist() == expected and np.allclose(table.start_seconds.diff()[1:], 0.03)
    assert 2.5 < table.end_seconds[table.score.idxmax()] < 3
    assert result.arrays[0].item() == max(expected) > 0.9 > expected[-1]
    assert result.tensors[model.outputs[0].index].item() == max(expected)
    program.reset()
    assert result.inputs.run_sample(program.interpreter.run)[0].item() == max(expected)


def test_tail_appends_silence_to_a_stream():
    clip = wb.Audio(make_tone(4000, 0.32), 16000)
    inputs = make_streaming_model().prepare(clip, frontend="micro:tail_ms=600")
    assert inputs.audio.seconds[-1, 1] == 0.92 and "600 ms of silence" in inputs.notes[0]


def test_other_inputs_go_with_every_window():
    b = wb.Builder()
    model, clip = b.build(b.add(b.input((1,)), b.input((4,)))), wb.Audio(np.zeros(6), 16000)
    result = model.run([np.float32([7]), clip], "reference", frontend="waveform")
    assert result.timeline.scores.tolist() == [[7] * 4] * 3
    with pytest.raises(wb.InputError, match="only one input can be audio"):
        model.prepare([clip, clip], frontend="waveform")


def test_command_line_takes_a_frontend_and_prints_scores_over_time(tmp_path, capsys):
    soundfile.write(tmp_path / "melody.flac", make_melody().samples, 16000)
    files = [str(make_pitch_model().save(tmp_path / "m.tflite")), str(tmp_path / "melody.flac")]
    assert main(["run", *files, "--backend", "reference", "--frontend", "micro:hop_ms=100"]) == 0
    output = capsys.readouterr().out
    assert "Highest in 31 runs" in output and "█▁" in output.replace("▂", "▁").replace("▇", "█")
    assert main(["run", *files, "--backend", "reference"]) == 2
    assert "--frontend micro" in capsys.readouterr().err


@pytest.mark.whole
def test_diff_takes_the_loudest_window():
    diff = make_pitch_model().diff(make_melody(), "reference", frontend="micro")
    assert diff.agrees and "the loudest" in diff.summary()


@pytest.mark.whole
def test_directory_of_clips_feeds_quantize_and_evaluate(tmp_path):
    for label, hz in (("low", 400), ("high", 4000)):
        (tmp_path / label).mkdir()
        soundfile.write(tmp_path / label / "short.wav", make_tone(hz, 0.6, 8000 * 3), 8000 * 3)
        late = np.pad(make_tone(hz + 200), (24000, 0))
        soundfile.write(tmp_path / label / "late.flac", late, 16000)
    quantized = make_pitch_model().quantize(tmp_path, frontend="micro")
    evaluation = quantized.evaluate(tmp_path, backend="reference", frontend="micro")
    assert evaluation.metrics["top_1"] == 1
    assert "loudest window" in evaluation.summary()


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((1, 96, 96, 1), True),
        ((1, 28, 28), True),
        ((1, 32, 200, 3), True),
        ((1, None, None, 1), True),
        ((1, 49, 10, 1), False),
        ((1, 3, 40), False),
        ((1, 1960), False),
    ],
)
def test_accepts_images_tells_photographs_from_spectrograms(shape, expected):
    assert accepts_images(make_identity_model(shape).network) == expected


@pytest.mark.parametrize(
    "preprocessor",
    [
        "models/audio_preprocessor_int8",
        pytest.param("field/openmv_audio_preprocessor", marks=pytest.mark.whole),
    ],
)
def test_yes_is_recognized_from_the_features_of_tflite_micro(preprocessor, tmp_path):
    path, clip = get_shared_path(f"{preprocessor}.tflite"), get_shared_path("audio/yes_1000ms.wav")
    labels = ["silence", "unknown", "yes", "no"]
    model = wb.load(get_shared_model_path("micro_speech_quantized"), labels=labels)
    result = model.run(clip, "reference", frontend=path)
    pcm, run_preprocessor = (
        soundfile.read(clip, dtype="int16")[0],
        make_tflm_runner(path.read_bytes()),
    )
    rows = [run_preprocessor([pcm[np.newaxis, i : i + 480]])[0] for i in range(0, 15520, 320)]
    expected = model.prepare(np.concatenate(rows)).arrays[0]
    assert np.array_equal(result.inputs.arrays[0], expected)
    stereo = np.stack([soxr.resample(pcm, 16000, 44100)] * 2, 1)
    soundfile.write(tmp_path / "stereo.wav", stereo, 44100)
    for each in (result, model.run(tmp_path / "stereo.wav", "reference", frontend=path)):
        assert each.top_k(1).table.label[0] == "yes"


@pytest.mark.whole
def test_wake_word_scores_equal_tflite_micro():
    path, clip = get_shared_path("field/mww_v2_vad.tflite"), get_shared_path("audio/yes_1000ms.wav")
    result, run = wb.load(path).run(clip, frontend="micro"), make_tflm_runner(path.read_bytes())
    expected = [
        run([chunk])[0].item() / 256 for chunk in result.audio.features.reshape(-1, 1, 3, 40)
    ]
    assert result.timeline.table.score.tolist() == expected
    assert expected[0] < 0.5 < max(expected)


@pytest.mark.whole
def test_mlperf_keyword_spotter_hears_yes():
    model, clip = (
        wb.load(get_shared_model_path("kws_ref_model")),
        get_shared_path("audio/yes_1000ms.wav"),
    )
    result = model.run(clip, "reference", frontend="mfcc:normalize_peak=true")
    assert result.top_k(1).table.id[0] == 9  # of down, go, left, no, off, on, right, stop, up, yes
