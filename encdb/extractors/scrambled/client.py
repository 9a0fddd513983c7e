"""The key holder's side: it scrambles photos, and has a host turn them into vectors."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
from PIL import Image

from encdb.crypto.keys import Key, Secret
from encdb.crypto.perceptual import STEPS, BlockScramble, HybridCipher
from encdb.crypto.primitives import KEY_BYTES
from encdb.errors import ExtractorError, WrongKeyError
from encdb.extractors.base import Extractor
from encdb.extractors.images import ImageSource, decode, read_image
from encdb.extractors.options import whole_number
from encdb.extractors.scrambled.card import Card, ModelSource, model_name, probe_image
from encdb.extractors.scrambled.host_model import HostModel

# Rounding on another device moves a unit vector by under 0.01; another model moves it by about 1.
_PROBE_TOLERANCE = 0.05


class Extracts(Protocol):
    def extract(self, scrambled: Any) -> np.ndarray: ...


class Scrambled(Secret, Extractor):
    """What both presets share. `state` holds the cipher's secret, so that it is sealed and outlives `rotate`.

    `weights` is the trained model's file, which runs in this process unless `connect` names a host.
    """

    schemes = ("sealed",)
    scheme_reason = "the host computes the plain vectors, so under lwe or aspe it could solve for the scheme's key"
    needs_fit = True
    holds_key = True
    batch_size = 64
    epochs: int

    def __init__(self, size: int, dim: int, backbone: str, weights: str | None, **options: Any) -> None:
        self.size = self.side = whole_number("size", size, 32, 1024)
        self.dim = whole_number("dim", dim, 8, 2048)
        self.design = {"size": size, "dim": dim, "backbone": str(backbone), **options}
        super().__init__(**self.design, weights=weights and os.path.abspath(weights))
        self._host: Extracts | None = None

    def scramble(self, image: ImageSource, id: str | int | None = None) -> np.ndarray:
        """The photo as a host may see it: uint8 (size, size, 3). With no `id`, any per-image key is thrown away."""
        return self.encrypt(self.square(decode(read_image(image), self.side)), id)

    def connect(self, host: Extracts) -> Self:
        """Send scrambled photos to `host` from now on. Raises `ExtractorError` if it runs another model."""
        self._require_trained()
        wrong = f"the host runs another model than the {self.name} that the database was built with"
        try:
            found = np.asarray(host.extract([probe_image(self.size)]))
        except ValueError as error:
            raise ExtractorError(f"{wrong}: {error}") from error
        if found.shape != (1, self.dim) or not np.linalg.norm(found[0] - self.state["probe"]) < _PROBE_TOLERANCE:
            raise ExtractorError(wrong)
        self._host = host
        return self

    def save_model(self, path: str | os.PathLike[str]) -> None:
        """Write the model that `fit` trained, for a host. Raises `FileExistsError` rather than replace a file."""
        from encdb.extractors.scrambled.training import write_new

        if "model" not in self.state:
            raise ExtractorError("the database holds a model only after db.fit(); `encdb train` wrote this one's file")
        write_new(Path(path), self.state["model"].tobytes())

    def square(self, image: Image.Image) -> np.ndarray:
        """One size for all, which also hides a photo's shape from the host."""
        return np.asarray(image.resize((self.size, self.size), Image.Resampling.BICUBIC))

    def encrypt(self, pixels: np.ndarray, id: str | int | None = None) -> np.ndarray:
        raise NotImplementedError

    def prepare(self, image: Image.Image) -> np.ndarray:
        return self.encrypt(self.square(image))

    def embed(self, prepared: list[np.ndarray]) -> np.ndarray:
        if self._host is None:
            self._host = HostModel.load(self._own_model())
        return self._host.extract(prepared)

    def learn(self, images: Sequence[ImageSource], labels: np.ndarray | None) -> None:
        """Train with the default settings, and keep the model in `state` for `save_model`."""
        from encdb.extractors.scrambled.training import Run

        if labels is None:
            raise ValueError(f"{self.name} learns from classes: give a label for each image")
        secret = os.urandom(KEY_BYTES)
        model = Run(type(self)(**self.design), images, labels).train(secret, salt="")
        self.options["weights"] = None
        self.bind(Card.read(model), secret)
        self.state["model"] = np.frombuffer(model, np.uint8)

    def bind(self, card: Card, secret: bytes) -> None:
        """Become the client of a trained model."""
        self.state = {
            "secret": np.frombuffer(secret, np.uint8),
            "digest": np.array(card.digest),
            "probe": np.array(card.probe, np.float32),
        }
        self._host = None

    def fingerprint(self) -> str:
        return str(self.state.get("digest", ""))

    def verify(self) -> None:
        if self.fitted and self.options["weights"]:
            self._own_model()

    @property
    def secret(self) -> bytes:
        self._require_trained()
        return self.state["secret"].tobytes()

    def _require_trained(self) -> None:
        if not self.fitted:
            raise ExtractorError(
                f"{self.name} is not trained yet: make the database from a model that `encdb train` wrote, "
                "or call db.fit(images, labels)"
            )

    def _own_model(self) -> ModelSource:
        model = self.options["weights"] or (self.state["model"].tobytes() if "model" in self.state else None)
        if model is None:
            raise ExtractorError(
                f"{self.name} needs its model to turn photos into vectors: name a host that runs it with "
                "db.extractor.connect(host), or name its file with weights="
            )
        if Card.read(model).digest != self.fingerprint():
            raise ExtractorError(f"{model_name(model)} is another model than the database was built with")
        return model


class VitEir(Scrambled):
    """Block scrambling, and a transformer over the histograms of `grid` x `grid` blocks in no order."""

    name = "vit-eir"
    epochs = 60

    def __init__(
        self, grid: int = 8, size: int = 160, dim: int = 128, backbone: str = "small", weights: str | None = None
    ) -> None:
        super().__init__(size, dim, backbone, weights, grid=whole_number("grid", grid, 2, 32))
        if size < 2 * grid:
            raise ValueError(f"a grid of {grid} needs a size of at least {2 * grid}, got {size}")

    def encrypt(self, pixels: np.ndarray, id: str | int | None = None) -> np.ndarray:
        return BlockScramble(self.secret, self.design["grid"]).encrypt(pixels, os.urandom(16) if id is None else id)


class HybridDenseNet(Scrambled):
    """Channel, bit and zig-zag scrambling, and a DenseNet whose last dense block is inverted residual blocks.

    `raw` feeds the network the scrambled values as they come, as the paper does. `inverted=False` keeps the block.
    """

    name = "hybrid-densenet"
    epochs = 30

    def __init__(
        self,
        size: int = 128,
        dim: int = 128,
        backbone: str = "densenet121.ra_in1k",
        steps: str = "+".join(STEPS),
        raw: bool = False,
        inverted: bool = True,
        weights: str | None = None,
    ) -> None:
        steps = "+".join(HybridCipher(bytes(KEY_BYTES), steps).steps)
        super().__init__(size, dim, backbone, weights, steps=steps, raw=bool(raw), inverted=bool(inverted))

    def encrypt(self, pixels: np.ndarray, id: str | int | None = None) -> np.ndarray:
        return HybridCipher(self.secret, self.design["steps"]).encrypt(pixels)


def untrained(preset: str, **options: Any) -> Scrambled:
    from encdb.extractors.registry import build

    if preset not in (VitEir.name, HybridDenseNet.name):
        raise ValueError(f"the presets to train are {VitEir.name} and {HybridDenseNet.name}, not {preset!r}")
    extractor = build(preset, **options)
    assert isinstance(extractor, Scrambled)
    return extractor


def cipher_secret(key: Key, salt: str) -> bytes:
    return key.derive(f"scrambled/{salt}")


def from_model(model: str | os.PathLike[str], key: Key) -> Scrambled:
    """The extractor for a file that `train` wrote under `key`. Raises `WrongKeyError` for any other key."""
    card = Card.read(model)
    secret = cipher_secret(key, card.salt)
    if card.signed(secret).check != card.check:
        raise WrongKeyError(
            f"{os.fspath(model)} was trained under another key, or was altered; "
            "after a rotation, pass the extractor of the database that was made from it"
        )
    extractor = untrained(card.preset, **card.options, weights=model)
    extractor.bind(card, secret)
    return extractor
