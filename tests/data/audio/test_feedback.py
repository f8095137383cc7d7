"""Models that pass their state through inputs and outputs."""

import numpy as np
import pytest
import soundfile

import workbench as wb
from tests.support.shared import get_shared_path
from workbench.data.calibration_inputs import iterate_inputs
from workbench.data.options import InputOptions

CLIP = wb.Audio(np.float32([1, 2, 3, 4, 5, 6]) / 8, 16000)


def make_accumulator(output_names=("totals_next", "maxima_next")):
    """Return a model whose last output is the sum of two states, which it lists in reverse."""
    b = wb.Builder()
    x, totals, maxima = (b.input((1, 2), name=name) for name in ("x", "totals", "maxima"))
    totals = b.add(totals, x, name=output_names[0])
    maxima = b.maximum(maxima, x, name=output_names[1])
    return b.build(maxima, totals, b.sum(b.sub(totals, maxima), [1]))


def get_scores(model, inputs, frontend="waveform"):
    return (8 * model.run(inputs, "reference", frontend=frontend).timeline.scores[:, 0]).tolist()


def test_state_is_paired_by_name_and_carried():
    model = make_accumulator()
    assert get_scores(model, CLIP) == [0, 3, 10]
    assert get_scores(model, {"x": CLIP, "totals": np.float32([[1, 0]])}) == [8, 11, 18]
    inputs = model.prepare(CLIP, frontend="waveform")
    assert "output_1 to input_1, output_0 to input_2" in inputs.notes[0]
    assert not inputs.is_synthetic
    assert inputs.run_sample(model.compile("reference").interpreter.run)[2] == 10 / 8


def test_view_separates_the_notes_of_the_inputs():
    html = make_accumulator().run(CLIP, "reference", frontend="waveform")._repr_html_()
    assert "input_1: zero at the start; input_2" in html


def test_ambiguous_state_needs_a_setting():
    model = make_accumulator(("a", "b"))
    with pytest.raises(wb.InputError, match=r"ambiguous.*feedback=1to2"):
        model.prepare(CLIP, frontend="waveform")
    assert get_scores(model, CLIP, "waveform:feedback=1to1+0to2") == [0, 3, 10]
    assert not model.prepare(CLIP, frontend="waveform:feedback=none", fill="ones").audio.feedback
    for setting, message in (("2to1", "cannot pass output 2 to input 1"), ("1", "must be like")):
        with pytest.raises(wb.InputError, match=message):
            model.prepare(CLIP, frontend=f"waveform:feedback={setting}")


def test_quantized_state_starts_at_real_zero_and_is_rescaled():
    b = wb.Builder()
    x = b.input((1, 2), "int8", scale=1 / 8)
    state = b.input((1, 2), "int8", scale=1 / 8, zero_point=-100)
    total = b.add(x, state, scale=1 / 16, zero_point=7)
    assert get_scores(b.build(b.reshape(total, [2]), total), CLIP) == [1, 4, 9]


def test_calibration_sees_the_carried_state():
    options = InputOptions(frontend="waveform")
    runs = iterate_inputs(make_accumulator().network, [CLIP, CLIP], options, "Reading")
    assert [8 * totals.sum() for _, totals, _ in runs] == [0, 3, 10] * 2


def test_context_repeats_the_end_of_the_previous_window():
    b = wb.Builder()
    model = b.build(b.relu(b.input((1, None))))
    frontend = "waveform:hop_ms=0.25,context_ms=0.0625"
    timeline = model.run(CLIP, "reference", frontend=frontend).timeline
    assert (8 * timeline.scores).tolist() == [[0, 1, 2, 3, 4], [4, 5, 6, 0, 0]]
    assert (16000 * timeline.seconds).tolist() == [[0, 4], [4, 8]]


@pytest.mark.whole
def test_silero_scores_equal_a_loop_on_onnxruntime():
    import onnxruntime

    path = get_shared_path("field/silero-vad_silero_vad_16k_op15.onnx")
    clip, model = get_shared_path("audio/yes_1000ms.wav"), wb.load(path)
    with pytest.raises(wb.InputError, match="waveform:hop_ms=32,context_ms=4"):
        model.run(clip, frontend="waveform")
    samples = np.pad(soundfile.read(clip, dtype="float32")[0], (64, 384))
    session, state, expected = onnxruntime.InferenceSession(path), np.zeros((2, 1, 128), "f4"), []
    for start in range(0, 16000, 512):
        window = samples[np.newaxis, start : start + 576]
        score, state = session.run(None, {"input": window, "state": state, "sr": np.array(16000)})
        expected.append(score.item())
    actual = model.run(clip, frontend="waveform:hop_ms=32,context_ms=4").timeline.table.score
    np.testing.assert_allclose(actual, expected, atol=1e-4)
