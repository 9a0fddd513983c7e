"""Sealed blocks: reading them verified, and writing them into a transaction."""

import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import CancelledError

from encdb.crypto.sealing import OVERHEAD, Sealer
from encdb.engine.locks import ForkSafeLock
from encdb.errors import IntegrityError
from encdb.storage.base import NAME_BYTES, Store, Transaction, block_name

# The index key opens these kinds, and a trapdoor carries that key. All others need the record key.
HOST_KINDS = ("shared", "groups", "host_tree", "host_leaves", "ciphertexts", "envelopes")
OWNER_KINDS = ("private", "ids", "homes", "sizes", "tree", "leaves", "records", "record", "query", "blob")
CHUNK_BYTES = (1 << 20) - OVERHEAD - 20  # fills a size class


class MissingBlockError(IntegrityError):
    """Damage if the root still names the block; if the root has moved on, a reason to read again."""


def split_names(joined: bytes) -> list[bytes]:
    return [joined[start : start + NAME_BYTES] for start in range(0, len(joined), NAME_BYTES)]


class Blocks:
    """One database's blocks, as far as the given keys open them."""

    def __init__(self, store: Store, database: bytes, index_key: bytes, record_key: bytes | None = None) -> None:
        self.store, self.database = store, database
        self.lock = ForkSafeLock()  # held while a cache of these blocks is filled
        self.sealers = {kind: self.sealer(index_key, kind) for kind in HOST_KINDS}
        if record_key is not None:
            self.sealers |= {kind: self.sealer(record_key, kind) for kind in OWNER_KINDS}

    def sealer(self, key: bytes, kind: str) -> Sealer:
        return Sealer(key, self.database + kind.encode())

    def fetch(self, names: Sequence[bytes]) -> list[bytes]:
        """Blocks still sealed, each checked against its name."""
        found = []
        for name, block in zip(names, self.store.read(names) if names else (), strict=True):
            if block is None:
                raise MissingBlockError(f"block {name.hex()[:16]} is missing from {self.store.location}")
            if block_name(block) != name:
                raise IntegrityError(f"block {name.hex()[:16]} of {self.store.location} is damaged or was altered")
            found.append(block)
        return found

    def read(self, kind: str, names: Sequence[bytes]) -> list[memoryview]:
        return list(map(self.sealers[kind].unseal, self.fetch(names)))

    def read_chunked(self, kind: str, names: bytes) -> bytes:
        return b"".join(self.read(kind, split_names(names)))


class BlockWriter:
    """Seals blocks into a transaction, and remembers which old ones it replaces."""

    def __init__(self, blocks: Blocks, transaction: Transaction) -> None:
        self.blocks, self.transaction = blocks, transaction
        self.dropped: list[bytes] = []
        self._abandoned, self._turn = False, threading.Lock()

    def abandon(self) -> None:
        """Stop another thread at its next block."""
        self._abandoned = True

    def put(self, sealer: str | Sealer, *parts: bytes | memoryview) -> bytes:
        if self._abandoned:
            raise CancelledError
        block = (self.blocks.sealers[sealer] if isinstance(sealer, str) else sealer).seal(*parts)
        name = block_name(block)
        with self._turn:
            self.transaction.put(name, block)
        return name

    def put_chunked(self, sealer: str | Sealer, data: bytes) -> bytes:
        """Data of any size. Returns its blocks' names, joined."""
        whole = memoryview(data)
        starts = range(0, max(1, len(data)), CHUNK_BYTES)
        return b"".join([self.put(sealer, whole[start : start + CHUNK_BYTES]) for start in starts])

    def drop(self, names: Iterable[bytes]) -> None:
        self.dropped.extend(names)
