"""Exported files, loaded again as any other file, compute what the model does."""

import numpy as np
import pytest

import workbench as wb
from tests.support import npu_peers, tflite_cases
from tests.support.models import make_doubling_loop_model
from tests.support.npu_graphs import (
    assert_export_equals_reference,
    get_machine_options,
    make_inputs,
)
from tests.support.random_graphs import make_random_network
from tests.support.shared import get_shared_model_path, load_examples, select_quick_cases
from workbench.lowering.lowerer import lower

QPARAMS = {"scale": 0.1, "zero_point": 0}


def make_runs(model, run_count=1):
    graph = lower(model.network)
    return [make_inputs(graph, seed)[: len(model.network.main.inputs)] for seed in range(run_count)]


@pytest.mark.parametrize("seed", select_quick_cases(range(18), 2))
def test_random_network_is_exact(seed):
    model = wb.Model(make_random_network(seed, dtype=("int8", "uint8", "int16")[seed % 3]))
    options = {"sram": ("min", None)[seed % 2], **get_machine_options(seed // 2)}
    assert_export_equals_reference(model, make_runs(model), **options)


@pytest.mark.parametrize(
    "name", select_quick_cases([*npu_peers.SMALL, "keyword_scrambled", "trained_lstm_int8"], 1)
)
def test_shared_model_is_exact(name):
    examples = load_examples(get_shared_model_path(name).with_suffix(".examples.npz"))
    runs = [inputs for inputs, _ in examples[:2]]
    assert_export_equals_reference(npu_peers.load_shared_model(name), runs, sram="min")


def test_file_has_the_stream_and_the_arena_of_the_schedule(tmp_path):
    program = wb.load("mobilenet.tflite").compile("npu", sram="64KB")
    exported = wb.load(program.export_tflite(tmp_path / "model.tflite"))
    (op,) = exported.network.main.ops
    payload, constants, scratch = op.inputs[:3]
    assert payload.data.tobytes() == program.schedule.code.streams[0].payload
    assert payload.nbytes + constants.nbytes == program.schedule.flash
    assert scratch.nbytes == program.schedule.sram
    assert "Not verified on silicon" in exported.network.description


@pytest.mark.parametrize("memory_mode", ["shared-sram", "dedicated-sram"])
def test_tensors_pass_between_cpu_ops_and_streams(memory_mode):
    builder = wb.Builder()
    x = builder.input((1, 8, 8, 16), "int8", **QPARAMS)
    skipped = builder.max_pool_2d(x, filter=3, stride=1, padding="SAME")
    real = builder.dequantize(builder.reshape(skipped, [64, 16]))
    real = builder.add(real, builder.cast(np.arange(16, dtype=np.int32), dtype="float32"))
    y = builder.quantize(builder.sin(real), dtype="int8", **QPARAMS)
    total = builder.add(builder.reshape(y, [1, 8, 8, 16]), skipped, **QPARAMS)
    model = builder.build(builder.reshape(total, [-1]), builder.reshape(y, [-1]))
    options = {"accelerator": "ethos-u65-256", "memory_mode": memory_mode, "sram": "min"}
    _, exported = assert_export_equals_reference(model, make_runs(model), **options)
    types = ["ethos-u", "DEQUANTIZE", "ADD", "SIN", "QUANTIZE", "ethos-u", "RESHAPE"]
    assert exported.ops["type"].tolist() == types


def test_sram_only_budget_includes_the_constants():
    model = npu_peers.load_shared_model("kws_ref_model")
    with pytest.raises(wb.BudgetError, match="with its constants") as caught:
        model.compile("npu", memory_mode="sram-only", sram="20KB")
    program = model.compile("npu", memory_mode="sram-only", sram=caught.value.needed + 2048)
    schedule = program.schedule
    assert schedule.arena_bytes + schedule.flash == schedule.sram <= caught.value.needed + 2048
    assert wb.Model(program.to_ethos_u_network()).precompiled.sram == schedule.sram


def test_reshape_between_cpu_ops_runs_in_place():
    builder = wb.Builder()
    x = builder.quantize(builder.input((4, 8)), dtype="int8", **QPARAMS)
    model = builder.build(builder.dequantize(builder.reshape(x, [32])))
    _, exported = assert_export_equals_reference(model, make_runs(model, 2))
    assert exported.ops["type"].tolist() == ["QUANTIZE", "RESHAPE", "DEQUANTIZE"]


def test_variable_is_read_and_assigned_on_the_cpu():
    builder = wb.Builder()
    handle = builder.var_handle(shared_name="total")
    old = builder.read_variable(handle, shape=(4, 8), dtype="int8", **QPARAMS)
    new = builder.add(old, builder.input((4, 8), "int8", scale=0.02, zero_point=0), **QPARAMS)
    builder.assign_variable(handle, new)
    model = builder.build(builder.tanh(new))
    program, exported = assert_export_equals_reference(model, make_runs(model, 3), sram="min")
    types = ["VAR_HANDLE", "READ_VARIABLE", "ethos-u", "ASSIGN_VARIABLE", "ethos-u"]
    assert exported.ops["type"].tolist() == types
    assert program.schedule.fallbacks.op.tolist() == [0, 1, 3]


@pytest.mark.parametrize("name", ["SVDF-int8", "UNIDIRECTIONAL_SEQUENCE_LSTM-int8"])
def test_stream_keeps_the_state_of_a_recurrent_op(name):
    case = next(case for case in tflite_cases.CASES if str(case) == name)
    model = wb.Model(case.make_network())
    _, exported = assert_export_equals_reference(model, make_runs(model, 3), sram="min")
    assert exported.ops["type"].tolist() == ["ethos-u"]


def test_source_is_replaced_only_on_request(tmp_path):
    builder = wb.Builder()
    model = builder.build(builder.tanh(builder.input((4,), "int8", **QPARAMS)))
    path = model.save(tmp_path / "model.tflite")
    program = wb.load(path).compile("npu")
    with pytest.raises(wb.InputError, match="made from that file"):
        program.export_tflite(path)
    assert wb.load(program.export_tflite(path, overwrite=True)).ops["type"].tolist() == ["ethos-u"]


@pytest.mark.parametrize("backend", ["npu", "reference"])
def test_program_without_a_schedule_is_refused(backend, tmp_path):
    with pytest.raises(wb.UnsupportedError, match="Only an NPU schedule"):
        make_doubling_loop_model().compile(backend).export_tflite(tmp_path / "model.tflite")
    assert not list(tmp_path.iterdir())
