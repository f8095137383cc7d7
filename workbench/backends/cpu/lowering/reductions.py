"""Lowers reductions, cumulative sums and argmax."""

import math

import numpy as np

from workbench.backends.cpu.codegen.kernel import fit_lanes
from workbench.backends.cpu.codegen.opcodes import Opcode
from workbench.backends.cpu.kernels.elements import ReduceOp
from workbench.backends.cpu.low_level_ir import LoweringRule, LowLevelBuilder, ReduceAttributes
from workbench.core import ops
from workbench.core.dtypes import BOOL, INT16, INT32
from workbench.core.graph import Node, Operand
from workbench.core.shape_checks import replace_dim
from workbench.utils.int_math import ceil_div

_MAX_SHORT_ROW_ELEMENTS = 12
_REDUCE_OPCODES = {
    "cumsum": Opcode.ADD,
    "reduce_all": Opcode.MINIMUM,
    "reduce_any": Opcode.MAXIMUM,
    "reduce_max": Opcode.MAXIMUM,
    "reduce_min": Opcode.MINIMUM,
    "reduce_product": Opcode.MUL,
    "reduce_sum": Opcode.ADD,
}


def _add_reduce_op(
    builder: LowLevelBuilder, x: Operand, axis: int, reduce_op: ReduceOp, is_cumulative: bool
) -> Operand:
    result = builder.make_value(
        x.shape if is_cumulative else replace_dim(x.shape, axis, 1), x.dtype
    )
    return builder.add_op(
        Opcode.REDUCE, [x], result, ReduceAttributes(axis, reduce_op, is_cumulative)
    )


def _transpose_short_rows(builder: LowLevelBuilder, x: Operand, axis: int) -> tuple[Operand, int]:
    """Transpose many short rows, so that each has a lane and needs no horizontal reduction."""
    length = x.shape[axis]
    if (
        math.prod(x.shape[axis + 1 :]) > 1
        or not 1 < length <= _MAX_SHORT_ROW_ELEMENTS
        or x.size < 32 * length
    ):
        return x, axis
    return builder.lookup_value(
        ops.transpose(ops.reshape(x, shape=(x.size // length, length)), perms=(1, 0))
    ), 0


def _widen_narrow_rows(
    builder: LowLevelBuilder, x: Operand, axis: int, reduce_op: ReduceOp
) -> tuple[Operand, int]:
    """Reduce several rows side by side first, if narrow rows would leave lanes idle."""
    length, inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
    lanes = 4 * builder.target.count_lanes(x.dtype)

    def count_iterations(row_count: int) -> int:
        return sum(
            count * ceil_div(width, fit_lanes(lanes, width))
            for count, width in ((length // row_count, row_count * inner), (row_count, inner))
        )

    row_count = min(
        (n for n in range(1, min(length, 64) + 1) if length % n == 0), key=count_iterations
    )
    if inner == 1 or 1.5 * count_iterations(row_count) + 200 > count_iterations(1):
        return x, axis
    outer = x.size // (length * inner)
    rows = builder.reshape(x, (outer, length // row_count, row_count * inner))
    return builder.reshape(
        _add_reduce_op(builder, rows, 1, reduce_op, False), (outer, row_count, inner)
    ), 1


def _lower_reduction(builder: LowLevelBuilder, node: Node, x: Operand) -> Operand:
    reduce_op = ReduceOp(_REDUCE_OPCODES[node.op.name], node.attributes.get("nan_mode"))
    axis = node.attributes["axis"]
    if node.op.name == "cumsum":
        return _add_reduce_op(builder, x, axis, reduce_op, True)
    x, axis = _transpose_short_rows(builder, *_widen_narrow_rows(builder, x, axis, reduce_op))
    return builder.reshape(_add_reduce_op(builder, x, axis, reduce_op, False), node.output.shape)


def _add_packed_argmax(builder: LowLevelBuilder, x: Operand, axis: int) -> Operand:
    """Reduce once, over keys that hold an integer of `x` above its distance from the end."""
    length = x.shape[axis]
    dtype, index_bits = (INT16, 7) if x.dtype.itemsize == 1 and length <= 128 else (INT32, 15)
    distances = np.arange(length, dtype=dtype)[::-1].reshape(-1, *[1] * (x.ndim - axis - 1))
    shifted = builder.apply(Opcode.LOGICAL_LEFT_SHIFT, builder.cast(x, dtype), index_bits)
    keys = builder.apply(Opcode.BITWISE_OR, shifted, distances)
    maximum = _add_reduce_op(builder, keys, axis, ReduceOp(Opcode.MAXIMUM), False)
    distance = builder.apply(Opcode.BITWISE_AND, builder.cast(maximum, INT32), 2**index_bits - 1)
    return builder.apply(Opcode.SUB, np.asarray(length - 1, INT32), distance)


def _lower_argmax(builder: LowLevelBuilder, node: Node, x: Operand) -> Operand:
    """Find the maximum distance from the end among the elements that equal the maximum."""
    x, axis = _transpose_short_rows(builder, x, node.attributes["axis"])
    length, nan_mode = x.shape[axis], node.attributes["nan_mode"]
    if x.dtype.itemsize <= 2 and length <= 1 << 15:
        return builder.reshape(_add_packed_argmax(builder, x, axis), node.output.shape)
    maximum = _add_reduce_op(builder, x, axis, ReduceOp(Opcode.MAXIMUM, nan_mode), False)
    is_maximum = builder.apply(Opcode.EQUAL, x, maximum, dtype=BOOL)
    if x.dtype.kind == "f" and nan_mode == "propagate":
        is_nan = builder.apply(Opcode.LOGICAL_NOT, builder.apply(Opcode.EQUAL, x, x, dtype=BOOL))
        is_maximum = builder.apply(Opcode.LOGICAL_OR, is_maximum, is_nan)
    dtype = np.min_scalar_type(length)
    distances = np.arange(length, 0, -1, dtype=dtype).reshape(-1, *[1] * (x.ndim - axis - 1))
    masked_distances = builder.apply(
        Opcode.SELECT, is_maximum, distances, np.zeros((), dtype), dtype=dtype
    )
    max_distance = builder.cast(
        _add_reduce_op(builder, masked_distances, axis, ReduceOp(Opcode.MAXIMUM), False), INT32
    )
    index = builder.apply(Opcode.SUB, np.asarray(length, INT32), max_distance)
    # If every element is an ignored NaN, none equals the maximum, and the result is 0.
    has_maximum = builder.apply(Opcode.GREATER, max_distance, 0, dtype=BOOL)
    first = builder.apply(Opcode.SELECT, has_maximum, index, np.zeros((), INT32), dtype=INT32)
    return builder.reshape(first, node.output.shape)


RULES: dict[str, LoweringRule] = dict.fromkeys(_REDUCE_OPCODES, _lower_reduction) | {
    "argmax": _lower_argmax
}
