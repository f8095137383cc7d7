"""A small SVG plot whose marks take their colours from the theme and can select ops."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from markupsafe import Markup

from workbench.utils.formatting import shorten_text
from workbench.views.chart_layout import MARGIN, Layout, LegendEntry, render_chart
from workbench.views.markup import encode_json_attribute, tag
from workbench.views.plot_layout import Dot, Label, PlotLayout
from workbench.views.text_metrics import LINE_HEIGHT, estimate_text_width, truncate_text

WIDTH = 960
_MIN_COLUMN_WIDTH = 4  # at the full layout width, for a column to show without an outline
_MAX_BAR_LABEL_LENGTH = 60


class Axis(NamedTuple):
    """Maps `low`..`high`, after `transform`, onto 0..1."""

    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    transform: Callable[[float], float] = float

    def normalize(self, value: float) -> float:
        low, high = self.transform(self.low), self.transform(self.high)
        return (self.transform(min(max(value, self.low), self.high)) - low) / (high - low)


def round_step(minimum: float) -> float:
    power = 10 ** math.floor(math.log10(minimum))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= minimum)


def make_linear_axis(
    maximum: float, label: Callable[[float], str], min_step: float = 0, binary: bool = False
) -> Axis:
    """Make an axis from zero to just over `maximum`, with round or power-of-two ticks."""
    maximum = maximum or min_step or 1
    approximate_step = max(maximum / 4.5, min_step)
    step = 2 ** math.ceil(math.log2(approximate_step)) if binary else round_step(approximate_step)
    high = maximum * 1.12
    ticks = [(step * i, label(step * i) if i else "0") for i in range(int(high / step) + 1)]
    return Axis(0, high, ticks)


def make_range_axis(low: float, high: float, label: Callable[[float], str]) -> Axis:
    """Make an axis just past `low` and `high`, for changes too small to see from zero."""
    span = max(high - low, high / 20) or 1
    step = round_step(span / 4)
    middle = (low + high) / 2
    low, high = max(0, middle - 0.62 * span), middle + 0.68 * span
    tick_indices = range(math.ceil(low / step), math.floor(high / step) + 1)
    return Axis(low, high, [(step * i, label(step * i) if i else "0") for i in tick_indices])


def make_log_axis(low: float, high: float, label: Callable[[float], str]) -> Axis:
    """Make an axis of whole decades around positive `low`..`high`."""
    first = math.floor(math.log10(low))
    last = max(math.ceil(math.log10(high)), first + 1)
    powers = range(first, last + 1, math.ceil((last - first) / 6))
    return Axis(10.0**first, 10.0**last, [(10.0**p, label(10.0**p)) for p in powers], math.log10)


def _make_op_axis(ops: Sequence[int]) -> Axis:
    """Make an axis on which column `i`, from i to i + 1, is `ops[i]`."""
    step = int(round_step(max(1, len(ops) / 18)))
    return Axis(0, max(len(ops), 1), [(i + 0.5, str(ops[i])) for i in range(0, len(ops), step)])


class Plot:
    """Marks are positioned in the axes' units, and text in pixels at the nominal `width`.

    The plot is shown at its container's width: `marks` stretch, while text and dots keep their size
    and are laid out again. Plots of equal `width` and `left` have aligned columns.
    """

    def __init__(
        self,
        title: str,
        x: Axis,
        y: Axis,
        height: int,
        width: int = WIDTH,
        left: int = 66,
        top: int = 26,
    ) -> None:
        self.title, self.axes = title, (x, y)
        self.width, self.height = width, height
        self.left, self.right = left, width - 12
        self.top, self.bottom = top, height - (24 if x.ticks else 8)
        self.labels: list[Label] = []
        self.dots: list[Dot] = []
        self.legend: list[LegendEntry] = []
        self.lower_legend: list[LegendEntry] = []
        self.x_ticks = [(self.to_pixel_x(value), label) for value, label in x.ticks]
        y_ticks = [(self.to_pixel_y(value), label) for value, label in y.ticks]
        gaps = [abs(first - second) for (first, _), (second, _) in pairwise(y_ticks)]
        self.y_ticks = y_ticks[:: math.ceil((LINE_HEIGHT - 1) / max(min(gaps, default=height), 1))]
        self.marks: list[str] = [
            f'<path class="grid" d="M{left} {position:.1f}H{self.right}"/>'
            for position, _ in self.y_ticks
        ]

    def to_pixel_x(self, value: float) -> float:
        return self.left + (self.right - self.left) * self.axes[0].normalize(value)

    def to_pixel_y(self, value: float) -> float:
        return self.bottom - (self.bottom - self.top) * self.axes[1].normalize(value)

    def draw_text(
        self, x: float, y: float, text: str, style: str, tone: str | None = None, dx: float = 0
    ) -> None:
        """Draw `text` at (`x`, `y`) in pixels, plus an offset `dx` that does not stretch.

        It moves by up to two lines to avoid earlier text, and is omitted where that fails.
        """
        self.labels.append(Label(x, y, (text,), style, tone, dx))

    def annotate_point(self, x: float, y: float, text: str, tone: str | None = None) -> None:
        """Draw `text` just above a data point, clamped to the plot area."""
        style = "halo middle strong" + " toned" * bool(tone)
        baseline = max(self.to_pixel_y(y) - 5, self.top + 8)
        self.draw_text(self.to_pixel_x(x), baseline, text, style, tone)

    def label_box(
        self,
        xs: tuple[float, float],
        y: float,
        texts: Sequence[str],
        style: str,
        tone: str | None = None,
    ) -> None:
        """Draw the first of `texts` that fits between the data values `xs`, centred on `y`."""
        left, right = map(self.to_pixel_x, xs)
        position = (left + right) / 2, self.to_pixel_y(y) + 4
        self.labels.append(
            Label(*position, tuple(texts), f"middle {style}", tone, max_width=right - left)
        )

    def draw_box(
        self, xs: tuple[float, float], ys: tuple[float, float], tooltip: str = "", **attributes: Any
    ) -> None:
        (left, right), (bottom, top) = map(self.to_pixel_x, xs), map(self.to_pixel_y, ys)
        title = tag("title", tooltip) if tooltip else None
        size = {"width": max(right - left, 0.5), "height": max(bottom - top, 1.0)}
        self.marks.append(tag("rect", title, x=left, y=top, **size, **attributes))

    def draw_x_grid(self) -> None:
        """Draw a vertical grid line at each tick of the x axis."""
        lines = (
            f"M{self.to_pixel_x(value):.1f} {self.top}V{self.bottom}"
            for value, _ in self.axes[0].ticks
        )
        self.marks.append(tag("path", d="".join(lines), class_="grid"))

    def draw_columns(
        self, values: Iterable[float], tones: Iterable[str], style: str = "toned"
    ) -> None:
        """Draw a bar for each op, as one path per tone. Zero and NaN get no bar."""
        pitch = self.to_pixel_x(1) - self.to_pixel_x(0)
        width = min(max(pitch * 0.8, 0.6), 56)
        # A narrow layout scales columns down, but not their outline.
        style += " outlined" * (width < _MIN_COLUMN_WIDTH)
        paths = defaultdict(list)
        for index, (value, tone) in enumerate(zip(values, tones, strict=True)):
            if value > 0:
                left, top = self.left + (index + 0.5) * pitch - width / 2, self.to_pixel_y(value)
                height = max(self.bottom - top, 1)
                paths[tone].append(
                    f"M{left:.1f} {self.bottom}v-{height:.1f}h{width:.1f}V{self.bottom}z"
                )
        for tone, path in paths.items():
            self.marks.append(tag("path", d="".join(path), class_=style, data_tone=tone))

    def draw_strip(self, tones: Sequence[str | None]) -> None:
        """Draw a band under the x axis with one tone per op, or none."""
        start = 0
        for tone, run in groupby(tones):
            left, start = self.to_pixel_x(start), start + len(list(run))
            if tone:
                geometry = {
                    "x": left,
                    "y": self.bottom + 2,
                    "width": max(self.to_pixel_x(start) - left, 1.5),
                }
                self.marks.append(tag("rect", **geometry, height=4, class_="toned", data_tone=tone))

    def draw_line(
        self, points: Iterable[tuple[float, float]], style: str, tone: str | None = None
    ) -> None:
        path = "L".join(f"{self.to_pixel_x(x):.1f} {self.to_pixel_y(y):.1f}" for x, y in points)
        self.marks.append(
            tag("path", d=path and f"M{path}", class_=f"trace {style}", data_tone=tone)
        )

    def draw_dot(
        self, x: float, y: float, radius: float, tooltip: str, style: str, tone: str
    ) -> None:
        self.dots.append(Dot(self.to_pixel_x(x), self.to_pixel_y(y), radius, tooltip, style, tone))

    def link_ops(
        self, ops: Sequence[int], tooltips: Sequence[str], column_name: str = "op"
    ) -> None:
        """Make each column select its op. A dot or a bar that names an op takes precedence."""
        if self.axes[0].ticks:
            self.draw_text(self.left, self.height - 6, column_name, "soft end", dx=-10)
        if ops:
            data = encode_json_attribute({"ops": list(ops), "tips": list(tooltips)})
            x, y = self.axes
            spans = (x.low, x.high), (y.low, y.high)
            self.draw_box(*spans, class_="track", fill="transparent", data_track=data)

    def draw_legend(self, entries: Sequence[LegendEntry], below: bool = False) -> None:
        """Draw (tone, "■ label") entries, beside the title if they fit. Only "■" is coloured."""
        (self.lower_legend if below else self.legend).extend(entries)

    def render(self) -> Markup:
        marks = "".join(self.marks)
        return render_chart(
            self.title, lambda layout: PlotLayout(self, layout).draw(), self.width, marks
        )


def create_op_plot(
    title: str,
    ops: Sequence[int],
    tooltips: Sequence[str],
    y: Axis,
    is_lane: bool,
    is_tall: bool = False,
    column_name: str = "op",
) -> Plot:
    """Create a plot with a column per op. Lanes stack under the graph; a tall one has ticks."""
    x = _make_op_axis(ops)
    if not is_lane:
        plot = Plot(title, x, y, 260 if is_tall else 160)
    elif is_tall:
        plot = Plot(title, x, y, 112, top=23)
    else:
        plot = Plot(title, x._replace(ticks=()), y, 58, top=23)
    plot.link_ops(ops, tooltips, column_name)
    return plot


class Bar(NamedTuple):
    label: str
    value: float
    value_label: str
    tone: str
    op: int | None = None


def render_bar_chart(title: str, bars: Sequence[Bar], width: int = 508) -> Markup:
    """Render labelled horizontal bars. Where labels would crowd them, each goes above its bar."""
    description = "; ".join(f"{bar.label} {bar.value_label}" for bar in bars)
    return render_chart(
        title, lambda layout: _lay_out_bars(layout, title, bars), width, description=description
    )


def _lay_out_bars(layout: Layout, title: str, bars: Sequence[Bar]) -> None:
    labels = [
        truncate_text(shorten_text(bar.label, _MAX_BAR_LABEL_LENGTH), layout.width - 2 * MARGIN)
        for bar in bars
    ]
    left = 2 * MARGIN + max(map(estimate_text_width, labels), default=0)
    value_width = max((estimate_text_width(bar.value_label) for bar in bars), default=0)
    right = layout.width - value_width - 12
    is_stacked = right - left < 0.22 * layout.width
    left, pitch = (MARGIN, 24 + LINE_HEIGHT) if is_stacked else (left, 22)
    top = 24 + layout.draw_title(title)
    layout.height = top + pitch * len(bars)
    values = [float(bar.value) if math.isfinite(bar.value) else 0.0 for bar in bars]
    low, high = min([0.0, *values]), max([0.0, *values])
    scale = max(right - left, 1) / (high - low or 1)
    zero = left - low * scale
    if low < 0:
        x = layout.to_percent(zero)
        ends = {"x1": x, "x2": x, "y1": top - 2, "y2": layout.height - 2}
        layout.elements.append(tag("line", **ends, class_="trace", data_tone="none"))
    for row, (bar, label, value) in enumerate(zip(bars, labels, values, strict=True)):
        row_top, baseline = top + row * pitch - 2, top + (row + 1) * pitch - 9
        start, length = zero + min(value, 0) * scale, max(abs(value) * scale, 1)
        geometry = {"x": layout.to_percent(start), "width": layout.to_percent(length)}
        children = [
            tag("title", bar.label),
            tag("rect", y=row_top, width="100%", height=pitch, rx=4, class_="row"),
            layout.create_text(0, baseline - LINE_HEIGHT - 2, label, "", dx=MARGIN)
            if is_stacked
            else layout.create_text(left, baseline, label, "end", dx=-MARGIN),
            tag("rect", **geometry, y=baseline - 11, height=14, rx=2, class_="toned"),
            layout.create_text(start + length, baseline, bar.value_label, "soft", dx=6),
        ]
        layout.elements.append(tag("g", children, data_tone=bar.tone, data_op=bar.op))
