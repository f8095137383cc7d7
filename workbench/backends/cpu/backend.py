"""The cpu backend's options and its compile stages: lowering, planning and JIT compilation."""

import os
from collections.abc import Callable, Hashable, MutableMapping
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from workbench.backends.base import Backend, Executable, Placement
from workbench.backends.cpu.codegen.kernel import FusedKernel
from workbench.backends.cpu.codegen.targets import CodegenTarget, get_host_target
from workbench.backends.cpu.low_level_ir import LowLevelBuilder
from workbench.backends.cpu.lowering import get_unsupported_reason, lower_graph
from workbench.backends.cpu.planning.execution_plan import ExecutionPlan
from workbench.backends.cpu.planning.kernel_prediction import WINDOW_GROUPS, KernelPredictor
from workbench.backends.cpu.planning.planner import plan_graph
from workbench.backends.cpu.runtime.dispatch_table import CompiledPlan, should_parallelize
from workbench.backends.cpu.runtime.jit import JitLibrary, mark_as_compiled, start_compile
from workbench.backends.cpu.runtime.runner import CpuRunner
from workbench.backends.cpu.runtime.stepwise_runner import StepwiseRunner
from workbench.core.graph import CoreGraph
from workbench.errors import InputError
from workbench.graph import Op
from workbench.utils.disk_cache import Cache
from workbench.utils.filesystem import PathLike
from workbench.utils.messages import format_option_name
from workbench.utils.validation import require_count

MAX_THREADS = 256
_MAX_RETAINED_BYTES_PER_GROUP = 4 << 10  # about what a group's own Python objects take
_MAX_PACKINGS_PER_OP = 8  # in a vm's cache, where computed weights add an entry each time

type _Libraries = MutableMapping[tuple[FusedKernel, ...], JitLibrary]


@dataclass(frozen=True)
class CpuOptions:
    """The compile options of the cpu backend.

    Attributes:
        threads: The maximum number of threads that one run uses, from 1 to 256.
        cache: Whether object code is read from and written to the disk cache.
        cache_dir: The directory of the disk cache, or None for the default.
        cache_token: A string that becomes part of the cache key.
        instruction_set: One that this machine supports, or None for its fastest.

    Raises:
        InputError: An option has an invalid value.
    """

    threads: int = 1
    cache: bool = True
    cache_dir: PathLike | None = None
    cache_token: str | None = None
    instruction_set: str | None = None

    def __post_init__(self) -> None:
        require_count("threads", self.threads)
        if self.threads > MAX_THREADS:
            raise InputError(
                f"{format_option_name('threads')} must be at most {MAX_THREADS}, "
                f"not {self.threads}."
            )
        if self.cache not in (True, False):
            raise InputError(f"cache must be True or False, not {self.cache!r}.")
        if not isinstance(self.cache_dir, str | os.PathLike | None):
            raise InputError(f"cache_dir must be a path, not {self.cache_dir!r}.")
        get_host_target(self.instruction_set)


def _has_few_weights(graph: CoreGraph) -> bool:
    operands = (operand for node in graph.iterate_nodes() for operand in node.inputs)
    constant_bytes = sum(x.nbytes for x in operands if isinstance(x, np.ndarray))
    return constant_bytes <= _MAX_RETAINED_BYTES_PER_GROUP * len(graph.groups)


class _PlanCompiler:
    """Compiles each plan of one graph on first use. The graphs of one vm share the caches."""

    def __init__(
        self,
        graph: CoreGraph,
        target: CodegenTarget,
        options: CpuOptions,
        libraries: _Libraries | None = None,
        packed_weights: dict[Hashable, Any] | None = None,
    ) -> None:
        self._libraries = {} if libraries is None else libraries
        self._packed_weights = packed_weights
        self._graph, self._target, self._max_threads = graph, target, int(options.threads)
        self._disk_cache = Cache(options.cache_dir) if options.cache else None
        self._cache_token = options.cache_token or ""
        self._plans: dict[tuple[bool, bool], CompiledPlan] = {}
        # The latest lowering, for the stepwise plan that may follow.
        self._lowered: dict[tuple[bool, int], LowLevelBuilder] = {}

    def __call__(self, stepwise: bool, expects_finite: bool) -> CompiledPlan:
        if (stepwise, expects_finite) not in self._plans:
            # A stepwise run returns to Python after every group, so workers do not speed it up.
            thread_count = 1 if stepwise else self._max_threads
            plan = self._make_plan(stepwise, expects_finite, thread_count)
            if thread_count > 1 and not should_parallelize(plan):
                plan, thread_count = self._make_plan(stepwise, expects_finite, 1), 1
            self._plans[stepwise, expects_finite] = CompiledPlan(
                plan, thread_count, self._load_library, self._disk_cache
            )
        return self._plans[stepwise, expects_finite]

    def _load_library(self, kernels: tuple[FusedKernel, ...]) -> JitLibrary:
        if (library := self._libraries.get(kernels)) is None:
            library = JitLibrary(kernels, self._target, self._disk_cache, self._cache_token)
            self._libraries[kernels] = library
        return library

    def _make_plan(self, stepwise: bool, expects_finite: bool, thread_count: int) -> ExecutionPlan:
        graph, settings = self._graph, (expects_finite, thread_count)
        if (lowered := self._lowered.pop(settings, None)) is None:
            predictor = self._create_predictor(stepwise, thread_count)
            finish_group = predictor.finish_group if predictor else None
            lowered = lower_graph(
                graph, self._target, *settings, finish_group, self._packed_weights
            )
            if not stepwise and _has_few_weights(graph):  # a lowering holds copies of them
                self._lowered = {settings: lowered}
        return plan_graph(graph, lowered, stepwise)

    def _create_predictor(self, stepwise: bool, thread_count: int) -> KernelPredictor | None:
        """Return None if no core is free to compile early, or the disk probably has the code."""
        graph, target = self._graph, self._target
        if len(graph.groups) < 2 * WINDOW_GROUPS or os.process_cpu_count() == 1:
            return None
        shapes = [value.shape for group in graph.groups for value in group.outputs]
        description = shapes, [group.op.type for group in graph.groups], stepwise, thread_count
        if self._disk_cache and mark_as_compiled(description, target, self._disk_cache):
            return None
        return KernelPredictor(graph, stepwise, partial(start_compile, target))


def _list_placements(graph: CoreGraph) -> list[Placement]:
    reasons = map(get_unsupported_reason, graph.groups)
    return [Placement("reference", reason) if reason else Placement("cpu") for reason in reasons]


def compile_for_target(graph: CoreGraph, target: CodegenTarget, options: CpuOptions) -> Executable:
    """Compile `graph` for `target`, which takes the place of `options.instruction_set`."""
    compile_plan = _PlanCompiler(graph, target, options)
    _ = compile_plan(False, True).addresses  # waits for LLVM
    return _make_executable(graph, compile_plan)


def _make_executable(graph: CoreGraph, compile_plan: _PlanCompiler) -> Executable:
    compiled = compile_plan(False, True)
    return Executable(
        _list_placements(graph),
        partial(CpuRunner, graph, compile_plan, True),
        compiled.plan.activation_bytes,
        compiled.thread_count * compiled.scratch_bytes,
        compiled.plan.offsets,
    )


class CpuBackend(Backend):
    options_type = CpuOptions
    supports_single_rounding = True
    compiles_in_background = True

    def compile(self, graph: CoreGraph, **options: Any) -> Executable:
        cpu_options = CpuOptions(**options)
        return compile_for_target(graph, get_host_target(cpu_options.instruction_set), cpu_options)

    def compile_stepwise(self, graph: CoreGraph, **options: Any) -> Executable:
        cpu_options = CpuOptions(**options)
        target = get_host_target(cpu_options.instruction_set)
        runner = StepwiseRunner(graph, _PlanCompiler(graph, target, cpu_options))
        return Executable(_list_placements(graph), lambda _: runner)

    def create_op_compiler(self, **options: Any) -> Callable[[CoreGraph], Executable]:
        cpu_options = CpuOptions(**options)
        target = get_host_target(cpu_options.instruction_set)
        libraries: _Libraries = WeakValueDictionary()
        packings_by_op: dict[Op, dict[Hashable, Any]] = {}

        def compile_op(graph: CoreGraph) -> Executable:
            packings = packings_by_op.setdefault(graph.groups[0].op, {})
            if len(packings) > _MAX_PACKINGS_PER_OP:
                packings.clear()
            compile_plan = _PlanCompiler(graph, target, cpu_options, libraries, packings)
            return _make_executable(graph, compile_plan)

        return compile_op
