"""Static analysis of a network by trial lowering: shapes, MACs, errors and unsupported ops."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from workbench.core.graph import Group, Spec
from workbench.errors import UnsupportedError, WorkbenchError
from workbench.graph import Graph, Network, Op, Shape, Tensor
from workbench.lowering.context import DataDependentError
from workbench.lowering.lowerer import (
    CustomLowerings,
    Lowerer,
    describe_missing_lowering,
    get_cause,
    get_declared_spec,
)
from workbench.utils.gc_utils import disable_gc


@dataclass
class NetworkAnalysis:
    macs: dict[Op, int] = field(default_factory=dict)
    unsupported_ops: dict[Op, str] = field(default_factory=dict)  # op → cause
    errors: list[WorkbenchError] = field(default_factory=list)  # validation errors
    groups: list[Group] = field(default_factory=list)  # of the first graph analyzed
    shapes: dict[Tensor, Shape] = field(default_factory=dict)  # inferred from the input shapes

    def count_macs(self, network: Network) -> int:
        """Sum the MACs of all graphs, except inlined subgraphs, which their callers include."""
        inlined_indices = {
            i for op, macs in self.macs.items() if macs for i in op.subgraphs.values()
        }
        inlined_graphs = {
            graph
            for i in inlined_indices
            for graph in _find_reachable_graphs(network, network.graphs[i])
        }
        return sum(self.macs[op] for g in network.graphs if g not in inlined_graphs for op in g.ops)


@disable_gc()
def analyze_network(
    network: Network,
    specs: Mapping[Tensor, Spec] | None = None,
    custom: CustomLowerings | None = None,
    entry: Graph | None = None,
) -> NetworkAnalysis:
    """Lower what can be lowered in `entry` and its subgraphs; by default, in all graphs."""
    analysis = NetworkAnalysis(macs=dict.fromkeys(network.iterate_ops(), 0))
    graphs = _find_reachable_graphs(network, entry) if entry else network.graphs
    subgraphs = {network.graphs[i] for op in network.iterate_ops() for i in op.subgraphs.values()}
    for graph in graphs:
        groups = _analyze_graph(
            Lowerer(network, custom=custom), graph, specs or {}, subgraphs, analysis
        )
        if graph is graphs[0]:
            analysis.groups = groups
    return analysis


def _analyze_graph(
    lowerer: Lowerer,
    graph: Graph,
    specs: Mapping[Tensor, Spec],
    subgraphs: set[Graph],
    analysis: NetworkAnalysis,
) -> list[Group]:
    # A subgraph's inputs may be constants or have other shapes when it is called, so its errors
    # are left to the format's own validation and to the run.
    is_entry = graph not in subgraphs
    unknown_shape_tensors = (
        set() if is_entry else {tensor for tensor in graph.inputs if not tensor.is_static}
    )
    for tensor in graph.inputs:
        lowerer.add_input(tensor, specs.get(tensor) or get_declared_spec(tensor))
    groups = []
    for op_group in lowerer.format.get_op_groups(lowerer.network, graph):
        op = op_group.op
        try:
            if lowerer.get_lowering(op) is None:
                raise UnsupportedError(f"{op}: {describe_missing_lowering(op)}")
            if not unknown_shape_tensors.isdisjoint(op.operands):
                raise DataDependentError
            group = lowerer.add_op_group(op_group, lambda _: False)
        except WorkbenchError as error:
            if type(error) is UnsupportedError:
                analysis.unsupported_ops[get_anchor_op(*op_group)] = get_cause(op, error)
            elif is_entry and not isinstance(error, DataDependentError):
                analysis.errors.append(lowerer.add_dynamic_shape_hint(error, graph))
            for tensor in op.outputs:
                lowerer.add_placeholder(tensor, get_declared_spec(tensor))
            unknown_shape_tensors.update(tensor for tensor in op.outputs if not tensor.is_static)
        else:
            groups.append(group)
            analysis.macs[get_anchor_op(op_group.op, op_group.members)] = group.macs
            analysis.shapes.update(
                {tensor: operand.shape for tensor, operand in group.results.items()}
            )
    return groups


def get_anchor_op(op: Op, members: Sequence[Op]) -> Op:
    """Return the member of a fusion group to which its cost and error are attributed."""
    return next((member for member in members if member.index == op.index), members[-1])


def _find_reachable_graphs(network: Network, entry: Graph) -> list[Graph]:
    graphs = [entry]
    for graph in graphs:
        targets = {network.graphs[i]: None for op in graph.ops for i in op.subgraphs.values()}
        graphs += [target for target in targets if target not in graphs]
    return graphs
