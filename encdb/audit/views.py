"""What each observer holds of a throwaway database, as one row of numbers for each id.

The key tells the audit which bytes belong to which id, so that it can score an attack. No attack uses it.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata

from encdb.crypto.keys import Key
from encdb.crypto.sealing import OVERHEAD
from encdb.database import Database
from encdb.engine import records
from encdb.engine.hosted import Hosted
from encdb.engine.keyed import KeyedSnapshot
from encdb.engine.owner import Owner
from encdb.storage.local import LocalStore
from encdb.trapdoor import Trapdoor

_TAG_BYTES = 16
PROBES = 2


class HostView(NamedTuple):
    ciphertexts: np.ndarray
    codes: np.ndarray


def rows_of_ids(snapshot: KeyedSnapshot) -> np.ndarray:
    """The row numbers of the ids 0, 1, 2 and so on."""
    return snapshot.find(np.arange(snapshot.count))


def stolen_rows(snapshot: KeyedSnapshot) -> np.ndarray:
    """The stored bytes that lie exactly over each row's vector or, under `lwe` and `aspe`, its protected form.

    They are read as float32, and each column is replaced by its ranks, which tames the NaNs of random bytes.
    """
    settings, blocks, entries = snapshot.settings, snapshot.blocks, snapshot.groups.values
    kind, width = ("ciphertexts", settings.cipher_width) if settings.hosted else ("records", settings.dim)
    stride = 2 * width if settings.hosted else width  # The second half of a protected row is only rounding.
    names, parts = records.names_of(entries, int(settings.hosted)), []
    counts = records.masks(entries, records.PRESENT).sum(axis=1)
    for sealed, opened, count in zip(blocks.fetch(names), blocks.read(kind, names), counts, strict=True):
        end = OVERHEAD - _TAG_BYTES + len(opened)
        parts.append(np.frombuffer(sealed[end - 4 * stride * count : end], "<i4").reshape(count, stride)[:, :width])
    bits = np.concatenate(parts)[snapshot.live_rows().searchsorted(rows_of_ids(snapshot))]
    return rankdata(np.where(bits < 0, bits ^ 0x7FFFFFFF, bits), axis=0) / len(bits)


def host_view(location: Path, trapdoor: Trapdoor, rows: np.ndarray) -> HostView:
    """Every protected row and code, opened with one trapdoor and nothing else."""
    ticket, _ = Trapdoor.from_bytes(trapdoor.to_bytes()).for_host()
    host = Hosted.connect(LocalStore(location), None)
    try:
        snapshot = host.unlock(ticket.database, ticket.index_key, ticket.verify).latest()
        width = snapshot.shared["host"]["width"]
        ciphertexts = np.empty((len(rows), width))
        for part, arena, slots in snapshot.host_index.rows.visit(rows):
            ciphertexts[part] = arena.vectors[slots].reshape(-1, 2, width).sum(axis=1, dtype=np.float64)
        leaves = snapshot.tables["host_leaves"].read()
    finally:
        host.close()
    holders = leaves.keys & 0xFFFFFFFF
    order = holders.argsort()
    return HostView(ciphertexts, np.unpackbits(leaves.values[order[holders.searchsorted(rows, sorter=order)]], axis=1))


class _WatchedStore(LocalStore):
    def __init__(self, location: Path) -> None:
        super().__init__(location)
        self.asked: set[bytes] = set()

    def read(self, names: Sequence[bytes]) -> list[bytes | None]:
        self.asked.update(names)
        return super().read(names)


def block_reads(location: Path, key: Key, queries: np.ndarray) -> np.ndarray:
    """Which blocks each query has the store read, from a cold cache: (queries, blocks), of 0 and 1.

    `probes` is given, because a database as small as a sample would be searched exactly, and a real one is not.
    """
    numbers: dict[bytes, int] = {}
    read = []
    for row, query in enumerate(queries):
        store = _WatchedStore(location)
        with Database(Owner(store, key, None)) as db:
            db.search(query, probes=PROBES)
        read += [(row, numbers.setdefault(name, len(numbers))) for name in sorted(store.asked)]
    pattern = np.zeros((len(queries), len(numbers)))
    pattern[tuple(np.transpose(read))] = 1
    return pattern
