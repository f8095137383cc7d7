"""The options of input preprocessing. This imports no NumPy, so that the command line can."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

Normalize = str | Sequence[float] | Mapping[str, Any]


@dataclass(frozen=True)
class InputOptions:
    """The keywords of `Model.prepare`, which documents them. None means not set."""

    normalize: Normalize | None = None
    resize: str | None = None
    channel_order: str | None = None
    frontend: Any = None
    fill: str | None = None
    seed: int | None = None

    def to_keywords(self) -> dict[str, Any]:
        """Return the options that are set."""
        return {name: value for name, value in vars(self).items() if value is not None}


DEFAULT_INPUT_OPTIONS = InputOptions()
INPUT_OPTION_NAMES = tuple(field.name for field in fields(InputOptions))
