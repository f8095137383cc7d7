"""The widgets, with no front end."""

import shutil
import time

import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from PIL import Image
from traitlets.config import Config
from workbench_jupyter.widgets.benchmark import BenchmarkPanel
from workbench_jupyter.widgets.input_choices import list_input_choices

import workbench as wb
from tests.support.html_pages import Page, find_svg_marks, get_svg_texts, make_custom_op_model
from tests.support.models import make_chain_model
from workbench.data.default_input import DefaultInput
from workbench.data.options import InputOptions


@pytest.fixture
def model():
    return wb.load("mobilenet.tflite")


def test_explorer_follows_controls_and_syncs_selection(model):
    explorer = model.explore(backend="reference", k=2)
    assert (explorer.selected, explorer.target.value) == (None, "any")
    explorer.selected = 3
    assert explorer.selected_op is model.network.main.ops[3]
    assert explorer.live.output["op"] == 3
    maps = explorer.live.output["output"]["maps"]

    explorer.input.value = "rocket.png"
    linked_views = explorer.live.parts[1]
    explorer.k.value = 4
    assert explorer.live.parts[1] == linked_views
    assert len(find_svg_marks(Page(explorer.live.parts[0]).find_figure("rocket"), "toned")) == 4
    assert get_svg_texts(Page(explorer.live.parts[0]).find_figure("rocket"))[0] == "rocket"
    assert explorer.live.output["output"]["maps"] != maps
    explorer.backend.value = "cpu"
    assert set(explorer.table["backend"]) == {"cpu"}
    with pytest.raises(wb.InputError, match="no op 99"):
        explorer.selected = 99


def test_explorer_target_control_adds_the_estimate_lane():
    board = wb.Target("cortex-m4", ram="1MB", clock_hz=80e6)
    explorer = make_chain_model().explore(backend="reference", against="reference", target=board)
    assert "Estimated time: cortex-m4" in get_svg_texts(
        Page(explorer.live.parts[1]).find_figure("Estimated")
    )
    explorer.target.value = "cortex-m55"
    assert explorer.study.plan.target == wb.Target("cortex-m55", ram="1MB", clock_hz=80e6)
    assert "fits the RAM of cortex-m55" in explorer.summary()
    explorer.target.value = "any"
    assert "every built-in target" in explorer.summary()


@pytest.mark.whole
def test_explorer_offers_sibling_files_with_same_normalization(model, tmp_path):
    for name in ("b.png", "a.png"):
        shutil.copy(model.sample_image, tmp_path / name)
    last_input = DefaultInput(tmp_path / "b.png", {"normalize": "0..1"}, "Last input.")
    prepared = model.prepare(last_input)
    explorer = model.explore(last_input, backend="reference", against="reference")
    assert explorer.input.settings["options"][:2] == ["b.png", "a.png"]
    explorer.input.value = "a.png"
    assert "a.png" in explorer.study.inputs.notes[0]
    assert (explorer.study.inputs.arrays[0] == prepared.arrays[0]).all()


def test_explorer_reports_invalid_input_and_keeps_views(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a&b.npy").write_text("not an array")
    explorer = make_custom_op_model().explore()
    before = explorer.live.parts
    assert "Mystery" in Page("".join(before)).text
    assert explorer.k.is_hidden
    explorer.input.value = "a&b.npy"
    assert "a&b.npy" in explorer.live.status
    assert (explorer.input.value, explorer.live.parts) == ("default", before)


@pytest.mark.parametrize("as_dict", [False, True])
def test_explorer_replaces_only_the_first_file_and_keeps_the_options(tmp_path, as_dict):
    b = wb.Builder("stateful")
    image, first, second = (b.input(shape) for shape in [(1, 8, 8, 3), (1, 3), (1, 3)])
    model = b.build(b.add(b.add(b.mean(image, [1, 2]), first), second))
    for name, level in (("a.png", 0), ("b.png", 255)):
        Image.new("RGB", (8, 8), (level,) * 3).save(tmp_path / name)
    values = [tmp_path / "a.png", np.full((1, 3), 10, np.float32), None]
    inputs = {"input_0": values[0], "input_1": values[1]} if as_dict else values
    options = {"backend": "reference", "against": "reference"}
    explorer = model.explore(inputs, fill="ones", normalize="[0,1]", **options)
    explorer.input.value = "b.png"
    assert explorer.study.result.arrays[0].tolist() == [[1 + 10 + 1] * 3]


def test_explorer_offers_no_photographs_to_a_model_without_an_image_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("cat.png", "x.npy"):
        (tmp_path / name).touch()
    explorer = make_chain_model().explore(backend="reference", against="reference")
    assert explorer.input.settings["options"][:3] == ["default", "x.npy", "fill: zeros"]


@pytest.mark.whole
def test_explorer_budget_compiles_a_schedule_that_fits(model):
    explorer = model.explore(backend="npu")
    min_sram_point = explorer.study.tradeoff.points[0]
    assert explorer.study.schedule.sram > min_sram_point.sram
    explorer.live.budget = min_sram_point.sram
    assert (explorer.study.schedule.sram, explorer.study.schedule.cycles) == min_sram_point[:2]


def test_benchmark_runs_on_creation_and_on_control_change(model):
    panel = BenchmarkPanel(model, None, ["cpu"], 3, 2, threads=1)
    assert len(panel.times) == 3
    panel.repeat.value = 2
    panel.number.value = 1
    panel.backends["reference"].value = True
    panel.wait()
    assert list(panel.table["backend"]) == ["cpu", "reference"]
    assert [(each.repeat, each.number) for each in panel.results.values()] == [(2, 1), (2, 1)]
    assert len(find_svg_marks(Page(panel.live.parts[0]).figures[0], "sample")) == 4


@pytest.mark.whole
def test_benchmark_offers_litert_and_names_each_configuration():
    pytest.importorskip("ai_edge_litert")
    panel = BenchmarkPanel(make_chain_model(), None, ["cpu"], 2, 1, cache=False)
    panel.backends["litert"].value = True
    panel.wait()
    assert list(panel.table["configuration"]) in (["", "XNNPACK"], ["", "no delegate"])
    assert panel.results["litert"].repeat == 2


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def start_endless_measurement():
    panel = BenchmarkPanel(make_chain_model(), None, ["reference"], 2, 1)
    panel.number.value = 10**9
    wait_until(lambda: "repeat 1" in panel.live.status)
    assert panel.button.label == "Stop"
    return panel


@pytest.mark.parametrize(
    "stop",
    [
        lambda panel: setattr(panel.button, "value", 1),
        lambda panel: panel.handle_removal(),
        lambda _: BenchmarkPanel(make_chain_model(), None, ["reference"], 1, 1),
    ],
    ids=["button", "removal", "another_panel"],
)
def test_benchmark_stops_inside_a_long_repeat_and_keeps_results(stop):
    panel = start_endless_measurement()
    times = panel.times
    stop(panel)
    wait_until(lambda: panel.button.label == "Run again")
    assert "Stopped" in panel.live.status
    assert panel.times == times


def test_benchmark_pauses_during_a_cell_and_stops_on_its_interrupt(monkeypatch):
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    calls, benchmark = [], wb.Program.benchmark
    monkeypatch.setattr(wb.Program, "benchmark", lambda *a: calls.append(1) or benchmark(*a))
    monkeypatch.setattr("workbench_jupyter.widgets.benchmark._BATCH_SECONDS", 0.001)
    panel = start_endless_measurement()
    try:
        shell.user_ns.update(calls=calls, time=time)
        assert shell.run_cell("calls.clear()\ntime.sleep(0.2)\nlen(calls)").result == 0
        wait_until(lambda: calls)
        shell.run_cell("raise KeyboardInterrupt")
        wait_until(lambda: panel.button.label == "Run again")
    finally:
        panel.stop()
        InteractiveShell.clear_instance()


@pytest.mark.parametrize("counts", [(0, 1), (1, -1)])
def test_benchmark_rejects_invalid_counts(model, counts):
    with pytest.raises(wb.InputError):
        BenchmarkPanel(model, None, ["reference"], *counts)


def test_static_copy_is_displayed_and_updated(model):
    InteractiveShell.instance()
    panel = BenchmarkPanel(model, None, ["reference"], 2, 1)
    with capture_output() as captured:
        panel._ipython_display_()
        panel.repeat.value = 3
        panel.wait()
        panel.live._handle_custom_msg({"type": "connected"}, [])
    InteractiveShell.clear_instance()
    widget, _, *copies, cleared_widget = (output.data for output in captured.outputs)
    assert not any(cleared_widget.values())
    assert "application/vnd.jupyter.widget-view+json" in widget
    assert [len(find_svg_marks(Page(c["text/html"]).figures[0], "sample")) for c in copies] == [
        2,
        3,
    ]


def test_explorer_offers_clips_and_no_photographs_to_an_audio_model(tmp_path):
    b = wb.Builder("spectrogram")
    model = b.build(b.mean(b.input((1, 49, 40, 1)), [1, 2]))
    for name in ("cat.png", "no.wav", "yes.wav"):
        (tmp_path / name).touch()
    choices = list_input_choices(model, tmp_path / "yes.wav", InputOptions(frontend="micro"))
    assert [label for label in choices if "." in label] == ["yes.wav", "no.wav"]
    assert choices["no.wav"].options.frontend == "micro"
