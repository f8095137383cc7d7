"""Reductions, softmax and normalizations."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from workbench.core import compose, ops
from workbench.core.dtypes import BOOL, FLOAT64, FLOATS, INT64
from workbench.core.graph import Operand, Value
from workbench.core.op_definition import composite
from workbench.errors import InvalidModelError, UnsupportedError
from workbench.formats.onnx.lowerings import layout
from workbench.formats.onnx.lowerings.elementwise import divide, log1p
from workbench.formats.onnx.lowerings.indexing import make_iota
from workbench.formats.onnx.lowerings.operands import (
    get_constant_list,
    get_enum_attribute,
    get_operand,
    get_opset,
    get_scalar,
    normalize_axes,
    widen_float,
    with_wide_floats,
)
from workbench.formats.onnx.lowerings.registry import LOWERINGS, lowers
from workbench.formats.onnx.lowerings.shapes import flatten_to_matrix
from workbench.lowering.context import LoweringContext
from workbench.lowering.lowerer import LazyOperand

Reduction = Callable[[Operand, Sequence[int]], Operand]

_reduce_sum = partial(compose.reduce_axes, ops.reduce_sum)


def _reduce_mean(x: Operand, axes: Sequence[int]) -> Operand:
    count = math.prod(x.shape[axis] for axis in axes)
    return divide(_reduce_sum(x, axes), np.asarray(count, x.dtype))


def _reduce_max(x: Operand, axes: Sequence[int]) -> Operand:
    return compose.reduce_axes(ops.reduce_any if x.dtype == BOOL else ops.reduce_max, x, axes)


def _reduce_min(x: Operand, axes: Sequence[int]) -> Operand:
    return compose.reduce_axes(ops.reduce_all if x.dtype == BOOL else ops.reduce_min, x, axes)


def _reduce_log_sum_exp(x: Operand, axes: Sequence[int]) -> Operand:
    maximum = _reduce_max(x, axes)
    maximum = ops.select(ops.equal(ops.abs(maximum), math.inf), 0, maximum)
    return ops.add(ops.log(_reduce_sum(ops.exp(ops.sub(x, maximum)), axes)), maximum)


def _with_integer_support(reduction: Reduction) -> Reduction:
    """Wrap a float `reduction` to accept integers too."""

    def compute(x: Operand, axes: Sequence[int]) -> Operand:
        real = x if x.dtype in FLOATS else ops.cast(x, dtype=FLOAT64)
        return compose.cast_toward_zero(reduction(real, axes), x.dtype)

    return compute


def compute_norm(
    x: Operand, axes: Sequence[int], p: float, add: Reduction = _reduce_sum
) -> Operand:
    if p == 1:
        return add(ops.abs(x), axes)
    if p == 2:
        return ops.sqrt(add(ops.mul(x, x), axes))
    return ops.pow(add(ops.pow(ops.abs(x), p), axes), 1 / p)


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceL1": partial(compute_norm, p=1),
    "ReduceL2": _with_integer_support(partial(compute_norm, p=2)),
    "ReduceLogSum": _with_integer_support(lambda x, axes: ops.log(_reduce_sum(x, axes))),
    "ReduceLogSumExp": _with_integer_support(_reduce_log_sum_exp),
    "ReduceMax": _reduce_max,
    "ReduceMean": _reduce_mean,
    "ReduceMin": _reduce_min,
    "ReduceProd": partial(compose.reduce_axes, ops.reduce_product),
    "ReduceSum": _reduce_sum,
    "ReduceSumSquare": lambda x, axes: _reduce_sum(ops.mul(x, x), axes),
}


def apply_reduction(
    reduction: Reduction, x: LazyOperand, axes: Sequence[int], keepdims: bool = True
) -> LazyOperand:
    source, stored_axes = layout.get_storage(x)
    result = layout.permute(
        with_wide_floats(reduction)(source, [stored_axes[a] for a in axes]), stored_axes
    )
    reduced_shape = tuple(
        size for axis, size in enumerate(result.shape) if keepdims or axis not in axes
    )
    return result if keepdims else layout.reshape(result, reduced_shape)


def get_reduction_axes(ctx: LoweringContext) -> tuple[list[int], bool]:
    """Return the axes of a Reduce op and its keepdims."""
    rank = len(ctx.get_lazy_operand(0).shape)
    default = [] if ctx.get_attribute("noop_with_empty_axes", 0) else list(range(rank))
    return normalize_axes(get_constant_list(ctx, 1, "axes"), rank) or default, bool(
        ctx.get_attribute("keepdims", 1)
    )


def _lower_reduction(reduction: Reduction, ctx: LoweringContext) -> LazyOperand:
    return apply_reduction(reduction, ctx.get_lazy_operand(0), *get_reduction_axes(ctx))


def _lower_global_pool(reduction: Reduction, ctx: LoweringContext) -> LazyOperand:
    return apply_reduction(
        reduction, ctx.get_lazy_operand(0), range(2, len(ctx.get_lazy_operand(0).shape))
    )


LOWERINGS.update(
    {name: partial(_lower_reduction, reduction) for name, reduction in _REDUCTIONS.items()}
)
LOWERINGS.update(
    GlobalAveragePool=partial(_lower_global_pool, _reduce_mean),
    GlobalMaxPool=partial(_lower_global_pool, _reduce_max),
    GlobalLpPool=lambda ctx: _lower_global_pool(
        partial(compute_norm, p=ctx.get_attribute("p", 2)), ctx
    ),
)


@lowers("ArgMax", "ArgMin")
def lower_arg_min_max(ctx: LoweringContext) -> LazyOperand:
    x, is_last = ctx.get_lazy_operand(0), ctx.get_attribute("select_last_index", 0)
    find = ops.argmax if ctx.op.type == "ArgMax" else compose.argmin

    def find_index(x: Operand, axis: int) -> Operand:
        indices = find(ops.reverse(x, axis=axis) if is_last else x, axis=axis)
        indices = ops.sub(x.shape[axis] - 1, indices) if is_last else indices
        return compose.reshape(
            ops.cast(indices, dtype=INT64), (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        )

    axis = compose.normalize_axis(ctx.get_attribute("axis", 0), len(x.shape))
    result = layout.apply_along_axis(x, axis, find_index)
    if ctx.get_attribute("keepdims", 1):
        return result
    return layout.reshape(result, (*x.shape[:axis], *x.shape[axis + 1 :]))


@lowers("CumSum")
def lower_cum_sum(ctx: LoweringContext) -> LazyOperand:
    exclusive, reverse = ctx.get_attribute("exclusive", 0), ctx.get_attribute("reverse", 0)
    return compose.cumsum(get_operand(ctx), get_scalar(ctx, 1), exclusive, reverse)


def _compute_hardmax(x: Operand, axis: int) -> Operand:
    best = compose.reshape(ops.argmax(x, axis=axis), (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    return ops.cast(ops.equal(best, make_iota(x.shape, axis).astype(np.int32)), dtype=x.dtype)


@composite
def compute_log_softmax(x: Operand, axes: Sequence[int]) -> Operand:
    """Keep the largest term, 1, out of the sum, so that a near-certain class stays precise."""
    shifted = ops.sub(x, _reduce_max(x, axes))
    # Each sum has a comparison of its own, which fuses into it, so that no mask is stored.
    rest = _reduce_sum(ops.select(ops.equal(shifted, 0), 0, ops.exp(shifted)), axes)
    ties = ops.sub(_reduce_sum(ops.cast(ops.equal(shifted, 0), dtype=x.dtype), axes), 1)
    return ops.sub(shifted, log1p(ops.add(rest, ties)))


@lowers("Softmax", "LogSoftmax", "Hardmax")
def lower_softmax(ctx: LoweringContext) -> LazyOperand:
    functions: dict[str, Callable[..., Operand]] = {
        "Softmax": compose.softmax,
        "LogSoftmax": with_wide_floats(lambda x, axis: compute_log_softmax(x, [axis])),
        "Hardmax": _compute_hardmax,
    }
    axis = ctx.get_attribute("axis", 1 if get_opset(ctx) < 13 else -1)
    return apply_softmax(functions[ctx.op.type], ctx.get_lazy_operand(0), axis, get_opset(ctx))


def apply_softmax(
    function: Callable[..., Operand], x: LazyOperand, axis: int, version: int
) -> LazyOperand:
    """Apply `function` along `axis`. Before opset 13, it and all later axes are flattened."""
    axis = compose.normalize_axis(axis, len(x.shape))
    if version >= 13 or math.prod(x.shape[axis + 1 :]) == 1:
        return layout.apply_along_axis(x, axis, function)
    return layout.reshape(layout.apply_along_axis(flatten_to_matrix(x, axis), 1, function), x.shape)


@lowers("LpNormalization")
def lower_lp_normalization(ctx: LoweringContext) -> LazyOperand:
    p = get_enum_attribute(ctx, "p", 2, 1)

    def normalize(x: Operand, axis: int) -> Operand:
        size = compute_norm(x, [axis], p)
        return ops.select(ops.equal(size, 0), 0, ops.div(x, size))

    return layout.apply_along_axis(
        ctx.get_lazy_operand(0), ctx.get_attribute("axis", -1), with_wide_floats(normalize)
    )


def _apply_affine(x: Operand, scale: Operand, offset: Operand | None = None) -> Operand:
    x = ops.mul(*compose.align_ranks(x, compose.cast(scale, x.dtype)))
    return x if offset is None else ops.add(*compose.align_ranks(x, compose.cast(offset, x.dtype)))


def compute_batch_norm_affine(ctx: LoweringContext) -> list[Operand]:
    """Return the per-channel scale and offset of a BatchNormalization."""
    ctx.get_attribute("momentum", 0)  # matters only in training
    get_enum_attribute(ctx, "spatial", 1)
    if ctx.get_attribute("training_mode", 0) or len(ctx.op.outputs) > 1:
        raise UnsupportedError("training mode is not supported. Export the model for inference.")
    dtype = FLOAT64 if ctx.get_tensor(0).dtype == FLOAT64 else np.float32
    gain, bias, mean, variance = (
        compose.cast(get_operand(ctx, position), dtype) for position in (1, 2, 3, 4)
    )
    scale = ops.div(gain, ops.sqrt(ops.add(variance, ctx.get_attribute("epsilon", 1e-5))))
    return [scale, ops.sub(bias, ops.mul(mean, scale))]


@lowers("BatchNormalization")
def lower_batch_normalization(ctx: LoweringContext) -> LazyOperand:
    x, terms = ctx.get_lazy_operand(0), compute_batch_norm_affine(ctx)
    shape = (x.shape[1] if x.shape[1:] else 1,) + (1,) * (len(x.shape) - 2)
    return layout.apply_elementwise(
        with_wide_floats(_apply_affine), x, *(compose.reshape(term, shape) for term in terms)
    )


@lowers("InstanceNormalization", "GroupNormalization")
def lower_group_normalization(ctx: LoweringContext) -> LazyOperand:
    operand = ctx.get_lazy_operand(0)
    # An input that is stored with its channels first is normalized in that layout.
    is_planar = isinstance(operand, Value) and operand.ndim > 2
    x = layout.materialize(operand) if is_planar else layout.to_channels_last(operand)
    get_enum_attribute(ctx, "stash_type", 1)
    (batch, channels), area = operand.shape[:2], math.prod(operand.shape[2:])
    groups = ctx.get_attribute("num_groups") if ctx.op.type == "GroupNormalization" else channels
    if groups <= 0 or channels % groups:
        raise InvalidModelError(f"num_groups must divide the {channels} channels, got {groups}.")
    depth = channels // groups
    shape, area_axis, depth_axis = (
        ((batch, groups, depth, area), 3, 2) if is_planar else ((batch, area, groups, depth), 1, 3)
    )
    grouped = compose.reshape(widen_float(x), shape)
    axes = (area_axis, depth_axis) if depth > 1 else (area_axis,)
    standardized = compose.standardize(grouped, axes, ctx.get_attribute("epsilon", 1e-5))[0]
    # Before opset 21 there is one scale for each group, not for each channel.
    term_shape = (groups, -1, 1) if is_planar else (groups, -1)
    terms = (compose.reshape(get_operand(ctx, position), term_shape) for position in (1, 2))
    result = compose.cast(compose.reshape(_apply_affine(standardized, *terms), x.shape), x.dtype)
    return result if is_planar else layout.to_channels_first(result)


def _get_normalization_axes(ctx: LoweringContext, x: Operand) -> range:
    get_enum_attribute(ctx, "stash_type", 1)
    return range(compose.normalize_axis(ctx.get_attribute("axis", -1), x.ndim), x.ndim)


@lowers("LayerNormalization")
def lower_layer_normalization(ctx: LoweringContext) -> list[Any]:
    x, epsilon = get_operand(ctx), ctx.get_attribute("epsilon", 1e-5)
    standardized, *moments = compose.standardize(
        widen_float(x), _get_normalization_axes(ctx, x), epsilon
    )
    result = _apply_affine(
        standardized, get_operand(ctx, 1), get_operand(ctx, 2) if ctx.has_input(2) else None
    )
    return [
        compose.cast(result, x.dtype),
        *(compose.cast(m, np.float32) for m in moments),
    ]


@lowers("RMSNormalization")
def lower_rms_normalization(ctx: LoweringContext) -> LazyOperand:
    x, scale = widen_float(get_operand(ctx)), get_operand(ctx, 1)
    mean_square = compose.mean(ops.mul(x, x), _get_normalization_axes(ctx, x))
    standardized = ops.mul(x, ops.rsqrt(ops.add(mean_square, ctx.get_attribute("epsilon", 1e-5))))
    return compose.cast(_apply_affine(standardized, scale), scale.dtype)


@composite
def normalize_locally(
    x: Operand, axis: int, *, size: int, alpha: float, beta: float, bias: float
) -> Operand:
    """Return `x / (bias + alpha × sum of squares) ** beta`, over `size` neighbors along `axis`."""
    squares = compose.window_sum(ops.mul(x, x), axis, (size - 1) // 2, size // 2)
    return ops.mul(x, ops.pow(ops.add(ops.mul(squares, alpha), bias), -beta))


@lowers("LRN")
def lower_local_response_normalization(ctx: LoweringContext) -> LazyOperand:
    size = ctx.get_attribute("size")
    if size <= 0:
        raise InvalidModelError(f"size must be positive, got {size}.")
    alpha, beta, bias = (
        ctx.get_attribute(*a) for a in (("alpha", 1e-4), ("beta", 0.75), ("bias", 1.0))
    )
    normalize = partial(normalize_locally, size=size, alpha=alpha / size, beta=beta, bias=bias)
    return layout.apply_along_axis(ctx.get_lazy_operand(0), 1, with_wide_floats(normalize))
