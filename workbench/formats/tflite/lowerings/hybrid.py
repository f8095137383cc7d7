"""Hybrid ops: float inputs with integer weights. As in LiteRT, the input is dynamically quantized.

Quantized values are represented as float32, whose sums are exact below 2**24, so that every
backend can multiply them.
"""

from collections.abc import Callable

import numpy as np

from workbench.core import compose, ops
from workbench.core.dtypes import FLOAT32, FLOAT64, INT8, INT16, UINT8
from workbench.core.graph import Operand
from workbench.errors import InvalidModelError, UnsupportedError
from workbench.lowering.context import LoweringContext


def get_weights_as_float(
    ctx: LoweringContext, index: int, row_indices: Operand | None = None
) -> Operand:
    """Return the integers of an input as float32: all, or only the rows at `row_indices`."""
    tensor, weights = ctx.get_tensor(index), ctx.input(index)
    if tensor.type_name == "uint4":
        raise UnsupportedError(f"{tensor.name} is uint4, and a hybrid op needs signed weights.")
    if row_indices is not None:
        weights = compose.take(weights, row_indices, 0)
    if weights.dtype == UINT8:  # the first hybrid converters labelled int8 weights as uint8
        weights = ops.bitcast(weights, dtype=INT8)
    return ops.cast(weights, dtype=FLOAT32)


def apply_hybrid_op(
    linear_op: Callable[[Operand], Operand],
    x: Operand,
    axes: list[int],
    weight_scales: np.ndarray,
    asymmetric: bool,
) -> Operand:
    """Quantize `x` with one scale per slice over `axes`, apply `linear_op`, and dequantize."""
    if x.dtype != FLOAT32:
        raise InvalidModelError(
            f"an op with integer weights needs float32 or quantized inputs, got {x.dtype}."
        )
    quantized_values, scale = (_quantize_asymmetric if asymmetric else _quantize_symmetric)(x, axes)
    scale = ops.mul(*compose.align_ranks(scale, weight_scales))
    return ops.mul(
        *compose.align_ranks(linear_op(ops.cast(quantized_values, dtype=FLOAT32)), scale)
    )


def _round_to_int8(x: Operand) -> Operand:
    return ops.quantize(x, scale=1, dtype=INT8, rounding="half_away")


def _quantize_symmetric(x: Operand, axes: list[int]) -> tuple[Operand, Operand]:
    max_abs = compose.reduce_axes(ops.reduce_max, ops.abs(x), axes)
    max_abs = ops.select(ops.equal(max_abs, 0), 127, max_abs)
    return _round_to_int8(ops.mul(x, ops.div(127, max_abs))), ops.div(max_abs, 127)


def _quantize_asymmetric(x: Operand, axes: list[int]) -> tuple[Operand, Operand]:
    low = ops.cast(ops.minimum(compose.reduce_axes(ops.reduce_min, x, axes), 0), dtype=FLOAT64)
    high = ops.cast(ops.maximum(compose.reduce_axes(ops.reduce_max, x, axes), 0), dtype=FLOAT64)
    float64_scale = ops.select(ops.equal(low, high), 1, ops.div(ops.sub(high, low), 255))
    zero_point = _round_to_int8(
        ops.cast(ops.sub(np.float64(-128), ops.div(low, float64_scale)), dtype=FLOAT32)
    )
    scale = ops.cast(float64_scale, dtype=FLOAT32)
    quantized_values = _round_to_int8(
        ops.add(ops.mul(x, ops.div(1, scale)), ops.cast(zero_point, dtype=FLOAT32))
    )
    return ops.sub(
        ops.cast(quantized_values, dtype=INT16), ops.cast(zero_point, dtype=INT16)
    ), scale
