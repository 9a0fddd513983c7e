"""A host's hold on a store, which it can open only with the index key that a trapdoor brings."""

import hmac
import time

import numpy as np

from encdb.engine.blocks import Blocks
from encdb.engine.root import Root
from encdb.engine.snapshot import Snapshot
from encdb.engine.versions import Versions
from encdb.errors import DatabaseNotFoundError, IntegrityError, StaleTrapdoorError, TrapdoorError
from encdb.storage.base import Store
from encdb.trapdoor import Ticket

_FOREIGN = "this trapdoor was made for another database, or before this one was rotated"
_LARGEST_VALUE = 2.0**40  # in a protected query; an honest one stays far below

doubted = 0.0
"""When a host last refused a trapdoor of this process, after which remote databases ask for their latest version."""


def doubt_epochs() -> None:
    global doubted
    doubted = time.monotonic()


def rank(
    snapshot: Snapshot,
    epoch: bytes,
    protected: np.ndarray,
    k: int,
    probes: int | None,
    exact: bool,
    threads: int | None,
) -> list[list[bytes]]:
    """Each protected query's nearest records, sealed."""
    host = snapshot.shared["host"]
    if epoch != snapshot.shared["epoch"]:
        raise StaleTrapdoorError("the database's rows were protected anew after this trapdoor was made; make it again")
    sized = host and protected.shape[1] == host["query_floats"]
    if not sized or not np.abs(protected[:, : 2 * host["width"]].view("<f8")).max(initial=0) < _LARGEST_VALUE:
        raise TrapdoorError("this trapdoor is malformed")
    found = snapshot.host_plan(k, probes, exact).run(protected, threads)
    envelopes = [[] for _ in protected] if found.extras is None else found.extras.tolist()
    if host["published"]:  # one leaf may hold fewer than k
        return [each[:count] for each, count in zip(envelopes, found.counts, strict=True)]
    return envelopes


class _Unlocked(Versions[Snapshot]):
    def __init__(self, store: Store, cache_bytes: int | None, database: bytes, index_key: bytes, verify: bytes) -> None:
        super().__init__(store, cache_bytes)
        self.blocks, self.index_key, self.verify = Blocks(store, database, index_key), index_key, verify

    def _open(self, raw: bytes, root: Root, previous: Snapshot | None) -> Snapshot:
        if root.database != self.blocks.database:
            raise TrapdoorError(_FOREIGN)
        if root.verify != self.verify:
            raise IntegrityError(f"the root of {self.store.location} was not signed by the trapdoor's owner")
        try:
            shared = root.open(self.blocks, "shared")
        except IntegrityError:  # the signature held, so the root is sound
            raise TrapdoorError(_FOREIGN) from None
        tables = Snapshot.restore_tables(self.blocks, shared, previous)
        return Snapshot(raw, self.blocks, shared, tables, self.cache_bytes, previous)


class Hosted:
    def __init__(self, store: Store, cache_bytes: int | None) -> None:
        self._versions = _Unlocked(store, cache_bytes, b"", b"", b"")

    @classmethod
    def connect(cls, store: Store, cache_bytes: int | None) -> Hosted:
        try:
            if (raw := store.root()) is None:
                raise DatabaseNotFoundError(f"there is no database at {store.location}")
            Root.parse(raw, store.location)
            return cls(store, cache_bytes)
        except BaseException:
            store.close()
            raise

    def unlock(self, database: bytes, index_key: bytes, verify: bytes) -> Versions[Snapshot]:
        """What a trapdoor opens. One with a wrong key is refused, and leaves the warm caches alone."""
        versions = self._versions
        versions.ensure_open()
        same = versions.blocks.database == database and versions.verify == verify
        if not (same and hmac.compare_digest(versions.index_key, index_key)):
            versions = _Unlocked(versions.store, versions.cache_bytes, database, index_key, verify)
            versions.latest()
            self._versions = versions
        return versions

    def rank(
        self,
        ticket: Ticket,
        protected: np.ndarray,
        k: int,
        probes: int | None,
        exact: bool,
        threads: int | None,
    ) -> list[list[bytes]]:
        database, epoch, index_key, verify = ticket
        return self.unlock(database, index_key, verify).read_eagerly(rank, epoch, protected, k, probes, exact, threads)

    def close(self) -> None:
        self._versions.close()
