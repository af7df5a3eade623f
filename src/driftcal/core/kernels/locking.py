"""A lock-free path for the cheapest update, to which a lock would add a quarter.

A kernel marked `indivisible` keeps the GIL, so no thread sees it half done. If it makes every
change itself, counters included, and declines while the lock is held, it might as well hold it.
"""

import os
import sys
import threading
from typing import Any

import numpy as np


class VisibleLock:
    """A re-entrant lock that kernels can see: `holds[0]` is 0 only if they may go ahead."""

    def __init__(self) -> None:
        has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
        is_compiled = os.environ.get("NUMBA_DISABLE_JIT", "0") == "0"
        self.holds = np.array([0 if has_gil and is_compiled else 1], np.int64)
        self._lock, self._holds = threading.RLock(), self.holds.data  # The quicker to count in.

    def acquire(self) -> None:
        """Wait for the lock, and make lock-free kernels decline."""
        self._lock.acquire()
        self._holds[0] += 1

    def release(self, *exception: object) -> None:
        """Release the lock."""
        self._holds[0] -= 1
        self._lock.release()

    __enter__, __exit__ = acquire, release


class InRecord:
    """An attribute that lives in its owner's `_record`, where kernels read and change it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._field = name.lstrip("_")

    def __get__(self, instance: Any, owner: type) -> Any:
        return self if instance is None else instance._record[self._field].item()

    def __set__(self, instance: Any, value: float) -> None:
        instance._record[self._field] = value
