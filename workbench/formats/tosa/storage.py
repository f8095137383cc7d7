"""Element storage in a .tosa file: little-endian, two int4 per byte, int48 in six bytes."""

import numpy as np

from workbench.core import dtypes
from workbench.errors import InvalidModelError
from workbench.formats.tosa.format_data import get_tensor_data
from workbench.graph import Tensor

# For each type that can run: its NumPy dtype, and its width in bits if that is narrower.
SUPPORTED_TYPES: dict[str, tuple[np.dtype, int | None]] = {
    "BOOL": (dtypes.BOOL, None),
    "INT4": (dtypes.INT8, 4),
    "INT8": (dtypes.INT8, None),
    "INT16": (dtypes.INT16, None),
    "INT32": (dtypes.INT32, None),
    "INT48": (dtypes.INT64, 48),
    "FP16": (dtypes.FLOAT16, None),
    "BF16": (dtypes.resolve_dtype("bfloat16"), None),
    "FP32": (dtypes.FLOAT32, None),
    "SHAPE": (dtypes.INT64, None),
}
_DISPLAY_ONLY_TYPES = {
    "FP8E4M3": dtypes.resolve_dtype("float8_e4m3fn"),
    "FP8E5M2": dtypes.resolve_dtype("float8_e5m2"),
    "INT64": dtypes.INT64,
}


def get_storage_type(name: str) -> tuple[np.dtype, int | None]:
    """Return the dtype and bit width of a type. Unknown types map to uint8, so they still load."""
    return SUPPORTED_TYPES.get(name) or (_DISPLAY_ONLY_TYPES.get(name, dtypes.UINT8), None)


def get_type_name(tensor: Tensor) -> str:
    """Return TOSA's name for the element type of `tensor`."""
    return get_tensor_data(tensor).type_name


def decode_elements(buffer: np.ndarray, type_name: str, count: int) -> np.ndarray:
    """Decode the first `count` elements of `buffer`, read-only and zero-copy where possible."""
    dtype, bits = get_storage_type(type_name)
    if type_name not in SUPPORTED_TYPES and type_name not in _DISPLAY_ONLY_TYPES:
        return np.broadcast_to(np.zeros((), dtype), count)
    byte_count = (count * (bits or 8 * dtype.itemsize) + 7) // 8
    if buffer.size < byte_count:
        raise InvalidModelError(f"the data needs {byte_count:,} bytes, and has {buffer.size:,}.")
    buffer = buffer[:byte_count]
    # Put narrow integers in the high bits of their dtype, so that shifting back sign-extends.
    if bits == 4:
        values = np.stack([buffer << 4, buffer], axis=1).view(dtype).reshape(-1)[:count] >> 4
    elif bits == 48:
        values = np.pad(buffer.reshape(count, 6), ((0, 0), (2, 0))).view(dtype).reshape(-1) >> 16
    else:
        values = buffer != 0 if type_name == "BOOL" else np.require(buffer.view(dtype), None, "A")
    values.flags.writeable = False
    return values
