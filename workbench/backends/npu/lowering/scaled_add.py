"""A quantized addition or subtraction as one operation, with the hardware's operand scaling.

The formats scale their operands in different ways. The hardware's parameters are derived from the
real factors, and accepted only if they give the same result for every pair of inputs.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from workbench.backends.npu.layers import TensorOperation
from workbench.backends.npu.lowering.builder import (
    NARROW_DTYPES,
    LayerBuilder,
    OutputStage,
    build_pointwise,
    enumerate_values,
    get_operands,
)
from workbench.backends.npu.lowering.elementwise import create_constant_view
from workbench.backends.npu.stream.operation import (
    OperandScaleMode,
    OperandScaling,
    Operator,
    Rounding,
    Scale,
)
from workbench.core.dtypes import INT32, get_dtype_range
from workbench.core.fixed_point import apply_scale, quantize_multiplier
from workbench.core.graph import Node, Operand, Value

# Added to the two multipliers in turn. 16 moves a result by about 2**-20 of its last bit.
_MULTIPLIER_OFFSETS = (0, 16, -16, 48, -48, 128, -128)


class _Addend(NamedTuple):
    """An operand that is about `factor` times the narrow integers of `source`."""

    source: Operand
    zero_point: int
    factor: float
    integers: np.ndarray  # every value that `source` can have, less `zero_point`
    scaled: np.ndarray  # the operand, for each of `integers`


def match_scaled_add(
    builder: LayerBuilder, rescale: Node, stage: OutputStage
) -> list[TensorOperation] | None:
    """Return the operations for a `rescale` of a sum of two rescaled narrow tensors, or None."""
    node = builder.get_producer(rescale.inputs[0])
    if not (node and node.op.name in ("add", "sub") and node.output.dtype == INT32):
        return None
    operands = get_operands(node)
    is_scaled = any(isinstance(x, Value) and not builder.find_narrow_source(x) for x in operands)
    if not (is_scaled and stage.scale and stage.output.dtype in NARROW_DTYPES):
        return None
    addends = [item for x in operands if (item := _find_addend(builder, x))]
    dtypes = {item.source.dtype for item in addends if isinstance(item.source, Value)}
    if len(addends) < 2 or len(dtypes) > 1 or rescale.attributes["input_zp"]:
        return None
    (dtype,) = dtypes
    scaled_index = int(addends[1].factor < addends[0].factor)
    fitted = _fit_parameters(builder, rescale, stage, addends, scaled_index, dtype)
    views = [
        builder.create_view(item.source).reshape(*x.shape)._replace(zero_point=item.zero_point)
        if isinstance(item.source, Value)
        else create_constant_view(item.source, dtype)
        for item, x in zip(addends, operands, strict=True)
    ]
    if fitted is None or not all(views):
        return None
    mode = OperandScaleMode.B_32_BIT if scaled_index else OperandScaleMode.A_32_BIT
    return build_pointwise(
        Operator.ADD if node.op.name == "add" else Operator.SUB,
        stage.create_view(*node.output.shape),
        [view for view in views if view],
        operand_scaling=OperandScaling(mode, fitted[0], b_multiplier=0),
        scale=fitted[1],
        rounding=stage.rounding,
    )


def _find_addend(builder: LayerBuilder, operand: Operand) -> _Addend | None:
    if isinstance(operand, np.ndarray):
        return _factorize_constant(operand)
    x: Operand = operand
    factor, zero_point = 1.0, 0
    while not (narrow := builder.find_narrow_source(x)):
        node = builder.get_producer(x)
        if node is None or node.op.name not in ("rescale", "reshape") or zero_point:
            return None
        if node.op.name == "rescale":
            multiplier, shift = node.attributes["multiplier"], node.attributes["shift"]
            if np.ndim(multiplier) or np.ndim(shift) or not multiplier:
                return None
            factor, zero_point = factor * multiplier / 2**shift, node.attributes["input_zp"]
        (x,) = get_operands(node)
    source, zero_point = narrow[0], narrow[1] + zero_point
    values = enumerate_values(source.dtype)
    scaled = builder.evaluate(operand, {source: values}).astype(np.int64)
    return _Addend(source, zero_point, factor, values.astype(np.int64) - zero_point, scaled)


def _factorize_constant(constant: np.ndarray) -> _Addend | None:
    """Recover the 8-bit integers that constant folding has already scaled."""
    scaled = np.unique(constant).astype(np.int64)
    if len(scaled) > 256 or not scaled.any():
        return None
    for max_integer in range(1, 256):
        factor = np.abs(scaled).max() / max_integer
        integers = np.rint(scaled / factor).astype(np.int64)
        if np.abs(scaled - integers * factor).max() <= 1:
            source = np.rint(constant / factor).astype(np.int64)
            return _Addend(np.asarray(source), 0, float(factor), integers, scaled)
    return None


def _fit_parameters(
    builder: LayerBuilder,
    rescale: Node,
    stage: OutputStage,
    addends: list[_Addend],
    scaled_index: int,
    dtype: np.dtype,
) -> tuple[Scale, Scale] | None:
    """Return the scales of operand `scaled_index` and of the output; None if none are exact."""
    left_shift = 20 if dtype.itemsize == 1 else 15
    small, large = addends[scaled_index], addends[1 - scaled_index]
    unit = large.factor / 2 ** (left_shift - 1)  # of the hardware's sum, in those of the model's
    multiplier, shift = quantize_multiplier(small.factor / large.factor / 2)
    output_scale = Scale(*quantize_multiplier(stage.multiplier / 2**stage.shift * unit))

    def scale_operands(offset: int) -> list[np.ndarray]:
        scaled = apply_scale(small.integers << left_shift, multiplier + offset, shift, double=True)
        return [scaled, large.integers << (left_shift - 1)][:: -1 if scaled_index else 1]

    pairs = zip(scale_operands(0), addends, strict=True)
    is_identical = all(np.array_equal(actual, addend.scaled) for actual, addend in pairs)
    if is_identical and rescale.attributes["rounding"] != "half_even":
        return Scale(multiplier, shift - left_shift), Scale(stage.multiplier, stage.shift)
    if dtype.itemsize > 1:
        return None  # too many pairs to try
    (total,) = get_operands(rescale)
    assert isinstance(total, Value)
    combine = np.add.outer if builder.match_chain(total, "add") else np.subtract.outer
    sums = combine(*(addend.scaled for addend in addends)).astype(INT32)
    expected = builder.evaluate(rescale.output, {total: sums})
    bounds, is_double = get_dtype_range(expected.dtype), stage.rounding is Rounding.DOUBLE
    for offset, output_offset in product(_MULTIPLIER_OFFSETS, repeat=2):
        scale = output_scale._replace(multiplier=max(output_scale.multiplier + output_offset, 0))
        actual = apply_scale(combine(*scale_operands(offset)), *scale, is_double) + stage.zero_point
        if multiplier + offset >= 0 and np.array_equal(actual.clip(*bounds), expected):
            return Scale(multiplier + offset, shift - left_shift), scale
    return None
