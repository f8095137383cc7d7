"""Using Workbench makes onnxruntime record no telemetry.

Each process runs in a network namespace with no interface, so that it cannot upload anything.
"""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.shared import ROOT

NO_NETWORK = ["unshare", "--user", "--map-root-user", "--net"]
GRAPH = b"private_graph (float[2] x) => (float[2] y) { y = Neg (x) }"
# onnxruntime samples about 1% of sessions.
RUN_SESSIONS = f"""
import workbench
from workbench.backends.onnxruntime.session import OnnxRuntimeSession
from workbench.formats.onnx.writer import to_proto
model = workbench.load({GRAPH!r})
model.run(backend="onnxruntime")
proto = to_proto(model.network)
for _ in range(1500):
    OnnxRuntimeSession(proto, threads=1).run([[1, 2]])
"""


@pytest.fixture
def record_telemetry(tmp_path):
    """Return a function that runs Python code and returns the telemetry that it stored."""
    if not shutil.which("unshare") or subprocess.run([*NO_NETWORK, "true"]).returncode:
        pytest.skip("unshare cannot create a network namespace here")

    def run_code(code):
        # No inherited variables: onnxruntime also disables telemetry where CI's are set.
        environment = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
        command = [*NO_NETWORK, sys.executable, "-c", code]
        subprocess.run(command, env=environment, cwd=ROOT, check=True)
        paths = tmp_path.glob("**/.onnxruntime/*")
        return b"".join(path.read_bytes() for path in paths)

    return run_code


@pytest.mark.parametrize(
    "code",
    [
        RUN_SESSIONS,
        "import workbench, subprocess, sys\n"
        "subprocess.run([sys.executable, '-c', 'import onnxruntime'], check=True)",
        "import benchmarks.onnx_models",
        "import tests.formats.onnx.test_export",
    ],
    ids=["workbench", "child_process", "benchmarks", "tests"],
)
def test_telemetry_is_not_stored(record_telemetry, code):
    assert not record_telemetry(code)


def test_telemetry_omits_models_if_user_imported_onnxruntime_first(record_telemetry):
    records = record_telemetry(f"import onnxruntime\n{RUN_SESSIONS}")
    if not records:
        pytest.skip("this build of onnxruntime stores no telemetry")
    assert b"ProcessInfo" in records  # from the user's own import
    assert b"private_graph" not in records
    assert b"SessionCreation" not in records
