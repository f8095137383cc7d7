"""Fit the cost of each loop body to measured layers, and report errors on held-out data.

`python -m benchmarks.estimates --write` replaces the package's table of costs.
"""

import argparse
import csv
import gzip
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tests.support.shared import SHARED
from workbench.formats.tflite.reader import read_network
from workbench.graph import Network, Op, Quantization, Tensor
from workbench.targets.flash import estimate_flash
from workbench.targets.instructions.estimator import (
    COSTS_PATH,
    estimate_instructions,
    estimate_network_instructions,
    model_kernel_call,
)
from workbench.targets.instructions.loops import TripCounts
from workbench.targets.target import CPUS

MEASUREMENTS = Path(__file__).with_name("measurements")
CPU_NAMES = [name for name, cpu in CPUS.items() if cpu.uses_cmsis_nn]
# A loop body joins a fit only if it lowers the squared relative error by this much per layer.
_MIN_GAIN = 1e-7


class Layer(NamedTuple):
    """A synthetic op, and the instructions that firmware took for it, by the name of the CPU."""

    op: Op
    instruction_counts: dict[str, int]
    is_held_out: bool


def read_layers() -> Iterator[Layer]:
    with gzip.open(MEASUREMENTS / "layers.jsonl.gz", "rt", encoding="utf-8") as file:
        for record in map(json.loads, file):
            inputs = [fields and _create_tensor(fields) for fields in record["inputs"]]
            outputs = [_create_tensor(fields) for fields in record["outputs"]]
            op = Op(0, record["type"], inputs, outputs, record["attributes"])
            op.is_custom = record.get("is_custom", False)
            yield Layer(op, record["instructions"], record["is_held_out"])


def _create_tensor(fields: dict[str, Any]) -> Tensor:
    is_int4, shape = fields["type"] == "int4", tuple(fields["shape"])
    dtype = np.dtype("int8" if is_int4 else fields["type"])
    tensor = Tensor(0, "", shape, dtype, bits=4 if is_int4 else None)
    if "scale" in fields:
        scales = [fields["scale"]] * fields["scale_count"]
        tensor.quantization = Quantization.create(scales, fields["zero_point"])
    if "values" in fields:  # 0 stands for weights, whose values are not recorded
        tensor.data = np.broadcast_to(np.array(fields["values"], dtype), shape)
    return tensor


def solve_nonnegative(matrix: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return a sparse x >= 0 that minimizes |matrix @ x - target|, by forward selection."""
    selected: list[int] = []
    solution, best_error = np.zeros(matrix.shape[1]), float(target @ target)
    for _ in range(4 * matrix.shape[1]):
        basis = np.linalg.qr(matrix[:, selected])[0]
        remainders = matrix - basis @ (basis.T @ matrix)
        norms = np.linalg.norm(remainders, axis=0)
        gains = np.where(norms > 1e-7, remainders.T @ target / norms.clip(1e-7), 0)
        for column in np.argsort(-gains, kind="stable")[: np.count_nonzero(gains > 0)]:
            trial = _drop_negative_columns(matrix, target, [*selected, int(column)], solution)
            error = float(np.sum((matrix @ trial - target) ** 2))
            if error < best_error - _MIN_GAIN * len(target):
                solution, best_error, selected = trial, error, np.flatnonzero(trial).tolist()
                break
        else:
            break
    return solution


def _drop_negative_columns(
    matrix: np.ndarray, target: np.ndarray, columns: list[int], start: np.ndarray
) -> np.ndarray:
    """Run the inner loop of Lawson and Hanson's algorithm from the feasible point `start`."""
    while True:
        trial = np.zeros_like(start)
        trial[columns] = np.linalg.lstsq(matrix[:, columns], target)[0]
        if not (negative := np.flatnonzero(trial < 0)).size:
            return trial
        steps = start[negative] / (start[negative] - trial[negative])
        start = start + steps.min() * (trial - start)
        columns = [column for column in columns if column != negative[steps.argmin()]]


def fit_kernel(samples: Sequence[tuple[TripCounts, int]]) -> dict[str, float]:
    """Return the cost of each loop body that minimizes the squared relative error."""
    bodies = sorted({body for counts, _ in samples for body in counts if counts[body]})
    matrix = np.array(
        [[counts.get(body, 0) / total for body in bodies] for counts, total in samples]
    )
    norms = np.linalg.norm(matrix, axis=0)
    costs = solve_nonnegative(matrix / norms, np.ones(len(samples))) / norms
    return {body: float(cost) for body, cost in zip(bodies, costs, strict=True) if cost > 0}


def write_costs(layers: Sequence[Layer]) -> None:
    samples = defaultdict(list)
    for layer in layers:
        for cpu_name, count in layer.instruction_counts.items():
            if call := model_kernel_call(layer.op, CPUS[cpu_name]):
                samples[call.kernel, cpu_name].append((call.trip_counts, count))
    rows: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for (kernel, cpu_name), kernel_samples in samples.items():
        for body, cost in fit_kernel(kernel_samples).items():
            rows[kernel, body][cpu_name] = f"{float(f'{cost:.4g}'):g}"
    with COSTS_PATH.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, ["kernel", "loop", *CPU_NAMES], lineterminator="\n")
        writer.writeheader()
        writer.writerows({"kernel": key[0], "loop": key[1], **rows[key]} for key in sorted(rows))


def compute_relative_error(estimate: int | None, measured: int) -> float:
    """Return the absolute relative error, which is infinite for a missing estimate."""
    return np.inf if estimate is None else abs(estimate / measured - 1)


def compute_layer_errors(layers: Iterable[Layer]) -> dict[str, list[float]]:
    """Return the errors of `layers` on every CPU, by op type."""
    errors = defaultdict(list)
    for layer in layers:
        for cpu_name, count in layer.instruction_counts.items():
            estimate = estimate_instructions(layer.op, CPUS[cpu_name])
            errors[layer.op.type].append(compute_relative_error(estimate, count))
    return errors


@cache
def read_shared_network(relative_path: str) -> Network:
    return read_network((SHARED / relative_path).read_bytes())


def _read_rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def read_model_figures(file_name: str) -> Iterator[tuple[str, str, int]]:
    """Yield (model, CPU, figure) from a table of measurements that has a column for each CPU."""
    for row in _read_rows(MEASUREMENTS / file_name):
        yield from ((row["model"], name, int(row[name])) for name in CPU_NAMES if row[name])


def read_shared_counts(file_name: str) -> Iterator[tuple[str, str, int]]:
    """Yield (model, CPU, instruction count) for each row of a table in ../shared/devices."""
    for row in _read_rows(SHARED / "devices" / file_name):
        yield row["model"], row["cpu"], int(row["instruction_count"])


def compute_model_errors(counts: Iterable[tuple[str, str, int]]) -> list[float]:
    errors = []
    for model, cpu_name, count in counts:
        estimates = estimate_network_instructions(read_shared_network(model), CPUS[cpu_name])
        total = None if None in estimates else sum(filter(None, estimates))
        errors.append(compute_relative_error(total, count))
    return errors


def compute_op_errors(min_count: int = 0) -> list[float]:
    """Return the errors of the public models' ops that take at least `min_count` instructions."""
    errors = []
    for (model, cpu_name), rows in groupby(
        read_shared_counts("cortex_m_ops.csv"), itemgetter(0, 1)
    ):
        estimates = estimate_network_instructions(read_shared_network(model), CPUS[cpu_name])
        errors += [
            compute_relative_error(estimate, count)
            for estimate, (_, _, count) in zip(estimates, rows, strict=True)
            if count >= min_count
        ]
    return errors


def compute_code_errors() -> list[float]:
    """Return the errors of the runtime and kernels, without the model's bytes, which are exact."""
    errors = []
    for model, cpu_name, byte_count in read_model_figures("code_bytes.csv"):
        sizes = estimate_flash(read_shared_network(model), 0, CPUS[cpu_name])
        errors.append(compute_relative_error(sum(sizes.values()), byte_count))
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help=f"replace {COSTS_PATH.name}")
    layers = list(read_layers())
    if parser.parse_args().write:
        write_costs([layer for layer in layers if not layer.is_held_out])
    errors = dict(sorted(compute_layer_errors(x for x in layers if x.is_held_out).items()))
    errors["All held-out layers"] = [error for values in errors.values() for error in values]
    if SHARED.exists():
        errors |= {
            "Models, M4 and M55": compute_model_errors(read_shared_counts("cortex_m.csv")),
            "Their ops": compute_op_errors(),
            "Their ops of 10,000 or more": compute_op_errors(10_000),
            "Models, six cores": compute_model_errors(read_model_figures("model_instructions.csv")),
            "Code bytes": compute_code_errors(),
        }
    print(f"{'':<34}{'count':>7}{'median':>8}{'95%':>8}{'worst':>8}")
    for label, values in errors.items():
        quantiles = np.quantile(values, [0.5, 0.95, 1], method="higher")
        print(f"{label:<34}{len(values):>7}" + "".join(f"{value:>8.1%}" for value in quantiles))


if __name__ == "__main__":
    main()
