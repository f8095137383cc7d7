"""The core IR: the graphs that lowering produces and backends run."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from workbench.errors import UnpredictableError
from workbench.graph import Network, Op, Shape, Tensor

Range = tuple[int, int]  # minimum and maximum, inclusive


class Spec(NamedTuple):
    """The shape and dtype of a value."""

    shape: Shape
    dtype: np.dtype


class CompositeCall(NamedTuple):
    """A call of a function that is decomposed into core ops, such as a log-softmax."""

    name: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


@dataclass(eq=False, slots=True)
class Value:
    """An array that exists only at run time. A core op applied to one adds a node to `trace`."""

    shape: Shape
    dtype: np.dtype
    trace: list[Node] = field(repr=False)
    range: Range | None = None  # set by `range_analysis.propagate_ranges`
    # The `composite` functions that returned it, the outermost first.
    calls: tuple[CompositeCall, ...] = field(default=(), repr=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


# Constants are plain arrays.
Operand = Value | np.ndarray


class LazyTranspose(NamedTuple):
    """A deferred `transpose(source, perms)`, which a consumer's own transpose may cancel."""

    source: Operand
    perms: tuple[int, ...]

    @property
    def shape(self) -> Shape:
        return tuple(self.source.shape[axis] for axis in self.perms)

    @property
    def dtype(self) -> np.dtype:
        return self.source.dtype


class Condition(NamedTuple):
    """A runtime check. `verify` raises UnpredictableError unless all of `predicate` is true."""

    predicate: Operand
    message: str

    def verify(self) -> None:
        if not np.asarray(self.predicate).all():
            raise UnpredictableError(self.message)


# Applies core ops to an op's arguments, so it computes on arrays and traces on values.
Check = Callable[..., Iterator[Condition]]


class OpDefinition(Protocol):
    """The interface through which a node uses its op. `op_definition.CoreOp` implements it."""

    name: str
    count_macs: Callable[[Node], int] | None

    def __call__(self, *operands: Any, **attributes: Any) -> Any: ...

    def compute(self, arrays: Sequence[Any], attributes: dict[str, Any]) -> list[np.ndarray]: ...


@dataclass(eq=False, slots=True)
class Node:
    """One application of a core op. `attributes` includes the op's defaults."""

    op: OpDefinition
    inputs: tuple[Operand | None, ...]
    outputs: tuple[Value, ...]
    attributes: dict[str, Any]
    check: Check | None = None  # format-specific runtime checks, which backends must verify

    def get_conditions(
        self, operands: Sequence[Any], attributes: dict[str, Any]
    ) -> list[Condition]:
        return list(self.check(*operands, **attributes)) if self.check else []

    def compute(
        self, arrays: Sequence[np.ndarray | None], attributes: dict[str, Any] | None = None
    ) -> list[np.ndarray]:
        """Verify the runtime checks and run the op's kernel.

        `attributes` override the node's, for when `arrays` are slices of its operands.
        """
        attributes = attributes or self.attributes
        for condition in self.get_conditions(arrays, attributes):
            condition.verify()
        return self.op.compute(arrays, attributes)

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def macs(self) -> int:
        return self.op.count_macs(self) if self.op.count_macs else 0


@dataclass(eq=False, repr=False)
class Group:
    """The nodes lowered from one model op or fusion group. A backend takes all of them or none.

    A group has no nodes if its op was constant-folded or is an identity.
    """

    op: Op  # the model op, or the fused op of a fusion group
    members: tuple[Op, ...]  # the model ops that `op` replaces
    nodes: list[Node]
    results: dict[Tensor, Operand | LazyTranspose]
    outputs: list[Value] = field(default_factory=list)  # defined in the group and live after it

    @property
    def inputs(self) -> list[Value]:
        """The values that the group uses and does not define."""
        defined = {value for node in self.nodes for value in node.outputs}
        used = (operand for node in self.nodes for operand in node.inputs)
        return list({v: None for v in used if isinstance(v, Value) and v not in defined})

    @property
    def macs(self) -> int:
        return sum(node.macs for node in self.nodes)

    def __repr__(self) -> str:
        return repr(self.op)


class State(NamedTuple):
    """An array that persists between runs."""

    key: Hashable  # a variable Tensor, or a format's own name for a resource
    initial: np.ndarray


@dataclass(eq=False, repr=False)
class CoreGraph:
    """Groups in execution order.

    A core graph is a pure function. Each entry of `state` is one more input and one more output,
    after the model's own, so backends need not handle state. An output may be a constant, an
    input, or the same value as another output. `network` is None for a part of a model.
    """

    inputs: list[Value]
    outputs: list[Operand]
    groups: list[Group]
    state: list[State] = field(default_factory=list)
    network: Network | None = None

    def iterate_nodes(self) -> Iterator[Node]:
        return (node for group in self.groups for node in group.nodes)
