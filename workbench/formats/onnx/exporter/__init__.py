"""Exports a core graph as an ONNX model, for the onnxruntime backend and for `save`."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, helper

from workbench.core.graph import CoreGraph, Group, Node, Operand, Spec, Value
from workbench.formats.onnx.exporter import elementwise, layers, movement, quantization
from workbench.formats.onnx.exporter.emitter import (
    EMIT_FUNCTIONS,
    OnnxEmitter,
    OnnxOperand,
    OnnxValue,
    to_element_type,
)
from workbench.lowering.lowerer import make_unsupported_error

__all__ = ["CoreGraphExporter", "elementwise", "layers", "movement", "quantization"]


class CoreGraphExporter:
    """Emits the ONNX nodes of a core graph. The node names of group N start with "N/"."""

    def __init__(self, graph: CoreGraph, emitter: OnnxEmitter, input_names: Sequence[str]) -> None:
        _check_exportable(graph)
        self._emitter = emitter
        self._inputs = dict(zip(input_names, graph.inputs, strict=True))
        self._value_map: dict[Value, OnnxOperand] = {
            value: OnnxValue(name, value.dtype, value.shape) for name, value in self._inputs.items()
        }
        for position, group in enumerate(graph.groups):
            emitter.begin_group(str(position), group)
            for node in group.nodes:
                self._value_map.update(zip(node.outputs, self._emit_node(node), strict=True))

    def _map_operand(self, operand: Operand) -> OnnxOperand:
        return self._value_map[operand] if isinstance(operand, Value) else operand

    def _emit_node(self, node: Node) -> list[OnnxOperand]:
        if not any(value.size for value in node.outputs):
            return [np.empty(value.shape, value.dtype) for value in node.outputs]
        operands = [
            None if operand is None else self._map_operand(operand) for operand in node.inputs
        ]
        out = Spec(node.output.shape, node.output.dtype)
        attributes = {name: self._map_operand(value) for name, value in node.attributes.items()}
        emitted = EMIT_FUNCTIONS[node.op.name](self._emitter, out, *operands, **attributes)
        results = zip(
            emitted if isinstance(emitted, list) else [emitted], node.outputs, strict=True
        )
        return [self._emitter.cast(result, value.dtype) for result, value in results]

    def build_model(self, outputs: Mapping[str, Operand], name: str = "core") -> ModelProto:
        """Build the model that computes `outputs`, whose keys become its output names."""
        emitter = self._emitter
        value_names = {
            key: emitter.materialize(self._map_operand(operand)).name
            for key, operand in outputs.items()
        }
        identities = [
            helper.make_node("Identity", [value_name], [key])
            for key, value_name in value_names.items()
        ]
        nodes, live_names = _eliminate_dead_nodes([*emitter.nodes, *identities], outputs)
        graph = helper.make_graph(
            nodes,
            name,
            [_make_value_info(*item) for item in self._inputs.items()],
            [_make_value_info(*item) for item in outputs.items()],
            [tensor for tensor in emitter.initializers if tensor.name in live_names],
        )
        opsets = [helper.make_opsetid("", emitter.opset)]
        version = helper.find_min_ir_version_for(opsets)
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=version, producer_name="edge-workbench"
        )


def format_unsupported_ops(group: Group) -> str:
    """Return the names of the core ops in `group` that cannot be exported, comma-separated."""
    return ", ".join(sorted({node.op.name for node in group.nodes} - EMIT_FUNCTIONS.keys()))


def _check_exportable(graph: CoreGraph) -> None:
    causes = {
        group.op: f"ONNX cannot express the core op {names}. Run it on another backend."
        for group in graph.groups
        if (names := format_unsupported_ops(group))
    }
    if causes:
        raise make_unsupported_error(causes)


def _eliminate_dead_nodes(
    nodes: list[NodeProto], outputs: Iterable[str]
) -> tuple[list[NodeProto], set[str]]:
    """Return the nodes that `outputs` depend on, and the names of the live values."""
    live_nodes, live_names = [], set(outputs)
    for node in reversed(nodes):
        if not live_names.isdisjoint(node.output):
            live_nodes.append(node)
            live_names.update(node.input)
    return live_nodes[::-1], live_names


def _make_value_info(name: str, operand: Operand) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, to_element_type(operand.dtype), operand.shape)
