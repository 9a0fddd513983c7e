"""One metadata field of every row, in arrays, so that a filter is a few array operations."""

import math
from collections.abc import Callable
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np

from encdb.engine import records
from encdb.engine.packing import pack, unpack
from encdb.engine.run import Run

if TYPE_CHECKING:
    from encdb.engine.keyed import KeyedSnapshot

_ABSENT = object()
_NOTHING: dict[str, Any] = {}
_MISSING, _NUMBER, _TEXT, _OTHER = range(4)
_EXACT_INTEGERS = 2**53
_PLUS_ONE = bytes([*range(1, 256), 0])


def _lookup(metadata: Any, field: str, default: Any) -> Any:
    """A field by its name or, failing that, as a dotted path into nested dicts."""
    if not isinstance(metadata, dict):
        return default
    if field in metadata or "." not in field:
        return metadata.get(field, default)
    head, _, rest = field.partition(".")
    return _lookup(metadata.get(head), rest, default)


def _canonical(value: Any) -> Any:
    """Equal values pack to equal bytes."""
    if isinstance(value, dict):
        return {name: _canonical(value[name]) for name in sorted(value)}
    if isinstance(value, list):
        return list(map(_canonical, value))
    return int(value) if isinstance(value, float) and value.is_integer() and -(2**63) <= value < 2**64 else value


def _split(number: float) -> tuple[float, int]:
    """The nearest float, and what a large integer exceeds it by."""
    nearest = float(number)
    return nearest, number - int(nearest) if isinstance(number, int) else 0


class Column:
    """A number is a float and a remainder. Any other value is a code into a dictionary that only grows."""

    def __init__(self, groups: Run, size: int, old: Column | None) -> None:
        self._groups = groups
        self._kinds, self._numbers, self._codes = np.zeros(size, np.uint8), np.zeros(size), np.zeros(size, np.int32)
        self._dictionary: dict[str | bytes, int] = old._dictionary if old else {}
        self._texts: np.ndarray = old._texts if old else np.empty(0, np.dtypes.StringDType())
        if old:
            kept = slice(min(size, len(old._kinds)))
            self._kinds[kept], self._numbers[kept] = old._kinds[kept], old._numbers[kept]
            self._codes[kept] = old._codes[kept]

    @classmethod
    def update(cls, snapshot: KeyedSnapshot, columns: dict[str, Column | None]) -> dict[str, Column]:
        """The columns as of `snapshot`, reading only the groups of rows that changed since each was made."""
        groups, group_rows = snapshot.groups, snapshot.settings.group_rows
        current = {field: column for field, column in columns.items() if column and column._groups is groups}
        fresh, stale = {}, np.zeros(groups.size, bool)
        for field in columns.keys() - current.keys():
            old = columns[field]
            if old and len(old._dictionary) > 2 * snapshot.count + 1024:  # mostly values that are gone
                old = None
            fresh[field] = cls(groups, snapshot.shared["groups"] * group_rows, old)
            unchanged = np.zeros(groups.size, bool)
            if old:
                which, positions = old._groups.find(groups.keys)
                unchanged[which] = (groups.values[which, 16:] == old._groups.values[positions, 16:]).all(axis=1)
            stale |= ~unchanged
        rows = records.rows_of(groups.keys[stale], groups.values[stale], group_rows)
        for part, found in snapshot.scan(rows, vectors=False):
            extras = found.extras.tolist()
            joined = b"".join([b"\xdd", len(extras).to_bytes(4), *[each or b"\x91\xc0" for each in extras]])
            metadata = [each[0] or _NOTHING for each in unpack(joined)]  # one msgpack array of them all
            for field, column in fresh.items():
                lookup = _lookup if "." in field else dict.get
                column._fill(part, list(map(lookup, metadata, repeat(field), repeat(_ABSENT))))
        return current | fresh

    def _code(self, value: Any) -> int:
        return self._dictionary.setdefault(_entry(value), len(self._dictionary))

    def _fill(self, rows: np.ndarray, values: list[Any]) -> None:
        kinds = np.frombuffer(bytes(map(_KINDS.get, map(type, values), repeat(_OTHER))), np.uint8)
        self._kinds[rows], self._codes[rows] = kinds, 0
        boxed, numeric, coded = records.objects(values), kinds == _NUMBER, kinds >= _TEXT
        self._numbers[rows[numeric]] = numbers = boxed[numeric].astype(np.float64)
        large = np.flatnonzero(numeric)[np.abs(numbers) >= _EXACT_INTEGERS]
        self._codes[rows[large]] = [_split(value)[1] for value in boxed[large]]
        self._codes[rows[coded]] = list(map(self._code, boxed[coded]))

    def exists(self) -> np.ndarray:
        return self._kinds != _MISSING

    def among(self, values: list[Any]) -> np.ndarray:
        numbers = [value for value in values if _KINDS.get(type(value)) == _NUMBER]
        others = [self._dictionary.get(_entry(value), -1) for value in values if _KINDS.get(type(value)) != _NUMBER]
        found = np.zeros(len(self._kinds), bool)
        if others:
            found |= (self._kinds >= _TEXT) & np.isin(self._codes, others)
        by_remainder: dict[int, list[float]] = {}
        for nearest, remainder in map(_split, numbers):
            by_remainder.setdefault(remainder, []).append(nearest)
        if by_remainder:
            near = np.flatnonzero((self._kinds == _NUMBER) & np.isin(self._numbers, np.array(numbers, np.float64)))
            for remainder, nearest_values in by_remainder.items():
                rows = near[self._codes[near] == remainder]
                found[rows[np.isin(self._numbers[rows], nearest_values)]] = True
        return found

    def compare(self, order: Callable[[Any, Any], Any], value: float | str) -> np.ndarray:
        """Numbers compare with numbers and text with text; any other pair does not match."""
        if isinstance(value, str):
            texts = self._texts  # read once: other threads extend it too
            if len(texts) < len(self._dictionary):
                added = [_sortable(each) for each in list(self._dictionary)[len(texts) :]]
                texts = self._texts = np.concatenate([texts, np.array(added, texts.dtype)])
            passed = np.append(order(texts, np.array(_sortable(value), texts.dtype)), False)
            return (self._kinds == _TEXT) & passed.take(self._codes, mode="clip")
        nearest, remainder = _split(value)
        found = order(self._numbers, nearest)
        if _EXACT_INTEGERS <= abs(nearest) < math.inf:
            ties = self._numbers == nearest
            found[ties] = order(self._codes[ties], remainder)
        return np.asarray(found & (self._kinds == _NUMBER))


def _entry(value: Any) -> str | bytes:
    return value if isinstance(value, str) else pack(_canonical(value))


def _sortable(entry: str | bytes) -> str:
    """NumPy's strings hold no lone surrogates, and compare only up to a NUL. UTF-8's bytes plus one keep the order."""
    return entry.encode(errors="surrogatepass").translate(_PLUS_ONE).decode("latin-1") if isinstance(entry, str) else ""


_KINDS = {object: _MISSING, int: _NUMBER, float: _NUMBER, str: _TEXT}
