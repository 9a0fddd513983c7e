"""The server's side of the block store: staged writes, commits that are safe to repeat, and the grace period."""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from encdb.errors import ConflictError, StorageError
from encdb.server.spool import Spool
from encdb.storage import wire
from encdb.storage.base import MAX_BLOCK_BYTES, MAX_ROOT_BYTES, Store
from encdb.storage.copy import one_version
from encdb.storage.remote import GRACE

# Commits remembered for writers whose reply was lost.
HISTORY = 10_000
# The parts of a writer that has been silent for this many seconds are thrown away.
ABANDONED = 600.0


@dataclass
class _Upload:
    blocks: Spool
    dropped: list[bytes] = field(default_factory=list)
    parts: int = 0
    heard: float = field(default_factory=time.monotonic)


class Keeper:
    """Safe across threads."""

    def __init__(self, store: Store, *, grace: float = GRACE) -> None:
        self.store = store
        self._grace = grace
        # Spools share the database's disk, since the temporary folder is often held in memory.
        self._folder = None if store.remote else Path(store.location).resolve()
        self._uploads: dict[bytes, _Upload] = {}
        self._graves: list[Spool] = []
        self._successors: OrderedDict[str, str] = OrderedDict()
        self._committing = threading.Lock()
        self._staging = threading.Lock()
        self._tagged: tuple[bytes | None, str] = None, wire.tag(None)

    def root(self) -> tuple[bytes | None, str]:
        """The root and its tag."""
        root, tagged = self.store.root(), self._tagged
        if root != tagged[0]:
            tagged = self._tagged = root, wire.tag(root)
        return tagged

    def _fetch(self, names: Sequence[bytes]) -> Iterator[tuple[bytes, bytes | None]]:
        """Reads a few at a time, since the sizes are not known beforehand."""
        step = 256 if self.store.remote else 16
        for start in range(0, len(names), step):
            yield from zip(names[start : start + step], self.store.read(names[start : start + step]), strict=True)

    def read(self, request: wire.Read) -> wire.Blocks:
        blocks: list[bytes | None] = []
        held = 0
        for name, block in self._fetch(wire.split_names(request.names)):
            if block is None:
                block = next((found for grave in self._graves if (found := grave.get(name)) is not None), None)
            blocks.append(block)
            held += len(block or b"")
            if held >= MAX_BLOCK_BYTES:
                break
        return wire.join_blocks(blocks)

    def listing(self) -> wire.Listing:
        with one_version(self.store) as (root, sizes):
            return wire.Listing(root, b"".join(sizes), wire.pack_numbers(list(sizes.values())))

    def stage(self, part: wire.Part) -> None:
        """A part out of order is ignored: it is a repeat, or others were lost, and the commit will say so."""
        blocks, dropped = wire.verified_blocks(part), wire.split_names(part.dropped)
        with self._staging:
            upload = self._uploads.get(part.writer)
            if upload is None and part.number == 0:
                upload = self._uploads[part.writer] = _Upload(Spool(self._folder))
            if upload is not None and part.number == upload.parts:
                upload.blocks.add(blocks)
                upload.dropped += dropped
                upload.parts += 1
        self.heard_from(part.writer)

    def heard_from(self, writer: bytes) -> None:
        if (upload := self._uploads.get(writer)) is not None:
            upload.heard = time.monotonic()

    def discard(self, writer: bytes) -> None:
        self._uploads.pop(writer, None)

    def commit(self, request: wire.Commit) -> wire.Outcome:
        blocks, dropped = wire.verified_blocks(request), wire.split_names(request.dropped)
        if not 0 < len(request.root) <= MAX_ROOT_BYTES:
            raise wire.WireError(f"a root holds 1 to {MAX_ROOT_BYTES} bytes")
        tag = wire.tag(request.root)
        with self._committing, self.store.write() as transaction:
            upload = self._uploads.pop(request.writer, None)
            current = wire.tag(transaction.root)
            # No two roots are alike. So a commit was applied if its root was ever the store's, and never can be
            # once another has followed its base.
            successor = self._successors.get(request.base)
            if tag in (current, successor) or tag in self._successors:
                return wire.Outcome(True, True, "")
            if current != request.base:
                return wire.Outcome(False, successor is not None, "another writer committed first")
            if request.number != (upload.parts if upload else 0):
                return wire.Outcome(False, False, "the server restarted and lost the blocks sent so far")
            for name, block in chain(upload.blocks if upload else (), blocks.items()):
                transaction.put(name, block)
            dropped += upload.dropped if upload else []
            self._bury(dropped)
            try:
                transaction.commit(request.root, dropped)
            except ConflictError:
                return wire.Outcome(False, False, "another writer committed first")
            self._successors[request.base] = tag
            if len(self._successors) > HISTORY:
                self._successors.popitem(last=False)
        return wire.Outcome(True, True, "")

    def _bury(self, names: list[bytes]) -> None:
        """Keep blocks that are about to be dropped, for one to two grace periods. A remote store does so itself."""
        if self.store.remote or not names:
            return
        # On a full disk, readers retry instead, and a commit that frees space can still go through.
        with suppress(OSError, StorageError):
            graves = self._graves
            if not graves or time.monotonic() - graves[-1].opened > self._grace:
                graves = self._graves = [*graves[-1:], Spool(self._folder)]
            for name, block in self._fetch(names):
                if block is not None:
                    graves[-1].add({name: block})

    def sweep(self) -> None:
        """Let go of abandoned writes, and of blocks past their grace period."""
        now = time.monotonic()
        for writer, upload in list(self._uploads.items()):
            if now - upload.heard > ABANDONED:
                self.discard(writer)
        with self._committing:
            self._graves = [grave for grave in self._graves if now - grave.opened <= 2 * self._grace]

    def compact(self) -> None:
        with self._committing:
            self.store.compact()
            self._graves = []
