"""The view of a sensitivity ranking."""

from typing import Any

from markupsafe import Markup

from workbench.analysis.sensitivity import Sensitivity
from workbench.views.amounts import format_number
from workbench.views.elements import (
    render_summary,
    render_table_section,
)
from workbench.views.markup import join
from workbench.views.naming import get_op_families
from workbench.views.plot import Bar, render_bar_chart
from workbench.views.registry import render_result

MAX_BARS = 12


@render_result.register(Sensitivity)
def render_sensitivity(sensitivity: Sensitivity) -> Markup:
    families = get_op_families(sensitivity.format, sensitivity.scores)
    rows: Any = sensitivity.table.head(MAX_BARS).itertuples()
    bars = [
        Bar(
            f"{row.op} {row.type}",
            row.noise_share,
            f"{row.noise_share:.0%} · {format_number(round(row.snr_db, 1))} dB",
            family,
            row.op,
        )
        for row, family in zip(rows, families.values(), strict=False)
    ]
    title = "Share of the output's noise, and its signal to noise, with one op quantized"
    chart = render_bar_chart(title, bars, 720)
    return join(
        [
            render_summary(sensitivity.summary()),
            chart,
            render_table_section(sensitivity.table, "Sensitivity"),
        ]
    )
