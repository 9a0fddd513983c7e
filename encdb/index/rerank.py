"""True distances, in float64, from a query to a list of cached rows."""

from typing import Any

import numpy as np
from numba import float32, float64, int32, int64, uint8

from encdb.index.jit import kernel, routine, summation
from encdb.index.layout import LINE, PREFETCH_BYTES, padded, round_up
from encdb.index.select import pad, rough_bound
from encdb.index.simd import (
    at,
    below,
    convert,
    count_bits,
    load,
    lowest_bit,
    pointer,
    prefetch,
    retype,
    splat,
    store,
    total,
)
from encdb.index.space import COSINE, L2, METRICS
from encdb.index.view import PROTECTED

_BLOCK = 64
WORK_FLOATS = 4 * _BLOCK  # that `rank` needs
_DOUBT = 4 / 12**0.5  # four standard deviations of rounding to whole steps


def sketch_bytes(size: int) -> int:
    return round_up(size + 4, LINE)


def sketches(rows: np.ndarray) -> np.ndarray:
    """Each row in bytes about 128, then their step as a float32."""
    count, size = rows.shape
    steps = np.maximum(np.abs(rows).max(axis=1, keepdims=True) / 127, np.finfo(np.float32).tiny)
    sketched = np.zeros((count, sketch_bytes(size)), np.uint8)
    sketched[:, :size], sketched[:, size : size + 4] = rows / steps + 128.5, steps.view(np.uint8)
    return sketched


@routine
def screen(view: Any, query: Any, slots: Any, count: int, k: int, lows: Any, highs: Any, work: Any) -> int:
    """Keep the rows whose sketches leave them a chance at the `k` largest products. Returns their number."""
    size, stride, stored = view.dim, view.sketch_stride, pointer(view.sketches, uint8)
    sums = squares = splat(0, float32, 16)
    for i in range(0, size, 16):
        sums += load(query, i, 16)
        squares += load(query, i, 16) * load(query, i, 16)
    middle, doubt, ahead = 128 * total(sums), _DOUBT * np.sqrt(total(squares)), PREFETCH_BYTES // stride + 1
    for i in range(-ahead, count):
        for j in range(0, stride, LINE):
            prefetch(stored, slots[min(i + ahead, count - 1)] * stride + j)
        if i >= 0:
            sketch, sums = at(stored, slots[i] * stride), splat(0, float32, 16)
            for j in range(0, size, 16):
                sums += convert(convert(load(sketch, j, 16), int32), float32) * load(query, j, 16)
            step, score = retype(at(sketch, size), float32)[0], middle - total(sums)
            lows[i], highs[i] = (score - doubt) * step, (score + doubt) * step
    pad(highs, count)
    bound, kept = rough_bound(highs, count, k, work), 0
    for i in range(count):
        slots[kept] = slots[i]
        kept += not lows[i] > bound
    return kept


@routine
def _measure(metric: int, query: Any, row: Any, coming: Any, size: int, length: float) -> float:
    """The distance in float64, squared under L2, while the `coming` row is fetched. `length` is the query's norm."""
    a = b = splat(0, float64, 8)
    if metric == L2:
        for i in range(0, size, 16):
            prefetch(coming, i)
            low = convert(load(row, i, 8), float64) - load(query, i, 8)
            high = convert(load(row, i + 8, 8), float64) - load(query, i + 8, 8)
            a += low * low
            b += high * high
        return total(a + b)
    c = d = a
    for i in range(0, size, 16):
        prefetch(coming, i)
        low, high = convert(load(row, i, 8), float64), convert(load(row, i + 8, 8), float64)
        a += low * load(query, i, 8)
        b += high * load(query, i + 8, 8)
        if metric == COSINE:
            c += low * low
            d += high * high
    if metric == COSINE:
        return min(2.0, max(0.0, 1 - total(a + b) / (length * np.sqrt(total(c + d)))))
    return -total(a + b)


@routine
def _sift_down(distances: Any, picks: Any, size: int, distance: float, pick: int) -> None:
    """Put an item in place of the top of a heap whose top is the farthest, and of equals the latest."""
    hole = 0
    while 2 * hole + 1 < size:
        child = 2 * hole + 1
        if child + 1 < size:
            left, right = distances[child], distances[child + 1]
            child += (right > left) | ((right == left) & (picks[child + 1] > picks[child]))
        if distances[child] < distance or (distances[child] == distance and picks[child] < pick):
            break
        distances[hole], picks[hole] = distances[child], picks[child]
        hole = child
    distances[hole], picks[hole] = distance, pick


@routine
def _order(values: Any, count: int, order: Any) -> None:
    """A stable argsort of up to 64 values, with no branch to mispredict: each one's rank is a count."""
    store(values, count, splat(np.inf, float64, 8))
    taken = 0
    for i in range(count):
        rank = 0
        for j in range(0, count, 8):
            rank += count_bits(below(load(values, j, 8), values[i]))
        rank += lowest_bit(~(taken >> rank))
        order[rank], taken = i, taken | 1 << rank


@routine
def _nearest(
    view: Any, query: Any, size: int, slots: Any, count: int, k: int, distances: Any, picks: Any, work: Any
) -> None:
    """The nearest `k` of `count` rows, nearest first, reading `size` floats of each. `k` is at most `count`."""
    vectors, length = pointer(view.vectors, float32), np.sqrt(square(query, size))
    ahead = PREFETCH_BYTES // 2 // (4 * size) + 1
    for i in range(min(ahead, count)):
        for j in range(0, size, LINE // 4):
            prefetch(vectors, slots[i] * view.stride + j)
    for i in range(k):
        distances[i], picks[i] = np.inf, count
    for first in range(0, count, _BLOCK):
        block = min(_BLOCK, count - first)
        for i in range(first, first + block):
            coming = at(vectors, slots[min(i + ahead, count - 1)] * view.stride)
            work[i - first] = _measure(view.metric, query, at(vectors, slots[i] * view.stride), coming, size, length)
        if block == count:
            order = retype(at(work, _BLOCK + 8), int32)
            _order(work, count, order)
            for i in range(k):
                distance, picks[i] = work[order[i]], slots[order[i]]
                distances[i] = np.sqrt(distance) if view.metric == L2 else distance
            return
        for i in range(block):
            if work[i] < distances[0]:
                _sift_down(distances, picks, k, work[i], first + i)
    for end in range(k - 1, -1, -1):
        distance, pick = distances[0], picks[0]
        _sift_down(distances, picks, end, distances[end], picks[end])
        distances[end], picks[end] = np.sqrt(distance) if view.metric == L2 else distance, slots[pick]


@routine
def rank(
    view: Any, query: Any, slots: Any, count: int, k: int, halves: bool, answer: Any, exact: Any, work: Any
) -> None:
    """Write the `answer` (see `search._search`) from a short list. `exact` is room for the query in float64.

    A host's row is two float32 halves that sum to its ciphertext. With `halves`, the first is tried alone.
    """
    if view.metric == PROTECTED:
        for i in range(view.dim):
            exact[i] = exact[view.dim + i] = retype(query, float64)[i]
    else:
        store(exact, view.stride - 16, splat(0, float64, 16))
        for i in range(view.dim):
            exact[i] = query[i]
    size, hits = view.dim if halves else view.stride, min(k, count)
    distances, picks = retype(answer, float64), at(answer, k)
    while True:
        _nearest(view, exact, size, slots, count, hits, distances, picks, work)
        if size == view.stride:
            break
        best = at(pointer(view.vectors, float32), picks[0] * view.stride)
        if 2.0**-16 * np.sqrt(square(exact, size) * square(best, size)) < distances[hits - 1] - distances[0]:
            break  # the first halves resolve these rows
        size = view.stride
    for i in range(hits if view.ids else 0):
        answer[2 * k + i] = pointer(view.ids, int64)[picks[i]]


@summation
def square(values: Any, size: int) -> float:
    result = 0.0
    for i in range(size):
        result += values[i] * values[i]
    return result


def exact_distances(metric: str, queries: np.ndarray, vectors: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The distance of each of `vectors` from its query: the first `sizes[0]` from the first query, and so on."""
    distances = np.empty(len(vectors))
    queries, vectors = padded(queries[: len(sizes)], np.float64), padded(vectors, np.float32)
    _measure_all(METRICS[metric], queries, vectors, sizes, distances)
    return np.sqrt(distances) if metric == "l2" else distances


@kernel
def _measure_all(metric: int, queries: np.ndarray, vectors: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> None:
    row, size = 0, vectors.shape[1]
    for q in range(len(sizes)):
        query = at(queries, q * size)
        length = np.sqrt(square(query, size))
        for _ in range(sizes[q]):
            out[row] = _measure(metric, query, at(vectors, row * size), at(vectors, row * size), size, length)
            row += 1
