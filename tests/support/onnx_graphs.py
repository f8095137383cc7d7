"""Seeded random ONNX graphs, in which layers alternate with ops that reorder their axes."""

import math
from contextlib import suppress

import numpy as np
import onnx
from onnx import helper, numpy_helper

ACTIVATIONS = "Relu Sigmoid Tanh LeakyRelu HardSwish HardSigmoid Elu Abs Neg Softplus Gelu".split()  # noqa: SIM905
MAX_ELEMENTS = 20_000


class RandomGraph:
    """Each `add_*` method appends a few nodes that read `x`, and returns their result."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.initializers = [], []
        shape = (self.choose(1, 1, 1, 2), self.choose(1, 3, 4, 6), *self.rng.integers(4, 10, 2))
        self.shapes = {"x": tuple(map(int, shape))}

    def choose(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def normal(self, *shape):
        return (self.rng.normal(size=shape) / math.sqrt(math.prod(shape[1:]))).astype(np.float32)

    def build(self, outputs):
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, self.shapes["x"])
        outputs = list(map(helper.make_empty_tensor_value_info, outputs))
        graph = helper.make_graph(self.nodes, "random", [x], outputs, self.initializers)
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])
        return onnx.shape_inference.infer_shapes(model, strict_mode=True)

    def node(self, op_type, *inputs, **attributes):
        """Append a node, or raise ValueError if it is invalid, empty or too large."""
        names = [item if isinstance(item, str) else self.constant(item) for item in inputs]
        name = f"{op_type.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [name], name.title(), **attributes))
        with suppress(onnx.shape_inference.InferenceError):
            dims = self.build([name]).graph.output[0].type.tensor_type.shape.dim
            shape = tuple(dim.dim_value for dim in dims)
            if min(shape, default=0) > 0 and math.prod(shape) <= MAX_ELEMENTS:
                self.shapes[name] = shape
                return name
        self.nodes.pop()
        raise ValueError(op_type)

    def constant(self, values):
        name = f"constant_{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def choose_axis(self, x):
        return int(self.rng.integers(len(self.shapes[x])))

    def choose_divisor(self, size):
        return self.choose(*(d for d in range(1, size + 1) if size % d == 0))

    def choose_window(self, x):
        sizes = self.shapes[x][2:]
        if len(sizes) not in (1, 2):
            raise ValueError(x)
        kernel = [min(self.choose(1, 2, 3, 3), size) for size in sizes]
        pads = [int(self.rng.integers(k)) for k in kernel * 2]
        pads = self.choose(pads, [0] * len(pads), [k // 2 for k in kernel * 2])
        return {"kernel_shape": kernel, "pads": pads, "strides": [self.choose(1, 2) for _ in sizes]}

    def add_conv(self, x):
        window, channels = self.choose_window(x), self.shapes[x][1]
        group = self.choose(1, 1, channels, self.choose_divisor(channels))
        count = group * self.choose(1, 2) if group > 1 else self.choose(2, 4, 8, 12)
        weights = self.normal(count, channels // group, *window["kernel_shape"])
        dilations = [self.choose(1, 1, 1, 2) for _ in window["strides"]]
        bias = [self.normal(count)] * self.choose(0, 1)
        return self.node("Conv", x, weights, *bias, group=group, dilations=dilations, **window)

    def add_conv_block(self, x):
        return self.add_activation(self.add_batch_norm(self.add_conv(x)))

    def add_conv_transpose(self, x):
        window, channels = self.choose_window(x), self.shapes[x][1]
        weights = self.normal(channels, 2, *window["kernel_shape"])
        extra = [int(self.rng.integers(stride)) for stride in window["strides"]]
        group = self.choose(1, 1, channels)
        bias = self.normal(2 * group)
        return self.node(
            "ConvTranspose", x, weights, bias, output_padding=extra, group=group, **window
        )

    def add_pool(self, x):
        window = self.choose_window(x)
        if self.choose(0, 1):
            return self.node("MaxPool", x, **window)
        return self.node("AveragePool", x, count_include_pad=self.choose(0, 1), **window)

    def add_batch_norm(self, x):
        channels = (*self.shapes[x], 1)[1]
        gain, bias, mean, deviation = (self.normal(channels) for _ in range(4))
        return self.node("BatchNormalization", x, gain, bias, mean, deviation**2 + np.float32(0.5))

    def add_activation(self, x):
        if self.choose(0, 0, 1):
            bounds = self.choose((0, 6), (-1, 1), (0, 0.7), (-0.3, 2))
            return self.node("Clip", x, *map(np.float32, bounds))
        return self.node(self.choose("Relu", "Relu", *ACTIVATIONS), x)

    def add_constant_operand(self, x):
        values = self.normal(*(self.choose(1, 1, size) for size in self.shapes[x]))
        op_type = self.choose("Add", "Sub", "Mul", "Max", "PRelu")
        return self.node(op_type, *[x, values][:: 1 if op_type == "PRelu" else self.choose(1, -1)])

    def add_residual(self, x):
        others = [name for name, shape in self.shapes.items() if len(shape) == len(self.shapes[x])]
        return self.node(self.choose("Add", "Add", "Sub", "Mul", "Min"), x, self.choose(*others))

    def add_gate(self, x):
        return self.node("Mul", self.node("Sigmoid", self.add_reduction(x, keepdims=1)), x)

    def add_reduction(self, x, keepdims=None):
        axes = sorted({self.choose_axis(x), self.choose_axis(x)})
        op_type = self.choose("ReduceMean", "ReduceMean", "ReduceSum", "ReduceMax")
        return self.node(op_type, x, axes, keepdims=keepdims or self.choose(0, 1))

    def add_concat(self, x):
        axis = self.choose_axis(x)
        parts = [
            name
            for name, shape in self.shapes.items()
            if len(shape) == len(self.shapes[x])
            and np.array_equal(np.delete(shape, axis), np.delete(self.shapes[x], axis))
        ]
        return self.node("Concat", self.choose(*parts), x, self.choose(*parts), axis=axis)

    def add_slice(self, x):
        axis = self.choose_axis(x)
        size = self.shapes[x][axis]
        start, step = int(self.rng.integers(size)), self.choose(1, 1, 2, -1)
        end = int(self.rng.integers(start, size)) + 1 if step > 0 else -size - 1
        return self.node("Slice", x, [start], [end], [axis], [step])

    def add_split(self, x):
        axis = self.choose_axis(x)
        middle = int(self.rng.integers(self.shapes[x][axis]))
        first, second = (
            self.node("Slice", x, [a], [b], [axis]) for a, b in ((0, middle), (middle, 999))
        )
        return self.node("Concat", self.add_activation(second), first, axis=axis)

    def add_gather(self, x):
        axis = self.choose_axis(x)
        indices = self.rng.integers(self.shapes[x][axis], size=self.choose((), (3,), (2, 2)))
        return self.node("Gather", x, indices, axis=axis)

    def add_pad(self, x):
        pads = [min(self.choose(0, 0, 1, 2), size - 1) for size in self.shapes[x] * 2]
        mode = self.choose("constant", "constant", "reflect", "edge")
        return self.node("Pad", x, pads, np.float32(self.choose(0, 0, 0.5)), mode=mode)

    def add_transpose(self, x):
        return self.node("Transpose", x, perm=self.rng.permutation(len(self.shapes[x])).tolist())

    def add_reshape(self, x):
        shape, remaining = [], math.prod(self.shapes[x])
        for _ in range(self.choose(1, 2, 3, 3, 4)):
            shape.append(self.choose_divisor(remaining))
            remaining //= shape[-1]
        return self.node("Reshape", x, [*shape, remaining])

    def add_shuffle(self, x):
        batch, channels, *rest = self.shapes[x]
        groups = self.node("Reshape", x, [batch, self.choose_divisor(channels), -1, *rest])
        swapped = self.node("Transpose", groups, perm=[0, 2, 1, *range(3, 3 + len(rest))])
        return self.node("Reshape", swapped, self.shapes[x])

    def add_dense(self, x):
        if self.choose(0, 1):
            x = self.node("Flatten", x)
            return self.node("Gemm", x, self.normal(6, self.shapes[x][1]), self.normal(6), transB=1)
        return self.node(
            "Add", self.node("MatMul", x, self.normal(4, self.shapes[x][-1]).T), self.normal(4)
        )

    def add_attention(self, x):
        rank = len(self.shapes[x])
        keys = self.node("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])
        return self.node("MatMul", self.node("Softmax", self.node("MatMul", x, keys)), x)

    def add_softmax(self, x):
        return self.node(
            self.choose("Softmax", "Softmax", "LogSoftmax"), x, axis=self.choose_axis(x)
        )

    def add_resize(self, x):
        transform = self.choose("asymmetric", "half_pixel", "align_corners")
        sizes = [self.choose(2 * size, 2 * size, size + 3) for size in self.shapes[x][2:]]
        if len(sizes) != 2:
            raise ValueError(x)
        options = {"mode": self.choose("nearest", "linear"), "nearest_mode": "floor"}
        shape = [*self.shapes[x][:2], *sizes]
        return self.node(
            "Resize", x, "", "", shape, coordinate_transformation_mode=transform, **options
        )

    def add_block_move(self, x):
        if len(shape := self.shapes[x]) == 4 and shape[1] % 4 == 0:
            return self.node("DepthToSpace", x, blocksize=2, mode=self.choose("DCR", "CRD"))
        if len(shape) != 4 or shape[2] % 2 or shape[3] % 2:
            raise ValueError(x)
        return self.node("SpaceToDepth", x, blocksize=2)

    def add_tile(self, x):
        return self.node("Tile", x, [self.choose(1, 1, 1, 2, 11) for _ in self.shapes[x]])


def make_random_model(seed, step_count=7):
    """Return a model with the input "x" and two outputs."""
    graph, results = RandomGraph(seed), ["x"]
    steps = [name for name in vars(RandomGraph) if name.startswith("add_")]
    steps += ["add_conv", "add_conv_block", "add_residual"] * 3
    while len(results) <= step_count:
        with suppress(ValueError):
            results.append(getattr(graph, graph.choose(*steps))(results[-1]))
    return graph.build([results[-1], graph.choose(*results[1:-1])])
