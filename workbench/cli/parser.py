"""Commands: their options, their help text, and the parsing of their arguments."""

import argparse
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from workbench.cli.options import TARGET, Option, merge_target_options
from workbench.errors import InputError
from workbench.utils.messages import use_flag_spelling

_DEFINED_FLAGS: dict[str, str] = {}  # each keyword's flag, in the first command that has one


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{self.prog}: {message}. See {self.prog} --help.")


@dataclass(frozen=True)
class Command:
    """`action` takes the model and the parsed options as keywords. Its docstring is the help."""

    action: Callable[..., Any]
    options: tuple[Option, ...]

    @property
    def help(self) -> str:
        return self.action.__doc__ or ""

    def add_options(self, before: Sequence[Option] = (), after: Sequence[Option] = ()) -> Command:
        return replace(self, options=(*before, *self.options, *after))

    def create_parser(self, program: str, color: bool = True) -> argparse.ArgumentParser:
        parser = _ArgumentParser(program, description=self.help, allow_abbrev=False, color=color)
        for option in self.options:
            settings: dict[str, Any] = {"help": option.help}
            if option.metavar:
                settings |= {"metavar": option.metavar, "nargs": option.nargs}
            if option.positional:
                parser.add_argument(option.name, **settings)
            else:
                action = "extend" if option.nargs else "store" if option.metavar else "store_true"
                parser.add_argument(*option.spellings, dest=option.name, action=action, **settings)
        return parser

    def use_flag_spelling(self) -> AbstractContextManager[None]:
        """Return a context in which messages name `--normalize`, not `normalize=`."""
        return use_flag_spelling(_DEFINED_FLAGS | _list_flags(self.options))

    def parse(
        self, program: str, argv: Sequence[str], expand: Callable[[str], Any] = str
    ) -> dict[str, Any]:
        """Return the options that `argv` sets. `expand` maps each argument to its value."""
        parsed = vars(self.create_parser(program).parse_intermixed_args(argv))
        keywords: dict[str, Any] = {}
        for option in self.options:
            raw = parsed[option.name]
            if raw is True:
                keywords[option.name] = True
            elif raw or raw == "":
                expanded = list(map(expand, raw)) if isinstance(raw, list) else expand(raw)
                keywords[option.name] = option.convert(expanded)
        if positional_inputs := keywords.pop("positional_inputs", None):
            keywords["inputs"] = [*positional_inputs, *keywords.get("inputs", ())]
        if TARGET in self.options:
            merge_target_options(keywords)
        return keywords


def define_command(*options: Option) -> Callable[[Callable[..., Any]], Command]:
    """Return a decorator that turns an action into a `Command` with these `options`."""
    _DEFINED_FLAGS.update(_list_flags(options) | _DEFINED_FLAGS)
    return lambda action: Command(action, options)


def _list_flags(options: Sequence[Option]) -> dict[str, str]:
    return {option.name: option.spellings[0] for option in options if option.spellings}
