"""Partial sorting: the indices of the smallest elements of each row, in order."""

import math
from dataclasses import dataclass

from workbench.backends.cpu.codegen.expression import ExprEmitter, VectorFragment
from workbench.backends.cpu.codegen.kernel import fit_lanes
from workbench.backends.llvm.builder import INDEX, FunctionBuilder, LLVMType, Register
from workbench.utils.int_math import ceil_div

_SCAN_LANES = 16
_KEY_BYTES = 8
_MAX_KEY = 2**63 - 1


@dataclass(frozen=True)
class TopKKernel:
    """Finds the `width` smallest int32 of each row of `length`. A work item is one row.

    Scratch memory holds the smallest keys so far, sorted. A key is an element above its index, so
    equal elements keep their order. One comparison skips a vector of elements that are too large.
    """

    work_item_count: int
    length: int
    width: int
    key_lanes: int

    @property
    def scratch_bytes(self) -> int:
        return ceil_div(self.width, self.key_lanes) * self.key_lanes * _KEY_BYTES

    @property
    def cycles(self) -> float:
        insertions = self.width * (1 + math.log(self.length / self.width))  # for a random order
        return self.work_item_count * (self.length / 8 + insertions * (30 + self.width / 2))

    def emit(self, emitter: ExprEmitter) -> None:
        code, keys, lanes = emitter.code, emitter.scratch, fit_lanes(self.key_lanes, self.width)
        hoisted = emitter.hoist(lanes)
        for item in code.loop(emitter.begin, emitter.end):
            for offset in code.loop(0, self.scratch_bytes, self.key_lanes * _KEY_BYTES):
                code.store(
                    code.to_register(LLVMType("i64", self.key_lanes), _MAX_KEY), keys + offset
                )
            self._scan_row(code, emitter.load_operand_address(0) + item * (4 * self.length), keys)
            for column in code.loop_over_chunks(self.width, lanes):
                smallest = code.load(LLVMType("i64", lanes), keys + column * _KEY_BYTES)
                fragment = VectorFragment(item, column, lanes)
                emitter.store(fragment, hoisted, code.resize(smallest, "i32"))

    def _scan_row(self, code: FunctionBuilder, row: Register, keys: Register) -> None:
        lanes = fit_lanes(_SCAN_LANES, self.length)
        for chunk in code.loop(0, self.length, lanes):
            start = code.to_register(INDEX, chunk)
            first = code.to_register(INDEX, code.emit_min(start, self.length - lanes))
            largest_key = code.load(INDEX, keys + (self.width - 1) * _KEY_BYTES)
            is_smaller = code.compare(
                "slt",
                code.load(LLVMType("i32", lanes), row + first * 4),
                code.splat(code.resize(largest_key >> 32, "i32"), lanes),
            )
            mask = code.emit_pure(LLVMType(f"i{lanes}"), f"bitcast {is_smaller} to i{lanes}")
            mask = code.resize(mask, "i64", signed=False)
            mask = code.select(code.compare("slt", start, self.width), (1 << lanes) - 1, mask)
            # The last chunk overlaps the one before it.
            pending = [code.emit_binary("lshr", mask, start - first)]
            with code.emit_if(code.compare("ne", pending[0], 0)):
                for _ in code.loop(0, code.call_intrinsic("ctpop", pending[0]), 1, pending):
                    zero_is_poison = code.to_register(LLVMType("i1"), 1)
                    index = start + code.call("llvm.cttz.i64", INDEX, pending[0], zero_is_poison)
                    element = code.resize(code.load(LLVMType("i32"), row + index * 4), "i64")
                    self._insert_key(code, keys, element << 32 | index)
                    pending[0] &= pending[0] - 1

    def _insert_key(self, code: FunctionBuilder, keys: Register, key: Register) -> None:
        """Insert without a branch: each entry stays, or takes `key` or the entry before it."""
        lanes = self.key_lanes
        previous = [splat := code.splat(key, lanes)]
        for offset in code.loop(0, self.scratch_bytes, lanes * _KEY_BYTES, previous):
            current = code.load(splat.type, keys + offset)
            shifted = code.shuffle(range(lanes - 1, 2 * lanes - 1), previous[0], current)
            candidates = code.call_intrinsic("smax", shifted, splat)
            code.store(code.call_intrinsic("smin", current, candidates), keys + offset)
            previous[0] = current
