"""A sealed, sorted map from integers to fixed-size values, built for small writes.

A write goes to the *tail*, which lives in the root. A full tail becomes a *segment* of the log, and segments merge
as they accumulate. When the log reaches half of the table, it is folded into *pages*, which a *directory*
names. So each entry is rewritten a bounded number of times, and a cold read fetches only its pages.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from encdb.engine.blocks import Blocks, BlockWriter, split_names
from encdb.engine.run import Run, distinct
from encdb.index.jit import spans
from encdb.lazy import cached_property
from encdb.storage.base import NAME_BYTES

TAIL_BYTES = 768
LEAST_LOG_BYTES, MOST_LOG_BYTES = 1 << 14, 1 << 26
RESIDENT_BYTES = 1 << 26  # a table up to this size is kept whole once much of it has been read
HASHED_PAGE_ENTRIES = 1024
_PAGES_AT_ONCE = 1024


class Segment:
    """A stored run, read when first needed and shared by every version that names it."""

    def __init__(self, blocks: Blocks, kind: str, width: int, names: bytes, size: int, run: Run | None = None) -> None:
        self._blocks, self._kind, self._width = blocks, kind, width
        self.names, self.size, self.loaded = names, size, run

    @classmethod
    def write(cls, writer: BlockWriter, kind: str, run: Run) -> Segment:
        names = writer.put_chunked(kind, run.to_bytes()) if run.size else b""
        return cls(writer.blocks, kind, run.values.shape[1], names, run.size, run)

    @property
    def run(self) -> Run:
        if self.loaded is None:
            self.loaded = Run.parse(self._blocks.read_chunked(self._kind, self.names), self._width)
        return self.loaded


@dataclass
class _Pages:
    """The folded entries. Page p holds the keys that equal p when shifted right."""

    shift: int
    entries: int
    directory: Segment
    whole: Run | None = None
    reads: int = 0


@dataclass(eq=False)
class Table:
    """One version of a table. `put` and `remove` return the next, which `save` then stores."""

    blocks: Blocks
    kind: str
    width: int
    base: _Pages
    log: tuple[Segment, ...]
    tail: dict[int, bytes | None]  # None for a key that was removed
    unsaved: tuple[Run, ...] = ()  # changes since the tail filled

    @classmethod
    def create(cls, blocks: Blocks, kind: str, width: int, shift: int) -> Table:
        return cls.restore(blocks, kind, [width, shift, 0, [b"", 0], [], [[], []]], None)

    @classmethod
    def restore(cls, blocks: Blocks, kind: str, state: list[Any], previous: Table | None) -> Table:
        width, shift, entries, directory, log, tail = state
        known = {segment.names: segment for segment in previous.log} if previous else {}
        if previous and entries and previous.base.directory.names == directory[0]:
            base = previous.base
        else:
            base = _Pages(shift, entries, Segment(blocks, kind, NAME_BYTES, *directory))
        segments = tuple(known.get(names) or Segment(blocks, kind, width, names, size) for names, size in log)
        return cls(blocks, kind, width, base, segments, dict(zip(*tail, strict=True)))

    @cached_property
    def state(self) -> list[Any]:
        base, log = self.base, [[segment.names, segment.size] for segment in self.log]
        directory = [base.directory.names, base.directory.size]
        return [self.width, base.shift, base.entries, directory, log, [list(self.tail), list(self.tail.values())]]

    def names(self) -> list[bytes]:
        """Every block that this table is stored in."""
        directory = self.base.directory
        return split_names(b"".join([directory.run.values.tobytes(), *(s.names for s in (directory, *self.log))]))

    @cached_property
    def _tail_run(self) -> Run:
        return Run.of(self.tail, self.width)

    def _recent(self) -> list[Run]:
        return [*(segment.run for segment in self.log), self._tail_run, *self.unsaved]

    def _folded(self, pages: np.ndarray | None) -> Run:
        base = self.base
        if base.whole is not None:
            return base.whole if pages is None else base.whole.within(pages, base.shift)
        directory = base.directory.run
        names = directory.values if pages is None else directory.values[directory.find(pages)[1]]
        base.reads += len(names)
        read = self.blocks.read(self.kind, split_names(names.tobytes()))
        return Run.join([Run.parse(page, self.width) for page in read] or [Run.empty(self.width)])

    def preload(self, *, pages: bool = False) -> None:
        """Read the directory and the log now; with `pages`, those too if the table is small enough."""
        self._recent()
        _ = self.base.directory.run
        if pages and self.base.entries * (9 + self.width) <= RESIDENT_BYTES:
            self.base.whole = self._folded(None)

    def pages(self) -> np.ndarray:
        """The numbers of the pages that may have entries, ascending."""
        shifted = (run.keys >> self.base.shift for run in self._recent())
        recent = [pages[np.diff(pages, prepend=-1) > 0] for pages in shifted]
        return np.unique(np.concatenate([self.base.directory.run.keys, *recent]))

    def read(self, pages: np.ndarray | None = None) -> Run:
        """The live entries of some distinct, ascending pages, or of all."""
        recent = [run if pages is None else run.within(pages, self.base.shift) for run in self._recent() if run.size]
        return Run.merge([self._folded(pages), *recent]).living()

    def get(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each key's value, or zeros, and whether it is there."""
        base = self.base
        if base.whole is None and 4 * base.reads > base.directory.size:
            self.preload(pages=True)
        if len(keys) == 1:  # as below, with a tenth of the calls
            value = self._value(keys.item())
            return np.ndarray((1, self.width), np.uint8, bytearray(value or self.width)), np.array([value is not None])
        values, found = np.zeros((len(keys), self.width), np.uint8), np.zeros(len(keys), bool)
        for run in (base.whole or self._folded(distinct(keys >> base.shift)), *self._recent()):
            which, positions = run.find(keys)
            if len(which):
                values[which], found[which] = run.values.take(positions, axis=0), run.alive[positions]
        return values, found

    def _value(self, key: int) -> bytes | None:
        def runs() -> Iterator[Run]:
            yield from (segment.run for segment in reversed(self.log))
            yield self.base.whole or self._folded(np.array([key >> self.base.shift]))

        if key in self.tail and not self.unsaved:
            return self.tail[key]
        for run in chain(reversed(self._recent()) if self.unsaved else (), runs()):
            if (position := run.keys.searchsorted(key)) < len(run.keys) and run.keys[position] == key:
                return run.values[position].tobytes() if run.alive[position] else None
        return None

    def changes(self, old: Table) -> tuple[np.ndarray, np.ndarray]:
        """Keys and whole pages that cover all that differs from what was read of `old`. The shift must be fixed."""
        runs = [self._tail_run, old._tail_run, *(segment.run for segment in self.log if segment not in old.log)]
        runs += [segment.loaded for segment in old.log if segment.loaded and segment not in self.log]
        pages = np.empty(0, np.int64)
        if self.base is not old.base and (before := old.base.directory.loaded):
            after = self.base.directory.run
            which, positions = after.find(before.keys)
            same = before.keys[which[(before.values[which] == after.values[positions]).all(axis=1)]]
            pages = np.setdiff1d(np.union1d(before.keys, after.keys), same)
        return np.concatenate([run.keys for run in runs]), pages

    def _with(self, keys: np.ndarray, values: np.ndarray | None) -> Table:
        count, width, tail, unsaved = len(keys), self.width, self.tail, self.unsaved
        if not count:
            return self
        if not unsaved and (len(tail) + count) * (9 + width) <= TAIL_BYTES:
            data, tail = b"" if values is None else values.tobytes(), tail.copy()
            for place, key in enumerate(keys.tolist()):
                tail[key] = data[place * width : (place + 1) * width] or None
        else:
            rows = np.zeros(count * width, np.uint8) if values is None else np.ascontiguousarray(values).view(np.uint8)
            run = Run(keys.astype(np.int64, copy=False), rows.reshape(count, width), np.full(count, values is not None))
            unsaved = (*unsaved, run.take(keys.argsort()))
        return Table(self.blocks, self.kind, width, self.base, self.log, tail, unsaved)

    def put(self, keys: np.ndarray, values: np.ndarray) -> Table:
        """Set distinct keys. `values` has one row of `width` bytes, of any type, for each."""
        return self._with(keys, values)

    def remove(self, keys: np.ndarray) -> Table:
        return self._with(keys, None)

    def save(self, writer: BlockWriter, *, fold: bool = False) -> Table:
        if not self.unsaved and not (fold and (self.log or self.tail)):
            return self
        run, log, entry_bytes = Run.merge([self._tail_run, *self.unsaved]), list(self.log), 9 + self.width
        logged = (run.size + sum(segment.size for segment in log)) * entry_bytes
        limit = min(MOST_LOG_BYTES, max(LEAST_LOG_BYTES, self.base.entries * entry_bytes // 2))
        if fold or logged > limit:
            run = Run.merge([*(segment.run for segment in log), run])
            scattered = self._scattered(run, 0 if fold else limit // 3 // entry_bytes)
            folded = self._fold(writer, run.take(np.flatnonzero(~scattered)) if scattered.any() else run)
            kept = [Segment.write(writer, self.kind, run.take(np.flatnonzero(scattered)))] if scattered.any() else []
            return replace(folded, log=tuple(kept))
        runs = [run]
        while log and log[-1].size <= 3 * sum(each.size for each in runs):
            writer.drop(split_names(log[-1].names))
            runs.insert(0, log.pop().run)
        segment = Segment.write(writer, self.kind, Run.merge(runs))
        return replace(self, log=(*log, segment), tail={}, unsaved=())

    def _scattered(self, run: Run, most: int) -> np.ndarray:
        """Which entries stay in the log: up to `most`, of the pages that have too few to be worth rewriting."""
        if self.base.shift > 32:  # hashes are spread evenly
            return np.zeros(run.size, bool)
        sizes = np.unique(run.keys >> self.base.shift, return_counts=True)[1]
        order, staying = sizes.argsort(), np.zeros(len(sizes), bool)
        staying[order[sizes[order].cumsum() <= most]] = True
        return np.repeat(staying & (2 * sizes * self.base.directory.size < self.base.entries), sizes)

    def _fold(self, writer: BlockWriter, recent: Run) -> Table:
        base, directory = self.base, self.base.directory.run
        writer.drop(split_names(b"".join(segment.names for segment in (base.directory, *self.log))))
        shift, entries = base.shift, base.entries
        dirty = distinct(recent.keys >> shift)
        if shift > 32:  # the keys are hashes, and the pages multiply as the table grows
            shift = min(shift, 63 - ((entries + recent.size) // HASHED_PAGE_ENTRIES).bit_length())
            dirty = dirty if shift == base.shift else np.union1d(dirty, directory.keys)
        directories = [directory]
        for span in spans(len(dirty), _PAGES_AT_ONCE):
            pages = dirty[span]
            old = self._folded(pages)
            new = Run.merge([old, recent.within(pages, base.shift)]).living()
            entries += new.size - old.size
            replaced = directory.take(directory.find(pages)[1])
            writer.drop(split_names(replaced.values.tobytes()))
            directories.insert(1, replaced._replace(alive=~replaced.alive))
            numbers, starts = np.unique(new.keys >> shift, return_index=True)
            bounds = zip(starts.tolist(), [*starts[1:].tolist(), new.size], strict=False)
            names = b"".join([writer.put(self.kind, new.to_bytes(start, end)) for start, end in bounds])
            values = np.frombuffer(names, np.uint8).reshape(-1, NAME_BYTES)
            directories.append(Run(numbers, values, np.ones(len(numbers), bool)))
        folded = _Pages(shift, entries, Segment.write(writer, self.kind, Run.merge(directories).living()))
        if base.whole and base.whole.size and entries * (9 + self.width) <= RESIDENT_BYTES:
            folded.whole = Run.merge([base.whole, recent]).living()
        return Table(self.blocks, self.kind, self.width, folded, (), {})
