"""Rows of named fields, from CSV as spreadsheets save it, or from JSON Lines."""

import csv
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from io import StringIO
from itertools import islice
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

from encdb.cli.cells import UnclearCellError, column_values, stray_text
from encdb.cli.output import FORMULA_STARTS
from encdb.inputs import MAX_METADATA_BYTES

MAX_FILE_BYTES = 2 << 30
_SEPARATORS = ",;\t|"
_OPENING_ROWS = 50


class Row(NamedTuple):
    line: int
    fields: dict[str, Any]
    typed: bool = False  # the file states its values' types


@dataclass(frozen=True)
class Hints:
    """What the user said about the file."""

    id_column: str | None = None
    text: Sequence[str] = ()
    decimal: str | None = None
    dates: str | None = None


def folded(name: str) -> str:
    """`File Name`, `file_name` and `filename` name the same column."""
    return re.sub(r"[\s_-]+", "", name.casefold())


def read_rows(path: Path, keys: Sequence[str], hints: Hints) -> list[Row]:
    """`keys` are the folded names of columns that may identify a row: they mark the header, and stay text."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes; add it in parts")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise ValueError(f"{path} is a spreadsheet's own format: save it as CSV in UTF-8")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it again in UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters, as UTF-16 does: save it again in UTF-8")
    try:
        is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r"\s*(\[\s*)?\{", text)
        rows = list(_json_rows(text)) if is_json else _csv_rows(text, keys, hints)
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from None
    if not rows:
        raise ValueError(f"{path} has no rows of metadata")
    return rows


def _json_rows(text: str) -> Iterator[Row]:
    """Objects one after another, on a line each or not, or in an array as `--json` prints them."""
    decoder, between, position, line = json.JSONDecoder(), re.compile(r"[\s,\[\]]*"), 0, 1
    while (start := between.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        try:
            fields, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {error.lineno}: not valid JSON: {error.msg}") from None
        except RecursionError:
            raise ValueError(f"line {line}: nested too deep") from None
        if not isinstance(fields, dict):
            raise ValueError(f"line {line}: a row must be a JSON object, not {type(fields).__name__}")
        if "id" in fields and isinstance(fields.get("metadata"), dict):  # as `export` and `list --json` write it
            fields = {**fields["metadata"], "id": fields["id"]}
        yield Row(line, fields, typed=True)
        line += text.count("\n", start, position)


def _split(text: str, separator: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, without their empty cells at the end, and the line on which each starts."""
    reader, line = csv.reader(StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict), 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise ValueError(
                f"line {line}: a quote is misplaced or never closed, or a cell is huge ({error})"
            ) from None


def _find_header(text: str, separator: str, keys: Sequence[str]) -> tuple[bool, int, int]:
    """Whether the header has a key, its width, and the number of rows of title above it."""
    rows = [cells for _, cells in islice(_split(text, separator, strict=False), _OPENING_ROWS)]
    usual = median_low(map(len, rows)) if rows else 0
    least = min(2, usual)
    for number, cells in enumerate(rows):
        if len(cells) >= least and not set(map(folded, cells)).isdisjoint(keys):
            return True, len(cells), number
    return next(
        ((False, len(cells), number) for number, cells in enumerate(rows) if len(cells) >= usual), (False, 0, 0)
    )


def _csv_rows(text: str, keys: Sequence[str], hints: Hints) -> list[Row]:
    csv.field_size_limit(MAX_METADATA_BYTES)
    text = re.sub(r"\Asep=.\n", "\n", text)  # Excel's note of the separator
    found = {each: _find_header(text, each, keys) for each in _SEPARATORS}
    separator = max(found, key=lambda each: found[each][:2])
    table = list(islice(_split(text, separator, strict=True), found[separator][2], None))
    if not table:
        return []
    (first, header), *body = table
    names = [" ".join(name.lower().split()) for name in header]
    if repeated := [name for name, times in Counter(names).items() if name and times > 1]:
        raise ValueError(f"line {first}: two columns are named {repeated[0]!r}")
    if unknown := [name for name in hints.text if folded(name) not in map(folded, names)]:
        raise ValueError(f"line {first}: --text names {unknown[0]!r}, and the columns are {', '.join(names)}")
    body = [(line, cells) for line, cells in body if cells != header]  # files that were joined repeat it
    for line, cells in body:
        if len(cells) > len(names):
            raise ValueError(
                f"line {line}: {len(cells)} cells under a header of {len(names)}; quote values that hold {separator!r}"
            )
    rows = [
        Row(line, {name: cell for name, cell in zip(names, cells, strict=False) if name and cell})
        for line, cells in body
    ]
    for name in filter(None, names):
        _convert(rows, name, folded(name) in (*keys, *map(folded, hints.text)), separator, hints)
    return rows


def _convert(rows: list[Row], name: str, is_text: bool, separator: str, hints: Hints) -> None:
    filled = [row for row in rows if name in row.fields]
    cells = [row.fields[name] for row in filled]
    try:
        # Only where commas are decimal marks do spreadsheets separate by semicolons.
        values = {} if is_text else column_values(cells, hints.decimal, hints.dates, separator != ";")
    except UnclearCellError as error:
        line = filled[cells.index(error.cell)].line
        raise ValueError(f"line {line}: in the column {name!r}, {error}; or pass --text {name!r}") from None
    if not (values or is_text) and (stray := stray_text(cells)):
        line = filled[cells.index(stray)].line
        warnings.warn(
            f"the column {name!r} is stored as text, since {stray!r} on line {line} is no number", stacklevel=1
        )
    for row, cell in zip(filled, cells, strict=True):
        if not values:
            guarded = cell[0] == "'" and cell[1:].lstrip().startswith(FORMULA_STARTS)
            row.fields[name] = cell[guarded:]
        elif values[cell] is None:
            del row.fields[name]
        else:
            row.fields[name] = values[cell]
