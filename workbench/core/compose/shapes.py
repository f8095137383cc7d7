"""Shape, dtype and layout changes. A change that would be a no-op adds no node."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from workbench.core import ops
from workbench.core.graph import Operand
from workbench.core.op_definition import check_size, composite, require
from workbench.core.shape_checks import check_at_least, check_rank
from workbench.errors import InvalidModelError


def normalize_axis(axis: int, rank: int) -> int:
    """Return `axis`, which may be negative, as an index from 0 to `rank - 1`."""
    require(-rank <= axis < rank, f"axis {axis} is not an axis of an input of rank {rank}.")
    return int(axis) % rank


def reshape(x: Operand, shape: Iterable[int]) -> Operand:
    """Reshape `x` to `shape`, in which one dimension may be -1."""
    sizes = [int(size) for size in shape]
    if sizes.count(-1) == 1 and (known_size := -math.prod(sizes)) > 0:
        sizes[sizes.index(-1)] = x.size // known_size
    return x if tuple(sizes) == x.shape else ops.reshape(x, shape=sizes)


def transpose(x: Operand, perms: Iterable[int]) -> Operand:
    order = [normalize_axis(axis, x.ndim) for axis in perms]
    return x if order == list(range(x.ndim)) else ops.transpose(x, perms=order)


def move_axis(x: Operand, source: int, destination: int) -> Operand:
    order = list(range(x.ndim))
    order.insert(normalize_axis(destination, x.ndim), order.pop(normalize_axis(source, x.ndim)))
    return transpose(x, order)


def cast(x: Operand, dtype: Any) -> Operand:
    return x if x.dtype == dtype else ops.cast(x, dtype=dtype)


def expand_to_rank(x: Operand, rank: int) -> Operand:
    """Prepend axes of size 1 until `x` has `rank` dimensions."""
    return reshape(x, (1,) * (rank - x.ndim) + x.shape)


def align_ranks(*operands: Operand) -> list[Operand]:
    """Expand non-scalar `operands` to equal ranks, so that core ops broadcast as NumPy does."""
    rank = max(x.ndim for x in operands)
    return [expand_to_rank(x, rank) if x.ndim else x for x in operands]


def broadcast_to(x: Operand, shape: Sequence[int]) -> Operand:
    x = expand_to_rank(x, len(shape))
    is_broadcastable = x.ndim == len(shape) and all(
        a in (1, b) for a, b in zip(x.shape, shape, strict=True)
    )
    require(is_broadcastable, f"{x.shape} does not broadcast to {tuple(map(int, shape))}.")
    multiples = [1 if a == b else b for a, b in zip(x.shape, shape, strict=True)]
    return x if set(multiples) <= {1} else ops.tile(x, multiples=multiples)


def slice_axes(x: Operand, slices: Mapping[int, slice]) -> Operand:
    """Apply the Python slice `slices[axis]` along each of the listed axes of `x`."""
    ranges = [range(size) for size in x.shape]
    for axis, part in slices.items():
        if part.step == 0:
            raise InvalidModelError(f"the step along axis {axis} is zero.")
        ranges[normalize_axis(axis, x.ndim)] = range(x.shape[axis])[part]
    if ranges == [range(size) for size in x.shape]:
        return x
    if not all(ranges):
        return np.empty([len(r) for r in ranges], x.dtype)
    step = [r.step if len(r) > 1 else 1 for r in ranges]
    return ops.slice(
        x,
        start=[r.start for r in ranges],
        size=map(len, ranges),
        step=None if set(step) == {1} else step,
    )


def split(x: Operand, sizes: Sequence[int], axis: int) -> list[Operand]:
    axis = normalize_axis(axis, x.ndim)
    parts = tuple(map(int, sizes))
    check_at_least(0, sizes=parts)
    require(sum(parts) == x.shape[axis], f"sizes {parts} do not add up to {x.shape[axis]}.")
    ends = np.cumsum(parts).tolist()
    return [slice_axes(x, {axis: slice(end - n, end)}) for end, n in zip(ends, parts, strict=True)]


def concatenate(operands: Sequence[Operand], axis: int) -> Operand:
    """Concatenate, dropping empty operands, which converters write and only NumPy accepts."""
    concatenated = ops.concat(*operands, axis=axis)
    parts = [x for x in operands if x.size]
    if len(parts) == 1:
        return parts[0]
    return ops.concat(*parts, axis=axis) if 0 < len(parts) < len(operands) else concatenated


def stack(operands: Sequence[Operand], axis: int) -> Operand:
    """Join `operands` of one shape along a new `axis`."""
    require(operands, "at least one input is required.")
    axis = normalize_axis(axis, operands[0].ndim + 1)
    parts = [reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in operands]
    return parts[0] if len(parts) == 1 else ops.concat(*parts, axis=axis)


@composite
def mirror_pad(
    x: Operand,
    padding: Sequence[Sequence[int]],
    mode: Literal["reflect", "symmetric", "edge", "wrap"],
) -> Operand:
    """Pad with the input's own elements, as `np.pad` does in these modes."""
    require(len(padding) == x.ndim, f"padding does not have {x.ndim} entries.")
    for axis, (before, after) in enumerate(padding):
        sides = (int(before), int(after))
        check_at_least(0, padding=sides)
        if any(sides):
            require(x.shape[axis], "an empty axis has no elements to pad with.")
            check_size((x.shape[axis] + sum(sides),), np.dtype(np.int32), "the padded axis")
            rows = np.pad(np.arange(x.shape[axis], dtype=np.int32), sides, mode)
            x = gather_along_axis(x, rows, axis)
    return x


def dilate_axis(
    x: Operand, axis: int, stride: int, sides: tuple[int, int], fill: int = 0
) -> Operand:
    """Insert `stride - 1` elements of value `fill` after each element along `axis`.

    Then pad by `sides`, which is (before, after); a negative entry crops.
    """

    def pad_axis(x: Operand, padded_axis: int, sides: tuple[int, int]) -> Operand:
        padding = [sides if i == padded_axis else (0, 0) for i in range(x.ndim)]
        return ops.pad(x, padding=padding, value=fill) if any(sides) else x

    outer, inner, (before, after) = x.shape[: axis + 1], x.shape[axis + 1 :], sides
    dilated = pad_axis(reshape(x, (*outer, 1, *inner)), axis + 1, (0, stride - 1))
    x = reshape(dilated, (*outer[:-1], outer[-1] * stride, *inner))
    x = pad_axis(x, axis, (max(before, 0), max(after, 0)))
    return slice_axes(x, {axis: slice(max(-before, 0), after if after < 0 else None)})


@composite
def gather_along_axis(x: Operand, indices: Operand, axis: int, batch_axes: int = 0) -> Operand:
    """Apply `np.take` separately for each index of the first `batch_axes` axes of both operands."""
    batch = x.shape[:batch_axes]
    middle, inner = x.shape[batch_axes:axis], x.shape[axis + 1 :]
    index_shape = indices.shape[batch_axes:]
    n, m, w, c = map(math.prod, (batch, middle, index_shape, inner))
    rows = broadcast_to(reshape(indices, (n, 1, w)), (n, m, w))
    gathered = ops.gather(reshape(x, (n * m, x.shape[axis], c)), reshape(rows, (n * m, w)))
    return reshape(gathered, (*batch, *middle, *index_shape, *inner))


@composite
def space_to_depth(x: Operand, block: int) -> Operand:
    """Rearrange [N,H,W,C] to [N,H/block,W/block,block×block×C]."""
    check_rank(x, 4)
    n, h, w, c = x.shape
    require(block >= 1 and h % block == w % block == 0, f"{h}×{w} is not in blocks of {block}.")
    blocks = reshape(x, (n, h // block, block, w // block, block * c))
    return reshape(transpose(blocks, (0, 1, 3, 2, 4)), (n, h // block, w // block, c * block**2))


@composite
def depth_to_space(x: Operand, block: int) -> Operand:
    """Rearrange [N,H,W,block×block×C] to [N,H×block,W×block,C]."""
    check_rank(x, 4)
    n, h, w, c = x.shape
    require(block >= 1 and c % block**2 == 0, f"{c} channels are not in blocks of {block}×{block}.")
    blocks = reshape(x, (n, h, w, block, c // block))
    return reshape(transpose(blocks, (0, 1, 3, 2, 4)), (n, h * block, w * block, c // block**2))


def reduce_axes(
    reduce: Callable[..., Operand], x: Operand, axes: Iterable[int], keepdims: bool = True
) -> Operand:
    """Apply `reduce`, such as `ops.reduce_sum`, over `axes`. Adjacent axes take one pass."""
    reduced_axes = {normalize_axis(axis, x.ndim) for axis in axes}
    output_shape = [
        1 if i in reduced_axes else n
        for i, n in enumerate(x.shape)
        if keepdims or i not in reduced_axes
    ]
    for last in sorted(
        (axis for axis in reduced_axes if axis + 1 not in reduced_axes), reverse=True
    ):
        first = last
        while first - 1 in reduced_axes:
            first -= 1
        merged = (*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :])
        x = reduce(reshape(x, merged), axis=first)
    return reshape(x, output_shape)
