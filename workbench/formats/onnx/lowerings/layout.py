"""Layout propagation: transposes stay lazy, so that they cancel instead of running."""

import math
from collections.abc import Callable, Sequence

from workbench.core import compose
from workbench.core.graph import LazyTranspose, Operand, Value
from workbench.errors import InvalidModelError
from workbench.graph import Shape
from workbench.lowering.lowerer import LazyOperand


def get_storage(operand: LazyOperand) -> tuple[Operand, tuple[int, ...]]:
    """Return the stored operand and, for each logical axis, its axis in that operand."""
    return operand if isinstance(operand, LazyTranspose) else (operand, tuple(range(operand.ndim)))


def permute(operand: LazyOperand, perms: Sequence[int]) -> LazyOperand:
    source, stored_axes = get_storage(operand)
    if sorted(perms) != list(range(len(stored_axes))):
        raise InvalidModelError(
            f"perm must be a permutation of {len(stored_axes)} axes, got {list(perms)}."
        )
    composed = tuple(stored_axes[axis] for axis in perms)
    if not isinstance(source, Value):
        return source.transpose(composed)
    return source if list(composed) == sorted(composed) else LazyTranspose(source, composed)


def materialize(operand: LazyOperand) -> Operand:
    """Return `operand` in its logical layout, by a reshape if only axes of size 1 move."""
    source, stored_axes = get_storage(operand)
    non_unit_axes = [axis for axis in stored_axes if source.shape[axis] != 1]
    if non_unit_axes == sorted(non_unit_axes):
        return compose.reshape(source, operand.shape)
    return compose.transpose(source, stored_axes)


def to_channels_last(operand: LazyOperand) -> Operand:
    if len(operand.shape) < 2:
        raise InvalidModelError(f"the input must have a channel axis, got shape {operand.shape}.")
    return materialize(permute(operand, (0, *range(2, len(operand.shape)), 1)))


def to_channels_first(x: Operand) -> LazyOperand:
    return permute(x, (0, x.ndim - 1, *range(1, x.ndim - 1)))


def to_layout(operand: LazyOperand, perms: Sequence[int]) -> Operand:
    """Return the stored operand that equals `operand` when transposed by `perms`."""
    if len(operand.shape) < len(perms):
        operand = compose.expand_to_rank(materialize(operand), len(perms))
    return materialize(permute(operand, sorted(range(len(perms)), key=perms.__getitem__)))


def choose_layout(operands: Sequence[LazyOperand]) -> tuple[int, ...]:
    """Return the permutation of the largest non-constant operand."""
    rank = max(len(operand.shape) for operand in operands)
    computed = [operand for operand in operands if isinstance(operand, Value | LazyTranspose)]
    largest = max(
        computed, key=lambda h: (math.prod(h.shape), type(h) is LazyTranspose), default=None
    )
    return (
        largest.perms
        if isinstance(largest, LazyTranspose) and len(largest.perms) == rank
        else (*range(rank),)
    )


def apply_elementwise(function: Callable[..., Operand], *operands: LazyOperand) -> LazyOperand:
    """Apply an elementwise `function` in one layout to `operands`, which broadcast as in NumPy."""
    perms = choose_layout(operands)
    result = function(
        *(
            to_layout(operand, perms) if operand.shape else materialize(operand)
            for operand in operands
        )
    )
    return permute(result, perms) if result.ndim else result


def apply_along_axis(
    operand: LazyOperand, axis: int, function: Callable[[Operand, int], Operand]
) -> LazyOperand:
    """Apply a rank-preserving `function` along the stored axis of the logical `axis`."""
    source, stored_axes = get_storage(operand)
    return permute(
        function(source, stored_axes[compose.normalize_axis(axis, source.ndim)]), stored_axes
    )


def reshape(operand: LazyOperand, shape: Shape) -> LazyOperand:
    """Reshape `operand`, keeping the stored order of axes that are only split or unchanged."""
    source, stored_axes = get_storage(operand)
    if not isinstance(operand, LazyTranspose) or not source.size or math.prod(shape) != source.size:
        return compose.reshape(materialize(operand), shape)
    groups = sorted(
        _group_axes(operand.shape, shape), key=lambda group: max(stored_axes[a] for a in group[0])
    )
    old, new = ([axis for group in groups for axis in group[side]] for side in (0, 1))
    old += [axis for axis, size in enumerate(operand.shape) if size == 1]
    for axis in (axis for axis, size in enumerate(shape) if size == 1):
        new.insert(min(axis, max(len(new) - 1, 0)), axis)
    result = compose.reshape(materialize(permute(operand, old)), [shape[axis] for axis in new])
    return permute(result, [new.index(axis) for axis in range(len(shape))])


def _group_axes(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """Pair up groups of `old` and `new` axes with the same elements, omitting axes of size 1."""
    remaining = [[axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new)]
    groups = []
    while remaining[0]:
        group: tuple[list[int], list[int]] = ([], [])
        sizes = [1, 1]
        while not group[0] or sizes[0] != sizes[1]:
            side = int(sizes[1] < sizes[0])
            group[side].append(remaining[side].pop(0))
            sizes[side] *= (old, new)[side][group[side][-1]]
        groups.append(group)
    return groups
