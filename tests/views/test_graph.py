import numpy as np
import pytest

import workbench as wb
from tests.support.html_pages import (
    Page,
    find_svg_marks,
    get_svg_texts,
    make_custom_op_model,
    make_onnx_if_model,
    make_residual_network,
)
from tests.support.shared import get_shared_model_path
from workbench.graph import Graph, Network, Op, Quantization, Tensor
from workbench.views.export import to_svg
from workbench.views.graph import GraphView, view
from workbench.views.graph.details import describe_op, describe_tensors
from workbench.views.naming import get_op_families, shorten_op_names
from workbench.views.summaries import SAMPLE_SIZE


@pytest.fixture(scope="module")
def model():
    return wb.load("mobilenet.tflite")


def test_static_graph_shows_ops_shapes_and_activations(model):
    page = Page(model.graph()._repr_html_())
    shown = [word for figure in page.figures for word in get_svg_texts(figure)]
    for op in model.ops.itertuples():
        assert f"{op.op} {op.type}" in shown
        assert any(word[1:] == op.shape[1:] for word in shown)  # the batch may be dynamic
    assert "RELU6" in shown


def test_static_graph_has_legend(model):
    assert ">Depthwise</span>" in model.graph()._repr_html_()
    assert ">Depthwise</span>" not in model.graph("macs")._repr_html_()


@pytest.mark.parametrize(("bias_type", "is_shown"), [("FLOAT32", False), ("INT32", True)])
def test_bias_type_is_shown_only_if_set(bias_type, is_shown):
    op = Op(0, "CONV_2D", [], [], {"quantized_bias_type": bias_type})
    assert bool(describe_op(op, "conv")["attributes"]) == is_shown


def test_graph_html_is_deterministic(model):
    assert model.graph()._repr_html_() == model.graph()._repr_html_()


@pytest.mark.parametrize(
    ("format_name", "op_type", "expected"),
    [
        ("tflite", "CONV_2D", "conv"),
        ("onnx", "ConvTranspose", "conv"),
        ("tosa", "TRANSPOSE_CONV2D", "conv"),
        ("tflite", "TRANSPOSE", "move"),
        ("tflite", "DEPTHWISE_CONV_2D", "depthwise"),
        ("onnx", "Gemm", "dense"),
        ("tflite", "UNIDIRECTIONAL_SEQUENCE_LSTM", "dense"),
        ("onnx", "GlobalAveragePool", "pool"),
        ("tflite", "HARD_SWISH", "activation"),
        ("onnx", "DequantizeLinear", "convert"),
        ("tflite", "WHILE", "control"),
        ("tflite", "SQUARED_DIFFERENCE", "math"),
    ],
)
def test_families_span_the_formats(format_name, op_type, expected):
    assert list(get_op_families(format_name, [Op(0, op_type, [], [])]).values()) == [expected]


def test_shorten_op_names_drops_common_parts():
    names = ["net/a/Relu6;net/a/Conv2D", "net/b/expand/Relu6", "net/Softmax", ""]
    assert shorten_op_names(names) == ["a", "b/expand", "Softmax", ""]


def test_quantization_is_shown_as_formula_and_range():
    tensor = Tensor(0, "t", (4,), np.dtype("int8"), Quantization.create(0.5, -28))
    facts = describe_tensors([tensor])[0]["facts"]
    assert (facts["real"], facts["range"]) == ("0.5 × (q + 28)", "-50 to 77.5")


@pytest.mark.parametrize("width", [50, SAMPLE_SIZE])
def test_weight_statistics_are_dequantized(width):
    data = np.random.default_rng(1).integers(-20, 20, (3, width), dtype=np.int8)
    data[2, 7] = 127
    quantization = Quantization.create([0.5, 1, 2])
    other = Tensor(1, "v", data.shape, np.dtype("float32"), data=np.full(data.shape, np.nan))
    details, _ = describe_tensors(
        [Tensor(0, "w", data.shape, data.dtype, quantization, data), other]
    )
    real, facts = data * np.array([[0.5], [1], [2]]), details["facts"]
    assert facts["values"] == f"{real.min():g} to 254"
    assert float(facts["mean ± std"].split("±")[1]) == pytest.approx(real.std(), rel=0.02)
    assert ("sampled" in facts) == (data.size > SAMPLE_SIZE)
    shares = np.array(details["histogram"]) / sum(details["histogram"])
    np.testing.assert_allclose(shares, np.histogram(real, 32)[0] / real.size, atol=0.01)


@pytest.mark.parametrize(
    "data",
    [
        np.full(20, np.nan, np.float32),
        np.array([np.inf, -1e308, 1e308] * 7),
        np.zeros(20, bool),
        np.array(["a"] * 20, object),
        np.ones(20, np.complex64),
    ],
)
def test_unusual_constants_render_without_warning(data, recwarn):
    tensor = Tensor(0, "c", data.shape, data.dtype, data=data)
    page = Page(GraphView(Network("tflite", [Graph("", [tensor], [], [], [tensor])]))._repr_html_())
    assert len(page.graph["graphs"][0]["tensors"][0]["facts"]) > 1
    assert not recwarn


def test_overlays_colour_ops_by_measure(model):
    profile = model.compile("reference").profile(runs=1)
    page = Page(model.graph("time", profile=profile, plan=model.plan())._repr_html_())
    overlays = {overlay["key"]: overlay for overlay in page.graph["overlays"]}
    assert set(overlays) == {"macs", "live", "time", "placement"}
    slowest = profile.table["time (ms)"].idxmax()
    assert overlays["macs"]["tones"][model.ops["macs"].idxmax()] == "heat5"
    assert overlays["live"]["tones"][model.plan().peak_op] == "heat5"
    nodes = {n.get("data-op"): n for figure in page.figures for n in find_svg_marks(figure, "node")}
    assert nodes[str(slowest)].get("data-tone") == "heat5"


def test_overlay_error_names_missing_result(model):
    with pytest.raises(wb.InputError, match="profile="):
        model.graph("time")
    with pytest.raises(wb.InputError, match="Choose from macs"):
        model.graph("colour")
    with pytest.raises(wb.InputError, match="is not of"):
        model.graph(plan=make_custom_op_model().plan())


def test_subgraphs_are_linked_from_calling_op():
    graphs = Page(make_onnx_if_model().graph()._repr_html_()).graph["graphs"]
    then = graphs[graphs[0]["ops"][1]["subgraphs"]["then_branch"]]
    assert [op["type"] for op in then["ops"]] == ["Neg", "Exp"]


def test_large_graph_keeps_all_ops_and_notes_truncated_image():
    page = Page(GraphView(make_residual_network(1000), blocks=False)._repr_html_())
    assert len(page.graph["graphs"][0]["levels"][0]["ops"]) == 1000
    assert "the live view holds the whole graph" in page.text


def test_large_graph_renders_without_lowering(monkeypatch):
    monkeypatch.setattr(view, "MAX_ANALYZED_OPS", 5)
    monkeypatch.delattr(view, "analyze_network")
    graph = GraphView(make_residual_network(6))
    assert len(Page(graph._repr_html_()).graph["graphs"][0]["ops"]) == 6
    assert repr(graph).split()[-3:] == ["5", "ADD", "net/layer_6/out"]


@pytest.mark.parametrize("name", ["traffic_model", "person_detect_vela", "keyword_scrambled"])
def test_shared_models_draw_each_op_once(name):
    model = wb.load(get_shared_model_path(name))
    svg = to_svg(model.graph().open_blocks())["graph.svg"]
    assert sorted(map(int, Page(svg).values("data-op"))) == list(model.ops["op"])
