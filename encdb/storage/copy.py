"""Copying a database from one store to another, with no key."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import Any, NamedTuple

from encdb.errors import BusyError, ConflictError, DatabaseExistsError, DatabaseNotFoundError, IntegrityError
from encdb.storage import Location, connect
from encdb.storage.base import Store, block_name
from encdb.storage.remote import RemoteStore

BATCH_BYTES = 16 << 20
# A copy that loses blocks to a writer goes on from the newer version, keeping what it has. It does so this often.
PASSES = 20

type Progress = Callable[[int, int], None]


class Copied(NamedTuple):
    blocks: int
    bytes: int


@contextmanager
def one_version(store: Store) -> Iterator[tuple[bytes | None, dict[bytes, int]]]:
    """The root and block sizes of a single version, whose blocks stay readable for as long as the store allows."""
    if isinstance(store, RemoteStore):
        yield store.listing()
        return
    for writers_wait in (False, True):
        with ExitStack() as pinned:
            with store.write() if writers_wait else nullcontext():
                root = store.root()
                pinned.enter_context(store.pin())
                sizes = store.sizes()
                steady = store.root() == root
            if steady:
                yield root, sizes
                return
    raise BusyError(f"{store.location} changes too fast to be listed")


def _batches(sizes: Mapping[bytes, int], skip: Mapping[bytes, int]) -> Iterator[list[bytes]]:
    batch: list[bytes] = []
    held = 0
    for name, size in sizes.items():
        if name not in skip:
            batch.append(name)
            held += size
            if held >= BATCH_BYTES:
                yield batch
                batch, held = [], 0
    if batch:
        yield batch


def copy_store(source: Store, target: Store, *, progress: Progress | None = None) -> Copied:
    """Copy one version of `source`, which others may be writing to, into the empty `target`, in one commit.

    Every block is checked against its name. `progress(done, total)` is called with counts of bytes.
    """
    occupied = DatabaseExistsError(f"{target.location} already holds a database; copy to a new location")
    if target.root() is not None:
        raise occupied
    copied: dict[bytes, int] = {}
    with target.write() as transaction:
        if transaction.root is not None:
            raise occupied
        for _ in range(PASSES):
            with one_version(source) as (root, sizes):
                if root is None:
                    raise DatabaseNotFoundError(f"there is no database at {source.location}")
                total = sum(sizes.values())
                done = sum(size for name, size in sizes.items() if name in copied)
                for batch in _batches(sizes, copied):
                    for name, block in zip(batch, source.read(batch), strict=True):
                        if block is None:
                            continue
                        if block_name(block) != name:
                            raise IntegrityError(f"block {name.hex()[:16]} of {source.location} is damaged")
                        transaction.put(name, block)
                        copied[name] = len(block)
                        done += len(block)
                    if progress is not None:
                        progress(done, total)
            if sizes.keys() <= copied.keys():
                try:
                    transaction.commit(root, copied.keys() - sizes.keys())
                except ConflictError:
                    if target.root() is None:
                        raise
                    raise occupied from None
                return Copied(len(sizes), total)
            if source.root() == root:
                raise IntegrityError(f"{source.location} has lost {len(sizes.keys() - copied.keys())} of its blocks")
    raise BusyError(f"{source.location} changes faster than it can be copied; pause its writers")


def copy(
    source: Location,
    target: Location,
    *,
    source_options: Mapping[str, Any] | None = None,
    target_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Copied:
    """Copy the database at one path or URL to another that holds none. No key is needed.

    The options are each store's own, as `encdb.open` takes them, such as `{"token": ...}`.
    """
    with closing(connect(source, **(source_options or {}))) as origin:
        if origin.root() is None:
            raise DatabaseNotFoundError(f"there is no database at {origin.location}")
        with closing(connect(target, create=True, **(target_options or {}))) as destination:
            return copy_store(origin, destination, progress=progress)
