"""PCA and a learned hash on top of any extractor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from encdb.extractors.base import Extractor, Features
from encdb.extractors.images import ImageSource
from encdb.extractors.options import whole_number
from encdb.extractors.pipeline import batches
from encdb.extractors.projection import principal_axes, quantizing_rotation, unit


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

    @property
    def dim(self) -> int:  # type: ignore[override]
        if self.pca > self.inner.dim:
            raise ValueError(f"pca={self.pca} is more than the {self.inner.dim} dimensions of {self.name}")
        return self.pca or self.inner.dim

    def prepare(self, image: Image.Image) -> Any:
        return self.inner.prepare(image)

    def encode(self, prepared: list[Any]) -> Features:
        return self.reduce(np.asarray(self.inner.encode(prepared).vectors, np.float32))

    def reduce(self, vectors: np.ndarray) -> Features:
        """The features for vectors that `inner` gave."""
        centred = vectors - self.state["centre"]
        return Features(
            unit(centred @ self.state["axes"]) if self.pca else vectors,
            centred @ self.state["planes"] > 0 if self.bits else None,
        )

    def learn(self, images: Sequence[ImageSource], labels: np.ndarray | None) -> None:
        self.inner.learn(images, labels)
        parts = batches(self.prepared(images), self.batch_size)
        self.learn_vectors(np.concatenate([self.inner.encode(part).vectors for part in parts]), labels)

    def learn_vectors(self, vectors: np.ndarray, labels: np.ndarray | None = None) -> None:
        """Fit on vectors that `inner` gave. `labels` numbers the classes from 0."""
        # Short of the mean, so that a sample of one photo is not centred to nothing.
        centre = (vectors.sum(axis=0, dtype=np.float64) / (len(vectors) + 1)).astype(np.float32)
        centred = vectors - centre
        axes = principal_axes(centred, min(max(self.pca, self.bits), vectors.shape[1]), labels)
        state = {"centre": centre}
        if self.pca:
            state["axes"] = axes[:, : self.dim]
        if self.bits:
            leading = axes[:, : self.bits]
            state["planes"] = leading @ quantizing_rotation(unit(centred @ leading), self.bits)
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
        self.inner.adopt(saved["inner"])
        super().adopt(saved)

    def __repr__(self) -> str:
        return repr(self.inner)[:-1] + "".join(f",{key}={value}" for key, value in self.options.items() if value) + ">"
