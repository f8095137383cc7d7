"""Range analysis: bounds on integer and bool values, by interval arithmetic."""

import operator
from collections.abc import Callable, Iterable
from itertools import product, starmap
from typing import Any

from workbench.core.dtypes import FLOATS, get_dtype_range
from workbench.core.graph import Node, Operand, Range, Value


def get_range(operand: Operand) -> Range:
    if isinstance(operand, Value):
        return operand.range or get_dtype_range(operand.dtype)
    if operand.dtype in FLOATS or not operand.size:
        return get_dtype_range(operand.dtype)
    return int(operand.min()), int(operand.max())


def propagate_ranges(nodes: Iterable[Node]) -> None:
    """Set the `range` of each node's output, if it lies within the range of the output dtype."""
    for node in nodes:
        operands = [x for x in node.inputs if x is not None]
        infer_range, dtypes = (
            _RANGE_INFERENCE.get(node.op.name),
            {x.dtype for x in (*operands, node.output)},
        )
        if infer_range and not any(dtype in FLOATS for dtype in dtypes):
            low, high = infer_range(node, *map(get_range, operands))
            dtype_min, dtype_max = get_dtype_range(node.output.dtype)
            if dtype_min <= low and high <= dtype_max:  # otherwise the result may wrap
                node.output.range = low, high


def _evaluate_corners(combine: Callable[..., int], *ranges: Range) -> Range:
    """Return the range of `combine`, which must be monotonic in each argument."""
    results = list(starmap(combine, product(*ranges)))
    return min(results), max(results)


def _make_monotonic_inference(combine: Callable[..., int]) -> Callable[..., Range]:
    return lambda _, *ranges: _evaluate_corners(combine, *ranges)


def _get_input_range(node: Node, first: Range, *_: Range) -> Range:
    return first


def _infer_right_shift_range(values: Range, shifts: Range) -> Range:
    """Return the range of `values >> shifts`, widened by 1 to cover every rounding mode."""
    low, high = _evaluate_corners(lambda value, shift: value >> max(shift, 0), values, shifts)
    return low - 1, high + 1


def _infer_mul_range(node: Node, a: Range, b: Range) -> Range:
    products, shift = _evaluate_corners(operator.mul, a, b), node.attributes["shift"]
    return _infer_right_shift_range(products, (shift, shift)) if shift else products


def _subtract_zero_point(values: Range, zero_point: int) -> Range:
    return values[0] - zero_point, values[1] - zero_point


def _infer_rescale_range(node: Node, values: Range) -> Range:
    attributes = node.attributes
    multipliers, shifts = (
        _get_attribute_range(attributes[name]) for name in ("multiplier", "shift")
    )
    products = _evaluate_corners(
        operator.mul, _subtract_zero_point(values, attributes["input_zp"]), multipliers
    )
    return _subtract_zero_point(
        _infer_right_shift_range(products, shifts), -attributes["output_zp"]
    )


def _get_attribute_range(numbers: Any) -> Range:
    return get_range(numbers) if hasattr(numbers, "shape") else (numbers, numbers)


def _infer_sum_range(terms: Range, count: int) -> Range:
    """Return the range of a sum of up to `count` terms."""
    return min(terms[0], 0) * count, max(terms[1], 0) * count


def _infer_reduction_range(node: Node, terms: Range) -> Range:
    source: Any = node.inputs[0]
    return _infer_sum_range(terms, source.shape[node.attributes["axis"]])


def _infer_accumulator_range(node: Node, a: Range, b: Range, bias: Range = (0, 0)) -> Range:
    weight: Any = node.inputs[1]
    if node.op.name == "matmul":
        names, count = ("a_zp", "b_zp"), weight.shape[-2]
    else:
        names, count = ("input_zp", "weight_zp"), weight.size // max(node.output.shape[-1], 1)
    factors = map(
        _subtract_zero_point, (a, b), (node.attributes[name] for name in names), strict=True
    )
    return _evaluate_corners(
        operator.add, _infer_sum_range(_evaluate_corners(operator.mul, *factors), count), bias
    )


_ACCUMULATING_OPS = ("conv2d", "conv3d", "depthwise_conv2d", "matmul", "transpose_conv2d")
_RANGE_INFERENCE: dict[str, Callable[..., Range]] = {
    **dict.fromkeys(_ACCUMULATING_OPS, _infer_accumulator_range),
    **dict.fromkeys(("cast", "gather", "reshape", "transpose"), _get_input_range),
    **dict.fromkeys(("cumsum", "reduce_sum"), _infer_reduction_range),
    "add": _make_monotonic_inference(operator.add),
    "arithmetic_right_shift": lambda _, values, shifts: _infer_right_shift_range(values, shifts),
    "greater_equal": _make_monotonic_inference(operator.ge),
    "logical_and": _make_monotonic_inference(operator.and_),
    "mul": _infer_mul_range,
    "rescale": _infer_rescale_range,
    "sub": _make_monotonic_inference(operator.sub),
}
