"""Seeded ops of every kind: each runs on the NPU, and is bit-exact with the reference backend."""

import numpy as np
import pytest

import workbench as wb
from tests.support.npu_graphs import (
    CoreGraphBuilder,
    assert_equals_reference,
    compile_for_npu,
    get_machine_options,
)
from tests.support.shared import select_quick_cases
from workbench.core import compose, ops
from workbench.core.fixed_point import quantize_multiplier
from workbench.lowering.lowerer import lower


class RandomOps(CoreGraphBuilder):
    """Each `trace_` method returns the result of one op with random attributes."""

    def draw(self, low, high, count=None):
        return np.asarray(self.rng.integers(low, high, count, endpoint=True)).tolist()

    def pick(self, *choices):
        return choices[self.draw(0, len(choices) - 1)]

    def add_image(self, depth=None, min_size=1):
        height, width = self.draw(min_size, min_size + 12, 2)
        return self.add_input(self.pick(1, 1, 2), height, width, depth or self.pick(1, 3, 20))

    def draw_zero_point(self):
        return 0 if self.dtype == np.int16 else self.make_random(()).item()

    def requantize(self, x, scale, rounding=None):
        multiplier, shift = quantize_multiplier(scale)
        return ops.rescale(
            x,
            multiplier=multiplier,
            shift=shift,
            dtype=self.dtype,
            output_zp=self.draw_zero_point(),
            rounding=rounding or self.pick("single", "double"),
        )

    def apply_filter(self, convolve, x, shape, channel_count, **attributes):
        weights = self.make_random(shape, np.int8)
        bias_dtype = np.int64 if self.dtype == np.int16 else np.int32
        bias = np.array(self.draw(-999, 999, channel_count), bias_dtype)
        zero_points = {"input_zp": self.draw_zero_point(), "weight_zp": self.pick(0, 0, -100)}
        sums = convolve(x, weights, bias, **zero_points, **attributes)
        scales = self.rng.uniform(0.5, 1, channel_count) / (weights.size / channel_count) ** 0.5
        return self.requantize(sums, scales / 100)

    def draw_window(self):
        return {
            "stride": self.draw(1, 6, 2),
            "dilation": [self.pick(1, 1, 2, 3, 4) for _ in "yx"],
            "pad": [self.pick(0, 0, 1, 2, 5) for _ in range(4)],
        }

    def trace_convolution(self):
        groups, depth, count = self.pick(1, 1, 2), self.pick(1, 3, 16), self.pick(1, 5, 16, 35)
        x, shape = self.add_image(groups * depth, 13), (groups * count, *self.draw(1, 4, 2), depth)
        return self.apply_filter(
            ops.conv2d, x, shape, groups * count, groups=groups, **self.draw_window()
        )

    def trace_patch_embedding(self):
        stride, pad = self.draw(4, 6), self.pick(0, 0, 1, 3)
        x = self.add_input(1, 2 * stride, 3 * stride + self.pick(0, 0, 1), 3)
        shape = (8, stride, stride + self.pick(0, 1), 3)
        return self.apply_filter(ops.conv2d, x, shape, 8, stride=[stride] * 2, pad=[pad] * 4)

    def trace_depthwise(self):
        x, multiplier = self.add_image(min_size=13), self.pick(1, 1, 3)
        shape = (*self.draw(1, 4, 2), x.shape[3], multiplier)
        return self.apply_filter(
            ops.depthwise_conv2d, x, shape, x.shape[3] * multiplier, **self.draw_window()
        )

    def trace_transposed_convolution(self):
        x = self.add_image(min_size=5)
        shape, geometry = (6, *self.draw(1, 5, 2), x.shape[3]), self.draw(-2, 3, 4)
        return self.apply_filter(
            ops.transpose_conv2d, x, shape, 6, stride=self.draw(1, 3, 2), out_pad=geometry
        )

    def trace_matmul(self):
        a = self.add_input(self.pick(1, 2), self.pick(1, 3), self.draw(1, 5), 7)
        shape = (self.pick(1, 2), 1, 7, self.draw(1, 18))
        is_constant = self.dtype == np.int16 or self.pick(True, False)
        b = self.make_random(shape, np.int8) if is_constant else self.add_input(*shape)
        return self.requantize(ops.matmul(a, b, a_zp=self.draw_zero_point(), b_zp=3), 0.004)

    def trace_pool(self):
        kernel = self.draw(1, 6, 2)
        pad = [self.draw(0, size - 1) for size in kernel for _ in "ab"]
        geometry = {"kernel": kernel, "stride": self.draw(1, 5, 2), "pad": pad}
        if rounding := self.pick(None, "reciprocal", "half_away"):
            return ops.avg_pool2d(self.add_image(min_size=6), rounding=rounding, **geometry)
        return ops.max_pool2d(self.add_image(min_size=6), **geometry)

    def trace_reduction(self):
        x, axes = self.add_image(), set(self.draw(0, 3, 2))
        if reduce := self.pick(None, None, ops.reduce_max, ops.reduce_min):
            return compose.reduce_axes(reduce, x, axes)
        centered = ops.sub(ops.cast(x, dtype=np.int32), self.draw_zero_point())
        return self.requantize(compose.reduce_axes(ops.reduce_sum, centered, axes), 0.07)

    def trace_movement(self):
        x = self.add_input(*self.draw(1, 4, self.draw(1, 5)), dtype=self.pick(None, np.int32))
        axis = self.draw(0, x.ndim - 1)
        return self.pick(
            lambda: ops.transpose(x, perms=self.rng.permutation(x.ndim).tolist()),
            lambda: ops.reverse(x, axis=axis),
            lambda: ops.tile(x, multiples=self.draw(1, 3, x.ndim)),
            lambda: ops.pad(x, padding=self.draw(0, 2, (x.ndim, 2)), value=7),
            lambda: ops.concat(x, self.make_random(x.shape, x.dtype), x, axis=axis),
            lambda: compose.mirror_pad(x, self.draw(1, 2, (x.ndim, 2)), "symmetric"),
        )()

    def trace_resize(self):
        x, (y_factor, x_factor) = self.add_image(min_size=2), self.draw(1, 4, 2)
        is_bilinear = self.dtype != np.int16 and self.pick(True, False)
        return ops.resize(
            x,
            scale=(2 * y_factor, 2, 2 * x_factor, self.pick(2, 4)),
            offset=(self.pick(0, 1 - y_factor), 0),
            border=(self.pick(0, y_factor - 1), 0),
            mode="bilinear" if is_bilinear else "nearest",
        )

    def trace_arithmetic(self):
        """Operands are scaled as ONNX does; those of TFLite and TOSA have tests of their own."""
        x = self.add_image()
        shape = [self.pick(1, size, size) for size in x.shape]
        operands = [x, self.pick(lambda: self.add_input(*shape), lambda: self.make_random(shape))()]
        combine = self.pick(ops.add, ops.sub, ops.mul)
        factor = 1 if combine is ops.mul else 2.0 ** (28 - 8 * self.dtype.itemsize)
        scaled = []
        for operand in operands[:: self.pick(1, -1)]:
            ratio = 1 if combine is ops.mul else factor * self.rng.uniform(0.1, 1)
            multiplier, shift = quantize_multiplier(ratio)
            scale = {"multiplier": multiplier, "shift": shift, "input_zp": self.draw_zero_point()}
            scaled.append(ops.rescale(operand, dtype=np.int32, **scale))
        output_scale = 256.0**-self.dtype.itemsize if combine is ops.mul else 1 / factor
        return self.requantize(combine(*scaled), output_scale, self.pick(None, "half_even"))

    def trace_ties(self):
        total = ops.add(*(ops.cast(self.add_input(200), dtype=np.int32) for _ in "ab"))
        return self.requantize(total, self.pick(0.5, 0.25, 0.375), "half_even")

    def trace_shift(self):
        x = self.add_input(50, dtype=np.int32)
        return self.pick(
            lambda: ops.logical_left_shift(x, np.int32(self.draw(0, 31, 50))),
            lambda: ops.arithmetic_right_shift(x, np.int32(self.draw(0, 31, 50)), round=True),
            lambda: ops.arithmetic_right_shift(x, self.draw(0, 31)),
            lambda: ops.mul(x, 1 << self.draw(1, 30)),
        )()

    def trace_wrapping(self):
        if combine := self.pick(None, ops.add, ops.sub, ops.mul):
            return combine(self.add_input(99), self.add_input(99))
        return ops.cast(self.add_input(99, dtype=np.int32), dtype=self.dtype)

    def trace_table(self):
        if self.dtype == np.int16:
            return ops.table(self.add_image(), self.make_random(513) // 2)
        dtype = self.pick(np.int8, np.uint8, np.int16, np.int32)
        return ops.table(self.add_image(), self.make_random(256, dtype))


KINDS = [name for name in vars(RandomOps) if name.startswith("trace_")]
CASES = [(kind, seed) for kind in KINDS for seed in range(12)]


def assert_random_op_is_exact(kind, seed):
    net = RandomOps(seed, (np.int8, np.uint8, np.int16)[seed % 3])
    graph = net.build(net.add_op("OP", getattr(net, kind)()))
    options = {"sram": (None, "min")[seed % 2], **get_machine_options(seed // 3)}
    executable = compile_for_npu(graph, check=True, **options)
    assert executable.schedule.fallbacks.reason.tolist() == []
    assert_equals_reference(graph, executable)


@pytest.mark.parametrize("case", select_quick_cases(CASES, 30))
def test_random_op_equals_reference(case):
    assert_random_op_is_exact(*case)


def list_kernel_operations(model):
    graph = lower(model.network)
    executable = compile_for_npu(graph, check=True)
    assert_equals_reference(graph, executable)
    names = executable.schedule.commands.table.operation
    return [name for name in names if "DMA" not in name and "WAIT" not in name]


def add_constant(builder, shape, scale, dtype="int8"):
    values = np.random.default_rng(0).integers(-127, 128, shape).astype(dtype)
    return builder.constant(values, scale=scale, zero_point=0)


def test_pad_and_activations_are_fused_into_a_convolution():
    builder, qparams = wb.Builder(), {"scale": 0.05, "zero_point": 9}
    x = builder.pad(
        builder.input((1, 8, 8, 4), "int8", **qparams), [[0, 0], [1, 1], [0, 1], [0, 0]]
    )
    operands = add_constant(builder, (4, 3, 3, 4), 0.002), add_constant(builder, 4, 1e-4, "int32")
    x = builder.conv_2d(x, *operands, stride=2, padding="VALID", **qparams)
    model = builder.build(builder.hard_swish(builder.relu(x), **qparams))
    assert list_kernel_operations(model) == ["CONVOLUTION"]


@pytest.mark.parametrize(
    ("dtype", "constant_scale"), [("int8", None), ("int16", None), ("int8", 0.013), ("int8", 0.9)]
)
def test_quantized_subtraction_is_one_operation(dtype, constant_scale):
    builder = wb.Builder()
    a = builder.input((1, 16, 16, 8), dtype, scale=0.1, zero_point=0)
    b = (
        add_constant(builder, 8, constant_scale)
        if constant_scale
        else builder.input((1, 1, 16, 1), dtype, scale=0.07, zero_point=0)
    )
    model = builder.build(builder.sub(b, a, scale=0.3, zero_point=0))
    assert list_kernel_operations(model) == ["SUB"]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_softmax_is_exact_for_equal_dominant_and_random_scores(dtype):
    builder, bounds = wb.Builder(), np.iinfo(dtype)
    model = builder.build(
        builder.softmax(builder.input((64, 16), dtype, scale=40 / bounds.max, zero_point=0))
    )
    scores = np.random.default_rng(0).integers(0, 20, (64, 16)).astype(dtype)
    for row in range(17):  # sums of exponentials that are whole numbers, powers of two among them
        scores[row] = np.where(np.arange(16) < row, bounds.max, bounds.min)
    graph = lower(model.network)
    executable = compile_for_npu(graph, check=True)
    assert executable.schedule.fallbacks.empty
    assert_equals_reference(graph, executable, [scores])
