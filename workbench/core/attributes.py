"""Normalization of op attributes, selected by the kernel's parameter annotations.

A node holds Python numbers, tuples of them, dtypes and enumeration names, whatever the caller
passed. Only a per-channel attribute with several values stays an array.
"""

import operator
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args, get_origin

import numpy as np

from workbench.core.dtypes import resolve_dtype

Normalizer = Callable[[Any], Any]


def _to_ints(value: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, value))


def _make_tuple_normalizer(count: int) -> Normalizer:
    def normalize(value: Any) -> tuple[int, ...]:
        values = _to_ints(value)
        if len(values) != count:
            raise ValueError(f"expected {count} integers")
        return values

    return normalize


def _to_number(value: Any) -> float:
    if isinstance(value, int | float) and not isinstance(value, np.generic):
        return value
    array = np.asarray(value)
    return array.item() if array.dtype.kind in "biu" else float(array.item())


def _make_per_channel_normalizer(dtype: type) -> Normalizer:
    def normalize(value: Any) -> Any:
        if dtype is np.int64 and type(value) is int and abs(value) < 2**63:
            return value
        array = np.asarray(value)
        if dtype is np.int64 and array.size and array.dtype.kind not in "iu":
            raise ValueError("expected integers")
        if array.dtype != dtype:
            with np.errstate(over="ignore"):
                array = array.astype(dtype)
        return array.item() if array.size == 1 else array.flatten()

    return normalize


def _make_choice_normalizer(choices: tuple[str, ...]) -> Normalizer:
    def normalize(value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return value

    return normalize


_to_pair = _make_tuple_normalizer(2)

Ints = Annotated[tuple[int, ...], _to_ints]
OptionalInt = Annotated[int | None, lambda v: None if v is None else operator.index(v)]
OptionalInts = Annotated[tuple[int, ...] | None, lambda v: None if v is None else _to_ints(v)]
Pair = Annotated[tuple[int, ...], _to_pair]
Triple = Annotated[tuple[int, ...], _make_tuple_normalizer(3)]
Quad = Annotated[tuple[int, ...], _make_tuple_normalizer(4)]
Sextet = Annotated[tuple[int, ...], _make_tuple_normalizer(6)]
Pairs = Annotated[tuple[tuple[int, ...], ...], lambda v: tuple(map(_to_pair, v))]
Number = Annotated[float, _to_number]
ChannelInts = Annotated[Any, _make_per_channel_normalizer(np.int64)]  # an int, or an int64 vector
ChannelFloats = Annotated[
    Any, _make_per_channel_normalizer(np.float32)
]  # a float, or a float32 vector
NanMode = Literal["propagate", "ignore"]

_NORMALIZERS_BY_TYPE: dict[Any, Normalizer] = {
    int: operator.index,
    bool: bool,
    np.dtype: resolve_dtype,
}


def get_normalizer(annotation: Any) -> Normalizer:
    """Return a function that normalizes an attribute, or raises TypeError or ValueError."""
    if get_origin(annotation) is Annotated:
        normalizer: Normalizer = get_args(annotation)[1]
        return normalizer
    if get_origin(annotation) is Literal:
        return _make_choice_normalizer(get_args(annotation))
    return _NORMALIZERS_BY_TYPE.get(annotation, lambda value: value)
