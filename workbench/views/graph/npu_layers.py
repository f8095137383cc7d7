"""The layers of each `ethos-u` op as a subgraph, which the graph view opens."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from workbench.backends.npu.precompiled.description import describe_precompiled
from workbench.backends.npu.precompiled.layer_groups import GROUP_TYPE, group_layers
from workbench.backends.npu.precompiled.layers import Layer, LayerAnalysis
from workbench.backends.npu.stream.operation import ActivationFunction, DmaTransfer
from workbench.graph import Graph, Network, Op, Tensor
from workbench.graph.op_traits import OpFamily
from workbench.utils.formatting import format_si_count
from workbench.views.naming import get_op_families

_FAMILIES = {
    "CONVOLUTION": OpFamily.CONVOLUTION,
    "DEPTHWISE": OpFamily.DEPTHWISE,
    "COPY": OpFamily.DATA_MOVEMENT,
    **dict.fromkeys(("MAX_POOL", "AVERAGE_POOL", "REDUCE_SUM"), OpFamily.POOL),
}
_ATTRIBUTE_COLUMNS = "kernel", "stripes", "memory", "address", "bytes", "weight_bytes", "macs"
_CYCLES_COLUMN = "cycles (estimated)"


@dataclass(eq=False, repr=False)
class LayerNode(Op):
    """One layer or a group. It is labelled with `layer_indices`; its `name` holds its cycles."""

    layer_indices: range = range(0)


def expand_npu_ops(network: Network) -> tuple[list[Graph], dict[Op, str]]:
    """Return the graphs to draw, and the family of each of their ops."""
    model = describe_precompiled(network)
    if model is None:
        return network.graphs, get_op_families(network.format, network.iterate_ops())
    rows = model.table.astype(object).where(model.table.notna(), None).to_dict("records")
    layer_rows = {step.layer: row for step, row in zip(model.steps, rows, strict=True)}
    graphs, callers = list(network.graphs), {}
    for op, analysis in model.layer_analyses.items():
        callers[op] = replace(op, subgraphs={"layers": len(graphs)})
        graphs.append(_build_layer_graph(op, analysis, layer_rows))
    for index, graph in enumerate(network.graphs):
        graphs[index] = replace(graph, ops=[callers.get(op, op) for op in graph.ops])
    model_ops = (op for graph in graphs[: len(network.graphs)] for op in graph.ops)
    families = get_op_families(network.format, model_ops)
    for op in (op for graph in graphs[len(network.graphs) :] for op in graph.ops):
        families[op] = _FAMILIES.get(op.type, OpFamily.ELEMENTWISE).value
    return graphs, families


def _build_layer_graph(op: Op, analysis: LayerAnalysis, rows: dict[Layer | None, Any]) -> Graph:
    own_layers = set(analysis.layers)
    sources = [source for layer in analysis.layers for source in layer.sources]
    sources += [source for items in analysis.output_sources.values() for source in items]
    inputs = [source for source in dict.fromkeys(sources) if source not in own_layers]
    tensors = {item: _make_tensor(item, rows) for item in (*inputs, *analysis.layers)}
    outputs = {
        tensors[item.content]: None
        for item in analysis.buffers
        if item.later_reads and item.content in tensors
    }
    for output, items in analysis.output_sources.items():
        for source in items:
            outputs[tensors[source]] = None
            if source in own_layers:
                tensors[source].name = output.name
    ops: list[Op] = list(_iterate_nodes(analysis.layers, tensors, set(outputs), rows))
    graph_inputs = [tensors[tensor] for tensor in inputs]
    graph = Graph(f"layers of op {op.index}", [*tensors.values()], ops, graph_inputs, [*outputs])
    graph.renumber()
    return graph


def _iterate_nodes(
    layers: list[Layer],
    tensors: dict[Layer | Tensor, Tensor],
    outputs: set[Tensor],
    rows: dict[Layer | None, Any],
) -> Iterator[LayerNode]:
    last_readers = {source: index for index, layer in enumerate(layers) for source in layer.sources}
    for index, group in enumerate(group_layers(layers)):
        members = layers[group.start : group.stop]
        internal = set(members)
        sources = dict.fromkeys(source for layer in members for source in layer.sources)
        results = [
            tensors[layer]
            for layer in members
            if tensors[layer] in outputs or last_readers.get(layer, group.stop) >= group.stop
        ]
        cycles = sum(rows[layer][_CYCLES_COLUMN] for layer in members)
        if len(members) == 1:
            node_type, attributes = members[0].type, _list_attributes(members[0], rows[members[0]])
        else:
            types = ", ".join(layer.type for layer in members)
            node_type, attributes = GROUP_TYPE, {"layers": types, _CYCLES_COLUMN: cycles}
        yield LayerNode(
            index,
            node_type,
            [tensors[source] for source in sources if source not in internal],
            results,
            attributes,
            name=f"{format_si_count(cycles)} cycles (estimate)",
            layer_indices=group,
        )


def _make_tensor(source: Layer | Tensor, rows: dict[Layer | None, Any]) -> Tensor:
    if isinstance(source, Tensor):
        return replace(source)
    name = f"layer {rows[source]['layer']} of op {rows[source]['op']}"
    return Tensor(0, name, source.shape, source.dtype)


def _list_attributes(layer: Layer, row: dict[str, Any]) -> dict[str, Any]:
    names = (*_ATTRIBUTE_COLUMNS, _CYCLES_COLUMN)
    attributes = {name: row[name] for name in names if row[name] or name == "address"}
    attributes["first command"] = layer.commands[0]
    if not isinstance(layer.first, DmaTransfer):
        attributes["layout"] = layer.first.ofm.layout.name
        attributes["block"] = "×".join(map(str, layer.first.block))
        if layer.first.activation.function is not ActivationFunction.NONE:
            attributes["fused_activation_function"] = layer.first.activation.function.name
    return attributes
