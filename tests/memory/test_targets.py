"""Plans for each target, against the smallest arenas that firmware ran in."""

import csv
import pickle
from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.support.arena_cases import FIRMWARE_ARENAS_PATH, make_arena_case
from tests.support.shared import get_shared_model_path, get_shared_path
from tests.support.tflm_cases import CASES, UncheckedGraphBuilder, make_tflm_case
from workbench.errors import InputError
from workbench.graph import OFFLINE_PLAN_KEY
from workbench.memory.plan import plan_memory
from workbench.memory.tflm.offline_plan import embed_offline_plan, read_offsets
from workbench.memory.tflm.requests import DISTINCT_CPUS, get_arena_requests
from workbench.targets.target import CPUS, Target

# A one-op model can run in less, although its temporary and persistent data then overlap.
MAX_EXCESS_BYTES = 16


def read_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


FIRMWARE_ROWS = read_rows(FIRMWARE_ARENAS_PATH)


def make_depthwise_network():
    return make_tflm_case("DEPTHWISE_CONV_2D", "int8")


def make_overlapping_network():
    network = make_tflm_case("RELU", "int8")
    return embed_offline_plan(network, dict.fromkeys(network.main.tensors, 0))


@pytest.mark.parametrize("kind", ["op", "layer", "graph", "detection"])
def test_totals_match_firmware(kind):
    rows = [
        r
        for r in FIRMWARE_ROWS
        if kind == ("op" if r["case"][0].isupper() else r["case"].split()[0])
    ]
    excess_bytes = {}
    for row in rows:
        plan = plan_memory(make_arena_case(row["case"]))
        for cpu in row.keys() - {"case"}:
            excess_bytes[row["case"], cpu] = plan.totals[cpu] - int(row[cpu])
            assert plan.total >= int(row[cpu])
    assert excess_bytes
    assert {k: n for k, n in excess_bytes.items() if not 0 <= n <= MAX_EXCESS_BYTES} == {}
    assert kind != "graph" or not any(excess_bytes.values())


def test_firmware_figures_cover_every_op():
    measured = {row["case"].split()[0].split("/")[0] for row in FIRMWARE_ROWS}
    assert measured >= {name.split("/")[0] for name in CASES}


def test_totals_of_public_models_equal_firmware():
    rows = read_rows(get_shared_path("devices/cortex_m.csv"))
    names = {row["model"] for row in rows}
    plans = {name: plan_memory(wb.load(get_shared_path(name)).network) for name in names}
    actual = [plans[row["model"]].totals[row["cpu"]] for row in rows]
    assert actual == [int(row["min_arena_bytes"]) for row in rows]


@pytest.mark.parametrize("cpu", CPUS)
def test_named_target_gives_its_own_total(cpu):
    network = make_depthwise_network()
    plan = plan_memory(network, target=Target(cpu))
    assert plan.totals == {cpu: plan_memory(network).totals[cpu]}
    assert plan.total == sum(plan.items.values()) and f"on {cpu}" in plan.verdict
    assert plan.is_estimate == (cpu == "cortex-m85") == ("estimate" in plan.verdict)
    assert ("scratch" in set(plan.table["kind"])) == (CPUS[cpu].kernels == "mve")


def test_default_verdict_holds_for_every_target():
    network = make_depthwise_network()
    totals = plan_memory(network).totals
    assert list(totals) == list(CPUS)
    plan = plan_memory(network, totals["host"])
    assert (plan.fits, plan.cpu, plan.total) == (False, "cortex-m55", totals["cortex-m55"])
    assert "every built-in target (host, cortex-m0plus, m4, m7, m33, m55, m85)" in plan.verdict
    assert "does not fit" in plan.verdict
    assert plan.verdict.endswith("enough for host, cortex-m0plus, m4, m7, m33.")
    assert plan_memory(network, plan.total).fits is True


def test_breakdown_has_a_column_per_distinct_result():
    plan = plan_memory(make_depthwise_network())
    assert plan.breakdown.set_index("item").loc["total"].to_dict() == {
        "host": plan.totals["host"],
        "cortex-m0plus, m4, m7, m33": plan.totals["cortex-m4"],
        "cortex-m55": plan.totals["cortex-m55"],
        "cortex-m85 (estimate)": plan.totals["cortex-m85"],
    }


def test_model_plan_takes_its_budget_from_the_target():
    model = wb.Model(make_depthwise_network())
    board = Target("cortex-m55", ram="4KB")
    assert (model.plan(target=board).budget, model.plan(target=board).fits) == (4096, False)
    assert model.plan("1KB", target=board).budget == 1024
    assert model.plan(target="Cortex-M4").target == Target("cortex-m4")
    with pytest.raises(InputError, match="target must be one of"):
        model.plan(target="cortex-a53")


def test_uncompiled_file_leaves_the_npu_unused():
    plan = plan_memory(make_depthwise_network(), target=Target("cortex-m55", "ethos-u55-256"))
    assert "ethos" not in plan.verdict and "leaves the ethos-u55-256 unused" in plan.assumptions


def test_plan_survives_pickling():
    plan = plan_memory(make_depthwise_network(), 9000)
    assert plan.verdict == pickle.loads(pickle.dumps(plan)).verdict


def test_overlapping_plan_is_for_host_alone():
    plan = plan_memory(make_overlapping_network(), 1 << 20)
    assert list(plan.totals) == ["host"] and plan.fits and "on host alone" in plan.verdict
    plan = plan_memory(make_overlapping_network(), 1 << 20, target=Target("cortex-m4"))
    assert plan.fits is False and "will compute wrong values on cortex-m4" in plan.verdict


def test_variable_in_offline_plan_is_not_persistent():
    network = make_tflm_case("SVDF", "float32")
    (state,) = (tensor for tensor in network.main.tensors if tensor.is_variable)
    plan = plan_memory(embed_offline_plan(network, {state: 0}), target=Target("cortex-m4"))
    assert plan.items["variables"] == 0 and not plan.overlaps
    assert plan.table.query("kind == 'variable'")["offset"].tolist() == [0]
    assert plan.items["activations"] > state.nbytes


def test_total_of_speech_front_end_equals_firmware():
    totals = plan_memory(wb.load(get_shared_model_path("audio_preprocessor_int8")).network).totals
    assert (totals["host"], totals["cortex-m4"], totals["cortex-m55"]) == (10_224, 8_448, 8_448)


def test_custom_op_may_alias_updates_of_a_variable():
    builder = UncheckedGraphBuilder("int8")
    source, *updates = (builder.tensor(is_variable=True) for _ in range(3))
    builder.op("Accelerated", [source], updates)
    builder.graph.ops[0].is_custom = True
    network = embed_offline_plan(builder.network(), dict.fromkeys([source, *updates], 0))
    assert plan_memory(network).faults == []


@pytest.mark.parametrize(
    ("op_type", "options"), [("SignalStacker", None), ("SignalRfft", None), ("SignalRfft", b"abc")]
)
def test_unknown_buffers_make_total_a_lower_bound(op_type, options):
    builder = UncheckedGraphBuilder("int16")
    builder.op(op_type, [builder.input()])
    (op,) = builder.graph.ops
    op.is_custom, op.custom_options = True, options
    plan = plan_memory(builder.network(), 1 << 20)
    assert not plan.fits and "at least" in plan.verdict and op_type in plan.verdict


@pytest.mark.parametrize("cpu", DISTINCT_CPUS, ids=lambda cpu: cpu.name)
def test_requests_of_op_without_operands_are_valid_sizes(cpu):
    for name in CASES:
        op = replace(make_tflm_case(name, "int8").main.ops[-1], inputs=[None], outputs=[])
        requests = get_arena_requests(op, cpu)
        assert all(size >= 0 for size in (*requests.scratch, *requests.persistent))


@pytest.mark.parametrize(
    ("name", "expected_total"),
    [
        ("models/person_detect_vela.tflite", 74_944),
        ("field/himax_kwt1_relu_mfcc_fvp_aligned_vela.tflite", 126_096),
        ("field/himax_0_fd_0x200000.tflite", 308_736),
    ],
)
def test_total_of_vela_file_equals_firmware(name, expected_total):
    network = wb.load(get_shared_path(name)).network
    plan = plan_memory(network)
    assert plan.totals["cortex-m55"] == expected_total and "host" not in plan.totals
    assert plan.is_embedded and not plan.faults
    offsets = dict(zip(plan.table["tensor"], plan.table["offset"], strict=True))
    assert all(offsets[t.index] == offset for t, offset in read_offsets(network).items() if t.size)


@pytest.mark.parametrize("extra_count", [0, 7])
def test_plan_that_vela_kept_is_named_on_load(extra_count):
    network = wb.load(get_shared_model_path("person_detect_vela")).network
    count = len(network.main.tensors) + extra_count
    network.metadata[OFFLINE_PLAN_KEY] = np.array([1, 0, count, *[64] * count], "<i4").tobytes()
    model = wb.load(wb.Model(network).to_bytes())
    plan = model.plan("1MB")
    assert plan.fits is False
    for text in (repr(model), model._repr_html_(), plan.verdict):
        assert "does not match the graph" in text and "Run Vela on the original" in text
