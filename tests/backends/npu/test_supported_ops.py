"""Each constraint of the NPU, on both sides of its limit."""

import numpy as np
import pytest

from tests.support.npu_graphs import (
    CoreGraphBuilder,
    assert_equals_reference,
    bind_runner,
    compile_for_npu,
)
from workbench.core import compose, ops


def requantize(x):
    return ops.rescale(x, multiplier=1 << 30, shift=40, dtype=np.int8)


def make_ones(*shape, dtype=np.int8):
    return np.ones(shape, dtype)


def make_convolution(weight_dtype=np.int8, weight=1, **attributes):
    return lambda x: requantize(
        ops.conv2d(x, np.full((4, 3, 3, 8), weight, weight_dtype), **attributes)
    )


def make_depthwise(stride):
    return lambda x: requantize(
        ops.depthwise_conv2d(x, make_ones(3, 3, 8, 2), stride=(stride, stride))
    )


def make_transpose_conv(stride):
    return lambda x: requantize(
        ops.transpose_conv2d(x, make_ones(4, 3, 3, 8), stride=(stride, stride))
    )


def make_average_pool(size):
    return lambda x: ops.avg_pool2d(x, kernel=(size, size), pad=(1, 1, 1, 1))


def make_resize(factor):
    return lambda x: ops.resize(x, scale=(factor, 1, factor, 1), mode="nearest")


def make_deep_convolution(weight):
    weights = np.full((1, 1, 2, 32_800), weight, np.int8)
    return lambda x: requantize(ops.conv2d(ops.reshape(x, shape=(1, 1, 2, 32_800)), weights))


def make_qdq(function):
    def lower(x):
        dequantized = ops.dequantize(x, scale=0.1, zero_point=0)
        return ops.quantize(function(dequantized), scale=0.1, dtype=np.int8)

    return lower


def multiply_by_transpose(x):
    return requantize(ops.matmul(x, ops.transpose(x, perms=(0, 1, 3, 2))))


IMAGE_SHAPE = (1, 12, 12, 8)
CASES = {
    "stride 3": (IMAGE_SHAPE, make_convolution(stride=(3, 3), pad=(1, 1, 1, 1)), None),
    "stride 4, valid": (IMAGE_SHAPE, make_convolution(stride=(4, 4)), None),
    "stride 4, padded": (IMAGE_SHAPE, make_convolution(stride=(4, 4), pad=(1, 1, 1, 1)), None),
    "stride 4, dilated": (IMAGE_SHAPE, make_convolution(stride=(4, 4), dilation=(2, 2)), None),
    "dilation 31": ((1, 70, 3, 8), make_convolution(dilation=(31, 1)), None),
    "dilation 32": ((1, 70, 3, 8), make_convolution(dilation=(32, 1)), "past 64 rows"),
    "depthwise 4": (IMAGE_SHAPE, make_depthwise(4), None),
    "depthwise 4, large": ((1, 100, 100, 8), make_depthwise(4), None),
    "batch 4097": ((4097, 3, 4, 8), make_convolution(), "more than 4,096 NPU operations"),
    "wide weights": (IMAGE_SHAPE, make_convolution(np.int16, 256), "weights are int16"),
    "run-time weights": (
        IMAGE_SHAPE,
        lambda x: requantize(ops.conv2d(x, x)),
        "computed at run time",
    ),
    "weight sum": ((65_600,), make_deep_convolution(126), None),
    "weight sum, past": ((65_600,), make_deep_convolution(127), "weights sum to 8,331,200"),
    "bias past int32": (
        IMAGE_SHAPE,
        lambda x: requantize(ops.conv2d(x, make_ones(1, 1, 1, 8), np.int32([2**31 - 8 * 127]))),
        "may exceed int32",
    ),
    "bias within int32": (
        IMAGE_SHAPE,
        lambda x: requantize(ops.conv2d(x, make_ones(1, 1, 1, 8), np.int32([2**31 - 8 * 127 - 1]))),
        None,
    ),
    "transposed 2": (IMAGE_SHAPE, make_transpose_conv(2), None),
    "transposed 3": (IMAGE_SHAPE, make_transpose_conv(3), None),
    "average 9": (IMAGE_SHAPE, make_average_pool(9), None),
    "pool 256": ((1, 257, 1, 1), lambda x: ops.max_pool2d(x, kernel=(256, 1)), None),
    "pool 257": ((1, 257, 1, 1), lambda x: ops.max_pool2d(x, kernel=(257, 1)), "past 256 rows"),
    "resize 4": (IMAGE_SHAPE, make_resize(4), None),
    "resize 40": ((1, 30, 30, 1), make_resize(40), "no small whole factor"),
    "argmax 128": ((2, 128), lambda x: ops.argmax(x, axis=1), None),
    "argmax 129": ((2, 129), lambda x: ops.argmax(x, axis=1), "at most 128 values"),
    "reduce 5000": ((5000, 2), lambda x: ops.reduce_max(x, axis=0), None),
    "backwards": ((4,), lambda x: ops.slice(x, start=(3,), size=(4,), step=(-1,)), None),
    "mirror": (IMAGE_SHAPE, lambda x: compose.take(x, np.int32([1, 0, 0, 1, 2, 2, 1]), 1), None),
    "shuffle": ((97,), lambda x: compose.take(x, np.arange(99) ** 2 % 97, 0), "cannot gather"),
    "matmul": (IMAGE_SHAPE, multiply_by_transpose, None),
    "table": (IMAGE_SHAPE, make_qdq(ops.tanh), None),
    "float softmax": (IMAGE_SHAPE, make_qdq(compose.softmax), "defines it in float32"),
    "wrapping sum": (IMAGE_SHAPE, lambda x: ops.add(x, ops.reverse(x, axis=1)), None),
    "float product": (IMAGE_SHAPE, make_qdq(lambda x: ops.conv2d(x, x)), "defines it in float32"),
    "dequantize": (
        IMAGE_SHAPE,
        lambda x: ops.dequantize(x, scale=1, zero_point=0),
        "converts between",
    ),
    "comparison": (IMAGE_SHAPE, lambda x: ops.greater(x, 0), "bool tensors"),
    "sort": (IMAGE_SHAPE, lambda x: ops.argsort(x, axis=1), "no argsort"),
    "empty": ((0, 3), ops.abs, "no elements"),
}


@pytest.mark.parametrize("name", CASES)
def test_placement_follows_constraint(name):
    shape, lowering, reason = CASES[name]
    net = CoreGraphBuilder()
    graph = net.build(net.add_op("OP", lowering(net.add_input(*shape))))
    executable = compile_for_npu(graph, check=True)
    (placement,) = executable.placements
    if reason is None:
        assert placement.backend == "npu" and executable.schedule.fallbacks.empty
        assert executable.schedule.cycles > 0
    else:
        assert placement.backend in ("cpu", "reference") and reason in placement.reason
        assert reason in executable.schedule.fallbacks.reason[0]
    assert_equals_reference(graph, executable)


def test_unsupported_op_has_no_quantize_remedy():
    net = CoreGraphBuilder()
    x = net.add_input(4, dtype=np.float32)
    fallbacks = compile_for_npu(
        net.build(net.add_op("SORT", ops.argsort(x, axis=0)))
    ).schedule.fallbacks
    assert (fallbacks.reason[0], fallbacks.remedy[0]) == ("the NPU has no argsort operation", "")


def test_int32_add_that_may_wrap_falls_back():
    net = CoreGraphBuilder(dtype=np.int32)
    x = net.add_input(1, 4, 4, 20)
    total = net.add_op("ADD", ops.add(x, x))
    graph = net.build(net.add_op("CONCAT", ops.concat(total, x, axis=3)))
    executable = compile_for_npu(graph, sram="min", check=True)
    assert executable.schedule.fallbacks.type.tolist() == ["ADD"]
    assert_equals_reference(graph, executable)


def test_float_graph_becomes_one_cpu_call():
    net = CoreGraphBuilder()
    x = net.add_input(4, dtype=np.float32)
    executable = compile_for_npu(
        net.build(net.add_op("ABS", ops.abs(net.add_op("NEG", ops.negate(x)))))
    )
    schedule = executable.schedule
    assert (schedule.sram, schedule.cycles, len(schedule.commands)) == (32, 0, 1)
    assert schedule.fallbacks.remedy.str.contains("quantize").tolist() == [True, True]
    assert "2 ops on the CPU" in schedule.summary()
    assert bind_runner(executable).run([np.float32([1, -2, 3, -4])])[0].tolist() == [1, 2, 3, 4]
