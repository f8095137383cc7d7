"""The cycle model of command streams, and the comparison with Vela."""

import subprocess
import sys
from dataclasses import replace

import pandas as pd
import pytest

import workbench as wb
from tests.support.models import make_chain_model
from tests.support.npu_operations import (
    get_vela_op,
    make_convolutional_model,
    make_feature_map,
    make_machine,
    make_operation,
    make_transfer,
    requires_vela,
)
from tests.support.shared import get_shared_model_path
from workbench.backends.npu import vela
from workbench.backends.npu.hardware import ACCELERATORS
from workbench.backends.npu.stream.block_config import choose_block
from workbench.backends.npu.stream.cost import estimate_operation
from workbench.backends.npu.stream.operation import (
    DmaWait,
    Kernel,
    KernelWait,
    Layout,
    Operator,
    Region,
    Shape,
)
from workbench.backends.npu.stream.timeline import estimate_stream, estimate_transfer

MACHINE = make_machine()


def estimate_total(*operations):
    return sum(cost.cycles for cost in estimate_stream(operations, MACHINE))


@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_large_convolution_saturates_the_mac_array(accelerator):
    machine = make_machine(accelerator, "sram-only")
    operation = make_operation(shape=(64, 64, 64), kernel=Kernel(3, 3), weight_range=(0, 0, 36864))
    cost = estimate_operation(replace(operation, block=choose_block(operation, machine)), machine)
    assert cost.bound == "mac"
    assert cost.mac == 64**3 * 9 * 64 / machine.accelerator.macs
    assert cost.mac < cost.cycles < 1.02 * cost.mac


def test_partial_micro_block_costs_as_much_as_a_whole_one():
    partial, whole = (
        estimate_operation(make_operation(shape=shape, input_depth=32, block=(16, 16, 16)), MACHINE)
        for shape in ((15, 15, 9), (16, 16, 16))
    )
    assert partial.mac == whole.mac


def test_small_blocks_stall_on_the_weight_decoder_and_read_weights_again():
    small, large = (
        estimate_operation(make_operation(block=block), MACHINE)
        for block in ((2, 2, 16), (16, 16, 16))
    )
    assert small.mac == 8 * large.mac
    assert small.flash - large.flash == 63 * (1024 + 160)
    assert small.bound == "flash"


def test_short_runs_of_a_feature_map_waste_the_port():
    def estimate(layout):
        ifm, ofm = (make_feature_map(0, (16, 16, 64), layout=layout) for _ in range(2))
        return estimate_operation(
            make_operation(Operator.ABS, ifm.shape, ifm=ifm, ofm=ofm), MACHINE
        )

    assert estimate(Layout.NHCWB16).sram == 2 * 16 * 16 * 64 / 8
    assert estimate(Layout.NHWC).sram == 2 * estimate(Layout.NHCWB16).sram


def test_memory_mode_selects_the_port():
    operation = make_operation()
    sram_only = estimate_operation(operation, make_machine("ethos-u65-256", "sram-only"))
    dedicated = estimate_operation(operation, make_machine("ethos-u65-256", "dedicated-sram"))
    assert sram_only.flash == dedicated.sram == 0 < sram_only.sram < dedicated.flash


def test_chosen_block_beats_its_neighbours():
    operation = make_operation(shape=(14, 14, 96), input_depth=192, weight_range=(1, 0, 18432))
    best = estimate_operation(replace(operation, block=choose_block(operation, MACHINE)), MACHINE)
    for block in ((2, 2, 96), (4, 4, 96), (14, 14, 16), (8, 14, 32)):
        other = estimate_operation(replace(operation, block=Shape(*block)), MACHINE)
        assert best.cycles <= other.cycles


def test_transfer_hides_behind_a_kernel_unless_it_is_awaited():
    kernel = make_operation(shape=(64, 64, 64), block=(8, 8, 32), weight_range=(1, 0, 1024))
    transfer = make_transfer(0x300000, 4096)
    assert estimate_transfer(transfer, MACHINE).cycles == 4096 + 64
    alone = estimate_total(kernel)
    assert estimate_total(kernel, transfer) == alone
    assert estimate_total(transfer, DmaWait(0), kernel) == pytest.approx(alone + 4160, abs=40)
    assert estimate_total(kernel, KernelWait(0), transfer) == pytest.approx(alone + 4160, abs=40)


def test_transfer_shares_the_flash_port_with_a_kernel():
    kernel, transfer = make_operation(weight_range=(0, 0, 4096)), make_transfer(0x300000, 65536)
    costs = estimate_stream([transfer, kernel], MACHINE)
    assert sum(cost.cycles for cost in costs) == pytest.approx(
        sum(cost.flash for cost in costs), rel=0.01
    )


def test_block_dependency_hides_the_latency():
    kernel = make_operation(weight_range=(Region.SCRATCH, 0, 256))
    totals = [estimate_total(kernel, replace(kernel, block_dependency=n)) for n in (0, 3)]
    assert totals[0] - totals[1] > 64


def test_tiny_operations_are_bound_by_command_fetch():
    operation = make_operation(Operator.ABS, (1, 1, 16))
    operations = [replace(operation, stream_offset=400 * index) for index in range(1, 51)]
    assert estimate_total(*operations) == pytest.approx(50 * 400, rel=0.3)


@requires_vela
def test_measure_vela_reports_both_cycle_estimates():
    figures = vela.measure_vela(make_convolutional_model().network, MACHINE, "min")
    assert figures.cpu_op_count == 0
    assert figures.sram == get_vela_op(MACHINE, "min").inputs[2].nbytes  # the scratch
    assert figures.flash > 0.8 * 96 * 9 * 32
    assert figures.cycles == pytest.approx(figures.reported_cycles, rel=0.5)


@requires_vela
@pytest.mark.whole
@pytest.mark.parametrize("name", ["vww_96_int8", "kws_ref_model", "pretrainedResnet_quant"])
@pytest.mark.parametrize("accelerator", ["ethos-u55-64", "ethos-u55-256"])
def test_cycles_are_close_to_those_that_vela_reports(name, accelerator):
    network = wb.load(get_shared_model_path(name)).network
    figures = vela.measure_vela(network, make_machine(accelerator))
    assert figures.cycles == pytest.approx(figures.reported_cycles, rel=0.15)


@requires_vela
@pytest.mark.whole
@pytest.mark.parametrize(
    ("accelerator", "system_name"),
    [
        ("ethos-u55-256", "Ethos_U55_High_End_Embedded"),
        ("ethos-u65-256", "Ethos_U65_Client_Server"),
    ],
)
def test_default_system_is_that_of_vela(tmp_path, accelerator, system_name):
    model = make_convolutional_model()
    options = ["--config", "Arm/vela.ini", "--system-config", system_name]
    options += ["--memory-mode", "Shared_Sram", "--accelerator-config", accelerator]
    command = [sys.executable, "-m", "ethosu.vela", model.save(tmp_path / "model.tflite")]
    subprocess.run([*command, "--output-dir", tmp_path, *options], check=True)
    expected = pd.read_csv(next(tmp_path.glob("*.csv"))).cycles_total[0]
    assert vela.measure_vela(model.network, make_machine(accelerator)).reported_cycles == expected


@requires_vela
def test_measure_vela_uses_its_cache(monkeypatch):
    network = make_convolutional_model().network
    expected = vela.measure_vela(network, MACHINE, "min")
    monkeypatch.setattr(sys, "executable", "absent")
    assert vela.measure_vela(network, MACHINE, "min") == expected
    assert "Vela gave no result" in vela.measure_vela(network, MACHINE, 100_000)


@requires_vela
def test_measure_vela_reports_a_timeout(monkeypatch):
    monkeypatch.setattr(vela, "TIMEOUT_SECONDS", 0.001)
    reason = vela.measure_vela(make_chain_model().network, MACHINE)
    assert reason == "Vela did not finish in 0.001 s."


def test_measure_vela_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(vela, "get_vela_version", lambda: None)
    assert "edge-workbench[vela]" in vela.measure_vela(make_chain_model().network, MACHINE)
