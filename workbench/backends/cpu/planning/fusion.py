"""Operator fusion: which low-level ops share a kernel, so that intermediates stay in registers."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from workbench.backends.cpu.codegen.arithmetic import ELEMENTWISE_EMITTERS
from workbench.backends.cpu.codegen.opcodes import Opcode
from workbench.backends.cpu.codegen.transcendental import TRANSCENDENTAL_OPCODES
from workbench.backends.cpu.low_level_ir import InsertAttributes, LoopNestAttributes, LowLevelOp
from workbench.core.graph import Operand, Value
from workbench.graph import Shape

_MAX_CLUSTER_OPS = 96
_MAX_EPILOGUE_OPS = 32  # fewer, as an epilogue is emitted once for each row of a register tile
_ELEMENTWISE = frozenset({*ELEMENTWISE_EMITTERS, Opcode.RESHAPE, Opcode.TABLE})
_SINKS = frozenset({Opcode.REDUCE, Opcode.SCATTER})  # these iterate over their last operand
_CONSUMERS = _ELEMENTWISE | _SINKS | {Opcode.INSERT}
_PRODUCERS = _ELEMENTWISE | {Opcode.GATHER, Opcode.LOOP_NEST}
_REMOVABLE = (_ELEMENTWISE | {Opcode.INSERT}) - {Opcode.ASSERT, Opcode.FMOD, Opcode.INTDIV}
_ANCHORS = _SINKS | {Opcode.GATHER, Opcode.LOOP_NEST}
# These may be scalarized, or are long.
_NOT_IN_EPILOGUES = frozenset(
    {Opcode.GATHER, Opcode.TABLE, Opcode.ATAN2, Opcode.COS, Opcode.FMOD, Opcode.POW, Opcode.SIN}
)


@dataclass(eq=False)
class FusionCluster:
    """Ops that visit the same elements in the same order. Only the result of `root` is stored."""

    root: LowLevelOp
    element_count: int
    ops: list[LowLevelOp] = field(default_factory=list)  # in reverse execution order
    loop_nest_op: LowLevelOp | None = None
    can_be_epilogue: bool = True

    def add(self, op: LowLevelOp) -> None:
        self.ops.append(op)
        if op.opcode == Opcode.LOOP_NEST:
            self.loop_nest_op = op
        if op.opcode in _NOT_IN_EPILOGUES or op.opcode in _SINKS:
            self.can_be_epilogue = False

    def get_anchor_op(self) -> LowLevelOp:
        """Return the op with the cluster's loop nest, or else the first that is not a reshape."""
        return min(
            reversed(self.ops),
            key=lambda op: (op.opcode not in _ANCHORS, op.opcode == Opcode.RESHAPE),
        )

    def can_fuse(self, op: LowLevelOp) -> bool:
        if op.opcode not in _PRODUCERS or op.result.size != self.element_count:
            return False
        if self.loop_nest_op:
            # An operand from another group is stored, in that group's narrow dtype.
            is_same_group = any(op.group is member.group for member in self.ops)
            is_cheap = op.opcode != Opcode.LOOP_NEST and op.opcode not in _NOT_IN_EPILOGUES
            is_mask = op.opcode == Opcode.SELECT and not isinstance(op.operands[0], Value)
            return (is_same_group or is_mask) and is_cheap and len(self.ops) < _MAX_EPILOGUE_OPS
        if op.opcode == Opcode.LOOP_NEST:
            # A costly expression is faster in a kernel of its own, which fills its vectors.
            wastes_lanes = LoopNestAttributes.from_op(op).loop_nest.width < 8 and any(
                member.opcode in TRANSCENDENTAL_OPCODES for member in self.ops
            )
            return self.can_be_epilogue and not wastes_lanes and len(self.ops) < _MAX_EPILOGUE_OPS
        if self.root.opcode in _SINKS:
            # An earlier group's own kernel has longer rows, and its 8-bit result is cheap to store.
            is_narrowed = op.group is not self.root.group and op.result.dtype.itemsize == 1
            if op.opcode == Opcode.GATHER or is_narrowed:
                return False
        return len(self.ops) < _MAX_CLUSTER_OPS


def get_streamed_operands(op: LowLevelOp) -> Sequence[Operand]:
    """Return the operands that `op` reads element by element, in its iteration order."""
    if op.opcode in (Opcode.TABLE, Opcode.BYTE_LOOKUP, Opcode.SCATTER):
        return op.operands[1:]
    return op.operands if op.opcode in _CONSUMERS else ()


def get_iteration_shape(op: LowLevelOp) -> Shape:
    if op.opcode in _SINKS:
        return op.operands[-1].shape
    return InsertAttributes.from_op(op).shape if op.opcode == Opcode.INSERT else op.result.shape


def _rematerialize_deviations(
    ops: Sequence[LowLevelOp], stored_values: Collection[Value]
) -> list[LowLevelOp]:
    """Give each consumer of `x - statistic` its own copy of that op, so that none is stored.

    A normalization or a softmax stores `x` anyway, and a subtraction costs less than a store.
    """
    deviations: dict[Value, LowLevelOp] = {}
    for op in ops:
        for operand in op.operands[: len(op.operands) - len(get_streamed_operands(op))]:
            if isinstance(operand, Value):  # it must be in memory
                deviations.pop(operand, None)
        if (
            op.opcode == Opcode.SUB
            and op.result not in stored_values
            and all(isinstance(x, Value) and x not in deviations for x in op.operands)
            and op.operands[0].size == op.result.size > op.operands[1].size
        ):
            deviations[op.result] = op
    result: list[LowLevelOp] = []
    for op in ops:
        operands = {x: None for x in op.operands if isinstance(x, Value) and x in deviations}
        if operands:
            copies = {x: replace(deviations[x], result=replace(x)) for x in operands}
            result += copies.values()
            renamed = (
                copies[x].result if isinstance(x, Value) and x in copies else x for x in op.operands
            )
            op = replace(op, operands=tuple(renamed))
        result.append(op)  # an original that has no consumer left is dead code
    return result


def fuse_ops(ops: Sequence[LowLevelOp], stored_values: Collection[Value]) -> list[FusionCluster]:
    """Return clusters in execution order, after dead-code elimination.

    `stored_values` are never fused away.
    """
    clusters = []
    consumers: dict[Value, FusionCluster | None] = {}  # None if a value must be in memory
    for op in reversed(_rematerialize_deviations(ops, stored_values)):
        is_dead = op.result not in stored_values and op.result not in consumers
        if is_dead and op.opcode in _REMOVABLE:  # a lowering rule bypassed it
            continue
        cluster = None if op.result in stored_values else consumers.get(op.result)
        if cluster is None or not cluster.can_fuse(op):
            cluster = FusionCluster(op, math.prod(get_iteration_shape(op)))
            clusters.append(cluster)
        cluster.add(op)
        first_streamed = len(op.operands) - len(get_streamed_operands(op))
        for index, operand in enumerate(op.operands):
            if isinstance(operand, Value):
                is_fusible = index >= first_streamed and consumers.get(operand, cluster) is cluster
                consumers[operand] = cluster if is_fusible else None
    return clusters[::-1]
