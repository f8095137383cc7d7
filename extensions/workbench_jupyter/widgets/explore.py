"""The explorer: graph, arena, profile and diff of one model, with one selection."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from workbench.analysis.report_data import ReportData
from workbench.api.base import ModelBase
from workbench.api.report_data import ProgressTracker, ReportOptions, collect_report_data
from workbench.backends import BACKENDS
from workbench.errors import InputError, WorkbenchError
from workbench.graph import Op
from workbench.targets.target import CPUS, Target
from workbench.utils.progress import track_progress
from workbench.views.page import collect_op_outputs
from workbench.views.report_view import describe_op_output, render_outputs, render_sections
from workbench.views.sections.runs import has_classes
from workbench_jupyter.widgets.background import MEASUREMENT
from workbench_jupyter.widgets.controls import Control
from workbench_jupyter.widgets.input_choices import list_input_choices
from workbench_jupyter.widgets.live import Panel

if TYPE_CHECKING:
    import pandas as pd

_ANY_TARGET = "any"


class Explorer(Panel):
    """Linked views of one model. `Model.explore` creates one, and documents the arguments.

    Attributes:
        selected: The index of the selected op, or None. It follows clicks, and can be set.
        study: The results that are shown.
    """

    def __init__(self, model: ModelBase, inputs: Any, backend: str, options: ReportOptions) -> None:
        model.validate()
        self._model, self._options = model, options
        self._inputs = list_input_choices(model, inputs, options.input_options)
        self._targets = _list_target_choices(options.target)
        target_label = options.target.name if options.target else _ANY_TARGET
        self.backend = Control("select", "Backend", backend, options=list(BACKENDS))
        self.target = Control("select", "Target", target_label, options=list(self._targets))
        self.input = Control(
            "select", "Input", next(iter(self._inputs)), options=list(self._inputs)
        )
        self.k = Control("number", "Top classes", options.k)
        self._run_controls = (self.backend, self.target, self.input)
        self.study = self._collect_data(options, track_progress)
        self.k.settings = {"min": 1, "max": max(options.k, 30)}
        super().__init__(*self._run_controls, self.k)
        self._draw()
        for control in self._run_controls:
            control.observe(self._handle_control_change, "value")
        self.k.observe(self._update_top_k, "value")
        self.live.observe(self._send_output, "selection")
        self.live.observe(self._reschedule, "budget")

    @property
    def _shown_model(self) -> ModelBase:
        return self._model.get_model_for_target(self.study.fit.target if self.study.fit else None)

    @property
    def selected(self) -> int | None:
        return self.live.selection[1] if self.live.selection else None

    @selected.setter
    def selected(self, op: int | None) -> None:
        count = len(self._shown_model.network.main.ops)
        if op is not None and op not in range(count):
            name = self._shown_model.name
            raise InputError(f"There is no op {op!r}: {name} has {count:,}, from 0.")
        self.live.selection = None if op is None else [0, int(op)]

    @property
    def selected_op(self) -> Op | None:
        """The selected op, which may be in a subgraph."""
        if not self.live.selection:
            return None
        graph, op = self.live.selection
        return self._shown_model.network.graphs[graph].ops[op]

    @property
    def table(self) -> "pd.DataFrame":
        """The profile, or the ops of a model that does not run."""
        return self.study.profiles[0].table if self.study.profiles else self._shown_model.ops

    def summary(self) -> str:
        return "\n".join(finding.answer for finding in self.study.findings())

    def describe_settings(self) -> str:
        shown = (control for control in self._run_controls if not control.is_hidden)
        return " · ".join(f"{control.label}: {control.value}" for control in shown) + "."

    def _collect_data(self, options: ReportOptions, track: ProgressTracker) -> ReportData:
        """Run the analyses with `options`, as the controls modify them."""
        backend, choice = self.backend.value, self._inputs[self.input.value]
        options = replace(
            options,
            k=self.k.value,
            target=self._targets[self.target.value],
            input_options=choice.options,
            compile_options=options.compile_options.select_for_backend(backend, BACKENDS),
        )
        with MEASUREMENT.pause():
            return collect_report_data(self._model, choice.inputs, [backend], options, track=track)

    def _track_progress(self, tasks: Sequence[Any], title: str) -> Iterator[Any]:
        for number, task in enumerate(tasks, 1):
            self.set_status(f"{title}: step {number} of {len(tasks)}…")
            yield task

    def _handle_control_change(self, change: Any) -> None:
        control = change.owner
        previous_value = self._shown_values[control]
        if control.value == previous_value:
            return
        try:
            self._rerun(self._options, f"{control.label} is still {previous_value}.")
        finally:  # after any failure, the control names what the views show
            control.value = self._shown_values[control]

    def _reschedule(self, change: Any) -> None:
        compile_options = self._options.compile_options
        backend_options = {**compile_options.backend_options, "sram": change.new}
        backend_options.pop("cascades", None)
        compile_options = replace(compile_options, backend_options=backend_options)
        self._rerun(
            replace(self._options, compile_options=compile_options), "The schedule is unchanged."
        )

    def _rerun(self, options: ReportOptions, failure_note: str) -> None:
        previous_model = self._shown_model
        try:
            self.study = self._collect_data(options, self._track_progress)
        except WorkbenchError as error:
            self.set_status(f"{error} {failure_note}", is_error=True)
        except KeyboardInterrupt:
            self.set_status(f"Interrupted. {failure_note}", is_error=True)
        else:
            self._options = options
            if self._shown_model is not previous_model:  # a conversion has other op indices
                self.selected = None
            self._draw()
            self.set_status("")

    def _update_top_k(self, _: Any) -> None:
        self.study.k = self.k.value
        self.show(render_outputs(self.study), self._linked_sections)

    def _draw(self) -> None:
        self._shown_values = {control: control.value for control in self._run_controls}
        self.k.is_hidden = not (self.study.result and has_classes(self.study.result))
        sections = render_sections(self.study, is_brief=True)
        outputs = sections.pop("Outputs", None)
        self._linked_sections = list(sections.values())
        self.set_op_outputs(collect_op_outputs(self.study))
        with self.live.hold_sync():
            self._send_output(None)
            self.show(outputs, self._linked_sections)

    def _send_output(self, _: Any) -> None:
        graph, op = self.live.selection or (None, 0)
        self.live.output = (
            {"op": op, "output": describe_op_output(self.study, op)} if graph == 0 else {}
        )


def _list_target_choices(board: Target | None) -> dict[str, Target | None]:
    """Return each label and its target. Another CPU keeps the RAM, flash and clock of `board`."""
    sizes = (board.ram, board.flash, board.clock_hz) if board else ()
    targets = [board] * bool(board) + [Target(cpu, None, *sizes) for cpu in CPUS]
    return {_ANY_TARGET: None, **{target.name: target for target in filter(None, targets)}}
