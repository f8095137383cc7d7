"""Tensors and their quantization."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Shape = tuple[int, ...]


def round_half_away(values: Any) -> Any:
    """Round to the nearest integers in float64, with ties away from zero, as C's `round` does."""
    return np.trunc(values + np.copysign(0.5, values, dtype=np.float64))


@dataclass(frozen=True, eq=False)
class Quantization:
    """`real = scale × (q - zero_point)`, for the whole tensor or for each index along `axis`."""

    scales: np.ndarray  # float32, one dimension
    zero_points: np.ndarray  # int64, as long as `scales`
    axis: int = 0

    @classmethod
    def create(cls, scale: Any, zero_point: Any = 0, axis: int = 0) -> Quantization:
        scales = np.asarray(scale, np.float32).reshape(-1)
        zero_points = np.asarray(zero_point, np.int64).reshape(-1)
        return cls(scales, np.broadcast_to(zero_points, scales.shape), axis)

    @property
    def per_channel(self) -> bool:
        return self.scales.size > 1

    @property
    def scale(self) -> float:
        return float(self.scales[0])

    @property
    def zero_point(self) -> int:
        return int(self.zero_points[0])

    def broadcast_parameters(self, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the scales and zero points, shaped to broadcast against an array of `rank`."""
        shape = [1] * rank
        if self.per_channel:
            shape[self.axis] = -1
        return self.scales.reshape(shape), self.zero_points.reshape(shape)

    def dequantize(self, values: np.ndarray) -> np.ndarray:
        if values.itemsize <= 2 and not self.per_channel and abs(self.zero_point) < 1 << 16:
            # The difference is exact in float32, so the product is rounded once, as it is below.
            differences = np.subtract(values, self.zero_point, dtype=np.float32)
            return np.asarray(differences * self.scales[0])
        scales, zero_points = self.broadcast_parameters(values.ndim)
        return np.asarray((values - zero_points) * scales.astype(np.float64), np.float32)

    def quantize(self, values: np.ndarray, dtype: Any) -> np.ndarray:
        """Quantize `values`, rounding ties away from zero and saturating to `dtype`."""
        scales, zero_points = self.broadcast_parameters(values.ndim)
        scaled = (values.astype(np.float32) / scales).astype(np.float64)
        nearest = round_half_away(scaled) + zero_points
        bounds = np.iinfo(dtype)
        return np.asarray(np.clip(nearest, bounds.min, bounds.max), dtype)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Quantization)
            and type(other) is type(self)
            and np.array_equal(self.scales, other.scales)
            and np.array_equal(self.zero_points, other.zero_points)
            and (self.axis == other.axis or not self.per_channel)
        )

    def __repr__(self) -> str:
        if self.per_channel:
            return f"{self.scales.size} scales along axis {self.axis}"
        shifted = f"(q {'+' if self.zero_point < 0 else '-'} {abs(self.zero_point)})"
        return f"{self.scale:.6g} × {shifted if self.zero_point else 'q'}"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BlockQuantization(Quantization):
    """One scale per `block_size` consecutive elements of the last axis. Zero points are 0."""

    block_size: int
    scales_shape: Shape  # the tensor's shape, with the block count as its last dimension

    @classmethod
    def from_scales(cls, scales: np.ndarray, shape: Shape, block_size: int) -> BlockQuantization:
        """Build from `scales`, a row-major float32 vector. `shape` is the quantized tensor's."""
        zero_points = np.broadcast_to(np.int64(0), scales.shape)
        scales_shape = (*shape[:-1], shape[-1] // block_size)
        return cls(scales, zero_points, block_size=block_size, scales_shape=scales_shape)

    def broadcast_parameters(self, rank: int) -> tuple[np.ndarray, np.ndarray]:
        scales = self.scales.reshape(self.scales_shape).repeat(self.block_size, axis=-1)
        return scales, np.zeros([1] * rank, np.int8)

    def __repr__(self) -> str:
        return f"{self.scales.size} scales for blocks of {self.block_size}"


@dataclass(eq=False, repr=False)
class Tensor:
    """One tensor of a graph. Tensors compare and hash by identity."""

    index: int
    name: str
    shape: Shape  # always concrete: a dynamic dimension holds its current size
    dtype: np.dtype
    quantization: Quantization | None = None
    data: np.ndarray | None = None  # a constant's values, one element each even when packed
    is_variable: bool = False
    # The declared shape, if it is dynamic: -1 or a symbol for each dynamic dimension.
    signature: tuple[int | str, ...] | None = None
    shape_known: bool = True  # False where the file states no shape, or it depends on values
    bits: int | None = None  # the width on a device, where narrower than `dtype`: int4, int48
    is_shape_hint: bool = False  # True if its producer may compute another shape
    is_resource: bool = False  # a handle to a variable, which occupies no arena memory
    format_data: Any = None  # a dataclass of the tensor's format; `Graph.copy` copies it shallowly
    # The tensors that store this tensor's "scales" and "zero_points", if the file has any.
    quantization_tensors: dict[str, Tensor] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size in bytes on a device, where sub-byte types are packed."""
        return (self.size * (self.bits or 8 * self.dtype.itemsize) + 7) // 8

    @property
    def is_constant(self) -> bool:
        return self.data is not None and not self.is_variable

    @property
    def is_static(self) -> bool:
        return self.shape_known and self.signature is None

    @property
    def type_name(self) -> str:
        if self.bits and self.dtype.kind in "iu":
            return f"{'u' * (self.dtype.kind == 'u')}int{self.bits}"
        return self.dtype.name

    def has_unset_dynamic_dim(self, shape: Shape) -> bool:
        """Return whether `shape` has 1 for a dynamic dimension. A batch of 1 counts as set."""
        sizes = list(zip(self.signature or (), shape, strict=False))[1:]
        return any(declared != size == 1 for declared, size in sizes)

    def dequantize(self, values: np.ndarray) -> np.ndarray:
        """Dequantize integer `values` of this tensor. Other values are returned unchanged."""
        quantized = self.quantization is not None and values.dtype.kind in "iu"
        return self.quantization.dequantize(values) if self.quantization and quantized else values

    def __repr__(self) -> str:
        quantization = f", {self.quantization}" if self.quantization else ""
        return f"Tensor({self.name!r}, {self.type_name} {format_shape(self.shape)}{quantization})"


def format_spec(item: Any) -> str:
    """Format anything that has a dtype and a shape, as in `int8 1×4`."""
    return f"{item.dtype} {format_shape(item.shape)}"


def format_shape(shape: tuple[int | str, ...]) -> str:
    return "×".join(map(str, shape)) or "scalar"
