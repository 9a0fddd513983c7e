"""Answering one query with the arguments of the search before it, over a warm cache.

Python's share of the time is what counts here, so all that can be is worked out beforehand.
"""

from array import array
from typing import Any

import numpy as np

from encdb.engine.filters import Filter
from encdb.engine.searcher import Searcher

_ZERO = array("q", [0])

type Answer = tuple[list[Any], array[int], np.ndarray | None]
"""One query's ids, the bits of its float64 distances, and its extras."""


class Repeat:
    """`k`, `probes`, `exact` and `where` are as the caller gave them; `hits` and `leaves` are what they came to."""

    def __init__(
        self, k: int, probes: int | None, exact: bool, where: Filter | None, searcher: Searcher, hits: int, leaves: int
    ) -> None:
        self.k, self.probes, self.exact, self.where = k, probes, exact, where and where.key
        self._searcher, self._hits, self._leaves, self._search = searcher, hits, leaves, searcher.kernel
        self._width, self._distances, self._ids = 3 * hits + 1, slice(hits), slice(2 * hits, 3 * hits)

    def search(self, query: bytes, dim: int) -> Answer | None:
        """None if that would need anything loaded."""
        if (bound := self._searcher.bound) is None:
            return None
        answer, (view, arena) = _ZERO * self._width, bound
        if arena is None or self._search(view.address, query, dim, _ZERO, self._hits, self._leaves, answer, 0):
            return None
        if arena.numbered and arena.extras is None:
            return answer[self._ids].tolist(), answer[self._distances], None
        slots = np.frombuffer(answer, np.int64, self._hits, 8 * self._hits)
        return arena.ids[slots].tolist(), answer[self._distances], None if arena.extras is None else arena.extras[slots]
