"""Layers that reduce along one axis, with the pointwise nodes around: means, maxima, softmax."""

import math
from dataclasses import dataclass

import numpy as np

from workbench.backends.byte_functions import enumerate_byte_values, evaluate_nodes
from workbench.backends.cortex_m.kernel import Call, Constant, Pointer
from workbench.backends.cortex_m.layers import ImageShape, LayerInput, Stripe, Window
from workbench.backends.cortex_m.ops.builder import (
    CALL_INSTRUCTIONS,
    I32,
    VECTOR_BYTES,
    InstructionSet,
    OpBuilder,
)
from workbench.backends.cortex_m.ops.expression import Expression, wrap_to_dtype
from workbench.backends.cortex_m.ops.layer import OpKernel, OpLayer, find_row_axis, view_as_image
from workbench.backends.cortex_m.ops.pooling import MAX_HALFWORD_TERMS, Pool, Sum
from workbench.backends.llvm.builder import LLVMType, Register
from workbench.backends.strides import ReductionSizes, get_reduction_sizes
from workbench.core.dtypes import INT8, INT32, UINT8
from workbench.core.graph import Group, Node, Value

# The operation that combines two elements, and its identity.
_REDUCERS = {
    "reduce_sum": ("add", 0),
    "reduce_max": ("smax", -(2**31)),
    "reduce_min": ("smin", 2**31 - 1),
}
REDUCTION_OPS = tuple(_REDUCERS)


@dataclass(eq=False, kw_only=True)
class Reduction(OpLayer):
    """Computes `expression` for each line of its input along the reduced axis.

    Attributes:
        unreduced: The values that have an element for each of the line's, not one for the line.
    """

    expression: Expression
    sizes: ReductionSizes
    unreduced: set[Value]

    def create_kernel(self, instruction_set: InstructionSet) -> ReductionKernel:
        return ReductionKernel(self, instruction_set)


def match_reduction(group: Group, expression: Expression) -> Reduction | Pool | None:
    """Return one layer for an `expression` with reductions, unless their lines differ."""
    reductions = [node for node in expression.nodes if node.op.name in _REDUCERS]
    if len(expression.inputs) != 1 or len(set(map(get_reduction_sizes, reductions))) != 1:
        return None
    (source,), output, sizes = (
        expression.inputs,
        expression.output,
        get_reduction_sizes(reductions[0]),
    )
    unreduced = {source}
    for node in expression.nodes:
        operands = [x for x in node.inputs if isinstance(x, Value)]
        if node in reductions:
            if operands[0] not in unreduced:
                return None
            continue
        if not unreduced.isdisjoint(operands):
            unreduced.add(node.output)
        shapes = {(x.shape, node.output.shape) for x in operands if x.size != node.output.size}
        broadcasts = {
            (item.output.shape, x.shape)
            for item in reductions
            for x in item.inputs
            if x is not None
        }
        if shapes - broadcasts or (shapes and node.output not in unreduced):
            return None
    if any(value.size != math.prod(sizes) for value in unreduced):
        return None
    if output not in unreduced and (pool := _match_pool(group, expression, reductions)):
        return pool
    image = view_as_image(source.shape, find_row_axis(source.shape))
    if sizes.outer % image.height:
        image = ImageShape(*sizes)
    channels = (sizes.length if output in unreduced else 1) * sizes.inner
    return Reduction(
        group=group,
        inputs=(LayerInput(source, image),),
        output=output,
        output_shape=ImageShape(image.height, sizes.outer // image.height, channels),
        expression=expression,
        sizes=sizes,
        unreduced=unreduced,
    )


def _match_pool(group: Group, expression: Expression, reductions: list[Node]) -> Pool | None:
    """Return a pool for the maximum or the sum of 8-bit elements, along any axis but the last."""
    (source,), output, nodes, node = (
        expression.inputs,
        expression.output,
        expression.nodes,
        reductions[0],
    )
    _, length, inner = get_reduction_sizes(node)
    if len(reductions) > 1 or inner == 1 or source.dtype not in (INT8, UINT8):
        return None
    position, terms = nodes.index(node), node.inputs[0]
    assert isinstance(terms, Value)
    (values,) = enumerate_byte_values([source])
    offsets = values - evaluate_nodes(nodes[:position], [source], terms, [values])
    if np.ptp(offsets) or output.dtype.itemsize > 1:
        return None
    if node.op.name == "reduce_sum" and terms.dtype == INT32:
        reduction = Sum(int(offsets[0]), Expression(nodes[position + 1 :], [node.output], output))
    elif node.op.name == "reduce_max" and node.output is output and not offsets[0]:
        reduction = None
    else:
        return None
    width = next(n for n in range(MAX_HALFWORD_TERMS, 0, -1) if length % n == 0)
    return Pool(
        group=group,
        inputs=(
            LayerInput(source, ImageShape(length // width, width, inner), Window(length // width)),
        ),
        output=output,
        output_shape=ImageShape(1, 1, inner),
        columns=Window(width),
        reduction=reduction,
    )


@dataclass(frozen=True)
class ReduceLines:
    """The function `(output, input, [data], count)`, where `count` is of the outer index."""

    instruction_set: InstructionSet
    layer: Reduction

    def build_function(self, name: str) -> OpBuilder:
        layer, (_, length, inner) = self.layer, self.layer.sizes
        expression = layer.expression
        code = OpBuilder(name, self.instruction_set, 2 + bool(expression.data), 1)
        output, source, *tables, count = code.parameters
        item_sizes = layer.output.dtype.itemsize, expression.inputs[0].dtype.itemsize
        strides = layer.output_shape.channels * item_sizes[0], length * inner * item_sizes[1]
        for starts in code.walk(count, [output, source], strides):
            for line in code.walk(inner, starts, item_sizes):
                self._emit_line(code, line, next(iter(tables), None))
        return code.finish()

    def _emit_line(self, code: OpBuilder, pointers: list[Register], data: Register | None) -> None:
        layer, (_, length, inner) = self.layer, self.layer.sizes
        expression, output = layer.expression, layer.output
        (source,) = expression.inputs
        strides = inner * output.dtype.itemsize, inner * source.dtype.itemsize
        known: dict[Value, Register] = {}

        def emit_element(value: Value, address: Register) -> Register:
            element = code.load_elements(source.dtype, address, I32)
            return expression.emit(code, known | {source: element}, data, value)

        for node in (node for node in expression.nodes if node.output not in layer.unreduced):
            if node.op.name not in _REDUCERS:
                known[node.output] = expression.emit(code, known, data, node.output)
                continue
            terms, (operation, identity) = node.inputs[0], _REDUCERS[node.op.name]
            assert isinstance(terms, Value)
            if _is_vectorized(layer, node, code.has_vectors):
                known[node.output] = _find_maximum(code, source.dtype, pointers[1], length)
                continue
            total = [code.to_int32(identity)]
            for (address,) in code.walk_unrolled(length, pointers[1:], strides[1:], 2, total):
                term = emit_element(terms, address)
                is_sum = operation == "add"
                total[0] = (
                    total[0] + term if is_sum else code.call_intrinsic(operation, total[0], term)
                )
            known[node.output] = wrap_to_dtype(code, total[0], node.output.dtype)
        if output not in layer.unreduced:
            code.store_elements(known[output], output.dtype.itemsize, pointers[0])
            return
        for destination, address in code.walk_unrolled(length, pointers, strides, 2):
            code.store_elements(emit_element(output, address), output.dtype.itemsize, destination)


def _is_vectorized(layer: Reduction, node: Node, has_vectors: bool) -> bool:
    """Return whether `node` is the maximum of consecutive input bytes that fill a vector."""
    (source,), (_, length, inner) = layer.expression.inputs, layer.sizes
    is_maximum = node.op.name == "reduce_max" and node.inputs[0] is source
    return (
        is_maximum and has_vectors and length >= VECTOR_BYTES and inner * source.dtype.itemsize == 1
    )


def _find_maximum(code: OpBuilder, dtype: np.dtype, start: Register, count: int) -> Register:
    """Return the maximum of `count` consecutive bytes, which fill at least one vector."""
    type, operation = LLVMType("i8", VECTOR_BYTES), "smax" if dtype == INT8 else "umax"
    maxima = [code.load(type, start + (count - VECTOR_BYTES))]
    for (address,) in code.walk_unrolled(
        (count - 1) // VECTOR_BYTES, [start], [VECTOR_BYTES], 4, maxima
    ):
        maxima[0] = code.call_intrinsic(operation, maxima[0], code.load(type, address))
    maximum = code.call(f"llvm.vector.reduce.{operation}.{type.suffix}", LLVMType("i8"), maxima[0])
    return code.resize(maximum, "i32", signed=dtype == INT8)


class ReductionKernel(OpKernel[Reduction]):
    def estimate_instructions(self, row_count: int) -> float:
        layer, (_, length, inner) = self.layer, self.layer.sizes
        per_line = 0.0
        for node in layer.expression.nodes:
            if _is_vectorized(layer, node, self.has_vectors):
                per_line += 3 + 2 * length / VECTOR_BYTES
            elif node.op.name in _REDUCERS:
                per_line += 5 * length
            else:
                per_line += 2 * (length if node.output in layer.unreduced else 1)
        return CALL_INSTRUCTIONS + row_count * layer.output_shape.width * inner * per_line

    def create_calls(self, stripe: Stripe) -> list[Call]:
        layer, data = self.layer, self.layer.expression.data
        tables = [Pointer(Constant(data))] if data else []
        pointers = Pointer("output"), Pointer(0), *tables
        line_count = stripe.row_count * layer.output_shape.width
        return [Call(ReduceLines(self.instruction_set, layer), (*pointers, line_count))]
