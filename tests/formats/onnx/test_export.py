"""Tests of saving models of other formats as .onnx."""

import numpy as np
import onnx
import onnxruntime
import pytest

import workbench as wb
from tests.support.onnx_models import assert_agrees_op_by_op, generate_inputs, list_core_ops
from tests.support.shared import get_shared_model_path
from workbench.runtime.interpreter import Interpreter


def export_and_reload(source, directory):
    model = wb.load(source)
    model.save(directory / "out.onnx")
    onnx.checker.check_model(directory / "out.onnx", full_check=True)
    return model.network, wb.load(directory / "out.onnx").network


def test_exported_float_model_matches_in_default_session(tmp_path):
    network, _ = export_and_reload("mobilenet_float.tflite", tmp_path)
    (x,), (image,), (scores,) = generate_inputs(network), network.main.inputs, network.main.outputs
    session = onnxruntime.InferenceSession(tmp_path / "out.onnx")
    (actual,) = session.run([scores.name], {image.name: x})
    np.testing.assert_allclose(actual, Interpreter(network, "reference").run([x])[0], 1e-4, 1e-4)
    assert (
        sum(node.op_type == "Transpose" for node in onnx.load(tmp_path / "out.onnx").graph.node)
        <= 2
    )


def test_exported_quantized_model_keeps_integer_weights(tmp_path):
    network, reloaded = export_and_reload("mobilenet.tflite", tmp_path)
    inputs = generate_inputs(network)
    actual, expected = (Interpreter(n, "onnxruntime").run(inputs)[0] for n in (reloaded, network))
    np.testing.assert_array_equal(actual, expected)
    assert all(
        t.dtype.kind == "i" for t in reloaded.main.tensors if t.is_constant and len(t.shape) > 1
    )
    convolutions = [
        names for names in list_core_ops(reloaded) if any("conv2d" in name for name in names)
    ]
    assert convolutions and all("rescale" in names for names in convolutions)
    assert_agrees_op_by_op(reloaded, inputs, "reference")


def test_exported_qdq_convolutions_are_fused_by_onnxruntime(tmp_path):
    export_and_reload("mobilenet.tflite", tmp_path)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    options.log_severity_level = 3
    options.add_session_config_entry("session.qdqisint8allowed", "1")
    onnxruntime.InferenceSession(tmp_path / "out.onnx", options)
    types = {node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node}
    assert "QLinearConv" in types and not types & {"Conv", "FusedConv", "Gemm"}


def test_exported_state_becomes_inputs_and_outputs(tmp_path):
    network, reloaded = export_and_reload(get_shared_model_path("trained_lstm"), tmp_path)
    assert [t.name for t in reloaded.main.inputs[1:]] == ["state_0", "state_1"]
    original, saved = Interpreter(network, "reference"), Interpreter(reloaded, "onnxruntime")
    inputs, state = (
        generate_inputs(network),
        [np.zeros(t.shape, t.dtype) for t in reloaded.main.inputs[1:]],
    )
    for _ in range(2):
        actual, *state = saved.run([*inputs, *state])
        np.testing.assert_allclose(actual, original.run(inputs)[0], 1e-4, 1e-4)


def test_export_names_custom_op_and_writes_no_file(tmp_path):
    with pytest.raises(wb.WorkbenchError, match="edgetpu-custom-op"):
        wb.load(get_shared_model_path("split_concat_edgetpu")).save(tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())
