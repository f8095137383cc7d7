"""The dependencies between a graph's ops, and topological orders that keep related ops together."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

from workbench.graph import Graph, Tensor

GRAPH_INPUT = -1
# The depth-first order replaces the file's if it shortens the total edge length to this fraction.
_MAX_EDGE_LENGTH_RATIO = 0.7


class Dataflow:
    """The edges of `graph`. They lead from earlier ops to later ones, even in an invalid file.

    Attributes:
        producers: For each input and op output, the index of its first writer, or `GRAPH_INPUT`.
        consumers: For each of those tensors, the ops that read it.
        operands: For each op, the distinct tensors of `producers` that it reads.
        predecessors, successors: For each op, the adjacent ops.
        depends_on_input: For each op, False if it computes from constants or state alone.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.producers = {tensor: GRAPH_INPUT for tensor in graph.inputs if not tensor.is_constant}
        self.consumers: dict[Tensor, list[int]] = defaultdict(list)
        self.operands: list[list[Tensor]] = []
        self.predecessors: list[list[int]] = []
        self.successors: list[list[int]] = [[] for _ in graph.ops]
        self.depends_on_input: list[bool] = []
        for index, op in enumerate(graph.ops):
            operands = [tensor for tensor in dict.fromkeys(op.operands) if tensor in self.producers]
            sources = dict.fromkeys(self.producers[tensor] for tensor in operands)
            self.operands.append(operands)
            self.predecessors.append([source for source in sources if source != GRAPH_INPUT])
            self.depends_on_input.append(
                any(source == GRAPH_INPUT or self.depends_on_input[source] for source in sources)
            )
            for tensor in operands:
                self.consumers[tensor].append(index)
            for source in self.predecessors[-1]:
                self.successors[source].append(index)
            for tensor in op.outputs:
                self.producers.setdefault(tensor, index)
        self._graph_outputs = set(graph.outputs)

    def find_boundary(self, ops: Sequence[int]) -> tuple[list[Tensor], list[Tensor]]:
        """Return the tensors that enter `ops`, and those that leave them."""
        members = set(ops)
        operands = dict.fromkeys(tensor for op in ops for tensor in self.operands[op])
        outputs = [
            tensor
            for op in ops
            for tensor in self.graph.ops[op].outputs
            if self.producers[tensor] == op
            and (tensor in self._graph_outputs or not members.issuperset(self.consumers[tensor]))
        ]
        return [tensor for tensor in operands if self.producers[tensor] not in members], outputs

    def choose_order(self) -> list[int]:
        """Return the file's order, or a depth-first one if the file interleaves its branches."""
        file_order, depth_first = self._compact_file_order(), self._sort_depth_first()
        limit = _MAX_EDGE_LENGTH_RATIO * self._sum_edge_lengths(file_order)
        return depth_first if self._sum_edge_lengths(depth_first) < limit else file_order

    def _compact_file_order(self) -> list[int]:
        """Move ops on constants down to their first consumer, and sinks up to their producer."""
        anchors = list(range(len(self.operands)))
        for op in reversed(range(len(anchors))):
            if self.successors[op] and not self.depends_on_input[op]:
                anchors[op] = min(anchors[successor] for successor in self.successors[op])
        for op, sources in enumerate(self.predecessors):
            if sources and not self.successors[op]:
                anchors[op] = max(anchors[source] for source in sources)
        return sorted(range(len(anchors)), key=anchors.__getitem__)

    def _sort_depth_first(self) -> list[int]:
        """Return the postorder from the sinks, visiting each op's deepest predecessor first."""
        depths: list[int] = []
        for sources in self.predecessors:
            depths.append(1 + max((depths[source] for source in sources), default=0))
        order, visited = [], set()
        stack = [(op, False) for op in reversed(range(len(depths))) if not self.successors[op]]
        while stack:
            op, is_expanded = stack.pop()
            if is_expanded:
                order.append(op)
            elif op not in visited:
                visited.add(op)
                sources = sorted(
                    self.predecessors[op], key=lambda source: (depths[source], -source)
                )
                stack += [(op, True), *((source, False) for source in sources)]
        return order

    def _sum_edge_lengths(self, order: Sequence[int]) -> int:
        positions = {op: position for position, op in enumerate(order)}
        return sum(
            max(map(positions.__getitem__, successors)) - positions[op]
            for op, successors in enumerate(self.successors)
            if successors
        )

    def sort_groups(self, keys: Mapping[int, Hashable]) -> list[list[int]]:
        """Sort the ops of `keys`, which is in topological order, into runs of equal key.

        This is Kahn's algorithm. A key has several runs only if the groups form a cycle.
        """
        ops = list(keys)
        positions = {op: position for position, op in enumerate(ops)}
        pending = {op: sum(source in keys for source in self.predecessors[op]) for op in ops}
        pending_external = Counter(
            key
            for op, key in keys.items()
            for source in self.predecessors[op]
            if keys.get(source, key) != key
        )
        ready: dict[Hashable, list[int]] = defaultdict(list)
        candidates: list[tuple[bool, int]] = []  # groups that can run to their end come first

        def update_group(op: int) -> None:
            key = keys[op]
            if not pending[op]:
                heapq.heappush(ready[key], positions[op])
            if ready[key]:
                heapq.heappush(candidates, (pending_external[key] > 0, ready[key][0]))

        for op in ops:
            update_group(op)
        runs, done = [], set()
        while candidates:
            first = ops[heapq.heappop(candidates)[1]]
            if first in done:
                continue
            key, run = keys[first], []
            while ready[key]:
                run.append(ops[heapq.heappop(ready[key])])
                for successor in filter(keys.__contains__, self.successors[run[-1]]):
                    pending[successor] -= 1
                    pending_external[keys[successor]] -= keys[successor] != key
                    update_group(successor)
            runs.append(run)
            done.update(run)
        return runs
