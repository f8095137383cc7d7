"""Encoding of operations as a command stream, with a check of every field."""

import struct
from collections.abc import Iterable, Sequence

import numpy as np

from workbench.backends.npu.hardware import SRAM_ALIGNMENT, Accelerator
from workbench.backends.npu.stream import registers as fields
from workbench.backends.npu.stream.block_config import compute_shram_layout
from workbench.backends.npu.stream.operation import (
    LUT_AREA_BYTES,
    LUT_SLOT_BYTES,
    ActivationFunction,
    AddressRange,
    DmaTransfer,
    DmaWait,
    FeatureMap,
    KernelOperation,
    KernelWait,
    Layout,
    Operation,
    Operator,
    Region,
    Scalar,
    Scale,
)
from workbench.backends.npu.stream.registers import Command, FeatureMapFields, Field
from workbench.backends.npu.stream.validation import describe_operation
from workbench.errors import UnsupportedError, prefix_errors
from workbench.formats.tflite.ethos_u import create_payload

MAX_KERNEL_STRIDE = 3

_DTYPES = frozenset(map(np.dtype, ("uint8", "int8", "uint16", "int16", "int32")))


def encode_payload(operations: Iterable[Operation], accelerator: Accelerator) -> bytes:
    """Return the first input of an `ethos-u` op that runs `operations`. See `encode_commands`."""
    shram_kilobytes = accelerator.core_count * accelerator.shram_bytes >> 10
    commands = encode_commands(operations, accelerator)
    return create_payload(accelerator.name, shram_kilobytes, commands)


def encode_commands(operations: Iterable[Operation], accelerator: Accelerator) -> bytes:
    """Return the command stream of `operations`, which must include their waits.

    A register is written only when its value changes. The SHRAM layout follows from each block.

    Raises:
        UnsupportedError: A field is out of range or misaligned, a block does not fit in SHRAM, or
            the stream is too long.
    """
    words: list[int] = []
    register_values: dict[int, int] = {}
    for index, operation in enumerate(operations):
        writer = _RegisterWriter(accelerator)
        with prefix_errors(describe_operation(operation, index)):
            command, parameter = writer.write_operation(operation)
        for code, value in writer.values.items():
            if register_values.get(code) != value:
                register_values[code] = value
                if code & fields.PAYLOAD_FLAG:
                    words += value >> 32 << 16 | code, value & 0xFFFFFFFF
                else:
                    words.append(value << 16 | code)
        words.append(parameter << 16 | command)
    words.append(fields.STOP_MASK << 16 | Command.STOP)
    if 4 * len(words) >= fields.MAX_STREAM_BYTES:
        raise UnsupportedError(
            f"The command stream has {4 * len(words):,} bytes; the hardware takes under 16 MiB."
        )
    return struct.pack(f"<{len(words)}I", *words)


def _require_multiple(name: str, values: Iterable[int], granule: int) -> None:
    for value in values:
        if value % granule:
            raise UnsupportedError(f"{name} must be a multiple of {granule}, got {value}.")


class _RegisterWriter:
    """The values of the registers that one operation uses."""

    def __init__(self, accelerator: Accelerator) -> None:
        self.values: dict[int, int] = {}
        self._accelerator = accelerator
        if accelerator.is_u65:
            self._write(fields.CORE_COUNT, accelerator.core_count)

    def write_operation(self, operation: Operation) -> tuple[Command, int]:
        """Set the registers, and return the command that starts `operation` and its parameter."""
        if isinstance(operation, DmaWait):
            return Command.DMA_WAIT, operation.outstanding_count
        if isinstance(operation, KernelWait):
            return Command.KERNEL_WAIT, operation.outstanding_count
        if isinstance(operation, DmaTransfer):
            self._write_transfer(operation)
            return Command.DMA_START, 0
        self._write_kernel_operation(operation)
        return fields.OPERATOR_COMMANDS[operation.operator]

    def _write(self, field: Field, value: int) -> None:
        field.write(self.values, value)

    def _write_all(self, group: Sequence[Field], values: Iterable[int]) -> None:
        for field, value in zip(group, values, strict=True):
            field.write(self.values, value)

    def _write_address(self, field: Field, address: int) -> None:
        if not self._accelerator.is_u65 and address >> 32:
            raise UnsupportedError(f"{field.register.name} must fit in 32 bits, got {address:#x}.")
        field.write(self.values, address)

    def _write_transfer(self, transfer: DmaTransfer) -> None:
        source, destination = transfer.source, transfer.destination
        if transfer.row_count != 1 or not 0 < source.length == destination.length:
            raise UnsupportedError(f"only a plain copy of some bytes is encoded, got {transfer}.")
        if not self._accelerator.is_u65:
            _require_multiple("the source address", [source.address], SRAM_ALIGNMENT)
        if not self._accelerator.is_u65 or destination.region == Region.SHRAM:
            _require_multiple(
                "the destination's address and length", destination[1:], SRAM_ALIGNMENT
            )
        for (region, address), item in (
            (fields.DMA_SOURCE, source),
            (fields.DMA_DESTINATION, destination),
        ):
            self._write(region, item.region)
            self._write_address(address, item.address)
        self._write_address(fields.DMA_LENGTH, source.length)

    def _write_kernel_operation(self, operation: KernelOperation) -> None:
        operator, ifm, accelerator = operation.operator, operation.ifm, self._accelerator
        needs_nhwc = ifm.dtype.itemsize == 4 or accelerator.core_count > 1
        if operator is Operator.REDUCE_SUM and needs_nhwc and ifm.layout is not Layout.NHWC:
            raise UnsupportedError(f"on {accelerator.name}, its {ifm.dtype} input must be NHWC.")
        self._write_feature_map(fields.IFM, ifm)
        self._write(fields.IFM_DEPTH, ifm.shape.depth)
        self._write(fields.UPSCALE, operation.upscale)
        self._write_feature_map(fields.OFM, operation.ofm)
        self._write_all(fields.OFM_SHAPE, operation.ofm.shape)
        if operator.is_binary:
            self._write_second_input(operation)
        elif not operator.is_elementwise:
            self._write_window(operation)
        if operator.has_weights:
            self._write_ranges(fields.WEIGHT_REGION, fields.WEIGHT_RANGES, operation.weights)
        if operator.has_weights or operation.scales:
            self._write_ranges(fields.SCALE_REGION, fields.SCALE_RANGES, operation.scales)
        else:
            self._write(fields.HAS_OUTPUT_SCALE, operation.output_scale is not None)
            self._write_all(fields.OUTPUT_SCALE, operation.output_scale or Scale())
        self._write(fields.OUTPUT_ROUNDING, operation.rounding)
        self._write_activation(operation)
        self._write_block(operation)

    def _write_type(self, group: FeatureMapFields, operand: FeatureMap | Scalar) -> None:
        if operand.dtype not in _DTYPES:
            raise UnsupportedError(f"the hardware has no feature maps of {operand.dtype}.")
        self._write(group.is_signed, operand.dtype.kind == "i")
        self._write(group.log2_itemsize, operand.dtype.itemsize.bit_length() - 1)
        self._write(group.zero_point.match_signedness(operand.dtype), operand.zero_point)

    def _write_feature_map(self, group: FeatureMapFields, feature_map: FeatureMap) -> None:
        tiles, strides = feature_map.tiles, feature_map.strides
        if feature_map.layout is Layout.NHCWB16:
            granule, used_strides = SRAM_ALIGNMENT, (strides.y, strides.c)
        else:
            granule, used_strides = feature_map.dtype.itemsize, (strides.y, strides.x)
        _require_multiple("a feature map's address", tiles.addresses, granule)
        _require_multiple("a feature map's stride", used_strides, granule)
        self._write(group.region, feature_map.region)
        for field, address in zip(group.addresses, tiles.addresses, strict=True):
            self._write_address(field, address)
        self._write_all((group.height0, group.height1, group.width0), tiles[1:])
        self._write_all(group.strides, strides)
        self._write(group.layout, feature_map.layout)
        self._write_type(group, feature_map)

    def _write_second_input(self, operation: KernelOperation) -> None:
        ifm2, itemsize = operation.ifm2, operation.ifm.dtype.itemsize
        if ifm2 is None or ifm2.dtype.itemsize != itemsize:
            raise UnsupportedError(f"it needs a second input of {8 * itemsize} bits, got {ifm2}.")
        self._write(fields.ARE_OPERANDS_REVERSED, operation.are_operands_reversed)
        if isinstance(ifm2, Scalar):
            if itemsize > 2:
                raise UnsupportedError("a 32-bit scalar must be a broadcast feature map.")
            self._write(fields.IFM2_IS_SCALAR, True)
            self._write(fields.IFM2_SCALAR.match_signedness(ifm2.dtype), ifm2.value)
            self._write_type(fields.IFM2, ifm2)
        else:
            axes = list(zip(ifm2.shape, operation.ofm.shape, strict=True))
            if any(size not in (1, output_size) for size, output_size in axes):
                raise UnsupportedError(f"{ifm2.shape} does not broadcast to {operation.ofm.shape}.")
            self._write_all(fields.IFM2_IS_BROADCAST, (size != output for size, output in axes))
            self._write_feature_map(fields.IFM2, ifm2)
        if operation.operator in (Operator.ADD, Operator.SUB):
            scaling = operation.operand_scaling
            self._write(fields.OPERAND_SCALE_MODE, scaling.mode)
            self._write_all(fields.OPERAND_A_SCALE, scaling.a)
            self._write(fields.OPERAND_B_MULTIPLIER, scaling.b_multiplier)
            self._write(fields.OPERAND_ROUNDING, scaling.rounding)

    def _write_window(self, operation: KernelOperation) -> None:
        kernel = operation.kernel
        if not all(
            1 <= stride <= MAX_KERNEL_STRIDE for stride in (kernel.stride_y, kernel.stride_x)
        ):
            raise UnsupportedError(f"strides must be from 1 to {MAX_KERNEL_STRIDE}, got {kernel}.")
        self._write_all(fields.PADDING, operation.padding)
        self._write(fields.KERNEL_DILATED_HEIGHT, kernel.dilated_height)
        self._write(fields.KERNEL_DILATED_WIDTH, kernel.dilated_width)
        self._write_all((fields.STRIDE_Y_HIGH, fields.STRIDE_Y_LOW), divmod(kernel.stride_y - 1, 2))
        self._write_all((fields.STRIDE_X_HIGH, fields.STRIDE_X_LOW), divmod(kernel.stride_x - 1, 2))
        self._write(fields.DILATION_Y, kernel.dilation_y)
        self._write(fields.DILATION_X, kernel.dilation_x)
        self._write(fields.IS_PART_KERNEL_FIRST, kernel.is_part_kernel_first)

    def _write_ranges(
        self, region: Field, core_fields: Sequence[Sequence[Field]], ranges: Sequence[AddressRange]
    ) -> None:
        core_count = self._accelerator.core_count
        if len(ranges) != core_count or any(item.region != ranges[0].region for item in ranges):
            raise UnsupportedError(
                f"{region.register.name} needs {core_count} ranges in one region, got {ranges}."
            )
        self._write(region, ranges[0].region)
        for (address, length), item in zip(core_fields, ranges, strict=False):
            _require_multiple(f"{address.register.name} and its length", item[1:], SRAM_ALIGNMENT)
            self._write_address(address, item.address)
            self._write(length, item.length)

    def _write_activation(self, operation: KernelOperation) -> None:
        activation, dtype = operation.activation, operation.ofm.dtype
        slot_count = LUT_AREA_BYTES // LUT_SLOT_BYTES
        lut_index = activation.lut_index if activation.function is ActivationFunction.LUT else 0
        if not 0 <= lut_index < slot_count:
            raise UnsupportedError(f"lut_index must be under {slot_count}, got {lut_index}.")
        self._write(fields.ACTIVATION_FUNCTION, activation.function + lut_index)
        self._write(fields.CLIP_RANGE, activation.clip_range)
        self._write(fields.ACTIVATION_MINIMUM.match_signedness(dtype), activation.minimum)
        self._write(fields.ACTIVATION_MAXIMUM.match_signedness(dtype), activation.maximum)

    def _write_block(self, operation: KernelOperation) -> None:
        layout = compute_shram_layout(operation, self._accelerator)
        if layout is None:
            raise UnsupportedError(
                f"the block {operation.block} is not valid on {self._accelerator.name}."
            )
        self._write_all(fields.BLOCK_SHAPE, operation.block)
        for field, value in zip(fields.SHRAM_LAYOUT, layout, strict=True):
            if field.register is not fields.Register.IFM2_IB_START or value:
                self._write(field, value)
        self._write(fields.BLOCK_DEPENDENCY, operation.block_dependency)
