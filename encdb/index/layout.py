"""Structures of raw addresses, through which a kernel takes dozens of arrays for the price of one argument."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

LINE = 64
PREFETCH_BYTES = 6144  # how far ahead of its reading a kernel asks for memory


def structure(integers: str, reals: str = "") -> np.dtype:
    return np.dtype([(name, "i8") for name in integers.split()] + [(name, "f8") for name in reals.split()])


class Layout:
    """One filled structure. It keeps alive the arrays and layouts whose addresses it holds."""

    def __init__(self, dtype: np.dtype, **fields: Any) -> None:
        self._fields = fields
        self._memory = np.zeros(1, dtype)
        for name, value in fields.items():
            if isinstance(value, np.ndarray):
                assert value.flags.c_contiguous
                value = value.ctypes.data
            self._memory[name] = value.address if isinstance(value, Layout) else value
        self.address: int = self._memory.ctypes.data

    def __getitem__(self, name: str) -> int:
        """An integer field, as a kernel left it."""
        return int(self._memory[name][0])


def aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Zeros that start on a cache line. Pages that are never written take no memory."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + LINE, np.uint8)
    start = -raw.ctypes.data % LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def padded(rows: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Rows as a kernel takes them: contiguous, writable, and filled with zeros to a multiple of 16 values."""
    if rows.shape[1] % 16 == 0 and rows.dtype == dtype and rows.flags.carray:
        return rows
    copy = np.zeros((len(rows), round_up(rows.shape[1], 16)), dtype)
    copy[:, : rows.shape[1]] = rows
    return copy


def addresses(rows: np.ndarray) -> np.ndarray:
    """Where each row of a float32 matrix starts. The caller keeps the matrix alive."""
    assert rows.dtype == np.float32 and rows.flags.c_contiguous
    first, step = rows.ctypes.data, 4 * rows.shape[1]
    return np.arange(first, first + len(rows) * step, step)


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step
