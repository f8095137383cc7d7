"""The base class of results that display themselves."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from workbench.utils.formatting import shorten_name
from workbench.utils.registry import Registry

if TYPE_CHECKING:
    import pandas as pd

_MAX_ALIGNED_LENGTH = 24  # a longer cell in the last column is a sentence
# "html" renders a result, "explorer" makes the widget, and "warning" displays one in a notebook.
FRONT_ENDS: Registry[Callable[..., Any]] = Registry("front end")


class Displayable:
    """Renders as HTML in a notebook and as text in a terminal, and has its data in `.table`."""

    @property
    def table(self) -> "pd.DataFrame":
        raise NotImplementedError

    def summary(self) -> str:
        """Return the result in a sentence or a few lines."""
        raise NotImplementedError

    def __repr__(self) -> str:
        table = self.get_terminal_table()
        return self.summary() if table.empty else f"{self.summary()}\n{format_table(table)}"

    def get_terminal_table(self) -> "pd.DataFrame":
        """Return the part of `table` that suits a terminal."""
        return self.table

    def _repr_html_(self) -> str:
        return str(FRONT_ENDS["html"](self))


def format_table(table: "pd.DataFrame", max_rows: int | None = 200) -> str:
    import pandas as pd

    def format_cell(cell: object) -> str:
        if pd.api.types.is_scalar(cell) and pd.isna(cell):
            return ""
        if isinstance(cell, float):
            return f"{cell:.0f}" if cell.is_integer() and abs(cell) < 1e15 else f"{cell:.4g}"
        return str(cell)

    cells = table.astype(object).map(format_cell)
    if "name" in cells:
        cells["name"] = [shorten_name(name, 40) for name in cells["name"]]
    # Sentences in the last column start at its left, so that only the long ones wrap in a terminal.
    if not cells.empty and (width := cells.iloc[:, -1].str.len().max()) > _MAX_ALIGNED_LENGTH:
        cells.isetitem(-1, cells.iloc[:, -1].str.ljust(width).to_numpy())
        cells.columns = pd.Index([*cells.columns[:-1], str(cells.columns[-1]).ljust(width)])
    lines = cells.to_string(index=False, max_rows=max_rows).split("\n")
    return "\n".join(line.rstrip() for line in lines)
