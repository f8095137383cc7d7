"""Builds ONNX models from the text syntax, and compares their results with onnxruntime's."""

import numpy as np
import onnx

from workbench.formats.loading import read_network
from workbench.lowering.lowerer import lower
from workbench.runtime.interpreter import Interpreter


def make_proto(text, opset=21, **weights):
    """Parse the graph `text` into a model, with `weights` as its initializers."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1, "my" : 1]>'
    model = onnx.parser.parse_model(f"{header} {text}")
    for name, values in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
    return model


def make_network(text, opset=21, **weights):
    return read_network(make_proto(text, opset, **weights).SerializeToString(), "model.onnx")


def generate_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def generate_integers(dtype, *shape, seed=0):
    bounds = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(bounds.min, bounds.max + 1, shape, dtype)


def generate_inputs(network):
    return [
        generate_integers(t.dtype, *t.shape, seed=seed)
        if t.dtype.kind in "iu"
        else generate_normal(*t.shape, seed=seed).astype(t.dtype)
        for seed, t in enumerate(network.main.inputs, 1)
    ]


def list_core_ops(network):
    """Return the names of the core ops in each non-empty group."""
    return [
        [node.op.name for node in group.nodes] for group in lower(network).groups if group.nodes
    ]


def assert_close(actual, expected, max_lsb_error=0, message=""):
    """Compare integers within `max_lsb_error`, and floats within 1e-4 of the largest magnitude."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), message
    if np.array_equal(actual, expected):  # avoids several float64 copies of large weights
        return
    atol = max_lsb_error if expected.dtype.kind in "iub" else 1e-4 * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual.astype("f8"), expected.astype("f8"), 0, atol, err_msg=message)


def assert_outputs_match_onnxruntime(
    network, inputs=None, backend="reference", max_lsb_error=0, executor=None
):
    inputs = generate_inputs(network) if inputs is None else inputs
    actual = Interpreter(network, backend, executor).run(inputs)
    for pair in zip(actual, Interpreter(network, "onnxruntime").run(inputs), strict=True):
        assert_close(*pair, max_lsb_error)
    return actual


def assert_agrees_op_by_op(network, inputs, backend):
    """Assert that each fusion group matches onnxruntime when both get the same inputs."""
    program = Interpreter(network, backend)
    actual_tensors = program.capture(inputs)
    expected_tensors = Interpreter(network, "onnxruntime").replay(actual_tensors)
    assert expected_tensors.keys() == actual_tensors.keys() - set(network.main.inputs)
    for tensor, expected in expected_tensors.items():
        assert_close(
            actual_tensors[tensor],
            expected,
            max_lsb_error=tensor.dtype.itemsize == 1,
            message=tensor.name,
        )
    return program
