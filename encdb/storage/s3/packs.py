"""Blocks go into large objects, and come back by ranged reads."""

from collections import deque
from concurrent.futures import Future, wait
from contextlib import suppress

import numpy as np

from encdb.errors import EncdbError
from encdb.storage.s3.bucket import Bucket
from encdb.storage.s3.layout import ENTRY, NO_ENTRIES, PACKS, new_id, path

PACK_BYTES = 8 << 20
UPLOADS_IN_FLIGHT = 4
# Blocks this close together in a pack are fetched by one request, since the headers of another would be as large.
GAP_BYTES = 1 << 10


def fetch(bucket: Bucket, entries: np.ndarray) -> list[bytes | None]:
    """The block of each entry, or None where its pack is gone, in one round trip."""
    packs, offsets, sizes = (entries[column].tolist() for column in ("pack", "offset", "size"))
    runs: list[list[int]] = []
    end = 0
    for row in np.lexsort((entries["offset"], entries["pack"])).tolist():
        if not runs or packs[row] != packs[runs[-1][0]] or offsets[row] > end + GAP_BYTES:
            runs.append([])
        runs[-1].append(row)
        end = offsets[row] + sizes[row]
    blocks: list[bytes | None] = [None] * len(entries)

    def fetch_run(rows: list[int]) -> None:
        start = offsets[rows[0]]
        data = bucket.get_range(path(PACKS, packs[rows[0]]), start, max(offsets[row] + sizes[row] for row in rows))
        if data is not None:
            for row in rows:
                blocks[row] = bytes(data[offsets[row] - start :][: sizes[row]])

    bucket.map(fetch_run, runs)
    return blocks


class Upload:
    """The new objects of one commit, sent in the background. No head names them until it succeeds."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._blocks: dict[bytes, bytes] = {}
        self._held = 0
        self._entries: list[np.ndarray] = []
        self._in_flight: deque[Future[None]] = deque()
        self.paths: list[str] = []

    def add(self, name: bytes, block: bytes) -> None:
        self._blocks[name] = block
        self._held += len(block)
        if self._held >= PACK_BYTES:
            self._close_pack()

    def _close_pack(self) -> None:
        entries = np.zeros(len(self._blocks), ENTRY)
        entries["name"] = list(self._blocks)
        entries["size"] = [len(block) for block in self._blocks.values()]
        entries["offset"] = np.cumsum(entries["size"]) - entries["size"]
        entries["pack_size"] = entries["size"].sum()
        entries["pack"] = self.send(PACKS, b"".join(self._blocks.values()))
        self._entries.append(entries)
        self._blocks, self._held = {}, 0

    def take_entries(self) -> np.ndarray:
        """The entries of the blocks added since the last call."""
        if self._blocks:
            self._close_pack()
        entries, self._entries = self._entries, []
        return np.concatenate([NO_ENTRIES, *entries])

    def send(self, folder: str, data: bytes) -> int:
        self.wait(UPLOADS_IN_FLIGHT - 1)
        object_id = new_id()
        self.paths.append(path(folder, object_id))
        self._in_flight.append(self._bucket.start_put(self.paths[-1], data))
        return object_id

    def wait(self, in_flight: int = 0) -> None:
        while len(self._in_flight) > in_flight:
            self._in_flight[0].result()  # a failed upload stays, so that it fails the commit too
            self._in_flight.popleft()

    def undo(self) -> None:
        """What cannot be deleted now, `compact` finds."""
        wait(self._in_flight)
        with suppress(EncdbError):
            self._bucket.delete(self.paths)
