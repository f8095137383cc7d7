"""Operator fusion, so that accumulators are never stored to memory.

A fusion group is an accumulating op with its RESCALE and CLAMP, or a quantized ADD, SUB or MUL with
those and the RESCALEs that widen its operands.
"""

from dataclasses import replace

from workbench.core.dtypes import INT32
from workbench.formats.tosa.declarations import CONVOLUTIONS
from workbench.formats.tosa.format_data import TosaOpData
from workbench.graph import Graph, Op, Tensor
from workbench.lowering.format import OpGroup

_ACCUMULATING_OPS = (*CONVOLUTIONS, "MATMUL")
_ARITHMETIC_OPS = ("ADD", "SUB", "MUL")


def find_op_groups(graph: Graph) -> list[OpGroup]:
    """Partition the ops. A group runs at its last member's index, when all its inputs are ready."""
    consumers, producers, outputs = graph.get_consumers(), graph.get_producers(), set(graph.outputs)
    candidates = {op for op in graph.ops if _can_fuse(op)}

    def has_single_use(tensor: Tensor) -> bool:
        return len(consumers[tensor]) == 1 and tensor not in outputs

    def match_consumer(op: Op, op_type: str) -> list[Op]:
        (result,) = op.outputs
        users = consumers[result] if has_single_use(result) else []
        return [
            user
            for user in users
            if user.type == op_type and user in candidates and result not in user.inputs[1:]
        ]

    def take_input_rescales(tensor: Tensor) -> list[Op]:
        chain = []
        while (op := producers.get(tensor)) in candidates and op and op.type == "RESCALE":
            if tensor.dtype != INT32 or not has_single_use(tensor):
                break
            candidates.remove(op)
            chain.append(op)
            tensor = op.operands[0]
        return chain

    groups = {op: OpGroup(op, (op,)) for op in graph.ops}
    for op in graph.ops:
        if op not in candidates or op.type not in (*_ACCUMULATING_OPS, *_ARITHMETIC_OPS):
            continue
        members = [op, *match_consumer(op, "RESCALE")]
        if op.type in _ARITHMETIC_OPS:
            if len(members) == 1:
                continue
            members[:0] = [rescale for x in op.operands[:2] for rescale in take_input_rescales(x)]
        members += match_consumer(members[-1], "CLAMP")
        members.sort(key=lambda member: member.index)
        candidates.difference_update(members)
        for member in members[:-1]:
            del groups[member]
        if len(members) > 1:
            groups[members[-1]] = OpGroup(_make_fused_op(op, members), tuple(members))
    return list(groups.values())


def _can_fuse(op: Op) -> bool:
    # A variable may change between two members, and an unknown attribute must be reported by name.
    is_stateless = not any(tensor.is_variable for tensor in (*op.operands, *op.outputs))
    is_known = not op.is_custom and "unknown" not in op.attributes
    return is_stateless and is_known and len(op.outputs) == 1 and bool(op.inputs)


def _make_fused_op(anchor_op: Op, members: list[Op]) -> Op:
    internal_tensors = {member.outputs[0] for member in members}
    inputs = [
        tensor for member in members for tensor in member.inputs if tensor not in internal_tensors
    ]
    return replace(
        anchor_op,
        inputs=inputs,
        outputs=members[-1].outputs,
        format_data=TosaOpData(tuple(members)),
    )
