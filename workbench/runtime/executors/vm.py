"""The "vm" executor: lower each op once its inputs are known."""

from collections import ChainMap
from collections.abc import Hashable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import cast

import numpy as np

from workbench.backends.base import Executable, Placement, Runner
from workbench.backends.reference import run_group
from workbench.core.graph import CoreGraph, Spec, Value
from workbench.errors import InvalidModelError, UnsupportedError, WorkbenchError, prefix_errors
from workbench.graph import Graph, Op, Tensor
from workbench.lowering.context import DataDependentError
from workbench.lowering.format import OpGroup
from workbench.lowering.lowerer import Lowerer
from workbench.lowering.registry import FORMATS
from workbench.runtime.arena import Arena, allocate_aligned
from workbench.runtime.executors.base import (
    Arrays,
    ExecutionContext,
    Executor,
    GroupObserver,
    Tensors,
)

_MAX_SPECIALIZATIONS = 16  # per op; bounds the compiled code of a loop whose shapes grow
_MAX_HEADROOM_BYTES = 16 << 20  # over-allocation when the shared memory block grows
_MAX_PREDICTED_ELEMENTS = 64  # of an integer tensor that is computed early, as it may be a shape

# Values, or only the specs of tensors that are not computed yet.
type _KnownTensors = Mapping[Tensor, np.ndarray | Spec]


@dataclass
class _Specialization:
    """One op group, compiled for specific input shapes and the input values that lowering read."""

    core: CoreGraph
    executable: Executable | None  # None where lowering left nothing to compute
    runner: Runner | None = None
    bound_bytes: int = -1


@dataclass
class _VmInstruction:
    """One op group of a graph, with its last-use tensors and its cache of specializations."""

    group: OpGroup
    successor: _VmInstruction | None = field(default=None, repr=False)
    last_use_tensors: list[Tensor] = field(default_factory=list)
    value_dependencies: dict[Tensor, None] = field(default_factory=dict)
    specializations: dict[Hashable, _Specialization] = field(default_factory=dict)


class _VmValueProvider:
    """Gives a lowering the runtime values of one run, and records which ones it reads."""

    def __init__(self, vm: VmExecutor, instruction: _VmInstruction, tensors: _KnownTensors) -> None:
        self._vm, self._instruction, self._tensors = vm, instruction, tensors
        self.is_cacheable = True

    def get_value(self, tensor: Tensor) -> np.ndarray:
        if tensor not in self._tensors:
            self.is_cacheable = False
            return self._vm.read_variable(tensor)
        self._instruction.value_dependencies[tensor] = None
        return _require_value(self._tensors[tensor]).copy()

    def run(self, graph: Graph, arrays: Arrays) -> list[np.ndarray]:
        self.is_cacheable = False
        return self._vm.run_graph(graph, arrays)


class VmExecutor(Executor):
    """Tensor sizes are known only at run time, so `arena` reports the peak of live bytes."""

    name = "vm"
    is_serial = True

    def __init__(self, context: ExecutionContext, graph: Graph) -> None:
        self._context = context
        self._graph = graph
        self._compile_op = context.backend.create_op_compiler(**context.backend_options)
        self._instructions: dict[Graph, list[_VmInstruction]] = {}
        self._folded_constants: Tensors = {}
        self._memory = allocate_aligned(0)
        self._live_bytes = self._peak_bytes = 0
        self.arena = Arena(0, 0, size=context.arena_size)
        written = graph.get_producers()
        for tensor in graph.tensors:
            if tensor.is_variable and tensor not in written:
                self.read_variable(tensor)

    def read_variable(self, tensor: Tensor) -> np.ndarray:
        lowerer = Lowerer(self._context.network)
        state = lowerer.finish([tensor]).state
        self._context.store.declare(state)
        return self._context.store.read(state)[0].copy()

    def run(self, arrays: Arrays) -> list[np.ndarray]:
        return self.run_observed(arrays, lambda _: nullcontext({}))

    def run_observed(self, arrays: Arrays, observer: GroupObserver) -> list[np.ndarray]:
        context = self._context
        self._live_bytes = self._peak_bytes = 0
        with context.store.restore_on_exit(on_error_only=True):
            outputs = self.run_graph(self._graph, arrays, observer)
            requests = [*context.custom.get_requests(), *context.store.get_variable_requests()]
            self.arena = Arena(self._peak_bytes, 0, requests, context.arena_size)
            self.arena.require_fit()
            return [np.array(output, order="C") for output in outputs]

    def run_graph(
        self, graph: Graph, arrays: Arrays, observer: GroupObserver | None = None
    ) -> list[np.ndarray]:
        if len(arrays) != len(graph.inputs):
            raise InvalidModelError(
                f"the subgraph takes {len(graph.inputs)} inputs, got {len(arrays)}."
            )
        tensors = dict(zip(graph.inputs, map(np.asarray, arrays), strict=True))
        outer_live_bytes = self._live_bytes
        compiles_ahead = self._context.backend.compiles_in_background
        self._live_bytes += sum(array.nbytes for array in tensors.values())
        for instruction in self._get_instructions(graph):
            with observer(instruction.group) if observer else nullcontext({}) as results:
                results.update(self._run_instruction(instruction, tensors, compiles_ahead))
            tensors.update(results)
            self._live_bytes += sum(array.nbytes for array in results.values())
            self._live_bytes -= sum(
                tensors.pop(t).nbytes for t in instruction.last_use_tensors if t in tensors
            )
        self._peak_bytes, self._live_bytes = (
            max(self._peak_bytes, self._live_bytes),
            outer_live_bytes,
        )
        return [tensors[t] if t in tensors else self._read_stored_tensor(t) for t in graph.outputs]

    def _read_stored_tensor(self, tensor: Tensor) -> np.ndarray:
        if tensor.is_variable:
            return self.read_variable(tensor)
        return np.asarray(Lowerer(self._context.network).get_lazy_operand(tensor))

    def replay(self, overrides: Mapping[Tensor, np.ndarray], fallback_tensors: Tensors) -> Tensors:
        computed: Tensors = {}
        tensors, folded = {**fallback_tensors, **overrides}, self._folded_constants
        # This leaves out an accelerator's scratch tensor, which nothing defines.
        defined = {*self._graph.inputs, *self._graph.get_producers()}
        for instruction in self._get_instructions(self._graph):
            is_runnable = True
            for tensor in instruction.group.op.operands:
                if tensor not in tensors:
                    is_stored = tensor.data is not None or tensor.is_variable or not tensor.size
                    is_runnable &= is_stored or tensor not in defined
                elif tensor in folded and not np.array_equal(tensors[tensor], folded[tensor]):
                    del folded[tensor]  # the caller's value replaces the folded constant
            if is_runnable:
                with suppress(UnsupportedError):
                    results = self._run_instruction(instruction, tensors)
                    computed.update(results)
                    tensors.update((t, x) for t, x in results.items() if t not in overrides)
        return computed

    def _get_instructions(self, graph: Graph) -> list[_VmInstruction]:
        if graph not in self._instructions:
            network = self._context.network
            instructions = [
                _VmInstruction(unit)
                for unit in FORMATS[network.format].get_op_groups(network, graph)
            ]
            last_uses = {
                t: instruction
                for instruction in instructions
                for t in (*instruction.group.op.operands, *instruction.group.op.outputs)
            }
            for tensor in last_uses.keys() - set(graph.outputs):
                last_uses[tensor].last_use_tensors.append(tensor)
            for instruction, successor in pairwise(instructions):
                instruction.successor = successor
            self._instructions[graph] = instructions
        return self._instructions[graph]

    def _list_runtime_inputs(self, op: Op, tensors: _KnownTensors) -> list[Tensor]:
        return [
            t
            for t in dict.fromkeys(op.operands)
            if t in tensors and t not in self._folded_constants
        ]

    def _compile_ahead(self, first: _VmInstruction, tensors: Mapping[Tensor, np.ndarray]) -> None:
        """Compile the ops from `first` on, as far as their input shapes can be predicted.

        A specialization is cached by those shapes, so a wrong prediction only wastes work.
        """
        known = ChainMap[Tensor, np.ndarray | Spec]({}, cast("dict", tensors))
        instruction: _VmInstruction | None = first
        with suppress(WorkbenchError):  # if it is a real error, the run reaches it in order
            while instruction and _has_pure_lowering(op := instruction.group.op):
                inputs = self._list_runtime_inputs(op, known)
                specialization = instruction.specializations.get(
                    _make_cache_key(instruction, inputs, known)
                ) or self._compile(instruction, inputs, known)
                outputs = _predict_outputs(specialization.core, [known[t] for t in inputs])
                known.update(zip(op.outputs, outputs, strict=False))
                instruction = instruction.successor

    def _run_instruction(
        self,
        instruction: _VmInstruction,
        tensors: Mapping[Tensor, np.ndarray],
        compiles_ahead: bool = False,
    ) -> Tensors:
        op, store = instruction.group.op, self._context.store
        runtime_inputs = self._list_runtime_inputs(op, tensors)
        key = _make_cache_key(instruction, runtime_inputs, tensors)
        if compiles_ahead and key not in instruction.specializations:
            self._compile_ahead(instruction, tensors)
            key = _make_cache_key(instruction, runtime_inputs, tensors)
        specialization = instruction.specializations.get(key) or self._compile(
            instruction, runtime_inputs, tensors
        )
        core = specialization.core
        inputs = [
            *(np.asarray(tensors[t], order="C") for t in runtime_inputs),
            *store.read(core.state),
        ]
        if specialization.executable is None:
            input_values = dict(zip(core.inputs, inputs, strict=True))
            outputs = [input_values[o].copy() if isinstance(o, Value) else o for o in core.outputs]
        else:
            outputs = self._get_runner(specialization, specialization.executable).run(inputs)
        store.write(core.state, outputs[len(op.outputs) :])
        return dict(zip(op.outputs, outputs, strict=False))

    def _compile(
        self,
        instruction: _VmInstruction,
        runtime_inputs: list[Tensor],
        tensors: _KnownTensors,
    ) -> _Specialization:
        context, op = self._context, instruction.group.op
        backend, host = context.backend, _VmValueProvider(self, instruction, tensors)
        lowerer = Lowerer(
            context.network,
            backend.uses_integer_kernels,
            context.custom.get_lowering,
            host,
            context.rounding,
        )
        lowerer.values.update(
            {t: self._folded_constants[t] for t in op.operands if t in self._folded_constants}
        )
        for tensor in runtime_inputs:
            lowerer.add_input(tensor, Spec(tensors[tensor].shape, tensors[tensor].dtype))
        group = lowerer.add_op_group(instruction.group)
        core = lowerer.finish(op.outputs)
        context.store.declare(core.state)
        executable = self._compile_op(core) if group.nodes else None
        context.record_placement(
            instruction.group.members, executable.placements[0] if executable else Placement("vm")
        )
        specialization = _Specialization(core, executable)
        if host.is_cacheable:
            if not core.inputs:
                self._folded_constants.update(
                    zip(op.outputs, map(np.asarray, core.outputs), strict=True)
                )
            if len(instruction.specializations) >= _MAX_SPECIALIZATIONS:
                del instruction.specializations[next(iter(instruction.specializations))]
            instruction.specializations[_make_cache_key(instruction, runtime_inputs, tensors)] = (
                specialization
            )
        return specialization

    def _get_runner(self, specialization: _Specialization, executable: Executable) -> Runner:
        """Bind `executable` to the memory block that all ops share, growing the block if needed."""
        nbytes = executable.activation_bytes + executable.scratch_bytes
        self._peak_bytes = max(self._peak_bytes, self._live_bytes + nbytes)
        if nbytes > self._memory.size:
            headroom = min(self._memory.size, _MAX_HEADROOM_BYTES)
            with prefix_errors(specialization.core.groups[0]):
                self._memory = allocate_aligned(max(nbytes, self._memory.size + headroom))
        if specialization.runner is None or specialization.bound_bytes != self._memory.size:
            specialization.runner = executable.bind(self._memory[:nbytes])
            specialization.bound_bytes = self._memory.size
        return specialization.runner


def _require_value(item: np.ndarray | Spec) -> np.ndarray:
    if isinstance(item, Spec):
        raise DataDependentError("the op needs values that are not computed yet.")
    return item


def _has_pure_lowering(op: Op) -> bool:
    """Return whether lowering `op` neither runs other code nor depends on state."""
    has_state = any(t.is_variable or t.is_resource for t in (*op.operands, *op.outputs))
    return not (op.is_custom or op.subgraphs or has_state)


def _predict_outputs(core: CoreGraph, inputs: list[np.ndarray | Spec]) -> list[np.ndarray | Spec]:
    """Return the value of each output that is constant or may be a shape, else its spec."""
    (group,) = core.groups
    arrays = {v: x for v, x in zip(core.inputs, inputs, strict=False) if not isinstance(x, Spec)}
    if len(arrays) == len(core.inputs) and all(
        value.size <= _MAX_PREDICTED_ELEMENTS and value.dtype.kind in "iub"
        for value in (*core.inputs, *group.outputs)
    ):
        arrays |= run_group(group, arrays)
    return [
        arrays.get(x, Spec(x.shape, x.dtype)) if isinstance(x, Value) else x for x in core.outputs
    ]


def _make_cache_key(
    instruction: _VmInstruction, runtime_inputs: list[Tensor], tensors: _KnownTensors
) -> Hashable:
    specs = tuple([(tensors[tensor].shape, tensors[tensor].dtype) for tensor in runtime_inputs])
    values = (_require_value(tensors[tensor]) for tensor in instruction.value_dependencies)
    return specs, tuple([value.tobytes() for value in values])
