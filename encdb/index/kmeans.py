"""Recursive k-means, and the refinement that moves rows to nearby leaves."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import float32

from encdb.index.descent import squared_distance
from encdb.index.jit import kernel, parallel, routine, spans
from encdb.index.layout import padded
from encdb.index.simd import at, at_most, least, load, lowest_bit, splat, store, total
from encdb.index.space import Space

type Points = Callable[[np.ndarray], np.ndarray]
"""The points of some rows, made on demand so that a large load never holds them all."""

SAMPLE_PER_CLUSTER = 64
ITERATIONS = 8
CHUNK_FLOATS = 1 << 20
_UNRESOLVED = 1e-4  # of a point's squared distance from where it is measured: below it, float32 products cancel


def label_order(labels: np.ndarray) -> np.ndarray:
    """A stable argsort of int32 values, by numpy's vectorised sort. Its stable one is several times slower."""
    return np.sort(labels.astype(np.int64) << 32 | np.arange(len(labels))) & 0xFFFFFFFF


def groups_of(labels: np.ndarray) -> list[np.ndarray]:
    """The positions of each distinct label, in order of label."""
    order = label_order(labels)
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(order) else []


def nearest(points: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Each point's nearest centroid. A tie goes to the earlier one."""
    labels = np.zeros(len(points), np.int32)
    everyone = np.arange(len(centroids), dtype=np.int32)[None]
    _nearest_by_home(points, labels.copy(), centroids, everyone, labels)
    return labels


def recentre(points: np.ndarray, labels: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Move each centroid that has points to their mean, in place. Returns each one's count."""
    sums, counts = np.zeros(centroids.shape), np.zeros(len(centroids), np.int64)
    _accumulate(points, labels, sums, counts)
    np.divide(sums, counts[:, None], out=centroids, where=counts[:, None] > 0, casting="same_kind")
    return counts


def kmeans(points: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    centroids = points[rng.choice(len(points), k, replace=False)]
    iterations = min(ITERATIONS, k + 1)
    for turn in range(iterations):
        labels = nearest(points, centroids)
        counts = recentre(points, labels, centroids)
        if turn < iterations - 3 and len(starved := np.flatnonzero(counts * 8 * k < len(points))):
            # Those start again inside the crowded clusters.
            crowded = np.flatnonzero(counts[labels] * k >= len(points))
            centroids[starved] = points[rng.choice(crowded, len(starved))]
    return centroids


def likeness_order(points: np.ndarray, size: int) -> np.ndarray:
    """An order in which like points come together, about `size` at a time. It is rough, and quick."""
    points = padded(points, np.float32)
    centroids, sample = points[:: max(size, len(points) // 64)].copy(), points[::4].copy()
    recentre(sample, nearest(sample, centroids), centroids)
    return label_order(nearest(points, centroids))


def partition(points_of: Points, rows: np.ndarray, size: int, fanout: int, seed: int = 0) -> list[np.ndarray]:
    """Divide rows into clusters of about `size`, at most `fanout` ways at a time."""
    k = max(2, round(len(rows) / size))
    if k > fanout:
        k = min(fanout, round(k**0.5) * 2)
    rng = np.random.default_rng(seed)
    if len(rows) > 4 * k * SAMPLE_PER_CLUSTER:
        sample = points_of(rows[np.sort(rng.choice(len(rows), k * SAMPLE_PER_CLUSTER, replace=False))])
        centroids = kmeans(sample, k, rng)
        chunks = spans(len(rows), CHUNK_FLOATS // sample.shape[1])
        labels = np.concatenate(parallel(lambda s: nearest(points_of(rows[s]), centroids), chunks))
    else:
        points = points_of(rows)
        labels = nearest(points, kmeans(points, k, rng))
    clusters = [rows[group] for group in groups_of(labels)]
    if len(clusters) == 1:  # copies of one point, which only an arbitrary cut divides
        return np.array_split(rows, max(2, round(len(rows) / size)))

    def divide(cluster: np.ndarray) -> list[np.ndarray]:
        return [cluster] if len(cluster) < 2 * size else partition(points_of, cluster, size, fanout, seed + 1)

    threads = None if len(rows) > 64 * size else 1
    return [part for parts in parallel(divide, clusters, threads) for part in parts]


def reassign(
    space: Space, sources: np.ndarray, homes: np.ndarray, centroids: np.ndarray, candidates: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """One step of Lloyd's algorithm, in which a row of leaf h looks only at the leaves `candidates[h]`.

    Returns the rows' new leaves, and the mean point of each leaf; one with no row here keeps its centroid.
    """
    order = label_order(homes)
    labels = np.empty_like(homes)
    sums, counts = np.zeros(centroids.shape), np.zeros(len(centroids), np.int64)

    def step(span: slice) -> None:
        rows = order[span]
        points, found = space.points_at(sources[rows]), np.empty(len(rows), np.int32)
        _nearest_by_home(points, homes[rows], centroids, candidates, found)
        labels[rows] = found
        with lock:
            _accumulate(points, found, sums, counts)

    lock = threading.Lock()
    parallel(step, spans(len(order), CHUNK_FLOATS // 4 // space.width))
    means = centroids.copy()
    np.divide(sums, counts[:, None], out=means, where=counts[:, None] > 0, casting="same_kind")
    return labels, means


@kernel
def _accumulate(points: np.ndarray, labels: np.ndarray, sums: np.ndarray, counts: np.ndarray) -> None:
    for row in range(len(points)):
        counts[labels[row]] += 1
        target, point = at(sums, labels[row] * sums.shape[1]), at(points, row * points.shape[1])
        for i in range(points.shape[1]):
            target[i] += point[i]


@routine
def products(table: Any, lanes: int, step: int, start: Any, four: Any, width: int) -> tuple[Any, Any, Any, Any]:
    """`start` plus the products of each of `four` rows with the `lanes` vectors that lie transposed in a table."""
    a = b = c = d = start
    for i in range(width):
        column = load(table, step * i, lanes)
        a += column * four[0][i]
        b += column * four[1][i]
        c += column * four[2][i]
        d += column * four[3][i]
    return a, b, c, d


@routine
def _keep_best(scores: Any, first: int, best: Any, row: int) -> None:
    low = least(scores)
    if low < best[2 * row]:
        best[2 * row], best[2 * row + 1] = low, first + lowest_bit(at_most(scores, low))


@routine
def _assign(points: Any, count: int, centroids: np.ndarray, candidates: Any, k: int, labels: Any, work: Any) -> None:
    """Score four points against 16 transposed centroids at a time, both measured from a point among them."""
    width, padded = centroids.shape[1], (k + 15) // 16 * 16
    table, squares = at(work, 0), at(work, padded * width)
    shifted = at(squares, padded)
    best = at(shifted, 4 * width)
    four = shifted, at(shifted, width), at(shifted, 2 * width), at(shifted, 3 * width)
    origin = at(centroids, candidates[0] * width)
    for j in range(padded):
        centroid = at(centroids, candidates[min(j, k - 1)] * width)
        column = at(table, j // 16 * 16 * width + j % 16)
        for i in range(width):
            column[16 * i] = -2 * (centroid[i] - origin[i])
        squares[j] = squared_distance(centroid, origin, width)
    for start in range(0, count, 4):
        for row in range(4):
            point = at(points, min(start + row, count - 1) * width)
            sums = splat(0, float32, 16)
            for i in range(0, width, 16):
                gap = load(point, i, 16) - load(origin, i, 16)
                store(shifted, row * width + i, gap)
                sums += gap * gap
            best[2 * row], best[2 * row + 1], best[8 + row] = np.inf, 0, total(sums)
        for first in range(0, padded, 16):
            a, b, c, d = products(at(table, first * width), 16, 16, load(squares, first, 16), four, width)
            _keep_best(a, first, best, np.int64(0))
            _keep_best(b, first, best, np.int64(1))
            _keep_best(c, first, best, np.int64(2))
            _keep_best(d, first, best, np.int64(3))
        for row in range(min(4, count - start)):
            point, choice = at(points, (start + row) * width), int(best[2 * row + 1])
            if best[2 * row] + best[8 + row] < _UNRESOLVED * best[8 + row]:
                closest = np.inf
                for j in range(k):
                    distance = squared_distance(point, at(centroids, candidates[j] * width), width)
                    if distance < closest:
                        closest, choice = distance, j
            labels[start + row] = candidates[choice]


@kernel
def _nearest_by_home(
    points: np.ndarray, homes: np.ndarray, centroids: np.ndarray, candidates: np.ndarray, labels: np.ndarray
) -> None:
    width, k = points.shape[1], candidates.shape[1]
    work = np.empty((k + 20) * (width + 1), np.float32)
    start = 0
    for end in range(1, len(points) + 1):
        if end == len(points) or homes[end] != homes[start]:
            nearby = at(candidates, homes[start] * k)
            _assign(at(points, start * width), end - start, centroids, nearby, k, at(labels, start), work)
            start = end
