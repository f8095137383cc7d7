"""A layered (Sugiyama) layout of an acyclic graph, wrapped into columns.

Networks are deep and narrow. Wrapping puts five or six times as many ops on a screen.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

NODE_HEIGHT = 34
COLUMN_HEIGHT = 500
SHORT_COLUMN_HEIGHT = 250  # leaves room for the lanes in a window that is 768 px high
ROW_GAP = 20
NODE_GAP = 18
LANE_GAP = 12
WRAP_GAP = 5  # between the lines that lead from one column to the next
MARGIN = 12
MAX_WRAPPED_EDGES = 24  # a column does not end at a row that more edges than this leave
LANE_CELLS_PER_NODE = 8  # bounds the work; the longest edges past it are drawn as stubs


class TensorEdge(NamedTuple):
    """One tensor, from the node that writes it to the later nodes that read it."""

    source: int
    targets: list[int]


@dataclass(eq=False, slots=True)
class LayoutCell:
    """A node, or a virtual node of a long edge. `x` is its centre and `y` its top."""

    width: float
    height: float
    is_node: bool
    row: int
    x: float = 0.0
    y: float = 0.0
    row_bottom: float = 0.0
    above: list[LayoutCell] = field(default_factory=list)
    below: list[LayoutCell] = field(default_factory=list)


class Link(NamedTuple):
    """The segment of an edge from one row to the next."""

    wire: int
    upper: LayoutCell
    lower: LayoutCell


class Wrap(NamedTuple):
    """The route from the bottom of a column, up the gutter, to the top of the next."""

    foot: float
    gutter: float
    head: float


@dataclass
class GraphLayout:
    nodes: list[LayoutCell]
    links: list[list[Link]]  # by upper row
    stubs: dict[int, list[int]]  # node → the wires into it that are too long to draw
    wraps: dict[LayoutCell, Wrap]  # by upper cell
    column_edges: list[float]  # from 0 to the width
    column_heights: list[float]
    columns: list[list[list[LayoutCell]]]  # the cells of each row of each column, left to right


def lay_out(
    sizes: Sequence[tuple[float, float]],
    wires: Sequence[TensorEdge],
    input_count: int,
    column_height: int = COLUMN_HEIGHT,
    top: int = MARGIN,
) -> GraphLayout:
    """Position topologically ordered nodes of `sizes` (width, height), below `top`.

    The first `input_count` nodes are the inputs.
    """
    ranks = _assign_ranks(len(sizes), wires, input_count)
    nodes = [LayoutCell(*size, True, rank) for size, rank in zip(sizes, ranks, strict=True)]
    rows: list[list[LayoutCell]] = [[] for _ in range(max(ranks, default=-1) + 1)]
    for node in nodes:
        rows[node.row].append(node)
    links, stubs = _insert_virtual_nodes(wires, nodes, rows)
    _reduce_crossings(rows)
    columns = [
        rows[start:end] for start, end in pairwise([0, *_choose_column_ends(rows, column_height)])
    ]
    for column in columns:
        _assign_x_coordinates(column)
    return GraphLayout(nodes, links, stubs, *_wrap_columns(columns, top), columns)


def _assign_ranks(count: int, wires: Sequence[TensorEdge], input_count: int) -> list[int]:
    successors: list[list[int]] = [[] for _ in range(count)]
    for wire in wires:
        successors[wire.source] += wire.targets
    ranks = [0] * count
    net_degree = [0] * count  # outgoing edges minus incoming edges
    for wire in wires:
        net_degree[wire.source] += bool(wire.targets)
        for target in wire.targets:
            net_degree[target] -= 1
    depends_on_input = [node < input_count for node in range(count)]
    for node, targets in enumerate(successors):
        for target in targets:
            ranks[target] = max(ranks[target], ranks[node] + 1)
            depends_on_input[target] |= depends_on_input[node]
    # Inputs, splits, and ops on constants alone sit just above their first reader.
    for node in reversed(range(count)):
        if successors[node] and (net_degree[node] > 0 or not depends_on_input[node]):
            ranks[node] = min(ranks[target] for target in successors[node]) - 1
    return ranks


def _insert_virtual_nodes(
    wires: Sequence[TensorEdge], nodes: list[LayoutCell], rows: list[list[LayoutCell]]
) -> tuple[list[list[Link]], dict[int, list[int]]]:
    """Link adjacent rows. Each edge gets one chain of virtual nodes, which its targets share."""
    links: list[list[Link]] = [[] for _ in rows]
    stubs: dict[int, list[int]] = {}
    remaining_cells = 2000 + LANE_CELLS_PER_NODE * len(nodes)
    lanes = [[nodes[wire.source]] for wire in wires]

    def add_link(wire: int, upper: LayoutCell, lower: LayoutCell) -> None:
        upper.below.append(lower)
        lower.above.append(upper)
        links[upper.row].append(Link(wire, upper, lower))

    shortest_first = sorted(
        (nodes[target].row - nodes[wire.source].row, index, target)
        for index, wire in enumerate(wires)
        for target in wire.targets
    )
    for span, wire, target in shortest_first:
        lane = lanes[wire]
        if span - len(lane) > remaining_cells:
            stubs.setdefault(target, []).append(wire)
            continue
        while len(lane) < span:
            cell = LayoutCell(0, 0, False, lane[-1].row + 1)
            rows[cell.row].append(cell)
            add_link(wire, lane[-1], cell)
            lane.append(cell)
            remaining_cells -= 1
        add_link(wire, lane[span - 1], nodes[target])
    return links, stubs


def _reduce_crossings(rows: list[list[LayoutCell]]) -> None:
    """Reduce crossings by the barycentre heuristic, sweeping down and up."""
    crowded = [row for row in rows if len(row) > 1]

    def assign_positions(row: list[LayoutCell]) -> None:
        for index, cell in enumerate(row):
            cell.x = (index + 0.5) / len(row) - 0.5

    for row in crowded:
        assign_positions(row)
    for downward in (True, False, True, False, True):
        for row in crowded if downward else reversed(crowded):
            row.sort(
                key=lambda cell: _compute_barycenter(cell.above if downward else cell.below, cell)
            )
            assign_positions(row)


def _compute_barycenter(cells: list[LayoutCell], default: LayoutCell) -> float:
    if len(cells) == 1:
        return cells[0].x
    return sum(cell.x for cell in cells) / len(cells) if cells else default.x


def _compute_packed_offsets(row: list[LayoutCell]) -> list[float]:
    """Return each cell's centre relative to the first, with minimum spacing."""
    offsets = [0.0]
    for left, right in pairwise(row):
        gap = NODE_GAP if left.is_node and right.is_node else LANE_GAP
        offsets.append(offsets[-1] + (left.width + right.width) / 2 + gap)
    return offsets


def _assign_x_coordinates(column: list[list[LayoutCell]]) -> None:
    """Assign x coordinates: centre the packed rows, then straighten the edges between them."""
    for row in column:
        offsets = _compute_packed_offsets(row)
        nodes = [offset for cell, offset in zip(row, offsets, strict=True) if cell.is_node]
        middle = (nodes[0] + nodes[-1]) / 2 if nodes else offsets[-1] / 2
        for cell, offset in zip(row, offsets, strict=True):
            cell.x = round(offset - middle)
    for downward in (True, False, True):
        for row in column[1:] if downward else column[-2::-1]:
            if len(row) > 1:
                _align_with_neighbors(row, downward)


def _align_with_neighbors(row: list[LayoutCell], downward: bool) -> None:
    """Move cells as near their neighbours as spacing allows (pool adjacent violators)."""
    offsets = _compute_packed_offsets(row)
    pools: list[tuple[float, float, int]] = []  # origin, weight, cells
    for cell, offset in zip(row, offsets, strict=True):
        neighbours = cell.above if downward else cell.below
        # Nodes align with nodes and virtual nodes with virtual nodes; the latter have less weight.
        same_kind = [other for other in neighbours if other.is_node == cell.is_node]
        origin = _compute_barycenter(same_kind or neighbours, cell) - offset
        weight, count = (1e6 if cell.is_node else 1.0), 1
        while pools and pools[-1][0] > origin:
            other_origin, other_weight, other_count = pools.pop()
            origin = (origin * weight + other_origin * other_weight) / (weight + other_weight)
            weight, count = weight + other_weight, count + other_count
        pools.append((origin, weight, count))
    origins = (origin for origin, _, count in pools for _ in range(count))
    for cell, origin, offset in zip(row, origins, offsets, strict=True):
        cell.x = round(origin + offset)


def _compute_row_height(row: list[LayoutCell]) -> float:
    return max(cell.height for cell in row)


def _compute_row_gap(horizontal_span: float) -> int:
    """Return the space below a row, which grows with its edges' `horizontal_span`."""
    return ROW_GAP + (round(min(70, horizontal_span / 9)) if horizontal_span > 130 else 0)


def _choose_column_ends(rows: list[list[LayoutCell]], column_height: int) -> list[int]:
    """Return the row at which each column ends: near `column_height`, where fewest edges leave."""
    widths = [sum(cell.width for cell in row) for row in rows]
    pitches = [
        _compute_row_height(row) + _compute_row_gap(abs(upper - lower) / 2)
        for row, (upper, lower) in zip(rows, pairwise([*widths, *widths[-1:]]), strict=True)
    ]
    tops = [0, *accumulate(pitches)]
    ends = [0]
    # A short last column would cost a whole column's width.
    while tops[-1] - tops[ends[-1]] > 1.2 * column_height:
        best, fewest = len(rows), MAX_WRAPPED_EDGES
        for end in range(ends[-1] + 1, len(rows)):
            height = tops[end] - tops[ends[-1]]
            if height > column_height and best < len(rows):
                break
            leaving = sum(bool(cell.below) for cell in rows[end - 1])
            if height >= 0.8 * column_height and leaving <= fewest:
                best, fewest = end, leaving
        ends.append(best)
    return ends[1:] + [len(rows)] * (ends[-1] < len(rows))


def _wrap_columns(
    columns: list[list[list[LayoutCell]]], top: int
) -> tuple[dict[LayoutCell, Wrap], list[float], list[float]]:
    leaving = [[cell for cell in column[-1] if cell.below] for column in columns]
    wraps: dict[LayoutCell, Wrap] = {}
    edges, heights = [0.0], []
    for column, arriving, crossing in zip(columns, [[], *leaving], leaving, strict=False):
        shift = edges[-1] + MARGIN - min(row[0].x - row[0].width / 2 for row in column)
        y: float = top + 8 + WRAP_GAP * max(len(columns) > 1, len(arriving))
        for row in column:
            horizontal_span = max(
                (abs(cell.x - to.x) for cell in row for to in cell.below), default=0
            )
            bottom = y + _compute_row_height(row)
            for cell in row:
                cell.x, cell.y, cell.row_bottom = cell.x + shift, y, bottom
            y = bottom + _compute_row_gap(horizontal_span)
        foot = column[-1][0].row_bottom + (ROW_GAP if crossing else 6)
        gutter = max(row[-1].x + row[-1].width / 2 for row in column) + MARGIN
        # The rightmost line takes the inside of the first turn, so that no two cross.
        for index, cell in enumerate(reversed(crossing)):
            step = WRAP_GAP * index
            wraps[cell] = Wrap(foot + step, gutter + step, top + step)
        extra = WRAP_GAP * max(0, len(crossing) - 1)
        edges.append(gutter + extra)
        heights.append(foot + extra + 8)
    return wraps, edges, heights
