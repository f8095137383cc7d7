"""Exports the quantize, dequantize and rescale core ops."""

from dataclasses import replace
from typing import Any

import numpy as np

from workbench.core.dtypes import INT8, INT16, UINT8, UINT16
from workbench.core.graph import Spec
from workbench.formats.onnx.exporter.elementwise import emit_floor_divide, replace_nan, saturate
from workbench.formats.onnx.exporter.emitter import (
    OnnxEmitter,
    OnnxOperand,
    OnnxValue,
    as_int64,
    emits,
)

QDQ_DTYPES = frozenset({INT8, UINT8, INT16, UINT16})


def make_qdq_parameters(scale: Any, zero_point: Any, dtype: np.dtype) -> tuple[Any, Any]:
    """Return a node's scale and zero point: two scalars, or two vectors. Values are unchanged."""
    if isinstance(scale, OnnxValue):
        return scale, zero_point
    scale, zero_point = np.asarray(scale, np.float32), np.asarray(zero_point, dtype)
    if scale.shape != zero_point.shape:
        scale, zero_point = np.broadcast_arrays(scale, zero_point)
    shape = (-1,) if scale.size > 1 else ()
    return scale.reshape(shape), zero_point.reshape(shape)


def emit_qdq_node(
    e: OnnxEmitter,
    op_type: str,
    value: OnnxOperand,
    scale: OnnxOperand,
    zero_point: OnnxOperand,
    axis: int,
) -> OnnxValue:
    """Emit a QuantizeLinear or DequantizeLinear node in the layout that `value` is stored in."""
    shape, parameters = scale.shape, [e.to_value(scale), e.to_value(zero_point)]
    dtype = zero_point.dtype if op_type == "QuantizeLinear" else np.float32
    e.opset = max(e.opset, 21 if zero_point.dtype.itemsize == 2 else 0)

    def convert(source: OnnxValue) -> OnnxValue:
        attributes = {"axis": source.perms[axis] if source.perms else axis} if shape else {}
        result = e.emit(
            op_type, replace(source, perms=None), *parameters, dtype=dtype, **attributes
        )
        return replace(result, perms=source.perms)

    if shape:
        return convert(e.to_value(value))
    # Keep the node adjacent to the compute op, so that runtimes recognize and fuse the QDQ group.
    return e.to_value(
        (e.hoist_elementwise if op_type == "QuantizeLinear" else e.sink_elementwise)(
            convert, e.to_value(value)
        )
    )


def _align_to_axis(values: Any, dtype: Any, axis: int, rank: int) -> np.ndarray:
    array = np.asarray(values, dtype)
    return array.reshape((-1,) + (1,) * (rank - 1 - axis % rank) if array.size > 1 else ())


@emits("quantize")
def emit_quantize(
    e: OnnxEmitter,
    out: Spec,
    value: OnnxOperand,
    *,
    scale: Any,
    zero_point: Any,
    dtype: Any,
    axis: int,
    rounding: str,
) -> OnnxOperand:
    value, rank = e.cast(value, np.float32), len(out.shape)
    if out.dtype in QDQ_DTYPES:  # ignores `rounding`: ONNX always rounds half to even
        scale, zero_point = make_qdq_parameters(scale, zero_point, out.dtype)
        return emit_qdq_node(e, "QuantizeLinear", value, scale, zero_point, axis)
    scaled = e.cast(e.map("Div", value, _align_to_axis(scale, np.float32, axis, rank)), np.float64)
    scaled = replace_nan(e, scaled, 0)
    if rounding == "half_even":
        nearest = e.map("Round", scaled)
    else:
        magnitude = e.map("Floor", e.map("Add", e.map("Abs", scaled), 0.5))
        nearest = e.map("Mul", e.map("Sign", scaled), magnitude)
    return saturate(
        e, e.map("Add", nearest, _align_to_axis(zero_point, np.float64, axis, rank)), out.dtype
    )


@emits("dequantize")
def emit_dequantize(
    e: OnnxEmitter,
    out: Spec,
    value: OnnxOperand,
    *,
    scale: Any,
    zero_point: Any,
    axis: int,
    dtype: Any,
) -> OnnxOperand:
    if value.dtype in QDQ_DTYPES:
        scale, zero_point = make_qdq_parameters(scale, zero_point, value.dtype)
        return emit_qdq_node(e, "DequantizeLinear", value, scale, zero_point, axis)
    centred = e.map(
        "Sub", e.cast(value, np.int64), _align_to_axis(zero_point, np.int64, axis, len(out.shape))
    )
    return e.map(
        "Mul", e.cast(centred, np.float32), _align_to_axis(scale, np.float32, axis, len(out.shape))
    )


def apply_scale(
    e: OnnxEmitter, value: OnnxOperand, multiplier: Any, shift: Any, rounding: str = "single"
) -> OnnxOperand:
    """Emit `value × multiplier / 2^shift` in int64. The default `rounding` rounds half up."""
    multiplier, shift = as_int64(multiplier), as_int64(shift)
    product = e.map("Mul", value, multiplier)
    total = e.map("Add", product, as_int64(1 << shift >> 1))
    if rounding == "half_even":
        is_odd = e.map("Mod", emit_floor_divide(e, product, as_int64(1 << shift)), 2)
        total = e.map("Add", total, e.map("Sub", is_odd, 1))
    if rounding == "double":
        nudge = as_int64(np.where(shift > 31, 1 << 30, 0))
        total = e.map(
            "Add", total, e.map("Where", e.map_to_bool("Less", value, 0), as_int64(-nudge), nudge)
        )
    return emit_floor_divide(e, total, as_int64(1 << shift))


@emits("rescale")
def emit_rescale(
    e: OnnxEmitter,
    out: Spec,
    value: OnnxOperand,
    *,
    multiplier: Any,
    shift: Any,
    dtype: Any,
    input_zp: int,
    output_zp: int,
    rounding: str,
) -> OnnxOperand:
    centred = e.map("Sub", e.cast(value, np.int64), int(input_zp))
    multiplier, shift = (_align_to_axis(p, np.int64, -1, 1) for p in (multiplier, shift))
    scaled = apply_scale(e, centred, multiplier, shift, rounding)
    return saturate(e, e.map("Add", scaled, int(output_zp)), out.dtype)
