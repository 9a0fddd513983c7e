"""Checking what callers pass, before anything is written. Every message names the row at fault."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from encdb.index.validity import invalid_finder

_FLOAT32 = np.dtype(np.float32)
MAX_ID_BYTES = 4096
MAX_METADATA_BYTES = 1 << 17  # 64 records share a block, which must stay within what any store takes
MAX_METADATA_DEPTH = 32
MAX_K = 100_000
MAX_PROBES = 1 << 24
SCALARS = {type(None), bool, float}


def whole_number(value: Any, name: str, most: int | None = None, *, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    number = operator.index(value)
    if number < least or (most is not None and number > most):
        limits = f"at least {least}" if most is None else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be {limits}, not {number}")
    return number


def search_sizes(k: Any, probes: Any) -> tuple[int, int | None]:
    if type(k) is not int or not 0 < k <= MAX_K:
        k = whole_number(k, "k", MAX_K)
    if probes is not None and (type(probes) is not int or not 0 < probes <= MAX_PROBES):
        probes = whole_number(probes, "probes", MAX_PROBES)
    return k, probes


def as_array(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):  # a torch tensor, which may be on a GPU, need gradients or be bfloat16
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values
    return np.asarray(values)


def checked_vectors(values: Any, dim: int, metric: str, what: str = "row") -> np.ndarray:
    """Contiguous, writable float32 (rows, dim). It may be `values` itself."""
    try:
        array = as_array(values)
        if array.dtype == object:  # such as a data frame's column of vectors
            array = np.array(array.tolist())
    except ValueError:
        for row, each in enumerate(values):
            if np.shape(each) != (dim,):
                raise ValueError(f"{what} {row} has shape {np.shape(each)}, but the dimension is {dim}") from None
        raise
    if array.dtype.kind not in "fiub":
        rows = (row for row, each in enumerate(values) if np.asarray(each).dtype.kind not in "fiub")
        if array.ndim == 0 or (row := next(rows, -1)) < 0:
            raise TypeError(f"expected an array or a list of real numbers, not a {type(values).__name__}")
        raise TypeError(f"{what} {row} holds other things than real numbers")
    if array.shape == (0,):
        array = array.reshape(0, dim)
    if array.ndim != 2:
        raise ValueError(f"expected one vector in each {what}, of shape (n, {dim}), not {array.shape}")
    if array.shape[1] != dim:
        raise ValueError(f"{what} 0 has {array.shape[1]} values, but the dimension is {dim}")
    vectors = array
    if array.dtype != np.float32 or not array.flags.carray:
        with np.errstate(over="ignore"):
            vectors = np.array(array, np.float32, order="C")
    if (row := invalid_finder()(vectors, dim, metric == "cosine")) >= 0:
        if not np.isfinite(array[row]).all():
            cause = "holds NaN" if np.isnan(array[row]).any() else "holds infinity"
        elif vectors[row].any():
            cause = "holds a value too large for float32"
        else:
            cause = "is a zero vector, which has no cosine distance"
        raise ValueError(f"{what} {row} {cause}")
    return vectors


def ordinary_bytes(query: Any, dim: int) -> bytes | None:
    """A copy of a float32 vector that `checked_vectors`, which is slower, would pass under any metric; else None."""
    if type(query) is np.ndarray and query.dtype is _FLOAT32 and query.ndim == 1 and len(query) == dim:
        plain = query.tobytes()
        if invalid_finder()(plain, dim, True) < 0:
            return plain
    return None


def checked_codes(codes: Any, count: int, bits: int) -> np.ndarray:
    if not bits:
        raise ValueError("codes are for a database whose extractor learns a hash, and this one's does not")
    array = as_array(codes)
    if array.shape != (count, bits) or array.dtype != bool:
        raise ValueError(f"codes must be bool of shape {(count, bits)}, not {array.dtype} {array.shape}")
    return array.copy()


def checked_ids(ids: Any, *, distinct: bool) -> np.ndarray:
    """An array of int64, or of str objects."""
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise TypeError(f"ids must be a list of strings or of integers, not one {type(ids).__name__}")
    if distinct and isinstance(ids, set | frozenset):
        raise TypeError("a set of ids has no order to pair with the rows; pass a list")
    if hasattr(ids, "detach") or isinstance(ids, range):
        ids = as_array(ids)
    if isinstance(ids, np.ndarray) and ids.ndim == 1 and np.can_cast(ids.dtype, np.int64) and ids.dtype != bool:
        array = ids.astype(np.int64)
    else:
        array = _listed_ids(ids.tolist() if isinstance(ids, np.ndarray) else list(ids))
    ascending = len(array) < 2 or (array.dtype != object and bool((array[1:] > array[:-1]).all()))
    if distinct and not ascending and len(set(listed := array.tolist())) < len(listed):
        seen: dict[Any, int] = {}
        row = next(row for row, each in enumerate(listed) if seen.setdefault(each, row) != row)
        raise ValueError(f"row {row}: id {listed[row]!r} repeats row {seen[listed[row]]}")
    return array


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _listed_ids(ids: list[Any]) -> np.ndarray:
    text = bool(ids) and isinstance(ids[0], str)
    for row, each in enumerate(ids):
        if isinstance(each, bool) or not isinstance(each, str | int | np.integer):
            raise TypeError(f"row {row}: an id is a string or an integer, not {type(each).__name__}")
        if isinstance(each, str) != text:
            raise TypeError(f"row {row}: ids must be all strings or all integers")
        if isinstance(each, str):
            if 4 * len(each) > MAX_ID_BYTES and len(_utf8(each[: MAX_ID_BYTES + 1])) > MAX_ID_BYTES:
                raise ValueError(f"row {row}: an id may have at most {MAX_ID_BYTES:,} bytes")
        elif not -(2**63) <= each < 2**63:
            raise ValueError(f"row {row}: an integer id must fit in 64 signed bits")
    return np.fromiter(map(str.__str__, ids), object, len(ids)) if text else np.array(ids, np.int64)


def plain_value(value: Any, where: str, *, most: int = MAX_METADATA_BYTES) -> Any:
    """A value in JSON's types. It stops at `most` items and characters, so that a huge one is refused quickly."""
    left = most

    def spend(size: int) -> None:
        nonlocal left
        left -= size
        if left < 0:
            raise ValueError(f"{where} is larger than {most:,} bytes")

    def convert(item: Any, depth: int) -> Any:
        if type(item) in SCALARS:
            return item
        if type(item) is str:
            spend(len(item))
            return item
        if type(item) is int:
            if not -(2**63) <= item < 2**64:
                raise ValueError(f"{where} holds an integer beyond 64 bits")
            return item
        if isinstance(item, Mapping | list | tuple | np.ndarray):
            if depth >= MAX_METADATA_DEPTH:
                raise ValueError(f"{where} is nested over {MAX_METADATA_DEPTH} deep")
            if isinstance(item, np.ndarray):
                spend(item.size if item.size > left else 0)
                return convert(item.tolist(), depth)
            spend(len(item))
            if not isinstance(item, Mapping):
                return [convert(each, depth + 1) for each in item]
            if not all(isinstance(name, str) for name in item):
                raise TypeError(f"{where} has a key that is not a string")
            spend(sum(map(len, item)))
            return {name: convert(each, depth + 1) for name, each in item.items()}
        if isinstance(item, np.bool_ | np.integer | np.floating):
            return float(item) if isinstance(item, np.floating) else item.item()
        for kind, plain in ((str, str.__str__), (int, int), (float, float)):
            if isinstance(item, kind):
                return convert(plain(item), depth)
        name = type(item).__name__
        raise TypeError(f"{where} holds a {name}; use None, booleans, numbers, strings, lists and dicts")

    return convert(value, 0)


def per_row(values: Any, count: int, name: str) -> list[Any]:
    """One item for each id; None for each if `values` is None."""
    if values is None:
        return [None] * count
    if isinstance(values, str | bytes | Mapping | set | frozenset) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list with one item for each id, not {type(values).__name__}")
    items = list(values)
    if len(items) != count:
        raise ValueError(f"got {count} ids but {len(items)} {name}")
    return items
