"""Reads input files: .npy, .npz, images and audio, detected by their content."""

import io
import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING

import numpy as np

from workbench import limits
from workbench.data import images
from workbench.data.audio.clips import Audio, decode_audio
from workbench.errors import InputError, prefix_errors, translate_exceptions
from workbench.utils import filesystem

if TYPE_CHECKING:
    from PIL.Image import Image

type FileContent = np.ndarray | dict[str, np.ndarray] | Image | Audio

_DAMAGED_FILE_MESSAGE = (
    "the file is damaged or holds no plain numbers ({}). Save it again with NumPy."
)


def read_input(path: filesystem.PathLike) -> FileContent:
    """Return the array of a .npy file, the arrays of a .npz file by name, an image or a sound."""
    return parse_input(filesystem.read_bytes(path), path)


def parse_input(data: bytes, path: filesystem.PathLike) -> FileContent:
    with translate_read_errors(path):
        if data.startswith(b"\x93NUMPY"):
            return np.lib.format.read_array(io.BytesIO(data))
        if not data.startswith(b"PK"):
            return _decode_media(data)
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = list_array_members(archive)
            unpacked_bytes = sum(member.file_size for member in members.values())
            limits.check("file_bytes", unpacked_bytes, "the archive's unpacked size in bytes")
            return {k: np.lib.format.read_array(archive.open(m)) for k, m in members.items()}


def _decode_media(data: bytes) -> "Image | Audio":
    media = images.decode_image(data) or decode_audio(data)
    if media is None:
        cause = "not an image that Pillow reads, audio that libsndfile reads, a .npy or a .npz file"
        raise InputError(
            f"the file is {cause if data else 'empty'}. Check the file, or convert it."
        )
    return media


def list_array_members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    members = {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}
    if not members:
        raise InputError("the file is a zip archive with no arrays. Write it with numpy.savez.")
    return members


class StreamedArray:
    """An array in an open .npy file, which is streamed once, one row at a time."""

    def __init__(self, file: IO[bytes], path: filesystem.PathLike) -> None:
        self._file, self._path = file, path
        npy = np.lib.format
        with translate_read_errors(path):
            is_version_1 = npy.read_magic(file) == (1, 0)
            header = (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(
                file
            )
            self.shape, self._is_fortran, self.dtype = header
            if self.dtype.hasobject:
                raise ValueError("the array holds Python objects")

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        return self._read(self.shape)

    def __iter__(self) -> Iterator[np.ndarray]:
        if self._is_fortran:  # rows are not contiguous in the file
            return iter(np.asarray(self))
        return (self._read(self.shape[1:]) for _ in range(self.shape[0]))

    def _read(self, shape: tuple[int, ...]) -> np.ndarray:
        size_bytes = math.prod(shape) * self.dtype.itemsize
        with translate_read_errors(self._path):
            limits.check("tensor_bytes", size_bytes, "the size in bytes of an array")
            flat = np.frombuffer(self._file.read(size_bytes), self.dtype)
            return flat.reshape(shape, order="F" if self._is_fortran else "C")


@contextmanager
def translate_read_errors(path: filesystem.PathLike) -> Iterator[None]:
    """Convert NumPy's and zipfile's exceptions to an InputError that names `path`."""
    with (
        prefix_errors(f"Cannot read {path}"),
        translate_exceptions(InputError, _DAMAGED_FILE_MESSAGE.format),
    ):
        yield
