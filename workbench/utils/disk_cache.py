"""A bounded on-disk LRU cache that processes share. Losing an entry only costs time."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from workbench.errors import InputError
from workbench.utils.filesystem import PathLike, expand_user_path, get_cache_root, write_atomically

DEFAULT_LIMIT = 256 << 20
MAX_ENTRIES = 1000  # `put` scans all entries
_SUFFIX = ".workbench-cache"  # only files with this suffix are ever deleted
_DIGEST_BYTES = hashlib.sha256().digest_size


class Cache:
    """One file per key in `directory` (by default the user's), at most `limit` bytes in total."""

    def __init__(self, directory: PathLike | None = None, limit: int = DEFAULT_LIMIT) -> None:
        self.directory = (
            get_cache_root() / "compiled" if directory is None else expand_user_path(directory)
        )
        self.limit = limit

    def get(self, key: str) -> bytes | None:
        """Return the data stored under `key`, or None if the entry is absent or damaged."""
        path = self._get_path(key)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        data = stored[_DIGEST_BYTES:]
        if stored[:_DIGEST_BYTES] != _compute_checksum(key, data):
            return None
        with suppress(OSError):
            os.utime(path)  # eviction goes by modification time
        return data

    def put(self, key: str, data: bytes) -> None:
        """Store `data`, unless the disk is full or read-only."""
        with suppress(OSError, InputError):
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(self._get_path(key), _compute_checksum(key, data) + data)
            self._evict(self.limit)

    def get_size(self) -> int:
        """Return the total size of all entries in bytes."""
        return sum(size for _, size, _ in self._list_entries())

    def clear(self) -> int:
        """Remove every entry, and return the bytes freed. Other files in the directory stay."""
        before = self.get_size()
        try:
            self._evict(-1)
        except OSError as cause:
            raise InputError(f"Cannot clear {self.directory}: {cause.strerror}.") from cause
        return before

    def _get_path(self, key: str) -> Path:
        return self.directory / (_compute_checksum(key, b"").hex() + _SUFFIX)

    def _list_entries(self) -> list[tuple[int, int, str]]:
        """Return the time of last use, the size and the path of each entry."""
        entries = []
        with suppress(OSError), os.scandir(self.directory) as files:
            for file in files:
                if file.name.endswith(_SUFFIX):
                    with suppress(OSError):  # another process removed it
                        status = file.stat()
                        entries.append((status.st_mtime_ns, status.st_size, file.path))
        return entries

    def _evict(self, limit: int) -> None:
        total = 0
        for recency_rank, (_, size, path) in enumerate(sorted(self._list_entries(), reverse=True)):
            total += size
            if total > limit or recency_rank >= MAX_ENTRIES:
                Path(path).unlink(missing_ok=True)


def _compute_checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass") + b"\0" + data).digest()
