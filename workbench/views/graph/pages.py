"""Static images of the graph, for print and for pages without the script."""

from collections.abc import Sequence
from itertools import pairwise

from markupsafe import Markup

from workbench.views.elements import render_note
from workbench.views.graph.drawing import Drawing
from workbench.views.svg_image import render_svg_download, render_svg_image

PAGE_WIDTH, PAGE_HEIGHT = 1060, 2400
MAX_PAGES = 8
_RIGHT_MARGIN = 4


def render_pages(drawings: Sequence[Drawing]) -> list[Markup | None]:
    """Render images of a few columns each, and the whole of each graph as an SVG file."""
    pages = [
        (number, drawing, *span)
        for number, drawing in enumerate(drawings)
        for span in _compute_page_spans(drawing.column_edges)
    ]
    images: list[Markup | None] = []
    is_truncated = len(pages) > MAX_PAGES
    for number, drawing, left, right in pages[:MAX_PAGES]:
        width, height = min(right - left, 3 * PAGE_WIDTH), min(drawing.height, PAGE_HEIGHT)
        is_truncated |= width < right - left or height < drawing.height
        left += (right - left - width) / 2
        content = "".join(
            tile.svg
            for tile in drawing.tiles
            if tile.right > left and tile.left < left + width and tile.top < height
        )
        if number and not left:
            images.append(render_note(f"Graph {number}"))
        box = left, 0, width + _RIGHT_MARGIN, height
        images.append(render_svg_image(content, box, f"Graph {number}", "page"))
    downloads = [
        render_svg_download(
            f"graph {number or ''}",
            "".join(tile.svg for tile in drawing.tiles),
            (0, 0, drawing.width + _RIGHT_MARGIN, drawing.height),
        )
        for number, drawing in enumerate(drawings)
    ]
    note = render_note("This is the start; the live view holds the whole graph." * is_truncated)
    return [*images, note, *downloads]


def _compute_page_spans(edges: Sequence[float]) -> list[tuple[float, float]]:
    spans: list[tuple[float, float]] = []
    for left, right in pairwise(edges):
        joins = spans and right - spans[-1][0] <= PAGE_WIDTH
        spans.append((spans.pop()[0] if joins else left, right))
    return spans
