"""Each operator in a file of its own: valid results, invalid graphs and unpredictable results."""

import numpy as np
import pytest

import workbench as wb
from tests.support import tosa_cases as cases
from tests.support.shared import select_quick_cases
from tests.support.tosa_cases import (
    DEFAULT_CONV_ATTRIBUTES,
    ROW,
    SINGLE,
    UNPREDICTABLE,
    VALID,
    ZEROS,
    f4,
    i1,
    i2,
    i4,
)
from tests.support.tosa_files import (
    TosaBlockBuilder,
    TosaConstant,
    make_conv_layer_file,
    make_rescale_operands,
    make_scalar,
    make_single_op_file,
    make_tosa_file,
)
from workbench.formats.tosa.operators import OPERATORS
from workbench.lowering.lowerer import lower


def check_case(name, backend):
    file, inputs, outputs = VALID[name]
    results = wb.load(file).run(inputs, backend=backend).outputs.values()
    for actual, expected in zip(results, outputs, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        tolerance = 1e-6 if actual.dtype == np.float32 else 0
        np.testing.assert_allclose(actual.astype("f8"), expected.astype("f8"), tolerance, tolerance)


def test_every_operator_has_case():
    assert {name.split()[0].lower() for name in VALID} == OPERATORS.keys()


@pytest.mark.parametrize("name", VALID)
def test_reference_backend_matches_expected(name):
    check_case(name, "reference")


@pytest.mark.parametrize("name", select_quick_cases(list(VALID), 15))
def test_cpu_backend_matches_expected(name):
    check_case(name, "cpu")


def test_range_analysis_removes_runtime_checks_of_conv_layer():
    assert not any(
        node.check for node in lower(wb.load(make_conv_layer_file()).network).iterate_nodes()
    )


def test_validate_does_not_execute_ops():
    model = wb.load(UNPREDICTABLE["ADD"][0])
    model.validate()
    assert model.run([i4(1), i4(2)], backend="reference").outputs["output_0"] == 3


IMAGE, WEIGHT = i1(1, 2, 3, shape=ROW), TosaConstant(i1(1, 1, shape=ROW))
CONV = {**DEFAULT_CONV_ATTRIBUTES, "acc_type": "INT32"}
FACTORS, SUMS = [IMAGE, WEIGHT, make_scalar(0, "i4"), *ZEROS], ("INT32", (1, 1, 2, 1))
INVALID = [
    ("WrongInputList", "ADD", [i4(1)], cases.INT, {}),
    ("WrongInputType", "ADD", [i1(1), i1(1)], ("INT8", (1,)), {}),
    ("WrongInputType", "BITWISE_NOT", [TosaConstant(i1(1), "INT4")], ("INT8", (1,)), {}),
    ("WrongOutputType", "ADD", [i4(1), i4(1)], cases.FLOAT, {}),
    ("RankMismatch", "ADD", [i4(1), i4([1])], cases.INT, {}),
    ("BroadcastShapesMismatch", "ADD", [i4(1, 2), i4(1, 2, 3)], cases.INT, {}),
    ("DimensionMismatch", "ADD", [i4(1, 2), i4(1)], cases.INT, {}),
    ("AxisSmallerZero", "REVERSE", [i4(1)], cases.INT, {"axis": -1}),
    ("ShapeOfAxisNotOne", "REDUCE_SUM", [i4(1, 2)], ("INT32", (2,)), {"axis": 0}),
    ("StrideSmallerOne", "CONV2D", FACTORS, SUMS, {**CONV, "stride": [0, 1]}),
    ("ConvOutputShapeNonInteger", "CONV2D", FACTORS, SUMS, {**CONV, "stride": [1, 2]}),
    ("ConvOutputShapeMismatch", "CONV2D", FACTORS, ("INT32", (1, 1, 3, 1)), CONV),
    ("WrongAccumulatorType", "CONV2D", FACTORS, SUMS, {**CONV, "acc_type": "FP32"}),
    (
        "InputZeroPointNotZero",
        "NEGATE",
        [f4(1), make_scalar(0.5, "f4"), make_scalar(0, "f4")],
        cases.FLOAT,
        {},
    ),
    ("KernelNotPowerOfTwo", "RFFT2D", [f4([[1, 2, 3]])], [("FP32", (1, 1, 2))] * 2, {}),
    ("SizeSmallerEqualZero", "SLICE", [i4(1), [0], [-1]], cases.INT, {}),
    (
        "ScaleDLargerMax",
        "RESIZE",
        [IMAGE, [1, 16, 1, 1], [0, 0], [0, 0]],
        SUMS,
        {"mode": "NEAREST"},
    ),
    (
        "RescaleI32OutputInputUnsigned",
        "RESCALE",
        [i2(1), *make_rescale_operands(1, 9, "i2", "i4")],
        cases.INT,
        {**SINGLE, "input_unsigned": True},
    ),
]


@pytest.mark.parametrize(("rule", "op", "operands", "outputs", "attributes"), INVALID)
def test_invalid_graph_error_names_op_and_rule(rule, op, operands, outputs, attributes):
    outputs = outputs if isinstance(outputs, list) else [outputs]
    file, inputs = make_single_op_file(op, operands, *outputs, **attributes)
    model = wb.load(file)
    for action in (model.validate, lambda: model.run(inputs, backend="reference")):
        with pytest.raises(wb.InvalidModelError, match=rf"op 0 {op}.*rule {rule}\)"):
            action()


def test_convolution_fuses_with_rescale_and_clamp():
    group = lower(wb.load(make_conv_layer_file()).network).groups[0]
    assert [op.type for op in group.members] == ["CONV2D", "RESCALE", "CLAMP"]
    assert [node.op.name for node in group.nodes] == ["conv2d", "rescale", "clamp"]


def test_quantized_add_fuses_with_surrounding_rescales():
    block, int32_spec = TosaBlockBuilder(), ("INT32", (2,))

    def add_rescale(x, shift, source, output):
        scale = make_rescale_operands(2**30, shift, source, "i4" if output is int32_spec else "i1")
        return block.op("RESCALE", [x, *scale], output, **SINGLE)

    a = add_rescale(add_rescale(i1(1, 2), 20, "i1", int32_spec), 31, "i4", int32_spec)
    total = block.op("ADD", [a, add_rescale(i1(3, 4), 20, "i1", int32_spec)], int32_spec)
    model = wb.load(make_tosa_file(block.set_outputs(add_rescale(total, 39, "i4", ("INT8", (2,))))))
    (group,) = lower(model.network).groups
    assert (group.op.type, len(group.members)) == ("ADD", 5)
    result = model.run([i1(1, 2), i1(3, 4)], backend="reference")
    assert result.outputs["output_0"].tolist() == [7, 10]


def test_fusion_preserves_accumulator_that_is_graph_output():
    block = TosaBlockBuilder()
    sums = block.op("CONV2D", FACTORS, SUMS, **CONV)
    scale = make_rescale_operands(2**30, 29, "i4", "i1")
    doubled = block.op("RESCALE", [sums, *scale], ("INT8", SUMS[1]), **SINGLE)
    result = wb.load(make_tosa_file(block.set_outputs(sums, doubled))).run(
        IMAGE, backend="reference"
    )
    assert [out.ravel().tolist() for out in result.outputs.values()] == [[3, 5], [6, 10]]


@pytest.mark.parametrize("name", ["RESCALE double", "RESCALE int48", "MUL shifted", "AVG_POOL2D"])
def test_onnxruntime_agrees_within_one_lsb_without_fixed_point(name):
    file, inputs, (expected,) = VALID[name]
    model = wb.load(file)
    for node in lower(model.network, exact=False).iterate_nodes():
        assert not node.attributes.get("shift")
        assert node.op.name != "avg_pool2d" or node.output.dtype == np.float32
    actual = model.run(inputs, backend="onnxruntime").outputs["output_0"]
    assert np.abs(actual.astype(int) - expected).max() <= 1
