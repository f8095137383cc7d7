"""Lowers a core graph to layers, or refuses every op that has no kernel."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from workbench.backends.cortex_m import ops
from workbench.backends.cortex_m.layers import Layer
from workbench.backends.cortex_m.lowering.convolution import WEIGHTED_OPS, lower_weighted_op
from workbench.backends.cortex_m.lowering.signs import convert_to_signed
from workbench.backends.cortex_m.plan import LayerGraph
from workbench.core.graph import CoreGraph, Group, Node, Value
from workbench.errors import UnsupportedError
from workbench.graph import Op
from workbench.lowering.lowerer import make_unsupported_error


def lower_graph(graph: CoreGraph) -> LayerGraph:
    """Return the layers of `graph`, or raise one UnsupportedError for all unsupported ops."""
    lowering = GraphLowering(graph)
    layers: list[Layer] = []
    causes: dict[Op, str] = {}
    for group in graph.groups:
        try:
            layers += lowering.lower_group(group)
        except UnsupportedError as error:
            causes[group.op] = f"{error}."
    if causes:
        raise make_unsupported_error(causes)
    resolve = lowering.resolve_alias
    outputs = [resolve(out) if isinstance(out, Value) else out for out in graph.outputs]
    for layer in layers:
        layer.inputs = tuple(item._replace(value=resolve(item.value)) for item in layer.inputs)
    layers = list(convert_to_signed(layers))
    live_layers = _eliminate_dead_layers(layers, [x for x in outputs if isinstance(x, Value)])
    return LayerGraph(graph.inputs, outputs, live_layers, graph.state, lowering.aliases)


class GraphLowering:
    def __init__(self, graph: CoreGraph) -> None:
        self.aliases: dict[Value, Value] = {}
        self.tables = ops.fuse_tables(graph)
        self.producers = {value: node for node in graph.iterate_nodes() for value in node.outputs}
        self.consumers: dict[Value, list[Node]] = defaultdict(list)
        for node in graph.iterate_nodes():
            for value in (operand for operand in node.inputs if isinstance(operand, Value)):
                self.consumers[value].append(node)

    def resolve_alias(self, value: Value) -> Value:
        return self.aliases.get(value, value)

    def lower_group(self, group: Group) -> Iterator[Layer]:
        """Lower each weighted op to a layer, and pass the runs of nodes between them on."""
        if group in self.tables:
            yield from self.tables[group]
            return
        fused: set[Node] = set()
        pending: list[Node] = []
        for node in group.nodes:
            if node.op.name in WEIGHTED_OPS and not ops.is_window_sum(node):
                yield from self._lower_nodes(group, pending)
                source = node.inputs[0]
                producer = self.producers.get(source) if isinstance(source, Value) else None
                chain = self._list_chain(group, node)
                layers, fused_nodes = lower_weighted_op(group, node, chain, producer)
                fused.update(fused_nodes)
                pending = []
                yield from layers
            elif node not in fused:
                pending.append(node)
        yield from self._lower_nodes(group, pending)

    def _list_chain(self, group: Group, node: Node) -> list[Node]:
        chain: list[Node] = []
        while node.output not in group.outputs and len(self.consumers[node.output]) == 1:
            node = self.consumers[node.output][0]
            chain.append(node)
        return chain

    def _lower_nodes(self, group: Group, nodes: Sequence[Node]) -> list[Layer]:
        for node in nodes:
            if node.op.name == "reshape":
                (source,) = node.inputs
                assert isinstance(source, Value)
                self.aliases[node.output] = self.resolve_alias(source)
        members = set(nodes)
        outputs = [
            value
            for node in nodes
            for value in node.outputs
            if value in group.outputs or not members.issuperset(self.consumers[value])
        ]
        return ops.lower_nodes(group, nodes, outputs)


def _eliminate_dead_layers(layers: Sequence[Layer], outputs: Sequence[Value]) -> list[Layer]:
    live_values, live_layers = set(outputs), []
    for layer in reversed(layers):
        if layer.output in live_values:
            live_layers.append(layer)
            live_values.update(item.value for item in layer.inputs)
    return live_layers[::-1]
