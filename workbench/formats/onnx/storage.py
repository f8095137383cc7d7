"""Maps ONNX element types to dtypes, and reads the data of TensorProtos."""

import math

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from workbench import limits
from workbench.errors import InvalidModelError, ModelFileError
from workbench.formats.external_data import read_external_data
from workbench.formats.onnx.parsing import as_text, translate_onnx_errors
from workbench.graph import Tensor
from workbench.lowering.format import ExternalDataLocator

# Sub-byte integers are unpacked to one element per byte.
_SUB_BYTE_TYPES: dict[int, tuple[np.dtype, int]] = {
    TensorProto.INT4: (np.dtype(np.int8), 4),
    TensorProto.UINT4: (np.dtype(np.uint8), 4),
    TensorProto.INT2: (np.dtype(np.int8), 2),
    TensorProto.UINT2: (np.dtype(np.uint8), 2),
}
_DATA_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data")
MAX_SHAPE_DATA_ELEMENTS = 1024  # shape inference reads the values of no larger tensor


def get_storage_type(element_type: int) -> tuple[np.dtype, int | None]:
    """Return the dtype that stores an ONNX element type, and its bit width if that is narrower."""
    if element_type not in helper.get_all_tensor_dtypes():
        raise InvalidModelError(f"{element_type} is not an ONNX element type.")
    return _SUB_BYTE_TYPES.get(element_type) or (
        helper.tensor_dtype_to_np_dtype(element_type),
        None,
    )


def get_element_type(tensor: Tensor) -> int:
    narrow = (
        element_type
        for element_type, storage in _SUB_BYTE_TYPES.items()
        if storage == (tensor.dtype, tensor.bits)
    )
    return next(narrow, None) or helper.np_dtype_to_tensor_dtype(tensor.dtype)


def extract_values(proto: TensorProto, locator: ExternalDataLocator) -> np.ndarray:
    """Return the data of `proto` in its own dtype, and clear it from `proto` if it is large."""
    name = as_text(proto.name) or "a constant"
    if min(proto.dims, default=0) < 0:
        raise InvalidModelError(f"{name} has a negative dimension, {min(proto.dims)}.")
    size = math.prod(filter(None, proto.dims)) * get_storage_type(proto.data_type)[0].itemsize
    limits.check("tensor_bytes", size, f"the size in bytes of {name}")
    if proto.data_location == TensorProto.EXTERNAL:
        proto.raw_data = _read_external_bytes(proto, name, size, locator)
        proto.ClearField("data_location")
        proto.ClearField("external_data")
    with translate_onnx_errors(InvalidModelError, f"the data of {name} does not fill its shape"):
        values = numpy_helper.to_array(proto)
    if values.size > MAX_SHAPE_DATA_ELEMENTS:
        for field in _DATA_FIELDS:
            proto.ClearField(field)
    return values


def _read_external_bytes(
    proto: TensorProto, name: str, size: int, locator: ExternalDataLocator
) -> bytes:
    entries = {entry.key: as_text(entry.value) for entry in proto.external_data}
    with translate_onnx_errors(ModelFileError, f"the offset or length of {name} is not an integer"):
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
    length = length if 0 <= length < size else size
    return read_external_data(locator, entries.get("location", ""), offset, length, name)
