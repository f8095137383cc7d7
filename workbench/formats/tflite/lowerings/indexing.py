"""Gather, scatter and other ops that take their indices from a tensor."""

import math
from collections.abc import Callable

import numpy as np

from workbench.core import compose, ops
from workbench.core.dtypes import FLOATS, INT32, INT64, UINT8, get_dtype_range
from workbench.core.graph import Operand
from workbench.core.op_definition import check_size, require
from workbench.core.shape_checks import check_rank
from workbench.formats.tflite.lowerings.blockwise import dequantize_blocks, has_block_quantization
from workbench.formats.tflite.lowerings.hybrid import get_weights_as_float
from workbench.formats.tflite.lowerings.operands import (
    get_fill_value,
    get_int,
    get_int_list,
    get_output_tensor,
    get_quantization,
    get_zero_value,
    is_quantized,
    subtract_zero_point,
)
from workbench.formats.tflite.lowerings.registry import lowers
from workbench.lowering.context import LoweringContext

_SEGMENT_REDUCERS: dict[str, tuple[Callable[..., Operand], Callable[[np.dtype], float]]] = {
    "UNSORTED_SEGMENT_SUM": (ops.reduce_sum, lambda _: 0),
    "UNSORTED_SEGMENT_PROD": (ops.reduce_product, lambda _: 1),
    "UNSORTED_SEGMENT_MAX": (ops.reduce_max, lambda dtype: _get_finite_range(dtype)[0]),
    "UNSORTED_SEGMENT_MIN": (ops.reduce_min, lambda dtype: _get_finite_range(dtype)[1]),
}


def _get_finite_range(dtype: np.dtype) -> tuple[float, float]:
    return (np.finfo(dtype).min, np.finfo(dtype).max) if dtype in FLOATS else get_dtype_range(dtype)


def _make_iota(size: int, axis: int, rank: int, dtype: np.dtype = INT32) -> np.ndarray:
    """Return `arange(size)` along `axis`, shaped to broadcast at `rank`."""
    check_size((size,), dtype, "the result")
    return np.arange(size, dtype=dtype).reshape([size if i == axis else 1 for i in range(rank)])


@lowers("GATHER")
def lower_gather(ctx: LoweringContext) -> Operand:
    indices, batch_dims = ctx.input(1), ctx.get_attribute("batch_dims", 0)
    batch_dims += indices.ndim * (batch_dims < 0)
    return compose.take(ctx.input(0), indices, ctx.get_attribute("axis", 0), batch_dims)


@lowers("GATHER_ND")
def lower_gather_nd(ctx: LoweringContext) -> Operand:
    return compose.gather_nd(ctx.input(0), ctx.input(1))


@lowers("EMBEDDING_LOOKUP")
def lower_embedding_lookup(ctx: LoweringContext) -> Operand:
    ids, table = ctx.input(0), ctx.input(1)
    if not (is_quantized(ctx.get_tensor(1)) and get_output_tensor(ctx).dtype in FLOATS):
        return compose.take(table, ids, 0)
    if has_block_quantization(ctx, 1):
        check_rank(table, 2, "the block-wise table")
        return compose.cast(dequantize_blocks(ctx, 1, ids), get_output_tensor(ctx).dtype)
    quantization = get_quantization(ctx.get_tensor(1))
    scales: Operand = quantization.broadcast_parameters(table.ndim)[0]
    if quantization.per_channel and quantization.axis == 0:
        scales = compose.take(scales, ids, 0)
    dequantized_rows = ops.mul(*compose.align_ranks(get_weights_as_float(ctx, 1, ids), scales))
    return compose.cast(dequantized_rows, get_output_tensor(ctx).dtype)


@lowers("HASHTABLE_LOOKUP")
def lower_hashtable_lookup(ctx: LoweringContext) -> list[Operand]:
    lookups, keys, values = (ctx.input(index) for index in range(3))
    require(
        lookups.ndim == keys.ndim == 1 and values.shape[:1] == keys.shape,
        "expected lookups and keys of rank 1 and one value per key, got shapes "
        f"{lookups.shape}, {keys.shape} and {values.shape}.",
    )
    matches = ops.equal(
        compose.reshape(lookups, (lookups.size, 1)), compose.expand_to_rank(keys, 2)
    )
    rows = compose.take(values, ops.argmax(ops.cast(matches, dtype=UINT8), axis=1), 0)
    hits = compose.reshape(
        ops.reduce_any(matches, axis=1), (lookups.size, *[1] * (values.ndim - 1))
    )
    return [ops.select(hits, rows, 0), compose.reshape(ops.cast(hits, dtype=UINT8), lookups.shape)]


@lowers("ONE_HOT")
def lower_one_hot(ctx: LoweringContext) -> Operand:
    indices = ctx.input(0)
    axis = compose.normalize_axis(ctx.get_attribute("axis", -1), indices.ndim + 1)
    classes = _make_iota(get_int(ctx, 1), axis, indices.ndim + 1, indices.dtype)
    on_value, off_value = (compose.reshape(ctx.input(index), ()) for index in (2, 3))
    return ops.select(ops.equal(compose.stack([indices], axis), classes), on_value, off_value)


@lowers("SPARSE_TO_DENSE")
def lower_sparse_to_dense(ctx: LoweringContext) -> Operand:
    ctx.get_attribute("validate_indices", None)  # an index out of range is always an error
    indices, values = ctx.input(0), ctx.input(2)
    indices = indices if indices.ndim == 2 else compose.reshape(indices, (indices.size, 1))
    default_values = compose.broadcast_to(compose.reshape(ctx.input(3), ()), get_int_list(ctx, 1))
    return compose.scatter_nd(
        default_values, indices, compose.broadcast_to(values, indices.shape[:1])
    )


@lowers("SCATTER_ND")
def lower_scatter_nd(ctx: LoweringContext) -> Operand:
    """Updates with equal indices accumulate, so first replace each by the sum of its group."""
    indices, updates, shape = ctx.input(0), ctx.input(1), get_int_list(ctx, 2)
    require(
        indices.ndim and indices.shape[-1] <= len(shape),
        f"indices of shape {indices.shape} do not fit an output of rank {len(shape)}.",
    )
    zero = np.asarray(get_zero_value(get_output_tensor(ctx)), updates.dtype)
    flat_indices = compose.flatten_indices(indices, tuple(shape[: indices.shape[-1]]))
    if not (
        isinstance(flat_indices, np.ndarray) and np.unique(flat_indices).size == flat_indices.size
    ):
        count = flat_indices.size
        is_same_index = ops.equal(
            compose.reshape(flat_indices, (count, 1)), compose.reshape(flat_indices, (1, count))
        )
        rows = compose.reshape(updates, (count, updates.size // max(count, 1)))
        if is_quantized(get_output_tensor(ctx)):
            sums = _reduce_segments(
                ops.reduce_sum, 0, is_same_index, subtract_zero_point(ctx, 1, rows)
            )
            sums = ops.cast(ops.add(sums, int(zero)), dtype=rows.dtype)  # LiteRT's sums wrap
        else:
            reduce = ops.reduce_any if rows.dtype == bool else ops.reduce_sum
            sums = _reduce_segments(reduce, 0, is_same_index, rows)
        updates = compose.reshape(sums, updates.shape)
    return compose.scatter_nd(compose.broadcast_to(zero, shape), indices, updates)


def _reduce_segments(
    reduce: Callable[..., Operand], identity: float, membership: Operand, rows: Operand
) -> Operand:
    """Reduce `rows` [R,C] to [S,C]. `membership` [S,R] selects the rows of each segment."""
    masked_rows = ops.select(
        compose.stack([membership], 2),
        compose.expand_to_rank(rows, 3),
        np.asarray(identity, rows.dtype),
    )
    return compose.reduce_axes(reduce, masked_rows, [1], keepdims=False)


@lowers("SEGMENT_SUM", *_SEGMENT_REDUCERS)
def lower_segment_reduction(ctx: LoweringContext) -> Operand:
    x, ids = ctx.input(0), ctx.input(1)
    is_sorted = ctx.op.type == "SEGMENT_SUM"
    count = max(get_int_list(ctx, 1), default=-1) + 1 if is_sorted else get_int(ctx, 2)
    require(
        x.shape[: ids.ndim] == ids.shape,
        f"segment ids of shape {ids.shape} do not match the input's shape {x.shape}.",
    )
    reduce, identity = _SEGMENT_REDUCERS["UNSORTED_SEGMENT_SUM" if is_sorted else ctx.op.type]
    membership = ops.equal(_make_iota(count, 0, 2, ids.dtype), compose.reshape(ids, (1, ids.size)))
    inner_shape = x.shape[ids.ndim :]
    rows = compose.reshape(x, (ids.size, math.prod(inner_shape)))
    return compose.reshape(
        _reduce_segments(reduce, identity(x.dtype), membership, rows), (count, *inner_shape)
    )


@lowers("DYNAMIC_UPDATE_SLICE")
def lower_dynamic_update_slice(ctx: LoweringContext) -> Operand:
    x, update, starts = (ctx.input(index) for index in range(3))
    require(
        update.ndim == x.ndim == starts.size,
        f"expected an update of rank {x.ndim} and {x.ndim} start indices, "
        f"got rank {update.ndim} and {starts.size}.",
    )
    max_starts = np.subtract(x.shape, update.shape, dtype=INT64, casting="unsafe")
    require(
        (max_starts >= 0).all(),
        f"the update's shape {update.shape} is larger than the input's, {x.shape}.",
    )
    starts = compose.cast(compose.reshape(starts, (x.ndim,)), INT64)
    starts = ops.minimum(ops.maximum(starts, 0), max_starts)
    # Trailing axes that the update spans completely are copied as whole slices.
    depth = max(np.flatnonzero(max_starts), default=0) + 1
    offsets = np.moveaxis(np.indices(update.shape[:depth], INT64), 0, -1)
    start_indices = compose.slice_axes(starts, {0: slice(depth)})
    return compose.scatter_nd(x, ops.add(*compose.align_ranks(offsets, start_indices)), update)


@lowers("REVERSE_SEQUENCE")
def lower_reverse_sequence(ctx: LoweringContext) -> Operand:
    x, lengths = ctx.input(0), ctx.input(1)
    sequence_axis, batch_axis = (
        compose.normalize_axis(ctx.get_attribute(name), x.ndim) for name in ("seq_dim", "batch_dim")
    )
    require(
        sequence_axis != batch_axis and lengths.shape == (x.shape[batch_axis],),
        "expected seq_dim != batch_dim and one length per batch element, got "
        f"seq_dim={sequence_axis}, batch_dim={batch_axis} and lengths of shape {lengths.shape}.",
    )
    lengths = compose.reshape(lengths, [-1 if axis == batch_axis else 1 for axis in range(x.ndim)])
    time_indices = _make_iota(x.shape[sequence_axis], sequence_axis, x.ndim, lengths.dtype)
    source_indices = ops.select(
        ops.greater(lengths, time_indices), ops.sub(ops.sub(lengths, 1), time_indices), time_indices
    )
    return compose.take_along_axis(x, compose.broadcast_to(source_indices, x.shape), sequence_axis)


@lowers("MATRIX_DIAG")
def lower_matrix_diag(ctx: LoweringContext) -> Operand:
    x = ctx.input(0)
    zero = np.asarray(get_fill_value(ctx), x.dtype)
    return _set_diagonal(zero, x, x.shape[-1], x.shape[-1])


@lowers("MATRIX_SET_DIAG")
def lower_matrix_set_diag(ctx: LoweringContext) -> Operand:
    x, diagonal = ctx.input(0), ctx.input(1)
    rows, columns = x.shape[-2:]
    require(
        diagonal.shape == (*x.shape[:-2], min(rows, columns)),
        f"a diagonal of shape {diagonal.shape} does not fit the input's shape {x.shape}.",
    )
    return _set_diagonal(x, diagonal, rows, columns)


def _set_diagonal(x: Operand, diagonal: Operand, rows: int, columns: int) -> Operand:
    is_diagonal = ops.equal(_make_iota(rows, 0, 2), _make_iota(columns, 1, 2))
    values = compose.stack([diagonal], -1 if rows <= columns else -2)
    return ops.select(*compose.align_ranks(is_diagonal, values, x))


@lowers("BUCKETIZE")
def lower_bucketize(ctx: LoweringContext) -> Operand:
    x, boundaries = ctx.input(0), np.array(ctx.get_attribute("boundaries", ()), np.float32)
    dtype = np.float64 if x.dtype == np.float64 else np.float32
    values = compose.stack([compose.cast(x, dtype)], -1)
    is_reached = ops.greater_equal(*compose.align_ranks(values, boundaries.astype(dtype)))
    return compose.reduce_axes(
        ops.reduce_sum, ops.cast(is_reached, dtype=INT32), [-1], keepdims=False
    )


@lowers("WHERE")
def lower_where(ctx: LoweringContext) -> Operand:
    return np.argwhere(ctx.constant(0)).astype(INT64)


@lowers("UNIQUE")
def lower_unique(ctx: LoweringContext) -> list[Operand]:
    ctx.get_attribute("idx_out_type", None)  # redundant with the output's dtype
    x = ctx.constant(0)
    check_rank(x, 1)
    _, first_indices, inverse = np.unique(x, return_index=True, return_inverse=True)
    order = np.argsort(first_indices)
    return [x[first_indices[order]], np.argsort(order)[inverse].astype(ctx.op.outputs[-1].dtype)]
