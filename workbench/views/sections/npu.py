"""Views of an NPU schedule: its SRAM, its estimated cycles, and the trade-off between them."""

from typing import Any

from markupsafe import Markup

from workbench.backends.npu.schedule import Schedule
from workbench.backends.npu.tradeoff import Tradeoff
from workbench.utils.formatting import format_count, format_seconds, format_si_count
from workbench.views.amounts import format_size
from workbench.views.elements import (
    render_download,
    render_figures,
    render_summary,
    render_table,
    render_table_section,
)
from workbench.views.markup import encode_json_attribute, join, tag
from workbench.views.memory_map import SizeLine, render_memory_map
from workbench.views.plot import Plot, create_op_plot, make_linear_axis, make_range_axis
from workbench.views.registry import render_result
from workbench.views.sections.vela import render_vela_comparison

# By the functional unit that bounds an op's cycles: its tone and its legend label.
BOUNDS = {
    "mac": ("conv", "MACs"),
    "output": ("dense", "output stage"),
    "sram": ("depthwise", "SRAM traffic"),
    "flash": ("math", "flash traffic"),
}


@render_result.register(Schedule)
def render_schedule(
    schedule: Schedule, with_cycles: bool = True, vela_wait_seconds: float | None = 2.0
) -> Markup:
    commands = render_download("commands.txt", "Command list", str(schedule.commands))
    return join(
        [
            render_summary(schedule.summary()),
            render_figures(
                {
                    "SRAM": format_size(schedule.sram),
                    "Flash": format_size(schedule.flash),
                    "Cycles (estimated)": format_si_count(schedule.cycles),
                    "Time (estimated)": format_seconds(schedule.seconds),
                    "Cascades": str(sum(len(cascade.ops) > 1 for cascade in schedule.cascades)),
                    "Fallbacks": str(len(schedule.fallbacks)),
                }
            ),
            render_vela_comparison(schedule, vela_wait_seconds),
            schedule.sram > 0 and render_sram_map(schedule),
            with_cycles and schedule.cycles > 0 and render_cycles_chart(schedule),
            len(schedule.fallbacks) > 0
            and [tag("h3", "Fallbacks"), render_table(schedule.fallbacks)],
            render_table_section(schedule.table, "Schedule", commands),
            render_table_section(schedule.buffers, "SRAM buffers", link="first_op"),
        ]
    )


def render_sram_map(schedule: Schedule, is_lane: bool = False) -> Markup:
    bands = [
        (min(cascade.ops), max(cascade.ops), f"cascade {number}")
        for number, cascade in enumerate(schedule.cascades)
    ]
    types = schedule.table["type"].tolist()
    live = schedule.table["sram"].fillna(0).astype(int).tolist()
    levels = [SizeLine(schedule.sram, "SRAM needed")]
    return render_memory_map(
        "NPU SRAM by address", schedule.buffers, types, live, levels, bands, is_lane=is_lane
    )


def render_cycles_chart(schedule: Schedule, is_lane: bool = False) -> Markup:
    rows = schedule.table.fillna({"cycles": 0})
    ops, cycles = rows["op"].tolist(), rows["cycles"].tolist()
    axis = make_linear_axis(max(cycles, default=0), format_si_count, min_step=1)
    title = f"Estimated cycles: {schedule.accelerator.name}, by what bounds them"
    plot = create_op_plot(
        title, ops, [_format_tooltip(row) for row in rows.itertuples()], axis, is_lane
    )
    plot.draw_columns(
        cycles, [BOUNDS[bound][0] if bound in BOUNDS else "none" for bound in rows["bound"]]
    )
    fallback_ops = set(schedule.fallbacks["op"])
    plot.draw_strip(["bad" if op in fallback_ops else None for op in ops])
    bounds = set(rows["bound"])
    legend = [(tone, f"■ {name}") for bound, (tone, name) in BOUNDS.items() if bound in bounds]
    plot.draw_legend(legend + [("bad", "▬ falls back")] * bool(fallback_ops))
    return plot.render()


def _format_tooltip(row: Any) -> str:
    if row.runs_on != "npu":
        return f"op {row.op} {row.type}\n{row.runs_on}: {row.reason}".rstrip(": ")
    cost = (
        f"about {row.cycles:,} cycles, bound by {row.bound}"
        if row.cycles
        else "no cycles of its own"
    )
    return f"op {row.op} {row.type}\n{cost}"


@render_result.register(Tradeoff)
def render_tradeoff(tradeoff: Tradeoff, budget: int | None = None) -> Markup:
    """Render the trade-off with a slider at `budget` bytes, or else at the chosen schedule."""
    rows: list[Any] = list(tradeoff.table.itertuples())
    if len(rows) == 1:
        return render_summary(tradeoff.summary())
    fastest = min(row.cycles for row in rows) or 1
    budget = budget or tradeoff.chosen[0]
    # A budget far above every schedule would flatten the chart, so it is left off the axis.
    max_sram = max(rows[-1].sram, budget if budget <= 8 * rows[-1].sram else 0)
    x = make_linear_axis(max_sram, format_size, 16, binary=True)
    y = make_range_axis(fastest, rows[0].cycles, format_si_count)
    plot = Plot("Estimated cycles of the fastest schedule that fits each size of SRAM", x, y, 220)
    plot.draw_x_grid()
    plot.draw_box((0, rows[0].sram), (0, y.high), class_="band", data_tone="none")
    ends = [*(row.sram for row in rows[1:]), x.high]
    vertices = [
        (sram, row.cycles) for row, end in zip(rows, ends, strict=True) for sram in (row.sram, end)
    ]
    plot.draw_line(vertices, "", "good")
    points = []
    for row in rows:
        cost = f"{row.cycles / fastest - 1:.1%} more than" if row.cycles > fastest else "which is"
        description = (
            f"A schedule of {row.sram:,} bytes with {format_count(row.cascades, 'cascade')} "
            f"takes an estimated {row.cycles:,} cycles, {cost} the fastest."
        )
        plot.draw_dot(row.sram, row.cycles, 3.5, description, "toned choice", "good")
        points.append({"sram": row.sram, "description": description})
    plot.label_box((0, rows[0].sram), (y.low + y.high) / 2, ["nothing fits"], "soft halo")
    plot.draw_box((0, x.high), (y.low, y.high), class_="extent", fill="none")
    if budget <= x.high:
        plot.draw_line([(budget, y.low), (budget, y.high)], "dashed limit", "bad")
    slider = encode_json_attribute({"points": points, "budget": budget, "maximum": int(x.high)})
    chart = tag("div", plot.render(), data_budget=slider)
    return join(
        [
            render_summary(tradeoff.summary()),
            chart,
            render_table_section(tradeoff.table, "Trade-off"),
        ]
    )
