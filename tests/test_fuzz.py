import subprocess
import sys

import pytest

from tests.support.shared import ROOT

SLICES = [(0, 60), *(pytest.param(first, 600, marks=pytest.mark.whole) for first in (1000, 2000))]


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
@pytest.mark.parametrize(("first", "count"), SLICES)
def test_mutated_files_give_no_crash_hang_or_foreign_exception(first, count):
    command = [sys.executable, "-m", "tests.support.fuzzing", str(first), str(count)]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    lines = ended.stdout.splitlines()
    shown = [line for line in lines if line.startswith("FOREIGN")] + lines[-1:]
    assert ended.returncode == 0, "\n".join([*shown, ended.stderr[-2000:]])
