"""Weight packing: choosing a dot product, and laying out the weights for it.

Packing is written with core ops, so it is folded for constants and happens at run time for values.
"""

import math
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from workbench.backends.cpu.arrays import intern_constant
from workbench.backends.cpu.codegen.float16 import has_float16_conversions
from workbench.backends.cpu.codegen.opcodes import Opcode
from workbench.backends.cpu.codegen.targets import DotProduct
from workbench.backends.cpu.kernels.input_packing import get_packing_offset
from workbench.backends.cpu.kernels.tile import RegisterTile
from workbench.backends.cpu.low_level_ir import LowLevelBuilder
from workbench.core import ops
from workbench.core.accumulation import get_accumulator_dtype
from workbench.core.dtypes import FLOAT16, FLOAT32, INT8, INT16, INT32, INT64, get_dtype_range
from workbench.core.graph import Operand, Value

_MIN_NARROWED_BYTES = 32 << 10  # smaller float weights may stay in the L1 cache
# Adjacent layers pad with the same row, which for audio is as large as their input.
_make_padding_row = lru_cache(maxsize=8)(np.full)


class ProductOperands(NamedTuple):
    """The operands of a convolution or a matmul. `weight` is [groups, channels, runs, length]."""

    input: Operand
    weight: Operand
    bias: Operand | None
    input_zp: int
    weight_zp: int

    @property
    def dtype(self) -> np.dtype:
        return get_accumulator_dtype(self.input.dtype, self.weight.dtype)

    @property
    def terms(self) -> int:
        return math.prod(self.weight.shape[2:])

    def compute_weight_range(self) -> tuple[int, int]:
        weight = self.weight
        low, high = (
            get_dtype_range(weight.dtype)
            if isinstance(weight, Value)
            else (weight.min(), weight.max())
        )
        return int(low) - self.weight_zp, int(high) - self.weight_zp

    def compute_sum_bounds(self) -> np.ndarray:
        """Return the minimum and maximum sums as [2, channels], for constant weights and bias."""
        weights = subtract_weight_zero_point(self, INT16).reshape(-1, self.terms)
        signs = [part(weights, 0).sum(axis=1, dtype=INT64) for part in (np.maximum, np.minimum)]
        low, high = (bound - self.input_zp for bound in get_dtype_range(self.input.dtype))
        sums = np.array([[min(low, 0), max(high, 0)], [max(high, 0), min(low, 0)]]) @ signs
        return np.asarray(sums if self.bias is None else sums + np.asarray(self.bias).ravel())

    def has_zero_padding_products(self, dot: DotProduct) -> bool:
        """Return whether all products of `dot` with padding are zero."""
        is_zero = self.input_zp + get_packing_offset(self.input.dtype, dot.data) == 0
        return is_zero and is_finite(self.weight)


def is_finite(weight: Operand) -> bool:
    """Return whether `weight` is known to be finite, so products with zero can be dropped."""
    if weight.dtype.kind != "f":
        return True
    return isinstance(weight, np.ndarray) and bool(np.isfinite(weight).all())


def _can_represent(dtype: np.dtype, bounds: tuple[int, int]) -> bool:
    return bool(get_dtype_range(dtype)[0] <= bounds[0] and bounds[1] <= get_dtype_range(dtype)[1])


def choose_dot(builder: LowLevelBuilder, product: ProductOperands) -> tuple[DotProduct, np.dtype]:
    """Return the fastest exact dot product, and the narrowest dtype that holds the weights."""
    source, accumulator = product.input.dtype, product.dtype
    if source.kind != "f" and (accumulator == INT32 or _has_32_bit_sums(product)):
        bounds = product.compute_weight_range()
        for dot in builder.target.dots:
            accepts_input = source.itemsize == 1 or source == dot.data
            if accepts_input and not dot.chain and _can_represent(dot.weight, bounds):
                return dot, INT8 if _can_represent(INT8, bounds) else dot.weight
    return DotProduct(source, accumulator, accumulator), accumulator


def can_store_as_float16(builder: LowLevelBuilder, product: ProductOperands) -> bool:
    """Return whether float32 weights are large enough to gain from float16, and lose no bit."""
    weight = product.weight
    if not isinstance(weight, np.ndarray) or not weight.dtype == product.dtype == FLOAT32:
        return False
    if weight.nbytes < _MIN_NARROWED_BYTES or not has_float16_conversions(builder.target):
        return False
    with np.errstate(over="ignore"):  # the first channel nearly always decides, and is quick
        return all(np.array_equal(part.astype(FLOAT16), part) for part in (weight[0, 0], weight))


def _has_32_bit_sums(product: ProductOperands) -> bool:
    if product.input.dtype != INT16 or isinstance(product.weight, Value):
        return False
    magnitudes = np.abs(product.weight.astype(np.int64) - product.weight_zp)
    return bool(magnitudes.sum(axis=(2, 3)).max() < 2**16)


def subtract_weight_zero_point(product: ProductOperands, dtype: np.dtype) -> Any:
    """Return the weights minus their zero point, as `dtype`."""
    weight = product.weight
    if weight.dtype != dtype:
        weight = ops.cast(weight, dtype=dtype)
    if not product.weight_zp:
        return weight
    return ops.sub(weight, np.asarray(product.weight_zp).astype(dtype))  # both wrap; it fits


def fold_zero_point_into_bias(product: ProductOperands, dot: DotProduct) -> Any:
    """Return the bias as [groups, channels], minus the input zero point's term of each sum."""
    shape, dtype = product.weight.shape[:2], product.dtype
    bias: Any = np.zeros(shape, dtype)
    if product.bias is not None:
        reshaped_bias = ops.reshape(product.bias, shape=shape if product.bias.size > 1 else (1, 1))
        bias = reshaped_bias if reshaped_bias.shape == shape else ops.add(bias, reshaped_bias)
    zero_point = product.input_zp + get_packing_offset(product.input.dtype, dot.data)
    if zero_point:
        sums = _sum_channel_weights(product)
        bias = ops.sub(bias, ops.mul(sums, np.asarray(zero_point).astype(dtype)))
    return bias


def _sum_channel_weights(product: ProductOperands) -> Any:
    """Return as [groups, channels] the sums of the weights minus their zero point."""
    weight, dtype = product.weight, product.dtype
    if isinstance(weight, np.ndarray):  # needs no copy of the weights in `dtype`
        offset = np.asarray(product.terms * product.weight_zp).astype(dtype)
        return np.einsum("gcrl->gc", weight, dtype=dtype, casting="unsafe") - offset
    shape = weight.shape[:2]
    terms = ops.reshape(subtract_weight_zero_point(product, dtype), shape=(*shape, product.terms))
    return ops.reshape(ops.reduce_sum(terms, axis=2), shape=shape)


def pad_axis(x: Any, axis: int, size: int) -> Any:
    if size <= x.shape[axis]:
        return x
    return ops.pad(x, padding=[(0, (size - n) * (i == axis)) for i, n in enumerate(x.shape)])


def split_into_blocks(x: Any, columns: int) -> Any:
    """Reshape [groups, channels, ...] to [blocks, columns, ...]. A group's last block overlaps."""
    groups, channels, *inner_shape = x.shape
    if channels > columns and channels % columns:
        zeros = (0,) * len(inner_shape)
        spans = ((0, channels - channels % columns), (channels - columns, columns))
        parts = [
            ops.slice(x, start=(0, a, *zeros), size=(groups, n, *inner_shape)) for a, n in spans
        ]
        x = ops.concat(*parts, axis=1)
    x = pad_axis(x, 1, columns)
    return ops.reshape(x, shape=(groups * x.shape[1] // columns, columns, *inner_shape))


def pack_weights(builder: LowLevelBuilder, product: ProductOperands, tile: RegisterTile) -> Any:
    """Pack the weights as [blocks, k_steps, columns, depth], the order in which `tile` reads."""
    weight, depth = product.weight, tile.dot.depth

    def pack() -> Any:
        length = weight.shape[3] + -weight.shape[3] % depth
        blocks = split_into_blocks(
            pad_axis(subtract_weight_zero_point(product, tile.weight_dtype), 3, length),
            tile.columns,
        )
        k_steps = weight.shape[2] * length // depth
        lanes = ops.reshape(blocks, shape=(*blocks.shape[:2], k_steps, depth))
        packed = ops.transpose(lanes, perms=(0, 2, 1, 3))
        if isinstance(packed, Value) or packed.flags.c_contiguous:
            return packed
        return intern_constant(packed, builder.group.members).reshape(packed.shape)

    return get_or_pack(builder, product, (tile.weight_dtype, tile.columns, depth), pack)


def get_or_pack(
    builder: LowLevelBuilder, product: ProductOperands, layout: Hashable, make: Callable[[], Any]
) -> Any:
    """Return `make()`, cached by weights and `layout`, which an unrolled recurrence repeats."""
    weight = product.weight
    identity = (
        weight
        if isinstance(weight, Value)
        else (weight.ctypes.data, weight.shape, weight.strides, weight.dtype)
    )
    key = (identity, product.weight_zp, layout)
    if key not in builder.packed_weights:
        # The cache references the weight, so that no other array reuses its address.
        builder.packed_weights[key] = make(), weight
    return builder.packed_weights[key][0]


def add_product_kernel(
    builder: LowLevelBuilder,
    product: ProductOperands,
    loop_nest: Any,
    weights: list,
    padding: int,
    shape: tuple,
) -> Operand:
    """Add `loop_nest` on the packed `weights`, with the bias as initial accumulator if possible."""
    dot, dtype = loop_nest.tile.dot, product.dtype
    bias = fold_zero_point_into_bias(product, dot)
    start = bias if dot.accumulator == dtype else np.zeros(bias.shape, dot.accumulator)
    operands = [
        product.input,
        _make_padding_row(padding, product.input_zp, product.input.dtype),
        split_into_blocks(start, loop_nest.tile.columns),
        *weights,
    ]
    sums = builder.add_loop_nest(loop_nest, operands, shape, dot.accumulator)
    if dot.accumulator != dtype:
        bias_shape = (bias.shape[0], 1, -1) if len(shape) == 3 else (1, 1, 1, -1)
        bias = ops.reshape(bias, shape=[shape[-1] if size < 0 else size for size in bias_shape])
        return builder.apply(Opcode.ADD, builder.cast(sums, dtype), bias)
    if dtype == INT32 and product.input.dtype.itemsize == 1 and not isinstance(product.bias, Value):
        start = 0 if product.bias is None else int(np.abs(product.bias, dtype=np.int64).max())
        builder.max_abs[sums] = min(product.terms * 255 * 255 + start, 2**31 - 1)
        if isinstance(product.weight, np.ndarray) and bias.size == shape[-1]:
            builder.sum_bounds[sums] = product.compute_sum_bounds
    return sums
