"""Lowering of a model graph to a core graph, one fusion group at a time."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol

import numpy as np

from workbench import limits
from workbench.core.fixed_point import Rounding
from workbench.core.graph import CoreGraph, Group, LazyTranspose, Node, Operand, Spec, State, Value
from workbench.errors import InvalidModelError, UnsupportedError, WorkbenchError, prefix_errors
from workbench.graph import Graph, Network, Op, Tensor
from workbench.graph.op_lists import group_by_cause
from workbench.graph.tensor import format_spec
from workbench.lowering.context import DataDependentError, LoweringContext, materialize_transpose
from workbench.lowering.format import Lowering, OpGroup
from workbench.lowering.registry import FORMATS
from workbench.utils.allocation import make_out_of_memory_error
from workbench.utils.messages import format_option

LazyOperand = Operand | LazyTranspose
CustomLowerings = Callable[[Op], Lowering | None]

# A lowering is a pure function of the file, so these mean an invalid rank, count or value in it.
OPERAND_ERRORS = (ArithmeticError, LookupError, TypeError, ValueError)


class RuntimeHost(Protocol):
    """Supplies runtime values during lowering, as the vm executor does."""

    def get_value(self, tensor: Tensor) -> np.ndarray: ...

    def run(self, graph: Graph, arrays: Sequence[np.ndarray]) -> list[np.ndarray]: ...


class Lowerer:
    """Builds one core graph: call `add_input` and `add_op_group`, then `finish`.

    Args:
        network: The network that contains the ops to lower.
        exact: See `LoweringContext.exact`.
        custom: Returns a lowering that overrides the format's for an op, or None.
        host: Supplies runtime values. Without it, an op that needs them raises DataDependentError.
        rounding: See `LoweringContext.rounding`.
    """

    def __init__(
        self,
        network: Network,
        exact: bool = True,
        custom: CustomLowerings | None = None,
        host: RuntimeHost | None = None,
        rounding: Rounding = "double",
    ) -> None:
        self.network = network
        self.exact = exact
        self.rounding = rounding
        self.format = FORMATS[network.format]
        self.values: dict[Tensor, LazyOperand] = {}
        self._custom = custom
        self._host = host
        self._trace: list[Node] = []
        self._inputs: list[Value] = []
        self._groups: list[Group] = []
        self._state_in: dict[Hashable, tuple[Value, np.ndarray]] = {}
        self._state_out: dict[Hashable, Operand] = {}
        self._depth = 0

    def add_input(self, tensor: Tensor, spec: Spec) -> None:
        """Make `tensor` the next input of the core graph."""
        self._inputs.append(self.add_placeholder(tensor, spec))

    def add_placeholder(self, tensor: Tensor, spec: Spec) -> Value:
        """Bind `tensor` to a new value of `spec` that no node defines."""
        value = self.values[tensor] = Value(spec.shape, spec.dtype, self._trace)
        return value

    def add_op_group(
        self, op_group: OpGroup, should_materialize: Callable[[Tensor], bool] = lambda _: True
    ) -> Group:
        """Lower `op_group`. Outputs that fail `should_materialize` keep deferred transposes."""
        self._trace.clear()
        results = self.lower_op(op_group.op)
        for tensor in filter(should_materialize, results):
            self.values[tensor] = results[tensor] = materialize_transpose(results[tensor])
        sources = [
            operand.source if isinstance(operand, LazyTranspose) else operand
            for operand in results.values()
        ]
        live_values = [v for v in (*sources, *self._state_out.values()) if isinstance(v, Value)]
        nodes = _eliminate_dead_nodes(self._trace, live_values)
        defined_values = {value for node in nodes for value in node.outputs}
        outputs = [value for value in dict.fromkeys(live_values) if value in defined_values]
        self._groups.append(Group(op_group.op, op_group.members, nodes, results, outputs))
        return self._groups[-1]

    def finish(self, outputs: Sequence[Tensor]) -> CoreGraph:
        results = [materialize_transpose(self.get_lazy_operand(tensor)) for tensor in outputs]
        return CoreGraph(
            inputs=[*self._inputs, *(value for value, _ in self._state_in.values())],
            outputs=[*results, *(self._state_out[key] for key in self._state_in)],
            groups=self._groups,
            state=[State(key, initial) for key, (_, initial) in self._state_in.items()],
        )

    def is_inlinable(self, op: Op) -> bool:
        return self.format.get_op_traits(op).is_inlinable

    def get_lowering(self, op: Op) -> Lowering | None:
        return (self._custom(op) if self._custom else None) or self.format.get_lowering(op)

    def lower_op(self, op: Op) -> dict[Tensor, LazyOperand]:
        with prefix_errors(op):
            lowering = self.get_lowering(op)
            if lowering is None:
                raise UnsupportedError(describe_missing_lowering(op))
            ctx = LoweringContext(self, op)
            try:
                returned = lowering(ctx)
            except OPERAND_ERRORS as error:
                raise InvalidModelError(f"the operands do not fit this op ({error}).") from error
            except MemoryError as error:  # during constant folding
                raise make_out_of_memory_error(error) from None
            if ctx.unread_attributes:
                raise UnsupportedError(
                    f"the attribute {min(ctx.unread_attributes)} is not supported."
                )
            outputs = returned if isinstance(returned, list) else [returned]
            if len(outputs) != len(op.outputs):
                raise InvalidModelError(
                    f"the op has {len(op.outputs)} outputs, not {len(outputs)}."
                )
            results = dict(zip(op.outputs, outputs, strict=True))
            has_declared_inputs = all(self._has_declared_shape(tensor) for tensor in op.operands)
            for tensor, operand in results.items():
                _check_result(tensor, operand, has_declared_inputs)
        self.values.update(results)
        return results

    def add_dynamic_shape_hint(self, error: WorkbenchError, graph: Graph) -> WorkbenchError:
        """Append a hint to `error` if a dynamic size other than the batch has its default of 1."""
        for tensor in graph.inputs if isinstance(error, InvalidModelError) else ():
            if tensor.has_unset_dynamic_dim(self.values[tensor].shape):
                error.args = (f"{error} {describe_shapes_remedy(tensor)}",)
                break
        return error

    def _has_declared_shape(self, tensor: Tensor) -> bool:
        operand = self.values.get(tensor)
        return operand is None or (tensor.is_static and operand.shape == tensor.shape)

    def get_lazy_operand(self, tensor: Tensor) -> LazyOperand:
        if tensor in self.values:
            return self.values[tensor]
        if tensor.is_variable:
            return self.read_state(tensor, get_initial_value(tensor))
        if tensor.data is not None:
            return tensor.data
        if tensor.size == 0:
            return np.empty(tensor.shape, tensor.dtype)
        raise InvalidModelError(f"tensor {tensor.index} ({tensor.name}) is read but never written.")

    def read_state(self, key: Hashable, initial: np.ndarray) -> Operand:
        if key not in self._state_in:
            value = self._state_out[key] = Value(initial.shape, initial.dtype, self._trace)
            self._state_in[key] = (value, initial)
        return self._state_out[key]

    def write_state(self, key: Hashable, value: Operand) -> None:
        previous = self._state_out[key]
        if (value.shape, value.dtype) != (previous.shape, previous.dtype):
            raise InvalidModelError(
                f"the op stores {format_spec(value)} in a variable of {format_spec(previous)}."
            )
        self._state_out[key] = value

    @contextmanager
    def rollback_on_error(self) -> Iterator[None]:
        """Undo the state reads and writes of the block if it raises DataDependentError."""
        previous = dict(self._state_in), dict(self._state_out)
        try:
            yield
        except DataDependentError:
            self._state_in, self._state_out = previous
            raise

    def get_runtime_value(self, tensor: Tensor) -> np.ndarray:
        if self._host is None or self._depth:
            raise DataDependentError(f"the op needs the values of {tensor.name}.")
        return self._host.get_value(tensor)

    def run(self, graph: Graph, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        if self._host is None:
            raise DataDependentError("the control flow depends on runtime values.")
        return self._host.run(graph, arrays)

    def inline(self, graph: Graph, operands: Sequence[Operand]) -> list[Operand]:
        limits.check("nesting", self._depth + 1, "The depth of subgraphs")
        if len(operands) != len(graph.inputs):
            raise InvalidModelError(
                f"the subgraph takes {len(graph.inputs)} inputs, got {len(operands)}."
            )
        self._depth += 1
        try:
            self.values.update(zip(graph.inputs, operands, strict=True))
            for op_group in self.format.get_op_groups(self.network, graph):
                self.lower_op(op_group.op)
        finally:
            self._depth -= 1
        return [materialize_transpose(self.get_lazy_operand(tensor)) for tensor in graph.outputs]


def lower(
    network: Network,
    graph: Graph | None = None,
    specs: Sequence[Spec] | None = None,
    exact: bool = True,
    custom: CustomLowerings | None = None,
    rounding: Rounding = "double",
) -> CoreGraph:
    """Lower `graph`, by default the main one. One UnsupportedError lists all unsupported ops."""
    graph = graph or network.main
    lowerer = Lowerer(network, exact, custom, rounding=rounding)
    for tensor, spec in zip(
        graph.inputs, specs or map(get_declared_spec, graph.inputs), strict=True
    ):
        lowerer.add_input(tensor, spec)
    outputs = set(graph.outputs)
    unsupported_ops: dict[Op, str] = {}
    for op_group in lowerer.format.get_op_groups(network, graph):
        try:
            lowerer.add_op_group(op_group, outputs.__contains__)
        except (UnsupportedError, InvalidModelError) as error:
            # After an unsupported op, shapes are only as declared, so other errors may be spurious.
            is_unsupported = type(error) is UnsupportedError
            if not (is_unsupported or unsupported_ops):
                lowerer.add_dynamic_shape_hint(error, graph)
                raise
            if is_unsupported:
                unsupported_ops[op_group.op] = get_cause(op_group.op, error)
            for tensor in op_group.op.outputs:
                lowerer.add_placeholder(tensor, get_declared_spec(tensor))
    if unsupported_ops:
        raise make_unsupported_error(unsupported_ops)
    return replace(lowerer.finish(graph.outputs), network=network)


def describe_shapes_remedy(tensor: Tensor) -> str:
    """Return how to set the dynamic sizes of the input `tensor`, by name if the file names them."""
    sizes = list(zip(tensor.signature or (), tensor.shape, strict=False))[1:]
    names = [declared for declared, size in sizes if declared != size == 1]
    option = format_option("shapes")
    if names and all(isinstance(name, str) for name in names):
        option = format_option("shapes", dict.fromkeys(names, "SIZE")).replace("'SIZE'", "SIZE")
    return (
        f"A dynamic size of {tensor.name} is 1; set it with {option}. The file does not state it."
    )


def get_declared_spec(tensor: Tensor) -> Spec:
    return Spec(tensor.shape, tensor.dtype)


def describe_missing_lowering(op: Op) -> str:
    if op.is_custom:
        return "this custom op has no implementation; pass one to compile(custom_ops=...)."
    return "Workbench does not implement this op."


def get_cause(op: Op, error: WorkbenchError) -> str:
    """Return the message of an error from lowering `op`, without the name of `op`."""
    return str(error).removeprefix(f"{op}: ")


def make_unsupported_error(causes: Mapping[Op, str]) -> UnsupportedError:
    lines = group_by_cause(causes)
    if len(lines) == 1:
        return UnsupportedError(f"Cannot run {lines[0]}")
    return UnsupportedError("\n  ".join([f"Cannot run {len(causes):,} ops:", *lines]))


def get_initial_value(tensor: Tensor) -> np.ndarray:
    if tensor.data is not None:
        return tensor.data
    zero_point = tensor.quantization.zero_point if tensor.quantization else 0
    return np.full(tensor.shape, zero_point, tensor.dtype)


def _check_result(tensor: Tensor, operand: LazyOperand, has_declared_inputs: bool) -> None:
    is_shape_fixed = has_declared_inputs and tensor.is_static and not tensor.is_shape_hint
    has_wrong_shape = is_shape_fixed and operand.shape != tensor.shape
    if has_wrong_shape or operand.dtype != tensor.dtype:
        raise InvalidModelError(
            f"the op gives {format_spec(operand)}, but its output says {format_spec(tensor)}."
        )


def _eliminate_dead_nodes(nodes: Sequence[Node], outputs: Sequence[Value]) -> list[Node]:
    """Apply dead-code elimination: return the `nodes`, in order, that `outputs` depend on."""
    live_values = set(outputs)
    live_nodes = []
    for node in reversed(nodes):
        if not live_values.isdisjoint(node.outputs):
            live_nodes.append(node)
            live_values.update(operand for operand in node.inputs if isinstance(operand, Value))
    return live_nodes[::-1]
