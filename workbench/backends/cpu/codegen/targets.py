"""Instruction sets. Each supplies its vector width, its register count and its dot products."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from workbench.backends.llvm.builder import (
    FunctionBuilder,
    LLVMType,
    Register,
    add_adjacent_lanes,
    get_element_type,
)
from workbench.core.dtypes import INT8, INT16, INT32, UINT8
from workbench.errors import InputError

SHUFFLE_BYTES = 16  # a byte shuffle selects within groups of this size


@dataclass(frozen=True)
class DotProduct:
    """Adds to each accumulator lane the products of `depth` adjacent data and weight elements."""

    data: np.dtype
    weight: np.dtype
    accumulator: np.dtype
    depth: int = 1
    intrinsic: str = ""  # if empty, generic vector arithmetic is emitted
    accumulates: bool = True  # whether the intrinsic takes the accumulator
    cycles: float = 0.5  # an estimate, for one vector
    # If not 0, the products of this many k-steps are first summed pairwise in 16-bit lanes. These
    # saturate, so the weights must come from `lowering.weight_splitting`.
    chain: int = 0
    parts: int = 1  # the number of adjacent lanes that share the `depth` products of one sum
    # If not empty, the intrinsic of a byte shuffle that selects each lane's data from a group of
    # `SHUFFLE_BYTES`. Its indices come from `lowering.weight_pairing`.
    shuffle: str = ""

    @property
    def read_term_count(self) -> int:
        """The data elements that one load reads, which may pass the end of a sum."""
        return SHUFFLE_BYTES if self.shuffle else self.depth

    def with_parts(self, parts: int) -> DotProduct:
        return replace(self, depth=self.depth // self.parts * parts, parts=parts)

    def accumulate(
        self, code: FunctionBuilder, accumulator: Register, *pairs: tuple[Register, Register]
    ) -> Register:
        """Return `accumulator` plus the dot products of `pairs` of data and weight vectors."""
        if self.chain:
            int16_type = LLVMType("i16", 2 * accumulator.type.lanes)
            first, *others = (code.call(self.intrinsic, int16_type, *step) for step in pairs)
            pmaddwd = _PMADDWD_INTRINSICS[4 * accumulator.type.lanes]
            ones = code.to_register(int16_type, 1)
            return accumulator + code.call(pmaddwd, accumulator.type, sum(others, first), ones)
        ((data, weight),) = pairs
        if self.intrinsic and self.accumulates:
            return code.call(self.intrinsic, accumulator.type, accumulator, data, weight)
        if self.intrinsic:
            return accumulator + code.call(self.intrinsic, accumulator.type, data, weight)
        if accumulator.type.is_float:
            return code.call_intrinsic("fmuladd", data, weight, accumulator)
        wide = get_element_type(self.accumulator)
        products = code.resize(data, wide, self.data.kind == "i") * code.resize(weight, wide)
        # Add adjacent lanes first: LLVM then selects instructions such as SSE2's pmaddwd.
        while products.type.lanes > accumulator.type.lanes:
            products = add_adjacent_lanes(code, products)
        return accumulator + products


@dataclass(frozen=True)
class CodegenTarget:
    name: str
    architecture: str  # as in an LLVM triple; empty for the host's
    features: tuple[str, ...]
    vector_bytes: int
    register_count: int
    dots: tuple[DotProduct, ...]  # for integers; among those with chain=0, the fastest first

    def __hash__(self) -> int:
        return hash(self.name)  # quicker than that of all fields, for the caches keyed by target

    def count_lanes(self, dtype: np.dtype) -> int:
        return self.vector_bytes // dtype.itemsize

    @property
    def is_avx512(self) -> bool:
        return self.vector_bytes == 64 and "avx512bw" in self.features

    @property
    def shuffles_tables(self) -> bool:
        """Whether byte shuffles can look up a whole vector of indices in a table."""
        return self.vector_bytes >= 32 and "avx2" in self.features

    @property
    def multiplies_even_lanes(self) -> bool:
        """Whether the widening multiply reads the even lanes, and not one half of the vector."""
        return self.architecture == "x86_64"


_WIDENING = DotProduct(INT16, INT16, INT32)
_AVX2 = ("avx2", "fma", "bmi2", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_AVX512_VNNI = (*_AVX512, "avx512vnni")
_VNNI = (
    DotProduct(UINT8, INT8, INT32, 4, "llvm.x86.avx512.vpdpbusd.512"),
    DotProduct(INT16, INT16, INT32, 2, "llvm.x86.avx512.vpdpwssd.512"),
)
_NARROW_VNNI = tuple(replace(dot, intrinsic=dot.intrinsic.replace(".512", ".256")) for dot in _VNNI)
_PMADDWD_INTRINSICS = {32: "llvm.x86.avx2.pmadd.wd", 64: "llvm.x86.avx512.pmaddw.d.512"}


def _list_x86_dots(
    vector_bytes: int, pmaddubsw: str, pshufb: str, cycles: tuple[float, ...]
) -> tuple[DotProduct, ...]:
    """Return the dot products without VNNI. `cycles` is for int16, and chains of 1 and 2."""
    int16_dot = DotProduct(INT16, INT16, INT32, 2, _PMADDWD_INTRINSICS[vector_bytes], False)
    byte_dots = [
        DotProduct(UINT8, INT8, INT32, 4, pmaddubsw, False, chain_cycles, chain)
        for chain, chain_cycles in enumerate(cycles[1:], 1)
    ]
    return replace(int16_dot, cycles=cycles[0]), *byte_dots, replace(byte_dots[0], shuffle=pshufb)


_AVX2_DOTS = _list_x86_dots(
    32, "llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pshuf.b", (0.62, 1.01, 0.85)
)
# Two ports run 512-bit instructions, so each instruction takes half a cycle.
_AVX512_DOTS = _list_x86_dots(
    64, "llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pshuf.b.512", (1, 1.5, 1.25)
)
_SDOT = DotProduct(INT8, INT8, INT32, 4, "llvm.aarch64.neon.sdot.v4i32.v16i8")

# The fastest first.
TARGETS = {
    target.name: target
    for target in (
        CodegenTarget("avx512-vbmi", "x86_64", (*_AVX512_VNNI, "avx512vbmi"), 64, 32, _VNNI),
        CodegenTarget("avx512-vnni", "x86_64", _AVX512_VNNI, 64, 32, _VNNI),
        CodegenTarget("avx512", "x86_64", _AVX512, 64, 32, _AVX512_DOTS),
        CodegenTarget("avx-vnni", "x86_64", (*_AVX2, "avxvnni"), 32, 16, _NARROW_VNNI),
        CodegenTarget("avx2", "x86_64", _AVX2, 32, 16, _AVX2_DOTS),
        CodegenTarget("neon-dot", "aarch64", ("dotprod",), 16, 32, (_SDOT, _WIDENING)),
        CodegenTarget("neon", "aarch64", (), 16, 32, (_WIDENING,)),
        CodegenTarget(
            "portable", "", (), 16, 16, (replace(_WIDENING, depth=2, accumulates=False),)
        ),
    )
}


@cache
def get_host_architecture() -> str:
    """Return this process's architecture. `platform.machine()` is wrong under Windows emulation."""
    import llvmlite.binding as llvm

    architecture = str(llvm.get_process_triple()).partition("-")[0]
    return "aarch64" if architecture == "arm64" else architecture


@cache
def get_host_instruction_sets() -> tuple[str, ...]:
    """Return the names of the instruction sets that this machine runs, the fastest first."""
    import llvmlite.binding as llvm

    try:
        features = {name for name, is_enabled in llvm.get_host_cpu_features().items() if is_enabled}
    except RuntimeError:  # LLVM cannot query the features on every system
        features = set()
    if llvm.get_host_cpu_name().startswith("apple-m"):
        features.add("dotprod")
    return tuple(
        name
        for name, target in TARGETS.items()
        if target.architecture in ("", get_host_architecture())
        and features.issuperset(target.features)
    )


def get_host_target(name: str | None) -> CodegenTarget:
    """Return the host's instruction set `name`, or its fastest if `name` is None."""
    available = get_host_instruction_sets()
    if name is not None and name not in available:
        raise InputError(
            f"This machine has no instruction set {name!r}. Choose from {', '.join(available)}."
        )
    return TARGETS[name or available[0]]
