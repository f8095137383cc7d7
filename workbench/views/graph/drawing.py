"""The static image of a graph: its levels' templates, filled in for a set of open blocks."""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from workbench.views.graph.edges import SvgFragment
from workbench.views.graph.layout import NODE_HEIGHT
from workbench.views.graph.levels import Level
from workbench.views.graph.shifts import Coordinate, evaluate_formulas, fill_placeholders


class Drawing(NamedTuple):
    tiles: list[SvgFragment]
    column_edges: list[int]
    width: int
    height: int


class _EvaluatedLevel(NamedTuple):
    level: Level
    values: list[int]
    children: list[_EvaluatedLevel | None]  # None for a closed block

    def resolve(self, coordinate: Coordinate) -> int:
        return coordinate.constant + self.values[coordinate.shift]


def instantiate_levels(levels: Sequence[Level], open_blocks: Container[int]) -> Drawing:
    def evaluate_level(level: Level) -> _EvaluatedLevel:
        children, growths = [], []
        for box in level.blocks:
            child = evaluate_level(levels[box.key + 1]) if box.key in open_blocks else None
            width = child.resolve(child.level.width) if child else box.width
            height = child.resolve(child.level.height) if child else NODE_HEIGHT
            children.append(child)
            growths += [(width - box.width + 1) // 2, height - NODE_HEIGHT]
        return _EvaluatedLevel(level, evaluate_formulas(level.formulas, growths), children)

    root = evaluate_level(levels[0])
    return Drawing(
        list(_iterate_tiles(root, 0, 0)),
        [*map(root.resolve, root.level.column_edges)],
        root.resolve(root.level.width),
        root.resolve(root.level.height),
    )


def _iterate_tiles(evaluated: _EvaluatedLevel, x: int, y: int) -> Iterator[SvgFragment]:
    level, values, children = evaluated

    def make_tile(left: float, top: float, right: float, bottom: float, svg: str) -> SvgFragment:
        content = f'<g transform="translate({x} {y})">{fill_placeholders(svg, values)}</g>'
        return SvgFragment(x + left, y + top, x + right, y + bottom, content)

    extra_width, extra_height = values[level.width.shift], values[level.height.shift]
    for left, top, right, bottom, svg in level.tiles:
        yield make_tile(left, top, right + extra_width, bottom + extra_height, svg)
    for index, (box, child) in enumerate(zip(level.blocks, children, strict=True)):
        left, top = evaluated.resolve(box.left), evaluated.resolve(box.top)
        if child:
            yield from _iterate_tiles(child, x + left - values[2 * index + 1], y + top)
        else:
            svg = level.closed_blocks[index]
            yield make_tile(left, top, left + box.width, top + NODE_HEIGHT, svg)
