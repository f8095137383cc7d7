"""Models with an input that makes a kernel fail, where random variants seldom or never do."""

import numpy as np

from tests.support.tflm_cases import WINDOW, UncheckedGraphBuilder, make_tflm_case
from workbench.graph import Quantization

CASES = {}


def case(dtype):
    """Register a function that builds an op and returns the inputs of each successive run."""

    def register(build):
        CASES[build.__name__.removeprefix("_build_")] = (build, dtype)
        return build

    return register


def _add_softmax(b, class_count, op_type="SOFTMAX", **output):
    output = {"scale": 2**-8, "zero": -128} | output
    attributes = {"beta": 1.0} if op_type == "SOFTMAX" else {}
    b.op(op_type, [b.input((1, class_count))], [b.tensor((1, class_count), **output)], **attributes)
    return [[np.zeros((1, class_count), np.int8)]]


@case("int8")
def _build_softmax_of_511_equal_logits(b):
    return _add_softmax(b, 511)


@case("int8")
def _build_softmax_of_512_equal_logits(b):
    return _add_softmax(b, 512)


@case("int8")
def _build_softmax_of_8193_equal_logits(b):
    return _add_softmax(b, 8193)


@case("int8")
def _build_log_softmax_of_8193_equal_logits(b):
    return _add_softmax(b, 8193, "LOG_SOFTMAX", scale=2**-4, zero=127)


@case("int8")
def _build_division_of_small_dividends(b):
    b.op("DIV", [b.input((4,)), b.input((4,))], [b.tensor((4,), scale=1)])
    return [[np.int8([-1, 1, -2, 0]), np.int8([100, 100, 127, 64])]]


@case("int8")
def _build_product_with_tiny_output_scale(b):
    b.op("MUL", [b.input((2,)), b.input((2,))], [b.tensor((2,), scale=2**-26)])
    return [[np.int8([127, 64]), np.int8([127, 100])]]


@case("int16")
def _build_int16_conv_without_bias(b):
    weights = b.constant(np.full((1, 1, 1, 600), 127), "int8")
    b.op(
        "CONV_2D", [b.input((1, 1, 1, 600)), weights], [b.tensor((1, 1, 1, 1), scale=512)], **WINDOW
    )
    return [[np.full((1, 1, 1, 600), 32767, np.int16)]]


@case("int8")
def _build_int4_conv_of_one_channel_signal(b):
    rng = np.random.default_rng(0)
    weights = b.constant(rng.integers(-7, 8, (1, 1, 63, 1)), "int8", bits=4)
    inputs, output = (
        [b.input((1, 1, 128, 1)), weights, b.bias(1)],
        b.tensor((1, 1, 32, 1), scale=0.2),
    )
    b.op("CONV_2D", inputs, [output], **WINDOW | {"stride_w": 4})
    return [[rng.integers(-128, 128, (1, 1, 128, 1), np.int8)]]


@case("int8")
def _build_lstm_invoked_twice(b):
    b.graph = make_tflm_case("UNIDIRECTIONAL_SEQUENCE_LSTM", "int8").main
    hidden_state = b.graph.ops[0].inputs[18]
    hidden_state.quantization = b.graph.outputs[0].quantization = Quantization.create(2**-7)
    return [[np.full((2, 3, 6), value, np.int8)] for value in (40, 0)]


@case("float32")
def _build_svdf_with_initial_state(b):
    b.graph = make_tflm_case("SVDF", "float32").main
    state = b.graph.ops[0].inputs[4]
    state.data = np.ones(state.shape, np.float32)
    return [[np.ones((2, 6), np.float32)]]


@case("int8")
def _build_fully_connected_with_weight_zero_point(b):
    inputs = [b.input((1, 8)), b.weights((4, 8), zero=5), b.bias(4)]
    b.op("FULLY_CONNECTED", inputs, [b.tensor((1, 4))], keep_num_dims=False)
    return [[np.full((1, 8), 20, np.int8)]]


@case("int8")
def _build_fully_connected_on_a_sequence(b):
    inputs = [b.input((1, 2, 8)), b.weights((4, 8)), b.bias(4)]
    b.op("FULLY_CONNECTED", inputs, [b.tensor((1, 2, 4))], keep_num_dims=True)
    return [[np.full((1, 2, 8), 20, np.int8)]]


def make_device_case(name):
    """Return the network, and the inputs of each run."""
    build, dtype = CASES[name]
    builder = UncheckedGraphBuilder(dtype)
    runs = build(builder)
    return builder.network(), runs
