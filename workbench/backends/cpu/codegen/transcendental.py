"""Transcendental functions: vector code for those that are hot in networks, else libm calls.

Literal coefficients are minimax fits, each within about an ulp of float32 before rounding.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from workbench.backends.cpu.codegen import avx512
from workbench.backends.cpu.codegen.opcodes import Opcode
from workbench.backends.cpu.codegen.targets import CodegenTarget
from workbench.backends.llvm.builder import FunctionBuilder, LLVMType, Register

TRANSCENDENTAL_OPCODES = frozenset(
    {
        Opcode.ATAN2,
        Opcode.COS,
        Opcode.ERF,
        Opcode.EXP,
        Opcode.LOG,
        Opcode.POW,
        Opcode.SIGMOID,
        Opcode.SIN,
        Opcode.TANH,
    }
)

_EXP = (1, 1, 0.499999934, 0.166665205, 0.0416683899, 0.00836873557, 0.00138145598)  # |r| < 0.347
_EXPM1 = tuple(c * 2**i for i, c in enumerate(_EXP[2:], 1))  # (exp(2r) - 1) / 2 = r + r² × this
# (erfc(x) ** (-1 / 16) - 1) / x, for x < 3.95; beyond that erf rounds to 1.
_ERF = (
    *(0.0705237034, 0.0422751387, 0.00929222738, 0.000130792895),
    *(0.000267808641, 7.03079261e-05, -1.56620598e-05, 2.8477001e-06),
)
_FLOAT64_EXP = tuple(1 / math.factorial(n) for n in range(10))
_SINE = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(7))  # sin(r) / r, in r²
_ATANH = tuple(2 / (2 * n + 1) for n in range(8))  # log((1 + r) / (1 - r)) / r, in r²
_SQRT_HALF_BITS = 0x3F3504F3  # float32
_PI_HIGH = round(math.pi * 2**30) / 2**30
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)  # the sine is the rounding error of math.pi
_LN2_HIGH = 0.693359375  # few bits, so that its product with an exponent is exact
_ROUNDING_BIAS = 1.5 * 2**23  # adding it leaves the rounded integer in the low bits
_FLOAT64_ROUNDING_BIAS = 1.5 * 2**52
_SUBNORMAL_SHIFT = 32  # scaling by 2**32 makes every subnormal float32 normal


def emit_transcendental(
    code: FunctionBuilder, target: CodegenTarget, opcode: Opcode, *operands: Register
) -> Register:
    x = operands[0]
    if opcode == Opcode.EXP and target.is_avx512 and x.type.bits == 32 and x.type.lanes >= 16:
        return _emit_exp_avx512(code, x)
    if opcode in _FLOAT32_EMITTERS and x.type.bits == 32:
        return _FLOAT32_EMITTERS[opcode](code, *operands)
    if opcode == Opcode.SIGMOID:
        small = call_libm(code, "exp", code.call_intrinsic("copysign", x, -1))
        return code.select(code.compare("olt", x, 0), small, 1) / (small + 1)
    return call_libm(code, opcode.value, *operands)


def call_libm(code: FunctionBuilder, name: str, *operands: Register) -> Register:
    is_float32 = operands[0].type.bits == 32
    wide = [code.convert("fpext", x, "double") if is_float32 else x for x in operands]
    lanes = range(operands[0].type.lanes)
    result = code.build_vector(
        [
            code.call(name, LLVMType("double"), *(code.extract_lane(x, lane) for x in wide))
            for lane in lanes
        ]
    )
    return code.convert("fptrunc", result, "float") if is_float32 else result


def _evaluate_polynomial(
    code: FunctionBuilder, x: Register, coefficients: Sequence[float]
) -> Register:
    total = code.to_register(x.type, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = code.call_intrinsic("fmuladd", total, x, coefficient)
    return total


def _clamp(code: FunctionBuilder, x: Register, low: float, high: float) -> Register:
    """Clamp `x` to [`low`, `high`], and propagate NaN."""
    x = code.select(code.compare("olt", x, low), low, x)
    return code.select(code.compare("ogt", x, high), high, x)


def _reduce_exp(code: FunctionBuilder, x: Register, bias: int) -> tuple[Register, Register]:
    """Range-reduce exp(x): return a mantissa near 1, and `bias` + the exponent in low i32 bits."""
    rounded = code.call_intrinsic("fmuladd", x, 1 / math.log(2), _ROUNDING_BIAS + bias)
    power = rounded - (_ROUNDING_BIAS + bias)
    remainder = code.call_intrinsic("fmuladd", power, -_LN2_HIGH, x)
    remainder = code.call_intrinsic("fmuladd", power, _LN2_HIGH - math.log(2), remainder)
    return _evaluate_polynomial(code, remainder, _EXP), code.bitcast(rounded, "i32")


def _emit_sigmoid(code: FunctionBuilder, x: Register) -> Register:
    """Scale both sides of the fraction down, so exp(-x) stays finite until the result is zero."""
    negated = code.emit_pure(x.type, f"fneg {_clamp(code, x, -110, 20)}")
    mantissa, bits = _reduce_exp(code, negated, 127 - _SUBNORMAL_SHIFT)
    power = code.bitcast(bits << 23, "float")
    return 2.0**-_SUBNORMAL_SHIFT / code.call_intrinsic(
        "fmuladd", mantissa, power, 2.0**-_SUBNORMAL_SHIFT
    )


def _emit_exp(code: FunctionBuilder, x: Register) -> Register:
    mantissa, bits = _reduce_exp(code, _clamp(code, x, -104, 89), 0)
    # Two factors, as 2**power alone may be out of range when the result is not.
    first = (bits >> 1) << 23
    factors = [code.bitcast(part + (127 << 23), "float") for part in (first, (bits << 23) - first)]
    return mantissa * factors[0] * factors[1]


def _emit_exp_avx512(code: FunctionBuilder, x: Register) -> Register:
    """Give the bits of `_emit_exp`. Lanes that would underflow to zero, slowly, are masked."""
    mantissa, bits = _reduce_exp(code, code.select(code.compare("ogt", x, 89), 89, x), 0)
    power = code.bitcast(bits, "float") - _ROUNDING_BIAS
    return avx512.scale_by_power_of_two(code, mantissa, power, code.compare("ugt", x, -104))


def _emit_tanh(code: FunctionBuilder, x: Register) -> Register:
    """Compute tanh from exp(2|x|) - 1, which is accurate near zero too."""
    magnitude = code.call_intrinsic("fabs", x)
    magnitude = code.select(code.compare("ogt", magnitude, 10), 10, magnitude)
    rounded = code.call_intrinsic("fmuladd", magnitude, 2 / math.log(2), _ROUNDING_BIAS + 126)
    remainder = code.call_intrinsic(
        "fmuladd", rounded - (_ROUNDING_BIAS + 126), -math.log(2) / 2, magnitude
    )
    power = code.bitcast(code.bitcast(rounded, "i32") << 23, "float")  # half of it
    half_expm1 = code.call_intrinsic(
        "fmuladd", _evaluate_polynomial(code, remainder, _EXPM1), remainder * remainder, remainder
    )
    half = code.call_intrinsic("fmuladd", half_expm1, power + power, power - 0.5)
    return code.call_intrinsic("copysign", half / (half + 1), x)


def _emit_erf(code: FunctionBuilder, x: Register) -> Register:
    magnitude = code.call_intrinsic("fabs", x)
    magnitude = code.select(code.compare("ogt", magnitude, 4), 4, magnitude)
    # Each iteration squares 1 + odds. Leaving out the 1 keeps small results and the tail accurate.
    odds = _evaluate_polynomial(code, magnitude, _ERF) * magnitude
    for _ in range(4):
        odds *= odds + 2
    return code.call_intrinsic("copysign", odds / (odds + 1), x)


def _emit_log_abs(code: FunctionBuilder, x: Register, element: str) -> Register:
    """Compute log |x| for float32 `x`, in the type `element`."""
    magnitude = code.call_intrinsic("fabs", x)
    is_subnormal = code.compare("olt", magnitude, 2.0**-126)
    bits = code.bitcast(
        code.select(is_subnormal, magnitude * 2.0**_SUBNORMAL_SHIFT, magnitude), "i32"
    )
    power = (bits - _SQRT_HALF_BITS) >> 23
    mantissa = code.bitcast(bits - (power << 23), "float")
    exponent = code.convert(
        "sitofp", code.select(is_subnormal, power - _SUBNORMAL_SHIFT, power), "float"
    )
    exponent = code.select(code.compare("olt", magnitude, math.inf), exponent, magnitude)
    exponent = code.select(code.compare("oeq", magnitude, 0), -math.inf, exponent)
    if element == "double":
        mantissa, exponent = (
            code.convert("fpext", value, element) for value in (mantissa, exponent)
        )
    ratio = (mantissa - 1) / (mantissa + 1)
    series = _evaluate_polynomial(code, ratio * ratio, _ATANH[: ratio.type.bits // 10 + 2])
    return code.call_intrinsic("fmuladd", exponent, math.log(2), series * ratio)


def _emit_log(code: FunctionBuilder, x: Register) -> Register:
    return code.select(code.compare("olt", x, 0), math.nan, _emit_log_abs(code, x, "float"))


def _emit_pow(code: FunctionBuilder, x: Register, y: Register) -> Register:
    """Compute in float64, so a power that float32 can represent is exact."""
    exponent = _emit_log_abs(code, x, "double") * code.convert("fpext", y, "double")
    exponent = _clamp(code, exponent, -110, 90)
    rounded = code.call_intrinsic(
        "fmuladd", exponent, 1 / math.log(2), _FLOAT64_ROUNDING_BIAS + 1023
    )
    remainder = code.call_intrinsic(
        "fmuladd", rounded - (_FLOAT64_ROUNDING_BIAS + 1023), -math.log(2), exponent
    )
    power = code.bitcast(code.bitcast(rounded, "i64") << 52, "double")
    magnitude = code.convert(
        "fptrunc", _evaluate_polynomial(code, remainder, _FLOAT64_EXP) * power, "float"
    )

    def is_integral(value: Register) -> Register:
        return code.compare("oeq", code.call_intrinsic("rint", value), value)

    has_unit_magnitude = code.compare("oeq", code.call_intrinsic("fabs", x), 1) & is_integral(y)
    magnitude = code.select(
        has_unit_magnitude | code.compare("oeq", x, 1) | code.compare("oeq", y, 0), 1, magnitude
    )
    signed = code.select(
        is_integral(y * 0.5), magnitude, code.call_intrinsic("copysign", magnitude, x)
    )
    is_negative_finite = code.compare("olt", x, 0) & code.compare("ogt", x, -math.inf)
    return code.select(is_integral(y), signed, code.select(is_negative_finite, math.nan, magnitude))


def _emit_sin_cos(name: str, code: FunctionBuilder, x: Register) -> Register:
    """Emit "sin" or "cos", as `name` says. Lanes with |x| > 2**20 take the result of libm."""
    wide, phase = code.convert("fpext", x, "double"), 0.5 * (name == "cos")
    rounded = code.call_intrinsic("fmuladd", wide, 1 / math.pi, phase) + _FLOAT64_ROUNDING_BIAS
    half_periods = rounded - _FLOAT64_ROUNDING_BIAS - phase
    remainder = code.call_intrinsic("fmuladd", half_periods, -_PI_HIGH, wide)
    remainder = code.call_intrinsic("fmuladd", half_periods, -_PI_LOW, remainder)
    sine = code.bitcast(_evaluate_polynomial(code, remainder * remainder, _SINE) * remainder, "i64")
    signed = code.bitcast(sine ^ (code.bitcast(rounded, "i64") << 63), "double")
    result = code.allocate_local(x.type, 0)
    code.store(code.convert("fptrunc", signed, "float"), result)
    needs_libm = code.compare("ogt", code.call_intrinsic("fabs", x), 2**20)
    with code.emit_if(code.reduce_any(needs_libm)):
        code.store(
            code.select(needs_libm, call_libm(code, name, x), code.load(x.type, result)), result
        )
    return code.load(x.type, result)


_FLOAT32_EMITTERS: dict[Opcode, Callable[..., Register]] = {
    Opcode.COS: partial(_emit_sin_cos, "cos"),
    Opcode.ERF: _emit_erf,
    Opcode.EXP: _emit_exp,
    Opcode.LOG: _emit_log,
    Opcode.POW: _emit_pow,
    Opcode.SIGMOID: _emit_sigmoid,
    Opcode.SIN: partial(_emit_sin_cos, "sin"),
    Opcode.TANH: _emit_tanh,
}
