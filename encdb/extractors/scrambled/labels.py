"""The photos under a folder, and their classes."""

import csv
import os
from io import StringIO
from pathlib import Path

from encdb.extractors.walk import is_photo, walk

_MAX_LABEL_BYTES = 256 << 20


def find_photos(folder: str | os.PathLike[str]) -> list[Path]:
    """A damaged photo counts by its name, so that it is reported later and not passed over."""
    if not os.path.isdir(folder):
        raise ValueError(f"{os.fspath(folder)} is not a folder")
    photos = []
    for path, error in walk([Path(folder)]):
        if error:
            raise error
        if is_photo(path):
            photos.append(path)
    if not photos:
        raise ValueError(f"there are no photos under {os.fspath(folder)}")
    return photos


def labelled_photos(
    folder: str | os.PathLike[str], labels: str | os.PathLike[str] | None = None
) -> tuple[list[Path], list[str]]:
    """The photos that the CSV file `labels` lists or, without one, each photo in the class of its top subfolder."""
    photos = find_photos(folder)
    if labels is not None:
        listed = _read_labels(Path(labels), Path(folder), photos)
        photos = [photo for photo in photos if photo in listed]
        return photos, [listed[photo] for photo in photos]
    paths = [photo.relative_to(folder).parts for photo in photos]
    if loose := [parts[0] for parts in paths if len(parts) == 1]:
        raise ValueError(
            f"{len(loose)} of the photos in {os.fspath(folder)}, such as {loose[0]}, have no class: "
            "put each in a subfolder named for its class, or give a file of labels"
        )
    return photos, [parts[0] for parts in paths]


def _read_labels(file: Path, folder: Path, photos: list[Path]) -> dict[Path, str]:
    """Rows of `photo,class`. Title rows before the first photo, and empty rows, are passed over."""
    text = read_text(file)
    known: dict[str, Path] = {}
    for fold in (str.casefold, str):  # Exact spellings come last, and win.
        for path in photos:
            known[fold(path.relative_to(folder).as_posix())] = known[fold(os.path.abspath(path))] = path

    def find(cell: str) -> Path | None:
        name = cell.strip().replace("\\", "/").removeprefix("./")
        return known.get(name) or known.get(name.casefold()) or known.get(os.path.abspath(name))

    try:
        readings = [list(csv.reader(StringIO(text, newline=""), delimiter=mark)) for mark in ",;\t"]
    except csv.Error as error:
        raise ValueError(f"{file} is not a CSV file: {error}") from None
    rows = max(readings, key=lambda rows: sum(len(row) > 1 and find(row[0]) is not None for row in rows))
    listed: dict[Path, str] = {}
    for line, row in enumerate(rows, 1):
        name, label = (cell.strip() for cell in [*row, "", ""][:2])
        if (photo := find(name)) is None:
            if (name or label) and (listed or is_photo(folder / name)):
                raise ValueError(f"{file}, row {line}: there is no photo {name!r} under {folder}")
        elif not label:
            raise ValueError(f"{file}, row {line}: {name} has no class")
        elif listed.setdefault(photo, label.casefold()) != label.casefold():
            raise ValueError(f"{file}, row {line}: {name} is in two classes, {listed[photo]!r} and {label!r}")
    if not listed:
        raise ValueError(f"{file} names no photo under {folder}: each row is a photo's path there, a comma, its class")
    return listed


def read_text(file: Path) -> str:
    if file.stat().st_size > _MAX_LABEL_BYTES:
        raise ValueError(f"{file} is over the limit of {_MAX_LABEL_BYTES:,} bytes for labels")
    try:
        return file.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8 text: save it as CSV in UTF-8") from None
