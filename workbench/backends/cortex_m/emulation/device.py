"""A library, loaded on an emulator between guard bytes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from workbench.backends.cortex_m.emulation import create_emulator
from workbench.backends.cortex_m.emulation.cycles import Cost, compute_block_costs
from workbench.backends.cortex_m.emulation.emulator import MEMORY_ADDRESS, EmulationError
from workbench.backends.cortex_m.kernel import ALIGNMENT
from workbench.backends.cortex_m.library import Library
from workbench.backends.cortex_m.linker import EntryPoint
from workbench.utils.int_math import round_up
from workbench.utils.locks import create_fork_safe_lock

_GUARD_BYTES, _GUARD_VALUE = 4096, 0xA5
_MAX_IDLE_DEVICES = 4  # each may hold a process

_idle_devices: list[EmulatedDevice] = []
_lock = create_fork_safe_lock()


class EmulatedDevice:
    """Has exactly the stack and the arena that the library states, and checks every other byte.

    Attributes:
        arena: A view of the emulated arena, which starts with arbitrary bytes.
    """

    def __init__(self, library: Library) -> None:
        self.library, self.process_id = library, os.getpid()
        # To stop after a step, the emulator also gets an entry point that makes only its calls.
        linker = library.linker.clone()
        self._step_entry_points = [linker.add_entry_point(s.calls) for s in library.plan.steps]
        sizes = len(linker.code), len(linker.constants), library.stack_bytes, library.arena_bytes
        regions, end = [], 0
        for size in sizes:
            start = round_up(end + _GUARD_BYTES * bool(end), _GUARD_BYTES)
            regions.append(slice(start, end := start + size))
        code, constants, stack, arena = regions
        self._stack = stack = slice(stack.start + -stack.stop % 8, round_up(stack.stop, 8))
        self._arena = arena
        assert arena.start % ALIGNMENT == 0
        self.emulator = create_emulator(library.cpu, end + _GUARD_BYTES, code.stop)
        memory = self.emulator.memory
        memory[:] = _GUARD_VALUE
        memory[code], memory[constants] = linker.code, linker.constants
        for entry_point in linker.entry_points:
            word = memory[entry_point.relocation_offset : entry_point.offset].view("<u4")
            word[0] = MEMORY_ADDRESS + constants.start
        self.arena = memory[arena]
        self._initial_memory = memory.copy()

    def invoke(self) -> None:
        self._call(self.library.invoke)
        self.verify_memory()

    def reset(self) -> None:
        self._call(self.library.reset)
        self.verify_memory()

    def run_step(self, index: int) -> None:
        self._call(self._step_entry_points[index])

    def measure_steps(self) -> list[Cost]:
        """Call `invoke`, and return the cost of each step of the plan."""
        library, entry_point = self.library, self.library.invoke
        trace = self.emulator.trace(*self._get_call(entry_point))
        self.verify_memory()
        costs = compute_block_costs(trace, self.emulator.memory, library.cpu)
        offsets = trace.view(np.uint32)[::2] - MEMORY_ADDRESS
        (starts,) = np.nonzero(offsets - entry_point.offset < entry_point.size)  # it wraps if below
        totals = np.zeros((len(library.plan.steps) + 1, 2), np.int64)
        call_costs = np.add.reduceat(costs, starts, axis=1, dtype=np.int64).T
        np.add.at(totals, library.find_steps(offsets[starts]), call_costs)
        return [Cost(*row) for row in totals[:-1].tolist()]

    def _call(self, entry_point: EntryPoint) -> None:
        self.emulator.call(*self._get_call(entry_point))

    def _get_call(self, entry_point: EntryPoint) -> tuple[int, list[int], int]:
        arguments = [MEMORY_ADDRESS + self._arena.start]
        return MEMORY_ADDRESS + entry_point.offset, arguments, MEMORY_ADDRESS + self._stack.stop

    def verify_memory(self) -> None:
        """Raise EmulationError if a byte outside the arena and the stated stack has changed."""
        is_changed = self.emulator.memory != self._initial_memory
        is_changed[self._stack] = is_changed[self._arena] = False
        if is_changed.any():
            offset = int(is_changed.argmax())
            raise EmulationError(
                f"The code wrote outside its memory, {offset - self._arena.start} bytes from the "
                f"start of its arena of {self.arena.size} bytes, and {offset - self._stack.stop} "
                f"from the top of its stack of {self.library.stack_bytes}."
            )


@contextmanager
def acquire_device(library: Library) -> Iterator[EmulatedDevice]:
    """Yield a device for `library` from a pool, which keeps the most recently used ones."""
    with _lock:
        key = library, os.getpid()  # a forked child must not share its parent's emulator
        device = next((d for d in _idle_devices if (d.library, d.process_id) == key), None)
        if device:
            _idle_devices.remove(device)
    yield (device := device or EmulatedDevice(library))
    with _lock:
        _idle_devices[:] = [device, *_idle_devices][:_MAX_IDLE_DEVICES]
