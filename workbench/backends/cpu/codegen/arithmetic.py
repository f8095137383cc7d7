"""Emits vector instructions for each elementwise opcode, matching the core's NumPy kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from workbench.backends.cpu.codegen import avx2, avx512, transcendental
from workbench.backends.cpu.codegen.float16 import round_to_float16, widen_float16
from workbench.backends.cpu.codegen.opcodes import (
    ClipAttributes,
    MinMaxAttributes,
    MulAttributes,
    OpAttributes,
    Opcode,
    QuantizeAttributes,
    RightShiftAttributes,
    ScaleFloatsAttributes,
)
from workbench.backends.cpu.codegen.targets import CodegenTarget
from workbench.backends.llvm.builder import (
    FunctionBuilder,
    LLVMType,
    Register,
    get_element_type,
    interleave_rows,
)
from workbench.core.dtypes import BOOL, FLOAT16, FLOAT32, get_dtype_range


class EmitContext(NamedTuple):
    """The context in which one elementwise op is emitted."""

    code: FunctionBuilder
    target: CodegenTarget
    input_dtype: np.dtype  # of the first operand
    dtype: np.dtype  # of the result
    attributes: OpAttributes | None
    report_error: Callable[[Register], None]  # takes a mask of the lanes whose result is undefined

    def choose_by_kind(self, floating: str, signed: str, unsigned: str) -> str:
        return {"f": floating, "i": signed}.get(self.input_dtype.kind, unsigned)


OpEmitter = Callable[..., Any]


def saturate(code: FunctionBuilder, value: Register, dtype: np.dtype) -> Register:
    """Convert the signed integer `value` to `dtype`, with saturation."""
    low, high = get_dtype_range(dtype)
    if 8 * dtype.itemsize < value.type.bits:
        value = code.clip(value, low, high)
    return code.resize(value, get_element_type(dtype))


class _ComparisonResult(Register):
    """A bool as an i8. A select reads its i1 `condition`, as LLVM would not fold the extension."""

    __slots__ = ("condition",)

    def __init__(self, condition: Register) -> None:
        extended = condition.code.convert("zext", condition, "i8")
        super().__init__(condition.code, extended.type, extended.name)
        self.condition = condition


def _emit_select(ctx: EmitContext, flags: Register, a: Register, b: Register) -> Register:
    if isinstance(flags, _ComparisonResult):
        return ctx.code.select(flags.condition, a, b)
    return ctx.code.select(ctx.code.compare("ne", flags, 0), a, b)


def _make_comparison_emitter(floating: str, signed: str, unsigned: str) -> OpEmitter:
    def compare(ctx: EmitContext, a: Register, b: Register) -> Register:
        predicate = ctx.choose_by_kind(floating, signed, unsigned)
        return _ComparisonResult(ctx.code.compare(predicate, a, b))

    return compare


def _make_min_max_emitter(name: str, predicate: str) -> OpEmitter:
    """Return the emitter of a minimum or a maximum, for LLVM's `name` and float `predicate`."""

    def emit_min_max(ctx: EmitContext, a: Register, b: Register) -> Register:
        code = ctx.code
        if not a.type.is_float:
            return code.call_intrinsic(ctx.choose_by_kind("", "s", "u") + name, a, b)
        result = code.select(code.compare(predicate, b, a), b, a)
        nan_mode = MinMaxAttributes.from_op(ctx).nan_mode
        if nan_mode == "first":
            return result
        unordered = a if nan_mode == "ignore" else b
        return code.select(code.compare("uno", unordered, unordered), b, result)

    return emit_min_max


def _emit_abs(ctx: EmitContext, x: Register) -> Register:
    if x.type.is_float:
        return ctx.code.call_intrinsic("fabs", x)
    return ctx.code.call_intrinsic("smax", x, 0 - x) if ctx.input_dtype.kind == "i" else x


def _emit_mul(ctx: EmitContext, a: Register, b: Register) -> Register:
    shift = MulAttributes.from_op(ctx).shift
    if not shift:
        return a * b
    code, half, lanes = ctx.code, 1 << (shift - 1), a.type.lanes
    if shift > 32 or not _uses_even_lane_multiply(ctx, a):
        product = code.resize(a, "i64") * code.resize(b, "i64")
        return code.resize((product + half) >> shift, "i32")
    even, odd = (
        _widen_even_lanes(code, x) * _widen_even_lanes(code, y) + half
        for x, y in ((a, b), (_duplicate_odd_lanes(code, a), _duplicate_odd_lanes(code, b)))
    )
    halves = code.emit_binary("lshr", even, shift), odd << (32 - shift)
    order = [lane + lane % 2 * lanes for lane in range(lanes)]
    return code.shuffle(order, *(code.bitcast(vector, "i32") for vector in halves))


def _emit_intdiv(ctx: EmitContext, a: Register, b: Register) -> Register:
    code, signed = ctx.code, ctx.input_dtype.kind == "i"
    zero = code.compare("eq", b, 0)
    ctx.report_error(zero)
    b = code.select(zero, 1, b)
    if not signed:
        return code.emit_binary("udiv", a, b)
    is_minus_one = code.compare("eq", b, -1)  # the processor traps on INT_MIN / -1
    b = code.select(is_minus_one, 1, b)
    if a.type.bits == 64:
        return code.select(is_minus_one, 0 - a, code.emit_binary("sdiv", a, b))
    # Double division is exact for 32 bits and, unlike integer division, has a vector form.
    quotient = code.convert("sitofp", a, "double") / code.convert("sitofp", b, "double")
    integral = code.resize(code.convert("fptosi", quotient, "i32"), a.type.element)
    return code.select(is_minus_one, 0 - a, integral)


def _emit_assert(ctx: EmitContext, condition: Register) -> Register:
    ctx.report_error(ctx.code.compare("eq", condition, 0))
    return condition


def _emit_fmod(ctx: EmitContext, a: Register, b: Register) -> Register:
    if a.type.is_float:
        return transcendental.call_libm(ctx.code, "fmod", a, b)
    return a - _emit_intdiv(ctx, a, b) * b


def _make_logical_shift_emitter(instruction: str) -> OpEmitter:
    def shift(ctx: EmitContext, a: Register, b: Register) -> Register:
        is_in_range = ctx.code.compare("ult", b, a.type.bits)
        return ctx.code.select(is_in_range, ctx.code.emit_binary(instruction, a, b), 0)

    return shift


def _emit_right_shift(ctx: EmitContext, a: Register, b: Register) -> Register:
    code = ctx.code

    def shift_right(amount: Register) -> Register:
        if ctx.input_dtype.kind == "i":
            return a >> code.call_intrinsic("umin", amount, a.type.bits - 1)
        result: Register = _make_logical_shift_emitter("lshr")(ctx, a, amount)
        return result

    if not RightShiftAttributes.from_op(ctx).rounds:
        return shift_right(b)
    rounds = code.compare(ctx.choose_by_kind("", "sgt", "ugt"), b, 0)
    return shift_right(b) + code.select(rounds, shift_right(b - 1) & 1, 0)


def _to_integer(code: FunctionBuilder, integral: Register, dtype: np.dtype) -> Register:
    """Convert floats with integral values to `dtype`, with saturation. NaN gives zero."""
    low, high = get_dtype_range(dtype)
    integral = code.select(code.compare("ord", integral, integral), integral, 0)
    integral = code.select(code.compare("ogt", integral, low), integral, low)
    if dtype.itemsize <= 2:
        integral = code.select(code.compare("olt", integral, high), integral, high)
        return saturate(code, code.convert("fptosi", integral, "i32"), dtype)
    converted = code.convert("fptosi" if low else "fptoui", integral, get_element_type(dtype))
    return code.select(code.compare("oge", integral, high + 1), high, converted)


def _emit_cast(ctx: EmitContext, x: Register) -> Register:
    code, element = ctx.code, get_element_type(ctx.dtype)
    if ctx.input_dtype == ctx.dtype:
        return x
    if ctx.input_dtype == FLOAT16:
        return _emit_cast(ctx._replace(input_dtype=FLOAT32), widen_float16(code, ctx.target, x))
    if ctx.dtype == FLOAT16:
        return round_to_float16(code, ctx.target, _emit_cast(ctx._replace(dtype=FLOAT32), x))
    if ctx.dtype == BOOL:
        return _ComparisonResult(code.compare(ctx.choose_by_kind("une", "ne", "ne"), x, 0))
    if isinstance(x, _ComparisonResult):
        return code.select(x.condition, code.to_register(x.type.with_element(element), 1), 0)
    if ctx.dtype.kind == "f":
        between_floats = "fptrunc" if ctx.dtype == FLOAT32 else "fpext"
        return code.convert(ctx.choose_by_kind(between_floats, "sitofp", "uitofp"), x, element)
    if x.type.is_float:
        return _to_integer(code, code.call_intrinsic("rint", x), ctx.dtype)
    return code.resize(x, element, ctx.input_dtype.kind == "i")


def _emit_quantize(ctx: EmitContext, scaled: Register, zero_point: Register) -> Register:
    code = ctx.code
    if QuantizeAttributes.from_op(ctx).rounding == "half_even":
        integral = code.call_intrinsic("rint", scaled)
    else:  # add just under 0.5, or the sum itself could round up to the next integer
        half = code.to_register(scaled.type, np.nextafter(np.float32(0.5), np.float32(0)))
        integral = scaled + code.call_intrinsic(
            "copysign", half, scaled
        )  # the conversion truncates
    integral = code.select(code.compare("ord", integral, integral), integral, 0)
    if zero_point.type.bits > 32:
        wide = code.convert("fpext", code.call_intrinsic("trunc", integral), "double")
        return _to_integer(code, wide + zero_point, ctx.dtype)
    integral = code.select(code.compare("ogt", integral, -(2**20)), integral, -(2**20))
    integral = code.select(code.compare("olt", integral, 2**20), integral, 2**20)
    return saturate(code, code.convert("fptosi", integral, "i32") + zero_point, ctx.dtype)


def _uses_even_lane_multiply(ctx: EmitContext, value: Register) -> bool:
    return ctx.target.multiplies_even_lanes and value.type.lanes % 4 == 0


def _swap_middle_lanes(code: FunctionBuilder, value: Register) -> Register:
    """Permute each group of four lanes to the order 0, 2, 1, 3."""
    return code.shuffle([i + (0, 1, -1, 0)[i % 4] for i in range(value.type.lanes)], value)


def _widen_even_lanes(code: FunctionBuilder, value: Register) -> Register:
    """Sign-extend the even i32 lanes to i64."""
    return (code.bitcast(value, "i64") << 32) >> 32


def _duplicate_odd_lanes(code: FunctionBuilder, value: Register) -> Register:
    return code.shuffle([lane | 1 for lane in range(value.type.lanes)], value)


def _emit_scale_constants(
    ctx: EmitContext, multiplier: Register, shift: Register, *addends: Register
) -> Any:
    """Lay out the constants of SCALE. This is a node of its own, so that it can be hoisted."""
    code, lanes = ctx.code, shift.type.lanes
    if not _uses_even_lane_multiply(ctx, shift):
        return shift, [(multiplier, *addends)]
    return _swap_middle_lanes(code, shift), [
        (factor, *(code.shuffle(range(first, lanes, 2), addend) for addend in addends))
        for first, factor in enumerate((multiplier, _duplicate_odd_lanes(code, multiplier)))
    ]


def _emit_scale(ctx: EmitContext, x: Register, constants: Any) -> Register:
    """Emit `(x × multiplier + addend - (x & sign_correction)) >> (32 + shift)`, saturated."""
    code, (shift, halves), lanes = ctx.code, constants, x.type.lanes
    paired = _uses_even_lane_multiply(ctx, x)

    def widen(value: Register) -> Register:
        return _widen_even_lanes(code, value) if paired else code.resize(value, "i64")

    sums = []
    for part, (multiplier, addend, *sign_correction) in zip(
        (x, _duplicate_odd_lanes(code, x)) if paired else (x,), halves, strict=True
    ):
        total = widen(part) * widen(multiplier) + addend
        if sign_correction:
            total -= (code.bitcast(part, "i64") if paired else widen(part)) & sign_correction[0]
        sums.append(total)
    if not paired:
        return saturate(code, code.resize(sums[0] >> 32, "i32") >> shift, ctx.dtype)
    # One shuffle gathers the high words out of order; narrowing restores the order at no cost.
    order = [i - i % 4 + (1, 3, lanes + 1, lanes + 3)[i % 4] for i in range(lanes)]
    high = code.shuffle(order, *(code.bitcast(total, "i32") for total in sums))
    return _swap_middle_lanes(code, saturate(code, high >> shift, ctx.dtype))


def _emit_narrow(ctx: EmitContext, x: Register, addend: Register | None = None) -> Register:
    """Add a uniform int16 `addend` to the i32 lanes of `x`, and saturate to 8 bits."""
    code = ctx.code
    if ctx.target.is_avx512 and x.type.lanes > 16:
        return avx512.narrow_to_bytes(code, x, addend, ctx.dtype.kind == "i")
    return code.resize(
        _emit_clip(ctx._replace(attributes=ClipAttributes(ctx.dtype)), x, addend), "i8"
    )


def _emit_clip(ctx: EmitContext, x: Register, addend: Register | None = None) -> Register:
    """Compute what NARROW gives for the dtype of the `ClipAttributes`, but keep i32 lanes."""
    total = x if addend is None else x + ctx.code.resize(addend, "i32")
    return ctx.code.clip(total, *get_dtype_range(ClipAttributes.from_op(ctx).dtype))


def _emit_byte_lookup(
    ctx: EmitContext, table: list[tuple[Register, int]], indices: Register
) -> Register:
    """Look up bytes by shuffles. Wider entries have one 256-byte table for each of their bytes."""
    code, look_up = ctx.code, avx2.look_up_bytes
    if ctx.target.is_avx512:
        look_up = partial(avx512.look_up_bytes, permutes_bytes="avx512vbmi" in ctx.target.features)
    planes = [look_up(code, table[0][0] + 256 * i, indices) for i in range(ctx.dtype.itemsize)]
    return code.bitcast(code.join(interleave_rows(code, planes)), get_element_type(ctx.dtype))


def _make_intrinsic_emitter(name: str) -> OpEmitter:
    return lambda ctx, x: ctx.code.call_intrinsic(name, x)


def _make_transcendental_emitter(opcode: Opcode) -> OpEmitter:
    return lambda ctx, *operands: transcendental.emit_transcendental(
        ctx.code, ctx.target, opcode, *operands
    )


def _emit_clz(ctx: EmitContext, x: Register) -> Register:
    zero_is_poison = ctx.code.to_register(LLVMType("i1"), 0)
    return ctx.code.call(f"llvm.ctlz.{x.type.suffix}", x.type, x, zero_is_poison)


ELEMENTWISE_EMITTERS: dict[Opcode, OpEmitter] = {
    Opcode.ABS: _emit_abs,
    Opcode.ADD: lambda ctx, a, b: a + b,
    Opcode.ARITHMETIC_RIGHT_SHIFT: _emit_right_shift,
    Opcode.BITCAST: lambda ctx, x: ctx.code.bitcast(x, get_element_type(ctx.dtype)),
    Opcode.BITWISE_AND: lambda ctx, a, b: a & b,
    Opcode.BITWISE_NOT: lambda ctx, x: x ^ -1,
    Opcode.BITWISE_OR: lambda ctx, a, b: a | b,
    Opcode.BITWISE_XOR: lambda ctx, a, b: a ^ b,
    Opcode.BYTE_LOOKUP: _emit_byte_lookup,
    Opcode.CAST: _emit_cast,
    Opcode.CEIL: _make_intrinsic_emitter("ceil"),
    Opcode.CLZ: _emit_clz,
    Opcode.CLIP: _emit_clip,
    Opcode.DIV: lambda ctx, a, b: a / b,
    Opcode.EQUAL: _make_comparison_emitter("oeq", "eq", "eq"),
    Opcode.ASSERT: _emit_assert,
    Opcode.FLOAT_TO_INT: lambda ctx, x: ctx.code.convert("fptosi", x, "i32"),
    Opcode.FLOOR: _make_intrinsic_emitter("floor"),
    Opcode.FMOD: _emit_fmod,
    Opcode.GREATER: _make_comparison_emitter("ogt", "sgt", "ugt"),
    Opcode.GREATER_EQUAL: _make_comparison_emitter("oge", "sge", "uge"),
    Opcode.INTDIV: _emit_intdiv,
    Opcode.LOGICAL_AND: lambda ctx, a, b: a & b,
    Opcode.LOGICAL_LEFT_SHIFT: _make_logical_shift_emitter("shl"),
    Opcode.LOGICAL_NOT: lambda ctx, x: x ^ 1,
    Opcode.LOGICAL_OR: lambda ctx, a, b: a | b,
    Opcode.LOGICAL_RIGHT_SHIFT: _make_logical_shift_emitter("lshr"),
    Opcode.LOGICAL_XOR: lambda ctx, a, b: a ^ b,
    Opcode.MAXIMUM: _make_min_max_emitter("max", "ogt"),
    Opcode.MINIMUM: _make_min_max_emitter("min", "olt"),
    Opcode.MUL: _emit_mul,
    Opcode.NARROW: _emit_narrow,
    Opcode.NEGATE: lambda ctx, x: x * -1,
    Opcode.QUANTIZE: _emit_quantize,
    Opcode.RECIPROCAL: lambda ctx, x: 1 / x,
    Opcode.ROUND: _make_intrinsic_emitter("rint"),
    Opcode.RSQRT: lambda ctx, x: 1 / ctx.code.call_intrinsic("sqrt", x),
    Opcode.SATURATE: lambda ctx, x: saturate(ctx.code, x, ctx.dtype),
    Opcode.SCALE: _emit_scale,
    Opcode.SCALE_CONSTANTS: _emit_scale_constants,
    Opcode.SCALE_FLOATS: lambda ctx, *operands: avx512.scale_floats(
        ctx.code, *operands, is_signed=ScaleFloatsAttributes.from_op(ctx).is_signed
    ),
    Opcode.SELECT: _emit_select,
    Opcode.SQRT: _make_intrinsic_emitter("sqrt"),
    Opcode.SUB: lambda ctx, a, b: a - b,
    **{
        opcode: _make_transcendental_emitter(opcode)
        for opcode in transcendental.TRANSCENDENTAL_OPCODES
    },
}
