"""Diffs against dumps that firmware prints or saves in its own way."""

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.support.device_logs import (
    FAULTY_OP,
    SAVED_FORMS,
    capture_tensors,
    diff_with_device,
    make_traced_input,
    make_traced_model,
    print_rows,
    write_log,
)
from tests.support.html_pages import Page, get_svg_texts
from tests.support.models import make_chain_model
from workbench.analysis.device_logs.baselines import load_log, load_tensor_files
from workbench.analysis.device_logs.tensor_names import TensorNames
from workbench.analysis.device_logs.values import parse_values, split_tokens
from workbench.errors import InputError
from workbench.graph import Tensor


def assert_holds(capture, arrays):
    (baseline,) = capture.baselines.values()
    actual = sorted(baseline.tensors.items(), key=lambda item: item[0].index)
    assert [a.ravel().tolist() for _, a in actual] == [a.ravel().tolist() for a in arrays.values()]


def load_lines(directory, lines, **keywords):
    return load_log(make_traced_model().network, write_log(directory, lines, **keywords))


PRINT_STYLES = {
    "one_line": lambda arrays: print_rows(arrays, row_length=1000, separator=", "),
    "padded": lambda arrays: print_rows(arrays, "{:4}".format),
    "hex": lambda arrays: print_rows(arrays, lambda v: f"{v & 255:02x}"),
    "unpadded_hex": lambda arrays: print_rows(arrays, lambda v: f"{v & 255:X}"),
    "prefixed_hex": lambda arrays: print_rows(arrays, lambda v: f"0x{v & 255:02X},"),
    "promoted_hex": lambda arrays: print_rows(arrays, lambda v: f"{v & 0xFFFFFFFF:02x}"),
    "packed_hex": lambda arrays: print_rows(arrays, lambda v: f"{v & 255:02x}", 32, ""),
    "label_on_each_row": lambda arrays: [
        f"I ({300 + i}) {key}: {a.tobytes()[i : i + 16].hex(' ')}"
        for key, a in arrays.items()
        for i in range(0, a.size, 16)
    ],
    "initializer": lambda arrays: [
        line
        for key, a in arrays.items()
        for line in (f"{key}[{a.size}] = {{", str(a.ravel().tolist())[1:-1], "};")
    ],
    "per_element": lambda arrays: [
        f"{key}[{i}] = {v}" for key, a in arrays.items() for i, v in enumerate(a.ravel())
    ],
}


@pytest.mark.parametrize("style", PRINT_STYLES)
def test_print_style_gives_the_same_values(tmp_path, style):
    assert_holds(load_lines(tmp_path, PRINT_STYLES[style](capture_tensors())), capture_tensors())


@pytest.mark.parametrize("style", ["padded", "hex", "packed_hex"])
@pytest.mark.parametrize("form", SAVED_FORMS)
def test_saved_form_gives_the_same_values(tmp_path, form, style):
    keywords = SAVED_FORMS[form](PRINT_STYLES[style](capture_tensors()))
    assert_holds(load_lines(tmp_path, **keywords), capture_tensors())


@pytest.mark.parametrize(
    "label, op_index",
    [
        ("Op #2", 2),
        ("op[002]", 2),
        ("12:00:01 node 3 ADD", 3),
        ("op 4 (MAX_POOL_2D) [1x2x2x6]", 4),
        ("op 1 output", 1),
        ("<inf> app: tensor 9", 2),
        ("Model output", 6),
        ("Output data", 6),
        ("Output tensor 0", 6),
        ("op 2 output tensor", 2),
        ("op 2 input tensor", None),
        ("conv_2d_3", 0),
        ('{"op_5"', 5),
        ("op 3 SOFTMAX", None),
        ("layer 2 output", None),
        ("12:10", None),
    ],
)
def test_label_names_its_op(label, op_index):
    network = make_traced_model().network
    found = TensorNames(network).find_label(label)
    assert (found and network.main.get_producers()[found[0]].index) == op_index


@pytest.mark.parametrize(
    "dtype, text, expected",
    [
        ("int16", "0102 fffe", [258, -2]),
        ("int16", "02 01 fe ff", [258, -2]),
        ("int16", "0x102 0xfffffffe", [258, -2]),
        ("int32", "-2147483648 7", [-(2**31), 7]),
        ("float32", "3f800000 c0000000", [1, -2]),
        ("float32", "10 20", [10, 20]),
        ("float32", "1e3 -2.5E-1", [1000, -0.25]),
        ("uint8", "0 0xff", [0, 255]),
    ],
)
def test_values_of_other_types(dtype, text, expected):
    tensor = Tensor(0, "t", (2,), np.dtype(dtype))
    assert parse_values(tensor, split_tokens(text), ()).array.tolist() == expected


def test_fault_is_named_in_the_inference_that_has_it(tmp_path):
    correct, faulty = print_rows(capture_tensors()), print_rows(capture_tensors(1, True))
    start = next(index for index, line in enumerate(correct) if line.startswith("op_3"))
    lines = correct[start:] + correct + faulty + correct[:9]
    diff = diff_with_device(write_log(tmp_path, lines))
    assert diff.first_fault.op.index == FAULTY_OP and diff.count("differs") == 1
    assert "in full at line 1 of uart.log (and 1 more)" in diff.summary()
    assert "has no checksums" in diff.summary()


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda lines: lines[:10], "line 5: got 96 values for .* which has 384"),
        (lambda lines: lines[:6] + lines[7:], "line 5: got 368 values"),
        (lambda lines: lines[:7] + lines[6:], "line 5: got 400 values"),
        (lambda lines: [*lines[:6], lines[6] + "\ufffd", *lines[7:]], "line 7: .* damaged here"),
        (lambda lines: [*lines[:-1], "op_6: -88 -97 -128 5x -128"], "'5x' is not a decimal"),
        (lambda lines: [*lines[:-1], "op_6: -88 -97 -1128 57 -128"], "line 104: .* -1128"),
        (lambda lines: lines + lines[:-2] + lines[-1:] + lines, "line 105: .* lacks"),
        (lambda lines: [*lines, "expected output: 1 2 3 4 5"], "line 104 has other values"),
        (lambda _: ["output: 80 80 95 80 80"], "line 1: .* decimal or hexadecimal"),
        (lambda _: ["conv1: 1 2 3 4 5 6 7 8"], "Line 1: 'conv1' names no tensor"),
        (lambda _: [], "holds no tensor of net"),
    ],
)
def test_damaged_log_names_the_line(tmp_path, edit, message):
    with pytest.raises(InputError, match=message):
        load_lines(tmp_path, edit(print_rows(capture_tensors())))


def test_cut_last_value_is_not_blamed_on_an_op(tmp_path):
    text = "\n".join(["Enter input:", *print_rows(capture_tensors())])
    assert diff_with_device(write_log(tmp_path, [text], line_ending="")).agrees
    with pytest.raises(InputError, match="line 105: the last value differs and has no line ending"):
        diff_with_device(write_log(tmp_path, [text[:-1]], line_ending=""))


def test_missing_input_is_not_blamed_on_an_op(tmp_path):
    log = write_log(tmp_path, print_rows({"output": capture_tensors()["op_6"]}))
    with pytest.raises(InputError, match="does not hold the model's input"):
        diff_with_device(log)
    assert diff_with_device(log, make_traced_input()).agrees


def test_printed_decimals_are_not_blamed_on_an_op(tmp_path):
    model, x = make_chain_model(), np.float32([0.1234, 0.2345, 0.3456, 0.4567])
    for error, agrees in ((0, True), (0.02, False)):
        log = write_log(tmp_path, print_rows({"y": 2 * x + 1 + error}, "{:.2f}".format))
        diff = diff_with_device(log, x, model)
        assert diff.agrees == agrees and "errors up to 5e-03" in diff.summary()


FILE_WRITERS = {
    "bin": lambda path, array: array.tofile(f"{path}.bin"),
    "npy": np.save,
    "csv": lambda path, a: np.savetxt(f"{path}.csv", a.reshape(-1, a.shape[-1]), delimiter=","),
    "txt": lambda path, array: np.savetxt(f"{path}.txt", array.ravel(), "%d"),
    "pandas_column": lambda path, a: pd.DataFrame(a.ravel()).to_csv(f"{path}.csv", index=False),
    "pandas_row": lambda path, a: pd.DataFrame([a.ravel()]).to_csv(f"{path}.csv", index=False),
    "pandas_index": lambda path, a: pd.DataFrame(a.reshape(-1, a.shape[-1])).to_csv(f"{path}.csv"),
    "excel": lambda path, array: write_log(
        path.parent, ["value", *map(str, array.ravel())], "\r\n", f"{path.name}.CSV", "utf-8-sig"
    ),
}


@pytest.mark.parametrize("writer", FILE_WRITERS)
def test_directory_gives_the_same_values(tmp_path, writer):
    (tmp_path / "._op_0.bin").write_bytes(b"resource fork")
    (tmp_path / "notes.md").write_text("not a tensor")
    for key, array in capture_tensors().items():
        FILE_WRITERS[writer](tmp_path / key, array)
    assert_holds(load_tensor_files(make_traced_model().network, tmp_path), capture_tensors())


def test_directory_names_the_fault_and_bad_files(tmp_path):
    with pytest.raises(InputError, match=r"has no \.bin, \.csv, \.txt or \.npy file"):
        diff_with_device(tmp_path)
    for key, array in capture_tensors(0, True, "single").items():
        array.tofile(tmp_path / f"{key}.bin")
    (tmp_path / "conv9.bin").write_bytes(b"")
    diff = diff_with_device(tmp_path)
    assert (diff.first_fault.op.index, diff.count("differs")) == (FAULTY_OP, 1)
    assert diff.rounding == "single" and diff.unmatched == [f"{tmp_path.name}: conv9.bin"]
    (tmp_path / "op_3.bin").write_bytes(bytes(100))
    with pytest.raises(InputError, match=r"op_3\.bin: got 100 bytes .* 384"):
        diff_with_device(tmp_path)
    (tmp_path / "op_3.bin").rename(tmp_path / "1.bin")
    with pytest.raises(InputError, match="a number is a tensor's index; an op's is op_1"):
        diff_with_device(tmp_path)


def test_op_keys_and_tensor_indices_are_distinct():
    arrays = capture_tensors()
    diff = diff_with_device({0: arrays["input_0"], 3: arrays["op_0"], "op_3:0": arrays["op_3"]})
    assert diff.table.query("verdict == 'agrees'")["op"].tolist() == [0, 3]


def test_integer_keys_are_ops_only_if_they_cannot_be_tensors():
    arrays = capture_tensors(is_faulty=True)
    by_op = {index: arrays[f"op_{index}"] for index in range(7)}
    diff = diff_with_device(by_op | {"input_0": arrays["input_0"]})
    assert (diff.first_fault.op.index, diff.count("agrees")) == (FAULTY_OP, 6)
    assert "are op indices" in diff.summary()
    # Tensor 3 is the result of op 0, and op 3 has a result of the same size.
    diff = diff_with_device({3: arrays["op_0"]}, arrays["input_0"])
    assert diff.table.query("verdict == 'agrees'")["op"].tolist() == [0]
    diff = diff_with_device(by_op | {6: np.zeros(7, np.int8)}, arrays["input_0"])
    assert not diff.agrees and "'op_N'" in diff.summary()
    with pytest.raises(InputError, match="op_N"):
        diff_with_device({1: np.zeros(7, np.int8)})


@pytest.mark.parametrize("writer", ["bin", "npy", "txt", "pandas_column"])
def test_one_file_is_read_as_its_tensor(tmp_path, writer):
    FILE_WRITERS[writer](tmp_path / "output", capture_tensors()["op_6"])
    assert diff_with_device(next(tmp_path.iterdir()), make_traced_input()).agrees


def test_one_file_is_a_log_only_if_it_has_labels(tmp_path):
    lines = print_rows(capture_tensors())
    assert diff_with_device(write_log(tmp_path, lines, name="output.txt")).agrees
    with pytest.raises(InputError, match=r"scores\.csv names no tensor"):
        diff_with_device(write_log(tmp_path, ["1,2,3,4,5"], name="scores.csv"))


def test_role_nouns_are_labels_and_the_input_has_one_note(tmp_path):
    arrays = {"Input tensor": make_traced_input(), "Output data": capture_tensors()["op_6"]}
    diff = diff_with_device(write_log(tmp_path, print_rows(arrays)))
    assert diff.agrees and diff.notes == ["No input given: using the input in uart.log."]
    assert diff_with_device(tmp_path / "uart.log", make_traced_input()).notes == []


def test_last_op_and_output_are_one_inference(tmp_path):
    arrays = capture_tensors() | {"output": capture_tensors()["op_6"]}
    assert diff_with_device(write_log(tmp_path, print_rows(arrays) * 2)).agrees


def test_hex_rows_of_floats_are_one_array(tmp_path):
    b = wb.Builder()
    model, x = b.build(b.relu(b.input((16,)))), np.linspace(1, 2, 16, dtype=np.float32)
    rows = [f"output: {row.tobytes().hex(' ')}" for row in x.reshape(4, 4)]
    assert diff_with_device(write_log(tmp_path, rows), x, model).agrees


@pytest.mark.parametrize(
    "keys, expected",
    [(["op_6"], "0 to 6"), (["op_0", "op_4"], "1 to 4"), (["op_0", "op_1", "op_3"], "2 to 3")],
)
def test_fault_after_skipped_tensors_is_a_range_of_ops(tmp_path, keys, expected):
    arrays = {key: capture_tensors(is_faulty=True)[key] for key in ["input_0", *keys]}
    for against in (arrays, write_log(tmp_path, print_rows(arrays))):
        diff = diff_with_device(against)
        assert f"First at fault: one of ops {expected}," in diff.summary()
        assert "exported with trace=True" in str(diff.first_fault)
    texts = get_svg_texts(Page(diff._repr_html_()).find_figure("largest error"))
    assert f"first difference: op {diff.first_fault.op.index}" in texts
    assert diff_with_device(capture_tensors(is_faulty=True)).first_fault.skipped_ops == ()


def test_rounding_is_unknown_where_both_give_the_same_results():
    zeros = np.full((1, 8, 8, 1), make_traced_model().inputs[0].quantization.zero_point, np.int8)
    first_op = make_traced_model().network.main.ops[0].outputs[0].name
    results = [
        make_traced_model().run(zeros, "reference", capture=True, rounding=r).tensors[first_op]
        for r in ("double", "single")
    ]
    assert np.array_equal(*results)
    diff = diff_with_device({"input_0": zeros, "op_0": results[0]})
    assert diff.rounding is None and "cannot tell whether the dump uses" in diff.summary()


def test_mixed_rounding_is_reported():
    single = capture_tensors(rounding="single")
    with make_traced_model().compile("reference") as program:
        graph = program.interpreter.graph
        replayed = program.interpreter.replay({graph.ops[0].outputs[0]: single["op_0"]})
    dump = {"input_0": single["input_0"], "op_0": single["op_0"]}
    diff = diff_with_device(
        dump | {f"op_{op.index}": replayed[op.outputs[0]] for op in graph.ops[1:]}
    )
    assert diff.rounding is None and diff.first_fault
    assert "two roundings" in diff.summary() and "single at op 0 CONV_2D." in diff.summary()
