"""The one rule for writing a user's file.

An output replaces only an earlier output of the same kind, and never a file that it was made from,
unless the caller passes `overwrite=True`.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from workbench.errors import InputError
from workbench.utils.filesystem import PathLike, expand_user_path, write_atomically
from workbench.utils.messages import format_option
from workbench.version import WRITER_NAME

_HEADER_BYTES = 8192


class OutputKind(NamedTuple):
    """A kind of file that Workbench writes.

    Attributes:
        description: What error messages call such a file.
        signature: A regular expression that matches the start of every such file that Workbench
            wrote, and of no other. None where the format has no room for a marker.
    """

    description: str
    signature: bytes | None

    def matches(self, path: Path) -> bool:
        """Whether `path` is an earlier output of this kind."""
        with suppress(OSError), path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
            return bool(self.signature and re.match(self.signature, header, re.DOTALL))
        return False


MODEL_OUTPUT = OutputKind("a model", rb".{0,32}" + WRITER_NAME)


def check_output_path(
    path: PathLike, kind: OutputKind, source_paths: Iterable[Path], overwrite: bool
) -> None:
    """Raise `InputError` if writing to `path` would lose a file.

    `source_paths` are the files that the output is made from. A pipe, a device and an empty file
    hold nothing to lose.
    """
    target = expand_user_path(path)
    if overwrite or not os.path.isfile(target) or not target.stat().st_size:  # noqa: PTH113
        return
    if any(source.exists() and source.samefile(target) for source in source_paths):
        cause = "the output is made from that file"
    elif not kind.matches(target):
        cause = f"that file exists, and is not {kind.description} that Workbench wrote"
    else:
        return
    raise InputError(
        f"Cannot write {path}: {cause}. Choose another path, "
        f"or pass {format_option('overwrite', True)} to replace it."
    )


def write_output(
    path: PathLike, data: bytes, kind: OutputKind, source_paths: Iterable[Path], overwrite: bool
) -> Path:
    """Write `data` atomically, if `check_output_path` allows it.

    A file with no marker counts as an earlier output if it already holds exactly `data`.
    """
    target = expand_user_path(path)
    is_unmarked_copy = _has_contents(target, data) and not kind.matches(target)
    check_output_path(path, kind, source_paths, overwrite or is_unmarked_copy)
    return write_atomically(path, data)


def _has_contents(path: Path, data: bytes) -> bool:
    with suppress(OSError):
        return path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data
    return False


def collect_paths(inputs: Any) -> tuple[Path, ...]:
    """The absolute paths in `inputs`, which is one input, or a list or a dict of inputs."""
    items = inputs.values() if isinstance(inputs, dict) else inputs
    items = items if isinstance(inputs, dict | list | tuple) else [inputs]
    return tuple(
        expand_user_path(item).absolute() for item in items if isinstance(item, str | os.PathLike)
    )
