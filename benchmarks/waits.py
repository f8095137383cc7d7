"""How long a user waits, here and at an earlier commit, in the same run.

    python -m benchmarks.waits [--commit ba2666f] [--only first,diff,report,branches,vm] [--ops N]

`--ops` replaces the size of each synthetic model: `--only report --ops 10000` takes two minutes.
Every figure is from a new process with an empty compile cache, on all cores. A first result
includes the imports. It needs git, the models in ../shared, and Hugging Face for MiniLM.
"""

import argparse
import compileall
import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

import workbench as wb
from benchmarks.cpu_cases import MINILM
from benchmarks.scale import make_residual_model
from tests.support.shared import SHARED

ROOT = Path(__file__).parents[1]
BASE_COMMIT = "ba2666f"
OP_COUNTS = {"diff": 10_000, "report": 2_000, "branches": 1_000}
RETIMED_MODEL_COUNT, REPEAT_COUNT = 3, 2

# Both commits run this, so it uses only the API that they share.
SCRIPT = """
import sys, time
start = time.perf_counter()
import numpy as np
import workbench as wb
assert wb.__file__.startswith(sys.argv[1]), wb.__file__
paths = sys.argv[2:]
def run_silero(program, length):
    audio, state = np.zeros((1, length), "f"), np.zeros((2, 1, 128), "f")
    program.run(dict(input=audio, state=state, sr=np.array(16000)))
def run_minilm(program, length):
    program.run([np.ones((1, length), np.int64)] * 3)
{setup}
try:
    {statement}
    print(time.perf_counter() - start)
except wb.UnsupportedError:
    print("nan")
"""


class Checkout:
    """A source tree, whose `workbench` runs in new processes."""

    def __init__(self, root, scratch_directory):
        self._root, self._scratch_directory = root, scratch_directory
        compileall.compile_dir(root / "workbench", quiet=1)  # an installed package has bytecode

    def measure_seconds(self, statement, *paths, setup=""):
        """Return the time of `statement`: from the process's start, or else after `setup`."""
        setup += "; start = time.perf_counter()" * bool(setup)
        script = SCRIPT.format(setup=setup, statement=statement)
        with tempfile.TemporaryDirectory() as cache_directory:
            environment = os.environ | {
                "PYTHONPATH": os.pathsep.join(map(str, (self._root, self._root / "extensions"))),
                "PYTHONDONTWRITEBYTECODE": "",
                "WORKBENCH_CACHE": cache_directory,
            }
            command = [sys.executable, "-c", script, self._root, *paths]
            return float(
                subprocess.check_output(command, cwd=self._scratch_directory, env=environment)
            )


def extract_commit(commit, directory):
    archive = subprocess.check_output(
        ["git", "archive", commit, "workbench", "extensions"], cwd=ROOT
    )
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(directory, filter="data")
    return directory


def print_row(label, base_seconds, seconds):
    """`base_seconds` is NaN for a model that the other commit cannot run."""
    print(
        f"{label:58} {base_seconds:7.2f} s {seconds:7.2f} s {base_seconds / seconds:6.2f}×",
        flush=True,
    )


def compare_first_results(checkouts, _directory, _op_count):
    """Time every model on both sides, and then the slowest few of each side again."""

    def measure_first_result(checkout, path):
        if path.name.startswith("silero"):  # the file gives no input length
            return checkout.measure_seconds("run_silero(wb.load(paths[0]).compile(), 576)", path)
        return checkout.measure_seconds("wb.load(paths[0]).run()", path)

    files = (path for name in ("models", "field") for path in sorted((SHARED / name).iterdir()))
    paths = [path for path in files if path.suffix in (".tflite", ".onnx")]
    survey = np.array([[measure_first_result(c, path) for c in checkouts] for path in paths])
    rows = []
    for index in np.unique(np.argsort(-survey, axis=0)[:RETIMED_MODEL_COUNT]):  # NaN sorts last
        path = paths[index]
        samples = [[measure_first_result(c, path) for c in checkouts] for _ in range(REPEAT_COUNT)]
        rows.append(np.min([survey[index], *samples], axis=0))
        print_row(f"First result: {path.name}", *rows[-1])
    model_count = np.isfinite(survey[:, 1]).sum()
    print_row(f"Slowest first result of {model_count} models", *np.nanmax(rows, axis=0))
    print_row("Median first result", *np.nanmedian(survey, axis=0))


def compare_feature(checkouts, directory, op_count, name, call):
    paths = [directory / f"residual_{count}.tflite" for count in (4, op_count)]
    for count, path in zip((4, op_count), paths, strict=True):
        if not path.exists():
            make_residual_model(count, 8 if count > 4 else 4, 8).save(path)
    setup, statement = (f"wb.load(paths[{index}]).{call}._repr_html_()" for index in (0, 1))
    print_row(
        f"Load, {name} and render {op_count:,} ops",
        *(checkout.measure_seconds(statement, *paths, setup=setup) for checkout in checkouts),
    )


def compare_diffs(checkouts, directory, op_count):
    compare_feature(checkouts, directory, op_count, "diff", "diff()")


def compare_reports(checkouts, directory, op_count):
    call = "report(f'{time.time_ns()}.html')"
    compare_feature(checkouts, directory, op_count, "report", call)


def make_branching_model(op_count):
    """Build a float network that sums convolutions of one input, which differ only in weights."""
    rng, b = np.random.default_rng(0), wb.Builder()
    x = b.input((1, 4, 4, 8))
    filters = rng.standard_normal((op_count // 2, 8, 1, 1, 8), np.float32)
    total, *branches = (b.conv_2d(x, weights, np.zeros(8, np.float32)) for weights in filters)
    for branch in branches:
        total = b.add(total, branch)
    return b.build(total)


def compare_branching_diffs(checkouts, directory, op_count):
    counts = 4, op_count // 10, op_count
    paths = [directory / f"branches_{count}.tflite" for count in counts]
    for count, path in zip(counts, paths, strict=True):
        make_branching_model(count).save(path)
    setup, *statements = (f"wb.load(paths[{i}]).diff(against=paths[{i}])" for i in range(3))
    rows = [[c.measure_seconds(s, *paths, setup=setup) for c in checkouts] for s in statements]
    for count, row in zip(counts[1:], rows, strict=True):
        print_row(f"Diff against a model, {count:,} ops in parallel branches", *row)
    base_growth, growth = np.divide(rows[1], rows[0])
    print(f"{'… growth for 10× the ops':58} {base_growth:7.1f}× {growth:8.1f}×")


def compare_new_lengths(checkouts, _directory, _op_count):
    minilm_path = wb.load(MINILM.format("model")).source_paths[0]
    silero_path = SHARED / "field/silero-vad_silero_vad_16k_op15.onnx"
    for name, path, first_length, lengths in (
        ("MiniLM", minilm_path, 32, (37, 50, 101)),
        ("silero", silero_path, 576, (560, 590, 600)),
    ):
        run = f"run_{name.lower()}"
        setup = "program = wb.load(paths[0]).compile(executor='vm')"
        setup += f"; {run}(program, {first_length})"
        statement = f"for length in {lengths}: {run}(program, length)"
        print_row(
            f"A new input length on the vm, mean of {len(lengths)}: {name}",
            *(c.measure_seconds(statement, path, setup=setup) / len(lengths) for c in checkouts),
        )


COMPARISONS = {
    "first": compare_first_results,
    "diff": compare_diffs,
    "report": compare_reports,
    "branches": compare_branching_diffs,
    "vm": compare_new_lengths,
}


def print_wait_ratios(commit=BASE_COMMIT, names=tuple(COMPARISONS), op_count=None):
    """Print the `names` of `COMPARISONS`. `op_count` replaces each of `OP_COUNTS`."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        roots = extract_commit(commit, directory / "base"), ROOT
        checkouts = [Checkout(root, directory) for root in roots]
        print(f"\n{f'Waits, on {os.process_cpu_count()} cores':58} {commit:>9} {'here':>9}   ratio")
        for comparison in names:
            COMPARISONS[comparison](checkouts, directory, op_count or OP_COUNTS.get(comparison))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--commit", default=BASE_COMMIT)
    parser.add_argument("--only", default=",".join(COMPARISONS), help="comma-separated")
    parser.add_argument("--ops", type=int)
    options = parser.parse_args()
    print_wait_ratios(options.commit, options.only.split(","), options.ops)
