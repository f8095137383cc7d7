"""Run a network on LiteRT's reference kernels or on tflite-micro, in this process."""

import ctypes
import os
from contextlib import contextmanager

import flatbuffers
import numpy as np
import pytest

from workbench.formats.tflite.reader import read_network
from workbench.formats.tflite.storage import to_int_list
from workbench.formats.tflite.writer import write_network
from workbench.runtime import external_runtimes

M_PERTURB = -6


@contextmanager
def zero_heap_allocations():
    """Make malloc return zeros, so that tflite-micro's arena does not depend on earlier tests."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_PERTURB, external_runtimes.ZEROING_PERTURB)
    try:
        yield
    finally:
        mallopt(M_PERTURB, int(os.environ.get("MALLOC_PERTURB_", 0)))


def _to_bytes(model):
    return model if isinstance(model, bytes) else write_network(getattr(model, "network", model))


def make_litert_runner(model):
    """Return a function from input arrays to output arrays, which keeps state between calls."""
    module = pytest.importorskip("ai_edge_litert.interpreter")
    interpreter = module.Interpreter(
        model_content=_to_bytes(model),
        experimental_op_resolver_type=module.OpResolverType.BUILTIN_REF,
    )
    interpreter.allocate_tensors()

    def run(arrays):
        for detail, array in zip(interpreter.get_input_details(), arrays, strict=True):
            interpreter.set_tensor(detail["index"], array)
        interpreter.invoke()
        return [interpreter.get_tensor(d["index"]) for d in interpreter.get_output_details()]

    return run


def make_tflm_runner(model, arena=8 << 20):
    """As `make_litert_runner`, on tflite-micro."""
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    data = _to_bytes(model)
    outputs = read_network(data).main.outputs
    with zero_heap_allocations():
        interpreter = runtime.Interpreter.from_bytes(data, arena_size=arena)

    def run(arrays):
        for position, array in enumerate(arrays):
            interpreter.set_input(array, position)
        interpreter.invoke()
        return [np.array(interpreter.get_output(position)) for position in range(len(outputs))]

    return run


def capture_on_litert(model, arrays):
    """Return every op's results in one run, by tensor index."""
    pytest.importorskip("ai_edge_litert")
    return external_runtimes.capture_litert_tensors(_to_bytes(model), arrays)


def capture_on_tflm(model, arrays, arena=64 << 20):
    pytest.importorskip("tflite_micro")
    with zero_heap_allocations():
        return external_runtimes.capture_tflm_tensors(_to_bytes(model), arrays, arena)


def unpack_model(model):
    """Parse a file into LiteRT's own schema classes, which `pack_model` serializes again."""
    schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
    return schema.ModelT.InitFromPackedBuf(_to_bytes(model), 0)


def pack_model(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def read_normalized_content(file):
    """Return a file's content as LiteRT's classes read it, independent of its table order."""
    model = unpack_model(file)
    tables = {"buffer": model.buffers, "opcodeIndex": model.operatorCodes}
    for code in model.operatorCodes:
        code.builtinCode = max(code.builtinCode, vars(code).pop("deprecatedBuiltinCode"))
    for tensor in (tensor for graph in model.subgraphs for tensor in graph.tensors):
        if tensor.quantization and len(to_int_list(tensor.shape)) == 1:  # old files have this wrong
            tensor.quantization.quantizedDimension = 0
    model.metadataBuffer = [model.buffers[index] for index in to_int_list(model.metadataBuffer)]
    model.buffers = model.operatorCodes = None

    def normalize(item):
        """An absent field is the same as an empty one."""
        if isinstance(item, np.ndarray):
            return item.tobytes()
        if isinstance(item, list):
            return list(map(normalize, item))
        if not hasattr(item, "__dict__"):
            return item
        fields = ((k, normalize(tables[k][v] if k in tables else v)) for k, v in vars(item).items())
        return {name: value for name, value in fields if value}

    return normalize(model)
