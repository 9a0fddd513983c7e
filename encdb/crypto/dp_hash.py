"""The hash layer that a host sees: each bit permuted, and flipped as Laplace noise of budget epsilon would.

Epsilon is spent on every bit, so a whole code's budget is epsilon times its length.
"""

import math

import numpy as np

from encdb.crypto.keys import Secret
from encdb.crypto.primitives import Stream, block_permutation


def flip_probability(epsilon: float) -> float:
    return math.exp(-epsilon / 2) / 2


def padded_bits(bits: int) -> int:
    return -(-bits // 32) * 32


class HashLayer(Secret):
    """Turns points, or an extractor's learned bits, into packed protected codes."""

    def __init__(self, secrets: dict[str, np.ndarray], key: bytes, epsilon: float) -> None:
        self._planes, self._order, self._permute = secrets["planes"], secrets["order"], block_permutation(key)
        # Rounded up: more noise than asked for keeps the guarantee.
        self._threshold = math.ceil(flip_probability(epsilon) * 2**16)

    @staticmethod
    def generate(width: int, bits: int, *, learned: bool) -> dict[str, np.ndarray]:
        stream = Stream()
        count = 0 if learned else -(-bits // width)
        bases = [np.linalg.qr(stream.uniform(width, min(bits, width)))[0] for _ in range(count)]
        planes = np.hstack([np.empty((width, 0)), *bases])[:, :bits]
        return {"planes": planes.astype(np.float32), "order": stream.permutation(bits)}

    def _permuted(self, points: np.ndarray, learned: np.ndarray | None) -> np.ndarray:
        # The planes are drawn at random, so their order already is a secret permutation.
        return points @ self._planes > 0 if learned is None else learned[:, self._order]

    def _perturbed(self, bits: np.ndarray, draws: np.ndarray) -> np.ndarray:
        return _packed(bits ^ (draws < self._threshold), 32)

    def rows(self, points: np.ndarray, learned: np.ndarray | None, fingerprints: np.ndarray) -> np.ndarray:
        """A row's noise is a function of the key, its id and its code: fresh noise on one row would average away."""
        bits = self._permuted(points, learned)
        seeds = self._permute(fingerprints).view("<u8")
        blocks = _packed(bits, 128).view("<u8")
        for start in range(0, blocks.shape[1], 2):  # CBC-MAC, over messages of one length
            seeds = self._permute(seeds ^ blocks[:, start : start + 2])
        counters = np.repeat(seeds[:, None], -(-bits.shape[1] // 8), axis=1)
        counters[:, :, 0] ^= np.arange(counters.shape[1], dtype="<u8")
        draws = self._permute(counters).view("<u2").reshape(len(bits), -1)
        return self._perturbed(bits, draws[:, : bits.shape[1]])

    def queries(self, points: np.ndarray, learned: np.ndarray | None) -> np.ndarray:
        bits = self._permuted(points, learned)
        return self._perturbed(bits, Stream().integers("<u2", *bits.shape))


def _packed(bits: np.ndarray, multiple: int) -> np.ndarray:
    packed = np.zeros((len(bits), -(-bits.shape[1] // multiple) * multiple // 8), np.uint8)
    packed[:, : -(-bits.shape[1] // 8)] = np.packbits(bits, axis=1, bitorder="little")
    return packed
