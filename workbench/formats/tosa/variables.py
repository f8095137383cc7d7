"""Variables: tensors that persist between runs, and that blocks share by name."""

from collections.abc import Sequence

import numpy as np

from workbench.core.graph import Operand
from workbench.core.op_definition import require
from workbench.errors import UnpredictableError
from workbench.formats.tosa.format_data import get_op_data, get_tensor_data
from workbench.graph import Graph, Op, Tensor
from workbench.lowering.context import LoweringContext


def normalize_variable_access(op: Op) -> Op:
    """Retype an IDENTITY on a variable as a read or write. A write has its variable as input 1."""
    if op.is_custom or op.type not in ("IDENTITY", "VARIABLE_WRITE") or len(op.outputs) != 1:
        return op
    if op.outputs[0].is_variable:
        op.type, op.inputs, op.outputs = "VARIABLE_WRITE", [*op.inputs, *op.outputs], []
    elif any(tensor.is_variable for tensor in op.operands):
        op.type = "VARIABLE_READ"
    return op


def link_variables(graphs: Sequence[Graph]) -> None:
    """Link each variable to the first declaration of its name, and mark uninitialized reads."""
    declarations: dict[str, tuple[int, int]] = {}
    for graph_index, graph in enumerate(graphs):
        for tensor in (tensor for tensor in graph.tensors if tensor.is_variable):
            tensor_data = get_tensor_data(tensor)
            name = tensor_data.variable_name
            tensor_data.declaration = declarations.setdefault(name, (graph_index, tensor.index))
            declared = _get_declaration(graphs, tensor)
            is_same = (declared.shape, declared.type_name) == (tensor.shape, tensor.type_name)
            require(is_same, f"the variable {name} is declared with two shapes or types.")
            declared.data = tensor.data if declared.data is None else declared.data
    written_names: set[str] = set()
    for op in graphs[0].ops if graphs else ():
        if op.subgraphs:  # a subgraph may write any variable
            break
        variables = [tensor for tensor in op.operands if tensor.is_variable]
        if op.type == "VARIABLE_WRITE" and variables:
            written_names.add(get_tensor_data(variables.pop()).variable_name)
        for tensor in variables:
            name = get_tensor_data(tensor).variable_name
            if tensor.data is None and name not in written_names:
                get_op_data(op).uninitialized_variable = name


def _get_declaration(graphs: Sequence[Graph], variable: Tensor) -> Tensor:
    graph_index, tensor_index = get_tensor_data(variable).declaration
    return graphs[graph_index].tensors[tensor_index]


def read_variable(ctx: LoweringContext, variable: Tensor) -> Operand:
    if (name := get_op_data(ctx.op).uninitialized_variable) is not None:
        raise UnpredictableError(
            f"the variable {name} has no initial value, and is read before it is written."
        )
    declared = _get_declaration(ctx.network.graphs, variable)
    initial = np.zeros(declared.shape, declared.dtype) if declared.data is None else declared.data
    return ctx.read_state(declared, initial)


def write_variable(ctx: LoweringContext, variable: Tensor, value: Operand) -> None:
    require(variable.is_variable, f"{variable.name} is not a variable.")
    read_variable(ctx, variable)
    ctx.write_state(_get_declaration(ctx.network.graphs, variable), value)
