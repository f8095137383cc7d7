"""Problems as users meet them: in plans, diffs and exports, for the file that they loaded."""

import csv
import re

import numpy as np
import pytest

import workbench as wb
from tests.support.external_runtimes import pack_model, unpack_model
from tests.support.shared import get_shared_model_path, get_shared_path
from tests.support.tflm_cases import UncheckedGraphBuilder, make_tflm_case
from workbench.formats.tflite.writer import write_network
from workbench.targets.problems import find_problems, group_problems
from workbench.targets.target import CPUS, Target

# By file: the op, the kind, and a part of the cause.
FAILING_FILES = {
    "failing/softmax_beta_0": ("SOFTMAX", "aborts", "beta=0"),
    "failing/softmax_1000_flat_classes": ("SOFTMAX", "aborts", "1,000 classes"),
    "failing/logistic_output_scale": ("LOGISTIC", "wrong values", "scale=1/256"),
    "failing/space_to_batch_zero_point": ("SPACE_TO_BATCH_ND", "wrong values", "zero point"),
    "failing/stale_shapes": ("SPACE_TO_BATCH_ND", "wrong values", "the file's shapes"),
    "field/ulfd_version-RFB-320_without_postprocessing": ("RESHAPE", "refused", "file's shapes"),
}


def make_stale_file():
    """Return a file that states a batch of 1 where its first op gives 4."""
    network = make_tflm_case("SPACE_TO_BATCH_ND", "float32")
    (output,) = network.main.outputs
    output.shape, output.signature = (1, *output.shape[1:]), (-1, *output.shape[1:])
    return write_network(network)


def make_custom_network(op_type, dtype="float32"):
    b = UncheckedGraphBuilder(dtype)
    b.op(op_type, [b.input()])
    b.graph.ops[0].is_custom = True
    return b.network()


@pytest.mark.parametrize("name", FAILING_FILES)
def test_failing_file_does_not_fit(name):
    op_type, kind, cause = FAILING_FILES[name]
    plan = wb.load(get_shared_path(f"{name}.tflite")).plan("100MB")
    problem = group_problems(plan.problems)[0].problems[0]
    assert (problem.op.type, problem.kind) == (op_type, kind)
    assert plan.fits is False
    assert cause in plan.verdict


@pytest.mark.whole
@pytest.mark.parametrize("name", FAILING_FILES)
def test_diff_of_failing_file_names_the_problem(name):
    pytest.importorskip("tflite_micro")
    path, (_, kind, cause) = get_shared_path(f"{name}.tflite"), FAILING_FILES[name]
    inputs = np.load(path.with_suffix(".npy")) if path.with_suffix(".npy").exists() else None
    options = {"backends": "reference", "against": "tflite-micro"}
    if kind == "wrong values":
        diff = wb.load(path).diff(inputs, **options)
        assert diff.count("differs")
        assert cause in diff.summary()
    else:
        with pytest.raises(wb.UnsupportedError, match=cause):
            wb.load(path).diff(inputs, **options)


@pytest.mark.whole
def test_models_that_ran_on_firmware_have_no_blocking_problem():
    with get_shared_path("devices/cortex_m.csv").open() as file:
        rows = list(csv.DictReader(file))
    networks = {name: wb.load(get_shared_path(name)).network for name in {r["model"] for r in rows}}
    for row in rows:
        problems = find_problems(networks[row["model"]], Target(row["cpu"]))
        assert [str(problem) for problem in problems if not problem.is_caveat] == []


def test_only_the_repaired_copy_of_a_stale_file_fits():
    model = wb.load(make_stale_file())
    plan = model.plan("1MB")
    assert plan.fits is False
    assert "stated as 1×2×3×8 but is 4×2×3×8. Only Workbench's repaired copy works" in plan.verdict
    assert model.reconfigure(labels=list("abcdefgh")).plan("1MB").fits is False
    assert model.plan("1MB", reorder=True).fits is False
    assert wb.load(model.to_bytes()).plan("1MB").fits


def test_derived_model_is_judged_as_saved(tmp_path):
    model = wb.load(make_stale_file())
    assert not model.reconfigure(shapes=[(2, 4, 6, 8)]).plan().problems
    assert not find_problems(model.network.copy())
    source, _ = model.export_c(tmp_path / "stale.c")
    assert bytes.fromhex("".join(re.findall("0x(..),", source.read_text()))) == model.to_bytes()


def test_diff_runs_the_loaded_bytes():
    pytest.importorskip("tflite_micro")
    diff = wb.load(make_stale_file()).diff(backends="reference", against="tflite-micro")
    assert "shape 4×2×3×8, not 1×2×3×8" in str(diff.first_fault)
    assert "save()" in diff.problems[0]


@pytest.mark.whole
def test_diff_does_not_agree_where_another_input_aborts():
    pytest.importorskip("tflite_micro")
    b = wb.Builder()
    model = b.build(b.softmax(b.input((1, 600), "int8", scale=0.1)))
    diff = model.diff(backends="reference", against="tflite-micro")
    assert diff.count("agrees") == 1
    assert not diff.agrees
    assert "600 classes" in diff.summary()


def test_scales_without_zero_points_need_the_repaired_copy():
    file = unpack_model(make_tflm_case("RELU", "int8"))
    file.subgraphs[0].tensors[0].quantization.zeroPoint = None
    model = wb.load(pack_model(file))
    assert "scales without zero points" in model.plan().verdict
    assert not wb.load(model.to_bytes()).plan().problems


def test_constants_after_the_flatbuffer_need_the_repaired_copy():
    file = unpack_model(make_tflm_case("FULLY_CONNECTED", "float32"))
    buffer = file.buffers[file.subgraphs[0].tensors[1].buffer]
    content, buffer.data, buffer.offset = bytes(buffer.data), None, 4096
    buffer.size = len(content)
    model = wb.load(pack_model(file).ljust(4096, b"\0") + content)
    assert "constants outside its flatbuffer" in model.plan().verdict
    assert not wb.load(model.to_bytes()).plan().problems


def test_failure_for_some_inputs_blocks_only_on_the_models_input():
    b = wb.Builder()
    logits = b.input((1, 600), "int8", scale=0.1)
    network = b.build(b.softmax(logits), b.softmax(b.relu(logits))).network
    direct, indirect = find_problems(network)
    assert (direct.is_blocking, indirect.is_blocking) == (True, False)
    assert str(indirect).startswith("Op 2 SOFTMAX may abort on host for some inputs: ")


def test_uint8_model_will_not_run_and_its_cause_is_stated_once():
    b = UncheckedGraphBuilder("uint8")
    x = b.input()
    for _ in range(5):
        x = b.op("RELU", [x])
    (group,) = group_problems(find_problems(b.network()))
    assert str(group) == (
        "Op 0 RELU, op 1 RELU and 3 more will not run: tflite-micro has no kernel for uint8. "
        "quantize() turns it into int8, with no samples."
    )
    assert wb.load(write_network(b.network())).plan("1MB").fits is False


def test_cast_to_uint32_has_no_problem():
    b = UncheckedGraphBuilder("int32")
    b.op("CAST", [b.input()], [b.tensor(dtype="uint32")])
    assert find_problems(b.network()) == []


def test_problem_lists_only_the_cpus_that_it_applies_to():
    network = make_tflm_case("FULLY_CONNECTED/per_channel", "int16")
    (problem,) = find_problems(network)
    assert problem.cpus == tuple(CPUS)[1:]
    assert "will not run on any Cortex-M" in str(problem)
    assert find_problems(network, Target("cortex-m7"))[0].cpus == ("cortex-m7",)
    assert find_problems(network, Target("host")) == []


@pytest.mark.parametrize(
    ("op_type", "dtype", "kinds"),
    [
        ("Mine", "float32", ["unknown"]),
        ("FlexErf", "float32", ["refused"]),
        ("SignalWindow", "int16", []),
        ("SignalWindow", "float32", ["refused"]),
        ("CIRCULAR_BUFFER", "int8", []),
        ("CIRCULAR_BUFFER", "float32", ["refused"]),
        ("TFLite_Detection_PostProcess", "float32", []),
        ("TFLite_Detection_PostProcess", "int8", ["refused"]),
        ("ethos-u", "int8", ["refused"]),  # it has no command stream
    ],
)
def test_custom_op_kinds(op_type, dtype, kinds):
    assert [problem.kind for problem in find_problems(make_custom_network(op_type, dtype))] == kinds


def test_ethos_u_op_needs_its_own_npu():
    network = wb.load(get_shared_model_path("person_detect_vela")).network
    assert find_problems(network) == []
    (problem,) = find_problems(network, Target("cortex-m55"))
    npu = re.match(r"it is compiled for (\S+), and the target has no NPU", problem.cause)[1]
    assert find_problems(network, Target("cortex-m55", npu)) == []
    assert find_problems(network, Target("cortex-m55", "ethos-u55-32"))[0].kind == "refused"
