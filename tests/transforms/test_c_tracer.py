"""The exported tracer, compiled on the host against a mock of tflite-micro."""

import re
import subprocess
from pathlib import Path

import pytest

import workbench as wb
from tests.support.c_compiler import run_compiler
from tests.support.device_logs import diff_with_device, make_traced_input, make_traced_model
from workbench.errors import InputError

DIRECTORY = Path(__file__).parent
TICKS, CHECKSUMS, TENSORS = 1, 2, 3


def build_firmware(directory, model, x):
    """Return a function that runs a mock device which computes what `model` does on `x`."""
    header = model.export_c(directory / "net.c", trace=True)[2].read_text()
    for name in re.findall(r'#include "(.*)"', header):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text('#include "mock_tflm.h"\n')
    arrays, graph = model.run(x, "reference", capture=True).tensors, model.network.main
    rows = [
        f'{{{t.index}, {t.nbytes}, "\\x{arrays[t.name].tobytes().hex(" ").replace(" ", r"\x")}"}}'
        for t in (*graph.inputs, *(op.outputs[0] for op in graph.ops))
    ]
    (directory / "recorded.h").write_text(
        "struct Recorded { int index; size_t size; const char* bytes; };\n"
        f"const Recorded kRecorded[] = {{{', '.join(rows)}}};\n"
    )
    flags = ["-std=c++11", "-I.", f"-I{DIRECTORY}", "-Wshadow", "-Wconversion"]
    run_compiler(directory, "c++", *flags, DIRECTORY / "mock_firmware.cc", "-o", "firmware")

    def run_firmware(detail, failing_op=-1):
        log = directory / "uart.log"
        command = [directory / "firmware", str(detail), str(failing_op)]
        log.write_bytes(subprocess.check_output(command))
        return log

    return run_firmware


@pytest.fixture(scope="module")
def run_firmware(tmp_path_factory):
    return build_firmware(
        tmp_path_factory.mktemp("firmware"), make_traced_model(), make_traced_input()
    )


@pytest.mark.parametrize("detail", [CHECKSUMS, TENSORS])
def test_tensors_are_read_before_their_memory_is_reused(run_firmware, detail):
    log = run_firmware(detail)
    diff = diff_with_device(log)
    assert diff.agrees and diff.count("agrees") == 7
    assert max(map(len, log.read_text().splitlines())) <= 80


@pytest.mark.parametrize("detail", [TICKS, TENSORS])
def test_ticks_exclude_printing_and_include_subgraphs(run_firmware, detail):
    profile = make_traced_model().load_profile(run_firmware(detail))
    assert profile.ticks == [100, 207, 300, 400, 500, 600, 700]
    assert profile.seconds == pytest.approx(2.807)


def test_ticks_alone_cannot_be_diffed(run_firmware):
    with pytest.raises(InputError, match="line 1: the trace has only ticks"):
        diff_with_device(run_firmware(TICKS))


def test_failing_op_is_named(run_firmware):
    with pytest.raises(InputError, match=r"op 3 ADD .* returned status 1 on the device"):
        diff_with_device(run_firmware(CHECKSUMS, failing_op=3))


def test_later_run_of_a_model_with_state_is_refused(tmp_path):
    b = wb.Builder("recurrent")
    x, state = b.input((1, 2)), b.variable((1, 2), "float32")
    model = b.build(b.svdf(x, [[0.5, 1.0], [1.0, 2.0]], [[1.0], [2.0]], None, state, rank=1))
    with pytest.raises(InputError, match="has state, and this is run 1"):
        diff_with_device(build_firmware(tmp_path, model, None)(TENSORS), model=model)


def test_trace_must_be_a_bool(tmp_path):
    with pytest.raises(InputError, match="trace must be True or False, got 'checksums'"):
        make_traced_model().export_c(tmp_path, trace="checksums")
