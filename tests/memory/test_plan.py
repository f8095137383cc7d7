import csv
from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.support.shared import SHARED, get_shared_model_path, get_shared_path
from tests.support.tflm_cases import UncheckedGraphBuilder, make_tflm_case
from workbench.errors import InputError
from workbench.graph import OFFLINE_PLAN_KEY
from workbench.memory.op_ordering import reorder_ops
from workbench.memory.plan import plan_memory
from workbench.memory.tflm.offline_plan import embed_offline_plan

MODELS = sorted(path.stem for path in SHARED.glob("models/*.tflite")) or ["ad01_int8"]


def make_chain(*sizes, op_type="RELU"):
    builder = UncheckedGraphBuilder("int8")
    tensor = builder.input((sizes[0],))
    for size in sizes[1:]:
        tensor = builder.op(op_type, [tensor], [builder.tensor((size,))])
    return builder.network()


def make_badly_ordered_network():
    """Return a network that produces both large tensors before it consumes either."""
    builder = UncheckedGraphBuilder("float32", (8,))
    source = builder.input()
    large = [builder.op("RELU", [source], [builder.tensor((1000,))]) for _ in range(2)]
    builder.op("ADD", [builder.op("RELU", [tensor]) for tensor in large])
    return builder.network()


def test_chain_has_expected_live_ranges_and_bytes():
    plan = plan_memory(make_chain(100, 200, 30, 16))
    rows = plan.table[["tensor", "kind", "first_op", "last_op", "bytes"]].to_numpy().tolist()
    assert rows == [
        [0, "input", 0, 0, 100],
        [1, "activation", 0, 1, 200],
        [2, "activation", 1, 2, 30],
        [3, "output", 2, 2, 16],
    ]
    assert plan.live_bytes == [320, 240, 48]
    assert (plan.size, plan.lower_bound, plan.peak_op) == (320, 320, 0)


def test_graph_without_ops_allocates_its_input():
    builder = UncheckedGraphBuilder("int8", (40,))
    builder.graph.outputs = [builder.input()]
    plan = plan_memory(builder.network())
    assert (plan.size, plan.peak_op, plan.live_bytes) == (48, None, [])
    assert "48" in repr(plan)


def test_fits_compares_total_with_budget():
    network = make_chain(4000, 4000)
    total = plan_memory(network).total
    assert plan_memory(network, total).fits is True
    assert plan_memory(network, total - 1).fits is False
    assert "does not fit, 1 over the budget" in plan_memory(network, total - 1).verdict
    assert plan_memory(network).fits is None
    assert plan_memory(network).breakdown["host"].iloc[-1] == total > 8000


@pytest.mark.parametrize("budget", [0, -5, 1.5, "big"])
def test_invalid_budget_is_rejected(budget):
    with pytest.raises(InputError, match="budget"):
        plan_memory(make_chain(4, 4), budget)


@pytest.mark.parametrize("effort", [-1, float("inf"), float("nan"), "much"])
def test_invalid_effort_is_rejected(effort):
    with pytest.raises(InputError, match="effort"):
        plan_memory(make_chain(4, 4), effort=effort)


@pytest.mark.parametrize(
    "network",
    [
        make_chain(64, 64, op_type="TILE"),
        make_tflm_case("CONV_2D", "uint8"),
        make_tflm_case("CONV_2D/hybrid", "float32"),
        make_tflm_case("CONCATENATION/eleven", "int8"),
    ],
)
def test_unsupported_op_never_fits(network):
    plan = plan_memory(network, 1 << 30)
    assert plan.fits is False and plan.problems[0].op is network.main.ops[0]
    assert f"{network.main.ops[0].type} will not run" in plan.verdict
    assert "at least" in plan.verdict and "no telling" not in plan.verdict
    assert "does not fit" in plan_memory(network, 16).verdict


def test_custom_op_requests_are_counted():
    network = make_chain(4096, 4096, op_type="Mine")
    (op,) = network.main.ops
    op.is_custom = True
    without_requests, with_requests = (
        plan_memory(network),
        plan_memory(network, custom_requests={op: ([1024], [512])}),
    )
    assert with_requests.size == without_requests.size + 1024
    assert (with_requests.items["scratch"], without_requests.items["per-op data"]) == (1024, 0)
    assert with_requests.items["per-op data"] >= 512
    assert with_requests.table.query("kind == 'scratch'")["bytes"].tolist() == [1024]
    assert "at least" in with_requests.verdict


def test_subgraphs_are_live_within_caller_and_variables_are_persistent():
    loop = plan_memory(make_tflm_case("WHILE", "float32"))
    assert set(loop.table["graph"]) == {0, 1, 2}
    assert loop.live_bytes == [loop.lower_bound] and loop.lower_bound > 4 * 768
    assert plan_memory(make_tflm_case("SVDF", "float32")).items["variables"] >= 800
    assert 4 not in set(plan_memory(make_tflm_case("SVDF", "float32")).table["tensor"])


def test_onnx_constant_expressions_are_not_activations():
    text = b"""<ir_version: 9, opset_import: ["": 17]>
    g (float[64] x) => (float[64] y) <float[1] c = {2.0}> {
        d = Neg(c)
        e = Exp(d)
        h = Mul(x, e)
        y = Relu(h)
    }"""
    plan = plan_memory(wb.load(text).network, 1 << 20)
    assert set(plan.table["name"]) == set("xhy")
    assert plan.size == plan.total == 512
    assert plan.fits is False and ".onnx" in plan.verdict


def test_reordering_lowers_peak():
    network = make_badly_ordered_network()
    original, reordered = plan_memory(network), plan_memory(network, reorder=True)
    assert original.lower_bound == 8032
    assert original.reordered_bound == reordered.size == 4064
    assert "4,064" in original.summary()
    assert [op.outputs[0].index for op in network.main.ops] == [1, 2, 3, 4, 5]


def test_reordering_keeps_tensor_indices_and_drops_offline_plan():
    network = make_badly_ordered_network()
    tensors = network.main.tensors
    tensors.append(replace(tensors[0], index=len(tensors), name="unused"))
    reordered = reorder_ops(embed_offline_plan(network, {tensors[0]: 0}))
    assert [tensor.name for tensor in reordered.main.tensors] == [t.name for t in tensors]
    assert [op.index for op in reordered.main.ops] == [0, 1, 2, 3, 4]
    assert OFFLINE_PLAN_KEY not in reordered.metadata


def test_stateful_ops_keep_their_order():
    network = make_badly_ordered_network()
    for op in network.main.ops:
        op.is_custom = True
    assert plan_memory(network, reorder=True).network is network


def test_offline_plan_is_reported_unchanged():
    network = make_chain(4096, 4096, 4096)
    plan = plan_memory(
        embed_offline_plan(network, dict(zip(network.main.tensors, [0, 8192, 4096], strict=True)))
    )
    assert plan.is_embedded and not plan.faults and plan.kernels == "any"
    assert plan.table["offset"].tolist() == [0, 8192, 4096]
    assert (plan.size, plan.items["activations"]) == (12288, 12288)
    assert "4,096 above the lower bound" in plan.summary()


def test_offline_plan_conflict_names_buffers():
    network = make_chain(4096, 4096)
    source, result = network.main.tensors
    in_place = plan_memory(embed_offline_plan(network, {source: 16, result: 0}), 1 << 20)
    assert in_place.fits and in_place.kernels == "reference" and in_place.lower_bound == 4112
    broken = plan_memory(embed_offline_plan(network, {source: 0, result: 16}), 1 << 20)
    assert not broken.fits
    assert "tensor 0 (t0) and tensor 1 (t1) collide" in broken.verdict


@pytest.mark.parametrize("fields", [[], [1, 0, 3, 0, 0, 0], [1, 0, 2, 0], [1, 0, 2, 0, -7]])
def test_stale_offline_plan_is_unsafe(fields):
    network = make_chain(64, 64)
    network.metadata[OFFLINE_PLAN_KEY] = np.array(fields, "<i4").tobytes()
    plan = plan_memory(network, 1 << 20)
    assert plan.fits is False and "will not run: the embedded plan" in plan.verdict


@pytest.mark.parametrize("name", MODELS)
def test_shared_models_reach_the_lower_bound(name):
    plan = wb.load(get_shared_model_path(name)).plan(target="host")
    assert plan.size == plan.lower_bound and not plan.faults
    with get_shared_path("peers.csv").open() as file:
        row = next((row for row in csv.DictReader(file) if row["model"] == name), {})
    if row:
        assert plan.lower_bound == int(row["lower_bound"])
    if row.get("tflm_total"):
        assert plan.total - plan.items["set-up"] == int(row["tflm_total"])
        assert plan.items["activations"] + plan.items["scratch"] == int(row["tflm_head"])
