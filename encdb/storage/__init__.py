"""Block stores. This package sees only bytes."""

import os
import re
from typing import Any

from encdb.extras import needs
from encdb.storage.base import Store
from encdb.storage.local import LocalStore

type Location = str | os.PathLike[str]


def url_scheme(location: Location) -> str | None:
    """The lower-case scheme of a URL; None for a path."""
    text = os.fspath(location)
    if re.match(r"(?i)(https?|s3):/(?!/)", text):
        raise ValueError("a URL needs two slashes after its scheme; pass it as a str, since a Path folds them")
    match = re.match(r"([A-Za-z][A-Za-z0-9+.-]*)://", text)
    return match[1].lower() if match else None


def connect(location: Location, *, create: bool = False, **options: Any) -> Store:
    """The store at a path or URL. With `create`, a location that does not exist yet is prepared.

    An option that is None counts as left out.
    """
    options = {name: value for name, value in options.items() if value is not None}
    match url_scheme(location):
        case None:
            if options:
                raise TypeError(f"a database in a local folder has no option {', '.join(options)}")
            return LocalStore(location, create=create)
        case "http" | "https":
            from encdb.storage.http import HttpStore

            return HttpStore(os.fspath(location), **options)
        case "s3":
            with needs("s3", "an s3:// location"):
                from encdb.storage.s3.store import S3Store

            return S3Store(os.fspath(location), create=create, **options)
        case other:
            raise ValueError(f"a location is a path, or an http://, https:// or s3:// URL, not {other}://")
