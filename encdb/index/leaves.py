"""From some leaves to a short list of rows: scan all their codes, then refine the best by their details."""

from typing import Any

from numba import float32, int8, int32, uint8, uint32

from encdb.index.beam import TREE, quantise
from encdb.index.codes import LANES, TERM_BYTES, refine, scan, tabulate
from encdb.index.jit import routine
from encdb.index.layout import LINE
from encdb.index.rerank import PREFETCH_BYTES
from encdb.index.simd import at, count_bits, load, pointer, prefetch, record, retype, store
from encdb.index.space import COSINE, IP


@routine
def _is_remote(view: Any, leaf: int) -> bool:
    return view.metric <= COSINE and pointer(record(view.tree, TREE).remote, uint8)[leaf] != 0


@routine
def _shift(view: Any, point: Any, leaf: int, shifted: Any) -> None:
    centroid = at(pointer(record(view.tree, TREE).centroids, float32), leaf * view.bits)
    for i in range(0, view.bits, 16):
        store(shifted, i, load(point, i, 16) - load(centroid, i, 16))


@routine
def list_slabs(view: Any, leaves: Any, count: int, slabs: Any) -> int:
    """Write pairs: each slab of the leaves, and its leaf's place among them. Returns the number of slabs."""
    leaf_spans, read = pointer(view.leaf_spans, int32), 0
    for n in range(count):
        first, size = leaf_spans[2 * leaves[n]], (leaf_spans[2 * leaves[n] + 1] + LANES - 1) // LANES
        for i in range(max(size, 6)):  # most leaves have fewer, so that the loop's length is predictable
            slabs[2 * (read + i)], slabs[2 * (read + i) + 1] = first + i, n
        read += size
        prefetch(pointer(view.slabs, uint8), first * LANES * (TERM_BYTES + view.bits // 8))  # finds its page
    return read


@routine
def scan_leaves(view: Any, coded: Any, leaves: Any, bases: Any, slabs: Any, read: int, work: Any, scores: Any) -> None:
    """Score every row of the slabs. `coded` is the query as the codes see it; `work` holds 5 * bits floats."""
    bits, stored = view.bits, pointer(view.slabs, uint8)
    size = LANES * (TERM_BYTES + bits // 8)
    ahead = PREFETCH_BYTES // size + 1
    for i in range(min(ahead, read)):
        for j in range(0, size, LINE):
            prefetch(stored, slabs[2 * i] * size + j)
    common_tables, own_tables = retype(at(work, bits), uint8), retype(at(work, 3 * bits), uint8)
    common = own = tabulate(coded, bits, common_tables)
    shifted_for = -1
    for i in range(read):
        coming = at(stored, slabs[2 * min(i + ahead, read - 1)] * size)
        for j in range(0, size, 2 * LINE):
            prefetch(coming, j)
            prefetch(coming, j + LINE)
        place = slabs[2 * i + 1]
        (step, floor), tables = common, common_tables
        if _is_remote(view, leaves[place]):
            if shifted_for != place:
                _shift(view, coded, leaves[place], work)
                own, shifted_for = tabulate(work, bits, own_tables), place
            (step, floor), tables = own, own_tables
        base = bases[place] if view.metric <= IP else float32(0)
        if view.handicaps:
            base -= pointer(view.handicaps, float32)[leaves[place]]
        scan(at(stored, slabs[2 * i] * size), bits, tables, step, floor, base, at(scores, i * LANES))


@routine
def detail_of(view: Any, slabs: Any, position: int) -> Any:
    """The row number and the detail of the row whose score is at `position`."""
    return at(pointer(view.details, uint8), (slabs[2 * (position >> 5)] * LANES + (position & 31)) * view.detail_stride)


@routine
def refine_list(
    view: Any,
    point: Any,
    query: Any,
    form: Any,
    leaves: Any,
    slabs: Any,
    found: Any,
    scores: Any,
    count: int,
    work: Any,
) -> None:
    """Improve the `scores` of the rows at the positions `found`. `query` and `form` are as `quantise` made them."""
    bits, stride = view.bits, view.detail_stride
    ahead, own_query, own, shifted_for = PREFETCH_BYTES // 2 // stride + 1, retype(at(work, bits), int8), form, -1
    for i in range(-ahead, count):
        coming = detail_of(view, slabs, found[min(i + ahead, count - 1)])
        for j in range(0, stride, LINE):
            prefetch(coming, j)
        if i < 0:
            continue
        (step, query_sum, _), chosen, leaf = form, query, leaves[slabs[2 * (found[i] >> 5) + 1]]
        if _is_remote(view, leaf):
            if shifted_for != leaf:
                _shift(view, point, leaf, work)
                own, shifted_for = quantise(work, bits, own_query), leaf
            (step, query_sum, _), chosen = own, own_query
        scores[i] += refine(at(detail_of(view, slabs, found[i]), 4), bits, chosen, step, query_sum)


@routine
def finish_counts(view: Any, rest: Any, slabs: Any, found: Any, scores: Any, count: int) -> None:
    """Add to Hamming scores, at 4 a bit as the scan counts, the part of the codes that was not scanned."""
    ahead = PREFETCH_BYTES // 2 // view.detail_stride + 1
    for i in range(-ahead, count):
        prefetch(detail_of(view, slabs, found[min(i + ahead, count - 1)]), 0)
        if i >= 0:
            words, differing = retype(detail_of(view, slabs, found[i]), uint32), 0
            for j in range(view.unscanned // 32):
                differing += count_bits(words[1 + j] ^ rest[j])
            scores[i] += float32(4 * differing)
