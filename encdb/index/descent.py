"""One query's way down the tree: a beam search, level by level.

Where a level has many candidates, a scan of their codes picks the few whose 7-bit offsets are read.
"""

from typing import Any

import numpy as np
from numba import float32, int8, int32, int64, uint8

from encdb.index.codes import LANES, scan
from encdb.index.jit import routine
from encdb.index.layout import LINE, PREFETCH_BYTES, structure
from encdb.index.select import (
    LARGEST,
    SLACK,
    gather,
    list_run,
    list_scanned,
    list_within,
    pad,
    rough_bound,
    tapered_bound,
)
from encdb.index.simd import (
    BYTES,
    WORDS,
    add_pairs,
    at,
    at_most,
    convert,
    dot4,
    fold,
    greatest,
    load,
    lowest_bit,
    maximum,
    pointer,
    prefetch,
    record,
    register_bytes,
    retype,
    splat,
    store,
    total,
    view,
)

TREE = structure(
    "width depth root leaves centroids remote margins"
    " families"  # each node's first slab, and its number of children
    " lanes slabs offsets terms"  # each lane of a slab has its offsets, and a scale, constant and node
)
_BLOCK = 32
# A child whose squared distance is below this share of the query's squared length is past what 7 bits resolve.
_UNRESOLVED = 1 / 12
_UNSCANNED = 1 / 64  # the same for a parent, whose children are then past what the scan's tables resolve
_BLUR = 4.5  # three standard errors of a code
_DOUBT = 3.0  # two and a half, in units of its factor times the query's distance from the parent
# Levels in which a search tapers. A default one keeps its whole beam above the leaves, and more leaves, since a few
# rows lie far from their leaf's parent and every row is to find itself.
DEFAULT_TAPER, FULL_TAPER = 1, 64
_TAPER_BUDGET = 3.0  # for each node wanted; see `tapered_bound`


@routine
def squared_distance(left: Any, right: Any, width: int) -> float:
    sums = splat(0, float32, 16)
    for i in range(0, width, 16):
        gap = load(left, i, 16) - load(right, i, 16)
        sums += gap * gap
    return total(sums)


@routine
def exact_score(tree: Any, point: Any, node: int) -> float:
    centroid = at(pointer(tree.centroids, float32), node * tree.width)
    return squared_distance(point, centroid, tree.width) + pointer(tree.margins, float32)[node]


@routine
def quantise(point: Any, width: int, output: Any) -> tuple[Any, float, float, float]:
    """Write a point as signed bytes and 64 zeros. Returns them, their step and sum, and the point's squared length."""
    peaks, sums, squares = splat(1e-30, float32, 16), splat(0, int32, 16), splat(0, float32, 16)
    for i in range(0, width, 16):
        lanes = load(point, i, 16)
        peaks, squares = maximum(maximum(lanes, lanes * -1), peaks), squares + lanes * lanes
    step = greatest(peaks) / float32(127)
    for i in range(0, width, 16):
        whole = convert(load(point, i, 16) * (float32(1) / step) + 128.5, int32) - 128
        store(output, i, convert(whole, int8))
        sums += whole
    store(output, width, splat(0, int8, 64))
    return output, step, float32(total(sums)), total(squares)


@routine
def remeasure(address: int, point: Any, nodes: Any, scores: Any, count: int) -> None:
    """Make scores of -2 point.c exact. Unlike a distance, a product does not show when 7 bits were too few."""
    tree = record(address, TREE)
    for n in range(count):
        centroid, sums = at(pointer(tree.centroids, float32), nodes[n] * tree.width), splat(0, float32, 16)
        for i in range(0, tree.width, 16):
            sums += load(point, i, 16) * load(centroid, i, 16)
        scores[n] = -2 * total(sums)


@routine
def _node_at(tree: Any, lane: int) -> int:
    return pointer(tree.terms, int32)[4 * lane + 2]


@routine
def _list_all(tree: Any, nodes: Any, values: Any, count: int, lanes: Any, bases: Any) -> None:
    """Write the lane of each child of the nodes, and its parent's score."""
    families, size = pointer(tree.families, int32), 0
    for n in range(count):
        first, children = families[2 * nodes[n]] * LANES, families[2 * nodes[n] + 1]
        list_run(first, children, values[n], at(lanes, size), at(bases, size))
        size += children


@routine
def _list_best(
    tree: Any, tabled: Any, nodes: Any, values: Any, count: int, wanted: int, blur: float, lanes: Any, bases: Any
) -> int:
    """As `_list_all`, for about `wanted` children whose codes look best, and all within `blur`. Returns how many."""
    families, room, read = pointer(tree.families, int32), tree.lanes + 2 * SLACK, int64(0)
    scores, slabs, starts = at(bases, room), retype(at(bases, 3 * room), int32), at(bases, 3 * room + room // 2)
    for n in range(count):
        first, size = families[2 * nodes[n]], (families[2 * nodes[n] + 1] + LANES - 1) // LANES
        list_run(first, size, values[n], at(slabs, read), at(starts, read))
        read += size
    scan(pointer(tree.slabs, uint8), tree.width, slabs, slabs, starts, int64(0), read, read, tabled, scores)
    size = list_scanned(scores, read, wanted, blur, values, lanes)
    for i in range(size):
        lane, bases[i] = slabs[lanes[i] >> 5] * LANES + (lanes[i] & 31), starts[lanes[i] >> 5]
        lanes[i] = lane
        prefetch(pointer(tree.terms, float32), 4 * lane)
        for j in range(0, tree.width, 2 * LINE):
            prefetch(pointer(tree.offsets, uint8), lane * tree.width + j)
            prefetch(pointer(tree.offsets, uint8), lane * tree.width + j + LINE)
    return size


@routine
def _score(
    tree: Any, point: Any, form: Any, pull: float, lanes: Any, bases: Any, size: int, ahead: int, scores: Any
) -> None:
    """The scores of the children in `lanes`, from their offsets. It fetches the rows that lie `ahead` in the list."""
    (query, step, query_sum, square), width = form, tree.width
    offsets, terms, room = pointer(tree.offsets, uint8), pointer(tree.terms, int64), tree.lanes + 2 * SLACK
    sums, pairs = retype(at(scores, room), int32), retype(at(scores, room + 8 * _BLOCK), int64)
    store(lanes, size, splat(lanes[0], int32, 8))
    for first in range(0, size, _BLOCK):
        block = min(_BLOCK, size - first)
        for i in range(0, block, 4):
            four, coming = at(lanes, first + i), lanes[min(first + i + ahead, size)]
            prefetch(terms, 2 * coming)
            a = b = c = d = splat(0, int32, WORDS)
            for j in range(0, width, register_bytes()):
                part = load(query, j, BYTES)
                for line in range(0, 4 * register_bytes() * (ahead > 0), LINE):
                    prefetch(offsets, coming * width + 4 * j + line)
                a = dot4(a, load(offsets, four[0] * width + j, BYTES), part)
                b = dot4(b, load(offsets, four[1] * width + j, BYTES), part)
                c = dot4(c, load(offsets, four[2] * width + j, BYTES), part)
                d = dot4(d, load(offsets, four[3] * width + j, BYTES), part)
            for row, parts in ((0, a), (1, b), (2, c), (3, d)):
                store(sums, 8 * (i + row), fold(parts, 8))
                pairs[i + row] = terms[2 * four[row]]
        for i in range(0, block, 8):
            products = convert(add_pairs(add_pairs(add_pairs(load(sums, 8 * i, 64)))), float32) - 63 * query_sum
            scale = view(convert(load(pairs, i, 8), int32), float32)
            constant = view(convert(load(pairs, i, 8) >> 32, int32), float32)
            found = products * (scale * step) + (constant * pull + load(bases, first + i, 8))
            store(scores, first + i, found)
            # 110 * width * scale^2 is about the offset's squared length.
            unresolved = at_most(found, (scale * scale * (110 * width) + square) * _UNRESOLVED) if pull else 0
            unresolved &= (1 << min(8, block - i)) - 1
            while unresolved:
                child = first + i + lowest_bit(unresolved)
                scores[child] = exact_score(tree, point, _node_at(tree, lanes[child]))
                unresolved &= unresolved - 1


@routine
def descend(
    address: int, point: Any, form: Any, tabled: Any, pull: float, beam: int, probes: int, taper: int, work: Any
) -> tuple[int, Any, Any]:
    """The best `probes` leaves, as their count, numbers and scores, which lie in `work` (see `work_size`).

    `form` and `tabled` are what `quantise` and `tabulate` made of the point. A centroid c scores |point - c|^2 plus
    its margin when `pull` is 1, and -2 point.c when it is 0, which needs no tables. In the lowest `taper` levels, an
    easy query takes fewer nodes.
    """
    tree = record(address, TREE)
    room, families, square = tree.lanes + 2 * SLACK, pointer(tree.families, int32), form[3]
    values, nodes, lanes = work, retype(at(work, room), int32), retype(at(work, 2 * room), int32)
    bases, scores = at(work, 3 * room), at(work, 4 * room)
    nodes[0], values[0], count = tree.root, square * pull, min(1, tree.depth)
    for level in range(tree.depth - 1, -1, -1):
        size, nearest, wanted = 0, LARGEST, beam if level else probes
        for n in range(count):
            size, nearest = size + families[2 * nodes[n] + 1], min(nearest, values[n])
        # A full taper keeps about half of what is wanted, so fewer need pass the scan.
        sifted, ahead = 3 * wanted // 4 + 6 if taper == FULL_TAPER else 5 * wanted // 4 + 12, 0
        if pull and size > 3 * sifted and nearest > _UNSCANNED * square:
            blur = float32(_BLUR * nearest / np.sqrt(tree.width))
            # A code's error grows with its factor. Moving the tables' zero lowers each estimate by so many errors.
            doubt = 0 if taper == FULL_TAPER else int(min(_DOUBT * np.sqrt(nearest) / tabled[1], 1024))
            size = _list_best(
                tree, (tabled[0], tabled[1], tabled[2] + doubt), nodes, values, count, sifted, blur, lanes, bases
            )
        else:
            _list_all(tree, nodes, values, count, lanes, bases)
            ahead = PREFETCH_BYTES // tree.width + 4
        _score(tree, point, form, pull, lanes, bases, size, ahead, scores)
        pad(scores, size)
        if level < taper:
            share = wanted // 3 if taper == DEFAULT_TAPER else max(wanted // 8, min(wanted // 4, 16))
            fewest = max(share, min(wanted, 5 if level else 4))
            bound = tapered_bound(scores, size, _TAPER_BUDGET * wanted, fewest, values)
        else:
            bound = rough_bound(scores, size, wanted, values)
        count = gather(scores, list_within(scores, size, bound, values, nodes), wanted, values, nodes)
        for n in range(count):
            nodes[n] = _node_at(tree, lanes[nodes[n]])
        if level and not pull:
            remeasure(address, point, nodes, values, count)
    return count, nodes, values


@routine
def work_size(address: int) -> int:
    return 7 * (record(address, TREE).lanes + 2 * SLACK) + 10 * _BLOCK
