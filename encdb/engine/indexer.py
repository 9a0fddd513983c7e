"""Keeping the tree in step with the rows, as a part of each write: route, split, merge, and move strays."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from encdb.engine.protector import Protector
from encdb.engine.run import counted, distinct
from encdb.engine.settings import Settings
from encdb.engine.table import Table
from encdb.index import split
from encdb.index.jit import parallel, spans
from encdb.index.layout import addresses
from encdb.index.space import Space
from encdb.index.tree import Tree

# Full leaves wait to be split together, until this share of the rows, or this many, have come since the last time.
_WAITING_SHARE, _MOST_WAITING = 1 / 64, 16_384
_SWEEP = 6  # old rows routed again for each row that comes
_LEAST_SWEEP_FLOATS = 1 << 21  # so that a small database is swept whole
_FLOATS_AT_ONCE = 1 << 18


@dataclass
class Upkeep:
    """What one write leaves for the next to do. A *stretch* is a page of the `homes` table."""

    turnover: int = 0  # leaves made or removed since the upper levels were last built
    waiting: int = 0  # rows added since full leaves were last looked for
    owed: int = 0  # rows added since rows were last routed again
    recent: list[int] = field(default_factory=list)  # the stretches that the waiting rows lie in
    swept: int = 0  # the stretch at which routing old rows again goes on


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
        upkeep: Upkeep,
    ) -> None:
        self._space, self._tables, self._vectors, self._settings = space, tables, vectors, settings
        self._most, self._least = round(1.7 * settings.leaf_size), settings.leaf_size // 3
        self._saved = self.tree = tree
        self.upkeep = upkeep

    def adopt(self, tree: Tree) -> None:
        """Start from another index's tree, whose rows will be added with their leaves."""
        self.tree = tree

    def add(
        self, rows: np.ndarray, vectors: np.ndarray, codes: np.ndarray, count: int, homes: np.ndarray | None = None
    ) -> None:
        """Index rows, which bring the database to `count`."""
        sources, upkeep = addresses(vectors), self.upkeep
        if homes is not None:
            self._attach(rows, sources, codes, homes)
            return
        if self.tree.beam.leaves == 0:
            self.tree = self.tree.copy()
            homes = np.repeat(self.tree.add(np.zeros((1, self._space.width), np.float32)), len(rows))
        else:
            homes = split.route(self._space, self.tree, sources)
            upkeep.recent = sorted({*upkeep.recent, *distinct(rows >> self._tables["homes"].base.shift).tolist()})
            upkeep.owed += len(rows)
        upkeep.waiting += len(rows)
        if upkeep.waiting < min(_WAITING_SHARE * count, _MOST_WAITING):
            self._attach(rows, sources, codes, homes)
        else:
            self._settle(rows, sources, codes, homes, count)

    def remove(self, rows: np.ndarray, count: int) -> None:
        """Drop rows, which leaves the database with `count`."""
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
                self.add(rows, self._vectors(rows), codes, count)

    def _place(self, rows: np.ndarray, sources: np.ndarray, codes: np.ndarray, homes: np.ndarray) -> bool:
        """Add rows to their leaves, and split every leaf that is then full. Returns whether any was."""
        stored = self._tables["sizes"].read()
        sizes = np.bincount(homes, minlength=stored.keys.max(initial=0) + 1)
        sizes[stored.keys] += stored.values.view("<i4")[:, 0]
        full = np.flatnonzero(sizes > self._most).astype(np.int32)
        if not len(full):
            self._attach(rows, sources, codes, homes)
        elif len(overflowed := self._split(full, rows, sources, codes, homes)):
            self._split(overflowed, rows[:0], sources[:0], codes[:0], homes[:0])
        return len(full) > 0

    def _settle(self, rows: np.ndarray, sources: np.ndarray, codes: np.ndarray, homes: np.ndarray, count: int) -> None:
        """New leaves may be nearer to rows anywhere: above all to the latest, which had to do without them."""
        upkeep = self.upkeep
        if self._place(rows, sources, codes, homes) and upkeep.owed:
            stretches = self._tables["homes"].pages()
            due = max(_SWEEP * upkeep.owed, _LEAST_SWEEP_FLOATS // self._settings.dim)
            wanted = -(-due * len(stretches) // count)
            old = np.roll(stretches, -stretches.searchsorted(upkeep.swept))[:wanted]
            self._reroute(np.union1d(np.array(upkeep.recent, np.int64), old))
            upkeep.owed, upkeep.swept = 0, int(old[-1]) + 1
        upkeep.waiting, upkeep.recent = 0, []

    def _reroute(self, stretches: np.ndarray) -> None:
        """Move the rows of some stretches that have a clearly nearer leaf."""
        run = self._tables["homes"].read(stretches)
        space, beam = self._space, self.tree.beam

        def strays(span: slice) -> tuple[np.ndarray, ...]:
            rows, homes = run.keys[span], run.values[span].view("<i4")[:, 0]
            vectors = self._vectors(rows)
            nearer = split.reroute(beam, space.points(vectors), homes)
            return tuple(each[nearer != homes] for each in (rows, vectors, homes, nearer))

        found = parallel(strays, spans(run.size, max(256, _FLOATS_AT_ONCE // self._settings.dim)))
        rows, vectors, homes, nearer = map(np.concatenate, zip(*found, strict=True))
        if len(rows):
            codes = np.empty((len(rows), 0), np.uint8)
            if self._settings.hosted:
                codes = self._tables["host_leaves"].get(leaf_keys(homes, rows))[0]
            left, _ = self._detach(rows, homes)
            self._attach(rows, addresses(vectors), codes, nearer)
            self._prune_empty(left)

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
        self.upkeep.turnover += changes
        if 4 * self.upkeep.turnover <= self.tree.beam.leaves:
            return False
        self.upkeep.turnover = 0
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

    def _prune_empty(self, leaves: np.ndarray) -> None:
        if len(emptied := leaves[self._sizes(leaves) == 0]):
            self._prune(emptied)

    def _split(
        self, full: np.ndarray, rows: np.ndarray, sources: np.ndarray, codes: np.ndarray, homes: np.ndarray
    ) -> np.ndarray:
        """Add rows, and split the `full` leaves. Returns the leaves that this leaves too full to wait."""
        size = self._settings.leaf_size
        old_rows, old_homes, old_codes = self._members(full)
        old_vectors, inside = self._vectors(old_rows), np.isin(homes, full)
        old_sources = addresses(old_vectors)
        regroup = self._regrouping(int(inside.sum()) // size + len(full))
        self.tree, placed, fresh = split.split(
            self._space,
            self.tree,
            np.concatenate([old_sources, sources[inside]]),
            np.concatenate([old_homes, homes[inside]]),
            size,
            regroup=regroup,
        )
        homes = homes.copy()
        placed, homes[inside] = np.split(placed, [len(old_rows)])
        self._detach(old_rows, old_homes)
        parts = zip((old_rows, old_sources, old_codes, placed), (rows, sources, codes, homes), strict=True)
        leaves, sizes = self._attach(*map(np.concatenate, parts))
        self._prune_empty(fresh)
        return np.asarray(leaves[sizes > 1.5 * self._most])
