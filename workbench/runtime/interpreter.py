"""The interpreter, which compiles a network for a backend and runs it in this process."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.backends import BACKENDS
from workbench.core.fixed_point import Rounding
from workbench.core.graph import Spec
from workbench.errors import InputError, InvalidModelError, UnsupportedError, prefix_errors
from workbench.graph import Graph, Network, Shape, Tensor
from workbench.lowering.context import DataDependentError
from workbench.lowering.format import OpGroup
from workbench.lowering.lowerer import make_unsupported_error
from workbench.lowering.network_analysis import analyze_network
from workbench.lowering.registry import FORMATS
from workbench.runtime.custom import CustomInstances
from workbench.runtime.executors.base import Arrays, ExecutionContext, Executor, OpTimings, Tensors
from workbench.runtime.executors.graph import GraphExecutor
from workbench.runtime.executors.vm import VmExecutor
from workbench.runtime.options import INTERPRETER_OPTIONS, CustomOpClasses, Profiler, check_rounding
from workbench.runtime.state import VariableStore
from workbench.utils.allocation import translate_memory_errors
from workbench.utils.byte_size import resolve_byte_size
from workbench.utils.messages import format_option, format_option_name
from workbench.utils.progress import track_progress
from workbench.utils.validation import require_count, require_options

if TYPE_CHECKING:
    from workbench.runtime.executors.native import NativeExecutor

_MAX_CACHED_EXECUTORS = 8
_NO_LOCK: AbstractContextManager[Any] = nullcontext()


class Interpreter:
    """The local implementation of `InterpreterProtocol`, which documents its methods. Thread-safe.

    Args:
        network: The model to compile.
        backend: A name in `BACKENDS`.
        executor: "graph", "vm", or None for "graph" wherever the model allows it.
        rounding: "double" or "single": the build of tflite-micro to reproduce. None is "double".
        arena_size: The exact size of the host arena, in bytes or as text such as "64KB".
        custom_ops: `CustomOp` classes by op name.
        profiler: An object whose `begin(op)` and `end(op)` are called around each op.
        graph: The entry graph. The default is the main graph.
        deferred: If true, compile on first use, so that `replay` works despite unsupported ops.
        is_stepwise: If true, compile only what `capture` needs. Whole runs may then be slow.
        **backend_options: Fields of the backend's `options_type`.

    Raises:
        InputError: An option is unknown or has an invalid value.
        InvalidModelError: The graph breaks a rule of its format.
        UnsupportedError: The backend cannot run an op.
    """

    def __init__(
        self,
        network: Network,
        backend: str = "cpu",
        executor: str | None = None,
        *,
        rounding: Rounding | None = None,
        arena_size: int | str | None = None,
        custom_ops: CustomOpClasses | None = None,
        profiler: Profiler | None = None,
        graph: Graph | None = None,
        deferred: bool = False,
        is_stepwise: bool = False,
        **backend_options: Any,
    ) -> None:
        self.network, self.backend, self.graph = network, backend, graph or network.main
        self.rounding: Rounding = "double" if rounding is None else rounding
        self.state = VariableStore()
        self._requested_executor, self._profiler = executor, profiler
        self._lock = self.state.lock
        self._executors: dict[tuple[Graph, tuple[Shape, ...] | None], Executor] = {}
        self._replayer: VmExecutor | NativeExecutor | None = None
        self._is_closed = False
        implementation = BACKENDS[backend]
        with prefix_errors("arena_size"):
            arena_size = resolve_byte_size(arena_size)
        _check_common_options(backend, executor, arena_size, profiler)
        check_rounding(network, backend, self.rounding)
        option_names = implementation.option_names
        if backend_options.get("threads") == 1 and "threads" not in option_names:
            del backend_options["threads"]
        valid_names = (*INTERPRETER_OPTIONS, *option_names)
        require_options(f"The {backend} backend", backend_options, valid_names)
        custom = CustomInstances(network, custom_ops or {}, self.state.get_buffer)
        self._free_custom_ops = weakref.finalize(self, custom.free)
        self._context = ExecutionContext(
            network,
            implementation,
            backend_options,
            arena_size,
            custom,
            self.state,
            self.rounding,
            is_stepwise,
        )
        self.placements = self._context.placements
        self._current_executor: Executor | None = None
        self._fast_executors: dict[Graph, Executor] = {}  # for `try_run`: each graph's latest
        self.is_concurrent = False
        try:
            with translate_memory_errors(network.name):
                if not deferred:
                    self._compile_entry_graph()
        except BaseException:
            self.close()
            raise

    def _compile_entry_graph(self) -> None:
        is_static = all(tensor.is_static for tensor in self.graph.inputs)
        try:
            executor = self._get_executor(self.graph, None)
        except InvalidModelError:
            if is_static:
                raise
            # The placeholder sizes of dynamic dimensions may be invalid for the ops.
            FORMATS[self.network.format].validate(self.network)
            self._check_ops(self.graph, raise_errors=False)
            return
        self.is_concurrent = not executor.is_serial and self._profiler is None

    @property
    def executor(self) -> Executor:
        return self._current_executor or self._get_executor(self.graph, None)

    def get_library(self, arrays: Arrays | None = None) -> Any:
        with translate_memory_errors(self.network.name):
            return self._get_executor(self.graph, arrays).library

    def _get_executor(self, graph: Graph, arrays: Arrays | None) -> Executor:
        shapes = tuple(item.shape for item in (graph.inputs if arrays is None else arrays))
        with self._lock:
            if self._is_closed:
                raise InputError("This program is closed. Compile the model again.")
            executor = self._executors.get((graph, shapes)) or self._executors.get((graph, None))
            if executor is None:
                executor = self._compile(graph, shapes)
                if len(self._executors) >= _MAX_CACHED_EXECUTORS:
                    del self._executors[next(iter(self._executors))]
                self._executors[graph, shapes if executor.name == "graph" else None] = executor
            if self._current_executor not in (None, executor) and executor.is_serial:
                self.executor.release()
            self._current_executor = executor
            # An input of unknown rank has no batch axis to omit, and narrow integers need a check.
            if self._profiler is None and all(t.shape_known and not t.bits for t in graph.inputs):
                self._fast_executors[graph] = executor
            return executor

    def _compile(self, graph: Graph, shapes: tuple[Shape, ...]) -> Executor:
        context = self._context
        if self._runs_natively:
            native = self._create_native_executor()
            native.session.prepare()
            return native
        FORMATS[self.network.format].validate(self.network)
        if self._requested_executor != "vm":
            specs = [Spec(s, t.dtype) for s, t in zip(shapes, graph.inputs, strict=True)]
            try:
                return GraphExecutor(context, graph, specs)
            except DataDependentError as error:
                if context.backend.is_emulator:
                    raise UnsupportedError(
                        f"{error} The {self.backend} backend needs a graph that is static."
                    ) from error
                if self._requested_executor == "graph":
                    raise UnsupportedError(
                        f"{error} Use {format_option('executor', 'vm')}."
                    ) from error
        if context.backend_options.get("cascades"):
            raise InputError(
                "cascades= requires the graph executor. This model runs on the vm, one op at a "
                "time, so it takes no cascades. Drop cascades=, or give the model fixed shapes and "
                "no control flow."
            )
        if (sram := context.backend_options.get("sram")) not in (None, "min"):
            raise UnsupportedError(
                f"{format_option('sram', sram)} cannot be checked: this model runs on the vm, one "
                f"op at a time, with no schedule for the whole. Drop {format_option('sram')}, or "
                "use the graph executor, which requires fixed shapes and no control flow."
            )
        self._check_ops(graph, raise_errors=all(tensor.is_static for tensor in graph.inputs))
        return VmExecutor(context, graph)

    def _create_replayer(self) -> "VmExecutor | NativeExecutor":
        if self._runs_natively:
            return self._create_native_executor()
        # These options describe the whole graph's schedule, and a replay compiles single ops.
        options = self._context.backend_options
        per_op_options = {
            name: options[name] for name in options if name not in ("sram", "cascades", "ram")
        }
        return VmExecutor(replace(self._context, backend_options=per_op_options), self.graph)

    def _create_native_executor(self) -> "NativeExecutor":
        from workbench.runtime.executors.native import NativeExecutor

        return NativeExecutor(self._context)

    @property
    def _runs_natively(self) -> bool:
        return self._context.backend.native_format == self.network.format

    def _check_ops(self, graph: Graph, raise_errors: bool) -> None:
        analysis = analyze_network(
            self.network, custom=self._context.custom.get_lowering, entry=graph
        )
        if analysis.unsupported_ops:
            raise make_unsupported_error(analysis.unsupported_ops)
        if raise_errors and analysis.errors:
            raise analysis.errors[0]

    @contextmanager
    def _acquire_executor(self, arrays: Arrays, graph: Graph | None) -> Iterator[Executor]:
        with translate_memory_errors(self.network.name):
            executor = self._get_executor(graph or self.graph, arrays)
            with self._lock if executor.is_serial else _NO_LOCK:
                yield executor

    def allocate(self) -> None:
        with self._lock, translate_memory_errors(self.network.name):
            self.executor.allocate()

    def try_run(self, values: tuple[Any, ...], graph: Graph) -> list[np.ndarray] | None:
        if (executor := self._fast_executors.get(graph)) is None:
            return None
        try:
            if not executor.is_serial:
                self._current_executor = executor
                return executor.try_run(values)
            with self._lock:
                return executor.try_run(values) if executor is self._current_executor else None
        except Exception:
            with translate_memory_errors(self.network.name):  # too slow to enter on every run
                raise

    def run(self, arrays: Arrays, graph: Graph | None = None) -> list[np.ndarray]:
        if (outputs := self.try_run(tuple(arrays), graph or self.graph)) is not None:
            return outputs
        if self._profiler is not None:
            return self.run_capturing(arrays, graph)[0]
        with self._acquire_executor(arrays, graph) as executor:
            return executor.run(arrays)

    def run_capturing(
        self, arrays: Arrays, graph: Graph | None = None
    ) -> tuple[list[np.ndarray], Tensors]:
        inputs = (graph or self.graph).inputs
        tensors: Tensors = {}
        profiler = self._profiler

        @contextmanager
        def capture_group(group: OpGroup) -> Iterator[Tensors]:
            results: Tensors = {}
            if profiler is None:
                yield results
            else:
                with ExitStack() as end_callbacks:
                    for op in group.members:
                        profiler.begin(op)
                        end_callbacks.callback(profiler.end, op)
                    yield results
            tensors.update(results)

        with self._acquire_executor(arrays, graph) as executor:
            tensors.update(zip(inputs, (array.copy() for array in arrays), strict=True))
            return executor.run_observed(arrays, capture_group), tensors

    def capture(self, arrays: Arrays) -> Tensors:
        return self.run_capturing(arrays)[1]

    def replay(
        self, tensors: Mapping[Tensor, np.ndarray], fallback_tensors: Tensors | None = None
    ) -> Tensors:
        with self._lock, translate_memory_errors(self.network.name), self.state.restore_on_exit():
            if self._replayer is None:
                self._replayer = self._create_replayer()
            return self._replayer.replay(tensors, fallback_tensors or {})

    def time(self, arrays: Arrays) -> OpTimings:
        with self._acquire_executor(arrays, None) as executor, self.state.restore_on_exit():
            return executor.time(arrays)

    def benchmark(self, arrays: Arrays, repeat: int, number: int) -> list[float]:
        require_count("repeat", repeat)
        require_count("number", number)
        times = []
        run = self.run
        with translate_memory_errors(self.network.name):  # `run` prefixes its own errors
            is_serial = self._get_executor(self.graph, arrays).is_serial
        with self._lock if is_serial else _NO_LOCK, self.state.restore_on_exit():
            run(arrays)
            for _ in track_progress(range(repeat), f"Timing {self.backend}"):
                start = perf_counter()
                for _ in range(number):
                    run(arrays)
                times.append((perf_counter() - start) / number)
        return times

    def reset(self) -> None:
        self.state.reset()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._executors.clear()
            self._fast_executors.clear()
            self._current_executor = self._replayer = None
            self._free_custom_ops()


def _check_common_options(
    backend: str, executor: str | None, arena_size: int | None, profiler: Profiler | None
) -> None:
    if executor not in (None, "graph", "vm"):
        raise InputError(f'There is no executor {executor!r}. Choose "graph" or "vm".')
    if executor == "vm" and BACKENDS[backend].is_emulator:
        raise UnsupportedError(
            f"The {backend} backend compiles a whole model, so it does not take "
            f"{format_option('executor', 'vm')}. Leave {format_option_name('executor')} out."
        )
    if arena_size is not None:
        require_count("arena_size", arena_size, minimum=0)
        if BACKENDS[backend].manages_memory:
            raise UnsupportedError(
                f"{format_option('arena_size', arena_size)} has no effect: {backend} manages its "
                f"own memory. Leave {format_option_name('arena_size')} out."
            )
    if profiler is not None and not (hasattr(profiler, "begin") and hasattr(profiler, "end")):
        raise InputError(
            f"profiler= takes an object with begin(op) and end(op), got {profiler!r:.60}. "
            "For the time of each op, call program.profile()."
        )
