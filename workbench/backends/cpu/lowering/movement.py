"""Lowers data movement ops."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.backends.cpu.codegen.opcodes import OpAttributes, Opcode
from workbench.backends.cpu.low_level_ir import (
    InsertAttributes,
    LoweringRule,
    LowLevelBuilder,
    SliceAttributes,
    TileAttributes,
    TransposeAttributes,
)
from workbench.core import ops
from workbench.core.graph import Node, Operand, Value
from workbench.core.shape_checks import replace_dim

# Above this size, a pad fills only the edges, with a kernel for each.
_MAX_FULL_FILL_BYTES = 256 << 10
_MAX_MASKED_CHANNELS = 1024
_MIN_SLICED_ELEMENTS, _MAX_SLICED_RUNS = 4096, 3  # of a gather; each run takes a kernel


def _add_movement_op(
    builder: LowLevelBuilder, node: Node, opcode: Opcode, x: Operand, attributes: OpAttributes
) -> Operand:
    return builder.add_op(
        opcode, [x], builder.make_value(node.output.shape, node.output.dtype), attributes
    )


def _lower_transpose(builder: LowLevelBuilder, node: Node, x: Operand) -> Operand:
    attributes = TransposeAttributes(node.attributes["perms"])
    return _add_movement_op(builder, node, Opcode.TRANSPOSE, x, attributes)


def _lower_tile(builder: LowLevelBuilder, node: Node, x: Operand) -> Operand:
    attributes = TileAttributes(node.attributes["multiples"])
    return _add_movement_op(builder, node, Opcode.TILE, x, attributes)


def _lower_slice(builder: LowLevelBuilder, node: Node, x: Operand) -> Operand:
    attributes = SliceAttributes(node.attributes["start"], node.attributes["step"] or (1,) * x.ndim)
    return _add_movement_op(builder, node, Opcode.SLICE, x, attributes)


def _lower_reverse(builder: LowLevelBuilder, node: Node, x: Operand) -> Operand:
    axis = node.attributes["axis"]
    start = replace_dim((0,) * x.ndim, axis, x.shape[axis] - 1)
    attributes = SliceAttributes(start, replace_dim((1,) * x.ndim, axis, -1))
    return _add_movement_op(builder, node, Opcode.SLICE, x, attributes)


def _lower_gather(
    builder: LowLevelBuilder, node: Node, values: Operand, indices: Operand
) -> Operand:
    """Copy slices if `indices` are a few long runs of single elements, as in a mirror pad."""
    batch, row_count, width = values.shape
    if width == 1 and isinstance(indices, np.ndarray) and indices.size >= _MIN_SLICED_ELEMENTS:
        runs = _split_into_runs(indices[0].tolist())
        is_valid = indices.min() >= 0 and indices.max() < row_count
        if runs and is_valid and (indices == indices[0]).all():
            slices = (
                ops.slice(
                    values, start=(0, x.start, 0), size=(batch, len(x), 1), step=(1, x.step, 1)
                )
                for x in runs
            )
            result: Operand = ops.concat(*slices, axis=1)
            return result
    return builder.add_op(
        Opcode.GATHER, [values, indices], builder.make_value(node.output.shape, values.dtype)
    )


def _split_into_runs(indices: list[int]) -> list[range] | None:
    """Return `indices` as runs that count up or down by 1, or None if there are too many."""
    runs: list[range] = []
    for index in indices:
        step = index - runs[-1][-1] if runs else 0
        if abs(step) == 1 and (len(runs[-1]) == 1 or step == runs[-1].step):
            runs[-1] = range(runs[-1].start, index + step, step)
        elif len(runs) < _MAX_SLICED_RUNS:
            runs.append(range(index, index + 1))
        else:
            return None
    return runs


def _lower_concat(builder: LowLevelBuilder, node: Node, *parts: Operand) -> Operand:
    result, start = builder.make_value(node.output.shape, node.output.dtype), [0] * node.output.ndim
    for part in parts:
        builder.add_op(Opcode.INSERT, [part], result, InsertAttributes(tuple(start), part.shape))
        start[node.attributes["axis"]] += part.shape[node.attributes["axis"]]
    return result


def add_padding(
    builder: LowLevelBuilder, x: Operand, padding: Sequence[Sequence[int]], fill: Operand
) -> Value:
    """Pad `x` before and after each axis, and broadcast `fill` over the padding."""
    shape = tuple(size + sum(edges) for size, edges in zip(x.shape, padding, strict=True))
    result, start = builder.make_value(shape, x.dtype), tuple(before for before, _ in padding)
    origin = (0,) * x.ndim
    regions = [(origin, shape)]
    if x.size * x.dtype.itemsize > _MAX_FULL_FILL_BYTES and not any(padding[-1]):
        regions = [
            (replace_dim(origin, axis, first), replace_dim(shape, axis, size))
            for axis, (before, after) in enumerate(padding)
            for first, size in ((0, before), (shape[axis] - after, after))
            if size
        ]
    for region in regions:
        builder.add_op(Opcode.INSERT, [fill], result, InsertAttributes(*region))
    return builder.add_op(Opcode.INSERT, [x], result, InsertAttributes(start, x.shape))


def _lower_pad(builder: LowLevelBuilder, node: Node, x: Operand) -> Operand:
    with np.errstate(over="ignore"):
        fill = np.full((), node.attributes["value"], x.dtype)
    *outer, (before, after) = node.attributes["padding"] or [(0, 0)]
    if (
        after
        and not (before or any(map(any, outer)))
        and after <= x.shape[-1] <= _MAX_MASKED_CHANNELS
    ):
        # Padded channels, as on a residual connection, are masked while their consumer reads them.
        rows = builder.add_op(
            Opcode.EXTEND_ROWS, [x], builder.make_value(node.output.shape, x.dtype)
        )
        is_inside = np.arange(rows.shape[-1]) < x.shape[-1]
        return builder.apply(Opcode.SELECT, is_inside, rows, fill, dtype=x.dtype)
    result = add_padding(builder, x, node.attributes["padding"], fill)
    builder.pad_sources[result] = x, node.attributes, builder.group
    return result


def _count_adjacent_rows(indices: Operand, row_count: int) -> int:
    """Return the most rows that constant `indices` [N, W] address as one aligned, wider row."""
    if isinstance(indices, Value) or indices.min() < 0 or indices.max() >= row_count:
        return 1
    starts = np.diff(indices, prepend=-2) != 1
    multiples = np.nonzero(starts)[1], indices[starts], [indices.shape[1], row_count]
    return int(np.gcd.reduce(np.concatenate(multiples, dtype=np.int64)))


def _lower_scatter(
    builder: LowLevelBuilder, node: Node, values: Operand, indices: Any, updates: Operand
) -> Operand:
    batch, row_count, width = values.shape
    if (count := _count_adjacent_rows(indices, row_count)) > 1:
        values, updates = (
            ops.reshape(x, shape=(batch, x.shape[1] // count, width * count))
            for x in (values, updates)
        )
        wide_result = ops.scatter(values, indices[:, ::count] // count, updates)
        return builder.reshape(wide_result, node.output.shape)
    result = builder.make_value(values.shape, values.dtype)
    builder.add_op(Opcode.INSERT, [values], result, InsertAttributes((0, 0, 0), values.shape))
    return builder.add_op(Opcode.SCATTER, [indices, updates], result)


RULES: dict[str, LoweringRule] = {
    "concat": _lower_concat,
    "gather": _lower_gather,
    "pad": _lower_pad,
    "reshape": lambda builder, node, x: builder.reshape(x, node.output.shape),
    "reverse": _lower_reverse,
    "scatter": _lower_scatter,
    "slice": _lower_slice,
    "tile": _lower_tile,
    "transpose": _lower_transpose,
}
