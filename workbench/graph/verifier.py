"""Structural verification of a model graph."""

from workbench import limits
from workbench.errors import InvalidModelError, ModelFileError
from workbench.graph import Graph, Network


def verify_network(network: Network) -> None:
    """Check the structural invariants on which views, memory planning and execution depend.

    Raises:
        ModelFileError: The network has no graph.
        InvalidModelError: Ops are not in topological order, or a subgraph index is out of range.
        LimitError: The op count, a tensor's size or the subgraph depth exceeds its limit.
    """
    if not network.graphs:
        raise ModelFileError("the file has no graph.")
    limits.check("ops", sum(len(graph.ops) for graph in network.graphs), "the number of ops")
    for graph in network.graphs:
        for tensor in graph.tensors:
            if tensor.nbytes > limits.tensor_bytes:
                limits.check("tensor_bytes", tensor.nbytes, f"the size in bytes of {tensor}")
        _check_topological_order(graph)
    _check_nesting(network)


def _check_topological_order(graph: Graph) -> None:
    first_producers = {
        tensor: position
        for position, op in reversed(list(enumerate(graph.ops)))
        for tensor in op.outputs
    }
    inputs = set(graph.inputs)
    for position, op in enumerate(graph.ops):
        for tensor in op.operands:
            has_initial_value = tensor in inputs or tensor.is_variable or tensor.data is not None
            if first_producers.get(tensor, -1) >= position and not has_initial_value:
                producer = graph.ops[first_producers[tensor]]
                raise InvalidModelError(
                    f"{op} reads tensor {tensor.index} before {producer} writes it: the graph "
                    "has a cycle or is out of order. Convert the model again."
                )


def _check_nesting(network: Network) -> None:
    """Traverse subgraph calls breadth first, so that recursion stops at the nesting limit."""
    callees = [{i for op in graph.ops for i in op.subgraphs.values()} for graph in network.graphs]
    level = set(range(len(callees)))
    if missing := set[int]().union(*callees) - level:
        raise InvalidModelError(f"an op calls subgraph {min(missing)}, which is not in the file.")
    depth = 0
    while level := {target for index in level for target in callees[index]}:
        depth += 1
        limits.check("nesting", depth, "the subgraph nesting depth (does a subgraph call itself?)")
