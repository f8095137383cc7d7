"""Builds functions for either instruction set: loops over pointers, and partial vectors."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from workbench.backends.cortex_m.kernel import ThumbFunctionBuilder
from workbench.backends.llvm.builder import (
    POINTER,
    VOID,
    Index,
    LLVMType,
    Register,
    get_element_type,
)

InstructionSet = Literal["dsp", "mve"]

I32 = LLVMType("i32")
VECTOR_BYTES = 16
CALL_INSTRUCTIONS = 15  # an estimate for the arguments, the prologue and the epilogue


class Block(NamedTuple):
    """The elements that one vector, or one scalar, holds.

    Attributes:
        pointers: The address of its first element in each operand.
        active_count: How many lanes may be stored, or None for all.
    """

    pointers: Sequence[Register]
    active_count: Index | None = None


class OpBuilder(ThumbFunctionBuilder):
    """Builds a void function whose parameters are pointers, followed by integers."""

    def __init__(
        self, name: str, instruction_set: InstructionSet, pointer_count: int, integer_count: int = 0
    ) -> None:
        super().__init__(name, VOID, [POINTER] * pointer_count + [I32] * integer_count)
        self.has_vectors = instruction_set == "mve"
        self.word_type = LLVMType("i32", 4) if self.has_vectors else I32

    def finish(self) -> OpBuilder:
        self.write("ret void")
        return self

    def to_int32(self, value: Index) -> Register:
        return self.to_register(I32, value)

    def broadcast(self, scalar: Register, lanes: int) -> Register:
        """Return `scalar` in each of `lanes`, or itself if `lanes` is 0."""
        return self.splat(scalar, lanes) if lanes else scalar

    # Arithmetic

    def multiply_high(self, left: Register, right: Index, rounds: bool = False) -> Register:
        """Return the high word of the signed product, rounded down or, with `rounds`, half up."""
        right = self.to_register(left.type, right)
        if left.type.lanes:
            name = f"llvm.arm.mve.{'vrmulh' if rounds else 'vmulh'}.v4i32"
            return self.call(name, left.type, left, right, self.to_int32(0))
        product = self.resize(left, "i64") * self.resize(right, "i64")
        return self.resize((product + (rounds << 31)) >> 32, "i32")

    def shift_right_logical(self, value: Register, count: Index) -> Register:
        return self.emit_binary("lshr", value, count)

    # Loops

    def walk(
        self,
        count: Index,
        pointers: Sequence[Register],
        strides: Sequence[int],
        carried: list[Register] | None = None,
    ) -> Iterator[list[Register]]:
        """Loop `count` > 0 times, advancing `pointers` by `strides`. `carried` is as in `loop`."""
        if count == 1:
            yield list(pointers)
            return
        carried = [] if carried is None else carried
        entry_block, initial = self._block, [self.to_int32(count), *pointers, *carried]
        body = self.enter_block()
        line_index = len(self._lines)
        remaining_count, *state = phis = self._make_phis(initial)
        current, carried[:] = state[: len(pointers)], state[len(pointers) :]
        yield current
        next_values = [remaining_count - 1, *advance(current, strides), *carried]
        self._close_phis(line_index, phis, entry_block, initial, next_values)
        self.repeat_if(self.compare("ne", next_values[0], 0), body)

    def walk_unrolled(
        self,
        count: int,
        pointers: Sequence[Register],
        strides: Sequence[int],
        unroll: int,
        carried: list[Register] | None = None,
    ) -> Iterator[list[Register]]:
        """Loop as `walk` does, with `unroll` copies of the body. `count` may be 0."""
        looped_count = count - count % unroll if count >= 2 * unroll else 0
        steps = [stride * unroll for stride in strides]
        if looped_count:
            for current in self.walk(looped_count // unroll, pointers, steps, carried):
                yield from (advance(current, strides, index) for index in range(unroll))
        yield from (advance(pointers, strides, index) for index in range(looped_count, count))

    def walk_nested(
        self,
        loops: Sequence[tuple[Index, Sequence[int]]],
        pointers: Sequence[Register],
        unroll: int = 1,
        carried: list[Register] | None = None,
    ) -> Iterator[Sequence[Register]]:
        """Nest `loops`, each a count and strides. `unroll` is for a constant innermost count."""
        if not loops:
            yield pointers
            return
        (count, strides), *inner_loops = loops
        if isinstance(count, int) and not inner_loops:
            yield from self.walk_unrolled(count, pointers, strides, unroll, carried)
            return
        for current in self.walk(count, pointers, strides, carried):
            yield from self.walk_nested(inner_loops, current, unroll, carried)

    def walk_blocks(
        self,
        count: Index,
        pointers: Sequence[Register],
        strides: Sequence[int],
        lanes: int,
        unroll: int,
        has_remainder: bool = True,
    ) -> Iterator[Block]:
        """Loop over `count` elements, `strides` apart, in blocks of `lanes`.

        `lanes` and `unroll` are powers of two. Pass `has_remainder=False` if a `count` that is a
        register is a positive multiple of their product.
        """
        block_strides = [stride * lanes for stride in strides]
        if isinstance(count, int):
            yield from map(
                Block, self.walk_unrolled(count // lanes, pointers, block_strides, unroll)
            )
            if remainder := count % lanes:
                yield Block(advance(pointers, strides, count - remainder), remainder)
            return

        def walk_whole_iterations() -> Iterator[Block]:
            steps = [stride * unroll for stride in block_strides]
            for current in self.walk(count // (lanes * unroll), pointers, steps):
                yield from (Block(advance(current, block_strides, i)) for i in range(unroll))

        if not has_remainder:
            yield from walk_whole_iterations()
            return
        with self.emit_if(self.compare("uge", count, lanes * unroll)):
            yield from walk_whole_iterations()
        remaining = [count % (lanes * unroll)]
        with self.emit_if(self.compare("ne", remaining[0], 0)):
            starts = advance(pointers, strides, count - remaining[0])
            block_count = (remaining[0] + (lanes - 1)) // lanes
            for current in self.walk(block_count, starts, block_strides, remaining):
                yield Block(current, remaining[0] if lanes > 1 else None)
                remaining[0] -= lanes

    # Memory

    def load_elements(self, dtype: np.dtype, address: Register, type: LLVMType) -> Register:
        """Load one element of `dtype` for each lane of `type`, and extend it to that type."""
        stored_type = type.with_element(get_element_type(dtype).replace("float", "i32"))
        loaded = self.load(stored_type, address, alignment=dtype.itemsize)
        return self.resize(loaded, type.element, signed=dtype.kind == "i")

    def store_elements(
        self, value: Register, item_bytes: int, address: Register, active_count: Index | None = None
    ) -> None:
        """Truncate the first `active_count` lanes of `value` to `item_bytes`, and store them."""
        value = self.resize(value, f"i{8 * item_bytes}")
        if active_count is None:
            self.store(value, address, item_bytes)
            return
        mask = self.call(
            f"llvm.arm.mve.vctp{8 * VECTOR_BYTES // value.type.lanes}",
            value.type.with_element("i1"),
            self.to_int32(active_count),
        )
        name = f"@llvm.masked.store.{value.type.suffix}.p0"
        self.declarations.add(f"declare void {name}({value.type}, ptr, {mask.type})")
        self.write(f"call void {name}({value}, ptr align {item_bytes} {address.name}, {mask})")

    def copy_run(self, destination: Register, source: Register | bytes, byte_count: int) -> None:
        """Copy `byte_count` bytes from the address `source`, or repeat its bytes as many times."""
        size = choose_access_size(byte_count, self.has_vectors)
        type = LLVMType("i8", size) if size == VECTOR_BYTES else LLVMType(f"i{8 * size}")
        if isinstance(source, bytes):
            word = self.to_int32(int.from_bytes((source * 4)[:4], "little"))
            pointers = [destination]
            filler = self.splat(word, 4) if type.lanes else self.resize(word, type.element)
        else:
            pointers = [destination, source]

        def copy_element(addresses: Sequence[Register]) -> None:
            self.store(self.load(type, addresses[1]) if addresses[1:] else filler, addresses[0])

        strides = [size] * len(pointers)
        for addresses in self.walk_unrolled(byte_count // size, pointers, strides, 8):
            copy_element(addresses)
        if byte_count % size:  # overlaps the previous element
            copy_element([pointer + (byte_count - size) for pointer in pointers])

    def look_up(self, table: Register, dtype: np.dtype, indices: Register) -> Register:
        """Return the entries of `dtype` at the unsigned `indices`, in the type of those."""
        type = indices.type
        if not type.lanes:
            return self.load_elements(dtype, table + indices * dtype.itemsize, type)
        options = 8 * dtype.itemsize, dtype.itemsize.bit_length() - 1, int(dtype.kind != "i")
        name = f"llvm.arm.mve.vldr.gather.offset.{type.suffix}.p0.{type.suffix}"
        return self.call(name, type, table, indices, *map(self.to_int32, options))


def advance(
    pointers: Sequence[Register], strides: Sequence[int], count: Index = 1
) -> list[Register]:
    """Return `pointers`, each moved by `count` times its stride."""
    return [
        pointer + count * stride if stride else pointer
        for pointer, stride in zip(pointers, strides, strict=True)
    ]


def choose_access_size(byte_count: int, has_vectors: bool) -> int:
    """Return the size of the loads and stores with which `copy_run` copies `byte_count` bytes."""
    return next(
        size for size in (VECTOR_BYTES if has_vectors else 4, 4, 2, 1) if size <= byte_count
    )
