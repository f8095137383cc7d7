"""What tflite-micro does with kernel variants, set beside the problems that are found in them.

`firmware_outcomes.csv` has one letter for each seed, from 0, of `make_variant`. They were measured
as docs/device-support.md describes; "-" marks a variant that is invalid or was not run.
"""

import csv
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.support.kernel_variants import make_variant, run_reference
from tests.support.tflm_arena import run_in_fork
from workbench.errors import WorkbenchError
from workbench.formats.tflite.writer import write_network
from workbench.targets.problems import find_problems
from workbench.targets.target import Target

OUTCOME_LETTERS = {"o": "ok", "r": "refused", "a": "aborts", "w": "wrong values"}


class Trial(NamedTuple):
    op_type: str
    seed: int
    cpu: str
    outcome: str  # a value of `OUTCOME_LETTERS`
    problems: list

    @property
    def is_missed(self):
        return self.outcome != "ok" and not self.problems

    @property
    def unconditional_causes(self):
        """The causes that should make every run fail, without their numbers."""
        return {re.sub(r"-?\d[\d.,e-]*", "N", p.cause) for p in self.problems if not p.condition}


@cache
def load_firmware_outcomes():
    """Return the letters of each CPU, by op type."""
    outcomes = {}
    with Path(__file__).with_name("firmware_outcomes.csv").open() as file:
        for row in csv.DictReader(file):
            outcomes.setdefault(row["op_type"], {})[row["cpu"]] = row["outcomes"]
    return outcomes


def iterate_firmware_trials(op_type, seeds):
    for seed in seeds:
        letters = {
            cpu: text[seed : seed + 1] for cpu, text in load_firmware_outcomes()[op_type].items()
        }
        outcomes = {cpu: OUTCOME_LETTERS[x] for cpu, x in letters.items() if x in OUTCOME_LETTERS}
        problems = find_problems(make_variant(op_type, seed)[0]) if outcomes else []
        for cpu, outcome in outcomes.items():
            yield Trial(op_type, seed, cpu, outcome, [p for p in problems if cpu in p.cpus])


def iterate_host_trials(op_type, seeds):
    for seed in seeds:
        if variant := make_variant(op_type, seed):
            network, runs = variant
            try:
                expected = run_reference(network, runs)
            except WorkbenchError:
                continue
            outcome = classify_outputs(run_on_host(write_network(network), runs), expected)
            yield Trial(op_type, seed, "host", outcome, find_problems(network, Target("host")))


def find_unconfirmed_causes(trials):
    """Return the causes that were reported, but with which no trial failed."""
    reported = set().union(*(trial.unconditional_causes for trial in trials))
    return reported.difference(*(t.unconditional_causes for t in trials if t.outcome != "ok"))


def run_on_host(data, runs):
    """Return the outputs of each run or else "refused" or "aborts". Each run has a fresh state."""
    outputs = []
    for inputs in runs:
        result = run_in_fork(data, inputs, (1 << 17) + 200 * sum(x.nbytes for x in inputs))
        if isinstance(result, str):
            return result
        outputs.append(result.outputs)
    return outputs


def classify_outputs(actual_runs, expected_runs):
    """Return "ok" (within one step) or "wrong values", or the failure that `actual_runs` names."""
    if isinstance(actual_runs, str):
        return actual_runs
    for actual_outputs, expected_outputs in zip(actual_runs, expected_runs, strict=True):
        for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
            is_float = expected.dtype.kind == "f"
            tolerance = {"rtol": 1e-3, "atol": 1e-3} if is_float else {"rtol": 0, "atol": 0}
            tolerance["atol"] += expected.dtype.name in ("int8", "int16")
            if actual.size != expected.size or not np.allclose(
                actual.ravel().astype(float), expected.ravel(), equal_nan=True, **tolerance
            ):
                return "wrong values"
    return "ok"
