import json

import numpy as np
import pytest
from safetensors.numpy import save

import workbench as wb
from tests.support.hub import download_or_skip
from tests.support.shared import get_shared_path
from workbench.errors import ModelFileError
from workbench.samples import mobilenet_v2
from workbench.sources import SAMPLE_BUILDERS
from workbench.sources.loader import Source


def make_tiny_weights():
    """Random weights with timm's names: a stem, three blocks, a head and three classes."""
    rng, weights = np.random.default_rng(0), {}
    for name, norm, shape in (
        ("conv_stem", "bn1", (4, 3, 3, 3)),
        ("blocks.0.0.conv_dw", "blocks.0.0.bn1", (4, 1, 3, 3)),
        ("blocks.0.0.conv_pw", "blocks.0.0.bn2", (2, 4, 1, 1)),
        ("blocks.1.0.conv_pw", "blocks.1.0.bn1", (6, 2, 1, 1)),
        ("blocks.1.0.conv_dw", "blocks.1.0.bn2", (6, 1, 3, 3)),
        ("blocks.1.0.conv_pwl", "blocks.1.0.bn3", (3, 6, 1, 1)),
        ("blocks.1.1.conv_pw", "blocks.1.1.bn1", (6, 3, 1, 1)),
        ("blocks.1.1.conv_dw", "blocks.1.1.bn2", (6, 1, 3, 3)),
        ("blocks.1.1.conv_pwl", "blocks.1.1.bn3", (3, 6, 1, 1)),
        ("conv_head", "bn2", (5, 3, 1, 1)),
    ):
        weights[f"{name}.weight"] = rng.normal(0, 0.4, shape)
        for part in ("weight", "bias", "running_mean", "running_var"):
            weights[f"{norm}.{part}"] = rng.uniform(0.3, 1, shape[0])
    weights |= {"classifier.weight": rng.normal(size=(3, 5)), "classifier.bias": np.ones(3)}
    return {name: array.astype(np.float32) for name, array in weights.items()}


def run_like_pytorch(weights, x):
    """The network as PyTorch defines it, on one C×H×W image."""

    def apply_conv(x, name, norm, stride=1, relu=True):
        kernel = weights[f"{name}.weight"]
        size = kernel.shape[-1]
        padded = np.pad(x, [(0, 0), (size // 2,) * 2, (size // 2,) * 2])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), axis=(1, 2))
        preprocessing = "cyxhw,cihw->cyx" if name.endswith("dw") else "iyxhw,oihw->oyx"
        y = np.einsum(preprocessing, windows[:, ::stride, ::stride], kernel)
        gain, bias, mean, variance = (
            weights[f"{norm}.{part}"][:, None, None]
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        y = (y - mean) / np.sqrt(variance + 1e-5) * gain + bias
        return y.clip(0, 6) if relu else y

    def apply_block(x, name, stride):
        x = apply_conv(
            apply_conv(x, f"{name}.conv_pw", f"{name}.bn1"),
            f"{name}.conv_dw",
            f"{name}.bn2",
            stride,
        )
        return apply_conv(x, f"{name}.conv_pwl", f"{name}.bn3", relu=False)

    x = apply_conv(apply_conv(x, "conv_stem", "bn1", 2), "blocks.0.0.conv_dw", "blocks.0.0.bn1")
    x = apply_block(
        apply_conv(x, "blocks.0.0.conv_pw", "blocks.0.0.bn2", relu=False), "blocks.1.0", 2
    )
    return apply_conv(x + apply_block(x, "blocks.1.1", 1), "conv_head", "bn2")


def test_built_model_matches_pytorch_semantics():
    weights = make_tiny_weights()
    x = np.random.default_rng(1).normal(size=(224, 224, 3)).astype(np.float32)
    program = mobilenet_v2.build_mobilenet_v2(weights, ["a", "b", "c"]).compile("reference")
    actual = program.run(x, capture=True).tensors["conv_head"][0]
    expected = run_like_pytorch(weights, x.transpose(2, 0, 1)).transpose(1, 2, 0)
    assert expected.std() > 0.1
    assert np.allclose(actual, expected, atol=1e-4)


def test_sample_is_built_once_with_labels_and_normalization(monkeypatch, tmp_path):
    hub = {
        mobilenet_v2.WEIGHTS: save(make_tiny_weights()),
        mobilenet_v2.LABELS: json.dumps({"id2label": {"2": "c", "0": "a, an", "1": "b"}}).encode(),
    }
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    monkeypatch.setattr(
        mobilenet_v2, "read_source", lambda address: Source(hub.pop(address), address)
    )
    monkeypatch.setattr(mobilenet_v2, "_CALIBRATION_IMAGE_COUNT", 2)
    for _ in range(2):  # the second finds the hub empty
        model = wb.load("imagenet_mobilenet_v2.tflite")
    assert model.labels == ["a, an", "b", "c"]
    assert set(model.ops["dtype"]) == {"int8"}
    assert (
        "mean (123.68, 116.28, 103.53)"
        in model.prepare(next(mobilenet_v2.generate_calibration_images(1))).notes[0]
    )


def test_unreachable_hub_error_names_built_in_sample(monkeypatch, tmp_path):
    def raise_connection_error(*_, **__):
        raise OSError("No route to host.")

    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_connection_error)
    with pytest.raises(
        ModelFileError, match=r"(?s)unreachable.*sample mobilenet\.tflite.*No route"
    ):
        wb.load("imagenet_mobilenet_v2.tflite")


@pytest.mark.whole
@pytest.mark.parametrize("name", list(SAMPLE_BUILDERS))
def test_sample_classifies_photographs(name):
    cat, hopper = get_shared_path("images/cat.bmp"), get_shared_path("images/grace_hopper.bmp")
    download_or_skip(mobilenet_v2.WEIGHTS, mobilenet_v2.LABELS)
    program = wb.load(name).compile()
    assert program.run(hopper).top_k(1).table["label"][0] == "military uniform"
    assert program.run(cat).top_k(1).table["label"][0].endswith(" cat")
