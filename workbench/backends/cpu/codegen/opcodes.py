"""The opcodes of the low-level IR and of fused expressions, and the attributes of the latter."""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Protocol, Self

import numpy as np


class Opcode(StrEnum):
    # Elementwise, with the semantics of the core op whose name is the value.
    ABS = auto()
    ADD = auto()
    ARITHMETIC_RIGHT_SHIFT = auto()
    ATAN2 = auto()
    BITCAST = auto()
    BITWISE_AND = auto()
    BITWISE_NOT = auto()
    BITWISE_OR = auto()
    BITWISE_XOR = auto()
    CAST = auto()
    CEIL = auto()
    CLZ = auto()
    COS = auto()
    DIV = auto()
    EQUAL = auto()
    ERF = auto()
    EXP = auto()
    FLOOR = auto()
    FMOD = auto()
    GREATER = auto()
    GREATER_EQUAL = auto()
    INTDIV = auto()
    LOG = auto()
    LOGICAL_AND = auto()
    LOGICAL_LEFT_SHIFT = auto()
    LOGICAL_NOT = auto()
    LOGICAL_OR = auto()
    LOGICAL_RIGHT_SHIFT = auto()
    LOGICAL_XOR = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    MUL = auto()
    NEGATE = auto()
    POW = auto()
    QUANTIZE = auto()
    RECIPROCAL = auto()
    ROUND = auto()
    RSQRT = auto()
    SELECT = auto()
    SIGMOID = auto()
    SIN = auto()
    SQRT = auto()
    SUB = auto()
    TANH = auto()

    # Elementwise, with no core op.
    ASSERT = auto()  # reports an error where its operand is false
    BYTE_LOOKUP = auto()  # looks up bytes in a 256-entry table, by shuffles
    CLIP = auto()  # NARROW, with the result left in int32
    FLOAT_TO_INT = auto()  # converts floats whose values are known to be int32
    NARROW = auto()  # adds an optional int16 to int32, and saturates to 8 bits
    SATURATE = auto()  # converts a signed integer, with saturation
    SCALE = auto()  # requantizes by a 32 × 32-bit multiplication
    SCALE_CONSTANTS = auto()  # the constants of SCALE, in the layout that it reads
    SCALE_FLOATS = auto()  # requantizes by two float32 multiply-adds

    # Only in the low-level IR. Their attribute classes are in `low_level_ir`.
    EXTEND_ROWS = auto()  # lengthens the last axis with unspecified elements
    FALLBACK = auto()  # runs its group on the reference backend
    GATHER = auto()  # reads the rows of its first operand that its second indexes
    INSERT = auto()  # copies its operand into a region of the result
    LOOP_NEST = auto()  # runs a loop nest on dense operands
    REDUCE = auto()
    RESHAPE = auto()
    SCATTER = auto()  # overwrites rows of a result that INSERT has filled
    SLICE = auto()
    TABLE = auto()  # reads the elements of its first operand that its second indexes
    TILE = auto()
    TRANSPOSE = auto()

    # Only in expressions.
    ACCUMULATOR = auto()  # the value that the loop nest computed
    ADDRESS = auto()  # the address of the elements of a `MemoryAccess`
    IMMEDIATE = auto()
    LOAD = auto()  # the elements of a `MemoryAccess`
    LOOKUP = auto()  # loads from an address plus a scaled index


class _HasAttributes(Protocol):
    @property
    def attributes(self) -> OpAttributes | None: ...


class OpAttributes:
    """The base of each opcode's attributes. Subclasses are frozen dataclasses."""

    @classmethod
    def from_op(cls, op: _HasAttributes) -> Self:
        """Return the attributes of `op` as this class, or its defaults if `op` has none."""
        attributes = op.attributes or cls()
        assert isinstance(attributes, cls)
        return attributes


@dataclass(frozen=True)
class ClipAttributes(OpAttributes):
    dtype: np.dtype  # whose range the result is clipped to


@dataclass(frozen=True)
class ImmediateAttributes(OpAttributes):
    value: int


@dataclass(frozen=True)
class LookupAttributes(OpAttributes):
    index_limit: int | None = None  # an index from this up is an error; None skips the check
    stride: int = 1  # in elements, per index


@dataclass(frozen=True)
class MinMaxAttributes(OpAttributes):
    # The core's mode, or "first": propagate only the first operand's NaN, in one instruction.
    nan_mode: str = "propagate"


@dataclass(frozen=True)
class MulAttributes(OpAttributes):
    shift: int = 0  # a rounding right shift of the 64-bit product


@dataclass(frozen=True)
class QuantizeAttributes(OpAttributes):
    rounding: str  # "half_even" or "half_away"


@dataclass(frozen=True)
class RightShiftAttributes(OpAttributes):
    rounds: bool = False


@dataclass(frozen=True)
class ScaleFloatsAttributes(OpAttributes):
    is_signed: bool  # whether negative results must be exact
