"""One small network for each builtin op of tflite-micro, in any element type."""

import numpy as np

from workbench.graph import Graph, Network, Op, Quantization, Tensor

DTYPES = ["float32", "int8", "int16", "int32", "int64", "uint8", "bool"]
IMAGE_SHAPE = (1, 4, 6, 8)
WINDOW = {"padding": "SAME", "stride_h": 1, "stride_w": 1}


class UncheckedGraphBuilder:
    """Builds a graph with no validation of its ops."""

    def __init__(self, dtype, shape=IMAGE_SHAPE):
        self.dtype, self.shape = np.dtype(dtype), shape
        self.graph = Graph("main", [], [], [], [])
        self.others = []

    def tensor(self, shape=None, dtype=None, scale=1 / 16, zero=0, axis=0, **fields):
        dtype = np.dtype(dtype or self.dtype)
        is_quantized = dtype.kind in "iu" and dtype.itemsize <= 2
        fields.setdefault(
            "quantization", Quantization.create(scale, zero, axis) if is_quantized else None
        )
        index = len(self.graph.tensors)
        shape = self.shape if shape is None else shape
        self.graph.tensors.append(Tensor(index, f"t{index}", tuple(shape), dtype, **fields))
        return self.graph.tensors[-1]

    def input(self, *args, **fields):
        self.graph.inputs.append(self.tensor(*args, **fields))
        return self.graph.inputs[-1]

    def constant(self, values, dtype="int32", **fields):
        values = np.asarray(values, dtype)
        return self.tensor(values.shape, dtype, data=values, **fields)

    def weights(self, shape, axis=None, dtype=None, **fields):
        dtype = dtype or ("int8" if self.dtype == "int16" else self.dtype)
        scale = 1 / 16 if axis is None else np.full(shape[axis], 1 / 16)
        return self.constant(np.ones(shape), dtype, scale=scale, axis=axis or 0, **fields)

    def bias(self, count, dtype=None):
        dtype = dtype or {"float32": "float32", "int16": "int64"}.get(self.dtype.name, "int32")
        quantization = None if dtype == "float32" else Quantization.create(1 / 256)
        return self.constant(np.ones(count), dtype, quantization=quantization)

    def op(self, type, inputs, outputs=None, subgraphs=None, **attributes):
        outputs = [self.tensor()] if outputs is None else outputs
        index = len(self.graph.ops)
        self.graph.ops.append(Op(index, type, inputs, outputs, attributes, "", subgraphs or {}))
        self.graph.outputs = list(outputs)
        return outputs[0] if outputs else None

    def subgraph(self):
        self.others.append(UncheckedGraphBuilder(self.dtype, self.shape))
        return self.others[-1]

    def network(self):
        return Network("tflite", [self.graph, *(other.graph for other in self.others)])


def _build_unary(b, op_type):
    b.op(op_type, [b.input()])


def _build_binary(b, op_type):
    b.op(op_type, [b.input(), b.input()])


def _build_comparison(b, op_type):
    b.op(op_type, [b.input(), b.input()], [b.tensor(dtype="bool")])


def _build_fixed_range_activation(b, op_type):
    int8 = {"TANH": (1 / 128, 0), "L2_NORMALIZATION": (1 / 128, 0), "LOG_SOFTMAX": (1 / 16, 127)}
    scale, zero = (2**-15, 0) if b.dtype == "int16" else int8.get(op_type, (1 / 256, -128))
    attributes = {"beta": 1.0} if op_type == "SOFTMAX" else {}
    source = b.input(scale=2**-12 if b.dtype == "int16" else 1 / 16)
    b.op(op_type, [source], [b.tensor(scale=scale, zero=zero)], **attributes)


def _build_pool(b, op_type):
    b.op(op_type, [b.input()], filter_height=2, filter_width=2, **WINDOW)


def _build_reduction(b, op_type):
    b.op(op_type, [b.input(), b.constant([1, 2])], [b.tensor((1, 8))], keep_dims=False)


def _make_case_builder(*constants, shape=None, dtype=None, outputs=1, **attributes):
    def build_case(b, type):
        results = [b.tensor(shape, dtype) for _ in range(outputs)]
        b.op(type, [b.input(), *map(b.constant, constants)], results, **attributes)

    return build_case


def _build_conv(b, op_type, **fields):
    is_depthwise = op_type == "DEPTHWISE_CONV_2D"
    shape, axis = ((1, 3, 3, 8), 3) if is_depthwise else ((8, 3, 3, 8), 0)
    attributes = {"depth_multiplier": 1} if is_depthwise else {}
    b.op(op_type, [b.input(), b.weights(shape, axis, **fields), b.bias(8)], **WINDOW, **attributes)


def _build_transpose_conv(b, op_type, bias=None):
    operands = [b.constant(IMAGE_SHAPE), b.weights((8, 3, 3, 8), 0), b.input(), b.bias(8, bias)]
    b.op(op_type, operands, **WINDOW)


def _build_fully_connected(b, op_type, axis=None, **fields):
    operands = [b.input((2, 24)), b.weights((40, 24), axis, **fields), b.bias(40)]
    b.op(op_type, operands, [b.tensor((2, 40))], keep_num_dims=False)


def _build_matmul(b, op_type, adj_x=False, adj_y=False):
    operands = [b.input((2, 12, 12)), b.input((2, 12, 12))]
    b.op(op_type, operands, [b.tensor((2, 12, 12))], adj_x=adj_x, adj_y=adj_y)


def _build_svdf(b, op_type):
    state = "int16" if b.dtype == "int8" else b.dtype
    operands = [b.input((2, 6)), b.weights((20, 6)), b.weights((20, 5), dtype=state), b.bias(10)]
    operands.append(b.tensor((2, 100), state, is_variable=True))
    b.op(op_type, operands, [b.tensor((2, 10))], rank=2)


def _build_lstm(b, op_type):
    operands = [b.input((2, 3, 6)), *(b.weights((10, n)) for n in [6] * 4 + [10] * 4)]
    operands += [None] * 3 + [b.bias(10) for _ in range(4)] + [None] * 2
    cell = "float32" if b.dtype == "float32" else "int16"
    operands.append(b.tensor((2, 10), is_variable=True))
    operands.append(b.tensor((2, 10), cell, 2**-12, is_variable=True))
    b.op(op_type, operands + [None] * 4, [b.tensor((2, 3, 10))], fused_activation_function="TANH")
    b.graph.ops[-1].intermediates = [b.tensor((0,), "int8") for _ in range(5)]


def _build_if(b, op_type):
    for op_count in (1, 3):
        branch = b.subgraph()
        value = branch.input()
        for _ in range(op_count):
            value = branch.op("RESHAPE", [value, branch.constant(IMAGE_SHAPE)])
    b.op(op_type, [b.input((1,), "bool"), b.input()], subgraphs={"then": 1, "else": 2})


def _build_while(b, op_type):
    cond, body = b.subgraph(), b.subgraph()
    count, _ = cond.input((1,), "int32"), cond.input()
    cond.op("LESS", [count, cond.constant([3])], [cond.tensor((1,), "bool")])
    count, value = body.input((1,), "int32"), body.input()
    count = body.op("ADD", [count, body.constant([1])], [body.tensor((1,), "int32")])
    body.graph.outputs = [count, body.op("RESHAPE", [value, body.constant(IMAGE_SHAPE)])]
    results = [b.tensor((1,), "int32"), b.tensor()]
    b.op(op_type, [b.input((1,), "int32"), b.input()], results, subgraphs={"cond": 1, "body": 2})


def _build_variable(b, type):
    def add_handle(builder):
        result = builder.tensor((), "int32", is_resource=True)
        return builder.op("VAR_HANDLE", [], [result], container="", shared_name="v")

    start = b.subgraph()
    start.op("ASSIGN_VARIABLE", [add_handle(start), start.weights(IMAGE_SHAPE, dtype=b.dtype)], [])
    b.op("CALL_ONCE", [], [], subgraphs={"init": 1})
    variable = add_handle(b)
    before = b.op("READ_VARIABLE", [variable])
    b.op("ASSIGN_VARIABLE", [variable, b.input()], [])
    b.graph.outputs = [before]


_PADDING = [[0, 0], [1, 1], [0, 0], [0, 0]]
_PADDED, _HALF, _FOLDED = (1, 6, 6, 8), (1, 2, 6, 8), (4, 2, 3, 8)
_GROUPS = {
    "ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOG LOGICAL_NOT NEG RELU RELU6 ROUND RSQRT SIN SQRT "
    "SQUARE ZEROS_LIKE": _build_unary,
    "ADD DIV FLOOR_DIV FLOOR_MOD LOGICAL_AND LOGICAL_OR MAXIMUM MINIMUM MUL PRELU "
    "SQUARED_DIFFERENCE SUB": _build_binary,
    "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL": _build_comparison,
    "L2_NORMALIZATION LOGISTIC LOG_SOFTMAX SOFTMAX TANH": _build_fixed_range_activation,
    "AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D": _build_pool,
    "MEAN REDUCE_ALL REDUCE_MAX REDUCE_MIN SUM": _build_reduction,
    "CONV_2D DEPTHWISE_CONV_2D": _build_conv,
    "CONV_2D/int4 DEPTHWISE_CONV_2D/int4": lambda b, t: _build_conv(b, t, dtype="int8", bits=4),
    "CONV_2D/hybrid DEPTHWISE_CONV_2D/hybrid": lambda b, t: _build_conv(b, t, dtype="int8"),
    "TRANSPOSE_CONV": _build_transpose_conv,
    "TRANSPOSE_CONV/narrow_bias": lambda b, t: _build_transpose_conv(
        b, t, "int16" if b.dtype == "int16" else None
    ),
    "FULLY_CONNECTED": _build_fully_connected,
    "FULLY_CONNECTED/per_channel": lambda b, t: _build_fully_connected(b, t, 0),
    "FULLY_CONNECTED/int4": lambda b, t: _build_fully_connected(b, t, dtype="int8", bits=4),
    "FULLY_CONNECTED/hybrid": lambda b, t: _build_fully_connected(b, t, dtype="int8"),
    "BATCH_MATMUL": _build_matmul,
    "BATCH_MATMUL/adj_x": lambda b, t: _build_matmul(b, t, adj_x=True),
    "BATCH_MATMUL/adj_y": lambda b, t: _build_matmul(b, t, adj_y=True),
    "SVDF": _build_svdf,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _build_lstm,
    "IF": _build_if,
    "WHILE": _build_while,
    "ASSIGN_VARIABLE CALL_ONCE READ_VARIABLE VAR_HANDLE": _build_variable,
    "ADD_N": lambda b, t: b.op(t, [b.input() for _ in range(5)]),
    "ARG_MAX ARG_MIN": _make_case_builder(
        3, shape=IMAGE_SHAPE[:3], dtype="int32", output_type="INT32"
    ),
    "BATCH_TO_SPACE_ND": lambda b, t: b.op(
        t, [b.input(_FOLDED), b.constant([2, 2]), b.constant([[0, 0], [0, 0]])]
    ),
    "SPACE_TO_BATCH_ND": _make_case_builder([2, 2], [[0, 0], [0, 0]], shape=_FOLDED),
    "BROADCAST_ARGS": lambda b, t: b.op(t, [b.weights((3,)), b.weights((3,))], [b.tensor((3,))]),
    "BROADCAST_TO": _make_case_builder([2, 4, 6, 8], shape=(2, 4, 6, 8)),
    "CAST DEQUANTIZE": _make_case_builder(dtype="float32"),
    "QUANTIZE": _make_case_builder(dtype="int8"),
    "CONCATENATION": lambda b, t: b.op(
        t, [b.input() for _ in range(10)], [b.tensor((10, 4, 6, 8))], axis=0
    ),
    "CONCATENATION/eleven": lambda b, t: b.op(
        t, [b.input() for _ in range(11)], [b.tensor((11, 4, 6, 8))], axis=0
    ),
    "CUMSUM": _make_case_builder(1, exclusive=False),
    "DEPTH_TO_SPACE": _make_case_builder(shape=(1, 8, 12, 2), block_size=2),
    "SPACE_TO_DEPTH": _make_case_builder(shape=(1, 2, 3, 32), block_size=2),
    "DYNAMIC_UPDATE_SLICE": lambda b, t: b.op(t, [b.input(), b.input(_HALF), b.constant([0] * 4)]),
    "EMBEDDING_LOOKUP": lambda b, t: b.op(
        t, [b.constant([0, 1]), b.input((5, 8))], [b.tensor((2, 8))]
    ),
    "EXPAND_DIMS": _make_case_builder(0, shape=(1, *IMAGE_SHAPE)),
    "FILL": lambda b, t: b.op(t, [b.constant(IMAGE_SHAPE), b.input(())]),
    "GATHER": _make_case_builder([0, 1], shape=_HALF, axis=1),
    "GATHER_ND": _make_case_builder([[0, 1], [0, 2]], shape=(2, 6, 8)),
    "LEAKY_RELU": _make_case_builder(alpha=0.1),
    "MIRROR_PAD": _make_case_builder(_PADDING, shape=_PADDED, mode="REFLECT"),
    "PAD": _make_case_builder(_PADDING, shape=_PADDED),
    "PADV2": lambda b, t: b.op(
        t, [b.input(), b.constant(_PADDING), b.constant(0, b.dtype)], [b.tensor(_PADDED)]
    ),
    "PACK": lambda b, t: b.op(
        t, [b.input(), b.input()], [b.tensor((2, *IMAGE_SHAPE))], values_count=2
    ),
    "UNPACK": _make_case_builder(shape=(1, 6, 8), outputs=4, num=4, axis=1),
    "RESHAPE": _make_case_builder([24, 8], shape=(24, 8)),
    "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": _make_case_builder(
        [6, 6], shape=_PADDED, align_corners=False
    ),
    "REVERSE_V2": _make_case_builder([1]),
    "SELECT_V2": lambda b, t: b.op(t, [b.input(dtype="bool"), b.input(), b.input()]),
    "SHAPE": _make_case_builder(shape=(4,), dtype="int32", out_type="INT32"),
    "SLICE": _make_case_builder([0, 1, 0, 0], _HALF, shape=_HALF),
    "STRIDED_SLICE": _make_case_builder([0] * 4, _HALF, [1] * 4, shape=_HALF, begin_mask=0),
    "SPLIT": lambda b, t: b.op(
        t, [b.constant(1), b.input()], [b.tensor(_HALF), b.tensor(_HALF)], num_splits=2
    ),
    "SPLIT_V": _make_case_builder([2, 2], 1, shape=_HALF, outputs=2, num_splits=2),
    "SQUEEZE": _make_case_builder(shape=IMAGE_SHAPE[1:], squeeze_dims=(0,)),
    "TRANSPOSE": _make_case_builder([0, 2, 1, 3], shape=(1, 6, 4, 8)),
}
_CASES = {name: build for names, build in _GROUPS.items() for name in names.split()}
CASES = sorted(_CASES)


def make_tflm_case(name, dtype):
    builder = UncheckedGraphBuilder(dtype)
    _CASES[name](builder, name.split("/")[0])
    return builder.network()
