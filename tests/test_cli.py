import io
import json
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import workbench as wb
from tests.support.models import make_chain_model, make_floats, make_model_with_custom_op
from workbench.cli import commands, main, options
from workbench.data import normalization, synthetic_inputs


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_chain_model().save("chain.tflite")
    wb.load("mobilenet.tflite").save("mine.tflite")

    def run_cli(line, code=0):
        assert main(line.split()) == code
        out, err = capsys.readouterr()
        return json.loads(out, parse_constant=pytest.fail) if "--json" in line else out + err

    return run_cli


def test_help_imports_no_numpy_and_scans_no_entry_points():
    script = """
import contextlib, sys
from workbench.cli import main
main([])
with contextlib.suppress(SystemExit):
    main(["diff", "--help"])
assert not {"numpy", "importlib.metadata"} & set(sys.modules)
"""
    output = subprocess.run(
        [sys.executable, "-c", script], check=True, capture_output=True, text=True
    )
    assert all(f"  {name} " in output.stdout for name in commands.ALL_COMMANDS)


def test_suggestions_equal_the_valid_choices():
    suggested = {option.name: set(option.suggestions) for option in options.INPUT_OPTIONS}
    assert suggested["fill"] == set(synthetic_inputs.FILLS)
    assert suggested["normalize"] == set(normalization.CHOICES)


def test_info_reports_use_of_a_sample(cli):
    assert "built-in sample" in cli("info mobilenet.tflite")
    assert "sample" not in cli("info mine.tflite")
    assert cli("info chain.tflite --json")["op_counts"] == {"MUL": 1, "ADD": 1, "RELU": 1}


@pytest.mark.parametrize(
    "input_arguments", ["x.npy", "--inputs x.npy", "--inputs x=x.npy", "-i in.npz"]
)
def test_run_reads_and_writes_files(cli, input_arguments):
    np.save("x.npy", make_floats(1, 2, 3, 4))
    np.savez("in.npz", x=make_floats(1, 2, 3, 4))
    reply = cli(f"run chain.tflite {input_arguments} --outputs out.npz --top 2 --json")
    assert np.load("out.npz")["output_0"].tolist() == [3, 5, 7, 9]
    assert [row["id"] for row in reply["top"]["table"]] == [3, 2]
    assert "times" not in reply


def test_timing_commands_report_times(cli):
    reply = cli("run chain.tflite --fill ones --repeat 3 --number 2 --profile --json")
    assert (len(reply["times"]), len(reply["profile"]["table"])) == (3, 3)
    assert "std (ms)" in cli("benchmark chain.tflite -r 2 -n 2")
    assert "RELU" in cli("profile chain.tflite --backend reference")


def test_plan_exit_code_reflects_budget(cli):
    total = cli("plan mine.tflite --json")["total"]
    assert cli(f"plan mine.tflite --budget {total} --json")["passed"]
    assert not cli(f"plan mine.tflite --budget {total - 1} --json", code=1)["passed"]
    assert "least" in cli("plan mine.tflite --backend npu --budget 1KB", code=1)
    make_model_with_custom_op("Mystery").save("custom.tflite")
    assert "at least" in cli("plan custom.tflite --budget 1MB", code=1).lower()


def test_shrink_and_export_write_files(cli, tmp_path):
    reply = cli("shrink mine.tflite --json")
    assert (
        wb.load(reply["saved"]).plan().total == reply["total"] < wb.load("mine.tflite").plan().total
    )
    cli("export mine_small.tflite model.cc")
    assert (tmp_path / "model.cc").exists()


def test_diff_exit_code_reflects_agreement(cli):
    assert cli("diff mine.tflite --fill random --backend cpu,reference --json")["passed"]
    assert cli("diff mine.tflite --tolerance 0 --json", code=1)["first_fault"] == 0


@pytest.mark.parametrize(
    "line",
    [
        "plan mobilenet.tflite --budget 1MB",
        "shrink mobilenet.tflite --budget 1MB",
        "diff mobilenet.tflite",
        "diff mine.tflite --against mobilenet_float.tflite",
    ],
)
def test_gating_command_never_falls_back_to_a_sample(cli, line):
    assert "Cannot read mobilenet" in cli(line, code=2)


@pytest.mark.parametrize(
    "line",
    [
        "report chain.tflite -o chain.tflite",
        "run chain.tflite --outputs chain.tflite",
        "quantize chain.tflite samples.npy --output chain.tflite",
        "shrink chain.tflite --output chain.tflite",
    ],
)
def test_command_replaces_its_model_only_with_force(cli, tmp_path, line):
    np.save("samples.npy", np.float32([[1, 2, 3, 4], [-4, 3, 2, 1]]))
    before = (tmp_path / "chain.tflite").stat().st_ino
    assert "pass --force to replace it" in cli(line, code=2)
    assert (tmp_path / "chain.tflite").stat().st_ino == before
    cli(f"{line} --force")
    assert (tmp_path / "chain.tflite").stat().st_ino != before


@pytest.mark.whole
def test_report_gates_on_budget_and_baseline(cli, tmp_path):
    assert "nope.tflite" in cli("report chain.tflite --against nope.tflite", code=2)
    assert not (tmp_path / "chain.html").exists()
    cli("report chain.tflite --budget 1MB --against reference")
    cli("report chain.tflite --budget 16", code=1)
    np.savez("dump.npz", input_0=make_floats(1, 2, 3, 4), output_0=make_floats(3, 5, 7, 0))
    assert not cli("report chain.tflite --against dump.npz --json", code=1)["passed"]
    np.savez("dump.npz", input_0=make_floats(1, 2, 3, 4), output_0=make_floats(3, 5, 7, 9))
    assert cli("report chain.tflite --against dump.npz --json")["passed"]


def test_report_is_written_to_working_directory(cli, tmp_path):
    (tmp_path / "models").mkdir()
    make_chain_model().save("models/deep.tflite")
    assert "deep.html" in cli("report models/deep.tflite")
    assert "RELU" in (tmp_path / "deep.html").read_text()


def test_cache_clear_empties_the_cache(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    cli("run mine.tflite")
    assert cli("cache --json")["bytes"] > 0
    assert cli("cache clear --json")["bytes"] == 0


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [
        ("fly", "no command"),
        ("run", "MODEL"),
        ("run chain.tflite --fill twos", "zeros"),
        ("run chain.tflite --threads many", "--threads"),
        ("plan chain.tflite --budget lots", "64KB"),
        ("run chain.tflite --outputs nowhere/out.npz", "Cannot write"),
        ("info chian.tflite", "Did you mean chain.tflite"),
    ],
)
def test_invalid_argument_prints_one_error_line(cli, line, expected_text):
    message = cli(line, code=2)
    assert expected_text in message
    assert message.count("\n") == 1


def test_normalize_flag_is_suggested_and_accepts_a_mean(cli):
    b = wb.Builder()
    b.build(b.mean(b.input((1, 2, 2, 3)), np.int32([1, 2]))).save("bare.tflite")
    Image.new("RGB", (2, 2), (10, 20, 30)).save("a.png")
    assert 'Pass --normalize "[0,1]"' in cli("run bare.tflite a.png", code=2)
    cli('run bare.tflite a.png --normalize {"mean":[0,10,10],"std":10} --outputs out.npy')
    assert np.load("out.npy").tolist() == [[1, 1, 2]]


def test_quantize_and_evaluate_read_a_data_directory(cli, tmp_path):
    for name, row in (("0/a", [9, 1, 1, 1]), ("1/b", [1, 9, 1, 1]), ("1/c", [1, 1, 9, 1])):
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(f"data/{name}.npy", make_floats(*row))
    (tmp_path / "data/notes.txt").write_text("to do")
    output = cli("quantize chain.tflite data --keep-float 0,ADD --float-io -o q.tflite")
    assert "warning: 1 file left out" in output
    op_types = wb.load("q.tflite").ops["type"].tolist()
    assert op_types == ["MUL", "ADD", "QUANTIZE", "RELU", "DEQUANTIZE"]
    reply = cli("evaluate q.tflite data --against chain.tflite --json")
    assert reply["evaluation"]["table"][0]["top_1"] == pytest.approx(2 / 3)
    assert [row["sample"] for row in reply["mistakes"]] == ["1/c.npy"]
    assert [row["sample"] for row in reply["unreadable"]] == ["notes.txt"]


def test_output_replaces_unencodable_characters(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["info", "mobilenet.tflite"]) == 0
    assert b"1?96?96?3" in sys.stdout.buffer.getvalue()


def test_output_replaces_control_codes_in_names(cli):
    b = wb.Builder()
    b.build(b.neg(b.input((1,), name="\x1b[2Jx"))).save("odd.tflite")
    assert "\x1b" not in cli("info odd.tflite")


def test_terminating_lab_terminates_jupyterlab(tmp_path):
    (tmp_path / "jupyterlab.py").write_text(  # `python -m` finds this one first
        # SIGTERM is blocked before the process reports that it is ready, so it cannot be missed.
        "import signal, sys; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]); "
        "print(flush=True); signal.sigwait([signal.SIGTERM]); sys.exit(7)"
    )
    command = [sys.executable, "-m", "workbench", "lab", "."]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as lab:
        lab.stdout.readline()
        lab.terminate()
        assert lab.wait(120) == 7


def test_tflite_run_does_not_import_ml_dtypes():
    script = """
import sys, numpy, workbench as wb
wb.load("mobilenet.tflite").run()
assert "ml_dtypes" not in sys.modules
assert wb.ops.cast(numpy.float32([1.5]), dtype="bfloat16").dtype.name == "bfloat16"
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_plan_rejects_npu_options_for_another_backend(cli):
    assert "--backend npu" in cli("plan chain.tflite --backend cpu --sram 1MB", code=2)


def test_diff_json_lists_why_it_does_not_agree(cli):
    (problem,) = cli("diff chain.tflite --against cpu --json", code=1)["problems"]
    assert "No op was checked" in problem


def test_graph_save_compile_and_sensitivity_commands(cli):
    model = make_chain_model()
    model.save("chain.tflite")
    np.save("samples.npy", np.arange(8, dtype=np.float32).reshape(2, 4))
    for _ in range(2):  # an earlier output is replaced
        assert cli("graph chain.tflite").strip() == "saved: chain.svg"
    assert model.ops["type"][0] in "".join(ElementTree.parse("chain.svg").getroot().itertext())
    cli("save chain.tflite chain.onnx")
    assert wb.load("chain.onnx").format == "onnx"
    cli("compile chain.tflite -b reference -o chain.wbp")
    assert wb.load_program("chain.wbp").backend == "reference"
    assert cli("sensitivity chain.tflite samples.npy --json")["sensitivity"]["table"]
