"""One version of a database, as far as the index key opens it: all that a host ever sees."""

from typing import Any

import numpy as np

from encdb.engine import records
from encdb.engine.blocks import Blocks
from encdb.engine.cache import Decoded, LeafCache, RowCache
from encdb.engine.packing import unpack
from encdb.engine.root import State
from encdb.engine.searcher import Plan, Ranking, Scanner, Searcher
from encdb.engine.table import Table
from encdb.index.descent import DEFAULT_TAPER, FULL_TAPER
from encdb.index.tree import Tree
from encdb.index.view import HAMMING, PROTECTED
from encdb.lazy import cached_property

LEAF_SHARE = 4  # at most one part in this many of the cache holds leaves
CALIBRATED_K = 30


def probes_for(calibrated: int, k: int) -> int:
    """The default for `k` hits: neighbours of lower rank lie in more leaves."""
    return round(calibrated * max(1.0, k / CALIBRATED_K) ** 0.4)


class Index:
    """A tree with its caches: the key holder's plain one, or the protected one for a host."""

    def __init__(self, snapshot: Snapshot, ranking: Ranking, tree: Tree, leaves: LeafCache, rows: RowCache) -> None:
        self.ranking, self.tree, self.leaves, self.rows = ranking, tree, leaves, rows
        self._lock, self._groups = snapshot.blocks.lock, snapshot.tables["groups"]
        self._searchers: dict[int, Searcher] = {}

    def _searcher(self, taper: int) -> Searcher:
        if taper not in self._searchers:
            beam = self.tree.beam
            searcher = Searcher(self.ranking, self._lock, self.rows, beam=beam, leaves=self.leaves, taper=taper)
            self._searchers[taper] = searcher
        return self._searchers[taper]

    @cached_property
    def scanner(self) -> Scanner:
        run = self._groups.read()
        return Scanner(self.ranking, self._lock, self.rows, records.rows_of(run.keys, run.values, self.rows.group_rows))

    def plan(self, k: int, probes: int | None, default: int | None, exact: bool) -> Plan:
        """A `default` of None stands for exact search."""
        if probes and not exact:
            return Plan(self._searcher(FULL_TAPER), k, probes)
        if default and not exact:
            return Plan(self._searcher(DEFAULT_TAPER), k, probes_for(default, k))
        return Plan(self.scanner, k, 1)


class Snapshot:
    """Immutable but for its caches, which it takes over from the `previous` version where they still hold."""

    def __init__(
        self,
        raw: bytes,
        blocks: Blocks,
        shared: State,
        tables: dict[str, Table],
        cache_bytes: int,
        previous: Snapshot | None,
    ) -> None:
        self.raw, self.blocks, self.shared, self.tables, self.cache_bytes = raw, blocks, shared, tables, cache_bytes
        self.version: int = shared["version"]
        self.count: int = shared["count"]
        related = previous and previous.blocks is blocks and previous.shared["epoch"] == shared["epoch"]
        # The latest cache of each kind, from whichever version last used it.
        self._caches: dict[str, Any] = dict(previous._caches) if previous and related else {}

    @staticmethod
    def restore_tables(blocks: Blocks, state: State, previous: Snapshot | None) -> dict[str, Table]:
        known = previous.tables if previous and previous.blocks is blocks else {}
        return {kind: Table.restore(blocks, kind, each, known.get(kind)) for kind, each in state["tables"].items()}

    def _inherit(self, name: str, cache: Any) -> Any:
        with self.blocks.lock:
            if name in self._caches:
                cache.inherit(self._caches[name])
            self._caches[name] = cache
        return cache

    def remember_tree(self, kind: str, tree: Tree) -> None:
        self._caches[kind] = self.tables[kind], tree

    def _tree(self, kind: str) -> Tree:
        table = self.tables[kind]
        known = self._caches[kind][0] if kind in self._caches else None
        if known is not table and (known is None or known.state != table.state):
            run = table.read()
            self.remember_tree(kind, Tree.from_entries(run.keys, run.values))
        tree: Tree = self._caches[kind][1]
        return tree

    def _leaf_cache(self, kind: str, tree: Tree) -> LeafCache:
        cache = LeafCache(self.tables[kind], tree, self.count, self.cache_bytes // LEAF_SHARE)
        self._inherit(kind, cache)
        return cache

    def _row_cache(self, name: str, decode: Any, stride: int, id_dtype: Any, sketched: int = 0) -> RowCache:
        shared, budget = self.shared, self.cache_bytes - self.cache_bytes // LEAF_SHARE
        cache = RowCache(
            self.tables["groups"], decode, shared["groups"], shared["group_rows"], stride, id_dtype, budget, sketched
        )
        self._inherit(name, cache)
        return cache

    @cached_property
    def host_index(self) -> Index:
        blocks, host = self.blocks, self.shared["host"]
        stride = 0 if host["hash_only"] else 2 * host["width"]

        def decode(entries: np.ndarray) -> list[Decoded]:
            envelopes = map(unpack, blocks.read("envelopes", records.names_of(entries, 0)))
            if not stride:
                return [(None, None, each) for each in envelopes]
            ciphertexts = blocks.read("ciphertexts", records.names_of(entries, 1))
            pairs = zip(ciphertexts, envelopes, strict=True)
            return [(None, np.frombuffer(rows, "<f4").reshape(-1, stride), each) for rows, each in pairs]

        tree = self._tree("host_tree")
        ranking = Ranking(PROTECTED if stride else HAMMING, host["width"], strict=host["published"])
        rows = self._row_cache("host_rows", decode, stride, np.int8, stride // 2)
        return Index(self, ranking, tree, self._leaf_cache("host_leaves", tree), rows)

    def host_plan(self, k: int, probes: int | None, exact: bool) -> Plan:
        host = self.shared["host"]
        if exact and host["hash_only"]:
            raise ValueError("this database gives its host no vectors, so a host cannot search it exactly")
        if not self.count:
            return Plan(None, 0, 0)
        probes = probes or (1 if host["published"] else None)
        return self.host_index.plan(min(k, self.count), probes, self.shared["probes"], exact)
