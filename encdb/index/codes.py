"""The hash layer: one bit a coordinate, scanned 32 rows at a time through lookup tables held in registers.

A plain code is RaBitQ's: the signs s of a row's offset r from its leaf's centroid c, with a factor f such that
f * s stands for r in inner products, and a bias that holds the rest of the squared distance. Both are bfloat16.
The same scan gives Hamming distances when f is 1 and the query's coordinates are its bits.
"""

from typing import Any

import numpy as np
from numba import float32, int32, uint8, uint16, uint32

from encdb.index.jit import kernel, routine
from encdb.index.simd import (
    BYTES,
    SHORTS,
    at,
    at_most,
    convert,
    exchange,
    fold16,
    greatest,
    load,
    lookup,
    maximum,
    register_bytes,
    retype,
    splat,
    store,
    total,
    view,
)

LANES = 32
TERM_BYTES = 4
HAMMING_TERMS = np.array([0x3F80], "<u4").view(np.uint8)  # bias 0, factor 1
_EMPTY = 0x7F800000  # bias infinity, factor 0
_SIGNS = np.array([[1 if nibble >> bit & 1 else -1 for nibble in range(16)] for bit in range(4)], np.float32).ravel()


def slab_bytes(code_bytes: int) -> int:
    """The size of a *slab*: 32 rows' terms, then their codes transposed."""
    return LANES * (TERM_BYTES + code_bytes)


@routine
def _bfloat(value: float) -> int:
    return (view(float32(value), uint32) + 0x8000) & 0xFFFF0000


@kernel
def encode(
    points: np.ndarray, leaves: np.ndarray, centroids: np.ndarray, remote: np.ndarray, pull: float, entries: np.ndarray
) -> None:
    """Write each point's terms and code to its row of `entries`. `pull` is 0 for inner products, else 1.

    The scan measures the query from the origin, and the bias makes up for it. In a `remote` leaf, whose rows are
    much closer to each other than to the origin, that would be too coarse, and the scan measures from the centroid.
    """
    width = points.shape[1]
    for row in range(len(points)):
        point, centroid = at(points, row * width), at(centroids, leaves[row] * width)
        entry = at(entries, row * entries.shape[1])
        for i in range(0, width, 8):
            entry[TERM_BYTES + i // 8] = at_most(load(centroid, i, 8), load(point, i, 8))
        squares = lengths = along = splat(0, float32, 16)
        for i in range(0, width, 16):
            centre = load(centroid, i, 16)
            gap = load(point, i, 16) - centre
            signs = view((view(gap, uint32) & 0x80000000) + 0x3F800000, float32)
            squares += gap * gap
            lengths += gap * signs
            along += centre * signs
        square = total(squares)
        factor = _bfloat(square / max(total(lengths), 1e-30))
        shift = 0 if remote[leaves[row]] else 2 * view(uint32(factor), float32) * total(along)
        retype(entry, uint32)[0] = _bfloat(pull * (square + shift)) | factor >> 16


@kernel
def pack(entries: np.ndarray, rows: np.ndarray, sizes: np.ndarray, slabs: np.ndarray, slab_rows: np.ndarray) -> None:
    """Lay out the entries of consecutive leaves of the given sizes, each from a slab of its own."""
    slab = entry = 0
    for size in sizes:
        for first in range(0, size, LANES):
            target = at(slabs, slab * slabs.shape[1])
            for lane in range(LANES):
                retype(target, uint32)[lane] = _EMPTY
                if first + lane < size:
                    source = at(entries, entry * entries.shape[1])
                    retype(target, uint32)[lane] = retype(source, uint32)[0]
                    # The scan widens even and odd bytes apart; this order brings the rows out in sequence.
                    column = at(target, 2 * (lane % 16) + lane // 16)
                    for i in range(TERM_BYTES, entries.shape[1]):
                        column[LANES * i] = source[i]
                    slab_rows[slab, lane] = rows[entry]
                    entry += 1
            slab += 1


@routine
def tabulate(query: Any, bits: int, tables: Any) -> tuple[float, float]:
    """For each four coordinates, the 16 values of -2 query.s, as bytes. Returns the step and floor of their sum."""
    peaks = splat(1e-30, float32, 16)
    for i in range(0, bits, 16):
        sizes = maximum(load(query, i, 16), load(query, i, 16) * -1)
        sizes += exchange(sizes, 1)
        peaks = maximum(sizes + exchange(sizes, 2), peaks)
    middle = 30 if bits <= 4096 else 14  # four entries must sum within a byte, and all of them within 16 bits
    step = 2 * greatest(peaks) / middle
    for nibble in range(bits // 4):
        part = at(query, 4 * nibble)
        sums = load(_SIGNS, 0, 16) * part[0] + load(_SIGNS, 16, 16) * part[1]
        sums += load(_SIGNS, 32, 16) * part[2] + load(_SIGNS, 48, 16) * part[3]
        table = convert(convert(sums * (-2 / step) + (middle + 0.5), int32), uint8)
        place = (nibble & 1) * 4 * bits + nibble // 2 * LANES
        store(tables, place, table)
        store(tables, place + 16, table)
    return float32(step), float32(-middle * step * (bits // 4))


@routine
def scan(slab: Any, bits: int, tables: Any, step: float, floor: float, base: float, scores: Any) -> None:
    """Write the estimated scores of a slab's 32 rows."""
    codes, highs, size = at(slab, LANES * TERM_BYTES), at(tables, 4 * bits), register_bytes()
    mixed = odd = splat(0, uint16, SHORTS)
    for i in range(0, 4 * bits, 2 * size):
        a, b = load(codes, i, BYTES), load(codes, i + size, BYTES)
        sums = lookup(load(tables, i, BYTES), a & 15) + lookup(load(highs, i, BYTES), a >> 4)
        sums += lookup(load(tables, i + size, BYTES), b & 15) + lookup(load(highs, i + size, BYTES), b >> 4)
        mixed += view(sums, uint16)
        odd += view(sums, uint16) >> 8
    for first, counts in ((0, fold16(mixed - (odd << 8))), (16, fold16(odd))):
        terms = load(retype(slab, uint32), first, 16)
        products = convert(convert(counts, int32), float32) * step + floor
        store(scores, first, products * view(terms << 16, float32) + view(terms & 0xFFFF0000, float32) + base)
