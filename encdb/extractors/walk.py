"""Finding the photos in folders, and naming them."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from encdb.extractors.images import SIGNATURE_BYTES, image_format
from encdb.paths import StrPath

# A file with one of these endings claims to be a photo, so if it is none it is damaged.
_PHOTO_ENDINGS = frozenset(
    ".jpg .jpeg .jpe .jfif .mpo .png .apng .gif .webp .tif .tiff .bmp .avif .avifs .heic .heif .hif".split()  # noqa: SIM905
)
# These start like photos. Raw files are TIFF containers, of which only a preview would decode.
_LOOKALIKE_ENDINGS = frozenset(".thm .3fr .arw .cr2 .dng .erf .iiq .nef .nrw .pef .sr2 .srw".split())  # noqa: SIM905
# Where systems keep their own copies and previews.
_SYSTEM_FOLDERS = frozenset({"@eaDir", "__MACOSX", "$RECYCLE.BIN", "#recycle", "lost+found"})


def file_id(path: StrPath, relative_to: StrPath | None = None) -> str:
    """The id under which `add` stores a file: its absolute path, or its path from `relative_to`."""
    return name_of(locate(path), None if relative_to is None else Path(relative_to).resolve())


def locate(path: StrPath) -> Path:
    """One spelling for a path, from whatever folder it is typed. A link to a file keeps its own name."""
    given = Path(path)
    return given.resolve() if given.is_dir() else given.parent.resolve() / given.name


def name_of(path: Path, base: Path | None) -> str:
    return printable((path if base is None else path.relative_to(base)).as_posix())


def printable(name: str) -> str:
    """A file name as valid text: bytes that are not UTF-8 become escapes."""
    return os.fsencode(name).decode(errors="backslashreplace")


def walk(roots: Iterable[Path]) -> Iterator[tuple[Path, OSError | None]]:
    """Each file under `roots` once, in name order, and each folder that cannot be listed, with the cause."""
    seen: set[str] = set()
    # Folders come first, so that a file which is also named by itself is known to be covered.
    for root in sorted(set(roots), key=lambda root: (not root.is_dir(), root)):
        if root.is_dir():
            yield from _walk(root, seen)
        elif os.path.realpath(root.parent) not in seen:
            yield root, None


def _walk(root: Path, seen: set[str]) -> Iterator[tuple[Path, OSError | None]]:
    # Links wait until the end: a folder that is reached both ways is then listed under its own name.
    folders: list[Path] = [root]
    links: list[Path] = []
    while folders or links:
        folder = folders.pop() if folders else links.pop(0)
        if (real := os.path.realpath(folder)) in seen:
            continue
        seen.add(real)
        try:
            names = sorted(os.listdir(folder))
        except OSError as error:
            yield folder, error
            continue
        inner: list[Path] = []
        for name in names:
            path = folder / name
            if not os.path.isdir(path):
                yield path, None
            elif not name.startswith(".") and name not in _SYSTEM_FOLDERS:
                (links if os.path.islink(path) else inner).append(path)
        folders += reversed(inner)


def is_photo(path: Path) -> bool:
    """Whether a file is a photo, going by its first bytes, or by its name ought to be one."""
    ending = path.suffix.lower()
    if path.name.startswith("._") or ending in _LOOKALIKE_ENDINGS:
        return False
    if ending in _PHOTO_ENDINGS:
        return True
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return image_format(file.read(SIGNATURE_BYTES)) is not None
    except OSError:
        return False
