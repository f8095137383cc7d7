"""Analysis of pointwise functions of one or two 8-bit tensors, by evaluation on every input.

A function of one byte is a lookup table, even if it spans several ops. A format's integer addition
of two quantized tensors rescales three times, but one multiply-add per tensor usually gives the
same results on all 65,536 pairs.
"""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from workbench.core.dtypes import INT8, INT32, INT64, UINT8, get_dtype_range
from workbench.core.graph import CoreGraph, Group, Node, Value

POINTWISE_OPS = {
    *("clamp", "table", "rescale", "cast", "bitcast", "quantize", "dequantize", "select"),
    *("add", "sub", "mul", "div", "intdiv", "maximum", "minimum", "abs", "negate", "clz"),
    *("arithmetic_right_shift", "logical_left_shift", "logical_right_shift"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"),
    *("equal", "greater", "greater_equal"),
    *("logical_and", "logical_or", "logical_xor", "logical_not"),
    *("exp", "log", "sigmoid", "tanh", "erf", "sin", "cos", "pow", "sqrt", "rsqrt"),
    *("reciprocal", "round", "floor", "ceil"),
}
FACTOR_ADJUSTMENTS = (0, 1, -1, 2, -2)
_MAX_CHAIN_GROUPS = 12


class AffineFit(NamedTuple):
    """`(inputs · factors + addend) >> shift`, clamped."""

    factors: tuple[Any, ...]  # each a scalar or per-channel, as is `addend`
    addend: Any
    shift: int


def _compute_node_slope(node: Node, slopes: Sequence[Any]) -> Any:
    """Return the derivative of `node` by each input, ignoring rounding; None if nonlinear."""
    name, attributes = node.op.name, node.attributes
    if name in ("add", "sub"):
        return slopes[0] + slopes[1] * (1 if name == "add" else -1)
    if name in ("cast", "clamp"):
        return slopes[0]
    if name == "rescale":
        return slopes[0] * np.ldexp(attributes["multiplier"], -attributes["shift"])
    if name.endswith("quantize"):
        scale = float(np.float32(attributes["scale"]))
        return slopes[0] * scale ** (-1 if name == "quantize" else 1) if scale else None
    return None


def compute_slopes(nodes: Sequence[Node], inputs: list[Value], output: Value) -> np.ndarray | None:
    """Return the derivative of `output` by each of `inputs`, or None if it is nonlinear."""
    slopes: dict[Value, Any] = dict(zip(inputs, np.eye(len(inputs)), strict=True))
    for node in nodes:
        slope = _compute_node_slope(
            node, [slopes[x] if isinstance(x, Value) else 0 for x in node.inputs]
        )
        if slope is None:
            return None
        slopes[node.output] = slope
    return np.asarray(slopes[output])


def enumerate_byte_values(inputs: list[Value]) -> Sequence[np.ndarray]:
    return np.ix_(*(np.arange(256) + get_dtype_range(value.dtype)[0] for value in inputs))


def evaluate_nodes(
    nodes: Sequence[Node], inputs: list[Value], output: Value, grids: Sequence[np.ndarray]
) -> np.ndarray:
    values = {value: grid.astype(value.dtype) for value, grid in zip(inputs, grids, strict=True)}
    for node in nodes:
        arrays = [
            values[x] if isinstance(x, Value) else np.asarray(x).squeeze() for x in node.inputs
        ]
        (values[node.output],) = node.op.compute(arrays, node.attributes)
    return np.broadcast_arrays(values[output], *grids)[0].copy()


def fit_affine(
    slopes: np.ndarray, grids: Sequence[np.ndarray], results: np.ndarray
) -> AffineFit | None:
    low, high = int(results.min()), int(results.max())
    max_abs = 256 * np.abs(slopes).sum() + 258
    if low == high or not max_abs < 2**20:
        return None
    shift = 31 - int(max_abs).bit_length()
    nearest = np.rint(np.ldexp(slopes, shift)).astype(INT64)
    # The minimum addend that gives each result. A clamped result bounds it on one side only.
    # `shift` keeps these within int32.
    min_addends = (results.astype(INT32) << shift) - _sum_products(nearest, grids)
    floors, ceilings = min_addends.copy(), min_addends + (1 << shift)
    floors[results == low], ceilings[results == high] = -(2**31), 2**31 - 1
    # An adjustment moves no bound by more than `margin`, so only the tightest bounds matter.
    margin = 4 * 256 * len(grids)
    floor_points, ceiling_points = (
        np.unravel_index(np.flatnonzero(is_tight), results.shape)
        for is_tight in (
            floors >= int(floors.max()) - margin,
            ceilings <= int(ceilings.min()) + margin,
        )
    )
    lower, upper = (
        np.array([grid.ravel()[index] for grid, index in zip(grids, points, strict=True)])
        for points in (floor_points, ceiling_points)
    )
    for adjustment in product(FACTOR_ADJUSTMENTS, repeat=len(grids)):
        addend = int((floors[floor_points] - adjustment @ lower).max())
        if addend < (ceilings[ceiling_points] - adjustment @ upper).min():
            factors = tuple((nearest + adjustment).tolist())
            total = _sum_products(nearest + adjustment, grids) + np.int64(addend).astype(INT32)
            if ((total >> shift).clip(low, high) == results).all():
                return AffineFit(factors, addend, shift)
    return None


def _sum_products(factors: np.ndarray, grids: Sequence[np.ndarray]) -> np.ndarray:
    first, *others = ((f * grid).astype(INT32) for f, grid in zip(factors, grids, strict=True))
    return sum(others, first)


class ChainFinder:
    """Finds chains of `fusible_groups`, each with one output, that are a function of one byte."""

    def __init__(self, graph: CoreGraph, fusible_groups: Iterable[Group]) -> None:
        self._producers = {group.outputs[0]: group for group in fusible_groups}
        self._consumers: dict[Value, set[Group | None]] = {}
        for consumer in (*graph.groups, None):
            for value in consumer.inputs if consumer else graph.outputs:
                if isinstance(value, Value):
                    self._consumers.setdefault(value, set()).add(consumer)

    def find_longest_chain(self, output: Value) -> tuple[Value, list[Group]]:
        """Return the 8-bit input and the groups of the longest unshared chain to `output`.

        There are no groups if that chain would have fewer than two.
        """
        if output not in self._producers:
            return output, []
        groups = [self._producers[output]]
        chain_inputs, longest = groups[0].inputs, (output, groups[:0])
        while len(groups) < _MAX_CHAIN_GROUPS:
            intermediates = [
                x
                for x in chain_inputs
                if x in self._producers and self._consumers[x] <= set(groups)
            ]
            if not intermediates:
                break
            intermediate = intermediates[0]
            groups = [self._producers[intermediate], *groups]
            chain_inputs = list(
                {x: None for x in (*chain_inputs, *groups[0].inputs) if x is not intermediate}
            )
            if len(chain_inputs) == 1 and chain_inputs[0].dtype in (INT8, UINT8):
                longest = chain_inputs[0], groups
        return longest
