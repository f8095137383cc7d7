"""The subprocess of a `BaselineTimer`. Its requests and replies are pickles, on stdin and stdout.

The first request is the arguments of `select_fastest_run`, and each later one a number of runs.
"""

import os
import pickle
import signal
import sys
from contextlib import suppress
from time import perf_counter

from workbench.graph import Network
from workbench.runtime.baselines.runs import (
    LIST_CONFIGURATIONS,
    MAX_QUANTIZED_ERROR,
    Arrays,
    Run,
    compute_relative_error,
)

_TRIAL_ROUNDS, _TRIAL_SECONDS = 3, 0.005


def time_runs(run: Run, number: int) -> float:
    start = perf_counter()
    for _ in range(number):
        run()
    return (perf_counter() - start) / number


def select_fastest_run(
    runtime: str, network: Network, arrays: Arrays, threads: int
) -> tuple[str, Run]:
    """Return the fastest configuration whose outputs are near those of the first that runs.

    If none runs, raise the error of the first, which is the runtime's default.
    """
    runs: dict[str, Run] = {}
    errors, expected = [], None
    for name, make_run in LIST_CONFIGURATIONS[runtime](network, arrays, threads):
        try:
            run = make_run()
            outputs = run()
            expected = outputs if expected is None else expected
            if not runs or (
                compute_relative_error(network.main.outputs, expected, outputs)
                <= MAX_QUANTIZED_ERROR
            ):
                runs[name] = run
        except Exception as error:  # each runtime has its own exception types
            errors.append(error)
    if not runs:
        raise errors[0]
    best = {name: time_runs(run, 1) for name, run in runs.items()}
    for _ in range(_TRIAL_ROUNDS if len(runs) > 1 else 0):
        for name, run in runs.items():
            best[name] = min(best[name], time_runs(run, int(_TRIAL_SECONDS / best[name]) + 1))
    fastest = min(best, key=best.__getitem__)
    return fastest, runs[fastest]


def _serve_requests() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # an interrupt of a kernel reaches its children
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # the runtimes print
    try:
        configuration, run = select_fastest_run(*pickle.load(sys.stdin.buffer))
    except Exception as error:
        sys.exit(" ".join(str(error).split()))
    pickle.dump(configuration, replies)
    with suppress(EOFError):
        while True:
            pickle.dump(time_runs(run, pickle.load(sys.stdin.buffer)), replies)


if __name__ == "__main__":
    _serve_requests()
