"""The widths that a chart is laid out for, and the CSS that shows the layout that fits."""

from functools import cache
from itertools import zip_longest

LAYOUT_WIDTHS = (240, 320, 440, 600, 780, 960)


@cache
def make_breakpoint_rules(at_rule: str) -> str:
    """Return CSS for each range of widths: "@media" in an image, "@container chart" in a page."""
    rules = []
    for index, (low, high) in enumerate(zip_longest(LAYOUT_WIDTHS, LAYOUT_WIDTHS[1:])):
        conditions = [f"(min-width:{low if index else 0}px)"]
        conditions += [f"(not (min-width:{high}px))"] * bool(high)
        rules.append(
            f"{at_rule} {' and '.join(conditions)}{{"
            f".layout.at-{low}{{display:inline}}"
            f".area{{transform:var(--area-{low})}}"
            f".chart>.fluid{{height:var(--height-{low})}}}}"
        )
    return ".layout{display:none}" + "".join(rules)
