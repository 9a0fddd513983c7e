"""VLAD (Jégou et al., 2010) over OpenCV's local descriptors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from encdb.extractors.base import Extractor
from encdb.extractors.images import ImageSource
from encdb.extractors.options import whole_number
from encdb.extractors.projection import unit
from encdb.extras import needs

_LONGEST_SIDE = 640
_SAMPLE_DESCRIPTORS = 100_000


class Vlad(Extractor):
    """For each of `words` learned centres, the summed residuals of the descriptors nearest to it.

    Images in which no keypoint is found, such as blank ones, all get one fixed vector.
    """

    needs_fit = True
    side = 480
    width: int

    def __init__(self, words: int = 16) -> None:
        super().__init__(words=words)
        self.words = whole_number("words", words, 2, 64)
        self.dim = self.words * self.width

    def detect(self, cv2: Any, grey: np.ndarray) -> np.ndarray | None:
        raise NotImplementedError

    def points(self, descriptors: np.ndarray) -> np.ndarray:
        """Descriptors, which are bytes, as float32 points (n, width)."""
        raise NotImplementedError

    def prepare(self, image: Image.Image) -> np.ndarray:
        with needs("vision", self.name):
            import cv2
        grey = image.convert("L")
        grey.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE), Image.Resampling.BICUBIC)
        # OpenCV's image pyramids fail on slivers, which hold no keypoints anyway.
        found = self.detect(cv2, np.asarray(grey)) if min(grey.size) >= 8 else None
        return np.empty((0, 0), np.uint8) if found is None else found.astype(np.uint8)

    def embed(self, prepared: list[np.ndarray]) -> np.ndarray:
        words = self.state["words"]
        sums = np.zeros((len(prepared), *words.shape), np.float32)
        for total, descriptors in zip(sums, prepared, strict=True):
            if len(descriptors):
                points = self.points(descriptors)
                members = _members(points, words)
                total[:] = members @ points - members.sum(axis=1, keepdims=True) * words
        # The square root keeps a repeated texture from outweighing the rest of the picture.
        return unit((np.sign(sums) * np.sqrt(np.abs(sums))).reshape(len(prepared), -1))

    def learn(self, images: Sequence[ImageSource], labels: np.ndarray | None) -> None:
        rng, share = np.random.default_rng(0), -(-_SAMPLE_DESCRIPTORS // len(images))
        self.learn_descriptors([rng.permutation(found)[:share] for found in self.prepared(images)])

    def learn_descriptors(self, prepared: list[np.ndarray]) -> None:
        """Fit the words by k-means on what `prepare` gave."""
        if sum(map(len, prepared)) < self.words:
            raise ValueError(f"{self.name} found fewer keypoints than its {self.words} words: fit it on more photos")
        rng = np.random.default_rng(0)
        descriptors = np.concatenate([found for found in prepared if len(found)])
        points = self.points(rng.permutation(descriptors)[:_SAMPLE_DESCRIPTORS])
        words = points[: self.words]
        for _ in range(25):
            members = _members(points, words)
            counts = members.sum(axis=1, keepdims=True)
            words = np.where(counts > 0, members @ points / np.maximum(counts, 1), words)
        self.state = {"words": words}

    def fingerprint(self) -> str:
        return f"grey within {_LONGEST_SIDE}, square root"


class VladSift(Vlad):
    name = "vlad-sift"
    width = 128

    def detect(self, cv2: Any, grey: np.ndarray) -> np.ndarray | None:
        # A quarter of the usual threshold: smooth scenes then have keypoints too.
        return cv2.SIFT.create(contrastThreshold=0.01).detectAndCompute(grey, None)[1]

    def points(self, descriptors: np.ndarray) -> np.ndarray:
        """RootSIFT (Arandjelović and Zisserman, 2012)."""
        values = descriptors.astype(np.float32)
        return np.sqrt(values / np.maximum(values.sum(axis=1, keepdims=True), 1))


class VladOrb(Vlad):
    name = "vlad-orb"
    width = 128

    def detect(self, cv2: Any, grey: np.ndarray) -> np.ndarray | None:
        return cv2.ORB.create(nfeatures=1000).detectAndCompute(grey, None)[1]

    def points(self, descriptors: np.ndarray) -> np.ndarray:
        """The first 128 of ORB's 256 tests, its least correlated, which keeps 64 words within 8,192 dimensions."""
        return np.unpackbits(descriptors[:, :16], axis=1).astype(np.float32)


def _members(points: np.ndarray, words: np.ndarray) -> np.ndarray:
    """(words, points): 1 where the word is the point's nearest."""
    nearest = (np.square(words).sum(axis=1) - 2 * points @ words.T).argmin(axis=1)
    return (nearest == np.arange(len(words))[:, None]).astype(np.float32)
