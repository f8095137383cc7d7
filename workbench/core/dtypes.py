"""The element types that core ops compute with."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

BOOL = np.dtype(np.bool_)
INT8, INT16, INT32, INT64 = map(np.dtype, ("int8", "int16", "int32", "int64"))
UINT8, UINT16, UINT32, UINT64 = map(np.dtype, ("uint8", "uint16", "uint32", "uint64"))
FLOAT16, FLOAT32, FLOAT64 = map(np.dtype, ("float16", "float32", "float64"))
# NumPy knows these only once ml_dtypes is imported, which takes longer than loading most models.
_EXTENSION_FLOAT_NAMES = (
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
)
_USER_DEFINED = 2


def resolve_dtype(dtype: Any) -> np.dtype:
    """Return `np.dtype(dtype)`, also for the names of bfloat16 and the 8-bit floats."""
    if isinstance(dtype, str) and dtype in _EXTENSION_FLOAT_NAMES:
        import ml_dtypes  # noqa: F401 - it registers the types with NumPy
    return np.dtype(dtype)


def is_extension_dtype(dtype: Any) -> bool:
    """Return whether `dtype` comes from ml_dtypes, as bfloat16 and the 8-bit floats do."""
    # `isbuiltin` is 0, not 1, for a NumPy dtype that was unpickled or has a swapped byte order.
    return getattr(dtype, "isbuiltin", None) == _USER_DEFINED


class ExtendedDtypeSet:
    """A set of `numpy_dtypes` plus bfloat16 and the 8-bit floats, without importing ml_dtypes."""

    def __init__(self, *numpy_dtypes: np.dtype) -> None:
        self._numpy_dtypes = frozenset(numpy_dtypes)

    def __contains__(self, dtype: Any) -> bool:
        return dtype in self._numpy_dtypes or (
            is_extension_dtype(dtype) and dtype.name in _EXTENSION_FLOAT_NAMES
        )

    def __or__(self, others: Iterable[np.dtype]) -> ExtendedDtypeSet:
        return ExtendedDtypeSet(*self._numpy_dtypes, *others)


BOOLS = frozenset({BOOL})
INTEGERS = frozenset({INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64})
NARROW_FLOATS = ExtendedDtypeSet(FLOAT16)
FLOATS = NARROW_FLOATS | {FLOAT32, FLOAT64}
NUMBERS = FLOATS | INTEGERS
ELEMENTS = NUMBERS | BOOLS
_COMPUTE_DTYPES = INTEGERS | BOOLS | {FLOAT32, FLOAT64}  # a plain set, which is quicker to search


def to_compute_dtype(array: np.ndarray) -> np.ndarray:
    """Widen a narrow float array to float32, in which arithmetic on it is done."""
    is_narrow = array.dtype not in _COMPUTE_DTYPES and array.dtype in NARROW_FLOATS
    return array.astype(FLOAT32) if is_narrow else array


@cache
def get_dtype_range(dtype: np.dtype) -> tuple[Any, Any]:
    """Return the minimum and maximum of `dtype` as Python numbers; infinite for floats."""
    if dtype in INTEGERS:
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (False, True) if dtype == BOOL else (-np.inf, np.inf)


def is_representable(dtype: np.dtype, number: float) -> bool:
    """Return whether `number` is a value of `dtype`. A float dtype accepts and rounds any."""
    if dtype not in INTEGERS and dtype in FLOATS:
        return True
    low, high = get_dtype_range(dtype)
    return bool(low <= number <= high and number == int(number))


def cast_saturating(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert integral floats to the integer `dtype`, saturating. NaN becomes zero."""
    low, high = get_dtype_range(dtype)
    values = np.asarray(values, FLOAT64)
    clipped = np.clip(np.where(np.isnan(values), 0, values), low, high)
    # float64 cannot represent a 64-bit maximum, so select it after the conversion.
    return np.where(clipped >= high, dtype.type(high), clipped.astype(dtype))
