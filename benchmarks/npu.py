"""Exported NPU schedules against Vela's files, and the time to compile and to simulate.

    python -m benchmarks.npu [time] [models] [networks] [silicon] [--accelerator NAME]

`models` takes the public models in ../shared, and `networks` seeded ones of other kinds; both need
Vela. Every cycle figure is an estimate. Those of both compilers are by Workbench's model.
"""

import argparse
import statistics
from time import perf_counter, process_time

import numpy as np
import pandas as pd

import workbench as wb
from benchmarks.npu_networks import NETWORKS
from tests.support.npu_peers import LARGE, MLPERF_TINY, MOBILENET_V2, SMALL, load_shared_model
from tests.support.vela_files import measure_max_error, run_sequence
from workbench.backends.npu.hardware import ACCELERATORS, MEMORY_MODES
from workbench.backends.npu.stream.cost import Machine
from workbench.backends.npu.vela import measure_vela
from workbench.formats.tflite.writer import write_network
from workbench.memory.tflm.offline_plan import read_offsets

SECTIONS = ("time", "models", "networks", "silicon")
# MLPerf Tiny v1.4, Renesas EK-RA8P1: an Ethos-U55 at 500 MHz.
SILICON_MICROSECONDS = {
    "kws_ref_model": 109,
    "pretrainedResnet_quant": 340,
    "vww_96_int8": 362,
    "ad01_int8": 132,
}
RATIO_COLUMNS = ["SRAM ratio", "cycles, Size", "cycles, Performance", "flash ratio"]


def get_machine(accelerator_name):
    accelerator = ACCELERATORS[accelerator_name]
    return Machine(accelerator, MEMORY_MODES["shared-sram"], accelerator.default_system)


def reload_exported(program):
    return wb.load(write_network(program.to_ethos_u_network()))


def compare_with_vela(model, accelerator):
    """Return a row of figures. "cycles, X" is ours over Vela's, in the SRAM of `--optimise X`."""
    machine = get_machine(accelerator)
    size, performance = (measure_vela(model.network, machine, sram) for sram in ("min", None))
    if isinstance(size, str) or isinstance(performance, str):
        raise SystemExit(size if isinstance(size, str) else performance)
    smallest = model.compile("npu", accelerator=accelerator, sram="min")
    exported = reload_exported(smallest)
    sram = max(offset + tensor.nbytes for tensor, offset in read_offsets(exported.network).items())
    row = {"minimum SRAM": sram, "Vela's": size.sram, "SRAM ratio": sram / size.sram}
    fallback_count = len(smallest.schedule.fallbacks)
    for name, vela in (("Size", size), ("Performance", performance)):
        if sram <= vela.sram and fallback_count == vela.cpu_op_count:
            schedule = model.compile("npu", accelerator=accelerator, sram=vela.sram).schedule
            row[f"cycles, {name}"] = schedule.cycles / vela.cycles
            row["flash ratio"] = schedule.flash / vela.flash
    return row | {
        "cycles at minimum": smallest.schedule.cycles / size.cycles,
        "model / Vela's model": performance.cycles / performance.reported_cycles,
        "CPU ops": fallback_count,
        "Vela's CPU ops": size.cpu_op_count,
        "exported error": measure_max_error(
            run_sequence(exported, run_count=1), run_sequence(model, "cpu", run_count=1)
        ),
    }


def print_comparison(models, accelerator, summarized_names):
    rows = {name: compare_with_vela(model, accelerator) for name, model in models.items()}
    table = pd.DataFrame.from_dict(rows, orient="index")
    print_table(f"{accelerator}, ours over Vela's", table)
    print(f"Geometric means of {', '.join(summarized_names)}:")
    for column in RATIO_COLUMNS:
        values = table[column][list(summarized_names)].dropna()
        print(f"  {column}: {statistics.geometric_mean(values):.3f} ({len(values)} models)")


def compare_with_silicon():
    machine, rows = get_machine("ethos-u55-256"), {}
    for name, measured in SILICON_MICROSECONDS.items():
        model = load_shared_model(name)
        vela = measure_vela(model.network, machine)
        rows[name] = {
            "our schedule": model.compile("npu").schedule.seconds * 1e6,
            "Vela's stream": vela.cycles / machine.system.clock * 1e6,
            "Vela's own estimate": vela.reported_cycles / machine.system.clock * 1e6,
            "measured": measured,
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def measure_seconds():
    model, rows = load_shared_model(MOBILENET_V2), {}

    def measure(name, function, *arguments, **options):
        start = np.array([perf_counter(), process_time()])
        result = function(*arguments, **options)
        rows[name] = np.array([perf_counter(), process_time()]) - start
        return result

    for sram in ("min", None):  # the search first, while nothing is cached
        program = measure(f"compile, {sram or 'fastest'}", model.compile, "npu", sram=sram)
        measure(f"simulate, {sram or 'fastest'}", program.run)
    return pd.DataFrame.from_dict(rows, orient="index", columns=["elapsed", "CPU"])


def print_table(title, table):
    print(f"\n{title}\n{table.round(2).to_string()}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=SECTIONS)
    parser.add_argument("--accelerator", choices=ACCELERATORS, default="ethos-u55-256")
    arguments = parser.parse_args()
    sections = arguments.sections or SECTIONS
    if "time" in sections:
        print_table("MobileNetV2, seconds", measure_seconds())
    if "models" in sections:
        models = {name: load_shared_model(name) for name in SMALL + LARGE}
        print_comparison(models, arguments.accelerator, [*MLPERF_TINY, MOBILENET_V2])
    if "networks" in sections:
        models = {name: make() for name, make in NETWORKS.items()}
        print_comparison(models, arguments.accelerator, models)
    if "silicon" in sections:
        print_table("Microseconds at 500 MHz; only the last is no estimate", compare_with_silicon())


if __name__ == "__main__":
    main()
