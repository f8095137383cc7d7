"""Create tensors from the builder's arguments, validating shapes, dtypes and quantization."""

import operator
from collections.abc import Collection, Iterable
from typing import Any, SupportsIndex

import numpy as np

from workbench import limits
from workbench.core.dtypes import FLOAT32, FLOATS, INT32, INTEGERS, get_dtype_range
from workbench.errors import InputError
from workbench.formats.tflite.format_data import TfliteTensorData
from workbench.formats.tflite.storage import (
    ELEMENT_TYPES_BY_NAME,
    OPAQUE_TYPES,
    ElementType,
    encode_sparse,
)
from workbench.graph import Quantization, Tensor

ShapeLike = Iterable[SupportsIndex | None]


def make_tensor(
    shape: ShapeLike,
    dtype: Any,
    scale: Any = None,
    zero_point: Any = None,
    axis: int = 0,
    dynamic: Collection[int] = (),
) -> Tensor:
    element_type = _resolve_element_type(dtype)
    try:
        declared_sizes = [-1 if size is None else operator.index(size) for size in shape]
    except TypeError:
        raise InputError(f"shape must be a sequence of integers, got {shape!r}.") from None
    if not all(-1 <= size < 2**31 for size in declared_sizes):
        raise InputError(
            f"shape must have sizes from -1 to 2**31 - 1, got {tuple(declared_sizes)}."
        )
    sizes = tuple(1 if size == -1 else size for size in declared_sizes)
    signature = tuple(-1 if index in dynamic else size for index, size in enumerate(declared_sizes))
    tensor = Tensor(
        0,
        "",
        sizes,
        element_type.dtype,
        bits=element_type.bits,
        format_data=TfliteTensorData(has_rank=True),
    )
    limits.check("tensor_bytes", tensor.nbytes, "The size of a tensor in bytes")
    tensor.signature = signature if -1 in signature else None
    tensor.is_resource = element_type.name == "RESOURCE"
    if scale is not None:
        tensor.quantization = _make_quantization(tensor, scale, zero_point, axis)
    elif zero_point is not None:
        raise InputError(f"zero_point requires a scale, got only zero_point={zero_point!r:.60}.")
    return tensor


def make_constant(
    values: Any, dtype: Any, scale: Any, zero_point: Any, axis: int, sparse: bool
) -> Tensor:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"values must be an array of numbers: {error}") from error
    array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype.kind not in "biu" and array.dtype not in FLOATS:
        raise InputError(f"values must be an array of numbers, got {values!r:.60}.")
    if dtype is None:
        is_python_value = not isinstance(values, np.ndarray | np.generic)
        is_int = is_python_value and (array.dtype.kind == "i" or not array.size)
        dtype = INT32 if is_int else FLOAT32 if array.dtype == np.float64 else array.dtype
    tensor = make_tensor(array.shape, dtype, scale, zero_point, axis)
    if tensor.dtype in INTEGERS:
        qmin, qmax = _get_integer_range(tensor)
        if tensor.quantization and array.dtype in FLOATS and np.isfinite(array).all():
            array = tensor.quantization.quantize(array, tensor.dtype).clip(qmin, qmax)
        elif (array.size and not (qmin <= array.min() <= array.max() <= qmax)) or (array % 1).any():
            raise InputError(
                f"values must be integers from {qmin} to {qmax} for dtype={tensor.type_name}."
            )
    tensor.data = np.array(array, tensor.dtype, order="C")
    tensor.data.flags.writeable = False
    if sparse:
        tensor.format_data = TfliteTensorData(has_rank=True, encoded_constant=encode_sparse(tensor))
    return tensor


def _resolve_element_type(dtype: Any) -> ElementType:
    try:
        name = dtype.upper() if isinstance(dtype, str) else np.dtype(dtype).name.upper()
    except TypeError:
        name = ""
    if name not in ELEMENT_TYPES_BY_NAME or name in OPAQUE_TYPES:
        choices = ", ".join(
            name.lower() for name in ELEMENT_TYPES_BY_NAME if name not in OPAQUE_TYPES
        )
        raise InputError(f"dtype={dtype!r} is not a TFLite type. Choose from: {choices}.")
    return ELEMENT_TYPES_BY_NAME[name]


def _get_integer_range(tensor: Tensor) -> tuple[int, int]:
    unused_bits = 8 - tensor.bits if tensor.bits else 0
    qmin, qmax = get_dtype_range(tensor.dtype)
    return qmin >> unused_bits, qmax >> unused_bits


def _make_quantization(tensor: Tensor, scale: Any, zero_point: Any, axis: int) -> Quantization:
    """Validate per-tensor or per-channel quantization parameters for `tensor`."""
    if tensor.dtype not in INTEGERS:
        raise InputError(f"scale requires an integer dtype, got dtype={tensor.type_name}.")
    zero_point = 0 if zero_point is None else zero_point
    try:
        quantization = Quantization.create(scale, zero_point, axis % max(len(tensor.shape), 1))
    except TypeError, ValueError:
        raise InputError(
            "scale and zero_point must be scalars or per-channel sequences, "
            f"got scale={scale!r:.60}, zero_point={zero_point!r:.60}."
        ) from None
    scales, (qmin, qmax) = quantization.scales, _get_integer_range(tensor)
    if not (scales.size and np.isfinite(scales).all() and (scales > 0).all()):
        raise InputError(f"scale must be finite and > 0, got {scale!s:.60}.")
    if scales.size > 1 and tensor.shape[quantization.axis :][:1] != scales.shape:
        raise InputError(
            f"len(scale) must equal shape[axis], got len(scale)={scales.size}, "
            f"shape={tensor.shape}, axis={axis}."
        )
    if not np.array_equal(
        np.clip(quantization.zero_points, qmin, qmax),
        np.broadcast_to(np.ravel(zero_point), scales.shape),
    ):
        raise InputError(
            f"zero_point must be an integer from {qmin} to {qmax} for dtype={tensor.type_name}, "
            f"got {zero_point!s:.60}."
        )
    return quantization
