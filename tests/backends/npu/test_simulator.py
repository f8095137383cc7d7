"""Every schedule is bit-exact with the reference backend, and a corrupted one is not."""

import numpy as np
import pytest

from tests.support.npu_graphs import (
    CoreGraphBuilder,
    assert_equals_reference,
    bind_runner,
    compile_for_npu,
    corrupt_buffers,
    get_machine_options,
    make_inputs,
    make_random_graph,
    shrink_rolling_buffer,
)
from tests.support.shared import select_quick_cases
from workbench.backends.npu.cascade import Cascade
from workbench.backends.npu.codegen import DeviceCode
from workbench.backends.npu.stream.hazards import HazardError
from workbench.backends.npu.stream.operation import DmaTransfer, Region
from workbench.core import ops


def make_convolution_chain():
    net = CoreGraphBuilder()
    return net.build(
        net.add_conv(net.add_conv(net.add_conv(net.add_input(1, 16, 12, 17), 17), 17), 17)
    )


@pytest.mark.parametrize("seed", select_quick_cases(range(48), 4))
def test_random_graphs_equal_reference_under_any_budget(seed):
    graph = make_random_graph(seed)
    options = {**get_machine_options(seed // 2), "check": True}
    fastest, smallest = (
        compile_for_npu(graph, **options),
        compile_for_npu(graph, sram="min", **options),
    )
    budget = (fastest.schedule.sram + smallest.schedule.sram) // 2
    between = compile_for_npu(graph, sram=budget, **options)
    for executable in (fastest, between, smallest):
        assert_equals_reference(graph, executable)
    assert smallest.schedule.sram <= between.schedule.sram <= budget
    assert between.schedule.cycles <= smallest.schedule.cycles


@pytest.mark.parametrize("axis", ["height", "width"])
@pytest.mark.parametrize("seed", select_quick_cases(range(0, 60, 3), 2))
def test_random_chains_equal_reference_with_manual_cascades(seed, axis):
    graph = make_random_graph(seed)
    cascade = Cascade(range(len(graph.groups)), axis, stripe=1 + seed % 4)
    assert_equals_reference(graph, compile_for_npu(graph, cascades=[cascade], check=True))


def test_simulator_sram_equals_schedule_sram():
    executable = compile_for_npu(make_convolution_chain(), sram="min")
    regions, buffers = bind_runner(executable).regions, executable.schedule.buffers
    sram = regions[Region.SCRATCH].nbytes
    assert sram == executable.schedule.sram == (buffers.offset + buffers.bytes).max()
    assert not regions[Region.CONSTANTS].flags.writeable


def test_captured_values_come_from_command_stream(monkeypatch):
    graph = make_convolution_chain()
    inputs, cascades = make_inputs(graph), [Cascade([0, 1, 2], stripe=2)]

    def capture():
        runner = bind_runner(compile_for_npu(graph, cascades=cascades))
        arrays = [array for outputs in runner.steps(inputs) for array in outputs.values()]
        np.testing.assert_array_equal(arrays[-1], runner.run(inputs)[0])
        return arrays

    expected = capture()
    shrink_rolling_buffer(monkeypatch, 0)
    assert list(map(np.array_equal, expected, capture(), strict=True)) == [True, False, False]


def test_checker_reports_unsafe_in_place_overlap(monkeypatch):
    net = CoreGraphBuilder()
    graph = net.build(net.add_conv(net.add_input(1, 12, 8, 16), None))
    source, output = compile_for_npu(graph, sram="min", check=True).schedule.code.buffers.values()
    assert abs(output.address - source.address) == 2 * 8 * 16  # the previous and the current row
    closer = output._replace(address=(output.address + source.address) // 2)
    corrupt_buffers(monkeypatch, lambda _: [source, closer])
    with pytest.raises(HazardError, match=r"command \d+ \(depthwise"):
        compile_for_npu(graph, sram="min", check=True)


def test_buffered_weights_are_read_from_sram(monkeypatch):
    emit_segment = DeviceCode._emit_segment

    def emit_without_transfers(*arguments):
        commands = emit_segment(*arguments)
        return (item for item in commands if not isinstance(item.operation, DmaTransfer))

    monkeypatch.setattr(DeviceCode, "_emit_segment", emit_without_transfers)
    with pytest.raises(HazardError, match="holds an unwritten byte, not a constant"):
        compile_for_npu(make_convolution_chain(), cascades=[Cascade([0, 1, 2])], check=True)


def test_outputs_may_be_inputs_constants_repeats_and_reshapes():
    net = CoreGraphBuilder()
    x, unused = net.add_input(1, 6, 6, 3), net.add_input(2, dtype=np.int32)
    y = net.add_conv(x, 4)
    flat = net.add_op("RESHAPE", ops.reshape(y, shape=(144,)))
    graph = net.build(x, y, flat, y, np.arange(3), unused)
    assert_equals_reference(graph, compile_for_npu(graph, sram="min", check=True))


def test_empty_graph_allocates_only_its_input():
    net = CoreGraphBuilder()
    graph = net.build(net.add_input(3))
    executable = compile_for_npu(graph, sram="min")
    assert_equals_reference(graph, executable)
    assert (executable.schedule.sram, executable.schedule.cycles) == (16, 0)
    assert executable.schedule.tradeoff().table.sram.tolist() == [16]


def test_each_group_is_timed_once():
    net = CoreGraphBuilder()
    graph = net.build(
        net.add_conv(net.add_conv(net.add_cpu_op(net.add_conv(net.add_input(1, 8, 8, 3), 4)), 4), 4)
    )
    timings = bind_runner(compile_for_npu(graph, sram="min")).time(make_inputs(graph))
    assert [group for fused in timings.groups for group in fused] == graph.groups
