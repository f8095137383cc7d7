"""`rounding="single"`: tflite-micro's TFLITE_SINGLE_ROUNDING on the reference and cpu backends."""

import zlib

import numpy as np
import pytest

import workbench as wb
from tests.support.random_graphs import RandomGraphBuilder, make_random_inputs
from tests.support.shared import (
    get_shared_model_path,
    get_shared_path,
    load_examples,
    select_quick_cases,
)
from tests.support.tflite_cases import CASES
from workbench.errors import InputError, UnsupportedError
from workbench.formats.tflite.builder import NetworkBuilder
from workbench.runtime.interpreter import Interpreter

QUICK_MODELS = ["hello_world_int8", "keyword_scrambled", "kws_ref_model"]
OTHER_MODELS = """ad01_int8 micro_speech_quantized model_ToyCar_quant_fullint person_detect
pretrainedResnet_quant tf2_mobilenet_v2_1.0_224_ptq vww_96_int8"""
VALUES = np.array([[-6, -2, 1, 2, 5, 6]], np.int8)
# A quarter of VALUES: rounded half up, and rounded to halves first and then away from zero.
QUARTERS = {"single": [[-1, 0, 0, 1, 1, 2]], "double": [[-2, -1, 1, 1, 2, 2]]}
# The op, its type, its output scale, its options, and the CRC-32 of the output of
# `make_tie_case` in single-rounding firmware: tflite-micro 0afb6241d with CMSIS-NN 773c0ca.
FIRMWARE_CASES = [
    ("ADD", "int8", 1.0, {}, 0xDEC4D041),
    ("SUB", "int8", 1.0, {}, 0xB22183B3),
    ("MUL", "int8", 4.0, {}, 0x22D4D3A8),
    ("DIV", "int8", 2.0, {}, 0x7BC5E7D4),
    ("SQUARED_DIFFERENCE", "int8", 16.0, {}, 0x25A7983A),
    ("PRELU", "int8", 4.0, {}, 0x5615727C),
    ("LEAKY_RELU", "int8", 1.0, {"alpha": -0.5}, 0xD48321B1),
    ("RELU", "int8", 1.0, {}, 0x14440A9E),
    ("ABS", "int8", 1.0, {}, 0x257DEABB),
    ("L2_NORMALIZATION", "int8", 1 / 128, {}, 0xA45DA667),
    ("RESIZE_BILINEAR", "int8", 0.25, {}, 0x8761ED43),
    ("MEAN", "int8", 0.25, {}, 0x1148DF17),
    ("SUM", "int16", 1.0, {}, 0x7CE18D0A),
    ("RSQRT", "int16", 2**-14, {}, 0xE93226A3),
    ("SOFTMAX", "int16", 2**-15, {}, 0xAD0E4FB9),
]


def make_tie_case(op_type, dtype, output_scale, options):
    """Return a network and its inputs. Scales are powers of two, so that many results are ties."""
    b, indices = NetworkBuilder("ties"), np.arange(1 << 14).reshape(1, 64, 64, 4)
    first = (indices * 37 + indices // 256) % 255 - 127
    arrays = [np.abs(first) if op_type == "RSQRT" else first]
    if op_type in ("ADD", "SUB", "MUL", "DIV", "SQUARED_DIFFERENCE", "PRELU"):
        arrays.append(indices * 11 % 251 - 125 | 1)
    scale = 2**-15 if op_type == "SOFTMAX" else 0.25
    operands = [b.input(indices.shape, dtype, scale=scale, zero_point=0) for _ in arrays]
    constants = {"RESIZE_BILINEAR": [128, 128], "MEAN": [3], "SUM": [3]}
    operands += [np.int32(constants[op_type])] if op_type in constants else []
    result = b.op(op_type, *operands, scale=output_scale, zero_point=0, **options)
    return b.network(result), [array.astype(dtype) for array in arrays]


def make_quarter_model():
    b = NetworkBuilder("quarter")
    x = b.input(VALUES.shape, "int8", scale=1.0, zero_point=0)
    return wb.Model(b.network(b.op("QUANTIZE", x, dtype="int8", scale=4.0, zero_point=0)))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    "name",
    [*QUICK_MODELS, *(pytest.param(n, marks=pytest.mark.whole) for n in OTHER_MODELS.split())],
)
def test_public_model_matches_single_rounding_firmware(name, backend):
    expected = np.load(get_shared_path("devices/single_rounding.npz"))
    examples = load_examples(get_shared_path(f"models/{name}.examples.npz"))
    program = wb.load(get_shared_model_path(name)).compile(backend, rounding="single")
    keys = [key for key in expected if key.startswith(f"{name}/")]
    assert keys
    for key in keys:
        _, number, _, index = key.split("/")
        program.reset()
        actual = program.run(examples[int(number)][0]).arrays[int(index)]
        np.testing.assert_array_equal(actual, expected[key])


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.whole)])
@pytest.mark.parametrize("case", FIRMWARE_CASES, ids=lambda case: case[0])
def test_op_matches_single_rounding_firmware(case, backend):
    *arguments, expected_checksum = case
    network, arrays = make_tie_case(*arguments)
    (actual,) = Interpreter(network, backend, rounding="single").run(arrays)
    assert zlib.crc32(actual.tobytes()) == expected_checksum


@pytest.mark.parametrize("executor", ["graph", "vm"])
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_each_executor_applies_rounding(backend, executor):
    model = make_quarter_model()
    for rounding, expected in QUARTERS.items():
        result = model.run(VALUES, backend, executor=executor, rounding=rounding)
        assert result.arrays[0].tolist() == expected
    assert model.run(VALUES, backend, executor=executor).arrays[0].tolist() == QUARTERS["double"]


def test_disk_cache_keeps_roundings_apart(tmp_path):
    model = make_quarter_model()
    for rounding in ("double", "single", "double", "single"):
        result = model.run(VALUES, cache_dir=tmp_path, rounding=rounding)
        assert result.arrays[0].tolist() == QUARTERS[rounding]


def test_package_keeps_rounding(tmp_path):
    path = make_quarter_model().compile(rounding="single").save(tmp_path / "quarter.wbp")
    assert wb.load_program(path).run(VALUES).arrays[0].tolist() == QUARTERS["single"]


@pytest.mark.parametrize(
    "case",
    select_quick_cases([case for case in CASES if case.dtype in ("int8", "int16")], 12),
    ids=str,
)
def test_cpu_matches_reference_on_each_op(case):
    network = case.make_network()
    cpu, reference = (Interpreter(network, b, rounding="single") for b in ("cpu", "reference"))
    for arrays in case.make_run_inputs(network):
        assert wb.compare(cpu.run(arrays), reference.run(arrays), steps=0)


def test_diff_gives_its_rounding_to_a_baseline_that_takes_it():
    model = make_quarter_model()
    for against in ("reference", make_quarter_model()):
        assert model.diff(VALUES, against=against, rounding="single", tolerance=0).agrees


@pytest.mark.parametrize("against", ["npu", "tflite-micro"])
def test_diff_allows_one_step_against_other_roundings(against):
    if against == "tflite-micro":
        pytest.importorskip("tflite_micro")
    gen = RandomGraphBuilder(1)
    model = wb.Model(gen.b.network(gen.add_conv(gen.input(1, 24, 24, 8), 16, (3, 3))))
    inputs = make_random_inputs(model.network)
    assert model.diff(inputs, against=against, rounding="single").agrees
    assert not model.diff(inputs, against=against, rounding="single", tolerance=0).agrees


def test_evaluate_gives_its_rounding_to_a_baseline_that_takes_it():
    # Single rounding gives [0, 1], so class 1. Double rounding gives the tie [1, 1], so class 0.
    samples = [(np.array([[1, 2, -9, -9, -9, -9]], np.int8), 1)]
    evaluation = make_quarter_model().evaluate(
        samples, rounding="single", against=["reference", "npu"]
    )
    assert evaluation.table["top_1"].tolist() == [1, 1, 0]


@pytest.mark.parametrize("backend", ["npu", "onnxruntime"])
def test_other_backends_reject_single_rounding(backend):
    model = make_quarter_model()
    with pytest.raises(
        UnsupportedError, match=f'{backend} backend does not take rounding="single"'
    ):
        model.compile(backend, rounding="single")
    with pytest.raises(UnsupportedError, match="does not take"):
        model.diff(backends=["cpu", backend], against="reference", rounding="single")


def test_other_formats_reject_single_rounding():
    model = wb.load(make_quarter_model().to_bytes("onnx"))
    with pytest.raises(UnsupportedError, match="format defines its rounding"):
        model.compile(rounding="single")


@pytest.mark.parametrize("rounding", ["Single", True, 1, ["single"]])
def test_unknown_rounding_is_rejected(rounding):
    model = make_quarter_model()
    for call in (model.compile, model.diff):
        with pytest.raises(InputError, match='rounding must be "double" or "single"'):
            call(rounding=rounding)
