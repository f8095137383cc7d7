"""Selects the view of a result by its type."""

from functools import singledispatch

from markupsafe import Markup

from workbench.utils.display import Displayable
from workbench.views.elements import render_summary, render_table_section
from workbench.views.markup import join


@singledispatch
def render_result(result: Displayable) -> Markup:
    """Render `result` as HTML. Add a view for a type with `@render_result.register(Type)`.

    Args:
        result: Any result. One with no registered view shows its summary and its table.

    Returns:
        HTML that needs no script.
    """
    table, title = result.table, type(result).__name__
    rows = not table.empty and render_table_section(table, title, is_open=True)
    return join([render_summary(result.summary()), rows])
