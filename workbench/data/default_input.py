"""The input that a run uses when the caller passes none."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class DefaultInput(NamedTuple):
    """An input that the caller did not name: a sample's own image, or a notebook's last input.

    Attributes:
        value: Anything that a run takes as `inputs`.
        options: The keywords of `InputOptions` that go with `value`.
        note: The sentence that tells the user which input was used.
    """

    value: Any
    options: Mapping[str, Any]
    note: str
