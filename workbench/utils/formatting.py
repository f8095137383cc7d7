"""Formatting of counts, names and times for messages, tables and charts."""

import re


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def shorten_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


def shorten_name(name: str, max_length: int) -> str:
    """Shorten an op's or a tensor's `name` to `max_length`, at a word boundary if possible.

    A converter joins the names of fused ops with ";". Each is a path, whose end is kept.
    """
    if len(name) > max_length and (first := name.partition(";")[0]) not in ("", name):
        name = f"{first};…"
    if len(name) <= max_length:
        return name
    tail = name[len(name) + 1 - max(max_length, 1) :]
    boundary = re.search("[/_.]", tail[: len(tail) * 2 // 3])
    return f"…{tail[boundary.start() :] if boundary else tail}"


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    if 0 < seconds < 0.9995e-6:
        return f"{seconds * 1e9:.3g} ns"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} µs"


def truncate_lines(text: str, max_lines: int) -> str:
    """Keep the first `max_lines` lines of `text`, and say how many are omitted."""
    lines = text.split("\n")
    omitted_count = len(lines) - max_lines
    return "\n".join(lines[:max_lines] + [f"And {omitted_count:,} more."] * (omitted_count > 0))


def format_si_count(count: float) -> str:
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if count >= unit:
            return f"{format_rounded(count / unit)} {suffix}"
    return f"{count:.0f}"


def format_rounded(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:,.0f}"
