"""Gives each narrow integer term a scale and a zero point.

ONNX states them. TOSA states only the ratios that its kernels apply, so they are solved for.
"""

import math
from collections.abc import Mapping

import numpy as np

from workbench.core.dtypes import INT16, get_dtype_range
from workbench.graph import Quantization
from workbench.transforms.convert.integer_kernels import (
    FIXED_SCALE_KERNELS,
    NARROW_DTYPES,
    IntegerKernel,
)
from workbench.transforms.convert.terms import SCALE_PRESERVING_OPS, Term, TermGraph


class _RatioForest:
    """Weighted union-find over scales. None stands for the scale 1. The first relation wins."""

    def __init__(self) -> None:
        self._parents: dict[Term | None, tuple[Term | None, float]] = {}

    def find(self, term: Term | None) -> tuple[Term | None, float]:
        """Return the root of `term`, and the ratio of the scale of `term` to the root's."""
        root, ratio = term, 1.0
        while root in self._parents:
            root, factor = self._parents[root]
            ratio *= factor
        if root is not term:
            self._parents[term] = root, ratio
        return root, ratio

    def relate(self, term: Term, other: Term | None, ratio: float = 1.0) -> None:
        """Make the scale of `term` equal `ratio` times that of `other`, unless they are related."""
        (root, own_ratio), (other_root, other_ratio) = self.find(term), self.find(other)
        factor = ratio * other_ratio / own_ratio
        if root is None and other_root is not None:
            self._parents[other_root] = None, 1 / factor
        elif root is not other_root:
            self._parents[root] = other_root, factor

    def fix_scale(self, term: Term) -> float:
        """Return the scale of `term`, which becomes 1 if it is still free."""
        self.relate(term, None)
        return self.find(term)[1]


def get_stated_quantization(term: Term) -> Quantization:
    """Return the parameters of a "quantize" or a "dequantize" term."""
    attributes = term.attributes
    scales, zero_points = np.broadcast_arrays(attributes["scale"], attributes["zero_point"])
    return Quantization.create(scales, zero_points, attributes["axis"])


def get_builtin_quantization(term: Term) -> Quantization | None:
    """Return the parameters of a "quantize" or a "dequantize" term, if the builtin takes them."""
    dtype = (term if term.op == "quantize" else term.inputs[0]).dtype
    stated = get_stated_quantization(term)
    return stated if is_valid_for_builtins(stated, dtype) else None


def is_valid_for_builtins(stated: Quantization, dtype: np.dtype) -> bool:
    has_one_scale = not stated.per_channel and stated.scale > 0
    return has_one_scale and dtype in NARROW_DTYPES and not (dtype == INT16 and stated.zero_point)


def assign_quantization(graph: TermGraph, kernels: Mapping[Term, IntegerKernel]) -> None:
    """Set `quantization` on the terms that quantized ops use, and on those that they flow to."""
    narrow_terms = [term for term in graph.terms if term.dtype in NARROW_DTYPES]
    classes, scales = _RatioForest(), _RatioForest()
    for term in narrow_terms:
        for operand in term.data_inputs if term.op in SCALE_PRESERVING_OPS else ():
            classes.relate(term, operand)
            scales.relate(term, operand)
    zero_points: dict[Term | None, int] = {}

    def state_parameters(term: Term, zero_point: int, scale: float | None = None) -> None:
        if term.dtype in NARROW_DTYPES:
            zero_points.setdefault(classes.find(term)[0], zero_point)
            if scale is not None:
                scales.relate(term, None, scale)

    for term in graph.terms:
        stated = term.quantization
        if term.op in ("quantize", "dequantize"):
            stated = get_stated_quantization(term)
        holder = term.inputs[0] if term.op == "dequantize" else term
        if stated and is_valid_for_builtins(stated, holder.dtype):
            state_parameters(holder, stated.zero_point, stated.scale)
    # Pools and tables go last, as they suit more than one zero point.
    for term in sorted(kernels, key=lambda term: term.op in ("avg_pool2d", "table")):
        kernel = kernels[term]
        if kernel.op == "sigmoid" and zero_points.get(classes.find(term)[0]) == 0:
            kernel.change_sigmoid_to_tanh()
        is_fixed = kernel.op in FIXED_SCALE_KERNELS
        state_parameters(term, kernel.output_zp, 1 / kernel.factor if is_fixed else None)
        for x in kernel.operands:
            state_parameters(x.term, x.zero_point)
    for term in narrow_terms:
        if term.op in ("max_pool2d", "clamp", "table"):  # their kernels need a scale
            state_parameters(term.inputs[0], 0)
            state_parameters(term, 0)
    _relate_scales(scales, kernels)
    for term in narrow_terms:
        zero_point = zero_points.get(classes.find(term)[0])
        low, high = term.attributes.get("min_val", 0), term.attributes.get("max_val", 0)
        if zero_point == low < high < get_dtype_range(term.dtype)[1]:
            scales.relate(term, None, 6 / (high - low))  # so that this clamp is a RELU6
    for term, kernel in kernels.items():
        if kernel.op in ("mul", "matmul"):
            product = math.prod(scales.fix_scale(x.term) / x.factor for x in kernel.operands)
            scales.relate(term, None, product / kernel.factor)
    for term in narrow_terms:
        if (zero_point := zero_points.get(classes.find(term)[0])) is not None:
            term.quantization = Quantization.create(scales.fix_scale(term), zero_point)


def _relate_scales(scales: _RatioForest, kernels: Mapping[Term, IntegerKernel]) -> None:
    for term, kernel in kernels.items():
        if kernel.op in ("add", "sub", "requantize", "mean", "avg_pool2d", "resize_bilinear"):
            for x in kernel.operands:
                scales.relate(x.term, term, x.factor * kernel.factor)
    for kernel in kernels.values():
        if kernel.op in FIXED_SCALE_KERNELS:  # a softmax's beta can absorb another, but 1 is usual
            scales.relate(kernel.operands[0].term, None, kernel.operands[0].factor)
