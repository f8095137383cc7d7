"""A diff does not agree with a capture that holds results that were not compared."""

import numpy as np
import pytest

import workbench as wb
from tests.support.device_logs import (
    FAULTY_OP,
    capture_tensors,
    diff_with_device,
    make_traced_input,
    print_rows,
    write_log,
)
from tests.support.tflm_cases import make_tflm_case
from workbench.errors import InputError


def print_lines(**arrays):
    return print_rows(arrays, row_length=1000)


def print_inference(is_faulty=False):
    return print_lines(**capture_tensors(is_faulty=is_faulty))


def get_output(is_faulty=False):
    return capture_tensors(is_faulty=is_faulty)["op_6"]


@pytest.mark.parametrize("has_reset", [False, True])
def test_complete_records_of_a_cut_inference_are_compared(tmp_path, has_reset):
    correct, faulty = print_inference(), print_inference(True)
    lines = [*correct, *correct[:2], *faulty[:5], faulty[5][:30], "HardFault", *correct * has_reset]
    diff = diff_with_device(write_log(tmp_path, lines))
    assert diff.first_fault.op.index == FAULTY_OP
    assert "fault at line 17 of uart.log: 'HardFault'" in diff.summary()


@pytest.mark.parametrize("line_count", [1, 4])
def test_cut_inference_does_not_agree(tmp_path, line_count):
    diff = diff_with_device(write_log(tmp_path, print_inference() + print_inference()[:line_count]))
    assert diff.count("agrees") == 7 and not diff.agrees
    assert "line 9 of uart.log: the inference is cut off" in diff.problems[0]


def test_fault_message_counts_only_after_the_first_record(tmp_path):
    lines, message = print_inference(), "Guru Meditation Error: Core 0 panic'ed"
    assert diff_with_device(write_log(tmp_path, [message, *lines])).agrees
    assert not diff_with_device(write_log(tmp_path, [*lines, message])).agrees


def test_different_outputs_without_inputs_do_not_agree(tmp_path):
    correct, wrong = (print_lines(output=get_output(is_faulty)) for is_faulty in (False, True))
    assert diff_with_device(write_log(tmp_path, correct * 2), make_traced_input()).agrees
    diff = diff_with_device(write_log(tmp_path, correct + wrong), make_traced_input())
    assert not diff.agrees and "Print each inference's input" in diff.problems[0]


def test_later_inferences_of_a_model_with_state_do_not_agree(tmp_path):
    model = wb.Model(make_tflm_case("READ_VARIABLE", "float32"))
    x = np.ones(model.inputs[0].shape, np.float32)
    (y,) = model.run(x, "reference").outputs.values()
    lines = print_lines(input=x, output=y)
    assert diff_with_device(write_log(tmp_path, lines), model=model).agrees
    diff = diff_with_device(write_log(tmp_path, lines * 2), model=model)
    assert not diff.agrees and "has state" in diff.problems[0]


@pytest.mark.parametrize("label", ["expected output", "Golden model output", "output (reference)"])
def test_golden_vector_is_not_the_devices_result(tmp_path, label):
    lines = print_lines(input=make_traced_input(), **{label: get_output()}, actual=get_output(True))
    with pytest.raises(InputError, match=r"line 2: these are the expected .* 'actual' names no"):
        diff_with_device(write_log(tmp_path, lines))
    lines[-1:] = print_lines(output=get_output())
    assert diff_with_device(write_log(tmp_path, lines)).agrees


@pytest.mark.parametrize(
    "lines",
    [
        ["actual: 1 2 3 4 5"],
        ["layer 2: 1 2 3 4 5 6 7 8 9"],
        ["conv 1 2 3 4 5 6 7 8 9"],
        ["conv:", "1 2 3 4", "5 6 7 8", "9"],
        [f"actual[{index}] = 7" for index in range(5)],
        ["op 6: " + "1.5*2^-3 " * 5],
        ["pool: " + "a0" * 24],
        ["op 2: 1 2 3 4 5 6 7 8 9 took: 5 ms"],
    ],
)
def test_array_that_names_no_tensor_does_not_agree(tmp_path, lines):
    diff = diff_with_device(write_log(tmp_path, print_inference() + lines))
    assert not diff.agrees and "line 9 of uart.log" in diff.problems[0]
    assert "'op N:'" in diff.problems[0]


def test_other_output_is_not_an_array(tmp_path):
    lines = ["[00:00:01.000,000] <inf> up", "accel: 1 2 3", *(f"{i},CONV_2D,9" for i in range(9))]
    assert diff_with_device(write_log(tmp_path, print_inference() + lines)).agrees


@pytest.mark.parametrize("first_number", [0, 1])
def test_layers_are_ops_if_every_op_has_one(tmp_path, first_number):
    arrays = capture_tensors(is_faulty=True)
    layers = {f"Layer {first_number + index}": arrays[f"op_{index}"] for index in range(7)}
    diff = diff_with_device(write_log(tmp_path, print_lines(input=arrays["input_0"], **layers)))
    assert (diff.first_fault.op.index, diff.count("agrees")) == (FAULTY_OP, 6)


def test_file_that_is_not_read_does_not_agree(tmp_path):
    make_traced_input().tofile(tmp_path / "input.bin")
    get_output().tofile(tmp_path / "output.bin")
    (tmp_path / "notes.md").write_text("")
    diff = diff_with_device(tmp_path)
    assert diff.agrees and "notes.md" in diff.summary()
    np.savetxt(tmp_path / "op_2.dat", capture_tensors(is_faulty=True)["op_2"].ravel(), "%d")
    diff = diff_with_device(tmp_path)
    assert not diff.agrees and "op_2.dat" in diff.problems[0]
    (tmp_path / "op_2.dat").rename(tmp_path / "op_2.txt")
    assert diff_with_device(tmp_path).first_fault.op.index == FAULTY_OP
