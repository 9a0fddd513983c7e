"""The user's photos or vectors, and their categories, as the audit takes them."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.cluster.vq import kmeans2

from encdb.errors import ImageError
from encdb.extractors import Extractor, build, decode, read_image
from encdb.extractors.projection import unit
from encdb.extractors.scrambled.labels import find_photos, labelled_photos, read_text
from encdb.paths import StrPath

LEAST_ROWS = 40
_PHOTO_SIDE = 128

type Labels = StrPath | Sequence[Any] | np.ndarray | None


@dataclass
class Sample:
    """In random order. `vectors` have unit length, and `labels` number the categories."""

    vectors: np.ndarray
    labels: np.ndarray
    photos: list[np.ndarray] | None


def load(
    source: StrPath | np.ndarray,
    labels: Labels,
    extractor: str | Extractor,
    limit: int,
    rng: np.random.Generator,
    progress: Callable[[str], None],
) -> Sample:
    photos = None
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):
        paths, names = _photos(source, labels)
        rows = _draw(len(paths), names, limit, rng)
        progress(f"reading {len(rows):,} photos")
        photos = [square_photo(paths[row]) for row in rows]
        vectors = _extract([paths[row] for row in rows], extractor)
    else:
        vectors, names = _vectors(source), _labels(labels)
        rows = _draw(len(vectors), names, limit, rng)
        vectors = vectors[rows]
    if not np.isfinite(vectors).all() or not vectors.any(axis=1).all():
        raise ValueError("the sample holds a vector that is all zeros, or has a NaN or an infinity")
    vectors = unit(vectors.astype(np.float64))
    numbers = _clusters(vectors, rng) if names is None else np.unique(names[rows], return_inverse=True)[1]
    if not 1 < len(set(numbers)) < len(numbers):
        raise ValueError("the audit needs a sample of at least two categories, with more than one row in some")
    return Sample(vectors, numbers, photos)


def _draw(count: int, names: np.ndarray | None, limit: int, rng: np.random.Generator) -> np.ndarray:
    if count < LEAST_ROWS:
        raise ValueError(f"the audit needs at least {LEAST_ROWS} photos or vectors, and got {count}")
    if names is not None and names.shape != (count,):
        raise ValueError(f"got {names.size} labels for {count} photos or vectors")
    return rng.choice(count, min(count, limit), replace=False)


def _photos(folder: StrPath, labels: Labels) -> tuple[list[Path], np.ndarray | None]:
    if isinstance(labels, str | os.PathLike):
        paths, names = labelled_photos(folder, labels)
        return paths, np.array(names)
    paths = find_photos(folder)
    if labels is not None:
        return paths, np.asarray(labels)
    parts = [path.relative_to(folder).parts for path in paths]
    in_subfolders = all(len(each) > 1 for each in parts) and len({each[0] for each in parts}) > 1
    return paths, np.array([each[0] for each in parts]) if in_subfolders else None


def square_photo(path: Path) -> np.ndarray:
    try:
        return np.asarray(decode(read_image(path), _PHOTO_SIDE).resize((_PHOTO_SIDE, _PHOTO_SIDE)))
    except ImageError as error:
        raise ImageError(f"{path}: {error}") from error


def _extract(paths: list[Path], spec: str | Extractor) -> np.ndarray:
    extractor = spec if isinstance(spec, Extractor) else build(spec)
    if not extractor.fitted:
        extractor.fit(paths)
    vectors = []
    for path, row in zip(paths, extractor.scan(map(read_image, paths)), strict=True):
        if isinstance(row, Exception):
            raise ImageError(f"{path}: {row}")
        vectors.append(row.vector)
    return np.array(vectors)


def _array(path: StrPath) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)} is not a .npy file of numbers or text: {error}") from None


def _vectors(source: StrPath | np.ndarray) -> np.ndarray:
    vectors = _array(source) if isinstance(source, str | os.PathLike) else np.asarray(source)
    if vectors.ndim != 2 or vectors.dtype.kind not in "fiu":
        raise ValueError(f"vectors are a 2-D array of numbers, not {vectors.dtype} of shape {vectors.shape}")
    return vectors


def _labels(labels: Labels) -> np.ndarray | None:
    if not isinstance(labels, str | os.PathLike):
        return None if labels is None else np.asarray(labels)
    if Path(labels).suffix.lower() == ".npy":
        return _array(labels)
    return np.array([line.strip().casefold() for line in read_text(Path(labels)).splitlines() if line.strip()])


def _clusters(vectors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Stand-ins for categories: groups of the plain vectors."""
    with warnings.catch_warnings(action="ignore"):  # An empty cluster does no harm.
        return kmeans2(vectors, round(math.sqrt(len(vectors) / 4)), minit="points", seed=rng)[1]
