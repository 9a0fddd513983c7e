"""Choosing the default `probes` from the database's own rows."""

from collections.abc import Callable
from functools import cache

import numpy as np

from encdb.engine.searcher import Searcher
from encdb.engine.snapshot import CALIBRATED_K
from encdb.index.rerank import exact_distances

EXACT_ROWS = 2048  # a database of up to this many rows is searched exactly
QUERIES = 400
# The promise is 0.95 of the nearest 10. These queries find themselves, and real ones lie farther from the rows, so
# the test is harder: at each k, this share of the row itself and its k nearest.
RECALLS = {0: 1.0, 10: 0.975, CALIBRATED_K: 0.955}
# With fewer probes, a row near its leaf's border may not find itself. A default search may use a third of them.
_FEWEST, _FEWEST_TAPERED = 16, 64
_STEP = 1.1
_MARGIN = 4  # true neighbours come from a search this many times wider than the one that is judged


class Calibration:
    """Measures the share of true neighbours that reach the short list, where the rerank cannot miss them."""

    def __init__(
        self,
        metric: str,
        plain: Searcher,
        leaves: int,
        rows: np.ndarray,
        queries: np.ndarray,
        vectors: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        self._metric, self._plain, self._leaves, self._queries, self._vectors = metric, plain, leaves, queries, vectors
        self._rows, self._width = rows, 0
        self._truth: dict[int, dict[int, set[int]]] = {}  # by k, then by query

    def _widen(self, probes: int) -> None:
        if self._width >= min(self._leaves, _MARGIN * probes):
            return
        self._width = max(256, 3 * _MARGIN * probes // 2)
        lists = self._plain.short_lists(self._queries, 2 * CALIBRATED_K, self._width)
        lists = [np.union1d(found, [row]) for found, row in zip(lists, self._rows, strict=True)]
        self._truth = {k: {} for k in RECALLS}
        step = max(1, (1 << 22) // (len(lists[0]) * self._queries.shape[1]))
        for first in range(0, len(lists), step):
            chunk = lists[first : first + step]
            sizes = np.array([len(rows) for rows in chunk])
            found = exact_distances(self._metric, self._queries[first:], self._vectors(np.concatenate(chunk)), sizes)
            for query, (rows, distances) in enumerate(zip(chunk, np.split(found, sizes.cumsum()), strict=False), first):
                for k, truth in self._truth.items():
                    nearest = rows[distances <= np.sort(distances)[min(k, len(rows) - 1)]]
                    if 4 * len(nearest) <= 3 * len(rows):  # among more ties than that, any short list is right
                        truth[query] = set(nearest.tolist())

    def _finds_rows(self, searcher: Searcher) -> bool:
        """Whether a row is to find itself. It need not have its own largest product, and a host's codes are noisy."""
        return searcher is self._plain and self._metric != "ip"

    def _passes(self, searcher: Searcher, queries: np.ndarray, probes: int) -> bool:
        self._widen(probes)
        short_lists = cache(lambda k: searcher.short_lists(queries, k, probes))
        for k, truth in self._truth.items():
            if not k and not self._finds_rows(searcher):
                continue
            lists = short_lists(k or 10)
            found = (len(nearest.intersection(lists[query].tolist())) for query, nearest in truth.items())
            if sum(min(k + 1, each) for each in found) < RECALLS[k] * (k + 1) * len(truth):
                return False
        return True

    def probes(self, searcher: Searcher, queries: np.ndarray, rows: int, before: int | None) -> int | None:
        """The fewest probes that pass, down to half of `before`; None if exact search costs about as much."""
        # Under inner products many queries share the same few answers, so the sample says less than its size suggests.
        margin = 2 if self._metric == "ip" else 1
        before = (before or 0) // margin
        fewest = _FEWEST_TAPERED if self._finds_rows(searcher) else _FEWEST
        failed, passed = max(fewest, before // 2), max(fewest, before)
        while not self._passes(searcher, queries, passed):
            failed, passed = passed, 2 * passed
            past_all = searcher is self._plain and passed > _MARGIN * self._leaves
            if past_all or searcher.depth(CALIBRATED_K, passed) > min(rows // 2, 1 << 15):
                return None
        while passed > _STEP * failed + 1:
            middle = round((failed * passed) ** 0.5)
            failed, passed = (failed, middle) if self._passes(searcher, queries, middle) else (middle, passed)
        return margin * passed
