"""The key holder's API."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from encdb import storage
from encdb.crypto.keys import Key
from encdb.database.extracting import Extracting, make_extractor, require_scheme
from encdb.database.searching import Searching
from encdb.database.upkeep import Upkeep, require_key
from encdb.database.writing import Writing
from encdb.engine.keyed import KeyedSnapshot
from encdb.engine.owner import Owner
from encdb.engine.settings import LEAF_SIZE, Settings
from encdb.engine.versions import checked_cache_bytes
from encdb.errors import ExtractorError, RollbackError
from encdb.inputs import whole_number
from encdb.presets import PRESETS
from encdb.storage.base import Store

if TYPE_CHECKING:
    from encdb.extractors import Extractor


class Database(Searching, Writing, Extracting, Upkeep):
    """An open database, from `create` or `open`. Any number of threads and processes may use one at once."""


@contextmanager
def _closed_on_error(store: Store) -> Iterator[Store]:
    try:
        yield store
    except BaseException:
        store.close()
        raise


def create(
    location: storage.Location,
    key: Key,
    *,
    dim: int | None = None,
    metric: str | None = None,
    scheme: str | None = None,
    extractor: "str | Extractor | None" = None,  # noqa: UP037
    preset: str | None = None,
    model: str | os.PathLike[str] | None = None,
    published: bool = False,
    epsilon: float = 8.0,
    leaf_size: int = LEAF_SIZE,
    cache_bytes: int | None = None,
    **store_options: Any,
) -> Database:
    """Make a database at a path or URL: for vectors of `dim` values, or for images with an `extractor` or `preset`.

    `metric` is "cosine" (the default), "l2" or "ip". `scheme` is "sealed" (the default), or "lwe" or "aspe" so that
    a keyless `Host` can rank; `epsilon` is then the hash layer's budget for each bit. `model` is a file from
    `encdb train`. `published` searches as a preset's paper does, with one probe.
    """
    require_key(key).derive("create")  # a grant raises here
    if preset is not None and preset not in PRESETS:
        raise ValueError(f"preset must be one of {', '.join(PRESETS)}, not {preset!r}")
    chosen = PRESETS[preset] if preset else None
    made: Extractor | None = None
    if model is not None:
        from encdb.extractors import scrambled

        made = scrambled.from_model(model, key)
        if extractor is not None or (chosen and chosen.extractor != made.name):
            raise ValueError(f"{model} is a model for {made.name}, and cannot serve {preset or extractor}")
    elif extractor is not None:
        made = make_extractor(extractor)
    elif chosen:
        made = make_extractor(chosen.extractor, **chosen.options)
    if made and dim not in (None, made.dim):
        raise ValueError(f"{made.name} makes vectors of {made.dim} values, not {dim}; leave dim out")
    if made is None and dim is None:
        raise TypeError("create needs dim= for vectors, or extractor= or preset= for images")
    settings = Settings(
        dim=made.dim if made else whole_number(dim, "dim"),
        metric=metric or (chosen.metric if chosen else "cosine"),
        scheme=scheme or (chosen.scheme if chosen else "sealed"),
        epsilon=float(epsilon),
        leaf_size=whole_number(leaf_size, "leaf_size"),
        learned_bits=made.bits if made else 0,
        published=bool(published),
        hash_only=bool(published and chosen and chosen.hash_only),
    )
    settings.validate()
    cache_bytes = checked_cache_bytes(cache_bytes)
    require_scheme(made, settings.scheme)
    state = made.dump() if made else None
    with _closed_on_error(storage.connect(location, create=True, **store_options)) as store:
        owner = Owner(store, key, cache_bytes)
        owner.create(settings, state)
    db = Database(owner)
    if made and state:
        db._extractor = state, made
    return db


def open(
    location: storage.Location,
    key: Key,
    *,
    min_version: int | None = None,
    cache_bytes: int | None = None,
    weights: str | os.PathLike[str] | None = None,
    extractor: "Extractor | None" = None,  # noqa: UP037
    **store_options: Any,
) -> Database:
    """Open the database at a path or URL.

    Raises `RollbackError` if its version is below `min_version`. `cache_bytes` bounds the opened blocks kept in
    memory; the default is a quarter of the machine's. `weights` says where the extractor's weights are now, and
    `extractor` stands in for one that cannot be found by name.
    """
    require_key(key)
    with _closed_on_error(storage.connect(location, **store_options)) as store:
        owner = Owner(store, key, cache_bytes)
        latest = owner.latest()
        if min_version is not None and latest.version < whole_number(min_version, "min_version", least=0):
            raise RollbackError(f"{store.location} is at version {latest.version}, and was at {min_version} before")
        if store.remote:
            owner.read(KeyedSnapshot.preload)
        db = Database(owner, weights)
        if extractor is not None:
            if (state := owner.read(lambda snapshot: snapshot.extractor_state)) is None:
                raise ExtractorError(f"{store.location} has no extractor; give it one with reindex")
            made = make_extractor(extractor)
            made.load(state)
            db._extractor = state, made
        elif weights is not None and (restored := db.extractor):
            restored.verify()
    return db
