"""An embedded, encrypted similarity-search database for photos and vectors."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from encdb.errors import (
    AccessError,
    BusyError,
    ConflictError,
    DatabaseClosedError,
    DatabaseExistsError,
    DatabaseNotFoundError,
    EncdbError,
    ExtractorError,
    FormatVersionError,
    ImageError,
    IntegrityError,
    MissingExtraError,
    RollbackError,
    StaleTrapdoorError,
    StorageError,
    TrapdoorError,
    WrongKeyError,
)

if TYPE_CHECKING:
    from encdb.crypto.keys import Key
    from encdb.database import Database, create, open
    from encdb.host import Host
    from encdb.reply import Replies, Reply
    from encdb.results import Batch, Hit, Hits, Record
    from encdb.storage.copy import copy
    from encdb.trapdoor import Trapdoor, Trapdoors

__version__ = "0.1.0"

# These load on first use, so that `encdb --help` does not wait for NumPy and numba.
_LAZY = {
    "Key": "crypto.keys",
    "Database": "database",
    "create": "database",
    "open": "database",
    "Host": "host",
    "Reply": "reply",
    "Replies": "reply",
    "Batch": "results",
    "Hit": "results",
    "Hits": "results",
    "Record": "results",
    "copy": "storage.copy",
    "Trapdoor": "trapdoor",
    "Trapdoors": "trapdoor",
}

__all__ = [
    "AccessError", "Batch", "BusyError", "ConflictError", "Database", "DatabaseClosedError", "DatabaseExistsError",
    "DatabaseNotFoundError", "EncdbError", "ExtractorError", "FormatVersionError", "Hit", "Hits", "Host", "ImageError",
    "IntegrityError", "Key", "MissingExtraError", "Record", "Replies", "Reply", "RollbackError", "StaleTrapdoorError",
    "StorageError", "Trapdoor", "TrapdoorError", "Trapdoors", "WrongKeyError", "copy", "create", "open",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'encdb' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"encdb.{_LAZY[name]}"), name)
    return globals()[name]
