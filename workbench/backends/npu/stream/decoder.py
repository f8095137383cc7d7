"""Decoding of an Ethos-U55 or U65 command stream into operations. The stream is untrusted."""

from collections.abc import Iterator, Sequence
from enum import IntEnum

import numpy as np

from workbench import limits
from workbench.backends.npu.stream import registers as fields
from workbench.backends.npu.stream.operation import (
    LUT_AREA_BYTES,
    LUT_SLOT_BYTES,
    AccumulatorFormat,
    Activation,
    ActivationFunction,
    AddressRange,
    ClipRange,
    DmaTransfer,
    DmaWait,
    FeatureMap,
    Kernel,
    KernelOperation,
    KernelWait,
    Layout,
    OperandScaleMode,
    OperandScaling,
    Operation,
    Operator,
    Padding,
    Rounding,
    Scalar,
    Scale,
    Shape,
    ShramLayout,
    Strides,
    Tiles,
    Upscale,
    compute_ifm_shape,
)
from workbench.backends.npu.stream.registers import Command, FeatureMapFields, Field, Register
from workbench.errors import InvalidModelError, UnsupportedError, prefix_errors

_REGISTER_CODES = frozenset(map(int, Register))
_OPERATORS = {command: operator for operator, command in fields.OPERATOR_COMMANDS.items()}
_DTYPES: dict[
    tuple[int, int], np.dtype
] = {  # by the precision register's log2(itemsize) and sign bit
    (0, 0): np.dtype(np.uint8),
    (0, 1): np.dtype(np.int8),
    (1, 0): np.dtype(np.uint16),
    (1, 1): np.dtype(np.int16),
    (2, 1): np.dtype(np.int32),
}
_SCALED_ELEMENTWISE_OPERATORS = frozenset(
    {Operator.MUL, Operator.ADD, Operator.SUB, Operator.LEAKY_RELU, Operator.ABS}
)


def decode_commands(commands: bytes) -> list[Operation]:
    """Return the operations of a command stream, up to its STOP command.

    Addresses are not checked here, since the stream does not hold the sizes of its regions.

    Raises:
        InvalidModelError: A command or a field has no meaning, or the stream has no STOP.
        UnsupportedError: The stream uses a hardware feature that is not modelled.
        LimitError: The stream has more than `limits.ops` operations.
    """
    if len(commands) >= fields.MAX_STREAM_BYTES:
        raise InvalidModelError(
            f"the command stream has {len(commands):,} bytes; the hardware takes under 16 MiB."
        )
    registers = _RegisterFile()
    operations: list[Operation] = []
    for offset, code, value in _iterate_commands(commands):
        if code in _REGISTER_CODES:
            registers.values[code] = value
        elif code == Command.STOP:
            return operations
        elif code not in (Command.IRQ, Command.PMU_MASK):
            limits.check("ops", len(operations) + 1, "The number of NPU operations")
            with prefix_errors(f"command at {offset:#x}"):
                operations.append(registers.decode_operation(code, value, offset))
    raise InvalidModelError("the command stream ends without a STOP command.")


def _iterate_commands(commands: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield the byte offset, the code and the value of each command."""
    words = enumerate(np.frombuffer(commands, "<u4", len(commands) // 4).tolist())
    for index, word in words:
        code, value = word & 0xFFFF, word >> 16
        if code & fields.PAYLOAD_FLAG:
            value = value << 32 | next(words, (0, 0))[1]
        yield 4 * index, code, value


class _RegisterFile:
    """The current register values, from which each operation is decoded as it starts."""

    def __init__(self) -> None:
        self.values: dict[int, int] = {}

    def decode_operation(self, code: int, parameter: int, offset: int) -> Operation:
        if code == Command.DMA_WAIT:
            return DmaWait(parameter & 0xF, stream_offset=offset)
        if code == Command.KERNEL_WAIT:
            return KernelWait(parameter & 0x3, stream_offset=offset)
        if code == Command.DMA_START:
            return self._decode_transfer(offset)
        if (operator := _OPERATORS.get((code, parameter))) is None:  # type: ignore[arg-type]
            raise InvalidModelError(
                f"code {code:#x} with parameter {parameter:#x} is no Ethos-U55 or U65 command."
            )
        return self._decode_kernel_operation(operator, offset)

    def _read(self, field: Field) -> int:
        return field.read(self.values)

    def _read_all(self, group: Sequence[Field]) -> list[int]:
        return [field.read(self.values) for field in group]

    def _read_enum[T: IntEnum](self, field: Field, enum_type: type[T]) -> T:
        value = self._read(field)
        if value not in enum_type:
            raise InvalidModelError(f"{field.register.name} has the reserved value {value}.")
        return enum_type(value)

    def _decode_transfer(self, offset: int) -> DmaTransfer:
        row_length, row_count, row_gap = self._read(fields.DMA_LENGTH), 1, 0
        rank = self._read(fields.DMA_DESTINATION_RANK)
        dimensions = zip(*map(self._read_all, (fields.DMA_SIZES, fields.DMA_SKIPS)), strict=True)
        for size, skip in list(dimensions)[: rank - 1]:
            if row_gap or not size:
                raise UnsupportedError(
                    "a DMA transfer with two strides or no rows is not modelled."
                )
            row_length, row_count, row_gap = row_length * row_count, size, skip
        if self._read(fields.DMA_SOURCE_RANK) != 1 or rank > 3:
            raise UnsupportedError("a DMA transfer from a strided source is not modelled.")
        length = row_length * row_count
        source_region, source_address = self._read_all(fields.DMA_SOURCE)
        region, address = self._read_all(fields.DMA_DESTINATION)
        return DmaTransfer(
            AddressRange(source_region, source_address, length),
            AddressRange(region, address, length + row_gap * (row_count - 1)),
            row_count if row_gap else 1,
            stream_offset=offset,
        )

    def _decode_kernel_operation(self, operator: Operator, offset: int) -> KernelOperation:
        ofm = self._decode_feature_map(fields.OFM, Shape(*self._read_all(fields.OFM_SHAPE)))
        kernel, padding, upscale = Kernel(), Padding(), Upscale.NONE
        if not operator.is_elementwise:
            kernel, padding = self._decode_kernel(), Padding(*self._read_all(fields.PADDING))
            upscale = self._read_enum(fields.UPSCALE, Upscale)
        # Every other operator maps each input channel to one output channel.
        mixes_channels = operator in (Operator.CONVOLUTION, Operator.REDUCE_SUM)
        ifm_depth = self._read(fields.IFM_DEPTH) if mixes_channels else ofm.shape.depth
        ifm_shape = compute_ifm_shape(ofm.shape, ifm_depth, kernel, padding, upscale)
        ifm2 = self._decode_ifm2(ofm.shape) if operator.is_binary else None
        has_global_scale = bool(self._read(fields.HAS_OUTPUT_SCALE))
        is_scaled_sum = operator is Operator.REDUCE_SUM or (
            operator is Operator.AVERAGE_POOL and not any(padding)
        )
        if operator.has_weights and has_global_scale:
            raise UnsupportedError("a convolution with a global scale is not modelled.")
        has_records = operator.has_weights or (is_scaled_sum and not has_global_scale)
        has_output_scale = has_global_scale and (
            is_scaled_sum or operator in _SCALED_ELEMENTWISE_OPERATORS
        )
        weights = self._decode_ranges(fields.WEIGHT_REGION, fields.WEIGHT_RANGES)
        scales = self._decode_ranges(fields.SCALE_REGION, fields.SCALE_RANGES)
        return KernelOperation(
            operator=operator,
            ifm=self._decode_feature_map(fields.IFM, ifm_shape),
            ofm=ofm,
            activation=self._decode_activation(ofm.dtype),
            block=Shape(*self._read_all(fields.BLOCK_SHAPE)),
            shram=self._decode_shram_layout(isinstance(ifm2, FeatureMap)),
            ifm2=ifm2,
            are_operands_reversed=ifm2 is not None and self._read(fields.ARE_OPERANDS_REVERSED) > 0,
            kernel=kernel,
            padding=padding,
            upscale=upscale,
            weights=weights if operator.has_weights else (),
            scales=scales if has_records else (),
            output_scale=Scale(*self._read_all(fields.OUTPUT_SCALE)) if has_output_scale else None,
            operand_scaling=self._decode_operand_scaling(operator),
            rounding=self._read_enum(fields.OUTPUT_ROUNDING, Rounding),
            block_dependency=self._read(fields.BLOCK_DEPENDENCY),
            stream_offset=offset,
        )

    def _decode_dtype(self, group: FeatureMapFields) -> np.dtype:
        key = self._read(group.log2_itemsize), self._read(group.is_signed)
        if key not in _DTYPES:
            raise InvalidModelError(f"{group.is_signed.register.name} has a reserved data type.")
        return _DTYPES[key]

    def _decode_feature_map(self, group: FeatureMapFields, shape: Shape) -> FeatureMap:
        dtype = self._decode_dtype(group)
        base0, base1, base2, base3 = self._read_all(group.addresses)
        tile_sizes = self._read_all((group.height0, group.height1, group.width0))
        return FeatureMap(
            region=self._read(group.region),
            shape=shape,
            dtype=dtype,
            tiles=Tiles((base0, base1, base2, base3), *tile_sizes),
            strides=Strides(*self._read_all(group.strides)),
            layout=self._read_enum(group.layout, Layout),
            zero_point=self._read(group.zero_point.match_signedness(dtype)),
        )

    def _decode_ifm2(self, ofm_shape: Shape) -> FeatureMap | Scalar:
        if self._read(fields.IFM2_IS_SCALAR):
            dtype = self._decode_dtype(fields.IFM2)
            value, zero_point = (
                self._read(field.match_signedness(dtype))
                for field in (fields.IFM2_SCALAR, fields.IFM2.zero_point)
            )
            return Scalar(value, dtype, zero_point)
        axes = zip(ofm_shape, self._read_all(fields.IFM2_IS_BROADCAST), strict=True)
        shape = Shape(*(1 if is_broadcast else size for size, is_broadcast in axes))
        return self._decode_feature_map(fields.IFM2, shape)

    def _decode_kernel(self) -> Kernel:
        read = self._read
        dilation_y, dilation_x = read(fields.DILATION_Y), read(fields.DILATION_X)
        return Kernel(
            height=(read(fields.KERNEL_DILATED_HEIGHT) - 1) // dilation_y + 1,
            width=(read(fields.KERNEL_DILATED_WIDTH) - 1) // dilation_x + 1,
            stride_y=1 + read(fields.STRIDE_Y_LOW) + 2 * read(fields.STRIDE_Y_HIGH),
            stride_x=1 + read(fields.STRIDE_X_LOW) + 2 * read(fields.STRIDE_X_HIGH),
            dilation_y=dilation_y,
            dilation_x=dilation_x,
            is_part_kernel_first=bool(read(fields.IS_PART_KERNEL_FIRST)),
        )

    def _decode_ranges(
        self, region: Field, core_fields: Sequence[Sequence[Field]]
    ) -> tuple[AddressRange, ...]:
        return tuple(
            AddressRange(self._read(region), *self._read_all(group))
            for group in core_fields[: self._read(fields.CORE_COUNT)]
        )

    def _decode_operand_scaling(self, operator: Operator) -> OperandScaling:
        if operator not in (Operator.ADD, Operator.SUB):
            return OperandScaling()
        return OperandScaling(
            mode=self._read_enum(fields.OPERAND_SCALE_MODE, OperandScaleMode),
            a=Scale(*self._read_all(fields.OPERAND_A_SCALE)),
            b_multiplier=self._read(fields.OPERAND_B_MULTIPLIER),
            rounding=self._read_enum(fields.OPERAND_ROUNDING, Rounding),
        )

    def _decode_activation(self, dtype: np.dtype) -> Activation:
        minimum, maximum = (
            self._read(field.match_signedness(dtype))
            for field in (fields.ACTIVATION_MINIMUM, fields.ACTIVATION_MAXIMUM)
        )
        clip_range = self._read_enum(fields.CLIP_RANGE, ClipRange)
        lut_index = self._read(fields.ACTIVATION_FUNCTION) - ActivationFunction.LUT
        if 0 <= lut_index < LUT_AREA_BYTES // LUT_SLOT_BYTES:
            return Activation(minimum, maximum, ActivationFunction.LUT, lut_index, clip_range)
        function = self._read_enum(fields.ACTIVATION_FUNCTION, ActivationFunction)
        return Activation(minimum, maximum, function, 0, clip_range)

    def _decode_shram_layout(self, has_ifm2: bool) -> ShramLayout:
        ifm_end, ifm2_start, accumulator_start = self._read_all(fields.SHRAM_LAYOUT[:3])
        accumulator_format = self._read_enum(fields.SHRAM_LAYOUT[3], AccumulatorFormat)
        return ShramLayout(
            ifm_end, ifm2_start if has_ifm2 else 0, accumulator_start, accumulator_format
        )
