"""Short notes in a cell's output, in the style of the views."""

from typing import Any

from IPython.display import display

from workbench.views.markup import tag

# Inline, since a note needs no script. The variables are JupyterLab's.
_NOTE_STYLE = (
    "margin: 4px 2px; padding: 2px 10px; font-size: 13px; line-height: 1.6; "
    "overflow-wrap: anywhere; border-left: 3px solid {}"
)
_WARNING_COLOR = "var(--jp-warn-color1, #d98200)"
_NOTE_COLOR = "var(--jp-brand-color1, #2a78d6)"


def render_cell_note(*children: Any, color: str = _NOTE_COLOR) -> str:
    # MathJax would typeset the text between two dollar signs.
    classes = "mathjax_ignore tex2jax_ignore"
    return str(tag("div", *children, role="note", style=_NOTE_STYLE.format(color), class_=classes))


def display_note(text: str, color: str = _NOTE_COLOR) -> None:
    display({"text/html": render_cell_note(text, color=color), "text/plain": text}, raw=True)


def display_warning(text: str) -> None:
    display_note(text, _WARNING_COLOR)
