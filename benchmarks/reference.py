"""The reference backend against LiteRT's reference kernels, and the cost of tracing core ops.

    OPENBLAS_NUM_THREADS=1 python -m benchmarks.reference

Needs ai-edge-litert, and the models in ../shared.
"""

from functools import partial
from timeit import repeat

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import workbench as wb
from tests.support.shared import SHARED
from workbench.core import ops
from workbench.core.graph import Value

MODELS = ("tf2_mobilenet_v2_1.0_224_ptq", "mobilenet_v2_1.0_224_quant", "vww_96_int8")


def measure_best_seconds(name: str) -> tuple[float, float]:
    """Return Workbench's and LiteRT's times, each the minimum of interleaved runs."""
    path = SHARED / f"models/{name}.tflite"
    model = wb.load(path)
    (tensor,) = model.inputs
    x = np.random.default_rng(0).integers(0, 128, tensor.shape).astype(tensor.dtype)
    litert = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    litert.allocate_tensors()
    litert.set_tensor(litert.get_input_details()[0]["index"], x)
    runs = (partial(model.compile("reference").run, x), litert.invoke)
    times = [[repeat(run, repeat=1, number=1)[0] for run in runs] for _ in range(7)]
    workbench_seconds, litert_seconds = np.min(times, axis=0)
    return workbench_seconds, litert_seconds


def trace_100_000_nodes() -> None:
    x = Value((1, 8, 8, 4), np.dtype(np.float32), [])
    for _ in range(25_000):
        x = ops.clamp(ops.reshape(ops.mul(ops.add(x, x), 2), shape=x.shape), min_val=0, max_val=6)


if __name__ == "__main__":
    for name in MODELS:
        workbench_seconds, litert_seconds = measure_best_seconds(name)
        speed = litert_seconds / workbench_seconds
        print(f"{name}: {workbench_seconds * 1e3:.1f} ms, {speed:.2f}× LiteRT's reference speed")
    print(f"tracing 100,000 nodes: {min(repeat(trace_100_000_nodes, repeat=3, number=1)):.2f} s")
