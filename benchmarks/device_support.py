"""The problems found in seeded single-op variants, against what tflite-micro does with them.

    python -m benchmarks.device_support [SEED_COUNT]

Runs the tflite-micro package, for 30 seeds by default. The firmware's outcomes are recorded.
"""

import sys

import pandas as pd

from tests.support.device_outcomes import (
    find_unconfirmed_causes,
    iterate_firmware_trials,
    iterate_host_trials,
    load_firmware_outcomes,
)
from tests.support.kernel_variants import OP_TYPES


def main(seed_count: int = 30) -> None:
    trials = []
    for op_type in OP_TYPES:
        recorded_count = max(map(len, load_firmware_outcomes()[op_type].values()))
        trials += iterate_firmware_trials(op_type, range(recorded_count))
        trials += iterate_host_trials(op_type, range(seed_count))
    rows = [
        {
            "cpu": trial.cpu,
            "variants": 1,
            "failed": trial.outcome != "ok",
            "failed with no problem": trial.is_missed,
            "passed with a problem": trial.outcome == "ok" and bool(trial.unconditional_causes),
        }
        for trial in trials
    ]
    print(pd.DataFrame(rows).groupby("cpu").sum().to_string())
    print("Missed:", [trial[:4] for trial in trials if trial.is_missed])
    print("Causes with which no variant failed:", sorted(find_unconfirmed_causes(trials)))
    passed = (c for trial in trials if trial.outcome == "ok" for c in trial.unconditional_causes)
    print("Passed with a problem:", pd.Series(passed).value_counts().to_string(), sep="\n")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
