"""The `format_data` of ONNX networks, ops and tensors."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from workbench.graph import Network, Op, Tensor
from workbench.lowering.format import Lowering

if TYPE_CHECKING:
    from onnx import TypeProto


@dataclass(frozen=True)
class OnnxNetworkData:
    """The `ModelProto` fields that `Network` has no attribute for."""

    ir_version: int
    model_version: int
    producer_name: str
    producer_version: str
    domain: str
    opsets: dict[str, int]  # domain → opset version; the default domain is ""


@dataclass
class OnnxOpData:
    """The `NodeProto` fields that `Op` has no attribute for.

    Attributes:
        op_type: The op type without its domain.
        domain: The op's domain, or "" for the default domain.
        node_name: The name in the file, which may be empty.
        opset: The version that the model imports for `domain`, or 0 if it imports none.
        output_slots: For each of `Op.outputs`, its position among the node's outputs.
        output_count: The number of the node's outputs, omitted optional ones included.
        attribute_types: Attribute name → `AttributeProto.AttributeType`.
        capture_count: The number of trailing `Op.inputs` that are implicit inputs: values that
            the op's subgraphs capture from enclosing graphs.
    """

    op_type: str
    domain: str
    node_name: str
    opset: int
    output_slots: tuple[int, ...]
    output_count: int
    attribute_types: dict[str, int]
    capture_count: int = 0


@dataclass(frozen=True)
class OnnxFusedOpData:
    """Marks the synthetic op that represents a fusion group. It is never in `Graph.ops`."""

    lowering: Lowering
    ops: tuple[Op, ...]  # the group's members, and DequantizeLinear ops shared with other groups


@dataclass
class OnnxTensorData:
    """The part of a value's ONNX type that `Tensor` has no attribute for."""

    has_type: bool = False  # if False, `Tensor.dtype` is a guess
    non_tensor_type: "TypeProto | None" = None  # set for a sequence, a map or an optional


def get_network_data(network: Network) -> OnnxNetworkData:
    return cast(OnnxNetworkData, network.format_data)


def get_op_data(op: Op) -> OnnxOpData:
    """Return the data of an op that was read from a file, as opposed to a fused op."""
    return cast(OnnxOpData, op.format_data)


def get_tensor_data(tensor: Tensor) -> OnnxTensorData:
    return cast(OnnxTensorData, tensor.format_data)
