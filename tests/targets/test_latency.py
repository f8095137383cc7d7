"""Cycle estimates, against the results that boards achieved in MLPerf Tiny."""

import pytest

import workbench as wb
from benchmarks import estimates
from tests.support.shared import get_shared_model_path
from workbench.targets import latency
from workbench.targets.instructions import estimate_network_instructions
from workbench.targets.target import CPUS

BENCHMARK_MODELS = {
    "kws": "kws_ref_model",
    "vww": "vww_96_int8",
    "ResNet-8": "pretrainedResnet_quant",
    "ad01": "ad01_int8",
}


@pytest.mark.parametrize(("benchmark", "model_name"), BENCHMARK_MODELS.items())
def test_range_contains_published_results_with_cmsis_nn(benchmark, model_name):
    model = wb.load(get_shared_model_path(model_name))
    assert latency.BENCHMARK_MACS[benchmark] == model.analysis.count_macs(model.network)
    results = [result for result in latency.PUBLISHED_RESULTS if result.uses_cmsis_nn]
    assert [result.cpu for result in results] == ["cortex-m4", "cortex-m33", "cortex-m85"]
    for result in results:
        cpu = CPUS[result.cpu]
        instruction_count = sum(estimate_network_instructions(model.network, cpu))
        constant_bytes = model.model_summary.weight_bytes
        low, typical, high = latency.estimate_cycles(instruction_count, constant_bytes, cpu)
        assert low < result.cycles[benchmark] < high
        assert typical == pytest.approx(result.cycles[benchmark], rel=0.2)


@pytest.mark.parametrize("cpu_name", estimates.CPU_NAMES)
def test_basis_says_whether_a_board_backs_the_range(cpu_name):
    low, typical, high = latency.estimate_cycles(1000, 100, CPUS[cpu_name])
    assert 0 < low < typical < high
    is_assumed = cpu_name in ("cortex-m0plus", "cortex-m7", "cortex-m55")
    assert ("no published result" in latency.describe_basis(CPUS[cpu_name])) == is_assumed


def test_host_has_no_cycle_estimate():
    assert latency.estimate_cycles(1000, 100, CPUS["host"]) is None
