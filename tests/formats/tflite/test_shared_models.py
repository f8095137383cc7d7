"""The public models in ../shared, against their examples and the runtime that produced them."""

import csv
from functools import lru_cache

import numpy as np
import pytest

import workbench as wb
from tests.support import external_runtimes
from tests.support.shared import get_shared_model_path, get_shared_path, load_examples
from workbench.formats.tflite.reader import read_network
from workbench.formats.tflite.writer import write_network

QUICK_MODELS = (
    "hello_world_int8 keyword_scrambled kws_ref_model_float32 split_concat trained_lstm_int8"
)
SLOW_MODELS = """ad01_int8 deeplabv3_mnv2_dm05_pascal_quant kws_ref_model micro_speech_quantized
mobilenet_v1_0.25_128_quant mobilenet_v2_1.0_224_quant model_ToyCar_quant_fullint person_detect
pretrainedResnet pretrainedResnet_quant tf2_mobilenet_v2_1.0_224_ptq traffic_model trained_lstm
vww_96_float vww_96_int8 audio_preprocessor_int8"""
MISSING_OPS = {
    "split_concat_edgetpu": ["edgetpu-custom-op"],
}
parametrize_models = pytest.mark.parametrize(
    "name",
    [
        *QUICK_MODELS.split(),
        *(pytest.param(name, marks=pytest.mark.whole) for name in SLOW_MODELS.split()),
    ],
    scope="module",
)


def read_expected_runtimes():
    with get_shared_path("models/models.csv").open() as file:
        return {row["name"]: row["expected_from"] for row in csv.DictReader(file)}


def load_model_examples(name):
    return load_examples(get_shared_path(f"models/{name}.examples.npz"))


@lru_cache(1)
def compute_runtime_tensors(name):
    run = (
        external_runtimes.capture_on_tflm
        if read_expected_runtimes()[name] == "tflite-micro"
        else external_runtimes.capture_on_litert
    )
    return run(get_shared_model_path(name).read_bytes(), load_model_examples(name)[0][0])


def has_undefined_shift(op):
    """Return whether the runtimes shift an int32 by over 30 bits, which is undefined in C."""
    if op.type != "MUL" or not op.outputs[0].quantization:
        return False
    a, b, product = (tensor.quantization.scale for tensor in (*op.inputs, *op.outputs))
    return a * b / product >= 2**30


def can_overflow(op):
    """Return whether an int32 sum can overflow, so that it wraps where a float sum does not."""
    if op.type != "SVDF" or not op.outputs[0].quantization:
        return False
    weights, bias = (np.abs(tensor.data.astype(np.int64)) for tensor in op.inputs[2:4])
    return (weights.reshape(bias.size, -1).sum(axis=1) * 2**15 + bias).max() >= 2**31


def test_model_lists_cover_every_shared_model():
    assert read_expected_runtimes().keys() == {
        *QUICK_MODELS.split(),
        *SLOW_MODELS.split(),
        *MISSING_OPS,
        "person_detect_vela",  # tested with the NPU's other precompiled files
    }


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@parametrize_models
def test_outputs_and_tensors_match_external_runtime(name, backend):
    program, runs = wb.load(get_shared_model_path(name)).compile(backend), load_model_examples(name)
    for inputs, outputs in runs:
        verdict = wb.compare(program.run(inputs), outputs, atol=1e-4, rtol=1e-4, steps=0)
        assert verdict, verdict.summary()
    program.reset()
    actual, expected = program.run(runs[0][0], capture=True).tensors, compute_runtime_tensors(name)
    assert len(expected) >= len(program.model.ops)
    undefined = {
        op.outputs[0].index for op in program.model.network.main.ops if has_undefined_shift(op)
    }
    for index in expected.keys() - undefined:
        expected_tensor = expected[index]
        atol = 1e-4 * np.abs(expected_tensor.astype(float)).max()
        verdict = wb.compare(actual[index], expected_tensor, atol=atol, rtol=0, steps=0)
        assert verdict, f"tensor {index}: {verdict.summary()}"


@parametrize_models
def test_each_op_is_within_one_lsb_of_onnxruntime(name):
    model = wb.load(get_shared_model_path(name))
    table = model.diff(load_model_examples(name)[0][0], backends="reference").table
    for op, row in zip(model.network.main.ops, table.itertuples(), strict=True):
        expected = "unchecked" if op.is_custom else "agrees"
        assert row.verdict == expected or can_overflow(op), f"{op}: {row.finding}"


@pytest.mark.parametrize("name", MISSING_OPS)
def test_model_with_custom_ops_loads_and_compile_names_them(name):
    model = wb.load(get_shared_model_path(name))
    assert len(model.graph().table) >= len(model.ops)
    assert model.plan().size >= max(tensor.nbytes for tensor in model.inputs)
    with pytest.raises(wb.UnsupportedError) as caught:
        model.compile()
    for code in MISSING_OPS[name]:
        assert f"op {model.ops.type.tolist().index(code)} {code}" in str(caught.value)


@pytest.mark.whole
@pytest.mark.parametrize("name", [*QUICK_MODELS.split(), *SLOW_MODELS.split(), *MISSING_OPS])
def test_shared_model_round_trips(name):
    data = get_shared_model_path(name).read_bytes()
    saved = write_network(read_network(data))
    assert external_runtimes.read_normalized_content(
        saved
    ) == external_runtimes.read_normalized_content(data)
    assert wb.load(saved).network.attachments == wb.load(data).network.attachments
