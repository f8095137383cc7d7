"""Emulates the cores with Helium, in a qemu-system-arm process that shares their memory.

The guest is a monitor. It reads each call from standard input, and writes one byte when the call
ends. It exits at the end of its input, so it cannot outlive this process.
"""

import mmap
import os
import re
import selectors
import shutil
import struct
import subprocess
import tempfile
import time
import weakref
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from itertools import islice

import numpy as np

from workbench.backends.cortex_m.assembler.thumb import Label, ThumbAssembler
from workbench.backends.cortex_m.assembler.thumb_operands import (
    R0,
    R1,
    R2,
    R3,
    R4,
    R5,
    SP,
    Condition,
)
from workbench.backends.cortex_m.emulation.emulator import (
    MEMORY_ADDRESS,
    EmulationError,
    Emulator,
    Trace,
)
from workbench.backends.cortex_m.emulation.instructions import decode_instructions
from workbench.errors import UnsupportedError

PROGRAM = "qemu-system-arm"
_BOARD_RAM_BYTES = 2 << 30  # QEMU's mps3-an547 takes no other size; the file is sparse
_RESULT_OFFSET = _BOARD_RAM_BYTES - 4  # r0 after a call, or the address of a fault
_MONITOR_RAM, _CPACR = 0x2000_0000, 0xE000_ED88
_SYS_OPEN, _SYS_WRITEC, _SYS_READ, _SYS_EXIT = 0x01, 0x03, 0x06, 0x18  # semihosting calls
_RETURNED, _FAULTED = 1, 2  # bytes that no log line holds
_REQUEST = struct.Struct("<6I")  # four arguments, the function, and the stack pointer
_VECTOR_COUNT = 16
_EXECUTED_BLOCK = re.compile(rb"Trace \d+: \w+ \[\w+/(\w+)/")


@cache
def _assemble_monitor() -> bytes:
    code = ThumbAssembler()

    def call_host(operation: int, *words: int) -> None:
        """Make a semihosting call. Its parameter block is `words`, after the request."""
        code.mov(R1, _MONITOR_RAM + _REQUEST.size)
        for index, word in enumerate(words):
            code.mov(R0, word)
            code.str(R0, R1, 4 * index)
        code.mov(R0, operation)
        code.emit(0xBEAB)  # bkpt 0xab

    def report_result(status: int) -> None:
        code.mov(R1, MEMORY_ADDRESS + _RESULT_OFFSET)
        code.str(R0, R1)
        call_host(_SYS_WRITEC, status)

    code.mov(R0, _CPACR)
    code.mov(R1, 0xF << 20)  # full access to the vector registers
    code.str(R1, R0)
    code.emit(0xF3BF, 0x8F6F)  # isb
    name_address = _MONITOR_RAM + _REQUEST.size + 12
    call_host(_SYS_OPEN, name_address, 0, 3, int.from_bytes(b":tt", "little"))
    code.mov(R4, R0)
    next_request, stop = code.bind(), Label()
    call_host(_SYS_READ, R4, _MONITOR_RAM, _REQUEST.size)
    code.cmp(R0, 0)
    code.b(stop, Condition.NE)
    code.mov(R5, _MONITOR_RAM)
    code.ldr(R0, R5, 20)
    code.mov(SP, R0)
    code.ldm(R5, [R0, R1, R2, R3])
    code.ldr(R5, R5, 16)
    code.blx(R5)
    report_result(_RETURNED)
    code.b(next_request)
    fault_offset = len(code.code)
    code.ldr(R0, SP, 24)  # the return address in the exception's frame
    report_result(_FAULTED)
    code.bind(stop)
    call_host(_SYS_EXIT)
    start = 4 * _VECTOR_COUNT | 1
    vectors = [_MONITOR_RAM + 1024, start, *[start + fault_offset] * (_VECTOR_COUNT - 2)]
    return struct.pack(f"<{_VECTOR_COUNT}I", *vectors) + code.finish("monitor").code


class QemuEmulator(Emulator):
    def __init__(self, memory_bytes: int) -> None:
        if not shutil.which(PROGRAM):
            raise UnsupportedError(
                f"Running Helium code needs {PROGRAM} 7.2 or later, which is not on the PATH. "
                f"Install it (apt install {PROGRAM}, or brew install qemu), or run the model for "
                "cortex-m4, which gives the same outputs. Compiling and exporting need no emulator."
            )
        self._resources = resources = _Resources()
        weakref.finalize(self, resources.close)
        self._mapping = mmap.mmap(resources.ram_file.fileno(), _BOARD_RAM_BYTES)
        self.memory = np.frombuffer(self._mapping, np.uint8, memory_bytes)

    def call(self, address: int, arguments: Sequence[int], stack_address: int) -> int:
        log = bytearray()
        return self._execute((), log.extend, address, arguments, stack_address)

    def trace(self, address: int, arguments: Sequence[int], stack_address: int) -> Trace:
        log_range = f"{MEMORY_ADDRESS:#x}+{self.memory.size:#x}"
        options = ("-d", "op,exec,nochain", "-dfilter", log_range)
        parser = _TraceParser(self.memory)
        try:
            self._execute(options, parser.feed, address, arguments, stack_address)
        finally:  # a block's size is logged only when a process translates it
            self._resources.stop_process(options)
        return np.frombuffer(parser.blocks, np.uint64)

    def _execute(
        self,
        options: tuple[str, ...],
        consume_log: Callable[[bytes], None],
        address: int,
        arguments: Sequence[int],
        stack_address: int,
    ) -> int:
        process = self._resources.get_process(options)
        assert process.stdin
        try:
            registers = [*arguments, 0, 0, 0, 0][:4]
            process.stdin.write(_REQUEST.pack(*registers, address | 1, stack_address))
            status = _read_until_status(process, consume_log, self.timeout_seconds)
            (result,) = struct.unpack_from("<I", self._mapping, _RESULT_OFFSET)
            if status == _FAULTED:
                raise EmulationError(f"The call of {address:#x} faulted at {result:#x}.")
        except BaseException:  # also an interrupt, after which the guest would go on
            self._resources.stop_process(options)
            raise
        return int(result)


def _read_until_status(
    process: subprocess.Popen[bytes], consume_log: Callable[[bytes], None], timeout_seconds: float
) -> int:
    assert process.stdout
    deadline, tail = time.monotonic() + timeout_seconds, b""
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while time.monotonic() < deadline and selector.select(deadline - time.monotonic()):
            if not (chunk := process.stdout.read(1 << 20)):
                message = tail.decode(errors="replace").strip()
                raise UnsupportedError(f"{PROGRAM} ended without a result: {message}")
            consume_log(chunk)
            if chunk[-1] in (_RETURNED, _FAULTED):
                return chunk[-1]
            tail = (tail + chunk[-1000:])[-1000:]
    raise EmulationError(f"The call did not return within {timeout_seconds} s.")


class _Resources:
    """The files and the processes of one emulator."""

    def __init__(self) -> None:
        self.ram_file, self._monitor_file = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self.ram_file.truncate(_BOARD_RAM_BYTES)
        self._monitor_file.write(_assemble_monitor())
        self._processes: dict[tuple[str, ...], subprocess.Popen[bytes]] = {}
        self._owner_id = os.getpid()

    def get_process(self, options: tuple[str, ...]) -> subprocess.Popen[bytes]:
        if options in self._processes and self._processes[options].poll() is not None:
            self.stop_process(options)  # it was killed while it was idle
        if options not in self._processes:
            self._monitor_file.seek(0)
            ram, monitor = self.ram_file.fileno(), self._monitor_file.fileno()
            backend = f"size={_BOARD_RAM_BYTES},mem-path=/dev/fd/{ram},share=on"
            self._processes[options] = subprocess.Popen(
                [
                    *(PROGRAM, "-machine", "mps3-an547,memory-backend=ram", "-semihosting"),
                    *("-object", f"memory-backend-file,id=ram,{backend}", "-nodefaults"),
                    *("-display", "none", "-kernel", f"/dev/fd/{monitor}", *options),
                ],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=(ram, monitor),
                start_new_session=True,  # so that interrupting the kernel does not end an idle one
            )
        return self._processes[options]

    def stop_process(self, options: tuple[str, ...]) -> None:
        if process := self._processes.pop(options, None):
            with process:
                process.kill()

    def close(self) -> None:
        if os.getpid() == self._owner_id:  # a forked child must not end its parent's processes
            for options in list(self._processes):
                self.stop_process(options)
        self.ram_file.close()
        self._monitor_file.close()


class _TraceParser:
    """Reads QEMU's log: the instructions of a block when it is translated, and each execution."""

    def __init__(self, memory: np.ndarray) -> None:
        self.blocks = array("Q")
        self._memory = memory
        self._blocks_by_line: dict[bytes, int] = {}
        self._instruction_count = 0
        self._partial_line = b""

    def feed(self, chunk: bytes) -> None:
        *lines, self._partial_line = (self._partial_line + chunk).split(b"\n")
        get_block, append = self._blocks_by_line.get, self.blocks.append
        for line in lines:
            if block := get_block(line):
                append(block)
            elif line.startswith(b" ---- "):
                self._instruction_count += 1
            elif line.startswith(b"OP:"):
                self._instruction_count = 0
            elif line.startswith(b"Stopped execution of TB"):  # it was logged, but did not start
                self.blocks.pop()
            elif match := _EXECUTED_BLOCK.match(line):
                address = int(match[1], 16)
                start = address - MEMORY_ADDRESS
                code = self._memory[start : start + 4 * self._instruction_count].data
                instructions = islice(decode_instructions(code), self._instruction_count)
                byte_count = sum(instruction.byte_count for instruction in instructions)
                append(self._blocks_by_line.setdefault(line, byte_count << 32 | address))
