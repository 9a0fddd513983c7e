"""The one LMDB environment that a process may have per folder: its locks, forks, and replacing its file."""

import errno
import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

import lmdb
import lmdb.verify

from encdb.errors import (
    BusyError,
    DatabaseExistsError,
    DatabaseNotFoundError,
    EncdbError,
    IntegrityError,
    StorageError,
)

DATA, COMPACTED, OPEN_LOCK, WRITE_LOCK = "data.mdb", "compacted.mdb", "open.lock", "write.lock"
OWN_FILES = {DATA, COMPACTED, OPEN_LOCK, WRITE_LOCK, "lock.mdb"}
# Address space, not disk. It is reserved once, because resizing the map kills open readers.
MAP_BYTES = 1 << 40
READERS = 1024
_DAMAGE = (lmdb.CorruptedError, lmdb.InvalidError, lmdb.PageNotFoundError, lmdb.VersionMismatchError, lmdb.BadTxnError)


def translate(error: lmdb.Error, location: str | Path) -> EncdbError:
    if isinstance(error, _DAMAGE):
        return IntegrityError(f"{location} is damaged: {error}")
    # LMDB reports a short write, which is how a disk usually fills, as EIO.
    if isinstance(error, lmdb.DiskError) or any(os.strerror(code) in str(error) for code in (errno.EIO, errno.EFBIG)):
        return StorageError(f"cannot write to {location}: the disk is full or failing; the last commit is intact")
    return StorageError(f"cannot use {location}: {error}")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Environment:
    """Shared by every handle on one folder.

    `open.lock` is held shared while the folder is open, so that compaction can tell that it is alone.
    `write.lock` queues writers, whose work may span several LMDB transactions.
    """

    _all: ClassVar[dict[Path, "Environment"]] = {}
    _registry = threading.RLock()

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._handles = 0
        self._locks: dict[str, int] = {}
        self._forget()

    def _forget(self) -> None:
        """Drop the environment without closing it: in a forked child, that would clear the parent's reader slots."""
        self._env: lmdb.Environment | None = None
        self.pins: list[lmdb.Transaction] = []
        self.mutex = threading.RLock()
        self._writer = threading.Lock()
        self._writing_thread: int | None = None
        while self._locks:
            os.close(self._locks.popitem()[1])

    @classmethod
    def _after_fork(cls) -> None:
        cls._registry = threading.RLock()
        for shared in cls._all.values():
            shared._forget()

    @classmethod
    def acquire(cls, location: str, *, create: bool) -> "Environment":
        folder = Path(location).resolve()
        try:
            if create:
                if folder.is_file() or (folder.is_dir() and not set(os.listdir(folder)) <= OWN_FILES):
                    raise DatabaseExistsError(f"{location} exists and holds other data; choose a new path")
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            elif not (folder / DATA).is_file():
                raise DatabaseNotFoundError(f"there is no database at {location}")
            with cls._registry:
                shared = cls._all.get(folder)
                if shared is None or shared._replaced():
                    shared = cls(folder)
                    shared._connect(create=create)
                    cls._all[folder] = shared
                shared._handles += 1
                return shared
        except EncdbError:
            raise
        except OSError as error:
            raise StorageError(f"cannot open {location}: {error.strerror}") from error

    def release(self) -> None:
        with self._registry:
            self._handles -= 1
            if self._handles:
                return
            if self._all.get(self._folder) is self:
                del self._all[self._folder]
            with self._writer, self.mutex:
                self._disconnect()

    def _replaced(self) -> bool:
        """Whether the folder was deleted, or restored from a copy, under the handles that are still open."""
        data = self._folder / DATA
        with self.mutex:
            if self._env is None or (data.exists() and data.stat().st_ino == self._inode):
                return False
            self._disconnect()
            self._inode = -1
            return True

    def _disconnect(self) -> None:
        if self._env is not None:
            self._env.close()
        self._env = None
        while self._locks:
            os.close(self._locks.popitem()[1])

    _inode = 0

    def _connect(self, *, create: bool = False) -> lmdb.Environment:
        data = self._folder / DATA
        if self._inode < 0:
            raise StorageError(f"{self._folder} was deleted or replaced while open; open it again")
        self._read_only = not os.access(self._folder, os.W_OK)
        for name in (OPEN_LOCK, WRITE_LOCK):
            if name not in self._locks and not self._read_only:
                self._locks[name] = os.open(self._folder / name, os.O_CREAT | os.O_RDWR, 0o600)
        if not self._read_only:
            fcntl.flock(self._locks[OPEN_LOCK], fcntl.LOCK_SH)
        size = data.stat().st_size if data.exists() else 0
        try:
            if not size and not create:
                raise IntegrityError(f"{data} is empty: the file was truncated")
            self._env = lmdb.open(
                str(self._folder),
                map_size=max(MAP_BYTES, 4 * size),
                max_readers=READERS,
                mode=0o600,
                readahead=False,
                readonly=self._read_only,
                lock=not self._read_only,
                # The wheel holds two engines with incompatible files: pin one when creating, detect it otherwise.
                lib_version=None if size else 0,
            )
            # Touching a page past the end of the file is SIGBUS. A sound file may end before its last free page.
            used = (self._env.info()["last_pgno"] + 1) * self._env.stat()["psize"]
            if data.stat().st_size < used and lmdb.verify.verify(str(self._folder)):
                raise IntegrityError(f"{data} is shorter than its contents: the file was truncated")
        except (lmdb.Error, lmdb.verify.VerifyError) as error:
            self._disconnect()
            if isinstance(error, lmdb.Error):
                raise translate(error, self._folder) from error
            raise IntegrityError(f"{data} is damaged: {error}") from error
        except IntegrityError:
            self._disconnect()
            raise
        if not size:
            _sync(self._folder)
            _sync(self._folder.parent)
        self._inode = data.stat().st_ino
        return self._env

    def begin(self, buffers: bool = False) -> lmdb.Transaction:
        """A read transaction. The caller holds `mutex`."""
        env = self._env or self._connect()
        try:
            return env.begin(buffers=buffers)
        except lmdb.ReadersFullError:
            env.reader_check()
            return env.begin(buffers=buffers)

    @contextmanager
    def reading(self, *, buffers: bool = False) -> Iterator[lmdb.Transaction]:
        try:
            with self.mutex, self.begin(buffers) as txn:
                yield txn
        except lmdb.Error as error:
            raise translate(error, self._folder) from error

    @contextmanager
    def pinned(self) -> Iterator[None]:
        with self.mutex:
            txn = self.begin()
            self.pins.append(txn)
        try:
            yield
        finally:
            with self.mutex:
                if txn in self.pins:
                    self.pins.remove(txn)
                    txn.abort()

    @contextmanager
    def writing(self) -> Iterator[lmdb.Environment]:
        if self._writing_thread == threading.get_ident():
            raise BusyError(f"this thread is already writing to {self._folder}")
        with self._writer:
            with self.mutex:
                env = self._env or self._connect()
            if self._read_only:
                raise StorageError(f"cannot write to {self._folder}: the folder is read-only")
            fcntl.flock(self._locks[WRITE_LOCK], fcntl.LOCK_EX)
            self._writing_thread = threading.get_ident()
            try:
                env.reader_check()  # a killed reader's slot would keep old pages from being reused
                yield env
            except lmdb.Error as error:
                raise translate(error, self._folder) from error
            finally:
                self._writing_thread = None
                if WRITE_LOCK in self._locks:
                    fcntl.flock(self._locks[WRITE_LOCK], fcntl.LOCK_UN)

    def compact(self) -> None:
        """Replace the file by a copy of its live pages. The caller is `writing`."""
        assert self._env is not None
        compacted = self._folder / COMPACTED
        try:
            try:
                fcntl.flock(self._locks[OPEN_LOCK], fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BusyError(f"another process has {self._folder} open; close it there, then compact") from None
            with os.fdopen(os.open(compacted, os.O_CREAT | os.O_TRUNC | os.O_WRONLY, 0o600), "wb") as file:
                self._env.copyfd(file.fileno(), compact=True)
                os.fsync(file)
            with self.mutex:
                self.pins.clear()
                self._env.close()
                self._env = None
                compacted.replace(self._folder / DATA)
                _sync(self._folder)
                self._connect()
        finally:
            compacted.unlink(missing_ok=True)
            if OPEN_LOCK in self._locks:
                fcntl.flock(self._locks[OPEN_LOCK], fcntl.LOCK_SH)


os.register_at_fork(after_in_child=Environment._after_fork)
