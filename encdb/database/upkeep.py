"""Looking after a database: checks, backups, compaction, keys and grants."""

import os
import warnings
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from encdb import storage
from encdb.crypto.keys import Key
from encdb.database.export import export
from encdb.database.extracting import require_scheme
from encdb.database.reading import Reading, Where, parse_filter
from encdb.engine.blocks import split_names
from encdb.engine.check import check
from encdb.engine.keyed import KeyedSnapshot
from encdb.engine.records import Extras
from encdb.engine.root import FORMAT
from encdb.engine.writes import Write
from encdb.errors import StorageError
from encdb.inputs import checked_ids
from encdb.results import Id


def require_key(key: Any) -> Key:
    if not isinstance(key, Key):
        raise TypeError(f"key must be an encdb.Key, not {type(key).__name__}; see Key.generate and Key.load")
    return key


def _stats(snapshot: KeyedSnapshot) -> dict[str, Any]:
    settings, sizes, tables = snapshot.settings, snapshot.blocks.store.sizes(), snapshot.tables
    index = [name for kind in ("tree", "leaves") for name in tables["host_" * settings.hosted + kind].names()]
    index += split_names(snapshot.groups.values[:, 48:].tobytes())
    extractor = None
    if snapshot.extractor_state:
        from encdb.extractors.base import parse_state

        extractor = parse_state(snapshot.extractor_state)["name"]
    return {
        "records": snapshot.count,
        "images": snapshot.private["images"],
        "dim": settings.dim,
        "metric": settings.metric,
        "scheme": settings.scheme,
        "epsilon": settings.epsilon if settings.hosted else None,
        "code_bits": settings.host_bits if settings.hosted else settings.width,
        "extractor": extractor,
        "version": snapshot.version,
        "format": FORMAT,
        "leaves": int(np.count_nonzero(snapshot.tree.level == 0)),
        "depth": int(snapshot.tree.level.max(initial=-1)) + 1,
        "probes": snapshot.private["probes"],
        "host_probes": snapshot.shared["probes"],
        "blocks": len(sizes),
        "bytes": sum(sizes.values()) + len(snapshot.raw),
        "index_bytes": sum(sizes.get(name, 0) for name in index),
    }


class Upkeep(Reading):
    def check(self) -> None:
        """Read and verify every block, and that the index agrees with the records. Raises `IntegrityError`."""
        self._owner.read_pinned(check)

    def stats(self) -> dict[str, Any]:
        """Settings, counts and sizes. `probes` is the default, and None where searches are exact."""
        return self._owner.read_pinned(_stats)

    def backup(self, location: storage.Location, **store_options: Any) -> None:
        """Copy the latest version, still encrypted, to a new folder or URL, while others read and write."""
        from encdb.storage.copy import copy_store

        self._owner.ensure_open()
        with closing(storage.connect(location, create=True, **store_options)) as target:
            copy_store(self._owner.store, target)

    def compact(self) -> None:
        """Erase what was deleted, and shrink the file. Raises `BusyError` while another process has it open."""
        self._owner.write(Write.purge)
        self._owner.store.compact()

    def rotate(self, new_key: Key, *, scheme: str | None = None) -> None:
        """Encrypt everything anew under `new_key`, and optionally another scheme, in one commit.

        Save the new key first. Old trapdoors and grants stop working; old backups still open with the old key.
        """
        require_key(new_key).derive("rotate")  # a grant raises here

        def rotate(write: Write) -> KeyedSnapshot:
            settings = write.base.settings
            if scheme not in (None, settings.scheme):
                settings = replace(settings, scheme=str(scheme))
                if not settings.hosted:
                    settings = replace(settings, published=False, hash_only=False)
                settings.validate()
                require_scheme(self._extractor_of(write.base), settings.scheme)
            return write.rotate(new_key, settings)

        # Both keys serve meanwhile: other threads are reading, and a commit over a network may fail unconfirmed.
        self._owner.keys.insert(0, new_key)
        self._owner.write(rotate)
        self._owner.keys[:] = [new_key]
        try:
            self._owner.store.compact()
        except StorageError as error:  # raising would suggest that the old key is still the one to keep
            message = f"rotated, but blocks under the old key stay in the file until compact() succeeds: {error}"
            warnings.warn(message, stacklevel=2)

    def export(self, folder: str | os.PathLike[str], *, where: Where = None) -> int:
        """Write the records unencrypted to a new folder, and return how many."""
        return self._owner.read_pinned(export, folder, parse_filter(where))

    def grant(self, role: str) -> Key:
        """A key for this database alone, which cannot write. "search" opens no images; "read" opens everything."""
        return self._owner.latest().ring.grant(role)

    def image_keys(self, ids: Iterable[Id]) -> dict[Any, bytes]:
        """The keys of just these records' images, for `hit.image(key=)` under a search grant."""

        def read(snapshot: KeyedSnapshot, named: np.ndarray) -> dict[Any, bytes]:
            keys = {}
            for name, extras in zip(named.tolist(), snapshot.get(named, vectors=False).extras, strict=True):
                if (image := Extras.parse(extras).image) is None:
                    raise KeyError(f"record {name!r} has no image")
                keys[name] = snapshot.ring.image_key(image[0])
            return keys

        return self._owner.read(read, checked_ids(ids, distinct=False))
