"""Appends kernel calls and host callbacks to a plan."""

import math
from collections.abc import Sequence

from workbench.backends.cpu.codegen.kernel import FusedKernel, LoopNest
from workbench.backends.cpu.codegen.opcodes import Opcode
from workbench.backends.cpu.codegen.targets import CodegenTarget
from workbench.backends.cpu.kernels.elements import MapKernel
from workbench.backends.cpu.kernels.transpose import TransposeKernel, is_transposed
from workbench.backends.cpu.planning.execution_plan import ErrorTable, KernelCall, PlanEntry
from workbench.backends.cpu.planning.expression_builder import ExpressionBuilder
from workbench.backends.cpu.strided_view import StridedView, make_dense_view, split_dims_by_axis
from workbench.core.graph import Group


def make_call(
    loop_nest: LoopNest,
    builder: ExpressionBuilder,
    destination: StridedView,
    element_count: int,
    groups: tuple[Group, ...],
    operands: Sequence[StridedView] = (),
    errors: ErrorTable | None = None,
) -> KernelCall:
    """Return a call of `loop_nest` on `operands`, fused with the expression in `builder`."""
    expression, slots = builder.finish(destination)
    cycles = loop_nest.cycles + element_count * expression.cost
    kernel, items = FusedKernel(loop_nest, expression), range(loop_nest.work_item_count)
    return KernelCall(kernel, [*slots, *operands], groups, errors or {}, cycles, items)


class CallEmitter:
    """Collects a plan's `entries`."""

    def __init__(self, target: CodegenTarget) -> None:
        self.entries: list[PlanEntry] = []
        self._target = target

    def emit_copy(
        self, source: StridedView, group: Group, destination: StridedView | None = None
    ) -> StridedView:
        """Emit a copy of `source` to `destination`, by default a new dense block, and return it."""
        element_count = math.prod(size for size, _ in source.dims)
        destination = destination or make_dense_view(element_count, source.dtype)
        builder = ExpressionBuilder()
        if is_transposed(source) and destination.is_dense:
            builder.add_node(Opcode.ACCUMULATOR, source.dtype)
            block_size = min(self._target.count_lanes(source.dtype), 16)
            transpose = TransposeKernel(source.dims, source.dtype, block_size)
            call = make_call(transpose, builder, destination, element_count, (group,), [source])
        else:
            builder.add_access(source)
            loop_nest = make_map_kernel(builder, destination, element_count)
            call = make_call(loop_nest, builder, destination, element_count, (group,))
        self.entries.append(call)
        return destination


def make_map_kernel(
    builder: ExpressionBuilder, destination: StridedView, element_count: int
) -> MapKernel:
    """Put several short rows in one work item, as addressing a row costs more than moving it."""
    width = builder.compute_row_width(element_count, destination.dims)
    views = destination, *builder.views.values()
    row_count, row_bytes = element_count // width, width * destination.dtype.itemsize
    max_rows = min(256 // row_bytes, 64 // len(builder.nodes), 16) if element_count >= 1024 else 1
    for rows_per_item in range(max_rows, 1, -1):
        shape = row_count // rows_per_item, rows_per_item, width
        if row_count % rows_per_item == 0 and all(
            split_dims_by_axis(view.dims, shape) for view in views if view.dims
        ):
            return MapKernel(row_count, width, rows_per_item)
    return MapKernel(row_count, width)
