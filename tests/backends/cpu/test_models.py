"""Public models, on each instruction set that this machine has."""

import numpy as np
import pytest

import workbench as wb
from tests.support.shared import (
    get_shared_model_path,
    get_shared_path,
    load_examples,
    select_quick_cases,
)
from workbench.backends.cpu.codegen.targets import get_host_instruction_sets

SMALL = ("ad01_int8", "kws_ref_model", "pretrainedResnet", "pretrainedResnet_quant")
LARGE = (
    *("vww_96_int8", "vww_96_float", "person_detect", "mobilenet_v1_0.25_128_quant"),
    *("mobilenet_v2_1.0_224_quant", "tf2_mobilenet_v2_1.0_224_ptq"),
)
PATHS = [(name, path) for path in get_host_instruction_sets() for name in SMALL + LARGE]


@pytest.mark.parametrize(
    "case",
    select_quick_cases(PATHS[: len(SMALL)], 2) + select_quick_cases(PATHS[len(SMALL) :], 0),
    ids=str,
)
def test_model_matches_examples_and_reference_layers(case):
    name, instruction_set = case
    model = wb.load(get_shared_model_path(name))
    program = model.compile("cpu", instruction_set=instruction_set, threads=2)
    for inputs, outputs in load_examples(get_shared_path(f"models/{name}.examples.npz")):
        outputs_without_capture = list(program.run(inputs).outputs.values())
        for actual, expected_array in zip(outputs_without_capture, outputs, strict=True):
            tolerance = 1e-4 if expected_array.dtype.kind == "f" else 0
            np.testing.assert_allclose(actual, expected_array, tolerance, tolerance)
    assert set(program.profile(inputs, runs=1).table["backend"]) == {"cpu"}
    captured = program.run(inputs, capture=True)
    for actual, expected_array in zip(
        captured.outputs.values(), outputs_without_capture, strict=True
    ):
        np.testing.assert_array_equal(actual, expected_array)
    expected = model.compile("reference").run(inputs, capture=True).captured
    for tensor, expected_array in expected.items():
        tolerance = 1e-5 * np.abs(expected_array).max() if expected_array.dtype.kind == "f" else 0
        np.testing.assert_allclose(
            captured.captured[tensor], expected_array, 0, tolerance, err_msg=tensor.name
        )


def test_profile_marks_fused_ops():
    b = wb.Builder()
    x = b.input((1, 8, 8, 4))
    y = b.relu(b.add(x, b.conv_2d(x, np.ones((4, 1, 1, 4), np.float32), np.zeros(4, np.float32))))
    table = b.build(b.max_pool_2d(y, filter=2, stride=2)).compile("cpu").profile(runs=1).table
    assert table["fused_into"].fillna(-1).tolist() == [-1, 0, 0, -1]
    assert (table["time (ms)"] > 0).tolist() == [True, False, False, True]


def get_fusion_targets(model):
    """Return `fused_into` of each op, or -1, and check that every other op has a time."""
    table = model.compile("cpu").profile(runs=3).table
    assert (table["time (ms)"] > 0).tolist() == table["fused_into"].isna().tolist()
    return table["fused_into"].fillna(-1).tolist()


def test_profile_times_each_dense_layer():
    b = wb.Builder()
    x = b.input((1, 128))
    for _ in range(4):
        x = b.fully_connected(x, np.eye(128, dtype=np.float32))
    assert get_fusion_targets(b.build(x)) == [-1] * 4


def test_profile_times_each_layer_of_ad01():
    assert get_fusion_targets(wb.load(get_shared_model_path("ad01_int8"))) == [-1] * 10


def test_profile_attributes_a_fused_kernel_to_its_convolution():
    b = wb.Builder()
    padded = b.pad(b.input((1, 16, 16, 8)), np.int32([[0, 0], [1, 1], [1, 1], [0, 0]]))
    y = b.conv_2d(padded, np.ones((8, 3, 3, 8), np.float32), np.zeros(8, np.float32))
    assert get_fusion_targets(b.build(b.relu(y))) == [1, -1, 1]


def test_profile_keeps_ops_apart_that_feed_one_fused_op():
    b = wb.Builder()
    x = b.input((1, 32, 32, 8))
    # One kernel of the concatenation runs inside each of the other two ops.
    assert get_fusion_targets(b.build(b.concatenation(b.relu(x), b.tanh(x), axis=3))) == [-1, -1, 0]
    b = wb.Builder()
    x = b.input((1, 32, 32, 8))
    first, second = (b.max_pool_2d(x, filter=size, stride=4) for size in (3, 4))
    assert get_fusion_targets(b.build(b.softmax(b.add(first, second)))) == [-1, -1, 1, -1]
