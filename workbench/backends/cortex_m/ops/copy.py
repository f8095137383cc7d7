"""Copies consecutive bytes. One function for each direction serves every size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from workbench.backends.cortex_m.assembler.thumb import Label, ThumbAssembler
from workbench.backends.cortex_m.assembler.thumb_operands import (
    LR,
    PC,
    R0,
    R1,
    R2,
    R3,
    R4,
    R5,
    R6,
    R7,
    R8,
    R12,
    Condition,
    Indexing,
)
from workbench.backends.cortex_m.kernel import Call, MachineFunction, Pointer
from workbench.backends.cortex_m.ops.builder import (
    CALL_INSTRUCTIONS,
    VECTOR_BYTES,
    Block,
    InstructionSet,
    OpBuilder,
    advance,
)
from workbench.backends.llvm.builder import LLVMType, Register
from workbench.utils.int_math import ceil_div

_ITERATION_BYTES = 64


@dataclass(frozen=True)
class CopyVectors:
    """The function `(destination, source, byte_count)` for Helium."""

    is_backward: bool = False

    def build_function(self, name: str) -> OpBuilder:
        code = OpBuilder(name, "mve", 2, 1)
        *pointers, byte_count = code.parameters
        unroll = _ITERATION_BYTES // VECTOR_BYTES
        if self.is_backward:
            blocks = _walk_backwards(code, byte_count, pointers, unroll)
        else:
            blocks = code.walk_blocks(byte_count, pointers, (1, 1), VECTOR_BYTES, unroll)
        for (destination, source), active_count in blocks:
            vector = code.load(LLVMType("i8", VECTOR_BYTES), source)
            code.store_elements(vector, 1, destination, active_count)
        return code.finish()


def _walk_backwards(
    code: OpBuilder, byte_count: Register, pointers: Sequence[Register], unroll: int
) -> Iterator[Block]:
    """Yield the partial vector at the end, and then the whole vectors from the last."""
    remainder = byte_count % VECTOR_BYTES
    whole_bytes = byte_count - remainder
    yield Block(advance(pointers, (1, 1), whole_bytes), remainder)
    starts = advance(pointers, (1, 1), whole_bytes - VECTOR_BYTES)
    yield from code.walk_blocks(whole_bytes, starts, (-1, -1), VECTOR_BYTES, unroll)


@cache
def _assemble_word_copy(is_aligned: bool, is_backward: bool = False) -> MachineFunction:
    """Return the function `(destination, source, byte_count)` for the DSP extension."""
    code = ThumbAssembler()
    saved_registers = (R4, R5, R6, R7, R8)

    def copy_bytes(size: int) -> None:
        registers = (R3, *saved_registers, R12, LR)[: ceil_div(size, 4)]
        load, store = (code.ldrb, code.strb) if size == 1 else (code.ldr, code.str)
        for _ in range(ceil_div(size, 4 * len(registers))):
            for transfer, multiple, pointer in ((load, code.ldm, R1), (store, code.stm, R0)):
                if is_aligned and size > 4:
                    if is_backward:
                        code.sub(pointer, pointer, 4 * len(registers))
                    multiple(pointer, registers, not is_backward)
                    continue
                addressing = (
                    (-min(size, 4), Indexing.PRE) if is_backward else (min(size, 4), Indexing.POST)
                )
                for register in registers:
                    transfer(register, pointer, *addressing)

    code.push([*saved_registers, LR])
    for pointer in (R0, R1) if is_backward else ():
        code.add(pointer, pointer, R2)
    for size in (_ITERATION_BYTES, 16, 4, 1):
        after = Label()
        code.subs(R2, R2, size)
        code.b(after, Condition.LT)
        start = code.bind()
        copy_bytes(size)
        code.subs(R2, R2, size)
        code.b(start, Condition.GE)
        code.bind(after)
        code.add(R2, R2, size)
    code.pop([*saved_registers, PC])
    return code.finish("copy" + "_aligned" * is_aligned + "_backward" * is_backward)


def create_copy_calls(
    destination: Pointer,
    source: Pointer,
    byte_count: int,
    instruction_set: InstructionSet,
    alignment: int,
) -> list[Call]:
    """Return the calls that copy `byte_count` bytes, which may overlap if they have one base.

    `alignment` is a power of two that divides both addresses.
    """
    distance = destination.offset - source.offset if destination.base == source.base else 0
    is_backward = 0 < distance < byte_count
    is_aligned = alignment >= 4 and not (is_backward and byte_count % 4)
    function = (
        CopyVectors(is_backward)
        if instruction_set == "mve"
        else _assemble_word_copy(is_aligned, is_backward)
    )
    return [Call(function, (destination, source, byte_count))] if byte_count else []


def estimate_copy_instructions(
    byte_count: int, instruction_set: InstructionSet, alignment: int
) -> float:
    """Return an estimate of the instructions that the calls of `create_copy_calls` execute."""
    if not byte_count:
        return 0
    iteration_count, remainder = divmod(byte_count, _ITERATION_BYTES)
    if instruction_set == "mve":
        return CALL_INSTRUCTIONS + 5 + 9 * iteration_count + 3 * ceil_div(remainder, VECTOR_BYTES)
    per_iteration = 6 if alignment >= 4 else 34
    return (
        CALL_INSTRUCTIONS
        + 8
        + per_iteration * (iteration_count + remainder / 32)
        + 8 * bool(remainder)
    )
