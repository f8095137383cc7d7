"""Loop nests without dot products: elementwise maps, reductions, pooling and scatter."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from workbench.backends.cpu.codegen.arithmetic import ELEMENTWISE_EMITTERS, EmitContext
from workbench.backends.cpu.codegen.expression import ExprEmitter, VectorFragment
from workbench.backends.cpu.codegen.kernel import Footprint, compute_row_footprint, fit_lanes
from workbench.backends.cpu.codegen.opcodes import MinMaxAttributes, Opcode
from workbench.backends.llvm.builder import (
    FunctionBuilder,
    Index,
    LLVMType,
    Register,
    get_element_type,
)
from workbench.core.dtypes import get_dtype_range
from workbench.graph import Shape
from workbench.utils.int_math import ceil_div


@dataclass(frozen=True)
class ReduceOp:
    """A reduction operator: ADD, MUL, MAXIMUM or MINIMUM."""

    opcode: Opcode
    nan_mode: str | None = None

    def make_identity(self, emitter: ExprEmitter, dtype: np.dtype, lanes: int) -> Register:
        low, high = (
            (np.nan,) * 2
            if dtype.kind == "f" and self.nan_mode == "ignore"
            else get_dtype_range(dtype)
        )
        identities = {Opcode.ADD: 0, Opcode.MUL: 1, Opcode.MAXIMUM: low, Opcode.MINIMUM: high}
        return emitter.code.to_register(
            LLVMType(get_element_type(dtype), lanes), identities[self.opcode]
        )

    def __call__(self, emitter: ExprEmitter, dtype: np.dtype, a: Register, b: Register) -> Register:
        attributes = MinMaxAttributes(self.nan_mode) if self.nan_mode else None
        ctx = EmitContext(emitter.code, emitter.target, dtype, dtype, attributes, lambda _: None)
        result: Register = ELEMENTWISE_EMITTERS[self.opcode](ctx, a, b)
        return result

    def reduce_lanes(self, emitter: ExprEmitter, dtype: np.dtype, vector: Register) -> Register:
        code = emitter.code
        if dtype.kind == "i" and self.opcode == Opcode.MAXIMUM:  # x86 has an instruction
            name = f"llvm.vector.reduce.smax.{vector.type.suffix}"
            return code.call(name, LLVMType(vector.type.element), vector)
        if dtype.kind == "f" and self.nan_mode == "propagate":  # one test for NaN serves all steps
            has_nan = code.reduce_any(code.compare("uno", vector, vector))
            extremum = ReduceOp(self.opcode, "first").reduce_lanes(emitter, dtype, vector)
            return code.select(has_nan, np.nan, extremum)
        half = vector.type.lanes // 2
        while half:
            # LLVM would scalarize vectors that are shorter than a register.
            size = min(max(half, 16 // dtype.itemsize), vector.type.lanes)
            halves = (code.shuffle([i ^ flip for i in range(size)], vector) for flip in (0, half))
            vector, half = self(emitter, dtype, *halves), half // 2
        return code.extract_lane(vector, 0)


@dataclass(frozen=True)
class MapKernel:
    """Stores the expression's values. A work item is `rows_per_item` rows, or part of one."""

    rows: int
    width: int
    rows_per_item: int = 1
    max_item_elements: int = 2048  # a longer row is split into several work items
    scratch_bytes = 0

    @property
    def work_item_count(self) -> int:
        return self.rows // self.rows_per_item * ceil_div(self.width, self.max_item_elements)

    @property
    def cycles(self) -> float:
        return 4 * self.work_item_count

    def get_footprint(self, item: int) -> Footprint:
        items_per_row = ceil_div(self.width, self.max_item_elements)
        (row, part), length = divmod(item, items_per_row), ceil_div(self.width, items_per_row)
        first = row * self.rows_per_item * self.width + min(part * length, self.width - length)
        return Footprint(None, range(first, first + self.rows_per_item * length))

    def emit(self, emitter: ExprEmitter) -> None:
        code, items_per_row = emitter.code, ceil_div(self.width, self.max_item_elements)
        length = ceil_div(self.width, items_per_row)
        lanes = fit_lanes(emitter.expression.choose_lanes(emitter.target), length)
        # A short row is fully unrolled.
        count = length if length < emitter.expression.choose_lanes(emitter.target) else lanes
        vectors = emitter.plan_vectors(
            self.rows_per_item, count, lanes, 0 if count == self.width else None
        )
        for item in code.loop(emitter.begin, emitter.end):
            start = (
                code.emit_min(item % items_per_row * length, self.width - length)
                if items_per_row > 1
                else 0
            )
            row = item // items_per_row * self.rows_per_item
            for column in code.loop_over_chunks(length, count):
                for piece_offsets, hoisted in vectors:
                    emitter.store(
                        VectorFragment(row, start + column, lanes, piece_offsets, True), hoisted
                    )


@dataclass(frozen=True)
class RowReduceKernel:
    """Reduces the expression along the last axis, which has `parts` × `width` elements."""

    work_item_count: int
    parts: int
    width: int
    reduce_op: ReduceOp
    scratch_bytes = 0

    @property
    def cycles(self) -> float:
        return 12 * self.work_item_count

    def get_footprint(self, item: int) -> Footprint:
        length = self.parts * self.width
        return Footprint(None, range(item, item + 1), range(item * length, (item + 1) * length))

    def emit(self, emitter: ExprEmitter) -> None:
        code, dtype = emitter.code, emitter.expression.dtype
        # Four accumulator vectors hide the latency of the loop-carried dependency.
        max_lanes = 4 * emitter.target.count_lanes(dtype)
        if dtype.kind != "f":  # the order of a float sum must not depend on what is fused
            max_lanes //= 1 if len(emitter.expression.nodes) < 6 else 2
            max_lanes = min(max_lanes, 2 * emitter.expression.choose_lanes(emitter.target))
        lanes = fit_lanes(max_lanes, self.width)
        hoisted, identity = (
            emitter.hoist(lanes),
            self.reduce_op.make_identity(emitter, dtype, lanes),
        )
        remainder = self.width % lanes
        for item in code.loop(emitter.begin, emitter.end):
            total = [identity]
            for part in code.loop(0, self.parts, carried=total):
                row = item * self.parts + part
                for column in code.loop(0, self.width - remainder, lanes, total):
                    value = emitter.emit_value(VectorFragment(row, column, lanes), hoisted)
                    total[0] = self.reduce_op(emitter, dtype, total[0], value)
                if remainder:
                    value = emitter.emit_value(
                        VectorFragment(row, self.width - lanes, lanes), hoisted
                    )
                    shuffle_mask = [
                        i if i >= lanes - remainder else lanes + i for i in range(lanes)
                    ]
                    value = code.shuffle(shuffle_mask, value, identity)
                    total[0] = self.reduce_op(emitter, dtype, total[0], value)
            code.store(
                self.reduce_op.reduce_lanes(emitter, dtype, total[0]),
                emitter.result_address + item * dtype.itemsize,
            )


@dataclass(frozen=True)
class ColumnReduceKernel:
    """Reduces the expression along the middle axis of [outer, length, parts × width].

    If `is_cumulative`, every partial result is stored.
    """

    outer: int
    length: int
    parts: int
    width: int
    lanes: int
    reduce_op: ReduceOp
    is_cumulative: bool
    scratch_bytes = 0

    @property
    def work_item_count(self) -> int:
        return self.outer * self.parts * ceil_div(self.width, self.lanes)

    @property
    def cycles(self) -> float:
        return 3 * self.work_item_count * self.length

    def emit(self, emitter: ExprEmitter) -> None:
        code, dtype, lanes = emitter.code, emitter.expression.dtype, self.lanes
        hoisted, items_per_row = emitter.hoist(lanes), ceil_div(self.width, lanes)
        for item in code.loop(emitter.begin, emitter.end):
            column = code.emit_min(item % items_per_row * lanes, self.width - lanes)
            result_row = item // items_per_row
            first = result_row // self.parts * (self.length * self.parts) + result_row % self.parts
            results = emitter.result_address + column * dtype.itemsize
            total = [self.reduce_op.make_identity(emitter, dtype, lanes)]
            for step in code.loop(0, self.length, carried=total):
                row = first + step * self.parts
                value = emitter.emit_value(VectorFragment(row, column, lanes), hoisted)
                total[0] = self.reduce_op(emitter, dtype, total[0], value)
                if self.is_cumulative:
                    code.store(total[0], results + row * (self.width * dtype.itemsize))
            if not self.is_cumulative:
                code.store(total[0], results + result_row * (self.width * dtype.itemsize))


@dataclass(frozen=True)
class PoolKernel:
    """Reduces each window of an NHWC operand, without its padding, in the dtype `accumulator`."""

    input_shape: Shape
    output_shape: Shape
    kernel: Shape
    stride: Shape
    pad_before: Shape  # the padding above and to the left
    dtype: np.dtype
    accumulator: np.dtype
    reduce_op: ReduceOp
    scratch_bytes = 0

    @property
    def width(self) -> int:
        return self.input_shape[3]

    @property
    def work_item_count(self) -> int:
        return self.output_shape[0] * self.output_shape[1]

    @property
    def cycles(self) -> float:
        return (
            self.work_item_count
            * self.output_shape[2]
            * self.kernel[0]
            * self.kernel[1]
            * (self.width / 8 + 1)
        )

    def get_footprint(self, item: int) -> Footprint:
        image, row = divmod(item, self.output_shape[1])
        return compute_row_footprint(
            self.input_shape, self.output_shape, image, range(row, row + 1),
            self.stride[0], self.kernel[0], self.pad_before[0],
        )  # fmt: skip

    def emit(self, emitter: ExprEmitter) -> None:
        code, (_, height, width, channels) = emitter.code, self.input_shape
        lanes = fit_lanes(emitter.expression.choose_lanes(emitter.target), channels)
        hoisted, source = emitter.hoist(lanes), emitter.load_operand_address(0)
        loaded = LLVMType(get_element_type(self.dtype), lanes)
        for item in code.loop(emitter.begin, emitter.end):
            for x in code.loop(0, self.output_shape[2]):
                for channel in code.loop_over_chunks(channels, lanes):
                    total = [self.reduce_op.make_identity(emitter, self.accumulator, lanes)]
                    for row in self._loop_over_window(code, 0, item % self.output_shape[1], total):
                        first = (item // self.output_shape[1] * height + row) * width
                        for column in self._loop_over_window(code, 1, x, total):
                            element = (first + column) * channels + channel
                            value = code.load(loaded, source + element * self.dtype.itemsize)
                            value = code.resize(
                                value, total[0].type.element, self.dtype.kind == "i"
                            )
                            total[0] = self.reduce_op(emitter, self.accumulator, total[0], value)
                    emitter.store(
                        VectorFragment(item * self.output_shape[2] + x, channel, lanes),
                        hoisted,
                        total[0],
                    )

    def _loop_over_window(
        self, code: FunctionBuilder, axis: int, position: Index, total: list[Register]
    ) -> Iterator[Index]:
        """Loop over the rows or the columns of a window."""
        size, length = self.kernel[axis], self.input_shape[1 + axis]
        start = position * self.stride[axis] - self.pad_before[axis]
        is_inside = (
            not self.pad_before[axis]
            and (self.output_shape[1 + axis] - 1) * self.stride[axis] + size <= length
        )
        if size > 3 or not (is_inside or self.reduce_op.opcode == Opcode.MAXIMUM):
            yield from code.loop(
                start - code.emit_min(start, 0), code.emit_min(start + size, length), 1, total
            )
            return
        for index in (start + offset for offset in range(size)):
            # A maximum may read the edge element twice, instead of padding.
            yield index if is_inside else code.emit_min(index - code.emit_min(index, 0), length - 1)


@dataclass(frozen=True)
class ScatterKernel:
    """Stores each row of the expression at an indexed row of [work_item_count, count, width]."""

    work_item_count: int
    count: int
    rows: int  # per work item
    parts: int
    width: int
    index_dtype: np.dtype
    scratch_bytes = 0

    @property
    def cycles(self) -> float:
        return 6 * self.work_item_count * self.rows

    def emit(self, emitter: ExprEmitter) -> None:
        code, size = emitter.code, emitter.expression.dtype.itemsize
        lanes = fit_lanes(emitter.expression.choose_lanes(emitter.target), self.width)
        hoisted, indices = emitter.hoist(lanes), emitter.load_operand_address(0)
        for item in code.loop(emitter.begin, emitter.end):
            for row in code.loop(item * self.rows, (item + 1) * self.rows):
                index = code.load(
                    LLVMType(get_element_type(self.index_dtype)),
                    indices + row * self.index_dtype.itemsize,
                )
                index = code.resize(index, "i64")
                is_out_of_range = code.compare("uge", index, self.count)
                emitter.report_error(is_out_of_range, len(emitter.expression.nodes))
                first = (item * self.count + code.select(is_out_of_range, 0, index)) * self.parts
                for part in code.loop(0, self.parts):
                    for column in code.loop_over_chunks(self.width, lanes):
                        value = emitter.emit_value(
                            VectorFragment(row * self.parts + part, column, lanes), hoisted
                        )
                        element = (first + part) * self.width + column
                        code.store(value, emitter.result_address + element * size)
