"""Serialization of JSON data and raw arrays as a zip archive. Deserializing executes no code."""

import io
import json
import zipfile
from typing import Any

import numpy as np

from workbench import limits
from workbench.core.dtypes import resolve_dtype
from workbench.errors import InputError, ModelFileError, translate_exceptions

_MANIFEST_NAME = "manifest.json"
_DAMAGED_MESSAGE = "the archive is damaged, or was not written by Workbench ({})."


def serialize(content: Any) -> bytes:
    """Serialize `content`, which is JSON data that may also contain arrays and bytes."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:

        def write_blob(item: Any) -> Any:
            if isinstance(item, np.generic):
                return item.item()
            if not isinstance(item, bytes | np.ndarray):
                raise InputError(f"A value of type {type(item).__name__} cannot be saved or sent.")
            name = f"{len(archive.filelist)}.bin"
            archive.writestr(
                zipfile.ZipInfo(name), item if isinstance(item, bytes) else item.tobytes()
            )
            if isinstance(item, bytes):
                return {"$file": name}
            return {"$file": name, "dtype": item.dtype.name, "shape": item.shape}

        archive.writestr(zipfile.ZipInfo(_MANIFEST_NAME), json.dumps(content, default=write_blob))
    return file.getvalue()


def deserialize(data: bytes) -> Any:
    with (
        translate_exceptions(ModelFileError, _DAMAGED_MESSAGE.format),
        zipfile.ZipFile(io.BytesIO(data)) as archive,
    ):
        unread_names = set(archive.namelist())
        unpacked_bytes = sum(entry.file_size for entry in archive.filelist)
        limits.check("file_bytes", unpacked_bytes, "the archive's unpacked size in bytes")

        def read_blob(item: dict[str, Any]) -> Any:
            if "$file" not in item:
                return item
            unread_names.remove(item["$file"])  # each entry is read once, so the size limit holds
            raw = archive.read(item["$file"])
            if "dtype" not in item:
                return raw
            return (
                np.frombuffer(raw, resolve_dtype(str(item["dtype"]))).reshape(item["shape"]).copy()
            )

        return json.loads(archive.read(_MANIFEST_NAME), object_hook=read_blob)
