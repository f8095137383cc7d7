"""The keyword checking of the public API."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from functools import cache, wraps
from typing import Any

from workbench.backends import BACKENDS
from workbench.errors import InputError
from workbench.runtime.options import COMMON_OPTIONS, collect_option_names
from workbench.utils.messages import format_option_name
from workbench.utils.validation import require_options


def check_keywords[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` raise InputError, with a suggestion, for an unknown keyword.

    If it takes `**backend_options`, only a misspelling of one of its named parameters is caught
    here. The selected backend checks the rest.
    """

    @wraps(function)
    def call_checked(*args: P.args, **keywords: P.kwargs) -> R:
        if keywords:
            reject_keywords(function, keywords)
        return function(*args, **keywords)

    return call_checked


def reject_keywords(function: Callable[..., Any], keywords: Iterable[str]) -> None:
    """Do the check of `check_keywords`, for a `function` too quick to have a wrapper."""
    owner = function.__qualname__.removesuffix(".__init__").rpartition(".")[2]
    names, is_variadic = _get_keyword_names(function)
    require_options(owner, _find_misspelled(keywords, names) if is_variadic else keywords, names)


@cache
def _get_keyword_names(function: Callable[..., Any]) -> tuple[list[str], bool]:
    """Return the keywords that `function` names, and whether it also takes `**keywords`."""
    parameters = inspect.signature(function, annotation_format=Format.STRING).parameters.values()
    names = [p.name for p in parameters if p.name != "self" and p.kind is not p.VAR_KEYWORD]
    return names, any(p.kind is p.VAR_KEYWORD for p in parameters)


def _find_misspelled(keywords: Iterable[str], names: list[str]) -> list[str]:
    return [
        keyword
        for keyword in keywords
        if keyword not in (*names, *COMMON_OPTIONS)
        and get_close_matches(keyword, names, n=1, cutoff=0.75)
        and keyword not in collect_option_names(BACKENDS)
    ]


def resolve_backend_names(
    backends: Iterable[str] | str | None, other_names: Sequence[str] = ()
) -> list[str]:
    """Return the distinct names in `backends`, which is one backend's name or several.

    Raises:
        InputError: `backends` is empty, or a name is in neither `BACKENDS` nor `other_names`.
    """
    is_many = isinstance(backends, Iterable | None) and not isinstance(backends, str)
    requested: Iterable[Any] = (backends or ()) if is_many else [backends]
    names = list(dict.fromkeys(BACKENDS.check_name(name, other_names) for name in requested))
    if not names:
        raise InputError(
            f"{format_option_name('backends')} must name "
            f"at least one backend of {', '.join(BACKENDS)}."
        )
    return names
