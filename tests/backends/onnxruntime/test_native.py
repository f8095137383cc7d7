"""Tests of NativeSession, which runs an .onnx model in onnxruntime without lowering."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from tests.support.onnx_models import generate_inputs, generate_normal, make_network, make_proto
from workbench.backends.onnxruntime.native import NativeSession
from workbench.backends.onnxruntime.unsigned import make_products_unsigned
from workbench.errors import InputError, InvalidModelError, UnsupportedError
from workbench.formats.onnx.writer import to_proto

LAYERS = "g (float[99,64] x) => (y) { a = MatMul (x, w) b = Add (a, k) c = Neg (b) y = THIRD (c) }"


def make_layers_network(last_op_type="Tanh"):
    return make_network(
        LAYERS.replace("THIRD", last_op_type), w=generate_normal(64, 64), k=generate_normal(64)
    )


def test_native_session_captures_and_times_each_group(capfd):
    network = make_layers_network()
    session, inputs = NativeSession(network), generate_inputs(network)
    captured = session.capture(inputs)
    assert [tensor.name for tensor in captured] == ["x", "b", "c", "y"]
    np.testing.assert_array_equal(captured[network.main.outputs[0]], session.run(inputs)[0])
    spans = session.time(inputs)
    assert [[op.type for op in ops] for ops, _ in spans] == [["MatMul", "Add"], ["Neg"], ["Tanh"]]
    assert all(seconds > 0 for _, seconds in spans)
    assert capfd.readouterr() == ("", "")


def test_replay_uses_supplied_tensors_and_omits_unsupported_groups():
    network = make_layers_network("my.Unknown")
    x, b = (t for t in network.main.tensors if t.name in ("x", "b"))
    session = NativeSession(network)
    results = {
        t.name: a
        for t, a in session.replay({x: generate_normal(99, 64), b: generate_normal(2, 64)}).items()
    }
    assert results.keys() == {"b", "c"}
    np.testing.assert_array_equal(results["c"], -generate_normal(2, 64))
    with pytest.raises(UnsupportedError, match="Unknown"):
        session.prepare()


def test_native_session_rejects_invalid_graph_before_onnxruntime():
    network = make_network("g (float[n] x) => (a, b) { a, b = Split <num_outputs=3> (x) }")
    with pytest.raises(InvalidModelError, match="num_outputs"):
        NativeSession(network).run([generate_normal(7)])


def test_native_session_rejects_zero_threads():
    with pytest.raises(InputError, match="threads"):
        NativeSession(make_layers_network(), threads=0).prepare()


@pytest.mark.parametrize(
    ("dtype", "body"),
    [
        ("uint8", "y = MatMulInteger (x, w)"),
        ("int8", "y = MatMulInteger (x, x, z, z)"),
        ("int8", "y = QLinearMatMul (x, s, z, w, s, z, wide, z)"),
    ],
)
def test_make_products_unsigned_removes_int8_operands(dtype, body):
    """Use the largest products, which saturate in the int8 kernels."""
    weights = {
        "w": np.full((8, 8), 127, "i1"),
        "z": np.int8(-3),
        "s": np.float32(1),
        "wide": np.float32(2e3),
    }
    text = f"g ({dtype}[8,8] x) => (y) {{ {body} }}"
    network, x = make_network(text, **weights), np.full((8, 8), np.iinfo(dtype).max, dtype)
    model = to_proto(network)
    make_products_unsigned(network, network.main, model.graph)
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info)}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    (product,) = (node for node in graph.node if "MatMul" in node.op_type)
    assert onnx.TensorProto.INT8 not in {types[name] for name in product.input if name}
    (expected,) = ReferenceEvaluator(make_proto(text, **weights)).run(None, {"x": x})
    np.testing.assert_array_equal(NativeSession(network).run([x])[0], expected)
