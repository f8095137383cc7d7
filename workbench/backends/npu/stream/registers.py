"""The opcodes and bit fields of the Ethos-U55 and U65 command stream.

A command is a little-endian word with its code in the low 16 bits and a parameter in the high 16.
If the code has `PAYLOAD_FLAG`, a payload word follows. A command either starts something
(`Command`) or sets a register (`Register`), which keeps its value until it is set again.

A register's value here is its parameter or, with a payload, `parameter << 32 | payload`. A `Field`
is a run of bits in that value, and serves both decoding and encoding.
"""

from collections.abc import Mapping, MutableMapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from workbench.backends.npu.stream.operation import Operator
from workbench.errors import UnsupportedError

PAYLOAD_FLAG = 0x4000
MAX_STREAM_BYTES = 1 << 24
STOP_MASK = 0xFFFF  # the parameter of STOP


class Command(IntEnum):
    STOP = 0x000
    IRQ = 0x001
    CONVOLUTION = 0x002
    DEPTHWISE = 0x003
    POOL = 0x005
    ELEMENTWISE = 0x006
    DMA_START = 0x010
    DMA_WAIT = 0x011
    KERNEL_WAIT = 0x012
    PMU_MASK = 0x013


# The command and the parameter that start each operator.
OPERATOR_COMMANDS = {
    Operator.CONVOLUTION: (Command.CONVOLUTION, 0),
    Operator.DEPTHWISE: (Command.DEPTHWISE, 0),
    Operator.MAX_POOL: (Command.POOL, 0),
    Operator.AVERAGE_POOL: (Command.POOL, 1),
    Operator.REDUCE_SUM: (Command.POOL, 2),
    Operator.MUL: (Command.ELEMENTWISE, 0),
    Operator.ADD: (Command.ELEMENTWISE, 1),
    Operator.SUB: (Command.ELEMENTWISE, 2),
    Operator.MIN: (Command.ELEMENTWISE, 3),
    Operator.MAX: (Command.ELEMENTWISE, 4),
    Operator.LEAKY_RELU: (Command.ELEMENTWISE, 5),
    Operator.ABS: (Command.ELEMENTWISE, 6),
    Operator.CLZ: (Command.ELEMENTWISE, 7),
    Operator.SHR: (Command.ELEMENTWISE, 8),
    Operator.SHL: (Command.ELEMENTWISE, 9),
}


class Register(IntEnum):
    """The code of the command that sets each register, `PAYLOAD_FLAG` included."""

    IFM_PAD_TOP = 0x100
    IFM_PAD_LEFT = 0x101
    IFM_PAD_RIGHT = 0x102
    IFM_PAD_BOTTOM = 0x103
    IFM_DEPTH = 0x104
    IFM_PRECISION = 0x105
    IFM_UPSCALE = 0x107
    IFM_ZERO_POINT = 0x109
    IFM_WIDTH0 = 0x10A
    IFM_HEIGHT0 = 0x10B
    IFM_HEIGHT1 = 0x10C
    IFM_IB_END = 0x10D
    IFM_REGION = 0x10F
    OFM_WIDTH = 0x111
    OFM_HEIGHT = 0x112
    OFM_DEPTH = 0x113
    OFM_PRECISION = 0x114
    OFM_BLOCK_WIDTH = 0x115
    OFM_BLOCK_HEIGHT = 0x116
    OFM_BLOCK_DEPTH = 0x117
    OFM_ZERO_POINT = 0x118
    OFM_WIDTH0 = 0x11A
    OFM_HEIGHT0 = 0x11B
    OFM_HEIGHT1 = 0x11C
    OFM_REGION = 0x11F
    KERNEL_WIDTH = 0x120
    KERNEL_HEIGHT = 0x121
    KERNEL_STRIDE = 0x122
    PARALLEL_MODE = 0x123
    ACC_FORMAT = 0x124
    ACTIVATION = 0x125
    ACTIVATION_MIN = 0x126
    ACTIVATION_MAX = 0x127
    WEIGHT_REGION = 0x128
    SCALE_REGION = 0x129
    AB_START = 0x12D
    BLOCKDEP = 0x12F
    DMA_SRC_REGION = 0x130
    DMA_DST_REGION = 0x131
    DMA_SIZE0 = 0x132
    DMA_SIZE1 = 0x133
    IFM2_BROADCAST = 0x180
    IFM2_SCALAR = 0x181
    IFM2_PRECISION = 0x185
    IFM2_ZERO_POINT = 0x189
    IFM2_WIDTH0 = 0x18A
    IFM2_HEIGHT0 = 0x18B
    IFM2_HEIGHT1 = 0x18C
    IFM2_IB_START = 0x18D
    IFM2_REGION = 0x18F
    IFM_BASE0 = 0x4000
    IFM_BASE1 = 0x4001
    IFM_BASE2 = 0x4002
    IFM_BASE3 = 0x4003
    IFM_STRIDE_X = 0x4004
    IFM_STRIDE_Y = 0x4005
    IFM_STRIDE_C = 0x4006
    OFM_BASE0 = 0x4010
    OFM_BASE1 = 0x4011
    OFM_BASE2 = 0x4012
    OFM_BASE3 = 0x4013
    OFM_STRIDE_X = 0x4014
    OFM_STRIDE_Y = 0x4015
    OFM_STRIDE_C = 0x4016
    WEIGHT_BASE = 0x4020
    WEIGHT_LENGTH = 0x4021
    SCALE_BASE = 0x4022
    SCALE_LENGTH = 0x4023
    OFM_SCALE = 0x4024
    OPA_SCALE = 0x4025
    OPB_SCALE = 0x4026
    DMA_SRC = 0x4030
    DMA_DST = 0x4031
    DMA_LENGTH = 0x4032
    DMA_SKIP0 = 0x4033
    DMA_SKIP1 = 0x4034
    IFM2_BASE0 = 0x4080
    IFM2_BASE1 = 0x4081
    IFM2_BASE2 = 0x4082
    IFM2_BASE3 = 0x4083
    IFM2_STRIDE_X = 0x4084
    IFM2_STRIDE_Y = 0x4085
    IFM2_STRIDE_C = 0x4086
    WEIGHT1_BASE = 0x4090
    WEIGHT1_LENGTH = 0x4091
    SCALE1_BASE = 0x4092
    SCALE1_LENGTH = 0x4093


class Field(NamedTuple):
    """`width` bits of `register` from bit `shift`, which hold a value less `bias`."""

    register: Register
    shift: int = 0
    width: int = 16
    bias: int = 0
    is_signed: bool = False

    def read(self, registers: Mapping[int, int]) -> int:
        """Return the field's value. A register that was never set holds 0."""
        register, shift, width, bias, is_signed = self
        bits = registers.get(register, 0) >> shift & ((1 << width) - 1)
        return bits + bias - (bits >> (width - 1) << width if is_signed else 0)

    def write(self, registers: MutableMapping[int, int], value: int) -> None:
        """Set the field to `value`, and keep the register's other bits."""
        register, shift, width, bias, is_signed = self
        minimum = bias - (1 << (width - 1) if is_signed else 0)
        mask = (1 << width) - 1
        if not minimum <= value <= minimum + mask:
            raise UnsupportedError(
                f"{register.name} holds values from {minimum} to {minimum + mask}, got {value}."
            )
        bits = (int(value) - bias) & mask
        registers[register] = registers.get(register, 0) & ~(mask << shift) | bits << shift

    def match_signedness(self, dtype: np.dtype) -> Field:
        """Return this field as it holds a value of `dtype`: a zero point, a bound or a scalar."""
        return Field(self.register, self.shift, self.width, self.bias, dtype.kind == "i")


def _define_count(register: Register, width: int = 16) -> Field:
    return Field(register, width=width, bias=1)


def _define_address(register: Register) -> Field:
    return Field(register, width=40)


class FeatureMapFields(NamedTuple):
    region: Field
    addresses: tuple[Field, ...]
    height0: Field
    height1: Field
    width0: Field
    strides: tuple[Field, ...]  # y, x, c
    is_signed: Field
    log2_itemsize: Field
    layout: Field
    zero_point: Field  # see `Field.match_signedness`


def _define_feature_map(prefix: str, itemsize_shift: int) -> FeatureMapFields:
    precision = Register[f"{prefix}_PRECISION"]
    return FeatureMapFields(
        region=Field(Register[f"{prefix}_REGION"], width=3),
        addresses=tuple(_define_address(Register[f"{prefix}_BASE{tile}"]) for tile in range(4)),
        height0=_define_count(Register[f"{prefix}_HEIGHT0"]),
        height1=_define_count(Register[f"{prefix}_HEIGHT1"]),
        width0=_define_count(Register[f"{prefix}_WIDTH0"]),
        strides=tuple(
            Field(Register[f"{prefix}_STRIDE_{axis}"], width=40, is_signed=True) for axis in "YXC"
        ),
        is_signed=Field(precision, 0, 1),
        log2_itemsize=Field(precision, itemsize_shift, 2),
        layout=Field(precision, 6, 2),
        zero_point=Field(Register[f"{prefix}_ZERO_POINT"]),
    )


IFM = _define_feature_map("IFM", itemsize_shift=2)
IFM2 = _define_feature_map("IFM2", itemsize_shift=2)
OFM = _define_feature_map("OFM", itemsize_shift=1)

# Tuples of fields are in the order of `Shape`, `Padding`, `Scale` and `ShramLayout`.
IFM_DEPTH = _define_count(Register.IFM_DEPTH)
OFM_SHAPE = tuple(_define_count(Register[f"OFM_{axis}"]) for axis in ("HEIGHT", "WIDTH", "DEPTH"))
BLOCK_SHAPE = (
    _define_count(Register.OFM_BLOCK_HEIGHT, 5),
    _define_count(Register.OFM_BLOCK_WIDTH, 6),
    _define_count(Register.OFM_BLOCK_DEPTH, 7),
)
PADDING = (
    Field(Register.IFM_PAD_TOP, width=7),
    Field(Register.IFM_PAD_LEFT, width=7),
    Field(Register.IFM_PAD_BOTTOM, width=8),
    Field(Register.IFM_PAD_RIGHT, width=8),
)
UPSCALE = Field(Register.IFM_UPSCALE, width=2)

KERNEL_DILATED_HEIGHT = _define_count(Register.KERNEL_HEIGHT)
KERNEL_DILATED_WIDTH = _define_count(Register.KERNEL_WIDTH)
# A stride less one is split in two: its lowest bit, and the others.
STRIDE_X_LOW, STRIDE_X_HIGH = (
    Field(Register.KERNEL_STRIDE, 0, 1),
    Field(Register.KERNEL_STRIDE, 6, 3),
)
STRIDE_Y_LOW, STRIDE_Y_HIGH = (
    Field(Register.KERNEL_STRIDE, 1, 1),
    Field(Register.KERNEL_STRIDE, 9, 3),
)
IS_PART_KERNEL_FIRST = Field(Register.KERNEL_STRIDE, 2, 1)
DILATION_X = Field(Register.KERNEL_STRIDE, 3, 1, bias=1)
DILATION_Y = Field(Register.KERNEL_STRIDE, 4, 1, bias=1)

CORE_COUNT = _define_count(Register.PARALLEL_MODE, 1)  # U65 only
WEIGHT_REGION = Field(Register.WEIGHT_REGION, width=3)
SCALE_REGION = Field(Register.SCALE_REGION, width=3)
# The address and the length, for each core.
WEIGHT_RANGES = (
    (_define_address(Register.WEIGHT_BASE), Field(Register.WEIGHT_LENGTH, width=32)),
    (_define_address(Register.WEIGHT1_BASE), Field(Register.WEIGHT1_LENGTH, width=32)),
)
SCALE_RANGES = (
    (_define_address(Register.SCALE_BASE), Field(Register.SCALE_LENGTH, width=32)),
    (_define_address(Register.SCALE1_BASE), Field(Register.SCALE1_LENGTH, width=32)),
)

HAS_OUTPUT_SCALE = Field(Register.OFM_PRECISION, 8, 1)
OUTPUT_ROUNDING = Field(Register.OFM_PRECISION, 14, 2)
OUTPUT_SCALE = Field(Register.OFM_SCALE, 0, 32), Field(Register.OFM_SCALE, 32, 6)
OPERAND_SCALE_MODE = Field(Register.IFM_PRECISION, 8, 2)
OPERAND_ROUNDING = Field(Register.IFM_PRECISION, 14, 2)
OPERAND_A_SCALE = Field(Register.OPA_SCALE, 0, 32), Field(Register.OPA_SCALE, 32, 6)
OPERAND_B_MULTIPLIER = Field(Register.OPB_SCALE, 0, 16)

IFM2_IS_BROADCAST = tuple(Field(Register.IFM2_BROADCAST, axis, 1) for axis in range(3))
ARE_OPERANDS_REVERSED = Field(Register.IFM2_BROADCAST, 6, 1)
IFM2_IS_SCALAR = Field(Register.IFM2_BROADCAST, 7, 1)
IFM2_SCALAR = Field(Register.IFM2_SCALAR)  # see `Field.match_signedness`

ACTIVATION_FUNCTION = Field(Register.ACTIVATION, 0, 5)  # for a table, LUT plus its index
CLIP_RANGE = Field(Register.ACTIVATION, 12, 3)
ACTIVATION_MINIMUM = Field(Register.ACTIVATION_MIN)  # see `Field.match_signedness`
ACTIVATION_MAXIMUM = Field(Register.ACTIVATION_MAX)

SHRAM_LAYOUT = (
    Field(Register.IFM_IB_END, width=6),
    Field(Register.IFM2_IB_START, width=6),
    Field(Register.AB_START, width=6),
    Field(Register.ACC_FORMAT, width=2),
)
BLOCK_DEPENDENCY = Field(Register.BLOCKDEP, width=2)

# Bit 8 of a DMA region selects SHRAM, and the low bits are then a mask of cores.
DMA_SOURCE = Field(Register.DMA_SRC_REGION, width=9), _define_address(Register.DMA_SRC)
DMA_DESTINATION = Field(Register.DMA_DST_REGION, width=9), _define_address(Register.DMA_DST)
DMA_LENGTH = _define_address(Register.DMA_LENGTH)
# With two or three dimensions, each inner one is repeated `size` times, `skip` bytes apart.
DMA_SOURCE_RANK = Field(Register.DMA_SRC_REGION, 9, 2, bias=1)
DMA_DESTINATION_RANK = Field(Register.DMA_DST_REGION, 9, 2, bias=1)
DMA_SIZES = Field(Register.DMA_SIZE0), Field(Register.DMA_SIZE1)
DMA_SKIPS = _define_address(Register.DMA_SKIP0), _define_address(Register.DMA_SKIP1)
