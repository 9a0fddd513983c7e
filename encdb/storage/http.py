"""The block store behind `encdb serve`."""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from encdb.errors import BusyError, ConflictError, EncdbError, IntegrityError
from encdb.storage import wire
from encdb.storage.base import MAX_ROOT_BYTES, Transaction
from encdb.storage.connection import Attempts, Connection
from encdb.storage.remote import RemoteStore, printable, unknown_outcome

# The server answers a commit or a compaction when it is done. This is the slowest disk allowed for, in bytes a second.
SLOW_DISK = 5e6
TYPICAL_BLOCK_BYTES = 16 << 10
COMPACT_SECONDS = 24 * 3600.0

_writing: set[tuple[int, int, str]] = set()


class _HttpTransaction(Transaction):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._writer = os.urandom(wire.WRITER_BYTES)
        self._blocks: dict[bytes, bytes] = {}
        self._dropped: list[bytes] = []
        self._held = self._work = self._parts = 0
        self._ended = threading.Event()
        self._answered = False
        self.committed: bytes | None = None

    def _ask_turn(self) -> wire.Turn:
        timeout = self._connection.timeout + wire.TURN_WAIT
        response = self._connection.request("turn", wire.encode(wire.Writer(self._writer)), timeout=timeout)
        with self._connection.parsing():
            return wire.decode(wire.Turn, response.body)

    def wait_for_turn(self) -> str:
        """Queue behind other writers; returns the tag of the root. A turn saves wasted work, and guards nothing."""
        while not (turn := self._ask_turn()).granted:
            pass  # the server holds each request for a while
        threading.Thread(target=self._keep_turn, args=(turn.lease,), name="encdb-turn", daemon=True).start()
        return turn.tag

    def _keep_turn(self, lease: float) -> None:
        while not self._ended.wait(max(0.05, min(lease / 4, 60))):
            with suppress(EncdbError):
                self._connection.request("renew", wire.encode(wire.Writer(self._writer)), retry=False)

    def end(self) -> None:
        self._ended.set()
        if not self._answered:
            # If this fails, the turn lapses and the server throws the parts away by itself.
            with suppress(EncdbError):
                timeout = min(self._connection.timeout, 5)
                self._connection.request("end", wire.encode(wire.Writer(self._writer)), retry=False, timeout=timeout)

    def _take_part(self) -> wire.Part:
        blocks = wire.join_blocks(list(self._blocks.values()))
        part = wire.Part(self._writer, self._parts, b"".join(self._blocks), *blocks, b"".join(self._dropped))
        self._work += self._held
        self._blocks, self._dropped, self._held = {}, [], 0
        self._parts += 1
        return part

    def _send_if_full(self) -> None:
        if self._held >= wire.PART_BYTES or wire.MAX_NAMES in (len(self._blocks), len(self._dropped)):
            self._connection.request("stage", wire.encode(self._take_part()))

    def put(self, name: bytes, block: bytes) -> None:
        self._blocks[name] = block
        self._held += len(block)
        self._send_if_full()

    def commit(self, root: bytes, dropped: Iterable[bytes]) -> None:
        for name in dropped:
            self._dropped.append(name)
            self._work += TYPICAL_BLOCK_BYTES
            self._send_if_full()
        request = wire.encode(wire.Commit(*self._take_part(), wire.tag(self.root), root))
        location = self._connection.location
        attempts = Attempts()
        timeout = self._connection.timeout + self._work / SLOW_DISK
        try:
            response = self._connection.request("commit", request, timeout=timeout, attempts=attempts)
            with self._connection.parsing():
                outcome = wire.decode(wire.Outcome, response.body)
        except IntegrityError:
            raise
        except (EncdbError, ValueError) as error:
            if attempts.delivered:
                raise unknown_outcome(location, error) from None
            raise
        self._answered = True
        if outcome.applied:
            self.committed = root
            return
        if outcome.certain or attempts.delivered == 1:
            raise ConflictError(f"nothing was written to {location}: {printable(outcome.reason)}")
        raise unknown_outcome(location, f"the reply was lost, and {printable(outcome.reason)}")


class HttpStore(RemoteStore):
    """The options are those of `Connection`."""

    def __init__(self, url: str, **options: Any) -> None:
        self._connection = Connection(url, **options)
        self.location = self._connection.location
        self._seen: tuple[bytes | None, str] = None, wire.tag(None)

    def root(self) -> bytes | None:
        root, tag = self._seen
        response = self._connection.request("root", headers={"If-None-Match": tag}, limit=MAX_ROOT_BYTES)
        if response.status != 304:
            root = None if response.status == 204 else response.body
            self._seen = root, wire.tag(root)
        return root

    def read(self, names: Sequence[bytes]) -> list[bytes | None]:
        blocks: list[bytes | None] = []
        while wanted := names[len(blocks) : len(blocks) + wire.MAX_NAMES]:
            response = self._connection.request("read", wire.encode(wire.Read(b"".join(wanted))))
            with self._connection.parsing():
                received = wire.split_blocks(wire.decode(wire.Blocks, response.body))
                if not 0 < len(received) <= len(wanted):
                    raise wire.WireError(f"{len(received)} blocks came for {len(wanted)} names")
            blocks += received
        return blocks

    def listing(self) -> tuple[bytes | None, dict[bytes, int]]:
        response = self._connection.request("list", limit=wire.MAX_REPLY_BYTES)
        with self._connection.parsing():
            listing = wire.decode(wire.Listing, response.body)
            names = wire.split_names(listing.names, wire.MAX_REPLY_BYTES)
            sizes = wire.unpack_numbers(listing.sizes, wire.MAX_REPLY_BYTES)
            if len(names) != len(sizes):
                raise wire.WireError(f"{len(sizes)} sizes came for {len(names)} names")
        return listing.root, dict(zip(names, sizes, strict=True))

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        thread = os.getpid(), threading.get_ident(), self.location
        if thread in _writing:
            raise BusyError(f"this thread is already writing to {self.location}")
        transaction = _HttpTransaction(self._connection)
        _writing.add(thread)
        try:
            tag = transaction.wait_for_turn()
            root, seen = self._seen
            transaction.root = root if tag == seen else self.root()
            yield transaction
            if transaction.committed is not None:
                self._seen = transaction.committed, wire.tag(transaction.committed)
        finally:
            _writing.discard(thread)
            transaction.end()

    def compact(self) -> None:
        self._connection.request("compact", b"", timeout=COMPACT_SECONDS)

    def close(self) -> None:
        self._connection.close()
