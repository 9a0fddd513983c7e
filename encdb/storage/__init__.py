"""Block stores. This package sees only bytes."""

import os
from typing import Any

from encdb.storage.base import Store
from encdb.storage.local import LocalStore

Location = str | os.PathLike[str]


def connect(location: Location, *, create: bool = False, **options: Any) -> Store:
    """The store at a path or URL. With `create`, a location that does not exist yet is prepared."""
    return LocalStore(location, create=create, **options)
