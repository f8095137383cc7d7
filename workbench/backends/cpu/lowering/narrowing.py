"""Narrows convolutions and matmuls of wide types to 8-bit dot products, where that is exact."""

import math
from typing import Any

import numpy as np

from workbench.backends.cpu.codegen.opcodes import Opcode
from workbench.backends.cpu.low_level_ir import LoweringRule, LowLevelBuilder
from workbench.backends.cpu.lowering.movement import add_padding
from workbench.core import ops
from workbench.core.dtypes import FLOAT32, INT8, INT16, INT32, UINT8
from workbench.core.graph import Node, Operand, Value

_MAX_TERMS = 2**16  # the sum of fewer products of two bytes fits 32 bits
_SUMMED_AXES = {"conv2d": (1, 2, 3), "depthwise_conv2d": (0, 1), "matmul": (-2,)}


def with_narrowing(rule: LoweringRule) -> LoweringRule:
    """Wrap the `rule` of a convolution or a matmul, to try narrowing its operands first."""

    def lower_narrowed(
        builder: LowLevelBuilder, node: Node, x: Any, weight: Any, *bias: Any
    ) -> Operand:
        terms = node.macs // node.output.size
        has_zero_points = any(v for name, v in node.attributes.items() if name.endswith("_zp"))
        sums = None
        if isinstance(x, Value) and terms < _MAX_TERMS and not has_zero_points:
            sums = _try_narrow_integral_floats(builder, node, x, weight)
            sums = sums or _try_split_int16(node, x, weight)
        if sums is None:
            return rule(builder, node, x, weight, *bias)
        for bias_operand in bias:
            if bias_operand is not None:
                sums = builder.apply(Opcode.ADD, sums, bias_operand)
        return sums

    return lower_narrowed


def _apply_and_cast(node: Node, x: Operand, weight: Operand) -> Any:
    return ops.cast(node.op(x, weight, **node.attributes), dtype=node.output.dtype)


def _try_narrow_integral_floats(
    builder: LowLevelBuilder, node: Node, x: Value, weight: Operand
) -> Any:
    """Narrow a hybrid op, which holds quantized integers as floats. Return None for any other."""
    if x not in builder.integer_sources or isinstance(weight, Value) or weight.dtype != FLOAT32:
        return None
    with np.errstate(invalid="ignore"):
        int8_weight = weight.astype(INT8)
    if (int8_weight != weight).any():
        return None
    integers = builder.integer_sources[x]
    sums = (
        _try_narrow_dynamic_zero_point(builder, node, integers, int8_weight)
        if integers.shape == x.shape
        else None
    )
    return sums or _apply_and_cast(node, ops.reshape(integers, shape=x.shape), int8_weight)


def _try_narrow_dynamic_zero_point(
    builder: LowLevelBuilder, node: Node, x: Operand, weight: np.ndarray
) -> Any:
    """Narrow int8 data minus a run-time zero point, whose term is subtracted from each sum."""
    difference = builder.get_producer(x, Opcode.SUB)
    casts = (
        [builder.get_producer(operand, Opcode.CAST) for operand in difference.operands]
        if difference
        else []
    )
    sources = [cast.operands[0] for cast in casts if cast and cast.operands[0].dtype == INT8]
    if len(sources) < 2 or x.dtype != INT16 or sources[0].shape != x.shape:
        return None
    (quantized, zero_point), attributes, is_matrix = (
        sources,
        dict(node.attributes),
        node.op.name == "matmul",
    )
    if zero_point.ndim != x.ndim or math.prod(zero_point.shape[-1 if is_matrix else 1 :]) > 1:
        return None
    if any(pad := attributes.get("pad", ())):
        quantized = add_padding(builder, quantized, [(0, 0), pad[:2], pad[2:], (0, 0)], zero_point)
        attributes["pad"] = (0, 0, 0, 0)
    weight_sums = weight.sum(_SUMMED_AXES[node.op.name], INT32, keepdims=True)
    correction = ops.mul(
        ops.cast(zero_point, dtype=INT32),
        weight_sums if is_matrix else weight_sums.reshape(1, 1, 1, -1),
    )
    return ops.cast(
        ops.sub(node.op(quantized, weight, **attributes), correction), dtype=node.output.dtype
    )


def _try_split_int16(node: Node, x: Value, weight: Operand) -> Any:
    """Sum the high and the low bytes of int16 `x` separately, if its sums could exceed 32 bits."""
    if (x.dtype, weight.dtype) != (INT16, INT8):
        return None
    if isinstance(weight, np.ndarray):
        abs_sums = np.abs(weight, dtype=INT16).sum(axis=_SUMMED_AXES[node.op.name])
        if abs_sums.max() < 2**16:
            return None
    high = ops.cast(ops.arithmetic_right_shift(x, 8), dtype=INT8)
    upper, lower = (
        _apply_and_cast(node, part, weight) for part in (high, ops.cast(x, dtype=UINT8))
    )
    return ops.add(ops.logical_left_shift(upper, 8), lower)
