"""Ranking and feature extraction by `encdb serve`, which `Host` uses for an http(s) URL."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from encdb.storage import wire
from encdb.storage.connection import Connection

# The model runs while the client waits, so one request must fit well inside the timeout.
IMAGES_PER_REQUEST = 16


class RemoteHost:
    """Takes the options of an HTTP store: `token`, `ca_file`, `allow_http`, `timeout` and `retries`."""

    def __init__(self, url: str, **options: Any) -> None:
        self._connection = Connection(url, **{name: value for name, value in options.items() if value is not None})
        self.location = self._connection.location

    def search(self, trapdoors: bytes, k: int, probes: int | None, exact: bool) -> bytes:
        """`Trapdoors.to_bytes()` in, `Replies.to_bytes()` out, in one round trip. The reply is unverified."""
        probes = None if probes is None else operator.index(probes)
        request = wire.encode(wire.Search(trapdoors, operator.index(k), probes, bool(exact)))
        return self._connection.request("search", request, limit=wire.MAX_REPLY_BYTES).body

    def extract(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """Float32 vectors (n, dim) of scrambled images, each uint8 (height, width, 3)."""
        batches: list[list[np.ndarray]] = [[]]
        for image in map(np.asarray, images):
            if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3:
                raise ValueError(f"a scrambled image is uint8 (height, width, 3), not {image.dtype} {image.shape}")
            if len(batches[-1]) == IMAGES_PER_REQUEST or sum(each.size for each in batches[-1]) >= wire.PART_BYTES:
                batches.append([])
            batches[-1].append(image)
        return np.concatenate([self._extract(batch) for batch in batches])

    def _extract(self, images: list[np.ndarray]) -> np.ndarray:
        shapes = wire.pack_numbers([side for image in images for side in image.shape[:2]])
        request = wire.encode(wire.Images(shapes, b"".join(image.tobytes() for image in images)))
        response = self._connection.request("extract", request)
        with self._connection.parsing():
            vectors = wire.decode(wire.Vectors, response.body)
            if not 0 <= vectors.dim < 1 << 31 or len(vectors.data) != 4 * len(images) * vectors.dim:
                raise wire.WireError(f"the vectors do not match the {len(images)} images")
        return np.frombuffer(vectors.data, "<f4").reshape(len(images), vectors.dim)

    def close(self) -> None:
        self._connection.close()
