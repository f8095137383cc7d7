"""Checks of the convolution and matrix product kernels."""

import math
from collections.abc import Iterator

import numpy as np

from workbench.formats.tflite.lowerings.operands import ACTIVATION_RANGES
from workbench.graph import Op, Tensor
from workbench.targets.support.findings import (
    ALL_KERNELS,
    CMSIS_NN,
    FOR_SOME_INPUTS,
    HELIUM,
    IN_DEBUG_BUILDS,
    REFERENCE,
    REQUANTIZE,
    Finding,
    abort,
    check_rescale,
    check_zero_points,
    checks,
    compute_max_magnitude,
    get_activation,
    get_input,
    get_optional_input,
    get_scale,
    is_narrow_integer,
    miscompute,
    refuse,
)
from workbench.targets.support.kernels import find_unmet_requirement

_WEIGHT_TYPES = {"float32": ("float32",), "int8": ("int8", "int4"), "int16": ("int8",)}
_USE_INT8_WEIGHTS = "Quantize its weights to int8."
_ADD_BIAS = "Give it a bias of zeros."
_SPLIT_AXIS = "Split the tensor along that axis."
_MAX_REVERSED_STRIDE, _MAX_DIRECT_DEPTH = 2, 16  # select one of CMSIS-NN's TRANSPOSE_CONV kernels


def check_weight_type(source: Tensor, weights: Tensor, allows_int4: bool) -> Iterator[Finding]:
    is_known = weights.type_name in _WEIGHT_TYPES[source.type_name]
    if not is_known or (weights.bits and not allows_int4):
        cause = (
            f"tflite-micro has no kernel for {source.type_name} with {weights.type_name} weights"
        )
        yield refuse(cause, "Quantize both weights and activations to int8, or neither.")


def compute_max_sums(source: Tensor, weights: Tensor, axis: int) -> np.ndarray:
    """Return a bound on the magnitude of the sum of products, for each index along `axis`."""
    other_axes = tuple(index for index in range(len(weights.shape)) if index != axis)
    values = np.broadcast_to(np.int8(-128), weights.shape) if weights.data is None else weights.data
    magnitudes = np.abs(values.astype(np.int16)).sum(other_axes, dtype=np.float64)
    return np.asarray(magnitudes * compute_max_magnitude(source))


def _get_operands(op: Op) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the input, the weights and the bias."""
    source, bias = (2, 3) if op.type == "TRANSPOSE_CONV" else (0, 2)
    return get_input(op, source), get_input(op, 1), get_optional_input(op, bias)


@checks("CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV")
def _check_weighted_op(op: Op) -> Iterator[Finding]:
    source, weights, bias = _get_operands(op)
    rank = 2 if op.type == "FULLY_CONNECTED" else 4
    axis = 3 if op.type == "DEPTHWISE_CONV_2D" else 0
    if findings := list(check_weight_type(source, weights, op.type != "TRANSPOSE_CONV")):
        yield from findings
    elif len(weights.shape) != rank or len(op.outputs[0].shape) < rank - 1 or not weights.size:
        yield refuse(f"its weights do not have {rank} dimensions of at least 1")
    elif is_narrow_integer(source):
        quantization = weights.quantization
        if not quantization or (quantization.per_channel and quantization.axis != axis):
            yield refuse("its weights need one scale, or one per output channel", REQUANTIZE)
            return
        if quantization.zero_points.any():
            yield from _check_weight_zero_point(op, quantization.per_channel)
        yield from _check_bias_type(op, source, bias)
        yield from _check_accumulator(op, axis)
        if op.type != "TRANSPOSE_CONV":
            yield from check_zero_points([source, op.outputs[0]], CMSIS_NN)
        if op.type != "FULLY_CONNECTED":
            kernels = ALL_KERNELS if op.type == "TRANSPOSE_CONV" else REFERENCE
            yield from check_zero_points([source, op.outputs[0]], kernels, "wrong values")


def _check_weight_zero_point(op: Op, is_per_channel: bool) -> Iterator[Finding]:
    cause, kernels = "its weights have a zero point other than 0", ALL_KERNELS
    if op.type == "FULLY_CONNECTED":  # some of its kernels subtract it, after an assertion
        source, weights, _ = _get_operands(op)
        kernels = REFERENCE if is_per_channel else frozenset()
        if weights.bits or source.type_name == "int16" or _runs_as_convolution(op):
            kernels |= CMSIS_NN
        yield abort(cause, REQUANTIZE, ALL_KERNELS - kernels, IN_DEBUG_BUILDS)
    yield miscompute(cause, REQUANTIZE, kernels)


def _runs_as_convolution(op: Op) -> bool:
    """Return whether CMSIS-NN runs an int8 FULLY_CONNECTED `op` as a 1×1 convolution."""
    weights_shape = get_input(op, 1).shape
    return len(op.outputs[0].shape) > 2 and len(weights_shape) == 2 and weights_shape[1] % 4 == 0


def asserts_scratch_index(op: Op) -> bool:
    """Return whether CMSIS-NN's kernel for `op` asserts a minimum index of its scratch buffer."""
    if op.type != "FULLY_CONNECTED" or op.is_custom or find_unmet_requirement(op):
        return False
    source, weights, _ = _get_operands(op)
    has_one_scale = weights.quantization is not None and not weights.quantization.per_channel
    is_int8 = source.type_name == weights.type_name == "int8"
    return is_int8 and has_one_scale and _runs_as_convolution(op)


def _check_bias_type(op: Op, source: Tensor, bias: Tensor | None) -> Iterator[Finding]:
    expected_type = "int32" if source.type_name == "int8" else "int64"
    if bias is None or bias.type_name == expected_type:
        return
    # With int16 activations, these builds also take a narrower bias.
    exceptions = {
        ("CONV_2D", "int32"): ALL_KERNELS,
        ("FULLY_CONNECTED", "int32"): REFERENCE,
        ("TRANSPOSE_CONV", "int16"): ALL_KERNELS,
    }
    exempt = exceptions.get((op.type, bias.type_name), ()) if expected_type == "int64" else ()
    cause = f"the kernel reads its {bias.type_name} bias as {expected_type}"
    remedy = f"Quantize it with an {expected_type} bias."
    yield miscompute(cause, remedy, ALL_KERNELS.difference(exempt))


def _check_accumulator(op: Op, axis: int) -> Iterator[Finding]:
    """Check for overflow, with the largest sum that the weights allow in each output channel."""
    source, weights, bias = _get_operands(op)
    assert weights.quantization is not None
    factors = (
        get_scale(source) / get_scale(op.outputs[0]) * weights.quantization.scales.astype(float)
    )
    is_64_bit = source.type_name == "int16" and not (bias and bias.type_name == "int32")
    if not (np.any(factors >= 1) or (is_64_bit and not bias)):
        return
    sums = compute_max_sums(source, weights, axis)
    if bias and bias.data is not None and bias.size == sums.size:
        sums += np.abs(bias.data.reshape(-1).astype(float))
    if not is_64_bit:
        yield from check_rescale(sums, factors)
        return
    yield from _check_64_bit_rescale(sums, factors)
    if not bias and op.type in ("CONV_2D", "FULLY_CONNECTED") and sums.max() >= 2**31:
        kernels = frozenset[str]() if op.type == "FULLY_CONNECTED" else CMSIS_NN
        kernels |= REFERENCE if op.attributes.get("quantized_bias_type") == "INT32" else frozenset()
        cause = "without a bias, the int16 kernel sums in 32 bits"
        yield miscompute(cause, "Give it an int64 bias.", kernels, FOR_SOME_INPUTS)


def _check_64_bit_rescale(
    sums: float | np.ndarray, factors: float | np.ndarray
) -> Iterator[Finding]:
    if np.any(factors >= 128):
        yield abort("input scale × weight scale is 128 times the output scale, or more", REQUANTIZE)
    elif np.any(sums * factors >= 2**31):
        yield from check_rescale(2**31, 1)


@checks("CONV_2D")
def _check_conv(op: Op) -> Iterator[Finding]:
    source, weights, _ = _get_operands(op)
    if not is_narrow_integer(source) or len(weights.shape) != 4:
        return
    _, height, width, depth = source.shape
    if weights.shape[3] != depth and (weights.bits or source.type_name == "int16"):
        cause = "CMSIS-NN has groups only for int8 with int8 weights"
        yield miscompute(cause, "Quantize it to int8, or use one op per group.", CMSIS_NN)
    stride, dilations = op.attributes.get("stride_w", 1), _get_dilations(op)
    if weights.shape[1:] == (1, 1, depth) and dilations == (1, 1):  # a matrix product
        return
    is_one_row = (height, weights.shape[1], weights.shape[3], dilations[1]) == (1, 1, depth, 1)
    has_row_kernel = is_one_row and stride * depth % 4 == 0
    if has_row_kernel and weights.bits and depth % 2:
        cause = "CMSIS-NN's int4 kernel overruns a scratch buffer that is sized for int8"
        yield miscompute(cause, _USE_INT8_WEIGHTS, HELIUM)
    if source.type_name == "int8" and max(height, width) >= 1 << 16:
        kernels = CMSIS_NN - HELIUM if has_row_kernel and not weights.bits else CMSIS_NN
        yield miscompute(
            "CMSIS-NN's kernel holds a height or width in 16 bits", _SPLIT_AXIS, kernels
        )


def _get_dilations(op: Op) -> tuple[int, ...]:
    return tuple(op.attributes.get(f"dilation_{axis}_factor", 1) for axis in "hw")


@checks("DEPTHWISE_CONV_2D")
def _check_depthwise_conv(op: Op) -> Iterator[Finding]:
    source, multiplier = get_input(op, 0), op.attributes.get("depth_multiplier", 0)
    if op.inputs[2:] == [None]:
        yield abort("the kernel dereferences its absent bias", _ADD_BIAS)
    if (source.shape[3] * multiplier,) != op.outputs[0].shape[3:]:
        cause = f"depth_multiplier={multiplier} does not match its channel counts"
        yield miscompute(cause, "Export it again with a current converter.")
    if is_narrow_integer(source) and max(source.shape[1:3]) > 1 << 15:
        cause = "CMSIS-NN's kernel holds a row or column index in a signed 16-bit integer"
        yield miscompute(cause, _SPLIT_AXIS, CMSIS_NN - _find_wide_depthwise_kernels(op))


def _find_wide_depthwise_kernels(op: Op) -> frozenset[str]:
    """Return the builds in which CMSIS-NN selects a kernel whose indices have 32 bits."""
    source, weights, _ = _get_operands(op)
    if source.type_name != "int8" or source.shape[0] > 1 or _get_dilations(op) != (1, 1):
        return frozenset()
    multiplier = op.attributes.get("depth_multiplier", 0)
    if multiplier == 1:
        return CMSIS_NN if weights.shape[1:3] == (3, 3) and not weights.bits else HELIUM
    return CMSIS_NN if multiplier % 4 == 0 and not weights.bits else frozenset()


@checks("TRANSPOSE_CONV")
def _check_transpose_conv(op: Op) -> Iterator[Finding]:
    (source, weights, bias), output = _get_operands(op), op.outputs[0]
    if not (is_narrow_integer(output) and output.quantization):
        return
    limits, bounds = np.iinfo(output.dtype), np.array(ACTIVATION_RANGES[get_activation(op)])
    if output.quantization.quantize(bounds, output.dtype).tolist() != [limits.min, limits.max]:
        cause = "CMSIS-NN's kernel ignores the fused activation"
        yield miscompute(cause, "Export the activation as an op of its own.", CMSIS_NN)
    if source.type_name == "int16" and not bias:
        yield abort("the int16 kernel dereferences its absent bias", _ADD_BIAS, CMSIS_NN)
    if source.type_name == "int8" and len(weights.shape) == len(output.shape) == 4:
        yield from _check_row_buffer(op)


def _check_row_buffer(op: Op) -> Iterator[Finding]:
    """Check arm_transpose_conv_s8, which adds each input row into a ring buffer of output rows."""
    (source, weights, _), output = _get_operands(op), op.outputs[0]
    strides = [op.attributes.get(f"stride_{axis}", 1) for axis in "hw"]
    if max(strides) <= _MAX_REVERSED_STRIDE and source.shape[3] > _MAX_DIRECT_DEPTH:
        return
    for axis, stride in enumerate(strides, 1):
        size, kernel, output_size = source.shape[axis], weights.shape[axis], output.shape[axis]
        extent = (size - 1) * stride + kernel
        padding = max(extent - output_size, 0) // 2
        if output_size + padding > extent + max(stride - kernel, 0):
            cause = "CMSIS-NN's kernel cannot extend the output beyond the last window"
            yield miscompute(cause, "Pad the output with a PAD op instead.", CMSIS_NN)
        if axis == 1 and size * stride < padding:
            cause = "CMSIS-NN's kernel misplaces rows if the padding exceeds the output's height"
            yield miscompute(cause, "Use a kernel with fewer rows.", CMSIS_NN)


@checks("FULLY_CONNECTED")
def _check_fully_connected(op: Op) -> Iterator[Finding]:
    (source, weights, bias), output = _get_operands(op), op.outputs[0]
    if (weights_format := op.attributes.get("weights_format", "DEFAULT")) != "DEFAULT":
        yield miscompute(f"the kernel ignores weights_format={weights_format}", REQUANTIZE)
    if not 2 <= len(output.shape) <= 4:
        cause = "CMSIS-NN's kernel asserts that its output has 2 to 4 dimensions"
        yield abort(cause, "Reshape its input to 2 dimensions.", CMSIS_NN, IN_DEBUG_BUILDS)
    if not (is_narrow_integer(source) and weights.quantization):
        return
    if weights.quantization.per_channel:
        remedy = "Quantize its weights with one scale."
        if weights.bits:
            yield refuse("its int4 weights have a scale for each channel", remedy)
        elif source.type_name == "int16":
            cause = "CMSIS-NN's int16 kernel takes no scale for each channel"
            yield refuse(cause, remedy, CMSIS_NN)
    elif bias:
        bias_scale = bias.quantization.scale if bias.quantization else 0
        if abs(get_scale(source) * get_scale(weights) - bias_scale) > 0.02 * get_scale(output):
            yield refuse("its bias scale is not input scale × weight scale", REQUANTIZE)


@checks("BATCH_MATMUL")
def _check_batch_matmul(op: Op) -> Iterator[Finding]:
    left, right, output = get_input(op, 0), get_input(op, 1), op.outputs[0]
    if left.type_name != right.type_name or len(right.shape) < 2:
        cause = f"tflite-micro has no kernel for {left.type_name} with {right.type_name} weights"
        yield refuse(cause, "Quantize both operands to the same type, or neither.")
        return
    if len(output.shape) > 4:
        yield refuse("CMSIS-NN's kernel takes at most 4 dimensions", kernels=CMSIS_NN)
    if not is_narrow_integer(left):
        return
    yield from check_zero_points([left, right, output])
    if right.quantization and right.quantization.per_channel:
        yield miscompute("the kernel applies the first channel's scale to all", REQUANTIZE)
    depth = left.shape[-2 if op.attributes.get("adj_x") else -1]
    max_sum = float(depth * math.prod(map(compute_max_magnitude, (left, right))))
    factor = get_scale(left) * get_scale(right) / get_scale(output)
    yield from (check_rescale if left.type_name == "int8" else _check_64_bit_rescale)(
        max_sum, factor
    )
