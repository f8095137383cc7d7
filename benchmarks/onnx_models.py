"""Compares the cpu backend with a fully optimized onnxruntime, on one thread each.

    python -m benchmarks.onnx_models

Runs the onnx package's nine light CNNs, and both MiniLM files from the Hugging Face hub.
"""

from functools import partial
from pathlib import Path
from timeit import timeit

import numpy as np
import onnx
import onnxruntime

import workbench as wb

LIGHT_MODELS_DIRECTORY = Path(onnx.__file__).parent / "backend/test/data/light"
MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx"


def measure_min_seconds(model: wb.Model) -> tuple[float, float]:
    """Return the minimum seconds per run of cpu and of onnxruntime, over interleaved runs."""
    inputs = {tensor.name: np.ones(tensor.shape, tensor.dtype) for tensor in model.inputs}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.to_bytes(), options)
    runs = (
        partial(model.compile("cpu", threads=1).run, inputs),
        partial(session.run, None, inputs),
    )
    times = [[timeit(run, number=1) for run in runs] for _ in range(9)]
    cpu_seconds, baseline_seconds = np.min(times, axis=0)
    return cpu_seconds, baseline_seconds


if __name__ == "__main__":
    sources = dict.fromkeys(map(str, sorted(LIGHT_MODELS_DIRECTORY.glob("*.onnx"))))
    for name in ("model", "model_quantized"):
        sources[f"{MINILM}/{name}.onnx"] = {"batch_size": 1, "sequence_length": 128}
    for source, shapes in sources.items():
        cpu_seconds, baseline_seconds = measure_min_seconds(wb.load(source, shapes))
        speedup = baseline_seconds / cpu_seconds
        print(
            f"{Path(source).stem}: {cpu_seconds * 1e3:.1f} ms, {speedup:.2f}× onnxruntime's speed"
        )
