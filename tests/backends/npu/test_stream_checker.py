"""Each hazard is an error that names the command and the address, and its remedy is accepted."""

from dataclasses import replace

import pytest

from tests.support.npu_operations import make_operation, make_transfer
from workbench.backends.npu.hardware import ACCELERATORS
from workbench.backends.npu.stream.checker import OperationTags, Tag, check_stream
from workbench.backends.npu.stream.hazards import HazardError
from workbench.backends.npu.stream.operation import (
    Activation,
    ActivationFunction,
    AddressRange,
    DmaTransfer,
    DmaWait,
    Kernel,
    KernelWait,
    Operator,
    Region,
)

SIZES = {Region.CONSTANTS: 0x201000, Region.SCRATCH: 0x10000}
INPUT, SECOND, THIRD = 0, 0x2000, 0x4000
ROW_BYTES, MAP_BYTES = 8 * 16, 8 * 8 * 16


def make_pool(source, destination, shape=(8, 8, 16), **fields):
    return make_operation(
        Operator.MAX_POOL, shape, source=source, destination=destination, **fields
    )


def check(operations, accelerator="ethos-u55-256", **keywords):
    keywords.setdefault("inputs", [(AddressRange(Region.SCRATCH, INPUT, MAP_BYTES), "x")])
    check_stream(operations, ACCELERATORS[accelerator], SIZES, **keywords)


def assert_hazard(operations, message, **keywords):
    with pytest.raises(HazardError, match=message):
        check(operations, **keywords)


def test_unwritten_read():
    check([make_pool(INPUT, SECOND)])
    assert_hazard(
        [make_pool(16, SECOND)], r"command 0 \(max pool\): .* 0x400 of scratch holds an unw"
    )
    outputs = [(AddressRange(Region.SCRATCH, SECOND, MAP_BYTES + 1), None)]
    assert_hazard([make_pool(INPUT, SECOND)], "an output at 0x2400", outputs=outputs)


def test_rows_that_a_stride_skips_may_be_unwritten():
    pool = make_pool(INPUT, SECOND, (2, 8, 16), kernel=Kernel(stride_y=2))
    inputs = [(AddressRange(Region.SCRATCH, row * ROW_BYTES, ROW_BYTES), None) for row in (0, 2)]
    check([pool], inputs=inputs)
    assert_hazard([pool], "at 0x100", inputs=inputs[:1])


def test_stale_read_names_both_tensors():
    def tag(tensor, row=0):
        return Tag(tensor, row * ROW_BYTES, ROW_BYTES, 16)

    operations = [make_pool(INPUT, SECOND), make_pool(SECOND, THIRD)]
    first = OperationTags(ifm=tag("x"), ofm=tag("y"))
    check(operations, tags=[first, OperationTags(ifm=tag("y"))])
    wrong_row = [first, OperationTags(ifm=tag("y", row=1))]
    assert_hazard(operations, "command 1 .* holds byte 0 of y, not byte 128 of y", tags=wrong_row)
    assert_hazard(operations, "of y, not byte 0 of x", tags=[first, OperationTags(ifm=tag("x"))])


def test_transfer_carries_tags():
    source, destination = (AddressRange(Region.SCRATCH, a, MAP_BYTES) for a in (INPUT, SECOND))
    check([DmaTransfer(source, destination)], outputs=[(destination, "x")])
    assert_hazard([DmaTransfer(source, destination)], "of x, not", outputs=[(destination, "y")])


def test_output_may_replace_its_input_only_element_for_element():
    check([make_pool(INPUT, INPUT)])
    assert_hazard([make_pool(INPUT, ROW_BYTES)], "writes 0x80 of scratch, which it also reads")
    assert_hazard([make_pool(INPUT, INPUT, (7, 8, 16), kernel=Kernel(2, 1))], "it also reads")


def test_missing_waits():
    weights = Region.SCRATCH, THIRD, 1024
    scales = (AddressRange(Region.CONSTANTS, 0, 160),)
    convolution = make_operation(
        shape=(8, 8, 16), destination=SECOND, weight_range=weights, scales=scales
    )
    transfer = make_transfer(THIRD)
    check([transfer, DmaWait(), convolution, KernelWait(), transfer])
    assert_hazard([transfer, convolution], "command 1 .* 0x4000 .* DMA_WAIT is missing")
    assert_hazard([transfer, DmaWait(1), convolution], "DMA_WAIT is missing")
    assert_hazard([transfer, DmaWait(), convolution, transfer], "KERNEL_WAIT is missing")
    overwritten = [transfer, DmaWait(), make_pool(INPUT, THIRD), convolution]
    assert_hazard(overwritten, "the weights at 0x4000 .* not a constant")


def test_full_queue_finishes_the_oldest_transfer():
    operations = [make_transfer(SECOND), make_transfer(0x8000), make_pool(SECOND, THIRD)]
    check(operations, "ethos-u55-256")
    assert_hazard(operations, "DMA_WAIT", accelerator="ethos-u65-256")


@pytest.mark.parametrize(("block_height", "max_dependency"), [(8, 0), (4, 1), (3, 2)])
def test_block_dependency(block_height, max_dependency):
    def make_operations(dependency):
        block = block_height, 8, 16
        consumer = make_pool(SECOND, THIRD, block=block, block_dependency=dependency)
        return [make_pool(INPUT, SECOND, block=block), consumer]

    check(make_operations(max_dependency))
    assert_hazard(make_operations(max_dependency + 1), "command 1 .* BLOCKDEP=.* before command 0")


def test_small_accelerators_lose_their_tables():
    def make_operations(accelerator):
        table = make_transfer(ACCELERATORS[accelerator].lut_address, 256, Region.SHRAM)
        activation = Activation(-128, 127, ActivationFunction.LUT)
        pool = make_pool(INPUT, SECOND)
        return [table, DmaWait(), pool, replace(pool, activation=activation)]

    check(make_operations("ethos-u55-128"), "ethos-u55-128")
    assert_hazard(
        make_operations("ethos-u55-64"), "the table at 0x3800", accelerator="ethos-u55-64"
    )
