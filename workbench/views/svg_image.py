"""SVG as <img> elements, the one form that survives an untrusted notebook, and as files."""

import re
from typing import Any

from markupsafe import Markup

from workbench.views.assets import read_asset, read_svg_file_template
from workbench.views.breakpoints import make_breakpoint_rules
from workbench.views.elements import render_download
from workbench.views.markup import make_data_url, tag

ViewBox = tuple[float, float, float, float]  # x, y, width, height


def render_svg_image(content: str, box: ViewBox, description: str, kind: str) -> Markup:
    """Render `content` within `box` at a fixed size, with the class `kind`. It scrolls if wide."""
    x, y, width, height = (round(value) for value in box)
    size = {"viewBox": f"{x} {y} {width} {height}", "width": width, "height": height}
    source = _make_source(content, read_asset("pictures.css"), **size)
    # Inline styles, since an untrusted notebook has no other, and would scale the text down.
    image = tag("img", src=source, alt=description, class_=kind, style="max-width:none")
    return tag("div", image, class_="scroller", style="overflow:auto")


def render_fluid_image(content: str, max_width: int, height: int, description: str) -> Markup:
    """Render `content` with no intrinsic width, so that it is laid out for the <img>'s."""
    styles = read_asset("pictures.css") + make_breakpoint_rules("@media")
    source = _make_source(content, styles, height=height)
    style = f"width:100%;max-width:{max_width}px"
    return tag("img", src=source, alt=description, class_="fluid", style=style)


def _make_source(content: str, styles: str, **size: Any) -> str:
    children = tag("style", Markup(styles)), Markup(content)
    svg = tag("svg", *children, xmlns="http://www.w3.org/2000/svg", **size, class_="picture")
    return make_data_url("image/svg+xml", svg.encode())


def render_svg_download(title: str, content: str, box: ViewBox) -> Markup:
    """Render a download of `content` as a standalone SVG file, named after `title`."""
    values = dict(zip(("x", "y", "width", "height"), map(round, box), strict=True))
    fields = values | {"content": content}
    file = re.sub(r"\$\{(\w+)\}", lambda match: str(fields[match[1]]), read_svg_file_template())
    stem = "_".join(re.findall(r"[^\W_]+", title.lower()))[:60].rstrip("_") or "chart"
    return render_download(f"{stem}.svg", "SVG", file)
