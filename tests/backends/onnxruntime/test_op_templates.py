"""Ops of equal structure share one session on the vm."""

from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from workbench.backends import onnxruntime as backend
from workbench.backends.cpu import backend as cpu_backend
from workbench.backends.onnxruntime import op_templates


@pytest.fixture
def sessions(monkeypatch):
    models, create_session = [], backend.OnnxRuntimeSession
    monkeypatch.setattr(
        backend, "OnnxRuntimeSession", lambda *a: models.append(a[0]) or create_session(*a)
    )
    return models


def make_quantized_chain(activations):
    """Build convolutions whose weights, scales and zero points all differ."""
    rng, b = np.random.default_rng(0), wb.Builder()
    x = b.input((1, 3, 3, 4), "int8", scale=0.05, zero_point=0)
    for index, activation in enumerate(activations):
        weights = b.constant(
            rng.integers(-127, 128, (4, 1, 1, 4), np.int8), scale=rng.uniform(0.003, 0.01, 4)
        )
        x = b.conv_2d(
            x,
            weights,
            rng.integers(-99, 99, 4, np.int32),
            fused_activation_function=activation,
            scale=0.04 + 0.01 * index,
            zero_point=index - 3,
        )
    return b.build(x)


def capture_on_vm(model):
    return model.compile("onnxruntime", executor="vm").run(capture=True).tensors


def test_ops_that_differ_in_weights_and_scales_share_a_session(sessions, monkeypatch):
    model = make_quantized_chain(["NONE", "RELU6", "NONE", "RELU", "NONE", "RELU6"])
    shared = capture_on_vm(model)
    assert len(sessions) == 3
    monkeypatch.setattr(op_templates, "MAX_CONSTANT_BYTES", 0)
    separate = capture_on_vm(model)
    assert len(sessions) == 3 + 6
    np.testing.assert_equal(dict(shared), dict(separate))


def test_ops_that_differ_in_another_constant_do_not_share_a_session(sessions):
    b, values = wb.Builder(), np.arange(4, dtype=np.float32)
    x = b.input((4,))
    model = b.build(*[b.maximum(x, np.full(4, bound, np.float32)) for bound in (1, 2, 1)])
    outputs = model.compile("onnxruntime", executor="vm").run(values).outputs
    np.testing.assert_equal(list(outputs.values()), [np.maximum(values, n) for n in (1, 2, 1)])
    assert len(sessions) == 2


def roll_weights(node):
    return replace(node, inputs=(node.inputs[0], np.roll(node.inputs[1], 1), *node.inputs[2:]))


def double_scale(node):
    return replace(node, attributes=node.attributes | {"shift": node.attributes["shift"] - 1})


@pytest.mark.parametrize(
    ("op_name", "inject_fault"), [("conv2d", roll_weights), ("rescale", double_scale)]
)
def test_diff_finds_a_fault_in_one_of_the_ops_that_share_a_session(
    op_name, inject_fault, monkeypatch
):
    lower_graph = cpu_backend.lower_graph

    def lower_faulty_graph(graph, *arguments):
        nodes = graph.groups[5].nodes
        nodes[:] = [inject_fault(node) if node.op.name == op_name else node for node in nodes]
        return lower_graph(graph, *arguments)

    monkeypatch.setattr(cpu_backend, "lower_graph", lower_faulty_graph)
    values = np.random.default_rng(1).integers(-128, 128, (1, 3, 3, 4), np.int8)
    table = make_quantized_chain(["NONE"] * 8).diff(values, against="onnxruntime").table
    assert list(table.query("verdict != 'agrees'")["op"]) == [5]
