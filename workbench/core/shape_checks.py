"""Operand checks and shape arithmetic that the shape inference of several ops shares."""

from collections.abc import Container

import numpy as np

from workbench.core.dtypes import INTEGERS, is_representable
from workbench.core.graph import Operand
from workbench.errors import InvalidModelError
from workbench.graph import Shape
from workbench.graph.tensor import format_shape


def check_dtype(dtype: np.dtype, allowed: Container[np.dtype], subject: str = "the input") -> None:
    if dtype not in allowed:
        raise InvalidModelError(f"{subject} cannot be {dtype}.")


def check_same_dtype(first: Operand, *others: Operand) -> None:
    for other in others:
        if other.dtype != first.dtype:
            raise InvalidModelError(f"the operands mix {first.dtype} and {other.dtype}.")


def check_rank(operand: Operand, rank: int, subject: str = "the input") -> None:
    if operand.ndim != rank:
        raise InvalidModelError(f"{subject} must have rank {rank}, not {operand.ndim}.")


def check_axis(operand: Operand, axis: int) -> None:
    if not 0 <= axis < operand.ndim:
        raise InvalidModelError(f"axis {axis} is not an axis of an input of rank {operand.ndim}.")


def check_at_least(minimum: int, **attributes: tuple[int, ...]) -> None:
    for name, values in attributes.items():
        if values and min(values) < minimum:
            raise InvalidModelError(f"{name} is {values}; each must be at least {minimum}.")


def check_zero_point(zero_point: int, dtype: np.dtype, name: str) -> None:
    if zero_point and not (dtype in INTEGERS and is_representable(dtype, zero_point)):
        raise InvalidModelError(f"{name} {zero_point} is not a zero point of {dtype}.")


def broadcast_shape(first: Shape, second: Shape) -> Shape:
    """Return the shape of an elementwise result. Ranks must be equal, unless one is 0."""
    if first == second or not second:
        return first
    if not first:
        return second
    if len(first) == len(second):
        pairs = list(zip(first, second, strict=True))
        if all(a == b or a == 1 or b == 1 for a, b in pairs):
            return tuple(b if a == 1 else a for a, b in pairs)
    cause = "ranks differ" if len(first) != len(second) else "a dimension is neither equal nor 1"
    raise InvalidModelError(
        f"{format_shape(first)} and {format_shape(second)} do not broadcast: {cause}."
    )


def replace_dim[T](shape: tuple[T, ...], axis: int, size: T) -> tuple[T, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])
