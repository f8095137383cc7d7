"""Aligned and deduplicated constant arrays, which generated code reads."""

from collections.abc import Hashable
from weakref import WeakValueDictionary

import numpy as np

from workbench.backends.base import ARENA_ALIGNMENT

_SAMPLED_BYTES = 256
_interned_constants: WeakValueDictionary[Hashable, np.ndarray] = WeakValueDictionary()


def copy_aligned(array: np.ndarray) -> np.ndarray:
    """Return a flat copy of `array` that is aligned to a cache line."""
    raw = np.empty(array.nbytes + ARENA_ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ARENA_ALIGNMENT
    copy = raw[start : start + array.nbytes].view(array.dtype)
    source, target = array, copy.reshape(array.shape)
    if array.ndim > 1 and array.strides[-1] == array.itemsize and 1 < array.shape[-1] <= 16:
        # Copy the last axis as one element: NumPy is slow over so short an axis.
        lane = f"V{array.shape[-1] * array.itemsize}"
        source, target = source.view(lane), target.view(lane)
    target[...] = source
    return copy


def intern_constant(constant: np.ndarray, owner: Hashable) -> np.ndarray:
    """Return an aligned copy, shared by all shapes and programs that `owner` is compiled for."""
    # With a buffer as its base, the copy is the base of its own views, which keep it interned.
    copy = np.frombuffer(copy_aligned(constant).view(np.uint8).data, constant.dtype)
    data = copy.view(np.uint8)
    sample = data[:: data.size // _SAMPLED_BYTES | 1].tobytes()
    existing = _interned_constants.setdefault((owner, copy.dtype, copy.size, sample), copy)
    return existing if existing is copy or np.array_equal(existing.view(np.uint8), data) else copy
