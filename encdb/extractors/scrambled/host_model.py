"""The host's side: a trained network, and no key."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from encdb.crypto.perceptual import as_pixels
from encdb.extractors.scrambled.card import Card, ModelSource

if TYPE_CHECKING:
    from encdb.extractors.scrambled.networks import Network

_BATCH = 32


class HostModel:
    """Turns scrambled photos into vectors, and keeps nothing. Threads may share it."""

    def __init__(self, network: "Network") -> None:  # noqa: UP037
        self.network = network

    @classmethod
    def load(cls, model: ModelSource, device: str | None = None) -> HostModel:
        """Raises `ExtractorError` for a file that `train` did not write, or a damaged one."""
        card = Card.read(model)
        from encdb.extractors.scrambled.weights import load_network

        return cls(load_network(model, card, device))

    def extract(self, scrambled: np.ndarray | Sequence[np.ndarray]) -> np.ndarray:
        """Unit float32 vectors: (dim,) for one uint8 (size, size, 3) array, and (n, dim) for a list of them."""
        if isinstance(scrambled, np.ndarray) and scrambled.ndim < 4:
            return self.extract([scrambled])[0]
        size = self.network.size
        for row, pixels in enumerate(scrambled):
            height, width, _ = as_pixels(pixels).shape
            if (height, width) != (size, size):
                raise ValueError(f"image {row} is {width} x {height}; this model takes db.scramble()'s {size} x {size}")
        vectors = np.empty((len(scrambled), self.network.dim), np.float32)
        for start in range(0, len(scrambled), _BATCH):
            vectors[start : start + _BATCH] = self.network.vectors(scrambled[start : start + _BATCH])
        return vectors
