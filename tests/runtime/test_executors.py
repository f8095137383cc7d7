import numpy as np
import pytest

import workbench as wb
from tests.support.models import (
    ALL_BACKENDS,
    make_chain_model,
    make_doubling_loop_model,
    make_floats,
)
from tests.support.random_graphs import make_random_inputs, make_random_network


@pytest.mark.parametrize("seed", range(4))
def test_executors_and_capturing_give_the_same_tensors(seed):
    model = wb.Model(make_random_network(seed))
    inputs = make_random_inputs(model.network, seed)
    uncaptured = model.run(inputs)
    graph, vm = (model.run(inputs, executor=name, capture=True) for name in ("graph", "vm"))
    np.testing.assert_equal(dict(graph.tensors), dict(vm.tensors))
    np.testing.assert_equal(graph.arrays, uncaptured.arrays)
    assert len(graph.tensors) == len(model.ops) + 1


def test_default_executor_is_graph_unless_model_needs_vm():
    assert make_chain_model().compile().executor == "graph"
    assert make_doubling_loop_model().compile().executor == "vm"
    with pytest.raises(wb.UnsupportedError, match=r'WHILE.*executor="vm"'):
        make_doubling_loop_model().compile(executor="graph")


@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_loop_trip_count_follows_input_values(backend):
    program = make_doubling_loop_model().compile(backend)
    assert [program.run(make_floats(x)).arrays[0][0] for x in (1, 30, 500)] == [128, 120, 500]


def test_infinite_loop_hits_limit_and_leaves_program_usable(monkeypatch):
    monkeypatch.setattr(wb.limits, "loop_iterations", 20)
    program = make_doubling_loop_model().compile()
    with pytest.raises(wb.LimitError, match="loop_iterations"):
        program.run(make_floats(0))
    assert program.run(make_floats(60)).arrays[0] == 120


def test_data_dependent_shapes_are_specialized_per_value():
    b = wb.Builder()
    x, shape = b.input((6,)), b.input((2,), "int32")
    program = b.build(b.reshape(x, shape, shape=(-1, -1))).compile()
    for expected_shape in ((2, 3), (6, 1), (2, 3)):
        result = program.run([np.arange(6, dtype=np.float32), np.array(expected_shape, np.int32)])
        assert result.outputs["output_0"].shape == expected_shape


@pytest.mark.parametrize("executor", ["graph", "vm"])
def test_dynamic_dimensions_follow_the_inputs(executor):
    program = make_chain_model((None, 2)).compile(executor=executor)
    for rows in (3, 1, 0, *range(4, 14), 3):
        x = np.arange(2 * rows, dtype=np.float32).reshape(rows, 2)
        np.testing.assert_array_equal(program.run(x).arrays[0], 2 * x + 1)


@pytest.mark.parametrize("shapes", [(5, 2), [(5, 2)], {"x": [5, 2]}, {"input_0": (5, 2)}])
def test_shapes_resize_every_tensor(shapes):
    model = wb.load(make_chain_model((None, 2)).to_bytes(), shapes=shapes)
    assert model.ops["shape"].tolist() == ["5×2"] * 3
    assert model.run(fill="ones").arrays[0].tolist() == [[3, 3]] * 5


@pytest.mark.parametrize(
    ("shapes", "pattern"),
    [
        ({"nope": (1,)}, "'nope'"),
        ((1, -96, 96, 3), "whole number"),
        ((1, 96, 96, 4), "cannot take"),
    ],
)
def test_load_rejects_invalid_shapes(shapes, pattern):
    with pytest.raises(wb.InputError, match=pattern):
        wb.load("mobilenet.tflite", shapes=shapes)


@pytest.mark.parametrize("executor", ["graph", "vm"])
@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_profiler_gets_one_begin_and_one_end_per_op(backend, executor):
    class Log(list):
        def begin(self, op):
            self.append(f"+{op.type}")

        def end(self, op):
            self.append(f"-{op.type}")

    log = Log()
    result = make_chain_model().run(
        make_floats(1, 2, 3, -4), backend, profiler=log, executor=executor
    )
    assert log == ["+MUL", "-MUL", "+ADD", "-ADD", "+RELU", "-RELU"]
    assert result.outputs["y"].tolist() == [3, 5, 7, 0]


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"backend": "gpu"}, "cpu, reference, npu, cortex-m, onnxruntime"),
        ({"executor": "aot"}, '"graph" or "vm"'),
        ({"sram": 100}, "cpu backend has no option sram"),
        ({"thread": 2}, "Did you mean threads"),
        ({"profiler": True}, "begin"),
        ({"custom_ops": [wb.CustomOp]}, "dict of classes"),
        ({"signature": "nope"}, "no signature"),
        ({"token": "x"}, "remote="),
    ],
)
def test_invalid_option_error_names_valid_choices(options, pattern):
    with pytest.raises(wb.InputError, match=pattern):
        make_chain_model().compile(**options)
