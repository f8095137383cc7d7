"""Emulates the cores with the DSP extension, in this process."""

import time
from array import array
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import unicorn
from unicorn import arm_const

from workbench.backends.cortex_m.emulation.emulator import (
    MEMORY_ADDRESS,
    EmulationError,
    Emulator,
    Trace,
)
from workbench.utils.int_math import round_up

_PAGE_BYTES = 4096
_RETURN_ADDRESS = 0x1000  # emulation stops there
_POLL_SECONDS = 0.05


class UnicornEmulator(Emulator):
    def __init__(self, memory_bytes: int, code_bytes: int) -> None:
        self._code_bytes = round_up(code_bytes, _PAGE_BYTES)
        self.memory = np.zeros(round_up(memory_bytes, _PAGE_BYTES), np.uint8)
        self._engine = self._create_engine()

    def _create_engine(self) -> unicorn.Uc:
        mode = unicorn.UC_MODE_THUMB | unicorn.UC_MODE_MCLASS
        engine = unicorn.Uc(unicorn.UC_ARCH_ARM, mode)
        engine.ctl_set_cpu_model(arm_const.UC_CPU_ARM_CORTEX_M4)
        pointer = self.memory.ctypes.data
        # A store to executable memory would make unicorn search for code to invalidate.
        for start, stop, access in (
            (0, self._code_bytes, unicorn.UC_PROT_EXEC),
            (self._code_bytes, self.memory.size, unicorn.UC_PROT_WRITE),
        ):
            permissions = unicorn.UC_PROT_READ | access
            engine.mem_map_ptr(MEMORY_ADDRESS + start, stop - start, permissions, pointer + start)
        engine.mem_map(_RETURN_ADDRESS, _PAGE_BYTES, unicorn.UC_PROT_EXEC)
        return engine

    def call(self, address: int, arguments: Sequence[int], stack_address: int) -> int:
        return self._execute(self._engine, address, arguments, stack_address)

    def _execute(
        self, engine: unicorn.Uc, address: int, arguments: Sequence[int], stack_address: int
    ) -> int:
        for index, argument in enumerate(arguments):
            engine.reg_write(arm_const.UC_ARM_REG_R0 + index, argument)
        engine.reg_write(arm_const.UC_ARM_REG_SP, stack_address)
        engine.reg_write(arm_const.UC_ARM_REG_LR, _RETURN_ADDRESS | 1)
        cause = "a timeout"
        try:
            _emulate_interruptibly(engine, address, self.timeout_seconds)
        except unicorn.UcError as error:
            cause = str(error)
        if (end_address := engine.reg_read(arm_const.UC_ARM_REG_PC)) != _RETURN_ADDRESS:
            raise EmulationError(f"The call of {address:#x} ended at {end_address:#x}: {cause}.")
        return int(engine.reg_read(arm_const.UC_ARM_REG_R0))

    def trace(self, address: int, arguments: Sequence[int], stack_address: int) -> Trace:
        blocks = array("Q")

        def record_block(_engine: object, block_address: int, byte_count: int, _: object) -> None:
            blocks.append(byte_count << 32 | block_address)

        engine = self._create_engine()  # a hook applies only to code that is not yet translated
        end_address = MEMORY_ADDRESS + self.memory.size
        engine.hook_add(unicorn.UC_HOOK_BLOCK, record_block, None, MEMORY_ADDRESS, end_address)
        self._execute(engine, address, arguments, stack_address)
        return np.frombuffer(blocks, np.uint64)


def _emulate_interruptibly(engine: unicorn.Uc, address: int, timeout_seconds: float) -> None:
    """Emulate on another thread, since Python handles no signal until `emu_start` returns."""
    with ThreadPoolExecutor(1, "workbench-unicorn") as pool:
        future = pool.submit(engine.emu_start, address | 1, _RETURN_ADDRESS)
        deadline = time.monotonic() + timeout_seconds
        try:
            # A signal that the system delivers to another thread does not end a wait.
            while not future.done() and time.monotonic() < deadline:
                wait([future], _POLL_SECONDS)
        finally:
            while not future.done():  # unicorn ignores a stop that comes before the start
                engine.emu_stop()
                wait([future], _POLL_SECONDS)
    future.result()
