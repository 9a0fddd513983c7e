"""Running the search kernel over the caches, and loading what it asks for."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from encdb.engine.cache import LeafCache, RowArena, RowCache
from encdb.engine.found import Found
from encdb.engine.locks import ForkSafeLock
from encdb.index import exact, search
from encdb.index.beam import Beam
from encdb.index.descent import TREE
from encdb.index.jit import parallel, spans
from encdb.index.kmeans import likeness_order
from encdb.index.layout import Layout, round_up
from encdb.index.space import Space
from encdb.index.view import NEEDS, VIEW
from encdb.machine import cores

_NO_TREE = Layout(TREE)
_NO_LEAVES = np.empty(0, np.int64)
_MOST_NEEDS = 1 << 16
_COLD_QUERIES = 256
_SHARING_PROBES = 32
_CACHED_PROBES = 1 << 14  # about so many leaves stay in the CPU's cache


class Ranking(NamedTuple):
    """How queries are read and rows are ranked: the key holder's way, or a host's."""

    metric: int
    dim: int
    space: Space | None = None
    strict: bool = False


class Searcher:
    """Searches a tree's leaves, or ranks all of the `listed` rows."""

    def __init__(
        self,
        ranking: Ranking,
        lock: ForkSafeLock,
        rows: RowCache | None,
        *,
        beam: Beam | None = None,
        leaves: LeafCache | None = None,
        listed: np.ndarray | None = None,
        taper: int = 0,
        handicaps: np.ndarray | None = None,
    ) -> None:
        self._ranking, self._lock, self._rows, self._leaves, self._beam = ranking, lock, rows, leaves, beam
        self._listed = np.empty(0, np.uint32) if listed is None else listed.astype(np.uint32)
        self._taper, self._handicaps = taper, handicaps
        self._bits = 8 * leaves.code_bytes if leaves else 0
        self.bound: tuple[Layout, RowArena | None] | None = None
        self.kernel = search.compiled() if beam else exact.compiled()
        if rows:
            with lock:
                rows.users.add(self)

    def unbind(self) -> None:
        self.bound = None

    def _bind(self, leaves: np.ndarray = _NO_LEAVES, groups: np.ndarray = _NO_LEAVES) -> tuple[Layout, RowArena | None]:
        """A view for the kernel in which the given leaves and groups are present."""
        ranking, arena = self._ranking, None
        fields: dict[str, Any] = {}
        with self._lock:
            self.bound = None
            if self._leaves:
                held, leaf_spans = self._leaves.load(leaves)
                fields |= {"slabs": held.slabs, "details": held.details, "leaf_spans": leaf_spans}
                fields |= {"detail_stride": self._leaves.detail_stride, "unscanned": self._leaves.unscanned_bits}
            if self._rows:
                arena, slots = self._rows.load(groups)
                fields |= {"vectors": arena.vectors, "group_slots": slots, "ids": arena.ids if arena.numbered else 0}
                fields |= {"sketches": arena.sketches, "sketch_stride": arena.sketches.shape[1]}
            view = Layout(
                VIEW,
                metric=ranking.metric,
                dim=ranking.dim,
                space=ranking.space.layout if ranking.space else 0,
                strict=ranking.strict,
                taper=self._taper,
                handicaps=0 if self._handicaps is None else self._handicaps,
                bits=self._bits,
                tree=self._beam.layout if self._beam else _NO_TREE,
                stride=self._rows.stride if self._rows else round_up(ranking.dim, 16),
                group_rows=self._rows.group_rows if self._rows else 1,
                listed=len(self._listed),
                listed_rows=self._listed,
                **fields,
            )
            self.bound = bound = view, arena
        return bound

    def _order(self, queries: np.ndarray, probes: int) -> np.ndarray:
        """Like queries scan the same leaves, which one then leaves in the CPU's cache for the next."""
        alike = max(8, _CACHED_PROBES // probes)
        if len(queries) < 2 * alike or probes < _SHARING_PROBES:
            return np.arange(len(queries))
        if self._ranking.space:
            return likeness_order(queries[:, :128], alike)
        return likeness_order(np.unpackbits(queries[:, 2 * self._ranking.dim :].view(np.uint8)[:, :16], axis=1), alike)

    def _parts(self, count: int, threads: int) -> list[slice]:
        """Parts so small that no thread waits long for another at the end."""
        step = 8 if self._beam else exact.TILE
        return spans(count, round_up(max(1, count // (16 * threads)), step) if threads > 1 else count)

    def depth(self, k: int, probes: int) -> int:
        bits = self._bits + (self._leaves.unscanned_bits if self._leaves else 0)
        return int(search.depth_for(self._ranking.metric, bits, k, probes))

    def _run(self, queries: np.ndarray, k: int, probes: int, answers: np.ndarray) -> Iterator[RowArena | None]:
        """Search, loading what is missing, until every query is answered. Yields each attempt's arena after it."""
        leaves = self._beam.leaves if self._beam else 0
        depth = self.depth(k, max(probes, 4 * leaves)) if self._beam else len(self._listed)
        leaf_list, group_list = np.empty((2, _MOST_NEEDS + max(leaves, depth)), np.int64)
        limits = {
            "most_leaves": min(_MOST_NEEDS, self._leaves.capacity // 8 if self._leaves else 0),
            "most_groups": min(_MOST_NEEDS, self._rows.capacity // 2 if self._rows else 0),
        }
        (view, arena), order = self.bound or self._bind(), np.arange(len(queries))
        while True:
            needs = Layout(NEEDS, leaf_list=leaf_list, group_list=group_list, **limits)
            missed = self.kernel(view.address, queries, queries.shape[1], order, k, probes, answers, needs.address)
            yield arena
            if not missed:
                return
            del view, arena
            view, arena = self._bind(np.unique(leaf_list[: needs["leaves"]]), np.unique(group_list[: needs["groups"]]))

    def _search_cold(self, queries: np.ndarray, k: int, probes: int, answers: np.ndarray) -> Found:
        """A slot means something only in the arena of the attempt that gave it."""
        parts, order, taken = [], [], np.zeros(len(queries), bool)
        for arena in self._run(queries, k, probes, answers):
            order.append(np.flatnonzero((answers[:, -1] > 0) & ~taken))
            taken[order[-1]] = True
            parts.append(Found.read(arena, answers[order[-1]]))
            del arena
        return Found.join(parts).select(np.concatenate(order).argsort())

    def search(self, queries: np.ndarray, k: int, probes: int, threads: int = 1) -> Found:
        """`queries` is contiguous float32, and there are at least `k` rows, unless the ranking is strict."""
        view, arena = self.bound or self._bind()
        answers, order = np.zeros((len(queries), 3 * k + 1), np.int64), self._order(queries, probes)
        attempt = partial(self.kernel, view.address, queries, queries.shape[1])
        parts = self._parts(len(queries), threads)
        if not any(parallel(lambda span: attempt(order[span], k, probes, answers, 0), parts, threads)):
            return Found.read(arena, answers)
        done, rest = np.flatnonzero(answers[:, -1] > 0), order[answers[order, -1] <= 0]
        warm = Found.read(arena, answers[done])
        del view, arena
        cold = [rest[span] for span in spans(len(rest), min(_COLD_QUERIES, max(8, -(-len(rest) // threads))))]
        found = parallel(lambda part: self._search_cold(queries[part], k, probes, answers[part]), cold, threads)
        return Found.join([warm, *found]).select(np.concatenate([done, rest]).argsort())

    def short_lists(self, queries: np.ndarray, k: int, probes: int) -> list[np.ndarray]:
        """The rows that each query would rerank. For a strict searcher with no row cache."""
        answers = np.zeros((len(queries), self.depth(k, probes) + 1), np.int64)
        parts = spans(len(queries), -(-len(queries) // cores()))
        parallel(lambda span: list(self._run(queries[span], k, probes, answers[span])), parts)
        return [answer[: answer[-1]] for answer in answers]


class Scanner:
    """Exact search over any number of rows, a cacheful at a time."""

    def __init__(self, ranking: Ranking, lock: ForkSafeLock, cache: RowCache, rows: np.ndarray) -> None:
        step = max(1, min(cache.capacity // 2, (1 << 20) // max(1, cache.group_rows * cache.stride)))
        groups = rows // cache.group_rows
        starts = np.flatnonzero(np.diff(groups, prepend=-1))[step::step]
        self._parts = [(Searcher(ranking, lock, cache, listed=part), len(part)) for part in np.split(rows, starts)]
        self.whole = None if len(starts) else self._parts[0][0]  # the one searcher, if one takes all the rows

    def search(self, queries: np.ndarray, k: int, probes: int, threads: int = 1) -> Found:
        searcher, size = self._parts[0]
        best = searcher.search(queries, min(k, size), 1, threads)
        for searcher, size in self._parts[1:]:
            both = Found.join([best, searcher.search(queries, min(k, size), 1, threads)], axis=1)
            best = both.reorder(both.distances.argsort(axis=1, kind="stable")[:, :k])
        return best


class Plan(NamedTuple):
    """How one call's queries are searched."""

    searcher: Searcher | Scanner | None  # None where there is nothing to find
    k: int
    probes: int

    def run(self, queries: np.ndarray, threads: int | None = 1) -> Found:
        searcher, k, probes = self
        count = len(queries)
        if searcher is None or not count:
            return Found(np.empty((count, 0), np.int64), None, np.empty((count, 0)), np.zeros(count, np.int64))
        return searcher.search(queries, k, probes, 1 if count < 16 else threads or cores())
