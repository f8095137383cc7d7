"""Seeded random cases for the Cortex-M layers other than convolutions, and their check."""

import numpy as np

from tests.support.cortex_m import KernelRun, run_kernels
from tests.support.cpu_cases import (
    make_array,
    make_quantized_add_case,
    pick,
    pick_sizes,
    pick_zero_point,
)
from tests.support.cpu_checks import make_graph
from workbench.backends.cortex_m.lowering import lower_graph
from workbench.backends.cortex_m.ops import OpLayer
from workbench.core import compose, ops
from workbench.core.fixed_point import quantize_multiplier
from workbench.core.graph import Value
from workbench.targets.target import CPUS


def compute_values(graph, arrays):
    """Return the reference's result for every value of `graph`."""
    values = dict(zip(graph.inputs, arrays, strict=True))
    for node in graph.iterate_nodes():
        operands = [values[x] if isinstance(x, Value) else x for x in node.inputs]
        with np.errstate(all="ignore"):
            values.update(zip(node.outputs, node.compute(operands), strict=True))
    return values


def check_graphs(cases, cpu, row_counts=(None, 1, 2), measures=False):
    """Assert that every `OpLayer` of each (graph, inputs) in `cases` is exact on its last image.

    Returns:
        The kernels, their costs if `measures`, and the library.
    """
    runs, expected_outputs, labels = [], [], []
    for index, (graph, arrays) in enumerate(cases):
        values = compute_values(graph, arrays)
        for layer in (x for x in lower_graph(graph).layers if isinstance(x, OpLayer)):
            kernel = layer.create_kernel(CPUS[cpu].kernels)
            images = [values[item.value].reshape(-1, *item.shape)[-1] for item in layer.inputs]
            for row_count in row_counts:
                runs.append(KernelRun(kernel, images, row_count, is_in_place=row_count is None))
                expected_outputs.append(values[layer.output].reshape(-1, *layer.output_shape)[-1])
                labels.append(f"case {index}, {layer.group}, stripes of {row_count} rows")
    assert runs
    outputs, costs, library = run_kernels(runs, cpu, measures)
    for output, expected, label in zip(outputs, expected_outputs, labels, strict=True):
        np.testing.assert_array_equal(output, expected, label)
    return [run.kernel for run in runs], costs, library


def make_cases(generator, seeds):
    pairs = (generator(np.random.default_rng(seed)) for seed in seeds)
    return [(make_graph(arrays, stage), arrays) for arrays, stage in pairs]


def _pick_byte_dtype(rng):
    return pick(rng, "int8", "int8", "uint8")


def _pick_shape(rng):
    depth = pick(rng, 1, 2, 3, 7, 16, 20, 33, 70, 131)
    return (*pick_sizes(rng, pick(rng, 0, 1, 2, 3), 5), depth)


def _make_requantization(rng, factor, dtype):
    multiplier, shift = quantize_multiplier(pick(rng, factor, 2.0 ** round(np.log2(factor))))
    rounding = pick(rng, "single", "double", "half_even")
    attributes = {"output_zp": pick_zero_point(rng, dtype), "rounding": rounding, "dtype": dtype}
    return lambda x: ops.rescale(x, multiplier=multiplier, shift=shift, **attributes)


def _center(x, zero_point):
    return ops.sub(ops.cast(x, dtype="int32"), zero_point)


def make_pool_case(rng):
    kernel, dtype = pick(rng, (2, 2), pick_sizes(rng, 2, 5), (17, 18)), _pick_byte_dtype(rng)
    pad = tuple(int(rng.integers(size)) * pick(rng, 0, 1) for size in kernel for _ in range(2))
    sizes = np.add(kernel, pick_sizes(rng, 2, 6, 0))
    x = make_array(rng, (pick(rng, 1, 2), *sizes, _pick_shape(rng)[-1]), dtype, edges=True)
    attributes = {"kernel": kernel, "stride": pick_sizes(rng, 2, 3)}
    attributes["pad"] = pick(rng, pad, (0, 0, 0, 0))
    if pick(rng, True, False):
        return [x], lambda x: ops.max_pool2d(x, **attributes)
    attributes |= {name: pick_zero_point(rng, dtype) for name in ("input_zp", "output_zp")}
    attributes["rounding"] = pick(rng, "reciprocal", "half_away")
    return [x], lambda x: ops.avg_pool2d(x, **attributes)


def make_window_sum_case(rng):
    """Return an average pool as ONNX's QDQ groups lower it."""
    kernel, dtype = pick_sizes(rng, 2, 3), _pick_byte_dtype(rng)
    x = make_array(rng, (1, *pick_sizes(rng, 2, 8, 3), _pick_shape(rng)[-1]), dtype)
    ones = np.ones((*kernel, x.shape[3], 1), np.int8)
    attributes = {"stride": pick_sizes(rng, 2, 2), "input_zp": pick_zero_point(rng, dtype)}
    attributes["pad"] = [int(rng.integers(size)) for size in kernel for _ in range(2)]
    requantize = _make_requantization(rng, rng.uniform(0.5, 1) / np.prod(kernel), dtype)
    return [x], lambda x: requantize(ops.depthwise_conv2d(x, ones, **attributes))


def make_mean_case(rng):
    dtype = _pick_byte_dtype(rng)
    shape = pick(rng, _pick_shape(rng), _pick_shape(rng), (1, 20, 30, 5), (2, 257, 3))
    x, zero_point = make_array(rng, shape, dtype, edges=True), pick_zero_point(rng, dtype)
    axes = rng.choice(len(shape), pick(rng, 1, 2)).tolist()
    count = np.prod([shape[axis] for axis in set(axes)])
    requantize = _make_requantization(rng, rng.uniform(0.3, 2) / count, dtype)
    keepdims = pick(rng, True, False)
    return [x], pick(
        rng,
        *[lambda x: requantize(compose.reduce_axes(ops.reduce_sum, _center(x, zero_point), axes))]
        * 2,
        lambda x: compose.reduce_axes(ops.reduce_max, x, axes, keepdims),
        lambda x: ops.sub(x, compose.reduce_axes(ops.reduce_min, x, axes)),
    )


def make_product_case(rng):
    """Return a quantized product or sum, whose operands may broadcast or be constant."""
    dtype, shape = _pick_byte_dtype(rng), _pick_shape(rng)
    shapes = [pick(rng, shape, tuple(pick(rng, 1, size) for size in shape)) for _ in range(2)]
    arrays = [make_array(rng, each, dtype, edges=True) for each in shapes]
    zero_points = [pick_zero_point(rng, dtype) for _ in arrays]
    combine, factor = pick(rng, (ops.mul, 0.01), (ops.mul, 0.004), (ops.sub, 0.5))
    requantize = _make_requantization(rng, factor * rng.uniform(0.5, 1), dtype)
    constants = pick(rng, [], [], arrays[1:])
    return arrays[: 2 - len(constants)], lambda *inputs: requantize(
        combine(*map(_center, (*inputs, *constants), zero_points, strict=True))
    )


def make_rescale_case(rng):
    """Return a rescale of integers that are too wide for a table, at any shift."""
    source, dtype = pick(rng, "int16", "int32"), pick(rng, "int8", "uint8", "int16", "int32")
    x = make_array(rng, 301, source, edges=True)
    x >>= rng.integers(0, 8 * x.itemsize, x.shape).astype(source)
    attributes = {
        "multiplier": pick(rng, int(rng.integers(2**31)), 1 << int(rng.integers(31)), 3 << 29),
        "shift": pick(rng, int(rng.integers(1, 63)), int(rng.integers(28, 40))),
        "input_zp": pick_zero_point(rng, source) * (source == "int16"),
        "output_zp": pick_zero_point(rng, dtype) * (dtype != "int32"),
        "rounding": pick(rng, "single", "double", "half_even"),
    }
    return [x], lambda x: ops.rescale(x, dtype=dtype, **attributes)


def make_integer_case(rng):
    """Return one pointwise op of two integers, which may wrap around."""
    dtype, shape = pick(rng, "int8", "uint8", "int16", "int32"), _pick_shape(rng)
    arrays = [make_array(rng, shape, dtype, edges=True) for _ in range(2)]
    table = make_array(rng, 256, dtype)
    return arrays, pick(
        rng,
        *(ops.add, ops.sub, ops.mul, ops.maximum, ops.minimum, ops.bitwise_xor),
        *(ops.logical_left_shift, ops.arithmetic_right_shift, ops.greater_equal),
        lambda a, b: ops.arithmetic_right_shift(a, b, round=True),
        lambda a, b: ops.select(ops.greater(a, b), ops.abs(a), ops.negate(ops.bitwise_not(b))),
        lambda a, b: ops.bitwise_or(ops.table(ops.cast(a, dtype="int8"), table), b),
    )


def make_table_case(rng):
    x = make_array(rng, _pick_shape(rng), _pick_byte_dtype(rng))
    table = make_array(rng, 256, pick(rng, "int8", "uint8", "int16", "float32"))
    return [x], pick(
        rng,
        lambda x: ops.table(x, table),
        lambda x: ops.dequantize(x, scale=0.3, zero_point=5),
        lambda x: ops.clamp(x, min_val=3, max_val=90),
    )


def make_quantize_case(rng):
    """Return the floats around every tie, and special ones."""
    scale = np.float32(pick(rng, 1 / 255, 0.25, 10 ** rng.uniform(-6, 4), 2.0**-99))
    ties = (np.arange(-260, 260, dtype=np.float32) + np.float32(0.5)) * scale
    neighbors = ties.view(np.int32)[:, None] + np.arange(-2, 3, dtype=np.int32)
    special = np.array([np.nan, -np.nan, np.inf, -np.inf, 0, -0.0, 1e-45, 3e38], np.float32)
    parts = neighbors.ravel(), special.view(np.int32), make_array(rng, 203, "int32")
    dtype = _pick_byte_dtype(rng)
    attributes = {"scale": scale, "zero_point": pick_zero_point(rng, dtype), "dtype": dtype}
    attributes["rounding"] = pick(rng, "half_even", "half_away")
    return [np.concatenate(parts).view(np.float32)], lambda x: ops.quantize(x, **attributes)


def make_movement_case(rng):
    x = make_array(rng, _pick_shape(rng), pick(rng, "int8", "int8", "int16", "float32"))
    axis = int(rng.integers(x.ndim))
    start = [int(rng.integers(size)) * pick(rng, 0, 1) for size in x.shape]
    step = [pick(rng, 1, 1, 1, 2, -1) for _ in start]
    size = [len(range(n)[i::by]) for n, i, by in zip(x.shape, start, step, strict=True)]
    other_shape = [pick(rng, 1, 3, 4) if i == axis else n for i, n in enumerate(x.shape)]
    other, constant = (make_array(rng, other_shape, x.dtype) for _ in range(2))
    padding = [[pick(rng, 0, 0, 1, 4) for _ in range(2)] for _ in start]
    indices = rng.integers(x.shape[axis], size=5).astype(np.int32)
    return [x, other], pick(
        rng,
        lambda x, _: ops.transpose(x, perms=rng.permutation(x.ndim).tolist()),
        lambda x, _: ops.reverse(x, axis=axis),
        lambda x, _: ops.tile(x, multiples=pick_sizes(rng, x.ndim, 3)),
        lambda x, _: compose.take(x, indices, axis),
        *[lambda x, _: ops.slice(x, start=start, size=size, step=step)] * 2,
        *[lambda x, _: ops.pad(x, padding=padding, value=-3)] * 2,
        *[lambda x, other: ops.concat(other, x, constant, axis=axis)] * 2,
    )


def make_resize_case(rng):
    dtype = _pick_byte_dtype(rng)
    x = make_array(rng, (*pick_sizes(rng, 3, 4, 2), _pick_shape(rng)[-1]), dtype)
    attributes = {"scale": pick_sizes(rng, 4, 6), "offset": pick_sizes(rng, 2, 0, -2)}
    attributes["border"] = pick_sizes(rng, 2, 2, 0)
    requantize = _make_requantization(rng, 0.9 / np.prod(attributes["scale"][::2]), dtype)
    return [x], pick(
        rng,
        lambda x: ops.resize(x, mode="nearest", **attributes),
        lambda x: ops.resize(x, mode="bilinear", **attributes),
        lambda x: requantize(ops.resize(x, mode="bilinear", **attributes)),
    )


CASE_GENERATORS = [
    *(make_pool_case, make_window_sum_case, make_mean_case, make_resize_case, make_movement_case),
    *(make_quantized_add_case, make_product_case, make_rescale_case, make_integer_case),
    *(make_table_case, make_quantize_case),
]
