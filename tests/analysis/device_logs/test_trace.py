"""Diffs against the tracer's output, as real firmware printed it."""

import re
import zlib

import numpy as np
import pytest

from tests.support.device_logs import (
    FAULTY_OP,
    LOG_DIRECTORY,
    SAVED_FORMS,
    diff_with_device,
    make_traced_input,
    make_traced_model,
    plant_fault,
    read_log_lines,
    write_log,
)
from tests.support.models import make_chain_model
from workbench.analysis.device_logs.log_file import LogFile
from workbench.analysis.device_logs.trace import parse_trace
from workbench.errors import InputError

TENSOR_LINES = read_log_lines("m4_tensors.log")
FAULT_LINES = read_log_lines("m55_fault_tensors.log")


def parse_lines(lines):
    return parse_trace(LogFile("uart.log", lines), make_traced_model().network)


@pytest.mark.parametrize(
    "name, rounding",
    [("m4_tensors", "double"), ("m4_checksums", "double"), ("m4_single_checksums", "single")],
)
def test_correct_firmware_agrees_and_its_rounding_is_named(name, rounding):
    diff = diff_with_device(LOG_DIRECTORY / f"{name}.log")
    assert diff.agrees and diff.count("agrees") == 7
    assert diff.rounding == rounding and f"{name}.log is {rounding}" in diff.summary()


def test_explicit_rounding_is_respected():
    diff = diff_with_device(LOG_DIRECTORY / "m4_single_checksums.log", rounding="double")
    assert diff.first_fault and diff.rounding == "single"
    assert 'asked for rounding="double"' in diff.summary()


def test_mixed_rounding_is_recognised_from_checksums(tmp_path):
    model = make_traced_model()
    first, *others = (op.outputs[0] for op in model.network.main.ops)
    single = model.run(make_traced_input(), "reference", capture=True, rounding="single")
    with model.compile("reference") as program:
        mixed = program.interpreter.replay({first: single.tensors[first.name]})
    # Op 0 rounds once. Later ops get the checksums of double rounding, with valid line CRCs.
    text = "\n".join(line[:-10] for line in read_log_lines("m4_single_checksums.log"))
    for tensor in others[:-1]:
        crc = f"{zlib.crc32(mixed[tensor].tobytes()):08x}"
        text = re.sub(rf"(tensor {tensor.index} bytes=\d+ crc=)\w+", rf"\g<1>{crc}", text)
    lines = [f"{line} *{zlib.crc32(line.encode()):08x}" for line in text.split("\n")]
    diff = diff_with_device(write_log(tmp_path, lines))
    assert diff.rounding is None and not diff.agrees and "two roundings" in diff.summary()


def test_tensors_blame_only_the_faulty_op():
    diff = make_traced_model().diff(against=str(LOG_DIRECTORY / "m55_fault_tensors.log"))
    assert diff.first_fault.op.index == FAULTY_OP
    assert (diff.count("differs"), diff.count("agrees")) == (1, 6)


def test_checksums_name_the_faulty_op_and_leave_later_ops_unchecked():
    diff = diff_with_device(LOG_DIRECTORY / "m55_fault_checksums.log")
    assert diff.table["verdict"].tolist() == ["agrees"] * 2 + ["differs"] + ["unchecked"] * 4
    assert "op 2 CONV_2D" in str(diff.first_fault) and "checksum differs" in diff._repr_html_()


def test_checksum_is_inconclusive_with_a_tolerance():
    diff = diff_with_device(LOG_DIRECTORY / "m55_fault_checksums.log", tolerance=1)
    assert not diff.agrees and not diff.first_fault and "trace tensors" in diff.summary()


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_saved_form_gives_the_same_result(tmp_path, form):
    expected = diff_with_device(LOG_DIRECTORY / "m55_fault_tensors.log")
    actual = diff_with_device(write_log(tmp_path, **SAVED_FORMS[form](FAULT_LINES)))
    assert actual.table.equals(expected.table) and actual.rounding == "double"


def test_fault_in_a_later_inference_is_found(tmp_path):
    lines = read_log_lines("m4_checksums.log")
    diff = diff_with_device(write_log(tmp_path, lines + FAULT_LINES))
    assert diff.first_fault.op.index == FAULTY_OP
    assert f"the one at line {len(lines) + 1}." in diff.summary()


def test_inferences_cut_by_the_capture_or_a_reset_keep_the_diff_from_agreeing(tmp_path):
    head, tail = TENSOR_LINES[30:], [*TENSOR_LINES[:30], TENSOR_LINES[30][:20]]
    diff = diff_with_device(write_log(tmp_path, head + tail + TENSOR_LINES + tail))
    assert diff.count("agrees") == 7 and not diff.agrees
    assert diff.problems[0].startswith("Not compared in full at line 1 of uart.log (and 2 more)")


@pytest.mark.parametrize("name", ["m55_fault_tensors.log", "m55_fault_checksums.log"])
def test_fault_in_a_cut_inference_is_found(tmp_path, name):
    lines = read_log_lines(name)
    end = next(index for index, line in enumerate(lines) if f" op {FAULTY_OP + 1} " in line)
    for count in (end, end + 2, end + 3):
        diff = diff_with_device(write_log(tmp_path, [*TENSOR_LINES, *lines[:count], "HardFault"]))
        assert diff.first_fault.op.index == FAULTY_OP and "'HardFault'" in diff.summary()


def test_given_input_that_the_device_did_not_run_is_reported():
    log = LOG_DIRECTORY / "m4_checksums.log"
    assert "not the given one" not in diff_with_device(log, make_traced_input(1)).summary()
    diff = diff_with_device(log, make_traced_input(2))
    assert diff.agrees and "not the given one" in diff.summary()


def test_cut_at_any_line_names_it():
    for count in range(1, len(TENSOR_LINES)):
        with pytest.raises(InputError, match=f"line {count}: the trace is cut off"):
            parse_lines(TENSOR_LINES[:count])
        with pytest.raises(InputError, match="line 1: the inference's first line"):
            parse_lines(TENSOR_LINES[count:])


def test_damage_to_any_line_names_it_or_its_neighbour():
    rng = np.random.default_rng(0)
    for index, line in enumerate(TENSOR_LINES):
        column = rng.integers(len(line))
        replaced = line[:column] + ("1" if line[column] == "0" else "0") + line[column + 1 :]
        for damaged in ([replaced], [line[:column] + line[column + 1 :]], []):
            with pytest.raises(InputError, match=f"line ({index}|{index + 1}|{index + 2}):"):
                parse_lines(TENSOR_LINES[:index] + damaged + TENSOR_LINES[index + 1 :])


def test_log_of_another_model_is_recognised():
    log = LOG_DIRECTORY / "m4_tensors.log"
    with pytest.raises(InputError, match="line 1: the trace is of another model than chain"):
        diff_with_device(log, model=make_chain_model())
    diff = diff_with_device(log, model=plant_fault(make_traced_model(), 5, operand_index=2))
    assert diff.first_fault.op.index == 5 and "other weights or scales" in diff.summary()
