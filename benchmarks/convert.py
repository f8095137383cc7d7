"""Converts public models to .tflite, and checks them on LiteRT and tflite-micro.

    python -m benchmarks.convert [field] [light] [minilm] [tosa] [sweep]

For each model: the CPU seconds of `convert_to_tflite`, its ops and transposes against onnx2tf's,
and its error on each runtime. `sweep` runs all ONNX node tests, all TOSA vectors and 600 random
graphs, each of which must match or be refused by name. A random graph counts as refused only if
onnxruntime refuses it.
"""

import sys
import time
import zipfile
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

import workbench as wb
from tests.formats.onnx.test_node_tests import collect_numeric_cases
from tests.support import conversion
from tests.support.external_runtimes import capture_on_litert, capture_on_tflm, make_tflm_runner
from tests.support.shared import SHARED

TOSA_VECTORS = SHARED / "vectors/tosa-vectors.zip"
ARENA_BYTES = 256 << 20


def convert_and_describe(name: str, source: wb.Model) -> tuple[wb.Model, str]:
    start = time.process_time()
    converted = source.convert_to_tflite()
    seconds, counts = time.process_time() - start, conversion.count_ops(converted)
    peer_ops, peer_transposes = conversion.ONNX2TF_COUNTS.get(name, ("-", "-"))
    return converted, (
        f"{name}: {seconds:.2f} s, {counts.total()} ops (onnx2tf {peer_ops}), "
        f"{counts['TRANSPOSE']} transposes (onnx2tf {peer_transposes})"
    )


def measure_onnx_model(location: str | Path) -> None:
    """Print the error of the outputs against onnxruntime's, as a fraction of their range."""
    name = Path(location).stem
    source = wb.load(location, conversion.SHAPES.get(name))
    converted, description = convert_and_describe(name, source)
    data = source.source.data
    if name.startswith("light_"):
        data = conversion.load_light_model(name)
        converted = wb.load(data).convert_to_tflite()
    inputs = source.prepare(fill="random").arrays
    expected = conversion.run_on_onnxruntime(data, inputs)
    measure = partial(conversion.measure_output_error, converted, inputs, expected)
    tflm_error = "lacks an op"
    if conversion.is_accepted_by_tflm(converted):
        tflm_error = f"{measure(partial(make_tflm_runner, arena=ARENA_BYTES)):.1e}"
    print(f"{description}; LiteRT {measure():.1e}, tflite-micro {tflm_error}", flush=True)


def measure_tosa_models() -> None:
    """Print the largest own error of an op, in steps."""
    with zipfile.ZipFile(TOSA_VECTORS) as archive:
        for name in conversion.list_tosa_cases(archive):
            if name.startswith("model_"):
                source, inputs, _ = conversion.load_tosa_case(archive, name)
                converted, description = convert_and_describe(name, source)
                litert, tflm = (
                    conversion.measure_own_steps(source, converted, inputs, capture)
                    for capture in (capture_on_litert, capture_on_tflm)
                )
                print(f"{description}; steps on LiteRT {litert:g}, on tflite-micro {tflm:g}")


def run_sweep() -> None:
    with zipfile.ZipFile(TOSA_VECTORS) as archive:
        names = [name for name in conversion.list_tosa_cases(archive) if "model_" not in name]
        suites = {
            "ONNX node tests": {
                case.name: partial(conversion.check_node_test, case)
                for case in collect_numeric_cases()
            },
            "TOSA vectors": {
                name: partial(conversion.check_example, *conversion.load_tosa_case(archive, name))
                for name in names
            },
            "Random graphs": {
                str(seed): partial(conversion.check_random_graph, seed, seed >= 400)
                for seed in range(600)
            },
        }
    for title, checks in suites.items():
        outcomes, wrong = Counter[bool](), []
        for name, check in checks.items():
            try:
                with np.errstate(all="ignore"):
                    outcomes[check()] += 1
            except AssertionError, RuntimeError, ValueError:  # LiteRT raises the last two
                wrong.append(name)
        print(
            f"{title}: {outcomes[True]} match, {outcomes[False]} are refused; wrong: {wrong}",
            flush=True,
        )


if __name__ == "__main__":
    onnx_locations: dict[str, list[str] | list[Path]] = {
        "field": sorted((SHARED / "field").glob("*.onnx")),
        "light": sorted(conversion.LIGHT_MODELS_DIRECTORY.glob("*.onnx")),
        "minilm": [conversion.MINILM],
    }
    for part in sys.argv[1:] or [*onnx_locations, "tosa"]:
        for location in onnx_locations.get(part, ()):
            measure_onnx_model(location)
        if action := {"tosa": measure_tosa_models, "sweep": run_sweep}.get(part):
            action()
