"""Reading a model's bytes from a file, a sample, the Hugging Face hub, or memory."""

import os
from difflib import get_close_matches
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from workbench.errors import ModelFileError
from workbench.lowering.format import ExternalDataLocator
from workbench.sources import SAMPLE_BUILDERS
from workbench.utils.filesystem import expand_user_path, read_bytes

_PACKAGE = Path(__file__).parents[1]
# A wheel holds samples and notebooks inside the package; a checkout holds them beside it.
SHIPPED_FILES_DIRECTORY = _PACKAGE if (_PACKAGE / "sample_models").is_dir() else _PACKAGE.parent
SAMPLES_DIRECTORY = SHIPPED_FILES_DIRECTORY / "sample_models"


class Source(NamedTuple):
    """A model file's content, and where it came from."""

    data: bytes
    name: str
    locator: ExternalDataLocator = None
    origin: str = ""  # shown in the model summary
    image: Path | None = None  # a sample's own input
    is_sample: bool = False
    path: Path | None = None  # absolute; None for a model given in memory


def list_sample_names() -> list[str]:
    return [*sorted(path.name for path in SAMPLES_DIRECTORY.glob("*.tflite")), *SAMPLE_BUILDERS]


def sample_pictures() -> list[Path]:
    """Return the paths of the images that ship with the sample models, one class each."""
    return sorted((SAMPLES_DIRECTORY / "pictures").glob("*.png"))


def read_source(source: Any, samples: bool = True) -> Source:
    if isinstance(source, bytes | bytearray | memoryview):
        return Source(bytes(source), "model")
    if hasattr(source, "SerializeToString"):
        return Source(source.SerializeToString(), source.graph.name or "model")
    if not isinstance(source, str | os.PathLike):
        raise ModelFileError(
            f"Cannot load a value of type {type(source).__name__}. Give a path, bytes, "
            "an onnx.ModelProto, a sample's name or hf://owner/repo/file."
        )
    text = os.fspath(source)
    if text.startswith("hf://"):
        from workbench.sources.huggingface import download_file, download_sibling  # slow to import

        locator = cache(partial(download_sibling, text))
        return _read_file(download_file(text), "from the Hugging Face hub")._replace(
            locator=locator
        )
    if text.startswith(("http://", "https://")):
        raise ModelFileError(f"Cannot read {text}. Download it first, or use hf://owner/repo/file.")
    path = expand_user_path(text, ModelFileError)
    if samples and text == path.name and not os.path.lexists(path):
        return _read_sample(text)
    return _read_file(path, display_path=text)


def _read_file(path: Path, origin: str = "", display_path: str | None = None) -> Source:
    data = read_bytes(display_path or path, ModelFileError)
    return Source(data, path.name, path.parent, origin, path=path.absolute())


def _read_sample(name: str) -> Source:
    if name in SAMPLE_BUILDERS:
        path = SAMPLE_BUILDERS[name](name)
        source = _read_file(path, "a sample built from timm/mobilenetv2_100.ra_in1k")
        return source._replace(is_sample=True)
    if name in list_sample_names():
        source = _read_file(
            SAMPLES_DIRECTORY / name, "a built-in sample, as there is no such file here"
        )
        return source._replace(image=sample_pictures()[0], is_sample=True)
    close_matches = get_close_matches(name, [*os.listdir(), *list_sample_names()], n=1)  # noqa: PTH208
    hint = (
        f"Did you mean {close_matches[0]}?"
        if close_matches
        else f"The samples are {', '.join(list_sample_names())}."
    )
    raise ModelFileError(f"Cannot read {name}: there is no such file in {Path.cwd()}. {hint}")
