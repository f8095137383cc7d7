"""Views of profiles and benchmarks."""

import math
from collections.abc import Sequence
from statistics import median, quantiles
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from workbench.analysis.benchmark import Benchmark, format_backend
from workbench.analysis.profile import Profile
from workbench.backends.base import Placement
from workbench.backends.npu.schedule import Schedule
from workbench.utils.formatting import format_count, format_seconds, format_si_count
from workbench.views.elements import (
    render_download,
    render_note,
    render_summary,
    render_table_section,
)
from workbench.views.export import chrome_trace
from workbench.views.markup import join, tag
from workbench.views.naming import get_op_families, make_column_legend
from workbench.views.plot import (
    Axis,
    Bar,
    Plot,
    create_op_plot,
    make_linear_axis,
    make_log_axis,
    make_range_axis,
    render_bar_chart,
)
from workbench.views.registry import render_result
from workbench.views.sections.npu import render_cycles_chart
from workbench.views.text_metrics import estimate_text_width

if TYPE_CHECKING:
    import pandas as pd

MAX_BARS = 6


@render_result.register(Profile)
def render_profile(profile: Profile, schedule: Schedule | None = None) -> Markup:
    """Render measured times, over the cycles of `schedule` or of the profile's own schedule."""
    schedule = schedule or profile.schedule
    table = _make_profile_table(profile)
    bar_charts = _render_slowest_ops(profile, table), _render_time_by_type(profile, table)
    downloads = (
        [render_download("profile.trace.json", "Chrome trace", chrome_trace(profile))]
        if math.isfinite(profile.seconds)
        else []
    )
    return join(
        [
            render_summary(profile.summary(), profile.notes),
            render_time_chart(profile),
            schedule and schedule.cycles > 0 and render_cycles_chart(schedule),
            tag("div", *bar_charts, class_="beside"),
            render_table_section(profile.table, "Profile", *downloads),
        ]
    )


def _make_profile_table(profile: Profile) -> "pd.DataFrame":
    tones = list(get_op_families(profile.format, profile.graph.ops).values())
    return profile.table.assign(duration=profile.durations, tone=tones)


def render_time_chart(profile: Profile, is_lane: bool = False) -> Markup:
    table, durations = _make_profile_table(profile), profile.durations
    anchor_indices, tooltips, marks = profile.anchor_indices, [], []
    rows: Any = table.itertuples()
    for op, row in zip(profile.graph.ops, rows, strict=True):
        backend, reason = profile.placements.get(op, Placement(profile.backend))
        cost = f"{profile.format_duration(row.duration)}, {row.share:.1%} of the run, on {backend}"
        cost = f"fused into op {anchor_indices[op]}" if op in anchor_indices else cost
        tooltips.append(f"op {op.index} {op.type}\n{cost}\n{reason}".strip())
        marks.append("bad" if reason else "none" if op in anchor_indices else None)
    # A count of ticks or cycles gets an SI prefix on the axis, and its unit in the title.
    is_count = math.isnan(profile.seconds)
    axis = make_linear_axis(
        max(durations, default=0), format_si_count if is_count else format_seconds
    )
    plot = create_op_plot(profile.title, table["op"].tolist(), tooltips, axis, is_lane)
    plot.draw_columns(durations, table["tone"])
    plot.draw_strip(marks)
    legend = make_column_legend(durations, table["tone"], is_lane)
    strips = [("none", "▬ fused into another op"), ("bad", "▬ fell back")]
    plot.draw_legend(legend + [entry for entry in strips if entry[0] in marks])
    return plot.render()


def _make_bar(profile: Profile, label: str, row: Any, op: int | None = None) -> Bar:
    text = f"{profile.format_duration(row.duration)} · {row.share:.0%}"
    return Bar(label, row.duration, text, row.tone, op)


def _select_slowest(table: "pd.DataFrame") -> Any:
    timed = table.query("duration > 0")
    return timed.sort_values("duration", ascending=False).head(MAX_BARS).itertuples()


def _render_slowest_ops(profile: Profile, table: "pd.DataFrame") -> Markup:
    rows = _select_slowest(table)
    bars = [_make_bar(profile, f"{row.op} {row.type}", row, row.op) for row in rows]
    return render_bar_chart("Slowest ops", bars)


def _render_time_by_type(profile: Profile, table: "pd.DataFrame") -> Markup:
    types = table.groupby(["type", "tone"], as_index=False).agg(
        duration=("duration", "sum"), share=("share", "sum"), ops=("op", "size")
    )
    bars = [_make_bar(profile, f"{row.type} × {row.ops}", row) for row in _select_slowest(types)]
    return render_bar_chart("By type", bars)


def make_benchmark_table(benchmarks: Sequence[Benchmark]) -> "pd.DataFrame":
    import pandas as pd

    tables = [benchmark.table for benchmark in benchmarks] or [pd.DataFrame()]
    return pd.concat(tables, ignore_index=True).fillna({"configuration": ""})


@render_result.register(Benchmark)
def render_benchmarks(*benchmarks: Benchmark) -> Markup:
    if not benchmarks:
        return join([render_note("Nothing has been timed.")])
    lines = dict.fromkeys(
        line for benchmark in benchmarks for line in benchmark.summary().split("\n")
    )
    return join(
        [
            render_summary("\n".join(lines), benchmarks[0].notes),
            _render_distribution(benchmarks),
            render_table_section(make_benchmark_table(benchmarks), "Benchmark", is_open=True),
        ]
    )


def _render_distribution(benchmarks: Sequence[Benchmark]) -> Markup:
    """Render a dot for each repeat, over a box from the first quartile to the third."""
    times = [seconds for benchmark in benchmarks for seconds in benchmark.times]
    is_wide = max(times) > 20 * min(times) > 0
    x = (make_log_axis if is_wide else make_range_axis)(min(times), max(times), format_seconds)
    count = len(benchmarks)
    rows = [(count - index - 0.5, format_backend(b.backend)) for index, b in enumerate(benchmarks)]
    title = f"Time per run: {format_count(len(times), 'sample')}" + ", on a log scale" * is_wide
    margin = max(100, *(round(estimate_text_width(name)) + 12 for _, name in rows))
    plot = Plot(title, x, Axis(0, count, rows), 54 + 52 * count, left=margin)
    plot.draw_x_grid()
    for (middle, _), benchmark in zip(rows, benchmarks, strict=True):
        if benchmark.repeat > 1:
            first, _, third = quantiles(benchmark.times, method="inclusive")
            plot.draw_box(
                (first, third), (middle - 0.22, middle + 0.22), class_="faint", data_tone="good"
            )
        for number, seconds in enumerate(benchmark.times):
            jitter = (number * 0.618 + 0.5) % 1 - 0.5  # a low-discrepancy sequence
            tooltip = f"repeat {number + 1}: {format_seconds(seconds)}"
            plot.draw_dot(seconds, middle + 0.34 * jitter, 3, tooltip, "toned sample", "good")
        median_seconds = median(benchmark.times)
        plot.draw_line([(median_seconds, middle - 0.24), (median_seconds, middle + 0.24)], "inked")
        plot.annotate_point(median_seconds, middle + 0.22, format_seconds(median_seconds))
    return plot.render()
