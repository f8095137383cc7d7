"""Run a core graph's AArch64 kernels and thread pool under qemu-user, without a C library."""

import shutil
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest

from workbench.backends.cpu.lowering import lower_graph
from workbench.backends.cpu.planning.planner import plan_graph
from workbench.backends.cpu.runtime import dispatch_loop
from workbench.backends.cpu.runtime.dispatch_loop import (
    CACHE_LINE_WORDS,
    DispatchEntry,
    PoolState,
    TableHeader,
)
from workbench.backends.cpu.runtime.dispatch_table import WorkRange, make_dispatch_table
from workbench.backends.cpu.runtime.jit import compile_to_object_code
from workbench.backends.cpu.strided_view import ArenaBlock

ASSEMBLER, LINKER, EMULATOR = "aarch64-linux-gnu-as", "aarch64-linux-gnu-ld", "qemu-aarch64"
TEXT_ADDRESS, DATA_ADDRESS = 0x40_0000, 0x1000_0000
STACK_BYTES = 1 << 18
ENTRY_POINTS = ("RunSerial", "RunParallel", "WorkerLoop", "StopWorker", "ReadClock")

requires_emulator = pytest.mark.skipif(
    sys.platform != "linux" or not (shutil.which(LINKER) and shutil.which(EMULATOR)),
    reason=f"needs Linux, {LINKER} and {EMULATOR}",
)

# Replaces what Python and the C library provide on a real host. The jump table comes first, so its
# addresses are known before linking.
RUNTIME = """
    b acquire_lock; b release_lock
    {kernel_jumps}

.macro syscall number
    mov x8, \\number; svc 0
.endm

.macro increment address
1:  ldaxr x10, [\\address]; add x10, x10, 1; stlxr w11, x10, [\\address]; cbnz w11, 1b
.endm

.macro wait_until_at_least address, count
1:  ldar x10, [\\address]; cmp x10, \\count; b.hs 2f
    syscall 124; b 1b
2:
.endm

.global sched_yield, _start
sched_yield:
    syscall 124; ret

acquire_lock:
    mov x9, x0; mov w12, 1
1:  ldaxr w10, [x9]; stxr w11, w12, [x9]; cbnz w11, 1b
    cbz w10, 2f
    mov x0, x9; mov x1, 0; mov x2, 1; mov x3, 0; syscall 98  // FUTEX_WAIT
    b 1b
2:  mov w0, 1; ret

release_lock:
    stlr wzr, [x0]
    mov x1, 1; mov x2, 1; syscall 98  // FUTEX_WAKE
    ret

// Calls the kernel at x16 once two threads have arrived, so a worker always takes part.
rendezvous:
    ldr x9, ={arrival_count}; mov x12, x0
    increment x9
    wait_until_at_least x9, 2
    mov x0, x12; br x16

worker:
    ldr x0, ={pool_state}; mov x1, x19; bl WorkerLoop
    ldr x9, ={exit_count}; increment x9
    mov x0, 0; syscall 93

_start:
    mov x19, {worker_count}; cbz x19, 4f
3:  ldr x0, =0x50f00  // CLONE_VM | FS | FILES | SIGHAND | THREAD | SYSVSEM
    ldr x1, ={stacks}; ldr x2, ={stack_bytes}; madd x1, x2, x19, x1
    syscall 220; cbz x0, worker
    subs x19, x19, 1; b.ne 3b
4:  ldr x21, ={clock_readings}; bl ReadClock; str x0, [x21]
    mov x20, {repeat_count}; cbz x20, 8f
5:  ldr x0, ={table}; ldr x1, ={pool_state}; bl {entry}
    subs x20, x20, 1; b.ne 5b
8:  bl ReadClock; str x0, [x21, 8]
    mov x19, {worker_count}; cbz x19, 7f
6:  ldr x0, ={pool_state}; mov x1, x19; bl StopWorker
    subs x19, x19, 1; b.ne 6b
7:  ldr x9, ={exit_count}; wait_until_at_least x9, {worker_count}
    mov x0, 1; ldr x1, ={data}; ldr x2, ={data_bytes}; syscall 64
    mov x0, 0; syscall 94
"""


class EmulatedRun(NamedTuple):
    outputs: list
    entries: np.ndarray  # of the dispatch table, after the last run
    timestamps: list  # before all runs; at the last run's start and after each entry; at the end


def run_emulated(graph, arrays, target, directory, thread_count=1, repeat_count=1):
    plan = plan_graph(graph, lower_graph(graph, target, thread_count=thread_count), False)
    image = bytearray(b"\xa5" * plan.activation_bytes)

    def append_data(data):
        image.extend(bytes(-len(image) % 64) + data)
        return DATA_ADDRESS + len(image) - len(data)

    # Inputs are outside the arena, so that every repeat reads the same values.
    input_addresses = {
        view.base: append_data(array.tobytes())
        for view, array in zip(plan.inputs, arrays, strict=True)
    }

    def get_address(view):
        if isinstance(view.base, ArenaBlock):
            start = input_addresses.get(view.base, DATA_ADDRESS + view.base.offset)
        else:
            start = append_data(view.base.tobytes())
        return start + view.start * view.dtype.itemsize

    calls = plan.entries
    operands = [get_address(view) for call in calls for view in call.operands]
    output_addresses = list(map(get_address, plan.outputs))
    scratch_bytes = max((call.kernel.loop_nest.scratch_bytes for call in calls), default=0)
    scratch_bytes += -scratch_bytes % 64
    table = make_dispatch_table(
        [WorkRange(call, call.items.start, call.items.stop, call.cycles) for call in calls],
        [TEXT_ADDRESS + 8 * (1 + index) for index in range(len(calls))],
        append_data(np.int64(operands).tobytes()),
        thread_count,
        append_data(b"\xa5" * scratch_bytes * thread_count),
        scratch_bytes,
    )
    table[TableHeader.IS_TIMED] = 1
    pool_state = np.zeros(PoolState.LOCK + CACHE_LINE_WORDS * thread_count, np.int64)
    pool_state[[PoolState.ACQUIRE, PoolState.RELEASE]] = TEXT_ADDRESS, TEXT_ADDRESS + 4
    pool_state[PoolState.LOCK :: CACHE_LINE_WORDS] = [
        append_data(b"\1\0\0\0") for _ in range(thread_count)
    ]
    addresses = {
        "table": append_data(table.tobytes()),
        "pool_state": append_data(pool_state.tobytes()),
        **{
            name: append_data(bytes(16))
            for name in ("clock_readings", "arrival_count", "exit_count")
        },
    }
    data_bytes = len(image)
    entries = table[TableHeader.SIZE :].reshape(len(calls), table[TableHeader.ENTRY_BYTES] // 8)
    shared_indices = (
        np.flatnonzero(entries[:, DispatchEntry.CHUNK_BOUNDS]) if thread_count > 1 else [None]
    )
    runtime = RUNTIME.format(
        **addresses,
        kernel_jumps="\n".join(
            f"adr x16, k{index}; " + ("b rendezvous" if index == shared_indices[0] else "br x16")
            for index in range(len(calls))
        ),
        worker_count=thread_count - 1,
        repeat_count=repeat_count if calls else 0,  # like the host, run no empty table
        entry="RunParallel" if thread_count > 1 else "RunSerial",
        stacks=append_data(bytes(STACK_BYTES * (thread_count - 1))),
        stack_bytes=STACK_BYTES,
        data=DATA_ADDRESS,
        data_bytes=data_bytes,
    )
    units = {name: getattr(dispatch_loop, name)() for name in ENTRY_POINTS}
    units |= {f"k{index}": call.kernel for index, call in enumerate(calls)}
    memory = link_and_run(runtime, units, image, target, directory)

    def read_array(address, dtype, size):
        return np.frombuffer(memory, dtype, size, address - DATA_ADDRESS)

    table = read_array(addresses["table"], np.int64, table.size)
    assert table[TableHeader.ERROR] == 0
    entries = table[TableHeader.SIZE :].reshape(entries.shape)
    first, last = read_array(addresses["clock_readings"], np.int64, 2)
    outputs = [
        read_array(address, value.dtype, value.size).reshape(value.shape)
        for address, value in zip(output_addresses, graph.outputs, strict=True)
    ]
    return EmulatedRun(
        outputs,
        entries,
        [first, table[TableHeader.START_TICKS], *entries[:, DispatchEntry.END_TICKS], last],
    )


def link_and_run(runtime, units, image, target, directory):
    """Return the standard output of the program."""
    subprocess.run([ASSEMBLER, "-o", directory / "start.o"], input=runtime, text=True, check=True)
    for name, unit in units.items():
        (directory / f"{name}.o").write_bytes(compile_to_object_code(unit, name, target))
    (directory / "image").write_bytes(image)
    command = [LINKER, "start.o", *(f"{name}.o" for name in units), "-b", "binary", "image"]
    command += [f"-Ttext={TEXT_ADDRESS:x}", f"-Tdata={DATA_ADDRESS:x}", "-o", "program"]
    linked = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert linked.returncode == 0, linked.stderr
    # The Cortex-A53 has no dot product, so code for plain NEON cannot be using one.
    cpu = "max" if target.features else "cortex-a53"
    command = [EMULATOR, "-cpu", cpu, directory / "program"]
    return subprocess.run(command, capture_output=True, check=True, timeout=60).stdout
