"""A batch on its way in: checked, and its features extracted, before the database is locked."""

import hashlib
import os
from collections.abc import Mapping
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any

import numpy as np

from encdb.engine.images import write_image
from encdb.engine.packing import pack
from encdb.engine.records import Extras, Records
from encdb.engine.settings import Settings
from encdb.engine.writes import Write
from encdb.errors import ImageError
from encdb.inputs import MAX_METADATA_BYTES, SCALARS, checked_codes, checked_vectors, per_row, plain_value

if TYPE_CHECKING:
    from encdb.extractors import Extractor


def _small_and_flat(metadata: Any) -> bool:
    """Whether it is the usual kind, which needs no converting and is within every limit."""
    if type(metadata) is not dict or not 0 < len(metadata) <= 32:
        return False
    for name, value in metadata.items():
        kind = type(value)
        small = len(value) <= 512 if kind is str else abs(value) < 2**63 if kind is int else kind in SCALARS
        if not (small and type(name) is str and len(name) <= 256):
            return False
    return True


def checked_metadata(metadata: Any, count: int) -> list[dict[str, Any] | None]:
    checked = per_row(metadata, count, "metadata")
    for row, each in enumerate(checked if metadata is not None else ()):
        if each is None or _small_and_flat(each):
            continue
        if not isinstance(each, Mapping):
            raise TypeError(f"row {row}: metadata must be a dict, not {type(each).__name__}")
        checked[row] = plain_value(each, f"row {row}: the metadata") or None
        if len(pack(checked[row])) > MAX_METADATA_BYTES:
            raise ValueError(f"row {row}: the metadata is larger than {MAX_METADATA_BYTES:,} bytes")
    return checked


def _read(row: int, source: Any) -> bytes:
    from encdb.extractors import read_image

    try:
        return read_image(source)
    except (ImageError, TypeError) as error:
        raise type(error)(f"row {row}: {error}") from error
    except OSError as error:
        raise type(error)(error.errno, f"row {row}: {error.strerror}", error.filename) from error


def extract_all(
    extractor: Extractor, images: Any, *, thumbnails: bool, executor: Executor | None, ids: Any = None
) -> tuple[np.ndarray, np.ndarray | None, list[bytes | None]]:
    """Vectors, codes and thumbnails of an iterable of image files, of which only a few are in memory at once."""
    vectors, codes, small = [], [], []
    for row, found in enumerate(extractor.scan(images, thumbnails=thumbnails, executor=executor)):
        if isinstance(found, Exception):
            raise type(found)(f"row {row}: {found}" if ids is None else f"record {ids[row]!r}: {found}") from found
        vectors.append(found.vector)
        codes.append(found.code)
        small.append(found.thumbnail)
    return np.array(vectors), np.array(codes) if extractor.bits else None, small


class Incoming:
    def __init__(self, ids: np.ndarray, images: Any, metadata: Any, thumbnails: Any) -> None:
        self.ids = ids
        self._plain = images is None and metadata is None
        self._images = [] if images is None else per_row(images, len(ids), "images")
        self._metadata = [] if self._plain else checked_metadata(metadata, len(ids))
        self._thumbnails = per_row(thumbnails, len(self._images), "thumbnails")
        if not all(each is None or isinstance(each, bytes) for each in self._thumbnails):
            raise TypeError("thumbnails must be bytes")
        self._digests: dict[int, bytes] = {}
        self._codes: list[bytes] = []

    def _image(self, row: int) -> bytes:
        """Files are read twice, to extract and to store, so that a batch of them need not fit in memory."""
        data = _read(row, self._images[row])
        if isinstance(self._images[row], str | os.PathLike):
            digest = hashlib.sha256(data).digest()
            if self._digests.setdefault(row, digest) != digest:
                raise ImageError(f"row {row}: {self._images[row]} changed while it was being added")
        return data

    def extract(self, extractor: Extractor, executor: Executor | None) -> tuple[np.ndarray, np.ndarray | None]:
        images = map(self._image, range(len(self.ids)))
        vectors, codes, made = extract_all(extractor, images, thumbnails=True, executor=executor)
        self._thumbnails = [given or each for given, each in zip(self._thumbnails, made, strict=True)]
        return vectors, codes

    def set_vectors(self, settings: Settings, vectors: Any, codes: Any) -> None:
        self._vectors = checked_vectors(vectors, settings.dim, settings.metric)
        if len(self._vectors) != len(self.ids):
            raise ValueError(f"got {len(self.ids)} ids but {len(self._vectors)} vectors")
        if codes is not None:
            self._codes = list(map(bytes, np.packbits(checked_codes(codes, len(self.ids), settings.learned_bits), 1)))
        elif settings.learned_bits and settings.hosted:
            raise ValueError("this database's host ranks by a learned hash: insert images, or pass codes=")

    def seal(self, write: Write) -> tuple[Records, int]:
        """Write the images. Returns the records, and how many have one."""
        count = len(self.ids)
        if self._plain and not self._codes:
            return Records(self.ids, self._vectors, np.empty(count, object)), 0
        images = [
            None if source is None else write_image(write.writer, write.ring, self._image(row), self._thumbnails[row])
            for row, source in enumerate(self._images)
        ]
        parts = (each or [None] * count for each in (self._metadata, images, self._codes))
        extras = Extras.pack_each(zip(*parts, strict=True))
        return Records(self.ids, self._vectors, extras), len(images) - images.count(None)
