"""The public float models, seeded inputs for them, and a measure of their quantized versions."""

from functools import cache

import numpy as np
from PIL import Image

import workbench as wb
from tests.support.shared import get_shared_path

PHOTOGRAPHS = ("bird_segmentation.bmp", "cat.bmp", "face.jpg", "grace_hopper.bmp", "pets.jpg")
# The range of the inputs. A model that takes no image gets uniform noise.
FLOAT_MODELS = {
    "models/vww_96_float": (0, 1),
    "models/pretrainedResnet": (0, 255),
    "models/kws_ref_model_float32": (-20, 20),
    "models/trained_lstm": (0, 1),
    "field/mediapipe_face_detection_short_range": (-1, 1),
    "field/mediapipe_iris_landmark": (0, 1),
    "field/ulfd_version-RFB-320_without_postprocessing": (-1, 1),
    "field/dtln_model_1": (0, 1),
    "field/dtln_model_quant_1": (0, 1),
    "field/oww_computer_v2": (-20, 20),
}


@cache
def _load_photograph(name):
    return Image.open(get_shared_path(f"images/{name}")).convert("RGB")


def generate_samples(model, bounds, count, seed):
    """Return `count` lists of inputs within `bounds`. Images are random crops of photographs."""
    rng = np.random.default_rng(seed)

    def generate_values(shape):
        if len(shape) != 4 or shape[3] != 3:
            return rng.random(shape)
        image = _load_photograph(rng.choice(PHOTOGRAPHS))
        size = np.multiply(image.size, rng.uniform(0.4, 1))
        corner = (image.size - size) * rng.random(2)
        crop = image.resize(shape[2:0:-1], Image.Resampling.BILINEAR, (*corner, *(corner + size)))
        return np.asarray(crop)[None] / 255

    low, high = bounds
    return [
        [np.float32(low + (high - low) * generate_values(tensor.shape)) for tensor in model.inputs]
        for _ in range(count)
    ]


def load_float_model(name):
    return wb.load(get_shared_path(f"{name}.tflite"))


def run_samples(model, samples):
    """Return each dequantized output as [sample, element], with every run from a fresh state."""
    program, runs = model.compile(), []
    for arrays in samples:
        program.reset()
        outputs = program.run(arrays).arrays
        runs.append([t.dequantize(a).ravel() for t, a in zip(model.outputs, outputs, strict=True)])
    return [np.array(rows, np.float64) for rows in zip(*runs, strict=True)]


def compare_snr_db(source, baseline, candidate, samples):
    """Return both models' SNR in their worst output, and the standard error of the difference.

    The standard error comes from a paired bootstrap over `samples`.
    """
    expected = run_samples(source, samples)
    counts = np.random.default_rng(0).multinomial(
        len(samples), [1 / len(samples)] * len(samples), 200
    )
    counts[0] = 1
    signals = counts @ np.transpose([np.sum(rows**2, axis=1) for rows in expected])

    def compute_snr_db(model):
        pairs = zip(run_samples(model, samples), expected, strict=True)
        errors = counts @ np.transpose([np.sum((a - b) ** 2, axis=1) for a, b in pairs])
        return np.min(10 * np.log10(signals / errors), axis=1)

    before, after = map(compute_snr_db, (baseline, candidate))
    return before[0], after[0], np.std(after - before)
