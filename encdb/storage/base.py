"""What a place must do to hold a database: keep immutable blocks, and swap one root atomically."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

NAME_BYTES = 32
MAX_BLOCK_BYTES = 16 << 20
MAX_ROOT_BYTES = 16 << 20


def block_name(block: bytes) -> bytes:
    """A block is named by its SHA-256, so anyone can verify it, and a cached copy is never out of date."""
    return hashlib.sha256(block).digest()


class Transaction(ABC):
    """One write. Nothing of it takes effect before `commit`; leaving the `with` block without one undoes it.

    A transaction may be far larger than memory, so `put` hands blocks on as they come.
    """

    root: bytes | None
    """The root that this write builds on; None in an empty store."""

    @abstractmethod
    def put(self, name: bytes, block: bytes) -> None:
        """Add a block. It need not be readable before the commit."""

    @abstractmethod
    def commit(self, root: bytes, dropped: Iterable[bytes]) -> None:
        """Durably replace the root, and let go of the `dropped` blocks, which may include blocks just put.

        Raises `ConflictError`, having changed nothing, if the root is no longer `self.root`.
        """


class Store(ABC):
    """A block store. It sees only bytes and is trusted with nothing. Every method is safe across threads."""

    location: str
    """Names the store in messages; holds no secret."""

    remote = False
    """Whether each call costs a network round trip, so that callers overlap and batch them."""

    @abstractmethod
    def root(self) -> bytes | None:
        """The latest committed root; None in an empty store."""

    @abstractmethod
    def read(self, names: Sequence[bytes]) -> list[bytes | None]:
        """The named blocks, unverified, with None for each that is absent."""

    @abstractmethod
    def sizes(self) -> dict[bytes, int]:
        """The size of every block that is committed and not dropped, by name."""

    @abstractmethod
    def write(self) -> AbstractContextManager[Transaction]:
        """Begin a write. A store that can make writers queue does so here."""

    def pin(self) -> AbstractContextManager[object]:
        """Keep the current version's blocks readable while held. Remote stores give a grace period instead."""
        return nullcontext()

    @abstractmethod
    def compact(self) -> None:
        """Erase dropped blocks and give their space back."""

    @abstractmethod
    def close(self) -> None:
        """Release the store. Closing twice is harmless."""
