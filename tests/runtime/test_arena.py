import numpy as np
import pytest

import workbench as wb
from tests.support.models import (
    HOST_BACKENDS,
    make_accumulator_model,
    make_chain_model,
    make_doubling_loop_model,
    make_floats,
)


@pytest.mark.whole
@pytest.mark.parametrize("backend", HOST_BACKENDS)
def test_program_runs_in_exactly_its_reported_arena_size(backend):
    model = wb.load("mobilenet.tflite")
    unconstrained = model.compile(backend)
    required_bytes = unconstrained.arena.used
    constrained = model.compile(backend, arena_size=required_bytes)
    assert not constrained.arena.allocated
    np.testing.assert_array_equal(constrained.run().arrays[0], unconstrained.run().arrays[0])
    assert constrained.arena.memory.nbytes == constrained.arena.size == required_bytes
    assert constrained.arena.memory.any()


@pytest.mark.parametrize("method_name", ["allocate", "run"])
def test_undersized_arena_reports_required_size_and_allocates_nothing(method_name):
    required_bytes = make_chain_model().compile().arena.used
    program = make_chain_model().compile(arena_size=required_bytes - 1)
    with pytest.raises(wb.BudgetError, match=f"arena_size={required_bytes}") as caught:
        getattr(program, method_name)()
    assert caught.value.needed == required_bytes
    assert program.arena.memory is None


def test_categories_add_up_to_head_and_tail():
    program = make_accumulator_model().compile("reference", arena_size=4096)
    program.allocate()
    arena = program.arena
    assert arena.allocated
    assert (arena.size, arena.categories["variables"], arena.tail) == (4096, 8, 8)
    assert arena.table["bytes"].sum() == arena.used == arena.head + arena.tail


def test_variables_are_allocated_in_the_tail():
    program = make_accumulator_model().compile()
    program.run(make_floats(3, 4))
    tail = program.arena.memory[program.arena.used - 8 :]
    assert tail.view(np.float32).tolist() == [3, 4]


def test_vm_respects_arena_size():
    unconstrained = make_doubling_loop_model().compile()
    unconstrained.run(make_floats(1))
    required_bytes = unconstrained.arena.used
    assert (
        make_doubling_loop_model().compile(arena_size=required_bytes).run(make_floats(1)).arrays[0]
        == 128
    )
    with pytest.raises(wb.BudgetError, match=f"needs {required_bytes}"):
        make_doubling_loop_model().compile(arena_size=required_bytes - 1).run(make_floats(1))


@pytest.mark.parametrize("size", [-1, 1.5, "big", True])
def test_compile_rejects_invalid_arena_size(size):
    with pytest.raises(wb.InputError, match="arena_size"):
        make_chain_model().compile(arena_size=size)


def test_describe_lists_ops_tensors_and_offsets():
    program = make_chain_model().compile("reference")
    assert program.tensors.set_index("name").loc[["x", "doubled", "y"], "offset"].notna().all()
    assert all(text in program.describe() for text in ("RELU", "doubled", "activations"))
