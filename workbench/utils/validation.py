"""Checks of the arguments that users pass."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from numbers import Integral

from workbench.errors import InputError
from workbench.utils.messages import format_option_name


def require_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(
            f"{format_option_name(name)} must be a whole number of at least {minimum}, "
            f"not {value!r}."
        )


def require_options(owner: str, names: Iterable[str], known_names: Sequence[str]) -> None:
    for name in names:
        if name not in known_names:
            close_matches = get_close_matches(name, known_names, n=1, cutoff=0.75)
            advice = (
                f"Did you mean {close_matches[0]}?"
                if close_matches
                else f"It takes {', '.join(known_names)}."
            )
            raise InputError(f"{owner} has no option {name}. {advice}")
