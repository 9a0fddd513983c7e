"""Runs: sorted entries of a table, each a key with a fixed-size value or a mark that it was removed."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np


def ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """`arange(start, start + size)` for each pair, joined."""
    return np.repeat(starts + sizes - np.cumsum(sizes), sizes) + np.arange(sizes.sum())


def distinct(values: np.ndarray) -> np.ndarray:
    return counted(values)[0]


def counted(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values, ascending, and how often each occurs: `np.unique`, but quick for the one row of a write."""
    return (values, np.array([1])) if len(values) == 1 else np.unique(values, return_counts=True)


class Run(NamedTuple):
    keys: np.ndarray  # int64, ascending, distinct and not negative
    values: np.ndarray  # uint8 (entries, width)
    alive: np.ndarray  # bool

    @classmethod
    def empty(cls, width: int) -> Run:
        return cls(np.empty(0, np.int64), np.empty((0, width), np.uint8), np.empty(0, bool))

    @classmethod
    def of(cls, entries: Mapping[int, bytes | None], width: int) -> Run:
        keys, blank = sorted(entries), bytes(width)
        values = np.frombuffer(b"".join([entries[key] or blank for key in keys]), np.uint8).reshape(-1, width)
        return cls(np.array(keys, np.int64), values, np.array([entries[key] is not None for key in keys], bool))

    @classmethod
    def parse(cls, data: bytes | memoryview, width: int) -> Run:
        count = len(data) // (9 + width)
        values = np.frombuffer(data, np.uint8, count * width, 9 * count).reshape(count, width)
        return cls(np.frombuffer(data, "<i8", count), values, np.frombuffer(data, bool, count, 8 * count))

    @classmethod
    def join(cls, runs: Sequence[Run]) -> Run:
        """Runs whose keys do not overlap, in their order."""
        return runs[0] if len(runs) == 1 else cls(*map(np.concatenate, zip(*runs, strict=True)))

    @classmethod
    def merge(cls, runs: Sequence[Run]) -> Run:
        """One run in which, of equal keys, the latest run's entry stands."""
        runs = [run for run in runs if run.size] or runs[:1]
        if len(runs) == 1:
            return runs[0]
        joined = cls.join(runs)
        if len(runs) == 2 and runs[0].keys[-1] < runs[1].keys[0]:
            return joined
        order = joined.keys.argsort(kind="stable")
        keys = joined.keys[order]
        last = np.ones(len(keys), bool)
        last[:-1] = keys[1:] != keys[:-1]
        return joined.take(order[last])

    @property
    def size(self) -> int:
        return len(self.keys)

    def to_bytes(self, start: int = 0, end: int | None = None) -> bytes:
        return self.keys[start:end].tobytes() + self.alive[start:end].tobytes() + self.values[start:end].tobytes()

    def take(self, positions: np.ndarray) -> Run:
        return Run(self.keys[positions], self.values.take(positions, axis=0), self.alive[positions])

    def living(self) -> Run:
        return self if self.alive.all() else self.take(np.flatnonzero(self.alive))

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of `keys` are here, and at what positions."""
        if not self.size:
            return self.keys, self.keys
        positions = self.keys.searchsorted(keys)
        which = (self.keys.take(positions, mode="clip") == keys).nonzero()[0]
        return which, positions[which]

    def within(self, pages: np.ndarray, shift: int) -> Run:
        """The entries whose keys, shifted right, are among the ascending `pages`."""
        starts = self.keys.searchsorted(pages << shift)
        ends = self.keys.searchsorted(pages << shift | (1 << shift) - 1, "right")
        return self.take(ranges(starts, ends - starts))
