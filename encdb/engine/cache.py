"""Opened leaves and rows, in the flat arrays that the search kernel reads.

An *arena* only grows, and is shared by successive versions, each with its own map into it. When it is full, a new
one takes its place, while searches under way keep the old one. So searching takes no lock.
"""

import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from encdb.engine import records
from encdb.engine.run import ranges
from encdb.engine.table import Table
from encdb.index import codes
from encdb.index.jit import spans
from encdb.index.layout import LINE, aligned, round_up
from encdb.index.rerank import sketch_bytes, sketches
from encdb.index.tree import Tree

HEADROOM = 1.5  # how far an arena fills past the data's size, with what later writes replace
_GROWTH = 4  # address space, not memory, that an arena of rows reserves for a growing database
_OBJECT_BYTES = 64  # what Python adds to a string
_READ_BYTES = 1 << 23

type Decoded = tuple[list[Any] | None, np.ndarray | None, list[Any] | None]
"""A group's ids, vectors and extras, each None if it has none."""


def default_cache_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4


def _resized(old: np.ndarray, size: int) -> np.ndarray:
    new = np.full((size, *old.shape[1:]), -1, old.dtype)
    new[: len(old)] = old[:size]
    return new


class LeafArena:
    def __init__(self, capacity: int, code_bytes: int, detail_stride: int) -> None:
        self.slabs = aligned((capacity, codes.slab_bytes(code_bytes)), np.uint8)
        self.details = aligned((capacity, codes.LANES, detail_stride), np.uint8)
        self.used = 0


class LeafCache:
    """One version's leaves: the key holder's, or a host's. With `keep`, a mask, they hold only those rows."""

    def __init__(self, table: Table, tree: Tree, rows: int, budget: int, keep: np.ndarray | None = None) -> None:
        nodes, bits = len(tree.level), tree.centroids.shape[1] if table.kind == "leaves" else None
        self._table, self._hamming, self._keep = table, bits is None, keep
        self.code_bytes = codes.scanned_bytes(table.width) if bits is None else bits // 8
        detail = table.width - self.code_bytes - (0 if bits is None else codes.TERM_BYTES)
        self.unscanned_bits = 8 * detail if bits is None else 0
        self.detail_stride = round_up(4 + detail, LINE) if detail else 4
        slab_bytes = codes.slab_bytes(self.code_bytes) + self.detail_stride * codes.LANES
        self.capacity = min(budget // slab_bytes, int(HEADROOM * (rows // codes.LANES + nodes)) + 256)
        self.filled = LeafArena(0, self.code_bytes, self.detail_stride), np.full((nodes, 2), -1, np.int32)

    def inherit(self, old: LeafCache) -> None:
        arena, leaf_spans = old.filled
        leaf_spans = _resized(leaf_spans, len(self.filled[1]))
        keys, pages = self._table.changes(old._table)
        changed = np.concatenate([keys >> 32, pages])
        leaf_spans[changed[changed < len(leaf_spans)]] = -1
        self.filled = arena, leaf_spans

    def load(self, leaves: np.ndarray) -> tuple[LeafArena, np.ndarray]:
        """An arena and a map that hold all the distinct, ascending `leaves`. The caller holds the lock."""
        arena, leaf_spans = self.filled
        missing = leaves[leaf_spans[leaves, 0] < 0]
        if not len(missing):
            return self.filled
        run = self._table.read(missing)
        if self._keep is not None:
            run = run.take(np.flatnonzero(self._keep[run.keys & 0xFFFFFFFF]))
        sizes = np.diff(run.keys.searchsorted(missing << 32), append=run.size)
        slabs = -(-sizes // codes.LANES)
        old, kept = arena, leaves[leaf_spans[leaves, 0] >= 0]
        if arena.used + slabs.sum() > len(arena.slabs):
            firsts, kept_sizes = leaf_spans[kept].T
            kept_slabs = -(-kept_sizes // codes.LANES)
            moved = ranges(firsts, kept_slabs)
            arena = LeafArena(max(self.capacity, len(moved) + int(slabs.sum())), self.code_bytes, self.detail_stride)
            arena.slabs[: len(moved)], arena.details[: len(moved)] = old.slabs[moved], old.details[moved]
            arena.used, leaf_spans = len(moved), np.full_like(leaf_spans, -1)
            leaf_spans[kept] = np.column_stack([np.cumsum(kept_slabs) - kept_slabs, kept_sizes])
        first, arena.used = arena.used, arena.used + int(slabs.sum())
        terms = np.tile(codes.HAMMING_TERMS, (run.size, int(self._hamming)))
        entries, rows = np.hstack([terms, run.values]), run.keys.astype(np.uint32)
        codes.pack(entries, rows, sizes, arena.slabs[first:], arena.details[first:])
        # A search may be reading the map, and takes a leaf as present once it has a first slab.
        leaf_spans[missing, 1] = sizes
        leaf_spans[missing, 0] = first + np.cumsum(slabs) - slabs
        self.filled = arena, leaf_spans
        return self.filled


class RowArena:
    def __init__(self, slots: int, stride: int, id_dtype: Any, sketched: int) -> None:
        self.vectors = aligned((slots, stride), np.float32)
        self.sketches = aligned((slots, sketched and sketch_bytes(sketched)), np.uint8)
        self.ids = np.zeros(slots, id_dtype)
        self.numbered = id_dtype is np.int64  # the kernel then reads the ids itself
        self.extras: np.ndarray | None = None
        self.places: dict[bytes, int] = {}  # each block's first slot, by name
        self.used = self.object_bytes = 0


class RowCache:
    """One version's groups of rows. `decode` turns entries of the `groups` table into their contents."""

    def __init__(
        self,
        table: Table,
        decode: Callable[[np.ndarray], list[Decoded]],
        groups: int,
        group_rows: int,
        stride: int,
        id_dtype: Any,
        budget: int,
        sketched: int = 0,
    ) -> None:
        self._table, self._decode, self._id_dtype, self._budget = table, decode, id_dtype, budget
        self._sketched = sketched  # so many floats of each vector are also kept as bytes
        self.group_rows, self.stride = group_rows, stride
        self._group_bytes = group_rows * (4 * stride + (sketched and sketch_bytes(sketched)) + 16) + 2 * _OBJECT_BYTES
        self.capacity = max(1, min(budget // self._group_bytes, int(HEADROOM * groups) + 256))
        self.filled = RowArena(0, stride, id_dtype, sketched), np.full(groups, -1, np.int32)
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()  # told to `unbind` when the arena is replaced

    def inherit(self, old: RowCache) -> None:
        arena, slots = old.filled
        if (old.stride, old._id_dtype) == (self.stride, self._id_dtype):
            slots = _resized(slots, len(self.filled[1]))
            keys, pages = self._table.changes(old._table)
            shift = self._table.base.shift
            changed = np.concatenate([keys, ranges(pages << shift, np.full(len(pages), 1 << shift))])
            slots[changed[changed < len(slots)]] = -1
            self.filled = arena, slots

    def load(self, groups: np.ndarray) -> tuple[RowArena, np.ndarray]:
        """An arena and a map that hold all the distinct `groups`. The caller holds the lock."""
        arena, slots = self.filled
        missing = groups[slots[groups] < 0]
        if not len(missing):
            return self.filled
        entries, _ = self._table.get(missing)
        names, room = records.names_of(entries, 0), max(self.capacity, len(groups))
        unread = [position for position, name in enumerate(names) if name not in arena.places]
        if unread and not self._fits(arena, len(unread), room):
            del arena
            for user in list(self.users):
                user.unbind()
            size = max(room, min(_GROWTH * room, self._budget // self._group_bytes)) * self.group_rows
            self.filled = RowArena(size, self.stride, self._id_dtype, self._sketched), np.full_like(slots, -1)
            return self.load(groups)
        for span in spans(len(unread), max(64, _READ_BYTES // self._group_bytes)):
            chosen = entries[unread[span]]
            present = records.masks(chosen, records.PRESENT)[:, : self.group_rows]
            for position, mask, contents in zip(unread[span], present, self._decode(chosen), strict=True):
                arena.places[names[position]] = self._append(arena, mask, *contents)
        slots[missing] = [arena.places[name] for name in names]
        return self.filled

    def _fits(self, arena: RowArena, groups: int, room: int) -> bool:
        within = arena.used // self.group_rows * self._group_bytes + arena.object_bytes <= self._budget
        return within and arena.used + groups * self.group_rows <= min(len(arena.ids), room * self.group_rows)

    def offer(self, entries: np.ndarray, batch: records.Records) -> None:
        """Keep groups that were just sealed, if there is room, so that upkeep need not open them again."""
        present = records.masks(entries, records.PRESENT)[:, : self.group_rows]
        with self._table.blocks.lock:
            arena = self.filled[0]
            if self._fits(arena, len(entries), self.capacity) and batch.ids.dtype == arena.ids.dtype:
                first = self._append(arena, present.ravel(), batch.ids.tolist(), batch.vectors, batch.extras.tolist())
                firsts = range(first, arena.used, self.group_rows)
                arena.places.update(zip(records.names_of(entries, 0), firsts, strict=True))

    def _append(
        self, arena: RowArena, present: np.ndarray, ids: Any, vectors: np.ndarray | None, extras: list[Any] | None
    ) -> int:
        first, count = arena.used, len(ids or extras or ())
        arena.used += len(present)
        slots = slice(first, first + count) if present[:count].all() else first + present.nonzero()[0]
        if vectors is not None:
            arena.vectors[slots, : vectors.shape[1]] = vectors
            if self._sketched:
                arena.sketches[slots] = sketches(vectors[:, : self._sketched])
        if ids:
            arena.ids[slots] = ids
            if self._id_dtype is object:
                arena.object_bytes += sum(map(len, ids)) + _OBJECT_BYTES * count
        if extras and any(extras):
            if arena.extras is None:
                arena.extras = np.empty(len(arena.ids), object)
            arena.extras[slots] = records.objects(extras)
            arena.object_bytes += sum(map(len, filter(None, extras))) + _OBJECT_BYTES * count
        return first

    def visit(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray | slice, RowArena, np.ndarray]]:
        """For parts of `rows` that fit in the cache: their positions, an arena, and their slots in it."""
        groups, offsets = np.divmod(rows, self.group_rows)
        arena, slots = self.filled
        if len(rows) == 1 and slots[groups[0]] < 0:
            del arena
            with self._table.blocks.lock:
                arena, slots = self.load(groups)
        if (firsts := slots[groups]).min(initial=0) >= 0:
            yield slice(None), arena, firsts + offsets
            return
        order = groups.argsort(kind="stable")
        distinct, starts = np.unique(groups[order], return_index=True)
        for span in spans(len(distinct), max(1, min(4096, self.capacity // 2))):
            part = np.sort(order[starts[span.start] : starts[span.stop] if span.stop < len(starts) else None])
            del arena
            with self._table.blocks.lock:
                arena, slots = self.load(distinct[span])
            yield part, arena, slots[groups[part]] + offsets[part]
