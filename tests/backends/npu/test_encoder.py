"""Encoding of command streams, block configurations, and the insertion of waits."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.npu_operations import (
    get_vela_op,
    make_feature_map,
    make_machine,
    make_operation,
    make_transfer,
    requires_vela,
)
from workbench.backends.npu.hardware import ACCELERATORS
from workbench.backends.npu.stream.block_config import choose_block, compute_shram_layout
from workbench.backends.npu.stream.decoder import decode_commands
from workbench.backends.npu.stream.encoder import encode_commands, encode_payload
from workbench.backends.npu.stream.hazards import Pipeline
from workbench.backends.npu.stream.operation import (
    Activation,
    ActivationFunction,
    DmaWait,
    Kernel,
    KernelOperation,
    KernelWait,
    Layout,
    Operator,
    Padding,
    Region,
    Scalar,
    Shape,
    ShramLayout,
)
from workbench.backends.npu.stream.synchronization import insert_waits
from workbench.errors import UnsupportedError
from workbench.formats.tflite.ethos_u import parse_payload, read_payload

U55 = ACCELERATORS["ethos-u55-256"]
FIRST, SECOND, THIRD = 0, 0x10000, 0x20000  # addresses of separate buffers
WITH_TABLE = Activation(-128, 127, ActivationFunction.LUT)
VELA_CASES = [
    ("ethos-u55-256", "shared-sram", "min", "int8"),
    *(
        pytest.param(*case, marks=pytest.mark.whole)
        for case in (
            ("ethos-u55-32", "shared-sram", None, "int16"),
            ("ethos-u55-64", "sram-only", "min", "int8"),
            ("ethos-u55-128", "shared-sram", None, "int8"),
            ("ethos-u65-256", "shared-sram", "min", "int16"),
            ("ethos-u65-512", "dedicated-sram", None, "int8"),
        )
    ),
]


@pytest.fixture
def vela_payload(accelerator, memory_mode, sram, activations):
    return get_vela_op(make_machine(accelerator, memory_mode), sram, activations).inputs[0].data


def get_dependencies(*operations, accelerator=U55):
    """Return the waits, and the BLOCKDEP of each kernel operation, in order."""
    return [
        item.block_dependency if isinstance(item, KernelOperation) else item
        for item in insert_waits(operations, accelerator)
    ]


def check_hazards(operations, accelerator):
    pipeline = Pipeline(accelerator, dict.fromkeys(Region, 1 << 22))
    for index, operation in enumerate(operations):
        pipeline.issue(operation, f"command {index}")


@requires_vela
@pytest.mark.parametrize(("accelerator", "memory_mode", "sram", "activations"), VELA_CASES)
def test_streams_from_vela_encode_again(accelerator, vela_payload):
    operations = decode_commands(parse_payload(vela_payload.tobytes()).commands)
    payload = encode_payload(operations, ACCELERATORS[accelerator])
    assert payload[:28] == vela_payload[:28].tobytes()  # the header, up to the stream's length
    assert len(payload) <= vela_payload.size
    # This compares the SHRAM layouts too, which the encoder derives from the blocks.
    assert decode_commands(parse_payload(payload).commands) == operations


@requires_vela
def test_waits_cover_those_from_vela():
    expected = decode_commands(read_payload(get_vela_op(make_machine(), "min")).commands)
    actual = insert_waits(expected, U55)

    def list_dma_waits(operations):
        operations = [item for item in operations if not isinstance(item, KernelWait)]
        return [(i, item) for i, item in enumerate(operations) if isinstance(item, DmaWait)]

    assert list_dma_waits(actual) == list_dma_waits(expected) != []
    check_hazards(actual, U55)


def test_operations_round_trip():
    operations = [
        make_transfer(THIRD),
        DmaWait(0),
        make_operation(kernel=Kernel(3, 2, 3, 2, 2, 1, True), block_dependency=2),
        KernelWait(1),
        make_operation(Operator.MAX_POOL, kernel=Kernel(2, 2)),
        make_operation(Operator.SUB, ifm2=make_feature_map(THIRD, (1, 16, 1))),
        make_operation(Operator.MUL, ifm2=Scalar(-5, np.dtype(np.int8), -3), activation=WITH_TABLE),
    ]
    expected = [
        replace(item, shram=compute_shram_layout(item, U55))
        if isinstance(item, KernelOperation)
        else item
        for item in operations
    ]
    payload = parse_payload(encode_payload(operations, U55))
    assert (payload.accelerator_name, decode_commands(payload.commands)) == (U55.name, expected)


def test_unchanged_registers_are_left_out():
    first, moved = make_operation(), make_operation(destination=THIRD)
    sizes = [len(encode_commands([first, *rest], U55)) for rest in ([], [first], [moved])]
    assert np.diff(sizes).tolist() == [4, 8]


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (make_operation(source=8), "address must be a multiple of 16, got 8"),
        (make_operation(source=1 << 32), "IFM_BASE0 must fit in 32 bits"),
        (make_operation(weight_range=(0, 0, 24)), "WEIGHT_BASE and its length"),
        (make_operation(weights=()), "WEIGHT_REGION needs 1 ranges"),
        (make_operation(shape=(70_000, 1, 16)), "from 1 to 65536, got 70000"),
        (make_operation(kernel=Kernel(stride_x=4)), "strides must be from 1 to 3"),
        (make_operation(kernel=Kernel(dilation_y=3)), "from 1 to 2, got 3"),
        (make_operation(padding=Padding(top=128)), "IFM_PAD_TOP"),
        (make_operation(block=(32, 64, 16)), "block .* is not valid"),
        (make_operation(activation=Activation(-128, 40_000)), "ACTIVATION_MAX"),
        (make_operation(activation=WITH_TABLE._replace(lut_index=8)), "lut_index"),
        (make_operation(ofm=make_feature_map(0, (4, 4, 16), np.float32)), "float32"),
        (make_operation(Operator.ADD), "needs a second input of 8 bits"),
        (make_operation(Operator.ADD, ifm2=make_feature_map(0, (2, 1, 1))), "does not broadcast"),
        (make_operation(Operator.REDUCE_SUM, ifm=make_feature_map(0, (1, 1, 4), "i4")), "NHWC"),
        (make_transfer(0, length=20), "length must be a multiple of 16, got 20"),
    ],
)
def test_invalid_field_is_refused(operation, message):
    with pytest.raises(UnsupportedError, match=f"command 0 .*{message}"):
        encode_commands([operation], U55)


def test_shram_layout_rounds_to_granules():
    # An input block of 10 × 10 × 32 bytes takes 2 × 4 banks, and 8 × 8 × 16 sums take 2 × 4.
    operation = make_operation(shape=(16, 16, 64), kernel=Kernel(3, 3), block=(8, 8, 16))
    assert compute_shram_layout(operation, U55) == ShramLayout(2 + 8, 0, 46 - 16)
    assert compute_shram_layout(operation, ACCELERATORS["ethos-u55-128"]) == ShramLayout(10, 0, 14)
    assert compute_shram_layout(operation, ACCELERATORS["ethos-u55-64"]) is None


@pytest.mark.parametrize("block", [(3, 4, 16), (4, 4, 24), (4, 4, 144), (34, 2, 16), (0, 2, 16)])
def test_block_must_hold_whole_micro_blocks_within_the_limits(block):
    assert compute_shram_layout(make_operation(shape=(64, 64, 256), block=block), U55) is None


@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_chosen_blocks_are_valid(accelerator):
    rng, machine = np.random.default_rng(0), make_machine(accelerator)
    for operator in (Operator.CONVOLUTION, Operator.DEPTHWISE, Operator.MAX_POOL, Operator.ABS) * 8:
        window = rng.choice([1, 3, 9], 2).tolist() + rng.integers(1, 4, 2).tolist()
        operation = make_operation(
            operator,
            rng.choice([1, 5, 24, 150], 3).tolist(),
            kernel=None if operator.is_elementwise else Kernel(*window),
        )
        for block_depth in (None, 16):
            block = choose_block(operation, machine, block_depth)
            assert block_depth in (None, block.depth)
            assert compute_shram_layout(replace(operation, block=block), machine.accelerator)


def test_block_depth_that_cannot_fit_is_refused():
    operation = make_operation(Operator.DEPTHWISE, (8, 8, 256), kernel=Kernel(8, 8))
    with pytest.raises(UnsupportedError, match="No block of depth 128 fits"):
        choose_block(operation, make_machine("ethos-u55-32"), 128)


@pytest.mark.parametrize(("block_height", "expected"), [(16, 0), (8, 1), (6, 2), (4, 3)])
def test_block_dependency_is_the_distance_to_the_block_that_is_read(block_height, expected):
    block = (block_height, 16, 16)
    producer = make_operation(source=FIRST, destination=SECOND, block=block)
    consumer = make_operation(source=SECOND, destination=THIRD, block=block)
    assert get_dependencies(producer, consumer) == [0, expected]


def test_block_dependency_counts_the_rows_of_the_window():
    producer = make_operation(source=FIRST, destination=SECOND, block=(4, 16, 16))
    consumer = make_operation(
        shape=(15, 16, 16), source=SECOND, destination=THIRD, block=(4, 16, 16), kernel=Kernel(2, 1)
    )
    assert get_dependencies(producer, consumer) == [0, 2]


def test_interleaved_channels_are_no_hazard():
    whole = make_feature_map(SECOND, (2, 2, 32), layout=Layout.NHWC)
    first = make_operation(shape=(2, 2, 16), ofm=replace(whole, shape=Shape(2, 2, 16)))
    tiles = whole.tiles._replace(addresses=(SECOND + 16, 0, 0, 0))
    second = replace(first, ofm=replace(first.ofm, tiles=tiles))
    assert get_dependencies(first, second) == [0, 3]


def test_overwriting_what_the_last_block_reads_gets_a_wait():
    reader = make_operation(source=FIRST, destination=SECOND, block=(2, 16, 16))
    row_bytes = 16 * 16
    early, late = (
        make_operation(shape=(2, 16, 16), source=THIRD, destination=FIRST + row * row_bytes)
        for row in (0, 14)
    )
    assert get_dependencies(reader, early) == [0, 3]
    assert get_dependencies(reader, late) == [0, KernelWait(0), 0]


def test_double_buffered_weights_wait_only_for_their_own_buffer():
    loads = [make_transfer(THIRD + 1024 * index) for index in range(2)]
    users = [
        make_operation(destination=0x100000 + index * SECOND, weight_range=load.destination)
        for index, load in enumerate(loads)
    ]
    operations = loads[0], loads[1], users[0], users[1], loads[0]
    # A U55 has one transfer in flight, so starting the second implies that the first has ended.
    assert get_dependencies(*operations) == [*loads, 0, DmaWait(0), 3, KernelWait(1), loads[0]]
    u65_start = get_dependencies(*operations, accelerator=ACCELERATORS["ethos-u65-256"])[:4]
    assert u65_start == [*loads, DmaWait(1), 0]


@pytest.mark.parametrize(
    ("accelerator", "expected"),
    [("ethos-u55-64", [0, KernelWait(0), 0]), ("ethos-u55-128", [0, 3])],
)
def test_accumulators_wait_for_a_table_in_their_banks(accelerator, expected):
    operations = make_operation(activation=WITH_TABLE), make_operation(destination=THIRD)
    assert get_dependencies(*operations, accelerator=ACCELERATORS[accelerator]) == expected


@pytest.mark.parametrize("accelerator", ["ethos-u55-32", "ethos-u65-256"])
def test_random_streams_have_no_hazard_after_insertion(accelerator):
    rng, operations = np.random.default_rng(0), []
    for _ in range(300):
        source, destination, weights = rng.permutation(3) * 2048 + rng.integers(4, size=3) * 256
        if rng.random() < 0.3:
            operations.append(make_transfer(int(destination), 256))
        else:
            operation = make_operation(
                shape=(int(rng.integers(1, 7)), 4, 32),
                source=int(source),
                destination=int(destination),
                block=(2, int(rng.choice([2, 4])), int(rng.choice([16, 32]))),
                kernel=Kernel(int(rng.integers(1, 4))),
                weight_range=(Region.SCRATCH, int(weights), 256),
            )
            operations.append(operation)
    result = insert_waits(operations, ACCELERATORS[accelerator])
    check_hazards(result, ACCELERATORS[accelerator])
    assert {getattr(item, "block_dependency", 0) for item in result} == {0, 1, 2, 3}
