"""The operations of an Ethos-U55 or U65 command stream, as immutable values.

The decoder yields these, the encoder and the cycle model take them, and the simulator executes
them. Every field is a true quantity (a count, never a count less one), and every address is a byte
offset into a region. An operation means the same on every accelerator, except that its weights are
encoded for one accelerator and one block depth.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import NamedTuple, Self

import numpy as np

BRICK_DEPTH = 16  # channels per brick in the NHCWB16 layout
LUT_SLOT_BYTES = 256  # `Activation.lut_index` counts these, from the start of the table banks
LUT_AREA_BYTES = 2048  # the tables occupy this many bytes at the end of a core's SHRAM
SCALE_RECORD_BYTES = 10  # per channel: a 40-bit bias, a 32-bit multiplier and a 6-bit shift


class Region(IntEnum):
    """The base pointers that an `ethos-u` op gives to the hardware, and the internal memory."""

    CONSTANTS = 0
    SCRATCH = 1
    FAST_SCRATCH = 2
    SHRAM = 0x103  # only as the destination of a DMA transfer


class Shape(NamedTuple):
    height: int
    width: int
    depth: int

    @property
    def size(self) -> int:
        return self.height * self.width * self.depth


class AddressRange(NamedTuple):
    region: int
    address: int
    length: int

    @property
    def end(self) -> int:
        return self.address + self.length


class Layout(IntEnum):
    NHWC = 0  # offset = y * strides.y + x * strides.x + c * itemsize
    NHCWB16 = 1  # offset = y * strides.y + c // 16 * strides.c + (16 * x + c % 16) * itemsize


class Strides(NamedTuple):
    """Strides in bytes. NHWC does not use `c`, and NHCWB16 does not use `x`."""

    y: int
    x: int
    c: int

    @classmethod
    def compute_dense(cls, shape: Shape, itemsize: int, layout: Layout) -> Self:
        """Return the strides of a buffer that holds exactly `shape`."""
        if layout is Layout.NHWC:
            return cls(shape.width * shape.depth * itemsize, shape.depth * itemsize, itemsize)
        brick_row_bytes = shape.width * BRICK_DEPTH * itemsize
        brick_count = -(-shape.depth // BRICK_DEPTH)
        return cls(brick_count * brick_row_bytes, BRICK_DEPTH * itemsize, brick_row_bytes)


class Tiles(NamedTuple):
    """Up to four rectangles that make up a feature map, each with its own base address.

    Columns from `width0` on are in tiles 1 and 3. Rows from `height0` (left) or `height1` (right)
    on are in tiles 2 and 3. Coordinates restart in each tile.
    """

    addresses: tuple[int, int, int, int]
    height0: int
    height1: int
    width0: int

    @classmethod
    def create_single(cls, address: int, shape: Shape) -> Self:
        return cls((address, 0, 0, 0), shape.height, shape.height, shape.width)


class Tile(NamedTuple):
    """One non-empty tile: its base address and the part of the feature map that it holds."""

    address: int
    top: int
    left: int
    height: int
    width: int


@dataclass(frozen=True, slots=True)
class FeatureMap:
    """The part of a tensor that one operation reads or writes.

    The stream holds no height or width for an input. `shape` must be the one that the hardware
    derives (`compute_ifm_shape`), with a 1 on each broadcast axis of a second input.
    """

    region: int
    shape: Shape
    dtype: np.dtype  # uint8, int8, uint16, int16 or int32
    tiles: Tiles
    strides: Strides
    layout: Layout = Layout.NHWC
    zero_point: int = 0

    def iterate_tiles(self) -> Iterator[Tile]:
        height, width, _ = self.shape
        addresses, height0, height1, width0 = self.tiles
        left_width = min(width0, width)
        columns = (0, left_width, height0), (left_width, width - left_width, height1)
        for index, (left, column_width, top_height) in enumerate(columns):
            if column_width:
                yield Tile(addresses[index], 0, left, min(top_height, height), column_width)
                if top_height < height:
                    bottom_height = height - top_height
                    yield Tile(addresses[index + 2], top_height, left, bottom_height, column_width)


class Scalar(NamedTuple):
    """A second input that is held in a 16-bit register."""

    value: int
    dtype: np.dtype
    zero_point: int = 0


class Operator(Enum):
    """What an operation computes from its inputs, after their zero points are subtracted.

    The result is then scaled, offset by the output's zero point, clamped and activated. These
    cases differ:

    - An int32 input has no zero point. An int32 output saturates, as SHL does.
    - On int32 inputs, an elementwise operator uses only the shift of the output scale.
    - LEAKY_RELU scales only negative values.
    - SHR rounds as a scale of `1 / 2**B` does, by the operation's rounding mode.
    - A padded AVERAGE_POOL divides by the count of taps inside the input, and rounds half away
      from zero. An unpadded one only sums: its output scale divides.
    """

    CONVOLUTION = "convolution"  # also fully connected
    DEPTHWISE = "depthwise"
    MAX_POOL = "max pool"
    AVERAGE_POOL = "average pool"
    REDUCE_SUM = "reduce sum"  # over the channels
    MUL = "mul"
    ADD = "add"
    SUB = "sub"
    MIN = "min"
    MAX = "max"
    LEAKY_RELU = "leaky relu"
    ABS = "abs"
    CLZ = "clz"
    SHR = "shr"
    SHL = "shl"

    @property
    def has_weights(self) -> bool:
        return self in (Operator.CONVOLUTION, Operator.DEPTHWISE)

    @property
    def is_pooling(self) -> bool:
        return self in (Operator.MAX_POOL, Operator.AVERAGE_POOL, Operator.REDUCE_SUM)

    @property
    def is_elementwise(self) -> bool:
        return not (self.has_weights or self.is_pooling)

    @property
    def is_binary(self) -> bool:
        unary_operators = Operator.LEAKY_RELU, Operator.ABS, Operator.CLZ
        return self.is_elementwise and self not in unary_operators


class Kernel(NamedTuple):
    """A window. `height` and `width` count taps, before dilation. Dilation is 1 or 2."""

    height: int = 1
    width: int = 1
    stride_y: int = 1
    stride_x: int = 1
    dilation_y: int = 1
    dilation_x: int = 1
    is_part_kernel_first: bool = False  # the order of a convolution's weights; else depth first

    @property
    def dilated_height(self) -> int:
        return (self.height - 1) * self.dilation_y + 1

    @property
    def dilated_width(self) -> int:
        return (self.width - 1) * self.dilation_x + 1


class Padding(NamedTuple):
    top: int = 0
    left: int = 0
    bottom: int = 0
    right: int = 0


class Upscale(IntEnum):
    """How the input is doubled in height and width, before it is padded."""

    NONE = 0
    NEAREST = 1
    ZEROS = 2  # a zero follows each element, for a transposed convolution


class Rounding(IntEnum):
    DOUBLE = 0  # TFLite's: half up at bit 31, then half away from zero
    TRUNCATE = 1  # toward zero
    HALF_UP = 2


class Scale(NamedTuple):
    """`multiplier / 2**shift`, with an unsigned 32-bit multiplier and a 6-bit shift."""

    multiplier: int = 1
    shift: int = 0


class OperandScaleMode(IntEnum):
    BOTH_16_BIT = 0  # each operand times its 16-bit multiplier
    A_32_BIT = 1  # A is shifted left by 20 (15 for 16-bit inputs) and scaled; B by one bit fewer
    B_32_BIT = 2  # the same with A and B exchanged; the scale is still `OperandScaling.a`


class OperandScaling(NamedTuple):
    """The scaling of the operands of ADD and SUB. A is the first operand after any reversal."""

    mode: OperandScaleMode = OperandScaleMode.BOTH_16_BIT
    a: Scale = Scale()
    b_multiplier: int = 1
    rounding: Rounding = Rounding.DOUBLE


class ActivationFunction(IntEnum):
    NONE = 0
    TANH = 3
    SIGMOID = 4
    LUT = 16


class ClipRange(IntEnum):
    """The type of the clamped value, which indexes a table, if it is not the output's type."""

    OFM = 0
    UINT8 = 2
    INT8 = 3
    INT16 = 5


class Activation(NamedTuple):
    """What follows the output zero point: the clamp, then the function.

    `minimum` and `maximum` are 16-bit values. An int32 output with `ClipRange.OFM` has neither
    zero point nor clamp.
    """

    minimum: int
    maximum: int
    function: ActivationFunction = ActivationFunction.NONE
    lut_index: int = 0
    clip_range: ClipRange = ClipRange.OFM


class AccumulatorFormat(IntEnum):
    INT32 = 0
    INT40 = 1
    FLOAT16 = 2


class ShramLayout(NamedTuple):
    """The bank indices that divide SHRAM among the inputs and the accumulators."""

    ifm_end: int = 0
    ifm2_start: int = 0  # meaningful only if `ifm2` is a feature map
    accumulator_start: int = 0
    accumulator_format: AccumulatorFormat = AccumulatorFormat.INT32


@dataclass(frozen=True, slots=True, kw_only=True)
class KernelOperation:
    """One convolution, pooling or elementwise operation.

    Attributes:
        ifm2: The second input of a binary operator. Only this input can be broadcast.
        are_operands_reversed: Whether `ifm2` is operand A and `ifm` operand B.
        weights: The encoded weights of each core. Output channel `c` is on core
            `c % len(weights)`; a core with no channel has a range of length 0.
        scales: The scale records of each core, for the operators with weights.
        output_scale: The global scale, or None where the operation has none: with scale records,
            and for MAX_POOL, a padded AVERAGE_POOL, MIN, MAX, CLZ, SHR and SHL.
        block: The output block. The order of the weights depends on its depth.
        block_dependency: BLOCKDEP: how many of its jobs may start before the previous kernel
            operation has finished, from 0 to 3.
        stream_offset: The byte offset of its command in the stream that it was decoded from.
    """

    operator: Operator
    ifm: FeatureMap
    ofm: FeatureMap
    activation: Activation
    block: Shape
    shram: ShramLayout = field(default_factory=ShramLayout)
    ifm2: FeatureMap | Scalar | None = None
    are_operands_reversed: bool = False
    kernel: Kernel = field(default_factory=Kernel)
    padding: Padding = field(default_factory=Padding)
    upscale: Upscale = Upscale.NONE
    weights: tuple[AddressRange, ...] = ()
    scales: tuple[AddressRange, ...] = ()
    output_scale: Scale | None = None
    operand_scaling: OperandScaling = field(default_factory=OperandScaling)
    rounding: Rounding = Rounding.DOUBLE
    block_dependency: int = 0
    stream_offset: int | None = field(default=None, compare=False)

    @property
    def input_feature_maps(self) -> tuple[FeatureMap, ...]:
        return (self.ifm, self.ifm2) if isinstance(self.ifm2, FeatureMap) else (self.ifm,)


@dataclass(frozen=True, slots=True)
class DmaTransfer:
    """A copy of `source` to `destination`, which have the same length if `row_count` is 1.

    A U65 can also split `source` into `row_count` rows, and space them evenly over `destination`.
    """

    source: AddressRange
    destination: AddressRange
    row_count: int = 1
    stream_offset: int | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class DmaWait:
    """Stall the stream until at most `outstanding_count` DMA transfers are unfinished."""

    outstanding_count: int = 0
    stream_offset: int | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class KernelWait:
    """Stall the stream until at most `outstanding_count` kernel operations are unfinished."""

    outstanding_count: int = 0
    stream_offset: int | None = field(default=None, compare=False)


type Operation = KernelOperation | DmaTransfer | DmaWait | KernelWait


def compute_ifm_shape(
    ofm_shape: Shape, ifm_depth: int, kernel: Kernel, padding: Padding, upscale: Upscale
) -> Shape:
    """Return the shape that the hardware reads to produce `ofm_shape`."""
    height = (ofm_shape.height - 1) * kernel.stride_y + kernel.dilated_height
    width = (ofm_shape.width - 1) * kernel.stride_x + kernel.dilated_width
    height, width = height - padding.top - padding.bottom, width - padding.left - padding.right
    if upscale is not Upscale.NONE:
        height, width = -(-height // 2), -(-width // 2)
    return Shape(height, width, ifm_depth)
