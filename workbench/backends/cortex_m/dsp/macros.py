"""The instruction sequences that the DSP kernels share: stack frames, loops, copies and fills."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from workbench.backends.cortex_m.assembler.thumb import Label, ThumbAssembler
from workbench.backends.cortex_m.assembler.thumb_operands import (
    CALLEE_SAVED,
    LR,
    PC,
    R0,
    R1,
    R2,
    R3,
    R12,
    SP,
    Condition,
    Register,
    encode_modified_immediate,
)
from workbench.utils.int_math import ceil_div

REGISTERS = (R0, R1, R2, R3, *CALLEE_SAVED, R12, LR)  # all that a kernel may use, ascending
CALL_INSTRUCTIONS = 25  # an estimate for passing the arguments, the prologue and the epilogue
MAX_OFFSET = 4095  # of a load or a store
_UNROLLED_COPY_WORDS = 8


def pack_header(padding_byte: int, words: Iterable[int]) -> bytes:
    """Return the start of a kernel's constants. Layers that differ only in it share their code."""
    return np.array([(padding_byte & 0xFF) * 0x01010101, *words]).astype("<u4").tobytes()


class Cursor:
    """An address, as a register plus an offset that is added to it as late as possible."""

    def __init__(self, assembler: ThumbAssembler, register: Register) -> None:
        self.assembler, self.register, self.offset = assembler, register, 0

    def flush(self) -> Register:
        """Add the pending offset, so that the register holds the address."""
        self.assembler.add(self.register, self.register, self.offset)
        self.offset = 0
        return self.register

    def resolve(self, offset: int = 0) -> tuple[Register, int]:
        """Return the operands of a load or a store that is `offset` bytes from the address."""
        if not -255 <= self.offset + offset <= MAX_OFFSET:
            self.assembler.add(self.register, self.register, self.offset + offset)
            self.offset = -offset
        return self.register, self.offset + offset


class Unrolling(NamedTuple):
    """`peeled` iterations in straight code, and a loop of `trip_count` times `body` iterations."""

    peeled: int
    body: int = 0
    trip_count: int = 0


def choose_unrolling(count: int, multiple: int, max_unrolled: int) -> Unrolling:
    """Return the fewest trips with code for at most `max_unrolled` iterations.

    The body is a multiple of `multiple`, and `max_unrolled` is at least twice that, less one.
    """
    if count <= max_unrolled:
        return Unrolling(count)
    candidates = [
        Unrolling(count % body, body, count // body)
        for body in range(multiple, max_unrolled + 1, multiple)
        if body + count % body <= max_unrolled
    ]
    return min(candidates, key=lambda candidate: candidate.trip_count)


class MacroAssembler(ThumbAssembler):
    """Assembles a function whose arguments and variables are named slots of its stack frame.

    Args:
        variables: Their slots are consecutive, from the stack pointer up.
        arguments: At least four.
    """

    def __init__(self, variables: Sequence[str], arguments: Sequence[str]) -> None:
        super().__init__()
        self.push([R0, R1, R2, R3, *CALLEE_SAVED, LR])
        self.allocate_stack(4 * len(variables))
        self._frame_bytes = self.stack_depth
        self._local_bytes = 4 * (len(variables) + 4)
        self._slots = {name: 4 * i for i, name in enumerate([*variables, *arguments[:4]])}
        self._slots |= {name: self.stack_depth + 4 * i for i, name in enumerate(arguments[4:])}

    def emit_return(self) -> None:
        self.allocate_stack(-self._local_bytes)
        self.pop([*CALLEE_SAVED, PC])

    def get_slot(self, name: str) -> tuple[Register, int]:
        return SP, self._slots[name] + self.stack_depth - self._frame_bytes

    def load(self, register: Register, name: str) -> None:
        self.ldr(register, *self.get_slot(name))

    def store(self, register: Register, name: str) -> None:
        self.str(register, *self.get_slot(name))

    def assign(self, target: str, source: str, addend: int = 0, temporary: Register = R0) -> None:
        """Set the slot `target`, and `temporary`, to the slot `source` plus `addend`."""
        self.load(temporary, source)
        self.add(temporary, temporary, addend)
        self.store(temporary, target)

    def count_down(self, name: str, step: int, start: Label) -> None:
        """Subtract `step` from a slot, in `R0`, and branch to `start` if it is still positive."""
        self.load(R0, name)
        self.subs(R0, R0, step)
        self.store(R0, name)
        self.b(start, Condition.GT)

    def branch_if_below(
        self, register: Register, name: str, label: Label, temporary: Register
    ) -> None:
        self.load(temporary, name)
        self.cmp(register, temporary)
        self.b(label, Condition.LO)

    def compare(self, register: Register, value: int, temporary: Register) -> None:
        if encode_modified_immediate(value) is None:
            self.mov(temporary, value)
            self.cmp(register, temporary)
        else:
            self.cmp(register, value)

    def repeat(
        self, count: int, unroll: int, counter: Register, cursors: Iterable[Cursor] = ()
    ) -> Iterator[int]:
        """Yield the numbers of iterations to emit: a loop's body, if any, and then the remainder.

        Args:
            count: The iterations to run in all.
            unroll: The iterations in the loop's body.
            counter: The loop's counter.
            cursors: Those that the iterations move.
        """
        if count >= 2 * unroll:
            for cursor in cursors:
                cursor.flush()
            with self.loop(counter, count // unroll):
                yield unroll
                for cursor in cursors:
                    cursor.flush()
            count %= unroll
        if count:
            yield count

    def load_padding(self, registers: Sequence[Register]) -> None:
        """Load the slot "padding" into each of `registers`."""
        self.load(registers[0], "padding")
        for register in registers[1:]:
            self.mov(register, registers[0])

    def fill(
        self, target: Register, word_count: int, data: Sequence[Register], counter: Register
    ) -> None:
        """Store `word_count` words from `data`, which are all equal, and advance `target`."""
        for count in self.repeat(word_count, 4 * len(data), counter):
            for start in range(0, count, len(data)):
                self.stm(target, data[: count - start], True)


class RunCopy(NamedTuple):
    """Copies `run_count` runs of bytes, `stride` apart, to consecutive addresses.

    It moves whole words, so it reads and writes up to three bytes past each run.

    Attributes:
        is_aligned: Whether every run starts at a multiple of 4, in the source and in the target.
        flips_sign: Whether to add 128 to each byte.
    """

    run_count: int
    run_bytes: int
    stride: int
    is_aligned: bool
    flips_sign: bool = False

    @property
    def word_count(self) -> int:
        return ceil_div(self.run_bytes, 4)

    @property
    def unroll(self) -> int:
        cost = self.word_count if self.flips_sign or not self.is_aligned else 2
        return max(1, _UNROLLED_COPY_WORDS // max(cost, self.word_count // 2))

    def estimate_instructions(self) -> float:
        words = self.word_count
        moves = 2 * ceil_div(words, 4) + 1 if self.is_aligned and words > 1 else 2 * words
        loops = 4 / self.unroll * (self.run_count >= 2 * self.unroll) + words // 16 * 2
        return self.run_count * (moves + self.flips_sign * words + loops)

    def emit(
        self, a: MacroAssembler, source: Cursor, target: Cursor, temporaries: Sequence[Register]
    ) -> None:
        """Advance both cursors past the runs. `temporaries` are six, and the first four ascend."""
        *data, run_counter, word_counter = temporaries
        cursors, padding = (source, target), 4 * self.word_count - self.run_bytes
        for run_count in a.repeat(self.run_count, self.unroll, run_counter, cursors):
            for _ in range(run_count):
                for word_count in a.repeat(self.word_count, 16, word_counter, cursors):
                    for start in range(0, word_count, len(data)):
                        self._emit_words(a, source, target, data[: word_count - start])
                source.offset += self.stride - 4 * self.word_count
                target.offset -= padding

    def _emit_words(
        self, a: MacroAssembler, source: Cursor, target: Cursor, data: Sequence[Register]
    ) -> None:
        moves_at_once = self.is_aligned and len(data) > 1
        if moves_at_once:
            a.ldm(source.flush(), data, True)
        else:
            for register in data:
                a.ldr(register, *source.resolve())
                source.offset += 4
        for register in data if self.flips_sign else ():
            a.eor(register, register, 0x80808080)
        if moves_at_once:
            a.stm(target.flush(), data, True)
        else:
            for register in data:
                a.str(register, *target.resolve())
                target.offset += 4
