"""From some leaves to a short list of rows: scan all their codes, then refine the best by their details."""

from typing import Any

from numba import float32, int8, int32, int64, uint8, uint32

from encdb.index.codes import LANES, TERM_BYTES, detail_sums, scan, split_terms, tabulate
from encdb.index.descent import TREE, quantise
from encdb.index.jit import routine
from encdb.index.layout import LINE, PREFETCH_BYTES
from encdb.index.select import list_run
from encdb.index.simd import (
    add_pairs,
    at,
    convert,
    differing_bits,
    load,
    pointer,
    prefetch,
    record,
    retype,
    splat,
    store,
)
from encdb.index.space import COSINE, IP


@routine
def leaves_work_size(bits: int) -> int:
    """The floats of `work` that `scan_leaves` and `refine_list` need."""
    return 3 * bits + 192


@routine
def _is_remote(view: Any, leaf: int) -> bool:
    return view.metric <= COSINE and pointer(record(view.tree, TREE).remote, uint8)[leaf] != 0


@routine
def _shift(view: Any, point: Any, leaf: int, shifted: Any) -> None:
    centroid = at(pointer(record(view.tree, TREE).centroids, float32), leaf * view.bits)
    for i in range(0, view.bits, 16):
        store(shifted, i, load(point, i, 16) - load(centroid, i, 16))


@routine
def list_slabs(view: Any, leaves: Any, scores: Any, count: int, listing: Any) -> int:
    """Write each slab of the leaves, the base of its scores, and its leaf's place, and the slab to take its terms from.

    The place of a remote leaf is inverted. Returns the number of slabs.
    """
    (slabs, bases, places, terms), leaf_spans, read, full = listing, pointer(view.leaf_spans, int32), 0, -1
    for n in range(count):
        first, size = leaf_spans[2 * leaves[n]], (leaf_spans[2 * leaves[n] + 1] + LANES - 1) // LANES
        base = scores[n] if view.metric <= IP else float32(0)
        if view.handicaps:
            base -= pointer(view.handicaps, float32)[leaves[n]]
        place = ~n if _is_remote(view, leaves[n]) else n
        if full < 0 and size > 1 and view.metric > IP:
            full = first  # a host's full slabs all have the same terms, which need be fetched only once
        list_run(first, size, base, at(slabs, read), at(bases, read))
        for i in range(0, size, 8):
            store(terms, read + i, load(slabs, read + i, 8) if full < 0 else splat(full, int32, 8))
            store(places, read + i, splat(place, int32, 8))
        read += size
        if size:
            terms[read - 1] = first + size - 1
        prefetch(pointer(view.slabs, uint8), first * LANES * (TERM_BYTES + view.bits // 8))  # finds its page
    return read


@routine
def scan_leaves(
    view: Any, point: Any, common: Any, leaves: Any, listing: Any, read: int, work: Any, scores: Any
) -> None:
    """Score every row of the slabs. `common` is what `tabulate` made of the query."""
    (slabs, bases, places, terms), start = listing, int64(0)
    while start < read:
        tabled, place, end = common, places[start], start + 1
        if place < 0:
            _shift(view, point, leaves[~place], work)
            tabled = tabulate(work, view.bits, retype(at(work, view.bits), uint8))
        while end < read and min(places[end], 0) == min(place, 0):
            end += 1
        scan(pointer(view.slabs, uint8), view.bits, slabs, terms, bases, start, end, read, tabled, scores)
        start = end


@routine
def detail_of(view: Any, slabs: Any, position: int) -> Any:
    """The row number and the detail of the row whose score is at `position`."""
    return at(pointer(view.details, uint8), (slabs[position >> 5] * LANES + (position & 31)) * view.detail_stride)


@routine
def refine_list(
    view: Any, point: Any, common: Any, leaves: Any, listing: Any, found: Any, scores: Any, count: int, work: Any
) -> None:
    """Improve the `scores` of the rows at the positions `found`. `common` is what `quantise` made of the point."""
    (slabs, _, places, _), bits, stride = listing, view.bits, view.detail_stride
    ahead, form, frame = PREFETCH_BYTES // 2 // stride + 1, common, 0
    sums, terms = retype(at(work, 2 * bits), int32), retype(at(work, 2 * bits + 128), uint32)
    steps, totals = at(work, 2 * bits + 144), at(work, 2 * bits + 160)
    for i in range(min(ahead, count)):
        for j in range(0, stride, LINE):
            prefetch(detail_of(view, slabs, found[i]), j)
    for first in range(0, count, 16):
        for lane in range(min(16, count - first)):
            i = first + lane
            coming = detail_of(view, slabs, found[min(i + ahead, count - 1)])
            for j in range(0, stride, LINE):
                prefetch(coming, j)
            if frame != min(places[found[i] >> 5], 0):
                form, frame = common, min(places[found[i] >> 5], 0)
                if frame:
                    _shift(view, point, leaves[~frame], work)
                    form = quantise(work, bits, retype(at(work, bits), int8))
            detail = at(detail_of(view, slabs, found[i]), 4)
            store(sums, 8 * lane, detail_sums(detail, bits, form[0]))
            terms[lane], steps[lane], totals[lane] = retype(detail, uint32)[0], form[1], form[2]
        for lane in range(0, 16, 8):
            levels = convert(add_pairs(add_pairs(add_pairs(load(sums, 8 * lane, 64)))), float32)
            products = (load(totals, lane, 8) * 3 - levels * 2) * load(steps, lane, 8)
            factors, biases = split_terms(load(terms, lane, 8))
            store(scores, first + lane, products * factors + (biases + load(scores, first + lane, 8)))


@routine
def finish_counts(view: Any, rest: Any, slabs: Any, found: Any, scores: Any, count: int) -> None:
    """Add to Hamming scores, at 4 a bit as the scan counts, the part of the codes that was not scanned."""
    ahead, size = PREFETCH_BYTES // view.detail_stride + 1, view.unscanned // 32
    for i in range(-ahead, count):
        prefetch(detail_of(view, slabs, found[min(i + ahead, count - 1)]), 0)
        if i >= 0:
            words, j, differing = retype(at(detail_of(view, slabs, found[i]), 4), uint32), 0, 0
            while j + 8 <= size:
                differing += differing_bits(load(words, j, 8), load(rest, j, 8))
                j += 8
            while j < size:
                differing += differing_bits(load(words, j, 1), load(rest, j, 1))
                j += 1
            scores[i] += float32(4 * differing)
