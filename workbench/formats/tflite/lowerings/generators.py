"""Ops that generate a tensor from sizes: shapes, ranges, fills and random samples."""

import math

import numpy as np

from workbench.core import compose, ops
from workbench.core.dtypes import FLOAT32, INT32, INT64
from workbench.core.graph import Operand
from workbench.core.op_definition import check_size, require
from workbench.core.shape_checks import check_at_least, check_rank
from workbench.formats.tflite.lowerings.operands import (
    get_fill_value,
    get_int,
    get_int_list,
    get_output_tensor,
)
from workbench.formats.tflite.lowerings.registry import lowers
from workbench.lowering.context import LoweringContext


@lowers("SHAPE")
def lower_shape(ctx: LoweringContext) -> Operand:
    ctx.get_attribute("out_type", None)  # redundant with the output's dtype
    return np.array(ctx.input(0).shape, get_output_tensor(ctx).dtype)


@lowers("RANK")
def lower_rank(ctx: LoweringContext) -> Operand:
    return np.array(ctx.input(0).ndim, INT32)


@lowers("BROADCAST_ARGS")
def lower_broadcast_args(ctx: LoweringContext) -> Operand:
    first, second = get_int_list(ctx, 0), get_int_list(ctx, 1)
    return np.array(np.broadcast_shapes(first, second), ctx.get_tensor(0).dtype)


@lowers("ZEROS_LIKE")
def lower_zeros_like(ctx: LoweringContext) -> Operand:
    x = ctx.input(0)
    return np.full(x.shape, get_fill_value(ctx), x.dtype)


@lowers("FILL")
def lower_fill(ctx: LoweringContext) -> Operand:
    return compose.broadcast_to(compose.reshape(ctx.input(1), ()), get_int_list(ctx, 0))


@lowers("RANGE")
def lower_range(ctx: LoweringContext) -> Operand:
    start, limit, delta = (ctx.constant(index).reshape(()) for index in range(3))
    require(
        delta != 0 and (limit == start or (limit > start) == (delta > 0)),
        f"the range never ends: start={start}, limit={limit}, delta={delta}.",
    )
    span = limit - start if start.dtype.kind == "f" else int(limit) - int(start)
    count = math.ceil(span / delta)
    check_size((count,), start.dtype, "the result")
    # The kernels add delta repeatedly, so float rounding errors accumulate.
    return np.cumsum(np.append(start, np.full(count, delta)), dtype=start.dtype)[:count]


def _sample_uniform(ctx: LoweringContext, shape: list[int]) -> Operand:
    """Return samples determined by the op's seeds and its run count since the last reset."""
    check_at_least(0, shape=tuple(shape))
    key = f"draws/{get_output_tensor(ctx).name}/{get_output_tensor(ctx).index}"
    run_count = ctx.read_state(key, np.zeros((), INT64))
    ctx.write_state(key, ops.add(run_count, 1))
    seeds = ctx.get_attribute("seed", 0), ctx.get_attribute("seed2", 0)
    # Two ops without seeds must still give different samples.
    seed = hash(seeds if any(seeds) else (0, 0, get_output_tensor(ctx).index))
    return ops.random_uniform(run_count, shape=shape, seed=seed)


@lowers("RANDOM_UNIFORM")
def lower_random_uniform(ctx: LoweringContext) -> Operand:
    return _sample_uniform(ctx, get_int_list(ctx, 0))


@lowers("RANDOM_STANDARD_NORMAL")
def lower_random_standard_normal(ctx: LoweringContext) -> Operand:
    """Lower by the Box-Muller transform."""
    shape = get_int_list(ctx, 0)
    radius_samples, angle_samples = compose.split(_sample_uniform(ctx, [2, *shape]), [1, 1], 0)
    radius = ops.sqrt(ops.mul(ops.log(ops.sub(1, radius_samples)), -2))
    return compose.reshape(ops.mul(radius, ops.cos(ops.mul(angle_samples, 2 * math.pi))), shape)


@lowers("MULTINOMIAL")
def lower_multinomial(ctx: LoweringContext) -> Operand:
    """Sample by inverse CDF: count the cumulative weights that a uniform sample reaches."""
    logits, count = compose.cast(ctx.input(0), FLOAT32), get_int(ctx, 1)
    check_rank(logits, 2)
    batch, classes = logits.shape
    require(classes, f"the logits need at least one class, got shape {logits.shape}.")
    weights = ops.exp(ops.sub(logits, ops.reduce_max(logits, axis=1)))
    cumulative_weights = compose.reshape(ops.cumsum(weights, axis=1), (batch, 1, classes))
    boundaries, total_weight = compose.split(cumulative_weights, [classes - 1, 1], 2)
    is_reached = ops.greater_equal(
        ops.mul(_sample_uniform(ctx, [batch, count, 1]), total_weight), boundaries
    )
    samples = compose.reduce_axes(
        ops.reduce_sum, ops.cast(is_reached, dtype=INT32), [2], keepdims=False
    )
    return compose.cast(samples, get_output_tensor(ctx).dtype)
