"""Identifiers, string literals and comments for generated C."""

import re
import textwrap

from workbench.utils.output_files import OutputKind

C_OUTPUT = OutputKind("a C file", rb"/\* [^\n]*[Ww]ritten by Workbench\. \*/")


def to_identifier(name: str) -> str:
    """Convert `name` to a C identifier. Every symbol also gets a suffix, so none is a keyword."""
    identifier = "_".join(re.findall("[A-Za-z0-9]+", str(name)))
    return identifier if identifier[:1].isalpha() else f"model_{identifier}".rstrip("_")


def to_string_literal(text: str) -> str:
    """Return `text` as a C string literal that is also safe inside a comment."""
    escaped = (
        chr(b) if re.match(rb"[\w .,:;()-]", bytes([b])) else f"\\{b:03o}" for b in text.encode()
    )
    return f'"{"".join(escaped)}"'


def render_comment(*paragraphs: str) -> str:
    """Return a C comment. Text from the model must have gone through `to_string_literal`."""
    lines = (line for text in paragraphs for line in textwrap.wrap(text, 97))
    return "/* " + "\n * ".join(lines) + "\n */"
