"""Layers that apply a formula to each element, with broadcasting."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from workbench.backends.cortex_m.kernel import Call, Constant, Pointer
from workbench.backends.cortex_m.layers import LayerInput, Stripe, Window
from workbench.backends.cortex_m.ops.builder import (
    CALL_INSTRUCTIONS,
    I32,
    VECTOR_BYTES,
    InstructionSet,
    OpBuilder,
)
from workbench.backends.cortex_m.ops.formulas import Formula
from workbench.backends.cortex_m.ops.layer import (
    OpKernel,
    OpLayer,
    compute_byte_strides,
    find_row_axis,
    merge_loops,
    view_as_image,
)
from workbench.backends.llvm.builder import Index, LLVMType, Register
from workbench.core.graph import Group, Operand, Value
from workbench.graph import Shape
from workbench.utils.int_math import ceil_div


@dataclass(eq=False, kw_only=True)
class Elementwise(OpLayer):
    """Applies `formula` to its operands.

    Attributes:
        sources: For each operand, its index in `inputs`, or its constant.
        strides: For the output and each operand, the byte stride along each of the output's axes.
    """

    formula: Formula
    sources: tuple[int | Constant, ...]
    strides: tuple[Shape, ...]

    def create_kernel(self, instruction_set: InstructionSet) -> ElementwiseKernel:
        return ElementwiseKernel(self, instruction_set)


def create_elementwise(
    group: Group, formula: Formula, operands: Sequence[Operand], output: Value
) -> Elementwise:
    """Return the layer. An operand has as many elements as `output`, or broadcasts to it."""
    row_axis = find_row_axis(output.shape)
    inputs: list[LayerInput] = []
    sources: list[int | Constant] = []
    strides = [compute_byte_strides(output.shape, output.dtype.itemsize)]
    for operand in operands:
        shape = ((1,) * output.ndim + operand.shape)[operand.ndim :]
        shape = output.shape if operand.size == output.size else shape
        dense_strides = compute_byte_strides(shape, operand.dtype.itemsize)
        strides.append(tuple(n * (size > 1) for size, n in zip(shape, dense_strides, strict=True)))
        if isinstance(operand, np.ndarray):
            sources.append(Constant(operand.tobytes() + bytes(VECTOR_BYTES)))  # for overreads
            continue
        image = view_as_image(shape, row_axis)
        is_broadcast = row_axis is not None and image.height == 1
        sources.append(len(inputs))
        inputs.append(LayerInput(operand, image, Window(stride=0 if is_broadcast else 1)))
    return Elementwise(
        group=group,
        inputs=tuple(inputs),
        output=output,
        output_shape=view_as_image(output.shape, row_axis),
        formula=formula,
        sources=tuple(sources),
        strides=tuple(strides),
    )


@dataclass(frozen=True)
class MapElements:
    """The function `(output, *operands, [data], count)`, where `count` is of the outermost loop.

    Attributes:
        outer_strides: Of that loop, for the output and each operand.
        inner_loops: For each other loop, its size and then such strides.
        has_remainder: False if `count` is always a whole number of unrolled iterations.
    """

    instruction_set: InstructionSet
    formula: Formula
    outer_strides: Shape
    inner_loops: tuple[Shape, ...]
    unroll: int
    has_remainder: bool

    def build_function(self, name: str) -> OpBuilder:
        formula, pointer_count = self.formula, len(self.outer_strides)
        code = OpBuilder(name, self.instruction_set, pointer_count + bool(formula.data), 1)
        pointers, count = code.parameters[:pointer_count], code.parameters[-1]
        emit_formula = formula.prepare(code, code.parameters[-2] if formula.data else None)
        type = formula.vector_type if code.has_vectors else I32
        loops: list[tuple[Index, Sequence[int]]] = [(count, self.outer_strides)]
        loops += [(size, strides) for size, *strides in self.inner_loops]
        size, strides = loops.pop()
        for starts in code.walk_nested(loops, pointers):
            blocks = code.walk_blocks(
                size, starts, strides, type.lanes or 1, self.unroll, self.has_remainder
            )
            for (output, *addresses), active_count in blocks:
                operands = [
                    _load_operand(code, *arguments, type)
                    for arguments in zip(formula.input_dtypes, addresses, strides[1:], strict=True)
                ]
                result = emit_formula(operands)
                code.store_elements(result, formula.output_dtype.itemsize, output, active_count)
        return code.finish()


def _load_operand(
    code: OpBuilder, dtype: np.dtype, address: Register, stride: int, type: LLVMType
) -> Register:
    if stride:
        return code.load_elements(dtype, address, type)
    return code.broadcast(code.load_elements(dtype, address, LLVMType(type.element)), type.lanes)


class ElementwiseKernel(OpKernel[Elementwise]):
    @cached_property
    def _loops(self) -> list[Shape]:
        shape, strides = self.layer.output.shape, self.layer.strides
        unit_axis = (1, *(0 for _ in strides))
        return merge_loops([unit_axis, *zip(shape, *strides, strict=True)])

    @cached_property
    def _lanes(self) -> int:
        return self.layer.formula.vector_type.lanes if self.has_vectors else 1

    @cached_property
    def _count_per_row(self) -> int:
        return self._loops[0][0] // self.layer.output_shape.height

    @cached_property
    def _function(self) -> MapElements:
        formula, (outer_loop, *inner_loops) = self.layer.formula, self._loops
        unroll = formula.vector_unroll if self.has_vectors else formula.scalar_unroll
        if inner_loops:  # one of fewer than twice as many blocks is unrolled whole
            unroll = min(unroll, 4)
        elif outer_loop[0] < 2 * unroll * self._lanes:
            unroll = 1
        has_remainder = not inner_loops and self._count_per_row % (unroll * self._lanes) != 0
        return MapElements(
            self.instruction_set, formula, outer_loop[1:], tuple(inner_loops), unroll, has_remainder
        )

    @property
    def in_place_inputs(self) -> tuple[int, ...]:
        output = self.layer.output
        return tuple(
            index
            for index, (value, _, _) in enumerate(self.layer.inputs)
            if value.size == output.size and value.nbytes >= output.nbytes
        )

    def estimate_instructions(self, row_count: int) -> float:
        *outer_sizes, size = row_count * self._count_per_row, *(n for n, *_ in self._loops[1:])
        per_block = self.layer.formula.estimate_instructions() + len(self.layer.strides)
        per_run = ceil_div(size, self._lanes) * (per_block + 3 / self._function.unroll) + 6
        return CALL_INSTRUCTIONS + math.prod(outer_sizes) * per_run

    def create_calls(self, stripe: Stripe) -> list[Call]:
        layer, start = self.layer, stripe.start * self._count_per_row
        pointers = [
            Pointer(source, start * stride if isinstance(source, Constant) else 0)
            for source, stride in zip(layer.sources, self._loops[0][2:], strict=True)
        ]
        data = [Pointer(Constant(layer.formula.data))] if layer.formula.data else []
        count = stripe.row_count * self._count_per_row
        return [Call(self._function, (Pointer("output"), *pointers, *data, count))]
