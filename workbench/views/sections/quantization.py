"""The card of a quantized model, with the trade-off that a search measured."""

import math
from collections.abc import Callable

from markupsafe import Markup

from workbench.analysis.diff.metrics import LOST_SIGNAL_DB
from workbench.analysis.tables import count_weight_bytes
from workbench.transforms.quantize.result import QuantizeResult
from workbench.transforms.quantize.search import Mix, SearchResult
from workbench.views.amounts import format_size
from workbench.views.elements import render_figures, render_summary, render_table_section
from workbench.views.markup import join, tag
from workbench.views.plot import Axis, Plot, make_range_axis, round_step
from workbench.views.registry import render_result

_CHART_WIDTH, _CHART_HEIGHT = 470, 230
_TONES = {"chosen": "good", "costs more": "plain", "too noisy": "math"}  # the other verdicts: "bad"


@render_result.register(QuantizeResult)
def render_quantize_result(result: QuantizeResult) -> Markup:
    figures = {}
    if result.accuracy.retained.outputs.errors.size:
        figures["Output SNR"] = f"{result.snr_db:.1f} dB"
    if result.saturating_types:
        figures["Logits' SNR"] = f"{result.logit_snr_db:.1f} dB"
    figures["Weights"] = format_size(count_weight_bytes(result.network.main.tensors))
    if search := result.search:
        figures["RAM"] = format_size(search.chosen.cost.ram_bytes)
        if search.chosen.cost.cycles:
            figures["Latency, estimated"] = result.format_cycles(search.chosen.cost.cycles)
    tone = "bad" if result.snr_db < LOST_SIGNAL_DB else "good" if search else "none"
    return join(
        [
            render_summary(
                "\n".join([result.describe_accuracy(), *result.describe_search()]), tone=tone
            ),
            render_figures(figures),
            search and _render_tradeoff(result, search),
            render_summary("\n".join(result.describe_changes()), result.network.provenance_notes),
            render_table_section(result.table, "Ops"),
        ]
    )


def _render_tradeoff(result: QuantizeResult, search: SearchResult) -> Markup:
    charts = [_render_chart(result, search, "RAM", lambda mix: mix.cost.ram_bytes, 1024, "KiB")]
    if all(mix.cost.cycles for mix in search.mixes):
        clock_hz = search.target.clock_hz
        unit = (clock_hz / 1e3, "ms") if clock_hz else (1e6, "M cycles")
        charts.append(
            _render_chart(
                result, search, "estimated latency", lambda mix: mix.cost.cycles or 0, *unit
            )
        )
    if any(mix.int4_op_count for mix in search.mixes):
        charts.append(
            _render_chart(
                result, search, "estimated flash", lambda mix: mix.cost.flash_bytes, 1024, "KiB"
            )
        )
    return join(
        [
            tag("div", charts, class_="beside"),
            render_table_section(result.tradeoff, "Measured mixes", is_open=True),
        ]
    )


def _render_chart(
    result: QuantizeResult,
    search: SearchResult,
    cost_name: str,
    get_cost: Callable[[Mix], float],
    unit_size: float,
    unit: str,
) -> Markup:
    """Plot each mix's SNR against one of its costs. An infinite SNR lies on the chart's edge."""
    costs = [get_cost(mix) / unit_size for mix in search.mixes]
    snrs_db = [search.min_snr_db, *(mix.snr_db for mix in search.mixes)]
    x = make_range_axis(
        min(costs), max(costs), "{:,.4g}".format if max(costs) < 1000 else "{:,.0f}".format
    )
    title = f"SNR against {cost_name} ({unit})"
    plot = Plot(title, x, _make_snr_axis(snrs_db), _CHART_HEIGHT, _CHART_WIDTH, left=56)
    plot.draw_line([(x.low, search.min_snr_db), (x.high, search.min_snr_db)], "dashed", "good")
    plot.draw_line(zip(costs, snrs_db[1:], strict=True), "", "none")
    legend, points = {}, zip(search.mixes, costs, strict=True)
    for mix, cost in sorted(points, key=lambda point: point[0] is search.chosen):  # on top
        verdict = result.get_verdict(mix)
        tone = _TONES.get(verdict, "bad")
        legend[verdict] = tone
        tooltip = f"{mix.name}: {mix.snr_db:.1f} dB, {cost:,.1f} {unit}, {verdict}"
        plot.draw_dot(cost, mix.snr_db, 6 if mix is search.chosen else 4, tooltip, "toned", tone)
    label_y = plot.to_pixel_y(search.min_snr_db) + 14
    plot.draw_text(plot.right, label_y, f"at least {search.min_snr_db:g} dB", "soft end halo")
    plot.draw_legend([(tone, f"● {verdict}") for verdict, tone in legend.items()], below=True)
    return plot.render()


def _make_snr_axis(snrs_db: list[float]) -> Axis:
    finite = list(filter(math.isfinite, snrs_db))
    step = round_step(max((max(finite) - min(finite)) / 4, 1))
    first, last = math.floor(min(finite) / step - 0.4), math.ceil(max(finite) / step + 0.2)
    ticks = [(step * index, f"{step * index:g} dB") for index in range(first, last + 1)]
    return Axis(step * first, step * last, ticks)
