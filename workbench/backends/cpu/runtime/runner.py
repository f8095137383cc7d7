"""Runs a compiled graph: whole, group by group, or timed."""

import time
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from workbench.backends.base import DirectCall, Runner, Timings
from workbench.backends.cpu.runtime.direct_call import create_direct_call
from workbench.backends.cpu.runtime.dispatch_table import (
    ArenaBinding,
    DispatchTable,
    NonFiniteError,
)
from workbench.backends.cpu.runtime.stepwise_runner import (
    PlanCompiler,
    StepwiseRunner,
    allocate_arena,
)
from workbench.core.graph import CoreGraph, Group, Value


class CpuRunner(Runner):
    def __init__(
        self,
        graph: CoreGraph,
        get_compiled_plan: PlanCompiler,
        expects_finite: bool,
        memory: np.ndarray,
    ) -> None:
        super().__init__(graph)
        self._get_compiled_plan = get_compiled_plan
        self._binding = binding = ArenaBinding(
            graph, get_compiled_plan(False, expects_finite), memory
        )
        self._actions = [binding.make_action(part) for part in binding.parts]
        self._outputs = list(
            map(binding.get_array, binding.compiled.plan.outputs, graph.outputs, strict=True)
        )

    @cached_property
    def _non_finite_runner(self) -> CpuRunner:
        """Repeats runs that raise NonFiniteError, with direct sums for non-finite results."""
        return CpuRunner(
            self.graph,
            self._get_compiled_plan,
            False,
            allocate_arena(self._get_compiled_plan(False, False)),
        )

    def make_direct_call(self, variables: Sequence[np.ndarray]) -> DirectCall | None:
        """Plans with callbacks, workers or zero-copy I/O take too long to gain from one."""
        binding = self._binding
        arrays = (*binding.inputs, *self._outputs, *variables)
        if (
            len(binding.parts) == 1
            and isinstance(table := binding.parts[0], DispatchTable)
            and (addresses := table.get_serial_addresses())
            and not binding.has_io_bindings
            and all(array.flags.c_contiguous and not array.dtype.hasobject for array in arrays)
        ):
            definition = binding.compiled.dispatcher.call_definition
            return create_direct_call(
                definition, addresses, binding.inputs, self._outputs, variables, binding
            )
        return None

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        bound_arrays = self._binding.set_inputs(inputs)
        try:
            for action in self._actions:
                action()
        except NonFiniteError:
            return self._non_finite_runner.run(inputs)
        pairs = zip(self._outputs, bound_arrays, strict=False)
        return [
            arena_array.copy() if bound_array is None else bound_array
            for arena_array, bound_array in pairs
        ]

    def steps(self, inputs: Sequence[np.ndarray]) -> Iterator[Mapping[Value, np.ndarray]]:
        return StepwiseRunner(self.graph, self._get_compiled_plan).steps(inputs)

    def time(self, inputs: Sequence[np.ndarray]) -> Timings:
        try:
            durations = self._measure_durations(inputs)
        except NonFiniteError:
            return self._non_finite_runner.time(inputs)
        fused, set_indices = self._fusion_sets
        seconds = [0.0] * len(fused)
        for set_index, duration in zip(set_indices, durations, strict=True):
            seconds[set_index] += duration
        return Timings(fused, seconds)

    def _measure_durations(self, inputs: Sequence[np.ndarray]) -> list[float]:
        """Run once, and return the seconds of each work range and of each host callback."""
        _bound_arrays = self._binding.set_inputs(inputs)
        durations: list[float] = []
        for part, action in zip(self._binding.parts, self._actions, strict=True):
            if isinstance(part, DispatchTable):
                durations += part.run_timed()
            else:
                start = time.perf_counter()
                action()
                durations.append(time.perf_counter() - start)
        return durations

    @cached_property
    def _fusion_sets(self) -> tuple[list[tuple[Group, ...]], list[int]]:
        call_groups: list[Sequence[Group]] = []
        for part in self._binding.parts:
            call_groups += (
                [work_range.call.groups for work_range in part.work_ranges]
                if isinstance(part, DispatchTable)
                else [[part.group]]
            )
        return _merge_fused_groups(self.graph.groups, call_groups)


def _merge_fused_groups(
    groups: Sequence[Group], call_groups: Sequence[Sequence[Group]]
) -> tuple[list[tuple[Group, ...]], list[int]]:
    """Return the sets of groups that share one time, and the set index of each of `call_groups`.

    A call's time goes to its first group. A group that is first in no call joins the set of the
    first call that does work for it, after that call's first group.
    """
    anchors = {first: first for first, *_ in call_groups}
    for first, *others in call_groups:
        for other in others:
            anchors.setdefault(other, first)
    members = {group: [group] for group in groups if anchors.get(group, group) is group}
    for group in groups:
        if group not in members:
            members[anchors[group]].append(group)
    indices = {anchor: index for index, anchor in enumerate(members)}
    return list(map(tuple, members.values())), [indices[first] for first, *_ in call_groups]
