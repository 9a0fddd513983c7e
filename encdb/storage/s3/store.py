"""Reading, committing by a conditional write of the head, and collecting dropped blocks."""

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from encdb.errors import (
    AccessError,
    BusyError,
    ConflictError,
    DatabaseExistsError,
    EncdbError,
    IntegrityError,
    StorageError,
)
from encdb.storage.base import Transaction
from encdb.storage.remote import GRACE, RemoteStore, backoff, unknown_outcome
from encdb.storage.s3 import layout, packs
from encdb.storage.s3.bucket import PROBE, Bucket
from encdb.storage.s3.layout import HEAD, NO_ENTRIES, PACKS, TABLES, Head

# The head holds this many entries before they move to a table.
RECENT_ENTRIES = 256
# Tables are merged until each has this many times the entries of the next.
TABLE_RATIO = 4
# Dropped blocks are collected once those past their grace period make up this share of all blocks.
GARBAGE_SHARE = 0.125
# A pack with a smaller share of its bytes still in use is rewritten.
PACK_FILL = 0.5
COMPACT_ATTEMPTS = 8


class _Table(NamedTuple):
    entries: np.ndarray
    live_bytes: int
    dropped: np.ndarray

    @classmethod
    def of(cls, entries: np.ndarray) -> _Table:
        live = entries["dropped"] == 0
        return cls(entries, int(entries["size"][live].sum()), entries[["size", "dropped"]][~live])


class _SupersededError(ConflictError):
    """An object that a head names is gone, because a later commit collected it."""


class _S3Transaction(Transaction):
    def __init__(self, store: S3Store, bucket: Bucket) -> None:
        self._store, self._bucket = store, bucket
        self._base = store.head()
        self.root = self._base.root
        self.upload = packs.Upload(bucket)
        self._written: dict[int, _Table] = {}
        self._obsolete: list[str] = []

    def put(self, name: bytes, block: bytes) -> None:
        self.upload.add(name, block)

    def commit(self, root: bytes, dropped: Iterable[bytes]) -> None:
        tables = self._store.tables(self._base)
        ids = list(self._base.tables)
        recent = layout.merge([self._base.recent, self.upload.take_entries()])
        gone, found = layout.look_up([*(table.entries for table in tables), recent], list(dropped))
        gone = gone[found & (gone["dropped"] == 0)]
        gone["dropped"] = now = int(time.time())
        recent = layout.merge([recent, gone])

        expiry = now - self._store.grace
        summaries = [*tables, _Table.of(recent)]
        garbage = sum(int(each.dropped["size"][each.dropped["dropped"] <= expiry].sum()) for each in summaries)
        if garbage > GARBAGE_SHARE * sum(each.live_bytes for each in summaries):
            recent = self._collect([each.entries for each in summaries], expiry, PACK_FILL)
            ids = []
        if len(recent) > RECENT_ENTRIES:
            while ids and len(tables[len(ids) - 1].entries) < TABLE_RATIO * len(recent):
                ids.pop()
                recent = layout.merge([tables[len(ids)].entries, recent])
        self._publish(root, ids, recent)
        with suppress(EncdbError):  # `compact` finds what is left
            self._bucket.delete(self._obsolete)

    def compact(self, listed: Iterable[str]) -> None:
        """Keep only live blocks, and delete the `listed` objects that then serve no purpose.

        They were listed before this transaction began. So a writer that is still to name one of them builds on an
        older head than the one written here, and will get a conflict.
        """
        tables = [table.entries for table in self._store.tables(self._base)]
        entries = self._collect([*tables, self._base.recent], np.inf, 1)
        self._publish(self.root, [], entries)
        used = {layout.path(PACKS, pack) for pack in np.unique(entries["pack"]).tolist()}
        self._bucket.delete({*listed, *self._obsolete} - used)

    def _collect(self, tables: list[np.ndarray], expiry: float, fill: float) -> np.ndarray:
        """All entries but those dropped by `expiry`, with the blocks of packs under `fill` moved into new ones."""
        entries = layout.merge(tables)
        entries = entries[(entries["dropped"] == 0) | (entries["dropped"] > expiry)]
        _, pack_of = np.unique(entries["pack"], return_inverse=True)
        sparse = np.bincount(pack_of, entries["size"])[pack_of] < fill * entries["pack_size"]
        # A block in its grace period is not worth moving. Its pack stays until that is over.
        sparse &= entries["dropped"] == 0
        moving = np.sort(entries[sparse], order=["pack", "offset"])
        steps = np.cumsum(moving["size"], dtype=np.int64) // (2 * packs.PACK_BYTES)
        for batch in np.split(moving, np.flatnonzero(np.diff(steps)) + 1):
            for name, block in zip(layout.names_of(batch), packs.fetch(self._bucket, batch), strict=True):
                if block is None:
                    raise self._store.missing(self._base, "a pack")
                self.upload.add(name, block)
        entries = layout.merge([entries[~sparse], self.upload.take_entries()])
        unused = np.setdiff1d(np.concatenate([table["pack"] for table in tables]), entries["pack"])
        self._obsolete += [layout.path(PACKS, pack) for pack in unused.tolist()]
        return entries

    def _publish(self, root: bytes | None, ids: list[int], recent: np.ndarray) -> None:
        if len(recent) > RECENT_ENTRIES:
            ids = [*ids, self.upload.send(TABLES, layout.checksummed(recent.tobytes()))]
            self._written[ids[-1]] = _Table.of(recent)
            recent = NO_ENTRIES
        self._obsolete += [layout.path(TABLES, table) for table in self._base.tables if table not in ids]
        self.upload.wait()
        # From here on the head may name the new objects, so they are deleted only after a sure conflict.
        uploaded, self.upload.paths = self.upload.paths, []
        try:
            self._store.adopt(self._swap(self._base.followed_by(root, ids, recent)), self._written)
        except ConflictError, AccessError:
            self.upload.paths = uploaded
            raise

    def _swap(self, head: Head) -> Head:
        """Replace the base by `head`, and return the latest head that is known."""
        location, data = self._bucket.location, head.to_bytes()
        lost: EncdbError | None = None  # set once a sending may have been applied unseen
        for attempt in range(1 + self._bucket.retries):
            if attempt:
                time.sleep(backoff(attempt))
            try:
                if tag := self._bucket.swap(HEAD, data, self._base.tag):
                    return replace(head, tag=tag)
            except AccessError as error:
                raise unknown_outcome(location, lost) if lost else error from None
            except StorageError as error:
                lost = error
            try:
                latest = self._store.head()
            except EncdbError as error:
                raise unknown_outcome(location, error) from None
            if latest.tag != self._base.tag:
                applied = latest.descends_from(head)
                if applied:
                    return latest
                if applied is None and lost:
                    raise unknown_outcome(location, "the reply was lost, and too many commits have followed to tell")
                break
        else:
            if lost:
                raise unknown_outcome(location, lost)
        raise ConflictError(f"nothing was written to {location}: another writer committed first")


class S3Store(RemoteStore):
    """The options, apart from `grace` in seconds, are those of `Bucket`."""

    def __init__(self, url: str, *, create: bool = False, grace: float = GRACE, **options: Any) -> None:
        self._bucket = Bucket(url, **options)
        self.location = self._bucket.location
        self.grace = grace
        self._head = Head()
        self._tables: dict[int, _Table] = {}
        self._loading = threading.Lock()
        self._probed = False
        if create and not self._bucket.top_level() <= {HEAD, TABLES, PACKS, PROBE, ""}:
            raise DatabaseExistsError(f"{self.location} holds other data; choose a new prefix")

    def head(self) -> Head:
        """The latest head."""
        head = self._head
        data, tag = self._bucket.get(HEAD, unless=head.tag)
        if data is not None:
            head = self._head = Head.parse(data, tag, f"the head of {self.location}")
        elif tag is None:
            head = self._head = Head()
        return head

    def adopt(self, head: Head, tables: dict[int, _Table]) -> None:
        """Remember what was just written, so that it need not be fetched."""
        self._tables = self._tables | tables
        self._head = head

    def missing(self, head: Head, what: str) -> EncdbError:
        if self.head().tag != head.tag:
            return _SupersededError(f"nothing was written to {self.location}: another writer committed first")
        return IntegrityError(f"{what} of {self.location} is missing")

    def tables(self, head: Head) -> list[_Table]:
        """The tables of `head`, oldest first."""

        def load(table: int) -> _Table:
            data, _ = self._bucket.get(layout.path(TABLES, table))
            if data is None:
                raise self.missing(head, "a table")
            return _Table.of(layout.parse_table(data, f"a table of {self.location}"))

        known = self._tables
        if known.keys() != set(head.tables):
            with self._loading:
                known = {table: found for table, found in self._tables.items() if table in head.tables}
                absent = [table for table in head.tables if table not in known]
                known = self._tables = known | dict(zip(absent, self._bucket.map(load, absent), strict=True))
        return [known[table] for table in head.tables]

    def _entries(self, head: Head) -> tuple[Head, list[np.ndarray]]:
        """The entries of `head`, or of a later one if its tables are gone."""
        while True:
            try:
                return head, [*(table.entries for table in self.tables(head)), head.recent]
            except _SupersededError:
                head = self._head

    def root(self) -> bytes | None:
        return self.head().root

    def read(self, names: Sequence[bytes]) -> list[bytes | None]:
        blocks: list[bytes | None] = [None] * len(names)
        rows = np.arange(len(names))
        head, refreshed = self._head, False
        while True:
            head, tables = self._entries(head)
            entries, found = layout.look_up(tables, [names[row] for row in rows.tolist()])
            fetched = packs.fetch(self._bucket, entries[found])
            for row, block in zip(rows[found], fetched, strict=True):
                blocks[row] = block
            # The head that we know may be older than a block, or than its move to another pack.
            if None not in fetched and (refreshed or found.all()):
                return blocks
            if (latest := self.head()).tag == head.tag:
                return blocks
            rows = np.flatnonzero([block is None for block in blocks])
            head, refreshed = latest, True

    def listing(self) -> tuple[bytes | None, dict[bytes, int]]:
        head, tables = self._entries(self.head())
        entries = layout.merge(tables)
        entries = entries[entries["dropped"] == 0]
        entries = entries[np.lexsort((entries["offset"], entries["pack"]))]  # so that a copy reads whole packs
        return head.root, dict(zip(layout.names_of(entries), entries["size"].tolist(), strict=True))

    @contextmanager
    def write(self) -> Iterator[_S3Transaction]:
        if not self._probed:
            self._bucket.check_conditional_writes()
            self._probed = True
        transaction = _S3Transaction(self, self._bucket)
        try:
            yield transaction
        finally:
            transaction.upload.undo()

    def compact(self) -> None:
        for attempt in range(COMPACT_ATTEMPTS):
            listed = self._bucket.paths(PACKS) + self._bucket.paths(TABLES)
            with suppress(ConflictError), self.write() as transaction:
                transaction.compact(listed)
                return
            time.sleep(backoff(attempt))
        raise BusyError(f"other writers keep committing to {self.location}; pause them, then compact")

    def close(self) -> None:
        self._bucket.close()
