"""Compiles the text of LLVM modules to object code, on all cores.

Worker threads exist only while modules are queued. The thread that needs a result compiles it
itself unless a worker has it, so no result depends on a worker.
"""

import ctypes
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any

# Held by a thread that calls LLVM, queues modules or waits for them. Workers do not take it.
LLVM_LOCK = threading.RLock()
_queue: deque[CompileJob] = deque()
_workers: list[threading.Thread] = []


@cache
def load_llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


@cache
def _get_function(name: str, releases_gil: bool = False) -> Any:
    """Return a function of llvmlite's C library, without the global lock of its Python wrapper.

    LLVM needs no lock among threads that each have their own context and target machine. A short
    call keeps the GIL, as taking it back from a busy thread costs milliseconds.
    """
    library = load_llvm().ffi.lib
    load_library = ctypes.CDLL if releases_gil else ctypes.PyDLL
    function = load_library(library._name)[f"LLVMPY_{name}"]
    wrapper = getattr(library, f"LLVMPY_{name}")
    function.argtypes, function.restype = wrapper.argtypes, wrapper.restype
    return function


def _format_header(target_machine: Any) -> str:
    triple, data_layout = target_machine.triple, target_machine.target_data
    return f'target triple = "{triple}" target datalayout = "{data_layout}" '


def _emit_object(text: str, target_machine: Any) -> bytes:
    message = ctypes.c_char_p()

    def check_success(has_succeeded: object) -> None:
        if not has_succeeded:
            raise RuntimeError(f"LLVM rejected a module: {(message.value or b'').decode()}")

    with ExitStack() as cleanup:
        cleanup.callback(_get_function("DisposeString"), message)
        context = _get_function("ContextCreate")()
        cleanup.callback(_get_function("ContextDispose"), context)  # with its module
        module = _get_function("ParseAssembly", True)(context, text.encode(), message)
        check_success(module)
        check_success(not _get_function("VerifyModule")(module, message))
        _get_function("DisposeString")(message)
        message.value = None
        emit = _get_function("TargetMachineEmitToMemory", True)
        buffer = emit(target_machine, module, True, message)
        check_success(buffer)
        cleanup.callback(_get_function("DisposeMemoryBuffer"), buffer)
        start, size = (_get_function(name)(buffer) for name in ("GetBufferStart", "GetBufferSize"))
        return ctypes.string_at(start, size)


def compile_module(text: str, target_machine: Any) -> bytes:
    """Verify the module `text`, and return its object file. No optimizer pass runs."""
    with LLVM_LOCK:
        return _emit_object(_format_header(target_machine) + text, target_machine)


class TargetMachinePool:
    """Equal target machines, since each serves one thread at a time and is slow to warm up."""

    def __init__(self, create_machine: Callable[[], Any]) -> None:
        self._create_machine, self._idle_machines = create_machine, [create_machine()]
        self._header = _format_header(self._idle_machines[0])

    def compile(self, text: str) -> bytes:
        try:
            machine = self._idle_machines.pop()
        except IndexError:
            machine = self._create_machine()
        try:
            return _emit_object(self._header + text, machine)
        finally:
            self._idle_machines.append(machine)


class CompileJob:
    """A module that is queued for the workers, and is compiled by whichever thread comes first."""

    def __init__(self, text: str, machines: TargetMachinePool) -> None:
        self._text, self._machines = text, machines
        self._object_code: bytes | None = None
        self._lock = threading.Lock()
        with LLVM_LOCK:
            if (core_count := os.process_cpu_count() or 1) > 1:
                _queue.append(self)
                _add_worker(core_count)

    def get_object_code(self) -> bytes:
        """Return the object file. While a worker compiles it, compile other queued modules.

        It does not wait for older jobs, which an interrupted compile may have left in the queue.
        """
        with LLVM_LOCK:
            if self._object_code is None:
                with suppress(ValueError):  # a worker has it
                    _queue.remove(self)
            while self._lock.locked() and _run_next_job():
                pass
            return self.run()

    def run(self) -> bytes:
        with self._lock:
            if self._object_code is None:
                self._object_code, self._text = self._machines.compile(self._text), ""
            return self._object_code


def _run_next_job() -> bool:
    """Compile the oldest queued module. Return False if there is none."""
    try:
        job = _queue.popleft()
    except IndexError:
        return False
    with suppress(Exception):  # the thread that needs the result repeats the job, and raises
        job.run()
    return True


def _run_worker() -> None:
    while threading.main_thread().is_alive() and _run_next_job():  # do not delay the exit
        pass


def _add_worker(core_count: int) -> None:
    """Start up to one worker for each other core. A single module is left to this thread."""
    _workers[:] = filter(threading.Thread.is_alive, _workers)
    if len(_queue) > 1 and len(_workers) < core_count - 1:
        _workers.append(threading.Thread(target=_run_worker, name="workbench-llvm", daemon=False))
        with suppress(RuntimeError):  # the system allows no more threads
            _workers[-1].start()


def _prepare_fork() -> None:
    """Wait until no thread is in LLVM, whose locks a child would inherit."""
    LLVM_LOCK.acquire()
    _queue.clear()
    for worker in filter(threading.Thread.is_alive, _workers):
        worker.join()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_prepare_fork, after_in_parent=LLVM_LOCK.release, after_in_child=LLVM_LOCK.release
    )
