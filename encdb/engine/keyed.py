"""One version of a database, as its key holder sees it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from encdb.crypto.keys import Keyring
from encdb.engine import records
from encdb.engine.blocks import Blocks, split_names
from encdb.engine.cache import Decoded, LeafCache, RowCache
from encdb.engine.columns import Column
from encdb.engine.filters import Filter
from encdb.engine.packing import unpack, unpack_arrays
from encdb.engine.protector import Issuer, Protector
from encdb.engine.records import Records
from encdb.engine.repeat import Repeat
from encdb.engine.root import State
from encdb.engine.run import Run
from encdb.engine.searcher import Plan, Ranking, Scanner, Searcher
from encdb.engine.settings import Settings
from encdb.engine.snapshot import Index, Snapshot
from encdb.engine.table import Table
from encdb.index.jit import parallel, spans
from encdb.index.layout import round_up
from encdb.index.space import METRICS, Space
from encdb.index.tree import Tree
from encdb.inputs import checked_ids
from encdb.lazy import cached_property

ID_KEY = (1 << 63) - 1  # the bits of a fingerprint's first half that key the `ids` table
_KEPT_FILTERS = 8
_EXACT_MATCHES = 400  # a filter with up to this many matches ranks them all
_HANDICAP = 0.55  # in margins, for each factor of e by which a filter thins a leaf
_SCAN_FLOATS = 1 << 21


def parse_space(metric: str, data: bytes) -> Space:
    arrays = unpack_arrays(data)
    return Space(metric, arrays["centre"], float(arrays["scale"]), arrays["signs"].astype(np.float32))


def find_rows(table: Table, fingerprints: np.ndarray) -> np.ndarray:
    """Each id's row; -1 if it has none, and -2 if another id has its place in the table."""
    values, found = table.get(fingerprints[:, 0] & ID_KEY)
    if not np.count_nonzero(found):
        return np.full(len(found), -1)
    same = values[:, 4:].view("<i8")[:, 0] == fingerprints[:, 1]
    return np.where(found & same, values[:, :4].view("<u4")[:, 0], -1 - found.astype(np.int64))


class KeyedSnapshot(Snapshot):
    def __init__(
        self,
        raw: bytes,
        ring: Keyring,
        blocks: Blocks,
        shared: State,
        private: State,
        tables: dict[str, Table],
        cache_bytes: int,
        previous: KeyedSnapshot | None,
    ) -> None:
        super().__init__(raw, blocks, shared, tables, cache_bytes, previous)
        self.ring, self.private = ring, private
        same = previous and previous.private["settings"] == private["settings"]
        self.settings: Settings = previous.settings if previous and same else Settings(**private["settings"])
        # Every search reads these.
        self.database, self.dim = ring.database, self.settings.dim
        self.hosted, self.published = self.settings.hosted, self.settings.published
        self.cosine = self.settings.metric == "cosine"
        self.id_type: type | None = {"int": int, "str": str, None: None}[private["ids"]]
        self.last_group: tuple[np.ndarray, Records] | None = None  # from the write that made this version
        self.last_search: Repeat | None = None
        self._filtered: dict[bytes, tuple[Searcher | Scanner, int]] = {}

    def blob[T](self, name: str, parse: Callable[[bytes], T]) -> T:
        names = self.private["blobs"][name]
        if name not in self._caches or self._caches[name][0] != names:
            self._caches[name] = names, parse(self.blocks.read_chunked("blob", names))
        parsed: T = self._caches[name][1]
        return parsed

    @property
    def extractor_state(self) -> bytes | None:
        return self.blob("extractor", bytes) if "extractor" in self.private["blobs"] else None

    @cached_property
    def space(self) -> Space:
        """There is none while the database is empty."""
        return self.blob("space", lambda data: parse_space(self.settings.metric, data))

    @cached_property
    def protector(self) -> Protector:
        return Protector(self.ring, self.settings, self.space, self.blob("secrets", unpack_arrays))

    @cached_property
    def issuer(self) -> Issuer:
        protector = self.protector if self.count else None
        return Issuer(self.ring, self.blocks, self.shared["epoch"], self.settings, protector)

    @cached_property
    def tree(self) -> Tree:
        return self._tree("tree")

    @cached_property
    def rows(self) -> RowCache:
        blocks, dim, hosted = self.blocks, self.settings.dim, self.settings.hosted

        def decode(entries: np.ndarray) -> list[Decoded]:
            read = blocks.read("envelopes" if hosted else "records", records.names_of(entries, 0))
            if hosted:
                return [records.open_envelopes(blocks, unpack(block), dim) for block in read]
            return [records.unpack_records(block, dim) for block in read]

        return self._row_cache("rows", decode, round_up(dim, 16), object if self.id_type is str else np.int64)

    @cached_property
    def index(self) -> Index:
        ranking = Ranking(METRICS[self.settings.metric], self.settings.dim, self.space)
        return Index(self, ranking, self.tree, self._leaf_cache("leaves", self.tree), self.rows)

    def preload(self) -> None:
        """Read all that a search needs but leaves and rows, so that a cold one takes two round trips."""
        if self.count:
            reads: list[Callable[[], object]] = [
                lambda: self.tables["groups"].preload(pages=True),
                lambda: self.tree,
                self.tables["leaves"].preload,
                lambda: self.issuer if self.hosted else self.space,
            ]
            parallel(lambda read: read(), reads, len(reads))

    def names(self) -> list[bytes]:
        """Every block of this version but the images and the root."""
        names = [name for table in self.tables.values() for name in table.names()]
        names += records.names_of(self.groups.values)
        return names + split_names(b"".join(self.private["blobs"].values()))

    @cached_property
    def groups(self) -> Run:
        return self.tables["groups"].read()

    def live_rows(self) -> np.ndarray:
        return records.rows_of(self.groups.keys, self.groups.values, self.settings.group_rows)

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Each id's row, or a negative number."""
        if self.id_type is None or (self.id_type is str) != (ids.dtype == object):
            return np.full(len(ids), -1)
        return find_rows(self.tables["ids"], records.fingerprints(self.ring, ids))

    def require(self, ids: np.ndarray) -> np.ndarray:
        """Each id's row. Raises `KeyError` for the first that has none."""
        rows = self.find(ids)
        if rows.min(initial=0) < 0:
            raise KeyError(ids[rows < 0].tolist()[0])
        return rows

    def get(self, ids: Iterable[Any], *, vectors: bool = True) -> Records:
        return self.records(self.require(checked_ids(ids, distinct=False)), vectors=vectors)

    def records(self, rows: np.ndarray, *, vectors: bool = True) -> Records:
        dim = self.settings.dim if vectors else 0
        ids = np.empty(len(rows), object if self.id_type is str else np.int64)
        found = Records(ids, np.empty((len(rows), dim), np.float32), np.empty(len(rows), object))
        for part, arena, slots in self.rows.visit(rows) if len(rows) else ():
            found.ids[part] = arena.ids[slots]
            if len(slots) == len(rows) and dim == arena.vectors.shape[1]:  # with no copy in between
                arena.vectors.take(slots, axis=0, out=found.vectors, mode="clip")
            else:
                found.vectors[part] = arena.vectors[slots, :dim]
            if arena.extras is not None:
                found.extras[part] = arena.extras[slots]
        return found

    def scan(self, rows: np.ndarray, *, vectors: bool = True) -> Iterator[tuple[np.ndarray, Records]]:
        """The records of many rows, a bounded part at a time."""
        for span in spans(len(rows), _SCAN_FLOATS // max(256, self.settings.dim)):
            yield rows[span], self.records(rows[span], vectors=vectors)

    def matching(self, where: Filter | None) -> np.ndarray:
        """The live rows that pass a filter, ascending."""
        return self.live_rows() if where is None else np.flatnonzero(self._mask(where))

    def _mask(self, where: Filter) -> np.ndarray:
        with self.blocks.lock:
            old: dict[str, Column] = self._caches.get("columns", {})
            columns = Column.update(self, {field: old.get(field) for field in where.fields})
            self._caches["columns"] = old | columns
        return where.evaluate(columns) & self._live

    @cached_property
    def _live(self) -> np.ndarray:
        live = np.zeros(self.shared["groups"] * self.settings.group_rows, bool)
        live[self.live_rows()] = True
        return live

    @cached_property
    def _homes(self) -> np.ndarray:
        run = self.tables["homes"].read()
        homes = np.zeros(len(self._live), np.int32)
        homes[run.keys] = run.values.view("<i4")[:, 0]
        return homes

    @cached_property
    def _sizes(self) -> np.ndarray:
        return np.bincount(self._homes[self._live], minlength=len(self.tree.level))

    def _narrowed(self, where: Filter, exact: bool) -> tuple[Any, int]:
        """A searcher over the matching rows alone, and their number."""
        mask, index = self._mask(where), self.index
        rows = np.flatnonzero(mask)
        if exact or len(rows) <= _EXACT_MATCHES:
            return Scanner(index.ranking, self.blocks.lock, self.rows, rows) if len(rows) else None, len(rows)
        # The fewer of a leaf's rows match, the less likely it is to hold a hit.
        matches, sizes = np.bincount(self._homes[rows], minlength=len(self._sizes)), self._sizes
        handicaps = np.log(np.maximum(sizes, 1) / np.maximum(matches, 1)) * self.tree.margins * _HANDICAP
        handicaps = (handicaps * (self.settings.metric != "ip")).astype(np.float32)
        beam = self.tree.pack(np.flatnonzero(matches), handicaps)
        leaves = LeafCache(self.tables["leaves"], self.tree, len(rows), self.cache_bytes // (4 * _KEPT_FILTERS), mask)
        searcher = Searcher(index.ranking, self.blocks.lock, self.rows, beam=beam, leaves=leaves, handicaps=handicaps)
        return searcher, len(rows)

    def plan(self, k: int, probes: int | None, exact: bool, where: Filter | None = None) -> Plan:
        plan = self._plan(k, probes, exact, where)
        searcher = plan.searcher.whole if isinstance(plan.searcher, Scanner) else plan.searcher
        if searcher and not (self.published or self.blocks.store.remote):
            self.last_search = Repeat(k, probes, exact, where, searcher, plan.k, plan.probes)
        return plan

    def _plan(self, k: int, probes: int | None, exact: bool, where: Filter | None) -> Plan:
        if not self.count:
            return Plan(None, 0, 0)
        default = self.private["probes"]
        if where is None:
            return self.index.plan(min(k, self.count), probes, default, exact)
        exact = exact or not (probes or default)
        name = where.key + bytes([exact])
        if (narrowed := self._filtered.get(name)) is None:
            narrowed = self._narrowed(where, exact)
            self._filtered = dict([*self._filtered.items(), (name, narrowed)][-_KEPT_FILTERS:])
        searcher, matches = narrowed
        k = min(k, matches)
        if exact or not k:
            return Plan(searcher, k, 1)
        # A filtered search starts narrow, since it widens by itself, and the rarer the matches the wider.
        start = default and default * max(1, k / 10 * self.count / matches) ** 0.3 / (
            1 if self.settings.metric == "ip" else 3
        )
        return Plan(searcher, k, probes or max(8, round(start)))
