"""The index's coordinates: vectors centred, scaled to about unit length, padded and randomly rotated.

A vector in these coordinates is a *point*. The rotation spreads its energy over all axes, which sign codes and
8-bit centroids both need.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numba import float32, float64

from encdb.index.jit import kernel, routine, summation
from encdb.index.layout import LINE, Layout, addresses, round_up, structure
from encdb.index.simd import at, exchange, load, pointer, prefetch, record, store
from encdb.lazy import cached_property

L2, COSINE, IP = 0, 1, 2
METRICS = {"l2": L2, "cosine": COSINE, "ip": IP}
ROUNDS = 3
# A point farther out than this is pulled in along its direction, so that scores stay finite in float32.
REACH = 2.0**30
SPACE = structure("dim width metric centre signs rounds", "shrink")
_BUTTERFLY = np.array([[-1 if lane >> bit & 1 else 1 for lane in range(16)] for bit in range(4)], np.float32).ravel()


def width_of(dim: int) -> int:
    """Coordinates in a point, and bits in its code."""
    return max(64, round_up(dim, 32))


@dataclass(frozen=True)
class Space:
    metric: str
    centre: np.ndarray  # float64 (dim,)
    scale: float
    signs: np.ndarray  # float32 (ROUNDS, width), each 1 or -1

    @classmethod
    def fit(cls, metric: str, sample: np.ndarray, signs: np.ndarray) -> Space:
        """The centre and scale of a sample of vectors, unmoved by outliers."""
        rows = sample.astype(np.float64)
        if metric == "cosine":
            rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        reach = np.linalg.norm(rows - np.median(rows, axis=0), axis=1)
        centre = rows[reach <= 4 * np.median(reach)].mean(axis=0)
        spread = np.linalg.norm(rows - centre, axis=1)
        spread = spread[spread > 1e-12 * np.linalg.norm(centre)]
        scale = np.sort(spread)[(len(spread) - 1) // 2] if len(spread) else np.linalg.norm(centre) or 1.0
        return cls(metric, centre, float(scale), signs)

    def drift(self, other: Space) -> float:
        """How far `other` lies from this space: its shift in units of its scale, or half their ratio's logarithm."""
        shift = float(np.linalg.norm(other.centre - self.centre)) / other.scale
        return max(shift, abs(np.log2(other.scale / self.scale)) / 2)

    @property
    def width(self) -> int:
        return int(self.signs.shape[1])

    def steps(self) -> tuple[Space, Space]:
        """This space without its rotation, which is most of a point's cost, and the rotation alone."""
        return replace(self, signs=self.signs[:0]), Space("l2", np.zeros(self.width), 1.0, self.signs)

    @cached_property
    def layout(self) -> Layout:
        return Layout(
            SPACE,
            dim=len(self.centre),
            width=self.width,
            metric=METRICS[self.metric],
            centre=self.centre,
            signs=self.signs,
            rounds=len(self.signs),
            shrink=1 / self.scale,
        )

    def points_at(self, sources: np.ndarray, *, queries: bool = False) -> np.ndarray:
        """The points of the float32 vectors at the addresses `sources`."""
        points = np.empty((len(sources), self.width), np.float32)
        _project_all(self.layout.address, sources, queries, points)
        return points

    def points(self, vectors: np.ndarray, *, queries: bool = False) -> np.ndarray:
        return self.points_at(addresses(vectors), queries=queries)


@routine
def _rotate(point: Any, width: int, signs: Any, rounds: int) -> None:
    """Rounds of sign flips and a Hadamard transform, on alternate ends if `width` is no power of two."""
    size = 16
    while 2 * size <= width:
        size *= 2
    half = width // 2
    norm = 1 / np.sqrt(size)
    for turn in range(rounds):
        for i in range(0, half, 16):
            low = load(point, i, 16) * load(signs, turn * width + i, 16)
            high = load(point, half + i, 16) * load(signs, turn * width + half + i, 16)
            if size < width:
                low, high = (low + high) * 0.5**0.5, (low - high) * 0.5**0.5
            store(point, i, low)
            store(point, half + i, high)
        part = at(point, (turn & 1) * (width - size))
        for i in range(0, size, 16):
            lanes = load(part, i, 16) * norm
            lanes = exchange(lanes, 1) + lanes * load(_BUTTERFLY, 0, 16)
            lanes = exchange(lanes, 2) + lanes * load(_BUTTERFLY, 16, 16)
            lanes = exchange(lanes, 4) + lanes * load(_BUTTERFLY, 32, 16)
            store(part, i, exchange(lanes, 8) + lanes * load(_BUTTERFLY, 48, 16))
        step = 16
        while step < size:
            for pair in range(0, size // 2, 16):
                i = pair + (pair & -step)
                low, high = load(part, i, 16), load(part, i + step, 16)
                store(part, i, low + high)
                store(part, i + step, low - high)
            step *= 2


@summation
def _shifted_square(vector: Any, gain: float, centre: Any, pull: float, dim: int) -> float:
    square = 0.0
    for i in range(dim):
        square += (vector[i] * gain - centre[i] * pull) ** 2
    return square


@routine
def project(address: int, vector: Any, query: bool, point: Any) -> None:
    space = record(address, SPACE)
    centre = pointer(space.centre, float64)
    gain, pull, shrink = 1.0, 1.0, space.shrink
    if query and space.metric == IP:  # only its direction matters, and the centre adds the same to every product
        pull, shrink = 0.0, 1.0
    if space.metric == COSINE or pull == 0:
        gain = 1 / np.sqrt(_shifted_square(vector, gain, centre, 0.0, space.dim) + 1e-300)
    if space.metric != COSINE or shrink > REACH / 2:
        shrink = min(shrink, REACH / np.sqrt(_shifted_square(vector, gain, centre, pull, space.dim)))
    for i in range(space.dim):
        point[i] = (vector[i] * gain - centre[i] * pull) * shrink
    for i in range(space.dim, space.width):
        point[i] = 0
    _rotate(point, space.width, pointer(space.signs, float32), space.rounds)


@kernel
def _project_all(space: int, sources: np.ndarray, queries: bool, points: np.ndarray) -> None:
    for i in range(len(sources)):
        coming = pointer(sources[min(i + 2, len(sources) - 1)], float32)
        for j in range(0, record(space, SPACE).dim, LINE // 4):
            prefetch(coming, j)
        project(space, pointer(sources[i], float32), queries, at(points, i * points.shape[1]))
