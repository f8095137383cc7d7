"""Backends and formats from a separate package, installed and found through entry points."""

import json
import os
import subprocess
import sys
import zipfile

import pytest

from tests.support.models import make_chain_model

PLUGIN_SOURCE = '''
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from workbench.backends import BACKENDS
from workbench.backends.base import Backend, Executable, Placement, Runner
from workbench.core import ops
from workbench.graph import Graph, Network, Op, Tensor
from workbench.lowering.format import Format


@dataclass(frozen=True)
class BiasedOptions:
    bias: float = 0.0
    log_file: Path | None = None
    secret: str = field(default="", metadata={"portable": False})


class BiasedRunner(Runner):
    def __init__(self, runner, bias):
        super().__init__(runner.graph)
        self.runner, self.bias = runner, np.float32(bias)

    def run(self, inputs):
        return [output + self.bias for output in self.runner.run(inputs)]

    def steps(self, inputs):
        for results in self.runner.steps(inputs):
            yield {
                value: array + self.bias * any(value is output for output in self.graph.outputs)
                for value, array in results.items()
            }


class BiasedBackend(Backend):
    """Adds `bias` to each output of the reference backend."""

    options_type = BiasedOptions

    def compile(self, graph, **options):
        bias, reference = BiasedOptions(**options).bias, BACKENDS["reference"].compile(graph)
        return Executable(
            [Placement("biased")] * len(graph.groups),
            lambda memory: BiasedRunner(reference.bind(memory), bias),
            reference.activation_bytes,
        )


class NegationFormat(Format):
    """The file "NEGS 3" is a model that negates a vector of 3 floats."""

    def matches(self, header):
        return header.startswith(b"NEGS ")

    def read(self, data, locator):
        shape, dtype = (int(data[5:]),), np.dtype("float32")
        x, y = (Tensor(index, name, shape, dtype) for index, name in enumerate("xy"))
        op = Op(0, "Negate", [x], [y])
        return Network("negs", [Graph("main", tensors=[x, y], ops=[op], inputs=[x], outputs=[y])])

    def get_lowering(self, op):
        return lambda ctx: ops.negate(ctx.input(0))


BACKEND, FORMAT = BiasedBackend(), NegationFormat()
'''
ENTRY_POINTS = """
[workbench.backends]
biased = example_plugin:BACKEND
broken = example_missing_module:BACKEND

[workbench.formats]
negs = example_plugin:FORMAT
"""


def write_wheel(directory):
    dist_info = "example_plugin-1.0.dist-info"
    files = {
        "example_plugin.py": PLUGIN_SOURCE,
        f"{dist_info}/METADATA": "Metadata-Version: 2.1\nName: example-plugin\nVersion: 1.0\n",
        f"{dist_info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{dist_info}/entry_points.txt": ENTRY_POINTS,
    }
    record_name = f"{dist_info}/RECORD"
    files[record_name] = "".join(f"{name},,\n" for name in [*files, record_name])
    path = directory / "example_plugin-1.0-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return path


@pytest.fixture(scope="module")
def plugin_environment(tmp_path_factory):
    """Install the plugin, and return environment variables with which Python finds it."""
    directory = tmp_path_factory.mktemp("plugin")
    target = directory / "site-packages"
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--isolated",
        "--no-index",
        "--no-deps",
        "-q",
    ]
    subprocess.run([*install, "--target", target, write_wheel(directory)], check=True)
    search_path = os.pathsep.join(filter(None, [str(target), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": search_path}


@pytest.fixture
def run_python(plugin_environment, tmp_path):
    make_chain_model().save(tmp_path / "chain.tflite")

    def run_process(*arguments, expected_code=0):
        process = subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=plugin_environment,
            capture_output=True,
            text=True,
        )
        assert process.returncode == expected_code, process.stderr
        return process

    return run_process


@pytest.fixture
def run_script(run_python):
    prelude = "import numpy as np, workbench as wb\nmodel = wb.load('chain.tflite')\n"
    return lambda script: run_python("-c", prelude + script)


@pytest.mark.whole
def test_installed_backend_works_in_diff_and_report(run_script, tmp_path):
    run_script("""
assert model.diff(backends=["biased", "cpu"], against="reference").agrees
diff = model.diff(backends=["reference", "biased"], bias=1.0)
assert diff.table["verdict"].tolist().count("differs") == 1, diff
assert diff.first_fault.op.type == "RELU"
assert model.diff(backend="reference", against="biased").agrees

assert model.report("good.html", backend="biased", against="reference").passed
assert not model.report("bad.html", backend="biased", against="reference", bias=1.0).passed
""")
    page = (tmp_path / "good.html").read_text(encoding="utf-8")
    assert "biased agrees with reference" in page
    assert "Measured time: biased" in page


def test_package_keeps_only_portable_options_of_installed_backend(run_script):
    run_script("""
model.compile("biased", bias=0.5, log_file="log.txt", secret="abc").save("biased.wbp")
program = wb.load_program("biased.wbp")
assert (program.backend, program.options) == ("biased", {"bias": 0.5})
assert program.run(np.float32([0, 1, 2, 3])).arrays[0].tolist() == [1.5, 3.5, 5.5, 7.5]

import pytest
with pytest.raises(wb.InputError, match="no option backend"):
    wb.load_program("biased.wbp", backend="reference")
""")


@pytest.mark.whole
def test_widgets_offer_installed_backend_despite_broken_entry_point(run_script):
    run_script("""
from workbench_jupyter.widgets.benchmark import BenchmarkPanel

explorer = model.explore(backend="reference", bias=1.0)
assert explorer.study.diff.agrees
explorer.backend.value = "biased"
assert set(explorer.table["backend"]) == {"biased"} and not explorer.study.diff.agrees
explorer.backend.value = "broken"
assert "Cannot import the backend" in explorer.live.status

panel = BenchmarkPanel(model, None, ["reference", "biased"], 2, 1, bias=1.0)
assert list(panel.table["backend"]) == ["reference", "biased"]
""")


def test_installed_format_runs_on_installed_backend_from_command_line(run_python, tmp_path):
    (tmp_path / "model.negs").write_text("NEGS 3")
    command = ["-m", "workbench", "run", "model.negs", "--backend", "biased", "--fill", "ones"]
    reply = json.loads(run_python(*command, "--top", "3", "--json").stdout)
    assert [row["score"] for row in reply["top"]["table"]] == [-1, -1, -1]


def test_format_without_writer_cannot_be_packaged(run_script):
    run_script("""
import pytest

with pytest.raises(wb.UnsupportedError, match="negs format cannot write"):
    wb.load(b"NEGS 3").compile("reference").save("negs.wbp")
""")


@pytest.mark.whole
def test_simulator_without_a_valid_schedule_names_the_cause(run_script, tmp_path):
    run_script("""
import dataclasses, pytest
from workbench.backends import BACKENDS

class Simulator(type(BACKENDS["biased"])):
    is_simulator, schedule = True, None

    def compile(self, graph, **options):
        return dataclasses.replace(super().compile(graph, **options), schedule=self.schedule)

BACKENDS.register("simulator", Simulator())
assert not model.report("r.html", backend="simulator", against="reference", budget="1MB").passed
Simulator.schedule = {"sram": 1}
with pytest.raises(wb.UnsupportedError, match="schedule of backend simulator is a dict"):
    model.compile("simulator", bias=1.0).profile()
""")
    assert "On simulator: not known" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_broken_entry_point_is_one_error_line(run_python):
    command = ["-m", "workbench", "run", "chain.tflite", "--backend"]
    (message,) = run_python(*command, "broken", expected_code=2).stderr.splitlines()
    assert "Cannot import the backend 'broken' from example_missing_module:BACKEND" in message
    assert "uninstall example-plugin" in message
    assert "output_0" in run_python(*command, "reference").stdout
