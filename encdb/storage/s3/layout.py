"""How a database lies in a bucket.

    head        the root, the newest entries, and the names of the tables; the only object that is ever replaced
    tables/ID   older entries, sorted by name
    packs/ID    blocks, end to end

An entry says where a block lies, and when it was dropped. A newer entry for a name hides an older one.
"""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgpack
import numpy as np

from encdb.errors import FormatVersionError, IntegrityError
from encdb.storage.base import MAX_BLOCK_BYTES, NAME_BYTES

FORMAT = 1
HEAD, TABLES, PACKS = "head", "tables", "packs"
COMMIT_ID_BYTES = 8
# Commits remembered for writers whose reply was lost.
HISTORY = 256

NAME = np.dtype(f"S{NAME_BYTES}")
# `dropped` is in seconds since 1970, and 0 while the block is live.
ENTRY = np.dtype(
    [("name", NAME), ("pack", "<u8"), ("pack_size", "<u4"), ("offset", "<u4"), ("size", "<u4"), ("dropped", "<u4")]
)
NO_ENTRIES = np.empty(0, ENTRY)


def new_id() -> int:
    return secrets.randbits(64)


def path(folder: str, object_id: int) -> str:
    return f"{folder}/{object_id:016x}"


def checksummed(body: bytes) -> bytes:
    return hashlib.sha256(body).digest() + body


def _checked(data: bytes, what: str) -> memoryview:
    body = memoryview(data)[32:]
    if hashlib.sha256(body).digest() != data[:32]:
        raise IntegrityError(f"{what} is damaged")
    return body


def _entries(body: bytes | memoryview, what: str) -> np.ndarray:
    if len(body) % ENTRY.itemsize or ((entries := np.frombuffer(body, ENTRY))["size"] > MAX_BLOCK_BYTES).any():
        raise IntegrityError(f"{what} is damaged")
    return entries


def parse_table(data: bytes, what: str) -> np.ndarray:
    return _entries(_checked(data, what), what)


def names_of(entries: np.ndarray) -> list[bytes]:
    # As NumPy strings, names would lose their trailing zero bytes.
    return np.ascontiguousarray(entries["name"]).view(f"V{NAME_BYTES}").tolist()


def merge(tables: Sequence[np.ndarray]) -> np.ndarray:
    """The last entry for each name, sorted by name."""
    entries = np.concatenate(tables)
    entries = entries[np.argsort(entries["name"], kind="stable")]
    last = np.ones(len(entries), bool)
    last[:-1] = entries["name"][:-1] != entries["name"][1:]
    return entries[last]


def look_up(tables: Sequence[np.ndarray], names: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """The entry for each name in the last table that has one, and a mask of the names that were found."""
    wanted = np.frombuffer(b"".join(names), NAME)
    entries, found = np.zeros(len(wanted), ENTRY), np.zeros(len(wanted), bool)
    for table in tables:
        if len(table):
            nearest = table[np.minimum(np.searchsorted(table["name"], wanted), len(table) - 1)]
            hit = nearest["name"] == wanted
            entries[hit] = nearest[hit]
            found |= hit
    return entries, found


@dataclass(frozen=True, eq=False)
class Head:
    """`history` holds a random id for each of the last commits, and `sequence` counts all that there have been."""

    root: bytes | None = None
    tables: tuple[int, ...] = ()
    recent: np.ndarray = field(default_factory=NO_ENTRIES.copy)
    sequence: int = 0
    history: bytes = b""
    tag: str | None = None

    def followed_by(self, root: bytes | None, tables: Sequence[int], recent: np.ndarray) -> Head:
        history = (self.history + secrets.token_bytes(COMMIT_ID_BYTES))[-HISTORY * COMMIT_ID_BYTES :]
        return Head(root, tuple(tables), recent, self.sequence + 1, history)

    def descends_from(self, earlier: Head) -> bool | None:
        """Whether `earlier` is this head or one before it; None if the history does not tell."""
        end = len(self.history) - (self.sequence - earlier.sequence) * COMMIT_ID_BYTES
        if not COMMIT_ID_BYTES <= end <= len(self.history):
            return None
        return self.history[end - COMMIT_ID_BYTES : end] == earlier.history[-COMMIT_ID_BYTES:]

    def to_bytes(self) -> bytes:
        tables = np.array(self.tables, "<u8").tobytes()
        return checksummed(
            msgpack.packb([FORMAT, self.root, tables, self.recent.tobytes(), self.sequence, self.history])
        )

    @classmethod
    def parse(cls, data: bytes, tag: str | None, what: str) -> Head:
        try:
            match msgpack.unpackb(_checked(data, what), max_array_len=64, max_map_len=64):
                case [int(version), *_] if version > FORMAT:
                    raise FormatVersionError(f"{what} has format {version}; upgrade encdb to read it")
                case [int(), bytes() | None as root, bytes(tables), bytes(recent), int(sequence), bytes(history)]:
                    ids = tuple(np.frombuffer(tables, "<u8").tolist())
                    return cls(root, ids, _entries(recent, what), sequence, history, tag)
        except ValueError, msgpack.UnpackException:
            pass
        raise IntegrityError(f"{what} is damaged")
