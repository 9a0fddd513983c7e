"""The block store in a local folder, on LMDB."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count

import lmdb

from encdb.errors import DatabaseClosedError, StorageError
from encdb.storage.base import NAME_BYTES, Store, Transaction
from encdb.storage.environment import Environment, translate

ROOT = b"root"
# LMDB holds a transaction's pages in memory, so a larger write is staged in parts of this size.
STAGE_BYTES = 32 << 20


def _stage_key(number: int) -> bytes:
    return b"staged/%d" % number


def _clear_stages(txn: lmdb.Transaction, *, undo: bool) -> None:
    """Forget the lists of staged blocks; with `undo`, delete the blocks too."""
    for number in count():
        names = txn.pop(_stage_key(number))
        if names is None:
            return
        if undo:
            for start in range(0, len(names), NAME_BYTES):
                txn.delete(names[start : start + NAME_BYTES])


class _LocalTransaction(Transaction):
    def __init__(self, env: lmdb.Environment) -> None:
        self._env = env
        self._blocks: dict[bytes, bytes] = {}
        self._held = 0
        self.stages = 0
        with env.begin() as txn:
            self.root = txn.get(ROOT)
            abandoned = txn.get(_stage_key(0)) is not None
        if abandoned:
            self.undo()

    def put(self, name: bytes, block: bytes) -> None:
        self._blocks[name] = block
        self._held += len(block)
        if self._held >= STAGE_BYTES:
            with self._env.begin(write=True) as txn:
                txn.cursor().putmulti(self._blocks.items())
                txn.put(_stage_key(self.stages), b"".join(self._blocks))
            self.stages += 1
            self._blocks, self._held = {}, 0

    def commit(self, root: bytes, dropped: Iterable[bytes]) -> None:
        with self._env.begin(write=True) as txn:
            for name in dropped:
                if self._blocks.pop(name, None) is None:
                    txn.delete(name)
            txn.cursor().putmulti(self._blocks.items())
            _clear_stages(txn, undo=False)
            txn.put(ROOT, root)
        self.stages = 0

    def undo(self) -> None:
        with self._env.begin(write=True) as txn:
            _clear_stages(txn, undo=True)


class LocalStore(Store):
    """One handle on a database folder. Reads hold no transaction between calls, so they never grow the file."""

    def __init__(self, path: str | os.PathLike[str], *, create: bool = False) -> None:
        self.location = os.fspath(path)
        self._shared: Environment | None = Environment.acquire(self.location, create=create)

    def _open(self) -> Environment:
        if self._shared is None:
            raise DatabaseClosedError(f"{self.location} is closed")
        return self._shared

    def root(self) -> bytes | None:
        # Every search passes here, so it spends nothing on a generator-based context manager.
        shared = self._open()
        try:
            with shared.mutex, shared.begin() as txn:
                return txn.get(ROOT)
        except lmdb.Error as error:
            raise translate(error, self.location) from error

    def read(self, names: Sequence[bytes]) -> list[bytes | None]:
        shared = self._open()
        with shared.reading() as txn:
            blocks = [txn.get(name) for name in names]
            for pinned in shared.pins:
                blocks = [block or pinned.get(name) for name, block in zip(names, blocks, strict=True)]
        return blocks

    def sizes(self) -> dict[bytes, int]:
        with self._open().reading(buffers=True) as txn:
            staged = set()
            for number in count():
                if (names := txn.get(_stage_key(number))) is None:
                    break
                staged |= {bytes(names[start : start + NAME_BYTES]) for start in range(0, len(names), NAME_BYTES)}
            found = {bytes(name): len(block) for name, block in txn.cursor() if len(name) == NAME_BYTES}
        return {name: size for name, size in found.items() if name not in staged}

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        with self._open().writing() as env:
            transaction = _LocalTransaction(env)
            try:
                yield transaction
            finally:
                if transaction.stages:
                    # If the disk is too full even for this, the next writer does it.
                    with suppress(lmdb.Error):
                        transaction.undo()

    @contextmanager
    def pin(self) -> Iterator[None]:
        with self._open().pinned():
            yield

    def compact(self) -> None:
        shared = self._open()
        with shared.writing() as env:
            _LocalTransaction(env)  # undoes what a killed writer staged
            try:
                shared.compact()
            except OSError as error:
                raise StorageError(f"cannot compact {self.location}: {error.strerror}") from error

    def close(self) -> None:
        shared, self._shared = self._shared, None
        if shared is not None:
            shared.release()

    def __del__(self) -> None:
        if hasattr(self, "_shared"):
            self.close()
