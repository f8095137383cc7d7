"""Seeded single-op models, most of which depart in one way from what a converter writes."""

import random

import numpy as np

from tests.support.tflm_cases import UncheckedGraphBuilder
from workbench.errors import WorkbenchError
from workbench.graph import Quantization
from workbench.lowering.shape_inference import resize_inputs
from workbench.runtime.interpreter import Interpreter

_SAMPLERS = {}
_INTEGER_DTYPES = ["int8"] * 5 + ["int16"] * 2
_NUMERIC_DTYPES = [*_INTEGER_DTYPES, "float32", "float32"]
_ALL_DTYPES = [*_NUMERIC_DTYPES, "int32", "int32", "int64", "uint8", "bool", "uint32"]


def samples(op_types, dtypes=_ALL_DTYPES):
    def register(sampler):
        _SAMPLERS.update(dict.fromkeys(op_types.split(), (sampler, dtypes)))
        return sampler

    return register


class VariantBuilder(UncheckedGraphBuilder):
    def __init__(self, op_type, seed):
        self.op_type, self.random = op_type, random.Random(f"{op_type}/{seed}")
        self.rng = np.random.default_rng(self.random.getrandbits(32))
        super().__init__(self.pick(*_SAMPLERS[op_type][1]))
        # Every 25th variant has an axis that does not fit in 16 bits, with or without a sign.
        self.long_size = {24: 33_000, 49: 66_000}.get(seed % 50)
        self.value_ranges = {}  # for the inputs that have a restricted domain

    def pick(self, *choices):
        return choices[int(self.random.random() * len(choices))]

    def rarely(self, probability=0.1):
        return self.random.random() < probability

    def size(self, low=1, high=6):
        return self.pick(*range(low, high + 1))

    def sizes(self, rank=None, low=1):
        rank = self.pick(1, 2, 3, 4, 4, 4, 4, 5, 6, 7) if rank is None else rank
        return [self.size(low, 5 if rank < 5 else max(low, 2)) for _ in range(rank)]

    def qparams(self, dtype=None, magnitude=4.0):
        dtype = np.dtype(dtype or self.dtype)
        if dtype.kind not in "iu" or dtype.itemsize > 2:
            return {}
        if self.rarely(0.02):
            return {"quantization": None}
        scale = magnitude * 2 ** self.random.uniform(-1, 1) / 2 ** (8 * dtype.itemsize - 1)
        scale *= self.pick(1e-7, 1e-5, 1e-3, 100, 1e4) if self.rarely(0.06) else 1
        zero = self.pick(-128, -20, 0, 7, 127) if dtype.itemsize == 1 or self.rarely(0.05) else 0
        return {"quantization": Quantization.create(scale, zero + 128 * (dtype == "uint8"))}

    def source(self, shape=None, dtype=None, like=None, value_range=None):
        qparams = self._inherit_qparams(like, dtype)
        tensor = self.input(self.sizes() if shape is None else shape, dtype, **qparams)
        if value_range:
            if tensor.quantization and tensor.quantization.zero_point == np.iinfo(tensor.dtype).max:
                tensor.quantization = Quantization.create(tensor.quantization.scale)
            self.value_ranges[tensor] = value_range
        return tensor

    def result(self, like=None, dtype=None, **qparams):
        qparams = qparams or self._inherit_qparams(like, dtype)
        return self.tensor((), dtype, shape_known=False, **qparams)

    def _inherit_qparams(self, like, dtype):
        is_inherited = like is not None and not self.rarely(0.15)
        return {"quantization": like.quantization} if is_inherited else self.qparams(dtype)

    def indices(self, values):
        """Add an operand of sizes or axes, which is rarely int64 or computed by another op."""
        tensor = self.constant(values, "int64" if self.rarely(0.08) else "int32")
        if not self.rarely(0.05):
            return tensor
        shape = self.constant(np.array(tensor.shape, "int32"))
        return self.op("RESHAPE", [tensor, shape], [self.tensor(tensor.shape, tensor.dtype)])

    def random_constant(self, shape, dtype, low, high, **fields):
        values = self.rng.uniform(low, high, shape)
        return self.constant(values if dtype == "float32" else np.rint(values), dtype, **fields)

    def filter(self, shape, axis=None, can_be_int4=True):
        if self.dtype == "float32" and not self.rarely(0.1):
            return self.random_constant(shape, "float32", -1, 1)
        bits = 4 if can_be_int4 and self.rarely(0.25) else None
        limit, count = (
            (7 if bits else 127),
            (1 if axis is None or self.rarely(0.4) else shape[axis]),
        )
        scales = self.rng.uniform(0.5, 1, count) / limit / np.sqrt(np.prod(shape[1:]))
        quantization = Quantization.create(scales, 3 * self.rarely(0.06), axis or 0)
        fields = {"bits": bits, "quantization": quantization}
        return self.random_constant(shape, "int8", -limit, limit, **fields)

    def offsets(self, source, weights, count, is_optional=True):
        """Return a list with a bias, or rarely an absent one."""
        if is_optional and self.rarely(0.2):
            return self.pick([], [None])
        if self.dtype == "float32":
            return [self.random_constant((count,), "float32", -1, 1)]
        dtype = "int64" if self.dtype == "int16" and not self.rarely(0.25) else "int32"
        scale = source.quantization.scale if source.quantization else 1
        scales = scale * weights.quantization.scales * (300 if self.rarely(0.05) else 1)
        quantization = Quantization.create(scales)
        return [self.random_constant((count,), dtype, -900, 900, quantization=quantization)]

    def activation(self):
        return {"fused_activation_function": self.pick(*["NONE"] * 4, "RELU", "RELU6")}

    def window(self, max_stride=3):
        strides = {f"stride_{axis}": self.pick(1, self.size(1, max_stride)) for axis in "hw"}
        return {"padding": self.pick("SAME", "VALID"), **strides, **self.activation()}

    def dilation(self):
        return {f"dilation_{axis}_factor": 1 + self.rarely(0.15) for axis in "hw"}

    def image(self, channel_count):
        if self.long_size:
            sizes = self.pick((1, self.long_size), (self.long_size, 1))
            return self.source((1, *sizes, min(channel_count, 4)))
        height = self.pick(1, self.size(1, 8), self.size(1, 8))
        return self.source((1 + self.rarely(0.2), height, self.size(1, 12), channel_count))

    def add(self, inputs, outputs, **attributes):
        return self.op(self.op_type, inputs, outputs, **attributes)


@samples("ABS CEIL COS ELU EXP FLOOR HARD_SWISH NEG RELU RELU6 ROUND SIN SQUARE ZEROS_LIKE")
@samples("LOGICAL_NOT", ["bool"])
def _sample_unary(b):
    b.add([x := b.source()], [b.result(b.pick(x, None))])


@samples("LOG RSQRT SQRT")
def _sample_positive_unary(b):
    b.add([b.source(value_range="positive")], [b.result()])


@samples("LEAKY_RELU", _NUMERIC_DTYPES)
def _sample_leaky_relu(b):
    b.add([b.source()], [b.result()], alpha=b.pick(0.1, 0.3, 0.0, 2.0, -0.5))


@samples("L2_NORMALIZATION LOGISTIC LOG_SOFTMAX SOFTMAX TANH", _NUMERIC_DTYPES)
def _sample_fixed_range_activation(b):
    is_softmax = b.op_type == "SOFTMAX"
    dtype = "int16" if is_softmax and b.dtype == "int8" and b.rarely(0.2) else b.dtype
    int8 = {"TANH": (2**-7, 0), "L2_NORMALIZATION": (2**-7, 0), "LOG_SOFTMAX": (2**-4, 127)}
    scale, zero = (2**-15, 0) if b.dtype == "int16" else int8.get(b.op_type, (2**-8, -128))
    scale, zero = (2**-16, -32768) if dtype != b.dtype else (scale, zero)
    scale, zero = (
        scale * b.pick(*[1] * 9, 1.003, 0.8),
        zero + b.pick(*[0] * 12, 9 - 18 * (zero > 0)),
    )
    attributes = {"beta": b.pick(1.0, 1.0, 1.0, 0.5, 0.0, -1.0)} if is_softmax else {}
    attributes |= b.activation() if b.op_type == "L2_NORMALIZATION" else {}
    shape = (1, b.pick(511, 512, 4095, 4096, 5000)) if b.rarely(0.2) else None
    b.add([b.source(shape)], [b.result(dtype=dtype, scale=scale, zero=zero)], **attributes)


def _add_broadcast_sources(b, count=2, value_range=None):
    shape = b.sizes()
    shapes = [[b.pick(1, size) for size in shape][b.size(0, 2) :] for _ in range(count)]
    shapes = shapes if b.rarely(0.5) else [shape] * count
    return [b.source(shapes[0]), *(b.source(s, value_range=value_range) for s in shapes[1:])]


@samples("ADD SUB MUL DIV")
def _sample_arithmetic(b):
    sources = _add_broadcast_sources(b, value_range="positive" * (b.op_type == "DIV"))
    b.add(sources, [b.result()], **b.activation())


@samples("FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM SQUARED_DIFFERENCE")
@samples("LOGICAL_AND LOGICAL_OR", ["bool"])
def _sample_binary(b):
    value_range = "positive" * b.op_type.startswith("FLOOR")
    b.add(_add_broadcast_sources(b, value_range=value_range), [b.result()])


@samples("EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL")
def _sample_comparison(b):
    b.add(_add_broadcast_sources(b), [b.result(dtype="bool")])


@samples("PRELU", _NUMERIC_DTYPES)
def _sample_prelu(b):
    x = b.source()
    dtype = "int8" if b.dtype == "int16" and not b.rarely(0.2) else b.dtype
    b.add([x, b.source(x.shape[-1:], dtype)], [b.result()])


@samples("SELECT_V2")
def _sample_select(b):
    x, y = _add_broadcast_sources(b)
    b.add([b.source(b.pick(x.shape, y.shape), "bool"), x, y], [b.result(x)])


@samples("ADD_N")
def _sample_add_n(b):
    x = b.source()
    b.add([x, *(b.source(x.shape, like=x) for _ in range(b.size(0, 4)))], [b.result()])


@samples("CAST", sorted({*_ALL_DTYPES}))
@samples("QUANTIZE", ["float32", "int8", "int16", "int32", "uint8"])
def _sample_conversion(b):
    if b.op_type == "CAST":
        x = b.input(b.sizes(), quantization=None)
        b.value_ranges[x] = "positive"
        return b.add([x], [b.result(dtype=b.pick(*sorted({*_ALL_DTYPES})), quantization=None)])
    wide = {"quantization": Quantization.create(0.01)}
    x = b.input(b.sizes(), **wide) if b.dtype == "int32" else b.source()
    dtype = b.pick("int8", "int16", "uint8", "int32")
    return b.add([x], [b.result(dtype=dtype, **(wide if dtype == "int32" else {}))])


@samples("DEQUANTIZE", ["int8", "int16", "uint8", "float16"])
def _sample_dequantize(b):
    x = b.source()
    if x.quantization and b.rarely(0.3):
        x.quantization = Quantization.create(b.rng.uniform(0.1, 1, x.shape[0]))
    b.add([x], [b.result(dtype="float32")])


@samples("CONV_2D", _NUMERIC_DTYPES)
def _sample_conv(b):
    group_count = 1 + b.rarely(0.15)
    x = b.image(group_count * b.pick(1, 1, 2, 3, 4, 4, 8, 8, 17))
    depth, channel_count = (
        x.shape[3] // group_count,
        group_count * b.size(1, 1 if b.long_size else 9),
    )
    kernel = b.pick((1, 1), [b.size(1, min(size, 3) + b.rarely(0.2) * 4) for size in x.shape[1:3]])
    kernel = (1, b.size(2, 9)) if x.shape[1] == 1 and b.rarely(0.7) else kernel
    weights = b.filter((channel_count, *kernel, depth), 0)
    inputs = [x, weights, *b.offsets(x, weights, channel_count)]
    b.add(inputs, [b.result()], **b.window(4), **b.dilation())


@samples("DEPTHWISE_CONV_2D", _NUMERIC_DTYPES)
def _sample_depthwise_conv(b):
    x, multiplier = b.image(b.pick(1, 1, 2, 3, 4, 9)), b.pick(1, 1, 1, 2, 3, 4, 12)
    multiplier = min(multiplier, 4) if b.long_size else multiplier
    channel_count = x.shape[3] * multiplier
    weights = b.filter((1, *b.pick((3, 3), (b.size(1, 4), b.size(1, 5))), channel_count), 3)
    inputs = [x, weights, *b.offsets(x, weights, channel_count)]
    multiplier = b.pick(0, multiplier + 1) if b.rarely(0.06) else multiplier
    b.add(inputs, [b.result()], depth_multiplier=multiplier, **b.window(), **b.dilation())


@samples("TRANSPOSE_CONV", _NUMERIC_DTYPES)
def _sample_transpose_conv(b):
    x, window, channel_count = b.image(b.pick(1, 3, 16, 17, 20)), b.window(4), b.size()
    weights = b.filter((channel_count, b.size(1, 5), b.size(1, 5), x.shape[3]), 0, b.rarely())
    shape = [x.shape[0], 0, 0, channel_count]
    for axis, stride in ((1, window["stride_h"]), (2, window["stride_w"])):
        kernel, slack = weights.shape[axis], b.size(0, stride - 1) * b.rarely(0.3)
        is_same = window["padding"] == "SAME"
        shape[axis] = (x.shape[axis] - 1) * stride + (stride - slack if is_same else kernel + slack)
    inputs = [b.indices(shape), weights, x, *b.offsets(x, weights, channel_count)]
    b.add(inputs, [b.result()], **window)


@samples("FULLY_CONNECTED", _NUMERIC_DTYPES)
def _sample_fully_connected(b):
    x = b.source([*b.sizes(b.pick(0, 1, 1, 1, 2, 2, 3, 4)), b.pick(1, 3, 8, 12, 33)])
    weights = b.filter((channel_count := b.size(1, 9), x.shape[-1]), 0)
    inputs = [x, weights, *b.offsets(x, weights, channel_count)]
    b.add(inputs, [b.result()], keep_num_dims=b.rarely(0.6), **b.activation())


@samples("BATCH_MATMUL", _NUMERIC_DTYPES)
def _sample_batch_matmul(b):
    batch, depth = b.sizes(b.pick(0, 1, 1, 2, 2, 2, 3)), b.size(1, 9)
    adj_x, adj_y = b.rarely(0.3), b.rarely(0.5)
    batches = [[b.pick(1, n, n) for n in batch][b.rarely(0.2) :] for _ in range(2)]
    matrices = [(b.size(), depth)[:: -1 if is_first else 1] for is_first in (adj_x, not adj_y)]
    inputs = [b.source([*batch, *matrix]) for batch, matrix in zip(batches, matrices, strict=True)]
    b.add(inputs, [b.result()], adj_x=adj_x, adj_y=adj_y)


@samples("AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D", _NUMERIC_DTYPES)
def _sample_pool(b):
    x = b.image(b.pick(1, 3, 4, 17))
    kernel = {"filter_height": b.size(1, 4), "filter_width": b.size(1, 4)}
    b.add([x], [b.result(x)], **kernel, **b.window())


@samples("MEAN REDUCE_MAX REDUCE_MIN SUM")
@samples("REDUCE_ALL", ["bool"])
def _sample_reduction(b):
    x = b.source()
    axes = [b.size(-len(x.shape), len(x.shape) - 1) for _ in range(b.size(1, 3))]
    b.add([x, b.indices(axes)], [b.result(x)], keep_dims=b.rarely(0.5))


@samples("ARG_MAX ARG_MIN CUMSUM")
def _sample_scan(b):
    x = b.source()
    inputs = [x, b.indices(b.size(-len(x.shape), len(x.shape) - 1))]
    if b.op_type == "CUMSUM":
        return b.add(inputs, [b.result()], exclusive=b.rarely(0.5), reverse=b.rarely(0.5))
    dtype = b.pick("int32", "int32", "int64")
    return b.add(inputs, [b.result(dtype=dtype)], output_type=dtype.upper())


@samples("CONCATENATION PACK")
def _sample_concatenation(b):
    x, count = b.source(), b.pick(1, 2, 2, 2, 3, 10, 11)
    inputs = [x, *(b.source(x.shape, like=x) for _ in range(count - 1))]
    attributes = {"values_count": count} if b.op_type == "PACK" else b.activation()
    b.add(inputs, [b.result(x)], axis=b.size(-len(x.shape), len(x.shape) - 1), **attributes)


@samples("SPLIT SPLIT_V UNPACK")
def _sample_split(b):
    x = b.source()
    count = x.shape[axis := b.size(-len(x.shape), len(x.shape) - 1)]
    outputs = [b.result(x) for _ in range(count)]
    if b.op_type == "UNPACK":
        return b.add([x], outputs, num=count, axis=axis)
    if b.op_type == "SPLIT":
        return b.add([b.indices(axis), x], outputs, num_splits=count)
    return b.add([x, b.indices([1] * count), b.indices(axis)], outputs, num_splits=count)


@samples("PAD PADV2 MIRROR_PAD")
def _sample_pad(b):
    x = b.source(b.sizes(low=2))
    inputs = [x, b.indices([[int(b.rarely(0.3)) for _ in range(2)] for _ in x.shape])]
    inputs += [b.source((), like=x)] if b.op_type == "PADV2" else []
    attributes = {"mode": b.pick("REFLECT", "SYMMETRIC")} if b.op_type == "MIRROR_PAD" else {}
    b.add(inputs, [b.result(x)], **attributes)


@samples("SLICE")
def _sample_slice(b):
    x = b.source()
    starts = [b.size(0, size - 1) for size in x.shape]
    sizes = [b.pick(-1, b.size(1, n - start)) for n, start in zip(x.shape, starts, strict=True)]
    b.add([x, b.indices(starts), b.indices(sizes)], [b.result(x)])


@samples("STRIDED_SLICE")
def _sample_strided_slice(b):
    x = b.source(b.sizes(b.size(1, 5), low=2))
    shape = x.shape[: len(x.shape) - b.rarely(0.1)] or x.shape
    bounds = [b.pick((0, n, 1), (1, n, 1), (-1, 0, -1), (0, -1, 2), (0, 99, 1)) for n in shape]
    masks = {"begin": 0.3, "end": 0.3, "shrink_axis": 0.3, "ellipsis": 0.15, "new_axis": 0.15}
    attributes = {f"{k}_mask": b.rarely(p) << b.size(0, len(shape) - 1) for k, p in masks.items()}
    inputs = [x, *map(b.indices, zip(*bounds, strict=True))]
    b.add(inputs, [b.result(x)], offset=b.rarely(0.1), **attributes)


@samples("BROADCAST_TO EXPAND_DIMS RESHAPE REVERSE_V2 TRANSPOSE")
def _sample_rearrangement(b):
    x = b.source()
    rank, order = len(x.shape), b.rng.permutation(len(x.shape))
    operand = {
        "BROADCAST_TO": [2] * b.size(0, 1) + [size if size > 1 else 3 for size in x.shape],
        "EXPAND_DIMS": b.size(-rank - 1, rank),
        "RESHAPE": b.pick([-1], [1, *x.shape[::-1]]),
        "REVERSE_V2": order[: b.size(1, 3)] - rank * b.rarely(0.3),
        "TRANSPOSE": order - rank * b.rarely(0.1),
    }[b.op_type]
    b.add([x, b.indices(operand)], [b.result(x)])


@samples("SHAPE SQUEEZE")
def _sample_shape_op(b):
    x = b.source()
    is_shape = b.op_type == "SHAPE"
    b.add([x], [b.result(dtype=b.pick("int32", "int64")) if is_shape else b.result(x)])


@samples("FILL")
def _sample_fill(b):
    value = b.source(b.pick((), (), (1,)))
    b.add([b.indices(b.sizes()), value], [b.result(value)])


@samples("EMBEDDING_LOOKUP GATHER GATHER_ND")
def _sample_gather(b):
    x = b.source(b.sizes(low=2))
    index_shape = b.sizes(b.pick(1, 1, 1, 0, 2))
    if b.op_type == "GATHER_ND":
        index_shape.append(b.size(1, len(x.shape)))
    indices = b.indices(b.rng.integers(0, 2, index_shape))
    if b.op_type != "EMBEDDING_LOOKUP":
        attributes = {"axis": b.size(-1, len(x.shape) - 1)} if b.op_type == "GATHER" else {}
        return b.add([x, indices], [b.result(x)], **attributes)
    if x.quantization and b.rarely(0.2):
        x.quantization = Quantization.create(b.rng.uniform(0.1, 1, x.shape[0]))
    is_hybrid = x.quantization and b.rarely(0.5)
    return b.add([indices, x], [b.result(dtype="float32") if is_hybrid else b.result(x)])


@samples("DYNAMIC_UPDATE_SLICE")
def _sample_update(b):
    x = b.source()
    update = b.source([b.size(1, size) for size in x.shape], like=x)
    b.add([x, update, b.indices([b.size(-1, 3) for _ in x.shape])], [b.result(x)])


@samples("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR")
def _sample_resize(b):
    x, option = b.image(b.size(1, 3)), b.pick("align_corners", "half_pixel_centers")
    size = b.indices([b.size(1, 20), b.pick(b.size(1, 20), b.size(200, 900))])
    b.add([x, size], [b.result(x)], **{option: b.rarely(0.7)})


@samples("DEPTH_TO_SPACE SPACE_TO_DEPTH")
def _sample_depth_rearrangement(b):
    x = b.source((b.size(1, 2), 2, 4, 4 * b.size(1, 2)))
    b.add([x], [b.result(x)], block_size=2)


@samples("BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND")
def _sample_batch_rearrangement(b):
    block_rank = b.pick(1, 2, 2, 2, 3)
    x = b.source((2**block_rank, *[4] * block_rank, b.size(1, 2)))
    edges = [b.pick([0, 0], [0, 0], [1, 1], [0, 2]) for _ in range(block_rank)]
    b.add([x, b.indices([2] * block_rank), b.indices(edges)], [b.result(x)])


@samples("SVDF", ["int8", "int8", "int8", "float32"])
def _sample_svdf(b):
    batch, rank, unit_count, memory_size = b.size(1, 2), b.size(1, 2), b.size(), b.size(2, 5)
    x, filter_count = b.source((batch, b.size(2, 9))), rank * unit_count
    dtype = b.pick("int16", "int8") if b.dtype == "int8" else "float32"
    limit = 1 if dtype == "float32" else 100
    time = b.random_constant((filter_count, memory_size), dtype, -limit, limit, scale=0.004)
    scale = b.pick(1, 1, 0.05) * (0.001 if dtype == "int16" else 0.1)
    fields = {"scale": scale, "zero": 5 * b.rarely(0.2), "is_variable": True}
    state = b.tensor((batch, filter_count * memory_size), dtype, **fields)
    bias = b.offsets(state, time, unit_count) or [None]
    inputs = [x, b.filter((filter_count, x.shape[1]), can_be_int4=False), time, *bias, state]
    b.add(inputs, [b.result()], rank=rank, **b.activation())


@samples("UNIDIRECTIONAL_SEQUENCE_LSTM", _NUMERIC_DTYPES)
def _sample_lstm(b):
    time_major, batch, unit_count, depth = b.rarely(0.4), b.size(1, 2), b.size(2, 9), b.size()
    x = b.source((3, batch, depth) if time_major else (batch, 3, depth))
    first = b.filter((unit_count, depth), can_be_int4=False)
    weights = [
        b.constant(b.rng.choice(first.data.ravel(), (unit_count, size)), first.dtype)
        for size in [depth] * 4 + [unit_count] * 4
    ]
    b.graph.tensors.remove(first)
    biases = b.offsets(x, first, unit_count, is_optional=False) * 4
    for tensor in weights:
        tensor.quantization = first.quantization
    if b.rarely(0.06):  # no input gate
        weights[0] = weights[4] = biases[0] = None
    hidden = b.tensor((batch, unit_count), is_variable=True, **b.qparams(magnitude=1))
    cell_dtype = "float32" if b.dtype == "float32" else "int16"
    cell = b.tensor(hidden.shape, cell_dtype, 2 ** -b.size(9, 15), is_variable=True)
    inputs = [x, *weights, None, None, None, *biases, None, None, hidden, cell]
    b.add(
        inputs + [None] * 4 * (not b.rarely(0.06)),
        [b.result(quantization=hidden.quantization)],
        fused_activation_function="RELU" if b.rarely(0.15) else "TANH",
        cell_clip=b.pick(10.0, 10.0, 0.7, 0.0),
        time_major=time_major,
    )


OP_TYPES = sorted(_SAMPLERS)


def _sample_values(b, tensor, style):
    """Return random values, or for other styles the extremes or one repeated value."""
    is_wide = tensor.dtype.itemsize > 2 or tensor.dtype.kind == "f"
    limits = None if is_wide or tensor.dtype == bool else np.iinfo(tensor.dtype)
    low, high = (limits.min, limits.max) if limits else (-9 * (tensor.dtype.kind in "if"), 9)
    if b.value_ranges.get(tensor) == "positive":
        low = min(high, 1 + (tensor.quantization.zero_point if tensor.quantization else 0))
    if tensor.dtype == bool:
        return b.rng.random(tensor.shape) < 0.7
    values = {
        "random": b.rng.uniform(low, high, tensor.shape),
        "extremes": b.rng.choice([low, high], tensor.shape),
        "constant": np.full(tensor.shape, b.pick(low, high)),
    }[style]
    return np.asarray(values if tensor.dtype.kind == "f" else np.rint(values), tensor.dtype)


def make_variant(op_type, seed):
    """Return a network and its inputs for three runs, or None if it is not a valid model."""
    builder = VariantBuilder(op_type, seed)
    try:
        _SAMPLERS[op_type][0](builder)
        builder.graph.renumber()
        network = resize_inputs(builder.network()).copy()
    except WorkbenchError:
        return None
    tensors = network.main.tensors
    if not all(tensor.shape_known and tensor.size for tensor in tensors):
        return None
    styles = ("random", "extremes", "constant")
    return network, [[_sample_values(builder, t, s) for t in builder.graph.inputs] for s in styles]


def run_reference(network, runs):
    """Return the outputs of each run, each from a fresh state."""
    interpreter, outputs = Interpreter(network, "reference"), []
    for inputs in runs:
        interpreter.reset()
        outputs.append([np.array(array) for array in interpreter.run(inputs)])
    return outputs
