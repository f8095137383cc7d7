"""Checks of the activation, normalization and pooling kernels."""

import math
from collections.abc import Iterator

from workbench.graph import Op
from workbench.targets.support.findings import (
    FOR_SOME_INPUTS,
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
    get_scale,
    get_zero_point,
    is_narrow_integer,
    miscompute,
    refuse,
)

# By op, input type and output type: the output scale and zero point that the kernel produces, and
# the relative error of the scale at which it refuses. It never checks where that is None.
_FIXED_OUTPUTS = {
    ("LOGISTIC", "int8", "int8"): (2**-8, -128, None),
    ("TANH", "int8", "int8"): (2**-7, 0, None),
    ("L2_NORMALIZATION", "int8", "int8"): (2**-7, 0, None),
    ("LOGISTIC", "int16", "int16"): (2**-15, 0, 0.0007),
    ("TANH", "int16", "int16"): (2**-15, 0, 0.0007),
    ("SOFTMAX", "int8", "int8"): (2**-8, -128, 0.0),
    ("SOFTMAX", "int8", "int16"): (2**-16, -32768, 0.001),
    ("SOFTMAX", "int16", "int16"): (2**-15, 0, 0.001),
    ("LOG_SOFTMAX", "int8", "int8"): (2**-4, 127, 0.0),
}
_MAX_IGNORED_SCALE_ERROR = 0.005  # about one step, at the end of the range of int8
# The 8-bit softmax sums exp(x - max(x)) with 12 integer bits. The reference kernel asserts that
# the sum is below 2**9 if its output is int8.
_MAX_SOFTMAX_SUM = 1 << 12
_MAX_CHECKED_SOFTMAX_SUM = 1 << 9


@checks("L2_NORMALIZATION LOGISTIC LOG_SOFTMAX SOFTMAX TANH")
def _check_fixed_output(op: Op) -> Iterator[Finding]:
    source, output = get_input(op, 0), op.outputs[0]
    yield from check_zero_points([source])
    if fixed := _FIXED_OUTPUTS.get((op.type, source.type_name, output.type_name)):
        scale, zero_point, tolerance = fixed
        error = abs(get_scale(output) / scale - 1)
        has_zero_point = get_zero_point(output) == zero_point
        if error > (_MAX_IGNORED_SCALE_ERROR if tolerance is None else tolerance) or (
            not has_zero_point
        ):
            is_checked = tolerance is not None or (op.type == "LOGISTIC" and not has_zero_point)
            cause = (
                f"the kernel's output has scale=1/{1 / scale:.0f} and zero_point={zero_point}, "
                f"but the tensor has {get_scale(output):.6g} and {get_zero_point(output)}"
            )
            yield (refuse if is_checked else miscompute)(cause, REQUANTIZE)


@checks("LOGISTIC TANH")
def _check_sigmoid_input(op: Op) -> Iterator[Finding]:
    source = get_input(op, 0)
    if source.type_name == "int16" and get_scale(source) * 4096 * 3 >= 32768:
        yield abort("its int16 input scale is 8/3 or more", REQUANTIZE)
    if source.type_name == "int8" and not 2**-28 <= get_scale(source) < 8:
        cause = "its int8 input scale is outside 2**-28 to 8"
        yield miscompute(cause, REQUANTIZE, condition=FOR_SOME_INPUTS)


@checks("SOFTMAX LOG_SOFTMAX")
def _check_softmax(op: Op) -> Iterator[Finding]:
    source, beta = get_input(op, 0), op.attributes.get("beta", float(op.type != "SOFTMAX"))
    factor, class_count = beta * get_scale(source), source.shape[-1]
    beta_remedy = "Export it with a positive beta and a larger input scale."
    if source.type_name == "int8" and factor * 2**26 <= 1:
        yield abort(f"beta × input scale must exceed 2**-26, but beta={beta:g}", beta_remedy)
    elif beta < 0:
        condition = FOR_SOME_INPUTS * (source.type_name == "float32")
        yield miscompute(f"beta={beta:g} is negative", beta_remedy, condition=condition)
    elif source.type_name == "int16":
        yield from check_rescale(65535, factor * 65535 / 10)
    elif source.type_name == "int8":
        remedy = "Remove the op and use the logits, or run it in float32."
        cause = f"the sum over {class_count:,} classes overflows if their logits are nearly equal"
        is_asserted = op.type == "SOFTMAX" and op.outputs[0].type_name == "int8"
        if is_asserted and class_count >= _MAX_CHECKED_SOFTMAX_SUM:
            yield abort(cause, remedy, REFERENCE, FOR_SOME_INPUTS)
        if class_count >= _MAX_SOFTMAX_SUM:
            yield miscompute(cause, remedy, condition=FOR_SOME_INPUTS)


@checks("CONCATENATION L2_NORMALIZATION")
def _check_no_activation(op: Op) -> Iterator[Finding]:
    if get_activation(op) != "NONE":
        cause = f"the kernel takes no fused activation, got {get_activation(op)}"
        yield refuse(cause, "Export the activation as an op of its own.")


@checks("ABS LEAKY_RELU QUANTIZE RELU")
def _check_rescaling_op(op: Op) -> Iterator[Finding]:
    source, output = get_input(op, 0), op.outputs[0]
    if op.type in ("ABS", "RELU"):
        yield from check_zero_points([source, output])
    if op.type == "ABS" and source.type_name == "int8" and not source.quantization:
        yield refuse("an int8 tensor has no scale", REQUANTIZE)
    if op.type == "QUANTIZE" and not output.quantization:
        yield refuse("its output has no scale", REQUANTIZE)
    slope = max(1, abs(op.attributes.get("alpha", 1)))
    factor = slope * get_scale(source) / get_scale(output)
    if source.dtype.itemsize <= 2:
        yield from check_rescale(compute_max_magnitude(source), factor)


@checks("HARD_SWISH")
def _check_hard_swish(op: Op) -> Iterator[Finding]:
    if get_scale(get_input(op, 0)) / get_scale(op.outputs[0]) >= 128:
        yield refuse("its input scale is 128 times its output scale, or more", REQUANTIZE)


@checks("RSQRT")
def _check_rsqrt(op: Op) -> Iterator[Finding]:
    source, output = get_input(op, 0), op.outputs[0]
    yield from check_zero_points([source, output])
    yield from check_rescale(2**20, 2**-20 / (math.sqrt(get_scale(source)) * get_scale(output)))


@checks("AVERAGE_POOL_2D MAX_POOL_2D")
def _check_pool(op: Op) -> Iterator[Finding]:
    source, output = get_input(op, 0), op.outputs[0]
    scales = [t.quantization.scale if t.quantization else 0.0 for t in (source, output)]
    if is_narrow_integer(source) and (
        abs(scales[0] - scales[1]) > 1e-6 or get_zero_point(source) != get_zero_point(output)
    ):
        yield refuse("its input and output differ in scale or zero point", REQUANTIZE)
