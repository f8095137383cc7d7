"""HTML and SVG as strings. Any text that is not `Markup` is escaped."""

import base64
import json
import re
import zlib
from collections.abc import Iterable
from typing import Any

from markupsafe import Markup, escape

_VOID_ELEMENTS = {"img", "meta", "link"}
# XML forbids these characters, and one of them would make a whole SVG image invalid.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def escape_text(value: object) -> Markup:
    if isinstance(value, Markup):
        return value
    return escape(_UNPRINTABLE.sub("\ufffd", str(value)))


def join(children: Iterable[Any]) -> Markup:
    """Concatenate `children`, escaping text. Lists are flattened; None and False are omitted."""
    return Markup(
        "".join(
            join(child) if isinstance(child, list) else escape_text(child)
            for child in children
            if child is not None and child is not False
        )
    )


def tag(name: str, /, *children: Any, **attributes: Any) -> Markup:
    """Build an element: `tag("td", 1, class_="number")`. None and False attributes are omitted."""
    start_tag = name + "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_format_attribute(value)}"'
        for key, value in attributes.items()
        if value is not None and value is not False
    )
    return Markup(
        f"<{start_tag}>" if name in _VOID_ELEMENTS else f"<{start_tag}>{join(children)}</{name}>"
    )


def _format_attribute(value: object) -> str:
    if isinstance(value, float):
        return f"{round(value, 2):.10g}"
    return "" if value is True else escape_text(value)


def make_data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def encode_json_attribute(value: Any) -> Markup:
    """Encode `value` as deflated, base64 JSON, for an attribute that the script decodes."""
    encoded = json.dumps(
        value, separators=(",", ":"), allow_nan=False, check_circular=False
    ).encode()
    return Markup(base64.b64encode(zlib.compress(encoded, 1)).decode())


def decode_json_attribute(attribute: str) -> Any:
    return json.loads(zlib.decompress(base64.b64decode(attribute)))
