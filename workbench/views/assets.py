"""The script and style sheets in browser/, and the custom element that runs them in a page."""

import hashlib
import json
import re
from functools import cache
from importlib.resources import files
from typing import Any

from markupsafe import Markup

from workbench.views.breakpoints import make_breakpoint_rules
from workbench.views.markup import tag
from workbench.views.static_css import resolve_light_theme

# These share one scope, as the parts of one module.
_SCRIPT_PARTS = (
    "dom.js",
    "charts.js",
    "inspector.js",
    "viewport.js",
    "blocks.js",
    "search.js",
    "graph.js",
    "tasks.js",
    "view.js",
)


@cache
def read_asset(name: str) -> str:
    """Return the file `name` of browser/, without its comments and indentation."""
    source = (files(__package__) / "browser" / name).read_text(encoding="utf-8")
    return re.sub(r"(?m)^\s*(//.*\n|/\*.*\*/\n)?\s*", "", source)


def read_style_sheet() -> str:
    sheets = map(read_asset, ("pictures.css", "graph.css", "page.css", "tasks.css"))
    return "".join(sheets) + make_breakpoint_rules("@container chart")


@cache
def read_svg_file_template() -> str:
    """Return a standalone SVG file in the light theme, with `${name}` for its box and content."""
    css = read_asset("pictures.css")
    # Editors and converters use the first style sheet, and browsers the exact one.
    styles = (
        f"{resolve_light_theme(css)}"
        f"@supports (color:light-dark(#000,#fff)){{{css}:root{{color-scheme:light}}}}"
    )
    size = {"width": "${width}", "height": "${height}"}
    return tag(
        "svg",
        tag("style", styles),
        tag("rect", x="${x}", y="${y}", **size, fill="#fff"),
        "${content}",
        xmlns="http://www.w3.org/2000/svg",
        viewBox="${x} ${y} ${width} ${height}",
        **size,
        class_="picture",
    )


@cache
def _read_script_source() -> str:
    constants = {"STYLE": read_style_sheet(), "SVG_FILE_TEMPLATE": read_svg_file_template()}
    declarations = [f"const {name} = {json.dumps(text)};\n" for name, text in constants.items()]
    return "".join([*declarations, *map(read_asset, _SCRIPT_PARTS)])


@cache
def get_element_name() -> str:
    """Return a name with a hash of the script, since a notebook may hold several versions."""
    return f"workbench-view-{hashlib.sha256(_read_script_source().encode()).hexdigest()[:8]}"


def read_script() -> str:
    return f'const ELEMENT = "{get_element_name()}";\n{_read_script_source()}'


def render_view(*children: Any, **attributes: Any) -> Markup:
    """Wrap static HTML in the element that the script moves into a shadow root and activates."""
    # MathJax would typeset a name that holds two dollar signs.
    body = tag("div", *children, class_="workbench mathjax_ignore tex2jax_ignore")
    return tag(get_element_name(), body, **attributes)


def append_script(html: Markup) -> str:
    return str(html + tag("script", Markup(read_script()), type="module"))
