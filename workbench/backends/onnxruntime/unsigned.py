"""Rewrites int8 convolutions and matrix products to uint8, which changes no result.

On x86 without VNNI, onnxruntime's kernels for signed bytes add pairs of products in 16 bits and
saturate. Its kernels for unsigned bytes are exact on every host.
"""

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from workbench.graph import Graph, Network, Op

# Op type → input positions of each operand and its zero point, and of the output's zero point.
_OPERAND_POSITIONS: dict[str, tuple[tuple[tuple[int, int], ...], int | None]] = {
    "ConvInteger": (((0, 2), (1, 3)), None),
    "MatMulInteger": (((0, 2), (1, 3)), None),
    "QLinearConv": (((0, 2), (3, 5)), 7),
    "QLinearMatMul": (((0, 2), (3, 5)), 7),
    "com.microsoft.DynamicQuantizeLSTM": (((1, 9), (2, 11)), None),
    "com.microsoft.QGemm": (((0, 2), (3, 5)), 8),
}


def make_products_unsigned(network: Network, graph: Graph, proto: GraphProto) -> None:
    """Rewrite `proto` in place. It must be `graph` as written, with one node for each op."""
    nodes: list[NodeProto] = []
    for op, node in zip(graph.ops, proto.node, strict=True):
        for attribute in node.attribute:
            if attribute.name in op.subgraphs:
                body = network.graphs[op.subgraphs[attribute.name]]
                make_products_unsigned(network, body, attribute.g)
        nodes += _rewrite_as_unsigned(op, node, proto) if op.type in _OPERAND_POSITIONS else [node]
    if len(nodes) > len(proto.node):
        rewritten = GraphProto(node=nodes)
        del proto.node[:]
        proto.node.extend(rewritten.node)


def _rewrite_as_unsigned(op: Op, node: NodeProto, proto: GraphProto) -> list[NodeProto]:
    operand_positions, output_zp_position = _OPERAND_POSITIONS[op.type]
    prefix = f"{node.output[0]}/unsigned"
    inputs = dict(enumerate(op.inputs))
    nodes: list[NodeProto] = []

    def add_initializer(name: str, values: np.ndarray) -> str:
        proto.initializer.append(numpy_helper.from_array(values, name))
        return name

    def make_offset_nodes(source: str, target: str, offset: int) -> list[NodeProto]:
        offset_name = add_initializer(f"{target}/by", np.array(offset, np.int32))
        to = TensorProto.UINT8 if offset > 0 else TensorProto.INT8
        return [
            helper.make_node("Cast", [source], [f"{target}/wide"], to=TensorProto.INT32),
            helper.make_node("Add", [f"{target}/wide", offset_name], [f"{target}/sum"]),
            helper.make_node("Cast", [f"{target}/sum"], [target], to=to),
        ]

    def is_signed(position: int | None) -> bool:
        tensor = None if position is None else inputs.get(position)
        return tensor is not None and tensor.dtype == np.int8

    signed_positions = [
        position for pair in operand_positions if is_signed(pair[0]) for position in pair
    ]
    for position in signed_positions + (
        [output_zp_position] if output_zp_position and is_signed(output_zp_position) else []
    ):
        tensor, name = inputs.get(position), f"{prefix}/{position}"
        if tensor is None or tensor.data is not None:
            values = np.zeros((), np.int8) if tensor is None else tensor.data
            add_initializer(name, np.asarray(values).view(np.uint8) ^ np.uint8(128))
        else:
            nodes += make_offset_nodes(tensor.name, name, 128)
        node.input.extend([""] * (position + 1 - len(node.input)))
        node.input[position] = name
    if not is_signed(output_zp_position):
        return [*nodes, node]
    result, node.output[0] = node.output[0], prefix
    return [*nodes, node, *make_offset_nodes(prefix, result, -128)]
