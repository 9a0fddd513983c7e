"""Writing groups of records: handing out row numbers, and marking rows deleted."""

from collections.abc import Callable

import numpy as np

from encdb.engine import records
from encdb.engine.blocks import BlockWriter
from encdb.engine.packing import pack
from encdb.engine.protector import Protector
from encdb.engine.records import LIVE, Records
from encdb.engine.run import distinct
from encdb.engine.settings import GROUP_PAGE_SHIFT, Settings
from encdb.engine.table import Table
from encdb.index.jit import spans

MAX_ROWS = 1 << 31
# Below this fill, new rows take the numbers of deleted ones. A small write holds out longer, since for it that means
# reading a group and rewriting it whole.
LEAST_FILL, LEAST_FILL_FOR_FEW = 0.7, 0.6
_FLOATS_AT_ONCE = 1 << 17


def _by_group(rows: np.ndarray, group_rows: int) -> tuple[np.ndarray, list[int], np.ndarray]:
    """The groups of ascending rows, the bounds of each among the rows, and each one's rows as a mask."""
    owners, offsets = np.divmod(rows, group_rows)
    starts = [0] if owners[0] == owners[-1] else np.flatnonzero(np.diff(owners, prepend=-1)).tolist()
    return owners[starts], [*starts, len(rows)], np.bitwise_or.reduceat(1 << offsets, starts).astype("<i8")


class Heap:
    """Changes the `groups` table in place.

    `stored` reads records of the version that the write builds on; `sealed` hears of new entries and their records.
    """

    def __init__(
        self,
        writer: BlockWriter,
        settings: Settings,
        tables: dict[str, Table],
        stored: Callable[[np.ndarray], Records],
        sealed: Callable[[np.ndarray, Records], None],
        groups: int,
        cursor: int,
    ) -> None:
        self._writer, self._settings, self._tables, self._stored = writer, settings, tables, stored
        self._size, self._sealed = settings.group_rows, sealed
        self.groups = groups  # numbers handed out so far
        self.cursor = cursor  # the group at which the search for free rows goes on
        self.last: tuple[np.ndarray, Records] | None = None  # the last group sealed, which the next write may fill

    def _free_rows(self, groups: np.ndarray, least: int) -> np.ndarray:
        """The free rows of those groups that have at least `least`."""
        free = ~records.masks(self._tables["groups"].get(groups)[0], LIVE)[:, : self._size]
        if least > 1:
            free &= (free.sum(axis=1) >= least)[:, None]
        position, offset = free.nonzero()
        return np.asarray(groups[position] * self._size + offset)

    def _reusable(self, count: int, end: int) -> np.ndarray:
        """Up to `count` free rows, ascending, of the emptier groups below `end`, from the cursor on."""
        parts, left, step = [], end, min(count, 1 << GROUP_PAGE_SHIFT)
        while left and count:
            groups = (self.cursor + np.arange(min(step, left))) % end
            parts.append(self._free_rows(groups, max(1, self._size // 4))[:count])
            count, left, step = count - len(parts[-1]), left - len(groups), min(8 * step, 1 << GROUP_PAGE_SHIFT)
            self.cursor = int(groups[-1] + 1 if count else parts[-1][-1] // self._size) % end
        return np.sort(np.concatenate(parts))

    def allocate(self, count: int, live: int) -> np.ndarray:
        """Ascending numbers for `count` new rows, in a database that has `live`."""
        reused = np.empty(0, np.int64)
        if self.groups and self.last is None:  # what this write has sealed cannot be read back, so is not filled
            last = self.groups - 1
            if live < int((LEAST_FILL if count >= self._size else LEAST_FILL_FOR_FEW) * last * self._size):
                reused = self._reusable(count, last)
            if len(reused) < count:
                reused = np.concatenate([reused, self._free_rows(np.array([last]), 1)])
        if len(reused) >= count:
            return reused[:count]
        fresh, first = count - len(reused), self.groups * self._size
        if first + fresh > MAX_ROWS:
            raise ValueError(f"a database holds at most {MAX_ROWS:,} rows")
        self.groups += -(-fresh // self._size)
        return np.concatenate([reused, np.arange(first, first + fresh)])

    def store(self, rows: np.ndarray, new: Records, protector: Protector | None) -> None:
        """Write records at ascending rows that are not live, with the live rows that share their groups."""
        groups = distinct(rows // self._size)
        entries, found = self._tables["groups"].get(groups)
        self._writer.drop(records.names_of(entries[found]))
        others = records.rows_of(groups, entries, self._size)
        shared = 0
        if len(others):
            shared = int(rows.searchsorted((others[-1] // self._size + 1) * self._size))
            together = np.concatenate([others, rows[:shared]])
            merged = Records.join([self._stored(others), new.take(slice(shared))])
            if rows[0] < others[-1]:
                together, merged = np.sort(together), merged.take(together.argsort())
            self._seal(together, merged, protector)
        if shared < len(rows):
            self._seal(rows[shared:], new.take(slice(shared, None)), protector)

    def _seal(self, rows: np.ndarray, batch: Records, protector: Protector | None) -> None:
        (groups, bounds, masks), put, names = _by_group(rows, self._size), self._writer.put, []
        for span in spans(len(groups), max(1, _FLOATS_AT_ONCE // (self._size * self._settings.width))):
            first = bounds[span.start]
            part = batch.take(slice(first, bounds[span.stop]))
            pieces = [slice(bounds[group] - first, bounds[group + 1] - first) for group in range(span.start, span.stop)]
            if protector is None:
                names += [put("records", *records.pack_records(part.take(piece))) for piece in pieces]
                continue
            envelopes = records.seal_envelopes(self._writer.blocks, part)
            ciphertexts = None if self._settings.hash_only else protector.rows(part.vectors)
            for piece in pieces:
                names.append(put("envelopes", pack(envelopes[piece])))
                if ciphertexts is not None:
                    names.append(put("ciphertexts", ciphertexts[piece].tobytes()))
        named = np.frombuffer(b"".join(names), "<i8").reshape(len(groups), -1)
        entries = np.concatenate([masks[:, None], masks[:, None], named], axis=1).view(np.uint8)
        self._tables["groups"] = self._tables["groups"].put(groups, entries)
        self.last = rows[bounds[-2] :].copy(), Records(*(part[bounds[-2] :].copy() for part in batch))
        if len(groups) > 1:
            self._sealed(entries, batch)

    def delete(self, rows: np.ndarray) -> None:
        """Mark rows deleted. Their bytes stay in their group's block until it is rewritten or has no row left."""
        groups, _, masks = _by_group(np.sort(rows), self._size)
        entries, _ = self._tables["groups"].get(groups)
        entries[:, :8] &= ~masks[:, None].view(np.uint8)
        alive = entries[:, :8].any(axis=1)
        self._writer.drop(records.names_of(entries[~alive]))
        self._tables["groups"] = self._tables["groups"].remove(groups[~alive]).put(groups[alive], entries[alive])
