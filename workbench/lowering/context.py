"""The interface through which a lowering function accesses its op."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from workbench.core import ops
from workbench.core.fixed_point import Rounding
from workbench.core.graph import LazyTranspose, Operand, Value
from workbench.errors import InvalidModelError, UnsupportedError
from workbench.graph import Graph, Network, Op, Tensor

_REQUIRED: Any = object()
_MAX_UNROLLED_OPS = 4096


class DataDependentError(UnsupportedError):
    """An op's shape or control flow depends on runtime values, so only the vm can run it."""


class GraphLowerer(Protocol):
    """The graph-wide state behind a `LoweringContext`. `lowerer.Lowerer` implements it."""

    network: Network
    exact: bool
    rounding: Rounding
    values: dict[Tensor, Operand | LazyTranspose]

    def get_lazy_operand(self, tensor: Tensor) -> Operand | LazyTranspose: ...

    def get_runtime_value(self, tensor: Tensor) -> np.ndarray: ...

    def is_inlinable(self, op: Op) -> bool: ...

    def read_state(self, key: Hashable, initial: np.ndarray) -> Operand: ...

    def write_state(self, key: Hashable, value: Operand) -> None: ...

    def rollback_on_error(self) -> AbstractContextManager[None]: ...

    def inline(self, graph: Graph, operands: Sequence[Operand]) -> list[Operand]: ...

    def run(self, graph: Graph, arrays: Sequence[np.ndarray]) -> list[np.ndarray]: ...


class LoweringContext:
    """Access to the operands, attributes, state and subgraphs of the op being lowered.

    Attributes:
        op: The model op.
        network: The network that contains `op`.
        exact: True to lower a quantized op to its bit-exact integer kernel, False to lower it
            to dequantize, float op, quantize.
        rounding: "double" or "single": the build of tflite-micro that integer kernels reproduce.
        unread_attributes: Names not yet passed to `get_attribute`. If any remain after lowering,
            the op is unsupported.
        is_type_only: True if no node will run, so that only constant results need right values.
    """

    is_type_only = False

    def __init__(self, lowerer: GraphLowerer, op: Op) -> None:
        self.op = op
        self.network = lowerer.network
        self.exact = lowerer.exact
        self.rounding = lowerer.rounding
        self.unread_attributes = set(op.attributes)
        self._lowerer = lowerer

    def has_input(self, index: int) -> bool:
        """Return whether the op has an input at `index` that is not omitted."""
        return index < len(self.op.inputs) and self.op.inputs[index] is not None

    def get_tensor(self, index: int) -> Tensor:
        """Return the tensor of an input, for its dtype and quantization.

        Args:
            index: Index in `op.inputs`.

        Returns:
            The model's tensor. Its shape is as declared; take the actual shape from `input`.

        Raises:
            InvalidModelError: The input is missing.
        """
        tensor = self.op.inputs[index] if index < len(self.op.inputs) else None
        if tensor is None:
            raise InvalidModelError(f"input {index} is missing.")
        return tensor

    def get_lazy_operand(self, index: int) -> Operand | LazyTranspose:
        """Return input `index` as `input` does, but without applying a deferred transpose."""
        return self._lowerer.get_lazy_operand(self.get_tensor(index))

    def input(self, index: int) -> Operand:
        """Return an input as an operand for core ops.

        Args:
            index: Index in `op.inputs`.

        Returns:
            An array if the input is constant, otherwise a `Value`.

        Raises:
            InvalidModelError: The input is missing, or no op writes it.
        """
        return materialize_transpose(self.get_lazy_operand(index))

    def get_optional_input(self, index: int) -> Operand | None:
        """Return `input(index)`, or None if that input is omitted."""
        return self.input(index) if self.has_input(index) else None

    def inputs(self) -> list[Operand]:
        """Return `input(index)` for every index.

        Raises:
            InvalidModelError: An input is omitted.
        """
        return [self.input(index) for index in range(len(self.op.inputs))]

    def constant(self, index: int) -> np.ndarray:
        """Return the values of an input.

        Args:
            index: Index in `op.inputs`.

        Returns:
            The constant, or under the vm executor the input's value in the current run.

        Raises:
            InvalidModelError: The input is missing.
            DataDependentError: The values exist only at run time. Let it propagate: the model
                then runs under the vm executor, which lowers the op again.
        """
        operand = self.get_lazy_operand(index)
        if isinstance(operand.source if isinstance(operand, LazyTranspose) else operand, Value):
            return self._lowerer.get_runtime_value(self.get_tensor(index))
        return np.asarray(materialize_transpose(operand))

    def get_attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        """Return the value of an attribute, and remove it from `unread_attributes`.

        Args:
            name: The format's name for the attribute.
            default: The value if the op lacks the attribute. Omit it to require the attribute.

        Raises:
            InvalidModelError: A required attribute is missing.
        """
        self.unread_attributes.discard(name)
        if default is _REQUIRED and name not in self.op.attributes:
            raise InvalidModelError(f"the attribute {name} is missing.")
        return self.op.attributes.get(name, default)

    def assign_variable(self, index: int, value: Operand) -> None:
        """Store a value in an input that is a variable tensor. Other inputs are left unchanged.

        Args:
            index: Index in `op.inputs`.
            value: The variable's new value.

        Raises:
            InvalidModelError: `value` does not have the variable's shape and dtype.
        """
        tensor = self.get_tensor(index)
        if tensor.is_variable:
            self._lowerer.values.pop(tensor, None)  # an earlier op's output in this tensor
            self._lowerer.get_lazy_operand(tensor)
            self.write_state(tensor, value)

    def read_state(self, key: Hashable, initial: np.ndarray) -> Operand:
        """Return the current value of state that persists between runs.

        Args:
            key: Identifies the state within the network.
            initial: The value before the first run and after a reset.
        """
        return self._lowerer.read_state(key, initial)

    def write_state(self, key: Hashable, value: Operand) -> None:
        """Replace the value of state that persists between runs.

        Args:
            key: A key that was passed to `read_state` before.
            value: The new value.

        Raises:
            InvalidModelError: `value` does not have the state's shape and dtype.
        """
        self._lowerer.write_state(key, value)

    def get_subgraph(self, role: str) -> Graph:
        """Return a subgraph of the op.

        Args:
            role: A key of `op.subgraphs`, such as "then" or "body".

        Raises:
            InvalidModelError: The op has no such subgraph.
        """
        if role not in self.op.subgraphs:
            raise InvalidModelError(f"the {role} subgraph is missing.")
        return self.network.graphs[self.op.subgraphs[role]]

    def inline(self, role: str, operands: Sequence[Operand]) -> list[Operand]:
        """Lower a subgraph into the nodes of this op.

        Args:
            role: A key of `op.subgraphs`.
            operands: One operand per input of the subgraph.

        Returns:
            One operand per output of the subgraph.

        Raises:
            InvalidModelError: The subgraph is missing or invalid, or takes other inputs.
            DataDependentError: An op in the subgraph needs runtime values.
            LimitError: Subgraphs are nested deeper than `limits.nesting`.
        """
        return self._lowerer.inline(self.get_subgraph(role), operands)

    def check_unroll_limit(self, role: str, trip_count: int) -> None:
        """Check that a loop can be unrolled.

        Args:
            role: The key of the loop's body in `op.subgraphs`.
            trip_count: The number of iterations.

        Raises:
            DataDependentError: Unrolling would give too many ops, or the body has custom ops or
                control flow, which lowering would run.
        """
        body = self.get_subgraph(role)
        if trip_count * (len(body.ops) + 1) > _MAX_UNROLLED_OPS or not self._can_unroll(body):
            raise DataDependentError(f"the {role} subgraph cannot be unrolled.")

    def _can_unroll(self, graph: Graph) -> bool:
        """Return whether `graph` has no custom ops, and only control flow that can be inlined."""
        bodies = [(op, self.network.graphs[i]) for op in graph.ops for i in op.subgraphs.values()]
        return not any(op.is_custom for op in graph.ops) and all(
            self._lowerer.is_inlinable(op) and self._can_unroll(body) for op, body in bodies
        )

    def inline_or_interpret(self, lower_subgraphs: Callable[[bool], list[Any]]) -> list[Any]:
        """Lower control flow by inlining, and fall back to interpreting it.

        Args:
            lower_subgraphs: Inlines the subgraphs if called with True. If that raises
                DataDependentError, its state writes are rolled back and it is called with False,
                to `run` the subgraphs.

        Returns:
            The result of the call that succeeded.
        """
        try:
            with self._lowerer.rollback_on_error():
                return lower_subgraphs(True)
        except DataDependentError:
            return lower_subgraphs(False)

    def run(self, role: str, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Execute a subgraph during lowering, for a data-dependent branch or loop.

        Args:
            role: A key of `op.subgraphs`.
            arrays: One array per input of the subgraph.

        Returns:
            One array per output of the subgraph.

        Raises:
            DataDependentError: The executor is not the vm. Let it propagate, as for `constant`.
        """
        return self._lowerer.run(self.get_subgraph(role), arrays)


def materialize_transpose(operand: Operand | LazyTranspose) -> Operand:
    """Apply the deferred transpose of `operand`, if it has one."""
    if not isinstance(operand, LazyTranspose):
        return operand
    if operand.perms == tuple(range(len(operand.perms))):
        return operand.source
    result: Operand = ops.transpose(operand.source, perms=operand.perms)
    return result
