import shutil
import subprocess
import sys

import pytest

from tests.support.shared import ROOT

TESTS = """
import pytest

def test_missing_peer():
    pytest.importorskip("absent_peer")

@pytest.mark.skipif(True, reason="there is no chromium on PATH")
def test_missing_browser(): ...

@pytest.mark.parametrize("reason", [
    "../shared/models is absent", "the Hugging Face hub is unreachable", "needs AVX-512"
])
def test_permitted_skip(reason):
    pytest.skip(reason)

@pytest.mark.xfail
def test_expected_failure():
    assert False
"""


@pytest.mark.parametrize(
    ("options", "expected_summary"),
    [
        ([], "6 skipped, 1 xfailed in"),
        (["--strict-skips"], "1 failed, 3 skipped, 1 xfailed, 2 errors"),
    ],
)
def test_only_strict_skips_fails_a_missing_dependency(options, expected_summary, tmp_path):
    shutil.copy(ROOT / "tests" / "conftest.py", tmp_path)
    (tmp_path / "test_functions.py").write_text(TESTS)
    (tmp_path / "test_module.py").write_text("import pytest; pytest.importorskip('absent_peer')")
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", *options]
    process = subprocess.run(
        [*command, "--continue-on-collection-errors"], cwd=tmp_path, capture_output=True, text=True
    )
    assert expected_summary in process.stdout
    assert process.returncode == (1 if options else 0)
