"""From a folder of labelled photos to a model file. Inputs are checked here, before torch is loaded."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from encdb.crypto.keys import Key
from encdb.crypto.primitives import derive
from encdb.errors import ImageError
from encdb.extractors.images import ImageSource, decode, read_image
from encdb.extractors.options import whole_number
from encdb.extractors.scrambled.client import Scrambled, cipher_secret, from_model, untrained
from encdb.extractors.scrambled.labels import labelled_photos
from encdb.machine import cores
from encdb.paths import mode_at

_UNREADABLE_SHOWN = 5


@dataclass(frozen=True)
class Progress:
    """`epoch` and `step` count from 1. `step` runs through all epochs, and a resumed run starts part of the way."""

    epoch: int
    epochs: int
    step: int
    steps: int
    loss: float


def train(
    folder: str | os.PathLike[str],
    output: str | os.PathLike[str],
    key: Key,
    *,
    preset: str,
    labels: str | os.PathLike[str] | None = None,
    epochs: int | None = None,
    batch_size: int = 64,
    seed: int = 0,
    device: str | None = None,
    pretrained: str | os.PathLike[str] | None = None,
    progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> Scrambled:
    """Train the model of `preset`, write it to `output`, and return the extractor to create a database with.

    Classes are the subfolders of `folder`, or the second column of the CSV file `labels`. `options` are those of
    `VitEir` or `HybridDenseNet`. `pretrained` is a folder with the backbone's weights, in place of the hub.
    Each epoch ends in a checkpoint beside `output`, from which the same call resumes.
    """
    client, output = untrained(preset, **options), Path(output)
    _require_absent(output)
    if not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
        raise ValueError(f"cannot write the model: {output.parent} is not a writable folder")
    photos, names = labelled_photos(folder, labels)
    checkpoint = output.with_name(output.name + ".checkpoint")
    run = Run(client, photos, np.array(names), epochs, batch_size, seed, device, os.fspath(pretrained or ""), progress)
    run.checkpoint = checkpoint
    salt = run.saved_salt() or os.urandom(16).hex()
    write_new(output, run.train(cipher_secret(key, salt), salt))
    checkpoint.unlink(missing_ok=True)
    return from_model(output, key)


@dataclass
class Run:
    """One training: its photos, held as `client` would scramble them, and its settings."""

    client: Scrambled
    images: Sequence[ImageSource]
    labels: np.ndarray
    epochs: int | None = None
    batch_size: int = 64
    seed: int = 0
    device: str | None = None
    pretrained: str = ""
    progress: Callable[[Progress], None] | None = None
    checkpoint: Path | None = None
    photos: np.ndarray = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.epochs = whole_number("epochs", self.client.epochs if self.epochs is None else self.epochs, 1, 100_000)
        whole_number("batch_size", self.batch_size, 4, 65_536)
        whole_number("seed", self.seed, 0, 2**32 - 1)
        names, self.labels = np.unique(self.labels, return_inverse=True)
        if len(names) < 2:
            raise ValueError(f"training needs at least two classes, and all {len(self.images)} photos are in one")

    def saved_salt(self) -> str | None:
        from encdb.extractors.scrambled.loop import read_checkpoint

        return read_checkpoint(self.checkpoint)[0]["salt"] if self.checkpoint and mode_at(self.checkpoint) else None

    def train(self, secret: bytes, salt: str) -> bytes:
        """The bytes of the model file."""
        self._load_photos()
        from encdb.extractors.scrambled.loop import Loop

        self.client.state = {"secret": np.frombuffer(secret, np.uint8)}
        return Loop(self, salt).finish()

    def identity(self) -> str:
        """Equal only for runs that one checkpoint can serve. Keyed, so that it confirms no guess at the photos."""
        settings = [self.client.name, self.client.design, self.epochs, self.batch_size, self.seed]
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode() + self.labels.tobytes())
        digest.update(self.photos.data)
        return derive(self.client.secret, b"run" + digest.digest()).hex()

    def _load_photos(self) -> None:
        self.photos = np.empty((len(self.images), self.client.size, self.client.size, 3), np.uint8)
        with ThreadPoolExecutor(cores(), "encdb-decode") as pool:
            failures = [failure for failure in pool.map(self._load_photo, range(len(self.images))) if failure]
        if failures:
            shown = "; ".join(failures[:_UNREADABLE_SHOWN]) + ("; ..." if len(failures) > _UNREADABLE_SHOWN else "")
            raise ImageError(f"{len(failures)} of {len(self.images)} photos cannot be read: {shown}")

    def _load_photo(self, row: int) -> str | None:
        source = self.images[row]
        try:
            self.photos[row] = self.client.square(decode(read_image(source), self.client.side))
        except (ImageError, OSError) as error:
            name = os.fspath(source) if isinstance(source, str | os.PathLike) else f"image {row}"
            return f"{name}: {getattr(error, 'strerror', None) or error}"
        return None


def _require_absent(path: Path) -> None:
    if path.exists():
        raise FileExistsError(f"{path} exists, and a database may depend on it: name another file")


def write_new(path: Path, data: bytes) -> None:
    _require_absent(path)
    write_whole(path, data)


def write_whole(path: Path, data: bytes) -> None:
    """A crash leaves the old file or the new one."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
