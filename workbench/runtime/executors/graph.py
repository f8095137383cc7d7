"""The "graph" executor: lower once, compile once, run in a fixed arena."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from workbench.backends.base import DirectCall, Runner
from workbench.core.graph import LazyTranspose, Operand, Spec, Value
from workbench.graph import Graph, Op, Tensor
from workbench.lowering.format import OpGroup
from workbench.lowering.lowerer import lower
from workbench.runtime.arena import Arena, allocate_aligned
from workbench.runtime.executors.base import (
    Arrays,
    ExecutionContext,
    Executor,
    GroupObserver,
    OpTimings,
    get_fused_ops,
)
from workbench.utils.gc_utils import disable_gc
from workbench.utils.locks import create_fork_safe_lock


class GraphExecutor(Executor):
    name = "graph"

    @disable_gc()
    def __init__(self, context: ExecutionContext, graph: Graph, specs: Sequence[Spec]) -> None:
        backend, custom = context.backend, context.custom
        self._graph, self._specs = graph, specs
        self._store = context.store
        self._core = lower(
            context.network,
            graph,
            specs,
            backend.uses_integer_kernels,
            custom.get_lowering,
            context.rounding,
        )
        compile_graph = backend.compile_stepwise if context.is_stepwise else backend.compile
        self._executable = compile_graph(self._core, **context.backend_options)
        for group, placement in zip(self._core.groups, self._executable.placements, strict=True):
            context.record_placement(group.members, placement)
        self.schedule, self.library = self._executable.schedule, self._executable.library
        self._state = self._core.state
        self.is_serial = bool(self._state) or context.arena_size is not None
        self._store.declare(self._state)
        self._requests = [*custom.get_requests(), *self._store.get_variable_requests()]
        self._has_op_data = any(request.category == "op data" for request in self._requests)
        self.arena = Arena(
            self._executable.activation_bytes,
            self._executable.scratch_bytes,
            self._requests,
            context.arena_size,
        )
        self._idle_runners: list[tuple[Runner, DirectCall | None]] = []
        self._fused_ops_cache: tuple[list, list[tuple[Op, ...]]] = (
            [],
            [],
        )  # fused groups, and their ops
        self._allocation_lock = create_fork_safe_lock()

    def allocate(self) -> None:
        if not self.arena.allocated:
            self._idle_runners.append(self._create_runner())

    def release(self) -> None:
        self._idle_runners.clear()
        self.arena.release()

    def _create_runner(self) -> tuple[Runner, DirectCall | None]:
        """Bind a runner to the program's arena or, for a concurrent run, to separate memory."""
        nbytes = self._executable.activation_bytes + self._executable.scratch_bytes
        with self._allocation_lock:
            if self.arena.allocated and not self.is_serial:
                memory = allocate_aligned(nbytes)
            else:
                memory = self.arena.allocate()[:nbytes]
            if self.is_serial:  # any other holds no lock, so it must not move what a run may write
                self._store.move_into(self.arena, self._requests)
            runner = self._executable.bind(memory)
        return runner, runner.make_direct_call(self._store.read(self._state))

    def try_run(self, values: tuple[Any, ...]) -> list[np.ndarray] | None:
        if self._state and self._store.arena is not self.arena:
            self.release()  # another executor has moved the variables that a direct call updates
        # `_acquire_runner` is inlined, because a small model's whole run takes microseconds.
        try:
            item = self._idle_runners.pop()
        except IndexError:
            if _match_arrays(values, self._specs) is None:
                return None
            item = self._create_runner()
        try:
            runner, direct_call = item
            if direct_call is not None and (outputs := direct_call(values)) is not None:
                return outputs
            arrays = _match_arrays(values, self._specs)
            return None if arrays is None else self._run_with_state(runner, arrays)
        finally:
            self._idle_runners.append(item)

    def run(self, arrays: Arrays) -> list[np.ndarray]:
        with self._acquire_runner() as runner:
            return self._run_with_state(runner, arrays)

    def _run_with_state(self, runner: Runner, arrays: Arrays) -> list[np.ndarray]:
        if not self._state:
            return runner.run(arrays)
        with self._rollback_on_error():
            return self._commit_state(runner.run(self._append_state(arrays)))

    @contextmanager
    def _acquire_runner(self) -> Iterator[Runner]:
        try:
            item = self._idle_runners.pop()
        except IndexError:
            item = self._create_runner()
        try:
            yield item[0]
        finally:
            self._idle_runners.append(item)

    def _rollback_on_error(self) -> AbstractContextManager[None]:
        """Guard custom op data, which is written during a run. Variables are written after it."""
        return (
            self._store.restore_on_exit(on_error_only=True) if self._has_op_data else nullcontext()
        )

    def _append_state(self, arrays: Arrays) -> list[np.ndarray]:
        return [*arrays, *self._store.read(self._state)]

    def _commit_state(self, outputs: list[np.ndarray]) -> list[np.ndarray]:
        output_count = len(self._graph.outputs)
        self._store.write(self._state, outputs[output_count:])
        return outputs[:output_count]

    def run_observed(self, arrays: Arrays, observer: GroupObserver) -> list[np.ndarray]:
        with self._acquire_runner() as runner, self._rollback_on_error():
            inputs = [array.copy() for array in self._append_state(arrays)]
            values = dict(zip(self._core.inputs, inputs, strict=True))
            steps = runner.steps(inputs)
            for group in self._core.groups:
                with observer(OpGroup(group.op, group.members)) as results:
                    values.update(next(steps))
                    results.update(
                        {
                            t: _resolve_operand(operand, values)
                            for t, operand in group.results.items()
                        }
                    )
            return self._commit_state(
                [_resolve_operand(out, values).copy() for out in self._core.outputs]
            )

    def time(self, arrays: Arrays) -> OpTimings:
        with self._acquire_runner() as runner:
            fused, seconds = runner.time(self._append_state(arrays))
        cached_groups, ops = self._fused_ops_cache
        if fused != cached_groups:
            ops = [get_fused_ops([OpGroup(g.op, g.members) for g in groups]) for groups in fused]
            self._fused_ops_cache = fused, ops
        return list(zip(ops, seconds, strict=True))

    def get_offsets(self) -> Mapping[Tensor, int]:
        operands: dict[Tensor, Operand | LazyTranspose] = dict(
            zip(self._graph.inputs, self._core.inputs, strict=False)
        )
        for group in self._core.groups:
            operands.update(group.results)
        value_offsets = self._executable.offsets or {}
        sources = {t: h.source if isinstance(h, LazyTranspose) else h for t, h in operands.items()}
        return {
            t: value_offsets[v]
            for t, v in sources.items()
            if isinstance(v, Value) and v in value_offsets
        }


def _match_arrays(values: tuple[Any, ...], specs: Sequence[Spec]) -> list[np.ndarray] | None:
    """Return `values` if they have `specs`, with any omitted batch axis added; otherwise None."""
    if len(values) != len(specs):
        return None
    arrays = []
    for value, (shape, dtype) in zip(values, specs, strict=True):
        if type(value) is not np.ndarray or value.dtype != dtype or not value.flags.c_contiguous:
            return None
        arrays.append(value if value.shape == shape else value[np.newaxis])
        if arrays[-1].shape != shape:
            return None
    return arrays


def _resolve_operand(
    operand: Operand | LazyTranspose, values: Mapping[Value, np.ndarray]
) -> np.ndarray:
    if isinstance(operand, LazyTranspose):
        return _resolve_operand(operand.source, values).transpose(operand.perms)
    if isinstance(operand, Value):
        return values[operand]
    return np.broadcast_to(operand, operand.shape)  # read-only, as it is a constant of the model
