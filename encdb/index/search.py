"""A whole query in one kernel call: down the tree, across the leaves' codes, then rerank the short list.

The kernel reads caches that may lack a leaf or a group of rows. It then lists what the query needs and moves on,
and the caller loads that and calls again.
"""

from typing import Any

import numpy as np
from numba import float32, float64, int8, int32, uint8, uint32
from numba.extending import register_jitable

from encdb.index.beam import TREE, descend, quantise, remeasure, work_size
from encdb.index.codes import LANES
from encdb.index.jit import kernel, routine
from encdb.index.layout import structure
from encdb.index.leaves import detail_of, finish_counts, list_slabs, refine_list, scan_leaves
from encdb.index.rerank import rerank, square
from encdb.index.select import SLACK, gather, pad, rough_bound, trim
from encdb.index.simd import at, pointer, record, retype
from encdb.index.space import COSINE, IP, project

# Beside the plain metrics: a host's ranking by products of ciphertexts, and by codes alone.
PROTECTED, HAMMING = 3, 4
VIEW = structure(
    "metric dim stride bits unscanned space tree"  # `space` is unused by a host, whose queries come as points
    " leaf_spans slabs details detail_stride"  # each leaf's first slab and size, or -1; see `codes.pack`
    " group_rows group_slots vectors"  # rows to a group; each group's first slot, or -1; the vectors by slot
    " listed listed_rows"  # with no tree, the rows to rank
    " taper"  # see `descend`
    " widen"  # scan more leaves for as long as they may hold hits
    " strict"  # never scan more to find k rows
)
_MISSING, _CRAMPED, _WIDER = -1, -2, -3
_CLEARANCE = 1.35  # of the farthest leaf scanned over the farthest hit, in squared distance
SCORES_AT_FIRST = 1 << 14


@routine
def _beam_for(probes: int) -> int:
    return max(probes // 2 + 2, 8) if probes > 2 else probes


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
        return int(2 * k + (k * probes) ** 0.5 * 2800 / min(bits, 700))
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
    return 4 * outer > hits or (view.metric <= COSINE and farthest < _CLEARANCE * kth)


@routine
def _ask(view: Any, needs: np.ndarray, leaves: Any, leaf_count: int, rows: Any, row_count: int) -> None:
    """List all that a query needs, cached or not, so that loading it cannot evict the rest.

    Each row of `needs` (leaves, then groups) is a count, a limit that only the first query may pass, and the list.
    """
    first = needs[0, 0] + needs[1, 0] == 0
    fits = needs[0, 0] + leaf_count <= needs[0, 1] and needs[1, 0] + row_count <= needs[1, 1]
    if needs.shape[1] > 2 and (first or fits):
        for i in range(leaf_count):
            needs[0, 2 + needs[0, 0] + i] = leaves[i]
        needs[0, 0] += leaf_count
        for i in range(row_count):
            needs[1, 2 + needs[1, 0]] = rows[i] // view.group_rows
            needs[1, 0] += i == 0 or needs[1, 2 + needs[1, 0]] != needs[1, 1 + needs[1, 0]]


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
def _answer(
    view: Any,
    query: Any,
    k: int,
    probes: int,
    slots: Any,
    distances: Any,
    listing: bool,
    needs: np.ndarray,
    work: np.ndarray,
    room: np.ndarray,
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
    if short > capacity:
        return _CRAMPED
    if not short:
        plain, leaf_spans, bits = view.metric <= IP, pointer(view.leaf_spans, int32), view.bits
        bytewise = retype(at(coded, bits), int8)
        spare = at(coded, bits + tree.width)
        form, pull = quantise(point, tree.width, bytewise), float32(view.metric <= COSINE)
        more = probes < tree.leaves
        taper = view.taper if pull and more else 0
        beam = _beam_for(probes + probes // 2 * (view.taper == 1)) if more else probes
        count, leaves, bases = descend(view.tree, point, bytewise, form, pull, beam, probes, taper, at(spare, 5 * bits))
        if view.metric == IP:
            remeasure(view.tree, point, leaves, bases, count)
        size = 0
        for n in range(count):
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
        wanted = max(depth, _scanned_for(bits, k, count)) if plain else depth + 2 * depth * refined
        pad(scores, read * LANES)
        bound = rough_bound(scores, read * LANES, wanted, values)
        short = gather(scores, read * LANES, bound, 2 * wanted if refined else wanted, values, found)
        if plain:
            refine_list(view, point, bytewise, form, leaves, slabs, found, values, short, spare)
        elif refined:
            finish_counts(view, retype(at(query, 2 * view.dim + bits // 32), uint32), slabs, found, values, short)
        short = trim(values, found, short, depth)
        if view.widen and more:
            pad(values, short)
            if _too_narrow(view, bases, count, slabs, found, values, short, rough_bound(values, short, k, scores)):
                return _WIDER
        rows = retype(scores, uint32)
        for i in range(short):
            rows[i] = retype(detail_of(view, slabs, found[i]), uint32)[0]
    if listing:
        for i in range(short):
            slots[i] = rows[i]
        return short
    for i in range(short):
        group = uint32(rows[i]) // uint32(view.group_rows)
        found[i] = pointer(view.group_slots, int32)[group]
        if found[i] < 0:
            _ask(view, needs, leaves, count, rows, short)
            return _MISSING
        found[i] += rows[i] - group * view.group_rows
    k = min(k, short)
    if view.metric == HAMMING:
        for end in range(k):  # an insertion sort: this ranking exists for comparison with its paper
            i = end
            while i and distances[i - 1] > values[end]:
                distances[i], slots[i] = distances[i - 1], slots[i - 1]
                i -= 1
            distances[i], slots[i] = values[end], found[end]
        return k
    if view.metric == PROTECTED and not view.listed:
        rerank(view, exact, view.dim, found, short, k, distances, slots)
        best = at(pointer(view.vectors, float32), slots[0] * view.stride)
        if 2.0**-16 * np.sqrt(square(exact, view.dim) * square(best, view.dim)) < distances[k - 1] - distances[0]:
            return k  # the first halves resolve these rows
    rerank(view, exact, view.stride, found, short, k, distances, slots)
    return k


@kernel
def search(
    address: int,
    queries: np.ndarray,
    k: int,
    probes: int,
    states: np.ndarray,
    slots: np.ndarray,
    distances: np.ndarray,
    needs: np.ndarray,
) -> int:
    """Answer the queries that are not answered yet, until `needs` is half full. Returns how many missed the cache.

    A query's state is 0 at first, its number of hits once answered, and between those minus the probes it needs.
    `states` may be empty if the caller has no use for them.
    With no room in `distances`, a query's answer is the row numbers of its short list.
    """
    view = record(address, VIEW)
    fixed = 2 * max(view.stride, 2 * view.dim) + 2 * record(view.tree, TREE).width + 6 * view.bits
    work, room = np.empty(fixed + work_size(view.tree), np.float32), np.empty(4 * SCORES_AT_FIRST, np.float32)
    if not len(states):
        states = np.zeros(len(queries), np.int64)
    left, listing = 0, distances.shape[1] == 0
    for q in range(len(queries)):
        wanted = -states[q] if states[q] else probes
        while states[q] <= 0:
            query, answer = at(queries, q * queries.shape[1]), q * slots.shape[1]
            hits = _answer(view, query, k, wanted, at(slots, answer), at(distances, answer), listing, needs, work, room)
            states[q] = hits if hits > 0 else -wanted
            if hits == _CRAMPED:
                room = np.empty(2 * len(room), np.float32)
            elif hits == _WIDER:
                wanted *= 4
            elif hits <= 0:
                left += 1
                if 2 * needs[0, 0] >= needs[0, 1] > 0 or 2 * needs[1, 0] >= needs[1, 1] > 0 or needs.shape[1] == 2:
                    return left
                break
    return left
