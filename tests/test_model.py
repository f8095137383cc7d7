import pickle

import numpy as np
import pytest

import workbench as wb
from tests.support.models import make_chain_model, make_floats

SAMPLES = [make_floats(1, 2, 3, 4)]
INVALID_CALLS = {
    "Did you mean profile": lambda model: model.graph(profiles=[]),
    "program.schedule, not this Program": lambda model: model.graph(schedule=model.compile("npu")),
    "plan has no option backend": lambda model: model.plan(backend="npu"),
    "Did you mean activations": lambda model: model.quantize(SAMPLES, activation="int16"),
    "sensitivity has no option k": lambda model: model.sensitivity(SAMPLES, k=3),
    "Did you mean normalize": lambda model: model.compile().run(normalise="imagenet"),
    "no option graph": lambda model: model.compile(graph=None),
    "no option deferred": lambda model: model.diff(deferred=True),
    "no option network": lambda model: model.run(network=None),
    "has no option network. It takes": lambda model: model.evaluate(SAMPLES, network=None),
    "Did you mean tolerance": lambda model: model.diff(tolerence=1),
    "Did you mean capture": lambda model: model.run(captures=True),
    "Did you mean shapes": lambda model: wb.load(model.to_bytes(), shape=(4,)),
    "diff has no option signature": lambda model: model.diff(signature="serving_default"),
    "no option later": lambda model: model.compile("reference").submit(later=True),
    "profile has no option graph": lambda model: model.compile("reference").profile(graph=None),
    r"many_inputs\[1\] is None": lambda model: list(model.compile().burst([*SAMPLES, None])),
    "None is not a path": lambda model: model.save(None),
    "not as .tosa": lambda model: wb.load(model.to_bytes("onnx")).to_bytes("tosa"),
    "Download it first": lambda model: wb.load("https://models.invalid/m.tflite"),
    "at least one backend": lambda model: model.diff(backends=None),
    "A shape is a list": lambda model: wb.load(model.to_bytes(), shapes="1x4"),
}


@pytest.mark.parametrize("pattern", INVALID_CALLS)
def test_invalid_call_raises_descriptive_error(pattern):
    with pytest.raises(wb.WorkbenchError, match=pattern):
        INVALID_CALLS[pattern](make_chain_model())


def test_model_made_from_a_sample_is_not_called_one():
    model = wb.load("mobilenet.tflite").cast_io(outputs="float32")
    assert model.network.provenance_notes == [f"{model.name} is made from a built-in sample."]


@pytest.mark.whole
def test_verdict_about_a_sample_names_it_as_a_sample(tmp_path):
    sample, note = wb.load("mobilenet.tflite"), "mobilenet.tflite is a built-in sample."
    copy = wb.load(sample.save(tmp_path / "mobilenet.tflite"))
    get_verdicts = [
        lambda model: model.plan("1MB").verdict,
        lambda model: model.shrink().summary(),
        lambda model: model.compile("npu", cascades=[]).schedule.summary(),
        lambda model: model.diff(
            None, "reference", against={"output_0": np.int8([0] * 12)}
        ).summary(),
        lambda model: copy.diff(None, "reference", against=model).summary(),
        lambda model: model.evaluate(wb.sample_pictures()[:1], backend="reference").summary(),
    ]
    for get_verdict in get_verdicts:
        assert note in get_verdict(sample)
        assert note not in get_verdict(copy)


@pytest.mark.parametrize(
    ("source_format", "file_name"),
    [("tflite", "m.tflite"), ("tflite", "m.onnx"), ("onnx", "m.onnx")],
)
def test_save_keeps_the_labels_given_to_load(tmp_path, source_format, file_name):
    model = wb.load(make_two_output_model().to_bytes(source_format), labels=["a", "", "c, d"])
    assert wb.load(model.save(tmp_path / file_name)).labels == ["a", "", "c, d"]


def make_two_output_model(labels=None):
    b = wb.Builder()
    x = b.input((1, 3))
    return b.build(b.neg(x), b.abs(x), labels=labels)


def test_top_k_gives_embedded_labels_only_to_their_own_output(tmp_path):
    model = wb.load(make_two_output_model(list("abc")).to_bytes())
    packaged = wb.load_program(model.compile("reference").save(tmp_path / "m.wbp"))
    for result in (
        model.run(make_floats(1, 2, 3), "reference"),
        packaged.run(make_floats(1, 2, 3)),
    ):
        assert result.top_k(1).table["label"].tolist() == ["a"]
        assert result.top_k(1, output=1).table["label"].tolist() == ["class 2"]


def test_model_pickles_after_analysis():
    model = make_chain_model()
    expected = model.summary()
    assert pickle.loads(pickle.dumps(model)).summary() == expected


def test_diff_accepts_backend_keyword():
    assert set(make_chain_model().diff(backend="reference").table["backend"]) == {"reference"}


def test_compile_parses_arena_size_suffix():
    assert "of 65,536 bytes" in make_chain_model().compile(arena_size="64KB").arena.summary()


def test_quantize_warning_names_the_calling_file():
    b = wb.Builder()
    with pytest.warns(UserWarning, match="Left in float") as records:
        b.build(b.relu(b.sin(b.input((4,))))).quantize(
            [make_floats(1, 2, 3, 4), make_floats(0, 5, 1, 2)]
        )
    assert {record.filename for record in records} == {__file__}


def test_profile_and_benchmark_compile_the_model_and_pass_options():
    model = make_chain_model()
    profile = model.profile(backend="reference", runs=2, fill="ones")
    assert (profile.backend, profile.runs, len(profile.table)) == ("reference", 2, len(model.ops))
    benchmark = model.benchmark(backend="reference", repeat=3, number=2, fill="ones")
    assert (len(benchmark.times), benchmark.number) == (3, 2)
    assert "filled with ones" in profile.notes[0] + benchmark.notes[0]
