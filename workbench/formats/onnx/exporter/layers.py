"""Exports convolutions, matmul and pooling. Core ops are channels-last, ONNX channels-first."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.core.fixed_point import compute_reciprocal_scale
from workbench.core.graph import Spec
from workbench.formats.onnx.exporter.elementwise import is_float, replace_nan, saturate
from workbench.formats.onnx.exporter.emitter import (
    OnnxEmitter,
    OnnxOperand,
    as_int64,
    emits,
    get_compute_dtype,
)
from workbench.formats.onnx.exporter.quantization import apply_scale
from workbench.graph import Shape


class WindowAttributes(NamedTuple):
    pad: Sequence[int]  # before and after, for each axis in turn
    stride: Sequence[int]
    dilation: Sequence[int] = (1, 1)

    @property
    def attributes(self) -> dict[str, list[int]]:
        pads = [*self.pad[::2], *self.pad[1::2]]
        attributes = {"pads": pads, "strides": self.stride, "dilations": self.dilation}
        if max(self.dilation) == 1:
            del attributes["dilations"]  # onnxruntime cannot fuse a pool that states them
        return {name: list(map(int, values)) for name, values in attributes.items()}

    @property
    def padding(self) -> list[Sequence[int]]:
        return [(0, 0), (0, 0), *zip(self.pad[::2], self.pad[1::2], strict=True)]


def _to_channels_first(e: OnnxEmitter, operand: OnnxOperand) -> OnnxOperand:
    rank = len(operand.shape)
    return e.transpose(operand, (0, rank - 1, *range(1, rank - 1)))


def _to_channels_last(e: OnnxEmitter, operand: OnnxOperand) -> OnnxOperand:
    return e.transpose(operand, (0, *range(2, len(operand.shape)), 1))


def _get_channels_first_shape(out: Spec) -> Shape:
    return (out.shape[0], out.shape[-1], *out.shape[1:-1])


def _subtract_zero_point(
    e: OnnxEmitter, operand: OnnxOperand, zero_point: int, dtype: np.dtype
) -> OnnxOperand:
    operand = e.cast(operand, dtype)
    return e.map("Sub", operand, int(zero_point)) if zero_point else operand


def _as_unsigned(
    e: OnnxEmitter, operand: OnnxOperand, zero_point: int
) -> tuple[OnnxOperand, np.ndarray]:
    """Convert to uint8: onnxruntime's uint8 × int8 kernels saturate on x86 without VNNI."""
    offset = np.iinfo(operand.dtype).min
    if offset:
        operand = e.cast(operand, np.uint8)
        operand = (
            operand ^ np.uint8(128)
            if isinstance(operand, np.ndarray)
            else e.map("BitwiseXor", operand, 128)
        )
    return operand, np.asarray(int(zero_point) - offset, np.uint8)


def _is_8_bit(*operands: OnnxOperand) -> bool:
    return all(operand.dtype in (np.int8, np.uint8) for operand in operands)


def _convolve(
    e: OnnxEmitter,
    out: Spec,
    x: OnnxOperand,
    w: OnnxOperand,
    bias: OnnxOperand | None,
    window: WindowAttributes,
    groups: int = 1,
    zero_points: tuple[int, int] = (0, 0),
) -> OnnxOperand:
    """Emit a convolution. `x` and `w` are channels-first; `out` and the result channels-last."""
    shape, dtype = _get_channels_first_shape(out), get_compute_dtype(out.dtype)
    attributes: dict[str, Any] = {"group": groups, "kernel_shape": w.shape[2:], **window.attributes}
    if bias is not None:
        bias = e.cast(bias, dtype)
    if dtype == np.float32:
        x, w = e.widen(x), e.widen(w)
        if bias is None or bias.shape == shape[1:2]:
            return _to_channels_last(e, e.emit("Conv", x, w, bias, shape=shape, **attributes))
        total = e.emit("Conv", x, w, shape=shape, **attributes)
    elif _is_8_bit(x, w):
        (x, x_zp), (w, w_zp) = (
            _as_unsigned(e, x, zero_points[0]),
            _as_unsigned(e, w, zero_points[1]),
        )
        total = e.emit("ConvInteger", x, w, x_zp, w_zp, dtype=np.int32, shape=shape, **attributes)
    else:
        x, w = (
            _subtract_zero_point(e, x, zero_points[0], dtype),
            _subtract_zero_point(e, w, zero_points[1], dtype),
        )
        total = _convolve_by_taps(e, shape, e.pad(x, window.padding), w, window, groups)
    return (
        _to_channels_last(e, total)
        if bias is None
        else e.map("Add", _to_channels_last(e, total), bias)
    )


def _convolve_by_taps(
    e: OnnxEmitter,
    shape: Shape,
    x: OnnxOperand,
    w: OnnxOperand,
    window: WindowAttributes,
    groups: int,
) -> Any:
    """Emit one MatMul for each kernel tap, for dtypes that Conv does not support."""
    batch, channels, *size = shape
    depth = w.shape[1]
    total = None
    for tap in np.ndindex(w.shape[2:]):
        start = as_int64(tap) * window.dilation
        patch = e.slice(x, (0, 0, *start), (*x.shape[:2], *size), (1, 1, *window.stride))
        weights = e.slice(w, (0, 0, *tap), (channels, depth) + (1,) * len(tap))
        product = e.emit(
            "MatMul",
            e.reshape(weights, (groups, channels // groups, depth)),
            e.reshape(patch, (batch, groups, depth, math.prod(size))),
            shape=(batch, groups, channels // groups, math.prod(size)),
        )
        total = product if total is None else e.map("Add", total, product)
    return total and e.reshape(total, shape)


@emits("conv2d", "conv3d")
def emit_convolution(
    e: OnnxEmitter,
    out: Spec,
    x: OnnxOperand,
    w: OnnxOperand,
    bias: OnnxOperand | None,
    *,
    input_zp: int,
    weight_zp: int,
    groups: int = 1,
    **window: Any,
) -> OnnxOperand:
    is_dense = math.prod(w.shape[1:-1]) == 1 == groups and x.shape[:-1] == out.shape[:-1]
    is_dense &= not any(window["pad"]) and math.prod(x.shape[1:-1]) == 1
    if is_dense and out.dtype == np.float32:
        rows, columns = x.shape[0], w.shape[0]
        x, w = (e.widen(e.reshape(t, (t.shape[0], t.shape[-1]))) for t in (x, w))
        return e.reshape(e.emit("Gemm", x, w, bias, transB=1, shape=(rows, columns)), out.shape)
    x, w = _to_channels_first(e, x), _to_channels_first(e, w)
    return _convolve(e, out, x, w, bias, WindowAttributes(**window), groups, (input_zp, weight_zp))


@emits("depthwise_conv2d")
def emit_depthwise_conv2d(
    e: OnnxEmitter,
    out: Spec,
    x: OnnxOperand,
    w: OnnxOperand,
    bias: OnnxOperand | None,
    *,
    input_zp: int,
    weight_zp: int,
    **window: Any,
) -> OnnxOperand:
    w = e.transpose(e.reshape(w, (*w.shape[:2], 1, out.shape[-1])), (3, 2, 0, 1))
    groups = x.shape[-1]
    return _convolve(
        e,
        out,
        _to_channels_first(e, x),
        w,
        bias,
        WindowAttributes(**window),
        groups,
        (input_zp, weight_zp),
    )


@emits("transpose_conv2d")
def emit_transpose_conv2d(
    e: OnnxEmitter,
    out: Spec,
    x: OnnxOperand,
    w: OnnxOperand,
    bias: OnnxOperand | None,
    *,
    out_pad: Sequence[int],
    stride: Sequence[int],
    input_zp: int,
    weight_zp: int,
) -> OnnxOperand:
    x, w = _to_channels_first(e, x), _to_channels_first(e, w)
    (batch, depth, height, width), (rows, columns) = x.shape, w.shape[2:]
    is_bias_per_channel = bias is None or bias.shape == out.shape[-1:]
    if out.dtype == np.float32 and max(out_pad) <= 0 and is_bias_per_channel:
        window = WindowAttributes([-amount for amount in out_pad], stride)
        operands = e.widen(x), e.widen(e.transpose(w, (1, 0, 2, 3))), bias
        return _to_channels_last(
            e,
            e.emit(
                "ConvTranspose",
                *operands,
                shape=_get_channels_first_shape(out),
                **window.attributes,
            ),
        )
    # Equivalent to convolving the zero-inserted input with the flipped kernel.
    gaps = [(0, 0)] * 3 + [(0, stride[0] - 1), (0, 0), (0, stride[1] - 1)]
    dilated = e.pad(e.reshape(x, (batch, depth, height, 1, width, 1)), gaps, input_zp)
    dilated = e.reshape(dilated, (batch, depth, height * stride[0], width * stride[1]))
    margin = as_int64(out_pad) + as_int64(
        [rows - 1, rows - stride[0], columns - 1, columns - stride[1]]
    )
    dilated = e.pad(
        dilated, WindowAttributes(np.maximum(margin, 0).tolist(), stride).padding, input_zp
    )
    dilated = e.pad(dilated, WindowAttributes(np.minimum(margin, 0).tolist(), stride).padding)
    flipped = e.slice(w, (0, 0, rows - 1, columns - 1), w.shape, (1, 1, -1, -1))
    unit_window = WindowAttributes((0, 0, 0, 0), (1, 1))
    return _convolve(e, out, dilated, flipped, bias, unit_window, 1, (input_zp, weight_zp))


@emits("matmul")
def emit_matmul(
    e: OnnxEmitter, out: Spec, a: OnnxOperand, b: OnnxOperand, *, a_zp: int, b_zp: int
) -> OnnxOperand:
    if _is_8_bit(a, b):
        (a, a_zero), (b, b_zero) = _as_unsigned(e, a, a_zp), _as_unsigned(e, b, b_zp)
        return e.emit("MatMulInteger", a, b, a_zero, b_zero, dtype=np.int32, shape=out.shape)
    dtype = get_compute_dtype(out.dtype)
    return e.emit(
        "MatMul",
        _subtract_zero_point(e, a, a_zp, dtype),
        _subtract_zero_point(e, b, b_zp, dtype),
        shape=out.shape,
    )


@emits("max_pool2d")
def emit_max_pool2d(
    e: OnnxEmitter,
    out: Spec,
    x: OnnxOperand,
    *,
    kernel: Sequence[int],
    nan_mode: str,
    **geometry: Any,
) -> OnnxOperand:
    def pool(values: OnnxOperand) -> OnnxOperand:
        attributes = {"kernel_shape": kernel, **WindowAttributes(**geometry).attributes}
        return _to_channels_last(
            e,
            e.emit(
                "MaxPool",
                _to_channels_first(e, values),
                shape=_get_channels_first_shape(out),
                **attributes,
            ),
        )

    if not is_float(x):
        return pool(x if _is_8_bit(x) else e.cast(x, np.float64))
    x = e.widen(x)
    if not e.guards and nan_mode == "propagate":
        return pool(x)
    is_nan = e.map_to_bool("IsNaN", x)
    nan_mask = pool(
        e.cast(is_nan if nan_mode == "propagate" else e.map_to_bool("Not", is_nan), np.uint8)
    )
    is_nan_result = e.map_to_bool("Equal", nan_mask, int(nan_mode == "propagate"))
    # onnxruntime's initial maximum is the lowest finite value, so handle all -∞ windows separately.
    is_above_minus_inf = pool(e.cast(e.map_to_bool("Greater", x, -np.inf), np.uint8))
    maximum = e.map(
        "Where", e.cast(is_above_minus_inf, np.bool_), pool(replace_nan(e, x, -np.inf)), -np.inf
    )
    return e.map("Where", is_nan_result, np.nan, maximum)


@emits("avg_pool2d")
def emit_avg_pool2d(
    e: OnnxEmitter,
    out: Spec,
    x: OnnxOperand,
    *,
    kernel: Sequence[int],
    input_zp: int,
    output_zp: int,
    rounding: str,
    **geometry: Any,
) -> OnnxOperand:
    window, channels = WindowAttributes(**geometry), x.shape[-1]
    if get_compute_dtype(x.dtype) == np.float32:
        attributes = {
            "kernel_shape": kernel,
            "shape": _get_channels_first_shape(out),
            **window.attributes,
        }
        return _to_channels_last(
            e, e.emit("AveragePool", _to_channels_first(e, e.widen(x)), **attributes)
        )
    sums = Spec(out.shape, np.dtype(np.float64 if is_float(x) else np.int64))
    ones = np.ones((channels, 1, *kernel), np.uint8)
    total = _convolve(
        e, sums, _to_channels_first(e, x), ones, None, window, channels, (input_zp, 0)
    )
    total, count = (
        e.cast(total, sums.dtype),
        _count_window_elements(x.shape, out.shape, kernel, window),
    )
    if is_float(x):
        return e.map("Div", total, count.astype(np.float64))
    if rounding == "reciprocal":
        mean = apply_scale(e, total, *compute_reciprocal_scale(count))
    else:
        half = e.map("Mul", e.map("Sign", total), count // 2)
        mean = e.map("Div", e.map("Add", total, half), count)
    return saturate(e, e.map("Add", mean, int(output_zp)), out.dtype)


def _count_window_elements(
    input_shape: Shape, output_shape: Shape, kernel: Sequence[int], window: WindowAttributes
) -> np.ndarray:
    """Return the number of input elements that each pooling window covers.

    The cpu backend has the same function. This copy is deliberate: the onnxruntime backend is the
    baseline that checks cpu, so a bug in shared code would go undetected.
    """
    axis_counts = []
    for axis in (0, 1):
        start = np.arange(output_shape[1 + axis]) * window.stride[axis] - window.pad[2 * axis]
        axis_counts.append(
            np.minimum(start + kernel[axis], input_shape[1 + axis]) - np.maximum(start, 0)
        )
    return as_int64(np.outer(*axis_counts))[None, :, :, None]
