"""The decoder's errors, and the simulator's addressing and arithmetic on hand-made operations."""

import struct
from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.support.npu_operations import make_feature_map, make_operation, make_transfer
from workbench.backends.npu.hardware import ACCELERATORS
from workbench.backends.npu.stream.decoder import decode_commands
from workbench.backends.npu.stream.footprint import compute_footprint, write_elements
from workbench.backends.npu.stream.operation import (
    Activation,
    ActivationFunction,
    AddressRange,
    DmaTransfer,
    Kernel,
    Layout,
    Operator,
    Region,
    Rounding,
    Scalar,
    Scale,
    Strides,
    Tiles,
)
from workbench.backends.npu.stream.registers import Command, Field, Register
from workbench.backends.npu.stream.simulator import Simulator
from workbench.backends.npu.stream.weights import (
    ScaleRecords,
    WeightLayout,
    encode_scales,
    encode_weights,
)
from workbench.core.dtypes import INT32
from workbench.formats.tflite.ethos_u import create_payload, parse_payload

U55 = ACCELERATORS["ethos-u55-256"]
INT32_MAX = 2**31 - 1


def create_simulator(operations, constants=b"", scratch_bytes=4096):
    scratch = np.zeros(scratch_bytes, np.uint8)
    regions = {Region.CONSTANTS: np.frombuffer(constants, np.uint8), Region.SCRATCH: scratch}
    return Simulator(operations, U55, regions), scratch


def pack_words(*words):
    return struct.pack(f"<{len(words)}I", *words)


@pytest.mark.parametrize("layout", Layout)
@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_four_tiles_follow_the_address_formula(layout, dtype):
    tiles = Tiles((0, 1024, 2048, 3072), height0=1, height1=2, width0=2)
    feature_map = replace(make_feature_map(0, (3, 3, 20), dtype, layout), tiles=tiles)
    simulator, scratch = create_simulator([])
    scratch[...] = np.random.default_rng(0).integers(256, size=scratch.size)
    actual = simulator.read_feature_map(feature_map)
    itemsize, strides = actual.itemsize, feature_map.strides
    for y, x, c in np.ndindex(actual.shape):
        is_right, split_row = x >= 2, 2 if x >= 2 else 1
        row, column = y - split_row * (y >= split_row), x - 2 * is_right
        address = tiles.addresses[is_right + 2 * (y >= split_row)] + row * strides.y
        if layout is Layout.NHWC:
            address += column * strides.x + c * itemsize
        else:
            address += c // 16 * strides.c + (16 * column + c % 16) * itemsize
        assert actual[y, x, c] == scratch[address : address + itemsize].view(dtype)[0]


@pytest.mark.parametrize(
    ("operator", "fields", "values", "expected"),
    [
        (Operator.MUL, {"ifm2": 3, "output_scale": Scale(77, 1)}, [5, -5], [8, -7]),
        (Operator.MUL, {"ifm2": 4}, [2**30, -(2**30)], [INT32_MAX, -(2**31)]),
        (Operator.SUB, {"ifm2": 3, "are_operands_reversed": True}, [5, -5], [-2, 8]),
        (Operator.SHR, {"ifm2": 1, "rounding": Rounding.HALF_UP}, [3, -3], [2, -1]),
        (Operator.SHR, {"ifm2": 1, "rounding": Rounding.TRUNCATE}, [3, -3], [1, -1]),
        (Operator.SHL, {"ifm2": 4}, [3, 2**28], [48, INT32_MAX]),
        (Operator.CLZ, {}, [0, 1, 2**30, -1], [32, 31, 1, 0]),
        (Operator.LEAKY_RELU, {"output_scale": Scale(1, 2)}, [8, -8], [8, -2]),
    ],
)
def test_int32_elementwise_arithmetic(operator, fields, values, expected):
    shape = 1, 1, len(values)
    ifm, ofm = (make_feature_map(address, shape, INT32) for address in (0, 256))
    scalar = {"ifm2": Scalar(fields["ifm2"], INT32)} if "ifm2" in fields else {}
    operation = make_operation(operator, shape, ifm=ifm, ofm=ofm, **fields | scalar)
    simulator, scratch = create_simulator([operation])
    write_elements(np.int32(values).reshape(shape), compute_footprint(ifm), scratch)
    simulator.run()
    assert simulator.read_feature_map(ofm).ravel().tolist() == expected


def test_table_is_read_from_its_slot_in_shram():
    activation = Activation(-128, 127, ActivationFunction.LUT, lut_index=3)
    operations = [
        make_transfer(U55.lut_address + 3 * 256, 256, Region.SHRAM),
        make_operation(Operator.AVERAGE_POOL, (1, 1, 2), destination=64, activation=activation),
    ]
    simulator, scratch = create_simulator(operations, bytes(range(255, -1, -1)))
    scratch[:2] = 128, 127  # the lowest and the highest int8 value
    simulator.run()
    assert scratch[64:66].tolist() == [255, 0]


def test_weights_are_decoded_again_when_their_bytes_change():
    ranges = {
        "weights": (AddressRange(Region.SCRATCH, 256, 64),),
        "scales": (AddressRange(Region.CONSTANTS, 0, 16),),
    }
    operation = make_operation(shape=(1, 1, 1), destination=64, **ranges)
    [records] = encode_scales(ScaleRecords(*np.int64([[10], [1], [0]])), U55)
    simulator, scratch = create_simulator([operation], records)
    scratch[0] = 2
    for weight in (3, -7, 3):
        [stream] = encode_weights(np.int16([weight]), WeightLayout.from_operation(operation, U55))
        scratch[256:320] = list(stream.ljust(64, b"\xff"))
        assert simulator.execute(0).item() == 2 * weight + 10


def test_strided_transfer_leaves_its_gaps():
    source, destination = AddressRange(Region.CONSTANTS, 0, 4), AddressRange(Region.SCRATCH, 1, 7)
    simulator, scratch = create_simulator([DmaTransfer(source, destination, 2)], b"\1\2\3\4")
    simulator.run()
    assert scratch[:9].tolist() == [0, 1, 2, 0, 0, 0, 3, 4, 0]


def make_pool(**fields):
    return make_operation(Operator.MAX_POOL, (2, 2, 16), **{"destination": 1024} | fields)


def make_pool_with_output(**fields):
    return make_pool(ofm=replace(make_pool().ofm, **fields))


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (
            make_pool(source=4090),
            r"command 0 \(max pool\): the range of the input is 0xffa to 0x103a",
        ),
        (make_pool_with_output(strides=Strides(-2048, 16, 32)), "the output is -0x400"),
        (make_pool_with_output(strides=Strides(0, 16, 32)), "overlap itself"),
        (make_pool_with_output(region=Region.CONSTANTS), "read-only"),
        (make_pool_with_output(region=5), "region 5, which is not bound"),
        (make_transfer(4000), "the source is 0x0 to 0x400 of constants"),
        (make_operation(shape=(1, 1, 1), destination=64), "the range of the weights"),
    ],
)
def test_invalid_address_is_rejected_before_the_run(operation, message):
    with pytest.raises(wb.InvalidModelError, match=message):
        create_simulator([operation])


def test_work_and_memory_of_a_broadcast_input_are_bounded():
    def make_huge_pool(size):
        operation = make_pool(kernel=Kernel(size, size))
        ifm = replace(operation.ifm, strides=Strides(0, 0, 0), layout=Layout.NHWC)
        return replace(operation, ifm=ifm)

    with pytest.raises(wb.LimitError, match="tensor_bytes"):
        create_simulator([make_huge_pool(65_000)])
    with pytest.raises(wb.LimitError, match="npu_work"):
        create_simulator([make_huge_pool(2000)] * 100)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "without a STOP"),
        ((Register.IFM_BASE0,), "without a STOP"),
        ((Register.IFM_REGION, 0x0FF), "command at 0x4: code 0xff"),
        ((9 << 16 | Command.POOL,), "parameter 0x9"),
        ((3 << 16 | Register.IFM_UPSCALE, Command.POOL), "IFM_UPSCALE has the reserved value 3"),
        ((6 << 16 | Register.OFM_PRECISION, Command.POOL), "reserved data type"),
    ],
)
def test_invalid_command_is_named(words, message):
    with pytest.raises(wb.InvalidModelError, match=message):
        decode_commands(pack_words(*words))


def test_field_keeps_other_bits_and_rejects_values_that_do_not_fit():
    field, registers = (
        Field(Register.ACTIVATION, 4, 3, is_signed=True),
        {Register.ACTIVATION: 0xF0F},
    )
    field.write(registers, -3)
    assert registers[Register.ACTIVATION] == 0xF5F and field.read(registers) == -3
    with pytest.raises(wb.UnsupportedError, match="from -4 to 3, got 4"):
        field.write(registers, 4)


def test_every_truncation_of_a_payload_is_rejected():
    payload = create_payload("ethos-u65-512", 96, pack_words(Command.STOP))
    assert parse_payload(payload).accelerator_name == "ethos-u65-512"
    for length in range(len(payload)):
        with pytest.raises(wb.WorkbenchError):
            parse_payload(payload[:length])
