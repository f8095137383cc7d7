"""Views of a verdict for a board, and of a comparison of models."""

from collections.abc import Callable
from functools import partial
from typing import Any

from markupsafe import Markup

from workbench.analysis.evaluation.metrics.formatting import (
    format_metric_title,
    format_metric_value,
)
from workbench.analysis.fit import Fit
from workbench.analysis.model_comparison import ModelComparison
from workbench.analysis.report_data import get_verdict_tone
from workbench.targets.latency import PUBLISHED_CREDIT
from workbench.utils.formatting import format_seconds, format_si_count
from workbench.views.amounts import format_size
from workbench.views.elements import (
    render_figures,
    render_note,
    render_summary,
    render_table_section,
)
from workbench.views.markup import join, tag
from workbench.views.naming import get_op_families, make_column_legend
from workbench.views.plot import (
    Axis,
    Bar,
    Plot,
    create_op_plot,
    make_linear_axis,
    render_bar_chart,
)
from workbench.views.registry import render_result
from workbench.views.size_bars import render_size_bars

_RUNTIME, _GENERATED = "tflite-micro", "generated code"
# Column of a comparison → the title of its chart, and the format of its values.
_COMPARISON_CHARTS: dict[str, tuple[str, Callable[[float], str]]] = {
    "ram_bytes": ("RAM", format_size),
    "flash_bytes (estimated)": ("Flash (estimated)", format_size),
    "macs": ("MACs", format_si_count),
    "cycles (estimated)": ("Cycles (estimated)", format_si_count),
    "latency (ms, estimated)": ("Latency (estimated)", lambda ms: format_seconds(ms / 1e3)),
}


@render_result.register(Fit)
def render_fit(fit: Fit) -> Markup:
    target, has_latency = fit.target, fit.is_runnable and fit.slowest_op is not None
    ram_label = (
        "RAM, at least" if fit.plan.unknowns else "RAM" + " (estimated)" * fit.plan.is_estimate
    )
    figures = {
        ram_label: format_size(fit.ram_bytes),
        "Flash (estimated)": format_size(fit.flash_bytes),
    }
    if has_latency and fit.cycles:
        figures["Instructions (estimated)"] = format_si_count(fit.instruction_count or 0)
        figures["Latency (estimated)"] = fit.format_cycles(fit.cycles.typical)
    ram_bars, flash_bars = {"arena": fit.ram_items}, {"firmware": fit.flash_items}
    figure_rows, code, notes = [render_figures(figures)], fit.generated_code, fit.notes
    if code and (library := code.library) and code.cycles:
        ram_bars = {_RUNTIME: fit.ram_items, _GENERATED: {"activations": library.arena_bytes}}
        flash_items = {"model": library.constant_bytes, "kernels": library.code_bytes}
        flash_bars = {_RUNTIME: fit.flash_items, _GENERATED: flash_items}
        code_figures = {
            "RAM": format_size(library.arena_bytes),
            "Flash": format_size(library.flash_bytes),
            "Instructions (estimated)": format_si_count(code.instruction_count or 0),
            "Latency (estimated)": fit.format_cycles(code.cycles.typical),
        }
        figure_rows = [
            _render_engine(_RUNTIME, fit.fits, figures),
            _render_engine(_GENERATED, code.fits, code_figures),
        ]
    elif code:
        notes.append(code.summary())
    return join(
        [
            render_summary(fit.summary(), notes, get_verdict_tone(fit.fits)),
            *figure_rows,
            render_size_bars("RAM", ram_bars, target.ram),
            render_size_bars("Flash (estimated)", flash_bars, target.flash),
            has_latency and render_estimate_chart(fit),
            has_latency and fit.macs > 0 and _render_published_boards(fit),
            render_table_section(fit.table, "Estimate by op"),
        ]
    )


def _render_engine(name: str, fits: bool | None, figures: dict[str, str]) -> Markup:
    verdict = {True: ": fits", False: ": does not fit", None: ""}[fits]
    title = tag("b", f"With {name}{verdict}")
    return tag(
        "div", title, render_figures(figures), class_="engine", data_tone=get_verdict_tone(fits)
    )


def render_estimate_chart(fit: Fit, is_lane: bool = False) -> Markup:
    ops, cycles = fit.network.main.ops, fit.typical_op_cycles
    rows: Any = zip(ops, fit.op_cycles, fit.table["runs_on"], fit.table["problem"], strict=True)
    tooltips = [
        f"op {op.index} {op.type}\n"
        + (f"an estimated {fit.format_cycles(count.typical)}" if count else "no estimate")
        + f" on {processor}\n{problem}".rstrip()
        for op, count, processor, problem in rows
    ]
    clock_hz = fit.target.clock_hz
    values = [count / (clock_hz or 1) for count in cycles]
    axis = make_linear_axis(max(values, default=0), format_seconds if clock_hz else format_si_count)
    title = f"Estimated {'time' if clock_hz else 'cycles'}: {fit.target.name}"
    title += f", with {_RUNTIME}" * bool(fit.generated_code and fit.generated_code.library)
    plot = create_op_plot(title, [op.index for op in ops], tooltips, axis, is_lane)
    tones = list(get_op_families(fit.network.format, ops).values())
    plot.draw_columns(values, tones)
    is_on_cpu = fit.table["runs_on"] != fit.target.npu
    marks = [
        "bad" if problem else "none" if fit.npu and on_cpu else None
        for problem, on_cpu in zip(fit.table["problem"], is_on_cpu, strict=True)
    ]
    plot.draw_strip(marks)
    legend = make_column_legend(values, tones, is_lane)
    strips = [("none", "▬ on the CPU"), ("bad", "▬ has a problem")]
    plot.draw_legend(legend + [entry for entry in strips if entry[0] in marks])
    return plot.render()


def _render_published_boards(fit: Fit) -> Markup | None:
    """Render each estimate's range over the published boards' cycles, scaled to the same MACs."""
    if fit.cycles is None:
        return None
    published, estimates = fit.published, {f"this estimate: {fit.target.name}": fit.cycles}
    if fit.generated_code and (code_cycles := fit.generated_code.cycles):
        engines = {_RUNTIME: fit.cycles, _GENERATED: code_cycles}
        estimates = {f"this estimate, with {name}": cycles for name, cycles in engines.items()}
    scaled = published["scaled by MACs (estimated)"].tolist()
    boards: Any = published.itertuples()
    names = [
        f"{board.cpu}, {board.software.replace('its', f'{board.submitter}’s')}" for board in boards
    ]
    names = [*estimates, *names]
    rows = [(len(names) - index - 0.5, name) for index, name in enumerate(names)]
    axis = make_linear_axis(
        max(*(cycles.high for cycles in estimates.values()), *scaled), format_si_count
    )
    title = "Cycles beside published boards"
    plot = Plot(title, axis, Axis(0, len(rows), rows), 50 + 22 * len(rows), left=290)
    plot.draw_x_grid()
    tones = [*("good", "dense")[: len(estimates)], *["none"] * len(scaled)]
    for (middle, _), (low, _, high), tone in zip(rows, estimates.values(), tones, strict=False):
        plot.draw_box((low, high), (middle - 0.3, middle + 0.3), class_="faint", data_tone=tone)
    typical_cycles = [*(cycles.typical for cycles in estimates.values()), *scaled]
    for (middle, _), cycles, tone in zip(rows, typical_cycles, tones, strict=True):
        label = format_si_count(cycles)
        plot.draw_dot(cycles, middle, 4, f"an estimated {label} cycles", "toned", tone)
        plot.draw_text(plot.to_pixel_x(cycles), plot.to_pixel_y(middle) + 4, label, "halo", dx=9)
    note = (
        f"Each board's result on {published['benchmark'][0]} ({PUBLISHED_CREDIT}), scaled by MACs "
        "to this model. That is a rough estimate: it ignores which ops the model has."
    )
    return join([plot.render(), render_note(note)])


@render_result.register(ModelComparison)
def render_model_comparison(comparison: ModelComparison) -> Markup:
    table = comparison.table
    metric_charts = {
        key: (format_metric_title(key), partial(format_metric_value, key))
        for key in comparison.headlines
    }
    charts = [
        render_bar_chart(title, _make_comparison_bars(comparison, column, format_value))
        for column, (title, format_value) in (_COMPARISON_CHARTS | metric_charts).items()
        if column in table and table[column].notna().any()
    ]
    changes = comparison.changes
    return join(
        [
            render_summary(comparison.summary(), comparison.notes),
            tag("div", charts, class_="multiples"),
            render_table_section(table, "Models", is_open=True),
            len(changes) > 0
            and render_table_section(changes, "Changed layers", link="", is_open=True),
        ]
    )


def _make_comparison_bars(
    comparison: ModelComparison, column: str, format_value: Callable[[float], str]
) -> list[Bar]:
    values, bars = comparison.table[column], []
    for name, fit, value, is_missing in zip(
        comparison.names, comparison.fits, values, values.isna(), strict=True
    ):
        if is_missing:
            bars.append(Bar(name, 0, "not known", "none"))
            continue
        verdicts = {"ram_bytes": fit.fits_ram, "flash_bytes (estimated)": fit.fits_flash}
        is_over = verdicts.get(column) is False
        prefix = "≥ " * bool(column == "ram_bytes" and fit.plan.unknowns)
        label = f"{prefix}{format_value(value)}{', too much' * is_over}"
        bars.append(Bar(name, value, label, "bad" if is_over else "conv"))
    return bars
