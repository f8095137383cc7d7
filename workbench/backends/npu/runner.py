"""Runs a schedule: its streams on the simulator, and its fallbacks on the CPU, in one memory."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from time import perf_counter

import numpy as np

from workbench.backends.base import Runner, Timings
from workbench.backends.npu.codegen import Command, DeviceCode, Stream
from workbench.backends.npu.scheduler_graph import CpuFallback
from workbench.backends.npu.stream.operation import Region
from workbench.backends.npu.stream.simulator import Simulator
from workbench.backends.reference import run_group
from workbench.core.graph import Group, Value
from workbench.errors import prefix_errors


class NpuRunner(Runner):
    def __init__(
        self,
        code: DeviceCode,
        regions: Mapping[int, np.ndarray],
        simulators: Mapping[Stream, Simulator],
        fallbacks: Mapping[CpuFallback, Runner],
    ) -> None:
        super().__init__(code.graph.core_graph)
        self.code, self.regions = code, regions
        self.simulators, self.fallbacks = simulators, fallbacks
        # The hardware does not verify a format's run-time checks, so the host does.
        self._checked_groups = {
            group
            for group in self.graph.groups
            if group not in code.graph.unsupported_groups and any(n.check for n in group.nodes)
        }

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        if not self._checked_groups:
            return _Execution(self).execute(inputs)
        arrays = dict(zip(self.graph.inputs, inputs, strict=True))
        for outputs in self.steps(inputs):
            arrays.update(outputs)
        return [np.array(arrays[x] if isinstance(x, Value) else x) for x in self.graph.outputs]

    def steps(self, inputs: Sequence[np.ndarray]) -> Iterator[Mapping[Value, np.ndarray]]:
        # The groups of a cascade finish together, so all are recorded before the first is yielded.
        run = _RecordedExecution(self)
        run.execute(inputs)
        arrays = dict(zip(self.graph.inputs, inputs, strict=True))
        for group in self.graph.groups:
            outputs = {value: run.get_recorded(value) for value in group.outputs}
            # A result that is fused into the next operation never reaches memory.
            is_fused = any(array is None for array in outputs.values())
            computed = run_group(group, arrays) if is_fused or group in self._checked_groups else {}
            arrays.update({v: computed[v] if a is None else a for v, a in outputs.items()})
            yield {value: arrays[value].copy() for value in group.outputs}

    def time(self, inputs: Sequence[np.ndarray]) -> Timings:
        run = _TimedExecution(self)
        run.execute(inputs)
        timed = {group for groups in run.seconds for group in groups}
        untimed = [(group,) for group in self.graph.groups if group not in timed]
        order = {group: position for position, group in enumerate(self.graph.groups)}
        fused = sorted([*run.seconds, *untimed], key=lambda groups: order[groups[0]])
        return Timings(fused, [run.seconds.get(groups, 0.0) for groups in fused])


class _Execution:
    def __init__(self, runner: NpuRunner) -> None:
        self._runner = runner

    def execute(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        runner = self._runner
        for value, array in zip(runner.graph.inputs, inputs, strict=True):
            self._store(value, array)
        for call in runner.code.calls:
            if isinstance(call, Stream):
                self._run_stream(call, runner.simulators[call])
                continue
            arrays = [self._get_view(value).copy() for value in call.inputs]
            results = self._call_cpu(runner.fallbacks[call], arrays)
            for value, array in zip(call.outputs, results, strict=True):
                self._store(value, array)
        outputs = runner.graph.outputs
        return [np.array(self._get_view(x) if isinstance(x, Value) else x) for x in outputs]

    def _get_view(self, value: Value) -> np.ndarray:
        """Return the elements in the arena of a value that the CPU reads or writes."""
        buffer = self._runner.code.get_buffer(value)
        address = buffer.address if buffer else 0
        memory = self._runner.regions[Region.SCRATCH][address : address + value.nbytes]
        return memory.view(value.dtype).reshape(value.shape)

    def _store(self, value: Value, array: np.ndarray) -> None:
        self._get_view(value)[...] = array

    def _run_stream(self, stream: Stream, simulator: Simulator) -> None:
        for index, command in enumerate(stream.commands):
            with prefix_errors(command.group):
                self._execute_command(simulator, index, command)

    def _execute_command(self, simulator: Simulator, index: int, command: Command) -> None:
        simulator.execute(index)

    def _call_cpu(self, runner: Runner, arrays: list[np.ndarray]) -> list[np.ndarray]:
        return runner.run(arrays)


class _RecordedExecution(_Execution):
    """Records the groups' outputs, stripe by stripe, as the commands produce them."""

    def __init__(self, runner: NpuRunner) -> None:
        super().__init__(runner)
        graph = runner.code.graph
        outputs = (value for group in runner.graph.groups for value in group.outputs)
        self._record = {
            source: np.empty(source.shape, source.dtype)
            for source in map(graph.resolve_alias, outputs)
            if source in graph.feature_maps or not source.size
        }

    def get_recorded(self, value: Value) -> np.ndarray | None:
        array = self._record.get(self._runner.code.graph.resolve_alias(value))
        return None if array is None else array.view(value.dtype).reshape(value.shape)

    def _store(self, value: Value, array: np.ndarray) -> None:
        super()._store(value, array)
        if value in self._record:
            self._record[value][...] = array

    def _execute_command(self, simulator: Simulator, index: int, command: Command) -> None:
        result, view = simulator.execute(index), command.source and command.source.output
        if view and isinstance(view.source, Value) and view.source in self._record:
            memory = self._record[view.source].data
            np.ndarray(view.shape, view.dtype, memory, view.offset, view.strides)[0] = result

    def _call_cpu(self, runner: Runner, arrays: list[np.ndarray]) -> list[np.ndarray]:
        for outputs in runner.steps(arrays):
            self._record.update({value: array.copy(order="C") for value, array in outputs.items()})
        return [self._record[value] for value in runner.graph.outputs if isinstance(value, Value)]


class _TimedExecution(_Execution):
    """Measures the seconds that the simulation, or the CPU, spends on each group."""

    def __init__(self, runner: NpuRunner) -> None:
        super().__init__(runner)
        self.seconds: dict[tuple[Group, ...], float] = defaultdict(float)

    def _execute_command(self, simulator: Simulator, index: int, command: Command) -> None:
        start = perf_counter()
        simulator.execute(index)
        self.seconds[(command.group,)] += perf_counter() - start

    def _call_cpu(self, runner: Runner, arrays: list[np.ndarray]) -> list[np.ndarray]:
        self.seconds.update(dict(zip(*runner.time(arrays), strict=True)))
        return runner.run(arrays)
