"""Gather, scatter and other ops that index a tensor."""

import math

import numpy as np

from workbench.core import compose, ops
from workbench.core.dtypes import INT64, get_dtype_range
from workbench.core.graph import Operand
from workbench.core.op_definition import check_size
from workbench.errors import InvalidModelError
from workbench.formats.onnx.lowerings.operands import get_enum_attribute, get_operand, get_scalar
from workbench.formats.onnx.lowerings.registry import lowers
from workbench.graph import Shape
from workbench.lowering.context import LoweringContext
from workbench.lowering.lowerer import LazyOperand


def make_iota(shape: Shape, axis: int) -> np.ndarray:
    """Return 0, 1, 2... along `axis`, shaped to broadcast against `shape`."""
    check_size((shape[axis],), INT64, "the index tensor")
    return np.arange(shape[axis]).reshape([n if i == axis else 1 for i, n in enumerate(shape)])


def _get_index_operands(ctx: LoweringContext) -> tuple[Operand, Operand, int]:
    x = get_operand(ctx)
    axis = compose.normalize_axis(ctx.get_attribute("axis", 0), x.ndim)
    return x, compose.normalize_indices(get_operand(ctx, 1), x.shape[axis]), axis


@lowers("Gather")
def lower_gather(ctx: LoweringContext) -> LazyOperand:
    x, indices, axis = _get_index_operands(ctx)
    if (
        isinstance(indices, np.ndarray)
        and indices.size == 1
        and 0 <= indices.item() < x.shape[axis]
    ):
        row = compose.slice_axes(x, {axis: slice(indices.item(), indices.item() + 1)})
        return compose.reshape(row, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return compose.take(x, indices, axis)


@lowers("GatherElements")
def lower_gather_elements(ctx: LoweringContext) -> LazyOperand:
    return compose.take_along_axis(*_get_index_operands(ctx))


def _get_coordinates(ctx: LoweringContext, x: Operand, batch_dims: int = 0) -> Operand:
    indices = get_operand(ctx, 1)
    sizes = x.shape[batch_dims:][: indices.shape[-1]]
    if len(sizes) != indices.shape[-1]:
        raise InvalidModelError(
            f"indices.shape[-1] must be at most {len(sizes)}, got {indices.shape[-1]}."
        )
    return compose.normalize_indices(indices, np.array(sizes, INT64))


@lowers("GatherND")
def lower_gather_nd(ctx: LoweringContext) -> LazyOperand:
    x, batch_dims = get_operand(ctx), ctx.get_attribute("batch_dims", 0)
    return compose.gather_nd(x, _get_coordinates(ctx, x, batch_dims), batch_dims)


@lowers("ScatterND")
def lower_scatter_nd(ctx: LoweringContext) -> LazyOperand:
    x = get_operand(ctx)
    return _scatter(ctx, x, _get_coordinates(ctx, x))


@lowers("ScatterElements", "Scatter")
def lower_scatter_elements(ctx: LoweringContext) -> LazyOperand:
    x, indices, axis = _get_index_operands(ctx)
    if x.ndim != indices.ndim:
        raise InvalidModelError(
            f"data and indices must have the same rank, got {x.ndim} and {indices.ndim}."
        )
    coordinates = [
        compose.cast(indices, INT64)
        if i == axis
        else compose.broadcast_to(make_iota(indices.shape, i), indices.shape)
        for i in range(x.ndim)
    ]
    return _scatter(ctx, x, compose.stack(coordinates, -1))


def _scatter(ctx: LoweringContext, x: Operand, coordinates: Operand) -> Operand:
    updates = get_operand(ctx, 2)
    reduction = get_enum_attribute(ctx, "reduction", "none", "add", "mul", "max", "min")
    if reduction == "none":
        return compose.scatter_nd(x, coordinates, updates)
    lowest, highest = get_dtype_range(x.dtype)
    reduce, combine, identity = {
        "add": (ops.reduce_sum, ops.add, 0),
        "mul": (ops.reduce_product, ops.mul, 1),
        "max": (ops.reduce_max, ops.maximum, lowest),
        "min": (ops.reduce_min, ops.minimum, highest),
    }[reduction]
    # Reduce all updates with the same index first, so that the write order does not matter.
    count, depth = math.prod(coordinates.shape[:-1]), coordinates.shape[-1]
    indices = compose.flatten_indices(coordinates, x.shape[:depth])
    is_same_index = ops.equal(
        *(compose.reshape(indices, shape) for shape in ((count, 1, 1), (1, count, 1)))
    )
    rows = compose.reshape(updates, (1, count, math.prod(x.shape[depth:])))
    totals = compose.reshape(
        reduce(ops.select(is_same_index, rows, identity), axis=1), updates.shape
    )
    return compose.scatter_nd(x, coordinates, combine(compose.gather_nd(x, coordinates), totals))


@lowers("TensorScatter")
def lower_tensor_scatter(ctx: LoweringContext) -> LazyOperand:
    cache, update = get_operand(ctx), get_operand(ctx, 1)
    axis = compose.normalize_axis(ctx.get_attribute("axis", -2), cache.ndim)
    starts = get_operand(ctx, 2) if ctx.has_input(2) else np.zeros(cache.shape[0], INT64)
    shape = update.shape[: axis + 1]
    indices = ops.add(compose.reshape(starts, (-1,) + (1,) * axis), make_iota(shape, axis))
    if get_enum_attribute(ctx, "mode", "linear", "circular") == "circular":
        indices = compose.floor_mod(indices, np.array(cache.shape[axis]))
    coordinates = [*(make_iota(shape, i) for i in range(axis)), indices]
    stacked = compose.stack([compose.broadcast_to(c, shape) for c in coordinates], -1)
    return compose.scatter_nd(cache, stacked, update)


@lowers("OneHot")
def lower_one_hot(ctx: LoweringContext) -> LazyOperand:
    depth = int(get_scalar(ctx, 1))
    indices = compose.normalize_indices(compose.cast_toward_zero(get_operand(ctx), INT64), depth)
    axis = compose.normalize_axis(ctx.get_attribute("axis", -1), indices.ndim + 1)
    before, after = indices.shape[:axis], indices.shape[axis:]
    if depth < 0:
        raise InvalidModelError(f"depth must be non-negative, got {depth}.")
    is_hot = ops.equal(
        compose.reshape(indices, (*before, 1, *after)), make_iota((*before, depth, *after), axis)
    )
    off, on = (
        compose.reshape(value, ()) for value in compose.split(get_operand(ctx, 2), (1, 1), 0)
    )
    return ops.select(is_hot, on, off)


def reverse_sequences(x: Operand, lengths: Operand, time_axis: int) -> Operand:
    """Reverse the first `lengths` time steps of each sequence. Axes 0 and 1 are time and batch."""
    x = compose.move_axis(x, time_axis, 1)
    steps = make_iota(x.shape[:2], 1)
    mirrored = ops.sub(compose.reshape(compose.cast(lengths, INT64), (-1, 1)), steps + 1)
    order = ops.select(ops.greater(0, mirrored), steps, mirrored)
    return compose.move_axis(compose.take(x, order, 1, 1), 1, time_axis)


@lowers("ReverseSequence")
def lower_reverse_sequence(ctx: LoweringContext) -> LazyOperand:
    time_axis = get_enum_attribute(ctx, "time_axis", 0, 1)
    if (batch_axis := ctx.get_attribute("batch_axis", 1)) != 1 - time_axis:
        raise InvalidModelError(
            f"batch_axis must be {1 - time_axis} for time_axis={time_axis}, got {batch_axis}."
        )
    return reverse_sequences(get_operand(ctx), get_operand(ctx, 1), time_axis)


@lowers("TopK")
def lower_top_k(ctx: LoweringContext) -> list[LazyOperand]:
    k = ctx.get_attribute("k") if "k" in ctx.op.attributes else get_scalar(ctx, 1)
    ctx.get_attribute("sorted", 1)  # sorted results are valid for either value
    axis, largest = ctx.get_attribute("axis", -1), bool(ctx.get_attribute("largest", 1))
    values, indices = compose.top_k(get_operand(ctx), k, axis, largest)
    return [values, compose.cast(indices, INT64)]
