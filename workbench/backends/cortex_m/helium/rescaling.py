"""Requantizes a vector of sums with two multiplications, exactly as `Requantization.apply` does.

The first is the doubling high multiplication, `t = sum × multiplier / 2**31`, which rounds only if
the reference rounds twice. The second multiplies by `2**(31 - e)` and adds the zero point, which
shifts `t` right by `e = shift - 31` and rounds half up. A shift below 32 is first raised by a
saturating left shift of the sum; the multiplier is then at least `2**30`, so the output saturates
whenever that shift does.

Double rounding sends negative ties away from zero. That matters only if the output can be below its
zero point. Adding 1 to the second factor adds `t / 2**31`, which moves ties and nothing else while
`|t| < 2**(31 - e)`. Where a larger `t` does not yet saturate, negative `t` are decremented instead.
"""

from enum import Enum, auto

import numpy as np

from workbench.backends.cortex_m.assembler.mve import S32, MveAssembler, VectorRegister
from workbench.backends.cortex_m.assembler.thumb_operands import Register
from workbench.backends.cortex_m.layers import Requantization


class Stage(Enum):
    """One step from a sum to an output, with an int32 operand for each channel."""

    LEFT_SHIFT = auto()
    MULTIPLIER = auto()
    TIE_CORRECTION = auto()  # 1 to decrement a negative value, else 0
    RIGHT_SHIFT = auto()


def compute_stage_operands(requantization: Requantization) -> dict[Stage, np.ndarray]:
    """Return the stages that `requantization` needs, in order, with their operands."""
    rounds_twice = requantization.rounding == "double"
    min_shift = 31 if rounds_twice else 32
    multiplier = requantization.multiplier
    shift = np.where(multiplier == 0, 32, requantization.shift)
    headroom = 31 - np.frexp(multiplier)[1]
    normalization = np.minimum(headroom, min_shift - shift).clip(0)
    shift = shift + normalization
    left_shift, right_shift = (min_shift - shift).clip(0), shift.clip(min_shift) - 31
    has_right_shift = right_shift > 0

    operands = {Stage.LEFT_SHIFT: left_shift} if left_shift.any() else {}
    operands[Stage.MULTIPLIER] = multiplier << normalization
    factor = 1 << 31 - right_shift
    zero_point, low, high = requantization.zero_point, requantization.low, requantization.high
    if rounds_twice and low < zero_point:
        max_magnitude = max(high - zero_point, zero_point - low) << right_shift
        if (max_magnitude < factor).all():
            factor = factor + 1
        else:
            operands[Stage.TIE_CORRECTION] = has_right_shift.astype(np.int64)
    # 2**31 does not fit. One less leaves every value below 2**30 unchanged as well.
    operands[Stage.RIGHT_SHIFT] = np.where(has_right_shift, factor, 2**31 - 1)
    return operands


def emit_stage(
    assembler: MveAssembler,
    stage: Stage,
    values: VectorRegister,
    operand: VectorRegister,
    *,
    temporary: VectorRegister,
    zero_point: Register,
    rounds_twice: bool,
) -> None:
    match stage:
        case Stage.LEFT_SHIFT:
            assembler.vqshl(S32, values, values, operand)
        case Stage.MULTIPLIER:
            multiply = assembler.vqrdmulh if rounds_twice else assembler.vqdmulh
            multiply(S32, values, values, operand)
        case Stage.TIE_CORRECTION:
            assembler.vmulh(S32, temporary, values, operand)
            assembler.vadd(S32, values, values, temporary)
        case Stage.RIGHT_SHIFT:
            assembler.vqrdmlash(S32, values, operand, zero_point)
