"""A whole query in one kernel call: down the tree, across the leaves' codes, then rerank the short list."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import float32, float64, int8, int32, int64, uint8, uint32
from numba.extending import register_jitable

from encdb.index.codes import LANES, tabulate
from encdb.index.descent import DEFAULT_TAPER, TREE, descend, quantise, remeasure, work_size
from encdb.index.jit import kernel, routine
from encdb.index.layout import LINE
from encdb.index.leaves import detail_of, finish_counts, leaves_work_size, list_slabs, refine_list, scan_leaves
from encdb.index.rerank import rank, screen
from encdb.index.select import LARGEST, SLACK, count_within, gather, list_scanned, pad, rough_bound, trim
from encdb.index.simd import at, pointer, prefetch, record, retype
from encdb.index.space import COSINE, IP, project
from encdb.index.view import HAMMING, NEEDS, PROTECTED, SIGNATURE, VIEW, ask, find_slots

_MISSING, _CRAMPED, _WIDER = -1, -2, -3
_WIDENING = 4
_BLUR, _MOST_BLURRED = 3.0, 256
_SCORES_PER_LEAF = 256  # room is made for so many, and doubled if the leaves are larger


@routine
def _beam_for(view: Any, probes: int) -> int:
    share = 0.27 if view.metric >= PROTECTED else 0.75 if view.taper == DEFAULT_TAPER else 0.6
    return max(int(probes * share) + 2, 8) if probes > 2 else probes


@routine
def _scanned_for(bits: int, k: int, leaves: int) -> int:
    """How many rows go from the scan to be refined. Longer codes need fewer."""
    return int(k + math.sqrt(k / bits) * (30 * math.sqrt(leaves + 8) + leaves))


@register_jitable
def depth_for(metric: int, bits: int, k: int, probes: int) -> int:
    """The most rows to rerank. A host's global codes, which have no details, need many more."""
    if metric == HAMMING:
        return k
    if metric == PROTECTED:
        return int(2 * k + math.sqrt(k * probes) * 4100 / min(bits, 700))
    return int(k + 1 + 4.7 * math.sqrt(k * (probes + 8) / bits))


@routine
def _too_narrow(
    view: Any, bases: Any, count: int, places: Any, found: Any, values: Any, short: int, kth: float
) -> bool:
    """Whether leaves beyond those scanned may hold hits: the farther ones gave many, or lie close to the hits."""
    mean, farthest, outer, hits = 0.0, 0.0, 0, 0
    for n in range(count):
        mean, farthest = mean + bases[n] / count, max(farthest, bases[n])
    for i in range(short):
        hits += values[i] <= kth
        place = places[found[i] // LANES]
        outer += (values[i] <= kth) & (bases[max(place, ~place)] > mean)
    clearance = min(1.5, 1.2 + 3 / math.sqrt(count))  # in squared distance; a few leaves say less about the rest
    return 4 * outer > hits or (view.metric <= COSINE and farthest < clearance * kth)


@routine
def _prepare(view: Any, query: Any, point: Any, coded: Any) -> None:
    """A query as a point for the tree, and for a host also as the codes see it."""
    if view.metric <= IP:
        project(view.space, query, view.metric == IP, point)
        return
    for i in range(view.dim):  # a host's query is `dim` float64 values and a code
        point[i] = retype(query, float64)[i]
    code = retype(at(query, 2 * view.dim), uint8)
    for i in range(view.bits):
        coded[i] = 2 * (code[i >> 3] >> (i & 7) & 1) - 1.0


@routine
def _rank_by_codes(found: Any, values: Any, count: int, k: int, answer: Any) -> None:
    """An insertion sort: this ranking exists for comparison with its paper."""
    distances, slots = retype(answer, float64), at(answer, k)
    for end in range(count):
        i = end
        while i and distances[i - 1] > values[end]:
            distances[i], slots[i] = distances[i - 1], slots[i - 1]
            i -= 1
        distances[i], slots[i] = values[end], found[end]


@routine
def _sift_rows(view: Any, query: Any, forms: Any, chosen: Any, k: int, probes: int, room: Any, capacity: int) -> int:
    """Scan the chosen leaves and refine the best rows. Leaves the short list in `room`, and returns its length."""
    (point, tabled, form, spare), (count, leaves, bases), (scores, values, found, slabs) = forms, chosen, room
    plain, bits, nearest = view.metric <= IP, view.bits, LARGEST
    for n in range(count):
        nearest = min(nearest, bases[n])
    slab_list = slabs, retype(at(slabs, capacity // 4), float32), at(slabs, capacity // 2), at(slabs, capacity // 4 * 3)
    read = list_slabs(view, leaves, bases, count, slab_list)
    scan_leaves(view, point, tabled, leaves, slab_list, read, spare, scores)
    depth, refined = depth_for(view.metric, bits + view.unscanned, k, probes), plain or view.unscanned > 0
    wanted = max(depth, _scanned_for(bits, k, count)) if plain else depth + depth * refined
    # Codes cannot tell apart rows that lie within their error of the query, such as near copies: all go on.
    blur = float32(_BLUR * nearest / math.sqrt(bits) if view.metric <= COSINE and view.group_slots else -np.inf)
    short = list_scanned(scores, read, wanted, blur, values, found)
    short = gather(scores, short, 2 * wanted + _MOST_BLURRED * (blur > 0) if refined else wanted, values, found)
    if plain:
        refine_list(view, point, form, leaves, slab_list, found, values, short, spare)
    elif refined:
        finish_counts(view, retype(at(query, 2 * view.dim + bits // 32), uint32), slabs, found, values, short)
    pad(values, short)
    depth = min(max(depth, count_within(values, short, blur)), depth + _MOST_BLURRED)
    short = trim(values, found, short, depth, scores)
    if view.handicaps and probes < record(view.tree, TREE).leaves:
        pad(values, short)
        kth = rough_bound(values, short, k, scores)
        if _too_narrow(view, bases, count, slab_list[2], found, values, short, kth):
            return _WIDER
    return short


@routine
def _answer(view: Any, query: Any, k: int, probes: int, answer: Any, needs: int, work: Any, capacity: int) -> int:
    """Answer one query with its number of hits, or say why not. `work` has room for `capacity` scores."""
    tree, bits = record(view.tree, TREE), view.bits
    scores, values = work, at(work, capacity)
    found, slabs = retype(at(work, 2 * capacity), int32), retype(at(work, 3 * capacity), int32)
    exact = retype(at(work, 4 * capacity), float64)
    point = retype(at(exact, max(view.stride, 2 * view.dim)), float32)
    coded = point if view.metric <= IP else at(point, tree.width + view.dim)
    _prepare(view, query, point, coded)
    tabled = tabulate(coded, bits, retype(at(coded, bits), uint8))
    form = quantise(point, tree.width, retype(at(coded, 3 * bits), int8))
    spare, pull, more = at(coded, 3 * bits + tree.width), float32(view.metric <= COSINE), probes < tree.leaves
    taper, beam = view.taper if pull and more else 0, _beam_for(view, probes) if more else probes
    chosen = descend(view.tree, point, form, tabled, pull, beam, probes, taper, at(spare, leaves_work_size(bits)))
    (count, leaves, bases), size, leaf_spans, rows = chosen, 0, pointer(view.leaf_spans, int32), retype(scores, uint32)
    if view.metric == IP:
        remeasure(view.tree, point, leaves, bases, count)
    for n in range(count):
        if leaf_spans[2 * leaves[n]] < 0:
            ask(view, needs, leaves, count, rows, int64(0))
            return _MISSING
        size += leaf_spans[2 * leaves[n] + 1]
    if size < k and more and not view.strict:
        return _WIDER
    if (size + LANES * count) * 5 // 4 + SLACK > capacity:
        return _CRAMPED
    forms, room = (point, tabled, form, spare), (scores, values, found, slabs)
    short = _sift_rows(view, query, forms, chosen, k, probes, room, capacity)
    if short == _WIDER:
        return _WIDER
    for i in range(short):
        rows[i] = retype(detail_of(view, slabs, found[i]), uint32)[0]
    if not view.group_slots:
        for i in range(short):
            answer[i] = rows[i]
        return short
    if not find_slots(view, rows, short, found):
        ask(view, needs, leaves, count, rows, short)
        return _MISSING
    hits = min(k, short)
    if view.metric == HAMMING:
        _rank_by_codes(found, values, hits, k, answer)
        return hits
    if view.metric == PROTECTED:
        short = screen(view, point, found, short, hits, scores, values, retype(slabs, float32))
    for i in range(short):  # finding a row's page takes longer than reading it
        prefetch(pointer(view.vectors, float32), found[i] * view.stride)
    rank(view, query, found, short, k, view.metric == PROTECTED, answer, exact, retype(values, float64))
    return hits


@kernel
def _search(address: int, queries: Any, floats: int, order: Any, k: int, probes: int, answers: Any, needs: int) -> int:
    """Answer the queries that `order` lists and that are not answered yet. Returns how many missed the cache.

    A row of `answers` is `k` distances, their slots, their ids if those are integers, and a state; or, where the view
    has no vectors, the row numbers of the short list and a state. That is 0 at first, the number of hits once
    answered, and between those minus the probes needed. The search stops at the first miss, or with the address of
    `NEEDS`, when those are half full.
    """
    view, lists = record(address, VIEW), record(needs, NEEDS)
    tree, width = record(view.tree, TREE), answers[1] // (2 * queries[1] // floats)
    picks, count = pointer(order[0], int64), order[1] // 8
    forms = 2 * max(view.stride, 2 * view.dim) + view.dim + 2 * tree.width + 3 * view.bits
    fixed = forms + leaves_work_size(view.bits) + work_size(view.tree)
    work, capacity, left = np.empty(0, np.float32), 0, 0
    for turn in range(count):
        q, following = picks[turn], picks[min(turn + 1, count - 1)]
        query, answer = at(pointer(queries[0], float32), q * floats), at(pointer(answers[0], int64), q * width)
        for i in range(0, floats, LINE // 4):
            prefetch(pointer(queries[0], float32), following * floats + i)
        prefetch(pointer(answers[0], int64), following * width + width - 1)
        state = answer[width - 1]
        wanted, scores = -state if state else probes, 0
        while state <= 0:
            scores = max(scores, _SCORES_PER_LEAF * (min(wanted, tree.leaves) + 16))
            if capacity < scores:
                work, capacity = np.empty(4 * scores + fixed, np.float32), scores
            hits = _answer(view, query, k, wanted, answer, needs, at(work, 0), capacity)
            state = answer[width - 1] = hits if hits > 0 else -wanted
            if hits == _CRAMPED:
                scores = 2 * capacity
            elif hits == _WIDER:
                wanted *= _WIDENING
            elif hits <= 0:
                left += 1
                if not needs or 2 * lists.leaves > lists.most_leaves or 2 * lists.groups > lists.most_groups:
                    return left
                break
    return left


@cache
def compiled() -> Callable[[int, Any, int, Any, int, int, Any, int], int]:
    """`_search` without numba's dispatch, for any contiguous memory. Queries are float32, the rest int64."""
    return _search.compile(SIGNATURE)
