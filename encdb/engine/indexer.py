"""Keeping the tree in step with the rows, as a part of each write: route, split, merge."""

from collections.abc import Callable

import numpy as np

from encdb.engine.protector import Protector
from encdb.engine.run import counted
from encdb.engine.settings import Settings
from encdb.engine.table import Table
from encdb.index import split
from encdb.index.layout import addresses
from encdb.index.space import Space
from encdb.index.tree import Tree

NEIGHBOURS, NEIGHBOUR_ROWS = 6, 720  # around a split leaf, this many leaves or rows may move to the new leaves
_NEIGHBOUR_FLOATS = 1 << 26  # fewer neighbours are read where their vectors would pass this


def leaf_keys(leaves: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return leaves.astype(np.int64) << 32 | rows


class Indexer:
    """Changes `tables` in place. A row's `codes` are its entry in the host's leaves, of no width under `sealed`."""

    def __init__(
        self,
        settings: Settings,
        space: Space,
        tree: Tree,
        tables: dict[str, Table],
        vectors: Callable[[np.ndarray], np.ndarray],
        turnover: int,
    ) -> None:
        self._space, self._tables, self._vectors, self._settings = space, tables, vectors, settings
        self._most, self._least = round(1.7 * settings.leaf_size), settings.leaf_size // 3
        self._saved = self.tree = tree
        self.turnover = turnover  # leaves made or removed since the upper levels were last built

    def adopt(self, tree: Tree) -> None:
        """Start from another index's tree, whose rows will be added with their leaves."""
        self.tree = tree

    def add(self, rows: np.ndarray, vectors: np.ndarray, codes: np.ndarray, homes: np.ndarray | None = None) -> None:
        sources = addresses(vectors)
        if homes is not None:
            self._attach(rows, sources, codes, homes)
            return
        if self.tree.beam.leaves == 0:
            self.tree = self.tree.copy()
            homes = np.repeat(self.tree.add(np.zeros((1, self._space.width), np.float32)), len(rows))
        else:
            homes = split.route(self._space, self.tree, sources)
        leaves, added = counted(homes)
        full = leaves[self._sizes(leaves) + added > self._most]
        if not len(full):
            self._attach(rows, sources, codes, homes)
            return
        overflowed = self._split(full, rows, sources, codes, homes)
        if len(overflowed):
            self._split(overflowed, rows[:0], sources[:0], codes[:0], homes[:0])

    def remove(self, rows: np.ndarray) -> None:
        homes = self._tables["homes"].get(rows)[0].view("<i4")[:, 0]
        leaves, sizes = self._detach(rows, homes)
        self._tables["homes"] = self._tables["homes"].remove(rows)
        thin = leaves[sizes <= self._least]
        if len(thin) == self.tree.beam.leaves and sizes.any():  # the rows that are left need a leaf
            thin = np.delete(thin, sizes.argmax())
        if len(thin):
            rows, homes, codes = self._members(thin)
            self._detach(rows, homes)
            self._prune(thin)
            if len(rows):
                self.add(rows, self._vectors(rows), codes)

    def save(self, protector: Protector | None) -> None:
        changed = self.tree.differences(self._saved) if self.tree is not self._saved else ()
        if not len(changed):
            return
        present = self.tree.level[changed] >= 0
        kept, gone = np.asarray(changed)[present], np.asarray(changed)[~present]
        entries = {"tree": self.tree.entries(kept)}
        if protector:
            entries["host_tree"] = self.tree.entries(kept, protector.points(self.tree.centroids[kept]))
        for kind, values in entries.items():
            self._tables[kind] = self._tables[kind].remove(gone).put(kept, values)

    def _sizes(self, leaves: np.ndarray) -> np.ndarray:
        return self._tables["sizes"].get(leaves.astype(np.int64))[0].view("<i4")[:, 0]

    def _resize(self, homes: np.ndarray, sign: int) -> tuple[np.ndarray, np.ndarray]:
        leaves, counts = counted(homes)
        sizes = (self._sizes(leaves) + sign * counts).astype("<i4")
        self._tables["sizes"] = self._tables["sizes"].put(leaves, sizes)
        return leaves, sizes

    def _members(self, leaves: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows of some ascending leaves, with their homes and codes."""
        run = self._tables["host_leaves" if self._settings.hosted else "leaves"].read(leaves.astype(np.int64))
        codes = run.values if self._settings.hosted else run.values[:, :0]
        return run.keys & 0xFFFFFFFF, (run.keys >> 32).astype(np.int32), codes

    def _attach(
        self, rows: np.ndarray, sources: np.ndarray, codes: np.ndarray, homes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        tables, keys = self._tables, leaf_keys(homes, rows)
        tables["leaves"] = tables["leaves"].put(keys, split.encode(self._space, self.tree, sources, homes))
        if self._settings.hosted:
            tables["host_leaves"] = tables["host_leaves"].put(keys, codes)
        tables["homes"] = tables["homes"].put(rows, homes.astype("<i4"))
        return self._resize(homes, 1)

    def _detach(self, rows: np.ndarray, homes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        for kind in self._tables.keys() & {"leaves", "host_leaves"}:
            self._tables[kind] = self._tables[kind].remove(leaf_keys(homes, rows))
        return self._resize(homes, -1)

    def _regrouping(self, changes: int) -> bool:
        """Whether so many leaves have changed that the levels above are built anew, not mended."""
        self.turnover += changes
        if 4 * self.turnover <= self.tree.beam.leaves:
            return False
        self.turnover = 0
        return True

    def _prune(self, leaves: np.ndarray) -> None:
        """Take empty leaves out of the tree."""
        regroup, tree = self._regrouping(len(leaves)), self.tree.copy()
        touched = tree.parent[leaves]
        tree.remove(leaves)
        if regroup:
            tree.regroup()
        else:
            tree.balance(touched)
        self.tree = tree

    def _split(
        self, full: np.ndarray, rows: np.ndarray, sources: np.ndarray, codes: np.ndarray, homes: np.ndarray
    ) -> np.ndarray:
        """Add rows that overfill some leaves, and split those. Returns those too full to wait for their next row."""
        size = self._settings.leaf_size
        reach = max(NEIGHBOURS, min(NEIGHBOUR_ROWS // size, split.CANDIDATES))
        reach = min(reach, _NEIGHBOUR_FLOATS // (len(full) * size * self._settings.dim))
        region = np.union1d(full, self.tree.beam.nearest(self.tree.centroids[full], 1 + reach, split.ROUTING_BEAM))
        old_rows, old_homes, old_codes = self._members(region)
        old_vectors = self._vectors(old_rows)
        old_sources, near = addresses(old_vectors), np.isin(homes, region)
        regroup = self._regrouping(int(np.isin(homes, full).sum()) // size + len(full))
        self.tree, placed, fresh = split.split(
            self._space,
            self.tree,
            full,
            np.concatenate([old_sources, sources[near]]),
            np.concatenate([old_homes, homes[near]]),
            size,
            regroup=regroup,
        )
        homes = homes.copy()
        placed, homes[near] = np.split(placed, [len(old_rows)])
        moved = (placed != old_homes) | np.isin(old_homes, full)
        self._detach(old_rows[moved], old_homes[moved])
        parts = zip((old_rows, old_sources, old_codes, placed), (rows, sources, codes, homes), strict=True)
        leaves, sizes = self._attach(*(np.concatenate([old[moved], new]) for old, new in parts))
        changed = np.union1d(np.setdiff1d(region, full), fresh)
        if len(emptied := changed[self._sizes(changed) == 0]):
            self._prune(emptied)
        return np.asarray(leaves[sizes > 1.5 * self._most])
