"""Picking the smallest scores by bisecting a threshold with vector compares, which beats a heap on branches.

Every buffer has `SLACK` floats of room past its scores, and `pad` fills that of the scores before they are read.
"""

from typing import Any

import numpy as np
from numba import float32, int32, int64, uint8

from encdb.index.jit import routine
from encdb.index.simd import (
    at,
    at_most,
    convert,
    count_bits,
    greatest,
    least,
    load,
    maximum,
    minimum,
    nonzero,
    retype,
    splat,
    store,
    tally,
    total,
    view,
)

LARGEST = np.finfo(np.float32).max
SLACK = 64
_COUNTING = np.arange(8, dtype=np.int32)
_SET_BITS = np.array([sorted(range(8), key=lambda bit: not byte >> bit & 1) for byte in range(256)], np.uint8).ravel()


@routine
def pad(scores: Any, size: int) -> None:
    """NaN is neither counted nor an extreme."""
    for i in range(0, SLACK, 16):
        store(scores, size + i, splat(np.nan, float32, 16))


@routine
def list_run(first: int, count: int, score: float, numbers: Any, scores: Any) -> None:
    """Write `count` numbers from `first` on, each with the same score, and up to seven more."""
    for i in range(0, count, 8):
        store(numbers, i, load(_COUNTING, 0, 8) + (first + i))
        store(scores, i, splat(score, float32, 8))


@routine
def count_within(values: Any, size: int, bound: float) -> int:
    counts = splat(0, int32, 16)
    for i in range(0, size, 16):
        counts = tally(counts, load(values, i, 16), bound)
    return total(counts)


@routine
def _extremes(values: Any, size: int) -> tuple[Any, Any]:
    lows, highs = splat(LARGEST, float32, 16), splat(-LARGEST, float32, 16)
    for i in range(0, size, 16):
        lanes = load(values, i, 16)
        lows, highs = minimum(lanes, lows), maximum(lanes, highs)
    return least(lows), min(greatest(highs), LARGEST)


@routine
def _threshold(values: Any, size: int, wanted: int, most: int) -> float:
    """A bound with `wanted` to `most` of the values at or below it; more only where they tie."""
    lowest, highest = _extremes(values, size)
    # Bisect over the floats' bit patterns, put in order, so that it ends in 32 steps whatever their range.
    low, high = int64(view(lowest, int32)), int64(view(highest, int32))
    low, high = low ^ (low >> 31 & 0x7FFFFFFF), high ^ (high >> 31 & 0x7FFFFFFF)
    while low < high:
        middle = (low + high) >> 1
        bound = view(int32(middle ^ (middle >> 31 & 0x7FFFFFFF)), float32)
        count = count_within(values, size, bound)
        if (wanted <= count) & (count <= most):
            return bound
        over = -int64(count > wanted)
        low, high = (low & over) | (middle + 1 & ~over), (middle & over) | (high & ~over)
    return view(int32(high ^ (high >> 31 & 0x7FFFFFFF)), float32)


@routine
def rough_bound(scores: Any, size: int, wanted: int, values: Any) -> float:
    """A bound with at least `wanted` scores at or below it, if there are so many, and usually a quarter more."""
    columns = (2 * wanted + 63) // 64 * 64
    if size <= 2 * columns:
        return _threshold(scores, size, wanted, wanted + wanted // 4)
    # Each column's minimum is a real score, so a bound for those holds for the scores too.
    for column in range(0, columns, 64):
        low = high = splat(LARGEST, float32, 32)
        for i in range(column, size, columns):
            low, high = minimum(load(scores, i, 32), low), minimum(load(scores, i + 32, 32), high)
        store(values, column, low)
        store(values, column + 32, high)
    return _threshold(values, columns, wanted, wanted + wanted // 8)


@routine
def tapered_bound(scores: Any, size: int, budget: float, fewest: int, values: Any) -> float:
    """The bound on squared distances at which count * (bound / nearest)^4 reaches `budget`.

    So a query with a clear nearest centroid takes few, though `fewest` at least, and one among many alike takes more.
    """
    nearest = max(_extremes(scores, size)[0], float32(0))
    ratio, step = float32(1), float32(1)
    for _ in range(8):
        trial = ratio + step
        ratio += step * float32(count_within(scores, size, nearest * trial) * (trial * trial) ** 2 <= budget)
        step *= float32(0.5)
    bound = nearest * (ratio + step + step)
    return bound if count_within(scores, size, bound) >= fewest else rough_bound(scores, size, fewest, values)


@routine
def _spell(masks: Any, size: int, positions: Any) -> int:
    """List the set bits of some pairs: 32 bits, and the position of the lowest. No branch here can be mispredicted."""
    count = 0
    for i in range(size):
        bits, first = masks[2 * i], masks[2 * i + 1]
        for shift in range(0, 32, 8):
            byte = bits >> shift & 255
            store(positions, count, convert(load(_SET_BITS, 8 * byte, 8), int32) + (first + shift))
            count += count_bits(byte)
    return count


@routine
def list_within(scores: Any, size: int, bound: float, work: Any, positions: Any) -> int:
    """Write the positions of the scores within `bound`, and return their number."""
    masks = retype(work, int32)
    for i in range(0, size, 32):
        masks[i >> 4], masks[(i >> 4) + 1] = at_most(load(scores, i, 32), bound), i
    return _spell(masks, (size + 31) // 32, positions)


@routine
def list_scanned(scores: Any, slabs: int, wanted: int, blur: float, work: Any, positions: Any) -> int:
    """As `list_within`, for the best `wanted` scores of a scan and a few more, and for all within `blur`.

    The slabs' lows give the bound, and show which slabs to pass over.
    """
    lows, masks = at(scores, 32 * slabs), retype(work, int32)
    if 8 * slabs < 3 * wanted:  # too many of the best would share a low
        pad(scores, 32 * slabs)
        return list_within(
            scores, 32 * slabs, max(rough_bound(scores, 32 * slabs, wanted, work), blur), work, positions
        )
    pad(lows, 8 * slabs)
    bound = max(rough_bound(lows, 8 * slabs, wanted, work), blur)
    store(positions, slabs // 4, splat(0, int32, 16))
    for i in range(0, slabs, 4):
        positions[i >> 2] = at_most(load(lows, 8 * i, 32), bound)
    for i in range(0, slabs, 32):
        masks[i >> 4], masks[(i >> 4) + 1] = nonzero(load(retype(positions, uint8), i, 32)), i
    chosen = _spell(masks, (slabs + 31) // 32, positions)
    for i in range(chosen):
        masks[2 * i], masks[2 * i + 1] = at_most(load(scores, 32 * positions[i], 32), bound), 32 * positions[i]
    return _spell(masks, chosen, positions)


@routine
def gather(scores: Any, count: int, most: int, values: Any, positions: Any) -> int:
    """Write the scores at some `positions`, and keep the smallest `most` of both. This overwrites `scores`."""
    for i in range(count):
        values[i] = scores[positions[i]]
    return trim(values, positions, count, most, scores)


@routine
def trim(values: Any, positions: Any, count: int, most: int, work: Any) -> int:
    """Keep the smallest `most` of a list, in place and in order. Of equals, the earliest stay."""
    if count <= most:
        return count
    pad(values, count)
    bound, picks = _threshold(values, count, most, most), retype(work, int32)
    within, ties, kept = list_within(values, count, bound, at(work, count + 8), picks), most, 0
    for i in range(within if within > most else 0):
        ties -= values[picks[i]] < bound
    for i in range(within):
        value = values[picks[i]]
        if within > most and value == bound:
            ties -= 1
            if ties < 0:
                continue
        values[kept], positions[kept] = value, positions[picks[i]]
        kept += 1
    return kept
