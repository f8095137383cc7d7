"""Lifts integer kernels to QDQ form, in which a source's own QDQ ops already are.

`qdq_fusion` then makes TFLite's integer ops of both. What it cannot fuse is correct in float.
"""

import math
from collections.abc import Iterator

import numpy as np

from workbench.core import compose
from workbench.core.dtypes import FLOAT32, INT8, INT16, INT32, get_dtype_range
from workbench.graph import Quantization
from workbench.transforms.convert import terms
from workbench.transforms.convert.integer_kernels import (
    FIXED_SCALE_KERNELS,
    IntegerKernel,
    WidenedOperand,
    match_integer_kernel,
)
from workbench.transforms.convert.recognition import ACTIVATION_FUNCTIONS
from workbench.transforms.convert.scales import assign_quantization
from workbench.transforms.convert.simplification import get_channel_axis
from workbench.transforms.convert.terms import CONVOLUTIONS, Term, TermGraph, make_constant


def _get_attributes(quantization: Quantization) -> dict[str, object]:
    if not quantization.per_channel:
        return {"scale": quantization.scale, "zero_point": quantization.zero_point, "axis": 0}
    scales, zero_points = quantization.scales, quantization.zero_points
    return {"scale": scales, "zero_point": zero_points, "axis": quantization.axis}


def dequantize(x: Term, quantization: Quantization) -> Term:
    return Term("dequantize", (x,), x.shape, FLOAT32, _get_attributes(quantization))


def quantize(x: Term, dtype: np.dtype, quantization: Quantization) -> Term:
    attributes = _get_attributes(quantization) | {"dtype": dtype}
    return Term("quantize", (x,), x.shape, dtype, attributes, quantization)


def reinterpret(x: Term, quantization: Quantization) -> Term:
    """Return the same integers with `quantization`, unless that of `x` is as good as equal."""
    current = x.quantization
    has_same_scale = current and math.isclose(current.scale, quantization.scale, rel_tol=1e-5)
    if current and has_same_scale and current.zero_point == quantization.zero_point:
        return x
    if x.data is not None:
        return make_constant(x.data, quantization=quantization)
    return Term("reinterpret", (x,), x.shape, x.dtype, quantization=quantization)


def lift_integer_kernels(graph: TermGraph) -> None:
    kernels = {term: kernel for term in graph.terms if (kernel := match_integer_kernel(term))}
    assign_quantization(graph, kernels)
    lifted: dict[Term, Term] = {}

    def lift(term: Term) -> Term | None:
        if term.op == "table" and term not in kernels:
            replacement = _lift_table(term)
        elif kernel := kernels.get(term):
            kernel.operands = [x._replace(term=lifted.get(x.term, x.term)) for x in kernel.operands]
            replacement = _lift_kernel(term, kernel)
        else:
            return None
        if replacement:
            lifted[term] = replacement
        return replacement

    graph.rewrite(lift)


def _get_scale(term: Term) -> float:
    return term.quantization.scale if term.quantization else 1.0


def _read_operand(x: WidenedOperand, unit: float) -> Term:
    """Return the real values of `x`, if 1 in int32 stands for `unit`."""
    if x.term.data is not None:
        return make_constant((x.term.data.astype(float) - x.zero_point) * x.factor * unit, FLOAT32)
    return dequantize(x.term, Quantization.create(x.factor * unit, x.zero_point))


def _lift_kernel(term: Term, kernel: IntegerKernel) -> Term:
    assert term.quantization is not None
    sums, first, attributes = kernel.accumulator, kernel.operands[0], kernel.attributes
    scale = 1 / kernel.factor if kernel.op in FIXED_SCALE_KERNELS else term.quantization.scale
    output = Quantization.create(scale, kernel.output_zp)
    unit = kernel.factor * output.scale
    own_unit = _get_scale(first.term) / first.factor
    if kernel.op in CONVOLUTIONS:
        attributes = sums.attributes | {"input_zp": 0, "weight_zp": 0}
        inputs = [_read_operand(first, own_unit), *_read_weights(sums, unit, own_unit)]
    elif kernel.op in ("mul", "matmul"):
        if first.term.data is not None:
            own_unit = unit * kernel.operands[1].factor / _get_scale(kernel.operands[1].term)
        inputs = [
            _read_operand(first, own_unit),
            _read_operand(kernel.operands[1], unit / own_unit),
        ]
    elif kernel.op == "softmax":
        attributes = attributes | {"beta": 1 / own_unit}
        assert first.term.quantization is not None
        inputs = [dequantize(first.term, first.term.quantization)]
    elif kernel.op == "avg_pool2d" and first.zero_point == kernel.output_zp:
        output, attributes = term.quantization, sums.attributes  # any zero point gives this mean
        inputs = [dequantize(first.term, output)]
    else:
        attributes = sums.attributes if kernel.op == sums.op else attributes
        inputs = [_read_operand(x, unit) for x in kernel.operands]
    real = Term(kernel.op, tuple(inputs), term.shape, FLOAT32, attributes, origin=sums.origin)
    result = quantize(inputs[0] if kernel.op == "requantize" else real, term.dtype, output)
    return reinterpret(result, term.quantization)


def _read_weights(sums: Term, unit: np.ndarray, input_scale: float) -> list[Term]:
    """Return the real weights and bias of a convolution whose accumulator has the scale `unit`."""
    weight, bias = (np.asarray(x.data) for x in sums.inputs[1:])
    centered = weight.astype(INT32 if weight.itemsize > 1 else INT16) - sums.attributes["weight_zp"]
    low, high = get_dtype_range(INT8)
    if low <= centered.min() and centered.max() <= high:
        centered = centered.astype(INT8)
    scales = Quantization.create(unit / input_scale, 0, get_channel_axis(sums))
    return [
        dequantize(make_constant(centered), scales),
        dequantize(make_constant(bias), Quantization.create(unit)),
    ]


def _lift_table(term: Term) -> Term | None:
    """Return the activation whose quantized results are the entries of an 8-bit table."""
    (x, table), output = term.inputs, term.quantization
    if table.data is None or x.dtype.itemsize != 1 or not (x.quantization and output):
        return None
    low, high = get_dtype_range(x.dtype)
    arguments = x.quantization.dequantize(np.arange(low, high + 1))
    results, real = output.dequantize(table.data), dequantize(x, x.quantization)
    for candidate, values in _list_activations(real, arguments, results):
        errors = np.abs(output.quantize(values, term.dtype) - table.data.astype(int))
        if errors.max() <= 1 and errors.mean() < 0.02:  # ties may round differently
            return quantize(candidate, term.dtype, output)
    return None if table.quantization else term.derive(x, make_constant(table.data, None, output))


def _list_activations(
    x: Term, arguments: np.ndarray, results: np.ndarray
) -> Iterator[tuple[Term, np.ndarray]]:
    """Yield activations of `x` that have integer builtins, and their values at `arguments`."""
    apply = terms.apply_elementwise
    for name in ("sigmoid", "tanh", "hard_swish", "elu"):
        yield apply(name, x), np.asarray(ACTIVATION_FUNCTIONS[name](arguments))
    negative = np.minimum(arguments, 0)
    fitted = float(negative @ results / max(negative @ negative, 1e-30))
    for slope in (round(fitted, digits) for digits in (1, 2, 3, 4)):
        yield apply("prelu", x, slope), np.asarray(compose.leaky_relu(arguments, slope))
    yield apply("abs", x), np.abs(arguments)
    yield apply("mul", x, -1), -arguments
    for slope in (1 / 6, 0.2):  # the hard sigmoids of PyTorch and of ONNX
        line = apply("add", apply("mul", x, slope), 0.5)
        yield apply("clamp", line, min_val=0, max_val=1), (arguments * slope + 0.5).clip(0, 1)
