"""Checks of the binary arithmetic, comparison and reduction kernels."""

from collections.abc import Iterator

import numpy as np

from workbench.graph import Op
from workbench.targets.support.findings import (
    CMSIS_NN,
    FOR_SOME_INPUTS,
    REQUANTIZE,
    UPDATE_RUNTIME,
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

_MIN_HEADROOM_BITS = 23  # of an int8 value minus its zero point, in an int32


@checks("ADD ADD_N CUMSUM SUB")
def _check_sum(op: Op) -> Iterator[Finding]:
    source, output = get_input(op, 0), op.outputs[0]
    if is_narrow_integer(source):
        left_shift = 20 if source.type_name == "int8" else 15
        max_scale = max(get_scale(tensor) for tensor in op.operands if is_narrow_integer(tensor))
        if 2 * max_scale >= 2**left_shift * get_scale(output):
            cause = f"an input scale is 2**{left_shift - 1} times the output scale, or more"
            yield abort(cause, REQUANTIZE)
    if op.type == "ADD":
        yield from check_zero_points([*op.operands, output], CMSIS_NN)
    if op.type == "ADD" and source.type_name == "int32" and get_activation(op) != "NONE":
        cause = "the int32 kernel ignores the fused activation"
        yield miscompute(cause, "Export the activation as an op of its own.")
    if op.type == "ADD_N" and any(t.quantization != source.quantization for t in op.operands):
        yield refuse("its inputs differ in scale or zero point", REQUANTIZE)


@checks("ADD DIV SUB")
def _check_int32_has_no_scale(op: Op) -> Iterator[Finding]:
    if any(tensor.type_name == "int32" and tensor.quantization for tensor in op.operands):
        yield refuse("an int32 input has a scale", REQUANTIZE)


@checks("MUL PRELU SQUARED_DIFFERENCE")
def _check_product(op: Op) -> Iterator[Finding]:
    first, second, output = get_input(op, 0), get_input(op, 1), op.outputs[0]
    if op.type != "PRELU":
        yield from check_zero_points([first, second, output])
    elif second.type_name != ("int8" if is_narrow_integer(first) else "float32"):
        yield refuse(f"its input is {first.type_name}, with a {second.type_name} slope", REQUANTIZE)
    if not is_narrow_integer(first):
        if op.type == "PRELU" and len(output.shape) > 4:
            yield abort("the float32 kernel takes at most 4 dimensions")
        return
    magnitudes = np.array([compute_max_magnitude(first), compute_max_magnitude(second)], float)
    scales = np.array([get_scale(first), get_scale(second)])
    if op.type == "SQUARED_DIFFERENCE":
        common_scale = 2 * scales.max() / (2**7 if first.type_name == "int8" else 1)
        max_difference = magnitudes @ scales / common_scale
        yield from check_rescale(max_difference**2, common_scale**2 / get_scale(output))
    else:
        yield from check_rescale(magnitudes.prod(), scales.prod() / get_scale(output))
    if op.type == "PRELU":
        yield from check_rescale(magnitudes[0], scales[0] / get_scale(output))


@checks("DIV FLOOR_DIV")
def _check_division(op: Op) -> Iterator[Finding]:
    dividend, divisor = get_input(op, 0), get_input(op, 1)
    is_checked = op.type == "FLOOR_DIV" or divisor.dtype.kind == "i"
    if is_checked and divisor.is_constant and np.any(divisor.data == get_zero_point(divisor)):
        yield refuse("its constant divisor holds a zero", "Remove the division by zero.")
    if dividend.type_name == "int8":
        # The quotient is shifted right by the dividend's headroom, of up to 31 bits, plus the
        # divisor's bit length, minus this exponent. That must be from 0 to 31 bits.
        factor = get_scale(dividend) / (get_scale(divisor) * get_scale(op.outputs[0]))
        exponent = np.frexp(factor)[1]
        if not compute_max_magnitude(divisor).bit_length() - 1 <= exponent <= _MIN_HEADROOM_BITS:
            cause = "before 2026-12-16, the int8 kernel's shift can leave the range 0 to 31"
            yield miscompute(cause, UPDATE_RUNTIME, condition=FOR_SOME_INPUTS)


@checks("EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL")
def _check_comparison(op: Op) -> Iterator[Finding]:
    source = get_input(op, 0)
    if source.type_name == "int16":
        make_finding = miscompute if op.type == "GREATER" else refuse
        yield make_finding("only some versions of tflite-micro have a correct int16 kernel")
    if source.type_name == "int8" and not all(get_scale(tensor) < 1 for tensor in op.operands):
        yield abort("the int8 kernel needs input scales below 1", REQUANTIZE)


@checks("MAXIMUM MINIMUM")
def _check_extremum(op: Op) -> Iterator[Finding]:
    if len(op.outputs[0].shape) > 4:
        yield abort("CMSIS-NN's kernel takes at most 4 dimensions", kernels=CMSIS_NN)


@checks("MEAN SUM")
def _check_mean_or_sum(op: Op) -> Iterator[Finding]:
    source, output = get_input(op, 0), op.outputs[0]
    if is_narrow_integer(source):
        count = source.size // max(output.size, 1)
        factor = get_scale(source) / get_scale(output)
        if op.type == "MEAN":  # the kernel takes the count's power of two out of the left shift
            factor /= 2 ** max(count.bit_length() - 1, 0)
        yield from check_rescale(count * compute_max_magnitude(source), factor)


@checks("REDUCE_MAX REDUCE_MIN")
def _check_reduction(op: Op) -> Iterator[Finding]:
    if get_input(op, 0).quantization != op.outputs[0].quantization:
        yield refuse("its input and output differ in scale or zero point", REQUANTIZE)
