"""The onnx package's node tests: each passes, or is listed as unsupported and rejected."""

import warnings
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest

from workbench.errors import UnsupportedError
from workbench.formats.loading import read_network
from workbench.formats.onnx.lowerings import LOWERINGS
from workbench.runtime.interpreter import Interpreter

UNSUPPORTED_FILE = Path(__file__).with_name("unsupported_node_tests.txt")
# The other test files in this directory cover the ops that have no node test.
WITHOUT_NODE_TESTS = {name for name in LOWERINGS if name.startswith(("com.microsoft.", "Random"))}


@cache
def collect_numeric_cases():
    """Return the cases whose inputs and outputs are all numeric tensors."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # computing the expected values overflows on purpose
        from onnx.backend.test.case.node import collect_testcases

        cases = collect_testcases()
    non_numeric_types = (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING)
    return [
        case
        for case in cases
        if not any(
            value.type.tensor_type.elem_type in non_numeric_types
            for value in (*case.model.graph.input, *case.model.graph.output)
        )
    ]


def to_storage_array(value, tensor):
    array = onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
    return np.array(array, order="C").astype(tensor.dtype, "C", "unsafe" if tensor.bits else "no")


def check_case(case, network, backend):
    program, graph = Interpreter(network, backend), network.main
    for inputs, outputs in case.data_sets:
        results = program.run(list(map(to_storage_array, inputs, graph.inputs, strict=True)))
        for actual, output, tensor in zip(results, outputs, graph.outputs, strict=True):
            expected = to_storage_array(output, tensor)
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            if expected.dtype.kind in "iub":
                np.testing.assert_array_equal(actual, expected)
            else:  # the tolerances are those of onnx's own runner
                rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
                np.testing.assert_allclose(
                    actual.astype("f8"), expected.astype("f8"), rtol, case.atol
                )


def run_cases(cases, backend):
    """Return the op types of each case that passes, and the names of the unsupported cases.

    Fails for a wrong value, and for an UnsupportedError that names no op of the case.
    """
    passed, unsupported, wrong = [], set(), []
    for case in cases:
        network = read_network(case.model.SerializeToString(), "model.onnx")
        types = {op.type for op in network.iterate_ops()}
        if "RandomUniformLike" in types:
            continue  # the case expects the samples of NumPy's generator
        try:
            check_case(case, network, backend)
            passed.append(types)
        except UnsupportedError as error:
            assert any(f" {name} (" in str(error) for name in types), case.name
            unsupported.add(case.name)
        except AssertionError:
            wrong.append(case.name)
    assert not wrong
    return passed, unsupported


def read_unsupported_names():
    return set(UNSUPPORTED_FILE.read_text().split())


def assert_same_names(actual, expected):
    assert actual == expected, (
        f"Unsupported, but not in {UNSUPPORTED_FILE.name}: {sorted(actual - expected)}. "
        f"Listed there, but no longer unsupported: {sorted(expected - actual)}."
    )


@pytest.mark.parametrize(("backend", "sampling_period"), [("reference", 4), ("cpu", 40)])
def test_sampled_node_tests_pass_or_are_listed(backend, sampling_period):
    cases = [
        case
        for case in collect_numeric_cases()
        if zlib.crc32(case.name.encode()) % sampling_period == 0
    ]
    passed, unsupported = run_cases(cases, backend)
    assert passed
    assert_same_names(unsupported, read_unsupported_names() & {case.name for case in cases})


@pytest.mark.whole
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_all_node_tests_pass_or_are_listed(backend):
    passed, unsupported = run_cases(collect_numeric_cases(), backend)
    case_count = len(collect_numeric_cases())
    print(f"\n{backend}: {len(passed)} of {case_count} pass, {len(unsupported)} unsupported")
    assert_same_names(unsupported, read_unsupported_names())
    assert LOWERINGS.keys() - set().union(*passed) == WITHOUT_NODE_TESTS
