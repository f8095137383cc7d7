"""The scheduler's graph: one layer or fallback per time step, and liveness of feature maps."""

import copy
import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from workbench.backends.cascades import graph as step_graph
from workbench.backends.npu.hardware import BRICK_DEPTH
from workbench.backends.npu.layers import Layer, fuse_layers
from workbench.backends.npu.lowering import lower_group
from workbench.backends.npu.lowering.builder import FallbackError
from workbench.backends.npu.stream.operation import Kernel, Operator
from workbench.backends.npu.tensor_view import TensorView, get_nhwc_shape
from workbench.core.graph import CoreGraph, Group, Value
from workbench.graph import Op, Tensor
from workbench.utils.int_math import round_up


@dataclass(eq=False)
class CpuFallback:
    """Unsupported groups: one as a time step, or consecutive ones as a CPU call."""

    groups: list[Group]
    inputs: list[Value]
    outputs: list[Value]


@dataclass(eq=False)
class FeatureMap(step_graph.FeatureMap):
    """A feature map with a layout. One that is spilled is outside the SRAM."""

    uses_bricks: bool = False  # NHCWB16, else NHWC
    is_external: bool = True  # an operand of an `ethos-u` op or of the CPU, and so in the arena

    @cached_property
    def whole_bytes(self) -> int:
        *plane, channels = self.shape
        depth = round_up(channels, BRICK_DEPTH) if self.uses_bricks else channels
        return math.prod(plane) * depth * self.value.dtype.itemsize


class VariableUpdate(NamedTuple):
    """A variable of an NPU op. The stream that computes `new` ends by copying it over `old`."""

    tensor: Tensor
    old: Value
    new: Value


def get_anchor_op(group: Group) -> Op:
    """Return the op that represents `group`: the Conv among its QDQ ops."""
    return max(group.members, key=lambda op: op.index == group.op.index)


class SchedulerGraph(step_graph.StepGraph[FeatureMap]):
    """A core graph, lowered to layers and CPU fallbacks, one for each time step."""

    def __init__(self, graph: CoreGraph) -> None:
        self.core_graph = graph
        self.unsupported_groups: dict[Group, FallbackError] = {}
        self.outputs = [out for out in graph.outputs if isinstance(out, Value)]
        self.steps: list[Layer | CpuFallback] = []
        self.cpu_calls: dict[int, CpuFallback] = {}  # by the index of the call's first step
        self._storage: dict[Value, Value] = {}  # for the outputs of the groups on the NPU
        self._npu_variables: set[Tensor] = set()
        self.variable_updates: list[VariableUpdate] = []
        self._build_steps()
        self.striped_layers = [step if isinstance(step, Layer) else None for step in self.steps]
        self.set_feature_maps(self._analyze_liveness())

    def resolve_alias(self, value: Value) -> Value:
        """Return the value whose bytes hold `value`. It has no feature map if it is fused away."""
        return self._storage.get(value, value)

    def get_feature_map(self, value: Value) -> FeatureMap:
        return self.feature_maps[self.resolve_alias(value)]

    def get_layer(self, step: int) -> Layer:
        layer = self.steps[step]
        assert isinstance(layer, Layer)
        return layer

    def spill(self, max_bytes: float) -> Self:
        """Return a copy whose external feature maps, and those past `max_bytes`, are spilled."""
        graph = copy.copy(self)
        graph.set_feature_maps(
            {
                value: replace(
                    item, is_spilled=item.is_external or item.allocated_bytes > max_bytes
                )
                for value, item in self.feature_maps.items()
            }
        )
        return graph

    def _build_steps(self) -> None:
        readers: dict[Value, set[int]] = defaultdict(set)
        runs = self._split_into_runs(self._lower_groups())
        for index, run in enumerate(runs):
            for value in (value for step in run for value in step.inputs):
                readers[self.resolve_alias(value)].add(index)
        for value in self.outputs:
            readers[self.resolve_alias(value)].add(len(runs))
        for index, run in enumerate(runs):
            if layers := [step for step in run if isinstance(step, Layer)]:
                read_later = {item.output for item in layers if readers[item.output] - {index}}
                self.steps += fuse_layers(layers, read_later)
                continue
            fallbacks = [step for step in run if isinstance(step, CpuFallback)]
            produced = [value for step in fallbacks for value in step.outputs]
            inputs = dict.fromkeys(value for step in fallbacks for value in step.inputs)
            for value in produced:
                inputs.pop(value, None)
            # A call returns only the values that are read after it. The others only reserve SRAM.
            self.cpu_calls[len(self.steps)] = CpuFallback(
                [group for step in fallbacks for group in step.groups],
                list(inputs),
                [value for value in produced if readers[value] - {index}],
            )
            self.steps += fallbacks

    def _split_into_runs(self, steps: list[Layer | CpuFallback]) -> list[list[Layer | CpuFallback]]:
        """Return the steps of each stream and of each CPU call.

        A reshape has no step. One between two fallbacks ends the call, so its input reaches memory.
        """
        runs: list[list[Layer | CpuFallback]] = []
        produced: set[Value] = set()  # by the current CPU call
        for step in steps:
            aliased = (self._storage[value] for value in step.inputs if value in self._storage)
            if not runs or type(step) is not type(runs[-1][0]) or not produced.isdisjoint(aliased):
                runs.append([])
                produced = set()
            runs[-1].append(step)
            produced.update(step.outputs if isinstance(step, CpuFallback) else ())
        return runs

    def _lower_groups(self) -> list[Layer | CpuFallback]:
        steps: list[Layer | CpuFallback] = []
        values: dict[Tensor, object] = {}
        ops = [op for group in self.core_graph.groups for op in group.members]
        use_counts = Counter(t for op in ops for t in {*op.operands, *op.outputs} if t.is_variable)
        for group in self.core_graph.groups:
            values.update(group.results)
            tensors = [tensor for op in group.members for tensor in (*op.operands, *op.outputs)]
            try:
                if group.nodes and any(use_counts[tensor] > 1 for tensor in tensors):
                    raise FallbackError("it shares a variable with another op")
                layers, storage = lower_group(group, self.resolve_alias)
            except FallbackError as error:
                self.unsupported_groups[group] = FallbackError(error.reason, error.remedy)
                # An op that accesses a variable has no nodes, but on a device it copies a tensor.
                operands = map(values.get, [] if group.nodes else tensors)
                copied = [item for item in operands if isinstance(item, Value)]
                steps.append(CpuFallback([group], group.inputs + copied, group.outputs))
            else:
                steps += layers
                self._storage.update(storage)
                self._npu_variables.update(t for t in tensors if t.is_variable and group.nodes)
        return steps

    def _analyze_liveness(self) -> dict[Value, FeatureMap]:
        operands = [
            (
                map(self.resolve_alias, step.inputs),
                step.outputs if isinstance(step, CpuFallback) else [step.output],
            )
            for step in self.steps
        ]
        feature_maps = step_graph.analyze_liveness(
            self.core_graph.inputs,
            operands,
            map(self.resolve_alias, self.outputs),
            lambda value: FeatureMap(value, get_nhwc_shape(value.shape)),
        )
        self._extend_state_lifetimes(feature_maps)
        self._choose_layouts(feature_maps)
        return {value: feature_map for value, feature_map in feature_maps.items() if value.size}

    def _extend_state_lifetimes(self, feature_maps: dict[Value, FeatureMap]) -> None:
        """Keep each variable's old value live until the step that produces its new value."""
        for index in range(-len(self.core_graph.state), 0):
            old, new = feature_maps[self.core_graph.inputs[index]], self.core_graph.outputs[index]
            write_step = (
                feature_maps[self.resolve_alias(new)].first_step if isinstance(new, Value) else -1
            )
            old.last_step = max(old.last_step, write_step if write_step >= 0 else len(self.steps))
            key = self.core_graph.state[index].key
            if isinstance(key, Tensor) and key in self._npu_variables and isinstance(new, Value):
                old.last_step = len(self.steps)  # on a device, it lasts from one run to the next
                self.variable_updates.append(
                    VariableUpdate(key, old.value, self.resolve_alias(new))
                )

    def _choose_layouts(self, feature_maps: dict[Value, FeatureMap]) -> None:
        layers = [step for step in self.steps if isinstance(step, Layer)]
        nhwc_values = {
            view.source
            for operation in (operation for layer in layers for operation in layer.operations)
            for position, view in enumerate((operation.output, *operation.inputs))
            if isinstance(view.source, Value)
            and (operation.operator is Operator.REDUCE_SUM or not _fits_bricks(view, position))
        }
        call_starts = [*self.cpu_calls, len(self.steps)]
        for layer in layers:
            output = feature_maps[layer.output]
            stream_end = call_starts[bisect_right(call_starts, output.first_step)]
            output.is_external = output.last_step >= stream_end
            output.uses_bricks = not (
                output.is_external or layer.output in nhwc_values
            ) and _prefers_bricks(layer, [feature_maps[value] for value in layer.inputs])


def _fits_bricks(view: TensorView, position: int) -> bool:
    """Return whether NHCWB16 can hold `view`: operand `position`, where 0 is the output."""
    box = view.find_box()
    if box is None or box.origin[3] % BRICK_DEPTH:
        return False
    is_batch_of_pixels = view.shape[0] > 1 and view.shape[1:3] == (1, 1)
    # Only a second input can be broadcast without a column stride.
    return not is_batch_of_pixels and box.steps[2] in ((0, 1) if position == 2 else (1,))


def _prefers_bricks(layer: Layer, inputs: Sequence[FeatureMap]) -> bool:
    """Exclude an RGB image that is only rescaled or moved: bricks would make it 5 times larger."""
    depth, operation = get_nhwc_shape(layer.output.shape)[3], layer.operations[0]
    is_windowed = operation.kernel != Kernel() or any(item.uses_bricks for item in inputs)
    return depth >= BRICK_DEPTH or operation.filter is not None or (is_windowed and depth > 1)
