"""The registry of lowerings by op type. A lowering returns one result per output slot."""

from collections.abc import Callable, Sequence
from difflib import get_close_matches
from typing import Any

from workbench.core.dtypes import ELEMENTS
from workbench.errors import UnsupportedError
from workbench.formats.onnx.format_data import OnnxFusedOpData, get_op_data, get_tensor_data
from workbench.formats.onnx.schemas import get_schema
from workbench.graph import Op, Tensor
from workbench.lowering.context import LoweringContext
from workbench.lowering.format import Lowering
from workbench.lowering.lowerer import LazyOperand

LOWERINGS: dict[str, Lowering] = {}


def lowers[Function: Lowering](*types: str) -> Callable[[Function], Function]:
    def register(lowering: Function) -> Function:
        LOWERINGS.update(dict.fromkeys(types, lowering))
        return lowering

    return register


def get_lowering(op: Op) -> Lowering | None:
    if isinstance(op.format_data, OnnxFusedOpData):
        return op.format_data.lowering
    if is_implemented(op):
        return _lower_op
    return None if get_op_data(op).domain or get_schema(op) else _reject_unknown_op


def _reject_unknown_op(ctx: LoweringContext) -> None:
    name, cause = ctx.op.type, f"ONNX has no such op in opset {get_op_data(ctx.op).opset}."
    if name in LOWERINGS:
        raise UnsupportedError(f"{cause} Import a later opset.")
    matches = get_close_matches(name, LOWERINGS, n=1)
    raise UnsupportedError(f"{cause} Did you mean {matches[0]}?" if matches else cause)


def is_implemented(op: Op) -> bool:
    """Return whether `op` has a lowering and, in the default domain, is in the imported opset."""
    return op.type in LOWERINGS and (
        get_op_data(op).domain == "com.microsoft" or bool(get_schema(op))
    )


def _lower_op(ctx: LoweringContext) -> list[LazyOperand]:
    op = ctx.op
    for tensor in (*op.operands, *op.outputs):
        if get_tensor_data(tensor).non_tensor_type is not None:
            raise UnsupportedError(
                f"{tensor.name} is a sequence, a map or an optional, not a tensor."
            )
        if tensor.dtype not in ELEMENTS:
            type_name = "string" if tensor.dtype == object else tensor.dtype.name
            raise UnsupportedError(f"Workbench does not compute with {type_name}.")
    lowered = LOWERINGS[op.type](ctx)
    results = lowered if isinstance(lowered, list) else [lowered]
    slots = get_op_data(op).output_slots
    if slots[-1] >= len(results):
        raise UnsupportedError(
            f"only the first {len(results)} outputs are supported, got {slots[-1] + 1}."
        )
    return [results[slot] for slot in slots]


class MemberContext(LoweringContext):
    """The context of one op in a fusion group. `values` overrides the lowerer's operands."""

    def __init__(
        self, group_ctx: LoweringContext, op: Op, values: dict[Tensor, LazyOperand]
    ) -> None:
        super().__init__(group_ctx._lowerer, op)
        self._values = values

    def get_lazy_operand(self, position: int) -> LazyOperand:
        tensor = self.get_tensor(position)
        return (
            self._values[tensor] if tensor in self._values else super().get_lazy_operand(position)
        )

    def apply(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Call `function` with this context, and raise if it leaves an attribute unread."""
        result = function(self, *arguments, **keywords)
        if self.unread_attributes:
            raise UnsupportedError(
                f"the attribute {min(self.unread_attributes)} of {self.op} is not supported."
            )
        return result

    def lower(self) -> LazyOperand:
        """Lower the op unfused, store its results in `values`, and return the first."""
        results: list[LazyOperand] = self.apply(_lower_op)
        self._values.update(zip(self.op.outputs, results, strict=True))
        return results[0]


def lower_sequentially(
    ctx: LoweringContext, ops: Sequence[Op], values: dict[Tensor, LazyOperand]
) -> LazyOperand:
    """Lower `ops`, members of a fusion group, one by one and return the last one's result."""
    return [MemberContext(ctx, op, values).lower() for op in ops][-1]
