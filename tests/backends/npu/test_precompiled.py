"""Files that Vela compiled: they give the original's outputs, and are described and diffed."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.support.random_graphs import RandomGraphBuilder
from tests.support.shared import (
    ROOT,
    get_shared_model_path,
    get_shared_path,
    load_examples,
    select_quick_cases,
)
from tests.support.stream_fuzzing import make_tile_model
from tests.support.tflite_cases import CASES
from tests.support.vela_files import (
    CONFIGURATIONS,
    compile_to_file,
    make_random_model,
    make_split_model,
    measure_max_error,
    run_sequence,
)
from workbench.backends.npu.precompiled.buffers import list_buffers
from workbench.formats.tflite.ethos_u import UNVERIFIED_METADATA, list_ethos_u_ops
from workbench.memory.tflm.offline_plan import embed_offline_plan, read_offsets
from workbench.views.graph.npu_layers import expand_npu_ops

# The forked child runs only Vela, which shares no lock with the other threads.
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
EXACT_OP_CASES = """ABS-int16 BATCH_MATMUL-int8 HARD_SWISH-int8 LOGISTIC-int16 MINIMUM-int8
PRELU-int8 REVERSE_V2-int8 SQUARED_DIFFERENCE-int8 TRANSPOSE-int8 SOFTMAX-uint8"""


@pytest.fixture(scope="module")
def split():
    original = make_split_model()
    return original, compile_to_file(original)


@pytest.fixture(scope="module")
def cascaded():
    """Three convolutions that Vela runs as a cascade, since their inner results are large."""
    gen = RandomGraphBuilder(1)
    x = gen.add_conv(gen.input(1, 48, 48, 4), 32, (3, 3))
    network = gen.b.network(gen.add_conv(gen.add_depthwise(x, (3, 3)), 4, (1, 1)))
    for op in network.main.ops:  # Vela may give an activation a layer of its own
        op.attributes["fused_activation_function"] = "NONE"
    original = wb.Model(network)
    return original, compile_to_file(original, "ethos-u55-128", "shared-sram", "--optimise", "Size")


def assert_same_outputs(compiled, original, backend="npu", **options):
    assert compiled.precompiled is not None
    actual = run_sequence(compiled, backend, **options)
    assert measure_max_error(actual, run_sequence(original)) == 0


def move_tensor(model, tensor, offset):
    offsets = read_offsets(model.network) | {tensor: offset}
    return wb.load(wb.Model(embed_offline_plan(model.network, offsets)).to_bytes())


@pytest.mark.parametrize("seed", select_quick_cases(range(28), 4))
def test_random_graph_is_exact_and_free_of_hazards(seed):
    original, configuration = make_random_model(seed), CONFIGURATIONS[seed % len(CONFIGURATIONS)]
    arguments = ("--optimise", "Size") * (seed % 3 == 0)
    assert_same_outputs(compile_to_file(original, *configuration, *arguments), original, check=True)


@pytest.mark.parametrize("name", select_quick_cases(EXACT_OP_CASES.split(), 2))
def test_op_is_exact(name):
    original = wb.Model(next(case for case in CASES if str(case) == name).make_network())
    assert_same_outputs(compile_to_file(original), original, check=True)


def test_strided_dma_and_built_in_tanh_in_a_cop2_payload():
    original = make_tile_model()
    compiled = compile_to_file(original, "ethos-u65-256", "shared-sram", "--cop-format", "COP2")
    assert_same_outputs(compiled, original, check=True)


def test_state_persists_between_runs():
    case = next(case for case in CASES if str(case) == "UNIDIRECTIONAL_SEQUENCE_LSTM-int8")
    network = case.make_network()
    network.main.ops[0].attributes["cell_clip"] = 0.0  # which Vela ignores
    original = wb.Model(network)
    compiled = compile_to_file(original)
    assert_same_outputs(compiled, original)
    program = compiled.compile("reference")
    first, second = (program.run().arrays[0] for _ in range(2))
    program.reset()
    assert np.array_equal(program.run().arrays[0], first) and not np.array_equal(first, second)
    assert compiled.diff(backend="reference", against=original).agrees


@pytest.mark.parametrize(
    ("backend", "options"), [("cpu", {}), ("npu", {}), ("reference", {"executor": "vm"})]
)
def test_cpu_ops_run_between_npu_ops(split, backend, options):
    original, compiled = split
    assert len(list_ethos_u_ops(compiled.network)) == 2 < len(compiled.ops)
    assert_same_outputs(compiled, original, backend, **options)


def test_npu_backend_keeps_the_files_placement(split, tmp_path):
    compiled = split[1]
    program = wb.load_program(compiled.compile("npu").save(tmp_path / "model.wbp"))
    table = program.table
    assert ((table["backend"] == "npu") == (table["type"] == "ethos-u")).all()
    summary = compiled.compile("cpu").profile(runs=1).summary()
    assert "the simulator's" in summary and f"estimated {compiled.precompiled.cycles:,}" in summary
    assert compiled.compile("cpu").table["backend"].tolist() == ["npu", "cpu", "npu"]
    with pytest.raises(wb.InputError, match="already compiled"):
        compiled.compile("npu", sram="min")
    with pytest.raises(wb.InputError, match="compiled for ethos-u55-256"):
        compiled.compile("npu", accelerator="ethos-u55-128")


def test_moved_output_gives_wrong_bytes(split):
    original, compiled = split
    [output] = compiled.outputs
    offset = read_offsets(compiled.network)[output]
    moved = move_tensor(compiled, output, offset - 16 if offset else 16)
    assert measure_max_error(run_sequence(moved), run_sequence(original)) > 0


def test_cpu_op_over_its_own_input_is_an_error(split):
    compiled = split[1]
    [source], [result] = compiled.network.main.ops[1].inputs, compiled.network.main.ops[1].outputs
    moved = move_tensor(compiled, result, read_offsets(compiled.network)[source])
    with pytest.raises(wb.InvalidModelError, match=f"op 1 .* overwrites tensor {source.index} "):
        moved.run(backend="reference")


def test_cpu_op_over_a_tensor_that_the_file_does_not_list_is_an_error(split):
    network = split[1].network.copy()
    graph, address = network.main, int(split[1].precompiled.table["address"][0])
    extra = replace(graph.ops[1].outputs[0], name="extra")
    graph.tensors.append(extra)
    graph.ops.insert(2, replace(graph.ops[1], outputs=[extra]))
    graph.renumber()
    offsets = {graph.tensors[t.index]: o for t, o in read_offsets(split[1].network).items()}
    model = wb.Model(embed_offline_plan(network, offsets | {extra: address}))
    with pytest.raises(wb.InvalidModelError, match=r"op 2 .* overwrites offset .* op 3 ethos-u"):
        model.run(backend="reference")


def test_stream_that_overwrites_a_live_tensor_is_an_error(split):
    network = split[1].network.copy()
    network.main.outputs.append(network.main.inputs[0])
    with pytest.raises(wb.InvalidModelError, match=r"ethos-u .* overwrites .* it is returned"):
        wb.Model(network).run(backend="reference")


@pytest.mark.parametrize(("offset", "message"), [(-1, "has no offset"), (1 << 20, "outside")])
def test_input_outside_the_scratch_is_an_error(split, offset, message):
    moved = move_tensor(split[1], split[1].inputs[0], offset)
    assert message in moved.summary()
    with pytest.raises(wb.InvalidModelError, match=message):
        moved.run(backend="reference")


def test_total_work_of_ops_that_share_a_stream_is_bounded(split, monkeypatch):
    network = split[1].network.copy()
    monkeypatch.setattr(wb.limits, "npu_work", 10**7)
    wb.Model(network.copy()).validate()
    network.main.ops[:1] = [replace(network.main.ops[0]) for _ in range(100)]
    with pytest.raises(wb.LimitError, match="npu_work"):
        wb.Model(network).validate()


@pytest.mark.parametrize(
    ("accelerator", "arguments", "message"),
    [
        ("ethos-u85-256", (), "compiled for ethos-u85-256"),
        ("ethos-u55-64", ("--cop-format", "COP2", "--separate-io-regions"), "regions of their own"),
    ],
)
def test_file_that_is_not_simulated_says_so(accelerator, arguments, message):
    compiled = compile_to_file(make_tile_model(), accelerator, "shared-sram", *arguments)
    assert compiled.precompiled.accelerator == accelerator and compiled.precompiled.cycles is None
    assert message in compiled.summary() and message in compiled._repr_html_()
    assert compiled.plan().size > 0
    with pytest.raises(wb.UnsupportedError, match=message):
        compiled.run()


def test_layers_of_a_cascade(cascaded):
    original, compiled = cascaded
    description, table = compiled.precompiled, compiled.precompiled.table
    assert table["type"].tolist() == ["CONVOLUTION", "DEPTHWISE", "CONVOLUTION"]
    assert [f"1×{shape}" for shape in table["shape"]] == original.ops["shape"].tolist()
    assert table["macs"].tolist() == original.ops["macs"].tolist() and table["stripes"].min() > 1
    assert compiled.model_summary.macs == original.model_summary.macs
    assert abs(table["cycles (estimated)"].sum() - description.cycles) <= len(table)
    buffers = list_buffers(description)
    assert [row["kind"] for row in buffers].count("rolling") == 2
    assert 0 <= description.sram - max(row["offset"] + row["bytes"] for row in buffers) < 16
    assert original.precompiled is None


def test_graph_opens_an_op_into_its_layers(split):
    compiled = split[1]
    (main, first, last), _ = expand_npu_ops(compiled.network)
    assert [op.subgraphs for op in main.ops if op.is_custom] == [{"layers": 1}, {"layers": 2}]
    assert not any(op.subgraphs for op in compiled.network.main.ops)
    assert first.ops[1].inputs == first.ops[0].outputs and len(first.outputs) == 2
    assert last.ops[-1].type == "ADD" and "layer 0 of op 0" in [t.name for t in last.inputs]
    [carried] = [
        row for row in list_buffers(compiled.precompiled) if "layer 0 of op 0" in row["name"]
    ]
    assert (carried["first_op"], carried["last_op"]) == (0, len(compiled.precompiled.steps) - 1)
    assert "Graph 2" in compiled.graph()._repr_html_()


@pytest.mark.parametrize("memory_mode", ["dedicated-sram", "sram-only"])
def test_memory_mode_is_stated_only_where_the_file_shows_it(cascaded, memory_mode):
    description = compile_to_file(cascaded[0], "ethos-u65-256", memory_mode).precompiled
    is_assumed = memory_mode == "sram-only"
    assert description.is_memory_mode_assumed == is_assumed
    assert description.memory_mode == ("shared-sram" if is_assumed else memory_mode)
    assert ("does not show its memory mode" in description.summary()) == is_assumed
    assert (description.sram == description.arena_bytes) == is_assumed


def test_card_says_that_an_exported_file_is_unverified(split):
    network = split[1].network.copy()
    network.metadata[UNVERIFIED_METADATA] = b"sram-only"
    exported = wb.Model(network)
    assert exported.precompiled.memory_mode == "sram-only"
    assert "verified on silicon" in exported._repr_html_()
    assert "verified on silicon" not in split[1]._repr_html_()


@pytest.mark.parametrize("against", ["onnxruntime", "reference", "npu", "tflite-micro", "itself"])
def test_diff_never_agrees_with_the_simulator(split, against):
    compiled = split[1]
    diff = compiled.diff(backend="reference", against=compiled if against == "itself" else against)
    assert not diff.agrees and "the model that it was compiled from" in diff.summary()


def test_diff_matches_the_tensors_between_ops(split):
    original, compiled = split
    diff = compiled.diff(backend="reference", against=original)
    assert diff.agrees and diff.count("agrees") == len(compiled.ops) and not diff.findings


def test_diff_of_a_stream_that_ends_in_a_quantize():
    gen = RandomGraphBuilder(0)
    x = gen.add_conv(gen.input(1, 6, 6, 4), 8, (1, 1))
    x = gen.b.op("QUANTIZE", x, dtype="uint8", scale=0.2, zero_point=100)
    original = wb.Model(gen.b.network(x))
    compiled = compile_to_file(original)
    assert len(compiled.ops) == 1 and compiled.diff(backend="reference", against=original).agrees


@pytest.mark.parametrize("index", range(3))
def test_diff_names_the_first_layer_that_differs(cascaded, index):
    original, compiled = cascaded
    network = original.network.copy()
    weights = network.main.ops[index].inputs[1]
    weights.data = np.roll(weights.data, 1)
    diff = compiled.diff(backend="reference", against=wb.Model(network))
    [finding] = diff.findings
    assert not diff.agrees and finding in diff.summary()
    assert f"at op {index} " in finding and f"layer {index} of op 0" in finding


def test_report_shows_the_layers_and_the_real_addresses(split, tmp_path):
    split[1].report(tmp_path / "report.html", backend="reference")
    page = (tmp_path / "report.html").read_text()
    assert "ethos-u55-256" in page and "Each step is one layer" in page


@pytest.mark.whole
def test_file_from_vela_3_gives_the_originals_examples():
    program = wb.load(get_shared_model_path("person_detect_vela")).compile()
    for inputs, outputs in load_examples(get_shared_path("models/person_detect.examples.npz")):
        assert np.array_equal(program.run(inputs).arrays[0], outputs[0])


@pytest.mark.whole
@pytest.mark.parametrize(
    "name", ["0_fd_0x200000", "1_gender_cls_0x280000", "kwt1_relu_mfcc_fvp_aligned_vela"]
)
def test_field_file_runs(name):
    model = wb.load(get_shared_path(f"field/himax_{name}.tflite"))
    assert model.precompiled.accelerator == "ethos-u55-64" and not model.model_summary.problems
    assert np.unique(model.run().arrays[0]).size > 1


@pytest.mark.whole
@pytest.mark.parametrize(
    ("name", "configuration"),
    [("kws_ref_model", 0), ("keyword_scrambled", 5), ("vww_96_int8", 13), ("split_concat", 9)],
)
def test_public_model_is_exact(name, configuration):
    original = wb.load(get_shared_model_path(name))
    assert_same_outputs(compile_to_file(original, *CONFIGURATIONS[configuration]), original)


@pytest.mark.whole
@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
def test_mutated_streams_give_no_crash_hang_or_foreign_exception():
    pytest.importorskip("ethosu.vela.vela", reason="Vela is not installed")
    command = [sys.executable, "-m", "tests.support.stream_fuzzing", "0", "250"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    lines = process.stdout.splitlines()
    shown = [line for line in lines if line.startswith("FOREIGN")] + lines[-1:]
    assert process.returncode == 0, "\n".join([*shown, process.stderr[-2000:]])
