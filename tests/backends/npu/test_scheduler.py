"""SRAM budgets, cascades, and the tables of a schedule."""

import itertools

import numpy as np
import pytest

from tests.support.npu_graphs import (
    CoreGraphBuilder,
    assert_equals_reference,
    compile_for_npu,
    make_random_graph,
)
from tests.support.shared import select_quick_cases
from workbench.backends.npu.cascade import Cascade
from workbench.backends.npu.options import NpuOptions
from workbench.core import ops
from workbench.errors import BudgetError, InputError


def make_bottleneck():
    """Return a residual block whose inner tensors are six times the size of its input."""
    net = CoreGraphBuilder()
    x = net.add_conv(net.add_input(1, 24, 24, 3), 16)
    inner = net.add_conv(net.add_conv(net.add_conv(x, 96, (1, 1)), None), 16, (1, 1))
    return net.build(net.add_conv(net.add_sum(x, inner), 16, stride=(2, 2)))


def test_residual_add_is_cascaded_row_by_row():
    graph = make_bottleneck()
    executable = compile_for_npu(graph, cascades=[Cascade(range(6))], check=True)
    rolling = executable.schedule.buffers.query("kind == 'rolling'")
    # The skipped tensor waits one row for the 3×3 window; each window holds its own height.
    assert rolling.rows.tolist() == [2, 3, 1, 1, 3]
    assert (rolling.bytes == rolling.whole_bytes // 24 * rolling.rows).all()
    assert_equals_reference(graph, executable)


@pytest.mark.parametrize("layer_count", [1, 2, 9])
def test_in_place_chain_does_not_drift(layer_count):
    net = CoreGraphBuilder()
    x = net.add_input(1, 20, 8, 16)
    for _ in range(layer_count):
        x = net.add_conv(x, None)
    schedule = compile_for_npu(net.build(x), sram="min").schedule
    assert schedule.sram == (20 + 2) * 8 * 16
    assert (schedule.buffers.reuses != "").sum() == layer_count
    assert f"0 cascades and {layer_count} op" in schedule.summary()


def test_single_row_input_is_cascaded_by_width():
    net = CoreGraphBuilder()
    graph = net.build(
        net.add_conv(net.add_conv(net.add_input(1, 1, 200, 4), 64, (1, 5)), 4, (1, 5))
    )
    executable = compile_for_npu(graph, sram="min", check=True)
    assert [cascade.axis for cascade in executable.schedule.cascades] == ["width"]
    assert executable.schedule.sram == 800 + 5 * 64 + 800
    assert_equals_reference(graph, executable)


@pytest.mark.parametrize("axis", ["height", "width"])
def test_stripe_spans_batch(axis):
    net = CoreGraphBuilder()
    graph = net.build(net.add_conv(net.add_conv(net.add_input(2, 12, 12, 4), 32), 4))
    executable = compile_for_npu(graph, cascades=[Cascade([0, 1], axis)], check=True)
    assert executable.schedule.buffers.query("kind == 'rolling'").bytes.tolist() == [
        2 * 3 * 12 * 32
    ]
    assert_equals_reference(graph, executable)


def test_reduction_input_and_unaligned_concat_use_nhwc():
    net = CoreGraphBuilder()
    x = net.add_input(1, 8, 8, 3)
    thin, full = net.add_conv(x, 5), net.add_conv(x, 16)
    joined = [net.add_op("CONCAT", ops.concat(part, part, axis=3)) for part in (thin, full)]
    reduced = net.add_op("MAX", ops.reduce_max(net.add_conv(joined[0], 2), axis=1))
    graph = net.build(reduced, net.add_conv(joined[1], 2))
    executable = compile_for_npu(graph, check=True)
    layouts = executable.schedule.buffers.query("kind == 'activation'").layout.tolist()
    assert layouts == ["NHCWB16", "NHCWB16", "NHWC", "NHCWB16", "NHWC"]
    assert_equals_reference(graph, executable)


def test_budget_error_reports_min_sram():
    graph = make_bottleneck()
    min_sram = compile_for_npu(graph, sram="min").schedule.sram
    with pytest.raises(BudgetError, match=f"at least {min_sram:,} bytes") as caught:
        compile_for_npu(graph, sram=min_sram - 1)
    assert caught.value.needed == min_sram == compile_for_npu(graph, sram=min_sram).schedule.sram
    with pytest.raises(BudgetError, match="with these cascades"):
        compile_for_npu(graph, sram=min_sram, cascades=[])


def test_tradeoff_rows_are_reproducible():
    graph = make_bottleneck()
    fastest, smallest = compile_for_npu(graph).schedule, compile_for_npu(graph, sram="min").schedule
    table = fastest.tradeoff().table
    assert len(table) > 5
    assert (np.diff(table.sram) > 0).all() and (np.diff(table.cycles) < 0).all()
    assert table.sram.iloc[0] == smallest.sram and table.cycles.iloc[-1] <= fastest.cycles
    for row in table[::6].itertuples():
        schedule = compile_for_npu(graph, sram=row.sram).schedule
        assert (schedule.sram, schedule.cycles) == (row.sram, row.cycles)


@pytest.mark.parametrize("seed", select_quick_cases(range(24), 2))
def test_options_and_cascades_reproduce_schedule(seed):
    graph = make_random_graph(seed)
    max_sram, min_sram = (compile_for_npu(graph, sram=sram).schedule.sram for sram in (None, "min"))
    for sram in (None, "min", (max_sram + min_sram) // 2):
        first = compile_for_npu(graph, sram=sram).schedule
        recompiled = compile_for_npu(graph, sram=sram, cascades=first.cascades).schedule
        assert (recompiled.sram, str(recompiled.commands)) == (first.sram, str(first.commands))


def test_dedicated_sram_spills_what_exceeds_the_budget():
    graph = make_bottleneck()
    options = {"accelerator": "ethos-u65-256", "memory_mode": "dedicated-sram", "check": True}
    executables = [compile_for_npu(graph, sram=sram, **options) for sram in (None, 12_000, "min")]
    fastest, between, smallest = (executable.schedule for executable in executables)
    assert fastest.sram > 12_000 >= between.sram > smallest.sram == 0
    assert fastest.arena_bytes == 12 * 12 * 16  # the larger operand
    assert smallest.arena_bytes >= 2 * 24 * 24 * 96
    assert fastest.cycles < between.cycles < smallest.cycles
    for executable in executables:
        assert_equals_reference(graph, executable)


def test_buffers_overlap_only_when_marked_as_reused():
    buffers = compile_for_npu(make_bottleneck(), sram="min").schedule.buffers
    assert buffers.reuses.any()
    for a, b in itertools.combinations(buffers.itertuples(), 2):
        in_time = a.first_op <= b.last_op and b.first_op <= a.last_op
        in_space = a.offset < b.offset + b.bytes and b.offset < a.offset + a.bytes
        assert (in_time and in_space) == (a.reuses == b.name or b.reuses == a.name)


def test_table_cycles_sum_to_schedule_cycles():
    schedule = compile_for_npu(make_bottleneck(), sram="20KB").schedule
    assert schedule.sram <= 20 * 1024
    table = schedule.table
    assert table.op.tolist() == list(range(6))
    assert table.cycles.sum() == schedule.cycles
    assert table.mac_use.between(0, 1).all()
    assert table.groupby("cascade").op.agg(tuple).tolist() == [c.ops for c in schedule.cascades]
    assert "estimated" in schedule.summary() and "estimated" in schedule.tradeoff().summary()


def test_command_stream_renders_as_text_and_table():
    commands = compile_for_npu(
        make_bottleneck(), cascades=[Cascade([1, 2], stripe=4)]
    ).schedule.commands
    lines = str(commands).splitlines()
    assert len(lines) == len(commands) == len(commands.table)
    assert any("op 2 DEPTHWISE: t2[:, 3:9]" in line and "mod 6" in line for line in lines)
    assert "DMA" in set(commands.table.operation)


@pytest.mark.whole
def test_scheduler_handles_a_thousand_ops():
    net = CoreGraphBuilder()
    x = net.add_input(1, 8, 8, 16)
    for _ in range(500):
        x = net.add_sum(x, net.add_conv(x, None))
    schedule = compile_for_npu(net.build(x), sram="min").schedule
    assert len(schedule.table) == 1000
    assert schedule.sram < 2 * x.nbytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accelerator": "ethos-u85-256"}, "Choose from ethos-u55-32"),
        ({"memory_mode": "flash"}, "one of shared-sram"),
        ({"memory_mode": "dedicated-sram"}, "needs an Ethos-U65"),
        ({"sram": "max"}, 'bytes or "min"'),
        ({"sram": -1}, 'bytes or "min"'),
        ({"sram": 1e5}, "whole number"),
        ({"sram": True}, "whole number"),
        ({"system": {"speed": 1}}, "any of clock"),
        ({"system": {"clock": 0}}, "clock must be a positive"),
        ({"system": {"flash_bandwidth": float("nan")}}, "flash_bandwidth must be"),
        ({"cascades": [[0, 1]]}, "list of wb.Cascade"),
        ({"cascades": [Cascade([0, 9])]}, "has no op 9"),
        ({"cascades": [Cascade([0, 2])]}, "op 1 CONV runs between"),
        ({"cascades": [Cascade([0, 1]), Cascade([1, 2])]}, "op 1 CONV is in another"),
        ({"cascades": [Cascade([2, 3])]}, "op 3 SORT does not run on the NPU"),
        ({"cascades": [Cascade([4, 5, 6])]}, "op 4 CONV is reshaped"),
        ({"cascades": [Cascade([5])]}, "compute nothing"),
        ({"cascades": [Cascade([7])]}, "op 7 RESIZE cannot run in stripes"),
    ],
)
def test_invalid_options_name_their_cause(options, message):
    net = CoreGraphBuilder()
    x = net.add_conv(
        net.add_cpu_op(
            net.add_conv(net.add_conv(net.add_conv(net.add_input(1, 4, 6, 3), 4), 4), 4)
        ),
        4,
    )
    x = net.add_conv(net.add_op("RESHAPE", ops.reshape(x, shape=(1, 6, 4, 4))), 4)
    x = net.add_op("RESIZE", ops.resize(x, scale=(2, 1, 2, 1), mode="nearest"))
    with pytest.raises(InputError, match=message):
        compile_for_npu(net.build(x), **options)


@pytest.mark.parametrize(
    "arguments", [([],), (3,), (["a"],), ([0], "depth"), ([0], "height", 0), ([0], "height", 1.5)]
)
def test_cascade_rejects_invalid_arguments(arguments):
    with pytest.raises(InputError, match="cascade"):
        Cascade(*arguments)


def test_options_are_validated_and_normalized_on_construction():
    options = NpuOptions(sram="2KB", cascades=Cascade([0]), system={"clock": 1e8})
    assert (options.sram, options.cascades) == (2048, (Cascade([0]),))
    assert (options.accelerator.macs, options.system.clock) == (256, 1e8)
    with pytest.raises(InputError, match="sram="):
        NpuOptions(sram=-1)
