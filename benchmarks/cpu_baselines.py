"""The baseline runtimes at their fastest, as functions that set inputs, run and get outputs."""

import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from workbench.api.baseline_program import convert_for_litert
from workbench.errors import WorkbenchError
from workbench.formats.tflite.writer import write_network
from workbench.runtime.baselines.runs import (
    carry_state,
    export_with_state,
    list_litert_configurations,
    list_onnxruntime_configurations,
)

RUNTIMES = ("LiteRT", "onnxruntime", "OpenVINO")
OPENVINO_CONFIG = {
    "INFERENCE_NUM_THREADS": 1,
    "NUM_STREAMS": 1,
    "PERFORMANCE_HINT": "LATENCY",
    "INFERENCE_PRECISION_HINT": "f32",  # the default is bfloat16 where the processor has it
    "ENABLE_CPU_PINNING": False,
}


@cache
def _load_openvino():
    # Importing openvino sends telemetry through this package. None makes its import fail.
    sys.modules["openvino_telemetry"] = None
    import openvino.frontend

    return openvino, openvino.Core(), openvino.frontend.FrontEndManager()


def make_openvino_run(data, file_format, arrays, state):
    openvino, core, frontends = _load_openvino()
    frontend = frontends.load_by_framework(file_format)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"model.{file_format}")
        path.write_bytes(data)
        network = frontend.convert(frontend.load(str(path)))
        if network.is_dynamic():
            network.reshape(dict(enumerate(list(array.shape) for array in (*arrays, *state))))
        request = core.compile_model(network, "CPU", OPENVINO_CONFIG).create_infer_request()
    buffers = [array.copy() for array in (*arrays, *state)]
    for index, buffer in enumerate(buffers):
        request.set_input_tensor(index, openvino.Tensor(buffer, shared_memory=True))
    # The Python wrapper of `infer` spends 200 µs or more on dispatching arrays; its base does not.
    infer = super(type(request), request).infer

    def infer_in_place(values):
        for buffer, value in zip(buffers, values, strict=True):
            if value is not buffer:
                buffer[...] = value
        return list(infer({}, False, False).values())  # copies of the outputs

    return carry_state(infer_in_place, buffers[: len(arrays)], state)


def list_baseline_factories(model, arrays, pool):
    """Return (runtime, configuration, factory) triples. A factory raises if it cannot run `model`.

    OpenVINO compiles for seconds, so it starts now, on the thread pool `pool`.
    """
    network, is_tflite = model.network, model.format == "tflite"

    def make_run(file_format):
        data, state = (
            export_with_state(network) if file_format == "onnx" else (write_network(network), [])
        )
        return make_openvino_run(data, file_format, arrays, state)

    openvino = [
        ("OpenVINO", f".{file_format}", pool.submit(make_run, file_format).result)
        for file_format in (("tflite", "onnx") if is_tflite else ("onnx",))
    ]
    factories = [("onnxruntime", *c) for c in list_onnxruntime_configurations(network, arrays)]
    with suppress(WorkbenchError):  # an .onnx model may have no .tflite form
        case = (network, arrays) if is_tflite else convert_for_litert(network, arrays)
        factories += [("LiteRT", *c) for c in list_litert_configurations(*case)]
    return factories + openvino
