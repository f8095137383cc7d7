"""Stacked bars of byte counts, against a budget."""

from collections.abc import Mapping
from itertools import cycle

from markupsafe import Markup

from workbench.views.amounts import format_size
from workbench.views.plot import Axis, Plot, make_linear_axis
from workbench.views.text_metrics import estimate_text_width

_ITEM_TONES = ("conv", "math", "pool", "convert", "move", "control", "dense")


def render_size_bars(
    title: str, bars: Mapping[str, Mapping[str, int]], budget: int | None
) -> Markup:
    """Render a stacked bar for each of `bars`. They hold bytes by item; the first has all."""
    totals = {name: sum(items.values()) for name, items in bars.items()}
    max_total = max(totals.values())
    budget = budget if budget and budget <= 20 * max_total else 0
    names = [f"{name}: {format_size(total)}" for name, total in totals.items()]
    rows = [(len(bars) - index - 0.5, name) for index, name in enumerate(names)]
    axis = make_linear_axis(max(max_total, budget), format_size, 16, binary=True)
    margin = round(max(map(estimate_text_width, names))) + 12
    plot = Plot(title, axis, Axis(0, len(bars), rows), 50 + 34 * len(bars), left=margin)
    tones = dict(zip(next(iter(bars.values())), cycle(_ITEM_TONES)))
    for (middle, _), items in zip(rows, bars.values(), strict=True):
        start = 0
        for item, size in items.items():
            if size:
                span, tooltip = (start, start + size), f"{item}: {size:,} bytes"
                plot.draw_box(
                    span,
                    (middle - 0.36, middle + 0.36),
                    tooltip,
                    class_="block",
                    data_tone=tones[item],
                )
                labels = f"{item} {format_size(size)}", format_size(size)
                plot.label_box(span, middle, labels, "label", tones[item])
                start += size
    if budget:
        plot.draw_line([(budget, 0), (budget, len(bars))], "dashed", "bad")
    lines = [("bad", f"┅ budget {format_size(budget)}")] * bool(budget)
    used = [item for item in tones if any(items.get(item) for items in bars.values())]
    plot.draw_legend([*((tones[item], f"■ {item}") for item in used), *lines])
    return plot.render()
