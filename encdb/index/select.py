"""Picking the smallest scores by bisecting a threshold with vector compares, which beats a heap on branches."""

from typing import Any

import numpy as np
from numba import float32, int32, int64

from encdb.index.jit import routine
from encdb.index.simd import (
    at_most,
    count_bits,
    greatest,
    least,
    load,
    lowest_bit,
    maximum,
    minimum,
    splat,
    store,
    view,
)

LARGEST = np.finfo(np.float32).max
SLACK = 64  # every buffer given to `smallest` has this much room past its scores


@routine
def _threshold(values: Any, size: int, wanted: int, spare: int) -> float:
    """A bound with `wanted` to `wanted + spare` of the values at or below it; more only where they tie."""
    lows, highs = splat(LARGEST, float32, 16), splat(-LARGEST, float32, 16)
    for i in range(0, size, 16):
        lanes = load(values, i, 16)
        lows, highs = minimum(lanes, lows), maximum(lanes, highs)
    # Bisect over the floats' bit patterns, put in order, so that it ends in 32 steps whatever their range.
    low, high = int64(view(least(lows), int32)), int64(view(min(greatest(highs), LARGEST), int32))
    low, high = low ^ (low >> 31 & 0x7FFFFFFF), high ^ (high >> 31 & 0x7FFFFFFF)
    while low < high:
        middle = (low + high) >> 1
        bound = view(int32(middle ^ (middle >> 31 & 0x7FFFFFFF)), float32)
        count = 0
        for i in range(0, size, 16):
            count += count_bits(at_most(load(values, i, 16), bound))
        if wanted <= count <= wanted + spare:
            return bound
        high = middle if count > wanted else high
        low = low if count > wanted else middle + 1
    return view(int32(high ^ (high >> 31 & 0x7FFFFFFF)), float32)


@routine
def smallest(scores: Any, size: int, wanted: int, values: Any, positions: Any) -> int:
    """Write the `wanted` smallest finite scores and their positions, in order of position. Returns how many."""
    for i in range(0, SLACK, 16):
        store(scores, size + i, splat(np.inf, float32, 16))
    bound = LARGEST
    columns = (2 * wanted + 47) // 16 * 16
    if size > 2 * columns:
        # The `wanted` smallest of the columns' minima are real scores, so they bound the answer from above.
        for column in range(0, columns, 16):
            lows = splat(LARGEST, float32, 16)
            for i in range(column, size, columns):
                lows = minimum(load(scores, i, 16), lows)
            store(values, column, lows)
        bound = _threshold(values, columns, wanted, wanted // 8)
    count = 0
    for i in range(0, size, 64):
        bits = at_most(load(scores, i, 32), bound) | at_most(load(scores, i + 32, 32), bound) << 32
        while bits:
            position = i + lowest_bit(bits)
            values[count], positions[count] = scores[position], position
            count += 1
            bits &= bits - 1
    if count <= wanted:
        return count
    store(values, count, splat(np.nan, float32, 16))  # padding that is neither counted nor an extreme
    bound = _threshold(values, count, wanted, int64(0))
    ties = wanted
    for i in range(count):
        ties -= values[i] < bound
    kept = 0
    for i in range(count):
        value = values[i]
        values[kept], positions[kept] = value, positions[i]
        ties -= value == bound
        kept += (value < bound) | ((value == bound) & (ties >= 0))
    return kept
