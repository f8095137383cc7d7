"""Lowering of each TOSA op in a file to the function of the same name in `operators`.

Where `ctx.exact` is false, fixed-point scaling is done in floating point instead.
"""

import operator
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from workbench.core import compose, ops
from workbench.core.dtypes import (
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INTEGERS,
    get_dtype_range,
)
from workbench.core.graph import Operand
from workbench.core.op_definition import require
from workbench.errors import prefix_errors
from workbench.formats.tosa import control, verifier
from workbench.formats.tosa.call import OpCall
from workbench.formats.tosa.declarations import (
    CONVOLUTIONS,
    check_operands,
    check_results,
    check_same_type,
)
from workbench.formats.tosa.format_data import get_op_data
from workbench.formats.tosa.operators import OPERATORS
from workbench.formats.tosa.runtime_checks import require_predictable
from workbench.formats.tosa.storage import get_type_name
from workbench.formats.tosa.variables import write_variable
from workbench.graph import Op, Tensor
from workbench.lowering.context import LoweringContext
from workbench.utils.int_math import ceil_div

_ACCUMULATOR_TYPES = {"INT8": ["INT32"], "INT16": ["INT48"], "FP16": ["FP16", "FP32"]}
_ROUNDINGS = {"SINGLE_ROUND": "single", "INEXACT_ROUND": "single", "DOUBLE_ROUND": "double"}


def lower_op_group(ctx: LoweringContext) -> list[Operand]:
    """Lower one op, or the members of a fusion group in order."""
    member_results: dict[Tensor, Operand] = {}
    # The schema defines all of an op's attributes, unless the file is from a newer version.
    ctx.unread_attributes &= {"unknown"}
    for op in get_op_data(ctx.op).fused_ops or [ctx.op]:
        with nullcontext() if op.index == ctx.op.index else prefix_errors(op):
            member_results.update(_lower_member(ctx, op, member_results))
    return [member_results[tensor] for tensor in ctx.op.outputs]


def _lower_member(
    ctx: LoweringContext, op: Op, member_results: dict[Tensor, Operand]
) -> dict[Tensor, Operand]:
    check_operands(op)
    call = OpCall(ctx, op, member_results)
    returned = LOWERINGS[op.type](call)
    results = returned if isinstance(returned, list) else [returned]
    check_results(op, results, call.has_declared_shapes)
    return dict(zip(op.outputs, results, strict=True))


def _apply_operator(call: OpCall, *operands: Operand, **attributes: Any) -> Any:
    return OPERATORS[call.op.type.lower()](*operands, **attributes)


def _get_nan_mode(call: OpCall) -> dict[str, str]:
    if "nan_mode" not in call.op.attributes or call.inputs[0].dtype in INTEGERS:
        return {}
    return {"nan_mode": call.get_attribute("nan_mode").lower()}


def _make_direct_lowering(*attribute_names: str) -> Callable[[OpCall], Any]:
    """Return a lowering that forwards all inputs and `attribute_names` to the operator."""

    def lower(call: OpCall) -> Any:
        nan_mode = _get_nan_mode(call) if call.inputs else {}
        return _apply_operator(
            call, *call.inputs, **call.get_attributes(*attribute_names), **nan_mode
        )

    return lower


def _check_accumulator(call: OpCall, allowed: list[str]) -> None:
    acc_type = call.get_attribute("acc_type")
    cause = f"acc_type is {acc_type}, not {' or '.join(allowed)}"
    verifier.error_if(acc_type not in allowed, "WrongAccumulatorType", cause)


def _lower_convolution(call: OpCall) -> Operand:
    input, weight = call.tensors[:2]
    attribute_names = ("out_pad",) if call.op.type == "TRANSPOSE_CONV2D" else ("pad", "dilation")
    result = _apply_operator(
        call,
        *call.inputs[:3],
        **call.get_attributes("stride", *attribute_names),
        input_zp=call.get_zero_point(3, input, "Input"),
        weight_zp=call.get_zero_point(4, weight, "Weight"),
    )
    _check_accumulator(call, _ACCUMULATOR_TYPES.get(get_type_name(input), ["FP32"]))
    has_invalid_int4_weight = weight.bits and input.dtype != INT8
    verifier.error_if(has_invalid_int4_weight, "WrongInputType", "int4 weights need an int8 input")
    return result


def _lower_matmul(call: OpCall) -> Operand:
    a, b = call.inputs[:2]
    a_zp, b_zp = (call.get_zero_point(index + 2, call.tensors[index], "Input") for index in (0, 1))
    if a.dtype not in INTEGERS and call.op.outputs[0].dtype == FLOAT32:
        check_same_type(call.tensors[0], call.tensors[1])
        a, b = compose.cast(a, FLOAT32), compose.cast(b, FLOAT32)
    elif a.dtype not in (*INTEGERS, FLOAT16):
        verifier.check_type(call.op.outputs[0].dtype, [FLOAT32], "the output", "WrongOutputType")
    return _apply_operator(call, a, b, a_zp=a_zp, b_zp=b_zp)


def _get_zero_points(call: OpCall) -> dict[str, int]:
    return {
        "input_zp": call.get_zero_point(1, call.tensors[0], "Input"),
        "output_zp": call.get_zero_point(2, call.tensors[0], "Output"),
    }


def _lower_avg_pool2d(call: OpCall) -> Operand:
    x, window, zero_points = (
        call.inputs[0],
        call.get_attributes("kernel", "stride", "pad"),
        _get_zero_points(call),
    )
    result = _apply_operator(call, x, **window, **zero_points)
    is_integer = x.dtype in INTEGERS
    float_accumulators = _ACCUMULATOR_TYPES.get(get_type_name(call.tensors[0]), ["FP32"])
    _check_accumulator(call, ["INT32"] if is_integer else float_accumulators)
    if call.ctx.exact or not is_integer:
        return result
    means = ops.avg_pool2d(ops.dequantize(x, scale=1, zero_point=zero_points["input_zp"]), **window)
    return ops.quantize(means, scale=1, zero_point=zero_points["output_zp"], dtype=x.dtype)


def _lower_clamp(call: OpCall) -> Operand:
    x, bounds = call.inputs[0], call.get_attributes("min_val", "max_val")
    result = _apply_operator(call, x, **bounds, **_get_nan_mode(call))
    return (
        x if x.dtype in INTEGERS and tuple(bounds.values()) == get_dtype_range(x.dtype) else result
    )


def _lower_mul(call: OpCall) -> Operand:
    a, b = call.inputs[:2]
    verifier.check_type(call.tensors[2].dtype, [INT8], "shift")
    shift = call.get_constant(2).item()
    result = _apply_operator(call, a, b, shift=shift)
    if call.ctx.exact or not shift:
        return result
    product = ops.mul(ops.cast(a, dtype=FLOAT64), ops.cast(b, dtype=FLOAT64))
    return ops.cast(ops.mul(product, 2.0**-shift), dtype=INT32)


def _resolve_signedness(call: OpCall, attribute: str, dtype: np.dtype) -> np.dtype:
    """Return the unsigned `dtype` if `attribute` is set. Files declare unsigned data as signed."""
    return np.dtype(f"u{dtype.itemsize}") if call.get_attribute(attribute) else dtype


def _lower_cast(call: OpCall) -> Operand:
    x, dtype = call.inputs[0], call.op.outputs[0].dtype
    result = _apply_operator(call, x, dtype=dtype)
    if not call.op.attributes.get("input_unsigned"):
        return result
    verifier.check_type(x.dtype, (INT8, INT16, INT32), "the unsigned input")
    return ops.cast(
        compose.cast(x, _resolve_signedness(call, "input_unsigned", x.dtype)), dtype=dtype
    )


def _lower_rescale(call: OpCall) -> Operand:
    x, output, scale32 = call.inputs[0], call.op.outputs[0], call.get_attribute("scale32")
    verifier.error_if(x.dtype not in INTEGERS, "WrongInputType", f"the input is {x.dtype}")
    verifier.check_type(output.dtype, (INT8, INT16, INT32), "the output", "WrongOutputType")
    verifier.check_type(call.tensors[1].dtype, [INT32 if scale32 else INT16], "multiplier")
    verifier.check_type(call.tensors[2].dtype, [INT8], "shift")
    per_channel = call.get_attribute("per_channel")
    verifier.error_if(
        per_channel and not x.ndim, "RescalePerChannelRank0", "a scalar has no channels"
    )
    shape = x.shape[-1:] if per_channel else (1,)
    has_expected_shape = call.inputs[1].shape == call.inputs[2].shape == shape
    require(has_expected_shape, f"multiplier and shift must each have {shape[0]} values.")
    source = _resolve_signedness(call, "input_unsigned", x.dtype)
    dtype = _resolve_signedness(call, "output_unsigned", output.dtype)
    verifier.check_signedness(source, dtype)
    x, mode = compose.cast(x, source), call.get_attribute("rounding_mode")
    scaling: dict[str, Any] = {
        "multiplier": call.get_constant(1),
        "shift": call.get_constant(2),
        "input_zp": call.get_zero_point(3, call.tensors[0], "Input", source),
        "output_zp": call.get_zero_point(4, output, "Output", dtype),
        "dtype": dtype,
    }
    result = _apply_operator(
        call, x, **scaling, rounding=_ROUNDINGS.get(mode, mode), scale32=scale32
    )
    return compose.cast(result if call.ctx.exact else _rescale_in_float(x, **scaling), output.dtype)


def _rescale_in_float(
    x: Operand, multiplier: Any, shift: Any, input_zp: int, output_zp: int, dtype: np.dtype
) -> Operand:
    """Compute RESCALE in float64, which represents every int48 exactly."""
    factor = np.ldexp(multiplier.astype(FLOAT64), -shift.astype(INT32))
    factor = factor.reshape((1,) * (x.ndim - 1) + factor.shape if x.ndim else ())
    scaled = ops.mul(ops.sub(ops.cast(x, dtype=FLOAT64), input_zp), factor)
    return ops.cast(ops.add(scaled, output_zp), dtype=dtype)


def _lower_pad(call: OpCall) -> Operand:
    x, pad_sizes = call.inputs[0], call.get_sizes(1)
    check_same_type(call.tensors[2], call.tensors[0])
    require(
        len(pad_sizes) == 2 * x.ndim,
        f"padding must have {2 * x.ndim} values, got {len(pad_sizes)}.",
    )
    padding = list(zip(pad_sizes[::2], pad_sizes[1::2], strict=True))
    return _apply_operator(call, x, padding=padding, value=call.get_constant(2))


def _lower_reshape(call: OpCall) -> Operand:
    x, shape = call.inputs[0], call.get_sizes(1)
    if shape.count(-1) == 1 and min(shape) == -1:  # converters write -1 for a dynamic batch
        shape = list(compose.reshape(x, shape).shape)
    return _apply_operator(call, x, shape=shape)


def _lower_slice(call: OpCall) -> Operand:
    x, start, size = call.inputs[0], call.get_sizes(1), call.get_sizes(2)
    for axis, declared in enumerate(call.tensors[0].signature or ()):
        if declared == -1 and size[axis] == -1:  # the rest of a dynamic axis
            size[axis] = x.shape[axis] - start[axis]
    return _apply_operator(call, x, start=start, size=size)


def _lower_resize(call: OpCall) -> Operand:
    geometry = {
        name: call.get_sizes(index) for index, name in enumerate(("scale", "offset", "border"), 1)
    }
    return _apply_operator(
        call, call.inputs[0], **geometry, mode=call.get_attribute("mode").lower()
    )


def _lower_identity(call: OpCall) -> Operand:
    check_same_type(call.op.outputs[0], call.tensors[0], "Output")
    return call.inputs[0]


def _lower_variable_write(call: OpCall) -> list[Operand]:
    check_same_type(call.tensors[0], call.tensors[1])
    write_variable(call.ctx, call.tensors[1], call.inputs[0])
    return []


def _lower_dim(call: OpCall) -> np.ndarray:
    verifier.check_axis(call.get_attribute("axis"), call.inputs[0].ndim)
    return np.array([call.inputs[0].shape[call.get_attribute("axis")]], np.int64)


def _lower_concat_shape(call: OpCall) -> np.ndarray:
    return np.array(
        [size for index in range(len(call.inputs)) for size in call.get_sizes(index)], np.int64
    )


def _lower_slice_shape(call: OpCall) -> Operand:
    return ops.slice(call.get_constant(0), start=call.get_sizes(1), size=call.get_sizes(2))


def _make_shape_lowering(
    combine: Callable[[int, int], int], is_division: bool
) -> Callable[[OpCall], Any]:
    def lower(call: OpCall) -> np.ndarray:
        a, b = call.get_sizes(0), call.get_sizes(1)
        verifier.error_if(len(a) != len(b), "RankMismatch", "the shape operands differ in length")
        if is_division:
            is_valid = min(a, default=0) >= 0 and min(b, default=1) > 0
            require_predictable(is_valid, "a size is negative, or a divisor is not positive")
        return np.array(list(map(combine, a, b, strict=True)), np.int64)

    return lower


LOWERINGS: dict[str, Callable[[OpCall], Any]] = {
    **{name.upper(): _make_direct_lowering() for name in verifier.INPUT_TYPES},
    **{
        name.upper(): _make_direct_lowering("axis")
        for name in verifier.INPUT_TYPES
        if name.startswith("reduce_")
    },
    **dict.fromkeys(["ARGMAX", "CONCAT", "REVERSE"], _make_direct_lowering("axis")),
    **dict.fromkeys(CONVOLUTIONS, _lower_convolution),
    "ARITHMETIC_RIGHT_SHIFT": _make_direct_lowering("round"),
    "FFT2D": _make_direct_lowering("inverse"),
    "MAX_POOL2D": _make_direct_lowering("kernel", "stride", "pad"),
    "TRANSPOSE": _make_direct_lowering("perms"),
    "AVG_POOL2D": _lower_avg_pool2d,
    "CAST": _lower_cast,
    "CLAMP": _lower_clamp,
    "MATMUL": _lower_matmul,
    "MUL": _lower_mul,
    "NEGATE": lambda call: _apply_operator(call, call.inputs[0], **_get_zero_points(call)),
    "PAD": _lower_pad,
    "RESCALE": _lower_rescale,
    "RESHAPE": _lower_reshape,
    "RESIZE": _lower_resize,
    "SLICE": _lower_slice,
    "TILE": lambda call: _apply_operator(call, call.inputs[0], multiples=call.get_sizes(1)),
    "IDENTITY": _lower_identity,
    "VARIABLE_READ": _lower_identity,
    "VARIABLE_WRITE": _lower_variable_write,
    "COND_IF": control.lower_cond_if,
    "WHILE_LOOP": control.lower_while_loop,
    "DIM": _lower_dim,
    "CONCAT_SHAPE": _lower_concat_shape,
    "SLICE_SHAPE": _lower_slice_shape,
    "ADD_SHAPE": _make_shape_lowering(operator.add, False),
    "SUB_SHAPE": _make_shape_lowering(operator.sub, False),
    "MUL_SHAPE": _make_shape_lowering(operator.mul, False),
    "MAX_SHAPE": _make_shape_lowering(max, False),
    "MIN_SHAPE": _make_shape_lowering(min, False),
    "MOD_SHAPE": _make_shape_lowering(operator.mod, True),
    "DIV_FLOOR_SHAPE": _make_shape_lowering(operator.floordiv, True),
    "DIV_CEIL_SHAPE": _make_shape_lowering(ceil_div, True),
}
