"""The interface between kernel generators, the scheduler and the object file."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from workbench.backends.cortex_m.layers import Layer, Stripe
from workbench.backends.llvm.builder import FunctionBuilder, LLVMType
from workbench.targets.target import Cpu

ALIGNMENT = 16  # of the arena, of each buffer in it, and of scratch memory
MAX_OVERREAD_BYTES = 16  # how far a kernel may read past the end of an input or of its scratch


def get_instruction_set(cpu: Cpu) -> Literal["dsp", "mve"]:
    return "mve" if cpu.kernels == "mve" else "dsp"


@dataclass(frozen=True, slots=True)
class Constant:
    """Read-only data, aligned to a word. Equal constants are stored once."""

    data: bytes


class Pointer(NamedTuple):
    """An address, as `offset` bytes from a base.

    Attributes:
        base: "output" for the stripe's first row; an integer for the first row that the stripe
            reads of that input; "scratch"; or a constant. Rows are consecutive in memory, and
            aligned to the greatest common divisor of their size and `ALIGNMENT`. The scheduler
            replaces all but constants with "arena".
    """

    base: Literal["output", "scratch", "arena"] | int | Constant
    offset: int = 0


@dataclass(frozen=True, slots=True)
class MachineFunction:
    """Position-independent Thumb code that follows the AAPCS and starts at its first byte.

    Attributes:
        name: What it computes, for its symbol. Equal functions are stored once.
        code: It is aligned to a word, and calls nothing outside itself.
        stack_bytes: The most that it lowers the stack pointer.
    """

    name: str
    code: bytes
    stack_bytes: int


class ThumbFunctionBuilder(FunctionBuilder):
    index_type = LLVMType("i32")


class IRFunction(Hashable, Protocol):
    """A function for LLVM to compile. Equal ones are compiled and stored once."""

    def build_function(self, name: str) -> ThumbFunctionBuilder:
        """Return a void function, with a `ptr` parameter for a `Pointer` and `i32` for an int."""


class Call(NamedTuple):
    function: MachineFunction | IRFunction
    arguments: tuple[Pointer | int, ...]


class Kernel[LayerType: Layer](ABC):
    """One way to compute a layer on one instruction set.

    The scheduler creates every candidate and estimates many stripes, so only `create_calls` may
    pack weights or generate code. A kernel writes nothing but its stripe and its scratch memory,
    and scratch memory keeps nothing from one stripe to the next.
    """

    def __init__(self, layer: LayerType) -> None:
        self.layer = layer

    @property
    def in_place_inputs(self) -> tuple[int, ...]:
        """The indices of the inputs that may have the same address as the output."""
        return ()

    def get_scratch_bytes(self, row_count: int) -> int:
        """Return the scratch memory that is enough for any stripe of up to `row_count` rows."""
        return 0

    @abstractmethod
    def estimate_instructions(self, row_count: int) -> float:
        """Return an estimate of the instructions that a stripe of `row_count` rows executes."""

    @abstractmethod
    def create_calls(self, stripe: Stripe) -> list[Call]:
        """Return the calls that compute `stripe` of one image."""
