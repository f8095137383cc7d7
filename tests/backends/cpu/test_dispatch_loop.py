"""The dispatch loop's clock, and the thread pool in a forked child."""

import ctypes
import platform
import threading
import time
from dataclasses import dataclass

import numpy as np
import pytest

import workbench as wb
from tests.support.cpu_checks import assert_same, check_against_reference
from tests.support.processes import run_in_forked_child
from workbench.backends.cpu.codegen.targets import TARGETS, get_host_architecture
from workbench.backends.cpu.runtime import dispatch_loop, dispatch_table, jit
from workbench.backends.llvm.builder import INDEX, FunctionBuilder
from workbench.backends.llvm.compiler import LLVM_LOCK
from workbench.core import ops


@dataclass(frozen=True)
class ForeignClock:
    """The clock of an architecture for which the dispatch loop knows no counter register."""

    def build_function(self, name, target):
        code = FunctionBuilder(name, INDEX, [])
        code.write(f"ret {dispatch_loop.emit_clock_read(code, 'powerpc64le')}")
        return code


def test_other_architectures_read_the_performance_counter():
    library = jit.JitLibrary([ForeignClock()], TARGETS["portable"], None)
    read_clock = ctypes.CFUNCTYPE(ctypes.c_int64)(library.addresses[0])
    assert time.perf_counter_ns() <= read_clock() <= time.perf_counter_ns()


def test_host_architecture_is_that_of_the_process(monkeypatch):
    expected = get_host_architecture()
    monkeypatch.setattr(platform, "machine", lambda: "ARM64" if expected == "x86_64" else "AMD64")
    assert get_host_architecture.__wrapped__() == expected


@pytest.mark.parametrize("frequency_hz", [24e6, 54e6])
def test_calibration_measures_a_coarse_counter(frequency_hz):
    dispatcher = dispatch_loop.Dispatcher(None)
    dispatcher._clock = lambda: int(time.perf_counter() * frequency_hz)
    assert dispatcher.seconds_per_tick == pytest.approx(1 / frequency_hz, rel=0.02)


def test_profile_renders_when_the_counter_never_advances(monkeypatch):
    dispatcher = dispatch_loop.Dispatcher(None)
    dispatcher._clock, dispatcher.run_serial = (
        (lambda: 7),
        (lambda table: None),
    )  # no timestamp is written
    monkeypatch.setattr(dispatch_loop, "_dispatchers", [dispatcher])
    b = wb.Builder()
    profile = b.build(b.relu(b.input((1, 4)))).compile("cpu").profile(runs=2)
    assert profile.table[["time (ms)", "share"]].to_numpy().tolist() == [[0, 0]]
    assert "the median of 2 runs" in profile._repr_html_()


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_forked_child_starts_its_own_threads(monkeypatch):
    monkeypatch.setattr(dispatch_table, "_MIN_PARALLEL_TABLE_CYCLES", 0)
    x = np.arange(1 << 18, dtype=np.int32)
    runner = check_against_reference([x], ops.negate, threads=2)
    pool_state = ctypes.cast(
        runner._binding.thread_pool._memory.pointer, ctypes.POINTER(ctypes.c_int64)
    )

    def run_in_child():
        # As if a worker had been awake at the fork.
        pool_state[dispatch_loop.PoolState.ACTIVE_WORKERS] = 1
        for _ in range(3):
            assert_same(runner.run([x]), [-x])
        assert [thread.name for thread in threading.enumerate()].count("workbench-cpu") == 1

    run_in_forked_child(run_in_child)
    assert_same(runner.run([x]), [-x])


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_forked_child_compiles_though_another_thread_was_compiling():
    is_compiling = threading.Event()

    def hold_compiler_lock():
        with LLVM_LOCK:
            is_compiling.set()
            time.sleep(0.3)

    thread = threading.Thread(target=hold_compiler_lock)
    thread.start()
    is_compiling.wait()
    run_in_forked_child(lambda: check_against_reference([np.arange(5, dtype=np.int32)], ops.negate))
    thread.join()
