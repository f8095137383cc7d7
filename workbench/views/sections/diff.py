"""The view of a diff: each op's own error against its inherited error."""

import math
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from workbench.analysis.diff.result import Diff
from workbench.analysis.report_data import get_diff_tone
from workbench.utils.formatting import shorten_text
from workbench.views.amounts import format_number
from workbench.views.elements import render_note, render_summary, render_table, render_table_section
from workbench.views.markup import join
from workbench.views.plot import Axis, Plot, create_op_plot, make_linear_axis, make_log_axis
from workbench.views.registry import render_result
from workbench.views.sections.tasks import render_overlay

if TYPE_CHECKING:
    import pandas as pd

VERDICT_TONES = {"agrees": "good", "unchecked": "none", "differs": "bad"}
_VISIBLE_COLUMNS = (
    "backend op type name verdict own_steps own_error own_snr_db own_cosine own_differing "
    "inherited_steps inherited_error total_snr_db saturated finding"
)


def format_error(lsb_error: Any, error: Any) -> str:
    if error == 0:
        return "exact"
    if not math.isnan(lsb_error):
        return f"{lsb_error:g} step{'s' * (lsb_error != 1)}"
    return "" if math.isnan(error) else f"{error:.1e}"


def select_worst_rows(diff: Diff) -> "pd.DataFrame":
    """Return, for each op, the row of the backend with the worst verdict and error."""
    ranked = diff.table.assign(rank=diff.table["verdict"].map(list(VERDICT_TONES).index))
    return ranked.sort_values(["op", "rank", "own_error"]).drop_duplicates("op", keep="last")


def render_error_lane(diff: Diff) -> Markup:
    return _render_error_chart(
        diff, _format_title(diff, " or ".join(diff.backends)), select_worst_rows(diff), is_lane=True
    )


def _format_title(diff: Diff, backend: object) -> str:
    return f"{backend} against {shorten_text(diff.against, 32)}"


@render_result.register(Diff)
def render_diff(diff: Diff) -> Markup:
    charts = []
    for backend, rows in diff.table.groupby("backend", sort=False):
        title = _format_title(diff, backend)
        charts.append(_render_error_chart(diff, title, rows))
        # Against a float model, errors are not whole LSBs, and SNR is more informative.
        if (rows["own_steps"] % 1 > 0).any():
            charts.append(_render_snr_chart(title, rows))
    mismatches = diff.table.query("verdict == 'differs'")[
        ["backend", "op", "type", "finding", "name"]
    ]
    return join(
        [
            render_summary(diff.summary(), diff.notes, get_diff_tone(diff)),
            _render_predictions(diff),
            charts,
            not mismatches.empty and render_table(mismatches),
            render_table_section(diff.table, "Diff", columns=_VISIBLE_COLUMNS.split()),
        ]
    )


def _render_predictions(diff: Diff) -> Markup | None:
    """Render what each side makes of the input, so that one sees whether an error matters."""
    if diff.predictions:
        image = next(iter(diff.predictions.values())).image
        return render_overlay(image, diff.predictions, is_small=False)
    classes = [
        f"{top.get_label(top.ids[0, 0])} ({top.scores[0, 0]:.3g}) on {name}"
        for name, top in diff.top_classes.items()
    ]
    return render_note(f"Top class: {'; '.join(classes)}.") if classes else None


def _render_error_chart(
    diff: Diff, title: str, rows: "pd.DataFrame", is_lane: bool = False
) -> Markup:
    is_in_lsbs = 2 * rows["own_steps"].count() > rows["own_error"].count()
    unit = "steps" if is_in_lsbs else "error"
    own, inherited = rows[f"own_{unit}"].tolist(), rows[f"inherited_{unit}"].tolist()
    magnitudes = [size for size in own + inherited if 0 < size < math.inf]
    if is_in_lsbs:
        headroom = 4 if (rows["verdict"] == "differs").any() else 1.6  # for the fault's label
        high = max([4, *magnitudes]) * headroom
        ticks = [(n, f"{n:,}") for n in (0, *(4**power for power in range(32))) if n < high]
        axis = Axis(0, high, ticks[:: math.ceil(len(ticks) / 7)], math.log1p)
    else:
        low, high = min(magnitudes, default=1e-7) / 2, max(magnitudes, default=1e-4) * 2
        axis = make_log_axis(max(low, high * 1e-10), high, "{:.0e}".format)
    measure = "in steps" if is_in_lsbs else "over the tensor's magnitude"
    plot = _create_plot(f"{title}: largest error, {measure}", rows, axis, is_lane)
    tones = [VERDICT_TONES[verdict] for verdict in rows["verdict"]]
    plot.draw_columns(inherited, ["inherited"] * len(own))
    plot.draw_columns(own, tones)
    legend = [("good", "■ own"), ("bad", "■ own, too large"), ("inherited", "■ inherited")]
    plot.draw_legend([entry for entry in legend if entry[0] != "bad" or "bad" in tones])
    if "bad" in tones:
        index = tones.index("bad")
        height = own[index] if own[index] > 0 else axis.low
        plot.draw_line([(index + 0.5, height), (index + 0.5, axis.high)], "dashed", "bad")
        is_isolated = not (diff.first_fault and diff.first_fault.skipped_ops)
        label = "first at fault" if is_isolated else "first difference"
        plot.annotate_point(index + 0.5, axis.high, f"{label}: op {rows['op'].iloc[index]}", "bad")
    elif not magnitudes and "good" in tones:
        plot.draw_text(
            plot.width / 2, (plot.top + plot.bottom) / 2, "No value differs.", "soft middle halo"
        )
    return plot.render()


def _render_snr_chart(title: str, rows: "pd.DataFrame") -> Markup:
    own = rows["own_snr_db"].tolist()
    axis = make_linear_axis(max([20, *filter(math.isfinite, own)]), "{:g} dB".format)
    plot = _create_plot(f"{title}: signal to noise", rows, axis)
    plot.draw_columns(own, [VERDICT_TONES[verdict] for verdict in rows["verdict"]])
    total_snrs = enumerate(rows["total_snr_db"])
    plot.draw_line([(index + 0.5, db) for index, db in total_snrs if not math.isnan(db)], "inked")
    if (worst := min(filter(math.isfinite, own), default=0)) < 0:  # which has no bar
        plot.annotate_point(own.index(worst) + 0.5, 0, f"{worst:.1f} dB", "bad")
    plot.draw_legend([("good", "■ each op alone"), ("plain", "━ all ops so far")])
    return plot.render()


def _create_plot(title: str, rows: "pd.DataFrame", axis: Axis, is_lane: bool = False) -> Plot:
    ops = rows["op"].tolist()
    plot = create_op_plot(
        title, ops, [_format_tooltip(row) for row in rows.itertuples()], axis, is_lane
    )
    plot.draw_strip(["bad" if verdict == "differs" else None for verdict in rows["verdict"]])
    unchecked = [axis.high * (verdict == "unchecked") for verdict in rows["verdict"]]
    if any(unchecked):
        plot.draw_columns(unchecked, ["math"] * len(ops), "band")
        plot.draw_legend([("math", "▮ unchecked")])
    return plot


def _format_tooltip(row: Any) -> str:
    lines = [f"op {row.op} {row.type}: {row.verdict}", row.finding]
    if row.verdict != "unchecked":
        lines.append(f"own {format_error(row.own_steps, row.own_error) or 'unknown'}")
        inherited = format_error(row.inherited_steps, row.inherited_error)
        lines.append(inherited and f"inherited {inherited.replace('exact', 'none')}")
    if math.isfinite(row.own_snr_db):
        lines.append(f"signal to noise {format_number(row.own_snr_db)} dB")
    return "\n".join(filter(None, lines))
