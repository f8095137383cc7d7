"""Option names in messages, spelled for the interface in use, and warnings for the user.

A message asks for the spelling as it is built, so no finished text is ever searched or rewritten.
"""

import shlex
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import MappingProxyType

from workbench.utils.display import FRONT_ENDS
from workbench.utils.notebook_progress import is_in_notebook

_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])
_flags: ContextVar[Mapping[str, str]] = ContextVar("flags", default=MappingProxyType({}))


@contextmanager
def use_flag_spelling(flags: Mapping[str, str]) -> Iterator[None]:
    """Make the messages that are built inside name each keyword of `flags` by its flag."""
    token = _flags.set(flags)
    try:
        yield
    finally:
        _flags.reset(token)


def get_flag_spelling() -> Mapping[str, str]:
    """Return the flags in use, for a callback that builds messages later."""
    return _flags.get()


def format_option_name(keyword: str) -> str:
    """Return `keep_float` in Python, and `--keep-float` in a magic or a command."""
    return _flags.get().get(keyword, keyword)


def format_option(keyword: str, value: object = ...) -> str:
    """Return an option as the user would type it.

    Args:
        keyword: The API's keyword. One that has no flag keeps its Python spelling.
        value: The value to show, if any.

    Returns:
        `fill=`, `fill="zeros"`, `trace=True` or `keep_float=[3, 5]` in Python, and `--fill`,
        `--fill zeros`, `--trace` or `--keep-float 3 5` in a magic or a command.
    """
    if (flag := _flags.get().get(keyword)) is None:
        if isinstance(value, str):
            return f'{keyword}="{value}"'
        return f"{keyword}={'' if value is ... else repr(value)}"
    if value is ... or value is True:
        return flag
    if isinstance(value, Mapping):
        value = [f"{key}={item}" for key, item in value.items()]
    items = value if isinstance(value, list) else [value]
    return " ".join([flag, *(_quote_argument(str(item)) for item in items)])


def _quote_argument(text: str) -> str:
    """Quote `text` for a shell, where possible with double quotes, which Windows takes too."""
    quoted = shlex.quote(text)
    return quoted if quoted == text or set(text) & set('"$`\\!') else f'"{text}"'


def warn_user(message: str) -> None:
    """Issue a `UserWarning` at the caller's own line. A notebook shows it as a note."""
    if not is_in_notebook():
        return warnings.warn(message, skip_file_prefixes=(_PACKAGE_DIRECTORY,))
    with show_warnings_as_notes():
        return warnings.warn(message, stacklevel=2)


@contextmanager
def show_warnings_as_notes() -> Iterator[None]:
    """Display in IPython each distinct warning that is issued inside and passes the filters."""
    shown_messages = set()

    def show_warning(message: object, *_: object) -> None:
        if (text := str(message)) not in shown_messages:
            shown_messages.add(text)
            FRONT_ENDS["warning"](text)

    with warnings.catch_warnings():
        warnings.showwarning = show_warning  # type: ignore[assignment]
        yield
