"""The types of a CSV file's columns. A column is numbers, booleans or dates only if all its cells are."""

import re
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from typing import Any

_MISSING = {"n/a", "na", "#n/a", "nan", "null", "none", "-", "\\n", "#div/0!", "#value!", "#ref!", "#num!", "#name?"}
_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF08, 0xFF1A)} | {0x2212: ord("-")}  # full-width forms; minus
_SPACES = " '\u2019\u00a0\u202f"
# No leading zeros or plus signs, and no more digits than fit in 64 bits: those are postcodes, phones and serials.
_NUMBER = r"-?(0|[1-9][0-9]{0,17}|[1-9][0-9]{0,2}([%s][0-9]{3}){1,5})([%s][0-9]+)?([eE][-+][0-9]{1,2})?"
_MARKS = {"point": (".", ","), "comma": (",", ".")}  # the decimal mark, and that between thousands
_NUMBERS = {name: re.compile(_NUMBER % (group + _SPACES, mark)) for name, (mark, group) in _MARKS.items()}
_CLEAR_DATES = ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y", "%b %d, %Y"]
_CLEAR_DATES += ["%B %d, %Y"]
_DATES = {"dmy": ["%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y"], "mdy": ["%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y"]}
_TIMES = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]


class UnclearCellError(ValueError):
    def __init__(self, cell: str, readings: Mapping[str, Mapping[str, Any]], option: str) -> None:
        ways = " or ".join(f"{values[cell]} (--{option} {name})" for name, values in readings.items())
        super().__init__(f"{cell!r} could be {ways}")
        self.cell = cell


def _boolean(cell: str) -> bool:
    return bool(["false", "true"].index(cell.lower()))


def _number(decimal: str, cell: str) -> int | float:
    text = cell.translate(_TO_ASCII)
    if text.endswith("-") or text[0] + text[-1] == "()":  # negatives as accounts write them
        text = "-" + text[:-1].removeprefix("(")
    if not _NUMBERS[decimal].fullmatch(text):
        raise ValueError(cell)
    mark, group = _MARKS[decimal]
    text = re.sub(f"[{group}{_SPACES}]", "", text).replace(mark, ".")
    return int(text) if text.lstrip("-").isdigit() else float(text)


def stray_text(cells: list[str]) -> str | None:
    """The first cell that keeps a column of mostly numbers from being numbers, unless it is a code such as 007."""
    others = [cell for cell in cells if not any(each.fullmatch(cell) for each in _NUMBERS.values())]
    others = [cell for cell in others if cell.lower() not in _MISSING]
    return others[0] if 0 < 2 * len(others) < len(cells) and not others[0].isdigit() else None


def _date_reader(order: str) -> Callable[[str], str]:
    """Dates as ISO text, which sorts in time order and is how a photo's `taken` is stored."""
    patterns = [day + time for day in _CLEAR_DATES + _DATES[order] for time in _TIMES]

    def read(cell: str) -> str:
        for position, pattern in enumerate(patterns):
            try:
                moment = datetime.strptime(cell, pattern)
            except ValueError:
                continue
            patterns.insert(0, patterns.pop(position))  # the next cell is probably written the same way
            return moment.isoformat() if "%M" in pattern else moment.date().isoformat()
        raise ValueError(cell)

    return read


def column_values(cells: list[str], decimal: str | None, dates: str | None, trust_point: bool) -> dict[str, Any]:
    """The value of each distinct cell, or None where it marks a missing one; empty if the column is text.

    With `trust_point`, 1.234 is a decimal and not over a thousand. Raises `UnclearCellError`.
    """
    distinct = dict.fromkeys(cells)
    present = [cell for cell in distinct if cell.lower() not in _MISSING]
    kinds: dict[str, dict[str, Callable[[str], Any]]] = {
        "": {"": _boolean},
        "decimal": {name: partial(_number, name) for name in ([decimal] if decimal else _MARKS)},
        "dates": {name: _date_reader(name) for name in ([dates] if dates else _DATES)},
    }
    for option, readers in kinds.items() if present else ():
        readings = {}
        for name, read in readers.items():
            try:
                readings[name] = {cell: read(cell) for cell in present}
            except ValueError:
                continue
        if readings:
            first, *others = readings.values()
            unclear = (cell for other in others for cell in present if other[cell] != first[cell])
            if (cell := next(unclear, None)) and not (option == "decimal" and trust_point and "." in cell):
                raise UnclearCellError(cell, readings, option)
            return distinct | first
    return {}
