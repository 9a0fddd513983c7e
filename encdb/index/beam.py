"""Beam search down the tree, over 7-bit centroids.

A node's children are stored as offsets from it, in *groups* that fill one register: four coordinates of each child
side by side, so that one `dot4` advances the whole group. Each child's scale, constant and number follow.
"""

from typing import Any

import numpy as np
from numba import float32, int8, int32, int64, uint8

from encdb.index.jit import kernel, parallel, routine, spans
from encdb.index.layout import LINE, Layout, aligned, structure
from encdb.index.select import SLACK, gather, pad, rough_bound, tapered_bound
from encdb.index.simd import (
    BYTES,
    WORDS,
    at,
    at_most,
    convert,
    dot4,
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
)

TREE = structure("width depth root leaves lanes centroids remote margins first_groups groups")
_TERMS = 3
# A child whose squared distance is below this share of the query's squared length is past what 7 bits resolve.
_UNRESOLVED = 1 / 12
_GROUPS_AHEAD = 4
# Levels in which a search tapers. A default one keeps its whole beam above the leaves, and more leaves, since a few
# rows lie far from their leaf's parent and every row is to find itself.
DEFAULT_TAPER, FULL_TAPER = 1, 64
_TAPER_BUDGET = 3.0  # for each node wanted; see `tapered_bound`
_CLEARLY_NEARER = 0.93  # in squared distance


class Beam:
    """A tree packed for searching. Nodes whose `level` is negative are left out.

    A node's `margin` is added to its squared distance, so that of two leaves equally near, the tighter comes first.
    """

    def __init__(
        self, parent: np.ndarray, level: np.ndarray, centroids: np.ndarray, remote: np.ndarray, margins: np.ndarray
    ) -> None:
        root, self.width = centroids.shape
        nodes = np.flatnonzero(level >= 0)
        owners = np.where(parent[nodes] < 0, root, parent[nodes])
        sizes, lanes = np.bincount(owners, minlength=root + 1), _lanes()
        first_groups = np.concatenate([[0], np.cumsum(-(-sizes // lanes))]).astype(np.int32)
        self.leaves = int(np.count_nonzero(level == 0))
        self.layout = Layout(
            TREE,
            width=self.width,
            depth=level.max(initial=-1) + 1,
            root=root,
            leaves=self.leaves,
            lanes=first_groups[-1] * lanes,
            centroids=centroids,
            remote=remote,
            margins=margins,
            first_groups=first_groups,
            groups=aligned((int(first_groups[-1]), lanes * (self.width // 4 + _TERMS)), np.int32),
        )
        order = nodes[np.argsort(owners.astype(np.min_scalar_type(root)), kind="stable")]
        _pack(self.layout.address, order, sizes, np.zeros((2, self.width), np.float32))

    def nearest(self, points: np.ndarray, count: int, beam: int) -> np.ndarray:
        """About the `count` nearest leaves of each point, the very nearest first. A short row repeats that one."""
        leaves = np.full((len(points), count), -1, np.int32)
        parallel(lambda s: _nearest(self.layout.address, points[s], beam, leaves[s]), spans(len(points), 256))
        return leaves

    def better(self, points: np.ndarray, homes: np.ndarray, beam: int) -> np.ndarray:
        """For each point, a leaf that is clearly nearer than its home, or else that home."""
        leaves = homes[:, None].copy()
        _nearest(self.layout.address, points, beam, leaves)
        return leaves[:, 0]


@kernel
def _lanes() -> int:
    return register_bytes() // 4


@routine
def squared_distance(left: Any, right: Any, width: int) -> float:
    sums = splat(0, float32, 16)
    for i in range(0, width, 16):
        gap = load(left, i, 16) - load(right, i, 16)
        sums += gap * gap
    return total(sums)


@routine
def _exact_score(tree: Any, point: Any, node: int) -> float:
    centroid = at(pointer(tree.centroids, float32), node * tree.width)
    return squared_distance(point, centroid, tree.width) + pointer(tree.margins, float32)[node]


@routine
def quantise(point: Any, width: int, output: Any) -> tuple[float, float, float]:
    """Write a point as signed bytes. Returns their step and their sum, and the point's squared length."""
    peaks, sums, squares = splat(1e-30, float32, 16), splat(0, int32, 16), splat(0, float32, 16)
    for i in range(0, width, 16):
        lanes = load(point, i, 16)
        peaks, squares = maximum(maximum(lanes, lanes * -1), peaks), squares + lanes * lanes
    step = greatest(peaks) / float32(127)
    for i in range(0, width, 16):
        whole = convert(load(point, i, 16) * (float32(1) / step) + 128.5, int32) - 128
        store(output, i, convert(whole, int8))
        sums += whole
    return step, float32(total(sums)), total(squares)


@kernel
def _pack(address: int, order: np.ndarray, sizes: np.ndarray, scratch: np.ndarray) -> None:
    tree = record(address, TREE)
    width, lanes, centroids = tree.width, register_bytes() // 4, pointer(tree.centroids, float32)
    quantised, first = retype(at(scratch, width), uint8), 0
    for node in range(len(sizes)):
        anchor = at(scratch, 0) if node == tree.root else at(centroids, node * width)
        for j in range((sizes[node] + lanes - 1) // lanes * lanes):
            group = pointer(tree.first_groups, int32)[node] + j // lanes
            words = at(pointer(tree.groups, int32), group * lanes * (width // 4 + _TERMS) + j % lanes)
            terms = retype(at(words, lanes * width // 4), float32)
            if j >= sizes[node]:
                terms[lanes] = np.nan
                continue
            child = order[first + j]
            point = at(centroids, child * width)
            peaks, sums = splat(1e-30, float32, 16), splat(0, float32, 16)
            for i in range(0, width, 16):
                gap = load(point, i, 16) - load(anchor, i, 16)
                peaks = maximum(maximum(gap, gap * -1), peaks)
            step = greatest(peaks) / float32(63)
            for i in range(0, width, 16):
                centre = load(anchor, i, 16)
                gap = load(point, i, 16) - centre
                whole = convert(gap * (float32(1) / step) + 63.5, int32)
                store(quantised, i, convert(whole, uint8))
                sums += gap * gap + centre * (convert(whole, float32) - 63) * (2 * step)
            for i in range(width // 4):
                words[i * lanes] = retype(quantised, int32)[i]
            terms[0], terms[lanes] = -2 * step, total(sums) + pointer(tree.margins, float32)[child]
            retype(terms, int32)[2 * lanes] = child
        first += sizes[node]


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
def descend(
    address: int, point: Any, query: Any, form: Any, pull: float, beam: int, probes: int, taper: int, work: Any
) -> tuple[int, Any, Any]:
    """The best `probes` leaves, as their count, numbers and scores, which lie in `work` (see `work_size`).

    `query` and `form` are what `quantise` made of the point. A centroid c scores |point - c|^2 plus its margin when
    `pull` is 1, and -2 point.c when it is 0. In the lowest `taper` levels, an easy query takes fewer nodes.
    """
    tree = record(address, TREE)
    width, lanes, room = tree.width, register_bytes() // 4, tree.lanes + SLACK
    first_groups, stored = pointer(tree.first_groups, int32), pointer(tree.groups, int32)
    words, (step, query_sum, square) = lanes * (width // 4 + _TERMS), form
    scores, values, bases = work, at(work, room), at(work, 2 * room)
    nodes, groups = retype(at(work, 3 * room), int32), retype(at(work, 4 * room), int32)
    nodes[0], values[0], count = tree.root, square * pull, min(1, tree.depth)
    quads = retype(query, int32)
    for level in range(tree.depth - 1, -1, -1):
        size = 0
        for n in range(count):
            for group in range(first_groups[nodes[n]], first_groups[nodes[n] + 1]):
                groups[size], bases[size] = group, values[n]
                size += 1
        for g in range(size):
            block, coming = at(stored, groups[g] * words), at(stored, groups[min(g + _GROUPS_AHEAD, size - 1)] * words)
            offsets = retype(block, uint8)
            a = b = splat(0, int32, WORDS)
            for i in range(0, width // 4, 4):
                for line in range(0, 4 * lanes, LINE // 4):
                    prefetch(coming, lanes * i + line)
                a = dot4(a, load(offsets, 4 * lanes * i, BYTES), splat(quads[i], int32, WORDS))
                b = dot4(b, load(offsets, 4 * lanes * (i + 1), BYTES), splat(quads[i + 1], int32, WORDS))
                a = dot4(a, load(offsets, 4 * lanes * (i + 2), BYTES), splat(quads[i + 2], int32, WORDS))
                b = dot4(b, load(offsets, 4 * lanes * (i + 3), BYTES), splat(quads[i + 3], int32, WORDS))
            prefetch(coming, words - 2 * lanes)
            prefetch(coming, words - 1)
            terms = retype(at(block, lanes * width // 4), float32)
            scales = load(terms, 0, WORDS)
            found = (convert(a + b, float32) - 63 * query_sum) * step * scales + load(terms, lanes, WORDS) * pull
            found += bases[g]
            store(scores, g * lanes, found)
            # 110 * width * scale^2 is about the offset's squared length.
            unresolved = at_most(found, (scales * scales * (110 * width) + square) * _UNRESOLVED) if pull else 0
            while unresolved:
                lane = lowest_bit(unresolved)
                child = block[words - lanes + lane]
                scores[g * lanes + lane] = _exact_score(tree, point, child)
                unresolved &= unresolved - 1
        size, wanted = size * lanes, beam if level else probes
        pad(scores, size)
        if level < taper:
            share = wanted // 3 if taper == DEFAULT_TAPER else max(wanted // 8, min(wanted // 4, 16))
            fewest = max(share, min(wanted, 8 if level else 4))
            bound = tapered_bound(scores, size, _TAPER_BUDGET * wanted, fewest, values)
        else:
            bound = rough_bound(scores, size, wanted, values)
        count = gather(scores, size, bound, wanted, values, nodes)
        for n in range(count):
            nodes[n] = stored[(groups[nodes[n] // lanes] + 1) * words - lanes + nodes[n] % lanes]
        if level and not pull:
            remeasure(address, point, nodes, values, count)
    return count, nodes, values


@routine
def work_size(address: int) -> int:
    return 5 * (record(address, TREE).lanes + SLACK)


@routine
def _nearest_with(address: int, points: np.ndarray, beam: int, leaves: np.ndarray, work: np.ndarray) -> None:
    tree = record(address, TREE)
    width, wanted, query = tree.width, leaves.shape[1], retype(at(work, 0), int8)
    for row in range(len(points)):
        point = at(points, row * width)
        form, probes = quantise(point, width, query), max(wanted, min(beam, 6))
        count, nodes, _ = descend(address, point, query, form, float32(1), beam, probes, int64(0), at(work, width))
        best, closest, home = 0, np.inf, leaves[row, 0]
        for n in range(count):
            score = _exact_score(tree, point, nodes[n])
            if score < closest:
                best, closest = n, score
        if home >= 0 and closest >= _CLEARLY_NEARER * _exact_score(tree, point, home):
            continue
        nodes[0], nodes[best] = nodes[best], nodes[0]
        for n in range(wanted):
            leaves[row, n] = nodes[n if n < count else 0]


@kernel
def _nearest(address: int, points: np.ndarray, beam: int, leaves: np.ndarray) -> None:
    _nearest_with(address, points, beam, leaves, np.empty(points.shape[1] + work_size(address), np.float32))
