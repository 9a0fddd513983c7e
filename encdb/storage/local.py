"""The block store in a local folder, on LMDB."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from time import monotonic

import lmdb

from encdb.errors import DatabaseClosedError, IntegrityError, StorageError
from encdb.storage.base import NAME_BYTES, Store, Transaction
from encdb.storage.environment import UNCOUNTED, Environment

ROOT = b"root"
# LMDB holds a transaction's pages in memory, so a larger write is staged in parts of this size.
STAGE_BYTES = 32 << 20
# Even with no commit counted, the root is read again after this long, in case the folder's files were tampered with.
ROOT_SECONDS = 0.01
_UNSEEN = UNCOUNTED, 0, 0.0, None


def _stage_key(number: int) -> bytes:
    return b"staged/%d" % number


def _stages(txn: lmdb.Transaction) -> Iterator[tuple[bytes, list[bytes]]]:
    """The key of each list of staged blocks, with their names."""
    for key in map(_stage_key, count()):
        if (names := txn.get(key)) is None:
            return
        yield key, [bytes(names[start : start + NAME_BYTES]) for start in range(0, len(names), NAME_BYTES)]


def _undo_stages(txn: lmdb.Transaction) -> None:
    for key, names in _stages(txn):
        for name in (key, *names):
            txn.delete(name)


def _sizes(txn: lmdb.Transaction) -> dict[bytes, int]:
    staged = {name for _, names in _stages(txn) for name in names}
    found = {bytes(name): len(block) for name, block in txn.cursor() if len(name) == NAME_BYTES}
    return {name: size for name, size in found.items() if name not in staged}


class _LocalTransaction(Transaction):
    def __init__(self, shared: Environment, root: bytes | None) -> None:
        self._shared, self.root = shared, root
        self._blocks: dict[bytes, bytes] = {}
        self._held = 0
        self.stages = 0

    def _stage(self, txn: lmdb.Transaction) -> None:
        txn.cursor().putmulti(self._blocks.items())
        txn.put(_stage_key(self.stages - 1), b"".join(self._blocks))

    def put(self, name: bytes, block: bytes) -> None:
        self._blocks[name] = block
        self._held += len(block)
        if self._held >= STAGE_BYTES:
            self.stages += 1
            self._shared.update(self._stage)
            self._blocks, self._held = {}, 0

    def commit(self, root: bytes, dropped: Iterable[bytes]) -> None:
        stored = [name for name in dropped if self._blocks.pop(name, None) is None]

        def apply(txn: lmdb.Transaction) -> None:
            for key in (*stored, *map(_stage_key, range(self.stages))):
                txn.delete(key)
            txn.cursor().putmulti(self._blocks.items())
            txn.put(ROOT, root)

        self._shared.update(apply)
        self.stages = 0


class LocalStore(Store):
    """One handle on a database folder. Reads hold no transaction between calls, so they never grow the file."""

    _shared: Environment | None = None

    def __init__(self, path: str | os.PathLike[str], *, create: bool = False) -> None:
        self.location = os.fspath(path)
        self._seen: tuple[memoryview, int, float, bytes | None] = _UNSEEN
        self._shared = Environment.acquire(self.location, id(self), create=create)

    def _open(self) -> Environment:
        if self._shared is None:
            raise DatabaseClosedError(f"{self.location} is closed")
        return self._shared

    def root(self) -> bytes | None:
        """Every search asks, so this goes to LMDB only if there may have been a commit."""
        commits, counted, until, root = self._seen
        if commits[0] == counted and monotonic() < until:
            return root
        commits = self._open().commits
        counted, until = commits[0] & ~1, monotonic() + ROOT_SECONDS  # an odd count never matches
        root = self._read_root()
        self._seen = commits, counted, until, root
        return root

    def _read_root(self) -> bytes | None:
        return self._open().get(ROOT) or self._open().view(self._absent_root, buffers=True)

    def _absent_root(self, txn: lmdb.Transaction) -> bytes | None:
        if root := txn.get(ROOT):  # committed just now
            return bytes(root)
        if _sizes(txn):
            raise IntegrityError(f"{self.location} is damaged: it holds blocks but no root")
        return None

    def read(self, names: Sequence[bytes]) -> list[bytes | None]:
        return self._open().get_many(list(names))

    def sizes(self) -> dict[bytes, int]:
        return self._open().view(_sizes, buffers=True)

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        shared = self._open()
        with shared.writing():
            if shared.get(_stage_key(0)) is not None:  # left by a writer that was killed
                shared.update(_undo_stages)
            transaction = _LocalTransaction(shared, self._read_root())
            try:
                yield transaction
            finally:
                if transaction.stages:
                    # If the disk is too full even for this, the next writer does it.
                    with suppress(StorageError):
                        shared.update(_undo_stages)

    @contextmanager
    def pin(self) -> Iterator[None]:
        with self._open().pinned():
            yield

    def compact(self) -> None:
        with self.write():
            self._open().compact()

    def close(self) -> None:
        shared, self._shared, self._seen = self._shared, None, _UNSEEN
        if shared is not None:
            shared.release(id(self))

    __del__ = close
