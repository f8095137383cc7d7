"""A small builder of LLVM IR text.

It emits SSA form directly, so the result goes straight to LLVM's code generator: no optimizer
pass runs, and a kernel's instructions are the ones emitted here.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np


class LLVMType(NamedTuple):
    element: str  # "i1" ... "i64", "float", "double" or "ptr"
    lanes: int = 0  # 0 for a scalar

    @property
    def is_float(self) -> bool:
        return self.element in ("float", "double")

    @property
    @cache  # noqa: B019
    def bits(self) -> int:
        return {"float": 32, "double": 64, "ptr": 64}.get(self.element) or int(self.element[1:])

    @property
    def suffix(self) -> str:
        """This type's suffix in the name of an overloaded intrinsic."""
        element = f"f{self.bits}" if self.is_float else self.element
        return f"v{self.lanes}{element}" if self.lanes else element

    def with_element(self, element: str) -> LLVMType:
        return LLVMType(element, self.lanes)

    @cache  # noqa: B019 - there are few types
    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element


INDEX, POINTER, VOID = LLVMType("i64"), LLVMType("ptr"), LLVMType("void")


def get_element_type(dtype: np.dtype) -> str:
    """Return the LLVM element type for `dtype`. A bool is an i8 (0 or 1), a float16 an i16."""
    if dtype.kind == "f" and dtype.itemsize > 2:
        return "float" if dtype.itemsize == 4 else "double"
    return f"i{8 * dtype.itemsize}"


class Register:
    """A scalar or vector SSA value. Operators emit instructions; a Python number takes its type."""

    __slots__ = ("code", "name", "type")

    def __init__(self, code: FunctionBuilder, type: LLVMType, name: str) -> None:
        self.code, self.type, self.name = code, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def _emit_arithmetic(self, operation: str, other: Any, identity: int) -> Register:
        if self.type.is_float:
            return self.code.emit_binary(f"f{operation}", self, other)
        return self if other == identity else self.code.emit_binary(operation, self, other)

    def __add__(self, other: Any) -> Register:
        if self.type == POINTER:  # `other` is an offset in bytes
            if other == 0:
                return self
            offset = self.code.to_register(self.code.index_type, other)
            return self.code.emit_pure(POINTER, f"getelementptr i8, {self}, {offset}")
        return self._emit_arithmetic("add", other, 0)

    def __sub__(self, other: Any) -> Register:
        return self._emit_arithmetic("sub", other, 0)

    def __rsub__(self, other: Any) -> Register:
        return self.code.to_register(self.type, other) - self

    def __mul__(self, other: Any) -> Register:
        return self._emit_arithmetic("mul", other, 1)

    def __truediv__(self, other: Any) -> Register:
        return self.code.emit_binary("fdiv", self, other)

    def __rtruediv__(self, other: Any) -> Register:
        return self.code.to_register(self.type, other) / self

    def __floordiv__(self, other: Any) -> Register:
        """Divide as unsigned integers, like `%`: both are for index arithmetic."""
        return self._emit_arithmetic("udiv", other, 1)

    def __mod__(self, other: Any) -> Register:
        return self.code.emit_binary("urem", self, other)

    def __and__(self, other: Any) -> Register:
        return self.code.emit_binary("and", self, other)

    def __or__(self, other: Any) -> Register:
        return self.code.emit_binary("or", self, other)

    def __xor__(self, other: Any) -> Register:
        return self.code.emit_binary("xor", self, other)

    def __lshift__(self, other: Any) -> Register:
        return self._emit_arithmetic("shl", other, 0)

    def __rshift__(self, other: Any) -> Register:
        """Shift arithmetically."""
        return self._emit_arithmetic("ashr", other, 0)

    __radd__ = __add__
    __rmul__ = __mul__


Index = Register | int


@lru_cache(1024)
def _format_mask(lanes: Sequence[int]) -> str:
    if not any(lanes):  # far quicker to parse
        return f"<{len(lanes)} x i32> zeroinitializer"
    return f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"


def _make_lane_range(start: int, stop: int, lane_count: int) -> list[int]:
    """Return the lanes from `start` to `stop`, where those past `lane_count` are undefined."""
    return [*range(start, min(stop, lane_count)), *[lane_count] * (stop - lane_count)]


class FunctionBuilder:
    """Builds the text of one LLVM function, in program order."""

    index_type = INDEX  # of loop counters and byte offsets

    def __init__(self, name: str, result: LLVMType, parameters: Sequence[LLVMType]) -> None:
        self.parameters = [Register(self, type, f"%p{i}") for i, type in enumerate(parameters)]
        self.declarations: set[str] = set()
        self._signature = f"define {result} @{name}({', '.join(map(str, self.parameters))}) #0 {{"
        self._locals: list[str] = []
        self._lines: list[str] = []
        self._block = "entry"
        self._label_count = 0
        self._pure_results: dict[str, Register] = {}  # common subexpressions of this block, by text

    def to_text(self) -> str:
        return "\n".join([self._signature, "entry:", *self._locals, *self._lines, "}"])

    def write(self, line: str) -> None:
        self._lines.append(line)

    def emit(self, type: LLVMType, text: str) -> Register:
        name = f"%{self.make_label()}"
        self._lines.append(f"{name} = {text}")
        return Register(self, type, name)

    def emit_pure(self, type: LLVMType, text: str) -> Register:
        """Emit an instruction with no side effect, or reuse its result within this block."""
        if text not in self._pure_results:
            self._pure_results[text] = self.emit(type, text)
        return self._pure_results[text]

    def to_register(self, type: LLVMType, value: Any) -> Register:
        """Return `value` as a register. A number becomes a constant of `type`, in every lane."""
        if isinstance(value, Register):
            return value
        if type is INDEX and isinstance(value, int) and 0 <= value < 1 << 63:  # the usual case
            return Register(self, type, f"{value:d}")
        if type.is_float:
            rounded = float(np.float32(value)) if type.bits == 32 else float(value)
            text = f"0x{struct.pack('>d', rounded).hex()}"
        else:
            half = 1 << (type.bits - 1)
            text = str((int(value) + half) % (2 * half) - half)
        return Register(self, type, f"splat ({type.element} {text})" if type.lanes else text)

    # Arithmetic

    def emit_binary(self, operation: str, left: Register, right: Any) -> Register:
        return self.emit_pure(
            left.type, f"{operation} {left}, {self.to_register(left.type, right).name}"
        )

    def compare(self, predicate: str, left: Register, right: Any) -> Register:
        kind = "fcmp" if left.type.is_float else "icmp"
        right = self.to_register(left.type, right)
        return self.emit_pure(
            left.type.with_element("i1"), f"{kind} {predicate} {left}, {right.name}"
        )

    def select(self, condition: Register, if_true: Any, if_false: Any) -> Register:
        type = if_true.type if isinstance(if_true, Register) else if_false.type
        pair = f"{self.to_register(type, if_true)}, {self.to_register(type, if_false)}"
        return self.emit_pure(type, f"select {condition}, {pair}")

    def call(self, name: str, result: LLVMType, *arguments: Register) -> Register:
        types = ", ".join(str(argument.type) for argument in arguments)
        self.declarations.add(f"declare {result} @{name}({types})")
        return self.emit(result, f"call {result} @{name}({', '.join(map(str, arguments))})")

    def call_intrinsic(self, name: str, first: Register, *others: Any) -> Register:
        """Call an LLVM intrinsic whose result has the type of `first`."""
        operands = [self.to_register(first.type, other) for other in others]
        return self.call(f"llvm.{name}.{first.type.suffix}", first.type, first, *operands)

    def emit_min(self, left: Index, right: Index) -> Index:
        if isinstance(left, Register):
            return self.call_intrinsic("smin", left, right)
        return self.emit_min(right, left) if isinstance(right, Register) else min(left, right)

    def clip(self, value: Register, low: Any, high: Any) -> Register:
        return self.call_intrinsic("smin", self.call_intrinsic("smax", value, low), high)

    def convert(self, operation: str, value: Register, element: str) -> Register:
        type = value.type.with_element(element)
        return self.emit_pure(type, f"{operation} {value} to {type}")

    def resize(self, value: Register, element: str, signed: bool = True) -> Register:
        """Extend or truncate the integer `value` to the type `element`."""
        if element == value.type.element:
            return value
        wider = LLVMType(element).bits > value.type.bits
        return self.convert(("sext" if signed else "zext") if wider else "trunc", value, element)

    def bitcast(self, value: Register, element: str) -> Register:
        """Reinterpret the bits of the vector `value` as a vector of `element`."""
        type = LLVMType(element, value.type.lanes * value.type.bits // LLVMType(element).bits)
        return value if type == value.type else self.emit_pure(type, f"bitcast {value} to {type}")

    # Lanes

    def shuffle(self, lanes: Sequence[int], first: Register, second: Any = None) -> Register:
        mask = _format_mask(tuple(lanes))
        if second is None and mask == _format_mask(range(first.type.lanes)):
            return first
        type = LLVMType(first.type.element, len(lanes))
        return self.emit_pure(
            type, f"shufflevector {first}, {second or f'{first.type} poison'}, {mask}"
        )

    def build_vector(self, scalars: Sequence[Register]) -> Register:
        type = LLVMType(scalars[0].type.element, len(scalars))
        result = Register(self, type, "poison")
        for lane, scalar in enumerate(scalars):
            result = self.emit_pure(type, f"insertelement {result}, {scalar}, i32 {lane}")
        return result

    def splat(self, scalar: Register, lanes: int) -> Register:
        return self.shuffle([0] * lanes, self.build_vector([scalar]))

    def extract_lane(self, vector: Register, lane: int) -> Register:
        return self.emit_pure(LLVMType(vector.type.element), f"extractelement {vector}, i32 {lane}")

    def reduce_any(self, flags: Register) -> Register:
        return self.call(f"llvm.vector.reduce.or.{flags.type.suffix}", LLVMType("i1"), flags)

    def join(self, vectors: Sequence[Register]) -> Register:
        """Concatenate the lanes of `vectors`."""
        if len(vectors) == 1:
            return vectors[0]
        half = 1 << ((len(vectors) - 1).bit_length() - 1)
        left, right = self.join(vectors[:half]), self.join(vectors[half:])
        first, second = left.type.lanes, right.type.lanes
        width = max(first, second)
        left, right = (
            self.shuffle(_make_lane_range(0, width, part.type.lanes), part)
            for part in (left, right)
        )
        return self.shuffle([*range(first), *range(width, width + second)], left, right)

    def split(self, vector: Register, lanes: int) -> list[Register]:
        """Split `vector` into vectors of `lanes`. The last one's unused lanes are undefined."""
        count = vector.type.lanes
        return [
            self.shuffle(_make_lane_range(first, first + lanes, count), vector)
            for first in range(0, count, lanes)
        ]

    # Memory

    def load(
        self, type: LLVMType, address: Register, is_volatile: bool = False, alignment: int = 1
    ) -> Register:
        """Load. `is_volatile` stops LLVM from hoisting loads, which spills a full register tile."""
        volatile = "volatile " * is_volatile
        return self.emit(type, f"load {volatile}{type}, {address}, align {alignment}")

    def store(self, value: Register, address: Register, alignment: int = 1) -> None:
        self.write(f"store {value}, {address}, align {alignment}")

    def prefetch(self, address: Register, level: int) -> None:
        """Prefetch into cache `level`. This is a hint, so `address` need not be valid."""
        self.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.write(f"call void @llvm.prefetch.p0({address}, i32 0, i32 {4 - level}, i32 1)")

    def allocate_local(self, type: LLVMType, initial: int) -> Register:
        """Return the address of a stack variable that is set to `initial` on function entry."""
        address = Register(self, POINTER, f"%{self.make_label()}")
        start = self.to_register(type, initial)
        self._locals += [f"{address.name} = alloca {type}", f"store {start}, {address}"]
        return address

    def allocate_buffer(self, size: int) -> Register:
        """Return the address of `size` uninitialized bytes on the stack."""
        address = Register(self, POINTER, f"%{self.make_label()}")
        self._locals.append(f"{address.name} = alloca [{size} x i8], align 64")
        return address

    # Control flow

    def make_label(self) -> str:
        self._label_count += 1
        return f"v{self._label_count}"

    def start_block(self, block: str) -> None:
        self.write(f"{block}:")
        self._block, self._pure_results = block, {}

    def branch(self, condition: Register, true_block: str, false_block: str) -> None:
        self.write(f"br {condition}, label %{true_block}, label %{false_block}")

    def enter_block(self) -> str:
        """Fall through into a new basic block, and return its label for a later backward branch."""
        block = self.make_label()
        self.write(f"br label %{block}")
        self.start_block(block)
        return block

    def repeat_if(self, condition: Register, block: str) -> None:
        after = self.make_label()
        self.branch(condition, block, after)
        self.start_block(after)

    @contextmanager
    def emit_if(self, condition: Register) -> Iterator[None]:
        body, after = self.make_label(), self.make_label()
        self.branch(condition, body, after)
        self.start_block(body)
        yield
        self.write(f"br label %{after}")
        self.start_block(after)

    def loop(
        self, start: Index, stop: Index, step: int = 1, carried: list[Register] | None = None
    ) -> Iterator[Index]:
        """Emit the body of a Python `for` once, as a native loop.

        Bounds that are registers must give at least one iteration. `carried` holds the
        loop-carried values: the body assigns to its items, and the code after the loop reads them.
        """
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
            yield from range(start, stop, step)
            return
        carried = carried or []
        entry_block, initial = self._block, [self.to_register(self.index_type, start), *carried]
        body = self.enter_block()
        line_index = len(self._lines)
        index, *carried[:] = phis = self._make_phis(initial)
        yield index
        next_values = [index + step, *carried]
        self._close_phis(line_index, phis, entry_block, initial, next_values)
        self.repeat_if(self.compare("slt", next_values[0], stop), body)

    def loop_or_skip(
        self, start: Register, stop: Register, carried: list[Register]
    ) -> Iterator[Register]:
        """Emit a loop as `loop` does, for bounds that may give no iteration."""
        entry_block, initial = self._block, [start, *carried]
        test, body, after = self.enter_block(), self.make_label(), self.make_label()
        line_index = len(self._lines)
        index, *carried[:] = phis = self._make_phis(initial)
        self.branch(self.compare("slt", index, stop), body, after)
        self.start_block(body)
        yield index
        self._close_phis(line_index, phis, entry_block, initial, [index + 1, *carried])
        self.write(f"br label %{test}")
        self.start_block(after)
        carried[:] = phis[1:]

    def _make_phis(self, initial: Sequence[Register]) -> list[Register]:
        return [Register(self, register.type, f"%{self.make_label()}") for register in initial]

    def _close_phis(
        self,
        line_index: int,
        phis: Sequence[Register],
        entry_block: str,
        initial: Sequence[Register],
        next_values: Sequence[Register],
    ) -> None:
        self._lines[line_index:line_index] = [
            f"{phi.name} = phi {phi.type} [{a.name}, %{entry_block}], [{b.name}, %{self._block}]"
            for phi, a, b in zip(phis, initial, next_values, strict=True)
        ]

    def loop_over_chunks(self, count: int, size: int) -> Iterator[Index]:
        """Loop over the starts of chunks of `size` that cover `count`. The last chunk overlaps."""
        for start in self.loop(0, count, size):
            yield self.emit_min(start, count - size) if count % size else start


def add_adjacent_lanes(code: FunctionBuilder, vector: Register) -> Register:
    """Return the sum of each pair of adjacent lanes."""
    even, odd = (code.shuffle(range(i, vector.type.lanes, 2), vector) for i in (0, 1))
    return even + odd


def interleave_rows(code: FunctionBuilder, rows: list[Register]) -> list[Register]:
    """Interleave the lanes of `rows` into one or more vectors. Four rows must be of i8."""
    depth, lanes = len(rows), rows[0].type.lanes
    if depth < 4 or lanes < 16:
        order = [i % depth * lanes + i // depth for i in range(depth * lanes)]
        return [code.shuffle(order, code.join(rows))]

    def interleave_pair(first: Register, second: Register, element: str) -> list[Register]:
        pair = [code.bitcast(row, element) for row in (first, second)]
        count, half = pair[0].type.lanes, 64 // pair[0].type.bits
        low = [i - i % (2 * half) + i // 2 % half + i % 2 * count for i in range(count)]
        return [code.shuffle([lane + part for lane in low], *pair) for part in (0, half)]

    # Bytes are cheap to interleave only within 16-byte groups, so permute the i32 words first.
    order = [i % 4 * (lanes // 16) + i // 4 for i in range(lanes // 4)]
    a, b, c, d = (code.shuffle(order, code.bitcast(row, "i32")) for row in rows)
    pairs = zip(interleave_pair(a, b, "i8"), interleave_pair(c, d, "i8"), strict=True)
    return [quads for pair in pairs for quads in interleave_pair(*pair, "i16")]


def render_module(functions: Sequence[FunctionBuilder], attributes: str) -> str:
    declarations = sorted({line for function in functions for line in function.declarations})
    bodies = [function.to_text() for function in functions]
    return "\n".join([*declarations, *bodies, f"attributes #0 = {{ nounwind {attributes} }}"])
