"""Static validation of every op in every block against TOSA's rules."""

from contextlib import suppress

from workbench.errors import InvalidModelError, UnpredictableError, UnsupportedError, prefix_errors
from workbench.formats.tosa.declarations import check_operands
from workbench.formats.tosa.format_data import get_tensor_data
from workbench.formats.tosa.storage import get_type_name
from workbench.formats.tosa.verifier import error_if
from workbench.graph import Graph, Network
from workbench.lowering.lowerer import Lowerer, get_declared_spec


def validate_network(network: Network) -> None:
    _validate_block(network, network.main)
    for graph in network.graphs[1:]:
        with prefix_errors(f"block {graph.name}"):
            _validate_block(network, graph)


def _validate_block(network: Network, graph: Graph) -> None:
    """Validate `graph`. For an op with dynamic sizes, check the operand lists only."""
    lowerer = Lowerer(network)
    for tensor in graph.inputs:
        lowerer.add_placeholder(tensor, get_declared_spec(tensor))
    for op in graph.ops:
        is_redefined = any(tensor in lowerer.values for tensor in op.outputs)
        # Only a run raises these two: the graph is valid, and may never execute the op.
        with suppress(UnsupportedError, UnpredictableError):
            if lowerer.get_lowering(op) and all(tensor.is_static for tensor in op.operands):
                lowerer.lower_op(op)
            elif lowerer.get_lowering(op):
                with prefix_errors(op):
                    check_operands(op)
        with prefix_errors(op):
            error_if(is_redefined, "WrongOutputList", "the output is also written elsewhere")
        for tensor in op.outputs:
            if tensor not in lowerer.values:
                lowerer.add_placeholder(tensor, get_declared_spec(tensor))
    for tensor in graph.tensors:
        if sizes := get_tensor_data(tensor).invalid_shape:
            raise InvalidModelError(f"the shape {sizes} of {tensor.name} has a negative size.")
    for side, tensors in (("Input", graph.inputs), ("Output", graph.outputs)):
        for tensor in tensors:
            cause = f"the block's {side.lower()} {tensor.name} is not declared"
            error_if(get_type_name(tensor) == "UNDECLARED", f"Wrong{side}List", cause)
            lowerer.get_lazy_operand(tensor)
