"""Runs the analyses whose results the report and the explorer show."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from workbench.analysis.device_logs.profile import load_profile
from workbench.analysis.fit import Fit
from workbench.analysis.profile import Profile
from workbench.analysis.report_data import ReportData
from workbench.api.base import ModelBase
from workbench.api.baseline_program import BaselineProgram, is_baseline
from workbench.api.diff import BaselineSource, diff, load_baseline, prepare_diff_inputs
from workbench.api.fit import check_converted_fit, get_board_options
from workbench.api.program import Program
from workbench.backends import BACKENDS
from workbench.data.inputs import Inputs
from workbench.data.options import InputOptions
from workbench.errors import BudgetError, InputError, ModelFileError, RemoteError, WorkbenchError
from workbench.memory.plan import Plan
from workbench.runtime.options import CompileOptions
from workbench.targets.target import Target
from workbench.utils.filesystem import PathLike
from workbench.utils.messages import format_option
from workbench.utils.progress import track_progress
from workbench.utils.validation import require_count

type ProgressTracker = Callable[[Sequence[Any], str], Iterable[Any]]

_BENCHMARK_SECONDS = 0.3
# These mean that an argument is invalid, not that one section is unavailable for the model.
_ARGUMENT_ERRORS = (InputError, ModelFileError, RemoteError, BudgetError)


@dataclass(frozen=True, kw_only=True)
class ReportOptions:
    """The keywords that `Model.report` and `Model.explore` share, and document."""

    k: int = 5
    budget: int | str | None = None
    target: Target | None = None
    profile: Profile | PathLike | None = None
    against: Any = None
    tolerance: float | None = None
    input_options: InputOptions = field(default_factory=InputOptions)
    compile_options: CompileOptions = field(default_factory=CompileOptions)

    def to_keywords(self) -> dict[str, Any]:
        """Return the options that differ from their defaults, except `token`."""
        keywords = {
            name: getattr(self, name)
            for name in ("budget", "target", "profile", "against", "tolerance")
            if getattr(self, name) is not None
        }
        keywords |= {} if self.k == ReportOptions.k else {"k": self.k}
        return keywords | self.input_options.to_keywords() | self.compile_options.to_keywords()


def choose_benchmark_counts(seconds_per_run: float, total_seconds: float) -> tuple[int, int]:
    """Return a `repeat` and a round `number` for a benchmark of at most about `total_seconds`."""
    run_count = total_seconds / max(seconds_per_run, 1e-9)
    number = max(n for n in (1, 2, 5, 10, 20, 50, 100) if n == 1 or 10 * n <= run_count)
    return max(3, min(10, int(run_count))), number


def collect_report_data(
    model: ModelBase,
    inputs: Any,
    backends: Sequence[str],
    options: ReportOptions,
    *,
    benchmark: bool = False,
    track: ProgressTracker = track_progress,
) -> ReportData:
    """Plan, run, profile and diff `model` or, for a target, its .tflite form, as `check_fit` does.

    An invalid argument raises. Any other error is recorded in `problems`, by section title.
    """
    require_count("k", options.k)
    model = model.get_model_for_target(options.target)
    plan, fit = _check_target(model, options)
    summary = replace(model.model_summary, plan=fit.plan) if fit else model.model_summary
    report_data = ReportData(summary, plan, backends, options.k, options.budget, fit)
    report_data.schedule = fit.schedule if fit else None
    if options.profile is not None:
        report_data.profiles.append(_resolve_device_profile(model, options.profile, options.target))
    against = load_baseline(model, "onnxruntime" if options.against is None else options.against)
    try:
        report_data.inputs = prepare_diff_inputs(model, inputs, options.input_options, against)
    except WorkbenchError as error:
        if inputs is not None or options.input_options.to_keywords():
            raise
        report_data.problems = dict.fromkeys(("Profile", "Diff", "Outputs"), str(error))
        return report_data
    collector = _SectionCollector(model, report_data, report_data.inputs, against, options)
    for title, task in track(collector.list_tasks(benchmark), "Running the model"):
        try:
            task()
        except _ARGUMENT_ERRORS:
            raise
        except WorkbenchError as error:
            report_data.problems[title] = str(error)
    return report_data


def _check_target(model: ModelBase, options: ReportOptions) -> tuple[Plan, Fit | None]:
    """Return the results that depend on `options.target`."""
    target, custom_ops = options.target, options.compile_options.custom_ops
    fit = check_converted_fit(model, target, custom_ops) if target else None
    if fit and fit.schedule:
        target = Target(fit.target.cpu)  # `fit` is of the NPU's file, and this plan of the CPU's
    elif fit and options.budget is None:
        return fit.plan, fit
    return model.plan(options.budget, custom_ops, target=target), fit


def _resolve_device_profile(
    model: ModelBase, profile: Profile | PathLike, target: Target | None
) -> Profile:
    if not isinstance(profile, Profile):
        load = partial(load_profile, model.network, model.analysis.macs, profile)
        loaded = load()
        if loaded.ticks_per_second or not (target and target.clock_hz):
            return loaded
        loaded = load(target.clock_hz)
        return replace(loaded, notes=[*loaded.notes, "Ticks are taken as the board's cycles."])
    if not profile.is_from_device:
        raise InputError(
            f"{format_option('profile')} takes a device's log or a result of load_profile()."
        )
    if [op.type for op in profile.graph.ops] != [op.type for op in model.network.main.ops]:
        raise InputError(f"The profile is of another model than {model.name}. Load its own log.")
    return profile


class _SectionCollector:
    """Fills in a `ReportData`, compiling each backend once.

    The page states the input's origin once, so the notes of each result are dropped.
    """

    def __init__(
        self,
        model: ModelBase,
        report_data: ReportData,
        inputs: Inputs,
        against: BaselineSource,
        options: ReportOptions,
    ) -> None:
        self._model, self._report_data, self._inputs = model, report_data, inputs
        self._against, self._options = against, options
        self._backends = report_data.backends
        self._simulators = [name for name in self._backends if BACKENDS[name].is_simulator]
        # A simulator's run time says nothing about a device, so the cpu is timed in its place.
        self._timed_backends = list(
            dict.fromkeys("cpu" if name in self._simulators else name for name in self._backends)
        )
        self._programs: dict[str, Program] = {}

    def list_tasks(self, benchmark: bool) -> list[tuple[str, Callable[[], None]]]:
        """Return each task, in order, with the title of the section that it computes."""
        return [
            *[("NPU", self._collect_schedule)] * bool(self._simulators),
            ("Outputs", self._collect_outputs),
            *(("Profile", partial(self._collect_profile, name)) for name in self._timed_backends),
            *[("Benchmark", self._collect_benchmarks)] * benchmark,
            ("Diff", self._collect_diff),
        ]

    def _get_program(self, backend: str) -> Program:
        if backend not in self._programs:
            all_backends = [*self._backends, *self._timed_backends]
            options = self._options.compile_options.select_for_backend(backend, all_backends)
            self._programs[backend] = program = self._compile_for_board(backend, options)
            self._report_data.library = program.library or self._report_data.library
        return self._programs[backend]

    def _compile_for_board(self, backend: str, options: CompileOptions) -> Program:
        """Compile within the board's RAM and the budget or, if none fits, the smallest code."""

        def compile_with(defaults: dict[str, Any]) -> Program:
            backend_options = {**defaults, **options.backend_options}
            return Program(self._model, backend, replace(options, backend_options=backend_options))

        target, budget = self._options.target, self._report_data.plan.budget
        board_options = get_board_options(self._model, backend, target, budget)
        try:
            return compile_with(board_options)
        except BudgetError as error:
            if "ram" not in board_options:
                raise
            return compile_with(board_options | {"ram": error.needed})

    def _collect_schedule(self) -> None:
        schedules = (self._get_program(name).schedule for name in self._simulators)
        self._report_data.schedule = schedule = next(filter(None, schedules), None)
        self._report_data.tradeoff = schedule and schedule.tradeoff()

    def _collect_outputs(self) -> None:
        program = self._get_program(self._backends[0])
        self._report_data.result = program.run(replace(self._inputs, notes=[]), capture=True)
        self._report_data.state_count = len(program.state)
        program.reset()

    def _collect_profile(self, backend: str) -> None:
        profile = self._get_program(backend).profile(self._inputs.arrays)
        self._report_data.profiles.append(replace(profile, notes=()))
        self._report_data.profiles.sort(key=lambda item: item.is_host_time)

    def _collect_benchmarks(self) -> None:
        for profile in self._report_data.profiles:
            if not profile.is_host_time:
                continue
            counts = choose_benchmark_counts(profile.seconds, _BENCHMARK_SECONDS)
            program = self._get_program(profile.backend)
            options = CompileOptions.from_keywords(program.options)
            if is_baseline(profile.backend, options):
                with BaselineProgram(self._model, profile.backend, options) as baseline:
                    benchmark = baseline.benchmark(self._inputs.arrays, *counts)
            else:
                benchmark = program.benchmark(self._inputs.arrays, *counts)
            self._report_data.benchmarks.append(replace(benchmark, notes=()))

    def _collect_diff(self) -> None:
        interpreters = {name: self._get_program(name).interpreter for name in self._backends}
        self._report_data.diff = diff(
            self._model,
            self._inputs,
            self._backends,
            self._against,
            self._options.tolerance,
            self._options.compile_options,
            interpreters,
        )
        self._report_data.diff.notes = []
