"""Lowers pooling and resize ops."""

from typing import Any

import numpy as np

from workbench.backends.cpu.codegen.opcodes import Opcode
from workbench.backends.cpu.kernels.elements import PoolKernel, ReduceOp
from workbench.backends.cpu.low_level_ir import LoweringRule, LowLevelBuilder
from workbench.backends.cpu.lowering.requantization import add_requantization
from workbench.core import ops
from workbench.core.dtypes import FLOAT32, INT32, INT64, get_dtype_range
from workbench.core.fixed_point import compute_reciprocal_scale
from workbench.core.graph import Node, Operand, Value
from workbench.core.resize import compute_resize_samples
from workbench.core.shape_checks import replace_dim


def _add_pool_kernels(
    builder: LowLevelBuilder, node: Node, x: Operand, accumulator: np.dtype, reduce_op: ReduceOp
) -> Value:
    kernel, stride, pad = (node.attributes[name] for name in ("kernel", "stride", "pad"))
    shape, pad_before = node.output.shape, pad[::2]
    images, height, width, channels = x.shape
    lanes = builder.target.count_lanes(x.dtype)
    overlaps = kernel[1] > stride[1] * (1 if channels % lanes else 2)
    if min(kernel) > 1 and (overlaps or channels < lanes):
        # Separable pooling, vertical first: windows share these results, and rows fill vectors.
        rows, pooled = (images, height, 1, width * channels), (*shape[:2], 1, width * channels)
        loop_nest = PoolKernel(
            rows,
            pooled,
            (kernel[0], 1),
            (stride[0], 1),
            (pad[0], 0),
            x.dtype,
            accumulator,
            reduce_op,
        )
        x = builder.add_loop_nest(loop_nest, [x], (*shape[:2], width, channels), accumulator)
        kernel, stride, pad_before = (1, kernel[1]), (1, stride[1]), (0, pad[2])
    loop_nest = PoolKernel(
        x.shape, shape, kernel, stride, pad_before, x.dtype, accumulator, reduce_op
    )
    return builder.add_loop_nest(loop_nest, [x], shape, accumulator)


def _lower_max_pool2d(builder: LowLevelBuilder, node: Node, x: Operand) -> Operand:
    return _add_pool_kernels(
        builder, node, x, x.dtype, ReduceOp(Opcode.MAXIMUM, node.attributes["nan_mode"])
    )


def _count_window_elements(node: Node, x: Operand) -> np.ndarray:
    """Return the element count of each window as [1, H, W, 1], or a scalar if all are equal."""
    kernel, stride, pad = (node.attributes[name] for name in ("kernel", "stride", "pad"))
    sides = []
    for axis in (0, 1):
        start = np.arange(node.output.shape[1 + axis]) * stride[axis] - pad[2 * axis]
        sides.append(np.minimum(start + kernel[axis], x.shape[1 + axis]) - np.maximum(start, 0))
    counts = np.outer(*sides)[None, :, :, None]
    return np.asarray(counts.max()) if counts.min() == counts.max() else counts


def _lower_avg_pool2d(builder: LowLevelBuilder, node: Node, x: Operand) -> Operand:
    counts, add = _count_window_elements(node, x), ReduceOp(Opcode.ADD)
    if x.dtype.kind == "f":
        return builder.apply(
            Opcode.DIV, _add_pool_kernels(builder, node, x, x.dtype, add), counts.astype(x.dtype)
        )
    input_zp, output_zp = node.attributes["input_zp"], node.attributes["output_zp"]
    low, high = get_dtype_range(x.dtype)
    max_abs = int(counts.max()) * (high - low)
    accumulator = INT32 if max_abs < 2**30 else INT64
    sums = _add_pool_kernels(builder, node, x, accumulator, add)
    if input_zp:
        sums = builder.apply(Opcode.SUB, sums, (counts * input_zp).astype(accumulator))
    if node.attributes["rounding"] == "reciprocal":
        builder.max_abs[sums] = max_abs
        multiplier, shift = compute_reciprocal_scale(counts)
        return add_requantization(
            builder, sums, x.dtype, multiplier=multiplier, shift=shift, output_zp=output_zp
        )
    if max_abs < 2**22:  # a float32 quotient then rounds correctly at every tie
        means = builder.apply(Opcode.DIV, builder.cast(sums, FLOAT32), counts.astype(FLOAT32))
        return ops.quantize(
            means, scale=1.0, zero_point=output_zp, dtype=x.dtype, rounding="half_away"
        )
    half, negative = (counts // 2).astype(accumulator), ops.greater(0, sums)
    means = ops.intdiv(ops.add(sums, ops.select(negative, -half, half)), counts.astype(accumulator))
    return builder.apply(Opcode.SATURATE, ops.add(means, output_zp), dtype=x.dtype)


def _gather_along_axis(x: Any, axis: int, indices: np.ndarray) -> Any:
    repeats = len(indices) // x.shape[axis]
    if repeats and np.array_equal(indices, np.arange(x.shape[axis]).repeat(repeats)):  # only a view
        rows = ops.reshape(x, shape=(*x.shape[: axis + 1], 1, *x.shape[axis + 1 :]))
        tiled = ops.tile(rows, multiples=replace_dim((1,) * 5, axis + 1, repeats))
        return ops.reshape(tiled, shape=replace_dim(x.shape, axis, len(indices)))
    outer = x.shape[0] * (x.shape[1] if axis == 2 else 1)
    rows = ops.reshape(x, shape=(outer, x.shape[axis], x.size // outer // x.shape[axis]))
    gathered = ops.gather(rows, np.broadcast_to(indices.astype(INT32), (outer, len(indices))))
    return ops.reshape(gathered, shape=replace_dim(x.shape, axis, len(indices)))


def _lower_resize(builder: LowLevelBuilder, node: Node, x: Operand) -> Operand:
    """Resize one axis after the other. The core op begins with the width."""
    scale, offset, border = (node.attributes[name] for name in ("scale", "offset", "border"))
    dtype = node.output.dtype
    # Rows are cheaper to gather, so they go first if that leaves fewer and changes no result.
    is_exact = dtype.kind != "f" or node.attributes["mode"] == "nearest"
    for axis in (1, 2) if is_exact and node.output.shape[1] < x.shape[1] else (2, 1):
        numerator, denominator = scale[2 * axis - 2 : 2 * axis]
        first, second, fraction = compute_resize_samples(
            x.shape[axis], numerator, denominator, offset[axis - 1], border[axis - 1]
        )
        if node.attributes["mode"] == "nearest":
            x = _gather_along_axis(x, axis, np.where(2 * fraction >= numerator, second, first))
            continue
        fractions = np.stack([numerator - fraction, fraction]) / (
            numerator if dtype.kind == "f" else 1
        )
        weights = fractions.astype(dtype).reshape(
            2, 1, *replace_dim((1, 1, 1), axis - 1, len(fraction))
        )
        near, far = (
            ops.mul(ops.cast(_gather_along_axis(x, axis, indices), dtype=dtype), weight)
            for indices, weight in zip((first, second), weights, strict=True)
        )
        x = ops.add(near, far)
    return x


RULES: dict[str, LoweringRule] = {
    "avg_pool2d": _lower_avg_pool2d,
    "max_pool2d": _lower_max_pool2d,
    "resize": _lower_resize,
}
