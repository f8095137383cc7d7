"""`schedule.sram` includes the tensors of ops that run on the CPU."""

from itertools import combinations

import numpy as np
import pytest

import workbench as wb
from tests.support.models import make_chain_model, make_doubling_loop_model, make_floats
from tests.support.npu_graphs import CoreGraphBuilder, assert_equals_reference, compile_for_npu
from tests.support.shared import get_shared_model_path
from tests.support.vela import compile_with_vela
from workbench.core import ops
from workbench.views.sections.npu import render_schedule


def make_expanding_model():
    """int8 NPU op, float CPU ops whose inner tensors are the largest, int8 NPU op."""
    builder, qparams = wb.Builder(), {"scale": 0.1, "zero_point": 0}
    x = builder.max_pool_2d(builder.input((1, 8, 8, 16), "int8", **qparams), filter=1, stride=1)
    x = builder.quantize(builder.sin(builder.dequantize(x)), dtype="int8", **qparams)
    return builder.build(builder.max_pool_2d(x, filter=2, stride=2))


@pytest.mark.parametrize(
    ("model", "expected"),
    [(make_chain_model((256,)), 2 * 1024), (make_expanding_model(), 2 * 4096)],
)
def test_budget_includes_tensors_between_cpu_ops(model, expected):
    with pytest.raises(wb.BudgetError) as caught:
        model.compile("npu", sram=expected - 1)
    assert caught.value.needed == expected
    program = model.compile("npu", sram=expected, check=True)
    schedule = program.schedule
    assert schedule.sram == schedule.table.sram.max() == expected
    assert schedule.tradeoff().table.sram.min() == expected
    assert len(schedule.buffers) == len(model.ops) + 1
    for a, b in combinations(schedule.buffers.itertuples(), 2):
        if a.first_op <= b.last_op and b.first_op <= a.last_op:
            assert a.offset + a.bytes <= b.offset or b.offset + b.bytes <= a.offset
    np.testing.assert_equal(program.run().arrays, model.compile("reference").run().arrays)


def test_cpu_tensor_is_live_across_npu_ops():
    net = CoreGraphBuilder()
    x, skipped = net.add_input(1, 1, 1, 64), net.add_input(1, 1, 1, 1024)
    largest = net.add_op("TILE", ops.tile(x, multiples=(1, 1, 1, 64)))
    pooled = net.add_op("MAX", ops.reduce_max(largest, axis=3))
    graph = net.build(pooled, net.add_cpu_op(skipped))
    executable = compile_for_npu(graph, sram="min", check=True)
    assert executable.schedule.sram == 64 + 4096 + 1024
    assert_equals_reference(graph, executable)


def test_variable_is_live_between_read_and_assignment():
    builder = wb.Builder()
    handle = builder.var_handle(shared_name="history")
    total = builder.sum(builder.read_variable(handle, shape=(256,), dtype="float32"), [0])
    x = builder.tile(builder.add(builder.input((4,)), total), [1024])
    peak = builder.reduce_max(x, [0], keep_dims=True)
    builder.assign_variable(handle, builder.tile(peak, [256]))
    schedule = builder.build(peak).compile("npu", sram="min").schedule
    assert schedule.sram == 1024 + 4 * 4096 + 16


@pytest.mark.parametrize("has_reshape", [False, True])
def test_model_without_computation_holds_its_input(has_reshape):
    builder = wb.Builder()
    x = builder.input((64,), "int8", scale=1.0, zero_point=0)
    model = builder.build(builder.reshape(x, [8, 8]) if has_reshape else x)
    with pytest.raises(wb.BudgetError, match="at least 64 bytes"):
        model.compile("npu", sram=63)
    program = model.compile("npu", sram="min")
    assert program.schedule.buffers.bytes.tolist() == [64]
    assert render_schedule(program.schedule)
    assert program.run(np.arange(64, dtype=np.int8)).arrays[0].ravel().tolist() == [*range(64)]


@pytest.mark.parametrize(
    ("model", "executor"), [(make_doubling_loop_model(), None), (make_chain_model(), "vm")]
)
def test_vm_rejects_sram_budget(model, executor):
    with pytest.raises(wb.UnsupportedError, match='sram="1MB" cannot be checked'):
        model.compile("npu", executor=executor, sram="1MB")


def test_vm_accepts_minimum_sram():
    assert (
        make_doubling_loop_model().compile("npu", sram="min").run(make_floats(1)).arrays[0] == 128
    )


def test_replay_ignores_schedule_options():
    builder = wb.Builder()
    x = builder.input((1, 16, 16, 16), "int8", scale=1.0, zero_point=0)
    x = builder.max_pool_2d(builder.max_pool_2d(x, filter=3, stride=1), filter=3, stride=1)
    program = builder.build(x).compile("npu", cascades=[wb.Cascade([0, 1])])
    tensors = program.interpreter.capture([np.ones((1, 16, 16, 16), np.int8)])
    assert len(program.interpreter.replay(tensors)) == 2


@pytest.mark.whole
def test_cpu_bound_peak_equals_vela_arena(tmp_path):
    model = make_expanding_model()
    expected = compile_with_vela(model, tmp_path, "--optimise", "Size").arena_bytes
    assert model.compile("npu", sram="min").schedule.sram == expected


def test_float_model_needs_its_largest_op():
    with pytest.raises(wb.BudgetError) as caught:
        wb.load(get_shared_model_path("vww_96_float")).compile("npu", sram="1KB")
    assert caught.value.needed == 48 * 48 * (8 + 16) * 4  # the first pointwise convolution
