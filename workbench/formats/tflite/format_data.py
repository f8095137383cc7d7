"""The `format_data` of TFLite tensors, ops, graphs and networks: what only this format needs.

The classes are immutable, so copies of a graph share them. `format_data` is None on objects that
transforms create; the accessors then return the schema's defaults.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from workbench.graph import Graph, Network, Op, Tensor


class EncodedConstant(NamedTuple):
    """The file's encoding of a constant that is sparse, bit-packed or opaque."""

    values: np.ndarray  # the decoded array; the encoding is stale once `Tensor.data` is another
    buffer: np.ndarray  # uint8
    sparsity: dict[str, Any] | None  # the SparsityParameters record


@dataclass(frozen=True, eq=False)
class TfliteTensorData:
    has_rank: bool = False
    variant_tensors: list[dict[str, Any]] | None = None
    opaque_type: str | None = None  # "STRING" or "VARIANT"
    # The fields of QuantizationParameters that `Tensor.quantization` does not represent.
    quantization_record: dict[str, Any] | None = None
    encoded_constant: EncodedConstant | None = None
    unsupported_feature: str | None = None  # describes why no op on this tensor can be lowered


@dataclass(frozen=True, eq=False)
class TfliteOpData:
    options_table: str | None = None  # the schema table that holds the op's attributes
    custom_options_format: int = 0
    mutating_variable_inputs: np.ndarray | None = None
    debug_metadata_index: int = -1


@dataclass(frozen=True)
class TfliteGraphData:
    debug_metadata_index: int = -1


@dataclass(frozen=True)
class TfliteNetworkData:
    metadata_buffers: tuple[bytes, ...] = ()  # the deprecated, unnamed form of metadata
    unknown_fields: tuple[str, ...] = ()  # what the file uses from a newer schema


_DEFAULT_TENSOR_DATA = TfliteTensorData()
_DEFAULT_OP_DATA = TfliteOpData()


def get_tensor_data(tensor: Tensor) -> TfliteTensorData:
    """Return the TFLite data of `tensor`, or the defaults if it has none or another format's."""
    data = tensor.format_data
    return data if isinstance(data, TfliteTensorData) else _DEFAULT_TENSOR_DATA


def get_op_data(op: Op) -> TfliteOpData:
    data = op.format_data
    return data if isinstance(data, TfliteOpData) else _DEFAULT_OP_DATA


def get_graph_data(graph: Graph) -> TfliteGraphData:
    data = graph.format_data
    return data if isinstance(data, TfliteGraphData) else TfliteGraphData()


def get_network_data(network: Network) -> TfliteNetworkData:
    data = network.format_data
    return data if isinstance(data, TfliteNetworkData) else TfliteNetworkData()


def copy_without_encoding(tensor: Tensor) -> Tensor:
    """Return a copy of `tensor` without the file's encoding, to be given other values."""
    return replace(tensor, format_data=None, quantization_tensors={}, is_resource=False)
