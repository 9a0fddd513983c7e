"""A lock that a forked child does not inherit in the locked state."""

import os
import threading
import weakref


class ForkSafeLock:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        _ALL.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        self._lock.release()


def _renew() -> None:
    for lock in _ALL:
        lock._lock = threading.RLock()


_ALL: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()
os.register_at_fork(after_in_child=_renew)
