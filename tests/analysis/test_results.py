import pickle

import numpy as np
import pytest

import workbench as wb
from tests.support.models import ALL_BACKENDS, make_chain_model, make_floats
from tests.support.shared import get_shared_model_path, get_shared_path
from workbench.analysis.top_k import TopK


def test_outputs_are_ordered_and_accept_every_alias():
    b = wb.Builder()
    x = b.input((2,))
    b.output(output_0=b.neg(x), same=b.abs(x))
    outputs = b.build().run(make_floats(1, 2)).outputs
    assert list(outputs) == ["output_0", "output_1"]
    assert outputs["output_0"].tolist() == [-1, -2]
    assert outputs["output_1"] is outputs["same"] is outputs[1]
    assert "nope" not in outputs
    with pytest.raises(wb.InputError, match="output_0"):
        outputs["nope"]


def test_default_input_is_the_sample_image_else_random():
    sample, built = wb.load("mobilenet.tflite"), make_chain_model()
    assert "own image" in sample.run().notes[0]
    assert "random" in built.run().notes[0]
    np.testing.assert_equal(built.run().arrays, make_chain_model().run().arrays)


def test_model_keeps_no_input_between_runs():
    model, array = make_chain_model(), make_floats(1, 1, 1, 1)
    expected = model.run(backend="reference").arrays
    model.compile("reference").run(array)
    model.run([array], backend="reference")
    array[:] = 9
    np.testing.assert_equal(model.run(backend="reference").arrays, expected)


ONNX_OUTPUT_NAMES = [
    ("output_1", "output_2", "inner"),
    ("output_1", "output_0", "inner"),
    ("first", "second", "output_0"),
]


@pytest.mark.parametrize(("first", "second", "inner"), ONNX_OUTPUT_NAMES)
@pytest.mark.parametrize("capture", [False, True])
def test_tensor_name_takes_precedence_over_position(tmp_path, first, second, inner, capture):
    text = f"""g (float[2] x) => (float[2] {first}, float[2] {second}) {{
        {first} = Relu(x)  {inner} = Abs(x)  {second} = Neg({inner}) }}"""
    result = wb.load(text.encode()).run(make_floats(1, -2), "reference", capture=capture)
    with np.load(result.save(tmp_path / "capture.npz")) as saved:
        for outputs in (result.outputs, saved):
            assert outputs[first].tolist() == [1, 0]
            assert outputs[second].tolist() == [-1, -2]
        assert (inner in saved) == capture
    assert list(result.outputs) == [first, second]
    assert result.outputs[0] is result.outputs[first]


def test_signature_name_takes_precedence_over_position():
    b = wb.Builder(signature="main")
    x = b.input((2,))
    b.output(output_1=b.neg(x, name="negated"), output_0=b.abs(x, name="absolute"))
    outputs = b.build().run(make_floats(1, -2), "reference").outputs
    assert outputs["output_1"].tolist() == outputs[0].tolist() == [-1, 2]
    assert outputs["output_0"].tolist() == outputs[1].tolist() == [1, 2]


@pytest.mark.parametrize("backend", ["reference", "cpu", "onnxruntime"])
def test_unpickled_model_saves_integer_outputs_as_integers(tmp_path, backend):
    b = wb.Builder()
    model = pickle.loads(pickle.dumps(b.build(b.neg(b.input((1,), "int32")))))
    saved = np.load(model.run(np.int32([2**24 + 1]), backend).save(tmp_path / "output.npy"))
    assert (saved.dtype, saved.tolist()) == (np.int32, [-(2**24) - 1])


def test_result_repr_marks_quantized_statistics_as_real():
    assert "real max" in repr(wb.load("mobilenet.tflite").run(backend="reference"))
    assert "real max" not in repr(wb.load("mobilenet_float.tflite").run(backend="reference"))


def test_results_save_as_npz_and_npy(tmp_path):
    result = make_chain_model().run(make_floats(1, 2, 3, 4), capture=True)
    with np.load(result.save(tmp_path / "all.npz")) as saved:
        assert saved["doubled"].tolist() == [2, 4, 6, 8]
        assert saved["output_0"].tolist() == [3, 5, 7, 9]
    assert np.load(result.save(tmp_path / "one.NPY")).tolist() == [3, 5, 7, 9]
    with pytest.raises(wb.InputError, match="capture=True"):
        make_chain_model().run().tensors["doubled"]


def test_top_k_is_per_row_with_ties_to_the_lower_id_and_nan_last():
    table = TopK(np.array([[0.1, 0.7, 0.7], [np.nan, -1, -2]]), 2, list("abc")).table
    assert table[["row", "label"]].values.tolist() == [[0, "b"], [0, "c"], [1, "b"], [1, "c"]]


def test_top_k_finds_the_class_axis_and_caps_k():
    top = TopK(np.array([1, 3, 2], np.uint8).reshape(1, 3, 1, 1), 10)
    assert list(top.table) == ["id", "label", "score"]
    assert top.table["id"].tolist() == [1, 2, 0]
    with pytest.raises(wb.InputError, match="k must be"):
        TopK(np.ones(3), 0)


@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_sample_model_classifies_sample_images(backend):
    program = wb.load("mobilenet.tflite").compile(backend)
    for image_path in wb.sample_pictures():
        best = program.run(image_path).top_k(1).table.iloc[0]
        assert best["label"] == image_path.stem
        assert 0 < best["score"] < 1


@pytest.mark.parametrize(
    "name",
    [
        "mobilenet_v1_0.25_128_quant",
        pytest.param("mobilenet_v2_1.0_224_quant", marks=pytest.mark.whole),
        pytest.param("tf2_mobilenet_v2_1.0_224_ptq", marks=pytest.mark.whole),
    ],
)
def test_public_mobilenet_classifies_cat_image(name):
    has_labels = wb.load(get_shared_model_path(name)).labels
    model = wb.load(
        get_shared_model_path(name),
        labels=None if has_labels else get_shared_path("images/imagenet_labels.txt"),
    )
    table = model.run(get_shared_path("images/cat.bmp")).top_k(5).table
    assert [283, "tiger cat"] in table[["id", "label"]].values.tolist()


@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_profile_has_one_row_per_op_and_counts_time_once(backend):
    model = wb.load("mobilenet.tflite")
    profile = model.compile(backend).profile(runs=1)
    table = profile.table
    assert table["op"].tolist() == model.ops["op"].tolist()
    assert table["time (ms)"].sum() == pytest.approx(profile.seconds * 1e3)
    assert table["share"].sum() == pytest.approx(1)
    assert not table.loc[table["fused_into"].notna(), "time (ms)"].any()
    assert ("cycles (estimated)" in table) == (backend == "npu")


def test_benchmark_runs_repeat_times_number_after_one_warm_up():
    class Runs(list):
        begin = list.append

        def end(self, op):
            pass

    runs = Runs()
    timed = make_chain_model().compile(profiler=runs).benchmark(repeat=3, number=2)
    assert len(timed.times) == 3
    assert sum(op.index == 0 for op in runs) == 1 + 6
    row = timed.table.iloc[0]
    assert row["std (ms)"] == pytest.approx(np.std(timed.times) * 1e3)
    assert row["min (ms)"] <= row["median (ms)"] <= row["max (ms)"]
    assert row["mean (ms)"] == pytest.approx(np.mean(timed.times) * 1e3)
    with pytest.raises(wb.InputError, match="repeat"):
        make_chain_model().compile().benchmark(repeat=0)


def test_model_summary_counts_macs_and_weights():
    b = wb.Builder()
    weights, bias = np.ones((4, 3, 3, 2), np.float32), np.ones(4, np.float32)
    summary = b.build(b.conv_2d(b.input((1, 5, 5, 2)), weights, bias, padding="SAME")).model_summary
    assert (summary.macs, summary.weight_bytes) == (
        5 * 5 * 4 * 3 * 3 * 2,
        weights.nbytes + bias.nbytes,
    )


@pytest.mark.parametrize(("shapes", "has_note"), [(None, True), ({"width": 8}, False)])
def test_model_summary_notes_unset_dynamic_dimensions(shapes, has_note):
    text = b"g (float[batch, width] x) => (float[batch, width] y) { y = Relu (x) }"
    model = wb.load(text, shapes)
    for rendering in (model.summary(), model._repr_html_()):
        assert ("x has free dimensions" in rendering) == has_note
