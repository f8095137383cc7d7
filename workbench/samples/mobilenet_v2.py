"""MobileNetV2 for ImageNet, built on first use from weights on the Hugging Face hub."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter
from safetensors.numpy import load

from workbench.api.builder import Builder
from workbench.api.model import Model
from workbench.data.normalization import IMAGENET
from workbench.errors import InputError, ModelFileError
from workbench.graph import Tensor
from workbench.sources.loader import read_source
from workbench.utils.filesystem import get_cache_root

WEIGHTS = "hf://timm/mobilenetv2_100.ra_in1k/model.safetensors"
LABELS = "hf://microsoft/resnet-50/config.json"
SIZE = 224
_BUILD_VERSION = 1  # part of the cache directory's name: raise it when the built models change
_STRIDES = (1, 2, 2, 2, 1, 2, 1)  # of each stage's first block
_EPSILON = 1e-5  # of batch normalization
_CALIBRATION_IMAGE_COUNT = 48


def get_sample_path(name: str) -> Path:
    """Return the path of the cached sample `name`, building it first if necessary."""
    path = get_cache_root() / f"imagenet-{_BUILD_VERSION}" / name
    if path.exists():
        return path
    try:
        weights = load(read_source(WEIGHTS).data)
        names = json.loads(read_source(LABELS).data)["id2label"]
    except ModelFileError as error:
        raise ModelFileError(
            f"{name} is built from files on the Hugging Face hub, which is unreachable. "
            f"The built-in sample mobilenet.tflite needs no download.\n{error}"
        ) from error
    model = build_mobilenet_v2(weights, [names[str(index)] for index in range(len(names))])
    if not name.endswith("_float.tflite"):
        # Corrections that are fitted to synthetic images may not suit photographs.
        images = generate_calibration_images(_CALIBRATION_IMAGE_COUNT)
        model = model.quantize(images, equalize=False, correct_bias=False)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot create {path.parent}: {error.strerror}. Set WORKBENCH_CACHE to another path."
        ) from error
    model.save(path)
    return path


def build_mobilenet_v2(weights: Mapping[str, np.ndarray], labels: list[str]) -> Model:
    """Build the float model from `weights`, which have timm's names and layouts."""
    b = Builder("imagenet_mobilenet_v2_float.tflite")

    def add_conv(
        x: Tensor, name: str, norm: str, stride: int = 1, activation: str = "RELU6"
    ) -> Tensor:
        gain, shift, mean, variance = (
            weights[f"{norm}.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
        )
        gain = gain / np.sqrt(variance + _EPSILON)
        kernel = weights[f"{name}.weight"] * gain[:, None, None, None]  # as O×I×H×W
        if stride > 1:
            # PyTorch pads both sides, where SAME would pad only the far one.
            x = b.pad(x, np.array([[0, 0], [1, 1], [1, 1], [0, 0]], np.int32), name=f"{name}.pad")
        is_depthwise = name.endswith("_dw")
        kernel = kernel.transpose((1, 2, 3, 0) if is_depthwise else (0, 2, 3, 1))
        result: Tensor = b.op(
            "DEPTHWISE_CONV_2D" if is_depthwise else "CONV_2D",
            x,
            b.constant(kernel, name=f"{name}.weight"),
            b.constant(shift - mean * gain, name=f"{name}.bias"),
            name=name,
            stride=stride,
            padding="VALID" if stride > 1 else "SAME",
            activation=activation,
        )
        return result

    def add_inverted_residual(x: Tensor, name: str, stride: int) -> Tensor:
        expands = f"{name}.conv_pwl.weight" in weights
        y = add_conv(x, f"{name}.conv_pw", f"{name}.bn1") if expands else x
        y = add_conv(y, f"{name}.conv_dw", f"{name}.bn{1 + expands}", stride)
        projection = f"{name}.conv_pwl" if expands else f"{name}.conv_pw"
        y = add_conv(y, projection, f"{name}.bn{2 + expands}", activation="NONE")
        return b.add(x, y, name=f"{name}.add") if x.shape == y.shape else y

    x = add_conv(b.input((1, SIZE, SIZE, 3), name="picture"), "conv_stem", "bn1", stride=2)
    for stage, stride in enumerate(_STRIDES):
        block = 0
        while f"blocks.{stage}.{block}.conv_dw.weight" in weights:
            x = add_inverted_residual(x, f"blocks.{stage}.{block}", 1 if block else stride)
            block += 1
    x = b.mean(add_conv(x, "conv_head", "bn2"), np.array([1, 2], np.int32), name="pool")
    dense = (b.constant(weights[key], name=key) for key in ("classifier.weight", "classifier.bias"))
    scores = b.softmax(b.fully_connected(x, *dense, name="classifier"), name="scores")
    return b.build(scores, labels=labels, mean=IMAGENET.mean, std=IMAGENET.std)


def generate_calibration_images(count: int) -> Iterator[Image.Image]:
    """Yield "dead leaves" images: random discs, whose statistics resemble a photograph's."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        image = Image.new("RGB", (2 * SIZE, 2 * SIZE), "grey")
        pen = ImageDraw.Draw(image)
        light, contrast, vividness = rng.uniform((60, 30, 5), (190, 90, 60))
        radii = rng.uniform(3, 20) / np.sqrt(rng.uniform(0.002, 1, 2000))
        for radius in radii:
            colour = rng.normal(light, contrast) + rng.normal(0, vividness, 3)
            x, y = rng.uniform(0, 2 * SIZE, 2)
            pen.circle((x, y), radius, tuple(int(part) for part in colour.clip(0, 255)))
        yield image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 2))).reduce(2)
