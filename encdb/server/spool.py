"""Blocks that wait outside the database: before their commit, or for a while after they are dropped."""

import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from encdb.errors import StorageError


class Spool:
    """Sealed blocks in a file with no name, which the system frees however the process ends."""

    def __init__(self, folder: Path | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._places: dict[bytes, tuple[int, int]] = {}
        self._end = 0
        self.opened = time.monotonic()

    def add(self, blocks: Mapping[bytes, bytes]) -> None:
        data = b"".join(blocks.values())
        if os.pwrite(self._file.fileno(), data, self._end) != len(data):
            raise StorageError("the server's disk is full")
        for name, block in blocks.items():
            self._places[name] = len(block), self._end
            self._end += len(block)

    def get(self, name: bytes) -> bytes | None:
        place = self._places.get(name)
        return None if place is None else os.pread(self._file.fileno(), *place)

    def __iter__(self) -> Iterator[tuple[bytes, bytes]]:
        for name, place in self._places.items():
            yield name, os.pread(self._file.fileno(), *place)

    def __del__(self) -> None:
        # Not a close() method: a thread may still be reading a spool that another has let go of.
        if hasattr(self, "_file"):
            self._file.close()
