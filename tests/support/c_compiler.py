"""Compiles exported C and C++ on the host, with warnings as errors."""

import shutil
import subprocess

import pytest

STRICT_FLAGS = ["-Wall", "-Wextra", "-Werror", "-pedantic"]


def run_compiler(directory, *command, expected_error=None):
    """Assert that `command` succeeds or, given `expected_error`, that it fails with that text."""
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    process = subprocess.run(
        [*command, *STRICT_FLAGS], cwd=directory, capture_output=True, text=True
    )
    assert bool(process.returncode) == bool(expected_error), process.stderr
    assert (expected_error or "") in process.stderr
