import re
import warnings
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from IPython.core.completer import provisionalcompleter
from IPython.core.interactiveshell import InteractiveShell
from PIL import Image
from traitlets.config import Config
from workbench_jupyter.magics import MODEL_MAGICS

import workbench as wb
from tests.support.device_logs import LOG_DIRECTORY, make_traced_model
from tests.support.html_pages import make_residual_network
from tests.support.models import make_chain_model, make_floats
from tests.support.planted_heads import make_color_model
from workbench.analysis.result import Result
from workbench.cli.commands import MODEL_COMMANDS


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    shell.run_line_magic("load_ext", "workbench")
    yield shell
    InteractiveShell.clear_instance()


def run_magic(shell, line):
    name, _, rest = line.lstrip("%").partition(" ")
    return shell.run_line_magic(name, rest)


@pytest.mark.whole
@pytest.mark.parametrize(
    "line",
    [
        *("%graph", "%graph --overlay time", "%graph --overlay error", "%graph --backend npu"),
        *("%arena --budget 64KB", "%arena --backend npu --sram min", "%run_model --fill zeros"),
        *("%topk -k 3", "%profile", "%diff --backend cpu npu", "%benchmark -r 2 -n 2"),
        "%report out.html",
    ],
)
def test_each_magic_returns_a_table_with_no_front_end(shell, line):
    run_magic(shell, "%load_model mobilenet.tflite")
    assert len(run_magic(shell, line).table) > 0


def test_local_file_takes_precedence_over_sample(shell):
    assert "built-in sample" in run_magic(shell, "%load_model mobilenet.tflite")._repr_html_()
    make_chain_model().save("mobilenet.tflite")
    assert len(run_magic(shell, "%load_model mobilenet.tflite").ops) == 3


def test_variables_expand_to_objects_and_paths(shell, tmp_path):
    (tmp_path / "my é directory").mkdir()
    path = make_chain_model().save(tmp_path / "my é directory" / "M.TFLITE")
    np.save(path.with_name("x.npy"), make_floats(0, 1, 2, 3))
    shell.user_ns.update(path=path, directory=str(path.parent), xs=[make_floats(4, 3, 2, 1)], k=1)
    shell.user_ns["model"] = run_magic(shell, "%load_model $path  # it's mine")
    assert run_magic(shell, "%load_model $model") is shell.user_ns["model"]
    assert run_magic(shell, "%topk $xs[0] --top $k").table["id"].tolist() == [0]
    assert run_magic(shell, "%topk {xs[0]*-1} --top {k+1}").table["score"].tolist() == [0, 0]
    for line in ("$directory/x.npy", "{directory}/x.npy", '"my é directory/x.npy"'):
        assert run_magic(shell, f"%run_model {line}").arrays[0].tolist() == [1, 3, 5, 7]
    assert run_magic(shell, "%run_model").arrays[0].tolist() == [1, 3, 5, 7]


def test_last_input_is_a_copy_that_lasts_until_the_next_load(shell):
    shell.user_ns.update(model=make_chain_model(), x=make_floats(1, 1, 1, 1))
    run_magic(shell, "%load_model $model")
    run_magic(shell, "%run_model $x")
    shell.user_ns["x"][:] = 9
    rerun_result = run_magic(shell, "%run_model")
    assert rerun_result.arrays[0].tolist() == [3] * 4
    assert "last input" in rerun_result.notes[0]
    assert len(run_magic(shell, "%graph").table) == 3
    run_magic(shell, "%topk --fill zeros")
    assert run_magic(shell, "%run_model").arrays[0].tolist() == [1] * 4
    assert "random" in shell.user_ns["model"].run().notes[0]
    run_magic(shell, "%load_model $model")
    assert "random" in run_magic(shell, "%run_model").notes[0]


def test_dump_inputs_take_precedence_over_last_input(shell):
    shell.user_ns.update(
        model=make_chain_model(), dump=make_chain_model().run(make_floats(1, 2, 3, 4), capture=True)
    )
    run_magic(shell, "%load_model $model")
    run_magic(shell, "%run_model --fill zeros")
    assert run_magic(shell, "%diff --against $dump").agrees
    assert run_magic(shell, "%report --against $dump").passed


@pytest.mark.parametrize("name", ["cat.bmp", "photo"])
def test_report_takes_an_image_as_its_input(shell, tmp_path, name):
    b = wb.Builder("mean")
    shell.user_ns["model"] = b.build(b.mean(b.input((1, 2, 2, 3)), [1, 2]), mean=0, std=1)
    Image.new("RGB", (2, 2)).save(name, "BMP")
    before = (tmp_path / name).read_bytes()
    run_magic(shell, "%load_model $model")
    report = run_magic(shell, f"%report {name} --backend reference")
    assert (report.path.name, (tmp_path / name).read_bytes()) == ("mean.html", before)
    assert f"{name}: " in report.summary()
    assert run_magic(shell, f"%report other.html {name} -b reference").path.name == "other.html"


def test_model_cell_magic_loads_onnx_text(shell):
    text = '<ir_version: 9, opset_import: ["": 19]>\ng (float[n] x) => (float[n] y) { y = Neg(x) }'
    assert shell.run_cell_magic("model", "--shapes n=3", text).inputs[0].shape == (3,)
    assert run_magic(shell, "%run_model --fill ones").outputs["y"].tolist() == [-1] * 3


@pytest.mark.parametrize(
    ("cell", "expected_text"),
    [
        ("%graph", "No model is loaded"),
        ("%load_model nope.tflite", "no such file"),
        ("%load_model 'open", "No closing quotation"),
        ("%load_model $nope", "'nope' is not defined"),
        ("%load_model mobilenet.tflite;\n%topk --loud", "unrecognized arguments: --loud"),
        ("%load_model mobilenet.tflite;\n%run_model --fill twos", "zeros"),
        ("%load_model mobilenet.tflite;\n%arena --backend nup", "no backend 'nup'"),
        ("%load_model mobilenet.tflite;\n%graph time", "--overlay time"),
    ],
)
def test_error_prints_one_message_and_stops_the_cell(shell, capsys, cell, expected_text):
    execution_result = shell.run_cell(f"{cell}\nreached = True")
    assert isinstance(execution_result.error_in_exec, wb.WorkbenchError)
    assert "reached" not in shell.user_ns
    (message,) = "".join(capsys.readouterr()).strip().splitlines()
    assert expected_text in message


def test_failed_load_clears_previous_model(shell):
    run_magic(shell, "%load_model mobilenet.tflite")
    shell.run_cell("%load_model nope.tflite")
    with pytest.raises(wb.InputError, match="No model"):
        run_magic(shell, "%arena")


@pytest.fixture
def forced_color(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # as a Jupyter kernel does


def test_help_lists_the_options_in_plain_text(forced_color, shell):
    for name in ("load_model", *MODEL_MAGICS):
        assert f"usage: %{name}" in shell.object_inspect_text(f"%{name}")


@pytest.mark.parametrize(
    ("typed", "completed"),
    [
        ("%profile --ba", "%profile --backend"),
        ("%profile --arena-s", "%profile --arena-size"),
        ("%profile --backend n", "%profile --backend npu"),
        ("%arena --accelerator ethos-u55-3", "%arena --accelerator ethos-u55-32"),
        ("%load_model mobilenet_f", "%load_model mobilenet_float.tflite"),
        ("%topk ca", "%topk cat.png"),
        ("%load_model models/de", "%load_model models/deep.tflite"),
    ],
)
def test_completion_offers_flags_values_and_paths(shell, tmp_path, typed, completed):
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "deep.tflite").touch()
    (tmp_path / "cat.png").touch()
    shell.Completer.use_jedi = False
    with provisionalcompleter():
        completions = [
            typed[: c.start] + c.text for c in shell.Completer.completions(typed, len(typed))
        ]
    assert completed in completions


@pytest.mark.parametrize("option", ["--labels labels.txt", "--shapes 4"])
def test_reloaded_model_keeps_its_name_and_protects_its_source(shell, tmp_path, option):
    (tmp_path / "labels.txt").write_text("a\nb\nc\nd")
    shell.user_ns["model"] = wb.load(make_chain_model().save("source.tflite"))
    assert run_magic(shell, f"%load_model $model {option}").name == "source.tflite"
    with pytest.raises(wb.InputError, match="made from that file"):
        run_magic(shell, "%shrink -o source.tflite")


def test_reloaded_sample_is_still_named_as_a_sample(shell):
    shell.user_ns["model"] = wb.load("mobilenet.tflite")
    model = run_magic(shell, "%load_model $model --shapes 1x64x64x3")
    assert model.inputs[0].shape == (1, 64, 64, 3)
    assert model.labels == shell.user_ns["model"].labels
    assert "built-in sample" in model.plan().verdict


def test_last_input_file_is_found_after_a_change_of_directory(shell, tmp_path, monkeypatch):
    shell.user_ns["model"] = make_chain_model()
    np.save("x.npy", make_floats(1, 1, 1, 1))
    (tmp_path / "other").mkdir()
    np.save("other/x.npy", make_floats(9, 9, 9, 9))
    run_magic(shell, "%load_model $model")
    run_magic(shell, "%run_model x.npy")
    monkeypatch.chdir(tmp_path / "other")
    assert run_magic(shell, "%run_model").arrays[0].tolist() == [3] * 4


def test_board_is_a_variable_or_options(shell):
    run_magic(shell, "%load_model mobilenet.tflite")
    shell.user_ns["board"] = wb.Target("cortex-m33", ram="1MB", clock_hz=1e8)
    expected = wb.Target("cortex-m33", ram="64KB", clock_hz=1e8)
    assert run_magic(shell, "%fit $board --ram 64KB").target == expected
    assert run_magic(shell, "%arena -t cortex-m33 --ram 64KB --clock 100MHz").target == expected
    assert run_magic(shell, "%graph --target $board").overlay == "estimate"
    overlays = run_magic(shell, "%graph --overlay time --target $board").overlays
    assert {"time", "estimate"} <= overlays.keys()
    _, header = run_magic(shell, "%export net.c --target $board")
    assert str(run_magic(shell, "%fit $board").ram_bytes) in header.read_text()


def test_compare_takes_loaded_model_only_if_one_is_named(shell):
    shell.user_ns.update(short=make_chain_model(), long=make_chain_model((64,)))
    assert run_magic(shell, "%compare $long $short").table["input"][0] == "64 float32"
    run_magic(shell, "%load_model $short")
    assert run_magic(shell, "%compare $long").table["input"].tolist() == ["4 float32", "64 float32"]


@pytest.mark.whole
def test_loaded_profile_is_shown_until_another_model_is_loaded(shell):
    shell.user_ns.update(model=make_traced_model(), log=LOG_DIRECTORY / "m4_checksums.log")
    run_magic(shell, "%load_model $model")
    profile = run_magic(shell, "%load_profile $log")
    assert run_magic(shell, "%graph").profile is profile
    explorer = run_magic(shell, "%explore --backend reference --against reference")
    assert explorer.study.profiles[0] is profile
    report = run_magic(shell, "%report out.html --backend reference --target cortex-m4")
    measured, estimated, *_ = report.findings[1].answer.split("\n")
    assert "measured on the device" in measured
    assert "estimated" in estimated
    run_magic(shell, "%load_model $model")
    assert run_magic(shell, "%graph").profile is None


def test_graph_flags_override_grouping(shell):
    run_magic(shell, "%load_model mobilenet.tflite")
    assert run_magic(shell, "%graph").blocks.table.empty
    assert not run_magic(shell, "%graph --blocks").blocks.table.empty
    shell.user_ns["large"] = wb.Model(make_residual_network(120))
    run_magic(shell, "%load_model $large")
    assert run_magic(shell, "%graph --no-blocks").blocks.table.empty


def test_task_is_set_for_the_model_or_for_one_magic(shell):
    shell.user_ns["fomo"] = make_color_model("fomo")
    shell.user_ns["decode"] = lambda _: wb.Segmentation([[2]])
    assert run_magic(shell, "%load_model $fomo --task fomo").task == "detection"
    result = run_magic(shell, "%run_model -b reference --task $decode")
    assert result.get_segmentation().table["label"].tolist() == ["green"]
    assert run_magic(shell, "%run_model -b reference").run.decoder.name == "fomo"


def run_cell(shell, cell):
    """Return the MIME bundle of each output of `cell`."""
    shell.display_formatter.active_types = shell.display_formatter.format_types
    bundles = []

    def record(data, *_, **__):
        bundles.append(data)

    with (
        patch.object(shell.display_pub, "publish", record),
        patch.object(shell.displayhook, "write_format_data", record),
    ):
        shell.run_cell(cell).raise_error()
    return bundles


@pytest.fixture
def chain_shell(shell):
    shell.user_ns.update(model=make_chain_model(), samples=make_floats(*range(8)).reshape(2, 4))
    run_magic(shell, "%load_model $model")
    return shell


@pytest.mark.parametrize(
    ("cell", "view_count"),
    [
        ("%arena", 1),
        ("%arena\nx = 1", 1),
        ("%arena\n%arena", 2),
        ("for budget in (1024, 2048, 4096):\n    %arena --budget $budget", 3),
        ("if True:\n    %arena\nelse:\n    %arena", 1),
        ("def show(size):\n    %arena --budget {size}KB\nshow(4)", 1),
        ("plan = %arena", 0),
        ("plan = %arena --budget 4KB;\nplan", 1),
        ("%arena;", 0),
        ("%arena;  # quiet\nx = 1", 0),
        ("%arena --budget 4KB;", 0),
        ("%arena --budget 4KB ; # quiet", 0),
        ("%arena  # not quiet;", 1),
    ],
)
def test_magic_shows_its_view_once_unless_assigned_or_silenced(chain_shell, cell, view_count):
    outputs = run_cell(chain_shell, cell)
    assert ["bytes" in output["text/plain"] for output in outputs] == [True] * view_count


def test_last_magic_sets_the_output_history(chain_shell):
    assert chain_shell.run_cell("%arena --budget 4KB").result.budget == 4096
    assert chain_shell.user_ns["_"].budget == 4096
    assert "arena;" not in chain_shell.magics_manager.lsmagic()["line"]


@pytest.mark.parametrize(
    ("cell", "variable"),
    [("%shrink\nx = 1", "_shrink"), ("small = %shrink\nsmall", "small")],
)
def test_card_of_a_new_model_says_how_to_load_it(chain_shell, cell, variable):
    (card,) = run_cell(chain_shell, cell)
    assert f"<code>%load_model ${variable}</code>" in card["text/html"]
    card, note = run_cell(chain_shell, f"%load_model ${variable}\n%save_model small.tflite")
    assert "%load_model" not in card["text/html"]
    assert note["text/plain"] == "Wrote small.tflite."
    assert wb.load("small.tflite").to_bytes() == chain_shell.user_ns[variable].to_bytes()


def test_sensitivity_and_compile_magics_return_the_results_of_the_api(chain_shell):
    model, samples = chain_shell.user_ns["model"], chain_shell.user_ns["samples"]
    expected = model.sensitivity(samples, trials=1).table
    assert run_magic(chain_shell, "%sensitivity $samples --trials 1").table.equals(expected)
    assert run_magic(chain_shell, "%compile -b reference -o net.wbp").backend == "reference"
    assert wb.load_program("net.wbp").backend == "reference"


def test_warning_is_shown_as_a_note_on_every_run(chain_shell, monkeypatch):
    plan = wb.Model.plan

    def warn_and_plan(*arguments, **keywords):
        for _ in range(2):
            warnings.warn("overflow in <cast>", RuntimeWarning, stacklevel=1)
        return plan(*arguments, **keywords)

    monkeypatch.setattr(wb.Model, "plan", warn_and_plan)
    for _ in range(2):
        with warnings.catch_warnings(action="default"):
            (note,) = run_cell(chain_shell, "plan = %arena")
        assert "overflow in &lt;cast&gt;" in note["text/html"]


def test_messages_name_flags_and_keep_the_text_of_the_user(chain_shell):
    with pytest.raises(wb.InputError, match=r"^--top must be"):
        run_magic(chain_shell, "%topk --top 0 -b reference")
    with pytest.raises(wb.WorkbenchError, match=r"my fill=zeros\.npy"):
        run_magic(chain_shell, "%run_model 'input_0=my fill=zeros.npy' -b reference")
    (card,) = run_cell(
        chain_shell,
        '%%model\n<ir_version: 9, opset_import: ["": 19]>\n'
        "g (float[1, n] x) => (float[1, n] y) { y = Neg(x) }",
    )
    assert "Set them with --shapes." in card["text/html"]
    assert "Set them with shapes=." in chain_shell.user_ns["_"].summary()


def test_manual_lists_every_magic_and_command_with_its_python_name(shell):
    manual = (Path(__file__).parents[2] / "docs/magics.md").read_text(encoding="utf-8")
    rows = [line.split(" | ") for line in manual.splitlines() if line.startswith("| `%")]
    magics = shell.magics_manager.magics
    names = {n for kind in magics.values() for n, f in kind.items() if hasattr(f, "silenced")}
    assert {re.search(r"\w+", row[0])[0] for row in rows} == names
    assert {re.search(r"[\w-]+", row[3])[0] for row in rows} == set(MODEL_COMMANDS)
    owners = {"wb": wb, "model": wb.Model, "program": wb.Program, "result": Result}
    for row in rows:
        for owner, name in re.findall(r"(\w+)\.(\w+)", row[2]):
            assert hasattr(owners[owner], name)
