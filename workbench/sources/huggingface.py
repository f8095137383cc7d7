"""Downloading files from the Hugging Face hub, by `hf://` URI."""

from dataclasses import replace
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import HfUri, constants
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from workbench.errors import ModelFileError, translate_exceptions

_URI_FORM = "hf://[datasets/|spaces/]owner/repo[@revision]/file"
_LOGIN_ADVICE = "log in with `hf auth login` or set HF_TOKEN"
_MAX_TIMEOUT_SECONDS = 24 * 3600


def download_file(address: str) -> Path:
    """Return the path, in the hub's cache, of the file at the `hf://` URI `address`."""
    return _download(_parse_uri(address), address)


def download_sibling(address: str, relative_path: str) -> Path:
    """Like `download_file`, for `relative_path` from the directory of the file at `address`."""
    uri = _parse_uri(address)
    path_in_repo = PurePosixPath(uri.path_in_repo).parent / relative_path
    sibling_address = f"{address.rpartition('/')[0]}/{relative_path}"
    return _download(replace(uri, path_in_repo=str(path_in_repo)), sibling_address)


def _parse_uri(address: str) -> HfUri:
    problem = f"{address} is not of the form {_URI_FORM}"
    with translate_exceptions(ModelFileError, lambda error: f"{problem}: {error}"):
        uri = huggingface_hub.parse_hf_uri(address)
    if uri.is_bucket:
        raise ModelFileError(f"{address} is in a bucket, not a repository. Download it first.")
    if not uri.path_in_repo:
        raise ModelFileError(f"{problem}: it names no file.")
    return uri


def _download(uri: HfUri, address: str) -> Path:
    # The client reads its environment variables on import, which may have happened already.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    # A timeout of years, set to mean "no limit", overflows in the hub's HTTP library.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    with translate_exceptions(
        ModelFileError, lambda e: f"Cannot fetch {address}: {_describe_error(uri, e)}"
    ):
        return Path(
            huggingface_hub.hf_hub_download(
                uri.id, uri.path_in_repo, repo_type=uri.type, revision=uri.revision
            )
        )


def _describe_error(uri: HfUri, error: Exception) -> str:
    if isinstance(error, GatedRepoError):
        return f"{uri.id} is gated. Request access on its page, then {_LOGIN_ADVICE}."
    if isinstance(error, RepositoryNotFoundError):
        return f"{uri.id} does not exist or is private. Check the name, or {_LOGIN_ADVICE}."
    # An HTTP error has its status in one paragraph and its cause in the next.
    cause = " ".join(str(error).split())[:300] or type(error).__name__
    return f"{cause.rstrip('.')}. Check the name and the connection."
