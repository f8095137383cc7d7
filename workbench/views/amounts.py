"""Numbers rounded for labels. Tables and findings give them in full."""

import math

from workbench.utils.formatting import format_rounded


def format_size(size: float) -> str:
    if size < 1024:
        return f"{size:.0f} B"
    return (
        f"{format_rounded(size / 1024)} KiB"
        if size < 1 << 20
        else f"{format_rounded(size / 2**20)} MiB"
    )


def format_number(value: float) -> str:
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    return (
        "" if math.isnan(value) else f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"
    )
