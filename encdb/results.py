"""What reads and searches return. Each is a copy: later writes do not change it."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from encdb.engine.blocks import MissingBlockError
from encdb.engine.found import Found
from encdb.engine.images import ORIGINAL, THUMBNAIL, read_image
from encdb.engine.records import Extras
from encdb.errors import WrongKeyError
from encdb.lazy import cached_property

if TYPE_CHECKING:
    from encdb.engine.keyed import KeyedSnapshot
    from encdb.engine.owner import Owner

type Id = int | str


class _Stored:
    def __init__(self, owner: "Owner", id: Id, extras: bytes | None) -> None:  # noqa: UP037
        self._owner, self.id, self._packed = owner, id, extras

    @cached_property
    def _extras(self) -> Extras:
        return Extras.parse(self._packed)

    @cached_property
    def metadata(self) -> dict[str, Any]:
        return self._extras.metadata or {}

    @property
    def has_image(self) -> bool:
        return self._extras.image is not None

    def image(self, key: bytes | None = None) -> bytes:
        """The original file's bytes. A search grant needs this image's `key`, from the owner's `image_keys`.

        Raises `KeyError` if the record has no image, or has been deleted since.
        """
        if key is not None and not isinstance(key, bytes):
            raise TypeError(f"an image's key is bytes from image_keys(), not {type(key).__name__}")
        return self._read(ORIGINAL, key)

    def thumbnail(self, key: bytes | None = None) -> bytes | None:
        """A small JPEG of the image, if one is stored."""
        return self._read(THUMBNAIL, key) or None if self.has_image else None

    def _read(self, part: int, key: bytes | None) -> bytes:
        def read(snapshot: KeyedSnapshot, extras: Extras) -> bytes:
            if extras.image is None:
                raise KeyError(f"record {self.id!r} has no image")
            return read_image(snapshot.blocks, snapshot.ring, extras.image, part, key)

        def read_latest(snapshot: KeyedSnapshot) -> bytes:
            return read(snapshot, Extras.parse(snapshot.get([self.id], vectors=False).extras[0]))

        try:
            return read(self._owner.known or self._owner.latest(), self._extras)
        except MissingBlockError, WrongKeyError:  # unless the record was replaced or rotated since, this recurs
            return self._owner.read(read_latest)


class Record(_Stored):
    """A stored record: `id`, `vector` (float32), `metadata` and `image()`."""

    def __init__(self, owner: "Owner", id: Id, extras: bytes | None, vector: np.ndarray) -> None:  # noqa: UP037
        super().__init__(owner, id, extras)
        self.vector = vector

    def __repr__(self) -> str:
        return f"Record(id={self.id!r}, metadata={self.metadata!r})"


class Hit(_Stored):
    """A search result: `id`, `distance`, `metadata` and `image()`."""

    def __init__(self, owner: "Owner", id: Id, extras: bytes | None, distance: float) -> None:  # noqa: UP037
        super().__init__(owner, id, extras)
        self.distance = distance

    def __repr__(self) -> str:
        return f"Hit(id={self.id!r}, distance={self.distance:.6g})"


class Hits(Sequence[Hit]):
    """One query's results, nearest first. `ids` is a list, and `distances` a float64 array."""

    __slots__ = ("_distances", "_extras", "_owner", "ids")

    ids: list[Any]
    _owner: Owner
    _distances: Any  # an array, or a buffer that holds one
    _extras: np.ndarray | None

    @property
    def distances(self) -> np.ndarray:
        distances = self._distances
        if not isinstance(distances, np.ndarray):
            distances = self._distances = np.frombuffer(distances, np.float64)
        return distances

    def __len__(self) -> int:
        return len(self.ids)

    @overload
    def __getitem__(self, index: int) -> Hit: ...
    @overload
    def __getitem__(self, index: slice) -> Hits: ...
    def __getitem__(self, index: int | slice) -> Hit | Hits:
        extras: Any = None if self._extras is None else self._extras[index]
        if isinstance(index, slice):
            return hits_of(self._owner, self.ids[index], self.distances[index], extras)
        return Hit(self._owner, self.ids[index], extras, float(self.distances[index]))

    def __repr__(self) -> str:
        return f"Hits({list(self)!r})"

    def _repr_html_(self) -> str:
        from encdb.sheet import strip

        return strip(self)


def hits_of(owner: Owner, ids: list[Any], distances: Any, extras: np.ndarray | None) -> Hits:
    """A function for the same reason as `trapdoor.issue`."""
    hits = Hits()
    hits._owner, hits.ids = owner, ids
    hits._distances, hits._extras = distances, extras
    return hits


class Batch(Sequence[Hits]):
    """The results of many queries: `ids[i]`, `distances[i]` and `batch[i]` are those of query i."""

    def __init__(self, owner: "Owner", found: Found) -> None:  # noqa: UP037
        self._owner, self._found = owner, found

    def _trimmed(self, rows: list[Any]) -> list[Any]:
        counts = self._found.counts
        if (counts == self._found.ids.shape[1]).all():
            return rows
        return [row[:count] for row, count in zip(rows, counts.tolist(), strict=True)]

    @cached_property
    def ids(self) -> list[list[Any]]:
        return self._trimmed(self._found.ids.tolist())

    @cached_property
    def distances(self) -> list[np.ndarray]:
        return self._trimmed(list(self._found.distances))

    def __len__(self) -> int:
        return len(self._found.counts)

    @overload
    def __getitem__(self, index: int) -> Hits: ...
    @overload
    def __getitem__(self, index: slice) -> Batch: ...
    def __getitem__(self, index: int | slice) -> Hits | Batch:
        if isinstance(index, slice):
            return Batch(self._owner, self._found.select(index))
        ids, extras, distances, counts = self._found
        kept = index, slice(counts[index])
        return hits_of(self._owner, ids[kept].tolist(), distances[kept], None if extras is None else extras[kept])

    def __iter__(self) -> Iterator[Hits]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<Batch of {len(self)} queries>"
