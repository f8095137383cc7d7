"""Locks that stay usable in a forked child."""

import os
import threading
from typing import Any
from weakref import WeakSet

_locks: WeakSet[Any] = WeakSet()


def create_fork_safe_lock() -> threading.RLock:
    """Return a reentrant lock that starts unlocked in a forked child, even if a thread held it."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def _reset_locks() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # as `logging` and `concurrent.futures` do for their own locks


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks)
