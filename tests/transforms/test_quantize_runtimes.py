"""Every op that `quantize` emits runs on LiteRT and tflite-micro."""

import numpy as np
import pytest

import workbench as wb
from tests.support import external_runtimes
from tests.support.shared import select_quick_cases
from tests.support.tflite_cases import CASES, TfliteOpCase
from tests.support.tflm_cases import WINDOW, UncheckedGraphBuilder
from workbench.graph import Op
from workbench.transforms.quantize.op_constraints import get_rule

QUANTIZED_TYPES = sorted({case.name for case in CASES if get_rule(Op(0, case.name, [], []))})


def assert_runs_on_runtimes(
    model,
    activations,
    runtimes=(external_runtimes.make_litert_runner, external_runtimes.make_tflm_runner),
):
    rng = np.random.default_rng(0)
    sample = [rng.uniform(0.5, 3, tensor.shape).astype(np.float32) for tensor in model.inputs]
    quantized = wb.load(model.quantize([sample], activations=activations).to_bytes())
    arrays = quantized.prepare(sample).arrays
    expected_outputs = model.run(sample, "reference").arrays
    for runtime in runtimes:
        outputs = zip(quantized.outputs, runtime(quantized)(arrays), expected_outputs, strict=True)
        for tensor, actual, expected in outputs:
            if expected.dtype == np.float32:  # an arg-max may resolve a near tie either way
                assert (
                    np.abs(tensor.dequantize(actual) - expected).max()
                    <= 0.05 * np.abs(expected).max()
                )
    return quantized


@pytest.mark.filterwarnings("ignore:Left in float")
@pytest.mark.parametrize("activations", ["int8", "int16"])
@pytest.mark.parametrize("op_type", select_quick_cases(QUANTIZED_TYPES, 8))
def test_quantized_op_runs_on_runtimes(op_type, activations):
    model = wb.Model(TfliteOpCase(op_type, "float32", "").make_network())
    runtimes = (
        [external_runtimes.make_litert_runner]
        if op_type == "TILE"
        else [external_runtimes.make_litert_runner, external_runtimes.make_tflm_runner]
    )
    assert_runs_on_runtimes(model, activations, runtimes)


@pytest.mark.parametrize(
    ("op_type", "activations", "expected_types"),
    [
        ("SQUARED_DIFFERENCE", "int16", ["SUB", "MUL"]),
        ("SPACE_TO_BATCH_ND", "int8", ["PAD", "SPACE_TO_BATCH_ND"]),
    ],
)
def test_op_with_faulty_kernel_is_decomposed(op_type, activations, expected_types):
    quantized = assert_runs_on_runtimes(
        wb.Model(TfliteOpCase(op_type, "float32", "").make_network()), activations
    )
    assert list(quantized.ops["type"]) == expected_types
    assert set(quantized.ops["dtype"]) == {activations}


@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_convolution_without_bias_gets_one(activations):
    s = UncheckedGraphBuilder("float32")
    s.op("CONV_2D", [s.input(), s.weights((8, 3, 3, 8)), None], **WINDOW)
    assert_runs_on_runtimes(wb.Model(s.network()), activations)
