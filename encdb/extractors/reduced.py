"""PCA and a learned hash on top of any extractor."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from encdb.extractors.base import Extractor, Features
from encdb.extractors.images import ImageSource
from encdb.extractors.options import whole_number
from encdb.extractors.pipeline import batches
from encdb.extractors.projection import class_means, principal_axes, quantizing_rotation, unit

_LEAST_WIDTH = 128  # of the space that classes and hashes are learned in, however few dimensions are kept
_SHARPNESS = 20  # of the softmax over a point's cosines to the classes


class Reduced(Extractor):
    """`inner`'s vectors projected to `pca` dimensions, a hash of `bits` bits learned from them, or both."""

    needs_fit = True

    def __init__(self, inner: Extractor, pca: int | None = None, bits: int | None = None) -> None:
        if inner.holds_key:
            raise ValueError(f"{inner.name} takes neither pca nor bits")
        super().__init__(pca=pca, bits=bits)
        self.inner, self.name, self.schemes = inner, inner.name, inner.schemes
        self.side, self.batch_size = inner.side, inner.batch_size
        self.pca = 0 if pca is None else whole_number("pca", pca, 1, 8192)
        self.bits = 0 if bits is None else whole_number("bits", bits, 32, 256)
        # The sample is usually added right after fitting. Its vectors wait here, to spare the model a second run.
        self._sampled: dict[bytes | None, np.ndarray] = {}

    @property
    def dim(self) -> int:  # type: ignore[override]
        if self.pca > self.inner.dim:
            raise ValueError(f"pca={self.pca} is more than the {self.inner.dim} dimensions of {self.name}")
        return self.pca or self.inner.dim

    def prepare(self, image: Image.Image) -> Any:
        return self.inner.prepare(image)

    def encode(self, prepared: list[Any]) -> Features:
        known = [self._sampled.pop(_digest(each), None) if self._sampled else None for each in prepared]
        missing = [each for each, vector in zip(prepared, known, strict=True) if vector is None]
        fresh = iter(self.inner.encode(missing).vectors if missing else ())
        return self.reduce(np.array([next(fresh) if vector is None else vector for vector in known], np.float32))

    def reduce(self, vectors: np.ndarray) -> Features:
        """The features for vectors that `inner` gave."""
        points = _embedded(vectors, self.state)
        return Features(
            unit(points[:, : self.pca]) if self.pca else vectors,
            points @ self.state["rotation"] > 0 if self.bits else None,
        )

    def learn(self, images: Sequence[ImageSource], labels: np.ndarray | None) -> None:
        self.inner.learn(images, labels)
        digests: list[bytes | None] = []
        vectors: list[np.ndarray] = []
        for part in batches(self.prepared(images), self.batch_size):
            digests += map(_digest, part)
            vectors.extend(self.inner.encode(part).vectors)
        self.learn_vectors(np.array(vectors, np.float32), labels)
        self._sampled = {digest: vector for digest, vector in zip(digests, vectors, strict=True) if digest}

    def learn_vectors(self, vectors: np.ndarray, labels: np.ndarray | None = None) -> None:
        """Fit on vectors that `inner` gave. `labels` numbers the classes from 0."""
        # Short of the mean, so that a sample of one photo is not centred to nothing.
        centre = (vectors.sum(axis=0, dtype=np.float64) / (len(vectors) + 1)).astype(np.float32)
        width = min(max(self.pca, self.bits, _LEAST_WIDTH), vectors.shape[1])
        state = {"centre": centre, "axes": principal_axes(vectors - centre, width, labels)}
        if labels is not None and labels.any():
            state["classes"] = unit(class_means(_embedded(vectors, state), labels))
        if self.bits:
            state["rotation"] = quantizing_rotation(_embedded(vectors, state), self.bits)
        self.state = state

    def fingerprint(self) -> str:
        return self.inner.fingerprint()

    def resume(self, dim: int, fingerprint: str) -> None:
        if dim != self.dim:
            raise self.mismatch()

    def verify(self) -> None:
        self.inner.verify()

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "options": {**self.inner.options, **self.options}, "inner": self.inner.describe()}

    def adopt(self, saved: dict[str, Any]) -> None:
        if "inner" not in saved:
            raise self.mismatch()
        self._sampled = {}
        self.inner.adopt(saved["inner"])
        super().adopt(saved)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_sampled": {}}

    def __repr__(self) -> str:
        return repr(self.inner)[:-1] + "".join(f",{key}={value}" for key, value in self.options.items() if value) + ">"


def _digest(prepared: Any) -> bytes | None:
    if not isinstance(prepared, np.ndarray) or prepared.dtype.hasobject:
        return None
    return hashlib.sha256(f"{prepared.shape}{prepared.dtype}".encode() + prepared.tobytes()).digest()


def _embedded(vectors: np.ndarray, state: dict[str, np.ndarray]) -> np.ndarray:
    """Unit points on the learned axes, each moved halfway to the centre of the classes that it probably belongs to.

    That keeps classes apart in far fewer dimensions or bits than a linear map needs, and the other half still tells
    the photos of a class from each other.
    """
    points = unit((vectors - state["centre"]) @ state["axes"])
    if "classes" not in state:
        return points
    odds = np.exp(_SHARPNESS * points @ state["classes"].T)
    return unit(points + odds / odds.sum(axis=1, keepdims=True) @ state["classes"])
