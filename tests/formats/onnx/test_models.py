"""Whole models load, draw, plan, run on cpu, and agree with onnxruntime op by op."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import workbench as wb
from tests.support.hub import download_or_skip
from tests.support.onnx_models import assert_agrees_op_by_op, generate_inputs

LIGHT_MODELS = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))


def check_model(model, inputs):
    assert "<img" in model.graph()._repr_html_()
    plan = model.plan()
    assert plan.size >= plan.lower_bound > 0
    program = assert_agrees_op_by_op(model.network, inputs, "cpu")
    assert program.executor.name == "graph"
    assert {placement.backend for placement in program.placements.values()} == {"cpu"}


def test_onnx_package_has_nine_light_models():
    assert len(LIGHT_MODELS) == 9


@pytest.mark.parametrize(
    "file",
    [
        pytest.param(f, id=f.stem, marks=[] if "squeeze" in f.stem else pytest.mark.whole)
        for f in LIGHT_MODELS
    ],
)
def test_light_cnn_matches_onnxruntime(file):
    model = wb.load(file)
    check_model(model, generate_inputs(model.network))


@pytest.mark.whole
@pytest.mark.parametrize("name", ["model", "model_quantized"])
def test_minilm_matches_onnxruntime(name):
    source = f"hf://Xenova/all-MiniLM-L6-v2/onnx/{name}.onnx"
    download_or_skip(source)
    model = wb.load(source, shapes={"batch_size": 2, "sequence_length": 19})
    tokens = np.random.default_rng(0).integers(1000, 30000, (2, 19))
    mask = (np.arange(19) < [[19], [11]]).astype(np.int64)
    assert model.outputs[0].shape == (2, 19, 384)
    check_model(model, [tokens, mask, np.zeros_like(tokens)])
