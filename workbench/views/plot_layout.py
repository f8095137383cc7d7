"""Lays out the text and the dots of a plot for one width."""

import math
from itertools import count, pairwise
from typing import NamedTuple, Protocol

from workbench.views.chart_layout import MARGIN, Layout, LegendEntry, estimate_text_box
from workbench.views.markup import tag
from workbench.views.text_metrics import (
    LINE_HEIGHT,
    estimate_text_width,
    truncate_text,
    wrap_text,
)

_MAX_LEFT_FRACTION = 0.42  # of the width, for the labels of the y axis
_TICK_GAP = 10


class Label(NamedTuple):
    """Text at a position in nominal pixels. With `max_width`, the first of `texts` that fits."""

    x: float
    y: float
    texts: tuple[str, ...]
    style: str
    tone: str | None
    dx: float = 0
    max_width: float | None = None


class Dot(NamedTuple):
    """A circle at a position in nominal pixels."""

    x: float
    y: float
    radius: float
    tooltip: str
    style: str
    tone: str


class PlotContent(Protocol):
    """What a plot holds besides its marks. Positions are in nominal pixels."""

    title: str
    width: int
    height: int
    left: int
    right: int
    top: int
    bottom: int
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    labels: list[Label]
    dots: list[Dot]
    legend: list[LegendEntry]
    lower_legend: list[LegendEntry]


class PlotLayout:
    """Maps the nominal pixels of `plot` to those of `layout`. Only the plot area stretches."""

    def __init__(self, plot: PlotContent, layout: Layout) -> None:
        self.plot, self.layout = plot, layout
        label_width = max((estimate_text_width(text) for _, text in plot.y_ticks), default=0)
        self.left = min(max(plot.left, label_width + 10), _MAX_LEFT_FRACTION * layout.width)
        self.right = layout.width - (plot.width - plot.right)
        self.x_scale = (self.right - self.left) / (plot.right - plot.left)
        self.y_labels = [wrap_text(text, self.left - 9) for _, text in plot.y_ticks]
        # Rows grow until their wrapped labels fit.
        line_count = max(map(len, self.y_labels), default=1)
        row_height = (plot.bottom - plot.top) / max(len(self.y_labels), 1)
        self.y_scale = max(1, (LINE_HEIGHT * line_count + 6) / row_height) if line_count > 1 else 1
        self.top = plot.top + layout.draw_title(plot.title)
        self.bottom = self.top + self.y_scale * (plot.bottom - plot.top)

    def map_x(self, x: float) -> float:
        if x < self.plot.left:
            return x * self.left / self.plot.left
        overshoot = max(x - self.plot.right, 0)
        return self.left + self.x_scale * (x - overshoot - self.plot.left) + overshoot

    def map_y(self, y: float) -> float:
        overshoot = max(y - self.plot.bottom, 0)
        return self.top + self.y_scale * (y - overshoot - self.plot.top) + overshoot

    def _map_baseline(self, y: float) -> float:
        """Map the middle of a line of text, since its height does not grow with the rows."""
        return self.map_y(y - 4) + 4

    def draw(self) -> None:
        plot, layout = self.plot, self.layout
        layout.height = self.map_y(plot.height)
        layout.area_scale = self.x_scale, self.y_scale
        layout.area_offset = (
            self.left - self.x_scale * plot.left,
            self.top - self.y_scale * plot.top,
        )
        for dot in plot.dots:
            center = {"cx": layout.to_percent(self.map_x(dot.x)), "cy": self.map_y(dot.y)}
            style = {"class_": dot.style, "data_tone": dot.tone}
            layout.elements.append(
                tag("circle", tag("title", dot.tooltip), **center, r=dot.radius, **style)
            )
        self._draw_y_ticks()
        self._draw_x_ticks()
        is_beside = bool(plot.legend) and layout.draw_title_legend(plot.title, plot.legend)
        for label in plot.labels:
            if label.max_width is None:
                self._draw_free_label(label)
            else:
                self._draw_fitted_label(label, label.max_width * self.x_scale)
        layout.append_legend([*([] if is_beside else plot.legend), *plot.lower_legend])

    def _draw_y_ticks(self) -> None:
        for (position, _), lines in zip(self.plot.y_ticks, self.y_labels, strict=True):
            y = self.map_y(position) + 4 - LINE_HEIGHT * (len(lines) - 1) / 2
            for index, line in enumerate(lines):
                self.layout.draw_text(self.left, y + LINE_HEIGHT * index, line, "soft end", dx=-8)

    def _draw_x_ticks(self) -> None:
        """Draw every n-th tick, for the smallest n at which the labels are apart."""
        y, ticks = self.layout.height - 6, []
        for position, text in self.plot.x_ticks:
            x, half_width = self.map_x(position), estimate_text_width(text) / 2
            dx = min(0, self.layout.width - 1 - x - half_width)
            ticks.append((x, dx, half_width, text))
        for stride in count(1):
            if all(
                x + dx + half + _TICK_GAP <= next_x + next_dx - next_half
                for (x, dx, half, _), (next_x, next_dx, next_half, _) in pairwise(ticks[::stride])
            ):
                break
        for x, dx, _, text in ticks[::stride]:
            self.layout.draw_text(x, y, text, "soft middle", dx=dx)

    def _draw_fitted_label(self, label: Label, max_width: float) -> None:
        x, y = self.map_x(label.x), self._map_baseline(label.y)
        for text in label.texts:
            box = estimate_text_box(x, y, text, label.style)
            if box.right - box.left + 2 <= max_width and self.layout.is_free(box):
                self.layout.draw_text(x, y, text, label.style, label.tone)
                return

    def _draw_free_label(self, label: Label) -> None:
        """Draw `label` at the nearest free position, if there is one within two lines."""
        x, y, dx, style = self.map_x(label.x), self._map_baseline(label.y), label.dx, label.style
        classes = style.split()
        text = truncate_text(label.texts[0], self.layout.width - 2 * MARGIN, "strong" in classes)
        box = estimate_text_box(x + dx, y, text, style)
        if dx > 0 and box.right > self.layout.width and not {"end", "middle"} & {*classes}:
            dx, style = -dx, f"{style} end"  # to the other side of its point
            box = estimate_text_box(x + dx, y, text, style)
        min_left = self.left if self.left <= x + dx else 0
        shift = min(max(0, min_left - box.left), math.floor(self.layout.width - 2 - box.right))
        for line_offset in (0, -1, 1, -2, 2):
            baseline = y + LINE_HEIGHT * line_offset
            if self.layout.is_free(estimate_text_box(x + dx + shift, baseline, text, style)):
                self.layout.draw_text(x, baseline, text, style, label.tone, dx + shift)
                return
