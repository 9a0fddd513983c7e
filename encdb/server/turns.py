"""Writers take turns, so that a long write is not beaten again and again by short ones.

A turn only saves wasted work: every commit is still conditional on the root. All of this runs on the event loop.
"""

import asyncio
import time
from contextlib import suppress

from encdb.storage.wire import TURN_WAIT

# A writer that has been silent for this many seconds loses its turn, or its place in the queue.
LEASE = 8.0


class Turns:
    def __init__(self, lease: float = LEASE) -> None:
        self.lease = lease
        # In order of arrival, each with the time when it lapses. The first has the turn.
        self._queue: dict[bytes, float] = {}
        self._moved = asyncio.Event()

    async def wait(self, writer: bytes) -> bool:
        """Whether the turn came within `TURN_WAIT`. Asking again keeps the place in the queue."""
        deadline = time.monotonic() + TURN_WAIT
        self._queue[writer] = deadline + self.lease
        while writer in self._queue:
            first, lapses = next(iter(self._queue.items()))
            now = time.monotonic()
            if first == writer or now >= deadline:
                self.renew(writer)
                return first == writer
            if now >= lapses:
                self.leave(first)
                continue
            with suppress(TimeoutError):
                async with asyncio.timeout(min(deadline, lapses) - now):
                    await self._moved.wait()
        return False

    def renew(self, writer: bytes) -> None:
        if writer in self._queue:
            self._queue[writer] = time.monotonic() + self.lease

    def leave(self, writer: bytes) -> None:
        if self._queue.pop(writer, None) is not None:
            self._moved.set()
            self._moved = asyncio.Event()
