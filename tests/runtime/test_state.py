import numpy as np
import pytest

import workbench as wb
from tests.support.models import ALL_BACKENDS, make_accumulator_model, make_floats


def run_accumulator(program, *values, **options):
    return program.run(make_floats(*values), **options).arrays[0].tolist()


@pytest.mark.parametrize("executor", ["graph", "vm"])
@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_state_persists_and_can_be_read_written_and_reset(backend, executor):
    program = make_accumulator_model().compile(backend, executor=executor)
    assert [run_accumulator(program, 1, 2), run_accumulator(program, 1, 2)] == [[1, 2], [2, 4]]
    (name,) = program.state
    assert program.state[name].tolist() == [2, 4]
    program.state[name] = make_floats(10, 20)
    assert run_accumulator(program, 1, 1) == [11, 21]
    program.reset()
    assert run_accumulator(program, 5, 5) == [5, 5]


@pytest.mark.parametrize("executor", ["graph", "vm"])
def test_benchmark_and_profile_restore_state(executor):
    model = make_accumulator_model()
    program = model.compile(executor=executor)
    run_accumulator(program, 1, 2)
    program.benchmark(make_floats(7, 7), repeat=2, number=2)
    program.profile(make_floats(7, 7), runs=2)
    assert model.diff(make_floats(7, 7), against="reference").agrees
    assert run_accumulator(program, 0, 0) == [1, 2]


def test_capturing_run_advances_state():
    program = make_accumulator_model().compile()
    run_accumulator(program, 1, 2, capture=True)
    assert run_accumulator(program, 1, 2) == [2, 4]


@pytest.mark.parametrize("arena_size", [None, 4096])
def test_signatures_share_variables(arena_size):
    program = make_accumulator_model().compile(arena_size=arena_size)
    run_accumulator(program, 1, 2)
    assert run_accumulator(program, 10, 10, signature="peek") == [10, 20]
    assert run_accumulator(program, 1, 1) == [2, 3]
    assert run_accumulator(program, 1, 1, signature="peek") == [2, 3]


def test_programs_do_not_share_state():
    model = make_accumulator_model()
    run_accumulator(model.compile(), 1, 1)
    assert run_accumulator(model.compile(), 1, 1) == [1, 1]


def test_state_read_copies_and_write_validates():
    program = make_accumulator_model().compile()
    (name,) = program.state
    program.state[name][...] = 9
    assert run_accumulator(program, 0, 0) == [0, 0]
    with pytest.raises(wb.InputError, match="float32 2, not float64 3"):
        program.state[name] = np.zeros(3)
    with pytest.raises(wb.InputError, match="no variable 'nope'"):
        program.state["nope"]
