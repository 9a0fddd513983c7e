"""The cipher of ViT-EIR (Wang, Qin, Xiang and Tan, 2023), and what a host reads from it with no key."""

from collections.abc import Iterator
from numbers import Integral

import numpy as np

from encdb.crypto.keys import Key, Secret
from encdb.crypto.perceptual.pixels import as_pixels, subkey
from encdb.crypto.primitives import Stream, derive
from encdb.index.jit import kernel

MAX_GRID = 64
_VALUES_PER_DRAW = 1 << 15  # Keystream is drawn in pieces that stay in the CPU's cache.


class BlockScramble(Secret):
    """Shuffles each channel within each of `grid` x `grid` blocks, shuffles the blocks, then shifts their colours.

    Each id has a key of its own. The colour shift has none, so anyone can read each block's true histogram. Rows
    and columns that the grid leaves over belong to no block, and are masked with keystream.
    """

    def __init__(self, key: Key | bytes, grid: int = 8) -> None:
        self.grid = _checked_grid(grid)
        self._key = subkey(key, "blocks")

    def encrypt(self, pixels: np.ndarray, id: str | int | bytes) -> np.ndarray:
        """Scramble uint8 (height, width, 3) into a new array of the same shape."""
        return self._apply(as_pixels(pixels), id, undo=False)

    def decrypt(self, pixels: np.ndarray, id: str | int | bytes) -> np.ndarray:
        """The exact inverse of `encrypt`. Nothing is authenticated: another key or id gives noise."""
        return self._apply(as_pixels(pixels), id, undo=True)

    def _apply(self, pixels: np.ndarray, id: str | int | bytes, undo: bool) -> np.ndarray:
        stream, out = Stream(derive(self._key, _label(id))), np.empty_like(pixels)
        height, width = (side // self.grid for side in pixels.shape[:2])
        sources, shifts = stream.permutation(self.grid**2), _shifts(self.grid)
        if area := height * width:
            count = max(1, _VALUES_PER_DRAW // (3 * area))
            for first in range(0, self.grid**2, count):
                draws = stream.integers("<u4", min(count, self.grid**2 - first), 3, area)
                _move_blocks(pixels, out, self.grid, first, sources, shifts, draws, undo)
        for margin in _margins(height * self.grid, width * self.grid):
            out[margin] = pixels[margin] ^ stream.integers("u1", *pixels[margin].shape)
        return out


def uncolour(scrambled: np.ndarray, grid: int) -> np.ndarray:
    """The blocks of a scrambled image in their true colours, still shuffled, without the margins."""
    scrambled, grid = as_pixels(scrambled), _checked_grid(grid)
    height, width = (side // grid for side in scrambled.shape[:2])
    turned = np.roll(scrambled[: height * grid, : width * grid], 1, axis=2).reshape(grid, height, grid, width * 3)
    turned -= np.tile(_shifts(grid).reshape(grid, 1, grid, 3), width)
    return turned.reshape(height * grid, width * grid, 3)


def block_histograms(pixels: np.ndarray, grid: int, bins: int = 256) -> np.ndarray:
    """Counts, int32 (grid * grid, 3, bins). A host gets the plain blocks' counts, reordered, through `uncolour`."""
    if not 1 <= bins <= 256 or 256 % bins:
        raise ValueError(f"bins must be a power of two up to 256, got {bins}")
    counts = np.zeros((_checked_grid(grid) ** 2, 3, bins), np.int32)
    if pixels.size:
        _count(as_pixels(pixels), grid, 9 - bins.bit_length(), counts)
    return counts


def _checked_grid(grid: int) -> int:
    if not isinstance(grid, Integral) or not 1 <= grid <= MAX_GRID:
        raise ValueError(f"grid is the number of blocks a side, from 1 to {MAX_GRID}; got {grid!r}")
    return int(grid)


def _label(id: str | int | bytes) -> bytes:
    if isinstance(id, bytes):
        return b"b" + id
    if isinstance(id, str):
        return b"s" + id.encode(errors="surrogatepass")
    if isinstance(id, Integral):
        return b"i%d" % id
    raise TypeError(f"an id is a string, an integer or bytes, not {type(id).__name__}")


def _margins(height: int, width: int) -> Iterator[tuple[slice, slice]]:
    yield slice(height), slice(width, None)
    yield slice(height, None), slice(None)


def _shifts(grid: int) -> np.ndarray:
    """What the paper's algorithm 3 adds to red, green and blue in each place of the grid."""
    row, column = np.divmod(np.arange(grid * grid), grid)
    return (np.stack([256 * row, 256 * column, 128 * (row + column)], axis=1) // grid).astype(np.uint8)


@kernel
def _move_blocks(
    pixels: np.ndarray,
    out: np.ndarray,
    grid: int,
    first: int,
    sources: np.ndarray,
    shifts: np.ndarray,
    draws: np.ndarray,
    undo: bool,
) -> None:
    """All three steps for the scrambled places from `first` on. Red, green and blue land in blue, red and green."""
    height, width, area = pixels.shape[0] // grid, pixels.shape[1] // grid, draws.shape[2]
    plane = np.empty(area, np.uint8)
    for place in range(first, first + len(draws)):
        source, target = (place, sources[place]) if undo else (sources[place], place)
        top, left = source // grid * height, source % grid * width
        to_top, to_left = target // grid * height, target % grid * width
        for plain in range(3):
            channel, to_channel = ((plain + 2) % 3, plain) if undo else (plain, (plain + 2) % 3)
            shift = 256 - np.int64(shifts[place, plain]) if undo else np.int64(shifts[place, plain])
            for y in range(height):
                row, line = pixels[top + y, left:, channel], plane[y * width :]
                for x in range(width):
                    line[x] = row[x] + shift
            # Fisher-Yates: the same swaps in the opposite order undo it.
            numbers = draws[place - first, plain]
            for step in range(area):
                i = np.uint64(area - 1 - step if undo else step)
                j = (np.uint64(numbers[i]) * (i + np.uint64(1))) >> np.uint64(32)
                plane[i], plane[j] = plane[j], plane[i]
            for y in range(height):
                to_row, line = out[to_top + y, to_left:, to_channel], plane[y * width :]
                for x in range(width):
                    to_row[x] = line[x]


@kernel
def _count(pixels: np.ndarray, grid: int, shift: int, counts: np.ndarray) -> None:
    height, width = pixels.shape[0] // grid, pixels.shape[1] // grid
    for y in range(height * grid):
        for column in range(grid):
            block, row = counts[y // height * grid + column], pixels[y, column * width :]
            for x in range(width):
                for channel in range(3):
                    block[channel, np.uint8(row[x, channel] >> shift)] += 1
