"""TOSA's operators: core ops, with TOSA's ERROR_IF rules before and its REQUIREs after.

Like core ops, they compute on arrays and trace on values.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from workbench.core import ops
from workbench.core.dtypes import INT8, INT32, INT64, INTEGERS, get_dtype_range, is_representable
from workbench.core.graph import Check, Operand, Value
from workbench.core.op_definition import CoreOp
from workbench.core.range_analysis import propagate_ranges
from workbench.formats.tosa import verifier
from workbench.formats.tosa.runtime_checks import (
    RUNTIME_CHECKS,
    check_scale,
    is_proved,
    make_rescale_check,
    require_predictable,
)


def _bind_and_verify(
    op: CoreOp, *operands: Any, **keywords: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Bind the arguments of `op`, and verify them against TOSA's rules."""
    inputs, attributes = op.bind_arguments(operands, keywords)
    if "axis" in attributes:  # undo the normalization: TOSA rejects a negative axis
        attributes["axis"] = int(keywords["axis"])
    verifier.verify_call(op.name, inputs, attributes)
    return inputs, attributes


def _apply_with_checks(
    op: CoreOp, inputs: tuple[Any, ...], attributes: dict[str, Any], check: Check | None = None
) -> Any:
    """Apply `op`. Verify its REQUIREs, or attach those that range analysis cannot prove."""
    result = op(*inputs, **attributes)
    check = check or RUNTIME_CHECKS.get(op)
    if check and is_proved(check, inputs, attributes):
        check = None
    if isinstance(result, Value):
        result.trace[-1].check = check
        propagate_ranges(result.trace[-1:])
    elif check:
        for condition in check(*inputs, **attributes):
            condition.verify()
    return result


def _make_operator(op: CoreOp) -> Callable[..., Any]:
    @wraps(op.kernel, assigned=("__doc__",))
    def apply_operator(*operands: Any, **attributes: Any) -> Any:
        return _apply_with_checks(op, *_bind_and_verify(op, *operands, **attributes))

    return apply_operator


def mul(a: Operand, b: Operand, *, shift: int = 0) -> Operand:
    """Return a × b. Integers give int32; `shift` divides by 2**shift, rounding half up."""
    (a, b), attributes = _bind_and_verify(ops.mul, a, b, shift=shift)
    verifier.check_type(b.dtype, [a.dtype], "the second input")
    require_predictable(0 <= shift <= 63, f"shift={shift} is not within 0 to 63")
    require_predictable(a.dtype == INT32 or not shift, f"a product of {a.dtype} is shifted")
    if a.dtype in INTEGERS and a.dtype != INT32:
        a, b = (_apply_with_checks(ops.cast, (x,), {"dtype": INT32}) for x in (a, b))
    return _apply_with_checks(ops.mul, (a, b), attributes)


def negate(input: Operand, *, input_zp: int = 0, output_zp: int = 0) -> Operand:
    """Return output_zp - (input - input_zp). int8 and int16 saturate."""
    (input,), _ = _bind_and_verify(ops.negate, input)
    for zero_point, side in ((input_zp, "Input"), (output_zp, "Output")):
        verifier.check_zero_point(zero_point, input.dtype, side)
        cause = f"the {side.lower()} zero point {zero_point} is not an int8"
        verifier.error_if(not is_representable(INT8, zero_point), "WrongInputType", cause)
    if input.dtype not in INTEGERS or input.dtype == INT32:
        return _apply_with_checks(ops.negate, (input,), {})
    low, high = get_dtype_range(input.dtype)
    negated = ops.sub(int(input_zp) + int(output_zp), ops.cast(input, dtype=INT32))
    return ops.cast(ops.clamp(negated, min_val=low, max_val=high), dtype=input.dtype)


def rescale(
    input: Operand,
    *,
    multiplier: Any,
    shift: Any,
    dtype: Any,
    input_zp: int = 0,
    output_zp: int = 0,
    rounding: str = "single",
    scale32: bool = True,
) -> Operand:
    """Requantize: `(input - input_zp) × multiplier / 2**shift + output_zp`, rounded and saturated.

    Args:
        input: An integer array.
        multiplier: A non-negative integer, or one per index of the last axis.
        shift: An integer from 2 to 62, or one per index of the last axis.
        dtype: The integer dtype of the result.
        input_zp: Zero point of the input.
        output_zp: Zero point of the result.
        rounding: "single" or "double".
        scale32: True for 32-bit multipliers, False for 16-bit ones.

    Returns:
        An array of `dtype`, with the shape of `input`.
    """
    scale = {"multiplier": multiplier, "shift": shift, "rounding": rounding}
    zero_points = {"input_zp": input_zp, "output_zp": output_zp}
    inputs, attributes = _bind_and_verify(ops.rescale, input, dtype=dtype, **scale, **zero_points)
    verifier.error_if(
        scale32 and inputs[0].dtype == INT64, "ScaleTrue", "int48 cannot take scale32"
    )
    needs_scale32 = rounding == "double" and not scale32
    verifier.error_if(needs_scale32, "ScaleNotTrue", "double rounding needs scale32")
    check_scale(attributes["multiplier"], attributes["shift"], scale32)
    return _apply_with_checks(ops.rescale, inputs, attributes, make_rescale_check(scale32))


def identity(input: np.ndarray) -> np.ndarray:
    """Return a copy of the input."""
    return np.array(input)


OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _make_operator(getattr(ops, name)) for name in verifier.INPUT_TYPES},
    **{operator.__name__: operator for operator in (identity, mul, negate, rescale)},
}
