"""The cycle estimate follows the hardware's arithmetic. test_models.py compares it with Vela's."""

import numpy as np
import pytest

from tests.support.npu_graphs import CoreGraphBuilder, compile_for_npu
from workbench.backends.npu.cascade import Cascade
from workbench.backends.npu.hardware import ACCELERATORS


def schedule_convolution(shape, channels, kernel, dtype=np.int8, **options):
    net = CoreGraphBuilder(dtype=dtype)
    graph = net.build(net.add_conv(net.add_input(*shape), channels, kernel))
    schedule = compile_for_npu(graph, **options).schedule
    return schedule.table.iloc[0], schedule


@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_large_convolution_saturates_mac_array(accelerator):
    row, schedule = schedule_convolution((1, 64, 64, 64), 64, (3, 3), accelerator=accelerator)
    assert schedule.accelerator.macs == int(accelerator.rpartition("-")[2])
    assert row.bound == "mac" and 0.95 < row.mac_use <= 1


def test_partial_micro_block_costs_full_cycles():
    row, _ = schedule_convolution((1, 64, 64, 64), 9, (3, 3), memory_mode="sram-only")
    assert row.mac_use == pytest.approx(9 / 16, rel=0.02)


def test_int16_activations_halve_mac_rate():
    narrow, wide = (
        schedule_convolution((1, 32, 32, 64), 64, (3, 3), t)[0] for t in (np.int8, np.int16)
    )
    assert wide.cycles == pytest.approx(2 * narrow.cycles, rel=0.05)


def test_dilation_above_two_costs_inserted_zeros():
    def estimate_cycles(kernel, dilation):
        net = CoreGraphBuilder()
        x = net.add_conv(net.add_input(1, 64, 64, 32), 32, (1, kernel), dilation=(1, dilation))
        return compile_for_npu(net.build(x)).schedule.cycles

    assert estimate_cycles(3, 2) == pytest.approx(estimate_cycles(3, 1), rel=0.05)
    assert estimate_cycles(3, 4) == pytest.approx(estimate_cycles(5, 1), rel=0.05)


def test_fully_connected_is_flash_bound():
    row, schedule = schedule_convolution((1, 1, 1, 512), 512, (1, 1))
    assert row.bound == "flash" and row.flash_traffic == pytest.approx(schedule.flash, abs=64)
    assert row.cycles == pytest.approx(schedule.flash, rel=0.01)  # a byte a cycle
    faster, _ = schedule_convolution((1, 1, 1, 512), 512, (1, 1), system={"flash_bandwidth": 1e9})
    assert faster.cycles == pytest.approx(row.cycles / 2, rel=0.01)


def test_slow_sram_makes_layer_sram_bound():
    row, _ = schedule_convolution((1, 64, 64, 64), 64, (3, 3), system={"sram_bandwidth": 1e8})
    assert row.bound == "sram"


def test_stripes_reread_weights_unless_buffered():
    options = {"shape": (1, 8, 4, 64), "channels": 64, "kernel": (3, 3), "cascades": [Cascade([0])]}
    streamed, schedule = schedule_convolution(**options, sram="min")
    buffered, unconstrained = schedule_convolution(**options)
    weight_bytes = len(schedule.code.constants)
    assert (
        streamed.flash_traffic // weight_bytes == 8 * (buffered.flash_traffic // weight_bytes) == 8
    )
    assert unconstrained.sram >= schedule.sram + weight_bytes


def test_large_weights_take_turns_in_a_double_buffer():
    row, schedule = schedule_convolution((1, 24, 24, 64), 256, (3, 3))
    transfers = schedule.commands.table.query("operation == 'DMA'")
    (buffer_bytes,) = schedule.buffers.query("kind == 'weights'").bytes
    assert len(transfers) >= 4 and buffer_bytes <= schedule.flash / 2
    assert transfers.writes.str.extract("@(.*)")[0].nunique() == 2
    assert row.flash_traffic == pytest.approx(schedule.flash, rel=0.01)


def test_sram_only_mode_buffers_no_weights():
    _, schedule = schedule_convolution((1, 24, 24, 64), 256, (3, 3), memory_mode="sram-only")
    assert "DMA" not in set(schedule.commands.table.operation)
    assert f"Constants take {schedule.flash:,} of those bytes" in schedule.summary()
