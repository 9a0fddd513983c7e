"""Every error of encdb's own. Bad arguments raise `ValueError` or `TypeError`, and a missing id `KeyError`."""


class EncdbError(Exception):
    """The base of all the errors below."""


class WrongKeyError(EncdbError):
    """The key does not open this database or image, or the passphrase does not open this key file."""


class IntegrityError(EncdbError):
    """Stored data or a reply is damaged, altered or incomplete."""


class RollbackError(IntegrityError):
    """The store holds an older version of the database than one already seen."""


class FormatVersionError(EncdbError):
    """The data was written in a newer format than this encdb reads."""


class DatabaseNotFoundError(EncdbError, FileNotFoundError):
    """There is no database at the location."""


class DatabaseExistsError(EncdbError, FileExistsError):
    """The location already holds a database or other files."""


class DatabaseClosedError(EncdbError):
    """The database or host was used after `close()`."""


class TrapdoorError(EncdbError):
    """The trapdoor belongs to another database, is malformed, or may not leave the process."""


class StaleTrapdoorError(TrapdoorError):
    """The rows were protected anew after the trapdoor was made. Make it again."""


class AccessError(EncdbError):
    """The grant or token does not allow the operation."""


class StorageError(EncdbError):
    """The storage failed: a full disk, a read-only folder, an unreachable server."""


class BusyError(StorageError):
    """The operation needs the database to itself, and another process has it open."""


class ConflictError(StorageError):
    """Another writer committed first. Nothing was written."""


class ExtractorError(EncdbError):
    """The extractor is unknown, not fitted yet, or has other weights than the database was built with."""


class MissingExtraError(EncdbError, ImportError):
    """The feature needs an optional dependency. The message names the extra to install."""


class ImageError(EncdbError, ValueError):
    """An image cannot be decoded, or is past a limit."""
