"""Quantization whose scales and zero points are other tensors: block-wise and multi-axis."""

from collections.abc import Mapping

import numpy as np

from workbench.core.dtypes import FLOATS
from workbench.core.op_definition import require
from workbench.errors import InvalidModelError
from workbench.formats.flatbuffer import Record
from workbench.formats.tflite import schema
from workbench.formats.tflite.format_data import get_tensor_data
from workbench.formats.tflite.storage import to_int_list
from workbench.graph import BlockQuantization, Shape, Tensor
from workbench.graph.tensor import format_shape

TENSOR_INDEX_FIELDS = ("scales", "zero_points")


def _get_quantization_record(tensor: Tensor) -> Record:
    record = get_tensor_data(tensor).quantization_record
    assert record is not None
    return record


def get_block_shape(tensor: Tensor) -> Shape:
    """Return the `block_shape` of a block-wise tensor. It overrides `block_size` unless empty."""
    return tuple(to_int_list(_get_quantization_record(tensor)["details"]["block_shape"]))


def read_block_quantization(tensor: Tensor) -> BlockQuantization | str:
    """Return the quantization of `tensor`, or a description of it if no lowering supports it.

    The tensor's `quantization_record` and `quantization_tensors` must be set.
    """
    record = _get_quantization_record(tensor)
    kind = schema.get_enum_names("QuantizationDetails").get(record["details_type"])
    details = record["details"]
    if kind != "BlockwiseQuantization" or not details:
        is_multi_axis = kind == "MultiAxisQuantization"
        return "multi-axis quantization" if is_multi_axis else "a custom quantization"
    scale_tensor = tensor.quantization_tensors.get("scales")
    if scale_tensor is None:
        raise InvalidModelError("the block-wise quantization has no scales tensor.")
    *outer_sizes, block_size = block_shape = get_block_shape(tensor) or (details["block_size"],)
    require(block_size > 0, f"the block size is {block_size}, and must be positive.")
    is_row_block = set(outer_sizes) <= {1} and tensor.shape and tensor.shape[-1] % block_size == 0
    if not is_row_block or scale_tensor.size * block_size != tensor.size:
        return (
            f"block-wise quantization with {scale_tensor.size} scales for blocks of "
            f"{format_shape(block_shape[:16])} in {format_shape(tensor.shape)}"
        )
    if "zero_points" in tensor.quantization_tensors:
        return "block-wise quantization with zero points"
    if scale_tensor.data is None:
        return "block-wise quantization with scales that are not constant"
    if tensor.dtype.kind != "i" or scale_tensor.dtype not in FLOATS:
        return f"block-wise {tensor.type_name} with {scale_tensor.type_name} scales"
    scales = scale_tensor.data.astype(np.float32).reshape(-1)
    require(np.isfinite(scales).all(), f"the scales, {scale_tensor.name}, hold NaN or infinity.")
    return BlockQuantization.from_scales(scales, tensor.shape, block_size)


def write_quantization_details(tensor: Tensor, indices: Mapping[Tensor | None, int]) -> Record:
    """Return the QuantizationParameters of `tensor`, with tensor indices taken from `indices`."""
    record = _get_quantization_record(tensor)
    updated = {field: indices[other] for field, other in tensor.quantization_tensors.items()}
    return {**record, "details": record["details"] | updated}
