"""Every op, on every backend, against the external runtime that defines it."""

import numpy as np
import pytest

import workbench as wb
from tests.support import external_runtimes
from tests.support.shared import select_quick_cases
from tests.support.tflite_cases import CASES
from workbench.analysis.compare import compare
from workbench.formats.tflite.lowerings.registry import BUILTINS, CUSTOMS
from workbench.formats.tflite.reader import read_network
from workbench.formats.tflite.writer import write_network
from workbench.runtime.interpreter import Interpreter

# Random ops and NumPy custom calls cannot be exported to ONNX.
NO_ONNX_EXPORT = """RANDOM_UNIFORM RANDOM_STANDARD_NORMAL MULTINOMIAL LSH_PROJECTION COMPLEX_ABS
REAL IMAG TFLite_Detection_PostProcess NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5"""
# Kernels that are more than 1 LSB from their float reference; docs/tflite.md says why.
COARSE_IN_INT16 = """EXP LOG GELU TANH SOFTMAX RESIZE_BILINEAR SQUARED_DIFFERENCE
UNIDIRECTIONAL_SEQUENCE_LSTM"""
COMPARISONS = "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL"
OFF_BY_THE_ZERO_POINT = "ADD_N CUMSUM"
TFLM_BUILTINS = """ABS ADD ADD_N ARG_MAX ARG_MIN ASSIGN_VARIABLE AVERAGE_POOL_2D BATCH_MATMUL
BATCH_TO_SPACE_ND BROADCAST_ARGS BROADCAST_TO CALL_ONCE CAST CEIL CONCATENATION CONV_2D COS CUMSUM
DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE DIV DYNAMIC_UPDATE_SLICE ELU EMBEDDING_LOOKUP EQUAL EXP
EXPAND_DIMS FILL FLOOR FLOOR_DIV FLOOR_MOD FULLY_CONNECTED GATHER GATHER_ND GREATER GREATER_EQUAL
HARD_SWISH IF L2_NORMALIZATION L2_POOL_2D LEAKY_RELU LESS LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT
LOGICAL_OR LOGISTIC LOG_SOFTMAX MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL NEG NOT_EQUAL PACK
PAD PADV2 PRELU QUANTIZE READ_VARIABLE REDUCE_ALL REDUCE_MAX REDUCE_MIN RELU RELU6 RESHAPE
RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 ROUND RSQRT SELECT_V2 SHAPE SIN SLICE SOFTMAX
SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE SQUARED_DIFFERENCE SQUEEZE STRIDED_SLICE
SUB SUM SVDF TANH TRANSPOSE TRANSPOSE_CONV UNIDIRECTIONAL_SEQUENCE_LSTM UNPACK VAR_HANDLE WHILE
ZEROS_LIKE"""
RUNNER_FACTORIES = {
    "litert": external_runtimes.make_litert_runner,
    "micro": external_runtimes.make_tflm_runner,
}


def parametrize_cases(cases, quick_count):
    return [
        pytest.param(*p.values, marks=p.marks, id=str(p.values[0]))
        for p in select_quick_cases(cases, quick_count)
    ]


def assert_agree(case, make_actual_runner, make_expected_runner, seeds=(0,), **tolerance):
    """Compare two runners. Each factory takes a network and returns a function that runs it."""
    for seed in seeds:
        network = case.make_network(seed)
        run_actual, run_expected = make_actual_runner(network), make_expected_runner(network)
        for arrays in case.make_run_inputs(network, seed):
            verdict = compare(run_actual(arrays), run_expected(arrays), **tolerance)
            assert verdict, f"seed {seed}: {verdict.summary()}"


def make_runner_factory(backend):
    return lambda network: Interpreter(read_network(write_network(network)), backend).run


def get_float_tolerance(case):
    return {} if case.dtype == "float16" else {"atol": 2e-5, "rtol": 2e-5}


def test_every_lowering_has_a_case():
    unique_cases = {case.name: case for case in CASES}.values()
    op_types = {op.type for case in unique_cases for op in case.make_network().iterate_ops()}
    assert op_types == {*BUILTINS, *CUSTOMS}


def test_every_builtin_of_tflite_micro_has_a_lowering():
    assert set(TFLM_BUILTINS.split()) <= BUILTINS.keys()


@pytest.mark.parametrize("case", [case for case in CASES if case.runtime], ids=str)
def test_reference_equals_external_runtime(case):
    assert_agree(
        case,
        make_runner_factory("reference"),
        RUNNER_FACTORIES[case.runtime],
        steps=0,
        **get_float_tolerance(case),
    )


@pytest.mark.whole
@pytest.mark.parametrize("case", [case for case in CASES if case.runtime], ids=str)
def test_reference_equals_external_runtime_on_more_seeds(case):
    make_runner = RUNNER_FACTORIES[case.runtime]
    assert_agree(
        case,
        make_runner_factory("reference"),
        make_runner,
        range(1, 8),
        steps=0,
        **get_float_tolerance(case),
    )


@pytest.mark.parametrize("case", parametrize_cases(CASES, 30))
def test_cpu_equals_reference(case):
    assert_agree(
        case,
        make_runner_factory("cpu"),
        make_runner_factory("reference"),
        range(2),
        steps=0,
        **get_float_tolerance(case),
    )


@pytest.mark.parametrize(
    "case", parametrize_cases([c for c in CASES if c.dtype in ("int8", "uint8", "int16")], 15)
)
def test_npu_equals_reference(case):
    assert_agree(case, make_runner_factory("npu"), make_runner_factory("reference"), steps=0)


@pytest.mark.parametrize("case", parametrize_cases(CASES, 100))
def test_op_is_within_one_lsb_of_onnxruntime(case):
    network = case.make_network()
    op, inputs = network.main.ops[-1], case.make_run_inputs(network)[0]
    table = wb.Model(network).diff(inputs, backends="reference").table
    row = table[table.op == network.main.get_producers()[network.main.outputs[0]].index].iloc[0]
    has_no_export = case.op in NO_ONNX_EXPORT.split() or case.op.startswith("Signal")
    assert (row.verdict == "unchecked") == has_no_export
    has_int16_cell = (case.name, case.dtype) == ("LSTM:basic", "uint8")
    if has_int16_cell or (case.dtype == "int16" and case.op in COARSE_IN_INT16.split()):
        assert row.own_snr_db > 40
    elif case.dtype in ("int8", "uint8") and case.op in COMPARISONS.split():
        assert row.own_differing < 0.01
    elif case.dtype == "int8" and case.op in OFF_BY_THE_ZERO_POINT.split():
        input_quantization, output_quantization = (
            op.inputs[0].quantization,
            op.outputs[0].quantization,
        )
        assert (
            abs(
                row.own_steps
                - abs(input_quantization.zero_point)
                * input_quantization.scale
                / output_quantization.scale
            )
            <= 1
        )
    elif case.dtype == "int8" and case.op in ("ZEROS_LIKE", "MATRIX_DIAG"):
        assert row.own_steps == abs(op.outputs[0].quantization.zero_point)
    elif case.dtype in ("int8", "int16") and case.op == "NEG":  # only the minimum, which wraps
        assert row.own_differing == np.mean(inputs[0] == np.iinfo(case.dtype).min)
    else:
        assert "differs" not in set(table.verdict), table.finding.tolist()


@pytest.mark.parametrize("backend", ["reference", "cpu", "onnxruntime"])
def test_local_response_normalization_window_is_symmetric(backend):
    b = wb.Builder()
    y = b.local_response_normalization(b.input((1, 1, 1, 3)), radius=1, bias=0, alpha=1, beta=1)
    result = b.build(y).run(np.float32([[[[1, 2, 3]]]]), backend)
    assert wb.compare(result, np.float32([[[[1 / 5, 2 / 14, 3 / 13]]]]))


def test_int16_op_without_kernel_rounds_once():
    b, values = wb.Builder(), np.int16([-257, -256, -1, 0, 255, 256])
    model = b.build(b.floor(b.input((6,), "int16", scale=1 / 256)))
    assert wb.compare(model.run(values), values // 256 * 256, steps=0)


def test_int16_concatenation_ignores_scales_like_tflm():
    b, inputs = wb.Builder(), [np.int16([100]), np.int16([-7])]
    network = b.network(b.concatenation(*(b.input((1,), "int16", scale=0.5) for _ in inputs)))
    network.main.inputs[0].quantization = wb.Quantization.create(0.1)
    assert wb.compare(
        make_runner_factory("reference")(network)(inputs),
        external_runtimes.make_tflm_runner(network)(inputs),
        steps=0,
    )
    assert not wb.Model(network).diff(inputs, backends="reference").agrees
