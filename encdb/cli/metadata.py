"""Giving the rows of a `--metadata` file to the photos or vectors that they describe."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from encdb.cli.tables import Hints, Row, folded, read_rows
from encdb.database.batch import checked_metadata
from encdb.extractors.walk import is_photo, locate, printable, walk

_PHOTO_KEYS = ("path", "filepath", "sourcefile", "file", "filename", "photo", "image", "id", "name")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")

type Fields = dict[str, Any]


class Unmatched(NamedTuple):
    line: int
    name: str


def _key_columns(rows: list[Row], keys: Sequence[str]) -> list[str]:
    names = {name: None for row in rows for name in row.fields}
    return [name for key in keys for name in names if folded(name) == key]


def _others(path: Path, row: Row, key: str | None) -> Fields:
    """A row without its key. It is checked here, so that nothing is written if a late row is bad."""
    fields = {name: value for name, value in row.fields.items() if name != key}
    try:
        checked_metadata([fields], 1)
    except ValueError as error:
        raise ValueError(f"{path}, line {row.line}:{str(error).partition(':')[2]}") from None
    return fields


def for_vectors(path: Path, count: int, id_type: type | None, hints: Hints) -> tuple[list[Any] | None, list[Fields]]:
    """The ids, if the file has them, and the metadata of `count` vectors, row by row."""
    keys = [folded(hints.id_column or "id")]
    rows = read_rows(path, keys, hints)
    if len(rows) != count:
        raise ValueError(f"{path} has {len(rows):,} rows from line {rows[0].line} on, and there are {count:,} vectors")
    key = next(iter(_key_columns(rows, keys)), None)
    metadata = [_others(path, row, key) for row in rows]
    if key is None:
        if hints.id_column:
            raise ValueError(f"{path} has no column {hints.id_column!r}")
        return None, metadata
    lines: dict[str, int] = {}
    for row in rows:
        if type(id := row.fields.get(key)) not in (str, int):
            raise ValueError(f"{path}, line {row.line}: the id is {'missing' if id is None else 'no text or integer'}")
        if id_type is int and not _INTEGER.fullmatch(str(id)):
            raise ValueError(f"{path}, line {row.line}: this database's ids are integers, and {id!r} is not one")
        if str(id) in lines:
            raise ValueError(f"{path}, line {row.line}: the id {id!r} is already on line {lines[str(id)]}")
        lines[str(id)] = row.line
    # CSV cannot tell "7" from 7, so its ids are integers if they all look it. JSON's keep their type.
    as_text = any(row.typed and isinstance(row.fields[key], str) for row in rows) or keys[0] in map(folded, hints.text)
    integers = id_type is int or (id_type is None and not as_text and all(map(_INTEGER.fullmatch, lines)))
    return list(map(int if integers else str, lines)), metadata


class _Photos:
    """Finds photos by any ending of their paths, with or without the extension, in any letter case."""

    def __init__(self, roots: Sequence[Path], beside: Path) -> None:
        self._bases = [beside, *(root for root in roots if root.is_dir()), Path.cwd()]
        self._paths: dict[str, Path] = {}
        self._endings: dict[str, list[Path]] = defaultdict(list)
        for path, error in walk(roots):
            if error is None and is_photo(path):
                self._paths[printable(str(path))] = path
                parts = self._loose(printable(str(path))).split("/")
                for ending in {"/".join(parts[start:]) for start in range(len(parts))} | {self._loose(path.stem)}:
                    self._endings[ending].append(path)

    @staticmethod
    def _loose(name: str) -> str:
        return unicodedata.normalize("NFC", name.replace("\\", "/").casefold())

    def named(self, name: str) -> list[Path]:
        for base in self._bases:
            if exact := self._paths.get(os.path.normpath(os.path.join(base, name))):
                return [exact]
        if found := self._endings.get(self._loose(name).removeprefix("./")):
            return found
        resolved = os.path.isabs(name) and "\0" not in name and self._paths.get(str(locate(name)))
        return [resolved] if resolved else []


def for_photos(path: Path, roots: Sequence[Path], hints: Hints) -> tuple[dict[Path, Fields], list[Unmatched]]:
    """The fields of each photo under `roots` that the file names, and the rows that name none."""
    keys = [folded(hints.id_column)] if hints.id_column else _PHOTO_KEYS
    rows = read_rows(path, keys, hints)
    if not (columns := _key_columns(rows, keys)):
        wanted = f"named {hints.id_column!r}" if hints.id_column else "that names the photo (file, path, id...)"
        raise ValueError(f"{path} has no column {wanted}; give --id-column one of: {', '.join(rows[0].fields)}")
    photos = _Photos([locate(root) for root in roots], locate(path).parent)
    matches = {column: [photos.named(str(row.fields.get(column, ""))) for row in rows] for column in columns}
    key = max(columns, key=lambda column: sum(map(bool, matches[column])))
    fields: dict[Path, Fields] = {}
    lines: dict[Path, int] = {}
    unmatched = []
    for row, found in zip(rows, matches[key], strict=True):
        name = str(row.fields.get(key, ""))
        if len(found) > 1:
            raise ValueError(f"{path}, line {row.line}: {name!r} could be {found[0]} or {found[1]}; add its folder")
        if not found:
            unmatched.append(Unmatched(row.line, name))
            continue
        own = _others(path, row, key)
        if fields.setdefault(found[0], own) != own:
            raise ValueError(f"{path}, line {row.line}: {name!r} has other values on line {lines[found[0]]}")
        lines[found[0]] = row.line
    return fields, unmatched
