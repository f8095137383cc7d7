"""The serial loops of the weight codec, as native code that LLVM generates.

A slice holds a sequence of palette indices and, optionally, of zero-run lengths. Each value is a
Rice code: a unary quotient and a binary remainder. The bits come in chunks, with these fields:

1. a bit for each of 12 weight positions: whether it adds at least 1 to the current quotient;
2. the unary bits of the runs;
3. a bit for each set bit of field 1: whether that position adds 2, which continues the quotient;
4. the remainders of the weights, then of the runs, that the previous chunk completed.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from workbench.backends.cpu.codegen.targets import CodegenTarget, get_host_target
from workbench.backends.cpu.runtime.jit import JitLibrary
from workbench.backends.llvm.builder import (
    INDEX,
    POINTER,
    FunctionBuilder,
    LLVMType,
    Register,
)

CHUNK_POSITIONS = 12  # the most values of one kind that a chunk completes
WORD_BYTES = 8  # bit fields are accessed through words, so a stream needs this much padding
STATE_COUNT = 64  # of the search for slice parameters
SLICE_COST_BITS = 40  # a slice's header, and the unused positions of its last chunks

_MAX_WEIGHT_LEAD = 8  # weights pause while they are this far ahead of the runs
_BYTE, _COSTS = LLVMType("i8"), LLVMType("i16", STATE_COUNT)


class _SliceCoder:
    """Emits the chunk loop, which reading and writing share.

    The function's parameters are the addresses of the stream, the indices and the runs (int64, with
    `CHUNK_POSITIONS` spare elements), then the integers that `__init__` names. It returns the bit
    position after the slice. It accesses no word that starts after `last_byte`, and it ends
    whatever the stream holds.
    """

    def __init__(self, name: str) -> None:
        self.code = code = FunctionBuilder(name, INDEX, [POINTER] * 3 + [INDEX] * 9)
        (
            self.stream,
            self.indices,
            self.runs,
            self.last_byte,
            first_bit,
            self.weight_count,
            self.run_count,  # 0 in a slice with no runs
            self.weight_shift,  # the bits of a remainder
            self.run_shift,
            self.is_truncated,  # 1 if a quotient takes one position, so is at most 2
            self.is_fixed_width,  # 1 if there are no quotients
            self.run_positions,  # the unary bits of the runs in a chunk
        ) = code.parameters
        self.zero = code.to_register(INDEX, 0)
        # Stack variables. The carries are the parts of unfinished quotients in earlier positions.
        self.bit, self.weight_cursor, self.run_cursor, self.weight_carry, self.run_carry = (
            code.allocate_local(INDEX, 0) for _ in range(5)
        )
        code.store(first_bit, self.bit)

    def build(self) -> FunctionBuilder:
        code = self.code
        weights_done, runs_done = (code.allocate_local(INDEX, 0) for _ in range(2))
        is_wide = code.compare("sgt", self.weight_shift * self.is_fixed_width, 5)
        weight_positions = code.select(is_wide, 8, code.to_register(INDEX, CHUNK_POSITIONS))
        has_no_runs = code.compare("eq", self.run_count, 0)

        chunk = code.enter_block()
        weight_end = code.call_intrinsic("smin", self.load(self.weight_cursor), self.weight_count)
        run_end = code.call_intrinsic("smin", self.load(self.run_cursor), self.run_count)
        lead = self.load(self.weight_cursor) - self.load(self.run_cursor)
        has_weights = code.compare("slt", weight_end, self.weight_count) & (
            has_no_runs | code.compare("slt", lead, _MAX_WEIGHT_LEAD)
        )
        has_runs = code.compare("slt", run_end, self.run_count) & code.compare("sge", lead, 0)
        positions = code.select(has_weights, weight_positions, 0)
        self.emit_quotients(
            positions,
            positions * (1 - self.is_fixed_width),
            code.select(has_runs, self.run_positions, 0),
        )
        for values, done, end, shift in (
            (self.indices, weights_done, weight_end, self.weight_shift),
            (self.runs, runs_done, run_end, self.run_shift),
        ):
            for index in code.loop_or_skip(self.load(done), end, []):
                self.emit_remainder(values + index * WORD_BYTES, shift)
            code.store(end, done)
        code.repeat_if(has_weights | has_runs, chunk)
        code.write(f"ret {self.load(self.bit)}")
        return code

    def emit_quotients(
        self, weight_positions: Register, first_level_bits: Register, run_positions: Register
    ) -> None:
        raise NotImplementedError

    def emit_remainder(self, address: Register, shift: Register) -> None:
        raise NotImplementedError

    def load(self, address: Register) -> Register:
        return self.code.load(INDEX, address)

    def to_integer(self, flag: Register) -> Register:
        return self.code.resize(flag, INDEX.element, signed=False)

    def make_mask(self, width: Register) -> Register:
        return (self.code.to_register(INDEX, 1) << width) - 1

    def advance(self, width: Register) -> tuple[Register, Register]:
        """Pass over a field. Return the address of its word, and its bit offset in that word."""
        bit = self.load(self.bit)
        self.code.store(bit + width, self.bit)
        return self.stream + self.code.call_intrinsic("smin", bit >> 3, self.last_byte), bit & 7

    def finish_position(
        self, cursor: Register, carry: Register, total: Register, continues: Register
    ) -> None:
        """Carry `total` over to the next position if `continues` is 1, else end the quotient."""
        self.code.store(total * continues, carry)
        self.code.store(self.load(cursor) + (1 - continues), cursor)


class _SliceReader(_SliceCoder):
    def read(self, width: Register) -> Register:
        address, offset = self.advance(width)
        return self.load(address) >> offset & self.make_mask(width)

    def emit_quotients(
        self, weight_positions: Register, first_level_bits: Register, run_positions: Register
    ) -> None:
        code = self.code
        first_level, run_bits = self.read(first_level_bits), self.read(run_positions)
        second_level = [self.read(code.call_intrinsic("ctpop", first_level))]
        for position in code.loop_or_skip(self.zero, weight_positions, second_level):
            first = first_level >> position & 1
            second = second_level[0] & first
            second_level[0] >>= first
            total = self.load(self.weight_carry) + first + second
            code.store(total, self.indices + self.load(self.weight_cursor) * WORD_BYTES)
            continues = second & (1 - self.is_truncated)
            self.finish_position(self.weight_cursor, self.weight_carry, total, continues)
        for position in code.loop_or_skip(self.zero, run_positions, []):
            continues = run_bits >> position & 1
            total = self.load(self.run_carry) + continues
            code.store(total, self.runs + self.load(self.run_cursor) * WORD_BYTES)
            self.finish_position(self.run_cursor, self.run_carry, total, continues)

    def emit_remainder(self, address: Register, shift: Register) -> None:
        self.code.store(self.load(address) << shift | self.read(shift), address)


class _SliceWriter(_SliceCoder):
    """Writes into a stream that is zero from the first bit on."""

    def write(self, value: Register, width: Register) -> None:
        address, offset = self.advance(width)
        last_bits = self.code.resize(self.code.load(_BYTE, address), INDEX.element, signed=False)
        self.code.store(last_bits | (value & self.make_mask(width)) << offset, address)

    def load_quotient(
        self, values: Register, cursor: Register, count: Register, shift: Register
    ) -> Register:
        index = self.load(cursor)
        quotient = self.load(values + index * WORD_BYTES) >> shift
        return self.code.select(self.code.compare("slt", index, count), quotient, 0)

    def emit_quotients(
        self, weight_positions: Register, first_level_bits: Register, run_positions: Register
    ) -> None:
        code = self.code
        levels = [self.zero] * 3  # the bits of the first and second level, and the second's width
        for position in code.loop_or_skip(self.zero, weight_positions, levels):
            carry = self.load(self.weight_carry)
            quotient = self.load_quotient(
                self.indices, self.weight_cursor, self.weight_count, self.weight_shift
            )
            first, second = (
                self.to_integer(code.compare("sgt", quotient - carry, n)) for n in (0, 1)
            )
            levels[:] = (
                levels[0] | first << position,
                levels[1] | second << levels[2],
                levels[2] + first,
            )
            continues = second & (1 - self.is_truncated)
            self.finish_position(self.weight_cursor, self.weight_carry, carry + 2, continues)
        run_bits = [self.zero]
        for position in code.loop_or_skip(self.zero, run_positions, run_bits):
            carry = self.load(self.run_carry)
            quotient = self.load_quotient(
                self.runs, self.run_cursor, self.run_count, self.run_shift
            )
            continues = self.to_integer(code.compare("sgt", quotient, carry))
            run_bits[0] |= continues << position
            self.finish_position(self.run_cursor, self.run_carry, carry + 1, continues)
        self.write(levels[0], first_level_bits)
        self.write(run_bits[0], run_positions)
        self.write(levels[1], levels[2])

    def emit_remainder(self, address: Register, shift: Register) -> None:
        self.write(self.load(address), shift)


def _build_search(name: str) -> FunctionBuilder:
    """Build the Viterbi search for the cheapest sequence of slice parameters.

    The parameters are the addresses of the indices and the runs (int64), of the tables of their
    costs (int16, a row of `STATE_COUNT` for each value), of a scratch array (int64) and of the
    result (uint8: the state of each weight), then the number of weights, at least 1.
    """
    code = FunctionBuilder(name, INDEX, [POINTER] * 6 + [INDEX])
    indices, runs, index_costs, run_costs, switch_masks, states, count = code.parameters

    def load_costs(table: Register, values: Register, index: Register | int) -> Register:
        row = code.load(INDEX, values + index * WORD_BYTES)
        return code.load(_COSTS, table + row * (2 * STATE_COUNT))

    def to_mask(flags: Register) -> Register:
        return code.emit_pure(INDEX, f"bitcast {flags} to {INDEX}")

    excess = [code.to_register(_COSTS, 0)]  # each state's bits, less those of the best state
    for index in code.loop(0, count, carried=excess):
        switches = code.compare("sgt", excess[0], SLICE_COST_BITS)
        code.store(to_mask(switches), switch_masks + index * WORD_BYTES)
        costs = load_costs(index_costs, indices, index) + load_costs(run_costs, runs, index)
        costs += code.call_intrinsic("smin", excess[0], SLICE_COST_BITS)
        best = code.call(f"llvm.vector.reduce.umin.{_COSTS.suffix}", LLVMType("i16"), costs)
        excess[0] = costs - code.splat(best, STATE_COUNT)
        best_states = to_mask(code.compare("eq", excess[0], 0))
        best_state = code.call_intrinsic("ctpop", (best_states - 1) & (best_states ^ -1))
        code.store(code.resize(best_state, _BYTE.element), states + index)

    # Walk backward. A state is kept until the position at which the search switched to it.
    chosen = [code.to_register(INDEX, 0), code.to_register(LLVMType("i1"), 1)]
    for step in code.loop(0, count, carried=chosen):
        index = count - 1 - step
        best_state = code.resize(code.load(_BYTE, states + index), INDEX.element)
        state = code.select(chosen[1], best_state, chosen[0])
        code.store(code.resize(state, _BYTE.element), states + index)
        switches = code.load(INDEX, switch_masks + index * WORD_BYTES)
        chosen[:] = state, code.resize(switches >> state, "i1")
    code.write(f"ret {count}")
    return code


_BUILDERS: dict[str, Callable[[str], FunctionBuilder]] = {
    "read_slice": lambda name: _SliceReader(name).build(),
    "write_slice": lambda name: _SliceWriter(name).build(),
    "search_states": _build_search,
}


@dataclass(frozen=True)
class _CodecUnit:
    function_name: str

    def build_function(self, name: str, target: CodegenTarget) -> FunctionBuilder:
        return _BUILDERS[self.function_name](name)


@cache
def load_function(name: str) -> Callable[..., int]:
    """Compile one of `_BUILDERS`. It takes integers, and arrays by their addresses."""
    library = JitLibrary([_CodecUnit(name)], get_host_target(None), disk_cache=None)
    parameter_types = [ctypes.c_int64] * len(_BUILDERS[name](name).parameters)
    function = ctypes.CFUNCTYPE(ctypes.c_int64, *parameter_types)(library.addresses[0])
    function.library = library  # type: ignore[attr-defined]  # keeps the code loaded
    return function
