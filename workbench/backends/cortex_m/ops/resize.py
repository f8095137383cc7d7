"""Layers that sample rows and columns at the positions in two tables: resizes and gathers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from workbench.backends.cortex_m.kernel import Call, Constant, Pointer
from workbench.backends.cortex_m.layers import ImageShape, LayerInput, Stripe
from workbench.backends.cortex_m.ops.builder import (
    CALL_INSTRUCTIONS,
    I32,
    InstructionSet,
    OpBuilder,
    choose_access_size,
)
from workbench.backends.cortex_m.ops.expression import Expression
from workbench.backends.cortex_m.ops.layer import OpKernel, OpLayer
from workbench.backends.llvm.builder import Register
from workbench.core.dtypes import INT32
from workbench.core.graph import Group, Node, Value
from workbench.core.resize import compute_resize_samples
from workbench.errors import UnsupportedError
from workbench.utils.int_math import ceil_div


@dataclass(eq=False, kw_only=True)
class Resize(OpLayer):
    """Copies a pixel for each row and column or, with an `epilogue`, interpolates between four.

    Attributes:
        samples: For the rows and for the columns, an int32 array with one entry for each output
            position. That is a byte offset in the input, or two of them and their two weights.
        epilogue: Computes the output from the weighted sum.
    """

    samples: Sequence[np.ndarray]
    epilogue: Expression | None

    @property
    def pixel_bytes(self) -> int:
        return self.output_shape.channels * self.output.dtype.itemsize

    def create_kernel(self, instruction_set: InstructionSet) -> ResizeKernel:
        return ResizeKernel(self, instruction_set)


def create_resize(group: Group, node: Node, epilogue: Expression | None = None) -> Resize:
    """Return the layer of a `resize` node. `epilogue` may follow a bilinear one."""
    source, attributes = node.inputs[0], node.attributes
    assert isinstance(source, Value)
    if attributes["mode"] == "bilinear":
        if node.output.dtype != INT32:
            raise UnsupportedError(f"it interpolates {source.dtype}, not int8 or uint8")
        epilogue = epilogue or Expression([], [node.output], node.output)
    item = LayerInput(source, ImageShape(*source.shape[1:]), None)
    samples = []
    for axis, stride in enumerate((item.row_bytes, item.row_bytes // item.shape.width)):
        numerator, denominator = attributes["scale"][2 * axis : 2 * axis + 2]
        margins = attributes["offset"][axis], attributes["border"][axis]
        lower, upper, fraction = compute_resize_samples(
            item.shape[axis], numerator, denominator, *margins
        )
        if epilogue:
            columns = [lower * stride, upper * stride, numerator - fraction, fraction]
        else:
            columns = [np.where(2 * fraction >= numerator, upper, lower) * stride]
        samples.append(np.stack(columns, axis=1).astype(INT32))
    return Resize(
        group=group,
        inputs=(item,),
        output=epilogue.output if epilogue else node.output,
        output_shape=ImageShape(*node.output.shape[1:]),
        samples=samples,
        epilogue=epilogue,
    )


def create_gather(group: Group, node: Node) -> Resize:
    """Return the layer of a `gather` node whose indices are constant."""
    source, indices = node.inputs
    if not isinstance(indices, np.ndarray):
        raise UnsupportedError("its indices are computed at run time; make them constants")
    assert isinstance(source, Value)
    batch_size, length, depth = source.shape
    if indices.min() < 0 or indices.max() >= length:
        raise UnsupportedError(f"its indices are not within 0 to {length - 1}")
    pixel_bytes = depth * source.dtype.itemsize
    rows, columns = (
        np.arange(batch_size) * length * pixel_bytes,
        indices.astype(INT32) * pixel_bytes,
    )
    if (columns == columns[0]).all():
        columns = columns[0]
    else:
        rows, columns = rows[:1], (rows[:, None] + columns).ravel()
    return Resize(
        group=group,
        inputs=(LayerInput(source, ImageShape(*source.shape), None),),
        output=node.output,
        output_shape=ImageShape(len(rows), len(columns), depth),
        samples=[offsets.astype(INT32)[:, None] for offsets in (rows, columns)],
        epilogue=None,
    )


@dataclass(frozen=True)
class SamplePixels:
    """The function `(output, input, row_samples, data, row_count)`.

    `data` holds the column samples, and then the epilogue's data.
    """

    instruction_set: InstructionSet
    layer: Resize

    def build_function(self, name: str) -> OpBuilder:
        layer, columns = self.layer, self.layer.samples[1]
        code = OpBuilder(name, self.instruction_set, 4, 1)
        output, source, row_samples, data, row_count = code.parameters
        entry_bytes = columns[0].nbytes

        def load_entry(address: Register) -> list[Register]:
            return [code.load(I32, address + i, alignment=4) for i in range(0, entry_bytes, 4)]

        row_strides, strides = (
            (layer.output_row_bytes, entry_bytes),
            (layer.pixel_bytes, entry_bytes),
        )
        for row_output, row_entry in code.walk(row_count, [output, row_samples], row_strides):
            row = load_entry(row_entry)
            for pixel, column_entry in code.walk(len(columns), [row_output, data], strides):
                column = load_entry(column_entry)
                corners = [source + y + x for y in row[:2] for x in column[:2]]
                if layer.epilogue:
                    weights = [y * x for y in row[2:] for x in column[2:]]
                    self._interpolate(code, [pixel, *corners], weights, data + columns.nbytes)
                else:
                    code.copy_run(pixel, corners[0], layer.pixel_bytes)
        return code.finish()

    def _interpolate(
        self, code: OpBuilder, pointers: list[Register], weights: list[Register], data: Register
    ) -> None:
        layer, epilogue, type = self.layer, self.layer.epilogue, code.word_type
        assert epilogue
        dtype, item_bytes = layer.inputs[0].value.dtype, layer.output.dtype.itemsize
        weights = [code.broadcast(weight, type.lanes) for weight in weights]
        strides = item_bytes, 1, 1, 1, 1
        blocks = code.walk_blocks(
            layer.output_shape.channels, pointers, strides, type.lanes or 1, 4
        )
        for (output, *corners), active_count in blocks:
            first, *others = (
                code.load_elements(dtype, corner, type) * weight
                for corner, weight in zip(corners, weights, strict=True)
            )
            result = epilogue.emit(code, {epilogue.inputs[0]: sum(others, first)}, data)
            code.store_elements(result, item_bytes, output, active_count)


class ResizeKernel(OpKernel[Resize]):
    def estimate_instructions(self, row_count: int) -> float:
        layer, shape = self.layer, self.layer.output_shape
        if layer.epilogue:
            block_count = ceil_div(shape.channels, 4 if self.has_vectors else 1)
            per_pixel = 25 + block_count * (10 + layer.epilogue.estimate_instructions())
        else:
            access_size = choose_access_size(layer.pixel_bytes, self.has_vectors)
            per_pixel = 6 + 2 * ceil_div(layer.pixel_bytes, access_size)
        return CALL_INSTRUCTIONS + row_count * shape.width * per_pixel

    def create_calls(self, stripe: Stripe) -> list[Call]:
        layer, (rows, columns) = self.layer, self.layer.samples
        row_samples = Pointer(Constant(rows.tobytes()), stripe.start * rows[0].nbytes)
        data = Constant(columns.tobytes() + (layer.epilogue.data if layer.epilogue else b""))
        arguments = Pointer("output"), Pointer(0), row_samples, Pointer(data), stripe.row_count
        return [Call(SamplePixels(self.instruction_set, layer), arguments)]
