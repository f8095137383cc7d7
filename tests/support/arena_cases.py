"""The networks whose smallest arenas `tests/memory/firmware_arenas.csv` records, by name.

Each figure is the smallest multiple of 16 bytes in which tflite-micro 0afb6241d with CMSIS-NN
773c0ca, under QEMU, gave the outputs of an ample arena and left its guard bytes unchanged.
Changing what a seed generates invalidates that file, which only firmware can regenerate.
"""

import random
from pathlib import Path

import numpy as np
from flatbuffers import flexbuffers

from tests.support.tflm_cases import UncheckedGraphBuilder, make_tflm_case
from workbench.memory.tflm.offline_plan import embed_offline_plan

FIRMWARE_ARENAS_PATH = Path(__file__).parents[1] / "memory/firmware_arenas.csv"


class LayerGenerator:
    """Adds layers whose random shapes reach each code path of CMSIS-NN."""

    def __init__(self, seed, dtype):
        self.pick, self.b = random.Random(seed).choice, UncheckedGraphBuilder(dtype)
        self.is_int8 = dtype == "int8"

    def add_image_input(self):
        sizes = [[1, 1, 1, 2], [1, 1, 4, 9], [1, 3, 8, 13, 40], [1, 1, 2, 3, 4, 8, 17, 20]]
        return self.b.input(tuple(map(self.pick, sizes)))

    def sample_window(self, x, dilations=(1, 1, 1, 1, 1, 2)):
        """Return a kernel size, the output's size, and the attributes."""
        kernel = self.pick([(1, 1), (3, 3), (3, 3), (1, 3), (1, 4), (1, 7), (2, 2), (5, 3)])
        strides = [self.pick([1, 1, 2, 3, 4]) for _ in "hw"]
        rates = [self.pick(dilations) for _ in "hw"]
        spans = [(size - 1) * rate + 1 for size, rate in zip(kernel, rates, strict=True)]
        is_valid = self.pick([False, True]) and all(np.less_equal(spans, x.shape[1:3]))
        sizes = [
            (size - (span if is_valid else 1)) // stride + 1
            for size, span, stride in zip(x.shape[1:3], spans, strides, strict=True)
        ]
        attributes = {"padding": "VALID" if is_valid else "SAME"}
        attributes |= {"stride_h": strides[0], "stride_w": strides[1]}
        if len(dilations) > 1:
            attributes |= {"dilation_h_factor": rates[0], "dilation_w_factor": rates[1]}
        return kernel, sizes, attributes

    def add_weights(self, shape, axis):
        is_int4 = self.is_int8 and self.pick([False] * 4 + [True])
        return self.b.weights(shape, axis, bits=4 if is_int4 else None)

    def add_conv(self, x):
        kernel, sizes, attributes = self.sample_window(x)
        group_count = self.pick([1, 1, 1, 2]) if x.shape[3] % 2 == 0 else 1
        channels = group_count * self.pick([1, 3, 8, 18, 70])
        weights = self.add_weights((channels, *kernel, x.shape[3] // group_count), 0)
        result = self.b.tensor((x.shape[0], *sizes, channels))
        return self.b.op("CONV_2D", [x, weights, self.b.bias(channels)], [result], **attributes)

    def add_depthwise(self, x):
        kernel, sizes, attributes = self.sample_window(x)
        multiplier = self.pick([1, 2, 10] if x.shape[3] == 1 else [1, 1, 1, 2])
        channels = multiplier * x.shape[3]
        operands = [x, self.add_weights((1, *kernel, channels), 3), self.b.bias(channels)]
        result = self.b.tensor((x.shape[0], *sizes, channels))
        return self.b.op(
            "DEPTHWISE_CONV_2D", operands, [result], depth_multiplier=multiplier, **attributes
        )

    def add_transpose_conv(self, x):
        kernel, strides = ([self.pick([1, 2, 2, 3]) for _ in "hw"] for _ in range(2))
        channels = self.pick([1, 4, 9])
        shape = (x.shape[0], x.shape[1] * strides[0], x.shape[2] * strides[1], channels)
        weights = self.b.weights((channels, *kernel, x.shape[3]), 0)
        operands = [self.b.constant(shape), weights, x, self.b.bias(channels)]
        window = {"padding": "SAME", "stride_h": strides[0], "stride_w": strides[1]}
        return self.b.op("TRANSPOSE_CONV", operands, [self.b.tensor(shape)], **window)

    def add_pool(self, x):
        (height, width), sizes, attributes = self.sample_window(x, dilations=(1,))
        result = self.b.tensor((x.shape[0], *sizes, x.shape[3]))
        op_type = self.pick(["AVERAGE_POOL_2D", "AVERAGE_POOL_2D", "MAX_POOL_2D"])
        return self.b.op(
            op_type, [x], [result], filter_height=height, filter_width=width, **attributes
        )

    def add_dense(self, x):
        shape = (self.pick([1, 5, 32, 150]), x.shape[3])
        kinds = ["per tensor", "per channel", "input", "int4"] if self.is_int8 else ["per tensor"]
        kind, keeps_rank = self.pick(kinds), self.pick([False, True])
        weights = (
            self.b.input(shape)
            if kind == "input"
            else self.b.weights(
                shape, 0 if kind == "per channel" else None, bits=4 if kind == "int4" else None
            )
        )
        image_shape = (*x.shape[:3], shape[0])
        result = self.b.tensor(image_shape if keeps_rank else (x.size // shape[1], shape[0]))
        bias = self.pick([None, shape[0]])
        operands = [x, weights, bias and self.b.bias(bias)]
        self.b.op("FULLY_CONNECTED", operands, [result], keep_num_dims=keeps_rank)
        return result if keeps_rank else self.add_reshape(result, image_shape)

    def add_matmul(self, x):
        adj_y, width = self.pick([False, True]), self.pick([2, 7, 24])
        other = self.b.input((width, x.shape[3]) if adj_y else (x.shape[3], width))
        result = self.b.tensor((*x.shape[:3], width))
        return self.b.op("BATCH_MATMUL", [x, other], [result], adj_x=False, adj_y=adj_y)

    def add_reshape(self, x, shape):
        return self.b.op("RESHAPE", [x, self.b.constant(shape)], [self.b.tensor(shape)])

    def add_mean(self, x):
        result = self.b.tensor((x.shape[0], 1, 1, x.shape[3]))
        return self.b.op("MEAN", [x, self.b.constant([1, 2])], [result], keep_dims=True)

    def add_merge(self, x):
        others = [t for t in self.b.graph.tensors if t.shape == x.shape and t.data is None]
        op_type = self.pick(["ADD", "CONCATENATION", "MAXIMUM", "MUL", "SUB"])
        operands = [x, self.pick(others)]
        if op_type != "CONCATENATION":
            return self.b.op(op_type, operands, [self.b.tensor(x.shape)])
        return self.b.op(op_type, operands, [self.b.tensor((*x.shape[:3], 2 * x.shape[3]))], axis=3)


_LAYERS = ["conv", "depthwise", "conv", "depthwise", "dense", "pool", "transpose_conv", "matmul"]
_DTYPES = ["int8", "int8", "int8", "int16", "float32"]


def make_layer(seed):
    generator = LayerGenerator(seed, _DTYPES[seed % len(_DTYPES)])
    getattr(generator, f"add_{_LAYERS[seed % len(_LAYERS)]}")(generator.add_image_input())
    return generator.b.network()


def make_graph(seed):
    """Return a branching network. Every fourth has an offline plan for some of its tensors."""
    generator = LayerGenerator(seed, _DTYPES[seed % len(_DTYPES)])
    tensors = [generator.add_image_input()]
    for _ in range(generator.pick([3, 6, 12])):
        source = generator.pick([*tensors[-3:], tensors[-1]])
        names = [*_LAYERS, "mean", "merge", "merge"] if source.size < 3000 else ["pool", "mean"]
        tensors.append(getattr(generator, f"add_{generator.pick(names)}")(source))
    network = generator.b.network()
    if seed % 4:
        return network
    sizes = [-(-tensor.nbytes // 16) * 16 for tensor in tensors[::2]]
    offsets = np.cumsum([0, *sizes[:-1]]).tolist()
    return embed_offline_plan(network, dict(zip(tensors[::2], offsets, strict=True)))


def make_detection(seed):
    pick, b = random.Random(seed).choice, UncheckedGraphBuilder("float32")
    box_count, class_count, max_count = pick([6, 40, 300]), pick([1, 3, 20]), pick([3, 10])
    operands = [b.input((1, box_count, 4)), b.input((1, box_count, class_count + 1))]
    results = [b.tensor(shape) for shape in [(1, max_count, 4), *[(1, max_count)] * 2, (1,)]]
    b.op("TFLite_Detection_PostProcess", [*operands, b.weights((box_count, 4))], results)
    options = {"max_detections": max_count, "num_classes": class_count}
    options |= {"max_classes_per_detection": 1, "nms_score_threshold": 0.5}
    options |= {"nms_iou_threshold": 0.5, **{f"{name}_scale": 5.0 for name in "xyhw"}}
    (op,) = b.graph.ops
    op.is_custom, op.custom_options = True, bytes(flexbuffers.Dumps(options))
    return b.network()


def make_arena_case(name):
    """Return the network for a name such as "graph 3", "layer 17" or "CONV_2D/int4 int8"."""
    kind, parameter = name.split()
    make = {"layer": make_layer, "graph": make_graph, "detection": make_detection}.get(kind)
    return make(int(parameter)) if make else make_tflm_case(kind, parameter)
