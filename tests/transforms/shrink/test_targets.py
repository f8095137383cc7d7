"""Shrinking for a named CPU, for every built-in target, and for an NPU."""

from functools import cache

import numpy as np
import pytest

import workbench as wb
from tests.support.random_graphs import make_bottleneck_network
from tests.support.shared import get_shared_model_path
from tests.support.tflm_arena import matches_original_on_tflm
from tests.support.vela import compile_with_vela
from workbench.errors import BudgetError, InputError
from workbench.graph import OFFLINE_PLAN_KEY
from workbench.memory.plan import plan_memory
from workbench.memory.tflm.offline_plan import embed_offline_plan
from workbench.targets.instructions import estimate_network_instructions
from workbench.targets.problems import Problem
from workbench.targets.target import CPUS, Target
from workbench.transforms import shrink as shrink_package
from workbench.transforms.shrink import shrink

NPU_TARGET = Target("cortex-m55", npu="ethos-u55-256", ram="1KB")


@cache
def shrink_bottleneck(cpu, ram=None):
    return shrink(make_bottleneck_network(), target=cpu and Target(cpu, ram=ram))


def compute_overhead(result, cpu):
    before, after = (
        sum(estimate_network_instructions(plan.network, CPUS[cpu]))
        for plan in (result.before, result.after)
    )
    return after / before - 1


@pytest.mark.parametrize("cpu", ["cortex-m4", "cortex-m55"])
def test_named_target_needs_less_than_default_within_instruction_bound(cpu):
    result = shrink_bottleneck(cpu)
    assert result.after.total == plan_memory(result.network, target=Target(cpu)).total
    assert result.after.total < shrink_bottleneck(None).after.total
    assert result.overheads == {cpu: compute_overhead(result, cpu)}
    assert 0 < result.overheads[cpu] <= 0.1
    assert f"Estimated instructions: {result.overheads[cpu]:+.1%} on {cpu}." in result.summary()
    assert result.table["measure"].iloc[-1] == f"instructions on {cpu} (estimate)"
    assert not result.after.problems and matches_original_on_tflm(result)


def test_default_target_bounds_every_cpu():
    result = shrink_bottleneck(None)
    for name, cpu in CPUS.items():
        assert plan_memory(result.network, target=Target(name)).total <= result.after.total
        assert not cpu.uses_cmsis_nn or compute_overhead(result, name) <= 0.1


def test_offline_plan_leaves_room_for_scratch():
    after = shrink_bottleneck("cortex-m55").after
    assert after.is_embedded and after.table.query("kind == 'scratch'")["bytes"].max() == 4464
    assert after.runtime_size <= 1.02 * after.lower_bound


def test_ram_is_default_budget():
    smallest = shrink_bottleneck("cortex-m4")
    ram = (smallest.before.total + smallest.after.total) // 2
    result = shrink_bottleneck("cortex-m4", ram)
    assert result.after.budget == ram and result.after.fits
    assert result.overheads["cortex-m4"] < smallest.overheads["cortex-m4"]
    small_board = Target("cortex-m4", ram=1000)
    with pytest.raises(BudgetError, match="1,000 bytes on cortex-m4") as caught:
        shrink(make_bottleneck_network(), target=small_board)
    assert "reference" not in str(caught.value)


@pytest.mark.parametrize(
    "dtype, shape, kernels, op_type",
    [
        ("int8", (1, 24, 12, 4), "any", "GATHER"),
        ("int8", (1, 1, 400, 4), "any", "SLICE"),
        ("int16", (1, 24, 12, 4), "any", "SLICE"),
        ("int8", (1, 24, 12, 4), "reference", "SLICE"),
    ],
)
def test_long_rows_are_copied_by_gather(dtype, shape, kernels, op_type):
    result = shrink(make_bottleneck_network(dtype, shape), kernels=kernels, target=Target("host"))
    assert {op.type for op in result.network.main.ops} & {"GATHER", "SLICE"} == {op_type}
    assert matches_original_on_tflm(result)


@pytest.mark.parametrize("target", [Target("cortex-m0plus"), Target("cortex-m4"), NPU_TARGET])
def test_reference_kernels_are_refused_for_cmsis_nn(target):
    with pytest.raises(InputError, match=f"gives wrong outputs on {target.cpu}"):
        shrink(make_bottleneck_network(), kernels="reference", target=target)


def test_uint8_is_not_tiled_as_slice_would_be_refused():
    result = shrink(make_bottleneck_network("uint8"))
    assert not result.tiled and "will not run" in result.summary()


def test_rewrite_with_new_problem_is_rejected(monkeypatch):
    def refuse_concatenations(network, target):
        ops = (op for op in network.main.ops if op.type == "CONCATENATION")
        return [Problem(op, "refused", (target.cpu,), "it is not built in", "") for op in ops]

    monkeypatch.setattr(shrink_package, "find_problems", refuse_concatenations)
    assert not shrink(make_bottleneck_network(), target=Target("cortex-m4")).tiled


def test_shrunk_model_is_exact_with_single_rounding():
    result = shrink_bottleneck("cortex-m55")
    original, shrunk = wb.Model(result.before.network), wb.Model(result.network)
    single = original.run(backend="reference", rounding="single").arrays
    np.testing.assert_equal(shrunk.run(backend="reference", rounding="single").arrays, single)
    assert not np.array_equal(single, original.run(backend="reference").arrays)


def test_npu_target_gets_no_stripes_and_no_plan():
    network = make_bottleneck_network()
    result = shrink(network, target=NPU_TARGET)
    assert result.network is network and "no op is tiled and no plan" in result.summary()
    with pytest.raises(InputError, match="npu backend as sram="):
        shrink(network, 50_000, target=NPU_TARGET)


def test_npu_target_drops_earlier_plan_despite_custom_op():
    network = make_bottleneck_network(before=lambda generator, x: generator.b.custom("Mine", x))
    planned = embed_offline_plan(network, {network.main.inputs[0]: 0})
    result = shrink(planned, target=NPU_TARGET)
    assert OFFLINE_PLAN_KEY not in result.network.metadata
    assert "embedded plan removed" in result.summary()


def test_npu_target_warns_of_earlier_stripes():
    result = shrink(shrink_bottleneck("cortex-m55").network, target=NPU_TARGET)
    assert not result.after.is_embedded and "start from the original" in result.summary()


def test_npu_target_leaves_vela_file_unchanged():
    network = wb.load(get_shared_model_path("person_detect_vela")).network
    assert shrink(network, target=Target("cortex-m55", npu="ethos-u55-256")).network is network


@pytest.mark.whole
def test_vela_compiles_npu_result_to_sound_file_that_is_no_larger(tmp_path_factory):
    model = wb.load(get_shared_model_path("vww_96_int8"))
    shrunk = model.shrink(target=NPU_TARGET)
    assert shrunk.shrinking.channels
    directories = [tmp_path_factory.mktemp(name) for name in ("original", "shrunk")]
    before, after = map(compile_with_vela, (model, shrunk), directories, strict=True)
    assert after.cpu_op_count <= before.cpu_op_count and after.arena_bytes <= before.arena_bytes
    assert not wb.load(directories[1] / "model_vela.tflite").plan().faults
