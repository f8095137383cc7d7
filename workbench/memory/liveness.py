"""Liveness analysis: the live range of each tensor and scratch buffer of a network.

Time steps are counted as in tflite-micro: step 0 holds the inputs, each op takes the next step,
and a subgraph's steps lie within those of the op that calls it.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from workbench import limits
from workbench.graph import Graph, Network, Op, Tensor
from workbench.lowering.registry import FORMATS
from workbench.memory.buffers import Buffer, align_size

UNWRITTEN = -1  # `LiveRange.start` of a tensor that is read but never written


@dataclass(eq=False, slots=True)
class LiveRange:
    """A tensor or a scratch buffer that is live during the time steps `start <= step < end`."""

    kind: str  # "input", "output", "activation", "scratch" or "variable"
    name: str
    nbytes: int
    start: int
    end: int
    graph: int  # index in `Network.graphs`
    tensor: Tensor | None
    producer: Op | None

    @property
    def buffer(self) -> Buffer:
        return Buffer(self.start, self.end, align_size(self.nbytes))

    def __str__(self) -> str:
        return f"tensor {self.tensor.index} ({self.name})" if self.tensor else self.name


class LivenessAnalysis:
    """Computes `live_ranges`: those of tensors in file order, then those of scratch buffers.

    A variable has a live range only if it is in `offline_tensors`, which the offline plan places.
    """

    def __init__(
        self,
        network: Network,
        scratch: Mapping[Op, Sequence[int]],
        offline_tensors: Container[Tensor] = (),
    ) -> None:
        self._network, self._scratch, self._offline_tensors = network, scratch, offline_tensors
        self._format = FORMATS[network.format]
        self._tensors: dict[Tensor, LiveRange] = {}
        self._scratch_ranges: dict[tuple[Op, int], LiveRange] = {}
        self._folded: set[Tensor] = set()
        # For each time step, the running ops of the main graph: several if they are fused.
        self.steps: list[tuple[Op, ...]] = [()]
        self._visit_graph(0, ())
        ranges = (self._tensors.get(t) for graph in network.graphs for t in graph.tensors)
        self.live_ranges = [item for item in dict.fromkeys(ranges) if item and item.nbytes]
        self.live_ranges += (item for item in self._scratch_ranges.values() if item.nbytes)

    def _visit_graph(self, graph_index: int, callers: tuple[Op, ...]) -> None:
        graph = self._network.graphs[graph_index]
        for tensor in graph.inputs:
            self._record_access(
                tensor, graph_index, "input" if not callers else "activation", self._current_step
            )
        for op, members in self._format.get_op_groups(self._network, graph):
            self.steps.append(callers or members)
            start = self._current_step
            if self._is_folded(op):
                self._folded.update(op.outputs)
            for tensor in op.outputs:
                self._record_access(tensor, graph_index, "activation", start, op)
            for subgraph_index in _list_called_subgraphs(op):
                limits.check(
                    "ops", self._current_step // 2, "The number of ops, counting each call"
                )
                self.steps.append(callers or members)
                self._visit_graph(subgraph_index, callers or members)
            for tensor in (*op.operands, *op.outputs):
                self._record_access(tensor, graph_index, "activation", UNWRITTEN)
            for index, size in enumerate(self._scratch.get(op, ())):
                name = f"scratch {index} of op {op.index} {op.type}"
                live_range = LiveRange("scratch", name, size, start, 0, graph_index, None, op)
                self._scratch_ranges.setdefault((op, index), live_range).end = len(self.steps)
        self._mark_outputs(graph, graph_index, is_main=not callers)

    def _mark_outputs(self, graph: Graph, graph_index: int, is_main: bool) -> None:
        for tensor in graph.outputs:
            self._record_access(tensor, graph_index, "activation", self._current_step)
            if is_main and tensor in self._tensors:
                self._tensors[tensor].kind = "output"

    @property
    def _current_step(self) -> int:
        return len(self.steps) - 1

    def _is_folded(self, op: Op) -> bool:
        """Return whether `op` is constant-folded. tflite-micro folds nothing; other runtimes do."""
        if self._format.runs_on_tflm or op.subgraphs or not op.operands:
            return False
        return all(tensor.is_constant or tensor in self._folded for tensor in op.operands)

    def _record_access(
        self, tensor: Tensor, graph_index: int, kind: str, start: int, producer: Op | None = None
    ) -> None:
        if tensor in self._tensors:
            self._tensors[tensor].end = len(self.steps)
        elif (
            tensor in self._offline_tensors
            if tensor.is_variable
            else is_planned(tensor) and tensor not in self._folded
        ):
            self._tensors[tensor] = LiveRange(
                "variable" if tensor.is_variable else kind,
                tensor.name,
                tensor.nbytes,
                start,
                len(self.steps),
                graph_index,
                tensor,
                producer,
            )


def is_planned(tensor: Tensor) -> bool:
    """Return whether `tensor` is allocated by live range: not a constant, variable or handle."""
    return tensor.data is None and not tensor.is_variable and not tensor.is_resource


def _list_called_subgraphs(op: Op) -> list[int]:
    """Return the subgraph indices of `op`, a loop's condition or a `then` branch first."""
    return [op.subgraphs[r] for r in sorted(op.subgraphs, key=lambda r: r not in ("cond", "then"))]
