import os
import subprocess
import sys

import pytest

from workbench.utils import disk_cache as cache_module
from workbench.utils.disk_cache import Cache


def test_get_returns_entry_only_for_its_key(tmp_path):
    cache = Cache(tmp_path / "made on demand")
    assert cache.get("a") is None
    assert cache.get_size() == 0
    cache.put("a", b"first")
    cache.put("../b/\udcff", b"")
    assert (cache.get("a"), cache.get("../b/\udcff"), cache.get("c")) == (b"first", b"", None)
    assert [path.name for path in tmp_path.iterdir()] == ["made on demand"]


@pytest.mark.parametrize("damage", [lambda d: d[:-1], lambda d: b"", lambda d: d[:-1] + b"?"])
def test_damaged_entry_is_a_miss(tmp_path, damage):
    cache = Cache(tmp_path)
    cache.put("a", b"machine code")
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.get("a") is None
    cache.put("a", b"again")
    assert cache.get("a") == b"again"


def test_renamed_entry_is_a_miss(tmp_path):
    cache = Cache(tmp_path)
    cache.put("a", b"A")
    cache.put("b", b"B")
    first, second = tmp_path.iterdir()
    second.write_bytes(first.read_bytes())
    assert [cache.get("a"), cache.get("b")] in ([b"A", None], [None, b"B"])


def test_least_recently_used_entry_is_evicted_first(tmp_path):
    cache = Cache(tmp_path, limit=2500)
    for key in "ab":
        cache.put(key, bytes(1000))
    for path in tmp_path.iterdir():
        os.utime(path, (1, 1))
    cache.get("a")
    cache.put("c", bytes(1000))
    assert [cache.get(key) is not None for key in "abc"] == [True, False, True]
    assert 2000 <= cache.get_size() <= 2500


def test_entry_count_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_module, "MAX_ENTRIES", 3)
    for key in "abcde":
        Cache(tmp_path).put(key, b"")
    assert len(list(tmp_path.iterdir())) == 3


def test_clear_leaves_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    cache = Cache(tmp_path)
    cache.put("a", bytes(100))
    size = cache.get_size()
    assert cache.clear() == size > 100
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_unwritable_directory_only_causes_misses(tmp_path):
    (tmp_path / "file").write_text("")
    cache = Cache(tmp_path / "file" / "below")
    cache.put("a", b"A")
    assert (cache.get("a"), cache.get_size(), cache.clear()) == (None, 0, 0)


FILL = """
import sys
from workbench.utils.disk_cache import Cache
cache = Cache(sys.argv[1], limit=50_000)
for number in range(300):
    key = str(number % 9)
    cache.put(key, key.encode() * 9000)
    for other in "012345678":
        assert cache.get(other) in (None, other.encode() * 9000)
"""


def test_two_processes_fill_one_cache(tmp_path):
    processes = [subprocess.Popen([sys.executable, "-c", FILL, tmp_path]) for _ in range(2)]
    assert [process.wait(120) for process in processes] == [0, 0]
    assert 9000 <= Cache(tmp_path).get_size() <= 50_000
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) == Cache(tmp_path).get_size()
