"""A plan with its machine code, and the dispatch tables that run it in one arena."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from workbench.backends.base import ARENA_ALIGNMENT
from workbench.backends.cpu.arrays import copy_aligned
from workbench.backends.cpu.codegen.kernel import FusedKernel
from workbench.backends.cpu.planning.execution_plan import (
    NON_FINITE_MESSAGE,
    ExecutionPlan,
    HostCallback,
    KernelCall,
)
from workbench.backends.cpu.runtime.dispatch_loop import (
    CACHE_LINE_WORDS,
    DispatchEntry,
    TableHeader,
    encode_chunk_bounds,
    get_shared_dispatcher,
)
from workbench.backends.cpu.runtime.io_binding import (
    Relocation,
    create_io_bindings,
    find_zero_copy_blocks,
)
from workbench.backends.cpu.runtime.jit import JitLibrary
from workbench.backends.cpu.runtime.thread_pool import ThreadPool
from workbench.backends.cpu.strided_view import ArenaBlock, StridedView
from workbench.backends.reference import run_group
from workbench.core.graph import CoreGraph, Group, Operand, Value
from workbench.errors import UnpredictableError
from workbench.utils.disk_cache import Cache
from workbench.utils.int_math import ceil_div

# In estimated cycles.
_MIN_PARALLEL_CALL_CYCLES = 8e3  # the smallest call that is worth splitting among threads
_MIN_PARALLEL_TABLE_CYCLES = 1e6  # the smallest table that is worth waking the workers for
_MAX_TABLE_CYCLES = 3e8  # the most work before Python can handle a signal
# By a call's minimum cycles, each partition's chunk bounds. Small last chunks balance the load.
_CHUNK_BOUNDS = {4e5: (0, 10, 13, 15, 16), 1e5: (0, 13, 16), 0: (0, 16)}


class NonFiniteError(Exception):
    """A Winograd kernel produced infinity or NaN, which it may spread to other outputs."""


class WorkRange(NamedTuple):
    """The work items of `call` from `begin` up to `end`."""

    call: KernelCall
    begin: int
    end: int
    cycles: float


class CompiledPlan:
    """A plan with its kernels, split into the tables that run between returns to Python.

    The kernels compile in the background until `addresses` is read.
    """

    def __init__(
        self,
        plan: ExecutionPlan,
        thread_count: int,
        load_library: Callable[[tuple[FusedKernel, ...]], JitLibrary],
        disk_cache: Cache | None,
    ) -> None:
        self.plan = plan
        self._kernels = kernels = tuple(
            {entry.kernel: None for entry in plan.entries if isinstance(entry, KernelCall)}
        )
        self._library = load_library(kernels)
        self.dispatcher = get_shared_dispatcher(disk_cache)
        self.parts, self.thread_count = _split_plan(plan), thread_count
        max_scratch_bytes = max((kernel.loop_nest.scratch_bytes for kernel in kernels), default=0)
        # Per thread.
        self.scratch_bytes = ceil_div(max_scratch_bytes, ARENA_ALIGNMENT) * ARENA_ALIGNMENT

    @cached_property
    def addresses(self) -> dict[FusedKernel, int]:
        return dict(zip(self._kernels, self._library.addresses, strict=True))

    @property
    def arena_bytes(self) -> int:
        return self.plan.activation_bytes + self.thread_count * self.scratch_bytes


def should_parallelize(plan: ExecutionPlan) -> bool:
    return any(isinstance(part, list) and _should_wake_workers(part) for part in _split_plan(plan))


def _split_plan(plan: ExecutionPlan) -> list[list[WorkRange] | HostCallback]:
    parts: list[list[WorkRange] | HostCallback] = []
    for kind, run in groupby(plan.entries, type):
        entries: list[Any] = list(run)
        parts += _split_into_tables(entries) if kind is KernelCall else entries
    return parts


def _split_into_tables(calls: Sequence[KernelCall]) -> list[list[WorkRange]]:
    tables: list[list[WorkRange]] = [[]]
    table_cycles = 0.0
    for call in calls:
        first, item_count = call.items.start, len(call.items)
        count = min(int(call.cycles // _MAX_TABLE_CYCLES) + 1, item_count)
        for index in range(count):
            if table_cycles > _MAX_TABLE_CYCLES / 2:
                tables.append([])
                table_cycles = 0
            begin, end = index * item_count // count, (index + 1) * item_count // count
            tables[-1].append(WorkRange(call, first + begin, first + end, call.cycles / count))
            table_cycles += call.cycles / count
    return tables


def _is_parallel(work_range: WorkRange) -> bool:
    return work_range.cycles >= _MIN_PARALLEL_CALL_CYCLES and work_range.end - work_range.begin > 1


def _should_wake_workers(work_ranges: Sequence[WorkRange]) -> bool:
    return (
        sum(work_range.cycles for work_range in work_ranges if _is_parallel(work_range))
        >= _MIN_PARALLEL_TABLE_CYCLES
    )


def make_dispatch_table(
    work_ranges: Sequence[WorkRange],
    kernel_addresses: Sequence[int],
    operands_address: int,
    thread_count: int,
    scratch_address: int,
    scratch_bytes: int,
) -> np.ndarray:
    """Return the table for `work_ranges`, whose operand pointers start at `operands_address`."""
    entry_words = (
        DispatchEntry.CLAIMED_CHUNKS + CACHE_LINE_WORDS * thread_count
        if thread_count > 1
        else CACHE_LINE_WORDS
    )
    table = copy_aligned(np.zeros(TableHeader.SIZE + len(work_ranges) * entry_words, np.int64))
    header = len(work_ranges), 8 * entry_words, thread_count, scratch_address, scratch_bytes
    table[: len(header)] = header
    entries = table[TableHeader.SIZE :].reshape(len(work_ranges), entry_words)
    for entry, work_range, kernel_address in zip(
        entries, work_ranges, kernel_addresses, strict=True
    ):
        chunk_bounds = next(
            chunk_bounds
            for min_cycles, chunk_bounds in _CHUNK_BOUNDS.items()
            if work_range.cycles >= min_cycles
        )
        word = encode_chunk_bounds(chunk_bounds) if _is_parallel(work_range) else 0
        entry[: DispatchEntry.CHUNK_BOUNDS + 1] = (
            kernel_address,
            operands_address,
            work_range.begin,
            work_range.end,
            word,
        )
        operands_address += 8 * len(work_range.call.operands)
    return table


class DispatchTable:
    """The kernel calls of one call into native code."""

    def __init__(self, binding: ArenaBinding, work_ranges: list[WorkRange]) -> None:
        compiled, self.work_ranges = binding.compiled, work_ranges
        self._thread_count = compiled.thread_count if _should_wake_workers(work_ranges) else 1
        views = [view for work_range in work_ranges for view in work_range.call.operands]
        self._operands = np.array(list(map(binding.get_address, views)), np.uint64)
        for index, view in enumerate(views):
            if isinstance(view.base, ArenaBlock) and view.base in binding.relocations:
                relocation = Relocation(
                    self._operands.data, index, view.start * view.dtype.itemsize
                )
                binding.relocations[view.base].append(relocation)
        self._table = make_dispatch_table(
            work_ranges,
            [compiled.addresses[work_range.call.kernel] for work_range in work_ranges],
            self._operands.ctypes.data,
            self._thread_count,
            binding.arena_address + compiled.plan.activation_bytes,
            compiled.scratch_bytes,
        )
        self._entries = self._table[TableHeader.SIZE :].reshape(len(work_ranges), -1)
        self._header = self._table.data
        self._compiled, pointer = compiled, self._table.ctypes.data_as(ctypes.c_void_p)
        self._run = partial(compiled.dispatcher.run_serial, pointer)
        if self._thread_count > 1:
            self._run = partial(binding.thread_pool.run_table, pointer)

    def get_serial_addresses(self) -> tuple[int, int, int] | None:
        """Return the addresses of the loop, the table and its error word, or None if parallel."""
        loop, table = self._compiled.dispatcher.run_serial_address, self._table.ctypes.data
        return (loop, table, table + 8 * TableHeader.ERROR) if self._thread_count == 1 else None

    def get_action(self) -> Callable[[], None]:
        return (
            self._run_checked
            if any(work_range.call.errors for work_range in self.work_ranges)
            else self._run
        )

    def _run_checked(self) -> None:
        self._header[TableHeader.ERROR] = 0
        self._run()
        if error := self._header[TableHeader.ERROR]:
            group, message = self.work_ranges[error >> 32].call.errors[error & 0xFFFFFFFF]
            if message == NON_FINITE_MESSAGE:
                raise NonFiniteError
            raise UnpredictableError(f"{group}: {message}")

    def run_timed(self) -> list[float]:
        """Run once, and return the seconds of each work range."""
        self._header[TableHeader.IS_TIMED] = 1
        try:
            self._run_checked()
        finally:
            self._header[TableHeader.IS_TIMED] = 0
        ends, seconds_per_tick = (
            self._entries[:, DispatchEntry.END_TICKS].tolist(),
            self._compiled.dispatcher.seconds_per_tick,
        )
        return [
            (end - start) * seconds_per_tick
            for start, end in pairwise([self._header[TableHeader.START_TICKS], *ends])
        ]


class ArenaBinding:
    """A compiled plan, bound to the arena that it runs in."""

    def __init__(self, graph: CoreGraph, compiled: CompiledPlan, memory: np.ndarray) -> None:
        self.compiled, self._memory, self.arena_address = compiled, memory, memory.ctypes.data
        self.inputs = list(map(self.get_array, compiled.plan.inputs, graph.inputs, strict=True))
        self.relocations = find_zero_copy_blocks(compiled.plan)
        self.parts = [
            DispatchTable(self, part) if isinstance(part, list) else part for part in compiled.parts
        ]
        self._input_bindings = create_io_bindings(
            compiled.plan.inputs, graph.inputs, self.relocations
        )
        self._output_bindings = create_io_bindings(
            compiled.plan.outputs, graph.outputs, self.relocations
        )
        self.has_io_bindings = any((*self._input_bindings, *self._output_bindings))

    @cached_property
    def thread_pool(self) -> ThreadPool:
        return ThreadPool(self.compiled.dispatcher.parallel, self.compiled.thread_count)

    def get_address(self, view: StridedView) -> int:
        base = view.base
        start = (
            self.arena_address + base.offset if isinstance(base, ArenaBlock) else base.ctypes.data
        )
        return int(start + view.start * view.dtype.itemsize)

    def get_array(self, view: StridedView, operand: Operand) -> np.ndarray:
        """Return the elements of `view`, without a copy if it is dense."""
        base = view.base
        if isinstance(base, ArenaBlock):
            base = self._memory[base.offset : base.offset + base.size].view(view.dtype)
        if view.is_dense:
            return base[view.start : view.start + operand.size].reshape(operand.shape)
        shape, strides = zip(*view.dims, strict=True)
        byte_strides = [stride * view.dtype.itemsize for stride in strides]
        return as_strided(base[view.start :], shape, byte_strides).reshape(operand.shape)

    def get_arrays(self, views: Mapping[Value, StridedView]) -> dict[Value, np.ndarray]:
        return {value: self.get_array(view, value) for value, view in views.items()}

    def set_inputs(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray | None]:
        """Copy or bind `inputs`, and return the arrays to keep alive until the run ends.

        The outputs come first, with None for each that is computed in the arena.
        """
        bound_arrays = [
            io_binding.allocate_output() if io_binding else None
            for io_binding in self._output_bindings
        ]
        for arena_array, io_binding, data in zip(
            self.inputs, self._input_bindings, inputs, strict=True
        ):
            if io_binding:
                bound_arrays.append(io_binding.bind_input(data))
            else:
                arena_array[...] = data
        return bound_arrays

    def make_action(self, part: DispatchTable | HostCallback) -> Callable[[], None]:
        if isinstance(part, DispatchTable):
            return part.get_action()
        return partial(
            _run_fallback, part.group, self.get_arrays(part.inputs), self.get_arrays(part.outputs)
        )


def _run_fallback(
    group: Group, inputs: Mapping[Value, np.ndarray], outputs: Mapping[Value, np.ndarray]
) -> None:
    for value, array in run_group(group, inputs).items():
        outputs[value][...] = array
