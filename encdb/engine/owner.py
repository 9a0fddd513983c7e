"""The key holder's hold on a store: opening each version, and committing the next."""

import os
import random
import time
from collections.abc import Callable
from contextlib import suppress

from encdb.crypto.keys import Key, Keyring
from encdb.engine.blocks import Blocks, BlockWriter, MissingBlockError
from encdb.engine.draft import Draft
from encdb.engine.keyed import KeyedSnapshot
from encdb.engine.root import DATABASE_ID_BYTES, Root
from encdb.engine.settings import Settings
from encdb.engine.versions import Versions
from encdb.engine.writes import Write
from encdb.errors import ConflictError, DatabaseExistsError, IntegrityError, WrongKeyError
from encdb.storage.base import Store

_WRITE_ATTEMPTS = 100


class Owner(Versions[KeyedSnapshot]):
    def __init__(self, store: Store, key: Key, cache_bytes: int | None) -> None:
        super().__init__(store, cache_bytes)
        self.keys = [key]  # the newest first; there is more than one only around a rotation

    def _unlock(self, root: Root) -> Keyring:
        *newer, oldest = self.keys
        for key in newer:
            with suppress(WrongKeyError):
                return key.unlock(root.database, root.check)
        return oldest.unlock(root.database, root.check)

    def _open(self, raw: bytes, root: Root, previous: KeyedSnapshot | None) -> KeyedSnapshot:
        if previous and previous.ring.database == root.database:
            ring, blocks = previous.ring, previous.blocks
        else:
            ring = self._unlock(root)
            blocks = Blocks(self.store, ring.database, ring.index, ring.records)
        if root.verify != ring.verify:
            raise IntegrityError(f"the root of {self.store.location} was not signed by the owner's key")
        shared, private = root.open(blocks, "shared"), root.open(blocks, "private")
        if previous and previous.private["lineage"] != private["lineage"]:
            raise IntegrityError(f"{self.store.location} was replaced by another database while it was open")
        restore = KeyedSnapshot.restore_tables
        tables = restore(blocks, shared, previous) | restore(blocks, private, previous)
        return KeyedSnapshot(raw, ring, blocks, shared, private, tables, self.cache_bytes, previous)

    def create(self, settings: Settings, extractor: bytes | None) -> None:
        ring = self.keys[0].keyring(os.urandom(DATABASE_ID_BYTES), settings.scheme)
        blocks = Blocks(self.store, ring.database, ring.index, ring.records)
        exists = DatabaseExistsError(f"there is already a database at {self.store.location}")
        try:
            with self.store.write() as transaction:
                if transaction.root is not None:
                    raise exists
                draft = Draft(BlockWriter(blocks, transaction), ring, None, self.cache_bytes, settings)
                if extractor is not None:
                    draft.set_blob("extractor", extractor)
                self.adopt(draft.commit())
        except ConflictError:
            raise exists from None

    def write(self, work: Callable[[Write], KeyedSnapshot | None]) -> None:
        """Run `work`, which commits or returns None, on the latest version; again if another writer wins."""
        for attempt in range(_WRITE_ATTEMPTS):
            seen, started = self.known, time.monotonic()
            self.ensure_open()
            if seen:
                seen.ring.require_owner()
            try:
                with self.store.write() as transaction:
                    base = self.at(transaction.root, seen)
                    try:
                        if committed := work(Write(base, transaction)):
                            self.adopt(committed)
                        return
                    except MissingBlockError:
                        if self.store.root() == base.raw:
                            raise
            except ConflictError:
                pass
            time.sleep(random.uniform(0, min(2.0, (time.monotonic() - started) * min(16, 2**attempt))))
        raise ConflictError(f"other writers kept committing to {self.store.location} first; nothing was written")
