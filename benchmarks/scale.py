"""Seconds for each feature through each interface, from a tiny model to 10,000 ops.

    python -m benchmarks.scale [--models tiny,1k,10k,90MB,MobileNetV2] [--interfaces api,magic,cli]

Each figure includes loading the file and drawing or printing the result, with an empty compile
cache. The last column is the growth from 1,000 to 10,000 ops.
"""

import argparse
import gc
import io
import os
import resource
import subprocess
import sys
import tempfile
from contextlib import chdir, redirect_stdout
from operator import methodcaller
from pathlib import Path
from time import perf_counter

import numpy as np
import pandas as pd
from IPython.core.interactiveshell import InteractiveShell

import workbench as wb
from workbench.backends.cpu.runtime import jit
from workbench.utils.disk_cache import Cache

MOBILENET = Path(__file__).parents[2] / "shared/models/tf2_mobilenet_v2_1.0_224_ptq.tflite"
BENCHMARK = "benchmark -r 3 -n 2"
# Feature: the API's call, the magic, and the command.
FEATURES = {
    "card": (lambda m: m, "", "info"),
    "graph": (lambda m: m.graph(), "graph", None),
    "plan": (lambda m: m.plan(), "arena", "plan"),
    "fit": (lambda m: m.check_fit("cortex-m4"), "fit cortex-m4", "fit cortex-m4"),
    "compare": (lambda m: wb.compare_models([m, m], "cortex-m4"), None, None),
    **{
        f"run {name}": (methodcaller("run", backend=name), f"run_model -b {name}", f"run -b {name}")
        for name in ("cpu", "reference", "npu", "onnxruntime")
    },
    "profile": (lambda m: m.compile().profile(), "profile", "profile"),
    "benchmark": (lambda m: m.compile().benchmark(None, 3, 2), BENCHMARK, BENCHMARK),
    "diff": (lambda m: m.diff(), "diff", "diff"),
    "shrink": (lambda m: m.shrink(), "shrink", "shrink"),
    "report": (lambda m: m.report("report.html"), "report", "report"),
    "explore": (lambda m: m.explore(), "explore", None),
    "save": (lambda m: m.save("copy.tflite"), None, None),
}


def make_residual_model(op_count, size, channels):
    """Build an int8 network of blocks of 1×1 convolution, depthwise, 1×1 convolution and add."""
    rng, b = np.random.default_rng(0), wb.Builder()
    qparams = {"scale": 0.05, "zero_point": 0}

    def make_weights(*shape, fan_in):
        values = rng.integers(-127, 128, shape, np.int8)
        return b.constant(values, scale=0.01 / np.sqrt(fan_in)), np.zeros(channels, np.int32)

    x = b.input((1, size, size, channels), "int8", **qparams)
    for _ in range(op_count // 4):
        y = b.conv_2d(x, *make_weights(channels, 1, 1, channels, fan_in=channels), **qparams)
        y = b.depthwise_conv_2d(
            y, *make_weights(1, 3, 3, channels, fan_in=9), padding="SAME", **qparams
        )
        y = b.conv_2d(y, *make_weights(channels, 1, 1, channels, fan_in=channels), **qparams)
        x = b.add(x, y, **qparams)
    return b.build(x)


MODELS = {
    "tiny": lambda: make_residual_model(4, 4, 4),
    "MobileNetV2": lambda: wb.load(MOBILENET),
    "90MB": lambda: make_residual_model(172, 7, 1024),
    "1k": lambda: make_residual_model(1_000, 8, 8),
    "10k": lambda: make_residual_model(10_000, 8, 8),
}


def run_feature(interface, feature, path, shell):
    call, magic, command = FEATURES[feature]
    if interface == "api":
        shell.display_formatter.format(call(wb.load(path)))
    elif interface == "magic" and magic is not None:
        shown = shell.run_line_magic("load_model", path)
        name, _, line = magic.partition(" ")
        shell.display_formatter.format(shell.run_line_magic(name, line) if magic else shown)
    elif interface == "cli" and command is not None:
        name, *options = command.split()
        argv = [sys.executable, "-m", "workbench", name, path, *options]
        subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)
    else:
        return False
    return True


def time_feature(*arguments):
    Cache().clear()
    jit._object_cache.clear()  # kernels that this process compiled
    gc.collect()
    start = perf_counter()
    with redirect_stdout(io.StringIO()):
        return perf_counter() - start if run_feature(*arguments) else np.nan


def print_startup_times():
    def time_process(*argv):
        start = perf_counter()
        subprocess.run([sys.executable, *argv], check=True, stdout=subprocess.DEVNULL)
        return perf_counter() - start

    shell = "from IPython import InteractiveShell as S; s = S.instance()"
    bare = min(time_process("-c", shell) for _ in range(5))
    loaded = min(
        time_process("-c", f"{shell}; s.run_line_magic('load_ext', 'workbench')") for _ in range(5)
    )
    print(f"%load_ext workbench: {loaded - bare:.3f} s")
    help_seconds = min(time_process("-m", "workbench", "--help") for _ in range(5))
    print(f"workbench --help: {help_seconds:.3f} s")


def print_memory_growth():
    def get_resident_mib():
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20

    samples = []
    for iteration in range(221):
        wb.load("mobilenet.tflite").run()
        samples += [get_resident_mib()] if iteration in (20, 220) else []
    print(
        f"200 more loads, compiles and runs: {samples[0]:.0f} MB, then {samples[1]:.0f} MB resident"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--interfaces", default="api,magic,cli")
    parser.add_argument("--features", default=",".join(FEATURES))
    models, interfaces, features = (text.split(",") for text in vars(parser.parse_args()).values())
    models = [name for name in models if name != "MobileNetV2" or MOBILENET.exists()]
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        os.environ["WORKBENCH_CACHE"] = str(Path(directory, "cache"))
        # An installed package has its bytecode.
        os.environ.update(PYTHONPYCACHEPREFIX=f"{directory}/bytecode", PYTHONDONTWRITEBYTECODE="")
        print_startup_times()
        print_memory_growth()
        shell = InteractiveShell.instance()
        shell.display_formatter.active_types = shell.display_formatter.format_types
        shell.run_line_magic("load_ext", "workbench")
        for name in {"tiny", *models}:
            MODELS[name]().save(f"{name}.tflite")
        for feature in features:  # so that imports and bytecode are there
            time_feature("api", feature, "tiny.tflite", shell)
            time_feature("cli", feature, "tiny.tflite", shell)
        for interface in interfaces:
            times = {
                name: [
                    time_feature(interface, feature, f"{name}.tflite", shell)
                    for feature in features
                ]
                for name in models
            }
            table = pd.DataFrame(times, features).dropna()
            if {"1k", "10k"} <= set(models):
                table["10k / 1k"] = table["10k"] / table["1k"]
            print(f"\n{interface}\n{table.round(2).to_string()}", flush=True)


if __name__ == "__main__":
    main()
