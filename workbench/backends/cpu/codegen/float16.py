"""Conversions between float32 and float16, whose values are held as i16."""

from workbench.backends.cpu.codegen.targets import CodegenTarget
from workbench.backends.llvm.builder import FunctionBuilder, Register

_EXTRA_FRACTION_BITS = 13  # of float32
_BIAS_DIFFERENCE = (127 - 15) << 23  # between the exponents, in the bits of a float32
_MIN_NORMAL = 2.0**-14
_INFINITY_BITS, _NAN_BITS, _SIGN_BIT = 0x7C00, 0x7E00, 0x8000


def has_float16_conversions(target: CodegenTarget) -> bool:
    """Without them, LLVM would call a runtime library that the process may not have."""
    return target.architecture == "aarch64" or "f16c" in target.features


def widen_float16_natively(code: FunctionBuilder, x: Register) -> Register:
    return code.convert("fpext", code.convert("bitcast", x, "half"), "float")


def widen_float16(code: FunctionBuilder, target: CodegenTarget, x: Register) -> Register:
    if has_float16_conversions(target):
        return widen_float16_natively(code, x)
    bits = code.resize(x, "i32", signed=False)
    magnitude = bits & (_SIGN_BIT - 1)
    normal = (magnitude << _EXTRA_FRACTION_BITS) + _BIAS_DIFFERENCE
    subnormal = code.bitcast(code.convert("sitofp", magnitude, "float") * 2.0**-24, "i32")
    result = code.select(code.compare("slt", magnitude, 1 << 10), subnormal, normal)
    is_finite = code.compare("slt", magnitude, _INFINITY_BITS)
    result = code.select(is_finite, result, normal + _BIAS_DIFFERENCE)
    return code.bitcast(result | (bits & _SIGN_BIT) << 16, "float")


def round_to_float16(code: FunctionBuilder, target: CodegenTarget, x: Register) -> Register:
    """Round the float32 `x` to the nearest float16, and ties to even."""
    if has_float16_conversions(target):
        return code.convert("bitcast", code.convert("fptrunc", x, "half"), "i16")
    magnitude = code.call_intrinsic("fabs", x)
    bits = code.bitcast(magnitude, "i32")
    half = (bits >> _EXTRA_FRACTION_BITS & 1) + ((1 << _EXTRA_FRACTION_BITS - 1) - 1)
    normal = bits - _BIAS_DIFFERENCE + half >> _EXTRA_FRACTION_BITS
    # The last place of a sum with 0.5 is that of a subnormal float16.
    subnormal = code.bitcast(magnitude + 0.5, "i32") & 0x7FF
    result = code.select(code.compare("olt", magnitude, _MIN_NORMAL), subnormal, normal)
    result = code.call_intrinsic("smin", result, _INFINITY_BITS)
    result = code.select(code.compare("uno", x, x), _NAN_BITS, result)
    return code.resize(result | code.bitcast(x, "i32") >> 16 & _SIGN_BIT, "i16")
