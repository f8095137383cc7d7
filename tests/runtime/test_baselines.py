"""Benchmarks time onnxruntime and LiteRT in their fastest configurations, in a subprocess."""

import os
import signal

import numpy as np
import pytest

import workbench as wb
from tests.support.models import (
    make_accumulator_model,
    make_chain_model,
    make_doubling_loop_model,
    make_floats,
    make_model_with_custom_op,
)
from workbench.runtime import external_runtimes
from workbench.runtime.baselines import runs, worker
from workbench.runtime.baselines.timer import BaselineTimer


def make_padded_int8_model():
    b, rng = wb.Builder(), np.random.default_rng(0)
    x = b.pad(b.input((1, 6, 6, 4)), [[0, 0], [1, 0], [1, 0], [0, 0]])
    weights = rng.normal(size=(8, 3, 3, 4)).astype(np.float32)
    model = b.build(b.conv_2d(x, weights, np.zeros(8, np.float32), padding="VALID"))
    sample = rng.normal(size=(1, 6, 6, 4)).astype(np.float32)
    model = model.quantize([sample])
    return model, model.prepare(sample).arrays


def test_every_onnxruntime_configuration_is_near_the_reference():
    model, arrays = make_padded_int8_model()
    expected = model.run(arrays, "reference").arrays
    configurations = dict(runs.list_onnxruntime_configurations(model.network, arrays))
    assert len(configurations) == 6
    for name, make_run in configurations.items():
        error = runs.compute_relative_error(model.outputs, expected, make_run()())
        assert error < runs.MAX_QUANTIZED_ERROR, name
    assert runs.compute_relative_error(model.outputs, expected, [expected[0][:, ::-1]]) > 1


@pytest.mark.parametrize("runtime", runs.LIST_CONFIGURATIONS)
def test_configurations_carry_the_state(runtime):
    if runtime == "litert":
        pytest.importorskip("ai_edge_litert")
    b = wb.Builder()
    handle, initializer = b.var_handle(shared_name="total"), b.subgraph()
    initializer.assign_variable(initializer.var_handle(shared_name="total"), make_floats(10, 20))
    b.call_once(init=initializer)
    total = b.add(b.read_variable(handle, shape=(2,), dtype="float32"), b.input((2,)))
    b.assign_variable(handle, total)
    network = b.build(total).network
    for name, make_run in runs.LIST_CONFIGURATIONS[runtime](network, [make_floats(1, 2)]):
        run = make_run()
        assert [run()[0].tolist() for _ in range(2)] == [[11, 22], [12, 24]], name


def test_fastest_configuration_must_have_near_outputs(monkeypatch):
    seconds = {"default": 3.0, "near": 2.0, "far": 1.0}
    values = {"default": 1.0, "near": 1.1, "far": 5.0}
    functions = {name: lambda name=name: [make_floats(values[name])] for name in seconds}
    configurations = [(name, lambda run=run: run) for name, run in functions.items()]
    configurations.insert(0, ("failing", lambda: 1 / 0))
    monkeypatch.setitem(runs.LIST_CONFIGURATIONS, "test", lambda *_: configurations)
    names = {run: name for name, run in functions.items()}
    monkeypatch.setattr(worker, "time_runs", lambda run, _: seconds[names[run]])
    assert worker.select_fastest_run("test", make_chain_model().network, [], 1)[0] == "near"


def test_benchmark_names_the_configuration_of_onnxruntime():
    model = make_accumulator_model()
    benchmark = model.benchmark(backend="onnxruntime", repeat=3, number=2, threads=1)
    assert (benchmark.repeat, benchmark.number) == (3, 2)
    assert "on onnxruntime (optimized" in benchmark.summary()
    assert benchmark.table["configuration"][0] == benchmark.configuration
    unoptimized = model.benchmark(backend="onnxruntime", repeat=1, number=1, signature="peek")
    assert "on onnxruntime (unoptimized" in unoptimized.summary()


def test_error_in_a_benchmark_names_the_model_once():
    b = wb.Builder("lookup")
    model = b.build(b.gather(make_floats(1, 2), b.input((1,), "int32")))
    with pytest.raises(wb.UnpredictableError, match=r"^lookup: op 0 GATHER"):
        model.benchmark(np.int32([2]))


def test_litert_options_and_absence_are_explained(monkeypatch):
    with pytest.raises(wb.InputError, match="litert has no option executor"):
        make_chain_model().benchmark(backend="litert", executor="vm")
    with pytest.raises(wb.InputError, match=r"no backend 'LiteRT'.*, litert"):
        make_chain_model().benchmark(backend="LiteRT")
    monkeypatch.setitem(external_runtimes.RUNTIME_MODULES, "litert", "absent_module")
    with pytest.raises(wb.UnsupportedError, match="litert is not installed"):
        make_chain_model().benchmark(backend="litert")


@pytest.mark.whole
def test_model_without_onnx_form_is_timed_unoptimized():
    model = make_doubling_loop_model()
    benchmark = model.benchmark(make_floats(30), "onnxruntime", repeat=1, number=1)
    assert benchmark.configuration.startswith("unoptimized")


@pytest.mark.whole
def test_litert_times_a_converted_model_and_reports_a_failure():
    pytest.importorskip("ai_edge_litert")
    model = wb.load(
        b"fold (double[N, 4] x) => (double[N, 2, 2] y) <int64[3] shape = {-1, 2, 2}>"
        b"{ folded = Reshape (x, shape) y = Softmax (folded) }"
    )
    benchmark = model.benchmark(np.ones((5, 4)), "litert", repeat=2, number=2)
    assert benchmark.configuration.endswith(", converted to .tflite")
    with pytest.raises(wb.UnsupportedError, match=r"litert cannot run this model.*Unknown"):
        make_model_with_custom_op("Unknown").benchmark(backend="litert")


@pytest.mark.whole
def test_crash_of_the_subprocess_is_an_error():
    timer = BaselineTimer("onnxruntime", make_chain_model().network, [make_floats(1, 2, 3, 4)], 1)
    os.kill(timer._process.pid, signal.SIGKILL)
    with pytest.raises(wb.UnsupportedError, match="ended with status -9"):
        timer.time_runs(1)
    assert not timer.is_open


@pytest.mark.whole
def test_subprocess_imports_from_the_path_of_this_process(tmp_path, monkeypatch):
    (tmp_path / "ai_edge_litert.py").write_text("raise ImportError('found on sys.path')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(wb.UnsupportedError, match=r"found on sys\.path"):
        BaselineTimer("litert", make_chain_model().network, [make_floats(1, 2, 3, 4)], 1)
