"""The files that release 0.1.0 saved still open, and the examples of its manual still run."""

import subprocess
from pathlib import PurePosixPath

import numpy as np
import pytest

import workbench as wb
from tests.support.examples import PAGES, extract_examples, run_examples
from tests.support.shared import ROOT, SHARED, get_shared_path

RELEASE_COMMIT = "ba2666f"
RELEASE_DIRECTORY = "released/0.1.0"
INPUT_NAME = "serving_default_picture:0"


def run_package(path, input_array):
    with wb.load_program(path) as program:
        return program.run(input_array).outputs["output_0"]


def run_model(path, input_array):
    return wb.load(path).run(input_array).outputs["output_0"]


def replay_capture(path, input_array):
    """Use the capture as a diff's reference, then as a run's input."""
    model = wb.load("mobilenet.tflite")
    assert model.diff(input_array, against=path).agrees
    return model.run(path).outputs["output_0"]


RUNNERS = {".wbp": run_package, ".tflite": run_model, ".npz": replay_capture}


def list_released_files():
    """Return the file names. Without the directory, return one name, whose test skips."""
    paths = sorted((SHARED / RELEASE_DIRECTORY).glob("*"))
    return [path.name for path in paths] or ["capture.npz"]


@pytest.mark.parametrize("file_name", list_released_files())
def test_released_file_gives_the_captured_output(file_name):
    with np.load(get_shared_path(f"{RELEASE_DIRECTORY}/capture.npz")) as capture:
        input_array, expected = capture[INPUT_NAME], capture["output_0"]
    path = get_shared_path(f"{RELEASE_DIRECTORY}/{file_name}")
    np.testing.assert_array_equal(RUNNERS[path.suffix](path, input_array), expected, strict=True)


def run_git(*arguments):
    command = ["git", *arguments]
    return subprocess.check_output(command, cwd=ROOT, encoding="utf-8", stderr=subprocess.PIPE)


def list_changed_examples():
    """Return the release's examples, except those that test_docs.py runs in identical form."""

    def create_skip(reason):
        return [pytest.param(None, marks=pytest.mark.skip(reason))]

    try:
        paths = run_git("ls-tree", "--name-only", RELEASE_COMMIT, "README.md", "docs/").splitlines()
    except FileNotFoundError, subprocess.CalledProcessError:
        return create_skip(f"git cannot read commit {RELEASE_COMMIT} here")
    released = [
        examples
        for path in map(PurePosixPath, paths)
        if path.suffix == ".md"
        for examples in extract_examples(path.name, run_git("show", f"{RELEASE_COMMIT}:{path}"))
    ]
    assert released
    current = {
        examples.blocks
        for page in PAGES
        for examples in extract_examples(page.name, page.read_text())
    }
    changed = [examples for examples in released if examples.blocks not in current]
    return changed or create_skip(f"test_docs.py runs every example of commit {RELEASE_COMMIT}")


@pytest.mark.whole
@pytest.mark.parametrize("examples", list_changed_examples(), ids=str)
def test_released_examples_run(examples, tmp_path):
    run_examples(examples, tmp_path)
