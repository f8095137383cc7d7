"""Turns the core graph of one op into a template, whose weights and scales are inputs.

Creating a session takes far longer than running a small op, so ops of equal structure share one.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.core.dtypes import FLOAT32
from workbench.core.graph import CoreGraph, Node, Value
from workbench.formats.onnx.exporter.quantization import QDQ_DTYPES, make_qdq_parameters

# A larger constant stays in a session of its own, which packs it once.
MAX_CONSTANT_BYTES = 64 << 10
# The ONNX form of these does not depend on the values of a constant operand.
_WEIGHTED_OPS = frozenset({"add", "conv2d", "depthwise_conv2d", "matmul", "mul", "sub"})


def _replace_parameters(
    node: Node, replace_parameter: Callable[[np.ndarray], Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Return the operands and attributes of `node`, with each weight and scale replaced."""
    name, attributes = node.op.name, node.attributes
    operands: list[Any] = list(node.inputs)
    if name in _WEIGHTED_OPS:
        for index, operand in enumerate(operands):
            if isinstance(operand, np.ndarray) and operand.dtype == FLOAT32:
                operands[index] = replace_parameter(operand)
    elif name in ("quantize", "dequantize"):
        dtype = (node.output if name == "quantize" else operands[0]).dtype
        if dtype in QDQ_DTYPES:
            parameters = make_qdq_parameters(attributes["scale"], attributes["zero_point"], dtype)
            scale, zero_point = map(replace_parameter, parameters)
            attributes = attributes | {"scale": scale, "zero_point": zero_point}
    return operands, attributes


def has_large_constant(graph: CoreGraph) -> bool:
    operands = (*graph.outputs, *(x for node in graph.iterate_nodes() for x in node.inputs))
    return any(isinstance(x, np.ndarray) and x.nbytes > MAX_CONSTANT_BYTES for x in operands)


def describe_template(graph: CoreGraph) -> tuple[Hashable, list[np.ndarray]]:
    """Return a key that determines `make_template(graph)`, and the arrays of its extra inputs."""
    parameters: list[np.ndarray] = []
    indices = {value: index for index, value in enumerate(graph.inputs)}

    def collect_parameter(array: np.ndarray) -> Hashable:
        parameters.append(array)
        return "parameter", array.shape, array.dtype

    def describe_item(item: Any) -> object:
        if isinstance(item, Value):
            return indices[item]
        if isinstance(item, np.ndarray):
            return item.shape, item.dtype, item.tobytes()
        # As keys, 0.0 would equal -0.0, and a dtype would equal None.
        return (repr(item),) if isinstance(item, float) else (type(item), item)

    key: list[object] = [(value.shape, value.dtype) for value in graph.inputs]
    for node in graph.iterate_nodes():
        operands, attributes = _replace_parameters(node, collect_parameter)
        key.append((node.op, *attributes, *map(describe_item, (*operands, *attributes.values()))))
        for value in node.outputs:
            indices[value] = len(indices)
    return (*key, *map(describe_item, graph.outputs)), parameters


def make_template(graph: CoreGraph) -> CoreGraph:
    """Return a copy of `graph` with one more input for each weight and scale."""
    inputs = list(graph.inputs)

    def add_input(array: np.ndarray) -> Value:
        inputs.append(Value(array.shape, array.dtype, []))
        return inputs[-1]

    def copy_node(node: Node) -> Node:
        operands, attributes = _replace_parameters(node, add_input)
        return replace(node, inputs=tuple(operands), attributes=attributes)

    groups = [replace(group, nodes=list(map(copy_node, group.nodes))) for group in graph.groups]
    return CoreGraph(inputs, graph.outputs, groups)
