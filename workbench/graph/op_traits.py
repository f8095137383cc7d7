"""Format-independent semantics of model ops."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import NamedTuple


class OpFamily(StrEnum):
    """The category by which views colour an op. A value is also the name of a CSS tone."""

    DEPTHWISE = "depthwise"
    CONVOLUTION = "conv"
    DENSE = "dense"
    POOL = "pool"
    ACTIVATION = "activation"
    CONVERSION = "convert"
    CONTROL_FLOW = "control"
    DATA_MOVEMENT = "move"
    ELEMENTWISE = "math"
    CUSTOM = "custom"


class OpKind(Enum):
    """What an op computes, for the ops that an analysis treats specially."""

    OTHER = auto()
    ADD = auto()
    SUBTRACT = auto()
    DIVIDE = auto()  # a quotient or a remainder, with the divisor as the last input
    MAXIMUM = auto()
    MINIMUM = auto()
    RELU = auto()
    RELU6 = auto()
    SIGMOID = auto()
    SUM = auto()
    MEAN = auto()  # also an average pool
    CONVOLUTION = auto()  # not transposed
    FULLY_CONNECTED = auto()  # flattens its input to the width of its weights
    QUANTIZE = auto()
    DEQUANTIZE = auto()
    CAST = auto()
    CONCATENATE = auto()
    RESHAPE = auto()
    SLICE = auto()
    TRANSPOSE = auto()
    CONSTANT = auto()  # its values are in its attributes
    RANDOM = auto()


class IndexLayout(NamedTuple):
    """Which axes a gather or a scatter addresses, and with which operand.

    Attributes:
        indices_operand: Index of the operand that holds the indices.
        data_operand: Index of the operand that is addressed, or None if the output is.
        axis: The first addressed axis, or the attribute that holds it, which defaults to 0.
        has_coordinates: True if the last axis of the indices holds one index per addressed axis.
    """

    indices_operand: int = 1
    data_operand: int | None = 0
    axis: int | str = 0
    has_coordinates: bool = False


class PoolLayout(NamedTuple):
    """The spatial axes of a pool, and the names of the attributes that describe its window.

    Attributes:
        axes: The spatial axes of the input.
        kernel: One attribute per spatial axis, or one that holds the sizes for all axes.
        stride: As `kernel`.
        pads: The attribute that holds explicit padding, or "" if there is none.
        padding_mode: The attribute whose value starts with "SAME" for same padding, or "".
    """

    axes: slice
    kernel: tuple[str, ...]
    stride: tuple[str, ...]
    pads: str = ""
    padding_mode: str = ""


@dataclass(frozen=True)
class OpTraits:
    """What a format says about one op. The defaults ask for no special treatment.

    Attributes:
        family: The category for views.
        kind: What the op computes.
        has_pole: True if the exact result is infinite for some finite input, as log(0) is.
        is_saturating: True if it flattens large scores, and so hides errors in them.
        is_approximate_in_int16: True if its int16 kernel interpolates in a lookup table or
            rounds intermediate results.
        is_hybrid: True if it quantizes its float input at run time, whatever its weights' type.
        rounds_result: True if it rounds a scaled integer, although its output has no scale.
        forwards_values: True if every output element is an element of input 0.
        inherits_name: True if a converter may give its output the name of another op's output.
        is_inlinable: True if it is control flow that may be inlined into an unrolled loop.
        data_input: Index of the input that holds the feature map.
        output_size: Index of the input, or name of the attribute, that can fix the output's size.
        index_layout: Set for a gather or a scatter.
        pool_layout: Set for a pool with a sliding window.
    """

    family: OpFamily = OpFamily.ELEMENTWISE
    kind: OpKind = OpKind.OTHER
    has_pole: bool = False
    is_saturating: bool = False
    is_approximate_in_int16: bool = False
    is_hybrid: bool = False
    rounds_result: bool = False
    forwards_values: bool = False
    inherits_name: bool = False
    is_inlinable: bool = False
    data_input: int = 0
    output_size: int | str | None = None
    index_layout: IndexLayout | None = None
    pool_layout: PoolLayout | None = None

    @property
    def is_qdq(self) -> bool:
        """Whether the op quantizes or dequantizes, and so keeps the real values of its input."""
        return self.kind in (OpKind.QUANTIZE, OpKind.DEQUANTIZE)


DEFAULT_TRAITS = OpTraits()
CUSTOM_OP_TRAITS = OpTraits(OpFamily.CUSTOM)


def build_trait_table(*rows: tuple[OpTraits, str], prefix: str = "") -> dict[str, OpTraits]:
    """Map op types to their traits.

    Args:
        *rows: Traits, each with the op types that have them, separated by whitespace.
        prefix: Prepended to each op type.

    Raises:
        ValueError: An op type is listed twice.
    """
    table: dict[str, OpTraits] = {}
    for traits, op_types in rows:
        for op_type in op_types.split():
            if prefix + op_type in table:
                raise ValueError(f"The op type {op_type} is listed twice.")
            table[prefix + op_type] = traits
    return table
