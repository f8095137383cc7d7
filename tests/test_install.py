"""The package as a user installs it: with pip, in a clean environment, outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.shared import ROOT


def run_command(*command, **options):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-2000:]


def build_wheel(output_directory):
    """Build the source distribution, then the wheel from it, and return the wheel's path."""
    run_command(sys.executable, "-m", "build", "--outdir", output_directory, ROOT)
    return next(output_directory.glob("*.whl"))


def check_installation(venv_directory, working_directory):
    """Run the installed tour notebook and write a report, in the new `working_directory`."""
    scripts_directory = venv_directory / "bin"
    working_directory.mkdir()
    (tour,) = venv_directory.glob("lib/*/site-packages/workbench/notebooks/tour.ipynb")
    shutil.copy(tour, working_directory)
    environment = {
        **os.environ,
        "PATH": f"{scripts_directory}{os.pathsep}{os.defpath}",
        "HF_HUB_OFFLINE": "1",
        "PYTHONDONTWRITEBYTECODE": "",  # pip runs with --no-compile, so cache on first import
    }
    options = {"cwd": working_directory, "env": environment}
    run_command(scripts_directory / "jupyter", "execute", "tour.ipynb", **options)
    run_command(scripts_directory / "workbench", "report", "mobilenet_float.tflite", **options)
    assert "SOFTMAX" in (working_directory / "mobilenet_float.html").read_text()


@pytest.mark.whole
def test_wheel_and_git_url_install_and_run(tmp_path):
    """The two share one environment, so that the dependencies are installed once."""
    venv_directory = tmp_path / "venv"
    pip = venv_directory / "bin" / "pip"
    run_command(sys.executable, "-m", "venv", venv_directory)
    run_command(pip, "install", "--no-compile", build_wheel(tmp_path))
    check_installation(venv_directory, tmp_path / "from_wheel")

    if not (ROOT / ".git").exists():
        pytest.skip("the wheel works, but the git URL needs a git checkout")
    run_command(pip, "uninstall", "--yes", "edge-workbench")
    run_command(pip, "install", "--no-compile", f"git+{ROOT.as_uri()}")
    check_installation(venv_directory, tmp_path / "from_git_url")
