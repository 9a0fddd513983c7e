"""The hash layer: one bit a coordinate, scanned 32 rows at a time through lookup tables held in registers.

A plain code is RaBitQ's: the signs s of a row's offset r from its leaf's centroid c, with a factor f such that
f * s stands for r in inner products, and a bias that holds the rest of the squared distance. Both are bfloat16.
The same scan gives Hamming distances when f is 1 and the query's coordinates are its bits.

A plain code also has a *detail*: what f * s leaves of r, in two bits a coordinate, with a step and a bias of its own.
Read for the short list alone, it cuts the error to a third, so that few exact vectors need be fetched.
"""

from typing import Any

import numpy as np
from numba import float32, int32, uint8, uint16, uint32

from encdb.index.jit import kernel, routine
from encdb.index.layout import round_up
from encdb.index.simd import (
    BYTES,
    SHORTS,
    at,
    at_most,
    convert,
    dot4,
    exchange,
    fold16,
    greatest,
    load,
    lookup,
    maximum,
    minimum,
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
_DETAIL_STEP = 0.56  # of the factor: about the best for Gaussian coordinates
_SIGNS = np.array([[1 if nibble >> bit & 1 else -1 for nibble in range(16)] for bit in range(4)], np.float32).ravel()


def detail_bytes(bits: int) -> int:
    """A detail's terms, then 32 bytes for each 128 coordinates: byte i holds coordinates i, i + 32, i + 64, i + 96."""
    return TERM_BYTES + round_up(bits, 128) // 4


def entry_bytes(bits: int) -> int:
    return TERM_BYTES + bits // 8 + detail_bytes(bits)


def scanned_bytes(code_bytes: int) -> int:
    """How much of a host's code is scanned. The rest of a long one serves as its detail."""
    return code_bytes if code_bytes < 64 else code_bytes // 8 * 4


def slab_bytes(code_bytes: int) -> int:
    """The size of a *slab*: 32 rows' terms, then their codes transposed."""
    return LANES * (TERM_BYTES + code_bytes)


@routine
def _bfloat(value: float) -> int:
    return (view(float32(value), uint32) + 0x8000) & 0xFFFF0000


@routine
def _terms(bias: float, factor: float) -> int:
    return _bfloat(bias) | _bfloat(factor) >> 16


@kernel
def encode(
    points: np.ndarray,
    leaves: np.ndarray,
    centroids: np.ndarray,
    remote: np.ndarray,
    margins: np.ndarray,
    pull: float,
    entries: np.ndarray,
) -> None:
    """Write each point's terms, code and detail to its zeroed row of `entries`. `pull` is 0 for inner products.

    A search measures the query from the origin, and the biases make up for it. In a `remote` leaf, whose rows are
    much closer to each other than to the origin, that would be too coarse, and it measures from the centroid.
    """
    width = points.shape[1]
    for row in range(len(points)):
        point, centroid = at(points, row * width), at(centroids, leaves[row] * width)
        entry = at(entries, row * entries.shape[1])
        detail, shifted = at(entry, TERM_BYTES + width // 8), 0.0 if remote[leaves[row]] else 2.0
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
        factor = view(uint32(_bfloat(square / max(total(lengths), 1e-30))), float32)
        bias = square - margins[leaves[row]] + shifted * factor * total(along)
        retype(entry, uint32)[0] = _terms(pull * bias, factor)

        step, along = view(uint32(_bfloat(max(factor * _DETAIL_STEP, 1e-30))), float32), splat(0, float32, 16)
        for i in range(0, width, 16):
            centre = load(centroid, i, 16)
            gap = load(point, i, 16) - centre
            rest = gap - view((view(gap, uint32) & 0x80000000) + view(factor, uint32), float32)
            levels = maximum(rest * (float32(1) / step) + 2, splat(0, float32, 16))
            whole = convert(minimum(levels, splat(3, float32, 16)), int32)
            along += centre * (convert(whole, float32) - 1.5)
            place = TERM_BYTES + i // 128 * 32 + i % 32
            store(detail, place, load(detail, place, 16) + convert(whole << i % 128 // 32 * 2, uint8))
        retype(detail, uint32)[0] = _terms(pull * shifted * step * total(along), step)


@kernel
def pack(entries: np.ndarray, rows: np.ndarray, sizes: np.ndarray, slabs: np.ndarray, details: np.ndarray) -> None:
    """Lay out consecutive leaves of the given sizes, each from a slab of its own.

    `details` has a row for each lane of each slab: the row's number, then whatever its entry holds past the code.
    """
    coded = slabs.shape[1] // LANES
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
                    for i in range(TERM_BYTES, coded):
                        column[LANES * i] = source[i]
                    detail = retype(at(details, (slab * LANES + lane) * details.shape[2]), uint32)
                    detail[0] = rows[entry]
                    for i in range((entries.shape[1] - coded) // 4):
                        detail[1 + i] = retype(at(source, coded), uint32)[i]
                    entry += 1
            slab += 1


@routine
def refine(detail: Any, bits: int, query: Any, step: float, query_sum: float) -> float:
    """What a detail adds to its row's score. `query` is signed bytes, readable up to a multiple of 128."""
    sums = splat(0, int32, 8)
    for i in range(0, bits, 128):
        packed = load(detail, TERM_BYTES + i // 4, 32)
        sums = dot4(sums, packed & 3, load(query, i, 32))
        sums = dot4(sums, packed >> 2 & 3, load(query, i + 32, 32))
        sums = dot4(sums, packed >> 4 & 3, load(query, i + 64, 32))
        sums = dot4(sums, packed >> 6, load(query, i + 96, 32))
    terms = retype(detail, uint32)[0]
    product = (float32(3) * query_sum - float32(2 * total(sums))) * step
    return product * view(uint32(terms << 16), float32) + view(uint32(terms & 0xFFFF0000), float32)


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
