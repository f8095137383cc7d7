"""Executes the Arm instruction sets: each plan is linked into a program that qemu-user runs."""

import numpy as np
import pytest

from tests.support import cpu_cases as cases
from tests.support.cpu_checks import assert_same, make_graph, run_reference
from tests.support.cpu_emulation import requires_emulator, run_emulated
from tests.support.shared import select_quick_cases
from workbench.backends.cpu.codegen.targets import TARGETS
from workbench.backends.cpu.runtime import dispatch_table
from workbench.backends.cpu.runtime.dispatch_loop import DispatchEntry
from workbench.core import ops

pytestmark = requires_emulator


def make_case_without_libm(make_case, seed):
    """Return a case that does not call libm, as the emulated program has no C library."""
    rng = np.random.default_rng(seed)
    if make_case is not cases.make_elementwise_case:
        return make_case(rng)
    libm_ops, float64_libm_ops = (
        ("atan2", "cos", "fmod", "sin"),
        ("erf", "exp", "log", "pow", "sigmoid", "tanh"),
    )
    supported = [
        (name, dtype, count)
        for name, dtype, count in cases.ELEMENTWISE
        if name not in libm_ops and not (name in float64_libm_ops and dtype == "float64")
    ]
    return make_case(rng, cases.pick(rng, *supported))


CASES = [
    (name, make_case, seed)
    for name in ("neon-dot", "neon")
    for make_case in cases.CASE_GENERATORS
    for seed in range(9)
]


@pytest.mark.parametrize(
    "case", select_quick_cases(CASES, 12), ids=lambda c: f"{c[0]}-{c[1].__name__}-{c[2]}"
)
def test_arm_code_matches_reference(case, tmp_path):
    name, make_case, seed = case
    arrays, stage = make_case_without_libm(make_case, seed + 100 * len(name))
    graph = make_graph(arrays, stage)
    run = run_emulated(graph, arrays, TARGETS[name], tmp_path)
    assert_same(run.outputs, run_reference(graph, arrays))


@pytest.mark.whole
@pytest.mark.parametrize("thread_count", [1, 2, 4])
@pytest.mark.parametrize("name", ["neon-dot", "neon"])
def test_arm_dispatch_loop_runs_and_times_every_entry(name, thread_count, tmp_path, monkeypatch):
    monkeypatch.setattr(dispatch_table, "_MIN_PARALLEL_CALL_CYCLES", 0)
    rng = np.random.default_rng(0)
    arrays = [cases.make_array(rng, (1, 24, 24, 8), "int8")]
    weights = cases.make_array(rng, (8, 3, 3, 8), "int8")

    def convolve(*values):
        sums = ops.conv2d(values[-1], weights, pad=(1, 1, 1, 1))
        return ops.rescale(sums, multiplier=1, shift=9, dtype="int8")

    graph = make_graph(arrays, convolve, convolve, convolve)
    run = run_emulated(graph, arrays, TARGETS[name], tmp_path, thread_count, repeat_count=20)
    assert_same(run.outputs, run_reference(graph, arrays))
    assert len(run.timestamps) == len(run.entries) + 3
    assert (np.diff(run.timestamps) >= 0).all()
    assert (np.diff(run.timestamps[1:-1]) > 0).all()
    if thread_count > 1:
        assert not run.entries[
            :, DispatchEntry.DONE_ITEMS :
        ].any()  # the counters are ready for another run


def test_float16_top_k_and_narrow_argmax_match_reference(tmp_path):
    x = cases.make_array(np.random.default_rng(0), (3, 70), "float32", edges=True)

    def stage(x):
        halves = ops.mul(ops.cast(x, dtype="float16"), 0.3)
        indices = ops.argsort(halves, axis=1, descending=True, count=5)
        return halves, indices, ops.argmax(ops.cast(x, dtype="int8"), axis=1)

    graph = make_graph([x], stage)
    outputs = run_emulated(graph, [x], TARGETS["neon"], tmp_path).outputs
    assert_same(outputs, run_reference(graph, [x]), 0)
