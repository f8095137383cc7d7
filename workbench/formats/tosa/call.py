"""Operand and attribute access for the lowering of one TOSA op."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.core.graph import Operand
from workbench.errors import InvalidModelError
from workbench.formats.tosa.declarations import check_same_type
from workbench.formats.tosa.variables import read_variable
from workbench.formats.tosa.verifier import check_zero_point
from workbench.graph import Op, Tensor
from workbench.lowering.context import LoweringContext


class OpCall:
    """The op of `ctx`, or a member of its fusion group. `member_results` are earlier members'."""

    def __init__(
        self, ctx: LoweringContext, op: Op, member_results: Mapping[Tensor, Operand]
    ) -> None:
        self.ctx, self.op, self.tensors = ctx, op, op.operands
        self._input_indices = {tensor: index for index, tensor in enumerate(ctx.op.inputs)}
        self.inputs = [
            member_results[t] if t in member_results else self._read_outer_input(t)
            for t in self.tensors
        ]

    def _read_outer_input(self, tensor: Tensor) -> Operand:
        if tensor.is_variable:
            return read_variable(self.ctx, tensor)
        return self.ctx.input(self._input_indices[tensor])

    @property
    def has_declared_shapes(self) -> bool:
        pairs = zip(self.tensors, self.inputs, strict=True)
        return all(tensor.is_static and tensor.shape == operand.shape for tensor, operand in pairs)

    def get_attribute(self, name: str) -> Any:
        if name not in self.op.attributes:
            raise InvalidModelError(f"the attribute {name} is missing.")
        return self.op.attributes[name]

    def get_attributes(self, *names: str) -> dict[str, Any]:
        return {name: self.get_attribute(name) for name in names}

    def get_constant(self, index: int) -> np.ndarray:
        operand = self.inputs[index]
        if isinstance(operand, np.ndarray):
            return operand
        return self.ctx.constant(self._input_indices[self.tensors[index]])

    def get_sizes(self, index: int) -> list[int]:
        """Return the values of the shape operand at `index`."""
        return [int(size) for size in self.get_constant(index)]

    def get_zero_point(
        self, index: int, tensor: Tensor, side: str, dtype: np.dtype | None = None
    ) -> int:
        """Return the zero point of `tensor` from input `index`, reinterpreted as `dtype` if set."""
        check_same_type(self.tensors[index], tensor)
        dtype = dtype or tensor.dtype
        value = self.get_constant(index).view(dtype).item()
        check_zero_point(value, np.dtype(np.int64) if tensor.bits else dtype, side)
        return int(value)
