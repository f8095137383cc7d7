"""Views of a memory plan and of a shrink result."""

from markupsafe import Markup

from workbench.analysis.report_data import get_fit_tone
from workbench.backends.npu.precompiled.description import describe_precompiled
from workbench.memory.plan import Plan
from workbench.transforms.shrink.result import ShrinkResult
from workbench.views.amounts import format_size
from workbench.views.elements import render_figures, render_summary, render_table_section
from workbench.views.markup import join, tag
from workbench.views.memory_map import SizeLine, render_memory_map
from workbench.views.registry import render_result
from workbench.views.sections.precompiled import render_precompiled_maps
from workbench.views.size_bars import render_size_bars


@render_result.register(Plan)
def render_plan(plan: Plan) -> Markup:
    total = "Total" + (" (estimate)" * plan.is_estimate if plan.is_exact else ", at least")
    is_blocked = plan.network.format == "tflite" and any(p.is_blocking for p in plan.problems)
    tone = "bad" if is_blocked else get_fit_tone(plan, plan.fits)
    sizes = {"Lower bound": plan.lower_bound, "Planned": plan.size, total: plan.total}
    sizes |= {"Budget": plan.budget} if plan.budget else {}
    rows, peak = plan.table, plan.peak_op or 0
    rows = rows.assign(tensor=rows["tensor"].astype("Int64").mask(rows["tensor"] < 0))  # scratch
    peak_buffers = rows[(rows["first_op"] <= peak) & (peak <= rows["last_op"])]
    peak_buffers = peak_buffers.sort_values("bytes", ascending=False).drop(columns="graph")
    tables = [
        render_table_section(plan.breakdown, "Bytes by item", is_open=True),
        render_table_section(peak_buffers, "Live at the peak", link="first_op", is_open=True),
    ]
    return join(
        [
            render_summary(plan.summary(), [plan.assumptions], tone),
            render_figures({name: format_size(size) for name, size in sizes.items()}),
            render_precompiled_maps(describe_precompiled(plan.network)) or render_plan_map(plan),
            _render_breakdown(plan),
            tag("div", tables, class_="beside"),
            render_table_section(rows, "Buffers", link="first_op"),
        ]
    )


def render_plan_map(
    plan: Plan, title: str = "Activations by address", top: int = 0, is_lane: bool = False
) -> Markup:
    levels = [SizeLine(plan.lower_bound, "lower bound")]
    if plan.runtime_size > plan.size:
        levels.append(SizeLine(plan.runtime_size, "tflite-micro's own plan", "dense"))
    # The budget applies to the total, so the map shows what the rest leaves of it.
    if plan.budget and (remaining_bytes := plan.budget - plan.total + plan.runtime_size) > 0:
        levels.append(SizeLine(remaining_bytes, "budget less the rest of the arena", "bad"))
    types = [op.type for op in plan.network.main.ops]
    return render_memory_map(
        title, plan.table, types, plan.live_bytes, levels, top=top, is_lane=is_lane
    )


def _render_breakdown(plan: Plan) -> Markup:
    columns = plan.breakdown.set_index("item").drop("total")
    bars = {
        str(name): dict(zip(columns.index, column, strict=True)) for name, column in columns.items()
    }
    return render_size_bars("The whole arena, itemised", bars, plan.budget)


@render_result.register(ShrinkResult)
def render_shrink_result(result: ShrinkResult) -> Markup:
    before, after = result.before, result.after
    if after.total == before.total:
        return join([render_summary(result.summary()), _render_breakdown(after)])
    change = f"{after.total / before.total - 1:+.0%}"
    figures = {
        "Before": format_size(before.total),
        "After": format_size(after.total),
        "Change": change,
    }
    if result.overheads:
        figures["Instructions, estimated"] = f"{max(result.overheads.values()):+.1%}"
    bars = {"before": before.items, "after": after.items}
    top = max(before.size, after.size, before.runtime_size, after.runtime_size)
    return join(
        [
            render_summary(result.summary()),
            render_figures(figures),
            render_size_bars("The whole arena in tflite-micro", bars, after.budget),
            # The two maps number their ops differently, so neither selects in the other.
            tag(
                "div",
                render_plan_map(before, "Before", top),
                render_plan_map(after, "After", top),
                data_unlinked=True,
            ),
            tag(
                "div",
                render_table_section(result.table, "Before and after", is_open=True),
                len(result.tilings) > 0
                and render_table_section(result.tilings, "Tilings", is_open=True),
                class_="beside",
            ),
        ]
    )
