"""Files of vectors: NumPy's .npy, and the .fvecs family, in which each row starts with its length."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

import encdb
from encdb.inputs import checked_vectors

_ELEMENTS = {".fvecs": "<f4", ".ivecs": "<i4", ".bvecs": "u1"}


def is_vector_file(path: Path) -> bool:
    return path.suffix.lower() in (".npy", *_ELEMENTS) and not path.is_dir()


def read_vectors(paths: Sequence[Path], db: encdb.Database) -> np.ndarray:
    """The rows of all the files, checked against the database. An error names the file and its row."""
    parts = []
    for path in paths:
        try:
            rows = _read_npy(path) if path.suffix.lower() == ".npy" else _read_vecs(path)
            if not rows.size:
                raise ValueError("it holds no vectors")
            parts.append(checked_vectors(rows, db.dim, db.metric))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path}: {error}") from None
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _read_npy(path: Path) -> np.ndarray:
    try:
        return np.atleast_2d(np.lib.format.open_memmap(path, "c"))
    except ValueError as error:
        raise ValueError(f"it is not a whole .npy file of numbers ({error})") from None


def _read_vecs(path: Path) -> np.ndarray:
    if not (size := path.stat().st_size):
        return np.empty(0)
    with path.open("rb") as file:
        dim = int.from_bytes(file.read(4), "little", signed=True)
    element = np.dtype(_ELEMENTS[path.suffix.lower()])
    if dim < 1 or size % (4 + dim * element.itemsize):
        raise ValueError(f"it is cut short or is no {path.suffix} file: {size:,} bytes are not whole rows of {dim:,}")
    rows = np.memmap(path, [("dim", "<i4"), ("values", element, (dim,))], "r")
    if len(odd := np.flatnonzero(rows["dim"] != dim)):
        raise ValueError(f"row {odd[0]} has {rows['dim'][odd[0]]} values, and row 0 has {dim}")
    return np.asarray(rows["values"])
