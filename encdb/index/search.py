"""A whole query in one kernel call: down the tree, across the leaves' codes, then rerank the short list.

The kernel reads caches that may lack a leaf or a group of rows. It then lists what the query needs and moves on,
and the caller loads that and calls again.
"""

from typing import Any

import numpy as np
from numba import float32, float64, int8, int32, int64, uint8, uint32
from numba.extending import register_jitable

from encdb.index.beam import DEFAULT_TAPER, TREE, descend, quantise, remeasure, work_size
from encdb.index.codes import LANES
from encdb.index.jit import kernel, routine
from encdb.index.layout import structure
from encdb.index.leaves import detail_of, finish_counts, list_slabs, refine_list, scan_leaves
from encdb.index.rerank import rerank, screen, square
from encdb.index.select import LARGEST, SLACK, count_within, gather, pad, rough_bound, trim
from encdb.index.simd import at, pointer, prefetch, record, retype
from encdb.index.space import COSINE, IP, project

# Beside the plain metrics: a host's ranking by products of ciphertexts, and by codes alone.
PROTECTED, HAMMING = 3, 4
VIEW = structure(
    "metric dim stride bits unscanned space tree"  # `space` is unused by a host, whose queries come as points
    " leaf_spans slabs details detail_stride"  # each leaf's first slab and size, or -1; see `codes.pack`
    " group_rows group_slots vectors"  # rows to a group; each group's first slot, or -1; the vectors by slot
    " sketches sketch_stride"  # a host's vectors in bytes, by slot; see `rerank.screen`
    " listed listed_rows"  # with no tree, the rows to rank
    " taper"  # see `descend`
    " handicaps"  # of a filtered search's leaves (see `Tree.pack`), which scans more while those may hold hits
    " strict"  # never scan more to find k rows
)
# Two lists of int64, of leaves and of groups, each with its length and a limit that only the first query may pass.
NEEDS = structure("leaves most_leaves leaf_list groups most_groups group_list")
_MISSING, _CRAMPED, _WIDER = -1, -2, -3
_WIDENING = 4
_BLUR, _MOST_BLURRED = 3.0, 256
_SCORES_PER_LEAF = 208  # room is made for so many, and doubled if the leaves are larger


@routine
def _beam_for(view: Any, probes: int) -> int:
    share = 0.35 if view.metric >= PROTECTED else 0.75 if view.taper == DEFAULT_TAPER else 0.5
    return max(int(probes * share) + 2, 8) if probes > 2 else probes


@routine
def _scanned_for(bits: int, k: int, leaves: int) -> int:
    """How many rows go from the scan to be refined. Longer codes need fewer."""
    return int(k + (k * (leaves + 8)) ** 0.5 * 40 / bits**0.5)


@register_jitable
def depth_for(metric: int, bits: int, k: int, probes: int) -> int:
    """The most rows to rerank. A host's global codes, which have no details, need many more."""
    if metric == HAMMING:
        return k
    if metric == PROTECTED:
        return int(2 * k + (k * probes) ** 0.5 * 3400 / min(bits, 700))
    return int(k + 1 + (k * (probes + 8)) ** 0.5 * 4.7 / bits**0.5)


@routine
def _too_narrow(view: Any, bases: Any, count: int, slabs: Any, found: Any, values: Any, short: int, kth: float) -> bool:
    """Whether leaves beyond those scanned may hold hits: the farther ones gave many, or lie close to the hits."""
    mean, farthest, outer, hits = 0.0, 0.0, 0, 0
    for n in range(count):
        mean, farthest = mean + bases[n] / count, max(farthest, bases[n])
    for i in range(short):
        hits += values[i] <= kth
        outer += (values[i] <= kth) & (bases[slabs[2 * (found[i] // LANES) + 1]] > mean)
    clearance = min(1.5, 1.2 + 3 / count**0.5)  # in squared distance; a few leaves say less about the rest
    return 4 * outer > hits or (view.metric <= COSINE and farthest < clearance * kth)


@routine
def _ask(view: Any, address: int, leaves: Any, leaf_count: int, rows: Any, row_count: int) -> None:
    """List all that a query needs, cached or not, so that loading it cannot evict the rest."""
    if not address:
        return
    needs = record(address, NEEDS)
    fits = needs.leaves + leaf_count <= needs.most_leaves and needs.groups + row_count <= needs.most_groups
    if fits or needs.leaves + needs.groups == 0:
        for i in range(leaf_count):
            pointer(needs.leaf_list, int64)[needs.leaves + i] = leaves[i]
        needs.leaves += leaf_count
        groups = pointer(needs.group_list, int64)
        for i in range(row_count):
            groups[needs.groups] = rows[i] // view.group_rows
            needs.groups += i == 0 or groups[needs.groups] != groups[needs.groups - 1]


@routine
def _prepare(view: Any, query: Any, exact: Any, point: Any, coded: Any) -> None:
    """A query's three forms: in float64 for reranking, as a point for the tree, and as the codes see it."""
    if view.metric <= IP:
        for i in range(view.stride):
            exact[i] = query[i] if i < view.dim else 0
        if not view.listed:
            project(view.space, query, view.metric == IP, point)
            for i in range(view.bits):
                coded[i] = point[i]
        return
    # A host's query is `dim` float64 values and a code. A row is two float32 halves that sum to its ciphertext.
    for i in range(view.dim):
        exact[i] = exact[view.dim + i] = retype(query, float64)[i]
    if view.listed:
        return
    for i in range(view.dim):
        point[i] = exact[i]
    code = retype(at(query, 2 * view.dim), uint8)
    for i in range(view.bits):
        coded[i] = 2 * (code[i >> 3] >> (i & 7) & 1) - 1.0


@routine
def _rank(view: Any, exact: Any, found: Any, values: Any, count: int, k: int, slots: Any, distances: Any) -> None:
    """Order the best `k` of the short list, whose rows are in the slots `found`."""
    if view.metric == HAMMING:
        for end in range(k):  # an insertion sort: this ranking exists for comparison with its paper
            i = end
            while i and distances[i - 1] > values[end]:
                distances[i], slots[i] = distances[i - 1], slots[i - 1]
                i -= 1
            distances[i], slots[i] = values[end], found[end]
        return
    size = view.dim if view.metric == PROTECTED and not view.listed else view.stride
    while True:
        rerank(view, exact, size, found, count, k, distances, slots)
        if size == view.stride:
            return
        best = at(pointer(view.vectors, float32), slots[0] * view.stride)
        if 2.0**-16 * np.sqrt(square(exact, size) * square(best, size)) < distances[k - 1] - distances[0]:
            return  # the first halves resolve these rows
        size = view.stride


@routine
def _answer(
    view: Any, query: Any, k: int, probes: int, answer: Any, listing: bool, needs: int, work: Any, room: np.ndarray
) -> int:
    """Answer one query with its number of hits, or say why not."""
    tree = record(view.tree, TREE)
    exact, point = retype(at(work, 0), float64), at(work, 2 * max(view.stride, 2 * view.dim))
    coded = at(point, tree.width)
    _prepare(view, query, exact, point, coded)
    capacity = len(room) // 4
    scores, values = at(room, 0), at(room, capacity)
    found, slabs = retype(at(room, 2 * capacity), int32), retype(at(room, 3 * capacity), int32)
    leaves, count, rows, short = found, 0, pointer(view.listed_rows, uint32), view.listed
    if not short:
        plain, leaf_spans, bits = view.metric <= IP, pointer(view.leaf_spans, int32), view.bits
        bytewise = retype(at(coded, bits), int8)
        spare = at(coded, bits + tree.width)
        form, pull = quantise(point, tree.width, bytewise), float32(view.metric <= COSINE)
        more = probes < tree.leaves
        taper = view.taper if pull and more else 0
        beam = _beam_for(view, probes) if more else probes
        count, leaves, bases = descend(view.tree, point, bytewise, form, pull, beam, probes, taper, at(spare, 5 * bits))
        if view.metric == IP:
            remeasure(view.tree, point, leaves, bases, count)
        size, nearest = 0, LARGEST
        for n in range(count):
            nearest = min(nearest, bases[n])
            if leaf_spans[2 * leaves[n]] < 0:
                _ask(view, needs, leaves, count, rows, short)
                return _MISSING
            size += leaf_spans[2 * leaves[n] + 1]
        if size < k and more and not view.strict:
            return _WIDER
        if size + LANES * count + SLACK > capacity:
            return _CRAMPED
        read = list_slabs(view, leaves, count, slabs)
        scan_leaves(view, coded, leaves, bases, slabs, read, spare, scores)
        depth, refined = depth_for(view.metric, bits + view.unscanned, k, probes), plain or view.unscanned > 0
        wanted = max(depth, _scanned_for(bits, k, count)) if plain else depth + 3 * depth // 2 * refined
        pad(scores, read * LANES)
        # Codes cannot tell apart rows that lie within their error of the query, such as near copies: all go on.
        blur = float32(_BLUR * nearest / bits**0.5 if pull and not listing else -np.inf)
        bound, most = rough_bound(scores, read * LANES, wanted, values), 2 * wanted if refined else wanted
        short = gather(scores, read * LANES, max(bound, blur), most + _MOST_BLURRED * (blur > bound), values, found)
        if plain:
            refine_list(view, point, bytewise, form, leaves, slabs, found, values, short, spare)
        elif refined:
            finish_counts(view, retype(at(query, 2 * view.dim + bits // 32), uint32), slabs, found, values, short)
        pad(values, short)
        short = trim(values, found, short, min(max(depth, count_within(values, short, blur)), depth + _MOST_BLURRED))
        if view.handicaps and more:
            pad(values, short)
            if _too_narrow(view, bases, count, slabs, found, values, short, rough_bound(values, short, k, scores)):
                return _WIDER
        rows = retype(scores, uint32)
        for i in range(short):
            rows[i] = retype(detail_of(view, slabs, found[i]), uint32)[0]
    if listing:
        for i in range(short):
            answer[i] = rows[i]
        return short
    for i in range(short):
        group = uint32(rows[i]) // uint32(view.group_rows)
        found[i] = pointer(view.group_slots, int32)[group]
        if found[i] < 0:
            _ask(view, needs, leaves, count, rows, short)
            return _MISSING
        found[i] += rows[i] - group * view.group_rows
        if view.metric <= IP and not view.listed:  # finding a row's page takes longer than reading it
            prefetch(pointer(view.vectors, float32), found[i] * view.stride)
    hits = min(k, short)
    if view.metric == PROTECTED and not view.listed:
        short = screen(view, point, found, short, hits, scores, values, retype(slabs, float32))
    _rank(view, exact, found, values, short, hits, answer, retype(at(answer, k), float64))
    return hits


@kernel
def search(address: int, queries: np.ndarray, k: int, probes: int, answers: np.ndarray, needs: int) -> int:
    """Answer the queries that are not answered yet. Returns how many missed the cache.

    A row of `answers` is `k` slots, their distances and a state; or, where the view has no vectors, the row numbers of
    the short list and a state. That is 0 at first, the number of hits once answered, and between those minus the
    probes needed. The search stops at the first miss, or with the address of `NEEDS`, when those are half full.
    """
    view, width, lists = record(address, VIEW), answers.shape[1], record(needs, NEEDS)
    tree = record(view.tree, TREE)
    fixed = 2 * max(view.stride, 2 * view.dim) + 2 * tree.width + 6 * view.bits
    work, room, left = np.empty(fixed + work_size(view.tree), np.float32), np.empty(0, np.float32), 0
    for q in range(len(queries)):
        query, answer, state = at(queries, q * queries.shape[1]), at(answers, q * width), answers[q, width - 1]
        wanted = -state if state else probes
        scores = 0
        while state <= 0:
            scores = max(scores, view.listed + _SCORES_PER_LEAF * (min(wanted, tree.leaves) + 16))
            if len(room) < 4 * scores:
                room = np.empty(4 * scores, np.float32)
            hits = _answer(view, query, k, wanted, answer, not view.group_slots, needs, work, room)
            state = answer[width - 1] = hits if hits > 0 else -wanted
            if hits == _CRAMPED:
                scores = len(room) // 2
            elif hits == _WIDER:
                wanted *= _WIDENING
            elif hits <= 0:
                left += 1
                if not needs or 2 * lists.leaves > lists.most_leaves or 2 * lists.groups > lists.most_groups:
                    return left
                break
    return left
