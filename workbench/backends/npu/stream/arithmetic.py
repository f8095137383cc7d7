"""The integer arithmetic of one kernel operation, on arrays of shape [H, W, C]."""

from typing import Any, NamedTuple

import numpy as np

from workbench.backends.npu.stream.operation import (
    ActivationFunction,
    ClipRange,
    FeatureMap,
    KernelOperation,
    OperandScaleMode,
    Operator,
    Rounding,
    Scalar,
    Upscale,
)
from workbench.backends.npu.stream.weights import ScaleRecords
from workbench.core import ops
from workbench.core.dtypes import INT16, INT32, get_dtype_range
from workbench.core.fixed_point import apply_scale
from workbench.core.window import make_window_view
from workbench.formats.tflite.lowerings.sigmoid16 import interpolate_activation

_CLIP_DTYPES = {
    ClipRange.UINT8: np.dtype(np.uint8),
    ClipRange.INT8: np.dtype(np.int8),
    ClipRange.INT16: INT16,
}


class Operands(NamedTuple):
    """What an operation has read from memory. It has None for each that it does not use."""

    ifm: np.ndarray
    ifm2: np.ndarray | None
    weights: np.ndarray | None  # OHWI
    scales: ScaleRecords | None
    table: np.ndarray | None  # uint8


def compute_output(operation: KernelOperation, operands: Operands) -> np.ndarray:
    """Return the output feature map of `operation`."""
    if operation.operator.is_elementwise:
        values = _compute_elementwise(operation, operands)
    elif operands.weights is not None:
        values = _convolve(operation, operands.ifm, operands.weights)
    else:
        values = _pool(operation, operands.ifm)
    if operands.scales is not None:
        bias, multipliers, shifts = operands.scales
        values = _rescale(values + bias, multipliers, shifts, operation.rounding)
    elif operation.output_scale is not None:
        multiplier, shift = operation.output_scale
        if operation.operator.is_elementwise and operation.ifm.dtype == INT32:
            multiplier = 1
        scaled = _rescale(values, multiplier, shift, operation.rounding)
        is_leaky = operation.operator is Operator.LEAKY_RELU
        values = np.where(values < 0, scaled, values) if is_leaky else scaled
    return _activate(operation, values, operands.table).astype(operation.ofm.dtype)


def _rescale(values: np.ndarray, multiplier: Any, shift: Any, rounding: Rounding) -> np.ndarray:
    if rounding is Rounding.TRUNCATE:
        product = values * multiplier
        return np.sign(product) * (np.abs(product) >> shift)
    return apply_scale(values, multiplier, shift, rounding is Rounding.DOUBLE)


def _subtract_zero_point(array: np.ndarray, source: FeatureMap | Scalar) -> np.ndarray:
    return np.subtract(array, 0 if source.dtype == INT32 else source.zero_point, dtype=np.int64)


def _compute_elementwise(operation: KernelOperation, operands: Operands) -> np.ndarray:
    a = _subtract_zero_point(operands.ifm, operation.ifm)
    if operands.ifm2 is None or operation.ifm2 is None:
        if operation.operator is Operator.CLZ:
            return 32 - np.frexp(a & 0xFFFFFFFF)[1].astype(np.int64)
        return np.abs(a) if operation.operator is Operator.ABS else a
    b = _subtract_zero_point(operands.ifm2, operation.ifm2)
    if operation.are_operands_reversed:
        a, b = b, a
    match operation.operator:
        case Operator.ADD:
            return np.add(*_scale_operands(operation, a, b))
        case Operator.SUB:
            return np.subtract(*_scale_operands(operation, a, b))
        case Operator.MUL:
            return a * b
        case Operator.MIN:
            return np.minimum(a, b)
        case Operator.MAX:
            return np.maximum(a, b)
        case Operator.SHL:
            return a << np.clip(b, 0, 31)
        case _:
            a, b = np.broadcast_arrays(a, np.clip(b, 0, 63))
            return _rescale(a, 1, b, operation.rounding)


def _scale_operands(
    operation: KernelOperation, a: np.ndarray, b: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    mode, (multiplier, shift), b_multiplier, rounding = operation.operand_scaling
    if mode is OperandScaleMode.BOTH_16_BIT:
        return a * (multiplier & 0xFFFF), b * b_multiplier
    left_shift = 20 if operation.ifm.dtype.itemsize == 1 else 15
    scaled, other = (a, b) if mode is OperandScaleMode.A_32_BIT else (b, a)
    scaled = _rescale(scaled << left_shift, multiplier, min(shift + left_shift, 63), rounding)
    other = other << (left_shift - 1)
    return (scaled, other) if mode is OperandScaleMode.A_32_BIT else (other, scaled)


def _upscale(operation: KernelOperation, array: np.ndarray, zero: int) -> np.ndarray:
    """Return the input as the window sees it before padding: doubled, less an unread last row."""
    if operation.upscale is Upscale.NONE:
        return array
    height, width, depth = array.shape
    upscaled = np.full((height, 2, width, 2, depth), zero, array.dtype)
    copy_count = 2 if operation.upscale is Upscale.NEAREST else 1
    upscaled[:, :copy_count, :, :copy_count] = array[:, None, :, None]
    kernel, padding, shape = operation.kernel, operation.padding, operation.ofm.shape
    return upscaled.reshape(2 * height, 2 * width, depth)[
        : (shape.height - 1) * kernel.stride_y
        + kernel.dilated_height
        - padding.top
        - padding.bottom,
        : (shape.width - 1) * kernel.stride_x + kernel.dilated_width - padding.left - padding.right,
    ]


def _get_window_attributes(operation: KernelOperation) -> dict[str, Any]:
    kernel, (top, left, bottom, right) = operation.kernel, operation.padding
    return {
        "stride": (kernel.stride_y, kernel.stride_x),
        "dilation": (kernel.dilation_y, kernel.dilation_x),
        "pad": (top, bottom, left, right),
    }


def _convolve(operation: KernelOperation, ifm: np.ndarray, weights: np.ndarray) -> np.ndarray:
    zero_point = operation.ifm.zero_point
    if ifm.dtype.itemsize == 1:  # widened, since the register may be outside the 8-bit range
        ifm = ifm.astype(np.int16 if ifm.dtype.kind == "i" else np.uint16)
    batch = _upscale(operation, ifm, zero_point)[None]
    convolve = ops.conv2d
    if operation.operator is Operator.DEPTHWISE:
        convolve, weights = ops.depthwise_conv2d, weights.transpose(1, 2, 0, 3)
    sums: Any = convolve(
        batch, weights, None, input_zp=zero_point, **_get_window_attributes(operation)
    )
    return np.asarray(sums[0])


def _pool(operation: KernelOperation, ifm: np.ndarray) -> np.ndarray:
    def create_windows(array: np.ndarray, fill: int = 0) -> np.ndarray:
        size = operation.kernel.height, operation.kernel.width
        return make_window_view(array[None], size, **attributes, fill=fill)[0]

    attributes = _get_window_attributes(operation)
    values = _upscale(operation, _subtract_zero_point(ifm, operation.ifm), 0)
    if operation.operator is Operator.MAX_POOL:
        return np.asarray(create_windows(values, -(2**31)).max(axis=(2, 3)))
    if operation.operator is Operator.REDUCE_SUM:
        values = values.sum(axis=2, keepdims=True)
    sums: np.ndarray = create_windows(values).sum(axis=(2, 3))
    if operation.operator is Operator.REDUCE_SUM or not any(operation.padding):
        return sums
    counts = np.maximum(create_windows(np.ones_like(values[..., :1])).sum(axis=(2, 3)), 1)
    return np.asarray(np.sign(sums) * ((np.abs(sums) + counts // 2) // counts))


def _activate(
    operation: KernelOperation, values: np.ndarray, table: np.ndarray | None
) -> np.ndarray:
    """Apply the output's zero point, the clamp and the function. This may overwrite `values`."""
    activation, dtype = operation.activation, operation.ofm.dtype
    clip_dtype = _CLIP_DTYPES.get(activation.clip_range, dtype)
    lowest, highest = map(int, get_dtype_range(clip_dtype))
    if clip_dtype == INT32:
        return np.clip(values, lowest, highest, out=values)
    if activation.function in (ActivationFunction.TANH, ActivationFunction.SIGMOID):
        is_tanh = activation.function is ActivationFunction.TANH
        values = interpolate_activation(is_tanh, np.clip(values, -(2**31), 2**31)).astype(np.int64)
    values += operation.ofm.zero_point
    bounds = (min(max(bound, lowest), highest) for bound in activation[:2])
    np.clip(values, *bounds, out=values)
    if table is None:
        return values
    values -= lowest
    if clip_dtype != INT16:
        return np.asarray(table.view(dtype)[values])
    bases, slopes = table.view("<i2").reshape(-1, 2).T.astype(np.int64)
    indices, fractions = values >> 7, values & 0x7F
    return np.clip(bases[indices] + ((slopes[indices] * fractions + 64) >> 7), lowest, highest)
