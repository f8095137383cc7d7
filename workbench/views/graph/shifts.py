"""How a level's coordinates depend on which of its blocks are open, as formulas.

Each level is laid out once, with its blocks closed. Opening one inserts space: the rows below it
move down, and the cells beside it move apart. A coordinate is therefore a constant plus a *shift*,
and a shift is a maximum of sums of earlier values. The page has only to evaluate these formulas, so
it needs no kernel and no layout code, and its size does not depend on the number of combinations.

The values are numbered. Value 0 is zero. For the level's k-th block, value 2k+1 is half of its
growth in width and value 2k+2 its growth in height. One value per formula follows.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from workbench.views.graph.layout import GraphLayout, LayoutCell

type Term = tuple[int, ...]  # a constant, then the indices of the values that are added to it
type Formula = list[Term]  # the maximum of its terms

# Text is escaped, so it never contains "<".
_PLACEHOLDER = re.compile(r"<(\d+)\+(-?\d+)>")


class Coordinate(NamedTuple):
    constant: int
    shift: int  # the index of a value


def format_coordinate(constant: float, shift: int) -> str:
    """Return a number, or a placeholder for `fill_placeholders`."""
    return f"<{shift}+{round(constant)}>" if shift else str(round(constant))


def evaluate_formulas(formulas: Sequence[Formula], growths: Iterable[int]) -> list[int]:
    values = [0, *growths]
    for formula in formulas:
        values.append(max(term[0] + sum(values[index] for index in term[1:]) for term in formula))
    return values


def fill_placeholders(template: str, values: Sequence[int]) -> str:
    return _PLACEHOLDER.sub(lambda match: str(values[int(match[1])] + int(match[2])), template)


class CellShifts(NamedTuple):
    """The shifts of a cell's centre, of its top and bottom, and of its row's bottom."""

    x: int = 0
    top: int = 0
    bottom: int = 0
    row_bottom: int = 0
    gutter: int = 0  # of its column's right edge


_NO_SHIFTS = CellShifts()


class LevelShifts:
    """The formulas of `layout`, in which `blocks` are the cells that can grow."""

    def __init__(self, layout: GraphLayout, blocks: Sequence[LayoutCell]) -> None:
        self.formulas: list[Formula] = []
        self._half_widths = {cell: 2 * index + 1 for index, cell in enumerate(blocks)}
        self._heights = {cell: 2 * index + 2 for index, cell in enumerate(blocks)}
        self._cells: dict[LayoutCell, CellShifts] = {}
        self.column_edges = [Coordinate(0, 0)]
        bottoms = []
        for column, edge, height in zip(
            layout.columns, layout.column_edges[1:], layout.column_heights, strict=True
        ):
            left = self.column_edges[-1].shift
            right, bottom = self._shift_column(column, left) if blocks else (0, 0)
            self.column_edges.append(Coordinate(round(edge), right))
            bottoms.append((round(height), bottom))
        tallest = max((height for height, _ in bottoms), default=1)
        terms = [(height - tallest, bottom) for height, bottom in bottoms] if blocks else [(0,)]
        self.height = Coordinate(tallest, self._define(terms))

    def __getitem__(self, cell: LayoutCell) -> CellShifts:
        return self._cells.get(cell, _NO_SHIFTS)

    def _define(self, terms: Iterable[Term]) -> int:
        """Return the index of the maximum of `terms`."""
        formula = list(dict.fromkeys((term[0], *filter(None, term[1:])) for term in terms))
        match formula:
            case [(0,)]:
                return 0
            case [(0, index)]:
                return index
        self.formulas.append(formula)
        return 2 * len(self._heights) + len(self.formulas)

    def _shift_column(self, column: list[list[LayoutCell]], left: int) -> tuple[int, int]:
        """Define the shifts of the cells. Return those of the column's right and bottom edges."""
        half_widths = self._half_widths
        x_shifts: dict[LayoutCell, int] = {}
        row_edges: dict[int, Term] = {}  # the shift of the last cell's right edge, by row
        shift = left
        for stack in _list_stacks(column):
            terms = [
                (*row_edges.get(cell.row, (0, left)), half_widths.get(cell, 0)) for cell in stack
            ]
            shift = self._define([(0, shift), *terms])
            for cell in stack:
                x_shifts[cell] = shift
                row_edges[cell.row] = (0, shift, half_widths.get(cell, 0))
        right, top = self._define(row_edges.values()), 0
        for row in column:
            bottoms = [self._define([(0, top, self._heights.get(cell, 0))]) for cell in row]
            row_bottom = self._define((0, bottom) for bottom in bottoms)
            for cell, bottom in zip(row, bottoms, strict=True):
                self._cells[cell] = CellShifts(x_shifts[cell], top, bottom, row_bottom, right)
            top = row_bottom
        return right, top


def _list_stacks(column: list[list[LayoutCell]]) -> list[list[LayoutCell]]:
    """Partition the cells, left to right, into sets that move together and have one cell a row."""
    stacks: list[list[LayoutCell]] = []
    occupied_rows: set[int] = set()
    cells = sorted((cell for row in column for cell in row), key=lambda cell: cell.x)
    for _, group in groupby(cells, key=lambda cell: cell.x):
        aligned = list(group)
        if not stacks or any(cell.row in occupied_rows for cell in aligned):
            stacks.append([])
            occupied_rows.clear()
        stacks[-1] += aligned
        occupied_rows.update(cell.row for cell in aligned)
    return stacks
