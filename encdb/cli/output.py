"""Results go to standard output, and everything else to standard error. Stored text passes through `shown`."""

import csv
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import chain, islice
from typing import Any

import click

from encdb.text import shown

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_MEASURED_ROWS = 1000
_WIDEST_COLUMN = 100
_strict_json = json.JSONEncoder(allow_nan=False).encode

type Advance = Callable[[str, int, int | None], None]


def say(text: str) -> None:
    print(shown(text))


def note(text: str) -> None:
    print(shown(text), file=sys.stderr, flush=True)


def report(as_json: bool, result: Mapping[str, Any], sentence: str) -> None:
    print(_json(result) if as_json else shown(sentence))


def _json(value: Any) -> str:
    try:
        return _strict_json(value)
    except ValueError:  # JSON has no NaN or infinity
        return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None))


def print_json(items: Iterable[Any]) -> None:
    """An array with an item on each line, written as they come."""
    before = "[\n"
    for item in items:
        sys.stdout.write(before + _json(item))
        before = ",\n"
    print("[]" if before == "[\n" else "\n]")


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[Any]], right: Iterable[int] = ()) -> None:
    """Aligned columns, as wide as the first rows need; no cell is cut. `right` numbers those aligned right."""
    from rich.cells import cell_len

    lines = ([shown(cell) for cell in row] for row in chain([header] if header else [], rows))
    first, right = list(islice(lines, _MEASURED_ROWS)), set(right)
    widths = [min(max(map(cell_len, column)), _WIDEST_COLUMN) for column in zip(*first, strict=True)]
    for number, cells in enumerate(chain(first, lines)):
        length: Callable[[str], int] = len if all(map(str.isascii, cells)) else cell_len
        gaps = [" " * (width - length(cell)) for cell, width in zip(cells, widths, strict=True)]
        line = "  ".join(gaps[i] + cell if i in right else cell + gaps[i] for i, cell in enumerate(cells)).rstrip()
        print(click.style(line, bold=True) if header and not number and sys.stdout.isatty() else line)


def print_csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """A spreadsheet shows a text that starts like a formula as it is, if an apostrophe comes first."""

    def cell(value: Any) -> str:
        text = shown(value)
        return "'" + text if isinstance(value, str) and text.lstrip().startswith(FORMULA_STARTS) else text

    # With every cell quoted, a spreadsheet that splits at semicolons cannot start a new cell inside one.
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_ALL)
    writer.writerows(map(cell, row) for row in chain([header], rows))


def size(count: int) -> str:
    from rich.filesize import decimal

    return decimal(count)


@contextmanager
def progress(doing: str, *, in_bytes: bool = False) -> Iterator[Advance]:
    """A bar on a terminal, and nothing elsewhere. Call the result with a stage, the work done and the total."""
    if not sys.stderr.isatty():
        yield lambda stage, done, total: None
        return
    from rich import progress as bars
    from rich.console import Console

    amount = bars.DownloadColumn() if in_bytes else bars.TaskProgressColumn("{task.completed:,}/{task.total:,}")
    stage_name = bars.TextColumn("{task.description}", markup=False)
    columns = bars.SpinnerColumn(), stage_name, bars.BarColumn(), amount, bars.TimeRemainingColumn()
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(doing, total=None)
        yield lambda stage, done, total: bar.update(task, description=shown(stage), completed=done, total=total)


class _Announcer:
    said = False

    def notify(self, event: Any) -> None:
        if not self.said:
            _Announcer.said = True
            note("Compiling kernels for this processor. They are cached, so later runs start at once.")


@cache
def announce_compiling() -> None:
    """Explain the pause, once, if numba finds no kernels in its cache."""
    from numba.core import event

    event.Listener.register(_Announcer)
    event.register("numba:compile", _Announcer())
