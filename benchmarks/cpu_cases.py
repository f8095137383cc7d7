"""The models that `benchmarks.cpu` times, each with inputs, and how they are classified."""

import re
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import numpy as np

import workbench as wb
from benchmarks import cpu_networks
from tests.support.shared import SHARED, load_examples

MINILM, TOKENS = "hf://Xenova/all-MiniLM-L6-v2/onnx/{}.onnx", 128
UNSEEN_MODULE = "benchmarks.cpu_unseen"
SILERO_SAMPLES = 576  # 32 ms at 16 kHz, after 64 samples of context


def load_file_case(path):
    """Return the model at `path` and its first example, or else a photograph or random inputs."""
    model = wb.load(path)
    if (examples := path.with_suffix(".examples.npz")).exists():
        return model, load_examples(examples)[0][0]
    if (
        len(model.inputs) == 1
        and len(shape := model.inputs[0].shape) == 4
        and sorted(shape)[2] > 60
    ):
        with suppress(wb.InputError):
            return model, model.prepare(SHARED / "images/grace_hopper.bmp").arrays
    return model, model.prepare().arrays


def load_silero_case(path):
    """The file gives neither the input length nor the sample rate."""
    shapes = {"input": (1, SILERO_SAMPLES), "state": (2, 1, 128)}
    samples = np.random.default_rng(0).normal(0, 0.1, shapes["input"]).astype(np.float32)
    state = np.zeros(shapes["state"], np.float32)
    return wb.load(path, shapes=shapes), [samples, state, np.array(16000)]


def load_minilm_case(file):
    names = ("input_ids", "attention_mask", "token_type_ids")
    model = wb.load(MINILM.format(file), shapes=dict.fromkeys(names, (1, TOKENS)))
    tokens = np.random.default_rng(0).integers(1000, 20000, (1, TOKENS))
    return model, [tokens, np.ones_like(tokens), np.zeros_like(tokens)]


def list_file_cases(directory):
    for path in sorted((SHARED / directory).iterdir()):
        if path.suffix in (".tflite", ".onnx"):
            load_case = load_silero_case if path.name.startswith("silero") else load_file_case
            yield path.name.removesuffix(".tflite"), partial(load_case, path)


def list_case_groups():
    """Return, by group, the (name, function) pairs; each function returns a model and inputs."""
    groups = {
        "models": [*list_file_cases("models")],
        "field": [*list_file_cases("field")],
        "MiniLM": [
            ("MiniLM", partial(load_minilm_case, "model")),
            ("MiniLM quantized", partial(load_minilm_case, "model_quantized")),
        ],
        "synthetic": [*cpu_networks.list_cases()],
    }
    if find_spec(UNSEEN_MODULE):
        groups["unseen"] = [*import_module(UNSEEN_MODULE).list_cases()]
    return groups


def get_data_kind(model):
    """Return the dtype in which the op of `model` with the most MACs reads its data.

    "dynamic" has integer weights, and quantizes float data as it runs.
    """
    macs, graph = model.analysis.macs, model.network.main
    heaviest = max(graph.ops, key=lambda op: macs.get(op, 0))
    kinds = [tensor.dtype.kind for tensor in heaviest.operands[:2]]
    if heaviest.type == "MatMulInteger" or kinds in (["f", "i"], ["f", "u"]):
        return "dynamic"
    data = heaviest.inputs[2 if heaviest.type == "TRANSPOSE_CONV" else 0]
    for op in graph.ops:
        if op.type == "DequantizeLinear" and data in op.outputs:
            data = op.inputs[0]
    return "float" if data.dtype.kind == "f" else data.dtype.name


def is_recurrent(model):
    ops = (op for graph in model.network.graphs for op in graph.ops)
    return any(re.search("LSTM|GRU|RNN|SVDF", op.type) for op in ops)


def list_call_forms(model, arrays):
    """Return each way to pass `arrays` to `Program.run`, by name."""
    is_single = len(arrays) == 1
    forms = {"array": arrays[0]} if is_single else {}
    forms |= {"list": list(arrays), "tuple": tuple(arrays)}
    forms["dict"] = {tensor.name: array for tensor, array in zip(model.inputs, arrays, strict=True)}
    unbatched = [array[0] if array.ndim > 1 and len(array) == 1 else array for array in arrays]
    if any(new is not old for new, old in zip(unbatched, arrays, strict=True)):
        forms["no batch axis"] = unbatched[0] if is_single else unbatched
    return forms
