"""Converts a network that was read from ONNX back to protocol buffers."""

from collections.abc import Container
from contextlib import suppress
from typing import Any

import numpy as np
from google.protobuf.message import EncodeError
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    ValueInfoProto,
    checker,
    helper,
    numpy_helper,
)

from workbench.errors import UnsupportedError
from workbench.formats.onnx.format_data import get_network_data, get_op_data, get_tensor_data
from workbench.formats.onnx.schemas import get_schema
from workbench.formats.onnx.storage import get_element_type
from workbench.graph import Graph, Network, Op, Tensor


def serialize_model(model: ModelProto) -> bytes:
    with suppress(EncodeError):  # computing the size first would cost as much as serializing
        data = model.SerializeToString()
        if len(data) <= checker.MAXIMUM_PROTOBUF:
            return data
    raise UnsupportedError("The model's weights exceed the 2 GiB limit of one .onnx file.")


def to_proto(network: Network) -> ModelProto:
    model = build_model_proto(network, network.main)
    model.doc_string = network.description
    for key, value in network.metadata.items():
        model.metadata_props.add(key=key, value=value.decode(errors="replace"))
    return model


def build_model_proto(
    network: Network, graph: Graph, external_tensors: Container[Tensor] = ()
) -> ModelProto:
    """Build a model whose main graph is `graph`. Constants in `external_tensors` get no data."""
    data = get_network_data(network)
    model = ModelProto(
        ir_version=data.ir_version,
        model_version=data.model_version,
        producer_name=data.producer_name,
        producer_version=data.producer_version,
        domain=data.domain,
    )
    model.opset_import.extend(helper.make_opsetid(*item) for item in data.opsets.items())
    _write_graph(model.graph, network, graph, 0, external_tensors)
    return model


def _write_graph(
    proto: GraphProto,
    network: Network,
    graph: Graph,
    capture_count: int,
    external_tensors: Container[Tensor] = (),
) -> None:
    """Write `graph` to `proto`, without its last `capture_count` inputs, which are implicit."""
    proto.name = graph.name or "graph"
    proto.input.extend(map(_build_value_info, graph.inputs[: len(graph.inputs) - capture_count]))
    proto.output.extend(map(_build_value_info, graph.outputs))
    for op in graph.ops:
        proto.node.append(build_node_proto(network, op))
    for tensor in graph.tensors:
        if tensor in external_tensors:
            stub = proto.initializer.add(name=tensor.name, dims=tensor.shape)
            stub.data_type, stub.data_location = get_element_type(tensor), stub.EXTERNAL
            stub.external_data.add(key="location", value="memory")
        elif tensor.data is not None:
            values = tensor.data.astype(
                helper.tensor_dtype_to_np_dtype(get_element_type(tensor)), copy=False
            )
            proto.initializer.append(numpy_helper.from_array(values, tensor.name))
    # The output types of an op without a schema cannot be inferred, so they are declared.
    uninferable = (tensor for op in graph.ops if not get_schema(op) for tensor in op.outputs)
    graph_outputs = set(graph.outputs)
    proto.value_info.extend(
        _build_value_info(t)
        for t in uninferable
        if get_tensor_data(t).has_type and t not in graph_outputs
    )


def build_node_proto(network: Network, op: Op) -> NodeProto:
    node, data = NodeProto(), get_op_data(op)
    node.op_type, node.domain, node.name = data.op_type, data.domain, data.node_name
    inputs = op.inputs[: len(op.inputs) - data.capture_count]
    node.input.extend(tensor.name if tensor else "" for tensor in inputs)
    outputs = dict(zip(data.output_slots, op.outputs, strict=True))
    node.output.extend(
        outputs[slot].name if slot in outputs else "" for slot in range(data.output_count)
    )
    for name, value in op.attributes.items():
        node.attribute.append(_build_attribute(name, value, data.attribute_types.get(name)))
    for role, index in op.subgraphs.items():
        body = node.attribute.add(name=role, type=AttributeProto.GRAPH).g
        _write_graph(body, network, network.graphs[index], data.capture_count)
    return node


def _build_attribute(name: str, value: Any, attribute_type: Any) -> AttributeProto:
    if isinstance(value, AttributeProto):
        return value
    value = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
    return helper.make_attribute(name, value, attr_type=attribute_type)


def _build_value_info(tensor: Tensor) -> ValueInfoProto:
    data = get_tensor_data(tensor)
    if not data.has_type:
        return helper.make_empty_tensor_value_info(tensor.name)
    if data.non_tensor_type is not None:
        return helper.make_value_info(tensor.name, data.non_tensor_type)
    element_type = get_element_type(tensor)
    sizes = [None if size == -1 else size for size in tensor.signature or tensor.shape]
    has_rank = tensor.shape_known or tensor.signature is not None
    return helper.make_tensor_value_info(tensor.name, element_type, sizes if has_rank else None)
