"""Which vectors the index can take."""

from collections.abc import Callable
from functools import cache
from typing import Any

from numba import boolean, int32, int64

from encdb.index.buffer import BUFFER
from encdb.index.jit import kernel
from encdb.index.simd import at, pointer


@kernel
def _first_invalid(vectors: Any, dim: int, cosine: bool) -> int:
    for row in range(vectors[1] // (4 * dim)):
        words, peak = at(pointer(vectors[0], int32), row * dim), int32(0)
        for i in range(dim):
            peak = max(peak, int32(words[i] & 0x7FFFFFFF))
        if peak >= 0x7F800000 or (cosine and peak == 0):
            return row
    return -1


@cache
def invalid_finder() -> Callable[[Any, int, bool], int]:
    """A function of float32 rows in contiguous memory, their dimension, and whether the metric is cosine.

    It returns the first row that is not finite or, under cosine, is all zeros; -1 if there is none.
    """
    return _first_invalid.compile((BUFFER, int64, boolean))
