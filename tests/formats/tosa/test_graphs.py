"""Control flow, variables and dynamic batches."""

import numpy as np
import pytest

import workbench as wb
from tests.support.tosa_cases import b1, f4, i4
from tests.support.tosa_files import (
    TosaBlockBuilder,
    TosaConstant,
    make_conv_layer_file,
    make_doubling_loop_file,
    make_running_total_file,
    make_tosa_file,
)

PAIR = ("INT32", (2,))


def get_output_lists(result):
    return [array.tolist() for array in result.outputs.values()]


def load_branching_model(condition):
    """Load a model that adds its input to a variable if `condition` is true, and outputs that."""
    main, then, otherwise = TosaBlockBuilder(), TosaBlockBuilder("then"), TosaBlockBuilder("else")
    total = then.add_variable("total", *PAIR)
    then.op("IDENTITY", [then.op("ADD", [total, then.input(*PAIR)], PAIR)], total)
    otherwise.input(*PAIR)
    total = main.add_variable("total", *PAIR, initial=i4(1, 2))
    main.op("COND_IF", [condition, main.input(*PAIR)], then_graph="then", else_graph="else")
    return wb.load(
        make_tosa_file(then, main.set_outputs(main.op("IDENTITY", [total], PAIR)), otherwise)
    )


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_cond_if_follows_input_and_shares_variables_by_name(backend):
    program = load_branching_model(b1(1)).compile(backend)
    totals = [get_output_lists(program.run([i4(10, 20), b1(taken)])) for taken in (0, 1, 0, 1)]
    assert totals == [[[1, 2]], [[11, 22]], [[11, 22]], [[21, 42]]]


@pytest.mark.parametrize("executor", ["graph", "vm"])
def test_constant_condition_runs_on_both_executors(executor):
    program = load_branching_model(TosaConstant(b1(1))).compile("reference", executor=executor)
    assert [get_output_lists(program.run(i4(1, 1))) for _ in range(2)] == [[[2, 3]], [[3, 4]]]


def test_cond_if_rejects_multi_element_condition():
    with pytest.raises(wb.InvalidModelError, match="CondIfCondShapeNotSizeOne"):
        load_branching_model(b1(1, 1)).validate()


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_while_loop_runs_until_condition_is_false(backend):
    program = wb.load(make_doubling_loop_file()).compile(backend)
    results = [get_output_lists(program.run([np.array(n, "i4"), f4(1, -3)])) for n in (0, 3)]
    assert results == [[[1, -3]], [[8, -24]]]


def test_while_loop_enforces_iteration_limit(monkeypatch):
    monkeypatch.setattr(wb.limits, "loop_iterations", 5)
    with pytest.raises(wb.LimitError, match="iterations"):
        wb.load(make_doubling_loop_file()).run([np.array(6, "i4"), f4(1, 1)], backend="reference")


def test_while_loop_rejects_mismatched_body():
    with pytest.raises(wb.InvalidModelError, match="InputListBodyGraphInputMismatch"):
        wb.load(make_doubling_loop_file(body_type="FP16")).validate()


@pytest.mark.parametrize("executor", ["graph", "vm"])
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_variable_persists_until_reset(backend, executor):
    program = wb.load(make_running_total_file()).compile(backend, executor=executor)
    assert get_output_lists(program.run(i4(1, 10))) == [[3, 4], [4, 14]]
    assert get_output_lists(program.run(i4(1, 10))) == [[4, 14], [5, 24]]
    program.reset()
    assert get_output_lists(program.run(i4(0, 0))) == [[3, 4], [3, 4]]


def test_uninitialized_variable_read_is_unpredictable():
    with pytest.raises(wb.UnpredictableError, match="total has no initial value"):
        wb.load(make_running_total_file(initial=None)).run(i4(1, 1), backend="reference")


def test_dynamic_batch_defaults_to_one_and_follows_shapes():
    x = np.random.default_rng(0).integers(-128, 128, (3, 6, 6, 2), np.int8)
    expected = get_output_lists(wb.load(make_conv_layer_file(batch=3)).run(x, backend="reference"))
    default, three = (
        wb.load(make_conv_layer_file(batch=-1)),
        wb.load(make_conv_layer_file(batch=-1), shapes=[x.shape]),
    )
    assert (default.outputs[0].shape, three.outputs[0].shape) == ((1, 16), (3, 16))
    assert get_output_lists(three.run(x, backend="reference")) == expected
    assert get_output_lists(default.run(x, backend="reference")) == expected


def test_shape_ops_follow_dynamic_batch():
    block, size = TosaBlockBuilder(), ("SHAPE", (1,))
    x = block.input("INT32", (-1, 3))
    doubled = block.op("MUL_SHAPE", [block.op("DIM", [x], size, axis=0), [3]], size)
    half = block.op("DIV_CEIL_SHAPE", [doubled, [2]], size)
    shape = block.op("CONCAT_SHAPE", [half, [2]], ("SHAPE", (2,)))
    x = block.op("RESHAPE", [x, shape], ("INT32", (-1, 2)))
    x = block.op("SLICE", [x, [1, 0], [-1, 1]], ("INT32", (-1, 1)))
    model = wb.load(make_tosa_file(block.set_outputs(x), version=(1, 1, 0)), shapes=[(2, 3)])
    assert get_output_lists(model.run(i4([1, 2, 3], [4, 5, 6]), backend="reference")) == [
        [[3], [5]]
    ]
