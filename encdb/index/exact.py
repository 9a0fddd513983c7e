"""Exact search: ranking all of some listed rows.

A *tile* of queries shares one pass over the rows in float32. That pass bounds its own rounding, and sets aside only
rows that cannot be among a query's nearest, so the answer is the one that measuring every row in float64 gives.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import float32, float64, int32, int64, uint32

from encdb.index.jit import kernel, routine
from encdb.index.kmeans import products
from encdb.index.rerank import WORK_FLOATS, rank, square
from encdb.index.select import SLACK, pad, rough_bound
from encdb.index.simd import SHORTS, at, at_most, load, minimum, pointer, record, register_bytes, retype, splat, store
from encdb.index.space import COSINE, L2
from encdb.index.view import PROTECTED, SIGNATURE, VIEW, ask, find_slots

TILE = 32  # the most queries in one
_GROUPS = 8  # for each hit. The best rows of so many groups of rows give a query's bound.
# Between these lengths no product overflows, and what underflows is less than the rounding.
_SHORTEST, _LONGEST = 2.0**-50, 2.0**50


@routine
def _tile_size() -> int:
    """`SHORTS` floats, which fill two registers."""
    return register_bytes() // 2


@routine
def _pays(view: Any, queries: int, k: int) -> bool:
    """Whether a tile is quicker than measuring every row."""
    return queries >= 4 and view.listed >= _GROUPS * k


@routine
def _weigh_rows(view: Any, slots: Any, size: int, terms: Any) -> bool:
    """Write each row's gain, offset and two doubts. Returns whether float32 can bound the scores of all.

    A row scores gain * product + offset, give or take the first doubt times the query's length, and the second.
    """
    rounding = (size + 16) * 2.0**-23  # twice the worst case of a sum of `size` products
    for i in range(view.listed):
        squared = square(at(pointer(view.vectors, float32), slots[i] * view.stride), size)
        length, term = np.sqrt(squared) + _SHORTEST, at(terms, 4 * i)
        if length >= _LONGEST or (view.metric == COSINE and length < 2**30 * _SHORTEST):
            return False
        gain, offset = (-2.0, squared) if view.metric == L2 else (-1 / length if view.metric == COSINE else -1.0, 0.0)
        term[0], term[1], term[2], term[3] = gain, offset, -gain * length * rounding, offset * rounding
    return True


@routine
def _fill_tile(view: Any, queries: Any, floats: int, picks: Any, count: int, size: int, tile: Any) -> bool:
    """Transpose some queries, and put their lengths after them. Returns whether float32 can bound their scores."""
    lanes, longest = _tile_size(), 0.0
    for lane in range(lanes):
        query, squared = at(queries, picks[min(lane, count - 1)] * floats), 0.0
        for i in range(view.dim):
            value = retype(query, float64)[i] if view.metric == PROTECTED else float64(query[i])
            tile[lanes * i + lane], squared = value, squared + value * value
        for i in range(view.dim, size):
            tile[lanes * i + lane] = 0
        tile[lanes * size + lane], longest = np.sqrt(squared) + _SHORTEST, max(longest, np.sqrt(squared))
    return longest < _LONGEST


@routine
def _bound_scores(view: Any, slots: Any, terms: Any, size: int, tile: Any, lows: Any, highs: Any, groups: int) -> None:
    """For each query, write the least that each row may score, and the most that the best row of each group may."""
    lanes, vectors, stride, group = _tile_size(), pointer(view.vectors, float32), view.stride, 0
    for i in range(groups):
        store(highs, i * lanes, splat(np.inf, float32, SHORTS))
    store(slots, view.listed, splat(slots[0], int32, 4))
    for first in range(0, view.listed, 4):
        a, b = at(vectors, slots[first] * stride), at(vectors, slots[first + 1] * stride)
        c, d = at(vectors, slots[first + 2] * stride), at(vectors, slots[first + 3] * stride)
        found = products(tile, SHORTS, lanes, splat(0, float32, SHORTS), (a, b, c, d), size)
        for row in range(first, min(first + 4, view.listed)):
            term = at(terms, 4 * row)
            scores = found[row - first] * term[0] + term[1]
            doubts = load(tile, lanes * size, SHORTS) * term[2] + term[3]
            store(lows, row * lanes, scores - doubts)
            store(highs, group * lanes, minimum(scores + doubts, load(highs, group * lanes, SHORTS)))
            group = group + 1 if group + 1 < groups else 0


@routine
def _list_contenders(slots: Any, count: int, k: int, lows: Any, highs: Any, pairs: Any) -> int:
    """Write the slot of each row that may be among some queries' nearest `k`, and a bit for each such query."""
    lanes, groups, size = _tile_size(), _GROUPS * k, 0
    column = retype(pairs, float32)
    for lane in range(lanes):
        for i in range(groups):
            column[i] = highs[i * lanes + lane]
        pad(column, groups)
        highs[lane] = rough_bound(column, groups, k, at(column, groups + SLACK))
    for row in range(count):
        queries = at_most(load(lows, row * lanes, SHORTS), load(highs, 0, SHORTS))
        pairs[2 * size], pairs[2 * size + 1] = slots[row], queries
        size += queries != 0
    return size


@routine
def _answer_all(view: Any, queries: Any, picks: Any, asked: int, k: int, answers: Any, slots: Any, work: Any) -> None:
    """`queries` is their address and the floats in each. See `_scan` for the size of `work`."""
    (vectors, floats), count, lanes, room = queries, view.listed, _tile_size(), view.listed + 2 * SLACK
    size = view.dim if view.metric == PROTECTED else view.stride  # a host's second halves are within the rounding
    exact, spare = retype(at(work, 0), float64), retype(at(work, 2 * view.stride), float64)
    chosen = retype(at(work, 2 * view.stride + WORK_FLOATS), int32)
    pairs, terms = at(chosen, room), retype(at(chosen, 3 * room), float32)
    lows, highs, tile = at(terms, 4 * room), at(terms, (4 + lanes) * room), at(terms, (4 + 2 * lanes) * room)
    tiled = _pays(view, asked, k) and _weigh_rows(view, slots, size, terms)
    for first in range(0, asked, lanes):
        some, contenders = min(lanes, asked - first), 0
        if tiled and _pays(view, some, k) and _fill_tile(view, vectors, floats, at(picks, first), some, size, tile):
            _bound_scores(view, slots, terms, size, tile, lows, highs, _GROUPS * k)
            contenders = _list_contenders(slots, count, k, lows, highs, pairs)
        for lane in range(some):
            q, short = picks[first + lane], 0
            for i in range(contenders):
                chosen[short] = pairs[2 * i]
                short += pairs[2 * i + 1] >> lane & 1
            rows, answer = chosen if short else at(slots, 0), at(answers, q * (3 * k + 1))
            rank(view, at(vectors, q * floats), rows, short or count, k, False, answer, exact, spare)
            answer[3 * k] = k


@kernel
def _scan(address: int, queries: Any, floats: int, order: Any, k: int, probes: int, answers: Any, needs: int) -> int:
    view, picks, asked, lanes = record(address, VIEW), pointer(order[0], int64), order[1] // 8, _tile_size()
    listed, slots = pointer(view.listed_rows, uint32), np.empty(view.listed + 4, np.int32)
    if not find_slots(view, listed, view.listed, at(slots, 0)):
        ask(view, needs, at(slots, 0), int64(0), listed, view.listed)
        return asked
    tiling = (7 + 2 * lanes) * (view.listed + 2 * SLACK) + lanes * (view.stride + 1) if _pays(view, asked, k) else 0
    work = np.empty(2 * view.stride + WORK_FLOATS + tiling, np.float32)
    _answer_all(view, (pointer(queries[0], float32), floats), picks, asked, k, pointer(answers[0], int64), slots, work)
    return 0


@cache
def compiled() -> Callable[[int, Any, int, Any, int, int, Any, int], int]:
    """As `search.compiled`, for a view with at least `k` listed rows."""
    return _scan.compile(SIGNATURE)
