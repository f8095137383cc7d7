"""Runs a model's library on an emulator."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from workbench.backends.base import Runner
from workbench.backends.cortex_m.emulation.cycles import Cost
from workbench.backends.cortex_m.emulation.device import EmulatedDevice, acquire_device
from workbench.backends.cortex_m.model_library import ModelLibrary
from workbench.backends.reference import run_group
from workbench.core.graph import Group, Value


class CortexMRunner(Runner):
    def __init__(self, library: ModelLibrary) -> None:
        super().__init__(library.graph)
        self._library, plan = library, library.plan
        variable_offsets = [offset for offset, _ in plan.variables]
        self._input_offsets = plan.input_offsets + variable_offsets
        self._output_offsets = plan.output_offsets + variable_offsets
        # Firmware does not verify a format's run-time checks, so the host does.
        self._checked_groups = {g for g in self.graph.groups if any(n.check for n in g.nodes)}

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        if self._checked_groups:
            for _ in self.steps(inputs):
                pass
        return self._invoke(inputs)

    def _invoke(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        with acquire_device(self._library) as device:
            self._write_inputs(device, inputs)
            device.invoke()
            return [
                device.arena[offset : offset + out.nbytes].copy().view(out.dtype).reshape(out.shape)
                for out, offset in zip(self.graph.outputs, self._output_offsets, strict=True)
            ]

    def _write_inputs(self, device: EmulatedDevice, inputs: Sequence[np.ndarray]) -> None:
        for array, offset in zip(inputs, self._input_offsets, strict=False):
            device.arena[offset : offset + array.nbytes] = array.reshape(-1).view(np.uint8)

    def steps(self, inputs: Sequence[np.ndarray]) -> Iterator[Mapping[Value, np.ndarray]]:
        # The groups of a cascade finish together, so all are recorded before the first is yielded.
        arrays = dict(zip(self.graph.inputs, inputs, strict=True)) | self._record_layers(inputs)
        # The model's outputs come from `invoke` itself, so that a diff covers that too.
        outputs = zip(self.graph.outputs, self._invoke(inputs), strict=True)
        arrays.update((value, array) for value, array in outputs if isinstance(value, Value))
        for group in self.graph.groups:
            for value in group.outputs:
                if value not in arrays and (source := self._library.aliases.get(value)) in arrays:
                    arrays[value] = arrays[source].reshape(value.shape)
            # A result that is fused into a later layer never reaches memory.
            if group in self._checked_groups or any(v not in arrays for v in group.outputs):
                for value, array in run_group(group, arrays).items():
                    arrays.setdefault(value, array)
            yield {value: arrays[value].copy() for value in group.outputs}

    def _record_layers(self, inputs: Sequence[np.ndarray]) -> dict[Value, np.ndarray]:
        arrays: dict[Value, np.ndarray] = {}
        with acquire_device(self._library) as device:
            self._write_inputs(device, inputs)
            for index, step in enumerate(self._library.plan.steps):
                device.run_step(index)
                if step.written:
                    value, value_offset, arena_offset, byte_count = step.written
                    if value not in arrays:
                        arrays[value] = np.empty(value.shape, value.dtype)
                    destination = arrays[value].reshape(-1).view(np.uint8)[value_offset:]
                    destination[:byte_count] = device.arena[arena_offset:][:byte_count]
            device.verify_memory()
        return arrays

    def measure_groups(self, inputs: Sequence[np.ndarray]) -> dict[Group, Cost]:
        """Run the model's `inputs` from the initial state, and return the cost of each group.

        A copy counts for the group after it or, at the end, for the last.
        """
        if not self.graph.groups:
            return {}
        with acquire_device(self._library) as device:
            device.reset()
            self._write_inputs(device, inputs)
            step_costs = device.measure_steps()
        totals: dict[Group, np.ndarray] = {}
        steps = self._library.plan.steps
        group = next((s.group for s in reversed(steps) if s.group), None) or self.graph.groups[-1]
        for step, cost in zip(reversed(steps), reversed(step_costs), strict=True):
            group = step.group or group
            totals[group] = totals.get(group, np.zeros(2, np.int64)) + cost
        return {group: Cost(*total.tolist()) for group, total in totals.items()}
