"""Runs a graph group by group, with the arithmetic of a whole run but no fusion between groups."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from workbench.backends.base import Runner
from workbench.backends.cpu.arrays import copy_aligned
from workbench.backends.cpu.planning.execution_plan import (
    NON_FINITE_MESSAGE,
    HostCallback,
    KernelCall,
)
from workbench.backends.cpu.runtime.dispatch_table import ArenaBinding, CompiledPlan, NonFiniteError
from workbench.core.graph import CoreGraph, Value

# Returns the compiled plan for (stepwise, expects_finite), compiling it on first use.
PlanCompiler = Callable[[bool, bool], CompiledPlan]


def allocate_arena(compiled: CompiledPlan) -> np.ndarray:
    return copy_aligned(np.zeros(compiled.arena_bytes, np.uint8))


class StepwiseRunner(Runner):
    """Each run allocates its own arena."""

    def __init__(self, graph: CoreGraph, get_compiled_plan: PlanCompiler) -> None:
        super().__init__(graph)
        self._get_compiled_plan = get_compiled_plan

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        arrays = dict(zip(self.graph.inputs, inputs, strict=True))
        for results in self.steps(inputs):
            arrays.update(results)
        return [np.array(arrays[x] if isinstance(x, Value) else x) for x in self.graph.outputs]

    def steps(self, inputs: Sequence[np.ndarray]) -> Iterator[Mapping[Value, np.ndarray]]:
        yield from self._run_plan(
            self._get_compiled_plan(True, self._is_result_finite(inputs)), inputs
        )

    def _run_plan(
        self, compiled: CompiledPlan, inputs: Sequence[np.ndarray]
    ) -> Iterator[Mapping[Value, np.ndarray]]:
        binding = ArenaBinding(self.graph, compiled, allocate_arena(compiled))
        _bound_arrays = binding.set_inputs(inputs)
        for part in binding.parts:
            if isinstance(part, HostCallback) and not part.is_fallback:
                yield {
                    value: array.copy() for value, array in binding.get_arrays(part.inputs).items()
                }
            else:
                binding.make_action(part)()

    def _is_result_finite(self, inputs: Sequence[np.ndarray]) -> bool:
        compiled = self._get_compiled_plan(True, True)
        calls = (entry for entry in compiled.plan.entries if isinstance(entry, KernelCall))
        if not any(
            message == NON_FINITE_MESSAGE for call in calls for _, message in call.errors.values()
        ):
            return True
        try:
            for _ in self._run_plan(compiled, inputs):
                pass
        except NonFiniteError:
            return False
        return True
