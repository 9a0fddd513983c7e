"""The next version of a database, while a write makes it."""

import dataclasses
import os
from collections.abc import Callable

import numpy as np

from encdb.crypto.keys import Keyring
from encdb.crypto.primitives import Stream
from encdb.engine import records
from encdb.engine.blocks import BlockWriter, split_names
from encdb.engine.cache import LeafCache
from encdb.engine.calibration import EXACT_ROWS, QUERIES, Calibration
from encdb.engine.heap import Heap
from encdb.engine.images import image_names
from encdb.engine.indexer import Indexer, Upkeep
from encdb.engine.keyed import ID_KEY, KeyedSnapshot
from encdb.engine.packing import pack_arrays, unpack_arrays
from encdb.engine.protector import Protector, generate_secrets
from encdb.engine.records import Extras, Records
from encdb.engine.root import State, seal_root
from encdb.engine.searcher import Ranking, Searcher
from encdb.engine.settings import SHARED_TABLES, Settings
from encdb.engine.snapshot import LEAF_SHARE
from encdb.engine.table import Table
from encdb.index.descent import DEFAULT_TAPER
from encdb.index.jit import beside
from encdb.index.space import METRICS, ROUNDS, Space
from encdb.index.tree import Tree
from encdb.index.view import PROTECTED
from encdb.lazy import cached_property

SAMPLE_ROWS = 1024
_OVERLAPPED_ROWS = 256

type Reader = Callable[[np.ndarray], Records]
"""Gives the records at some positions of a batch."""


def fit_space(settings: Settings, sample: np.ndarray) -> Space:
    signs = np.where(Stream().uniform(ROUNDS, settings.width) < 0, np.float32(-1), np.float32(1))
    return Space.fit(settings.metric, sample, signs)


def sample_of(count: int, size: int) -> np.ndarray:
    return np.sort(np.random.default_rng(count).choice(count, min(size, count), replace=False))


def first_states(settings: Settings, version: int, lineage: bytes) -> tuple[State, State]:
    """The root of a database with no rows."""
    host = {
        "width": settings.cipher_width,
        "query_floats": settings.query_floats,
        "published": settings.published,
        "hash_only": settings.hash_only,
    }
    shared = {
        "version": version,
        "epoch": os.urandom(8),
        "count": 0,
        "groups": 0,
        "group_rows": settings.group_rows,
        "probes": None,
        "host": host if settings.hosted else None,
    }
    counters = dict.fromkeys(("images", "deleted", "cursor", "unreviewed"), 0)
    return shared, {
        "lineage": lineage,
        "settings": dataclasses.asdict(settings),
        "ids": None,
        "probes": None,
        "blobs": {},
        "upkeep": vars(Upkeep()),
        **counters,
    }


class Draft:
    """Builds on `base`; or, given `settings`, starts with no rows and takes the place of `base`, if there is one."""

    def __init__(
        self,
        writer: BlockWriter,
        ring: Keyring,
        base: KeyedSnapshot | None,
        cache_bytes: int,
        settings: Settings | None = None,
    ) -> None:
        self.writer, self.ring, self._base, self._cache_bytes = writer, ring, base, cache_bytes
        self._fresh = settings is not None
        self._space: Space | None = None
        self._added: list[tuple[np.ndarray, Reader]] = []
        if settings is None:
            assert base is not None
            self.settings, self.tables = base.settings, dict(base.tables)
            self.shared, self.private = dict(base.shared), {**base.private, "blobs": dict(base.private["blobs"])}
        else:
            self.settings, self.tables = settings, settings.create_tables(writer.blocks)
            lineage = base.private["lineage"] if base else os.urandom(16)
            self.shared, self.private = first_states(settings, base.version if base else 0, lineage)
            writer.drop(base.names() if base else ())
        groups, cursor = self.shared["groups"], self.private["cursor"]
        self._heap = Heap(writer, self.settings, self.tables, self._stored, self._sealed, groups, cursor)

    def set_blob(self, name: str, data: bytes) -> None:
        self.writer.drop(split_names(self.private["blobs"].get(name, b"")))
        self.private["blobs"][name] = self.writer.put_chunked("blob", data)

    def set_space(self, space: Space, secrets: dict[str, np.ndarray] | None = None) -> None:
        """Give a fresh draft its coordinates and, for a host's index, its secrets: new ones unless given."""
        self._space = space
        arrays = {"centre": space.centre, "scale": np.array(space.scale), "signs": space.signs.astype(np.int8)}
        self.set_blob("space", pack_arrays(arrays))
        if self.settings.hosted:
            secrets = secrets or generate_secrets(self.settings)
            self.set_blob("secrets", pack_arrays(secrets))
            self.protector = Protector(self.ring, self.settings, space, secrets)

    def kept_secrets(self) -> dict[str, np.ndarray] | None:
        """The secrets of the base, if they serve this draft too. Drawing them is cubic in the dimension."""
        base = self._base
        if base and base.ring is self.ring and base.settings == self.settings and "secrets" in base.private["blobs"]:
            return base.blob("secrets", unpack_arrays)
        return None

    @cached_property
    def protector(self) -> Protector | None:
        return self._base.protector if self._base and self.settings.hosted else None

    @cached_property
    def indexer(self) -> Indexer:
        if self._space:
            run = self.tables["tree"].read()
            tree = Tree.from_entries(run.keys, run.values)
        else:
            assert self._base is not None
            self._space, tree = self._base.space, self._base.tree
        return Indexer(self.settings, self._space, tree, self.tables, self._vectors, Upkeep(**self.private["upkeep"]))

    def _stored(self, rows: np.ndarray) -> Records:
        assert self._base is not None
        last = self._base.last_group
        return last[1] if last and last[0].tobytes() == rows.tobytes() else self._base.records(rows)

    def _sealed(self, entries: np.ndarray, batch: Records) -> None:
        if self._base and not self._fresh and self._base.count >= len(batch.ids):  # a bulk load would double its memory
            self._base.rows.offer(entries, batch)

    def _records(self, rows: np.ndarray) -> Records:
        """Live rows' records, whether this write added them or an earlier one."""
        waiting, parts, places = np.ones(len(rows), bool), [], []
        for added, read in self._added:
            positions = added.searchsorted(rows)
            here = np.flatnonzero(added.take(positions, mode="clip") == rows)
            if len(here):
                waiting[here] = False
                parts.append(read(positions[here]))
                places.append(here)
        if waiting.any():
            parts.append(self._stored(rows[waiting]))
            places.append(np.flatnonzero(waiting))
        return parts[0] if len(parts) == 1 else Records.join(parts).take(np.concatenate(places).argsort())

    def _vectors(self, rows: np.ndarray) -> np.ndarray:
        return self._records(rows).vectors if len(rows) else np.empty((0, self.settings.dim), np.float32)

    def add(
        self, batch: Records, fingerprints: np.ndarray, *, read: Reader | None = None, homes: np.ndarray | None = None
    ) -> None:
        """Add records with new ids. With `read`, which can fetch them again, the batch is not kept in memory."""
        count, keys = len(batch.ids), fingerprints[:, 0] & ID_KEY
        rows = self._heap.allocate(count, self.shared["count"])
        values = np.concatenate([rows.astype("<u4")[:, None], fingerprints[:, 1:].view("<u4")], axis=1)
        self.tables["ids"] = self.tables["ids"].put(keys, values)
        self._added.append((rows, batch.take))
        protector, indexer = self.protector, self.indexer

        def store() -> None:
            self._heap.store(rows, batch, protector)

        def index() -> None:
            codes = protector.codes(batch, fingerprints) if protector else np.empty((count, 0), np.uint8)
            indexer.add(rows, batch.vectors, codes, self.shared["count"] + count, homes)

        if count < _OVERLAPPED_ROWS:
            store()
            index()
        else:  # they change different tables
            beside(index, store, self.writer.abandon)
        self._added[-1] = rows, read or batch.take
        self.private["ids"] = "str" if batch.ids.dtype == object else "int"
        self.private["unreviewed"] += count
        self.shared["count"] += count

    def drop_images(self, rows: np.ndarray) -> None:
        """Let go of the images of some rows of the base."""
        if self._base and self._base.private["images"]:
            for _, found in self._base.scan(np.sort(rows), vectors=False):
                images = [image for each in found.extras if (image := Extras.parse(each).image)]
                self.writer.drop(name for image in images for name in image_names(image))
                self.private["images"] -= len(images)

    def remove(self, rows: np.ndarray, fingerprints: np.ndarray) -> None:
        self.drop_images(rows)
        self.tables["ids"] = self.tables["ids"].remove(fingerprints[:, 0] & ID_KEY)
        self._heap.delete(rows)
        self.indexer.remove(rows, self.shared["count"] - len(rows))
        self.private["unreviewed"] += len(rows)
        self.private["deleted"] += len(rows)
        self.shared["count"] -= len(rows)

    def replace(self, rows: np.ndarray, batch: Records) -> None:
        """Store ascending rows again, with the ids and vectors that they have."""
        self._heap.delete(rows)
        self._heap.store(rows, batch, self.protector)

    def _calibrate(self) -> None:
        settings, count, tree, lock = self.settings, self.shared["count"], self.indexer.tree, self.writer.blocks.lock
        self.private["unreviewed"] = 0
        before, host_before = self.private["probes"], self.shared["probes"]
        self.private["probes"] = self.shared["probes"] = None
        if count <= EXACT_ROWS:
            return

        def searcher(kind: str, ranking: Ranking, of: Tree) -> Searcher:
            leaves = LeafCache(self.tables[kind], of, count, self._cache_bytes // LEAF_SHARE)
            return Searcher(ranking, lock, None, beam=of.beam, leaves=leaves, taper=DEFAULT_TAPER)

        run = self.tables["groups"].read()
        rows = records.rows_of(run.keys, run.values, settings.group_rows)[sample_of(count, QUERIES)]
        sample = self._records(rows)
        plain = searcher("leaves", Ranking(METRICS[settings.metric], settings.dim, self._space, strict=True), tree)
        calibration = Calibration(settings.metric, plain, tree.beam.leaves, rows, sample.vectors, self._vectors)
        self.private["probes"] = calibration.probes(plain, sample.vectors, count, before)
        if self.protector and not settings.published:
            run = self.tables["host_tree"].read()
            ranking = Ranking(PROTECTED, settings.cipher_width, strict=True)
            host = searcher("host_leaves", ranking, Tree.from_entries(run.keys, run.values))
            queries = self.protector.queries(sample.vectors, self.protector.learned(sample.extras))
            self.shared["probes"] = calibration.probes(host, queries, count, host_before)

    def _save_tables(self, fold: bool) -> dict[str, Table]:
        tables = dict(self.tables)

        def save(*kinds: str) -> None:
            for kind in kinds:
                tables[kind] = tables[kind].save(self.writer, fold=fold)

        if sum(run.size for run in tables["leaves"].unsaved) < _OVERLAPPED_ROWS:
            save(*tables)
        else:  # the leaves take as long as the rest
            rest = [kind for kind in tables if kind != "leaves"]
            beside(lambda: save("leaves"), lambda: save(*rest), self.writer.abandon)
        return tables

    def commit(self, *, fold: bool = False) -> KeyedSnapshot:
        shared, private, indexed = self.shared, self.private, "indexer" in vars(self)
        if indexed:
            self.indexer.save(self.protector)
            private["upkeep"] = vars(self.indexer.upkeep)
            if review_due(private["unreviewed"], shared["count"]):
                self._calibrate()
        shared["version"] += 1
        shared["groups"], private["cursor"] = self._heap.groups, self._heap.cursor
        tables = self._save_tables(fold)
        shared["tables"] = {kind: table.state for kind, table in tables.items() if kind in SHARED_TABLES}
        private["tables"] = {kind: table.state for kind, table in tables.items() if kind not in SHARED_TABLES}
        blocks = self.writer.blocks
        raw = seal_root(self.ring, blocks, shared, private)
        self.writer.transaction.commit(raw, self.writer.dropped)
        previous = None if self._fresh else self._base
        snapshot = KeyedSnapshot(raw, self.ring, blocks, shared, private, tables, self._cache_bytes, previous)
        snapshot.last_group = self._heap.last
        if indexed:
            snapshot.remember_tree("tree", self.indexer.tree)
        return snapshot


def review_due(unreviewed: int, count: int) -> bool:
    """Whether enough rows have come and gone to check the space and the default probes again."""
    return 3 * unreviewed >= count
