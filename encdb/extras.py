"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager

from encdb.errors import MissingExtraError


@contextmanager
def needs(extra: str, feature: str) -> Iterator[None]:
    """Turn a failed import inside the block into an error that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(f"{feature} needs {error.name}: install encdb with the [{extra}] extra") from error
