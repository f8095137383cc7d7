"""The HTML elements of sections. They are readable with no style sheet and no script."""

import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from workbench.analysis.evaluation.metrics.formatting import FRACTION_KEYS
from workbench.utils.formatting import format_count, shorten_name
from workbench.views.amounts import format_number
from workbench.views.export import to_csv
from workbench.views.markup import encode_json_attribute, escape_text, join, tag
from workbench.views.text_metrics import FONT_SIZE, estimate_text_width

if TYPE_CHECKING:
    import pandas as pd

MAX_ROWS = 400
_MAX_NAME_LENGTH = 44
_MAX_UNWRAPPED_LENGTH = 24  # a text column with a longer cell may wrap
_WRAPPED_COLUMN_EM = 13  # its minimum width, as in page.css
_MAX_PORTRAIT_EM = 68  # a wider table is printed on landscape pages
_PERCENT_COLUMNS = {"share", "mac_use", "saturated", "own_differing", "noise_share", "changed"}
_PERCENT_COLUMNS |= FRACTION_KEYS


def render_section(title: str, *children: Any, name: str | None = None) -> Markup:
    return tag("section", tag("h2", title), *children, id=name)


def render_collapsed_section(title: str, *children: Any, name: str) -> Markup:
    return tag("details", tag("summary", title), *children, id=name, class_="section")


def render_summary(summary: str, notes: Sequence[str] = (), tone: str = "none") -> Markup:
    """Render `summary` as paragraphs with a bar in `tone`. Lines in `notes` are set small."""
    lines = summary.split("\n")
    note_lines = [line for line in lines if line in notes]
    main = [tag("p", line) for line in lines if line not in notes]
    verdict = tone != "none" and tag("div", main, class_="verdict", data_tone=tone)
    note_lines[:-1] = [line if line.endswith(".") else f"{line};" for line in note_lines[:-1]]
    return join([verdict or main, render_note(" ".join(note_lines))])


def render_legend(entries: Iterable[tuple[str, str]]) -> Markup:
    """Render (tone, label) pairs, each label beside a swatch of its tone."""
    keys = [[tag("span", label, data_tone=tone or None), " "] for tone, label in entries]
    return tag("p", keys, class_="legend")


def render_note(text: str) -> Markup | None:
    return tag("p", text, class_="note") if text else None


def render_error(text: str) -> Markup:
    return tag("p", text, class_="problem")


def render_figures(values: Mapping[str, str], kind: str = "figures") -> Markup:
    if kind == "facts":
        pairs = [[tag("dt", name), tag("dd", value)] for name, value in values.items()]
        return tag("dl", pairs, class_=kind)
    # In an untrusted notebook, JupyterLab would float these into columns that jumble when narrow.
    style = "float:none;display:inline"
    entries = [
        tag("div", tag("dt", name, style=style), " ", tag("dd", value, style=style))
        for name, value in values.items()
    ]
    return tag("dl", entries, class_=kind)


def render_download(file: str, label: str, content: str) -> Markup:
    return tag(
        "span", data_file=file, data_label=label, data_content=encode_json_attribute(content)
    )


def render_table(data: "pd.DataFrame", link: str = "op") -> Markup:
    """Render the first rows, without empty columns. A row selects its op or block in `link`."""
    visible_rows = data.head(MAX_ROWS)
    columns = [(str(name), values) for name, values in visible_rows.items()]
    cells = [
        (name, _get_column_class(values), _format_cells(name, values)) for name, values in columns
    ]
    cells = [column for column in cells if visible_rows.empty or any(column[2])]
    head = [tag("th", _allow_breaks(name), class_=style) for name, style, _ in cells]
    start_tags = [f'<td class="{style}">' if style else "<td>" for _, style, _ in cells]
    ops = visible_rows[link].tolist() if link in visible_rows else [None] * len(visible_rows)
    link_attribute = "data-block" if link == "block" else "data-op"
    rows = "".join(
        (f'<tr {link_attribute}="{op:d}">' if isinstance(op, int) else "<tr>")
        + "".join(
            f"{start_tag}{cell}</td>" for start_tag, cell in zip(start_tags, row, strict=True)
        )
        + "</tr>"
        for op, *row in zip(ops, *(column[2] for column in cells), strict=True)
    )
    element = tag("table", tag("thead", tag("tr", head)), tag("tbody", Markup(rows)))
    truncation_note = len(data) > MAX_ROWS and render_note(
        f"The first {MAX_ROWS} of {len(data):,} rows."
    )
    # In print, page.css reduces the font size until this width fits the page.
    width_em = sum(_estimate_column_em(*column) for column in cells)
    style = "rows" + " wide" * (width_em > _MAX_PORTRAIT_EM)
    scroller = tag("div", element, class_=style, style=f"overflow:auto;--em-count:{width_em:.0f}")
    return join([scroller, truncation_note])


def _get_column_class(values: "pd.Series") -> str | None:
    if values.dtype.kind in "iuf":
        return "number"
    is_long = any(len(str(value)) > _MAX_UNWRAPPED_LENGTH for value in values.tolist())
    return "wrapped" if is_long else None


def _estimate_column_em(name: str, style: str | None, cells: Sequence[str]) -> float:
    """Return a column's minimum width in print, with its padding."""
    words = name.replace("_", "_ ").split()
    widths = [estimate_text_width(word, is_bold=True) / FONT_SIZE for word in words]
    if style == "wrapped":
        widths.append(_WRAPPED_COLUMN_EM)
    else:
        widths += [estimate_text_width(Markup(cell).striptags()) / FONT_SIZE for cell in set(cells)]
    return max(widths, default=0) + 1


def _format_cells(name: str, values: "pd.Series") -> list[str]:
    pairs = zip(values.tolist(), values.isna().tolist(), strict=True)
    return ["" if missing else _format_cell(name, value) for value, missing in pairs]


def _format_cell(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Integral):
        return f"{int(value):,}"
    if isinstance(value, Real):
        return f"{float(value):.1%}" if name in _PERCENT_COLUMNS else format_number(float(value))
    if name in ("name", "reuses") and len(value) > _MAX_NAME_LENGTH:
        return tag("span", _allow_breaks(shorten_name(value, _MAX_NAME_LENGTH)), title=value)
    return _allow_breaks(value) if name in ("name", "reuses") else escape_text(value)


def _allow_breaks(identifier: str) -> Markup:
    """Let `identifier` wrap after each "_" and "/". page.css applies this in print only."""
    return Markup(re.sub("[_/]", r"\g<0><wbr>", escape_text(identifier)))


def render_table_section(
    data: "pd.DataFrame",
    name: str,
    *downloads: Markup,
    columns: Sequence[str] | None = None,
    link: str = "op",
    is_open: bool = False,
) -> Markup:
    """Render a collapsible table of `columns`, with a CSV download of all of `data`."""
    csv = render_download(f"{name.lower().replace(' ', '_')}.csv", "CSV", to_csv(data))
    return tag(
        "details",
        tag("summary", f"{name} · {format_count(len(data), 'row')}", csv, *downloads),
        render_table(data[list(columns)] if columns else data, link),
        open=is_open,
    )
