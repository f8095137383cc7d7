"""QDQ groups and integer ops, on small models and on the output of onnxruntime's quantizer."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import workbench as wb
from tests.support.onnx_models import (
    assert_agrees_op_by_op,
    assert_outputs_match_onnxruntime,
    generate_inputs,
    generate_integers,
    generate_normal,
    list_core_ops,
    make_network,
    make_proto,
)
from workbench.formats.loading import read_network
from workbench.lowering.lowerer import lower
from workbench.runtime.interpreter import Interpreter

CNN = """cnn (float[1,3,12,12] x) => (float[1,5] y) {
    a = Conv <pads=[1,1,1,1]> (x, w, b)
    c = Relu (a)
    d = Conv <group=8, pads=[1,1,1,1]> (c, depth)
    e = Add (c, d)
    f = Sigmoid (e)
    g = Mul (e, f)
    h = MaxPool <kernel_shape=[2,2], strides=[2,2]> (g)
    i = AveragePool <kernel_shape=[2,2], strides=[2,2]> (g)
    j = LeakyRelu (i)
    k = Concat <axis=1> (h, j)
    l = GlobalAveragePool (k)
    m = Reshape (l, flat)
    n = Gemm <transB=1> (m, dense, offset)
    o = MatMul (n, last)
    y = Softmax (o)
}"""
WEIGHTS = {
    "w": generate_normal(8, 3, 3, 3) / 4,
    "b": generate_normal(8),
    "depth": generate_normal(8, 1, 3, 3) / 3,
    "flat": np.array([1, 16]),
    "dense": generate_normal(6, 16) / 4,
    "offset": generate_normal(6),
    "last": generate_normal(6, 5),
}


class CalibrationSamples(quantization.CalibrationDataReader):
    def __init__(self):
        self._samples = ({"x": generate_normal(1, 3, 12, 12, seed=seed)} for seed in range(4))

    def get_next(self):
        return next(self._samples, None)


def quantize_cnn(directory, quantize, *arguments, **options):
    model = make_proto(CNN, **WEIGHTS)
    del model.opset_import[1:]
    onnx.save(model, directory / "float.onnx")
    quantize(directory / "float.onnx", directory / "int8.onnx", *arguments, **options)
    return read_network((directory / "int8.onnx").read_bytes(), "int8.onnx")


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize(("activations", "per_channel"), [("QInt8", True), ("QUInt8", False)])
def test_quantized_cnn_runs_as_integer_kernels(tmp_path, form, activations, per_channel):
    network = quantize_cnn(
        tmp_path,
        quantization.quantize_static,
        CalibrationSamples(),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType[activations],
        per_channel=per_channel,
    )
    inputs = generate_inputs(network)
    expected = assert_agrees_op_by_op(network, inputs, "reference").capture(inputs)
    float_groups = [group for group in list_core_ops(network)[1:-1] if "dequantize" in group]
    assert all(
        "exp" in group or (form == "QOperator" and "avg_pool2d" in group) for group in float_groups
    )
    for backend in ("cpu", "npu"):
        program = Interpreter(network, backend)
        for tensor, actual in program.capture(inputs).items():
            np.testing.assert_array_equal(actual, expected[tensor], tensor.name)
        layers = [op for op in network.main.ops if op.type.endswith(("Conv", "Gemm", "Add", "Mul"))]
        assert {program.placements[op].backend for op in layers} == {backend}


@pytest.mark.parametrize("weights", ["QInt8", "QUInt8"])
def test_dynamically_quantized_cnn_matches_onnxruntime(tmp_path, weights):
    weight_type = quantization.QuantType[weights]
    network = quantize_cnn(
        tmp_path, quantization.quantize_dynamic, weight_type=weight_type, per_channel=True
    )
    assert {"ConvInteger", "MatMulInteger"} <= {op.type for op in network.main.ops}
    assert_agrees_op_by_op(network, generate_inputs(network), "cpu")


def make_qdq_network(body, scales=(0.5, 0.25, 1.0), **weights):
    """Build a QDQ network whose `body` reads the dequantized `a` and `b`, and writes `r`."""
    text = f"""g (int8[1,4,6,6] x, uint8[1,4,6,6] other) => (y) {{
        a = DequantizeLinear (x, sa, za)
        {"b = DequantizeLinear (other, sb, zb)" * ("b)" in body)}
        {body}
        y = QuantizeLinear (r, sy, za)
    }}"""
    scale_weights = dict(zip(("sa", "sb", "sy"), map(np.float32, scales), strict=True))
    return make_network(text, za=np.int8(3), zb=np.uint8(120), **scale_weights, **weights)


SMALL_WEIGHTS = generate_integers("i1", 4, 4, 1, 1) // 64
FILTER = "w = DequantizeLinear <axis=0> (q, sw, zw)"
PER_CHANNEL_WEIGHTS = {
    "q": SMALL_WEIGHTS,
    "sw": np.float32([0.5, 1, 0.25, 0.5]),
    "zw": np.int8([0, 0, 0, 0]),
}
QDQ_CASES = [
    (f"{FILTER} r = Conv (a, w)", PER_CHANNEL_WEIGHTS),
    (
        f"{FILTER} r = Conv (a, w, bias)",
        {**PER_CHANNEL_WEIGHTS, "bias": np.float32([1, 2, -3, 0.5])},
    ),
    (f"{FILTER} r = Conv (a, w)", {**PER_CHANNEL_WEIGHTS, "zw": np.int8([0, 1, -1, 0])}),
    (f"{FILTER} c = Conv (a, w) r = Relu (c)", PER_CHANNEL_WEIGHTS),
    ("w = DequantizeLinear (q, sa) r = ConvTranspose <strides=[2,2]> (a, w)", {"q": SMALL_WEIGHTS}),
    ("r = MatMul (a, b)", {}),
    ("r = Add (a, b)", {}),
    ("r = Sub (a, b)", {}),
    ("r = Mul (a, b)", {}),
    ("r = Concat <axis=1> (a, b)", {}),
    ("r = Clip (a, low, high)", {"low": np.float32(-2.5), "high": np.float32(20)}),
    ("r = Identity (a)", {}),
    ("r = Abs (a)", {}),
    (
        "r = Pad (a, pads, fill)",
        {"pads": np.array([0, 0, 1, 0, 0, 0, 0, 2]), "fill": np.float32(4)},
    ),
    ("r = AveragePool <kernel_shape=[2,2], pads=[1,0,0,1], count_include_pad=1> (a)", {}),
    ("r = ReduceMean <keepdims=0> (a, axes)", {"axes": np.array([2, 3])}),
    ('r = Resize <mode="linear"> (a, "", by)', {"by": np.float32([1, 1, 2, 4])}),
    ('r = Resize (a, "", by)', {"by": np.float32([1, 1, 2, 2])}),
]


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.whole)])
@pytest.mark.parametrize(("body", "weights"), QDQ_CASES, ids=[body[-40:] for body, _ in QDQ_CASES])
def test_integer_kernel_rounds_half_to_even(body, weights, backend):
    """Use power-of-two scales, which make floats exact and ties frequent."""
    network = make_qdq_network(body, **weights)
    (names,) = list_core_ops(network)
    assert not {"quantize", "dequantize", "gather"} & set(names)
    assert_outputs_match_onnxruntime(network, backend=backend)


def test_requantize_uses_single_rounding_if_no_tie_is_possible():
    network = make_qdq_network(QDQ_CASES[0][0], (0.0371, 1, 0.0519), **PER_CHANNEL_WEIGHTS)
    (rescale,) = (node for node in lower(network).iterate_nodes() if node.op.name == "rescale")
    assert rescale.attributes["rounding"] == "single"
    assert_outputs_match_onnxruntime(network, max_lsb_error=1)


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        ("r = Conv (a, w)", {"w": SMALL_WEIGHTS.astype("f4")}),
        ("w = DequantizeLinear <axis=1> (q, sw, zw) r = Conv (a, w)", PER_CHANNEL_WEIGHTS),
        ("r = AveragePool <kernel_shape=[2,2], pads=[1,0,0,1]> (a)", {}),
        ("r = Add (a, k)", {"k": np.float32(0.25)}),
    ],
)
def test_qdq_group_without_integer_kernel_runs_in_float(body, weights):
    network = make_qdq_network(body, **weights)
    assert any("dequantize" in names for names in list_core_ops(network))
    assert_outputs_match_onnxruntime(network)


def test_dequantized_graph_output_is_computed():
    text = """g (int8[8] x) => (a, y) {
        a = com.microsoft.DequantizeLinear (x, s)
        r = Tanh (a)
        y = com.microsoft.QuantizeLinear (r, s, z)
    }"""
    network = make_network(text, s=np.float32(0.02), z=np.int8(1))
    assert list_core_ops(network) == [["dequantize"], ["table"]]
    assert network.main.inputs[0].quantization.scale == np.float32(0.02)
    assert network.main.outputs[1].quantization.zero_point == 1
    assert_outputs_match_onnxruntime(network)


@pytest.mark.parametrize(("weights", "per_channel"), [("QInt8", True), ("QUInt8", False)])
def test_dynamically_quantized_lstm_matches_onnxruntime(tmp_path, weights, per_channel):
    text = """g (float[5,2,6] x) => (float[5,2,2,4] y, float[2,2,4] h, float[2,2,4] c) {
        y, h, c = LSTM <hidden_size=4, direction="bidirectional"> (x, w, r, b)
    }"""
    model = make_proto(
        text, w=generate_normal(2, 16, 6), r=generate_normal(2, 16, 4), b=generate_normal(2, 32)
    )
    del model.opset_import[1:]
    options = {"weight_type": quantization.QuantType[weights], "per_channel": per_channel}
    quantization.quantize_dynamic(model, tmp_path / "int8.onnx", **options)
    network = read_network((tmp_path / "int8.onnx").read_bytes(), "int8.onnx")
    assert [op.type for op in network.main.ops] == ["com.microsoft.DynamicQuantizeLSTM"]
    assert_outputs_match_onnxruntime(network)


def test_qlinear_where_requantizes_both_inputs():
    text = """g (int8[3,4] a, int8[4] b) => (int8[3,4] y) {
        y = com.microsoft.QLinearWhere (mask, a, small, zero, b, large, zero, middle, offset)
    }"""
    scales = dict(zip(("small", "middle", "large"), np.float32([0.013, 0.031, 0.047]), strict=True))
    mask = generate_normal(3, 4) > 0
    assert_outputs_match_onnxruntime(
        make_network(text, mask=mask, zero=np.int8(0), offset=np.int8(-9), **scales)
    )


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_diff_against_float_model_flags_only_modified_layer(tmp_path, form):
    if form == "dynamic":
        network = quantize_cnn(tmp_path, quantization.quantize_dynamic)
    else:
        quant_format = quantization.QuantFormat[form]
        network = quantize_cnn(
            tmp_path, quantization.quantize_static, CalibrationSamples(), quant_format=quant_format
        )
    float_model, x = wb.load(tmp_path / "float.onnx"), generate_normal(1, 3, 12, 12)
    assert wb.Model(network).diff(x, "reference", against=float_model).agrees
    assert float_model.diff(x, "reference", against=wb.Model(network)).agrees
    (weights,) = (t for t in float_model.network.main.tensors if t.name == "depth")
    weights.data = -weights.data
    table = wb.Model(network).diff(x, "reference", against=float_model).table
    blamed = table.query("verdict == 'differs'")["type"]
    assert blamed.str.contains("Conv").sum() == 1
    assert not blamed.str.contains("Pool|Sigmoid|Softmax").any()


def test_quantization_propagates_through_data_movement_ops():
    text = "g (float[2,3] x) => (y) { q = QuantizeLinear (x, scale) y = Transpose (q) }"
    assert make_network(text, scale=np.float32(0.25)).main.outputs[0].quantization.scale == 0.25


@pytest.mark.parametrize(("dtype", "allowed"), [("uint16", True), ("uint8", False)])
def test_diff_allows_one_lsb_only_for_float_fallback(dtype, allowed):
    text = f"""g ({dtype}[4] x) => (y) {{
        a = DequantizeLinear (x, scale, zero) b = Tanh (a) y = QuantizeLinear (b, scale, zero)
    }}"""
    model = wb.Model(make_network(text, scale=np.float32(0.01), zero=np.zeros((), dtype)))
    x = np.array([1, 20, 40, 80], dtype)
    y = model.run(x, "reference").arrays[0]
    assert model.diff(x, "reference", against={"y": y + 1}).agrees == allowed
    assert not model.diff(x, "reference", against={"y": y + 2}).agrees


def test_qlinear_global_average_pool_3d_matches_onnxruntime():
    text = """g (uint8[1,2,3,4,5] x) => (y) {
        y = com.microsoft.QLinearGlobalAveragePool (x, scale, zero, scale, zero)
    }"""
    network = make_network(text, scale=np.float32(0.1), zero=np.uint8(7))
    assert_outputs_match_onnxruntime(network, max_lsb_error=1)
