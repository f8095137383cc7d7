"""Operations that need AVX2 intrinsics: LLVM selects none of these instructions by itself."""

from workbench.backends.llvm.builder import FunctionBuilder, Register


def look_up_bytes(code: FunctionBuilder, table: Register, indices: Register) -> Register:
    """Look up `indices` in the 256-entry byte table at `table`, which stores each 16 entries twice.

    One shuffle searches 16 entries, and the high bits of an index select among the shuffles.
    """

    def look_up_range(first: int, count: int, index: Register) -> Register:
        if count == 16:
            entries = code.load(index.type, table + 2 * first, True)
            # A shuffle gives zero where the top bit is set, which is cheaper than a select.
            shuffle_index = ((index & 31) + 112) ^ (8 * (first & 16))
            return code.call("llvm.x86.avx2.pshuf.b", index.type, entries, shuffle_index)
        half = count // 2
        low, high = look_up_range(first, half, index), look_up_range(first + half, half, index)
        if half == 16:
            return low | high
        return code.select(code.compare("slt", index * (128 // half), 0), high, low)

    results = [look_up_range(0, 256, part) for part in code.split(indices, 32)]
    return code.shuffle(range(indices.type.lanes), code.join(results))
