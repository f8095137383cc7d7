import csv
import re

import numpy as np
import pytest

import workbench as wb
from tests.support.models import (
    make_accumulator_model,
    make_chain_model,
    make_doubling_loop_model,
    make_model_with_custom_op,
)
from tests.support.shared import get_shared_model_path, get_shared_path
from workbench.cli import main


@pytest.fixture(scope="module")
def model():
    return wb.load("mobilenet.tflite")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"cpu": "cortex-m5"}, "cpu must be one of host, cortex-m0plus"),
        ({"cpu": "host", "npu": "ethos-u55-256"}, "needs a Cortex-M"),
        ({"cpu": "cortex-m55", "npu": "ethos-u85-256"}, "npu must be one of"),
        ({"cpu": "cortex-m4", "clock": 1e8}, "Did you mean clock_hz"),
        ({"cpu": "cortex-m4", "ram": 0}, "ram must be a whole number"),
        ({"cpu": "cortex-m4", "flash": "much"}, "not a size"),
        ({"cpu": "cortex-m4", "clock_hz": 80}, "between 10 kHz and 100 GHz"),
        ({"cpu": "cortex-m4", "clock_hz": float("nan")}, "between 10 kHz and 100 GHz"),
    ],
)
def test_target_rejects_invalid_field(keywords, message):
    with pytest.raises(wb.InputError, match=message):
        wb.Target(**keywords)


def test_target_accepts_data_sheet_spellings():
    expected = wb.Target("cortex-m0plus", ram=264 << 10, flash=2 << 20, clock_hz=133e6)
    assert wb.Target("Cortex-M0+", ram="264 KB", flash="2MB", clock_hz="133 MHz") == expected


def test_ram_verdict_changes_at_the_arena_size(model):
    total = model.plan(target="cortex-m55").total
    exact, short = (model.check_fit(wb.Target("cortex-m55", ram=n)) for n in (total, total - 1))
    assert (exact.fits, short.fits, exact.ram_bytes) == (True, False, total)
    assert "fits the RAM of cortex-m55." in exact.summary()
    assert "does not fit" in short.verdict
    assert exact.advice == []


def test_flash_verdict_is_unknown_within_the_error_of_the_estimate(model):
    fit = model.check_fit("cortex-m4")
    assert fit.flash_items["model"] == len(model.source.data)
    sizes = [fit.flash_items["model"], fit.flash_bytes, 2 * fit.flash_bytes]
    verdicts = [model.check_fit(wb.Target("cortex-m4", flash=size)).fits for size in sizes]
    assert verdicts == [False, None, True]


def test_board_without_sizes_never_fits(model):
    fit = model.check_fit("cortex-m7")
    assert (fit.fits, fit.latency_seconds, fit.passed) == (None, None, True)
    assert "is not known" in fit.verdict
    assert "cycles" in fit.describe_latency()


def test_latency_is_a_range_that_scales_with_the_clock(model):
    slow, fast = (model.check_fit(wb.Target("cortex-m4", clock_hz=hz)) for hz in (40e6, 80e6))
    low, high = fast.latency_range_seconds
    assert low < fast.latency_seconds < high
    assert slow.latency_seconds == pytest.approx(2 * fast.latency_seconds)
    assert fast.table["instructions (estimated)"].sum() == fast.instruction_count
    assert fast.table["time (ms, estimated)"].sum() == pytest.approx(1e3 * fast.latency_seconds)


@pytest.mark.whole
def test_advice_to_shrink_is_what_shrink_achieves(model):
    board = wb.Target("cortex-m4", ram="100KB")
    [_, advice] = model.check_fit(board).advice  # the first is generated code
    fit = model.shrink(target=board).check_fit(board)
    assert fit.fits
    assert f"{fit.ram_bytes:,} bytes" in advice


def test_advice_names_int8_for_float_and_npu_for_int8():
    def make_advice(dtype, **quantization):
        b = wb.Builder()
        x = b.input((1, 4000), dtype, **quantization)
        weights = b.constant(np.ones((8, 4000)), dtype, **quantization)
        model = b.build(b.fully_connected(x, weights, **quantization))
        return " ".join(model.check_fit(wb.Target("cortex-m55", ram=2000)).advice)

    assert "quantize(samples)" in make_advice("float32")
    assert "Ethos-U" in make_advice("int8", scale=0.5)


def test_model_that_will_not_run_never_fits():
    b = wb.Builder()
    x = b.input((1, 4, 4, 2), "uint8", scale=0.5, zero_point=128)
    fit = b.build(b.max_pool_2d(x, filter=2)).check_fit(wb.Target("cortex-m4", ram="1MB"))
    assert fit.fits is False
    assert [problem.op.index for problem in fit.problems] == [0]
    assert "will not run" in fit.summary()
    assert "uint8" in fit.table["problem"][0]
    assert "Latency" not in fit.summary() and "Estimated cycles" not in fit._repr_html_()
    assert "It fits as generated code" in fit.advice[0]


def test_custom_op_leaves_the_verdict_unknown():
    fit = make_model_with_custom_op("Mine").check_fit(wb.Target("cortex-m4", ram="1MB"))
    assert (fit.fits, fit.passed, fit.instruction_count) == (None, False, None)
    assert "at least" in fit._repr_html_()


def test_loop_has_no_latency():
    fit = make_doubling_loop_model().check_fit(wb.Target("cortex-m4", ram="1MB", clock_hz=1e8))
    assert (fit.fits, fit.latency_seconds) == (True, None)
    assert "no estimate for op 0 WHILE" in fit.summary()


def test_fit_names_the_resource_variables_that_the_arena_assumes():
    assert "for exactly 1 variable." in make_accumulator_model().check_fit("cortex-m4").summary()


def test_host_has_no_estimates(model):
    fit = model.check_fit(wb.Target("host", ram="1MB", flash="1GB"))
    assert (fit.fits_ram, fit.fits, fit.instruction_count) == (True, None, None)


def test_fit_of_shared_spotter_brackets_firmware_and_published_board():
    with get_shared_path("devices/cortex_m.csv").open() as file:
        rows = {(row["model"], row["cpu"]): row for row in csv.DictReader(file)}
    row = rows["models/kws_ref_model.tflite", "cortex-m4"]
    fit = wb.load(get_shared_model_path("kws_ref_model")).check_fit("cortex-m4")
    assert fit.ram_bytes == int(row["min_arena_bytes"])
    assert fit.instruction_count == pytest.approx(int(row["instruction_count"]), rel=0.05)
    published = fit.published.iloc[0]
    assert published["published cycles"] == published["scaled by MACs (estimated)"] == 12_000_000
    assert fit.cycles.low < published["published cycles"] < fit.cycles.high


def test_graph_has_estimate_overlay(model):
    fit = model.check_fit(wb.Target("cortex-m4", clock_hz=80e6))
    overlay = model.graph("estimate", fit=fit).overlays["estimate"]
    assert overlay.tones[fit.slowest_op] == "heat5"
    assert "estimated" in overlay.title
    with pytest.raises(wb.InputError, match=r"fit=model\.check_fit"):
        model.graph("estimate")


@pytest.mark.parametrize(
    ("arguments", "exit_code", "expected"),
    [
        ("cortex-m55 --ram 256KB --flash 1MB --clock 400MHz", 0, "fits the RAM and flash"),
        ("--target cortex-m4 --flash 64KB --json", 1, '"fits": false'),
        ("--ram 256KB", 2, "Name its CPU too"),
        ("", 2, "Name a board"),
        ("cortex-m4 --clock 80", 2, "between 10 kHz"),
    ],
)
def test_fit_command_gates(capsys, arguments, exit_code, expected):
    assert main(["fit", "mobilenet.tflite", "--sample", *arguments.split()]) == exit_code
    assert expected in "".join(capsys.readouterr())


@pytest.mark.whole
@pytest.mark.parametrize(
    ("ram", "budget", "tone"), [("1MB", None, "good"), (64, None, "bad"), ("1MB", 64, "bad")]
)
def test_report_gates_on_target_and_budget(tmp_path, ram, budget, tone):
    report = make_chain_model().report(
        tmp_path / "report.html",
        backend="reference",
        target=wb.Target("cortex-m4", ram=ram),
        budget=budget,
    )
    assert (report.passed, report.findings[0].tone) == (tone == "good", tone)
    assert 'id="board"' in report.path.read_text()


def make_npu_model():
    """Return int8 convolutions that the NPU can cascade, and a float tail for the CPU."""
    b, rng = wb.Builder("net"), np.random.default_rng(0)
    x = b.input((1, 32, 32, 3), "int8", scale=1 / 128)
    for stride in (1, 1, 2):
        weights = b.constant(rng.uniform(-1, 1, (16, 3, 3, x.shape[-1])), "int8", scale=1 / 127)
        x = b.conv_2d(x, weights, stride=stride, scale=0.2)
    return b.build(b.sin(b.dequantize(b.max_pool_2d(x, filter=8, stride=8))))


def test_npu_fit_judges_the_file_that_is_exported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = make_npu_model()
    board = wb.Target("cortex-m55", "ethos-u55-128", ram="20KB", flash="256KB", clock_hz=4e8)
    fit = model.check_fit(board)
    assert (model.check_fit(wb.Target("cortex-m55", ram="20KB")).fits, fit.fits) == (False, True)
    assert fit.table["runs_on"].tolist() == ["ethos-u55-128"] * 4 + ["cortex-m55"] * 2
    assert fit.ram_bytes > fit.npu.schedule.sram
    assert fit.cycles.typical > fit.npu.schedule.cycles + fit.instruction_count
    model.save("net.tflite")
    arguments = "export net.tflite out.tflite -t cortex-m55 --npu ethos-u55-128 --ram"
    assert main([*arguments.split(), "1KB"]) == 1
    assert main([*arguments.split(), "20KB"]) == 0
    exported = wb.load("out.tflite").check_fit(board)
    assert (exported.fits, exported.ram_bytes) == (True, fit.ram_bytes)
    assert exported.flash_bytes == fit.flash_bytes
    assert exported.latency_seconds == pytest.approx(fit.latency_seconds, rel=0.02)
    header = model.export_c("net.c", target=board)[1].read_text()
    assert "AddEthosU" in header
    assert f"NET_ARENA_SIZE {fit.ram_bytes}" in header
    for other_npu in (None, "ethos-u55-256"):
        assert wb.load("out.tflite").check_fit(wb.Target("cortex-m55", other_npu)).fits is False


def test_npu_fit_names_a_fallback_that_the_cpu_cannot_run():
    b = wb.Builder()
    x = b.input((1, 8), "int8", scale=0.1)
    model = b.build(b.topk_v2(b.relu(b.add(x, x, scale=0.2), scale=0.2), 2)[0])
    fit = model.check_fit(wb.Target("cortex-m55", "ethos-u55-256", ram="1MB"))
    assert (fit.fits, [problem.op.index for problem in fit.problems]) == (False, [2])


@pytest.mark.whole
def test_npu_fit_shows_vela_beside_ours():
    pytest.importorskip("ethosu.vela")
    fit = make_npu_model().check_fit(wb.Target("cortex-m55", "ethos-u55-256"))
    assert re.search(r"NPU schedule: .*\nVela [\d.]+: [\d,]+ bytes of SRAM", fit.summary())


def test_advice_on_int8_is_what_quantize_achieves():
    b, rng = wb.Builder(), np.random.default_rng(1)
    model = b.build(b.fully_connected(b.input((1, 4)), rng.normal(size=(500, 4)).astype("f")))
    board = wb.Target("cortex-m55", ram=2000)
    samples = rng.normal(size=(8, 4)).astype(np.float32)
    ram_bytes = model.quantize(samples).check_fit(board).ram_bytes
    assert ram_bytes > model.check_fit(board).ram_bytes  # each channel has its own persistent data
    assert f"{ram_bytes:,} bytes of RAM" in model.check_fit(board).advice[-1]
    assert model.quantize(samples, activations="int16").check_fit(board).problems == []


@pytest.mark.whole
def test_shrink_says_when_its_stripes_exceed_the_flash(model):
    flash_bytes = model.check_fit("cortex-m4").flash_bytes
    board = wb.Target("cortex-m4", ram="100KB", flash=flash_bytes)
    assert f"does not fit the board's {flash_bytes:,}" in model.shrink(target=board).summary()


@pytest.mark.parametrize("limit", [{"ram": 64}, {"flash": 1e3}])
def test_export_refuses_a_board_that_is_too_small(tmp_path, limit):
    with pytest.raises(wb.BudgetError, match="does not fit"):
        make_chain_model().export_c(tmp_path / "net.c", target=wb.Target("cortex-m4", **limit))
    assert not list(tmp_path.iterdir())


def test_budget_does_not_override_a_smaller_ram():
    assert make_chain_model().plan("1MB", target=wb.Target("cortex-m4", ram=64)).fits is False


def test_report_for_npu_board_shows_its_fallbacks(tmp_path):
    board = wb.Target("cortex-m55", "ethos-u55-256", ram="1MB")
    report = make_chain_model().report(tmp_path / "r.html", backend="reference", target=board)
    assert "No op runs on the NPU" in report.findings[0].answer
    assert "3 ops fell back from npu" in report.findings[3].answer


def test_export_for_npu_names_the_accelerator_or_why_it_is_unused(tmp_path, capsys):
    source, output = str(tmp_path / "in.tflite"), str(tmp_path / "out.tflite")
    make_chain_model().save(source)
    assert main(["export", source, output]) == 2
    assert "runs on the NPU, so there is nothing to export" in capsys.readouterr().err
    make_npu_model().save(source)
    assert main(["export", source, output, "--accelerator", "ethos-u65-256"]) == 0
    assert re.search("ethos-u65-256.*not been verified on silicon", capsys.readouterr().out, re.S)
