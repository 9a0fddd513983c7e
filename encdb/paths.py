"""Asking what is at a path, without mistaking one that cannot be read for one that is absent."""

import os

type StrPath = str | os.PathLike[str]


def mode_at(path: StrPath) -> int:
    """The file's mode, or 0 if there is none. Unlike `Path.exists`, this raises any other cause, such as permission."""
    try:
        return os.stat(path).st_mode
    except FileNotFoundError, NotADirectoryError:
        return 0
