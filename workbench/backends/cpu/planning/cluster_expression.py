"""Translates the ops of a fusion cluster into one elementwise expression."""

import numpy as np

from workbench.backends.cpu.codegen.opcodes import ImmediateAttributes, LookupAttributes, Opcode
from workbench.backends.cpu.kernels.transpose import is_transposed
from workbench.backends.cpu.low_level_ir import AssertAttributes, LowLevelOp
from workbench.backends.cpu.planning.execution_plan import ErrorTable
from workbench.backends.cpu.planning.expression_builder import ExpressionBuilder
from workbench.backends.cpu.planning.fusion import (
    FusionCluster,
    get_iteration_shape,
    get_streamed_operands,
)
from workbench.backends.cpu.planning.view_folding import ViewFolder
from workbench.backends.cpu.strided_view import merge_dims
from workbench.core.graph import Operand, Value

# A scalar constant operand of these becomes an immediate, which saves far more than a load.
_SHIFT_OPCODES = frozenset(
    {Opcode.ARITHMETIC_RIGHT_SHIFT, Opcode.LOGICAL_LEFT_SHIFT, Opcode.LOGICAL_RIGHT_SHIFT}
)
# These only decide where their operand is stored, which is the loop nest's job.
_PASS_THROUGH_OPCODES = frozenset({Opcode.INSERT, Opcode.REDUCE, Opcode.RESHAPE, Opcode.SCATTER})


def build_cluster_expression(
    cluster: FusionCluster, views: ViewFolder
) -> tuple[ExpressionBuilder, ErrorTable]:
    """Return the expression of `cluster`, and the errors that its nodes may report."""
    builder = ExpressionBuilder()
    errors: ErrorTable = {}
    node_indices: dict[Value, int] = {}

    def add_operand(op: LowLevelOp, operand: Operand) -> int:
        if op.opcode in _SHIFT_OPCODES and isinstance(operand, np.ndarray) and operand.size == 1:
            attributes = ImmediateAttributes(operand.item())
            return builder.add_node(Opcode.IMMEDIATE, operand.dtype, attributes=attributes)
        if not isinstance(operand, Value) or operand.size != cluster.element_count:
            return builder.add_access(views.broadcast(operand, get_iteration_shape(op)))
        if operand not in node_indices:
            view = views.get_view(operand)
            view = views.materialize(operand) if is_transposed(view) else view
            node_indices[operand] = builder.add_access(view)
        return node_indices[operand]

    for op in reversed(cluster.ops):
        operands = [add_operand(op, operand) for operand in get_streamed_operands(op)]
        node_index = node_indices[op.result] = _add_op(builder, views, op, operands)
        if (message := _get_error_message(op)) is not None:
            errors[node_index + 1] = op.group, message
    return builder, errors


def format_index_error(axis_size: int) -> str:
    return f"an index is out of range for an axis of size {axis_size}."


def _get_error_message(op: LowLevelOp) -> str | None:
    if op.opcode == Opcode.GATHER:
        return format_index_error(op.operands[0].shape[1])
    if op.opcode == Opcode.ASSERT:
        return AssertAttributes.from_op(op).message
    if op.opcode in (Opcode.INTDIV, Opcode.FMOD):
        divisor = op.operands[-1]
        if isinstance(divisor, Value) or not divisor.all():
            return "an integer is divided by zero."
    return None


def _add_op(
    builder: ExpressionBuilder, views: ViewFolder, op: LowLevelOp, operands: list[int]
) -> int:
    """Add the nodes of `op`, whose streamed operands are the nodes `operands`. Return the last."""
    dtype = op.result.dtype
    if op.opcode in _PASS_THROUGH_OPCODES:
        return operands[0]
    match op.opcode:
        case Opcode.LOOP_NEST:
            return builder.add_node(Opcode.ACCUMULATOR, dtype)
        case Opcode.GATHER:
            return _add_gather(builder, views, op)
        case Opcode.TABLE | Opcode.BYTE_LOOKUP:
            table = views.materialize(op.operands[0])._replace(dims=())
            opcode = Opcode.LOOKUP if op.opcode == Opcode.TABLE else op.opcode
            return builder.add_node(
                opcode, dtype, builder.add_access(table, Opcode.ADDRESS), *operands
            )
        case Opcode.SCALE:
            x, *constants = operands
            prepared = builder.add_node(Opcode.SCALE_CONSTANTS, op.operands[0].dtype, *constants)
            return builder.add_node(Opcode.SCALE, dtype, x, prepared)
        case Opcode.ASSERT:  # without its message, which must not affect the kernel's cache key
            return builder.add_node(Opcode.ASSERT, dtype, *operands)
        case _:
            return builder.add_node(op.opcode, dtype, *operands, attributes=op.attributes)


def _add_gather(builder: ExpressionBuilder, views: ViewFolder, op: LowLevelOp) -> int:
    values, indices = op.operands
    (batch, row_count, width), index_count = values.shape, indices.shape[1]
    dims = merge_dims([(batch, row_count * width), (index_count, 0), (width, 1)])
    address = builder.add_access(views.materialize(values)._replace(dims=dims), Opcode.ADDRESS)
    view = views.get_view(indices)
    index = builder.add_access(view._replace(dims=merge_dims([*view.dims, (width, 0)])))
    is_safe = isinstance(indices, np.ndarray) and indices.min() >= 0 and indices.max() < row_count
    attributes = LookupAttributes(None if is_safe else row_count, width)
    return builder.add_node(Opcode.LOOKUP, values.dtype, address, index, attributes=attributes)
