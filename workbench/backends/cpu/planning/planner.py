"""Plans a lowered graph: chooses the loop nest of each fusion cluster, and emits its call."""

import math

import numpy as np

from workbench.backends.cpu.codegen.kernel import LoopNest, fit_lanes
from workbench.backends.cpu.codegen.opcodes import Opcode
from workbench.backends.cpu.kernels.elements import (
    ColumnReduceKernel,
    RowReduceKernel,
    ScatterKernel,
)
from workbench.backends.cpu.kernels.winograd import WinogradKernel
from workbench.backends.cpu.low_level_ir import (
    VIEW_OPCODES,
    FallbackAttributes,
    LoopNestAttributes,
    LowLevelBuilder,
    LowLevelOp,
    ReduceAttributes,
)
from workbench.backends.cpu.planning.band_scheduling import schedule_bands
from workbench.backends.cpu.planning.buffer_allocation import assign_offsets
from workbench.backends.cpu.planning.call_emission import CallEmitter, make_call, make_map_kernel
from workbench.backends.cpu.planning.cluster_expression import (
    build_cluster_expression,
    format_index_error,
)
from workbench.backends.cpu.planning.execution_plan import (
    NON_FINITE_MESSAGE,
    ExecutionPlan,
    HostCallback,
    list_views,
)
from workbench.backends.cpu.planning.expression_builder import ExpressionBuilder
from workbench.backends.cpu.planning.fusion import FusionCluster, fuse_ops
from workbench.backends.cpu.planning.view_folding import ViewFolder
from workbench.backends.cpu.strided_view import (
    ArenaBlock,
    StridedView,
    get_innermost_dim,
    make_dense_view,
    merge_dims,
)
from workbench.core.graph import CoreGraph, Group, Value


def plan_graph(graph: CoreGraph, lowered: LowLevelBuilder, stepwise: bool) -> ExecutionPlan:
    """Plan the ops of `lowered`. If `stepwise`, each group is unfused and ends with a callback."""
    planner, lookup = ClusterPlanner(lowered), lowered.lookup_value
    views = planner.views
    inputs = [views.allocate(lookup(value)) for value in graph.inputs]
    results = [lookup(output) for output in graph.outputs]
    group_outputs = [value for group in graph.groups for value in group.outputs]
    captured = map(lookup, group_outputs if stepwise else ())
    stored_values = {x for x in (*results, *captured) if isinstance(x, Value)}
    clusters: dict[Group, list[FusionCluster]] = {}
    for cluster in fuse_ops(lowered.ops, stored_values):
        clusters.setdefault(cluster.root.group, []).append(cluster)
    for group in graph.groups:
        for cluster in clusters.get(group, ()):
            planner.add_cluster(cluster)
        if stepwise:
            output_views = {value: views.get_view(lookup(value)) for value in group.outputs}
            planner.emitter.entries.append(HostCallback(group, False, output_views, {}))
    outputs = [views.get_view(x) if stepwise else views.materialize(x) for x in results]
    entries = planner.emitter.entries
    if lowered.thread_count == 1 and not stepwise:  # threads split the rows among their caches
        entries = schedule_bands(entries, outputs)
    blocks, arena_bytes = assign_offsets([inputs, *map(list_views, entries), outputs])
    offsets = {}
    for value in (*graph.inputs, *group_outputs):
        operand = lookup(value)
        view = views.value_views.get(operand) if isinstance(operand, Value) else None
        if view and view.is_dense and isinstance(view.base, ArenaBlock) and view.base in blocks:
            offsets[value] = view.base.offset + view.start * view.dtype.itemsize
    return ExecutionPlan(entries, inputs, outputs, offsets, arena_bytes)


class ClusterPlanner:
    def __init__(self, lowered: LowLevelBuilder) -> None:
        self._target, self._absorbed_groups = lowered.target, lowered.absorbed_groups
        self.emitter = CallEmitter(lowered.target)
        self.views = ViewFolder(self.emitter)

    def add_cluster(self, cluster: FusionCluster) -> None:
        root = cluster.root
        self.views.begin_op(root)
        if root.opcode == Opcode.FALLBACK:
            self._add_fallback(root)
        elif root.opcode in VIEW_OPCODES:
            self.views.fold_view_op(root)
        elif all(op.opcode == Opcode.RESHAPE for op in cluster.ops):
            self.views.fold_reshape(cluster.ops[-1].operands[0], root.result)
        else:
            self._add_kernel_call(cluster)

    def _add_fallback(self, op: LowLevelOp) -> None:
        group, results = op.group, FallbackAttributes.from_op(op).results
        inputs = dict(zip(group.inputs, map(self.views.materialize, op.operands), strict=True))
        outputs = dict(zip(group.outputs, map(self.views.allocate, results), strict=True))
        self.emitter.entries.append(HostCallback(group, True, inputs, outputs))

    def _add_kernel_call(self, cluster: FusionCluster) -> None:
        root, element_count = cluster.root, cluster.element_count
        builder, errors = build_cluster_expression(cluster, self.views)
        loop_nest_status = len(builder.nodes) + 1  # follows the statuses of the nodes
        operands: list[StridedView] = []
        loop_nest: LoopNest | None = None
        if op := cluster.loop_nest_op:
            loop_nest = LoopNestAttributes.from_op(op).loop_nest
            operands = [self.views.materialize(operand) for operand in op.operands]
            self._fit_views_to_rows(builder, loop_nest.width, root.group)
            if isinstance(loop_nest, WinogradKernel) and loop_nest.reports_non_finite:
                errors[loop_nest_status] = root.group, NON_FINITE_MESSAGE
        elif root.opcode == Opcode.SCATTER:
            operands = [self.views.materialize(root.operands[0])]
            loop_nest = _make_scatter_kernel(root, builder)
            errors[loop_nest_status] = root.group, format_index_error(root.result.shape[1])
        elif root.opcode == Opcode.REDUCE:
            loop_nest = self._make_reduce_kernel(root, builder)
        destination = output = self.views.allocate_destination(root)
        loop_nest = loop_nest or make_map_kernel(builder, destination, element_count)
        if cluster.loop_nest_op and get_innermost_dim(destination.dims)[0] % loop_nest.width:
            output = make_dense_view(element_count, destination.dtype)  # a row would split
        groups = self._collect_groups(cluster)
        call = make_call(loop_nest, builder, output, element_count, groups, operands, errors)
        self.emitter.entries.append(call)
        if output is not destination:
            self.emitter.emit_copy(output, root.group, destination)

    def _collect_groups(self, cluster: FusionCluster) -> tuple[Group, ...]:
        """Return the groups that `cluster` does work for, that of its anchor op first."""
        ops = cluster.get_anchor_op(), *reversed(cluster.ops)
        groups = tuple(dict.fromkeys(op.group for op in ops))
        return groups + tuple(x for group in groups for x in self._absorbed_groups.get(group, ()))

    def _fit_views_to_rows(self, builder: ExpressionBuilder, width: int, group: Group) -> None:
        """Replace each view of `builder` whose stride changes within a row of `width` elements."""
        for node_index, view in list(builder.views.items()):
            length, stride = get_innermost_dim(view.dims)
            if not view.dims or not length % width:
                continue
            is_broadcast_row = stride == 1 and not any(outer for _, outer in view.dims[:-1])
            if not is_broadcast_row or width % length:
                builder.views[node_index] = self.emitter.emit_copy(view, group)
                continue
            if isinstance(view.base, np.ndarray):
                repeated = np.tile(view.base[view.start : view.start + length], width // length)
                row = StridedView(repeated, view.dtype, ())
            else:
                row = view._replace(dims=((width // length, 0), (length, 1)))
                row = self.emitter.emit_copy(row, group)
            row_count = math.prod(size for size, _ in view.dims) // width
            builder.views[node_index] = row._replace(dims=merge_dims([(row_count, 0), (width, 1)]))

    def _make_reduce_kernel(self, op: LowLevelOp, builder: ExpressionBuilder) -> LoopNest:
        attributes, shape = ReduceAttributes.from_op(op), op.operands[0].shape
        axis, reduce_op = attributes.axis, attributes.reduce_op
        outer, length, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        if inner == 1 and not attributes.is_cumulative:
            if op.result.dtype.kind == "f":  # a split row would be summed in another order
                self._fit_views_to_rows(builder, length, op.group)
            width = builder.compute_row_width(length)
            return RowReduceKernel(outer, length // width, width, reduce_op)
        width = builder.compute_row_width(inner)
        max_item_bytes = max(node.dtype.itemsize for node in builder.nodes)
        lanes = fit_lanes(4 * self._target.vector_bytes // max_item_bytes, width)
        return ColumnReduceKernel(
            outer, length, inner // width, width, lanes, reduce_op, attributes.is_cumulative
        )


def _make_scatter_kernel(op: LowLevelOp, builder: ExpressionBuilder) -> ScatterKernel:
    indices, updates = op.operands
    batch, update_count, length = updates.shape
    width, row_count = builder.compute_row_width(length), op.result.shape[1]
    return ScatterKernel(batch, row_count, update_count, length // width, width, indices.dtype)
