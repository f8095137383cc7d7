"""The theme's style sheet in the CSS that SVG editors and converters understand."""

import re

_MIXED_FILL = r"fill: color-mix\(in srgb, var\(--tone\) (\d+)%, var\(--paper\)\)"


def resolve_light_theme(css: str) -> str:
    """Return `css` without `var()`, `light-dark()` and `color-mix()`.

    `--tone` becomes `color`, which is inherited in the same way, and a tint becomes an opacity.
    """
    css = re.sub(r"light-dark\((#\w+), #\w+\)", r"\1", css)
    for name, value in re.findall(r"(--(?!tone)[\w-]+): ([^;]+);", css):
        css = css.replace(f"var({name})", value) if name != "--paper" else css
    css = re.sub(
        _MIXED_FILL, lambda match: f"fill: currentColor; fill-opacity: {int(match[1]) / 100}", css
    )
    css = re.sub(r"stroke: color-mix\([^;]*var\(--paper\)\)", "stroke: none", css)
    css = re.sub(r"color-mix\([^;]*\)|var\(--tone\)", "currentColor", css)
    css = css.replace("--tone:", "color:").replace("var(--paper)", "#fff")
    return re.sub(r"--[\w-]+: [^;]+;\s*", "", css)
