"""TFLite ops at the limits of what Vela accelerates, and past them."""

import numpy as np
import pytest

import workbench as wb
from tests.support.npu_graphs import assert_equals_reference, compile_for_npu
from tests.support.shared import select_quick_cases
from workbench.lowering.lowerer import lower

QPARAMS = {"scale": 0.1, "zero_point": 0}


def make_case(op_type, shape, *operands, dtype="int8", **options):
    """An operand is a list (an index constant), a tuple (an input's shape) or an array."""

    def build_model():
        builder = wb.Builder()

        def make_operand(operand):
            if isinstance(operand, tuple):
                return builder.input(operand, dtype, **QPARAMS)
            if isinstance(operand, np.ndarray):
                scale = 0.1 if operand.dtype == np.int8 else 0.01
                return builder.constant(operand, operand.dtype, scale=scale, zero_point=0)
            return operand

        inputs = map(make_operand, (shape, *operands))
        return builder.build(builder.op(op_type, *inputs, **(QPARAMS | options)))

    return build_model


def make_softmax(*shape):
    return make_case("SOFTMAX", shape, beta=1.0, scale=1 / 256, zero_point=-128)


def make_slice(shape, strides):
    return make_case("STRIDED_SLICE", shape, [0] * len(shape), list(shape), strides)


def make_argmax(*shape):
    builder = wb.Builder()
    return builder.build(builder.arg_max(builder.input(shape, "int8", **QPARAMS), 3))


def make_resize(size):
    return make_case("RESIZE_BILINEAR", (1, 4, 4, 4), [size, size], half_pixel_centers=True)


WEIGHTS, BIAS = np.arange(64, dtype=np.int8), np.arange(4, dtype=np.int32)
# On both sides of each limit of Vela's.
CASES = {
    "mean 64x64": make_case("MEAN", (1, 64, 64, 4), [1, 2]),
    "mean height 4096": make_case("MEAN", (1, 4096, 2, 2), [1, 2]),
    "mean width 4097": make_case("MEAN", (1, 2, 4097, 2), [1, 2]),
    "mean unreduced 4097": make_case("MEAN", (1, 2, 4097, 2), [1]),
    "mean depth 4096": make_case("MEAN", (1, 1, 2, 4096), [3]),
    "mean depth 4097": make_case("MEAN", (1, 1, 2, 4097), [3]),
    "mean depth": make_case("MEAN", (1, 4, 4, 8), [3]),
    "mean all axes": make_case("MEAN", (1, 4, 4, 8), [1, 2, 3]),
    "mean rank 2": make_case("MEAN", (4, 8), [1]),
    "mean batch": make_case("MEAN", (2, 4, 4, 8), [1, 2]),
    "mean int8": make_case("MEAN", (1, 257, 256, 1), [1, 2]),
    "mean int16": make_case("MEAN", (1, 256, 256, 1), [1, 2], dtype="int16"),
    "sum": make_case("SUM", (1, 5000, 2, 2), [1]),
    "max": make_case("REDUCE_MAX", (1, 64, 64, 4), [1, 2]),
    "softmax": make_softmax(1, 256, 256, 2),
    "softmax, past": make_softmax(1, 257, 256, 2),
    "softmax batch": make_softmax(2, 256, 256, 2),
    "slice plane": make_slice((1, 4, 4, 8), [1, 2, 2, 1]),
    "slice rank 2": make_slice((4, 8), [2, 1]),
    "slice depth": make_slice((1, 4, 4, 8), [1, 1, 1, 2]),
    "slice batch": make_slice((4, 4, 4, 8), [2, 1, 1, 1]),
    "reverse width": make_case("REVERSE_V2", (2, 4, 4, 8), [2]),
    "reverse rank 2": make_case("REVERSE_V2", (4, 8), [0]),
    "reverse batch": make_case("REVERSE_V2", (2, 4, 4, 8), [0]),
    "reverse depth": make_case("REVERSE_V2", (4, 8), [1]),
    "argmax in parts": lambda: make_argmax(1, 40, 30, 21),
    "half pixel 2": make_resize(8),
    "half pixel 4": make_resize(16),
    "depthwise to 1x1": make_case(
        "DEPTHWISE_CONV_2D",
        (1, 4, 4, 4),
        WEIGHTS.reshape(1, 4, 4, 4),
        BIAS,
        stride=4,
        padding="VALID",
    ),
    "run-time weights": make_case("FULLY_CONNECTED", (2, 8), (4, 8), BIAS),
    "constant first factor": make_case("BATCH_MATMUL", WEIGHTS.reshape(1, 8, 8), (1, 8, 4)),
}


@pytest.mark.parametrize("name", select_quick_cases(list(CASES), 10))
def test_op_is_exact_on_the_npu(name):
    graph = lower(CASES[name]().network)
    executable = compile_for_npu(graph, sram="min", check=True)
    assert executable.schedule.fallbacks.empty and executable.schedule.cycles > 0
    assert_equals_reference(graph, executable)


def test_mean_whose_sum_may_overflow_falls_back():
    model = make_case("MEAN", (1, 257, 256, 1), [1, 2], dtype="int16")()
    assert "may wrap around" in model.compile("npu").schedule.fallbacks.reason[0]
