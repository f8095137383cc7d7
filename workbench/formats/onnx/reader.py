"""Converts a ModelProto to a `Network`.

Constant nodes become constant tensors. The values that an op's subgraphs capture from enclosing
graphs are appended to the op's inputs and, in the same order, to each subgraph's inputs.
"""

from typing import Any

import numpy as np
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TypeProto,
    helper,
    shape_inference,
)

from workbench import limits
from workbench.core.op_definition import MAX_RANK, require
from workbench.errors import InvalidModelError, UnsupportedError, prefix_errors
from workbench.formats.onnx.format_data import (
    OnnxNetworkData,
    OnnxOpData,
    OnnxTensorData,
    get_network_data,
    get_op_data,
    get_tensor_data,
)
from workbench.formats.onnx.parsing import as_text, translate_onnx_errors
from workbench.formats.onnx.schemas import check_node, check_types, get_schema
from workbench.formats.onnx.storage import extract_values, get_storage_type
from workbench.graph import Graph, Network, Op, Tensor
from workbench.lowering.format import ExternalDataLocator

_FIRST_IR_WITH_FREE_INITIALIZERS = 4
_CONSTANT_ATTRIBUTE_DTYPES = {
    "value_float": "f4",
    "value_floats": "f4",
    "value_int": "i8",
    "value_ints": "i8",
}


def read_model_proto(model: ModelProto, locator: ExternalDataLocator) -> Network:
    """Convert `model`, which is modified. Types come from the file or onnx's shape inference."""
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_FREE_INITIALIZERS)
    network = Network(
        "onnx",
        [],
        description=as_text(model.doc_string),
        metadata={as_text(p.key): as_text(p.value).encode() for p in model.metadata_props},
        format_data=OnnxNetworkData(
            ir_version=model.ir_version,
            model_version=model.model_version,
            producer_name=as_text(model.producer_name),
            producer_version=as_text(model.producer_version),
            domain=as_text(model.domain),
            opsets={_normalize_domain(opset.domain): opset.version for opset in model.opset_import},
        ),
    )
    _GraphReader(network, locator, None).read(model.graph)
    with translate_onnx_errors(InvalidModelError, "onnx's type inference failed"):
        inferred = shape_inference.infer_shapes(model)
    _assign_types(network, network.main, inferred.graph)
    _mark_shape_hints(network, model.graph)
    for op in network.iterate_ops():
        if schema := get_schema(op):
            with prefix_errors(op):
                check_types(op, schema)
    return network


def _mark_shape_hints(network: Network, proto: GraphProto) -> None:
    """Mark every result's shape as a hint, except a model output's that `proto` states in full.

    value_info is often stale, and onnx's inference is wrong for some pools and resizes.
    """
    stated_outputs = {
        tensor
        for tensor, value in zip(network.main.outputs, proto.output, strict=True)
        if value.type.tensor_type.HasField("shape")
        and all(dim.HasField("dim_value") for dim in value.type.tensor_type.shape.dim)
    }
    for op in network.iterate_ops():
        for tensor in op.outputs:
            tensor.is_shape_hint = not (op.is_custom or tensor in stated_outputs)


def _normalize_domain(name: str | bytes) -> str:
    return "" if name == "ai.onnx" else as_text(name)


class _GraphReader:
    """Reads one graph, and resolves names in its scope and those that enclose it."""

    def __init__(
        self, network: Network, locator: ExternalDataLocator, outer: _GraphReader | None
    ) -> None:
        self._network, self._locator, self._outer = network, locator, outer
        self._depth: int = outer._depth + 1 if outer else 0
        self._opsets = get_network_data(network).opsets
        limits.check("nesting", self._depth, "the subgraph nesting depth")
        self._tensors_by_name: dict[str, Tensor] = {}
        self.captured: dict[str, Tensor] = {}
        self.index = len(network.graphs)
        self.graph = Graph("", [], [], [], [])
        network.graphs.append(self.graph)

    def read(self, proto: GraphProto) -> None:
        graph = self.graph
        graph.name = as_text(proto.name)
        if proto.sparse_initializer:
            raise UnsupportedError(
                "sparse initializers are not supported. Export the model with dense tensors."
            )
        for initializer in proto.initializer:
            self._define_constant(initializer.name, extract_values(initializer, self._locator))
        # An input that has an initializer is a weight.
        weights = set(self._tensors_by_name)
        graph.inputs = [
            self._define_tensor(v.name) for v in proto.input if as_text(v.name) not in weights
        ]
        for node in proto.node:
            self._read_node(node)
        with prefix_errors(f"the outputs of graph {graph.name}"):
            graph.outputs = [self.find(value.name) for value in proto.output]

    def _add_tensor(self, name: str) -> Tensor:
        tensor = Tensor(len(self.graph.tensors), name, (), np.dtype(np.float32), shape_known=False)
        tensor.format_data = OnnxTensorData()
        self.graph.tensors.append(tensor)
        return tensor

    def _define_tensor(self, name: str | bytes) -> Tensor:
        name = as_text(name)
        require(name, "a tensor has no name.")
        if name in self._tensors_by_name:
            raise InvalidModelError(f"tensor {name} is written twice.")
        self._tensors_by_name[name] = self._add_tensor(name)
        return self._tensors_by_name[name]

    def _define_constant(self, name: str, values: np.ndarray) -> None:
        tensor = self._define_tensor(name)
        tensor.dtype, tensor.bits = get_storage_type(helper.np_dtype_to_tensor_dtype(values.dtype))
        tensor.data = values.astype(tensor.dtype, copy=False)
        tensor.shape, tensor.shape_known = values.shape, True
        get_tensor_data(tensor).has_type = True

    def find(self, name: str | bytes) -> Tensor:
        name = as_text(name)
        if name in self._tensors_by_name:
            return self._tensors_by_name[name]
        if self._outer is None:
            raise InvalidModelError(
                f"no earlier node writes {name!r}: a node is missing, or the graph has a cycle."
            )
        self._outer.find(name)
        return self.capture(name)

    def capture(self, name: str) -> Tensor:
        if name not in self.captured:
            self.captured[name] = self._add_tensor(name)
        return self.captured[name]

    def _read_node(self, node: NodeProto) -> None:
        op = self._create_op(node)
        with prefix_errors(op):
            if (domain := get_op_data(op).domain) not in self._opsets:
                raise InvalidModelError(f"domain {domain!r} is not imported in opset_import.")
            require(any(node.output), "the node has no outputs.")
            if schema := get_schema(op):
                check_node(node, schema)
            op.inputs = [self.find(name) if name else None for name in node.input]
            self._read_attributes(op, node)
            if op.type == "Constant" and (values := _get_constant_value(op.attributes)) is not None:
                self._define_constant(node.output[0], values)
                return
            op.outputs = [self._define_tensor(name) for name in node.output if name]
        self.graph.ops.append(op)

    def _create_op(self, node: NodeProto) -> Op:
        op_type, domain, name = (
            as_text(node.op_type),
            _normalize_domain(node.domain),
            as_text(node.name),
        )
        data = OnnxOpData(
            op_type=op_type,
            domain=domain,
            node_name=name,
            opset=self._opsets.get(domain, 0),
            output_slots=tuple(slot for slot, output in enumerate(node.output) if output),
            output_count=len(node.output),
            attribute_types={as_text(a.name): a.type for a in node.attribute},
        )
        name = name or as_text(next(filter(None, node.output), ""))
        qualified_type = f"{domain}.{op_type}".lstrip(".")
        op = Op(len(self.graph.ops), qualified_type, [], [], name=name, format_data=data)
        op.is_custom = bool(domain) and not domain.startswith(("ai.onnx.", "com.microsoft"))
        return op

    def _read_attributes(self, op: Op, node: NodeProto) -> None:
        bodies, data = [], get_op_data(op)
        require(len(data.attribute_types) == len(node.attribute), "an attribute is repeated.")
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                bodies.append(_GraphReader(self._network, self._locator, self))
                bodies[-1].read(attribute.g)
                op.subgraphs[as_text(attribute.name)] = bodies[-1].index
            else:
                op.attributes[as_text(attribute.name)] = self._read_attribute_value(attribute)
        captures = tuple(dict.fromkeys(name for body in bodies for name in body.captured))
        data.capture_count = len(captures)
        op.inputs += map(self.find, captures)
        for body in bodies:
            body.graph.inputs += map(body.capture, captures)

    def _read_attribute_value(self, attribute: AttributeProto) -> Any:
        if not attribute.type or attribute.ref_attr_name:
            raise InvalidModelError(f"attribute {as_text(attribute.name)} has no value.")
        match attribute.type:
            case AttributeProto.TENSOR:
                return extract_values(attribute.t, self._locator)
            case AttributeProto.STRING:
                return as_text(attribute.s)
            case AttributeProto.STRINGS:
                return list(map(as_text, attribute.strings))
            case (
                AttributeProto.INT
                | AttributeProto.INTS
                | AttributeProto.FLOAT
                | AttributeProto.FLOATS
            ):
                return helper.get_attribute_value(attribute)
        # A copy, which does not keep the whole model alive.
        return AttributeProto.FromString(attribute.SerializeToString())


def _get_constant_value(attributes: dict[str, Any]) -> np.ndarray | None:
    """Return the value of a Constant node, or None if it is not a dense numeric one."""
    if len(attributes) != 1:
        raise InvalidModelError(f"exactly one value attribute is required, got {len(attributes)}.")
    ((name, value),) = attributes.items()
    if isinstance(value, np.ndarray):
        return value
    is_number = name in _CONSTANT_ATTRIBUTE_DTYPES and np.asarray(value).dtype.kind in "if"
    return np.asarray(value, _CONSTANT_ATTRIBUTE_DTYPES[name]) if is_number else None


def _assign_types(network: Network, graph: Graph, proto: GraphProto) -> None:
    types: dict[str, list[TypeProto]] = {}
    for value in (*proto.value_info, *proto.output, *proto.input):
        types.setdefault(as_text(value.name), []).append(value.type)
    for tensor in graph.tensors:
        for type_proto in types.get(tensor.name, ()) if tensor.data is None else ():
            with prefix_errors(tensor.name):
                _assign_type(tensor, type_proto)
    if graph is network.main:
        for tensor in graph.inputs:
            if not get_tensor_data(tensor).has_type:
                raise InvalidModelError(f"model input {tensor.name} has no type.")
    nodes = {as_text(next(filter(None, node.output))): node for node in proto.node}
    for op in (op for op in graph.ops if op.subgraphs):
        for attribute in nodes[op.outputs[0].name].attribute:
            if attribute.type == AttributeProto.GRAPH:
                body = network.graphs[op.subgraphs[as_text(attribute.name)]]
                count = get_op_data(op).capture_count
                for inner, outer in zip(body.inputs[::-1][:count], op.inputs[::-1], strict=False):
                    assert outer is not None
                    _copy_type(inner, outer)
                _assign_types(network, body, attribute.g)


def _copy_type(inner: Tensor, outer: Tensor) -> None:
    # `format_data` is shared, so that a type inferred later for `outer` holds for `inner` too.
    for field in ("shape", "dtype", "signature", "shape_known", "bits", "format_data"):
        setattr(inner, field, getattr(outer, field))


def _assign_type(tensor: Tensor, type_proto: TypeProto) -> None:
    data = get_tensor_data(tensor)
    if type_proto.WhichOneof("value") not in ("tensor_type", None):
        data.non_tensor_type, data.has_type = (
            TypeProto.FromString(type_proto.SerializeToString()),
            True,
        )
    if type_proto.tensor_type.elem_type:
        tensor.dtype, tensor.bits = get_storage_type(type_proto.tensor_type.elem_type)
        data.has_type = True
    if type_proto.tensor_type.HasField("shape"):
        if (rank := len(type_proto.tensor_type.shape.dim)) > MAX_RANK:
            raise InvalidModelError(f"the rank must be at most {MAX_RANK}, got {rank}.")
        sizes = tuple(map(_read_dimension, type_proto.tensor_type.shape.dim))
        tensor.shape = tuple(size if isinstance(size, int) and size >= 0 else 1 for size in sizes)
        tensor.signature = None if sizes == tensor.shape else sizes
        tensor.shape_known = True


def _read_dimension(dim: Any) -> int | str:
    if dim.HasField("dim_value"):
        return max(int(dim.dim_value), -1)
    symbol = as_text(dim.dim_param)
    return symbol if symbol and not symbol.startswith("unk__") else -1  # generated by inference
