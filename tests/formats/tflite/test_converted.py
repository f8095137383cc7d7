"""Converter output for Keras models: loops for recurrent layers, and a dynamic batch size."""

import numpy as np
import pytest

import workbench as wb
from tests.support import external_runtimes
from workbench.formats.tflite.reader import read_network
from workbench.formats.tflite.writer import write_network
from workbench.memory.tflm.offline_plan import embed_offline_plan

TIME_STEPS, WIDTH = 5, 8
WEIGHTS = np.random.default_rng(0).normal(size=(WIDTH, WIDTH)).astype(np.float32)
SEQUENCE = np.random.default_rng(1).normal(size=(TIME_STEPS, 1, WIDTH)).astype(np.float32)


def make_recurrent_model(time_steps=TIME_STEPS):
    """Each iteration reads one row, and splices its state into the output sequence."""
    b = wb.Builder()
    cond, body = b.subgraph(), b.subgraph()
    rows = (time_steps, 1, WIDTH)
    specs = [((1,), "int32"), (rows, "float32"), ((1, WIDTH), "float32"), (rows, "float32")]
    iteration, *_ = (cond.input(*spec) for spec in specs)
    cond.output(cond.less(iteration, np.int32([time_steps])))
    index, states, state, x = (body.input(*spec) for spec in specs)
    next_index = body.add(index, np.int32([1]))
    row = body.tanh(body.add(body.gather(x, index), body.fully_connected(state, WEIGHTS)))
    size = body.concatenation(index, np.int32([-1, -1]), axis=0)
    start = body.concatenation(next_index, np.int32([0, 0]), axis=0)
    earlier = body.slice(states, np.int32([0, 0, 0]), size, shape=(-1, 1, WIDTH))
    later = body.slice(states, start, np.int32([-1, -1, -1]), shape=(-1, 1, WIDTH))
    spliced = body.concatenation(earlier, row, later, axis=0, shape=rows)
    body.output(next_index, spliced, body.reshape(row, [1, WIDTH]), x)
    initial_values = np.int32([0]), np.zeros(rows, "f4"), np.zeros((1, WIDTH), "f4")
    return b.build(b.while_(*initial_values, b.input(rows), cond=cond, body=body)[1])


def compute_expected_states(sequence):
    states = [np.zeros((1, WIDTH))]
    for row in sequence:
        states.append(np.tanh(row + states[-1] @ WEIGHTS.T))
    return np.stack(states[1:])


@pytest.mark.parametrize("backend", ["reference", "cpu", "onnxruntime"])
def test_loop_with_constant_trip_count_is_unrolled(backend):
    program = make_recurrent_model().compile(backend)
    assert program.executor == "graph"
    assert set(program.table["backend"]) == {backend}
    np.testing.assert_allclose(
        program.run(SEQUENCE).arrays[0], compute_expected_states(SEQUENCE), atol=1e-4
    )


def test_unrolled_loop_exports_to_onnx_and_counts_macs_per_iteration():
    model = make_recurrent_model()
    actual = wb.load(model.to_bytes("onnx")).run(SEQUENCE, "reference").arrays[0]
    np.testing.assert_allclose(actual, compute_expected_states(SEQUENCE), atol=1e-4)
    assert (
        model.model_summary.macs == (TIME_STEPS - 1) * WIDTH * WIDTH
    )  # the first state is a constant


def test_long_loop_runs_on_vm_and_onnx_export_raises(monkeypatch):
    monkeypatch.setattr("workbench.lowering.context._MAX_UNROLLED_OPS", 30)
    program = make_recurrent_model().compile("reference")
    assert program.executor == "vm"
    np.testing.assert_allclose(
        program.run(SEQUENCE).arrays[0], compute_expected_states(SEQUENCE), atol=1e-4
    )
    with pytest.raises(wb.UnsupportedError, match=r"Cannot save .* WHILE.* Save it as .tflite"):
        make_recurrent_model().to_bytes("onnx")


def test_aborted_unrolling_assigns_variable_once_per_iteration(monkeypatch):
    monkeypatch.setattr("workbench.lowering.context._MAX_UNROLLED_OPS", 20)
    b = wb.Builder()
    cond, body = b.subgraph(), b.subgraph()
    cond.output(cond.less(cond.input((1,)), 9.0))
    handle = body.var_handle(shared_name="turns")
    body.assign_variable(
        handle, body.add(body.read_variable(handle, shape=(1,), dtype="float32"), 1.0)
    )
    body.output(body.add(body.input((1,)), 1.0))
    b.while_(np.float32([0]), cond=cond, body=body)
    iteration_count = b.read_variable(
        b.var_handle(shared_name="turns"), shape=(1,), dtype="float32"
    )
    model = b.build(b.add(iteration_count, b.input((1,))))
    assert model.run(np.float32([0]), "reference").arrays[0] == 9


def make_dynamic_batch_model():
    """Return a dense model, and its file with 1 for each size that depends on the batch size."""
    b = wb.Builder()
    rows = b.reshape(b.input((None, 40, WIDTH)), [-1, WIDTH])
    model = b.build(b.reshape(b.fully_connected(rows, WEIGHTS), [-1, 40, WIDTH]))
    file = external_runtimes.unpack_model(model)
    for tensor in file.subgraphs[0].tensors:
        if list(tensor.shape) == [40, WIDTH]:
            tensor.shape, tensor.shapeSignature = [1, WIDTH], [-1, WIDTH]
    return model, external_runtimes.pack_model(file)


def test_load_infers_placeholder_sizes():
    expected_model, data = make_dynamic_batch_model()
    model = wb.load(data)
    shapes = [op.outputs[0].shape for op in model.network.main.ops]
    assert shapes == [(40, WIDTH), (40, WIDTH), (1, 40, WIDTH)]
    assert model.plan().total == expected_model.plan().total
    assert "write it with save()" in model.plan().summary()
    assert "deploy" not in wb.load(model.to_bytes()).plan().summary()


def test_load_drops_offline_plan_for_placeholder_sizes():
    network = read_network(make_dynamic_batch_model()[1])
    offsets = {tensor: 16 * tensor.index for tensor in network.main.tensors if tensor.data is None}
    assert not wb.load(write_network(embed_offline_plan(network, offsets))).plan().is_embedded


def test_plan_warns_of_dynamic_slice_in_loop():
    assert "cannot resize a SLICE in a loop" in make_recurrent_model().plan().verdict


@pytest.mark.parametrize(
    ("runtime", "module"), [("litert", "ai_edge_litert"), ("tflite-micro", "tflite_micro")]
)
def test_diff_against_runtime_supports_variables(runtime, module):
    pytest.importorskip(module)
    b = wb.Builder()
    handle = b.var_handle(shared_name="state")
    b.assign_variable(handle, b.input((2,)))
    model = b.build(b.neg(b.read_variable(handle, shape=(2,), dtype="float32")))
    assert model.diff(against=runtime).agrees


def test_plan_warns_of_per_channel_dequantize():
    b = wb.Builder()
    weights = b.constant(WEIGHTS.astype(np.int8), scale=np.arange(1, WIDTH + 1) / 8, axis=0)
    model = b.build(b.fully_connected(b.input((1, WIDTH)), b.dequantize(weights)))
    assert "the first channel's scale" in model.plan().verdict
