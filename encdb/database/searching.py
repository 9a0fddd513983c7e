"""Making trapdoors, searching with them, and opening a host's replies."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, overload

import numpy as np

from encdb.database.reading import Reading, Where, parse_filter
from encdb.engine import hosted
from encdb.engine.duplicates import find_duplicates
from encdb.engine.filters import Filter
from encdb.engine.found import Found
from encdb.engine.keyed import KeyedSnapshot
from encdb.engine.records import open_envelopes
from encdb.errors import IntegrityError, TrapdoorError
from encdb.index.rerank import exact_distances
from encdb.inputs import as_array, checked_codes, checked_vectors, ordinary_bytes, search_sizes, whole_number
from encdb.reply import Replies, Reply
from encdb.results import Batch, Hits, Id, hits_of
from encdb.trapdoor import Queries, Trapdoor, Trapdoors, issue

# Over a network, a trapdoor is made for the version last seen if that is this recent, which saves a round trip.
_TRUSTED_SECONDS = 300
NEAR_IDENTICAL = 0.05  # the default cosine distance of `duplicates`


def _is_image(query: Any) -> bool:
    return isinstance(query, str | bytes | bytearray | memoryview | os.PathLike) or hasattr(query, "getbands")


def _checked_distance(value: Any) -> float:
    if isinstance(value, bool | str) or math.isnan(value):
        raise ValueError(f"max_distance must be a number, not {value!r}")
    return float(value)


def _plain(snapshot: KeyedSnapshot, queries: Queries) -> np.ndarray:
    vectors = queries.for_owner(snapshot.blocks)
    if vectors.shape[-1] != snapshot.dim and len(vectors):
        raise TrapdoorError("this trapdoor was made before the database was reindexed; make it again")
    return vectors


def _opened(snapshot: KeyedSnapshot, envelopes: list[list[bytes]], queries: np.ndarray) -> Found:
    """Authenticate a host's records, and measure each from its exact vector."""
    if len(envelopes) != len(queries):
        raise IntegrityError(f"the reply answers {len(envelopes)} queries, and the trapdoor holds {len(queries)}")
    counts, settings = np.array(list(map(len, envelopes)), np.int64), snapshot.settings
    ids, vectors, extras = open_envelopes(snapshot.blocks, [each for row in envelopes for each in row], settings.dim)
    filled = np.arange(counts.max(initial=0)) < counts[:, None]
    found = Found(np.empty(filled.shape, object), np.empty(filled.shape, object), np.full(filled.shape, np.inf), counts)
    if not ids:
        return found
    assert found.extras is not None
    found.ids[filled], found.extras[filled] = np.array(ids, object), np.array(extras, object)
    found.distances[filled] = exact_distances(settings.metric, queries, vectors, counts)
    if any(len(set(row[:count])) < count for row, count in zip(found.ids.tolist(), counts.tolist(), strict=True)):
        raise IntegrityError("the host's reply repeats a record")
    return found if settings.hash_only else found.reorder(found.distances.argsort(axis=1, kind="stable"))


class Searching(Reading):
    def _issuing(self) -> KeyedSnapshot:
        owner, known = self._owner, self._known
        if not known.hosted:
            return known
        recent = owner.store.remote and owner.checked > max(hosted.doubted, time.monotonic() - _TRUSTED_SECONDS)
        if recent and known.count:
            return known
        return owner.read(lambda snapshot: (not snapshot.hosted or snapshot.issuer) and snapshot)

    def _issue[Q: Queries](self, kind: type[Q], queries: Any, codes: Any) -> Q:
        if isinstance(queries, list | tuple) and queries and _is_image(queries[0]):
            from encdb.extractors import read_image

            features = self._owner.read(self._need_extractor).features([read_image(each) for each in queries])
            queries, codes = features.vectors, features.codes
        snapshot = self._issuing()
        if np.shape(queries[:1])[1:] != (snapshot.dim,):  # it may have been reindexed
            snapshot = self._owner.latest()
        settings = snapshot.settings
        vectors = checked_vectors(queries, settings.dim, settings.metric, "query")
        learned = None if codes is None else checked_codes(codes, len(vectors), settings.learned_bits)
        issuer = snapshot.issuer if snapshot.hosted else None
        return issue(kind, snapshot.database, vectors.tobytes(), settings.dim, learned, issuer)

    def trapdoor(self, query: Any, *, codes: Any = None) -> Trapdoor:
        """From a vector, or from an image: a path, bytes or a PIL image.

        `codes` is the vector's learned hash, for a host of a database whose extractor learns one.
        """
        known = self._owner.known
        if known is not None and not known.hosted and (plain := ordinary_bytes(query, known.dim)) is not None:
            return issue(Trapdoor, known.database, plain, known.dim)
        if _is_image(query):
            return self._issue(Trapdoor, [query], None)
        vector = as_array(query)
        if vector.ndim != 1 and vector.shape[:-1] != (1,):
            raise ValueError(f"a query is one vector, not shape {vector.shape}; for many, use trapdoors or search_many")
        return self._issue(Trapdoor, vector.reshape(1, -1), None if codes is None else as_array(codes).reshape(1, -1))

    def trapdoors(self, queries: Any, *, codes: Any = None) -> Trapdoors:
        """From a matrix with one vector in each row, or from a list of images."""
        if _is_image(queries):
            raise TypeError("trapdoors takes a list of images; for one, use trapdoor")
        return self._issue(Trapdoors, queries if hasattr(queries, "shape") else list(queries), codes)

    @staticmethod
    def _find(
        snapshot: KeyedSnapshot,
        queries: Queries,
        k: int,
        probes: int | None,
        exact: bool,
        where: Filter | None,
        threads: int | None,
    ) -> Found:
        vectors = _plain(snapshot, queries)
        if snapshot.published and where is None and not exact:
            ticket, protected = queries.for_host()
            return _opened(snapshot, hosted.rank(snapshot, ticket.epoch, protected, k, probes, False, threads), vectors)
        return snapshot.plan(k, probes, exact, where).run(vectors, threads)

    def search(
        self,
        query: Any = None,
        k: int = 10,
        *,
        where: Where = None,
        probes: int | None = None,
        exact: bool = False,
        max_distance: float | None = None,
        like: Id | None = None,
    ) -> Hits:
        """The `k` records nearest to a trapdoor, or to a query that `trapdoor` takes.

        `like` searches by a stored record instead, and leaves that record out. `probes` is the number of leaves to
        scan: more is slower and finds more; the default gives recall@10 of at least 0.95. `exact` scans every row.
        """
        owner = self._owner
        if (
            (known := owner.known) is not None
            and (last := known.last_search) is not None
            and like is None
            and max_distance is None
            and (k is last.k or (type(k) is int and k == last.k))
            and (probes is last.probes or (type(probes) is int and probes == last.probes))
            and exact is last.exact
            and (last.where is None if where is None else Filter(where).key == last.where)
        ):
            dim = known.dim
            if type(query) is Trapdoor:
                plain = query.plain if query.database == known.database and query.dim == dim else None
            else:
                plain = ordinary_bytes(query, dim)
            if plain is not None and owner.store.root() == known.raw and (found := last.search(plain, dim)) is not None:
                ids, distances, extras = found
                return hits_of(owner, ids, distances, extras)
        return self._search(query, k, where, probes, exact, max_distance, like)

    def _search(self, query: Any, k: int, where: Where, probes: int | None, exact: bool, limit: Any, like: Any) -> Hits:
        if (like is None) == (query is None):
            raise TypeError("search takes either a query or like=ID")
        if isinstance(query, Trapdoors):
            raise TypeError("search takes one trapdoor; for many, use search_many")
        k, probes = search_sizes(k, probes)
        if like is not None:
            return self._search_like(like, k, where, probes, exact, limit)
        if type(query) is not Trapdoor:
            return self._retried(
                lambda: self.search(
                    self.trapdoor(query), k, where=where, probes=probes, exact=exact, max_distance=limit
                )
            )
        found = self._owner.read_eagerly(self._find, query, k, probes, exact, parse_filter(where), 1)
        return Batch(self._owner, found.within(None if limit is None else _checked_distance(limit)))[0]

    @staticmethod
    def _retried[T](search: Callable[[], T]) -> T:
        """A trapdoor is made for the version last seen. If the search meets a rotation, it has seen the new one."""
        try:
            return search()
        except TrapdoorError:
            return search()

    def _search_like(self, like: Id, k: int, where: Where, probes: int | None, exact: bool, limit: Any) -> Hits:
        def find(snapshot: KeyedSnapshot) -> Found:
            record = snapshot.get([like])
            issuer = snapshot.issuer if snapshot.published else None
            learned = snapshot.protector.learned(record.extras) if issuer else None
            trapdoor = issue(Trapdoor, snapshot.database, record.vectors.tobytes(), snapshot.dim, learned, issuer)
            found = self._find(snapshot, trapdoor, k + 1, probes, exact, parse_filter(where), 1)
            others = np.flatnonzero(found.ids[0, : found.counts[0]] != record.ids[0])[:k]
            return found.reorder(others[None])._replace(counts=np.array([len(others)]))

        found = self._owner.read_eagerly(find)
        return Batch(self._owner, found.within(None if limit is None else _checked_distance(limit)))[0]

    def _gathered(self, queries: Any) -> Trapdoors:
        """Trapdoors from a list of single ones, or from plain queries."""
        if isinstance(queries, Trapdoors):
            return queries
        if isinstance(queries, list | tuple) and queries and all(isinstance(each, Trapdoor) for each in queries):
            blocks = self._known.blocks
            return self.trapdoors(np.concatenate([each.for_owner(blocks) for each in queries]))
        return self.trapdoors(queries)

    def search_many(
        self,
        queries: Any,
        k: int = 10,
        *,
        where: Where = None,
        probes: int | None = None,
        exact: bool = False,
        max_distance: float | None = None,
        threads: int | None = None,
    ) -> Batch:
        """`search` for each of many trapdoors or queries, on `threads` threads or else on every core."""
        k, probes = search_sizes(k, probes)
        threads = None if threads is None else whole_number(threads, "threads")
        limit = None if max_distance is None else _checked_distance(max_distance)
        arguments = k, probes, exact, parse_filter(where), threads
        queries = list(queries) if isinstance(queries, Iterator) else queries
        found = self._retried(lambda: self._owner.read_eagerly(self._find, self._gathered(queries), *arguments))
        return Batch(self._owner, found.within(limit))

    @overload
    def decrypt(self, reply: Reply, trapdoor: Trapdoor) -> Hits: ...
    @overload
    def decrypt(self, reply: Replies, trapdoor: Trapdoors | Iterable[Trapdoor]) -> Batch: ...
    def decrypt(self, reply: Reply | Replies, trapdoor: Any) -> Hits | Batch:
        """A host's reply as hits. Raises `IntegrityError` if the host invented or altered a record."""
        queries = trapdoor if isinstance(trapdoor, Queries) else self._gathered(list(trapdoor))
        if not isinstance(reply, Reply | Replies):
            raise TypeError(f"decrypt takes a host's reply and then its trapdoor, not {type(reply).__name__}")
        snapshot = self._known if self._known.database == queries.database else self._owner.latest()
        batch = Batch(self._owner, _opened(snapshot, reply.envelopes, _plain(snapshot, queries)))
        return batch[0] if isinstance(reply, Reply) else batch

    def duplicates(self, max_distance: float | None = None, *, where: Where = None) -> list[list[Any]]:
        """Groups of ids, largest first, in which each record is within `max_distance` of another.

        The default is 0.05 under cosine; under l2, the distance that this stands for at the data's scale.
        """
        if self.metric == "ip":
            raise ValueError("duplicates needs the cosine or l2 metric: an inner product does not measure likeness")
        limit = None if max_distance is None else _checked_distance(max_distance)

        def find(snapshot: KeyedSnapshot, test: Filter | None) -> list[list[Any]]:
            if not snapshot.count:
                return []
            default = NEAR_IDENTICAL if snapshot.cosine else math.sqrt(2 * NEAR_IDENTICAL) * snapshot.space.scale
            return find_duplicates(snapshot, default if limit is None else limit, test)

        return self._owner.read_pinned(find, parse_filter(where))
