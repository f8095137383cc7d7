"""NNAPI vectors under every mix of sync, async and burst, cache, and ten threads."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import workbench as wb
from tests.support.nnapi import load_vectors
from tests.support.shared import get_shared_path

MODES = {
    "sync": lambda program, inputs: [program.run(inputs) for _ in range(2)],
    "async": lambda program, inputs: [f.result() for f in map(program.submit, [inputs] * 2)],
    "burst": lambda program, inputs: list(program.burst([inputs] * 2)),
}


def sample_stateless_vectors(count):
    """A vector with state holds only for the first run of a program."""
    get_shared_path("vectors/nnapi-vectors.zip")
    for vector in random.Random(0).sample(load_vectors(), count):
        model = wb.load(vector.read_model_file())
        if not any(tensor.is_variable for tensor in model.network.main.tensors):
            yield vector, model


def assert_runs_match_vector(vector, model, run, threads, options):
    ((inputs, expected),) = vector.read_examples()
    shared_program = None if threads == "ten own" else model.compile(**options)
    count = 1 if threads == "one" else 10
    barrier = threading.Barrier(count)

    def run_worker(_):
        barrier.wait()
        return run(shared_program or model.compile(**options), inputs)

    with ThreadPoolExecutor(count) as pool:
        verdicts = [
            vector.compare(r, expected) for rs in pool.map(run_worker, range(count)) for r in rs
        ]
    assert [bool(verdict) for verdict in verdicts] == [True] * 2 * count, vector


@pytest.mark.parametrize("count", [2, pytest.param(20, marks=pytest.mark.whole)])
@pytest.mark.parametrize("threads", ["one", "ten shared", "ten own"])
@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("mode", MODES)
def test_every_execution_mode_gives_expected_values(mode, cache, threads, count, tmp_path):
    for vector, model in sample_stateless_vectors(count):
        assert_runs_match_vector(
            vector, model, MODES[mode], threads, {"cache": cache, "cache_dir": tmp_path}
        )
    assert any(tmp_path.iterdir()) == cache
