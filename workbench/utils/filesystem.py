"""Reading and writing users' files."""

import os
import secrets
import shutil
from pathlib import Path

from platformdirs import user_cache_path

from workbench import limits
from workbench.errors import InputError, WorkbenchError

PathLike = str | os.PathLike[str]


def expand_user_path(path: PathLike, error_type: type[WorkbenchError] = InputError) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
        raise error_type(f"{path!r} is not a path.")
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path.expanduser raises on "~nobody"


def read_bytes(
    path: PathLike, error_type: type[WorkbenchError] = InputError, limit: str = "file_bytes"
) -> bytes:
    """Read a file whose size is within the limit named `limit`, which is checked first."""
    file = expand_user_path(path, error_type)
    try:
        limits.check(limit, file.stat().st_size, f"The size of {path} in bytes")
        return file.read_bytes()
    except OSError as cause:
        raise error_type(f"Cannot read {path}: {cause.strerror}. Check the path.") from cause


def write_atomically(path: PathLike, data: bytes) -> Path:
    """Write `data` to `path`. After a failure, an existing file is unchanged."""
    target = expand_user_path(path)
    try:
        if target.exists() and not target.is_file():  # a pipe or a device must not be replaced
            target.write_bytes(data)
        else:
            _replace(target.resolve(), data)  # through a symbolic link, not over it
    except OSError as cause:
        raise InputError(f"Cannot write {path}: {cause.strerror}. Choose another path.") from cause
    return target


def create_directory(path: PathLike) -> None:
    """Create the directory `path` and its parents, unless it exists."""
    try:
        expand_user_path(path).mkdir(parents=True, exist_ok=True)
    except OSError as cause:
        raise InputError(
            f"Cannot create the directory {path}: {cause.strerror}. Choose another path."
        ) from cause


def _replace(target: Path, data: bytes) -> None:
    temporary_path = target.parent / f".workbench-{secrets.token_hex(8)}.tmp"
    try:
        temporary_path.write_bytes(data)
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def get_cache_root() -> Path:
    """The per-user cache directory, or $WORKBENCH_CACHE."""
    return expand_user_path(os.environ.get("WORKBENCH_CACHE") or user_cache_path("edge-workbench"))
