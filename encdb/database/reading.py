"""A database's settings, and reading its records."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from encdb.engine.filters import Filter
from encdb.engine.keyed import KeyedSnapshot
from encdb.engine.owner import Owner
from encdb.engine.records import Records
from encdb.errors import ExtractorError
from encdb.inputs import checked_ids
from encdb.results import Id, Record

if TYPE_CHECKING:
    from encdb.extractors import Extractor

type Where = Mapping[str, Any] | None
_RECORDS_AT_ONCE = 1024


def parse_filter(where: Where) -> Filter | None:
    return None if where is None else Filter(where)


class Reading:
    def __init__(self, owner: Owner, weights: str | os.PathLike[str] | None = None) -> None:
        self._owner, self._weights = owner, weights
        self._extractor: tuple[bytes, Extractor] | None = None  # with the state that it was made from

    @property
    def _known(self) -> KeyedSnapshot:
        """The latest version seen, without asking the store."""
        return self._owner.known or self._owner.latest()

    @property
    def location(self) -> str:
        return self._owner.store.location

    @property
    def dim(self) -> int:
        return self._known.settings.dim

    @property
    def metric(self) -> str:
        return self._known.settings.metric

    @property
    def scheme(self) -> str:
        return self._known.settings.scheme

    @property
    def id_type(self) -> type | None:
        """`int` or `str`; None while the database is empty."""
        return self._owner.latest().id_type

    @property
    def version(self) -> int:
        """Rises with every commit. Keep it, and pass it to `open` as `min_version` to detect a rollback."""
        return self._owner.latest().version

    @property
    def extractor(self) -> Extractor | None:
        return self._owner.read(self._extractor_of)

    def _extractor_of(self, snapshot: KeyedSnapshot) -> Extractor | None:
        if (state := snapshot.extractor_state) is None:
            return None
        if self._extractor is None or self._extractor[0] != state:
            from encdb.extractors import restore

            self._extractor = state, restore(state, weights=self._weights)
        return self._extractor[1]

    def _need_extractor(self, snapshot: KeyedSnapshot) -> Extractor:
        if (extractor := self._extractor_of(snapshot)) is None:
            raise ExtractorError("this database has no extractor, so it takes vectors; create it with extractor=")
        return extractor

    def __len__(self) -> int:
        return self._owner.latest().count

    def __bool__(self) -> bool:
        return True

    def __contains__(self, id: object) -> bool:
        try:
            ids = checked_ids([id], distinct=False)
        except TypeError, ValueError:
            return False
        return bool(self._owner.read_eagerly(KeyedSnapshot.find, ids)[0] >= 0)

    def __iter__(self) -> Iterator[Id]:
        return iter(self.ids())

    def ids(self, where: Where = None) -> list[Any]:
        """The ids of all records, or of those that match a filter."""

        def read(snapshot: KeyedSnapshot, test: Filter | None) -> list[Any]:
            parts = snapshot.scan(snapshot.matching(test), vectors=False)
            return [each for _, found in parts for each in found.ids.tolist()]

        return self._owner.read(read, parse_filter(where))

    def count(self, where: Where = None) -> int:
        return len(self) if where is None else len(self._owner.read(KeyedSnapshot.matching, Filter(where)))

    def _wrap(self, found: Records) -> list[Record]:
        parts = zip(found.ids.tolist(), found.extras.tolist(), found.vectors, strict=True)
        return [Record(self._owner, *each) for each in parts]

    def get(self, id: Id) -> Record:
        """Raises `KeyError` if there is no such record."""
        return self.get_many([id])[0]

    def get_many(self, ids: Iterable[Id]) -> list[Record]:
        return self._wrap(self._owner.read_eagerly(KeyedSnapshot.get, checked_ids(ids, distinct=False)))

    def records(self, where: Where = None) -> Iterator[Record]:
        """Every record, or those that match, a part at a time. One that is deleted meanwhile is passed over."""

        def read(snapshot: KeyedSnapshot, ids: np.ndarray) -> Records:
            rows = snapshot.find(ids)
            return snapshot.records(rows[rows >= 0])

        ids = checked_ids(self.ids(where), distinct=False)
        parts = (ids[start : start + _RECORDS_AT_ONCE] for start in range(0, len(ids), _RECORDS_AT_ONCE))
        return (record for part in parts for record in self._wrap(self._owner.read(read, part)))

    @property
    def closed(self) -> bool:
        return self._owner.closed

    def close(self) -> None:
        self._owner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Database holds a key and cannot be pickled; open it in each process")

    def __repr__(self) -> str:
        return f"<Database {self.location}>"
