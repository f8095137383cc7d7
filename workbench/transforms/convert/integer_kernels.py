"""Recognition of integer kernels: int32 arithmetic between narrow operands and a `rescale`."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from workbench.core import compose
from workbench.core.dtypes import INT8, INT16, INT32, UINT8
from workbench.errors import UnpredictableError
from workbench.transforms.convert.terms import CONVOLUTIONS, Term, evaluate_term

NARROW_DTYPES = (INT8, UINT8, INT16)
FIXED_SCALE_KERNELS = ("sigmoid", "softmax", "tanh")  # their output scale is 1 / factor
_MAX_SOFTMAX_TERMS = 100
_MAX_TABLE_ERROR_STEPS = 0.75


class WidenedOperand(NamedTuple):
    """An int32 value that is `(term - zero_point) × factor`. A constant may be int32 already."""

    term: Term
    zero_point: int = 0
    factor: float = 1.0


@dataclass
class IntegerKernel:
    """A result that is `op(operands) × factor + output_zp`, rounded.

    Attributes:
        op: The op on real numbers, or "requantize" for the identity.
        factor: One number, or one for each index of the last axis.
        accumulator: The int32 term that holds the attributes and the weights of `op`.
        attributes: Those that a "mean" or a "softmax" needs.
    """

    op: str
    operands: list[WidenedOperand]
    factor: Any
    output_zp: int
    accumulator: Term
    attributes: dict[str, Any] = field(default_factory=dict)

    def change_sigmoid_to_tanh(self) -> None:
        """Describe the same integers by a tanh, whose output has the zero point 0."""
        self.op, self.factor, self.output_zp = "tanh", 128.0, 0
        self.operands = [x._replace(factor=x.factor / 2) for x in self.operands]


def get_rescale_factor(rescale: Term) -> Any:
    multiplier, shift = rescale.attributes["multiplier"], rescale.attributes["shift"]
    return np.ldexp(np.asarray(multiplier, np.float64), -np.asarray(shift, np.int32))


def _match_widened(term: Term) -> WidenedOperand | None:
    if term.data is not None:
        return WidenedOperand(term)
    if term.op not in ("rescale", "cast", "convert") or term.dtype != INT32:
        return None
    (x,), zero_point = term.inputs, term.attributes.get("input_zp", 0)
    factor = get_rescale_factor(term) if term.op == "rescale" else 1.0
    if np.ndim(factor) or not factor or term.attributes.get("output_zp"):
        return None
    if x.dtype in NARROW_DTYPES:
        return WidenedOperand(x, zero_point, float(factor))
    inner = None if zero_point else _match_widened(x)
    return inner and inner._replace(factor=inner.factor * float(factor))


def match_integer_kernel(term: Term) -> IntegerKernel | None:
    """Return the kernel whose last step is `term`, or None."""
    if term.op == "avg_pool2d" and term.dtype in NARROW_DTYPES:
        operand = WidenedOperand(term.inputs[0], term.attributes["input_zp"])
        return IntegerKernel(term.op, [operand], 1.0, term.attributes["output_zp"], term)
    if term.op == "table":
        return _match_table_without_scales(term)
    if term.op != "rescale" or term.dtype not in NARROW_DTYPES:
        return None
    (sums,), input_zp = term.inputs, term.attributes["input_zp"]
    kernel = IntegerKernel(
        sums.op, [], get_rescale_factor(term), term.attributes["output_zp"], sums
    )
    operands: list[WidenedOperand | None]
    if not np.all(kernel.factor):  # a scale must be positive
        kernel.factor = np.maximum(kernel.factor, 2.0**-40)
    if sums.op in CONVOLUTIONS and not input_zp:
        return _match_convolution(kernel)
    if np.ndim(kernel.factor):
        return None
    if sums.dtype in NARROW_DTYPES:
        kernel.op, operands = "requantize", [WidenedOperand(sums, input_zp)]
    elif sums.op == "resize_bilinear":
        weight = math.prod(sums.attributes["scale"][::2])
        operand = WidenedOperand(sums.inputs[0], input_zp // weight, weight)
        operands = [None if input_zp % weight else operand]
    elif input_zp:
        return None
    elif sums.op == "matmul":
        zero_points = sums.attributes["a_zp"], sums.attributes["b_zp"]
        operands = list(map(WidenedOperand, sums.inputs, zero_points, strict=True))
    elif sums.op in ("add", "sub", "mul"):
        kernel.factor /= 2 ** sums.attributes.get("shift", 0)
        operands = list(map(_match_widened, sums.inputs))
    elif sums.op == "reduce_sum":
        kernel.op, kernel.attributes = "mean", sums.attributes
        kernel.factor *= math.prod(sums.inputs[0].shape) // math.prod(sums.shape)
        operands = [_match_widened(sums.inputs[0])]
    elif widened := _match_widened(sums):
        kernel.op, operands = "requantize", [widened]
    else:
        return _match_softmax(term, kernel)
    kernel.operands = list(filter(None, operands))
    are_narrow = all(
        x.term.dtype in NARROW_DTYPES or x.term.data is not None for x in kernel.operands
    )
    return kernel if are_narrow and None not in operands else None


def _match_convolution(kernel: IntegerKernel) -> IntegerKernel | None:
    sums = kernel.accumulator
    x, weight, bias = sums.inputs
    if x.dtype not in NARROW_DTYPES or weight.data is None or bias.data is None:
        return None
    kernel.operands = [WidenedOperand(x, sums.attributes["input_zp"])]
    is_window_sum = (
        sums.op == "depthwise_conv2d"
        and x.shape[3] == sums.shape[3]
        and (weight.data == sums.attributes["weight_zp"] + 1).all()
        and not (bias.data.any() or any(sums.attributes["pad"]) or np.ndim(kernel.factor))
    )
    if is_window_sum and weight.shape[1:3] == x.shape[1:3]:
        kernel.op, kernel.attributes = "mean", {"axes": (1, 2)}
        kernel.factor *= math.prod(x.shape[1:3])
    return kernel


def _match_table_without_scales(term: Term) -> IntegerKernel | None:
    """Find the input scale and zero point for which an int8 table is a sigmoid or a tanh."""
    x, table = term.inputs
    if table.data is None or not x.dtype == term.dtype == INT8 or x.quantization:
        return None
    # Both are this curve, as sigmoid(2 × x) = (tanh(x) + 1) / 2.
    arguments, curve = np.arange(-128, 128), table.data / 128
    is_steep = np.abs(curve) < 0.95
    if np.count_nonzero(is_steep) < 2:
        return None
    weights = 1 - curve[is_steep] ** 2
    slope, offset = np.polyfit(arguments[is_steep], np.arctanh(curve[is_steep]), 1, w=weights)
    if not (slope > 0 and -128 <= (zero_point := round(-offset / slope)) <= 127):
        return None
    fitted = np.minimum(128 * np.tanh(slope * (arguments - zero_point)), 127)
    if np.abs(fitted - table.data).max() > _MAX_TABLE_ERROR_STEPS:
        return None
    return IntegerKernel("sigmoid", [WidenedOperand(x, zero_point, 2 * slope)], 256.0, -128, term)


def _match_softmax(term: Term, kernel: IntegerKernel) -> IntegerKernel | None:
    """Recognize fixed-point arithmetic of any form by its results, if it is an int8 softmax."""
    region, pending = {term}, [*term.inputs]
    while pending and len(region) < _MAX_SOFTMAX_TERMS:
        if (current := pending.pop()) not in region and current.data is None:
            region.add(current)
            pending += current.inputs if current.dtype != INT8 else ()
    leaves = [x for x in region if x is not term and (x.dtype == INT8 or not x.inputs)]
    totals = [x for x in region if x.op == "reduce_sum" and len(x.attributes["axes"]) == 1]
    if pending or len(totals) != 1 or [(x.shape, x.dtype) for x in leaves] != [(term.shape, INT8)]:
        return None
    if (term.dtype, kernel.output_zp) != (INT8, -128) or any(
        x.op in ("reshape", "slice", "take", "convert", *CONVOLUTIONS) for x in region - {*leaves}
    ):
        return None
    (x,), (axis,) = leaves, totals[0].attributes["axes"]

    def evaluate(result: Term, rows: np.ndarray) -> np.ndarray:
        """Evaluate for `rows`, each of which lies along `axis`."""
        logits = np.moveaxis(rows.reshape(*[1] * (len(x.shape) - 2), *rows.shape), -1, axis)
        values = evaluate_term(result, {x: logits.astype(INT8)})
        return np.moveaxis(values, axis, -1).reshape(rows.shape).astype(np.float64)

    rng = np.random.default_rng(0)
    rows = rng.integers(-128, 128, (64, x.shape[axis])) >> np.arange(64)[:, None] % 8
    try:
        exponentials = evaluate(totals[0].inputs[0], np.arange(127, -129, -1)[None])[0]
        probabilities = evaluate(term, rows)
    except UnpredictableError, ValueError:
        return None
    distance = max(int(np.count_nonzero(exponentials > exponentials[0] / 16)) - 1, 1)
    if not 0 < exponentials[distance] < exponentials[0]:
        return None
    scale = math.log(exponentials[0] / exponentials[distance]) / distance
    expected = np.asarray(compose.softmax(rows * scale)) * 256 - 128
    if np.abs(np.minimum(expected, 127) - probabilities).max() >= 1:
        return None
    zero_points = (other.attributes.get("input_zp", 0) for other in region if x in other.inputs)
    operand = WidenedOperand(x, max(zero_points, key=abs), scale)
    return IntegerKernel("softmax", [operand], 256.0, -128, term, {"axis": axis})
