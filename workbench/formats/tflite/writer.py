"""Serialize a Network as a .tflite file."""

from numbers import Integral, Real
from typing import Any

import numpy as np

from workbench.core.dtypes import get_dtype_range
from workbench.errors import InvalidModelError, UnsupportedError, prefix_errors
from workbench.formats.flatbuffer import Field, Record, Table, encode
from workbench.formats.tflite import schema
from workbench.formats.tflite.attachments import append_attachments
from workbench.formats.tflite.format_data import (
    get_graph_data,
    get_network_data,
    get_op_data,
    get_tensor_data,
)
from workbench.formats.tflite.quantization_details import write_quantization_details
from workbench.formats.tflite.storage import ELEMENT_TYPES, encode_constant, get_element_type
from workbench.formats.tflite.versions import compute_op_version
from workbench.graph import Graph, Network, Op, Signature, Tensor
from workbench.utils.gc_utils import disable_gc

_MAX_DEPRECATED_OP_CODE = 127  # in the one-byte op code field, this value means "see builtin_code"
_MAX_FLATBUFFER_BYTES = 2**31 - 1


@disable_gc()
def write_network(network: Network) -> bytes:
    format_data = get_network_data(network)
    if unknown := format_data.unknown_fields:
        raise UnsupportedError(
            f"Saving would lose {unknown[0]}, which is newer than Workbench's TFLite schema. "
            "Upgrade edge-workbench."
        )
    writer = _TfliteWriter()
    model = {
        "version": schema.VERSION,
        "description": network.description or None,
        "subgraphs": [writer.encode_graph(graph) for graph in network.graphs],
        "metadata": [
            {"name": n, "buffer": writer.add_bytes(v)} for n, v in network.metadata.items()
        ],
        "metadata_buffer": list(map(writer.add_bytes, format_data.metadata_buffers)) or None,
        "signature_defs": [_encode_signature(signature) for signature in network.signatures],
        "operator_codes": [_encode_operator_code(*key) for key in writer.opcode_indices],
        "buffers": [{"data": data if data.size else None} for data in writer.buffers],
    }
    size = sum(data.size + 64 for data in writer.buffers)
    size += 256 * sum(len(graph.tensors) for graph in network.graphs)
    if size > _MAX_FLATBUFFER_BYTES - 1024:
        raise UnsupportedError(
            f"A .tflite file of more than 2 GiB cannot be written, got about {size:,} bytes."
        )
    flatbuffer = encode(schema.get_table("Model"), model, schema.IDENTIFIER, size)
    return append_attachments(flatbuffer, network.attachments)


class _TfliteWriter:
    def __init__(self) -> None:
        self.buffers = [np.empty(0, np.uint8)]  # buffer 0 means no data
        self.opcode_indices: dict[tuple[str, bool, int], int] = {}
        self._buffer_indices: dict[tuple[int, int], int] = {}

    def add_bytes(self, content: bytes) -> int:
        return self._add_buffer(np.frombuffer(content, np.uint8))

    def _add_buffer(self, data: np.ndarray) -> int:
        """Return the buffer index of `data`. Constants that share memory share a buffer."""
        index = self._buffer_indices.setdefault((data.ctypes.data, data.size), len(self.buffers))
        if index == len(self.buffers):
            self.buffers.append(data)
        return index

    def encode_graph(self, graph: Graph) -> Record:
        tensors = graph.list_required_tensors()
        indices: dict[Tensor | None, int] = {t: i for i, t in enumerate(tensors)} | {None: -1}
        return {
            "debug_metadata_index": get_graph_data(graph).debug_metadata_index,
            "name": graph.name or None,
            "tensors": [self._encode_tensor(tensor, indices) for tensor in tensors],
            "inputs": [indices[tensor] for tensor in graph.inputs],
            "outputs": [indices[tensor] for tensor in graph.outputs],
            "operators": [self._encode_op(op, indices) for op in graph.ops],
        }

    def _encode_tensor(self, tensor: Tensor, indices: dict[Tensor | None, int]) -> Record:
        format_data = get_tensor_data(tensor)
        record: Record = {
            "has_rank": format_data.has_rank,
            "variant_tensors": format_data.variant_tensors,
            "quantization": format_data.quantization_record,
            "name": tensor.name,
            "shape": tensor.shape,
            "type": ELEMENT_TYPES.index(get_element_type(tensor)),
            "is_variable": tensor.is_variable,
        }
        if tensor.signature:
            record["shape_signature"] = [-1 if isinstance(d, str) else d for d in tensor.signature]
        if tensor.quantization_tensors:
            record["quantization"] = write_quantization_details(tensor, indices)
        elif quantization := tensor.quantization:
            record["quantization"] = {
                **(format_data.quantization_record or {}),
                "scale": quantization.scales,
                "zero_point": quantization.zero_points,
                "quantized_dimension": quantization.axis,
            }
        if tensor.data is not None:
            encoded = encode_constant(tensor)
            record |= {"buffer": self._add_buffer(encoded.buffer), "sparsity": encoded.sparsity}
        return record

    def _encode_op(self, op: Op, indices: dict[Tensor | None, int]) -> Record:
        code = (op.type, op.is_custom, op.version or compute_op_version(op))
        custom_options, format_data = op.custom_options, get_op_data(op)
        with prefix_errors(op):
            return {
                "custom_options_format": format_data.custom_options_format,
                "mutating_variable_inputs": format_data.mutating_variable_inputs,
                "debug_metadata_index": format_data.debug_metadata_index,
                **_encode_options(op),
                "opcode_index": self.opcode_indices.setdefault(code, len(self.opcode_indices)),
                "inputs": [indices[tensor] for tensor in op.inputs],
                "outputs": [indices[tensor] for tensor in op.outputs],
                "intermediates": [indices[t] for t in op.intermediates] or None,
                "custom_options": np.frombuffer(custom_options, "u1") if custom_options else None,
            }


def check_options(op: Op) -> None:
    """Raise InvalidModelError if an attribute of `op` does not fit its schema field."""
    table = schema.get_options_table(op.type)
    options: Record = next(iter(_encode_options(op).values()), {})
    for field in table.fields if table else []:
        if field.name in options and not _is_representable(field, options[field.name]):
            raise InvalidModelError(f"{field.name} cannot be {options[field.name]!r}.")


def _is_representable(field: Field, value: Any) -> bool:
    if field.kind == "string":
        return isinstance(value, str)
    numbers = np.asarray(value, object)
    if numbers.ndim != (field.kind == "vector"):
        return False
    low, high = get_dtype_range(np.dtype(field.flags.name))
    kind = Real if field.flags.py_type is float else (Integral, np.bool_)
    return all(isinstance(number, kind) and low <= number <= high for number in numbers.flat)


def _encode_options(op: Op) -> Record:
    """Return the Operator fields that hold the attributes and subgraph indices of `op`."""
    values = op.attributes | {role + schema.SUBGRAPH_SUFFIX: i for role, i in op.subgraphs.items()}
    if table_name := get_op_data(op).options_table:
        table: Table | None = schema.get_table(table_name)
    else:
        table = schema.get_options_table(op.type) if values and not op.is_custom else None
    defaults = table.defaults if table else {}
    if unknown_names := values.keys() - defaults.keys():
        raise InvalidModelError(
            f"the op has no attribute {min(unknown_names)}. "
            f"It takes: {', '.join(defaults) or 'none'}."
        )
    for field, union in schema.OPTION_UNIONS.items():
        if table and table.name in schema.get_enum_codes(union):
            options = {name: _encode_option_value(name, value) for name, value in values.items()}
            return {field: options, f"{field}_type": schema.get_enum_codes(union)[table.name]}
    return {}


def _encode_option_value(name: str, value: Any) -> Any:
    if name not in schema.OPTION_ENUMERATIONS or not isinstance(value, str):
        return value
    codes = schema.get_enum_codes(schema.OPTION_ENUMERATIONS[name])
    if value not in codes:
        raise InvalidModelError(f"{name} is {value!r}. Choose from: {', '.join(codes)}.")
    return codes[value]


def _encode_operator_code(name: str, is_custom: bool, version: int) -> Record:
    code = schema.get_op_code("CUSTOM" if is_custom else name)
    if code is None:
        raise InvalidModelError(f"TFLite has no builtin op {name}.")
    return {
        "builtin_code": code,
        "deprecated_builtin_code": min(code, _MAX_DEPRECATED_OP_CODE),
        "custom_code": name if is_custom else None,
        "version": version,
    }


def _encode_signature(signature: Signature) -> Record:
    inputs, outputs = (
        [{"name": name, "tensor_index": index} for name, index in side.items()]
        for side in (signature.inputs, signature.outputs)
    )
    return {
        "signature_key": signature.key,
        "subgraph_index": signature.graph,
        "inputs": inputs,
        "outputs": outputs,
    }
