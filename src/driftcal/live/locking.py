"""Locks that `fork` waits for, so that a child process never starts in the middle of a call."""

import os
import threading
import weakref

_locks: "weakref.WeakSet[threading.Lock]" = weakref.WeakSet()
_registry = threading.RLock()
_held: list[threading.Lock] = []


def fork_safe_lock() -> threading.Lock:
    """A new lock."""
    with _registry:
        _locks.add(lock := threading.Lock())
    return lock


def _hold_all() -> None:
    _registry.acquire()
    _held.extend(_locks)
    for lock in _held:
        lock.acquire()


def _release_all() -> None:
    while _held:
        _held.pop().release()
    _registry.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold_all, after_in_parent=_release_all, after_in_child=_release_all)
