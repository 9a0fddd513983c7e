"""The interface that every extractor implements."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from typing import Any

import msgpack
import numpy as np
from PIL import Image

from encdb.errors import ExtractorError, FormatVersionError, ImageError, MissingExtraError
from encdb.extractors.images import ImageSource, decode, read_image, thumbnail
from encdb.extractors.pipeline import batches, map_ahead
from encdb.machine import cores

STATE_FORMAT = 1
_REMOTE_BATCHES_AHEAD = 64

Unreadable = ImageError | MissingExtraError


@dataclass
class Features:
    """`vectors` is float32 (n, dim); `codes` is bool (n, bits), or None without a learned hash."""

    vectors: np.ndarray
    codes: np.ndarray | None = None
    thumbnails: list[bytes] | None = None


@dataclass
class Extracted:
    """All that one decoding of one image gives. `facts` are those that `decode` lists."""

    vector: np.ndarray
    code: np.ndarray | None
    thumbnail: bytes | None
    facts: dict[str, Any]


@dataclass
class _Prepared:
    value: Any
    thumbnail: bytes | None
    facts: dict[str, Any]


class Extractor:
    """Turns images into vectors.

    A plugin sets `name` and `dim` and writes `embed`. One that learns from photos also sets `needs_fit` and writes
    `learn`, which fills `state`. Its constructor takes its options as keywords and hands them on to this one, so
    that the database can build it again.
    """

    name: str
    dim: int
    bits: int = 0
    schemes: tuple[str, ...] = ("sealed", "lwe", "aspe")
    needs_fit: bool = False
    #: The shortest side, in pixels, that `prepare` needs. None decodes at full size.
    side: int | None = 224
    batch_size: int = 16
    #: An extractor that holds a key is never sent to an executor, and takes no `pca` or `bits`.
    holds_key: bool = False

    def __init__(self, **options: Any) -> None:
        self.options = options
        self.state: dict[str, np.ndarray] = {}

    def prepare(self, image: Image.Image) -> Any:
        """The work on one upright RGB image. It runs on several threads at once."""
        return image

    def embed(self, prepared: list[Any]) -> np.ndarray:
        """Vectors (n, dim) for a batch of what `prepare` returned."""
        raise NotImplementedError(f"{type(self).__name__} does not define embed()")

    def encode(self, prepared: list[Any]) -> Features:
        """Override this in place of `embed` to return hash codes too."""
        return Features(self.embed(prepared))

    def learn(self, images: Sequence[ImageSource], labels: np.ndarray | None) -> None:
        """Fill `state`. `labels` numbers the classes from 0; `prepared(images)` gives the inputs of `embed`."""

    def fingerprint(self) -> str:
        """A text that changes with any weights or preprocessing that `options` and `state` do not hold."""
        return ""

    def resume(self, dim: int, fingerprint: str) -> None:
        """Check that this is the extractor that a database was built with. Override it to put the check off."""
        if (self.dim, self.fingerprint()) != (dim, fingerprint):
            raise self.mismatch()

    def verify(self) -> None:
        """Make now any check that `resume` put off."""

    def mismatch(self) -> ExtractorError:
        return ExtractorError(
            f"{self.name} has other weights or preprocessing than the database was built with: "
            "name the original weights, or reindex the database"
        )

    @property
    def fitted(self) -> bool:
        return bool(self.state) or not self.needs_fit

    def fit(self, images: Sequence[ImageSource], labels: Sequence[Any] | None = None) -> None:
        """Learn from sample photos and, optionally, one class label for each."""
        if len(images) == 0:
            raise ValueError("fitting needs at least one image")
        if labels is not None and len(labels) != len(images):
            raise ValueError(f"got {len(labels)} labels for {len(images)} images")
        numbers: dict[Any, int] = {}
        values = labels.tolist() if labels is not None and hasattr(labels, "tolist") else labels
        self.learn(images, None if values is None else np.array([numbers.setdefault(v, len(numbers)) for v in values]))

    def features(
        self, images: Sequence[bytes], *, thumbnails: bool = False, executor: Executor | None = None
    ) -> Features:
        """The features of image files. Raises `ImageError`, naming the row, for the first that cannot be read."""
        rows = list(_checked(self.scan(images, thumbnails=thumbnails, executor=executor)))
        return Features(
            np.array([row.vector for row in rows], np.float32).reshape(len(rows), self.dim),
            np.array([row.code for row in rows], bool).reshape(len(rows), self.bits) if self.bits else None,
            [row.thumbnail for row in rows] if thumbnails else None,
        )

    def scan(
        self, images: Iterable[bytes], *, thumbnails: bool = False, executor: Executor | None = None
    ) -> Iterator[Extracted | Unreadable]:
        """For each image in turn, its features or the error that it caused, reading only a little ahead."""
        if not self.fitted:
            raise ExtractorError(f"{self.name} is not fitted yet: call db.fit(images) with sample photos first")
        if executor is None:
            for batch in batches(self._prepare_all(images, thumbnails), self.batch_size):
                yield from self._finish(batch)
            return
        if self.holds_key:
            raise ValueError(f"{self.name} holds a key, which may not go to an executor's workers")
        work = partial(self._scan_batch, thumbnails=thumbnails)
        parts = batches(images, self.batch_size, len)
        for rows in map_ahead(executor, work, parts, _REMOTE_BATCHES_AHEAD, lambda part: sum(map(len, part))):
            yield from rows

    def prepared(self, images: Iterable[ImageSource]) -> Iterator[Any]:
        """`prepare` of each image in turn, on all cores."""
        return (row.value for row in _checked(self._prepare_all(map(read_image, images), False)))

    def dump(self) -> bytes:
        """The name, options, fitted state and fingerprint, for `restore`."""
        return msgpack.packb({"format": STATE_FORMAT, **self.describe()})

    def load(self, state: bytes) -> None:
        """Take the fitted state from a `dump` of the same extractor."""
        self.adopt(parse_state(state))
        self.verify()

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "options": self.options,
            "dim": self.dim,
            "bits": self.bits,
            "fingerprint": self.fingerprint(),
            "state": {name: _to_npy(array) for name, array in self.state.items()},
        }

    def adopt(self, saved: dict[str, Any]) -> None:
        if (saved["name"], saved["bits"]) != (self.name, self.bits):
            raise ExtractorError(f"the database was built with another extractor: {saved['name']} {saved['options']}")
        self.state = {name: np.load(BytesIO(npy), allow_pickle=False) for name, npy in saved["state"].items()}
        self.resume(saved["dim"], saved["fingerprint"])

    def __repr__(self) -> str:
        return f"<Extractor {self.name}>"

    def _prepare_one(self, data: bytes, thumbnails: bool) -> _Prepared | Unreadable:
        try:
            image = decode(data, self.side)
            facts = {str(name): value for name, value in image.info.items()}
            small = thumbnail(image) if thumbnails else None
            return _Prepared(self.prepare(image), small, facts)
        except (ImageError, MissingExtraError) as error:
            return error

    def _prepare_all(self, images: Iterable[bytes], thumbnails: bool) -> Iterator[_Prepared | Unreadable]:
        work = partial(self._prepare_one, thumbnails=thumbnails)
        if isinstance(images, Sequence) and len(images) == 1:
            yield work(images[0])
            return
        with ThreadPoolExecutor(cores(), "encdb-decode") as pool:
            yield from map_ahead(pool, work, images, 2 * max(self.batch_size, cores()), len)

    def _scan_batch(self, images: list[bytes], thumbnails: bool) -> list[Extracted | Unreadable]:
        return self._finish([self._prepare_one(data, thumbnails) for data in images])

    def _finish(self, batch: list[_Prepared | Unreadable]) -> list[Extracted | Unreadable]:
        values = [row.value for row in batch if isinstance(row, _Prepared)]
        found = self.encode(values) if values else Features(np.empty((0, self.dim)))
        vectors = np.asarray(found.vectors, np.float32)
        if vectors.shape != (len(values), self.dim):
            raise ExtractorError(f"{self.name} returned shape {vectors.shape}, not {(len(values), self.dim)}")
        pairs = zip(vectors, [None] * len(values) if found.codes is None else found.codes, strict=True)
        return [
            Extracted(*next(pairs), row.thumbnail, row.facts) if isinstance(row, _Prepared) else row for row in batch
        ]


def parse_state(state: bytes) -> dict[str, Any]:
    saved = msgpack.unpackb(state)
    if saved["format"] > STATE_FORMAT:
        raise FormatVersionError("the extractor was saved by a newer encdb")
    return saved


def _checked(rows: Iterable[Any]) -> Iterator[Any]:
    for number, row in enumerate(rows):
        if isinstance(row, Unreadable):
            raise type(row)(f"image {number}: {row}") from row
        yield row


def _to_npy(array: np.ndarray) -> bytes:
    out = BytesIO()
    np.save(out, array, allow_pickle=False)
    return out.getvalue()
