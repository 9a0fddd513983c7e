"""Who may read, and who may write."""

import hmac

from encdb.storage.connection import TOKEN

MIN_LENGTH = 16


class Tokens:
    def __init__(self, write: str, read: str | None) -> None:
        for token in (write, read):
            if token is not None and (len(token) < MIN_LENGTH or not TOKEN.fullmatch(token)):
                raise ValueError(f"a token is at least {MIN_LENGTH} characters of printable ASCII, with no spaces")
        if write == read:
            raise ValueError("the read token must differ from the write token")
        self._write = write.encode()
        self._read = (read or write).encode()

    def rights(self, authorization: str) -> tuple[bool, bool]:
        """Whether an Authorization header allows reading, and whether writing."""
        scheme, _, token = authorization.partition(" ")
        given = token.encode() if scheme.lower() == "bearer" else b""
        writes = hmac.compare_digest(given, self._write)
        return hmac.compare_digest(given, self._read) or writes, writes
