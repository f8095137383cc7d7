"""What every kernel function shares: its arguments, its stack frame, and streaming through memory.

A function takes the input, the output, its constants and a count of rows or pixels. One that packs
its input also takes its scratch memory, the index of the first window's top row relative to the
input (negative in the padding), and the count of input rows.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum

import numpy as np

from workbench.backends.cortex_m.assembler.mve import (
    MAX_OFFSET,
    S8,
    S32,
    VECTOR_BYTES,
    ElementType,
    MveAssembler,
    VectorRegister,
)
from workbench.backends.cortex_m.assembler.thumb_operands import (
    CALLEE_SAVED,
    LR,
    PC,
    R0,
    R1,
    R2,
    R3,
    R5,
    R9,
    SP,
    Condition,
    Indexing,
    Register,
)
from workbench.backends.cortex_m.layers import WeightedLayer

# These keep their roles from one row to the next. Any other register may be overwritten.
WEIGHTS, ZERO_POINT = R5, R9
HEADER_BYTES = VECTOR_BYTES + 4


def pack_header(layer: WeightedLayer) -> bytes:
    """Return the start of the constants: a vector of padding, and the output's zero point."""
    padding = np.full(VECTOR_BYTES, layer.input_zero_point, np.int8)
    return padding.tobytes() + layer.requantization.zero_point.to_bytes(4, "little", signed=True)


class Slot(IntEnum):
    """The offset of a variable from the stack pointer."""

    CHANNEL_LOOP = 0  # four words
    GROUP_COUNT = 16
    INPUT, OUTPUT, CONSTANTS, COUNT, ZERO_POINT = range(20, 40, 4)
    SCRATCH, TOP_ROW, INPUT_ROW_COUNT = range(140, 152, 4)  # past the saved registers


class KernelAssembler(MveAssembler):
    def emit_prologue(self) -> None:
        self.push([*CALLEE_SAVED, LR])
        self.vpush()
        self.ldr(ZERO_POINT, R2, VECTOR_BYTES)
        self.push([R0, R1, R2, R3, ZERO_POINT])
        self.allocate_stack(Slot.INPUT)
        assert self.stack_depth == Slot.SCRATCH

    def emit_epilogue(self) -> None:
        self.allocate_stack(-Slot.ZERO_POINT - 4)
        self.vpop()
        self.pop([*CALLEE_SAVED, PC])

    def load_slot(self, register: Register, slot: Slot, addend: int = 0) -> None:
        self.ldr(register, SP, slot)
        self.add(register, register, addend)

    def add_to_slot(self, slot: Slot, addend: int) -> None:
        if addend:
            self.load_slot(R0, slot, addend)
            self.str(R0, SP, slot)

    @contextmanager
    def slot_loop(self, slot: Slot, count: int | None = None) -> Iterator[None]:
        """Repeat the body `count` times or, without one, as often as `slot` says."""
        if count is not None:
            self.mov(R0, count)
            self.str(R0, SP, slot)
        start = self.bind()
        yield
        self.load_slot(R0, slot)
        self.subs(R0, R0, 1)
        self.str(R0, SP, slot)
        self.b(start, Condition.NE)


class Cursor:
    """A pointer register that moves by post-incrementing its previous access, where that reaches.

    Attributes:
        position: The offset that the register points to at the end of the code so far.
        is_aligned: Whether every address is a multiple of 4. Word accesses reach farther.
    """

    def __init__(
        self, assembler: MveAssembler, register: Register, is_aligned: bool = False
    ) -> None:
        self.assembler, self.register, self.is_aligned = assembler, register, is_aligned
        self.position = 0
        self._previous: tuple[int, str, ElementType, VectorRegister] | None = None

    def seek(self, offset: int) -> None:
        """Point to `offset`. This must precede every label and branch that follows an access."""
        distance, previous = offset - self.position, self._previous
        self.position, self._previous = offset, None
        if previous and abs(distance) <= MAX_OFFSET * (4 if self.is_aligned else 1):
            start, mnemonic, element, vector = previous
            patch = MveAssembler()
            getattr(patch, mnemonic)(element, vector, self.register, distance, Indexing.POST)
            self.assembler.code[start : start + len(patch.code)] = patch.code
        else:
            self.assembler.add(self.register, self.register, distance)

    def rebase(self, offset: int) -> None:
        """Point to `offset`, and count from there."""
        self.seek(offset)
        self.position = 0

    def load(self, vector: VectorRegister, offset: int) -> None:
        self._access("vldrw" if self.is_aligned else "vldrb", vector, offset)

    def load_registers(self, registers: Sequence[Register], offset: int, advances: bool) -> None:
        self.seek(offset)
        self.assembler.ldm(self.register, registers, advances)
        self.position += 4 * len(registers) * advances

    def store(self, vector: VectorRegister, offset: int, element: ElementType = S8) -> None:
        """Store the low byte of each `element`."""
        self._access("vstrw" if self.is_aligned else "vstrb", vector, offset, element)

    def _access(
        self, mnemonic: str, vector: VectorRegister, offset: int, element: ElementType = S8
    ) -> None:
        self.seek(offset)
        element = S32 if self.is_aligned else element
        self._previous = len(self.assembler.code), mnemonic, element, vector
        getattr(self.assembler, mnemonic)(element, vector, self.register)
