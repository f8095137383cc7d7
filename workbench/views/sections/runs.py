"""Views of a model summary, of a run's outputs and of its top classes."""

from typing import Any

from markupsafe import Markup

from workbench.analysis.model_summary import ModelSummary
from workbench.analysis.result import Result
from workbench.analysis.tasks.predictions import DISPLAY_THRESHOLD
from workbench.analysis.top_k import TopK
from workbench.errors import InputError
from workbench.utils.formatting import format_count, format_si_count, truncate_lines
from workbench.views.amounts import format_size
from workbench.views.elements import (
    render_error,
    render_figures,
    render_legend,
    render_note,
    render_section,
    render_summary,
    render_table,
    render_table_section,
)
from workbench.views.markup import join, tag
from workbench.views.naming import get_op_families
from workbench.views.overlays import encode_image
from workbench.views.plot import Bar, render_bar_chart
from workbench.views.registry import render_result
from workbench.views.sections.audio import render_audio
from workbench.views.sections.precompiled import render_precompiled_figures
from workbench.views.sections.signals import render_signal
from workbench.views.sections.tasks import render_prediction

MAX_BARS = 30
MAX_BATCH_ROWS = 4
MAX_PROBLEMS = 5


@render_result.register(ModelSummary)
def _render_titled_model_summary(summary: ModelSummary) -> Markup:
    return render_section(summary.network.name, render_model_summary(summary))


def render_model_summary(summary: ModelSummary) -> Markup:
    plan, precompiled = summary.plan, summary.precompiled
    families = get_op_families(summary.network.format, summary.network.iterate_ops())
    tones = {op.type: family for op, family in families.items()}
    details = [
        summary.network.format,
        summary.origin,
        format_count(summary.label_count, "label") if summary.label_count else "",
    ]
    counts = [(tones[kind], f"{kind} × {count:,}") for kind, count in summary.op_counts.items()]
    arena_size = "≥ " * (not plan.is_exact) + format_size(plan.total)
    figures = {"Ops": f"{sum(summary.op_counts.values()):,}", "MACs": format_si_count(summary.macs)}
    if not precompiled:  # its flash and SRAM take the place of these
        figures["Weights"] = format_size(summary.weight_bytes)
        figures["Activations"] = format_size(plan.size)
    arena_label = "Whole arena" + ", with the runtime's data" * bool(precompiled)
    figures[arena_label + " (estimate)" * plan.is_estimate] = arena_size
    op_problems = (f"Cannot run {message}" for message in summary.problems)
    problems = "\n".join([*map(str, plan.embedded_problems), *op_problems])
    return join(
        [
            render_note(" · ".join(filter(None, details))),
            render_figures(figures),
            precompiled and render_precompiled_figures(precompiled),
            render_legend(counts),
            render_table(summary.table),
            precompiled and render_table_section(precompiled.table, "Layers"),
            *map(render_note, summary.notes),
            bool(problems) and render_error(truncate_lines(problems, MAX_PROBLEMS)),
        ]
    )


def _render_input_image(image: Any) -> Markup | None:
    if image is None:
        return None
    thumbnail = image.convert("RGB")
    thumbnail.thumbnail((224, 224))
    source = encode_image(thumbnail, "jpeg")
    return tag("img", src=source, alt="The input image", width=144, class_="photo")


def render_outputs_table(result: Result, is_open: bool = True) -> Markup:
    return render_table_section(result.get_terminal_table(), "Outputs", is_open=is_open)


def has_classes(result: Result) -> bool:
    """Return whether the first output can be a score for each class, or a batch of those."""
    if not result.arrays or result.arrays[0].dtype.kind not in "iuf":
        return False
    shape = result.arrays[0].shape
    # One step of a sequence, such as a token's embedding, has the shape of class scores.
    is_sequence = result.run.graph.outputs[0].has_unset_dynamic_dim(shape)
    if (is_sequence and not result.run.decoder.task) or result.find_ranking_problem():
        return False
    return len([size for size in shape[1:] or shape if size != 1]) == 1 and all(shape)


@render_result.register(Result)
def render_run_result(result: Result) -> Markup:
    """Render what the outputs mean for the model's task, or else the first one as it is."""
    summary, problem = render_summary(result.summary(), result.notes), None
    try:
        if meaning := _render_meaning(result):
            return join([summary, meaning])
    except InputError as error:
        problem = render_error(str(error))
    parts = [_render_input_image(result.image), render_signal(result), render_outputs_table(result)]
    audio = render_audio(result.audio, result.timeline)
    return join([summary, problem, tag("div", parts, class_="beside"), audio])


def _render_meaning(result: Result) -> Markup | None:
    """Render the prediction or the top classes, without the notes that the run's summary has."""
    decoder, tables = result.run.decoder, render_outputs_table(result, is_open=False)
    if decoder.has_prediction:
        prediction = result.get_prediction(DISPLAY_THRESHOLD)
        prediction.notes = []
        audio = render_audio(result.audio, result.timeline)
        return join([render_prediction(prediction, tables), audio])
    if decoder.task == "classification" and has_classes(result):
        top = result.top_k()
        top.notes = []
        return render_top_k(top, tables)
    return None


@render_result.register(TopK)
def render_top_k(top: TopK, extra_tables: Markup | None = None) -> Markup:
    charts = []
    for row, (ids, scores) in enumerate(zip(top.ids[:MAX_BATCH_ROWS], top.scores, strict=False)):
        bars = [
            Bar(top.get_label(class_id), score, f"{score:.3g}", "none" if rank else "good")
            for rank, (class_id, score) in enumerate(zip(ids[:MAX_BARS], scores, strict=False))
        ]
        charts.append(render_bar_chart(f"Row {row}" * (len(top.ids) > 1), bars, 440))
    tables = tag("div", render_table_section(top.table, "Top classes"), extra_tables)
    rows = tag("div", charts, class_="batch") if len(charts) > 1 else charts
    beside = tag("div", _render_input_image(top.image), rows, tables, class_="beside")
    audio = render_audio(top.audio, top.timeline)
    return join([render_summary(top.summary(), top.notes), beside, audio])
