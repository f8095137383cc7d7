"""Every way to pass arrays to `Program.run` gives the same result, on the fast path."""

import copy
import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import workbench as wb
from tests.support.models import make_accumulator_model, make_chain_model, make_floats
from workbench.backends.cpu.runtime import direct_call
from workbench.backends.cpu.runtime.runner import CpuRunner
from workbench.data.input_quantization import quantize_input
from workbench.graph import Quantization

X, Y = make_floats([5, 7, 9]), make_floats([1, 2, 3])
DIFFERENCE = [[4, 5, 6]]
CALL_FORMS = {
    "list": lambda program: program.run([X, Y]),
    "tuple": lambda program: program.run((X, Y)),
    "dict": lambda program: program.run({"x": X, "y": Y}),
    "reversed dict": lambda program: program.run({"y": Y, "x": X}),
    "aliases": lambda program: program.run({"input_1": Y, "input_0": X}),
    "no batch axis": lambda program: program.run([X[0], Y]),
    "defaults": lambda program: program.run([X, Y], capture=False, seed=None, signature=None),
    "signature": lambda program: program.run([X, Y], signature="subtract"),
    "burst": lambda program: next(program.burst([[X, Y]])),
    "strided": lambda program: program.run([np.repeat(X, 2, axis=1)[:, ::2], Y]),
    "big-endian": lambda program: program.run([X.astype(">f4"), Y]),
    "unaligned": lambda program: program.run([np.frombuffer(b"-" + X.tobytes(), "f", offset=1), Y]),
    "read-only": lambda program: program.run([np.frombuffer(X.tobytes(), np.float32), Y]),
}


def make_difference_model():
    b = wb.Builder("difference", signature="subtract")
    return b.build(b.sub(b.input((1, 3), name="x"), b.input((1, 3), name="y")))


def make_quantized_model():
    b = wb.Builder()
    return b.build(b.reshape(b.input((1, 3), "int8", scale=0.5, zero_point=1), [3]))


def forbid(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail(f"{name} was called"))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("form", CALL_FORMS)
def test_call_form_skips_general_preparation(form, backend, monkeypatch):
    program = make_difference_model().compile(backend)
    forbid(monkeypatch, wb.Model, "prepare_for_graph")
    forbid(monkeypatch, CpuRunner, "run")
    first, second = (CALL_FORMS[form](program).arrays[0] for _ in range(2))
    assert first.tolist() == second.tolist() == DIFFERENCE
    assert first.flags.owndata and not np.shares_memory(first, second)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([X], "takes 2 inputs"),
        ([X, Y, Y], "takes 2 inputs"),
        (X, r"Input 1 \(y\).*not given"),
        ({"x": X}, r"Input 1 \(y\).*not given"),
        ({"x": X, "z": Y}, "no input 'z'"),
        ({"x": X, "input_0": Y}, "the same input"),
        ([X, Y.astype(np.int32)], r"Input 1 \(y\).*expected dtype float32"),
        ([X, Y.T], r"Input 1 \(y\).*expected float32"),
        ([X, Y[None]], "expected float32"),
        ([X, Y[0, :2]], "expected float32"),
        ([X, np.float32(1)], "expected float32"),
        ([X, None], "not given"),
    ],
)
def test_mismatch_is_explained_after_a_fast_run(inputs, message, backend):
    program = make_difference_model().compile(backend)
    program.run({"x": X, "y": Y})
    with pytest.raises(wb.InputError, match=message):
        program.run(inputs)


def test_keyword_that_is_no_default_takes_the_general_path():
    program = make_difference_model().compile()
    assert "x" in program.run([X, Y], capture=True).tensors
    for keywords in ({"captur": False}, {"signature": "add"}, {"seed": np.arange(2)}):
        with pytest.raises(wb.InputError):
            program.run([X, Y], **keywords)


def test_result_describes_its_inputs_as_prepare_does():
    model = make_quantized_model()
    program, values = model.compile(), make_floats(1, -2.25, 100)
    result, expected = program.run(values), model.prepare(values.copy())
    values[:] = 0
    assert result.arrays[0].tolist() == [3, -4, 127]
    assert result.notes == expected.notes
    assert "batch axis added, float32 quantized to int8, 1 of 3 values clipped" in result.notes[0]
    assert program.run([np.int8([[1, 2, 3]])]).inputs.arrays[0].tolist() == [[1, 2, 3]]
    assert program.run(np.int8([[1, 2, 3]])).inputs is None
    with pytest.raises(wb.InputError, match=r"Input 0.*NaN cannot be quantized"):
        program.run(make_floats(1, np.nan, 2))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32"])
def test_input_quantization_equals_the_general_one(dtype):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    for scale in (1.0, 0.5, 1e-35, *np.exp(rng.uniform(-20, 20, 20))):
        quantization = Quantization.create(scale, rng.integers(max(limits.min, -128), 128))
        steps = [*range(-300, 300), *range(-32900, -32600), *range(32600, 32900)]
        ties = ((np.array(steps) + 0.5) * quantization.scale).astype(np.float32)
        neighbors = [np.nextafter(ties, np.float32(limit)) for limit in (-np.inf, np.inf)]
        values = np.concatenate([ties, *neighbors, make_floats(np.inf, -np.inf, 3e38, -0.0)])
        with np.errstate(over="ignore"):
            expected = quantization.quantize(values, dtype)
        actual = quantize_input(quantization, values, np.dtype(dtype))
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_state_is_updated_natively_and_shared_by_signatures(monkeypatch):
    program, ones = make_accumulator_model().compile(), make_floats(1, 1)
    for total in (2, 4):
        program.run(ones)
        program.run([ones])
        for _ in range(2):
            assert program.run(ones, signature="peek").arrays[0].tolist() == [total, total]
    program.run(ones)
    forbid(monkeypatch, CpuRunner, "run")
    program.state["total"] = make_floats(10, 20)
    assert program.run(ones).arrays[0].tolist() == program.state["total"].tolist() == [11, 21]
    program.reset()
    assert program.run(ones).arrays[0].tolist() == [1, 1]


def test_state_follows_a_move_after_a_stateless_signature():
    b = wb.Builder(signature="first")
    graphs = [b, b.subgraph(signature="second")]
    for graph in graphs:
        handle = graph.var_handle(shared_name="total")
        total = graph.add(
            graph.read_variable(handle, shape=(1,), dtype="float32"), graph.input((1,))
        )
        graph.assign_variable(handle, total)
        graph.output(total)
    stateless = b.subgraph(signature="negate")
    stateless.output(stateless.neg(stateless.input((1,))))
    program = b.build().compile()
    order = ["first", "negate", "second", "first", "first", "negate", "first", "second"]
    totals = [program.run(make_floats(1), signature=name).arrays[0].item() for name in order]
    assert totals == [1, -1, 2, 3, 4, -1, 5, 6]


def test_kernel_error_names_the_op_and_keeps_the_state():
    b = wb.Builder("lookup")
    index, handle = b.input((1,), "int32"), b.var_handle(shared_name="total")
    total = b.add(b.read_variable(handle, shape=(1,), dtype="float32"), 1.0)
    b.assign_variable(handle, total)
    program = b.build(b.add(b.gather(make_floats(10, 20), index), total)).compile()
    assert program.run(np.int32([1])).arrays[0].tolist() == [21]
    with pytest.raises(wb.UnpredictableError, match=r"lookup.*GATHER"):
        program.run(np.int32([2]))
    assert program.run(np.int32([0])).arrays[0].tolist() == [12]


def test_threads_lose_no_update_of_the_state():
    program = make_accumulator_model().compile()
    with ThreadPoolExecutor(4) as pool:
        totals = pool.map(lambda _: program.run(make_floats(1, 1)).arrays[0][0], range(400))
        assert sorted(totals) == list(range(1, 401))


def test_assignment_during_a_run_is_not_lost():
    class AssigningProfiler:
        def begin(self, op):
            if writer.ident is None:
                writer.start()
                writer.join(0.05)

        def end(self, op):
            pass

    program = make_accumulator_model().compile(profiler=AssigningProfiler())
    writer = threading.Thread(target=program.state.update, args=[{"total": make_floats(10, 20)}])
    assert program.run(make_floats(1, 1)).arrays[0].tolist() == [1, 1]
    writer.join()
    assert program.state["total"].tolist() == [10, 20]


def test_repeated_reset_restores_the_variables_of_every_signature():
    b = wb.Builder(signature="first")
    for graph, names in ((b, "ab"), (b.subgraph(signature="second"), "c")):
        x = graph.input((3,))
        for handle in (graph.var_handle(shared_name=name) for name in names):
            x = graph.add(graph.read_variable(handle, shape=(3,), dtype="float32"), x)
            graph.assign_variable(handle, x)
        graph.output(x)
    program = b.build().compile()
    for signature in ("first", "second", "first"):
        for _ in range(3):
            assert program.run(X[0], signature=signature).arrays[0].tolist() == X[0].tolist()
            program.state.update(dict.fromkeys(program.state, Y[0]))
            snapshot = copy.deepcopy(program.state)
            program.reset()
            assert not np.any(list(program.state.values()))
            assert snapshot["a"].tolist() == Y[0].tolist()


def test_unknown_numpy_abi_disables_the_direct_call(monkeypatch):
    monkeypatch.setattr(direct_call, "_get_abi_version", lambda: 0x03000000)
    forbid(monkeypatch, direct_call, "_create_builtin")
    program = make_accumulator_model().compile()
    assert [program.run(make_floats(1, 1)).arrays[0][0] for _ in range(2)] == [1, 2]


def test_direct_call_leaks_no_reference():
    program, values = make_chain_model().compile(), make_floats(1, 2, 3, 4)
    output = weakref.ref(program.run(values).arrays[0])
    counts = sys.getrefcount(values), sys.getallocatedblocks()
    for _ in range(1000):
        program.run(values)
    assert sys.getrefcount(values) == counts[0]
    assert sys.getallocatedblocks() < counts[1] + 100
    assert output() is None


def test_model_run_compiles_once_and_starts_from_the_initial_state(monkeypatch):
    model, ones = make_accumulator_model(), make_floats(1, 1)
    model.run(ones)
    forbid(monkeypatch, wb.Model, "compile")
    result = model.run(ones)
    assert result.arrays[0].tolist() == result.inputs.arrays[0].tolist() == [1, 1]
    program = weakref.ref(model._default_program[0])
    gc.disable()
    try:
        del model
        assert program() is None
    finally:
        gc.enable()
