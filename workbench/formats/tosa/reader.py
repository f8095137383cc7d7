"""Reading a .tosa flatbuffer into a network.

Constants and variables become tensors, so the ops that only declare them are dropped. A graph that
breaks a TOSA rule still loads, so that it can be drawn; validation names the rule.
"""

import heapq
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench import limits
from workbench.core.op_definition import check_size, require
from workbench.errors import InvalidModelError, ModelFileError, prefix_errors
from workbench.formats.flatbuffer import Decoder, Record
from workbench.formats.tosa import schema
from workbench.formats.tosa.format_data import (
    TosaNetworkData,
    TosaOpData,
    TosaTensorData,
    get_tensor_data,
)
from workbench.formats.tosa.storage import decode_elements, get_storage_type, get_type_name
from workbench.formats.tosa.variables import link_variables, normalize_variable_access
from workbench.graph import Graph, Network, Op, Tensor

_DECLARATION_OPS = ("CONST", "CONST_SHAPE", "VARIABLE")
_NO_BYTES = np.empty(0, np.uint8)


def read_tosa(data: bytes) -> Network:
    version = _read_version(data)
    regions = Decoder(data).read_root(schema.GRAPH)["regions"]
    blocks = [block for region in regions for block in region["blocks"]]
    limits.check("ops", sum(len(block["operators"]) for block in blocks), "the number of ops")
    blocks.sort(key=lambda block: block["name"] != "main")
    block_indices = {block["name"]: index for index, block in reversed(list(enumerate(blocks)))}
    file_bytes = np.frombuffer(data, np.uint8)
    graphs = [_read_block(block, block_indices, file_bytes) for block in blocks]
    link_variables(graphs)
    return Network("tosa", graphs, description=f"TOSA {version}", format_data=TosaNetworkData(data))


def _read_version(data: bytes) -> str:
    version = Decoder(data).read_root(schema.HEADER)["version"]
    if version is None:
        raise ModelFileError("the file is damaged: it states no TOSA version. Get a fresh copy.")
    major, minor = version["major"], version["minor"]
    text = f"{major}.{minor}.{version['patch']}"
    if major == 0:
        raise ModelFileError(
            f"the file is TOSA {text}, whose ops are numbered differently from 1.0's. "
            "Convert the model again with a TOSA 1.0 converter."
        )
    if (major, minor) not in ((1, 0), (1, 1)):
        raise ModelFileError(f"TOSA version {text} is unknown; 1.0 and 1.1 can be read.")
    return f"{text} draft" if version["draft"] else text


def _read_block(block: Record, block_indices: dict[str, int], file_bytes: np.ndarray) -> Graph:
    computed_names = {
        name
        for operator in block["operators"]
        if schema.get_enum_name(schema.OPS, operator["op"]) not in _DECLARATION_OPS
        for name in operator["outputs"]
    }
    non_constant_names = computed_names | set(block["inputs"])
    declared_names = {
        name for operator in block["operators"] for name in operator["outputs"]
    } - computed_names
    tensors: dict[str, Tensor] = {}
    for record in [*block["tensors"], *map(_to_tensor_record, block["shapes"])]:
        name = record["name"]
        with prefix_errors(f"tensor {name}"):
            require(name not in tensors, "the name is declared twice.")
            tensor = tensors[name] = _read_tensor(record)
            buffer = _read_buffer(record, file_bytes)
            # Serializers leave meaningless data on a loop's inputs.
            is_constant = name not in non_constant_names and (name in declared_names or buffer.size)
            if buffer.size if tensor.is_variable else is_constant:
                require(tensor.is_static, "the tensor has data, but no static shape.")
                tensor.data = decode_elements(buffer, get_type_name(tensor), tensor.size).reshape(
                    tensor.shape
                )

    def resolve_tensors(names: Sequence[str]) -> list[Tensor]:
        for name in names:
            if name not in tensors:
                tensors[name] = Tensor(
                    0, name, (), file_bytes.dtype, format_data=TosaTensorData("UNDECLARED")
                )
        return [tensors[name] for name in names]

    ops: list[Op] = []
    for record in block["operators"]:
        op = _read_op(
            len(ops),
            record,
            resolve_tensors(record["inputs"]),
            resolve_tensors(record["outputs"]),
            block_indices,
        )
        if op.is_custom or op.type not in _DECLARATION_OPS:
            ops.append(normalize_variable_access(op))
    inputs, outputs = resolve_tensors(block["inputs"]), resolve_tensors(block["outputs"])
    require(len(set(inputs)) == len(inputs), f"block {block['name']} lists an input twice.")
    for tensor in inputs:
        tensor.shape_known = not get_tensor_data(tensor).is_unranked
    graph = Graph(block["name"], list(tensors.values()), _sort_topologically(ops), inputs, outputs)
    graph.renumber()
    return graph


def _to_tensor_record(record: Record) -> Record:
    return {**record, "shape": np.array([record["rank"]]), "type": schema.TYPES.index("SHAPE")}


def _read_tensor(record: Record) -> Tensor:
    type_name = schema.get_enum_name(schema.TYPES, record["type"])
    dtype, bits = get_storage_type(type_name)
    sizes = () if record["shape"] is None else tuple(record["shape"].tolist())
    tensor = Tensor(
        0, record["name"], tuple(1 if n == -1 else max(n, 0) for n in sizes), dtype, bits=bits
    )
    check_size(tensor.shape, dtype, "the data")
    tensor_data = TosaTensorData(
        f"block-scaled {type_name}" if record.get("scale_type") else type_name
    )
    tensor.format_data = tensor_data
    if min(sizes, default=0) < -1:  # usually caused by an invalid op, which validation reports
        tensor_data.invalid_shape = sizes
    if -1 in sizes:
        tensor.signature, tensor.shape_known = sizes, False
    if record.get("is_unranked"):
        tensor_data.is_unranked, tensor.shape_known = True, False
    if record.get("variable"):
        require(tensor.is_static, "the variable has no static shape.")
        tensor.is_variable = True
        tensor_data.variable_name = record["variable_name"] or tensor.name
    return tensor


def _read_buffer(record: Record, file_bytes: np.ndarray) -> np.ndarray:
    """Return a tensor's bytes, which a very large file stores after the flatbuffer."""
    if record.get("offset", 0) > 1:
        return file_bytes[min(record["offset"], file_bytes.size) :][
            : min(record["size"], file_bytes.size)
        ]
    return _NO_BYTES if record["data"] is None else record["data"]


def _read_op(
    index: int,
    record: Record,
    inputs: list[Tensor],
    outputs: list[Tensor],
    block_indices: dict[str, int],
) -> Op:
    name = outputs[0].name if outputs else ""
    op = Op(index, schema.get_enum_name(schema.OPS, record["op"]), [*inputs], outputs, name=name)
    op.format_data = TosaOpData()
    attribute_record = record["attribute"] if record["attribute_type"] == record["op"] else None
    with prefix_errors(op):
        for key, value in (attribute_record or {}).items():
            if key.endswith("_graph"):
                if value not in block_indices:
                    raise InvalidModelError(f"{key} {value!r} is not a block of the file.")
                op.subgraphs[key.removesuffix("_graph")] = block_indices[value]
            elif key == "implementation_attrs":
                op.custom_options = b"" if value is None else value.tobytes()
            else:
                op.attributes[key] = _decode_attribute(key, value, inputs)
    if op.type == "CUSTOM":
        op.is_custom, op.type = True, op.attributes.pop("operator_name", "") or op.type
    return op


def _decode_attribute(key: str, value: Any, inputs: list[Tensor]) -> Any:
    if key in schema.ENUMERATIONS:
        return schema.get_enum_name(schema.ENUMERATIONS[key], value)
    if key in ("min_val", "max_val") and inputs and value is not None:
        with prefix_errors(key):
            return decode_elements(value, get_type_name(inputs[0]), 1).item()
    if value is None:
        return ()
    return tuple(value.tolist()) if isinstance(value, np.ndarray) else value


def _sort_topologically(ops: list[Op]) -> list[Op]:
    """Sort `ops` topologically, keeping file order where possible. Ops in a cycle go last."""
    written = {tensor for op in ops for tensor in op.outputs if not tensor.is_variable}
    consumers: dict[Tensor, list[int]] = {tensor: [] for tensor in written}
    pending_counts = []
    for op in ops:
        dependencies = written.intersection(op.operands)
        pending_counts.append(len(dependencies))
        for tensor in dependencies:
            consumers[tensor].append(op.index)
    ready = [op.index for op in ops if not pending_counts[op.index]]
    order = []
    while ready:
        order.append(ops[heapq.heappop(ready)])
        for tensor in order[-1].outputs:
            for consumer in consumers.pop(tensor, ()):
                pending_counts[consumer] -= 1
                if not pending_counts[consumer]:
                    heapq.heappush(ready, consumer)
    return order + [op for op in ops if pending_counts[op.index]]
