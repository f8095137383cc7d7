"""`Program`: a model compiled for one backend."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from workbench.analysis.benchmark import Benchmark, resolve_counts
from workbench.analysis.profile import Profile, measure_spans
from workbench.analysis.result import Result, RunContext
from workbench.analysis.tables import get_op_columns, make_dataframe, make_tensor_table
from workbench.analysis.tasks.decoder import TaskOption
from workbench.analysis.tasks.resolution import resolve_decoder
from workbench.api.audio_runs import run_clip
from workbench.api.base import ModelBase
from workbench.api.entry_point import EntryPoint, add_fast_path
from workbench.api.options import check_keywords
from workbench.api.program_base import ProgramBase
from workbench.backends import BACKENDS
from workbench.backends.base import Placement
from workbench.data.default_input import DefaultInput
from workbench.data.images import make_preview
from workbench.data.options import InputOptions, Normalize
from workbench.errors import InputError
from workbench.formats.tflite.ethos_u import list_ethos_u_ops
from workbench.graph import Graph
from workbench.runtime.arena import Arena
from workbench.runtime.options import CompileOptions
from workbench.runtime.package import PACKAGE_OUTPUT, Package, select_saved_options
from workbench.utils.display import Displayable, format_table
from workbench.utils.filesystem import PathLike
from workbench.utils.formatting import format_count
from workbench.utils.futures import AwaitableFuture
from workbench.utils.output_files import collect_paths, write_output

if TYPE_CHECKING:
    import pandas as pd


class Program(ProgramBase, Displayable):
    """A model compiled for one backend, from `Model.compile` or `load_program`. Thread-safe.

    Attributes:
        model: The model that was compiled.
        backend: The name of the backend.
        options: The keywords of `Model.compile` that were set, except `token`.
    """

    def __init__(self, model: ModelBase, backend: str, options: CompileOptions) -> None:
        super().__init__(model, backend, options)
        self._entry_point = self._create_entry_point(self.interpreter.graph)
        self._entry_points_by_signature: dict[str, EntryPoint] = {}
        self._pools: dict[int, ThreadPoolExecutor] = {}  # by process ID: a fork has no threads
        self._is_closed = False

    def _create_entry_point(self, graph: Graph) -> EntryPoint:
        return EntryPoint(self.interpreter, self._create_run_context(graph))

    def _get_entry_point(self, signature: str) -> EntryPoint:
        if signature not in self._entry_points_by_signature:
            graph = self.model.get_entry_graph(signature)
            self._entry_points_by_signature[signature] = self._create_entry_point(graph)
        return self._entry_points_by_signature[signature]

    def _create_run_context(self, graph: Graph, task: TaskOption | None = None) -> RunContext:
        model = self.model
        if task is None and graph is model.network.main:
            decoder = model.decoder
        else:
            decoder = resolve_decoder(
                model.network, task or model.user_task, model.user_labels, graph
            )
        if task is not None:
            decoder.validate()
        return RunContext(model.network, graph, self.backend, model.user_labels, decoder)

    @add_fast_path
    @check_keywords
    def run(
        self,
        inputs: Any = None,
        *,
        capture: bool = False,
        signature: str | None = None,
        task: TaskOption | None = None,
        normalize: Normalize | None = None,
        resize: str | None = None,
        channel_order: str | None = None,
        frontend: Any = None,
        fill: str | None = None,
        seed: int | None = None,
    ) -> Result:
        """Run the model once. Variables keep their new values for the next run.

        Args:
            inputs: An array, an image or a file; a list of these in input order; or a dict by name.
            capture: If true, keep every input and op result in `Result.tensors`.
            signature: The key of the entry point to run. The default is the one compiled.
            task: As for `load`. The default is the model's.
            normalize, resize, channel_order, frontend, fill, seed: As for `Model.prepare`.

        Returns:
            The outputs.

        Raises:
            InputError: An input or an option is invalid, or the program is closed.
            BudgetError: The run needs more than `arena_size`.
            LimitError: The run exceeds one of `workbench.limits`, or the available memory.
            UnpredictableError: An op's result is undefined for these values.
        """
        options = InputOptions(normalize, resize, channel_order, frontend, fill, seed)
        return self._prepare_run(
            inputs, options, capture, signature, copy_inputs=False, task=task
        )()

    def _prepare_run(
        self,
        inputs: Any,
        options: InputOptions,
        capture: bool,
        signature: str | None,
        *,
        copy_inputs: bool,
        task: TaskOption | None = None,
    ) -> Callable[[], Result]:
        """Prepare `inputs` now, and return a function that performs the run."""
        context = self._entry_point.context
        if signature is not None or task is not None:
            graph = context.graph if signature is None else self.model.get_entry_graph(signature)
            context = self._create_run_context(graph, task)
        prepared = self.model.prepare_for_graph(context.graph, inputs, options)
        # A result must not keep a whole photograph alive.
        originals = prepared.originals if context.decoder.has_prediction else []
        prepared = replace(prepared, originals=list(map(make_preview, originals)))
        arrays = [array.copy() for array in prepared.arrays] if copy_inputs else prepared.arrays
        input_paths = collect_paths(inputs.value if isinstance(inputs, DefaultInput) else inputs)

        def execute_run() -> Result:
            if (audio := prepared.audio) and audio.window_count > 1 and context.graph.outputs:
                windows = replace(prepared, arrays=arrays)
                result = run_clip(self.interpreter, context, windows, audio, capture)
                result.input_paths = input_paths
                return result
            if capture:
                outputs, captured = self.interpreter.run_capturing(arrays, context.graph)
            else:
                outputs, captured = self.interpreter.run(arrays, context.graph), None
            result = Result(context, outputs)
            result.inputs, result.captured, result.input_paths = prepared, captured, input_paths
            return result

        return execute_run

    @check_keywords
    def submit(
        self,
        inputs: Any = None,
        *,
        capture: bool = False,
        signature: str | None = None,
        normalize: Normalize | None = None,
        resize: str | None = None,
        channel_order: str | None = None,
        frontend: Any = None,
        fill: str | None = None,
        seed: int | None = None,
    ) -> AwaitableFuture[Result]:
        """Start a run on a thread pool. A stateful program's runs execute in submission order.

        Args:
            inputs: As for `run`. They are copied before this returns.
            capture, signature: As for `run`.
            normalize, resize, channel_order, frontend, fill, seed: As for `run`.

        Returns:
            A `concurrent.futures.Future` of the `Result`, which can also be awaited.

        Raises:
            InputError: An input or an option is invalid, or the program is closed.
        """
        options = InputOptions(normalize, resize, channel_order, frontend, fill, seed)
        job = self._prepare_run(inputs, options, capture, signature, copy_inputs=True)
        future = AwaitableFuture[Result]()
        try:
            self._get_pool().submit(future.execute_job, job)
        except RuntimeError:
            self._check_open()  # another thread may have closed the program since `_get_pool`
            raise
        return future

    def _check_open(self) -> None:
        if self._is_closed:
            raise InputError("This program is closed. Compile the model again.")

    def _get_pool(self) -> ThreadPoolExecutor:
        self._check_open()
        max_workers = None if self.interpreter.is_concurrent else 1
        return self._pools.get(os.getpid()) or self._pools.setdefault(
            os.getpid(), ThreadPoolExecutor(max_workers, "workbench")
        )

    @check_keywords
    def burst(
        self,
        many_inputs: Iterable[Any],
        *,
        capture: bool = False,
        signature: str | None = None,
        normalize: Normalize | None = None,
        resize: str | None = None,
        channel_order: str | None = None,
        frontend: Any = None,
        fill: str | None = None,
        seed: int | None = None,
    ) -> Iterator[Result]:
        """Run on each item of `many_inputs`, lazily and in the same arena.

        Args:
            many_inputs: One `inputs` of `run` for each run.
            capture, signature: As for `run`.
            normalize, resize, channel_order, frontend, fill, seed: As for `run`.

        Returns:
            An iterator of the results.

        Raises:
            InputError: `many_inputs` is a single input or, on iteration, has an item of None.
        """
        if isinstance(many_inputs, str | Mapping) or not isinstance(many_inputs, Iterable):
            raise InputError(
                f"many_inputs takes one item for each run, not one {type(many_inputs).__name__}. "
                "Give a list of arrays or files."
            )
        keywords = InputOptions(
            normalize, resize, channel_order, frontend, fill, seed
        ).to_keywords()
        if capture or signature is not None:  # even a default keyword slows the fast path of `run`
            keywords.update(capture=capture, signature=signature)
        return _run_each(partial(self.run, **keywords), many_inputs)

    @check_keywords
    def profile(
        self,
        inputs: Any = None,
        runs: int | None = None,
        *,
        normalize: Normalize | None = None,
        resize: str | None = None,
        channel_order: str | None = None,
        frontend: Any = None,
        fill: str | None = None,
        seed: int | None = None,
    ) -> Profile:
        """Measure the time of each op. Variables are restored afterwards.

        Args:
            inputs: As for `run`.
            runs: The number of runs to take the median of. By default, runs are added until the
                ranking of the slowest ops is stable, for up to two seconds.
            normalize, resize, channel_order, frontend, fill, seed: As for `Model.prepare`.

        Returns:
            The time per op. Fused ops show their time once. For the cortex-m backend, it has the
            emulated instructions and the modelled cycles of one run instead.

        Raises:
            InputError: An input or an option is invalid.
        """
        interpreter, options = (
            self.interpreter,
            InputOptions(normalize, resize, channel_order, frontend, fill, seed),
        )
        prepared = self.model.prepare_for_graph(interpreter.graph, inputs, options)
        if BACKENDS[self.backend].is_emulator:
            from workbench.analysis.emulated_profile import profile_library  # slow to import

            library = interpreter.get_library(prepared.arrays)
            return profile_library(
                library, prepared, interpreter.graph, self.model.format, self.model.analysis.macs
            )
        spans, runs, contenders = measure_spans(interpreter, prepared.arrays, runs)
        notes = list(prepared.notes)
        if list_ethos_u_ops(self.model.network) and (precompiled := self.model.precompiled):
            notes.append(precompiled.summary())
        return Profile(
            interpreter.graph,
            self.model.format,
            self.backend,
            spans,
            runs,
            dict(interpreter.placements),
            self.model.analysis.macs,
            self.schedule,
            notes,
            contenders,
        )

    @check_keywords
    def benchmark(
        self,
        inputs: Any = None,
        repeat: int | None = None,
        number: int | None = None,
        *,
        normalize: Normalize | None = None,
        resize: str | None = None,
        channel_order: str | None = None,
        frontend: Any = None,
        fill: str | None = None,
        seed: int | None = None,
    ) -> Benchmark:
        """Time whole runs, after one warm-up run. Variables are restored afterwards.

        Args:
            inputs: As for `run`.
            repeat: The number of measurements. The default is 10, or 3 on an emulator.
            number: The number of runs in each measurement. The default is 100, or 1 on an emulator.
            normalize, resize, channel_order, frontend, fill, seed: As for `Model.prepare`.

        Returns:
            A result whose `times` has the seconds per run of each measurement.

        Raises:
            InputError: An input or an option is invalid.
        """
        options = InputOptions(normalize, resize, channel_order, frontend, fill, seed)
        prepared = self.model.prepare_for_graph(self.interpreter.graph, inputs, options)
        repeat, number = resolve_counts(self.backend, repeat, number)
        times = self.interpreter.benchmark(prepared.arrays, repeat, number)
        configuration = "unoptimized, as in a diff" if self.backend == "onnxruntime" else ""
        return Benchmark(self.backend, times, number, prepared.notes, configuration)

    def allocate(self) -> None:
        """Allocate the arena now instead of at the first run.

        Raises:
            BudgetError: The program needs more than `arena_size`.
        """
        self.interpreter.allocate()

    def reset(self) -> None:
        """Set every variable to its initial value."""
        self.interpreter.reset()

    @property
    def state(self) -> MutableMapping[str, np.ndarray]:
        """The variables by name. Reading one gives a copy; assign to write it."""
        return self.interpreter.state

    @property
    def arena(self) -> Arena:
        """The program's memory on the host. For a device's arena, see `Model.plan`."""
        return self.interpreter.executor.arena

    @check_keywords
    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write the model, backend, portable options and schedule as a package for `load_program`.

        Args:
            path: The file to write, by convention with the extension .wbp.
            overwrite: If true, replace `path` even if it is an input or not an earlier package.

        Returns:
            The path that was written.

        Raises:
            InputError: The program has custom ops, or `path` may not be replaced.
        """
        if self.options.get("custom_ops"):
            raise InputError("A package holds no code, so it cannot hold custom ops.")
        options = select_saved_options(self.backend, self.options, self.schedule)
        task = self.model.user_task if isinstance(self.model.user_task, str) else None
        package = Package(self.model.to_portable(), self.backend, options, self.model.labels, task)
        data, source_paths = package.to_bytes(), self.model.source_paths
        return write_output(path, data, PACKAGE_OUTPUT, source_paths, overwrite)

    def close(self) -> None:
        """Free the arena and any custom ops now, instead of at garbage collection."""
        self._is_closed = True
        if pool := self._pools.get(os.getpid()):
            pool.shutdown()
        self.interpreter.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def tensors(self) -> "pd.DataFrame":
        """Each tensor, and its offset in the host arena if it has a static allocation."""
        return make_tensor_table(self.interpreter.graph, self.interpreter.executor.get_offsets())

    @property
    def table(self) -> "pd.DataFrame":
        """The backend that runs each op and, for a fallback, the reason."""
        placements, default = self.interpreter.placements, Placement(self.backend)
        rows = (
            {**get_op_columns(op), **placements.get(op, default)._asdict()}
            for op in self.interpreter.graph.ops
        )
        return make_dataframe(rows, ["op", "type", "name", "backend", "reason"])

    def summary(self) -> str:
        placements = self.interpreter.placements.values()
        fallback_count = sum(1 for placement in placements if placement.reason)
        fallbacks = f", {format_count(fallback_count, 'op')} elsewhere" if fallback_count else ""
        return (
            f"{self.model.name} on {self.backend}{fallbacks}, with the {self.executor} executor.\n"
            f"{(self.library or self.arena).summary()}"
        )

    def describe(self) -> str:
        """Return the interpreter's state as text: arena, ops, tensor offsets and variables."""
        tables = (self.arena.table, self.table, self.tensors)
        parts = [format_table(table, max_rows=None) for table in tables]
        variables = [f"{name} = {array}" for name, array in self.state.items()]
        return "\n\n".join([self.summary(), *parts, *variables])


def _run_each(run: Callable[[Any], Result], many_inputs: Iterable[Any]) -> Iterator[Result]:
    for index, inputs in enumerate(many_inputs):
        if inputs is None:
            raise InputError(
                f"many_inputs[{index}] is None. Give an input for each run; "
                "for a model with no inputs, an empty list."
            )
        yield run(inputs)
