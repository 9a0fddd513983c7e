"""Trapdoors: queries made ready for one database."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from encdb.crypto.primitives import KEY_BYTES
from encdb.engine.blocks import Blocks
from encdb.engine.messages import unpack_message
from encdb.engine.packing import pack
from encdb.errors import TrapdoorError

if TYPE_CHECKING:
    from encdb.engine.protector import Issuer

_MAGIC = b"encdb trapdoor 1"


class Ticket(NamedTuple):
    """What a host needs beside the queries. The `epoch` changes whenever the rows are protected anew."""

    database: bytes
    epoch: bytes
    index_key: bytes
    verify: bytes  # tells the owner's roots from those that a holder of the index key could make

    def __repr__(self) -> str:
        return "<Ticket>"


class Queries:
    """Plain in the process that made them, and protected once a host, or `to_bytes`, asks for that.

    Their bytes carry the plain vectors too, sealed under the record key, so that `decrypt` works in any process.
    """

    __slots__ = ("_issuer", "_learned", "_protected", "_sealed", "_ticket", "database", "dim", "plain")

    database: bytes
    plain: bytes  # float32 vectors
    dim: int  # 0 while they are only here sealed
    _learned: Any
    _issuer: Issuer | None
    _protected: np.ndarray | None

    @property
    def _vectors(self) -> np.ndarray:
        return np.frombuffer(self.plain, np.float32).reshape(-1, self.dim or 1)

    def _adopt(self, ticket: Ticket, protected: np.ndarray, sealed: list[bytes] | None) -> Self:
        self._ticket, self._protected, self._sealed = ticket, protected, sealed
        return self

    def for_host(self) -> tuple[Ticket, np.ndarray]:
        if self._protected is None:
            if self._issuer is None:
                raise TrapdoorError(
                    "a trapdoor of the sealed scheme is the plain query, and cannot leave this process or go to a"
                    " Host; create the database with scheme='lwe' or 'aspe' if a keyless host is to rank"
                )
            issuer = self._issuer
            ticket = Ticket(self.database, issuer.epoch, issuer.ring.index, issuer.ring.verify)
            self._adopt(ticket, issuer.queries(self._vectors, self._learned), None)
        assert self._protected is not None
        return self._ticket, self._protected

    def for_owner(self, blocks: Blocks) -> np.ndarray:
        if self.database != blocks.database:
            raise TrapdoorError("this trapdoor was made for another database, or before this one was rotated")
        if not self.dim and self._sealed:
            vectors = np.array(
                [np.frombuffer(each, "<f4") for each in blocks.sealers["query"].unseal_each(self._sealed)]
            )
            self.plain, self.dim = vectors.tobytes(), vectors.shape[1]
        return self._vectors

    def to_bytes(self) -> bytes:
        """For a host. These bytes open the database's whole index until `rotate`: keep them secret."""
        ticket, protected = self.for_host()
        if self._sealed is None:
            assert self._issuer is not None
            self._sealed = self._issuer.blocks.sealers["query"].seal_each(map(bytes, self._vectors))
        return _MAGIC + pack([*ticket, protected.shape[1], protected.tobytes(), self._sealed])

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"expected the bytes of a trapdoor, not {type(data).__name__}")
        try:
            *fields, floats, raw, sealed = unpack_message(data, _MAGIC)
            ticket, protected = Ticket(*fields), np.frombuffer(raw, np.float32).reshape(len(sealed), floats).copy()
            sound = type(sealed) is tuple and all(type(each) is bytes and each for each in ticket)
            if sound and len(ticket.index_key) == KEY_BYTES and cls._holds(len(sealed)):
                return issue(cls, ticket.database, b"", 0)._adopt(ticket, protected, list(sealed))
        except ValueError, TypeError, OverflowError:
            pass
        raise TrapdoorError(f"these are not the bytes of an encdb {cls.__name__}")

    @staticmethod
    def _holds(count: int) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_bytes, (self.to_bytes(),)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


def issue[Q: Queries](
    kind: type[Q], database: bytes, plain: bytes, dim: int, learned: Any = None, issuer: Any = None
) -> Q:
    """A function, since an `__init__` would add a few percent to the time of a search."""
    made = kind()
    made.database, made.plain, made.dim = database, plain, dim
    made._learned, made._issuer, made._protected = learned, issuer, None
    return made


class Trapdoor(Queries):
    """One query, from `Database.trapdoor`."""

    __slots__ = ()

    @staticmethod
    def _holds(count: int) -> bool:
        return count == 1


class Trapdoors(Queries):
    """Many queries, from `Database.trapdoors`. Indexing gives a `Trapdoor`."""

    __slots__ = ()

    def __len__(self) -> int:
        return len(self._vectors if self._protected is None else self._protected)

    def __getitem__(self, index: int) -> Trapdoor:
        position = range(len(self))[index]

        def part(whole: Any) -> Any:
            return None if whole is None else whole[position : position + 1]

        plain = part(self._vectors).tobytes()
        one = issue(Trapdoor, self.database, plain, self.dim, part(self._learned), self._issuer)
        return one if self._protected is None else one._adopt(self._ticket, part(self._protected), part(self._sealed))

    def __iter__(self) -> Iterator[Trapdoor]:
        return map(self.__getitem__, range(len(self)))
