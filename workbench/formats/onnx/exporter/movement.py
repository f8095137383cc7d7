"""Exports data-movement, indexing, reduction, resize and FFT core ops."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from workbench.core.graph import Spec
from workbench.formats.onnx.exporter.elementwise import is_float, replace_nan
from workbench.formats.onnx.exporter.emitter import (
    EMIT_FUNCTIONS,
    OnnxEmitter,
    OnnxOperand,
    OnnxValue,
    as_int64,
    emits,
)


def _to_movable_dtype(e: OnnxEmitter, operand: OnnxOperand) -> OnnxOperand:
    """Widen `operand` unless its dtype is built into NumPy: onnxruntime can move few others."""
    return operand if operand.dtype.isbuiltin == 1 else e.widen(operand)


@emits("reshape")
def emit_reshape(e: OnnxEmitter, out: Spec, value: OnnxOperand, *, shape: Any) -> OnnxOperand:
    return e.reshape(_to_movable_dtype(e, value), out.shape)


@emits("transpose")
def emit_transpose(
    e: OnnxEmitter, out: Spec, value: OnnxOperand, *, perms: Sequence[int]
) -> OnnxOperand:
    return e.transpose(_to_movable_dtype(e, value), perms)


@emits("concat")
def emit_concat(e: OnnxEmitter, out: Spec, *values: OnnxOperand, axis: int) -> OnnxOperand:
    parts = [_to_movable_dtype(e, value) for value in values]
    perms = next((part.perms for part in parts if isinstance(part, OnnxValue) and part.perms), None)
    if perms is None:
        return e.emit("Concat", *parts, axis=axis, shape=out.shape)
    stored = [e.to_layout(part, perms) for part in parts]
    return replace(e.emit("Concat", *stored, axis=perms[axis], shape=out.shape), perms=perms)


@emits("pad")
def emit_pad(
    e: OnnxEmitter, out: Spec, source: OnnxOperand, *, padding: Any, value: Any
) -> OnnxOperand:
    if 0 in source.shape:
        return np.full(out.shape, value, out.dtype)
    return e.pad(source, padding, value)


@emits("slice")
def emit_slice(
    e: OnnxEmitter, out: Spec, value: OnnxOperand, *, start: Any, size: Any, step: Any
) -> OnnxOperand:
    return e.slice(_to_movable_dtype(e, value), start, out.shape, step) if out.shape else value


@emits("reverse")
def emit_reverse(e: OnnxEmitter, out: Spec, value: OnnxOperand, *, axis: int) -> OnnxOperand:
    starts, steps = [0] * len(out.shape), [1] * len(out.shape)
    starts[axis], steps[axis] = out.shape[axis] - 1, -1
    return e.slice(_to_movable_dtype(e, value), starts, out.shape, steps)


@emits("tile")
def emit_tile(
    e: OnnxEmitter, out: Spec, value: OnnxOperand, *, multiples: Sequence[int]
) -> OnnxOperand:
    return e.emit("Tile", _to_movable_dtype(e, value), as_int64(multiples), shape=out.shape)


def _guard_indices(e: OnnxEmitter, indices: OnnxOperand, count: int) -> OnnxOperand:
    """Map negative indices out of range, as core ops define them: ONNX counts them from the end."""
    indices = e.cast(indices, np.int64)
    if not (e.guards and isinstance(indices, OnnxValue)):
        return indices
    return e.map("Where", e.map_to_bool("Less", indices, 0), count, indices)


@emits("gather")
def emit_gather(
    e: OnnxEmitter, out: Spec, values: OnnxOperand, indices: OnnxOperand
) -> OnnxOperand:
    values, indices = _to_movable_dtype(e, values), _guard_indices(e, indices, values.shape[1])
    if out.shape[0] == 1:
        return e.emit("Gather", values, e.reshape(indices, out.shape[1:2]), axis=1, shape=out.shape)
    return e.emit(
        "GatherElements", values, _expand_indices(e, indices, out), axis=1, shape=out.shape
    )


@emits("scatter")
def emit_scatter(
    e: OnnxEmitter, out: Spec, values: OnnxOperand, indices: OnnxOperand, updates: OnnxOperand
) -> OnnxOperand:
    if 0 in updates.shape:
        return values
    positions = _expand_indices(e, _guard_indices(e, indices, values.shape[1]), out)
    return e.emit(
        "ScatterElements",
        _to_movable_dtype(e, values),
        positions,
        _to_movable_dtype(e, updates),
        axis=1,
    )


def _expand_indices(e: OnnxEmitter, indices: OnnxOperand, out: Spec) -> OnnxOperand:
    shape = (*indices.shape, out.shape[2])
    return e.emit("Expand", e.reshape(indices, (*indices.shape, 1)), as_int64(shape), shape=shape)


def _emit_reduction(
    e: OnnxEmitter, op_type: str, out: Spec, value: OnnxOperand, axis: int
) -> OnnxOperand:
    perms = value.perms if isinstance(value, OnnxValue) else None
    stored = e.to_layout(value, perms) if perms else value
    result = e.emit(op_type, stored, as_int64([perms[axis] if perms else axis]), shape=out.shape)
    return replace(result, perms=perms)


@emits("reduce_sum")
def emit_reduce_sum(e: OnnxEmitter, out: Spec, value: OnnxOperand, *, axis: int) -> OnnxOperand:
    if 0 in value.shape:
        return np.zeros(out.shape, out.dtype)
    if is_float(value):
        return _emit_reduction(e, "ReduceSum", out, e.widen(value), axis)
    # onnxruntime's ReduceSum rounds large integers and saturates, where CumSum is exact.
    sums = e.emit("CumSum", e.cast(value, np.int64), as_int64(axis), reverse=1)
    return e.slice(sums, [0] * len(out.shape), out.shape)


@emits("reduce_product")
def emit_reduce_product(e: OnnxEmitter, out: Spec, value: OnnxOperand, *, axis: int) -> OnnxOperand:
    if 0 in value.shape:
        return np.ones(out.shape, out.dtype)
    if is_float(value):
        return _emit_reduction(e, "ReduceProd", out, e.widen(value), axis)
    value = e.cast(value, np.int64)
    while (length := value.shape[axis]) > 1:  # tree reduction: ReduceProd does not wrap either
        half = (length + 1) // 2
        axis_mask = np.arange(len(out.shape)) == axis % len(out.shape)
        value = e.pad(value, [(0, length % 2 * is_axis) for is_axis in axis_mask.tolist()], 1)
        sizes = np.where(axis_mask, half, out.shape).tolist()
        value = e.map("Mul", *(e.slice(value, axis_mask * start, sizes) for start in (0, half)))
    return value


def _emit_logical_reduction(
    op_type: str, e: OnnxEmitter, out: Spec, value: OnnxOperand, *, axis: int
) -> OnnxOperand:
    if 0 in value.shape:
        return np.full(out.shape, op_type == "ReduceMin")
    return _emit_reduction(e, op_type, out, e.cast(value, np.uint8), axis)


def _to_sortable_dtype(e: OnnxEmitter, value: OnnxOperand) -> OnnxOperand:
    """Map `value` monotonically to a dtype that onnxruntime sorts. Its own inverse for uint64."""
    if value.dtype == np.uint64:
        return e.map("BitwiseXor", e.cast(value, np.int64), np.iinfo(np.int64).min)
    return e.widen(value)


def _emit_min_max_reduction(
    op_type: str, e: OnnxEmitter, out: Spec, value: OnnxOperand, *, axis: int, nan_mode: str
) -> OnnxOperand:
    identity = -np.inf if op_type == "ReduceMax" else np.inf
    if not is_float(value):
        if 0 in value.shape:
            bounds = np.iinfo(out.dtype)
            return np.full(out.shape, bounds.min if identity < 0 else bounds.max, out.dtype)
        result = _emit_reduction(e, op_type, out, _to_sortable_dtype(e, value), axis)
        return (
            _to_sortable_dtype(e, e.cast(result, out.dtype)) if out.dtype == np.uint64 else result
        )
    if 0 in value.shape:
        return np.full(out.shape, identity, out.dtype)
    value = e.widen(value)
    if not e.guards and nan_mode == "propagate":
        return _emit_reduction(e, op_type, out, value, axis)
    nan_reduction = "ReduceMax" if nan_mode == "propagate" else "ReduceMin"
    is_nan_result = e.cast(
        _emit_logical_reduction(nan_reduction, e, out, e.map_to_bool("IsNaN", value), axis=axis),
        np.bool_,
    )
    result = _emit_reduction(e, op_type, out, replace_nan(e, value, identity), axis)
    return e.map("Where", is_nan_result, np.nan, result)


EMIT_FUNCTIONS.update(
    reduce_all=partial(_emit_logical_reduction, "ReduceMin"),
    reduce_any=partial(_emit_logical_reduction, "ReduceMax"),
    reduce_max=partial(_emit_min_max_reduction, "ReduceMax"),
    reduce_min=partial(_emit_min_max_reduction, "ReduceMin"),
)


@emits("argmax")
def emit_argmax(
    e: OnnxEmitter, out: Spec, value: OnnxOperand, *, axis: int, nan_mode: str
) -> OnnxOperand:
    def emit_arg_max(values: OnnxOperand) -> OnnxOperand:
        return e.emit("ArgMax", values, axis=axis, keepdims=0, dtype=np.int64, shape=out.shape)

    value = _to_sortable_dtype(e, value)
    if not is_float(value) or (nan_mode == "propagate" and not e.guards):
        return emit_arg_max(value)
    is_nan = e.cast(e.map_to_bool("IsNaN", value), np.uint8)
    if nan_mode == "ignore":
        maximum = e.emit("ReduceMax", replace_nan(e, value, -np.inf), as_int64([axis]))
        return emit_arg_max(e.cast(e.map_to_bool("Equal", value, maximum), np.uint8))
    has_nan = e.emit("ReduceMax", is_nan, as_int64([axis]), keepdims=0, shape=out.shape)
    return e.map("Where", e.cast(has_nan, np.bool_), emit_arg_max(is_nan), emit_arg_max(value))


@emits("argsort")
def emit_argsort(
    e: OnnxEmitter, out: Spec, value: OnnxOperand, *, axis: int, descending: bool, **_: Any
) -> OnnxOperand:
    def emit_sort_order(keys: OnnxOperand, shape: tuple[int, ...] = out.shape) -> OnnxValue:
        operands = _to_sortable_dtype(e, keys), as_int64([shape[axis]])
        order = e.add_node("TopK", operands, 2, axis=axis, largest=int(descending))[1]
        return OnnxValue(order, np.dtype(np.int64), shape)

    if not (is_float(value) and e.guards):
        return emit_sort_order(value)
    # NaN is greatest: sort as if it were ∞, then again by whether it is NaN.
    order = emit_sort_order(replace_nan(e, e.widen(value), np.inf), value.shape)
    is_nan = e.emit("GatherElements", e.map_to_bool("IsNaN", e.widen(value)), order, axis=axis)
    return e.emit("GatherElements", order, emit_sort_order(is_nan), axis=axis, shape=out.shape)


@emits("cumsum")
def emit_cumsum(e: OnnxEmitter, out: Spec, value: OnnxOperand, *, axis: int) -> OnnxOperand:
    return e.emit(
        "CumSum", e.widen(value) if is_float(value) else e.cast(value, np.int64), as_int64(axis)
    )


@emits("resize")
def emit_resize(
    e: OnnxEmitter,
    out: Spec,
    value: OnnxOperand,
    *,
    scale: Any,
    offset: Any,
    border: Any,
    mode: str,
) -> OnnxOperand:
    """Emit Gathers: ONNX's Resize has neither the core op's integer sums nor its offsets."""
    value = e.widen(value) if is_float(value) else e.cast(value, np.int64)
    for axis in (2, 1):
        numerator, denominator = scale[2 * axis - 2 : 2 * axis]
        floor, remainder = np.divmod(
            np.arange(out.shape[axis]) * denominator + offset[axis - 1], numerator
        )
        shape = (*value.shape[:axis], *out.shape[axis:])
        positions = (
            [floor + (2 * remainder >= numerator)] if mode == "nearest" else [floor, floor + 1]
        )
        samples = [
            e.emit(
                "Gather",
                value,
                as_int64(position.clip(0, value.shape[axis] - 1)),
                axis=axis,
                shape=shape,
            )
            for position in positions
        ]
        value = samples[0]
        if mode != "nearest":
            weights = np.stack([numerator - remainder, remainder]) / (
                numerator if is_float(out) else 1
            )
            weights = weights.astype(value.dtype).reshape(2, -1, *[1] * (3 - axis))
            value = e.map(
                "Add", *(e.map("Mul", *pair) for pair in zip(samples, weights, strict=True))
            )
    return value


def _emit_dft(
    e: OnnxEmitter, real: OnnxOperand, imaginary: OnnxOperand, shape: Any, sign: int
) -> list[OnnxOperand]:
    """Emit a two-dimensional Fourier transform as products with DFT matrices."""
    for axis in (1, 2):
        length = real.shape[axis]
        angles = sign * 2 * np.pi * np.outer(np.arange(shape[axis]), np.arange(length)) / length
        cos, sin = np.cos(angles), np.sin(angles)
        result = (*shape[: axis + 1], *real.shape[axis + 1 :])
        products = [
            e.emit("MatMul", *((matrix, part) if axis == 1 else (part, matrix.T)), shape=result)
            for part, matrix in ((real, cos), (imaginary, sin), (real, sin), (imaginary, cos))
        ]
        real, imaginary = e.map("Sub", *products[:2]), e.map("Add", *products[2:])
    return [real, imaginary]


@emits("fft2d")
def emit_fft2d(
    e: OnnxEmitter, out: Spec, real: OnnxOperand, imaginary: OnnxOperand, *, inverse: bool
) -> list[OnnxOperand]:
    real, imaginary = (e.cast(part, np.float64) for part in (real, imaginary))
    return _emit_dft(e, real, imaginary, out.shape, 1 if inverse else -1)


@emits("rfft2d")
def emit_rfft2d(e: OnnxEmitter, out: Spec, real: OnnxOperand) -> list[OnnxOperand]:
    return _emit_dft(e, e.cast(real, np.float64), np.zeros(real.shape), out.shape, -1)
