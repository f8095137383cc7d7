"""Lowerings of COND_IF and WHILE_LOOP."""

from collections.abc import Sequence
from itertools import count

from workbench import limits
from workbench.core.dtypes import BOOL
from workbench.core.graph import Operand, Value
from workbench.formats.tosa.call import OpCall
from workbench.formats.tosa.format_data import get_tensor_data
from workbench.formats.tosa.storage import get_type_name
from workbench.formats.tosa.verifier import error_if
from workbench.graph import Tensor


def _are_compatible(first: Tensor, second: Tensor) -> bool:
    if get_type_name(first) != get_type_name(second):
        return False
    if get_tensor_data(first).is_unranked or get_tensor_data(second).is_unranked:
        return True
    a, b = (tensor.signature or tensor.shape for tensor in (first, second))
    return len(a) == len(b) and all(m == n or -1 in (m, n) for m, n in zip(a, b, strict=True))


def _check_tensor_lists(
    expected: Sequence[Tensor], actual: Sequence[Tensor], rule: str, subject: str
) -> None:
    is_compatible = len(expected) == len(actual) and all(
        map(_are_compatible, expected, actual, strict=True)
    )
    error_if(not is_compatible, rule, f"{subject} differ in number, type or shape")


def _check_condition(tensors: Sequence[Tensor], prefix: str) -> None:
    is_bool = len(tensors) == 1 and tensors[0].dtype == BOOL
    error_if(not is_bool, f"{prefix}NotMatchingBool", "the condition is not one bool tensor")
    size = tensors[0].size
    error_if(size != 1, f"{prefix}ShapeNotSizeOne", f"the condition has {size} elements")


def lower_cond_if(call: OpCall) -> list[Operand]:
    ctx, (condition, *operands) = call.ctx, call.inputs
    _check_condition(call.tensors[:1], "CondIfCond")
    for role in ("then", "else"):
        branch = ctx.get_subgraph(role)
        sides = {
            "Input": (call.tensors[1:], branch.inputs),
            "Output": (call.op.outputs, branch.outputs),
        }
        for side, lists in sides.items():
            rule = f"CondIf{side}List{role.title()}GraphMismatch"
            _check_tensor_lists(
                *lists, rule, f"the {side.lower()}s of the op and of the {role} block"
            )
    role = "then" if call.get_constant(0).item() else "else"
    if isinstance(condition, Value) or any(op.subgraphs for op in ctx.get_subgraph(role).ops):
        return list(
            ctx.run(role, [call.get_constant(index) for index in range(1, len(call.inputs))])
        )
    return ctx.inline(role, operands)


def lower_while_loop(call: OpCall) -> list[Operand]:
    ctx, inputs = call.ctx, call.tensors
    cond_block, body = ctx.get_subgraph("cond"), ctx.get_subgraph("body")
    lists_by_rule = {
        "OutputList": (call.op.outputs, "outputs"),
        "CondGraph": (cond_block.inputs, "cond block's inputs"),
        "BodyGraphInput": (body.inputs, "body block's inputs"),
        "BodyGraphOutput": (body.outputs, "body block's outputs"),
    }
    for rule, (tensors, subject) in lists_by_rule.items():
        _check_tensor_lists(
            inputs, tensors, f"InputList{rule}Mismatch", f"the inputs and the {subject}"
        )
    _check_condition(cond_block.outputs, "CondGraphOutput")
    arrays = [call.get_constant(index) for index in range(len(inputs))]
    for iteration in count(1):
        if not ctx.run("cond", arrays)[0].item():
            break
        limits.check("loop_iterations", iteration, "the number of iterations")
        arrays = ctx.run("body", arrays)
    return list(arrays)
