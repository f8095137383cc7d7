"""The operands of Thumb instructions: registers, shifts, conditions and immediates."""

from collections.abc import Iterable
from enum import IntEnum
from typing import Literal, NamedTuple


class Register(IntEnum):
    """A core register. Any other int is an immediate, where an instruction takes either."""

    R0, R1, R2, R3, R4, R5, R6, R7, R8, R9, R10, R11, R12, SP, LR, PC = range(16)

    def lsl(self, amount: int) -> Shifted:
        return Shifted(self, "lsl", amount)

    def lsr(self, amount: int) -> Shifted:
        return Shifted(self, "lsr", amount)

    def asr(self, amount: int) -> Shifted:
        return Shifted(self, "asr", amount)

    def ror(self, amount: int) -> Shifted:
        return Shifted(self, "ror", amount)


R0, R1, R2, R3, R4, R5, R6, R7, R8, R9, R10, R11, R12, SP, LR, PC = Register
CALLEE_SAVED = (R4, R5, R6, R7, R8, R9, R10, R11)


class Shifted(NamedTuple):
    register: Register
    kind: Literal["lsl", "lsr", "asr", "ror"]
    amount: int

    def encode(self) -> int:
        """Return the fields of an instruction's second halfword."""
        require_range("amount", self.amount, 0, 31)
        kind = ("lsl", "lsr", "asr", "ror").index(self.kind) if self.amount else 0
        return self.amount >> 2 << 12 | (self.amount & 3) << 6 | kind << 4 | self.register


type Operand = Register | Shifted | int


class Condition(IntEnum):
    EQ, NE, HS, LO, MI, PL, VS, VC, HI, LS, GE, LT, GT, LE = range(14)


class Indexing(IntEnum):
    """How a load or a store uses its offset."""

    OFFSET = 0xC00  # [rn, #offset]
    PRE = 0xD00  # [rn, #offset]!
    POST = 0x900  # [rn], #offset


def require_range(name: str, value: int, low: int, high: int, step: int = 1) -> None:
    if not low <= value <= high or value % step:
        raise ValueError(f"{name} must be in range({low}, {high + 1}, {step}), got {value}.")


def require_general_registers(*registers: Register | None) -> None:
    if SP in registers or PC in registers:
        raise ValueError(f"registers must not be SP or PC, got {registers}.")


def encode_register_list(registers: Iterable[Register]) -> int:
    """Return the mask of `registers`, which must be in the order in which memory holds them."""
    registers = list(registers)
    if not registers or registers != sorted(set(registers)):
        raise ValueError(f"registers must ascend, got {registers}.")
    return sum(1 << register for register in registers)


def encode_modified_immediate(value: int) -> int | None:
    """Return the 12-bit field for the low 32 bits of `value`, or None if there is none."""
    value &= 0xFFFFFFFF
    byte = value & 0xFF or value >> 8 & 0xFF
    for index, pattern in enumerate((1, 0x00010001, 0x01000100, 0x01010101)):
        if value == byte * pattern:
            return index << 8 | byte
    shift = value.bit_length() - 8
    return None if value % (1 << shift) else (32 - shift) << 7 | value >> shift & 0x7F


def split_immediate(value: int) -> list[int]:
    """Return addends of `value`, which is not negative, that each fit an `add` or a `sub`."""
    parts = []
    while value:
        shift = value.bit_length() - 8 if value >= 4096 else 0
        parts.append(value >> shift << shift)
        value -= parts[-1]
    return parts
