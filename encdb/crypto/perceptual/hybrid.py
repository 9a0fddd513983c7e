"""The cipher of HybridEnc (Ma, Zhou, Qin, Xiang, Tan and Cai, 2022)."""

from collections.abc import Iterable
from itertools import permutations

import numpy as np

from encdb.crypto.keys import Key, Secret
from encdb.crypto.perceptual.pixels import as_pixels, subkey
from encdb.crypto.primitives import Stream, derive
from encdb.index.jit import kernel

STEPS = ("channel", "bit", "zigzag")

_ORDERS = np.array(list(permutations(range(3))), np.uint8)
_SAME_VALUES = np.tile(np.arange(256, dtype=np.uint8), (3, 1))
_PIXELS_PER_DRAW = 1 << 15  # Keystream is drawn in pieces that stay in the CPU's cache.


class HybridCipher(Secret):
    """Reorders each pixel's channels, then each channel's bits, then lays the pixels out in zig-zag order.

    One key serves a whole collection, so equal images stay equal. The zig-zag has no key, and the order of the
    bits shows in the smoothness of their planes. `steps` picks some of `STEPS`, which always run in that order.
    """

    def __init__(self, key: Key | bytes, steps: str | Iterable[str] = STEPS) -> None:
        chosen = set(steps.split("+") if isinstance(steps, str) else steps)
        if not chosen or not chosen <= set(STEPS):
            raise ValueError(f"steps are one or more of {'+'.join(STEPS)}, got {steps!r}")
        self.steps = tuple(step for step in STEPS if step in chosen)
        secret = subkey(key, "hybrid")
        self._channel_key = derive(secret, b"channel") if "channel" in chosen else None
        self._values = _bit_tables(Stream(derive(secret, b"bit"))) if "bit" in chosen else _SAME_VALUES
        self._inverse = np.argsort(self._values, axis=1).astype(np.uint8)

    def encrypt(self, pixels: np.ndarray) -> np.ndarray:
        """Scramble uint8 (height, width, 3) into a new array of the same shape."""
        return _apply(pixels, self._channel_key, self._values, "zigzag" in self.steps, undo=False)

    def decrypt(self, pixels: np.ndarray) -> np.ndarray:
        """The exact inverse of `encrypt`. Nothing is authenticated: another key gives noise."""
        return _apply(pixels, self._channel_key, self._inverse, "zigzag" in self.steps, undo=True)


def unzigzag(scrambled: np.ndarray) -> np.ndarray:
    """Put each pixel back in its place, which needs no key."""
    return _apply(scrambled, None, _SAME_VALUES, zigzag=True, undo=True)


def _bit_tables(stream: Stream) -> np.ndarray:
    """For each channel, the byte that each byte becomes."""
    bits = np.unpackbits(_SAME_VALUES[0][:, None], axis=1)
    return np.stack([np.packbits(bits[:, stream.permutation(8)]) for _ in range(3)])


def _apply(pixels: np.ndarray, channel_key: bytes | None, values: np.ndarray, zigzag: bool, undo: bool) -> np.ndarray:
    pixels = as_pixels(pixels)
    out, (height, width) = np.empty_like(pixels), pixels.shape[:2]
    stream, rows = Stream(channel_key), max(1, _PIXELS_PER_DRAW // width)
    origins, strides = _diagonals(height, width)
    orders = _ORDERS if channel_key else _ORDERS[:1]
    for top in range(0, height, rows):
        draws = stream.integers("<u2", min(rows, height - top), width)
        _move_pixels(pixels.ravel(), out.ravel(), top, draws, orders, values, origins, strides, zigzag, undo)
    return out


def _diagonals(height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Pixel (y, x) comes at `origins[x + y] + strides[x + y] * y` in JPEG's zig-zag scan."""
    diagonal = np.arange(height + width - 1)
    first, last = np.maximum(diagonal - width + 1, 0), np.minimum(diagonal, height - 1)
    lengths = last - first + 1
    starts, downward = np.cumsum(lengths) - lengths, diagonal % 2 == 1
    return np.where(downward, starts - first, starts + last), np.where(downward, 1, -1)


@kernel
def _move_pixels(
    pixels: np.ndarray,
    out: np.ndarray,
    top: int,
    draws: np.ndarray,
    orders: np.ndarray,
    values: np.ndarray,
    origins: np.ndarray,
    strides: np.ndarray,
    zigzag: bool,
    undo: bool,
) -> None:
    """All three steps for the plain rows from `top` on. Unsigned indices spare numba's test for negative ones."""
    rows, width = draws.shape
    for y in range(top, top + rows):
        for x in range(width):
            plain = np.uint64(3 * (y * width + x))
            place = np.uint64(3 * (origins[x + y] + strides[x + y] * y)) if zigzag else plain
            order = np.uint64(draws[y - top, x] * len(orders) >> 16)
            for channel in range(3):
                inside, outside = plain + orders[order, channel], place + np.uint64(channel)
                if undo:
                    out[inside] = values[channel, pixels[outside]]
                else:
                    out[outside] = values[channel, pixels[inside]]
