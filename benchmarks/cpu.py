"""Benchmarks the cpu backend against LiteRT with XNNPACK, onnxruntime and OpenVINO.

    OPENBLAS_NUM_THREADS=1 python -m benchmarks.cpu [--only REGEX] [--seconds S] [--cpu-time]

Every time is the minimum of many short batches, interleaved with the baselines' batches. The cpu
backend's is `program.run` in its slowest call form; a baseline's is set-input, invoke and
get-output in its fastest configuration. `model.run`, which also resets the state, is given a dict.
Needs ai-edge-litert, openvino, the models in ../shared, and Hugging Face for MiniLM.
"""

import argparse
import os
import platform
import random
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from textwrap import shorten
from typing import NamedTuple

import numpy as np

import workbench as wb
from benchmarks import cpu_cases
from benchmarks.cpu_baselines import RUNTIMES, list_baseline_factories
from benchmarks.cpu_peak import measure_peak_rates
from benchmarks.reference import measure_best_seconds
from benchmarks.waits import print_wait_ratios
from tests.support.shared import SHARED
from workbench.backends.cpu.codegen.targets import get_host_instruction_sets
from workbench.runtime.baselines.runs import MAX_QUANTIZED_ERROR, compute_relative_error

MOBILENET = "tf2_mobilenet_v2_1.0_224_ptq"
BATCH_SECONDS, MIN_ROUNDS = 5e-4, 5
STATEFUL_RUN_COUNT = 3  # before the outputs are compared, so that dropping the state shows
MAX_FLOAT_ERROR = 0.01
# A configuration that is this much slower than another of its runtime is not timed further.
MAX_SLOWDOWN = 1.5
# Below this time of the fastest baseline, a speed-up is mostly that of the call.
SHORT_RUN_SECONDS = 20e-6
LOWEST_RATIO_COUNT = 5
INEXACT_MARK = "†"


def time_batch(run, count, clock):
    start = clock()
    for _ in range(count):
        run()
    return (clock() - start) / count


def time_interleaved(runs, clock, seconds, min_rounds=MIN_ROUNDS):
    """Return the minimum seconds per call of each of `runs`, from interleaved short batches."""
    best, end = [time_batch(run, 1, clock) for run in runs], time.perf_counter() + seconds
    round_count, order, rng = 0, list(enumerate(runs)), random.Random(0)
    while round_count < min_rounds or time.perf_counter() < end:
        rng.shuffle(order)  # a run is slower after one that evicts its data
        for index, run in order:
            # The first batch brings a short run's data back into the cache.
            for _ in range(2 if best[index] < 20 * BATCH_SECONDS else 1):
                count = max(int(BATCH_SECONDS / best[index]), 1)
                best[index] = min(best[index], time_batch(run, count, clock))
        round_count += 1
    return best


class Baseline(NamedTuple):
    runtime: str
    configuration: str
    run: Callable
    error: float  # of its outputs, relative to those of the cpu backend


class SpeedupResult(NamedTuple):
    name: str
    group: str
    kind: str
    is_recurrent: bool
    baseline_seconds: float
    ratio: float  # for the slowest call form of `program.run`
    model_run_ratio: float


def summarize_error(error):
    return shorten(str(error).partition("See instructions")[0], 150, placeholder="…")


def are_constant(arrays):
    return all(len(np.unique(array)) <= 1 for array in arrays)


def make_baselines(factories, program, arrays, kind):
    """Return the baselines that count and, by name, the reason why each other one does not.

    On a quantized model, a baseline counts whatever its error, unless its outputs are constant:
    8-bit products may saturate, and it still does all the work.
    """
    run_count = STATEFUL_RUN_COUNT if program.state else 1
    expected = [program.run(arrays) for _ in range(run_count)][-1].arrays
    baselines, failures, mismatches = [], {"LiteRT": "the model has no .tflite form"}, {}
    for runtime, configuration, factory in factories:
        try:
            run = factory()
            outputs = [run() for _ in range(run_count)][-1]
            error = compute_relative_error(program.model.outputs, expected, outputs)
        except Exception as failure:  # each runtime has its own exception types
            failures[runtime] = summarize_error(failure)
            continue
        if kind == "float" and not error <= MAX_FLOAT_ERROR:
            mismatches[f"{runtime} ({configuration})"] = f"its outputs differ by {error:.0%}"
        elif are_constant(outputs) and not are_constant(expected):
            mismatches[f"{runtime} ({configuration})"] = "each of its outputs is one repeated value"
        else:
            baselines.append(Baseline(runtime, configuration, run, error))
    counted = {baseline.runtime for baseline in baselines}
    return baselines, {r: text for r, text in failures.items() if r not in counted} | mismatches


def find_fastest_by_runtime(baselines, times):
    """Return the (seconds, baseline) of each runtime's fastest configuration."""
    pairs = sorted(zip(times, baselines, strict=True), key=lambda pair: -pair[0])
    return {baseline.runtime: (seconds, baseline) for seconds, baseline in pairs}


def drop_slow_configurations(baselines, clock):
    times = time_interleaved([baseline.run for baseline in baselines], clock, 0.05, min_rounds=1)
    fastest = find_fastest_by_runtime(baselines, times)
    return [
        baseline
        for baseline, seconds in zip(baselines, times, strict=True)
        if seconds <= MAX_SLOWDOWN * fastest[baseline.runtime][0]
    ]


def format_baseline_time(seconds, baseline):
    return f"{seconds * 1e6:,.1f}{INEXACT_MARK * (baseline.error > MAX_QUANTIZED_ERROR)}"


def measure_case(name, group, load_case, clock, seconds, peaks):
    """Print the row of one model. Return its result, if it has one, and notes on omissions."""
    try:
        model, arrays = load_case()
        with ThreadPoolExecutor(1) as pool:
            factories = list_baseline_factories(model, arrays, pool)
            program, kind = model.compile("cpu"), cpu_cases.get_data_kind(model)
            model.run(arrays)  # compiles its own program
            baselines, reasons = make_baselines(factories, program, arrays, kind)
    except wb.WorkbenchError as error:
        return None, [f"Workbench: {summarize_error(error)}"]
    notes = [f"{baseline}: {reason}" for baseline, reason in reasons.items()]
    if not baselines:
        return None, [f"no baseline can run it. {notes[0]}"]
    baselines = drop_slow_configurations(baselines, clock)
    forms = cpu_cases.list_call_forms(model, arrays)
    runs = [partial(program.run, inputs) for inputs in forms.values()]
    runs += [*(baseline.run for baseline in baselines), partial(model.run, forms["dict"])]
    *times, model_run_seconds = time_interleaved(runs, clock, seconds)
    cpu_seconds, form = max(zip(times, forms, strict=False))
    fastest = find_fastest_by_runtime(baselines, times[len(forms) :])
    baseline_seconds, baseline = min(fastest.values(), key=lambda pair: pair[0])
    ratio, peak = baseline_seconds / cpu_seconds, peaks["float" if kind == "float" else "integer"]
    cells = [
        name,
        kind,
        f"{min(times[: len(forms)]) * 1e6:,.1f}",
        f"{cpu_seconds * 1e6:,.1f}",
        form,
        f"{model_run_seconds * 1e6:,.1f}",
        *(format_baseline_time(*fastest[r]) if r in fastest else "–" for r in RUNTIMES),
        baseline.configuration,
        f"{ratio:.2f}×",
        f"{sum(model.analysis.macs.values()) / cpu_seconds / peak:.0%}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    is_recurrent = cpu_cases.is_recurrent(model)
    ratios = ratio, baseline_seconds / model_run_seconds
    return SpeedupResult(name, group, kind, is_recurrent, baseline_seconds, *ratios), notes


def get_processor_name():
    path = Path("/proc/cpuinfo")
    text = path.read_text() if path.exists() else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", text, re.MULTILINE))
    if len(fields) < 3:
        return platform.processor() or platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def compare_with_baselines(only, clock, seconds):
    peaks, rows, notes = measure_peak_rates(clock), [], []
    print(f"{get_processor_name()}, instruction set {get_host_instruction_sets()[0]}, one thread")
    rates = ", ".join(f"{kind} {rate / 1e9:.0f}" for kind, rate in peaks.items())
    print(f"One core's measured peak, GMAC/s: {rates}. Times are in µs.\n")
    print(
        f"| Model | Type | cpu, fastest | slowest | in the form | `model.run` "
        f"| {' | '.join(RUNTIMES)} "
        "| The fastest's configuration | Speed-up | Share of peak |\n"
        "|---|---|--:|--:|---|--:|--:|--:|--:|---|--:|--:|"
    )
    for group, cases in cpu_cases.list_case_groups().items():
        for name, load_case in cases:
            if re.search(only, f"{group}/{name}") or re.search(only, name):
                row, case_notes = measure_case(name, group, load_case, clock, seconds, peaks)
                rows += [row] if row else []
                notes += [f"{name}: {note}" for note in case_notes]
    print(
        f"\n{INEXACT_MARK} Counted, although its outputs differ by over {MAX_QUANTIZED_ERROR:.0%}."
    )
    if notes:
        print("\nLeft out:", *notes, sep="\n- ")
    print_summary(rows)


def print_summary(rows):
    def format_mean(selected_rows):
        ratios = [row.ratio for row in selected_rows]
        return f"{geometric_mean(ratios):.2f}× of {len(ratios)}" if ratios else "–"

    groups = list(dict.fromkeys(row.group for row in rows))
    print(f"\n| Geometric mean | {' | '.join(groups)} | All | Minimum |")
    print(f"|---|{'--:|' * (len(groups) + 1)}---|")
    float_rows = [row for row in rows if row.kind == "float"]
    quantized_rows = [row for row in rows if row.kind != "float"]
    # The baselines have no tuned kernels for int16 and recurrent models.
    tuned_rows = [row for row in quantized_rows if row.kind != "int16" and not row.is_recurrent]
    long_rows = {row for row in rows if row.baseline_seconds >= SHORT_RUN_SECONDS}
    without_short = f"without baselines under {SHORT_RUN_SECONDS * 1e6:.0f} µs"
    for title, selected_rows in (
        ("Quantized", quantized_rows),
        ("… **without int16 and recurrent**", tuned_rows),
        (f"… and {without_short}", [row for row in tuned_rows if row in long_rows]),
        ("**Float**", float_rows),
        (f"… {without_short}", [row for row in float_rows if row in long_rows]),
        (
            "… and without recurrent",
            [r for r in float_rows if r in long_rows and not r.is_recurrent],
        ),
    ):
        if selected_rows:
            means = [format_mean(r for r in selected_rows if r.group == group) for group in groups]
            worst = min(selected_rows, key=lambda row: row.ratio)
            cells = [title, *means, format_mean(selected_rows), f"{worst.ratio:.2f}×, {worst.name}"]
            print(f"| {' | '.join(cells)} |")
    ratios = sorted((min(row.ratio, row.model_run_ratio), row.name) for row in rows)
    lowest = ", ".join(f"{name} {ratio:.2f}×" for ratio, name in ratios[:LOWEST_RATIO_COUNT])
    slower = ", ".join(name for ratio, name in ratios if ratio < 1) or "none"
    print(f"\nLowest in any call form, with `model.run`: {lowest}")
    print(f"Below 1.0×, of {len(rows)} models: {slower}\n")


def load_shared_case(name):
    return cpu_cases.load_file_case(SHARED / f"models/{name}.tflite")


def measure_thread_scaling(seconds):
    if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) < 2:
        print("Two threads: not measured, as this process may use only one core")
        return
    for name in (MOBILENET, "vww_96_int8", "ad01_int8"):
        model, arrays = load_shared_case(name)
        runs = [partial(model.compile("cpu", threads=count).run, arrays) for count in (1, 2)]
        one, two = time_interleaved(runs, time.perf_counter, seconds)
        print(f"Two threads on {name}: {one / two:.2f}×")


def measure_profile_overhead(clock, seconds):
    model, arrays = load_shared_case(MOBILENET)
    program = model.compile("cpu")
    timed = partial(program.interpreter.time, arrays)
    plain, profiled = time_interleaved([partial(program.run, arrays), timed], clock, seconds)
    shown = min(sum(duration for _, duration in timed()) for _ in range(100))
    print(
        f"A profiled run of {MOBILENET} takes {profiled / plain:.3f}× the time of a plain one, "
        f"and its ops' times add up to {shown / plain:.3f}×"
    )


def measure_reference_backend():
    cpu_seconds, baseline_seconds = measure_best_seconds(MOBILENET)
    print(
        f"reference on {MOBILENET}: "
        f"{baseline_seconds / cpu_seconds:.2f}× LiteRT's reference kernels"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="compare only NAME or GROUP/NAME that match")
    parser.add_argument("--seconds", type=float, default=0.6, help="time to measure each model")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    options = parser.parse_args()
    selected_clock = time.process_time if options.cpu_time else time.perf_counter
    compare_with_baselines(options.only, selected_clock, options.seconds)
    if not options.only:
        measure_thread_scaling(options.seconds)
        measure_profile_overhead(selected_clock, options.seconds)
        measure_reference_backend()
        print_wait_ratios()
