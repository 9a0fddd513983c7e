"""ASPE and LWE-kNN: linear maps under which a row times a trapdoor still ranks rows by distance.

Neither is semantically secure, and despite its name LWE-kNN is not LWE-hard: see docs/security.md.

Both extend a point y, and a query q with a random positive r, so that their product is
r (2 q.y - |y|^2) + b, which is larger for nearer rows. The random fillers of the one meet zeros in the other,
and b is the same for every row, so neither reorders results.
"""

from abc import ABC, abstractmethod

import numpy as np

from encdb.crypto.keys import Secret
from encdb.crypto.primitives import Stream

EXTRA = 16
_FILLER = 7


def _draw_matrix(size: int, stream: Stream) -> tuple[np.ndarray, np.ndarray]:
    """A rotation between two stretches, so the condition number is at most 4 and the inverse is exact."""
    return np.linalg.qr(stream.uniform(size, size))[0], 2 ** (stream.uniform(2, size) / 2)


class Protection(Secret, ABC):
    """Protects points of `width` coordinates, of about unit length, as float64 rows of `cipher_width`."""

    halves: int

    def __init__(self, secrets: dict[str, np.ndarray]) -> None:
        self._secrets = secrets
        self._size = secrets["rotations"].shape[1]

    @classmethod
    def cipher_width(cls, width: int) -> int:
        return cls.halves * (width + EXTRA)

    @classmethod
    def generate(cls, width: int) -> dict[str, np.ndarray]:
        """New secrets. They are stored, not derived again, because LAPACK's results vary between machines."""
        stream, size = Stream(), width + EXTRA
        rotations, stretches = zip(*(_draw_matrix(size, stream) for _ in range(cls.halves)), strict=True)
        return {"rotations": np.stack(rotations), "stretches": np.stack(stretches), "split": stream.uniform(size) > 0}

    def _multiply(self, rows: np.ndarray, half: int, power: int) -> np.ndarray:
        """Rows times a key matrix (`power` 1), or times its inverse transposed (-1)."""
        before, after = self._secrets["stretches"][half] ** power
        product = (rows * before) @ self._secrets["rotations"][half]
        product *= after
        return product

    @abstractmethod
    def _hide(self, extended: np.ndarray, power: int, stream: Stream) -> np.ndarray: ...

    def rows(self, points: np.ndarray, *, inner_product: bool) -> np.ndarray:
        stream, (count, width) = Stream(), points.shape
        extended = np.zeros((count, self._size))
        extended[:, :width] = points
        if not inner_product:
            extended[:, width] = np.einsum("ij,ij->i", extended[:, :width], extended[:, :width])
        extended[:, width + 1] = 1
        extended[:, width + 2 : width + 2 + _FILLER] = stream.uniform(count, _FILLER) / 4
        return self._hide(extended, 1, stream)

    def queries(self, points: np.ndarray) -> np.ndarray:
        stream, (count, width) = Stream(), points.shape
        random = stream.uniform(count, 2 + _FILLER)
        extended = np.zeros((count, self._size))
        extended[:, :width] = 2 * points
        extended[:, width] = -1
        extended[:, width + 1] = random[:, 0]
        extended[:, -_FILLER:] = random[:, 2:] / 4
        extended *= 4 ** random[:, 1:2]
        return self._hide(extended, -1, stream)


class Aspe(Protection):
    """Wong et al.'s scheme: a secret mask says where a row is split at random, and where a query is."""

    halves = 2

    def _hide(self, extended: np.ndarray, power: int, stream: Stream) -> np.ndarray:
        split = self._secrets["split"] == (power > 0)
        shares = extended * np.where(split, 0.5, 1)
        noise = stream.uniform(*extended.shape) * (split * self._size**-0.5)
        return np.hstack([self._multiply(shares + noise, 0, power), self._multiply(shares - noise, 1, power)])


class Lwe(Protection):
    """(GAMMA x + e) M with small integer noise e, over the reals, and divided by GAMMA again.

    The noise moves a score by at most NOISE / GAMMA times the summed magnitudes of the extended row and query:
    2^-32 of the data's scale squared, below what float32 vectors resolve. Scores are signed and never wrap, so
    there is no modulus.
    """

    halves = 1
    GAMMA, NOISE = 2.0**39, 2**7

    def _hide(self, extended: np.ndarray, power: int, stream: Stream) -> np.ndarray:
        return self._multiply(extended + stream.integers("i1", *extended.shape) / self.GAMMA, 0, power)


PROTECTIONS: dict[str, type[Protection]] = {"lwe": Lwe, "aspe": Aspe}
