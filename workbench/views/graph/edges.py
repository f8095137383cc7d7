"""The SVG of a level's edges. Its coordinates may hold the placeholders of `shifts.py`."""

from bisect import bisect
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from workbench.graph import Tensor
from workbench.graph.tensor import format_shape
from workbench.views.graph.layout import GraphLayout, LayoutCell, Link, Wrap
from workbench.views.graph.nodes import NodeSvg
from workbench.views.graph.shifts import CellShifts, LevelShifts, format_coordinate
from workbench.views.markup import escape_text
from workbench.views.text_metrics import estimate_text_width

PORT_INSET = 10
MAX_SHAPE_LENGTH = 28
_MAX_LABEL_WIDTH = 220
_LABEL_OFFSET = 7


class SvgFragment(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float
    svg: str


class _Label(NamedTuple):
    x: float
    x_shift: int
    y: str
    is_leftward: bool  # the preferred side
    text: str
    link: Link


def format_shape_label(tensor: Tensor) -> str:
    if not tensor.shape_known:
        return "?"
    return _format_sizes(tensor.signature or tensor.shape)


@lru_cache(1024)
def _format_sizes(shape: tuple[int | str, ...]) -> str:
    return format_shape(tuple("?" if size == -1 else size for size in shape))


@lru_cache(1024)
def _list_abbreviations(label: str) -> list[tuple[str, float]]:
    """Return `label` and shorter forms, with widths. They omit whole dimensions, never digits."""
    sizes = label.split("×")
    if len(sizes) > 1:
        sizes = [size if size.isdigit() else "?" for size in sizes]
    prefixes = [[*sizes[:count], "…"] for count in range(min(len(sizes) - 1, 14), 0, -1)]
    texts = label, *map("×".join, (sizes, *prefixes))
    return [(text, estimate_text_width(text)) for text in texts if len(text) <= MAX_SHAPE_LENGTH]


def format_bundle_label(tensors: Sequence[Tensor]) -> str:
    return format_shape_label(tensors[0]) if len(tensors) == 1 else f"{len(tensors):,} tensors"


def draw_stub(distant_tensors: list[Tensor]) -> NodeSvg:
    """Draw a stub in place of the edges into a node that are too long to draw."""
    label = (
        f"tensor {distant_tensors[0].index}"
        if len(distant_tensors) == 1
        else f"{len(distant_tensors):,} more"
    )
    content = (
        f'<path d="M{PORT_INSET} -14V0"/>{_draw_arrow(str(PORT_INSET), "0")}'
        f'<text x="{PORT_INSET + 5}" y="-6">{label}</text>'
    )
    return NodeSvg(f'class="edge stub" data-tensor="{distant_tensors[0].index}"', content)


def _draw_arrow(x: str, y: str) -> str:
    return f'<path class="tip" d="M{x} {y}l-3 -5h6z"/>'


def _compute_ports(cell: LayoutCell, others: list[LayoutCell], is_wrapped: bool) -> list[float]:
    """Return the x at which the edge to each of `others`, left to right, meets `cell`."""
    if not cell.is_node or len(others) == 1:
        return [cell.x] * len(others)
    half_width = cell.width / 2 - PORT_INSET
    nearest = [min(max(other.x, cell.x - half_width), cell.x + half_width) for other in others]
    if not is_wrapped and len(set(nearest)) == len(others):
        return nearest
    return [
        cell.x + half_width * ((2 * index + 1) / len(others) - 1) for index in range(len(others))
    ]


def _compute_endpoints(
    links: list[Link], is_wrapped: bool
) -> tuple[dict[Link, float], dict[Link, float]]:
    """Return the x at which each link leaves its upper cell, and the x at its lower cell."""
    leaving: dict[LayoutCell, list[Link]] = {}
    arriving: dict[LayoutCell, list[Link]] = {}
    for link in sorted(links, key=lambda link: (link.upper.x, link.lower.x)):
        leaving.setdefault(link.upper, []).append(link)
        arriving.setdefault(link.lower, []).append(link)
    starts: dict[Link, float] = {}
    ends: dict[Link, float] = {}
    for cell, group in leaving.items():
        ports = _compute_ports(cell, [link.lower for link in group], False)
        starts.update(zip(group, [cell.x] * len(group) if is_wrapped else ports, strict=True))
    for cell, group in arriving.items():
        ports = _compute_ports(cell, [link.upper for link in group], is_wrapped)
        ends.update(zip(group, ports, strict=True))
    return starts, ends


def draw_links(
    links: list[Link],
    layout: GraphLayout,
    shifts: LevelShifts,
    wire_labels: Sequence[str],
    badged: Container[LayoutCell],
) -> Iterator[tuple[int, SvgFragment]]:
    """Yield the wire index and the paths and label of each link that leaves one row."""
    starts, ends = _compute_endpoints(links, any(link.upper in layout.wraps for link in links))
    labels = _fit_labels(_collect_labels(links, ends, layout, shifts, wire_labels, badged), layout)
    for link in links:
        wire, upper, lower = link
        wrap, x0, x1 = layout.wraps.get(upper), starts[link], ends[link]
        content = _draw_link_path(link, x0, x1, shifts[upper], shifts[lower], wrap)
        content += labels.get(link, "")
        top, bottom = (wrap.head, wrap.foot) if wrap else (upper.y, lower.row_bottom)
        left, right = min(x0, x1) - _MAX_LABEL_WIDTH, max(x0, x1) + _MAX_LABEL_WIDTH
        yield wire, SvgFragment(left, top, right, bottom, content)


def _draw_link_path(
    link: Link, x0: float, x1: float, above: CellShifts, below: CellShifts, wrap: Wrap | None
) -> str:
    _, upper, lower = link
    start_x, end_x = format_coordinate(x0, above.x), format_coordinate(x1, below.x)
    row_bottom = format_coordinate(upper.row_bottom, above.row_bottom)
    start_y = format_coordinate(upper.y + upper.height, above.bottom) if upper.is_node else None
    path = f"M{start_x} {start_y or row_bottom}"
    if wrap:
        path += (
            f"V{format_coordinate(wrap.foot - 5, above.row_bottom)}q0 5 5 5"
            f"H{format_coordinate(wrap.gutter - 5, above.gutter)}q5 0 5 -5"
            f"V{wrap.head + 5:.0f}q0 -5 5 -5H{format_coordinate(x1 - 5, below.x)}q5 0 5 5"
        )
    elif start_x != end_x:
        bend = lower.y - 4 * lower.is_node
        middle = (upper.row_bottom + bend) / 2
        path += (
            f"V{row_bottom}C{start_x} {format_coordinate(middle + 2, below.top)} "
            f"{end_x} {format_coordinate(middle - 2, below.top)} "
            f"{end_x} {format_coordinate(bend, below.top)}"
        )
    if not lower.is_node:
        return f'<path d="{path}V{format_coordinate(lower.row_bottom, below.row_bottom)}"/>'
    arrow = _draw_arrow(end_x, format_coordinate(lower.y, below.top))
    return f'<path d="{path}V{format_coordinate(lower.y - 4, below.top)}"/>{arrow}'


def _collect_labels(
    links: list[Link],
    ends: dict[Link, float],
    layout: GraphLayout,
    shifts: LevelShifts,
    wire_labels: Sequence[str],
    badged: Container[LayoutCell],
) -> Iterator[_Label]:
    """Yield one label under each node, or one at each edge's end if the node's shapes differ."""
    leaving: dict[LayoutCell, dict[Link, str]] = {}
    for link in links:
        if link.upper.is_node:
            leaving.setdefault(link.upper, {})[link] = wire_labels[link.wire]
    for upper, texts in leaving.items():
        is_wrapped = upper in layout.wraps
        if len(set(texts.values())) == 1:
            link, text = next(iter(texts.items()))
            heading = sum(other.x - upper.x for other in upper.below)
            # A badge occupies the space to the right of an edge.
            is_leftward = is_wrapped or heading > 1 or (heading > -1 and link.lower in badged)
            y = format_coordinate(upper.y + upper.height + 14, shifts[upper].bottom)
            yield _Label(upper.x, shifts[upper].x, y, is_leftward, text, link)
            continue
        for link, text in texts.items():
            if link.lower.is_node and not is_wrapped:
                below = shifts[link.lower]
                y = format_coordinate(link.lower.y - 7, below.top)
                yield _Label(ends[link], below.x, y, upper.x > ends[link], text, link)


def _fit_labels(labels: Iterable[_Label], layout: GraphLayout) -> dict[Link, str]:
    """Return the SVG of each of one row's labels that fits between its neighbours."""
    ordered = sorted(labels, key=lambda label: label.x)
    if not ordered:
        return {}
    column = bisect(layout.column_edges, ordered[0].x)
    left, column_right = layout.column_edges[column - 1 : column + 1]
    svgs = {}
    for label, right in zip(
        ordered, [*(label.x for label in ordered[1:]), column_right], strict=True
    ):
        room = {True: label.x - left, False: right - label.x}
        choices = (
            (text, width, is_leftward)
            for text, width in _list_abbreviations(label.text)
            for is_leftward in (label.is_leftward, not label.is_leftward)
            if width + _LABEL_OFFSET + 2 <= room[is_leftward]
        )
        text, width, is_leftward = next(choices, ("", 0, True))
        left = label.x if is_leftward else label.x + _LABEL_OFFSET + width + 4
        x = label.x - _LABEL_OFFSET if is_leftward else label.x + _LABEL_OFFSET
        position = f'x="{format_coordinate(x, label.x_shift)}" y="{label.y}"'
        if text:
            alignment = ' class="end"' * is_leftward
            svgs[label.link] = f"<text{alignment} {position}>{escape_text(text)}</text>"
    return svgs
