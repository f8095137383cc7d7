"""Operations that need AVX-512 intrinsics: LLVM selects none of these instructions by itself."""

from workbench.backends.llvm.builder import FunctionBuilder, LLVMType, Register

_CURRENT_ROUNDING, _ROUND_TOWARD_ZERO = 4, 11  # embedded rounding modes
_PSHUFB = "llvm.x86.avx512.pshuf.b.512"


def scale_floats(
    code: FunctionBuilder,
    x: Register,
    high: Register,
    low: Register,
    half: Register,
    *,
    is_signed: bool,
) -> Register:
    """Return the integer part of `x × high + (x × low ± half)`, rounding both sums toward zero."""

    def emit_fma(*operands: Register) -> Register:
        mode = code.to_register(LLVMType("i32"), _ROUND_TOWARD_ZERO)
        return code.call("llvm.x86.avx512.vfmadd.ps.512", LLVMType("float", 16), *operands, mode)

    results = []
    for sums, *factors, addend in zip(
        *(code.split(v, 16) for v in (x, low, high, half)), strict=True
    ):
        float_sums = sums if sums.type.is_float else code.convert("sitofp", sums, "float")
        total = code.call_intrinsic("copysign", addend, float_sums) if is_signed else addend
        for factor in factors:
            total = emit_fma(float_sums, factor, total)
        results.append(code.convert("fptosi", total, "i32"))
    return code.shuffle(range(x.type.lanes), code.join(results))


def scale_by_power_of_two(
    code: FunctionBuilder, x: Register, power: Register, mask: Register
) -> Register:
    """Return `x × 2**power` for floats, or zero where `mask` is false."""
    type, mode = LLVMType("float", 16), code.to_register(LLVMType("i32"), _CURRENT_ROUNDING)
    results = []
    for *operands, flags in zip(*(code.split(v, 16) for v in (x, power, mask)), strict=True):
        bits = code.emit_pure(LLVMType("i16"), f"bitcast {flags} to i16")
        operands += [code.to_register(type, 0), bits, mode]
        results.append(code.call("llvm.x86.avx512.mask.scalef.ps.512", type, *operands))
    return code.join(results)


def look_up_bytes(
    code: FunctionBuilder, table: Register, indices: Register, permutes_bytes: bool
) -> Register:
    """Look up `indices` in the 256 bytes at `table`, in pairs unless `permutes_bytes`."""
    type, name = (LLVMType("i8", 64), "qi") if permutes_bytes else (LLVMType("i16", 32), "hi")
    quarters = [code.load(type, table + first) for first in range(0, 256, 64)]

    def look_up_half(first: Register, second: Register, part: Register) -> Register:
        def permute(index: Register) -> Register:
            return code.call(f"llvm.x86.avx512.vpermi2var.{name}.512", type, first, index, second)

        if permutes_bytes:
            return permute(part)
        # The even and the odd indices each fetch a pair of entries, of which a shuffle takes one.
        starts = [code.to_register(LLVMType("i8"), lane % 16 & ~1) for lane in range(64)]
        selectors = (part & 1) | Register(code, part.type, f"<{', '.join(map(str, starts))}>")
        # An unused lane must not make the word that it shares with an index undefined.
        words = code.bitcast(code.emit_pure(part.type, f"freeze {part}"), "i16")
        pairs = (code.bitcast(permute(words >> shift), "i8") for shift in (1, 9))
        even, odd = (code.call(_PSHUFB, part.type, pair, selectors) for pair in pairs)
        return code.shuffle([lane + lane % 2 * 64 for lane in range(64)], even, odd)

    results = []
    for part in code.split(indices, 64):
        low, high = (look_up_half(quarters[i], quarters[i + 1], part) for i in (0, 2))
        results.append(code.select(code.compare("slt", part, 0), high, low))
    return code.shuffle(range(indices.type.lanes), code.join(results))


def narrow_to_bytes(
    code: FunctionBuilder, x: Register, addend: Register | None, is_signed: bool
) -> Register:
    """Add a uniform int16 `addend` to the i32 lanes of `x`, and saturate to 8 bits."""

    def pack_pairs(name: str, type: LLVMType, vectors: list[Register]) -> list[Register]:
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        return [code.call(f"llvm.x86.avx512.{name}.512", type, *pair) for pair in pairs]

    int16_vectors = pack_pairs("packssdw", LLVMType("i16", 32), code.split(x, 16))
    if addend is not None:
        int16_vectors = [
            code.call_intrinsic("sadd.sat", vector, code.shuffle([0] * 32, addend))
            for vector in int16_vectors
        ]
    # Packing works within each quarter of a vector; one shuffle restores the order.
    order = [lane % 4 * 4 + lane // 4 for lane in range(16)]
    results = [
        code.bitcast(code.shuffle(order, code.bitcast(vector, "i32")), "i8")
        for vector in pack_pairs(
            "packsswb" if is_signed else "packuswb", LLVMType("i8", 64), int16_vectors
        )
    ]
    return code.shuffle(range(x.type.lanes), code.join(results))
