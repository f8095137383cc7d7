"""The cortex-m backend through the API, the command line and the views."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests.support.cortex_m import CORES, require_emulator
from tests.support.device_logs import make_traced_model
from tests.support.html_pages import Page, get_svg_texts
from tests.support.models import make_doubling_loop_model
from tests.support.random_graphs import (
    RandomGraphBuilder,
    make_bottleneck_network,
    make_random_inputs,
)
from tests.support.tosa_files import make_conv_layer_file
from workbench.cli import main


@pytest.fixture(scope="module")
def model():
    return wb.Model(make_bottleneck_network(shape=(1, 24, 12, 4)))


@pytest.fixture(scope="module")
def padded_model():
    """Has a pad that is folded into a convolution, and a reshape that needs no code."""
    generator = RandomGraphBuilder(0)
    x = generator.b.pad(generator.input(1, 9, 9, 4), [[0, 0], [1, 1], [2, 0], [0, 0]])
    x = generator.b.reshape(generator.add_conv(x, 8, (3, 3)), [1, -1])
    return wb.Model(generator.b.network(generator.add_dense(x, 5)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"cpu": "cortex-m0plus"}, wb.InputError, "one of cortex-m4, cortex-m7, cortex-m33"),
        ({"cpu": 4}, wb.InputError, "got 4"),
        ({"ram": "lots"}, wb.InputError, "or \"min\", got 'lots'"),
        ({"ram": 0}, wb.InputError, "got 0"),
        ({"ram": True}, wb.InputError, "got True"),
        ({"ram": 100}, wb.BudgetError, 'ram="min"'),
        ({"executor": "vm"}, wb.UnsupportedError, "compiles a whole model"),
    ],
)
def test_invalid_option_names_the_cause(model, options, error, message):
    with pytest.raises(error, match=message):
        model.compile("cortex-m", **options)


def test_budget_is_met_and_costs_instructions(model):
    default, smallest = (model.compile("cortex-m", ram=ram) for ram in (None, "min"))
    budget = (default.library.arena_bytes + smallest.library.arena_bytes) // 2
    between = model.compile("cortex-m", cpu="Cortex-M4", ram=budget)
    assert smallest.library.arena_bytes <= between.library.arena_bytes <= budget
    assert budget < default.library.arena_bytes <= model.plan(target="cortex-m4").total
    assert default.profile().instruction_count < smallest.profile().instruction_count
    assert f"{between.library.arena_bytes:,} bytes" in between.summary()


def test_every_unsupported_op_is_refused_at_once():
    generator = RandomGraphBuilder(0)
    x = generator.add_conv(generator.input(1, 4, 4, 4))
    b = generator.b
    model = wb.Model(b.network(b.arg_max(x, 3), b.log_softmax(x)))
    with pytest.raises(wb.UnsupportedError, match=r"(?s)Cannot run 2 ops.*ARG_MAX.*LOG_SOFTMAX"):
        model.compile("cortex-m")


def test_control_flow_is_refused():
    with pytest.raises(wb.UnsupportedError, match="needs a graph that is static"):
        make_doubling_loop_model().compile("cortex-m")


@pytest.mark.parametrize("cpu", CORES)
def test_profile_has_instructions_and_cycles_for_each_op(padded_model, cpu):
    require_emulator(cpu)
    profile = padded_model.compile("cortex-m", cpu=cpu).profile()
    table = profile.table
    assert list(table["instructions (emulated)"] > 0) == [False, True, False, True]
    assert table["fused_into"].fillna(-1).tolist() == [1, -1, -1, -1]
    assert table["cycles (modelled)"].sum() == profile.cycles > profile.instruction_count
    assert "No silicon" in profile.summary() and "No silicon" not in " ".join(profile.notes)
    assert f"Modelled cycles: an emulated {cpu}" in profile._repr_html_()
    assert (
        "modelled cycles on an emulated"
        in padded_model.graph("time", profile=profile)._repr_html_()
    )


def test_diff_agrees_with_reference(padded_model):
    assert padded_model.diff(backends=["cortex-m"], against="reference", ram="min").agrees


def test_concurrent_runs_do_not_share_an_arena(model):
    program, reference = model.compile("cortex-m"), model.compile("reference")
    inputs = [make_random_inputs(model.network, seed) for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        for arrays, result in zip(inputs, pool.map(program.run, inputs), strict=True):
            np.testing.assert_array_equal(result.outputs[0], reference.run(arrays).outputs[0])


def test_package_keeps_the_options(model, tmp_path):
    program = model.compile("cortex-m", cpu="cortex-m55", ram="min")
    loaded = wb.load_program(program.save(tmp_path / "model.wbp"))
    assert loaded.library.linker.code == program.library.linker.code


def test_fit_shows_the_generated_code_beside_tflite_micro(model):
    budget = model.plan(target="cortex-m4").total // 2
    fit = model.check_fit(wb.Target("cortex-m4", ram=budget))
    assert (fit.fits, fit.generated_code.fits) == (False, True)
    assert fit.generated_code.library.arena_bytes <= budget
    assert f'compile("cortex-m", cpu="cortex-m4", ram={budget})' in fit.advice[0]
    assert fit.summary().count("as generated code") == 1
    assert "NPU" not in fit.summary() and "smaller input" not in fit.summary()
    assert fit.generated_code.cycles.typical < fit.cycles.typical
    page = Page(fit._repr_html_())
    for title in ("RAM", "Cycles beside published boards"):
        labels = " ".join(get_svg_texts(page.find_figure(title)))
        assert "tflite-micro" in labels and "generated code" in labels
    assert model.check_fit(wb.Target("cortex-m4", ram=200)).generated_code.fits is False
    assert model.check_fit("cortex-m4").generated_code.fits is None
    assert model.check_fit("cortex-m0plus").generated_code is None


def test_fit_of_a_tosa_model_says_which_form_to_compile(tmp_path):
    (path := tmp_path / "net.tosa").write_bytes(make_conv_layer_file())
    model = wb.load(path)
    code = model.check_fit("cortex-m4").generated_code
    assert "on the converted model" in code.summary()
    converted = model.convert_to_tflite().compile("cortex-m")
    assert converted.library.summary() == code.library.summary()


def test_diff_finds_the_fault_in_a_device_log():
    log = Path(__file__).parents[2] / "analysis/device_logs/data/m55_fault_tensors.log"
    generated, host = (make_traced_model().diff(None, name, log) for name in ("cortex-m", "cpu"))
    assert generated.first_fault.op.index == host.first_fault.op.index


def test_fit_gives_the_reason_for_a_refused_model():
    model = wb.Model(make_bottleneck_network("float32"))
    generated_code = model.check_fit(wb.Target("cortex-m4", ram="1MB")).generated_code
    assert generated_code.fits is None
    assert "float32" in generated_code.summary()


def test_report_uses_the_target_of_the_board(padded_model, tmp_path):
    path = tmp_path / "report.html"
    padded_model.report(path, backends=["cpu", "cortex-m"], target="cortex-m7")
    assert "Modelled cycles: an emulated cortex-m7" in path.read_text()


def test_report_leads_to_generated_code_that_fits(model, tmp_path):
    board = wb.Target("cortex-m4", ram=model.plan(target="cortex-m4").total // 2)
    report = model.report(tmp_path / "report.html", backends=["reference"], target=board)
    assert "It fits as generated code" in report.findings[0].answer


def test_report_judges_the_budget_by_the_generated_arena(padded_model, tmp_path):
    def write_report(model=padded_model, **options):
        return model.report(tmp_path / "report.html", backends=["cortex-m"], **options)

    arena_bytes = padded_model.compile("cortex-m").library.arena_bytes
    assert arena_bytes < padded_model.plan().total
    assert write_report(budget=arena_bytes).passed
    report = write_report(budget=16)
    assert not report.passed and "of arena, over the budget" in report.findings[0].answer
    assert report.findings[3].answer == "Nothing: every op is generated code."
    assert "no code for the target host" in write_report(target="host").findings[2].answer


def test_model_with_no_ops_has_a_profile_and_a_report(tmp_path):
    b = wb.Builder()
    model = b.build(b.input((1, 4), "int8", scale=0.5))
    assert model.compile("cortex-m").profile().cycles == 0
    assert model.report(tmp_path / "report.html", backends=["cortex-m"]).findings[1].op is None


def test_library_is_of_the_compiled_graph_whatever_ran_last(tmp_path):
    b, qparams = wb.Builder(), {"scale": 0.5}
    x = b.input((None, 8), "int8", **qparams)
    other = b.subgraph(signature="other")
    y = other.input((1, 64), "int8", **qparams)
    other.output(other.add(y, y, **qparams))
    model = b.build(b.fully_connected(x, b.constant(np.eye(8), "int8", scale=1.0), **qparams))
    program, batch = model.compile("cortex-m"), np.ones((5, 8), np.int8)
    library, single_count = program.library, program.profile().instruction_count
    assert program.profile(batch).instruction_count > 2 * single_count
    for keywords in ({"inputs": batch}, {"signature": "other"}):
        program.run(**keywords)
        assert program.library is library
        assert program.export_library(tmp_path).table["bytes"].tolist() == [8, 8]


def test_diff_runs_a_float_baseline_on_the_host():
    float_model = wb.Model(make_bottleneck_network("float32", (1, 8, 8, 4)))
    samples = [make_random_inputs(float_model.network, seed)[0] for seed in range(4)]
    model = float_model.quantize(samples)
    generated, host = (
        model.diff(samples[0], backends=[name], against=float_model).table["verdict"].tolist()
        for name in ("cortex-m", "cpu")
    )
    assert generated == host and set(host) != {"unchecked"}


def test_benchmark_names_the_emulator_and_makes_few_runs(padded_model):
    benchmark = padded_model.benchmark(backend="cortex-m")
    assert (benchmark.repeat, benchmark.number) == (3, 1)
    assert "the cortex-m emulator (not a device)" in benchmark.summary()
    assert padded_model.compile("cortex-m").benchmark(number=2).number == 2


def test_plan_command_shows_the_generated_arena(model, tmp_path, capsys):
    command = ["plan", str(model.save(tmp_path / "net.tflite")), "--backend", "cortex-m", "--json"]
    budget = model.compile("cortex-m", ram="min").library.arena_bytes
    assert main([*command, "--budget", str(budget)]) == 0
    result = json.loads(capsys.readouterr().out)
    rows = result["plan"]["table"]
    assert max(row["offset"] + row["bytes"] for row in rows) <= result["arena_bytes"] <= budget
    assert any(row["stripes"] > 1 and row["bytes"] < row["whole_bytes"] for row in rows)
    assert main([*command, "--target", "cortex-m55", "--ram", "100"]) == 1
    assert "more than the 100 available" in capsys.readouterr().err


def test_commands_take_cpu_and_ram(model, tmp_path, capsys):
    path = str(model.save(tmp_path / "net.tflite"))
    options = ["--cpu", "cortex-m33", "--ram", "min"]
    assert main(["profile", path, "--backend", "cortex-m", *options, "--json"]) == 0
    assert "instructions (emulated)" in json.dumps(json.loads(capsys.readouterr().out))
    assert main(["export-library", path, str(tmp_path / "build"), *options]) == 0
    arena_bytes = model.compile("cortex-m", ram="min").library.arena_bytes
    assert f"NET_ARENA_SIZE {arena_bytes}\n" in (tmp_path / "build/net.h").read_text()
