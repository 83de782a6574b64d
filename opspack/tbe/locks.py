"""Re-entrant locks that a forked child finds free, with what they guard in one piece."""

from __future__ import annotations

import os
import threading
import weakref

_locks: weakref.WeakValueDictionary[int, threading.RLock] = weakref.WeakValueDictionary()
_forking = threading.local()


def new() -> threading.RLock:
    lock = threading.RLock()
    _locks[id(lock)] = lock
    return lock


def _take_all() -> None:
    """No thread holds two of the locks at once, so any order will do, if threads that fork at once agree on it."""
    _forking.held = []
    for _, reference in sorted(_locks.data.copy().items()):  # type: ignore[attr-defined]
        if (lock := reference()) is not None:
            lock.acquire()
            _forking.held.append(lock)


def _release_all() -> None:
    while _forking.held:
        _forking.held.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
