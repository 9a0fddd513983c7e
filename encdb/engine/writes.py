"""Each kind of write, as steps on a draft."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from encdb.crypto.keys import Key
from encdb.engine import images, records
from encdb.engine.blocks import Blocks, BlockWriter
from encdb.engine.calibration import EXACT_ROWS
from encdb.engine.draft import SAMPLE_ROWS, Draft, fit_space, review_due, sample_of
from encdb.engine.indexer import Upkeep
from encdb.engine.keyed import ID_KEY, KeyedSnapshot, find_rows
from encdb.engine.records import Extras, Records
from encdb.engine.root import DATABASE_ID_BYTES
from encdb.engine.settings import Settings
from encdb.index.jit import spans
from encdb.index.space import Space
from encdb.storage.base import Transaction

# How far the data may move before the space is fitted again; see `Space.drift`. A host's codes need a true centre.
_DRIFT, _HOSTED_DRIFT = 3.0, 0.5
_LEAST_SLAB_BYTES = 1 << 26


class Write:
    """One transaction on one version. Each method that takes effect returns the committed snapshot."""

    def __init__(self, base: KeyedSnapshot, transaction: Transaction) -> None:
        self.base, self.writer = base, BlockWriter(base.blocks, transaction)
        self.ring = base.ring

    def draft(self) -> Draft:
        return Draft(self.writer, self.ring, self.base, self.base.cache_bytes)

    def fresh_draft(self, settings: Settings | None = None) -> Draft:
        """A draft with no rows that keeps the extractor, and counts the images that it is to take over."""
        base = self.base
        draft = Draft(self.writer, self.ring, base, base.cache_bytes, settings or base.settings)
        draft.private["images"] = base.private["images"]
        if base.extractor_state:
            draft.set_blob("extractor", base.extractor_state)
        return draft

    def _copy(
        self,
        draft: Draft,
        rows: np.ndarray,
        space: Space | None = None,
        change: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        """Add rows of the base to a fresh draft: in a new `space`, or else in their leaves of the same tree."""
        base = self.base
        homes = None if space else base.tables["homes"].get(rows)[0].view("<i4")[:, 0]
        draft.set_space(space or base.space, draft.kept_secrets())
        if homes is not None:
            draft.indexer.adopt(base.tree)
        group_bytes = 4 * base.settings.dim * base.settings.group_rows
        slab_bytes = max(_LEAST_SLAB_BYTES, base.cache_bytes // 4 if space else 0)
        for span in spans(len(rows), slab_bytes // group_bytes * base.settings.group_rows):
            batch = base.records(rows[span])
            batch = batch._replace(extras=change(batch.extras)) if change else batch

            def read(positions: np.ndarray, part: np.ndarray = rows[span]) -> Records:
                return base.records(part[positions])

            fingerprints = records.fingerprints(self.ring, batch.ids)
            draft.add(batch, fingerprints, read=read, homes=None if homes is None else homes[span])

    def _space_for(self, kept: np.ndarray, vectors: np.ndarray) -> Space:
        """The space that fits some rows of the base and some new vectors."""
        picks = sample_of(len(kept) + len(vectors), SAMPLE_ROWS)
        old, new = np.split(picks, [picks.searchsorted(len(kept))])
        sample = np.concatenate([self.base.records(kept[old]).vectors, vectors[new - len(kept)]])
        return fit_space(self.base.settings, sample)

    def _without(self, rows: np.ndarray, fingerprints: np.ndarray, coming: np.ndarray) -> Draft:
        """A draft without some rows, in a space that suits the others and the `coming` vectors."""
        base = self.base
        left = base.count - len(rows)
        if not left or review_due(base.private["unreviewed"] + len(rows) + len(coming), left + len(coming)):
            kept = np.setdiff1d(base.live_rows(), rows, assume_unique=True)
            space = self._space_for(kept, coming) if left or len(coming) else None
            if not left or (space and base.space.drift(space) > (_HOSTED_DRIFT if base.settings.hosted else _DRIFT)):
                draft = self.fresh_draft()
                draft.drop_images(rows)
                if space:
                    self._copy(draft, kept, space)
                return draft
        draft = self.draft()
        if len(rows):
            draft.remove(rows, fingerprints)
        return draft

    def check_new(self, ids: np.ndarray, *, overwrite: bool) -> tuple[np.ndarray, np.ndarray]:
        """The fingerprints and present rows of a batch's ids. Raises if the batch cannot be stored."""
        kind = self.base.id_type
        if kind and (kind is str) != (ids.dtype == object):
            raise TypeError(f"row 0: this database's ids are {kind.__name__}, and {ids[:1].tolist()[0]!r} is not")
        fingerprints = records.fingerprints(self.ring, ids)
        rows = find_rows(self.base.tables["ids"], fingerprints)
        clashes = rows == -2
        if len(ids) > 1:
            keys = fingerprints[:, 0] & ID_KEY
            ordered = np.sort(keys)
            clashes |= np.isin(keys, ordered[1:][ordered[1:] == ordered[:-1]])
        if np.count_nonzero(clashes):  # about one in 10^19 pairs of ids
            raise ValueError(f"row {clashes.argmax()}: this id has the hash of another; rename it, or rotate the key")
        if not overwrite and np.count_nonzero(rows >= 0):
            row = int((rows >= 0).argmax())
            raise ValueError(f"row {row}: id {ids[row:].tolist()[0]!r} is already in the database; upsert replaces it")
        return fingerprints, rows

    def put(self, batch: Records, fingerprints: np.ndarray, rows: np.ndarray, new_images: int) -> KeyedSnapshot:
        """Store a batch in place of its ids' present rows, as `check_new` gave them."""
        present = (rows >= 0).nonzero()[0]
        draft = self._without(rows[present], fingerprints[present], batch.vectors)
        draft.add(batch, fingerprints)
        draft.private["images"] += new_images
        return draft.commit()

    def delete(self, rows: np.ndarray, ids: np.ndarray) -> KeyedSnapshot:
        nothing = np.empty((0, self.base.settings.dim), np.float32)
        return self._without(rows, records.fingerprints(self.ring, ids), nothing).commit()

    def set_metadata(self, rows: np.ndarray, metadata: list[Any]) -> KeyedSnapshot:
        order, draft = rows.argsort(), self.draft()
        batch = self.base.records(rows[order])
        for position, source in enumerate(order):
            batch.extras[position] = Extras.parse(batch.extras[position])._replace(metadata=metadata[source]).to_bytes()
        draft.replace(rows[order], batch)
        return draft.commit()

    def _rewrite(self, draft: Draft, change: Callable[[np.ndarray], np.ndarray] | None = None) -> KeyedSnapshot:
        base, rows = self.base, self.base.live_rows()
        if base.count:
            # A small database's centre and centroids may each be one deleted row, and a host needs a true centre.
            refit = base.count <= EXACT_ROWS or draft.settings != base.settings
            nothing = np.empty((0, base.settings.dim), np.float32)
            self._copy(draft, rows, self._space_for(rows, nothing) if refit else None, change)
            if not refit:  # the same rows in the same leaves
                draft.private |= {name: base.private[name] for name in ("probes", "unreviewed")}
                draft.shared["probes"], draft.indexer.upkeep = base.shared["probes"], Upkeep(**base.private["upkeep"])
        return draft.commit(fold=True)

    def purge(self) -> KeyedSnapshot:
        """Leave nothing of deleted rows in the live blocks, and pack the others together."""
        base = self.base
        capacity = (base.shared["groups"] - 1) * base.settings.group_rows
        if base.private["deleted"] or base.count < 0.95 * capacity:
            return self._rewrite(self.fresh_draft())
        return self.draft().commit(fold=True)

    def rotate(self, key: Key, settings: Settings) -> KeyedSnapshot:
        """Seal everything anew, as a database with a new id under `key`."""
        base = self.base
        ring = self.ring = key.keyring(os.urandom(DATABASE_ID_BYTES), settings.scheme)
        blocks = Blocks(base.blocks.store, ring.database, ring.index, ring.records)
        self.writer = BlockWriter(blocks, self.writer.transaction)

        def reseal(data: bytes | None) -> bytes | None:
            extras = Extras.parse(data)
            if not extras.image:
                return data
            self.writer.drop(images.image_names(extras.image))
            parts = (images.ORIGINAL, images.THUMBNAIL)
            original, thumbnail = (images.read_image(base.blocks, base.ring, extras.image, part) for part in parts)
            return extras._replace(image=images.write_image(self.writer, ring, original, thumbnail)).to_bytes()

        def reseal_all(extras: np.ndarray) -> np.ndarray:
            return records.objects(list(map(reseal, extras)))

        return self._rewrite(self.fresh_draft(settings), reseal_all if base.private["images"] else None)

    def replace_all(self, settings: Settings, extractor: bytes, batch: Records | None) -> KeyedSnapshot:
        """Put other vectors and another extractor in place of the present ones. The images stay."""
        draft = self.fresh_draft(settings)
        draft.set_blob("extractor", extractor)
        if batch:
            draft.set_space(fit_space(settings, batch.vectors[sample_of(len(batch.ids), SAMPLE_ROWS)]))
            draft.add(batch, records.fingerprints(self.ring, batch.ids))
        return draft.commit()
