"""The methods of `Model` that draw it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from workbench.analysis.tasks.decoder import TaskOption
from workbench.api.base import ModelBase
from workbench.api.options import check_keywords, resolve_backend_names
from workbench.data.options import InputOptions, Normalize
from workbench.runtime.options import CompileOptions
from workbench.targets.target import Target, resolve_target
from workbench.utils.display import FRONT_ENDS
from workbench.utils.filesystem import PathLike

if TYPE_CHECKING:
    from workbench.analysis.diff.result import Diff
    from workbench.analysis.fit import Fit
    from workbench.analysis.profile import Profile
    from workbench.api.report import Report
    from workbench.backends.npu.schedule import Schedule
    from workbench.memory.plan import Plan
    from workbench.views.graph import GraphView


class ViewMethods(ModelBase):
    @check_keywords
    def graph(
        self,
        overlay: str | None = None,
        *,
        profile: "Profile | None" = None,
        diff: "Diff | None" = None,
        schedule: "Schedule | None" = None,
        plan: "Plan | None" = None,
        fit: "Fit | None" = None,
        blocks: bool | None = None,
    ) -> "GraphView":
        """Draw the graph.

        Args:
            overlay: The measure that colours ops at first: "time", "estimate", "cycles", "macs",
                "live", "error" or "placement".
            profile: A result of `Program.profile` or `load_profile`, for "time".
            diff: A result of `diff`, for "error".
            schedule: A `Program.schedule`, for "cycles" and "placement".
            plan: A result of `plan`, for "live". It is computed if omitted.
            fit: A result of `check_fit`, for "estimate".
            blocks: Whether to group ops into collapsible blocks. By default, above 100 ops.

        Returns:
            A view that displays itself in a notebook.

        Raises:
            InputError: `overlay` is unknown or lacks its result, or a result has the wrong type.
        """
        from workbench.views.graph import GraphView

        # For a target, the results of an ONNX or a TOSA model are about the ops of its conversion.
        is_converted = getattr(getattr(fit or plan, "network", None), "converted_from", "")
        model = self.get_tflite_model() if is_converted else self
        return GraphView(
            model.network,
            overlay,
            profile=profile,
            diff=diff,
            schedule=schedule,
            plan=plan,
            fit=fit,
            blocks=blocks,
        )

    @check_keywords
    def explore(
        self,
        inputs: Any = None,
        *,
        backend: str = "cpu",
        k: int = 5,
        task: TaskOption | None = None,
        budget: int | str | None = None,
        target: Target | str | None = None,
        profile: "Profile | PathLike | None" = None,
        against: Any = None,
        tolerance: float | None = None,
        normalize: Normalize | None = None,
        resize: str | None = None,
        channel_order: str | None = None,
        frontend: Any = None,
        fill: str | None = None,
        seed: int | None = None,
        **backend_options: Any,
    ) -> Any:
        """Show the graph, arena, profile and diff in a notebook, with one shared op selection.

        Args:
            inputs: As for `prepare`.
            backend: The backend that is selected at first.
            k: The number of top classes to show.
            task: As for `load`.
            budget: As for `plan`.
            target: A board, or its CPU's name. It adds the verdict and estimates of `check_fit`.
            profile: A device's log, or a result of `load_profile`. Its times are shown first.
            against, tolerance: As for `diff`. The default baseline is "onnxruntime".
            normalize, resize, channel_order, frontend, fill, seed: As for `prepare`.
            **backend_options: Keywords of `compile`. Each backend gets those that it takes.

        Returns:
            The `Explorer` widget.

        Raises:
            InputError: An argument is invalid.
            InvalidModelError: An op breaks a rule.
        """
        from workbench.api.report_data import ReportOptions

        options = ReportOptions(
            k=k,
            budget=budget,
            target=resolve_target(target),
            profile=profile,
            against=against,
            tolerance=tolerance,
            input_options=InputOptions(normalize, resize, channel_order, frontend, fill, seed),
            compile_options=CompileOptions.from_keywords(backend_options),
        )
        return FRONT_ENDS["explorer"](self._apply_task(task), inputs, backend, options)

    @check_keywords
    def report(
        self,
        path: PathLike = "report.html",
        inputs: Any = None,
        *,
        backends: Sequence[str] | str | None = None,
        backend: str = "cpu",
        k: int = 5,
        task: TaskOption | None = None,
        budget: int | str | None = None,
        target: Target | str | None = None,
        profile: "Profile | PathLike | None" = None,
        against: Any = None,
        tolerance: float | None = None,
        normalize: Normalize | None = None,
        resize: str | None = None,
        channel_order: str | None = None,
        frontend: Any = None,
        fill: str | None = None,
        seed: int | None = None,
        overwrite: bool = False,
        **backend_options: Any,
    ) -> "Report":
        """Write every view to one self-contained HTML file.

        A section that cannot be computed for this model gives the reason instead.

        Args:
            path: The file to write.
            inputs: As for `prepare`.
            backends: The backends to run. The default is `backend`.
            backend: One backend, under the name that `run` and `compile` use.
            k: The number of top classes to show.
            task: As for `load`.
            budget: As for `plan`.
            target: A board, or its CPU's name. It adds the verdict and estimates of `check_fit`.
            profile: A device's log, or a result of `load_profile`. Its times are shown first.
            against, tolerance: As for `diff`. The default baseline is "onnxruntime".
            normalize, resize, channel_order, frontend, fill, seed: As for `prepare`.
            overwrite: If true, replace `path` even if it is an input or not an earlier report.
            **backend_options: Keywords of `compile`. Each backend gets those that it takes.

        Returns:
            The findings, and whether the model meets `budget`, `target`, `against` and `tolerance`.

        Raises:
            InputError: An argument is invalid, or `path` may not be replaced.
            InvalidModelError: An op breaks a rule.
            ModelFileError: The model that `against` names cannot be read.
        """
        from workbench.api.report import write_report
        from workbench.api.report_data import ReportOptions

        self.validate()
        options = ReportOptions(
            k=k,
            budget=budget,
            target=resolve_target(target),
            profile=profile,
            against=against,
            tolerance=tolerance,
            input_options=InputOptions(normalize, resize, channel_order, frontend, fill, seed),
            compile_options=CompileOptions.from_keywords(backend_options),
        )
        backend_names = resolve_backend_names(backends or backend)
        return write_report(self._apply_task(task), path, inputs, backend_names, options, overwrite)
