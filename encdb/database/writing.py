"""Inserting, changing and deleting records. Each call is one atomic, durable commit."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np

from encdb.database.batch import Incoming, checked_metadata
from encdb.database.reading import Reading, Where
from encdb.engine.filters import Filter
from encdb.engine.keyed import KeyedSnapshot
from encdb.engine.writes import Write
from encdb.errors import ExtractorError
from encdb.inputs import checked_ids
from encdb.results import Id

type Metadata = Sequence[Mapping[str, Any] | None]


class Writing(Reading):
    def insert(
        self,
        ids: Iterable[Id],
        vectors: Any = None,
        images: Iterable[Any] | None = None,
        metadata: Metadata | None = None,
        *,
        codes: Any = None,
        thumbnails: Sequence[bytes | None] | None = None,
        executor: Executor | None = None,
    ) -> None:
        """Add records with new ids: all of them, or on any error none.

        `vectors` is (n, dim). Left out, the extractor makes them from `images` (paths, bytes or PIL images), on
        `executor` if one is given. `codes` is bool (n, bits), the learned hashes of vectors that are given.
        """
        self._put(ids, vectors, images, metadata, codes, thumbnails, executor, overwrite=False)

    def upsert(
        self,
        ids: Iterable[Id],
        vectors: Any = None,
        images: Iterable[Any] | None = None,
        metadata: Metadata | None = None,
        *,
        codes: Any = None,
        thumbnails: Sequence[bytes | None] | None = None,
        executor: Executor | None = None,
    ) -> None:
        """As `insert`, but a record whose id is present is replaced whole, its image and metadata included."""
        self._put(ids, vectors, images, metadata, codes, thumbnails, executor, overwrite=True)

    def _put(
        self,
        ids: Iterable[Id],
        vectors: Any,
        images: Any,
        metadata: Any,
        codes: Any,
        thumbnails: Any,
        executor: Executor | None,
        *,
        overwrite: bool,
    ) -> None:
        self._known.ring.require_owner()
        if vectors is None and images is None:
            raise TypeError("records need vectors, or images to extract them from")
        batch = Incoming(checked_ids(ids, distinct=True), images, metadata, thumbnails)
        if not len(batch.ids):
            batch.set_vectors(self._known.settings, [] if vectors is None else vectors, codes)
            return
        used = None
        if vectors is None:
            extractor, used = self._owner.read(lambda now: (self._need_extractor(now), now.extractor_state))
            vectors, codes = batch.extract(extractor, executor)

        def put(write: Write) -> KeyedSnapshot:
            if used is not None and used != write.base.extractor_state:
                raise ExtractorError("the database's extractor changed while these images were being read; add again")
            batch.set_vectors(write.base.settings, vectors, codes)
            fingerprints, rows = write.check_new(batch.ids, overwrite=overwrite)
            records, new_images = batch.seal(write)
            return write.put(records, fingerprints, rows, new_images)

        self._owner.write(put)

    def delete(self, ids: Iterable[Id] | Id | None = None, *, where: Where = None) -> int:
        """Delete records by id or by filter, and return how many.

        Raises `KeyError`, deleting nothing, if an id is not present. `compact` erases their bytes from the file.
        """
        if (ids is None) == (where is None):
            raise TypeError("delete takes either ids or where=")
        test = None if where is None else Filter(where)
        if test and not test.fields:
            raise ValueError("this filter matches everything; to empty the database, delete(list(db))")
        single = isinstance(ids, str | int | np.integer)
        named = checked_ids([ids] if single else [] if ids is None else ids, distinct=False)
        deleted = 0

        def delete(write: Write) -> KeyedSnapshot | None:
            nonlocal deleted
            if test:
                rows = write.base.matching(test)
                found = write.base.records(rows, vectors=False).ids
            else:
                rows, first = np.unique(write.base.require(named), return_index=True)
                found = named[first]
            deleted = len(rows)
            return write.delete(rows, found) if deleted else None

        self._owner.write(delete)
        return deleted

    def update_metadata(self, ids: Iterable[Id], metadata: Metadata) -> None:
        """Replace the metadata of records, and leave their vectors and images alone."""
        named = checked_ids(ids, distinct=True)
        if metadata is None:
            raise TypeError("update_metadata needs a list with one dict for each id")
        checked = checked_metadata(metadata, len(named))
        if len(named):
            self._owner.write(lambda write: write.set_metadata(write.base.require(named), checked))
