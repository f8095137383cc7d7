"""The thread pool of one runner."""

import ctypes
import os
import threading
import weakref
from contextlib import suppress

import numpy as np

from workbench.backends.cpu.arrays import copy_aligned
from workbench.backends.cpu.runtime.dispatch_loop import (
    CACHE_LINE_WORDS,
    ParallelDispatcher,
    PoolState,
)

_allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_lock_function = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
_free_lock = _lock_function(("PyThread_free_lock", ctypes.pythonapi))
_release_lock = _lock_function(("PyThread_release_lock", ctypes.pythonapi))
_acquire_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)


class _PoolMemory:
    """A pool's `PoolState` and locks, which live until both the runner and its workers are gone."""

    def __init__(self, thread_count: int) -> None:
        state = copy_aligned(np.zeros(PoolState.LOCK + CACHE_LINE_WORDS * thread_count, np.uint64))
        for field, function in (
            (PoolState.ACQUIRE, _acquire_lock),
            (PoolState.RELEASE, _release_lock),
        ):
            state[field] = ctypes.cast(function, ctypes.c_void_p).value
        for thread_index in range(1, thread_count):
            lock = state[PoolState.LOCK + CACHE_LINE_WORDS * thread_index] = _allocate_lock()
            _acquire_lock(lock, 1)
            weakref.finalize(self, _free_lock, lock).atexit = False
        self.process_id = os.getpid()
        self.pointer = state.ctypes.data_as(ctypes.c_void_p)


class ThreadPool:
    """`thread_count - 1` worker threads, which sleep between tables and stop with this object."""

    def __init__(self, dispatcher: ParallelDispatcher, thread_count: int) -> None:
        self._dispatcher, self._thread_count = dispatcher, thread_count
        self._start_threads()

    def run_table(self, table: ctypes.c_void_p) -> None:
        """Run a dispatch table on the calling thread and the workers."""
        if self._memory.process_id != os.getpid():
            # A forked child has none of the threads, and their locks and counters are stale.
            self._start_threads()
        self._dispatcher.run_parallel(table, self._memory.pointer)

    def _start_threads(self) -> None:
        dispatcher, thread_count = self._dispatcher, self._thread_count
        self._memory = memory = _PoolMemory(thread_count)
        weakref.finalize(self, _stop_workers, dispatcher, memory, thread_count).atexit = False
        with suppress(RuntimeError):  # other threads steal the work of one that cannot start
            for thread_index in range(1, thread_count):
                arguments = dispatcher, memory, thread_index
                threading.Thread(None, _run_worker, "workbench-cpu", arguments, daemon=True).start()


def _run_worker(dispatcher: ParallelDispatcher, memory: _PoolMemory, thread_index: int) -> None:
    dispatcher.run_worker(memory.pointer, thread_index)


def _stop_workers(dispatcher: ParallelDispatcher, memory: _PoolMemory, thread_count: int) -> None:
    if memory.process_id != os.getpid():
        return
    for thread_index in range(1, thread_count):
        dispatcher.stop_worker(memory.pointer, thread_index)
