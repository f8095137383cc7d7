import numpy as np
import pytest

import workbench as wb
from tests.support.external_runtimes import make_litert_runner, make_tflm_runner
from tests.support.models import make_doubling_loop_model
from tests.support.onnx_models import make_network
from tests.support.random_graphs import make_random_inputs, make_random_network
from tests.support.shared import get_shared_path, select_quick_cases
from tests.support.tosa_files import make_conv_layer_file, make_running_total_file
from workbench.cli import main
from workbench.errors import InputError


def build_residual_model():
    b = wb.Builder()
    x = b.input((1, 4), name="x")
    first = b.relu(x, name="first")
    second = b.tanh(first, name="second")
    return b.build(b.softmax(b.add(first, second, name="sum"), name="scores"))


@pytest.mark.parametrize("seed", range(8))
def test_each_op_alone_gives_its_values_in_the_whole_model_on_litert(seed):
    model = wb.Model(make_random_network(seed))
    captured = model.run(make_random_inputs(model.network), "reference", capture=True).tensors
    op = model.network.main.ops[seed % len(model.ops)]
    subgraph = model.extract_subgraph(op.index, op.index)
    assert list(subgraph.ops.type) == [op.type]
    arrays = [captured[t.index] for t in dict.fromkeys(op.operands) if not t.is_constant]
    actual = make_litert_runner(subgraph.to_bytes())(arrays)
    np.testing.assert_array_equal(actual[0], captured[op.outputs[0].index])


def test_two_halves_compose_to_the_model():
    model, x = build_residual_model(), np.float32([[1, -2, 3, 0]])
    front = model.extract_subgraph(outputs=["first", "second"])
    back = model.extract_subgraph(inputs=["first", "second"])
    actual = back.run(front.run(x, "reference").arrays, "reference")
    np.testing.assert_array_equal(actual.arrays[0], model.run(x, "reference").arrays[0])
    assert len(model.ops) == 4  # the source is unchanged


def test_logits_keep_labels_and_normalization_and_features_lose_labels():
    model = wb.load("mobilenet.tflite")
    logits = wb.load(model.extract_subgraph(outputs=-2).to_bytes())
    assert "SOFTMAX" not in set(logits.ops.type)
    expected = model.run(backend="reference").top_k(1).table.label[0]
    assert logits.run(model.sample_image, "reference").top_k(1).table.label[0] == expected
    features = model.reconfigure(labels=list("abcdef")).extract_subgraph(outputs=3)
    assert features.labels is None
    assert wb.load(features.to_bytes()).labels is None
    head = model.extract_subgraph(inputs=-1)
    assert head.labels == model.labels
    assert "random fill" in head.prepare().notes[0]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "Say where to cut"),
        ({"outputs": []}, "outputs is empty"),
        ({"outputs": "secnod"}, "Did you mean 'second'"),
        ({"outputs": [4]}, "the ops are 0 to 3"),
        ({"outputs": [1.5]}, "no tensor, op or index"),
        ({"inputs": ["second"]}, "also needs 'first'"),
        ({"inputs": ["sum"], "outputs": ["first"]}, "No output depends on 'sum'"),
    ],
)
def test_extract_subgraph_rejects_a_bad_cut(keywords, message):
    with pytest.raises(InputError, match=message):
        build_residual_model().extract_subgraph(**keywords)


def test_extract_subgraph_rejects_half_of_a_split():
    b = wb.Builder()
    x = b.input((4,), name="x")
    first, second = b.split(0, x, num_splits=2)
    with pytest.raises(InputError, match="all of that op's outputs"):
        b.build(b.add(first, second)).extract_subgraph([x.name, first.name])


def test_extract_subgraph_keeps_only_the_graphs_that_it_calls():
    model = make_doubling_loop_model()
    subgraph = wb.load(model.extract_subgraph(outputs=-1).to_bytes())
    assert len(subgraph.network.graphs) == 3
    np.testing.assert_array_equal(
        subgraph.run(fill="ones", backend="reference").arrays[0],
        model.run(fill="ones", backend="reference").arrays[0],
    )
    source = model.inputs[0].name
    assert len(model.extract_subgraph(outputs=source).network.graphs) == 1


def test_onnx_subgraph_runs_on_onnxruntime_after_saving():
    text = "g (float[1,4] x) => (float[1,4] y) { a = Relu(x) b = Exp(a) y = Softmax(b) }"
    subgraph = wb.load(wb.Model(make_network(text)).extract_subgraph("a", "b").to_bytes())
    result = subgraph.run(np.float32([[0, 1, -1, 2]]), "onnxruntime")
    np.testing.assert_allclose(result.outputs["b"], np.exp([[0, 1, -1, 2]]), rtol=1e-6)


def test_tosa_subgraph_is_never_saved_as_its_source():
    subgraph = wb.load(make_conv_layer_file()).extract_subgraph(outputs=-2)
    with pytest.raises(wb.UnsupportedError, match=r"not as \.tosa"):
        subgraph.to_bytes()


def assert_equal_over_a_sequence(model, op_index, make_runner=None):
    tensor_index = model.network.main.ops[op_index].outputs[0].index
    subgraph, whole = model.extract_subgraph(outputs=op_index), model.compile("reference")
    if model.format != "tosa":
        subgraph = wb.load(subgraph.to_bytes())
    program = subgraph.compile("reference")
    run = make_runner(subgraph) if make_runner else lambda arrays: program.run(arrays).arrays
    for seed in range(3):
        arrays = dict(
            zip(model.inputs, model.prepare(fill="random", seed=seed).arrays, strict=True)
        )
        expected = whole.run(list(arrays.values()), capture=True).tensors[tensor_index]
        by_name = {tensor.name: array for tensor, array in arrays.items()}
        np.testing.assert_array_equal(run([by_name[t.name] for t in subgraph.inputs])[0], expected)
    return subgraph


def test_tosa_subgraph_keeps_its_state():
    model = wb.load(make_running_total_file())
    assert_equal_over_a_sequence(model, list(model.ops.type).index("ADD"))


def test_streaming_subgraph_keeps_only_its_own_variables():
    model = wb.load(get_shared_path("field/mww_v2_vad.tflite"))
    index = list(model.ops.type).index("DEPTHWISE_CONV_2D")
    subgraph = assert_equal_over_a_sequence(model, index, make_tflm_runner)
    assert 0 < len(subgraph.compile("reference").state) < len(model.compile("reference").state)


FILES = [
    "models/traffic_model.tflite",
    "models/keyword_scrambled.tflite",
    "models/trained_lstm_int8.tflite",
    "field/dtln_model_1.onnx",
    "field/dtln_model_quant_1.tflite",
    "field/lfd_yunet_s_320_320.onnx",
    "field/oww_computer_v2.tflite",
]


@pytest.mark.parametrize("file", select_quick_cases(FILES, 0))
def test_subgraph_of_a_public_model_gives_the_same_values(file):
    model = wb.load(get_shared_path(file))
    subgraph = assert_equal_over_a_sequence(model, len(model.ops) - 2)
    assert len(subgraph.ops) < len(model.ops)


def test_command_writes_the_subgraph(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_residual_model().save("net.tflite")
    assert main(["extract-subgraph", "net.tflite", "--inputs", "first", "--outputs", "-2"]) == 0
    assert list(wb.load("net_subgraph.tflite").ops.type) == ["TANH", "ADD"]


def test_unnamed_variables_are_distinct():
    model = wb.load(get_shared_path("models/keyword_scrambled.tflite"))
    assert len(model.extract_subgraph(outputs=2).ops) == 3
    assert len(model.extract_subgraph(inputs=7).ops) == len(model.ops) - 7


def test_logits_are_still_a_classifier():
    model = build_residual_model()
    assert model.extract_subgraph(outputs=-2).task == model.task == "classification"
    assert model.extract_subgraph(outputs="second").task is None
