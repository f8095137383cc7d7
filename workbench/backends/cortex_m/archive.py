"""The static library that firmware links: a model's code, its constants and its self-test."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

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
    Condition,
    Indexing,
)
from workbench.backends.cortex_m.elf import Section, Symbol, write_archive, write_object
from workbench.backends.cortex_m.kernel import MachineFunction
from workbench.backends.cortex_m.library import Library
from workbench.backends.cortex_m.linker import load_literal
from workbench.version import WRITER_NAME

SELF_TEST_FRAME_BYTES = 16
_LITERAL_BYTES = 12  # the addresses of reset, of invoke and of the example


def create_archive(
    library: Library, name: str, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]
) -> bytes:
    """Return a library that defines `name` + _reset, _invoke and _self_test, and no other symbol.

    The self-test expects `outputs` for `inputs`. It has sections of its own, which a linker's
    --gc-sections drops if nothing calls it.
    """
    linker = library.linker
    reset, invoke, self_test = global_names = [
        f"{name}_{function}" for function in ("reset", "invoke", "self_test")
    ]
    constants, example = f"{name}_constants", f"{name}_example"
    starts_with_kernel = 0 in linker.function_offsets.values()  # else with an entry point's literal
    symbols, name_counts = [Symbol("$t", 0)] * starts_with_kernel, Counter[str]()
    for function, offset in linker.function_offsets.items():
        name_counts[function.name] += 1
        kernel_name = f"{name}_{function.name}_{name_counts[function.name]}"
        symbols.append(Symbol(kernel_name, offset, len(function.code)))
    for entry_name, entry in ((reset, library.reset), (invoke, library.invoke)):
        symbols += _label_entry_point(entry_name, entry.relocation_offset, entry.offset, entry.size)
    relocations = {entry.relocation_offset: constants for entry in linker.entry_points}
    test_code = _assemble_self_test(library, inputs, outputs).code
    sections = [
        Section(f".text.{name}", bytes(linker.code), symbols, relocations),
        _make_data_section(constants, bytes(linker.constants)),
        Section(
            f".text.{self_test}",
            bytes(_LITERAL_BYTES) + test_code,
            _label_entry_point(self_test, 0, _LITERAL_BYTES, len(test_code)),
            {0: reset, 4: invoke, 8: example},
        ),
        _make_data_section(example, b"".join(array.tobytes() for array in (*inputs, *outputs))),
    ]
    return write_archive(write_object(sections, library.cpu.name, WRITER_NAME), global_names)


def _label_entry_point(name: str, literal_offset: int, offset: int, size: int) -> list[Symbol]:
    """Return a global function's symbol, and those that tell a disassembler data from code."""
    return [Symbol("$d", literal_offset), Symbol("$t", offset), Symbol(name, offset, size, True)]


def _make_data_section(name: str, data: bytes) -> Section:
    return Section(f".rodata.{name}", data, [Symbol(name, 0, len(data))])


def _assemble_self_test(
    library: Library, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]
) -> MachineFunction:
    """Return `int (uint8_t *arena)`, which counts the output bytes that differ."""
    code, (arena, example, difference_count) = ThumbAssembler(), (R4, R5, R6)

    def call_entry_point(literal_offset: int) -> None:
        code.mov(R0, arena)
        load_literal(code, R1, literal_offset - _LITERAL_BYTES)
        code.blx(R1)

    def process_bytes(offsets: Sequence[int], arrays: Sequence[np.ndarray], copies: bool) -> None:
        for offset, array in zip(offsets, arrays, strict=True):
            if not array.nbytes:
                continue
            code.add(R0, arena, offset)
            with code.loop(R1, array.nbytes):
                code.ldrb(R2, example, 1, Indexing.POST)
                (code.strb if copies else code.ldrb)(R2 if copies else R3, R0, 1, Indexing.POST)
                if not copies:
                    code.cmp(R2, R3)
                    code.b(is_equal := Label(), Condition.EQ)
                    code.add(difference_count, difference_count, 1)
                    code.bind(is_equal)

    code.push([arena, example, difference_count, LR])
    code.mov(arena, R0)
    load_literal(code, example, 8 - _LITERAL_BYTES)
    code.mov(difference_count, 0)
    call_entry_point(0)
    process_bytes(library.plan.input_offsets, inputs, copies=True)
    call_entry_point(4)
    process_bytes(library.plan.output_offsets, outputs, copies=False)
    call_entry_point(0)
    code.mov(R0, difference_count)
    code.pop([arena, example, difference_count, PC])
    return code.finish("self_test")
