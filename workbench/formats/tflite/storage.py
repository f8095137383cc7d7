"""Tensor encodings in a .tflite file: element types, bit-packed integers and sparse constants."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workbench import limits
from workbench.core.dtypes import resolve_dtype
from workbench.core.op_definition import require
from workbench.errors import InvalidModelError, UnsupportedError
from workbench.formats.flatbuffer import Record
from workbench.formats.tflite.format_data import EncodedConstant, get_tensor_data
from workbench.graph import Tensor


class ElementType(NamedTuple):
    name: str
    dtype_name: str  # for `resolve_dtype`
    bits: int | None = None

    @property
    def dtype(self) -> np.dtype:
        return resolve_dtype(self.dtype_name)


_PACKED_BITS = {"INT4": 4, "UINT4": 4, "INT2": 2}
# Indexed by TensorType code. A resource is an int32 handle. No op runs on strings or variants.
ELEMENT_TYPES = [
    ElementType(name, dtype, _PACKED_BITS.get(name))
    for name, dtype in [
        ("FLOAT32", "f4"),
        ("FLOAT16", "f2"),
        ("INT32", "i4"),
        ("UINT8", "u1"),
        ("INT64", "i8"),
        ("STRING", "S1"),
        ("BOOL", "?"),
        ("INT16", "i2"),
        ("COMPLEX64", "c8"),
        ("INT8", "i1"),
        ("FLOAT64", "f8"),
        ("COMPLEX128", "c16"),
        ("UINT64", "u8"),
        ("RESOURCE", "i4"),
        ("VARIANT", "V1"),
        ("UINT32", "u4"),
        ("UINT16", "u2"),
        ("INT4", "i1"),
        ("BFLOAT16", "bfloat16"),
        ("INT2", "i1"),
        ("UINT4", "u1"),
        ("FLOAT8_E4M3FN", "float8_e4m3fn"),
        ("FLOAT8_E5M2", "float8_e5m2"),
    ]
]
ELEMENT_TYPES_BY_NAME = {candidate.name: candidate for candidate in ELEMENT_TYPES}
OPAQUE_TYPES = ("STRING", "VARIANT")


def to_int_list(vector: np.ndarray | None) -> list[int]:
    """Return the elements of a flatbuffer vector, which is None if the file omits it."""
    return [] if vector is None else vector.tolist()


def get_element_type(tensor: Tensor) -> ElementType:
    if tensor.is_resource:
        return ELEMENT_TYPES_BY_NAME["RESOURCE"]
    if opaque_type := get_tensor_data(tensor).opaque_type:
        return ELEMENT_TYPES_BY_NAME[opaque_type]
    for candidate in ELEMENT_TYPES:
        if candidate.bits == tensor.bits and candidate.dtype == tensor.dtype:
            return candidate
    raise UnsupportedError(f"TFLite has no type {tensor.type_name}, which {tensor.name} has.")


def load_values(tensor: Tensor, buffer: np.ndarray, sparsity: Record | None) -> None:
    """Set `tensor.data` from the uint8 `buffer`, without a copy where possible."""
    format_data = get_tensor_data(tensor)
    if format_data.opaque_type:
        values = np.broadcast_to(np.zeros((), tensor.dtype), tensor.shape)
    elif sparsity:
        values = _densify(tensor, buffer, sparsity)
    else:
        values = _unpack_elements(tensor, buffer, tensor.size).reshape(tensor.shape)
    values.flags.writeable = False
    tensor.data = values
    if sparsity or tensor.bits or tensor.is_resource or format_data.opaque_type:
        encoded = EncodedConstant(values, buffer, sparsity)
        tensor.format_data = replace(format_data, encoded_constant=encoded)


def encode_constant(tensor: Tensor) -> EncodedConstant:
    """Return the encoding to save: the file's own, unless `tensor.data` was replaced."""
    assert tensor.data is not None
    encoded = get_tensor_data(tensor).encoded_constant
    if encoded and encoded.values is tensor.data:
        return encoded
    return EncodedConstant(tensor.data, _pack_elements(tensor, tensor.data), None)


def encode_sparse(tensor: Tensor) -> EncodedConstant:
    """Encode a constant as compressed sparse rows (CSR) along its last axis."""
    assert tensor.data is not None
    require(
        tensor.shape and tensor.size,
        f"a scalar or an empty constant cannot be sparse, got shape {tensor.shape}.",
    )
    rows = tensor.data.reshape(-1, tensor.shape[-1])
    row, column = np.nonzero(rows)
    int32_vector = 1
    compressed = {
        "format": 1,
        "array_segments_type": int32_vector,
        "array_segments": {"values": np.searchsorted(row, np.arange(len(rows) + 1))},
        "array_indices_type": int32_vector,
        "array_indices": {"values": column},
    }
    levels = [*({"dense_size": size} for size in tensor.shape[:-1]), compressed]
    sparsity = {"traversal_order": range(len(levels)), "dim_metadata": levels}
    return EncodedConstant(tensor.data, _pack_elements(tensor, rows[row, column]), sparsity)


def _pack_elements(tensor: Tensor, values: np.ndarray) -> np.ndarray:
    buffer = np.ascontiguousarray(values, tensor.dtype).reshape(-1).view(np.uint8)
    if tensor.bits:
        bits = np.unpackbits(buffer[:, None], axis=1, count=tensor.bits, bitorder="little")
        buffer = np.packbits(bits, bitorder="little")
    return buffer


def _unpack_elements(tensor: Tensor, buffer: np.ndarray, count: int) -> np.ndarray:
    byte_count = (count * (tensor.bits or 8 * tensor.dtype.itemsize) + 7) // 8
    if buffer.size < byte_count:
        raise InvalidModelError(
            f"the shape needs {byte_count:,} bytes; the buffer has {buffer.size:,}."
        )
    if tensor.bits:
        # Move each field to the top of a byte; shifting it back extends its sign.
        shifted = buffer[:byte_count, None] << np.arange(
            8 - tensor.bits, -1, -tensor.bits, dtype="u1"
        )
        return (shifted.view(tensor.dtype) >> (8 - tensor.bits)).reshape(-1)[:count]
    if tensor.dtype == bool:
        return buffer[:byte_count] != 0
    values = buffer[:byte_count].view(tensor.dtype)
    return values if values.flags.aligned else values.copy()


def _densify(tensor: Tensor, buffer: np.ndarray, sparsity: Record) -> np.ndarray:
    limits.check("tensor_bytes", tensor.size * tensor.dtype.itemsize, "The dense size in bytes")
    rank, levels = len(tensor.shape), sparsity["dim_metadata"] or []
    order, block_map = to_int_list(sparsity["traversal_order"]), to_int_list(sparsity["block_map"])
    require(
        len(levels) == len(order) == rank + len(block_map)
        and sorted(order) == list(range(len(order)))
        and len(set(block_map) & set(range(rank))) == len(block_map),
        f"the sparse dimensions do not match shape={tensor.shape}.",
    )
    # The size and the dense stride of each dimension, then of each dimension within a block.
    sizes = list(tensor.shape)
    strides = [math.prod(tensor.shape[axis + 1 :]) for axis in range(rank)]
    for index, axis in enumerate(block_map):
        block = levels[order.index(rank + index)]["dense_size"]
        require(
            block > 0 and sizes[axis] % block == 0,
            f"the block size {block} does not divide axis {axis} of shape={tensor.shape}.",
        )
        sizes.append(block)
        strides.append(strides[axis])
        sizes[axis] //= block
        strides[axis] *= block

    offsets = np.zeros(1, np.int64)
    for level, axis in zip(levels, order, strict=True):
        offsets = _expand_offsets(offsets, level, sizes[axis], strides[axis], 8 * buffer.size)
    dense = np.zeros(tensor.size, tensor.dtype)
    dense[offsets] = _unpack_elements(tensor, buffer, offsets.size)
    return dense.reshape(tensor.shape)


def _expand_offsets(
    offsets: np.ndarray, level: Record, size: int, stride: int, max_count: int
) -> np.ndarray:
    """Expand the dense `offsets` of the stored elements by the next dimension, `level`."""
    if level["format"] == 0:
        require(
            offsets.size * size <= max(max_count, 1 << 20), "the buffer is too short for the shape."
        )
        return (offsets[:, None] + np.arange(size) * stride).reshape(-1)
    vectors = [(level[name] or {}).get("values") for name in ("array_segments", "array_indices")]
    segments, indices = (np.asarray([] if v is None else v, np.int64) for v in vectors)
    counts = np.diff(segments)
    require(
        segments.size == offsets.size + 1
        and segments[0] == 0
        and segments[-1] == indices.size
        and (counts >= 0).all()
        and ((indices >= 0) & (indices < size)).all(),
        f"the sparse indices are out of range for a dimension of size {size}.",
    )
    return np.repeat(offsets, counts) + indices * stride
