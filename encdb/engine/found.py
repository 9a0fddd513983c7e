"""The hits of a batch of queries, in arrays."""

from typing import NamedTuple

import numpy as np

from encdb.engine.cache import RowArena


class Found(NamedTuple):
    """Each query's hits, nearest first. Past a query's count, its row holds nothing of meaning."""

    ids: np.ndarray
    extras: np.ndarray | None
    distances: np.ndarray
    counts: np.ndarray

    @classmethod
    def read(cls, arena: RowArena | None, answers: np.ndarray) -> Found:
        """From the kernel's answers."""
        assert arena is not None
        k = answers.shape[1] // 3
        distances, slots = answers[:, :k].view(np.float64), answers[:, k : 2 * k]
        ids = answers[:, 2 * k : -1] if arena.numbered else arena.ids[slots]
        return cls(ids, None if arena.extras is None else arena.extras[slots], distances, answers[:, -1])

    def select(self, queries: np.ndarray | slice) -> Found:
        extras = None if self.extras is None else self.extras[queries]
        return Found(self.ids[queries], extras, self.distances[queries], self.counts[queries])

    def reorder(self, order: np.ndarray) -> Found:
        """Each query's hits at the positions in its row of `order`."""
        chosen = np.arange(len(order))[:, None], order
        extras = None if self.extras is None else self.extras[chosen]
        return Found(self.ids[chosen], extras, self.distances[chosen], np.minimum(self.counts, order.shape[1]))

    def within(self, limit: float | None) -> Found:
        if limit is None:
            return self
        near = (self.distances <= limit) & (np.arange(self.ids.shape[1]) < self.counts[:, None])
        return self.reorder((~near).argsort(axis=1, kind="stable"))._replace(counts=near.sum(axis=1))

    @classmethod
    def join(cls, parts: list[Found], axis: int = 0) -> Found:
        """More queries (axis 0), or more hits for the same queries (1)."""
        if len(parts) == 1:
            return parts[0]
        extras = None
        if any(part.extras is not None for part in parts):
            extras = np.concatenate(
                [np.empty(p.ids.shape, object) if p.extras is None else p.extras for p in parts], axis
            )
        counts = [part.counts for part in parts]
        return cls(
            np.concatenate([part.ids for part in parts], axis),
            extras,
            np.concatenate([part.distances for part in parts], axis),
            np.sum(counts, axis=0) if axis else np.concatenate(counts),
        )
