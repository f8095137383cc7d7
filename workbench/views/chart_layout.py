"""Charts that fill their container without scaling their text.

A chart holds one layout for each of `LAYOUT_WIDTHS`, and CSS shows the widest that fits. Horizontal
positions are percentages, so that layout stretches to the real width. No script takes part.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from markupsafe import Markup

from workbench.views.breakpoints import LAYOUT_WIDTHS
from workbench.views.markup import join, tag
from workbench.views.svg_image import render_fluid_image, render_svg_download
from workbench.views.text_metrics import LINE_HEIGHT, estimate_text_width, wrap_text

MARGIN = 8
MAX_STRETCH = 1.25  # of a chart's nominal width
_DOWNLOAD_BUTTON_WIDTH = 54
_LEGEND_GAP = 12

LegendEntry = tuple[str, str]  # a tone, and a label whose first character has that tone


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def intersects(self, other: "Box") -> bool:
        return (
            self.left < other.right + 3
            and other.left < self.right + 3
            and self.top < other.bottom
            and other.top < self.bottom
        )


def estimate_text_box(x: float, y: float, text: str, style: str) -> Box:
    """Return the bounds of `text` with the classes `style`, anchored at `x` on the baseline `y`."""
    classes = style.split()
    width = estimate_text_width(text, "strong" in classes)
    left = x - width * (1 if "end" in classes else 0.5 if "middle" in classes else 0)
    return Box(left, y - 10, left + width, y + 3)


class Layout:
    """A chart's elements at one width. Coordinates are pixels at that width."""

    def __init__(self, width: int) -> None:
        self.width, self.height = width, 0.0
        self.elements: list[Markup] = []
        self.text_boxes: list[Box] = []
        # The translation and the scale that map the chart's shared marks onto this layout.
        self.area_offset, self.area_scale = (0.0, 0.0), (1.0, 1.0)

    def to_percent(self, x: float) -> str:
        return f"{round(100 * x / self.width, 2):g}%"

    def create_text(
        self, x: float, y: float, text: Any, style: str, tone: str | None = None, dx: float = 0
    ) -> Markup:
        """Return a text element. Unlike `x`, the offset `dx` does not stretch."""
        position = {"x": self.to_percent(x), "y": y, "dx": dx or None}
        return tag("text", text, **position, class_=style or None, data_tone=tone)

    def draw_text(
        self, x: float, y: float, text: str, style: str, tone: str | None = None, dx: float = 0
    ) -> None:
        self.text_boxes.append(estimate_text_box(x + dx, y, text, style))
        self.elements.append(self.create_text(x, y, text, style, tone, dx))

    def is_free(self, box: Box) -> bool:
        """Return whether `box` is inside the chart and clear of the text drawn so far."""
        is_inside = min(box.left, box.top) >= 0 and box.right <= self.width
        return (
            is_inside
            and box.bottom <= self.height
            and not any(map(box.intersects, self.text_boxes))
        )

    def draw_title(self, title: str) -> int:
        """Draw `title`, wrapped, and return the height of its lines after the first."""
        lines = wrap_text(title, self.width - MARGIN - _DOWNLOAD_BUTTON_WIDTH, is_bold=True)
        for index, line in enumerate(lines):
            self.draw_text(0, 15 + LINE_HEIGHT * index, line, "strong", dx=MARGIN)
        return LINE_HEIGHT * len(lines[1:])

    def draw_title_legend(self, title: str, entries: Sequence[LegendEntry]) -> bool:
        """Draw `entries` beside `title` if they fit, and return whether they did."""
        width = sum(estimate_text_width(label) + _LEGEND_GAP for _, label in entries)
        left = self.width - _DOWNLOAD_BUTTON_WIDTH - width
        if left < MARGIN + estimate_text_width(title, is_bold=True):
            return False
        self._draw_legend_line(entries, "100%", -_DOWNLOAD_BUTTON_WIDTH, 15, "soft end")
        return True

    def append_legend(self, entries: Sequence[LegendEntry]) -> None:
        """Draw `entries` on as many new lines at the bottom as they need."""
        max_width = self.width - 2 * MARGIN + _LEGEND_GAP
        lines: list[list[LegendEntry]] = []
        used_width = float(max_width)
        for tone, label in entries:
            for index, part in enumerate(wrap_text(label, max_width - _LEGEND_GAP)):
                width = estimate_text_width(part) + _LEGEND_GAP
                if used_width + width > max_width:
                    lines.append([])
                    used_width = 0
                lines[-1].append(("" if index else tone, part))
                used_width += width
        for line in lines:
            self.height += LINE_HEIGHT + 1
            self._draw_legend_line(line, "0", MARGIN, self.height - 5, "soft")

    def _draw_legend_line(
        self, entries: Sequence[LegendEntry], x: str, dx: int, y: float, style: str
    ) -> None:
        spans = []
        for index, (tone, label) in enumerate(entries):
            colour = {"class_": "toned", "data_tone": tone} if tone else {}
            spans += [
                tag("tspan", label[0], dx=_LEGEND_GAP if index else None, **colour),
                label[1:],
            ]
        position = {"x": x, "y": y, "transform": f"translate({dx})"}
        self.elements.append(tag("text", spans, **position, class_=style))
        self.text_boxes.append(Box(0, y - 10, self.width, y + 3))


def render_chart(
    title: str,
    lay_out: Callable[[Layout], None],
    width: int,
    marks: str = "",
    description: str | None = None,
) -> Markup:
    """Render a chart that fits any width, and its SVG download.

    Args:
        title: Names the download.
        lay_out: Draws into an empty layout, and sets its height. It is called for each width.
        width: The nominal width: that of the download, and of the coordinates in `marks`.
        marks: Shapes without text, which all layouts share and stretch.
        description: The alternative text. The default is `title`.
    """
    fitting_widths = [each for each in LAYOUT_WIDTHS if each <= width] or [LAYOUT_WIDTHS[0]]
    layouts = {each: Layout(each) for each in (*fitting_widths, width)}
    for layout in layouts.values():
        lay_out(layout)
    chosen = {each: layouts[min(each, fitting_widths[-1])] for each in LAYOUT_WIDTHS}
    content = [marks and _render_area(marks, width, chosen)]
    for each in fitting_widths:
        classes = " ".join(f"at-{low}" for low in chosen if chosen[low].width == each)
        display = None if each == fitting_widths[-1] else "none"  # until a style sheet applies
        content.append(
            tag("g", layouts[each].elements, class_=f"layout {classes}", display=display)
        )
    heights = {each: round(layout.height) for each, layout in chosen.items()}
    image = render_fluid_image(
        join(content), round(MAX_STRETCH * width), max(heights.values()), description or title
    )
    style = "".join(f"--height-{each}:{height}px;" for each, height in heights.items())
    return tag(
        "div",
        image,
        _render_download(title, layouts[width], marks),
        class_="chart",
        style=f"{style}max-width:{round(MAX_STRETCH * width)}px",
    )


def _render_area(marks: str, nominal_width: int, layouts: dict[int, Layout]) -> Markup:
    """Stretch `marks` to the image's width, then onto the plot area of the layout that shows."""
    style = "".join(
        f"--area-{each}:"
        f"translate({layout.to_percent(layout.area_offset[0])},{layout.area_offset[1]:.2f}px) "
        f"scale({layout.area_scale[0] * nominal_width / layout.width:.4f},"
        f"{layout.area_scale[1]:.4f});"
        for each, layout in layouts.items()
    )
    viewport = {"viewBox": f"0 0 {nominal_width} 100", "preserveAspectRatio": "none"}
    stretched = tag("svg", Markup(marks), width="100%", height=100, **viewport, overflow="visible")
    return tag("g", stretched, class_="area", style=style)


def _render_download(title: str, layout: Layout, marks: str) -> Markup:
    (x, y), (x_scale, y_scale) = layout.area_offset, layout.area_scale
    transform = f"translate({x:.2f} {y:.2f}) scale({x_scale:.4f} {y_scale:.4f})"
    content = join([tag("g", Markup(marks), transform=transform), layout.elements])
    return render_svg_download(title, content, (0, 0, layout.width, layout.height))
