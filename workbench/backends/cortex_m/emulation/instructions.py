"""Classifies Thumb instructions by the resource that determines their cycles."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple


class InstructionKind(Enum):
    SIMPLE = auto()
    LOAD = auto()
    STORE = auto()
    MULTIPLE = auto()  # a load or a store of several registers
    DIVIDE = auto()
    FLOAT_DIVIDE = auto()
    LOOP_END = auto()  # of a low-overhead loop
    VECTOR_INTEGER = auto()
    VECTOR_MULTIPLY = auto()
    VECTOR_MEMORY = auto()
    VECTOR_GATHER = auto()  # or scatter


class Instruction(NamedTuple):
    kind: InstructionKind
    byte_count: int
    word_count: int = 1  # the registers that it loads or stores


def decode_instructions(code: memoryview) -> Iterator[Instruction]:
    halfwords = iter(code.cast("H"))
    for first in halfwords:
        yield _decode_narrow(first) if first < 0xE800 else _decode_wide(first, next(halfwords))


def _decode_narrow(bits: int) -> Instruction:
    if bits >> 12 == 0xC:
        return Instruction(InstructionKind.MULTIPLE, 2, (bits & 0xFF).bit_count())
    if bits & 0xF600 == 0xB400:  # push, pop
        return Instruction(InstructionKind.MULTIPLE, 2, (bits & 0x1FF).bit_count())
    if 0x4800 <= bits < 0xA000:
        is_load = bits & 0x0800 or bits >> 9 == 0b0101011  # ldrsb has the store's bit 11
        return Instruction(InstructionKind.LOAD if is_load else InstructionKind.STORE, 2)
    return Instruction(InstructionKind.SIMPLE, 2)


def _decode_wide(first: int, second: int) -> Instruction:
    kind = InstructionKind.SIMPLE
    if first >> 9 == 0b1110100:
        is_dual = first & 0x40
        return Instruction(InstructionKind.MULTIPLE, 4, 2 if is_dual else second.bit_count())
    if first >> 9 == 0b1111100:
        kind = InstructionKind.LOAD if first & 0x10 else InstructionKind.STORE
    elif first & 0xFFD0 == 0xFB90:
        kind = InstructionKind.DIVIDE
    elif first & 0xFFCF == 0xF00F and second & 0xF001 == 0xC001:
        kind = InstructionKind.LOOP_END
    elif first & 0xEC00 == 0xEC00:
        return _decode_coprocessor(first, second)
    return Instruction(kind, 4)


def _decode_coprocessor(first: int, second: int) -> Instruction:
    """Decode the encoding space that the floating-point and the vector extension share."""
    is_transfer, is_move = not first & 0x0200, not first & 0x01A0
    if first & 0x0300 == 0x0300:
        is_multiply = (first & 0x1080, second & 0x0F10) == (0, 0x0910) or (
            not first & 0x80 and second & 0x0F10 == 0x0B00
        )
    elif second & 0x0E00 == 0x0A00 and not (first & 0x90 == 0x80 and second & 0x10):
        return _decode_float(first, second)
    elif is_transfer and not is_move:
        has_vector_base = first & 0x1100 == 0x1100 and second & 0x1000
        has_vector_offsets = first & 0x01A0 == 0x0080 and not second & 0x1000
        is_gather = has_vector_base or has_vector_offsets
        kind = InstructionKind.VECTOR_GATHER if is_gather else InstructionKind.VECTOR_MEMORY
        return Instruction(kind, 4)
    elif first & 0x80:  # reductions, among shifts and moves
        is_multiply = second & 0x0E50 == 0x0E00
    else:
        is_multiply = not is_transfer and second & 0x0F00 == 0x0E00 and first & 0x30 != 0x30
    kind = InstructionKind.VECTOR_MULTIPLY if is_multiply else InstructionKind.VECTOR_INTEGER
    return Instruction(kind, 4)


def _decode_float(first: int, second: int) -> Instruction:
    if first & 0x0200:
        is_division = first & 0xFFB0 == 0xEE80
        return Instruction(
            InstructionKind.FLOAT_DIVIDE if is_division else InstructionKind.SIMPLE, 4
        )
    if first & 0x0120 == 0x0100:  # vldr, vstr
        return Instruction(InstructionKind.LOAD if first & 0x10 else InstructionKind.STORE, 4)
    if first & 0x01A0:
        return Instruction(InstructionKind.MULTIPLE, 4, second & 0xFF)
    return Instruction(InstructionKind.SIMPLE, 4)
