import hashlib

import numpy as np
import pytest
from PIL import Image

import workbench as wb
from tests.support.html_pages import Page, decode_attribute, make_custom_op_model
from tests.support.models import make_chain_model
from tests.support.shared import ROOT, get_shared_model_path, get_shared_path
from workbench.api.report_data import choose_benchmark_counts


def read_page(report):
    return Page(report.path.read_text(encoding="utf-8"))


def get_answers(report):
    return dict(report.table.itertuples(index=False))


def test_report_starts_with_findings_and_needs_no_script(tmp_path):
    model = wb.load("mobilenet.tflite")
    report = model.report(tmp_path / "r é.html", budget="16KB", k=3)
    page, findings = read_page(report), get_answers(report)
    assert "over the budget of 16,384 bytes" in findings["Does it fit?"]
    assert "Slowest: op" in findings["What is slowest?"]
    assert "cpu agrees with onnxruntime" in findings["Do the backends agree?"]
    assert findings["What fell back?"] == "Nothing fell back from cpu."
    assert page.text.index("Does it fit?") < page.text.index("MACs")
    assert page.values("id") == [
        "model",
        "outputs",
        "graph",
        "arena",
        "profile",
        "diff",
        "benchmark",
        "record",
    ]
    for title in ("0 CONV_2D", "Activations by address", "Measured time", "largest error"):
        assert page.find_figure(title) is not None
    assert all(url.startswith(("data:", "#")) for url in page.values("src") + page.values("href"))
    digest = hashlib.sha256((ROOT / "sample_models/mobilenet.tflite").read_bytes()).hexdigest()
    for recorded in (digest, "sample's own image", wb.__version__, "budget='16KB'", "CPU"):
        assert recorded in page.text
    outputs = decode_attribute(page.values("data-outputs")[0])
    assert len(outputs) == len(model.ops)
    assert outputs["0"]["maps"]


def test_unavailable_section_gives_reason_and_keeps_other_sections(tmp_path):
    report = make_custom_op_model().report(tmp_path / "r.html")
    page, findings = read_page(report), get_answers(report)
    assert "at least" in findings["Does it fit?"]
    assert findings["What is slowest?"].startswith("Not known")
    assert "Mystery" in findings["Do the backends agree?"]
    assert page.find_figure("1 Mystery") is not None
    assert page.find_figure("Activations by address") is not None


@pytest.mark.whole
def test_npu_report_shows_cycles_and_cpu_time(tmp_path):
    report = wb.load("mobilenet.tflite").report(
        tmp_path / "r.html", backend="npu", sram="min", budget="64KB"
    )
    page = read_page(report)
    for title in ("Measured time: cpu", "Estimated cycles: ethos", "NPU SRAM", "fastest schedule"):
        assert page.find_figure(title) is not None
    assert "bytes of SRAM, within the budget" in get_answers(report)["Does it fit?"]
    assert "Nothing fell back from npu." in get_answers(report)["What fell back?"]


@pytest.mark.parametrize(
    "options", [{"backend": "gpu"}, {"colour": 1}, {"k": 0}, {"fill": "noise"}, {"sram": "min"}]
)
def test_invalid_option_raises_and_keeps_existing_file(tmp_path, options):
    path = tmp_path / "r.html"
    path.write_text("old")
    with pytest.raises(wb.InputError):
        wb.load("mobilenet.tflite").report(path, overwrite=True, **options)
    assert path.read_text() == "old"


def test_report_embeds_no_image_from_an_earlier_run(tmp_path):
    b = wb.Builder()
    model = b.build(b.mean(b.input((1, 2, 2, 3)), np.int32([1, 2])), mean=0, std=1)
    Image.new("RGB", (2, 2)).save(tmp_path / "private.png")
    model.run(tmp_path / "private.png", backend="reference")
    report = model.report(tmp_path / "r.html", backend="reference")
    assert "random fill" in report.summary()
    assert "private.png" not in read_page(report).text
    assert "image/jpeg" not in report.path.read_text()


@pytest.mark.parametrize("make_model", [make_chain_model, make_custom_op_model])
@pytest.mark.parametrize("against", ["missing.tflite", "missing.npz", "damaged.tflite", "gpu"])
def test_unreadable_baseline_is_an_error_and_writes_nothing(
    tmp_path, monkeypatch, make_model, against
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "damaged.tflite").write_bytes(make_chain_model().to_bytes()[:100])
    with pytest.raises(wb.WorkbenchError, match=against):
        make_model().report("r.html", against=against, backend="reference")
    assert not (tmp_path / "r.html").exists()


@pytest.mark.parametrize(("seconds", "counts"), [(1e-5, (10, 100)), (4e-3, (10, 20)), (2, (3, 1))])
def test_choose_benchmark_counts_scales_with_run_time(seconds, counts):
    assert choose_benchmark_counts(seconds, 1.0) == counts


@pytest.mark.whole
def test_mobilenet_v2_report_is_under_2_mb_with_every_output(tmp_path):
    model = wb.load(get_shared_model_path("tf2_mobilenet_v2_1.0_224_ptq"))
    report = model.report(tmp_path / "r.html", get_shared_path("images/cat.bmp"))
    assert report.path.stat().st_size < 2_000_000
    assert all(
        each["maps"]
        for each in decode_attribute(read_page(report).values("data-outputs")[0]).values()
    )


@pytest.mark.whole
@pytest.mark.parametrize(
    "name", ["hello_world_int8", "split_concat", "trained_lstm_int8", "audio_preprocessor_int8"]
)
def test_report_of_public_model_has_graph_and_verdict(tmp_path, name):
    model = wb.load(get_shared_model_path(name))
    page = read_page(model.report(tmp_path / "r.html"))
    assert len(page.graph["graphs"][0]["ops"]) == len(model.ops)
    assert model.plan().verdict in page.text


@pytest.mark.parametrize(
    ("backends", "budget", "expected"),
    [(["npu"], 512, True), (["cpu", "npu"], 512, False), (["cpu", "npu"], "1MB", True)],
)
def test_budget_is_met_only_on_every_backend(tmp_path, backends, budget, expected):
    model = make_chain_model().quantize([np.float32([1, 2, 3, 4]), np.float32([-4, 3, 2, 1])])
    assert model.compile("npu").schedule.sram < 512 < model.plan().total
    report = model.report(tmp_path / "r.html", backends=backends, budget=budget)
    assert report.passed is expected
    assert report.findings[0].tone == ("good" if expected else "bad")


@pytest.mark.parametrize(
    "options", [{"backends": 3}, {"benchmark": False}, {"track": 1}, {"model": None}]
)
def test_invalid_report_option_is_an_input_error(tmp_path, options):
    with pytest.raises(wb.InputError):
        make_chain_model().report(tmp_path / "r.html", **options)
