"""The linked sections that the report and the explorer show."""

from collections.abc import Callable, Sequence
from typing import Any

from markupsafe import Markup

from workbench.analysis.report_data import Finding, ReportData
from workbench.errors import InputError
from workbench.lowering.registry import FORMATS
from workbench.utils.formatting import truncate_lines
from workbench.views.elements import (
    render_collapsed_section,
    render_error,
    render_note,
    render_section,
)
from workbench.views.graph import GraphView
from workbench.views.markup import join, tag
from workbench.views.outputs import describe_output
from workbench.views.sections import diff, fit, library, memory, npu, runs, timing

_CPU_ARENA_NOTE = "This is the arena without the NPU. The Board section has the arena with it."
_RUNTIME_ARENA_NOTE = "This is tflite-micro's arena. The section Generated code has its own."
_SECTIONS_WITH_LANES = ("Board", "Arena", "Generated code", "Profile", "Diff", "NPU")


def render_findings(findings: Sequence[Finding]) -> Markup:
    # Not a <dl>, whose long entries JupyterLab's own style jumbles in an untrusted notebook.
    cards = [
        tag("div", tag("b", question), tag("p", answer), data_tone=tone, data_about=op)
        for question, answer, tone, op in findings
    ]
    return tag("div", cards, class_="findings")


def describe_op_output(data: ReportData, op_index: int) -> dict[str, Any] | None:
    """Return the side panel's data on the output of an op of the main graph, if the model ran."""
    result, network = data.result, data.model_summary.network
    if result is None or result.captured is None:
        return None
    compared = data.diff if data.diff and result.backend in data.diff.backends else None
    op, is_channels_first = network.main.ops[op_index], FORMATS[network.format].is_channels_first
    return describe_output(op, result.captured, is_channels_first, compared, result.backend)


def render_sections(data: ReportData, is_brief: bool = False) -> dict[str, Markup]:
    """Return the sections by title. `is_brief` collapses those with a lane, and puts them last."""
    renderers: dict[str, Callable[[], Any]] = {
        "Outputs": lambda: render_outputs(data),
        "Graph": lambda: _render_graph(data),
        "Board": lambda: data.fit and fit.render_fit(data.fit),
        "Arena": lambda: [
            render_note(_CPU_ARENA_NOTE * data.is_compiled_for_target),
            render_note(_RUNTIME_ARENA_NOTE * bool(data.library)),
            memory.render_plan(data.plan),
        ],
        "Generated code": lambda: data.library and library.render_library(data.library, False),
        "Profile": lambda: [timing.render_profile(p, data.schedule) for p in data.profiles],
        "Diff": lambda: data.diff and diff.render_diff(data.diff),
        "NPU": lambda: (
            data.schedule
            and npu.render_schedule(data.schedule, not data.profiles, vela_wait_seconds=None)
        ),
        "SRAM against cycles": lambda: (
            data.tradeoff and npu.render_tradeoff(data.tradeoff, data.plan.budget)
        ),
        "Benchmark": lambda: data.benchmarks and timing.render_benchmarks(*data.benchmarks),
    }
    expanded, collapsed = {}, {}
    for title, render in renderers.items():
        body, error = render() or None, data.problems.get(title)
        if is_brief and title in _SECTIONS_WITH_LANES and body and not error:
            collapsed[title] = render_collapsed_section(title, body, name=make_anchor(title))
        elif is_brief and title in ("Outputs", "Graph") and not error:
            expanded[title] = tag("section", body, id=make_anchor(title))
        elif body or error:
            message = error and render_error(truncate_lines(error, 6))
            expanded[title] = render_anchored_section(title, message, body)
    return expanded | collapsed


def _render_graph(data: ReportData) -> Markup:
    return GraphView(
        data.model_summary.network,
        profile=next(iter(data.profiles), None),
        diff=data.diff,
        schedule=data.schedule,
        plan=data.plan,
        fit=data.fit,
        analysis=data.model_summary.analysis,
    ).render_panel(_render_lanes(data), render_findings(data.findings()))


def _render_lanes(data: ReportData) -> list[Markup]:
    lanes = [timing.render_time_chart(profile, is_lane=True) for profile in data.profiles[:1]]
    if data.fit and data.fit.slowest_op is not None:
        lanes.append(fit.render_estimate_chart(data.fit, is_lane=True))
    schedule = data.schedule if data.schedule and data.schedule.sram else None
    if schedule and schedule.cycles and not data.is_compiled_for_target:
        lanes.append(npu.render_cycles_chart(schedule, is_lane=True))
    if data.diff:
        lanes.append(diff.render_error_lane(data.diff))
    if schedule:
        return [*lanes, npu.render_sram_map(schedule, is_lane=True)]
    return [*lanes, memory.render_plan_map(data.plan, is_lane=True)]


def render_outputs(data: ReportData) -> Markup | None:
    if data.result is None or data.inputs is None:
        return None
    result, input_note = data.result, render_note(" ".join(data.inputs.notes))
    if not runs.has_classes(result):
        return join([input_note, runs.render_run_result(result)])
    try:
        tables = runs.render_outputs_table(result, is_open=False)
        return join([input_note, runs.render_top_k(result.top_k(data.k), tables)])
    except InputError as error:
        return join([input_note, render_error(str(error)), runs.render_run_result(result)])


def render_anchored_section(title: str, *body: Any) -> Markup:
    return render_section(title, *body, name=make_anchor(title))


def make_anchor(title: str) -> str:
    return title.lower().replace(" ", "-")
