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
from encdb.index.layout import LINE, PREFETCH_BYTES, round_up
from encdb.index.simd import (
    BYTES,
    SHORTS,
    at,
    at_most,
    convert,
    dot4,
    exchange,
    fold,
    fold_least,
    greatest,
    join,
    load,
    lookup,
    maximum,
    minimum,
    narrow,
    prefetch,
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
_SIGNS = np.array([[1 if nibble >> bit & 1 else -1 for nibble in range(8)] for bit in range(3)], np.float32).ravel()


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


@routine
def encode_signs(point: Any, centroid: Any, width: int, shifted: float, extra: float, pull: float, entry: Any) -> float:
    """Write the terms and the code of a point, with `extra` added to its bias. Returns its factor."""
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
    retype(entry, uint32)[0] = _terms(pull * (square + extra + shifted * factor * total(along)), factor)
    return factor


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
        factor = encode_signs(point, centroid, width, shifted, -margins[leaves[row]], pull, entry)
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


@routine
def put(entry: Any, size: int, slab: Any, lane: int) -> None:
    """Copy an entry's first `size` bytes, its terms and code, to a lane of a slab. The lanes after it become empty."""
    if lane == 0:
        store(retype(slab, uint32), 0, splat(_EMPTY, uint32, LANES))
    retype(slab, uint32)[lane] = retype(entry, uint32)[0]
    # The scan takes each byte of a 32-bit word in turn; this order brings the rows out in sequence.
    column = at(slab, 4 * (lane % 8) + lane // 8)
    for i in range(TERM_BYTES, size):
        column[LANES * i] = entry[i]


@kernel
def pack(entries: np.ndarray, rows: np.ndarray, sizes: np.ndarray, slabs: np.ndarray, details: np.ndarray) -> None:
    """Lay out consecutive leaves of the given sizes, each from a slab of its own.

    `details` has a row for each lane of each slab: the row's number, then whatever its entry holds past the code.
    """
    coded = slabs.shape[1] // LANES
    first = entry = 0
    for size in sizes:
        for place in range(first, first + size):
            source = at(entries, entry * entries.shape[1])
            put(source, coded, at(slabs, place // LANES * slabs.shape[1]), place % LANES)
            detail = retype(at(details, place * details.shape[2]), uint32)
            detail[0] = rows[entry]
            for i in range((entries.shape[1] - coded) // 4):
                detail[1 + i] = retype(at(source, coded), uint32)[i]
            entry += 1
        first += (size + LANES - 1) // LANES * LANES


@routine
def detail_sums(detail: Any, bits: int, query: Any) -> Any:
    """Eight parts of the product of a detail's levels and `query`: signed bytes, readable up to a multiple of 128."""
    sums = splat(0, int32, 8)
    for i in range(0, bits, 128):
        packed = load(detail, TERM_BYTES + i // 4, 32)
        sums = dot4(sums, packed & 3, load(query, i, 32))
        sums = dot4(sums, packed >> 2 & 3, load(query, i + 32, 32))
        sums = dot4(sums, packed >> 4 & 3, load(query, i + 64, 32))
        sums = dot4(sums, packed >> 6, load(query, i + 96, 32))
    return sums


@routine
def split_terms(terms: Any) -> tuple[Any, Any]:
    """Some rows' factors and biases."""
    return view(terms << 16, float32), view(terms & 0xFFFF0000, float32)


@routine
def tabulate(query: Any, bits: int, tables: Any) -> tuple[Any, float, int]:
    """For each four coordinates, the 16 values of -2 query.s, as bytes. Returns them, their step, and zero's sum."""
    peaks = splat(1e-30, float32, 16)
    for i in range(0, bits, 16):
        sizes = maximum(load(query, i, 16), load(query, i, 16) * -1)
        sizes += exchange(sizes, 1)
        peaks = maximum(sizes + exchange(sizes, 2), peaks)
    middle = 30 if bits <= 4096 else 14  # four entries must sum within a byte, and all of them within 16 bits
    step = 2 * greatest(peaks) / middle
    a, b, c = load(_SIGNS, 0, 8) * (-2 / step), load(_SIGNS, 8, 8) * (-2 / step), load(_SIGNS, 16, 8) * (-2 / step)
    d = splat(-2 / step, float32, 8)
    for i in range(0, bits, 8):
        for half in (0, 4):
            part = at(query, i + half)
            sums = splat(middle + 0.5, float32, 8) + a * part[0] + b * part[1] + c * part[2]
            table = narrow(convert(sums - d * part[3], int32), convert(sums + d * part[3], int32))
            store(tables, half * bits + 4 * i, table)
    return tables, float32(step), middle * (bits // 4)


@routine
def _look_up(codes: Any, tables: Any, highs: Any, i: int) -> Any:
    """The summed table entries for two registers of codes, as pairs of bytes."""
    j = i + register_bytes()
    a, b = load(codes, i, BYTES), load(codes, j, BYTES)
    sums = lookup(load(tables, i, BYTES), a & 15) + lookup(load(highs, i, BYTES), a >> 4)
    return view(sums + lookup(load(tables, j, BYTES), b & 15) + lookup(load(highs, j, BYTES), b >> 4), uint16)


@routine
def _write_scores(mixed: Any, odd: Any, slab: Any, step: float, zero: int, base: float, scores: Any) -> Any:
    """`mixed` sums pairs of bytes, and `odd` their upper ones. Each signed count goes to the top of a 32-bit lane."""
    pairs = view(join(fold(mixed - (odd << 8), 16), fold(odd, 16)) - zero, int32)
    lows = splat(np.inf, float32, 16)
    for first, counts in ((0, pairs << 16), (16, pairs & 0xFFFF0000)):
        factors, biases = split_terms(load(retype(slab, uint32), first, 16))
        found = convert(counts, float32) * (factors * (step * float32(2**-16))) + (biases + base)
        store(scores, first, found)
        lows = minimum(found, lows)
    return fold_least(lows, 8)


@routine
def scan(
    stored: Any,
    bits: int,
    slabs: Any,
    terms: Any,
    bases: Any,
    start: int,
    end: int,
    read: int,
    tabled: Any,
    scores: Any,
) -> None:
    """Estimate the scores of the rows in `slabs[start:end]`, and meanwhile fetch later slabs, up to `read`.

    `terms` lists the slabs that hold their terms, and `tabled` is what `tabulate` returned. After the `read` slabs'
    scores come their *lows*, for `select.list_scanned`: eight for each slab, the least of four rows each. Slabs go in
    pairs, which share the loading of the tables.
    """
    (tables, step, zero), size = tabled, LANES * (TERM_BYTES + bits // 8)
    highs, ahead, lows = at(tables, 4 * bits), PREFETCH_BYTES // size + 2, at(scores, read * LANES)
    for i in range(start, min(ahead, read)):
        for line in range(0, size, LINE):
            prefetch(stored, slabs[i] * size + line)
    for i in range(start, end, 2):
        j = min(i + 1, end - 1)
        left, right = at(stored, slabs[i] * size), at(stored, slabs[j] * size)
        soon, later = (
            at(stored, slabs[min(i + ahead, read - 1)] * size),
            at(stored, slabs[min(j + ahead, read - 1)] * size),
        )
        for line in (0, LINE):
            prefetch(stored, terms[min(i + ahead, read - 1)] * size + line)
            prefetch(stored, terms[min(j + ahead, read - 1)] * size + line)
        a = b = c = d = splat(0, uint16, SHORTS)
        for place in range(0, 4 * bits, 2 * register_bytes()):
            for line in range(0, 2 * register_bytes(), LINE):
                prefetch(soon, 2 * LINE + place + line)
                prefetch(later, 2 * LINE + place + line)
            sums = _look_up(at(left, 2 * LINE), tables, highs, place)
            a, b = a + sums, b + (sums >> 8)
            sums = _look_up(at(right, 2 * LINE), tables, highs, place)
            c, d = c + sums, d + (sums >> 8)
        store(
            lows, 8 * i, _write_scores(a, b, at(stored, terms[i] * size), step, zero, bases[i], at(scores, i * LANES))
        )
        store(
            lows, 8 * j, _write_scores(c, d, at(stored, terms[j] * size), step, zero, bases[j], at(scores, j * LANES))
        )
