"""Widths of chart text. The reader's font is unknown, so they are those of a wide sans-serif."""

import re
import unicodedata
from functools import cache

FONT_SIZE = 11
LINE_HEIGHT = 14
_BOLD_FACTOR = 1.14
_WORD = re.compile(r"\S*\d (?:[KM]iB|d?B|[mµn]?s|[kMG])\b\S*|\S+")  # a number keeps its unit
# Upper bounds of the advance in DejaVu Sans, in em.
_ADVANCES = {
    **dict.fromkeys("ijl'", 0.28),
    **dict.fromkeys(" .,·", 0.32),
    **dict.fromkeys("IJf:;/\\|’", 0.36),
    **dict.fromkeys("rt()[]-!", 0.41),
    **dict.fromkeys("csz", 0.55),
    **dict.fromkeys("w#+<=>^~&×±MOQ", 0.86),
    **dict.fromkeys("mW%@", 1.0),
}


@cache
def _get_advance(character: str) -> float:
    if character in _ADVANCES:
        return _ADVANCES[character]
    if unicodedata.normalize("NFKD", character)[0].isascii() and character.isalnum():
        return 0.76 if character.isupper() else 0.64
    return 0.64 if character.isascii() else 1.05


def estimate_text_width(text: str, is_bold: bool = False) -> float:
    """Return the width of `text` in pixels."""
    return sum(map(_get_advance, text)) * FONT_SIZE * (_BOLD_FACTOR if is_bold else 1)


def truncate_text(text: str, max_width: float, is_bold: bool = False) -> str:
    """Return `text`, or its longest prefix that fits `max_width` with an ellipsis."""
    if estimate_text_width(text, is_bold) <= max_width:
        return text
    width = estimate_text_width("…", is_bold)
    for index, character in enumerate(text):
        width += estimate_text_width(character, is_bold)
        if width > max_width:
            return f"{text[:index]}…"
    return text


def wrap_text(text: str, max_width: float, is_bold: bool = False) -> list[str]:
    """Break `text` at spaces. A word wider than `max_width` is truncated."""
    lines: list[str] = []
    for word in _WORD.findall(text):
        if lines and estimate_text_width(f"{lines[-1]} {word}", is_bold) <= max_width:
            lines[-1] += f" {word}"
        else:
            lines.append(truncate_text(word, max_width, is_bold))
    return lines
