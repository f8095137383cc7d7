"""Counts the instructions of a trace, and models their cycles.

The model assumes memory without wait states, and ignores caches and data hazards. It has the rules
of the Cortex-M4 for the cores with the DSP extension, and those of the Cortex-M55 for Helium.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from workbench.backends.cortex_m.emulation.emulator import MEMORY_ADDRESS, Trace
from workbench.backends.cortex_m.emulation.instructions import (
    Instruction,
    InstructionKind,
    decode_instructions,
)
from workbench.targets.target import Cpu
from workbench.utils.int_math import ceil_div

_TAKEN_BRANCH_CYCLES = 2  # to refill the pipeline, which takes 1 to 3
_DIVISION_CYCLES = {InstructionKind.DIVIDE: 7, InstructionKind.FLOAT_DIVIDE: 14}
_SCALAR_TRANSFERS = (InstructionKind.LOAD, InstructionKind.STORE, InstructionKind.MULTIPLE)
# The pipe that each vector instruction occupies, and for how many cycles.
_VECTOR_PIPES = {
    InstructionKind.VECTOR_INTEGER: ("integer", 2),
    InstructionKind.VECTOR_MULTIPLY: ("multiply", 2),
    InstructionKind.VECTOR_MEMORY: ("memory", 2),
    InstructionKind.VECTOR_GATHER: ("memory", 4),
}


class Cost(NamedTuple):
    instructions: int = 0  # emulated
    cycles: int = 0  # modelled


def describe_cycle_model(cpu: Cpu) -> str:
    core = "cortex-m55" if cpu.kernels == "mve" else "cortex-m4"
    return (
        f"Cycles follow the timing rules of the {core}, with no wait states. "
        "No silicon has confirmed them."
    )


def compute_block_costs(trace: Trace, memory: np.ndarray, cpu: Cpu) -> np.ndarray:
    """Return the instructions and the cycles of each entry of `trace`, as two rows."""
    blocks, indices = np.unique(trace, return_inverse=True)
    block_costs = []
    for block in blocks.tolist():
        byte_count, address = divmod(block, 1 << 32)
        code = memory[address - MEMORY_ADDRESS :][:byte_count].tobytes()
        block_costs.append(_model_block(code, cpu.kernels == "mve"))
    instructions, cycles, branch_cycles = np.array(block_costs, np.int16).T[:, indices]
    addresses, byte_counts = trace.view(np.uint32).reshape(-1, 2).T
    is_taken = np.roll(addresses, -1) != addresses + byte_counts
    return np.stack([instructions, cycles + is_taken * branch_cycles])


@lru_cache(maxsize=1 << 14)
def _model_block(code: bytes, has_helium: bool) -> tuple[int, int, int]:
    """Return the instructions, the cycles, and the further cycles of a taken branch."""
    instructions = list(decode_instructions(memoryview(code)))
    cycles = _model_m55_cycles(instructions) if has_helium else _model_m4_cycles(instructions)
    is_loop_end = instructions[-1].kind is InstructionKind.LOOP_END
    return len(instructions), cycles, 0 if is_loop_end else _TAKEN_BRANCH_CYCLES


def _model_m4_cycles(instructions: Sequence[Instruction]) -> int:
    cycles, previous_kind = 0, InstructionKind.SIMPLE
    for kind, _, word_count in instructions:
        if kind is InstructionKind.MULTIPLE:
            cycles += 1 + word_count
        elif kind is InstructionKind.LOAD:  # consecutive loads are pipelined
            cycles += 1 if previous_kind is InstructionKind.LOAD else 2
        else:
            cycles += _DIVISION_CYCLES.get(kind, 1)
        previous_kind = kind
    return cycles


def _model_m55_cycles(instructions: Sequence[Instruction]) -> int:
    """Return the cycles of the second of two passes, so that a loop's stalls carry over."""
    time = start_time = 0
    free_times = {"integer": 0, "multiply": 0, "memory": 0}
    for _ in range(2):
        start_time = time
        for kind, _size, word_count in instructions:
            if kind in _VECTOR_PIPES:  # its last cycle overlaps the next instruction
                pipe, cycles = _VECTOR_PIPES[kind]
                free_times[pipe] = max(time, free_times[pipe]) + cycles
                time = free_times[pipe] - 1
            elif kind in _SCALAR_TRANSFERS:  # the bus is two words wide
                time = max(time, free_times["memory"]) + ceil_div(word_count, 2)
            elif kind is not InstructionKind.LOOP_END:
                time += _DIVISION_CYCLES.get(kind, 1)
    return time - start_time
