"""Lowers short sorts, as in top-k."""

from typing import Any

from workbench.backends.cpu.kernels.top_k import TopKKernel
from workbench.backends.cpu.low_level_ir import LoweringRule, LowLevelBuilder
from workbench.core import ops
from workbench.core.dtypes import FLOAT32, INT32, INT64, UINT32
from workbench.core.graph import Node, Operand

MAX_SORTED_COUNT = 512  # an insertion takes time in proportion, so NumPy is faster for more


def _to_sort_ranks(x: Any) -> Any:
    """Map `x` to int32 of the same order. Both zeros are equal, and every NaN is the maximum."""
    if x.dtype == UINT32:
        return ops.bitwise_xor(ops.bitcast(x, dtype=INT32), -(2**31))
    if x.dtype != FLOAT32:
        return x if x.dtype == INT32 else ops.cast(x, dtype=INT32)
    bits = ops.bitcast(x, dtype=INT32)
    magnitudes, signs = ops.bitwise_and(bits, 2**31 - 1), ops.arithmetic_right_shift(bits, 31)
    return ops.select(
        ops.equal(x, x), ops.sub(ops.bitwise_xor(magnitudes, signs), signs), 2**31 - 1
    )


def _lower_argsort(builder: LowLevelBuilder, node: Node, x: Operand) -> Operand:
    axis, perms = node.attributes["axis"], list(range(x.ndim))
    perms[axis], perms[-1] = perms[-1], perms[axis]
    length, count = x.shape[axis], node.output.shape[axis]
    ranks = _to_sort_ranks(x)
    rows = ops.transpose(
        ops.bitwise_not(ranks) if node.attributes["descending"] else ranks, perms=perms
    )
    loop_nest = TopKKernel(x.size // length, length, count, builder.target.count_lanes(INT64))
    indices = builder.add_loop_nest(loop_nest, [rows], (*rows.shape[:-1], count), INT32)
    result: Operand = ops.transpose(indices, perms=perms)
    return result


RULES: dict[str, LoweringRule] = {"argsort": _lower_argsort}
