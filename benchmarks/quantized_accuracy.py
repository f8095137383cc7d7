"""Held-out accuracy of `quantize`: in each mode, on unbalanced models and on balanced ones.

python -m benchmarks.quantized_accuracy

It also reports the peak memory of `evaluate`.
"""

import multiprocessing
import resource
import warnings

import numpy as np

import workbench as wb
from tests.support.drawn import HELD_OUT, draw, generate_test_set, generate_training_set
from tests.support.float_models import (
    FLOAT_MODELS,
    compare_snr_db,
    generate_samples,
    load_float_model,
)
from tests.support.unbalanced import LINEAR_LAYERS, make_unbalanced_sample

UNCORRECTED = {"equalize": False, "correct_bias": False}
QUANTIZATION_MODES = {
    "int8, min-max": {},
    "int8, without corrections": UNCORRECTED,
    "int8, percentile": {"calibration": "percentile"},
    "int8, MSE": {"calibration": "mse"},
    "int16, min-max": {"activations": "int16"},
    "int8 with int4 weights": {"weights": "int4"},
}


def measure_peak_mebibytes(image_count: int) -> float:
    wb.load("mobilenet.tflite").evaluate(map(draw, range(image_count)))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in KiB


def report_evaluation_memory() -> None:
    for image_count in (1, 500, 5000):  # the first fills the cache of compiled code
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            peak_mebibytes = pool.apply(measure_peak_mebibytes, [image_count])
            print(f"{image_count:,} images: {peak_mebibytes:.1f} MiB at most")


def report_modes() -> None:
    source = wb.load("mobilenet_float.tflite")
    baselines = [
        source.quantize(generate_training_set(300), **options)
        for options in QUANTIZATION_MODES.values()
    ]
    baselines.append(wb.load("mobilenet.tflite"))
    table = source.evaluate(generate_test_set(len(HELD_OUT)), against=baselines).table
    table["run"] = ["float32", *QUANTIZATION_MODES, "int8, standard converter"]
    print(table.to_string(index=False, float_format="{:.2%}".format))


def report_unbalanced_samples() -> None:
    """Scale two seeded channels of each linear layer by 150, one at a time."""
    rng, samples = np.random.default_rng(0), generate_training_set(100)
    for layer, (writers, _) in enumerate(LINEAR_LAYERS):
        for channel in rng.choice(8 * (layer + 1), 2, replace=False):
            model = make_unbalanced_sample(layer, channel)
            models = [model.quantize(samples, **UNCORRECTED), model.quantize(samples)]
            result = model.evaluate(generate_test_set(len(HELD_OUT)), against=models)
            in_float, before, after = result.table["top_1"]
            arenas = " and ".join(f"{item.plan().total:,}" for item in models)
            print(
                f"op {writers[0]}, channel {channel}: float {in_float:.2%}, uncorrected "
                f"{before:.2%}, default {after:.2%}; arenas of {arenas} bytes",
                flush=True,
            )


def report_balanced_models() -> None:
    """Compare the worst output's SNR with and without corrections, on held-out inputs."""
    model = wb.load("mobilenet_float.tflite")
    held_out = np.float32(generate_test_set(len(HELD_OUT))[0][:300, None] / 127.5 - 1)
    report_snr_change(model, generate_training_set(100), list(held_out))
    for name, bounds in FLOAT_MODELS.items():
        model = load_float_model(name)
        report_snr_change(model, *(generate_samples(model, bounds, 100, seed) for seed in (0, 1)))


def report_snr_change(model: wb.Model, samples: object, held_out: list) -> None:
    # Float inputs and outputs admit the models whose outputs no int8 scale holds.
    plain = model.quantize(samples, float_io=True, **UNCORRECTED)
    default = model.quantize(samples, float_io=True)
    before, after, standard_error = compare_snr_db(model, plain, default, held_out)
    applied = [item.name for item in default.transform_result.corrections if item.is_applied]
    print(
        f"{model.name}: {before:.1f} to {after:.1f} dB, standard error {standard_error:.1f}; "
        f"{', '.join(applied) or 'no correction'}",
        flush=True,
    )


def main() -> None:
    warnings.filterwarnings("ignore", "Left in float|Quantization makes")
    report_evaluation_memory()
    report_modes()
    report_unbalanced_samples()
    report_balanced_models()


if __name__ == "__main__":
    main()
