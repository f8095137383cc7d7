"""The native loop that runs a dispatch table of kernel calls, on one thread or several.

A table is an array of 64-bit words: a header, then one entry for each call. The main thread runs
every entry in order. Workers join when they wake, and claim chunks of the parallel entries: first
from their own partition, which keeps data in one core's cache from entry to entry, then by work
stealing. Between tables a worker sleeps on a lock, in native code, and never takes the GIL.

Memory order: the release store of OPEN_ENTRIES publishes all earlier entries' results to the
workers, and the addition to DONE_ITEMS publishes a worker's results to the main thread. TABLE and
ACTIVE_WORKERS are sequentially consistent, so either the main thread waits for a worker, or that
worker finds no table.
"""

import ctypes
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

from workbench.backends.cpu.codegen.kernel import STATUS
from workbench.backends.cpu.codegen.targets import TARGETS, CodegenTarget, get_host_architecture
from workbench.backends.cpu.runtime.direct_call import DirectCallFunction, create_method_definition
from workbench.backends.cpu.runtime.jit import CodegenUnit, JitLibrary
from workbench.backends.llvm.builder import (
    INDEX,
    POINTER,
    VOID,
    FunctionBuilder,
    Index,
    LLVMType,
    Register,
)
from workbench.utils.disk_cache import Cache

# Words that different threads write are this far apart, to avoid false sharing.
CACHE_LINE_WORDS = 8
_CLOSED = -1
_MAX_SPINS = 100  # before a waiting thread starts to yield its core
_CALIBRATION_SECONDS = 0.005


class TableHeader(IntEnum):
    """Word indices in the header of a dispatch table."""

    ENTRY_COUNT = 0
    ENTRY_BYTES = 1
    THREAD_COUNT = 2
    SCRATCH = 3
    SCRATCH_BYTES = 4  # per thread
    IS_TIMED = 5
    ERROR = 6  # the first error: entry index << 32 | kernel status
    START_TICKS = 7  # in clock ticks, if timed
    OPEN_ENTRIES = CACHE_LINE_WORDS  # the number of entries that workers may run, or _CLOSED
    SIZE = 2 * CACHE_LINE_WORDS


class DispatchEntry(IntEnum):
    """Word indices in one entry of a dispatch table."""

    KERNEL = 0
    OPERANDS = 1
    BEGIN = 2
    END = 3
    CHUNK_BOUNDS = 4  # see `encode_chunk_bounds`; 0 if the entry runs on one thread
    END_TICKS = 5  # in clock ticks, if timed
    DONE_ITEMS = CACHE_LINE_WORDS  # completed work items of a parallel entry
    # Of the first thread's partition; the others' follow, a cache line apart.
    CLAIMED_CHUNKS = 2 * CACHE_LINE_WORDS


class PoolState(IntEnum):
    """Word indices in the state that the main thread shares with its workers."""

    ACQUIRE = 0  # the addresses of Python's lock functions, which exist on every platform
    RELEASE = 1
    IS_STOPPED = 2
    TABLE = 3  # the address of the running table, or 0
    ACTIVE_WORKERS = CACHE_LINE_WORDS  # the number of workers that may be reading the table
    # Each thread has a cache line with these two words.
    LOCK = 2 * CACHE_LINE_WORDS
    IS_SIGNALLED = LOCK + 1


def encode_chunk_bounds(sixteenths: Sequence[int]) -> int:
    """Pack the chunk bounds of a thread's partition, in sixteenths from 0 to 16, a byte each."""
    return sum(bound << 8 * index for index, bound in enumerate(sixteenths))


class _DispatchEmitter:
    def __init__(self, code: FunctionBuilder, thread_index: Index, target: CodegenTarget) -> None:
        self.code, self.header, self.thread_index = code, code.parameters[0], thread_index
        self._architecture = target.architecture or get_host_architecture()

    def wake_worker(self, pool: Register, thread_index: Index) -> None:
        """Wake a worker. One that is signalled but still asleep must not be released twice."""
        code, line = self.code, pool + thread_index * (8 * CACHE_LINE_WORDS)
        was_signalled = code.emit(
            INDEX, f"atomicrmw xchg {line + 8 * PoolState.IS_SIGNALLED}, i64 1 seq_cst"
        )
        with code.emit_if(code.compare("eq", was_signalled, 0)):
            release, lock = (
                self.load_field(pool, PoolState.RELEASE, POINTER),
                self.load_field(line, PoolState.LOCK, POINTER),
            )
            code.write(f"call void {release.name}({lock})")

    def load_field(self, base: Register, field: int, type: LLVMType = INDEX) -> Register:
        return self.code.load(type, base + 8 * field)

    def load_atomic(self, address: Register) -> Register:
        return self.code.emit(INDEX, f"load atomic i64, {address} seq_cst, align 8")

    def store_atomic(self, address: Register, value: Index, order: str = "release") -> None:
        self.code.write(
            f"store atomic {self.code.to_register(INDEX, value)}, {address} {order}, align 8"
        )

    def fetch_add(self, address: Register, amount: Index) -> Register:
        operand = self.code.to_register(INDEX, amount)
        return self.code.emit(INDEX, f"atomicrmw add {address}, {operand} seq_cst")

    def spin_while(self, address: Register, must_wait: Callable[[Register], Register]) -> Register:
        code, spins = self.code, self.code.allocate_local(INDEX, 0)
        code.store(code.to_register(INDEX, 0), spins)
        loop_block = code.enter_block()
        value, count = self.load_atomic(address), code.load(INDEX, spins)
        code.store(count + 1, spins)
        keeps_waiting = must_wait(value)
        with code.emit_if(keeps_waiting):
            if self._architecture == "x86_64":
                code.declarations.add("declare void @llvm.x86.sse2.pause()")
                code.write("call void @llvm.x86.sse2.pause()")
            with code.emit_if(code.compare("ugt", count, _MAX_SPINS)):
                code.call("sched_yield" if os.name == "posix" else "SwitchToThread", STATUS)
        code.repeat_if(keeps_waiting, loop_block)
        return value

    def loop_over_entries(self) -> Iterator[tuple[Any, Register]]:
        for index in self.code.loop(0, self.load_field(self.header, TableHeader.ENTRY_COUNT)):
            yield (
                index,
                self.header
                + (
                    8 * TableHeader.SIZE
                    + index * self.load_field(self.header, TableHeader.ENTRY_BYTES)
                ),
            )

    def is_set(self, base: Register, field: int) -> Register:
        return self.code.compare("ne", self.load_field(base, field), 0)

    def call_kernel(self, index: Register, entry: Register, begin: Register, end: Register) -> None:
        code, header = self.code, self.header
        scratch = self.load_field(header, TableHeader.SCRATCH, POINTER)
        scratch += self.load_field(header, TableHeader.SCRATCH_BYTES) * self.thread_index
        kernel, operands = (
            self.load_field(entry, field, POINTER)
            for field in (DispatchEntry.KERNEL, DispatchEntry.OPERANDS)
        )
        status = code.emit(STATUS, f"call i32 {kernel.name}({operands}, {begin}, {end}, {scratch})")
        with code.emit_if(code.compare("ne", status, 0)):
            error = (index << 32) | code.resize(status, "i64")
            code.write(f"cmpxchg {header + 8 * TableHeader.ERROR}, i64 0, {error} seq_cst seq_cst")

    def run_chunks(self, index: Register, entry: Register) -> None:
        code, thread_count = self.code, self.load_field(self.header, TableHeader.THREAD_COUNT)
        begin = self.load_field(entry, DispatchEntry.BEGIN)
        items = self.load_field(entry, DispatchEntry.END) - begin
        chunk_bounds = self.load_field(entry, DispatchEntry.CHUNK_BOUNDS)
        for attempt in code.loop(0, thread_count):
            owner = code.to_register(INDEX, attempt + self.thread_index) % thread_count
            loop_block = code.enter_block()
            chunk = self.fetch_add(
                entry + (8 * DispatchEntry.CLAIMED_CHUNKS + owner * (8 * CACHE_LINE_WORDS)), 1
            )
            start, stop = (
                chunk_bounds >> code.emit_min(part, 7) * 8 & 255 for part in (chunk, chunk + 1)
            )
            first, last = (
                begin + (owner * 16 + bound) * items // (thread_count * 16)
                for bound in (start, stop)
            )
            with code.emit_if(code.compare("ult", first, last)):
                self.call_kernel(index, entry, first, last)
                self.fetch_add(entry + 8 * DispatchEntry.DONE_ITEMS, last - first)
            code.repeat_if(
                code.compare("ult", stop - 1, 15), loop_block
            )  # while chunks may be left

    def record_timestamp(self, address: Register) -> None:
        with self.code.emit_if(self.is_set(self.header, TableHeader.IS_TIMED)):
            self.code.store(emit_clock_read(self.code, self._architecture), address)


def emit_clock_read(code: FunctionBuilder, architecture: str) -> Register:
    """Read a monotonic counter. `llvm.readsteadycounter` is a constant 0 on most architectures."""
    if architecture == "x86_64":
        return code.call("llvm.readcyclecounter", INDEX)
    if architecture == "aarch64":
        code.declarations.add("declare void @llvm.aarch64.isb(i32)")
        code.declarations.add("declare i64 @llvm.read_volatile_register.i64(metadata)")
        code.write("call void @llvm.aarch64.isb(i32 15)")  # or the counter may be read early
        return code.emit(
            INDEX, 'call i64 @llvm.read_volatile_register.i64(metadata !{!"cntvct_el0"})'
        )
    nanoseconds = code.allocate_local(INDEX, 0)
    code.call("PyTime_PerfCounterRaw", STATUS, nanoseconds)  # does not need the GIL
    return code.load(INDEX, nanoseconds)


@contextmanager
def _build_void_function(name: str, parameters: list[LLVMType]) -> Iterator[FunctionBuilder]:
    code = FunctionBuilder(name, VOID, parameters)
    yield code
    code.write("ret void")


@dataclass(frozen=True)
class RunSerial:
    def build_function(self, name: str, target: CodegenTarget) -> FunctionBuilder:
        with _build_void_function(name, [POINTER]) as code:
            emitter = _DispatchEmitter(code, 0, target)
            emitter.record_timestamp(emitter.header + 8 * TableHeader.START_TICKS)
            for index, entry in emitter.loop_over_entries():
                emitter.call_kernel(
                    index,
                    entry,
                    emitter.load_field(entry, DispatchEntry.BEGIN),
                    emitter.load_field(entry, DispatchEntry.END),
                )
                emitter.record_timestamp(entry + 8 * DispatchEntry.END_TICKS)
        return code


@dataclass(frozen=True)
class RunParallel:
    def build_function(self, name: str, target: CodegenTarget) -> FunctionBuilder:
        with _build_void_function(name, [POINTER, POINTER]) as code:
            emitter = _DispatchEmitter(code, 0, target)
            header, pool = code.parameters
            emitter.record_timestamp(header + 8 * TableHeader.START_TICKS)
            emitter.store_atomic(header + 8 * TableHeader.OPEN_ENTRIES, 0)
            emitter.store_atomic(
                pool + 8 * PoolState.TABLE, code.convert("ptrtoint", header, "i64"), "seq_cst"
            )
            for thread_index in code.loop(1, emitter.load_field(header, TableHeader.THREAD_COUNT)):
                emitter.wake_worker(pool, thread_index)
            for index, entry in emitter.loop_over_entries():
                begin, end = (
                    emitter.load_field(entry, DispatchEntry.BEGIN),
                    emitter.load_field(entry, DispatchEntry.END),
                )
                is_parallel = emitter.is_set(entry, DispatchEntry.CHUNK_BOUNDS)
                with code.emit_if(is_parallel ^ 1):
                    emitter.call_kernel(index, entry, begin, end)
                with code.emit_if(is_parallel):
                    emitter.store_atomic(header + 8 * TableHeader.OPEN_ENTRIES, index + 1)
                    emitter.run_chunks(index, entry)
                    items = end - begin
                    emitter.spin_while(
                        entry + 8 * DispatchEntry.DONE_ITEMS,
                        lambda done: code.compare("ne", done, items),  # noqa: B023
                    )
                emitter.record_timestamp(entry + 8 * DispatchEntry.END_TICKS)
            # The counters are cleared for the next run once no worker can access them.
            emitter.store_atomic(header + 8 * TableHeader.OPEN_ENTRIES, _CLOSED)
            emitter.store_atomic(pool + 8 * PoolState.TABLE, 0, "seq_cst")
            emitter.spin_while(
                pool + 8 * PoolState.ACTIVE_WORKERS,
                lambda active_count: code.compare("ne", active_count, 0),
            )
            for _, entry in emitter.loop_over_entries():
                for line in code.loop(0, emitter.load_field(header, TableHeader.THREAD_COUNT) + 1):
                    code.store(
                        code.to_register(INDEX, 0),
                        entry + (8 * DispatchEntry.DONE_ITEMS + line * (8 * CACHE_LINE_WORDS)),
                    )
        return code


@dataclass(frozen=True)
class WorkerLoop:
    """A worker thread's main loop."""

    def build_function(self, name: str, target: CodegenTarget) -> FunctionBuilder:
        with _build_void_function(name, [POINTER, INDEX]) as code:
            pool, thread_index = code.parameters
            emitter, line = (
                _DispatchEmitter(code, thread_index, target),
                pool + thread_index * (8 * CACHE_LINE_WORDS),
            )
            loop_block = code.enter_block()
            acquire, lock = (
                emitter.load_field(pool, PoolState.ACQUIRE, POINTER),
                emitter.load_field(line, PoolState.LOCK, POINTER),
            )
            code.emit(STATUS, f"call i32 {acquire.name}({lock}, i32 1)")
            emitter.store_atomic(line + 8 * PoolState.IS_SIGNALLED, 0, "seq_cst")
            emitter.fetch_add(pool + 8 * PoolState.ACTIVE_WORKERS, 1)
            address = emitter.load_atomic(pool + 8 * PoolState.TABLE)
            with code.emit_if(code.compare("ne", address, 0)):
                emitter.header = code.convert("inttoptr", address, "ptr")
                self._join_table(emitter)
            emitter.fetch_add(pool + 8 * PoolState.ACTIVE_WORKERS, -1)
            code.repeat_if(
                code.compare("eq", emitter.load_atomic(pool + 8 * PoolState.IS_STOPPED), 0),
                loop_block,
            )
        return code

    def _join_table(self, emitter: _DispatchEmitter) -> None:
        code = emitter.code
        for index, entry in emitter.loop_over_entries():
            with code.emit_if(emitter.is_set(entry, DispatchEntry.CHUNK_BOUNDS)):
                # As an unsigned integer, _CLOSED is past every entry.
                open_count = emitter.spin_while(
                    emitter.header + 8 * TableHeader.OPEN_ENTRIES,
                    lambda open_count: code.compare("ule", open_count, index),  # noqa: B023
                )
                with code.emit_if(code.compare("eq", open_count, index + 1)):
                    emitter.run_chunks(index, entry)


@dataclass(frozen=True)
class StopWorker:
    def build_function(self, name: str, target: CodegenTarget) -> FunctionBuilder:
        with _build_void_function(name, [POINTER, INDEX]) as code:
            pool, thread_index = code.parameters
            emitter = _DispatchEmitter(code, thread_index, target)
            emitter.store_atomic(pool + 8 * PoolState.IS_STOPPED, 1, "seq_cst")
            emitter.wake_worker(pool, thread_index)
        return code


@dataclass(frozen=True)
class ReadClock:
    def build_function(self, name: str, target: CodegenTarget) -> FunctionBuilder:
        code = FunctionBuilder(name, INDEX, [])
        code.write(f"ret {emit_clock_read(code, target.architecture or get_host_architecture())}")
        return code


class ParallelDispatcher:
    """The entry points of a thread pool, which most programs never need to compile."""

    def __init__(self, disk_cache: Cache | None) -> None:
        units: list[CodegenUnit] = [RunParallel(), WorkerLoop(), StopWorker()]
        self._library = JitLibrary(units, TARGETS["portable"], disk_cache)
        run_parallel, *worker_functions = self._library.addresses
        self.run_parallel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(run_parallel)
        worker_type = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
        self.run_worker, self.stop_worker = map(worker_type, worker_functions)


class Dispatcher:
    """The dispatch loop's entry points, as ctypes functions that release the GIL."""

    def __init__(self, disk_cache: Cache | None) -> None:
        units: list[CodegenUnit] = [RunSerial(), ReadClock(), DirectCallFunction()]
        self._disk_cache = disk_cache
        self._library = JitLibrary(units, TARGETS["portable"], disk_cache)
        run_serial, clock, call = self._library.addresses
        self.run_serial_address, self.call_definition = run_serial, create_method_definition(call)
        self.run_serial = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(run_serial)
        self._clock = ctypes.PYFUNCTYPE(ctypes.c_int64)(clock)

    @cached_property
    def parallel(self) -> ParallelDispatcher:
        return ParallelDispatcher(self._disk_cache)

    def _sample_clocks(self) -> tuple[int, float]:
        """Return simultaneous (ticks, seconds), from the least interrupted of a few attempts."""
        samples = [(time.perf_counter(), self._clock(), time.perf_counter()) for _ in range(5)]
        before, ticks, after = min(samples, key=lambda sample: sample[2] - sample[0])
        return ticks, (before + after) / 2

    @cached_property
    def seconds_per_tick(self) -> float:
        """Measured over a short interval: across a system suspend the two clocks diverge."""
        start_ticks, start_seconds = self._sample_clocks()
        time.sleep(_CALIBRATION_SECONDS)
        end_ticks, end_seconds = self._sample_clocks()
        return (end_seconds - start_seconds) / max(end_ticks - start_ticks, 1)


_dispatchers: list[Dispatcher] = []


def get_shared_dispatcher(disk_cache: Cache | None) -> Dispatcher:
    if not _dispatchers:
        _dispatchers.append(Dispatcher(disk_cache))
    return _dispatchers[0]
