"""The keyless side: ranking trapdoors against protected rows, and extracting features from scrambled images."""

import os
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from encdb import storage
from encdb.engine.hosted import Hosted, doubt_epochs
from encdb.errors import ExtractorError, IntegrityError, TrapdoorError
from encdb.inputs import search_sizes, whole_number
from encdb.lazy import cached_property
from encdb.reply import Replies, Reply
from encdb.trapdoor import Queries, Trapdoor, Trapdoors


class Host:
    """Answers `lwe` and `aspe` trapdoors with no key, from a folder, a bucket or an `encdb serve` URL.

    A trapdoor lets it open the index, and never a record or an image. `model` is a file from `encdb train`.
    """

    def __init__(
        self,
        location: storage.Location,
        *,
        model: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        **store_options: Any,
    ) -> None:
        self._model_path = model
        self._served = storage.url_scheme(location) in ("http", "https")
        self._backend: Any
        if self._served:
            from encdb.client import RemoteHost

            self._backend = RemoteHost(os.fspath(location), **store_options)
        else:
            self._backend = Hosted.connect(storage.connect(location, **store_options), cache_bytes)

    def _answer(self, queries: Queries, k: int, probes: int | None, exact: bool, threads: int | None) -> list[Any]:
        k, probes = search_sizes(k, probes)
        ticket, protected = queries.for_host()
        try:
            if not self._served:
                return list(self._backend.rank(ticket, protected, k, probes, exact, threads))
            envelopes = Replies.from_bytes(self._backend.search(queries.to_bytes(), k, probes, exact)).envelopes
        except TrapdoorError:
            doubt_epochs()
            raise
        if len(envelopes) != len(protected) or max(map(len, envelopes), default=0) > k:
            raise IntegrityError("the host's reply does not fit the request")
        return envelopes

    def search(self, trapdoor: Trapdoor, k: int = 10, *, probes: int | None = None, exact: bool = False) -> Reply:
        """The `k` nearest records, sealed. `probes` and `exact` are as in `Database.search`."""
        if not isinstance(trapdoor, Trapdoor):
            raise TypeError(f"a host takes a Trapdoor from db.trapdoor(query), not {type(trapdoor).__name__}")
        return Reply(self._answer(trapdoor, k, probes, exact, 1))

    def search_many(
        self,
        trapdoors: Trapdoors | Iterable[Trapdoor],
        k: int = 10,
        *,
        probes: int | None = None,
        exact: bool = False,
        threads: int | None = None,
    ) -> Replies:
        """`search` for each trapdoor, on `threads` threads or else on every core."""
        if not isinstance(trapdoors, Trapdoors):
            return Replies([self.search(each, k, probes=probes, exact=exact).envelopes[0] for each in trapdoors])
        threads = None if threads is None else whole_number(threads, "threads")
        return Replies(self._answer(trapdoors, k, probes, exact, threads))

    @cached_property
    def _model(self) -> Any:
        if self._model_path is None:
            raise ExtractorError("this host has no model to extract features with; give it model=PATH")
        from encdb.extractors.scrambled import HostModel

        return HostModel.load(self._model_path)

    def extract(self, scrambled: np.ndarray | list[np.ndarray]) -> np.ndarray:
        """The vector (dim,) of one scrambled image, or the vectors (n, dim) of a list. It stores nothing."""
        if not self._served:
            return np.asarray(self._model.extract(scrambled))
        single = isinstance(scrambled, np.ndarray) and scrambled.ndim != 4
        vectors: np.ndarray = self._backend.extract([scrambled] if single else scrambled)
        return vectors[0] if single else vectors

    def close(self) -> None:
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
