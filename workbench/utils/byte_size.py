"""Parsing of byte sizes such as "64KB"."""

import re

from workbench.errors import InputError


def resolve_byte_size(size: int | str | None) -> int | None:
    return parse_bytes(size) if isinstance(size, str) else size


def parse_bytes(text: str) -> int:
    """Parse a size. As on a data sheet K is 1,024, so 65536, 64K, 64KB and 64KiB are equal."""
    match = re.fullmatch(r"(?i)\s*(\d[\d_,]*(?:\.\d+)?)\s*(?:([kmg])i?)?b?\s*", text)
    if not match:
        raise InputError(f"{text!r} is not a size. Write it like 65536, 64KB or 1.5MB.")
    power = " kmg".index((match[2] or " ").lower())
    return int(float(re.sub("[_,]", "", match[1])) * 1024**power)
