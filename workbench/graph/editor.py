"""Format-independent graph editing, with use lists and dead-code elimination."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import cast

from workbench.errors import InvalidModelError
from workbench.graph.network import OFFLINE_PLAN_KEY, Graph, Network, Op
from workbench.graph.tensor import Tensor
from workbench.graph.verifier import verify_network


def has_side_effects(op: Op) -> bool:
    """Return whether `op` may do more than compute its outputs, such as update a variable."""
    is_stateful = any(t.is_variable or t.is_resource for t in (*op.operands, *op.outputs))
    return is_stateful or op.is_custom or bool(op.subgraphs) or not op.outputs


class GraphEditor:
    """Edits one graph of a copy of a network. The source network is never modified.

    Every method accepts an op or tensor of the source in place of its copy, also inside a new op.
    A new op or tensor becomes the editor's own, and `finalize` assigns its `index`.

    Change connections only through the methods, which keep producers and consumers current. Other
    fields of the editor's ops and tensors, such as attributes, shapes and data, may be assigned.

    Construction, `set_op_order`, `eliminate_dead_ops` and `finalize` are linear in the size of the
    network. The other edits are linear in the number of connections that they change.

    Args:
        network: The network to copy. Constant data is shared with it.
        graph_index: The index in `network.graphs` of the graph to edit.
    """

    def __init__(self, network: Network, graph_index: int = 0) -> None:
        source = network.graphs[graph_index]
        self._network = network.copy()
        self._graph = graph = self._network.graphs[graph_index]
        self._copies: dict[Tensor | Op, Tensor | Op] = dict(zip(source.ops, graph.ops, strict=True))
        self._copies.update(zip(source.list_required_tensors(), graph.tensors, strict=True))
        # Each inner dict is an ordered set. A use is an op and a position in its inputs.
        self._uses: dict[Tensor, dict[tuple[Op, int], None]] = {t: {} for t in graph.tensors}
        self._producers: dict[Tensor, dict[Op, None]] = {}
        # The op order, as a circular doubly linked list whose sentinel is None.
        self._next: dict[Op | None, Op | None] = {None: None}
        self._previous: dict[Op | None, Op | None] = {None: None}
        self._is_op_list_stale = False
        self.insert_ops(graph.ops)
        # By position in `network.signatures`: the tensor of each input name and output name.
        self._signature_inputs: dict[int, dict[str, Tensor]] = {}
        self._signature_outputs: dict[int, dict[str, Tensor]] = {}
        for position, signature in enumerate(network.signatures):
            if signature.graph == graph_index:
                self._signature_inputs[position] = _lookup_tensors(graph, signature.inputs)
                self._signature_outputs[position] = _lookup_tensors(graph, signature.outputs)
        self._exported = self._collect_exported_tensors()
        # Tensors that the source itself never writes, such as a custom op's scratch buffer.
        self._undefined_in_source = set(self._find_undefined_tensors())

    @property
    def graph(self) -> Graph:
        """The graph as edited so far. Its indices are not current, and its lists are read-only.

        The first access after ops were inserted or removed is linear in the number of ops.
        """
        if self._is_op_list_stale:
            ops, op = [], self._next[None]
            while op is not None:
                ops.append(op)
                op = self._next[op]
            self._graph.ops, self._is_op_list_stale = ops, False
        return self._graph

    @property
    def network(self) -> Network:
        """The network that contains `graph`, for analyses between edits."""
        _ = self.graph
        return self._network

    def get_copy[T: (Tensor, Op)](self, item: T) -> T:
        """Return the editor's copy of a source op or tensor, and any other `item` unchanged."""
        return cast(T, self._copies.get(item, item))

    def get_producer(self, tensor: Tensor) -> Op | None:
        """Return the op that writes `tensor` (the last inserted, if several do), or None."""
        return next(reversed(self._producers.get(self.get_copy(tensor), {})), None)

    def get_consumers(self, tensor: Tensor) -> list[Op]:
        """Return the ops that read `tensor`, each once, in the order they were connected."""
        return list(dict.fromkeys(op for op, _ in self._uses.get(self.get_copy(tensor), ())))

    def is_exported(self, tensor: Tensor) -> bool:
        """Return whether `tensor` is an output of the graph or of one of its signatures."""
        return self.get_copy(tensor) in self._exported

    def add_tensor(self, tensor: Tensor) -> Tensor:
        """Append `tensor` to the graph's tensors, unless it is among them.

        The other methods call this on every tensor that they connect, so an explicit call is
        needed only to choose the order of new tensors.

        Returns:
            The editor's copy of `tensor` if it is the source's, else `tensor`.
        """
        tensor = self.get_copy(tensor)
        if tensor not in self._uses:
            self._uses[tensor] = {}
            self._graph.tensors.append(tensor)
            tensor.quantization_tensors = {
                role: self.add_tensor(other) for role, other in tensor.quantization_tensors.items()
            }
        return tensor

    def insert_ops(self, ops: Iterable[Op], *, before: Op | None = None) -> None:
        """Insert `ops` consecutively.

        Args:
            ops: New or removed ops, in execution order.
            before: The op that will run after them. None appends them to the graph.

        Raises:
            ValueError: `before` is not in the graph, or one of `ops` already is.
        """
        successor = before and self._require_op(before)
        for op in map(self.get_copy, ops):
            if op in self._next:
                raise ValueError(f"{op} is already in the graph.")
            op.inputs = [tensor and self.add_tensor(tensor) for tensor in op.inputs]
            op.outputs = list(map(self.add_tensor, op.outputs))
            op.intermediates = list(map(self.add_tensor, op.intermediates))
            for position, tensor in enumerate(op.inputs):
                if tensor is not None:
                    self._uses[tensor][op, position] = None
            for tensor in op.outputs:
                self._producers.setdefault(tensor, {})[op] = None
            self._link_ops(self._previous[successor], op)
            self._link_ops(op, successor)

    def remove_ops(self, ops: Iterable[Op]) -> None:
        """Remove `ops`. By `finalize`, their outputs must be unused or have another definition.

        Raises:
            ValueError: One of `ops` is not in the graph.
        """
        for op in map(self._require_op, ops):
            for position, tensor in enumerate(op.inputs):
                if tensor is not None:
                    del self._uses[tensor][op, position]
            for tensor in op.outputs:
                self._producers[tensor].pop(op, None)
            self._link_ops(self._previous.pop(op), self._next.pop(op))

    def replace_ops(self, old_ops: Iterable[Op], new_ops: Iterable[Op]) -> None:
        """Remove `old_ops`, and insert `new_ops` where the last of them was.

        Consumers are not reconnected: have `new_ops` write the same tensors as `old_ops`, or call
        `replace_all_uses`.

        Args:
            old_ops: Ops of the graph, in execution order. With none, `new_ops` are appended.
            new_ops: Their replacement, in execution order. It may include some of `old_ops`.

        Raises:
            ValueError: One of `old_ops` is not in the graph, or one of `new_ops` remains in it.
        """
        old_ops = list(old_ops)
        self.remove_ops(old_ops[:-1])
        successor = self._next[self._require_op(old_ops[-1])] if old_ops else None
        self.remove_ops(old_ops[-1:])
        self.insert_ops(new_ops, before=successor)

    def set_op_order(self, ops: Iterable[Op]) -> None:
        """Make `ops` the execution order. `finalize` checks that it is topological.

        Raises:
            ValueError: `ops` is not a permutation of the graph's ops.
        """
        order = list(map(self._require_op, ops))
        op_count = len(self._next) - 1
        if not len(order) == len(set(order)) == op_count:
            raise ValueError(
                f"ops must list each of the graph's {op_count} ops once, got {len(order)} entries "
                f"for {len(set(order))} ops."
            )
        for predecessor, successor in zip([None, *order], [*order, None], strict=True):
            self._link_ops(predecessor, successor)

    def set_op_input(self, op: Op, position: int, tensor: Tensor | None) -> None:
        """Make `op` read `tensor` as `op.inputs[position]`. None omits an optional input.

        Raises:
            ValueError: `op` is not in the graph.
            IndexError: `op` has no input at `position`.
        """
        op = self._require_op(op)
        position = range(len(op.inputs))[position]
        if (old := op.inputs[position]) is not None:
            del self._uses[old][op, position]
        op.inputs[position] = new = tensor and self.add_tensor(tensor)
        if new is not None:
            self._uses[new][op, position] = None

    def replace_all_uses(self, old: Tensor, new: Tensor) -> None:
        """Make consumers, graph outputs and signature outputs refer to `new` instead of `old`.

        The producer of `new` still reads `old`, so an op that converts `old` to `new` can be
        inserted first.
        """
        old, new = self.get_copy(old), self.add_tensor(new)
        producer = self.get_producer(new)
        for op, position in list(self._uses.get(old, ())):
            if op is not producer:
                self.set_op_input(op, position, new)
        if old in self._exported:
            self.replace_outputs({old: new})

    def replace_inputs(self, replacements: Mapping[Tensor, Tensor]) -> None:
        """Give each new tensor the position and signature names of the graph input that it maps.

        Args:
            replacements: The new tensor for each old one. Consumers are not reconnected.
        """
        self._substitute_tensors(self._graph.inputs, self._signature_inputs, replacements)

    def replace_outputs(self, replacements: Mapping[Tensor, Tensor]) -> None:
        """Give each new tensor the position and signature names of the graph output that it maps.

        Args:
            replacements: The new tensor for each old one. Consumers are not reconnected.
        """
        self._substitute_tensors(self._graph.outputs, self._signature_outputs, replacements)
        self._exported = self._collect_exported_tensors()

    def set_inputs(self, tensors: Iterable[Tensor]) -> None:
        """Make `tensors` the graph's inputs. Signatures lose other inputs, and gain no names."""
        self._graph.inputs = list(map(self.add_tensor, tensors))
        _restrict_signatures(self._signature_inputs, set(self._graph.inputs))

    def set_outputs(self, tensors: Iterable[Tensor]) -> None:
        """Make `tensors` the graph's outputs. Signatures lose other outputs, and gain no names."""
        self._graph.outputs = list(map(self.add_tensor, tensors))
        self._exported = set(self._graph.outputs)
        _restrict_signatures(self._signature_outputs, self._exported)

    def eliminate_dead_ops(self, is_required: Callable[[Op], bool] = has_side_effects) -> None:
        """Remove the ops on which no exported tensor depends. The order must be topological.

        A graph input does not depend on its producer, so `set_inputs` can cut the graph.

        Args:
            is_required: Returns True for an op that must stay even if its outputs are unused.
        """
        inputs = set(self._graph.inputs)
        live_tensors = self._exported - inputs
        for op in reversed(self.graph.ops):
            if is_required(op) or not live_tensors.isdisjoint(op.outputs):
                live_tensors.update(tensor for tensor in op.operands if tensor not in inputs)
            else:
                self.remove_ops([op])

    def finalize(self, *, keep_dead_tensors: bool = False, keep_indices: bool = False) -> Network:
        """Remove dead tensors, renumber, remap signatures, drop the offline plan, and verify.

        Afterwards the editor's ops and tensors are the result's, and must not be edited further.

        Args:
            keep_dead_tensors: Retain tensors that nothing refers to, so that every tensor of the
                source has the same index in the result.
            keep_indices: Leave every `index` as it is, although it may no longer be a position.
                For an intermediate network whose messages must refer to the user's file.

        Returns:
            The edited network.

        Raises:
            InvalidModelError: A tensor is read but never defined, or read before it is written.
            LimitError: The result exceeds one of `workbench.limits`.
        """
        graph, network = self.graph, self._network
        if not keep_dead_tensors:
            live_tensors = self._collect_live_tensors()
            graph.tensors = [tensor for tensor in graph.tensors if tensor in live_tensors]
        positions = {tensor: position for position, tensor in enumerate(graph.tensors)}
        if not keep_indices:
            for tensor, position in positions.items():
                tensor.index = position
            for position, op in enumerate(graph.ops):
                op.index = position
        for position, inputs in self._signature_inputs.items():
            network.signatures[position] = replace(
                network.signatures[position],
                inputs={name: positions[t] for name, t in inputs.items()},
                outputs={
                    name: positions[t] for name, t in self._signature_outputs[position].items()
                },
            )
        network.metadata.pop(OFFLINE_PLAN_KEY, None)
        for tensor in self._find_undefined_tensors():
            if tensor not in self._undefined_in_source:
                raise InvalidModelError(
                    f"tensor {tensor.index} ({tensor.name}) is used, but no op writes it and it is "
                    "not an input, a constant or a variable."
                )
        verify_network(network)
        return network

    def _require_op(self, op: Op) -> Op:
        op = self.get_copy(op)
        if op not in self._next:
            raise ValueError(f"{op} is not in the graph.")
        return op

    def _link_ops(self, predecessor: Op | None, successor: Op | None) -> None:
        self._next[predecessor], self._previous[successor] = successor, predecessor
        self._is_op_list_stale = True

    def _substitute_tensors(
        self,
        tensors: list[Tensor],
        signatures: dict[int, dict[str, Tensor]],
        replacements: Mapping[Tensor, Tensor],
    ) -> None:
        mapping = {self.get_copy(old): self.add_tensor(new) for old, new in replacements.items()}
        tensors[:] = [mapping.get(tensor, tensor) for tensor in tensors]
        for position, by_name in signatures.items():
            signatures[position] = {name: mapping.get(t, t) for name, t in by_name.items()}

    def _collect_exported_tensors(self) -> set[Tensor]:
        named = (by_name.values() for by_name in self._signature_outputs.values())
        return set(self._graph.outputs).union(*named)

    def _collect_live_tensors(self) -> set[Tensor]:
        graph = self.graph
        named = (by_name.values() for by_name in self._signature_inputs.values())
        connected = (op.operands + op.outputs for op in graph.ops)
        roots = self._exported.union(graph.inputs, *named, *connected)
        return set(replace(graph, tensors=list(roots)).list_required_tensors())

    def _find_undefined_tensors(self) -> list[Tensor]:
        inputs = set(self._graph.inputs)
        return [
            tensor
            for tensor in self._graph.tensors
            if tensor.data is None
            and not self._producers.get(tensor)
            and (self._uses[tensor] or tensor in self._exported)
            and not (tensor in inputs or tensor.is_variable or tensor.size == 0)
        ]


def _lookup_tensors(graph: Graph, indices: Mapping[str, int]) -> dict[str, Tensor]:
    return {name: graph.tensors[index] for name, index in indices.items()}


def _restrict_signatures(signatures: dict[int, dict[str, Tensor]], tensors: set[Tensor]) -> None:
    for position, by_name in signatures.items():
        signatures[position] = {name: t for name, t in by_name.items() if t in tensors}
