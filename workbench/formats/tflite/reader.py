"""Parse a .tflite file into a Network."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from workbench import limits
from workbench.core.dtypes import FLOATS
from workbench.core.op_definition import require
from workbench.errors import InvalidModelError, ModelFileError, WorkbenchError, prefix_errors
from workbench.formats.flatbuffer import Decoder, Record
from workbench.formats.tflite import schema
from workbench.formats.tflite.attachments import read_attachments
from workbench.formats.tflite.external_buffers import ExternalBuffers
from workbench.formats.tflite.format_data import (
    TfliteGraphData,
    TfliteNetworkData,
    TfliteOpData,
    TfliteTensorData,
    get_tensor_data,
)
from workbench.formats.tflite.quantization_details import (
    TENSOR_INDEX_FIELDS,
    read_block_quantization,
)
from workbench.formats.tflite.storage import ELEMENT_TYPES, OPAQUE_TYPES, load_values, to_int_list
from workbench.graph import Graph, Network, Op, Quantization, Shape, Signature, Tensor
from workbench.graph.network import LoadedFile
from workbench.lowering.format import ExternalDataLocator

MAX_RANK = 16
_NO_BYTES = np.empty(0, np.uint8)


def read_network(data: bytes, locator: ExternalDataLocator = None) -> Network:
    if data[4:8] != schema.IDENTIFIER:
        raise ModelFileError("the file is not a TFLite model: it lacks the identifier TFL3.")
    decoder = Decoder(data)
    model = decoder.read_root(schema.get_table("Model"))
    if model["version"] != schema.VERSION:
        raise ModelFileError(
            f"the schema version is {model['version']}, and only version {schema.VERSION} can be "
            "read. Convert the model again."
        )
    subgraphs = model["subgraphs"] or []
    require(subgraphs, "the model has no graph.")
    limits.check("ops", sum(len(s["operators"] or []) for s in subgraphs), "The number of ops")

    if any(entry["name"] == "COMPRESSION_METADATA" for entry in model["metadata"] or []):
        raise ModelFileError(
            "its weights are compressed in the COMPRESSION_METADATA form, which tflite-micro no "
            "longer runs. Compress the original model again with the current compressor."
        )
    reader = _TfliteReader(data, model, locator)
    graphs = [reader.read_graph(subgraph) for subgraph in subgraphs]
    network = Network(
        "tflite",
        graphs,
        description=model["description"] or "",
        metadata={m["name"] or "": reader.read_bytes(m["buffer"]) for m in model["metadata"] or []},
        signatures=[_read_signature(record, graphs) for record in model["signature_defs"] or []],
        attachments=read_attachments(data),
        format_data=TfliteNetworkData(
            metadata_buffers=tuple(
                reader.read_bytes(i) for i in to_int_list(model["metadata_buffer"])
            ),
            unknown_fields=tuple(sorted(decoder.unknown)),
        ),
    )
    encodings = {
        (graph_index, index): description
        for graph_index, (subgraph, graph) in enumerate(zip(subgraphs, graphs, strict=True))
        for index, record in enumerate(subgraph["tensors"] or [])
        if (description := _describe_nonstandard_encoding(graph.tensors[index], record, model))
    }
    network.loaded_file = LoadedFile(data, nonstandard_encodings=encodings)
    return network


def _describe_nonstandard_encoding(tensor: Tensor, record: Record, model: Record) -> str:
    """Describe how `record` stores `tensor` if the writer would not store it so, or return ""."""
    if record["external_buffer"] or (
        model["buffers"] and model["buffers"][record["buffer"]]["offset"] > 1
    ):
        return "constants outside its flatbuffer"
    if tensor.quantization and tensor.dtype.itemsize <= 2 and not tensor.quantization_tensors:
        zero_points = record["quantization"]["zero_point"]
        if zero_points is None or not zero_points.size:
            return "scales without zero points"
    return ""


class _TfliteReader:
    def __init__(self, data: bytes, model: Record, locator: ExternalDataLocator) -> None:
        self._file = np.frombuffer(data, np.uint8)
        self._operator_codes = model["operator_codes"] or []
        self._graph_count = len(model["subgraphs"])
        self._buffers = [
            self._get_buffer_data(buffer["data"], buffer["offset"], buffer["size"])
            for buffer in model["buffers"] or []
        ] or [_NO_BYTES]
        self._external_buffers = ExternalBuffers(model, locator)
        self._copied_bytes = 0

    def _get_buffer_data(self, inline: np.ndarray | None, offset: int, size: int) -> np.ndarray:
        """Return `inline`, or the `size` bytes at `offset`, after a large model's flatbuffer."""
        if offset <= 1:
            return _NO_BYTES if inline is None else inline
        if offset + size > self._file.size:
            raise ModelFileError(
                f"the file is truncated: a buffer with offset={offset}, size={size} ends after "
                f"byte {self._file.size:,}. Get a fresh copy."
            )
        return self._file[offset : offset + size]

    def _count_copy(self, size: int) -> None:
        """Count `size` bytes against the limit, as many entries may each copy one buffer."""
        self._copied_bytes += size
        limits.check("file_bytes", self._copied_bytes, "The unpacked size of the model in bytes")

    def read_bytes(self, index: int) -> bytes:
        buffer = _get_checked(self._buffers, index, "buffer")
        self._count_copy(buffer.size)
        return buffer.tobytes()

    def read_graph(self, record: Record) -> Graph:
        tensors: list[Tensor] = []
        ops: list[Op] = []
        compressed_indices = self._find_compressed_tensors(record)
        try:
            for index, item in enumerate(record["tensors"] or []):
                tensors.append(self._read_tensor(index, item, index in compressed_indices))
        except WorkbenchError:
            with prefix_errors(f"tensor {len(tensors)} ({item['name']})"):
                raise
        for tensor in tensors:
            if (get_tensor_data(tensor).quantization_record or {}).get("details_type"):
                with prefix_errors(f"tensor {tensor.index} ({tensor.name})"):
                    self._read_quantization_details(tensor, tensors)
        try:
            for item in record["operators"] or []:
                ops.append(self._read_op(len(ops), item, tensors))
        except WorkbenchError:
            with prefix_errors(f"op {len(ops)}"):
                raise
        _check_zero_scales(tensors, ops)
        inputs, outputs = (_get_tensors(tensors, record[side]) for side in ("inputs", "outputs"))
        format_data = TfliteGraphData(record.get("debug_metadata_index", -1))
        return Graph(record["name"] or "", tensors, ops, inputs, outputs, format_data=format_data)

    def _find_compressed_tensors(self, graph: Record) -> set[int]:
        """Return the inputs of TFLM_DECODE, on which the compressor leaves the original scales."""
        codes = {i for i, c in enumerate(self._operator_codes) if c["custom_code"] == "TFLM_DECODE"}
        ops = (op for op in graph["operators"] or [] if op["opcode_index"] in codes)
        return {index for op in ops for index in to_int_list(op["inputs"])}

    def _read_tensor(self, index: int, record: Record, is_compressed: bool) -> Tensor:
        element_type = _get_checked(ELEMENT_TYPES, record["type"], "type")
        shape = tuple(to_int_list(record["shape"]))
        _check_shape(shape)
        tensor = Tensor(
            index, record["name"] or "", shape, element_type.dtype, bits=element_type.bits
        )
        tensor.is_variable = record["is_variable"]
        tensor.is_resource = element_type.name == "RESOURCE"
        signature = tuple(to_int_list(record["shape_signature"]))
        if -1 in signature:
            require(
                len(signature) == len(shape),
                f"shape has rank {len(shape)}, but shape_signature has rank {len(signature)}.",
            )
            tensor.signature = tuple(
                -1 if a < 0 else b for a, b in zip(signature, shape, strict=True)
            )
        quantization = record["quantization"]
        tensor.format_data = TfliteTensorData(
            has_rank=record["has_rank"],
            variant_tensors=record["variant_tensors"],
            opaque_type=element_type.name if element_type.name in OPAQUE_TYPES else None,
            quantization_record=quantization
            if is_compressed or not quantization
            else _read_quantization(tensor, quantization),
            unsupported_feature=_describe_scaled_float8(tensor, quantization)
            or record.get("unknown"),
        )
        if record["external_buffer"]:
            buffer = self._external_buffers.read_buffer(record["external_buffer"])
        else:
            buffer = _get_checked(self._buffers, record["buffer"], "buffer")
        if buffer.size or record["sparsity"]:
            if record["sparsity"] or tensor.bits:
                self._count_copy(tensor.size * tensor.dtype.itemsize)
            load_values(tensor, buffer, record["sparsity"])
        return tensor

    def _read_quantization_details(self, tensor: Tensor, tensors: list[Tensor]) -> None:
        format_data = get_tensor_data(tensor)
        details = (format_data.quantization_record or {}).get("details") or {}
        indices = {name: details.get(name, -1) for name in TENSOR_INDEX_FIELDS}
        tensor.quantization_tensors = {
            name: _get_checked(tensors, index, "tensor")
            for name, index in indices.items()
            if index != -1
        }
        self._count_copy(4 * sum(other.size for other in tensor.quantization_tensors.values()))
        quantization = read_block_quantization(tensor)
        if isinstance(quantization, str):
            tensor.format_data = replace(format_data, unsupported_feature=quantization)
        else:
            tensor.quantization = quantization

    def _read_op(self, index: int, record: Record, tensors: list[Tensor]) -> Op:
        code = _get_checked(self._operator_codes, record["opcode_index"], "operator code")
        name = schema.get_op_name(max(code["builtin_code"], code["deprecated_builtin_code"], 0))
        inputs = [
            None if i == -1 else _get_checked(tensors, i, "tensor")
            for i in to_int_list(record["inputs"])
        ]
        outputs = _get_tensors(tensors, record["outputs"])
        for tensor in outputs:  # an empty shape means a scalar only if has_rank is set
            tensor.shape_known = bool(tensor.shape) or get_tensor_data(tensor).has_rank
        op = Op(index, name, inputs, outputs, name=outputs[0].name if outputs else "")
        op.version = code["version"]
        if name == "CUSTOM":
            op.type, op.is_custom = code["custom_code"] or name, True
        options = self._get_buffer_data(
            record["custom_options"],
            record["large_custom_options_offset"],
            record["large_custom_options_size"],
        )
        if options.size or op.is_custom:
            self._count_copy(options.size)
            op.custom_options = options.tobytes()
        op.intermediates = _get_tensors(tensors, record["intermediates"])
        options_table = None
        for field, union in schema.OPTION_UNIONS.items():
            if record[field] is not None:
                options_table = schema.get_enum_names(union)[record[f"{field}_type"]]
                self._read_options(op, record[field])
        op.format_data = TfliteOpData(
            options_table,
            record["custom_options_format"],
            record["mutating_variable_inputs"],
            record.get("debug_metadata_index", -1),
        )
        if "unknown" in record:
            op.attributes["unknown"] = record["unknown"]
        return op

    def _read_options(self, op: Op, options: Record) -> None:
        for name, value in options.items():
            if name.endswith(schema.SUBGRAPH_SUFFIX):
                role = name.removesuffix(schema.SUBGRAPH_SUFFIX)
                op.subgraphs[role] = _get_checked(range(self._graph_count), value, "subgraph")
            elif value is not None:
                op.attributes[name] = schema.decode_option_value(name, value)


def _check_shape(shape: Shape) -> None:
    if len(shape) > MAX_RANK:
        raise InvalidModelError(f"shape has {len(shape)} dimensions, more than {MAX_RANK}.")
    if min(shape, default=0) < 0:
        raise InvalidModelError(f"shape={shape} has a negative dimension.")
    if math.prod(filter(None, shape)) >= 2**56:
        raise InvalidModelError(f"shape={shape} is impossibly large.")


def _describe_scaled_float8(tensor: Tensor, record: Record | None) -> str | None:
    """Return the unsupported feature if `tensor` is float8 with a scale other than 1."""
    if not record or record["details_type"] or record["scale"] is None:
        return None
    is_scaled = (
        tensor.dtype.itemsize == 1 and tensor.dtype in FLOATS and (record["scale"] != 1).any()
    )
    return f"{tensor.type_name} with a scale" if is_scaled else None


def _read_quantization(tensor: Tensor, record: Record) -> Record | None:
    """Set `tensor.quantization`, and return the fields of `record` that it does not represent."""
    if record["details_type"]:  # the details override every other field, and refer to other tensors
        return record
    bounds = {name: record[name] for name in ("min", "max") if record[name] is not None}
    value_range = bounds or None
    scales, zero_points = record["scale"], record["zero_point"]
    if scales is None or not scales.size:
        return value_range
    # Converters leave scales on float tensors, and a scale of zero on plain integers.
    is_wide = tensor.dtype.itemsize > 2
    if tensor.dtype.kind not in "iu" or ((is_wide or not tensor.size) and not scales.any()):
        return record
    min_scale, max_scale = (
        (scales[0], scales[0]) if scales.size == 1 else (scales.min(), scales.max())
    )
    if not (min_scale >= 0 and max_scale < np.inf):
        raise InvalidModelError(
            f"the tensor has a scale of {max_scale if min_scale >= 0 else min_scale}."
        )
    if zero_points is None or zero_points.size != scales.size:
        stored_zero_points = to_int_list(zero_points) or [0]
        require(
            len(stored_zero_points) == 1,
            f"the tensor has {scales.size} scales but {len(stored_zero_points)} zero points.",
        )
        zero_points = np.full(scales.size, stored_zero_points[0])
    # Old converters gave a bias the axis of its weights.
    axis = record["quantized_dimension"] if len(tensor.shape) > 1 else 0
    if scales.size > 1 and (axis < 0 or tensor.shape[axis : axis + 1] != (scales.size,)):
        raise InvalidModelError(
            f"{scales.size} scales do not match axis {axis} of shape={tensor.shape}."
        )
    tensor.quantization = Quantization(scales, zero_points, axis)
    return value_range


def _check_zero_scales(tensors: list[Tensor], ops: list[Op]) -> None:
    """Reject a scale of 0, except where converters write it: on zeros, and on a FILL of zero."""
    fill_values = {
        out: op.inputs[-1] for op in ops if op.type == "FILL" and op.inputs for out in op.outputs
    }
    for tensor in tensors:
        if tensor.quantization_tensors:  # a block's float16 scale may underflow to zero
            continue
        if not tensor.quantization or tensor.dtype.itemsize > 2 or all(tensor.quantization.scales):
            continue
        source = fill_values.get(tensor) or tensor
        scales, zero_points = tensor.quantization.broadcast_parameters(len(tensor.shape))
        is_known = source.data is not None and (source is tensor or source.size == 1)
        require(
            is_known and not np.any((source.data != zero_points) & (scales == 0)),
            f"tensor {tensor.index} ({tensor.name}): the tensor has a scale of 0.",
        )


def _read_signature(record: Record, graphs: list[Graph]) -> Signature:
    key = record["signature_key"] or ""
    with prefix_errors(f"signature {key}"):
        tensors = _get_checked(graphs, record["subgraph_index"], "subgraph").tensors
        inputs, outputs = (
            {
                e["name"] or "": _get_checked(tensors, e["tensor_index"], "tensor").index
                for e in side or []
            }
            for side in (record["inputs"], record["outputs"])
        )
    return Signature(key, record["subgraph_index"], inputs, outputs)


def _get_checked[Item](items: Sequence[Item], index: int, description: str) -> Item:
    if not 0 <= index < len(items):
        raise InvalidModelError(f"{description} {index} is out of range: there are {len(items)}.")
    return items[index]


def _get_tensors(tensors: list[Tensor], indices: np.ndarray | None) -> list[Tensor]:
    return [_get_checked(tensors, index, "tensor") for index in to_int_list(indices)]
