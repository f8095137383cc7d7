"""Compiling LLVM modules on worker threads."""

import os
import subprocess
import sys
import threading
from collections import deque

import pytest

from tests.support.processes import run_in_forked_child
from workbench.backends.llvm import compiler
from workbench.backends.llvm.compiler import CompileJob, TargetMachinePool, load_llvm


def create_machine():
    return load_llvm().Target.from_default_triple().create_target_machine()


def make_module(value):
    return f"define i32 @f(i32 %x) {{ %y = mul i32 %x, {value} ret i32 %y }}"


def join_workers():
    for thread in threading.enumerate():
        if thread.name == "workbench-llvm":
            thread.join(60)
            assert not thread.is_alive()


@pytest.fixture
def machines(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 4)
    yield TargetMachinePool(create_machine)
    join_workers()


def test_workers_emit_the_same_objects_as_llvmlite(machines):
    jobs = [CompileJob(make_module(value), machines) for value in range(12)]
    machine = create_machine()
    for value, job in enumerate(jobs):
        module = load_llvm().parse_assembly(make_module(value))
        module.triple = machine.triple
        assert job.get_object_code() == machine.emit_object(module)


def test_compile_does_not_take_the_lock_of_llvmlite(machines):
    objects = []
    thread = threading.Thread(target=lambda: objects.append(machines.compile(make_module(3))))
    with load_llvm().ffi.lib._lock:
        thread.start()
        thread.join(60)
        assert objects


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("define nonsense", "expected type"),
        ("define i32 @f() { %x = add i32 %x, 1 ret i32 %x }", "reference their own value"),
    ],
)
def test_invalid_module_raises_only_in_its_own_job(text, message, machines):
    invalid, valid = CompileJob(text, machines), CompileJob(make_module(3), machines)
    assert valid.get_object_code()
    with pytest.raises(RuntimeError, match=message):
        invalid.get_object_code()


def test_interrupted_job_is_repeated(machines, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    job = CompileJob(make_module(3), machines)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(compiler, "_emit_object", raise_interrupt)
        job.get_object_code()
    assert job.get_object_code() == machines.compile(make_module(3))


def test_job_does_not_wait_for_abandoned_jobs(machines, monkeypatch):
    texts = []
    monkeypatch.setattr(compiler, "_queue", deque())
    monkeypatch.setattr(compiler, "_add_worker", lambda _: None)
    monkeypatch.setattr(machines, "compile", lambda text: texts.append(text) or b"code")
    *abandoned, job = (CompileJob(make_module(value), machines) for value in range(3))
    assert job.get_object_code() == b"code"
    assert texts == [make_module(2)]
    assert list(compiler._queue) == abandoned


def test_jobs_finish_if_no_thread_can_start(machines, monkeypatch):
    def refuse_start(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse_start)
    jobs = [CompileJob(make_module(value), machines) for value in range(3)]
    assert len({job.get_object_code() for job in jobs}) == 3


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_parent_and_child_finish_the_jobs_queued_before_a_fork(machines):
    jobs = [CompileJob(make_module(value), machines) for value in range(12)]

    def finish_jobs():
        assert len({job.get_object_code() for job in jobs}) == 12

    run_in_forked_child(finish_jobs)
    finish_jobs()


EXIT_SCRIPT = """
import atexit, os, time
from workbench.backends.llvm import compiler

class SlowMachines:
    def compile(self, text):
        time.sleep(0.1)
        return b""

os.process_cpu_count = lambda: 2
jobs = [compiler.CompileJob("", SlowMachines()) for _ in range(1000)]
atexit.register(lambda: print(len(compiler._queue)))
"""


def test_exit_does_not_wait_for_queued_jobs():
    assert int(subprocess.check_output([sys.executable, "-c", EXIT_SCRIPT], timeout=200)) > 0
