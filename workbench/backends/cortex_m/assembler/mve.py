"""An assembler for Helium: the integer vector instructions and low-overhead loops of Armv8.1-M.

Methods have the names and the operand order of Arm's mnemonics, and take the mnemonic's data type
first: `vadd(S32, Q0, Q1, R2)`. They reject operands that the architecture makes UNPREDICTABLE.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, IntEnum
from functools import partialmethod

from workbench.backends.cortex_m.assembler.thumb import Label, ThumbAssembler
from workbench.backends.cortex_m.assembler.thumb_operands import (
    LR,
    SP,
    Indexing,
    Register,
    require_general_registers,
    require_range,
)

VECTOR_BYTES = 16
MAX_OFFSET = 127  # of a vector load or store, in elements of the size that memory holds


class VectorRegister(IntEnum):
    Q0, Q1, Q2, Q3, Q4, Q5, Q6, Q7 = range(8)


Q0, Q1, Q2, Q3, Q4, Q5, Q6, Q7 = VectorRegister


class ElementType(Enum):
    """The type of a vector's lanes. Where the sign does not matter, either will do."""

    S8, S16, S32, U8, U16, U32 = ((size, sign) for sign in (False, True) for size in range(3))

    def __init__(self, size: int, is_unsigned: bool) -> None:
        self.size = size  # the base-2 logarithm of its bytes
        self.is_unsigned = is_unsigned
        self.bit_count = 8 << size


S8, S16, S32, U8, U16, U32 = ElementType


class MveAssembler(ThumbAssembler):
    def _emit_vector(self, opcode: int, qd: int = 0, qn: int = 0, qm: int = 0) -> None:
        self.emit(opcode >> 16 | qn << 1, opcode & 0xFFFF | qd << 13 | qm << 1)

    # Loops and predication

    def le(self, start: Label) -> None:
        def encode(distance: int) -> tuple[int, int]:
            require_range("distance", distance, -4094, 0, step=2)
            return 0xF00F, 0xC001 | (-distance >> 1 & 1) << 11 | -distance >> 2 << 1

        self.emit_relative(start, encode)

    @contextmanager
    def hardware_loop(self, count: int) -> Iterator[None]:
        """Repeat the body `count` times. `le` needs no `dls`, but only the count in `LR`."""
        require_range("count", count, 1, 2**32 - 1)
        if count == 1:
            yield
            return
        self.mov(LR, count)
        start = self.bind()
        yield
        self.le(start)

    def vctp(self, element: ElementType, count: Register) -> None:
        """Set the predicate to the first `count` lanes."""
        require_general_registers(count)
        self.emit(0xF000 | element.size << 4 | count, 0xE801)

    def vpst(self, count: int = 1) -> None:
        """Predicate the next `count` vector instructions."""
        require_range("count", count, 1, 4)
        mask = 16 >> count
        self.emit(0xFE31 | mask >> 3 << 6, 0x0F4D | (mask & 7) << 13)

    # The stack

    def vpush(self) -> None:
        """Push the callee-saved vector registers, Q4 to Q7."""
        self.emit(0xED2D, 0x8B10)
        self._grow_stack(4 * VECTOR_BYTES)

    def vpop(self) -> None:
        self.emit(0xECBD, 0x8B10)
        self._grow_stack(-4 * VECTOR_BYTES)

    # Arithmetic

    def _emit_arithmetic(
        self,
        vector_opcode: int | None,
        scalar_opcode: int | None,
        has_sign: bool,
        element: ElementType,
        qd: VectorRegister,
        qn: VectorRegister,
        operand: VectorRegister | Register,
    ) -> None:
        """Emit the form that takes a vector, or a scalar, as `operand`."""
        opcode = scalar_opcode if isinstance(operand, Register) else vector_opcode
        if opcode is None:
            raise ValueError(f"the instruction has no form that takes operand={operand!r}.")
        opcode |= (has_sign and element.is_unsigned) << 28 | element.size << 20
        if isinstance(operand, Register):
            require_general_registers(operand)
            self._emit_vector(opcode | operand, qd, qn)
        else:
            self._emit_vector(opcode, qd, qn, operand)

    vadd = partialmethod(_emit_arithmetic, 0xEF00_0840, 0xEE01_0F40, False)
    vmax = partialmethod(_emit_arithmetic, 0xEF00_0640, None, True)
    vmin = partialmethod(_emit_arithmetic, 0xEF00_0650, None, True)
    vmulh = partialmethod(_emit_arithmetic, 0xEE01_0E01, None, True)
    vqdmulh = partialmethod(_emit_arithmetic, 0xEF00_0B40, 0xEE01_0E60, False)
    vqrdmulh = partialmethod(_emit_arithmetic, 0xFF00_0B40, 0xFE01_0E60, False)
    vqrdmlash = partialmethod(_emit_arithmetic, None, 0xEE00_1E40, False)

    def vqshl(
        self, element: ElementType, qd: VectorRegister, qm: VectorRegister, shifts: VectorRegister
    ) -> None:
        self._emit_arithmetic(0xEF00_0450, None, True, element, qd, shifts, qm)

    def vshlc(self, qd: VectorRegister, carry: Register, amount: int) -> None:
        """Shift the whole vector left, from and into `carry`."""
        require_range("amount", amount, 1, 32)
        require_general_registers(carry)
        self._emit_vector(0xEEA0_0FC0 | amount % 32 << 16 | carry, qd)

    def _narrow(
        self, is_top: bool, element: ElementType, qd: VectorRegister, qm: VectorRegister
    ) -> None:
        require_range("bit_count", element.bit_count, 16, 32)
        fields = element.is_unsigned << 28 | element.size - 1 << 18 | is_top << 12
        self._emit_vector(0xEE33_0E01 | fields, qd, qm=qm)

    vqmovnb = partialmethod(_narrow, False)
    vqmovnt = partialmethod(_narrow, True)

    def vmladava(
        self, element: ElementType, rda: Register, qn: VectorRegister, qm: VectorRegister
    ) -> None:
        require_range("rda", rda, 0, 14, step=2)
        opcode = (0xEEF0_0F20, 0xEEF0_0E20, 0xEEF1_0E20)[element.size]
        self._emit_vector(opcode | element.is_unsigned << 28, rda >> 1, qn, qm)

    # Moves

    def vrev32(self, element: ElementType, qd: VectorRegister, qm: VectorRegister) -> None:
        require_range("bit_count", element.bit_count, 8, 16)
        self._emit_vector(0xFFB0_00C0 | element.size << 18, qd, qm=qm)

    def vmov_byte(self, qd: VectorRegister, value: int) -> None:
        """Set each byte to `value`, which is signed or unsigned."""
        require_range("value", value, -128, 255)
        fields = (value >> 7 & 1) << 28 | (value >> 4 & 7) << 16 | value & 15
        self._emit_vector(0xEF80_0E50 | fields, qd)

    def vmov_lanes(self, qd: VectorRegister, lane: int, rt: Register, rt2: Register) -> None:
        """Move `rt` to the 32-bit lane `lane`, and `rt2` to `lane + 2`."""
        require_range("lane", lane, 0, 1)
        require_general_registers(rt, rt2)
        self._emit_vector(0xEC10_0F00 | rt2 << 16 | lane << 4 | rt, qd)

    # Memory

    def _transfer_vector(
        self,
        is_load: bool,
        memory_size: int,
        element: ElementType,
        qd: VectorRegister,
        base: Register | VectorRegister,
        offset: int = 0,
        indexing: Indexing = Indexing.OFFSET,
    ) -> None:
        """Load or store elements of `2**memory_size` bytes, to which addresses must be aligned.

        A vector `base` holds the address of each word, for a gather or a scatter.
        """
        limit = MAX_OFFSET << memory_size
        require_range("offset", offset, -limit, limit, step=1 << memory_size)
        require_range("bit_count", element.bit_count, 8 << memory_size, 32)
        fields = (indexing != Indexing.POST) << 24 | (offset >= 0) << 23 | is_load << 20
        fields |= (indexing != Indexing.OFFSET) << 21 | abs(offset) >> memory_size
        if isinstance(base, VectorRegister):
            if memory_size != 2 or indexing == Indexing.POST or (is_load and qd == base):
                raise ValueError(f"base={base!r} requires words, no post-index and another qd.")
            self._emit_vector(0xFC00_1E00 | fields, qd, base)
        elif element.size == memory_size:
            if base != SP or indexing != Indexing.OFFSET:
                require_general_registers(base)
            self._emit_vector(0xEC00_1E00 | fields | base << 16 | memory_size << 7, qd)
        else:
            require_range("base", base, 0, 7)
            fields |= (is_load and element.is_unsigned) << 28 | memory_size << 19
            self._emit_vector(0xEC00_0E00 | fields | base << 16 | element.size << 7, qd)

    vldrb = partialmethod(_transfer_vector, True, 0)
    vldrw = partialmethod(_transfer_vector, True, 2)
    vstrb = partialmethod(_transfer_vector, False, 0)
    vstrw = partialmethod(_transfer_vector, False, 2)

    def vst4(self, element: ElementType, first: VectorRegister, base: Register) -> None:
        """Interleave four registers from `first` on, with four instructions, and advance `base`.

        `base` must be aligned to a word.
        """
        require_range("first", first, Q0, Q4)
        require_general_registers(base)
        for stage in range(4):
            fields = (stage == 3) << 21 | base << 16 | element.size << 7 | stage << 5
            self._emit_vector(0xFC80_1E01 | fields, first)
