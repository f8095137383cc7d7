"""TOSA's ERROR_IF rules on types, ranks and attributes, where they are stricter than the core's.

Each check takes a core op's arguments, so it serves both .tosa graphs and eager calls. Errors name
the violated rule as TOSA's conformance tests do.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workbench.core import window
from workbench.core.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    UINT16,
    resolve_dtype,
)
from workbench.core.graph import Operand
from workbench.core.shape_checks import replace_dim
from workbench.errors import InvalidModelError
from workbench.graph import Shape
from workbench.graph.tensor import format_shape

MAX_RANK = 6  # at level 8K

BFLOAT16 = resolve_dtype("bfloat16")
_FLOATS = (FLOAT16, BFLOAT16, FLOAT32)
_INTEGERS = (INT8, INT16, INT32)
_ALL_TYPES = (BOOL, *_INTEGERS, *_FLOATS)
_OPS_BY_INPUT_TYPES = {
    (INT8, INT16, *_FLOATS): """
        argmax avg_pool2d clamp conv2d conv3d depthwise_conv2d matmul max_pool2d resize
        transpose_conv2d""",
    _FLOATS: "ceil cos erf exp floor log pow reciprocal reduce_product rsqrt sigmoid sin tanh",
    (INT32, *_FLOATS): "abs add equal greater greater_equal maximum minimum reduce_sum sub",
    (*_INTEGERS, *_FLOATS): "mul negate reduce_max reduce_min",
    _INTEGERS: """
        arithmetic_right_shift bitwise_and bitwise_not bitwise_or bitwise_xor logical_left_shift
        logical_right_shift""",
    (BOOL,): "logical_and logical_not logical_or logical_xor reduce_all reduce_any",
    _ALL_TYPES: "cast concat gather pad reshape reverse scatter select slice tile transpose",
    (INT32,): "clz intdiv",
    (INT8, INT16): "table",
    (FLOAT32,): "fft2d rfft2d",
    (*_INTEGERS, INT64, UINT8, UINT16): "rescale",
}
# The allowed types of each op's first operand; for `select`, of its second.
INPUT_TYPES = {
    name: types for types, names in _OPS_BY_INPUT_TYPES.items() for name in names.split()
}

_RANKS = {
    **dict.fromkeys(["conv2d", "depthwise_conv2d", "transpose_conv2d"], (4, 4, 1)),
    **dict.fromkeys(["avg_pool2d", "max_pool2d", "resize"], (4,)),
    **dict.fromkeys(["fft2d", "rfft2d", "matmul"], (3, 3)),
    **dict.fromkeys(["gather", "scatter"], (3, 2, 3)),
    "conv3d": (5, 5, 1),
}
_NON_SCALAR_OPS = ("pad", "slice", "tile", "transpose")
BROADCASTING_OPS = frozenset(
    """add arithmetic_right_shift bitwise_and bitwise_or bitwise_xor equal greater greater_equal
    intdiv logical_and logical_left_shift logical_or logical_right_shift logical_xor maximum minimum
    mul pow select sub""".split()  # noqa: SIM905
)


def error_if(condition: object, rule: str, cause: str) -> None:
    if condition:
        raise InvalidModelError(f"{cause} (TOSA rule {rule}).")


def verify_call(name: str, operands: Sequence[Any], attributes: dict[str, Any]) -> None:
    """Raise InvalidModelError if TOSA does not allow this call of the core op `name`."""
    error_if(not operands, "ConcatNoInputList", "there are no inputs")
    first = operands[name == "select"]
    check_type(first.dtype, INPUT_TYPES[name], "the input")
    if name == "concat":
        ranks = sorted({operand.ndim for operand in operands})
        error_if(len(ranks) > 1, "ConcatInputRankMismatch", f"the inputs have the ranks {ranks}")
    _check_ranks(name, operands)
    if "axis" in attributes:
        check_axis(attributes["axis"], first.ndim)
    if name in BROADCASTING_OPS:
        _check_broadcast(operands)
    if name in _OP_CHECKS:
        _OP_CHECKS[name](*operands, **attributes)


def check_type(
    dtype: np.dtype, allowed: Sequence[np.dtype], subject: str, rule: str = "WrongInputType"
) -> None:
    if dtype not in allowed:
        error_if(True, rule, f"{subject} is {dtype}, not {' or '.join(map(str, allowed))}")


def check_axis(axis: int, rank: int) -> None:
    error_if(axis < 0, "AxisSmallerZero", f"axis={axis} is negative")
    error_if(axis >= rank, "AxisLargerRank", f"axis={axis} is out of range for rank {rank}")


def _check_ranks(name: str, operands: Sequence[Any]) -> None:
    ranks = _RANKS.get(name, ())
    for index, operand in enumerate(operands):
        low, high = (
            (ranks[index],) * 2 if index < len(ranks) else (int(name in _NON_SCALAR_OPS), MAX_RANK)
        )
        if operand is not None and not low <= operand.ndim <= high:
            allowed = low if low == high else f"{low} to {high}"
            error_if(True, "WrongRank", f"input {index} has rank {operand.ndim}, not {allowed}")


def _check_broadcast(operands: Sequence[Operand]) -> None:
    shapes = [operand.shape for operand in operands]
    if len(set(shapes)) > 1:
        text = " and ".join(map(format_shape, shapes))
        error_if(len(set(map(len, shapes))) > 1, "RankMismatch", f"{text} differ in rank")
        has_mismatch = any(len(set(sizes) - {1}) > 1 for sizes in zip(*shapes, strict=True))
        error_if(has_mismatch, "BroadcastShapesMismatch", f"{text} do not broadcast")


def check_zero_point(zero_point: float, dtype: np.dtype, side: str) -> None:
    """Check that only 8-bit types and uint16 have one. `side` is Input, Weight or Output."""
    cause = f"the {side.lower()} zero point is {zero_point}"
    if dtype == UINT16:
        is_valid = zero_point in (0, 32768)
        error_if(not is_valid, f"U16{side}ZeroPointNotValid", f"{cause}, not 0 or 32768")
    elif dtype not in (INT8, UINT8):
        error_if(zero_point, f"{side}ZeroPointNotZero", f"{cause}, which only int8 may have")


def _check_window_attributes(stride: Shape, pad: Shape = (0,), dilation: Shape = (1,)) -> None:
    error_if(min(stride) < 1, "StrideSmallerOne", f"stride={stride} is below 1")
    error_if(min(dilation) < 1, "DilationSmallerOne", f"dilation={dilation} is below 1")
    error_if(min(pad) < 0, "PadSmallerZero", f"pad={pad} is negative")


def _check_exact_fit(
    family: str, input: Operand, kernel: Shape, stride: Shape, dilation: Shape, pad: Shape
) -> None:
    for axis, size in enumerate(input.shape[1:-1]):
        padded = size + pad[2 * axis] + pad[2 * axis + 1]
        last_window_start = padded - window.compute_kernel_extent(kernel[axis], dilation[axis])
        cause = f"padded size minus kernel extent is {last_window_start} on axis {axis + 1}"
        non_integer_cause = f"{cause}, which is not a multiple of stride {stride[axis]}"
        error_if(
            last_window_start % stride[axis], f"{family}OutputShapeNonInteger", non_integer_cause
        )
        error_if(
            last_window_start < 0, f"{family}OutputShapeMismatch", f"{cause}, which is negative"
        )


def _check_factors(
    input: Operand,
    weight: Operand,
    bias: Operand | None,
    channels: int,
    zero_points: dict[str, Any],
) -> None:
    check_type(weight.dtype, [INT8 if input.dtype.kind == "i" else input.dtype], "weight")
    check_zero_point(zero_points["input_zp"], input.dtype, "Input")
    check_zero_point(zero_points["weight_zp"], weight.dtype, "Weight")
    if bias is not None:
        cause = f"bias has {bias.size} values, for {channels} output channels"
        error_if(bias.size not in (1, channels), "ConvBiasShapeMismatch", cause)


def _make_convolution_check(kernel_axes: slice, channel_axes: slice) -> Callable[..., None]:
    def check_convolution(
        input: Operand,
        weight: Operand,
        bias: Operand | None,
        *,
        pad: Shape,
        stride: Shape,
        dilation: Shape,
        **attributes: Any,
    ) -> None:
        _check_window_attributes(stride, pad, dilation)
        _check_factors(input, weight, bias, int(np.prod(weight.shape[channel_axes])), attributes)
        _check_exact_fit("Conv", input, weight.shape[kernel_axes], stride, dilation, pad)

    return check_convolution


def _check_transpose_conv2d(
    input: Operand,
    weight: Operand,
    bias: Operand | None,
    *,
    out_pad: Shape,
    stride: Shape,
    **zero_points: int,
) -> None:
    _check_window_attributes(stride)
    kernel = weight.shape[1:3]
    is_pad_too_large = min(out_pad[:2]) <= -kernel[0] or min(out_pad[2:]) <= -kernel[1]
    error_if(is_pad_too_large, "PadLargerEqualKernel", f"out_pad={out_pad} crops a whole kernel")
    _check_factors(input, weight, bias, weight.shape[0], zero_points)


def _check_pool(
    input: Operand, *, kernel: Shape, stride: Shape, pad: Shape, **attributes: Any
) -> None:
    error_if(min(kernel) < 1, "KernelSmallerOne", f"kernel={kernel} is below 1")
    _check_window_attributes(stride, pad)
    is_pad_too_large = max(pad[:2]) >= kernel[0] or max(pad[2:]) >= kernel[1]
    error_if(is_pad_too_large, "PadLargerEqualKernel", f"pad={pad} is not below kernel={kernel}")
    check_zero_point(attributes.get("input_zp", 0), input.dtype, "Input")
    check_zero_point(attributes.get("output_zp", 0), input.dtype, "Output")
    _check_exact_fit("Pooling", input, kernel, stride, (1, 1), pad)


def _check_matmul(a: Operand, b: Operand, *, a_zp: int, b_zp: int) -> None:
    check_type(b.dtype, [a.dtype], "the second input")
    error_if(a.shape[0] != b.shape[0], "BatchMismatch", "a and b differ in batch size")
    check_zero_point(a_zp, a.dtype, "Input")
    check_zero_point(b_zp, b.dtype, "Input")


def _check_fft(*parts: Operand, inverse: bool = False) -> None:
    shape = parts[0].shape
    error_if(shape != parts[-1].shape, "FFTInputShapeMismatch", "the two inputs differ in shape")
    are_powers_of_two = all(size.bit_count() == 1 for size in shape[1:])
    error_if(
        not are_powers_of_two,
        "KernelNotPowerOfTwo",
        f"{format_shape(shape[1:])} is not in powers of two",
    )


def _check_clamp(input: Operand, *, min_val: float, max_val: float, nan_mode: str) -> None:
    error_if(max_val < min_val, "MaxSmallerMin", f"max_val={max_val} is below {min_val}")


def _check_table(input: Operand, table: Operand) -> None:
    check_type(table.dtype, [input.dtype], "table")


def _check_concat(*inputs: Operand, axis: int) -> None:
    shapes_differ = len({replace_dim(operand.shape, axis, 0) for operand in inputs}) > 1
    error_if(
        shapes_differ, "ConcatInputDimMismatch", f"the inputs differ along more than axis {axis}"
    )


def _check_pad(input: Operand, *, padding: tuple[Shape, ...], value: float) -> None:
    is_negative = min(sum(padding, ()), default=0) < 0
    error_if(is_negative, "PadSmallerZero", f"padding={padding} is negative")


def _check_reshape(input: Operand, *, shape: Shape) -> None:
    error_if(len(shape) > MAX_RANK, "WrongRank", f"the result has a rank above {MAX_RANK}")
    cause = f"{format_shape(input.shape)} does not have the elements of {format_shape(shape)}"
    error_if(np.prod(shape, dtype=object) != input.size, "TensorSizeInputOutputMismatch", cause)


def _check_slice(input: Operand, *, start: Shape, size: Shape, step: Shape | None) -> None:
    cause = f"start={start} and size={size}"
    lengths = {len(start), len(size), input.ndim}
    error_if(len(lengths) > 1, "InputSizeStartLengthMismatch", f"{cause} do not match the rank")
    error_if(min(start) < 0, "StartSmallerZero", f"start={start} is negative")
    error_if(min(size) < 1, "SizeSmallerEqualZero", f"size={size} is below 1")
    is_out_of_range = any(a + b > end for a, b, end in zip(start, size, input.shape, strict=True))
    error_if(
        is_out_of_range and not step, "StartSizeOutsideBounds", f"{cause} exceed {input.shape}"
    )


def _check_transpose(input: Operand, *, perms: Shape) -> None:
    is_out_of_range = not set(perms) <= set(range(input.ndim))
    error_if(
        is_out_of_range, "IndexOutsideBounds", f"perms={perms} has an axis that is out of range"
    )
    error_if(len(set(perms)) < len(perms), "IndexUsedTwice", f"perms={perms} repeats an axis")


def _check_indices(values: Operand, indices: Operand, input: Operand | None = None) -> None:
    check_type(indices.dtype, [INT32], "indices")


def _check_resize(input: Operand, *, scale: Shape, offset: Shape, border: Shape, mode: str) -> None:
    error_if(min(scale) < 1, "ScaleSmallerEqualZero", f"scale={scale} is below 1")
    error_if(max(scale[::2]) > 2048, "ScaleNLargerMax", f"scale={scale} has a numerator over 2048")
    axes = list(zip(input.shape[1:3], scale[::2], scale[1::2], offset, border, strict=True))
    for _, n, d, axis_offset, axis_border in axes:
        error_if(d >= 16 * n, "ScaleDLargerMax", f"scale={scale} shrinks by 16 or more")
        error_if(axis_offset < -n, "OffsetSmallerMin", f"offset={axis_offset} is below {-n}")
        error_if(
            axis_offset >= 16 * n,
            "OffsetLargerEqualMax",
            f"offset={axis_offset} reaches {16 * n}",
        )
        error_if(
            axis_border < -16 * n,
            "BorderSmallerMin",
            f"border={axis_border} is below {-16 * n}",
        )
        error_if(axis_border >= n, "BorderLargerEqualMax", f"border={axis_border} reaches {n}")
    for size, n, d, axis_offset, axis_border in axes:
        last_output_index, remainder = divmod((size - 1) * n - axis_offset + axis_border, d)
        error_if(remainder, "ResizeOutputShapeNonInteger", "scale gives a non-integer output size")
        error_if(
            last_output_index < 0, "ResizeOutputShapeMismatch", "offset and border leave no output"
        )
        error_if(
            max(size, last_output_index + 1) >= 16384, "MaxDimExceeded", "a size is 16384 or more"
        )


def _check_cast(input: Operand, *, dtype: np.dtype) -> None:
    if input.dtype == BOOL:
        allowed: Sequence[np.dtype] = (*_INTEGERS, FLOAT32)
    elif input.dtype in (FLOAT16, BFLOAT16):
        allowed = (*_INTEGERS, FLOAT32)
    else:
        allowed = [other for other in _ALL_TYPES if other != input.dtype]
    check_type(dtype, allowed, "the result", "WrongOutputType")


def check_signedness(source: np.dtype, result: np.dtype) -> None:
    """Check that RESCALE has at most one unsigned side, and then only 8-bit and 16-bit types."""
    unsigned = {"Input": source.kind == "u", "Output": result.kind == "u"}
    are_both_unsigned = all(unsigned.values())
    error_if(
        are_both_unsigned,
        "RescaleInputUnsignedOutputUnsigned",
        "the input and output are both unsigned",
    )
    for side, other, dtype in (("Input", "Output", source), ("Output", "Input", result)):
        bits = min(8 * dtype.itemsize, 48)
        cause = f"the {side.lower()} has {bits} bits"
        is_wide = bits > 16
        rule = f"RescaleI{bits}{side}Unsigned"
        error_if(is_wide and unsigned[side], rule, f"{cause} and is unsigned")
        rule = f"RescaleI{bits}{side}{other}Unsigned"
        error_if(
            is_wide and unsigned[other], rule, f"{cause}, so the {other.lower()} must be signed"
        )


def _check_rescale(
    input: Operand, *, dtype: np.dtype, input_zp: int, output_zp: int, **_: Any
) -> None:
    check_signedness(input.dtype, dtype)
    check_type(dtype, (*_INTEGERS, UINT8, UINT16), "the result", "WrongOutputType")
    check_zero_point(input_zp, input.dtype, "Input")
    check_zero_point(output_zp, dtype, "Output")


_OP_CHECKS: dict[str, Callable[..., None]] = {
    "avg_pool2d": _check_pool,
    "cast": _check_cast,
    "clamp": _check_clamp,
    "concat": _check_concat,
    "conv2d": _make_convolution_check(slice(1, 3), slice(1)),
    "conv3d": _make_convolution_check(slice(1, 4), slice(1)),
    "depthwise_conv2d": _make_convolution_check(slice(2), slice(2, 4)),
    "fft2d": _check_fft,
    "gather": _check_indices,
    "matmul": _check_matmul,
    "max_pool2d": _check_pool,
    "pad": _check_pad,
    "rescale": _check_rescale,
    "reshape": _check_reshape,
    "resize": _check_resize,
    "rfft2d": _check_fft,
    "scatter": _check_indices,
    "slice": _check_slice,
    "table": _check_table,
    "transpose": _check_transpose,
    "transpose_conv2d": _check_transpose_conv2d,
}
