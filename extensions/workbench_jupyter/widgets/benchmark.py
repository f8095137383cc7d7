"""The benchmark, with sliders."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from workbench.analysis.benchmark import Benchmark
from workbench.api.base import ModelBase
from workbench.api.baseline_program import (
    LITERT,
    BaselineProgram,
    create_timed_program,
    list_benchmark_backends,
)
from workbench.api.options import resolve_backend_names
from workbench.api.program import Program
from workbench.api.report_data import choose_benchmark_counts
from workbench.backends import BACKENDS
from workbench.data.options import INPUT_OPTION_NAMES
from workbench.errors import WorkbenchError
from workbench.runtime.options import CompileOptions
from workbench.utils.messages import use_flag_spelling
from workbench.views.sections.timing import make_benchmark_table, render_benchmarks
from workbench_jupyter.widgets.background import MEASUREMENT
from workbench_jupyter.widgets.controls import Control
from workbench_jupyter.widgets.live import Panel

if TYPE_CHECKING:
    import pandas as pd

_FIRST_RUN_SECONDS = 1.0
_BATCH_SECONDS = 0.3
_RUN_LABEL, _STOP_LABEL = "Run again", "Stop"


class BenchmarkPanel(Panel):
    """A benchmark that runs on creation, and again in the background when a control changes.

    Args:
        model: The model to time.
        inputs: As for `Model.prepare`.
        backends: The backend or backends that are selected at first, as for `Model.benchmark`.
        repeat: The number of measurements. The default depends on the model's speed.
        number: The number of runs in each measurement. The default depends on the model's speed.
        **options: Keywords of `Model.prepare` and of `Model.compile`. Each backend gets those that
            it takes.

    Attributes:
        results: A `Benchmark` for each backend, by name. `times` is that of the first.

    Raises:
        InputError: An argument is invalid.
    """

    def __init__(
        self,
        model: ModelBase,
        inputs: Any = None,
        backends: Sequence[str] | str = ("cpu",),
        repeat: int | None = None,
        number: int | None = None,
        **options: Any,
    ) -> None:
        MEASUREMENT.stop()
        MEASUREMENT.wait()
        names = resolve_backend_names(backends, [LITERT])
        input_keywords = {name: options.pop(name) for name in INPUT_OPTION_NAMES if name in options}
        self._prepared = model.prepare(inputs, **input_keywords)
        self._model, self._options = model, CompileOptions.from_keywords(options)
        self._programs: dict[str, Program | BaselineProgram] = {}
        self._stop_event = threading.Event()
        try:
            seconds_per_run = sum(self._run_benchmark(name, 1, 1).times[0] for name in names)
            counts = choose_benchmark_counts(seconds_per_run, _FIRST_RUN_SECONDS)
            repeat = counts[0] if repeat is None else repeat
            number = counts[1] if number is None else number
            self.results = {name: self._run_benchmark(name, repeat, number) for name in names}
        finally:
            self._end_subprocesses()

        self.repeat = Control("range", "repeat", repeat, min=1, max=max(repeat, 50))
        self.number = Control("range", "number", number, min=1, max=max(number, 500))
        self.backends = {
            name: Control("checkbox", name, name in names)
            for name in dict.fromkeys([*names, *list_benchmark_backends()])
        }
        self.button = Control("button", _RUN_LABEL, 0)
        super().__init__(self.repeat, self.number, *self.backends.values(), self.button)
        self.show(render_benchmarks(*self.results.values()))
        for control in (self.repeat, self.number, *self.backends.values()):
            control.observe(lambda _: self.start(), "value")
        self.button.observe(
            lambda _: self.stop() if self.button.label == _STOP_LABEL else self.start(), "value"
        )

    @property
    def times(self) -> Sequence[float]:
        return next((result.times for result in self.results.values()), [])

    @property
    def table(self) -> "pd.DataFrame":
        return make_benchmark_table(list(self.results.values()))

    def summary(self) -> str:
        return (
            "\n".join(result.summary() for result in self.results.values()) or "Nothing was timed."
        )

    def start(self) -> None:
        """Stop any panel's running measurement, and start one with the controls' values."""
        self._stop_event = stop = threading.Event()
        names = [name for name, box in self.backends.items() if box.value]
        measure = partial(self._measure, names, self.repeat.value, self.number.value, stop)
        MEASUREMENT.start(use_flag_spelling(self._flags)(measure), stop)

    def stop(self) -> None:
        """Stop after the current batch of runs. The repeats that are complete are kept."""
        self._stop_event.set()

    def wait(self) -> None:
        """Block until the running measurement ends."""
        MEASUREMENT.wait()

    def handle_removal(self) -> None:
        self.stop()

    def _run_benchmark(self, backend: str, repeat: int, number: int) -> Benchmark:
        if backend not in self._programs:
            self._programs[backend] = create_timed_program(
                self._model, backend, self._options, BACKENDS
            )
        benchmark = self._programs[backend].benchmark(self._prepared.arrays, repeat, number)
        return replace(benchmark, notes=self._prepared.notes)

    def _end_subprocesses(self) -> None:
        """A panel may live as long as its kernel, so it keeps no process between measurements."""
        for program in self._programs.values():
            if isinstance(program, BaselineProgram):
                program.close()

    def _measure(self, names: list[str], repeat: int, number: int, stop: threading.Event) -> None:
        self.button.label = _STOP_LABEL
        results, problems = {}, []
        try:
            for name in names:
                try:
                    for benchmark in self._iterate_repeats(name, repeat, number, stop):
                        results[name] = benchmark
                except WorkbenchError as error:
                    problems.append(f"{name}: {error}")
            if results or not stop.is_set():
                self.results = results
                self.show(render_benchmarks(*results.values()))
        finally:
            self._end_subprocesses()
            stop_note = "Stopped." if results else "Stopped. These are the earlier times."
            self.set_status(" ".join([stop_note] * stop.is_set() + problems), bool(problems))
            self.button.label = _RUN_LABEL

    def _iterate_repeats(
        self, name: str, repeat: int, number: int, stop: threading.Event
    ) -> Iterator[Benchmark]:
        """Yield the benchmark so far after each repeat, until `stop` is set."""

        def time_batch(run_count: int) -> Benchmark | None:
            return MEASUREMENT.run_batch(partial(self._run_benchmark, name, 1, run_count), stop)

        self.set_status(f"Warming up {name}…")
        if (warm_up := time_batch(1)) is None:
            return
        batch_size = max(1, int(_BATCH_SECONDS / max(warm_up.times[0], 1e-9)))
        times: list[float] = []
        for index in range(repeat):
            self.set_status(f"Timing {name}: repeat {index + 1} of {repeat}…")
            seconds = 0.0
            for start in range(0, number, batch_size):
                if (batch := time_batch(min(batch_size, number - start))) is None:
                    return
                seconds += batch.number * batch.times[0]
            times.append(seconds / number)
            yield replace(warm_up, times=times.copy(), number=number)
