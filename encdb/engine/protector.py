"""Everything that the key holder makes for a host: protected rows, centroids, codes and queries."""

from typing import NamedTuple

import numpy as np

from encdb.crypto.dp_hash import HashLayer
from encdb.crypto.keys import Keyring, Secret
from encdb.crypto.knn import PROTECTIONS
from encdb.crypto.primitives import derive
from encdb.engine.blocks import Blocks
from encdb.engine.records import Extras, Records
from encdb.engine.settings import Settings
from encdb.index.jit import spans
from encdb.index.space import Space

_ROWS_AT_ONCE = 512  # keeps the intermediate arrays in the CPU's cache


def generate_secrets(settings: Settings) -> dict[str, np.ndarray]:
    hashing = HashLayer.generate(settings.width, settings.host_bits, learned=settings.learned_bits > 0)
    return PROTECTIONS[settings.scheme].generate(settings.width) | hashing


class Protector(Secret):
    def __init__(self, ring: Keyring, settings: Settings, space: Space, secrets: dict[str, np.ndarray]) -> None:
        self._settings, self._space = settings, space
        self._protection = PROTECTIONS[settings.scheme](secrets)
        self._hashing = HashLayer(secrets, derive(ring.records, b"noise"), settings.epsilon)

    def points(self, points: np.ndarray) -> np.ndarray:
        return self._protection.rows(points, inner_product=self._settings.metric == "ip")

    def rows(self, vectors: np.ndarray) -> np.ndarray:
        """Ciphertexts as two float32 halves that sum to them, of which a search mostly needs the first."""
        exact = self.points(self._space.points(vectors))
        halves = np.empty((len(exact), 2, exact.shape[1]), "<f4")
        halves[:, 0] = exact
        halves[:, 1] = exact - halves[:, 0]
        return halves.reshape(len(exact), -1)

    def learned(self, extras: np.ndarray) -> np.ndarray | None:
        """The hashes that records carry, if the extractor learns one."""
        if not self._settings.learned_bits:
            return None
        packed = np.frombuffer(b"".join([Extras.parse(each).code or b"" for each in extras]), np.uint8)
        return np.unpackbits(packed.reshape(len(extras), -1), axis=1, count=self._settings.learned_bits).view(bool)

    def codes(self, records: Records, fingerprints: np.ndarray) -> np.ndarray:
        return np.concatenate([
            self._hashing.rows(self._space.points(records.vectors[s]), self.learned(records.extras[s]), fingerprints[s])
            for s in spans(len(fingerprints), _ROWS_AT_ONCE)
        ])  # fmt: skip

    def queries(self, vectors: np.ndarray, learned: np.ndarray | None) -> np.ndarray:
        """Each query as the kernel takes it: a row of float32 that holds float64 values and then a code."""
        width = 2 * self._settings.cipher_width
        protected = np.empty((len(vectors), self._settings.query_floats), np.float32)
        for span in spans(len(vectors), _ROWS_AT_ONCE):
            points = self._space.points(vectors[span], queries=True)
            protected[span, :width] = self._protection.queries(points).view(np.float32)
            codes = self._hashing.queries(points, None if learned is None else learned[span])
            protected[span, width:].view(np.uint8)[:] = codes
        return protected


class Issuer(NamedTuple):
    """What a trapdoor keeps in order to protect its query later. An empty database has no `protector` yet."""

    ring: Keyring
    blocks: Blocks
    epoch: bytes
    settings: Settings
    protector: Protector | None

    def queries(self, vectors: np.ndarray, learned: np.ndarray | None) -> np.ndarray:
        if self.settings.learned_bits and learned is None:
            raise ValueError("this database's host ranks by a learned hash: query with an image, or pass codes=")
        if self.protector is None:
            return np.zeros((len(vectors), self.settings.query_floats), np.float32)
        return self.protector.queries(vectors, learned)
