"""Mutates generated models, and takes each through load, plan, compile and run.

    python -m tests.support.fuzzing FIRST COUNT

It prints a line for each seed before trying it, and one for each foreign exception, so that the
last line names the seed of a crash or a hang.
"""

import faulthandler
import random
import resource
import sys
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import cache

import numpy as np

import workbench as wb
from tests.support import tflite_cases, tosa_cases
from tests.support.random_graphs import make_random_network
from workbench.lowering.registry import FORMATS

TIMEOUT_SECONDS = 60
MEMORY_BYTES = 8 << 30
BOUNDARY_VALUES = [
    0,
    1,
    2,
    3,
    4,
    7,
    8,
    127,
    128,
    255,
    256,
    65535,
    2**31 - 1,
    2**31,
    2**32 - 2,
    2**32 - 1,
]


@cache
def make_seed_file(format, number):
    if format == "tosa":
        files = [file for file, _, _ in tosa_cases.VALID.values()]
        return files[number % len(files)]
    cases = tflite_cases.CASES
    network = (
        cases[number % len(cases)].make_network() if number % 4 else make_random_network(number, 3)
    )
    try:
        return wb.Model(network).to_bytes(format)
    except wb.UnsupportedError:  # ONNX cannot represent every TFLite op
        return make_seed_file(format, number + 1)


def make_mutated_file(seed):
    """Mutate bytes or, since most such files fail to load, the graph of a well-formed file."""
    rng, format = random.Random(seed), ("tflite", "onnx", "tosa")[seed % 3]
    data = make_seed_file(format, rng.randrange(600))
    if format != "tosa" and rng.random() < 0.75:
        with suppress(Exception):  # a mutation that the writer cannot serialize
            return mutate_graph(data, rng)
    return mutate_bytes(bytearray(data), rng)


def mutate_graph(data, rng):
    """Change one attribute, constant, shape, type or connection."""
    network = wb.load(data).network
    graph = rng.choice(network.graphs)
    op = rng.choice(graph.ops)
    tensor = rng.choice([*op.operands, *op.outputs])
    number = rng.choice([-3, -1, 0, 1, 2, 3, 5, 64, rng.choice(BOUNDARY_VALUES[:-3]), -(2**31)])

    def mutate_one_value(values):
        values = np.array(values)
        values.flat[rng.randrange(values.size)] = np.array(number).astype(values.dtype)
        return values

    kind, constants = rng.random(), [t for t in op.operands if t.data is not None]
    numeric = [k for k, v in op.attributes.items() if np.asarray(v).dtype.kind in "iufb"]
    if kind < 0.35 and numeric:
        name = rng.choice(numeric)
        op.attributes[name] = mutate_one_value(op.attributes[name]).tolist()
    elif kind < 0.6 and constants:
        tensor = rng.choice(constants)
        tensor.data = mutate_one_value(tensor.data)
    elif kind < 0.7 and tensor.quantization:
        scales = tensor.quantization.scales * np.float32(10.0 ** rng.randint(-30, 30))
        tensor.quantization = replace(tensor.quantization, scales=scales)
    elif kind < 0.8:
        op.inputs[rng.randrange(len(op.inputs))] = rng.choice([None, *graph.tensors])
    else:
        if kind < 0.93:
            tensor.shape = tuple(np.abs(mutate_one_value(tensor.shape)).clip(0, 70).tolist())
        else:
            tensor.dtype = np.dtype(rng.choice(["i1", "u1", "i2", "i4", "i8", "f2", "f4", "?"]))
        if tensor.data is not None:
            tensor.data = np.resize(tensor.data, tensor.shape).astype(tensor.dtype)
    if rng.random() < 0.5:  # so that no declared shape exposes the mutation
        for result in (result for op in graph.ops for result in op.outputs):
            result.signature = (-1,) * len(result.shape)
    return FORMATS[network.format].write(network)


def mutate_bytes(data, rng):
    for _ in range(rng.choice([1, 1, 1, 2, 3, 8])):
        offset, kind = rng.randrange(len(data)), rng.random()
        if kind < 0.35:
            data[offset] ^= 1 << rng.randrange(8)
        elif kind < 0.6:
            data[offset] = rng.choice([rng.randrange(256), rng.randrange(12)])
        elif kind < 0.97:
            offset -= offset % 4
            data[offset : offset + 4] = rng.choice(BOUNDARY_VALUES).to_bytes(4, "little")
        else:
            del data[offset + 1 :]
    return bytes(data)


def run_all_stages(data, backend):
    """Return the stage that the file reached before it was rejected."""
    reached = "refused at load"
    try:
        model = wb.load(data)
        reached = "refused later"
        repr(model)
        model.graph()._repr_html_()
        model.plan()
        model.run(backend=backend)
    except wb.WorkbenchError:
        return reached
    return "ran"


def main(first, count):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    wb.limits.tensor_bytes, wb.limits.loop_iterations = 4 << 20, 100
    warnings.simplefilter("ignore")
    faulthandler.enable()
    outcomes = Counter()
    for seed in range(first, first + count):
        print(f"seed {seed}", flush=True)
        faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
        data = make_mutated_file(seed)
        try:
            outcomes[
                run_all_stages(data, ("cpu", "reference", "cpu", "npu", "onnxruntime")[seed % 5])
            ] += 1
        except Exception as error:
            frame = [
                f for f in traceback.extract_tb(error.__traceback__) if "workbench" in f.filename
            ][-1]
            print(f"FOREIGN seed {seed}: {error!r:.200} at {frame.filename}:{frame.lineno}")
            outcomes["foreign"] += 1
    print(dict(outcomes))
    return bool(outcomes["foreign"]) or not outcomes["ran"]


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
