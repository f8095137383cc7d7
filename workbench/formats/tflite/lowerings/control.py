"""Control flow, subgraph calls and resource variables."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from workbench import limits
from workbench.core.dtypes import BOOL, INT32
from workbench.core.graph import Operand, Value
from workbench.core.op_definition import require
from workbench.errors import InvalidModelError, UnsupportedError
from workbench.formats.tflite.lowerings.operands import get_int, get_output_tensor, get_zero_value
from workbench.formats.tflite.lowerings.registry import lowers
from workbench.graph import Network, Shape, Tensor
from workbench.graph.tensor import format_spec
from workbench.lowering.context import DataDependentError, LoweringContext
from workbench.lowering.lowerer import lower


class ResourceKey(NamedTuple):
    """The key of a resource variable's state."""

    container: str
    name: str

    def __str__(self) -> str:
        return f"{self.container}/{self.name}" if self.container else self.name


# A handle is the resource's index in this list, which all graphs of a network share.
_RESOURCES: WeakKeyDictionary[Network, list[ResourceKey]] = WeakKeyDictionary()


def _get_input_values(ctx: LoweringContext, start_index: int = 0) -> list[np.ndarray]:
    return [ctx.constant(index) for index in range(start_index, len(ctx.op.inputs))]


def _check_subgraph_types(
    ctx: LoweringContext, role: str, inputs: list[Tensor], outputs: list[Tensor] | None
) -> None:
    """Check the types of the subgraph `role`. `outputs=None` expects one bool, as a condition."""
    graph = ctx.get_subgraph(role)
    sides = (("input", inputs, graph.inputs), ("output", outputs, graph.outputs))
    for side, op_tensors, graph_tensors in sides:
        expected = ["bool"] if op_tensors is None else [tensor.type_name for tensor in op_tensors]
        actual = [tensor.type_name for tensor in graph_tensors]
        require(
            actual == expected, f"the {role} subgraph has {side} types {actual}, not {expected}."
        )


def _evaluate_condition(condition: Operand) -> bool:
    if condition.dtype != BOOL or condition.size != 1:
        raise InvalidModelError(f"the condition must be one bool, got {format_spec(condition)}.")
    if isinstance(condition, Value):
        raise DataDependentError("the condition depends on values.")
    return bool(condition.item())


@lowers("IF")
def lower_if(ctx: LoweringContext) -> list[np.ndarray]:
    for role in ("then", "else"):
        _check_subgraph_types(ctx, role, ctx.op.operands[1:], ctx.op.outputs)
    return ctx.run(
        "then" if _evaluate_condition(ctx.constant(0)) else "else", _get_input_values(ctx, 1)
    )


@lowers("WHILE")
def lower_while(ctx: LoweringContext) -> list[Operand]:
    """Unroll a loop whose trip count is constant, as in Keras's recurrent layers, or run it."""
    _check_subgraph_types(ctx, "cond", ctx.op.operands, None)
    _check_subgraph_types(ctx, "body", ctx.op.operands, ctx.op.operands)

    def execute_loop(is_inline: bool) -> list[Operand]:
        values: list[Any] = ctx.inputs() if is_inline else _get_input_values(ctx)
        iteration_count = 0

        def call_subgraph(role: str) -> list[Any]:
            if not is_inline:
                return ctx.run(role, values)
            ctx.check_unroll_limit(role, iteration_count)
            return ctx.inline(role, values)

        while _evaluate_condition(call_subgraph("cond")[0]):
            iteration_count += 1
            limits.check("loop_iterations", iteration_count, "the number of iterations")
            values = call_subgraph("body")
        return values

    return ctx.inline_or_interpret(execute_loop)


@lowers("STABLEHLO_COMPOSITE")
def lower_composite(ctx: LoweringContext) -> list[Operand]:
    """Inline the decomposition subgraph. The attributes only name the pattern for accelerators."""
    for hint in ("name", "version", "composite_attributes", "composite_attributes_format"):
        ctx.get_attribute(hint, None)
    return ctx.inline("decomposition", ctx.inputs())


@lowers("CALL_ONCE")
def lower_call_once(ctx: LoweringContext) -> list[Operand]:
    """Use the init subgraph's assignments as the variables' initial values, also after a reset."""
    _check_subgraph_types(ctx, "init", [], [])
    init_graph = lower(
        ctx.network, ctx.get_subgraph("init"), exact=ctx.exact, rounding=ctx.rounding
    )
    for state, value in zip(init_graph.state, init_graph.outputs, strict=True):
        if not isinstance(value, np.ndarray):
            raise UnsupportedError(f"the initial value of variable {state.key} is not a constant.")
        ctx.read_state(state.key, value)
    return []


@lowers("VAR_HANDLE")
def lower_var_handle(ctx: LoweringContext) -> np.ndarray:
    resource = ResourceKey(ctx.get_attribute("container", ""), ctx.get_attribute("shared_name", ""))
    resources = _RESOURCES.setdefault(ctx.network, [])
    if resource not in resources:
        resources.append(resource)
    require(
        get_output_tensor(ctx).size == 1,
        f"the output must be one handle, got shape {get_output_tensor(ctx).shape}.",
    )
    return np.full(get_output_tensor(ctx).shape, resources.index(resource), INT32)


def _read_resource(
    ctx: LoweringContext, shape: Shape, tensor: Tensor
) -> tuple[ResourceKey, Operand]:
    """Return the key and the current value of the variable whose handle is input 0."""
    resources, handle = _RESOURCES.get(ctx.network, []), get_int(ctx, 0)
    require(0 <= handle < len(resources), f"input 0 is {handle}, which is not a variable's handle.")
    initial = np.full(shape, get_zero_value(tensor), tensor.dtype)
    return resources[handle], ctx.read_state(resources[handle], initial)


@lowers("READ_VARIABLE")
def lower_read_variable(ctx: LoweringContext) -> Operand:
    return _read_resource(ctx, get_output_tensor(ctx).shape, get_output_tensor(ctx))[1]


@lowers("ASSIGN_VARIABLE")
def lower_assign_variable(ctx: LoweringContext) -> list[Operand]:
    value = ctx.input(1)
    ctx.write_state(_read_resource(ctx, value.shape, ctx.get_tensor(1))[0], value)
    return []
