"""Ops beyond one hardware operation, and the register values that their lowerings may use."""

import numpy as np
import pytest

import workbench as wb
from tests.support.npu_graphs import CoreGraphBuilder, assert_equals_reference, compile_for_npu
from tests.support.shared import get_shared_model_path
from workbench.backends.npu.stream.decoder import decode_commands
from workbench.backends.npu.stream.operation import KernelOperation, Operator
from workbench.core import ops
from workbench.formats.tflite.ethos_u import list_ethos_u_ops, read_payload
from workbench.lowering.lowerer import lower

QPARAMS = {"scale": 0.05, "zero_point": 3}


def build_model(trace, *shapes, dtype="int8"):
    builder, qparams = wb.Builder(), QPARAMS if dtype == "int8" else QPARAMS | {"zero_point": 0}
    return builder.build(trace(builder, *(builder.input(x, dtype, **qparams) for x in shapes)))


def compile_exactly(graph, inputs=None, **options):
    executable = compile_for_npu(graph, check=True, **options)
    assert executable.schedule.fallbacks.reason.tolist() == []
    assert_equals_reference(graph, executable, inputs)
    return executable.schedule


def decode_operations(model):
    compile_exactly(lower(model.network))
    (op,) = list_ethos_u_ops(model.compile("npu").to_ethos_u_network())
    operations = decode_commands(read_payload(op).commands)
    return [item for item in operations if isinstance(item, KernelOperation)]


def test_channel_mean_has_no_reduce_sum_with_a_zero_point():
    model = build_model(lambda b, x: b.mean(x, [3], keep_dims=True, **QPARAMS), (1, 8, 1, 32))
    assert [item.operator for item in decode_operations(model)] == [Operator.CONVOLUTION]


@pytest.mark.parametrize(("axis", "stride"), [(1, 1), (2, 1), (2, 2)])
@pytest.mark.parametrize("kind", ["pool", "convolution"])
def test_window_on_an_axis_past_65536_is_split(kind, axis, stride):
    net, order = CoreGraphBuilder(), 1 if axis == 1 else -1
    x = net.add_input(1, *(70_000, 1)[::order], 1)
    window = {"kernel": (3, 1)[::order], "stride": (stride, 1)[::order], "padding": "SAME"}
    compile_exactly(
        net.build(net.add_pool(x, **window) if kind == "pool" else net.add_conv(x, 2, **window))
    )


@pytest.mark.parametrize(
    ("kind", "size", "kernel", "stride", "padding"),
    [
        ("max", 320, 4, 4, "VALID"),
        ("average", 320, 4, 4, "VALID"),
        ("max", 96, 4, 4, "VALID"),
        ("max", 99, 7, 5, "SAME"),
        ("average", 99, 7, 6, "SAME"),
        ("depthwise", 99, 5, 4, "SAME"),
    ],
)
def test_large_stride_takes_fewer_operations_than_pixels(kind, size, kernel, stride, padding):
    net = CoreGraphBuilder()
    x = net.add_input(1, size, size, 8)
    window = {"kernel": (kernel, kernel), "stride": (stride, stride), "padding": padding}
    pool = {"max": ops.max_pool2d, "average": ops.avg_pool2d}.get(kind)
    y = net.add_pool(x, pool=pool, **window) if pool else net.add_conv(x, None, **window)
    assert len(compile_exactly(net.build(y)).commands) < y.shape[1] * y.shape[2] / 2


@pytest.mark.parametrize("has_bias", [False, True])
def test_int32_sum_wraps_around(has_bias):
    net = CoreGraphBuilder(dtype=np.int32)
    corners = np.int32([-(2**31), 2**31 - 1, -32_769, -32_768, -1, 0, 1, 32_767, 32_768])
    terms = np.concatenate([net.rng.choice(corners, (500, 3)), net.make_random((100, 3))])
    sums = ops.reduce_sum(net.add_input(600, 3), axis=1)
    sums = ops.add(sums, net.rng.choice(corners, (600, 1))) if has_bias else sums
    compile_exactly(net.build(net.add_op("SUM", sums)), [terms])


def test_svdf_whose_sums_wrap_around_runs_on_the_npu():
    model = wb.load(get_shared_model_path("keyword_scrambled"))
    assert "SVDF" not in model.compile("npu").schedule.fallbacks.type.tolist()


def test_quantized_op_has_no_quantize_remedy():
    net = CoreGraphBuilder(dtype=np.int16)
    x = ops.cast(net.add_input(9), dtype=np.int32)
    cube = ops.rescale(ops.mul(ops.mul(x, x), x), multiplier=1, shift=16, dtype=np.int16)
    fallbacks = compile_for_npu(net.build(net.add_op("CUBE", cube))).schedule.fallbacks
    assert "may wrap around" in fallbacks.reason[0] and fallbacks.remedy[0] == ""


def test_division_by_a_constant_names_the_division():
    def divide(builder, x):
        return builder.div(x, builder.constant(np.int8([9, -7, 50, 4]), **QPARAMS), **QPARAMS)

    fallbacks = build_model(divide, (2, 4)).compile("npu").schedule.fallbacks
    assert fallbacks.reason.tolist() == ["the NPU has no division"]


STRIDE_CASES = {
    "pad": (lambda b, x: b.pad(x, [[0, 0], [2, 2], [2, 1], [0, 3]]), (1, 5, 6, 4)),
    "large pad": (lambda b, x: b.pad(x, [[0, 0], [0, 0], [0, 0], [0, 8]]), (1, 24, 24, 4)),
    "broadcast": (lambda b, x, y: b.add(x, y, **QPARAMS), (1, 5, 1, 4), (1, 1, 6, 4)),
    "matmul": (lambda b, x, y: b.batch_matmul(x, y, **QPARAMS), (2, 5, 7), (2, 7, 6)),
    "transpose": (lambda b, x: b.transpose(x, [0, 2, 1, 3]), (1, 5, 6, 4)),
    "channel transpose": (lambda b, x: b.transpose(x, [0, 3, 1, 2]), (1, 5, 6, 4)),
}


@pytest.mark.parametrize("name", STRIDE_CASES)
def test_input_strides_are_positive_and_in_row_order(name):
    for operation in decode_operations(build_model(*STRIDE_CASES[name])):
        shape, strides = operation.ifm.shape, operation.ifm.strides
        assert strides.x > 0 and strides.y > 0
        assert strides.y >= strides.x or 1 in (shape.height, shape.width)


def test_run_time_matmul_splits_the_columns_of_a_long_row():
    model = build_model(lambda b, x, y: b.batch_matmul(x, y, **QPARAMS), (2, 64), (64, 130))
    assert compile_exactly(lower(model.network), sram="min").sram < 4 * 64 * 130


def test_run_time_matmul_stores_no_int32_sums():
    model = build_model(lambda b, x, y: b.batch_matmul(x, y, **QPARAMS), (32, 16), (16, 128))
    assert compile_exactly(lower(model.network), sram="min").sram < 4 * 32 * 128
