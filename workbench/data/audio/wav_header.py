"""Checks the length in a WAV file's header, which a recorder that is interrupted leaves wrong."""

import re
import struct

_CHUNK_HEADER = struct.Struct("<4sI")
_FIRST_CHUNK_OFFSET, _MAX_CHUNK_COUNT = 12, 1000
_MIN_PLACEHOLDER_SIZE = 0x7F000000  # a writer to a pipe states a size of about 2 or 4 GB
_TAG_PREFIXES = (b"ID3", b"TAG", b"APETAGEX")


def repair_wav_length(data: bytes) -> tuple[bytes, list[str]]:
    """Return `data` with a length that covers all of its samples, and a note on a wrong one."""
    offset = _find_data_chunk(data) if data[:4] + data[8:12] == b"RIFFWAVE" else None
    if offset is None:
        return data, []
    size = _CHUNK_HEADER.unpack_from(data, offset)[1]
    start = offset + _CHUNK_HEADER.size
    available = len(data) - start
    if available < size < _MIN_PLACEHOLDER_SIZE:
        return data, [f"truncated file with {available:,} of {size:,} bytes of samples"]
    trailer = data[start + size :]
    if size >= available or _is_metadata(trailer) or _is_metadata(trailer[size % 2 :]):
        return data, []
    header = _CHUNK_HEADER.pack(b"data", 0xFFFFFFFF)
    note = f"read to the end, though the header states {size:,} of {available:,} bytes of samples"
    return data[:offset] + header + data[start:], [note]


def _find_data_chunk(data: bytes) -> int | None:
    offset = _FIRST_CHUNK_OFFSET
    for _ in range(_MAX_CHUNK_COUNT):
        if offset + _CHUNK_HEADER.size > len(data):
            break
        name, size = _CHUNK_HEADER.unpack_from(data, offset)
        if name == b"data":
            return offset
        offset += _CHUNK_HEADER.size + size + size % 2
    return None


def _is_metadata(trailer: bytes) -> bool:
    """Return whether the bytes after the stated samples are a chunk, a tag or padding."""
    if len(trailer) < _CHUNK_HEADER.size or trailer.startswith(_TAG_PREFIXES):
        return True
    name, size = _CHUNK_HEADER.unpack_from(trailer)
    return bool(re.fullmatch(rb"[\w ]{4}", name)) and size <= len(trailer)
