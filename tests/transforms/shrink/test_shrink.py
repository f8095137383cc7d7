import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import workbench as wb
from tests.support.branching import make_branching_network
from tests.support.random_graphs import (
    RandomGraphBuilder,
    make_bottleneck_network,
    make_random_network,
)
from tests.support.shared import SHARED, get_shared_model_path, select_quick_cases
from tests.support.tflm_arena import matches_original_on_tflm, serialize_network
from tests.support.tflm_cases import make_tflm_case
from workbench.errors import BudgetError, InputError, WorkbenchError
from workbench.graph import OFFLINE_PLAN_KEY
from workbench.memory.plan import plan_memory
from workbench.memory.tflm.offline_plan import embed_offline_plan
from workbench.targets.target import Target
from workbench.transforms.shrink import KERNELS, shrink
from workbench.transforms.shrink.verify import verify_equivalence

HOST = Target("host")
BENCHMARK_MODELS = [
    "vww_96_int8",
    "kws_ref_model",
    "pretrainedResnet_quant",
    "tf2_mobilenet_v2_1.0_224_ptq",
]
MODELS = sorted(path.stem for path in SHARED.glob("models/*.tflite")) or BENCHMARK_MODELS


@cache
def shrink_bottleneck(kernels="any", budget=None):
    return shrink(make_bottleneck_network(), budget, kernels, target=HOST)


@cache
def shrink_shared_model(name, kernels):
    return shrink(wb.load(get_shared_model_path(name)).network, kernels=kernels)


def assert_consistent_result(result, kernels):
    after = result.after
    assert after.total <= result.before.total
    assert after.is_exact == result.before.is_exact
    assert all(overhead <= 0.1 for overhead in result.overheads.values())
    assert kernels == "reference" or not after.overlaps
    assert (
        plan_memory(wb.load(serialize_network(after.network)).network, target=after.target).total
        == after.total
    )


@pytest.mark.parametrize("kernels", KERNELS)
def test_shrink_tiles_bottleneck_and_runs_in_stated_arena(kernels):
    result = shrink_bottleneck(kernels)
    assert_consistent_result(result, kernels)
    assert result.after.total < 0.45 * result.before.total
    assert result.after.kernels == kernels and OFFLINE_PLAN_KEY in result.network.metadata
    assert result.tilings[["first_op", "last_op"]].to_numpy().tolist() == [[0, 2]]
    assert "the outputs among them" in result.summary()
    assert matches_original_on_tflm(result, deep=1)


def test_shrink_shares_weights_and_preserves_source():
    result = shrink_bottleneck()
    assert (len(result.before.network.main.ops), result.before.network.metadata) == (3, {})
    weights = {op.inputs[1] for op in result.network.main.ops if op.type.endswith("CONV_2D")}
    assert len(weights) == 3 < len(result.network.main.ops)


def test_budget_minimizes_instructions_or_raises():
    min_total, original_total = shrink_bottleneck().after.total, shrink_bottleneck().before.total
    middle = shrink_bottleneck(budget=(min_total + original_total) // 2)
    assert middle.after.fits and max(middle.overheads.values()) < max(
        shrink_bottleneck().overheads.values()
    )
    assert shrink_bottleneck(budget=min_total).after.fits
    assert (
        shrink_bottleneck(budget=original_total).network
        is shrink_bottleneck(budget=original_total).before.network
    )
    with pytest.raises(BudgetError, match='kernels="reference"') as caught:
        shrink_bottleneck(budget=min_total // 2)
    assert min_total // 2 < caught.value.needed <= min_total
    assert shrink_bottleneck(budget=caught.value.needed).after.fits


def test_shrink_tiles_wide_input_along_width():
    result = shrink(make_bottleneck_network(shape=(1, 1, 900, 4)))
    assert result.tilings["axis"].tolist() == ["width"]
    assert matches_original_on_tflm(result)


def test_shrink_concatenates_over_ten_stripes_in_stages():
    result = shrink(make_bottleneck_network("float32", (1, 160, 32, 1)), target=HOST)
    assert result.tilings["strips"].max() > 10
    assert matches_original_on_tflm(result)


def test_shrink_tiles_and_verifies_around_custom_op():
    result = shrink(
        make_bottleneck_network(before=lambda generator, x: generator.b.custom("Mine", x))
    )
    assert result.tiled and result.verification_note


def test_shrink_preserves_names_signatures_and_attachments():
    model = wb.load("mobilenet.tflite")
    network = replace(model.network, attachments={"a.txt": b"x"}, metadata={"note": b"y"})
    saved = wb.load(serialize_network(shrink(network).network)).network
    assert (saved.attachments, saved.metadata["note"]) == ({"a.txt": b"x"}, b"y")
    for side in ("inputs", "outputs"):
        before, after = ([t.name for t in getattr(n.main, side)] for n in (network, saved))
        assert before == after
        for signature in saved.signatures:
            assert [saved.main.tensors[i].name for i in getattr(signature, side).values()] == after


def test_shrink_replaces_stale_or_overlapping_plan():
    network = make_bottleneck_network()
    colliding = embed_offline_plan(network, {t: 0 for t in network.main.tensors if t.data is None})
    assert plan_memory(colliding).faults and not shrink(colliding).after.faults
    assert shrink(shrink_bottleneck("reference").network).after.kernels == "any"


def test_shrink_preserves_plan_used_by_custom_op():
    network = make_bottleneck_network(
        before=lambda generator, x: generator.b.custom("Accelerated", x)
    )
    compiled = embed_offline_plan(network, {network.main.inputs[0]: 1 << 20})
    assert shrink(compiled).network is compiled


@pytest.mark.parametrize("name", ["WHILE", "IF", "VAR_HANDLE", "SVDF", "MEAN"])
def test_shrink_preserves_control_flow_and_state(name):
    result = shrink(make_tflm_case(name, "float32"), kernels="reference")
    assert result.after.total <= result.before.total
    assert matches_original_on_tflm(result)


def test_verify_equivalence_detects_wrong_weight():
    before = make_bottleneck_network()
    after = before.copy()
    weights = after.main.ops[1].inputs[1]
    weights.data = -weights.data
    with pytest.raises(WorkbenchError, match="changed tensor"):
        verify_equivalence(
            before, after, dict(zip(before.main.tensors, after.main.tensors, strict=True)), {}
        )


def test_shrink_rejects_invalid_kernels():
    with pytest.raises(InputError, match='"any" or "reference"'):
        shrink(make_bottleneck_network(), kernels="cmsis")


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("seed", select_quick_cases(range(100, 120), 1))
def test_shrunk_random_network_matches_original(seed, kernels):
    dtype = ["int8", "int8", "float32", "int16"][seed % 4]
    network = (
        make_branching_network(seed, dtype, 5)
        if seed % 3
        else make_random_network(seed, 6, dtype, 33)
    )
    result = shrink(network, kernels=kernels)
    assert_consistent_result(result, kernels)
    assert matches_original_on_tflm(result)


@pytest.mark.whole
@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", MODELS)
def test_shrunk_shared_model_matches_original(name, kernels):
    result = shrink_shared_model(name, kernels)
    assert result.after.total <= result.before.total
    if result.before.is_exact and not result.before.problems and "host" in result.before.cpus:
        assert_consistent_result(result, kernels)
        assert matches_original_on_tflm(result, deep=3 if name in BENCHMARK_MODELS else 0)


@pytest.mark.whole
@pytest.mark.parametrize("kernels, mean", [("any", 0.66), ("reference", 0.50)])
def test_shrink_meets_mean_ratio_on_benchmark_models(kernels, mean):
    results = [shrink_shared_model(name, kernels) for name in BENCHMARK_MODELS]
    assert math.prod(r.after.total / r.before.total for r in results) ** 0.25 <= mean


def test_shrink_keeps_data_dependent_shape_dynamic():
    generator = RandomGraphBuilder(5, "float32")
    x = generator.add_conv(
        generator.add_depthwise(
            generator.add_conv(generator.input(1, 40, 24, 4), 32, (1, 1)), (3, 3)
        ),
        4,
        (1, 1),
    )
    b = generator.b
    peaks = b.reduce_max(x, np.int32([0, 1, 2]))
    model = wb.Model(b.network(b.where(b.greater(peaks, -1e9), shape=(-1, 1))))
    small = model.shrink()
    assert len(small.ops) > len(model.ops)
    assert small.run(backend="reference").arrays[0].tolist() == [[0], [1], [2], [3]]
