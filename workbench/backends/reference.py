"""The reference backend: the core's NumPy kernels, which define the arithmetic."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from workbench.backends.base import Backend, Executable, Placement, Runner
from workbench.backends.chunking import compute_in_chunks
from workbench.backends.host_arena import allocate_values, make_arena_view
from workbench.core.graph import CoreGraph, Group, Value
from workbench.utils.allocation import translate_memory_errors


def run_group(group: Group, arrays: Mapping[Value, np.ndarray]) -> dict[Value, np.ndarray]:
    """Compute `group.outputs` from `group.inputs`. The results may be views of the inputs."""
    computed: dict[Value, np.ndarray] = {}

    def get_array(operand: Any) -> Any:
        if not isinstance(operand, Value):
            return operand
        return computed[operand] if operand in computed else arrays[operand]

    last_consumers = {v: node for node in group.nodes for v in node.inputs if isinstance(v, Value)}
    with translate_memory_errors(group):
        for node in group.nodes:
            results = compute_in_chunks(node, list(map(get_array, node.inputs)), node.attributes)
            computed.update(zip(node.outputs, results, strict=True))
            for value in (item for item in node.inputs if isinstance(item, Value)):
                if last_consumers[value] is node and value not in group.outputs:
                    computed.pop(value, None)
    return {value: computed[value] for value in group.outputs}


def run_graph(graph: CoreGraph, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Compute `graph.outputs` once."""
    executable = BACKEND.compile(graph)
    return executable.bind(np.empty(executable.activation_bytes, np.uint8)).run(inputs)


class ReferenceRunner(Runner):
    def __init__(self, graph: CoreGraph, views: MutableMapping[Value, np.ndarray]) -> None:
        super().__init__(graph)
        self._views = views

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        for _ in self._run_groups(inputs):
            pass
        outputs = self.graph.outputs
        return [np.array(self._views[out] if isinstance(out, Value) else out) for out in outputs]

    def steps(self, inputs: Sequence[np.ndarray]) -> Iterator[Mapping[Value, np.ndarray]]:
        for group in self._run_groups(inputs):
            yield {value: self._views[value].copy() for value in group.outputs}

    def _run_groups(self, inputs: Sequence[np.ndarray]) -> Iterator[Group]:
        for value, array in zip(self.graph.inputs, inputs, strict=True):
            self._views[value][...] = array
        for group in self.graph.groups:
            results = run_group(group, self._views)
            for value in group.outputs:
                np.copyto(self._views[value], results.pop(value), casting="no")
            yield group


class ReferenceBackend(Backend):
    supports_single_rounding = True

    def compile(self, graph: CoreGraph, **options: Any) -> Executable:
        offsets, size = allocate_values(graph)

        def bind(memory: np.ndarray) -> Runner:
            views = {
                value: make_arena_view(memory, offset, value) for value, offset in offsets.items()
            }
            return ReferenceRunner(graph, views)

        placements = [Placement("reference")] * len(graph.groups)
        return Executable(placements, bind, activation_bytes=size, offsets=offsets)


BACKEND = ReferenceBackend()
