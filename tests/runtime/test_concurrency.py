import asyncio
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest

import workbench as wb
from tests.support.models import ALL_BACKENDS, make_accumulator_model, make_chain_model, make_floats
from tests.support.random_graphs import make_random_inputs, make_random_network


@pytest.fixture(scope="module")
def model():
    return wb.Model(make_random_network(3, layers=3))


@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_run_submit_and_burst_give_equal_independent_results(model, backend):
    program = model.compile(backend)
    many_inputs = [make_random_inputs(model.network, seed)[0] for seed in range(5)]
    for array in many_inputs:
        array.flags.writeable = False
    expected = [program.run(x).arrays[0].copy() for x in many_inputs]
    futures = [program.submit(x) for x in many_inputs]
    assert isinstance(futures[0], Future)
    np.testing.assert_equal(
        [result.arrays[0] for result in list(program.burst(many_inputs))], expected
    )
    np.testing.assert_equal([future.result().arrays[0] for future in futures], expected)


@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_concurrent_runs_equal_serial_runs(model, backend, is_shared):
    shared = model.compile(backend)
    many_inputs = [make_random_inputs(model.network, seed) for seed in range(10)]
    expected = [shared.run(inputs).arrays for inputs in many_inputs]
    barrier = threading.Barrier(10)

    def run_worker(inputs):
        barrier.wait()
        program = shared if is_shared else model.compile(backend)
        return [program.run(inputs).arrays for _ in range(5)]

    with ThreadPoolExecutor(10) as pool:
        np.testing.assert_equal(
            list(pool.map(run_worker, many_inputs)), [[arrays] * 5 for arrays in expected]
        )


@pytest.mark.parametrize("executor", ["graph", "vm"])
def test_stateful_runs_are_serialized(executor):
    program = make_accumulator_model().compile(executor=executor)
    with ThreadPoolExecutor(10) as pool:
        totals = list(pool.map(lambda _: program.run(make_floats(1, 1)).arrays[0][0], range(300)))
    assert sorted(totals) == list(range(1, 301))
    futures = [program.submit(make_floats(1, 1)) for _ in range(20)]
    assert [future.result().arrays[0][0] for future in futures] == list(range(301, 321))


def test_submit_copies_inputs_and_is_awaitable():
    program, x = make_chain_model().compile(), make_floats(0, 0, 0, 0)

    async def main():
        futures = []
        for value in range(20):
            x[...] = value
            futures.append(program.submit(x))
        return [(await future).arrays[0][0] for future in futures]

    assert asyncio.run(main()) == [2 * value + 1 for value in range(20)]


def test_interrupt_stops_benchmark_and_leaves_program_usable():
    program = make_accumulator_model().compile()
    program.run(make_floats(1, 2))
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            # Again later, as Python drops an interrupt that lands in a finalizer.
            signal.setitimer(signal.ITIMER_REAL, 0.05, 10)
            program.benchmark(make_floats(1, 1), repeat=10**6, number=10**6)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert program.submit(make_floats(0, 0)).result().arrays[0].tolist() == [1, 2]


@pytest.mark.parametrize("one_input", ["cat.png", {"x": 1}, 5])
def test_burst_rejects_a_single_input(one_input):
    with pytest.raises(wb.InputError, match="one item for each run"):
        make_chain_model().compile("reference").burst(one_input)


def test_submit_after_close_raises_input_error():
    program = make_chain_model().compile("reference")
    program.submit(make_floats(1, 2, 3, 4)).result()
    program.close()
    with pytest.raises(wb.InputError, match="closed"):
        program.submit(make_floats(1, 2, 3, 4))


FORK_SCRIPT = """
import os, signal, threading, numpy as np, workbench as wb

class Wait(wb.CustomOp):
    def invoke(self, inputs, outputs):
        if inputs[0][0] < 0:
            started.set()
            finish.wait()
        outputs[0][...] = inputs[0]

started, finish, b = threading.Event(), threading.Event(), wb.Builder()
program = b.build(b.custom("Wait", b.input((1,)))).compile("reference", custom_ops={"Wait": Wait})
program.submit(np.float32([1])).result()
if is_running:  # the parent's worker thread holds the program's lock across the fork
    program.submit(np.float32([-1]))
    started.wait()
if not (pid := os.fork()):
    signal.alarm(60)
    os._exit(program.submit(np.float32([2])).result().arrays[0].tolist() != [2])
finish.set()
assert os.waitpid(pid, 0)[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this platform has no fork")
@pytest.mark.parametrize("is_running", [False, True])
def test_submit_runs_in_a_forked_child(is_running):
    subprocess.run([sys.executable, "-c", f"{is_running=}{FORK_SCRIPT}"], check=True)
