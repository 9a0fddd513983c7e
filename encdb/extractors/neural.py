"""Extractors that run pretrained networks."""

import os
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from encdb.extractors.base import Extractor
from encdb.extractors.options import whole_number
from encdb.extractors.projection import unit

if TYPE_CHECKING:
    from encdb.extractors.backbone import Backbone

DINOV2 = "vit_small_patch14_dinov2.lvd142m"
REGNET = "regnety_032.ra_in1k"

_WIDTHS = {DINOV2: 384, REGNET: 1512}


class Neural(Extractor):
    """The features of one or more networks over the whole frame, each of unit length, joined.

    Nothing is imported or loaded before it is needed, so opening a database stays quick.
    """

    side: int

    def __init__(self, models: list[str], size: int, weights: str | None, **options: Any) -> None:
        super().__init__(size=size, weights=weights and os.path.abspath(os.path.expanduser(weights)), **options)
        self.models = models
        self.side = whole_number("size", size, 32, 1024)
        self._expected: str | None = None

    @cached_property
    def backbones(self) -> list[Backbone]:
        from encdb.extractors.backbone import Backbone

        found = [Backbone(name, self.side, self.options["weights"]) for name in self.models]
        if self._expected and self._expected != _fingerprint(found):
            raise self.mismatch()
        return found

    @cached_property
    def dim(self) -> int:  # type: ignore[override]
        if all(name in _WIDTHS for name in self.models):
            return sum(_WIDTHS[name] for name in self.models)
        return self.embed([np.zeros((self.side, self.side, 3), np.uint8)]).shape[1]

    def prepare(self, image: Image.Image) -> np.ndarray:
        return np.asarray(image.resize((self.side, self.side), Image.Resampling.BICUBIC))

    def embed(self, prepared: list[np.ndarray]) -> np.ndarray:
        pixels = np.stack(prepared)
        return join([backbone(pixels) for backbone in self.backbones])

    def fingerprint(self) -> str:
        return self._expected or _fingerprint(self.backbones)

    def resume(self, dim: int, fingerprint: str) -> None:
        self.dim, self._expected = dim, fingerprint
        self.__dict__.pop("backbones", None)

    def verify(self) -> None:
        _ = self.backbones

    def __getstate__(self) -> dict[str, Any]:
        """A worker loads its own copy of the weights, and must find the same ones."""
        state = {**self.__dict__, "dim": self.dim, "_expected": self.fingerprint()}
        state.pop("backbones", None)
        return state


class Timm(Neural):
    """Any CNN or ViT that timm has weights for."""

    name = "timm"

    def __init__(self, model: str, size: int = 224, weights: str | None = None) -> None:
        super().__init__([model], size, weights, model=model)

    def __repr__(self) -> str:
        return f"<Extractor timm:{self.models[0]}>"


class Dinov2(Neural):
    """The class token of DINOv2-S."""

    name = "dinov2"

    def __init__(self, size: int = 224, weights: str | None = None) -> None:
        super().__init__([DINOV2], size, weights)


class Fused(Neural):
    """A ViT's and a CNN's features joined."""

    name = "fused"

    def __init__(self, vit: str = DINOV2, cnn: str = REGNET, size: int = 224, weights: str | None = None) -> None:
        super().__init__([vit, cnn], size, weights, vit=vit, cnn=cnn)


def join(parts: list[np.ndarray]) -> np.ndarray:
    """Unit rows in which each network counts equally."""
    return unit(np.hstack([unit(part) for part in parts]))


def _fingerprint(backbones: list[Backbone]) -> str:
    return "; ".join(["whole frame, bicubic", *(backbone.fingerprint() for backbone in backbones)])
