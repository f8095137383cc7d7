"""Lays out kernels and constants, and assembles the entry points that call them."""

import copy
from collections.abc import Sequence
from typing import NamedTuple, Self

from workbench.backends.cortex_m.assembler.thumb import Label, ThumbAssembler
from workbench.backends.cortex_m.assembler.thumb_operands import (
    LR,
    PC,
    R0,
    R4,
    R5,
    R12,
    SP,
    Register,
)
from workbench.backends.cortex_m.kernel import Call, Constant, IRFunction, MachineFunction, Pointer
from workbench.backends.cortex_m.llvm_functions import compile_function
from workbench.targets.target import Cpu

_REGISTER_ARGUMENT_COUNT = 4
_ARENA, _CONSTANTS = R4, R5


class EntryPoint(NamedTuple):
    """A function `void (uint8_t *arena)` that makes calls in a straight line.

    Attributes:
        offset: In the code. The word before it holds the address of the constants, once loaded.
        stack_bytes: The most stack that it and its callees use.
        return_offsets: The offset in the code that each call returns to.
    """

    offset: int
    size: int
    stack_bytes: int
    return_offsets: list[int]

    @property
    def relocation_offset(self) -> int:
        return self.offset - 4


class Linker:
    """Code and constants that grow with each entry point, and hold nothing twice."""

    def __init__(self, cpu: Cpu) -> None:
        self.cpu = cpu
        self.code, self.constants = bytearray(), bytearray()
        self.function_offsets: dict[MachineFunction, int] = {}
        self.entry_points: list[EntryPoint] = []
        self._constant_offsets: dict[Constant, int] = {}
        self._compiled: dict[IRFunction, MachineFunction] = {}

    def clone(self) -> Self:
        clone = copy.copy(self)
        vars(clone).update({name: copy.copy(value) for name, value in vars(self).items()})
        return clone

    def add_entry_point(self, calls: Sequence[Call]) -> EntryPoint:
        functions = [self._add_function(call.function) for call in calls]
        offset = _append_aligned(self.code, bytes(4)) + 4
        argument_count = max((len(call.arguments) for call in calls), default=0)
        # With three saved registers, an odd number of words keeps the stack aligned to 8 bytes.
        frame_bytes = 4 * (max(argument_count - _REGISTER_ARGUMENT_COUNT, 0) | 1)
        code = ThumbAssembler()
        load_literal(code, R12, -4)
        code.push([_ARENA, _CONSTANTS, LR])
        code.allocate_stack(frame_bytes)
        code.mov(_ARENA, R0)
        code.mov(_CONSTANTS, R12)
        return_offsets = []
        for call, function in zip(calls, functions, strict=True):
            self._pass_arguments(code, call.arguments)
            code.bl(Label(self.function_offsets[function] - offset))
            return_offsets.append(offset + len(code.code))
        code.allocate_stack(-frame_bytes)
        code.pop([_ARENA, _CONSTANTS, PC])
        entry = code.finish("entry")
        self.code += entry.code
        stack_bytes = entry.stack_bytes + max((f.stack_bytes for f in functions), default=0)
        self.entry_points.append(EntryPoint(offset, len(entry.code), stack_bytes, return_offsets))
        return self.entry_points[-1]

    def _add_function(self, function: MachineFunction | IRFunction) -> MachineFunction:
        if not isinstance(function, MachineFunction):
            if function not in self._compiled:
                self._compiled[function] = compile_function(function, self.cpu)
            function = self._compiled[function]
        if function not in self.function_offsets:
            self.function_offsets[function] = _append_aligned(self.code, function.code)
        return function

    def _pass_arguments(self, code: ThumbAssembler, arguments: Sequence[Pointer | int]) -> None:
        for index, argument in enumerate(arguments):
            register = Register(index) if index < _REGISTER_ARGUMENT_COUNT else R12
            if not isinstance(argument, Pointer):
                code.mov(register, int(argument))
            elif isinstance(argument.base, Constant):
                code.add(register, _CONSTANTS, self._add_constant(argument.base) + argument.offset)
            else:
                assert argument.base == "arena", argument
                code.add(register, _ARENA, int(argument.offset))
            if index >= _REGISTER_ARGUMENT_COUNT:
                code.str(register, SP, 4 * (index - _REGISTER_ARGUMENT_COUNT))

    def _add_constant(self, constant: Constant) -> int:
        if constant not in self._constant_offsets:
            self._constant_offsets[constant] = _append_aligned(self.constants, constant.data)
        return self._constant_offsets[constant]


def load_literal(code: ThumbAssembler, register: Register, offset: int) -> None:
    """Load the word at the negative `offset` from the start of the function, which is aligned."""
    code.emit(0xF85F, register << 12 | (len(code.code) + 4) // 4 * 4 - offset)


def _append_aligned(section: bytearray, data: bytes) -> int:
    section += bytes(-len(section) % 4)
    offset = len(section)
    section += data
    return offset
