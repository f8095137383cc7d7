"""Reading tensor data that a model of any format stores in a separate file."""

from pathlib import Path, PureWindowsPath

from workbench.errors import ModelFileError, translate_exceptions
from workbench.lowering.format import ExternalDataLocator


def read_external_data(
    locator: ExternalDataLocator, location: str, offset: int, length: int, tensor_name: str
) -> bytes:
    """Read a byte range of a file that a model refers to. Every reader must use this function.

    Args:
        locator: The model's directory, or a function that downloads a file relative to it.
        location: The file's path as the model gives it, which is untrusted.
        offset: Index of the first byte.
        length: Number of bytes, which the caller has checked against `limits`. Fewer are
            returned if the file ends first.
        tensor_name: Names the data in error messages.

    Raises:
        ModelFileError: The file is missing, unreadable or outside the model's directory.
    """
    subject = f"{tensor_name} is kept in {location!r}"
    with translate_exceptions(
        ModelFileError, lambda error: f"{subject}, which cannot be read: {error}."
    ):
        path = _resolve_location(locator, location, subject)
        with path.open("rb") as stream:
            stream.seek(offset)
            return stream.read(length)


def _resolve_location(locator: ExternalDataLocator, location: str, subject: str) -> Path:
    outside_error = ModelFileError(f"{subject}, outside the model's directory. Copy that file in.")
    if locator is None:
        raise ModelFileError(f"{subject}. Load the model by its path.")
    if callable(locator):
        relative_path = PureWindowsPath(location)  # parses both separators
        if relative_path.anchor or ".." in relative_path.parts:
            raise outside_error
        return locator(relative_path.as_posix())
    directory = locator.resolve()
    path = directory / location
    target = path.resolve()
    if not (target.is_relative_to(directory) or _is_hub_cache_link(directory, path, target)):
        raise outside_error
    if not target.is_file():
        raise ModelFileError(f"{subject}. Put that file beside the model.")
    return target


def _is_hub_cache_link(directory: Path, path: Path, target: Path) -> bool:
    """Return whether `path` is a link inside `directory` to a blob of the same hub cache.

    huggingface_hub links CACHE/models--OWNER--NAME/snapshots/COMMIT/FILE to a file in the
    repository's `blobs` directory, which may be a further link into CACHE/blobs.
    """
    if not (path.is_symlink() and path.parent.resolve().is_relative_to(directory)):
        return False
    repositories = (p.parent for p in directory.parents if p.match("*--*/snapshots"))
    return any(
        target.is_relative_to(root / "blobs")
        for repository in repositories
        for root in (repository, repository.parent)
    )
