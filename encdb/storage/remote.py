"""What the stores on other machines have in common."""

import ipaddress
import os
import random
from abc import abstractmethod
from urllib.parse import SplitResult

from encdb.errors import StorageError
from encdb.storage.base import Store

# How long a dropped block stays readable for searches that are under way, in seconds.
GRACE = 60.0


class RemoteStore(Store):
    remote = True

    @abstractmethod
    def listing(self) -> tuple[bytes | None, dict[bytes, int]]:
        """The root and the block sizes of one and the same version."""

    def sizes(self) -> dict[bytes, int]:
        return self.listing()[1]


def is_loopback(host: str) -> bool:
    """Whether traffic to `host` stays on this machine. Names other than localhost are not resolved, and do not."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_channel(url: SplitResult, allow_http: bool | None) -> str:
    """Refuse to send credentials to another machine in clear, unless that is allowed. Returns the host."""
    if url.scheme not in ("http", "https") or not url.hostname:
        raise ValueError("the URL of a server looks like https://HOST:PORT")
    if allow_http is None:
        allow_http = os.environ.get("ENCDB_ALLOW_HTTP") == "1"
    if url.scheme == "http" and not allow_http and not is_loopback(url.hostname):
        raise ValueError(
            f"credentials would travel to {url.hostname} in clear; use https://, or on a network you trust pass "
            "allow_http=True or set ENCDB_ALLOW_HTTP=1"
        )
    return url.hostname


def check_patience(timeout: float, retries: int) -> None:
    if not timeout > 0 or retries < 0:
        raise ValueError("timeout must be positive, and retries not negative")


def backoff(attempt: int) -> float:
    """Seconds to wait before a repeat."""
    return min(0.05 * 2**attempt, 5) * random.uniform(0.5, 1)


def printable(text: str) -> str:
    """A server's words, made safe for a terminal."""
    return "".join(character if character.isprintable() else " " for character in text[:500])


def unknown_outcome(location: str, cause: object) -> StorageError:
    return StorageError(
        f"the outcome of a commit to {location} is unknown ({cause}). The batch was written either whole or not at "
        "all: look for one of its records before writing it again"
    )
