"""Instruction sequences that equal `Requantization.apply`, and the conditions under which they do.

With `shift = 31 + e`, both rounding modes compute `t = sum × multiplier / 2**31`, rounded to
nearest (double) or down (single), and then `t / 2**e` rounded to nearest. A tie of the second step
goes up, except that double rounding sends a negative one down.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from workbench.backends.cortex_m.assembler.thumb import Label, ThumbAssembler
from workbench.backends.cortex_m.assembler.thumb_operands import Condition, Register, Shifted
from workbench.backends.cortex_m.dsp.macros import REGISTERS
from workbench.backends.cortex_m.layers import Requantization

TIE_TEMPORARY = REGISTERS[3]
_MAX_WEIGHT_SHIFT = 8  # an int8 weight still fits int16


class Clamp(NamedTuple):
    """Clamps by saturation. Its operand is a rescaled sum plus `offset`."""

    low: int
    high: int
    offset: int

    @classmethod
    def create(cls, requantization: Requantization) -> Clamp:
        low, high = requantization.low, requantization.high
        return cls(low, high, requantization.zero_point - (low if low > -128 else high - 127))

    @property
    def instruction_count(self) -> int:
        return 1 + 2 * (self.low > -128) + (self.high < 127) * (1 + (self.low == -128))

    def emit(self, a: ThumbAssembler, result: Register, operand: Register | Shifted) -> None:
        if self.low > -128:
            a.usat(result, 8, operand)
            a.add(result, result, self.low + 127 - self.high)
            operand = result
        a.ssat(result, 8, operand)
        a.add(result, result, self.high - 127)
        if self.low == -128 and self.high < 127:
            a.ssat(result, 8, result)


def _has_negative_ties(requantization: Requantization) -> bool:
    """Return whether a tie that double rounding sends down can survive the clamp."""
    return requantization.rounding == "double" and requantization.low < requantization.zero_point


def _fits_signed(values: np.ndarray, bit_count: int) -> bool:
    return bool(values.min() >= -(1 << bit_count - 1) and values.max() < 1 << bit_count - 1)


class Operands(NamedTuple):
    """The registers that a requantizer may read.

    Attributes:
        first: The channel's first constant.
        second: Its second constant.
        third: `clamp.offset` or, for a `ScaledSumRequantizer`, the right shift in its low byte.
    """

    first: Register
    second: Register
    third: Register


class Requantizer(ABC):
    """Requantizes a sum in its register.

    Attributes:
        constants: Of shape (channels, 2). The low 32 bits count.
        weight_shift: How far each channel's weights and bias must be shifted left.
        instruction_count: Executed for each sum.
    """

    constants: np.ndarray
    instruction_count: int

    def __init__(self, requantization: Requantization) -> None:
        self.rounds_twice = requantization.rounding == "double"
        self.clamp = Clamp.create(requantization)
        self.weight_shift = np.zeros(len(requantization.shift), np.uint8)

    @abstractmethod
    def emit(self, a: ThumbAssembler, value: Register, operands: Operands) -> None:
        """Leave the result in the low byte of `value`. The flags may change."""


class TwoMultiplyRequantizer(Requantizer):
    """Computes `t` as `sum + sum × (2 × multiplier - 2**32) / 2**32`, then multiplies by 2**-e.

    The second factor is `2**(32 - e)`, which must fit int32, so a layer with an `e` below 2 first
    multiplies `t` by 4. Adding 1 to that factor adds `t / 2**32` to the quotient. While that is
    below `2**-e`, it changes negative ties alone. An unsaturated `|t|` is below `2**(8 + e)`.
    """

    def __init__(self, requantization: Requantization) -> None:
        super().__init__(requantization)
        exponent = requantization.shift - 31
        self.left_shift = 2 if exponent.min() < 2 else 0
        exponent += self.left_shift
        has_ties = _has_negative_ties(requantization)
        self.corrects_ties = has_ties and int(exponent.max()) > 12
        factor = (1 << 32 - exponent) + (has_ties and not self.corrects_ties)
        self.constants = np.stack([2 * requantization.multiplier, factor], axis=1)
        extra_count = bool(self.left_shift) + self.corrects_ties
        self.instruction_count = 2 + extra_count + self.clamp.instruction_count

    @staticmethod
    def is_exact(requantization: Requantization, sum_bounds: np.ndarray) -> bool:
        exponent = requantization.shift - 31
        if requantization.multiplier.min() < 1 << 30:
            return False
        if exponent.min() >= 2:
            return True
        min_exponent = 0 if requantization.rounding == "double" else 1
        fits_factor = min_exponent <= exponent.min() and exponent.max() <= 30
        return bool(fits_factor) and _fits_signed(sum_bounds, 29)

    def emit(self, a: ThumbAssembler, value: Register, operands: Operands) -> None:
        multiplier, factor, offset = operands
        (a.smmlar if self.rounds_twice else a.smmla)(value, value, multiplier, value)
        if self.left_shift:
            a.mov(value, value.lsl(self.left_shift))
        if self.corrects_ties:
            a.add(value, value, value.asr(31))
        a.smmlar(value, value, factor, offset)
        self.clamp.emit(a, value, value)


class WideRequantizer(Requantizer):
    """Shifts the 64-bit product by a variable amount, which is exact for any constants."""

    def __init__(self, requantization: Requantization) -> None:
        super().__init__(requantization)
        self.constants = np.stack([requantization.multiplier, requantization.shift - 1], axis=1)
        is_long = requantization.shift > 32
        mean_count = np.where(is_long, 12 + 4 * self.rounds_twice, 20).mean()
        self.instruction_count = round(mean_count) + self.clamp.instruction_count

    def emit(self, a: ThumbAssembler, value: Register, operands: Operands) -> None:
        multiplier, shift, offset = operands  # the shift keeps one more bit, for rounding
        saved = [x for x in REGISTERS if x not in (value, *operands)][:2]
        (high, temporary), low = saved, value
        is_short, is_shifted = Label(), Label()
        a.push(saved)
        a.smull(low, high, value, multiplier)
        if self.rounds_twice:
            a.and_(temporary, high, 1 << 31)
            a.orr(temporary, temporary, 1 << 30)  # 2**30, with the sign of the product
            a.cmp(shift, 31)
            a.it(Condition.LT)
            a.mov(temporary, 0)
            a.adds(low, low, temporary)
            a.adc(high, high, temporary.asr(31))
        a.subs(temporary, shift, 32)
        a.b(is_short, Condition.LT)
        a.asr(value, high, temporary)
        a.b(is_shifted)
        a.bind(is_short)
        a.rsb(temporary, temporary, 0)
        a.lsl(temporary, high, temporary)
        a.lsr(value, low, shift)
        a.orr(value, value, temporary)
        a.asr(temporary, high, shift)
        a.cmp(temporary, value.asr(31))
        a.it(Condition.NE, 2)  # the quotient exceeds 32 bits
        a.mov(value, high.asr(31))
        a.eor(value, value, 1 << 30)
        a.bind(is_shifted)
        a.ssat(value, 16, value)
        a.add(value, value, 1)
        a.add(value, offset, value.asr(1))
        a.pop(saved)
        self.clamp.emit(a, value, value)


def create_requantizer(requantization: Requantization, sum_bounds: np.ndarray) -> Requantizer:
    """Return the fastest one that is exact within `sum_bounds`, and leaves the weights alone."""
    is_exact = TwoMultiplyRequantizer.is_exact(requantization, sum_bounds)
    return (TwoMultiplyRequantizer if is_exact else WideRequantizer)(requantization)


class ScaledSumRequantizer(Requantizer):
    """Requantizes sums of int16 weights that were shifted left, with one multiplication.

    The weights' shift moves every rounding constant to bit 31 of the product or above, where the
    multiplication adds it exactly. If it also makes the right shift the same for all channels, the
    clamp does that shift.

    Attributes:
        right_shift: For the high word of each channel's product, after the addition.
    """

    def __init__(self, requantization: Requantization, weight_shift: np.ndarray) -> None:
        super().__init__(requantization)
        self.weight_shift = weight_shift.astype(np.uint8)
        self.right_shift = requantization.shift + weight_shift - 32
        self.has_common_shift = bool(self.right_shift.min() == self.right_shift.max())
        self.corrects_ties = _has_negative_ties(requantization)
        first_half = self.rounds_twice * (requantization.shift > 31) << weight_shift >> 2
        addend = (2 * self.clamp.offset + 1 << self.right_shift - 1) + first_half
        self.constants = np.stack([requantization.multiplier, addend], axis=1)
        extra_count = self.corrects_ties + (not self.has_common_shift)
        self.instruction_count = 1 + extra_count + self.clamp.instruction_count

    @classmethod
    def create(
        cls, requantization: Requantization, sum_bounds: np.ndarray
    ) -> ScaledSumRequantizer | None:
        """Return the fastest one that is exact for all sums within `sum_bounds`, or None."""
        shift = requantization.shift
        has_ties = _has_negative_ties(requantization)
        candidates = [] if has_ties else [max(int(shift.max()), 31) + 2 - shift]
        if requantization.rounding == "double" and shift.min() > 31:
            candidates.append(np.ones_like(shift))  # the first half is then bit 31
        elif not has_ties:
            candidates.append(np.maximum(2, 33 - shift))
        for weight_shift in candidates:
            if weight_shift.max() > _MAX_WEIGHT_SHIFT or (shift + weight_shift).max() > 63:
                continue
            requantizer, sums = cls(requantization, weight_shift), sum_bounds << weight_shift
            multiplier, addend = requantizer.constants.T
            high_words = (sums * multiplier >> 32) + addend
            if _fits_signed(np.vstack([sums, high_words - 1, high_words + 1]), 32):
                return requantizer
        return None

    def emit(self, a: ThumbAssembler, value: Register, operands: Operands) -> None:
        """Also change `TIE_TEMPORARY`, if `corrects_ties`."""
        multiplier, addend, right_shift = operands
        multiply = a.smmlar if self.weight_shift[0] == 1 else a.smmla
        multiply(TIE_TEMPORARY if self.corrects_ties else value, value, multiplier, addend)
        if self.corrects_ties:
            a.add(value, TIE_TEMPORARY, value.asr(31))
        if self.has_common_shift:
            self.clamp.emit(a, value, value.asr(int(self.right_shift[0])))
        else:
            a.asr(value, value, right_shift)
            self.clamp.emit(a, value, value)
