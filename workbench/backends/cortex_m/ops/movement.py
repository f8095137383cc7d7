"""Layers that copy elements: slices, transposes, reversals, tiles, pads and concatenations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from workbench.backends.cortex_m.kernel import ALIGNMENT, Call, Constant, Pointer
from workbench.backends.cortex_m.layers import LayerInput, Stripe, Window
from workbench.backends.cortex_m.ops.builder import (
    CALL_INSTRUCTIONS,
    VECTOR_BYTES,
    InstructionSet,
    OpBuilder,
    choose_access_size,
)
from workbench.backends.cortex_m.ops.copy import create_copy_calls, estimate_copy_instructions
from workbench.backends.cortex_m.ops.layer import (
    OpKernel,
    OpLayer,
    compute_byte_strides,
    find_row_axis,
    merge_loops,
    view_as_image,
)
from workbench.backends.strides import merge_axes
from workbench.core.graph import Group, Node, Operand, Value
from workbench.core.shape_checks import replace_dim
from workbench.graph import Shape
from workbench.utils.int_math import ceil_div

MOVEMENT_OPS = ("concat", "pad", "reverse", "slice", "tile", "transpose")


class Region(NamedTuple):
    """Elements of the output that come from one source.

    Attributes:
        source: An index in the layer's `inputs`, a constant, or the bytes of a padding element.
        rows: The output rows that it covers.
        axes: Each is a size and the byte strides in the output and in the source. The first runs
            along `rows`, and the last along the bytes of an element.
        offsets: Of its first byte, in the output and in the source.
    """

    source: int | Constant | bytes
    rows: Stripe
    axes: tuple[Shape, ...]
    offsets: tuple[int, int]


@dataclass(eq=False, kw_only=True)
class Movement(OpLayer):
    regions: Sequence[Region]

    def create_kernel(self, instruction_set: InstructionSet) -> MovementKernel:
        return MovementKernel(self, instruction_set)


class RegionCollector:
    """Collects the regions of one output, and the inputs that they read."""

    def __init__(self, output: Value, has_rows: bool = True) -> None:
        self.output, self.row_axis = output, find_row_axis(output.shape) if has_rows else None
        self.strides = compute_byte_strides(output.shape, output.dtype.itemsize)
        self.inputs: list[LayerInput] = []
        self.regions: list[Region] = []

    def create_layer(self, group: Group) -> Movement:
        return Movement(
            group=group,
            inputs=tuple(self.inputs),
            output=self.output,
            output_shape=view_as_image(self.output.shape, self.row_axis),
            regions=self.regions,
        )

    def add_source(self, operand: Operand, rows: Window | None) -> int | Constant:
        if isinstance(operand, np.ndarray):
            return Constant(operand.tobytes() + bytes(VECTOR_BYTES))  # for overreads
        row_axis = self.row_axis
        if rows is None or row_axis is None or math.prod(operand.shape[:row_axis]) > 1:
            row_axis, rows = find_row_axis(operand.shape), None
        self.inputs.append(LayerInput(operand, view_as_image(operand.shape, row_axis), rows))
        return len(self.inputs) - 1

    def add_region(
        self,
        source: int | Constant | bytes,
        start: Shape,
        axes: Sequence[Shape],
        source_offset: int = 0,
    ) -> None:
        """Add the region from the index `start`, whose `axes` before the rows' have a size of 1."""
        if self.row_axis is None:
            rows, axes = Stripe(0, 1), [(1, 0, 0), *axes]
        else:
            axes = axes[self.row_axis :]
            rows = Stripe(start[self.row_axis], start[self.row_axis] + axes[0][0])
        offsets = int(math.sumprod(start, self.strides)), source_offset
        element_axis = self.output.dtype.itemsize, 1, 1
        self.regions.append(Region(source, rows, (*axes, element_axis), offsets))

    def place(self, operand: Operand, start: Shape) -> None:
        """Copy all of `operand` to the index `start`."""
        if operand.size:
            rows = Window(pad_before=0 if self.row_axis is None else start[self.row_axis])
            strides = compute_byte_strides(operand.shape, operand.dtype.itemsize)
            axes = list(zip(operand.shape, self.strides, strides, strict=True))
            self.add_region(self.add_source(operand, rows), start, axes)

    def fill(self, element: bytes, start: Shape, shape: Shape) -> None:
        if math.prod(shape):
            self.add_region(
                element, start, list(zip(shape, self.strides, self.strides, strict=True))
            )


def create_movement(group: Group, node: Node) -> Movement:
    """Return the layer of a `node` whose op is one of `MOVEMENT_OPS`."""
    output, attributes = node.output, node.attributes
    operands = [x for x in node.inputs if x is not None]
    collector = RegionCollector(output, has_rows=node.op.name != "tile")
    origin = (0,) * output.ndim
    if node.op.name == "concat":
        axis, position = attributes["axis"], 0
        for operand in operands:
            collector.place(operand, replace_dim(origin, axis, position))
            position += operand.shape[axis]
    elif node.op.name == "pad":
        element, start, shape = (
            np.array(attributes["value"], output.dtype).tobytes(),
            origin,
            output.shape,
        )
        for axis, (before, after) in enumerate(attributes["padding"]):
            end = replace_dim(start, axis, output.shape[axis] - after)
            collector.fill(element, start, replace_dim(shape, axis, before))
            collector.fill(element, end, replace_dim(shape, axis, after))
            start = replace_dim(start, axis, before)
            shape = replace_dim(shape, axis, operands[0].shape[axis])
        collector.place(operands[0], start)
    elif node.op.name == "tile":
        _collect_tiles(collector, operands[0], attributes["multiples"])
    else:
        _collect_view(collector, operands[0], node)
    return collector.create_layer(group)


def _collect_view(collector: RegionCollector, source: Operand, node: Node) -> None:
    """Collect the one region of a slice, a reversal or a transpose."""
    attributes, row_axis = node.attributes, collector.row_axis
    origin, unit_step = (0,) * source.ndim, (1,) * source.ndim
    start, step = attributes.get("start", origin), attributes.get("step") or unit_step
    if node.op.name == "reverse":
        axis = attributes["axis"]
        start, step = replace_dim(start, axis, source.shape[axis] - 1), replace_dim(step, axis, -1)
    dense_strides = compute_byte_strides(source.shape, source.dtype.itemsize)
    permutation = attributes.get("perms", range(source.ndim))
    strides = [dense_strides[axis] * step[axis] for axis in permutation]
    rows = None
    if row_axis is not None and permutation[row_axis] == row_axis and step[row_axis] > 0:
        rows = Window(stride=step[row_axis], pad_before=-start[row_axis])
    axes = list(zip(node.output.shape, collector.strides, strides, strict=True))
    offset = int(math.sumprod(start, dense_strides))
    collector.add_region(collector.add_source(source, rows), origin, axes, offset)


def _collect_tiles(collector: RegionCollector, source: Operand, multiples: Shape) -> None:
    strides = compute_byte_strides(source.shape, source.dtype.itemsize)
    axes = []
    for count, size, *pair in zip(multiples, source.shape, collector.strides, strides, strict=True):
        axes += [(count, size * pair[0], 0), (size, *pair)]
    collector.add_region(collector.add_source(source, None), (0,) * source.ndim, axes)


@dataclass(frozen=True)
class CopyRuns:
    """The function `(output, [source], count)`, where `count` is of the outermost loop.

    Attributes:
        outer_strides: Of that loop, in the output and in the source.
        inner_loops: For each other loop, its size and then such strides.
        run_bytes: The consecutive bytes that each iteration of the innermost loop writes.
        padding: The element to write, or None to copy the source.
    """

    instruction_set: InstructionSet
    outer_strides: Shape
    inner_loops: tuple[Shape, ...]
    run_bytes: int
    padding: bytes | None

    @property
    def access_count(self) -> int:
        size = choose_access_size(self.run_bytes, self.instruction_set == "mve")
        return ceil_div(self.run_bytes, size)

    @property
    def unroll(self) -> int:
        return 4 if self.access_count <= 2 else 1

    def estimate_instructions(self, count: int) -> float:
        run_count = count * math.prod(size for size, *_ in self.inner_loops)
        per_run = self.access_count * (1 if self.padding else 2) + 3 / self.unroll
        return CALL_INSTRUCTIONS + run_count * per_run + 5 * count * bool(self.inner_loops)

    def build_function(self, name: str) -> OpBuilder:
        pointer_count = 1 if self.padding else 2
        code = OpBuilder(name, self.instruction_set, pointer_count, 1)
        loops = [(size, strides[:pointer_count]) for size, *strides in self.inner_loops]
        *pointers, count = code.parameters
        strides, unroll = self.outer_strides[:pointer_count], 1 if self.inner_loops else self.unroll
        for block in code.walk_blocks(count, pointers, strides, 1, unroll, unroll > 1):
            for destination, *source in code.walk_nested(loops, block.pointers, self.unroll):
                code.copy_run(destination, self.padding or source[0], self.run_bytes)
        return code.finish()


class _RegionCopy(NamedTuple):
    """How a region is copied: by `function` or, without one, as consecutive bytes."""

    function: CopyRuns | None
    count_per_row: int  # of the function's outermost loop, or of bytes
    alignment: int


class MovementKernel(OpKernel[Movement]):
    @cached_property
    def _copies(self) -> list[tuple[Region, _RegionCopy]]:
        return [(region, self._plan_copy(region)) for region in self.layer.regions]

    def _plan_copy(self, region: Region) -> _RegionCopy:
        (row_axis, *axes), source = region.axes, region.source
        loops = merge_axes(axes)
        run_bytes = loops.pop()[0] if loops and loops[-1][1:] == (1, 1) else 1
        loops.sort(key=lambda loop: loop[0] if run_bytes < 4 else 0)  # the longest is innermost
        (count, *outer_strides), *inner_loops = merge_loops([row_axis, *loops])
        count_per_row = count // region.rows.row_count
        padding = source if isinstance(source, bytes) else None
        if padding or inner_loops or (count > 1 and outer_strides != [run_bytes] * 2):
            function = CopyRuns(
                self.instruction_set, tuple(outer_strides), tuple(inner_loops), run_bytes, padding
            )
            return _RegionCopy(function, count_per_row, 1)
        row_sizes = [self.layer.output_row_bytes, *row_axis[1:]]
        row_sizes += [self.layer.inputs[source].row_bytes] if isinstance(source, int) else []
        alignment = math.gcd(ALIGNMENT, *region.offsets, *row_sizes)
        return _RegionCopy(None, count_per_row * run_bytes, alignment)

    def estimate_instructions(self, row_count: int) -> float:
        total, height = 0.0, self.layer.output_shape.height
        for region, (function, count_per_row, alignment) in self._copies:
            covered_rows = min(row_count, region.rows.row_count)
            count = covered_rows * count_per_row
            instructions = (
                function.estimate_instructions(count)
                if function
                else estimate_copy_instructions(count, self.instruction_set, alignment)
            )
            total += instructions * (region.rows.row_count * row_count) / (covered_rows * height)
        return total

    def create_calls(self, stripe: Stripe) -> list[Call]:
        layer, calls = self.layer, []
        for (source, rows, axes, offsets), (function, count_per_row, alignment) in self._copies:
            start, stop = max(stripe.start, rows.start), min(stripe.stop, rows.stop)
            if start >= stop:
                continue
            output_offset, source_offset = (
                offset + (start - rows.start) * stride
                for offset, stride in zip(offsets, axes[0][1:], strict=True)
            )
            pointers = [Pointer("output", output_offset - stripe.start * layer.output_row_bytes)]
            if isinstance(source, int):
                first_row = layer.inputs[source].compute_rows(stripe).start
                source_offset -= first_row * layer.inputs[source].row_bytes
            if not isinstance(source, bytes):
                pointers.append(Pointer(source, source_offset))
            count = (stop - start) * count_per_row
            if function:
                calls.append(Call(function, (*pointers, count)))
            else:
                calls += create_copy_calls(
                    pointers[0], pointers[1], count, self.instruction_set, alignment
                )
        return calls
