"""Beam search down the tree, over 8-bit centroids.

A node's children are stored as offsets from an *anchor*, the child nearest their middle, in groups that fill one
register: four coordinates of each child side by side, so that one `dot4` advances the whole group.
"""

from typing import Any

import numpy as np
from numba import float32, int8, int32, uint8

from encdb.index.jit import kernel, parallel, routine, spans
from encdb.index.layout import Layout, aligned, structure
from encdb.index.select import SLACK, smallest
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
    record,
    register_bytes,
    retype,
    splat,
    store,
    total,
)

# `spans` holds each node's first group, end group and anchor; `terms` each group's scales, sums and squared lengths.
TREE = structure("width depth root leaves lanes centroids flags spans children terms offsets")
# A child this much nearer (squared) to the query than to its anchor is past what 8 bits resolve.
UNRESOLVED = 1 / 32


class Beam:
    """A tree packed for searching. Nodes whose `level` is negative are left out."""

    def __init__(self, parent: np.ndarray, level: np.ndarray, centroids: np.ndarray, flags: np.ndarray) -> None:
        root, self.width = centroids.shape
        nodes = np.flatnonzero(level >= 0)
        owners = np.where(parent[nodes] < 0, root, parent[nodes])
        sizes = np.bincount(owners, minlength=root + 1)
        lanes = _lanes()
        groups = int((-(-sizes // lanes)).sum())
        self.leaves = int(np.count_nonzero(level == 0))
        self.layout = Layout(
            TREE,
            width=self.width,
            depth=level.max(initial=-1) + 1,
            root=root,
            leaves=self.leaves,
            lanes=groups * lanes,
            centroids=centroids,
            flags=flags,
            spans=np.zeros((root + 1, 3), np.int32),
            children=np.zeros(groups * lanes, np.int32),
            terms=aligned((groups, 3, lanes), np.float32),
            offsets=aligned((groups, lanes * self.width), np.int8),
        )
        order = nodes[np.argsort(owners, kind="stable")]
        _pack(self.layout.address, order, sizes, np.empty((2, self.width), np.float32))

    def nearest(self, points: np.ndarray, count: int, beam: int) -> np.ndarray:
        """About the `count` nearest leaves of each point, the very nearest first. A short row repeats that one."""
        leaves = np.empty((len(points), count), np.int32)
        parallel(lambda s: _nearest(self.layout.address, points[s], beam, leaves[s]), spans(len(points), 512))
        return leaves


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
def _quantise(point: Any, anchor: Any, pull: float, width: int, top: int, output: Any) -> tuple[float, float]:
    """Write `point - pull * anchor` as bytes from 0 to `2 * top`. Returns their step, and the anchor's score."""
    peaks, sums = splat(1e-30, float32, 16), splat(0, float32, 16)
    for i in range(0, width, 16):
        centre = load(anchor, i, 16)
        gap = load(point, i, 16) - centre * pull
        peaks = maximum(maximum(gap, gap * -1), peaks)
        sums += gap * (gap * pull + centre * (2 * pull - 2))
    step = greatest(peaks) / float32(top)
    for i in range(0, width, 16):
        gap = load(point, i, 16) - load(anchor, i, 16) * pull
        store(output, i, convert(convert(gap * (float32(1) / step) + (top + 0.5), int32), uint8))
    return step, total(sums)


@kernel
def _pack(address: int, order: np.ndarray, sizes: np.ndarray, scratch: np.ndarray) -> None:
    tree = record(address, TREE)
    width, lanes = tree.width, register_bytes() // 4
    centroids, node_spans = pointer(tree.centroids, float32), pointer(tree.spans, int32)
    children, terms, offsets = pointer(tree.children, int32), pointer(tree.terms, float32), pointer(tree.offsets, int32)
    middle, quantised = at(scratch, 0), retype(at(scratch, width), uint8)
    group = first = 0
    for node in range(len(sizes)):
        size = sizes[node]
        if not size:
            continue
        for i in range(0, width, 16):
            sums = splat(0, float32, 16)
            for j in range(first, first + size):
                sums += load(centroids, order[j] * width + i, 16)
            store(middle, i, sums * (1 / size))
        anchor, best = order[first], np.inf
        for j in range(first, first + size):
            distance = squared_distance(at(centroids, order[j] * width), middle, width)
            if distance < best:
                anchor, best = order[j], distance
        groups = (size + lanes - 1) // lanes
        node_spans[3 * node], node_spans[3 * node + 1], node_spans[3 * node + 2] = group, group + groups, anchor
        for j in range(groups * lanes):
            here, lane = group + j // lanes, j % lanes
            term = at(terms, 3 * lanes * here + lane)
            if j >= size:
                term[lanes] = np.inf
                continue
            child = children[here * lanes + lane] = order[first + j]
            point, centre = at(centroids, child * width), at(centroids, anchor * width)
            step, square = _quantise(point, centre, float32(1), width, np.int64(127), quantised)
            signed = 0
            for i in range(width):
                signed += np.int64(quantised[i]) - 127
                quantised[i] -= 127
            for i in range(width // 4):
                offsets[(here * width // 4 + i) * lanes + lane] = retype(quantised, int32)[i]
            term[0], term[lanes], term[2 * lanes] = -2 * step, 126 * signed * step, square
        group, first = group + groups, first + size


@routine
def descend(address: int, point: Any, pull: float, beam: int, probes: int, work: Any) -> tuple[int, Any, Any]:
    """The best `probes` leaves, as their count, numbers and scores, which lie in `work` (see `work_size`).

    A centroid c scores |point - c|^2 when `pull` is 1, and -2 point.c when it is 0.
    """
    tree = record(address, TREE)
    width, lanes, room = tree.width, register_bytes() // 4, tree.lanes + SLACK
    centroids, node_spans = pointer(tree.centroids, float32), pointer(tree.spans, int32)
    children, terms, offsets = pointer(tree.children, int32), pointer(tree.terms, float32), pointer(tree.offsets, int8)
    quantised, scores, values = retype(work, int32), at(work, width), at(work, width + room)
    nodes, groups = retype(at(values, room), int32), retype(at(values, 2 * room), int32)
    nodes[0], count = tree.root, min(1, tree.depth)
    for level in range(tree.depth - 1, -1, -1):
        size = 0
        for n in range(count):
            span = at(node_spans, 3 * nodes[n])
            anchor = at(centroids, span[2] * width)
            step, base = _quantise(point, anchor, pull, width, np.int64(63), retype(quantised, uint8))
            for group in range(span[0], span[1]):
                block = at(offsets, group * lanes * width)
                a = b = c = d = splat(0, int32, WORDS)
                for i in range(0, width // 4, 4):
                    a = dot4(a, splat(quantised[i], int32, WORDS), load(block, 4 * lanes * i, BYTES))
                    b = dot4(b, splat(quantised[i + 1], int32, WORDS), load(block, 4 * lanes * (i + 1), BYTES))
                    c = dot4(c, splat(quantised[i + 2], int32, WORDS), load(block, 4 * lanes * (i + 2), BYTES))
                    d = dot4(d, splat(quantised[i + 3], int32, WORDS), load(block, 4 * lanes * (i + 3), BYTES))
                term = at(terms, 3 * lanes * group)
                squares = load(term, 2 * lanes, WORDS) * pull
                products = convert(a + b + c + d, float32) * load(term, 0, WORDS) + load(term, lanes, WORDS)
                found = products * step + squares + base
                store(scores, size * lanes, found)
                unresolved = at_most(found, squares * UNRESOLVED) if pull else 0
                while unresolved:
                    lane = lowest_bit(unresolved)
                    child = at(centroids, children[group * lanes + lane] * width)
                    scores[size * lanes + lane] = squared_distance(point, child, width)
                    unresolved &= unresolved - 1
                groups[size] = group
                size += 1
        count = smallest(scores, size * lanes, beam if level else probes, values, nodes)
        for n in range(count):
            nodes[n] = children[groups[nodes[n] // lanes] * lanes + nodes[n] % lanes]
    return count, nodes, values


@routine
def work_size(address: int) -> int:
    tree = record(address, TREE)
    return tree.width + 4 * (tree.lanes + SLACK)


@routine
def _nearest_with(address: int, points: np.ndarray, beam: int, leaves: np.ndarray, work: np.ndarray) -> None:
    tree = record(address, TREE)
    width, wanted = tree.width, leaves.shape[1]
    for row in range(len(points)):
        point = at(points, row * width)
        count, nodes, _ = descend(address, point, float32(1), beam, max(wanted, 4), at(work, 0))
        best, closest = 0, np.inf
        for n in range(count):
            distance = squared_distance(point, at(pointer(tree.centroids, float32), nodes[n] * width), width)
            if distance < closest:
                best, closest = n, distance
        nodes[0], nodes[best] = nodes[best], nodes[0]
        for n in range(wanted):
            leaves[row, n] = nodes[n if n < count else 0]


@kernel
def _nearest(address: int, points: np.ndarray, beam: int, leaves: np.ndarray) -> None:
    _nearest_with(address, points, beam, leaves, np.empty(work_size(address), np.float32))
