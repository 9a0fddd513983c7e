"""A host's answer: sealed records, which only `Database.decrypt` opens."""

from collections.abc import Iterator
from typing import Self

from encdb.engine.messages import unpack_message
from encdb.engine.packing import pack
from encdb.errors import IntegrityError

_MAGIC = b"encdb reply 1"


class _Envelopes:
    def __init__(self, envelopes: list[list[bytes]]) -> None:
        self.envelopes = envelopes
        """For each query, its records, each sealed by itself."""

    def to_bytes(self) -> bytes:
        return _MAGIC + pack(self.envelopes)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        try:
            lists = unpack_message(data, _MAGIC)
            if all(type(each) is tuple for each in lists) and (len(lists) == 1 or cls is not Reply):
                return cls(list(lists))
        except ValueError:
            pass
        raise IntegrityError(f"these are not the bytes of an encdb {cls.__name__}")

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


class Reply(_Envelopes):
    """The answer to one trapdoor."""


class Replies(_Envelopes):
    """The answers to many. Indexing gives a `Reply`."""

    def __len__(self) -> int:
        return len(self.envelopes)

    def __getitem__(self, index: int) -> Reply:
        return Reply([self.envelopes[index]])

    def __iter__(self) -> Iterator[Reply]:
        return map(self.__getitem__, range(len(self)))
