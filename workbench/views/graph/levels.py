"""A graph as one SVG template per level: the top level, and the inside of each block."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from workbench.analysis.blocks import Block, BlockTree, Item
from workbench.analysis.blocks.dataflow import GRAPH_INPUT
from workbench.graph import Graph, Tensor
from workbench.views.graph import nodes
from workbench.views.graph.edges import SvgFragment, draw_links, draw_stub, format_bundle_label
from workbench.views.graph.layout import (
    MARGIN,
    NODE_HEIGHT,
    GraphLayout,
    LayoutCell,
    TensorEdge,
    lay_out,
)
from workbench.views.graph.nodes import NodeStyle, NodeSvg
from workbench.views.graph.shifts import Coordinate, Formula, LevelShifts, format_coordinate
from workbench.views.naming import shorten_op_names

FRAGMENTS_PER_TILE = 80  # a browser parses only the tiles in its viewport
MAX_PORTS = 4  # more tensors than this share one port
# A column inside a block is shorter, so that its frame fits the viewport.
_FRAME_ALLOWANCE, _MIN_INNER_HEIGHT = 100, 280
_MAX_UNIFORM_WIDTH = 216  # nodes up to this width are made as wide as one another


class NodeBox(NamedTuple):
    """The position of the op, tensor or closed block that has the index `key`."""

    key: int
    left: Coordinate
    top: Coordinate
    width: int


class Level(NamedTuple):
    """Coordinates are relative to the level, and depend on `formulas`: see `shifts.py`."""

    formulas: list[Formula]
    width: Coordinate
    height: Coordinate
    column_edges: list[Coordinate]
    start: Coordinate  # the x of the topmost node's centre, which the initial view shows
    tiles: list[SvgFragment]  # their bounds are those with all blocks closed
    ops: list[NodeBox]
    terminals: list[NodeBox]
    blocks: list[NodeBox]
    closed_blocks: list[str]  # the SVG of each of `blocks`


class _Terminal(NamedTuple):
    tensors: list[Tensor]
    size: tuple[int, int]
    svg: NodeSvg


class LevelDrawer:
    """Draws the levels of `graph`. `captions` has one entry per block of `tree`."""

    def __init__(
        self,
        graph: Graph,
        tree: BlockTree,
        captions: Sequence[str],
        get_style: Callable[[Item], NodeStyle],
        column_height: int,
    ) -> None:
        self._tree, self._dataflow, self._graph = tree, tree.dataflow, graph
        self._captions, self._get_style, self._column_height = captions, get_style, column_height
        self._names = shorten_op_names([op.name for op in self._graph.ops])
        self._block_widths: dict[Block, int] = {}
        # Repeated blocks share a layout and, if their shapes are equal, the paths of their edges.
        self._layouts: dict[Hashable, GraphLayout] = {}
        self._link_rows: dict[Hashable, list[list[tuple[int, SvgFragment]]]] = {}

    def draw_levels(self) -> list[Level]:
        """Return the top level, then the level of each block."""
        return [self._draw_level(block) for block in (None, *self._tree.blocks)]

    def _draw_level(self, block: Block | None) -> Level:
        items = block.children if block else self._tree.items
        inputs, outputs = self._make_ports(block) if block else self._make_terminals()
        bundles, wires = self._collect_wires(inputs, items, outputs)
        sizes = [(width, NODE_HEIGHT) for width in self._compute_widths(items)]
        sizes = [port.size for port in inputs] + sizes + [port.size for port in outputs]
        top, min_width = (NODE_HEIGHT + 4, self._block_widths[block]) if block else (MARGIN, 1)
        inner_height = max(self._column_height - _FRAME_ALLOWANCE, _MIN_INNER_HEIGHT)
        column_height = inner_height if block else self._column_height
        key = tuple(sizes), tuple((source, *targets) for source, targets in wires), len(inputs), top
        if key not in self._layouts:
            self._layouts[key] = lay_out(sizes, wires, len(inputs), column_height, top)
        layout = self._layouts[key]
        first_output = len(inputs) + len(items)
        cells = dict(zip(items, layout.nodes[len(inputs) : first_output], strict=True))
        children = [item for item in items if isinstance(item, Block)]
        shifts = LevelShifts(layout, [cells[child] for child in children])
        styles = {item: self._get_style(item) for item in items}

        def get_box(key: int, cell: LayoutCell) -> NodeBox:
            left = Coordinate(round(cell.x - cell.width / 2), shifts[cell].x)
            return NodeBox(key, left, Coordinate(round(cell.y), shifts[cell].top), int(cell.width))

        badged = frozenset(cells[item] for item, style in styles.items() if style.badge)
        labels = tuple(map(format_bundle_label, bundles))
        links_key = key, labels, badged, tuple(cells[child] for child in children)
        if links_key not in self._link_rows:
            self._link_rows[links_key] = [
                list(draw_links(links, layout, shifts, labels, badged)) for links in layout.links
            ]
        rows = [
            [_group_edge(link, bundles[wire]) for wire, link in row]
            for row in self._link_rows[links_key]
        ]
        terminal_cells = layout.nodes[: len(inputs)] + layout.nodes[first_output:]
        terminals = list(zip(inputs + outputs, terminal_cells, strict=True))
        placed = [(terminal.svg, cell) for terminal, cell in terminals]
        for target, stubs in layout.stubs.items():
            distant_tensors = [tensor for wire in stubs for tensor in bundles[wire]]
            placed.append((draw_stub(distant_tensors), layout.nodes[target]))
        ops = [item for item in items if isinstance(item, int)]
        for op in ops:
            svg = nodes.draw_op(self._graph.ops[op], self._names[op], cells[op].width, styles[op])
            placed.append((svg, cells[op]))
        for svg, cell in placed:
            rows[cell.row].append(_translate_node(svg, get_box(0, cell)))

        fragments = [fragment for row in rows for fragment in row]
        right = shifts.column_edges[-1]
        width = Coordinate(max(right.constant, min_width), right.shift)
        if block:
            size = format_coordinate(*width), format_coordinate(*shifts.height)
            attributes, content = self._draw_block(block, size)
            frame = f"<g {attributes}>{content}</g>"
            fragments.insert(0, SvgFragment(0, 0, width.constant, shifts.height.constant, frame))
        child_boxes = [get_box(child.index, cells[child]) for child in children]
        return Level(
            shifts.formulas,
            width,
            shifts.height,
            shifts.column_edges,
            next(
                (
                    Coordinate(round(cell.x), shifts[cell].x)
                    for cell in layout.nodes
                    if not cell.row
                ),
                Coordinate(0, 0),
            ),
            _merge_into_tiles(fragments),
            [get_box(op, cells[op]) for op in ops],
            [] if block else [get_box(item.tensors[0].index, cell) for item, cell in terminals],
            child_boxes,
            [
                _translate_node(self._draw_block(child, None), box).svg
                for child, box in zip(children, child_boxes, strict=True)
            ],
        )

    def _draw_block(self, block: Block, open_size: tuple[str, str] | None) -> NodeSvg:
        caption, width = self._captions[block.index], self._block_widths[block]
        return nodes.draw_block(block, caption, width, self._get_style(block), open_size)

    def _compute_widths(self, items: Sequence[Item]) -> list[int]:
        needed = [
            nodes.compute_block_width(item)
            if isinstance(item, Block)
            else nodes.compute_op_width(self._graph.ops[item])
            for item in items
        ]
        uniform = max((width for width in needed if width <= _MAX_UNIFORM_WIDTH), default=0)
        widths = [max(width, uniform) for width in needed]
        for item, width in zip(items, widths, strict=True):
            if isinstance(item, Block):
                self._block_widths[item] = width
        return widths

    def _make_terminals(self) -> tuple[list[_Terminal], list[_Terminal]]:
        """Return the graph's inputs and outputs. Many that join the same blocks share a node."""
        dataflow = self._dataflow
        owners = {
            op: item for item in self._tree.items if isinstance(item, Block) for op in item.ops
        }

        def make_terminals(ends: list[tuple[Tensor, list[int]]], role: str) -> list[_Terminal]:
            groups: dict[Hashable, list[Tensor]] = {}
            for position, (tensor, ops) in enumerate(ends):
                blocks = frozenset(map(owners.get, ops))
                is_shared = len(ends) > MAX_PORTS and blocks and None not in blocks
                groups.setdefault(blocks if is_shared else position, []).append(tensor)
            size = nodes.NODE_WIDTH, NODE_HEIGHT
            return [
                _Terminal(group, size, nodes.draw_terminal(group, role))
                for group in groups.values()
            ]

        inputs = [tensor for tensor in self._graph.inputs if not tensor.is_constant]
        producers = [
            [dataflow.producers.get(output, GRAPH_INPUT)] for output in self._graph.outputs
        ]
        return (
            make_terminals([(tensor, dataflow.consumers[tensor]) for tensor in inputs], "input"),
            make_terminals([*zip(self._graph.outputs, producers, strict=True)], "output"),
        )

    def _make_ports(self, block: Block) -> tuple[list[_Terminal], list[_Terminal]]:
        members = set(block.ops)

        def describe_source(tensor: Tensor) -> str:
            producer = self._dataflow.producers[tensor]
            return "from input" if producer == GRAPH_INPUT else f"from op {producer}"

        def describe_targets(tensor: Tensor) -> str:
            targets = [op for op in self._dataflow.consumers[tensor] if op not in members]
            others = f" +{len(targets) - 1}" * (len(targets) > 1)
            return f"to op {targets[0]}{others}" if targets else "to output"

        def make_ports(
            tensors: list[Tensor], describe: Callable[[Tensor], str], role: str
        ) -> list[_Terminal]:
            groups = [(tensors, f"{len(tensors):,} {role}")]
            if len(tensors) <= MAX_PORTS:
                groups = [([tensor], describe(tensor)) for tensor in tensors]
            return [
                _Terminal(
                    group,
                    (nodes.compute_port_width(label), nodes.PORT_HEIGHT),
                    nodes.draw_port(group, label),
                )
                for group, label in groups
            ]

        inputs, outputs = self._tree.boundaries[block.index]
        return (
            make_ports(inputs, describe_source, "inputs"),
            make_ports(outputs, describe_targets, "outputs"),
        )

    def _collect_wires(
        self, inputs: list[_Terminal], items: Sequence[Item], outputs: list[_Terminal]
    ) -> tuple[list[list[Tensor]], list[TensorEdge]]:
        """Return the edges, and the tensors of each: those with the same ends share one."""
        ends: list[tuple[Sequence[Tensor], Sequence[Tensor]]] = [
            *(((), terminal.tensors) for terminal in inputs),
            *(
                self._tree.boundaries[item.index]
                if isinstance(item, Block)
                else (self._dataflow.operands[item], self._graph.ops[item].outputs)
                for item in items
            ),
            *((terminal.tensors, ()) for terminal in outputs),
        ]
        wires: dict[Tensor, TensorEdge] = {}
        for node, (operands, results) in enumerate(ends):
            for tensor in dict.fromkeys(operands):
                if tensor in wires:
                    wires[tensor].targets.append(node)
            for tensor in results:
                wires.setdefault(tensor, TensorEdge(node, []))
        bundles: dict[tuple[int, ...], list[Tensor]] = {}
        for tensor, (source, targets) in wires.items():
            bundles.setdefault((source, *targets), []).append(tensor)
        return [*bundles.values()], [TensorEdge(source, targets) for source, *targets in bundles]


def _group_edge(link: SvgFragment, tensors: Sequence[Tensor]) -> SvgFragment:
    markup = f'<g class="edge" {nodes.format_tensor_attributes(tensors)}>{link.svg}</g>'
    return SvgFragment(link.left, link.top, link.right, link.bottom, markup)


def _translate_node(svg: NodeSvg, box: NodeBox) -> SvgFragment:
    offset = f"{format_coordinate(*box.left)} {format_coordinate(*box.top)}"
    markup = f'<g {svg.attributes} transform="translate({offset})">{svg.content}</g>'
    left, top = box.left.constant, box.top.constant
    return SvgFragment(left, top - 14, left + box.width + 4, top + NODE_HEIGHT, markup)


def _merge_into_tiles(fragments: list[SvgFragment]) -> list[SvgFragment]:
    tiles = []
    for start in range(0, len(fragments), FRAGMENTS_PER_TILE):
        lefts, tops, rights, bottoms, svgs = zip(
            *fragments[start : start + FRAGMENTS_PER_TILE], strict=True
        )
        tiles.append(SvgFragment(min(lefts), min(tops), max(rights), max(bottoms), "".join(svgs)))
    return tiles
