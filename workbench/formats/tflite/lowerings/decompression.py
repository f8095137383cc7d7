"""TFLM_DECODE, which tflite-micro's compressor inserts before each reader of a compressed constant.

Each output has two constant inputs: its bit-packed indices, and a 16-byte header that is followed
by one lookup table per channel. The lowering folds the op, so backends see plain constants.
"""

import numpy as np

from workbench import limits
from workbench.core.op_definition import require
from workbench.errors import UnsupportedError
from workbench.formats.tflite.lowerings.registry import CUSTOMS, lowers
from workbench.graph import Tensor
from workbench.lowering.context import LoweringContext

_HEADER_BYTES = 16
_METHOD_NAMES = {1: "Huffman coding", 2: "pruning"}
_TYPE_NAMES = ("bool", "float32", "int8", "int16", "int32", "int64")


@lowers("TFLM_DECODE", table=CUSTOMS)
def lower_decode(ctx: LoweringContext) -> list[np.ndarray]:
    op = ctx.op
    require(
        len(op.inputs) == 2 * len(op.outputs) and all(t and t.is_constant for t in op.inputs),
        f"expected two constant inputs for each of the {len(op.outputs)} outputs.",
    )
    buffers = [np.frombuffer(ctx.constant(i).tobytes(), np.uint8) for i in range(len(op.inputs))]
    return list(map(_decode_tensor, op.outputs, buffers[::2], buffers[1::2], strict=True))


def _decode_tensor(tensor: Tensor, packed: np.ndarray, ancillary: np.ndarray) -> np.ndarray:
    require(ancillary.size >= _HEADER_BYTES, f"the header of {tensor.name} is truncated.")
    method, version, _, _, table_version, parameters, table_length = ancillary[:7].tolist()
    if method:
        raise UnsupportedError(
            f"{tensor.name} is compressed by {_METHOD_NAMES.get(method, f'method {method}')}, "
            "and only lookup tables are supported. Compress it with the method lut."
        )
    if (version, table_version) != (1, 1):
        raise UnsupportedError(
            f"the header of {tensor.name} has versions {version} and {table_version}, not 1 and 1."
        )
    require(tensor.type_name in _TYPE_NAMES, f"{tensor.type_name} values cannot be compressed.")
    index_bits = parameters & 0b111
    require(
        0 < tensor.size * index_bits <= 8 * packed.size,
        f"{packed.size:,} bytes do not hold {tensor.size:,} indices of {index_bits} bits.",
    )
    limits.check("tensor_bytes", tensor.nbytes, "The decompressed size in bytes")
    bits = np.unpackbits(packed, count=tensor.size * index_bits).reshape(-1, index_bits)
    indices = (np.packbits(bits, axis=1) >> 8 - index_bits).reshape(tensor.shape)
    offsets = indices + table_length * _get_channel_indices(tensor)
    value_count = (ancillary.size - _HEADER_BYTES) // tensor.dtype.itemsize
    require(offsets.max() < value_count, f"an index of {tensor.name} is outside its lookup table.")
    values = np.frombuffer(ancillary, tensor.dtype, value_count, _HEADER_BYTES)
    return np.asarray(values[offsets])


def _get_channel_indices(tensor: Tensor) -> np.ndarray:
    """Return the table of each element, for broadcasting. There is one table for each scale."""
    if not (tensor.quantization and tensor.quantization.per_channel):
        return np.zeros((), np.intp)
    rank, axis = len(tensor.shape), tensor.quantization.axis
    require(axis in (0, rank - 1), f"the scales of {tensor.name} run along the inner axis {axis}.")
    scales, _ = tensor.quantization.broadcast_parameters(rank)
    return np.arange(scales.size).reshape(scales.shape)
