"""What the stores on other machines have in common."""

import ipaddress
from abc import abstractmethod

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


def unknown_outcome(location: str, cause: object) -> StorageError:
    return StorageError(
        f"the outcome of a commit to {location} is unknown ({cause}). The batch was written either whole or not at "
        "all: look for one of its records before writing it again"
    )
