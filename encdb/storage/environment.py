"""The one LMDB environment that a process may have per folder: its locks, forks, and replacing its file."""

import errno
import fcntl
import mmap
import os
import stat
import threading
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, ClassVar

import lmdb
import lmdb.verify

from encdb.errors import (
    BusyError,
    DatabaseClosedError,
    DatabaseExistsError,
    DatabaseNotFoundError,
    EncdbError,
    IntegrityError,
    StorageError,
)
from encdb.paths import mode_at

DATA, COMPACTED, READER_TABLE = "data.mdb", "compacted.mdb", "lock.mdb"
OPEN_LOCK, WRITE_LOCK, COMMITS = "open.lock", "write.lock", "commits.lock"
OWN_FILES = {DATA, COMPACTED, READER_TABLE, OPEN_LOCK, WRITE_LOCK, COMMITS}
# Address space, not disk. The map grows fourfold when it fills, which ends the pins.
LEAST_MAP_BYTES = 1 << 32
READERS = 1024
UNCOUNTED = memoryview(array("q", [1])).toreadonly()  # stands for `Environment.commits` where there is none
_DAMAGE = (lmdb.CorruptedError, lmdb.InvalidError, lmdb.PageNotFoundError, lmdb.VersionMismatchError, lmdb.BadTxnError)
# LMDB reports a short write, which is how a disk usually fills, as EIO.
_FULL = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)]


def _translated(error: lmdb.Error | OSError, folder: str | Path) -> EncdbError:
    error.__traceback__ = None  # its frames hold the environment, which a forked child must be able to let go of
    if isinstance(error, EncdbError):
        return error
    if isinstance(error, _DAMAGE):
        return IntegrityError(f"{folder} is damaged: {error}")
    if any(cause in str(error) for cause in _FULL):
        return StorageError(f"cannot write to {folder}: the disk is full or failing; the last commit is intact")
    return StorageError(f"cannot use {folder}: {error}")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _reserve(table: Path) -> None:
    """Give a mapped file its disk blocks, since writing to a sparse one on a full disk is SIGBUS."""
    table.touch(0o600)
    found = table.stat()
    if hasattr(os, "posix_fallocate") and 512 * found.st_blocks < (size := found.st_size or 64 * READERS + 128):
        with open(table, "r+b") as file:
            os.posix_fallocate(file.fileno(), 0, size)


def _shared_integer(path: Path) -> memoryview:
    with open(os.open(path, os.O_CREAT | os.O_RDWR, 0o600), "r+b") as file:
        file.truncate(8)
        _reserve(path)
        return memoryview(mmap.mmap(file.fileno(), 8, trackfd=False)).cast("q")


class Environment:
    """Shared by every handle on one folder.

    `open.lock` is held shared while the folder is open, so that compaction can tell that it is alone.
    `write.lock` queues writers, whose work may span several LMDB transactions. `data.mdb` is locked for each of
    those, because a reader of a read-only folder has no slot in the reader table and must take turns with them.

    `commits[0]`, which `commits.lock` shares between processes, rises to an odd number before each commit and to an
    even one after it. So what is read after seeing an even number is current for as long as that number stands.

    A child cannot open the folder while anything refers to its parent's environment. So LMDB's objects appear in
    no variable outside `_mutex` and `_updating`, and a fork waits for both.
    """

    _all: ClassVar[dict[tuple[int, int], Environment]] = {}
    _unused: ClassVar[deque[Environment]] = deque()
    _registry = threading.Lock()
    _forking = ExitStack()

    def __init__(self, folder: Path, identity: tuple[int, int]) -> None:
        self._folder, self._data, self._identity = folder, str(folder / DATA), identity
        self._handles: set[int] = set()
        self._files: dict[str, int] = {}
        self._ended: EncdbError | None = None
        self._forget()

    def _forget(self) -> None:
        """Drop the environment without closing it: in a forked child, that would clear the parent's reader slots."""
        self._pins: dict[object, lmdb.Transaction[Any]] = {}
        self._env: lmdb.Environment | None = None
        self._mutex, self._updating, self._writer = threading.RLock(), threading.RLock(), threading.Lock()
        self._writing_thread: int | None = None
        self._disconnect()

    @classmethod
    def _before_fork(cls) -> None:
        cls._registry.acquire()
        cls._forking = ExitStack()
        cls._forking.push(lambda *_: cls._registry.release())
        for shared in cls._all.values():
            cls._forking.enter_context(shared._updating)
            cls._forking.enter_context(shared._mutex)

    @classmethod
    def _in_parent(cls) -> None:
        cls._forking.close()
        cls._sweep()

    @classmethod
    def _in_child(cls) -> None:
        for shared in cls._all.values():
            shared._forget()
        cls._registry = threading.Lock()

    @classmethod
    def acquire(cls, location: str, handle: int, *, create: bool) -> Environment:
        """The folder's environment, which stays open until each `handle` is released."""
        folder = Path(location).resolve()
        try:
            if create:
                if folder.is_file() or (folder.is_dir() and not set(os.listdir(folder)) <= OWN_FILES):
                    raise DatabaseExistsError(f"{location} exists and holds other data; choose a new path")
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            elif not stat.S_ISREG(mode_at(folder / DATA)):
                raise DatabaseNotFoundError(f"there is no database at {location}")
            found = folder.stat()
            identity = found.st_dev, found.st_ino
            with cls._registry:
                shared = cls._all.get(identity)
                if shared is None or not shared._in_place() or (shared._env is None and shared._folder != folder):
                    if shared:
                        shared._end(shared._displaced())
                    shared = cls._all[identity] = cls(folder, identity)
                shared._handles.add(handle)
            try:
                with shared._mutex:
                    shared._connect(create=create)
            except BaseException:
                shared.release(handle)
                raise
            cls._sweep()
            return shared
        except (lmdb.Error, OSError) as error:
            raise _translated(error, location) from None

    def release(self, handle: int) -> None:
        """The garbage collector calls this, in any thread and under any lock, so it waits for no registry or writer."""
        self._handles.discard(handle)
        self._unused.append(self)
        self._sweep()

    @classmethod
    def _sweep(cls) -> None:
        """Close the environments that have no handle left. Whoever is in the way sweeps afterwards."""
        while cls._unused and cls._registry.acquire(blocking=False):
            try:
                shared = cls._unused.popleft() if cls._unused else None
                if shared and not shared._handles and shared._writing_thread is None:
                    shared._end(DatabaseClosedError(f"{shared._folder} is closed"))
                    if cls._all.get(shared._identity) is shared:
                        del cls._all[shared._identity]
            finally:
                cls._registry.release()

    def _in_place(self) -> bool:
        """False once the folder was moved, deleted, or restored from a copy, under the handles that are open."""
        if self._ended or self._env is None:  # perhaps waiting to connect, which must not hold up the registry
            return not self._ended
        with self._mutex, suppress(FileNotFoundError, NotADirectoryError):
            return self._env is None or os.path.samestat(os.fstat(self._files[DATA]), os.stat(self._data))
        return False

    def _displaced(self) -> StorageError:
        return StorageError(f"{self._folder} was moved, deleted or replaced while open; open it again")

    def _end(self, reason: EncdbError) -> None:
        with self._updating, self._mutex:
            self._ended = reason
            self._disconnect()

    def _close_data(self) -> None:
        self._pins.clear()
        self._size = 0  # of the file, which only compaction makes smaller
        self.commits = UNCOUNTED
        if self._env is not None:
            self._env.close()
            self._env = None
        if DATA in self._files:
            os.close(self._files.pop(DATA))

    def _disconnect(self) -> None:
        self._close_data()
        while self._files:
            os.close(self._files.popitem()[1])

    def _connect(self, *, create: bool = False) -> lmdb.Environment:
        """The environment, opened if need be. The caller holds `_mutex`."""
        if self._ended:
            raise type(self._ended)(*self._ended.args)
        if self._env is None:
            try:
                return self._open(create)
            except BaseException:
                self._disconnect()
                raise
        return self._env

    def _open(self, create: bool) -> lmdb.Environment:
        folder, data = self._folder, self._folder / DATA
        self._read_only = not all(os.access(path, os.W_OK) for path in (folder, data) if path.exists())
        for name in {OPEN_LOCK, WRITE_LOCK} - self._files.keys():
            if not self._read_only or (folder / name).exists():
                flags = os.O_RDONLY if self._read_only else os.O_CREAT | os.O_RDWR
                self._files[name] = os.open(folder / name, flags, 0o600)
        if OPEN_LOCK in self._files:
            fcntl.flock(self._files[OPEN_LOCK], fcntl.LOCK_SH)
        self._files[DATA] = os.open(data, os.O_RDONLY | (os.O_CREAT if create else 0), 0o600)
        size = os.fstat(self._files[DATA]).st_size
        if not size and not create:
            raise IntegrityError(f"{data} is empty: the file was truncated, or its creation was cut short")
        if not self._read_only:
            (folder / COMPACTED).unlink(missing_ok=True)  # of a killed compaction: a live one holds `open.lock`
            _reserve(folder / READER_TABLE)
            self.commits = _shared_integer(folder / COMMITS)
        self._env = env = lmdb.open(
            str(folder),
            map_size=max(LEAST_MAP_BYTES, 4 * size),
            max_readers=READERS,
            mode=0o600,
            readahead=False,
            readonly=self._read_only,
            lock=not self._read_only,
            # The wheel holds two engines with incompatible files: pin one when creating, detect it otherwise.
            lib_version=None if size else 0,  # type: ignore[arg-type]
        )
        if not size:
            _sync(folder)
            _sync(folder.parent)
        self._require_whole(env)
        return env

    def _require_whole(self, env: lmdb.Environment) -> None:
        """Touching a page past the end of the file is SIGBUS. A sound file may end before its last free page."""
        data, before = self._folder / DATA, env.info()
        if data.stat().st_size < (before["last_pgno"] + 1) * env.stat()["psize"]:
            with suppress(lmdb.verify.VerifyError):
                # Findings mean nothing while a writer is at work, and that one has made this check itself.
                if not lmdb.verify.verify(str(self._folder)) or env.info()["last_txnid"] != before["last_txnid"]:
                    return
            raise IntegrityError(f"{data} is shorter than its contents: the file was truncated")

    def _grow(self) -> None:
        with self._mutex:
            self._pins.clear()
            self._connect().set_mapsize(4 * max(self._connect().info()["map_size"], self._size))

    def _begin(self, buffers: bool = False) -> lmdb.Transaction:
        env: Any = self._connect()
        if (size := os.lseek(self._files[DATA], 0, os.SEEK_END)) < self._size:
            self._ended = IntegrityError(f"{self._folder / DATA} was truncated or overwritten while open")
            self._connect()
        self._size = size
        try:
            return env.begin(buffers=buffers)
        except lmdb.ReadersFullError:
            env.reader_check()
        except lmdb.MapResizedError:
            self._grow()
        return env.begin(buffers=buffers)

    @contextmanager
    def _turn(self, kind: int) -> Iterator[None]:
        fcntl.flock(self._files[DATA], kind)
        try:
            yield
        finally:
            if DATA in self._files:
                fcntl.flock(self._files[DATA], fcntl.LOCK_UN)

    def _view[T](self, work: Callable[[lmdb.Transaction[Any]], T], buffers: bool) -> T:
        self._connect()
        with self._turn(fcntl.LOCK_SH) if self._read_only else nullcontext(), self._begin(buffers) as txn:
            return work(txn)

    def view[T](self, work: Callable[[lmdb.Transaction[Any]], T], *, buffers: bool = False) -> T:
        """`work` of a read transaction, which it must not keep."""
        with self._mutex:
            try:
                return self._view(work, buffers)
            except (lmdb.Error, OSError) as error:
                raise _translated(error, self._folder) from None

    def get(self, key: bytes) -> bytes | None:
        return self.view(lambda txn: txn.get(key))

    def get_many(self, keys: list[bytes]) -> list[bytes | None]:
        """Each key's latest value, or else one that a pin keeps."""

        def read(txn: lmdb.Transaction[Any]) -> list[bytes | None]:
            values = [txn.get(key) for key in keys]
            for pin in self._pins.values():
                values = [value or pin.get(key) for key, value in zip(keys, values, strict=True)]
            return values

        return self.view(read)

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """Keep the present values readable. A read-only folder cannot, and its readers start again instead."""
        token = object()
        self.view(lambda txn: self._read_only or self._pins.update({token: self._begin()}))
        try:
            yield
        finally:
            with self._mutex:
                self._pins.pop(token, None)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Wait for this thread's turn among all writers of the folder."""
        if self._writing_thread == threading.get_ident():
            raise BusyError(f"this thread is already writing to {self._folder}")
        with self._writer:
            try:
                self._writing_thread = threading.get_ident()
                self.view(lambda txn: None)
                if self._read_only:
                    raise StorageError(f"cannot write to {self._folder}: the folder is read-only")
                fcntl.flock(self._files[WRITE_LOCK], fcntl.LOCK_EX)
                if not self._in_place():
                    self._end(self._displaced())
                # A killed reader's slot would keep old pages from being reused.
                self.view(lambda txn: self._connect().reader_check())
                yield
            finally:
                with self._mutex:
                    if WRITE_LOCK in self._files:
                        fcntl.flock(self._files[WRITE_LOCK], fcntl.LOCK_UN)
                self._writing_thread = None
                if not self._handles:
                    self.release(0)

    def _commit(self, work: Callable[[lmdb.Transaction], object]) -> None:
        with self._mutex:
            env, commits = self._connect(), self.commits
        commits[0] |= 1
        try:
            with self._turn(fcntl.LOCK_EX), env.begin(write=True) as txn:
                work(txn)
        finally:
            commits[0] += 1

    def update(self, work: Callable[[lmdb.Transaction], object]) -> None:
        """Durably commit `work`, which may be called more than once. The caller is `writing`."""
        with self._updating:
            try:
                while True:
                    with suppress(lmdb.MapFullError):
                        return self._commit(work)
                    self._grow()
            except (lmdb.Error, OSError) as error:
                raise _translated(error, self._folder) from None

    def compact(self) -> None:
        """Replace the file by a copy of its live pages. The caller is `writing`."""
        compacted = self._folder / COMPACTED
        with self._updating:
            self.view(lambda txn: None)
            try:
                fcntl.flock(self._files[OPEN_LOCK], fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._copy_over(compacted)
            except BlockingIOError:
                raise BusyError(f"another process has {self._folder} open; close it there, then compact") from None
            except (lmdb.Error, OSError) as error:
                raise _translated(error, self._folder) from None
            finally:
                if OPEN_LOCK in self._files:
                    fcntl.flock(self._files[OPEN_LOCK], fcntl.LOCK_SH)

    def _copy_over(self, compacted: Path) -> None:
        assert self._env is not None
        old = os.fstat(self._files[DATA])
        try:
            with os.fdopen(os.open(compacted, os.O_CREAT | os.O_TRUNC | os.O_WRONLY, 0o600), "wb") as file:
                self._env.copyfd(file.fileno(), compact=True)
                # Whoever could use the database before still can, also after root has compacted it.
                with suppress(PermissionError):
                    os.fchown(file.fileno(), old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
                    os.fchmod(file.fileno(), old.st_mode & 0o777)
                os.fsync(file)
            with self._mutex:
                self._close_data()
                try:
                    compacted.replace(self._folder / DATA)
                    _sync(self._folder)
                finally:
                    self._connect()
        except BaseException:
            compacted.unlink(missing_ok=True)
            raise


os.register_at_fork(
    before=Environment._before_fork, after_in_parent=Environment._in_parent, after_in_child=Environment._in_child
)
