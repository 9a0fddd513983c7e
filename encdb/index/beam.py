"""A tree packed for searching, and routing points through it.

A node's children are stored as offsets from it, twice: in 7 bits a coordinate, and as slabs of codes like a leaf's.
"""

import numpy as np
from numba import float32, int8, int32, int64, uint8

from encdb.index.codes import LANES, TERM_BYTES, encode_signs, put, slab_bytes, tabulate
from encdb.index.descent import TREE, descend, exact_score, quantise, work_size
from encdb.index.jit import kernel, parallel, spans
from encdb.index.kmeans import label_order
from encdb.index.layout import Layout, aligned
from encdb.index.simd import (
    at,
    convert,
    greatest,
    load,
    maximum,
    pointer,
    record,
    retype,
    splat,
    store,
    total,
)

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
        sizes = np.bincount(owners, minlength=root + 1)
        slabs = -(-sizes // LANES)
        lanes = int(slabs.sum()) * LANES
        self.leaves = int(np.count_nonzero(level == 0))
        self.layout = Layout(
            TREE,
            width=self.width,
            depth=level.max(initial=-1) + 1,
            root=root,
            leaves=self.leaves,
            centroids=centroids,
            remote=remote,
            margins=margins,
            families=np.column_stack([slabs.cumsum() - slabs, sizes]).astype(np.int32),
            lanes=lanes,
            slabs=aligned((lanes // LANES, slab_bytes(self.width // 8)), np.uint8),
            offsets=aligned((lanes + 1, self.width), np.uint8),  # a row is read in whole registers, past its end
            terms=aligned((lanes, 4), np.float32),
        )
        order = nodes[label_order(owners)]
        _pack(self.layout.address, order, np.zeros((2, self.width), np.float32))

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
def _pack(address: int, order: np.ndarray, scratch: np.ndarray) -> None:
    tree = record(address, TREE)
    width, centroids, families = tree.width, pointer(tree.centroids, float32), pointer(tree.families, int32)
    entry, coded, first = retype(at(scratch, width), uint8), TERM_BYTES + width // 8, 0
    for node in range(tree.root + 1):
        anchor = at(scratch, 0) if node == tree.root else at(centroids, node * width)
        for j in range(families[2 * node + 1]):
            child, lane = order[first + j], families[2 * node] * LANES + j
            point, margin = at(centroids, child * width), pointer(tree.margins, float32)[child]
            encode_signs(point, anchor, width, 2.0, margin, 1.0, entry)
            put(entry, coded, at(pointer(tree.slabs, uint8), lane // LANES * LANES * coded), lane % LANES)
            peaks, sums = splat(1e-30, float32, 16), splat(0, float32, 16)
            for i in range(0, width, 16):
                gap = load(point, i, 16) - load(anchor, i, 16)
                peaks = maximum(maximum(gap, gap * -1), peaks)
            step = greatest(peaks) / float32(63)
            for i in range(0, width, 16):
                centre = load(anchor, i, 16)
                gap = load(point, i, 16) - centre
                whole = convert(gap * (float32(1) / step) + 63.5, int32)
                store(pointer(tree.offsets, uint8), lane * width + i, convert(whole, uint8))
                sums += gap * gap + centre * (convert(whole, float32) - 63) * (2 * step)
            terms = at(pointer(tree.terms, float32), 4 * lane)
            terms[0], terms[1], retype(terms, int32)[2] = -2 * step, total(sums) + margin, child
        first += families[2 * node + 1]


@kernel
def _nearest(address: int, points: np.ndarray, beam: int, leaves: np.ndarray) -> None:
    tree = record(address, TREE)
    width, wanted = tree.width, leaves.shape[1]
    work = np.empty(3 * width + work_size(address), np.float32)
    for row in range(len(points)):
        point = at(points, row * width)
        form, probes = quantise(point, width, retype(at(work, 0), int8)), max(wanted, min(beam, 6))
        tabled = tabulate(point, width, retype(at(work, width), uint8))
        count, nodes, _ = descend(address, point, form, tabled, float32(1), beam, probes, int64(0), at(work, 3 * width))
        best, closest, home = 0, np.inf, leaves[row, 0]
        for n in range(count):
            score = exact_score(tree, point, nodes[n])
            if score < closest:
                best, closest = n, score
        if home >= 0 and closest >= _CLEARLY_NEARER * exact_score(tree, point, home):
            continue
        nodes[0], nodes[best] = nodes[best], nodes[0]
        for n in range(wanted):
            leaves[row, n] = nodes[n if n < count else 0]
