import contextlib

import numpy as np
import pytest

import workbench as wb
from tests.support.models import make_chain_model
from tests.support.shared import select_quick_cases
from tests.support.tosa_cases import INT, VALID, i1, i4, i8
from tests.support.tosa_files import (
    TosaBlockBuilder,
    TosaConstant,
    make_conv_layer_file,
    make_doubling_loop_file,
    make_running_total_file,
    make_single_op_file,
    make_tosa_file,
)
from workbench.lowering.registry import FORMATS


def run_file(file, inputs=()):
    return wb.load(file).run(list(inputs), backend="reference").outputs["output_0"]


def test_reader_keeps_op_names_and_reads_constants_as_tensors():
    ops = wb.load(make_conv_layer_file()).network.main.ops
    assert [op.type for op in ops] == ["CONV2D", "RESCALE", "CLAMP", "AVG_POOL2D", "RESHAPE"]
    assert ops[1].attributes["rounding_mode"] == "DOUBLE_ROUND"
    assert ops[2].attributes["min_val"] == -5
    assert ops[0].inputs[1].is_constant


@pytest.mark.parametrize(
    ("type", "values", "nbytes"),
    [("INT4", i1(-7, 7, -1), 2), ("INT48", i8(-(2**47), 2**47 - 1), 12)],
)
def test_reader_unpacks_int4_and_int48(type, values, nbytes):
    block = TosaBlockBuilder()
    file = make_tosa_file(block.set_outputs(block.add_operand(TosaConstant(values, type))))
    assert wb.load(file).outputs[0].nbytes == nbytes
    np.testing.assert_array_equal(run_file(file), values, strict=True)


def test_reader_reads_data_after_flatbuffer():
    block = TosaBlockBuilder()
    name = block.add_tensor(*INT, offset=4096, size=4)
    assert run_file(make_tosa_file(block.set_outputs(name)).ljust(4096) + i4(77).tobytes()) == 77


@pytest.mark.parametrize(
    ("version", "message_pattern"),
    [((0, 80, 0), "TOSA 0.80.0.*numbered differently"), ((2, 0, 0), "2.0.0")],
)
def test_unsupported_version_error_names_version(version, message_pattern):
    with pytest.raises(wb.ModelFileError, match=message_pattern):
        wb.load(make_tosa_file(TosaBlockBuilder(), version=version))


def test_reader_sorts_ops_topologically():
    block = TosaBlockBuilder()
    block.set_outputs(block.op("CLZ", [block.op("ABS", [i4(0)], INT)], INT))
    block.record["operators"].reverse()
    assert run_file(make_tosa_file(block), [i4(-1)]) == 31


def test_reader_rejects_cycle():
    block = TosaBlockBuilder()
    name = block.add_tensor(*INT)
    block.set_outputs(block.op("ABS", [block.op("ABS", [name], INT)], name))
    with pytest.raises(wb.InvalidModelError, match="cycle"):
        wb.load(make_tosa_file(block))


def test_reader_rejects_short_data():
    block = TosaBlockBuilder()
    block.set_outputs(
        block.op("CONST", [], block.add_tensor("INT32", (2,), data=np.zeros(7, "u1")))
    )
    with pytest.raises(wb.InvalidModelError, match="needs 8 bytes"):
        wb.load(make_tosa_file(block))


def test_validate_rejects_negative_size():
    block = TosaBlockBuilder()
    with pytest.raises(wb.InvalidModelError, match="negative size"):
        wb.load(make_tosa_file(block.set_outputs(block.input("INT32", (-2,))))).validate()


def test_unsupported_ops_load_and_are_named_at_compile():
    block = TosaBlockBuilder()
    block.set_outputs(
        block.op("ARGMIN", [block.op("CAST", [i4(1)], ("FP8E4M3", (1,)))], ("INT32", ()))
    )
    model = wb.load(make_tosa_file(block, version=(1, 1, 0)))
    with pytest.raises(wb.UnsupportedError, match=r"(?s)FP8E4M3.*ARGMIN"):
        model.compile("reference")


def test_custom_op_is_resolved_by_operator_name():
    class Add(wb.CustomOp):
        def init(self, options):
            self.amount = options[0]

        def invoke(self, inputs, outputs):
            outputs[0][...] = inputs[0] + self.amount

    attributes = {"operator_name": "plus", "implementation_attrs": np.array([5], "u1")}
    model = wb.load(make_single_op_file("CUSTOM", [i4(1)], INT, **attributes)[0])
    with pytest.raises(wb.UnsupportedError, match="plus"):
        model.compile("reference")
    assert model.compile("reference", custom_ops={"plus": Add}).run(i4(1)).outputs["output_0"] == 6


def test_write_returns_source_bytes_and_rejects_other_formats():
    data, tosa = make_conv_layer_file(batch=-1), FORMATS["tosa"]
    network = wb.load(data, shapes=[(3, 6, 6, 2)]).network
    assert tosa.can_write(network)
    assert tosa.write(network) == data
    tflite_network = make_chain_model().network
    assert not tosa.can_write(tflite_network)
    with pytest.raises(wb.UnsupportedError, match=r"cannot convert a \.tflite model"):
        tosa.write(tflite_network)


def test_reader_rejects_truncated_file():
    with pytest.raises(wb.ModelFileError, match="truncated"):
        wb.load(make_conv_layer_file()[:-40])


FILES = [
    make_conv_layer_file(),
    make_conv_layer_file(-1),
    make_doubling_loop_file(),
    make_running_total_file(),
] * 10 + [c[0] for c in VALID.values()]


def make_mutated_file(rng):
    data = bytearray(FILES[rng.integers(len(FILES))])
    for _ in range(rng.integers(1, 3)):
        # Most fields are aligned 32-bit words with small values, so most mutations write one.
        offset = rng.integers(2, len(data) // 4) * 4
        if rng.random() < 0.7:
            data[offset : offset + 4] = np.int32(
                rng.choice([0, 1, 2, 3, 5, 6, 7, 10, 64, -1, -3])
            ).tobytes()
        else:
            data[offset + rng.integers(4)] = rng.integers(256)
    return bytes(data)


@pytest.mark.parametrize("seed", select_quick_cases(range(80), 3))
def test_mutated_file_runs_or_raises_workbench_error(seed, monkeypatch):
    monkeypatch.setattr(wb.limits, "tensor_bytes", 1 << 20)
    monkeypatch.setattr(wb.limits, "loop_iterations", 20)
    rng, success_count = np.random.default_rng(seed), 0
    for _ in range(250):
        with contextlib.suppress(wb.WorkbenchError):
            model = wb.load(make_mutated_file(rng))
            model.plan()
            model.run([np.ones(t.shape, t.dtype) for t in model.inputs], backend="reference")
            success_count += 1
    assert 0 < success_count < 250
