"""Vela's output on the simulator, against the models that it was compiled from.

    python -m benchmarks.vela [models] [field] [random] [ops]

`models` takes each public quantized model through every accelerator and memory mode. The others
rotate through those: `field` with models from other projects, `random` with seeded graphs, and
`ops` with the single-op cases of the tests. Each prints the files whose outputs are not the
original's, or that the hazard checker rejects.
"""

import sys
import time
from collections import Counter
from functools import cache
from itertools import cycle, product

import workbench as wb
from tests.support.shared import SHARED
from tests.support.tflite_cases import CASES
from tests.support.vela_files import (
    CONFIGURATIONS,
    compile_to_file,
    make_random_model,
    measure_max_error,
    run_sequence,
)
from workbench.backends.npu.precompiled.decoded_file import decode_file

RANDOM_GRAPH_COUNT = 280
OP_SEED_COUNT = 3


@cache
def run_original(model):
    return run_sequence(model, "cpu")


def judge_compiled(model, compiled, memory_mode):
    """Return "exact", or what keeps `compiled` from being so."""
    if compiled is None:
        return "Vela fails"
    if compiled.precompiled is None:
        return "no op on the NPU"
    try:
        expected = run_original(model)
    except wb.UnsupportedError:
        return "the original does not run"
    description = compiled.precompiled
    if description.memory_mode != memory_mode and not description.is_memory_mode_assumed:
        return f"read as {description.memory_mode}"
    try:
        if error := measure_max_error(run_sequence(compiled), expected):
            return f"off by {error:.0f}"
        decode_file(compiled.network).check_hazards()
    except wb.WorkbenchError as failure:
        return str(failure)
    return "exact"


def run_sweep(title, jobs):
    outcomes = Counter()
    for name, model, accelerator, memory_mode, *arguments in jobs:
        compiled = compile_to_file(model, accelerator, memory_mode, *arguments)
        outcome = judge_compiled(model, compiled, memory_mode)
        if outcome not in ("exact", "Vela fails", "no op on the NPU", "the original does not run"):
            print(f"  {name}, {accelerator}, {memory_mode}: {outcome}", flush=True)
            outcome = "differs or is rejected"
        outcomes[outcome] += 1
    print(f"{title}: {dict(outcomes)}", flush=True)


def iterate_quantized_models(directory):
    for path in sorted((SHARED / directory).glob("*.tflite"), key=lambda path: path.stat().st_size):
        model = wb.load(path)
        activations = (tensor for tensor in model.network.main.tensors if tensor.data is None)
        if model.precompiled is None and any(tensor.quantization for tensor in activations):
            yield path.stem, model


def sweep_field_models():
    jobs = zip(iterate_quantized_models("field"), cycle(CONFIGURATIONS))
    run_sweep("field models", ((*item, *configuration) for item, configuration in jobs))


def sweep_models():
    for name, model in iterate_quantized_models("models"):
        jobs = [(name, model, *configuration) for configuration in CONFIGURATIONS]
        run_sweep(
            name, [*jobs, (name, model, "ethos-u55-256", "shared-sram", "--optimise", "Size")]
        )
    compiled = compile_to_file(wb.load(SHARED / "models/tf2_mobilenet_v2_1.0_224_ptq.tflite"))
    start = time.process_time()
    compiled.run(backend="reference")
    print(f"MobileNetV2, decoded and simulated: {time.process_time() - start:.2f} s")


def sweep_random_graphs():
    strategies = cycle([(), ("--optimise", "Size"), ("--debug-force-legacy-core",)])
    jobs = zip(range(RANDOM_GRAPH_COUNT), cycle(CONFIGURATIONS), strategies)
    run_sweep(
        "random graphs",
        (
            (
                f"seed {seed} {' '.join(arguments)}",
                make_random_model(seed),
                *configuration,
                *arguments,
            )
            for seed, configuration, arguments in jobs
        ),
    )


def sweep_ops():
    cases = [case for case in CASES if case.dtype in ("int8", "uint8", "int16", "int32")]
    jobs = zip(product(cases, range(OP_SEED_COUNT)), cycle(CONFIGURATIONS))
    run_sweep(
        "single ops",
        (
            (f"{case} seed {seed}", wb.Model(case.make_network(seed)), *configuration)
            for (case, seed), configuration in jobs
        ),
    )


if __name__ == "__main__":
    sweeps = {
        "models": sweep_models,
        "field": sweep_field_models,
        "random": sweep_random_graphs,
        "ops": sweep_ops,
    }
    for name in sys.argv[1:] or sweeps:
        sweeps[name]()
