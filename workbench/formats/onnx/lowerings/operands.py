"""Accessors for an op's inputs and attributes, whichever of the two its opset uses."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from workbench.core import compose
from workbench.core.dtypes import ELEMENTS, FLOAT32, NARROW_FLOATS
from workbench.core.graph import Operand
from workbench.errors import InvalidModelError, UnsupportedError
from workbench.formats.onnx.format_data import get_op_data
from workbench.formats.onnx.lowerings.layout import materialize
from workbench.formats.onnx.storage import get_storage_type
from workbench.lowering.context import LoweringContext
from workbench.lowering.lowerer import LazyOperand


def get_opset(ctx: LoweringContext) -> int:
    return get_op_data(ctx.op).opset


def get_operand(ctx: LoweringContext, position: int = 0) -> Operand:
    return materialize(ctx.get_lazy_operand(position))


def get_optional_operand(ctx: LoweringContext, position: int) -> Operand | None:
    return get_operand(ctx, position) if ctx.has_input(position) else None


def get_lazy_operands(ctx: LoweringContext) -> list[LazyOperand]:
    return [ctx.get_lazy_operand(position) for position in range(len(ctx.op.inputs))]


def get_constant_list(ctx: LoweringContext, position: int, attribute: str = "") -> list[Any]:
    """Return input `position`, or `attribute` in older opsets, as a list; [] if both are absent."""
    if attribute in ctx.op.attributes:
        return list(np.ravel(ctx.get_attribute(attribute)).tolist())
    if not ctx.has_input(position):
        return []
    return list(widen_float(ctx.constant(position)).ravel().tolist())  # type: ignore[union-attr]


def get_scalar(ctx: LoweringContext, position: int, default: Any = None) -> Any:
    values = (
        get_constant_list(ctx, position)
        if ctx.has_input(position) or default is None
        else [default]
    )
    if len(values) != 1:
        raise InvalidModelError(f"input {position} must have one element, got {len(values)}.")
    return values[0]


def normalize_axes(axes: Collection[int], rank: int) -> list[int]:
    normalized = [compose.normalize_axis(axis, rank) for axis in axes]
    if len(set(normalized)) != len(normalized):
        raise InvalidModelError(f"axes must be distinct, got {list(axes)}.")
    return normalized


def get_enum_attribute(ctx: LoweringContext, name: str, *supported: Any) -> Any:
    """Return the attribute `name`, which must be in `supported`. The first is the default."""
    value = ctx.get_attribute(name, supported[0])
    if value not in supported:
        raise UnsupportedError(f"{name}={value!r} is not supported.")
    return value


def get_supported_type(element_type: int) -> tuple[np.dtype, int | None]:
    dtype, bits = get_storage_type(element_type)
    if dtype not in ELEMENTS:
        raise UnsupportedError(f"Workbench does not compute with {dtype.name}.")
    return dtype, bits


def widen_float(x: Operand) -> Operand:
    return compose.cast(x, FLOAT32) if x.dtype in NARROW_FLOATS else x


def with_wide_floats(function: Callable[..., Operand]) -> Callable[..., Operand]:
    """Wrap `function` to compute narrow floats in float32 and round once, at the end."""

    def compute(first: Operand, *others: Any) -> Operand:
        return compose.cast(function(widen_float(first), *others), first.dtype)

    return compute
