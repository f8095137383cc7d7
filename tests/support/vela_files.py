"""Vela's output for any accelerator and memory mode, and its comparison with the original."""

import multiprocessing
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests.support.random_graphs import RandomGraphBuilder, make_random_inputs
from workbench.backends.npu.hardware import ACCELERATORS

# The second port of a U55 is read-only, so it has no dedicated-sram.
CONFIGURATIONS = [
    (name, mode)
    for name, accelerator in ACCELERATORS.items()
    for mode in ("shared-sram", "sram-only", "dedicated-sram")[: 2 + accelerator.is_u65]
]
_SYSTEMS = {
    "ethos-u55": "Ethos_U55_High_End_Embedded",
    "ethos-u65": "Ethos_U65_High_End",
    "ethos-u85": "Ethos_U85_SYS_DRAM_Mid",
}


def compile_to_file(model, accelerator="ethos-u55-256", memory_mode="shared-sram", *arguments):
    """Return Vela's output for `model` as a model, or None if Vela fails on it."""
    vela = pytest.importorskip("ethosu.vela.vela", reason="Vela is not installed")
    with tempfile.TemporaryDirectory() as directory:
        source, output = Path(directory, "model.tflite"), Path(directory, "model_vela.tflite")
        source.write_bytes(model.source.data if model.source else model.to_bytes())
        options = {
            "--output-dir": directory,
            "--accelerator-config": accelerator,
            "--memory-mode": memory_mode.title().replace("-", "_"),
            "--config": "Arm/vela.ini",
            "--system-config": _SYSTEMS[accelerator[:9]],
        }
        command = [str(source), *(word for pair in options.items() for word in pair), *arguments]

        def run_quietly():
            for descriptor in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            vela.main(command)

        # Vela aborts on some models, so it gets a process of its own.
        process = multiprocessing.get_context("fork").Process(target=run_quietly)
        process.start()
        process.join()
        return wb.load(output.read_bytes()) if output.exists() else None


def run_sequence(model, backend="reference", run_count=2, **options):
    """Return the outputs of consecutive runs on seeded inputs, which exercises state."""
    with model.compile(backend, **options) as program:
        return [
            array
            for seed in range(run_count)
            for array in program.run(make_random_inputs(model.network, seed)).arrays
        ]


def measure_max_error(actual, expected):
    pairs = zip(actual, expected, strict=True)
    return max(np.abs(a.astype(float) - b.reshape(a.shape)).max(initial=0) for a, b in pairs)


def make_random_model(seed):
    """Return a seeded graph, of int8, uint8 or int16, that Vela compiles at least in part."""
    dtype = ("int8", "int8", "uint8", "int16")[seed % 4]
    gen = RandomGraphBuilder(seed, dtype)
    x = gen.input(1, gen.sample_int(6, 20), gen.sample_int(6, 20), gen.pick([1, 3, 8, 20]))

    def add_resize(x):
        op_type = gen.pick(["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"])
        size = np.int32(x.shape[1:3]) * 2
        return gen.b.op(op_type, x, size, half_pixel_centers=gen.pick([False, True]))

    def add_depthwise(x):
        return gen.add_depthwise(x, (gen.pick([1, 3, 5]), 3))

    def add_cpu_branch(x):
        """Vela leaves GATHER on the CPU, so `x` passes from one `ethos-u` op to the next."""
        y = gen.add_conv(x, x.shape[3], (1, 1))
        y = gen.b.op("GATHER", y, np.int32(gen.rng.permutation(x.shape[3])), axis=3)
        return gen.b.add(x, y, **gen.sample_qparams(5))

    def add_transposed_conv(x):
        weights, shape = (
            gen.add_weights((5, 3, 3, x.shape[3])),
            [1, 2 * x.shape[1], 2 * x.shape[2], 5],
        )
        bias, options = gen.add_bias(x, weights, 5), {"stride": 2, **gen.sample_qparams()}
        return gen.b.op("TRANSPOSE_CONV", shape, weights, x, bias, padding="SAME", **options)

    layers = [gen.add_conv, gen.add_conv, add_depthwise, gen.add_pool, gen.pad, add_resize]
    layers += [gen.add_residual_block, gen.add_branches, add_cpu_branch, add_transposed_conv]
    for _ in range(gen.sample_int(2, 6)):
        x = gen.pick(layers if x.size < 20_000 else [gen.add_conv])(x)
    if dtype == "int8":
        x = gen.pick([gen.add_classifier_head, gen.add_squeeze_excitation, gen.b.tanh])(x)
    return wb.Model(gen.b.network(x))


def make_split_model():
    """Return a model with a CPU op, and a tensor that passes from one NPU op to the next."""
    gen = RandomGraphBuilder(0)
    x = gen.add_conv(gen.input(1, 6, 6, 4), 8, (3, 3))
    y = gen.b.op("SPACE_TO_DEPTH", gen.add_conv(x, 2, (1, 1)), block_size=2)
    y = gen.b.op("RESIZE_NEAREST_NEIGHBOR", y, np.int32([6, 6]))
    return wb.Model(gen.b.network(gen.b.add(x, y, **gen.sample_qparams(5))))
