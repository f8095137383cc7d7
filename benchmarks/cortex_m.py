"""Compares the cortex-m backend with tflite-micro and CMSIS-NN, in firmware under QEMU.

    python -m benchmarks.cortex_m [--only REGEX] [--cpu NAME]

Each library is exported, linked with arm-none-eabi-gcc, and must pass its self-test. Instructions
are counted by the board's timer. Needs qemu-system-arm, and the models in ../shared.
"""

import argparse
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import workbench as wb
from tests.support.firmware import run_firmware
from tests.support.shared import SHARED
from workbench.errors import UnsupportedError
from workbench.targets.latency import PUBLISHED_RESULTS

MEASUREMENTS = Path(__file__).parent / "measurements"
AMPLE_RAM = 1 << 26
PUBLISHED_MODELS = {
    "kws": "kws_ref_model",
    "vww": "vww_96_int8",
    "ResNet-8": "pretrainedResnet_quant",
    "ad01": "ad01_int8",
}
FORMATS = {
    "instructions": "{:,.0f}",
    "fewer": "{:.2f}×",
    "cycles (modelled)": "{:,.0f}",
    "fewer cycles": "{:.2f}×",
    "flash": "{:.2f}",
    "arena": "{:.2f}",
    "min arena": "{:.2f}",
    "min instructions": "{:.2f}",
    "compile (s)": "{:.1f}",
}


def count_instructions(program):
    with tempfile.TemporaryDirectory() as directory:
        program.export_library(directory, "model")
        (result,) = run_firmware(Path(directory), ["model"], program.library.cpu.name)
    assert (result.self_test_result, result.changed_guard_bytes) == (0, 0), result
    assert result.stack_bytes <= program.library.stack_bytes, result
    return result.instruction_count


def compare_model(baseline):
    """Return one row: ratios are to tflite-micro, but "min instructions" is to our fastest."""
    path = SHARED / baseline.model
    start, model = time.perf_counter(), wb.load(path)
    default = model.compile("cortex-m", cpu=baseline.cpu)
    compile_seconds = time.perf_counter() - start
    smallest, fastest = (
        model.compile("cortex-m", cpu=baseline.cpu, ram=ram) for ram in ("min", AMPLE_RAM)
    )
    instruction_count, cycles = count_instructions(default), default.profile().cycles
    fewest_instructions = min(instruction_count, count_instructions(fastest))
    return {
        "model": path.stem,
        "is_convolutional": any("CONV" in op.type for op in model.network.main.ops),
        "instructions": instruction_count,
        "fewer": baseline.instruction_count / instruction_count,
        "cycles (modelled)": cycles,
        "fewer cycles": baseline.cycles / cycles,
        "flash": default.library.flash_bytes / (path.stat().st_size + baseline.code_bytes),
        "arena": default.library.arena_bytes / baseline.min_arena_bytes,
        "min arena": smallest.library.arena_bytes / baseline.min_arena_bytes,
        "min instructions": count_instructions(smallest) / fewest_instructions,
        "compile (s)": compile_seconds,
    }


def load_baselines(cpu):
    baselines = pd.read_csv(SHARED / "devices/cortex_m.csv").query("cpu == @cpu")
    for column, file in (("cycles", "modelled_cycles"), ("code_bytes", "code_bytes")):
        values = pd.read_csv(MEASUREMENTS / f"{file}.csv", index_col="model")[cpu]
        baselines[column] = baselines["model"].map(values)
    return baselines


def print_row(name, values):
    cells = (
        FORMATS[column].format(values[column]) if column in values else "" for column in FORMATS
    )
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def compare_cpu(cpu, only):
    print(f"\n| {cpu} | {' | '.join(FORMATS)} |\n|---|{'--:|' * len(FORMATS)}")
    rows, refused = [], []
    for baseline in load_baselines(cpu).itertuples():
        if re.search(only, baseline.model):
            try:
                rows.append(compare_model(baseline))
            except UnsupportedError as error:
                refused.append(f"{baseline.model}: {' '.join(str(error).split())}")
            else:
                print_row(rows[-1]["model"], rows[-1])
    table = pd.DataFrame(rows).set_index("model")
    ratios = table.query("is_convolutional")[list(FORMATS)].drop(
        columns=["instructions", "cycles (modelled)", "compile (s)"]
    )
    print_row(f"Geometric mean of {len(ratios)} convolutional", np.exp(np.log(ratios).mean()))
    print("", *refused, sep="\n")
    return table["cycles (modelled)"]


def print_published(cycles_by_cpu):
    print(f"\n| Millions of cycles | {' | '.join(PUBLISHED_MODELS)} |\n|---|--:|--:|--:|--:|")
    rows = {
        f"{cpu}, modelled": [cycles.get(name, np.nan) for name in PUBLISHED_MODELS.values()]
        for cpu, cycles in cycles_by_cpu.items()
    } | {f"{r.cpu}, {r.submitter}": r.cycles.values() for r in PUBLISHED_RESULTS}
    for name, values in rows.items():
        print(f"| {name} | {' | '.join(f'{value / 1e6:.3g}' for value in values)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="compare only models that match")
    parser.add_argument("--cpu", nargs="+", default=["cortex-m4", "cortex-m55"])
    options = parser.parse_args()
    print_published({cpu: compare_cpu(cpu, options.only) for cpu in options.cpu})
