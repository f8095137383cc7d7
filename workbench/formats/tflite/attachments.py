"""The zip archive that may follow the flatbuffer in a .tflite file, such as for label files."""

import io
import re
import zipfile
from collections.abc import Mapping
from contextlib import suppress

from workbench import limits
from workbench.utils.messages import warn_user

# The key of the archive's own bytes, kept when a member is damaged or past the size limit.
# No member has this name, because zipfile ends a name at NUL.
RAW_ARCHIVE = "\0archive"
_NESTED_ARCHIVE = "unreadable.zip"
_END_RECORD = b"PK\x05\x06"
_END_RECORD_BYTES = 22
# Signature, version, flags and compression method: too many fixed bits to occur in weights.
_LOCAL_HEADER = re.compile(rb"(?s)PK\x03\x04[\x0a-\x3f]\0..[\0\x08\x0c\x0e\x5d]\0")


def read_attachments(data: bytes) -> dict[str, bytes]:
    """Return the readable members by name, and `RAW_ARCHIVE` if any other exists. Never raises."""
    attachments = _read_archive(data)
    if RAW_ARCHIVE in attachments:
        warn_user(
            "The zip archive attached to the model is damaged, or unpacks to more than "
            f"workbench.limits.attachment_bytes={limits.attachment_bytes:,}, so labels in it may "
            "be missing. Saving the model keeps the archive."
        )
    return attachments


def _read_archive(data: bytes) -> dict[str, bytes]:
    start = _find_archive(data)
    if start is None:
        return {}
    attachments: dict[str, bytes] = {}
    # zipfile and its decompressors raise errors with no common base narrower than Exception.
    with suppress(Exception), zipfile.ZipFile(io.BytesIO(data)) as archive:
        members, remaining_bytes = archive.infolist(), limits.attachment_bytes
        start = max(min([start, *(member.header_offset for member in members)]), 0)
        for member in members:
            if member.file_size <= remaining_bytes:
                remaining_bytes -= member.file_size
                with suppress(Exception):
                    attachments[member.filename] = archive.open(member).read(member.file_size)
        if len(attachments) == len(members):
            return attachments
    return attachments | {RAW_ARCHIVE: data[start:]}


def _find_archive(data: bytes) -> int | None:
    """Return the offset of an archive that ends with `data`, or that `data` truncates."""
    header = _LOCAL_HEADER.search(data)
    # Weights may hold the signature by chance; only padding follows a real record.
    offset = data.rfind(_END_RECORD, max(len(data) - 0xFFFF - _END_RECORD_BYTES, 0))
    end = offset + _END_RECORD_BYTES
    end += int.from_bytes(data[end - 2 : end], "little")
    if offset >= 0 and (end == len(data) or (header and not data[end:].strip(b"\0\xff\r\n"))):
        return header.start() if header else offset
    return header.start() if header and data.find(_END_RECORD, header.start()) < 0 else None


def append_attachments(model: bytes, attachments: Mapping[str, bytes]) -> bytes:
    """Append `attachments` to `model`.

    A `RAW_ARCHIVE` is appended unchanged or, if members were edited, as a member of a new archive.
    """
    if not attachments:
        return model
    members = dict(attachments)
    if raw_archive := members.pop(RAW_ARCHIVE, None):
        if members.items() <= _read_archive(raw_archive).items():
            return model + raw_archive
        members[_NESTED_ARCHIVE] = raw_archive
    file = io.BytesIO(model)
    with zipfile.ZipFile(file, "a") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)  # undated, so saving is repeatable
    return file.getvalue()
