"""Following a store from version to version: every call reads the latest, and starts again if it moves on."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from encdb.engine.blocks import MissingBlockError
from encdb.engine.cache import default_cache_bytes
from encdb.engine.root import Root
from encdb.engine.snapshot import Snapshot
from encdb.errors import DatabaseClosedError, DatabaseNotFoundError, RollbackError, StorageError
from encdb.inputs import whole_number
from encdb.storage.base import Store

_READ_ATTEMPTS = 50


@cache
def _askers() -> ThreadPoolExecutor:
    """Threads that wait on the network, apart from the kernels' few. Each starts only when it is needed."""
    return ThreadPoolExecutor(256, "encdb-root")


os.register_at_fork(after_in_child=_askers.cache_clear)


def checked_cache_bytes(value: int | None) -> int:
    return default_cache_bytes() if value is None else whole_number(value, "cache_bytes")


class Versions[S: Snapshot](ABC):
    def __init__(self, store: Store, cache_bytes: int | None) -> None:
        self.store = store
        self.cache_bytes = checked_cache_bytes(cache_bytes)
        self.known: S | None = None  # the latest version seen
        self.checked = 0.0  # when a remote store was last asked
        self.closed = False

    @abstractmethod
    def _open(self, raw: bytes, root: Root, previous: S | None) -> S: ...

    def ensure_open(self) -> None:
        if self.closed:
            raise DatabaseClosedError(f"{self.store.location} is closed")

    def close(self) -> None:
        self.closed, self.known = True, None
        self.store.close()

    def at(self, raw: bytes | None, seen: S | None) -> S:
        """The snapshot of a root that was read after `seen` was, and so cannot be older."""
        if raw is None:
            raise DatabaseNotFoundError(f"there is no database at {self.store.location}")
        for known in (seen, self.known):
            if known is not None and known.raw == raw:
                return known
        snapshot = self._open(raw, Root.parse(raw, self.store.location), self.known)
        if seen is not None and snapshot.version <= seen.version:
            raise RollbackError(f"{self.store.location} went from version {seen.version} back to {snapshot.version}")
        return self.adopt(snapshot)

    def adopt(self, snapshot: S) -> S:
        known = self.known
        if not self.closed and (known is None or known.version < snapshot.version):
            self.known = snapshot
        return snapshot

    def latest(self) -> S:
        seen = self.known
        if seen is None:
            self.ensure_open()
        raw = self.store.root()
        if self.store.remote:
            self.checked = time.monotonic()
        return seen if seen is not None and seen.raw == raw else self.at(raw, seen)

    def read[T](self, work: Callable[..., T], *arguments: Any) -> T:
        """`work(snapshot, *arguments)` on the latest version. It may be called more than once."""
        try:
            return work(self.latest(), *arguments)
        except MissingBlockError:
            return self.read_pinned(work, *arguments)

    def read_pinned[T](self, work: Callable[..., T], *arguments: Any) -> T:
        """As `read`, for work so long that a busy writer would never let it finish."""
        self.ensure_open()
        for _ in range(_READ_ATTEMPTS):
            with self.store.pin():
                snapshot = self.latest()
                try:
                    return work(snapshot, *arguments)
                except MissingBlockError:
                    if self.latest().raw == snapshot.raw:
                        raise
        raise StorageError(f"{self.store.location} changes faster than it can be read")

    def read_eagerly[T](self, work: Callable[..., T], *arguments: Any) -> T:
        """As `read`, but over a network it starts on the known version while it asks whether that is the latest."""
        if not self.store.remote or (seen := self.known) is None:
            return self.read(work, *arguments)
        try:
            latest = _askers().submit(self.latest)
        except RuntimeError:  # the main thread has ended, and pools take no more work
            return self.read(work, *arguments)
        try:
            result = work(seen, *arguments)
        except Exception:
            if latest.result() is seen:
                raise
        else:
            if latest.result() is seen:
                return result
        return self.read(work, *arguments)
